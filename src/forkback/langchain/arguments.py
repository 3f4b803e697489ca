"""Turning the arguments of a Deep Agents program into those that the harness assembles."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, get_args, get_origin, get_type_hints

from forkback.agent.runtime import ToolRuntime
from forkback.backends.composite import CompositeBackend, routes_of, unrouted
from forkback.backends.store import StoreBackend
from forkback.errors import UsageError
from forkback.langchain import unsupported
from forkback.langchain.state import SharedState, reducers_of
from forkback.langchain.unsupported import refusal
from forkback.repo.repo import Repo

if TYPE_CHECKING:
    from langchain_core.runnables import Runnable

    LangChainRunnable = Runnable[Any, Any]
else:
    LangChainRunnable = object

_PACKAGES = ("langchain", "langgraph", "deepagents")
_BUILT_IN = {"TodoListMiddleware", "AnthropicPromptCachingMiddleware", "PatchToolCallsMiddleware"}
"""Forkback always does what these do."""
_BACKENDS = {
    *("CompositeBackend", "FilesystemBackend", "LocalShellBackend", "StateBackend", "StoreBackend")
}
_TOOL_FEATURES = {"InjectedToolArg", "ToolRuntime", "RunnableConfig", "Command", "interrupt"}
_REWRITE = (
    "Derive it from forkback.Middleware, or use forkback.wrap_tool_call or wrap_model_call. "
    "A state_schema goes to create_deep_agent."
)


def require_extra() -> None:
    if not find_spec("langgraph"):
        raise ImportError("This needs an extra: pip install 'forkback[langchain]'")


def refuse_others(arguments: Mapping[str, object]) -> None:
    """Check the arguments that `create_deep_agent` does not have."""
    for name, value in arguments.items():
        if name not in unsupported.ARGUMENTS:
            raise TypeError(f"create_deep_agent() got an unexpected keyword argument {name!r}")
        if value:
            raise UsageError(refusal(f"{name}=", unsupported.ARGUMENTS[name]))


def as_native(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with Forkback's objects for LangChain's. The harness checks all the others."""
    _check_checkpointer(given["checkpointer"])
    if given["store"] is not None and "BaseStore" not in _kinds(given["store"]):
        raise UsageError("store= takes a LangGraph store. A path or a URL goes to StoreBackend.")
    conversion = _Conversion(given["store"], given["state_schema"])
    native = conversion.agent(given)
    native["subagents"] = _each(conversion.subagent, given["subagents"])
    native["backend"] = conversion.backend(given["backend"])
    if {"ToolStrategy", "ProviderStrategy", "AutoStrategy"} & _kinds(given["response_format"]):
        native["response_format"] = given["response_format"].schema
    return native


class _Conversion:
    def __init__(self, store: Any, state_schema: type | None) -> None:
        self._store = store
        self._reducers = reducers_of(state_schema) if state_schema else {}
        self._shared = [SharedState(self._reducers)] if state_schema else []

    def agent(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Convert what an agent and a subagent have in common."""
        converters = {
            "model": _model,
            "system_prompt": lambda text: text.text if "SystemMessage" in _kinds(text) else text,
            "tools": lambda tools: _each(self._tool, tools),
            "middleware": self._middleware,
        }
        return {key: converters.get(key, _same)(value) for key, value in given.items()}

    def subagent(self, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        given = {key: value for key, value in given.items() if (key, value) != ("mode", "isolated")}
        for key, replacement in unsupported.SUBAGENT_KEYS.items():
            if key in given:
                raise UsageError(refusal(f"{key!r} in a subagent", replacement))
        return self.agent(given)

    def backend(self, given: Any) -> Any:
        if type(given) is CompositeBackend:
            routes = {path: self.backend(each) for path, each in routes_of(given).items()}
            return CompositeBackend(self.backend(unrouted(given)), routes)
        if isinstance(given, StoreBackend):
            store = self._store if given.store is None else given.store
            if "BaseStore" in _kinds(store):
                from forkback.langchain.store import GraphStoreBackend

                return GraphStoreBackend(store, given.namespace)
        if "BackendProtocol" in (kinds := _kinds(given)):
            name = type(given).__name__
            if name in kinds & _BACKENDS:
                raise UsageError(f"This {name} is that of deepagents. Import it from forkback.")
            raise UsageError(refusal(name, unsupported.IMPORTS["BackendProtocol"]))
        return given

    def _tool(self, given: Any) -> Any:
        if "BaseTool" not in _kinds(given) and not _uses_langchain(given):
            return given
        require_extra()
        from forkback.langchain.tools import adapt_tool

        return adapt_tool(given, self._store, self._reducers)

    def _middleware(self, given: Any) -> Any:
        if not isinstance(given, list | tuple | None):
            return given
        kept = [each for each in given or () if type(each).__name__ not in _BUILT_IN & _kinds(each)]
        for each in kept:
            if "AgentMiddleware" in _kinds(each):
                name = type(each).__name__
                replacement = unsupported.MIDDLEWARE.get(name, _REWRITE)
                raise UsageError(refusal(f"the LangChain middleware {name}", replacement))
        return [*kept, *self._shared]


def _model(given: Any) -> Any:
    if "Runnable" not in _kinds(given):
        return given
    from forkback.langchain.model import ChatModel

    return ChatModel(given)


def _check_checkpointer(given: object) -> None:
    if given in (None, False) or isinstance(given, Repo) or "InMemorySaver" in _kinds(given):
        return
    replacement = (
        "To keep threads on disk, pass checkpointer=Repo.open(path), with backend=StateBackend() "
        "if files should stay in the state. InMemorySaver() keeps them in memory."
    )
    raise UsageError(refusal(f"a {type(given).__name__} as the checkpointer", replacement))


def _kinds(value: object) -> set[str]:
    """The names of the LangChain classes that it is an instance of. This imports none of them."""
    return _names(type(value).__mro__)


def _names(things: Any) -> set[str]:
    theirs = (each for each in things if str(getattr(each, "__module__", "")).startswith(_PACKAGES))
    return {getattr(each, "__name__", "") for each in theirs}


def _uses_langchain(function: object) -> bool:
    """Whether a plain function counts on what LangGraph does around a tool."""
    if "langchain_core" not in sys.modules or not inspect.isroutine(function):
        return False
    used: list[Any] = []
    with suppress(NameError, TypeError, ValueError):  # The harness reports a hint that is wrong.
        used += get_type_hints(function, include_extras=True).values()
        found = inspect.getclosurevars(function).globals
        used += (found[name] for name in found.keys() & _TOOL_FEATURES)
    for each in used:
        used += get_args(each)
    if any((get_origin(each) or each) is ToolRuntime for each in used):
        return False
    classes = (each if isinstance(each, type) else type(each) for each in used)
    bases = (base for cls in classes for base in cls.__mro__)
    return bool(_TOOL_FEATURES & _names([*used, *bases]))


def _each(convert: Callable[[Any], Any], given: Any) -> Any:
    return [*map(convert, given)] if isinstance(given, list | tuple) else given


def _same(value: Any) -> Any:
    return value
