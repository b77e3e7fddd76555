"""The scheduler, with a fake model whose next token depends on everything in the sequence's slots."""

import random
import zlib
from array import array
from pathlib import Path

import pytest

from longreach_engine import EngineConfig, EngineInfo
from longreach_engine.cache.levels import HostLevel, LowerLevels
from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.core import EngineCore
from longreach_engine.plan import SampledToken, StepResult
from longreach_engine.positions.tiers import Tiers
from longreach_engine.scheduling.cost_model import CostModel
from longreach_engine.scheduling.ngram import NgramProposer
from longreach_engine.scheduling.scheduler import Scheduler
from support.driving import Driver
from support.models import token_ids

SHAPE = ModelShape(30, 576, 1536, 9, 3, 64, 49152, True)
RATE = 7e11


def next_token(tokens, tier):
    return zlib.crc32(array("i", [token * 16 + tier for token in tokens])) % 400


class FakeModel:
    def __init__(self, pages, cost_model):
        self.kv, self.cost_model = array("i", [-1] * pages * PAGE_SIZE), cost_model
        self.plans, self.seconds, self.poisoned = [], [], set()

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
                samples[chunk.key] = None if chunk.request_id in self.poisoned else SampledToken(token)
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
        driver.step()
    return len(driver.reports) - start


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_gets_right_answers_and_returns_every_page(seed, monkeypatch):
    def drafts(self, tokens, min_acceptance, max_tokens):
        tokens, count = list(tokens), min(max_tokens, rng.randrange(4))
        for _ in range(count):
            tokens.append(next_token(tokens, tiers.of(len(tokens))) if rng.random() < 0.7 else 5)
        return tokens[len(tokens) - count :]

    rng = random.Random(seed)
    if seed % 4 > 1:
        monkeypatch.setattr(NgramProposer, "propose", drafts)
    pages, tiers = rng.choice([8, 12, 40]), Tiers(128)
    settings = {"max_step_tokens": rng.choice([5, 50, 500]), "max_running": rng.choice([2, 64])}
    levels = [HostLevel(rng.choice([3, 100]), 1)] * (seed % 2)
    driver, _ = fake_engine(pages, tiers.window, levels=levels, **settings)
    documents, asked, aborted = [token_ids(400, seed) for seed in range(3)], {}, set()
    for _ in range(150):
        if rng.random() < 0.2:
            prompt = rng.choice(documents)[: rng.randrange(400)] + token_ids(
                rng.randrange(1, 40), rng.random()
            )
            max_tokens = rng.randrange(1, 150)
            asked[driver.add(prompt, max_tokens, keep_seconds=rng.choice([0, 0, 60]))] = prompt, max_tokens
        if asked and rng.random() < 0.03:
            aborted.add(victim := rng.choice(list(asked)))
            driver.core.scheduler.remove(victim)
        driver.step()
    driver.finish()
    driver.step()
    assert driver.reports[-1].stats.pages_in_use == 0
    for request, (prompt, max_tokens) in asked.items():
        tokens = list(prompt)
        for output in driver.outputs[request]:
            assert output.token == next_token(tokens, tiers.of(len(tokens)))
            tokens.append(output.token)
        assert request in aborted or len(tokens) == min(len(prompt) + max_tokens, pages * PAGE_SIZE)


def test_a_step_keeps_to_its_time_by_shrinking_deeper_chunks():
    driver, model = fake_engine(step_time=0.2)
    driver.run(token_ids(30_000), 1)
    sizes = [len(plan[0].tokens) for plan in model.plans]
    assert all(0.19 < seconds <= 0.2001 for seconds in model.seconds[1:-1])
    assert sizes[1] > 5 * sizes[-2]


def test_a_short_prompt_passes_a_long_one_in_a_short_step():
    driver, model = fake_engine()
    driver.add(token_ids(20_000))
    for _ in range(5):
        driver.step()
    assert steps_until_answered(driver, driver.add(token_ids(10, seed=1))) == 1
    assert model.seconds[-1] < model.seconds[-2] / 2


