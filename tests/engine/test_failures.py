"""A failure stays with its request, names its cause, and leaves nothing bad in the cache."""

from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from longreach_engine import Engine, EngineConfig, EngineError, GrammarError, Sampling
from longreach_engine.execution.isolation import IsolatingRunner
from longreach_engine.sampling.processors import LogitsProcessors
from support.driving import BACKENDS, EACH_BACKEND, Driver
from support.fake_engine import fake_engine, next_token
from support.models import assert_matches_transformers, token_ids, write_model

OVERFLOWS = 0  # a token that `token_ids` never gives


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """Every weight is finite, but one token's embedding overflows when Granite scales it."""
    folder = write_model(tmp_path_factory.mktemp("overflowing"), family="granite", tie_word_embeddings=False)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][OVERFLOWS, 0] = 2e38
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the overflow
@pytest.mark.parametrize("backend", EACH_BACKEND)
def test_a_nan_fails_one_request_and_leaves_its_prefix_usable(overflowing, backend):
    settings, tolerance = BACKENDS[backend]
    driver = Driver.load(overflowing, max_step_tokens=100, **settings)
    # The NaN lies in a chunk that samples, in one that does not, and in one that follows a clean chunk.
    for seed, (clean, rest) in enumerate([(70, 1), (70, 100), (135, 100)]):
        prefix, neighbour = token_ids(clean, seed), token_ids(4, seed)[::-1]
        bad = driver.add([*prefix, OVERFLOWS, *token_ids(rest)])
        (beside,) = driver.run_together([neighbour], 2)
        assert "NaN" in str(driver.errors[bad])
        assert not driver.outputs[bad]
        after = driver.run([*prefix, 5], 2)
        for prompt, outputs in ((neighbour, beside), ([*prefix, 5], after)):
            assert_matches_transformers(overflowing, prompt, outputs, tolerance=tolerance)
    assert driver.reports[-1].stats.pages_in_use == 0


def engine_that_raises(should_raise):
    driver, model = fake_engine()
    run = model.run

    def faulty_run(plan):
        if any(map(should_raise, plan)):
            raise IndexError("a private detail")
        return run(plan)

    model.run, model.kv_cache = faulty_run, None
    return Driver(replace(driver.core, runner=IsolatingRunner(model)))


def test_an_exception_in_a_step_fails_only_the_request_that_caused_it(caplog):
    driver = engine_that_raises(lambda chunk: chunk.request_id == 2 and chunk.start == 12)
    prompts = [token_ids(10, seed) for seed in range(7)]
    replies = driver.run_together(prompts)
    assert [len(outputs) for outputs in replies] == [8, 8, 3, 8, 8, 8, 8]
    for prompt, outputs in zip(prompts, replies, strict=True):
        tokens = [*prompt, *(output.token for output in outputs)]
        assert tokens[-1] == next_token(tokens[:-1], 1)
    assert list(driver.errors) == [2]
    assert "IndexError" in str(driver.errors[2])
    assert "a private detail" in caplog.text
    assert driver.run([*prompts[2], 5])[0].cached_tokens == 0


def test_a_device_that_can_run_nothing_stops_the_engine():
    with pytest.raises(IndexError):
        engine_that_raises(lambda chunk: True).run(token_ids(10))


@pytest.mark.parametrize("method", ["edits", "accept"])
def test_an_exception_in_a_logits_processor_fails_only_its_request(monkeypatch, method):
    real = getattr(LogitsProcessors, method)
    monkeypatch.setattr(
        LogitsProcessors, method, lambda self, *token: 1 / 0 if self.active else real(self, *token)
    )
    driver, _ = fake_engine()
    bad = driver.add(token_ids(10), presence_penalty=1)
    assert len(driver.run(token_ids(10, seed=1))) == 8
    assert "ZeroDivisionError" in str(driver.errors[bad])
    assert driver.reports[-1].stats.pages_in_use == 0


def test_a_nan_is_not_blamed_on_the_requests_grammar(overflowing):
    driver = Driver.load(overflowing)
    endless, fine = "start: start", 'start: "the"'
    blamed = driver.add([5], grammar=endless)
    innocent = driver.add([OVERFLOWS], grammar=fine)
    driver.finish()
    assert isinstance(driver.errors[blamed], GrammarError)
    assert not isinstance(driver.errors[innocent], GrammarError)


@pytest.mark.slow
async def test_a_nan_on_another_rank_stays_out_of_the_cache(overflowing):
    settings = {"context_parallel": 2, "max_step_tokens": 128, "dtype": "float32", "device": "cpu"}
    prefix, sampling = token_ids(70), Sampling(2, logprobs=3)  # rank 1 holds positions 64 to 127
    async with Engine(EngineConfig(str(overflowing), **settings)) as engine:
        with pytest.raises(EngineError, match="NaN"):
            await anext(engine.generate([*prefix, OVERFLOWS, *token_ids(100)], sampling))
        outputs = [output async for output in engine.generate([*prefix, 5], sampling)]
    assert_matches_transformers(overflowing, [*prefix, 5], outputs)
