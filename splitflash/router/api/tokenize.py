"""This module has the routes that count tokens, or convert between them and text.

They need no worker. Each is answered in a lane of the intake, up to its encoded reply.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response

from splitflash.router.api.http import EncodedJsonResponse
from splitflash.router.api.intake import Intake
from splitflash.router.api.openapi import request_body_spec
from splitflash.router.protocol import limits
from splitflash.router.protocol.anthropic.body import CountTokensRequest
from splitflash.router.protocol.anthropic.to_chat import messages_to_chat
from splitflash.router.protocol.chat import ChatRequest
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.parsing import BodyT
from splitflash.router.protocol.responses.body import ResponsesRequest
from splitflash.router.protocol.responses.to_chat import responses_to_chat
from splitflash.router.protocol.tokenize import DetokenizeRequest, TokenizeRequest
from splitflash.router.protocol.translation import errors_in_terms_of
from splitflash.router.text.input_processor import chat_prompt_text
from splitflash.router.text.served_model import ServedModel

Json = dict[str, Any]


def add_tokenize_routes(app: FastAPI, intake: Intake, get_model: Callable[[], ServedModel]) -> None:
    async def answer(
        request: Request, body_type: type[BodyT], make_reply: Callable[[ServedModel, BodyT], Json]
    ) -> Response:
        model = get_model()

        def encode_reply(body: BodyT) -> bytes:
            with errors_in_terms_of(body_type):
                return msgspec.json.encode(make_reply(model, body))

        return EncodedJsonResponse(await intake.answer(request, body_type, encode_reply))

    @app.post("/tokenize", openapi_extra=request_body_spec(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        """Returns the tokens that the model would get for a prompt or a chat."""
        return await answer(request, TokenizeRequest, _tokenize)

    @app.post("/detokenize", openapi_extra=request_body_spec(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        """Returns the text of some tokens, special ones included."""
        return await answer(request, DetokenizeRequest, _detokenize)

    @app.post("/v1/responses/input_tokens", openapi_extra=request_body_spec(ResponsesRequest))
    async def count_response_tokens(request: Request) -> Response:
        """Returns the length of the prompt that /v1/responses would make of this body."""
        return await answer(request, ResponsesRequest, _count_response_tokens)

    @app.post("/v1/messages/count_tokens", openapi_extra=request_body_spec(CountTokensRequest))
    async def count_message_tokens(request: Request) -> Response:
        """Returns the length of the prompt that /v1/messages would make of this body."""
        return await answer(request, CountTokensRequest, _count_message_tokens)


def _tokenize(model: ServedModel, body: TokenizeRequest) -> Json:
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("Give either prompt or messages.", "prompt")
    if body.prompt is not None:
        model.check_name(body.model)
        add_special_tokens = body.add_special_tokens is not False
        token_ids = _encode(model, body.prompt, add_special_tokens=add_special_tokens)
    else:
        chat = body.make_chat(
            ChatRequest,
            messages=body.messages,
            tools=body.tools,
            add_special_tokens=body.add_special_tokens,
        )
        token_ids = _chat_token_ids(model, chat)
    return {
        "count": len(token_ids),
        "max_model_len": model.max_model_len,
        "tokens": token_ids,
        "token_strs": model.tokenizer.token_names(token_ids) if body.return_token_strs else None,
    }


def _detokenize(model: ServedModel, body: DetokenizeRequest) -> Json:
    model.check_name(body.model)
    if max(body.tokens, default=0) >= model.vocabulary.size:
        raise ApiError(f"tokens: token ids go from 0 to {model.vocabulary.size - 1}.", "tokens")
    return {"prompt": model.tokenizer.decode(body.tokens, skip_special=False)}


def _count_response_tokens(model: ServedModel, body: ResponsesRequest) -> Json:
    token_ids = _chat_token_ids(model, responses_to_chat(body))
    return {"object": "response.input_tokens", "input_tokens": len(token_ids)}


def _count_message_tokens(model: ServedModel, body: CountTokensRequest) -> Json:
    return {"input_tokens": len(_chat_token_ids(model, messages_to_chat(body)))}


def _chat_token_ids(model: ServedModel, chat: ChatRequest) -> list[int]:
    model.check_name(chat.model)
    text = chat_prompt_text(model, chat)
    return _encode(model, text, add_special_tokens=chat.add_special_tokens)


def _encode(model: ServedModel, text: str, *, add_special_tokens: bool) -> list[int]:
    """Allow for more than the context holds, since a client counts to find out what fits."""
    max_tokens = max(model.max_prompt_tokens, limits.MAX_COUNTED_TOKENS)
    model = replace(model, max_prompt_tokens=max_tokens)
    token_ids = model.encode_prompt(text, add_special_tokens=add_special_tokens)
    if len(token_ids) > max_tokens:
        raise model.too_long_prompt_error(len(token_ids))
    return token_ids
