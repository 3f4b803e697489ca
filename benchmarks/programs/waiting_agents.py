"""What the workers of `benchmarks/machines.py` load."""

import asyncio

from forkback import Branch, create_deep_agent
from forkback.testing import ScriptedModel

_WRITE = {"tool_calls": [{"name": "execute", "args": {"command": "echo once >> written"}}]}


class _Waiting(ScriptedModel):
    def __init__(self, seconds: float, turns) -> None:
        super().__init__(turns)
        self._seconds = seconds

    async def respond(self, request, on_text):
        await asyncio.sleep(self._seconds)
        return await super().respond(request, on_text)


def _write_once(messages) -> dict:
    """As a model would, it tries again when it is told that the outcome is unknown."""
    results = [each for each in messages if each.role == "tool" and not each.is_error]
    return {"text": "done"} if results else _WRITE


writer = create_deep_agent(_Waiting(0.2, _write_once))
waiter = create_deep_agent(_Waiting(4.0, [{"text": "done"}]))


def passes(_: Branch) -> bool:
    return True
