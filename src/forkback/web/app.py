"""The viewer's server. Its routes serve its own page only, and may change in any release."""

import json
import re
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from inspect import signature
from pathlib import Path
from urllib.parse import quote

import msgspec
import uvicorn
from msgspec.structs import astuple
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forkback.errors import ForkbackError, UsageError
from forkback.notices import as_text
from forkback.repo.forward import listen
from forkback.repo.repo import Repo
from forkback.repo.report import explained
from forkback.web import actions, files, search, steps
from forkback.web.apps import Apps

_STATIC = Path(__file__).with_name("static")
_READS = (
    *(steps.graph, steps.step, steps.messages),
    *(files.changes, files.marks, files.patch, search.search, search.history),
)
_WRITES = (actions.fork, actions.revert, actions.apply, actions.merge, actions.undo, actions.redo)
# Any port is accepted, since a tunnel may give the page another one.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' data:; frame-src http://*.localhost:*; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@contextmanager
def serving(repo: Repo, port: int = 0) -> Iterator[str]:
    """Serve from another thread until the block ends. It yields the page's address."""
    listener = listen(port, "Leave out --port to take a free one.")
    token = secrets.token_urlsafe(24)
    apps, one_at_a_time = Apps(repo), threading.Lock()
    routes = [
        Route("/", lambda _: FileResponse(_STATIC / "index.html")),
        Mount("/static", StaticFiles(directory=_STATIC)),
        *(_route("GET", function, repo) for function in _READS),
        *(_route("POST", function, repo, lock=one_at_a_time) for function in _WRITES),
        _route("GET", Apps.ports, apps),
        _route("POST", Apps.open, apps),
    ]
    app = _guarded(Starlette(routes=routes), token)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off", ws="none"))
    address = f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}"
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    with listener, closing(apps):
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


def comparing(address: str, branches: Sequence[str]) -> str:
    """The address at which the page shows these branches side by side."""
    return f"{address}#compare={quote(','.join(branches), safe=',/')}"


def _route(
    method: str,
    function: Callable[..., object],
    first: object,
    lock: AbstractContextManager[object] | None = None,
) -> Route:
    """Call a function with its other arguments from the query or a JSON body. Answer in JSON."""
    fields = [
        (
            each.name,
            each.annotation,
            msgspec.NODEFAULT if each.default is each.empty else each.default,
        )
        for each in list(signature(function).parameters.values())[1:]
    ]
    arguments = msgspec.defstruct("Arguments", fields)

    def answer(query: Mapping[str, str], body: bytes) -> Response:
        try:
            given = (
                msgspec.json.decode(body, type=arguments)
                if body
                else msgspec.convert(query, arguments)
            )
        except msgspec.DecodeError as error:
            return PlainTextResponse(f"{error}. Reload the page.", 400)
        try:
            with lock or nullcontext(), explained():
                result = function(first, *astuple(given))
        except ForkbackError as error:
            status = 400 if isinstance(error, UsageError) else 409
            return PlainTextResponse(str(error).encode(errors="backslashreplace"), status)
        # `json` escapes the lone surrogates of undecodable names, which `msgspec` refuses.
        plain = msgspec.to_builtins(result, enc_hook=as_text)
        return Response(json.dumps(plain), media_type="application/json")

    async def endpoint(request: Request) -> Response:
        return await run_in_threadpool(answer, dict(request.query_params), await request.body())

    return Route(f"/api/{function.__name__}", endpoint, methods=[method])


def _guarded(app: ASGIApp, token: str) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = _refusal(Request(scope), token)
        answer = PlainTextResponse(refusal, 403) if refusal else app
        await answer(scope, receive, send_with_headers)

    return guard


def _refusal(request: Request, token: str) -> str | None:
    """The token is not kept in a cookie, as browsers send those to every port of a host."""
    host = request.headers.get("host", "")
    if not _LOOPBACK.fullmatch(host):  # Another site can point a name of its own at the loopback.
        return "The viewer answers only to 127.0.0.1 and localhost."
    if request.headers.get("origin") not in (None, f"http://{host}"):
        return "The viewer answers only to its own page."
    if request.scope["path"].startswith("/static/"):  # The page's code, the same for everyone.
        return None
    if secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
        return None
    return "The token is missing or out of date. Open the address that `forkback ui` printed."
