"""A program's own keys of the state, which an agent shares with its subagents."""

from collections.abc import Mapping
from typing import Annotated, Any, NotRequired, Required, get_args, get_origin, get_type_hints

from typing_extensions import is_typeddict

from forkback.agent.folds import Folds
from forkback.agent.middleware import Middleware, ToolCallRequest, ToolHandler
from forkback.agent.run import Run
from forkback.agent.state import Reducers, merge_values
from forkback.errors import UsageError
from forkback.trace.conversation import SUBAGENTS
from forkback.trace.messages import ToolMessage


def reducers_of(schema: type) -> Reducers:
    """The functions in annotations such as `Annotated[list[str], operator.add]`."""
    if not is_typeddict(schema):
        raise UsageError(f"state_schema takes a TypedDict, not {schema!r:.80}.")
    reducers = {}
    for key, hint in get_type_hints(schema, include_extras=True).items():
        if get_origin(hint) in (Required, NotRequired):
            (hint,) = get_args(hint)
        last = get_args(hint)[-1] if get_origin(hint) is Annotated else None
        if callable(last) and not isinstance(last, type) and key not in ("messages", "files"):
            reducers[key] = last
    return reducers


def public(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not key.startswith("_")}


def seen_by(run: Run, reducers: Reducers) -> dict[str, Any]:
    """The state as a tool sees it. In a subagent, that is its parent's with its own updates."""
    parent = run.conversation.parent
    inherited = _shared(parent.state.values) if parent else {}
    return merge_values(inherited, public(run.state.values).items(), reducers)


def _shared(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in public(values).items() if key != "todos"}


class SharedState(Middleware):
    """Brings the reducers, and hands what a subagent has updated to its parent."""

    def __init__(self, reducers: Reducers) -> None:
        self.reducers = reducers

    async def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> ToolMessage:
        result, runtime = await handler(request), request.runtime
        task = runtime.state.get(SUBAGENTS, {}).get(f"{runtime.turn}:{runtime.tool_call_id}")
        if task and not result.is_error:
            repo = runtime.branch.repo
            state = Folds(repo, self.reducers).state_at(repo.resolve(task["branch"]))
            runtime.update(**_shared(state.values))
        return result
