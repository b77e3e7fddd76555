"""Models with several kinds of layer on the Triton kernels, with graphs and async scheduling."""

from functools import cache

import pytest

from longreach_engine.execution.gpu_runner import GPURunner
from longreach_engine.model.decoder import Decoder
from longreach_engine.scheduling.ngram import NgramProposer
from support.driving import BACKENDS, Driver
from support.graphs import record_replays
from support.models import assert_matches_transformers, token_ids, write_model

pytestmark = pytest.mark.slow

FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}  # the interpreter is slow
MODELS = {
    "qwen3_5_text": {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    # Its sliding layers take two page tables, and a graph holds a layer of each.
    "gemma3_text": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "sliding_window": 5,
    },
    "gemma4_text": {"global_head_dim": 512, "num_global_key_value_heads": 1, "enable_moe_block": False},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(
        lambda family: write_model(
            tmp_path_factory.mktemp(family), family=family, **FEW_HEADS | MODELS[family]
        )
    )


def load(model, **settings):
    return Driver.load(model, **BACKENDS["triton"][0] | {"max_context": 128} | settings)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
def test_every_step_replays_a_graph_and_decodes_run_ahead_into_a_new_span(models, family, monkeypatch):
    model, prompts = models(family), [token_ids(60), token_ids(18, seed=1)]
    driver = load(model, max_step_tokens=40, speculation="none")
    driver.core.runner.inner.decoder = None  # so that an eager step fails
    replays = record_replays(monkeypatch)
    first = driver.add(prompts[0], 8)
    driver.step(), driver.step()
    second = driver.add(prompts[1], 3)
    driver.finish()
    # Had a decode that ran ahead been dropped, there would be more replays than steps.
    assert list(replays.values()) == [[40, 24, 24, 2, 2, 1, 1, 1, 1]] and len(driver.reports) == 9
    for prompt, request in zip(prompts, (first, second), strict=True):
        assert_matches_transformers(model, prompt, driver.outputs[request])

    followup = [*prompts[0], *(output.token for output in driver.outputs[first])]
    outputs = driver.run(followup, 1)
    assert outputs[0].cached_tokens >= 64
    assert_matches_transformers(model, followup, outputs)


def test_a_decodes_graph_also_holds_the_layers_that_share_kv(models, monkeypatch):
    model, prompts = models("gemma4_text"), [token_ids(3), token_ids(1, seed=1), token_ids(2, seed=2)]
    driver, eager_blocks, finish = load(model, speculation="none"), [], Decoder.finish

    def recording_finish(decoder, *arguments):
        eager_blocks.append(len(decoder.blocks[decoder.last_writer :]))
        return finish(decoder, *arguments)

    monkeypatch.setattr(Decoder, "finish", recording_finish)
    for prompt, outputs in zip(prompts, driver.run_together(prompts, 3), strict=True):
        assert_matches_transformers(model, prompt, outputs)
    assert eager_blocks == [3, 0, 0]


def test_decodes_that_fail_while_running_ahead_spoil_no_state(models, monkeypatch):
    forward, passes_ahead = GPURunner._forward, []

    def fail_after_the_third_pass_ahead(runner, plan, device_tokens=None):
        result = forward(runner, plan, device_tokens)
        if device_tokens is not None:
            passes_ahead.append(plan)
            if len(passes_ahead) == 3:
                raise MemoryError
        return result

    monkeypatch.setattr(GPURunner, "_forward", fail_after_the_third_pass_ahead)
    model, prompts = models("qwen3_5_text"), [token_ids(3), token_ids(2, seed=1)]
    driver = load(model, speculation="none")
    for prompt, outputs in zip(prompts, driver.run_together(prompts, 7), strict=True):
        assert_matches_transformers(model, prompt, outputs)
    assert len(passes_ahead) > 3 and not driver.errors


def test_rejected_drafts_leave_no_trace_in_a_state(models, monkeypatch):
    model, prompt = models("qwen3_5_text"), token_ids(5)
    greedy = prompt + [output.token for output in Driver.load(model).run(prompt, 9, temperature=0)]
    monkeypatch.setattr(NgramProposer, "propose", lambda _, text, *limits: [*greedy[len(text) :][:2], 0])
    driver = load(model)
    monkeypatch.setattr(driver.core.scheduler._cost_model, "draft_token_cost", lambda depth: 0)
    assert_matches_transformers(model, prompt, driver.run(prompt, 9, temperature=0))
    drafted = sum(report.draft_tokens for report in driver.reports)
    assert 0 < sum(report.accepted_draft_tokens for report in driver.reports) < drafted


def test_int8_kv_in_heads_of_512_and_in_shared_layers_matches_the_reference(models):
    model, prompt = models("gemma4_text"), token_ids(66)
    (ours,) = load(model, kv_dtype="int8").run(prompt, 1)
    (exact,) = Driver.load(model, kv_dtype="int8").run(prompt, 1)
    assert dict(ours.logprobs.top) == pytest.approx(dict(exact.logprobs.top), abs=5e-3)
