"""The events that an agent writes."""

from forkback.trace.events import Event
from forkback.trace.messages import UserMessage


class UserSaid(Event, frozen=True, kw_only=True, tag="user"):
    message: UserMessage

    def summary(self) -> str:
        return f"user: {self.message.text}"


ConversationEvent = UserSaid
