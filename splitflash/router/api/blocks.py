"""This module groups a message's parts into blocks: each run of reasoning or text, and each call.

The Responses API calls a block an output item, and the Messages API a content block.
"""

import io
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from splitflash.messages import FinishReason
from splitflash.router.text.message_parts import MessagePart
from splitflash.router.text.output_processor import ChoiceOutput


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "content", "call"]
    tool_name: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:24])
    is_cut_short: bool = False
    buffer: io.StringIO = field(default_factory=io.StringIO)

    @property
    def text(self) -> str:
        """This is the text so far. That of a call is its arguments."""
        return self.buffer.getvalue()


class BlockEvent(NamedTuple):
    kind: Literal["start", "delta", "end"]
    block: Block
    new_text: str = ""


class BlockSplitter:
    """Follows one message, and says where each of its blocks starts, grows and ends."""

    def __init__(self) -> None:
        self._open: Block | None = None
        self._num_blocks = 0

    def push(
        self, parts: list[MessagePart], finish_reason: FinishReason | None
    ) -> Iterator[BlockEvent]:
        for kind, text in parts:
            if kind == "tool_name":
                yield from self._start(Block(self._num_blocks, "call", tool_name=text))
                continue
            if kind != "tool_arguments" and (self._open is None or self._open.kind != kind):
                yield from self._start(Block(self._num_blocks, kind))
            assert self._open
            self._open.buffer.write(text)
            yield BlockEvent("delta", self._open, text)
        if finish_reason and self._open:
            self._open.is_cut_short = finish_reason == "length"
            yield BlockEvent("end", self._open)

    def _start(self, block: Block) -> Iterator[BlockEvent]:
        if self._open:
            yield BlockEvent("end", self._open)
        self._open = block
        self._num_blocks += 1
        yield BlockEvent("start", block)


def whole_blocks(output: ChoiceOutput) -> Iterator[Block]:
    """Yield the blocks of a message that has finished, and was not streamed."""
    events = BlockSplitter().push(output.parts, output.finish_reason)
    return (event.block for event in events if event.kind == "end")
