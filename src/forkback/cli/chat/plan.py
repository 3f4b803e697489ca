"""/plan: the agent explores on a throwaway fork, and only its plan comes back."""

from forkback.agent.transcript import user_message
from forkback.cli.chat.chat import Chat
from forkback.cli.chat.message import compose
from forkback.errors import UsageError
from forkback.repo.effects import reaches_outside
from forkback.repo.repo import Branch, core_of
from forkback.threads import to_the_end
from forkback.trace.commit import Commit
from forkback.trace.conversation import UserSaid
from forkback.trace.history import subagent_prefix

_TASK = """\
Plan the request below, and do not deliver it yet. You are on a throwaway copy: read, edit and run \
whatever tests an idea, but do nothing outside the sandbox. All of it will be dropped, and so will \
this conversation from here on. Only your last message is kept, so make that the whole plan: the \
steps, the files, what you found out, and what the user must decide."""
_RESULT = """\
The user asked for a plan: {request}

The plan was made on a throwaway copy, so none of it is done here. Carry it out when you next \
act, unless the user says otherwise.

{plan}"""


async def plan(chat: Chat, request: str | None) -> None:
    from forkback.meta.forks import throwaway

    if not (request := request or await chat.screen.ask("What should the agent plan?")):
        return
    message = await compose(chat, request, _TASK)
    start = chat.branch.head
    chat.screen.say("Exploring on a throwaway fork.", "dim")
    async with throwaway(chat.repo, start) as fork:
        try:
            result = await chat.converse(message, fork)
        finally:
            chat.screen.warn(await to_the_end(_tidy, fork, start))
    if not (result and result.status == "done" and result.output):
        raise UsageError("The agent did not get to a plan. Nothing of its fork was kept.")
    text = _RESULT.format(request=request, plan=result.output)
    async with chat.runtime() as runtime:
        runtime.run.conversation.record(UserSaid(message=user_message(text), by="plan"))
    chat.screen.say(
        "\nOnly the plan was kept. /continue carries it out, or say what to change.", "cyan"
    )


def _tidy(fork: Branch, start: Commit) -> tuple[str, ...]:
    """Discard its subagents, undo what it did outside its sandbox, and tell of what stays."""
    repo = fork.repo
    for branch in repo.branches():
        if branch.name.startswith(subagent_prefix(fork.name)):
            repo.discard(branch, logged=False)
    if not reaches_outside(core_of(repo).history.abandoned(fork.head.id, start.id)):
        return ()
    return fork.revert(start, logged=False).notices
