"""An unpacked image, and how to look into its layers without mounting them."""

import os
import re
import stat
from contextlib import suppress
from typing import NamedTuple

from forkback.errors import ForkbackError
from forkback.sandbox.linux.kernel import OVERLAY_OPAQUE

DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
HOLDS_OWNED = "user.overlay.forkback.owned"
"""Marks each directory above a file that root does not own. Overlayfs hides it from commands."""
_MOST_LINKS = 40


class BadImageError(ForkbackError):
    """An image is damaged, or asks for what no sound image does."""


class Image(NamedTuple):
    digest: str
    layers: list[str]
    """The directories of its layers, the top one first."""
    variables: dict[str, str]
    user: str
    workdir: str

    def resolve(self, path: str) -> str:
        """Follow the symlinks in a path as a command would, so never out of the image."""
        pending, resolved, links = path.split("/"), "/", 0
        while pending:
            step = os.path.normpath(os.path.join(resolved, pending.pop(0)))
            found = self._stack(step)
            if not (found and os.path.islink(found[0])):
                resolved = step
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise BadImageError(f"The image's {path} leads through too many symlinks.")
            target = os.readlink(found[0])
            pending[:0] = target.split("/")
            resolved = "/" if target.startswith("/") else resolved
        return resolved

    def find(self, path: str) -> list[str]:
        """Where a path lies on the host: nowhere, in one file, or in directories that merge."""
        return self._stack(self.resolve(path))

    def read(self, path: str) -> bytes:
        """The content of a file, or nothing if there is no such file."""
        if not ((found := self.find(path)) and os.path.isfile(found[0])):
            return b""
        with open(found[0], "rb") as file:
            return file.read()

    def _stack(self, path: str) -> list[str]:
        found = self.layers
        for name in filter(None, path.split("/")):
            found = look_up(found, name)
        return found


def digits(digest: str) -> str:
    return digest.removeprefix("sha256:")


def look_up(directories: list[str], name: str) -> list[str]:
    """What overlayfs would show under a name, in directories that are stacked top first."""
    found: list[str] = []
    for directory in directories:
        try:
            mode = os.lstat(path := f"{directory}/{name}").st_mode
        except (FileNotFoundError, NotADirectoryError):
            continue
        if not stat.S_ISDIR(mode):
            return found if found or stat.S_ISCHR(mode) else [path]
        found.append(path)
        if is_opaque(path):
            break
    return found


def is_opaque(directory: str) -> bool:
    with suppress(OSError):
        return os.getxattr(directory, OVERLAY_OPAQUE) == b"y"
    return False
