"""The whole engine on the Triton kernels, with the CUDA graphs' static buffers and async scheduling."""

import random

import pytest
import torch

from longreach_engine import StartupError
from support.driving import TRITON_DEVICE, Driver
from support.models import assert_matches_transformers, token_ids, write_model

pytestmark = pytest.mark.slow

WINDOW, PAGE_BYTES = 64, 64 * 2 * 2 * 32 * 4


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    settings = {"max_position_embeddings": WINDOW, "num_attention_heads": 2, "num_key_value_heads": 1}
    return write_model(tmp_path_factory.mktemp("small"), **settings)


def load(model, **settings):
    defaults = {"kernels": "triton", "device": TRITON_DEVICE, "kv_memory": 40 * PAGE_BYTES, "max_running": 8}
    return Driver.load(model, **defaults | settings)


def test_mixed_tiers_cache_hits_and_a_tier_boundary_match_transformers(small):
    driver = load(small, max_step_tokens=50)
    prompts = [token_ids(WINDOW - 3), token_ids(150, seed=1), token_ids(150, seed=1)[:140]]
    replies = driver.run_together(prompts, 7)
    assert replies[2][0].cached_tokens == 128
    for prompt, outputs in zip(prompts, replies, strict=True):
        assert_matches_transformers(small, prompt, outputs, WINDOW)


def test_each_decode_is_launched_once_and_before_the_scheduler_plans_it(small, monkeypatch):
    driver, fed_on_device = load(small, rope="none"), []
    graphs, forward = driver.core.runner.inner.graphs, driver.core.runner.inner.graphs.forward

    def recording_forward(plan, device_tokens):
        fed_on_device.append(device_tokens is not None)
        return forward(plan, device_tokens)

    monkeypatch.setattr(graphs, "forward", recording_forward)
    prompt = token_ids(60)  # the reply crosses into a new page
    assert_matches_transformers(small, prompt, driver.run(prompt, 9), window=1000)
    assert fed_on_device == [False] + [True] * 7


def test_a_decode_that_ran_ahead_is_run_again_if_its_sequence_lost_its_pages_meanwhile(small):
    driver, prompt = load(small), token_ids(20)
    request = driver.add(prompt, 6)
    for _ in range(3):
        driver.step()
    queues, runner = driver.core.scheduler._queues, driver.core.runner
    (sequence,) = queues.running
    computed, page = sequence.computed, sequence.page_table.first_group_pages()[0]
    with torch.inference_mode():  # overwrite the slot, as a copy-on-write at readmission would
        runner.kv_cache.pages.kv[:, :, page * 64 + computed] = 9
    sequence.admitted_step += 1
    driver.finish()
    assert_matches_transformers(small, prompt, driver.outputs[request], WINDOW)


def test_async_scheduling_changes_no_reply_through_stops_aborts_arrivals_and_preemption(small):
    def replies(async_scheduling):
        rng = random.Random(0)
        driver = load(small, max_context=128, kv_memory=3 * PAGE_BYTES, rope="none")
        if not async_scheduling:
            driver.core.runner.inner.graphs = None
        for step in range(24):
            if step in (0, 1, 2, 9, 15):
                stops = frozenset(rng.sample(range(400), 60 if step in (1, 9) else 0))
                driver.add(token_ids(rng.randrange(59, 62), step), 14, seed=step, stop_token_ids=stops)
            if step == 19:
                driver.core.scheduler.remove(4)
            driver.step()
        driver.finish()
        reasons = {outputs[-1].finish_reason for outputs in driver.outputs.values()}
        assert driver.preemptions and reasons >= {"stop", "length"}
        return driver.outputs

    ahead, plain = replies(async_scheduling=True), replies(async_scheduling=False)
    assert ahead.keys() == plain.keys()
    for request, outputs in ahead.items():
        assert [output.token for output in outputs] == [output.token for output in plain[request]]
        for ours, expected in zip(outputs, plain[request], strict=True):
            assert ours.logprobs.chosen == pytest.approx(expected.logprobs.chosen, abs=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="these are the refusals of a machine with no GPU")
def test_settings_that_need_a_gpu_are_refused_with_the_reason(small, monkeypatch):
    with pytest.raises(StartupError, match="no CUDA device"):
        load(small, device="cuda")
    with pytest.raises(StartupError, match="bfloat16"):
        load(small, dtype="bfloat16")
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(StartupError, match="TRITON_INTERPRET"):
        load(small)
