"""Keeps the layout of new sandboxes in step with the host, whose mounts can change at any time."""

import os
import select
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from forkback.notices import Notices
from forkback.sandbox.linux.mounts.layout import Layout
from forkback.sandbox.linux.mounts.table import MountTable

_MOUNTS = "/proc/self/mountinfo"
_TOLD = Path("mount-notices")
"""The notices that the user has had. It lies in the cache, so it lasts until the next boot."""


class OverlayRefusedError(Exception):
    """The kernel would not put an overlay on some of the host's directories."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        self.reasons = reasons


class Host:
    def __init__(self, workspace: str, stores: str) -> None:
        self._workspace = workspace
        self._stores = stores
        self._lock = threading.Lock()
        self._changes = select.poll()  # The kernel signals on the table whenever a mount changes.
        self._changes.register(os.open(_MOUNTS, os.O_RDONLY), select.POLLPRI)
        self._layout: Layout | None = None
        self._refused: dict[str, str] = {}
        self._program_folders: set[str] = set()

    def layout(self) -> Layout:
        """The same object for as long as nothing that it depends on has changed."""
        with self._lock:
            if self._changes.poll(0):
                self._layout, self._refused = None, {}
            if not (self._layout and self._layout.is_current):
                table = MountTable(os.fsdecode(Path(_MOUNTS).read_bytes()))
                home, temporary = os.path.expanduser("~"), os.environ.get("TMPDIR", "/tmp")
                personal = (home, temporary, *self._program_folders)
                self._layout = Layout(table, self._workspace, self._stores, personal, self._refused)
            return self._layout

    def do_without_overlays(self, error: OverlayRefusedError) -> None:
        """Show the refused directories read-only, until the host's mounts change."""
        with self._lock:
            self._layout, self._refused = None, {**self._refused, **error.reasons}

    def show_programs(self, search_path: str) -> None:
        """Give an overlay to each folder of PATH under /run, which a sandbox otherwise lacks.

        No socket can be reached through an overlay. The user's runtime directory itself is never
        shown, as it also holds secrets in plain files.
        """
        folders = {
            folder
            for folder in map(os.path.normpath, search_path.split(":"))
            if folder.startswith("/run/") and "/run/user" not in (folder, os.path.dirname(folder))
        }
        if new := set(filter(os.path.isdir, folders - self._program_folders)):
            with self._lock:
                self._layout, self._program_folders = None, self._program_folders | new


def not_yet_told(notices: Notices) -> Notices:
    """Sandboxes start every few seconds, so each notice about the host is given only once."""
    if not notices:
        return ()
    told = _TOLD.read_text("utf-8").split("\n") if _TOLD.exists() else []
    if new := tuple(notice for notice in notices if notice not in told):
        with suppress(OSError), _TOLD.open("a", encoding="utf-8") as file:
            file.writelines(f"{notice}\n" for notice in new)
    return new
