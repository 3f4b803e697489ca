"""The options that the commands share."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from forkback.cli.opening import ImageChoice, open_workspace
from forkback.repo.repo import Repo
from forkback.sandbox.choice import prefer_driver
from forkback.trace.permissions import LIMITS, Permissions

_Command = TypeVar("_Command", bound=Callable[..., object])
_DIRECTORY, _PERMISSIONS = "forkback.directory", "forkback.permissions"
_IMAGE = "forkback.image"
_IMAGE_FLAGS = (
    ("--image", "REF", "Start a new branch from a container image, in place of the host."),
    ("--dockerfile", "PATH", "Build that image with your buildah, Podman or Docker."),
    ("--workdir", "DIR", "The image's folder that is the workspace. By default, its WORKDIR."),
)
_PERMISSION_FLAGS = (
    ("--read-only", "read_only", "PATH", "Let nothing under PATH be changed."),
    ("--hide", "hidden", "PATH", "Let nothing under PATH be read."),
    ("--read-write", "read_write", "PATH", "Exempt PATH from a wider rule."),
    ("--network", "network", "HOSTS", "none, public (the default), or hosts, split at commas."),
    ("--pass-env", "env", "NAME", "Pass your variable in. The trace records only its name."),
    ("--memory", "memory", "SIZE", "The most memory for all processes, such as 2G."),
    ("--processes", "processes", "N", "The most processes and threads at once."),
    ("--disk", "disk", "SIZE", "The most bytes of new and changed files."),
)


def _remember_directory(context: click.Context, _: click.Parameter, value: str | None) -> None:
    if value is not None:
        context.meta[_DIRECTORY] = value


def _remember_driver(_context: click.Context, _: click.Parameter, value: str | None) -> None:
    if value is not None:
        prefer_driver(value)


def _remember_permission(context: click.Context, flag: click.Parameter, value: Any) -> None:
    if flag.metavar == "PATH":  # As typed in a shell, they are relative to where the user is.
        value = [os.path.abspath(os.path.expanduser(path)) if path else path for path in value]
    elif flag.metavar == "HOSTS":
        value = [host.strip() for hosts in value for host in hosts.split(",")]
    if value not in (None, False, [], ()):
        context.meta.setdefault(_PERMISSIONS, {})[flag.name] = value


def _remember_image(context: click.Context, flag: click.Parameter, value: str | None) -> None:
    if value is not None:
        context.meta.setdefault(_IMAGE, {})[flag.name] = value


directory_option = click.option(
    "-C",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False),
    expose_value=False,
    callback=_remember_directory,
    help="The workspace. By default, the nearest directory upward with a store or a .git.",
)
_driver_option = click.option(
    "--driver",
    metavar="NAME",
    expose_value=False,
    callback=_remember_driver,
    help="Where commands run. `forkback doctor` shows the default.",
)
branch_option = click.option(
    "-b",
    "--branch",
    "name",
    metavar="BRANCH",
    default="main",
    show_default=True,
    help="One that does not exist yet is made from the workspace as it is now.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def workspace_options(command: _Command) -> _Command:
    """Adds -C and --driver, which `open_repo` obeys. Where no sandbox is used, -C is enough."""
    return directory_option(_driver_option(command))


def permission_options(command: _Command) -> _Command:
    """Adds the flags that `named_permissions` reads."""
    remembered: dict[str, Any] = {"expose_value": False, "callback": _remember_permission}
    lenient = "Go on where the driver cannot enforce a permission."
    command = click.option("--allow-unenforced", is_flag=True, help=lenient, **remembered)(command)
    for flag, name, metavar, text in reversed(_PERMISSION_FLAGS):
        many = name not in LIMITS
        option = click.option(flag, name, metavar=metavar, help=text, multiple=many, **remembered)
        command = option(command)
    return command


def sandbox_options(command: _Command) -> _Command:
    """Adds the workspace's and the permissions' flags, and those that `named_image` reads."""
    command = permission_options(workspace_options(command))
    remembered: dict[str, Any] = {"expose_value": False, "callback": _remember_image}
    for flag, metavar, text in reversed(_IMAGE_FLAGS):
        command = click.option(flag, metavar=metavar, help=text, **remembered)(command)
    return command


def named_image() -> ImageChoice | None:
    given = click.get_current_context().meta.get(_IMAGE)
    return ImageChoice(**given) if given else None


def named_permissions() -> Permissions | None:
    given = click.get_current_context().meta.get(_PERMISSIONS)
    return Permissions(**given) if given else None


def named_directory() -> str | None:
    """What -C gave, before or after the command's name."""
    return click.get_current_context().meta.get(_DIRECTORY)


def open_repo() -> Repo:
    """The workspace's Repo, which is closed when the command ends."""
    return click.get_current_context().with_resource(open_workspace(named_directory()))
