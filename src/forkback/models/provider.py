"""A real model, reached over HTTP."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from forkback.errors import UsageError
from forkback.models.endpoint import find_endpoint
from forkback.models.protocol import ModelRequest
from forkback.trace.messages import AssistantMessage

if TYPE_CHECKING:
    from forkback.models._client import Client


class ProviderModel:
    """What a `provider:model` string stands for. Make one yourself to change its settings.

    `settings` are pydantic-ai's model settings, such as `thinking` or `max_tokens`. `timeout` is
    how many seconds the server may stay silent. One object serves any threads and event loops.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        settings: Mapping[str, Any] | None = None,
        context_window: int | None = None,
        timeout: float = 300,
        max_retries: int = 5,
    ) -> None:
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"timeout is a number of seconds above 0, not {timeout!r:.80}.")
        for what, count in ("max_retries", max_retries), ("context_window", context_window or 0):
            if not (isinstance(count, int) and count >= 0):
                raise UsageError(f"{what} is a whole number from 0, not {count!r:.80}.")
        self.name = name
        self._context_window = context_window
        endpoint = find_endpoint(name, base_url, api_key)
        self._arguments = (endpoint, dict(settings or {}), timeout, max_retries)

    def __repr__(self) -> str:
        return f"ProviderModel({self.name!r})"

    @cached_property
    def context_window(self) -> int | None:
        return self._context_window or self._client.context_window()

    async def respond(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AssistantMessage:
        return await self._client.respond(request, on_text)

    @cached_property
    def _client(self) -> "Client":
        from forkback.models._client import Client  # This import takes seconds.

        return Client(*self._arguments)
