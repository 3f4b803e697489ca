"""A model that plays a script, for tests and demonstrations."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from forkback.errors import UsageError
from forkback.models.protocol import ModelError, ModelRequest
from forkback.trace.messages import AssistantMessage, Message, Text, ToolCall

Turn = Mapping[str, Any]
_SHAPE = '{"text": "...", "tool_calls": [{"name": "...", "args": {...}}]}'


class _Call(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    args: dict[str, Any] | str = {}


class _Turn(msgspec.Struct, forbid_unknown_fields=True):
    text: str | None = None
    tool_calls: list[_Call] = []


class ScriptedModel:
    """Plays turn N when the branch has had N model turns, so a fork carries on from its own place.

    `turns` is a list of `{"text": ..., "tool_calls": [{"name": ..., "args": {...}}]}`, either key
    optional, or a function from the messages so far to one such turn.
    """

    def __init__(
        self,
        turns: Sequence[Turn] | Callable[[Sequence[Message]], Turn],
        *,
        context_window: int | None = None,
    ) -> None:
        self.name = "script"
        self.context_window = context_window
        self._script: list[_Turn] | Callable[[Sequence[Message]], Turn]
        if callable(turns):
            self._script = turns
        elif isinstance(turns, list | tuple):
            self._script = [_checked(turn, number) for number, turn in enumerate(turns)]
        else:
            raise UsageError(f"A script is a list of turns, each like {_SHAPE}.")

    async def respond(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AssistantMessage:
        turn = self._turn(request)
        parts: list[Text | ToolCall] = [
            ToolCall(f"call_{request.turn}_{index}", call.name, call.args)
            for index, call in enumerate(turn.tool_calls)
        ]
        if turn.text:
            on_text(turn.text)
            parts.insert(0, Text(turn.text))
        return AssistantMessage(tuple(parts), self.name)

    def _turn(self, request: ModelRequest) -> _Turn:
        if callable(self._script):
            return _checked(self._script(request.messages), request.turn)
        if request.turn >= len(self._script):
            raise ModelError(
                f"The script has no turn {request.turn + 1}: it ends after {len(self._script)}. "
                "Add a turn, or end the script with one that calls no tool."
            )
        return self._script[request.turn]


def load_script(file: str) -> ScriptedModel:
    """The model for `script:FILE.json`."""
    import json  # Unlike msgspec, it detects a BOM and UTF-16.

    path = Path(file).expanduser().absolute()
    try:
        model = ScriptedModel(json.loads(path.read_bytes()))
    except OSError as error:
        raise UsageError(f"Cannot read the script {file}: {error.strerror}.") from None
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The script {file} is not valid JSON: {error}.") from None
    model.name = f"script:{path}"
    return model


def _checked(turn: object, number: int) -> _Turn:
    try:
        return msgspec.convert(turn, _Turn)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"Turn {number + 1} of the script is malformed: {error}. A turn looks like {_SHAPE}."
        ) from None
