"""`forkback mcp`, with the official Python SDK as its client."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters, stdio_client

from forkback.repo.repo import writer_of
from tests.support.waiting import host_processes, unique_sleep, wait_until

pytestmark = pytest.mark.asyncio


@asynccontextmanager
async def served(workspace, *flags):
    command = str(Path(sys.executable).with_name("forkback"))
    program = StdioServerParameters(
        command=command, args=["mcp", *flags], cwd=workspace, env=dict(os.environ)
    )
    async with Client(stdio_client(program)) as client:

        async def call(tool, /, fails=False, **args):
            result = await client.call_tool(tool, args)
            assert bool(result.is_error) == fails, result
            return result.content[0].text

        call.client = client
        yield call


async def test_an_agent_works_reversibly(workspace, repo):
    async with served(workspace, "-b", "work") as call:
        tools = {each.name: each for each in (await call.client.list_tools()).tools}
        assert tools["revert"].input_schema["properties"].keys() == {"to", "branch"}
        assert tools["diff"].annotations.read_only_hint
        assert not tools["execute"].annotations.read_only_hint
        assert repo.branches() == []

        await call("edit_file", file_path="README.md", old_string="hello", new_string="hi")
        good = (await call("log", limit=1)).split()[0]
        await call("execute", command="rm -r src")
        assert "+Says hi." not in await call("diff", since=good)
        assert "src/app.py" not in await call("diff", path="README.md")

        assert 'branch="work/try"' in await call("fork", name="try", at=good)
        await call("write_file", file_path="only.txt", content="x", branch="work/try")
        assert "app.py" in await call("ls", path="src", branch="try")
        await call("read_file", file_path="only.txt", fails=True)

        left = (await call("revert", to=good)).split()[-4]
        assert "greet" in await call("read_file", file_path="src/app.py")
        await call("revert", to=left)
        await call("ls", path="src", fails=True)
        await call("revert", to=good)

        (workspace / "mine.txt").write_text("by the user")
        assert "mine.txt" in await call("sync")
        together = [call("execute", command=f"echo {n} >> count; cat mine.txt") for n in range(4)]
        assert await asyncio.gather(*together) == ["by the user"] * 4
        assert "hello" in (workspace / "README.md").read_text()
        assert repo.apply("work").paths == ("README.md", "count")
    assert len((workspace / "count").read_text().split()) == 4
    assert not repo.fsck().problems


async def test_bad_calls_are_told_and_a_cancel_ends_the_command(workspace, main):
    (workspace / "later.txt").write_text("x")
    async with served(workspace) as call:
        assert "lacks the user's edits to later.txt" in await call("ls")
        assert "no tool 'apply'" in await call("apply", fails=True)
        assert "file_path" in await call("read_file", fails=True)
        assert "limit" in await call("log", limit=0, fails=True)
        assert "Unknown revision" in await call("revert", to="nowhere", fails=True)
        assert "name of a fork" in await call("ls", branch=3, fails=True)
        assert "Too large to show" in await call("execute", command="seq 50000 | tee long")
        assert "No room for long" in await call("diff")
        with writer_of(main):
            assert "already has a writer" in await call("ls", fails=True)

        sleep = unique_sleep()
        slow = asyncio.create_task(call("execute", command=f"touch begun; {sleep}"))
        await asyncio.to_thread(wait_until, lambda: host_processes(sleep))
        slow.cancel()
        assert "begun" in await call("ls")
        assert not host_processes(sleep)


async def test_no_fork_revert_or_diff_gets_round_the_flags(workspace, repo, main):
    wide = main.head.id
    main.exec("echo 'the secret' >> README.md")
    repo.fork(main, "main/older")
    repo.fork(main, "users")
    async with served(workspace, "--read-only", "src", "--hide", "README.md") as call:
        assert "secret" not in await call("diff")
        await call("fork", name="early", at=wide)
        await call("revert", to=wide)
        for branch in ("main", "main/early", "main/older"):
            await call("execute", command="touch src/new", branch=branch, fails=True)
            await call("execute", command="touch new", branch=branch)
        assert "no branch 'users'" in await call("ls", branch="users", fails=True)
