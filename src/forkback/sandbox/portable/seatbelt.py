"""Confines a macOS process and all that it starts. In a profile, the last rule to match wins."""

import ctypes
import os
from collections.abc import Collection, Mapping

from forkback.sandbox.pathnames import ancestors, within

_READ_ONLY, _READ_WRITE = 1, 2
# Seatbelt refuses setuid programs. `ps` is one, and Homebrew and many servers call it.
_START = r"""(version 1)
(allow default)
(deny appleevent-send lsopen job-creation)
(deny signal)
(allow signal (target same-sandbox))
(allow process-exec (with no-sandbox) (literal "/bin/ps"))"""
VARIABLES = {"DIRHELPER_USER_DIR_SUFFIX": "forkback"}
"""Apple's tools and Java ignore TMPDIR, and ask the system for the user's temporary and cache
folders. This moves them to subfolders, so that commands cannot harm other programs' files there."""
_SYSTEM_SCRATCH = r"""(allow file-write*
  (regex #"^/dev/(null|zero|tty|ptmx|dtracehelper|ttys[0-9]+|fd/[0-9]+)$")
  (regex #"^/private/(var/)?tmp/sh-thd")
  (regex #"^/private/var/folders/[^/]+/[^/]+/[0CT]/forkback(/|$)")
  (regex #"^/private/var/folders/[^/]+/[^/]+/T/(tmp\.|xcrun_db)"))"""


def profile(rules: Mapping[str, int], ports: Collection[int] | None) -> str:
    """`rules` gives the `Access` to each path. `ports` are those of the loopback, or all of it."""
    writable = [path for path, access in rules.items() if access == _READ_WRITE]
    lines = [_START]
    for path, access in sorted(rules.items()):
        for operation, needed in (("file-read*", _READ_ONLY), ("file-write*", _READ_WRITE)):
            verdict = "allow" if access >= needed else "deny"
            lines.append(f"({verdict} {operation} (subpath {_quote(path)}))")
        if path == "/":
            lines.append(_SYSTEM_SCRATCH)
    # A branch's files lie inside the hidden store, and tools list each folder above their own.
    lines.append("(allow file-read-metadata)")
    ways = {above for path, access in rules.items() if access for above in ancestors(path)} - {"/"}
    lines += (f"(allow file-read-data (literal {_quote(path)}))" for path in sorted(ways))
    # Seatbelt matches names and not files, so renaming a path or its parent would free the file.
    fixed = {name for path in rules for name in (path, *ancestors(path))}
    fixed = {path for path in fixed if any(within(path, top) for top in writable)}
    lines += (f"(deny file-write-unlink (literal {_quote(path)}))" for path in sorted(fixed))
    lines.append("(deny network-outbound)")
    lines += (
        f"(allow network-outbound (remote unix-socket (subpath {_quote(path)})))"
        for path in writable
    )
    for port in ("*",) if ports is None else sorted(ports):
        lines.append(f'(allow network-outbound (remote ip "localhost:{port}"))')
    if ports is None:
        lines.append('(allow network-outbound (literal "/private/var/run/mDNSResponder"))')
    else:
        lines.append('(deny network-inbound (local ip "*:*"))')
    return "\n".join(lines) + "\n"


def confine(text: str) -> None:
    """Apply a profile to this process and all that it starts, for good."""
    problem = ctypes.c_char_p()
    system = ctypes.CDLL("/usr/lib/libSystem.B.dylib")
    if system.sandbox_init(os.fsencode(text), ctypes.c_uint64(0), ctypes.byref(problem)):
        raise OSError(os.fsdecode(problem.value or b"Seatbelt refused the profile"))


def _quote(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"') + '"'
