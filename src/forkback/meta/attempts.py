"""One run of an agent on a fork, and the protocol by which another machine can do the work."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Protocol
from weakref import WeakKeyDictionary

from forkback import Agent, Branch, Commit, Repo
from forkback.agent.middleware import ModelCallRequest, ModelHandler
from forkback.agent.run import MAX_STEPS
from forkback.agent.transcript import describe_error
from forkback.errors import UsageError
from forkback.meta.budget import Budget, BudgetError
from forkback.meta.calling import PARALLEL, validate_branch, validate_count
from forkback.meta.checks import TIMEOUT, Check, score, validate_check
from forkback.meta.forks import side_name
from forkback.meta.ports import competes_for_ports, crowding
from forkback.meta.recording import Spent
from forkback.models.protocol import ToolSchema
from forkback.notices import Notice
from forkback.threads import in_thread, to_the_end
from forkback.trace.messages import AssistantMessage, UserMessage
from forkback.wrap.headless import run_headless

_ERROR_LENGTH = 1000


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """Fork `start` as the branch `name`, run the agent there, and score the result."""

    repo: Repo
    start: Commit
    name: str
    agent: Agent[Any] | tuple[str, ...]
    """An agent, or the words of a command that runs as under `forkback wrap`."""
    prompt: str | None
    check: Check | None = None
    """Without a check, the attempt is not scored."""
    check_timeout: float = TIMEOUT
    max_steps: int = MAX_STEPS
    continued: bool = False
    """Whether others go on from here once it reaches `max_steps`. Then it is not scored."""
    budget: Budget | None = None
    context: object = None

    def __post_init__(self) -> None:
        if not (isinstance(self.repo, Repo) and isinstance(self.start, Commit)):
            raise UsageError("An assignment takes a Repo and a Commit of it, such as branch.head.")
        is_command = isinstance(self.agent, tuple) and {*map(type, self.agent)} == {str}
        if not (is_command or isinstance(self.agent, Agent)):
            raise UsageError(f"{self.agent!r:.80} is no agent. Make one with create_deep_agent().")
        if not (self.prompt is None or (isinstance(self.prompt, str) and self.prompt.strip())):
            raise UsageError("The prompt is a text that says what to do, or None to just go on.")
        if not isinstance(self.budget, Budget | None):
            raise UsageError(f"budget= takes Budget(...), not {self.budget!r:.80}.")
        if self.budget and is_command:
            raise UsageError("A budget cannot limit a command. Use that program's own limits.")
        if self.check is not None:
            validate_check(self.check, self.check_timeout)
        validate_count("max_steps", self.max_steps)


@dataclass(frozen=True)
class Attempt:
    """How an assignment went. It is plain data, so it can come from another machine."""

    branch: str
    status: Literal["done", "paused", "limit", "budget", "failed"]
    output: Any = None
    score: float | None = None
    """None if the run or the check crashed, and then `error` says how."""
    error: str = ""
    check_output: str = ""
    spent: Spent = field(default_factory=Spent)
    notices: tuple[Notice, ...] = ()
    tools: tuple[ToolSchema, ...] = field(default=(), repr=False)
    """The tools that the model was offered."""

    def __str__(self) -> str:
        scored = "not scored" if self.score is None else f"score {self.score:g}"
        return f"{self.status}, {scored}" + (f". {self.error}" if self.error else "")


class Executor(Protocol):
    """Where assignments run. Many are under way at once."""

    async def run(self, assignment: Assignment) -> Attempt:
        """Leave the branch in the assignment's repo with nothing running, after a cancel too."""


class LocalExecutor:
    """Runs assignments in this process, up to `parallel` at a time."""

    def __init__(self, parallel: int = PARALLEL) -> None:
        validate_count("parallel", parallel)
        self._parallel = parallel
        self._slots = WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]()

    async def run(self, assignment: Assignment) -> Attempt:
        loop = asyncio.get_running_loop()
        async with self._slots.setdefault(loop, asyncio.Semaphore(self._parallel)):
            return await perform(assignment, run_agent)


def default_executor(repo: Repo, start: Commit) -> Executor:
    return LocalExecutor(1 if competes_for_ports(repo, start) else PARALLEL)


def validate_executor(executor: object) -> None:
    is_one = callable(getattr(executor, "run", None)) and not isinstance(executor, type)
    if not (executor is None or is_one):
        raise UsageError(f"executor= takes one such as LocalExecutor(), not {executor!r:.80}.")


