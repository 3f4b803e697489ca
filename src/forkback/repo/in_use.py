"""Which files of the workspace a process on the host is writing.

If such a file were replaced, the process would go on writing to the old one, which has no name.
"""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress

from forkback.snapshot.lease import has_writer

_NETWORK_FILESYSTEMS = ("nfs", "nfs4", "cifs", "smb3")


def writers(paths: Collection[bytes], databases: Collection[bytes]) -> dict[bytes, str]:
    """Name the process that writes each of these files, or that works in each of these folders.

    Where the system does not tell how a file was opened, only those in `databases` count.
    """
    answers = {path: has_writer(path) for path in paths}
    suspects = [path for path, answer in answers.items() if answer is not False]
    if not suspects:
        return {}
    unseen = [path for path in suspects if answers[path] and not _is_on_network(path)]
    return dict.fromkeys(unseen, "a process") | dict(_holders(suspects, databases))


def _is_on_network(path: bytes) -> bool:
    """A network filesystem refuses leases even on files that nobody has open."""
    import psutil

    mounts = (m for m in psutil.disk_partitions(all=True) if m.fstype in _NETWORK_FILESYSTEMS)
    return any(path.startswith(os.fsencode(mount.mountpoint) + b"/") for mount in mounts)


def _holders(paths: list[bytes], databases: Collection[bytes]) -> Iterator[tuple[bytes, str]]:
    import psutil  # It is slow to import, and most applies never get here.

    wanted = {os.fsdecode(path): path for path in paths}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            held = [(process.cwd(), "cwd")]
            for file in process.open_files():
                mode = getattr(file, "mode", None)
                if mode != "r" and (mode or wanted.get(file.path) in databases):
                    held.append((file.path, f"fd/{file.fd}"))
            for name, link in held:
                if name in wanted and _is_same(name, f"/proc/{process.pid}/{link}"):
                    yield wanted[name], f"{process.name()} (pid {process.pid})"


def _is_same(path: str, link: str) -> bool:
    """A branch's process sees its own copy of a file under the same path."""
    return sys.platform != "linux" or os.path.samefile(path, link)
