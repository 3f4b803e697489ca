"""/try: several attempts at one request, each on a fork, of which the person keeps one."""

import asyncio
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rich.console import Group, RenderableType

from forkback.agent.agent import Agent
from forkback.agent.stream import Chunk, follow
from forkback.agent.transcript import aside
from forkback.cli.chat.chat import Chat
from forkback.cli.chat.drawing import link_line, patch_lines, styled
from forkback.cli.chat.message import compose
from forkback.cli.chat.results import Result, side_by_side
from forkback.cli.terminal import one_line
from forkback.errors import BusyError, UsageError
from forkback.meta.attempts import Assignment, Attempt, perform
from forkback.meta.best import effects_left
from forkback.meta.forks import side_name
from forkback.meta.ports import competes_for_ports, make_way, shares_ports
from forkback.repo.processes import wake_moved
from forkback.repo.repo import Branch, core_of
from forkback.threads import in_thread, together
from forkback.trace.commit import Commit
from forkback.trace.conversation import describe_call
from forkback.trace.events import Background
from forkback.trace.messages import UserMessage

_MOST = 8
_USAGE = f"Write it like /try 3 --check 'npm test' Make the header sticky. N is from 2 to {_MOST}."
_ARGUMENTS = re.compile(
    r"""(\d{1,9})(?:\s+--check[=\s]\s*(?:'([^']+)'|"([^"]+)"|([^\s'"]+)))?(?:\s+(.*))?""", re.DOTALL
)
_ONE_OF_MANY = """\
Yours is attempt {number} of {total} at the request below, and the user will keep one. So that \
they differ, think of {total} good ways, the most obvious first, and take way {number}. If the \
project is an app that is served, leave it running. End with two lines about your way."""


@dataclass
class _Try:
    """One attempt while it is under way."""

    chat: Chat
    assignment: Assignment
    message: UserMessage
    doing: str = "waiting"

    async def run(self, slots: asyncio.Semaphore) -> Attempt:
        async with slots:
            attempt = await perform(self.assignment, self._work)
        self.doing = attempt.status
        return attempt

    async def _work(self, assignment: Assignment, agent: Agent[Any], branch: Branch) -> Attempt:
        self.doing, steps = "thinking", assignment.max_steps
        chunks = agent.astream(self.message, branch=branch, max_steps=steps, subgraphs=True)
        result = await follow(chunks, self._follow)
        self.doing = "being checked"
        return Attempt(branch.name, result.status, result.output)

    def _follow(self, chunk: Chunk) -> None:
        if chunk["type"] == "tool_calls":
            self.doing = describe_call(chunk["data"]["name"], chunk["data"]["args"])
        elif chunk["type"] == "updates":
            (update,) = chunk["data"].values()
            self.chat.status.spend(update["commit"])


async def try_many(chat: Chat, arguments: str | None) -> None:
    total, check, request = _parse(arguments or "")
    if not (request := request or await chat.screen.ask("What should the attempts do?") or ""):
        return
    chat.check = check or chat.check
    message = await compose(chat, request)
    chat.screen.warn(await in_thread(make_way, chat.branch))
    start = chat.branch.head
    attempts = await _attempt(chat, start, message, total)
    results = await chat.wait_for(
        "Starting them", lambda: [*map(partial(_open, chat, start), attempts)]
    )
    chat.screen.show("", side_by_side(results, chat.check))
    chat.screen.warn([*dict.fromkeys(notice for each in results for notice in each.notices)])
    await _offer_viewer(chat, [each.branch for each in attempts])

    def preview(index: int) -> RenderableType:
        return patch_lines(results[index].diff.patch, 200)

    question = "Keep which attempt? Esc keeps none for now, and leaves them as they are."
    labels = [f"{number}  {each.headline}" for number, each in enumerate(results, 1)]
    index = await chat.screen.choose(question, labels, preselect=False, preview=preview)
    if index is None:
        chat.screen.say(await in_thread(_way_to_keep, chat, attempts))
    else:
        await chat.wait_for("Keeping it", _keep, chat, start, attempts, index)
        await chat.apply_if_asked()
    if index is not None and attempts[index].status != "done":
        chat.screen.warn(["That attempt has not finished. /continue lets it go on."])


