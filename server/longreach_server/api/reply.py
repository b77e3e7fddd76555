"""Running a request's jobs and sending the result, whole or as server-sent events."""

import asyncio
import time
from collections.abc import Iterable
from functools import partial
from typing import Protocol

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from longreach_engine import EngineError, Progress
from longreach_server.api.errors import error_response
from longreach_server.api.guard import Visit
from longreach_server.api.schema import Json
from longreach_server.generation import Generation, Job, Piece
from longreach_server.service import Service

MAX_BACKLOG = 16_384  # tokens that a stream's reader may fall behind
MAX_STALL = 60  # seconds that it may read nothing
_COMMENTS_PER_HEARTBEAT = 6  # some clients' timers count only parsed events
_HEAVY_TOKENS = 1024  # from here on, a reply is put together off the event loop


class Format(Protocol):
    """An endpoint's wire format. The methods after `whole` give a stream's events."""

    def whole(self, pieces: list[list[Piece]]) -> Json: ...

    def opening(self) -> Iterable[bytes]: ...

    def piece(self, index: int, piece: Piece) -> Iterable[bytes]: ...

    def progress(self, index: int, progress: Json) -> Iterable[bytes]: ...

    def heartbeat(self) -> Iterable[bytes]: ...

    def closing(self, error: EngineError | None) -> Iterable[bytes]: ...


def encode(body: Json) -> bytes:
    return to_json(body, inf_nan_mode="null")


def context_of(service: Service, jobs: list[Job]) -> Json:
    """`jobs` has one for each prompt."""
    tiers, prompts = service.engine.info.tiers, [job.prompt for job in jobs]
    return {
        "limit": service.engine.info.limit,
        "dropped_tokens": sum(prompt.dropped_tokens for prompt in prompts),
        "dropped_messages": sum(prompt.dropped_messages for prompt in prompts),
        "rope_scale": tiers.scale(tiers.of(max(len(prompt.tokens) for prompt in prompts))),
    }


class Reply(Response):
    """Making one checks every job. A client that hangs up, or stops reading, aborts them all."""

    def __init__(
        self, visit: Visit, jobs: list[Job], form: Format, context: Json, stream: bool, progress: bool
    ) -> None:
        super().__init__()
        self._visit, self._jobs, self._form = visit, jobs, form
        self._streamed, self._wants_progress = stream, progress
        self._extra_headers = {"x-dropped-tokens": str(context["dropped_tokens"])}
        self._news: asyncio.Queue[tuple[int, Piece | Progress] | EngineError] = asyncio.Queue()
        self._unfinished, self._silences, self._over = len(jobs), 0, asyncio.Event()
        self._generations = [
            Generation(visit.service, job, partial(self._tell, index)) for index, job in enumerate(jobs)
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch_for_hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._over.set()

        async def answer() -> None:
            await (self._stream(send) if self._streamed else (await self._whole())(scope, receive, send))
            self._over.set()

        async with asyncio.TaskGroup() as group:
            running = [group.create_task(self._run(generation)) for generation in self._generations]
            others = group.create_task(watch_for_hang_up()), group.create_task(answer())
            await self._over.wait()
            for task in (*running, *others):
                task.cancel()
        # These refer back to the reply, and would keep its prompts until a full garbage collection.
        del self._generations, self._form

    async def _run(self, generation: Generation) -> None:
        try:
            await generation.run(self._visit.arrived)
        except EngineError as error:
            self._news.put_nowait(error)

    def _tell(self, index: int, news: Piece | Progress) -> None:
        if isinstance(news, Piece) or (self._streamed and self._wants_progress):
            self._news.put_nowait((index, news))
        if self._streamed and self._news.qsize() > MAX_BACKLOG:
            self._over.set()

    async def _next(self) -> tuple[int, Piece | Progress]:
        news = await self._news.get()
        if isinstance(news, EngineError):
            raise news
        self._unfinished -= isinstance(news[1], Piece) and bool(news[1].finish_reason)
        return news

    async def _whole(self) -> Response:
        pieces: list[list[Piece]] = [[] for _ in self._jobs]
        try:
            while self._unfinished:
                index, piece = await self._next()
                assert isinstance(piece, Piece)
                pieces[index].append(piece)
        except EngineError as error:
            return error_response(error)

        def build() -> bytes:
            return encode(self._form.whole(pieces))

        tokens = sum(map(len, pieces)) + sum(len(job.prompt.tokens) for job in self._jobs)
        body = await asyncio.to_thread(build) if tokens > _HEAVY_TOKENS else build()
        return Response(body, headers=self._extra_headers, media_type="application/json")

    async def _stream(self, send: Send) -> None:
        async def emit(events: Iterable[bytes], more: bool = True) -> None:
            stall = asyncio.get_running_loop().call_later(MAX_STALL, self._over.set)
            await send({"type": "http.response.body", "body": b"".join(events), "more_body": more})
            stall.cancel()

        headers = self._extra_headers | {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})
        await emit(self._form.opening())
        try:
            while self._unfinished:
                if events := await self._next_events():
                    await emit(events)
        except EngineError as error:
            return await emit(self._form.closing(error), more=False)
        await emit(self._form.closing(None), more=False)

    async def _next_events(self) -> list[bytes]:
        """Those of the next news that has any, or a keep-alive once its time has come."""
        interval, events = self._visit.service.settings.keep_alive, list[bytes]()
        try:
            async with asyncio.timeout(interval or None) as timer:
                while self._unfinished and not events:
                    news = await self._next()
                    if isinstance(news[1], Piece) and len(news[1].output.prompt_logprobs) > _HEAVY_TOKENS:
                        timer.reschedule(None)
                        return await asyncio.to_thread(list, self._events(*news))
                    events += self._events(*news)
        except TimeoutError:
            self._silences += 1
            return (
                [b": keep-alive\n\n"]
                if self._silences % _COMMENTS_PER_HEARTBEAT
                else [*self._form.heartbeat()]
            )
        self._silences = 0
        return events

    def _events(self, index: int, news: Piece | Progress) -> Iterable[bytes]:
        if isinstance(news, Piece):
            return self._form.piece(index, news)
        progress = {
            "total": len(self._jobs[index].prompt.tokens),
            "cache": news.cached_tokens,
            "processed": news.computed,
            "time_ms": round(1000 * (time.monotonic() - self._visit.arrived)),
        }
        return self._form.progress(index, progress)
