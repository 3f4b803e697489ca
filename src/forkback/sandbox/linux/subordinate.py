"""Gives a plain user's daemon the ids in /etc/subuid and /etc/subgid, for the users of images."""

import os
import pwd
from contextlib import suppress

from forkback.sandbox.linux import kernel
from forkback.snapshot.owners import COUNT, OFFSET

# The two setuid programs must run outside the namespace, once it exists. Groups come first, so a
# namespace that has the users has both.
_HELPER = "read -r _ && newgidmap {pid} {groups} && newuidmap {pid} {users}"


def first_ids() -> tuple[int, int] | None:
    """Where the user's two ranges begin, if there are ranges and the programs that map them."""
    if not any(os.access(f"{folder}/newuidmap", os.X_OK) for folder in os.get_exec_path()):
        return None
    names = {str(os.geteuid())}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.geteuid()).pw_name)
    user, group = _first_id("/etc/subuid", names), _first_id("/etc/subgid", names)
    return (user, group) if user and group else None


def enter_user_namespace() -> None:
    """As the function in `kernel`, and with the subordinate ids if the system grants them."""
    if not (first := first_ids()):
        kernel.enter_user_namespace()
        return
    own = os.geteuid(), os.getegid()
    users, groups = (
        f"{mine} {mine} 1 {OFFSET + 1} {start} {COUNT}"
        for mine, start in zip(own, first, strict=True)
    )
    argv = ["sh", "-c", _HELPER.format(pid=os.getpid(), users=users, groups=groups)]
    waiting, go = os.pipe()
    helper = os.posix_spawn(
        "/bin/sh", argv, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, waiting, 0)]
    )
    try:
        kernel.unshare(kernel.NEW_USER)
        os.write(go, b"\n")
    finally:
        os.close(go)
        os.close(waiting)
        _, has_failed = os.waitpid(helper, 0)
    if has_failed:
        kernel.map_ids(own, own)


def map_for_image(pid: int) -> None:
    """Number the ids of a child's new user namespace as an image expects them."""
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        with open(f"/proc/{pid}/{name}", "w") as file:
            file.write(f"0 {own} 1\n1 {OFFSET + 1} {COUNT}")


def _first_id(table: str, names: set[str]) -> int | None:
    with suppress(OSError), open(table, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            with suppress(ValueError):
                name, start, count = line.split(":")
                if name in names and int(count) >= COUNT:
                    return int(start)
    return None
