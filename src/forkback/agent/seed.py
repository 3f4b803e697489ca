"""What a run can be given before its prompt: earlier messages, files and state."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from forkback.agent.calls import as_result
from forkback.agent.runtime import Runtime
from forkback.agent.tools import ToolError
from forkback.backends import operations
from forkback.backends.composite import backend_at, goes_with_the_branch
from forkback.errors import UsageError
from forkback.notices import as_text
from forkback.threads import to_the_end
from forkback.trace.messages import AssistantMessage, Message, ToolCall, ToolMessage

_NO_RESULT = "The history that this conversation began with has no result for this call."


@dataclass(frozen=True)
class Seed:
    history: tuple[Message, ...] = ()
    files: Mapping[str, bytes | None] = field(default_factory=dict)
    """None deletes a file."""
    state: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def checked(
        cls,
        history: Sequence[Message] | None,
        files: Mapping[str, str | bytes | None] | None,
        state: Mapping[str, Any] | None,
    ) -> Self:
        for what, given in ("files", files), ("state", state):
            if not isinstance(given or {}, Mapping) or not all(
                isinstance(key, str) for key in given or ()
            ):
                raise UsageError(f"{what}= takes a dict with strings as keys, not {given!r:.80}.")
        contents = {path: _content(path, data) for path, data in (files or {}).items()}
        return cls(tuple(_paired(_stored_form(history or ()))), contents, state or {})

    async def write(self, runtime: Runtime[Any]) -> None:
        """Add the files and the state to the runtime's step."""
        for path in self.files:
            absolute = operations.locate(runtime.files, path)
            backend = backend_at(runtime.run.backend, absolute)
            if not goes_with_the_branch(backend):
                raise UsageError(
                    f"files= would write {absolute} to a {type(backend).__name__}, which other "
                    "conversations share. Write it there yourself, or use a StateBackend."
                )
        runtime.update(**self.state)
        for path, data in self.files.items():
            if data is None:
                await to_the_end(operations.delete, runtime.files, path)
            else:
                await to_the_end(operations.write_bytes, runtime.files, path, data)


def _content(path: str, data: object) -> bytes | None:
    if not isinstance(data, str | bytes | None):
        raise UsageError(f"files[{path!r}] is a string or bytes, not {data!r:.80}.")
    return data.encode(errors="replace") if isinstance(data, str) else data


def _stored_form(history: Sequence[Message]) -> list[Message]:
    """The round trip refuses whatever could be written now but never read again."""
    try:
        encoded = msgspec.msgpack.encode(history, enc_hook=as_text)
        return msgspec.msgpack.decode(encoded, type=list[Message])
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(
            "history= takes a list like `result.messages`, of the types in "
            f"forkback.trace.messages: {error}."
        ) from None


def _paired(history: Sequence[Message]) -> Iterator[Message]:
    """The messages with a result for every call, as providers refuse a call that has none."""
    unanswered: dict[str, ToolCall] = {}
    for number, message in enumerate(history, 1):
        if not isinstance(message, ToolMessage):
            yield from (as_result(call, ToolError(_NO_RESULT)) for call in unanswered.values())
            calls = message.tool_calls if isinstance(message, AssistantMessage) else []
            unanswered = {call.id: call for call in calls}
            yield message
        elif call := unanswered.pop(message.call_id, None):
            yield as_result(call, message)
        else:
            raise UsageError(
                f"Message {number} of the history is a result for {message.call_id!r}, but the "
                "turn before it has no such call. Leave it out, or add the call."
            )
    yield from (as_result(call, ToolError(_NO_RESULT)) for call in unanswered.values())
