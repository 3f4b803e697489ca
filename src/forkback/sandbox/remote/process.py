"""A job in a vendor's machine, which the host follows with one call after another."""

import itertools
import os
import threading
from collections import deque
from contextlib import suppress
from typing import Any

import msgspec

from forkback.errors import ForkbackError
from forkback.notices import Notice
from forkback.sandbox.process import KILLED_STATUS, Chunk, Exit, Process, Size
from forkback.sandbox.protocol import Job
from forkback.sandbox.remote.guest import wire
from forkback.sandbox.remote.link import Link

_LONGEST_CALL = 10.0
_LOST = Notice(
    "result-unknown", "The process that watched the command was killed, so its result is unknown."
)


class RemoteProcess(Process):
    def __init__(self, link: Link, job: Job, open_jobs: set[str]) -> None:
        """`open_jobs` names the machine's jobs whose output must be kept until it is read."""
        self._link = link
        self._job = job
        self._id = os.urandom(8).hex()
        self._open_jobs = open_jobs
        self._letters = itertools.count()
        self._events: deque[Chunk | Exit] = deque()
        self._position: int | None = None
        """How many bytes of frames have arrived, once the job has been started."""
        self._pending = b""
        self._is_over = self._is_killed = False
        open_jobs.add(self._id)
        self._is_watched = not (job.is_exclusive or job.serves_files)
        if self._is_watched:
            self._fetch(0)  # Any other job starts with its first read, which saves a call.

    def read(self, timeout: float | None = None) -> Chunk | Exit | None:
        if not self._events:
            self._fetch(_LONGEST_CALL if timeout is None else min(timeout, _LONGEST_CALL))
        return self._events.popleft() if self._events else None

    def write(self, data: bytes) -> None:
        self._post(["write"], data)

    def resize(self, size: Size) -> None:
        self._post(["resize", *size])

    def signal(self, number: int) -> None:
        self._post(["signal", int(number)])

    def kill(self) -> None:
        """It does not wait for the vendor, as an event loop may be the caller."""
        if not (self._is_over or self._is_killed):
            self._is_killed = True
            threading.Thread(target=self._send_kill, daemon=True).start()

    def close(self) -> None:
        self.kill()
        self._open_jobs.discard(self._id)

    def _send_kill(self) -> None:
        with suppress(ForkbackError):
            self._link.tell("jobs.end", job=self._id)
            return
        self._is_killed = False  # So that the next call tries again.

    def _post(self, order: list[object], data: bytes = b"") -> None:
        if not self._is_over:
            self._link.tell(
                "processes.post", data, job=self._id, number=next(self._letters), order=order
            )

    def _fetch(self, wait: float) -> None:
        job = self._job
        about: dict[str, Any] = {
            "job": self._id,
            "streamed": job.streamed or self._is_watched,
            "wait": wait,
        }
        if self._position is None:
            goes_on, data = self._link.ask(
                bool,
                "jobs.start",
                job.stdin or b"",
                **about,
                others=list(self._open_jobs),
                line=None if job.serves_files else wire.as_text(job.line.encode()),
                cwd=wire.as_text(os.fsencode(job.cwd or "/")),
                env=job.env,
                limit=job.output_limit,
                interactive=job.interactive,
                terminal=job.terminal,
                detached=job.detached,
            )
        else:
            goes_on, data = self._link.ask(bool, "jobs.follow", **about, position=self._position)
        self._position = (self._position or 0) + len(data)
        self._take_frames(self._pending + data)
        if not goes_on:
            self._end(Exit(KILLED_STATUS, (_LOST,)))

    def _take_frames(self, data: bytes) -> None:
        start = 0
        while (body := start + wire.FRAME.size) <= len(data):
            kind, size = wire.FRAME.unpack_from(data, start)
            if body + size > len(data):
                break
            piece, start = data[body : body + size], body + size
            if kind == wire.END:
                self._end(self._exit_in(piece))
            elif piece:
                self._events.append(Chunk("stderr" if kind == wire.STDERR else "stdout", piece))
        self._pending = data[start:]

    def _exit_in(self, report: bytes) -> Exit:
        try:
            status, skipped = msgspec.json.decode(report, type=tuple[int, int])
        except msgspec.DecodeError as error:
            raise self._link.garbled(error) from None
        return Exit(status, skipped=skipped)

    def _end(self, event: Exit) -> None:
        self._is_over = True
        self._events.append(event)
