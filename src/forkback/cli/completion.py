"""Branch names and paths for the shell's completion. Click completes commands and flags."""

import glob
from contextlib import closing, suppress
from os.path import expanduser, isdir, realpath

import click
from click.shell_completion import (
    BashComplete,
    CompletionItem,
    FishComplete,
    ShellComplete,
    ZshComplete,
    add_completion_class,
)

from forkback.cli.opening import find_workspace
from forkback.cli.options import named_directory
from forkback.errors import ForkbackError
from forkback.repo.start import has_started
from forkback.snapshot.store import Store
from forkback.store.location import store_path
from forkback.trace.history import History

_TAKE_A_BRANCH = ("BRANCH", "REV", "INTO")
_TAKE_A_PATH = ("PATH", "FILE", "URL", "-- CMD [ARG]...", "PATH]...", "-- PATH...")


def add_completions(command: click.Command) -> None:
    for shell in (_Bash, _Zsh, _Fish):
        add_completion_class(shell)
    for parameter in command.params:
        shown = (parameter.metavar or parameter.name or "").strip("[]").upper()
        if shown in _TAKE_A_BRANCH:
            parameter.shell_complete = _branches  # type: ignore[method-assign]
        elif shown in _TAKE_A_PATH:  # A shell stops offering files when we complete.
            parameter.shell_complete = _paths  # type: ignore[method-assign]


class _Bash(BashComplete):
    def get_completion_args(self) -> tuple[list[str], str]:
        """Bash makes three words of `--flag=value`, and replaces only the last."""
        words, typed = super().get_completion_args()
        pairs = zip(["", *words], [*words, typed], strict=True)
        *kept, last = (
            None if word == "=" and before.startswith("--") else word for before, word in pairs
        )
        return [word for word in kept if word is not None], last or ""


class _WholeWords(ShellComplete):
    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        """These shells match and replace all of `--flag=value`, so each answer has the flag."""
        found = super().get_completions(args, incomplete)
        flag, equals, typed = incomplete.partition("=")
        if not (equals and flag.startswith("--")):
            return found
        if any(item.type == "file" for item in found):
            paths = sorted(glob.glob(f"{glob.escape(expanduser(typed))}*"))
            found = [CompletionItem(f"{path}/" if isdir(path) else path) for path in paths]
        return [CompletionItem(f"{flag}={item.value}") for item in found]


class _Zsh(_WholeWords, ZshComplete):
    pass


class _Fish(_WholeWords, FishComplete):
    pass


def _paths(ctx: click.Context, incomplete: str) -> list[CompletionItem]:
    return [CompletionItem(incomplete, type="file")]


def _branches(ctx: click.Context, incomplete: str) -> list[CompletionItem]:
    """It makes no store, starts no sandbox and never fails."""
    with suppress(ForkbackError, OSError), ctx.scope(cleanup=False):
        workspace = realpath(named_directory() or find_workspace())
        if has_started(workspace):
            with closing(Store(store_path(workspace))) as store:
                names = History(store.database).tips()
                return [CompletionItem(name) for name in names if name.startswith(incomplete)]
    return []
