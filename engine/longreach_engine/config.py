"""Frozen settings: what the user chose, and what the checkpoint fixes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

from longreach_engine.errors import StartupError

PAGE_SIZE = 64  # tokens, on one rank
DEFAULT_CACHE_SIZE = 16 << 30
MAX_RANKS = 64
FLUSH_SECONDS = 10  # how long a stopping engine may go on saving pages
FULL_ATTENTION = 2**31 - 1  # the sliding window of a layer that has none

Device = Literal["auto", "cpu", "cuda"]
DType = Literal["auto", "bfloat16", "float16", "float32"]
KernelChoice = Literal["auto", "numba", "triton", "reference"]
KVType = Literal["auto", "int8"]
Quantization = Literal["none", "int8", "fp8"]
Speculation = Literal["lookup", "none"]
RopeChoice = Literal["dynamic-ntk", "dynamic-yarn", "grouped", "ntk", "yarn", "linear", "none"]


def pages_for(tokens: int, page_size: int = PAGE_SIZE) -> int:
    return -(-tokens // page_size)


@dataclass(frozen=True)
class EngineConfig:
    """The engine's settings. None means that the engine chooses."""

    model: str  # a name on the Hugging Face hub, or a folder
    device: Device = "auto"
    dtype: DType = "auto"
    kernels: KernelChoice = "auto"
    threads: int | None = None
    max_context: int | None = None  # the limit: tokens of prompt and reply together
    rope: RopeChoice = "dynamic-ntk"
    rope_factor: float | None = None
    rope_base: float | None = None  # in place of the checkpoint's rope_theta
    kv_memory: int | None = None  # bytes
    kv_dtype: KVType = "auto"
    host_cache: int | None = None  # bytes
    cache_dir: str | None = None
    cache_size: int | None = None  # bytes
    step_time: float = 0.15  # seconds that a step aims to take while prompts are being read
    max_step_tokens: int | None = None  # bounds the memory of activations
    max_running: int = 256  # sequences that hold pages at once
    adapter: str | None = None  # the folder of a PEFT adapter
    context_parallel: int = 1  # ranks that share each sequence's KV
    tensor_parallel: int = 1  # ranks that share each layer
    quantize: Quantization = "none"  # of the weights
    speculation: Speculation = "lookup"

    def __post_init__(self) -> None:
        choices = {
            "device": Device,
            "dtype": DType,
            "kernels": KernelChoice,
            "rope": RopeChoice,
            "kv_dtype": KVType,
            "quantize": Quantization,
            "speculation": Speculation,
        }
        for name, choice in choices.items():
            if getattr(self, name) not in get_args(choice):
                raise StartupError(f"{name} is {getattr(self, name)!r}; use one of {get_args(choice)}.")
        floors = {
            "threads": 1,
            "max_context": 2,
            "rope_factor": 1,
            "rope_base": 2,
            "kv_memory": 1,
            "host_cache": 1,
            "cache_size": 1,
            "step_time": 0.001,
            "max_step_tokens": 1,
            "max_running": 1,
            "context_parallel": 1,
            "tensor_parallel": 1,
        }
        for name, floor in floors.items():
            value = getattr(self, name)
            if value is not None and not floor <= value < math.inf:
                raise StartupError(f"{name} is {value}; use a finite value of at least {floor}.")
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
        """In bytes."""
        return unquantized if self.quantize == "none" else 1


@dataclass(frozen=True)
class LayerKind:
    """How one layer attends."""

    sliding_window: int = FULL_ATTENTION  # how many keys a query sees, its own included
    rope: int = 0  # an index into the model's RoPE configs; `--rope` scales only the first


@dataclass(frozen=True)
class MoEConfig:
    num_experts: int
    top_k: int  # experts for each token
    intermediate_size: int  # of one expert
    layers: frozenset[int]  # the layers that have experts in place of one MLP
    renormalize: bool  # whether the chosen experts' routing weights are scaled to add up to 1


@dataclass(frozen=True)
class ModelShape:
    """The model's sizes, which kernels, memory sizing and the scheduler's cost model all go by."""

    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    tied: bool  # whether the embedding is also the LM head
    kinds: tuple[LayerKind, ...] = ()  # one for each layer, or empty if all have the default
    moe: MoEConfig | None = None
    custom_softmax_scale: float | None = None

    def kind(self, layer: int) -> LayerKind:
        return self.kinds[layer] if self.kinds else LayerKind()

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
        return layers + self._embedding_params * (1 if self.tied else 2)

    def params_read(self, tokens: int) -> int:
        """The most parameters that a step of that many tokens reads from memory."""
        experts = min(self.moe.num_experts, self.moe.top_k * tokens) if self.moe else 0
        return self._layer_params(experts) + self._embedding_params

    def weight_bytes(self, dtype_size: int, weight_size: float) -> int:
        """The embedding is never quantized or packed, so an LM head that is cannot share its memory."""
        if weight_size == dtype_size:
            return self.num_params * dtype_size
        layers_and_head = self.num_params if self.tied else self.num_params - self._embedding_params
        return int(layers_and_head * weight_size) + self._embedding_params * dtype_size

    @property
    def kv_per_token(self) -> int:
        """How many elements a token takes in the KV cache."""
        return 2 * self.layers * self.kv_heads * self.head_size

    def page_bytes(self, dtype_size: int, quantized: bool) -> int:
        """A quantized head has a byte for each element, and a float32 scale."""
        head_bytes = self.head_size + 4 if quantized else self.head_size * dtype_size
        return PAGE_SIZE * 2 * self.layers * self.kv_heads * head_bytes

    @property
    def _embedding_params(self) -> int:
        return self.vocab_size * self.hidden_size

    def _layer_params(self, experts: int) -> int:
        """Of all layers, counting that many experts in each MoE layer."""
        attention_rows = 2 * (self.heads + self.kv_heads) * self.head_size
        rows = self.layers * (attention_rows + 3 * self.intermediate_size)
        if self.moe:
            rows += 3 * len(self.moe.layers) * (experts * self.moe.intermediate_size - self.intermediate_size)
        return rows * self.hidden_size
