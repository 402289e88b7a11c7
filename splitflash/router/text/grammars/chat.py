"""This module writes the rules for a chat's whole answer: reasoning, then text, calls or a format.

Calls are demanded in the model's own markup, so that one parser reads forced and free calls.
"""

import json
import re

from splitflash.router.protocol.chat import Function
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text import unquoted_text
from splitflash.router.text.chat_formats import Channels, first_marker
from splitflash.router.text.chat_plan import ChatPlan
from splitflash.router.text.grammars.lark import ANY_TEXT, LarkBuilder, one_of, string
from splitflash.router.text.grammars.schema_rules import SchemaRules
from splitflash.router.text.schemas import Schema

_GAP = r"/\n{1,3}/"
_CALL_ID = "/[A-Za-z0-9]{9}/"
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_JSON_PIECE = re.compile(r'"(?:[^"\\]|\\.)*"|[:,] |.')


class ChatRules:
    """Writes the expression for all that a plan allows."""

    def __init__(self, lark: LarkBuilder, plan: ChatPlan) -> None:
        self._lark = lark
        self._plan = plan
        self._calls = plan.format.calls
        self._schemas = SchemaRules(lark, "tools")

    def whole_answer(self, answer_format: str | None) -> str:
        """`answer_format` is the expression for the request's schema, regex or the like."""
        if channels := self._plan.format.channels:
            return self._messages(channels, answer_format)

        if self._plan.must_call:
            answer = self._call_series()
        elif answer_format and self._plan.functions:
            answer = one_of([answer_format, self._call_series()])
        else:
            answer = answer_format or self._text_with_calls()
        return f"{self._reasoning(gap=f'{_GAP}?')} {answer}"

    def _messages(self, channels: Channels, answer_format: str | None) -> str:
        lark = self._lark
        text = answer_format or lark.text_without(channels.message_end)
        if self._plan.opening == "answer" and not self._plan.must_call:
            return text

        alternatives = []
        if not self._plan.must_call:
            alternatives.append(f"{one_of(map(lark.markup, channels.answer_headers))} {text}")
        if self._plan.functions:
            alternatives.append(self._call_series())
        answer = one_of(alternatives)

        to_next_message = lark.text_then(ANY_TEXT, channels.message_end + channels.next_message)
        if self._plan.opening == "answer":
            return f"{to_next_message} {answer}"
        if not answer_format and not self._plan.must_call:
            answer = f"({lark.markup(channels.preamble_header)} {to_next_message})? {answer}"
        return f"{self._reasoning(gap='')} {answer}"

    def _reasoning(self, gap: str) -> str:
        """Let a model that reasons think first, unless its prompt has closed the reasoning."""
        plan = self._plan
        if plan.opening == "reasoning":
            return f"{self._thought()} {gap}"
        if plan.opening == "answer":
            return ""
        if plan.format.channels and plan.max_reasoning_tokens == 0:
            return ""
        # GLM begins a new line first.
        starts = [plan.reasoning.start]
        if gap:
            starts.append("\n" + plan.reasoning.start)
        return f"({one_of(map(self._lark.markup, starts))} {self._thought()} {gap})?"

    def _thought(self) -> str:
        """Return the expression for reasoning, and the markup that ends it."""
        lark = self._lark
        end = self._plan.reasoning.end
        budget = self._plan.max_reasoning_tokens
        if budget is None:
            return lark.text_then(ANY_TEXT, end)
        if budget == 0:
            return lark.markup(end)
        # Only a terminal of its own can be cut short. So if the end is plain text, the thought has
        # to stop at its first character.
        is_token = lark.starts_with_token(end)
        text = lark.text_without(end if is_token else end[0])
        name = lark.new_name()
        lark.define(f"{name}[max_tokens={min(budget, 1 << 30)}]", text)
        return f"{name} {lark.markup(end)}"

    def _text_with_calls(self) -> str:
        """Return the expression for free text, in which each call must be a valid one."""
        lark = self._lark
        # The parser would take text that begins like this for reasoning, which has its own rule.
        reasoning_start = string(first_marker(self._plan.reasoning.start))
        text = lark.terminal(rf"{ANY_TEXT} & ~(/\s*/ {reasoning_start} {ANY_TEXT})")
        if not self._plan.functions:
            return text
        block_start = self._calls.block_start
        if not block_start:
            # The parser takes JSON that names a tool for a call, so free text may not be such JSON.
            names = one_of(string(json.dumps(name)) for name in self._plan.functions)
            text = lark.terminal(rf'{text} & ~(/\s*/ "{{" {ANY_TEXT} {names} {ANY_TEXT})')
            return one_of([text, self._call_series()])

        block = f"{lark.text_then(text, block_start)} {self._rest_of_block()}"
        last_text = lark.terminal(f"{text} & {lark.text_without(block_start)}")
        return f"({block}){'*' if self._plan.allows_parallel_calls else '?'} {last_text}"

    def _call_series(self) -> str:
        """Return the expression for one call or more, with nothing else between them."""
        calls = self._calls
        if channels := self._plan.format.channels:
            block = one_of(
                self._message_to(channels, function) for function in self._plan.functions.values()
            )
        else:
            block = f"{self._lark.markup(calls.block_start)} {self._rest_of_block()}"
        # Llama 3, which has neither markers nor headers, makes one call a turn.
        has_several_blocks = (calls.block_start or channels) and not calls.share_one_block
        return self._series(block) if has_several_blocks else block

    def _series(self, expression: str) -> str:
        if not self._plan.allows_parallel_calls:
            return expression
        rule = self._lark.rule(expression)
        return f"{rule} ({self._lark.markup(self._calls.separator)} {rule})*"

    def _rest_of_block(self) -> str:
        call = one_of(map(self._call, self._plan.functions.values()))
        body = self._series(call) if self._calls.share_one_block else call
        return f"{body} {self._lark.markup(self._calls.block_end)}"

    def _message_to(self, channels: Channels, function: Function) -> str:
        lark = self._lark
        name = string(function.name)
        header = one_of(lark.markup(each, name=name) for each in channels.call_headers)
        block_start = lark.markup(self._calls.block_start)
        return f"{header} {block_start} {self._call(function)} {lark.markup(self._calls.block_end)}"

    def _call(self, function: Function) -> str:
        lark = self._lark
        calls = self._calls
        name = function.name
        if calls.is_json_object:
            name = json.dumps(name, ensure_ascii=False)[1:-1]
        else:
            self._check_unquoted_name(name)
        if calls.block_start or self._plan.format.channels or not self._plan.has_answer_format:
            start = lark.markup(calls.call_start, name=string(name), id=_CALL_ID)
        else:
            # An answer in JSON may begin alike, so the terminals must end where those of JSON do.
            pieces = _JSON_PIECE.findall(calls.call_start.replace("$name", name))
            start = " ".join(map(string, pieces))
        return f"{start} {self._arguments(function)} {lark.markup(calls.call_end, id=_CALL_ID)}"

    def _check_unquoted_name(self, name: str) -> None:
        """Refuse a name that the parser would not find again in the call."""
        fits = unquoted_text.fits(name, unquoted_text.TOOL_NAME)
        if channels := self._plan.format.channels:
            header = channels.call_headers[0].replace("$name", name)
            taken = (channels.reasoning_header, channels.preamble_header, *channels.answer_headers)
            fits = fits and name.split() == [name] and header not in taken
        if not fits:
            raise ApiError(f"This model's calls cannot name the tool {name!r}.", "tools")

    def _arguments(self, function: Function) -> str:
        """A tool that is not strict has its schema followed only if a call is forced."""
        schema: Schema = {"type": "object"}
        if function.strict or self._plan.must_call:
            # Arguments are an object, even if the schema says "dict", as many do.
            schema = (function.parameters or _NO_ARGUMENTS) | schema
        return self._schemas.rule(schema, self._calls.arguments, is_strict=function.strict)
