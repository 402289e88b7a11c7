"""This module defines `SamplingParams`, and translates it to the body of a request to the API."""

import json
from dataclasses import dataclass
from typing import Any, TypeVar

from splitflash.router.protocol.chat import ChatRequest
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.parsing import parse_body
from splitflash.router.protocol.requests import DEFAULT_COMPLETION_MAX_TOKENS, CompletionRequest

BodyT = TypeVar("BodyT", ChatRequest, CompletionRequest)


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """Says how to generate. The names and defaults are vLLM's, and the meanings are the API's.

    An invalid value raises `ValueError`.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None

    # None generates until the model stops, or the context is full.
    max_tokens: int | None = DEFAULT_COMPLETION_MAX_TOKENS
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    # These two count the alternatives beside each token's own logprob. None is no logprobs.
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    # This has one of the keys `json`, `json_object`, `regex` and `choice`.
    structured_outputs: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        completion_body(self, prompt="")


def completion_body(params: SamplingParams, prompt: Any) -> CompletionRequest:
    """Return the body that a client would send to /v1/completions."""
    return _parse(_shared_fields(params) | {"prompt": prompt}, CompletionRequest)


def chat_body(params: SamplingParams, **chat_fields: Any) -> ChatRequest:
    """Return the body that a client would send to /v1/chat/completions."""
    fields = _shared_fields(params) | chat_fields
    fields["logprobs"] = params.logprobs is not None
    fields["top_logprobs"] = params.logprobs
    return _parse(fields, ChatRequest)


def _shared_fields(params: SamplingParams) -> dict[str, Any]:
    fields = {name: getattr(params, name) for name in params.__dataclass_fields__}
    if params.max_tokens == 0:
        raise ValueError("max_tokens must be at least 1.")
    if isinstance(params.logit_bias, dict):  # The json module takes no numpy integer as a key.
        fields["logit_bias"] = {str(key): bias for key, bias in params.logit_bias.items()}
    return fields


def _parse(fields: dict[str, Any], body_type: type[BodyT]) -> BodyT:
    """Validate the fields by way of JSON, so that they pass exactly the server's checks."""
    data = json.dumps(fields, ensure_ascii=False, allow_nan=False, default=_array_to_list).encode()
    try:
        return parse_body(data, body_type)
    except ApiError as error:
        raise ValueError(str(error)) from None


def _array_to_list(value: Any) -> Any:
    """Convert the arrays and scalars of numpy and torch, which the json module does not know."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"A request cannot hold a {type(value).__name__}. Use lists and dicts.")
    return value.tolist()
