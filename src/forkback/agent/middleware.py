"""The protocol by which every feature plugs into the loop."""

import dataclasses
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, Self

from forkback.agent.runtime import Runtime, ToolRuntime
from forkback.agent.state import Reducers
from forkback.errors import UsageError
from forkback.models.protocol import Model, ModelRequest
from forkback.threads import call_with_handler
from forkback.trace.messages import AssistantMessage, ToolMessage


@dataclass(frozen=True, slots=True)
class ToolCallRequest:
    name: str
    args: dict[str, Any]
    runtime: ToolRuntime[Any]

    def override(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCallRequest(ModelRequest):
    model: Model
    runtime: Runtime[Any]

    def override(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


ToolHandler = Callable[[ToolCallRequest], Coroutine[Any, Any, ToolMessage]]
ModelHandler = Callable[[ModelCallRequest], Coroutine[Any, Any, AssistantMessage]]
_TWINNED = (
    *("before_agent", "before_model", "after_model", "after_agent"),
    *("wrap_model_call", "wrap_tool_call"),
)
"""Deep Agents has an async twin of each. Middleware ported under that name would never run."""


class Middleware:
    """Override what you need, with `def` or `async def`. Keep state in the runtime, not in self."""

    tools: Sequence[Callable[..., Any]] = ()
    reducers: Reducers = MappingProxyType({})
    """For each state key, a pure function from its value and an update to its next value."""

    def prompt(self, runtime: Runtime[Any]) -> Any:
        """Text for the system prompt, or None. A later change is appended to the conversation."""

    def before_agent(self, runtime: Runtime[Any]) -> Any:
        """Called when a run starts or resumes."""

    def before_model(self, runtime: Runtime[Any]) -> Any:
        """Called before each model turn."""

    def after_model(self, runtime: Runtime[Any]) -> Any:
        """Called after each model turn, before its tools run."""

    def after_agent(self, runtime: Runtime[Any]) -> Any:
        """Called when a run finishes, pauses or reaches its limit."""

    def wrap_model_call(self, request: ModelCallRequest, handler: Any) -> Any:
        """Return `handler(request)`, or another AssistantMessage."""

    def wrap_model_request(self, request: ModelCallRequest, handler: Any) -> Any:
        """As `wrap_model_call`, but inside it and around every request, those for summaries too."""

    def wrap_tool_call(self, request: ToolCallRequest, handler: Any) -> Any:
        """Return `handler(request)`, or anything that a tool may return."""


class EffectGuard(Middleware):
    """Middleware with one more hook, which users are not promised."""

    async def before_effect(self) -> None:
        """Called between the intent of an action that must not run twice, and the action."""


def wrap_tool_call(function: Callable[[ToolCallRequest, Any], Any]) -> Middleware:
    """Make middleware of a function `(request, handler)` that runs around each tool call."""
    return _with_hook("wrap_tool_call", function)


def wrap_model_call(function: Callable[[ModelCallRequest, Any], Any]) -> Middleware:
    """Make middleware of a function `(request, handler)` that runs around each model turn."""
    return _with_hook("wrap_model_call", function)


def _with_hook(hook: str, function: Callable[..., Any]) -> Middleware:
    name = getattr(function, "__name__", hook)
    made: Middleware = type(name, (Middleware,), {hook: staticmethod(function)})()
    return made


def checked_middleware(candidate: object) -> Middleware:
    if not isinstance(candidate, Middleware):
        raise UsageError(
            f"{candidate!r:.80} is not middleware. Pass an instance of a Middleware subclass, or "
            "a function under @wrap_tool_call or @wrap_model_call."
        )
    for hook in _TWINNED:
        if hasattr(candidate, f"a{hook}") and not overriding([candidate], hook):
            raise UsageError(
                f"{type(candidate).__name__}.a{hook} would never be called. "
                f"Name it {hook}, which may be an `async def`."
            )
    return candidate


def overriding(stack: Sequence[Middleware], hook: str) -> list[Middleware]:
    """The middleware that overrides a hook, so that a step spends no time on the rest."""
    default = getattr(Middleware, hook)
    return [each for each in stack if getattr(type(each), hook) is not default]


def chain(
    stack: Sequence[Middleware],
    hook: str,
    innermost: Callable[[Any], Coroutine[Any, Any, Any]],
    check: Callable[[Any, Any], Any],
) -> Callable[[Any], Coroutine[Any, Any, Any]]:
    """Nest the wrappers, with the first outermost. `check` converts what each of them returns."""

    async def layer(wrapper: Callable[..., Any], inner: Any, request: Any) -> Any:
        return check(request, await call_with_handler(wrapper, request, inner))

    handler = innermost
    for each in reversed(overriding(stack, hook)):
        handler = partial(layer, getattr(each, hook), handler)
    return handler
