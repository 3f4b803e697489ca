"""What one caller can do with its own runs. Each public method is an operation of the API."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from functools import partial
from hashlib import sha256
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from forkback.agent.agent import definition_of
from forkback.agent.decisions import match_decisions
from forkback.agent.folds import Folds, line_of
from forkback.errors import BusyError, UsageError
from forkback.repo.repo import Branch, core_of
from forkback.runs import record, shapes
from forkback.runs.record import Mark
from forkback.runs.runner import Runner
from forkback.runs.shapes import CommitId, Key, Listed, Page, RefusedError, Run, RunId
from forkback.snapshot.patch import patch_of_contents
from forkback.threads import in_thread, to_the_end
from forkback.trace.commit import Commit

MAX_UNREAD = 100
_PAGE = 100


class RunService:
    """Its runs are the branches named `prefix` and an id, and it can reach no others.

    `make` blocks, and gives a new run's branch its files.
    """

    def __init__(
        self,
        runner: Runner,
        prefix: str,
        make: Callable[[str], object],
        context: object,
        max_steps: int,
    ) -> None:
        self._runner = runner
        self._repo = runner.repo
        self._core = core_of(runner.repo)
        self._reducers = definition_of(runner.agent).reducers
        self._state = Folds(runner.repo, self._reducers).state_at
        self._prefix = prefix
        self._make = make
        self._context = context
        self._max_steps = max_steps
        self._creating = WeakValueDictionary[str, asyncio.Lock]()

    async def start(self, body: shapes.Start, idempotency_key: Key | None = None) -> Run:
        """Start a run. A retry with the same key gives the run that the first try made."""
        return await self._create(idempotency_key, body, body.prompt, self._make)

    async def runs(self, after: RunId | None = None) -> Page:
        """List your runs, in the order of their ids."""
        ids = [each for each in self._ids() if each > (after or "")]
        found = ((each, record.status_of(self._branch(each))) for each in ids[:_PAGE])
        listed = [Listed(each, status) for each, status in found if status]
        return Page(listed, ids[_PAGE - 1] if len(ids) > _PAGE else None)

    async def read(self, run: RunId) -> Run:
        """Read a run: its status, its answer and the calls that wait for a decision."""
        return self._view(await self._find(run))

    async def events(
        self, run: RunId, last_event_id: CommitId | None = None
    ) -> AsyncIterator[bytes]:
        """Follow a run until it stops, from its beginning or from after the last event seen."""
        branch = await self._find(run)
        after = await _commit_of(branch, last_event_id) if last_event_id else None
        return self._runner.followers.follow(branch, after)

    async def diff(
        self, run: RunId, since: CommitId | None = None, at: CommitId | None = None
    ) -> bytes:
        """Get what a run changed, for `git apply`: all of it, or from one event to another."""
        branch = await self._find(run)
        new = await _commit_of(branch, at) if at else branch.head
        old = await _commit_of(branch, since or self._state(new).root)
        before, after = self._state(old).files, self._state(new).files
        in_trace = (
            patch_of_contents(path.lstrip("/").encode(), before.get(path), after.get(path))
            for path in sorted({*before, *after})
        )
        return await in_thread(lambda: self._repo.diff(old, new).patch + b"".join(in_trace))

    async def steer(self, run: RunId, body: shapes.Steer) -> Run:
        """Send a message, which is read before the next model turn. A stopped run goes on."""
        branch = await self._find(run)
        with self._core.atomic():  # The run must not end between the check and the post.
            if is_heard := record.status_of(branch) in shapes.UNFINISHED:
                if len(branch.inbox()) >= MAX_UNREAD:
                    raise RefusedError(429, f"{MAX_UNREAD} messages are unread. Let it catch up.")
                branch.post(body.message)
        if not is_heard:
            with self._runner.admit(branch) as slot:
                self._go(branch, slot, prompt=body.message)
        return self._view(branch)

    async def approve(self, run: RunId, body: shapes.Approve) -> Run:
        """Approve, edit or reject each call that waits, and go on."""
        branch = await self._find(run)
        if (status := record.status_of(branch)) != "paused":
            raise RefusedError(409, f"No call waits for a decision: the run's status is {status}.")
        decisions = msgspec.to_builtins(body.decisions)
        with self._runner.admit(branch) as slot:
            try:
                match_decisions({"decisions": decisions}, self._state(branch.head).interrupts)
            except UsageError as error:
                raise RefusedError(409, str(error)) from None
            self._go(branch, slot, decisions=decisions)
        return self._view(branch)

    async def cancel(self, run: RunId) -> Run:
        """End a run and its processes. Its steps are kept, and a message starts it again."""
        branch = await self._find(run)
        await in_thread(record.cancel, branch)
        self._runner.followers.wake(branch.name)
        return self._view(branch)

    async def fork(self, run: RunId, body: shapes.Fork, idempotency_key: Key | None = None) -> Run:
        """Start a run with the conversation, files and processes that another had at an event."""
        origin = await self._find(run)
        commit = await _commit_of(origin, body.at) if body.at else origin.head
        if not (body.prompt or self._state(commit).messages):
            raise RefusedError(409, "The run had no conversation yet at that point. Add a prompt.")
        make = partial(self._repo.fork, commit, logged=False)
        return await self._create(idempotency_key, (run, body), body.prompt, make)

    async def revive(self) -> None:
        for run in self._ids():
            await self._runner.revive(self._branch(run), self._context)

    async def _create(
        self, key: str | None, request: object, prompt: str | None, make: Callable[[str], object]
    ) -> Run:
        """A key decides the name of the branch, so two requests with one key make only one run."""
        run = sha256(key.encode()).hexdigest()[:16] if key else secrets.token_hex(8)
        branch, digest = self._branch(run), sha256(msgspec.json.encode(request)).hexdigest()[:16]
        async with self._creating.setdefault(run, asyncio.Lock()):
            if marks := [*record.marks(branch)]:
                if marks[-1].request != digest:
                    raise RefusedError(409, "That key came with another request. Use a new one.")
                return await self.read(run)
            with self._runner.admit(branch) as slot:
                if record.status_of(branch):
                    raise BusyError("Another server has just made this run.")
                if self._core.exists(branch.name):  # A crash came before its first mark.
                    await to_the_end(self._repo.discard, branch, logged=False)
                await to_the_end(make, branch.name)
                if prompt is None and self._state(branch.head).interrupts:
                    paused = Mark(branch=branch.name, status="paused", request=digest)
                    record.write(branch, paused, self._reducers)
                else:
                    self._go(branch, slot, prompt=prompt, request=digest)
        return self._view(branch)

    def _go(self, branch: Branch, slot: ExitStack, prompt: str | None = None, **asked: Any) -> None:
        mark = Mark(branch=branch.name, status="running", max_steps=self._max_steps, **asked)
        record.write(branch, mark, self._reducers, prompt)
        self._runner.launch(branch, self._context, slot)

    def _ids(self) -> list[str]:
        names = (name.removeprefix(self._prefix) for name in self._core.history.tips(self._prefix))
        return [name for name in names if shapes.is_run_id(name)]

    def _branch(self, run: str) -> Branch:
        return Branch(self._repo, self._prefix + run)

    async def _find(self, run: str) -> Branch:
        exists = shapes.is_run_id(run) and self._core.exists(self._prefix + run)
        if not (exists and record.status_of(branch := self._branch(run))):
            raise RefusedError(404, "You have no such run. GET /runs lists yours.")
        await in_thread(self._state, branch.head)  # Only the first fold of a run reads all of it.
        await self._runner.revive(branch, self._context)
        return branch

    def _view(self, branch: Branch) -> Run:
        mark, head = next(record.marks(branch)), branch.head
        state = self._state(head)
        return Run(
            id=branch.name.removeprefix(self._prefix),
            status=mark.status,
            branch=branch.name,
            head=head.id,
            output=state.answer if mark.status == "done" else None,
            error=mark.error,
            interrupts=state.interrupts if mark.status == "paused" else [],
            todos=state.values.get("todos", []),
        )


async def _commit_of(branch: Branch, commit_id: str) -> Commit:
    """Look only among the run's own commits, as the store also holds those of other users."""
    found = (commit for commit in line_of(branch.repo, branch.head) if commit.id == commit_id)
    if not (commit := await in_thread(lambda: next(found, None))):
        raise RefusedError(404, f"This run has no event {commit_id}.")
    return commit
