"""POST /v1/responses. It is stateless: a request carries its whole conversation."""

from fastapi import APIRouter, Response

from longreach_server.api.body_route import BodyRoute
from longreach_server.api.context import Context
from longreach_server.api.openai.responses.output import ResponseOutput
from longreach_server.api.openai.responses.request import ResponseRequest

router = APIRouter(route_class=BodyRoute)


@router.post("/v1/responses")
def create_response(body: ResponseRequest, context: Context) -> Response:
    body.check(context.service)
    return ResponseOutput(context, body).reply
