"""create_deep_agent: the loop, assembled with the default middleware."""

import fnmatch
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Never, NotRequired, TypedDict, TypeVar

from forkback.agent.agent import Agent, Spec, definition_of
from forkback.agent.definition import Definition
from forkback.agent.middleware import Middleware, checked_middleware
from forkback.agent.toolbox import toolset_of
from forkback.agent.tools import Tool, as_tool, split_tools
from forkback.agent.transcript import storable
from forkback.backends.branch import BranchBackend
from forkback.backends.composite import (
    CompositeBackend,
    checked_backend,
    goes_with_the_branch,
    routes_of,
    unrouted,
)
from forkback.backends.protocol import Backend
from forkback.backends.state import StateBackend
from forkback.errors import UsageError
from forkback.langchain.agent import DeepAgent
from forkback.langchain.arguments import LangChainRunnable, as_native, refuse_others
from forkback.middleware.approval import Approval, InterruptOn
from forkback.middleware.background.spec import AsyncSpec, as_subagent
from forkback.middleware.context import Compaction, ContextLimits
from forkback.middleware.files import Files
from forkback.middleware.memory import GLOBAL, GlobalFolder, Memory
from forkback.middleware.offload import HISTORY, RESULTS, Offload
from forkback.middleware.processes import Processes
from forkback.middleware.shell import Shell
from forkback.middleware.skills import Skills
from forkback.middleware.structured import StructuredAnswer
from forkback.middleware.subagents import GENERAL, NAME, REPORT, Subagent, Subagents
from forkback.middleware.todos import Planning, RequiredPlan
from forkback.models import Model
from forkback.models.resolve import resolve_model, with_provider_tools
from forkback.trace.conversation import Recipe
from forkback.trace.permissions import Permissions

Output = TypeVar("Output")
Tools = Sequence[Callable[..., Any] | LangChainRunnable | Mapping[str, Any]]
Paths = bool | Sequence[str | os.PathLike[str]] | None

_ROLE = "Work on the task with your tools until it is done, check the result, and report briefly."
_GENERAL_USE = "has your tools, for any research or multi-step work"
_TASK = "task"
_SKILL_FOLDERS = [f"{GLOBAL}skills", ".claude/skills", ".agents/skills"]


class SubAgent(TypedDict):
    name: str
    description: str
    system_prompt: str
    tools: NotRequired[Tools]
    model: NotRequired[str | Model | LangChainRunnable]
    middleware: NotRequired[Sequence[Middleware]]
    interrupt_on: NotRequired[InterruptOn]
    skills: NotRequired[Paths]
    isolated: NotRequired[bool]
    permissions: NotRequired[Permissions]


def create_deep_agent(
    model: str | Model | LangChainRunnable | None = None,
    tools: Tools | None = None,
    *,
    system_prompt: str | None = None,
    middleware: Sequence[Middleware] | None = None,
    subagents: Sequence[SubAgent | AsyncSpec] | None = None,
    backend: Backend | None = None,
    interrupt_on: InterruptOn | None = None,
    memory: Paths = None,
    skills: Paths = None,
    planning: Literal["optional", "required"] = "optional",
    response_format: type[Output] = str,  # type: ignore[assignment]
    context_limits: ContextLimits | None = None,
    builtin_tools: Sequence[str] | None = None,
    name: str | None = None,
    checkpointer: Any = None,
    store: Any = None,
    state_schema: type | None = None,
    context_schema: type | None = None,
    **unsupported: Never,
) -> DeepAgent[Output]:
    """An agent with planning, file tools, a shell, subagents and context management.

    With no `model`, one is chosen by the keys in the environment. With `builtin_tools`, it has only
    those of the built-in tools, and nothing in its prompt that the arguments do not ask for.

    LangChain's tools and chat models are accepted. The arguments from `name` on are those of Deep
    Agents, and serve `invoke`.
    """
    refuse_others(unsupported)
    return AgentSpec(
        model,
        tools,
        system_prompt,
        middleware,
        subagents,
        backend,
        interrupt_on,
        memory,
        skills,
        planning,
        response_format,
        context_limits,
        builtin_tools,
        name,
        checkpointer,
        store,
        state_schema,
        context_schema,
    ).build()


