"""Stopping the server while requests are open and pages are still to be saved."""

import json
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from longreach_server.transport import server as http_server
from support import serving
from support.chats import TEMPLATES, write_template
from support.in_process import serving_in_process
from support.models import token_ids, write_model

CHAT = {"messages": [{"role": "user", "content": "the"}], "max_tokens": 200}
# For each API: a body, and the path to the error in the stream's last event.
APIS = {
    "/v1/completions": ({"prompt": "the", "max_tokens": 200}, ["error"]),
    "/v1/chat/completions": (CHAT, ["error"]),
    "/v1/messages": (CHAT, ["error"]),
    "/v1/responses": ({"input": "the"}, ["response", "error"]),
}
# An engine that saves nothing until it is told to flush.
SLOW_DISK = """
import threading
from longreach_engine.cache.levels import LowerLevels
from longreach_engine.system.processes import ignore_stop_signals
from longreach_engine.worker import leader
import socket, sys

stopping, build, flush = threading.Event(), LowerLevels.__init__, LowerLevels.flush
def build_blocked(self, *arguments):
    build(self, *arguments)
    self._save_thread.submit(stopping.wait)
def unblock_and_flush(self, seconds):
    stopping.set()
    flush(self, seconds)
LowerLevels.__init__, LowerLevels.flush = build_blocked, unblock_and_flush
ignore_stop_signals()
leader.serve(socket.socket(fileno=int(sys.argv[1])))
"""
# The real command, with that engine and no drain.
NO_DRAIN = f"""
import runpy, sys
from longreach_engine.system import processes
from longreach_server.transport import server

server._DRAIN_SECONDS = 0
processes.leader_command = lambda descriptor: [sys.executable, "-c", {SLOW_DISK!r}, str(descriptor)]
runpy.run_path({serving.COMMAND[0]!r}, run_name="__main__")
"""


def last_event(reply):
    lines = [line for line in reply.iter_lines() if line.startswith("data: {")]
    return json.loads(lines[-1].removeprefix("data: "))


@pytest.mark.parametrize("path", APIS)
@pytest.mark.slow
def test_a_stream_that_outlasts_the_drain_ends_with_its_apis_error(tmp_path, monkeypatch, path):
    monkeypatch.setattr(http_server, "_DRAIN_SECONDS", 0)
    model, (body, keys) = write_template(write_model(tmp_path), TEMPLATES["hermes"]), APIS[path]
    with httpx.Client(trust_env=False, timeout=60) as client, ExitStack() as afterwards:
        with serving_in_process(model) as server:
            afterwards.enter_context(server.holding_sequences(0))
            body = body | {"model": server.model, "stream": True}
            reply = afterwards.enter_context(client.stream("POST", server.url + path, json=body))
        error = last_event(reply)
    for key in keys:
        error = error[key]
    assert "shutting down" in error["message"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_streams_flushes_the_cache_and_leaves_no_process(tiny, tmp_path, monkeypatch, number):
    monkeypatch.setattr(serving, "COMMAND", [sys.executable, "-c", NO_DRAIN, "serve"])
    flags = "--dtype", "float32", "--max-context", "200000", "--cache-dir", str(tmp_path)
    endless = {"prompt": "the", "max_tokens": 10**6, "ignore_eos": True, "stream": True}
    with serving.serving(tiny, *flags) as server:
        engine = server.engine
        assert server.complete(token_ids(200), max_tokens=1).status_code == 200
        assert not any((tmp_path / "v1").iterdir())
        with server.http.stream("POST", "/v1/completions", json=endless) as reply:
            server.process.send_signal(number)
            assert "shutting down" in last_event(reply)["error"]["message"]
        assert server.process.wait(60) == 0
        assert not engine.is_running()
        assert len(list((tmp_path / "v1").iterdir())) >= 3
        log = server.process.stderr.read()
    cutting, cut = serving.problems(log)
    assert "open_requests=1" in cutting and "status=200" in cut and "reason=unavailable" in cut
    assert "INFO Shutting down." in log and log.endswith("INFO Stopped.\n")


@pytest.mark.slow
def test_a_second_ctrl_c_ends_the_drain_and_a_whole_reply_gets_503(tiny, monkeypatch):
    endless_drain = NO_DRAIN.replace("_DRAIN_SECONDS = 0", "_DRAIN_SECONDS = 10**6")
    monkeypatch.setattr(serving, "COMMAND", [sys.executable, "-c", endless_drain, "serve"])
    flags = "--dtype", "float32", "--max-context", "200000"
    with ThreadPoolExecutor() as pool, serving.serving(tiny, *flags) as server:
        reply = pool.submit(server.complete, "the", max_tokens=10**6, ignore_eos=True)
        serving.eventually(lambda: server.metric("vllm:generation_tokens_total") > 0)
        server.process.send_signal(signal.SIGINT)
        assert any("Shutting down." in line for line in server.process.stderr)
        assert not reply.done()
        server.process.send_signal(signal.SIGINT)
        assert (reply.result().status_code, reply.result().headers["retry-after"]) == (503, "1")
        assert "shutting down" in reply.result().json()["error"]["message"]
        assert server.process.wait(60) == 0
        assert "status=503" in server.process.stderr.read()


def test_a_client_that_never_ends_its_request_does_not_hold_up_the_stop(tiny, monkeypatch):
    monkeypatch.setattr(http_server, "_DRAIN_SECONDS", 0)
    monkeypatch.setattr(http_server, "_LAST_WRITE_SECONDS", 0)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n"
    with socket.socket() as connection:
        with serving_in_process(tiny) as server:
            connection.connect(("127.0.0.1", server.http.base_url.port))
            connection.sendall(head)
            assert b"100 Continue" in connection.recv(1024)
        assert connection.recv(1024) == b""
