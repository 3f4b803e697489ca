"""What Forkback must know of an agent to record its steps and resume its conversation."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple
from urllib.parse import urlsplit

from forkback.errors import UsageError
from forkback.trace import hosts
from forkback.trace.wrapped import Called

Json = dict[str, Any]


class Entry(NamedTuple):
    """What one line of a transcript is."""

    kind: Literal["prompt", "model", "call", "result", "cut", "other"] = "other"
    """A "cut" hides earlier lines from the model, as a compaction or the agent's own undo does."""
    turn: str = ""
    """Empty if it belongs to the same turn as the line before."""
    call_id: str = ""
    name: str = ""
    args: Json | None = None
    text: str = ""
    is_error: bool = False


class Places(NamedTuple):
    """Paths as the agent sees them."""

    home: str
    """The folder that holds its settings, login and transcript. No snapshot has it."""
    directory: str
    ask: str
    """The script that a hook runs, with its JSON on standard input."""
    withheld: Sequence[str]
    """The variables that hold the agent's keys, which its commands must not inherit."""


class Start(NamedTuple):
    """How to start the agent."""

    arguments: list[str]
    variables: dict[str, str]
    files: dict[str, str]
    """These are put in its home."""
    before: Sequence[str] = ()
    """The arguments of a run of the program that must come first, if one must."""


class Saved(NamedTuple):
    """A transcript, with a line of JSON for each thing that happened."""

    path: str
    lines: list[str]


class Base(NamedTuple):
    """The start of another transcript."""

    suffix: str
    """How its path ends."""
    size: int


class Adapter(ABC):
    """One command line of one agent. Its paths are relative to the agent's home in the sandbox.

    Hooks send the JSON that Claude Code's do, which `forkback.wrap.hooks` reads.
    """

    name: ClassVar[str]
    package: ClassVar[str]
    transcripts: ClassVar[str]
    """A shell pattern for the transcripts' paths."""
    private: ClassVar[Sequence[str]]
    """The names in `folders` that hold records of earlier runs, which are left behind."""

    transcript_delay: ClassVar[float] = 0.0
    """The seconds that it may take to write a line, which the end of a turn waits for."""

    folders: dict[str, Path]
    """The user's folders that the home shows. Files are copied, and folders are linked."""
    settings: dict[str, Path]
    """The files whose changes by the agent outlast a rewind. They never reach the user's own."""
    logins: dict[str, Path]
    """The files that are kept equal to the user's own, in both directions."""
    variables: dict[str, str]
    """Those of the user's variables that the agent needs."""
    addresses: list[str]
    """The network rules for its model, and for renewing its login."""
    is_headless: bool
    """Whether it works on one prompt and exits."""
    picks_conversation: bool
    """Whether the command line names a conversation, or is for something other than a chat."""
    named_keys: Sequence[str] = ()
    """Variables that its settings name as holding keys, whatever they are called."""

    def __init__(self, program: Sequence[str], arguments: Sequence[str], directory: str) -> None:
        self.program = list(program)
        self.read_setup(arguments, directory)

    @abstractmethod
    def read_setup(self, arguments: Sequence[str], directory: str) -> None:
        """Set the attributes above from the command line and the user's settings."""

    @abstractmethod
    def headless_arguments(self) -> list[str]:
        """The arguments with which it would take a prompt from standard input and exit."""

    @abstractmethod
    def start(self, places: Places, saved: Saved | None, *, again: bool) -> Start:
        """Resume `saved`, if given. When it starts `again`, the first prompt is left out."""

    @abstractmethod
    def read_entry(self, line: Json) -> Entry:
        """A line of an unexpected shape may raise LookupError, TypeError or AttributeError."""

    @abstractmethod
    def lines_for(self, call: Called, earlier: list[Json], *, has_call: bool) -> list[Json]:
        """The lines for a finished call that the agent was ended too soon to write down."""

    def amended(self, call: Called, begun: Mapping[str, Entry]) -> Called:
        """Add to a hook's report what the transcript knows, whose open calls are `begun`."""
        return call

    def base_of(self, line: Json) -> Base | None:
        """The other transcript that this one goes on from, if its first line names one."""
        return None

    def mended(self, lines: list[Json]) -> list[Json]:
        """Make a transcript whole again, after it was cut and calls were taken out of it."""
        return lines

    def path_for(self, path: str, directory: str) -> str:
        """Where the agent looks for a transcript when it is started in a directory."""
        return path

    def own_transcripts(self) -> dict[str, Path]:
        """The conversations from outside Forkback that the command line may ask for."""
        return {}

    def moved_setting(self, text: str, home: str) -> str:
        """A file of `settings` as it must read in the agent's home."""
        return text


def folder_named_by(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()


def read_text(path: Path) -> str:
    """Empty if the file cannot be read. The agent reports that itself, if it matters."""
    with suppress(OSError):
        return path.read_text("utf-8-sig", "replace")
    return ""


def variables_like(pattern: str, named: Iterable[str] = ()) -> dict[str, str]:
    names = {*named, *filter(re.compile(pattern, re.ASCII).fullmatch, os.environ)}
    return {name: os.environ[name] for name in sorted(names) if name in os.environ}


def addresses_of(urls: Iterable[str]) -> list[str]:
    """The `host:port` of each URL that is one."""
    found = []
    for text in urls:
        with suppress(ValueError, UsageError):
            url = urlsplit(text)
            if (host := url.hostname) and url.scheme in ("http", "https") and "*" not in host:
                port = url.port or (443 if url.scheme == "https" else 80)
                hosts.parse(address := f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
                found.append(address)
    return found


def latest(paths: Iterable[Path], arguments: Sequence[str]) -> list[Path]:
    """The transcripts that an argument names, and the twenty newest."""
    by_age = sorted(paths, key=os.path.getmtime, reverse=True)
    ids = [word.rpartition("=")[2] for word in arguments]
    named = [path for path in by_age if any(len(each) > 30 and each in path.name for each in ids)]
    return named or by_age[:20]


def text_of(content: object) -> str:
    """The text of a tool's result, which is a string or a list of blocks."""
    if isinstance(content, list):
        return "\n".join(str(block.get("text", "")) for block in content)
    return str(content)
