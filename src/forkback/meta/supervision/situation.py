"""What a supervisor is shown, and the orders that it can give."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec
from pydantic import InstanceOf
from pydantic.json_schema import SkipJsonSchema

from forkback import Commit
from forkback.agent.transcript import storable
from forkback.errors import UsageError
from forkback.meta.supervision.worker import Worker

_DETAIL = 4000


class Order(NamedTuple):
    verb: Literal["deny", "edit", "tell", "revert", "hand_over", "restart", "discard"]
    worker: str
    text: str = ""
    data: Mapping[str, Any] = {}


@dataclass(frozen=True)
class Situation:
    """Orders take effect once the supervisor has returned in time. With none, all goes on.

    Each is for the worker in question, unless `worker=` names another. The docstrings of the
    methods are also what a supervising agent is told of its tools.
    """

    kind: Literal["intent", "overlap", "done", "failed", "conflict"]
    worker: str
    workers: Mapping[str, Worker] = field(repr=False)
    _orders: list[Order] = field(repr=False)
    detail: str
    """The call, the lines, the answer or the error."""
    tool: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    other: str | None = None
    """The second worker of an overlap."""

    def __str__(self) -> str:
        detail, half = self.detail, _DETAIL // 2
        if (hidden := len(detail) - _DETAIL) > 0:
            detail = f"{detail[:half]}[{hidden:,} characters left out]{detail[-half:]}"
        views = (
            each.view() if name in (self.worker, self.other) else each.view(steps=0)
            for name, each in self.workers.items()
        )
        return "\n".join([f"{self.kind} of {self.worker}: {detail}", "", *views])

    def deny(self, reason: str) -> None:
        """Refuse the call in question. The worker is told the reason."""
        self._judge(Order("deny", self.worker, _text(reason)))

    def edit(self, args: dict[str, Any]) -> None:
        """Run the call in question with these arguments in place of all of its own."""
        try:
            plain = msgspec.json.decode(msgspec.json.encode(args), type=dict[str, Any])
        except (TypeError, ValueError) as error:
            raise UsageError(f"edit takes a dict that JSON can hold: {error}.") from None
        self._judge(Order("edit", self.worker, data={"args": plain}))

    def tell(self, text: str, worker: str | None = None) -> None:
        """Send a worker a note for its next turn. One that has stopped goes on."""
        self._orders.append(Order("tell", self._living(worker).name, _text(text)))

    def revert(
        self, step: str | SkipJsonSchema[InstanceOf[Commit]], hint: str, worker: str | None = None
    ) -> None:
        """Put a worker back to just after the step with this id. It remembers only the hint."""
        target, prefix = self._living(worker), step.id if isinstance(step, Commit) else str(step)
        found = [each.id for each in target.steps() if each.id.startswith(prefix)]
        if len(found) != 1:
            raise UsageError(f"{prefix[:64]!r} is not the id of one of {target.name}'s steps.")
        self._orders.append(Order("revert", target.name, _text(hint), {"to": found[0]}))

    def hand_over(self, source: str, target: str, hint: str = "") -> None:
        """Replace target's files and processes by a copy of source's. Its own changes are gone.

        It keeps its conversation and goes on with its task, on top of source's work so far.
        """
        if self._living(source) is self._living(target):
            raise UsageError(f"hand_over needs two workers, and got {source!r} twice.")
        self._orders.append(Order("hand_over", target, hint and _text(hint), {"source": source}))

    def restart(self, hint: str = "", worker: str | None = None) -> None:
        """Throw away all that a worker did, and start its task afresh."""
        self._orders.append(Order("restart", self._named(worker).name, hint and _text(hint)))

    def discard(self, worker: str | None = None) -> None:
        """End a worker, and merge none of its work."""
        self._orders.append(Order("discard", self._living(worker).name))

    def _judge(self, order: Order) -> None:
        if self.kind != "intent":
            raise UsageError(f"There is no call to {order.verb}: this is no intent.")
        if any(each.verb in ("deny", "edit") for each in self._orders):
            raise UsageError("This call has already been denied or edited.")
        self._orders.append(order)

    def _named(self, name: str | None) -> Worker:
        if (name := name or self.worker) not in self.workers:
            raise UsageError(f"There is no worker {name!r}. They are: {', '.join(self.workers)}.")
        return self.workers[name]

    def _living(self, name: str | None) -> Worker:
        worker = self._named(name)
        verbs = [each.verb for each in self._orders if each.worker == worker.name]
        if verbs[-1] == "discard" if verbs else worker.status == "discarded":
            raise UsageError(f"{worker.name} was discarded. Restart it first.")
        return worker


def _text(given: object) -> str:
    if not isinstance(given, str) or not given.strip():
        raise UsageError(f"The worker needs a text to read, not {given!r:.80}.")
    return storable(given)
