"""The Messages wire format. A whole message is what its stream's events add up to."""

from collections.abc import Iterator

from longreach_engine import EngineError
from longreach_server.api.anthropic.blocks import signature_holding
from longreach_server.api.anthropic.request import MessagesRequest
from longreach_server.api.context import RequestContext
from longreach_server.api.conversation_request import parse_arguments
from longreach_server.api.errors import describe
from longreach_server.api.reply import Reply, named_event, new_id
from longreach_server.api.schema import Json
from longreach_server.chat.events import ArgumentsDelta, CallEnd, CallStart, Event, Reasoning, Text
from longreach_server.generation import Delta

type WireEvent = tuple[str, Json]


class MessageOutput:
    keep_alives_per_heartbeat = 1

    def __init__(self, context: RequestContext, request: MessagesRequest) -> None:
        self._job = request.build_job(context)
        self.reply = Reply(context, [self._job], self, request.stream, request.return_progress)
        self._limit = context.service.engine.info.limit
        self._omits_thinking = bool(request.thinking and request.thinking.display == "omitted")
        self._blocks: list[Json] = []  # the finished ones
        self._open_block: Json | None = None
        self._parts: list[str] = []  # the open block's text or arguments
        self._started = False
        self._message: Json = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": request.model or context.service.model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }

    def whole(self, deltas: list[list[Delta]]) -> Json:
        for delta in deltas[0]:
            list(self._advance(delta))
        return self._message

    def opening(self) -> Iterator[bytes]:
        yield from ()  # `message_start` carries the cache's hits, so it waits for them until the first ping

    def delta(self, index: int, delta: Delta) -> Iterator[bytes]:
        return (named_event(*event) for event in self._advance(delta))

    def progress(self, index: int, progress: Json) -> Iterator[bytes]:
        return (named_event(*event) for event in (*self._start(), ("ping", {"prompt_progress": progress})))

    def heartbeat(self) -> Iterator[bytes]:
        return (named_event(*event) for event in (*self._start(), ("ping", {})))

    def closing(self, error: EngineError | None) -> Iterator[bytes]:
        yield (
            named_event("error", describe(error).anthropic_body())
            if error
            else named_event("message_stop", {})
        )

    def _start(self) -> Iterator[WireEvent]:
        if not self._started:
            self._started = True
            yield "message_start", {"message": self._message}

    def _advance(self, delta: Delta) -> Iterator[WireEvent]:
        if not self._started or delta.finish_reason:
            self._message["usage"] = self._usage(delta)
        yield from self._start()
        for event in delta.events:
            yield from self._translate(event)
        if delta.finish_reason:
            # A cut call gets no `content_block_stop`, on which agents run it, and is not in a whole message.
            if self._open_block and self._open_block["type"] != "tool_use":
                yield from self._close_block()
            ending = {"stop_reason": self._stop_reason(delta), "stop_sequence": delta.stop_string}
            self._message |= ending
            yield "message_delta", {"delta": ending, "usage": self._message["usage"]}

    def _translate(self, event: Event) -> Iterator[WireEvent]:
        match event:
            case Text(text):
                yield from self._ensure_block({"type": "text", "text": ""})
                yield self._append(text, {"type": "text_delta", "text": text})
            case Reasoning(text):
                yield from self._ensure_block({"type": "thinking", "thinking": "", "signature": ""})
                thinking_delta = self._append(text, {"type": "thinking_delta", "thinking": text})
                if not self._omits_thinking:
                    yield thinking_delta
            case CallStart(call_id, name):
                yield from self._ensure_block({"type": "tool_use", "id": call_id, "name": name, "input": {}})
            case ArgumentsDelta(text):
                yield self._append(text, {"type": "input_json_delta", "partial_json": text})
            case CallEnd():
                yield from self._close_block()

    def _ensure_block(self, empty_block: Json) -> Iterator[WireEvent]:
        if self._open_block != empty_block:
            yield from self._close_block()
            self._open_block = empty_block
            yield "content_block_start", {"index": len(self._blocks), "content_block": empty_block}

    def _append(self, text: str, delta: Json) -> WireEvent:
        self._parts.append(text)
        return "content_block_delta", {"index": len(self._blocks), "delta": delta}

    def _close_block(self) -> Iterator[WireEvent]:
        if not (block := self._open_block):
            return
        text, index = "".join(self._parts), len(self._blocks)
        if block["type"] == "thinking":
            shown, hidden = ("", text) if self._omits_thinking else (text, "")
            block = block | {"thinking": shown, "signature": signature_holding(hidden)}
            yield self._append("", {"type": "signature_delta", "signature": block["signature"]})
        else:
            block = block | ({"text": text} if block["type"] == "text" else {"input": parse_arguments(text)})
        self._blocks.append(block)
        self._open_block, self._parts = None, []
        yield "content_block_stop", {"index": index}

    def _stop_reason(self, last: Delta) -> str:
        if last.finish_reason == "length":
            is_at_limit = len(self._job.prompt.tokens) + last.generated >= self._limit
            return "model_context_window_exceeded" if is_at_limit else "max_tokens"
        if last.finish_reason == "tool_calls":
            return "tool_use"
        return "stop_sequence" if last.stop_string else "end_turn"

    def _usage(self, delta: Delta) -> Json:
        """The three counts of input add up to the prompt."""
        read = delta.output.cached_tokens
        created = max(0, delta.output.kept_tokens - read)
        return {
            "input_tokens": len(self._job.prompt.tokens) - read - created,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": created,
            "output_tokens": delta.generated,
            "output_tokens_details": {"thinking_tokens": delta.reasoning_tokens},
        }
