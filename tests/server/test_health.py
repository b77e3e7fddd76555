"""The engine's heartbeat tells a hang from a long step."""

import asyncio
import logging
import time

import psutil
import pytest

from longreach_engine import Engine, EngineConfig, EngineUnavailableError, Sampling, client
from longreach_engine.worker import connection
from support.in_process import serving_in_process
from support.serving import eventually

pytestmark = pytest.mark.slow


def test_a_long_step_is_healthy_and_an_endless_one_is_not(tiny, monkeypatch):
    for module in (client, connection):
        monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(client, "_MAX_SILENCE_SECONDS", 1)
    monkeypatch.setattr(connection, "_MAX_STEP_SECONDS", 3)
    body = {"prompt": [5], "max_tokens": 9, "ignore_eos": True, "stream": True}
    with serving_in_process(tiny) as server:

        def status():
            return server.http.get("/health").status_code

        started = time.monotonic()
        with server.holding_sequences(2), server.http.stream("POST", "/v1/completions", json=body):
            eventually(lambda: status() == 503, pause=0.05)
            assert time.monotonic() - started > 3
            assert "has not responded" in server.http.get("/health").text
        eventually(lambda: status() == 200)


async def test_a_stopped_process_is_refused_requests_until_it_goes_on(tiny, monkeypatch, caplog):
    async def until(condition):
        await asyncio.to_thread(eventually, condition)

    monkeypatch.setattr(client, "_MAX_SILENCE_SECONDS", 3)
    others = set(psutil.Process().children())
    async with Engine(EngineConfig(str(tiny), device="cpu", dtype="float32")) as engine:
        (process,) = set(psutil.Process().children()) - others
        process.suspend()
        await until(lambda: engine.problem)
        with pytest.raises(EngineUnavailableError, match="has not responded"):
            await anext(engine.generate([5]))
        process.resume()
        await until(lambda: not engine.problem)
        assert [output async for output in engine.generate([5], Sampling(1))]
    assert logging.ERROR in [record.levelno for record in caplog.records]
