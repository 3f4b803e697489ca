"""Translates between the paths that a branch is told of, and where its files really are.

With no mounts, a branch's directory cannot stand at the workspace's path. So that path is replaced
on the way into a sandbox, and put back on the way out.
"""

import os
import re
import sys
from collections.abc import Mapping

from forkback.sandbox.portable import seatbelt
from forkback.sandbox.protocol import TEMPORARY
from forkback.snapshot.lines import is_binary

LARGEST_TEXT = 1 << 20
"""The paths in larger files are left as they are."""

_NAME_GOES_ON = rb"(?![\w+@~\x80-\xff-]|\.\w)"
_NOT_WITHIN_A_PATH = rb"(?:(?<![\w.+@~\x80-\xff-])|(?<=-[A-Za-z]))"
_OF_AN_ENVIRONMENT = re.compile(
    rb"(?:^|/)(?:bin/[^/]+|pyvenv\.cfg|[^/]+\.(?:pth|egg-link)|__editable__[^/]*\.py)$"
)
_OF_A_WORKTREE = re.compile(rb"(?:^|/)\.git(?:/(?:.+/)?worktrees/[^/]+/gitdir)?$")


def ties_to_its_place(path: bytes) -> bool:
    """Whether a file is of a kind that stops working when the paths in it go stale."""
    return bool(_OF_AN_ENVIRONMENT.search(path) or _OF_A_WORKTREE.search(path))


class Substitution:
    """Replaces whole paths, and the start of paths below them."""

    def __init__(self, pairs: Mapping[str, str], before: bytes = b"") -> None:
        self._pairs = {os.fsencode(old): os.fsencode(new) for old, new in pairs.items()}
        self._longest_first = sorted(self._pairs, key=len, reverse=True)
        choices = b"|".join(map(re.escape, self._longest_first))
        self._pattern = re.compile(b"%s(?:%s)%s" % (before, choices, _NAME_GOES_ON))

    def __call__(self, data: bytes) -> bytes:
        if not any(old in data for old in self._pairs):
            return data
        return self._pattern.sub(lambda found: self._pairs[found[0]], data)

    def text(self, text: str) -> str:
        return os.fsdecode(self(os.fsencode(text)))

    def unfinished(self, data: bytes) -> int:
        """How many bytes at the end may be the start of a path."""
        for size in range(min(len(data), len(self._longest_first[0])), 0, -1):
            if any(old.startswith(data[-size:]) for old in self._pairs):
                return size
        return 0


class Paths:
    def __init__(self, workspace: str, root: str, shortcut: str) -> None:
        """`shortcut` is a symlink to `root` that is short, and needs no quoting in a shell."""
        name = re.sub(r"[^\w.-]", "_", os.path.basename(workspace), flags=re.ASCII)[:60] or "root"
        self.files, self.temporary, self.cache = (
            f"{root}/{each}" for each in (f"files/{name}", "tmp", "cache")
        )
        self.scratch = f"{self.cache}/scratch"
        """It may hold a wrapped agent's login, so it lasts no longer than its sandbox."""
        self.shortcut = shortcut
        plain = root if re.fullmatch(r"[\w./-]+", root, re.ASCII) else shortcut
        files = f"{plain}/files/{name}"
        self.variables = _cache_variables(f"{plain}/cache") | {"TMPDIR": f"{shortcut}/tmp"}
        if sys.platform == "darwin":
            self.variables |= seatbelt.VARIABLES
        inward = {workspace: files, TEMPORARY: f"{shortcut}/tmp", root: root, shortcut: shortcut}
        self.inward = Substitution(inward, _NOT_WITHIN_A_PATH)
        spelt = dict.fromkeys(_shell_spellings(workspace), files)
        self.into_line = Substitution(inward | spelt, _NOT_WITHIN_A_PATH)
        outward = {f"files/{name}": workspace, "tmp": TEMPORARY}
        self.outward = Substitution(
            {f"{top}/{real}": told for top in (root, shortcut) for real, told in outward.items()}
        )


class OutputFilter:
    """Translates a stream as it comes, until a zero byte shows that it is not text."""

    def __init__(self, substitution: Substitution, *, holds_back: bool = True) -> None:
        """With `holds_back`, what may be the start of a path waits for the rest of it."""
        self._holds_back = holds_back
        self._substitution = substitution
        self._held = b""
        self._is_text = True

    def feed(self, data: bytes) -> bytes:
        data, self._held = self._held + data, b""
        self._is_text = self._is_text and not is_binary(data)
        if not self._is_text:
            return data
        ready = len(data) - (self._substitution.unfinished(data) if self._holds_back else 0)
        self._held = data[ready:]
        return self._substitution(data[:ready])

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self._substitution(held)


def _shell_spellings(path: str) -> list[str]:
    """Not those with `~`: in text that a line writes, they would come back as the whole path."""
    spellings = [path.replace("'", quoted) for quoted in ("'\"'\"'", r"'\''")]
    return [*spellings, re.sub(r"[^\w./-]", r"\\\g<0>", path)]


def _cache_variables(cache: str) -> dict[str, str]:
    """Home cannot be written, and package managers need somewhere for their downloads."""
    names = {"npm_config_cache": "npm", "NPM_CONFIG_CACHE": "npm", "YARN_CACHE_FOLDER": "yarn"}
    names |= {"PIP_CACHE_DIR": "pip", "UV_CACHE_DIR": "uv", "GOCACHE": "go", "GOMODCACHE": "go-mod"}
    return {"XDG_CACHE_HOME": cache} | {name: f"{cache}/{each}" for name, each in names.items()}
