"""One kind of async subagent: how its tasks are reached, merged and taken back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from forkback.agent.agent import Agent
from forkback.agent.middleware import Middleware
from forkback.agent.run import Options
from forkback.agent.runtime import Runtime
from forkback.agent.state import State
from forkback.agent.tools import ToolError
from forkback.backends import undo
from forkback.errors import ConflictError
from forkback.middleware.background.spec import AsyncSpec
from forkback.middleware.forks import merge_back
from forkback.repo.moves import branch_off
from forkback.repo.repo import Branch, core_of
from forkback.runs import local
from forkback.runs.client import Remote
from forkback.runs.runner import Runner, work_here
from forkback.runs.service import RunService
from forkback.runs.shapes import Run
from forkback.sandbox.protocol import Job
from forkback.threads import blocking, to_the_end
from forkback.trace.conversation import SubagentStarted

# Inside a repository, Git would resolve paths from its top, and silently skip some of them.
_APPLY = "GIT_DIR=/dev/null git apply --whitespace=nowarn -"


class Parent(NamedTuple):
    """The conversation that started some tasks, and what they inherit. It need not be running."""

    branch: Branch
    state: State
    options: Options
    added: Sequence[Middleware]

    @classmethod
    def of(cls, runtime: Runtime[Any]) -> "Parent":
        run = runtime.run
        return cls(runtime.branch, run.state, run.options, run.added)


@dataclass(frozen=True)
class Helper:
    spec: AsyncSpec
    agent: Agent[Any] | None
    """None if it is behind a URL."""

    def client(self, parent: Parent, home: str) -> local.Local | Remote:
        """The way to the service that has the tasks which the branch `home` started."""
        spec, repo, added = self.spec, parent.branch.repo, parent.added
        if self.agent is None:
            return Remote(spec.url or "", spec.token_variable)
        agent = self.agent.with_middleware(*added) if added else self.agent
        started = SubagentStarted(name=spec.name, files=dict(parent.state.files))
        make = partial(branch_off, core_of(repo), parent.branch.head, started, spec.permissions)
        runner = Runner(repo, agent, work=spec.work() or work_here)
        prefix = f"{home[:80]}/{spec.name}/"
        context, steps = parent.options.context, parent.options.max_steps
        return local.Local(runner, RunService(runner, prefix, make, context, steps))

    def cancel_on_revert(self, runtime: Runtime[Any], run: Run) -> None:
        scope, spec = runtime.step.scope, self.spec
        if self.agent:
            undo.record(
                scope, cancel_here, workspace=runtime.branch.repo.workspace, name=run.branch
            )
        else:
            undo.record(scope, cancel_there, url=spec.url, variable=spec.token_variable, run=run.id)

    async def merge(
        self, runtime: Runtime[Any], home: str, run: Run, since: str | None
    ) -> tuple[str, ...]:
        """Bring in what it changed after `since`, its last merged commit, and return notices."""
        if self.agent is None:
            client = self.client(Parent.of(runtime), home)
            await _apply(runtime, await client.call(RunService.diff, run.id, since, run.head))
            return ("A server sends no ignored files, and none from outside the workspace.",)
        head = runtime.branch.repo.resolve(run.head)
        try:
            return await merge_back(runtime.run.conversation, head, run.branch, since)
        except ConflictError as error:
            paths = ", ".join(error.paths)
            raise _unmerged(f"It conflicts with changes here in {paths}.") from None


async def _apply(runtime: Runtime[Any], patch: bytes) -> None:
    """A server has its own store, so its work comes as a patch."""
    if not patch:
        return
    if runtime.run.sandbox is None:
        raise _unmerged("A patch from a server needs a sandbox to be applied in.")
    home = runtime.run.conversation
    async with home.changing:
        job = Job(_APPLY, stdin=patch, timeout=120)
        done = await to_the_end(home.writer.run, job)
        await runtime.step.save(has_lock=True)
    if done.exit_code:
        raise _unmerged(done.text.strip())


def _unmerged(cause: str) -> ToolError:
    return ToolError(f"Nothing was merged. {cause}\nRead its diff, and make the edits yourself.")


def cancel_here(workspace: str, name: str) -> None:
    """Undo a start. Stored traces name this function, so it must not move."""
    local.cancel(workspace, name)


def cancel_there(url: str, variable: str, run: str) -> None:
    """Undo a start on a server. Stored traces name this function too."""
    blocking(Remote(url, variable).call)(RunService.cancel, run)
