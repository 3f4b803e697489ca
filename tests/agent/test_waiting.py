"""One run's slow work never holds up the event loop that it shares with others.

Each test blocks a thread until a second run has finished on the same loop. If the loop waited for
that thread, the second run could not finish, and the thread would give up.
"""

import asyncio
import threading

import pytest

from forkback import StateBackend, create_deep_agent, wrap_tool_call
from forkback.agent.folds import Folds
from forkback.repo.locks import BranchLocks
from forkback.repo.transaction import Transaction
from forkback.repo.writer import Writer
from forkback.testing import ScriptedModel

WRITE = {"name": "write_file", "args": {"file_path": "a.txt", "content": "kept"}}
SLEEP = {"name": "execute", "args": {"command": "echo kept > a.txt; sleep 100"}}


class Obstacle:
    def __init__(self):
        self.reached, self.lifted = threading.Event(), threading.Event()
        self.gave_up = False

    def before(self, function):
        def blocked(*args, **kwargs):
            self.reached.set()
            self.gave_up |= not self.lifted.wait(20)
            return function(*args, **kwargs)

        return blocked

    async def wait(self):
        assert await asyncio.to_thread(self.reached.wait, 60)

    async def lift_after_another_run(self):
        turns = [{"tool_calls": [WRITE]}] * 5 + [{"text": "Done."}]
        assert (await create_deep_agent(ScriptedModel(turns)).arun("Go.")).output == "Done."
        self.lifted.set()


def start(calls, branch, **arguments):
    model = ScriptedModel([{"tool_calls": calls}, {"text": "Done."}])
    return asyncio.create_task(create_deep_agent(model, **arguments).arun("Go.", branch=branch))


@pytest.mark.asyncio
async def test_a_cancelled_write_is_finished_while_other_runs_go_on(main):
    obstacle = Obstacle()

    class Slow(StateBackend):
        def bind(self, scope):
            files = super().bind(scope)
            files.write = obstacle.before(files.write)
            return files

    run = start([WRITE], main, backend=Slow())
    await obstacle.wait()
    for _ in range(3):  # Further cancels do not cut the wait short.
        run.cancel()
        await asyncio.sleep(0)
    assert not run.done()
    await obstacle.lift_after_another_run()
    await asyncio.wait([run])
    assert run.cancelled() and not obstacle.gave_up
    assert main.head.event.files == {"/a.txt": b"kept"}


@pytest.mark.asyncio
async def test_a_cancelled_command_is_captured_while_other_runs_go_on(main, monkeypatch):
    started, capture = Obstacle(), Obstacle()
    started.lifted.set()
    monkeypatch.setattr(Writer, "run", started.before(Writer.run))
    monkeypatch.setattr(Writer, "settle", capture.before(Writer.settle))
    run = start([SLEEP], main)
    await started.wait()
    run.cancel()
    await capture.wait()
    await capture.lift_after_another_run()
    await asyncio.wait([run])
    assert run.cancelled() and not capture.gave_up
    assert "Interrupted by the user" in main.head.event.message.text


@pytest.mark.asyncio
async def test_a_call_that_begins_during_a_capture_does_not_stop_the_loop(main, monkeypatch):
    capture, begun = Obstacle(), asyncio.Event()
    monkeypatch.setattr(Writer, "settle", capture.before(Writer.settle))

    def look_up() -> str:
        return "Found."

    @wrap_tool_call
    async def late(request, handler):
        if request.name == "look_up":
            await capture.wait()
            begun.set()
        return await handler(request)

    run = start([{"name": "look_up"}, WRITE], main, tools=[look_up], middleware=[late])
    await begun.wait()
    await capture.lift_after_another_run()
    assert (await run).output == "Done." and not capture.gave_up


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("owner", "name"),
    [(BranchLocks, "_try"), (Folds, "state_at"), (Transaction, "append")],
    ids=["the lock", "the history", "a subagent's branch"],
)
async def test_a_run_that_is_slow_to_open_does_not_stop_the_loop(main, monkeypatch, owner, name):
    obstacle, usual = Obstacle(), getattr(owner, name)

    def slow_once(*args):
        monkeypatch.setattr(owner, name, usual)
        return obstacle.before(usual)(*args)

    monkeypatch.setattr(owner, name, slow_once)
    helper = {"name": "a", "description": "b", "system_prompt": "c"}
    helper["model"] = ScriptedModel([{"text": "Found."}])
    task = {"name": "task", "args": {"description": "Look.", "subagent_type": "a"}}
    run = start([task], main, subagents=[helper])
    await obstacle.wait()
    await obstacle.lift_after_another_run()
    assert (await run).output == "Done." and not obstacle.gave_up
