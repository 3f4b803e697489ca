"""Finding memory files: those that are named, those of a folder, and those that they import.

Every read goes through the agent's own files, so nothing can be imported that its sandbox hides.
"""

import os
import posixpath
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from forkback.backends import operations
from forkback.backends.patterns import matcher
from forkback.backends.protocol import FileError, Files, MissingFileError
from forkback.middleware.markdown import (
    NAMES_A_FILE,
    mentions,
    pages_below,
    read_page,
    without_comments,
)

_MAX_CHARS = 100_000
_MAX_HOPS = 4
_MAX_IMPORTS = 100


class MemoryFile(NamedTuple):
    path: str
    text: str
    patterns: tuple[str, ...] = ()
    """If it has any, it holds only once the agent works on a file that matches one."""
    base: str = ""
    """The folder at which those patterns start."""
    importer: str = ""

    def __str__(self) -> str:
        return f'<memory path="{self.path}">\n{self.text or "(not written yet)"}\n</memory>'

    def covers(self, path: str) -> bool:
        relative = posixpath.relpath(path, self.base)
        for pattern in () if relative.startswith("../") else self.patterns:
            pattern = re.sub(r"^\.?/", "", pattern).replace("\\[", "[[]")
            with suppress(FileError):  # A pattern with too many alternatives matches nothing.
                if matcher(pattern + "**" * pattern.endswith("/"))(relative):
                    return True
        return False


def in_folder(files: Files, folder: str, names: Sequence[str]) -> list[MemoryFile]:
    """One listing spares a read of each name that is absent, as most are."""
    listing = operations.listing_if_any(files, folder) if names else []
    present = {posixpath.basename(entry.path) for entry in listing}
    found = (named(files, folder, name) for name in names if name.split("/")[0] in present)
    return [file for group in found for file in group]


def named(files: Files, folder: str, name: str) -> list[MemoryFile]:
    """A file, or if the name ends with a slash a folder of rules, and all that is imported."""
    path = posixpath.normpath(posixpath.join(folder, name))
    is_rules = name.endswith("/")
    found: list[MemoryFile] = []
    for each in pages_below(files, path) if is_rules else [path]:
        with suppress(MissingFileError):
            file = _read(files, each, is_rule=is_rules)._replace(base=folder)
            found += [file, *_imports(files, file)]
    return found


def _imports(files: Files, first: MemoryFile) -> Iterator[MemoryFile]:
    """Go a hop at a time, so that a file counts at its shortest distance and circles end."""
    seen, importers = {first.path}, [first]
    for hops in range(1, _MAX_HOPS + 2):
        wanted = [(file.path, mention) for file in importers for mention in mentions(file.text)]
        importers = []
        for importer, mention in wanted:
            relative = os.path.expanduser(mention)
            path = posixpath.normpath(posixpath.join(posixpath.dirname(importer), relative))
            if path in seen:
                continue
            seen.add(path)
            if len(seen) > _MAX_IMPORTS + 1:
                _warn(f"Only the first {_MAX_IMPORTS} imports of {first.path} are loaded.")
                return
            try:
                if hops > _MAX_HOPS:
                    raise FileError(f"Imports are followed {_MAX_HOPS} deep.")
                text = _text(path, operations.read_text(files, path))
            except FileError as error:
                if NAMES_A_FILE.search(mention):
                    _warn(f"@{mention} in {importer} was not imported. {error}")
            else:
                importers.append(first._replace(path=path, text=text, importer=importer))
                yield importers[-1]


def _read(files: Files, path: str, *, is_rule: bool) -> MemoryFile:
    try:
        if not is_rule:
            return MemoryFile(path, _text(path, operations.read_text(files, path)))
        page = read_page(files, path)
    except MissingFileError:
        raise
    except FileError as error:
        _warn(f"A memory file was not loaded. {error}")
        return MemoryFile(path, "(unreadable)")
    if page.fault:
        _warn(f"The rule {path} holds for all files, as {page.fault}")
    return MemoryFile(path, _text(path, page.body), tuple(page.items("paths")))


def _text(path: str, text: str) -> str:
    text = text.replace("\r", "\n").strip()
    if len(text) > _MAX_CHARS:
        _warn(f"Only the first {_MAX_CHARS:,} characters of {path} are loaded.")
        text = f"{text[:_MAX_CHARS]}\n(cut here; read the file for the rest)"
    return without_comments(text)


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=2)
