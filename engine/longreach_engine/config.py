"""Frozen settings: what the user chose, and what the checkpoint fixes."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from longreach_engine.errors import StartupError

PAGE_SIZE = 64  # tokens

Device = Literal["auto", "cpu", "cuda"]
DType = Literal["auto", "bfloat16", "float16", "float32"]
KernelChoice = Literal["auto", "numba", "triton", "reference"]
RopeChoice = Literal["dynamic-ntk", "none"]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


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
    kv_memory: int | None = None  # bytes
    step_time: float = 0.15  # seconds that a step aims to take while prompts are being read
    max_step_tokens: int | None = None  # bounds the memory of activations
    max_running: int = 256  # sequences that hold pages at once

    def __post_init__(self) -> None:
        choices = {"device": Device, "dtype": DType, "kernels": KernelChoice, "rope": RopeChoice}
        for name, choice in choices.items():
            if getattr(self, name) not in get_args(choice):
                raise StartupError(f"{name} is {getattr(self, name)!r}; use one of {get_args(choice)}.")
        floors = {
            "threads": 1,
            "max_context": 2,
            "rope_factor": 1,
            "kv_memory": 1,
            "step_time": 0.001,
            "max_step_tokens": 1,
            "max_running": 1,
        }
        for name, floor in floors.items():
            value = getattr(self, name)
            if value is not None and not floor <= value < math.inf:
                raise StartupError(f"{name} is {value}; use a finite value of at least {floor}.")
        if self.rope == "none" and self.rope_factor is not None:
            raise StartupError("--rope none scales nothing, so --rope-factor has no use; drop one of them.")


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

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.heads // self.kv_heads

    @property
    def layer_weights(self) -> int:
        """How many weights all the layers hold."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.layers * self.hidden * (attention + 3 * self.mlp)

    @property
    def weights(self) -> int:
        return self.layer_weights + self.vocabulary * self.hidden * (1 if self.tied else 2)

    @property
    def kv_per_token(self) -> int:
        """How many numbers a token leaves in the cache."""
        return 2 * self.layers * self.kv_heads * self.head_size
