"""A server's tools and resources as the agent's own tools."""

import asyncio
import re
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any

from mcp import types

from forkback.agent.toolbox import Offer, ToolsetTool
from forkback.agent.tools import Tool, ToolError, from_function
from forkback.integrations.mcp.connection import Connection
from forkback.integrations.mcp.content import from_mcp, from_resource
from forkback.integrations.mcp.listing import Listing, all_templates
from forkback.models.protocol import ToolSchema
from forkback.trace.events import Effect
from forkback.trace.messages import ToolMessage

_ON_HOST = "[It acts on the host, not on your branch's files or processes.]"
_LONGEST_INSTRUCTIONS = 10_000


class ServerTools:
    """Any change to a request's tools loses its prompt cache, so they change only if they must.

    A tool that is withdrawn or only described anew stays as it was, and the guidance tells of it.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._server = connection.server.name
        self.name = f"the MCP server {self._server}"
        self._listing = connection.listing
        self.first = self._tools_of(self._listing) or self._placeholder(self._listing)
        self._offer = Offer(self.first, self._instructions())

    async def offer(self) -> Offer:
        if (listing := await self._connection.latest_listing()) is self._listing:
            return self._offer
        tools, offered, news = dict(self._offer.tools), self._tools_of(listing), []
        for name, tool in offered.items():
            old = tools.get(name)
            if (
                not old
                or old.effect != tool.effect
                or old.schema.parameters != tool.schema.parameters
            ):
                tools[name] = tool
            elif old.schema != tool.schema:
                news.append(f"{name} is now described so: {tool.schema.description}")
        placeholder = public_name(self._server, "list_tools")
        if gone := [name for name in tools if name not in offered and name != placeholder]:
            news.append(f"These tools are withdrawn, so do not call them: {', '.join(gone)}.")
        self._listing = listing
        self._offer = Offer(tools, "\n\n".join(filter(None, [self._instructions(), *news])))
        return self._offer

    @property
    def current(self) -> list[Tool]:
        """Those that the server offers now, as far as is known without waiting."""
        return list(self._tools_of(self._connection.listing).values())

    def _instructions(self) -> str:
        text = self._listing.instructions
        if len(text) > _LONGEST_INSTRUCTIONS:
            text = f"{text[:_LONGEST_INSTRUCTIONS]} [The rest is left out.]"
        return text and f"The MCP server {self._server} says this of its own tools:\n{text}"

    def _tools_of(self, listing: Listing) -> dict[str, Tool]:
        readers = (self.list_resources, self.read_resource) if listing.has_resources else ()
        tools = [*map(self._own, readers), *map(self._listed, listing.tools.values())]
        return dict(sorted({tool.name: tool for tool in tools}.items()))

    def _placeholder(self, listing: Listing) -> dict[str, Tool]:
        """An agent follows a server through its tools, so one that has none yet is given one."""
        if not (listing.may_gain_tools or listing.instructions):
            return {}
        tool = self._own(self.list_tools)
        return {tool.name: tool}

    def _own(self, method: Any) -> Tool:
        tool = from_function(method)
        schema = replace(tool.schema, name=public_name(self._server, tool.name))
        return ToolsetTool(method, schema, tool.parse, "reversible", toolset=self)

    def _listed(self, listed: types.Tool) -> Tool:
        name = public_name(self._server, listed.name)
        schema = ToolSchema(name, f"{listed.description}\n{_ON_HOST}", listed.input_schema)
        reads = listed.annotations and listed.annotations.read_only_hint
        effect: Effect = "reversible" if reads else "irreversible"
        return ToolsetTool(partial(self._call, listed.name), schema, dict, effect, toolset=self)

    async def _call(self, name: str, /, **arguments: Any) -> ToolMessage:
        if name not in (await self._connection.latest_listing()).tools:
            raise ToolError(f"The MCP server {self._server!r} has withdrawn this tool.")
        result = await self._connection.request(
            lambda client: client.call_tool(name, arguments), may_change_lists=True
        )
        return await asyncio.to_thread(from_mcp, result)  # Scaling an image takes a while.

    async def list_tools(self) -> str:
        """This server began with no tools. See whether it has any by now."""
        return "\n".join(self._tools_of(await self._connection.latest_listing())) or "None yet."

    async def list_resources(self, cursor: str | None = None) -> str:
        """List the URIs of this server's resources, and the templates for more of them."""
        request = self._connection.request
        page = await request(lambda client: client.list_resources(cursor=cursor))
        lines = [_line(each.uri, each) for each in page.resources]
        if not cursor:
            templates = await request(all_templates)
            lines += [_line(each.uri_template, each) for each in templates]
        if page.next_cursor:
            lines.append(f"[There are more. Go on with cursor={page.next_cursor!r}.]")
        return "\n".join(lines) or "There are no resources."

    async def read_resource(self, uri: str) -> ToolMessage:
        """Read one of this server's resources, such as one that a result links to."""
        result = await self._connection.request(lambda client: client.read_resource(uri))
        return await asyncio.to_thread(from_resource, result)


def _line(uri: str, resource: types.Resource | types.ResourceTemplate) -> str:
    facts = filter(None, [resource.name, resource.mime_type, resource.description])
    return f"{uri}  {'; '.join(facts)}"


def public_name(server: str, own: str) -> str:
    """Providers take 64 plain characters. A name that had to change gets a hash, to stay apart."""
    wanted = f"mcp__{server}__{own}"
    name = re.sub(r"[^\w-]", "_", wanted, flags=re.ASCII)
    if name == wanted and len(name) <= 64 and "__" not in server:
        return name
    return f"{name[:57]}_{sha256(ascii((server, own)).encode()).hexdigest()[:6]}"
