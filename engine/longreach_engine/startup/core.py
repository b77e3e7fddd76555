"""Putting an `EngineCore` together, on the leader."""

from collections.abc import Callable

from longreach_engine.config import CheckpointInfo, EngineConfig
from longreach_engine.core import EngineCore
from longreach_engine.execution.isolation import IsolatingRunner
from longreach_engine.execution.runner import ModelRunner
from longreach_engine.parallel.steps import leader_runner
from longreach_engine.scheduling.cost_model import CostModel
from longreach_engine.scheduling.scheduler import Scheduler
from longreach_engine.startup.cache import build_cache
from longreach_engine.startup.model import LoadedModel, load_model
from longreach_engine.system import host
from longreach_engine.system.process_groups import SINGLE_RANK, ParallelState


def load_core(
    config: EngineConfig,
    parallel: ParallelState = SINGLE_RANK,
    on_checkpoint: Callable[[CheckpointInfo], None] | None = None,
) -> EngineCore:
    model = load_model(config, parallel, on_checkpoint)
    host.return_freed_memory()
    return build_core(config, model, parallel)


def build_core(config: EngineConfig, model: LoadedModel, parallel: ParallelState = SINGLE_RANK) -> EngineCore:
    backend = model.backend
    runner: ModelRunner = IsolatingRunner(model.runner)
    if config.ranks > 1:  # an exception would leave the ranks in different collectives, so it stops them
        runner = leader_runner(model.runner, model.shape, parallel)
    cache = build_cache(
        config, model.info, model.shape, model.layout, runner.kv_cache.pages, model.weights_digest
    )
    sharded_kv = config.context_parallel > 1  # then chunks of whole pages give every rank equal work
    cost_model = CostModel(
        model.shape,
        backend.kernels.flops_per_byte,
        config.step_time,
        max_step_tokens=backend.max_step_tokens,
        alignment=config.page_size if sharded_kv else backend.alignment,
        min_step_tokens=2 * config.page_size if sharded_kv else 0,
        shares_prefix_reads=model.runner.kv_cache.shares_prefix_reads,
    )
    return EngineCore(model.info, Scheduler(config, model.info, cache, cost_model), runner, cache)
