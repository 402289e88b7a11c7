"""This module defines the parts of an assistant's message, from which each API builds replies."""

import io
from typing import Literal, NamedTuple

PartKind = Literal["reasoning", "content", "tool_name", "tool_arguments"]


class MessagePart(NamedTuple):
    """Holds some text of the message. Parts come in the order in which the model wrote them.

    A `tool_name` is always whole, and begins a call. The `tool_arguments` after it join to that
    call's arguments: a JSON object, unless the answer was cut short or the model wrote it wrong.
    No part is empty.
    """

    kind: PartKind
    text: str


class JoinedParts:
    """Gathers a message's parts, and joins each run of one kind into one part."""

    def __init__(self) -> None:
        self._runs: list[tuple[PartKind, io.StringIO]] = []

    def extend(self, parts: list[MessagePart]) -> None:
        for kind, text in parts:
            if kind == "tool_name" or not self._runs or self._runs[-1][0] != kind:
                self._runs.append((kind, io.StringIO()))
            self._runs[-1][1].write(text)

    def to_list(self) -> list[MessagePart]:
        return [MessagePart(kind, text.getvalue()) for kind, text in self._runs]
