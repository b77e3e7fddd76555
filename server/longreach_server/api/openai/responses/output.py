"""The Responses wire format. A whole response is what its stream's events add up to."""

import time
from collections.abc import Iterator
from itertools import count

from longreach_engine import EngineError
from longreach_server.api.context import RequestContext
from longreach_server.api.openai.responses.request import ResponseRequest
from longreach_server.api.openai.responses.tools import CustomInput, HostedTool
from longreach_server.api.reply import Reply, context_report, named_event, new_id
from longreach_server.api.schema import Json
from longreach_server.chat.events import ArgumentsDelta, CallEnd, CallStart, Event, Reasoning, Text
from longreach_server.generation import Delta

type WireEvent = tuple[str, Json]

# For each kind of text: its id's prefix, its item, what its part adds, and what its text events add.
_TEXT_KINDS: dict[str, tuple[str, Json, Json, Json]] = {
    "reasoning_text": ("rs", {"type": "reasoning", "summary": []}, {}, {}),
    "output_text": (
        "msg",
        {"type": "message", "role": "assistant"},
        {"annotations": [], "logprobs": []},
        {"logprobs": []},
    ),
}
_ECHOED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "parallel_tool_calls",
    "tool_choice",
    "truncation",
    "metadata",
}


class ResponseOutput:
    keep_alives_per_heartbeat = 6

    def __init__(self, context: RequestContext, request: ResponseRequest) -> None:
        with request.naming_own_fields():
            self._job = job = request.build_job(context)
            self.reply = Reply(context, [job], self, request.stream, request.return_progress)
        self._tools = {flat.tool.name: flat for flat in request.flat_tools}
        self._items: list[Json] = []
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": request.model or context.service.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            **request.model_dump(include=_ECHOED_FIELDS),
            "tools": [tool.model_dump() for tool in request.tools if not isinstance(tool, HostedTool)],
            "text": request.text.model_dump(by_alias=True, exclude_none=True),
            "temperature": job.sampling.temperature,
            "top_p": job.sampling.top_p,
            "store": False,
            "context": context_report(context.service, [job]),
        }
        self._sequence_numbers = count()
        self._text_kind = ""  # of the open item, if that is text
        self._parts: list[str] = []  # the open item's text or arguments
        self._custom_input: CustomInput | None = None  # set while a custom tool's call is open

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
        return named_event(f"response.{name}", {"sequence_number": next(self._sequence_numbers), **fields})

    def _advance(self, delta: Delta) -> Iterator[WireEvent]:
        if self._job.prefill_only:
            self._response |= {"status": "completed", "usage": self._usage(delta)}
            return
        for event in delta.events:
            yield from self._translate(event)
        if not delta.finish_reason:
            return
        if not self._items:
            yield from self._write_text("output_text", "")
        status = "incomplete" if delta.finish_reason == "length" else "completed"
        yield from self._close_text(status)
        if (
            self._items[-1]["status"] == "in_progress"
        ):  # a cut call gets no `done` event, on which agents run it
            self._items[-1].update(self._call_payload(), status="incomplete")
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self._response |= {"status": status, "incomplete_details": details, "usage": self._usage(delta)}

    def _translate(self, event: Event) -> Iterator[WireEvent]:
        match event:
            case Text(text):
                yield from self._write_text("output_text", text)
            case Reasoning(text):
                yield from self._write_text("reasoning_text", text)
            case CallStart():
                yield from self._close_text("completed")
                yield self._open_call(event)
            case ArgumentsDelta(text):
                self._parts.append(text)
                if text := self._custom_input.feed(text) if self._custom_input else text:
                    yield f"{self._call_event}.delta", self._position() | {"delta": text}
            case CallEnd():
                payload, name = self._call_payload(), self._items[-1]["name"]
                yield f"{self._call_event}.done", self._position() | {"name": name, **payload}
                yield self._close_item(status="completed", **payload)

    def _write_text(self, kind: str, text: str) -> Iterator[WireEvent]:
        prefix, item, part, extra = _TEXT_KINDS[kind]
        if kind != self._text_kind:
            yield from self._close_text("completed")
            self._text_kind = kind
            yield self._open_item({"id": new_id(f"{prefix}_"), **item, "content": []})
            yield "content_part.added", self._text_position() | {"part": {"type": kind, "text": "", **part}}
        self._parts.append(text)
        yield f"{kind}.delta", self._text_position() | {"delta": text, **extra}

    def _close_text(self, status: str) -> Iterator[WireEvent]:
        if kind := self._text_kind:
            *_, part_fields, extra = _TEXT_KINDS[kind]
            part = {"type": kind, "text": "".join(self._parts), **part_fields}
            self._text_kind = ""
            yield f"{kind}.done", self._text_position() | {"text": part["text"], **extra}
            yield "content_part.done", self._text_position() | {"part": part}
            yield self._close_item(status=status, content=[part])

    def _open_call(self, call: CallStart) -> WireEvent:
        tool = self._tools[call.name]
        self._custom_input = CustomInput() if tool.is_custom else None
        if tool.is_custom:
            item = {"id": new_id("ctc_"), "type": "custom_tool_call", "input": ""}
        else:
            item = {"id": new_id("fc_"), "type": "function_call", "arguments": ""}
        namespace = {"namespace": tool.namespace} if tool.namespace else {}
        return self._open_item(item | {"call_id": call.id, "name": tool.name} | namespace)

    @property
    def _call_event(self) -> str:
        return "custom_tool_call_input" if self._custom_input else "function_call_arguments"

    def _call_payload(self) -> Json:
        arguments = "".join(self._parts)
        return {"input": CustomInput.whole(arguments)} if self._custom_input else {"arguments": arguments}

    def _open_item(self, item: Json) -> WireEvent:
        self._items.append(item | {"status": "in_progress"})
        self._parts = []
        return "output_item.added", {"output_index": len(self._items) - 1, "item": self._items[-1]}

    def _close_item(self, **fields: object) -> WireEvent:
        self._items[-1].update(fields)
        return "output_item.done", {"output_index": len(self._items) - 1, "item": self._items[-1]}

    def _position(self) -> Json:
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}

    def _text_position(self) -> Json:
        return self._position() | {"content_index": 0}

    def _usage(self, last: Delta) -> Json:
        prompt_tokens, cached = len(self._job.prompt.tokens), last.output.cached_tokens
        return {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": cached,
                "cache_write_tokens": prompt_tokens - cached,
                **({"kept_tokens": last.output.kept_tokens} if self._job.sampling.keep_seconds else {}),
            },
            "output_tokens": last.generated,
            "output_tokens_details": {"reasoning_tokens": last.reasoning_tokens},
            "total_tokens": prompt_tokens + last.generated,
        }
