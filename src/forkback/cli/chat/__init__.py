"""The terminal chat, which bare `forkback` starts."""

import asyncio
import sys
from typing import Any

from forkback.errors import UsageError


def open_chat(name: str, **options: Any) -> None:
    if not all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout)):
        raise UsageError(
            "The chat needs a terminal. In a script or a pipe, use `forkback run PROMPT`. "
            "`forkback --help` lists the commands."
        )
    from forkback.cli.agents.setup import Setup

    setup = Setup(**options)  # It comes first, as the daemon then starts beside these imports.
    from forkback.cli.chat.app import run_chat
    from forkback.cli.chat.chat import Chat
    from forkback.cli.chat.commands import COMMANDS

    if setup.model or setup.custom:
        setup.agent(name)  # A mistake in the flags should start no branch.
    asyncio.run(run_chat(Chat(setup, setup.branch(name, syncing=True), COMMANDS)))
