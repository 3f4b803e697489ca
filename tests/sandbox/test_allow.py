"""A person widens a branch. Every target is a file or a loopback server of the test's own."""

import os
import socket
import sys
from pathlib import Path

import pytest

from forkback import Permissions, Repo, create_deep_agent
from forkback.errors import UsageError
from forkback.repo.repo import core_of
from forkback.testing import ScriptedModel
from tests.support.files import sh
from tests.support.programs import needs
from tests.support.servers import count, start_counter


def remedy(branch, line):
    """The flags that a failed command's notice tells the user to give to `allow`."""
    done = branch.exec(line)
    assert done.exit_code, done
    [notice] = done.notices
    return notice.partition("`forkback allow -b BRANCH ")[2].partition("`")[0].split()


@pytest.mark.parametrize("path", ["big", "/tmp/big"])
def test_a_rewritten_file_counts_once_against_the_disk_limit(repo, path):
    main = repo.branch(permissions=Permissions(disk="2M"))
    sh(main, f"head -c 1500K /dev/zero >{path}")
    fork = repo.fork(main, "fork")
    assert fork.exec(f"head -c 1600K /dev/zero >{path}").notices == ()
    [notice] = repo.fork(main, "other").exec(f"cp {path} copy").notices
    assert notice.code == "limit-reached"


def test_each_refusal_names_the_grant_that_lifts_it(repo, cli, tmp_path, monkeypatch):
    (tmp_path / "home/.ssh").mkdir(parents=True)
    (tmp_path / "home/.ssh/id").write_text("key")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DATABASE_URL", "postgres://user:hunter2@db")
    narrow = Permissions(read_only=["src"], hidden=["README.md"], network="none", disk="1M")
    main = repo.branch(permissions=narrow)
    start = main.head
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        refused = [
            "cd src/.. && touch src/new",
            "cat README.md",
            "cat ~/.ssh/id",
            """python3 -c 'import os; os.environ["DATABASE_URL"]'""",
            "head -c 1500K /dev/zero >big",
        ]
        flags = [flag for line in refused for flag in remedy(main, line)]
        told = cli("exec", "--", "sh", "-c", 'test "$DATABASE_URL"', status=1).stderr
        assert "--pass-env DATABASE_URL`" in told
        with pytest.raises(UsageError, match=f"allow -b BRANCH --network localhost:{port}`"):
            main.restrict(Permissions(network=[f"localhost:{port}"]))
        assert main.exec("echo $HOME $PWD $NOT_SET_ANYWHERE; false").notices == ()

        cli("allow", *flags, "--network", f"localhost:{port}")
        assert main.head.type == "allow" and "hunter2" not in repr(main.head.event)
        sh(repo.fork(main, "fork"), " && ".join([*refused, f": </dev/tcp/localhost/{port}"]))
    assert remedy(main, "echo x >>README.md")[0] == "--read-write"

    granted = main.head
    assert "already allows" in cli("allow", "--read-only", "README.md").stdout
    assert "only adds" in cli("allow", "--network", "none", status=2).stderr
    assert "Name what to allow" in cli("allow", status=2).stderr
    cli("allow", "-b", "typo", "--pass-env", "A", status=2)
    assert main.head == granted and not core_of(repo).exists("typo")
    assert "NOT_SET is not set" in cli("allow", "--pass-env", "NOT_SET").stderr

    main.revert(start)
    main.revert(granted)
    assert main.permissions == narrow.resolved(repo.workspace)


def test_the_conversation_and_the_processes_go_on(repo, cli):
    needs("criu")
    write = {"name": "write_file", "args": {"file_path": "src/new", "content": "x"}}
    turns = [{"tool_calls": [write]}, {"text": "Refused."}, {"tool_calls": [write]}, {"text": "Ok"}]
    agent = create_deep_agent(ScriptedModel(turns))
    main = repo.branch(permissions=Permissions(read_only=["src"]))
    assert "--read-write" in agent.run("Write.", branch=main).messages[2].text
    start_counter(main)
    assert count(main, "add") == 1
    assert "restored with their memory" in cli("allow", "--read-write", "src").stderr
    assert count(main, "add") == 2 and main.permissions == Permissions()
    messages = agent.run("Again.", branch=main).messages
    assert any("widened your permissions" in message.text for message in messages)
    assert sh(main, "cat src/new") == "x"


def test_neither_a_command_inside_nor_a_pull_can_grant(repo, main, cli, tmp_path):
    inside = f"FORKBACK_HOME={os.environ['FORKBACK_HOME']} {Path(sys.executable).parent}/forkback"
    done = main.exec(f"{inside} allow --pass-env TOKEN")
    assert done.exit_code in (1, 2) and main.permissions == Permissions(), done

    cli("allow", "--pass-env", "TOKEN", "--network", "10.9.0.0/16")
    (other := tmp_path / "other").mkdir()
    cli("push", "--yes", f"{tmp_path}/remote", "main")
    cli("pull", f"{tmp_path}/remote", "main", cwd=other)
    with Repo.open(other) as elsewhere:
        assert elsewhere.branch().permissions == Permissions()
        assert elsewhere.fork("main", "fork").permissions == Permissions()


@pytest.mark.parametrize("driver", ["linux", "portable"])
def test_a_process_is_recorded_without_the_values_passed_in(workspace, monkeypatch, driver):
    monkeypatch.setenv("FORKBACK_IMAGE_BUDGET", "0")
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    monkeypatch.setenv("MY_URL", "hunter2")
    (workspace / "serve").write_text('echo "$MY_URL ${#MY_TOKEN}" >seen; sleep 600; :')
    seen = "until [ -s seen ]; do sleep 0.01; done; cat seen; rm seen"
    with Repo.open(workspace, driver=driver) as repo:
        main = repo.branch(permissions=Permissions(env=["MY_TOKEN", "MY_URL"]))
        assert sh(main, f"MY_URL=its-own sh serve & {seen}") == "its-own 7\n"
        core = core_of(repo)
        records = [
            core.store.objects.get(p.environment) for p in core.snapshot(main.head).processes
        ]
        assert records and b"hunter2" not in b"".join(records)
        monkeypatch.setenv("MY_TOKEN", "new")
        assert sh(repo.fork(main, "fork"), seen) == "its-own 3\n"
        assert sh(repo.fork(main, "narrow", permissions=Permissions(env=[])), seen) == "its-own 0\n"
