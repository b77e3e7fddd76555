"""Running a request's jobs and sending the result, whole or as server-sent events (SSE)."""

import asyncio
import secrets
import time
from collections.abc import Iterable
from functools import partial
from typing import Protocol, override

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from longreach_engine import EngineError, Progress
from longreach_server.api.context import RequestContext
from longreach_server.api.errors import error_response, record_failure
from longreach_server.api.request_log import RequestRecord
from longreach_server.api.schema import Json
from longreach_server.generation import Delta, Generation, Job
from longreach_server.service import Service

MAX_BACKLOG = 16_384  # tokens that a streaming client may fall behind
MAX_STALL = 60  # seconds for which it may read nothing
_LARGE_REPLY_TOKENS = 1024  # a larger reply is serialized off the event loop

_Update = tuple[int, Delta | Progress]  # with the index of its job


class WireFormat(Protocol):
    """How an endpoint writes its reply. Every method but `whole` gives events of a stream."""

    # A keep-alive is an SSE comment. Some clients' timeouts ignore those, so every so many is a heartbeat.
    keep_alives_per_heartbeat: int

    def whole(self, deltas: list[list[Delta]]) -> Json:
        """The reply when it is not streamed, from each job's deltas."""

    def opening(self) -> Iterable[bytes]: ...

    def delta(self, index: int, delta: Delta) -> Iterable[bytes]: ...

    def progress(self, index: int, progress: Json) -> Iterable[bytes]:
        """How far prefill has come, for `return_progress`."""

    def heartbeat(self) -> Iterable[bytes]:
        """An event that adds nothing to the reply."""

    def closing(self, error: EngineError | None) -> Iterable[bytes]: ...


def encode(body: Json) -> bytes:
    return to_json(body, inf_nan_mode="null")


def named_event(name: str, fields: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **fields}))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def context_report(service: Service, jobs: list[Job]) -> Json:
    """A reply's `context` field: what truncation and RoPE scaling did. `jobs` has one for each prompt."""
    tiers, prompts = service.engine.info.tiers, [job.prompt for job in jobs]
    return {
        "limit": service.engine.info.limit,
        "dropped_tokens": sum(prompt.dropped_tokens for prompt in prompts),
        "dropped_messages": sum(prompt.dropped_messages for prompt in prompts),
        "rope_scale": tiers.scale(tiers.of(max(len(prompt.tokens) for prompt in prompts))),
    }


