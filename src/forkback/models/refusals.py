"""Finding the one thing for which a server refused a request, so that the rest can be sent.

Whatever is in a conversation is sent again with each request. Without this, one bad image or tool
would end its branch.
"""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from forkback.models._digest import digest
from forkback.models.ceilings import Ceiling, attachments
from forkback.models.prefix import Outgoing
from forkback.models.protocol import ToolSchema
from forkback.models.repairs import ADJACENT_TURNS
from forkback.trace.messages import Attachment, Document, Image, Message, Opaque

Probe = Callable[[Sequence[Attachment]], Awaitable[bool]]
"""Says whether the server refuses a request that has only these attachments."""

_OPTIONAL_FIELDS = ("prompt_cache_key", "prompt_cache_options", "stream_options")
_TOOL_BY_PLACE = re.compile(r"(?:function_?declarations|tools)[.\[](\d+)", re.IGNORECASE)
_TOOL_LIMIT = re.compile(
    r"tools.{0,80}maximum (?:length|is|number of items is) (\d+)|(\d+) function d"
)
_ROLES = re.compile(r"alternate|unexpected role|successive user", re.IGNORECASE)
_THINKING = re.compile(r"signature|encrypted.content|thinking.{0,40}block", re.IGNORECASE)
_EITHER = r"multi-?modal|\bmedia\b|content\S*.type|message format|binary ?content"
_ATTACHMENTS = {
    Image: rf"image|\bvision|{_EITHER}",
    Document: rf"pdf|documents?\b|\bfile(?![a-z])|{_EITHER}",
}
_TOO_MANY = re.compile(
    r"too many|too much|at most [1-9]|maximum of \d+ im|number of|more than \d+ doc", re.IGNORECASE
)
_TOO_MANY_BYTES = re.compile(
    r"(HTTP|code:|Error:|response) 413\b|payload size exceeds|message larger than max",
    re.IGNORECASE,
)
_TOO_MANY_TOKENS = re.compile(
    r"exceed\w*[ _]\D{0,30}context|context[ _](length|window)|(prompt|input) is too long"
    r"|too many tokens|maximum prompt length",
    re.IGNORECASE,
)
_HEAVY = 500_000
"""Attachments of fewer bytes than this are not what makes a request too large."""
_HEAVY_ON_BEDROCK = 14_000_000
"""Its limit is 20 MB as base64, and it reports that as if the window were full."""


class Refusal(NamedTuple):
    words: str
    """All that the server said."""
    cause: str
    """The same in one line, for the user."""
    is_overflow: bool = False


class Omission(NamedTuple):
    left_out: frozenset[str] = frozenset()
    """The names of optional fields, or the digests of tools and of parts of messages."""
    what: str = ""
    """What the user is told was left out. It is empty if nothing of value was."""
    ceiling: Ceiling | None = None


def tells_of_overflow(words: str) -> bool:
    """The libraries know the large providers' wording. This covers llama.cpp and the like too."""
    return bool(_TOO_MANY_TOKENS.search(words) or _TOO_MANY_BYTES.search(words))


async def find_omission(refusal: Refusal, outgoing: Outgoing, probe: Probe) -> Omission | None:
    """What to leave out of the next attempt, if the refusal points to anything."""
    words, messages = refusal.words, outgoing.request.messages
    if refusal.is_overflow:
        least = _HEAVY if _TOO_MANY_BYTES.search(words) else _HEAVY_ON_BEDROCK
        return _fewer(Ceiling(in_bytes=True), outgoing, least)
    if fields := {name for name in _OPTIONAL_FIELDS if name in words} - outgoing.left_out:
        return Omission(frozenset(fields))
    if _ROLES.search(words) and ADJACENT_TURNS not in outgoing.left_out:
        return Omission(frozenset([ADJACENT_TURNS]))
    if tools := _refused_tools(words, outgoing):
        names = ", ".join(tool.name for tool in tools)
        return _omit(tools, f"the tool {names}" if len(tools) == 1 else f"the tools {names}")
    # Only the account that a signature was made for can verify it.
    if _THINKING.search(words) and (thoughts := _sent(messages, Opaque, outgoing)):
        return _omit(thoughts, "the earlier thinking")
    kinds = tuple(kind for kind, hints in _ATTACHMENTS.items() if re.search(hints, words, re.I))
    if _TOO_MANY.search(words):
        return _fewer(Ceiling(images=Image in kinds, documents=Document in kinds), outgoing)
    if attached := _sent(messages, kinds, outgoing):
        faulty = await _at_fault(_sent(outgoing.new, kinds, outgoing), probe)
        # If no new one is at fault by itself, then the oldest matter least.
        return _omit_files(faulty or attached[: (len(attached) + 1) // 2], attached)
    return None


def _fewer(measure: Ceiling, outgoing: Outgoing, least: int = 1) -> Omission | None:
    """Set a ceiling just under what was refused, unless one attachment is too much by itself."""
    sent = attachments(outgoing.request.messages, outgoing.left_out)
    files = [part for part in sent if measure.weight(part)]
    if (total := sum(map(measure.weight, files))) < least:
        return None
    if len(files) == 1:
        return _omit_files(files, files)
    return Omission(ceiling=replace(measure, most=total - 1))


def _refused_tools(refusal: str, outgoing: Outgoing) -> list[ToolSchema]:
    tools = outgoing.toolset.offered
    if limit := _TOOL_LIMIT.search(refusal):
        return tools[int(limit[1] or limit[2]) :]
    if not re.search(r"schema|parameters|\$ref", refusal, re.IGNORECASE):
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


def _omit_files(refused: Sequence[Attachment], attached: Sequence[Attachment]) -> Omission:
    names = " and ".join(sorted({f"{type(part).__name__.lower()}s" for part in attached}))
    return _omit(refused, f"{len(refused)} of {len(attached)} {names}")


def one_line(said: str) -> str:
    words = "".join(char if char.isprintable() else " " for char in said[:2000]).split()
    return " ".join(words)[:300].rstrip(".")
