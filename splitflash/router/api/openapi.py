"""This module puts the request bodies into /openapi.json.

FastAPI cannot find them itself, because the routes parse their bodies off the event loop.
"""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

_REFERENCE_TEMPLATE = "#/components/schemas/{model}"


def request_body_spec(body_type: type[BaseModel]) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that takes this body."""
    schema = {"$ref": _REFERENCE_TEMPLATE.format(model=body_type.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def add_body_schemas(app: FastAPI, *body_types: type[BaseModel]) -> None:
    """Add the schemas that those specs refer to. Call this after every route has been added."""
    _, schemas = models_json_schema(
        [(body_type, "validation") for body_type in body_types], ref_template=_REFERENCE_TEMPLATE
    )
    components = app.openapi().setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas["$defs"])
