"""Running a chat: it takes what the person types, a line at a time, on one event loop."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from prompt_toolkit.completion import ThreadedCompleter

from forkback.cli.chat.background import watch_tasks
from forkback.cli.chat.chat import Chat
from forkback.cli.chat.commands import run_command
from forkback.cli.chat.completion import ChatCompleter
from forkback.cli.chat.context import warn_of_unenforced
from forkback.cli.chat.keys import bindings
from forkback.cli.chat.message import compose
from forkback.cli.chat.screen import Interrupted
from forkback.cli.chat.servers import watch_ports
from forkback.cli.chat.shell import run_shell
from forkback.cli.chat.steps import user_line
from forkback.cli.terminal import notify
from forkback.cli.views.warnings import warnings_shown_by
from forkback.errors import ForkbackError
from forkback.repo.report import count, explained
from forkback.threads import alongside, in_thread


async def run_chat(chat: Chat) -> None:
    screen = chat.screen
    screen.say(f"Forkback in {chat.repo.workspace}", "bold")
    screen.say("The agent works on a copy, until you /apply. /help has more.", "dim")
    worker = asyncio.create_task(_take_lines(chat))
    worker.add_done_callback(lambda _: screen.leave())
    keys = bindings(screen, partial(chat.typed.add, "/rewind"))
    with warnings_shown_by(chat.warn_once), screen.showing(chat.typed.picture), chat.links:
        async with alongside(watch_tasks(chat)), alongside(watch_ports(chat)):
            await screen.run(ThreadedCompleter(ChatCompleter(chat)), keys)
        chat.typed.close()
        while not worker.done():  # An operation such as an apply is left to finish.
            screen.interrupt()
            await asyncio.wait([worker], timeout=0.05)
    with suppress(OSError):  # The terminal may be gone.
        screen.flush()
    worker.result()
    notify(_parting_words(chat))


async def _take_lines(chat: Chat) -> None:
    await _safely(chat, partial(_begin, chat))
    while line := await chat.typed.next():
        await _safely(chat, partial(_handle, chat, line))


async def _safely(chat: Chat, action: Callable[[], Awaitable[object]]) -> None:
    for step in (action, partial(in_thread, chat.update_status)):
        try:
            with explained():
                await step()
        except Interrupted:
            chat.screen.say("Interrupted. Every finished step is saved.", "yellow")
        except ForkbackError as error:
            chat.screen.say(str(error), "red")
        except Exception:  # A fault in a custom agent should not cost the person the chat.
            chat.screen.say(traceback.format_exc(), "red")
    chat.screen.warn(chat.setup.servers.take_notices() if chat.setup.servers else ())
    chat.screen.refresh()


async def _begin(chat: Chat) -> None:
    await in_thread(chat.update_status)
    await chat.recall()
    await warn_of_unenforced(chat)
    await chat.agent()


async def _handle(chat: Chat, line: str) -> None:
    chat.screen.show(user_line(line))
    if line.startswith("!"):
        await chat.sync()
        await run_shell(chat.screen, chat.branch, line[1:].strip())
        await chat.apply_if_asked()
    elif not await run_command(chat, line):
        await chat.run_agent(await compose(chat, line))


def _parting_words(chat: Chat) -> list[str]:
    status, name = chat.status, chat.branch.name
    command = "forkback" if name == "main" else f"forkback -b {name}"
    words = [f"`{command}` goes on with this conversation."]
    if status.unapplied:
        files = count(status.unapplied, "file")
        words.append(f"{files} not applied: `forkback diff {name}`, `forkback apply {name}`.")
    if status.processes:
        words.append("Background processes go on until `forkback stop`.")
    return words
