"""Turns what a wrapped program does into steps."""

import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from msgspec.structs import replace

from forkback.errors import BusyError, ForkbackError
from forkback.notices import Notice, Notices
from forkback.repo.shared_writer import JobEndedError, SharedWriter
from forkback.trace.events import Outcome
from forkback.trace.wrapped import Called, Changed, Prompted, Replied, Transcribed, Wrapped
from forkback.wrap.adapters.protocol import Adapter, Entry, Saved
from forkback.wrap.home import AgentHome
from forkback.wrap.hooks import read_hook, read_object, shortened
from forkback.wrap.transcript import change, entry_of

_PAUSE = 0.25
_SHARE_OF_TIME = 0.05
"""Where it is slow to look at the files, they are looked at less often."""
_LONGEST_UNSETTLED = 5.0
_HOOKS_DUE = 15.0
_SERVER_PATIENCE = 2.0
_PROMPT_PATIENCE = 1.0
_END_OF_TURN = re.compile(r'"hook_event_name": ?"Stop"')


@dataclass(frozen=True)
class Listener:
    """What the caller does at the moments of a run. Each action returns what to tell the user."""

    tell: Callable[[Iterable[str]], None]
    before_prompt: Callable[[SharedWriter], Iterable[str]] = lambda _: ()
    after_turn: Callable[[], Iterable[str]] = lambda: ()


class FileRecorder:
    """Records a step whenever the workspace has changed and settled. It suits any program."""

    _outside_the_workspace: type[Wrapped] = Changed
    """The event for what it wrote elsewhere. For a known agent that is only caches, and no step."""

    def __init__(self, shared: SharedWriter, name: str, listener: Listener) -> None:
        self._shared = shared
        self._name = name
        self._listener = listener
        self._lock = threading.RLock()
        self._told: set[str] = set()
        self._files = b""
        self._changing_since = 0.0
        self.is_in_turn = False
        """Whether the program is known to have a prompt that it has not answered."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        stop = threading.Event()

        def watch() -> None:
            took = 0.0
            while not stop.wait(max(_PAUSE, min(took / _SHARE_OF_TIME, _LONGEST_UNSETTLED))):
                began = time.monotonic()
                with self._reporting_failure(self._listener.tell):
                    self._look()
                took = time.monotonic() - began

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Record nothing meanwhile, so that no lock of the branch is held."""
        with self._lock:
            with self._reporting_failure(self._listener.tell):
                self._look()  # The user may now run another copy, which needs a renewed login.
            yield

    def finish(self, notices: Notices) -> None:
        """Record whatever the program did after its last step."""
        with self._reporting_failure(self._listener.tell):
            self._listener.tell(notices + self._save_the_rest())

    def _save_the_rest(self) -> Notices:
        with self._shared.writer() as writer, writer.reserved() as at:
            if not writer.require_sandbox().peek(at):
                return writer.save_background(self._outside_the_workspace(agent=self._name))
        return self._record_change()

    def _look(self) -> None:
        with suppress(BusyError):
            with self._shared.writer(0) as writer, writer.reserved() as at:
                before, self._files = self._files, writer.require_sandbox().peek(at)
            now = time.monotonic()
            if not (before and self._files):
                self._changing_since = now
            elif self._files == before or now - self._changing_since > _LONGEST_UNSETTLED:
                self._files = b""
                self._listener.tell([*self._record_change(), *self._listener.after_turn()])

    def _record_change(self) -> Notices:
        return self._record(Changed(agent=self._name))

    def _record(self, step: Wrapped) -> Notices:
        commit = self._shared.record(step)
        return commit.event.notices if commit and isinstance(commit.event, Outcome) else ()

    @contextmanager
    def _reporting_failure(self, tell: Callable[[Iterable[str]], None]) -> Iterator[None]:
        """A failure is only told, and only once, so that the agent can go on and mend it."""
        with self._lock:
            try:
                yield
            except (ForkbackError, RecursionError) as error:
                with suppress(ForkbackError), self._shared.writer():  # A rewind is no failure.
                    if str(error) not in self._told and not isinstance(error, JobEndedError):
                        self._told.add(str(error))
                        text = f"Not all that {self._name} did is recorded. {error}"
                        tell([Notice("step-not-recorded", text)])


