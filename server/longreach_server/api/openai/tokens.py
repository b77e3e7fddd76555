"""POST /tokenize and /detokenize, and GET /tokenizer_info, as vLLM has them."""

from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Discriminator, Tag

from longreach_server.api.context import Context
from longreach_server.api.openai.chat_request import ChatRequest
from longreach_server.api.reply import encode
from longreach_server.api.schema import Body, Json, Text, TokenIds
from longreach_server.text.detokenizer import Detokenizer

router = APIRouter()


class TokenizeText(Body):
    prompt: Text
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ChatRequest):
    return_token_strs: bool = False


class Detokenize(Body):
    tokens: TokenIds


Tokenize = Annotated[
    Annotated[TokenizeText, Tag("as text")] | Annotated[TokenizeChat, Tag("as chat")],
    Discriminator(lambda body: "as chat" if isinstance(body, dict) and "messages" in body else "as text"),
]


@router.post("/tokenize")
async def tokenize(body: Tokenize, context: Context) -> Response:
    service, tokenizer = context.service, context.service.tokenizer
    body.check(service)
    context.admit(1)

    def work() -> bytes:
        if isinstance(body, TokenizeChat):
            tokens = body.tokenize(context)
        else:
            tokens = tokenizer.encode(body.prompt, body.add_special_tokens, (context.tenant,))
        spellings = [tokenizer.spelling_of(token) for token in tokens] if body.return_token_strs else None
        return encode(
            {
                "count": len(tokens),
                "max_model_len": service.engine.info.limit,
                "tokens": tokens,
                "token_strs": spellings,
            }
        )

    return Response(await context.run_in_thread(work), media_type="application/json")


@router.post("/detokenize")
async def detokenize(body: Detokenize, context: Context) -> Response:
    service = context.service
    body.check(service)
    context.admit(1)

    def work() -> bytes:
        service.engine.check_tokens(body.tokens, "tokens")
        detokenizer = Detokenizer(service.tokenizer, continues_text=False, skipped=frozenset())
        return encode({"prompt": "".join(map(detokenizer.feed, body.tokens)) + detokenizer.flush()})

    return Response(await context.run_in_thread(work), media_type="application/json")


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
