"""What a standby has imported, and whether a new process would import the same."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module

from forkback.cli.libraries import load_less
from forkback.sandbox.daemon.freshness import versions

_ALWAYS = ("group", "commands.history", "commands.operations", "commands.processes", "commands.run")
_CLOCK_TICK_NS = 10_000_000


class Loaded:
    def __init__(self, modules: list[str], began: int) -> None:
        """`began` is when this process was started, in nanoseconds."""
        load_less()
        with _variables_read() as self._variables:
            for name in (*(f"forkback.cli.{name}" for name in _ALWAYS), *modules):
                with suppress(ImportError):  # A library may enter names that are no modules.
                    import_module(name)
        self.modules = set(sys.modules)
        # A folder on the path changes when a package is installed or removed.
        files = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
        self._paths = [*filter(None, files), *sys.path, sys.executable]
        self._versions = versions(self._paths)
        last_change = max(os.stat(path).st_ctime_ns for path in self._versions)
        self._changed_meanwhile = last_change > began - _CLOCK_TICK_NS

    def has_changed(self) -> bool:
        return self._changed_meanwhile or versions(self._paths) != self._versions

    def suits(self, variables: Mapping[str, str]) -> bool:
        """Whether the libraries would have read the same from these as they were imported."""
        return all(variables.get(name) == os.environ.get(name) for name in self._variables)


@contextmanager
def _variables_read() -> Iterator[set[str]]:
    names: set[str] = set()
    usual = type(os.environ)

    class Watched(usual):  # type: ignore[misc, valid-type]
        def __getitem__(self, name: str) -> str:
            names.add(name)
            return str(super().__getitem__(name))

    os.environ.__class__ = Watched
    try:
        yield names
    finally:
        os.environ.__class__ = usual
