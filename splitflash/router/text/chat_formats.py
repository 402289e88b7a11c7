"""This module describes how each family of models writes reasoning and tool calls.

A format is data: its markup, spelled exactly as the family's chat template writes it. The parser,
the grammar and the detection of a template's format all work from these strings.

Markup may have the placeholders `$name` (the tool), `$key` (a parameter) and `$id` (a call's id).
A marker is a bracketed word in markup, such as `<tool_call>` or `[ARGS]`. A tokenizer often has one
token for it.
"""

import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from functools import cache

from splitflash.config.schema import ToolFormat

MARKER = re.compile(r"<[^<>\s$]+>|\[/?[A-Z_]+\]")
PLACEHOLDER = re.compile(r"\$name|\$key|\$id")


@dataclass(frozen=True)
class Reasoning:
    """The model's reasoning stands between these two."""

    start: str
    end: str


@dataclass(frozen=True)
class JsonArguments:
    """The arguments are a JSON object."""


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument stands between `start` and `end`: a string as it is, other values as JSON."""

    start: str
    end: str
    end_may_be_missing: bool = False  # The family's models are known to leave it out at times.


@dataclass(frozen=True)
class BareKeyArguments:
    """The arguments are like compact JSON, but keys have no quotes and strings have no escapes."""

    quote: str


Arguments = JsonArguments | TaggedArguments | BareKeyArguments


@dataclass(frozen=True, kw_only=True)
class Calls:
    """A block of calls is `block_start`, `call_start`, the arguments, `call_end` and `block_end`.

    `block_start` begins with a marker, which is what tells a call from text.
    """

    block_start: str = ""
    call_start: str = ""
    arguments: Arguments = JsonArguments()
    call_end: str = ""
    block_end: str = ""
    separator: str = ""  # This stands between two calls.
    share_one_block: bool = False  # Otherwise each call has a block of its own.
    block_start_may_be_missing: bool = False  # The family's models are known to leave it out.

    @property
    def is_json_object(self) -> bool:
        """This says whether a call's name and arguments together are one JSON object."""
        return '{"name"' in self.call_start

    @property
    def begins_with_name(self) -> bool:
        return self.call_start.startswith("$name")


@dataclass(frozen=True, kw_only=True)
class Channels:
    """The answer is a series of messages, and each one's header says what it holds.

    Where a header has several spellings, the first is the template's, and models write them all.
    """

    reasoning_header: str
    preamble_header: str  # This is for text that comes before a call.
    answer_headers: tuple[str, ...]
    call_headers: tuple[str, ...]
    header_end: str = "<|message|>"
    message_end: str
    next_message: str = "<|start|>assistant"

    @property
    def reasoning(self) -> Reasoning:
        return Reasoning(self.reasoning_header, self.message_end + self.next_message)


@dataclass(frozen=True)
class ChatFormat:
    """Holds one family's markup. Without channels, the template decides how reasoning is marked."""

    name: ToolFormat
    calls: Calls
    channels: Channels | None = None


THINK = Reasoning("<think>", "</think>")
MISTRAL_THINK = Reasoning("[THINK]", "[/THINK]")
GEMMA_THOUGHT = Reasoning("<|channel>thought\n", "<channel|>")
REASONING_STYLES = (THINK, MISTRAL_THINK, GEMMA_THOUGHT)

HERMES = ChatFormat(
    "hermes",
    Calls(
        block_start="<tool_call>",
        call_start='\n{"name": "$name", "arguments": ',
        call_end="}\n",
        block_end="</tool_call>",
        separator="\n",
    ),
)

# With no marker, only an answer that begins with a call has any.
LLAMA3 = ChatFormat(
    "llama3",
    Calls(call_start='{"name": "$name", "parameters": ', call_end="}", separator="; "),
)

QWEN3_CODER = ChatFormat(
    "qwen3_coder",
    Calls(
        block_start="<tool_call>",
        call_start="\n<function=$name>\n",
        arguments=TaggedArguments(
            "<parameter=$key>\n", "\n</parameter>\n", end_may_be_missing=True
        ),
        call_end="</function>\n",
        block_end="</tool_call>",
        separator="\n",
        block_start_may_be_missing=True,
    ),
)

