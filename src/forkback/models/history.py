"""Making any stored conversation one that this provider accepts.

A conversation may come from other models, from middleware or from a caller. Each repair depends
only on the messages up to the next answer, so a longer conversation extends a shorter one and the
prompt cache holds. It depends on nothing else but `Repairs`, so an export can make it again.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import filterfalse, islice

import msgspec
from msgspec.structs import replace

from forkback.models._digest import digest
from forkback.models._schemas import plain_key, plain_name
from forkback.models.images import fit_image
from forkback.models.repairs import Repairs
from forkback.notices import as_text
from forkback.trace.messages import (
    AssistantMessage,
    Attachment,
    Document,
    Image,
    Message,
    Opaque,
    Text,
    ToolCall,
    ToolMessage,
    UserMessage,
)

_GO_ON = UserMessage((Text("Go on."),))
_ACKNOWLEDGEMENT = AssistantMessage((Text("I have the results."),))
_NO_RESULT = Text("This call has no result. It may not have run.")
_MOVED = "\n[The attachments follow in the next message.]"
_WHOLE_BLOCKS = {"thinking", "provider_tool", "fields"}
"""The keys of the opaque parts that stand by themselves."""
_ID_LENGTH = 9
"""Mistral's models take nine letters and digits and nothing else. All others take those too."""
_fitted = lru_cache(maxsize=32)(fit_image)


def is_empty(answer: AssistantMessage) -> bool:
    return not (answer.text.strip() or answer.tool_calls)


class Repair:
    def __init__(self, repairs: Repairs, call_ids: set[str]) -> None:
        """`call_ids` are those of the earlier messages. The new ones are added to them."""
        self._repairs = repairs
        self._call_ids = call_ids
        self.unreadable: set[str] = set()
        """The digests of the images that were too damaged to send."""

    def after(
        self, prefix: str, messages: Iterable[Message], *, follows: bool = False
    ) -> Iterator[tuple[Message, str]]:
        """Each message to send, with the digest of the request up to its end.

        `prefix` is the digest of all that precedes the messages. If they follow an earlier
        request's, the user's turn that would open them is skipped.
        """
        for message in islice(self.of(messages), int(follows), None):
            sent = self._pruned(message, prefix)
            prefix = digest(prefix, message)
            yield sent, prefix

    def of(self, messages: Iterable[Message]) -> Iterator[Message]:
        answer: AssistantMessage | None = None
        following: list[UserMessage | ToolMessage] = []
        for message in messages:
            if not isinstance(message, AssistantMessage):
                following.append(replace(message, parts=tuple(map(self._part, message.parts))))
            elif not is_empty(message):
                yield from self._turn(answer, following)
                answer, following = message, []
        yield from self._turn(answer, following)

    def _turn(
        self, answer: AssistantMessage | None, following: Sequence[UserMessage | ToolMessage]
    ) -> Iterator[Message]:
        """An answer, then one result for each of its calls, then whatever else was said."""
        rest, results = list(following), []
        if answer:
            repaired = self._answer(answer)
            yield repaired
            for stored, sent in zip(answer.tool_calls, repaired.tool_calls, strict=True):
                result = _take_result(rest, stored)
                results.append(replace(result, call_id=sent.id, name=sent.name))
        said = [*map(_as_user_message, rest)]
        attached: list[UserMessage] = []
        for result in results:
            # Chat Completions takes only text as a result, and so does Claude for an error.
            if (self._repairs.text_results or result.is_error) and (files := _attachments(result)):
                attached.append(UserMessage((Text(f"From {result.name}:"), *files)))
                result = replace(result, parts=(Text((result.text + _MOVED).lstrip()),))
            yield result
        said = attached + said
        if not results and not said:
            yield _GO_ON
        elif said and self._repairs.alternates:
            if results:
                yield _ACKNOWLEDGEMENT
            yield _joined(said)
        else:
            yield from said

    def _answer(self, answer: AssistantMessage) -> AssistantMessage:
        is_own = answer.model == self._repairs.model
        parts = (
            self._call(part, is_own) if isinstance(part, ToolCall) else part
            for part in answer.parts
            if not (isinstance(part, Opaque) and self._is_left_out(part))
        )
        return replace(answer, parts=tuple(parts))

    def _call(self, call: ToolCall, is_own: bool) -> ToolCall:
        """A model keeps its own ids unless they repeat, as some expect their own form back."""
        call_id = call.id if is_own and call.id else digest(call.id)[:_ID_LENGTH]
        while call_id in self._call_ids:
            call_id = digest(call_id, len(self._call_ids))[:_ID_LENGTH]
        self._call_ids.add(call_id)
        # Servers parse the arguments of past calls, and fail on any that are no JSON object.
        args = {"unparsed": call.args} if isinstance(call.args, str) else call.args
        if self._repairs.limits_keys:
            args = {plain_key(key): value for key, value in args.items()}
        return ToolCall(call_id, plain_name(call.name, self._repairs), args)

    def _part(self, part: Text | Attachment) -> Text | Attachment:
        if isinstance(part, Text):
            return part
        if self._is_left_out(part):
            kind = "An image" if isinstance(part, Image) else "A document"
            return Text(f"[{kind} was left out here, because the model's server refused it.]")
        if not isinstance(part, Image):
            return part
        if isinstance(fitted := _fitted(part, takes_webp=self._repairs.takes_webp), Text):
            self.unreadable.add(digest(part))
        return fitted

    def _is_left_out(self, part: Attachment | Opaque) -> bool:
        return bool(self._repairs.left_out) and digest(part) in self._repairs.left_out

    def _pruned(self, message: Message, prefix: str) -> Message:
        """Claude rejects a blank block, and thinking whose prefix has changed."""
        if isinstance(message, AssistantMessage):
            is_own = message.model == self._repairs.model
            return replace(message, parts=_pruned_answer(message, prefix, is_own))
        if _attachments(message):
            parts = tuple(filterfalse(_is_blank, message.parts))
            # Bedrock takes a user's document only beside some text.
            has_document = any(isinstance(part, Document) for part in parts)
            if has_document and isinstance(message, UserMessage) and not message.text.strip():
                parts = (Text("(attached)"), *parts)
            return replace(message, parts=parts)
        text = message.text if message.text.strip() else "(empty)"
        if isinstance(message, ToolMessage) and message.is_error and not self._repairs.flags_errors:
            text = msgspec.json.encode({"error": text}, enc_hook=as_text).decode()
            message = replace(message, is_error=False)
        return replace(message, parts=(Text(text),))


