"""The one client of the API, whether that is in this process or behind a URL."""

import os
from typing import NamedTuple, Protocol

import httpx2
import msgspec

from forkback.errors import ForkbackError
from forkback.runs.shapes import Answer, Approve, Fork, Problem, RefusedError, Run, Start, Steer

_PATIENCE = httpx2.Timeout(90, connect=5)
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class Place(Protocol):
    def connect(self) -> httpx2.AsyncClient: ...


class Remote(NamedTuple):
    """A server. Only the name of the token's variable is kept, so a trace may hold this."""

    url: str
    token_variable: str

    def connect(self) -> httpx2.AsyncClient:
        token = os.environ.get(self.token_variable, "").strip()
        if not (token and token.isascii() and token.isprintable()):
            raise ForkbackError(f"Set {self.token_variable} to a token for {self.url}.")
        return httpx2.AsyncClient(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"},
            timeout=_PATIENCE,
            trust_env=httpx2.URL(self.url).host not in _LOOPBACK,  # No proxy leads there.
        )


class Client:
    def __init__(self, place: Place) -> None:
        self._place = place

    async def start(self, prompt: str, key: str) -> Run:
        return await self._run("POST", "/runs", Start(prompt), key)

    async def read(self, run: str) -> Run:
        return await self._run("GET", f"/runs/{run}")

    async def steer(self, run: str, message: str) -> Run:
        return await self._run("POST", f"/runs/{run}/steer", Steer(message))

    async def approve(self, run: str, decisions: dict[str, Answer]) -> Run:
        return await self._run("POST", f"/runs/{run}/approve", Approve(decisions))

    async def cancel(self, run: str) -> Run:
        return await self._run("POST", f"/runs/{run}/cancel")

    async def fork(self, run: str, prompt: str | None, key: str) -> Run:
        return await self._run("POST", f"/runs/{run}/fork", Fork(prompt=prompt), key)

    async def diff(self, run: str, since: str | None, at: str) -> bytes:
        query = httpx2.QueryParams({"at": at, **({"since": since} if since else {})})
        return await self._ask("GET", f"/runs/{run}/diff?{query}")

    async def _run(self, method: str, path: str, body: object = None, key: str = "") -> Run:
        try:
            return msgspec.json.decode(await self._ask(method, path, body, key), type=Run)
        except msgspec.DecodeError:
            raise ForkbackError("The answer is not a Forkback server's. Check the URL.") from None

    async def _ask(self, method: str, path: str, body: object = None, key: str = "") -> bytes:
        headers = {"Content-Type": "application/json", **({"Idempotency-Key": key} if key else {})}
        content = None if body is None else msgspec.json.encode(body)
        async with self._place.connect() as http:
            try:
                response = await http.request(method, path, content=content, headers=headers)
            except httpx2.HTTPError as error:
                cause = str(error) or type(error).__name__
                raise ForkbackError(f"No answer from {http.base_url}: {cause}.") from None
        if response.is_success:
            return response.content
        try:
            problem = msgspec.json.decode(response.content, type=Problem).error
        except msgspec.DecodeError:
            problem = f"{response.url} answered {response.status_code}. Check the URL."
            raise ForkbackError(problem) from None
        raise RefusedError(response.status_code, problem)
