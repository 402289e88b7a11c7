"""This module defines the body of a chat request. The other APIs translate theirs to it.

Class names and docstrings appear in /openapi.json.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from splitflash.router.protocol import limits
from splitflash.router.protocol.requests import (
    Body,
    CompletionRequest,
    GenerationRequest,
    JsonSchema,
    NumTopLogprobs,
)


class TextPart(Body):
    type: Literal["text"]
    text: str


class FunctionCall(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    id: str = ""
    function: FunctionCall


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = ""
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @property
    def text(self) -> str:
        """This is `content` as one string, with a line for each part."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part.text for part in self.content)


class Function(Body):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: Annotated[bool, Field(exclude=True)] = False  # A template is not shown this.


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[Tool], Field(max_length=limits.MAX_TOOLS)]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ReasoningSwitch(Body):
    effort: str | None = None
    enabled: bool | None = None


class ThinkingSwitch(Body):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: Annotated[int, Field(ge=0, lt=2**63)] | None = None


class ChatRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(fail_fast=True), Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0
    tools: Annotated[list[Tool], Field(max_length=limits.MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Annotated[
        dict[str, Any], Field(max_length=limits.MAX_TEMPLATE_VARIABLES)
    ] = {}
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    thinking_token_budget: Annotated[int, Field(ge=-1, lt=2**63)] = -1  # -1 is no limit.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    echo: Literal[False] = False
    # SGLang's clients, and those of several hosted APIs, control reasoning under these names.
    reasoning: ReasoningSwitch = ReasoningSwitch()
    thinking: ThinkingSwitch = ThinkingSwitch()

    @model_validator(mode="after")
    def _follow_reasoning_switches(self) -> Self:
        """Say what `reasoning` and `thinking` ask for in vLLM's fields, unless those are given."""
        is_off = self.reasoning.enabled is False or self.thinking.type == "disabled"
        if self.reasoning_effort is None:
            self.reasoning_effort = "none" if is_off else self.reasoning.effort
        if self.reasoning_effort is None and (self.reasoning.enabled or self.thinking.type):
            self.chat_template_kwargs = {"enable_thinking": True} | self.chat_template_kwargs
        if self.thinking_token_budget == -1 and self.thinking.budget_tokens is not None:
            self.thinking_token_budget = self.thinking.budget_tokens
        return self

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


RequestBody = ChatRequest | CompletionRequest
