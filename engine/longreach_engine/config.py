"""Frozen settings: what the user chose, and what the checkpoint fixes."""

import math
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from typing import Annotated, Any, Literal, get_args, get_origin

from longreach_engine.errors import StartupError
from longreach_engine.memory_path import AnyPath
from longreach_engine.moe_config import MoEConfig

PAGE_SIZE = 64  # tokens, on one rank
INT4_GROUP = 32  # the inputs that share a float16 scale under `--quantize int4`
DEFAULT_CACHE_SIZE = 16 << 30
MAX_RANKS = 64
FLUSH_SECONDS = 10  # how long a stopping engine may go on saving pages
FULL_ATTENTION = 2**31 - 1  # the sliding window of a layer that has none

Device = Literal["auto", "cpu", "cuda"]
DType = Literal["auto", "bfloat16", "float16", "float32"]
KernelChoice = Literal["auto", "numba", "triton", "reference"]
KVType = Literal["auto", "int8"]
Quantization = Literal["none", "int8", "int4", "fp8"]
type MixerKind = Literal["attention", "recurrent", "none"]
Speculation = Literal["lookup", "none"]
RopeChoice = Literal["dynamic-ntk", "dynamic-yarn", "grouped", "ntk", "yarn", "linear", "none"]


def pages_for(tokens: int, page_size: int = PAGE_SIZE) -> int:
    return -(-tokens // page_size)


@dataclass(frozen=True)
class Flag:
    """In a dataclass field's `Annotated` type, this makes the field a command-line flag.

    The field gives the flag its name, type and default. A `tuple[X, ...]` can be repeated, and a `dict`
    is given as JSON. `longreach_cli.commands.flags` builds the command.
    """

    help: str | None = None
    name: str | None = None  # with underscores, if it differs from the field's
    positional: bool = False
    min: float | None = None  # only the command line checks these two
    max: float | None = None
    byte_size: bool = False  # whether it is written as 512MiB or 4GB
    shown_default: str | None = None  # what `--help` calls the default
    listed_after: str | None = None  # the flag that it follows in `--help`, if not the field before it


@dataclass(frozen=True)
class AtLeast:
    """In the `Annotated` type of an `EngineConfig` field: the smallest valid value."""

    minimum: float


@dataclass(frozen=True)
class EngineConfig:
    """The engine's settings, and with them its flags of `longreach serve`. None lets the engine choose."""

    model: Annotated[str, Flag("A Hugging Face name, a folder, a GGUF file, or name:QUANT.", positional=True)]
    _: KW_ONLY
    adapter: Annotated[str | None, Flag("A PEFT adapter to merge: a hub name, or a folder.")] = None

    # Execution
    device: Annotated[Device, Flag("Where the model runs.")] = "auto"
    dtype: Annotated[DType, Flag("The type of weights and KV; auto is bfloat16.")] = "auto"
    quantize: Annotated[Quantization, Flag("Round weights to 8 or 4 bits as they load.")] = "none"
    speculation: Annotated[Speculation, Flag("lookup is n-gram speculative decoding.")] = "lookup"
    kernels: Annotated[KernelChoice, Flag("auto takes the fastest that can run.")] = "auto"
    threads: Annotated[
        int | None, AtLeast(1), Flag("CPU threads for each rank.", shown_default="its share of the cores")
    ] = None
    context_parallel: Annotated[int, AtLeast(1), Flag("Ranks that share each sequence's KV.")] = 1
    tensor_parallel: Annotated[int, AtLeast(1), Flag("Ranks that share each layer's weights.")] = 1

    # Context length and RoPE scaling
    max_context: Annotated[
        int | None, AtLeast(2), Flag("The limit on prompt plus reply.", shown_default="what the rule reaches")
    ] = None
    rope: Annotated[RopeChoice, Flag("The position rule past the window.")] = "dynamic-ntk"
    rope_factor: Annotated[
        float | None, AtLeast(1), Flag("How much the rule scales.", shown_default="by the rule")
    ] = None
    rope_base: Annotated[  # in place of the checkpoint's rope_theta
        float | None, AtLeast(2), Flag("RoPE's base.", shown_default="the checkpoint's")
    ] = None

    # The KV cache. Sizes are in bytes.
    kv_memory: Annotated[
        int | None,
        AtLeast(1),
        Flag("Memory for KV, such as 4GiB.", byte_size=True, shown_default="from what is free"),
    ] = None
    kv_dtype: Annotated[KVType, Flag("int8 holds nearly twice the tokens.")] = "auto"
    host_cache: Annotated[
        int | None,
        AtLeast(1),
        Flag("Host memory for KV, beneath a GPU.", byte_size=True, shown_default="none"),
    ] = None
    cache_dir: Annotated[str | None, Flag("A folder where KV outlives eviction and restarts.")] = None
    cache_size: Annotated[
        int | None,
        AtLeast(1),
        Flag("The most that the folder may hold.", byte_size=True, shown_default="16GiB"),
    ] = None

    # Scheduling
    step_time: Annotated[  # this sizes the chunks of chunked prefill
        float, AtLeast(0.001), Flag("Seconds that a step aims to take during prefill.")
    ] = 0.15
    max_step_tokens: Annotated[int | None, AtLeast(1)] = None  # vLLM's max_num_batched_tokens
    max_running: Annotated[int, AtLeast(1)] = 256  # vLLM's max_num_seqs

    def __post_init__(self) -> None:
        for field in fields(self):
            _check_field(field.name, field.type, getattr(self, field.name))
        if self.cache_size and not self.cache_dir:
            raise StartupError("--cache-size bounds the disk cache, which needs --cache-dir.")
        if self.rope in ("none", "grouped") and self.rope_factor is not None:
            raise StartupError(
                f"--rope {self.rope} scales no frequency, so --rope-factor has no use; drop one of them."
            )
        if self.ranks > MAX_RANKS:
            raise StartupError(f"The flags ask for {self.ranks} ranks; the limit is {MAX_RANKS}.")

    @property
    def ranks(self) -> int:
        return self.context_parallel * self.tensor_parallel

    @property
    def page_size(self) -> int:
        """Tokens in a page, as the scheduler and the cache count them."""
        return PAGE_SIZE * self.context_parallel

    def weight_size(self, unquantized: float) -> float:
        """Bytes per weight, given how many it takes without quantization."""
        return {"none": unquantized, "int4": 0.5 + 2 / INT4_GROUP}.get(self.quantize, 1)


def _check_field(name: str, annotation: Any, value: Any) -> None:
    """Hold a value to the `Literal` or the `AtLeast` in its field's `Annotated` type."""
    value_type, *metadata = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
    if get_origin(value_type) is Literal and value not in get_args(value_type):
        raise StartupError(f"{name} is {value!r}; use one of {get_args(value_type)}.")
    for bound in metadata:
        if isinstance(bound, AtLeast) and value is not None and not bound.minimum <= value < math.inf:
            raise StartupError(f"{name} is {value}; use a finite value of at least {bound.minimum}.")


@dataclass(frozen=True)
class CheckpointInfo:
    """What the engine knows of a checkpoint before it fetches the weights."""

    folders: tuple[AnyPath, ...]  # the adapter's, if there is one, and then the model's
    vocabulary: int  # the number of logits

    def folder_with(self, name: str) -> AnyPath:
        """A file that a trainer saved beside its adapter takes the place of the model's."""
        return next((folder for folder in self.folders if (folder / name).exists()), self.folders[-1])


@dataclass(frozen=True)
class LayerKind:
    """How one layer mixes its tokens."""

    sliding_window: int = FULL_ATTENTION  # how many keys a query sees, its own included
    rope: int = 0  # an index into the model's RoPE configs; `--rope` scales only the first
    mixer: MixerKind = "attention"
    kv_heads: int | None = None  # these two only where they differ from the model's
    head_size: int | None = None
    kv_layer: int | None = None  # the earlier layer whose KV it reads, if it has none of its own
    keys_as_values: bool = False  # whether one projection gives both


@dataclass(frozen=True)
class QueryScale:
    """A query is multiplied by 1 + beta * ln(1 + position // period)."""

    beta: float
    period: int


@dataclass(frozen=True)
class RecurrentShape:
    """Of each recurrent layer. `kernels/recurrence.py` defines the terms."""

    heads: int
    key_heads: int  # Mamba-2's groups
    key_size: int  # Mamba-2's state size
    value_size: int  # Mamba-2's head size
    conv_width: int
    delta_rule: bool  # the gated delta rule, or else Mamba-2

    @property
    def head_state(self) -> int:
        return self.key_size * self.value_size

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    def shard(self, ranks: int) -> "RecurrentShape":
        return replace(self, heads=self.heads // ranks, key_heads=self.key_heads // ranks)


@dataclass(frozen=True)
class ModelShape:
    """The model's sizes, which kernels, memory sizing and the scheduler's cost model all go by."""

    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int  # the largest, if layers differ
    vocab_size: int
    tied: bool  # whether the embedding is also the LM head
    kinds: tuple[LayerKind, ...] = ()  # one for each layer, or empty if all have the default
    moe: MoEConfig | None = None
    custom_softmax_scale: float | None = None
    recurrent: RecurrentShape | None = None
    keeps_all_kv: bool = False  # even of sliding layers, which context parallelism needs
    mlp_sizes: tuple[int, ...] = ()  # of each layer's dense MLP, 0 for none; see `mlp_size` for the default
    gated_mlp: bool = True  # whether MLPs and experts have a gate projection
    attention_gate: bool = False  # whether attention's output is multiplied by a projection's sigmoid
    query_scale: QueryScale | None = None
    per_layer_input_size: int = 0  # the width of each layer's own embedding, if it has one

    def kind(self, layer: int) -> LayerKind:
        return self.kinds[layer] if self.kinds else LayerKind()

    def mlp_size(self, layer: int) -> int:
        """By default a layer has either experts or an MLP of `intermediate_size`."""
        if self.mlp_sizes:
            return self.mlp_sizes[layer]
        return 0 if self.moe and layer in self.moe.layers else self.intermediate_size

    def of_layers(self, layers: list[int]) -> "ModelShape":
        """As a model of just these attention layers, whose heads must be alike."""
        first, kinds = self.kind(layers[0]), tuple(map(self.kind, layers))
        kv_heads, head_size = first.kv_heads or self.kv_heads, first.head_size or self.head_size
        return replace(self, layers=len(layers), kinds=kinds, kv_heads=kv_heads, head_size=head_size)

    def within(self, limit: int) -> "ModelShape":
        """Drop sliding windows that cover the whole limit, since full attention has faster kernels."""
        kinds = tuple(
            replace(kind, sliding_window=FULL_ATTENTION) if kind.sliding_window >= limit else kind
            for kind in self.kinds
        )
        return replace(self, kinds=kinds)

    @property
    def softmax_scale(self) -> float:
        return self.custom_softmax_scale or 1 / math.sqrt(self.head_size)

    @property
    def gqa_group(self) -> int:
        """How many query heads share a KV head."""
        return self.heads // self.kv_heads

    @cached_property
    def active_params(self) -> int:
        """How many of the layers' parameters one token is multiplied by."""
        return self._layer_params(self.moe.top_k if self.moe else 0)

    @cached_property
    def num_params(self) -> int:
        layers = self._layer_params(self.moe.num_experts if self.moe else 0)
        return layers + self._table_params + (0 if self.tied else self._embedding_params)

    def params_read(self, tokens: int) -> int:
        """The most parameters that a step of that many tokens reads from memory."""
        experts = min(self.moe.num_experts, self.moe.top_k * tokens) if self.moe else 0
        return self._layer_params(experts) + self._embedding_params

    def weight_bytes(self, dtype_size: int, weight_size: float) -> int:
        """The embedding is never quantized or packed, so an LM head that is cannot share its memory."""
        if weight_size == dtype_size:
            return self.num_params * dtype_size
        layers_and_head = self.num_params - self._table_params + (self._embedding_params if self.tied else 0)
        head_excess = self._embedding_params * max(1 - weight_size, 0)  # a head keeps at least 8 bits
        return int(layers_and_head * weight_size + head_excess) + self._table_params * dtype_size

    @cached_property
    def kv_per_token(self) -> int:
        """How many elements a token takes in the KV cache."""
        kinds = map(self.kind, range(self.layers))
        storing = (kind for kind in kinds if kind.mixer == "attention" and kind.kv_layer is None)
        return sum(
            2 * (kind.kv_heads or self.kv_heads) * (kind.head_size or self.head_size) for kind in storing
        )

    def page_bytes(self, dtype_size: int, quantized: bool) -> int:
        """If all layers are alike. A quantized head has a byte for each element, and a float32 scale."""
        head_bytes = self.head_size + 4 if quantized else self.head_size * dtype_size
        return PAGE_SIZE * 2 * self.layers * self.kv_heads * head_bytes

    @property
    def _embedding_params(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def _table_params(self) -> int:
        """Of the embeddings, of which a token reads one row."""
        return self._embedding_params + self.vocab_size * self.layers * self.per_layer_input_size

    def _layer_params(self, experts: int) -> int:
        """Of all layers, counting that many experts in each MoE layer."""
        per_layer_input_rows = 3 * self.layers * self.per_layer_input_size
        rows = self._mixer_rows + per_layer_input_rows
        return rows * self.hidden_size + self._feed_forward_params(experts)

    @cached_property
    def _mixer_rows(self) -> int:
        """The mixers' projections from and to the hidden state, in vectors of its size."""
        rows = 0
        for layer in range(self.layers):
            kind = self.kind(layer)
            if kind.mixer == "attention":
                kv_projections = 0 if kind.kv_layer is not None else 1 if kind.keys_as_values else 2
                heads = (3 if self.attention_gate else 2) * self.heads
                heads += kv_projections * (kind.kv_heads or self.kv_heads)
                rows += heads * (kind.head_size or self.head_size)
            elif kind.mixer == "recurrent" and (own := self.recurrent):
                rows += own.conv_channels + own.heads * (2 * own.value_size + (2 if own.delta_rule else 1))
        return rows

    def _feed_forward_params(self, experts: int) -> int:
        units = self._mlp_units + (len(self.moe.layers) * self.moe.units(experts) if self.moe else 0)
        return (3 if self.gated_mlp else 2) * units * self.hidden_size

    @cached_property
    def _mlp_units(self) -> int:
        return sum(map(self.mlp_size, range(self.layers)))
