"""Calling the operations of a run service that is behind a URL."""

import os
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import httpx2
import msgspec

from forkback.errors import ForkbackError
from forkback.runs.routes import OPERATIONS, Operation, parameters
from forkback.runs.service import RunService
from forkback.runs.shapes import Problem, RefusedError, Run
from forkback.threads import in_thread

LOOPBACK = ("127.0.0.1", "localhost", "::1")
_PATIENCE = httpx2.Timeout(90, connect=5)
_ROUTES = {
    operation: (method, path)
    for path, operations in OPERATIONS.items()
    for method, operation in operations.items()
}


class Remote(NamedTuple):
    """A server. Only the name of the token's variable is kept, so a trace may hold this."""

    url: str
    token_variable: str

    async def call(self, operation: Operation, *arguments: Any) -> Any:
        response = await self._request(operation, *arguments)
        if not response.is_success:
            unknown = f"{response.url} answered {response.status_code}."
            raise RefusedError(response.status_code, _decoded(response, Problem, unknown).error)
        if operation is RunService.diff:
            return response.content
        return _decoded(response, Run, "The answer is not a Forkback server's.")

    async def _request(self, operation: Operation, *arguments: Any) -> httpx2.Response:
        token = os.environ.get(self.token_variable, "").strip()
        if not (token and token.isascii() and token.isprintable()):
            raise ForkbackError(f"Set {self.token_variable} to a token for {self.url}.")
        given = defaultdict[str, dict[str, Any]](dict)
        for parameter, value in zip(parameters(operation), arguments, strict=False):
            if value is not None:
                given[parameter.place][parameter.name] = value
        method, path = _ROUTES[operation]
        body = msgspec.json.encode(given["body"]["body"]) if given["body"] else None
        client = partial(
            httpx2.AsyncClient,
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
            timeout=_PATIENCE,
            trust_env=httpx2.URL(self.url).host not in LOOPBACK,  # No proxy can reach loopback.
        )
        async with await in_thread(client) as http:  # Making one reads every certificate.
            path, query = path.format(**given["path"]), given["query"]
            try:
                return await http.request(
                    method, path, content=body, params=query, headers=given["header"]
                )
            except httpx2.HTTPError as error:
                cause = str(error) or type(error).__name__
                raise ForkbackError(f"No answer from {http.base_url}: {cause}.") from None


def _decoded(response: httpx2.Response, shape: type[Any], otherwise: str) -> Any:
    try:
        return msgspec.json.decode(response.content, type=shape)
    except msgspec.DecodeError:
        raise ForkbackError(f"{otherwise} Check the URL.") from None