def _parse(arguments: str) -> tuple[int, str, str]:
    found = _ARGUMENTS.fullmatch(arguments)
    if not (found and 2 <= int(found[1]) <= _MOST) or (found[5] or "").startswith("--"):
        raise UsageError(_USAGE)
    return int(found[1]), found[2] or found[3] or found[4] or "", found[5] or ""


async def _attempt(chat: Chat, start: Commit, message: UserMessage, total: int) -> list[Attempt]:
    stem = side_name(chat.branch, "try")
    task = Assignment(
        repo=chat.repo,
        start=start,
        name=stem,
        agent=await chat.agent(),
        prompt=None,
        check=chat.check or None,
        max_steps=chat.setup.max_steps,
    )
    tries = []
    for number in range(1, total + 1):
        told = aside(_ONE_OF_MANY.format(number=number, total=total))
        said = UserMessage((*message.parts[:-1], *told.parts, message.parts[-1]))
        tries.append(_Try(chat, replace(task, name=f"{stem}/{number}"), said))

    def progress() -> RenderableType:
        lines = (f"○ {n}  {one_line(each.doing, 90)}" for n, each in enumerate(tries, 1))
        return Group(*(styled(line, "dim") for line in lines))

    # Any attempt may start a server, so they run one at a time where they would share its port.
    slots = asyncio.Semaphore(1 if shares_ports(chat.repo) else total)
    chat.screen.say(f"Trying it {total} ways, on the branches {stem}/1 to {total}.", "dim")
    with chat.screen.showing(progress):
        return await chat.interruptible("Trying", together(each.run(slots) for each in tries))


def _open(chat: Chat, start: Commit, attempt: Attempt) -> Result:
    """Its processes were parked for its check. They come back if each can have its own ports."""
    repo, name = chat.repo, attempt.branch
    head, notices = repo.resolve(name), attempt.notices
    diff = repo.diff(start, head)
    if not competes_for_ports(repo, head):
        notices += wake_moved(core_of(repo), name, head)
    return Result(attempt, diff, notices + diff.notices)


async def _offer_viewer(chat: Chat, names: list[str]) -> None:
    def address() -> str:
        from forkback.web.app import comparing

        return comparing(chat.links.viewer(), names)

    link = await chat.wait_for("Starting the viewer", address)
    chat.screen.show(link_line(f"Compare them as they run, and apply one, at {link}"))
    chat.screen.say("If you apply one there, keep it here too, to go on from its steps.", "dim")


def _way_to_keep(chat: Chat, attempts: list[Attempt]) -> str:
    """The person may have applied one in the viewer while the chat was asking."""
    names = [each.branch for each in attempts]
    latest = core_of(chat.repo).operations.next("done")
    if latest and latest[1].written and (applied := latest[1].branch) in names:
        return f"They stay as branches. /rewind {applied} would keep the one that you applied."
    return f"They stay as branches. /rewind {names[0]} would keep the first."


def _keep(chat: Chat, start: Commit, attempts: list[Attempt], index: int) -> None:
    repo, branch, winner = chat.repo, chat.branch, attempts[index].branch
    core = core_of(repo)
    since = core.history.abandoned(branch.head.id, start.id)
    if any(each.event.is_step and not isinstance(each.event, Background) for each in since):
        raise BusyError(
            f"Something else wrote to {branch.name} meanwhile, so it was left as it is. "
            f"`forkback merge {winner} {branch.name}` brings that attempt in."
        )
    for name in filter(core.exists, (each.branch for each in attempts)):
        repo.stop(name)
    notices = branch.revert(winner).notices
    chat.screen.say(f"Kept attempt {index + 1}. /undo takes that back. The others are parked.")
    others = [each for each in attempts if each.branch != winner]
    chat.screen.warn([*notices, *effects_left(repo, start, others)])
