"""What HTTP/1.x clients and proxies send."""

import json
import re
import urllib.error
import urllib.request

import pytest

from longreach_server.api.middleware import MAX_BODY
from support.raw_http import BODY, connect, head, read_response, read_to_end

JAVA = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAAAAIAAAAB"
CHUNKS = b"5\r\n%b\r\n%x;name=value\r\n%b\r\n0\r\nTrailer: 1\r\n\r\n" % (BODY[:5], len(BODY) - 5, BODY[5:])


@pytest.mark.parametrize(
    "request_bytes",
    [
        head(*JAVA) + BODY,
        head("Connection: Upgrade", "Upgrade: websocket") + BODY,
        head("Transfer-Encoding: chunked", length=None) + CHUNKS,
        head(line="POST http://test:8000/v1/completions?a=b HTTP/1.1") + BODY,
        head("Cookie: " + "a" * 40_000) + BODY,
    ],
    ids=["h2c", "websocket", "chunked", "absolute-form", "large-header"],
)
def test_a_request_is_served_and_its_connection_can_be_reused(server, request_bytes):
    with connect(server) as connection:
        for _ in range(2):
            connection.sendall(request_bytes)
            assert json.loads(read_response(connection).content)["usage"]["completion_tokens"] == 2


def test_a_stream_to_an_http_1_0_client_has_no_chunked_coding(server):
    body = json.dumps({"prompt": "the", "max_tokens": 2, "stream": True}).encode()
    with connect(server) as connection:
        connection.sendall(head(line="POST /v1/completions HTTP/1.0", length=len(body)) + body)
        headers, _, events = read_to_end(connection).partition(b"\r\n\r\n")
    assert b"chunked" not in headers and events.startswith(b"data: {") and events.endswith(b"[DONE]\n\n")


def test_a_client_that_expects_100_continue_gets_it_unless_it_is_refused(server):
    with connect(server) as connection:
        connection.sendall(head("Expect: 100-continue"))
        assert connection.recv(1024).startswith(b"HTTP/1.1 100 ")
        connection.sendall(BODY)
        assert read_response(connection).status == 200
        connection.sendall(head("Expect: 100-continue", length=MAX_BODY + 1))
        refusal = read_response(connection)
    assert (refusal.status, refusal.headers["connection"]) == (413, "close")


def test_pipelined_requests_are_answered_in_order_and_head_has_no_body(server):
    probe = head(line="HEAD /health HTTP/1.1", length=None)
    with connect(server) as connection:
        connection.sendall(probe + head() + BODY + head("Connection: close", length=1) + b"{")
        replies = read_to_end(connection)
    assert re.findall(rb"HTTP/1.1 (\d+)", replies) == [b"200", b"200", b"400"]
    assert replies.partition(b"\r\n\r\n")[2].startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(("path", "status"), [("/v1/completions", 413), ("/nothing", 404)])
def test_an_early_refusal_reaches_a_client_that_sends_all_before_it_reads(server, path, status):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as refusal:
        opener.open(server.url + path, b" " * (MAX_BODY + 1))
    assert refusal.value.status == status and json.load(refusal.value)["error"]["message"]


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"nonsense\r\n\r\n",
        head("Cookie: " + "a" * (8 << 20)),
        head("Transfer-Encoding: chunked", length=None) + b"nonsense\r\n",
    ],
    ids=["line", "huge-header", "chunk"],
)
def test_malformed_http_gets_a_json_400_with_an_id(server, request_bytes):
    with connect(server) as connection:
        connection.sendall(request_bytes)
        refusal = read_response(connection)
    assert refusal.status == 400 and refusal.headers["x-request-id"]
    assert "not valid HTTP" in json.loads(refusal.content)["error"]["message"]
