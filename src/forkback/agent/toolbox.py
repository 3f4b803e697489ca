"""The tools of one run, which may change as it goes on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from forkback.agent.tools import Tool
from forkback.trace.events import Effect


class Offer(NamedTuple):
    tools: Mapping[str, Tool]
    """Every tool so far, in the order of their arrival."""
    guidance: str


class Toolset(Protocol):
    """Tools that come from one place, such as an MCP server, which may change them in a run."""

    name: str
    first: dict[str, Tool]
    """The tools that it began with, which are those that an agent is given."""

    async def offer(self) -> Offer: ...


@dataclass(frozen=True, kw_only=True)
class ToolsetTool(Tool):
    toolset: Toolset = field(repr=False)


def toolset_of(tool: Tool) -> Toolset | None:
    return tool.toolset if isinstance(tool, ToolsetTool) else None


class Toolbox:
    """The tools that the agent was given, kept up to date with the toolsets that they came from."""

    def __init__(self, given: Mapping[str, Tool]) -> None:
        self._given = given
        self.toolsets = [*dict.fromkeys(filter(None, map(toolset_of, given.values())))]
        self.tools = dict(given)
        self.schemas = tuple(tool.schema for tool in given.values())
        self.guidance: dict[str, str] = {}
        """What each toolset adds to the prompt, under its name."""

    async def refresh(self) -> bool:
        """Take up what the toolsets offer now, and say whether the model must be told."""
        before = self.schemas, self.guidance
        tools, guidance = dict(self._given), {}
        for toolset in self.toolsets:
            offer = await toolset.offer()
            # An agent that was given only a choice of a toolset's tools must not gain others.
            has_all = toolset.first.keys() <= self._given.keys()
            for name, tool in offer.tools.items():
                given = self._given.get(name)
                is_ours = toolset_of(given) is toolset if given else has_all
                if is_ours and tool is not toolset.first.get(name):
                    tools[name] = tool
            if offer.guidance:
                guidance[toolset.name] = offer.guidance
        self.tools, self.guidance = tools, guidance
        self.schemas = tuple(tool.schema for tool in tools.values())
        return (self.schemas, guidance) != before

    @property
    def unforeseen(self) -> dict[str, Effect]:
        """The effects that the agent's maker could not know of, by the names of their tools."""
        return {
            name: tool.effect
            for name, tool in self.tools.items()
            if name not in self._given or tool.effect != self._given[name].effect
        }
