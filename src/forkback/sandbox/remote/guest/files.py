"""Finding what changed in the machine, and writing what the host sends."""

from __future__ import annotations

import marshal
import os
import shutil
import stat
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any, BinaryIO

from forkback.sandbox.remote.guest.processes import (
    forget_ended,
    listing,
    open_for_writing,
    shared_mappings,
)
from forkback.sandbox.remote.guest.wire import CHUNK_SIZE, HOME, PROGRAM, as_bytes, as_text

_INDEX = f"{HOME}/index"
_STAGED = f"{HOME}/staged"
_UNSAVED = ("/proc", "/sys", "/dev", "/run", HOME, PROGRAM)
_KEPT_XATTRS = ("user.", "system.posix_acl_", "security.capability")
_MAX_DEPTH = 200
_CLOCK_TICK = 20 * 10**6


def scan(workspace: str, since: str, token: str, stage: bool) -> tuple[object, bytes]:
    """What differs from the scan that was given the token `since`, or else all that there is.

    With `stage`, new content is copied as it is hashed, so that `fetch` gives the same bytes.
    """
    if not since:
        _reset()
    root = os.path.realpath(as_bytes(workspace))
    os.makedirs(root, exist_ok=True)
    known = _index(since)
    processes = listing()[0]
    # A write through a mapping may leave no timestamp, so such files are read at every scan.
    mappings = {each["pid"]: shared_mappings(each["pid"]) for each in processes}
    mapped = {key for each in mappings.values() for key in (*each, *each.values())}
    index, rows, unsettled, too_deep = {}, {}, set(), False
    linked_rows: dict[str, dict[str, Any]] = {}
    with open(_STAGED, "wb") as staged:
        for full, status, link in _with_links(_walk(root, ())):
            path = as_text(full[len(root) :].lstrip(b"/"))
            if path.count("/") >= _MAX_DEPTH:
                too_deep = True
                continue
            mark = (*_fingerprint(status), link)
            is_recent = time.time_ns() - status.st_ctime_ns <= _CLOCK_TICK
            if is_recent or not mapped.isdisjoint((full, status.st_ino)):
                unsettled.add(link or path)
            with suppress(FileNotFoundError):
                if known.get(path) != mark:
                    row = linked_rows.get(link) or _row(full, status, staged if stage else None)
                    if link:
                        linked_rows[link] = row = {**row, "link": link}
                    rows[path] = row
                index[path] = mark
    with open(_INDEX, "wb") as file:
        marks = {p: None if (mark[-1] or p) in unsettled else mark for p, mark in index.items()}
        marshal.dump((token, marks), file)
    return {
        "rows": rows,
        "removed": list(known.keys() - index.keys()) if known else None,
        "outside": _outside(root),
        "processes": processes,
        "held": [
            (pid, as_text(path.replace(root, as_bytes(workspace), 1)))
            for pid, paths in mappings.items()
            for path in (*paths, *open_for_writing(pid))
        ],
        "too_deep": too_deep,
    }, b""


def fetch(ranges: list[list[int]]) -> tuple[object, bytes]:
    with open(_STAGED, "rb") as staged:
        return None, b"".join(os.pread(staged.fileno(), size, start) for start, size in ranges)


def unstage(open_jobs: list[str]) -> tuple[object, bytes]:
    """Remove staged content and the files of ended jobs, so that a disk snapshot omits them."""
    os.truncate(_STAGED, 0)
    forget_ended(but=open_jobs)
    return None, b""


def write(workspace: str, steps: list[list[Any]], data: bytes = b"") -> tuple[object, bytes]:
    """Each step is a verb, a path and what that verb needs. Contents lie end to end in `data`.

    It returns the names of the extended attributes that could not be set.
    """
    position, refused = 0, set()
    for verb, name, *rest in steps:
        path = os.path.join(as_bytes(workspace), as_bytes(name))
        if verb == "remove":
            _remove(path)
        elif verb == "folder":
            os.makedirs(path, exist_ok=True)
        elif verb == "symlink":
            os.symlink(as_bytes(rest[0]), path)
        elif verb == "link":
            first = os.path.join(as_bytes(workspace), as_bytes(rest[0]))
            os.link(first, path, follow_symlinks=False)
        elif verb == "node":
            os.mknod(path, rest[0])
        elif verb == "append":
            with open(path, "ab") as file:
                position += file.write(data[position : position + rest[0]])
        else:
            mode, mtime, xattrs = rest
            if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
                refused |= _set_xattrs(path, xattrs)
            if not stat.S_ISLNK(mode):
                os.chmod(path, stat.S_IMODE(mode))
            os.utime(path, ns=(mtime, mtime), follow_symlinks=False)
    return sorted(refused), b""


