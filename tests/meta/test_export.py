import io
import json
import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from forkback import ContextLimits, ForkbackError, create_deep_agent
from forkback.meta import export, rollouts
from forkback.testing import ScriptedModel
from forkback.trace.messages import Image, Usage
from tests.support.agents import DONE, Recording, call, turn, use
from tests.support.programs import needs


class Priced(Recording):
    async def respond(self, request, on_text):
        return replace(await super().respond(request, on_text), usage=Usage(90, 10, 50, cost=0.25))


def photo() -> Image:
    return Image("image/png", b"pixels")


@pytest.fixture
def run(main):
    """With a subagent, an image, broken arguments, a command, a note and a pause."""
    helper = {"name": "helper", "description": "d", "system_prompt": "p"}
    calls = call("task", description="x", subagent_type="helper"), call("photo")
    model = Priced(turn(*calls, {"name": "ls", "args": '{"pa'}), DONE, use("delete", file_path="a"))
    team = [helper | {"model": Priced(use("execute", command="touch a"), DONE)}]
    agent = create_deep_agent(model, [photo], subagents=team, interrupt_on=["delete"])
    agent.run("Größe?", branch=main)
    main.exec("echo by hand")
    main.note("remark")
    agent.run("Tidy up", branch=main)


def harbor_accepts(path) -> bool:
    validator = [sys.executable, "-m", "harbor.utils.trajectory_validator", path]
    done = subprocess.run(validator, env=os.environ | {"PYTHONPATH": needs("harbor")})
    return done.returncode == 0


def test_harbors_own_validator_accepts_it(run, cli, tmp_path):
    saved, piped = tmp_path / "run.json", tmp_path / "piped.json"
    cli("export", "main", "-o", saved)
    piped.write_text(cli("export", "main").stdout)
    assert harbor_accepts(saved) and harbor_accepts(piped)
    assert "image/png was left out" in piped.read_text()
    (image,) = (tmp_path / "run-images").iterdir()
    assert image.read_bytes() == b"pixels"
    image.unlink()
    assert not harbor_accepts(saved)


def test_atif_holds_the_whole_run(run, cli):
    document = json.loads(cli("export", "main").stdout)
    kinds = " ".join(step["extra"]["type"] for step in document["steps"])
    assert kinds == "start system_prompt user model model exec note user model pause"
    prompt, acted = document["steps"][2:4]
    assert prompt["message"] == "Größe?" and acted["metrics"]["cached_tokens"] == 50
    assert acted["tool_calls"][2]["extra"] == {"raw": '{"pa'}
    results = {each["source_call_id"]: each for each in acted["observation"]["results"]}
    (subagent,) = document["subagent_trajectories"]
    (reference,) = results["call_0_0"]["subagent_trajectory_ref"]
    assert len(results) == 3 and reference["trajectory_id"] == subagent["trajectory_id"]
    assert document["final_metrics"]["total_cost_usd"] == 5 * 0.25


def test_any_run_can_be_json_lines(run, cli, tmp_path):
    cli("export", "main", "-o", tmp_path / "run.jsonl")
    turns = [json.loads(line) for line in (tmp_path / "run.jsonl").read_bytes().splitlines()]
    assert [(each["turn"], each["advantage"]) for each in turns] == [(n, None) for n in range(3)]
    assert turns[1]["prompt"][4]["content"][0]["image_url"]["url"].endswith("base64,cGl4ZWxz")


def test_after_a_summary_both_formats_give_what_the_model_was_sent(repo, main, tmp_path):
    def script(messages):
        if "Call no tool now" in messages[-1].text:
            return {"text": "The gist."}
        if "The gist." in messages[0].text:
            return DONE
        return use("execute", command=f"seq {len(messages)}000 {len(messages)}300")

    model = Recording(script)
    agent = create_deep_agent(model, context_limits=ContextLimits(window=4000))
    agent.run("Count", branch=main)
    sent = model.requests[-1]
    summary, *kept = (each.text for each in sent.messages)
    assert "The gist." in summary and kept

    export(repo, main, tmp_path / "run.jsonl")
    last = json.loads((tmp_path / "run.jsonl").read_bytes().splitlines()[-1])
    assert [each["content"] for each in last["prompt"]] == [sent.system, summary, *kept]

    export(repo, main, tmp_path / "run.json")
    steps = json.loads((tmp_path / "run.json").read_text())["steps"]
    boundary, system, answer = steps[-3:]
    assert boundary["extra"]["context_management"]["boundary"] == "replace"
    context = [each["content"] for each in boundary["observation"]["results"]]
    assert (context[0], context[-1], system["message"]) == (summary, kept[-1], sent.system)
    assert "execute" in context[-2] and answer["message"] == "done"
    assert harbor_accepts(tmp_path / "run.json")


def test_a_tree_that_lost_a_branch_overwrites_nothing(repo, main, tmp_path):
    agent = create_deep_agent(ScriptedModel([DONE]))
    tree = rollouts(agent, "go", branch=main, k=2, check="true")
    repo.discard(tree.leaves[-1].attempt.branch, logged=False)
    repo.gc(keep_days=0)
    (tmp_path / "old.jsonl").write_text("kept")
    with pytest.raises(ForkbackError, match=r"rollouts-\w+/2"):
        export(repo, tree.branch, tmp_path / "old.jsonl")
    assert (tmp_path / "old.jsonl").read_text() == "kept"


def test_an_export_that_holds_none_of_the_rollouts_says_so(repo, main, tmp_path):
    tree = rollouts(create_deep_agent(ScriptedModel([DONE])), "go", branch=main, k=2, check="true")
    [notice] = export(repo, tree.branch, tmp_path / "tree.json")
    assert notice.code == "export-incomplete" and "in the format jsonl" in notice
    [notice] = export(repo, main, tmp_path / "main.jsonl")
    assert notice.code == "export-incomplete" and "the tree's own branch" in notice
    assert export(repo, tree.branch, tmp_path / "tree.jsonl") == ()
    assert export(repo, tree.leaves[0].attempt.branch, tmp_path / "leaf.json") == ()
    with pytest.raises(ForkbackError, match="Make it, or export elsewhere"):
        export(repo, tree.branch, tmp_path / "missing/tree.jsonl")
    assert harbor_accepts(tmp_path / "leaf.json")


def test_wrong_arguments_are_explained(repo, main):
    with pytest.raises(ForkbackError, match="a binary file"):
        export(repo, main, io.StringIO())
    with pytest.raises(ForkbackError, match="takes a Repo"):
        export(main, main, io.BytesIO())


def test_a_mistake_overwrites_nothing(main, cli, tmp_path):
    (tmp_path / "old.json").write_text("kept")
    cli("export", "typo", "-o", tmp_path / "old.json", status=2)
    assert (tmp_path / "old.json").read_text() == "kept"
    assert "no/such" in cli("export", "main", "-o", tmp_path / "no/such", status=1).stderr
