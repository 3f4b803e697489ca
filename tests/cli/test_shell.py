"""`forkback shell` and `exec -t`, with real shells and programs under tmux."""

import os
import signal
import subprocess
import sys
import termios
from pathlib import Path

import psutil
import pytest

from forkback.repo.repo import writer_of
from forkback.trace.events import ExecOutcome
from tests.support.files import write
from tests.support.programs import needs
from tests.support.waiting import is_alive, wait_until

PROMPT = "(main) ready>"
START_UP = {
    ".bashrc": "PS1='ready> '; HISTCONTROL=ignoreboth; alias hello='echo from my rc'\n",
    ".zshrc": "PS1='ready> '; setopt hist_ignore_space; alias hello='echo from my rc'\n"
    "HISTFILE=~/.zsh_history SAVEHIST=99; setopt inc_append_history\n",
    ".config/fish/config.fish": "function fish_prompt; echo -n 'ready> '; end\n"
    "alias hello 'echo from my rc'\n",
    # Without this folder, fish would spend a minute reading the system's manual.
    ".local/share/fish/generated_completions/none": "",
    ".cache/fish/generated_completions/none": "",
}


@pytest.fixture(params=["default", "portable"])
def driver(request, monkeypatch):
    if request.param != "default":
        monkeypatch.setenv("FORKBACK_DRIVER", request.param)


@pytest.fixture
def shell(terminal):
    def start(name="bash"):
        write(Path.home(), START_UP)
        program = "/bin/bash" if name == "bash" else needs(name)
        env = {"SHELL": program, "XDG_CONFIG_HOME": f"{Path.home()}/.config"}
        if name == "fish":  # Its first run saves settings, which the portable driver would refuse.
            first_run = [program, "-i", "-c", "__fish_config_interactive"]
            subprocess.run(first_run, env=os.environ | env, capture_output=True, input=b"")
        terminal.start("shell", env=env).see(PROMPT)
        return terminal

    return start


def commands(main):
    return [step.event for step in main.log()[::-1] if isinstance(step.event, ExecOutcome)]


def forkback_in(terminal):
    pane = int(terminal.tmux("display-message", "-p", "#{pane_pid}"))
    return psutil.Process(pane).children()[0]


def is_sane(terminal):
    device = terminal.tmux("display-message", "-p", "#{pane_tty}").strip()
    with open(os.open(device, os.O_RDONLY | os.O_NOCTTY)) as file:
        is_cooked = termios.tcgetattr(file)[3] & termios.ICANON
    return is_cooked and terminal.tmux("display-message", "-p", "#{alternate_on}") == "0\n"


@pytest.mark.parametrize("name", ["bash", "zsh", "fish"])
def test_each_line_is_a_step(driver, shell, name, repo, main, workspace):
    terminal = shell(name)
    lines = [
        "hello",
        "hello",
        "echo 'é $x' > made; printf '\\033[31mred\\033[m'; sh -c 'exit 3'",
        " echo hidden > /dev/null",
        "cd src",
    ]
    for line in ("", *lines):
        terminal.send(line, PROMPT)
    terminal.send("exit 5", "exit status 5")
    steps = commands(main)
    lines[3] = "[a line that began with a space]"
    assert [step.command for step in steps] == [*lines, "exit 5"]
    assert [step.exit_code for step in steps] == [0, 0, 3, 0, 0, 5]
    assert [step.output for step in steps[1:5]] == ["from my rc\n", "red", "", ""]
    assert repo.diff("main~4", "main~3").paths == ("made",)
    assert b"\x1b[31mred" in terminal.raw and not (workspace / "made").exists()
    assert is_sane(terminal)


def test_real_programs_work(shell, main):
    terminal = shell()
    terminal.tmux("resize-window", "-x", "120", "-y", "30")
    terminal.send("until [ \"$(stty size)\" = '30 120' ]; do sleep 0.1; done", PROMPT)

    terminal.send(f"{needs('vim')} -u NONE notes", "[New")
    terminal.type("ityped in vim")
    terminal.press("Escape")
    terminal.send(":wq")
    wait_until(lambda: len(commands(main)) == 2)
    assert main.exec("cat notes").output == "typed in vim\n"

    terminal.send(f"{sys.executable} -m pdb src/app.py", "(Pdb)")
    terminal.send("p 6 * 7", "42")
    terminal.send("q", PROMPT)

    terminal.send(f"{sys.executable} -q", ">>>")
    terminal.send("import time; print('a' * 5); time.sleep(600)", "aaaaa")
    terminal.press("C-c")
    terminal.see("KeyboardInterrupt")
    terminal.send("kept = 1000 + 234", ">>>")
    terminal.press("C-z")
    terminal.see("Stopped")
    terminal.send("jobs", "Stopped", PROMPT)
    assert not main.repo.ps()
    terminal.send("fg", f"{sys.executable} -q")
    terminal.send("kept", "1234")
    terminal.send("exit()", PROMPT)

    terminal.send(f"{needs('npm')} init --no-update-notifier", "package name:")
    terminal.send("typed-name", "version:")
    # The summary comes before the last question, which one more Enter would answer.
    while "About to write" not in (before := terminal.text):
        terminal.press("Enter")
        wait_until(lambda: terminal.text not in before)
    terminal.see("Is this OK?")
    terminal.send("yes", PROMPT)
    assert "typed-name" in main.exec("cat package.json").output
    assert "(Pdb) p 6 * 7\n42\n" in commands(main)[3].output


