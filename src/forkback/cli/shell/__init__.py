"""`forkback shell`: the user's own shell in a branch, with each command line as a step."""

import os
import pwd
from contextlib import ExitStack

from forkback.cli.attach import UserTerminal
from forkback.cli.execute import callers_directory, quote
from forkback.cli.shell import hooks
from forkback.cli.shell.steps import ShellSteps
from forkback.repo.images import locate
from forkback.repo.repo import Branch, core_of
from forkback.repo.shared_jobs import Ending
from forkback.repo.shared_writer import SharedWriter
from forkback.sandbox.channel import Channel
from forkback.sandbox.protocol import ENTER_NEAREST, Job


def open_shell(branch: Branch, env: dict[str, str]) -> int:
    """Return the shell's exit status."""
    program = os.environ.get("SHELL") or pwd.getpwuid(os.getuid()).pw_shell or "/bin/sh"
    core = core_of(branch)
    if base := core.snapshot(branch.head).base_image:  # It may lack the user's own shell.
        shells = (
            each for each in (program, "/bin/bash") if locate(core.store, base, os.fsencode(each))
        )
        program = next(shells, "/bin/sh")
    directory = callers_directory(branch) or branch.workdir
    env = {**env, "FORKBACK_BRANCH": branch.name}
    with UserTerminal() as terminal:
        terminal.notify([_greeting(branch.name, program)])
        while True:
            status, ending, directory = _run(branch, terminal, program, directory, env)
            if not ending:
                return status
            terminal.reset()
            terminal.show(b"\r\n")
            if ending == "stopped":
                terminal.notify(
                    [f"{branch.name} was stopped or discarded, so its shell is closed."]
                )
                return 0
            terminal.notify([f"{branch.name} is now at {branch.head.short_id}, in a new shell."])


def _greeting(name: str, program: str) -> str:
    if hooks.for_shell(program):
        return f"You are in {name}, where each command line is a step. Type `exit` to leave."
    return (
        f"You are in {name}. All that you do in {program} is one step. With bash 4.4 or later, zsh "
        "or fish as $SHELL, each command line is one."
    )


def _run(
    branch: Branch, terminal: UserTerminal, program: str, directory: str, env: dict[str, str]
) -> tuple[int, Ending | None, str]:
    """Run the shell once. Return its status, what ended it if not the user, and its directory."""
    with SharedWriter(core_of(branch), branch.name, terminal.notify) as shared:
        steps = ShellSteps(shared, terminal.notify, directory)
        with ExitStack() as stack:
            if hooked := hooks.for_shell(program):
                channel = stack.enter_context(Channel(shared.spawn, steps.answer, hooked.files))
                env = {**env, "FORKBACK_HOOKS": channel.directory}
                start = hooked.start.format(quote(program))
            else:
                start = f"exec {quote(program)} -i"
                steps.begin(program)
            line = ENTER_NEAREST % quote(directory) + start
            job = Job(line, "/", env, terminal=terminal.size, job_control=True)
            ended = terminal.run(shared.spawn(job), steps.add_output)
        if not (ending := shared.ending(ended)):
            terminal.close()  # The last step may have to wait for an agent.
            steps.finish(ended)
    return ended.status, ending, steps.directory
