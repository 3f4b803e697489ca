"""Runs a program in a branch, and starts it again wherever the branch is moved to."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import NamedTuple

from forkback.errors import BusyError, UsageError
from forkback.notices import Notice
from forkback.repo.repo import Branch, core_of
from forkback.repo.shared_jobs import Ending
from forkback.repo.shared_writer import SharedWriter
from forkback.sandbox.channel import Channel
from forkback.sandbox.environment import WITHHELD
from forkback.sandbox.process import Exit, Process, Size, Supervisor
from forkback.sandbox.protocol import ENTER_NEAREST, Job
from forkback.store.locks import branch_lock
from forkback.trace.wrapped import Prompted
from forkback.wrap.adapters import ADAPTERS, adapter_for
from forkback.wrap.adapters.protocol import Adapter, Places, Saved, addresses_of, variables_like
from forkback.wrap.home import AgentHome
from forkback.wrap.logins import secret_variables
from forkback.wrap.recorder import FileRecorder, HookRecorder, Listener
from forkback.wrap.scratch import FOLDER, ScratchFolder
from forkback.wrap.transcript import MISSHAPEN, Conversation

_FOR_ANY_PROGRAM = r"TERM_PROGRAM(_VERSION)?|DO_NOT_TRACK"
_WELL_KNOWN_MODELS = ("api.anthropic.com", "api.openai.com", "generativelanguage.googleapis.com")
_GO_ON = "Continue."


class MissingProgramError(UsageError):
    """The branch has no program of the name that the command begins with."""


class Ended(NamedTuple):
    status: int
    ending: Ending | None
    """What was done to the branch, if that ended the program."""


class WrappedProgram:
    """Each `run` starts it at the branch's head, with its conversation as of there."""

    def __init__(
        self,
        branch: Branch,
        command: Sequence[str],
        listener: Listener,
        directory: str | None = None,
        prompt: str | None = None,
    ) -> None:
        """A `prompt` is given to it on standard input."""
        self._branch, self._core = branch, core_of(branch)
        self._command = command
        self._listener = listener
        self._directory = directory or branch.workdir
        self._enter = ENTER_NEAREST % shlex.quote(self._directory)
        self._prompt = prompt
        self._first_prompt: Prompted | None = None
        self._recorder: FileRecorder | None = None
        # On an image, the branch has the user's directory at another path.
        below = os.path.relpath(self._directory, branch.workdir)
        self.adapter = adapter_for(command, str(Path(branch.repo.workspace, below)))
        self._home = self.adapter and AgentHome(self.adapter, branch.workdir)
        self.name = self.adapter.name if self.adapter else os.path.basename(command[0])
        self.reply = ""
        """The agent's last words, if its hooks reported any."""

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Two agents in one branch would share a home, and record over each other's transcript."""
        name, locks = self._branch.name, self._core.store.locks
        with ExitStack() as stack:
            try:
                stack.enter_context(locks.hold(lock := f"wrap-{branch_lock(name)}", wait=False))
            except BlockingIOError:
                raise BusyError(
                    f"An agent is running in {name} already. Give this one a fork of its own: "
                    f"`forkback fork {name} NAME`, then `forkback wrap -b NAME -- {self.name}`."
                ) from None
            stack.callback(locks.remove, lock)
            yield

    def run(self, attend: Callable[[Process], Exit], terminal: Size | None = None) -> Ended:
        """`attend` serves the program's input and output until it exits, and closes it."""
        agent = self.adapter.name if self.adapter else ""
        with SharedWriter(self._core, self._branch.name, self._listener.tell, agent) as shared:
            with ExitStack() as stack:
                # A move in the middle of the start would part the conversation from the files.
                with shared.undisturbed(wait=self._recorder is not None):
                    self._require_program(shared)
                    line, recorder = self._prepare(shared, stack)
                    process = shared.spawn(self._job(line, terminal))
                self._recorder = recorder
                with recorder.watching():
                    ended = attend(process)
                if not (ending := shared.ending(ended)):
                    recorder.finish(ended.notices)
            if isinstance(recorder, HookRecorder):
                self.reply = recorder.reply
                self._first_prompt = self._first_prompt or recorder.first_prompt
        return Ended(ended.status, ending)

    @property
    def has_conversation(self) -> bool:
        """Whether it was given a prompt, and so has something to go on with."""
        return self._first_prompt is not None

    @property
    def is_in_turn(self) -> bool:
        return bool(self._recorder and self._recorder.is_in_turn)

    def paused(self) -> AbstractContextManager[None]:
        """Within this, Forkback's own process can be stopped without keeping anyone waiting."""
        return self._recorder.paused() if self._recorder else nullcontext()

    def without_secrets(self, text: str) -> str:
        return self._home.outward(text) if self._home else text

    def _require_program(self, shared: SharedWriter) -> None:
        """Only the sandbox can tell, as the program may be installed in the branch alone."""
        name = self._command[0]
        job = Job(f"{self._enter}command -v -- {shlex.quote(name)}", "/")
        found = Supervisor().run(partial(shared.spawn, job))
        if not self._recorder:  # After a rewind, its report has said how the processes came back.
            self._listener.tell(found.notices)
        if found.exit_code:
            meant = get_close_matches(name, [kind.name for kind in ADAPTERS if kind.name != name])
            remedy = f"Did you mean {meant[0]}?" if meant else "Install it, or give its path."
            raise MissingProgramError(f"{self._branch.name} has no program {name!r}. {remedy}")

    def _job(self, line: str, terminal: Size | None) -> Job:
        logins = self.adapter.logins if self.adapter else {}
        return Job(
            self._enter + line,
            "/",
            variables_like(_FOR_ANY_PROGRAM) | {"FORKBACK_BRANCH": self._branch.name},
            streamed=True,
            interactive=not terminal,
            terminal=terminal,
            starts_servers=True,
            model_hosts=tuple(self.adapter.addresses if self.adapter else self._guess_addresses()),
            logins={f"{FOLDER}/{name}": str(path) for name, path in logins.items()},
        )

    def _guess_addresses(self) -> list[str]:
        """An unknown program's model is at a URL that the user passed in, or at a usual place."""
        permissions = self._branch.permissions
        passed = [name for name in permissions.env or () if name.endswith(("BASE_URL", "API_BASE"))]
        usual = _WELL_KNOWN_MODELS if "public" in permissions.hosts else ()
        named = addresses_of(os.environ.get(name, "") for name in passed)
        return [*named, *(f"{host}:443" for host in usual)]

    def _prepare(self, shared: SharedWriter, stack: ExitStack) -> tuple[str, FileRecorder]:
        """Return the line that starts the program, and its recorder."""
        if self.adapter and self._home:
            return self._prepare_agent(self.adapter, self._home, shared, stack)
        line = f"exec {shlex.join(self._command)}"
        if self._prompt is not None:
            line += f" <<{(end := os.urandom(8).hex())!r}\n{self._prompt}\n{end}"
        return line, FileRecorder(shared, self.name, self._listener)

    def _prepare_agent(
        self, adapter: Adapter, home: AgentHome, shared: SharedWriter, stack: ExitStack
    ) -> tuple[str, FileRecorder]:
        """Set up the agent's home and hooks."""
        conversation = Conversation(self._core.history, self._branch.head, adapter)
        recorder = HookRecorder(shared, adapter, self._listener, home, conversation.recorded)
        folder = stack.enter_context(ScratchFolder(shared.spawn))
        home.move_in(folder)
        channel = stack.enter_context(Channel(shared.spawn, recorder.answer))
        passed = self._branch.permissions.env or ()
        withheld = [name for name in secret_variables(adapter) if name not in passed]
        directory = home.inward(self._directory)
        places = Places(folder.path, directory, f"{channel.directory}/ask", withheld)

        again, saved = self._first_prompt is not None, None
        start = adapter.start(places, None, again=again)
        try:
            saved = conversation.to_resume()
            if saved and (again or not adapter.picks_conversation):
                moved = Saved(saved.path, [*map(home.inward, saved.lines)])
                start = adapter.start(places, moved, again=again)
        except MISSHAPEN as error:
            text = f"{self.name} starts a new conversation, as its last cannot be read: {error!r}."
            self._listener.tell([Notice("conversation-not-resumed", text)])
            saved = None

        # The variables go in a file, as those of a job may be recorded with its processes.
        variables = adapter.variables | start.variables | {WITHHELD: " ".join(withheld)}
        exports = (f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
        files = start.files | {"variables": "".join(exports)}
        line = f". {shlex.quote(folder.path)}/variables; "
        if start.before:
            line += f"{shlex.join([*adapter.program, *start.before])} >/dev/null </dev/null && "
        line += f"exec {shlex.join([*adapter.program, *start.arguments])}"
        if (prompt := self._next_prompt(adapter, conversation)) is not None:
            files["prompt"] = prompt
            line += f" <{shlex.quote(folder.path)}/prompt"
        home.fill(files, saved, directory)
        recorder.skip_history()
        return line, recorder

    def _next_prompt(self, adapter: Adapter, conversation: Conversation) -> str | None:
        """After a rewind a headless agent goes on, or begins again if its prompt was taken back."""
        if not (adapter.is_headless and (first := self._first_prompt)):
            return self._prompt
        stands = any(step.turn == first.turn for step in conversation.steps)
        return _GO_ON if stands else first.text
