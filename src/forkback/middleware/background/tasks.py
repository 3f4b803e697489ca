"""The five tools, and the `async_tasks` channel in which they keep what they know."""

import asyncio
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any

from msgspec.structs import replace

from forkback.agent.folds import line_of
from forkback.agent.middleware import Middleware
from forkback.agent.runtime import Pause, Runtime, ToolRuntime
from forkback.agent.tools import ToolError, built_in, from_function
from forkback.errors import ForkbackError
from forkback.middleware.background.helper import Helper, Parent
from forkback.runs.client import Remote
from forkback.runs.local import Local
from forkback.runs.service import RunService
from forkback.runs.shapes import (
    UNFINISHED,
    Answer,
    Approve,
    Fork,
    RefusedError,
    Run,
    Start,
    Steer,
    is_run_id,
)
from forkback.trace.conversation import ModelSaid

CHANNEL = "async_tasks"
MAX_UNFINISHED = 20
_GLANCE = 3
"""The seconds to wait for a status when the model has not asked for that very task."""
_GUIDANCE = """\
start_async_task has a subagent work in the background, on its own copy of the files. Go on with \
other work, or end your turn: do not check again and again. A status that you saw earlier may be \
out of date. Its changes reach you only when you merge them. The types:"""
_ADVICE = {
    "limit": "It reached its step limit. An update lets it go on.",
    "failed": "An update lets it try again.",
    "cancelled": "An update lets it go on.",
}

Task = Mapping[str, Any]


def _merge_tasks(old: dict[str, Task], new: dict[str, Task]) -> dict[str, Task]:
    return old | {key: {**old.get(key, {}), **changes} for key, changes in new.items()}


