"""One chat: it takes what the person types, a line at a time, on one event loop."""

import asyncio
import traceback
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import aclosing, closing, suppress
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from prompt_toolkit.completion import ThreadedCompleter
from prompt_toolkit.history import FileHistory
from rich.console import Group, RenderableType

from forkback.agent.agent import Agent, Prompt, Result
from forkback.agent.decisions import Command
from forkback.agent.journal import Folder
from forkback.agent.state import State
from forkback.agent.threads import in_thread
from forkback.agent.transcript import storable
from forkback.cli.agents.setup import Setup
from forkback.cli.chat.approval import Approvals
from forkback.cli.chat.background import watch_tasks
from forkback.cli.chat.changes import unapplied
from forkback.cli.chat.commands import run_command
from forkback.cli.chat.completion import ChatCompleter
from forkback.cli.chat.drawing import styled
from forkback.cli.chat.screen import Screen
from forkback.cli.chat.shell import latest_commands, run_shell
from forkback.cli.chat.status import Status
from forkback.cli.chat.steps import picture_of, user_line
from forkback.cli.chat.turn import TurnView
from forkback.cli.terminal import notify, one_line
from forkback.errors import ConflictError, ForkbackError
from forkback.models.protocol import ModelError
from forkback.repo.repo import Branch, core_of
from forkback.repo.report import Report, count, explained, listed
from forkback.repo.steps import processes_at
from forkback.trace.commit import Commit
from forkback.trace.conversation import ModelSaid
from forkback.trace.messages import Text, UserMessage

T = TypeVar("T")
_RECALLED_STEPS = 8


