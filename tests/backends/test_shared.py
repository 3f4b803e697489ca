"""The two lifecycles: a sandbox for each conversation, and one for an assistant."""

import asyncio

import pytest

from forkback import ForkbackError, SharedBackend, create_deep_agent
from tests.support.agents import DONE, Recording, results, steps, use
from tests.support.files import sh
from tests.support.waiting import host_processes, unique_sleep, wait_until


def assistant(home, *turns):
    return create_deep_agent(Recording(*turns, DONE), backend=SharedBackend(home))


def test_a_conversation_s_own_sandbox_ends_with_it_even_after_an_error(repo):
    sleep = unique_sleep()
    agent = create_deep_agent(Recording(use("execute", command=f"touch note; {sleep} &")))
    with pytest.raises(ForkbackError), repo.branch("ticket") as ticket:
        agent.run("go", branch=ticket)
    wait_until(lambda: not host_processes(sleep))
    assert repo.apply(ticket).paths == ("note",)


def test_conversations_share_an_assistant_s_sandbox_and_not_their_messages(repo, main):
    agent = assistant(main, use("execute", command="echo visit >> visits"))

    async def two_at_once():
        return await asyncio.gather(agent.arun("one"), agent.arun("two", branch=repo.branch("two")))

    assert [len(done.messages) for done in asyncio.run(two_at_once())] == [4, 4]
    assert steps(repo.branch("two"), "tool")[0].event.effect == "irreversible"
    third = assistant(
        main,
        use("edit_file", file_path="README.md", old_string="hello", new_string="visit"),
        use("grep", pattern="visit", output_mode="count"),
        use("delete", file_path="visits"),
        use("glob", pattern="*.md"),
        use("ls"),
    ).run("three")
    _, found, _, globbed, listed = results(third)
    assert (found.count(":1"), found.count(":2")) == (1, 1)
    assert ("README.md" in globbed, "visits" in listed) == (True, False)
    main.revert("main~2")
    assert sh(main, "cat visits") == "visit\nvisit\n"


def test_cancelling_a_conversation_ends_its_command(main):
    sleep = unique_sleep()

    async def cancel():
        run = asyncio.create_task(assistant(main, use("execute", command=sleep)).arun("go"))
        await asyncio.to_thread(wait_until, lambda: host_processes(sleep))
        run.cancel()
        await asyncio.wait([run])

    asyncio.run(cancel())
    assert sh(main, "echo free") == "free\n"
    assert not host_processes(sleep)


def test_misuse_is_refused(main):
    with pytest.raises(ForkbackError, match="takes a branch"):
        SharedBackend("main")
    with pytest.raises(ForkbackError, match="is the shared branch"):
        assistant(main, use("ls")).run("go", branch=main)
