"""The routes `/health`, `/live` and `/metrics`, for load balancers and monitoring."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from baton.frontend.api.errors import RETRY_SOON
from baton.frontend.cluster.health import Health
from baton.frontend.telemetry.metrics import Metrics


def probe_routes(health: Health, metrics: Metrics) -> APIRouter:
    routes = APIRouter(tags=["Probes"])

    @routes.get("/health")
    async def get_health() -> Response:
        """Readiness: 200 while some model can be served, even if `degraded`, and otherwise 503."""
        instances = [
            {
                "id": member.card.id,
                "role": member.card.role,
                "model": member.card.model.names[0],
                "version": member.version,
                "state": member.state,
            }
            for member in health.membership.members.values()
        ]
        body = health.describe() | {"instances": instances}
        if body["status"] in ("healthy", "degraded"):
            return JSONResponse(body)
        return JSONResponse(body, 503, RETRY_SOON)

    @routes.get("/live")
    async def live() -> dict[str, str]:
        """Liveness: 200 as long as this process responds, with or without workers."""
        return {"status": "live"}

    @routes.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return routes
