"""The store's quota: no new action starts past it, nothing is lost, and `gc` makes room."""

import os

import pytest

from forkback import ForkbackError, create_deep_agent
from forkback.repo.repo import core_of
from forkback.testing import ScriptedModel
from tests.support.agents import DONE, results, use
from tests.support.files import sh

LARGE = "head -c 3M /dev/urandom > large"


@pytest.fixture(autouse=True)
def quota(monkeypatch):
    monkeypatch.setenv("FORKBACK_STORE_QUOTA", "2M")


def test_the_step_that_passes_it_is_kept_and_gc_makes_room(repo, main, workspace, cli):
    start = main.head
    sh(main, LARGE)
    last = main.head
    refusal = cli("exec", "--", "touch", "late", status=125).stderr
    assert "FORKBACK_STORE_QUOTA" in refusal
    assert "forkback gc" in refusal
    with pytest.raises(ForkbackError, match="quota"):
        repo.branch("new")
    assert main.head == last
    assert repo.apply(main).paths == ("large",)
    repo.undo()
    main.revert(start)
    repo.stop()
    repo.gc()
    with pytest.raises(ForkbackError, match="quota"):
        main.exec("true")
    repo.gc(keep_days=0)
    assert sh(main, "ls") == "README.md\nsrc\n"


def test_many_small_steps_count_too(repo, main):
    start = main.head
    with pytest.raises(ForkbackError, match="quota"):
        for _ in range(10):
            sh(main, "head -c 400K /dev/urandom > small")
    assert 4 < len(main.log()) < 8
    main.revert(start)
    repo.stop()
    repo.gc(keep_days=0)
    assert os.path.getsize(core_of(repo).store.database.path) < 200_000
    assert sh(main, "ls") == "README.md\nsrc\n"


def test_an_agent_stops_at_it_and_goes_on_once_it_is_raised(main, monkeypatch):
    script = [use("execute", command=LARGE), use("execute", command="wc -c < large"), DONE]
    agent = create_deep_agent(ScriptedModel(script))
    with pytest.raises(ForkbackError, match="quota"):
        agent.run("go", branch=main)
    monkeypatch.setenv("FORKBACK_STORE_QUOTA", "1G")
    assert str(3 << 20) in results(agent.run(branch=main))[1]


def test_it_stops_a_pull_and_a_sync_but_no_push(repo, main, tmp_path):
    sh(main, LARGE)
    repo.push(tmp_path / "remote", yes=True)
    for refused in (lambda: repo.pull(tmp_path / "remote"), main.sync):
        with pytest.raises(ForkbackError, match="quota"):
            refused()
