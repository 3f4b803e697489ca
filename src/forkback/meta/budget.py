"""Limits on steps, tokens, money and time that many runs share."""

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from forkback import Middleware
from forkback.agent.middleware import (
    ModelCallRequest,
    ModelHandler,
    ToolCallRequest,
    ToolHandler,
)
from forkback.errors import ForkbackError, UsageError
from forkback.models.protocol import ModelError
from forkback.trace.messages import AssistantMessage, Usage


class BudgetError(ForkbackError):
    """A budget is spent. Every finished step is saved, and the branch can be resumed."""


class Budget(Middleware):
    """One account for every agent that has it as middleware, in any thread.

    `steps` are requests to a model, `tokens` are those sent and received, `cost` is in US dollars,
    and `seconds` count from the first use.
    """

    def __init__(
        self,
        *,
        steps: int | None = None,
        tokens: int | None = None,
        cost: float | None = None,
        seconds: float | None = None,
    ) -> None:
        self.limits = {"steps": steps, "tokens": tokens, "cost": cost, "seconds": seconds}
        for name, limit in self.limits.items():
            if not (limit is None or (isinstance(limit, int | float) and 0 <= limit < math.inf)):
                raise UsageError(f"A budget's {name} is a number from 0, not {limit!r:.80}.")
        self.calls = 0
        """The requests to a model so far."""
        self.usage = Usage()
        self.began: float | None = None
        self.unpriced = ""
        self._lock = threading.RLock()

    def left(self) -> dict[str, float]:
        """What remains of each limit that was set. `Budget(**left)` is a budget of just that."""
        with self._lock:
            self.began = self.began or time.monotonic()
            spent = {
                "steps": self.calls,
                "tokens": self.usage.input_tokens + self.usage.output_tokens,
                "cost": self.usage.cost or 0,
                "seconds": time.monotonic() - self.began,
            }
        limits = self.limits.items()
        return {name: max(limit - spent[name], 0) for name, limit in limits if limit is not None}

    def charge(self, calls: int, usage: Usage) -> None:
        """Count what was spent elsewhere, such as on another machine."""
        with self._lock:
            self.calls += calls
            self.usage += usage

    def check(self) -> None:
        """Raise `BudgetError` if any limit is reached."""
        if self.unpriced and self.limits["cost"] is not None:
            raise BudgetError(
                f"The price of {self.unpriced} is unknown, so a limit on cost cannot hold. "
                "Give it one with --price or ProviderModel(price=...), or limit the tokens instead."
            )
        for name, left in self.left().items():
            if not left:
                raise self._spent(name)

    async def wrap_model_request(
        self, request: ModelCallRequest, handler: ModelHandler
    ) -> AssistantMessage:
        with self._lock:
            self.check()
            self.calls += 1
        try:
            async with self._in_time():
                reply = await handler(request)
        except ModelError as error:
            self.charge(0, error.usage)
            raise
        if reply.usage.input_tokens and reply.usage.cost is None:
            self.unpriced = request.model.name
        self.charge(0, reply.usage + reply.discarded)
        return reply

    async def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> object:
        try:
            async with self._in_time():
                return await handler(request)
        except BudgetError as error:  # Returning it records what the call did so far.
            return ForkbackError(f"{error} This call may have done part of its work, or none.")

    @asynccontextmanager
    async def _in_time(self) -> AsyncIterator[None]:
        if (seconds := self.left().get("seconds")) == 0:
            raise self._spent("seconds")
        try:
            async with asyncio.timeout(seconds) as timer:
                yield
        except TimeoutError:
            if not timer.expired():
                raise
            raise self._spent("seconds") from None

    def _spent(self, name: str) -> BudgetError:
        return BudgetError(f"The budget is spent: its limit on {name} is {self.limits[name]:,}.")
