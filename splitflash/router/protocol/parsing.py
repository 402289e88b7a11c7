"""This module parses a client's JSON within the limits, and says in one line what is wrong.

One call of the parser or the validator holds the GIL to its end, and so stops every open stream
even from another thread. So JSON is measured first, and no call gets more than it can do quickly.
"""

from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from splitflash.router.protocol import limits
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.json_size import check_json_size, count_json_values, too_many_values
from splitflash.router.protocol.requests import CompletionRequest, GenerationRequest

BodyT = TypeVar("BodyT", bound=BaseModel)

_TokenIds = list[Annotated[int, msgspec.Meta(ge=0)]]


def parse_body(data: bytes, body_type: type[BodyT]) -> BodyT:
    """Parse and validate a request's body. An `ApiError` names the first invalid field."""
    if check_json_size(data, param=None) <= limits.MAX_JSON_VALUES:
        return validate_body(_decode(data, param=None), body_type)
    return _parse_field_by_field(data, body_type)


def parse_json(text: str, param: str) -> Any:
    """Parse the JSON that the field `param` holds as a string."""
    data = text.encode()
    if check_json_size(data, param) > limits.MAX_JSON_VALUES:
        raise too_many_values(param, param)
    return _decode(data, param)


def _parse_field_by_field(data: bytes, body_type: type[BodyT]) -> BodyT:
    """Parse a body of very many values. Only token ids and unknown fields may have that many."""
    if not issubclass(body_type, GenerationRequest) or not data.lstrip().startswith(b"{"):
        raise too_many_values("The body", param=None)
    raw_fields = _decode(data, param=None, as_type=_raw_fields_type(body_type))

    fields = {}
    prompt_token_ids = None
    num_values = 0
    for name, raw in msgspec.structs.asdict(raw_fields).items():
        if not raw:
            continue
        if name == "prompt" and (prompt_token_ids := _decode_token_ids(raw)):
            fields[name] = ""  # The ids have been validated, and a second pass would be as slow.
            continue
        num_values += count_json_values(bytes(raw))
        if num_values > limits.MAX_JSON_VALUES:
            raise too_many_values(f"With {name}, the body", name)
        fields[name] = _decode(raw, param=None)

    body = validate_body(fields, body_type)
    if isinstance(body, CompletionRequest) and prompt_token_ids:
        body.prompt = prompt_token_ids
    return body


@cache
def _raw_fields_type(body_type: type[GenerationRequest]) -> type[msgspec.Struct]:
    """Return a type that leaves the known fields unparsed, and skips all others."""
    fields = [(name, msgspec.Raw, msgspec.Raw()) for name in body_type.known_field_names()]
    return msgspec.defstruct("RawFields", fields)


def _decode_token_ids(prompt: msgspec.Raw) -> list[int] | list[list[int]] | None:
    """Return a prompt of token ids, or a list of such prompts. Return None for anything else."""
    prompt_type: Any
    for prompt_type in (_TokenIds, list[_TokenIds]):
        try:
            return msgspec.json.decode(prompt, type=prompt_type)
        except (msgspec.ValidationError, UnicodeError):
            continue
    return None


def _decode(data: bytes | msgspec.Raw, param: str | None, as_type: Any = Any) -> Any:
    try:
        return msgspec.json.decode(data, type=as_type)
    except (msgspec.DecodeError, UnicodeError) as error:
        subject = param or "The body"
        raise ApiError(f"{subject} is not valid JSON in UTF-8: {error}", param) from None


def validate_body(fields: Any, body_type: type[BodyT]) -> BodyT:
    """Validate JSON that has been parsed. An `ApiError` names the first invalid field."""
    try:
        return body_type.model_validate(fields)
    except ValidationError as invalid:
        raise _explain(invalid) from None


def _explain(invalid: ValidationError) -> ApiError:
    errors = invalid.errors(include_input=False, include_url=False)
    # A union fails once for each member. The error that got furthest is the likely meaning.
    first_field = errors[0]["loc"][:1]
    errors_in_field = [error for error in errors if error["loc"][:1] == first_field]
    error = max(errors_in_field, key=_how_far_validation_got)

    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "model_type":  # pydantic's own words name a Python class.
        message = "Input should be a JSON object"
    path = [str(part) for part in error["loc"] if _is_field_or_index(part)]
    if not path:
        return ApiError(f"{message}.")
    return ApiError(f"{'.'.join(path)}: {message}.", path[0])


def _how_far_validation_got(error: ErrorDetails) -> tuple[int, bool]:
    had_the_right_type = not error["type"].endswith("_type")
    return len(error["loc"]), had_the_right_type


def _is_field_or_index(part: int | str) -> bool:
    """Tell these from the names of a union's members, which pydantic also puts in a location."""
    if isinstance(part, int):
        return True
    return part.isidentifier() and part.islower() and part != "str"
