"""Requests written byte by byte, and responses read by the standard library's client."""

import json
import socket
from http.client import HTTPResponse

BODY = json.dumps({"prompt": "the", "max_tokens": 2, "ignore_eos": True}).encode()
_LENGTH = len(BODY)


def connect(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60)


def head(*headers, line="POST /v1/completions HTTP/1.1", length=_LENGTH):
    sized = [] if length is None else [f"Content-Length: {length}"]
    return "\r\n".join(
        [line, "Host: test", "Content-Type: application/json", *sized, *headers, "", ""]
    ).encode()


def read_response(connection):
    """The response, with its body as `content`."""
    with HTTPResponse(connection) as response:
        response.begin()
        response.content = response.read()
    return response


def read_to_end(connection):
    with connection.makefile("rb") as stream:
        return stream.read()
