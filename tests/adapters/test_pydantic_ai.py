"""pydantic-ai's own checks of a workspace, and an agent that works in one."""

import asyncio

import pytest
from pydantic_ai import Agent, ModelResponse, RunContext, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import Workspace, WorkspaceOutputLimitError, WorkspaceRef
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from forkback import Repo
from forkback.integrations.pydantic_ai import ForkbackWorkspace, ForkbackWorkspaceBackend
from tests.support.images import has_real_users


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def origin(trials, images):
    """Its user is not root, so that the checks of permissions apply."""
    return trials.branch("task", image=images["nobody"])


class TestConformance(WorkspaceBackendSuite):
    @pytest.fixture
    def backend(self, origin):
        return ForkbackWorkspaceBackend(origin)

    @pytest.fixture
    def filesystem_honors_shell_permissions(self):
        return has_real_users()

    @pytest.fixture
    def fresh_backend(self, origin):
        return lambda: ForkbackWorkspaceBackend(origin)

    @pytest.fixture
    def attach_backend(self, origin):
        return lambda ref: ForkbackWorkspaceBackend(origin, ref)

    @pytest.fixture
    def destroy_environment(self, origin):
        return lambda backend: asyncio.to_thread(origin.repo.discard, backend.ref.id)


@pytest.mark.anyio
async def test_output_is_whole_or_refused_and_reads_make_no_step(origin):
    workspace = Workspace(
        ForkbackWorkspaceBackend(origin, WorkspaceRef(provider="forkback", id="task"))
    )
    assert (await workspace.run(["seq", "500000"])).stdout.split() == [
        str(number) for number in range(1, 500_001)
    ]
    with pytest.raises(WorkspaceOutputLimitError):
        await workspace.run(["yes"])
    await workspace.run("chmod +x greeting", shell=True)
    await workspace.copy("greeting", "it's a copy")
    await workspace.move("it's a copy", "deep/moved")
    assert (await workspace.run(["test", "-x", "deep/moved"])).exit_code == 0
    head = origin.head
    assert [entry.name for entry in await workspace.list_dir(".")] == ["deep", "greeting"]
    assert await workspace.read_text("deep/moved") == "Helo\n" and origin.head == head


@pytest.mark.parametrize("driver", [None, "portable"])
def test_a_conversation_comes_back_to_its_own_fork(workspace, driver):
    with Repo.open(workspace, driver=driver) as repo:
        main = repo.branch("main")
        main.exec('ln -s "$PWD/src" link')
        capability = ForkbackWorkspace(main)
        agent = Agent(_calling("count"), capabilities=[capability])

        @agent.tool
        async def count(ctx: RunContext) -> str:
            assert await ctx.workspace.realpath("link/new") == f"{repo.workspace}/src/new"
            return (await ctx.workspace.run("printf x >>tally; cat tally", shell=True)).stdout

        first = agent.run_sync("Go")
        other = agent.run_sync("Go")
        second = agent.run_sync("Again", message_history=first.all_messages())
        assert first.output == other.output == "x" and second.output == "xx"
        assert len(repo.branches()) == 3 and "tally" not in repo.diff(main).paths
        assert not capability.get_workspace(None, ref=WorkspaceRef(provider="forkback", id="main"))


def _calling(tool):
    def answer(messages, _):
        last = messages[-1].parts[-1]
        part = TextPart(last.content) if last.part_kind == "tool-return" else ToolCallPart(tool)
        return ModelResponse([part])

    return FunctionModel(answer)
