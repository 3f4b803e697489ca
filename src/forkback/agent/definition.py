"""What the loop needs to know of an agent or a subagent."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from forkback.agent.middleware import EffectGuard, Middleware, overriding
from forkback.agent.tools import Tool, as_tool
from forkback.backends.protocol import Backend
from forkback.errors import UsageError
from forkback.models.protocol import Model
from forkback.trace.conversation import Recipe


@dataclass(eq=False)
class Definition:
    """It holds no state, so any number of runs can share it."""

    name: str
    model: Model
    instructions: str
    own_tools: Sequence[object]
    own_middleware: Sequence[Middleware]
    backend: Backend
    recipe: Recipe = Recipe()  # noqa: RUF009
    read_output: Callable[[str], Any] = str
    added: Sequence[Middleware] = ()
    """From `with_middleware`. Subagents get these too, and the recipe leaves them out."""
    silent: Sequence[Middleware] = ()
    """These bring tools, and add nothing to the prompt."""
    withheld: Collection[str] = ()
    """The names of tools that it has, and is not offered."""

    def __post_init__(self) -> None:
        self.middleware = stack = [*self.own_middleware, *self.added]
        self.reducers = {key: merge for each in stack for key, merge in each.reducers.items()}
        self.hooks = {
            hook: [getattr(each, hook) for each in overriding(in_order, hook)]
            for in_order, when in ((stack, "before"), (stack[::-1], "after"))
            for hook in (f"{when}_agent", f"{when}_model")
        }
        self.guides = [each for each in overriding(stack, "prompt") if each not in self.silent]
        self.effect_guards = [each for each in stack if isinstance(each, EffectGuard)]
        self.tools: dict[str, Tool] = {}
        provided = (tool for each in stack for tool in each.tools)
        for tool in map(as_tool, [*provided, *self.own_tools]):
            if tool.name in self.tools:
                raise UsageError(
                    f"There are two tools named {tool.name!r}. Rename one, or use tool(name=...)."
                )
            if tool.name not in self.withheld:
                self.tools[tool.name] = tool

    def plus(self, more: Sequence[Middleware]) -> Self:
        return replace(self, added=[*self.added, *more]) if more else self
