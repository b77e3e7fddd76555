"""Turning exceptions into error responses, in OpenAI's shape or in Anthropic's."""

import json
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from longreach_engine import (
    ContextOverflowError,
    EngineError,
    EngineUnavailableError,
    GrammarError,
    RequestError,
)
from longreach_server.api.request_log import RequestRecord
from longreach_server.metrics import Metrics, Refusal
from longreach_server.service import QueueFullError

ANTHROPIC_PATH = "/v1/messages"


class UnknownModelError(RequestError):
    def __init__(self, asked: str, served: Sequence[str]) -> None:
        names = ", ".join(map(repr, served))
        super().__init__(f"The model {asked[:200]!r} does not exist here. This server has {names}.", "model")


class TooManyConnectionsError(QueueFullError):
    def __init__(self, limit: int) -> None:
        super().__init__(
            f"The server has its limit of {limit} connections, and this one was idle. Try again."
        )


HANDLED = (RequestError, QueueFullError, RequestValidationError, HTTPException, EngineError, Exception)
_REFUSALS: dict[str | int, Refusal] = {  # by code, or else by status
    "context_length_exceeded": "context_length",
    "model_not_found": "unknown_model",
    "too_many_connections": "too_many_connections",
    400: "invalid",
    401: "unauthorized",
    408: "timeout",
    413: "too_large",
    429: "queue_full",
}
_UNCOUNTED_REASONS = {404: "not_found", 405: "method_not_allowed", 500: "engine_error", 503: "unavailable"}

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    anthropic_message: str | None = None  # if that API's clients look for other words

    def openai_body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.anthropic_message or self.message}}


def describe(error: Exception) -> Failure:
    match error:
        case ContextOverflowError():
            code = "context_length_exceeded"  # LangChain looks for it in the message too
            too_long = f"prompt is too long: {error.length} tokens > {error.limit - 1} maximum"
            return Failure(400, f"{error} ({code})", error.field, code, too_long)
        case UnknownModelError():
            return Failure(404, str(error), error.field, "model_not_found")
        case RequestError():
            return Failure(400, str(error), error.field)
        case RequestValidationError():
            return Failure(400, *_explain(error.errors()[0]))
        case HTTPException():
            return Failure(
                error.status_code, error.detail, code="invalid_api_key" if error.status_code == 401 else None
            )
        case TooManyConnectionsError():
            return Failure(429, str(error), code="too_many_connections")
        case QueueFullError():
            return Failure(429, str(error), code="rate_limit_exceeded")
        case GrammarError():
            return Failure(400, str(error), code="invalid_schema")
        case EngineUnavailableError():
            return Failure(503, str(error))
        case EngineError():
            return Failure(500, str(error))
    return Failure(500, "The server failed; its log has the cause.")


def _explain(fault: Mapping[str, Any]) -> tuple[str, str | None]:
    """The message and the `param` for one of pydantic's errors. Union tags, "as ...", are left out."""
    path = [str(part) for part in fault["loc"][1:] if not str(part).startswith("as ")]
    if not path:
        return "The body must be a JSON object, sent with Content-Type: application/json.", None
    return f"{'.'.join(path)}: {fault['msg'].removeprefix('Value error, ')}.", path[0]


def error_response(error: Exception, path: str) -> Response:
    failure = describe(error)
    body = failure.anthropic_body() if path.startswith(ANTHROPIC_PATH) else failure.openai_body()
    headers = error.headers if isinstance(error, HTTPException) else None
    if failure.status in (429, 503):
        headers = {"Retry-After": "1"}
    return Response(json.dumps(body), failure.status, headers, "application/json")


def _refusal(failure: Failure) -> Refusal | None:
    return _REFUSALS.get(failure.code or "") or _REFUSALS.get(failure.status)


def record_failure(record: RequestRecord, error: Exception) -> None:
    failure = describe(error)
    reason = _refusal(failure) or _UNCOUNTED_REASONS.get(failure.status, "invalid")
    record.end("refused" if failure.status < 500 else "failed", reason, _loggable(error), failure.param)


def _loggable(error: Exception) -> str:
    """What the log may say of an error. The client's message will not do, as it may quote the request."""
    match error:
        case HTTPException():
            return error.detail
        case GrammarError():  # llguidance's cause may quote the grammar or the reply
            return type(error).__name__
        case ContextOverflowError() | QueueFullError() | EngineError():
            return str(error)
        case RequestValidationError():
            return str(error.errors()[0]["type"])
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames:
        return type(error).__name__
    code = frames[-1].f_code
    if str(error) in code.co_consts:  # a literal in the source quotes nothing
        return str(error)
    return f"{type(error).__name__} in {code.co_qualname}"


def refuse(metrics: Metrics, error: Exception, scope: Scope) -> Response:
    """Count a refused request, note the reason for its line in the log, and give its response."""
    record: RequestRecord = scope["record"]
    if not record.outcome:  # else the error only follows from the connection's end
        record_failure(record, error)
        if reason := _refusal(describe(error)):
            metrics.refused[reason].inc()
    return error_response(error, scope["path"])


async def handle(request: Request, error: Exception) -> Response:
    return refuse(request.scope["context"].service.metrics, error, request.scope)
