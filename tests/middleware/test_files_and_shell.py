import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from forkback import (
    FilesystemBackend,
    LocalShellBackend,
    StateBackend,
    ToolRuntime,
    create_deep_agent,
    tool,
)
from forkback.repo.writer import Writer
from forkback.sandbox.protocol import Job, Sandbox
from tests.support.agents import DONE, Recording, call, die, killed, results, steps, turn, use
from tests.support.waiting import wait_until

crash = tool(name="crash", effect="reversible")(lambda: die())


@pytest.fixture(params=["sandbox", "state", "disk"])
def backend(request, tmp_path):
    (tmp_path / "disk").mkdir()
    others = {"state": StateBackend(), "disk": FilesystemBackend(tmp_path / "disk")}
    return others.get(request.param)


def edit(old, new):
    return call("edit_file", file_path="a.txt", old_string=old, new_string=new)


def test_file_calls_of_one_turn_land_in_order(main, backend):
    write = call("write_file", file_path="a.txt", content="one\n")
    read = call("read_file", file_path="a.txt")
    calls = [write, read, edit("one", "two"), edit("two", "three"), read, call("ls")]
    calls += [call("grep", pattern="three"), call("glob", pattern="*.txt")]
    model = Recording(turn(*calls, call("delete", file_path="a.txt"), read), DONE)
    told = results(create_deep_agent(model, backend=backend).run("go", branch=main))
    assert (told[1].split(), told[4].split()) == (["1", "one"], ["1", "three"])
    assert all("a.txt" in each for each in told[5:8])
    assert "No such file" in told[-1]


def test_files_survive_a_kill(workspace, backend):
    write = use("write_file", file_path="a.txt", content="kept")
    model = Recording(write, use("crash"), use("read_file", file_path="a.txt"), DONE)
    agent = create_deep_agent(model, [crash], backend=backend)
    with killed(workspace, agent) as repo:
        assert "kept" in results(agent.run(branch=repo.branch()))[-1]


def test_the_file_tools_and_the_shell_see_one_filesystem_that_forks(repo, main, workspace):
    write = use("write_file", file_path="a.txt", content="one")
    model = Recording(write, use("execute", command="cat a.txt; echo two > a.txt; exit 3"), DONE)
    result = create_deep_agent(model).run("go", branch=main)
    assert results(result)[1] == "one\n[Exit code 3]"
    assert repo.fork(steps(main, "tool")[0], "fork").exec("cat a.txt").output == "one"
    assert main.exec("cat a.txt").output == "two\n"
    assert not (workspace / "a.txt").exists()


def test_only_steps_that_touch_the_sandbox_pay_for_a_capture(main, monkeypatch):
    def jot(runtime: ToolRuntime) -> None:
        runtime.write_text("jotted", "by a tool")

    settled, settle = [], Writer.settle
    monkeypatch.setattr(
        Writer, "settle", lambda w, done: settled.append(done.label) or settle(w, done)
    )
    model = Recording(use("crash"), use("ls"), use("jot"), use("execute", command="true"), DONE)
    create_deep_agent(model, [crash, jot]).run("go", branch=main)
    assert settled == ["jot", "execute true"]


def test_a_timeout_is_named(main):
    model = Recording(use("execute", command="echo part; sleep 30", timeout=1.5), DONE)
    assert results(create_deep_agent(model).run("go", branch=main))[0].startswith(
        "part\n[Timed out after 1.5 s"
    )


def test_ctrl_c_ends_the_command_and_keeps_what_it_wrote(repo, main):
    def press_ctrl_c() -> None:
        wait_until(lambda: "sleep 61" in [process.command for process in repo.ps()])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    slow = call("execute", command="echo early > out; (sleep 61 &); sleep 60; echo late > out")
    agent = create_deep_agent(Recording(turn(slow, call("press_ctrl_c")), DONE), [press_ctrl_c])
    with pytest.raises(KeyboardInterrupt):
        agent.run("go", branch=main)
    assert repo.fork(main.head, "fork").exec("cat out").output == "early\n"
    assert "Interrupted" in results(agent.run(branch=main))[0]
    verified = repo.replay(main, verify=True)
    assert not verified.differs and "never finished" in verified.notices[0]


def test_an_interrupted_read_is_not_taken_for_a_bad_file(main, monkeypatch):
    # A read is too quick to interrupt, so a slow command takes the file server's place.
    run = Sandbox.run
    monkeypatch.setattr(Sandbox, "run", lambda self, at, job: run(self, at, Job("sleep 60")))
    agent = create_deep_agent(Recording(DONE), memory=True)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(agent.run, "go", branch=main)
        wait_until(lambda: main.interrupt() or running.done())
    assert "AGENTS.md was interrupted" in str(running.exception())


