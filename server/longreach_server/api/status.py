"""GET /health and /metrics"""

from fastapi import APIRouter, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

router = APIRouter()


@router.get("/health")
async def health(http: Request) -> dict[str, str]:
    if http.app.state.service.engine.stopped.is_set():
        raise HTTPException(503, "The engine has stopped.")
    return {"status": "ok"}


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    return Response(generate_latest(http.app.state.service.metrics.registry), media_type=CONTENT_TYPE_LATEST)
