"""Turning exceptions into error responses, in OpenAI's shape."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from longreach_engine import ContextOverflowError, EngineError, GrammarError, RequestError
from longreach_server.metrics import Metrics, Refusal
from longreach_server.service import QueueFullError


class UnknownModelError(RequestError):
    def __init__(self, asked: str, served: str) -> None:
        super().__init__(
            f"The model {asked[:200]!r} does not exist here. This server has {served!r}.", "model"
        )


HANDLED = (RequestError, QueueFullError, RequestValidationError, HTTPException, EngineError, Exception)
_REFUSALS: dict[str | int, Refusal] = {  # by code, or else by status
    "context_length_exceeded": "context_length",
    "model_not_found": "unknown_model",
    400: "invalid",
    401: "unauthorized",
    413: "too_large",
    429: "queue_full",
}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body for an error."""
    status, message, param, code = 400, str(error), None, None
    match error:
        case ContextOverflowError():
            param, code = error.field, "context_length_exceeded"
            message += f" ({code})"  # LangChain looks for the code in the message
        case UnknownModelError():
            status, param, code = 404, error.field, "model_not_found"
        case RequestError():
            param = error.field
        case RequestValidationError():
            message, param = explain(error.errors()[0])
        case HTTPException():
            status, message = error.status_code, error.detail
            code = "invalid_api_key" if status == 401 else None
        case QueueFullError():
            status, code = 429, "rate_limit_exceeded"
        case GrammarError():
            code = "invalid_schema"
        case EngineError():
            status = 500
        case _:
            status, message = 500, "The server failed; its log has the cause."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def explain(fault: Mapping[str, Any]) -> tuple[str, str | None]:
    """The message and the `param` for one of pydantic's errors. Union tags, "as ...", are left out."""
    path = [str(part) for part in fault["loc"][1:] if not str(part).startswith("as ")]
    if fault["type"] == "json_invalid":
        return f"The body is not valid JSON: {fault['ctx']['error']} at character {path[0]}.", None
    if not path:
        return "The body must be a JSON object, sent with Content-Type: application/json.", None
    return f"{'.'.join(path)}: {fault['msg'].removeprefix('Value error, ')}.", path[0]


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    headers = (
        error.headers if isinstance(error, HTTPException) else {"Retry-After": "1"} if status == 429 else None
    )
    return Response(json.dumps(body), status, headers, "application/json")


def refuse(metrics: Metrics, error: Exception) -> Response:
    """Count a refused request, and give its response."""
    status, body = describe(error)
    if reason := _REFUSALS.get(body["error"]["code"]) or _REFUSALS.get(status):
        metrics.refused[reason].inc()
    return error_response(error)


async def handle(request: Request, error: Exception) -> Response:
    return refuse(request.scope["context"].service.metrics, error)
