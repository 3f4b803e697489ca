"""The coding agent that the chat, `run` and `acp` use unless they are given another."""

import errno
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from forkback.agent.agent import Agent, definition_of
from forkback.agent.toolbox import toolset_of
from forkback.agent.tools import Tool
from forkback.backends.composite import CompositeBackend
from forkback.backends.filesystem import FilesystemBackend
from forkback.backends.protocol import Files, Scope
from forkback.defaults import Defaults, config_folder
from forkback.errors import UsageError
from forkback.harness import AgentSpec
from forkback.langchain.agent import DeepAgent
from forkback.middleware.agent_files import AgentFiles
from forkback.middleware.fetch import fetch_page
from forkback.middleware.memory import GLOBAL
from forkback.middleware.subagents import Subagents
from forkback.models import Model
from forkback.models.resolve import resolve_model
from forkback.sandbox.file_server import os_error
from forkback.sandbox.files import Entry
from forkback.trace.conversation import Recipe

_ROLE = "You are a coding agent, at work in the user's project."
_PROMPT = f"""\
{_ROLE} Look at the code before you change it, \
follow its conventions, and change no more than the task needs. Check your work with the project's \
tests or by running it, and say plainly what you did not check. Answer a question without editing.

Your files and processes are a private copy that the user can rewind, so act without asking for \
leave. The user brings your changes into their own copy, with or without your commits, so \
commit only when asked. Ask when a request could mean quite different things.

A path after @ names a file to read. Write brief Markdown."""
_ON_HOST = "It acts on the host, not in the branch, and no rewind takes that back."
_USER_FOLDERS = ("~/.claude", "~/.agents", "~/.deepagents", "~/.deepagents/agent")
_PROJECT_FOLDERS = (".claude", ".agents", ".deepagents")
_CLAUDE_MEMORY = (
    "/Library/Application Support/ClaudeCode/CLAUDE.md"
    if sys.platform == "darwin"
    else "/etc/claude-code/CLAUDE.md",
    "~/.claude/CLAUDE.md",
    "~/.claude/rules/",
)
_IN_ANY_FOLDER = (
    ".claude/CLAUDE.md",
    ".claude/rules/",
    "CLAUDE.md",
    "AGENTS.md",
    "CLAUDE.local.md",
)
_AGENT_FOLDERS = ("~/.claude/agents", ".claude/agents")
_FOUND_ANEW = ("memory", "skills")
_SHARED = ("AGENTS.md", "skills")


class _CodingSpec(AgentSpec):
    """Its subagents are also those that the user and the project keep in files."""

    def build(self) -> DeepAgent[Any]:
        definition = definition_of(super().build())
        stack = [
            AgentFiles(each, _AGENT_FOLDERS) if isinstance(each, Subagents) else each
            for each in definition.own_middleware
        ]
        return DeepAgent(replace(definition, own_middleware=stack), self)


def coding_agent(
    defaults: Defaults,
    model: str | Model | None = None,
    tools: Sequence[Tool] = (),
    *,
    interrupt_on: Mapping[str, Any] | None = None,
    **arguments: Any,
) -> Agent[str]:
    """It has the user's and the project's memory and skills. Irreversible `tools` need approval.

    `arguments` replace those that it would give to `create_deep_agent`.
    """
    config = str(config_folder())
    has_shared = any(os.path.exists(f"{config}/{name}") for name in _SHARED)
    # With no route to it, a look in that folder would go to the sandbox, which hides it.
    folders = [*_USER_FOLDERS, *([config] if has_shared else []), *_PROJECT_FOLDERS]
    usual: dict[str, Any] = {
        "system_prompt": _PROMPT,
        "memory": [
            *_CLAUDE_MEMORY,
            *(f"{folder}/AGENTS.md" for folder in folders),
            "AGENTS.md",
            *(f"**/{name}" for name in _IN_ANY_FOLDER),
        ],
        "skills": [f"{GLOBAL}skills", *(f"{folder}/skills" for folder in folders)],
    }
    backend = CompositeBackend(routes={config: _ConfigFolder(config)}) if has_shared else None
    model = resolve_model(model or defaults.model)
    if (arguments.get("system_prompt", _PROMPT) or "").startswith(_ROLE):
        # A branch that this agent began gets today's files and tools, not those it recorded.
        arguments = {name: value for name, value in arguments.items() if name not in _FOUND_ANEW}
        spec: AgentSpec = _CodingSpec(
            model, [fetch_page, *tools], backend=backend, **usual | arguments
        )
    else:
        spec = AgentSpec(model, tools, backend=backend, **usual | arguments)
    offered = list(definition_of(spec.build()).tools)
    own = dict(interrupt_on or {})
    rules = {
        **dict.fromkeys(_matching(defaults.ask, offered), True),
        **{
            tool.name: {"description": _ON_HOST}
            for tool in tools
            if tool.effect == "irreversible" and not _matching(defaults.allow, [tool.name])
        },
        **{tool: rule for name, rule in own.items() for tool in _matching([name], offered)},
    }
    for name in [*defaults.ask, *own]:
        # An MCP server may be down today, but any other name is misspelt.
        if not (_matching([name], offered) or name.startswith("mcp__")):
            raise UsageError(f"There is no tool {name!r} to ask about. Use: {', '.join(offered)}.")
    rules = {name: rule for name, rule in rules.items() if name in offered}
    if any(map(toolset_of, tools)):
        # These bind the tools that servers add later, which only a pattern can name in advance.
        asked = dict.fromkeys(defaults.ask, True) | own
        later = {f"{name}*": rule for name, rule in asked.items() if rule and name not in offered}
        rules = dict.fromkeys(defaults.allow, False) | later | rules
    spec = replace(spec, interrupt_on=rules)
    definition = definition_of(spec.build())
    # The next process finds the tools and the defaults anew, so the recipe lacks nothing.
    recipe = Recipe(definition.recipe.arguments | {"interrupt_on": own}, complete=True)
    return Agent(replace(definition, recipe=recipe), spec)


def _matching(patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, each) for each in patterns)]


class _ConfigFolder(Files):
    """Sandboxes hide this folder for its secrets. This shows its memory and skills, read-only."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._disk = FilesystemBackend("/").bind(Scope())

    def bind(self, scope: Scope) -> Files:
        return self

    def read(self, path: str) -> bytes:
        return self._disk.read(self._on_host(path))

    def write(self, path: str, data: bytes) -> None:
        raise os_error(errno.EROFS)

    def delete(self, path: str) -> None:
        raise os_error(errno.EROFS)

    def entries(self, path: str) -> list[Entry]:
        found = self._disk.entries(self._on_host(path))
        return [each._replace(path=each.path.removeprefix(self._root)) for each in found]

    def walk(self, path: str) -> list[str]:
        return [each.removeprefix(self._root) for each in self._disk.walk(self._on_host(path))]

    def _on_host(self, path: str) -> str:
        if path.split("/")[1] not in _SHARED:
            raise os_error(errno.ENOENT)
        return self._root + path
