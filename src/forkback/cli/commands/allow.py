"""`forkback allow`, and the same flags as they are typed after the chat's `/allow`."""

import shlex

import click

from forkback.cli.commands.operations import reporting
from forkback.cli.options import named_permissions, open_repo, permission_options
from forkback.errors import UsageError
from forkback.repo import grant
from forkback.repo.repo import core_of, existing
from forkback.repo.report import Report
from forkback.trace.permissions import Permissions

_EXAMPLES = "Examples are --network localhost:5432, --pass-env NAME and --read-only ~/.ssh."


@reporting
@click.option("-b", "--branch", metavar="BRANCH", default="main", show_default=True)
@permission_options
def allow(branch: str) -> Report:
    """Widen the permissions of a branch, as a step.

    What the flags name is added to what it has. On other commands they only narrow.
    """
    wanted, repo = _wanted(), open_repo()
    return grant.allow(core_of(repo), existing(repo, branch).name, wanted)


def parse_flags(text: str) -> Permissions:
    command = permission_options(click.Command("/allow", add_help_option=False))
    try:
        context = command.make_context(command.name, shlex.split(text))
    except click.UsageError as error:
        raise UsageError(f"{error.format_message()} {_EXAMPLES}") from None
    except ValueError as error:
        raise UsageError(f"{error}. {_EXAMPLES}") from None
    with context:
        return _wanted()


def _wanted() -> Permissions:
    if not (wanted := named_permissions()):
        raise UsageError(f"Name what to allow. {_EXAMPLES}")
    return wanted
