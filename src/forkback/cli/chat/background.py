"""Telling the person of background tasks, which go on between turns."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from forkback.errors import ForkbackError

if TYPE_CHECKING:
    from forkback.cli.chat.session import Chat

_POLL = 1.0
_NEWS = {
    "done": "is done",
    "paused": "waits for your approval",
    "limit": "reached its step limit",
    "failed": "failed",
    "lost": "cannot be found",
}


async def watch_tasks(chat: "Chat") -> None:
    """Asking after them also takes up those that an earlier chat left unfinished."""
    told: dict[tuple[str, str], str | None] = {}
    while True:
        with suppress(ForkbackError):  # The next command meets the same fault, and reports it.
            statuses = await _statuses(chat)
            for task_id, status in statuses.items():
                if status in _NEWS and told.get((chat.branch.name, task_id)) != status:
                    chat.screen.say(f"The task {task_id} {_NEWS[status]}. Ask about it.", "cyan")
                if status:
                    told[chat.branch.name, task_id] = status
            if (running := [*statuses.values()].count("running")) != chat.status.tasks:
                chat.status.tasks = running
                chat.screen.refresh()
        await asyncio.sleep(_POLL)


async def _statuses(chat: "Chat") -> dict[str, str | None]:
    if not (chat._agent and "start_async_task" in chat._agent._definition.tools):
        return {}
    from forkback.middleware.background.helper import Parent
    from forkback.middleware.background.tasks import AsyncSubagents

    definition = chat._agent._definition
    tasks = next((each for each in definition.middleware if isinstance(each, AsyncSubagents)), None)
    parent = Parent(chat.branch, chat.state, None, chat.setup.max_steps, definition.added)
    return await tasks.statuses(parent) if tasks else {}
