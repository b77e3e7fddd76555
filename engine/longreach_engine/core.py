"""The engine's step: schedule, run the model, and apply the result."""

from dataclasses import dataclass

from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.execution.runner import ModelRunner
from longreach_engine.messages import EngineInfo, StepReport
from longreach_engine.scheduling.scheduler import Scheduler


@dataclass(frozen=True)
class EngineCore:
    info: EngineInfo
    scheduler: Scheduler
    runner: ModelRunner
    cache: PrefixCache

    def step(self) -> StepReport:
        plan = self.scheduler.plan()
        result = self.runner.run(plan)
        return self.scheduler.advance(plan, result)
