"""The requests of an editor. A session's id is the name of its branch."""

import asyncio
import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from acp import PROTOCOL_VERSION, Client, RequestError, schema

from forkback.agent.agent import Agent
from forkback.errors import ForkbackError, UsageError
from forkback.integrations.acp.exchange import Exchange
from forkback.integrations.acp.session import MODEL, Session
from forkback.integrations.acp.setup import Setup
from forkback.models import Model
from forkback.repo.repo import Repo, existing
from forkback.repo.report import explained
from forkback.threads import alongside, to_the_end
from forkback.trace.conversation import UserSaid

_PREFIX = "acp/"
_INVALID_PARAMS, _INTERNAL_ERROR = -32602, -32603
_Servers = Sequence[object] | None


@contextmanager
def _told() -> Iterator[None]:
    """An editor shows an error's message, and seldom its data."""
    try:
        with explained():
            yield
    except ForkbackError as error:
        code = _INVALID_PARAMS if isinstance(error, UsageError) else _INTERNAL_ERROR
        raise RequestError(code, str(error)) from None


class Server:
    """The SDK calls its public methods by name."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._repos: dict[str, Repo] = {}
        self._opening = threading.Lock()
        self._sessions: dict[str, Session] = {}
        self._exchanges: dict[str, asyncio.Task[Any]] = {}

    def on_connect(self, editor: Client) -> None:
        self._editor = editor

    async def initialize(self, protocol_version: int, **_: Any) -> schema.InitializeResponse:
        able = schema.AgentCapabilities(
            load_session=True,
            prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
            mcp_capabilities=schema.McpCapabilities(http=True, sse=True),
            session_capabilities=schema.SessionCapabilities(
                list=schema.SessionListCapabilities(),
                fork=schema.SessionForkCapabilities(),
                close=schema.SessionCloseCapabilities(),
            ),
        )
        us = schema.Implementation(name="forkback", title="Forkback", version=version("forkback"))
        return schema.InitializeResponse(
            protocol_version=PROTOCOL_VERSION, agent_capabilities=able, agent_info=us
        )

    async def new_session(
        self, cwd: str, mcp_servers: _Servers = None, **_: Any
    ) -> schema.NewSessionResponse:
        with _told():
            opened = await to_the_end(self._open, cwd, _new_name(), mcp_servers)
        return schema.NewSessionResponse(session_id=opened.name, config_options=opened.options())

    async def load_session(
        self, cwd: str, session_id: str, mcp_servers: _Servers = None, **_: Any
    ) -> schema.LoadSessionResponse:
        with _told():
            branch = existing(await to_the_end(self._repo, cwd), session_id)
            await self.close_session(session_id)
            opened = await to_the_end(self._open, cwd, session_id, mcp_servers)
            exchange = Exchange(self._editor, opened)
            for step in reversed(await to_the_end(branch.log)):
                await exchange.send(await to_the_end(list, opened.view.step(step, replayed=True)))
            await exchange.send(opened.view.unfinished())
        return schema.LoadSessionResponse(config_options=opened.options())

    async def fork_session(
        self, session_id: str, cwd: str, mcp_servers: _Servers = None, **_: Any
    ) -> schema.ForkSessionResponse:
        with _told():
            repo, origin = await to_the_end(self._repo, cwd), self._sessions.get(session_id)
            if origin:
                await to_the_end(origin.branch)
            branch = await to_the_end(repo.fork, existing(repo, session_id), _new_name())
            opened = await to_the_end(self._open, cwd, branch.name, mcp_servers)
            if origin:
                await to_the_end(opened.choose, origin.model)
        return schema.ForkSessionResponse(session_id=opened.name, config_options=opened.options())

    async def list_sessions(self, cwd: str | None = None, **_: Any) -> schema.ListSessionsResponse:
        with _told():
            repos = {cwd: await to_the_end(self._repo, cwd)} if cwd else dict(self._repos)
            found = [each for item in repos.items() for each in await to_the_end(_listed, *item)]
        found.sort(key=lambda each: each.updated_at or "", reverse=True)
        return schema.ListSessionsResponse(sessions=found)

    async def close_session(self, session_id: str, **_: Any) -> None:
        await self.cancel(session_id)
        if session := self._sessions.pop(session_id, None):
            with suppress(ForkbackError):  # Someone else is at work on its branch.
                await to_the_end(session.close)

    async def set_config_option(
        self, config_id: str, session_id: str, value: object, **_: Any
    ) -> schema.SetSessionConfigOptionResponse:
        with _told():
            session = self._session(session_id)
            if config_id != MODEL:
                raise UsageError(f"There is no option {config_id!r:.80}. The only one is {MODEL}.")
            await to_the_end(session.choose, value)
        return schema.SetSessionConfigOptionResponse(config_options=session.options())

    async def prompt(
        self, session_id: str, prompt: Sequence[object], **_: Any
    ) -> schema.PromptResponse:
        with _told():
            exchange = Exchange(self._editor, self._session(session_id))
            while (earlier := self._exchanges.get(session_id)) and not earlier.done():
                if not earlier.cancelling():
                    raise UsageError("The agent is still at work here. Wait for it, or cancel.")
                await asyncio.wait([earlier])
            async with alongside(exchange.take(prompt)) as task:
                self._exchanges[session_id] = task
                await asyncio.wait([task])
            if task.cancelled():
                return schema.PromptResponse(stop_reason="cancelled")
            return schema.PromptResponse(stop_reason=task.result())

    async def cancel(self, session_id: str, **_: Any) -> None:
        if task := self._exchanges.get(session_id):
            if not task.cancelling():  # A second cancel would cut its clean-up short.
                task.cancel()
            await asyncio.wait([task])

    async def close(self) -> None:
        await asyncio.gather(*map(self.close_session, list(self._sessions)))
        for repo in self._repos.values():
            repo.close()

    def _session(self, name: str) -> Session:
        if name not in self._sessions:
            raise UsageError(f"No conversation {name!r:.80} is open. Load it, or start another.")
        return self._sessions[name]

    def _repo(self, cwd: str) -> Repo:
        if not os.path.isabs(cwd):
            raise UsageError(f"The folder must be an absolute path, not {cwd!r:.80}.")
        workspace = os.path.realpath(self._setup.workspace or cwd)
        with self._opening:
            if workspace not in self._repos:
                self._repos[workspace] = Repo.open(workspace)
            return self._repos[workspace]

    def _open(self, cwd: str, name: str, servers: _Servers) -> Session:
        repo = self._repo(cwd)
        root = repo.workspace if self._setup.workspace else cwd
        opened = Session(self._setup, repo, root, name, servers or ())
        self._sessions[name] = opened
        return opened


class AgentServerACP(Server):
    """An agent for an editor to drive, once given to `run_acp`.

    `models` are offered beside the agent's own.
    """

    def __init__(self, agent: Agent[Any], *, models: Sequence[str | Model] = ()) -> None:
        if not isinstance(agent, Agent):
            raise UsageError(f"{agent!r:.80} is not an agent. Make it with create_deep_agent().")
        if isinstance(models, str):
            raise UsageError(f"models takes a list, such as [{models!r}].")
        super().__init__(Setup(agent, models))


def _new_name() -> str:
    return _PREFIX + secrets.token_hex(4)


def _listed(cwd: str, repo: Repo) -> list[schema.SessionInfo]:
    found = []
    for branch in repo.branches():
        if os.path.dirname(branch.name) + "/" == _PREFIX:  # Deeper names are subagents.
            said = [step.event for step in branch.log() if isinstance(step.event, UserSaid)]
            title = " ".join(said[-1].message.text.split())[:80] if said else None
            when = datetime.fromtimestamp(branch.head.time, UTC).isoformat()
            found.append(
                schema.SessionInfo(session_id=branch.name, cwd=cwd, title=title, updated_at=when)
            )
    return found
