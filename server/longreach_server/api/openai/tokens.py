"""POST /tokenize and /detokenize, and GET /tokenizer_info, as vLLM has them."""

import asyncio
from array import array
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Annotated, ClassVar

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from pydantic import Discriminator, Tag
from pydantic_core import to_json

from longreach_server.api.body_route import BodyRoute
from longreach_server.api.context import Context, RequestContext
from longreach_server.api.openai.chat_request import ChatRequest
from longreach_server.api.schema import Body, Json, Text, TokenIds
from longreach_server.text.detokenizer import Detokenizer

_PART_TOKENS = 1024  # a longer answer is written in parts of this size, as its client reads

router = APIRouter(route_class=BodyRoute)


class TokenizeText(Body):
    prompt: Text
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ChatRequest):
    return_token_strs: bool = False


class Detokenize(Body):
    has_token_ids: ClassVar = True

    tokens: TokenIds


Tokenize = Annotated[
    Annotated[TokenizeText, Tag("as text")] | Annotated[TokenizeChat, Tag("as chat")],
    Discriminator(lambda body: "as chat" if isinstance(body, dict) and "messages" in body else "as text"),
]


@router.post("/tokenize")
def tokenize(body: Tokenize, context: Context) -> Response:
    service, tokenizer = context.service, context.service.tokenizer
    body.check(service)
    if isinstance(body, TokenizeChat):
        tokens = body.tokenize(context)
    else:
        tokens = tokenizer.encode_array(body.prompt, body.add_special_tokens, (context.tenant,))
    with_spellings = body.return_token_strs

    def parts() -> Iterator[bytes]:
        yield b'{"count":%d,"max_model_len":%d,"tokens":[' % (len(tokens), service.engine.info.limit)
        yield from _in_parts(tokens, list, b",")
        yield b'],"token_strs":'
        if with_spellings:
            yield b"["
            yield from _in_parts(tokens, lambda part: list(map(tokenizer.spelling_of, part)), b",")
        yield b"]}" if with_spellings else b"null}"

    return _respond(context, parts(), len(tokens))


@router.post("/detokenize")
def detokenize(body: Detokenize, context: Context) -> Response:
    service = context.service
    body.check(service)
    service.engine.check_tokens(body.tokens, "tokens")
    tokens = array("i", body.tokens)
    detokenizer = Detokenizer(service.tokenizer, continues_text=False, skipped=frozenset())

    def parts() -> Iterator[bytes]:
        yield b'{"prompt":"'
        yield from _in_parts(tokens, lambda part: "".join(map(detokenizer.feed, part)), b"")
        yield to_json(detokenizer.flush())[1:] + b"}"

    return _respond(context, parts(), len(tokens))


def _in_parts(
    tokens: Sequence[int], convert: Callable[[Sequence[int]], object], separator: bytes
) -> Iterator[bytes]:
    """The inside of a JSON list or string, without its brackets or quotes."""
    for start in range(0, len(tokens), _PART_TOKENS):
        inside = to_json(convert(tokens[start : start + _PART_TOKENS]))[1:-1]
        yield separator + inside if start else inside


def _respond(context: RequestContext, parts: Iterator[bytes], tokens: int) -> Response:
    if tokens <= _PART_TOKENS:
        return Response(b"".join(parts), media_type="application/json")
    # A client that does not read keeps the tokens in memory, so they are charged as a body is.
    context.cleanup.enter_context(context.service.hold_body(context.tenant, 4 * tokens))

    async def taking_turns() -> AsyncIterator[bytes]:
        for part in parts:
            yield part
            await asyncio.sleep(0)

    return StreamingResponse(taking_turns(), media_type="application/json")


@router.get("/tokenizer_info")
async def tokenizer_info(context: Context) -> Json:
    service = context.service
    return {
        "tokenizer_class": service.tokenizer.settings.get("tokenizer_class"),
        **dict.fromkeys(("bos_token", "eos_token", "pad_token")),
        **service.tokenizer.named_tokens,
        "chat_template": service.template.source or None,
        "model_max_length": service.engine.info.limit,
    }