def test_a_long_prompt_advances_through_an_endless_stream_of_short_ones():
    driver, _ = fake_engine(max_running=8)
    long = driver.add(token_ids(3000))
    for seed in range(1, 1000):
        driver.add(token_ids(300, seed), 1)
        driver.add(token_ids(300, -seed - 0.5), 1)
        driver.step()
        if driver.outputs[long]:
            return
    pytest.fail("the long prompt starved")


def test_a_decode_runs_in_every_step_of_a_long_prefill():
    driver, _ = fake_engine()
    chatty = driver.add(token_ids(10), 1000)
    driver.step()
    steps = steps_until_answered(driver, driver.add(token_ids(8000, seed=1)))
    assert len(driver.outputs[chatty]) == 1 + steps > 10


def test_requests_that_arrive_together_compute_their_prefix_once():
    driver, model = fake_engine()
    document = token_ids(50 * PAGE_SIZE)
    replies = driver.run_together([document + token_ids(10, seed) for seed in range(1, 9)], 1)
    assert model.computed == len(document) + 8 * 10
    assert sorted(outputs[0].cached_tokens for outputs in replies) == [0] + 7 * [len(document)]


def test_a_request_that_waits_for_a_shared_prefix_goes_on_when_the_other_is_aborted():
    driver, model = fake_engine(max_step_tokens=100)
    document = token_ids(1000)
    first, second = driver.add(document), driver.add([*document, 5], 1)
    for _ in range(3):
        driver.step()
    finished = model.computed
    driver.core.scheduler.remove(first)
    driver.finish()
    assert not driver.outputs[first]
    assert driver.outputs[second][0].cached_tokens == finished > 0


def test_a_small_request_passes_one_that_waits_for_memory_but_cannot_starve_it():
    driver, _ = fake_engine(pages=20)
    driver.add(token_ids(12 * PAGE_SIZE - 50), 40)
    big = driver.add(token_ids(17 * PAGE_SIZE, seed=1), 1)
    assert steps_until_answered(driver, driver.add(token_ids(10, seed=2), 30)) == 1
    for seed in range(3, 100):
        driver.add(token_ids(10, seed), 30)
        driver.step()
    assert driver.outputs[big]


def test_a_reply_stops_at_eos_or_a_stop_id_unless_told_otherwise():
    prompt = token_ids(10)
    first = next_token(prompt, 1)
    driver, _ = fake_engine(eos=[first])
    assert [output.finish_reason for output in driver.run(prompt, 2, ignore_eos=False)] == ["stop"]
    assert [output.finish_reason for output in driver.run(prompt, 2)] == [None, "length"]
    assert len(driver.run(prompt, 2, stop_token_ids=frozenset([first]))) == 1


def test_bad_logits_fail_one_request_alone():
    driver, model = fake_engine()
    model.poisoned.add(0)
    failed, fine = driver.run_together([token_ids(5), token_ids(5, seed=1)])
    assert ([output.finish_reason for output in failed], len(fine)) == (["error"], 8)


def test_the_oldest_reply_does_not_wait_behind_younger_ones_at_a_tiers_edge():
    driver, _ = fake_engine(pages=16, window=256)
    oldest = driver.add(token_ids(250), 20)
    for seed, (length, max_tokens) in enumerate([(260, 240), (260, 240), (70, 180)], 1):
        driver.add(token_ids(length, seed), max_tokens)
    for _ in range(30):
        driver.step()
    assert len(driver.outputs[oldest]) == 20


def test_speculation_backs_off_under_load_and_beside_a_prefill(monkeypatch):
    monkeypatch.setattr(
        NgramProposer,
        "propose",
        lambda self, tokens, min_acceptance, max_tokens: [5] * (min_acceptance < 0.5),
    )

    def drafts(decodes, prompt):
        driver, _ = fake_engine()
        for seed in range(decodes):
            driver.add(token_ids(2, seed), 99)
        for _ in range(5):
            driver.step()
        if prompt:
            driver.add(token_ids(prompt, -0.5))
        driver.step()
        return driver.reports[-1].draft_tokens

    assert (drafts(2, 0), drafts(32, 0), drafts(2, 50)) == (2, 0, 0)
