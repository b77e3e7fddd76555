"""The route of an endpoint that takes a JSON body.

FastAPI would parse and validate the body on the event loop, and keep it until the response ends. Here
that and the endpoint, a plain function of `body` and `context`, run on a text thread.
"""

import asyncio
import json
import re
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from typing import Any, get_type_hints, override

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError
from starlette.requests import ClientDisconnect

from longreach_engine import RequestError
from longreach_server.api.context import RequestContext
from longreach_server.api.json_size import check_values
from longreach_server.api.request_log import CLIENT_LEFT
from longreach_server.text.cancellation import Cancelled, stop_if_cancelled
from longreach_server.text_threads import SHORT_BODY

_JSON_TYPE = re.compile(r"\s*application/([^;]*\+)?json\s*(;|$)", re.IGNORECASE)


class BodyRoute(APIRoute):
    @override
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if not (body_type := get_type_hints(self.endpoint, include_extras=True).get("body")):
            return super().get_route_handler()
        adapter: TypeAdapter[Any] = TypeAdapter(body_type)
        has_token_ids = getattr(body_type, "has_token_ids", False)

        async def handle(request: Request) -> Response:
            context: RequestContext = request.scope["context"]
            is_json = _JSON_TYPE.match(request.headers.get("content-type", ""))
            content = bytearray()

            def work() -> Response:
                body = _validate(adapter, _parse(content, has_token_ids) if content and is_json else None)
                stop_if_cancelled()
                response: Response = self.endpoint(body, context)
                return response

            with ExitStack() as held:
                held.callback(content.clear)
                try:
                    await _receive(request, context, content, held)
                    context.admit(1)
                    hung_up = asyncio.ensure_future(request.receive())  # after the body, nothing else comes
                    held.callback(hung_up.cancel)
                    return await context.service.text_threads.run(work, context.tenant, len(content), hung_up)
                except (ClientDisconnect, Cancelled):
                    return Response(status_code=CLIENT_LEFT)

        return handle


async def _receive(request: Request, context: RequestContext, content: bytearray, held: ExitStack) -> None:
    """A body is charged as it arrives, so a client that stalls holds only what it has sent."""
    charged = SHORT_BODY
    async for chunk in request.stream():
        content += chunk
        if len(content) > charged:
            size = len(content) - charged + SHORT_BODY  # ahead, so that tiny chunks make few charges
            held.enter_context(context.service.hold_body(context.tenant, size))
            charged += size


def _parse(content: bytearray, has_token_ids: bool) -> Any:
    """This empties `content`."""
    try:
        text = content.decode(json.detect_encoding(content), "surrogatepass")
        content.clear()
        check_values([text], "the body", but_ids=has_token_ids)
        if len(text) <= SHORT_BODY:
            return json.loads(text)
        # The parser lets go of the GIL only when it calls Python.
        return json.loads(
            text, parse_int=lambda digits: int(digits), parse_float=lambda digits: float(digits)
        )
    except RequestError:
        raise
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at character {error.pos}"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise RequestError(f"The body is not valid JSON: {problem}.")


def _validate(adapter: TypeAdapter[Any], parsed: Any) -> Any:
    try:
        return adapter.validate_python(parsed)
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False, include_context=False)[0]
    raise RequestValidationError([{**fault, "loc": ("body", *fault["loc"])}])
