"""Permissions as the kernel enforces them, on files and sockets that the test made."""

import os
import socket
import tempfile
import time

import pytest

from forkback import FilesystemBackend, ForkbackError, Permissions, create_deep_agent
from forkback.errors import UsageError
from forkback.testing import ScriptedModel
from tests.support.files import sh
from tests.support.programs import needs
from tests.support.servers import count, start_counter


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home of the test's own, set before the store's first sandbox starts."""
    for name in (".ssh/id", ".ssh/known_hosts", ".netrc", ".config/gh/hosts.yml", "notes"):
        (tmp_path / "home" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "home" / name).write_text(f"in {name}\n")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def fails(branch, *lines):
    return [line for line in lines if branch.exec(line).exit_code == 0] == []


def test_credentials_are_hidden_even_if_made_later_or_their_parent_moves(home, repo, main):
    (home / "dotfiles/aws").mkdir(parents=True)
    (home / "dotfiles/aws/credentials").write_text("in aws\n")
    (home / ".aws").symlink_to("dotfiles/aws")
    assert sh(main, "grep -Rhs in ~; ls -A ~") == "in notes\n.aws\n.config\ndotfiles\nnotes\n"
    (home / ".git-credentials").write_text("in git\n")
    sh(main, "mv ~/.config ~/moved; mkdir ~/.ssh; echo in its own > ~/.ssh/config")
    assert sh(repo.fork(main, "fork"), "grep -Rhs in ~ | sort") == "in its own\nin notes\n"


def test_a_credential_can_be_shown_alone(home, repo):
    branch = repo.branch(permissions=Permissions(read_only=["~/.ssh/known_hosts"]))
    assert sh(branch, "grep -rh in ~ | sort") == "in .ssh/known_hosts\nin notes\n"
    assert fails(branch, "echo x >> ~/.ssh/known_hosts", "mv ~/.ssh ~/x")


def test_paths_bind_the_shell_and_the_file_tools(repo, workspace):
    (workspace / "src/keys").mkdir()
    for name in ("src/.env", "src/keys/key"):
        (workspace / name).write_text("secret")
    rules = Permissions(read_only=["README.md"], hidden=["src/.env", "src/keys"])
    branch = repo.branch(permissions=rules)
    assert fails(
        branch,
        *("echo x >README.md", ": >README.md", "rm README.md", "chmod 777 README.md"),
        *("ln README.md other", "mv README.md other", "cat src/.env", "cat src/keys/key"),
        *("grep -rs secret .", "touch src/keys/new", "umount src/keys"),
        "python3 -c \"import os; os.rename('src', 'moved')\"",
        "unshare -Urm sh -c 'umount src/keys && cat src/keys/key'",
    )
    sh(branch, "python3 -c \"import os; os.rename('src/app.py', 'app.py')\"")
    calls = [
        {"name": "write_file", "args": {"file_path": "README.md", "content": "x"}},
        {"name": "read_file", "args": {"file_path": "src/.env"}},
        {"name": "grep", "args": {"pattern": "sec.et", "output_mode": "content"}},
    ]
    agent = create_deep_agent(ScriptedModel([{"tool_calls": calls}, {"text": "Done."}]))
    write, read, grep = agent.run("Go", branch=branch).messages[2:5]
    assert "Read-only" in write.text and "Permission denied" in read.text
    assert "secret" not in grep.text
    assert sorted(repo.apply(branch).paths) == ["app.py", "src/app.py"]


def test_everything_can_be_read_only_or_hidden_but_for_a_part(repo, tmp_path):
    (tmp_path / "sibling").write_text("x")
    rules = Permissions(read_only=["/", "."], hidden=[tmp_path], read_write=["src"])
    branch = repo.branch(permissions=rules)
    assert sh(branch, "ls ..; touch src/new; cat README.md >/dev/null") == "project\n"
    assert fails(branch, "touch new", "touch ../new", "touch /tmp/new", "touch /new", "touch ~/new")


def test_forks_reverts_and_undo_never_widen(repo, main):
    start = main.head
    fork = repo.fork(main, "fork", permissions=Permissions(read_only=["src"]))
    assert fork.head.type == "restrict" and fails(fork, "touch src/x")
    assert main.exec("touch src/x").exit_code == 0
    with pytest.raises(ForkbackError, match="only be narrowed"):
        repo.fork(fork, "wider", permissions=Permissions(read_write=["src"]))
    fork.revert(start)
    repo.merge(main, fork)
    assert fails(fork, "touch src/y") and fails(repo.fork(fork, "child"), "touch src/y")
    assert repo.replay(fork, verify=True).differs is None
    fork.restrict(Permissions(hidden=["README.md"]))
    for _ in range(3):
        repo.undo()
    assert fails(fork, "touch src/y", "cat README.md")
    with pytest.raises(ForkbackError, match="typo does not exist"):
        main.restrict(Permissions(hidden=["typo"]))


def test_a_subagent_is_confined_on_its_own_and_cannot_widen(repo):
    def delegate(permissions):
        touch = {"name": "execute", "args": {"command": "touch src/new; touch new"}}
        task = {"name": "task", "args": {"description": "Go", "subagent_type": "careful"}}
        spec = dict.fromkeys(("name", "description", "system_prompt"), "careful")
        spec["model"] = ScriptedModel([{"tool_calls": [touch]}, {"text": "Done."}])
        model = ScriptedModel([{"tool_calls": [task]}, {"text": "Done."}])
        agent = create_deep_agent(model, subagents=[spec | {"permissions": permissions}])
        return agent.run("Go", branch=repo.branch(os.urandom(4).hex()))

    parent = delegate(Permissions(read_only=["src"])).branch
    assert sh(parent, "ls new src; touch src/new") == "new\n\nsrc:\napp.py\n"
    assert "only be narrowed" in delegate(Permissions(env=["TOKEN"])).messages[2].text


def test_a_backend_that_would_escape_them_is_refused(repo, workspace):
    agent = create_deep_agent(ScriptedModel([]), backend=FilesystemBackend(workspace))
    with pytest.raises(ForkbackError, match="would not bind FilesystemBackend"):
        agent.run("Go", branch=repo.branch(permissions=Permissions(read_only=["."])))


def test_narrowing_restarts_processes_which_then_fork_and_sync_confined(repo, main, workspace):
    needs("criu")
    start_counter(main)
    assert count(main, "add") == 1
    report = main.restrict(Permissions(read_only=["README.md"], memory="1G", processes=100))
    assert "restarted" in report.notices[0] and "permissions" in report.notices[0]
    sh(main, "until curl -s localhost:8000; do sleep 0.05; done")
    assert count(main, "add") == 1
    (workspace / "README.md").write_text("edited")
    main.sync()
    fork = repo.fork(main, "fork", strict=True)
    assert count(fork, "add") == count(main, "add") == 2
    assert sh(main, "cat README.md") == "edited" and fails(fork, "echo x >README.md")
    powers = "grep -h ^Cap[EPB] /proc/{}/status"
    assert sh(fork, powers.format("$(pgrep -of counter.py)")) == sh(fork, powers.format("self"))


def test_a_named_variable_is_passed_in_but_not_recorded(repo, monkeypatch, forkback_home):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    monkeypatch.setenv("OTHER_TOKEN", "x")
    branch = repo.branch(permissions=Permissions(env=["MY_TOKEN"]))
    assert sh(branch, "echo ${#MY_TOKEN} ${#OTHER_TOKEN}") == "7 0\n"
    assert "hunter2" not in repr([step.event for step in branch.log()])


def test_a_host_socket_behind_a_read_only_mount_is_closed(repo):
    """Without root, a folder outside home and /tmp is shown as it is, not through an overlay."""
    places = (os.environ.get("FORKBACK_TEST_OUTSIDE", ""), "/tmp")
    place = next(each for each in places if os.access(each, os.W_OK))
    with tempfile.TemporaryDirectory(dir=place) as folder, socket.socket(socket.AF_UNIX) as server:
        sh(branch := repo.branch(), "sleep 600 &")
        server.bind(f"{folder}/s")
        server.listen()
        time.sleep(1.1)
        connect = f"import socket; socket.socket(socket.AF_UNIX).connect('{folder}/s')"
        for each in (branch, repo.branch("later")):
            assert "Error" in each.exec(f'python3 -c "{connect}"').output


@pytest.mark.parametrize(
    ("limit", "greedy"),
    [
        ({"memory": "60M"}, "python3 -c \"import time; x = b'x' * (200 << 20); time.sleep(60)\""),
        ({"processes": 20}, "for n in $(seq 60); do sleep 60 & done; wait"),
        ({"disk": "2M"}, "head -c 3M /dev/zero >big"),
        ({"disk": "2M"}, "for n in $(seq 9); do head -c 1M /dev/zero >/tmp/big$n; done; sleep 5"),
    ],
)
def test_a_limit_is_named_and_spares_the_rest(repo, limit, greedy):
    branch = repo.branch(permissions=Permissions(**limit))
    sh(branch, "sleep 601 &")
    done = branch.exec(greedy, timeout=50)
    assert f"reached its {next(iter(limit))} limit" in " ".join(done.notices)
    assert done.exit_code != 0 or "disk" in limit
    if "disk" in limit:
        assert fails(repo.fork(branch, "fork"), "echo x >more")
    sh(branch, "rm -f big /tmp/big?")
    assert sh(branch, "echo x >more; pgrep -c sleep") == "1\n"


def test_the_flags(cli, workspace):
    flags = ("--read-only", "app.py", "--network", "none", "--disk", "1G")
    cli("exec", "-C", workspace, *flags, "--", "true", cwd=workspace / "src")
    assert "Read-only" in cli("exec", "--", "touch", "src/app.py", status=1).stderr
    assert "network none" in cli("show", "main~2").stdout
    assert "narrowed" in cli("fork", "main", "open", "--network", "public", status=2).stderr
    assert "memory is a number" in cli("fork", "main", "x", "--memory", "lots", status=2).stderr
    cli("fork", "main", "closed", "--hide", "src")
    assert cli("exec", "-b", "closed", "--", "ls", "src").stdout == ""


def test_hiding_a_folder_above_the_workspace_needs_a_rule_for_it(repo, workspace):
    with pytest.raises(UsageError, match="hide the workspace itself"):
        repo.branch(permissions=Permissions(hidden=[".."]))
    branch = repo.branch(permissions=Permissions(hidden=[".."], read_write=["."]))
    assert sh(branch, "ls ..") == f"{workspace.name}\n"
