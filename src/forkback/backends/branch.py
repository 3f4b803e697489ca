"""A branch's own files. In a sandbox they are reached through its shell, so both see the same."""

import errno
import io
import os
import re
import shlex
import tarfile
from collections.abc import Callable, Iterator, Sequence
from posixpath import dirname

from forkback.backends.protocol import (
    MAX_FILE_BYTES,
    Entry,
    Files,
    Scope,
    check_size,
    os_error,
)
from forkback.backends.state import StateBackend
from forkback.repo.writer import Writer
from forkback.sandbox.protocol import Job

_TIMEOUT = 60
_OUTPUT_LIMIT = 2 * MAX_FILE_BYTES
_ERRNO_BASE = 100
"""A job exits with this plus an errno, to tell a cause that we name from a program's failure."""


class BranchBackend:
    """The default: the branch's sandbox, or files in the trace for a branch that is in memory."""

    def bind(self, scope: Scope) -> Files:
        if scope.writer is None or scope.writer.sandbox is None:
            return StateBackend().bind(scope)
        return _SandboxFiles(scope.writer, scope.workspace)


class _SandboxFiles(Files):
    def __init__(self, writer: Writer, workspace: str) -> None:
        self._writer = writer
        self.cwd = workspace
        self.shell = lambda command, timeout: writer.run(Job(command, timeout=timeout))

    def read(self, path: str) -> bytes:
        data = self._run(path, _EXISTS, _NOT_DIR, _REGULAR, f'head -c {MAX_FILE_BYTES + 1} "$p"')
        check_size(len(data))
        return data

    def write(self, path: str, data: bytes) -> None:
        parent = _quote(dirname(path))
        make_parent = f"[ -d {parent} ] || mkdir -p {parent} || exit"
        self._run(path, _NOT_DIR, _REGULAR, make_parent, 'cat > "$p"', stdin=data, changes=True)

    def delete(self, path: str) -> None:
        unless_link = f'[ -L "$p" ] || {{ {_EXISTS}; {_NOT_DIR}; }}'
        self._run(path, unless_link, 'rm -f "$p"', changes=True)

    def entries(self, path: str) -> list[Entry]:
        find = r"""find -H "$p" -mindepth 1 -maxdepth 1 -printf '%Y %s %p\0'"""
        rows = (row.split(" ", 2) for row in _split(self._run(path, _EXISTS, _IS_DIR, find)))
        return [
            Entry(name, is_dir=True) if kind == "d" else Entry(name, size=int(size))
            for kind, size, name in rows
        ]

    def walk(self, path: str) -> list[str]:
        return _split(self._run(path, _EXISTS, _for_each_file("-print0")))

    def scan(
        self, path: str, wanted: Callable[[str], bool], hints: Sequence[bytes]
    ) -> Iterator[tuple[str, bytes]]:
        patterns = " ".join(f"-e {_quote(_as_regex(hint))}" for hint in hints)
        find = _for_each_file(f"-size -{MAX_FILE_BYTES + 1}c -exec grep -alZ {patterns} {{}} +")
        files = sorted(filter(wanted, _split(self._run(path, _EXISTS, find))))
        for start in range(0, len(files), 256):
            yield from self._read_all(files[start : start + 256])

    def _read_all(self, files: list[str]) -> Iterator[tuple[str, bytes]]:
        """Read many files with one job, or with more if they are too large together."""
        names = b"\0".join(map(os.fsencode, files))
        pack = _leniently("tar", "-cPh --hard-dereference --null -T - -f -")
        try:
            archive = self._run("/", pack, stdin=names)
        except OSError as error:
            if error.errno != errno.E2BIG or len(files) == 1:
                raise
            yield from self._read_all(files[: len(files) // 2])
            yield from self._read_all(files[len(files) // 2 :])
            return
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as packed:
            for member in packed:
                if content := packed.extractfile(member):
                    yield member.name, content.read()

    def _run(
        self, path: str, *steps: str, stdin: bytes | None = None, changes: bool = False
    ) -> bytes:
        """Run shell steps in which `$p` is the path."""
        line = "; ".join((f"export LC_ALL=C; p={_quote(path)}", *steps))
        # From the root, so that the tools still work after the model removes the workspace.
        job = Job(line, cwd="/", stdin=stdin, timeout=_TIMEOUT, output_limit=_OUTPUT_LIMIT)
        done = self._writer.run(job, changes=changes)
        if done.timed_out or done.cut:
            code = errno.ETIMEDOUT if done.timed_out else errno.E2BIG
            raise OSError(code, "Too much to go through; name a narrower path")
        if done.exit_code - _ERRNO_BASE in _NAMED_ERRORS:
            raise os_error(done.exit_code - _ERRNO_BASE)
        if done.exit_code:
            raise OSError(errno.EIO, done.text.strip().rpartition(": ")[2])
        return done.output


_NAMED_ERRORS = (errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EINVAL)
_EXISTS = f'[ -e "$p" ] || exit {_ERRNO_BASE + errno.ENOENT}'
_NOT_DIR = f'[ ! -d "$p" ] || exit {_ERRNO_BASE + errno.EISDIR}'
_IS_DIR = f'[ -d "$p" ] || exit {_ERRNO_BASE + errno.ENOTDIR}'
# A hidden file is a device that cannot be opened.
_REGULAR = (
    '[ -f "$p" ] || [ ! -e "$p" ] || { [ ! -c "$p" ] || head -c 0 "$p" || exit; '
    f"exit {_ERRNO_BASE + errno.EINVAL}; }}"
)


def _for_each_file(action: str) -> str:
    """A `find` that passes over `.git` and the kernel's directories."""
    skipped = r'\( -name .git -type d -o -path /proc -o -path /sys \) ! -samefile "$p" -prune'
    return _leniently("find", f'-H "$p" {skipped} -o -xtype f {action}')


def _leniently(program: str, arguments: str) -> str:
    """Pass over files that cannot be read, but not over a program that lacks these options."""
    is_gnu = f"{program} --version 2>&1 | grep -q GNU"
    complain = f"echo 'This needs GNU {program}, so install it or use execute'; exit 1"
    return f"{program} {arguments} 2>/dev/null || {is_gnu} || {{ {complain}; }}"


def _as_regex(hint: bytes) -> str:
    """A pattern that `grep` finds wherever the hint is. It cannot hold a newline or a NUL."""
    longest = max(hint.split(b"\n"), key=len)[:200]
    return os.fsdecode(re.sub(rb"[][\\.*^$]", rb"\\\g<0>", longest).replace(b"\0", b"."))


def _quote(text: str) -> str:
    """One shell word, even for bytes that are not UTF-8."""
    if not re.search("[\udc80-\udcff]", text):
        return shlex.quote(text)
    escaped = "".join(f"\\{byte:03o}" for byte in os.fsencode(text))
    return f"\"$(printf '{escaped}')\""


def _split(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]
