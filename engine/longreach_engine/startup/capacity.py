"""Sizing the KV cache: how many pages fit in memory, and so how long a sequence may be."""

import logging

from longreach_engine.config import PAGE_SIZE, EngineConfig, ModelShape
from longreach_engine.errors import StartupError
from longreach_engine.execution.backend import KVCapacity, MemoryBudget
from longreach_engine.layout import KVLayout, kv_layout
from longreach_engine.system.host import format_bytes

logger = logging.getLogger(__name__)

_MAX_PAGES = 2**31 // PAGE_SIZE - 2  # slots are numbered in 32 bits


def size_kv_cache(
    config: EngineConfig,
    shape: ModelShape,
    limit: int,
    dtype_size: int,
    budget: MemoryBudget,
) -> KVCapacity:
    """A default `limit` shrinks to the KV cache's share of memory. --max-context may take more."""
    layout, page_size = kv_layout(shape, dtype_size, config.kv_dtype == "int8"), config.page_size
    page_bytes = layout.page_bytes
    least = layout.min_pages(1, page_size) * page_bytes
    available = budget.free - budget.weights - budget.reserved
    if available < least:
        raise StartupError(
            f"The model needs {format_bytes(budget.weights + budget.reserved + least)} of memory, "
            f"but {format_bytes(budget.free)} is free. Free some, or choose a smaller model."
        )
    if config.kv_memory and config.kv_memory > available:
        raise StartupError(
            f"--kv-memory is {format_bytes(config.kv_memory)}, "
            f"but the weights leave only {format_bytes(available)}. Lower it."
        )
    needed = layout.min_pages(config.max_context or 1, page_size) * page_bytes
    kv_bytes = config.kv_memory or min(available, max(int(available * budget.kv_fraction), needed))
    if kv_bytes < needed:
        remedy = "Raise --kv-memory" if config.kv_memory else "Free some memory"
        if longest := layout.max_tokens(kv_bytes // page_bytes, limit, page_size):
            remedy += f", or lower --max-context to {longest}"
        raise StartupError(
            f"{config.max_context or page_size} tokens need {format_bytes(needed)} of KV memory, "
            f"but there is {format_bytes(kv_bytes)}. {remedy}."
        )
    pages = min(kv_bytes // page_bytes, _MAX_PAGES)
    return KVCapacity(pages, layout.max_tokens(pages, limit, page_size))


def report_capacity(capacity: KVCapacity, config: EngineConfig, window: int, layout: KVLayout) -> None:
    page_bytes, tokens = layout.page_bytes, capacity.pages * config.page_size // max(layout.pages_per_span, 1)
    logger.info("The KV cache holds %d tokens in %s.", tokens, format_bytes(capacity.pages * page_bytes))
    if capacity.limit < window and not config.max_context:
        logger.warning(
            "Memory holds the limit to %d tokens, below the model's window of %d, which needs %s of KV. "
            "Raise --kv-memory if that much is free%s.",
            capacity.limit,
            window,
            format_bytes(layout.min_pages(window, config.page_size) * page_bytes),
            "" if config.kv_dtype == "int8" else ", or use --kv-dtype int8",
        )
