"""Telling the user what was left out of a request."""

import logging
from collections.abc import Sequence

from forkback.notices import Notice, Notices

_log = logging.getLogger("forkback.models")


class Omissions:
    """A damaged image is left out of every later request too, but is reported only once."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def notices(self, refused: Sequence[str], unreadable: set[str]) -> Notices:
        """`refused` describes what the server refused, and `unreadable` holds images' digests."""
        left_out = list(refused)
        if damaged := unreadable - self._reported:
            self._reported |= damaged
            left_out.append(f"{len(damaged)} of the images, which cannot be read")
        notices = tuple(Notice("not-sent", f"Left out {what}.") for what in left_out)
        for notice in notices:
            _log.warning(notice)
        return notices
