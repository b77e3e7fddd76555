"""Putting the cache's levels together, and naming the model whose KV they hold."""

import hashlib
import json
from pathlib import Path

from longreach_engine import host
from longreach_engine.cache.disk import DiskLevel, entry_size
from longreach_engine.cache.levels import HostLevel, Level, LowerLevels
from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.config import DEFAULT_CACHE_SIZE, EngineConfig
from longreach_engine.errors import StartupError
from longreach_engine.jsonfile import read_json
from longreach_engine.messages import EngineInfo
from longreach_engine.plan import PageMemory
from longreach_engine.positions import grouped


def check_levels(config: EngineConfig, kernels: str, page_bytes: int) -> None:
    if config.host_cache and kernels != "triton":
        raise StartupError("--host-cache lies beneath a GPU. On a CPU, give that memory to --kv-memory.")
    if config.host_cache and config.host_cache > (free := host.free_memory()):
        raise StartupError(f"--host-cache is more than the {free / 2**30:.1f} GiB that is free. Lower it.")
    for flag, size, least in (
        ("--host-cache", config.host_cache, page_bytes),
        ("--cache-size", config.cache_size, entry_size(page_bytes, config.page_size)),
    ):
        if size and size < least:
            raise StartupError(f"{flag} must hold a page, which is {least:,} bytes.")


def build_cache(config: EngineConfig, info: EngineInfo, memory: PageMemory, weights: str) -> PrefixCache:
    """`weights` is a digest of the model's tensors."""
    levels: list[Level] = []
    if config.host_cache:
        levels.append(HostLevel(config.host_cache, memory.size))
    if config.cache_dir:
        folder, size = Path(config.cache_dir).expanduser(), config.cache_size or DEFAULT_CACHE_SIZE
        levels.append(DiskLevel(folder, size, entry_size(memory.size, config.page_size)))
    # Entries on disk are named after this, so changing how it is made loses them.
    identity = {
        "weights": weights,
        "config": read_json(info.folder / "config.json"),
        "rope": [
            info.tiers.rule,
            info.tiers.factor,
            config.rope_base,
            *[grouped.CONSTANTS] * (config.rope == "grouped"),
        ],
        "kv": [info.kernels.split()[0], info.dtype, info.kv_dtype],
    }
    if config.quantize != "none":
        identity["quantize"] = config.quantize
    if config.ranks > 1:
        identity["ranks"] = [config.context_parallel, config.tensor_parallel]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return PrefixCache(info.pages, digest, LowerLevels(memory, levels), page_size=config.page_size)
