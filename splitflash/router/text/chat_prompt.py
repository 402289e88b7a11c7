"""This module renders a chat request's messages and tools as the text of a prompt.

Templates are strict in different ways, so a chat is first reshaped to what this one accepts.
"""

import hashlib
import json
from itertools import groupby
from typing import Any

from splitflash.router.protocol import limits
from splitflash.router.protocol.chat import ChatRequest, Message, ToolCall
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.json_size import count_json_values, too_many_values
from splitflash.router.protocol.parsing import parse_json
from splitflash.router.text.call_writer import write_call
from splitflash.router.text.chat_formats import MISTRAL_THINK, ChatFormat
from splitflash.router.text.chat_template import ChatTemplate
from splitflash.router.text.tokenizer import Tokenizer

Json = dict[str, Any]

_FUNCTION_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}


def render_chat_prompt(tokenizer: Tokenizer, body: ChatRequest) -> str:
    """Apply the model's chat template to the request."""
    template = tokenizer.chat_template
    _check_size_of_arguments(body.messages)
    messages = [_template_message(message) for message in body.messages]
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
    if template.renders_tools and not template.accepts_bare_tools:
        tools = [tool | {"function": _FUNCTION_DEFAULTS | tool["function"]} for tool in tools]

    messages = _fit_tool_use(template, messages)
    if tools and not template.renders_tools and body.tool_choice != "none":
        messages = _with_tools_in_system_message(messages, tools, template.format)
    messages = _fit_roles(template, messages)
    messages = [_fit_to_family(template, message) for message in messages]

    return template.render(
        messages,
        _template_variables(body),
        tools=tools or None,
        add_generation_prompt=body.add_generation_prompt and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
    )


def _template_variables(body: ChatRequest) -> Json:
    """Say `reasoning_effort` in the words of every family. A template ignores those of others."""
    variables: Json = {}
    if body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
        variables["reasoning_strength"] = body.reasoning_effort
        variables["enable_thinking"] = body.reasoning_effort != "none"
        variables["disable_reasoning"] = body.reasoning_effort == "none"
    return variables | body.chat_template_kwargs


def _check_size_of_arguments(messages: list[Message]) -> None:
    """Bound the JSON in all earlier tool calls together. As strings, it has not been counted."""
    texts = [
        call.function.arguments
        for message in messages
        for call in message.tool_calls
        if isinstance(call.function.arguments, str)
    ]
    if sum(map(len, texts)) <= limits.MAX_JSON_VALUES:
        return
    # Each is counted by itself, since one that was cut inside a string would hide the next.
    if sum(count_json_values(text.encode()) for text in texts) > limits.MAX_JSON_VALUES:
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
    arguments = call.function.arguments or "{}"
    if isinstance(arguments, str):
        arguments = _parse_arguments(arguments)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _parse_arguments(text: str) -> Json:
    """Return the object that templates want. A call that was cut short or wrong keeps its text."""
    try:
        arguments = parse_json(text, "arguments")
    except ApiError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"invalid_json": text}


def _fit_tool_use(template: ChatTemplate, messages: list[Json]) -> list[Json]:
    """Reshape the calls and results that the template would drop or refuse."""
    if not template.renders_calls:
        messages = [_with_calls_as_text(message, template.format) for message in messages]
        return messages if template.renders_tools else list(map(_with_result_as_text, messages))
    if not template.renders_parallel_calls:
        return _with_one_call_a_message(messages)
    return messages


def _with_calls_as_text(message: Json, chat_format: ChatFormat) -> Json:
    paragraphs = [message["content"]] if message["content"] else []
    for call in message.pop("tool_calls", []):
        function = call["function"]
        paragraphs.append(write_call(chat_format, function["name"], function["arguments"]))
    return message | {"content": "\n".join(paragraphs)}


def _with_result_as_text(message: Json) -> Json:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def _with_one_call_a_message(messages: list[Json]) -> list[Json]:
    """Turn parallel calls into one call after another, each followed by its result."""
    turns: list[list[Json]] = []  # A turn is a message, and the tools' results that follow it.
    for message in messages:
        if message["role"] != "tool" or not turns:
            turns.append([])
        turns[-1].append(message)

    reshaped = []
    for message, *results in turns:
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            reshaped += [message, *results]
            continue
        positions = {call["id"]: position for position, call in enumerate(calls)}
        exchanges = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
        exchanges[0] = [message | {"tool_calls": calls[:1]}]
        for position, result in enumerate(results):
            if len(positions) == len(calls):  # Only distinct ids say whose result this is.
                position = positions.get(result.get("tool_call_id"), position)
            exchanges[min(position, len(calls) - 1)].append(result)
        reshaped += [each for exchange in exchanges for each in exchange]
    return reshaped


def _with_tools_in_system_message(
    messages: list[Json], tools: list[Json], chat_format: ChatFormat
) -> list[Json]:
    """Describe the tools at the end of the system message, which is added if there is none."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = write_call(chat_format, "NAME", {"PARAMETER": "VALUE"})
    content = f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}"
    if messages[0]["role"] == "system":
        content = f"{messages[0]['content']}\n\n{content}"
        messages = messages[1:]
    return [{"role": "system", "content": content}, *messages]


def _fit_roles(template: ChatTemplate, messages: list[Json]) -> list[Json]:
    """Reshape an order of roles that the template would refuse, or in part leave out."""
    if not template.renders_later_system_messages:
        first, *rest = _join_repeated(messages, "system")
        # Such a message stays in its place, so that the prompt before it stays a cached prefix.
        rest = [each | {"role": "user"} if each["role"] == "system" else each for each in rest]
        messages = [first, *rest]
    if not template.accepts_repeated_roles:
        messages = _join_repeated(messages, "user")
    return messages


def _join_repeated(messages: list[Json], role: str) -> list[Json]:
    """Make one message of each run of messages in this role."""
    joined = []
    for run_role, group in groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        if run_role == role:
            run = [run[0] | {"content": "\n\n".join(message["content"] for message in run)}]
        joined += run
    return joined


def _fit_to_family(template: ChatTemplate, message: Json) -> Json:
    """Put a message's reasoning and ids where this family's template looks for them."""
    reasoning = message.get("reasoning_content")
    if template.format.name == "harmony" and reasoning:
        message["thinking"] = reasoning
        if message.get("tool_calls") and message["content"]:
            # Before a call, this template takes either reasoning or text, and shows both alike.
            message["thinking"] += "\n\n" + message["content"]
            message["content"] = ""

    if template.reasoning == MISTRAL_THINK and message["role"] == "assistant":
        chunks = [{"type": "thinking", "thinking": reasoning}] if reasoning else []
        message["content"] = [*chunks, {"type": "text", "text": message["content"]}]

    if template.format.name == "mistral":
        for call in message.get("tool_calls", []):
            call["id"] = _mistral_call_id(call["id"])
        if "tool_call_id" in message:
            message["tool_call_id"] = _mistral_call_id(message["tool_call_id"])
    return message


def _mistral_call_id(call_id: str) -> str:
    """Return nine letters or digits, which is the only id that Mistral's templates accept."""
    if len(call_id) == 9 and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
