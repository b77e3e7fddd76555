"""Keys, the queue, slow readers and keep-alives."""

import json
import shutil
import socket

import openai
import pytest

from longreach_server.api import reply
from support.in_process import serving_in_process
from support.models import token_ids
from support.serving import eventually, serving

ENDLESS = {"prompt": "the", "max_tokens": 10**6, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def guarded(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("guarded") / "model")
    (folder / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 7}')
    settings = {"api_keys": ("ab", "a"), "max_queue": 64, "keep_alive": 0.01}
    with serving_in_process(folder, **settings, rope="none", max_context=200_000) as running:
        running.http.headers["authorization"] = "Bearer ab"
        yield running


def test_every_route_but_those_for_monitoring_needs_a_key(guarded):
    paths = [*guarded.http.get("/openapi.json").json()["paths"], "/openapi.json", "/health/", "/nothing"]
    for header in (b"", b"Bearer", b"Bearer abc", b"Basic ab", b"Bearer \xff"):
        answered = {
            path
            for path in paths
            if guarded.http.get(path, headers={"authorization": header}).status_code != 401
        }
        assert answered == {"/health", "/metrics", "/server_info"}
    with pytest.raises(openai.AuthenticationError):
        guarded.sdk.models.list()


def test_each_key_has_its_own_cache(guarded):
    def cached(key, salt):
        body = {"prompt": token_ids(100), "cache_salt": salt}
        response = guarded.http.post("/v1/completions", json=body, headers={"authorization": f"Bearer {key}"})
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("ab", "c"), cached("a", "bc"), cached("a", "c"), cached("ab", "c")] == [0, 0, 0, 99]


def test_the_generation_config_supplies_defaults(guarded):
    def tokens(**fields):
        response = guarded.chat(
            [{"role": "user", "content": "the"}], max_tokens=None, return_token_ids=True, **fields
        )
        return response.json()["choices"][0]["token_ids"]

    assert (
        tokens(ignore_eos=True)
        == tokens(ignore_eos=True, temperature=0)
        != tokens(ignore_eos=True, top_k=0, seed=0)
    )
    assert len(tokens(ignore_eos=True)) == 7


def test_a_full_queue_gets_429_until_there_is_room(guarded):
    assert guarded.complete("the", n=65).status_code == 400
    with guarded.http.stream("POST", "/v1/completions", json=ENDLESS | {"n": 4}):
        refusal = guarded.complete("the", n=61)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert guarded.complete("the", n=60).status_code == 200
    eventually(lambda: guarded.complete("the", n=64).status_code == 200)
    eventually(lambda: guarded.complete("the").status_code == 200)  # places are freed after a reply is sent


@pytest.mark.slow
def test_a_client_that_stops_reading_is_dropped_and_stalls_nobody(guarded, monkeypatch):
    monkeypatch.setattr(reply, "MAX_BACKLOG", 1024)
    aborted = guarded.metric("vllm:request_success_total", finished_reason="abort")
    content = json.dumps(ENDLESS | {"n": 60, "logprobs": 20}).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer a\r\n"
    head += "Content-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", guarded.http.base_url.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)

        def dropped():
            assert guarded.complete("the").status_code == 200
            return guarded.metric("vllm:request_success_total", finished_reason="abort") == aborted + 60

        eventually(dropped, seconds=120)
        eventually(lambda: guarded.metric("vllm:kv_cache_usage_perc") == 0)


def test_a_long_prefill_sends_comments_heartbeats_and_progress(tiny):
    document, fields = token_ids(300, seed=1), {"stream": True, "max_tokens": 1}
    with serving_in_process(tiny, keep_alive=0.001, max_step_tokens=100, rope="none") as server:
        body = fields | {"prompt": document}
        with server.holding_sequences(100), server.http.stream("POST", "/v1/completions", json=body) as held:
            lines = held.iter_lines()
            assert next(lines) == ": keep-alive"
            first = next(json.loads(line[6:]) for line in lines if line.startswith("data: "))
        assert (first["choices"][0]["text"], first["choices"][0]["finish_reason"]) == ("", None)
        assert "context" in first

        server.complete(document, max_tokens=0)
        text = server.complete(document * 2, **fields, return_progress=True).text
    chunks = [json.loads(block[6:]) for block in text.split("\n\n") if block.startswith("data: {")]
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert {(each["total"], each["cache"]) for each in progress} == {(600, 300)}
    assert [each["processed"] for each in progress] == sorted({each["processed"] for each in progress})


@pytest.mark.slow
def test_keep_alives_can_be_turned_off_and_nothing_that_users_send_is_logged(tiny):
    with serving(
        tiny, "--keep-alive", "0", "--api-key", "SECRET", "--api-key", "OTHER", "--max-context", "9000"
    ) as server:
        assert server.complete("PRIVATE").status_code == 401
        server.http.headers["authorization"] = "Bearer SECRET"
        assert server.complete(token_ids(8000), stream=True, max_tokens=1).text.count("\n\n") == 2
        assert server.complete("PRIVATE", top_p="PRIVATE").status_code == 400
        log = server.startup_log + server.stop()
        assert log.count("route=/v1/completions") == 3
        assert not any(secret in log for secret in ("PRIVATE", "SECRET", "OTHER"))
