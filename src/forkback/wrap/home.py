"""An agent's home in the sandbox: a copy of its settings, its login and its transcript.

No snapshot holds it, as agents put keys in their settings, backups and logs.
"""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from forkback.errors import ForkbackError
from forkback.wrap.adapters.protocol import Adapter, Saved, read_text
from forkback.wrap.hooks import read_object
from forkback.wrap.logins import Login, Secrets
from forkback.wrap.scratch import File, ScratchFolder
from forkback.wrap.transcript import MISSHAPEN, is_transcript

_LARGEST_COPY = 16 << 20
_DATABASE = re.compile(r".*\.(sqlite|db)(-wal|-shm)?")
_OVERLAP = 64


class AgentHome:
    """It outlives each sandbox that it is put in, so that a rewind takes back no setting."""

    def __init__(self, adapter: Adapter, workspace: str) -> None:
        self._adapter = adapter
        self._workspace = workspace
        self._secrets = Secrets(adapter)
        self._logins = {name: Login(path) for name, path in adapter.logins.items()}
        self._settings = {name: read_text(path) for name, path in adapter.settings.items()}
        self._checksums: set[bytes] = set()
        self._read = (0, b"")
        """How much of the transcript has been read, and the last bytes of that."""
        self.transcript: Saved | None = None
        """Its lines are without secrets, and have the workspace's usual path."""

    def move_in(self, folder: ScratchFolder) -> None:
        self._folder = folder
        self._checksums, self.transcript = set(), None

    def fill(self, files: dict[str, str], saved: Saved | None, directory: str) -> None:
        """Copy the user's files in, with the adapter's `files` and the conversation so far."""
        adapter, found = self._adapter, dict(self._users_files())
        for name, text in self._settings.items():
            if text:
                moved = adapter.moved_setting(self.inward(text), self._folder.path)
                found[name] = File(moved.encode())
        for name, login in self._logins.items():
            if data := login.current():
                found[name] = File(data)
        found |= {name: File(text.encode(errors="surrogateescape")) for name, text in files.items()}
        for name, file in found.items():
            if isinstance(file, File) and name.endswith((".json", ".jsonc", ".toml")):
                self._secrets.learn(file.data.decode(errors="replace"))
        if adapter.picks_conversation:
            for name, path in adapter.own_transcripts().items():
                copy = File(path.read_bytes(), modified=path.stat().st_mtime)
                found[adapter.path_for(name, directory)] = copy
        if saved:
            name = adapter.path_for(saved.path, directory)
            found[name] = File(self.inward("".join(f"{line}\n" for line in saved.lines)).encode())
            self.follow(name)
        self._folder.write(found)

    def inward(self, text: str) -> str:
        """Under the portable driver, the agent knows the workspace by another path."""
        return _repathed(text, self._workspace, self._folder.workspace)

    def outward(self, text: str) -> str:
        """Text from the agent, as it may be recorded."""
        return _repathed(self._secrets.redacted(text), self._folder.workspace, self._workspace)

    def follow(self, path: str) -> bool:
        """Read this transcript from now on. Return whether it is another than before."""
        name = path.removeprefix(f"{self._folder.path}/")
        is_same = self.transcript and self.transcript.path == name
        if is_same or not is_transcript(self._adapter, name):
            return False
        self.transcript, self._read = Saved(name, []), (0, b"")
        return True

    def find_transcript(self) -> None:
        """Follow the newest transcript, for an agent whose hooks do not name it."""
        newest = self._folder.run(f"ls -t {self._adapter.transcripts}").partition(b"\n")[0]
        self.follow(newest.decode(errors="replace"))

    def look(self) -> list[str]:
        """Take in what has changed, and return the transcript's new lines."""
        line = f"cksum {shlex.join([*self._logins, *self._settings])}; echo ="
        offset, last = self._read
        if self.transcript:
            line += f"; tail -c +{offset - len(last) + 1} {shlex.quote(self.transcript.path)}"
        listing, _, tail = self._folder.run(line).partition(b"=\n")
        checksums = set(listing.splitlines())
        for changed in checksums - self._checksums:
            self._take(changed.split(maxsplit=2)[-1].decode(errors="replace"))
        self._checksums = checksums
        if not (self.transcript and tail):
            return []
        if not tail.startswith(last):  # The agent has rewritten the file.
            self.transcript, self._read = Saved(self.transcript.path, []), (0, b"")
            return self.look()
        whole = tail[len(last) : tail.rfind(b"\n") + 1]
        self._read = (offset + len(whole), (last + whole)[-_OVERLAP:])
        if not offset:
            whole = self._with_base(whole)
        lines = self.outward(whole.decode(errors="replace")).split("\n")[:-1]
        self.transcript.lines.extend(lines)
        return lines

    def pass_in_logins(self) -> None:
        """Give the agent a token that another copy of it has renewed."""
        for name, login in self._logins.items():
            if data := login.newer_on_host():
                self._secrets.learn(data.decode(errors="replace"))
                self._folder.write({name: File(data)})

    def _with_base(self, text: bytes) -> bytes:
        """Put before a transcript what it goes on from, as a rewind brings back only one file."""
        first = read_object(text.partition(b"\n")[0].decode(errors="replace"))
        with suppress(*MISSHAPEN):
            if base := self._adapter.base_of(first):
                paths = os.fsdecode(self._folder.run(f"ls {self._adapter.transcripts}")).split("\n")
                (path,) = (each for each in paths if each.endswith(base.suffix))
                earlier = self._folder.run(f"head -c {base.size} {shlex.quote(path)}")
                return self._with_base(earlier) + text
        return text

    def _take(self, name: str) -> None:
        data = self._folder.run(f"head -c {_LARGEST_COPY} {shlex.quote(name)}")
        self._secrets.learn(text := data.decode(errors="replace"))
        if name in self._settings:
            self._settings[name] = _repathed(text, self._folder.workspace, self._workspace)
        elif name in self._logins:
            try:
                self._logins[name].take(data)
            except OSError as error:
                raise ForkbackError(f"The agent's renewed login was not saved: {error}.") from None

    def _users_files(self) -> Iterator[tuple[str, File | Path]]:
        adapter = self._adapter
        for folder, source in adapter.folders.items():
            for path in source.iterdir() if source.is_dir() else ():
                name = f"{folder}/{path.name}"
                if path.name in adapter.private or _DATABASE.fullmatch(name):
                    continue
                with suppress(OSError):
                    status = path.stat()
                    if path.is_file() and status.st_size <= _LARGEST_COPY:
                        yield name, File(path.read_bytes(), status.st_mode & 0o700)
                    elif path.is_dir() and name not in adapter.folders:
                        yield name, path


def _repathed(text: str, old: str, new: str) -> str:
    if old == new:
        return text
    return re.sub(re.escape(old) + r"(?![\w-]|\.\w)", lambda _: new, text)
