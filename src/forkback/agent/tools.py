"""Python functions as tools."""

import inspect
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints, overload

import msgspec
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from forkback.agent.runtime import ToolRuntime
from forkback.errors import ForkbackError, UsageError
from forkback.models.protocol import ToolSchema
from forkback.trace.events import Effect, Undo

Order = Literal["free", "plans", "reads", "writes", "delegates"]
"""What a call does, which decides the earlier calls of its turn that it waits for."""

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class ToolError(ForkbackError):
    """A call failed, and the message is all that the model needs to be told."""


class FaultyToolError(UsageError):
    """A tool is written in a way that no model can work around, so the run ends after its call."""


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any]
    schema: ToolSchema
    parse: Callable[[Any], dict[str, Any]] = field(repr=False)
    """From the model's arguments to the function's."""
    effect: Effect = "irreversible"
    undo: Callable[..., object] | None = None
    runtime_parameter: str | None = None
    order: Order = "free"
    needs: Literal["nothing", "shell", "sandbox"] = "nothing"

    @property
    def name(self) -> str:
        return self.schema.name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def undo_record(self, arguments: Mapping[str, Any], result: object) -> Undo | None:
        """Record the call that would undo this one. It gets only the arguments that it names."""
        if self.undo is None:
            return None
        parameters = inspect.signature(self.undo).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        wanted = {
            name: value
            for name, value in {"result": result, **arguments}.items()
            if name in parameters or (takes_all and name in arguments)
        }
        path = f"{self.undo.__module__}:{self.undo.__qualname__}"
        try:
            record = Undo(path, to_jsonable_python(wanted, fallback=str))
            msgspec.msgpack.encode(record)
        except Exception as error:  # The call has happened, so its outcome must not be lost.
            cause = f"what {path} would get is not JSON ({error})"
            warnings.warn(f"This call of {self.name} cannot be undone: {cause}.", stacklevel=1)
            return None
        return record


@overload
def tool(function: Callable[..., Any], /) -> Tool: ...
@overload
def tool(
    *,
    name: str | None = None,
    effect: Effect | None = None,
    undo: Callable[..., object] | None = None,
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    effect: Effect | None = None,
    undo: Callable[..., object] | None = None,
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Declare a tool's name or effect. It is compensable with `undo`, else irreversible."""
    effect = effect or ("compensable" if undo else "irreversible")
    if effect not in get_args(Effect):
        raise UsageError(f"Unknown effect {effect!r}. Use one of: {', '.join(get_args(Effect))}.")
    if (effect == "compensable") != (undo is not None):
        raise UsageError("A compensable tool needs undo=, and no other kind takes it.")
    if undo and not _importable(undo):
        raise UsageError(
            f"The undo function {undo!r} must be a blocking function at the top level of a module, "
            "so that another process can import it."
        )
    make = partial(from_function, name=name, effect=effect, undo=undo)
    return make if function is None else make(function)


def built_in(order: Order, **options: Any) -> Callable[[Callable[..., Any]], Tool]:
    """Declare a built-in tool. It counts as reversible, unless its backend reports an effect."""
    return partial(from_function, effect="reversible", order=order, **options)


def split_tools(given: Sequence[object]) -> tuple[list[Tool], list[object]]:
    """The tools that run here, and the dicts that name those which the model's provider runs."""
    own = [as_tool(each) for each in given if not isinstance(each, Mapping)]
    return own, [each for each in given if isinstance(each, Mapping)]


def as_tool(candidate: object) -> Tool:
    return candidate if isinstance(candidate, Tool) else from_function(candidate)


def from_function(function: Any, name: str | None = None, **options: Any) -> Tool:
    if not callable(function):
        raise UsageError(f"{function!r:.80} is not a tool. Pass a Python function.")
    plain = function.func if isinstance(function, partial) else function
    name = name or getattr(plain, "__name__", "")
    if not name or not _NAME.fullmatch(name):
        raise UsageError(
            f"{name or function!r} is not a valid tool name: use up to 64 ASCII letters, digits, "
            "'_' and '-'. Set another with tool(name=...)."
        )
    try:
        adapter, runtime_parameter = _arguments(function, plain)
        parameters = json_schema(adapter)
    except (PydanticUserError, NameError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"Cannot describe the parameters of the tool {name!r}: {cause}") from None
    schema = ToolSchema(name, inspect.getdoc(plain) or name, parameters)
    parse = partial(_validate, adapter)
    return Tool(function, schema, parse, runtime_parameter=runtime_parameter, **options)


def _validate(adapter: TypeAdapter[Any], arguments: object) -> Any:
    try:
        return adapter.validate_python(arguments)
    except ValidationError as error:
        raise ToolError(f"Invalid arguments. {list_faults(error)}") from None


def list_faults(error: ValidationError) -> str:
    faults = ((".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()[:10])
    return " ".join(f"{place}: {cause}." if place else f"{cause}." for place, cause in faults)


def json_schema(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    schema = adapter.json_schema(schema_generator=_WithoutTitles)
    schema.pop("title", None)
    return schema


class _WithoutTitles(GenerateJsonSchema):
    """Leave out titles, which only repeat the names and would cost tokens in every request."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _arguments(function: Any, plain: Any) -> tuple[TypeAdapter[Any], str | None]:
    """What the model must send, and the parameter that takes the runtime instead."""
    annotated = plain if inspect.isroutine(plain) else type(plain).__call__
    hints = get_type_hints(annotated, include_extras=True)
    bound = function.keywords if isinstance(function, partial) else {}
    fields: dict[str, Any] = {}
    runtime_parameter = None
    config = ConfigDict(extra="forbid")
    for name, parameter in inspect.signature(function).parameters.items():
        hint, default = hints.get(name, Any), parameter.default
        if any((get_origin(each) or each) is ToolRuntime for each in (hint, *get_args(hint))):
            runtime_parameter = name
        elif parameter.kind is parameter.VAR_KEYWORD:
            config["extra"] = "allow"
        elif parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"{name} is positional-only, and a model passes arguments by name.")
        elif parameter.kind is parameter.VAR_POSITIONAL or name in bound:
            continue
        elif default is parameter.empty:
            fields[name] = hint
        else:
            info = default if isinstance(default, FieldInfo) else Field(default=default)
            fields[name] = Annotated[hint, info]
    shape = TypedDict("Arguments", fields)  # type: ignore[misc]
    return TypeAdapter(with_config(config)(shape)), runtime_parameter


def _importable(function: Callable[..., object]) -> bool:
    return (
        inspect.isroutine(function)
        and not inspect.ismethod(function)
        and not inspect.iscoroutinefunction(function)
        and "<" not in function.__qualname__
        and function.__module__ in sys.modules
    )
