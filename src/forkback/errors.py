"""Errors whose message names the cause and the remedy, fit to show without a traceback."""

from collections.abc import Sequence


class ForkbackError(Exception):
    """Something failed, and nothing that was already recorded is lost."""


class UsageError(ForkbackError, ValueError):
    """The request itself is wrong: a bad name, an unknown revision, a malformed spec."""


class BusyError(ForkbackError):
    """Another writer holds the branch or the store."""


class ConsentError(ForkbackError):
    """A push would send `items`, which may hold secrets, so it sent nothing."""

    def __init__(self, message: str, items: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.items = tuple(items)


class ConflictError(ForkbackError):
    """Both sides changed the same lines of `paths`, so nothing was changed."""

    def __init__(self, message: str, paths: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.paths = tuple(paths)
