"""The request log, request ids, and the log's formats."""

import json
import logging
import os
import re
import uuid

import pytest

from longreach_engine import GrammarError
from longreach_engine.sampling.grammars import GrammarCompiler
from longreach_server import logs
from longreach_server.generation import Generation
from support.models import token_ids, words
from support.raw_http import BODY, connect, head
from support.serving import eventually, serving

FORGERY = "x\n2030-01-01T00:00:00.000Z INFO forged\r\x1b[2K\u2028 status=200"


@pytest.fixture
def logged(caplog):
    """Gives a request's lines, once the last of them has been logged."""
    caplog.set_level(logging.DEBUG, "longreach_server")

    def lines_of(request):
        request_id = request if isinstance(request, str) else request.headers["x-request-id"]

        def lines():
            return [line for line in caplog.records if getattr(line, "fields", {}).get("id") == request_id]

        eventually(lambda: any("status" in line.fields for line in lines()))
        return lines()

    return lines_of


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_has_one_line_that_agrees_with_its_usage(server, logged, stream):
    fields = {"max_tokens": 3, "ignore_eos": True, "n": 2, "cache_salt": uuid.uuid4().hex}
    server.complete(token_ids(100), **fields)
    (line,) = logged(server.complete(token_ids(100), **fields, stream=stream))
    counts = [line.fields[f"{kind}_tokens"] for kind in ("prompt", "cached", "dropped", "generated")]
    assert (line.levelname, line.fields["route"], line.fields["status"]) == ("INFO", "/v1/completions", 200)
    assert counts == [100, 99, 0, 6] and 0 <= line.fields["ttft_ms"] <= line.fields["duration_ms"]


def test_a_truncation_has_a_warning_of_its_own(server, logged):
    reply = server.complete(words(50), truncate_prompt_tokens=10, max_tokens=1)
    cut, line = logged(reply)
    assert (cut.levelname, cut.getMessage()) == ("WARNING", "Prompt truncated")
    assert (
        cut.fields["dropped_tokens"]
        == line.fields["dropped_tokens"]
        == int(reply.headers["x-dropped-tokens"])
    )


@pytest.mark.parametrize(
    ("fields", "reason", "param", "detail"),
    [
        ({"model": "PRIVATE"}, "unknown_model", "model", "UnknownModelError"),
        ({"top_p": "PRIVATE"}, "invalid", "top_p", "float_type"),
        ({"messages": [{"role": "user", "content": [{"type": "PRIVATE"}]}]}, "invalid", "messages", "Error"),
        ({"truncate_prompt_tokens": 0}, "invalid", "truncate_prompt_tokens", "must be at least 1"),
    ],
)
def test_a_refusal_gives_its_reason_and_quotes_nothing(server, logged, fields, reason, param, detail):
    body = {"messages": [{"role": "user", "content": "PRIVATE"}]} | fields
    (line,) = logged(server.http.post("/v1/chat/completions?key=PRIVATE", json=body))
    assert (line.levelname, line.fields["reason"], line.fields["param"]) == ("WARNING", reason, param)
    assert detail in line.fields["detail"] and "PRIVATE" not in logs.TextFormatter().format(line)


def test_a_grammar_that_fails_in_the_engine_is_quoted_only_to_its_client(server, logged, monkeypatch):
    def fail(*_):
        raise GrammarError("token PRIVATE does not satisfy the grammar")

    monkeypatch.setattr(GrammarCompiler, "matcher", fail)
    reply = server.complete("the", guided_regex="a")
    (line,) = logged(reply)
    assert "PRIVATE" in reply.text and (line.fields["status"], line.fields["detail"]) == (400, "GrammarError")


def test_a_crash_has_an_id_and_a_traceback_that_quotes_nothing(server, logged, monkeypatch, caplog):
    def crash(*_):
        raise KeyError("private".upper())

    monkeypatch.setattr(Generation, "_process", crash)
    reply = server.complete("the")
    (line,) = logged(reply)
    assert (reply.status_code, line.levelname, line.fields["reason"]) == (500, "ERROR", "internal_error")
    assert "in crash" in caplog.text and "KeyError" in caplog.text and "PRIVATE" not in caplog.text


