"""Describes live processes well enough to start them again."""

import os
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from forkback.sandbox.daemon.jobs import IMAGE_TERMINAL, TERMINAL
from forkback.sandbox.daemon.sighting import Sighting
from forkback.sandbox.daemon.tasks import BaseTable, Task
from forkback.sandbox.environment import without_withheld
from forkback.snapshot.snapshot import ProcessRecord
from forkback.store.objects import Batch, Objects

_SHELLS = (b"sh", b"bash", b"dash", b"zsh")
_WRAPPERS = ("nohup", "setsid", "exec", "env")


class ProcessRegistry:
    """Remembers what a look at a process cannot tell, such as that it was restarted."""

    def __init__(
        self,
        table: BaseTable,
        sight: Callable[[int], Sighting],
        objects: Objects,
        known: tuple[ProcessRecord, ...] = (),
    ) -> None:
        self.table = table
        self._sight = sight
        self._objects = objects
        self._known = {process.pid: process for process in known}
        self.sightings: dict[int, Sighting] = {}
        """How each process looked at the last `take`."""
        self._line = ""
        self._variables: dict[str, str] = {}
        self._names: Collection[str] = ()
        self._secrets: set[bytes] = set()
        """Each `NAME=value` that was passed in by name."""

    def withhold(self, names: Collection[str], variables: Mapping[str, str]) -> None:
        """Record these variables without their values, which a restart takes from its caller."""
        self._names = names
        self._secrets |= {os.fsencode(f"{n}={variables[n]}") for n in names if n in variables}

    def record_job(self, line: str, variables: dict[str, str]) -> None:
        self._line, self._variables = line, variables

    def record_restart(self, process: ProcessRecord) -> None:
        self._known[process.pid] = process

    def take(self, tasks: dict[int, Task], batch: Batch) -> tuple[ProcessRecord, ...]:
        """Describe the processes, and forget those that have ended."""
        self.sightings = self._look_at(tasks)
        processes = self._describe_all(tasks, self.sightings, batch)
        self._known = {process.pid: process for process in processes}
        return processes

    def live(self) -> tuple[ProcessRecord, ...]:
        tasks = self.table.tasks()
        with self._objects.batch() as batch:
            return self._describe_all(tasks, self._look_at(tasks), batch)

    def _look_at(self, tasks: dict[int, Task]) -> dict[int, Sighting]:
        return {pid: self._sight(pid) for pid in self.table.background(tasks)}

    def _describe_all(
        self, tasks: dict[int, Task], sightings: dict[int, Sighting], batch: Batch
    ) -> tuple[ProcessRecord, ...]:
        found: dict[int, ProcessRecord] = {}
        for pid, seen in sightings.items():
            task = tasks[pid]
            relative = self._known.get(pid) or found.get(task.parent)
            relative = relative or self._known.get(task.session)
            process = self._describe(seen, task, batch)
            parent = task.parent if task.parent in sightings else 0
            found[pid] = replace(
                process, parent=parent, restarted=relative.restarted if relative else ""
            )
        return tuple(found.values())

    def _describe(self, seen: Sighting, task: Task, batch: Batch) -> ProcessRecord:
        argv, environment = seen.argv, seen.environment
        known = self._known.get(task.pid)
        is_known = known and not known.is_subshell and known.executable == seen.executable
        if known and is_known and (seen.is_titled or environment is None):
            return replace(known, user=seen.user)
        if seen.is_titled:
            argv = self._guess_arguments(seen)
        if environment is None:
            environment = os.fsencode("".join(f"{k}={v}\0" for k, v in self._variables.items()))
        # CRIU restores by forking, so to the kernel every restored process is a copy of its parent.
        is_copy = task.is_copy and not (known and is_known and known.argv == argv)
        return ProcessRecord(
            pid=task.pid,
            parent=0,
            argv=argv,
            cwd=seen.cwd,
            executable=seen.executable,
            environment=batch.put(self._without_secrets(without_withheld(environment), known)),
            log=seen.log,
            holds_terminal=argv[1 : len(TERMINAL)] == TERMINAL[1:] or argv[:2] == IMAGE_TERMINAL,
            is_subshell=is_copy and os.path.basename(seen.executable) in _SHELLS,
            user=seen.user,
            umask=seen.umask,
            root=seen.root,
            forked_from=0 if seen.started_pid == task.pid else seen.started_pid,
        )

    def _without_secrets(self, environment: bytes, known: ProcessRecord | None) -> bytes:
        if not self._names:
            return environment
        pairs = environment.split(b"\0")
        if known:  # A restored process holds the values of an earlier caller.
            withheld = set(self._objects.get(known.environment).split(b"\0"))
            self._secrets |= {pair for pair in pairs if pair.partition(b"=")[0] in withheld}
        return b"\0".join(p.partition(b"=")[0] if p in self._secrets else p for p in pairs)

    def _guess_arguments(self, seen: Sighting) -> tuple[bytes, ...]:
        """Take them from the last shell line, or else from the title, as nginx and npm allow."""
        title = seen.argv[0].split() or [seen.executable]
        names = {os.path.basename(path) for path in (title[0].rstrip(b":"), seen.executable)}
        for words in _simple_commands(self._line):
            argv = tuple(map(os.fsencode, words))
            if os.path.basename(argv[0]) in names and not any(set(w) & set("$`") for w in words):
                return argv
        start = next((n for n, word in enumerate(title) if os.path.basename(word) in names), 0)
        return tuple(title[start:])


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
