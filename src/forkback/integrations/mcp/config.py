"""Finding and reading `.mcp.json` files."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from forkback.backends.text import decode
from forkback.defaults import config_folder
from forkback.errors import UsageError

_MAX_BYTES = 1 << 20
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|(//.*|/\*[\s\S]*?(?:\*/|\Z))")
_TRAILING_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*+[]}}])")
_VARIABLE = re.compile(r"\$\{(?:env:)?([^{}:]+)(?::-([^{}]*))?\}")
_SHORTEST_SECRET = 8
_SHAPE = '{"mcpServers": {"NAME": {"command": "...", "args": []}}}'
_OAUTH_KEYS = ("clientId", "clientSecret", "issuer", "callbackPort", "scopes")
_TRANSPORTS = {"stdio": "stdio", "sse": "sse", "http": "http", "streamablehttp": "http"}


class Definition(Struct, frozen=True, omit_defaults=True):
    """How to reach a server."""

    type: str = "stdio"
    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    oauth: dict[str, str] = {}

    def describe(self) -> str:
        """All that a person needs to see before approving it."""
        if self.type != "stdio":
            settings = [*self.headers.items(), *self.oauth.items()]
            return " ".join([self.url, *(f"({k}: {v})" for k, v in settings)])
        words = [*(f"{k}={v}" for k, v in self.env.items()), self.command, *self.args]
        return shlex.join(words) + (f" (in {self.cwd})" if self.cwd else "")


@dataclass(frozen=True)
class Server:
    name: str
    source: str
    """Where it is defined."""
    definition: Definition
    entry: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Its whole entry in a file, as written. Variables are expanded only if it has one."""
    in_project: bool = False

    def resolved(self, workspace: str) -> Definition:
        """The definition with its variables expanded, and the directory to start in."""
        values = {**os.environ, "workspaceFolder": workspace}

        def value(found: re.Match[str]) -> str:
            name, default = found.groups()
            if default is None and name not in values:
                raise UsageError(f"The variable {name} is not set. Set it, or give a default.")
            return values.get(name) or default or ""

        def expand(item: Any) -> Any:
            if isinstance(item, dict):
                return {key: expand(each) for key, each in item.items()}
            return _VARIABLE.sub(value, item) if isinstance(item, str) else [*map(expand, item)]

        fields = msgspec.to_builtins(self.definition)
        fields = expand(fields) if self.entry else fields
        # A user's own server starts at home, as it might load unapproved code from the project.
        usual = "~" if self.entry and not self.in_project else "."
        fields["cwd"] = os.path.join(workspace, os.path.expanduser(fields.get("cwd", usual)))
        fields["command"] = os.path.expanduser(fields.get("command", ""))
        return msgspec.convert(fields, Definition)

    def redacted(self, text: str) -> str:
        """Text about the server without the values of its variables, which may be secrets."""
        for name, _ in _VARIABLE.findall(json.dumps(self.entry)):
            if len(value := os.environ.get(name, "")) >= _SHORTEST_SECRET:
                text = text.replace(value, f"${{{name}}}")
        return text


def find_servers(workspace: str) -> Iterator[Server | UsageError]:
    """Each server, or what is wrong in its place. A later one overrides an earlier namesake."""
    home, project = Path.home(), Path(workspace)
    folders = {home / ".deepagents": False, config_folder(): False}
    for folder, in_project in (folders | {project / ".deepagents": True, project: True}).items():
        if os.path.isfile(path := folder / ".mcp.json"):
            try:
                yield from _File(path).servers(in_project)
            except UsageError as error:
                yield error


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                data = file.read(_MAX_BYTES + 1)
        except OSError as error:
            raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
        if len(data) > _MAX_BYTES or not (document := decode(data)):
            raise UsageError(f"{path} is not a text file of at most 1 MB, so it is not used.")
        self.text = document.plain.replace("\r", "\n")
        for pattern in (_COMMENT, _TRAILING_COMMA):  # Editors allow both in their settings.
            self.text = pattern.sub(_blanked, self.text)

    def servers(self, in_project: bool) -> Iterator[Server | UsageError]:
        for name, entry in self._entries().items():
            try:
                if not isinstance(entry, dict):
                    raise ValueError('Expected an object with a "command" or a "url"')
                if entry.get("disabled") is not True:
                    yield Server(name, str(self.path), _definition(entry), entry, in_project)
            except ValueError as error:
                yield self._fault(self._line(name), f"The server {name!r} is not used. {error}.")

    def _entries(self) -> dict[str, Any]:
        try:
            top = json.loads(self.text.rstrip() or "{}", object_pairs_hook=self._once)
        except json.JSONDecodeError as error:
            cause = f"This is not valid JSON at column {error.colno}: {error.msg}."
            raise self._fault(error.lineno, cause) from None
        except RecursionError:
            top = None
        if top == {}:
            return {}
        entries = top.get("mcpServers", top.get("servers")) if isinstance(top, dict) else None
        if not isinstance(entries, dict):
            raise self._fault(self._line("mcpServers"), f"Expected the form {_SHAPE}.")
        return entries

    def _once(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and isinstance(value, dict):
                raise self._fault(self._line(key), f"{key!r} is given twice. Remove one.")
            found[key] = value
        return found

    def _line(self, key: str) -> int:
        found = re.search(rf'"{re.escape(key)}"\s*:', self.text)
        return self.text.count("\n", 0, found.start()) + 1 if found else 1

    def _fault(self, line: int, cause: str) -> UsageError:
        return UsageError(f"{self.path}, line {line}: {cause}")


def _blanked(found: re.Match[str]) -> str:
    """Keep a string, and turn any other match into spaces, so that errors name the right place."""
    return re.sub(".", " ", found[0]) if found[1] else found[0]


def _definition(entry: dict[str, Any]) -> Definition:
    given = {key: _as_text(value) for key, value in entry.items() if value is not None}
    url = str(given.get("url", ""))
    usual = "sse" if url.rstrip("/").endswith("/sse") else "http" if url else "stdio"
    kind = str(given.get("type") or given.get("transport") or usual)
    given["type"] = _TRANSPORTS.get(re.sub("[-_]", "", kind.lower()))
    if not given["type"]:
        raise ValueError(f"Its type is {kind!r:.40}. Use stdio, sse or http")
    needed = "command" if given["type"] == "stdio" else "url"
    if not given.get(needed):
        raise ValueError(f'It needs a "{needed}"')
    given["oauth"] = _oauth(given.get("oauth"))
    return msgspec.convert(given, Definition)


def _oauth(given: object) -> dict[str, str]:
    """Other programs read the same file, and have keys and forms of their own here."""
    known = given.items() if isinstance(given, dict) else ()
    return {
        key: " ".join(map(str, value)) if isinstance(value, list) else value
        for key, value in known
        if key in _OAUTH_KEYS and value is not None
    }


def _as_text(value: Any) -> Any:
    """People leave the quotes off ports and switches in `args` and `env`."""

    def quoted(item: Any) -> Any:
        return json.dumps(item) if isinstance(item, int | float) else item

    if isinstance(value, dict):
        return {key: quoted(each) for key, each in value.items()}
    return [*map(quoted, value)] if isinstance(value, list) else value
