"""A branch's files for a program on the host: as bytes, or as whole trees."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from forkback.errors import UsageError
from forkback.notices import Notice, Notices
from forkback.repo.core import Core
from forkback.repo.report import Report, explained, listed, readable
from forkback.repo.writer import Writer
from forkback.sandbox.files import Files
from forkback.trace.events import Written

LARGEST_IN_MEMORY = 1 << 30
StrPath = str | os.PathLike[str]
_T = TypeVar("_T")


def look(core: Core, branch: str, read: Callable[[Files], _T], user: str | None = None) -> _T:
    """Read from a branch's files, which makes no step."""
    with _writer(core, branch) as writer, writer.files(user) as files:
        return read(files)


def write_file(core: Core, branch: str, path: str, data: bytes, user: str | None) -> Report:
    if len(data) > LARGEST_IN_MEMORY:
        raise UsageError("write_file takes up to 1 GB. Save the data, and use upload.")

    def write(files: Files) -> Notices:
        files.write(path, data)
        return ()

    return _step(core, branch, path, write, user)


def upload(core: Core, branch: str, source: StrPath, path: str, user: str | None) -> Report:
    os.stat(source)  # A source that is missing makes no step.
    return _step(core, branch, path, lambda files: _left_out(files.upload(source, path)), user)


def download(core: Core, branch: str, path: str, target: StrPath, user: str | None) -> Report:
    with _writer(core, branch) as writer, writer.files(user) as files:
        notices = _left_out(files.download(path, target))
    return Report(f"Copied {readable(path)} from {branch}.", (), (*files.notices, *notices))


def _step(
    core: Core, branch: str, path: str, change: Callable[[Files], Notices], user: str | None
) -> Report:
    """The step holds no content, as its snapshot has that. A failure may have written some."""
    with _writer(core, branch) as writer:
        with explained():
            core.store.check_quota()
        try:
            with writer.files(user) as files:
                notices = change(files)
        except OSError as error:
            with explained():
                writer.settle(Written(path=readable(path), error=error.strerror or "failed"))
            raise
        with explained():
            step = writer.settle(Written(path=readable(path), notices=notices))
    assert isinstance(step.event, Written)
    return Report(f"Wrote {readable(path)} in {branch}.", (), step.event.notices)


@contextmanager
def _writer(core: Core, branch: str) -> Iterator[Writer]:
    """It is brief, so a command that starts or ends meanwhile waits and is not refused."""
    with core.locked_briefly(branch, wait=True) as lock, core.writer(lock) as writer:
        yield writer


def _left_out(names: list[bytes]) -> Notices:
    if not names:
        return ()
    return (Notice("not-copied", f"Pipes, sockets and devices are not copied: {listed(names)}."),)
