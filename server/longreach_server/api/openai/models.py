"""GET /v1/models"""

from typing import Any

from fastapi import APIRouter

from longreach_server.api.context import Context
from longreach_server.api.errors import UnknownModelError
from longreach_server.service import Service

router = APIRouter()


def _card(service: Service) -> dict[str, Any]:
    return {
        "id": service.model,
        "object": "model",
        "created": service.started,
        "owned_by": "longreach",
        "max_model_len": service.engine.info.limit,
        "window": service.engine.info.window,
    }


@router.get("/v1/models")
async def list_models(context: Context) -> dict[str, Any]:
    return {"object": "list", "data": [_card(context.service)]}


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, context: Context) -> dict[str, Any]:
    service = context.service
    if model != service.model:
        raise UnknownModelError(model, service.model)
    return _card(service)
