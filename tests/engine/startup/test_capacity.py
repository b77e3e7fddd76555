from dataclasses import replace

import pytest

from longreach_engine import EngineConfig, StartupError
from longreach_engine.config import ModelShape
from longreach_engine.execution.backend import MemoryBudget
from longreach_engine.startup.capacity import size_kv_cache

GIB = 2**30
LLAMA_8B = ModelShape(32, 4096, 14336, 32, 8, 128, 128256, False)


def budget_of(gib):
    return replace(MemoryBudget.of_host(gib * GIB), weights=LLAMA_8B.weight_bytes(2, 2))


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [({}, 59_520), ({"max_context": 100_032}, 100_032), ({"kv_memory": 12 * GIB}, 98_304)],
)
def test_kv_takes_half_of_what_is_left_unless_a_flag_asks_for_more(settings, tokens):
    """The weights take 14.96 GiB and 0.5 GiB is reserved, which leaves 14.54 GiB. A token takes 128 KiB."""
    limit = settings.get("max_context", 262144)
    budget = budget_of(30)
    capacity = size_kv_cache(EngineConfig("m", **settings), LLAMA_8B, limit, 2, budget)
    assert capacity.limit == capacity.pages * 64 == tokens


@pytest.mark.parametrize(
    ("settings", "free", "advice"),
    [
        ({}, 8, "smaller model"),
        ({"kv_memory": 20 * GIB}, 24, "Lower it"),
        ({"max_context": 2**20}, 24, "lower --max-context"),
        ({"max_context": 16384, "kv_memory": GIB}, 24, "Raise --kv-memory, or lower --max-context to 8192"),
    ],
)
def test_too_little_memory_says_what_to_do(settings, free, advice):
    with pytest.raises(StartupError, match=advice):
        size_kv_cache(
            EngineConfig("m", **settings),
            LLAMA_8B,
            settings.get("max_context", 262144),
            2,
            budget_of(free),
        )
