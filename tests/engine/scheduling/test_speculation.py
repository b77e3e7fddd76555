"""N-gram speculation."""

import random
from array import array

import pytest

from longreach_engine.config import ModelShape
from longreach_engine.moe_config import MoEConfig
from longreach_engine.scheduling.cost_model import CostModel
from longreach_engine.scheduling.ngram import NgramProposer
from support.driving import BACKENDS, EACH_BACKEND, Driver
from support.models import WINDOW, assert_matches_transformers, token_ids


def total(driver, name):
    return sum(getattr(report, name) for report in driver.reports)


def steps_with_tokens(driver):
    """Counted for each request, so that the chunks of another's prefill do not matter."""
    return sum(len({output.request_id for output in report.outputs}) for report in driver.reports)


def draft_from(monkeypatch, sequences, right=0.8):
    """Draft what these sequences have next, though now and then wrongly."""
    rng = random.Random(0)

    def drafts(self, tokens, min_acceptance, max_tokens):
        known = next((each for each in sequences if each[: len(tokens)] == list(tokens)), [])
        return [token if rng.random() < right else 7 for token in known[len(tokens) :][: min(max_tokens, 3)]]

    monkeypatch.setattr(NgramProposer, "propose", drafts)


@pytest.mark.parametrize("backend", EACH_BACKEND)
def test_speculation_changes_no_sampled_reply_across_a_page_and_a_tier(tiny, backend, monkeypatch):
    settings, tolerance = BACKENDS[backend]
    prompts = [token_ids(60), *[token_ids(WINDOW - 6, seed=1)] * (backend != "triton")]
    plain = Driver.load(tiny, speculation="none", **settings)
    expected = plain.run_together(prompts, 12)
    draft_from(
        monkeypatch, [p + [each.token for each in reply] for p, reply in zip(prompts, expected, strict=True)]
    )
    driver = Driver.load(tiny, **settings)
    replies = driver.run_together(prompts, 12)

    assert (
        total(plain, "draft_tokens")
        == 0
        < total(driver, "accepted_draft_tokens")
        < total(driver, "draft_tokens")
    )
    assert steps_with_tokens(driver) < steps_with_tokens(plain)
    for prompt, reply, same in zip(prompts, replies, expected, strict=True):
        assert [(each.token, each.finish_reason) for each in reply] == [
            (each.token, each.finish_reason) for each in same
        ]
        assert_matches_transformers(tiny, prompt, reply, tolerance=tolerance)
    assert backend != "numba" or replies == expected  # to the bit


def test_a_stop_token_among_accepted_drafts_ends_the_reply_there(tiny, monkeypatch):
    prompt = token_ids(20)
    reply = [each.token for each in Driver.load(tiny).run(prompt, 9)]
    draft_from(monkeypatch, [prompt + reply], right=1)
    driver = Driver.load(tiny)
    outputs = driver.run(prompt, 9, stop_token_ids=frozenset([reply[2]]))
    assert (total(driver, "draft_tokens"), total(driver, "accepted_draft_tokens")) == (3, 1)
    assert [each.token for each in outputs] == reply[:3]


def test_a_quotation_is_drafted_ever_further_ahead_and_from_its_longest_match():
    text, proposer = token_ids(300), NgramProposer()
    tokens = array("i", [*text, *text[106:108], 1, *text[100:108]])
    first = proposer.propose(tokens, 0.3, 15)
    assert first == text[108:113]  # five in a row have a chance of 0.8**5
    tokens.extend(text[108:140])
    assert proposer.propose(tokens, 0.3, 15) == text[140:155]


def test_speculation_stops_where_drafts_are_rejected():
    rng, tokens, proposer = random.Random(0), array("i"), NgramProposer()
    counts = []
    for _ in range(200):
        for token in (*range(8), rng.randrange(100, 10**5)):
            tokens.append(token)
            drafts = proposer.propose(tokens, 0.2, 15)
            counts += [len(drafts)] * (token == 7)
    assert counts[1] > 0 == sum(counts[100:])


def test_a_draft_token_is_charged_for_the_experts_that_it_alone_reads():
    def share_of_a_step(experts):
        cost_model = CostModel(
            ModelShape(48, 2048, 6144, 32, 4, 128, 150_000, False, moe=experts), 16, 0.15, 2048
        )
        return cost_model.draft_token_cost(100) / cost_model.decode_step_cost([100])

    assert (
        share_of_a_step(None)
        < 0.1
        < 0.5
        < share_of_a_step(MoEConfig(128, 8, 768, frozenset(range(48)), True))
    )
