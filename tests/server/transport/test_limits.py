"""Idle connections, slow requests, and more clients than open files."""

import asyncio
import resource
from collections import Counter
from contextlib import ExitStack

import pytest

from longreach_server.transport import capacity, connection, uploads
from longreach_server.transport import server as http_server
from support import serving
from support.in_process import serving_in_process
from support.raw_http import BODY, connect, head, read_response, read_to_end

UNFINISHED = {"nothing": b"", "half a head": head()[:30], "half a body": head() + BODY[:5]}


def test_a_connection_that_sends_nothing_gets_408_and_is_closed(server, monkeypatch):
    monkeypatch.setattr(connection, "HEAD_SECONDS", 0.01)
    with connect(server) as client:
        assert read_to_end(client).startswith(b"HTTP/1.1 408 ")


@pytest.mark.parametrize(
    ("sent", "limit"),
    [("half a head", (connection, "HEAD_SECONDS")), ("half a body", (uploads, "MAX_PAUSE"))],
)
def test_half_of_a_later_request_gets_408_and_is_closed(server, monkeypatch, sent, limit):
    with connect(server) as client:
        client.sendall(head() + BODY)
        assert read_response(client).status == 200
        monkeypatch.setattr(*limit, 0.01)
        client.sendall(UNFINISHED[sent])
        assert read_to_end(client).startswith(b"HTTP/1.1 408 ")


async def test_a_body_that_trickles_without_a_long_pause_times_out(monkeypatch):
    monkeypatch.setattr(uploads, "MAX_PAUSE", 0.05)

    async def trickle():
        await asyncio.sleep(0.01)
        return {"type": "http.request", "body": b" ", "more_body": True}

    async def app(scope, receive, send):
        for _ in range(20):
            await receive()

    with pytest.raises(uploads.HTTPException, match="408"):
        await uploads.UploadMiddleware(app)({"headers": [(b"content-length", b"99")]}, trickle, None)


def test_idle_connections_give_way_with_429_and_a_running_request_does_not(tiny, monkeypatch):
    with serving_in_process(tiny, max_connections=5) as server, ExitStack() as stack:
        running = stack.enter_context(connect(server))
        with server.holding_sequences(0):
            running.sendall(head() + BODY)
            serving.eventually(lambda: hasattr(server.service.engine, "last_prompt"))
            idle = [stack.enter_context(connect(server)) for _ in UNFINISHED]
            for client, sent in zip(idle, UNFINISHED.values(), strict=True):
                client.sendall(sent)
            assert server.http.get("/health").status_code == 200  # its connection stays open too
            monkeypatch.setattr(capacity, "GRACE_SECONDS", 0)
            newcomers = [stack.enter_context(connect(server)) for _ in range(4)]
            assert [read_response(client).status for client in idle] == [429] * 3
            newcomers[-1].sendall(head(line="GET /health HTTP/1.1", length=None))
            assert read_response(newcomers[-1]).status == 200
        assert read_response(running).status == 200
        assert server.metric("longreach_refused_requests_total", reason="too_many_connections") >= 3


def test_a_low_limit_on_files_leaves_connections_to_spare_when_every_key_has_its_share():
    assert 2 * capacity.queue_that_fits(960, keys=3) <= capacity.queue_that_fits(960, keys=1) < 960


@pytest.mark.slow
def test_a_client_that_reads_nothing_gives_way(tiny, monkeypatch):
    monkeypatch.setattr(connection, "_LINGER_SECONDS", 0)
    monkeypatch.setattr(http_server, "MAX_STALL", 3600)
    with serving_in_process(tiny, max_connections=1) as server, connect(server) as client:
        client.sendall(head(line="GET /metrics HTTP/1.1", length=None) * 700)
        assert server.http.get("/health").status_code == 200


@pytest.mark.slow
async def test_1300_clients_with_1024_open_files_each_get_200_or_429(tiny, monkeypatch):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4096), hard))
    monkeypatch.setattr(serving, "COMMAND", ["sh", "-c", 'ulimit -n 1024; exec "$@"', "-", *serving.COMMAND])

    async def status(port, writers):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writers.append(writer)  # it stays open, as in a client's pool
        writer.write(head() + BODY)
        return (await reader.readline())[9:12]

    with serving.serving(tiny, "--dtype", "float32") as server:
        assert "--max-queue is 840" in server.startup_log
        writers = []
        async with asyncio.timeout(300):
            statuses = await asyncio.gather(
                *(status(server.http.base_url.port, writers) for _ in range(1300))
            )
        for writer in writers:
            writer.close()
        assert {b"200"} <= set(statuses) <= {b"200", b"429"}, Counter(statuses)
        server.process.terminate()  # nobody has read its log, which has filled the pipe
        assert server.process.wait(60) == 0
