"""Anthropic's API: POST /v1/messages and /v1/messages/count_tokens."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from longreach_server.api.anthropic.output import MessageOutput
from longreach_server.api.anthropic.request import MessagesRequest
from longreach_server.api.body_route import BodyRoute
from longreach_server.api.context import Context
from longreach_server.api.errors import ANTHROPIC_PATH

router = APIRouter(prefix=ANTHROPIC_PATH, route_class=BodyRoute)


@router.post("")
def create_message(body: MessagesRequest, context: Context) -> Response:
    body.check(context.service)
    return MessageOutput(context, body).reply


@router.post("/count_tokens")
def count_tokens(body: MessagesRequest, context: Context) -> Response:
    body.check(context.service)
    return JSONResponse({"input_tokens": len(body.tokenize(context))})
