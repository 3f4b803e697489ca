"""Starts a process again in a container, when its memory is lost."""

from forkback.sandbox.daemon.request import Caller
from forkback.sandbox.daemon.restart import command_for
from forkback.sandbox.linux.container import Container
from forkback.sandbox.linux.processes.shell import quote
from forkback.sandbox.protocol import Job
from forkback.snapshot.snapshot import Process
from forkback.store.objects import Objects


def start_again(container: Container, objects: Objects, process: Process) -> int | None:
    """Start a process from its arguments, directory and environment, and give its new id."""
    line = container.shell.launcher(command_for(objects, process), terminal=process.holds_terminal)
    done = container.shell.run_line(
        b"cd %s || exit" % quote(process.cwd), line, Job("", timeout=30), Caller()
    )
    printed = done.output.strip()
    return int(printed) if printed.isdigit() else None
