"""POST /v1/chat/completions"""

from fastapi import APIRouter, Response

from longreach_server.api.guard import Visit, Visiting
from longreach_server.api.openai.choices import Choices
from longreach_server.api.openai.conversation import ChatRequest
from longreach_server.api.schema import Json
from longreach_server.generation import Piece

router = APIRouter()


class _Chat(Choices):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, visit: Visit, request: ChatRequest) -> None:
        super().__init__(visit, request, request.plan(visit))
        if request.return_token_ids:
            self._unsent["prompt_token_ids"] = self._jobs[0].prompt.tokens

    def content(self, index: int, pieces: list[Piece], first: bool) -> Json:
        streamed, calls = self._request.stream, pieces[-1].parts.calls if pieces else ()
        text = "".join(piece.parts.text for piece in pieces)
        message: Json = {"role": "assistant", "refusal": None} if first else {}
        message["content"] = None if calls and not text else text
        if reasoning := "".join(piece.parts.reasoning for piece in pieces):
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
        if self._jobs[index].sampling.logprobs is not None and pieces:
            logprobs = {
                "content": [self._entries(piece) for piece in self._counted(index, pieces)],
                "refusal": None,
            }
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _entries(self, piece: Piece) -> Json:
        logprobs = piece.output.logprobs
        assert logprobs
        top = [self._entry(*ranked) for ranked in logprobs.top]
        return self._entry(piece.output.token, logprobs.chosen) | {"top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._label(token),
            "logprob": logprob,
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatRequest, visit: Visiting) -> Response:
    body.check(visit.service)
    visit.admit(body.n)
    return await visit.service.off_loop(lambda: _Chat(visit, body).reply(), visit.size)
