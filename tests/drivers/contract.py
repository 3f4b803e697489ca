"""What every driver must do. A test class inherits these and supplies the fixture `repo`.

The shell lines keep to what both GNU and BSD tools have.
"""

import os
import re
import signal
import sys
import threading
import time
from contextlib import closing

import pytest

from forkback import ForkbackError, Repo, create_deep_agent
from forkback.repo.repo import core_of, writer_of
from forkback.repo.shared_writer import SharedWriter
from forkback.sandbox.channel import Channel
from forkback.sandbox.process import OUTPUT_LIMIT, Exit, Size
from forkback.sandbox.protocol import Job
from forkback.trace.events import ExecOutcome
from tests.support.agents import DONE, Recording, results, use
from tests.support.files import sh, state, write
from tests.support.metadata import LINKS_AND_XATTRS, SET_XATTR
from tests.support.waiting import unique_sleep, wait_until

DESCRIBE = """python3 -ISc '
import os
for top, folders, names in sorted(os.walk(".")):
    for path in sorted(os.path.join(top, name) for name in folders + names):
        status, is_link = os.lstat(path), os.path.islink(path)
        data = os.readlink(path) if is_link else os.path.isfile(path) and open(path, "rb").read()
        print(ascii(path), oct(status.st_mode), status.st_mtime_ns, ascii(data))'"""
STEPS = (
    "cat > note <<'END'\nby heredoc\nEND\nsed -i.bak s/Hello/Hi/ src/app.py",
    "ln -s /nowhere dangling; ln -s /usr/bin absolute; mkdir empty; echo s > key; chmod 600 key",
    "mkdir -p pkg/deep __pycache__; echo old > pkg/deep/old; echo ignored > __pycache__/x",
    "rm -rf pkg; mkdir pkg; echo new > pkg/new",
    "rm note; mkdir note; echo inner > note/inner; chmod 555 note",
    "chmod 755 note; rm -r note; echo again > note",
    """python3 -ISc 'import os; os.rename("src", "lib"); os.rename("key", "lib/key")'""",
    "echo one > 'a b'; touch -t 200001010000 'a b'",
    "echo two > 'a b'; touch -t 200001010000 'a b'",
)


def act(branch, *turns) -> list[str]:
    """Have an agent make these calls, and give their results."""
    script = iter((*turns, DONE))
    done = create_deep_agent(Recording(lambda _: next(script))).run("go", branch=branch)
    return results(done)[-len(turns) :]


def is_running(branch, command: str) -> bool:
    return branch.exec(f"pgrep -fx '{command}'").exit_code == 0


def read_until(process, text: bytes | None):
    """Give the output up to a text, or with None, the exit."""
    output, deadline = b"", time.monotonic() + 60
    while text is None or text not in output:
        assert time.monotonic() < deadline, output
        event = process.read(1)
        if isinstance(event, Exit):
            assert text is None, (event, output)
            return event
        output += event.data if event else b""
    return output


