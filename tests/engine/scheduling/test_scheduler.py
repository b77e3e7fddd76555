"""The scheduler: chunked prefill, shared prefixes, stopping and speculation."""

import random

import pytest

from longreach_engine.cache.levels import HostLevel
from longreach_engine.config import PAGE_SIZE
from longreach_engine.positions.tiers import Tiers
from longreach_engine.scheduling.ngram import NgramProposer
from support.fake_engine import LAYOUTS, assert_right_reply, fake_engine, next_token, steps_until_answered
from support.models import token_ids


def assert_index_holds_only_what_is_cached(cache):
    nodes = [node for children in cache.index._children.values() for node in children]
    pages = [page for node in nodes for entry in node.entries if entry for page in entry.pages]
    assert len(set(pages)) == len(pages) == cache.allocator.cached
    for node in nodes:
        assert node.users == len(cache.index._children.get(node, ()))
        assert node.users or any(node.entries)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("seed", [3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 12))])
def test_random_traffic_gets_right_answers_and_returns_every_page(seed, layout, monkeypatch):
    def drafts(self, tokens, min_acceptance, max_tokens):
        tokens, count = list(tokens), min(max_tokens, rng.randrange(4))
        for _ in range(count):
            tokens.append(next_token(tokens, tiers.of(len(tokens))) if rng.random() < 0.7 else 5)
        return tokens[len(tokens) - count :]

    rng = random.Random(seed)
    if seed % 4 > 1:
        monkeypatch.setattr(NgramProposer, "propose", drafts)
    pages, tiers = layout.min_pages(512) + rng.choice([0, 4, 32]), Tiers(128)
    settings = {"max_step_tokens": rng.choice([5, 50, 500]), "max_running": rng.choice([2, 64])}
    levels = [HostLevel(rng.choice([3, 100]), 1)] * (seed % 2)
    driver, _ = fake_engine(pages, tiers.window, levels=levels, layout=layout, **settings)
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
    assert_index_holds_only_what_is_cached(driver.core.cache)
    for request, (prompt, max_tokens) in asked.items():
        length = assert_right_reply(driver, request, prompt)
        assert request in aborted or length == min(len(prompt) + max_tokens, driver.core.info.limit)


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
