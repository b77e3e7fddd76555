"""The engine's loop body, and how its parts are put together."""

from array import array
from dataclasses import dataclass
from typing import Any

from longreach_engine import host
from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.config import PAGE_SIZE, EngineConfig
from longreach_engine.execution.backends import choose_backend
from longreach_engine.execution.capacity import size_capacity
from longreach_engine.execution.runner import Runner
from longreach_engine.messages import EngineInfo, Sampling, StepReport
from longreach_engine.model.decoder import load_decoder
from longreach_engine.model.description import describe
from longreach_engine.model.files import fetch_description, fetch_weights
from longreach_engine.model.weights import FileWeights
from longreach_engine.plan import Chunk, Draw
from longreach_engine.positions.angles import Angles
from longreach_engine.positions.tiers import DEFAULT_FACTOR, Tiers
from longreach_engine.scheduling.budget import Clock
from longreach_engine.scheduling.scheduler import Scheduler


@dataclass(frozen=True)
class Core:
    info: EngineInfo
    scheduler: Scheduler
    runner: Runner[Any]

    def step(self) -> StepReport:
        plan = self.scheduler.plan()
        samples = self.runner.run(plan)
        return self.scheduler.advance(plan, samples)


def load_core(config: EngineConfig) -> Core:
    folder = fetch_description(config.model)
    model = describe(folder)
    window = model.rotary.window
    backend = choose_backend(config, model.shape)
    capacity = size_capacity(config, model.shape, window, backend.number_size, host.free_memory())

    weights = FileWeights(fetch_weights(config.model, folder))
    decoder = load_decoder(model, weights, backend.kernels)
    weights.check_all_taken()

    factor = config.rope_factor or model.rotary.dynamic_factor or DEFAULT_FACTOR
    tiers = Tiers(window, None if config.rope == "none" else factor)
    runner = Runner(decoder, backend.kernels.kv_memory(capacity.pages), Angles(model.rotary, tiers))
    clock = Clock(model.shape, backend.kernels.balance, config.step_time)
    _warm_up(runner)

    info = EngineInfo(
        folder=folder,
        vocabulary=model.shape.vocabulary,
        eos_tokens=model.eos_tokens,
        window=window,
        limit=capacity.limit,
        pages=capacity.pages,
        device=backend.device,
        dtype=backend.dtype,
        kernels=backend.name,
    )
    cache = PrefixCache(capacity.pages, identity=f"{folder} {tiers} {backend.dtype}")
    return Core(info, Scheduler(config, info, cache, tiers, clock), runner)


def _warm_up(runner: Runner[Any]) -> None:
    """Compile or load every kernel, on a page that nobody holds yet."""
    draw = Draw(Sampling(top_p=0.5, top_k=2, logprobs=1), seed=0)
    runner.run([Chunk(0, array("i", [0] * (PAGE_SIZE // 2)), 0, 1, array("i", [0]), draw)])
