"""Each request's id, and its line in the log."""

import logging
import re
import secrets
import time
import traceback
from dataclasses import dataclass
from typing import Any, Literal, Self

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

ID_HEADER = "x-request-id"
CLIENT_LEFT = 499  # nginx's status for a request that ended before its response began
_VALID_ID = re.compile(r"[!-~]{1,128}")
_MAX_TEXT = 200  # characters of a client's text in a field
_PROBES = ("/health", "/metrics", "/server_info")

type Outcome = Literal["completed", "refused", "failed", "aborted"]
_LEVELS = {
    "completed": logging.INFO,
    "aborted": logging.INFO,
    "refused": logging.WARNING,
    "failed": logging.ERROR,
}

_log = logging.getLogger("longreach_server.requests")


@dataclass
class RequestRecord:
    """The fields of a request's line, in order. It is `scope["record"]`, and holds no prompt and no key."""

    id: str
    method: str | None = None
    route: str | None = None
    status: int = CLIENT_LEFT
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    dropped_tokens: int | None = None
    generated_tokens: int | None = None
    ttft_ms: int | None = None
    duration_ms: int | None = None
    client: str | None = None
    key_number: int | None = None  # which --api-key, from 1
    reason: str | None = None
    param: str | None = None
    detail: str | None = None
    outcome: Outcome | None = None

    @classmethod
    def of(cls, scope: Scope) -> Self:
        given_id = Headers(scope=scope).get(ID_HEADER, "")
        return cls(
            given_id if _VALID_ID.fullmatch(given_id) else secrets.token_hex(16),
            scope["method"][:_MAX_TEXT] or None,
            scope["path"][:_MAX_TEXT] or None,
            client=scope["client"][0][:_MAX_TEXT] if scope.get("client") else None,
        )

    def end(self, outcome: Outcome, reason: str, detail: str | None = None, param: str | None = None) -> None:
        """Say why the request did not complete. The first cause stands."""
        if self.outcome is None:
            self.outcome, self.reason, self.detail = outcome, reason, detail
            self.param = param and param[:_MAX_TEXT]

    def log_truncation(self, kept_tokens: int, dropped_tokens: int, dropped_messages: int) -> None:
        fields = {
            "id": self.id,
            "prompt_tokens": kept_tokens,
            "dropped_tokens": dropped_tokens,
            "dropped_messages": dropped_messages,
        }
        _log.warning("Prompt truncated", extra={"fields": fields})

    def log(self, crash: Exception | None = None) -> None:
        outcome = self.outcome or "completed"
        level = logging.DEBUG if outcome == "completed" and self.route in _PROBES else _LEVELS[outcome]
        if _log.isEnabledFor(level):
            fields: dict[str, Any] = vars(self) | {"outcome": None}  # the message has it
            trace = "\n" + "\n".join(_describe_crash(crash)) if crash else ""
            _log.log(level, "Request %s%s", outcome, trace, extra={"fields": fields})


def _describe_crash(error: BaseException) -> list[str]:
    """A traceback without the exceptions' messages, which may quote a prompt."""
    causes = list(error.exceptions) if isinstance(error, BaseExceptionGroup) else []
    if error.__cause__:
        causes.append(error.__cause__)
    frames = "".join(traceback.format_tb(error.__traceback__)).splitlines()
    return [*(line for cause in causes for line in _describe_crash(cause)), *frames, type(error).__name__]


class RequestLogMiddleware:
    """It goes around the whole application, so that preflights and crashes get an id and a line too."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["record"] = record = RequestRecord.of(scope)
        started, sent_all, disconnected, crash = time.monotonic(), False, False, None

        async def receive_and_note() -> Message:
            nonlocal disconnected
            message = await receive()
            if message["type"] == "http.disconnect" and not sent_all:
                disconnected = True
                record.end("aborted", "disconnected")
            return message

        async def note_and_send(message: Message) -> None:
            nonlocal sent_all
            if message["type"] == "http.response.body":
                sent_all = not message.get("more_body")
            elif not disconnected:
                record.status = message["status"]
                message["headers"] = [*message["headers"], (ID_HEADER.encode(), record.id.encode())]
                if record.status >= 400 and not record.outcome:
                    record.end("refused" if record.status < 500 else "failed", "invalid")
            await send(message)

        try:
            await self._app(scope, receive_and_note, note_and_send)
        except Exception as error:
            crash, record.outcome = error, None  # it outranks an earlier cause
            record.end("failed", "internal_error")
        finally:
            if not sent_all:
                record.end("aborted", "disconnected")
            record.duration_ms = round(1000 * (time.monotonic() - started))
            record.log(crash)
            del crash  # its traceback refers to this frame
