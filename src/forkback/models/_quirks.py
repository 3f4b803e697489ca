"""Mending the streams of servers that only nearly speak OpenAI's formats."""

import json
from dataclasses import dataclass
from typing import Any


def with_item_id(line: bytes) -> bytes:
    """llama.cpp's Responses stream gives a tool call no id, and its arguments would be lost."""
    if not line.startswith(b"data:") or b'"response.output_item.' not in line:
        return line
    event = json.loads(line.removeprefix(b"data:"))
    if "call_id" in (item := event.get("item") or {}):
        item.setdefault("id", item["call_id"])
    return b"data: " + json.dumps(event).encode()


@dataclass
class _Call:
    place: int
    index: int | None
    """What the server numbered it."""
    id: str | None
    name: str = ""
    arguments: str = ""


class ChatStream:
    """Gives each call of a Chat Completions stream an index of its own, and its name only once.

    Some servers put every call at index 0 or give no index. Some repeat the name in each piece,
    and some send the arguments as an object.
    """

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self.is_done = False
        """Whether the server has said that the stream is over."""

    def mend(self, line: bytes) -> bytes:
        if not line.startswith(b"data:"):
            return line
        data = line.removeprefix(b"data:").strip()
        self.is_done |= data == b"[DONE]"
        if b'"tool_calls"' not in data:
            return line
        chunk = json.loads(data)
        for choice in chunk.get("choices") or ():
            for piece in (choice.get("delta") or {}).get("tool_calls") or ():
                self._mend_piece(piece)
        return b"data: " + json.dumps(chunk).encode()

    def _mend_piece(self, piece: dict[str, Any]) -> None:
        function = piece["function"] = piece.get("function") or {}
        name, arguments = function.get("name") or "", function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json.dumps(arguments)
        call = self._continued(piece.get("index"), piece.get("id"), name, arguments)
        if call is None:
            call = _Call(len(self._calls), piece.get("index"), piece.get("id"))
            self._calls.append(call)
        elif name == call.name:
            name = ""
        call.id = call.id or piece.get("id")
        call.name += name
        call.arguments += arguments
        piece.update(index=call.place, id=call.id or None)
        function.update(name=name if call.name else None, arguments=arguments)

    def _continued(
        self, index: int | None, call_id: str | None, name: str, arguments: str
    ) -> _Call | None:
        """The call that a piece belongs to, or None if it starts one."""
        at_index = [call for call in self._calls if call.index == index]
        same_id = [call for call in at_index if call_id and call.id == call_id]
        if not at_index:
            return None
        call = (same_id or at_index)[-1]
        if not name:
            return call
        has_new_id = call_id and call.id and not same_id
        starts_afresh = (arguments or name != call.name) and _is_whole(call.arguments)
        return None if has_new_id or starts_afresh else call


def _is_whole(arguments: str) -> bool:
    try:
        return arguments.rstrip().endswith("}") and json.loads(arguments) is not None
    except ValueError:
        return False
