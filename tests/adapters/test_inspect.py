"""Inspect's own checks of a sandbox, and evaluations that run in one."""

import pytest
import pytest_asyncio
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, text_editor
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check

from forkback import ForkbackError
from forkback.integrations.inspect_ai import ForkbackSandbox, TrialOptions
from tests.support.images import has_real_users

NEED_A_REFUSAL = {
    "test_read_file_not_allowed",
    "test_write_text_file_without_permissions",
    "test_write_binary_file_without_permissions",
}
"""Root is refused no file, so these run as another user."""
NEED_TWO_USERS = {"test_read_file_as_user", "test_write_file_as_user"}


@pytest_asyncio.fixture
async def start():
    started = []

    async def start(config):
        started.append(await ForkbackSandbox.sample_init("check", config, {}))
        return started[-1]["default"]

    yield start
    for sandboxes in started:
        await ForkbackSandbox.sample_cleanup("check", None, sandboxes, False)


@pytest.mark.asyncio
@pytest.mark.parametrize("check", self_check.__all__)
async def test_self_check(start, images, check):
    if check in NEED_A_REFUSAL | NEED_TWO_USERS and not has_real_users():
        pytest.skip("without root or subordinate ids, no user is kept from a file")
    sandbox = await start(images["nobody" if check in NEED_A_REFUSAL else "root"])
    await getattr(self_check, check)(sandbox)


@pytest.mark.asyncio
@pytest.mark.skipif(has_real_users(), reason="this is for a branch with one real user")
async def test_permissions_that_cannot_be_enforced_are_refused(start, images):
    sandbox = await start(images["root"])
    with pytest.raises(SandboxUserUnsupportedError, match="one real user"):
        await sandbox.read_file("/etc/shadow", user="nobody")


@pytest.mark.asyncio
async def test_long_commands_and_output_work_for_any_user(start, images):
    sandbox = await start(images["nobody"])
    await self_check.test_exec_large_command(sandbox)
    done = await sandbox.exec(["sh", "-c", "seq 2000000; id -un"])
    assert len(done.stdout) == 10 << 20 and done.stdout.endswith("\n2000000\nnobody\n")
    assert len(sandbox.branch.head.event.output) < 1.1 * (1 << 20)
    with pytest.raises(SandboxUserUnsupportedError, match="stranger"):
        await sandbox.read_file("greeting", user="stranger")


@pytest.mark.asyncio
async def test_what_cannot_start_says_why(start, images):
    with pytest.raises(ForkbackError, match="no Compose file"):
        await start("compose.yaml")
    with pytest.raises(ForkbackError, match=r"(?s)exited with 3.*prepared-check.*no luck"):
        await start(TrialOptions(image=images["root"], setup="echo no luck; exit 3"))
    with pytest.raises(ValueError, match="prepared already"):
        TrialOptions(image="debian", revision="main")


def scripted(*calls):
    """A model that makes these calls in every sample, and then repeats the last result."""

    def answer(messages, *_):
        results = [message for message in messages if message.role == "tool"]
        if len(results) == len(calls):
            output = ModelOutput.from_content("mockllm/model", results[-1].text)
        else:
            output = ModelOutput.for_tool_call("mockllm/model", *calls[len(results)])
        output.usage = ModelUsage()  # Without one, Inspect may download a tokenizer.
        return output

    return get_model("mockllm/model", custom_outputs=answer)


def test_samples_fork_one_prepared_state_with_its_processes(images, trials, tmp_path):
    counter = "mkfifo /ask /tell; n=0; while read -r _ </ask; do n=$((n+1)); echo $n >/tell; done"
    count = "echo >/ask; cat /tell"
    setup = f"({counter}) & until [ -e /tell ]; do sleep 0.02; done; {count}"
    edit = {"command": "str_replace", "path": "/app/greeting", "old_str": "Helo", "new_str": "Hi"}
    task = Task(
        dataset=[Sample("Go", target="2\nHi\ngiven", files={"note": "given"})],
        solver=[use_tools(bash(timeout=30), text_editor()), generate()],
        scorer=includes(),
        sandbox=("forkback", TrialOptions(image=images["root"], setup=setup)),
        epochs=3,
        name="count",
    )
    last = f"{count}; cat greeting note"
    model = scripted(
        ("bash", {"command": "echo \0"}), ("text_editor", edit), ("bash", {"command": last})
    )
    (log,) = eval(task, model, log_dir=str(tmp_path), display="none")
    assert log.status == "success", log.error
    log = read_eval_log(log.location)
    assert [sample.scores["includes"].value for sample in log.samples] == ["C"] * 3
    assert log.eval.sandbox.config.setup == setup

    (prepared,) = (each for each in trials.branches() if each.name.startswith("prepared-"))
    for sample in log.samples:
        (place,) = (event.data for event in sample.events if event.event == "info")
        branch = trials.branch(place["branch"])
        assert prepared.head in branch.log() and branch.permissions.hosts == ()
        assert any(last in getattr(step.event, "command", "") for step in branch.log())
    assert branch.exec(count).output == "3\n"


def test_the_command_finds_the_sandbox_by_its_name(images, trials, command, tmp_path):
    (tmp_path / "task.py").write_text(
        "from inspect_ai import Task, task\n"
        "from inspect_ai.dataset import Sample\n"
        "@task\n"
        "def mine():\n"
        "    return Task([Sample('Go', setup='#!/bin/sh\\ntouch was-here')])\n"
    )
    sandbox = f"forkback:{images['root']}"
    command("inspect", "eval", "task.py", "--model", "mockllm/model", "--sandbox", sandbox)
    (branch,) = (each for each in trials.branches() if each.name.startswith("mine-"))
    assert list(trials.diff(branch).paths) == ["was-here"]
