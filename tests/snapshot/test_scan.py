import mmap
import os
import shutil
import time

import pytest

from forkback import ForkbackError
from forkback.repo.repo import core_of
from forkback.snapshot.scan import scan_workspace
from forkback.snapshot.store import Store
from tests.support.files import sh, write


def test_a_second_scan_reads_only_what_changed_and_equals_a_first(
    repo, workspace, tmp_path, monkeypatch
):
    write(workspace, {"gone/inner/file": "x", "kept": "x", "becomes_folder": "x", "same_size": "a"})
    time.sleep(0.05)
    scan_workspace(core_of(repo).store, repo.workspace)
    shutil.rmtree(workspace / "gone")
    (workspace / "becomes_folder").unlink()
    stamp = (workspace / "same_size").stat().st_mtime_ns
    write(workspace, {"becomes_folder/file": "y", "same_size": "b", "gone": "z"})
    os.utime(workspace / "same_size", ns=(stamp, stamp))
    opened, real_open = [], os.open
    monkeypatch.setattr(
        os, "open", lambda name, *a, **k: opened.append(name) or real_open(name, *a, **k)
    )
    again, _ = scan_workspace(core_of(repo).store, repo.workspace)
    assert b"same_size" in opened
    assert b"kept" not in opened
    monkeypatch.setattr("forkback.snapshot.scan.SMALL_WORKSPACE", 0)  # The order must not matter.
    assert again == scan_workspace(Store(str(tmp_path / "stores/fresh")), repo.workspace)[0]


@pytest.mark.parametrize("one_by_one", [500, 0], ids=["few new files", "many"])
def test_a_second_write_through_a_mapping_on_the_host_is_seen(
    main, workspace, monkeypatch, one_by_one
):
    monkeypatch.setattr("forkback.snapshot.mappings._ONE_BY_ONE", one_by_one)
    write(workspace, {"mapped": "-"})
    with open(workspace / "mapped", "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    with mapping:
        mapping[:] = b"A"
        time.sleep(0.05)
        main.sync()
        mapping[:] = b"B"
    assert main.sync().paths == ("mapped",)
    assert sh(main, "cat mapped") == "B"


@pytest.mark.parametrize(
    ("setting", "limit"), [("FORKBACK_MAX_FILES", "3"), ("FORKBACK_MAX_BYTES", "9")]
)
def test_a_workspace_past_a_limit_is_refused_before_it_is_copied(repo, monkeypatch, setting, limit):
    monkeypatch.setenv(setting, limit)
    with pytest.raises(ForkbackError, match=f"more than {limit}.*raise {setting}"):
        repo.branch("main")
    assert not core_of(repo).store.database.rows("SELECT 1 FROM objects")
    monkeypatch.setenv(setting, "lots")
    with pytest.raises(ForkbackError, match=f"{setting} is 'lots'"):
        repo.branch("main")
    monkeypatch.setenv(setting, "1.5K")
    assert repo.branch("main").head.type == "start"


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read anything")
def test_a_file_that_cannot_be_read_is_named(repo, workspace):
    (workspace / "README.md").chmod(0)
    main = repo.branch("main")
    assert main.head.event.notices == ("Not captured: README.md (permission denied).",)
    assert sh(main, "ls") == "src\n"
    assert main.sync().notices == main.notices
