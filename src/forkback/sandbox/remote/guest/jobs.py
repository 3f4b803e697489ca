"""Runs a job under a relay: a process that outlives the vendor's call, which may be short.

The relay passes on what the job prints, and what the host sends. The host supervises the job.
"""

from __future__ import annotations

import ctypes
import fcntl
import json
import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from forkback.sandbox.host import LONGEST_ARGUMENT, HostChild, Streams
from forkback.sandbox.output import Output
from forkback.sandbox.process import Chunk, Exit, Size
from forkback.sandbox.remote.guest import wire
from forkback.sandbox.remote.guest.processes import (
    JOBS,
    descendants,
    forget_ended,
    is_relayed,
    kill,
    read,
    save,
)

_POLL = 0.01
_WINDOW = 8 << 20
"""The most output that waits for the host."""
_SET_NAME, _SET_CHILD_SUBREAPER = 15, 36
_FILE_SERVER = (
    f"import sys; sys.path.append({wire.PROGRAM!r}); "
    "from forkback.sandbox.file_server import serve; sys.exit(serve(0, 1))"
)
_DETACHED_SIZE = Size(50, 200)


def start(
    job: str, streamed: bool, wait: float, others: list[str], data: bytes = b"", **options: Any
) -> tuple[object, bytes]:
    """Start a job, unless this call is a repeat, and follow it. `data` is its standard input."""
    forget_ended(but=[job, *others])
    os.makedirs(f"{JOBS}/{job}/inbox", exist_ok=True)
    with suppress(FileExistsError), open(f"{JOBS}/{job}/lock", "x") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.fork() == 0:
            try:
                _Relay(job, streamed).run(stdin=data, **options)
            finally:
                os._exit(0)
    return follow(job, streamed, wait, 0)


def follow(job: str, streamed: bool, wait: float, position: int) -> tuple[object, bytes]:
    """Wait a while for frames past `position`. It also says whether more can come."""
    with open(f"{JOBS}/{job}/position", "w") as file:
        file.write(str(position))
    deadline = time.monotonic() + wait
    with open(f"{JOBS}/{job}/frames", "a+b") as frames:
        frames.seek(position)
        while True:
            is_alive, data = is_relayed(job), frames.read(_WINDOW)
            if data and streamed:
                time.sleep(_POLL)  # The end is often just behind, and saves a call.
                data += frames.read(_WINDOW)
            if data or not is_alive or time.monotonic() > deadline:
                return is_alive or bool(data), data
            time.sleep(_POLL)


def end(job: str) -> tuple[object, bytes]:
    os.makedirs(f"{JOBS}/{job}/killed", exist_ok=True)  # It may not have started yet.
    return None, b""


class _Relay:
    def __init__(self, job: str, streamed: bool) -> None:
        os.setsid()
        for descriptor in range(3):  # Or the vendor's call would wait for them to close.
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        prctl = ctypes.CDLL(None).prctl
        prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        prctl(_SET_NAME, b"forkback", 0, 0, 0)
        os.chdir(f"{JOBS}/{job}")
        save("relay", b"%d" % os.getpid())
        self._streamed = streamed
        self._sent = 0

    def run(self, limit: int, detached: bool, **command: Any) -> None:
        child = self._spawn(detached, **command)
        threading.Thread(target=_obey_inbox, args=(child,), daemon=True).start()
        if detached and child.pid:
            self._send(_frame(wire.STDOUT, b"%d\n" % child.pid) + _end_frame(0))
            threading.Thread(target=_read_to_exit, args=(child,), daemon=True).start()
        else:
            self._pass_on(child, Output.within(limit))
            child.close()
        _keep_log(child)

    def _spawn(
        self,
        detached: bool,
        line: str | None,
        cwd: str,
        env: dict[str, str],
        stdin: bytes,
        interactive: bool,
        terminal: list[int] | None,
    ) -> HostChild:
        """With no line, start the file server."""
        script = wire.as_bytes(line or "")
        if len(script) > LONGEST_ARGUMENT:
            save("line", script)
            script = b'eval "$(cat %s/line)"' % os.getcwdb()
        argv = [b"bash" if shutil.which("bash") else b"sh", b"-c", script]
        if line is None:
            argv = [os.fsencode(sys.executable), b"-ISc", _FILE_SERVER.encode()]
        size = _DETACHED_SIZE if detached else Size(*terminal) if terminal else None
        streams = Streams(
            stdin, interactive=interactive, apart=self._streamed, terminal=size, scratch="."
        )
        child = HostChild(argv, wire.as_bytes(cwd), {**os.environ, **env}, streams)
        if detached:
            save("terminal", b"%d %s" % (child.pid, script))
        return child

    def _pass_on(self, child: HostChild, unsent: Output) -> None:
        """Output that nobody watches is cut here, so that the part in the middle never travels."""
        event: Chunk | Exit | None = None
        while not isinstance(event, Exit):
            while os.path.exists("killed") and (remaining := descendants(os.getpid())):
                kill(*remaining)
            if self._sent - int(read("position") or 0) > _WINDOW:
                time.sleep(_POLL)
            elif isinstance(event := child.read(_POLL), Chunk):
                if self._streamed:
                    kind = wire.STDERR if event.stream == "stderr" else wire.STDOUT
                    self._send(_frame(kind, event.data))
                else:
                    unsent.add(event.data)
        self._send(_frame(wire.STDOUT, unsent.kept) + _end_frame(event.status, unsent.cut))

    def _send(self, frames: bytes) -> None:
        with open("frames", "ab") as file:
            self._sent += file.write(frames)


def _obey_inbox(child: HostChild) -> None:
    """Letters are emptied and not deleted, so that one which the host sends twice counts once."""
    done: set[str] = set()
    while True:
        for name in sorted(set(filter(str.isdigit, os.listdir("inbox"))) - done):
            header, data = wire.unpack(read(f"inbox/{name}"))
            verb, *numbers = json.loads(header)
            if verb == "write":
                child.write(data)
            elif verb == "resize":
                child.resize(Size(*numbers))
            else:
                child.signal(*numbers)
            done.add(name)
            os.truncate(f"inbox/{name}", 0)
        time.sleep(_POLL)


def _read_to_exit(child: HostChild) -> None:
    while not isinstance(child.read(), Exit):
        pass
    child.close()


def _keep_log(child: HostChild) -> None:
    """Stay until the last background process ends. With no reader, their writes would fail."""
    saved = 0
    with suppress(ChildProcessError):
        while True:
            if child.latest.total != saved:
                saved = child.latest.total
                save("log", child.latest.since(0))
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(5 * _POLL)


def _frame(kind: int, data: bytes) -> bytes:
    return wire.FRAME.pack(kind, len(data)) + data


def _end_frame(status: int, skipped: int = 0) -> bytes:
    return _frame(wire.END, json.dumps([status, skipped]).encode())
