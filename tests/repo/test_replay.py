import pytest

from forkback.repo.repo import core_of
from tests.support.files import sh, write


def test_a_repeatable_run_verifies_and_leaves_nothing_behind(repo, main, workspace):
    sh(main, "echo one > file; date +%N > noise.log; echo took $RANDOM.5s")
    side = repo.fork(main, "side")
    sh(side, "echo side > merged")
    repo.merge(side, main)
    write(workspace, {"synced": "user\n"})
    main.sync()
    main.exec("cat ../file ../merged ../synced; echo $X; false", cwd="src", env={"X": "1"})
    main.exec("for i in $(seq 50); do printf a; printf b >&2; done", on_output=lambda *_: None)
    sh(main, "sleep 600 &")
    running = repo.ps()
    replay = repo.replay(main, verify=True)
    assert (replay.differs, replay.steps) == (None, tuple(main.log()[::-1]))
    assert [branch.name for branch in repo.branches()] == ["main", "side"]
    assert set(core_of(repo).driver.running()) == {"main"} and len(repo.ps()) == len(running)
    assert repo.undo().summary == "Undid sync main."


@pytest.mark.parametrize(
    ("line", "difference"),
    [("cat {}", "output differs"), ("cp {} copy", "differ: copy"), ("grep -q old {}", "now 1")],
)
def test_the_first_step_that_differs_is_named(repo, main, tmp_path, line, difference):
    write(tmp_path, {"host": "old"})
    sh(main, "touch before")
    first = main.exec(line.format(tmp_path / "host")).commit
    sh(main, "date +%N")
    repo.stop()
    write(tmp_path, {"host": "new"})
    assert repo.replay(main).differs is None
    replay = repo.replay(main, verify=True)
    assert replay.differs == first
    assert difference in replay.difference
