"""POST /v1/responses. It is stateless: a request carries its whole conversation."""

from fastapi import APIRouter, Response

from longreach_server.api.context import Context
from longreach_server.api.openai.responses.output import ResponseOutput
from longreach_server.api.openai.responses.request import ResponseRequest

router = APIRouter()


@router.post("/v1/responses")
async def create_response(body: ResponseRequest, context: Context) -> Response:
    body.check(context.service)
    context.admit(1)
    return await context.run_in_thread(lambda: ResponseOutput(context, body).reply)
