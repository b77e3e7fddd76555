"""The Responses wire format. A whole response is what its stream's events add up to."""

import secrets
import time
from collections.abc import Iterator
from itertools import count

from longreach_engine import EngineError, RequestError
from longreach_server.api.context import RequestContext
from longreach_server.api.openai.responses.request import ResponseRequest, own_name
from longreach_server.api.reply import Reply, context_report, encode
from longreach_server.api.schema import Json
from longreach_server.chat.tool_calls import ToolCall
from longreach_server.generation import Delta

Event = tuple[str, Json]

# For each kind of text: its id's prefix, its item, its part, and what its text events add.
_KINDS: dict[str, tuple[str, Json, Json, Json]] = {
    "reasoning_text": ("rs", {"type": "reasoning", "summary": []}, {}, {}),
    "output_text": (
        "msg",
        {"type": "message", "role": "assistant"},
        {"annotations": [], "logprobs": []},
        {"logprobs": []},
    ),
}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class ResponseOutput:
    def __init__(self, context: RequestContext, request: ResponseRequest) -> None:
        chat = request.as_chat()
        try:
            jobs = chat.build_jobs(context)
            report = context_report(context.service, jobs)
            self._reply = Reply(context, jobs, self, request.stream, chat.return_progress)
        except RequestError as error:
            error.field = "input" if error.field == "prompt" else own_name(error.field or "")
            raise
        choice, sampling = request.tool_choice, jobs[0].sampling
        self._job, self._items = jobs[0], list[Json]()
        self._response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": context.service.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            **request.model_dump(
                include={"instructions", "max_output_tokens", "tools", "parallel_tool_calls"}
            ),
            "tool_choice": choice if isinstance(choice, str) else {"type": "function", "name": choice.name},
            "text": request.text.model_dump(by_alias=True, exclude_none=True),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "truncation": request.truncation,
            "metadata": request.metadata,
            "store": False,
            "context": report,
        }
        self._prompt_tokens, self._tokens, self._reasoning_tokens = len(jobs[0].prompt.tokens), 0, 0
        self._kind, self._texts, self._numbers = "", list[str](), count()  # of the item being written

    def reply(self) -> Reply:
        return self._reply

    def whole(self, deltas: list[list[Delta]]) -> Json:
        for delta in deltas[0]:
            list(self._advance(delta))
        return self._response

    def opening(self) -> Iterator[bytes]:
        yield self._frame("created", {"response": self._response})
        yield from self.heartbeat()

    def delta(self, index: int, delta: Delta) -> Iterator[bytes]:
        return (self._frame(*event) for event in self._advance(delta))

    def progress(self, index: int, progress: Json) -> Iterator[bytes]:
        yield self._frame("in_progress", {"response": self._response, "prompt_progress": progress})

    def heartbeat(self) -> Iterator[bytes]:
        yield self._frame("in_progress", {"response": self._response})

    def closing(self, error: EngineError | None) -> Iterator[bytes]:
        if error:
            self._response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        yield self._frame(self._response["status"], {"response": self._response})

    def _frame(self, name: str, fields: Json) -> bytes:
        event = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        return b"event: response.%b\ndata: %b\n\n" % (name.encode(), encode(event))

    def _advance(self, delta: Delta) -> Iterator[Event]:
        if self._job.prefill_only:
            self._response |= {"status": "completed", "usage": self._usage(delta)}
            return
        parts = delta.parsed
        self._tokens += 1
        if parts.reasoning:
            self._reasoning_tokens = self._tokens
            yield from self._write("reasoning_text", parts.reasoning)
        if parts.text or (delta.finish_reason and not (self._items or parts.calls)):
            yield from self._write("output_text", parts.text)
        if delta.finish_reason:
            status = "incomplete" if delta.finish_reason == "length" else "completed"
            yield from self._close_text(status)
            for call in parts.calls:
                yield from self._call(call)
            details = {"reason": "max_output_tokens"} if status == "incomplete" else None
            self._response |= {"status": status, "incomplete_details": details, "usage": self._usage(delta)}

    def _write(self, kind: str, text: str) -> Iterator[Event]:
        prefix, item, part, extra = _KINDS[kind]
        if kind != self._kind:
            yield from self._close_text("completed")
            self._kind = kind
            yield self._open({"id": _new_id(prefix), **item, "content": []})
            yield "content_part.added", self._place() | {"part": {"type": kind, "text": "", **part}}
        self._texts.append(text)
        yield f"{kind}.delta", self._place() | {"delta": text, **extra}

    def _close_text(self, status: str) -> Iterator[Event]:
        if kind := self._kind:
            *_, own, extra = _KINDS[kind]
            part = {"type": kind, "text": "".join(self._texts), **own}
            self._kind, self._texts = "", []
            yield f"{kind}.done", self._place() | {"text": part["text"], **extra}
            yield "content_part.done", self._place() | {"part": part}
            yield self._close(status=status, content=[part])

    def _call(self, call: ToolCall) -> Iterator[Event]:
        item = {
            "id": _new_id("fc"),
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": "",
        }
        yield self._open(item)
        place = {"item_id": item["id"], "output_index": len(self._items) - 1}
        yield "function_call_arguments.delta", place | {"delta": call.arguments}
        yield "function_call_arguments.done", place | {"name": call.name, "arguments": call.arguments}
        yield self._close(status="completed", arguments=call.arguments)

    def _open(self, item: Json) -> Event:
        self._items.append(item | {"status": "in_progress"})
        return "output_item.added", {"output_index": len(self._items) - 1, "item": self._items[-1]}

    def _close(self, **fields: object) -> Event:
        self._items[-1].update(fields)
        return "output_item.done", {"output_index": len(self._items) - 1, "item": self._items[-1]}

    def _place(self) -> Json:
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1, "content_index": 0}

    def _usage(self, last: Delta) -> Json:
        cached = last.output.cached_tokens
        return {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": cached,
                "cache_write_tokens": self._prompt_tokens - cached,
                **({"kept_tokens": last.output.kept_tokens} if self._job.sampling.keep_seconds else {}),
            },
            "output_tokens": self._tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": self._prompt_tokens + self._tokens,
        }