def _reset() -> None:
    """A disk from a snapshot still has the earlier machine's mail and jobs, so remove them."""
    shutil.rmtree(HOME, ignore_errors=True)
    for folder in ("mail", "jobs"):
        os.makedirs(f"{HOME}/{folder}")


def _index(token: str) -> dict[str, Any]:
    with suppress(OSError, EOFError, ValueError), open(_INDEX, "rb") as file:
        saved_token, index = marshal.load(file)
        if saved_token == token:
            return dict(index)
    return {}


def _walk(top: bytes, skipped: Container[bytes]) -> Iterator[tuple[bytes, os.stat_result]]:
    """Yield every path with its status, parents first, and in the same order every time."""
    pending = [top]
    while pending:
        if (path := pending.pop()) in skipped:
            continue
        with suppress(OSError):  # It was just removed, or its path is too long to name.
            status = os.lstat(path)
            yield path, status
            if stat.S_ISDIR(status.st_mode):
                pending += (os.path.join(path, name) for name in sorted(os.listdir(path)))


def _with_links(
    walk: Iterator[tuple[bytes, os.stat_result]],
) -> Iterator[tuple[bytes, os.stat_result, str]]:
    """The names of one file share its status and a digest of their paths, so they change as one."""
    linked: dict[tuple[int, int], tuple[os.stat_result, list[bytes]]] = {}
    for path, status in walk:
        if status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
            linked.setdefault((status.st_dev, status.st_ino), (status, []))[1].append(path)
        else:
            yield path, status, ""
    for status, paths in linked.values():
        link = sha256(b"\0".join(paths)).hexdigest() if len(paths) > 1 else ""
        yield from ((path, status, link) for path in paths)


def _xattrs(path: bytes) -> dict[str, str]:
    found = {}
    with suppress(OSError):  # The filesystem has no attributes, or the file was just removed.
        for name in os.listxattr(path):
            if name.startswith(_KEPT_XATTRS):
                found[as_text(os.fsencode(name))] = as_text(os.getxattr(path, name))
    return found


def _set_xattrs(path: bytes, wanted: dict[str, str]) -> set[str]:
    """Give a file exactly these attributes, and return the names that it refused."""
    present, refused = _xattrs(path), set()
    for name in present.keys() | wanted.keys():
        try:
            if name not in wanted:
                os.removexattr(path, as_bytes(name))
            elif wanted[name] != present.get(name):
                os.setxattr(path, as_bytes(name), as_bytes(wanted[name]))
        except OSError:
            refused.add(name)
    return refused


def _fingerprint(status: os.stat_result) -> tuple[int, ...]:
    return (status.st_mode, status.st_size, status.st_ctime_ns, status.st_mtime_ns)


def _row(path: bytes, status: os.stat_result, staged: BinaryIO | None) -> dict[str, Any]:
    row: dict[str, Any] = {"mode": status.st_mode, "mtime": status.st_mtime_ns}
    if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
        row["xattrs"] = _xattrs(path)
    if stat.S_ISLNK(status.st_mode):
        row["target"] = as_text(os.readlink(path))
    elif stat.S_ISREG(status.st_mode):
        row.update(start=staged.tell() if staged else 0, size=0, chunks=[])
        with open(path, "rb") as file:
            # Stop at the size from `lstat`, or reading a growing log might never end.
            while chunk := file.read(min(CHUNK_SIZE, status.st_size - row["size"])):
                row["size"] += len(chunk)
                row["chunks"].append(sha256(chunk).hexdigest())
                if staged:
                    staged.write(chunk)
                if len(chunk) < CHUNK_SIZE:
                    break
    return row


def _outside(workspace: bytes) -> str:
    """A digest that changes with any file outside the workspace."""
    with open("/proc/mounts", "rb") as table:
        mounts = [line.split() for line in table]
    read_only = {each[1] for each in mounts if b"ro" in each[3].split(b",")} - {b"/"}
    digest = sha256()
    for path, status in _walk(b"/", {workspace, *map(os.fsencode, _UNSAVED), *read_only}):
        # A temporary file that came and went changes only the times of its folder.
        is_folder = stat.S_ISDIR(status.st_mode)
        mark = (status.st_mode, status.st_uid) if is_folder else _fingerprint(status)
        digest.update(repr((path, mark)).encode())
    return digest.hexdigest()


def _remove(path: bytes) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
