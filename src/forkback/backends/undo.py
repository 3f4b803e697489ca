"""Taking back writes to a disk or a store, which no snapshot holds."""

import errno
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from msgspec import to_builtins

from forkback.backends.protocol import Scope
from forkback.errors import ConflictError
from forkback.trace.events import Undo

_IN_TURN = f"{__name__}:in_turn"


def record(scope: Scope, function: Callable[..., None], **arguments: Any) -> None:
    """Have a revert call `function`, and then undo whatever this call wrote earlier."""
    undo = Undo(f"{function.__module__}:{function.__name__}", arguments)
    if earlier := scope.undo:
        rest = (
            earlier.arguments["undos"] if earlier.function == _IN_TURN else [to_builtins(earlier)]
        )
        undo = Undo(_IN_TURN, {"undos": [to_builtins(undo), *rest]})
    scope.undo = undo
    if scope.effect == "reversible":
        scope.effect = "compensable"


def in_turn(undos: list[dict[str, Any]]) -> None:
    """Undo the writes of one call, newest first. One that must stay does not stop the others."""
    kept: list[str] = []
    for undo in undos:
        try:
            resolve_name(undo["function"])(**undo["arguments"])
        except ConflictError as error:
            kept += error.paths
    if kept:
        raise written_since(*dict.fromkeys(kept))


def written_since(*paths: str) -> ConflictError:
    return ConflictError(f"what has changed since was left as it is: {', '.join(paths)}", paths)


def written_meanwhile() -> OSError:
    return OSError(errno.EBUSY, "Someone else changed it just now. Read it and try again")
