"""What an agent's hook sends. Any command in the sandbox can send the same, so it is only text."""

import json
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from forkback.trace.wrapped import Called, Prompted, Replied, Wrapped

_LONGEST_TEXT = 200_000
_LONGEST_NUMBER = 18
_NEWS = "<task-notification>"
"""Claude Code tells its model that a background command has ended, as if in a prompt."""


class Hook(Struct, frozen=True):
    hook_event_name: str
    transcript_path: str | None = None
    prompt_id: str | None = None
    turn_id: str | None = None
    agent_id: str | None = None
    """It is set when a subagent caused the hook."""
    prompt: str = ""
    tool_use_id: str = ""
    tool_name: str = ""
    tool_input: Any = None
    tool_response: Any = None
    error: str | None = None
    last_assistant_message: str | None = None

    @property
    def starts_background_command(self) -> bool:
        return isinstance(self.tool_input, dict) and bool(self.tool_input.get("run_in_background"))

    def step(self, agent: str) -> Wrapped | None:
        """The step that it reports, if any."""
        turn = self.prompt_id or self.turn_id or ""
        match self.hook_event_name:
            case "UserPromptSubmit" if not (self.agent_id or self.prompt.startswith(_NEWS)):
                return Prompted(agent=agent, turn=turn, text=shortened(self.prompt))
            case "Stop" if not self.agent_id:
                text = shortened(self.last_assistant_message or "")
                return Replied(agent=agent, turn=turn, text=text)
            case "PostToolUse" | "PostToolUseFailure":
                given = self.tool_input
                return Called(
                    agent=agent,
                    turn=turn,
                    call_id=self.tool_use_id,
                    name=self.tool_name,
                    args=given if isinstance(given, dict) else {"input": given},
                    result=shortened(self.error or _as_text(self.tool_response)),
                    is_error=self.error is not None,
                    by_subagent=bool(self.agent_id),
                )
        return None


def read_hook(text: str) -> Hook | None:
    with suppress(msgspec.ValidationError):
        return msgspec.convert(read_object(text), Hook)
    return None


def read_object(text: str) -> dict[str, Any]:
    """A JSON object in a form that a commit can hold, or else an empty one."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text, parse_int=_number)
        if "\\ud" in text or "\\uD" in text:  # JavaScript cuts strings between surrogates.
            value = json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
        if isinstance(value, dict):
            return value
    return {}


def shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"


def _number(digits: str) -> int | str:
    return int(digits) if len(digits) <= _LONGEST_NUMBER else digits


def _as_text(response: object) -> str:
    if isinstance(response, dict) and "stdout" in response:
        return "\n".join(str(response[name]) for name in ("stdout", "stderr") if response.get(name))
    return response if isinstance(response, str) else json.dumps(response, ensure_ascii=False)
