"""Describes live processes well enough to start them again."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from forkback.sandbox.daemon.tasks import Task
from forkback.snapshot.snapshot import Process
from forkback.store.objects import Batch, Objects

_ON_A_TERMINAL = "import pty, sys; pty.spawn(sys.argv[1:])"
TERMINAL = tuple(map(os.fsencode, (os.path.realpath(sys.executable), "-ISc", _ON_A_TERMINAL)))
"""The start of the arguments of a process that holds a terminal for its child."""

_SHELLS = (b"sh", b"bash", b"dash", b"zsh")
_WRAPPERS = ("nohup", "setsid", "exec", "env")


class Sighting(NamedTuple):
    """What the system says of a process now."""

    executable: bytes
    argv: tuple[bytes, ...]
    environment: bytes
    cwd: bytes
    log: bytes


class Table(Protocol):
    def sight(self, pid: int) -> Sighting: ...


class ProcessRegistry:
    """Remembers what a process was started with, which some programs later overwrite."""

    def __init__(self, known: tuple[Process, ...] = ()) -> None:
        self._known = {process.pid: process for process in known}
        self._line = ""
        self._variables: dict[str, str] = {}

    def note_job(self, line: str, variables: dict[str, str]) -> None:
        self._line, self._variables = line, variables

    def note_restart(self, process: Process) -> None:
        self._known[process.pid] = process

    def take(self, table: Table, tasks: dict[int, Task], batch: Batch) -> tuple[Process, ...]:
        processes = self.peek(table, tasks, batch)
        self._known = {process.pid: process for process in processes}
        return processes

    def peek(self, table: Table, tasks: dict[int, Task], batch: Batch) -> tuple[Process, ...]:
        found: dict[int, Process] = {}
        for pid, task in tasks.items():
            relative = self._known.get(pid) or found.get(task.parent)
            relative = relative or self._known.get(task.session)
            process = self._describe(table, task, batch)
            parent = task.parent if task.parent in tasks else 0
            found[pid] = replace(
                process, parent=parent, restarted=relative.restarted if relative else ""
            )
        return tuple(found.values())

    def _describe(self, table: Table, task: Task, batch: Batch) -> Process:
        pid = task.pid
        executable, argv, environment, cwd, log = table.sight(pid)
        if (
            b" " in argv[0]
            and not any(argv[1:])
            and not argv[0].endswith(os.path.basename(executable))
        ):
            known = self._known.get(pid)
            if known and not known.is_subshell and known.executable == executable:
                return known
            argv = self._before_its_title(argv[0])
            if b"PATH=" not in environment:
                environment = os.fsencode("".join(f"{k}={v}\0" for k, v in self._variables.items()))
        if cwd == b"/":  # A daemon goes there, but its arguments are relative to where it began.
            cwd = next((each[4:] for each in environment.split(b"\0") if each[:4] == b"PWD="), cwd)
        return Process(
            pid=pid,
            parent=0,
            argv=argv,
            cwd=cwd,
            executable=executable,
            environment=batch.put(environment),
            log=log,
            holds_terminal=argv[1 : len(TERMINAL)] == TERMINAL[1:],
            is_subshell=task.is_copy and os.path.basename(executable) in _SHELLS,
        )

    def _before_its_title(self, title: bytes) -> tuple[bytes, ...]:
        """Programs such as Redis and npm put a title where their arguments were."""
        program = os.path.basename(os.fsdecode(title).split()[0].rstrip(":"))
        for words in _simple_commands(self._line):
            if os.path.basename(words[0]) == program and not any(set(w) & set("$`") for w in words):
                return tuple(map(os.fsencode, words))
        return tuple(title.split())


def _simple_commands(line: str) -> Iterator[list[str]]:
    lexer = shlex.shlex(line.replace(" 2>", " >"), posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split = " \t\r", True
    words: list[str] = []
    with suppress(ValueError):
        for word in (*lexer, ";"):
            if word and word[0] in lexer.punctuation_chars:
                if words[1:2] in (["-c"], ["-lc"]) and os.fsencode(words[0]).endswith(_SHELLS):
                    yield from _simple_commands(" ".join(words[2:3]))
                elif words:
                    yield words
                words = []
            elif words or not (word in _WRAPPERS or "=" in word):
                words.append(word)


def leaders(processes: tuple[Process, ...]) -> list[Process]:
    """Those that start the others. A subshell is passed over: its arguments are a whole line."""
    subshells = {process.pid: process.parent for process in processes if process.is_subshell}

    def leads(process: Process) -> bool:
        parent = process.parent
        while parent in subshells:
            parent = subshells[parent]
        return parent == 0 and not process.is_subshell

    return list(filter(leads, processes))


def command_for(objects: Objects, process: Process) -> list[bytes]:
    """The arguments that start a process again, with its environment and its log."""
    variables = [each for each in objects.get(process.environment).split(b"\0") if b"=" in each[1:]]
    choose = 'command -v -- "$1" >/dev/null || { shift; set -- "$0" "$@"; }; exec "$@"'
    argv = [b"/bin/sh", b"-c", choose.encode(), process.executable, *process.argv]
    if process.log:
        argv = [b"/bin/sh", b"-c", b'exec "$@" >>"$0" 2>&1', process.log, *argv]
    return [b"/usr/bin/env", b"-i", b"--", *variables, *argv]


def restart_notice(processes: tuple[Process, ...], reason: str, *, any_left: bool) -> str:
    names = ", ".join(f"`{process.command[:80]}`" for process in leaders(processes))
    notice = f"Background processes were restarted, not restored: {names or 'none'}."
    notice += f" Their memory is lost because {reason}."
    if any(process.is_subshell and not process.parent for process in processes):
        notice += " A background part of a shell line, such as a loop, is not run again."
    if names and not any_left:
        notice += " They have already ended."
    return notice
