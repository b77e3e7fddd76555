"""GET /v1/models"""

from typing import Any

from fastapi import APIRouter

from longreach_server.api.context import Context
from longreach_server.api.errors import UnknownModelError
from longreach_server.service import Service

router = APIRouter()


def _card(service: Service, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "longreach",
        "max_model_len": service.engine.info.limit,
        "window": service.engine.info.window,
    }


@router.get("/v1/models")
async def list_models(context: Context) -> dict[str, Any]:
    return {"object": "list", "data": [_card(context.service, name) for name in context.service.model_names]}


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, context: Context) -> dict[str, Any]:
    service = context.service
    if model not in service.model_names:
        raise UnknownModelError(model, service.model_names)
    return _card(service, model)
