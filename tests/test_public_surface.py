"""What a user's program can depend on is promised for good, so it is listed.

A line of public-surface.txt may gain an optional argument, and must never go. To add what is new:
python -m tests.test_public_surface > tests/public-surface.txt

A name in angle brackets is that of a type which users are handed. Its members are promised, and so
is the place to import it from, but its constructor is not.
"""

import inspect
import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal, Protocol, get_args, get_origin, get_type_hints, is_typeddict

import click

import forkback
from forkback import AsyncSubAgent, create_deep_agent
from forkback.agent.agent import definition_of
from forkback.agent.stream import KINDS
from forkback.cli.group import commands
from forkback.defaults import Defaults
from forkback.models.endpoint import PROVIDERS
from forkback.testing import ScriptedModel
from forkback.trace.events import Event
from tests.support.source import notice_codes

MODULES = (
    *("forkback", "forkback.errors", "forkback.meta", "forkback.models", "forkback.server"),
    *("forkback.testing", "forkback.trace.messages", "forkback.backends", "forkback.langchain"),
    *(f"forkback.integrations.{name}" for name in ("acp", "deepagents", "mcp", "temporal")),
)
INTERNAL = {
    "Permissions": ("access", "hosts", "limit", "narrowed", "paths", "resolved", "rules", "within"),
    "AsyncSubAgent": ("__getitem__", "work"),
    "AgentServerACP": ("close",),
    "Budget": ("began", "check", "limits", "unpriced"),
    "Runtime": ("files", "run", "step"),
    "ToolRuntime": ("files", "run", "step"),
    "StoreBackend": ("database", "namespace", "store"),
    "Files": ("run_shell",),
    "Scope": ("changes", "files", "interrupt", "interrupted_by", "workspace", "writer"),
    "Tool": (
        *("function", "needs", "order", "parse", "runtime_parameter", "schema"),
        *("undo", "undo_record"),
    ),
}
"""Shared between Forkback's own packages, and in no manual."""
MADE_BY_FORKBACK = {
    *("Agent", "Branch", "Commit", "Repo", "Result", "Runtime", "Scope", "ToolRuntime"),
    *("DeepAgent", "Notice", "Situation"),
}
"""Exported for annotations. Their constructors are not promised."""
HANDED = {
    *("BestOf", "Bisection", "BranchProcess", "Check", "Checkup", "Chunk", "Comparison", "Diff"),
    *("Event", "ExecResult", "Interrupt", "ModelCallRequest", "Node", "Optimization", "Replay"),
    *("Report", "Rollouts", "Spent", "Supervision", "Tool", "ToolCallRequest", "ToolSchema"),
    *("Trial", "User", "Worker"),
}
"""The same, for the types that are listed in angle brackets."""
INTERNAL_VARIABLES = {
    *("FORKBACK_HOOKS", "FORKBACK_SCRATCH", "FORKBACK_ZDOTDIR", "FORKBACK_JOB"),
    "FORKBACK_STANDBY_KEY",
}
"""Forkback sets these for its own processes."""
UNDO_FUNCTIONS = (
    *("backends.filesystem:restore", "backends.store:restore", "backends.undo:in_turn"),
    *(f"middleware.background.helper:cancel_{where}" for where in ("here", "there")),
)
"""Stored traces name these, so a revert of an old step fails if one moves."""
ASSIGNED = re.compile(r"\bself\.([a-z]\w*)(?=(?:, self\.\w+)*(?::[^=\n]+)? = )")


class Shown(str):
    __repr__ = str.__str__


def signature(function) -> str:
    """Its arguments as a caller depends on them: names, order, kinds and plain defaults."""
    try:
        whole = inspect.signature(function)
    except (TypeError, ValueError):
        return ""
    bare = []
    for each in whole.parameters.values():
        is_plain = each.default is each.empty or isinstance(each.default, str | int | float | None)
        if each.name != "self":
            default = each.default if is_plain else Shown("...")
            bare.append(each.replace(annotation=each.empty, default=default))
    is_async = inspect.iscoroutinefunction(function)
    return str(inspect.Signature(bare)) + " async" * is_async


def is_ours(value) -> bool:
    return inspect.isclass(value) and value.__module__.startswith("forkback")


def hints(value) -> dict:
    """Its annotations. A name that is imported only for the type checker counts as `object`."""
    unknown = {}
    while True:
        try:
            return get_type_hints(value, localns=unknown)
        except NameError as error:
            unknown[error.name] = object


def parts(hint):
    yield get_origin(hint) or hint
    for each in hint if isinstance(hint, list) else get_args(hint):
        yield from parts(each)


def choices(hint) -> str:
    return f": {' | '.join(map(repr, get_args(hint)))}" if get_origin(hint) is Literal else ""


