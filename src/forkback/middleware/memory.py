"""Memory: AGENTS.md files that the agent reads first and writes back to."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any
from weakref import WeakKeyDictionary

from forkback.agent.middleware import Middleware
from forkback.agent.run import Run
from forkback.agent.runtime import Runtime
from forkback.agent.transcript import storable
from forkback.backends.filesystem import FilesystemBackend
from forkback.backends.protocol import Files, Scope, User
from forkback.middleware.instructions import MemoryFile, in_folder, named
from forkback.middleware.markdown import mentions
from forkback.store.location import forkback_home
from forkback.threads import in_thread
from forkback.trace.messages import AssistantMessage, Message, Text, UserMessage

GLOBAL = "/global/"
"""The route to the folder on the host that all of a user's projects share."""
_GLOBAL_FILE = f"{GLOBAL}AGENTS.md"
_ANY_FOLDER = "**/"
_NOT_THE_PROJECTS = {"node_modules", "site-packages", ".git"}
_PATH_IN_COMMAND = re.compile(
    r"""(?:\bcd|\s-C)\ +["']?([^\s"';&|)]+)     # a folder that it enters
    | (?<![\w.@+/-])([\w.@+-]*/[\w.@+/-]*)      # a word with a slash""",
    re.VERBOSE,
)
_MOST_PATHS = 20
_CHARS_SEARCHED = 20_000
_GIVEN = re.compile(r'<memory path="([^\n]*)">\n(.*?)\n</memory>', re.DOTALL)
_LATE = "These memory files hold for the files that you have come to work on."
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


@dataclass
class _Visits:
    """What one run has found, so that it looks into each folder once."""

    files: list[MemoryFile]
    folders: dict[str, list[MemoryFile]] = field(default_factory=dict)


class Memory(Middleware):
    """A path that begins with `**/` is looked for in each folder on the way to the agent's work.

    What the agent comes to later is appended to the conversation, which keeps the prompt cache.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        fixed = (path for path in paths if not path.startswith(_ANY_FOLDER))
        self._paths = list(dict.fromkeys([_GLOBAL_FILE, *fixed]))
        self._names = [p.removeprefix(_ANY_FOLDER) for p in paths if p.startswith(_ANY_FOLDER)]
        self._visits = WeakKeyDictionary[Run, _Visits]()

    def prompt(self, runtime: Runtime[Any]) -> str:
        found = self.find(runtime.files)
        self._visits[runtime.run] = _Visits(found)
        return "\n\n".join([_GUIDANCE, *(str(file) for file in found if not file.patterns)])

    def find(self, files: Files) -> list[MemoryFile]:
        """What there is before the agent has gone anywhere, with the rules that wait for that."""
        cwd = PurePosixPath(files.cwd)
        found = [file for path in self._paths for file in named(files, files.cwd, path)]
        for folder in [*reversed(cwd.parents), cwd]:
            found += in_folder(files, str(folder), self._names)
        # The agent is shown where to write, even if nothing is there yet.
        ends = dict.fromkeys(self._paths[n] for n in (0, -1) if not self._paths[n].endswith("/"))
        places = (posixpath.normpath(cwd / path) for path in ends)
        taken = {file.path for file in found if file.text}
        return [*_distinct(found), *(MemoryFile(path, "") for path in places if path not in taken)]

    async def before_model(self, runtime: Runtime[Any]) -> None:
        visits = self._visits.get(runtime.run)
        if not (visits and (self._names or any(file.patterns for file in visits.files))):
            return
        if new := await in_thread(self._due, runtime, visits):
            runtime.tell("\n\n".join([_LATE, *map(str, new)]))

    def _due(self, runtime: Runtime[Any], visits: _Visits) -> list[MemoryFile]:
        files = runtime.files
        due: list[MemoryFile] = []
        for path in _latest_paths(runtime.messages):
            whole = posixpath.normpath(posixpath.join(files.cwd, path))
            nested = []
            for folder in _folders_to(files.cwd, whole + "/" * path.endswith("/")):
                if folder not in visits.folders:
                    visits.folders[folder] = in_folder(files, folder, self._names)
                nested += visits.folders[folder]
            due += (file for file in nested if not file.patterns)
            due += (file for file in [*visits.files, *nested] if file.covers(whole))
        return [file for file in _distinct(due) if not was_given(runtime, file)]


def was_given(runtime: Runtime[Any], file: MemoryFile) -> bool:
    """Whether the model sees it now. After an edit or a compaction, it no longer does."""
    told = (message.text for message in runtime.messages if isinstance(message, UserMessage))
    text = storable(str(file))
    return text in runtime.run.state.system or any(text in each for each in told)


def given_late(messages: Sequence[Message]) -> dict[str, str]:
    """The text of each file that was appended to the conversation, by its path."""
    asides = (each.text for each in messages if isinstance(each, UserMessage))
    return {path: text for told in asides if _LATE in told for path, text in _GIVEN.findall(told)}


def _distinct(files: Iterable[MemoryFile]) -> list[MemoryFile]:
    """Keep the last of those with one text, as when CLAUDE.md is a link to AGENTS.md."""
    latest = {(file.text, file.patterns): file for file in reversed([*files]) if file.text}
    return [*latest.values()][::-1]


def _latest_paths(messages: Sequence[Message]) -> Iterator[str]:
    """What the model's last turn and the user's words since then name. Folders end in a slash."""
    for message in reversed(messages):
        if isinstance(message, UserMessage):
            texts = [part.text for part in message.parts if isinstance(part, Text)]
            if texts and not texts[-1].startswith("<note>"):  # The last text is what was typed.
                yield from mentions(texts[-1][:_CHARS_SEARCHED])[:_MOST_PATHS]
        elif isinstance(message, AssistantMessage):
            for call in message.tool_calls:
                yield from _paths_in(call.args if isinstance(call.args, dict) else {})
            return


def _paths_in(args: dict[str, Any]) -> Iterator[str]:
    if isinstance(file := args.get("file_path"), str):
        yield file
    if isinstance(folder := args.get("path"), str):
        yield f"{folder or '.'}/"
    if isinstance(command := args.get("command"), str):
        for entered, path in _PATH_IN_COMMAND.findall(command)[:_MOST_PATHS]:
            yield f"{entered or path}/"


def _folders_to(top: str, path: str) -> Iterator[str]:
    """Each folder below `top` that leads to a path, but none of a package that was installed."""
    prefix = posixpath.join(top, "")
    for name in path.removeprefix(prefix).split("/")[:-1] if path.startswith(prefix) else ():
        if name in _NOT_THE_PROJECTS:
            return
        yield (top := posixpath.join(top, name))
