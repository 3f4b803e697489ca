"""The oracle of the stateful trial: every step is a plain copy of a directory."""

import os
import shutil
import stat
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from forkback.trace.commit import Commit
from tests.support.files import state

LOOK = (
    r"find . -mindepth 1 -printf '%P\t%y %m %l\t%T@\n' && "
    r"find . -type f -exec cksum {} + | sed -E 's,^([0-9]+ [0-9]+) \./(.*),\2\t\1\t,'"
)


@dataclass
class View:
    """What `LOOK` printed."""

    entries: dict[str, list[str]]
    """For each path its type, mode and link target, and then any checksum and size."""
    mtimes: dict[str, str]

    @classmethod
    def parse(cls, output: str) -> "View":
        view = cls({}, {})
        for path, facts, mtime in (line.split("\t") for line in output.splitlines()):
            view.entries.setdefault(path, []).append(facts)
            view.mtimes.setdefault(path, mtime)
        return view


@dataclass(eq=False)
class Copy:
    directory: Path
    parents: tuple["Copy", ...]
    commit: Commit
    mtimes: dict[str, str] | None = None
    """As a sandbox first showed them. The clock gave the plain directory others."""
    ancestors: set["Copy"] = field(init=False)

    def __post_init__(self):
        self.ancestors = {self}.union(*(parent.ancestors for parent in self.parents))

    def __repr__(self):
        return f"<Copy {self.directory.name}>"


def run(directory: Path, line: str) -> str:
    done = subprocess.run(["sh", "-c", line], cwd=directory, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


def look(directory: Path) -> dict[str, list[str]]:
    return View.parse(run(directory, LOOK)).entries


def merge(base: Path, ours: Path, theirs: Path, into: Path) -> tuple[set[str], bool]:
    """Take each path from the side that changed it.

    Gives the paths that this rule cannot settle, and whether one of them is surely a conflict.
    """
    was, own, other = state(base), state(ours), state(theirs)
    contested, clash, modes = set(), False, {}
    into.mkdir()
    for path in sorted(was.keys() | own.keys() | other.keys()):
        versions = [side.get(path) for side in (was, own, other)]
        source, entry = (theirs, versions[2]) if versions[0] == versions[1] else (ours, versions[1])
        if len(set(versions)) == 3:
            contested.add(_topmost_missing(path, modes))
            clash |= _rival_lines(*(version and version[1] for version in versions))
        elif entry and (parent := os.path.dirname(path)) and parent not in modes:
            contested.add(_topmost_missing(path, modes))
        elif entry and stat.S_ISDIR(entry[0]):
            (into / path).mkdir()
            modes[path] = entry[0]
        elif entry:
            shutil.copy2(source / path, into / path, follow_symlinks=False)
    for path, mode in modes.items():
        (into / path).chmod(mode)
    return contested, clash


def _topmost_missing(path: str, directories) -> str:
    """What one side left in a directory may bring it back, though the other removed it."""
    while (parent := os.path.dirname(path)) and parent not in directories:
        path = parent
    return path


def _rival_lines(base, ours, theirs) -> bool:
    """Whether each side made a file into one line, and a different one."""
    single = all(isinstance(each, bytes) and each.count(b"\n") == 1 for each in (ours, theirs))
    return single and len({base, ours, theirs}) == 3


def outside(entries: dict, tops: set[str]) -> dict:
    return {
        path: facts
        for path, facts in entries.items()
        if not any(Path(path).is_relative_to(top) for top in tops)
    }
