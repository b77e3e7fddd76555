"""How many pages the memory holds, and so how long a sequence may be."""

from dataclasses import dataclass

from longreach_engine.config import PAGE_SIZE, EngineConfig, ModelShape, pages_for
from longreach_engine.errors import StartupError


@dataclass(frozen=True)
class Memory:
    free: int  # bytes, with the weights not yet loaded
    working: int  # bytes that must stay free of weights and KV
    share: float  # how much of the rest KV takes by default

    @staticmethod
    def of_host(free: int) -> "Memory":
        """Activations, the compiler and the server need room, and a host has other tenants."""
        return Memory(free, working=512 << 20, share=0.5)


@dataclass(frozen=True)
class Capacity:
    pages: int
    limit: int


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.3g} MiB"


def size_capacity(
    config: EngineConfig, shape: ModelShape, limit: int, number_size: int, weight_size: float, memory: Memory
) -> Capacity:
    """`limit` is the one wanted. If it is only a default, it shrinks to what memory holds."""
    weights = shape.weight_bytes(number_size, weight_size)
    page = shape.page_bytes(number_size, config.kv_dtype == "int8")
    room, tokens = memory.free - weights - memory.working, config.page_size
    if room < page:
        least = weights + memory.working + page
        raise StartupError(
            f"The model needs {_size(least)} of memory, but {_size(memory.free)} is free. "
            "Free some, or choose a smaller model."
        )
    if config.kv_memory and config.kv_memory > room:
        raise StartupError(
            f"--kv-memory is {_size(config.kv_memory)}, but the weights leave only {_size(room)}. Lower it."
        )
    needed = pages_for(config.max_context or 1, tokens) * page
    allowed = config.kv_memory or min(room, max(int(room * memory.share), pages_for(limit, tokens) * page))
    if allowed < needed:
        remedy = "Raise --kv-memory" if config.kv_memory else "Free some memory"
        if allowed >= page:
            remedy += f", or lower --max-context to {allowed // page * tokens}"
        raise StartupError(
            f"{config.max_context or tokens} tokens need {_size(needed)} of KV memory, "
            f"but there is {_size(allowed)}. {remedy}."
        )
    pages = min(allowed // page, 2**31 // PAGE_SIZE - 2)  # slots are numbered in 32 bits
    return Capacity(pages, min(limit, pages * tokens))
