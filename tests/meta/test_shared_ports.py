"""Searches under the portable driver, whose forks share the host's ports."""

import pytest

from forkback import ForkbackError, Repo, create_deep_agent
from forkback.meta import best_of, bisect, rollouts
from tests.support.agents import DONE, Recording, use
from tests.support.files import sh
from tests.support.servers import when_listening

WARNING = "share the host's ports"


@pytest.fixture
def main(workspace):
    with Repo.open(workspace, driver="portable") as repo:
        yield repo.branch("main")


@pytest.fixture
def fetch(main, port):
    """Starts a server of the branch's files, and gives the line that asks it for `page`."""
    serve = f"python3 -m http.server -b 127.0.0.1 {port} >/dev/null 2>&1 &"
    sh(main, f"echo old > page; {serve} {when_listening(port)}")
    return f"{when_listening(port)}; curl -s 127.0.0.1:{port}/page"


def writing(text):
    return create_deep_agent(Recording(use("write_file", file_path="page", content=text), DONE))


def test_best_of_gives_each_attempt_the_port_and_keeps_the_server(main, fetch):
    agents = [writing("bad"), writing("good")]
    found = best_of(agents, "go", branch=main, n=2, check=f"{fetch} | grep good")
    assert [each.score for each in found.attempts] == [0, 1]
    assert [each.branch for each in main.repo.ps() if each.state == "running"] == ["main"]
    assert sh(main, fetch) == "good"
    (told,) = (each for each in found.notices if WARNING in each)
    assert "main was stopped" in told


def test_searches_that_only_read_a_branch_leave_its_server_and_warn(main, fetch):
    served = main.head
    main.exec("echo new > page")
    check = f"{fetch} | grep old"
    with pytest.raises(ForkbackError, match=WARNING):
        bisect(main, check, good=served)
    tree = rollouts(writing("x"), "go", branch=main, k=1, check=lambda fork: 1)
    assert any(WARNING in each for each in tree.leaves[0].attempt.notices)
    assert [each.restarted for each in main.repo.ps() if each.state == "running"] == [""]

    main.repo.stop(main)
    found = bisect(main, check, good=served)
    assert found.good == served and not any(WARNING in each for each in found.notices)


def test_attempts_that_leave_nothing_running_get_no_warning(main):
    agents = [
        create_deep_agent(Recording(use("execute", command=f"sleep {s}"), DONE)) for s in (0, 0.5)
    ]
    assert not best_of(agents, "go", branch=main, n=2, check="true").notices
