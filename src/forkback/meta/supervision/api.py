"""`supervise`: its options and its result."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import get_args

from forkback import Agent, Branch
from forkback.agent.run import MAX_STEPS
from forkback.errors import UsageError
from forkback.meta.budget import Budget
from forkback.meta.calling import validate_count, validate_seconds
from forkback.meta.supervision.coordinator import Coordinator, Policy, Supervisor, Tasks
from forkback.meta.supervision.runner import Team
from forkback.meta.supervision.worker import Worker
from forkback.notices import Notices
from forkback.threads import blocking

_NAME = re.compile(r"\w[\w.-]{0,49}")


@dataclass(frozen=True)
class Supervision:
    workers: Mapping[str, Worker]
    decisions: Branch
    """Its log holds every decision, and the conversation of a supervisor that is an agent."""
    notices: Notices = ()
    """What the merges left out, as when two workers changed one line outside the workspace."""


async def asupervise(
    workers: Tasks,
    supervisor: Supervisor,
    *,
    branch: Branch,
    skip: Collection[str] = (),
    timeout: float = 120,
    on_failure: Policy = "stop",
    budget: Budget | None = None,
    max_steps: int = MAX_STEPS,
    context: object = None,
) -> Supervision:
    """Run each `name: (agent, task)` on a fork of `branch`, and merge into it what gets done.

    Calls of the tools in `skip` do not wait for the supervisor.
    `on_failure` says what happens when the supervisor raises or takes over `timeout` seconds.
    """
    _check(workers, supervisor, branch)
    if on_failure not in get_args(Policy):
        raise UsageError(f'on_failure is "stop", "deny" or "allow", not {on_failure!r:.80}.')
    validate_seconds("timeout", timeout)
    validate_count("max_steps", max_steps)
    if isinstance(skip, str) or not isinstance(skip, Collection):
        raise UsageError(f'skip is a list of tools, like ["read_file"], not {skip!r:.80}.')
    limits = [] if budget is None else [budget]
    if isinstance(supervisor, Agent):
        supervisor = supervisor.with_middleware(*limits)
    agents = {
        name: (agent.with_middleware(*limits), task) for name, (agent, task) in workers.items()
    }
    team = Team(branch.head, max_steps, frozenset(skip), context)
    coordinator = Coordinator(team, branch, supervisor, timeout, on_failure)
    await coordinator.run(agents)
    return Supervision(team.workers, coordinator.decisions, coordinator.notices)


supervise = blocking(asupervise)


def _check(workers: Tasks, supervisor: Supervisor, branch: Branch) -> None:
    if not (isinstance(branch, Branch) and branch.repo.workspace):
        raise UsageError(f"branch= takes a branch of Repo.open(path), not {branch!r:.80}.")
    if not (isinstance(supervisor, Agent) or callable(supervisor)):
        raise UsageError(f"A supervisor is a function or an agent, not {supervisor!r:.80}.")
    if not (isinstance(workers, Mapping) and workers):
        raise UsageError(f'workers is like {{"name": (agent, "task")}}, not {workers!r:.80}.')
    for name, given in workers.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise UsageError(f"Worker {name!r:.80} needs a name of up to 50 letters and digits.")
        match given:
            case (Agent(), str(task)) if task.strip():
                pass
            case _:
                raise UsageError(f'Worker {name!r} must be (agent, "task"), not {given!r:.80}.')
