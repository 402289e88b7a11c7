"""This module turns a format's markup into the regular expressions that the parser reads it with.

Models stray from their templates' spacing, so whitespace is optional between any two words of
markup. Every repeat is bounded, which bounds the text that the scanner holds back.

A model that follows a grammar leaves no markup out. So the patterns that repair such slips are used
only without one: they could read a call, or end a value, where the grammar saw plain text.
"""

from dataclasses import dataclass
from functools import cache

import regex

from splitflash.router.text import unquoted_text
from splitflash.router.text.chat_formats import (
    MARKER,
    PLACEHOLDER,
    Calls,
    Channels,
    ChatFormat,
    Reasoning,
    TaggedArguments,
    first_marker,
)
from splitflash.router.text.parsing.scanner import Pattern

_SPACE = r"\s{0,32}+"
_NEVER = "(?!)"
_PLACEHOLDER_SOURCES = {
    "$name": rf"(?P<name>{unquoted_text.TOOL_NAME}+)(?=[\s\S])",
    "$key": rf"(?P<key>{unquoted_text.KEY_IN_TAG}+)",
    "$id": r"[\w-]{1,64}+",
}
# A word of markup is a placeholder, a marker, or what lies between those, spaces and punctuation.
_WORD = regex.compile(rf"{PLACEHOLDER.pattern}|{MARKER.pattern}|[^\s${{}}\[\]<,:]+|<[^\s$]*|\S")


@dataclass(frozen=True)
class ReasoningPatterns:
    start: Pattern
    end: Pattern
    end_or_call: Pattern  # A call's marker is left unread, so its match is empty.


@dataclass(frozen=True)
class CallPatterns:
    trigger: Pattern  # This finds where a block may begin, and leaves it unread.
    first_call: Pattern
    unmarked_call: Pattern  # This is a first call that lacks the block's start.
    next_call: Pattern
    # A call that is one JSON object may have its keys in any order. These lead up to its "{".
    first_object: Pattern
    next_object: Pattern
    call_end: Pattern
    block_end: Pattern


@dataclass(frozen=True)
class TagPatterns:
    start: Pattern
    end: Pattern
    last_end: Pattern  # This is the end tag as the last text of the answer.
    padding: Pattern  # The template writes this before each value, and it is no part of the value.


@dataclass(frozen=True)
class ChannelPatterns:
    header: Pattern
    message_end: Pattern


@cache
def reasoning_patterns(reasoning: Reasoning, calls: Calls) -> ReasoningPatterns:
    end = _source(reasoning.end)
    return ReasoningPatterns(
        start=regex.compile(_source(reasoning.start)),
        end=regex.compile(end),
        end_or_call=regex.compile(f"{end}|(?={_block_marker(calls)})"),
    )


@cache
def call_patterns(calls: Calls, *, has_grammar: bool) -> CallPatterns:
    block_start = _source(calls.block_start) + _SPACE
    separator = f"{_SPACE}(?:{_source(calls.separator)})?+{_SPACE}"
    call_start = _source(calls.call_start)
    if not isinstance(calls.arguments, TaggedArguments):
        call_start += _SPACE + r"(?=\{)"
    object_start = r"(?=\{)" if calls.is_json_object else _NEVER
    # Any text could be a name, so a call that begins with one needs a block of its own.
    next_call = _NEVER if calls.begins_with_name else separator + call_start

    trigger = _block_marker(calls)
    unmarked_call = _NEVER
    if calls.block_start_may_be_missing and not has_grammar:
        trigger += r"|\n" + _source(calls.call_start.partition("$name")[0])
        unmarked_call = _SPACE + call_start

    # A model may leave out what stands before the last word, such as a call's id.
    call_end = _source(calls.call_end)
    if calls.call_end.endswith("}"):
        call_end = rf"\}}|{call_end}"
    return CallPatterns(
        trigger=regex.compile(f"(?={trigger})"),
        first_call=regex.compile(block_start + call_start),
        unmarked_call=regex.compile(unmarked_call),
        next_call=regex.compile(next_call),
        first_object=regex.compile(block_start + object_start),
        next_object=regex.compile(separator + object_start),
        call_end=regex.compile(f"{_SPACE}(?:{call_end})" if calls.call_end else _NEVER),
        block_end=regex.compile(_block_end_source(calls.block_end)),
    )


def _block_marker(calls: Calls) -> str:
    return regex.escape(first_marker(calls.block_start)) or _NEVER


def _block_end_source(block_end: str) -> str:
    if MARKER.search(block_end):
        # Before a marker, a little that the model wrote wrong is dropped, such as one "}" too many.
        return r"[^{<]{0,64}+" + _source(block_end)
    return _SPACE + _source(block_end) if block_end else _NEVER


@cache
def tag_patterns(calls: Calls, tags: TaggedArguments, *, has_grammar: bool) -> TagPatterns:
    loose_end_tag = (r"\n?" if tags.end.startswith("\n") else "") + _source(tags.end) + _SPACE
    end_tag = regex.escape(tags.end) if has_grammar else loose_end_tag

    # A value may hold the end tag as text, so the tag counts only before more markup.
    start_tag = _WORD.findall(tags.start)[0]
    closing_tags = MARKER.findall(calls.call_end + calls.block_end)
    following = "|".join(map(regex.escape, [start_tag, *closing_tags]))
    end = f"{end_tag}(?={following})"
    if tags.end_may_be_missing and not has_grammar:
        end += rf"|\n(?={_source(tags.start)}\n|{_source(calls.call_end + calls.block_end)})"
    return TagPatterns(
        start=regex.compile(_SPACE + _source(tags.start)),
        end=regex.compile(end),
        last_end=regex.compile(rf"{loose_end_tag}\Z"),
        padding=regex.compile(r"\n" if tags.start.endswith("\n") else _NEVER),
    )


@cache
def channel_patterns(chat_format: ChatFormat, channels: Channels) -> ChannelPatterns:
    header_end = regex.escape(channels.header_end)
    beginnings = rf"{_source(channels.next_message)}|<\|channel\|>|to=|{header_end}"
    message_ends = {channels.message_end, first_marker(chat_format.calls.separator)}
    return ChannelPatterns(
        header=regex.compile(rf"(?={beginnings})(?s:.{{0,400}}?){header_end}"),
        message_end=regex.compile("|".join(map(regex.escape, sorted(message_ends)))),
    )


def _source(markup: str) -> str:
    """Return a regular expression for markup, without any whitespace at its two ends."""
    words = _WORD.findall(markup)
    return _SPACE.join(_PLACEHOLDER_SOURCES.get(word) or regex.escape(word) for word in words)
