"""Push and pull, between stores of different directories."""

import json
import os
import pty
import random
import subprocess
import sys
from pathlib import Path

import pytest

from forkback import Command, ForkbackError, Permissions, Repo, create_deep_agent, tool
from forkback.cli.agents.choice import _last_agent
from forkback.errors import ConsentError, UsageError
from forkback.repo.repo import core_of, writer_of
from forkback.repo.transfer import incoming, packs
from forkback.repo.transfer.places import Folder
from forkback.repo.transfer.remote import Ref, Remote
from forkback.sandbox.daemon.client import shut_down
from forkback.testing import ScriptedModel
from forkback.trace.conversation import Configured, Recipe
from forkback.trace.history import Tip
from tests.support.agents import DONE, results, steps, use
from tests.support.files import commit_all, sh, state, write
from tests.support.programs import needs
from tests.support.servers import count, start_counter

LISTING = "find . -mindepth 1 -printf '%p %m %y %l %T@\\n' | sort; cat big wide/7 | cksum"
undone = []


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_line_put_before_a_large_file_travels_alone(repo, main, other, folder):
    sh(main, "head -c 6000000 /dev/urandom | base64 > large")
    repo.push(folder)
    other.pull(folder)
    places = (folder, Path(core_of(other).store.path))
    other.gc()
    before = [size_of(each) for each in places]
    sh(main, "sed -i '1i first' large")
    repo.push(folder)
    other.pull(folder)
    other.gc(keep_days=0)
    assert all(size_of(each) - size < 400_000 for each, size in zip(places, before, strict=True))
    assert sh(other.branch(), "cksum large") == sh(main, "cksum large")
    assert other.fsck().problems == ()


def test_a_branch_goes_there_and_back(repo, main, other, url):
    sh(main, "head -c 600000 /dev/urandom >big; mkdir wide empty; ln -s big link; chmod 750 src")
    sh(main, "for n in $(seq 100); do echo $n >wide/$n; done; mkfifo pipe; touch $'\\xff'")
    agent = create_deep_agent(
        ScriptedModel(
            [{"text": "one"}, use("read_file", file_path=f"{repo.workspace}/wide/7"), DONE]
        )
    )
    agent.run("first", branch=main)
    repo.push(url)

    assert "is now at" in other.pull(url).notices[0]
    assert other.log("main") == main.log()
    assert os.listdir(other.workspace) == []
    fork = other.fork("main", "fork")
    assert sh(fork, LISTING) == sh(repo.fork(main, "twin"), LISTING)
    assert sh(fork, "pwd") == f"{other.workspace}\n"
    result = agent.run("second", branch=other.branch("main"))
    assert result.messages[0].text == "first" and "7" in results(result)[0]
    assert not result.messages[-2].is_error

    sh(other.branch("main"), f"echo there > {repo.workspace}/new")
    other.gc(keep_days=0)
    assert other.fsck().problems == ()
    other.push(url, "main")
    repo.pull(url)
    assert main.head == other.resolve("main")
    assert sh(main, "cat new; pwd") == f"there\n{repo.workspace}\n"
    applied = repo.apply(main)
    assert "new" in applied.paths and not any("outside" in each for each in applied.notices)


def test_only_what_is_missing_is_sent(repo, workspace, folder, elsewhere):
    ballast = {"big": random.Random(0).randbytes(2_000_000)}
    write(workspace, ballast)
    main = repo.branch("main")
    repo.push(folder)
    first = size_of(folder)
    assert "up to date" in repo.push(folder).summary and size_of(folder) == first
    sh(main, "echo more >> big")
    repo.fork(main, "side")
    repo.push(folder)
    stranger = elsewhere("stranger")
    write(Path(stranger.workspace), ballast)
    stranger.push(folder, stranger.branch("third"))
    assert first < size_of(folder) < first + 300_000


def test_apply_fills_an_empty_directory(repo, main, workspace, other, folder):
    sh(main, "echo new > added")
    repo.push(folder)
    other.pull(folder)
    assert other.branch("main").unsynced() == ()
    other.apply("main")
    repo.apply(main)
    assert state(Path(other.workspace)) == state(workspace)


