"""The public names, arguments, flags and routes are promised for good, so they are listed.

A line of public-surface.txt may gain an optional argument, and must never go. To add what is new:
python -m tests.test_public_surface > tests/public-surface.txt
"""

import inspect
from importlib import import_module
from pathlib import Path

import click

from forkback import settings
from forkback.cli.group import commands

MODULES = (
    *("forkback", "forkback.errors", "forkback.meta", "forkback.models", "forkback.server"),
    *("forkback.testing", "forkback.trace.messages", "forkback.backends.protocol"),
    *(f"forkback.integrations.{name}" for name in ("acp", "deepagents", "mcp", "temporal")),
)
INTERNAL = {
    "Permissions": ("access", "hosts", "limit", "narrowed", "paths", "resolved", "rules", "within"),
    "Scope": ("writer",),
}
"""Shared between Forkback's own packages, and in no manual."""


def signature(function) -> str:
    """Its arguments as a caller depends on them: names, order, kinds, and which are optional."""
    try:
        whole = inspect.signature(function)
    except (TypeError, ValueError):
        return ""
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in whole.parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("=0", "=...")


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("forkback")]
    for name in {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}:
        if not name.startswith("_") and name not in INTERNAL.get(cls.__name__, ()):
            member = getattr(cls, name, None)
            yield name + (signature(member) if inspect.isroutine(member) else "")


def names():
    for module in map(import_module, MODULES):
        own = (
            name
            for name, value in vars(module).items()
            if name[0] != "_" and inspect.isclass(value) and value.__module__ == module.__name__
        )
        for name in getattr(module, "__all__", own):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + signature(value)
            if inspect.isclass(value):
                yield from (f"{path}.{member}" for member in members(value))


def flags():
    context = click.Context(commands)
    named = {name: commands.get_command(context, name) for name in commands.list_commands(context)}
    for name, command in {"": commands, **named}.items():
        arguments = [each.name for each in command.params if isinstance(each, click.Argument)]
        options = [each for each in command.params if isinstance(each, click.Option)]
        words = ["$ forkback", *filter(None, [name])]
        yield " ".join([*words, *map(str.upper, arguments)])
        yield from (" ".join([*words, flag]) for each in options for flag in each.opts)


def variables():
    return (each.name for each in vars(settings).values() if isinstance(each, settings.Setting))


def routes():
    from forkback.server.openapi import describe

    for path, methods in describe("")["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)


def surface() -> list[str]:
    return sorted({*names(), *flags(), *variables(), *routes()})


def test_the_public_surface_is_as_promised():
    assert surface() == Path(__file__).with_name("public-surface.txt").read_text().splitlines()


if __name__ == "__main__":
    print("\n".join(surface()))