@pytest.mark.parametrize("body", [BODY, BODY[:5]], ids=["waiting", "sending"])
def test_a_client_that_leaves_is_logged_as_aborted(server, logged, body):
    request_id, invalid = (
        uuid.uuid4().hex,
        server.metric("longreach_refused_requests_total", reason="invalid"),
    )
    with server.holding_sequences(0):
        with connect(server) as connection:
            connection.sendall(head(f"X-Request-ID: {request_id}") + body)
        (line,) = logged(request_id)
    assert (line.getMessage(), line.fields["status"]) == ("Request aborted", 499)
    assert server.metric("longreach_refused_requests_total", reason="invalid") == invalid


def test_only_successful_probes_are_at_the_debug_level(server, logged):
    replies = server.http.get("/health"), server.http.get("/metrics"), server.http.post("/health")
    assert [logged(reply)[0].levelname for reply in replies] == ["DEBUG", "DEBUG", "WARNING"]


def test_a_clients_id_is_kept_only_if_it_is_short_printable_ascii(server):
    def returned(given):
        return server.http.get("/nothing", headers={"x-request-id": given}).headers["x-request-id"]

    assert returned("Root=1-67;a/b") == "Root=1-67;a/b"
    replaced = {returned(given) for given in (b"", b"a" * 129, b"a status=200", b"\x1b[2K", b"\xff")}
    assert len(replaced) == 5 and all(re.fullmatch("[0-9a-f]{32}", each) for each in replaced)


def test_no_text_can_forge_a_line_or_a_field():
    record = logging.makeLogRecord({"msg": "Request", "levelname": "INFO", "fields": {"route": FORGERY}})
    text = logs.TextFormatter().format(record)
    assert text.isprintable() and json.loads(text.partition(" route=")[2]) == FORGERY
    record.msg = FORGERY
    assert all(line.startswith("    ") for line in logs.TextFormatter().format(record).splitlines()[1:])
    (line,) = logs.JsonFormatter().format(record).splitlines()
    assert json.loads(line)["route"] == FORGERY


def test_lines_that_a_full_pipe_cannot_take_are_dropped_and_counted(monkeypatch):
    reading, writing = os.pipe()
    monkeypatch.setattr(logs, "_STDERR", writing)
    monkeypatch.setattr(logs, "_MAX_BACKLOG", 10)
    handler = logs._BackgroundHandler()
    for _ in range(100):
        handler.handle(logging.makeLogRecord({"msg": "x" * 100_000}))
    monkeypatch.setattr(logs, "_LAST_WRITE_SECONDS", 0)
    handler.finish()
    accounted = dropped = 0
    with os.fdopen(reading) as pipe, os.fdopen(writing, "w"):
        while accounted + dropped < 100:
            if notice := re.match(r"(\d+) log lines were dropped", pipe.readline()):
                dropped += int(notice[1])
            else:
                accounted += 1
    assert dropped >= 70 and accounted + dropped == 100


@pytest.mark.slow
def test_json_lines_at_the_warning_level_keep_the_ready_line_and_refusals(tiny):
    flags = "--log-format", "json", "--log-level", "warning", "--api-key", "a", "--api-key", "b"
    with serving(tiny, *flags, "--dtype", "float32") as server:
        assert server.complete("the").status_code == 401
        server.http.headers["x-api-key"] = "b"
        assert [server.complete("the", n=n).status_code for n in (1, 0)] == [200, 400]
        ready, *refusals = map(json.loads, (server.startup_log + server.stop()).splitlines())
    assert ready["message"].startswith("Serving ")
    assert [(line["reason"], line.get("key_number")) for line in refusals] == [
        ("unauthorized", None),
        ("invalid", 2),
    ]
