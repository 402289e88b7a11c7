"""Models mark their reasoning and their tool calls with these strings."""

from dataclasses import dataclass

from splitflash.config.schema import ToolFormat

THINK_START = "<think>"
THINK_END = "</think>"
TOOL_CALL_START = "<tool_call>"
TOOL_CALL_END = "</tool_call>"
MARKERS = (THINK_START, THINK_END, TOOL_CALL_START, TOOL_CALL_END)


@dataclass(frozen=True)
class ToolCallSyntax:
    """A model writes a call as `prefix`, `{"name": ..., arguments_key: ...}` and `suffix`."""

    prefix: str
    arguments_key: str
    suffix: str


TOOL_CALL_SYNTAX: dict[ToolFormat, ToolCallSyntax] = {
    "hermes": ToolCallSyntax(
        prefix=f"{TOOL_CALL_START}\n", arguments_key="arguments", suffix=f"\n{TOOL_CALL_END}"
    ),
    "llama3": ToolCallSyntax(prefix="", arguments_key="parameters", suffix=""),
}


def partial_match_length(text: str, marker: str) -> int:
    """Return the length of the longest end of `text` that more text could complete to `marker`.

    A stream holds that many characters back, until it knows whether they are the marker.
    """
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0:
        if marker.startswith(text[start:]):
            return len(text) - start
        start = text.find(marker[0], start + 1)
    return 0
