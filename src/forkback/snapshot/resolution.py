"""What a merge does where the two sides conflict, if the user has said."""

import os
from typing import Literal, NamedTuple, get_args

from forkback.errors import UsageError
from forkback.snapshot import lines

OnConflict = Literal["ours", "theirs", "markers"]
"""Ours is the side that is written to."""


class Resolution(NamedTuple):
    choice: OnConflict
    ours: str
    theirs: str
    """What markers and notices call the two sides."""

    def settle(self, ours: lines.Lines, theirs: lines.Lines) -> lines.Lines:
        if self.choice == "markers":
            return lines.marked(os.fsencode(self.ours), os.fsencode(self.theirs), ours, theirs)
        return ours if self.choice == "ours" else theirs


def resolution_for(choice: OnConflict | None, ours: str, theirs: str) -> Resolution | None:
    if choice not in (None, *get_args(OnConflict)):
        raise UsageError(f"on_conflict is 'ours', 'theirs' or 'markers', not {choice!r:.80}.")
    return Resolution(choice, ours, theirs) if choice else None
