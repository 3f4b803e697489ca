"""Making sure that whatever a model replies can be stored and answered."""

import json

import msgspec
from msgspec.structs import replace

from forkback.agent.transcript import storable
from forkback.errors import UsageError
from forkback.models.protocol import ModelError, ModelRequest
from forkback.trace.messages import AssistantMessage, Text, ToolCall

MAX_FOLLOW_UPS = 2
"""How often in a row a model is asked to go on, before its run ends with an error."""
_WAS_EMPTY = "Your reply was empty. Carry on with the task, or give your final answer."
_WAS_CUT = (
    "Your reply reached the limit on its length. Continue from exactly where it stopped, with no "
    "preamble. If you were still thinking, think less."
)


def follow_up(reply: AssistantMessage) -> str | None:
    """What to tell a model whose reply neither calls a tool nor is a whole answer."""
    if reply.tool_calls:
        return None
    if reply.truncated:
        return _WAS_CUT
    return None if reply.text.strip() else _WAS_EMPTY


def no_answer(model: str, last: AssistantMessage) -> ModelError:
    times = f"{MAX_FOLLOW_UPS + 1} times in a row"
    if last.truncated:
        return ModelError(f"{model} was cut off at its limit on length {times}. Raise max_tokens.")
    return ModelError(f"{model} gave an empty reply {times}. Reword it, or use another model.")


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
            # Arguments that were cut short can still be valid, as when none had begun.
            if reply.truncated and index == len(parts) - 1 and isinstance(part.args, dict):
                part = replace(part, args=json.dumps(part.args, default=repr))
            seen.add(part.id)
            parts[index] = part
    return reply if tuple(parts) == reply.parts else replace(reply, parts=tuple(parts))


def _fits(part: Text | ToolCall) -> bool:
    try:
        msgspec.msgpack.encode(part)
    except (ValueError, OverflowError, RecursionError):
        return False
    return True