def test_a_diverged_branch_is_never_overwritten(repo, main, other, url):
    repo.push(url)
    other.pull(url)
    theirs = other.branch("main")
    sh(theirs, "echo 1 > theirs")
    sh(main, "echo 2 > ours")
    other.push(url)
    ours = main.head
    with pytest.raises(ForkbackError, match="diverged"):
        repo.push(url)
    with pytest.raises(ForkbackError, match=f"forkback merge {theirs.head.short_id} main"):
        repo.pull(url)
    assert main.head == ours
    repo.merge(theirs.head.short_id, into=main)
    repo.push(url)
    before = theirs.head
    other.pull(url)
    assert theirs.head == main.head
    other.undo()
    assert theirs.head == before


def test_a_pull_says_how_to_have_what_a_sync_elsewhere_keeps_from_apply(repo, main, other, folder):
    sh(main, "echo 1 > one")
    repo.push(folder)
    other.pull(folder)
    other.apply("main")
    write(Path(other.workspace), {"theirs": "2\n"})
    other.branch().sync()
    other.push(folder)
    before = main.head.short_id
    assert f"`forkback apply {before}`" in repo.pull(folder).notices[-1]
    assert repo.apply(before).paths == ("one",)
    assert repo.diff(before, main).paths == ("theirs",)


def test_of_two_writers_at_once_one_is_refused(url):
    one, two = (Remote(url, create=True).branch("main") for _ in range(2))
    assert one.read() is None and two.read() is None
    assert one.swap(Ref("main", "1" * 64, ()))
    assert not two.swap(Ref("main", "2" * 64, ()))
    assert two.read().head == "1" * 64


