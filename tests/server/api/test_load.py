"""Fair shares of the queue and the text threads, and the bounds on what one request takes."""

import gc
import json
import random
import socket
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from longreach_engine import RequestError
from longreach_engine.sampling.grammars import GrammarCompiler
from longreach_server.api import json_size
from longreach_server.api.openai import size_limits
from longreach_server.api.openai.chat_request import ChatRequest
from longreach_server.api.openai.completions import CompletionRequest
from longreach_server.chat.conversation import Conversation, Message
from longreach_server.chat.grammars.lark import build_grammar
from longreach_server.fair_shares import Quota
from longreach_server.text.cancellation import Cancelled, cancelled_by, stop_if_cancelled
from longreach_server.text_threads import _MEDIUM_THREADS, SHORT_BODY
from support.in_process import serving_in_process
from support.models import LIMIT, token_ids, words
from support.serving import eventually, serving

USER = [{"role": "user", "content": "the"}]
LONG = {"padding": "x" * 3 * SHORT_BODY}
SLOW = {"messages": [{"role": "user", "content": "SLOW"}], "prompt": "SLOW", "input": "SLOW", "max_tokens": 1}


@pytest.fixture(scope="module")
def shared(tiny):
    with serving_in_process(tiny, api_keys=("a", "b"), max_queue=16, kv_memory=32 << 20) as running:
        running.service._bodies = Quota(2 << 20, tenants=2)
        yield running


def status_for(server, key, **fields):
    body = {"prompt": "the", "max_tokens": 1} | fields
    return server.http.post("/v1/completions", json=body, headers={"x-api-key": key}).status_code


@contextmanager
def sending(server, body, count=1, path="/v1/completions", missing=0):
    """Key a sends requests, each but for its last `missing` bytes, and hangs up when the block ends."""
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nX-Api-Key: a\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {len(content) + missing}\r\n\r\n"
    with ExitStack() as stack:
        for _ in range(count):
            connection = socket.create_connection(("127.0.0.1", server.http.base_url.port))
            stack.enter_context(connection).sendall(head.encode() + content)
        yield
    eventually(lambda: server.service._queue._total == server.service._bodies._total == 0)


@pytest.fixture
def slow_calls(shared, monkeypatch):
    """Tokenizing SLOW goes on until it is cancelled. This lists the calls that began."""
    encode, calls, test_over = shared.service.tokenizer.encode_array, [], threading.Event()

    def encode_slowly(text, *arguments):
        if "SLOW" in text:
            calls.append(text)
            while not test_over.is_set():
                stop_if_cancelled()
                time.sleep(0.001)
        return encode(text, *arguments)

    monkeypatch.setattr(shared.service.tokenizer, "encode_array", encode_slowly)
    yield calls
    test_over.set()


def test_a_key_that_fills_the_queue_and_the_threads_leaves_another_its_share(shared, slow_calls):
    with sending(shared, SLOW, count=16):
        eventually(lambda: shared.service._queue._total == 16 and len(slow_calls) == 4)
        assert [status_for(shared, "a"), status_for(shared, "b", n=9)] == [429, 429]
        eventually(lambda: status_for(shared, "b", n=8) == 200)


def test_long_bodies_delay_no_short_one_and_no_other_keys(shared, slow_calls):
    with sending(shared, SLOW | LONG, count=6):
        eventually(lambda: shared.service._queue._total == 6 and len(slow_calls) == _MEDIUM_THREADS)
        assert [status_for(shared, "a"), status_for(shared, "b", **LONG)] == [200, 200]


def test_a_keys_grammars_wait_only_for_its_own(shared, monkeypatch):
    matcher, held, test_over = GrammarCompiler.matcher, [], threading.Event()

    def compile_slowly(compiler, grammar, namespace):
        if "SLOW" in grammar:
            held.append(threading.current_thread())
            test_over.wait(30)
            test_over.set()
        return matcher(compiler, grammar, namespace)

    monkeypatch.setattr(GrammarCompiler, "matcher", compile_slowly)
    try:
        for _ in range(2):  # hanging up gains it no more threads
            with sending(shared, {"prompt": "the", "guided_regex": "SLOW"}, count=3):
                eventually(lambda: len(shared.service.engine._queues) == 3 and len(held) >= 2)
                assert status_for(shared, "b", guided_regex="a+") == 200
                assert not test_over.is_set()
        assert len(held) == 2
    finally:
        test_over.set()
    eventually(lambda: not any(thread.is_alive() for thread in held))


def test_a_request_whose_client_left_while_it_waited_never_starts(shared, slow_calls):
    with sending(shared, SLOW | LONG, count=2):
        eventually(lambda: shared.service._queue._total == 2 and len(slow_calls) == _MEDIUM_THREADS)
        with pytest.raises(InterruptedError), sending(shared, SLOW | LONG):
            eventually(lambda: shared.service._queue._total == 3)
            raise InterruptedError  # hangs up without waiting for an idle server
        eventually(lambda: shared.service._queue._total == 2)
    assert len(slow_calls) == _MEDIUM_THREADS


@pytest.mark.parametrize(
    "path",
    ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/tokenize"],
)
def test_a_hang_up_stops_tokenizing(shared, slow_calls, path):
    with sending(shared, SLOW | {"prompt": None}, path=path):
        eventually(lambda: slow_calls)
        assert shared.service._queue._total == 1


