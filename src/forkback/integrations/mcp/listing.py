"""What a server says that it offers."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from mcp import Client, MCPError, types
from msgspec import Meta, Struct
from pydantic import ValidationError

_Page = TypeVar("_Page", bound=types.PaginatedResult)


@dataclass(frozen=True)
class Listing:
    instructions: str = ""
    tools: dict[str, types.Tool] = field(default_factory=dict)
    prompts: dict[str, types.Prompt] = field(default_factory=dict)
    has_resources: bool = False
    may_gain_tools: bool = False


async def fetch_listing(client: Client) -> Listing:
    """A server that cannot list its prompts or its resources still gives its tools."""
    can = client.server_capabilities
    tool_pages = await _pages(client.list_tools) if can.tools else []
    prompt_pages: list[types.ListPromptsResult] = []
    has_resources = False
    if can.prompts:
        with suppress(MCPError, ValidationError):
            prompt_pages = await _pages(client.list_prompts)
    if can.resources:
        with suppress(MCPError, ValidationError):
            first_page = await client.list_resources()
            has_resources = bool(first_page.resources or await all_templates(client))
    return Listing(
        (client.instructions or "").strip(),
        {tool.name: tool for page in tool_pages for tool in page.tools},
        {prompt.name: prompt for page in prompt_pages for prompt in page.prompts},
        has_resources,
        bool(can.tools and can.tools.list_changed),
    )


async def all_templates(client: Client) -> list[types.ResourceTemplate]:
    """Many servers with resources do not know the request for templates."""
    with suppress(MCPError):
        pages = await _pages(client.list_resource_templates)
        return [template for page in pages for template in page.resource_templates]
    return []


async def _pages(fetch: Callable[..., Awaitable[_Page]]) -> list[_Page]:
    pages = [await fetch()]
    while cursor := pages[-1].next_cursor:
        pages.append(await fetch(cursor=cursor))
    return pages


class _Schema(Struct):
    type: Literal["object"]
    properties: dict[str, dict[str, Any] | bool] = {}
    required: list[str] = []
    dialect: str = msgspec.field(default="", name="$schema")


class _Tool(Struct, rename="camel"):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    annotations: Any = None


def sound_tools(listed: list[Any], leave_out: Callable[[str], None]) -> list[dict[str, Any]]:
    """Screen a raw list of tools, as the SDK refuses all of it for a fault in one.

    Only the fields that Forkback uses are kept. With no output schema, the SDK also lets through
    a result that does not fit one, which is of more use to the model than an error.
    """
    kept = []
    for raw in listed:
        try:
            tool = msgspec.convert(raw, _Tool)
            given = {k: v for k, v in (tool.input_schema or {}).items() if not _is_unset(k, v)}
            schema = {"type": "object", "properties": {}, **given}
            msgspec.convert(schema, _Schema)
        except msgspec.ValidationError as error:
            name = raw.get("name") if isinstance(raw, dict) else raw
            leave_out(f"The tool {name!r:.80} is left out, as it is malformed: {error}.")
            continue
        reads = isinstance(tool.annotations, dict) and tool.annotations.get("readOnlyHint") is True
        kept.append(
            {
                "name": tool.name,
                "description": tool.description or tool.name,
                "inputSchema": schema,
                "annotations": {"readOnlyHint": reads},
            }
        )
    return kept


def _is_unset(key: str, value: object) -> bool:
    """Go writes an empty list or map as null, and PHP writes an empty map as a list."""
    return value is None or (key == "properties" and value == [])
