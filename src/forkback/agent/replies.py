"""Making sure that whatever a model replies can be stored and answered."""

import msgspec
from msgspec.structs import replace

from forkback.agent.transcript import storable
from forkback.errors import UsageError
from forkback.models.protocol import ModelRequest
from forkback.trace.messages import AssistantMessage, Text, ToolCall


def checked_reply(request: ModelRequest, reply: object) -> AssistantMessage:
    if not isinstance(reply, AssistantMessage):
        raise UsageError(
            f"A model call gave {reply!r:.80}, which is no AssistantMessage. A wrap_model_call "
            "function should return what its handler returns."
        )
    parts, seen = list(reply.parts), {""}
    for index, part in enumerate(parts):
        if isinstance(part, Text) and not _fits(part):
            parts[index] = Text(storable(part.text))
        elif isinstance(part, ToolCall):
            if part.id in seen:  # Some servers repeat an id, or send none.
                part = replace(part, id=f"call_{request.turn}_{index}_")
            if not _fits(part):  # With text for its arguments, the call will get an error.
                part = ToolCall(storable(part.id), storable(part.name), ascii(part.args))
            seen.add(part.id)
            parts[index] = part
    return reply if tuple(parts) == reply.parts else replace(reply, parts=tuple(parts))


def _fits(part: Text | ToolCall) -> bool:
    try:
        msgspec.msgpack.encode(part)
    except (ValueError, OverflowError, RecursionError):
        return False
    return True