def test_a_cancelled_request_renders_and_compiles_nothing_more(server):
    (cancelled := threading.Event()).set()
    conversation = Conversation([Message("user", "the")])
    with cancelled_by(cancelled):
        with pytest.raises(Cancelled):
            server.service.template.profile(conversation).render(conversation, adapted=False)
        with pytest.raises(Cancelled):
            build_grammar(lambda lark: lark.regex("a"), "regex", server.service.tokenizer, ())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_goes_by_what_is_kept(tiny):
    def memory(name="VmHWM"):
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(status.split(f"{name}:")[1].split()[0]) << 10

    rows = "".join(f"{row},{row * row}\n" for row in range(150_000))
    with serving(tiny, "--max-context", "256", "--kernels", "reference") as server:
        idle, reply = memory(), server.chat([{"role": "user", "content": rows}]).json()
        assert memory() - idle < 40 * len(rows)  # the library alone would take several hundred times
        whole = server.http.post("/tokenize", json={"messages": [{"role": "user", "content": rows}]}).json()
        before = memory("VmRSS")
        for _ in range(3):
            assert server.chat(USER, unknown="🙂" + rows * 2).status_code == 200
        assert memory("VmRSS") - before < 8 << 20  # the body's copies are given back
    assert reply["usage"]["prompt_tokens"] + reply["context"]["dropped_tokens"] == whole["count"]


def test_bodies_that_wait_are_bounded_and_shared(shared):
    with sending(shared, {"padding": "x" * (1900 << 10)}, missing=1):
        eventually(lambda: shared.service._bodies._total > 1800 << 10)
        half = {"padding": "x" * (512 << 10)}
        assert [status_for(shared, "a", **half), status_for(shared, "b", **half)] == [429, 200]
        assert status_for(shared, "a") == 200


def test_no_body_outlives_its_tokenizing(server):
    def bodies():
        return {id(each) for each in gc.get_objects() if type(each) in (ChatRequest, CompletionRequest)}

    gc.disable()  # as good as the server's own setting
    try:
        before = bodies()
        assert server.chat(USER, top_logprobs=1).status_code == 400
        body = {"messages": USER, "stream": True, "ignore_eos": True}
        with server.holding_sequences(10), server.http.stream("POST", "/v1/chat/completions", json=body):
            assert bodies() <= before
    finally:
        gc.enable()


def test_json_values_are_counted_outside_strings_wherever_a_slice_ends(monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(json_size, "_SLICE", 7)
    for count in range(1, 60):
        text = json.dumps(["".join(rng.choices('\\",[{a', k=rng.randrange(9))) for _ in range(count)])
        monkeypatch.setattr(json_size, "MAX_VALUES", count)
        json_size.check_values([text], "it")
        with pytest.raises(RequestError):
            json_size.check_values([text, "[0]"], "it")


def test_too_many_json_values_are_refused_but_token_ids_are_not_counted(server, monkeypatch):
    monkeypatch.setattr(json_size, "MAX_VALUES", 100)
    call = {"id": "a", "function": {"name": "f", "arguments": json.dumps({"a": [{}] * 30})}}
    for response in (
        server.complete("the", unknown=[{}] * 100),
        server.chat(USER, unknown=[1] * 100),
        server.chat([*USER, {"role": "assistant", "tool_calls": [call, call]}]),
    ):
        assert "limit of 100 JSON values" in response.json()["error"]["message"]
    assert server.complete(token_ids(200), max_tokens=1).status_code == 200
    assert server.complete("[{}," * 100, max_tokens=1).status_code == 200


def test_a_long_text_makes_the_round_trip_in_parts(server):
    text = words(2000) + '"日本語\\🙂' * 300
    body = {"prompt": text, "add_special_tokens": False, "return_token_strs": True}
    answer = server.http.post("/tokenize", json=body).json()
    assert answer["count"] == len(answer["tokens"]) == len(answer["token_strs"]) > 4096
    assert server.http.post("/detokenize", json={"tokens": answer["tokens"]}).json() == {"prompt": text}


def test_a_reply_too_large_to_hold_is_refused_with_the_limit(server):
    error = server.chat(USER, n=128, logprobs=True, top_logprobs=20, max_tokens=500).json()["error"]
    assert error["param"] == "max_tokens"
    assert "43,690" in error["message"]
    scored = {"n": 128, "echo": True, "logprobs": 20, "max_tokens": 0, "stream": True}
    assert server.complete(token_ids(400), **scored).json()["error"]["param"] == "echo"


def test_a_reply_without_max_tokens_ends_at_the_limit_unless_streamed(server, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_REPLY_SIZE", 0)  # which leaves five times the context's limit
    fields = {"n": 8, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    each = 5 * LIMIT // 24 // 8
    reply = server.chat(USER, max_tokens=None, **fields).json()
    ends = {(len(choice["logprobs"]["content"]), choice["finish_reason"]) for choice in reply["choices"]}
    assert ends == {(each, "length")}
    statuses = [
        server.chat(USER, max_tokens=each + 1, stream=on, **fields).status_code for on in (False, True)
    ]
    assert statuses == [400, 200]


@pytest.mark.parametrize("fields", [{"prompt": token_ids(300)}, {"guided_regex": "a" * 300}])
def test_what_each_choice_copies_is_bounded(server, monkeypatch, fields):
    monkeypatch.setattr(size_limits, "MAX_PROMPT_TOKENS", 1000)
    body = {"prompt": "the", "max_tokens": 1} | fields
    assert [server.complete(**body, n=n).status_code for n in (2, 4)] == [200, 400]
