"""Planning: a todo list that the agent writes first and keeps current."""

from typing import Any, Literal

from typing_extensions import TypedDict

from forkback.agent.middleware import Middleware, ToolCallRequest, ToolHandler
from forkback.agent.runtime import Runtime, ToolRuntime
from forkback.agent.tools import ToolError, built_in

_GUIDANCE = """\
Before work that takes several steps, write a plan with write_todos. Mark an item in_progress when \
you start it and completed when it is done, and revise the list as you learn."""


class Todo(TypedDict):
    content: str
    status: Literal["pending", "in_progress", "completed"]


@built_in("plans")
async def write_todos(todos: list[Todo], runtime: ToolRuntime[Any]) -> str:
    """Replace your todo list. Send the whole list each time."""
    runtime.update(todos=todos)
    done = sum(todo["status"] == "completed" for todo in todos)
    return f"The list is saved: {done} of {len(todos)} completed."


class Planning(Middleware):
    tools = (write_todos,)

    async def prompt(self, runtime: Runtime[Any]) -> str:
        return _GUIDANCE


class RequiredPlan(Middleware):
    async def prompt(self, runtime: Runtime[Any]) -> str:
        return "Every other tool is refused until you have written a plan."

    async def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> object:
        if request.name == write_todos.name or request.runtime.state.get("todos"):
            return await handler(request)
        return ToolError(f"{request.name} was not run. Write a plan with write_todos first.")
