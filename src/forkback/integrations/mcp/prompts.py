"""A server's prompts, as commands that a person types."""

import asyncio
import re

from mcp import types

from forkback.errors import UsageError
from forkback.integrations.mcp.connection import Connection
from forkback.integrations.mcp.content import from_prompt
from forkback.integrations.mcp.toolset import public_name
from forkback.trace.messages import UserMessage

_WORD = re.compile(r"""(?s)(?:([^\s="']+)=)?(?:"([^"]*)"|'([^']*)'|(\S+))(?:\s+|\Z)""")


class Prompt:
    def __init__(self, connection: Connection, listed: types.Prompt) -> None:
        self._connection = connection
        self._own_name = listed.name
        self._required = {each.name: each.required for each in listed.arguments or ()}
        self.name = public_name(connection.server.name, listed.name)
        self.description = listed.description or listed.title or listed.name
        self.usage = " ".join(
            name.upper() if required else f"[{name.upper()}]"
            for name, required in self._required.items()
        )

    async def message(self, typed: str | None) -> UserMessage:
        """Have the server fill the prompt in with what was typed after its name."""
        arguments = self._arguments((typed or "").strip())
        result = await self._connection.request(
            lambda client: client.get_prompt(self._own_name, arguments)
        )
        return await asyncio.to_thread(from_prompt, result)

    def _arguments(self, rest: str) -> dict[str, str]:
        """Values come in order or as `name=value`, and the last one takes the rest of the line."""
        given: dict[str, str] = {}
        while word := _WORD.match(rest):
            unset = [name for name in self._required if name not in given]
            if not unset:
                raise UsageError(f"There are too many arguments. Use: /{self.name} {self.usage}")
            named = next((name for name in unset if name.lower() == (word[1] or "").lower()), None)
            value = word[0].strip() if word[1] and not named else word[word.lastindex or 0]
            after = rest[word.end() :]
            if len(unset) == 1 and after:
                value, after = rest.partition("=")[2] if named else rest, ""
            given[named or unset[0]], rest = value, after
        for name, required in self._required.items():
            if required and name not in given:
                raise UsageError(f"{name.upper()} is missing. Use: /{self.name} {self.usage}")
        return given