def members(cls):
    """Each one's line, with the annotations that go with it."""
    fields, found = hints(cls), set()
    for base in filter(is_ours, cls.__mro__):
        found |= {*vars(base), *inspect.get_annotations(base)}
        if inspect.isfunction(init := vars(base).get("__init__")) and is_written(init):
            found |= {*ASSIGNED.findall(inspect.getsource(init))}
    for name in found - {*INTERNAL.get(cls.__name__, ())}:
        member = getattr(cls, name, None)
        if name.startswith("_"):
            if name in ("__enter__", "__aenter__", "__call__", "__iter__", "__getitem__"):
                yield name, []
        elif inspect.isfunction(member) or inspect.ismethod(member):
            yield name + signature(member), hints(member).values()
        else:
            hint = hints(member.fget).get("return") if isinstance(member, property) else None
            hint = fields.get(name, hint)
            is_optional = is_typeddict(cls) and name in cls.__optional_keys__
            yield name + "?" * is_optional + choices(hint), [hint]


def is_written(function) -> bool:
    return not function.__code__.co_filename.startswith("<")


def exported():
    for module in map(import_module, MODULES):
        own = (
            name
            for name, value in vars(module).items()
            if name[0] != "_" and inspect.isclass(value) and value.__module__ == module.__name__
        )
        for name in getattr(module, "__all__", own):
            yield f"{module.__name__}.{name}", getattr(module, name)


def names():
    """What is exported, and every type of Forkback's that its annotations lead to."""
    pending = []
    for path, value in exported():
        if (name := path.rpartition(".")[2]) in HANDED:
            yield f"{path} is <{name}>"
            path = f"<{name}>"
        pending.append((path, value))
    known = {base for _, value in pending if is_ours(value) for base in value.__mro__}
    for path, value in pending:
        used = list(hints(value).values()) if inspect.isroutine(value) else []
        is_called = path[0] != "<" and path.rpartition(".")[2] not in MADE_BY_FORKBACK
        is_protocol = Protocol in getattr(value, "__bases__", ())
        yield path + (signature(value) if is_called and not is_protocol else "")
        if inspect.isclass(value):
            if issubclass(value, Exception):
                yield from (f"{path} is a {base.__name__}" for base in value.__bases__)
            for line, annotations in members(value):
                yield f"{path}.{line}"
                used += annotations
        for each in filter(is_ours, parts(used)):
            if each not in known:
                known.add(each)
                pending.append((f"<{each.__name__}>", each))


def agent_words():
    """What scripts, approval rules, readers of a stream and files of defaults spell out."""
    helper = AsyncSubAgent(name="a", description="b", system_prompt="c")
    agent = create_deep_agent(ScriptedModel([]), subagents=[helper], response_format=int)
    for name, tool in definition_of(agent).tools.items():
        schema = tool.schema.parameters
        needed = schema.get("required", ())
        arguments = (each + "=..." * (each not in needed) for each in schema["properties"])
        yield f"tool {name}({', '.join(arguments)})"
    yield from (f"stream {kind}" for kind in KINDS)
    yield from (f"config.toml {key}" for key in Defaults.__struct_fields__)
    for name, each in PROVIDERS.items():
        yield " ".join([f"model {name}:", *each.key_variables, each.url_variable])


def stored_words():
    kinds = Event.__subclasses__()
    for kind in kinds:
        kinds += (below := [*filter(is_ours, kind.__subclasses__())])
        if is_ours(kind) and kind.is_step and not below:
            yield (step := f"step {kind.__struct_config__.tag}")
            yield from (f"{step}: event.{key}" for key in kind.__struct_encode_fields__)
    yield from (f"notice {code}" for code in notice_codes())
    for name in UNDO_FUNCTIONS:
        yield f"undo {name}{signature(resolve_name(f'forkback.{name}'))}"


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
    sources = Path(forkback.__file__).parent.rglob("*.py")
    found = (re.findall(r"\bFORKBACK_[A-Z_]+", source.read_text()) for source in sources)
    return {name for names in found for name in names} - INTERNAL_VARIABLES


def routes():
    from forkback.server.openapi import describe

    for path, methods in describe("")["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)


def surface() -> list[str]:
    return sorted({*names(), *agent_words(), *stored_words(), *flags(), *variables(), *routes()})


def test_the_public_surface_is_as_promised():
    assert surface() == Path(__file__).with_name("public-surface.txt").read_text().splitlines()


def test_every_type_that_it_mentions_can_be_imported():
    lines = [*names()]
    importable = {line.rpartition(" ")[2] for line in lines if " is <" in line}
    assert not {line for line in lines if re.fullmatch(r"<\w+>", line)} - importable


def test_every_setting_is_in_the_manual():
    (page,) = Path(__file__).parents[1].glob("docs/**/settings.md")
    assert set(re.findall(r"^\| `(FORKBACK_\w+)`", page.read_text(), re.MULTILINE)) == variables()


if __name__ == "__main__":
    print("\n".join(surface()))