def assign(
    branch: Branch,
    purpose: str,
    agent: Agent[Any] | tuple[str, ...],
    prompt: str | None,
    check: Check,
    check_timeout: float,
    max_steps: int,
    budget: Budget | None,
    context: object,
) -> Assignment:
    """The arguments that every search takes, checked, as work from a branch's head."""
    validate_branch(branch)
    validate_check(check, check_timeout)
    return Assignment(
        repo=branch.repo,
        start=branch.head,
        name=side_name(branch, purpose),
        agent=agent,
        prompt=prompt,
        check=check,
        check_timeout=check_timeout,
        max_steps=max_steps,
        budget=budget,
        context=context,
    )


async def dispatch(executor: Executor, assignment: Assignment) -> Attempt:
    """Report a failure of the executor as a failed attempt, so that the others can go on."""
    try:
        return await executor.run(assignment)
    except Exception as error:
        return Attempt(assignment.name, "failed", error=describe_error(error))


Work = Callable[[Assignment, Agent[Any], Branch], Coroutine[Any, Any, Attempt]]


async def run_agent(
    assignment: Assignment, agent: Agent[Any], branch: Branch, said: UserMessage | None = None
) -> Attempt:
    """`said` takes the place of the assignment's prompt."""
    prompt, context = said or assignment.prompt, assignment.context
    result = await agent.arun(
        prompt, branch=branch, context=context, max_steps=assignment.max_steps
    )
    return Attempt(branch.name, result.status, result.output, notices=result.notices)


async def perform(assignment: Assignment, work: Work) -> Attempt:
    """Fork, work, park the processes, score, and record how it went."""
    repo, name = assignment.repo, assignment.name
    try:
        branch = await to_the_end(repo.fork, assignment.start, name, logged=False)
        attempt = await _metered(assignment, branch, work)
        crowded = await crowding(branch)
    finally:
        with suppress(UsageError):  # The fork may have failed, leaving no branch.
            parked = await to_the_end(repo.stop, name)
    attempt = replace(attempt, notices=branch.notices + attempt.notices + crowded + parked.notices)
    goes_on = assignment.continued and attempt.status == "limit"
    if assignment.check is not None and attempt.status != "failed" and not goes_on:
        attempt = await scored(
            attempt, repo, branch.head, assignment.check, assignment.check_timeout
        )
    facts = {"status": attempt.status, "score": attempt.score, "check": attempt.check_output}
    await to_the_end(branch.note, str(attempt), by="attempt", data=facts)
    return attempt


async def scored(
    attempt: Attempt, repo: Repo, commit: Commit, check: Check, timeout: float
) -> Attempt:
    try:
        got = await score(repo, commit, check, timeout)
    except Exception as error:
        return replace(attempt, error=f"The check crashed: {describe_error(error)}")
    notices = tuple(dict.fromkeys(attempt.notices + got.notices))
    return replace(attempt, score=got.value, check_output=got.output, notices=notices)


async def _metered(assignment: Assignment, branch: Branch, work: Work) -> Attempt:
    meter, began = _Meter(), time.monotonic()
    try:
        if isinstance(assignment.agent, tuple):
            attempt = await _run_command(assignment.agent, assignment.prompt, branch)
        else:
            agent = assignment.agent.with_middleware(*filter(None, [assignment.budget, meter]))
            attempt = await work(assignment, agent, branch)
    except BudgetError as error:
        attempt = Attempt(branch.name, "budget", error=str(error))
    except Exception as error:
        attempt = Attempt(branch.name, "failed", error=describe_error(error))
    spent = Spent(meter.calls, meter.usage, time.monotonic() - began)
    return replace(attempt, spent=spent, tools=meter.offered)


async def _run_command(command: tuple[str, ...], prompt: str | None, branch: Branch) -> Attempt:
    stop = threading.Event()
    run = partial(run_headless, command, branch, prompt, stop)
    status, text, notices = await in_thread(run, on_cancel=stop.set)
    if status:
        error = f"{command[0]} exited with {status}: {text[-_ERROR_LENGTH:]}"
        return Attempt(branch.name, "failed", error=error, notices=notices)
    return Attempt(branch.name, "done", text, notices=notices)


class _Meter(Budget):
    """A budget with no limit, which counts what one attempt spends."""

    offered: tuple[ToolSchema, ...] = ()

    async def wrap_model_request(
        self, request: ModelCallRequest, handler: ModelHandler
    ) -> AssistantMessage:
        self.offered = self.offered or tuple(request.tools)
        return await super().wrap_model_request(request, handler)
