"""Real workers, each with a store of its own, on a real Temporal server."""

import asyncio
import re
import signal
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from forkback import AsyncSubAgent, ForkbackError, Permissions, create_deep_agent
from forkback.errors import ConsentError, UsageError
from forkback.integrations.temporal import TemporalExecutor
from forkback.meta import Assignment, Budget, best_of, rollouts
from forkback.repo.repo import core_of
from forkback.repo.transfer.remote import Remote
from forkback.testing import ScriptedModel
from tests.support import hosted
from tests.support.agents import call, steps
from tests.support.files import sh
from tests.support.programs import needs
from tests.support.served import agent, lines_written
from tests.support.servers import count, start_counter
from tests.support.services import reserved_port, temporal_server, workers
from tests.support.waiting import host_processes, unique_sleep, wait_until

SERVED = ("tests.support.served:agent", "tests.support.served:lines_written")


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with temporal_server(needs("temporal"), tmp_path_factory.mktemp("temporal")) as listening:
        yield listening


@pytest.fixture
def cluster(address, tmp_path):
    """Starts workers on a queue of their own, and gives an executor with them."""
    with ExitStack() as stack:

        def start(url, count, *flags, **options):
            flags = (f"--address={address}", f"--queue={tmp_path.name}", *flags)
            room = Path(tempfile.mkdtemp(dir=tmp_path))
            started = stack.enter_context(workers(room, str(url), *SERVED, *flags, count=count))
            options |= {"address": address, "queue": tmp_path.name}
            return TemporalExecutor(url, *SERVED, **options), started

        yield start


@pytest.fixture
def assign(repo, main, tmp_path):
    def assignment(*lines, name="job", **options):
        options = {"agent": agent, "context": {"folder": str(tmp_path)}} | options
        return Assignment(repo=repo, start=main.head, name=name, prompt="\n".join(lines), **options)

    return assignment


async def until(condition):
    return await asyncio.to_thread(wait_until, condition, 60)


async def visitor(path, machines):
    """The machine that has come to a `visit`."""
    pid = int(await until(lambda: path.exists() and path.read_text()))
    return next(each for each in machines if each.process.pid == pid)


def test_best_of_rollouts_and_budgets_on_two_workers(cluster, repo, main, bucket):
    executor, machines = cluster(bucket, 2, "--parallel=2")
    task = "echo 1 >> lines\necho 2 >> lines"
    tree = rollouts(
        agent, task, branch=main, k=2, at=[0, 1], check="test -s lines", executor=executor
    )
    assert [(each.value, each.attempt.output) for each in tree.leaves] == [(1, "done")] * 4

    search = partial(best_of, agent, task, n=4, check=lines_written, executor=executor)
    for budget in (Budget(steps=7), Budget(tokens=100)):
        found = search(branch=repo.fork(main, f"try{id(budget)}"), budget=budget)
        calls = sum(each.spent.calls for each in found.attempts)
        assert "budget" in {each.status for each in found.attempts}
        assert (budget.calls, budget.usage.cost) == (calls, calls / 4)
        assert calls == 7 if "steps" in budget.left() else calls <= 4
    assert all("Working on" in each.said for each in machines)

    found = search(branch=main, n=1)
    assert found.best.score == 2 and found.best.tools and found.best.spent.tokens == 300
    assert repo.apply(main).paths == ("lines",)
    assert repo.fsck().problems == ()


@pytest.mark.asyncio
async def test_a_worker_that_comes_back_is_fenced(cluster, assign, repo, bucket, tmp_path):
    """A worker is frozen in a step, loses its job, and comes back while the other is at work."""
    executor, machines = cluster(bucket, 2, patience=4)
    for gate in ("first", "second"):
        (tmp_path / f"{gate}.closed").touch()
    lines = ("echo 1 >> lines", "visit first", "visit second", "echo 2 >> lines")
    running = asyncio.create_task(executor.run(assign(*lines, check=lines_written)))
    lost = await visitor(tmp_path / "first", machines)
    lost.process.send_signal(signal.SIGSTOP)
    heir = await visitor(tmp_path / "second", machines)
    assert heir is not lost

    pushed = Remote(bucket, create=False).branch("job")
    before = pushed.read()
    (tmp_path / "first.closed").unlink()
    lost.process.send_signal(signal.SIGCONT)
    lost.process.terminate()
    await until(lambda: lost.process.poll() is not None)
    assert pushed.read() == before
    (tmp_path / "second.closed").unlink()

    attempt = await running
    assert (attempt.status, attempt.score, attempt.spent.calls) == ("done", 2, 5)
    assert [len((tmp_path / each).read_text().split()) for each in ("first", "second")] == [1, 1]
    branch = repo.branch("job")
    assert "Outcome unknown" in steps(branch, "tool")[1].event.message.text
    assert len(steps(branch, "user")) == 1
    assert await executor.run(assign(*lines, check=lines_written)) == attempt


