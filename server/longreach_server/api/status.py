"""GET /health, /metrics and /server_info"""

from fastapi import APIRouter, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from longreach_server.api.context import Context

router = APIRouter()


@router.get("/health")
async def health(context: Context) -> dict[str, str]:
    if problem := context.service.engine.problem:
        raise HTTPException(503, problem)
    return {"status": "ok"}


@router.get("/server_info")
async def server_info(context: Context) -> dict[str, str]:
    """The model's name, for routers that ask without a key."""
    return {"served_model_name": context.service.model}


@router.get("/metrics")
async def metrics(context: Context) -> Response:
    return Response(generate_latest(context.service.metrics.registry), media_type=CONTENT_TYPE_LATEST)
