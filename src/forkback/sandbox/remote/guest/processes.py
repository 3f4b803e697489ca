"""What jobs left running. Each such process descends from its job's relay."""

from __future__ import annotations

import fcntl
import os
import shutil
import signal
import stat
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any

from forkback.sandbox.remote.guest.wire import HOME, as_text, pack

JOBS = f"{HOME}/jobs"
_REPLY_WAIT = 2.0
_QUIET = 0.2


def is_relayed(job: str) -> bool:
    with suppress(FileNotFoundError), open(f"{JOBS}/{job}/lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def forget_ended(but: Container[str]) -> None:
    """`but` names the jobs whose output the host has yet to read."""
    for job in os.listdir(JOBS):
        if job not in but and not is_relayed(job):
            shutil.rmtree(f"{JOBS}/{job}", ignore_errors=True)


def descendants(ancestor: int) -> dict[int, int]:
    """The parent of each live process below this one."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        state, parent, *_ = read(f"/proc/{name}/stat").rpartition(b")")[2].split() or (b"Z", b"")
        if state != b"Z":
            children.setdefault(int(parent), []).append(int(name))
    found, pending = {}, [ancestor]
    while pending:
        parent_id = pending.pop()
        for child in children.pop(parent_id, ()):
            found[child] = parent_id
            pending.append(child)
    return found


def kill(*pids: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def read(path: str) -> bytes:
    """Nothing, if it is not there."""
    with suppress(OSError), open(path, "rb") as file:
        return file.read()
    return b""


def save(path: str, data: bytes) -> None:
    """A reader sees the whole of the old content or the whole of the new."""
    with open(f"{path}.new", "wb") as file:
        file.write(data)
    os.replace(file.name, path)


def post(job: str, number: int, order: list[object], data: bytes = b"") -> tuple[object, bytes]:
    """Leave input, a size or a signal for a job's relay, which takes them by their numbers."""
    os.makedirs(f"{JOBS}/{job}/inbox", exist_ok=True)
    save(f"{JOBS}/{job}/inbox/{number:020}", pack(order, data))
    return None, b""


def listing() -> tuple[list[dict[str, Any]], bytes]:
    rows = []
    for job in filter(is_relayed, os.listdir(JOBS)):
        relay = int(read(f"{JOBS}/{job}/relay") or -1)
        on_terminal, _, line = read(f"{JOBS}/{job}/terminal").partition(b" ")
        for pid, parent in descendants(relay).items():
            has_terminal = on_terminal == b"%d" % pid
            argv = [line] if has_terminal else read(f"/proc/{pid}/cmdline").split(b"\0")[:-1]
            rows.append(
                {
                    "pid": pid,
                    "parent": 0 if parent == relay else parent,
                    "argv": [*map(as_text, argv)],
                    "job": job,
                    "has_terminal": has_terminal,
                }
            )
    return rows, b""


def open_for_writing(pid: int) -> Iterator[bytes]:
    with suppress(OSError), os.scandir(b"/proc/%d/fd" % pid) as links:
        for link in links:
            with suppress(OSError):  # The mode of a link says how its file was opened.
                if link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                    yield os.readlink(link)


def shared_mappings(pid: int) -> dict[bytes, int]:
    """The inode of each path that a process could write to through its memory."""
    rows = (line.split(None, 5) for line in read(f"/proc/{pid}/maps").splitlines())
    return {row[-1]: int(row[4]) for row in rows if row[1].endswith(b"s")}


def talk(job: str, data: bytes = b"") -> tuple[object, bytes]:
    """A job's latest output. With `data` to type into its terminal, only the reply to that."""
    log = f"{JOBS}/{job}/log"
    before = latest = read(log)
    if not data:
        return None, latest
    post(job, time.time_ns(), ["write"], data)
    deadline = time.monotonic() + _REPLY_WAIT
    while time.monotonic() < deadline:
        time.sleep(_QUIET)
        previous, latest = latest, read(log)
        if before != previous == latest:
            break
    return None, latest.removeprefix(before)


def stop(pid: int) -> tuple[object, bytes]:
    kill(pid, *descendants(pid))
    return None, b""