@dataclass(frozen=True)
class AgentSpec(Spec):
    """The arguments of `create_deep_agent`, as they were given."""

    model: Any = None
    tools: Tools | None = None
    system_prompt: str | None = None
    middleware: Sequence[Middleware] | None = None
    subagents: Sequence[SubAgent | AsyncSpec] | None = None
    backend: Backend | None = None
    interrupt_on: InterruptOn | None = None
    memory: Paths = None
    skills: Paths = None
    planning: Literal["optional", "required"] = "optional"
    response_format: type[Any] = str
    context_limits: ContextLimits | None = None
    builtin_tools: Sequence[str] | None = None
    name: str | None = None
    checkpointer: Any = None
    store: Any = None
    state_schema: type | None = None
    context_schema: type | None = None

    def __post_init__(self) -> None:
        if self.planning not in ("optional", "required"):
            raise UsageError(f'planning is "optional" or "required", not {self.planning!r}.')
        if not isinstance(limits := self.context_limits, ContextLimits | None):
            raise UsageError(f"context_limits takes ContextLimits(...), not {limits!r:.80}.")

    def build(self) -> DeepAgent[Any]:
        assembly = _Assembly(replace(self, **as_native(vars(self))))
        return DeepAgent(assembly.main(), replace(self, model=assembly.model))


