"""This module builds the FastAPI app: the routes of each API, and those for an operator.

The route functions' names and docstrings appear in /openapi.json.
"""

import time
from dataclasses import dataclass
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.errors import ServerErrorMiddleware

from splitflash.config.schema import Config
from splitflash.router.api.auth import ApiKeyMiddleware, Key
from splitflash.router.api.connections import Connections, OpenFilesMiddleware
from splitflash.router.api.cors import AllowedOriginsMiddleware
from splitflash.router.api.endpoints import GenerationBody
from splitflash.router.api.http import GenerationResponse, error_response
from splitflash.router.api.intake import Intake
from splitflash.router.api.openapi import add_body_schemas, request_body_spec
from splitflash.router.api.refusals import RefusalMiddleware
from splitflash.router.api.request_handler import RequestHandler
from splitflash.router.api.scale import Scaler, ScaleRequest, add_scale_routes
from splitflash.router.api.tokenize import add_tokenize_routes
from splitflash.router.api.trimming import TrimHeapMiddleware
from splitflash.router.api.update import Updater, UpdateRequest, add_update_routes
from splitflash.router.dispatch.connection import WorkerConnection
from splitflash.router.dispatch.dispatcher import Dispatcher
from splitflash.router.metrics import Metrics
from splitflash.router.protocol.anthropic.body import CountTokensRequest, MessagesRequest
from splitflash.router.protocol.chat import ChatRequest
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.requests import CompletionRequest
from splitflash.router.protocol.responses.body import ResponsesRequest
from splitflash.router.protocol.tokenize import DetokenizeRequest, TokenizeRequest
from splitflash.router.text.served_model import ServedModel


@dataclass
class AppState:
    """Holds what the routes share. The last three fields are set once every worker is ready."""

    dispatcher: Dispatcher
    metrics: Metrics
    connections: Connections
    intake: Intake
    scaler: Scaler | None = None
    updater: Updater | None = None
    model: ServedModel | None = None  # An update replaces it.

    def require_model(self) -> ServedModel:
        if self.model is None:
            raise ApiError("The server is starting.", status=503)
        return self.model

    def require_scaler(self) -> Scaler:
        if self.scaler is None:
            raise ApiError("The server is starting.", status=503)
        return self.scaler

    def require_updater(self) -> Updater:
        if self.updater is None:
            raise ApiError("The server is starting.", status=503)
        return self.updater


def create_app(config: Config, state: AppState) -> FastAPI:
    app = FastAPI(title="splitflash", docs_url=None, redoc_url=None)
    admin_key = Key(config.admin_key) if config.admin_key else None
    _add_middleware(app, config, state, admin_key)
    _add_error_handlers(app)
    _add_generation_routes(app, state)
    add_tokenize_routes(app, state.intake, state.require_model)
    _add_model_routes(app, state)
    _add_operator_routes(app, state)
    add_scale_routes(
        app, state.intake, state.require_scaler, admin_key, has_api_key=bool(config.api_key)
    )
    add_update_routes(app, state.intake, state.require_updater, admin_key)
    add_body_schemas(
        app,
        ChatRequest,
        CompletionRequest,
        ResponsesRequest,
        MessagesRequest,
        CountTokensRequest,
        TokenizeRequest,
        DetokenizeRequest,
        ScaleRequest,
        UpdateRequest,
    )
    return app


def _add_middleware(app: FastAPI, config: Config, state: AppState, admin_key: Key | None) -> None:
    """Add the middleware from the inside out. Each sees the responses of all those before it."""

    async def on_failure(request: Request, _: Exception) -> Response:
        error = ApiError("The server has failed. Its log has the cause.", status=500)
        return error_response(error, request.scope)

    app.add_middleware(TrimHeapMiddleware)
    if config.api_key:
        app.add_middleware(ApiKeyMiddleware, api_key=Key(config.api_key), admin_key=admin_key)
    app.add_middleware(OpenFilesMiddleware, connections=state.connections)
    # FastAPI's own 500 would be sent from outside the next two. uvicorn still logs the traceback.
    app.add_middleware(ServerErrorMiddleware, handler=on_failure)
    if config.allowed_origins:
        app.add_middleware(AllowedOriginsMiddleware, origins=config.allowed_origins)
    app.add_middleware(
        RefusalMiddleware, metrics=state.metrics, log_prompts=config.router.log_prompts
    )


