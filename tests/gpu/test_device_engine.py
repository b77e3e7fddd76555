"""The whole engine on the Triton kernels, with the CUDA graphs' static buffers and async scheduling."""

import random
from dataclasses import fields

import pytest
import torch

from longreach_engine import EngineConfig, StartupError
from longreach_engine.config import ModelShape
from longreach_engine.execution.fast_paths import FastPaths
from longreach_engine.execution.gpu_backend import GPUBackend
from longreach_engine.kernels.gpu import paged_attention, w8a8
from support.driving import TRITON_DEVICE, Driver
from support.graphs import record_replays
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


def load_with(fast_paths, model, monkeypatch, **settings):
    init = GPUBackend.__init__
    with monkeypatch.context() as patch:
        patch.setattr(GPUBackend, "__init__", lambda *given, **_: init(*given[:5], fast_paths))
        return load(model, **settings)


def test_mixed_tiers_cache_hits_and_a_tier_boundary_match_transformers(small):
    driver = load(small, max_step_tokens=50)
    prompts = [token_ids(WINDOW - 3), token_ids(150, seed=1), token_ids(150, seed=1)[:140]]
    replies = driver.run_together(prompts, 7)
    assert replies[2][0].cached_tokens == 128
    for prompt, outputs in zip(prompts, replies, strict=True):
        assert_matches_transformers(small, prompt, outputs, WINDOW)


def record_forward_passes(driver, monkeypatch):
    """For each pass, its number of chunks and whether its tokens came from the device."""
    runner, passes = driver.core.runner.inner, []
    forward = runner._forward

    def recording_forward(plan, device_tokens=None):
        passes.append((len(plan), device_tokens is not None))
        return forward(plan, device_tokens)

    monkeypatch.setattr(runner, "_forward", recording_forward)
    return passes


def test_each_decode_is_launched_once_and_before_the_scheduler_plans_it(small, monkeypatch):
    driver = load(small, rope="none")
    passes = record_forward_passes(driver, monkeypatch)
    prompt = token_ids(60)  # the reply crosses into a new page
    assert_matches_transformers(small, prompt, driver.run(prompt, 9), window=1000)
    assert passes == [(1, False)] * 2 + [(1, True)] * 7


@pytest.mark.parametrize(
    "edits",
    [
        {"repetition_penalty": 5},
        {"logit_bias": {7: 100, 8: 100}, "frequency_penalty": 2},
        {"grammar": "start: /(a1b2)+/"},
    ],
    ids=["penalty", "bias", "grammar"],
)
def test_a_request_with_logits_edits_shares_each_forward_pass_and_runs_ahead(small, monkeypatch, edits):
    def run(driver):
        passes = record_forward_passes(driver, monkeypatch)
        requests = driver.add(token_ids(9), 6), driver.add(token_ids(9, seed=1), 6, **edits)
        driver.finish()
        return passes, [[output.token for output in driver.outputs[request]] for request in requests]

    passes, tokens = run(load(small, speculation="none"))
    assert passes == [(2, False)] * 2 + [(2, True)] * 4
    assert tokens == run(load_with(FastPaths(graphs=False), small, monkeypatch))[1]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_moe"])
def test_short_and_mixed_steps_replay_graphs_and_match_eager_steps(tmp_path, monkeypatch, family):
    def run(driver):
        driver.add(token_ids(30), 7)
        for length in (2, 19, 45):  # each joins the decodes, and the last takes two steps
            driver.step()
            driver.add(token_ids(length, seed=length), 3, prompt_logprobs=0 if length == 19 else None)
        driver.finish()
        outputs = [output for reply in driver.outputs.values() for output in reply]
        scored = [each for output in outputs for each in output.prompt_logprobs or ()]
        return [each.chosen for each in (*scored, *(output.logprobs for output in outputs))]

    model = write_model(tmp_path, family=family, num_attention_heads=2, num_key_value_heads=1)
    settings = {"max_step_tokens": 40, "max_context": 128}
    graphed = load(model, **settings)
    graphed.core.runner.inner.decoder = None  # so that an eager step fails
    eager = load_with(FastPaths(graphs=False), model, monkeypatch, **settings)
    assert run(graphed) == pytest.approx(run(eager), abs=1e-4)
    assert not graphed.errors


def test_fast_paths_that_are_off_are_not_used(small, monkeypatch):
    monkeypatch.setattr(w8a8, "w8a8_gemm", None)
    monkeypatch.setattr(paged_attention, "plan_cascade", None)
    off = FastPaths(**{field.name: False for field in fields(FastPaths)})
    driver = load_with(off, small, monkeypatch, quantize="int8")
    assert len(driver.run(token_ids(70), 2)) == 2
    assert driver.core.runner.inner.graphs is None and not driver.core.info.async_scheduling
    assert not driver.core.runner.kv_cache.pages.host_buffers.pinned


@pytest.mark.parametrize(
    ("off", "replayed", "from_device"),
    [("mixed_graphs", [1, 1], [False, False, True]), ("async_scheduling", [8, 1, 1], [False] * 3)],
)
def test_decodes_keep_their_graphs_without_the_paths_that_build_on_them(
    small, monkeypatch, off, replayed, from_device
):
    driver, prompt = load_with(FastPaths(**{off: False}), small, monkeypatch), token_ids(8)
    passes, replays = record_forward_passes(driver, monkeypatch), record_replays(monkeypatch)
    assert_matches_transformers(small, prompt, driver.run(prompt, 3), WINDOW)
    assert list(replays.values()) == [replayed]
    assert [on_device for _, on_device in passes] == from_device


@pytest.mark.parametrize(
    ("ranks", "paths", "has_graphs"),
    [
        ({"tensor_parallel": 2}, FastPaths(), True),
        ({"tensor_parallel": 2}, FastPaths(tensor_parallel_graphs=False), False),
        ({"context_parallel": 2}, FastPaths(), False),
    ],
)
def test_several_ranks_never_run_ahead_and_only_tensor_parallel_ones_have_graphs(
    small, ranks, paths, has_graphs
):
    shape = ModelShape(2, 64, 64, 2, 2, 16, 100, True)
    backend = GPUBackend(EngineConfig(str(small), **ranks), shape, TRITON_DEVICE, "float32", paths)
    assert (backend._uses_graphs, backend.async_scheduling) == (has_graphs, False)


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
