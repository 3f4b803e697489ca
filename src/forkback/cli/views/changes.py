"""How `show` lists what a step changed."""

import os

import click

from forkback.cli.terminal import safe
from forkback.repo.core import Core
from forkback.repo.differences import Area, differences, explain, how, name, within
from forkback.repo.report import readable
from forkback.repo.steps import around
from forkback.trace.commit import Commit

_SHOWN_PATHS = 40
_AREAS: dict[Area, list[str]] = {
    "ignored": ["Git ignores it."],
    "system": ["It is outside the workspace."],
}


def print_changes(core: Core, commit: Commit) -> None:
    with core.store.pinned():
        for area, changes in differences(core, *around(core, commit)).items():
            for change in changes[:_SHOWN_PATHS]:
                remark = " ".join([*_AREAS.get(area, ()), *explain(core, change)])
                aside = remark and click.style(f"  ({safe(remark)})", dim=True)
                click.echo(f"  {how(change):8} {safe(readable(name(change)))}{aside}")
            if len(changes) > _SHOWN_PATHS:
                click.echo(f"  and {len(changes) - _SHOWN_PATHS:,} more, which --json lists")


def other_changes(core: Core, commit: Commit) -> dict[str, str]:
    """Each path in `.git` or outside the workspace that a step changed, and how."""
    with core.store.pinned():
        found = differences(core, *around(core, commit))
        return {
            os.fsdecode(change.path): how(change)
            for place in found["git"] + found["system"]
            for change in (place, *within(core.store.trees, place))
        }
