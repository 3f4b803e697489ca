"""The line under the input."""

from dataclasses import dataclass, field

from rich.console import RenderableType
from rich.text import Text

from forkback.cli.chat.drawing import styled
from forkback.repo.report import count
from forkback.trace.commit import Commit
from forkback.trace.conversation import Compacted, ModelSaid, RepliesDiscarded
from forkback.trace.messages import Usage


@dataclass
class Status:
    branch: str = ""
    unapplied: int = 0
    applies: bool = False
    processes: int = 0
    tasks: int = 0
    """How many tasks of async subagents are at work."""
    model: str = ""
    tokens: int = 0
    """The size of the conversation."""
    usage: Usage = field(default_factory=Usage)
    """The total since the chat began, with subagents and summaries. No rewind lowers it."""

    def spend(self, commit: Commit) -> None:
        if isinstance(commit.event, ModelSaid | Compacted | RepliesDiscarded):
            self.usage += commit.event.usage

    def picture(self) -> RenderableType:
        usage = self.usage
        changes = (
            styled(f"{count(self.unapplied, 'file')} not applied", "bold yellow")
            if self.unapplied
            else styled("nothing to apply", "green")
        )
        rest = [
            self.applies and "applies each round",
            self.processes and f"{self.processes} running",
            self.tasks and count(self.tasks, "background task"),
            "script" if self.model.startswith("script:") else self.model,
            self.tokens and f"{self.tokens / 1000:,.1f}k context",
            usage.input_tokens and f"{usage.cached_tokens / usage.input_tokens:.0%} cached",
            usage.cost is not None and f"${usage.cost:.4f}",
        ]
        parts = [styled(self.branch, "bold"), changes, *(styled(str(x), "dim") for x in rest if x)]
        return Text(" · ").join(parts)
