"""What a search leaves out: the files that Git ignores, judged by the backend's own files."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property

from forkback.backends.protocol import Files
from forkback.snapshot import patterns
from forkback.snapshot.git import personal_ignores
from forkback.snapshot.ignore import is_within
from forkback.snapshot.ignore_rules import RuleFinder, Scope
from forkback.snapshot.index import indexed_paths
from forkback.snapshot.patterns import Pattern, Rules
from forkback.snapshot.tree import join


class _Repository:
    """Git cannot be run on a backend's files, so its index and settings are read directly."""

    def __init__(self, index: bytes = b"", config: bytes = b"") -> None:
        self._index = index
        self._hash_size = 32 if re.search(rb"(?i)objectformat\s*=\s*sha256", config) else 20
        self._ignores_case = bool(re.search(rb"(?i)ignorecase\s*=\s*true", config))

    @cached_property
    def tracked(self) -> set[bytes]:
        return set(indexed_paths(self._index, self._hash_size))

    def parse(self, text: bytes) -> list[Pattern]:
        return patterns.parse(text, ignore_case=self._ignores_case)


class Ignored(RuleFinder):
    """Judges the files at or below `top`, which are all in `found`."""

    def __init__(self, files: Files, top: str, found: Iterable[str]) -> None:
        super().__init__()
        self._files = files
        self._top, self._cwd = _relative(top), _relative(files.cwd)
        marks = (file for file in found if file.endswith(("/.gitignore", "/.git")))
        self._marked = {_relative(posixpath.dirname(file)) for file in marks}
        self._repositories: dict[bytes | None, _Repository] = {}
        self._rules_in = cache(lambda directory: self.scope(_relative(directory)).rules)

    def __call__(self, file: str) -> bool:
        directory, name = posixpath.split(file)
        return self._rules_in(directory).exclude(os.fsencode(name)) and self._may_leave_out(file)

    def by_its_folder(self, file: str) -> bool:
        """A quick first test. After it, judging the same file reads nothing more."""
        return self._rules_in(posixpath.dirname(file)).all_excluded and self._may_leave_out(file)

    def _may_leave_out(self, file: str) -> bool:
        # Whoever names an ignored file or folder has asked for it.
        is_named = (path := _relative(file)) == self._top or self.scope(
            self._top
        ).rules.all_excluded
        return not (is_named or self.is_tracked(path))

    def _outer_rules(self, directory: bytes, inherited: Scope) -> Rules | None:
        # A repository further up, such as one of dotfiles, may disown the project.
        is_disowned = inherited.rules.all_excluded and directory == self._cwd
        if not is_disowned and not self._is_worth_reading(directory, inherited):
            return None
        rules = self._repository_at(directory)
        return Rules() if rules is None and is_disowned else rules

    def _own_patterns(self, directory: bytes, scope: Scope) -> list[Pattern]:
        # With no repository, the project begins at the working directory.
        is_outside = (
            scope.top is None and is_within(self._cwd, directory) and directory != self._cwd
        )
        if is_outside or not self._is_worth_reading(directory, scope):
            return []
        repository = self._repositories.get(scope.top) or _Repository()
        return repository.parse(self._read(join(directory, b".gitignore")))

    def _tracks(self, top: bytes, path: bytes) -> bool:
        return top in self._repositories and path in self._repositories[top].tracked

    def _is_worth_reading(self, directory: bytes, scope: Scope) -> bool:
        """Each read may be a request to a sandbox, so most directories must cost none."""
        is_known = directory in self._marked or is_within(self._top, directory)
        return is_known and not scope.rules.all_excluded

    def _repository_at(self, directory: bytes) -> Rules | None:
        git = shared = join(directory, b".git")
        try:
            link = self._files.read("/" + os.fsdecode(git))
        except IsADirectoryError:
            pass
        except OSError:
            return None
        else:  # In a submodule or a worktree, this file names the real folder.
            git = _followed(directory, link.removeprefix(b"gitdir:"))
            shared = _followed(git, self._read(join(git, b"commondir")))
        index, config = self._read(join(git, b"index")), self._read(join(shared, b"config"))
        parse = self._repositories.setdefault(directory, _Repository(index, config)).parse
        exclude = self._read(join(shared, b"info/exclude"))
        return Rules().plus(parse(personal_ignores())).plus(parse(exclude))

    def _read(self, path: bytes) -> bytes:
        try:
            return self._files.read("/" + os.fsdecode(path))
        except OSError:
            return b""


def scan_unignored(
    files: Files,
    top: str,
    wanted: Callable[[str], bool],
    hints: Sequence[bytes],
    skipped: list[str],
) -> Iterator[tuple[str, bytes]]:
    """As `Files.scan`, but it adds the ignored files to `skipped` in place of giving them.

    Judging a folder is cheap, so a single file is judged only once it has a hint in it.
    """
    found = files.walk(top)
    ignored, searched = Ignored(files, top, found), set()
    for file in found:
        if ignored.by_its_folder(file):
            skipped.append(file)
        elif wanted(file):
            searched.add(file)
    for file, data in files.scan(top, searched.__contains__, hints):
        if ignored(file):
            skipped.append(file)
        else:
            yield file, data


def _relative(path: str) -> bytes:
    return os.fsencode(path).lstrip(b"/")


def _followed(directory: bytes, link: bytes) -> bytes:
    target = link[:4096].partition(b"\0")[0].strip()
    return posixpath.normpath(posixpath.join(b"/", directory, target)).lstrip(b"/")
