"""A scripted LangChain chat model, and short ways to read what an agent returned."""

import json
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool

THREAD = {"configurable": {"thread_id": "one"}}


class Script(BaseChatModel):
    """Plays its turns in order. A turn is a text, or a list of calls as `(name, arguments)`."""

    turns: list[Any]
    heard: list[Any] = []  # noqa: RUF012
    offered: dict[str, Any] = {}  # noqa: RUF012

    @property
    def _llm_type(self):
        return "script"

    def bind_tools(self, tools, **_) -> BaseChatModel:
        described = (convert_to_openai_tool(each)["function"] for each in tools)
        self.offered = {each["name"]: each for each in described}
        return self

    def _generate(self, messages, *_, **__):
        number = len(self.heard)
        self.heard.append(messages)
        turn = self.turns[number]
        if isinstance(turn, Exception):
            raise turn
        if isinstance(turn, list):
            calls = [
                {"id": f"call{number}{index}", "name": name, "args": args}
                for index, (name, args) in enumerate(turn)
            ]
            turn = AIMessage("", tool_calls=calls)
        reply = AIMessage(turn) if isinstance(turn, str) else turn
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def _stream(self, messages, *_, **__):
        reply = self._generate(messages).generations[0].message
        calls = [
            {**call, "args": json.dumps(call["args"]), "index": index}
            for index, call in enumerate(reply.tool_calls)
        ]
        for letter in reply.text:
            yield ChatGenerationChunk(message=AIMessageChunk(letter))
        yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=calls))


def script(*turns, **fields) -> Script:
    return Script(turns=list(turns), **fields)


def say(text="go", **more) -> dict:
    return {"messages": [{"role": "user", "content": text}], **more}


def gist(messages) -> list[tuple[str, Any]]:
    """The type of each message, with its text or the tools that it calls."""
    return [
        (each.type, each.text or [call["name"] for call in each.tool_calls]) for each in messages
    ]


def results(state) -> list[str]:
    return [each.text for each in state["messages"] if each.type == "tool"]
