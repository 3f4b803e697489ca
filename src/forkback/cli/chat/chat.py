"""The state of one chat, and the actions that its messages and /commands share."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Mapping
from contextlib import asynccontextmanager, closing
from itertools import islice
from typing import TYPE_CHECKING, Any

from prompt_toolkit.history import FileHistory
from rich.console import Group, RenderableType

from forkback.agent.agent import Agent, Prompt, Result, definition_of
from forkback.agent.decisions import Command
from forkback.agent.definition import Definition
from forkback.agent.folds import Folds
from forkback.agent.loop import open_loop
from forkback.agent.run import Options
from forkback.agent.runtime import Runtime
from forkback.agent.state import State
from forkback.agent.stream import Chunk, follow
from forkback.agent.transcript import storable
from forkback.backends.composite import CompositeBackend, routes_of
from forkback.backends.filesystem import FilesystemBackend
from forkback.backends.protocol import Files, Scope
from forkback.cli.agents.setup import Setup
from forkback.cli.chat.approval import Approvals
from forkback.cli.chat.changes import unapplied
from forkback.cli.chat.drawing import styled
from forkback.cli.chat.links import Links
from forkback.cli.chat.screen import Screen
from forkback.cli.chat.status import Status
from forkback.cli.chat.steps import picture_of
from forkback.cli.terminal import one_line
from forkback.errors import ConflictError
from forkback.models.protocol import ModelError
from forkback.repo.repo import Branch, core_of
from forkback.repo.report import Report, listed
from forkback.repo.steps import processes_at
from forkback.snapshot.ignore import is_git
from forkback.threads import P, T, in_thread
from forkback.trace.commit import Commit
from forkback.trace.conversation import ModelSaid

if TYPE_CHECKING:
    from forkback.integrations.mcp.prompts import Prompt as McpPrompt

_RECALLED_STEPS = 8
_STOPPED = {
    "paused": "Paused. /continue asks again; a message drops the call.",
    "limit": "Stopped at the step limit. /continue goes on.",
}


class Typed:
    """The lines that the person has entered, and that nothing has dealt with yet."""

    def __init__(self) -> None:
        self.lines: deque[str] = deque()
        self._arrived = asyncio.Event()
        self._closed = False

    def add(self, line: str) -> None:
        self.lines.append(storable(line))
        self._arrived.set()

    def close(self) -> None:
        self._closed = True
        self._arrived.set()

    async def next(self) -> str | None:
        """Wait for a line. Gives None once the person has left."""
        while not (self.lines or self._closed):
            self._arrived.clear()
            await self._arrived.wait()
        return None if self._closed else self.lines.popleft()

    def picture(self) -> RenderableType:
        return Group(*(styled(f"  waiting: {one_line(line, 70)}", "dim") for line in self.lines))


class Chat:
    def __init__(self, setup: Setup, branch: Branch, built_in: Collection[str]) -> None:
        self.setup = setup
        self.built_in = built_in
        """The names of the chat's own commands."""
        self.repo = setup.repo
        self.branch = branch
        self.status = Status(branch.name, applies=setup.applies)
        history = FileHistory(f"{core_of(self.repo).store.path}/chat-history")
        self.typed = Typed()
        self.screen = Screen(history, self.status.picture, self.typed.add)
        self.came_from: list[str] = []
        self.applied_with_rewind: int | None = None
        """The number of the apply that followed the last rewind, as `/undo` takes back both."""
        self.chosen: Agent[Any] | None = None
        """The agent for this branch, once it has been made."""
        self.links = Links(self.repo)
        self.check = ""
        """The shell line that scored the last attempts, which the next ones get too."""
        self.warned: list[str] = []
        self._approvals = Approvals(self.screen)

    @property
    def state(self) -> State:
        reducers = definition_of(self.chosen).reducers if self.chosen else {}
        return Folds(self.repo, reducers).state_at(self.branch.head)

    async def agent(self) -> Agent[Any]:
        return self.chosen or await self.choose_agent()

    async def definition(self) -> Definition:
        return definition_of(await self.agent())

    @property
    def mcp_prompts(self) -> Mapping[str, "McpPrompt"]:
        return self.setup.servers.prompts if self.setup.servers else {}

    @asynccontextmanager
    async def runtime(self) -> AsyncIterator[Runtime[Any]]:
        """Hold the branch, and see it as the agent does. What that does there is saved."""
        async with open_loop(await self.definition(), self.branch, Options()) as run:
            try:
                yield run.runtime
            finally:
                await run.runtime.step.save()

    def host_files(self) -> Files:
        """The user's own files, which need no sandbox. Show them to the user, never to a model."""
        routes = routes_of(definition_of(self.chosen).backend) if self.chosen else {}
        disk = FilesystemBackend(self.repo.workspace, virtual_mode=False)
        return CompositeBackend(disk, routes).bind(Scope())

    def warn_once(self, text: str) -> None:
        """Memory and skills are read again for every message, and would repeat their warnings."""
        if text not in self.warned:
            self.warned.append(text)
            self.screen.warn([text])

    async def choose_agent(self, model: str | None = None) -> Agent[Any]:
        self.chosen = agent = await in_thread(self.setup.agent, self.branch.name, model)
        self.status.model = definition_of(agent).model.name
        return agent

    async def wait_for(
        self, doing: str, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run blocking work behind a spinner. Esc does not interrupt it."""
        with self.screen.busy(doing):
            return await in_thread(lambda: work(*args, **kwargs))

    async def interruptible(self, doing: str, work: Coroutine[Any, Any, T]) -> T:
        with self.screen.busy(doing):
            return await self.screen.interruptible(work)

    def report(self, report: Report) -> None:
        self.screen.say(report.summary + (f" ({listed(report.paths)})" if report.paths else ""))
        self.screen.warn(report.notices)

    async def switch(self, branch: Branch) -> None:
        self.came_from.append(self.branch.name)
        self.branch, self.chosen = branch, None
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

    async def run_agent(self, prompt: Prompt) -> None:
        try:
            result = await self.converse(prompt, self.branch)
        except ModelError as error:
            raise ModelError(f"{error}\n/continue tries again, and /model picks another.") from None
        if result.status == "done":
            await self.apply_if_asked()
        else:
            self.screen.warn([_STOPPED[result.status]])

    async def converse(self, prompt: Prompt, branch: Branch) -> Result[Any]:
        """Have the agent work until it is done, asking the person whenever it pauses."""
        while (result := await self._stream(prompt, branch)).interrupts:
            if not (decisions := await self._approvals.decide(result.interrupts)):
                break
            prompt = Command(decisions)
        return result

    async def apply_if_asked(self) -> bool:
        paths = await in_thread(unapplied, self.branch) if self.setup.applies else []
        if paths:
            await self.apply()
        return bool(paths)

    async def apply(self) -> None:
        self.report(await self.wait_for("Applying", self.repo.apply, self.branch))

    async def sync(self) -> None:
        try:
            report = await self.wait_for("Reading your edits", self.branch.sync)
        except ConflictError as error:
            advice = (
                f"Your edits were not brought in, as they conflict with the agent's in "
                f"{listed(error.paths)}. Make the two agree there (/diff shows the agent's), "
                f"/rewind to before its edit, or run `forkback sync {self.branch.name}` with "
                "--markers, --ours or --theirs."
            )
            is_unfinished_in_git = any(is_git(os.fsencode(path)) for path in error.paths)
            self.screen.warn([str(error) if is_unfinished_in_git else advice])
            return
        if report.paths:
            self.screen.say(f"Brought in your edits of {listed(report.paths)}.", "dim")
        self.screen.warn(report.notices)

    async def _stream(self, prompt: Prompt, branch: Branch) -> Result[Any]:
        agent, lines = await self.agent(), self.typed.lines
        from forkback.cli.chat.live import RunView

        view = RunView(self.screen, branch, self.state.values.get("todos", ()), self._stepped)

        async def show(chunk: Chunk) -> None:
            await view.show(chunk)
            if chunk["type"] == "updates" and view.between_steps:
                # The agent now gets the messages that were typed while it worked.
                while lines and not lines[0].startswith(("/", "!")):
                    branch.post(lines.popleft())

        async def run() -> Result[Any]:
            steps = self.setup.max_steps
            chunks = agent.astream(prompt, branch=branch, max_steps=steps, subgraphs=True)
            with closing(view), view.output.watching(branch):
                result: Result[Any] = await follow(chunks, show)
            return result

        with self.screen.busy("Working"), self.screen.showing(view.picture):
            return await self.screen.interruptible(run())

    async def _stepped(self, commit: Commit, is_own: bool) -> None:
        self.status.spend(commit)
        if is_own and isinstance(commit.event, ModelSaid):
            self.status.tokens = commit.event.message.usage.input_tokens or self.status.tokens
        elif commit.snapshot != self.repo.resolve(commit.parents[0]).snapshot:
            await in_thread(self._update_changes)

    def update_status(self) -> None:
        self.status.branch = self.branch.name
        self._update_changes()
        self.status.tokens = self.state.tokens

    def _update_changes(self) -> None:
        self.status.unapplied = len(unapplied(self.branch))
        self.status.processes = len(processes_at(core_of(self.repo), self.branch.head))
