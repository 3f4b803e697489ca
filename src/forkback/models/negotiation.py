"""Getting a request past a server that refuses parts of it, whichever library carries it there."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from msgspec.structs import replace

from forkback.models.ceilings import Ceiling
from forkback.models.delivery import Delivery
from forkback.models.endpoint import Endpoint
from forkback.models.prefix import Outgoing, Prefixes
from forkback.models.protocol import ModelRequest
from forkback.models.refusals import Refusal, find_omission
from forkback.models.repairs import Repairs, repairs_for
from forkback.notices import Notice, Notices
from forkback.trace.messages import AssistantMessage, Attachment, Text, UserMessage

_Send = Callable[[Outgoing], Awaitable[AssistantMessage]]
_Probe = Callable[[Outgoing], Awaitable[None]]
_log = logging.getLogger("forkback.models")


class Negotiator:
    """Repairs the requests to one model, and remembers what its server would not take."""

    def __init__(
        self,
        endpoint: Endpoint,
        provider_tools: Sequence[object],
        refusal_in: Callable[[Exception], Refusal | None],
    ) -> None:
        self._name = endpoint.name
        self._repairs_for = partial(repairs_for, endpoint, "".join(map(repr, provider_tools)))
        self._refusal_in = refusal_in
        self._prefixes = Prefixes(endpoint)
        self._left_out: frozenset[str] = frozenset()
        self._ceilings: dict[str, tuple[Ceiling, ...]] = {}
        """These are guesses from what one conversation held, so no other is bound by them."""
        self._reported: set[object] = set()

    async def answer(self, request: ModelRequest, send: _Send, probe: _Probe) -> AssistantMessage:
        """`probe` sends the short requests that find a bad attachment."""
        left_out, refused = self._left_out, []
        ceilings = known = self._ceilings.get(request.cache_key, ())
        while True:
            outgoing = await self._prepare(request, self._repairs_for(left_out, ceilings))
            try:
                said = await send(outgoing)
                break
            except Exception as error:
                refusal = self._refusal_in(error)
                refuses = partial(self._refuses, probe, self._repairs_for(left_out, ()))
                if not refusal or not (omission := await find_omission(refusal, outgoing, refuses)):
                    raise
            left_out |= omission.left_out
            # Once one thing is found at fault, the others may all fit after all.
            ceilings = (*ceilings, omission.ceiling) if omission.ceiling else known
            if omission.what:
                refused.append(f"{omission.what}, which {self._name} refused ({refusal.cause})")
        # Only an answer shows that the right things were left out.
        self._left_out |= left_out
        if ceilings:
            self._ceilings[request.cache_key] = ceilings
        self._prefixes.remember(outgoing)
        message = outgoing.toolset.restore(said)
        calls = () if said == message else tuple(said.tool_calls)
        delivery = Delivery(outgoing.repairs, outgoing.digest, calls, outgoing.toolset.rewritten)
        return replace(message, delivery=delivery.pack(), notices=self._notices(refused, outgoing))

    async def _prepare(self, request: ModelRequest, repairs: Repairs) -> Outgoing:
        """Hashing and scaling images takes a while, so that is done in a thread."""
        split = partial(self._prefixes.split, request, repairs)
        outgoing = await asyncio.to_thread(split) if repairs.ceilings else split()
        if any(isinstance(part, Attachment) for each in outgoing.new for part in each.parts):
            await asyncio.to_thread(outgoing.prepare)
        else:
            outgoing.prepare()
        return outgoing

    async def _refuses(self, probe: _Probe, repairs: Repairs, files: Sequence[Attachment]) -> bool:
        request = ModelRequest("", [UserMessage((Text("Reply with OK."), *files))])
        try:
            await probe(await self._prepare(request, repairs))
        except Exception as error:
            return bool((refusal := self._refusal_in(error)) and not refusal.is_overflow)
        return False

    def _notices(self, refused: Sequence[str], outgoing: Outgoing) -> Notices:
        """What is left out of every later request too is reported only once."""
        left_out = list(refused)
        if damaged := outgoing.unreadable - self._reported:
            self._reported |= damaged
            left_out.append(f"{len(damaged)} of the images, which cannot be read")
        oldest = outgoing.crowded_out
        if oldest and (occasion := (outgoing.request.cache_key, oldest)) not in self._reported:
            self._reported.add(occasion)
            reason = f"{self._name} cannot take them all at once"
            left_out.append(f"the oldest {oldest} of the images and documents, as {reason}")
        notices = tuple(Notice("not-sent", f"Left out {what}.") for what in left_out)
        for notice in notices:
            _log.warning(notice)
        return notices
