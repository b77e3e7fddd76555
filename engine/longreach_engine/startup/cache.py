"""Building the prefix cache and its lower levels."""

import hashlib
import json
import os
from dataclasses import astuple
from pathlib import Path

from longreach_engine.cache.disk import DiskLevel, entry_size
from longreach_engine.cache.levels import HostLevel, Level, LowerLevels
from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.cache.uniform_pages import UniformPages
from longreach_engine.config import DEFAULT_CACHE_SIZE, PAGE_SIZE, EngineConfig, LayerKind, ModelShape
from longreach_engine.errors import StartupError
from longreach_engine.layout import KVLayout
from longreach_engine.messages import EngineInfo
from longreach_engine.plan import PageStorage
from longreach_engine.positions import grouped
from longreach_engine.system import host
from longreach_engine.system.jsonfile import read_json


def check_level_sizes(config: EngineConfig, kernels: str, page_bytes: int) -> None:
    if config.host_cache and kernels != "triton":
        raise StartupError("--host-cache offloads KV from a GPU. On a CPU, give that memory to --kv-memory.")
    if config.host_cache and config.host_cache > (free := host.free_memory()):
        raise StartupError(f"--host-cache is more than the {free / 2**30:.1f} GiB that is free. Lower it.")
    for flag, size, minimum in (
        ("--host-cache", config.host_cache, page_bytes),
        ("--cache-size", config.cache_size, entry_size(page_bytes, config.page_size)),
    ):
        if size and size < minimum:
            raise StartupError(f"{flag} must hold a page, which is {minimum:,} bytes.")


def check_cache_dir(config: EngineConfig) -> None:
    if not config.cache_dir:
        return
    folder = Path(config.cache_dir).expanduser().absolute()
    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if existing == folder and folder.is_dir():  # if it is read-only, its entries are still read
        return
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise StartupError(f"--cache-dir is {folder}, but {existing} is not a folder that can be written.")


def level_names(config: EngineConfig) -> tuple[str, ...]:
    enabled = {"memory": True, HostLevel.name: config.host_cache, DiskLevel.name: config.cache_dir}
    return tuple(name for name, setting in enabled.items() if setting)


def build_cache(
    config: EngineConfig,
    info: EngineInfo,
    shape: ModelShape,
    layout: KVLayout,
    storage: PageStorage,
    weights_digest: str,
) -> PrefixCache:
    identity = uniform_identity = _model_identity(config, info, weights_digest)
    if not layout.is_uniform:
        identity = hashlib.sha256(json.dumps([uniform_identity, astuple(layout)]).encode()).hexdigest()
    levels: list[Level] = []
    uniform = None
    if config.host_cache:
        levels.append(HostLevel(config.host_cache, storage.size))
    if config.cache_dir:
        folder, size = Path(config.cache_dir).expanduser(), config.cache_size or DEFAULT_CACHE_SIZE
        levels.append(disk := DiskLevel(folder, size, entry_size(storage.size, config.page_size)))
        if not layout.is_uniform and _has_uniform_layers(shape):
            has_trailing_scales = info.kv_dtype == "int8" and info.kernels != "numba"
            scale_bytes = 2 * PAGE_SIZE * shape.kv_heads * 4 if has_trailing_scales else 0
            uniform = UniformPages(disk, layout, identity, uniform_identity, config.ranks, scale_bytes)
    lower = LowerLevels(storage, levels, uniform)
    return PrefixCache(info.pages, identity, layout, lower, span_size=config.page_size)


def _has_uniform_layers(shape: ModelShape) -> bool:
    """Whether the layers differ only in their windows and RoPE."""
    return all(kind == LayerKind(kind.sliding_window, kind.rope) for kind in shape.kinds)


def _model_identity(config: EngineConfig, info: EngineInfo, weights_digest: str) -> str:
    """A hash of all that KV depends on, besides the tokens and the tier.

    It is part of the disk cache's format: any change to how it is made loses users' stored entries.
    """
    rope: list[object] = [info.tiers.rule, info.tiers.factor, config.rope_base]
    if config.rope == "grouped":
        rope.append(grouped.CONSTANTS)
    identity = {
        "weights": weights_digest,
        "config": read_json(info.folder / "config.json"),
        "rope": rope,
        "kv": [info.kernels.split()[0], info.dtype, info.kv_dtype],
    }
    if config.quantize != "none":
        identity["quantize"] = config.quantize
    if config.ranks > 1:
        identity["ranks"] = [config.context_parallel, config.tensor_parallel]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
