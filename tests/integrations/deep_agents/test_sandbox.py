"""ForkbackSandbox under LangChain's own tests and agent. Only the model is scripted."""

import asyncio
import os
import sys

import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests.integration_tests import SandboxIntegrationTests

from forkback import Permissions, Repo
from forkback.errors import UsageError
from forkback.integrations.deepagents import ForkbackSandbox
from tests.support.files import sh, state

RELATIVE = "It expects relative paths, and the glob of deepagents 0.7 gives absolute ones."
EXPECTED_FAILURES = {
    "test_glob": RELATIVE,
    "test_glob_basic_pattern": RELATIVE,
    "test_glob_hidden_files_explicitly": RELATIVE,
    "test_glob_with_character_class": RELATIVE,
    "test_glob_with_question_mark": RELATIVE,
    "test_glob_with_directories": "It expects folders, and the glob of deepagents 0.7 gives files.",
    "test_write_existing_file_fails": "It expects an error, and deepagents 0.7 overwrites a file.",
}


class TestStandard(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FORKBACK_HOME", str(tmp_path_factory.mktemp("forkback")))
            patch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
            with Repo.open(tmp_path_factory.mktemp("project")) as repo:
                yield ForkbackSandbox(repo.branch("main"))
                repo.stop()

    @pytest.fixture(autouse=True)
    def expect_failure(self, request):
        if reason := EXPECTED_FAILURES.get(request.node.name):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def agent_on(branch, *turns):
    """Each turn is a list of tool names with their arguments."""
    replies = [
        AIMessage("", tool_calls=[{"name": n, "args": a, "id": f"{n}{a}"} for n, a in calls])
        for calls in turns
    ]
    model = Scripted(messages=iter([*replies, AIMessage("done")]))
    return create_deep_agent(model, backend=ForkbackSandbox(branch))


def results(reply) -> list[str]:
    return [message.text for message in reply["messages"] if message.type == "tool"]


def test_their_agent_is_forked_and_reverted(repo, main, workspace):
    untouched, app = state(workspace), f"{workspace}/src/app.py"
    go = {"messages": [{"role": "user", "content": "go"}]}
    edit = {"file_path": app, "old_string": "Hello", "new_string": "Hi"}
    first = agent_on(
        main,
        [("read_file", {"file_path": app}), ("glob", {"pattern": "**/*.py"})],
        [("edit_file", edit)],
        [("execute", {"command": "rm -r src"})],
    ).invoke(go)
    assert "Hello" in results(first)[0]
    assert app in results(first)[1]
    summaries = [step.event.summary() for step in main.log()]
    assert summaries[:-1] == ["$ rm -r src", f"edit_file {app}"]

    retry = repo.fork("main~1", "retry")
    writes = [("write_file", {"file_path": f"{workspace}/{n}", "content": n}) for n in "ab"]
    second = agent_on(retry, writes, [("execute", {"command": "cat a b src/app.py"})])
    assert results(asyncio.run(second.ainvoke(go)))[-1].startswith("abdef greet")
    assert len(retry.log()) == 5
    assert sh(main, "ls") == "README.md\n"

    main.revert("retry~4")
    assert "Hello" in results(agent_on(main, [("read_file", {"file_path": app})]).invoke(go))[0]
    assert state(workspace) == untouched
    assert not repo.replay(retry, verify=True).differs
    assert repo.apply(retry).paths == ("a", "b", "src/app.py")


def test_a_module_in_the_workspace_does_not_break_the_file_tools(main, workspace):
    sh(main, "echo 'raise SystemExit(1)' > json.py")
    assert "Greeter" in ForkbackSandbox(main).read(f"{workspace}/README.md").file_data["content"]


def test_timeouts_cuts_and_refusals_are_told(repo, workspace):
    sandbox = ForkbackSandbox(repo.branch("main", permissions=Permissions(read_only=["src"])))
    slow = sandbox.execute("sleep 60", timeout=1)
    assert (slow.exit_code, "timed out" in slow.output) == (124, True)
    assert sandbox.execute("yes | head -c 2000000", timeout=0).truncated
    [refused] = sandbox.upload_files([(f"{workspace}/src/new", b"")])
    assert refused.error == "permission_denied"
    with pytest.raises(UsageError, match="takes a branch"):
        ForkbackSandbox("main")