class Chat:
    def __init__(self, setup: Setup, branch: Branch) -> None:
        self.setup = setup
        self.repo = setup.repo
        self.branch = branch
        self.status = Status(branch.name, applies=setup.applies)
        history = FileHistory(f"{core_of(self.repo).store.path}/chat-history")
        completer = ThreadedCompleter(ChatCompleter(self))
        self.screen = Screen(history, completer, self.status.picture, self._take)
        self.came_from: list[str] = []
        self.applied_with_rewind: int | None = None
        """The number of the apply that followed the last rewind, as `/undo` takes back both."""
        self._approvals = Approvals(self.screen)
        self._agent: Agent[Any] | None = None
        self._queued: deque[str] = deque()
        self._arrived = asyncio.Event()
        self._leaving = False
        self._warned: set[str] = set()

    async def run(self) -> None:
        self.screen.say(f"Forkback in {self.repo.workspace}", "bold")
        self.screen.say("The agent works on a copy, until you /apply. /help has more.", "dim")
        worker = asyncio.create_task(self._work())
        worker.add_done_callback(lambda _: self.screen.leave())
        watcher = asyncio.create_task(watch_tasks(self))
        with warnings.catch_warnings(), self.screen.showing(self._waiting):
            warnings.showwarning = self._warn_once
            await self.screen.run()
            watcher.cancel()
            self._leaving = True
            self._arrived.set()
            while not worker.done():  # An operation is left to finish.
                self.screen.interrupt()
                await asyncio.wait([worker], timeout=0.05)
        with suppress(OSError):  # The terminal may be gone.
            self.screen.flush()
        worker.result()
        notify(self._parting_words())

    @property
    def state(self) -> State:
        reducers = self._agent._definition.reducers if self._agent else {}
        return Folder(self.repo, reducers).state_at(self.branch.head)

    async def agent(self) -> Agent[Any]:
        return self._agent or await self.choose_agent()

    async def choose_agent(self, model: str | None = None) -> Agent[Any]:
        self._agent = agent = await in_thread(partial(self.setup.agent, self.branch.name, model))
        self.status.model = agent._definition.model.name
        return agent

    async def wait_for(self, doing: str, work: Callable[[], T]) -> T:
        """For blocking work that must not be left half done."""
        with self.screen.busy(doing):
            return await in_thread(work)

    def report(self, report: Report) -> None:
        self.screen.say(report.summary + (f" ({listed(report.paths)})" if report.paths else ""))
        self.screen.warn(report.notices)

    async def switch(self, branch: Branch) -> None:
        self.came_from.append(self.branch.name)
        self.branch, self._agent = branch, None
        await self.agent()

    async def recall(self) -> None:
        """Show how the conversation ends, and what it waits for."""
        repo, state = self.repo, await in_thread(lambda: self.state)
        steps = [*islice(core_of(repo).history.steps(self.branch.head), _RECALLED_STEPS)][::-1]
        if state.messages:
            self.screen.say(f"The last steps of {self.branch.name}:", "dim")
            self.screen.show(*await in_thread(lambda: [picture_of(repo, c) for c in steps]))
            if state.answer is None:
                self.screen.warn(["The agent has not finished. /continue lets it go on."])

    async def turn(self, prompt: Prompt) -> None:
        """Have the agent work until it is done, asking the person whenever it pauses."""
        try:
            while result := await self._stream(prompt):
                if result.status == "paused" and result.interrupts:
                    if not (decisions := await self._approvals.decide(result.interrupts)):
                        self.screen.warn(
                            ["Paused. /continue asks again; a message drops the call."]
                        )
                        break
                    prompt = Command(decisions)
                elif result.status == "limit":
                    self.screen.warn(["Stopped at the step limit. /continue goes on."])
                    break
                else:
                    await self.apply_if_asked()
                    break
        except ModelError as error:
            raise ModelError(f"{error}\n/continue tries again, and /model picks another.") from None

    async def apply_if_asked(self) -> bool:
        paths = await in_thread(partial(unapplied, self.branch)) if self.setup.applies else []
        if not paths:
            return False
        self.report(await self.wait_for("Applying", partial(self.repo.apply, self.branch)))
        return True

    async def sync(self) -> None:
        try:
            report = await self.wait_for("Reading your edits", self.branch.sync)
        except ConflictError as error:
            self.screen.warn(
                [
                    f"Your edits were not brought in, as they conflict with the agent's in "
                    f"{listed(error.paths)}. Make the two agree there (/diff shows the agent's), "
                    "or /rewind to before its edit."
                ]
            )
            return
        if report.paths:
            self.screen.say(f"Brought in your edits of {listed(report.paths)}.", "dim")
        self.screen.warn(report.notices)

    def _take(self, line: str) -> None:
        self._queued.append(storable(line))
        self._arrived.set()

    def _steer(self) -> None:
        """Hand the agent the messages that were typed while it worked."""
        while self._queued and not self._queued[0].startswith(("/", "!")):
            self.branch.post(self._queued.popleft())

    def _waiting(self) -> RenderableType:
        return Group(*(styled(f"  waiting: {one_line(x, 70)}", "dim") for x in self._queued))

    async def _work(self) -> None:
        await self._safely(self._begin)
        while not self._leaving:
            if self._queued:
                await self._safely(partial(self._handle, self._queued.popleft()))
            else:
                self._arrived.clear()
                await self._arrived.wait()

    async def _safely(self, action: Callable[[], Any]) -> None:
        for step in (action, partial(in_thread, self._update_status)):
            try:
                with explained():
                    await step()
            except ForkbackError as error:
                self.screen.say(str(error), "red")
            except Exception:  # A fault in a custom agent should not cost the person the chat.
                self.screen.say(traceback.format_exc(), "red")
        self.screen.refresh()

    async def _begin(self) -> None:
        await in_thread(self._update_status)
        await self.recall()
        await self.agent()

    async def _handle(self, line: str) -> None:
        self.screen.show(user_line(line))
        if line.startswith("!"):
            await self.sync()
            if await run_shell(self.screen, self.branch, line[1:].strip()):
                await self.apply_if_asked()
        elif not await run_command(self, line):
            await self.agent()
            await self.sync()
            notes = [] if self.state.messages else latest_commands(self.branch)
            await self.turn(UserMessage((*notes, Text(line))))

    async def _stream(self, prompt: Prompt) -> Result[Any] | None:
        agent, results = await self.agent(), []
        view = TurnView(self.screen, self.branch, self.state.values.get("todos", ()), self._stepped)

        async def follow() -> None:
            # A provider's library takes seconds to load, which would freeze the input.
            await in_thread(lambda: agent._definition.model.context_window)
            options: dict[str, Any] = {"max_steps": self.setup.max_steps, "subgraphs": True}
            chunks = agent.astream(prompt, branch=self.branch, **options)
            with closing(view):
                async with aclosing(chunks):
                    async for chunk in chunks:
                        await view.show(chunk)
                        if chunk["type"] == "result":
                            results.append(chunk["data"])
                        elif chunk["type"] == "updates" and view.between_steps:
                            self._steer()

        with self.screen.busy("Working"), self.screen.showing(view.picture):
            await self.screen.interruptible(follow())
        return results[0] if results else None

    def _stepped(self, commit: Commit, is_own: bool) -> None:
        self.status.spend(commit)
        if is_own and isinstance(commit.event, ModelSaid):
            self.status.tokens = commit.event.message.usage.input_tokens or self.status.tokens
        elif commit.snapshot != core_of(self.repo).history.commit(commit.parents[0]).snapshot:
            self._update_changes()

    def _update_status(self) -> None:
        self.status.branch = self.branch.name
        self._update_changes()
        self.status.tokens = self.state.tokens

    def _update_changes(self) -> None:
        self.status.unapplied = len(unapplied(self.branch))
        self.status.processes = len(processes_at(core_of(self.repo), self.branch.head))

    def _warn_once(self, message: Warning | str, *_: object, **__: object) -> None:
        """Memory and skills are read at every turn."""
        if str(message) not in self._warned:
            self._warned.add(str(message))
            self.screen.warn([str(message)])

    def _parting_words(self) -> list[str]:
        status, name = self.status, self.branch.name
        words = [f"`forkback{f' -b {name}' * (name != 'main')}` goes on with this conversation."]
        if status.unapplied:
            files = count(status.unapplied, "file")
            words.append(f"{files} not applied: `forkback diff {name}`, `forkback apply {name}`.")
        if status.processes:
            words.append("Background processes go on until `forkback stop`.")
        return words
