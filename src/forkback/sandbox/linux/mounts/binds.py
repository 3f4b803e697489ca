"""Makes paths read-only or hidden, with mounts that no command can undo. This runs in init."""

import os
import stat
from contextlib import ExitStack, suppress

from forkback.sandbox.linux import kernel
from forkback.sandbox.linux.kernel import BIND, NO_DEVICES, READ_ONLY, RECURSIVE
from forkback.sandbox.pathnames import ancestors, within


def apply_rules(rules: dict[str, str], workspace: str) -> list[str]:
    """Give each path the access that is named. Return the paths that are missing or symlinks."""
    missing = [path for path in rules if not _is_plain(path)]
    rules = {path: access for path, access in rules.items() if path not in missing}
    outer_rules = (path for path in ancestors(workspace) if path in rules)
    pinned = {ancestor for path in rules for ancestor in ancestors(path)}
    rules.setdefault(workspace, rules.get(next(outer_rules, ""), "read_write"))
    # A mount on "/" would not be seen, as processes keep their root. So its folders get the rule.
    if root := rules.pop("/", None):
        tops = (f"/{name}" for name in os.listdir("/") if name not in ("dev", "proc"))
        rules = {top: root for top in tops if _is_plain(top) and os.path.isdir(top)} | rules
    with ExitStack() as stack:
        shown = {}
        for path, access in rules.items():
            if access != "hidden":
                flags = READ_ONLY if access == "read_only" else 0
                shown[path] = stack.enter_context(kernel.detached_copy(path, flags))
        # Renaming a parent would free a rule's path, and the kernel never renames a mount point.
        for path in sorted(pinned - {"/"} - rules.keys()):
            kernel.mount(path, path, flags=BIND | RECURSIVE)
        for path in sorted(rules):
            if path in shown:
                kernel.attach(shown[path], path)
            elif os.path.isdir(path):
                _empty(path, {inner: tree for inner, tree in shown.items() if within(inner, path)})
            elif os.path.exists(path):
                close_file(path)
    if root == "read_only":
        kernel.make_read_only("/")
    return missing


def close_file(path: str) -> None:
    """Bind a device that cannot be opened over a file. An empty file would look real."""
    with kernel.detached_copy("/dev/null", READ_ONLY | NO_DEVICES) as device:
        kernel.attach(device, path)


def is_socket(path: str) -> bool:
    with suppress(OSError):
        return stat.S_ISSOCK(os.lstat(path).st_mode)
    return False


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
