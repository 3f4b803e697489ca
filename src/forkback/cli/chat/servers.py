"""/ps, /forward and /ui, and the offer of a link when a server starts to listen."""

import asyncio
from contextlib import suppress

from forkback.cli.chat.chat import Chat
from forkback.cli.chat.drawing import link_line, table
from forkback.cli.chat.links import ports_of
from forkback.cli.terminal import one_line
from forkback.errors import ForkbackError, UsageError
from forkback.repo.report import listed
from forkback.threads import in_thread

_POLL = 0.5


async def watch_ports(chat: Chat) -> None:
    offered: set[tuple[str, int]] = set()
    before: tuple[int, ...] = ()
    while True:
        await asyncio.sleep(_POLL)
        branch = chat.branch
        with suppress(ForkbackError):  # The next command meets the same fault, and reports it.
            now = await in_thread(ports_of, branch) if chat.status.processes else ()
            # A port must be seen twice, which passes over the brief servers of a test suite.
            lasting, before = [port for port in now if port in before], now
            for port in (port for port in lasting if (branch.name, port) not in offered):
                offered.add((branch.name, port))
                chat.screen.show(link_line(chat.links.describe(branch, port)))


async def list_processes(chat: Chat) -> None:
    found = await in_thread(chat.repo.ps)
    rows = {
        f"{each.pid} {each.state}": one_line(each.command, 200)
        + (f"\nRestarted without its memory: {each.restarted}" if each.restarted else "")
        for each in found
        if each.branch == chat.branch.name
    }
    chat.screen.show(table(rows) if rows else "No background process runs here.")
    await _show_links(chat)
    running = {each.branch for each in found if each.state == "running"}
    if others := sorted(running - {chat.branch.name}):
        chat.screen.say(f"Processes also run in {listed(others)}.", "dim")


async def forward(chat: Chat, ports: str | None) -> None:
    if ports:
        chat.screen.show(link_line(chat.links.forward(chat.branch, ports)))
    elif not await _show_links(chat):
        raise UsageError("Nothing listens in this branch. Start a server, or name a port.")


async def open_viewer(chat: Chat) -> None:
    address = await chat.wait_for("Starting the viewer", chat.links.viewer)
    chat.screen.show(link_line(f"Until you leave the chat, the viewer is at {address}"))


async def _show_links(chat: Chat) -> bool:
    ports = await in_thread(ports_of, chat.branch)
    chat.screen.show(*(link_line(chat.links.describe(chat.branch, port)) for port in ports))
    return bool(ports)
