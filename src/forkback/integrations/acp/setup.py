"""What each conversation of a server starts from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from acp import schema

from forkback.agent.agent import Agent, definition_of
from forkback.agent.tools import Tool
from forkback.defaults import Defaults
from forkback.errors import UsageError
from forkback.integrations.mcp.client import ON_HOST, McpServers
from forkback.integrations.mcp.config import Definition, Server, find_servers
from forkback.middleware.approval import Approval
from forkback.models import Model
from forkback.models.endpoint import usual_models
from forkback.models.resolve import resolve_model
from forkback.repo.repo import Branch, Repo

Chooser = Callable[[Repo, str, str | None, Defaults, Sequence[Tool]], Agent[Any]]
"""Makes the coding agent for a branch, from a model's name and the MCP tools."""


@dataclass(frozen=True)
class Setup:
    agent: Agent[Any] | Chooser
    models: Sequence[str | Model] = ()
    defaults: Callable[[str], Defaults] = lambda workspace: Defaults()
    open_branch: Callable[[Repo, str], Branch] = Repo.branch
    trust_project: bool = False
    workspace: str | None = None
    """The workspace to use in place of the folder that the editor names."""

    def choices(self, defaults: Defaults) -> dict[str, str | Model]:
        """The models to offer, by name. The first is that of a new conversation."""
        if isinstance(self.agent, Agent):
            given = [definition_of(self.agent).model, *map(resolve_model, self.models)]
            return {model.name: model for model in given}
        names = [resolve_model(model).name for model in self.models]
        return {name: name for name in usual_models(*names, defaults.model)}

    def servers(self, workspace: str, editors: Sequence[object]) -> McpServers:
        """The editor's MCP servers, and for the coding agent those of `.mcp.json` too."""
        found = () if isinstance(self.agent, Agent) else find_servers(workspace)
        servers = [*found, *map(_server, editors)]
        return McpServers(workspace, trust_project=self.trust_project, servers=servers)

    def agent_for(
        self,
        repo: Repo,
        name: str,
        model: str | Model | None,
        defaults: Defaults,
        tools: Sequence[Tool],
    ) -> Agent[Any]:
        if not isinstance(self.agent, Agent):
            assert isinstance(model, str | None)
            return self.agent(repo, name, model, defaults, tools)
        own = self.agent.arguments["tools"] or ()
        agent = self.agent.override(model=model, tools=[*own, *tools])
        rules = {
            tool.name: {"description": ON_HOST} for tool in tools if tool.effect == "irreversible"
        }
        # As middleware, they bind even a subagent that has rules of its own.
        return agent.with_middleware(Approval(rules)) if tools else agent


def _server(given: object) -> Server | UsageError:
    match given:
        case schema.McpServerStdio():
            env = {each.name: each.value for each in given.env}
            definition = Definition(command=given.command, args=tuple(given.args), env=env)
        case schema.HttpMcpServer() | schema.SseMcpServer():
            headers = {each.name: each.value for each in given.headers}
            definition = Definition(given.type, url=given.url, headers=headers)
        case _:
            return UsageError("Skipped an MCP server of the editor's: use stdio, SSE or HTTP.")
    return Server(given.name, "the editor", definition)
