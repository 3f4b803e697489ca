"""The base events, and those that need no agent.

Tags and field names are the stored format: add fields with defaults, and rename nothing.
"""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from forkback.notices import Notices
from forkback.trace.permissions import Permissions

Effect = Literal["reversible", "compensable", "irreversible"]


class Record(Struct, frozen=True, omit_defaults=True):
    """Immutable data that is stored by field name."""


class Undo(Record, frozen=True):
    """How to take back an effect outside the sandbox: `module:name`, called with `arguments`."""

    function: str
    arguments: dict[str, Any]


class Action(Record, frozen=True):
    """A command that a step ran in its sandbox, with enough to run it again and compare."""

    line: str
    exit_code: int
    output_digest: bytes
    cwd: str | None = None
    env: dict[str, str] = {}
    stdin: bytes | None = None
    """The content id of its standard input."""
    stdin_size: int = 0
    timeout: float | None = None
    streamed: bool = False
    """Whether stdout and stderr were read apart."""
    terminal: bool = False
    """Whether it was started in the background, on a terminal."""
    path: str | None = None
    """A file tool has no line. It wrote `stdin` to this path, or with none, deleted the file."""
    user: str | None = None


class Event(Record, frozen=True, kw_only=True, tag_field="type"):
    """A typed, immutable fact."""

    is_step: ClassVar[bool] = True
    """Whether people see and count it, in `log` and in `REV~N`."""

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)

    def summary(self) -> str:
        """What `log` shows. The caller cuts it to one line and escapes control codes."""
        return self.type

    def details(self) -> str:
        """What `show` and `replay` print below the summary."""
        return ""


class Intent(Event, frozen=True, kw_only=True):
    """Written before an action runs."""

    is_step: ClassVar[bool] = False


class Noticed(Event, frozen=True, kw_only=True):
    """An event of which the user may have to be told more."""

    notices: Notices = ()
    """Whatever could not be captured, restored, confined or sent."""
    notice_codes: tuple[str, ...] = ()
    """The code of each notice, filled in when the event is committed."""


class Outcome(Noticed, frozen=True, kw_only=True):
    """Written after an action, with all it did that a snapshot does not hold."""

    intent: str | None = None
    """The id of the commit that holds its intent."""
    effect: Effect = "reversible"
    undo: Undo | None = None
    actions: tuple[Action, ...] = ()
    connections: tuple[str, ...] = ()
    """Each `host:port` that the sandbox reached since the step before."""


class Started(Outcome, frozen=True, kw_only=True, tag="start"):
    """The first commit of a branch: a frozen copy of the workspace."""

    workspace: str = ""
    permissions: Permissions | None = None

    def summary(self) -> str:
        return f"start from {self.workspace or 'nothing'}"

    def details(self) -> str:
        return f"Permissions: {self.permissions.describe()}" if self.permissions else ""


class Restricted(Outcome, frozen=True, kw_only=True, tag="restrict"):
    permissions: Permissions
    """All that hold from here on."""

    def summary(self) -> str:
        return f"permissions: {self.permissions.describe()}"


class Allowed(Outcome, frozen=True, kw_only=True, tag="allow"):
    """A person widened the permissions."""

    permissions: Permissions
    """All that hold from here on."""

    def summary(self) -> str:
        return f"permissions widened: {self.permissions.describe()}"


class Noted(Event, frozen=True, kw_only=True, tag="note"):
    """A remark for people and programs, such as a supervisor's decision. No model sees it."""

    by: str
    text: str
    data: dict[str, Any] = {}

    def summary(self) -> str:
        return f"{self.by}: {self.text}"

    def details(self) -> str:
        facts = ((key, value) for key, value in self.data.items() if value not in (None, ""))
        return "\n".join(f"{key}: {value}" for key, value in facts)


class ExecIntent(Intent, frozen=True, kw_only=True, tag="exec_intent"):
    command: str

    def summary(self) -> str:
        return f"$ {self.command}"


class ExecOutcome(Outcome, frozen=True, kw_only=True, tag="exec"):
    command: str
    exit_code: int | None = None
    """None when Forkback was killed before it learned the result."""
    output: str = ""
    timed_out: bool = False
    interrupted: bool = False

    def summary(self) -> str:
        if self.exit_code is None:
            return f"$ {self.command}  (outcome unknown)"
        if self.timed_out or self.interrupted:
            return f"$ {self.command}  ({'timed out' if self.timed_out else 'interrupted'})"
        return f"$ {self.command}" + (f"  (exit {self.exit_code})" if self.exit_code else "")

    def details(self) -> str:
        return self.output


class Written(Outcome, frozen=True, kw_only=True, tag="write"):
    """A program on the host put a file or a tree in the sandbox. The snapshot has the content."""

    path: str
    error: str = ""

    def summary(self) -> str:
        return f"write {self.path}" + (f"  ({self.error})" if self.error else "")


class Background(Outcome, frozen=True, kw_only=True, tag="background"):
    """What background processes did after the last step, saved for a fork, apply or stop."""

    def summary(self) -> str:
        return "changes by background processes"


class Idled(Outcome, frozen=True, kw_only=True, tag="idle"):
    """As `Background`, when they changed no file and made no connection.

    Their state is saved, but it is no step, as every restore and every timer changes it.
    """

    is_step: ClassVar[bool] = False

    def summary(self) -> str:
        return "the state of background processes"


class Merged(Outcome, frozen=True, kw_only=True, tag="merge"):
    source: str

    def summary(self) -> str:
        return f"merge {self.source}"


class Synced(Outcome, frozen=True, kw_only=True, tag="sync"):
    def summary(self) -> str:
        return "sync with the workspace"
