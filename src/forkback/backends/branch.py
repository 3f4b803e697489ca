"""A branch's own files. In a sandbox they are reached through its shell, so both see the same."""

import errno
import io
import os
import re
import shlex
import tarfile
from collections.abc import Callable, Iterator, Sequence
from posixpath import dirname, join

from forkback.backends.protocol import (
    MAX_FILE_BYTES,
    Entry,
    Files,
    Scope,
    check_size,
    os_error,
)
from forkback.backends.state import StateBackend
from forkback.errors import ForkbackError
from forkback.repo.writer import Writer
from forkback.sandbox.protocol import INTERRUPTED_STATUS, Job

_TIMEOUT = 60
_OUTPUT_LIMIT = 2 * MAX_FILE_BYTES
_ERRNO_BASE = 100
"""A job exits with this plus an errno, to tell a cause that we name from a program's failure."""


class _InterruptedError(ForkbackError):
    """It is no `FileError`, as nothing is wrong with the file."""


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
        self.run_shell = lambda command, timeout: writer.run(Job(command, timeout=timeout))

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
        fields = _split(self._run(path, _EXISTS, _IS_DIR, 'cd "$p" || exit', _LIST))
        return [
            Entry(join(path, name[2:]), is_dir=kind == "d", size=0 if kind == "d" else int(size))
            for kind, size, name in (field.split(" ", 2) for field in fields)
        ]

    def walk(self, path: str) -> list[str]:
        return [_below(path, name) for name in _split(self._find(path, "-print0"))]

    def scan(
        self, path: str, wanted: Callable[[str], bool], hints: Sequence[bytes]
    ) -> Iterator[tuple[str, bytes]]:
        if any(b"/" in hint for hint in hints):  # A driver may translate paths in a shell line.
            hints = [max(hint.split(b"/"), key=len) for hint in hints]
        patterns = " ".join(f"-e {_quote(_as_regex(hint))}" for hint in hints)
        search = f"-size -{MAX_FILE_BYTES + 1}c -exec grep -al --null {patterns} {{}} +"
        names = sorted(n for n in _split(self._find(path, search)) if wanted(_below(path, n)))
        for start in range(0, len(names), 256):
            yield from self._read_all(path, names[start : start + 256])

    def _find(self, path: str, action: str) -> bytes:
        """Go through the files at or below a path, but not `.git` or the kernel's directories."""
        skipped = "-name .git -type d" + " -o -path ./proc -o -path ./sys" * (path == "/")
        is_file = r"\( -type f -o -type l -exec test -f {} \; \)"
        find = rf'-H "$top" \( {skipped} \) -prune -o {is_file} {action}'
        return self._run(path, _EXISTS, _ENTER, _leniently("find", find, "-H . -prune -print0"))

    def _read_all(self, path: str, names: list[str]) -> Iterator[tuple[str, bytes]]:
        """Read many files with one job, or with more if they are too large together."""
        pack = _leniently("tar", "-cPhf - --null -T -", "-cPhf - --null -T /dev/null")
        try:
            archive = self._run(path, _ENTER, pack, stdin=b"\0".join(map(os.fsencode, names)))
        except OSError as error:
            if error.errno != errno.E2BIG or len(names) == 1:
                raise
            yield from self._read_all(path, names[: len(names) // 2])
            yield from self._read_all(path, names[len(names) // 2 :])
            return
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as packed:
            for member in packed:
                if content := packed.extractfile(member):
                    yield _below(path, member.name), content.read()

    def _run(
        self, path: str, *steps: str, stdin: bytes | None = None, changes: bool = False
    ) -> bytes:
        """Run shell steps in which `$p` is the path."""
        line = "; ".join((f"export LC_ALL=C COPYFILE_DISABLE=1; p={_quote(path)}", *steps))
        # From the root, so that the tools still work after the model removes the workspace.
        job = Job(line, cwd="/", stdin=stdin, timeout=_TIMEOUT, output_limit=_OUTPUT_LIMIT)
        done = self._writer.run(job, changes=changes)
        if done.timed_out or done.cut:
            code = errno.ETIMEDOUT if done.timed_out else errno.E2BIG
            raise OSError(code, "Too much to go through; name a narrower path")
        if done.exit_code - _ERRNO_BASE in _NAMED_ERRORS:
            raise os_error(done.exit_code - _ERRNO_BASE)
        if done.exit_code == INTERRUPTED_STATUS:
            raise _InterruptedError(f"The work on {path} was interrupted. Check it, and try again.")
        if done.exit_code:
            cause = done.text.strip().rpartition(": ")[2]
            raise OSError(errno.EIO, cause or f"Its shell exited with {done.exit_code}")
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

# Names come back relative, as a driver may keep the files at another path than it is told.
# One in a directory starts with "./". A file that was named itself is "././" and its name.
_ENTER = 'if [ -d "$p" ]; then top=.; cd "$p"; else top="././${p##*/}"; cd "${p%/*}/"; fi || exit'
_GNU_LIST = r"find . -mindepth 1 -maxdepth 1 -printf '%Y %s %p\0'"
_PLAIN_LIST = (
    'for f in ./* ./.[!.]* ./..?*; do if [ -d "$f" ]; then k="d 0"; '
    'elif [ -f "$f" ] && [ -r "$f" ]; then k="f $(($(wc -c <"$f") + 0))"; '
    'elif [ -e "$f" ] || [ -L "$f" ]; then k="f 0"; else continue; fi; '
    r"""printf '%s %s\0' "$k" "$f"; done"""
)
_LIST = f"if find . -prune -printf '' 2>/dev/null; then {_GNU_LIST}; else {_PLAIN_LIST}; fi"


def _below(path: str, name: str) -> str:
    return path if name.startswith("././") else join(path, name.removeprefix("./"))


def _leniently(program: str, arguments: str, trial: str) -> str:
    """Pass over files that cannot be read, but not over a program that lacks these options."""
    complain = f"echo 'This needs GNU {program} or the BSD one; install it or use execute'; exit 1"
    return f"{program} {arguments} 2>/dev/null || {program} {trial} >/dev/null || {{ {complain}; }}"


def _as_regex(hint: bytes) -> str:
    """A pattern that `grep` finds wherever the hint is. It cannot hold a newline or a NUL."""
    longest = max(hint.split(b"\n"), key=len)[:200]
    return os.fsdecode(re.sub(rb"[][\\.*^$]", rb"\\\g<0>", longest).replace(b"\0", b"."))


def _quote(text: str) -> str:
    """One shell word, even for bytes that are not UTF-8."""
    return re.sub(
        "[\udc80-\udcff]",
        lambda found: f"'\"$(printf '\\{ord(found[0]) - 0xDC00:03o}')\"'",
        shlex.quote(text),
    )


def _split(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]
