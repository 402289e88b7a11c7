"""This module has what the APIs that are translated to a chat request share."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import BeforeValidator, ConfigDict, Field, WrapValidator

from splitflash.router.protocol.chat import ChatRequest
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.parsing import validate_body
from splitflash.router.protocol.requests import SamplingFields

Json = dict[str, Any]
ItemT = TypeVar("ItemT")
ChatT = TypeVar("ChatT", bound=ChatRequest)

Items = Annotated[list[ItemT], Field(fail_fast=True)]
ToolName = Annotated[str, Field(min_length=1, max_length=256)]


def refused(reason: str, *harmless_values: Any) -> BeforeValidator:
    """Return the validator of a field that we cannot follow, unless its value asks for nothing."""

    def refuse(value: Any) -> None:
        if value not in harmless_values:
            raise ValueError(f"This is not supported. {reason}")

    return BeforeValidator(refuse)


def by_type(union: Any, *, default: str | None = None, hint: str = "") -> WrapValidator:
    """Return a validator that picks a union's member by an object's `type`.

    pydantic's own discriminator has no default, and puts the tag into the path of every error.
    """
    members = {
        name: member
        for member in get_args(union) or [union]
        for name in get_args(member.model_fields["type"].annotation)
    }

    def pick_member(value: Any, validate_otherwise: Any) -> Any:
        if not isinstance(value, dict):
            return validate_otherwise(value)
        name = value.get("type") or default
        if isinstance(name, str) and name in members:
            return members[name].model_validate(value)
        problem = f"The type {name!r:.100} is not supported" if name else "The type is missing"
        raise ValueError(f"{problem}. {hint}Use one of: {', '.join(members)}")

    return WrapValidator(pick_member)


class TranslatedChat(ChatRequest):
    """Holds a request of another API. A subclass adds what that API's reply has to know."""

    # Agents ask for more tokens than many a model's whole context has, and these APIs let them.
    max_tokens_is_ceiling: ClassVar[bool] = True


class TranslatedBody(SamplingFields):
    """Any further field is passed on to the chat request, which follows or refuses it."""

    model_config = ConfigDict(extra="allow")

    # This maps the fields of a chat request to those of this API, where they differ.
    own_field_names: ClassVar[dict[str, str]] = {}

    model: str = ""
    stream: bool = False

    def make_chat(self, chat_type: type[ChatT], **translated: Any) -> ChatT:
        """Return a chat request of these fields, and of those that need no translation."""
        # A sampling field that is left unset gets the model's default.
        shared = self.model_fields_set & {*SamplingFields.model_fields, "model", "stream"}
        fields = (self.model_extra or {}) | {name: getattr(self, name) for name in shared}
        for name, value in translated.items():
            if value is not None and fields.setdefault(name, value) != value:
                raise ApiError(f"{name} is given under two names, with different values.", name)
        return validate_body(fields, chat_type)


_ONLY_IN_CHAT = "Only /v1/chat/completions has a place for it in its reply"
_NoPlaceInReply = Annotated[None, refused(_ONLY_IN_CHAT, False)]


class OneAnswerBody(TranslatedBody):
    """These options of a chat request would add to a reply that has no place for them."""

    n: Annotated[None, refused("A reply has one answer", 1)] = None
    logprobs: _NoPlaceInReply = None
    top_logprobs: _NoPlaceInReply = None
    prompt_logprobs: Annotated[None, refused(_ONLY_IN_CHAT)] = None  # Even 0 asks for them.
    return_token_ids: _NoPlaceInReply = None
    return_meta_info: _NoPlaceInReply = None


@contextmanager
def errors_in_terms_of(body_type: type) -> Iterator[None]:
    """Make an error about a chat request name the fields that the client has sent."""
    try:
        yield
    except ApiError as error:
        if not issubclass(body_type, TranslatedBody):
            raise
        names = body_type.own_field_names
        # A name without an underscore, such as `prompt`, is a plain word in a message.
        message = re.sub(r"\b[a-z]+_\w+", lambda word: names.get(word[0], word[0]), str(error))
        param = error.param and names.get(error.param, error.param)
        raise ApiError(message, param, status=error.status, code=error.code) from None


class History:
    """Builds a chat's messages. All that the assistant does in one turn becomes one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def add_text(self, role: str, texts: Iterable[str], *, joins_turn: bool = False) -> None:
        """Add a message. With `joins_turn`, it extends a last message of the same role."""
        message = self._turn(role) if joins_turn or role == "assistant" else self._begin(role)
        message["content"].extend(texts)

    def add_reasoning(self, texts: Iterable[str]) -> None:
        self._turn("assistant")["reasoning"].extend(filter(None, texts))

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn("assistant")["tool_calls"].append(call)

    def add_result(self, call_id: str, texts: Iterable[str]) -> None:
        message = self._begin("tool")
        message["tool_call_id"] = call_id
        message["content"].extend(texts)

    def ends_with_assistant_text(self) -> bool:
        """Return whether the last message is one that the model could continue."""
        last = self._messages[-1]
        return last["role"] == "assistant" and any(last["content"]) and not last["tool_calls"]

    def to_messages(self) -> list[Json]:
        return [
            message | {field: "\n".join(message[field]) for field in ("content", "reasoning")}
            for message in self._messages
        ]

    def _turn(self, role: str) -> Json:
        if self._messages and self._messages[-1]["role"] == role:
            return self._messages[-1]
        return self._begin(role)

    def _begin(self, role: str) -> Json:
        self._messages.append({"role": role, "content": [], "reasoning": [], "tool_calls": []})
        return self._messages[-1]
