"""POST /v1/chat/completions"""

from typing import override

from fastapi import APIRouter, Response

from longreach_server.api.body_route import BodyRoute
from longreach_server.api.context import Context, RequestContext
from longreach_server.api.openai.chat_request import ChatRequest
from longreach_server.api.openai.choices import Choices
from longreach_server.api.schema import Json
from longreach_server.chat.events import ArgumentsDelta, CallEnd, CallStart, Event, Reasoning, Text
from longreach_server.generation import Delta

router = APIRouter(route_class=BodyRoute)


def _call(start: CallStart, arguments: str) -> Json:
    return {"id": start.id, "type": "function", "function": {"name": start.name, "arguments": arguments}}


def _whole_calls(events: list[Event]) -> list[Json]:
    """A call that was cut short is left out, since some clients would complete its JSON and run it."""
    calls, arguments = [], []
    for event in events:
        if isinstance(event, CallStart):
            start, arguments = event, list[str]()
        elif isinstance(event, ArgumentsDelta):
            arguments.append(event.text)
        elif isinstance(event, CallEnd):
            calls.append(_call(start, "".join(arguments)))
    return calls


class _Chat(Choices):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, context: RequestContext, request: ChatRequest) -> None:
        super().__init__(context, request, request.build_jobs(context))
        self._calls_started = [0] * request.n
        if request.return_token_ids:
            self._first_chunk_fields["prompt_token_ids"] = list(self._jobs[0].prompt.tokens)

    @override
    def content(self, index: int, deltas: list[Delta], first: bool) -> Json:
        streamed, events = self._request.stream, [event for delta in deltas for event in delta.events]
        text = "".join(event.text for event in events if isinstance(event, Text))
        calls = self._call_deltas(index, events) if streamed else _whole_calls(events)
        message: Json = {"role": "assistant", "refusal": None} if first else {}
        message["content"] = None if calls and not text else text
        if reasoning := "".join(event.text for event in events if isinstance(event, Reasoning)):
            message["reasoning_content"] = message["reasoning"] = reasoning  # clients know one or the other
        if calls:
            message["tool_calls"] = calls
        logprobs = None
        if self._jobs[index].sampling.logprobs is not None and deltas:
            # A generator, so that each token's entries exist only while they are serialized.
            entries = (self._entries(delta) for delta in self._generated_tokens(index, deltas))
            logprobs = {"content": entries, "refusal": None}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _call_deltas(self, choice: int, events: list[Event]) -> list[Json]:
        calls: list[Json] = []
        for event in events:
            if isinstance(event, CallStart):
                calls.append({"index": self._calls_started[choice], **_call(event, "")})
                self._calls_started[choice] += 1
            elif isinstance(event, ArgumentsDelta):
                if not calls:
                    calls.append({"index": self._calls_started[choice] - 1, "function": {"arguments": ""}})
                calls[-1]["function"]["arguments"] += event.text
        return calls

    def _entries(self, delta: Delta) -> Json:
        logprobs = delta.output.logprobs
        assert logprobs
        top = [self._entry(*ranked) for ranked in logprobs.top]
        return self._entry(delta.output.token, logprobs.chosen) | {"top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._token_text(token),
            "logprob": logprob,
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


@router.post("/v1/chat/completions")
def create_chat_completion(body: ChatRequest, context: Context) -> Response:
    body.check(context.service)
    context.admit(body.n)
    return _Chat(context, body).reply()
