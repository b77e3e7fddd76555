"""The engine's loop body, and how its parts are put together."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.caching import build_cache, check_host_cache
from longreach_engine.config import EngineConfig
from longreach_engine.errors import StartupError
from longreach_engine.execution.backends import choose_backend
from longreach_engine.execution.capacity import size_capacity
from longreach_engine.execution.runner import Runner
from longreach_engine.messages import EngineInfo, StepReport
from longreach_engine.model.adapter import AdaptedWeights, read_adapter
from longreach_engine.model.assembly import load_decoder
from longreach_engine.model.description import describe
from longreach_engine.model.files import fetch_description, fetch_weights
from longreach_engine.model.weights import FileWeights, Weights
from longreach_engine.positions.angles import Angles
from longreach_engine.positions.rules import choose_tiers
from longreach_engine.scheduling.budget import Clock
from longreach_engine.scheduling.scheduler import Scheduler


@dataclass(frozen=True)
class Core:
    info: EngineInfo
    scheduler: Scheduler
    runner: Runner
    cache: PrefixCache

    def step(self) -> StepReport:
        plan = self.scheduler.plan()
        samples = self.runner.run(plan)
        return self.scheduler.advance(plan, samples)


def load_core(config: EngineConfig) -> Core:
    folder = fetch_description(config.model)
    return build_core(
        config, folder, lambda: FileWeights(fetch_weights(config.model, folder), bool(config.cache_dir))
    )


def build_core(config: EngineConfig, folder: Path, open_weights: Callable[[], Weights]) -> Core:
    model = base = describe(folder, config.rope_base)
    if adapter := config.adapter and read_adapter(config, base.shape.vocabulary):
        model = adapter.adapt(base)
    tiers = choose_tiers(config, model.rotaries[0])
    limit = config.max_context or tiers.default_limit
    shape = model.shape.within(limit)
    backend = choose_backend(config, shape)
    positions = max(limit, backend.step_tokens)  # a rehearsal runs the largest step, whatever the limit
    angles = Angles(model.rotaries, tiers, shape.head_size, positions)
    check_host_cache(config, backend.name)
    size = partial(size_capacity, config, shape, limit, getattr(torch, backend.dtype).itemsize)
    memory = backend.memory()
    size(memory)  # a model that cannot fit is refused before its weights are downloaded
    try:
        weights = AdaptedWeights(open_weights(), adapter, base.shape.tied) if adapter else open_weights()
        decoder = load_decoder(model, weights, backend.kernels)
        capacity = size(backend.measure(decoder, angles, memory))
        runner = backend.runner(decoder, angles, capacity)
    except torch.OutOfMemoryError:
        raise StartupError("The GPU ran out of memory. Free some, or lower --kv-memory.") from None

    info = EngineInfo(
        folder=folder,
        vocabulary=shape.vocabulary,
        eos_tokens=model.eos_tokens,
        tiers=tiers,
        limit=capacity.limit,
        pages=capacity.pages,
        device=backend.device,
        dtype=backend.dtype,
        kernels=backend.name,
        kv_dtype="int8" if config.kv_dtype == "int8" else backend.dtype,
        page_bytes=runner.memory.pages.size,
        levels=("memory", *["host"] * bool(config.host_cache), *["disk"] * bool(config.cache_dir)),
    )
    cache = build_cache(config, info, runner.memory.pages, weights.digest())
    clock = Clock(shape, backend.kernels.balance, config.step_time, backend.step_tokens, backend.granule)
    return Core(info, Scheduler(config, info, cache, clock), runner, cache)
