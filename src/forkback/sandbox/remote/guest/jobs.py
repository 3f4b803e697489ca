"""Running a shell line under a supervisor that outlives the vendor's call, which may be short."""

from __future__ import annotations

import ctypes
import fcntl
import json
import os
import select
import shutil
import subprocess
import time
from contextlib import suppress
from typing import Any

from forkback.sandbox.output import Output
from forkback.sandbox.remote.guest import wire
from forkback.sandbox.remote.guest.processes import (
    JOBS,
    descendants,
    forget_ended,
    is_supervised,
    kill,
    read,
)

_PATIENCE = 10.0
_POLL = 0.01
_WINDOW = 8 << 20
"""The most output that waits for the host."""
_LOG_SIZE = 64 << 10
_LONGEST_ARGUMENT = 100_000
_CANNOT_START = 125
_SET_NAME, _SET_CHILD_SUBREAPER = 15, 36


def start(job: str, streamed: bool, data: bytes = b"", **options: Any) -> tuple[object, bytes]:
    """Start a job, unless this call is a repeat, and follow it. `data` is its standard input."""
    forget_ended(but=job)
    os.makedirs(f"{JOBS}/{job}", exist_ok=True)
    with suppress(FileExistsError), open(f"{JOBS}/{job}/lock", "x") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.fork() == 0:
            try:
                _Supervisor(job, streamed).run(stdin=data, **options)
            finally:
                os._exit(0)
    return follow(job, streamed, 0)


def follow(job: str, streamed: bool, position: int) -> tuple[object, bytes]:
    """Wait a while for frames past `position`. It also says whether more can come."""
    with open(f"{JOBS}/{job}/position", "w") as file:
        file.write(str(position))
    deadline = time.monotonic() + _PATIENCE
    with open(f"{JOBS}/{job}/frames", "a+b") as frames:
        frames.seek(position)
        while True:
            is_alive, data = is_supervised(job), frames.read(_WINDOW)
            if data and streamed:
                time.sleep(_POLL)  # The end is often just behind, and saves a call.
                data += frames.read(_WINDOW)
            if data or not is_alive or time.monotonic() > deadline:
                return is_alive or bool(data), data
            time.sleep(_POLL)


def interrupt(job: str) -> tuple[object, bytes]:
    os.makedirs(f"{JOBS}/{job}/interrupted", exist_ok=True)  # It may not have started yet.
    return None, b""


class _Supervisor:
    def __init__(self, job: str, streamed: bool) -> None:
        os.setsid()
        for descriptor in range(3):  # Or the vendor's call would wait for them to close.
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        prctl = ctypes.CDLL(None).prctl
        prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        prctl(_SET_NAME, b"forkback", 0, 0, 0)
        os.chdir(f"{JOBS}/{job}")
        _save("supervisor", b"%d" % os.getpid())
        self._streamed = streamed
        self._sent = 0
        self._sources: dict[int, int] = {}
        self._keys: tuple[int, int] | None = None

    def run(self, limit: int, timeout: float | None, terminal: bool, **command: Any) -> None:
        self._output = Output(limit // 2, limit // 2)
        try:
            shell = self._spawn(terminal, **command)
        except OSError as error:
            self._keep(wire.STDERR, f"{error.filename}: {error.strerror}\n".encode())
            self._finish(_CANNOT_START)
            return
        if terminal:
            self._keep(wire.STDOUT, b"%d\n" % shell.pid)
            self._finish(0)
        else:
            self._finish(*self._wait(shell, timeout))
        self._keep_log()

    def _spawn(
        self, terminal: bool, line: str, cwd: str, env: dict[str, str], stdin: bytes
    ) -> subprocess.Popen[bytes]:
        script = wire.as_bytes(line)
        if len(script) > _LONGEST_ARGUMENT:
            _save("line", script)
            script = b'eval "$(cat %s/line)"' % os.getcwdb()
        _save("stdin", stdin)
        if terminal:
            screen, device = os.openpty()
            os.mkfifo("keys")
            self._keys = (os.open("keys", os.O_RDWR), screen)
            self._sources, ends = {screen: wire.STDOUT}, [device] * 3
        else:
            out = os.pipe()
            err = os.pipe() if self._streamed else out
            self._sources = {err[0]: wire.STDERR, out[0]: wire.STDOUT}
            ends = [os.open("stdin", os.O_RDONLY), out[1], err[1]]
        shell = subprocess.Popen(
            ["bash" if shutil.which("bash") else "sh", "-c", script],
            stdin=ends[0],
            stdout=ends[1],
            stderr=ends[2],
            cwd=wire.as_bytes(cwd),
            env={**os.environ, **env},
            start_new_session=True,
            # Opening a terminal by name makes it the one that Ctrl-C comes from.
            preexec_fn=(lambda: open(os.ttyname(0)).close()) if terminal else None,
        )
        for descriptor in set(ends):
            os.close(descriptor)
        if terminal:
            _save("terminal", b"%d %s" % (shell.pid, script))
        return shell

    def _wait(self, shell: subprocess.Popen[bytes], timeout: float | None) -> tuple[int, bool]:
        deadline, timed_out = time.monotonic() + (timeout or float("inf")), False
        while shell.poll() is None:
            timed_out = time.monotonic() > deadline
            if timed_out or os.path.exists("interrupted"):
                while remaining := descendants(os.getpid()):
                    kill(*remaining)
                break
            if self._sent - int(read("position") or 0) > _WINDOW:
                time.sleep(_POLL)
                continue
            for kind, data in self._ready(_POLL):
                self._keep(kind, data)
        for kind, data in self._ready(0):  # One read empties a pipe.
            self._keep(kind, data)
        status = shell.wait()
        return (status if status >= 0 else 128 - status), timed_out

    def _ready(self, wait: float) -> list[tuple[int, bytes]]:
        pieces = []
        for source in select.select([*self._sources, *(self._keys or ())[:1]], [], [], wait)[0]:
            data = b""
            with suppress(OSError):  # How a terminal says that it was closed.
                data = os.read(source, 1 << 20)
            if self._keys and source == self._keys[0]:
                os.write(self._keys[1], data)
            elif data:
                pieces.append((self._sources[source], data))
            else:
                del self._sources[source]
        return pieces

    def _keep(self, kind: int, data: bytes) -> None:
        if self._streamed:
            self._send(_frame(kind, data))
        else:
            self._output.add(data)

    def _finish(self, status: int, timed_out: bool = False) -> None:
        end = json.dumps({"status": status, "timed_out": timed_out, "cut": self._output.cut})
        self._send(_frame(wire.STDOUT, bytes(self._output)) + _frame(wire.END, end.encode()))

    def _send(self, frames: bytes) -> None:
        with open("frames", "ab") as file:
            self._sent += file.write(frames)

    def _keep_log(self) -> None:
        """Until the last background process ends. With no reader, their writes would fail."""
        log = b""
        with suppress(ChildProcessError):
            while True:
                if os.waitpid(-1, os.WNOHANG)[0] == 0 and (pieces := self._ready(10 * _POLL)):
                    log = (log + b"".join(data for _, data in pieces))[-_LOG_SIZE:]
                    _save("log", log)


def _frame(kind: int, data: bytes) -> bytes:
    return wire.FRAME.pack(kind, len(data)) + data


def _save(name: str, data: bytes) -> None:
    with open(f"{name}.new", "wb") as file:
        file.write(data)
    os.replace(file.name, name)
