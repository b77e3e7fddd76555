"""A backend is a device with its kernels. It says how much memory there is, and builds the model runner."""

from dataclasses import dataclass
from typing import Any, Protocol

from longreach_engine.config import PAGE_SIZE
from longreach_engine.execution.runner import CPURunner, ModelRunner
from longreach_engine.kernels.interface import Kernels
from longreach_engine.model.decoder import Decoder
from longreach_engine.plan import Chunk
from longreach_engine.positions.rotary_embedding import RotaryEmbedding
from longreach_engine.system import host


@dataclass(frozen=True)
class MemoryBudget:
    free: int  # bytes, before the weights are loaded
    reserved: int  # bytes that neither weights nor KV may use
    kv_fraction: float  # how much of the rest the KV cache takes by default
    weights: int = 0  # bytes

    @staticmethod
    def of_host(free: int) -> "MemoryBudget":
        """Activations, the compiler and the server need memory too, and so do other programs."""
        return MemoryBudget(free, reserved=512 << 20, kv_fraction=0.5)


@dataclass(frozen=True)
class KVCapacity:
    pages: int
    limit: int  # the longest sequence, in tokens


class Backend(Protocol):
    device: str
    dtype: str
    name: str
    weight_size: float  # the bytes that one parameter takes, unless the checkpoint has it quantized
    max_step_tokens: int  # bounds the memory of activations
    alignment: int  # long chunks run fastest at multiples of this many tokens
    async_scheduling: bool  # whether the runner starts the next decode before the scheduler has planned it

    @property
    def kernels(self) -> Kernels[Any]: ...

    def memory_budget(self) -> MemoryBudget:
        """An estimate, before the weights are loaded."""

    def profile_memory(
        self, decoder: Decoder[Any], rotary_embedding: RotaryEmbedding, estimate: MemoryBudget
    ) -> MemoryBudget:
        """Correct the estimate, now that the model can run."""

    def build_runner(
        self, decoder: Decoder[Any], rotary_embedding: RotaryEmbedding, capacity: KVCapacity
    ) -> ModelRunner:
        """Allocate the KV cache, and warm up."""


@dataclass
class CPUBackend:
    dtype: str
    name: str
    kernels: Kernels[Any]
    weight_size: float
    max_step_tokens: int
    device: str = "cpu"
    alignment: int = 1
    async_scheduling: bool = False

    def memory_budget(self) -> MemoryBudget:
        return MemoryBudget.of_host(host.free_memory())

    def profile_memory(
        self, decoder: Decoder[Any], rotary_embedding: RotaryEmbedding, estimate: MemoryBudget
    ) -> MemoryBudget:
        return estimate

    def build_runner(
        self, decoder: Decoder[Any], rotary_embedding: RotaryEmbedding, capacity: KVCapacity
    ) -> ModelRunner:
        kv_cache = self.kernels.allocate_kv_cache(capacity.pages, rotary_embedding.grouping)
        runner = CPURunner(decoder, kv_cache, rotary_embedding)
        # One step compiles or loads every kernel. No sequence holds the page that it writes yet.
        runner.run([Chunk.dummy(PAGE_SIZE // 2)])
        return runner
