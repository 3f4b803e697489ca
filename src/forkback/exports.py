"""Loading a package's public names on first use, so that a command pays only for what it needs.

The stub beside the package's `__init__.py` is the one list of them, for type checkers too.
"""

import sys
from functools import cache
from importlib import import_module


def load(package: str, name: str) -> object:
    homes = _homes(package)
    if name == "__all__":
        return sorted(homes)
    if name not in homes:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(import_module(homes[name]), name)


@cache
def _homes(package: str) -> dict[str, str]:
    with open(f"{sys.modules[package].__path__[0]}/__init__.pyi", encoding="utf-8") as stub:
        imports = (line.split() for line in stub if line.startswith("from "))
        return {name: module for _, module, _, name, *_ in imports}
