"""The routes. Whoever calls `answer` has decided whose desk the request goes to."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple, get_type_hints

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from forkback.errors import BusyError, ForkbackError
from forkback.repo.report import explained
from forkback.runs.desk import Desk
from forkback.runs.shapes import Problem, RefusedError

MAX_BODY = 1 << 20
_DESK = "forkback.desk"
_HEADERS = {"idempotency_key": "Idempotency-Key", "last_event_id": "Last-Event-ID"}
_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_log = logging.getLogger("forkback")

Operation = Callable[..., Awaitable[object]]
OPERATIONS: dict[str, dict[str, Operation]] = {
    "/runs": {"POST": Desk.start, "GET": Desk.runs},
    "/runs/{run}": {"GET": Desk.read},
    "/runs/{run}/events": {"GET": Desk.events},
    "/runs/{run}/diff": {"GET": Desk.diff},
    "/runs/{run}/steer": {"POST": Desk.steer},
    "/runs/{run}/approve": {"POST": Desk.approve},
    "/runs/{run}/cancel": {"POST": Desk.cancel},
    "/runs/{run}/fork": {"POST": Desk.fork},
}


class Parameter(NamedTuple):
    argument: str
    place: Literal["path", "query", "header", "body"]
    name: str
    shape: Any


def parameters(operation: Operation) -> list[Parameter]:
    """Where each argument of an operation comes from, which its name decides."""
    shapes = get_type_hints(operation, include_extras=True)
    places: dict[str, Any] = {"run": "path", "body": "body"} | dict.fromkeys(_HEADERS, "header")
    return [
        Parameter(name, places.get(name, "query"), _HEADERS.get(name, name), shapes[name])
        for name in list(inspect.signature(operation).parameters)[1:]
    ]


async def answer(desk: Desk, scope: Scope, receive: Receive, send: Send) -> None:
    try:
        # With an `app` in the scope, the router raises its refusals instead of sending plain text.
        await _ROUTER({"app": _ROUTER, **scope, _DESK: desk}, receive, send)
    except HTTPException as error:
        problem = Problem(f"{error.detail}. GET /openapi.json describes the routes.")
        await as_json(problem, error.status_code, dict(error.headers or {}))(scope, receive, send)


def as_json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def refusal(status: int, message: str) -> Response:
    printable = message[:2000].encode(errors="backslashreplace").decode()
    return as_json(Problem(printable), status, _ADVICE.get(status))


def _route(path: str, operations: dict[str, Operation]) -> Route:
    takes = {operation: parameters(operation) for operation in operations.values()}

    async def endpoint(request: Request) -> Response:
        operation = operations["GET" if request.method == "HEAD" else request.method]
        try:
            given = {each.argument: await _read(request, each) for each in takes[operation]}
            with explained():
                value = await operation(request.scope[_DESK], **given)
        except RefusedError as error:
            return refusal(error.status, str(error))
        except BusyError:
            return refusal(409, "Another process or request is busy with this run. Try again.")
        except ForkbackError as error:
            _log.error("%s %s failed. %s", request.method, path, error)
            return refusal(500, str(error))
        return value if isinstance(value, Response) else as_json(value)

    return Route(path, endpoint, methods=list(operations))


async def _read(request: Request, parameter: Parameter) -> object:
    if parameter.place == "path":  # A malformed id is just one that no run has.
        return request.path_params[parameter.name]
    try:
        if parameter.place == "body":
            text = (await _body(request)).removeprefix(b"\xef\xbb\xbf")
            return msgspec.json.decode(text or b"{}", type=parameter.shape)
        source = request.headers if parameter.place == "header" else request.query_params
        if len(values := source.getlist(parameter.name)) > 1:
            raise ValueError("It is given twice")
        return msgspec.convert(values[0] if values else None, parameter.shape)
    except (ValueError, RecursionError, ClientDisconnect) as error:
        raise RefusedError(
            400, f"Bad {parameter.name}: {error}. GET /openapi.json describes it."
        ) from None


async def _body(request: Request) -> bytes:
    too_large = RefusedError(413, "A request may take 1 MB. Put the rest in the workspace.")
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and int(stated) > MAX_BODY:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY:
            raise too_large
    return bytes(body)


_ROUTER = Router([_route(*each) for each in OPERATIONS.items()], redirect_slashes=False)
