"""The commands that read the trace: log, branches, show, diff and replay."""

import os
import sys
from itertools import islice

import click

from forkback.cli.opening import behind, from_here
from forkback.cli.options import directory_option, json_option, open_repo, workspace_options
from forkback.cli.terminal import PATCH_COLOURS, notify, one_line, print_json, print_table, safe
from forkback.cli.views.changes import other_changes, print_changes
from forkback.cli.views.steps import Steps
from forkback.errors import ForkbackError
from forkback.repo.diff import changed_by, unsynced
from forkback.repo.repo import Branch, core_of
from forkback.repo.report import count, readable

_NOTHING_YET = "There are no steps yet. `forkback exec` or `forkback run` makes the first."

all_option = click.option("--all", "ignored", is_flag=True, help="Include what Git ignores.")


@click.command()
@directory_option
@click.argument("rev", required=False)
@click.option("--graph", is_flag=True, help="Draw forks and merges. With no REV, of all branches.")
@click.option("-n", "limit", type=click.IntRange(0, sys.maxsize), metavar="N", help="The newest N.")
@json_option
def log(rev: str | None, graph: bool, limit: int | None, as_json: bool) -> None:
    """List the steps of REV, newest first.

    REV is main by default. `show` explains what stands in brackets.
    """
    repo = open_repo()
    history, view = core_of(repo).history, Steps(repo)
    if rev is None and (graph or history.tip("main") is None):
        commits = history.reachable(tip.head for tip in history.tips().values())
    else:
        head = repo.resolve("main" if rev is None else rev)
        commits = history.reachable([head.id]) if graph else history.ancestry(head)
    steps = islice((commit for commit in commits if commit.event.is_step), limit)
    if as_json:
        print_json([view.as_json(step) for step in steps])
    elif not history.tips() and rev is None:
        notify([_NOTHING_YET])
    else:
        (view.print_graph if graph else view.print_list)(steps)


@click.command()
@directory_option
@json_option
def branches(as_json: bool) -> None:
    """List the branches, each with its latest step."""
    repo = open_repo()
    core = core_of(repo)
    heads = core.history.heads()
    try:
        lacking = unsynced(core, [Branch(repo, name) for name in heads]) if heads else []
    except ForkbackError as error:
        notify([f"Could not compare with the workspace. {error}"])
        lacking = [()] * len(heads)
    if not heads:
        notify([_NOTHING_YET])
    steps = [next(core.history.steps(head)) for head in heads.values()]
    rows = list(zip(heads, steps, lacking, strict=True))
    if as_json:
        print_json(
            [
                {"name": name, "id": step.id, "summary": step.event.summary(), "unsynced": paths}
                for name, step, paths in rows
            ]
        )
        return
    print_table(
        [(name, step.short_id, one_line(step.event.summary(), 60)) for name, step, _ in rows]
    )
    if stale := [f"{name} ({count(len(paths), 'file')})" for name, _, paths in rows if paths]:
        notify([f"The workspace has edits that `forkback sync` can bring to {', '.join(stale)}."])


@click.command()
@directory_option
@click.argument("rev")
@json_option
def show(rev: str, as_json: bool) -> None:
    """Show one step: its output, its remarks and the files it changed."""
    repo = open_repo()
    commit, view = repo.resolve(rev), Steps(repo)
    core = core_of(repo)
    if as_json:
        changes = {
            "changes": changed_by(core, commit),
            "other_changes": other_changes(core, commit),
        }
        print_json(view.as_json(commit) | changes)
    else:
        view.print_in_full(commit)
        print_changes(core, commit)


class _PathsAfterDashes(click.Command):
    """click drops `--`, which here tells a path from a second revision."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        after_dashes = len(args) - args.index("--") - 1 if "--" in args else 0
        rest = super().parse_args(context, args)
        given = context.params
        if given.get("other") and after_dashes == len(given["paths"]) + 1:
            given.update(other=None, paths=(given["other"], *given["paths"]))
        return rest


@click.command(cls=_PathsAfterDashes)
@directory_option
@click.argument("rev")
@click.argument("other", required=False, metavar="[REV]")
@click.argument("paths", nargs=-1, type=click.Path(readable=False), metavar="[-- PATH...]")
@all_option
@json_option
def diff(rev: str, other: str | None, paths: tuple[str, ...], ignored: bool, as_json: bool) -> None:
    """Print a patch that `git apply` takes.

    With one REV, of what `apply` would write. With two, from the first to the second.
    """
    repo = open_repo()
    found = repo.diff(rev, other, all=ignored, paths=from_here(repo, paths))
    notices = found.notices + (behind(repo, rev) if other is None else ())
    if as_json:
        print_json({"patch": os.fsdecode(found.patch), "paths": found.paths, "notices": notices})
    elif sys.stdout.isatty():
        for line in safe(readable(found.patch)).splitlines():
            click.secho(line, fg=PATCH_COLOURS.get(line[:1]), bold=line.startswith("diff "))
    else:
        click.echo(found.patch, nl=False)
    notify(notices)


@click.command()
@workspace_options
@click.argument("rev")
@click.option("--verify", is_flag=True, help="Run its commands again in a scratch fork, offline.")
@json_option
def replay(rev: str, verify: bool, as_json: bool) -> None:
    """Show a run again from its trace, with no model call.

    With --verify, exits with 1 and names the first step that now goes differently.
    """
    repo = open_repo()
    found, view = repo.replay(rev, verify=verify), Steps(repo)
    if as_json:
        print_json(
            {
                "steps": [view.as_json(step) for step in found.steps],
                "differs": found.differs and view.as_json(found.differs),
                "difference": found.difference,
                "notices": found.notices,
            }
        )
    elif found.differs:
        summary = one_line(found.differs.event.summary(), 200)
        click.echo(f"The first step that differs is {found.differs.short_id} {summary}")
        click.echo(safe(found.difference))
    elif verify:
        click.echo(f"Verified {count(len(found.steps), 'step')}: they went as recorded.")
    else:
        for step in found.steps:
            view.print_in_full(step)
            click.echo()
    notify(found.notices)
    sys.exit(1 if found.differs else 0)
