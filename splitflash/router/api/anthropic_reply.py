"""This module builds the reply of Anthropic's Messages API, whole or as events."""

from collections.abc import Iterator
from typing import Any

import msgspec
import pydantic_core

from splitflash.router.api.blocks import Block, BlockSplitter, whole_blocks
from splitflash.router.api.fragments import deferred_array, encode_items
from splitflash.router.protocol.anthropic.signatures import PLAIN_SIGNATURE, signature_carrying
from splitflash.router.protocol.anthropic.to_chat import MessagesChat
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.parsing import parse_json
from splitflash.router.text.input_processor import PreparedRequest
from splitflash.router.text.output_processor import ChoiceDelta, ChoiceOutput, OutputProcessor
from splitflash.router.text.served_model import ServedModel

Json = dict[str, Any]


class AnthropicReply:
    """Shapes one chat answer into a message and its content blocks."""

    names_events = True

    def __init__(
        self, model: ServedModel, request: PreparedRequest, processor: OutputProcessor
    ) -> None:
        assert isinstance(request.body, MessagesChat)
        self._body = request.body
        self._processor = processor
        self._splitter = BlockSplitter()
        self._has_started = False
        self._has_called = False
        self._common_fields = {
            "id": request.id,
            "type": "message",
            "role": "assistant",
            "model": model.name,
        }

    def whole_reply(self) -> Json:
        (choice,) = self._processor.choices
        output = choice.output
        self._has_called = any(part.kind == "tool_name" for part in output.parts)
        blocks = (encode_items([self._whole_block(block)]) for block in whole_blocks(output))
        message = {"content": deferred_array(blocks), "usage": self._usage()}
        return self._common_fields | message | self._stop(output)

    def chunks(self, delta: ChoiceDelta) -> Iterator[Json]:
        if not self._has_started:
            # This waits for the first token, which tells how much of the prompt was cached.
            self._has_started = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            message = self._common_fields | empty | {"usage": self._usage()}
            yield {"type": "message_start", "message": message}
        for kind, block, new_text in self._splitter.push(delta.parts, delta.finish_reason):
            if kind == "start":
                self._has_called |= block.kind == "call"
                yield _block_event("start", block, content_block=_empty_block(block))
            elif kind == "end":
                yield from self._end_block(block)
            elif block.kind == "reasoning" and self._body.omits_thinking:
                yield {"type": "ping"}  # A client or a proxy would give up on a long silence.
            else:
                yield _block_event("delta", block, delta=_block_delta(block, new_text))
        if delta.finish_reason:
            yield {"type": "message_delta", "delta": self._stop(delta), "usage": self._usage()}
            yield {"type": "message_stop"}

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def _end_block(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": self._signature(block)}
            yield _block_event("delta", block, delta=delta)
        yield _block_event("stop", block)

    def _whole_block(self, block: Block) -> Json:
        if block.kind == "content":
            return _empty_block(block) | {"text": block.text}
        if block.kind == "call":
            return _empty_block(block) | {"input": _tool_input(block.text)}
        thinking = "" if self._body.omits_thinking else block.text
        return _empty_block(block) | {"thinking": thinking, "signature": self._signature(block)}

    def _signature(self, block: Block) -> str:
        return signature_carrying(block.text) if self._body.omits_thinking else PLAIN_SIGNATURE

    def _stop(self, output: ChoiceDelta | ChoiceOutput) -> Json:
        if output.finish_reason == "length":
            has_used_all = self._processor.num_output_tokens == self._body.requested_max_tokens
            reason = "max_tokens" if has_used_all else "model_context_window_exceeded"
        elif self._has_called:
            reason = "tool_use"
        elif isinstance(output.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """Count the tokens. In this API, the prompt's length is the sum of the three inputs."""
        processor = self._processor
        return {
            "input_tokens": processor.num_prompt_tokens - processor.num_cached_tokens,
            "cache_read_input_tokens": processor.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": processor.num_output_tokens,
            "output_tokens_details": {"thinking_tokens": processor.num_reasoning_tokens},
        }


def _block_event(stage: str, block: Block, **fields: Json) -> Json:
    return {"type": f"content_block_{stage}", "index": block.index, **fields}


def _empty_block(block: Block) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": ""}
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.tool_name, "input": {}}
    return {"type": "thinking", "thinking": "", "signature": ""}


def _block_delta(block: Block, new_text: str) -> Json:
    if block.kind == "content":
        return {"type": "text_delta", "text": new_text}
    if block.kind == "call":
        return {"type": "input_json_delta", "partial_json": new_text}
    return {"type": "thinking_delta", "thinking": new_text}


def _tool_input(arguments: str) -> msgspec.Raw | Json:
    """Return a call's arguments as an object, which this API needs even if they were cut short."""
    try:
        if isinstance(parse_json(arguments, "input"), dict):
            return msgspec.Raw(arguments)  # Encoding them again could round a number.
        return {}
    except ApiError:
        return _finished_arguments(arguments)


def _finished_arguments(arguments: str) -> Json:
    """Keep the values that are whole, as Anthropic's SDK does with a stream that ends early."""
    try:
        value = pydantic_core.from_json(arguments, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