class Reply(Response):
    """Making one validates every job. A client that disconnects, or stops reading, aborts them all."""

    def __init__(
        self, context: RequestContext, jobs: list[Job], wire_format: WireFormat, stream: bool, progress: bool
    ) -> None:
        super().__init__()
        self._context, self._jobs, self._format = context, jobs, wire_format
        self._streamed, self._wants_progress = stream, progress
        self._prompts = [job.prompt for job in jobs if not job.extra_choice]
        self._dropped_tokens = sum(prompt.dropped_tokens for prompt in self._prompts)
        self._extra_headers = {"x-dropped-tokens": str(self._dropped_tokens)}
        self._updates: asyncio.Queue[_Update | EngineError] = asyncio.Queue()
        self._unfinished = len(jobs)
        self._keep_alives = 0  # since the last real event
        self._done = asyncio.Event()
        self._generations = [
            Generation(context.service, job, partial(self._enqueue, index)) for index, job in enumerate(jobs)
        ]

    @override
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._done.set()

        async def respond() -> None:
            if self._streamed:
                await self._stream(send)
            else:
                response = await self._whole(scope["path"])
                await response(scope, receive, send)
            self._done.set()

        self._record: RequestRecord = scope["record"]
        for prompt in self._prompts:
            if prompt.dropped_tokens or prompt.dropped_messages:
                self._record.log_truncation(
                    len(prompt.tokens), prompt.dropped_tokens, prompt.dropped_messages
                )
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._run(generation)) for generation in self._generations]
            tasks += group.create_task(wait_for_disconnect()), group.create_task(respond())
            await self._done.wait()
            for task in tasks:
                task.cancel()
        self._record_usage()
        # These refer back to the reply, and would keep its prompts until a full garbage collection.
        del self._generations, self._format

    def _record_usage(self) -> None:
        record, generations = self._record, self._generations
        record.prompt_tokens = sum(len(prompt.tokens) for prompt in self._prompts)
        record.cached_tokens = sum(generation.cached_tokens for generation in generations)
        record.dropped_tokens = self._dropped_tokens
        record.generated_tokens = sum(generation.generated for generation in generations)
        if ttfts := [generation.ttft for generation in generations if generation.ttft is not None]:
            record.ttft_ms = round(1000 * min(ttfts))

    def _drop_slow_client(self) -> None:
        self._record.end("aborted", "slow_reader")
        self._done.set()

    async def _run(self, generation: Generation) -> None:
        try:
            await generation.run(self._context.arrival_time)
        except EngineError as error:
            self._updates.put_nowait(error)

    def _enqueue(self, index: int, update: Delta | Progress) -> None:
        if isinstance(update, Delta) or (self._streamed and self._wants_progress):
            self._updates.put_nowait((index, update))
        if self._streamed and self._updates.qsize() > MAX_BACKLOG:
            self._drop_slow_client()

    async def _next_update(self) -> _Update:
        queued = await self._updates.get()
        if isinstance(queued, EngineError):
            record_failure(self._record, queued)
            raise queued
        _, update = queued
        if isinstance(update, Delta) and update.finish_reason:
            self._unfinished -= 1
        return queued

    async def _whole(self, path: str) -> Response:
        deltas: list[list[Delta]] = [[] for _ in self._jobs]
        try:
            while self._unfinished:
                index, delta = await self._next_update()
                assert isinstance(delta, Delta)
                deltas[index].append(delta)
        except EngineError as error:
            return error_response(error, path)

        def serialize() -> bytes:
            return encode(self._format.whole(deltas))

        tokens = sum(map(len, deltas)) + sum(len(job.prompt.tokens) for job in self._jobs)
        body = await asyncio.to_thread(serialize) if tokens > _LARGE_REPLY_TOKENS else serialize()
        return Response(body, headers=self._extra_headers, media_type="application/json")

    async def _stream(self, send: Send) -> None:
        async def write(events: Iterable[bytes], more: bool = True) -> None:
            stall_timer = asyncio.get_running_loop().call_later(MAX_STALL, self._drop_slow_client)
            await send({"type": "http.response.body", "body": b"".join(events), "more_body": more})
            stall_timer.cancel()

        headers = self._extra_headers | {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})
        await write(self._format.opening())
        try:
            while self._unfinished:
                if events := await self._next_events():
                    await write(events)
        except EngineError as error:
            return await write(self._format.closing(error), more=False)
        await write(self._format.closing(None), more=False)

    async def _next_events(self) -> list[bytes]:
        """The events of the next update that has any, or a keep-alive if none comes in time."""
        events: list[bytes] = []
        try:
            async with asyncio.timeout(self._context.service.settings.keep_alive or None) as timer:
                while self._unfinished and not events:
                    index, update = await self._next_update()
                    if isinstance(update, Delta) and len(update.output.prompt_logprobs) > _LARGE_REPLY_TOKENS:
                        timer.reschedule(None)
                        return await asyncio.to_thread(list, self._events(index, update))
                    events += self._events(index, update)
        except TimeoutError:
            self._keep_alives += 1
            if self._keep_alives % self._format.keep_alives_per_heartbeat:
                return [b": keep-alive\n\n"]
            return list(self._format.heartbeat())
        self._keep_alives = 0
        return events

    def _events(self, index: int, update: Delta | Progress) -> Iterable[bytes]:
        if isinstance(update, Delta):
            return self._format.delta(index, update)
        progress = {
            "total": len(self._jobs[index].prompt.tokens),
            "cache": update.cached_tokens,
            "processed": update.computed,
            "time_ms": round(1000 * (time.monotonic() - self._context.arrival_time)),
        }
        return self._format.progress(index, progress)
