"""A run's chunks in the shapes of LangGraph's stream modes."""

import json
import secrets
from collections.abc import AsyncGenerator, Collection, Iterable, Iterator
from contextlib import aclosing, suppress
from copy import deepcopy
from typing import Any, NamedTuple

from langchain_core import messages as their

from forkback.agent.agent import Agent, Result
from forkback.agent.middleware import Middleware
from forkback.agent.runtime import Runtime
from forkback.agent.state import State
from forkback.agent.stream import Chunk
from forkback.errors import UsageError
from forkback.langchain.config import in_force
from forkback.langchain.files import to_file_data
from forkback.langchain.state import public
from forkback.langchain.thread import Thread
from forkback.langchain.unsupported import refusal
from forkback.langchain.values import Messages, interrupts_of, messages_of, values_of
from forkback.threads import to_the_end
from forkback.trace.commit import Commit
from forkback.trace.conversation import StateChange

_MODES = ("values", "updates", "messages", "custom")
Namespace = tuple[str, ...]
Part = tuple[str, Any]
"""A mode and its data."""


class _Moment(NamedTuple):
    agent: str
    head: Commit
    state: State


class _Moments(Middleware):
    """Puts the state among the chunks, at each moment at which LangGraph would show it."""

    async def before_model(self, runtime: Runtime[Any]) -> None:
        run = runtime.run
        run.emit("custom", _Moment(run.agent_name, run.conversation.writer.head, run.state))

    before_agent = after_model = before_model


class GraphStream:
    def __init__(
        self, thread: Thread, modes: str | Collection[str] | None, subgraphs: bool, version: str
    ) -> None:
        modes = modes or "updates"
        self._modes = {modes} if isinstance(modes, str) else set(modes)
        if unknown := self._modes.difference(_MODES):
            what = f"the stream_mode {unknown.pop()!r}"
            raise UsageError(refusal(what, f"Use: {', '.join(_MODES)}."))
        self._thread = thread
        self._names_modes = not isinstance(modes, str)
        self._subgraphs = subgraphs
        self._version = version
        self._messages: dict[Namespace, Messages] = {(): thread.messages}
        self._shown: dict[Namespace, dict[str, Any]] = {}
        self._streaming: dict[Namespace, str] = {}
        """The id of each reply whose tokens are arriving."""

    async def chunks(self, given: Any) -> AsyncGenerator[Any, None]:
        thread = self._thread
        agent = thread.agent.with_middleware(*([_Moments()] if "values" in self._modes else []))
        kinds = {"updates", "custom", "result", *(self._modes & {"messages"})}
        arguments = await to_the_end(thread.run_arguments, given)
        native = Agent.astream(agent, **arguments, stream_mode=kinds, subgraphs=self._subgraphs)
        async with aclosing(native):
            with in_force(thread.config):  # The run starts here, and takes the config along.
                chunk: Chunk | None = await anext(native)
            while chunk:
                parts: Iterable[Part] = self._parts(chunk)
                if isinstance(chunk["data"], _Moment | Result):  # These may read a long history.
                    parts = await to_the_end(list, parts)
                for mode, data in parts:
                    if mode in self._modes:
                        yield self._shaped(chunk["ns"], mode, data)
                chunk = await anext(native, None)

    def _parts(self, chunk: Chunk) -> Iterator[Part]:
        namespace, data = chunk["ns"], chunk["data"]
        match chunk["type"]:
            case "custom" if isinstance(data, _Moment):
                fresh = Messages(self._thread.repo, self._name(data.agent))
                messages = self._messages.setdefault(namespace, fresh).at(data.head)
                yield from self._if_changed(namespace, values_of(data.state, messages))
            case "custom":
                yield "custom", data
            case "messages":
                token, about = data
                reply = self._streaming.setdefault(namespace, secrets.token_hex(16))
                metadata = self._metadata("model", about["agent"])
                yield "messages", (their.AIMessageChunk(content=token.text, id=reply), metadata)
            case "updates":
                ((node, update),) = data.items()
                if node in ("model", "tools"):
                    yield from self._step(namespace, node, update["agent"], update["commit"])
            case "result":
                values = self._thread.output(data)
                yield from self._if_changed((), values)
                if interrupts := interrupts_of(data.interrupts):
                    yield "updates", {"__interrupt__": interrupts}
                    yield "values", {**values, "__interrupt__": interrupts}

    def _if_changed(self, namespace: Namespace, values: dict[str, Any]) -> Iterator[Part]:
        if values != self._shown.get(namespace):
            self._shown[namespace] = values
            yield "values", dict(values)

    def _step(self, namespace: Namespace, node: str, agent: str, commit: Commit) -> Iterator[Part]:
        (message,) = messages_of(commit, self._name(agent))
        update: dict[str, Any] = {"messages": [message]}
        if isinstance(event := commit.event, StateChange):
            update |= deepcopy(public(dict(event.updates)))
            if event.files:
                update["files"] = {
                    path: None if data is None else to_file_data(data)
                    for path, data in event.files.items()
                }
            if not namespace:
                is_last = isinstance(message, their.AIMessage) and not message.tool_calls
                with suppress(UsageError):  # A reply that does not fit is asked for again.
                    update |= self._thread.structured(message.text if is_last else event.answer)
        if isinstance(message, their.AIMessage):
            message = _last_chunk(message, self._streaming.pop(namespace, None))
        yield "messages", (message, self._metadata(node, agent))
        yield "updates", {node: update}

    def _name(self, agent: str) -> str | None:
        return self._thread.agent_name if agent == "main" else agent

    def _metadata(self, node: str, agent: str) -> dict[str, Any]:
        return {
            **self._thread.config["metadata"],
            "langgraph_node": node,
            "lc_agent_name": self._name(agent),
            "thread_id": self._thread.id,
        }

    def _shaped(self, namespace: Namespace, mode: str, data: Any) -> Any:
        if self._version == "v2":
            more = {"interrupts": data.pop("__interrupt__", ())} if mode == "values" else {}
            return {"type": mode, "ns": namespace, "data": data, **more}
        if self._subgraphs:
            return (namespace, mode, data) if self._names_modes else (namespace, data)
        return (mode, data) if self._names_modes else data


def _last_chunk(reply: their.AIMessage, streamed_as: str | None) -> their.AIMessageChunk:
    """All of a reply that its tokens have not told, so that the sum of its chunks is the whole."""
    calls = [
        their.ToolCallChunk(
            id=call["id"], name=call["name"], args=json.dumps(call["args"]), index=n
        )
        for n, call in enumerate(reply.tool_calls)
    ]
    return their.AIMessageChunk(
        content="" if streamed_as else str(reply.text),
        id=streamed_as or reply.id,
        tool_call_chunks=calls,
        usage_metadata=reply.usage_metadata,
        response_metadata=reply.response_metadata,
        chunk_position="last",
    )
