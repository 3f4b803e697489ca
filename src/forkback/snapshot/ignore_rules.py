"""Works out which of Git's ignore rules hold in each directory, wherever the files are kept."""

from abc import ABC, abstractmethod
from functools import cache
from typing import NamedTuple

from forkback.snapshot.patterns import Pattern, Rules


class Scope(NamedTuple):
    """What holds for the entries of one directory."""

    top: bytes | None = None
    """The repository that it is in, or the directory that stands in for one."""
    rules: Rules = Rules()


class RuleFinder(ABC):
    """Paths are relative, and `b""` is the root. A subclass says what the files hold."""

    def __init__(self) -> None:
        self.scope = cache(self._find_scope)

    def is_tracked(self, path: bytes) -> bool:
        """Git ignores no tracked path, whatever the rules say."""
        top = self.scope(path.rpartition(b"/")[0]).top
        return top is not None and self._tracks(top, path[len(top) :].lstrip(b"/"))

    def _find_scope(self, directory: bytes) -> Scope:
        scope = Scope()
        if directory:
            parent, _, name = directory.rpartition(b"/")
            top, rules = self.scope(parent)
            scope = Scope(top, rules.inside(name))
        if (outer := self._outer_rules(directory, scope)) is not None:
            scope = Scope(directory, outer)
        return scope._replace(rules=scope.rules.plus(self._own_patterns(directory, scope)))

    @abstractmethod
    def _outer_rules(self, directory: bytes, inherited: Scope) -> Rules | None:
        """If a repository begins here, the rules that are kept outside its files."""

    @abstractmethod
    def _own_patterns(self, directory: bytes, scope: Scope) -> list[Pattern]:
        """Those in the directory's `.gitignore`."""

    @abstractmethod
    def _tracks(self, top: bytes, path: bytes) -> bool:
        """Whether the repository at `top` has a path in its index."""
