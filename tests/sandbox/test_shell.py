"""What a command can count on, in a real sandbox."""

import os
import threading

import pytest

from forkback import ForkbackError
from forkback.repo.repo import core_of
from forkback.sandbox.process import OUTPUT_LIMIT
from forkback.sandbox.protocol import Job
from tests.support.files import sh
from tests.support.waiting import host_processes, unique_sleep, wait_until


def test_status_and_both_streams_in_order(main, workspace):
    done = main.exec("pwd; echo b >&2; echo c > /dev/stdout; exit 7")
    assert (done.exit_code, done.output) == (7, f"{workspace}\nb\nc\n")


def test_streams_are_told_apart_for_a_listener(main):
    heard = {"stdout": b"", "stderr": b""}
    main.exec("echo a; echo b >&2", on_output=lambda s, data: heard.update({s: heard[s] + data}))
    assert heard == {"stdout": b"a\n", "stderr": b"b\n"}


def test_each_command_gets_a_fresh_shell(main, workspace):
    sh(main, "cd src; export LEFT=over")
    assert sh(main, 'echo "$PWD:$LEFT"') == f"{workspace}:\n"


def test_there_is_no_standard_input(main):
    assert sh(main, "python3; cat; echo ended") == "ended\n"


def test_a_background_job_lives_on_and_does_not_hold_up_its_command(main):
    sleep = unique_sleep()
    assert sh(main, f"{sleep} & echo hi") == "hi\n"
    assert sh(main, f"pgrep -cfx '{sleep}'") == "1\n"


def test_a_timeout_keeps_the_output_and_ends_all_that_the_command_began(main):
    older, own, detached = unique_sleep(), unique_sleep(), unique_sleep()
    sh(main, f"{older} &")
    done = main.exec(f"echo part; setsid -f {detached}; ({own}; touch late); true", timeout=1)
    assert (done.exit_code, done.timed_out, done.output) == (124, True, "part\n")
    assert "timed out after 1 s" in done.notices[0]
    assert [len(host_processes(each)) for each in (older, own, detached)] == [1, 0, 0]
    assert sh(main, "ls") == "README.md\nsrc\n"


def test_bytes_that_are_not_text_become_a_replacement_mark(main):
    assert sh(main, r"printf 'ok\377'") == "ok\ufffd"


def test_endless_output_is_cut_and_says_so(main):
    done = main.exec("echo first; yes", timeout=1)
    assert done.output.startswith("first\ny\n")
    assert "bytes of output were cut" in done.output
    assert len(done.output) < OUTPUT_LIMIT + 100


def test_a_noisy_background_job_blocks_nothing(main):
    sh(main, "(head -c 3000000 /dev/zero; touch finished) &")
    wait_until(lambda: main.exec("test -e finished").exit_code == 0)


def test_a_very_long_line_runs(main):
    assert sh(main, f"wc -c <<'END'\n{'x' * 300_000}\nEND") == "300001\n"


@pytest.mark.parametrize("line", ["kill -9 0", "kill -9 $PPID; sleep 5", "kill -STOP $PPID"])
def test_a_command_that_attacks_its_own_shell_harms_no_later_one(main, line):
    assert main.exec(f"echo kept > note; {line}", timeout=1).exit_code in (124, 137)
    assert sh(main, "cat note") == "kept\n"


def test_signals_are_as_in_a_terminal(main):
    masks = sh(main, "grep -E 'Sig(Ign|Blk)' /proc/self/status").split()[1::2]
    assert [int(mask, 16) % 2**31 for mask in masks] == [0, 0]  # libc owns those above 31.


def test_secrets_stay_out_unless_passed_in(main, monkeypatch):
    hidden = {"OPENAI_API_KEY": "s1", "CARGO_REGISTRY_TOKEN": "s2", "DATABASE": "s3"}
    for name, value in {**hidden, "PIP_INDEX_URL": "http://me:s4@host/", "PYENV_X": "1"}.items():
        monkeypatch.setenv(name, value)
    shown = main.exec("env; cat /proc/*/environ", env={"MINE": "it's $HOME"}).output
    assert "PYENV_X=1\n" in shown
    assert "MINE=it's $HOME\n" in shown
    assert not any(f"{name}=" in shown for name in (*hidden, "PIP_INDEX_URL"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"timeout": 0}, "timeout"),
        ({"env": {"a b": ""}}, "variable"),
        ({"env": {"A": "\0"}}, "zero"),
    ],
)
def test_a_bad_job_is_refused_by_name(main, options, cause):
    with pytest.raises(ForkbackError, match=cause):
        main.exec("true", **options)


def test_a_missing_directory_is_named(main):
    done = main.exec("true", cwd="nowhere")
    assert done.exit_code == 125
    assert "nowhere" in done.output


def test_an_interrupt_from_another_thread_ends_the_job(main, repo):
    sandbox, sleep = core_of(repo).driver.sandbox("main"), unique_sleep()
    interrupter = threading.Thread(
        target=lambda: (wait_until(lambda: host_processes(sleep)), sandbox.interrupt())
    )
    interrupter.start()
    assert sandbox.run(main.head.snapshot, Job(sleep)).exit_code == 130
    interrupter.join()
    assert not host_processes(sleep)
    assert sh(main, "echo next") == "next\n"


def test_a_concurrent_job_leaves_no_process_of_forkbacks_own(main, repo):
    """The job's parent gets the lowest priority, so it is slow to exit after it has reported."""
    sandbox = core_of(repo).driver.sandbox("main")
    job = Job("taskset -pc 0 $PPID; chrt --idle -p 0 $PPID", concurrent=True)
    for _ in range(10):
        assert sandbox.run(main.head.snapshot, job).exit_code == 0
        assert not repo.ps()


def test_files_are_made_with_the_callers_umask(main):
    os.umask(mask := os.umask(0o022))
    assert int(sh(main, "umask"), 8) == mask
