"""Keeps an agent's keys and tokens out of the trace, and its login equal to the user's own."""

import re
from contextlib import suppress
from pathlib import Path

from forkback.sandbox.logins import save_login
from forkback.wrap.adapters.protocol import Adapter

REDACTED = "[redacted]"

_SECRET_VARIABLE = re.compile(r".*(KEY|TOKEN|SECRET|PASSWORD|HEADERS|_CONTENT|_TOKEN_BEDROCK)")
_SECRET_SETTING = re.compile(
    r"""(?:key|token|secret|password|access|refresh|authorization)["']?\s*[:=]\s*"""
    r"""["'](?:Bearer\ )?([^"'\s\\]+)["']""",
    re.IGNORECASE,
)
_NO_SECRET = re.compile(r".{0,7}|[A-Za-z_]{0,20}|[A-Z_]+|[{$].*")
"""A short word, or the name of a variable, would be replaced in text that has no secret."""


def secret_variables(adapter: Adapter) -> list[str]:
    found = filter(_SECRET_VARIABLE.fullmatch, adapter.variables)
    return list(dict.fromkeys([*found, *adapter.named_keys]))


class Secrets:
    """Every key and token that the agent is known to have had."""

    def __init__(self, adapter: Adapter) -> None:
        self._values: list[str] = []
        for name in secret_variables(adapter):
            value = adapter.variables.get(name, "")
            if name.endswith("_CONTENT"):
                self.learn(value)
            else:
                self._add(value)

    def learn(self, settings: str) -> None:
        """Note the secrets in the text of a JSON or TOML file."""
        for value in _SECRET_SETTING.findall(settings):
            self._add(value)

    def redacted(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, REDACTED)
        return text

    def _add(self, value: str) -> None:
        if value not in self._values and not _NO_SECRET.fullmatch(value):
            self._values = sorted([*self._values, value], key=len, reverse=True)


class Login:
    """One file of the user's, of which the agent has a copy. A token may be renewed in either."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._agreed = self._read()

    def newer_on_host(self) -> bytes | None:
        """The user's file, if it has changed since the two were last equal."""
        before, self._agreed = self._agreed, self._read()
        return self._agreed if self._agreed != before else None

    def current(self) -> bytes | None:
        self.newer_on_host()
        return self._agreed

    def take(self, copy: bytes) -> None:
        """Write the agent's copy to the user's file, unless that has changed too."""
        if copy != self._agreed == self._read() and save_login(str(self._path), copy):
            self._agreed = copy

    def _read(self) -> bytes | None:
        with suppress(OSError):
            return self._path.read_bytes()
        return None