class HookRecorder(FileRecorder):
    """Records the steps that an agent's hooks report. Until one has fired, it watches the files."""

    _outside_the_workspace = Transcribed

    def __init__(
        self,
        shared: SharedWriter,
        adapter: Adapter,
        listener: Listener,
        home: AgentHome,
        recorded: Saved | None,
    ) -> None:
        super().__init__(shared, adapter.name, listener)
        self._adapter = adapter
        self._home = home
        self._recorded = recorded
        self._hooks_due_at = time.monotonic() + _HOOKS_DUE
        self._has_heard = self._has_warned = False
        self._is_unsaved = False
        """Whether the transcript has messages that no commit holds."""
        self._untold: list[str] = []
        """These wait for a hook's reply, as printing them would garble the agent's screen."""
        self._turn = ""
        self._lacks_prompt = False
        """Whether the transcript has yet to show this turn's prompt."""
        self._calls: dict[str, Entry] = {}
        """Those that the transcript shows as begun, and without a result yet."""
        self._finished: set[str] = set()
        self.first_prompt: Prompted | None = None
        self.reply = ""

    def skip_history(self) -> None:
        """Read what the transcript holds already, which is no new work."""
        lines = self._home.look()
        entries = (entry_of(self._adapter, read_object(line)) for line in lines)
        self._finished |= {entry.call_id for entry in entries if entry.kind == "result"}

    def answer(self, request: bytes) -> str:
        """Record what a hook reports. The reply is shown by the agent, and never to its model."""
        told: list[str] = []
        with self._reporting_failure(told.extend):
            told += self._untold
            self._untold = []
            told += self._on_hook(request.decode(errors="replace"))
        if told and self._adapter.is_headless:
            self._listener.tell(told)
        elif told:
            return json.dumps({"systemMessage": " ".join(["Forkback:", *told])})
        return ""

    def finish(self, notices: Notices) -> None:
        with self._reporting_failure(self._listener.tell):
            self._listener.tell(self._untold + self._catch_up())
            self._save_transcript()
        self._hooks_due_at = 0.0
        super().finish(notices)

    def _on_hook(self, text: str) -> list[str]:
        if _END_OF_TURN.search(text):
            time.sleep(self._adapter.transcript_delay)
        told = self._catch_up()  # This comes first, as it learns of any token that is new.
        if not (hook := read_hook(self._home.outward(text))):
            return told
        self._has_heard = True
        if hook.transcript_path and not hook.agent_id and self._home.follow(hook.transcript_path):
            self.skip_history()
        if not (step := hook.step(self._name)):
            self._save_transcript()  # A resume after a kill then sends the last result as it was.
            return told
        if isinstance(step, Prompted):
            self._turn, self.is_in_turn = step.turn, True
            self._lacks_prompt = bool(step.turn and self._adapter.transcript_delay)
            self.first_prompt = self.first_prompt or step
            told += self._sync()
        elif isinstance(step, Called):
            step = self._adapter.amended(step, self._calls)
            if step.call_id in self._finished:
                return told  # Codex reports a long command again when it ends.
            self._finished |= {step.call_id} - {""}
            told += self._wait_for_prompt()
            if hook.starts_background_command:
                self._wait_for_server()
        told += self._record(step)
        if isinstance(step, Replied):
            self.reply, self.is_in_turn = step.text, False
            told += self._listener.after_turn()
        return told

    def _look(self) -> None:
        self._home.pass_in_logins()
        if self._has_heard:
            self._untold += self._catch_up()
            self._save_transcript()
        else:
            self._listener.tell(self._catch_up())
            super()._look()

    def _catch_up(self) -> list[str]:
        """Read the transcript's new lines, and record each finished call that had no hook."""
        if not self._has_heard and not self._adapter.picks_conversation:
            self._home.find_transcript()
        lines, told = self._home.look(), list[str]()
        for index, line in enumerate(lines):
            entry = entry_of(self._adapter, read_object(line))
            self._is_unsaved |= entry.kind != "other"
            self._lacks_prompt &= entry.kind != "prompt"
            if not self._has_heard:
                told += self._warn() if entry.kind in ("call", "result") else ()
            elif entry.kind == "call":
                self._calls[entry.call_id] = entry
            elif entry.kind == "result":
                call = self._calls.pop(entry.call_id, entry)
                if entry.call_id not in self._finished:
                    self._finished.add(entry.call_id)
                    told += self._record(self._step_of(call, entry), len(lines) - index - 1)
            elif entry.is_error and entry.call_id in self._calls:
                self._calls[entry.call_id] = self._calls[entry.call_id]._replace(is_error=True)
        return told

    def _step_of(self, call: Entry, result: Entry) -> Called:
        return Called(
            agent=self._name,
            turn=self._turn,
            call_id=result.call_id,
            name=call.name,
            args=call.args or {},
            result=shortened(result.text),
            is_error=call.is_error or result.is_error,
        )

    def _record(self, step: Wrapped, later_lines: int = 0) -> Notices:
        step, now = self._with_transcript(step, later_lines)
        notices = super()._record(step)
        self._recorded, self._is_unsaved = now, later_lines > 0
        return notices

    def _record_change(self) -> Notices:
        is_due = not self._has_heard and time.monotonic() > self._hooks_due_at
        return super()._record_change() + (self._warn() if is_due else ())

    def _save_transcript(self) -> None:
        if self._is_unsaved:
            event, now = self._with_transcript(Transcribed(agent=self._name))
            with suppress(BusyError), self._shared.writer(0) as writer:
                writer.append(event)
                self._recorded, self._is_unsaved = now, False

    def _with_transcript(self, event: Wrapped, later: int = 0) -> tuple[Wrapped, Saved | None]:
        """Give an event the new lines, less the `later` ones. Also return all that it leads to."""
        if not (whole := self._home.transcript):
            return event, self._recorded
        now = Saved(whole.path, whole.lines[: len(whole.lines) - later])
        return replace(event, transcript=change(self._recorded, now)), now

    def _running(self) -> set[int]:
        with self._shared.writer() as writer, writer.reserved() as at:
            return {process.pid for process in writer.require_sandbox().processes(at)}

    def _sync(self) -> Iterable[str]:
        try:
            return self._listener.before_prompt(self._shared)
        except BusyError as error:
            return [f"Your edits were not brought in. {error}"]

    def _wait_for_prompt(self) -> list[str]:
        """A quick call can end before its prompt is written, and could not resume without it."""
        told, deadline = list[str](), time.monotonic() + _PROMPT_PATIENCE
        while self._lacks_prompt and time.monotonic() < deadline:
            time.sleep(0.02)
            told += self._catch_up()
        self._lacks_prompt = False
        return told

    def _wait_for_server(self) -> None:
        """The call returns at once, and the step can hold its server only once that listens."""
        known, deadline = self._running(), time.monotonic() + _SERVER_PATIENCE
        while self._running() <= known and time.monotonic() < deadline:
            time.sleep(0.05)

    def _warn(self) -> Notices:
        if self._has_warned:
            return ()
        self._has_warned = True
        text = (
            f"The hooks of {self._name} are not firing, so a step is recorded whenever its files "
            "have settled. They may be turned off in its settings, or this version may differ."
        )
        return (Notice("hooks-silent", text),)
