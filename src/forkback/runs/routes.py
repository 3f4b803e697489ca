"""How the operations of the run service map to HTTP, for the server and its client alike."""

import inspect
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, Literal, NamedTuple, get_type_hints

from forkback.runs.service import RunService

_HEADERS = {"idempotency_key": "Idempotency-Key", "last_event_id": "Last-Event-ID"}

Operation = Callable[..., Awaitable[object]]
OPERATIONS: dict[str, dict[str, Operation]] = {
    "/runs": {"POST": RunService.start, "GET": RunService.runs},
    "/runs/{run}": {"GET": RunService.read},
    "/runs/{run}/events": {"GET": RunService.events},
    "/runs/{run}/diff": {"GET": RunService.diff},
    "/runs/{run}/steer": {"POST": RunService.steer},
    "/runs/{run}/approve": {"POST": RunService.approve},
    "/runs/{run}/cancel": {"POST": RunService.cancel},
    "/runs/{run}/fork": {"POST": RunService.fork},
}


class Parameter(NamedTuple):
    argument: str
    place: Literal["path", "query", "header", "body"]
    name: str
    shape: Any


@cache
def parameters(operation: Operation) -> list[Parameter]:
    """Where each argument of an operation comes from, which its name decides."""
    shapes = get_type_hints(operation, include_extras=True)
    places: dict[str, Any] = {"run": "path", "body": "body"} | dict.fromkeys(_HEADERS, "header")
    return [
        Parameter(name, places.get(name, "query"), _HEADERS.get(name, name), shapes[name])
        for name in list(inspect.signature(operation).parameters)[1:]
    ]