class _Assembly:
    """The checked parts that an agent shares with its subagents."""

    def __init__(self, spec: AgentSpec) -> None:
        if not isinstance(spec.system_prompt, str | None):
            raise UsageError(f"system_prompt is a string, not {spec.system_prompt!r:.80}.")
        self.memory = _paths("memory", spec.memory, ["AGENTS.md"])
        self.skills = _paths("skills", spec.skills, _SKILL_FOLDERS)
        self.tools, self.provider_tools = split_tools(_listed("tools", spec.tools))
        self.middleware = _listed("middleware", spec.middleware)
        self.subagents = _checked_subagents(_listed("subagents", spec.subagents))
        self.approval = Approval(spec.interrupt_on)
        self.is_bare = spec.builtin_tools is not None
        self.builtin_tools = _listed("builtin_tools", spec.builtin_tools)
        self.toolkits = self._toolkits(self.tools, self.middleware)
        if spec.planning == "required" and self.is_bare and "write_todos" not in self.builtin_tools:
            raise UsageError('planning="required" needs "write_todos" among the builtin_tools.')
        self.limits = spec.context_limits or ContextLimits()
        shape = spec.response_format
        self.answer = [] if shape in (str, None) else [StructuredAnswer(shape)]
        self.model = resolve_model(spec.model)
        self.spec = replace(spec, model=self.model)
        uses_global = bool(self.memory) or any(path.startswith(GLOBAL) for path in self.skills)
        self.backend = _with_routes(spec.backend, uses_global)

    def main(self) -> Definition:
        spec = self.spec
        instructions = spec.system_prompt or ("" if self.is_bare else _ROLE)
        in_background = {
            each.name: each for each in spec.subagents or () if isinstance(each, AsyncSpec)
        }
        general = SubAgent(name=GENERAL, description=_GENERAL_USE, system_prompt=instructions)
        team, helpers = [], {}
        for each in self.subagents:
            name = each["name"]
            try:
                if name in in_background:
                    helpers[name] = self._async_agent(each, in_background[name])
                else:
                    team.append(self._subagent(each))
            except UsageError as error:
                raise UsageError(f"Subagent {name!r}: {error}") from None
        delegates = not self.is_bare or _TASK in self.builtin_tools
        if delegates and all(each.definition.name != GENERAL for each in team):
            team.append(self._subagent(general))
        plan = [RequiredPlan()] if spec.planning == "required" else []
        more = [
            *([Subagents(team)] if team else []),
            *_async_subagents(in_background, helpers),
            *self.answer,
        ]
        guards = [*plan, self.approval]
        stack = self._stack(self.toolkits, guards, self.skills, [*more, *self.middleware])
        read: Callable[[str], Any] = self.answer[0].output if self.answer else str
        main = Definition(
            "main",
            with_provider_tools(self.model, self.provider_tools),
            instructions,
            self.tools,
            stack,
            self.backend,
            self._recipe(),
            read,
            silent=self._silent(self.toolkits),
        )
        others = map(definition_of, filter(None, helpers.values()))
        _check_rules(self.approval, [main, *(each.definition for each in team), *others])
        return main

    def _recipe(self) -> Recipe:
        spec = self.spec
        plain_data = {
            "system_prompt": spec.system_prompt and storable(spec.system_prompt),
            "interrupt_on": self.approval.rules,
            "memory": self.memory,
            "skills": self.skills,
            "planning": spec.planning,
            **({"builtin_tools": self.builtin_tools} if self.is_bare else {}),
        }
        objects = (spec.tools, spec.middleware, spec.subagents, spec.backend, spec.context_limits)
        return Recipe(plain_data, complete=not (self.answer or any(objects)))

    def _stack(
        self,
        toolkits: list[Middleware],
        guards: list[Middleware],
        skills: list[str],
        more: list[Middleware],
    ) -> list[Middleware]:
        """The first is outermost: a person decides on a call before any other wrapper sees it."""
        planning, *others = toolkits
        context = [Compaction(self.limits), Offload(self.limits.offload_tokens)]
        return [
            *([] if self.is_bare and not self.spec.context_limits else context),
            planning,
            *guards,
            *others,
            *([Memory(self.memory)] if self.memory else []),
            *([Skills(skills)] if skills else []),
            *map(checked_middleware, more),
        ]

    def _toolkits(self, tools: list[Tool], middleware: list[Middleware]) -> list[Middleware]:
        """The built-in tools that were asked for, but for those whose names the user's own have."""
        brought = (tool for each in middleware for tool in checked_middleware(each).tools)
        taken = {as_tool(tool).name for tool in [*tools, *brought]}
        toolkits = [Planning(), Files(), Shell(), Processes()]
        known = [*(as_tool(tool).name for each in toolkits for tool in each.tools), _TASK]
        if unknown := [name for name in self.builtin_tools if name not in known]:
            names = ", ".join(known)
            raise UsageError(f"There is no built-in tool {unknown[0]!r:.80}. Use: {names}.")
        wanted = set(self.builtin_tools if self.is_bare else known) - taken
        for each in toolkits:
            each.tools = [tool for tool in each.tools if as_tool(tool).name in wanted]
        return toolkits

    def _silent(self, toolkits: list[Middleware]) -> list[Middleware]:
        return [each for each in toolkits if self.is_bare or not each.tools]

    def _subagent(self, given: SubAgent) -> Subagent:
        name, permissions = given["name"], given.get("permissions")
        isolated = given.get("isolated", bool(permissions))
        if permissions and not (isolated and isinstance(permissions, Permissions)):
            raise UsageError("permissions takes Permissions(...), and needs it to be isolated.")
        if isolated:
            _check_forks(self.backend)
        approval = Approval(given["interrupt_on"]) if "interrupt_on" in given else self.approval
        skills = given.get("skills", name == GENERAL and self.skills)
        middleware = _listed("middleware", given.get("middleware", self.middleware))
        inherited = [*self.tools, *self.provider_tools]
        tools, provider_tools = split_tools(_listed("tools", given.get("tools", inherited)))
        toolkits = self._toolkits(tools, middleware)
        model: Any = given.get("model") or self.model
        definition = Definition(
            name,
            with_provider_tools(resolve_model(model), provider_tools),
            f"{given['system_prompt']}\n\n{REPORT}",
            tools,
            self._stack(toolkits, [approval], _paths("skills", skills, _SKILL_FOLDERS), middleware),
            self.backend,
            silent=self._silent(toolkits),
        )
        if approval is not self.approval:
            _check_rules(approval, [definition])
        return Subagent(definition, given["description"], isolated, permissions)

    def _async_agent(self, given: SubAgent, whole: AsyncSpec) -> Agent[Any] | None:
        """None for one that is behind a URL."""
        agent = whole.agent
        if whole.system_prompt:
            own: dict[str, Any] = {
                key: value for key, value in given.items() if key in vars(self.spec)
            }
            agent = Agent(
                self._subagent(given).definition, replace(self.spec, subagents=None, **own)
            )
        if agent:
            _check_forks(definition_of(agent).backend)
        if agent and whole.work() and agent.arguments["interrupt_on"]:
            raise UsageError("No approval reaches an executor. Give it interrupt_on={}.")
        return agent