@pytest.mark.asyncio
async def test_a_frozen_worker_wastes_one_more_try_at_most(cluster, assign, folder, tmp_path):
    """Its polls stay open, and are older than those of a worker that comes later."""
    executor, machines = cluster(folder, 1, patience=4)
    (tmp_path / "gate.closed").touch()
    running = asyncio.create_task(executor.run(assign("visit gate")))
    lost = await visitor(tmp_path / "gate", machines)
    lost.process.send_signal(signal.SIGSTOP)
    _, (heir,) = cluster(folder, 1)
    await until(lambda: "Working on" in heir.said)
    lost.process.kill()
    assert (await running).status == "done"
    assert int(re.search(r"try (\d+)", heir.said)[1]) <= 3


@pytest.mark.asyncio
async def test_limits_hold_when_workers_die(cluster, assign, folder, tmp_path):
    executor, machines = cluster(folder, 3, patience=4)
    for gate in ("first", "second"):
        (tmp_path / f"{gate}.closed").touch()
    budget = Budget(steps=10)
    job = assign("visit first", "visit second", "visit third", max_steps=2, budget=budget)
    running = asyncio.create_task(executor.run(job))
    (await visitor(tmp_path / "first", machines)).process.kill()
    (await visitor(tmp_path / "second", machines)).process.terminate()
    attempt = await running
    assert (attempt.status, attempt.spent.calls, budget.calls) == ("limit", 2, 2)
    assert not (tmp_path / "third").exists()


@pytest.mark.asyncio
async def test_a_job_is_steered_cancelled_and_trusted(
    cluster, assign, repo, main, folder, tmp_path
):
    executor, machines = cluster(folder, 1, "--trust", trust=True, yes=True)
    (tmp_path / "gate.closed").touch()
    running = asyncio.create_task(executor.run(assign("visit gate")))
    await visitor(tmp_path / "gate", machines)
    core_of(repo).inbox("job").post("steer", "user")
    await until(lambda: list(folder.glob("inboxes/*/0*")))
    (tmp_path / "gate.closed").unlink()
    assert (await running).output == "done+steer" and repo.branch("job").inbox() == []

    sleep = unique_sleep()
    running = asyncio.create_task(executor.run(assign(f"touch began; {sleep}", name="long")))
    await until(lambda: host_processes(sleep))
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert not host_processes(sleep)
    assert sh(repo.branch("long"), "ls began") == "began\n"

    needs("criu")
    start_counter(main)
    assert count(main, "add") == 1
    await executor.run(assign("curl -s localhost:8000/add", name="live"))
    assert count(repo.branch("live")) == 2


@pytest.mark.asyncio
async def test_what_cannot_go_is_refused(cluster, assign, repo, main, folder):
    executor, _ = cluster(folder, 1)
    with pytest.raises(UsageError, match="by name"):
        await executor.run(assign("true", agent=create_deep_agent(ScriptedModel([]))))
    with pytest.raises(UsageError, match="as JSON"):
        await executor.run(assign("true", context=object()))
    with pytest.raises(UsageError, match="may take 1 MB"):
        await executor.run(assign("x" * 2_000_000))
    with pytest.raises(UsageError, match="already exists"):
        await executor.run(assign("true", name="main"))

    same = {"address": executor._address, "queue": executor._queue}
    with pytest.raises(ForkbackError, match=r"Start every one with .*files:sh"):
        unserved = TemporalExecutor(folder, *SERVED, "tests.support.files:sh", **same)
        await unserved.run(assign("true", check=sh, name="unserved"))

    wide = repo.branch("wide", permissions=Permissions(env=["DEPLOY_KEY"]))
    job = Assignment(repo=repo, start=wide.head, name="wide/1", agent=agent, prompt="true")
    with pytest.raises(UsageError, match="trust=True"):
        await executor.run(job)
    with pytest.raises(ForkbackError, match="worker --trust"):
        await TemporalExecutor(folder, *SERVED, trust=True, **same).run(job)

    sh(main, "echo key > secret.log")
    with pytest.raises(ConsentError, match=r"secret\.log"):
        await executor.run(assign("true"))
    with reserved_port() as port, pytest.raises(ForkbackError, match="Cannot reach Temporal"):
        await TemporalExecutor(folder, *SERVED, address=f"127.0.0.1:{port}").run(assign("true"))
    with pytest.raises(UsageError, match="Cannot load nowhere:agent"):
        TemporalExecutor(folder, "nowhere:agent")


def test_an_async_subagent_works_on_a_worker(cluster, main, tmp_path):
    executor, machines = cluster(tmp_path / "remote", 1)
    worker = AsyncSubAgent(name="far", description="d", agent=agent, executor=executor)
    parent = create_deep_agent(hosted.model, subagents=[worker])

    def say(name, **args):
        context = {"folder": str(tmp_path)}
        return parent.run(hosted.plan(call(name, **args)), branch=main, context=context).output

    (tmp_path / "door.closed").touch()
    say("start_async_task", description="echo 1 >> lines\nvisit door", subagent_type="far")
    visited = wait_until(lambda: (tmp_path / "door").exists() and (tmp_path / "door").read_text())
    assert int(visited) == machines[0].process.pid
    say("update_async_task", task_id="far-1.1", message="hurry")
    (tmp_path / "door.closed").unlink()
    wait_until(lambda: "done+hurry" in say("check_async_task", task_id="far-1.1", merge=True), 60)
    assert sh(main, "cat lines").strip() == "1"
