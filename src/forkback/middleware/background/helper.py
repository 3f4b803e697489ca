"""One kind of async subagent: how its tasks are reached, merged and taken back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from forkback.agent.agent import Agent
from forkback.agent.journal import Folder
from forkback.agent.middleware import Middleware
from forkback.agent.runtime import Runtime
from forkback.agent.state import State
from forkback.agent.threads import in_thread, let_finish, private_loop
from forkback.agent.tools import ToolError
from forkback.backends import undo
from forkback.errors import ConflictError
from forkback.middleware.background.spec import AsyncSpec
from forkback.middleware.forks import merge_back
from forkback.repo.moves import branch_off
from forkback.repo.repo import Branch, core_of
from forkback.runs import local
from forkback.runs.client import Client, Remote
from forkback.runs.desk import Desk
from forkback.runs.runner import Runner, work_here
from forkback.runs.shapes import Run
from forkback.sandbox.protocol import Job
from forkback.trace.conversation import SubagentStarted

# Within a repository, Git would take the paths from its top, and skip the others in silence.
_APPLY = "GIT_DIR=/dev/null git apply --whitespace=nowarn -"


class Parent(NamedTuple):
    """A conversation, with what its tasks inherit. It need not be running."""

    branch: Branch
    state: State
    context: object
    max_steps: int
    added: Sequence[Middleware]

    @classmethod
    def of(cls, runtime: Runtime[Any]) -> "Parent":
        run = runtime._run
        return cls(runtime.branch, run.state, run.context, run.max_steps, run.agent.added)


@dataclass(frozen=True)
class Helper:
    spec: AsyncSpec
    agent: Agent[Any] | None
    """None if it is behind a URL."""

    def client(self, parent: Parent, home: str) -> Client:
        """For the tasks that the branch `home` started."""
        spec, repo, added = self.spec, parent.branch.repo, parent.added
        if self.agent is None:
            return Client(Remote(spec.url or "", spec.token_variable))
        agent = self.agent.with_middleware(*added) if added else self.agent
        started = SubagentStarted(name=spec.name, files=dict(parent.state.files))
        make = partial(branch_off, core_of(repo), parent.branch.head, started, spec.permissions)
        runner = Runner(repo, agent, work=spec._work() or work_here)
        prefix = f"{home[:80]}/{spec.name}/"
        return Client(local.Local(Desk(runner, prefix, make, parent.context, parent.max_steps)))

    def cancel_on_revert(self, runtime: Runtime[Any], run: Run) -> None:
        scope, spec = runtime._bind()[0], self.spec
        if self.agent:
            undo.record(
                scope, cancel_here, workspace=runtime.branch.repo.workspace, name=run.branch
            )
        else:
            undo.record(scope, cancel_there, url=spec.url, variable=spec.token_variable, run=run.id)

    async def merge(self, runtime: Runtime[Any], home: str, run: Run, since: str | None) -> None:
        """Bring in what it changed after `since`, the last of its commits that was merged."""
        if self.agent is None:
            client = self.client(Parent.of(runtime), home)
            return await _apply(runtime, await client.diff(run.id, since, run.head))
        repo = runtime.branch.repo
        folder, head = Folder(repo, self.agent._definition.reducers), repo.resolve(run.head)
        theirs = folder.state_at(head)
        base = folder.state_at(repo.resolve(since or theirs.root))
        try:
            return await merge_back(
                runtime._run.journal, head, run.branch, base.files, theirs.files
            )
        except ConflictError as error:
            raise _unmerged(
                f"It conflicts with changes here in {', '.join(error.paths)}."
            ) from None


async def _apply(runtime: Runtime[Any], patch: bytes) -> None:
    """A server has its own store, so its work comes as a patch."""
    if not patch:
        return
    if runtime._sandbox is None:
        raise _unmerged("A patch from a server needs a sandbox to be applied in.")
    home = runtime._run.journal
    async with home.changing:
        job = Job(_APPLY, stdin=patch, timeout=120)
        done = await in_thread(partial(home.writer.run, job), let_finish)
        await runtime._save(has_lock=True)
    if done.exit_code:
        raise _unmerged(done.text.strip())


def _unmerged(cause: str) -> ToolError:
    return ToolError(f"Nothing was merged. {cause}\nRead its diff, and make the edits yourself.")


def cancel_here(workspace: str, name: str) -> None:
    """Undo a start. Traces name this function and its arguments."""
    local.cancel(workspace, name)


def cancel_there(url: str, variable: str, run: str) -> None:
    """Undo a start on a server. Traces name this function and its arguments."""
    with private_loop() as drive:
        drive(Client(Remote(url, variable)).cancel(run))
