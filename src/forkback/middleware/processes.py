"""Tools for the background processes of the branch's sandbox."""

from typing import Any

from forkback.agent.middleware import Middleware
from forkback.agent.runtime import Runtime, ToolRuntime
from forkback.agent.tools import ToolError, built_in
from forkback.sandbox.protocol import Job
from forkback.threads import to_the_end


@built_in("writes", needs="sandbox")
def start_process(runtime: ToolRuntime[Any], command: str) -> str:
    """Start an interactive program, such as a REPL, in the background on a terminal."""
    done = runtime.run.conversation.owner.writer.run(Job(command, detached=True))
    if done.exit_code:
        raise ToolError(f"It could not be started: {done.text}")
    return f"Started as process {done.text.strip()}."


@built_in("reads", needs="sandbox")
def list_processes(runtime: ToolRuntime[Any]) -> str:
    """List the background processes with their pids."""
    with runtime.step.using_sandbox() as (sandbox, at):
        lines = [
            f"{each.pid} {each.command}"
            + (f"  (restarted without its memory: {each.restarted})" if each.restarted else "")
            for each in sandbox.processes(at)
        ]
    return "\n".join(lines) or "No background process is running."


@built_in("reads", needs="sandbox")
def read_process(runtime: ToolRuntime[Any], pid: int) -> str:
    """Read the latest output of a background process."""
    with runtime.step.using_sandbox() as (sandbox, at):
        return _text(sandbox.read_process(at, pid))


@built_in("writes", needs="sandbox")
def write_process(runtime: ToolRuntime[Any], pid: int, text: str) -> str:
    """Type into a process from start_process, and get its reply. A newline presses Enter."""
    with runtime.step.using_sandbox() as (sandbox, at):
        return _text(sandbox.write_process(at, pid, text.encode()))


@built_in("writes", needs="sandbox")
def stop_process(runtime: ToolRuntime[Any], pid: int) -> str:
    """End a background process and its children."""
    with runtime.step.using_sandbox() as (sandbox, at):
        sandbox.stop_process(at, pid)
    return f"Stopped process {pid}."


def _wake(runtime: Runtime[Any]) -> None:
    with runtime.step.using_sandbox() as (sandbox, at):
        sandbox.wake(at)  # The next capture reports a restart, even one that a fork caused.


def _text(output: bytes) -> str:
    return output.decode(errors="replace").replace("\r\n", "\n")


class Processes(Middleware):
    tools = (start_process, list_processes, read_process, write_process, stop_process)

    async def before_agent(self, runtime: Runtime[Any]) -> None:
        """Bring the processes back now, so that the model hears of a restart before it acts."""
        conversation = runtime.run.conversation
        has_any = conversation.core.snapshot(conversation.writer.head).processes
        if has_any and runtime.run.sandbox and conversation.owner is conversation:
            await to_the_end(_wake, runtime)
