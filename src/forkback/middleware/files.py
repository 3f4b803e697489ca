"""The file tools, on whichever backend the agent has."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from forkback.agent.middleware import Middleware
from forkback.agent.runtime import Runtime, ToolRuntime
from forkback.agent.tools import Order, Tool, built_in
from forkback.backends.composite import goes_with_the_branch, routes_of, unrouted
from forkback.backends.operations import delete, edit_file, glob, grep, ls, read_file, write_file
from forkback.errors import UsageError
from forkback.trace.permissions import Permissions


def _tool(order: Order, operation: Callable[..., object]) -> Tool:
    """The model sees all of an operation's parameters but the first, which takes the files."""

    def run(runtime: ToolRuntime[Any], **arguments: Any) -> object:
        return operation(runtime.files, **arguments)

    described = built_in(order)(partial(operation, None))
    return replace(described, function=run, runtime_parameter="runtime")


class Files(Middleware):
    tools: Sequence[Tool] = (
        *(_tool("reads", each) for each in (ls, glob, grep, read_file)),
        *(_tool("writes", each) for each in (write_file, edit_file, delete)),
    )

    async def before_agent(self, runtime: Runtime[Any]) -> None:
        backend, permissions = unrouted(runtime.run.backend), runtime.branch.permissions
        is_bound = goes_with_the_branch(backend)
        if not (is_bound or permissions == Permissions() or permissions.allow_unenforced):
            raise UsageError(
                f"The branch's permissions would not bind {type(backend).__name__}. "
                "Use the default backend, or set allow_unenforced."
            )

    async def prompt(self, runtime: Runtime[Any]) -> str:
        text = f"Relative paths start at {runtime.files.cwd}. Read a file before you edit it."
        routes = routes_of(runtime.run.backend)
        if routes and runtime.files.run_shell:
            text += f" Only the file tools reach {', '.join(routes)}; commands cannot."
        if (permissions := runtime.branch.permissions) != Permissions():
            text += f" Your permissions: {permissions.describe()}."
        return text
