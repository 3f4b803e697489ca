"""Lets a plain user rename directories from earlier steps, through the library in `rename.c`."""

from pathlib import Path

from forkback.notices import Notice, Notices
from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.sandbox.preload import compile_library
from forkback.snapshot.store import Store

NAME = "rename-2.so"
"""CRIU restores a process only beside the very files that it had mapped. So a release that changes
a preloaded library gives it a new name, and leaves the earlier build under the old one."""
_EARLIER = {"rename.so": "rename-5d69396a05055bf9.so"}
_SIGNS = (b"ross-device link", b"EXDEV")
GIT_CLONE = Path(__file__).with_name("git_clone.c")
"""Code to preload into every user's commands, for a like gap in how overlayfs makes links."""


def library(store: Store) -> bytes | None:
    """The compiled library, or None where it is not needed or there is no compiler."""
    return None if IS_ROOT else compile_library(store, [Path(__file__).with_suffix(".c")])


def earlier_libraries(store: Store) -> dict[str, bytes]:
    """The builds that earlier releases left on this machine, by their names in a sandbox."""
    built = {name: Path(store.stores).with_name(file) for name, file in _EARLIER.items()}
    return {name: path.read_bytes() for name, path in built.items() if path.exists()}


def explain_failure(output: bytes, *, preloaded: bool) -> Notices:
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
    return (Notice("rename-refused", f"{notice} `mv` and `cp` work."),)
