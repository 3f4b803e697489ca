"""A fork equals its origin, whichever way its files came to be stored."""

import os
import random
import sys

import pytest

from forkback import Repo
from forkback.repo.repo import core_of
from forkback.sandbox.daemon.client import shut_down
from forkback.sandbox.daemon.request import Unsaved
from forkback.snapshot import files
from tests.support.files import sh
from tests.support.waiting import unique_sleep, wait_until

DESCRIBE = r"""for root in . {outside}; do
    find $root \( -type d -printf '%p %m %T@\n' \) -o -printf '%p %y %m %s %T@ %l\n' | sort
    find $root -type f -readable -exec cksum {{}} + | sort
done"""
OPERATIONS = [
    "mkdir -p {a}",
    "mkdir -p {a}/x/y && echo {n} > {a}/x/y/z",
    "echo {n} > {a}",
    "echo {n} >> {a}",
    "rm -rf {a}",
    "rm -rf {a} && mkdir {a} && echo {n} > {a}/x",
    "rm -rf {a} && echo {n} > {a}",
    "mv -T {a} {b}",
    "mv -T {a} {b} && mkdir {a}",
    "cp -a {a} {b}",
    "ln -sfT /nowhere/{n} {a}",
    "chmod 7{digit}0 {a}",
    "touch -h -d @{n} {a}",
    "mkfifo {a}.pipe",
    "mkdir -p {a}/wide && (cd {a}/wide && touch $(seq 70))",
    "rm {a}/wide/?",
]


def random_line(chance: random.Random, roots: list[str]) -> str:
    def one() -> str:
        root = chance.choice(roots)
        a, b = ("/".join([root, *chance.choices("xyz", k=chance.randint(1, 3))]) for _ in "ab")
        values = {"n": chance.randrange(10**9), "digit": chance.randrange(8)}
        return chance.choice(OPERATIONS).format(a=a, b=b, **values)

    return "; ".join(one() for _ in range(chance.randint(1, 5)))


@pytest.mark.parametrize("live", [False, True], ids=["sealed", "kept mounted"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("FORKBACK_TEST_SEEDS", "2"))))
def test_every_step_of_a_random_history_forks_to_what_its_shell_saw(
    workspace, tmp_path, monkeypatch, seed, live
):
    monkeypatch.setenv("FORKBACK_IMAGE_BUDGET", "0")
    outside = tmp_path / "outside"
    for root in (workspace, outside):
        (root / "x/y/z").mkdir(parents=True)
        (root / "x/z").write_text("there from the start")
    describe, chance, seen = DESCRIBE.format(outside=outside), random.Random(seed), []
    with Repo.open(workspace) as repo:
        main = repo.branch("main")
        if live:
            sh(main, f"(cd / && exec {unique_sleep()}) &")
        for _ in range(50):
            line = random_line(chance, [".", str(outside)])
            done = main.exec(f"{{ {line}; }} 2>/dev/null; {describe}")
            seen.append((done.commit, line, done.output))
        for rebuilt in (False, True):
            chance.shuffle(seen)
            for number, (commit, line, expected) in enumerate(seen[: 15 if rebuilt else None]):
                fork = repo.fork(commit, f"fork-{rebuilt}-{number}")
                assert sh(fork, describe) == expected, line
                repo.discard(fork)
            shut_down(core_of(repo).store.path)
            files.remove(f"{core_of(repo).store.path}/cache")


def test_gc_keeps_the_layers_that_the_next_command_builds_on(repo, main):
    lowest = (
        "grep -o 'layers/[0-9]*,upperdir=containers/[0-9]*/workspace' /proc/mounts | cut -d, -f1"
    )
    before = sh(main, f"touch new; {lowest}")
    repo.stop()
    repo.gc(keep_days=0)
    assert before and sh(main, lowest) == before


