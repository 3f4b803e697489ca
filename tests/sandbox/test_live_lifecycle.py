"""When memory is captured, kept, evicted and lost, and what happens instead."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from forkback import ForkbackError, Permissions
from forkback.repo.repo import core_of
from forkback.sandbox.daemon.client import shut_down
from forkback.snapshot import files
from forkback.snapshot.checkpoints import Checkpoints
from tests.support.files import sh
from tests.support.programs import needs
from tests.support.servers import count, start_counter, when_listening
from tests.support.waiting import host_processes, unique_sleep, wait_until


@pytest.fixture
def criu():
    return needs("criu")


@pytest.fixture
def no_criu(monkeypatch):
    monkeypatch.setenv("FORKBACK_CRIU", "/nonexistent/criu")


def checkpoint_of(branch):
    return core_of(branch).store.snapshot(branch.head.snapshot).checkpoint


def reboot(repo):
    """All that a reboot leaves of a store: no process, and no cache."""
    shut_down(core_of(repo).store.path)
    files.remove(f"{core_of(repo).store.path}/cache")


def test_many_forks_serve_on_one_port_at_once(criu, repo, main):
    start_counter(main)

    def diverge(number):
        fork = repo.fork(main.head, f"fork-{number}", strict=True)
        return [count(fork, "add") for _ in range(number)][-1]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(diverge, range(1, 7))) == [1, 2, 3, 4, 5, 6]
    assert count(main) == 0


def test_memory_comes_back_after_a_reboot(criu, repo, main):
    start_counter(main)
    count(main, "add")
    reboot(repo)
    assert count(main, "add") == 2
    assert sh(main, "cat began.txt") == "began\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to set a clock ahead")
def test_timers_fire_though_a_reboot_has_put_the_clock_back(criu, repo, workspace):
    ticker = "import time\nwhile True: time.sleep(0.2); open('tick', 'w')"
    forkback = Path(sys.executable).with_name("forkback")
    earlier_boot = ["unshare", "--time", "--monotonic=900000", "--boottime=900000", "--fork"]
    line = f'python3 -c "{ticker}" & until rm tick; do sleep 0.1; done'
    subprocess.run(
        [*earlier_boot, forkback, "exec", "--", "sh", "-c", line], cwd=workspace, check=True
    )
    reboot(repo)
    for name in ("first", "second"):
        fork = repo.fork(repo.branches()[0], name, strict=True)
        assert fork.exec("rm -f tick; until rm tick; do sleep 0.1; done", timeout=20).exit_code == 0


def test_nothing_is_dumped_when_no_process_has_run(criu, repo, main):
    assert main.exec("true") and checkpoint_of(main) is None
    sh(main, f"exec 3>>held; {unique_sleep()} &")

    def step_keeps_the_checkpoint():
        before = checkpoint_of(main)
        sh(main, "echo more >> other")
        return checkpoint_of(main) == before

    wait_until(step_keeps_the_checkpoint)
    before = checkpoint_of(main)
    sh(main, "echo more >> held")
    assert checkpoint_of(main) != before
    assert sh(repo.fork(main, "fork", strict=True), "pgrep -c sleep") == "1\n"


def test_files_and_memory_are_of_one_instant(criu, repo, main):
    writer = "import itertools, os\nfor n in itertools.count(): os.write(3, b'%d\\n' % n)"
    sh(main, f"""python3 -c "{writer}" 3>>numbers & until [ -s numbers ]; do sleep 0.01; done""")
    fork = repo.fork(main, "fork", strict=True)
    in_order = "sleep 0.05; pkill python3; sleep 0.05; awk 'NR - 1 != $0 { exit 1 }' numbers"
    assert fork.exec(in_order).exit_code == 0


def test_a_process_that_was_stopped_stays_stopped(criu, repo, main):
    sh(main, f"{unique_sleep()} & sleep 0.1; kill -STOP $!; echo $! > pid")
    for branch in (main, repo.fork(main, "fork", strict=True)):
        assert sh(branch, "ps -o state= -p $(cat pid)") == "T\n"


SLOW_TO_STOP = """
#include <fcntl.h>
#include <unistd.h>
int main(void) {
    if (vfork()) return pause();
    creat("waiting", 0600);
    usleep(400000);
    _exit(0);
}
"""


def test_a_stop_that_has_yet_to_take_effect_is_not_undone(criu, repo, workspace):
    """The parent of a `vfork` acts on no signal until its child ends, which holds the race open."""
    build = ["cc", "-xc", "-", "-o", workspace / "slow"]
    subprocess.run(build, input=SLOW_TO_STOP, text=True, check=True)
    main = repo.branch("main")
    sh(main, "./slow & until [ -e waiting ]; do sleep 0.01; done; kill -STOP $!; echo $! > pid")
    assert sh(main, "sleep 0.1; ps -o state= -p $(cat pid)") == "T\n"


def test_without_criu_processes_are_restarted_from_their_own_arguments(no_criu, repo, main):
    sh(main, "mkdir inner")
    start_counter(main, "inner/counter.py")
    sleep = unique_sleep()
    started = main.exec(f"cd inner && MARK='a b' {sleep} > log &")
    assert count(main, "add") == 1
    notices = [notice for step in main.log() for notice in step.event.notices]
    assert len(notices) == 1
    assert "no CRIU at /nonexistent/criu" in notices[0]

    fork = repo.fork(main, "fork")
    assert "restarted, not restored" in fork.notices[0]
    assert "no CRIU" in fork.notices[0]
    first = fork.exec(when_listening(8000))
    assert first.notices[0] == fork.notices[0]
    assert (count(fork), count(main)) == (0, 1)
    assert sh(fork, "cat began.txt") == "began\n"
    found = f"cd /proc/$(pgrep -fx '{sleep}'); readlink cwd fd/1; grep -zc 'MARK=a b' environ"
    assert sh(fork, found).split() == [
        f"{repo.workspace}/inner",
        f"{repo.workspace}/inner/log",
        "1",
    ]
    assert {bool(each.restarted) for each in repo.ps() if each.branch == "fork"} == {True}
    assert started.exit_code == 0


@pytest.mark.parametrize("nested", [False, True])
def test_a_program_that_overwrites_its_arguments_is_restarted_too(no_criu, repo, main, nested):
    line = f"{needs('redis')} --port 7001 --daemonize yes >/dev/null; {when_listening(7001)}"
    sh(main, shlex.join(["bash", "-c", line]) if nested else line)
    sh(repo.fork(main, "fork"), when_listening(7001))


def test_a_program_keeps_the_name_of_a_link_that_is_gone(no_criu, repo, main):
    link = 'ln -s "$(command -v sleep)" nap; ./nap 600 &'
    sh(main, f"{link} until pgrep -fx './nap 600'; do sleep 0.01; done; rm nap")
    assert sh(repo.fork(main, "fork"), "pgrep -cfx './nap 600'") == "1\n"


def test_a_background_loop_is_not_run_again_and_that_is_said(no_criu, repo, main):
    sh(main, "echo once >> began; while :; do sleep 600; done &")
    fork = repo.fork(main, "fork")
    assert "such as a loop" in fork.notices[0]
    assert sh(fork, "cat began") == "once\n"


def test_a_script_that_was_once_restored_can_still_be_restarted(criu, repo, main, monkeypatch):
    sh(main, "echo 'echo began >>began; sleep 999; :' >run.sh; sh run.sh & (sleep 998; :) &")
    restored = repo.fork(main.head, "restored", strict=True)
    monkeypatch.setenv("FORKBACK_IMAGE_BUDGET", "0")
    sh(restored, "sleep 997 &")
    restarted = repo.fork(restored.head, "restarted")
    assert "`sh run.sh`" in " ".join(restarted.notices)
    assert "such as a loop, is not run again" in " ".join(restarted.notices)
    wait_until(lambda: sh(restarted, "cat began") == "began\nbegan\n")


def test_the_notice_of_a_restore_names_programs_and_counts_the_rest(criu, repo, main):
    sh(main, "sh -c 'sleep 999 & sleep 999 & wait' & sleep 0.2")
    sh(main, "for n in 1 2 3 4 5; do sleep 90$n & done; sleep 0.2")
    [notice] = repo.fork(main.head, "fork", strict=True).notices
    assert notice.endswith("& wait`, `sleep 901`, `sleep 902`, `sleep 903` and 2 more.")


def test_strict_refuses_to_restart(no_criu, repo, main):
    sh(main, f"{unique_sleep()} &")
    with pytest.raises(ForkbackError, match="cannot be restored: there is no CRIU"):
        repo.fork(main, "fork", strict=True)
    assert [branch.name for branch in repo.branches()] == ["main"]


IO_URING = "import ctypes, time; assert ctypes.CDLL(None).syscall(425, 8, bytes(120)) > 0"
NOT_DUMPABLE = "import ctypes, time; assert ctypes.CDLL(None).syscall(434, 1, 0) > 0"
AIO = "import ctypes as c, time; assert c.CDLL(None).syscall(206, 8, c.byref(c.c_long())) == 0"
without_root = pytest.mark.skipif(os.geteuid() == 0, reason="root's CRIU can open an AIO ring")


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        (IO_URING, "io_uring"),
        (NOT_DUMPABLE, "CRIU"),
        pytest.param(AIO, "native AIO", marks=without_root),
    ],
)
def test_a_process_that_cannot_be_dumped_is_unharmed(criu, repo, main, setup, cause):
    if main.exec(f"python3 -c '{setup}'").exit_code:
        pytest.skip("this kernel lacks the feature")
    sh(main, f"""python3 -c '{setup}; open("up", "w"); time.sleep(600)' & echo $! > pid""")
    sh(main, "until [ -e up ]; do sleep 0.01; done; echo kept > file")
    has_run = "while ps -o state= -p $(cat pid) | grep -q '[RD]'; do sleep 0.01; done"
    assert sh(main, f"sleep 0.05; {has_run}; ps -o state= -p $(cat pid)") == "S\n"
    assert any(cause in notice for step in main.log() for notice in step.event.notices)
    fork = repo.fork(main, "fork")
    assert "restarted" in fork.notices[0]
    assert cause in fork.notices[0]
    assert sh(fork, "cat file") == "kept\n"


@pytest.mark.parametrize(
    "culprit",
    [
        f"""python3 -c '{IO_URING}; open("up", "a").write("x"); time.sleep(600)'""",
        f"""python3 -c '{NOT_DUMPABLE}; open("up", "a").write("x"); time.sleep(600)'""",
        "strace -f -o /dev/null sh -c 'printf x >> up; sleep 600; :'",
    ],
    ids=["io_uring", "pidfd", "strace"],
)
def test_one_process_that_cannot_be_dumped_costs_the_others_nothing(criu, repo, main, culprit):
    if culprit.startswith("strace"):
        needs("strace")
    start_counter(main)
    sh(main, f"{culprit} & until [ -s up ]; do sleep 0.01; done")
    assert count(main, "add") == 1
    fork = repo.fork(main, "fork")
    [notice] = fork.notices
    # A launcher, such as pyenv's, starts the program by its whole path.
    assert re.search(rf"restarted, not restored: `(/\S+/)?{culprit.split()[0]} ", notice)
    assert "counter.py" not in notice
    sh(fork, "until [ $(cat up) = xx ]; do sleep 0.01; done")
    assert [count(fork, "add"), count(fork, "add"), count(main, "add")] == [2, 3, 2]
    assert count(repo.fork(fork, "grandchild")) == 3
    with pytest.raises(ForkbackError, match=r"cannot be restored: `(/\S+/)?(python3|sh) -c .*CRIU"):
        repo.fork(main, "exact", strict=True)
    assert "could not be kept: `" in repo.stop(main).notices[-1]
    assert count(main, "add") == 3


def test_a_process_that_cannot_be_restored_is_named(criu, repo, main, tmp_path):
    program = shutil.copy("/bin/tail", tmp_path)
    sh(main, f"{unique_sleep()} & (cd {tmp_path}; exec ./tail -f /dev/null) &")
    repo.stop(main)
    with open(program, "ab") as upgraded:
        upgraded.write(b"a newer build")
    assert ", for `./tail -f /dev/null`" in repo.fork(main, "fork").notices[0]


def test_a_restart_works_where_the_old_ids_are_past_a_new_limit(repo, main):
    sh(main, f"for n in $(seq 400); do (:); done; {(sleep := unique_sleep())} &")
    fork = repo.fork(main, "fork", permissions=Permissions(processes=20))
    assert sh(fork, f"pgrep -cfx '{sleep}'") == "1\n"


def test_a_checkpoint_from_another_kernel_is_not_used(criu, repo, main):
    sh(main, f"{unique_sleep()} &")
    repo.stop(main)
    (notes,) = Path(core_of(repo).store.path).glob(
        f"cache/*/checkpoints/{checkpoint_of(main).hex()}/forkback.*"
    )
    release = os.uname().release.encode()
    notes.write_bytes(notes.read_bytes().replace(release, b"0" * len(release)))
    assert "another kernel" in repo.fork(main, "fork").notices[0]


def test_a_damaged_checkpoint_is_never_restored(criu, repo, main):
    sh(main, f"{unique_sleep()} &")
    reboot(repo)
    chunk = max(
        Path(core_of(repo).store.path).glob("images/chunks/*"), key=lambda each: each.stat().st_size
    )
    chunk.write_bytes(chunk.read_bytes()[:-9] + b"123456789")
    assert "damaged" in repo.fork(main, "fork").notices[0]


def test_a_preload_in_the_branch_never_runs_with_crius_capabilities(criu, main):
    if os.geteuid() != 0:
        pytest.skip("only root can write that file")
    done = main.exec(f"touch /etc/ld.so.preload; {unique_sleep()} &")
    assert "ld.so.preload" in done.notices[0]


CHURN = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
steady = os.urandom(18 << 20)
while True:
    changing = os.urandom(3 << 20)
    open("done", "w").close()
    signal.sigwait([signal.SIGUSR1])
"""


