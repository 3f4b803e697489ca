"""What an executor and a worker tell each other."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import msgspec

from forkback.agent.agent import Agent
from forkback.agent.loading import load_named
from forkback.errors import UsageError
from forkback.integrations.temporal.shared_budget import Allowance
from forkback.meta.attempts import Attempt
from forkback.meta.recording import Spent
from forkback.notices import unpack
from forkback.repo.transfer.remote import Ref, Register, Remote
from forkback.trace.events import Record
from forkback.trace.inbox import Posted


class Job(Record, frozen=True, kw_only=True):
    """An assignment as plain data. Temporal carries it."""

    start: Ref
    """The commit to start from, under the name of the branch to make."""
    agent: str
    prompt: str | None
    check: str | None
    check_is_function: bool
    check_timeout: float
    max_steps: int
    continued: bool
    context: Any
    allowance: Allowance | None
    memory: bool
    """Whether to push the memory of processes at the end."""

    @property
    def name(self) -> str:
        return self.start.name

    @property
    def digest(self) -> str:
        """The same for an assignment that is given again, as after a restart of its owner."""
        task = (self.name, self.start.head, self.agent, self.prompt, self.check, self.max_steps)
        return sha256(msgspec.msgpack.encode(task)).hexdigest()[:16]


class Progress(Record, frozen=True):
    """It is pushed with the branch's head, so the two always agree."""

    job: str
    fence: tuple[float, int] = (0, 0)
    """When Temporal scheduled the job, and which try this is. The highest owns the branch."""
    prompted: bool = False
    spent: Spent = msgspec.field(default_factory=Spent)
    read: frozenset[bytes] = frozenset()
    """The keys of the posted messages that are in the trace."""
    attempt: Attempt | None = None
    """It is set once the job has ended. The output is left out, as the trace has it."""


def progress_of(job: Job, ref: Ref) -> Progress:
    try:
        progress = msgspec.msgpack.decode(ref.progress, type=Progress, dec_hook=unpack)
    except ValueError:
        progress = None
    if progress is None or (progress.job, ref.name) != (job.digest, job.name):
        raise UsageError(f"The remote has another branch named {job.name}. Choose a new name.")
    return progress


def mailbox(remote: Remote, job: Job) -> Register[dict[bytes, Posted]]:
    """A copy of the branch's inbox at the executor."""
    return remote.register("inboxes", job.digest, dict[bytes, Posted])


def load(references: Sequence[str]) -> dict[str, Any]:
    """The agents and checks that are named as `module:name`."""
    loaded = {reference: _load(reference) for reference in references}
    if not any(isinstance(each, Agent) for each in loaded.values()):
        raise UsageError("Name at least one agent as MODULE:NAME, such as my_app:agent.")
    return loaded


def _load(reference: object) -> object:
    found = load_named(reference)
    if not (isinstance(found, Agent) or callable(found)):
        raise UsageError(f"{reference} is neither an agent nor a function that checks a branch.")
    return found
