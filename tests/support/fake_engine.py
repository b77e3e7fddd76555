"""The real scheduler and cache, over a fake model that reads and writes every page that a real one would.

A slot holds a checksum of all tokens up to its own, and a state holds that of its position, in each of its
pages. The model checks all that it reads, so a stale, shared or freed page fails at once.
"""

import zlib
from array import array
from itertools import pairwise
from pathlib import Path

from longreach_engine import EngineConfig, EngineInfo
from longreach_engine.cache.levels import LowerLevels
from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.config import FULL_ATTENTION, PAGE_SIZE, ModelShape
from longreach_engine.core import EngineCore
from longreach_engine.layout import AttentionGroup, KVLayout, StateGroup
from longreach_engine.plan import SampledToken, StepResult
from longreach_engine.positions.tiers import Tiers
from longreach_engine.scheduling.cost_model import CostModel
from longreach_engine.scheduling.scheduler import Scheduler
from support.driving import Driver

SHAPE = ModelShape(30, 576, 1536, 9, 3, 64, 49152, True)
RATE = 7e11

FULL = AttentionGroup(FULL_ATTENTION, ((0,),), 1)
SLIDING, STATE = AttentionGroup(100, ((1,), (2,)), 1), StateGroup((3,), 1, 3, 1)
LAYOUTS = {
    "full": KVLayout(1, (FULL,)),
    "sliding": KVLayout(1, (AttentionGroup(130, ((0,),), 1),)),
    "full and sliding": KVLayout(1, (FULL, SLIDING), is_uniform=False),
    "full and recurrent": KVLayout(1, (FULL,), STATE, is_uniform=False),
    "all three": KVLayout(1, (FULL, SLIDING), STATE, is_uniform=False),
}


def checksums(tokens, tier, before=0):
    """One for each token."""
    return [before := zlib.crc32(array("i", [token, tier]), before) for token in tokens]


def next_token(tokens, tier):
    return checksums(tokens, tier)[-1] % 400


class FakeModel:
    def __init__(self, pages, cost_model, layout):
        self.kv, self.cost_model, self.layout = array("I", [0] * pages * PAGE_SIZE), cost_model, layout
        self.plans, self.seconds, self.links = [], [], set()

    def run(self, plan):
        samples = {}
        for chunk in plan:
            last = self._run_chunk(chunk)
            if chunk.sampling:
                samples[chunk.key] = SampledToken(last % 400)
        self.plans.append(plan)
        self.seconds.append(
            sum(self.cost_model.chunk_cost(chunk.start, len(chunk.tokens)) for chunk in plan) / RATE
        )
        return StepResult(samples, self.seconds[-1])

    def _run_chunk(self, chunk):
        def slot(first_span, pages, position):
            assert position >= first_span * PAGE_SIZE
            return pages[position // PAGE_SIZE - first_span] * PAGE_SIZE + position % PAGE_SIZE

        start, (first_group, *others) = chunk.start, self.layout.attention
        before = self.kv[slot(0, chunk.pages, start - 1)] if start else 0
        own = checksums(chunk.tokens, chunk.tier, before)
        for position in range(
            first_group.first_span(start, PAGE_SIZE) * PAGE_SIZE + PAGE_SIZE, start, PAGE_SIZE
        ):
            pair = (self.kv[slot(0, chunk.pages, each)] for each in (position - 1, position))
            assert tuple(pair) in self.links  # each span follows on from the one before it
        for position, checksum in enumerate(own, start):
            self.kv[slot(0, chunk.pages, position)] = checksum
        self.links.update(pairwise([before, *own]))
        for group, window in zip(others, chunk.group_pages.windows if others else (), strict=True):
            for part in range(group.pages):
                table = window.first_span, window.pages[part :: group.pages]
                for position in range(max(start + 1 - group.sliding_window, 0), start, 7):
                    assert self.kv[slot(*table, position)] == self.kv[slot(0, chunk.pages, position)] ^ part
                for position, checksum in enumerate(own, start):
                    self.kv[slot(*table, position)] = checksum ^ part
        if self.layout.state:
            update = chunk.group_pages.state
            source = [self.kv[page * PAGE_SIZE] ^ part for part, page in enumerate(update.source or [])]
            assert source == [before] * self.layout.state.pages * bool(start)
            assert update.targets[-1][0] == start + len(own)
            for position, pages in update.targets:
                assert not set(pages) & set(update.source or [])
                for part, page in enumerate(pages):
                    self.kv[page * PAGE_SIZE] = own[position - start - 1] ^ part
        return own[-1]

    def fence(self):
        pass

    def read(self, page):
        return memoryview(self.kv[page * PAGE_SIZE : (page + 1) * PAGE_SIZE].tobytes())

    def write(self, page, data):
        self.kv[page * PAGE_SIZE : (page + 1) * PAGE_SIZE] = array("I", bytes(data))

    def copy(self, source, target):
        self.write(target, self.read(source))

    @property
    def computed(self):
        return sum(len(chunk.tokens) for plan in self.plans for chunk in plan)


def fake_engine(pages=600, window=2**20, eos=(), levels=(), layout=LAYOUTS["full"], **settings):
    config, limit = EngineConfig("fake", **settings), layout.max_tokens(pages, 2**20)
    info = EngineInfo(Path(), 400, frozenset(eos), Tiers(window), limit, pages, "cpu", "float32", "fake")
    cost_model = CostModel(SHAPE, 16, config.step_time, config.max_step_tokens or 2048)
    model = FakeModel(pages, cost_model, layout)
    cache = PrefixCache(pages, "fake", layout, LowerLevels(model, levels))
    return Driver(EngineCore(info, Scheduler(config, info, cache, cost_model), model, cache)), model


def steps_until_answered(driver, request):
    start = len(driver.reports)
    while not driver.outputs[request]:
        assert len(driver.reports) < start + 5000, "the request starves"
        driver.step()
    return len(driver.reports) - start


def assert_right_reply(driver, request, prompt):
    """Returns the sequence's length."""
    tokens, tiers, tier = list(prompt), driver.core.info.tiers, None
    for output in driver.outputs[request]:
        if tier != (tier := tiers.of(len(tokens))):
            checksum = checksums(tokens, tier)[-1]
        assert output.token == checksum % 400
        tokens.append(output.token)
        (checksum,) = checksums([output.token], tier, checksum)
    return len(tokens)