def test_checkpoints_share_chunks_and_the_oldest_go_to_keep_the_budget(
    criu, repo, main, monkeypatch
):
    monkeypatch.setenv("FORKBACK_IMAGE_BUDGET", "55M")
    done = "until rm done 2>/dev/null; do sleep 0.01; done"
    sh(main, f"python3 -c '{CHURN}' & echo $! > pid; {done}")
    steps = [main.exec(f"kill -USR1 $(cat pid); {done}").commit for _ in range(14)]
    reboot(repo)
    checkpoints = Checkpoints(core_of(repo).store)
    assert checkpoints.size() <= 55 << 20
    # Unshared, no more than two would fit.
    assert (
        sum(core_of(repo).store.snapshot(step.snapshot).checkpoint in checkpoints for step in steps)
        >= 3
    )
    assert "restored with their memory" in repo.fork(steps[-1], "new").notices[0]
    assert "evicted" in repo.fork(steps[0], "old").notices[0]


def test_memory_over_the_budget_is_not_dumped(criu, main, monkeypatch):
    monkeypatch.setenv("FORKBACK_IMAGE_BUDGET", "2M")
    start_counter(main)
    assert "over FORKBACK_IMAGE_BUDGET" in main.head.event.notices[0]
    assert count(main, "add") == 1


