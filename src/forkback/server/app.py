"""The ASGI app: it knows users by their tokens, and gives each a run service of their own."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from starlette.datastructures import Headers
from starlette.routing import Router
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocketClose

from forkback.agent.agent import Agent
from forkback.agent.run import MAX_STEPS
from forkback.backends.protocol import User
from forkback.errors import UsageError
from forkback.meta.calling import validate_count
from forkback.repo.repo import Repo
from forkback.runs.runner import Runner
from forkback.runs.service import RunService
from forkback.server.api import answer, as_json, refusal
from forkback.server.openapi import describe
from forkback.server.users import Tokens, check_private
from forkback.trace.permissions import Permissions

MAX_RUNS = 256


class AgentServer:
    """Serves an agent on forks of a workspace. `tokens` has each user's, under their name.

    Every run starts with `permissions`. At most `max_runs` are at work at once.
    """

    def __init__(
        self,
        agent: Agent[Any],
        repo: Repo,
        *,
        tokens: Mapping[str, str],
        permissions: Permissions | None = None,
        max_runs: int = MAX_RUNS,
        max_steps: int = MAX_STEPS,
    ) -> None:
        if not (isinstance(agent, Agent) and isinstance(repo, Repo)):
            raise UsageError("AgentServer takes create_deep_agent(...), then Repo.open(path).")
        validate_count("max_runs", max_runs)
        validate_count("max_steps", max_steps)
        self._tokens = Tokens(tokens)
        if len(tokens) > 1:
            check_private(agent)
        self._runner = Runner(repo, agent, max_runs, stands_by=True)
        make = partial(repo.branch, permissions=permissions)
        self._services = {
            user: RunService(self._runner, f"runs/{user}/", make, User(user), max_steps)
            for user in tokens
        }
        self._has_resumed = False

    @asynccontextmanager
    async def lifespan(self, _app: object = None, /) -> AsyncIterator[None]:
        """Resume the unfinished runs, and at the end set them aside. Give it to a host app."""
        try:
            await self._resume()
            yield
        finally:
            await self._runner.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await Router(lifespan=self.lifespan)(scope, receive, send)
        if scope["type"] != "http":
            return await WebSocketClose()(scope, receive, send)
        await self._resume()  # An app that mounts this one may not pass the lifespan on.
        root = scope.get("root_path", "")
        if not (user := self._tokens.user_of(Headers(scope=scope).get("authorization", ""))):
            response = refusal(401, "Send a valid token as `Authorization: Bearer TOKEN`.")
        elif (scope["method"], scope["path"].removeprefix(root)) == ("GET", "/openapi.json"):
            response = as_json(describe(root))
        else:
            return await answer(self._services[user], scope, receive, send)
        return await response(scope, receive, send)

    async def _resume(self) -> None:
        if not self._has_resumed:
            self._has_resumed = True
            for service in self._services.values():
                await service.revive()
