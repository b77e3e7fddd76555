"""POST /v1/completions"""

import time
from functools import partial
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Discriminator, Tag

from longreach_server.api.fields import GenerationRequest, Text, TokenIds
from longreach_server.api.reply import Json, Reply, token_label
from longreach_server.generation import Piece, Service
from longreach_server.text.tokenizer import Tokenizer
from longreach_server.text.truncation import Prompt

router = APIRouter()


def _single(prompt: Any) -> Any:
    """Clients often wrap one prompt in a list."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError("A batch of prompts is not supported; send one request for each")
        return prompt[0]
    return prompt


class CompletionRequest(GenerationRequest):
    unsupported: ClassVar = GenerationRequest.unsupported | {"suffix": ("",)}

    prompt: Annotated[
        Annotated[Text, Tag("as text")] | Annotated[TokenIds, Tag("as ids")],
        Discriminator(lambda prompt: "as ids" if isinstance(prompt, list) else "as text"),
        BeforeValidator(_single),
    ]
    max_tokens: int = 16
    logprobs: int | None = None
    add_special_tokens: bool = True


class _Format:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._label = partial(token_label, tokenizer)

    def content(self, text: str, streamed: bool, first: bool) -> Json:
        return {"text": text}

    def logprobs(self, pieces: list[Piece]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for piece in pieces:
            token, logprobs = piece.output.token, piece.output.logprobs
            assert logprobs
            ranked = (*logprobs.top, (token, logprobs.chosen))
            columns["tokens"].append(self._label(token))
            columns["token_logprobs"].append(logprobs.chosen)
            columns["top_logprobs"].append({self._label(other): logprob for other, logprob in ranked})
            columns["text_offset"].append(piece.offset)
        return columns


@router.post("/v1/completions")
async def create_completion(body: CompletionRequest, http: Request) -> Response:
    arrived = time.monotonic()
    service: Service = http.app.state.service
    body.check(service)
    sampling = body.sampling(body.max_tokens, body.logprobs)
    if isinstance(body.prompt, str):
        fit = partial(
            service.truncator.fit_text, body.prompt, body.add_special_tokens, body.budget(service, sampling)
        )
        prompt = await service.prepare(fit, len(body.prompt))
    else:
        prompt = Prompt(body.prompt)
    return Reply(
        service, body, body.job(prompt, sampling, arrived, continues_text=True), _Format(service.tokenizer)
    )
