"""This module builds the reply of Anthropic's Messages API, whole or as events."""

from collections.abc import Iterator
from typing import Any

from splitflash.router.api.blocks import Block, BlockSplitter, whole_blocks
from splitflash.router.api.fragments import deferred_array, encode_items
from splitflash.router.api.tool_input import ToolInputStream, whole_tool_input
from splitflash.router.protocol.anthropic.signatures import PLAIN_SIGNATURE, signature_carrying
from splitflash.router.protocol.anthropic.to_chat import MessagesChat
from splitflash.router.protocol.errors import ApiError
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
        self._tool_input: ToolInputStream | None = None  # This is that of the latest call.
        self._common_fields = {
            "id": request.id,
            "type": "message",
            "role": "assistant",
            "model": model.name,
        }

    def whole_reply(self) -> Json:
        (choice,) = self._processor.choices
        output = choice.output
        has_called = any(part.kind == "tool_name" for part in output.parts)
        blocks = (encode_items([self._whole_block(block)]) for block in whole_blocks(output))
        message = {"content": deferred_array(blocks), "usage": self._usage()}
        return self._common_fields | message | self._stop(output, has_called=has_called)

    def chunks(self, delta: ChoiceDelta) -> Iterator[Json]:
        if not self._has_started:
            # This waits for the first token, which tells how much of the prompt was cached.
            self._has_started = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            message = self._common_fields | empty | {"usage": self._usage()}
            yield {"type": "message_start", "message": message}
        for kind, block, new_text in self._splitter.push(delta.parts, delta.finish_reason):
            if kind == "start":
                yield self._start_block(block)
            elif kind == "delta":
                yield from self._continue_block(block, new_text)
            else:
                yield from self._end_block(block)
        if delta.finish_reason:
            stop = self._stop(delta, has_called=self._tool_input is not None)
            yield {"type": "message_delta", "delta": stop, "usage": self._usage()}
            yield {"type": "message_stop"}

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def _start_block(self, block: Block) -> Json:
        if block.kind == "call":
            self._tool_input = ToolInputStream(block)
        return _block_event("start", block, content_block=_empty_block(block))

    def _continue_block(self, block: Block, new_text: str) -> Iterator[Json]:
        if block.kind == "call":
            yield from self._release_tool_input(block, has_ended=False)
        elif block.kind == "content":
            yield _delta_event(block, type="text_delta", text=new_text)
        elif self._body.omits_thinking:
            yield {"type": "ping"}  # A client or a proxy would give up on a long silence.
        else:
            yield _delta_event(block, type="thinking_delta", thinking=new_text)

    def _end_block(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield from self._release_tool_input(block, has_ended=True)
        elif block.kind == "reasoning":
            yield _delta_event(block, type="signature_delta", signature=self._signature(block))
        yield _block_event("stop", block)

    def _release_tool_input(self, call: Block, *, has_ended: bool) -> Iterator[Json]:
        assert self._tool_input
        if new_text := self._tool_input.release(has_ended=has_ended):
            yield _delta_event(call, type="input_json_delta", partial_json=new_text)

    def _whole_block(self, block: Block) -> Json:
        if block.kind == "content":
            return _empty_block(block) | {"text": block.text}
        if block.kind == "call":
            return _empty_block(block) | {"input": whole_tool_input(block.text)}
        thinking = "" if self._body.omits_thinking else block.text
        return _empty_block(block) | {"thinking": thinking, "signature": self._signature(block)}

    def _signature(self, block: Block) -> str:
        return signature_carrying(block.text) if self._body.omits_thinking else PLAIN_SIGNATURE

    def _stop(self, output: ChoiceDelta | ChoiceOutput, *, has_called: bool) -> Json:
        if output.finish_reason == "length":
            has_used_all = self._processor.num_output_tokens == self._body.requested_max_tokens
            reason = "max_tokens" if has_used_all else "model_context_window_exceeded"
        elif has_called:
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


def _delta_event(block: Block, **delta: str) -> Json:
    return _block_event("delta", block, delta=delta)


def _empty_block(block: Block) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": ""}
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.tool_name, "input": {}}
    return {"type": "thinking", "thinking": "", "signature": ""}
