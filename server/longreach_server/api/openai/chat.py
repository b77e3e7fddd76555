"""POST /v1/chat/completions"""

from fastapi import APIRouter, Response

from longreach_server.api.context import Context, RequestContext
from longreach_server.api.openai.choices import Choices
from longreach_server.api.openai.conversation import ChatRequest
from longreach_server.api.schema import Json
from longreach_server.generation import Delta

router = APIRouter()


class _Chat(Choices):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, context: RequestContext, request: ChatRequest) -> None:
        super().__init__(context, request, request.build_jobs(context))
        if request.return_token_ids:
            self._first_chunk_fields["prompt_token_ids"] = self._jobs[0].prompt.tokens

    def content(self, index: int, deltas: list[Delta], first: bool) -> Json:
        streamed, calls = self._request.stream, deltas[-1].parsed.calls if deltas else ()
        text = "".join(delta.parsed.text for delta in deltas)
        message: Json = {"role": "assistant", "refusal": None} if first else {}
        message["content"] = None if calls and not text else text
        if reasoning := "".join(delta.parsed.reasoning for delta in deltas):
            message["reasoning_content"] = message["reasoning"] = reasoning  # clients know one or the other
        if calls:
            message["tool_calls"] = [
                ({"index": position} if streamed else {})
                | {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for position, call in enumerate(calls)
            ]
        logprobs = None
        if self._jobs[index].sampling.logprobs is not None and deltas:
            logprobs = {
                "content": [self._entries(delta) for delta in self._generated_tokens(index, deltas)],
                "refusal": None,
            }
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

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
async def create_chat_completion(body: ChatRequest, context: Context) -> Response:
    body.check(context.service)
    context.admit(body.n)
    return await context.service.run_in_thread(lambda: _Chat(context, body).reply(), context.body_size)
