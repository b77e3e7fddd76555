"""Every family and rule on ranks that are threads, so that many combinations stay quick."""

import threading

import pytest
import torch

from longreach_engine import StartupError
from longreach_engine.parallel import context_parallel
from support.driving import BACKENDS, Driver
from support.graphs import record_replays
from support.models import (
    EACH_FAMILY,
    UNEVEN_FAMILIES,
    WINDOW,
    assert_matches_transformers,
    token_ids,
    write_model,
)
from support.threaded_ranks import threaded_ranks


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("family", EACH_FAMILY)
def test_each_family_matches_on_two_by_two_ranks_or_on_two_tensor_ranks(tmp_path, family, backend):
    settings, tolerance = BACKENDS[backend]
    sizes = {"intermediate_size": 96, "vocab_size": 401}
    folder = write_model(tmp_path, family=family, moe_intermediate_size=32, **sizes)
    prompts = [[400, 200, 201, *token_ids(WINDOW - 5)], token_ids(61, seed=1)]
    with threaded_ranks(folder, 1 if family in UNEVEN_FAMILIES else 2, 2, **settings) as driver:
        assert driver.core.info.kernels == backend
        for prompt, outputs in zip(prompts, driver.run_together(prompts, 5), strict=True):
            assert_matches_transformers(folder, prompt, outputs, tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"rope": rule} for rule in ("grouped", "dynamic-yarn", "ntk", "yarn", "linear", "none")]
    + [{"kv_dtype": "int8"}],
    ids=str,
)
def test_three_kv_shards_match_one_rank_under_each_rule(tiny, settings):
    prompt = token_ids(2 * WINDOW + 61)
    expected = Driver.load(tiny, **settings).run(prompt, 5, prompt_logprobs=0)
    with threaded_ranks(tiny, 3, 1, max_step_tokens=200, **settings) as driver:
        outputs = driver.run(prompt, 5, prompt_logprobs=0)

    def logprobs(reply):
        return [each.chosen for each in (*reply[0].prompt_logprobs, *(output.logprobs for output in reply))]

    assert logprobs(outputs) == pytest.approx(
        logprobs(expected), abs=0.03 if "kv_dtype" in settings else 1e-3
    )


def test_a_cold_prefill_passes_kv_and_a_short_turn_on_it_passes_queries(tiny, monkeypatch):
    rings, pass_kv = [], context_parallel.ContextParallelForward._pass_kv
    monkeypatch.setattr(
        context_parallel.ContextParallelForward,
        "_pass_kv",
        lambda *given: rings.append(1) or pass_kv(*given),
    )
    with threaded_ranks(tiny, 2, 1) as driver:
        rings.clear()
        driver.run(token_ids(200), 1)
        assert rings
        rings.clear()
        assert driver.run(token_ids(210))[0].cached_tokens == 200
        assert not rings


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a graph cannot capture these threads' collectives")
def test_every_tensor_parallel_rank_replays_a_graph_for_decodes_and_mixed_steps(tiny, monkeypatch):
    from triton.runtime.interpreter import GridExecutor

    launch, one_at_a_time = GridExecutor.__call__, threading.Lock()  # the interpreter is not thread-safe

    def locked_launch(*arguments, **options):
        with one_at_a_time:
            return launch(*arguments, **options)

    monkeypatch.setattr(GridExecutor, "__call__", locked_launch)
    prompts, replays = (token_ids(5), token_ids(20, seed=1)), record_replays(monkeypatch)
    with threaded_ranks(tiny, 1, 2, max_context=256, **BACKENDS["triton"][0]) as driver:
        replays.clear()
        driver.add(prompts[0], 4)
        driver.step()
        driver.add(prompts[1], 2)
        driver.finish()
    assert list(replays.values()) == [[8, 24, 2, 1]] * 2
    for request, prompt in enumerate(prompts):
        assert_matches_transformers(tiny, prompt, driver.outputs[request])


def test_a_tensor_split_that_does_not_divide_is_refused(tiny):
    with pytest.raises(StartupError, match="3 does not divide the model's 2 key-value heads"):
        Driver.load(tiny, tensor_parallel=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phi3", {}),
        ("qwen3_5_text", {"linear_num_key_heads": 4}),
        ("gemma4_text", {"num_key_value_heads": 2, "num_global_key_value_heads": 1}),
    ],
)
def test_more_tensor_ranks_than_kv_heads_share_those_heads(tmp_path, family, changes):
    folder, prompt = write_model(tmp_path, family=family, **changes), token_ids(100)
    with threaded_ranks(folder, 1, 4) as driver:
        assert_matches_transformers(folder, prompt, driver.run(prompt, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("qwen3_5_text", {"context_parallel": 2}, "--context-parallel .* recurrent layers"),
        ("nemotron_h", {"context_parallel": 2}, "--context-parallel .* recurrent layers"),
        ("gemma4_text", {"context_parallel": 2}, "--context-parallel .* layers that share KV"),
        ("nemotron_h", {"tensor_parallel": 4}, r"2 key heads of a recurrent layer\. .* that does\.$"),
        ("llama", {"tensor_parallel": 8}, "4 attention heads.* or use --context-parallel"),
    ],
)
def test_a_split_that_the_model_does_not_allow_is_refused_by_name(tmp_path, family, settings, cause):
    with pytest.raises(StartupError, match=cause):
        Driver.load(write_model(tmp_path, family=family), **settings)
