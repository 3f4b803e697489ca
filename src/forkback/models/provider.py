"""A real model, reached over HTTP."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from forkback.errors import UsageError
from forkback.models.endpoint import Options, find_endpoint
from forkback.models.protocol import ModelError, ModelRequest
from forkback.settings import CONTEXT_WINDOW
from forkback.trace.messages import AssistantMessage, Usage

if TYPE_CHECKING:
    from forkback.models._client import Client


class ProviderModel:
    """What a `provider:model` string stands for. Make one yourself to change its settings.

    `settings` are pydantic-ai's model settings, such as `thinking` or `max_tokens`. `timeout` is
    how many seconds the server may stay silent. One object serves any threads and event loops.

    `price` is in US dollars for a million tokens: of input, of output and, if it differs, of
    cached input. `provider_tools` are those that the provider runs itself, such as "web_search".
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
        price: Sequence[float] | None = None,
        provider_tools: Sequence[object] = (),
    ) -> None:
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"timeout is a number of seconds above 0, not {timeout!r:.80}.")
        for what, count in ("max_retries", max_retries), ("context_window", context_window or 0):
            if not (isinstance(count, int) and count >= 0):
                raise UsageError(f"{what} is a whole number from 0, not {count!r:.80}.")
        if not (price is None or _is_price(price)):
            raise UsageError(
                "A price is two or three numbers from 0: the dollars for a million tokens of "
                f"input, of output and of cached input. Got {price!r:.80}."
            )
        if not isinstance(provider_tools, list | tuple):
            raise UsageError(f"provider_tools must be a list, not {provider_tools!r:.80}.")
        self.name = name
        self._price = price and (*price, price[0])[:3]
        self._options = Options(
            find_endpoint(name, base_url, api_key),
            dict(settings or {}),
            timeout,
            max_retries,
            context_window or int(CONTEXT_WINDOW.read()) or None,
            _checked(provider_tools),
        )

    def __repr__(self) -> str:
        return f"ProviderModel({self.name!r})"

    @cached_property
    def context_window(self) -> int | None:
        return self._options.context_window or self._client.window().tokens

    async def respond(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AssistantMessage:
        window = await self._client.present_window()
        if not vars(self).get("context_window"):  # The server may have been down when it was read.
            self.context_window = window.tokens
        try:
            reply = await self._client.respond(request, on_text, window)
        except ModelError as error:
            error.usage = self._priced(error.usage)
            raise
        return replace(
            reply, usage=self._priced(reply.usage), discarded=self._priced(reply.discarded)
        )

    def _priced(self, used: Usage) -> Usage:
        if not self._price or used == Usage():
            return used
        counts = (used.input_tokens - used.cached_tokens, used.output_tokens, used.cached_tokens)
        cost = sum(count * price for count, price in zip(counts, self._price, strict=True)) / 1e6
        return replace(used, cost=cost)

    def with_provider_tools(self, *tools: object) -> Self:
        """A copy whose provider runs these tools as well."""
        other = copy(self)
        options = self._options._replace(
            provider_tools=self._options.provider_tools + _checked(tools)
        )
        vars(other).pop("_client", None)
        vars(other).update(_options=options)
        return other

    @cached_property
    def _client(self) -> "Client":
        from forkback.models._client import Client  # This import takes seconds.

        return Client(self._options)


def _checked(tools: Sequence[object]) -> tuple[object, ...]:
    if not tools:
        return ()
    from forkback.models._provider_tools import as_native_tool  # This import takes a second.

    return tuple(map(as_native_tool, tools))


def _is_price(price: object) -> bool:
    return (
        isinstance(price, tuple | list)
        and len(price) in (2, 3)
        and all(isinstance(each, int | float) and 0 <= each < math.inf for each in price)
    )
