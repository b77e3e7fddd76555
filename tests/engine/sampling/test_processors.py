"""Penalties, biases, min_tokens and prompt logprobs, on the CPU and on the Triton kernels."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor

from support.driving import TRITON_DEVICE, Driver
from support.models import END_OF_TURN, WINDOW, fresh_pass, token_ids

PAGE_BYTES = 64 * 2 * 2 * 2 * 32 * 4
BACKENDS = pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param(
            {"kernels": "triton", "device": TRITON_DEVICE, "max_running": 2}, marks=pytest.mark.slow
        ),
    ],
    ids=["reference", "triton"],
)


def assert_scores(model, prompt, outputs, scale=1):
    expected = fresh_pass(model, prompt, scale)
    scores = outputs[0].prompt_logprobs
    assert [score.chosen for score in scores] == pytest.approx(
        expected[range(len(prompt) - 1), prompt[1:]], abs=1e-3
    )
    assert [score.top[0][0] for score in scores] == expected[:-1].argmax(1).tolist()
    assert not any(output.prompt_logprobs for output in outputs[1:])


@BACKENDS
def test_each_token_is_the_likeliest_after_penalties_and_logprobs_stay_raw(tiny, settings):
    prompt, bias = token_ids(20), {7: 9.0, 8: 8.0, 9: -5.0}
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.7}
    outputs = Driver.load(tiny, **settings).run(prompt, 14, temperature=0, logit_bias=bias, **penalties)
    tokens = prompt + [output.token for output in outputs]
    assert tokens.count(7) > 1  # so the counts matter

    with torch.inference_mode():
        logits = AutoModelForCausalLM.from_pretrained(tiny)(torch.tensor([tokens])).logits[0]
    for length, output in enumerate(outputs, len(prompt)):
        raw = logits[length - 1]
        processed = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([tokens[:length]]), raw[None].clone())[
            0
        ]
        for token, count in Counter(tokens[len(prompt) : length]).items():
            processed[token] -= 0.4 + 0.7 * count
        processed[list(bias)] += torch.tensor(list(bias.values()))
        assert output.token == processed.argmax()
        assert output.logprobs.chosen == pytest.approx(raw.log_softmax(0)[output.token].item(), abs=1e-3)


def test_min_tokens_holds_the_end_off_exactly_that_long(tiny):
    outputs = Driver.load(tiny).run([5], 20, ignore_eos=False, min_tokens=6, logit_bias={END_OF_TURN: 100})
    assert [output.token == END_OF_TURN for output in outputs] == [False] * 6 + [True]


@BACKENDS
def test_a_cached_prompt_is_scored_in_full_beside_a_decode(tiny, settings):
    driver, prompt = Driver.load(tiny, max_step_tokens=40, **settings), token_ids(70)
    driver.run(prompt, 1)
    driver.add([5], 4)
    assert_scores(tiny, prompt, driver.run(prompt, 2, prompt_logprobs=1))


def test_scoring_takes_few_rows_of_logits_at_a_time(tiny, monkeypatch):
    driver, prompts, rows = Driver.load(tiny), [token_ids(4 * WINDOW - 2, seed) for seed in range(2)], []
    plan = driver.core.scheduler.plan

    def watched():
        chunks = plan()
        rows.append(sum(chunk.num_logits for chunk in chunks))
        return chunks

    monkeypatch.setattr(driver.core.scheduler, "plan", watched)
    for prompt, outputs in zip(prompts, driver.run_together(prompts, 1, prompt_logprobs=2), strict=True):
        assert_scores(tiny, prompt, outputs, scale=7)
    assert max(rows) <= 256


def test_scores_survive_preemption(tiny):
    driver = Driver.load(tiny, max_context=None, kv_memory=5 * PAGE_BYTES, max_step_tokens=10)
    driver.add(token_ids(45, seed=1), 30)
    prompt = token_ids(250)
    assert_scores(tiny, prompt, driver.run(prompt, 2, prompt_logprobs=1))
    assert driver.preemptions


def test_a_lower_priority_number_is_admitted_first(tiny):
    driver = Driver.load(tiny, max_running=1)
    requests = [driver.add([5], 2, priority=priority) for priority in (0, 1, -1)]
    driver.finish()
    assert list(driver.outputs) == [requests[2], requests[0], requests[1]]
