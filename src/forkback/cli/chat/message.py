"""From a typed line to the message for the agent, with its saved prompt and its @files."""

import os
import re
from collections.abc import Iterator

from forkback.agent.transcript import aside, storable
from forkback.backends import operations
from forkback.backends.protocol import FileError, Files
from forkback.cli.chat.chat import Chat
from forkback.cli.chat.saved import SavedPrompt, saved_prompts
from forkback.cli.chat.shell import latest_commands
from forkback.errors import UsageError
from forkback.middleware.markdown import NAMES_A_FILE, mentions
from forkback.repo.report import count
from forkback.threads import in_thread
from forkback.trace.messages import Attachment, Image, Text, UserMessage

COMMAND_LINE = re.compile(r"/([\w:.-]*)(?:\s+(.*))?", re.DOTALL)
_MOST_FILES = 20


async def compose(chat: Chat, line: str, told: str = "") -> UserMessage:
    """The line itself comes last, where a rewind finds it. `told` is an aside for the model."""
    await chat.agent()
    await chat.sync()
    parts: list[Text | Attachment] = [] if chat.state.messages else [*latest_commands(chat.branch)]
    paths = mentions(line)
    if command := COMMAND_LINE.fullmatch(line):
        name, typed = command[1], command[2] or ""
        if served := chat.mcp_prompts.get(name):
            parts += (await chat.interruptible("Asking", served.message(typed))).parts
        elif saved := await _saved(chat, name):
            parts.append(await _filled(chat, saved, typed))
            paths = [*dict.fromkeys([*paths, *saved.mentions(typed)])]
        elif "." not in name:  # A message may begin with a path, such as /swap.img.
            raise UsageError(f"There is no command /{name}. /help lists them.")
    if paths:
        async with chat.runtime() as runtime:
            parts += await in_thread(lambda: [*_attachments(chat, runtime.files, paths)])
    parts += aside(told).parts if told else ()
    # Texts that follow each other are joined as they are, for the model and in the viewer.
    apart = (Text(f"{each.text}\n\n") if isinstance(each, Text) else each for each in parts)
    return UserMessage((*apart, Text(line)))


async def _saved(chat: Chat, name: str) -> SavedPrompt | None:
    agent = await chat.definition()
    async with chat.runtime() as runtime:
        found = await in_thread(saved_prompts, agent, runtime.files, chat.built_in)
    return found.get(name)


async def _filled(chat: Chat, saved: SavedPrompt, typed: str) -> Text:
    async with chat.runtime() as runtime:
        filling = in_thread(saved.filled, runtime.files, typed, on_cancel=chat.branch.interrupt)
        text = await chat.interruptible("Preparing", filling)
    return Text(storable(f"The user's command below stands for this, from {saved.path}:\n\n{text}"))


def _attachments(chat: Chat, files: Files, paths: list[str]) -> Iterator[Text | Attachment]:
    """They are read as the agent would read them, so what its sandbox hides stays hidden."""
    if len(paths) > _MOST_FILES:
        chat.screen.warn([f"Only the first {_MOST_FILES} paths after an @ are attached."])
    for path in paths[:_MOST_FILES]:
        whole = os.path.expanduser(path)
        try:
            is_folder = bool(operations.listing_if_any(files, whole))
            content = (operations.ls if is_folder else operations.read_file)(files, whole)
        except FileError as error:
            if NAMES_A_FILE.search(path):
                chat.screen.warn([f"@{path} was not attached. {error}"])
            continue
        if isinstance(content, Attachment):
            kind = "image" if isinstance(content, Image) else "document"
            chat.screen.say(f"Attached the {kind} {path}.", "dim")
            yield from (Text(storable(f"The {kind} {path}:")), content)
        else:
            lines = count(len(content.splitlines()), "line")
            chat.screen.say(f"Attached {path} ({lines}).", "dim")
            yield Text(storable(f'<attached path="{path}">\n{content}\n</attached>'))
