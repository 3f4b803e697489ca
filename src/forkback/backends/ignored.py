"""What a search leaves out: the files that Git ignores, judged by the backend's own files."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from forkback.backends.flat import as_prefix
from forkback.backends.protocol import Files
from forkback.snapshot import patterns
from forkback.snapshot.git import personal_ignores
from forkback.snapshot.index import indexed_paths
from forkback.snapshot.patterns import Rules


class _Repository:
    def __init__(self, top: str, index: bytes, config: bytes) -> None:
        self._top = as_prefix(top)
        self._index = index
        self._hash_size = 32 if re.search(rb"(?i)objectformat\s*=\s*sha256", config) else 20
        self.ignores_case = bool(re.search(rb"(?i)ignorecase\s*=\s*true", config))

    @cached_property
    def tracked(self) -> set[str]:
        names = indexed_paths(self._index, self._hash_size)
        return {self._top + os.fsdecode(name) for name in names}


class _Folder(NamedTuple):
    repository: _Repository | None = None
    rules: Rules = Rules()


class Ignored:
    """Judges the files at or below `top`, which are all in `found`."""

    def __init__(self, files: Files, top: str, found: Iterable[str]) -> None:
        self._files = files
        self._top = top
        self._marked = {
            posixpath.dirname(file) for file in found if file.endswith(("/.gitignore", "/.git"))
        }
        self._folder = cache(self._find_folder)

    def __call__(self, file: str) -> bool:
        directory, name = posixpath.split(file)
        return self._is_left_out(file, self._folder(directory).rules.exclude(os.fsencode(name)))

    def by_its_folder(self, file: str) -> bool:
        """A quick first test. After it, judging the same file reads nothing more."""
        return self._is_left_out(file, self._folder(posixpath.dirname(file)).rules.all_excluded)

    def _is_left_out(self, file: str, is_excluded: bool) -> bool:
        # Whoever names an ignored file or folder has asked for it.
        if not is_excluded or file == self._top or self._folder(self._top).rules.all_excluded:
            return False
        repository = self._folder(posixpath.dirname(file)).repository
        return not (repository and file in repository.tracked)

    def _find_folder(self, directory: str) -> _Folder:
        parent, name = posixpath.split(directory)
        folder = _Folder()
        if name:
            outer = self._folder(parent)
            folder = outer._replace(rules=outer.rules.inside(os.fsencode(name)))
        if folder.rules.all_excluded and directory == self._files.cwd:
            folder = _Folder()  # A repository further up, such as one of dotfiles, disowns it.
        is_on_the_way = as_prefix(self._top).startswith(as_prefix(directory))
        if folder.rules.all_excluded or not (is_on_the_way or directory in self._marked):
            return folder
        repository, rules = self._repository_at(directory) or folder
        is_above = as_prefix(self._files.cwd).startswith(as_prefix(directory))
        if not repository and is_above and directory != self._files.cwd:
            return folder  # With no repository, the project begins at the working directory.
        text = self._read(posixpath.join(directory, ".gitignore"))
        own = patterns.parse(text, ignore_case=bool(repository and repository.ignores_case))
        return _Folder(repository, rules.plus(own))

    def _repository_at(self, directory: str) -> _Folder | None:
        git = shared = posixpath.join(directory, ".git")
        try:
            link = self._files.read(git)
        except IsADirectoryError:
            pass
        except OSError:
            return None
        else:  # In a submodule or a worktree, this file names the real folder.
            git = _followed(directory, link.removeprefix(b"gitdir:"))
            shared = _followed(git, self._read(f"{git}/commondir"))
        index, config = self._read(f"{git}/index"), self._read(f"{shared}/config")
        repository, rules = _Repository(directory, index, config), Rules()
        for text in (personal_ignores(), self._read(f"{shared}/info/exclude")):
            rules = rules.plus(patterns.parse(text, ignore_case=repository.ignores_case))
        return _Folder(repository, rules)

    def _read(self, path: str) -> bytes:
        try:
            return self._files.read(path)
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


def _followed(directory: str, link: bytes) -> str:
    target = os.fsdecode(link[:4096].partition(b"\0")[0].strip())
    return posixpath.normpath(posixpath.join(directory, target))
