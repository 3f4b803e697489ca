"""Debian's own programs in a branch from an image. Only the model is scripted."""

import asyncio
import json
import os
import shutil

import pytest

from forkback import Permissions, create_deep_agent
from forkback.errors import UsageError
from forkback.meta import export, rollouts
from forkback.testing import ScriptedModel
from tests.support.files import GIT, sh
from tests.support.images import has_real_users
from tests.support.programs import needs

INSTALL = (
    "DEBIAN_FRONTEND=noninteractive "
    "apt-get install -qqy --no-download --no-install-recommends postgresql"
)
pytestmark = pytest.mark.timeout(900)


def sql(query: str) -> str:
    return f"su - postgres -c \"psql -qAtc '{query}'\""


def test_rollouts_from_a_live_database_in_a_pulled_image(repo, cli, registry, debian, tmp_path):
    needs("criu")
    reference = registry.push(debian, "debian:12", "--dest-compress-level=1")
    registry.log_in()
    cli("exec", "--driver=linux", "--image", reference, "--", "sh", "-c", INSTALL, timeout=600)
    task = repo.branch()
    assert "FATAL" not in sh(task, "service postgresql start && cat /var/log/postgresql/*")
    sh(task, sql("create table tries (n serial); insert into tries default values"))
    began = sh(task, sql("select pg_postmaster_start_time()"))
    assert sh(task, "stat -c '%U %a' /var/lib/postgresql/*/main").strip() == "postgres 700"

    insert = {"command": sql("insert into tries default values returning n")}
    turns = [{"tool_calls": [{"name": "execute", "args": insert}]}, {"text": "Done."}]
    # Each sees its own row alone, in the very server that was started above.
    state = sql("select count(*), pg_postmaster_start_time() from tries")
    check = f'test "$({state})" = "2|{began.strip()}"'
    agent = create_deep_agent(ScriptedModel(turns))
    tree = rollouts(agent, "Add a row", branch=task, k=8, check=check)
    assert [leaf.value for leaf in tree.leaves] == [1] * 8
    export(repo, tree.branch, tmp_path / "tree.jsonl")
    lines = [*map(json.loads, (tmp_path / "tree.jsonl").read_text().splitlines())]
    assert (len(lines), len({line["branch"] for line in lines})) == (16, 8)

    live = task.head
    sh(task, sql("drop table tries") + " && service postgresql stop && rm -r /usr/lib/postgresql")
    task.revert(live, strict=True)
    assert sh(task, state) == f"1|{began}"
    # Narrower permissions restart the server, which refuses to start as root.
    offline = repo.fork(task, "offline", permissions=Permissions(network=["none"]))
    sh(offline, "timeout 60 sh -c 'until pg_isready -q; do sleep 0.1; done'")
    assert sh(offline, sql("select count(*) from tries")) == "1\n"


def test_users_and_owners_outlast_forks_merges_and_pushes(repo, debian, tmp_path):
    task = repo.branch("task", image=debian)
    shipped = sh(task, "stat -c '%U:%G %a' /etc/shadow /usr/bin/chage /var/mail")
    assert shipped.splitlines() == ["root:shadow 640", "root:shadow 2755", "root:mail 2775"]
    fork = repo.fork(task, "fork")
    sh(fork, "useradd -m -G staff ada && echo 1 >mine && chown ada:staff mine && ln -s mine link")
    assert sh(fork, "su - ada -c 'id -un; pwd; touch made'") == "ada\n/home/ada\n"
    assert fork.exec("echo $(whoami) $HOME", user="ada").output == "ada /home/ada\n"
    sh(task, "chown nobody /etc/issue")
    repo.merge(fork, task)
    repo.stop()
    repo.gc()
    owners = "stat -c %U:%G mine /home/ada /etc/issue"
    assert sh(task, owners).split() == ["ada:staff", "ada:ada", "nobody:root"]

    if has_real_users():
        assert sh(task, "chown -h ada link; id -G; su ada -c 'id -Gn'") == "0\nada staff\n"
        later = repo.fork(task, "later")
        assert sh(later, "stat -c %U link /home/ada/made") == "ada\nada\n"
        assert "Permission denied" in later.exec("cat /etc/shadow", user="ada").output
    else:
        assert "one-user" in [notice.code for notice in task.notices]
    repo.apply(task)
    assert os.listxattr(f"{repo.workspace}/mine") == []
    repo.push(tmp_path / "remote", "task", yes=True)
    repo.discard(task)
    repo.gc(keep_days=0)
    repo.pull(tmp_path / "remote")
    assert sh(repo.branch("task"), owners).split() == ["ada:staff", "ada:ada", "nobody:root"]


def test_diff_gives_the_patch_for_a_repository_in_the_image(repo, debian):
    task = repo.branch("task", image=debian, workdir="/usr/lib/python3.11/json")
    sh(task, f"git init -q && git add . && {GIT} commit -qm first")
    prepared = task.head
    sh(task, "echo 'ANSWER = 42' >>__init__.py; echo elsewhere >/etc/note")
    assert sh(task, "cd / && python3 -Bc 'import json; print(json.ANSWER)'") == "42\n"
    patch = repo.diff(prepared, task).patch
    fresh = repo.fork(prepared, "fresh")
    assert fresh.exec("git apply && git status --short", stdin=patch).stdout == " M __init__.py\n"


def test_an_image_runs_without_a_compiler(repo, debian, tmp_path, monkeypatch):
    needs("criu")
    (programs := tmp_path / "bin").mkdir()
    for name in ("newuidmap", "newgidmap"):
        if found := shutil.which(name):
            (programs / name).symlink_to(found)
    with monkeypatch.context() as bare:
        bare.setenv("PATH", str(programs))
        task = repo.branch("task", image=debian)
        sh(task, "sleep 600 >/dev/null 2>&1 &")
    fork = repo.fork(task, "fork", strict=True)
    assert asyncio.run(fork.aexec("ls /dev/.forkback/launch; whoami")).stdout == "root\n"
    if has_real_users():
        assert fork.exec("whoami", user="nobody").output == "nobody\n"
    else:
        assert "C compiler" in task.notices[0]
        with pytest.raises(UsageError, match="needs a C compiler"):
            fork.exec("whoami", user="nobody")
