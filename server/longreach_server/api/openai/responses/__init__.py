"""POST /v1/responses. It is stateless: a request carries its whole conversation, and runs as a chat."""

from fastapi import APIRouter, Response

from longreach_server.api.guard import Visiting
from longreach_server.api.openai.responses.output import ResponseOutput
from longreach_server.api.openai.responses.request import ResponseRequest

router = APIRouter()


@router.post("/v1/responses")
async def create_response(body: ResponseRequest, visit: Visiting) -> Response:
    body.check(visit.service)
    visit.admit(1)
    return await visit.service.off_loop(lambda: ResponseOutput(visit, body).reply(), visit.size)