class Contract:
    def test_a_command_gets_a_fresh_shell_and_gives_its_status_and_output(self, main, monkeypatch):
        monkeypatch.setenv("SERVICE_TOKEN", "secret")
        done = main.exec("cat README.md; cd src; export LEFT=over; exit 7")
        assert (done.exit_code, done.output) == (7, "# Greeter\n\nSays hello.\n")
        line = 'ls; python3; cat; echo "$LEFT$SERVICE_TOKEN$MINE"; printf "ok\\377"'
        done = main.exec(line, env={"MINE": "it's $HOME"})
        assert done.output == "README.md\nsrc\nit's $HOME\nok\ufffd"
        assert main.exec("ls", cwd="src").output == "app.py\n"
        missing = main.exec("true", cwd="nowhere")
        assert (missing.exit_code, "nowhere" in missing.output) == (125, True)
        assert sh(main, f"wc -c <<'END'\n{'x' * 300_000}\nEND").strip() == "300001"

    def test_a_listener_hears_the_streams_apart(self, main):
        heard = {"stdout": b"", "stderr": b""}
        main.exec("echo a; echo b >&2", on_output=lambda s, b: heard.update({s: heard[s] + b}))
        assert heard == {"stdout": b"a\n", "stderr": b"b\n"}

    def test_long_output_is_cut_and_says_so(self, main):
        output = sh(main, "echo first; yes | head -c 3000000; echo last")
        assert (output[:8], output[-7:]) == ("first\ny\n", "y\nlast\n")
        assert "bytes of output were cut" in output
        assert len(output) < OUTPUT_LIMIT + 100

    def test_a_timeout_ends_all_that_the_command_began_and_nothing_older(self, main):
        older, own = unique_sleep(), unique_sleep()
        assert sh(main, f"{older} & echo hi") == "hi\n"
        done = main.exec(f"echo part; echo kept > early; ({own}; touch late); true", timeout=1)
        assert (done.exit_code, done.timed_out, done.output) == (124, True, "part\n")
        assert "timed out after 1 s" in " ".join(done.notices)
        assert (is_running(main, older), is_running(main, own)) == (True, False)
        assert sh(main, "ls") == "README.md\nearly\nsrc\n"

    def test_ctrl_c_ends_the_command_and_keeps_its_step(self, main):
        sleep, thread = unique_sleep(), threading.main_thread().ident
        with pytest.raises(KeyboardInterrupt):
            main.exec(
                f"echo kept > note; echo began; {sleep}",
                on_output=lambda *_: signal.pthread_kill(thread, signal.SIGINT),
            )
        assert main.head.event.interrupted
        assert not is_running(main, sleep)
        assert sh(main, "cat note") == "kept\n"

    def test_each_step_forks_and_reverts_to_what_its_shell_saw(self, repo, main, workspace):
        untouched = state(workspace)
        seen = [main.exec(f"set -e\n{line}\n{DESCRIBE}") for line in STEPS]
        assert [done.exit_code for done in seen] == [0] * len(STEPS), seen
        for number in (2, 4, 8):
            assert (
                sh(repo.fork(seen[number].commit, f"at{number}"), DESCRIBE) == seen[number].output
            )
        for number in (7, 4, 0, 5, 2, 6):
            main.revert(seen[number].commit)
            assert sh(main, DESCRIBE) == seen[number].output, STEPS[number]
        repo.undo()
        assert sh(main, DESCRIBE) == seen[2].output
        assert state(workspace) == untouched
        assert not repo.fsck().problems

    def test_forks_diverge_and_then_merge_sync_and_apply(self, repo, main, workspace):
        sh(main, "echo base > shared")
        side = repo.fork(main, "side")
        sh(side, "echo side > theirs; rm -r src")
        assert sh(main, "echo main >> shared; ls") == "README.md\nshared\nsrc\n"
        assert sh(side, "cat shared") == "base\n"
        repo.merge(side, main)
        write(workspace, {"by-hand": "user\n"})
        main.sync()
        assert sh(main, "cat shared theirs by-hand; test ! -e src") == "base\nmain\nside\nuser\n"
        repo.apply(main)
        assert sorted(os.listdir(workspace)) == (
            [".gitignore", "README.md", "by-hand", "shared", "theirs"]
        )

    @pytest.mark.skipif(sys.platform != "linux", reason="Attributes are kept only on Linux.")
    def test_hard_links_attributes_and_sockets_are_kept(self, repo, main, workspace):
        made = main.exec(
            f"""set -e; echo 1 > a; ln a b; ln a src/c; echo 1 > same; ln README.md read
            {SET_XATTR} a user.colour red; {SET_XATTR} src user.kind source
            python3 -ISc 'import socket; socket.socket(socket.AF_UNIX).bind("s")'
            """
        )
        first = "README.md read\na b src/c user.colour=red\nsrc user.kind=source\n"
        fork = repo.fork(main, "fork")
        assert sh(fork, f"test -S s && {LINKS_AND_XATTRS}") == first
        assert sh(fork, "echo 2 >> a; cat b src/c same") == "1\n2\n1\n2\n1\n"
        sh(fork, f"rm a; mv src lib; cp read new; mv new read; {SET_XATTR} b user.colour blue")
        later = "b lib/c user.colour=blue\nlib user.kind=source\n"
        assert sh(repo.fork(fork, "later"), LINKS_AND_XATTRS) == later
        fork.revert(made.commit)
        assert sh(fork, LINKS_AND_XATTRS) == first
        repo.stop()
        assert sh(main, f"echo 3 >> b; cat a; {LINKS_AND_XATTRS}") == "1\n3\n" + first
        assert not repo.fsck().problems

    def test_a_branch_outlives_a_stop_a_gc_and_its_repo(self, repo, main, workspace):
        sh(main, "echo kept > note")
        repo.discard(repo.fork(main, "side"))
        repo.stop()
        repo.gc(keep_days=0)
        with Repo.open(workspace, driver=core_of(repo).driver.name) as again:
            assert sh(again.branch("main"), "cat note") == "kept\n"
            assert not again.replay("main", verify=True).differs

    def test_the_file_tools_and_the_shell_see_the_same_files(self, repo, main, workspace):
        untouched, path = state(workspace), f"{workspace}/docs/new.txt"
        *_, shown, read, listed, globbed, found, _, left = act(
            main,
            use("write_file", file_path=path, content="by tool\n"),
            use("edit_file", file_path="docs/new.txt", old_string="tool", new_string="edit"),
            use("execute", command=f"cat docs/new.txt; echo by shell > {workspace}/docs/other.txt"),
            use("read_file", file_path=f"{workspace}/docs/other.txt"),
            use("ls", path=f"{workspace}/docs"),
            use("glob", pattern="**/*.txt"),
            use("grep", pattern="by shell"),
            use("delete", file_path=path),
            use("execute", command="ls docs"),
        )
        assert (shown, left) == ("by edit", "other.txt")
        assert "by shell" in read
        assert path in listed
        assert path in globbed
        assert f"{workspace}/docs/other.txt" in found
        assert state(workspace) == untouched

    def test_a_file_in_which_a_large_result_is_kept_can_be_read_in_a_fork(self, repo, main):
        [result] = act(main, use("execute", command="seq 100000"))
        path = re.search(r"All of it is in (\S+)", result)[1]
        [page] = act(repo.fork(main, "side"), use("read_file", file_path=path, offset=99_990))
        assert "99999" in page

    def test_an_edit_changes_no_other_byte_and_is_replayed(self, repo, main, workspace):
        start = main.head
        sh(main, "printf 'old\\n' > paths; pwd -P | rev >> paths; pwd -P >> paths; ln paths twin")
        act(main, use("edit_file", file_path="paths", old_string="old", new_string=f"{workspace}"))
        with writer_of(main) as writer, writer.files() as files:
            first, reversed_path, path = files.read(f"{workspace}/twin").splitlines()
        assert (first, reversed_path[::-1]) == (bytes(workspace), path)
        main.revert(start)
        act(
            main,
            use("write_file", file_path="a/b", content=""),
            use("delete", file_path="src/app.py"),
        )
        assert not repo.replay("main", verify=True).differs

    def test_files_are_exact_bytes_whatever_programs_the_branch_has(self, main, workspace):
        data, path = bytes(range(256)) * 5000 + bytes(workspace), f"{workspace}/-x/\udcff \n'$HOME"
        with writer_of(main) as writer, writer.files() as files:
            files.write(path, data)
            assert files.read(path) == data
            assert files.entries(f"{workspace}/-x") == [(path, False, len(data))]
            assert list(files.scan(str(workspace), bool, [b"\xfe\xff\0"])) == [(path, data)]
            with pytest.raises(NotADirectoryError):
                files.write(f"{path}/below", b"")
            files.delete(path)
            with pytest.raises(FileNotFoundError):
                files.read(path)

    def test_a_spawned_process_takes_input_and_signals_while_others_run(self, repo, main):
        line = """trap 'echo caught' USR1; read a; echo $a > note; echo ready
            until read b; do :; done; cat; exit 3"""
        sandbox, at = core_of(repo).driver.sandbox("main"), main.head.snapshot
        with closing(sandbox.spawn(at, Job(line, interactive=True))) as process:
            process.write(b"typed\n")
            read_until(process, b"ready")
            assert sh(main, "cat note") == "typed\n"
            assert main.exec(unique_sleep(), timeout=0.2).timed_out
            process.signal(signal.SIGUSR1)
            read_until(process, b"caught\n")
            process.write(b"skipped\nthe rest")
            process.write(b"")
            assert read_until(process, b"the rest") == b"the rest"
            assert read_until(process, None).status == 3

    def test_a_terminal_has_a_size_and_takes_ctrl_c(self, repo, main):
        line = 'while read _; do echo "$(stty size </dev/tty)"; done'
        sandbox, at = core_of(repo).driver.sandbox("main"), main.head.snapshot
        with closing(sandbox.spawn(at, Job(line, terminal=Size(11, 22)))) as process:
            process.write(b"\n")
            read_until(process, b"11 22")
            process.resize(Size(33, 44))
            process.write(b"\n")
            read_until(process, b"33 44")
            process.write(b"\x03")
            assert read_until(process, None).status == 130

    def test_a_capture_need_not_wait_for_a_job_and_an_interrupt_gives_130(self, repo, main):
        sandbox, at, seen = core_of(repo).driver.sandbox("main"), main.head.snapshot, []

        def capture_and_interrupt(*_):
            seen.append(sandbox.capture(at).snapshot)
            sandbox.interrupt()

        job = Job(f"echo early > note; echo began; {unique_sleep()}")
        assert sandbox.run(at, job, capture_and_interrupt).exit_code == 130
        store = core_of(repo).store
        assert store.trees.find(store.snapshot(seen[0]).workspace, b"note").size == 6

    def test_doctor_says_what_is_captured_and_enforced(self, repo):
        checks = {check.name: check for check in repo.doctor()}
        assert {"captured", "enforced"} <= checks.keys()
        assert checks["driver"].detail.startswith(core_of(repo).driver.name)
        assert "failed" not in {check.status for check in checks.values()}, checks


