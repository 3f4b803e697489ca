"""The chat's /commands."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count as numbers
from typing import NamedTuple

from forkback.agent.agent import definition_of
from forkback.cli.chat import context, keys, servers
from forkback.cli.chat.chat import Chat
from forkback.cli.chat.drawing import patch_lines, table
from forkback.cli.chat.message import COMMAND_LINE
from forkback.cli.chat.plan import plan
from forkback.cli.chat.rewind import rewind, undo_or_redo
from forkback.cli.chat.saved import saved_prompts
from forkback.cli.commands.allow import parse_flags
from forkback.cli.terminal import one_line
from forkback.errors import UsageError
from forkback.models.endpoint import usual_models
from forkback.repo import grant
from forkback.repo.repo import Repo, core_of, existing
from forkback.threads import in_thread
from forkback.trace.conversation import UserSaid

_SUBAGENT = re.compile(r"/([\w.-]+-[0-9a-f]{8}|[0-9a-f]{16}(@\w+)?)$")


class ChatCommand(NamedTuple):
    action: Callable[..., Awaitable[None]]
    argument: str
    """What the one optional argument is called, if it takes one."""
    help: str


async def run_command(chat: Chat, line: str) -> bool:
    """Gives False for a message or a saved prompt, which go to the agent."""
    if not (found := COMMAND_LINE.fullmatch(line)):
        return False
    name, argument = found[1].lower(), found[2]
    if not (command := COMMANDS.get({"quit": "exit"}.get(name, name))):
        return False
    if argument and not command.argument:
        raise UsageError(f"/{name} takes no argument.")
    await (command.action(chat, argument) if command.argument else command.action(chat))
    return True


def all_commands(chat: Chat) -> dict[str, tuple[str, str]]:
    """The arguments and the description of each, by name, with the saved prompts. It blocks."""
    agent = chat.chosen and definition_of(chat.chosen)
    saved = saved_prompts(agent, chat.host_files(), COMMANDS) if agent else {}
    return {
        **{name: (each.argument, each.help) for name, each in COMMANDS.items()},
        **{name: (each.usage, each.description) for name, each in saved.items()},
        **{name: (each.usage, each.description) for name, each in chat.mcp_prompts.items()},
    }


def conversations(repo: Repo) -> list[str]:
    """The branches that are not a subagent's, the latest first."""
    core = core_of(repo)
    tips = {name: tip for name, tip in core.history.tips().items() if not _SUBAGENT.search(name)}
    return sorted(tips, key=lambda name: -core.history.commit(tips[name].head).time)


async def _model(chat: Chat, name: str | None) -> None:
    if chat.setup.custom:
        raise UsageError("An agent from --agent brings its own model.")
    if not name:
        if not (models := usual_models(chat.status.model, chat.setup.defaults.model)):
            raise UsageError("No provider's key is set. Name a model, such as /model ollama:qwen3.")
        index = await chat.screen.choose("Which model? /model PROVIDER:MODEL names others.", models)
        if index is None:
            return
        name = models[index]
    await chat.choose_agent(name)
    chat.setup.model = name
    chat.screen.say(f"The conversation goes on with {name}.")


async def _fork(chat: Chat, name: str | None) -> None:
    origin, name = chat.branch, name or _free_name(chat.repo, chat.branch.name)
    fork = await chat.wait_for("Forking", chat.repo.fork, origin, name)
    chat.screen.say(f"Now on {name}, a fork of {origin.name}. /branches leads back.")
    chat.screen.warn(fork.notices)
    chat.setup.opened.add(name)
    await chat.switch(fork)


async def _new(chat: Chat, name: str | None) -> None:
    name = name or _free_name(chat.repo, "chat")
    if core_of(chat.repo).exists(name):
        raise UsageError(f"Branch {name!r} already exists. /branches {name} goes there.")
    branch = await chat.wait_for("Reading the workspace", chat.setup.branch, name, syncing=True)
    chat.screen.say(f"Now on {name}, a new conversation on your files as they are.")
    if chat.status.unapplied:
        chat.screen.warn([f"The changes that are not applied stay on {chat.branch.name}."])
    await chat.switch(branch)


