"""mini-swe-agent's agent and its command, with its own scripted model."""

import json

import pytest
import yaml
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments import get_environment
from minisweagent.models.test_models import DeterministicModel, make_output

from forkback import Repo

CLASS = "forkback.integrations.minisweagent.ForkbackEnvironment"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def outputs(*commands):
    return [make_output("Next.", [{"command": command}], cost=0) for command in commands]


def environment(**options):
    return get_environment({"environment_class": CLASS, **options})


def test_attempts_fork_one_prepared_state(images, trials, monkeypatch):
    monkeypatch.setenv("WANTED", "Hello")
    options = {
        "image": images["root"],
        "setup": "date +%N >/stamp; echo 'END=!' >/profile",
        "interpreter": ["bash", "-c"],
        "env": {"BASH_ENV": "/profile"},
        "forward_env": ["WANTED"],
        "timeout": 1,
    }
    commands = ["echo so far; sleep 100", "echo \0", 'sed -i "s/Helo/$WANTED$END/" greeting']
    first, second = environment(**options), environment(**options)
    model = DeterministicModel(outputs=outputs(*commands, f"{SUBMIT}; cat greeting"))
    agent = DefaultAgent(model, first, system_template="In {{cwd}}.", instance_template="{{task}}")
    assert agent.run("Mend it.") == {"exit_status": "Submitted", "submission": "Hello!\n"}
    said = "".join(message["content"] for message in agent.messages)
    assert all(text in said for text in ("In /app.", "so far", "timed out", "zero byte"))
    assert agent.serialize()["info"]["forkback"]["branch"] == first.branch.name
    assert [step.event.exit_code for step in first.branch.log()[:3]] == [0, 0, 124]

    assert first.branch.read_file("/stamp") == second.branch.read_file("/stamp")
    assert second.execute({"command": f"cat greeting; {SUBMIT}"})["output"].startswith("Helo")
    first.cleanup()
    second.cleanup()
    assert "+Hello!" in trials.diff(first.branch.name).patch.decode()


def test_a_changed_workspace_is_prepared_again_and_a_revision_is_not(workspace):
    def read(**options):
        made = environment(workspace=str(workspace), keep=False, **options)
        return made.execute({"command": "cat built"})["output"]

    assert read(setup="cp README.md built").startswith("# Greeter")
    (workspace / "README.md").write_text("Changed")
    assert read(setup="cp README.md built") == "Changed"
    with Repo.open(workspace) as repo:
        assert [branch.name[:9] for branch in repo.branches()] == ["prepared-"] * 2
        repo.branch("mine").write_file("built", "Mine")
    assert read(revision="mine") == "Mine"
    with pytest.raises(ValueError, match="netwrok"):
        environment(netwrok="none")


def test_the_command_works_in_a_branch_of_the_current_folder(workspace, command, tmp_path):
    model = {"model_class": "deterministic", "outputs": outputs("echo done >README.md", SUBMIT)}
    (config := tmp_path / "scripted.yaml").write_text(yaml.safe_dump({"model": model}))
    command(
        *("mini", "--environment-class", CLASS, "-c", "mini.yaml", "-c", config, "-m", "scripted"),
        *("-t", "Go", "--yolo", "--exit-immediately", "-o", saved := tmp_path / "run.json"),
        cwd=workspace,
        env={"MSWEA_CONFIGURED": "true"},
    )
    assert (workspace / "README.md").read_text().startswith("# Greeter")
    branch = json.loads(saved.read_text())["info"]["forkback"]["branch"]
    command("forkback", "apply", branch, cwd=workspace)
    assert (workspace / "README.md").read_text() == "done\n"
