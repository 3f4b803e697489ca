"""How finished attempts look beside each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table

from forkback.cli.chat.drawing import excerpt, patch_lines, styled
from forkback.cli.terminal import one_line
from forkback.meta.attempts import Attempt
from forkback.notices import Notices
from forkback.repo.diff import Diff
from forkback.repo.report import count

_NARROWEST = 26
_PATCH_LINES = 20
_ENDINGS = {"paused": "waits for approval", "limit": "reached the step limit", "failed": "failed"}


class Result(NamedTuple):
    attempt: Attempt
    diff: Diff
    notices: Notices

    @property
    def verdict(self) -> str:
        attempt = self.attempt
        checked = {1.0: "check passed", 0.0: "check failed", None: ""}[attempt.score]
        return ", ".join(filter(None, [_ENDINGS.get(attempt.status), checked])) or "not checked"

    @property
    def cost(self) -> str:
        spent = self.attempt.spent
        dollars = "" if spent.usage.cost is None else f"${spent.usage.cost:.4f}, "
        return f"{dollars}{spent.tokens:,} tokens, {spent.seconds:.0f} s"

    @property
    def headline(self) -> str:
        return f"{self.verdict} · {count(len(self.diff.paths), 'file')} · {self.cost}"

    def cells(self) -> list[RenderableType]:
        attempt, patch = self.attempt, self.diff.patch
        has_failed = attempt.score == 0 or attempt.status != "done"
        verdict = styled(self.verdict, "red" if has_failed else "green" if attempt.score else "")
        cause = attempt.error or (attempt.check_output if attempt.score == 0 else "")
        return [
            Group(verdict, excerpt(cause, 3)) if cause.strip() else verdict,
            styled(self.cost),
            styled(one_line(str(attempt.output or ""), 300)),
            patch_lines(patch, _PATCH_LINES) if patch else styled("no changes", "dim"),
        ]


def side_by_side(results: Sequence[Result], check: str) -> RenderableType:
    about = f"The check is: {check}" if check else "/try N --check 'CMD' ... also checks each."
    return Group(_Columns(results), styled(about, "dim"))


@dataclass
class _Columns:
    """As many abreast as the terminal has room for, and the rest below."""

    results: Sequence[Result]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        abreast = max(1, options.max_width // _NARROWEST)
        for first in range(0, len(self.results), abreast):
            shown = self.results[first : first + abreast]
            table = Table(box=box.SQUARE, border_style="dim", expand=True, show_lines=True)
            for number, _ in enumerate(shown, first + 1):
                table.add_column(f"Attempt {number}", ratio=1, overflow="fold")
            for row in zip(*(each.cells() for each in shown), strict=True):
                table.add_row(*row)
            yield table