class AsyncSubagents(Middleware):
    reducers = {CHANNEL: _merge_tasks}  # noqa: RUF012

    def __init__(self, helpers: Sequence[Helper]) -> None:
        self.helpers = {each.spec.name: each for each in helpers}
        self.tools = (
            built_in("delegates")(self.start_async_task),
            built_in("delegates")(self.check_async_task),
            from_function(self.update_async_task),
            from_function(self.cancel_async_task),
            built_in("free")(self.list_async_tasks),
        )

    async def prompt(self, runtime: Runtime[Any]) -> str:
        listed = (f"- {name}: {each.spec.description}" for name, each in self.helpers.items())
        return "\n".join([_GUIDANCE, *listed])

    async def before_agent(self, runtime: Runtime[Any]) -> None:
        """Report news of tasks. Reading a status also resumes a task whose process has gone."""
        for task_id, status in (await self._refresh(runtime)).items():
            if status not in ("running", _tasks(runtime)[task_id]["status"], None):
                runtime.tell(f"The status of the background task {task_id} is now: {status}.")

    async def start_async_task(
        self, runtime: ToolRuntime[Any], description: str, subagent_type: str
    ) -> str:
        """Start a subagent in the background, and get its task id. It knows only `description`."""
        helper, home = self._helper(subagent_type), runtime.branch.name
        if not description.strip():
            raise ToolError("The description is empty. Say what the subagent should do.")
        calls = runtime.run.state.calls
        starts = [key for key, each in calls.items() if each.call.name == "start_async_task"]
        earlier = starts[: starts.index(runtime.tool_call_id)]
        await self._check_room(runtime, earlier)
        client = helper.client(Parent.of(runtime), home)
        run = await client.call(RunService.start, Start(description), _key(runtime))
        helper.cancel_on_revert(runtime, run)
        task_id = f"{subagent_type}-{runtime.turn}.{len(earlier) + 1}"
        facts = {"subagent": subagent_type, "description": description[:200], "home": home}
        _remember(runtime, task_id, **facts, **_owned(runtime, run))
        return f"Started {task_id}."

    async def check_async_task(
        self, runtime: ToolRuntime[Any], task_id: str, diff: bool = False, merge: bool = False
    ) -> str:
        """Get a task's status and result. `diff` shows its changes, and `merge` brings them in."""
        task, client = self._find(runtime, task_id)
        if task.get("dropped"):
            return f"{task_id}: cancelled. {_ADVICE['cancelled']}"
        run = await client.call(RunService.read, task["run"])
        late = _decided_too_late(runtime, task_id, run)
        if run.status == "paused":
            _remember(runtime, task_id, status=run.status)
            run = await self._decide(runtime, task_id, run)
        _remember(runtime, task_id, status=run.status)
        plan = (f"- {todo.get('content')} ({todo.get('status')})" for todo in run.todos)
        lines = [f"{task_id}: {run.status}.", late, run.output, run.error, _ADVICE.get(run.status)]
        lines += plan if run.status == "running" else ()
        if diff:
            patch = await client.call(RunService.diff, run.id, task.get("merged"), run.head)
            lines.append(patch.decode(errors="replace") or "It has no changes to merge.")
        if merge and run.status in UNFINISHED:
            lines.append("Nothing was merged, as it is still at work.")
        elif merge:
            notices = await self._helper(task["subagent"]).merge(
                runtime, task["home"], run, task.get("merged")
            )
            _remember(runtime, task_id, merged=run.head)
            lines += (*notices, "Its changes are merged.")
        return "\n".join(filter(None, lines))

    async def update_async_task(self, runtime: ToolRuntime[Any], task_id: str, message: str) -> str:
        """Send a task a message, which it reads before its next turn. A stopped one goes on."""
        task, client = self._find(runtime, task_id)
        if not message.strip():
            raise ToolError("The message is empty. Say what the subagent should know.")
        if task["owner"] != runtime.branch.name:
            await self._copy(runtime, task_id, message)
            return f"Sent. Another branch started {task_id}, so this one now has its own copy."
        run = await client.call(RunService.steer, task["run"], Steer(message))
        _remember(runtime, task_id, status=run.status)
        return "Sent." + " It waits for approval: check it." * (run.status == "paused")

    async def cancel_async_task(self, runtime: ToolRuntime[Any], task_id: str) -> str:
        """End a task and its processes. What it has done so far can still be merged."""
        task, client = self._find(runtime, task_id)
        is_own = task["owner"] == runtime.branch.name
        run = await client.call(RunService.cancel if is_own else RunService.read, task["run"])
        if run.status in UNFINISHED:
            _remember(runtime, task_id, status="cancelled", dropped=True)
            return f"{task_id}: cancelled here. It goes on for {task['owner']}, which started it."
        _remember(runtime, task_id, status=run.status)
        return f"{task_id}: {run.status}."

    async def list_async_tasks(self, runtime: ToolRuntime[Any]) -> str:
        """List your background tasks, each with its present status."""
        fresh = await self._refresh(runtime)
        rows = (
            f"{key}: {fresh.get(key, task['status']) or 'no answer'}. {task['description']}"
            for key, task in _tasks(runtime).items()
        )
        return "\n".join(rows) or "There are no background tasks."

    async def statuses(self, parent: Parent) -> dict[str, str | None]:
        """The status of each task that was last seen unfinished, or None if it is out of reach."""

        async def ask(task_id: str) -> str | None:
            with suppress(ForkbackError, TimeoutError):
                task, client = self._reach(parent, task_id)
                async with asyncio.timeout(_GLANCE):
                    try:
                        return (await client.call(RunService.read, task["run"])).status
                    except RefusedError as error:
                        return "lost" if error.status == 404 else None
            return None

        tasks = parent.state.values.get(CHANNEL, {})
        ids = [key for key, task in tasks.items() if task["status"] in UNFINISHED]
        return dict(zip(ids, await asyncio.gather(*map(ask, ids)), strict=True))

    async def _refresh(self, runtime: Runtime[Any]) -> dict[str, str | None]:
        statuses = await self.statuses(Parent.of(runtime))
        for task_id, status in statuses.items():
            if status not in (None, _tasks(runtime)[task_id]["status"]):
                _remember(runtime, task_id, status=status)
        return statuses

    async def _check_room(self, runtime: Runtime[Any], earlier: list[str]) -> None:
        calls, tasks = runtime.run.state.calls, _tasks(runtime).values()
        starting = sum(calls[key].result is None for key in earlier)
        busy = sum(task["status"] in UNFINISHED for task in tasks)
        if busy + starting >= MAX_UNFINISHED:
            busy = sum(
                each in (*UNFINISHED, None) for each in (await self._refresh(runtime)).values()
            )
        if busy + starting >= MAX_UNFINISHED:
            raise ToolError(
                f"{MAX_UNFINISHED} tasks are unfinished, which is the limit. Cancel one."
            )

    async def _decide(self, runtime: ToolRuntime[Any], task_id: str, run: Run) -> Run:
        """Pause until a person decides on the task's calls, as no model may approve them."""
        task, client = self._find(runtime, task_id)
        answers = runtime.run.state.calls[runtime.tool_call_id].decisions
        if any(each.id not in answers for each in run.interrupts):
            raise Pause(*(replace(each, subagent=task["subagent"]) for each in run.interrupts))
        if task["owner"] == runtime.branch.name:
            runtime.step.scope.effect = "irreversible"
        elif (run := await self._copy(runtime, task_id, None)).status != "paused":
            return run
        given = {each.id: answers[each.id] for each in run.interrupts}
        decisions = {key: Answer(each.type, each.args, each.message) for key, each in given.items()}
        return await client.call(RunService.approve, run.id, Approve(decisions))

    async def _copy(self, runtime: ToolRuntime[Any], task_id: str, message: str | None) -> Run:
        """Fork the task. A branch shares its origin's tasks only until it would change one."""
        task, client = self._find(runtime, task_id)
        run = await client.call(RunService.fork, task["run"], Fork(prompt=message), _key(runtime))
        self._helper(task["subagent"]).cancel_on_revert(runtime, run)
        _remember(runtime, task_id, **_owned(runtime, run), dropped=False)
        return run

    def _helper(self, name: str) -> Helper:
        if name not in self.helpers:
            known = ", ".join(self.helpers)
            raise ToolError(f"There is no async subagent {name!r}. The types are: {known}.")
        return self.helpers[name]

    def _find(self, runtime: Runtime[Any], task_id: str) -> tuple[Task, Local | Remote]:
        return self._reach(Parent.of(runtime), task_id)

    def _reach(self, parent: Parent, task_id: str) -> tuple[Task, Local | Remote]:
        tasks = parent.state.values.get(CHANNEL, {})
        if not ((task := tasks.get(task_id)) and is_run_id(task["run"])):
            known = ", ".join(tasks) or "none"
            raise ToolError(f"There is no task {task_id!r}. The tasks are: {known}.")
        return task, self._helper(task["subagent"]).client(parent, task["home"])


