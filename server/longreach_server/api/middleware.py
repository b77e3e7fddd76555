"""The middleware that checks a request's API key, limits its body's size, and creates its context."""

import hashlib
import hmac
import time
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from longreach_server.api.context import RequestContext
from longreach_server.api.errors import refuse
from longreach_server.service import Service

MAX_BODY = 16 << 20
_OPEN_PATHS = ("/health", "/metrics", "/server_info")


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


class RequestMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        self._tenants = [_digest(key.encode()) for key in service.settings.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        needs_key = self._tenants and scope["path"] not in _OPEN_PATHS
        tenant = self._authenticate(headers) if needs_key else ""
        if tenant is None:
            advice = "The API key is missing or wrong. Send it as Authorization: Bearer KEY, or as x-api-key."
            error = HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
            return await refuse(self._service.metrics, error, scope)(scope, receive, send)
        if tenant:
            scope["record"].key_number = self._tenants.index(tenant) + 1
        declared_size = int(headers.get("content-length", 0))

        def check_size() -> None:
            if max(context.body_size, declared_size) > MAX_BODY:
                raise HTTPException(413, f"The request's body is over the limit of {MAX_BODY >> 20} MiB.")

        async def receive_within_limit() -> Message:
            check_size()
            message = await receive()
            context.body_size += len(message.get("body", b""))
            check_size()
            return message

        with ExitStack() as cleanup:
            scope["context"] = context = RequestContext(self._service, tenant, time.monotonic(), cleanup)
            await self._app(scope, receive_within_limit, send)

    def _authenticate(self, headers: Headers) -> str | None:
        """The request's tenant, or None if its key is missing or wrong."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            tenant = _digest(key.strip().encode("latin-1"))
            matches = [hmac.compare_digest(tenant, known) for known in self._tenants]  # all, in constant time
            if any(matches):
                return tenant
        return None
