"""The engine's loop body, and how its parts are put together."""

from dataclasses import dataclass

from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.caching import build_cache
from longreach_engine.config import EngineConfig
from longreach_engine.execution.runner import Runner
from longreach_engine.loading import Model, load_model
from longreach_engine.messages import EngineInfo, StepReport
from longreach_engine.parallel.steps import lead
from longreach_engine.ranks import ALONE, World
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


def load_core(config: EngineConfig, world: World = ALONE) -> Core:
    return build_core(config, load_model(config, world), world)


def build_core(config: EngineConfig, model: Model, world: World = ALONE) -> Core:
    backend, runner = model.backend, model.runner
    granule, least_tokens = backend.granule, 0
    if config.ranks > 1:
        runner = lead(runner, model.shape, world)
    if config.context_parallel > 1:  # whole pages give every rank equal work
        granule, least_tokens = config.page_size, 2 * config.page_size
    cache = build_cache(config, model.info, runner.memory.pages, model.digest)
    clock = Clock(
        model.shape,
        backend.kernels.balance,
        config.step_time,
        backend.step_tokens,
        granule,
        least_tokens,
        model.runner.memory.shares_reads,
    )
    return Core(model.info, Scheduler(config, model.info, cache, clock), runner, cache)
