import pytest

from forkback import ConflictError
from tests.support.files import sh, write


@pytest.fixture
def side(repo, main):
    sh(main, "seq 9 > numbers")
    return repo.fork(main, "side")


def test_a_merge_joins_lines_and_modes_and_can_be_repeated(repo, main, side):
    sh(main, "sed -i s/1/one/ numbers; chmod +x numbers")
    sh(side, "sed -i s/9/nine/ numbers; rm README.md")
    assert repo.merge(side, main).paths == ("README.md", "numbers")
    assert main.head.parents[1] == side.head.id
    assert "Nothing to merge" in repo.merge(side, main).summary
    sh(side, "sed -i s/nine/NINE/ numbers")
    repo.merge("side", "main")
    assert sh(main, "test -x numbers && echo $(cat numbers)") == "one 2 3 4 5 6 7 8 NINE\n"


def test_a_conflict_changes_nothing(repo, main, side):
    sh(main, "sed -i s/5/main/ numbers; rm -r src")
    sh(side, "sed -i s/5/side/ numbers; echo x >> src/app.py; touch fine")
    head = main.head
    with pytest.raises(ConflictError) as raised:
        repo.merge(side, main)
    assert raised.value.paths == ("numbers", "src/app.py")
    assert main.head == head
    assert main.exec("test -e fine").exit_code == 1


def test_the_target_wins_in_ignored_files_git_and_outside_and_says_so(repo, main, side, tmp_path):
    places = f"a.log .git/HEAD {tmp_path}/outside"
    for branch in (main, side):
        sh(branch, f"mkdir .git; echo {branch.name} | tee {places} {tmp_path}/{branch.name}")
    [notice] = repo.merge(side, main).notices
    assert all(place in notice for place in places.split())
    assert sh(main, f"cat {places} {tmp_path}/side") == "main\nmain\nmain\nside\n"


def test_a_removal_outside_the_workspace_is_merged(repo, tmp_path):
    write(tmp_path, {"host/file": "x", "host/remade/old": "x"})
    main = repo.branch()
    side = repo.fork(main, "side")
    sh(main, f"touch {tmp_path}/host/ours")
    sh(side, f"cd {tmp_path}/host; rm -r file remade; mkdir remade; touch remade/new")
    repo.merge(side, main)
    assert sh(main, f"cd {tmp_path}/host; echo * remade/*") == "ours remade remade/new\n"


def test_the_target_keeps_its_processes(repo, main, side):
    pid = sh(main, "sleep 600 & echo $!")
    sh(side, "touch added")
    repo.merge(side, main)
    assert main.exec(f"test -e added && kill -0 {pid}").exit_code == 0


def test_branches_that_began_apart_merge_from_the_older_workspace(repo, main, workspace):
    sh(main, "touch from-main")
    write(workspace, {"README.md": "edited"})
    later = repo.branch("later")
    sh(later, "touch from-later")
    assert repo.merge(later, main).paths == ("README.md", "from-later")
    assert repo.diff(main).paths == ("from-later", "from-main")


def test_sync_brings_in_edits_and_can_be_undone(repo, main, workspace):
    sh(main, "echo More. >> README.md")
    write(workspace, {"README.md": "# Renamed\n\nSays hello.\n", "a.log": "ignored\n"})
    assert main.sync().paths == ("README.md",)
    assert sh(main, "cat README.md a.log") == "# Renamed\n\nSays hello.\nMore.\nignored\n"
    assert "Nothing to sync" in main.sync().summary
    repo.undo()
    assert sh(main, "head -1 README.md") == "# Greeter\n"


def test_a_sync_that_conflicts_changes_nothing(main, workspace):
    sh(main, "echo agent > README.md")
    write(workspace, {"README.md": "user\n"})
    head = main.head
    with pytest.raises(ConflictError, match=r"README\.md"):
        main.sync()
    assert main.head == head


def test_text_merges_by_line_in_ignored_files_and_outside_the_workspace(repo, tmp_path):
    write(tmp_path, {"app/host": "".join(f"{number}\n" for number in range(1, 10))})
    places = f"a.log {tmp_path}/app/host {tmp_path}/app/made"
    main = repo.branch()
    sh(main, f"seq 9 | tee a.log {tmp_path}/app/made")
    side = repo.fork(main, "side")
    sh(main, f"sed -i s/1/one/ {places}")
    sh(side, f"sed -i s/9/nine/ {places}")
    assert repo.merge(side, main).notices == ()
    assert sh(main, f"cat {places}").split() == ["one", *"2345678", "nine"] * 3


def test_a_mode_that_is_not_merged_is_a_notice(repo, main, side):
    sh(main, "chmod 600 numbers")
    sh(side, "chmod 755 numbers")
    [notice] = repo.merge(side, main).notices
    assert notice.code == "attributes-not-merged" and "numbers" in notice


def test_a_directory_that_the_source_emptied_outside_the_workspace_is_emptied(repo, tmp_path):
    write(tmp_path, {"host/old": "x"})
    main = repo.branch()
    side = repo.fork(main, "side")
    sh(main, f"touch {tmp_path}/host/ours")
    sh(side, f"cd {tmp_path}; rm -r host; mkdir host; touch host/new")
    repo.merge(side, main)
    assert sh(main, f"ls {tmp_path}/host").split() == ["new", "ours"]
