"""The person's own !commands."""

from functools import partial
from itertools import islice, takewhile

from rich.console import RenderableType

from forkback.agent.state import news_of
from forkback.agent.threads import in_thread
from forkback.agent.transcript import aside
from forkback.cli.chat.drawing import excerpt
from forkback.cli.chat.screen import Screen
from forkback.cli.chat.steps import picture_of
from forkback.errors import UsageError
from forkback.repo.repo import Branch, core_of
from forkback.trace.events import ExecOutcome
from forkback.trace.messages import Text

_COMMANDS_TOLD = 3
_LIVE_BYTES = 2000
_LIVE_LINES = 10


async def run_shell(screen: Screen, branch: Branch, line: str) -> bool:
    """Gives False if the person interrupted it."""
    if not line:
        raise UsageError("Write a command after the !, such as !git status.")
    before, tail = branch.head.id, bytearray()

    def keep(_: object, data: bytes) -> None:
        tail[:] = (tail + data)[-_LIVE_BYTES:]

    def output() -> RenderableType:
        lines = tail.decode(errors="replace").split("\n")[-_LIVE_LINES:]
        return excerpt("\n".join(lines), _LIVE_LINES)

    async def run() -> None:
        try:
            await in_thread(partial(branch.exec, line, on_output=keep), branch.interrupt)
        finally:
            if branch.head.id != before:
                screen.show(await in_thread(partial(picture_of, branch.repo, branch.head)))

    with screen.busy("Running"), screen.showing(output):
        return bool(await screen.interruptible(run()))


def latest_commands(branch: Branch) -> list[Text]:
    """These go with a first message, as an agent with no conversation is not told of commands."""
    events = (each.event for each in core_of(branch).history.steps(branch.head))
    latest = takewhile(lambda event: event.type in ("exec", "sync", "background"), events)
    ran = [*islice((each for each in latest if isinstance(each, ExecOutcome)), _COMMANDS_TOLD)]
    return [Text(aside(news_of(each)[0]).text) for each in reversed(ran)]
