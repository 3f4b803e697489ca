"""A step holds what the branch holds, whichever system call wrote it and whenever.

A test class inherits these and supplies the fixture `repo`.
"""

import os
import shutil
import sys
import time

import pytest

from forkback.repo.repo import core_of
from tests.support import writer
from tests.support.files import sh

WRITER = "python3 -IS writer.py"


def stored(branch, name: str) -> bytes:
    store = core_of(branch).store
    entry = store.trees.find(store.snapshot(branch.head.snapshot).workspace, os.fsencode(name))
    return store.objects.content(entry.content, entry.size)


@pytest.mark.skipif(sys.platform != "linux", reason="These system calls are Linux's.")
class Writes:
    @pytest.fixture(autouse=True)
    def program(self, workspace, monkeypatch):
        monkeypatch.setenv("FORKBACK_IMAGE_BUDGET", "0")
        shutil.copy(writer.__file__, workspace)

    def test_no_way_of_writing_is_missed(self, main):
        """With so many files changed under a live process, the Linux driver relies on inotify."""
        requests = {f"{who}-{way}": way for who in ("server", "job") for way in writer.WAYS}
        names = [*requests, "server-large", "linked", "linked-in-new-folder"]
        sh(
            main,
            f"touch $(seq 300); for name in {' '.join(names)}; do echo 0123456789 > $name; done; "
            f"truncate -s 2M server-large; {WRITER} serve socket",
        )
        requests["server-large"] = "mmap"
        for text in ("a", "bb", "ccc"):
            server, job = (
                " ".join(f"{way} {name} {text}" for name, way in requests.items() if who in name)
                for who in ("server", "job")
            )
            before = {name: stored(main, name) for name in names}
            sh(
                main,
                f"set -e; {WRITER} ask socket {server}; {WRITER} {job}; "
                f"ln linked other; echo {text} >> other; rm other; "
                f"mkdir new; ln linked-in-new-folder new/f; echo {text} >> new/f; rm -r new",
            )
            after = {name: stored(main, name) for name in names}
            # In a step of its own, because opening a file would tell inotify about it.
            seen = sh(main, f"for f in {' '.join(names)}; do od -An -tx1 -v -N64 $f; echo =; done")
            for name, dump in zip(names, seen.split("=\n"), strict=False):
                assert after[name][:64] == bytes.fromhex(dump) != before[name][:64], name
            if text == "a":  # A file that has been quiet for a second is trusted until it changes.
                time.sleep(1.1)
                sh(main, "true")

    def test_a_write_that_ends_after_its_step_reaches_whatever_names_the_branch(
        self, repo, main, workspace, tmp_path
    ):
        other = repo.fork(main, "other")
        uses = {
            "diff": lambda: repo.diff("main"),
            "merge": lambda: repo.merge("main", other),
            "push": lambda: repo.push(tmp_path / "remote", yes=True),
            "apply": lambda: repo.apply("main"),
        }
        for name, use in uses.items():
            sh(main, f"echo half > {name}; (sleep 0.3; echo rest >> {name}) > /dev/null 2>&1 &")
            deadline = time.monotonic() + 20
            while time.monotonic() < deadline:  # No step may ask, as that would capture it.
                time.sleep(0.4)
                use()
                if stored(main, name) == b"half\nrest\n":
                    break
            assert stored(main, name) == b"half\nrest\n", name
        assert sh(other, "cat merge") == (workspace / "apply").read_text() == "half\nrest\n"

    def test_a_branch_with_hard_links_goes_on_after_gc(self, repo, main):
        sh(main, "ln src/app.py src/link.py")
        repo.stop()
        repo.gc(keep_days=0)
        assert sh(main, "echo new > src/link.py; cat src/app.py") == "new\n"
        assert stored(main, "src/app.py") == b"new\n"

    def test_replacing_a_file_that_a_process_writes_to_is_a_notice(self, repo, main, workspace):
        sh(main, f"echo idle > other; {WRITER} serve socket")
        sh(main, f"{WRITER} ask socket pwrite src/app.py e pwrite other d")
        (workspace / "README.md").write_text("Nothing has this open.\n")
        assert not [each for each in main.sync().notices if "open for writing" in each]
        with open(workspace / "src/app.py", "a") as file:
            file.write("# More.\n")
        [notice] = (each for each in main.sync().notices if "open for writing" in each)
        assert notice.startswith("src/app.py was replaced or removed while process ")
        assert notice.code == "open-file-replaced"