def _async_subagents(
    specs: Mapping[str, AsyncSpec], agents: Mapping[str, Agent[Any] | None]
) -> list[Middleware]:
    if not specs:
        return []
    # These are imported late, so that an agent with no async subagents does not load them.
    from forkback.middleware.background.helper import Helper
    from forkback.middleware.background.tasks import AsyncSubagents

    return [AsyncSubagents([Helper(spec, agents[name]) for name, spec in specs.items()])]


def _check_forks(backend: Backend) -> None:
    if not goes_with_the_branch(backend):
        raise UsageError(
            f"It cannot be isolated, as {type(unrouted(backend)).__name__} does not fork. "
            "Use the default backend."
        )


def _with_routes(backend: Backend | None, with_global: bool) -> Backend:
    backend = BranchBackend() if backend is None else checked_backend("backend=", backend)
    routes: dict[str, Backend] = {}
    if not goes_with_the_branch(backend):
        # Saved results and history must not turn up among the user's own files.
        routes = dict.fromkeys((RESULTS, HISTORY), StateBackend())
    if with_global:
        routes[GLOBAL] = GlobalFolder()
    return CompositeBackend(backend, {**routes, **routes_of(backend)}) if routes else backend


def _listed(what: str, items: object) -> list[Any]:
    if not isinstance(items, list | tuple | None):
        raise UsageError(f"{what} must be a list, not {items!r:.80}.")
    return list(items or ())


def _paths(what: str, given: Paths, usual: list[str]) -> list[str]:
    if isinstance(given, bool):
        return usual if given else []
    return [os.path.expanduser(path) for path in _listed(what, given)]


def _checked_subagents(specs: list[Any]) -> list[SubAgent]:
    names = set()
    specs = [as_subagent(each) if isinstance(each, AsyncSpec) else each for each in specs]
    for number, spec in enumerate(specs, 1):
        if not isinstance(spec, Mapping):
            raise UsageError(f"Subagent {number} must be a dict, not {spec!r:.80}.")
        name = spec.get("name", number)
        if unknown := spec.keys() - SubAgent.__annotations__.keys():
            keys = ", ".join(SubAgent.__annotations__)
            raise UsageError(
                f"Subagent {name!r} has the unknown key {unknown.pop()!r}. Use: {keys}."
            )
        for key in ("name", "description", "system_prompt"):
            if not isinstance(spec.get(key), str) or not spec[key].strip():
                raise UsageError(f"Subagent {name!r} needs a text as its {key!r}.")
        if not NAME.fullmatch(name):
            raise UsageError(
                f"Subagent {name!r} needs a name of up to 64 letters, digits and '_-.'."
            )
        if name in names:
            raise UsageError(f"Two subagents are named {name!r}. Rename one.")
        names.add(name)
    return specs


def _check_rules(approval: Approval, agents: list[Definition]) -> None:
    """Refuse a rule for an unknown tool, as a misspelt name would leave the real one unguarded."""
    known = {name: tool for agent in agents for name, tool in agent.tools.items()}
    may_grow = any(map(toolset_of, known.values()))
    for name in approval.rules:
        is_for_later = may_grow and name.startswith("mcp__") and "*" in name
        if not (fnmatch.filter(known, name) or is_for_later):
            tools = ", ".join(sorted(known))
            raise UsageError(f"interrupt_on names {name!r}, which is none of: {tools}.")
