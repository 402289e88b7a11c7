"""This module defines the body of POST /v1/responses.

Class names and docstrings appear in /openapi.json.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from splitflash.router.protocol import limits
from splitflash.router.protocol.requests import Body, JsonSchema
from splitflash.router.protocol.translation import (
    Items,
    OneAnswerBody,
    ToolName,
    by_type,
    refused,
)

_STATELESS = "This server stores nothing, so send the whole conversation in `input`"
_NO_HOSTED_TOOLS = "This server runs no hosted tools. "


class InputText(Body):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class Refusal(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


ContentParts = Items[
    Annotated[InputText | Refusal, by_type(InputText | Refusal, hint="Only text is read. ")]
]


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | ContentParts
    status: str | None = None


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: ContentParts = []
    summary: ContentParts = []


class FunctionCallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: ToolName
    namespace: str | None = None
    arguments: str


class CustomCallItem(Body):
    type: Literal["custom_tool_call"]
    call_id: str
    name: ToolName
    namespace: str | None = None
    input: str


class CallOutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | ContentParts


def _refuse_reference(item: Any) -> Any:
    """Refuse an item that stands for a stored one. It may have no field but its id."""
    if isinstance(item, dict):
        is_bare_id = "id" in item and not item.get("type") and "role" not in item
        if is_bare_id or item.get("type") == "item_reference":
            raise ValueError(f"An item_reference is not supported. {_STATELESS}")
    return item


InputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem
InputItems = Items[
    Annotated[InputItem, by_type(InputItem, default="message"), BeforeValidator(_refuse_reference)]
]


class FunctionTool(Body):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool = False


class FreeText(Body):
    type: Literal["text"]


class InputGrammar(Body):
    """The model is shown this grammar, and is not held to it."""

    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Body):
    """This tool takes one text, and no JSON."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: Annotated[FreeText | InputGrammar, by_type(FreeText | InputGrammar)] | None = None


CallableTool = FunctionTool | CustomTool


class NamespaceTool(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[
        Items[Annotated[CallableTool, by_type(CallableTool)]], Field(max_length=limits.MAX_TOOLS)
    ]


AnyTool = CallableTool | NamespaceTool


class NamedTool(Body):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: str | None = None


class AllowedToolList(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[
        Items[Annotated[NamedTool, by_type(NamedTool, hint=_NO_HOSTED_TOOLS)]],
        Field(max_length=limits.MAX_TOOLS),
    ]


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    definition: JsonSchema = Field(alias="schema")
    strict: bool | None = None  # A schema is enforced either way.


class TextOptions(Body):
    format: Annotated[PlainFormat | SchemaFormat, by_type(PlainFormat | SchemaFormat)] = (
        PlainFormat(type="text")
    )
    verbosity: Annotated[None, refused("Ask for it in `instructions`", "medium")] = None


class ReasoningOptions(Body):
    effort: str | None = None
    mode: Annotated[None, refused("Use `effort`", "standard")] = None
    context: Annotated[None, refused("The chat template decides what it keeps", "auto")] = None


def _refuse_logprobs(name: str) -> str:
    """All else that `include` can name is about hosted tools or hidden reasoning."""
    if name == "message.output_text.logprobs":
        raise ValueError(f"{name} is not supported. /v1/chat/completions has logprobs")
    return name


class ResponsesRequest(OneAnswerBody):
    own_field_names: ClassVar[dict[str, str]] = {
        "messages": "input",
        "prompt": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    previous_response_id: Annotated[None, refused(_STATELESS)] = None
    conversation: Annotated[None, refused(_STATELESS)] = None
    prompt: Annotated[None, refused(_STATELESS)] = None
    background: Annotated[None, refused("Wait for the reply, or stream it", False)] = None
    context_management: Annotated[None, refused("Shorten `input` yourself", [])] = None
    moderation: Annotated[None, refused("This server has no moderation model")] = None

    input: str | Annotated[InputItems, Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    tools: Annotated[
        Items[Annotated[AnyTool, by_type(AnyTool, hint=_NO_HOSTED_TOOLS)]],
        Field(max_length=limits.MAX_TOOLS),
    ] = []
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedTool | AllowedToolList,
        by_type(NamedTool | AllowedToolList, hint=_NO_HOSTED_TOOLS),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Items[Annotated[str, AfterValidator(_refuse_logprobs)]] = []
    metadata: Annotated[dict[str, Any], Field(max_length=limits.MAX_METADATA_ENTRIES)] = {}
