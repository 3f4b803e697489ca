"""Running the host's Git, which is optional, and asking it what it ignores and tracks."""

import os
from functools import cache, cached_property

from forkback.errors import ForkbackError
from forkback.snapshot import patterns
from forkback.snapshot.patterns import Pattern

_LOCATING = {
    *("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_SHALLOW_FILE"),
    *("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_NAMESPACE"),
}
"""When Git itself has started Forkback, these would point at another repository."""
_RUN_NOTHING = ("-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}")
"""Even the user's own hooks are off, as they may be files that a branch wrote, as with Husky."""


class GitError(ForkbackError):
    """Git is missing, or refused."""


class Git:
    """The `git` program, run in one directory with some variables of its own."""

    def __init__(self, directory: bytes, **variables: str) -> None:
        self.directory = directory
        inherited = {name: value for name, value in os.environ.items() if name not in _LOCATING}
        self.environment = inherited | variables

    def run(self, *arguments: str, input: bytes = b"", **variables: str) -> bytes:
        import subprocess  # It is slow to import, and `exec` has no need of it.

        try:
            done = subprocess.run(
                ["git", *_RUN_NOTHING, *arguments],
                cwd=self.directory,
                env=self.environment | variables,
                input=input,
                capture_output=True,
            )
        except OSError as error:
            raise GitError(f"Git could not be run ({error.strerror}). Install it.") from error
        if done.returncode:
            said = done.stderr.decode(errors="backslashreplace").strip()
            raise GitError(f"`git {arguments[0]}` failed: {said}")
        return done.stdout

    def ask(self, *arguments: str, **variables: str) -> bytes:
        """Run a query, whose answer is empty if it fails."""
        try:
            return self.run(*arguments, input=b"", **variables)
        except GitError:
            return b""

    def line(self, *arguments: str) -> str:
        return os.fsdecode(self.ask(*arguments)).removesuffix("\n")

    def excludes_file(self) -> bytes:
        """Where the user keeps the patterns that hold in all of their repositories."""
        settings = os.environb.get(b"XDG_CONFIG_HOME") or os.path.expanduser(b"~/.config")
        chosen = self.ask("config", "--path", "core.excludesFile").removesuffix(b"\n")
        return chosen or settings + b"/git/ignore"

    def head(self) -> tuple[str, str]:
        """The ref that is checked out and its commit. Each is empty if there is none."""
        branch = self.line("symbolic-ref", "-q", "HEAD")
        return branch, self.line("rev-parse", "-q", "--verify", "HEAD")

    def contains(self, commit: str, ancestor: str) -> bool:
        """Whether one commit is in the history of another. An empty `ancestor` always is."""
        return ancestor in ("", commit) or self.line("merge-base", commit, ancestor) == ancestor

    def tree_of(self, commit: str) -> str:
        """A name for a commit's tree, which is the empty tree where there is no commit yet."""
        return commit or self.line("hash-object", "-t", "tree", os.devnull)


def personal_ignores() -> bytes:
    return Worktree(b"/").read(Git(b"/").excludes_file())


class Worktree:
    """The top of a workspace, or a repository nested in it. It need not exist on the host."""

    def __init__(self, directory: bytes) -> None:
        self._directory = directory
        self._git = Git(directory)
        self.tracked = cache(self._tracked)
        self.parse = cache(self._parse)

    @cached_property
    def outer_patterns(self) -> list[tuple[bytes, list[Pattern]]]:
        """The lists kept outside the tree, weakest first, each with the way from it to here."""
        facts = self._git.ask("rev-parse", "--show-prefix", "--git-path", "info/exclude").split(
            b"\n"
        )
        prefix, exclude = facts[:2] if len(facts) > 2 else (b"", b".git/info/exclude")
        files = [(prefix, self._git.excludes_file()), (prefix, exclude)]
        while prefix:
            files.append((prefix, b"../" * prefix.count(b"/") + b".gitignore"))
            prefix = prefix.partition(b"/")[2]
        return [(way, self.parse(self.read(name))) for way, name in files]

    def _parse(self, text: bytes) -> list[Pattern]:
        return patterns.parse(text, ignore_case=self._ignores_case) if text else []

    @cached_property
    def _ignores_case(self) -> bool:
        return self._git.ask("config", "--bool", "core.ignoreCase") == b"true\n"

    def _tracked(self, index: bytes | None) -> set[bytes]:
        """The files in the host's index, or in the one given, and the directories above them."""
        if index is None:
            listing = self._git.ask("ls-files", "-z")
        else:
            from tempfile import NamedTemporaryFile

            with NamedTemporaryFile(buffering=0) as file:
                file.write(index)
                listing = self._git.ask("ls-files", "-z", GIT_INDEX_FILE=file.name)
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
