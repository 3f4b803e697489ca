"""How an async subagent is described."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any
from urllib.parse import urlsplit

from forkback.agent.agent import Agent
from forkback.agent.middleware import Middleware
from forkback.errors import UsageError
from forkback.middleware.approval import InterruptOn
from forkback.models import Model
from forkback.models.endpoint import is_web_address
from forkback.runs.runner import Work
from forkback.trace.permissions import Permissions

_OF_ANY = ("name", "description", "token_variable")
_OF_A_FORK = ("permissions", "executor")
_AS_A_SUBAGENT = ("system_prompt", "tools", "model", "middleware", "interrupt_on", "skills")


@dataclass(frozen=True, kw_only=True)
class AsyncSpec:
    """The base of `AsyncSubAgent`. It lacks only the executor, whose type is in a higher layer."""

    name: str
    description: str
    system_prompt: str | None = None
    tools: Sequence[Callable[..., Any]] | None = None
    model: str | Model | None = None
    middleware: Sequence[Middleware] | None = None
    interrupt_on: InterruptOn | None = None
    skills: bool | Sequence[str | os.PathLike[str]] | None = None
    permissions: Permissions | None = None
    agent: Agent[Any] | None = None
    url: str | None = None
    token_variable: str = "FORKBACK_TOKEN"

    def __post_init__(self) -> None:
        who, given = f"Async subagent {self.name!r}", self._given()
        kinds = [key for key in ("system_prompt", "agent", "url") if key in given]
        if len(kinds) != 1:
            raise UsageError(f"{who} needs exactly one of system_prompt=, agent= and url=.")
        more = {"system_prompt": _AS_A_SUBAGENT + _OF_A_FORK, "agent": _OF_A_FORK, "url": ()}
        if unused := given.keys() - {*_OF_ANY, *kinds, *more[kinds[0]]}:
            raise UsageError(f"{who} has {kinds[0]}=, so it has no use for {min(unused)}=.")
        if not isinstance(self.agent, Agent | None):
            raise UsageError(f"{who} needs an agent from create_deep_agent() as its agent=.")
        if not isinstance(self.permissions, Permissions | None):
            raise UsageError(f"{who} needs Permissions(...) as its permissions=.")
        if self.url is not None and not _is_plain_url(self.url):
            raise UsageError(
                f"{who} needs a url= like https://HOST:PORT/PATH, with no password or query. "
                f"Its token goes in the variable {self.token_variable}."
            )
        if not (isinstance(self.token_variable, str) and self.token_variable.isidentifier()):
            raise UsageError(f"{who} needs the name of a variable as its token_variable=.")

    def __getitem__(self, key: str) -> Any:
        """Let it be read like the dicts that stand beside it in `subagents=`."""
        return self._given()[key]

    def _given(self) -> dict[str, Any]:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {key: value for key, value in values if value is not None}

    def work(self) -> Work | None:
        """What does the work, if this process does not."""
        return None


def as_subagent(spec: AsyncSpec) -> dict[str, Any]:
    """Its keys in the form of an ordinary subagent, so that the same code can check and make it."""
    values = ((key, getattr(spec, key)) for key in ("name", "description", *_AS_A_SUBAGENT))
    return {"system_prompt": "It has its own."} | {k: v for k, v in values if v is not None}


def _is_plain_url(url: object) -> bool:
    if not (isinstance(url, str) and url.isprintable() and " " not in url and is_web_address(url)):
        return False
    parts = urlsplit(url)
    return not ("@" in parts.netloc or parts.query or parts.fragment)
