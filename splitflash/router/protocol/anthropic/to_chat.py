"""This module translates a request of Anthropic's Messages API to a chat request."""

from typing import Any

import msgspec

from splitflash.router.protocol.anthropic.body import (
    ClientTool,
    ContentBlock,
    CountTokensRequest,
    ForcedTool,
    TextBlock,
    ThinkingBlock,
    ToolMode,
    ToolResultBlock,
    ToolUseBlock,
)
from splitflash.router.protocol.anthropic.signatures import thinking_carried_by
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.translation import History, TranslatedChat

Json = dict[str, Any]

# Claude Code begins its system prompt with such a block. It is meant for Anthropic's billing, and
# differs in each request, so no prefix would ever be found in the cache.
_BILLING_PREFIX = "x-anthropic-billing-header:"
_DEFAULT_EFFORT = "high"  # This is the API's own default.
_TOOL_MODES = {"auto": "auto", "any": "required", "none": "none"}


class MessagesChat(TranslatedChat):
    omits_thinking: bool


def messages_to_chat(body: CountTokensRequest) -> MessagesChat:
    history = _history(body)
    return body.make_chat(
        MessagesChat,
        messages=history.to_messages(),
        continue_final_message=history.ends_with_assistant_text() or None,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences or None,
        tools=[{"function": _function(tool)} for tool in body.tools],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=False if body.tool_choice.disable_parallel_tool_use else None,
        response_format=_response_format(body),
        reasoning_effort=_reasoning_effort(body),
        thinking_token_budget=body.thinking.budget_tokens if body.thinking else None,
        omits_thinking=body.thinking is not None and body.thinking.display == "omitted",
    )


def _history(body: CountTokensRequest) -> History:
    history = History()
    if isinstance(body.system, str):
        system = [body.system]
    else:
        system = [each.text for each in body.system if not each.text.startswith(_BILLING_PREFIX)]
    if any(system):
        history.add_text("system", system)

    turns = body.messages
    if len(turns) > 1 and turns[-1].role == "assistant" and not turns[-1].content:
        turns = turns[:-1]  # An empty prefill asks for an answer from its start.
    for index, turn in enumerate(turns):
        if isinstance(turn.content, str):
            history.add_text(turn.role, [turn.content], joins_turn=True)
            continue
        if not turn.content:  # A reply may have had no block at all.
            history.add_text(turn.role, [], joins_turn=True)
        for block in turn.content:
            _add_block(history, turn.role, block, path=f"messages.{index}")
    return history


def _add_block(history: History, role: str, block: ContentBlock, path: str) -> None:
    match role, block:
        case _, TextBlock(text=text):
            history.add_text(role, [text], joins_turn=True)
        case "assistant", ThinkingBlock(thinking=thinking, signature=signature):
            history.add_reasoning([thinking or thinking_carried_by(signature)])
        case "assistant", ToolUseBlock(id=call_id, name=name, input=arguments):
            history.add_call(call_id, name, arguments)
        case "user", ToolResultBlock() as result:
            history.add_result(result.tool_use_id, [_result_text(result)])
        case _:
            problem = f"A message of the role {role} cannot have a {block.type} block"
            raise ApiError(f"{path}: {problem}.", "messages")


def _result_text(result: ToolResultBlock) -> str:
    content = result.content
    text = content if isinstance(content, str) else "\n".join(block.text for block in content)
    # No chat template has a place for this flag.
    return f"Error: {text}" if result.is_error else text


def _function(tool: ClientTool) -> Json:
    description = tool.description
    if tool.input_examples:
        examples = msgspec.json.encode(tool.input_examples).decode()
        description = f"{description or ''}\n\nExamples of its input: {examples}".lstrip()
    return {
        "name": tool.name,
        "description": description,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }


def _tool_choice(choice: ToolMode | ForcedTool) -> str | Json:
    if isinstance(choice, ForcedTool):
        return {"function": {"name": choice.name}}
    return _TOOL_MODES[choice.type]


def _response_format(body: CountTokensRequest) -> Json | None:
    if body.output_config.format and body.output_format:
        raise ApiError("Give output_config.format or output_format, not both.", "output_format")
    if output_format := body.output_config.format or body.output_format:
        return {"type": "json_schema", "json_schema": {"schema": output_format.definition}}
    return None


def _reasoning_effort(body: CountTokensRequest) -> str | None:
    """Return None to leave it to the chat template whether the model thinks."""
    if body.thinking is None:
        return body.output_config.effort
    if body.thinking.type == "disabled":
        return "none"
    return body.output_config.effort or _DEFAULT_EFFORT