GLM_4_5 = ChatFormat(
    "glm",
    Calls(
        block_start="<tool_call>",
        call_start="$name\n",
        arguments=TaggedArguments("<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>\n"),
        block_end="</tool_call>",
        separator="\n",
    ),
)

GLM_4_7 = ChatFormat(
    "glm",
    Calls(
        block_start="<tool_call>",
        call_start="$name",
        arguments=TaggedArguments("<arg_key>$key</arg_key><arg_value>", "</arg_value>"),
        block_end="</tool_call>",
    ),
)

MINIMAX = ChatFormat(
    "minimax",
    Calls(
        block_start="<minimax:tool_call>",
        call_start='\n<invoke name="$name">\n',
        arguments=TaggedArguments('<parameter name="$key">', "</parameter>\n"),
        call_end="</invoke>",
        block_end="\n</minimax:tool_call>",
        share_one_block=True,
    ),
)

MISTRAL = ChatFormat("mistral", Calls(block_start="[TOOL_CALLS]", call_start="$name[ARGS]"))

MISTRAL_SMALL_3_2 = ChatFormat(
    "mistral", replace(MISTRAL.calls, call_start="$name[CALL_ID]$id[ARGS]")
)

MISTRAL_NEMO = ChatFormat(
    "mistral",
    Calls(
        block_start="[TOOL_CALLS][",
        call_start='{"name": "$name", "arguments": ',
        call_end=', "id": "$id"}',
        block_end="]",
        separator=", ",
        share_one_block=True,
    ),
)

GEMMA4 = ChatFormat(
    "gemma4",
    Calls(
        block_start="<|tool_call>",
        call_start="call:$name",
        arguments=BareKeyArguments(quote='<|"|>'),
        block_end="<tool_call|>",
        block_start_may_be_missing=True,
    ),
)

MUSE = ChatFormat(
    "muse",
    Calls(
        block_start="<atem:function_calls>",
        call_start='\n<atem:invoke name="$name">\n',
        arguments=TaggedArguments('<atem:parameter name="$key">', "</atem:parameter>\n"),
        call_end="</atem:invoke>",
        block_end="\n</atem:function_calls>",
        separator="<|eom|><|start|>assistant",
    ),
    Channels(
        reasoning_header=" to=self<|message|>",
        preamble_header=" to=commentary<|message|>",
        answer_headers=(" to=user<|message|>", "<|message|>"),
        call_headers=(" to=$name<|message|>",),
        message_end="<|eom|>",
    ),
)

# Only the header names the tool. gpt-oss has <|call|> as an EOS, and so makes one call a turn.
HARMONY = ChatFormat(
    "harmony",
    Calls(separator="<|call|><|start|>assistant"),
    Channels(
        reasoning_header="<|channel|>analysis<|message|>",
        preamble_header="<|channel|>commentary<|message|>",
        answer_headers=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
        ),
        call_headers=(
            " to=functions.$name<|channel|>commentary json<|message|>",
            " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>",
            "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
            "<|channel|>commentary to=functions.$name<|constrain|>json<|message|>",
            "<|channel|>analysis to=functions.$name code<|message|>",
        ),
        message_end="<|end|>",
    ),
)

# Of the formats that share a name, the first applies unless the template writes another.
CHAT_FORMATS = (
    HERMES,
    LLAMA3,
    QWEN3_CODER,
    GLM_4_5,
    GLM_4_7,
    MINIMAX,
    MISTRAL,
    MISTRAL_SMALL_3_2,
    MISTRAL_NEMO,
    GEMMA4,
    MUSE,
    HARMONY,
)


def first_marker(markup: str) -> str:
    """Return the first marker in some markup. Markup without one stands for itself."""
    match = MARKER.search(markup)
    return match[0] if match else markup.strip()


@cache
def all_markers(*descriptions: ChatFormat | Reasoning) -> frozenset[str]:
    """Return every marker in these descriptions' markup."""

    def find(value: object) -> Iterator[str]:
        if isinstance(value, str):
            yield from MARKER.findall(value)
        elif isinstance(value, tuple):
            for item in value:
                yield from find(item)

    return frozenset(find(tuple(map(astuple, descriptions))))
