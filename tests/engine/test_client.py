"""The Python API, with the engine in its own process."""

import asyncio
import sys
from contextlib import aclosing

import psutil
import pytest

from longreach_engine import (
    ContextOverflowError,
    Engine,
    EngineConfig,
    EngineError,
    RequestError,
    Sampling,
    StartupError,
)
from longreach_engine.system import processes
from support.models import VOCABULARY, assert_matches_transformers, token_ids

ENDLESS = Sampling(ignore_eos=True)


async def collect(outputs):
    return [output async for output in outputs]


@pytest.mark.slow
async def test_an_engine_streams_refuses_aborts_and_stops(tiny):
    others = set(psutil.Process().children())
    async with Engine(EngineConfig(str(tiny), device="cpu", dtype="float32", max_context=100_000)) as engine:
        (process,) = set(psutil.Process().children()) - others
        prompts, sampling = [token_ids(250), token_ids(30, seed=1)], Sampling(12, ignore_eos=True, logprobs=3)
        replies = await asyncio.gather(*(collect(engine.generate(prompt, sampling)) for prompt in prompts))
        for prompt, outputs in zip(prompts, replies, strict=True):
            assert_matches_transformers(tiny, prompt, outputs)

        for prompt, error in (
            ([], RequestError),
            ([VOCABULARY], RequestError),
            ([5] * 100_000, ContextOverflowError),
        ):
            with pytest.raises(error):
                engine.generate(prompt)

        with pytest.raises(RequestError):
            engine.generate([5], namespace=[object()])
        for wrong in ({"logit_bias": {5.0: 1}}, {"stop_token_ids": {"5"}}, {"grammar": {"type": "object"}}):
            with pytest.raises(RequestError, match=next(iter(wrong))):
                Sampling(**wrong)
        assert await collect(engine.generate(b"abcd", Sampling(1)))

        async with aclosing(engine.generate([5], ENDLESS)) as outputs:
            await anext(outputs)
            assert engine.stats.running == 1
        await collect(engine.generate([6], Sampling(1)))
        assert engine.stats.pages_in_use == 0

        outputs = engine.generate([5], ENDLESS)
        await anext(outputs)
        process.kill()
        for doomed in (outputs, engine.generate([5])):
            with pytest.raises(EngineError):
                await collect(doomed)
    assert not process.is_running()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "message"),
    [("sys.exit(3)", "exited with status 3"), ("os.kill(os.getpid(), 9)", "killed by signal 9")],
)
async def test_an_engine_that_dies_while_loading_says_how(monkeypatch, ending, message):
    program = f"import os, sys; os.read(int(sys.argv[1]), 1); {ending}"
    monkeypatch.setattr(processes, "leader_command", lambda fd: [sys.executable, "-c", program, str(fd)])
    with pytest.raises(StartupError, match=message) as raised:
        async with Engine(EngineConfig("unused")):
            pass
    assert ("memory" in str(raised.value)) == ("signal" in message)
