"""/rewind, /undo and /redo."""

from functools import partial

from forkback.cli.chat.chat import Chat
from forkback.cli.chat.steps import preview_of, typed_by_user
from forkback.cli.terminal import one_line
from forkback.errors import UsageError
from forkback.repo.repo import core_of
from forkback.repo.report import count
from forkback.threads import in_thread
from forkback.trace.commit import Commit
from forkback.trace.conversation import ModelSaid, UserSaid
from forkback.trace.operations import Operation

_QUESTION = "Rewind to which step? Type to search. A message of yours comes back to be edited."


async def rewind(chat: Chat, revision: str | None) -> None:
    repo, branch, message = chat.repo, chat.branch, ""
    if revision:
        target = repo.resolve(branch.name * revision.startswith("~") + revision)
    else:
        steps = await in_thread(branch.log)
        index = await chat.screen.choose(
            _QUESTION, [*map(_label, steps)], preview=lambda index: preview_of(repo, steps[index])
        )
        if index is None:
            return
        target = steps[index]
        if isinstance(target.event, UserSaid) and target.event.by == "user":
            message, target = typed_by_user(target.event), steps[index + 1]
    report = await chat.wait_for("Rewinding", branch.revert, target)
    chat.screen.say(f"{report.summary} /undo takes that back.")
    chat.screen.say(f"Now after: {one_line(_label(target), 200)}", "dim")
    chat.screen.warn(report.notices)
    chat.screen.offer(message)
    await _apply_too(chat)


async def undo_or_redo(chat: Chat, *, back: bool) -> None:
    repo, verb = chat.repo, "undo" if back else "redo"
    core = core_of(repo)
    if not (found := core.operations.next("done" if back else "undone")):
        raise UsageError(f"There is nothing to {verb}. /rewind goes back to an earlier step.")
    number, operation = found
    if surprise := _surprise(chat, operation):
        question = f"This would {verb} `{operation.title}`, {surprise}. /rewind takes back steps."
        if await chat.screen.choose(question, ["no, leave it", f"yes, {verb} it"]) != 1:
            return
    for _ in range(1 + (back and number == chat.applied_with_rewind)):
        chat.report(await chat.wait_for("Working", repo.undo if back else repo.redo))
    following = core.operations.next("undone")
    if not back and following and following[0] == chat.applied_with_rewind:
        chat.report(await chat.wait_for("Applying", repo.redo))
    if not core.exists(chat.branch.name):  # It was the fork that made this branch.
        name = next(filter(core.exists, chat.came_from[::-1]), "main")
        chat.screen.say(f"Now on {name}.")
        await chat.switch(await in_thread(partial(chat.setup.branch, name, syncing=True)))


async def _apply_too(chat: Chat) -> None:
    core = core_of(chat.repo)
    before = core.operations.next("done")
    if await chat.apply_if_asked() and before and before[1].left_at == chat.branch.head.id:
        after = core.operations.next("done")
        chat.applied_with_rewind = after[0] if after else None


def _surprise(chat: Chat, operation: Operation) -> str:
    """Why to ask first, if at all. The latest operation may be old, or on another branch."""
    history = core_of(chat.repo).history
    tip = history.tip(operation.branch)
    if tip and operation.left_at and tip.head != operation.left_at:
        later = history.abandoned(tip.head, operation.left_at)
        if steps := sum(commit.event.is_step for commit in later):
            return f"and set aside {count(steps, 'later step')}"
    return f"on {operation.branch}" if tip and operation.branch != chat.branch.name else ""


def _label(commit: Commit) -> str:
    match event := commit.event:
        case UserSaid(by="user"):
            text = f"you: {typed_by_user(event)}"
        case ModelSaid(message=said):
            text = f"  agent: {said.text or 'calls ' + ', '.join(c.name for c in said.tool_calls)}"
        case _:
            text = f"  {event.summary()}"
    return f"{commit.short_id} {' ' * 2 * text.startswith(' ')}{one_line(text[:400], 400)}"
