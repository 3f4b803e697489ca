"""What `run` shares with the chat: the TOML files, memory and skills. Also pipes and completion."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from forkback import Permissions
from forkback.coding import coding_agent
from forkback.defaults import load_defaults
from forkback.errors import UsageError
from tests.support.agents import DONE, Recording, call, use

AS_SAVED = [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
FOLDERS = (".claude", ".agents", ".deepagents")


def save(path, text, encoding="utf-8", newline="\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding, newline=newline)


@pytest.mark.parametrize(("encoding", "newline"), AS_SAVED)
def test_every_folder_is_read_however_it_was_saved(
    repo, workspace, config, tmp_path, monkeypatch, encoding, newline
):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    folders = [config, *(root / name for root in (home, workspace) for name in FOLDERS)]
    for number, folder in enumerate(folders):
        save(folder / "AGENTS.md", f"Règle {number}\n", encoding, newline)
        skill = f"---\nname: s{number}\ndescription:\xa0Tâche {number}\n---\nBody\n"
        save(folder / f"skills/s{number}/SKILL.md", skill, encoding, newline)
    save(config / "config.toml", '# é\nmax_steps = 7\nask = ["delete"]\n', encoding, newline)
    defaults = load_defaults(repo.workspace)
    assert (defaults.max_steps, defaults.ask) == (7, ("delete",))
    model = Recording(use("read_file", file_path=f"{config}/config.toml"), DONE)
    result = coding_agent(defaults, model).run("Go", branch=repo.branch())
    for number in range(len(folders)):
        assert f"\nRègle {number}\n" in model.requests[0].system
        assert f"SKILL.md): Tâche {number}" in model.requests[0].system
    assert result.messages[-2].is_error


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ('allow = ["*"]', "cannot set allow"),
        ("apply = true", "cannot set apply"),
        ('model = "script:turns.json"', "a script"),
        ("[permissions]\nallow_unenforced = true", "allow_unenforced"),
        ('[permissions]\nread_write = ["~/.ssh"]', "hidden"),
        ('[permissions]\nenv = ["ANTHROPIC_API_KEY"]', "not passed in"),
        ('[permissions]\nnetwork = ["example.com"]', "example.com"),
        ('[permissions]\nhide = ["x"]', "'hide' is not a setting"),
        ("\nmodel = gpt", "line 2"),
        ("max_steps =\xa07", "line 1.*no-break space"),
        ('max_steps = "many"', "max_steps"),
    ],
)
def test_a_project_widens_nothing_and_mistakes_are_named(workspace, config, text, told):
    save(config / "config.toml", '[permissions]\nnetwork = "none"')
    save(workspace / ".forkback.toml", text)
    with pytest.raises(UsageError, match=rf"\.forkback\.toml: .*{told}"):
        load_defaults(str(workspace))


def test_defaults_that_cannot_be_reached_are_not_passed_over(workspace, config):
    (config / "config.toml").symlink_to("moved.toml")
    with pytest.raises(UsageError, match=r"config\.toml: it is no file"):
        load_defaults(str(workspace))


def test_the_winner_of_best_of_is_still_the_coding_agents(cli, script, config):
    save(config / "AGENTS.md", "Be brief.")
    cli("run", "-m", script(DONE, DONE), "--best-of", "2", "--check", "true", "Go")
    assert "--agent" not in cli("run", "Go on").stderr


def test_a_flag_replaces_only_its_own_default(workspace, config):
    save(config / "config.toml", '[permissions]\nnetwork = "none"\nhidden = ["/a", "/b"]')
    flags = Permissions(read_only=["/b"], memory="1G")
    both = load_defaults(str(workspace)).permissions_with(flags, str(workspace))
    assert both == Permissions(hidden=["/a"], read_only=["/b"], network="none", memory="1G")


def test_a_path_keeps_its_spelling_as_it_may_be_meant_for_an_image(workspace, config, tmp_path):
    links = [tmp_path / name for name in ("users", "projects", "flags")]
    for link in links:
        link.symlink_to(f"{link.name}-target")
    save(config / "config.toml", f'[permissions]\nread_only = ["{links[0]}"]')
    named = f'["{links[1]}", "{links[0]}-target"]'  # The second is the user's, spelled otherwise.
    save(workspace / ".forkback.toml", f"[permissions]\nread_only = {named}")
    flags = Permissions(read_only=[links[2]])
    both = load_defaults(str(workspace)).permissions_with(flags, str(workspace))
    assert set(both.read_only) == set(map(str, links))


def test_run_heeds_the_defaults_and_suits_pipes(cli, script, repo, workspace, config):
    write = call("execute", command="echo hi > hi.txt; touch src/new")
    model = script({"text": "Looking.", "tool_calls": [write]}, {"text": "The answer."}, DONE)
    save(config / "config.toml", f'model = "{model}"\napply = true')
    save(workspace / ".forkback.toml", '[permissions]\nread_only = ["src"]')
    done = cli("run", "Explain", input="a log\n")
    assert done.stdout == "The answer.\n" and "Looking." in done.stderr
    assert (workspace / "hi.txt").exists() and not (workspace / "src/new").exists()
    save(workspace / ".forkback.toml", '[permissions]\nread_only = ["src", "README.md"]')
    assert "main allows more than your defaults" in cli("run", input="Only piped").stderr
    said = [step.event.message.text for step in repo.log() if step.type == "user"]
    assert said == ["Only piped", "Explain\n\na log\n"]


def test_commands_work_with_their_output_closed(cli, script):
    for args in (["run", "-m", script(DONE), "Go"], ["log"], ["diff", "main"]):
        cli(*args, preexec_fn=lambda: os.close(1))
    assert "model: done" in cli("log").stdout


def test_run_is_not_held_up_by_a_pipe_that_stays_silent(cli, script):
    reader, writer = os.pipe()
    with open(reader), open(writer):
        done = cli("run", "-m", script(DONE), "--json", "Go", input=None, stdin=reader)
    assert json.loads(done.stdout)["output"] == "done" and "Nothing was piped" in done.stderr


@pytest.mark.parametrize(
    ("args", "piped", "told"),
    [
        ([], "", "needs a terminal"),
        (["-b", "other", "log"], "", "after the command's name"),
        (["run"], "y\n" * 3_000_000, "over 4 MB"),
    ],
    ids=["chat", "flag", "large"],
)
def test_misuse_is_explained(cli, args, piped, told):
    assert told in cli(*args, input=piped, status=2).stderr


def test_bash_completes_commands_and_branches(repo, workspace):
    repo.fork(repo.branch(), "retry")
    program = Path(sys.executable).with_name("forkback")
    lines = ["forkback res", "forkback -b r", f"forkback -C {workspace} diff main re"]
    completing = "".join(
        f"COMP_WORDS=({line}); COMP_CWORD={line.count(' ')}; _forkback_completion {program}\n"
        for line in lines
    )
    bash = f'eval "$(_FORKBACK_COMPLETE=bash_source {program})"\n{completing}echo ${{COMPREPLY[*]}}'
    done = subprocess.run(["bash", "-c", bash], cwd=workspace, capture_output=True, text=True)
    assert done.stdout == "resume retry retry\n", done.stderr


@pytest.mark.parametrize(
    "line", ["forkback exec -- cat REA", "forkback run --hide REA", "forkback run --hide = REA"]
)
def test_paths_are_left_to_the_shell_to_complete(cli, line):
    asked = {"_FORKBACK_COMPLETE": "bash_complete", "COMP_CWORD": str(line.count(" "))}
    assert cli(env=asked | {"COMP_WORDS": line}).stdout == "file,REA\n"


@pytest.mark.parametrize(("shell", "word"), [("zsh", "2"), ("fish", "--hide=REA")])
def test_a_path_after_an_equals_sign_completes_with_its_flag(cli, shell, word):
    asked = {"_FORKBACK_COMPLETE": f"{shell}_complete", "COMP_WORDS": "forkback run --hide=REA"}
    assert "--hide=README.md" in cli(env=asked | {"COMP_CWORD": word}).stdout
