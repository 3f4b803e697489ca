"""Builds the small C libraries, loads the daemon's own, and names the others in LD_PRELOAD."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from forkback.snapshot.store import Store

_OUR_NAMES = ("rename.so", "rename-2.so", "image.so", "start.so")
_SHARED = ("-shared", "-fPIC")


def compile_library(store: Store, sources: Sequence[Path], *options: str) -> bytes | None:
    """The library, built once for all of a user's stores, or None if there is no C compiler."""
    return _read(_compile(store, sources, ".so", *_SHARED, *options))


def compile_program(store: Store, source: Path, *options: str) -> bytes | None:
    return _read(_compile(store, [source], ".bin", *options))


@cache
def load_library(store: Store, source: Path) -> ctypes.CDLL | None:
    """A library that only saves this process time, or None if it cannot be built or loaded."""
    if built := library_path(store, source):
        with suppress(OSError):  # It may be on a mount with `noexec`.
            return ctypes.CDLL(built)
    return None


def library_path(store: Store, source: Path) -> str:
    """Build a library for Python to load. The path is empty if that cannot be done."""
    # On a Mac without Xcode, running `cc` would open a dialog.
    built = _compile(store, [source], ".so", *_SHARED, "-O") if sys.platform == "linux" else None
    return str(built or "")


def _read(built: Path | None) -> bytes | None:
    with suppress(OSError):
        return built.read_bytes() if built else None
    return None


def _compile(store: Store, sources: Sequence[Path], suffix: str, *options: str) -> Path | None:
    recipe = b"".join([*map(Path.read_bytes, sources), *map(str.encode, options)])
    version = sha256(recipe).hexdigest()[:16]
    built = Path(store.stores).with_name(f"{sources[0].stem}-{version}{suffix}")
    with suppress(OSError, subprocess.SubprocessError):
        if not built.exists():
            unfinished = Path(store.path, f"{os.urandom(4).hex()}-{built.name}")
            command = ["cc", "-s", *options, *map(str, ["-o", unfinished, *sources])]
            subprocess.run(command, check=True, capture_output=True, timeout=60)
            with unfinished.open("rb") as file:
                os.fsync(file.fileno())
            unfinished.rename(built)
        return built
    return None


def with_libraries(variables: Mapping[str, str], paths: Sequence[str]) -> dict[str, str]:
    """Put this sandbox's libraries first in LD_PRELOAD, in place of those of any other sandbox."""
    result = dict(variables)
    named = result.pop("LD_PRELOAD", "").replace(":", " ").split()
    if wanted := [*paths, *(path for path in named if os.path.basename(path) not in _OUR_NAMES)]:
        result["LD_PRELOAD"] = " ".join(wanted)
    return result
