"""The real scheduler and cache, over a fake model whose next token depends on all of a sequence's slots."""

import zlib
from array import array
from pathlib import Path

from longreach_engine import EngineConfig, EngineInfo
from longreach_engine.cache.levels import LowerLevels
from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.core import EngineCore
from longreach_engine.plan import SampledToken, StepResult
from longreach_engine.positions.tiers import Tiers
from longreach_engine.scheduling.cost_model import CostModel
from longreach_engine.scheduling.scheduler import Scheduler
from support.driving import Driver

SHAPE = ModelShape(30, 576, 1536, 9, 3, 64, 49152, True)
RATE = 7e11


def next_token(tokens, tier):
    return zlib.crc32(array("i", [token * 16 + tier for token in tokens])) % 400


class FakeModel:
    def __init__(self, pages, cost_model):
        self.kv, self.cost_model = array("i", [-1] * pages * PAGE_SIZE), cost_model
        self.plans, self.seconds = [], []

    def run(self, plan):
        samples = {}
        for chunk in plan:
            for position, token in enumerate(chunk.tokens, chunk.start):
                self.kv[chunk.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE] = (
                    token * 16 + chunk.tier
                )
            if chunk.sampling:
                past = sum((self.kv[page * PAGE_SIZE :][:PAGE_SIZE] for page in chunk.pages), array("i"))
                token = zlib.crc32(past[: chunk.start + len(chunk.tokens)]) % 400
                samples[chunk.key] = SampledToken(token)
        self.plans.append(plan)
        self.seconds.append(
            sum(self.cost_model.chunk_cost(chunk.start, len(chunk.tokens)) for chunk in plan) / RATE
        )
        return StepResult(samples, self.seconds[-1])

    def fence(self):
        pass

    def read(self, page):
        return memoryview(self.kv[page * PAGE_SIZE : (page + 1) * PAGE_SIZE].tobytes())

    def write(self, page, data):
        self.kv[page * PAGE_SIZE : (page + 1) * PAGE_SIZE] = array("i", bytes(data))

    def copy(self, source, target):
        self.write(target, self.read(source))

    @property
    def computed(self):
        return sum(len(chunk.tokens) for plan in self.plans for chunk in plan)


def fake_engine(pages=600, window=2**20, eos=(), levels=(), **settings):
    config = EngineConfig("fake", **settings)
    info = EngineInfo(
        Path(), 400, frozenset(eos), Tiers(window), pages * PAGE_SIZE, pages, "cpu", "float32", "fake"
    )
    cost_model = CostModel(SHAPE, 16, config.step_time, config.max_step_tokens or 2048)
    model = FakeModel(pages, cost_model)
    cache = PrefixCache(pages, "fake", LowerLevels(model, levels))
    return Driver(EngineCore(info, Scheduler(config, info, cache, cost_model), model, cache)), model


def steps_until_answered(driver, request):
    start = len(driver.reports)
    while not driver.outputs[request]:
        assert len(driver.reports) < start + 5000, "the request starves"
        driver.step()
    return len(driver.reports) - start
