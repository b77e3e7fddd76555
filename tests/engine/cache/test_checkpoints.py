"""Where sliding and recurrent layers can resume, and what that costs in memory."""

import math
import random

import pytest

from longreach_engine.cache.levels import HostLevel
from longreach_engine.config import PAGE_SIZE, LayerKind, ModelShape
from longreach_engine.layout import kv_layout
from support.fake_engine import LAYOUTS, assert_right_reply, fake_engine
from support.models import token_ids

RECURRENT = LAYOUTS["full and recurrent"]
each_hybrid = pytest.mark.parametrize("name", ["full and sliding", "full and recurrent"])


class Engine:
    """With `restarts`, each prompt gets a new engine, which has only what the lower level kept."""

    def __init__(self, name, restarts):
        self._settings = {"layout": LAYOUTS[name], "levels": [HostLevel(10**6, 1)] * restarts}
        self._restarts, self._links, self.driver = restarts, set(), None

    def run(self, prompt, max_tokens=1):
        """How many tokens were cached, and the reply."""
        if self._restarts or not self.driver:
            self.driver, model = fake_engine(speculation="none", **self._settings)
            model.links = self._links
        request = self.driver.add(prompt, max_tokens)
        self.driver.finish()
        self.driver.core.cache.lower.flush(30)
        assert_right_reply(self.driver, request, prompt)
        outputs = self.driver.outputs[request]
        return outputs[0].cached_tokens, [output.token for output in outputs]


def states(driver):
    return [node for node in driver.core.cache.index.nodes.values() if node.entries[-1]]


def last_admission(driver):
    return [each for report in driver.reports for each in report.admissions][-1]


@each_hybrid
@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_second_question_recomputes_at_most_256_tokens_of_the_document(name, restarts, seed):
    rng, engine = random.Random(seed), Engine(name, restarts)
    document = token_ids(rng.randrange(1500, 2500))
    engine.run([*document, 0, *token_ids(rng.choice([5, 60, 200, 450]), seed=1)])
    cached, _ = engine.run([*document, 1, *token_ids(20, seed=2)])
    assert len(document) - cached <= 256


@each_hybrid
@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("changed", [0, 1, 70, 250])
def test_a_reply_whose_end_is_rendered_differently_is_mostly_reused(name, restarts, changed):
    engine, prompt = Engine(name, restarts), token_ids(100)
    _, reply = engine.run(prompt, 800)
    unchanged = prompt + reply[: len(reply) - changed]
    cached, _ = engine.run([*unchanged, 400, 401])
    assert len(unchanged) - cached <= 256


def test_a_system_prompt_is_a_checkpoint_the_first_time():
    driver, _ = fake_engine(layout=RECURRENT, eos=[0])
    system = [*token_ids(700), 0]
    driver.run(system + token_ids(5000, seed=1), 1)
    assert len(system) - driver.run(system + token_ids(9, seed=2), 1)[0].cached_tokens < PAGE_SIZE


def test_a_fork_with_no_state_is_counted_as_such_once():
    driver, _ = fake_engine(layout=RECURRENT)
    document = token_ids(100 * PAGE_SIZE)
    driver.run(document, 1)
    driver.run([*document[: 50 * PAGE_SIZE], 0], 1)
    admission = last_admission(driver)
    assert admission.misses["state"] == 50 * PAGE_SIZE - admission.hits["memory"] > 0
    assert driver.run([*document[: 50 * PAGE_SIZE], 1], 1)[0].cached_tokens == 50 * PAGE_SIZE
    assert last_admission(driver).misses["state"] == 0


@each_hybrid
def test_questions_that_arrive_together_compute_their_document_once(name):
    driver, model = fake_engine(layout=LAYOUTS[name])
    document = token_ids(30 * PAGE_SIZE)
    driver.run_together([document + token_ids(700, seed) for seed in range(1, 5)], 1)
    assert model.computed <= len(document) + 4 * 700


@pytest.mark.parametrize(("prompt", "reply"), [(1000, 1), (32_000, 1), (10, 3000)])
def test_checkpoints_grow_with_the_logarithm_of_the_length(prompt, reply):
    driver, _ = fake_engine(pages=2000, layout=RECURRENT, speculation="none", max_step_tokens=128)
    driver.run(token_ids(prompt), reply)
    assert 0 < len(states(driver)) <= math.log2(prompt + reply) - 4


@pytest.mark.slow
def test_128k_tokens_in_gemma_4s_shape_need_little_more_than_its_full_layers():
    sliding, full = LayerKind(sliding_window=1024), LayerKind(kv_heads=2, head_size=512)
    shape = ModelShape(30, 2816, 2112, 16, 8, 256, 262_144, True, kinds=(*[sliding] * 5, full) * 5)
    layout, tokens = kv_layout(shape, 2, quantized=False), 2**17
    full_bytes, window_bytes = tokens * 5 * 2 * 512 * 4, 1024 * 25 * 8 * 256 * 4
    pages = int(1.2 * full_bytes + window_bytes) // layout.page_bytes
    driver, _ = fake_engine(pages, layout=layout, step_time=3600)
    assert len(driver.run(token_ids(tokens - 2), 2)) == 2
    assert driver.preemptions == 0


def test_checkpoints_give_way_to_a_sequence_that_needs_every_page():
    driver, _ = fake_engine(pages=60, layout=RECURRENT)
    driver.run(token_ids(2000), 1)
    assert len(states(driver)) > 2
    prompt = token_ids(driver.core.info.limit - 5, seed=1)
    request = driver.add(prompt, 5)
    driver.finish()
    assert assert_right_reply(driver, request, prompt) == driver.core.info.limit
    assert driver.preemptions == 0


@each_hybrid
def test_a_ttl_keeps_what_it_takes_to_resume(name):
    driver, _ = fake_engine(pages=120, layout=LAYOUTS[name])
    document = token_ids(20 * PAGE_SIZE + 5)
    assert driver.run(document, 1, keep_seconds=600)[0].kept_tokens == 20 * PAGE_SIZE
    for seed in range(1, 8):
        driver.run(token_ids(30 * PAGE_SIZE, seed), 1)
    assert driver.run([*document, 0], 1)[0].cached_tokens >= 20 * PAGE_SIZE
