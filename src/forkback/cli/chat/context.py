"""/context, /skills, /compact and /clear: what the model is sent."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rich.console import RenderableType

from forkback.agent.definition import Definition
from forkback.agent.exchanges import as_json
from forkback.agent.runtime import Runtime
from forkback.agent.transcript import message_tokens, text_tokens
from forkback.backends import operations
from forkback.backends.protocol import FileError, Files
from forkback.cli.chat.chat import Chat
from forkback.cli.chat.drawing import indented, styled, table
from forkback.cli.chat.saved import SavedPrompt, saved_prompts
from forkback.errors import UsageError
from forkback.middleware.agent_files import AgentFile, AgentFiles
from forkback.middleware.context import compact_now
from forkback.middleware.instructions import MemoryFile
from forkback.middleware.memory import Memory, given_late, was_given
from forkback.middleware.skills import Skills
from forkback.repo.report import count
from forkback.threads import in_thread
from forkback.trace.conversation import Carried, Compacted

_SETTINGS = ("~/.claude/settings.json", ".claude/settings.json", ".claude/settings.local.json")
_OTHER_SET_UP = (
    *(".claude/output-styles", "~/.claude/output-styles", "~/.claude/plugins", "GEMINI.md"),
    *(".cursorrules", ".cursor/rules", ".windsurfrules", ".github/copilot-instructions.md"),
)
_Rows = Iterator[tuple[str, str]]


async def show_context(chat: Chat) -> None:
    await chat.sync()
    agent = await chat.definition()
    async with chat.runtime() as runtime:
        chat.screen.show(*await in_thread(lambda: [*_report(chat, agent, runtime)]))


async def list_skills(chat: Chat) -> None:
    await chat.sync()
    sources = [each for each in (await chat.definition()).middleware if isinstance(each, Skills)]
    async with chat.runtime() as runtime:
        skills = await in_thread(lambda: [s for each in sources for s in each.find(runtime.files)])
    rows = {skill.name: f"{skill.description}\n{skill.path}" for skill in skills}
    none = "There are no skills. One is a file such as .agents/skills/NAME/SKILL.md."
    chat.screen.show(table(rows) if rows else none)


async def compact(chat: Chat) -> None:
    before = chat.state.tokens
    async with chat.runtime() as runtime:
        await chat.interruptible("Summarising", compact_now(runtime))
    run = runtime.run
    chat.status.usage += run.usage
    chat.screen.say(f"Summarised: about {before:,} tokens are now {run.state.tokens:,}.")


async def clear(chat: Chat) -> None:
    """It is a compaction that keeps nothing, so that a rewind can go back past it."""
    if not chat.state.messages:
        raise UsageError("The conversation is empty already.")
    async with chat.runtime() as runtime:
        state = runtime.run.state
        values = {key: value for key, value in state.values.items() if key != "todos"}
        carried = Carried(state.root, state.configured, state.turn, values, {**state.files})
        runtime.run.conversation.record(Compacted(messages=(), carried=carried))
    chat.screen.clear()
    chat.screen.say("The conversation is cleared. Files and processes stay. /rewind goes back.")


async def warn_of_unenforced(chat: Chat) -> None:
    """The user may be counting on these settings to keep the agent from something."""
    for path, settings in await in_thread(_settings, chat.host_files()):
        permissions = settings.get("permissions")
        denies = isinstance(permissions, dict) and permissions.get("deny")
        if guards := ["hooks"] * bool(settings.get("hooks")) + ["deny rules"] * bool(denies):
            chat.screen.warn([f"The {' and '.join(guards)} in {path} are not used. See /context."])


def _report(chat: Chat, agent: Definition, runtime: Runtime[Any]) -> Iterator[RenderableType]:
    files, messages = runtime.files, runtime.messages
    prompts = saved_prompts(agent, files, chat.built_in)
    teams = (each.find(files) for each in agent.middleware if isinstance(each, AgentFiles))
    subagents = {name: file for team in teams for name, file in team.items()}
    skills = [each.prompt(runtime) or "" for each in agent.middleware if isinstance(each, Skills)]
    tools = as_json(tuple(tool.schema for tool in agent.tools.values()))
    kept: list[SavedPrompt | AgentFile] = [*prompts.values(), *subagents.values()]
    sections = {
        "In each request": [
            ("the agent's prompt", _size(agent.instructions)),
            (count(len(agent.tools), "tool"), _size(tools)),
            ("the list of skills", _size("".join(skills))),
            (count(len(messages), "message"), f"{sum(map(message_tokens, messages)):,} tokens"),
        ],
        "Memory": [*_memory(agent, runtime)],
        "Commands and skills, when you call them": [
            (f"/{name}", f"{_size(each.page.body)}, {_short(files, each.path)}")
            for name, each in prompts.items()
        ],
        "Subagents": [(name, _short(files, each.path)) for name, each in subagents.items()],
        "Found, and not used": [
            *_unused(chat.host_files()),
            *((_short(files, each.path), ", ".join(each.unused)) for each in kept if each.unused),
        ],
    }
    for title, rows in sections.items():
        if rows:
            yield from (styled(title, "bold"), indented(table(dict(rows))))
    if chat.warned:
        yield styled("Warnings in this chat", "bold")
        yield from (indented(styled(text, "yellow")) for text in chat.warned)
    yield styled("Sizes are estimates, at four bytes a token.", "dim")


def _memory(agent: Definition, runtime: Runtime[Any]) -> _Rows:
    files = runtime.files
    for memory in (each for each in agent.middleware if isinstance(each, Memory)):
        yield from (
            (_short(files, file.path), f"{_size(file.text)}{_why(runtime, file)}")
            for file in memory.find(files)
            if file.text and not (file.patterns and was_given(runtime, file))
        )
    for path, text in given_late(runtime.messages).items():
        yield _short(files, path), f"{_size(text)}, added when the agent came to its files"


def _why(runtime: Runtime[Any], file: MemoryFile) -> str:
    if file.patterns:
        return f", not loaded until the agent works on {', '.join(file.patterns)}"
    return f", imported by {_short(runtime.files, file.importer)}" if file.importer else ""


def _unused(files: Files) -> _Rows:
    for path, settings in _settings(files):
        if keys := [key for key in settings if key != "$schema"]:
            yield path, ", ".join(keys)
    for path in _OTHER_SET_UP:
        if os.path.exists(os.path.join(files.cwd, os.path.expanduser(path))):
            yield path, "all of it"


def _settings(files: Files) -> list[tuple[str, dict[str, Any]]]:
    """One that cannot be read is left out, as it has no effect in Claude Code either."""
    found = []
    for path in _SETTINGS:
        with suppress(FileError, ValueError, RecursionError):
            settings = json.loads(operations.read_text(files, os.path.expanduser(path)))
            found.append((path, settings if isinstance(settings, dict) else {}))
    return found


def _size(text: str) -> str:
    return count(text_tokens(text), "token")


def _short(files: Files, path: str) -> str:
    relative, home = path.removeprefix(f"{files.cwd}/"), os.path.expanduser("~/")
    return f"~/{relative.removeprefix(home)}" if relative.startswith(home) else relative