def _tasks(runtime: Runtime[Any]) -> Mapping[str, Task]:
    tasks: Mapping[str, Task] = runtime.state.get(CHANNEL, {})
    return tasks


def _decided_too_late(runtime: ToolRuntime[Any], task_id: str, run: Run) -> str:
    """Forks share a task, so another of them may have decided on its calls first."""
    waiting = {each.id for each in run.interrupts}
    answers = runtime.run.state.calls[runtime.tool_call_id].answers
    past = [asked.name for asked, _ in answers if asked.subagent and asked.id not in waiting]
    if not past:
        return ""
    text = (
        f"{task_id} no longer waited for a decision on {', '.join(past)}, so it was not used. "
        f"`forkback log {run.branch}` shows what was done."
    )
    warnings.warn(text, stacklevel=1)
    return text


def _remember(runtime: Runtime[Any], task_id: str, **changes: object) -> None:
    runtime.update(**{CHANNEL: {task_id: changes}})


def _owned(runtime: Runtime[Any], run: Run) -> dict[str, str]:
    return {"run": run.id, "branch": run.branch, "status": run.status, "owner": runtime.branch.name}


def _key(runtime: ToolRuntime[Any]) -> str:
    """An idempotency key: it is the same if this call runs again after a crash, and else unique."""
    line = line_of(runtime.branch.repo, runtime.run.conversation.writer.head)
    turn = next(commit for commit in line if isinstance(commit.event, ModelSaid))
    return sha256(f"{runtime.branch.name} {turn.id} {runtime.tool_call_id}".encode()).hexdigest()
