"""Sending a generation, whole or as server-sent events, and aborting it if the client hangs up."""

import asyncio
import secrets
import time
from contextlib import aclosing
from typing import Any, Protocol

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from longreach_engine import EngineError
from longreach_server.api.errors import describe, error_response
from longreach_server.api.fields import GenerationRequest
from longreach_server.generation import Job, Piece, Service
from longreach_server.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Format(Protocol):
    """What differs between endpoints."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def content(self, text: str, streamed: bool, first: bool) -> Json: ...

    def logprobs(self, pieces: list[Piece]) -> Json: ...


def token_label(tokenizer: Tokenizer, token: int) -> str:
    """A token's text or, as OpenAI writes part of a character, its bytes."""
    spelling = tokenizer.token_bytes(token)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class Reply(Response):
    def __init__(self, service: Service, request: GenerationRequest, job: Job, form: Format) -> None:
        super().__init__()
        self._service, self._request, self._job, self._form = service, request, job, form
        self._pieces = service.start(job)
        self._extra_headers = {"x-dropped-tokens": str(job.prompt.dropped_tokens)}
        self._envelope = {
            "id": f"{form.id_prefix}-{secrets.token_hex(12)}",
            "object": form.chunk_object if request.stream else form.whole_object,
            "created": int(time.time()),
            "model": service.model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def answer() -> None:
            async with aclosing(self._pieces):
                await (
                    self._stream(send)
                    if self._request.stream
                    else (await self._whole())(scope, receive, send)
                )

        async with asyncio.TaskGroup() as group:
            answering, listening = group.create_task(answer()), group.create_task(wait_for_hang_up())
            answering.add_done_callback(lambda _: listening.cancel())
            listening.add_done_callback(lambda _: answering.cancel())

    async def _whole(self) -> Response:
        try:
            pieces = [piece async for piece in self._pieces]
        except EngineError as error:
            return error_response(error)
        body = self._body(pieces, first=True) | {"usage": self._usage(pieces[-1], len(pieces))}
        return Response(to_json(body), headers=self._extra_headers, media_type="application/json")

    async def _stream(self, send: Send) -> None:
        async def emit(*events: Json, last: bool = False) -> None:
            data = b"".join(b"data: %b\n\n" % to_json(event) for event in events) + last * b"data: [DONE]\n\n"
            await send({"type": "http.response.body", "body": data, "more_body": not last})

        headers = self._extra_headers | {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})
        options, count = self._request.stream_options, 0
        try:
            async for piece in self._pieces:
                count += 1
                events = [self._body([piece], first=count == 1)]
                if options.include_usage:
                    usage = self._usage(piece, count)
                    events[0]["usage"] = usage if options.continuous_usage_stats else None
                    if piece.finish_reason:
                        events.append(self._envelope | {"choices": [], "usage": usage})
                await emit(*events, last=bool(piece.finish_reason))
        except EngineError as error:
            await emit(describe(error)[1], last=True)

    def _body(self, pieces: list[Piece], first: bool) -> Json:
        prompt = self._job.prompt
        choice = {
            "index": 0,
            **self._form.content("".join(piece.text for piece in pieces), self._request.stream, first),
            "logprobs": None if self._job.sampling.logprobs is None else self._form.logprobs(pieces),
            "finish_reason": pieces[-1].finish_reason,
        }
        if self._request.return_token_ids:
            choice["token_ids"] = [piece.output.token for piece in pieces]
        body: Json = self._envelope | {"choices": [choice]}
        if first:
            body["context"] = {
                "limit": self._service.engine.info.limit,
                "dropped_tokens": prompt.dropped_tokens,
                "dropped_messages": prompt.dropped_messages,
                "rope_scale": pieces[0].output.rope_scale,
            }
            if self._request.return_token_ids:
                # Where vLLM's clients look for them: in a completion's choice, or at a chat's top level.
                (choice if "text" in choice else body)["prompt_token_ids"] = prompt.tokens
        return body

    def _usage(self, latest: Piece, generated: int) -> Json:
        prompt_tokens = len(self._job.prompt.tokens)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": latest.output.cached_tokens},
        }
