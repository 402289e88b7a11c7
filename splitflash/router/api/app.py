"""The routes."""

import asyncio
import logging
import re
import time
import uuid
from dataclasses import dataclass
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from splitflash.config.schema import Config
from splitflash.router.api.errors import ApiError
from splitflash.router.api.exchange import Exchange
from splitflash.router.api.guards import RequireKey, parse_body, read_body
from splitflash.router.api.jobs import ServedModel
from splitflash.router.api.openapi import describe, takes
from splitflash.router.api.prepare import prepare
from splitflash.router.api.responses import EventStream, LateJson, error_response
from splitflash.router.api.scale import Scaler, ScaleRequest, add_scale_routes
from splitflash.router.api.schema import ChatRequest, CompletionRequest
from splitflash.router.dispatch.dispatcher import Dispatcher
from splitflash.router.metrics import Metrics

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


@dataclass
class Service:
    dispatcher: Dispatcher
    metrics: Metrics
    scaler: Scaler | None = None
    model: ServedModel | None = None  # until every worker is ready

    def ready_model(self) -> ServedModel:
        if self.model is None:
            raise ApiError("The server is starting.", status=503)
        return self.model

    def ready_scaler(self) -> Scaler:
        if self.scaler is None:
            raise ApiError("The server is starting.", status=503)
        return self.scaler


def create_app(config: Config, service: Service) -> FastAPI:
    app = FastAPI(title="splitflash", docs_url=None, redoc_url=None)
    if config.api_key:
        app.add_middleware(RequireKey, key=config.api_key)

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        response = error_response(ApiError(error.detail, status=error.status_code))
        response.headers.update(error.headers or {})
        return response

    _add_operator_routes(app, service)
    add_scale_routes(app, service.ready_scaler, has_key=bool(config.api_key))
    _add_openai_routes(app, service, log_prompts=config.router.log_prompts)
    describe(app, ChatRequest, CompletionRequest, ScaleRequest)
    return app


def _add_operator_routes(app: FastAPI, service: Service) -> None:
    @app.get("/live")
    async def live() -> Response:
        """200 while the router runs."""
        return Response()

    @app.get("/health")
    async def health() -> Response:
        """200 when a request can be served now, else 503."""
        return Response(status_code=200 if service.model and service.dispatcher.can_serve else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/status")
    async def status() -> dict[str, Any]:
        workers = [
            {"name": link.address.name, "role": link.address.role, "pid": link.address.pid}
            | {"rank_pids": link.address.rank_pids}
            | {"ready": link.ready, **msgspec.to_builtins(msgspec.structs.asdict(link.status))}
            for link in service.dispatcher.links
        ]
        return {"workers": workers}


def _add_openai_routes(app: FastAPI, service: Service, *, log_prompts: bool) -> None:
    started = int(time.time())

    def peer_metadata() -> dict[str, Any]:
        model = service.ready_model()
        fields = {"id": model.name, "object": "model", "created": started, "owned_by": "splitflash"}
        return fields | {"max_model_len": model.max_length}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [peer_metadata()]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.ready_model().check_name(name)
        return peer_metadata()

    @app.post("/v1/chat/completions", openapi_extra=takes(ChatRequest))
    async def chat(request: Request) -> Response:
        return await generate(request, ChatRequest)

    @app.post("/v1/completions", openapi_extra=takes(CompletionRequest))
    async def completions(request: Request) -> Response:
        return await generate(request, CompletionRequest)

    async def generate(request: Request, kind: Any) -> Response:
        arrived_at, model = time.monotonic(), service.ready_model()
        service.dispatcher.check_room()  # before the work, as well as after it
        body, id = await read_body(request), request.headers.get("x-request-id", "")
        if not _REQUEST_ID.fullmatch(id):
            id = uuid.uuid4().hex
        order = await asyncio.to_thread(lambda: prepare(model, parse_body(body, kind), id))
        for job in order.jobs if log_prompts else ():
            log.info(
                "[%s] prompt: %r",
                job.id,
                model.tokenizer.decode(job.prompt_token_ids, skip_special=False),
            )
        exchange = Exchange(order, model, service.dispatcher, service.metrics, arrived_at)
        if order.options.stream:
            return EventStream(exchange.chunks, exchange.close, id)
        return LateJson(exchange.whole, exchange.close, id)
