"""Answering HTTP requests from a run service. The caller has decided whose service that is."""

import logging
from collections.abc import AsyncIterator

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from forkback.errors import ForkbackError
from forkback.runs.routes import OPERATIONS, Operation, Parameter, parameters
from forkback.runs.service import RunService
from forkback.runs.shapes import Problem, RefusedError, refusing

MAX_BODY = 1 << 20
EVENTS, PATCH = "text/event-stream", "text/x-diff"
_UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
_SERVICE = "forkback.service"
_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_log = logging.getLogger("forkback")


async def answer(service: RunService, scope: Scope, receive: Receive, send: Send) -> None:
    try:
        # With an `app` in the scope, the router raises its refusals instead of sending plain text.
        await _ROUTER({"app": _ROUTER, **scope, _SERVICE: service}, receive, send)
    except HTTPException as error:
        problem = Problem(f"{error.detail}. GET /openapi.json describes the routes.")
        await as_json(problem, error.status_code, dict(error.headers or {}))(scope, receive, send)


def as_json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def refusal(status: int, message: str) -> Response:
    printable = message[:2000].encode(errors="backslashreplace").decode()
    return as_json(Problem(printable), status, _ADVICE.get(status))


def _route(path: str, operations: dict[str, Operation]) -> Route:
    async def endpoint(request: Request) -> Response:
        operation = operations["GET" if request.method == "HEAD" else request.method]
        try:
            given = {each.argument: await _read(request, each) for each in parameters(operation)}
            with refusing():
                value = await operation(request.scope[_SERVICE], **given)
        except RefusedError as error:
            return refusal(error.status, str(error))
        except ForkbackError as error:
            _log.error("%s %s failed. %s", request.method, path, error)
            return refusal(500, str(error))
        if isinstance(value, AsyncIterator):
            return StreamingResponse(value, headers=_UNBUFFERED, media_type=EVENTS)
        return Response(value, media_type=PATCH) if isinstance(value, bytes) else as_json(value)

    return Route(path, endpoint, methods=list(operations))


async def _read(request: Request, parameter: Parameter) -> object:
    if parameter.place == "path":  # A malformed id gets the same 404 as an unknown one.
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
