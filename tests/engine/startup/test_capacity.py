import pytest

from longreach_engine import EngineConfig, StartupError
from longreach_engine.config import ModelShape
from longreach_engine.execution.backend import MemoryBudget
from longreach_engine.startup.capacity import size_kv_cache

GIB = 2**30
LLAMA_8B = ModelShape(32, 4096, 14336, 32, 8, 128, 128256, False)


def test_the_default_limit_shrinks_to_what_memory_holds():
    capacity = size_kv_cache(EngineConfig("m"), LLAMA_8B, 262144, 2, 2, MemoryBudget.of_host(24 * GIB))
    assert 30_000 < capacity.limit == capacity.pages * 64 < 70_000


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
            2,
            MemoryBudget.of_host(free * GIB),
        )
