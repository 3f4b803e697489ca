"""Keeping large tool inputs and results out of the context, in files that the agent can read."""

import json
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from forkback.agent.middleware import Middleware, ToolCallRequest, ToolHandler
from forkback.agent.runtime import Runtime
from forkback.agent.transcript import text_tokens, with_text, without_colours
from forkback.backends.protocol import FileError
from forkback.sandbox.protocol import TEMPORARY
from forkback.threads import to_the_end
from forkback.trace.messages import ToolMessage

RESULTS = "/large_tool_results/"
HISTORY = "/conversation_history/"
_FIRST_LINES, _LAST_LINES = 10, 30
_PREVIEW_WIDTH = 200


async def save(runtime: Runtime[Any], folder: str, text: str) -> str:
    """Put text in a file outside the workspace, and return its path."""
    name = sha256(text.encode()).hexdigest()[:12]
    path = f"{TEMPORARY if runtime.run.sandbox else ''}{folder}{name}.txt"
    await to_the_end(runtime.write_text, path, text)
    return path


class Offload(Middleware):
    def __init__(self, limit: int) -> None:
        self._limit = limit

    async def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> ToolMessage:
        result, runtime = await handler(request), request.runtime
        if text_tokens(str(request.args)) > self._limit:
            runtime.step.abridged_args = await self._abridge(runtime, request.args)
        # `read_file` limits its own output, and is how the model reads a saved result back.
        text = without_colours(result).text
        if request.name != "read_file" and text_tokens(text) > self._limit:
            return with_text(result, await _replace(runtime, text, self._limit))
        return result

    async def _abridge(self, runtime: Runtime[Any], args: Mapping[str, Any]) -> dict[str, Any]:
        short = dict(args)
        for name, value in args.items():
            text = value if isinstance(value, str) else json.dumps(value, indent=1, default=str)
            if text_tokens(text) > self._limit // len(args):
                short[name] = await _replace(runtime, text, self._limit // len(args))
        return short


async def _replace(runtime: Runtime[Any], text: str, limit: int) -> str:
    try:
        where = f"All of it is in {await save(runtime, RESULTS, text)} for read_file or grep."
    except FileError as error:
        where = f"It could not be saved: {error}"
    lines = text.removesuffix("\n").split("\n")
    heading = f"[Too large to show: {len(lines):,} lines. {where} It begins and ends:]"
    return "\n".join([heading, *_preview(lines, limit)])


def _preview(lines: list[str], limit: int) -> list[str]:
    """More of the end than of the start, as that is where a command says how it went."""
    first = [*map(_shortened, lines[:_FIRST_LINES])]
    last = [*map(_shortened, lines[_FIRST_LINES:][-_LAST_LINES:])]
    while len(last) > _FIRST_LINES and text_tokens("".join([*first, *last])) > limit:
        del last[0]
    left_out = len(lines) - len(first) - len(last)
    return [*first, f"[{left_out:,} lines are left out.]", *last] if left_out else [*first, *last]


def _shortened(line: str) -> str:
    half = _PREVIEW_WIDTH // 2
    return line if len(line) <= _PREVIEW_WIDTH else f"{line[:half]} [...] {line[-half:]}"
