"""The engine against transformers, on tiny random models."""

import pytest

from support.driving import Driver
from support.models import WINDOW, assert_matches_transformers, fresh_pass, token_ids, write_model

PAGE_BYTES = 64 * 2 * 2 * 2 * 32 * 4  # of the tiny model in float32
LENGTHS = [1, 63, WINDOW - 8, WINDOW, WINDOW + 1, 2 * WINDOW - 8, 3 * WINDOW]


def test_the_oracle_tells_tiers_apart(tiny):
    tokens = token_ids(WINDOW)
    assert (fresh_pass(tiny, tokens, 1) - fresh_pass(tiny, tokens, 3))[-1].abs().max() > 0.1


@pytest.mark.parametrize("length", LENGTHS)
def test_each_step_equals_a_fresh_pass_at_its_tier(tiny, length):
    prompt = token_ids(length)
    assert_matches_transformers(tiny, prompt, Driver.load(tiny).run(prompt, 64))


@pytest.mark.parametrize("chunk", [7, WINDOW // 4, 2048])
@pytest.mark.slow
def test_a_batch_that_mixes_tiers_matches_at_any_chunk_size(tiny, chunk):
    prompts = [token_ids(length, seed=length) for length in LENGTHS]
    replies = Driver.load(tiny, max_step_tokens=chunk).run_together(prompts, 24)
    for prompt, outputs in zip(prompts, replies, strict=True):
        assert_matches_transformers(tiny, prompt, outputs)


def test_a_long_prompt_leaves_no_trace_on_a_short_one(tiny):
    driver, short, long = Driver.load(tiny), token_ids(40), token_ids(3 * WINDOW, seed=1)
    before, _, after = driver.run(short), driver.run(long), driver.run(short)
    beside, _ = driver.run_together([short, long])
    for outputs in (before, after, beside):
        assert_matches_transformers(tiny, short, outputs)


@pytest.mark.parametrize("order", [1, -1])
def test_pages_hit_within_a_tier_and_never_across(tiny, order):
    driver, head = Driver.load(tiny), token_ids(WINDOW // 2)
    prompts = [head, head + token_ids(2 * WINDOW, seed=1)][::order]
    for repeat in (False, True):
        for prompt in prompts:
            outputs = driver.run(prompt)
            assert outputs[0].cached_tokens == (len(prompt) - 1 if repeat else 0)
            assert_matches_transformers(tiny, prompt, outputs)


def test_generated_tokens_are_reused(tiny):
    driver, prompt = Driver.load(tiny), token_ids(10)
    follow_up = prompt + [output.token for output in driver.run(prompt, 130)]
    outputs = driver.run(follow_up)
    assert outputs[0].cached_tokens == len(follow_up) - 1
    assert_matches_transformers(tiny, follow_up, outputs)


@pytest.mark.slow
def test_preempted_sequences_match_and_count_no_hits(tiny):
    driver = Driver.load(tiny, max_context=None, kv_memory=6 * PAGE_BYTES)
    prompts = [token_ids(60 + seed, seed) for seed in range(4)]
    for prompt, outputs in zip(prompts, driver.run_together(prompts, 220), strict=True):
        assert_matches_transformers(tiny, prompt, outputs)
    admissions = [admission for report in driver.reports for admission in report.admissions]
    assert driver.preemptions > 0
    assert [(each.prompt_tokens, each.cached_tokens) for each in admissions] == [
        (60 + n, 0) for n in range(4)
    ]


def test_a_reply_that_would_outgrow_the_pool_ends_with_length(tiny):
    outputs = Driver.load(tiny, max_context=None, kv_memory=2 * PAGE_BYTES).run(token_ids(100), 10_000)
    assert (len(outputs), outputs[-1].finish_reason) == (28, "length")


@pytest.mark.parametrize(
    ("rope", "window"),
    [
        ({"rope_type": "linear", "factor": 2.0}, 512),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}, 512),
        (
            {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 128,
            },
            512,
        ),
    ],
)
def test_a_checkpoints_own_scaling_is_honoured(tmp_path, rope, window):
    folder = write_model(tmp_path, rope_parameters=rope | {"rope_theta": 1e4}, max_position_embeddings=window)
    prompt = token_ids(window - 20)
    assert_matches_transformers(folder, prompt, Driver.load(folder).run(prompt, 16), window)


def test_the_factor_comes_from_the_flag_and_none_scales_nothing(tiny):
    prompt = token_ids(3 * WINDOW)
    assert_matches_transformers(tiny, prompt, Driver.load(tiny, rope_factor=1).run(prompt), factor=1)
    assert_matches_transformers(tiny, prompt, Driver.load(tiny, rope="none").run(prompt), window=4 * WINDOW)


def test_a_dynamic_checkpoint_supplies_its_own_factor(tiny, tmp_path):
    folder = write_model(tmp_path, rope_parameters={"rope_type": "dynamic", "factor": 3.0, "rope_theta": 1e4})
    prompt = token_ids(WINDOW + 30)
    assert_matches_transformers(tiny, prompt, Driver.load(folder).run(prompt), factor=3)


@pytest.mark.parametrize(
    ("dtype", "kernels", "tolerance"),
    [("float32", "reference", 1e-3), pytest.param("auto", "numba", 0.2, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(
    "variant",
    [
        {"max_shard_size": "100KB"},
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True},
        {"num_key_value_heads": 1, "vocab_size": 403},
        {"num_key_value_heads": 4},
    ],
    ids=lambda variant: next(iter(variant)),
)
def test_checkpoint_variants_match(tmp_path, variant, dtype, kernels, tolerance):
    folder, prompt = write_model(tmp_path, **variant), token_ids(WINDOW - 4)
    driver = Driver.load(folder, dtype=dtype)
    assert driver.core.info.kernels == kernels
    assert_matches_transformers(folder, prompt, driver.run(prompt), tolerance=tolerance)


@pytest.mark.slow
def test_numba_replies_are_the_same_to_the_bit_however_they_are_run(tiny):
    prompt = token_ids(4500)  # three segments of attention

    def reply(others=(), twice=False, **settings):
        driver = Driver.load(tiny, dtype="bfloat16", max_context=8192, **settings)
        if twice:
            driver.run(prompt)
        return [(output.token, output.logprobs) for output in driver.run_together([prompt, *others], 70)[0]]

    alone = reply()
    assert reply(max_step_tokens=37) == alone
    assert reply(others=[token_ids(length, seed=length) for length in range(5, 400, 23)]) == alone
    assert reply(twice=True) == alone
    assert reply(threads=1) == alone
