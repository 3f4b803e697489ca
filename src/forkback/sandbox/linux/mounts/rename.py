"""Lets a plain user rename directories from earlier steps, through the library in `rename.c`."""

import os
import subprocess
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.sandbox.linux.mounts.rootfs import CONTROL
from forkback.snapshot.store import Store

NAME = "rename.so"
PATH = f"{CONTROL}/{NAME}"
_SIGNS = (b"ross-device link", b"EXDEV")


def library(store: Store) -> bytes | None:
    """The compiled library, or None where it is not needed or there is no compiler."""
    if IS_ROOT:
        return None
    source = Path(__file__).with_suffix(".c")
    version = sha256(source.read_bytes()).hexdigest()[:16]
    built = Path(store.stores).with_name(f"rename-{version}.so")
    with suppress(OSError, subprocess.SubprocessError):
        if not built.exists():
            unfinished = Path(NAME).resolve()
            command = ["cc", "-shared", "-fPIC", "-s", "-o", str(unfinished), str(source)]
            subprocess.run(command, check=True, capture_output=True, timeout=60)
            with unfinished.open("rb") as file:
                os.fsync(file.fileno())
            unfinished.rename(built)
        return built.read_bytes()
    return None


def explain_failure(output: bytes, *, preloaded: bool) -> tuple[str, ...]:
    if not any(sign in output for sign in _SIGNS):
        return ()
    notice = (
        "The workspace is a filesystem of its own, so rename() and link() cannot cross its edge."
    )
    if not IS_ROOT:
        notice += " Without root, rename() also fails on a directory from an earlier step"
        notice += (
            " in static programs." if preloaded else ", unless a C compiler (cc) is installed."
        )
    return (f"{notice} `mv` and `cp` work.",)
