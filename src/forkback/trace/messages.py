"""What a model and its user say to each other, in Forkback's own stored types."""

from typing import Any

from forkback.notices import Notices
from forkback.trace.events import Record

__all__ = [
    "AssistantMessage",
    "Document",
    "Image",
    "Message",
    "Opaque",
    "Text",
    "Tokens",
    "ToolCall",
    "ToolMessage",
    "Usage",
    "UserMessage",
]


class Part(Record, frozen=True, tag_field="type"):
    """One block of a message."""


class Text(Part, frozen=True, tag="text"):
    text: str


class Image(Part, frozen=True, tag="image"):
    media_type: str
    data: bytes


class Document(Part, frozen=True, tag="document"):
    """A file that the provider reads for the model, such as a PDF."""

    media_type: str
    data: bytes


Attachment = Image | Document


class ToolCall(Part, frozen=True, tag="tool_call"):
    id: str
    name: str
    args: dict[str, Any] | str
    """A string when the model sent something other than a JSON object."""


class Opaque(Part, frozen=True, tag="opaque"):
    """A provider's own block, such as signed thinking, to be sent back to it verbatim."""

    provider: str
    data: dict[str, Any]


class Usage(Record, frozen=True):
    input_tokens: int = 0
    """All of the prompt, cached or not."""
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cost: float | None = None
    """US dollars, where the model's price is known."""

    def __add__(self, other: "Usage") -> "Usage":
        costs = [cost for cost in (self.cost, other.cost) if cost is not None]
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            sum(costs) if costs else None,
        )


class Tokens(Record, frozen=True):
    """One request and its answer as the server saw them. What it did not tell is empty."""

    prompt_ids: tuple[int, ...] = ()
    completion_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    """One for each token of the answer."""


class _Message(Record, frozen=True, tag_field="role"):
    @property
    def text(self) -> str:
        parts: tuple[Part, ...] = self.parts  # type: ignore[attr-defined]  # Each kind has its own.
        return "".join(part.text for part in parts if isinstance(part, Text))

    @property
    def role(self) -> str:
        return str(self.__struct_config__.tag)


class UserMessage(_Message, frozen=True, tag="user"):
    parts: tuple[Text | Image | Document, ...]


class AssistantMessage(_Message, frozen=True, tag="assistant"):
    parts: tuple[Text | ToolCall | Opaque, ...]
    model: str = ""
    usage: Usage = Usage()
    truncated: bool = False
    """The server ended it early, as at the limit on its length."""
    tokens: Tokens | None = None
    discarded: Usage = Usage()
    """What the unusable replies before this one cost. `usage` also tells the prompt's size."""
    notices: Notices = ()
    """What was left out of the request."""
    delivery: bytes = b""
    """The model's own record of how it changed the request, which an export reads."""

    @property
    def reasoning(self) -> str:
        """The thinking that the server gave as text."""
        thoughts = (part.data.get("thinking") for part in self.parts if isinstance(part, Opaque))
        return "\n\n".join(text for text in thoughts if text and isinstance(text, str))

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


class ToolMessage(_Message, frozen=True, tag="tool"):
    call_id: str
    name: str
    parts: tuple[Text | Image | Document, ...]
    is_error: bool = False


Message = UserMessage | AssistantMessage | ToolMessage
