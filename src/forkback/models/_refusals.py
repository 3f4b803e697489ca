"""Finding the one thing for which a server refused a request, so that the rest can be sent.

Whatever is in a conversation is sent again with each request. Without this, one bad image or tool
would end its branch.
"""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, NamedTuple

from forkback.models._digest import digest
from forkback.models._prefix import Outgoing
from forkback.models.protocol import ToolSchema
from forkback.models.repairs import ADJACENT_TURNS
from forkback.trace.messages import Attachment, Document, Image, Message, Opaque

Probe = Callable[[Sequence[Attachment]], Awaitable[bool]]
"""Says whether the server refuses a request that has only these attachments."""

_OPTIONAL_FIELDS = ("prompt_cache_key", "prompt_cache_options", "stream_options")
_TOOL_BY_PLACE = re.compile(r"(?:function_?declarations|tools)[.\[](\d+)", re.IGNORECASE)
_TOOL_LIMIT = re.compile(
    r"tools.{0,80}maximum (?:length|number of items is) (\d+)|(\d+) function d"
)
_ROLES = re.compile(r"alternate|unexpected role|successive user", re.IGNORECASE)
_THINKING = re.compile(r"signature|encrypted.content|thinking.{0,40}block", re.IGNORECASE)
_EITHER = r"multi-?modal|\bmedia\b|content\S*.type|message format"
_ATTACHMENTS = {
    Image: rf"image|\bvision|{_EITHER}",
    Document: rf"pdf|documents?\b|\bfile(?![a-z])|{_EITHER}",
}
_TOO_MANY = re.compile(r"too many|too much|at most \d|maximum of \d+ im|number of", re.IGNORECASE)


class Omission(NamedTuple):
    left_out: frozenset[str]
    """The names of optional fields, or the digests of tools and of parts of messages."""
    what: str = ""
    """What the user is told was left out. It is empty if nothing of value was."""


async def find_omission(refusal: str, outgoing: Outgoing, probe: Probe) -> Omission | None:
    """What to leave out of the next attempt, if the refusal points to anything."""
    if fields := {name for name in _OPTIONAL_FIELDS if name in refusal} - outgoing.left_out:
        return Omission(frozenset(fields))
    if _ROLES.search(refusal) and ADJACENT_TURNS not in outgoing.left_out:
        return Omission(frozenset([ADJACENT_TURNS]))
    if tools := _refused_tools(refusal, outgoing):
        names = ", ".join(tool.name for tool in tools)
        return _omit(tools, f"the tool {names}" if len(tools) == 1 else f"the tools {names}")
    messages = outgoing.request.messages
    # Only the account that a signature was made for can verify it.
    if _THINKING.search(refusal) and (thoughts := _sent(messages, Opaque, outgoing)):
        return _omit(thoughts, "the earlier thinking")
    kinds = tuple(kind for kind, words in _ATTACHMENTS.items() if re.search(words, refusal, re.I))
    if attached := _sent(messages, kinds, outgoing):
        suspects = [] if _TOO_MANY.search(refusal) else _sent(outgoing.new, kinds, outgoing)
        # If no one of them is at fault, then their number is, and the oldest matter least.
        refused = await _at_fault(suspects, probe) or attached[: (len(attached) + 1) // 2]
        names = " and ".join(sorted({f"{type(part).__name__.lower()}s" for part in attached}))
        return _omit(refused, f"{len(refused)} of {len(attached)} {names}")
    return None


def _refused_tools(refusal: str, outgoing: Outgoing) -> list[ToolSchema]:
    tools = outgoing.toolset.offered
    if limit := _TOOL_LIMIT.search(refusal):
        return tools[int(limit[1] or limit[2]) :]
    if not re.search("schema|parameters", refusal, re.IGNORECASE):
        return []
    for tool, shown in zip(tools, outgoing.toolset.schemas, strict=True):
        if re.search(rf"(function|tool)\W+{shown.name}(?![\w-])", refusal, re.IGNORECASE):
            return [tool]
    # Gemini's path goes through `tools[0]` first, so the last number is the tool's.
    places = _TOOL_BY_PLACE.findall(refusal.partition("\\n")[0])
    return tools[int(places[-1]) :][:1] if places else []


async def _at_fault(suspects: Sequence[Attachment], probe: Probe) -> list[Attachment]:
    """Bisect attachments that were refused together."""
    if len(suspects) < 2:
        return list(suspects)
    found = []
    for half in suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]:
        if await probe(half):
            found += await _at_fault(half, probe)
    return found


def _sent(messages: Iterable[Message], kind: Any, outgoing: Outgoing) -> list[Any]:
    """The distinct parts of one kind that have not been left out yet."""
    parts = {digest(p): p for message in messages for p in message.parts if isinstance(p, kind)}
    return [part for key, part in parts.items() if key not in outgoing.left_out]


def _omit(things: Iterable[object], what: str) -> Omission:
    return Omission(frozenset(map(digest, things)), what)
