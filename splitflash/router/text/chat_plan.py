"""This module decides what a chat's answer may hold. The grammar and the parser both follow it."""

from dataclasses import dataclass, field
from typing import Literal

from splitflash.router.protocol.chat import AllowedToolsChoice, ChatRequest, Function, Tool
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.chat_formats import ChatFormat, Reasoning, first_marker
from splitflash.router.text.chat_template import ChatTemplate

# The prompt leaves it to the model whether to reason, or has begun the reasoning, or the answer.
Opening = Literal["undecided", "reasoning", "answer"]


@dataclass(frozen=True, kw_only=True)
class ChatPlan:
    """Says where the prompt leaves off, and what the model may write from there."""

    format: ChatFormat
    reasoning: Reasoning
    opening: Opening = "undecided"
    max_reasoning_tokens: int | None = None
    functions: dict[str, Function] = field(default_factory=dict)  # These may be called.
    has_other_tools: bool = False  # The prompt lists tools that may not be called.
    must_call: bool = False
    allows_parallel_calls: bool = True
    has_answer_format: bool = False  # The request has a schema, a regex or the like.

    @property
    def has_strict_tool(self) -> bool:
        return any(function.strict for function in self.functions.values())

    @property
    def needs_grammar(self) -> bool:
        """This says whether the chat asks for anything that a model could get wrong by itself."""
        return (
            self.has_answer_format
            or self.must_call
            or self.has_strict_tool
            or (self.has_other_tools and bool(self.functions))
            or self.max_reasoning_tokens is not None
        )


def plan_chat(
    template: ChatTemplate, body: ChatRequest, prompt: str, *, has_answer_format: bool
) -> ChatPlan:
    """Return the plan for a request, or refuse a `tool_choice` that cannot be met."""
    functions, must_call = _callable_functions(body)
    opening = _find_opening(template, body, prompt)
    return ChatPlan(
        format=template.format,
        reasoning=template.reasoning,
        opening=opening,
        max_reasoning_tokens=None if opening == "answer" else _reasoning_budget(body),
        functions=functions,
        has_other_tools=len(functions) < len({tool.function.name for tool in body.tools}),
        must_call=must_call,
        allows_parallel_calls=body.parallel_tool_calls and not isinstance(body.tool_choice, Tool),
        has_answer_format=has_answer_format and not must_call,
    )


def _callable_functions(body: ChatRequest) -> tuple[dict[str, Function], bool]:
    """Return the functions that the model may call by name, and whether it must call one."""
    functions: dict[str, Function] = {}
    for tool in body.tools:
        functions.setdefault(tool.function.name, tool.function)

    choice = body.tool_choice
    if isinstance(choice, Tool):
        names, must_call = [choice.function.name], True
    elif isinstance(choice, AllowedToolsChoice):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        must_call = choice.allowed_tools.mode == "required"
    else:
        names = [] if choice == "none" else list(functions)
        must_call = choice == "required"

    if (must_call and not names) or not functions.keys() >= set(names):
        message = "tool_choice asks for a function that is not among the tools."
        raise ApiError(message, "tool_choice")
    return {name: functions[name] for name in names}, must_call


def _find_opening(template: ChatTemplate, body: ChatRequest, prompt: str) -> Opening:
    reasoning = template.reasoning
    start = reasoning.start.strip()
    prompt = prompt.rstrip()
    if prompt.endswith(start):
        return "reasoning"
    if body.continue_final_message:
        begun = body.messages[-1].text
        is_open = begun.rfind(start) > begun.rfind(first_marker(reasoning.end))
        if is_open or not begun.strip():
            return "reasoning" if is_open else _opening_after(template, prompt)
        return "answer"
    return _opening_after(template, prompt)


def _opening_after(template: ChatTemplate, prompt: str) -> Opening:
    """Return the opening after a prompt that has not begun the reasoning."""
    if channels := template.format.channels:
        return "answer" if prompt.endswith(channels.header_end) else "undecided"
    if not template.can_reason or prompt.endswith(template.reasoning.end):
        return "answer"
    return "undecided"


def _reasoning_budget(body: ChatRequest) -> int | None:
    """Some templates have no switch for reasoning, so an effort of "none" is a budget too."""
    if body.reasoning_effort == "none":
        return 0
    return None if body.thinking_token_budget < 0 else body.thinking_token_budget
