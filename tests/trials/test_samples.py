"""A store in each format, as make_store.py wrote it. Every later version must open it whole."""

import shutil
from pathlib import Path

import pytest

from forkback import Repo, create_deep_agent
from forkback.store.location import store_path
from forkback.testing import ScriptedModel
from tests.support.agents import DONE, results
from tests.support.files import sh
from tests.support.metadata import LINKS_AND_XATTRS
from tests.trials.make_store import NUMBERS, PLAN

GREETING = 'print("Hello, world")\n'
COMMITS = {1: 24, 2: 28}
HEADS = {
    1: {"main": "c9c7dbb362", "narrow": "0af7bd36eb", "side": "4bb415f8ab"},
    2: {"main": "fe546bd0da", "narrow": "beb95a1cbb", "side": "3bd252270d"},
}


@pytest.fixture(params=HEADS)
def version(request):
    return request.param


@pytest.fixture
def repo(tmp_path, version):
    shutil.unpack_archive(Path(__file__).with_name(f"format-{version}.tar.xz"), tmp_path)
    shutil.copytree(tmp_path / "store", store_path(str(tmp_path / "project")))
    with Repo.open(tmp_path / "project") as opened:
        yield opened


def test_its_history_is_whole_and_survives_gc(repo, version):
    repo.gc(keep_days=1e6)
    assert repo.fsck().problems == ()
    assert f"Checked {COMMITS[version]} commits" in repo.fsck().summary
    assert {each.name: each.head.short_id for each in repo.branches()} == HEADS[version]
    assert [each.type for each in reversed(repo.log())] == [
        "start",
        "user",
        "model",
        "tool",
        "model",
        "tool",
        "model",
        "tool",
        "model",
        "exec",
        "merge",
        "note",
    ]
    assert repo.resolve("main").event.data == {"score": 1}
    assert repo.resolve("main~1").parents[1] == repo.resolve("side~1").id
    assert repo.branch("narrow").permissions.read_only


def test_its_files_come_back(repo):
    listing = "cat link; stat -c %a src/app.py; ls; cat wide/* | wc -l"
    assert sh(repo.branch(), listing) == f"{GREETING}755\nREADME.md\nempty\nlink\nsrc\nwide\n70\n"
    rewrite = "for n in 1 2 3 4 5; do yes $n | head -c 256K; done"
    assert sh(repo.branch("side"), f"{rewrite} | cmp - large") == ""
    assert "/srv/home/note" in "".join(repo.apply("main").notices)


@pytest.mark.parametrize("version", [2])
def test_what_format_2_added_comes_back_from_the_store_and_the_remote(repo, tmp_path):
    assert repo.branch("narrow").inbox() == ["Unread"]
    (tmp_path / "other").mkdir()
    with Repo.open(tmp_path / "other") as other:
        other.pull(tmp_path / "remote")
        for narrow in (repo.branch("narrow"), other.branch("narrow")):
            assert sh(narrow, LINKS_AND_XATTRS) == "numbers twin user.tag=kept\n"
            assert sh(narrow, f"(echo first; {NUMBERS}) | cmp - shifted") == ""


def test_its_conversation_goes_on(repo):
    result = create_deep_agent(ScriptedModel([DONE] * 5)).run("Thanks", branch=repo.branch())
    said = [each.text for each in result.messages]
    assert said.index("Greet the world") < said.index("It greets the world now.")
    assert GREETING.strip() in results(result)[2]
    assert result.state["todos"] == PLAN


def test_its_operations_can_be_undone(repo):
    workspace = Path(repo.workspace)
    repo.undo()
    assert sh(repo.branch(), "cat README.md") == "mistake\n"
    repo.undo()
    repo.undo()
    assert sorted(each.name for each in workspace.iterdir()) == ["README.md", "old", "src"]
    assert (workspace / "src/app.py").read_text() == 'print("Hello")\n'
    repo.undo()
    assert sh(repo.branch(), "cat old") == "old\n"
    repo.undo()
    assert [each.name for each in repo.branches()] == ["main"]
