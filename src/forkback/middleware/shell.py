"""The `execute` tool, where the backend has a shell."""

from typing import Annotated, Any

from pydantic import Field

from forkback.agent.middleware import Middleware
from forkback.agent.runtime import Runtime, ToolRuntime
from forkback.agent.tools import built_in
from forkback.threads import in_thread
from forkback.trace.messages import Text, ToolMessage

Seconds = Annotated[float, Field(gt=0, le=86_400)]
_TIMEOUT = 120
_GUIDANCE = """\
Each execute call gets a fresh shell with no input. Start a server with `&` and it lives on."""


@built_in("writes", needs="shell")
async def execute(
    runtime: ToolRuntime[Any], command: str, timeout: Seconds | None = None
) -> ToolMessage:
    """Run a shell command and get its output. It is ended after `timeout` seconds, or 120."""
    shell, sandbox, seconds = runtime.files.run_shell, runtime.run.sandbox, timeout or _TIMEOUT
    assert shell
    stop = sandbox.interrupt if sandbox else runtime.step.scope.interrupt
    done = await in_thread(shell, command, seconds, on_cancel=stop)
    lines = [done.text.removesuffix("\n") or "(no output)"]
    if done.timed_out:
        lines.append(f"[Timed out after {seconds:g} s. Raise timeout, or end the line with &.]")
    elif done.exit_code:
        lines.append(f"[Exit code {done.exit_code}]")
    text = Text("\n".join(lines))
    return ToolMessage(runtime.tool_call_id, "execute", (text,), is_error=len(lines) > 1)


class Shell(Middleware):
    tools = (execute,)

    async def prompt(self, runtime: Runtime[Any]) -> str | None:
        return _GUIDANCE if runtime.files.run_shell else None
