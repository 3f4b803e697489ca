"""What the API takes and gives. The OpenAPI description is made from these."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from forkback.errors import BusyError, ForkbackError
from forkback.repo.report import explained
from forkback.trace.conversation import Interrupt, Verdict

Status = Literal["running", "paused", "done", "limit", "failed", "cancelled"]
UNFINISHED = ("running", "paused")

Words = Annotated[str, Meta(pattern=r"[^\s\x1c-\x1f\x85]")]
_RUN_ID = "^[0-9a-f]{16}$"
RunId = Annotated[str, Meta(pattern=_RUN_ID, max_length=16)]
CommitId = Annotated[str, Meta(pattern="^[0-9a-f]{64}$", max_length=64)]
Key = Annotated[str, Meta(min_length=1, max_length=255)]

is_run_id = re.compile(_RUN_ID).fullmatch


class RefusedError(ForkbackError):
    """A request changed nothing. `status` is the HTTP one."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@contextmanager
def refusing() -> Iterator[None]:
    """Give each failure of an operation the words that its caller should see."""
    try:
        with explained():
            yield
    except BusyError:
        busy = "Another process or request is busy with this run. Try again."
        raise RefusedError(409, busy) from None


class Start(Struct, forbid_unknown_fields=True):
    prompt: Words


class Steer(Struct, forbid_unknown_fields=True):
    message: Words


class Answer(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A decision on one call. An edit has `args`, and a rejection may have a `message`."""

    type: Verdict
    args: dict[str, Any] | None = None
    message: str = ""


class Approve(Struct, forbid_unknown_fields=True):
    """A decision for each waiting call, under its id."""

    decisions: Annotated[dict[str, Answer], Meta(min_length=1)]


class Fork(Struct, forbid_unknown_fields=True):
    """`at` is the id of an event, by default the latest. With no `prompt` the fork just goes on."""

    at: CommitId | None = None
    prompt: Words | None = None


class Run(Struct):
    id: RunId
    status: Status
    branch: str
    head: CommitId
    output: str | None
    error: str | None
    interrupts: list[Interrupt]
    todos: list[dict[str, Any]]


class Listed(Struct):
    id: RunId
    status: Status


class Page(Struct):
    """Pass `next` as `after` for more."""

    runs: list[Listed]
    next: RunId | None


class Problem(Struct):
    error: str