def test_a_long_history_stays_within_the_kernels_limit_on_layers(repo, main):
    branch = main
    for number in range(80):
        sh(branch, f"echo {number} > file-{number}")
        branch = repo.fork(branch, f"fork-{number}")
    assert sh(branch, "cat file-* | wc -l") == "80\n"
    mount = sh(branch, 'grep " $PWD " /proc/self/mountinfo')
    assert 1 < mount.count("layers/") <= 24


def test_files_that_their_owner_cannot_read_are_captured(repo, main):
    sh(main, "mkdir locked; echo inside > locked/file; chmod 0 locked/file locked")
    fork = repo.fork(main, "fork")
    assert sh(fork, "stat -c %a locked; chmod -R u+rX locked; cat locked/file") == "0\ninside\n"


def test_odd_names_and_large_files_come_back(repo, main):
    sh(main, r"""echo a > $'\xff\n*'; seq 400000 > large; truncate -s 5M sparse""")
    assert sh(repo.fork(main, "fork"), "cksum ./* 2>&1; true") == sh(main, "cksum ./* 2>&1; true")


def test_a_rewrite_that_keeps_size_and_mtime_is_captured(repo, main):
    for text in ("one", "two"):
        sh(main, f"echo {text} > file; touch -d @1 file")
    assert sh(repo.fork(main, "fork"), "cat file") == "two\n"


def test_directories_from_an_earlier_step_can_be_renamed(repo, main):
    sh(main, "mkdir -p src/deep/er; echo leaf > src/deep/er/leaf; chmod 555 src/deep")
    fork = repo.fork(main, "fork")
    sh(fork, f"""{sys.executable} -c 'import os; os.rename("src", "lib")'""")
    after = repo.fork(fork, "after")
    assert sh(after, "ls . lib; stat -c %a lib/deep; cat lib/deep/er/leaf").split() == (
        [".:", "README.md", "lib", "lib:", "app.py", "deep", "555", "leaf"]
    )


def test_a_rename_that_cannot_work_is_explained(main, tmp_path):
    done = main.exec(f"""python3 -c 'import os; os.rename("src", "{tmp_path}/src")'""")
    assert done.exit_code == 1
    assert "`mv` and `cp` work" in done.notices[0]


def test_writes_through_a_mapping_or_a_hard_link_are_captured(repo, main, monkeypatch):
    monkeypatch.setenv("FORKBACK_IMAGE_BUDGET", "0")
    program = """
import mmap, os, time
file = open("mapped", "r+b"); view = mmap.mmap(file.fileno(), 0)
for turn in b"12":
    while not os.path.exists(f"go{turn:c}"): time.sleep(0.01)
    view[0] = turn; os.mkdir(f"done{turn:c}")
time.sleep(600)"""
    sh(main, f"echo 0 > mapped; touch $(seq 100) one; ln one two; python3 -c '{program}' &")
    for turn in "12":
        sh(main, f"touch go{turn}; until [ -d done{turn} ]; do sleep 0.05; done; echo {turn} > one")
        snapshot = core_of(repo).store.snapshot(main.head.snapshot)
        for name in (b"mapped", b"two"):
            entry = core_of(repo).store.trees.find(snapshot.workspace, name)
            assert core_of(repo).store.objects.get(entry.content) == f"{turn}\n".encode()


def test_what_a_background_job_writes_after_the_last_step_is_not_lost(workspace):
    with Repo.open(workspace) as repo:
        step = repo.branch("main").exec("(sleep 600; echo late > file) &").commit
        [pid] = wait_until(lambda: [each.pid for each in repo.ps() if each.command == "sleep 600"])
        # This takes no step, so the write is sure to come after the last one.
        core_of(repo).driver.sandbox("main").stop_process(step.snapshot, pid)
        wait_until(lambda: Unsaved(core_of(repo).store).snapshots())
        shut_down(core_of(repo).store.path)
        repo.gc(keep_days=0)
        assert sh(repo.branch("main"), "cat file") == "late\n"


def test_nesting_past_the_limit_is_reported(main):
    done = main.exec(f"mkdir -p {'d/' * 210}")
    assert "nested more than 200 deep" in done.notices[0]
