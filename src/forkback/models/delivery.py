"""A recorded request as its provider got it, made again from the repairs that it went through.

Storing the repaired messages instead would repeat each of them in every later turn.
"""

import json
from typing import Self

import msgspec
from msgspec.structs import replace

from forkback.models._digest import digest
from forkback.models._schemas import Toolset
from forkback.models.ceilings import thinned
from forkback.models.history import Repair
from forkback.models.protocol import ModelRequest, ToolSchema
from forkback.models.repairs import Repairs
from forkback.trace.events import Record
from forkback.trace.messages import AssistantMessage, ToolCall


class Delivery(Record, frozen=True):
    """Enough to make a request again as its provider got it, and to check the result."""

    repairs: Repairs
    digest: str
    calls: tuple[ToolCall, ...] = ()
    """The answer's calls as the model spelled them, if that differs from the tools' own names."""
    schemas: str | None = None
    """The tools' parameters that pydantic-ai rewrote for this model, by name, as JSON.

    A stored turn has None if they are those of the turn before.
    """

    def pack(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        return msgspec.msgpack.decode(data, type=cls)


def opening_digest(repairs: Repairs, system: str, toolset: Toolset) -> str:
    """The digest of all that comes before the first message."""
    return digest(repairs.model + repairs.provider_tools, system, toolset.schemas)


def as_delivered(request: ModelRequest, delivery: Delivery) -> tuple[ModelRequest, bool]:
    """Return the repaired request, and whether it is the very one that was sent."""
    repairs = delivery.repairs
    request, _ = thinned(request, repairs.ceilings, repairs.left_out)
    toolset = Toolset(request.tools, repairs)
    opening = opening_digest(repairs, request.system, toolset)
    messages, digests = zip(*Repair(repairs, set()).after(opening, request.messages), strict=True)
    system = request.system if request.system.strip() else ""
    rewritten = json.loads(delivery.schemas or "{}")
    tools = tuple(
        ToolSchema(tool.name, tool.description, rewritten.get(tool.name, tool.parameters))
        for tool in toolset.schemas
    )
    return ModelRequest(system, messages, tools), digests[-1] == delivery.digest


def as_spelled(answer: AssistantMessage, delivery: Delivery) -> AssistantMessage:
    """The answer, with the names under which the model was shown its tools."""
    calls = iter(delivery.calls)
    parts = (next(calls, part) if isinstance(part, ToolCall) else part for part in answer.parts)
    return replace(answer, parts=tuple(parts))
