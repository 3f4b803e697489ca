"""Which of the host's files may be written through a mapping, unseen by their timestamps.

Such a write moves none until the one before it is on the disk.
"""

import os
import re
import stat
import sys
import time
from contextlib import suppress
from functools import cached_property

from forkback.snapshot.lease import has_writer

_LONGEST_UNWRITTEN = 600
"""The seconds that Linux may keep a write in memory. It is 30, unless a laptop is saving power."""
_ONE_BY_ONE = 500
"""Past this many files, it is quicker to go through all processes than to ask about each file."""
_SHARED = rb"\n\S++ ...s \w+ \S+ (\d+)"


class Mappings:
    """It serves one scan. Ask about a file before reading it."""

    def __init__(self) -> None:
        self._asked = 0

    def may_hold(self, parent: int, name: bytes, status: os.stat_result) -> bool:
        if time.time() - status.st_ctime > _LONGEST_UNWRITTEN or not stat.S_ISREG(status.st_mode):
            return False
        self._asked += 1
        if self._asked <= _ONE_BY_ONE:
            return bool(has_writer(name, parent))
        seen_at, inodes = self._of_all_processes
        return status.st_ino in inodes or status.st_ctime > seen_at

    @cached_property
    def _of_all_processes(self) -> tuple[float, set[int]]:
        seen_at, inodes = time.time() - 0.02, set[int]()  # A file's time lags by up to a tick.
        for pid in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
            with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
                inodes.update(map(int, re.findall(_SHARED, b"\n" + maps.read())))
        return seen_at, inodes