def test_a_shell_lives_through_what_other_terminals_do(driver, shell, cli, repo, main, workspace):
    terminal = shell()
    terminal.send("cd src; kept=$((40 + 2))", PROMPT)
    terminal.send("sleep 6001 &", PROMPT)
    with_server = main.head
    assert [process.command for process in repo.ps()] == ["sleep 6001"]
    assert "sleep 6001" in " ".join(repo.fork(main, "fork").notices)
    repo.discard("fork")

    write(workspace, {"src/edited": "by the user"})
    main.sync()
    terminal.send('echo "$kept $(cat edited)"; kill %1', "42 by the user", PROMPT)

    with writer_of(main):
        terminal.send("touch beside", "another writer", PROMPT)
    terminal.send("touch late; echo start''ed; sleep 600", "started")
    assert commands(main)[-1].command == "touch beside"

    assert "command-ended" in {notice.code for notice in main.revert(with_server).notices}
    terminal.see("in a new shell")
    terminal.send('echo "in ${PWD##*/}:" [a-z]*[ye]', "in src: app.py")
    assert [process.command for process in repo.ps()] == ["sleep 6001"]

    repo.undo()
    terminal.see("in a new shell", times=2)
    terminal.send('echo "back:" la*', "back: late")
    wait_until(lambda: commands(main)[-1].output == "back: late\n")
    cli("stop")
    terminal.see("its shell is closed", "exit status 0")


def test_a_detached_server_keeps_its_memory_beside_a_job_that_does_not(shell, repo, main):
    needs("criu")
    terminal = shell()
    terminal.send("sleep 6003 &", "restart them", PROMPT)
    terminal.send("setsid -f sleep 6004 </dev/null >dev.log 2>&1", PROMPT)
    for name in ("beside-the-shell", "after-it"):
        repo.fork(main, name)
        found = {each.command: bool(each.restarted) for each in repo.ps() if each.branch == name}
        assert found == {"sleep 6003": True, "sleep 6004": False}
        if name == "beside-the-shell":
            terminal.send("exit", "exit status 0")


def test_a_crash_keeps_finished_steps_and_leaves_the_terminal_sane(shell, main):
    terminal = shell()
    terminal.send("touch finished", PROMPT)
    terminal.send(f"touch begun; {needs('vim')} -u NONE notes", "[New")
    assert not is_sane(terminal)
    forkback_in(terminal).send_signal(signal.SIGKILL)
    wait_until(lambda: is_sane(terminal))
    assert main.exec("ls finished begun").exit_code == 0
    assert [step.exit_code for step in commands(main)] == [0, None, 0]


def test_a_closed_terminal_records_the_line_and_leaves_servers_running(driver, shell, repo, main):
    terminal = shell()
    terminal.send("sleep 6002 &", PROMPT)
    terminal.send("touch begun; echo start''ed; sleep 600", "started")
    process = forkback_in(terminal)
    terminal.tmux("kill-server")
    wait_until(lambda: not is_alive(process))
    assert commands(main)[-1].interrupted and "started" in commands(main)[-1].output
    assert [process.command for process in repo.ps()] == ["sleep 6002"]
    assert repo.fork(main, "fork").exec("ls begun && pgrep -f 'sleep 600[2]'").exit_code == 0


def test_another_shell_is_one_step(terminal, main):
    terminal.start("shell", env={"SHELL": "/bin/sh"}).see("is one step")
    terminal.send("touch one")
    terminal.send("touch two; exit", "exit status 0")
    assert [step.command for step in commands(main)] == ["/bin/sh"]
    assert main.exec("ls one two").exit_code == 0


def test_exec_gives_a_terminal(terminal, main):
    script = 'stty size; read -r name; echo "hello $name"; exec sleep 600'
    terminal.start("exec", "-t", "sh", "-c", script).see("40 110")
    terminal.send("you", "hello you")
    terminal.press("C-c")
    terminal.see("exit status 130")
    assert commands(main)[0].output.startswith("40 110\nyou\nhello you\n")
    assert is_sane(terminal)
