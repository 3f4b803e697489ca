"""Makes paths read-only or hidden, with mounts that no command can undo. This runs in init."""

import os
from contextlib import ExitStack

from forkback.sandbox.linux import kernel
from forkback.sandbox.linux.kernel import BIND, NO_DEVICES, READ_ONLY, RECURSIVE


def apply_rules(rules: dict[str, str], workspace: str) -> list[str]:
    """Give each path its access, by name. Gives the paths that are not there to be covered."""
    missing = [path for path in rules if not _is_plain(path)]
    rules = {path: access for path, access in rules.items() if path not in missing}
    outer_rules = (path for path in _ancestors(workspace) if path in rules)
    pinned = {ancestor for path in rules for ancestor in _ancestors(path)}
    rules.setdefault(workspace, rules.get(next(outer_rules, ""), "read_write"))
    if root := rules.pop("/", None):  # Nothing can be mounted over it.
        tops = (f"/{name}" for name in os.listdir("/") if name not in ("dev", "proc"))
        rules = {top: root for top in tops if _is_plain(top) and os.path.isdir(top)} | rules
    with ExitStack() as stack:
        shown = {}
        for path, access in rules.items():
            if access != "hidden":
                flags = READ_ONLY if access == "read_only" else 0
                shown[path] = stack.enter_context(kernel.detached_copy(path, flags))
        # A mount point cannot be renamed, and a rename would carry a path out from under its rule.
        for path in sorted(pinned - {"/"} - rules.keys()):
            kernel.mount(path, path, flags=BIND | RECURSIVE)
        for path in sorted(rules):
            if path in shown:
                kernel.attach(shown[path], path)
            elif os.path.isdir(path):
                _empty(path, {each: tree for each, tree in shown.items() if _is_in(each, path)})
            elif os.path.exists(path):
                close_file(path)
    if root == "read_only":
        kernel.make_read_only("/")
    return missing


def close_file(path: str) -> None:
    """Put a device that cannot be opened in its place. An empty file could pass for it."""
    with kernel.detached_copy("/dev/null", READ_ONLY | NO_DEVICES) as device:
        kernel.attach(device, path)


def _empty(path: str, inner: dict[str, int]) -> None:
    kernel.mount("hidden", path, "tmpfs", options="mode=755")
    for place, tree in inner.items():
        is_directory = os.path.isdir(f"/proc/self/fd/{tree}")
        os.makedirs(place if is_directory else os.path.dirname(place), exist_ok=True)
        if not is_directory:
            os.mknod(place)
    kernel.make_read_only(path)


def _is_plain(path: str) -> bool:
    return os.path.exists(path) and os.path.realpath(path) == path


def _is_in(path: str, directory: str) -> bool:
    return directory in _ancestors(path)


def _ancestors(path: str) -> list[str]:
    """The nearest first."""
    parent = os.path.dirname(path)
    return [] if parent == path else [parent, *_ancestors(parent)]
