"""Tells when a failure looks like the work of a branch's permissions, and how to widen them.

The kernel does not report what it refused, so this goes by the command and by what it printed.
"""

import os
import re
from collections.abc import Iterable, Iterator

from forkback.notices import Notice, Notices
from forkback.sandbox.environment import harmless_variables
from forkback.sandbox.protocol import Job
from forkback.snapshot.snapshot import Snapshot
from forkback.trace.events import Action
from forkback.trace.permissions import (
    CREDENTIALS,
    Access,
    Permissions,
    governing_path,
    how_to_allow,
)

_MOST_NOTICES, _SEARCHED = 3, 4000
# These are compiled only when a command fails, to keep the start of `exec` quick.
_PATHS = (r"[\w.~/@+-]+", r"'([^'\n]+)'")
_WRITE_ERROR = r"(?i)read-?only|permission denied|not permitted"
_VARIABLE = r"\b[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+\b|(?<=[$'\"{])[A-Z][A-Z0-9]{2,}\b"
_SET_INSIDE = r"(OLD)?PWD|SHLVL|HOSTNAME|\w+_PROXY|LD_PRELOAD|FORKBACK_\w+"


def explain_failure(snapshot: Snapshot, job: Job | Action, output: str) -> Notices:
    text = f"{job.line[:_SEARCHED]}\n{output[-_SEARCHED:]}"
    cwd = os.path.join(os.fsdecode(snapshot.origin.path), job.cwd or "")
    words = (word for pattern in _PATHS for word in re.findall(pattern, text))
    paths = (
        os.path.join(cwd, os.path.expanduser(word) if word[:2] == "~/" else word) for word in words
    )
    permissions = snapshot.permissions
    notices = (*_paths(permissions, paths, text), *_variables(permissions, job, text))
    return notices[:_MOST_NOTICES]


def explain_file_error(snapshot: Snapshot, path: str, error: OSError) -> Notices:
    return tuple(_paths(snapshot.permissions, [path], f"{path}: {error.strerror}"))


def _paths(permissions: Permissions, paths: Iterable[str], text: str) -> Iterator[Notice]:
    # Finding the real paths of all the credentials takes a millisecond, so it is seldom done.
    if not (rules := permissions.rules(defaults=any(name in text for name in CREDENTIALS))):
        return
    used = {governing_path(rules, os.path.normpath(path)) for path in paths}
    for path in sorted(used & rules.keys()):
        if rules[path] is Access.hidden and os.path.lexists(path):
            yield Notice("path-refused", f"{path} is hidden. {how_to_allow('--read-only', path)}")
        elif rules[path] is Access.read_only and re.search(_WRITE_ERROR, text):
            remedy = how_to_allow("--read-write", path)
            yield Notice("path-refused", f"{path} is read-only. {remedy}")


def _variables(permissions: Permissions, job: Job | Action, text: str) -> Iterator[Notice]:
    names = [name for name in dict.fromkeys(re.findall(_VARIABLE, text)) if name in os.environ]
    passed = harmless_variables(permissions.env or ()) | job.env if names else {}
    for name in names:
        if not (name in passed or f"{name}=" in job.line or re.fullmatch(_SET_INSIDE, name)):
            remedy = how_to_allow("--pass-env", name)
            yield Notice("variable-withheld", f"The host's {name} is not passed in. {remedy}")
