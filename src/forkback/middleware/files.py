"""The file tools, on whichever backend the agent has."""

from typing import Any, Literal

from forkback.agent.middleware import Middleware
from forkback.agent.runtime import Runtime, ToolRuntime
from forkback.agent.tools import built_in
from forkback.backends import operations
from forkback.backends.composite import goes_with_the_branch, routes_of, unrouted
from forkback.errors import UsageError
from forkback.trace.messages import Attachment
from forkback.trace.permissions import Permissions


@built_in("reads")
def ls(runtime: ToolRuntime[Any], path: str = ".") -> str:
    """List a directory."""
    return operations.ls(runtime.files, path)


@built_in("reads")
def glob(
    runtime: ToolRuntime[Any], pattern: str, path: str | None = None, include_ignored: bool = False
) -> str:
    """Find files under `path` by a pattern such as `**/*.py`. It skips what Git ignores."""
    return operations.glob(runtime.files, pattern, path or ".", include_ignored)


@built_in("reads")
def grep(
    runtime: ToolRuntime[Any],
    pattern: str,
    path: str | None = None,
    glob: str | None = None,
    output_mode: Literal["files_with_matches", "content", "count"] = "files_with_matches",
    include_ignored: bool = False,
) -> str:
    """Find literal text, not a regex, in files that Git does not ignore. `glob` filters names."""
    return operations.grep(runtime.files, pattern, path or ".", glob, output_mode, include_ignored)


@built_in("reads")
def read_file(
    runtime: ToolRuntime[Any], file_path: str, offset: int = 0, limit: int = operations.PAGE_LINES
) -> str | Attachment:
    """Read up to `limit` numbered lines of a file, after skipping `offset`, or an image or PDF."""
    return operations.read_file(runtime.files, file_path, offset, limit)


@built_in("writes")
def write_file(runtime: ToolRuntime[Any], file_path: str, content: str) -> str:
    """Create or replace a whole file, and any directories above it."""
    return operations.write_file(runtime.files, file_path, content)


@built_in("writes")
def edit_file(
    runtime: ToolRuntime[Any],
    file_path: str,
    old_string: str,
    new_string: str,
    replace_all: bool = False,
) -> str:
    """Replace exact text, given without line numbers. It must occur once, unless `replace_all`."""
    return operations.edit_file(runtime.files, file_path, old_string, new_string, replace_all)


@built_in("writes")
def delete(runtime: ToolRuntime[Any], file_path: str) -> str:
    """Delete one file."""
    return operations.delete(runtime.files, file_path)


class Files(Middleware):
    tools = (ls, glob, grep, read_file, write_file, edit_file, delete)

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
