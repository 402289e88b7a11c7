"""This module parses a client's JSON within the limits, and says in one line what is wrong."""

from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from splitflash.router.protocol import limits
from splitflash.router.protocol.errors import ApiError

BodyT = TypeVar("BodyT", bound=BaseModel)


def parse_body(data: bytes, body_type: type[BodyT]) -> BodyT:
    """Parse and validate a request's body. An `ApiError` names the first invalid field."""
    try:
        return body_type.model_validate(parse_json(data))
    except ValidationError as invalid:
        raise _explain(invalid) from None


def parse_json(text: bytes | str, param: str | None = None) -> Any:
    """Parse the JSON that the field `param` holds, or a whole body if `param` is None."""
    subject = param or "The body"
    too_deep = ApiError(f"{subject} is nested more than {limits.MAX_JSON_DEPTH} deep.", param)
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(f"{subject} is not valid JSON in UTF-8: {error}", param) from None
    except RecursionError:
        raise too_deep from None

    # The walk goes level by level, so that it needs no recursion itself.
    level = [value]
    num_containers = 0
    for _ in range(limits.MAX_JSON_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return value
        num_containers += len(containers)
        if num_containers > limits.MAX_JSON_CONTAINERS:
            message = f"{subject} has more than {limits.MAX_JSON_CONTAINERS} arrays and objects."
            raise ApiError(message, param)
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise too_deep


def _explain(invalid: ValidationError) -> ApiError:
    errors = invalid.errors(include_input=False, include_url=False)
    # A union fails once for each member. The error that got furthest is the likely meaning.
    first_field = errors[0]["loc"][:1]
    errors_in_field = [error for error in errors if error["loc"][:1] == first_field]
    error = max(errors_in_field, key=_how_far_validation_got)

    message = error["msg"].removeprefix("Value error, ")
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
