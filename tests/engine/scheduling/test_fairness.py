"""Who runs when slots or pages are short: shared pages, tenants, priorities and aging."""

import random

import pytest

from longreach_engine.config import PAGE_SIZE, pages_for
from longreach_engine.positions.tiers import Tiers
from longreach_engine.scheduling import aging
from support.fake_engine import assert_right_reply, fake_engine, steps_until_answered
from support.models import token_ids

A, B = ("a",), ("b",)


def run_steps(driver, count):
    for _ in range(count):
        driver.step()


def test_a_question_on_a_running_document_passes_a_blocked_request():
    driver, _ = fake_engine(pages=512)
    document = token_ids(20_000)
    steps_until_answered(driver, driver.add(document, 600))
    driver.add(token_ids(400 * PAGE_SIZE, seed=1))
    driver.step()
    assert steps_until_answered(driver, driver.add([*document, 7, 7, 7])) == 1
    assert driver.preemptions == 0


@pytest.mark.parametrize("priority", [0, -100])
@pytest.mark.parametrize(
    ("requests", "length"),
    [(40, 5), (5, 10 * PAGE_SIZE - 50), (3, 40 * PAGE_SIZE - 50)],
    ids=["every slot", "every page", "every page in one request"],
)
def test_a_tenant_gets_in_at_once_while_another_holds_everything(requests, length, priority):
    driver, _ = fake_engine(pages=40, max_running=16)
    flood = [driver.add(token_ids(length, seed), 45, A, priority=priority) for seed in range(1, requests + 1)]
    run_steps(driver, 20)
    assert steps_until_answered(driver, driver.add(token_ids(20), 1, B)) == 1
    assert driver.preemptions == 1
    driver.finish()
    assert all(len(driver.outputs[request]) == 45 for request in flood)


def test_two_busy_tenants_split_the_slots_evenly():
    driver, model = fake_engine(max_running=16)
    first = [driver.add(token_ids(5, seed), 500, A) for seed in range(40)]
    run_steps(driver, 5)
    for seed in range(40):
        driver.add(token_ids(5, seed), 500, B)
    run_steps(driver, 5)
    assert sorted(chunk.request_id in first for chunk in model.plans[-1]) == [False] * 8 + [True] * 8


def test_a_tenant_is_charged_once_for_a_prefix_that_its_requests_share():
    driver, model = fake_engine(pages=64)
    questions = [driver.add([*token_ids(20 * PAGE_SIZE), seed], 60, A) for seed in range(8)]
    for seed in range(1, 30):
        driver.add(token_ids(4 * PAGE_SIZE, seed), 60, B)
    run_steps(driver, 30)
    assert {chunk.request_id for chunk in model.plans[-1]} >= set(questions)


def test_tenants_whose_requests_never_fit_together_take_turns_without_preempting():
    driver, _ = fake_engine(pages=20)
    for seed, namespace in enumerate([A, A, A, B, B, B]):
        driver.add(token_ids(11 * PAGE_SIZE, seed), 200, namespace)
    driver.finish()
    finished = [
        output.request_id for each in driver.reports for output in each.outputs if output.finish_reason
    ]
    assert (finished, driver.preemptions) == ([0, 3, 1, 4, 2, 5], 0)


def test_a_tenants_prefill_is_not_buried_under_anothers_shorter_ones():
    driver, _ = fake_engine(pages=2000)
    for seed in range(1, 200):
        driver.add(token_ids(100, seed), 1, A, priority=-1)
    driver.step()
    assert steps_until_answered(driver, driver.add(token_ids(110), 1, B)) == 1
    assert driver.reports[-1].stats.running > 100


@pytest.mark.parametrize("namespace", [A, B], ids=["own tenant", "other tenant"])
def test_an_urgent_request_preempts_one_of_low_priority(namespace):
    driver, _ = fake_engine(pages=20)
    slow = driver.add(token_ids(12 * PAGE_SIZE), 400, A, priority=5)
    steps_until_answered(driver, slow)
    urgent = driver.add(token_ids(12 * PAGE_SIZE, seed=1), 10, namespace)
    assert steps_until_answered(driver, urgent) <= 3
    driver.finish()
    assert (len(driver.outputs[slow]), driver.preemptions) == (400, 1)


def test_nothing_is_preempted_for_a_request_that_would_still_not_fit():
    driver, _ = fake_engine(pages=20)
    driver.add(token_ids(12 * PAGE_SIZE), 50)
    driver.add(token_ids(10, seed=1), 50, priority=5)
    driver.step()
    driver.add(token_ids(12 * PAGE_SIZE, seed=2), 1)
    run_steps(driver, 40)
    assert driver.preemptions == 0


def test_a_request_of_low_priority_ages_and_runs_beside_an_endless_stream(monkeypatch):
    monkeypatch.setattr(aging, "MAX_WAIT_SECONDS", 3)
    driver, model = fake_engine(pages=12)
    low = [driver.add(token_ids(8 * PAGE_SIZE, seed), 1, priority=1000) for seed in (1, 2)]
    answered_at = {}
    for seed in range(3, 300):
        driver.add(token_ids(8 * PAGE_SIZE, seed), 1, priority=-seed)
        driver.step()
        for request in low:
            if driver.outputs[request]:
                answered_at.setdefault(request, sum(model.seconds))
    first, second = answered_at.values()
    assert 3 < first < 4
    assert 3 < second - first < 4