def test_the_model_is_told_what_a_person_did_between_turns(repo, main, workspace):
    agent = create_deep_agent(Recording(DONE, DONE))
    agent.run("go", branch=main)
    side = repo.fork(main.head, "side")
    side.exec("touch new")
    main.exec("echo $((6 * 7))")
    repo.merge("side", "main")
    (workspace / "README.md").write_text("edited")
    main.sync()
    ran, merged, synced = (each.text for each in agent.run("again", branch=main).messages[2:5])
    assert ("42" in ran, "side was merged" in merged, "own edits" in synced) == (True,) * 3


def test_notices_reach_the_model(main, monkeypatch):
    def warned(*args, run=Sandbox.run):
        return run(*args)._replace(notices=("The server was restarted.",))

    monkeypatch.setattr(Sandbox, "run", warned)
    result = create_deep_agent(Recording(use("ls"), DONE)).run("go", branch=main)
    assert "The server was restarted." in results(result)[0]


def test_writes_outside_the_branch_have_their_effect_class(main, tmp_path):
    write = use("write_file", file_path="new.txt", content="x")
    model, start = Recording(write, use("execute", command="true"), DONE), main.head
    create_deep_agent(model, backend=LocalShellBackend(tmp_path)).run("go", branch=main)
    assert [each.event.effect for each in steps(main, "tool")] == ["compensable", "irreversible"]
    assert (tmp_path / "new.txt").exists()
    main.revert(start)
    assert not (tmp_path / "new.txt").exists()


def test_an_image_is_passed_to_the_model(tmp_path):
    (tmp_path / "dot.png").write_bytes(b"\x89PNG\r\n\x1a\n...")
    model = Recording(use("read_file", file_path="/dot.png"), DONE)
    create_deep_agent(model, backend=FilesystemBackend(tmp_path)).run("go")
    assert model.requests[1].messages[-1].parts[0].media_type == "image/png"


def test_a_tilde_is_the_home_of_the_shell(request, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    main = request.getfixturevalue("main")
    model = Recording(
        use("write_file", file_path="~/.toolrc", content="set"),
        use("execute", command="cat ~/.toolrc"),
        use("grep", pattern="set", path="~"),
        use("write_file", file_path="~$lock.docx", content=""),
        DONE,
    )
    wrote, shown, searched, _ = results(create_deep_agent(model).run("go", branch=main))
    assert f"{home}/.toolrc" in wrote
    if main.exec("touch ~/probe").exit_code == 0:  # The portable driver keeps home read-only.
        assert (shown, searched) == ("set", f"{home}/.toolrc")
    assert not list(home.iterdir())
    assert main.exec("ls -d ./~*").output == "./~$lock.docx\n"


def test_a_tilde_on_the_other_backends(tmp_path, monkeypatch):
    def told(backend):
        calls = use("write_file", file_path="~/a.rc", content=""), use("glob", pattern="~/*.rc")
        return results(create_deep_agent(Recording(*calls, DONE), backend=backend).run("go"))[1]

    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (project := tmp_path / "project").mkdir()
    assert told(LocalShellBackend(project)) == f"{tmp_path}/home/a.rc"
    assert told(FilesystemBackend(tmp_path)) == "/home/a.rc"
    assert told(StateBackend()) == "/a.rc"
    assert "Home is outside the root directory" in told(FilesystemBackend(project))
    assert not list(project.iterdir())


@pytest.mark.parametrize("noise", ["seq 40000", "seq 900000", r"seq 40000 | tr -d '\n'"])
def test_long_output_shows_its_end_and_its_status(main, noise):
    model = Recording(use("execute", command=f"{noise}; echo 3 tests FAILED; exit 7"), DONE)
    (told,) = results(create_deep_agent(model).run("go", branch=main))
    assert told.splitlines()[1].startswith("1")
    assert told.endswith("3 tests FAILED\n[Exit code 7]")
    assert len(told) < 1000


def test_the_trace_keeps_colours_and_the_model_gets_none(main):
    def lint() -> str:
        raise RuntimeError("\x1b[31mbad\x1b[m")

    red = r"printf '\033[1;31mFAIL\033[0m \033]8;;file:///a\033\\a.js\033]8;;\a\033(B\033[K\n'"
    model = Recording(
        DONE,
        use("execute", command=f"{red} | tee log"),
        use("execute", command=f"{red}; seq 40000"),
        use("lint"),
        use("read_file", file_path="log"),
        DONE,
    )
    agent = create_deep_agent(model, [lint])
    agent.run("hello", branch=main)
    main.exec(red)
    short, long, raised, read = results(agent.run("go", branch=main))
    assert (short, long.splitlines()[1]) == ("FAIL a.js", "FAIL a.js")
    assert raised.endswith(": bad")
    assert "\x1b[1;31m" in read
    assert "FAIL a.js" in model.requests[1].messages[2].text
    assert "\x1b[1;31m" in steps(main, "tool")[0].event.message.text
