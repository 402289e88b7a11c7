"""A chat request as the text of a prompt."""

import json
from typing import Any

from splitflash.config.schema import ToolFormat
from splitflash.router.api.errors import ApiError
from splitflash.router.api.guards import parse_json
from splitflash.router.api.schema import ChatRequest, Message, ToolCall
from splitflash.router.text.tokenizer import CALL, END_CALL, Tokenizer

CALL_SYNTAX: dict[ToolFormat, tuple[str, str, str]] = {
    "hermes": (f"{CALL}\n", "arguments", f"\n{END_CALL}"),
    "llama3": ("", "parameters", ""),
}
"""What precedes a call's JSON, the key of its arguments, and what follows it."""


def render_conversation(tokenizer: Tokenizer, body: ChatRequest, tool_format: ToolFormat) -> str:
    messages = [_as_dict(message) for message in body.messages]
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
    if not tokenizer.renders_tools:
        messages = _spell_out(messages, tools if body.tool_choice != "none" else [], tool_format)
    variables = dict(body.chat_template_kwargs)
    if effort := body.reasoning_effort:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    return tokenizer.render_chat(
        messages,
        variables,
        tools=tools or None,
        add_generation_prompt=body.add_generation_prompt and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
    )


def _as_dict(message: Message) -> dict[str, Any]:
    """In the form that transformers' templates expect."""
    fields = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    fields["role"] = "system" if message.role == "developer" else message.role
    fields["content"] = "\n".join(part.text for part in message.content)
    if reasoning := message.reasoning_content or message.reasoning:
        fields["reasoning_content"] = reasoning
    if message.tool_calls:
        fields["tool_calls"] = [_call_as_dict(call) for call in message.tool_calls]
    return fields


def _call_as_dict(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or "{}"
    if isinstance(arguments, str):
        try:
            arguments = parse_json(arguments, "A tool call's `arguments`")
        except ApiError as error:
            raise ApiError(str(error), "messages") from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _spell_out(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]], tool_format: ToolFormat
) -> list[dict[str, Any]]:
    """For a template that knows nothing of tools, and would drop them without a word."""
    opening, key, closing = CALL_SYNTAX[tool_format]

    def written(name: str, arguments: Any) -> str:
        return opening + json.dumps({"name": name, key: arguments}, ensure_ascii=False) + closing

    spelled = []
    for message in messages:
        calls = [written(**call["function"]) for call in message.get("tool_calls", [])]
        content = "\n".join(filter(None, [message["content"], *calls]))
        if message["role"] == "tool":
            message = {"role": "user"}
            content = f"<tool_response>\n{content}\n</tool_response>"
        spelled.append(message | {"content": content})
    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = written("NAME", {"PARAMETER": "VALUE"})
        system = [spelled.pop(0)["content"]] if spelled[0]["role"] == "system" else []
        system.append(f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}")
        spelled.insert(0, {"role": "system", "content": "\n\n".join(system)})
    return spelled
