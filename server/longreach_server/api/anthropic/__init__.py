"""Anthropic's API: POST /v1/messages and /v1/messages/count_tokens."""

from fastapi import APIRouter, Response

from longreach_server.api.anthropic.output import MessageOutput
from longreach_server.api.anthropic.request import MessagesRequest
from longreach_server.api.context import Context
from longreach_server.api.errors import ANTHROPIC_PATH

router = APIRouter(prefix=ANTHROPIC_PATH)


@router.post("")
async def create_message(body: MessagesRequest, context: Context) -> Response:
    body.check(context.service)
    context.admit(1)
    return await context.run_in_thread(lambda: MessageOutput(context, body).reply)


@router.post("/count_tokens")
async def count_tokens(body: MessagesRequest, context: Context) -> dict[str, int]:
    body.check(context.service)
    context.admit(1)
    return {"input_tokens": len(await context.run_in_thread(lambda: body.tokenize(context)))}
