"""This module joins each API that generates text to the one path that serves them all.

A body of the Responses or the Messages API becomes a chat request on its way in, and that chat's
answer gets the API's own shape on its way out. The server and `run-batch` both go through here.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Protocol

from splitflash.router.api.anthropic_reply import AnthropicReply
from splitflash.router.api.replies import ReplyBuilder
from splitflash.router.api.responses_reply import ResponsesReply
from splitflash.router.protocol.anthropic.body import MessagesRequest
from splitflash.router.protocol.anthropic.to_chat import MessagesChat, messages_to_chat
from splitflash.router.protocol.chat import RequestBody
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.responses.body import ResponsesRequest
from splitflash.router.protocol.responses.to_chat import ResponsesChat, responses_to_chat
from splitflash.router.protocol.translation import errors_in_terms_of
from splitflash.router.text.grammars.request import check_grammar
from splitflash.router.text.input_processor import PreparedRequest, prepare_unchecked_request
from splitflash.router.text.output_processor import ChoiceDelta, OutputProcessor
from splitflash.router.text.served_model import ServedModel

Json = dict[str, Any]
GenerationBody = RequestBody | ResponsesRequest | MessagesRequest


class Reply(Protocol):
    """Shapes one request's answer for its API. Results are encoded with `encode_fragments`."""

    # Either each event of a stream is named after its `type`, or the stream ends with [DONE].
    names_events: bool

    def whole_reply(self) -> Json:
        """Return the reply to a request that is not streamed. Every choice must have finished."""

    def chunks(self, delta: ChoiceDelta) -> Iterable[Json]:
        """Return the events for the delta that was processed last."""

    def error_chunks(self, error: ApiError) -> Iterable[Json]:
        """Return the events that end a stream which has failed."""


def prepare_body(model: ServedModel, body: GenerationBody, request_id: str) -> PreparedRequest:
    """Turn a body of any API into jobs. Its grammar is still to be checked."""
    with errors_in_terms_of(type(body)):
        if isinstance(body, ResponsesRequest):
            # So many items cannot fit, and translating them would take half a second.
            if isinstance(body.input, list) and len(body.input) > model.max_prompt_tokens:
                raise model.too_long_prompt_error()
            request = prepare_unchecked_request(model, responses_to_chat(body), request_id)
            return replace(request, id=f"resp_{request_id}")
        if isinstance(body, MessagesRequest):
            request = prepare_unchecked_request(model, messages_to_chat(body), request_id)
            return replace(request, id=f"msg_{request_id}")
        return prepare_unchecked_request(model, body, request_id)


def prepare_checked_body(
    model: ServedModel, body: GenerationBody, request_id: str
) -> PreparedRequest:
    """Do `prepare_body` and check the grammar, for a caller that has no lanes."""
    request = prepare_body(model, body, request_id)
    if request.grammar:
        with errors_in_terms_of(type(body)):
            check_grammar(model, request.grammar)
    return request


def new_reply(model: ServedModel, request: PreparedRequest, processor: OutputProcessor) -> Reply:
    if isinstance(request.body, ResponsesChat):
        return ResponsesReply(model, request, processor)
    if isinstance(request.body, MessagesChat):
        return AnthropicReply(model, request, processor)
    return ReplyBuilder(model, request, processor)