def test_an_idle_sandbox_is_parked_and_wakes_with_its_memory(criu, repo, main, monkeypatch):
    monkeypatch.setenv("FORKBACK_PARK_AFTER", "0.5")
    start_counter(main)
    count(main, "add")
    wait_until(lambda: [each.state for each in repo.ps()] == ["parked"])
    assert count(main, "add") == 2


def test_a_sandbox_that_cannot_be_captured_is_parked_only_when_asked(repo, main, monkeypatch):
    monkeypatch.setenv("FORKBACK_PARK_AFTER", "0.1")
    monkeypatch.setenv("FORKBACK_IMAGE_BUDGET", "0")
    sleep = unique_sleep()
    sh(main, f"{sleep} &")
    original = host_processes(sleep)
    witness = repo.branch("witness")  # An empty sandbox takes far longer to go than that.
    sh(witness, "true")
    wait_until(lambda: not core_of(repo).driver.sandbox("witness").is_up())
    assert host_processes(sleep) == original
    assert "could not be kept" in repo.stop(main).notices[-1]
    assert not host_processes(sleep)


def test_doctor_tries_a_real_dump_and_says_how_to_get_criu(criu, repo, monkeypatch):
    assert {check.status for check in repo.doctor()} == {"ok"}
    monkeypatch.setenv("FORKBACK_CRIU", "/bin/true")
    (failed,) = [check for check in repo.doctor() if check.status != "ok"]
    assert "FORKBACK_CRIU" in failed.detail


