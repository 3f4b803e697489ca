"""The viewer's server. Its routes serve its own page only, and may change in any release."""

import json
import re
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from pathlib import Path
from urllib.parse import quote

import msgspec
import uvicorn
from starlette.applications import Starlette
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
from forkback.web import actions, files, steps

_STATIC = Path(__file__).with_name("static")
_READS = (steps.graph, steps.step, steps.messages, files.changes, files.patch)
_WRITES = (actions.fork, actions.revert, actions.undo, actions.redo)
# Any port is accepted, since a tunnel may give the page another one.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@contextmanager
def serving(repo: Repo, port: int = 0) -> Iterator[str]:
    """Serve from another thread until the block ends. It yields the page's address."""
    listener = listen(port, "Leave out --port to take a free one.")
    token = secrets.token_urlsafe(24)
    routes = [
        Route("/", lambda _: FileResponse(_STATIC / "index.html")),
        Mount("/static", StaticFiles(directory=_STATIC)),
        *(_route(repo, function, "GET") for function in _READS),
        *(_route(repo, function, "POST") for function in _WRITES),
    ]
    app = _guarded(Starlette(routes=routes), token)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off", ws="none"))
    address = f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}"
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    with listener:
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


def comparing(address: str, branches: Sequence[str]) -> str:
    """The address at which the page shows these branches side by side."""
    return f"{address}#compare={quote(','.join(branches), safe=',/')}"


def _route(repo: Repo, function: Callable[..., object], method: str) -> Route:
    """Call a function with the query's values for its arguments, and answer in JSON."""
    names = list(signature(function).parameters)[1:]

    def endpoint(request: Request) -> Response:
        try:
            with explained():
                answer = function(repo, *(request.query_params.get(name, "") for name in names))
        except ForkbackError as error:
            status = 400 if isinstance(error, UsageError) else 409
            return PlainTextResponse(str(error).encode(errors="backslashreplace"), status)
        # `json` escapes the lone surrogates of undecodable names, which `msgspec` refuses.
        plain = msgspec.to_builtins(answer, enc_hook=as_text)
        return Response(json.dumps(plain), media_type="application/json")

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
