"""Who the users are, and what keeps them apart."""

import re
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from forkback.agent.agent import Agent, definition_of
from forkback.backends.composite import routes_of, unrouted
from forkback.backends.filesystem import FilesystemBackend
from forkback.backends.shared import SharedBackend
from forkback.backends.store import StoreBackend
from forkback.backends.text import decode
from forkback.errors import UsageError
from forkback.middleware.background.tasks import AsyncSubagents
from forkback.store.location import forkback_home

_USER = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@+-]{0,63}")
_TOKEN = re.compile(r"[!-~]{16,512}")
_MAX_FILE = 4 << 20


class Tokens:
    def __init__(self, tokens: Mapping[str, str]) -> None:
        if not (isinstance(tokens, Mapping) and tokens):
            raise UsageError('tokens= needs a token for each user, as in {"ann": "..."}.')
        for number, (user, token) in enumerate(tokens.items(), 1):
            # A bad name is not shown, as it may be a token in the wrong place.
            if not (isinstance(user, str) and _USER.fullmatch(user)):
                raise UsageError(f"User {number} needs a name of 1 to 64 letters, digits and _.@+-")
            if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
                raise UsageError(
                    f"The token of user {number} must be 16 to 512 ASCII characters with no space. "
                    "`openssl rand -hex 24` makes one."
                )
        # Tokens are looked up by digest, so that the time this takes says nothing about them.
        self._users = {_digest(token): user for user, token in tokens.items()}
        if len(self._users) < len(tokens):
            raise UsageError("Two users have the same token. Give each their own.")

    def user_of(self, authorization: str) -> str | None:
        scheme, _, token = authorization.partition(" ")
        return self._users.get(_digest(token.strip())) if scheme.lower() == "bearer" else None


def _digest(token: str) -> bytes:
    return sha256(token.encode()).digest()


def read_tokens(path: str) -> dict[str, str]:
    """Read a file with a line of `USER TOKEN` for each user."""
    with open(path, "rb") as file:
        data = file.read(_MAX_FILE + 1)
    if len(data) > _MAX_FILE or not (document := decode(data)):
        raise UsageError(f"{path} is not a text file of at most 4 MB.")
    tokens: dict[str, str] = {}
    for number, line in enumerate(document.plain.splitlines(), 1):
        if not (words := re.sub(r"(^|\s)#.*", "", line).split()):
            continue
        if len(words) != 2 or words[0] in tokens:
            raise UsageError(f"{path}, line {number}: write USER TOKEN, and each user only once.")
        tokens[words[0]] = words[1]
    if not tokens:
        raise UsageError(f"{path} has no tokens. Write a line of USER TOKEN for each user.")
    return tokens


def check_private(agent: Agent[Any]) -> None:
    """Refuse an agent through which one user would see another's files."""
    hidden = Path(forkback_home(), "stores").absolute()
    whole = definition_of(agent).backend
    for backend in (unrouted(whole), *routes_of(whole).values()):
        if isinstance(backend, FilesystemBackend | SharedBackend):
            raise UsageError(
                f"All users would share the files of this agent's {type(backend).__name__}. Use "
                "the default backend, with StoreBackend() for memories, or serve one user."
            )
        place = backend.database.location if isinstance(backend, StoreBackend) else None
        if place and "://" not in place and not Path(place).is_relative_to(hidden):
            raise UsageError(
                f"Any user's commands could read the memories in {place}. Use StoreBackend() "
                "with no path, which sandboxes cannot see, or with PostgreSQL."
            )
    for each in definition_of(agent).middleware:
        for helper in each.helpers.values() if isinstance(each, AsyncSubagents) else ():
            if helper.agent:
                check_private(helper.agent)
