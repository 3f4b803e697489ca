"""Waiting for what happens in the background, and seeing it from the host."""

import random
import time
from contextlib import suppress
from pathlib import Path

import psutil


def wait_until(condition, seconds: float = 20.0):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.02)
    return result


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != "zombie"
    return False


def unique_sleep() -> str:
    """A command that lasts, and that no other test runs."""
    return f"sleep 600.{random.SystemRandom().randrange(10**9)}"


def host_processes(command: str) -> list[int]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cmdline").read_bytes().split(b"\0")[:-1] == command.encode().split():
                found.append(int(process.name))
    return found