def _add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(ApiError)
    async def on_api_error(request: Request, error: ApiError) -> Response:
        return error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def on_unknown_route(request: Request, error: HTTPException) -> Response:
        routes = ", ".join(
            f"{method.upper()} {path}"
            for path, methods in app.openapi()["paths"].items()
            for method in methods
        )
        message = f"{error.detail}. This server has {routes}."
        response = error_response(ApiError(message, status=error.status_code), request.scope)
        response.headers.update(error.headers or {})
        return response


def _add_operator_routes(app: FastAPI, state: AppState) -> None:
    @app.get("/live")
    async def live() -> Response:
        """Returns 200 while the router runs."""
        return Response()

    @app.get("/health")
    async def health() -> Response:
        """Returns 200 when a request can be served now, and otherwise 503."""
        is_healthy = state.model is not None and state.dispatcher.can_serve
        return Response(status_code=200 if is_healthy else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        """Returns the metrics in Prometheus's format."""
        return Response(state.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/status")
    async def status() -> dict[str, Any]:
        """Returns what each worker last reported, and the drafter."""
        drafter = state.model.drafter if state.model else None
        return {
            "workers": [_describe_worker(worker) for worker in state.dispatcher.workers],
            "drafter": drafter._asdict() if drafter else None,
        }


def _describe_worker(worker: WorkerConnection) -> dict[str, Any]:
    # Without `asdict`, the fields that are at their defaults would be left out.
    last_status = msgspec.to_builtins(msgspec.structs.asdict(worker.status))
    return {
        "name": worker.name,
        "role": worker.role,
        "generation": worker.address.profile.generation,
        "pid": worker.address.pid,
        "rank_pids": worker.address.rank_pids,
        "ready": worker.ready,
        **last_status,
    }


def _add_model_routes(app: FastAPI, state: AppState) -> None:
    created_at = int(time.time())

    def model_card() -> dict[str, Any]:
        served_model = state.require_model()
        return {
            "id": served_model.name,
            "object": "model",
            "created": created_at,
            "owned_by": "splitflash",
            "root": served_model.root,
            "max_model_len": served_model.max_model_len,
        }

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model_card()]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        state.require_model().check_name(name)
        return model_card()


def _add_generation_routes(app: FastAPI, state: AppState) -> None:
    @app.post("/v1/chat/completions", openapi_extra=request_body_spec(ChatRequest))
    async def chat(request: Request) -> Response:
        return await _generate(state, request, ChatRequest)

    @app.post("/v1/completions", openapi_extra=request_body_spec(CompletionRequest))
    async def completions(request: Request) -> Response:
        return await _generate(state, request, CompletionRequest)

    @app.post("/v1/responses", openapi_extra=request_body_spec(ResponsesRequest))
    async def responses(request: Request) -> Response:
        """Serves OpenAI's Responses API, without stored state or hosted tools."""
        return await _generate(state, request, ResponsesRequest)

    @app.post("/v1/messages", openapi_extra=request_body_spec(MessagesRequest))
    async def messages(request: Request) -> Response:
        """Serves Anthropic's Messages API."""
        return await _generate(state, request, MessagesRequest)


async def _generate(
    state: AppState, http_request: Request, body_type: type[GenerationBody]
) -> Response:
    """Prepare a request and submit it. The response that is returned waits for its tokens."""
    arrived_at = time.monotonic()
    model = state.require_model()
    # Submitting checks this again. Checking now as well spares a full server the preparation.
    state.dispatcher.check_queue_has_room()
    request_id = http_request.state.request_id
    request = await state.intake.prepare(http_request, body_type, model, request_id)
    handler = RequestHandler(request, model, state.dispatcher, state.metrics, arrived_at)
    return GenerationResponse(handler, request_id, stream=request.body.stream)
