"""This module defines the bodies of POST /v1/messages and /v1/messages/count_tokens.

Class names and docstrings appear in /openapi.json.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from splitflash.router.protocol import limits
from splitflash.router.protocol.requests import Body, JsonSchema, StopString
from splitflash.router.protocol.translation import (
    Items,
    OneAnswerBody,
    ToolName,
    by_type,
    refused,
)

_STATELESS = "This server stores nothing, so send the whole conversation in `messages`"
_NO_SERVER_TOOLS = "Only tools with an input_schema of their own can be called"
_TEXT_ONLY = "Only text is read. "


class TextBlock(Body):
    type: Literal["text"]
    text: str


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: ToolName
    input: dict[str, Any]


class ToolReferenceBlock(Body):
    """A client's search for tools answers with these. The model is shown every tool anyway."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


ResultBlock = TextBlock | ToolReferenceBlock


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[ResultBlock, by_type(ResultBlock, hint=_TEXT_ONLY)]] = ""
    is_error: bool = False


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock


class Turn(Body):
    role: Literal["system", "user", "assistant"]
    content: str | Items[Annotated[ContentBlock, by_type(ContentBlock, hint=_TEXT_ONLY)]]


class ClientTool(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: JsonSchema
    input_examples: Items[dict[str, Any]] = []
    strict: bool = False


class ToolMode(Body):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class ForcedTool(Body):
    type: Literal["tool"]
    name: ToolName
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: JsonSchema = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None
    task_budget: Annotated[None, refused("Use max_tokens")] = None


class KeepThinking(Body):
    """Claude Code sends this edit, which clears nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Annotated[None, refused("Leave those blocks out", "all", {"type": "all"})] = None


class ContextManagement(Body):
    edits: Items[Annotated[KeepThinking, by_type(KeepThinking)]] = []


class CountTokensRequest(OneAnswerBody):
    own_field_names: ClassVar[dict[str, str]] = {
        "prompt": "messages",
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
        "thinking_token_budget": "thinking.budget_tokens",
    }

    container: Annotated[None, refused(_NO_SERVER_TOOLS)] = None
    mcp_servers: Annotated[None, refused(_NO_SERVER_TOOLS, [])] = None
    thread: Annotated[None, refused(_STATELESS)] = None
    resumption: Annotated[None, refused(_STATELESS)] = None
    compaction: Annotated[None, refused("Shorten `messages` yourself")] = None
    context_management: ContextManagement | None = None

    messages: Annotated[Items[Turn], Field(min_length=1)]
    system: str | Items[Annotated[TextBlock, by_type(TextBlock)]] = ""
    max_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    stop_sequences: Annotated[list[StopString], Field(max_length=limits.MAX_STOP_STRINGS)] = []
    tools: Annotated[
        Items[
            Annotated[
                ClientTool, by_type(ClientTool, default="custom", hint=f"{_NO_SERVER_TOOLS}. ")
            ]
        ],
        Field(max_length=limits.MAX_TOOLS),
    ] = []
    tool_choice: Annotated[ToolMode | ForcedTool, by_type(ToolMode | ForcedTool)] = ToolMode(
        type="auto"
    )
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # This is the beta's name for output_config.format.


class MessagesRequest(CountTokensRequest):
    max_tokens: Annotated[int, Field(ge=1, lt=2**63)]
