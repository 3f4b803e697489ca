"""Tools that the provider runs on its own side, such as web search."""

import re
from collections.abc import Mapping
from dataclasses import fields

from pydantic_ai.native_tools import NATIVE_TOOL_TYPES, AbstractNativeTool

from forkback.errors import UsageError

_KINDS = ("web_search", "web_fetch", "code_execution", "file_search", "mcp_server", "x_search")
"""The library's other kinds need the caller to act, or give files that a message cannot hold."""
_VENDORS_NAMES = {
    "google_search": "web_search",
    "url_context": "web_fetch",
    "code_interpreter": "code_execution",
}
_VERSION = re.compile(r"(_preview)?(_[\d_]+)?$")


def as_native_tool(given: object) -> AbstractNativeTool:
    """Take a kind's name, the library's own object, or a dict as a provider's API has it."""
    if isinstance(given, AbstractNativeTool) and given.kind in _KINDS:
        return given
    name, options = given, {}
    if isinstance(given, Mapping) and "type" in given:
        name, options = given["type"], dict(given)
    elif isinstance(given, Mapping) and len(given) == 1:  # Gemini's form is {name: options}.
        ((name, inner),) = given.items()
        options = dict(inner) if isinstance(inner, Mapping) else {}
    kind = _VERSION.sub("", name, count=1) if isinstance(name, str) else ""
    if (kind := _VENDORS_NAMES.get(kind, kind)) not in _KINDS:
        raise UsageError(
            f"{given!r:.80} is no tool that a provider runs. Use one of {', '.join(_KINDS)}, "
            "or pass a Python function."
        )
    for implied in "type", "name", "container":
        options.pop(implied, None)
    try:
        return NATIVE_TOOL_TYPES[kind](**options)
    except TypeError:
        known = ", ".join(each.name for each in fields(NATIVE_TOOL_TYPES[kind]))
        raise UsageError(f"{given!r:.80} has the wrong options. {kind} takes: {known}.") from None
