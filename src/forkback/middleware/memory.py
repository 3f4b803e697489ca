"""Memory: AGENTS.md files that the agent reads first and writes back to."""

import os
import posixpath
import warnings
from collections.abc import Sequence
from typing import Any

from forkback.agent.middleware import Middleware
from forkback.agent.runtime import Runtime
from forkback.backends.filesystem import FilesystemBackend
from forkback.backends.protocol import FileError, Files, MissingFileError, Scope, User
from forkback.store.location import forkback_home

GLOBAL = "/global/"
"""The route to the folder on the host that all of a user's projects share."""
_GLOBAL_FILE = f"{GLOBAL}AGENTS.md"
_MAX_CHARS = 100_000
_GUIDANCE = f"""\
Your memory files follow; heed them, the later over the earlier. When the user corrects you or \
states a lasting preference, record it there at once with the file tools: in {_GLOBAL_FILE} if it \
holds for every project. Never record a secret."""


class GlobalFolder:
    """The backend at `GLOBAL`. On a server, each user gets a folder that no sandbox can see."""

    def __init__(self) -> None:
        self._home = forkback_home()
        self._folders: dict[str | None, FilesystemBackend] = {None: self._open("global")}

    def bind(self, scope: Scope) -> Files:
        user = scope.context.user_id if isinstance(scope.context, User) else None
        if user and user not in self._folders:  # Hex keeps Ann and ann apart on any disk.
            self._folders[user] = self._open(f"stores/memory/global-{user.encode().hex()}")
        return self._folders[user].bind(scope)

    def _open(self, name: str) -> FilesystemBackend:
        os.makedirs(folder := f"{self._home}/{name}", 0o700, exist_ok=True)
        return FilesystemBackend(folder)


class Memory(Middleware):
    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = list(dict.fromkeys([_GLOBAL_FILE, *paths]))

    def prompt(self, runtime: Runtime[Any]) -> str:
        paths = [posixpath.normpath(posixpath.join(runtime.files.cwd, p)) for p in self._paths]
        texts = {path: _read(runtime, path) for path in paths}
        # One file often goes by two names, as when CLAUDE.md is a link to AGENTS.md.
        holders = {text: path for path, text in texts.items() if text}.values()
        files = (
            f'<memory path="{path}">\n{text or "(not written yet)"}\n</memory>'
            for path, text in texts.items()
            if path in holders or path in (paths[0], paths[-1])
        )
        return "\n\n".join([_GUIDANCE, *files])


def _read(runtime: Runtime[Any], path: str) -> str:
    try:
        text = runtime.read_text(path).strip()
    except MissingFileError:
        return ""
    except FileError as error:
        warnings.warn(f"A memory file was not loaded. {error}", stacklevel=1)
        return "(unreadable)"
    if len(text) <= _MAX_CHARS:
        return text
    warnings.warn(f"Only the first {_MAX_CHARS:,} characters of {path} are loaded.", stacklevel=1)
    return f"{text[:_MAX_CHARS]}\n(cut here; read the file for the rest)"
