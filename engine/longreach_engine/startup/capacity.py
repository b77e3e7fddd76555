"""Sizing the KV cache: how many pages fit in memory, and so how long a sequence may be."""

from longreach_engine.config import PAGE_SIZE, EngineConfig, ModelShape, pages_for
from longreach_engine.errors import StartupError
from longreach_engine.execution.backend import KVCapacity, MemoryBudget

_MAX_PAGES = 2**31 // PAGE_SIZE - 2  # slots are numbered in 32 bits


def size_kv_cache(
    config: EngineConfig,
    shape: ModelShape,
    limit: int,
    dtype_size: int,
    weight_size: float,
    budget: MemoryBudget,
) -> KVCapacity:
    """A default `limit` shrinks to what memory holds. One from --max-context must fit."""
    weight_bytes = shape.weight_bytes(dtype_size, weight_size)
    page_bytes, page_size = shape.page_bytes(dtype_size, config.kv_dtype == "int8"), config.page_size
    available = budget.free - weight_bytes - budget.reserved
    if available < page_bytes:
        raise StartupError(
            f"The model needs {_format_bytes(weight_bytes + budget.reserved + page_bytes)} of memory, "
            f"but {_format_bytes(budget.free)} is free. Free some, or choose a smaller model."
        )
    if config.kv_memory and config.kv_memory > available:
        raise StartupError(
            f"--kv-memory is {_format_bytes(config.kv_memory)}, "
            f"but the weights leave only {_format_bytes(available)}. Lower it."
        )
    default_bytes = max(int(available * budget.kv_fraction), pages_for(limit, page_size) * page_bytes)
    kv_bytes = config.kv_memory or min(available, default_bytes)
    needed = pages_for(config.max_context or 1, page_size) * page_bytes
    if kv_bytes < needed:
        remedy = "Raise --kv-memory" if config.kv_memory else "Free some memory"
        if kv_bytes >= page_bytes:
            remedy += f", or lower --max-context to {kv_bytes // page_bytes * page_size}"
        raise StartupError(
            f"{config.max_context or page_size} tokens need {_format_bytes(needed)} of KV memory, "
            f"but there is {_format_bytes(kv_bytes)}. {remedy}."
        )
    pages = min(kv_bytes // page_bytes, _MAX_PAGES)
    return KVCapacity(pages, min(limit, pages * page_size))


def _format_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.3g} MiB"