def _pruned_answer(
    answer: AssistantMessage, prefix: str, is_own: bool
) -> tuple[Text | ToolCall | Opaque, ...]:
    """A model cannot read another's opaque parts, and no turn may end in thinking."""
    parts: list[Text | ToolCall | Opaque] = []
    for part in answer.parts:
        if _is_blank(part):
            if parts and _describes_the_next(parts[-1]):
                parts.pop()
        elif not isinstance(part, Opaque) or (is_own and part.data.get("prefix", prefix) == prefix):
            parts.append(part)
    while isinstance(last := parts[-1], Opaque) and "provider_tool" not in last.data:
        parts.pop()
    return tuple(parts)


def _describes_the_next(part: object) -> bool:
    return isinstance(part, Opaque) and not part.data.keys() & _WHOLE_BLOCKS


def _is_blank(part: object) -> bool:
    return isinstance(part, Text) and not part.text.strip()


def _take_result(messages: list[UserMessage | ToolMessage], call: ToolCall) -> ToolMessage:
    for index, message in enumerate(messages):
        if isinstance(message, ToolMessage) and message.call_id == call.id:
            del messages[index]
            return message
    return ToolMessage(call.id, call.name, (_NO_RESULT,), is_error=True)


def _as_user_message(message: UserMessage | ToolMessage) -> UserMessage:
    """A result whose call is gone can only be quoted."""
    if isinstance(message, UserMessage):
        return message
    return UserMessage((Text(f"An earlier call of {message.name} gave:\n"), *message.parts))


def _attachments(message: UserMessage | ToolMessage) -> list[Attachment]:
    return [part for part in message.parts if not isinstance(part, Text)]


def _joined(messages: Sequence[UserMessage]) -> UserMessage:
    parts = list(messages[0].parts)
    for message in messages[1:]:
        parts += [Text("\n\n"), *message.parts]
    return UserMessage(tuple(parts))
