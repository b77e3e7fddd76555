"""Reading a streamed reply, from a mock transport."""

import json
from functools import partial

import httpx
import pytest

from longreach_cli.errors import CommandError
from longreach_cli.http_client import ApiClient, Delta


@pytest.fixture
def stream(monkeypatch):
    def read(body, status=200):
        """The body arrives one byte at a time, so every character and line ending is split."""

        def handle(request):
            if request.method == "GET":
                return httpx.Response(200, json={"data": [{"id": "mock"}]})
            pieces = (bytes([byte]) for byte in body.encode())
            return httpx.Response(status, headers={"content-type": "text/event-stream"}, content=pieces)

        monkeypatch.setattr(httpx, "Client", partial(httpx.Client, transport=httpx.MockTransport(handle)))
        return list(ApiClient("http://127.0.0.1:0", None, None, "chat").stream_chat("prompt"))

    return read


def chunk(text, finish_reason=None):
    choice = {"delta": {"content": text}, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_unicode_line_breaks_in_a_stream_stay_in_the_text(stream, newline):
    events = [
        ": keep-alive",
        chunk("a\u2028b\x85c"),
        "event: ping",
        chunk("\u2029", "length"),
        "data: [DONE]",
    ]
    deltas = stream("".join(event + 2 * newline for event in events))
    assert deltas == [Delta("a\u2028b\x85c", False), Delta("\u2029", True)]


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (200, f"{chunk('a')}\n\n", "ended its reply early"),
        (200, 'data: {"error": "out of memory"}\n\n', "failed in mid-reply: out of memory"),
        (200, 'data: {"context": {"dropped_tokens": 5}}\n\n', "cut 5 tokens"),
        (400, '{"error": {"message": "Too\\nlong."}}', "answered 400: Too long."),
    ],
)
def test_a_failed_stream_names_the_cause(stream, status, body, cause):
    with pytest.raises(CommandError, match=cause):
        stream(body, status)