def test_secrets_are_listed_and_need_consent(repo, workspace, folder, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    commit_all(workspace)
    write(workspace, {"old.log": "secret"})
    main = repo.branch("main")
    sh(main, "echo key > gone.log; echo key > ~/.token; echo key > late")
    sh(main, "rm gone.log; echo late >> .gitignore; git remote add a https://me:key@a.invalid/")
    with pytest.raises(ConsentError, match="--yes") as refusal:
        repo.push(folder)
    assert refusal.value.items == (
        "a login in .git/config",
        *(f"ignored by Git: {name}" for name in ("gone.log", "late", "old.log")),
        "written to home: ~/.token",
    )
    assert not folder.exists()
    repo.push(folder, yes=True)
    sh(main, "echo plain > plain")
    assert "2 new commits" in repo.push(folder).summary


def test_home_and_permissions_move(workspace, elsewhere, folder, tmp_path, monkeypatch):
    write(tmp_path, {"first/private": "a", "second/private": "b"})
    monkeypatch.setenv("HOME", str(tmp_path / "first"))
    with Repo.open(workspace) as repo:
        rules = Permissions(read_only=["src"], hidden=["~/private"], network="none")
        sh(repo.branch("main", permissions=rules), "echo kept > ~/.note")
        repo.push(folder, yes=True)
    monkeypatch.setenv("HOME", str(tmp_path / "second"))
    other = elsewhere("other")
    other.pull(folder)
    branch = other.branch("main")
    assert branch.permissions == rules.resolved(other.workspace)
    assert sh(branch, "cat ~/.note") == "kept\n"
    assert branch.exec("touch src/new").exit_code != 0
    assert "b" not in branch.exec("cat ~/private 2>/dev/null").output


def test_wide_permissions_need_trust_at_every_step(repo, other, folder, monkeypatch):
    monkeypatch.setenv("DEPLOY_KEY", "hunter2")
    main = repo.branch("main", permissions=Permissions(env=["DEPLOY_KEY"]))
    sh(main, "touch a")
    repo.push(folder)
    assert any("narrowed" in each and "DEPLOY_KEY" in each for each in other.pull(folder).notices)
    for back in (0, 1):
        assert sh(other.fork(f"main~{back}", f"wary{back}"), "echo $DEPLOY_KEY") == "\n"
    other.stop()
    other.pull(folder, trust=True)
    assert sh(other.fork("main", "trusting"), "echo $DEPLOY_KEY") == "hunter2\n"


def test_memory_is_restored_only_with_trust(repo, main, elsewhere, folder):
    needs("criu")
    start_counter(main)
    assert count(main, "add") == 1
    with pytest.raises(ConsentError, match=r"the memory of `.*counter\.py`"):
        repo.push(folder)
    repo.push(folder, yes=True)
    repo.stop()

    wary = elsewhere("wary")
    assert "--trust would bring their memory" in wary.pull(folder).notices[-1]
    assert [each.state for each in wary.ps()] == ["parked"]
    assert not os.path.exists(f"{core_of(wary).store.path}/images/manifests")
    fork = wary.fork("main", "fork")
    assert "restarted" in fork.notices[0] and "without --trust" in fork.notices[0]
    assert sh(fork, "curl -s --retry 20 --retry-connrefused --retry-delay 1 localhost:8000") == "0"

    trusting = elsewhere("trusting")
    trusting.pull(folder, trust=True)
    fork = trusting.fork("main", "fork", strict=True)
    assert count(fork, "add") == 2


@pytest.mark.parametrize("trust", [False, True])
def test_processes_of_the_portable_driver_travel(workspace, elsewhere, folder, monkeypatch, trust):
    monkeypatch.setenv("FORKBACK_DRIVER", "portable")
    with Repo.open(workspace) as repo:
        sh(repo.branch(), "sleep 600 &")
        repo.push(folder, yes=True)
    other = elsewhere("other")
    other.pull(folder, trust=trust)
    assert "restarted" in other.fork("main", "fork").notices[0]
    assert [each.command for each in other.ps() if each.branch == "fork"] == ["sleep 600"]


def test_the_same_path_on_another_machine(repo, main, workspace, folder, tmp_path, monkeypatch):
    sh(main, "echo a > a")
    repo.push(folder)
    monkeypatch.setenv("FORKBACK_HOME", str(tmp_path / "machine"))
    with Repo.open(workspace) as there:
        try:
            assert there.pull(folder).notices == ()
            assert there.apply("main").paths == ("a",)
        finally:
            shut_down(core_of(there).store.path)


def unsend(**_):
    undone.append(True)


def test_undo_functions_of_a_pulled_trace_never_run(repo, main, other, folder):
    @tool(undo=unsend)
    def send() -> str:
        """Send it."""
        return "sent"

    start = main.head
    create_deep_agent(ScriptedModel([use("send"), DONE]), tools=[send]).run("go", branch=main)
    repo.push(folder)
    other.pull(folder)
    notices = other.branch("main").revert(start).notices
    assert "Not undone, as it was pulled" in notices[-1] and undone == []
    main.revert(start)
    assert undone == [True]


def test_an_approval_in_a_pulled_trace_does_not_count(repo, main, other, folder):
    script = [use("execute", command="touch ran"), DONE]
    agent = create_deep_agent(ScriptedModel(script), interrupt_on={"execute": True})
    agent.run("go", branch=main)
    repo.push(folder)
    other.pull(folder)
    here = other.fork("main", "here")
    agent.run(Command(resume={"type": "approve"}), branch=here)
    assert here.exec("ls ran").exit_code == 0

    agent.run(Command(resume={"type": "approve"}), branch=main)
    # This is how a crash would leave it.
    core_of(repo).history.move("main", Tip(steps(main, "decision")[0].id))
    repo.push(folder)
    other.pull(folder)
    assert "does not count" in results(agent.run(branch=other.branch("main")))[0]


def test_a_pulled_trace_cannot_waive_approvals(repo, main, other, folder):
    recipe = Recipe({"interrupt_on": {"execute": False, "delete": True}, "middleware": []}, True)
    with writer_of(main) as writer:
        writer.append(Configured(model="", instructions="", guidance={}, tools=b"", recipe=recipe))
    repo.push(folder)
    other.pull(folder)
    assert _last_agent(other, "main").recipe.arguments == {"interrupt_on": {"delete": True}}


def test_subagents_travel_with_their_branch(repo, main, other, folder):
    helper = {"name": "aide", "description": "Helps.", "system_prompt": "Help."}
    script = [use("task", description="help", subagent_type="aide"), DONE]
    subagents = [helper | {"model": ScriptedModel([DONE])}]
    create_deep_agent(ScriptedModel(script), subagents=subagents).run("go", branch=main)
    repo.fork(main, "main/private")
    repo.push(folder, "main")
    other.pull(folder, "main")
    assert [each.name[:10] for each in other.branches()] == ["main", "main/aide-"]


def test_both_resume_after_an_interruption(repo, workspace, other, folder, monkeypatch):
    write(workspace, {"big": random.Random(0).randbytes(8 << 20)})
    main = repo.branch("main")
    monkeypatch.setattr(packs, "PACK_SIZE", 1 << 20)
    monkeypatch.setattr(packs, "PARALLEL", 1)
    monkeypatch.setattr(incoming, "_FLUSH_SIZE", 1 << 20)
    moved = []

    def cut_once_halfway(original):
        def call(place, key, *arguments, **options):
            if sum(moved) > 4 << 20 and None not in cuts:
                cuts.append(None)
                raise KeyboardInterrupt
            result = original(place, key, *arguments, **options)
            moved.extend(len(each) for each in (result, *arguments) if isinstance(each, bytes))
            return result

        cuts = []
        return call

    for method, transfer in (("write", repo.push), ("read", other.pull)):
        moved.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Folder, method, cut_once_halfway(getattr(Folder, method)))
            with pytest.raises(KeyboardInterrupt):
                transfer(folder)
            assert other.branches() == []
            transfer(folder)
        assert 8 << 20 < sum(moved) < 10 << 20
    assert other.resolve("main") == main.head and other.fsck().problems == ()


