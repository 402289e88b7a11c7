"""This module renders a chat request's messages and tools as the text of a prompt."""

import json
from typing import Any

from splitflash.config.schema import ToolFormat
from splitflash.router.protocol import limits
from splitflash.router.protocol.chat import ChatRequest, Message, ToolCall
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.json_size import count_json_values, too_many_values
from splitflash.router.protocol.parsing import parse_json
from splitflash.router.text.markers import TOOL_CALL_SYNTAX
from splitflash.router.text.tokenizer import Tokenizer

Json = dict[str, Any]


def render_chat_prompt(tokenizer: Tokenizer, body: ChatRequest) -> str:
    """Apply the model's chat template to the request."""
    tool_format = tokenizer.chat_template.tool_format
    _check_size_of_arguments(body.messages)
    messages = [_template_message(message) for message in body.messages]
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
    if not tokenizer.chat_template.renders_tools:
        # This template would silently drop tools, calls and results, so they become plain text.
        messages = [_with_tool_use_as_text(message, tool_format) for message in messages]
        if tools and body.tool_choice != "none":
            messages = _with_tools_in_system_message(messages, tools, tool_format)

    variables: Json = {}
    if body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
        variables["enable_thinking"] = body.reasoning_effort != "none"
    variables |= body.chat_template_kwargs

    return tokenizer.chat_template.render(
        messages,
        variables,
        tools=tools or None,
        add_generation_prompt=body.add_generation_prompt and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
    )


def _check_size_of_arguments(messages: list[Message]) -> None:
    """Bound the JSON in all earlier tool calls together. As strings, it has not been counted."""
    texts = [
        call.function.arguments
        for message in messages
        for call in message.tool_calls
        if isinstance(call.function.arguments, str)
    ]
    if texts and count_json_values("".join(texts).encode()) > limits.MAX_JSON_VALUES:
        raise too_many_values("The JSON in the tool calls' `arguments`", "messages")


def _template_message(message: Message) -> Json:
    """Convert a message to the form that Hugging Face chat templates expect."""
    fields: Json = {}
    if message.name is not None:
        fields["name"] = message.name
    if message.tool_call_id is not None:
        fields["tool_call_id"] = message.tool_call_id
    fields["role"] = "system" if message.role == "developer" else message.role
    fields["content"] = message.text
    if reasoning := message.reasoning_content or message.reasoning:
        fields["reasoning_content"] = reasoning
    if message.tool_calls:
        fields["tool_calls"] = [_template_tool_call(call) for call in message.tool_calls]
    return fields


def _template_tool_call(call: ToolCall) -> Json:
    """Convert a call. OpenAI sends its arguments as a JSON string, and templates want an object."""
    arguments = call.function.arguments or "{}"
    if isinstance(arguments, str):
        try:
            arguments = parse_json(arguments, "A tool call's `arguments`")
        except ApiError as error:
            raise ApiError(str(error), "messages") from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _with_tool_use_as_text(message: Json, tool_format: ToolFormat) -> Json:
    """Append a message's calls to its content, and turn a tool's result into a user's message."""
    paragraphs = [message["content"]] if message["content"] else []
    for call in message.get("tool_calls", []):
        function = call["function"]
        paragraphs.append(_tool_call_text(function["name"], function["arguments"], tool_format))
    content = "\n".join(paragraphs)
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
    return message | {"content": content}


def _with_tools_in_system_message(
    messages: list[Json], tools: list[Json], tool_format: ToolFormat
) -> list[Json]:
    """Describe the tools at the end of the system message, which is added if there is none."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = _tool_call_text("NAME", {"PARAMETER": "VALUE"}, tool_format)
    content = f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}"
    if messages[0]["role"] == "system":
        content = f"{messages[0]['content']}\n\n{content}"
        messages = messages[1:]
    return [{"role": "system", "content": content}, *messages]


def _tool_call_text(name: str, arguments: Any, tool_format: ToolFormat) -> str:
    syntax = TOOL_CALL_SYNTAX[tool_format]
    call_json = json.dumps({"name": name, syntax.arguments_key: arguments}, ensure_ascii=False)
    return syntax.prefix + call_json + syntax.suffix
