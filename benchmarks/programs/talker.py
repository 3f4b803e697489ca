"""The agent that the server's benchmark serves. Its model only waits and talks."""

import asyncio

from forkback import create_deep_agent
from forkback.testing import ScriptedModel

TURNS, WORDS = 10, 10


class Talker(ScriptedModel):
    """The prompt says how many runs there are. None goes on until all are at work."""

    def __init__(self) -> None:
        super().__init__(self._play)
        self._all_here: asyncio.Barrier | None = None

    async def respond(self, request, on_text):
        if request.turn == 0:
            self._all_here = self._all_here or asyncio.Barrier(int(request.messages[0].text))
            await self._all_here.wait()
        for number in range(WORDS):
            await asyncio.sleep(0.01)
            on_text(f"{request.turn}.{number} ")
        return await super().respond(request, lambda _: None)

    def _play(self, messages) -> dict:
        turn = sum(message.role == "assistant" for message in messages)
        write = {"name": "execute", "args": {"command": f"echo {turn} | tee -a turns"}}
        return {"tool_calls": [write]} if turn < TURNS else {"text": "done"}


agent = create_deep_agent(Talker())