def test_damage_is_found_and_a_push_mends_it(repo, workspace, other, folder):
    write(workspace, {"big": random.Random(0).randbytes(100_000)})
    repo.push(folder, repo.branch("main"))
    (pack,) = (folder / "packs").iterdir()
    data = bytearray(pack.read_bytes())
    data[50_000] ^= 1
    pack.write_bytes(data)
    with pytest.raises(ForkbackError, match=f"{pack.name} does not match its hashes"):
        other.pull(folder)
    assert other.branches() == []
    pack.unlink()
    repo.push(folder)
    other.pull(folder)
    assert other.fsck().problems == ()


@pytest.mark.parametrize(
    ("where", "problem"),
    [
        ("", "is no remote"),
        ("ftp://me:key@host.invalid/x", r"^ftp://\.\.\. is no remote"),
        ("s3://", "s3://BUCKET/PREFIX"),
        (__file__, "is a file"),
    ],
)
def test_a_bad_url_is_refused(repo, main, where, problem):
    with pytest.raises(UsageError, match=problem):
        repo.push(where)


def test_wrong_keys_are_explained(repo, main, bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(ForkbackError, match="AWS_ENDPOINT_URL, AWS_REGION and the keys"):
        repo.push(bucket)


def test_keys_and_the_address_come_from_a_profile(repo, main, bucket, other, monkeypatch):
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL")
    key, secret, address = map(os.environ.get, names)
    for name in names:
        monkeypatch.delenv(name)
    printed = json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret})
    Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text(
        f"[work]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n"
    )
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(
        f"[default]\nservices = own\ncredential_process = echo '{printed}'\n"
        f"[services own]\ns3 =\n  endpoint_url = {address}\n"
        f"[profile work]\nregion = eu-west-1\nendpoint_url = {address}\n"
        "[profile empty]\n"
    )
    for profile, cause in (("absent", r"\(absent\) could not be found"), ("empty", "Set AWS_")):
        monkeypatch.setenv("AWS_PROFILE", profile)
        with pytest.raises(ForkbackError, match=cause):
            repo.push(bucket)
    monkeypatch.setenv("AWS_PROFILE", "work")
    repo.push(bucket)
    monkeypatch.delenv("AWS_PROFILE")
    other.pull(bucket, "main")
    assert other.resolve("main") == main.head
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(ForkbackError, match="403"):
        repo.push(bucket)


def test_the_commands(cli, main, workspace, other, folder):
    sh(main, "echo key > debug.log")
    assert "Nothing was pushed" in cli("pull", folder, status=1).stderr
    refused = cli("push", folder, "--json", status=1)
    assert json.loads(refused.stdout) == {"needs_consent": ["ignored by Git: debug.log"]}
    ours, theirs = pty.openpty()
    os.write(ours, b"y\n")
    command = [Path(sys.executable).with_name("forkback"), "push", folder.as_uri(), "main"]
    asked = subprocess.run(command, cwd=workspace, stdin=theirs, stderr=theirs, timeout=60)
    assert asked.returncode == 0 and b"debug.log" in os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert "It has: main" in cli("-C", other.workspace, "pull", folder, "mian", status=2).stderr
    assert "Pulled main" in cli("pull", folder, cwd=other.workspace).stdout
    assert cli("exec", "--", "cat", "debug.log", cwd=other.workspace).stdout == "key\n"