class ProcessContract:
    """For a driver that keeps track of background processes."""

    def test_processes_live_on_and_come_back_in_a_fork_and_a_revert(
        self, repo, main, workspace, monkeypatch
    ):
        monkeypatch.setenv("FORKBACK_IMAGE_BUDGET", "0")
        before, sleep = main.head, unique_sleep()
        sh(main, f"echo once >> log; cd src; {sleep} &")
        started, side = main.head, repo.fork(main, "side")
        assert "restarted, not restored" in side.notices[0]
        assert sh(side, "cat log") == "once\n"
        with Repo.open(workspace, driver=core_of(repo).driver.name) as again:
            listed = [(each.branch, each.command, bool(each.restarted)) for each in again.ps()]
        assert listed == [("main", sleep, False), ("side", sleep, True)]
        with pytest.raises(ForkbackError, match="cannot be restored"):
            repo.fork(started, "exact", strict=True)
        repo.discard(side)
        main.revert(before)
        assert (repo.ps(), is_running(main, sleep)) == ([], False)
        assert "restarted" in " ".join(main.revert(started).notices)
        repo.stop()
        assert [each.state for each in repo.ps()] == ["parked"]
        assert is_running(main, sleep)

    def test_what_a_process_writes_between_steps_is_kept(self, repo, main):
        sh(main, "(until [ -e go ]; do sleep 0.05; done; head -c 3000000 /dev/zero; : > late) &")
        sh(main, "touch go")
        wait_until(lambda: not repo.ps())
        repo.stop()
        assert sh(repo.fork(main, "side"), "ls late") == "late\n"

    def test_a_fork_has_the_background_processes_and_not_the_running_job(self, repo, main):
        server, job = unique_sleep(), unique_sleep()
        sandbox, at = core_of(repo).driver.sandbox("main"), main.head.snapshot
        line = f"({server} &); echo once >> log; echo began; {job}; true"
        with closing(sandbox.spawn(at, Job(line, concurrent=True))) as process:
            read_until(process, b"began")
            sh(main, "true")
            has_memory = sandbox.capabilities.memory and "FORKBACK_CRIU" in os.environ
            side = repo.fork(main, "side", strict=has_memory)
            assert [each.command for each in repo.ps() if each.branch == "side"] == [server]
            assert sh(side, "cat log") == "once\n"
            assert is_running(main, job)

    def test_a_revert_ends_a_job_that_runs_beside_the_others(self, repo, main):
        sandbox, before, sleep = core_of(repo).driver.sandbox("main"), main.head, unique_sleep()
        first, second = (
            sandbox.spawn(before.snapshot, Job(f"echo began; {line}", concurrent=True))
            for line in (unique_sleep(), sleep)
        )
        with closing(first), closing(second):
            read_until(second, b"began")
            first.kill()
            assert read_until(first, None).status == 137
            wait_until(lambda: is_running(main, sleep))
            main.revert(before)
            assert read_until(second, None).status == 137
        assert not is_running(main, sleep)

    def test_a_long_typed_line_is_not_cut(self, main):
        [started] = act(main, use("start_process", command="echo ready; head -n 1 | wc -c; cat"))
        pid = int(re.search(r"\d+", started)[0])
        wait_until(lambda: "ready" in act(main, use("read_process", pid=pid))[0])
        for text in ("x" * 3000, "x" * 20000 + "\n"):
            act(main, use("write_process", pid=pid, text=text))
        wait_until(lambda: "23001" in act(main, use("read_process", pid=pid))[0][-100:])

    def test_a_job_asks_for_steps_over_a_channel(self, repo, main):
        with SharedWriter(core_of(repo), "main", print) as shared:

            def answer(request):
                return shared.record(ExecOutcome(command=request.decode(), exit_code=0)).id

            with Channel(shared.spawn, answer) as channel:
                ask = f"sh {channel.directory}/ask"
                line = f"touch a; echo one | {ask} >id; rm a; echo two | {ask}; echo done"
                with closing(shared.spawn(Job(line))) as process:
                    assert read_until(process, None).status == 0
        second, first, _ = main.log()
        assert [step.event.command for step in (first, second)] == ["one\n", "two\n"]
        assert main.exec("cat id").output == first.id
        assert repo.diff(first, second).paths == ("a", "id")

    def test_the_process_tools(self, main):
        [started] = act(main, use("start_process", command="exec python3 -ISq"))
        pid = int(re.search(r"\d+", started)[0])
        wait_until(lambda: ">>>" in act(main, use("read_process", pid=pid))[0])
        act(main, use("write_process", pid=pid, text="6 * 7\n"))
        wait_until(lambda: "42" in act(main, use("read_process", pid=pid))[0])
        listed, _, none, unknown = act(
            main,
            use("list_processes"),
            use("stop_process", pid=pid),
            use("list_processes"),
            use("stop_process", pid=os.getpid()),
        )
        assert listed.startswith(f"{pid} terminal: exec python3")
        assert none == "No background process is running."
        assert unknown.startswith("Error: No background process has the id")
