"""One server's connection: making it, following its changes, and making it again."""

import asyncio
import logging
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.metadata import version
from typing import TYPE_CHECKING, TypeVar

import anyio
from anyio.from_thread import BlockingPortal
from mcp import Client, MCPError, types
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from pydantic import ValidationError

from forkback.agent.tools import ToolError, list_faults
from forkback.errors import ForkbackError
from forkback.integrations.mcp import oauth
from forkback.integrations.mcp.config import Server
from forkback.integrations.mcp.listing import Listing, fetch_listing
from forkback.integrations.mcp.transport import CALL_SECONDS, Transport
from forkback.settings import Setting

if TYPE_CHECKING:
    from mcp.client.oauth import AuthorizationRequiredError

_Result = TypeVar("_Result")
_START_SECONDS = Setting("FORKBACK_MCP_TIMEOUT", 30, step=1)
_RELISTEN_SECONDS = 5
_LOG_TOLD = 500
_CHANGES = (
    types.ToolListChangedNotification,
    types.PromptListChangedNotification,
    types.ResourceListChangedNotification,
)

# Failures are told as notices. Without a handler, tracebacks would be printed over the chat.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class Connection:
    """It lives on the portal's event loop, so that runs on any other loop can share it."""

    def __init__(
        self, server: Server, workspace: str, portal: BlockingPortal, warn: Callable[[str], None]
    ) -> None:
        self.server = server
        self.listing = Listing()
        self.demand: AuthorizationRequiredError | None = None
        """The server's demand that the user sign in, if that is why it did not start."""
        self._workspace = workspace
        self._portal = portal
        self._on_problem = warn
        self._transport = Transport(self._warn)
        self._client: Client | None = None
        self._starting, self._listing = asyncio.Lock(), asyncio.Lock()
        self._lost, self._changed = asyncio.Event(), asyncio.Event()

    async def start(self) -> None:
        """Connect, after signing in if the last try called for it. Call it through the portal."""
        if demand := self.demand:
            try:
                await oauth.sign_in(demand)
            except Exception as error:
                raise ToolError(f"Signing in failed: {self._explain(error)}") from None
        await self._connect()

    async def request(
        self, send: Callable[[Client], Awaitable[_Result]], *, may_change_lists: bool = False
    ) -> _Result:
        """From any event loop, use the server. Every failure is a ToolError."""
        work = self._portal.start_task_soon(self._request, send, may_change_lists)
        return await asyncio.wrap_future(work)

    async def latest_listing(self) -> Listing:
        """From any event loop, wait until each change that is known of has been fetched."""
        if (self._changed.is_set() or self._listing.locked()) and not self._lost.is_set():
            await asyncio.wrap_future(self._portal.start_task_soon(self._refresh))
        return self.listing

    async def _connect(self) -> None:
        ready: asyncio.Future[None] = asyncio.Future()
        self._client, self._lost = None, asyncio.Event()
        # A portal takes tasks only from other threads, and ends them when it closes.
        await anyio.to_thread.run_sync(self._portal.start_task_soon, self._hold, ready)
        await ready

    async def _hold(self, ready: asyncio.Future[None]) -> None:
        """Keep the connection until it is lost or the portal closes."""
        lost, failure, self.demand = self._lost, "", None
        with tempfile.TemporaryFile("a+", errors="replace") as log:
            try:
                seconds = _START_SECONDS.read()
                with anyio.move_on_after(seconds) as scope:
                    to = self.server.resolved(self._workspace)
                    streams = self._transport.open(to, await oauth.auth_for(to), log)
                    us = types.Implementation(name="forkback", version=version("forkback"))
                    client = Client(streams, client_info=us, message_handler=self._hear, cache=None)
                    async with client, anyio.create_task_group() as helpers:
                        helpers.start_soon(self._listen, client)
                        self.listing = await fetch_listing(client)
                        scope.deadline, self._client = float("inf"), client
                        ready.set_result(None)
                        helpers.start_soon(self._follow)
                        await lost.wait()
                        helpers.cancel_scope.cancel()
                failure = f"It did not answer in {seconds:g} s. {_START_SECONDS.name} sets that."
            except Exception as error:
                failure, self.demand = self._explain(error), oauth.as_demand(_first(error))
            finally:
                lost.set()
                if not ready.done():
                    log.seek(0)
                    said = self.server.redacted(log.read(1 << 20)).strip()[-_LOG_TOLD:]
                    ready.set_exception(ToolError(failure + (said and f" It said: {said}")))

    async def _hear(self, message: object) -> None:
        if isinstance(message, _CHANGES):
            self._changed.set()

    async def _listen(self, client: Client) -> None:
        """Since the protocol of 2026, a server tells of changes only while it is asked to."""
        with suppress(ListenNotSupportedError, MCPError, SubscriptionLost):
            while True:
                async with client.listen(
                    tools_list_changed=True, prompts_list_changed=True, resources_list_changed=True
                ) as changes:
                    if not any(changes.honored.model_dump().values()):
                        return
                    if self._client is client:  # It was listed before this stream began.
                        self._changed.set()
                    with suppress(SubscriptionLost):
                        async for _ in changes:
                            self._changed.set()
                await anyio.sleep(_RELISTEN_SECONDS)

    async def _follow(self) -> None:
        while True:
            await self._changed.wait()
            await self._refresh()
            await anyio.sleep(1)  # Some servers announce a change each time that they are listed.

    async def _refresh(self) -> None:
        async with self._listing:
            if self._changed.is_set() and self._client:
                self._changed.clear()
                try:
                    with anyio.fail_after(_START_SECONDS.read()):
                        self.listing = await fetch_listing(self._client)
                except Exception as error:
                    self._warn(f"Its tools could not be listed again. {self._explain(error)}")

    async def _request(
        self, send: Callable[[Client], Awaitable[_Result]], may_change_lists: bool
    ) -> _Result:
        async with self._starting:
            if self._lost.is_set():
                await self._connect()
        client, lost = self._client, self._lost
        assert client
        try:
            with anyio.fail_after(CALL_SECONDS):
                result = await send(client)
        except Exception as error:
            cause = f"The MCP server {self.server.name!r} failed: {self._explain(error)}"
            if not self._survives(error):
                lost.set()
                cause += " The call may have taken effect. The next one connects afresh."
            raise ToolError(cause) from None
        # Over HTTP, word of a change comes on another stream, which the result may overtake.
        is_racing = self.listing.may_gain_tools and self.server.definition.type == "http"
        if may_change_lists and is_racing:
            self._changed.set()
        return result

    def _warn(self, problem: str) -> None:
        self._on_problem(f"The MCP server {self.server.name!r}: {problem}")

    def _survives(self, error: Exception) -> bool:
        """Whether the connection is as good as it was before a request that failed so."""
        if isinstance(error, MCPError):
            return error.code != types.CONNECTION_CLOSED and not self._transport.refusal
        return isinstance(error, ValidationError | TimeoutError) or bool(oauth.as_demand(error))

    def _explain(self, error: BaseException) -> str:
        error, status = _first(error), self._transport.refusal
        if isinstance(error, FileNotFoundError):
            return (
                f"There is no program {self.server.definition.command!r}. Install it, and "
                'put any arguments in "args".'
            )
        if isinstance(error, ValidationError):
            return self.server.redacted(f"Its reply is malformed. {list_faults(error)}")
        if demand := oauth.as_demand(error):
            return oauth.remedy(demand)
        cause = (str(error).partition("\n")[0] or type(error).__name__).removesuffix(".") + "."
        if status and not isinstance(error, ForkbackError):
            cause = f"{status}: {cause}"
        if "401" in cause and not oauth.IS_SUPPORTED:
            cause += " To sign in with OAuth, run: pip install 'mcp>=2.4'"
        return self.server.redacted(cause)


def _first(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
