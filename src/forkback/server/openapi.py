"""The OpenAPI description, made from the signatures of the operations."""

from importlib.metadata import version
from typing import Any, get_args, get_type_hints

import msgspec

from forkback.runs.routes import OPERATIONS, Operation, Parameter, parameters
from forkback.runs.service import RunService
from forkback.runs.shapes import Problem
from forkback.server.api import EVENTS, PATCH

_REFUSALS = {
    400: "The request is malformed.",
    401: "The token is missing or unknown.",
    404: "You have no such run, or it has no such event.",
    409: "It does not fit the run's state, or the key came with another request.",
    413: "The body is over 1 MB.",
    429: "Too many runs are at work, or too many messages are unread.",
    503: "The server is stopping.",
}
_REFERENCE = "#/components/schemas/{name}"
_OF_READS = (400, 401, 404, 409)
_EVENT = {
    "type": "object",
    "required": ["event", "data"],
    "properties": {
        "id": {"type": "string", "description": "A commit. Only `text` and `custom` have none."},
        "event": {"type": "string"},
        "data": {"type": "string", "contentMediaType": "application/json"},
    },
}


def describe(root: str) -> dict[str, Any]:
    schemas: dict[str, Any] = {}
    paths = {
        path: {method.lower(): _operation(method, each, schemas) for method, each in found.items()}
        for path, found in OPERATIONS.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Forkback agent server", "version": version("forkback")},
        "servers": [{"url": root or "/"}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": schemas,
        },
    }


def _operation(method: str, operation: Operation, schemas: dict[str, Any]) -> dict[str, Any]:
    def schema(shape: Any) -> dict[str, Any]:
        (made,), named = msgspec.json.schema_components([shape], ref_template=_REFERENCE)
        schemas.update(named)
        return made

    def json_of(shape: Any) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schema(shape)}}}

    def outside_body(each: Parameter) -> dict[str, Any]:
        is_required = each.place == "path"
        shape = each.shape if is_required else get_args(each.shape)[0]
        return {
            "name": each.name,
            "in": each.place,
            "required": is_required,
            "schema": schema(shape),
        }

    gives, takes = get_type_hints(operation)["return"], parameters(operation)
    if operation is RunService.events:
        success: dict[str, Any] = {"content": {EVENTS: {"schema": _EVENT}}}
    else:
        success = {"content": {PATCH: {}}} if gives is bytes else json_of(gives)
    if operation is RunService.start:
        success["links"] = _links()
    refusals = {
        str(status): {"description": meaning, **json_of(Problem)}
        for status, meaning in _REFUSALS.items()
        if method == "POST" or status in _OF_READS
    }
    described: dict[str, Any] = {
        "operationId": operation.__name__,
        "summary": operation.__doc__,
        "parameters": [outside_body(each) for each in takes if each.place != "body"],
        "responses": {"200": {"description": "Done.", **success}, **refusals},
    }
    for body in (each.shape for each in takes if each.place == "body"):
        is_required = any(field.required for field in msgspec.structs.fields(body))
        described["requestBody"] = {"required": is_required, **json_of(body)}
    return described


def _links() -> dict[str, Any]:
    """What can be done with the id of a run."""
    names = (
        operation.__name__
        for path, operations in OPERATIONS.items()
        for operation in operations.values()
        if "{run}" in path
    )
    by_id = {"run": "$response.body#/id"}
    return {name: {"operationId": name, "parameters": by_id} for name in names}
