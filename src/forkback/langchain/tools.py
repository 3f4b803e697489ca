"""A LangChain tool as a Forkback tool. LangGraph's own ToolNode validates and injects arguments."""

import inspect
from copy import deepcopy
from typing import Any

from langchain_core import messages as their
from langchain_core.tools import BaseTool
from langchain_core.tools import tool as from_function
from langchain_core.tools.base import get_all_basemodel_annotations
from langchain_core.utils.function_calling import convert_to_openai_function
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Overwrite

from forkback.agent.runtime import ToolRuntime
from forkback.agent.seed import Seed
from forkback.agent.state import Reducers
from forkback.agent.tools import FaultyToolError, Tool
from forkback.errors import UsageError
from forkback.langchain.config import BLOCKING, with_runtime
from forkback.langchain.files import from_file_data, to_file_data
from forkback.langchain.messages import as_plain_data, from_result, to_langchain
from forkback.langchain.state import seen_by
from forkback.langchain.unsupported import refusal
from forkback.models.protocol import ToolSchema
from forkback.threads import in_thread
from forkback.trace.messages import ToolMessage

ARTIFACT = "_artifact:"
"""With the id of a call, this is the key of the state that holds its artifact."""
_NO_GRAPH = "__pregel_scratchpad"
"""The key that LangGraph's `interrupt` misses when no graph is running."""


def adapt_tool(given: Any, store: Any, reducers: Reducers) -> Tool:
    """`given` is a BaseTool, or a function that is written for LangGraph."""
    try:
        if not isinstance(given, BaseTool):
            given = from_function(given, description=None if given.__doc__ else given.__name__)
        parameters = convert_to_openai_function(given).get("parameters", {})
    except Exception as error:
        name, cause = getattr(given, "name", given), str(error).partition("\n")[0]
        raise UsageError(
            f"Cannot describe the parameters of the tool {name!r}: {cause}. A LangChain tool takes "
            "LangChain's ToolRuntime, and a plain function may take Forkback's."
        ) from None
    parameters = {"type": "object", "properties": {}, **parameters}
    schema = ToolSchema(given.name, given.description or given.name, parameters)
    adapter = _Adapter(given, _has_injected_arguments(given, parameters), store, reducers)
    return Tool(adapter.call, schema, lambda args: {"args": args}, runtime_parameter="runtime")


class _Adapter:
    def __init__(self, tool: BaseTool, reads_state: bool, store: Any, reducers: Reducers) -> None:
        self._tool = tool
        self._node = ToolNode([tool])
        self._reads_state = reads_state
        self._store = store
        self._reducers = reducers

    async def call(self, args: dict[str, Any], runtime: ToolRuntime[Any]) -> ToolMessage:
        try:
            output = await self._run(self._state(args, runtime), runtime)
        except (KeyError, GraphBubbleUp) as error:
            if isinstance(error, KeyError) and error.args != (_NO_GRAPH,):
                raise
            replacement = f"Ask before it runs, with interrupt_on={{{self._tool.name!r}: True}}."
            raise FaultyToolError(refusal("interrupt() in a tool", replacement)) from None
        messages: list[their.BaseMessage] = []
        try:
            for each in output if isinstance(output, list) else [output]:
                messages += await _apply(each, runtime)
        except UsageError as error:
            raise FaultyToolError(f"The Command of {self._tool.name}: {error}") from None
        return self._result(messages, runtime)

    async def _run(self, state: dict[str, Any], runtime: ToolRuntime[Any]) -> Any:
        config = with_runtime(None, runtime.context, self._store)
        can_block = getattr(self._tool, "func", True) is not None
        if can_block and config["configurable"].get(BLOCKING):
            return await in_thread(self._node.invoke, state, config)
        return await self._node.ainvoke(state, config)

    def _state(self, args: dict[str, Any], runtime: ToolRuntime[Any]) -> dict[str, Any]:
        """The node runs every call of the last message, so that is left with this one alone."""
        call = their.ToolCall(id=runtime.tool_call_id, name=self._tool.name, args=deepcopy(args))
        if not self._reads_state:  # Converting it would make each step slower than the last.
            return {"messages": [their.AIMessage("", tool_calls=[call])]}
        *earlier, last = map(to_langchain, runtime.messages)
        files = runtime.run.conversation.owner.state.files
        return {
            **deepcopy(seen_by(runtime.run, self._reducers)),
            "messages": [*earlier, last.model_copy(update={"tool_calls": [call]})],
            "files": {path: to_file_data(data) for path, data in files.items()},
        }

    def _result(self, messages: list[their.BaseMessage], runtime: ToolRuntime[Any]) -> ToolMessage:
        result = their.ToolMessage("", tool_call_id=runtime.tool_call_id)
        for message in messages:
            if isinstance(message, their.ToolMessage):
                result = message
            elif isinstance(message, their.RemoveMessage):
                replacement = "Long conversations are summarised, and runtime.revert goes back."
                raise FaultyToolError(refusal("RemoveMessage", replacement))
            else:
                runtime.tell(message.text)
        if result.artifact is not None:
            runtime.update(**{ARTIFACT + runtime.tool_call_id: as_plain_data(result.artifact)})
        if self._tool.return_direct and result.status != "error":
            runtime.finish(result.text)
        return from_result(result)


def _has_injected_arguments(tool: BaseTool, parameters: dict[str, Any]) -> bool:
    """Whether its schema or its function takes something that the model is not asked for."""
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
    taken = set(inspect.signature(function).parameters if function else ())
    if not isinstance(tool.args_schema, dict):
        taken |= get_all_basemodel_annotations(tool.get_input_schema()).keys()
    return bool(taken - parameters["properties"].keys())


async def _apply(output: Any, runtime: ToolRuntime[Any]) -> list[their.BaseMessage]:
    """Carry out an update or a Command, and give the messages that it holds."""
    if isinstance(output, Command):
        if output.goto or output.graph:
            replacement = "Use return_direct=True to end the run, or a subagent to hand work over."
            raise UsageError(refusal("goto= or graph=", replacement))
        output = output.update
    messages, seed = split_update(output or {})
    await seed.write(runtime)
    return messages


def split_update(update: Any) -> tuple[list[their.BaseMessage], Seed]:
    """The messages of an input or a Command, and its files and other keys."""
    try:
        values = dict(update)
        given = values.pop("messages", [])
        messages = their.convert_to_messages(given if isinstance(given, list) else [given])
        files = dict(values.pop("files", None) or {})
    except (LookupError, NotImplementedError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f'Expected {{"messages": [{{"role": "user", "content": ...}}]}}, and got '
            f"{update!r:.80}: {cause}"
        ) from None
    if any(isinstance(value, Overwrite) for value in values.values()):
        raise UsageError(refusal("Overwrite", "Let the key's reducer decide when to replace."))
    contents = {
        path: None if file is None else from_file_data(path, file) for path, file in files.items()
    }
    return messages, Seed.checked(None, contents, values)
