"""The person's own !commands."""

from functools import partial
from itertools import islice, takewhile

from forkback.agent.state import news_of
from forkback.agent.transcript import aside
from forkback.cli.chat.output import LiveOutput
from forkback.cli.chat.screen import Screen
from forkback.cli.chat.steps import picture_of
from forkback.errors import UsageError
from forkback.repo.repo import Branch, core_of
from forkback.threads import in_thread
from forkback.trace.events import ExecOutcome
from forkback.trace.messages import Text

_COMMANDS_TOLD = 3


async def run_shell(screen: Screen, branch: Branch, line: str) -> None:
    if not line:
        raise UsageError("Write a command after the !, such as !git status.")
    before, output = branch.head.id, LiveOutput()

    async def run() -> None:
        try:
            await in_thread(branch.exec, line, on_cancel=branch.interrupt)
        finally:
            if branch.head.id != before:
                screen.show(await in_thread(picture_of, branch.repo, branch.head))

    with (
        screen.busy("Running"),
        output.watching(branch),
        screen.showing(partial(output.picture, line)),
    ):
        await screen.interruptible(run())


def latest_commands(branch: Branch) -> list[Text]:
    """These go with a first message, as an agent with no conversation is not told of commands."""
    events = (each.event for each in core_of(branch).history.steps(branch.head))
    latest = takewhile(lambda event: event.type in ("exec", "sync", "background"), events)
    ran = [*islice((each for each in latest if isinstance(each, ExecOutcome)), _COMMANDS_TOLD)]
    return [Text(aside(news_of(each)[0]).text) for each in reversed(ran)]
