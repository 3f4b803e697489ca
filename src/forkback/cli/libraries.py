"""Loading less of the providers' libraries. A program's imports are its own affair, so this is
only for the command.

Importing OpenAI's or Anthropic's SDK defines every type of its API, and a model call needs few of
them. Their packages of types only list what their modules define, so each module can wait until
one of its names is wanted.
"""

import ast
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType

_PACKAGES_OF_TYPES = ("openai.types.", "anthropic.types.")


def load_less() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    # httpx loads its own command line, and with it rich and pygments, unless that is missing.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not f"{name}.".startswith(_PACKAGES_OF_TYPES):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.submodule_search_locations and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        homes = _homes(ast.parse(self.get_data(self.path)))
        if homes is None:
            super().exec_module(module)
            return

        def load(name: str) -> object:
            if name in homes:
                return getattr(import_module(homes[name], self.name), name)
            if find_spec(f".{name}", self.name):
                return import_module(f".{name}", self.name)
            raise AttributeError(f"module {self.name!r} has no attribute {name!r}")

        vars(module).update(__getattr__=load, __all__=list(homes))


def _homes(package: ast.Module) -> dict[str, str] | None:
    """The module of each name that a package lists. None if it does more than list them."""
    homes: dict[str, str] = {}
    for statement in package.body:
        match statement:
            case ast.ImportFrom(module="__future__"):
                pass
            case ast.ImportFrom(level=1, module=str(home), names=names) if all(
                each.name == each.asname for each in names
            ):
                homes |= {each.name: f".{home}" for each in names}
            case _:
                return None
    return homes


_FINDER = _Finder()
