"""A command as the agent of one attempt."""

import shlex
import threading
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from forkback.errors import UsageError
from forkback.notices import Notice, Notices
from forkback.repo.repo import Branch
from forkback.sandbox.output import Output
from forkback.sandbox.process import OUTPUT_LIMIT, Exit, Process
from forkback.wrap.adapters import adapter_for
from forkback.wrap.recorder import Listener
from forkback.wrap.run import WrappedProgram

_PAUSE = 0.1


class Answer(NamedTuple):
    status: int
    text: str
    """The agent's last words, or else what the command printed."""
    notices: Notices


def split_command(line: str) -> tuple[str, ...]:
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise UsageError(f"{line!r:.80} is not a command: {error}.") from None
    if not words:
        raise UsageError("The agent's command is empty. Give one such as 'claude -p'.")
    return tuple(words)


def run_headless(
    words: Sequence[str], branch: Branch, prompt: str | None, stop: threading.Event
) -> Answer:
    """Run a command with the prompt on its standard input, until it exits or must `stop`."""
    command, told, output = list(words), list[str](), Output.within(OUTPUT_LIMIT)
    if adapter := adapter_for(command, branch.repo.workspace):
        command = adapter.program + adapter.headless_arguments()

    def attend(process: Process) -> Exit:
        with closing(process):
            process.write(b"")
            while not isinstance(event := process.read(_PAUSE), Exit):
                if event:
                    output.add(event.data)
                if stop.is_set():
                    process.kill()
        return event

    program = WrappedProgram(branch, command, Listener(told.extend), prompt=prompt)
    with program.alone():
        status = program.run(attend).status
    printed = program.without_secrets(bytes(output).decode(errors="replace")).strip()
    notices = tuple(text for text in told if isinstance(text, Notice))
    return Answer(status, printed if status else program.reply or printed, notices)
