"""Models with recurrent or sliding layers against transformers, through the scheduler and the cache."""

import os
import shutil
from functools import cache
from pathlib import Path

import pytest

from longreach_engine.scheduling.ngram import NgramProposer
from support.driving import BACKENDS, Driver
from support.models import assert_matches_transformers, token_ids, write_model

STORED = Path(__file__).parents[1] / "stored"
FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "nemotron_h", "gemma4_text", "gpt_oss", "ministral3"]
DOCUMENT = token_ids(200)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda family: write_model(tmp_path_factory.mktemp(family), family=family))


@pytest.fixture(params=FAMILIES)
def model(request, models):
    return models(request.param)


def tokens(outputs):
    return [output.token for output in outputs]


def assert_all_match(model, prompts, replies, backend):
    for prompt, outputs in zip(prompts, replies, strict=True):
        assert_matches_transformers(model, prompt, outputs, tolerance=BACKENDS[backend][1])


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_a_batch_in_small_chunks_that_is_preempted_matches(model, backend):
    roomy = Driver.load(model, **BACKENDS[backend][0])
    layout = roomy.core.cache.layout
    pages = layout.min_pages(128) + layout.min_pages(64)
    settings = {"max_step_tokens": 37, "kv_memory": pages * layout.page_bytes, "max_context": None}
    tight = Driver.load(model, **BACKENDS[backend][0] | settings)
    prompts = [token_ids(length, seed=length) for length in (120, 60, 3)]
    replies = tight.run_together(prompts, 16)
    assert tight.preemptions
    assert_all_match(model, prompts, replies, backend)
    assert_all_match(model, prompts, roomy.run_together(prompts, 16), backend)


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_rejected_drafts_leave_no_trace(model, backend, monkeypatch):
    prompt, settings = DOCUMENT[:58], BACKENDS[backend][0]
    expected = prompt + tokens(Driver.load(model, speculation="none", **settings).run(prompt, 14))
    monkeypatch.setattr(NgramProposer, "propose", lambda _, text, *limits: [*expected[len(text) :][:2], 0, 0])
    driver = Driver.load(model, **settings)
    monkeypatch.setattr(driver.core.scheduler._cost_model, "draft_token_cost", lambda depth: 0)
    outputs = driver.run(prompt, 14)
    drafted = sum(report.draft_tokens for report in driver.reports)
    assert 0 < sum(report.accepted_draft_tokens for report in driver.reports) < drafted
    assert prompt + tokens(outputs) == expected
    followup = [*expected, 5]
    assert_all_match(model, [prompt, followup], [outputs, after := driver.run(followup, 1)], backend)
    assert after[0].cached_tokens >= 64


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_a_hit_in_memory_and_on_disk_matches(model, backend, kv_dtype, tmp_path):
    settings, tolerance = BACKENDS[backend]
    settings = settings | {"cache_dir": str(tmp_path), "kv_dtype": kv_dtype}
    first, question = Driver.load(model, **settings), [*DOCUMENT, 7, 8]
    first.run([*DOCUMENT, 5], 1)
    from_memory = first.run(question, 3)
    first.core.cache.lower.flush(30)
    os.close(first.core.cache.lower.levels[-1]._folder_fd)  # as the end of its process would
    from_disk = Driver.load(model, **settings).run(question, 3)
    for outputs in (from_memory, from_disk):
        assert outputs[0].cached_tokens >= 192
        assert_matches_transformers(
            model, question, outputs, tolerance=tolerance if kv_dtype == "auto" else 0.3
        )


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_a_hit_in_the_host_level_matches(models, family):
    model, settings = models(family), BACKENDS["triton"][0] | {"host_cache": 2**24, "max_context": 128}
    layout = Driver.load(model).core.cache.layout
    driver = Driver.load(model, **settings | {"kv_memory": (layout.min_pages(128) + 4) * layout.page_bytes})
    for seed in range(4):
        driver.run(token_ids(66, seed), 1)
        driver.core.cache.lower.flush(30)
    outputs = driver.run(token_ids(66), 2)
    assert [each for report in driver.reports for each in report.admissions][-1].hits["host"] == 64
    assert_matches_transformers(model, token_ids(66), outputs)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["sliding", "hybrid"])
def test_stored_entries_still_hit(name, backend, tmp_path):
    """These are never made again. `sliding` has one page for all layers, and `hybrid` has pages by group."""
    model, prompt = STORED / name / "model", list(range(3, 133))
    folder = shutil.copytree(STORED / name / "cache", tmp_path / "cache")
    for kv_dtype in ("auto", "int8"):
        driver = Driver.load(model, cache_dir=str(folder), kv_dtype=kv_dtype, **BACKENDS[backend][0])
        outputs = driver.run(prompt, 1)
        assert outputs[0].cached_tokens == 128, kv_dtype
        assert_matches_transformers(model, prompt, outputs, tolerance=0.1)
