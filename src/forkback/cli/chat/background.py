"""Telling the person of background tasks, which go on between messages."""

import asyncio
from contextlib import suppress

from forkback.agent.agent import definition_of
from forkback.agent.run import Options
from forkback.cli.chat.chat import Chat
from forkback.errors import ForkbackError

_POLL = 1.0
_NEWS = {
    "done": "is done",
    "paused": "waits for your approval",
    "limit": "reached its step limit",
    "failed": "failed",
    "lost": "cannot be found",
}


async def watch_tasks(chat: Chat) -> None:
    """Reading their status also resumes those that an earlier chat left unfinished."""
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


async def _statuses(chat: Chat) -> dict[str, str | None]:
    agent = chat.chosen and definition_of(chat.chosen)
    if not (agent and "start_async_task" in agent.tools):
        return {}
    from forkback.middleware.background.helper import Parent
    from forkback.middleware.background.tasks import AsyncSubagents

    tasks = next((each for each in agent.middleware if isinstance(each, AsyncSubagents)), None)
    parent = Parent(chat.branch, chat.state, Options(max_steps=chat.setup.max_steps), agent.added)
    return await tasks.statuses(parent) if tasks else {}
