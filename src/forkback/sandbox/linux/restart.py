"""Starts a process again in a cell, when its memory is lost."""

from forkback.sandbox.keeper.request import Caller
from forkback.sandbox.keeper.restart import command_for
from forkback.sandbox.linux.cell import Cell
from forkback.sandbox.linux.shell import quote
from forkback.sandbox.protocol import Job
from forkback.snapshot.objects import Objects
from forkback.snapshot.snapshot import Process


def start_again(cell: Cell, objects: Objects, process: Process) -> int | None:
    """Start a process from its arguments, directory and environment, and give its new id."""
    line = cell.shell.launcher(command_for(objects, process), terminal=process.holds_terminal)
    done = cell.shell.run_line(
        b"cd %s || exit" % quote(process.cwd), line, Job("", timeout=30), Caller()
    )
    printed = done.output.strip()
    return int(printed) if printed.isdigit() else None
