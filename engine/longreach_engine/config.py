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
EVERYTHING = 2**31 - 1  # the reach of a layer that does not slide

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
    reach: int = EVERYTHING  # how many keys a query sees, its own included
    rotary: int = 0  # which of the model's rotary embeddings it uses; the position rule changes the first


@dataclass(frozen=True)
class Experts:
    count: int
    active: int  # for each token
    width: int
    layers: frozenset[int]  # those that have experts in place of one MLP
    renormalize: bool  # whether the active ones' shares add up to 1


@dataclass(frozen=True)
class ModelShape:
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool  # whether the embedding is also the output head
    kinds: tuple[LayerKind, ...] = ()  # for each layer, unless all are plain
    experts: Experts | None = None
    own_score_scale: float | None = None

    def kind(self, layer: int) -> LayerKind:
        return self.kinds[layer] if self.kinds else LayerKind()

    def within(self, limit: int) -> "ModelShape":
        """A reach that hides no key is dropped, since kernels are quicker without one."""
        kinds = (replace(kind, reach=EVERYTHING) if kind.reach >= limit else kind for kind in self.kinds)
        return replace(self, kinds=tuple(kinds))

    @property
    def score_scale(self) -> float:
        return self.own_score_scale or 1 / math.sqrt(self.head_size)

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.heads // self.kv_heads

    @cached_property
    def active_weights(self) -> int:
        """How many of the layers' weights one token is multiplied by."""
        return self._layer_weights(self.experts.active if self.experts else 0)

    @cached_property
    def weights(self) -> int:
        layers = self._layer_weights(self.experts.count if self.experts else 0)
        return layers + self.vocabulary * self.hidden * (1 if self.tied else 2)

    def weights_read(self, tokens: int) -> int:
        """By a step of that many tokens, at most."""
        experts = min(self.experts.count, self.experts.active * tokens) if self.experts else 0
        return self._layer_weights(experts) + self.vocabulary * self.hidden

    def weight_bytes(self, number_size: int, weight_size: float) -> int:
        """The embedding stays in `number_size`, so a head of smaller weights is always apart from it."""
        if weight_size == number_size:
            return self.weights * number_size
        table = self.vocabulary * self.hidden
        layers_and_head = self.weights if self.tied else self.weights - table
        return int(layers_and_head * weight_size) + table * number_size

    @property
    def kv_per_token(self) -> int:
        """How many numbers a token leaves in the cache."""
        return 2 * self.layers * self.kv_heads * self.head_size

    def page_bytes(self, number_size: int, quantized: bool) -> int:
        """A quantized head has a byte for each number, and a float32 scale."""
        head = self.head_size + 4 if quantized else self.head_size * number_size
        return PAGE_SIZE * 2 * self.layers * self.kv_heads * head

    def _layer_weights(self, experts: int) -> int:
        total = self.layers * (2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.mlp)
        if self.experts:
            total += 3 * len(self.experts.layers) * (experts * self.experts.width - self.mlp)
        return total * self.hidden