async def _branches(chat: Chat, name: str | None) -> None:
    if not name:
        names = conversations(chat.repo)
        width = max(map(len, names))
        topics = await in_thread(lambda: {each: _topic(chat.repo, each) for each in names})
        labels = [
            f"{'*' if each == chat.branch.name else ' '} {each:{width}}  {topic}"
            for each, topic in topics.items()
        ]
        if (index := await chat.screen.choose("Go to which branch?", labels)) is None:
            return
        name = names[index]
    existing(chat.repo, name)
    branch = await chat.wait_for("Opening", chat.setup.branch, name, syncing=True)
    chat.screen.say(f"Now on {name}.")
    try:
        await chat.switch(branch)
    finally:
        await chat.recall()


async def _allow(chat: Chat, flags: str | None) -> None:
    widen = partial(grant.allow, core_of(chat.repo), chat.branch.name, parse_flags(flags or ""))
    chat.report(await chat.wait_for("Allowing", widen))


async def _diff(chat: Chat) -> None:
    diff = await chat.wait_for("Comparing", chat.repo.diff, chat.branch)
    chat.screen.show(patch_lines(diff.patch) if diff.patch else "There is no patch to apply.")
    chat.screen.warn(diff.notices)


async def _continue(chat: Chat) -> None:
    if not chat.state.messages or chat.state.answer is not None:
        raise UsageError("The agent has nothing to go on with. Send it a message.")
    await chat.run_agent(None)


async def _try(chat: Chat, arguments: str | None) -> None:
    from forkback.cli.chat.attempts import try_many  # The chat starts without the meta-agents.

    await try_many(chat, arguments)


async def _mcp(chat: Chat) -> None:
    started = chat.setup.servers
    chat.screen.say(started.describe() if started else "An agent from --agent has its own tools.")


async def _help(chat: Chat) -> None:
    described = await in_thread(all_commands, chat)
    rows = {f"/{name} {usage}": text for name, (usage, text) in described.items()}
    chat.screen.show(table(rows | {"": ""} | keys.HELP))


async def _exit(chat: Chat) -> None:
    chat.screen.leave()


def _free_name(repo: Repo, stem: str) -> str:
    stem = re.sub(r"-\d+$", "", stem)
    return next(name for n in numbers(2) if not core_of(repo).exists(name := f"{stem}-{n}"))


def _topic(repo: Repo, name: str) -> str:
    events = (each.event for each in core_of(repo).history.steps(repo.resolve(name)))
    return one_line(next((e.message.text for e in events if isinstance(e, UserSaid)), ""), 200)


COMMANDS = {
    "rewind": ChatCommand(rewind, "[REV]", "Go back to a step: conversation, files and processes."),
    "undo": ChatCommand(
        partial(undo_or_redo, back=True), "", "Take back the last rewind, fork, apply or sync."
    ),
    "redo": ChatCommand(partial(undo_or_redo, back=False), "", "Take back the last undo."),
    "diff": ChatCommand(_diff, "", "Show the changes that are not applied."),
    "apply": ChatCommand(Chat.apply, "", "Write them to your files."),
    "plan": ChatCommand(plan, "REQUEST", "Explore on a throwaway fork, and keep only a plan."),
    "try": ChatCommand(_try, "N [--check CMD] REQUEST", "Make N attempts, and pick one."),
    "ps": ChatCommand(servers.list_processes, "", "List the background processes."),
    "forward": ChatCommand(servers.forward, "[[HOSTPORT:]PORT]", "Get a link to a server."),
    "ui": ChatCommand(servers.open_viewer, "", "Get a link to the viewer."),
    "fork": ChatCommand(_fork, "[NAME]", "Go on in a copy of this branch."),
    "new": ChatCommand(_new, "[NAME]", "Start another conversation, from your files."),
    "branches": ChatCommand(_branches, "[NAME]", "Go to another branch and its conversation."),
    "allow": ChatCommand(_allow, "FLAGS", "Widen the permissions, as in --network HOST."),
    "model": ChatCommand(_model, "[MODEL]", "Go on with another model, of any provider."),
    "continue": ChatCommand(_continue, "", "Go on after Esc, a pause, a limit or a failure."),
    "compact": ChatCommand(context.compact, "", "Replace the conversation with a summary."),
    "clear": ChatCommand(context.clear, "", "Forget the conversation, and keep the files."),
    "context": ChatCommand(context.show_context, "", "Show what is loaded, and what is not used."),
    "skills": ChatCommand(context.list_skills, "", "List the skills."),
    "mcp": ChatCommand(_mcp, "", "List the MCP servers and their tools."),
    "help": ChatCommand(_help, "", "List the commands and the keys."),
    "exit": ChatCommand(_exit, "", "Leave."),
}
