"""How a finished step looks in the chat."""

from collections.abc import Mapping, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from forkback.cli.chat.changes import changes_of
from forkback.cli.chat.drawing import excerpt, indented, styled
from forkback.cli.terminal import TODO_MARKS, one_line
from forkback.repo.repo import Repo
from forkback.repo.report import count
from forkback.repo.steps import remarks
from forkback.trace.commit import Commit
from forkback.trace.conversation import ModelSaid, ToolOutcome, UserSaid
from forkback.trace.events import ExecOutcome
from forkback.trace.messages import Text as TextPart

Todos = Sequence[Mapping[str, str]]
_TODO_STYLES = {"pending": "", "in_progress": "bold", "completed": "dim"}
_READS = ("read_file", "ls", "glob", "grep", "fetch_page")
_EDITS = ("write_file", "edit_file", "delete")
_TOOL_LINES = 6
_PREVIEW_LINES = 8
_COMMAND_LINES = 150


def typed_by_user(event: UserSaid) -> str:
    """The last text of the message, as reports of earlier commands may stand before it."""
    texts = [part.text for part in event.message.parts if isinstance(part, TextPart)]
    return texts[-1] if texts else ""


def user_line(text: str, by: str = "user") -> RenderableType:
    who = "" if by == "user" else f"{by}: "
    return Group("", excerpt(f"> {who}{text}".replace("\n", "\n  "), 30, "bold"))


def todo_list(todos: Todos) -> RenderableType:
    marked = ((each["status"], each["content"]) for each in todos)
    return Group(*(styled(f"{TODO_MARKS[how]} {text}", _TODO_STYLES[how]) for how, text in marked))


def heading(label: str, commit: Commit, colour: str) -> Text:
    name, _, rest = one_line(label, 200).partition(" ")
    return Text.assemble(
        ("● ", colour), (name, "bold"), f" {rest}".rstrip(), " ", (commit.short_id, "dim")
    )


def preview_of(repo: Repo, step: Commit) -> RenderableType:
    """What a picker shows of the step that is chosen."""
    diff = changes_of(repo, step) if step.parents else []
    warnings = [styled(remark, "yellow") for remark in remarks(step)]
    return Group(*warnings, *diff, excerpt(step.event.details(), _PREVIEW_LINES))


def picture_of(repo: Repo, commit: Commit, printed: str = "") -> RenderableType:
    """`printed` is the output of a tool's command with its colours, if it was watched."""
    from forkback.cli.chat.markdown import markdown

    match event := commit.event:
        case UserSaid():
            return user_line(typed_by_user(event), event.by)
        case ModelSaid():
            return Group("", markdown(event.message.text)) if event.message.text else Group()
        case ToolOutcome():
            label, failed = event.label, event.message.is_error
            if event.message.name == "write_todos":
                label = "write_todos"
            body = _result(event, changes_of(repo, commit), printed)
        case ExecOutcome():
            label, failed = event.summary(), event.exit_code != 0
            output = [excerpt(event.output, _COMMAND_LINES, "")] if event.output else []
            body = [*output, *changes_of(repo, commit)]
        case _:
            label, failed, body = event.summary(), False, []
    body += (styled(remark, "yellow") for remark in remarks(commit))
    return Group("", heading(label, commit, "red" if failed else "green"), indented(Group(*body)))


def _result(
    event: ToolOutcome, changes: list[RenderableType], printed: str
) -> list[RenderableType]:
    result = event.message
    if "\x1b[" in printed:
        status = [styled(result.text.rpartition("\n")[2], "red")] if result.is_error else []
        return [excerpt(printed, _TOOL_LINES), *status, *changes]
    if result.is_error:
        return [excerpt(result.text, _TOOL_LINES, "red"), *changes]
    if result.name == "write_todos":
        return [todo_list(dict(event.updates).get("todos", ()))]
    if result.parts and not any(isinstance(part, TextPart) for part in result.parts):
        return [styled("(an image or a document)", "dim"), *changes]
    if result.name in _READS and "\n" in result.text:
        return [styled(count(len(result.text.splitlines()), "line"), "dim")]
    if result.name in _EDITS and changes:
        return changes
    return [excerpt(result.text, _TOOL_LINES), *changes]
