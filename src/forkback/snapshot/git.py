"""What the host's Git knows of a directory beyond its `.gitignore` files. Git is optional."""

import os
from functools import cache, cached_property

from forkback.snapshot import patterns
from forkback.snapshot.patterns import Pattern


class Worktree:
    """The top of a workspace, or a repository nested in it. It need not exist on the host."""

    def __init__(self, directory: bytes) -> None:
        self._directory = directory
        self.tracked = cache(self._tracked)

    @cached_property
    def outer_patterns(self) -> list[tuple[bytes, list[Pattern]]]:
        """The lists kept outside the tree, weakest first, each with the way from it to here."""
        facts = self._ask("rev-parse", "--show-prefix", "--git-path", "info/exclude").split(b"\n")
        prefix, exclude = facts[:2] if len(facts) > 2 else (b"", b".git/info/exclude")
        settings = os.environb.get(b"XDG_CONFIG_HOME") or os.path.expanduser(b"~/.config")
        personal = self._ask("config", "--path", "core.excludesFile").removesuffix(b"\n")
        files = [(prefix, personal or settings + b"/git/ignore"), (prefix, exclude)]
        while prefix:
            files.append((prefix, b"../" * prefix.count(b"/") + b".gitignore"))
            prefix = prefix.partition(b"/")[2]
        return [(way, self.parse(self.read(name))) for way, name in files]

    def parse(self, text: bytes) -> list[Pattern]:
        return patterns.parse(text, ignore_case=self._ignores_case) if text else []

    @cached_property
    def _ignores_case(self) -> bool:
        return self._ask("config", "--bool", "core.ignoreCase") == b"true\n"

    def _tracked(self, index: bytes | None) -> set[bytes]:
        """The files in the host's index, or in the one given, and the directories above them."""
        if index is None:
            listing = self._ask("ls-files", "-z")
        else:
            from tempfile import NamedTemporaryFile

            with NamedTemporaryFile(buffering=0) as file:
                file.write(index)
                listing = self._ask("ls-files", "-z", GIT_INDEX_FILE=file.name)
        paths: set[bytes] = set()
        for path in listing.split(b"\0"):
            while path and path not in paths:
                paths.add(path)
                path = path.rpartition(b"/")[0]
        return paths

    def read(self, name: bytes) -> bytes:
        try:
            with open(os.path.join(self._directory, name), "rb") as file:
                return file.read()
        except OSError:
            return b""

    def _ask(self, *arguments: str, **variables: str) -> bytes:
        import subprocess

        # Under a Git hook, these would point at another repository.
        located = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
        inherited = {name: value for name, value in os.environ.items() if name not in located}
        try:
            return subprocess.run(
                ["git", "-c", "core.fsmonitor=", *arguments],
                cwd=self._directory,
                env=inherited | variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=True,
            ).stdout
        except (OSError, subprocess.CalledProcessError):
            return b""