def test_a_request_ages_while_an_older_one_is_running(monkeypatch):
    monkeypatch.setattr(aging, "MAX_WAIT_SECONDS", 1)
    driver, _ = fake_engine(pages=14)
    driver.add(token_ids(5), 120, priority=-1000)
    low = driver.add(token_ids(8 * PAGE_SIZE, seed=1), 1, priority=1000)
    for seed in range(2, 100):
        driver.add(token_ids(8 * PAGE_SIZE, seed), 1, priority=-seed)
        driver.step()
    assert driver.outputs[low]


def test_a_request_that_only_waits_its_turn_preempts_nothing(monkeypatch):
    monkeypatch.setattr(aging, "MAX_WAIT_SECONDS", 0.1)
    driver, model = fake_engine(pages=20)
    driver.run_together([token_ids(12 * PAGE_SIZE, seed) for seed in range(3)], 300)
    assert sum(model.seconds) > 10 * aging.MAX_WAIT_SECONDS
    assert driver.preemptions == 0


@pytest.mark.parametrize("others_length", [20, 30 * PAGE_SIZE], ids=["kept", "evicted between slices"])
def test_an_overdue_request_that_fills_the_cache_ends_and_locks_nobody_out(others_length, monkeypatch):
    monkeypatch.setattr(aging, "MAX_WAIT_SECONDS", 0.3)
    driver, _ = fake_engine(pages=40, step_time=0.05)
    large = driver.add(token_ids(39 * PAGE_SIZE), 60, A, priority=1)
    others, answered_meanwhile = [], 0
    while len(driver.outputs[large]) < 60:
        assert len(driver.reports) < 5000, "the request starves"
        while sum(not driver.outputs[request] for request in others) < 2:
            others.append(driver.add(token_ids(others_length, len(others) + 1), 1, B))
        driver.step()
        if driver.core.scheduler._sequences.get(large) and driver.preemptions:
            answered_meanwhile += sum(each.request_id != large for each in driver.reports[-1].outputs)
    assert answered_meanwhile > 0


def test_an_urgent_request_does_not_wait_for_one_of_low_priority_to_compute_their_prefix():
    driver, _ = fake_engine(pages=2000, step_time=0.2)
    document = token_ids(3000)
    driver.add(document, priority=9)
    driver.add(token_ids(20_000, seed=1), priority=1)
    driver.step()
    urgent = driver.add([*document, 7])
    driver.step()
    assert driver.reports[-1].stats.waiting == 0
    assert steps_until_answered(driver, urgent) < 15


def test_a_tenants_short_requests_do_not_make_two_long_ones_preempt_each_other():
    driver, _ = fake_engine(pages=40)
    steps_until_answered(driver, driver.add(token_ids(19 * PAGE_SIZE + 1), 60, A))
    driver.add(token_ids(24 * PAGE_SIZE, seed=1), 60, B)
    for seed in range(2, 20):
        run_steps(driver, 2)
        steps_until_answered(driver, driver.add(token_ids(5, seed), 1, A, priority=-1))
    assert driver.preemptions == 0


def assert_nothing_that_fits_waits(driver):
    """A waiting sequence lacks a slot or pages, or a running one is about to write its next page."""
    cache, state = driver.core.cache, driver.core.scheduler._queues
    running = state.running
    if len(running) == state._max_running:
        return
    held = {page for sequence in running for page in sequence.page_table.first_group_pages()}
    for sequence in set(driver.core.scheduler._sequences.values()) - set(running):
        tokens, nodes = (
            sequence.page_table.tokens,
            cache.index.match(sequence.page_table, sequence.reusable_spans),
        )
        hits = [node.entries[0].pages[0] for node in nodes]
        end = (len(hits) + 1) * PAGE_SIZE
        awaits_prefix = end < len(tokens) and any(
            other.page_table.scope == sequence.page_table.scope
            and other.page_table.tokens[:end] == tokens[:end]
            for other in running
        )
        assert (
            awaits_prefix
            or len(held) + pages_for(len(tokens)) - len(held & set(hits)) > cache.allocator.pages
        )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_under_random_traffic_everything_ends_and_nothing_that_fits_waits_a_step(seed, monkeypatch):
    monkeypatch.setattr(aging, "MAX_WAIT_SECONDS", 0.2)
    rng, tiers = random.Random(seed), Tiers(256)
    pages = rng.choice([8, 12, 30])
    settings = {"max_step_tokens": rng.choice([30, 500]), "max_running": rng.choice([3, 64])}
    driver, model = fake_engine(pages, tiers.window, speculation="none", **settings)
    run = model.run
    monkeypatch.setattr(model, "run", lambda plan: assert_nothing_that_fits_waits(driver) or run(plan))
    documents, asked = [token_ids(400, seed) for seed in range(2)], {}
    for _ in range(120):
        if rng.random() < 0.25:
            prompt = rng.choice(documents)[: rng.randrange(400)] + token_ids(
                rng.randrange(1, 9), rng.random()
            )
            max_tokens, namespace = rng.randrange(1, 60), rng.choice([A, A, ("a", "salt"), B, ("c",)])
            request = driver.add(prompt, max_tokens, namespace, priority=rng.choice([-1, 0, 0, 1, 9]))
            asked[request] = prompt, max_tokens
        driver.step()
    driver.finish()
    assert driver.reports[-1].stats.pages_in_use == 0
    assert driver.preemptions <= 6 * len(asked)  # no thrashing
    for request, (prompt, max_tokens) in asked.items():
        assert assert_right_reply(driver, request, prompt) == len(prompt) + max_tokens
