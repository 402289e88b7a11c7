"""The routes."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from splitflash.router.answer import Answer, Piece
from splitflash.router.dispatcher import Dispatcher
from splitflash.router.errors import ApiError
from splitflash.router.jobs import ServedModel, make_job
from splitflash.router.responses import EventStream, LateJson
from splitflash.router.schema import ChatRequest, CompletionRequest


@dataclass
class Service:
    dispatcher: Dispatcher
    model: ServedModel | None = None  # until every worker is ready

    def ready_model(self, name: str | None = None) -> ServedModel:
        if self.model is None:
            raise ApiError("The server is starting.", status=503)
        if name and name != self.model.name:
            message = f"The model {name!r} does not exist. This server has {self.model.name!r}."
            raise ApiError(message, "model", status=404, code="model_not_found")
        return self.model


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="splitflash", docs_url=None, redoc_url=None)
    started = int(time.time())

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return JSONResponse(error.body(), error.status, error.headers())

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        body = ApiError(error.detail, status=error.status_code).body()
        return JSONResponse(body, error.status_code, error.headers)

    @app.get("/live")
    async def live() -> Response:
        return Response()

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if service.model and service.dispatcher.can_serve else 503)

    @app.get("/status")
    async def status() -> dict[str, Any]:
        workers = [
            {"name": link.address.name, "role": link.address.role, "pid": link.address.pid}
            | {"ready": link.ready, **msgspec.structs.asdict(link.status)}
            for link in service.dispatcher.links
        ]
        return {"workers": workers}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        model = service.ready_model()
        card = {"id": model.name, "object": "model", "created": started, "owned_by": "splitflash"}
        return {"object": "list", "data": [card | {"max_model_len": model.max_length}]}

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, ChatRequest)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, CompletionRequest)

    async def generate(request: Request, kind: type[ChatRequest | CompletionRequest]) -> Response:
        try:
            body = kind.model_validate_json(await request.body())
        except ValidationError as invalid:
            error = invalid.errors()[0]
            param = ".".join(map(str, error["loc"])) or None
            raise ApiError(f"{param or 'body'}: {error['msg']}", param) from None
        model, is_chat = service.ready_model(body.model), isinstance(body, ChatRequest)
        prompt = await asyncio.to_thread(_tokens, model, body)
        job = make_job(
            model, f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}", prompt, body
        )
        answer, created = Answer(job, model.tokenizer), int(time.time())

        def render(piece: Piece, streamed: bool) -> dict[str, Any]:
            choice: dict[str, Any] = {"index": 0, "finish_reason": piece.finish_reason}
            if is_chat:
                choice["delta" if streamed else "message"] = {
                    "role": "assistant",
                    "content": piece.text,
                }
            else:
                choice["text"] = piece.text
            if body.return_token_ids:
                choice["token_ids"] = piece.token_ids
            name = "chat.completion" + ".chunk" * streamed if is_chat else "text_completion"
            reply = {"id": job.id, "object": name, "created": created, "model": model.name}
            if piece.finish_reason:
                reply["usage"] = answer.usage()
                if body.return_meta_info:
                    reply["meta_info"] = answer.meta_info()
            return reply | {"choices": [choice]}

        async def chunks() -> AsyncIterator[list[dict[str, Any]]]:
            while not answer.whole.finish_reason:
                yield [render(answer.take(await ticket.next()), True)]

        async def whole() -> dict[str, Any]:
            while not answer.whole.finish_reason:
                answer.take(await ticket.next())
            return render(answer.whole, False)

        ticket = service.dispatcher.submit(job)
        return EventStream(chunks, ticket.close) if body.stream else LateJson(whole, ticket.close)

    return app


def _tokens(model: ServedModel, body: ChatRequest | CompletionRequest) -> list[int]:
    if isinstance(body, ChatRequest):
        return model.tokenizer.encode_chat([message.model_dump() for message in body.messages])
    return model.tokenizer.encode(body.prompt) if isinstance(body.prompt, str) else body.prompt
