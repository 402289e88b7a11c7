"""This module builds the reply of the Responses API, whole or as events."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import pydantic_core

from splitflash.router.api.blocks import Block, BlockSplitter, whole_blocks
from splitflash.router.api.fragments import deferred_array, deferred_json, encode_items
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.responses.to_chat import (
    CUSTOM_TOOL_ARGUMENT,
    ResponsesChat,
    ToolOrigin,
)
from splitflash.router.text.input_processor import PreparedRequest
from splitflash.router.text.output_processor import ChoiceDelta, OutputProcessor
from splitflash.router.text.served_model import ServedModel

Json = dict[str, Any]

# Each type of item has the prefix of its id, the family of its events, and its text's field.
_ITEM_TYPES = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}


class ResponsesReply:
    """Shapes one chat answer into a response and its output items."""

    names_events = True

    def __init__(
        self, model: ServedModel, request: PreparedRequest, processor: OutputProcessor
    ) -> None:
        assert isinstance(request.body, ResponsesChat)
        self._body = request.body
        self._processor = processor
        self._splitter = BlockSplitter()
        self._encoded_items: list[bytes] = []  # The last event repeats all those that have ended.
        self._sequence_numbers = itertools.count()
        self._has_started = False
        given = request.body.model_dump(include={"temperature", "top_p"}, exclude_unset=True)
        sampling = model.default_sampling | given
        self._common_fields = {
            "id": request.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "temperature": sampling["temperature"],
            "top_p": sampling["top_p"],
            "background": False,
            "store": False,
            "previous_response_id": None,
            "truncation": "disabled",
        }

    def whole_reply(self) -> Json:
        (choice,) = self._processor.choices
        items = (encode_items([self._ended_item(block)]) for block in whole_blocks(choice.output))
        return self._finished_response(items, choice.output.finish_reason)

    def chunks(self, delta: ChoiceDelta) -> Iterator[Json]:
        yield from self._start_once()
        for kind, block, new_text in self._splitter.push(delta.parts, delta.finish_reason):
            if kind == "start":
                yield from self._start_item(block)
            elif kind == "end":
                yield from self._end_item(block)
            elif self._item_type(block) != "custom_tool_call":  # Its text is inside the arguments.
                yield self._text_event(block, "delta", delta=new_text)
        if delta.finish_reason:
            response = self._finished_response(self._encoded_items, delta.finish_reason)
            yield self._event(f"response.{response['status']}", response=response)

    def error_chunks(self, error: ApiError) -> Iterator[Json]:
        """Yield both of the API's events for a failure, since each client heeds only one."""
        yield from self._start_once()
        details = error.body()["error"]
        # The API's reference has the details at the top, and OpenAI's SDK looks under `error`.
        yield self._event(
            "error", code=error.code, message=str(error), param=error.param, error=details
        )
        response = self._response("failed", self._encoded_items)
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response["error"] = {"code": code, "message": str(error)}
        yield self._event("response.failed", response=response)

    def _response(self, status: str, encoded_items: Iterable[bytes]) -> Json:
        echoed = {name: deferred_json(value) for name, value in self._body.echoed_fields.items()}
        return self._common_fields | {
            "status": status,
            "output": deferred_array(encoded_items),
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **echoed,
        }

    def _finished_response(self, encoded_items: Iterable[bytes], finish_reason: str | None) -> Json:
        if finish_reason == "length":
            response = self._response("incomplete", encoded_items)
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response = self._response("completed", encoded_items)
            response["completed_at"] = int(time.time())
        processor = self._processor
        response["usage"] = {
            "input_tokens": processor.num_prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": processor.num_cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": processor.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": processor.num_reasoning_tokens},
            "total_tokens": processor.num_prompt_tokens + processor.num_output_tokens,
        }
        return response

    def _start_once(self) -> Iterator[Json]:
        if not self._has_started:
            self._has_started = True
            for name in ("response.created", "response.in_progress"):
                yield self._event(name, response=self._response("in_progress", []))

    def _start_item(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress", text="")
        if block.kind != "call":
            item["content"] = []
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            part = _content_part(block, text="")
            yield self._event("response.content_part.added", **self._place(block), part=part)

    def _end_item(self, block: Block) -> Iterator[Json]:
        item = self._ended_item(block)
        self._encoded_items.append(encode_items([item]))
        if block.kind == "call":
            _, _, text_field = _ITEM_TYPES[item["type"]]
            if item["type"] == "custom_tool_call":
                yield self._text_event(block, "delta", delta=item[text_field])
            done = {"name": item["name"], text_field: item[text_field]}
            yield self._text_event(block, "done", **done)
        else:
            (part,) = item["content"]
            yield self._text_event(block, "done", text=part["text"])
            yield self._event("response.content_part.done", **self._place(block), part=part)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _text_event(self, block: Block, stage: str, **fields: Any) -> Json:
        _, family, _ = _ITEM_TYPES[self._item_type(block)]
        if block.kind == "content":
            fields["logprobs"] = []
        return self._event(f"{family}.{stage}", **self._place(block), **fields)

    def _event(self, event_type: str, /, **fields: Any) -> Json:
        return {"type": event_type, "sequence_number": next(self._sequence_numbers), **fields}

    def _place(self, block: Block) -> Json:
        """Return the fields by which an event says where its text belongs."""
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _ended_item(self, block: Block) -> Json:
        return self._item(block, "incomplete" if block.is_cut_short else "completed", block.text)

    def _item(self, block: Block, status: str, text: str) -> Json:
        item: Json = {"type": self._item_type(block), "id": self._item_id(block), "status": status}
        if block.kind == "reasoning":
            return item | {"summary": [], "content": [_content_part(block, text)]}
        if block.kind == "content":
            return item | {"role": "assistant", "content": [_content_part(block, text)]}
        tool = self._tool(block)
        item |= {"call_id": f"call_{block.id}", "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        return item | ({"input": _custom_input(text)} if tool.is_custom else {"arguments": text})

    def _item_id(self, block: Block) -> str:
        prefix, _, _ = _ITEM_TYPES[self._item_type(block)]
        return f"{prefix}_{block.id}"

    def _item_type(self, block: Block) -> str:
        if block.kind == "call":
            return "custom_tool_call" if self._tool(block).is_custom else "function_call"
        return "reasoning" if block.kind == "reasoning" else "message"

    def _tool(self, block: Block) -> ToolOrigin:
        # A model may call a tool that it was never given.
        return self._body.tool_origins.get(block.tool_name) or ToolOrigin(block.tool_name)


def _content_part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str:
    """Return the text in a custom tool's arguments, as far as it goes."""
    try:
        text = pydantic_core.from_json(arguments, allow_partial="trailing-strings")
        text = text[CUSTOM_TOOL_ARGUMENT]
    except (ValueError, KeyError, TypeError):
        return ""
    return text if isinstance(text, str) else ""
