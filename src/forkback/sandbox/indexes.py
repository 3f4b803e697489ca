"""The package indexes that the user has configured, which may be reached though they are private.

Only the host's own settings count. A project's files must not be able to open the network.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

_VARIABLE = re.compile(r"(PIP|UV)_\w*(INDEX|LINKS)\w*|NPM_CONFIG_REGISTRY|GOPROXY", re.IGNORECASE)
_FILES = (
    *("/etc/pip.conf", "~/.config/pip/pip.conf", "~/.pip/pip.conf", "~/.config/uv/uv.toml"),
    *("~/.npmrc", "~/.yarnrc.yml", "~/.cargo/config.toml", "~/.config/go/env", "~/.condarc"),
)
_URL = re.compile(r"https?://[^\s\"',|]+")
_COMMENT = re.compile(r"^\s*[#;].*", re.MULTILINE)

Address = tuple[str, int]


def configured_indexes(variables: Mapping[str, str]) -> frozenset[Address]:
    found = _addresses(" ".join(text for name, text in variables.items() if _is_about_index(name)))
    home = variables.get("HOME", "")
    for name in (*_FILES, variables.get("PIP_CONFIG_FILE", "")):
        with suppress(OSError):
            path = home + name[1:] if name.startswith("~") else name
            found |= _in_file(path, os.stat(path).st_mtime_ns)
    return found


@lru_cache(maxsize=256)
def _is_about_index(name: str) -> bool:
    return bool(_VARIABLE.fullmatch(name))


@lru_cache(maxsize=32)
def _in_file(path: str, _version: int) -> frozenset[Address]:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return _addresses(_COMMENT.sub("", file.read(1 << 20)))


def _addresses(text: str) -> frozenset[Address]:
    found = set()
    for match in _URL.findall(text):
        with suppress(ValueError):
            if (url := urlsplit(match)).hostname:
                found.add((url.hostname, url.port or (443 if url.scheme == "https" else 80)))
    return frozenset(found)
