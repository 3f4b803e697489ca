"""Unmodified programs keep their memory through a fork, a revert and a stop, and still work."""

import os

import pytest

from forkback import ConflictError
from tests.programs.catalog import PROGRAMS, START_REDIS
from tests.support.files import sh
from tests.support.programs import needs
from tests.support.servers import when_listening


@pytest.fixture
def start(repo, add_sample, monkeypatch):
    """Start a program in a new branch `main`, and return the branch."""

    def run(program):
        if program.needs:
            monkeypatch.setenv("PATH", os.path.dirname(needs(program.needs)), prepend=":")
        if program.sample:
            add_sample(program.sample)
        main = repo.branch("main")
        sh(main, f"set -e\n{program.start}")
        return main

    return run


def work(program, branch) -> int:
    return int(sh(branch, f"set -e\n{program.work}"))


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_program_comes_back_with_its_memory(program, repo, start):
    main = start(program)
    assert work(program, main) == 1
    at_one = main.head

    fork = repo.fork(main, "fork", strict=True)
    assert [work(program, branch) for branch in (fork, main)] == [2, 2]
    repo.discard(fork)

    main.revert(at_one, strict=True)
    assert work(program, main) == 2

    fork = repo.fork(at_one, "from-the-spare", strict=True)
    assert work(program, fork) == 2
    repo.discard(fork)

    assert not repo.stop(main).notices
    assert {process.state for process in repo.ps()} == {"parked"}
    assert work(program, main) == 3
    assert not any(process.restarted for process in repo.ps())


SAVES = {
    "mariadb": (PROGRAMS["mariadb"], "db"),
    "redis": (
        PROGRAMS["redis"]._replace(work="redis-cli incr n; redis-cli save >/dev/null"),
        "dump.rdb",
    ),
    "redis with a log": (
        PROGRAMS["redis"]._replace(start=START_REDIS.replace("--save", "--appendonly yes --save")),
        "appendonlydir",
    ),
}


@pytest.mark.parametrize(("program", "data"), SAVES.values(), ids=SAVES)
def test_a_merge_leaves_a_running_server_its_files(program, data, repo, start):
    main = start(program)
    side = repo.fork(main, "side", strict=True)
    assert work(program, side) == 1
    with pytest.raises(ConflictError, match="database open") as raised:
        repo.merge(side, main, on_conflict="theirs")
    assert raised.value.paths == (data,)
    assert repo.merge(side, main, on_conflict="ours").paths == ()
    assert [work(program, main), work(program, main)] == [1, 2]


def test_node_that_has_its_rings_is_restarted_and_works(repo, start):
    """That is how Node runs on a machine with no C compiler, where nothing is preloaded."""
    node = PROGRAMS["node"]
    main = start(node._replace(start=f"unset LD_PRELOAD; {node.start}"))
    if "io_uring" not in sh(main, "ls -l /proc/[0-9]*/fd 2>&1; true"):
        pytest.skip("this kernel refuses io_uring")
    assert work(node, main) == 1
    fork = repo.fork(main, "fork")
    assert "io_uring" in "".join(fork.notices)
    sh(fork, when_listening(8000))
    assert [work(node, branch) for branch in (fork, main)] == [1, 2]
