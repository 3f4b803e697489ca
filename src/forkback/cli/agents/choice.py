"""Which agent a command runs: the one named, the branch's last, or the default."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from forkback.agent.agent import Agent, definition_of
from forkback.agent.loading import load_named
from forkback.agent.tools import Tool
from forkback.cli.terminal import notify
from forkback.coding import coding_agent
from forkback.defaults import Defaults
from forkback.errors import UsageError
from forkback.models.endpoint import default_model
from forkback.models.provider import ProviderModel
from forkback.repo.repo import Repo, core_of
from forkback.trace.conversation import Compacted, Configured, Recipe, SubagentStarted

_DEFAULT = Recipe(complete=True)
_PORTABLE = ("system_prompt", "memory", "skills", "planning", "builtin_tools")
_CUSTOM = "The last agent on {} had tools, middleware or a backend of its own."


def choose_agent(
    repo: Repo,
    name: str,
    model: str | None,
    custom: str | None,
    defaults: Defaults,
    *,
    tools: Sequence[Tool] = (),
    ask: Sequence[str] = (),
    price: Sequence[float] | None = None,
    resuming: bool = False,
    deciding: bool = False,
) -> Agent[Any]:
    if custom:
        if model or ask:
            raise UsageError("--agent brings its own model and approval rules: drop -m and --ask.")
        if price:
            raise UsageError("--agent brings its own model. Give that ProviderModel(price=...).")
        return load_agent(custom)
    last = _last_agent(repo, name)
    if resuming and not last:
        raise UsageError(f"{name} has no conversation to resume. `forkback run` starts one.")
    recipe = last.recipe if last else _DEFAULT
    arguments = dict(recipe.arguments)
    rules = arguments.pop("interrupt_on", {})
    if not recipe.complete and (deciding or (resuming and not model)):
        raise UsageError(f"{_CUSTOM.format(name)} Name it with --agent MODULE:NAME.")
    if not model and last and ":" in last.model:
        model = last.model
    if not recipe.complete:
        notify([f"{_CUSTOM.format(name)} Going on without them; --agent names such an agent."])
        offered = definition_of(coding_agent(defaults, model, tools)).tools
        rules = {tool: rule for tool, rule in rules.items() if tool in offered}
    rules = dict.fromkeys(ask, True) | rules
    priced = price and ProviderModel(model or defaults.model or default_model(), price=price)
    return coding_agent(defaults, priced or model, tools, interrupt_on=rules, **arguments)


def _last_agent(repo: Repo, name: str) -> Configured | None:
    history = core_of(repo).history
    tip = history.tip(name)
    for commit in history.ancestry(history.commit(tip.head)) if tip else ():
        match commit.event:
            case Configured():
                last: Configured | None = commit.event
            case Compacted(carried=carried) if carried:
                last = carried.configured
            case SubagentStarted():
                break
            case _:
                continue
        return _wary(last) if last and history.is_pulled(commit) else last
    return None


def _wary(pulled: Configured) -> Configured:
    """Keep only what is safe of a pulled recipe. It may add approvals, but never waive one."""
    given = pulled.recipe.arguments
    kept = {name: given[name] for name in _PORTABLE if name in given}
    if isinstance(rules := given.get("interrupt_on"), dict):
        kept["interrupt_on"] = {tool: rule for tool, rule in rules.items() if rule}
    return replace(pulled, recipe=replace(pulled.recipe, arguments=kept))


def load_agent(reference: str) -> Agent[Any]:
    agent = load_named(reference)
    if not isinstance(agent, Agent):
        raise UsageError(f"{reference} is not an agent. Make it with create_deep_agent().")
    return agent
