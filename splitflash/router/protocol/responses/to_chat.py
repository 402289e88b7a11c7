"""This module translates a request of the Responses API to a chat request."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.responses.body import (
    AllowedToolList,
    CallableTool,
    CallOutputItem,
    CustomCallItem,
    CustomTool,
    FunctionCallItem,
    InputGrammar,
    InputText,
    MessageItem,
    NamedTool,
    NamespaceTool,
    ReasoningItem,
    Refusal,
    ResponsesRequest,
    SchemaFormat,
)
from splitflash.router.protocol.translation import History, TranslatedChat

Json = dict[str, Any]

# Models know only functions. So a custom tool becomes one, with its text in this argument.
CUSTOM_TOOL_ARGUMENT = "input"

_ECHOED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "text",
    "tool_choice",
    "tools",
}


class ToolOrigin(NamedTuple):
    """Says how the client knows one of the chat's functions."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class ResponsesChat(TranslatedChat):
    tool_origins: dict[str, ToolOrigin]  # These are by the function's name.
    # A response repeats these fields. They may be large, and so are encoded off the event loop.
    echoed_fields: dict[str, bytes]


def responses_to_chat(body: ResponsesRequest) -> ResponsesChat:
    history = _history(body)
    functions, tool_origins = _functions(body)
    last_item = body.input[-1] if isinstance(body.input, list) else None
    # As in vLLM, the model goes on with a last message that was cut short.
    is_cut_short = isinstance(last_item, MessageItem) and last_item.status == "incomplete"
    echoed = body.model_dump(include=_ECHOED_FIELDS, by_alias=True, exclude_none=True)
    return body.make_chat(
        ResponsesChat,
        messages=history.to_messages(),
        continue_final_message=(is_cut_short and history.ends_with_assistant_text()) or None,
        max_tokens=body.max_output_tokens,
        tools=[{"function": function} for function in functions],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=_response_format(body),
        reasoning_effort=body.reasoning.effort,
        tool_origins=tool_origins,
        echoed_fields={name: msgspec.json.encode(echoed.get(name)) for name in _ECHOED_FIELDS},
    )


def _history(body: ResponsesRequest) -> History:
    history = History()
    if body.instructions:
        history.add_text("system", [body.instructions])
    if isinstance(body.input, str):
        history.add_text("user", [body.input])
        return history
    for item in body.input:
        match item:
            case MessageItem():
                history.add_text(item.role, _texts(item.content))
            case ReasoningItem():
                history.add_reasoning(_texts(item.content or item.summary))
            case FunctionCallItem():
                history.add_call(item.call_id, _function_name(item), item.arguments)
            case CustomCallItem():
                arguments = {CUSTOM_TOOL_ARGUMENT: item.input}
                history.add_call(item.call_id, _function_name(item), arguments)
            case CallOutputItem():
                history.add_result(item.call_id, _texts(item.output))
    return history


def _texts(content: str | list[InputText | Refusal]) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content]


def _function_name(tool: ToolOrigin | NamedTool | FunctionCallItem | CustomCallItem) -> str:
    return f"{tool.namespace}__{tool.name}" if tool.namespace else tool.name


def _functions(body: ResponsesRequest) -> tuple[list[Json], dict[str, ToolOrigin]]:
    """Return a function for each tool, and the way back from each function's name."""
    functions = []
    origins: dict[str, ToolOrigin] = {}
    for tool, namespace, preface in _flat_tools(body):
        origin = ToolOrigin(tool.name, namespace, is_custom=isinstance(tool, CustomTool))
        name = _function_name(origin)
        if origins.setdefault(name, origin) != origin:
            raise ApiError(f"tools: Two tools have the name {name!r}.", "tools")
        description = "\n\n".join(filter(None, [preface, tool.description])) or None
        function: Json = {"name": name, "description": description}
        if isinstance(tool, CustomTool):
            function |= {"parameters": _custom_tool_parameters(tool), "strict": True}
        else:
            function |= {"parameters": tool.parameters, "strict": tool.strict}
        functions.append(function)
    return functions, origins


def _flat_tools(body: ResponsesRequest) -> Iterator[tuple[CallableTool, str | None, str]]:
    """Yield each tool and its namespace. The first in a namespace gets that one's description."""
    for tool in body.tools:
        if isinstance(tool, NamespaceTool):
            for position, member in enumerate(tool.tools):
                yield member, tool.name, tool.description if position == 0 else ""
        else:
            yield tool, None, ""


def _custom_tool_parameters(tool: CustomTool) -> Json:
    text = {"type": "string"}
    if isinstance(tool.format, InputGrammar):
        text["description"] = f"Text in this {tool.format.syntax} form:\n{tool.format.definition}"
    return {
        "type": "object",
        "properties": {CUSTOM_TOOL_ARGUMENT: text},
        "required": [CUSTOM_TOOL_ARGUMENT],
        "additionalProperties": False,
    }


def _tool_choice(choice: str | NamedTool | AllowedToolList) -> str | Json:
    if isinstance(choice, NamedTool):
        return {"function": {"name": _function_name(choice)}}
    if isinstance(choice, AllowedToolList):
        tools = [_tool_choice(tool) for tool in choice.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}
    return choice


def _response_format(body: ResponsesRequest) -> Json | None:
    text_format = body.text.format
    if isinstance(text_format, SchemaFormat):
        return {"type": "json_schema", "json_schema": {"schema": text_format.definition}}
    return {"type": "json_object"} if text_format.type == "json_object" else None