def test_output_is_read_and_a_process_is_stopped_with_its_children(criu, repo, main):
    sleep = unique_sleep()
    pid = int(sh(main, f"sh -c 'sleep 0.1; echo later; {sleep}; :' & echo $!"))
    wait_until(
        lambda: (
            b"later" in core_of(repo).driver.sandbox("main").read_process(main.head.snapshot, pid)
        )
    )
    wait_until(lambda: host_processes(sleep))
    sh(main, "true")
    at, fork = (
        repo.fork(main, "fork", strict=True).head.snapshot,
        core_of(repo).driver.sandbox("fork"),
    )
    assert fork.read_process(at, pid).endswith(b"later\n")
    with pytest.raises(ForkbackError, match="takes no input"):
        fork.write_process(at, pid, b"x")
    fork.stop_process(at, pid)
    assert fork.processes(at) == ()
    repo.stop(repo.branch("other"))  # Any stop ends the spare, which holds one more copy.
    assert len(host_processes(sleep)) == 1
    with pytest.raises(ForkbackError, match=f"No background process has the id {pid}"):
        fork.stop_process(at, pid)


def test_ps_and_gc_work_while_forks_come_and_go(repo, main):
    def come_and_go(name):
        for _ in range(25):
            sh(repo.fork(main, name), "touch /tmp/mark")  # So that its container is not used again.
            repo.discard(name)

    sh(main, "true")
    with ThreadPoolExecutor() as threads:
        forks = [threads.submit(come_and_go, name) for name in "abc"]
        while not all(each.done() for each in forks):
            assert "main" not in [each.branch for _ in range(20) for each in repo.ps()]
            repo.gc()
    for each in forks:
        each.result()
