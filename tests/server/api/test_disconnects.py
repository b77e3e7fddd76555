"""A client that hangs up, or sends a huge prompt, beside the others."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from support.in_process import serving_in_process
from support.models import token_ids, words
from support.serving import eventually


@contextmanager
def open_request(server, body):
    content = json.dumps(body).encode()
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        head = "POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
        eventually(lambda: server.metric("vllm:num_requests_running") == 1)
        yield


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_aborts_the_request(server, stream):
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    with server.holding_sequences(10):
        with open_request(server, {"prompt": "the", "max_tokens": 900, "ignore_eos": True, "stream": stream}):
            assert server.metric("vllm:kv_cache_usage_perc") > 0
        eventually(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
    assert server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 1


@pytest.mark.slow
def test_a_hang_up_in_mid_prefill_keeps_the_finished_pages_alone(tiny):
    prompt, fields = token_ids(4000), {"max_tokens": 1, "temperature": 0, "logprobs": 3}
    settings = {"dtype": "bfloat16", "max_context": 5000, "rope": "none", "max_step_tokens": 200}
    with serving_in_process(tiny, **settings) as server:
        with server.holding_sequences(100):
            with open_request(server, {"prompt": prompt}):
                assert server.complete("the", max_tokens=2).status_code == 200  # it passes the long one
            eventually(lambda: server.metric("vllm:num_requests_running") == 0)
        resent, cold = (server.complete(prompt, **fields, cache_salt=salt).json() for salt in (None, "fresh"))
    assert 0 < resent["usage"]["prompt_tokens_details"]["cached_tokens"] < len(prompt) - 64
    assert resent["choices"] == cold["choices"]


@pytest.mark.slow
def test_others_are_served_while_five_megabytes_are_tokenized(server, monkeypatch):
    encode, started, others_served = (
        server.service.tokenizer.encode_array,
        threading.Event(),
        threading.Event(),
    )

    def encode_after_the_others(text, *arguments):
        if len(text) > 2**20:
            started.set()
            assert others_served.wait(120)
        return encode(text, *arguments)

    monkeypatch.setattr(server.service.tokenizer, "encode_array", encode_after_the_others)
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(server.complete, words(900_000))
        assert started.wait(120)
        for _ in range(21):
            assert server.http.get("/health").status_code == 200
            assert server.complete("the", max_tokens=1).status_code == 200
        others_served.set()
    assert huge.result().json()["context"]["dropped_tokens"] > 890_000
