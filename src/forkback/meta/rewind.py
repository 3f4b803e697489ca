"""Self-rewind: an agent takes back a dead end, and keeps only what it learned."""

from typing import Any

from msgspec.structs import replace

from forkback import Commit, ForkbackError, Middleware, Runtime, ToolRuntime, tool
from forkback.agent.middleware import ToolCallRequest, ToolHandler
from forkback.trace.conversation import ModelSaid, UserSaid
from forkback.trace.events import ExecOutcome, Merged, Synced, Written
from forkback.trace.messages import Text, ToolMessage

_GUIDANCE = """\
Each tool result ends with the number of its turn. When some turns prove to be a dead end, call \
rewind instead of undoing them by hand."""


@tool(effect="reversible")
def rewind(runtime: ToolRuntime[Any], turn: int, note: str) -> str:
    """Go back to just before a turn, in files, processes and conversation.

    You will remember nothing of that turn and the later ones but `note`, so say in it what you
    tried, why it failed and what to do next.
    """
    if runtime.agent_name != "main":
        raise ForkbackError("A subagent cannot rewind. Report what you learned instead.")
    if not 1 <= turn < runtime.turn:
        raise ForkbackError(f"There is no earlier turn {turn}. This is turn {runtime.turn}.")
    if not note.strip():
        raise ForkbackError("The note is empty. Without one you would repeat the same turns.")
    reached, told = runtime.turn, list[str]()
    for step in runtime.branch.log():
        event = step.event
        if _is_not_the_agents(step):
            break
        if isinstance(event, UserSaid):  # Earlier lessons and a supervisor's messages still hold.
            sender = "" if event.by == "rewind" else f"From {event.by}: "
            told.insert(0, sender + event.message.text)
        elif isinstance(event, ModelSaid) and reached > turn:
            reached -= 1
        elif isinstance(event, ModelSaid):
            lesson = f"You went back to before turn {turn}, and left yourself this note: {note}"
            before = runtime.branch.repo.resolve(step.parents[0])
            runtime.revert(before, "\n\n".join([*told, lesson]))
            return f"Going back to before turn {turn}."
    raise ForkbackError(
        f"That would also take back what others said or did before turn {reached + 1}."
    )


def _is_not_the_agents(step: Commit) -> bool:
    event = step.event
    if isinstance(event, UserSaid):
        return event.by == "user"
    return isinstance(event, ExecOutcome | Written | Merged | Synced)


class Rewind(Middleware):
    """Gives an agent the `rewind` tool, and numbers its turns so that it can name one."""

    tools = (rewind,)

    async def prompt(self, runtime: Runtime[Any]) -> str | None:
        return _GUIDANCE if runtime.agent_name == "main" else None

    async def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> ToolMessage:
        result, runtime = await handler(request), request.runtime
        if runtime.agent_name != "main":
            return result
        return replace(result, parts=(*result.parts, Text(f"\n[turn {runtime.turn}]")))
