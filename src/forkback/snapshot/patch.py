"""The difference between two trees, as a patch that `git apply` takes."""

import re
import stat
import zlib
from collections.abc import Iterator
from hashlib import sha1
from typing import NamedTuple

from forkback.snapshot import lines
from forkback.snapshot.lines import Edit, Lines
from forkback.snapshot.tree import Change, Entry
from forkback.store.objects import Objects

_CONTEXT = 3
_BINARY_ROW = 52
_ROW_LENGTHS = b" ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_NEEDS_QUOTING = re.compile(rb'[^ -~]|["\\]')


class _Blob(NamedTuple):
    """A file or link, as Git sees it."""

    mode: bytes
    data: bytes


def patch(objects: Objects, change: Change) -> bytes:
    """Empty for what Git cannot express: a directory, or a mode bit other than `x`."""
    old, new = _blob(objects, change.old), _blob(objects, change.new)
    if old == new:
        return b""
    if old and new and old.mode[:2] != new.mode[:2]:
        return b"".join((*_section(change.path, old, None), *_section(change.path, None, new)))
    return b"".join(_section(change.path, old, new))


def patch_of_contents(path: bytes, before: bytes | None, after: bytes | None) -> bytes:
    """The patch for a regular file that is in no tree. None means that it does not exist."""
    old, new = (None if data is None else _Blob(b"100644", data) for data in (before, after))
    return b"" if old == new else b"".join(_section(path, old, new))


def _blob(objects: Objects, entry: Entry | None) -> _Blob | None:
    if entry and entry.is_link:
        return _Blob(b"120000", entry.content)
    if entry and entry.is_file:
        mode = b"100755" if entry.mode & stat.S_IXUSR else b"100644"
        return _Blob(mode, objects.content(entry.content, entry.size))
    return None


def _section(path: bytes, old: _Blob | None, new: _Blob | None) -> Iterator[bytes]:
    old_name, new_name = _quote(b"a/" + path), _quote(b"b/" + path)
    yield b"diff --git %s %s\n" % (old_name, new_name)
    if new and not old:
        yield b"new file mode %s\n" % new.mode
    elif old and not new:
        yield b"deleted file mode %s\n" % old.mode
    elif old and new and old.mode != new.mode:
        yield b"old mode %s\nnew mode %s\n" % (old.mode, new.mode)
    before, after = old.data if old else b"", new.data if new else b""
    if old and new and before == after:
        return
    binary = lines.is_binary(before) or lines.is_binary(after)
    digits = 40 if binary else 10  # Git checks a binary patch against whole ids.
    kept_mode = b" " + old.mode if old and new and old.mode == new.mode else b""
    yield b"index %s..%s%s\n" % (_git_id(old)[:digits], _git_id(new)[:digits], kept_mode)
    if binary:
        yield b"GIT binary patch\n"
        yield from (*_literal(after), *_literal(before))
    elif before != after:
        end = b"\t" if b" " in path else b""
        yield b"--- %s\n" % (old_name + end if old else b"/dev/null")
        yield b"+++ %s\n" % (new_name + end if new else b"/dev/null")
        yield from _hunks(lines.split(before), lines.split(after))


def _quote(name: bytes) -> bytes:
    escaped = _NEEDS_QUOTING.sub(lambda found: b"\\%03o" % found[0][0], name)
    return name if escaped == name else b'"%s"' % escaped


def _git_id(blob: _Blob | None) -> bytes:
    if blob is None:
        return b"0" * 40
    header = b"blob %d\0" % len(blob.data)
    return sha1(header + blob.data, usedforsecurity=False).hexdigest().encode()


def _literal(data: bytes) -> Iterator[bytes]:
    from base64 import b85encode

    yield b"literal %d\n" % len(data)
    packed = zlib.compress(data)
    for start in range(0, len(packed), _BINARY_ROW):
        row = packed[start : start + _BINARY_ROW]
        yield b"%c%s\n" % (_ROW_LENGTHS[len(row)], b85encode(row, pad=True))
    yield b"\n"


def _hunks(old: Lines, new: Lines) -> Iterator[bytes]:
    groups: list[list[Edit]] = []
    for edit in lines.edits(old, new):
        if not groups or edit.start - groups[-1][-1].stop > 2 * _CONTEXT:
            groups.append([])
        groups[-1].append(edit)
    for group in groups:
        first, last = group[0], group[-1]
        above, below = min(_CONTEXT, first.start), min(_CONTEXT, len(old) - last.stop)
        old_span = _span(first.start - above, last.stop + below)
        yield b"@@ -%s +%s @@\n" % (old_span, _span(first.new_start - above, last.new_stop + below))
        shown = first.start - above
        for edit in group:
            yield from _marked(b" ", old[shown : edit.start])
            yield from _marked(b"-", old[edit.start : edit.stop])
            yield from _marked(b"+", new[edit.new_start : edit.new_stop])
            shown = edit.stop
        yield from _marked(b" ", old[shown : shown + below])


def _span(start: int, stop: int) -> bytes:
    return b"%d,%d" % (start + (stop > start), stop - start)


def _marked(mark: bytes, shown: Lines) -> Iterator[bytes]:
    for line in shown:
        yield mark + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")
