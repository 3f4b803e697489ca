"""One call in LangGraph's form: its config, its thread as a branch, its input and its output."""

import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core import messages as their
from langchain_core.runnables.config import merge_configs
from langgraph import types
from langgraph.errors import GraphRecursionError
from pydantic import BaseModel

from forkback.agent.agent import Agent, Result, definition_of
from forkback.agent.decisions import Command
from forkback.agent.folds import Folds
from forkback.agent.run import MAX_STEPS
from forkback.agent.state import State
from forkback.errors import UsageError
from forkback.langchain.config import BLOCKING, in_force, with_runtime
from forkback.langchain.messages import from_langchain
from forkback.langchain.tools import split_update
from forkback.langchain.unsupported import CALL_OPTIONS, refusal
from forkback.langchain.values import Messages, interrupts_of, values_of
from forkback.repo.core import Core
from forkback.repo.repo import Branch, Repo, core_of
from forkback.threads import to_the_end
from forkback.trace.commit import Commit
from forkback.trace.history import BRANCH_NAME
from forkback.trace.messages import UserMessage

_in_memory: WeakKeyDictionary[object, Repo] = WeakKeyDictionary()
"""The threads of each InMemorySaver. Agents that share a saver share these."""


class Thread:
    def __init__(
        self, agent: Agent[Any], configs: list[Any], context: Any = None, blocking: bool = False
    ) -> None:
        """Each of the `configs` overrides those before it."""
        if not all(isinstance(each, Mapping | None) for each in configs):
            raise UsageError('config is a dict, such as {"configurable": {"thread_id": "1"}}.')
        arguments = agent.arguments
        self.agent = agent
        self.agent_name: str | None = arguments["name"]
        self.context = _as_schema(context, arguments["context_schema"])
        self.config = with_runtime(merge_configs(*configs), self.context, arguments["store"])
        settings = self.config["configurable"]
        settings[BLOCKING] = blocking
        given = [each for each in configs if each]
        for each in given:
            check_options({"checkpoint_id": each.get("configurable", {}).get("checkpoint_id")})
        limits = [each["recursion_limit"] for each in given if "recursion_limit" in each]
        # LangGraph counts the model and its tools as one step each.
        self._max_steps = (limits[-1] + 1) // 2 if limits else MAX_STEPS
        self.id = settings.get("thread_id")
        self._is_kept = bool(arguments["checkpointer"])
        if self._is_kept and self.id is None:
            raise UsageError('A checkpointer needs config={"configurable": {"thread_id": ...}}.')
        self.repo = _repo_of(arguments["checkpointer"])
        self.messages = Messages(self.repo, self.agent_name)
        self._name = _branch_name(str(self.id)) if self._is_kept else "main"

    async def invoke(self, given: Any, version: str) -> Any:
        arguments = await to_the_end(self.run_arguments, given)
        with in_force(self.config):
            result = await self.agent.arun(**arguments)
        values, interrupts = await to_the_end(self.output, result), interrupts_of(result.interrupts)
        if version == "v2":
            return types.GraphOutput(values, interrupts)
        return values | ({"__interrupt__": list(interrupts)} if interrupts else {})

    def run_arguments(self, given: Any) -> dict[str, Any]:
        """What `Agent.run` takes for this input. It makes the branch if the thread is new."""
        prompt: Command | UserMessage | None = None
        if isinstance(given, Command | types.Command):
            if getattr(given, "goto", None):
                raise UsageError(refusal("goto=", "Send a message that says what to do next."))
            prompt, given = self._decision(given.resume), getattr(given, "update", None)
        messages, seed = split_update({} if given is None else given)
        history = [*map(from_langchain, self._new(messages))]
        if history and not prompt and isinstance(last := history[-1], UserMessage):
            prompt, history = last, history[:-1]
        return {
            "prompt": prompt,
            "branch": self.repo.branch(self._name),
            "context": self.context,
            "max_steps": self._max_steps,
            "history": history,
            "files": seed.files,
            "state": seed.state,
        }

    def output(self, result: Result[Any]) -> dict[str, Any]:
        if result.status == "limit":
            raise GraphRecursionError(
                f"The agent did not finish in {self._max_steps} model turns. Raise recursion_limit "
                "in the config. With a checkpointer, invoke(None, config) goes on."
            )
        head = result.branch.head
        return self._values(self._state_at(head), head)

    def snapshot(self) -> types.StateSnapshot:
        if not self._is_kept:
            raise UsageError("get_state needs a checkpointer=, such as InMemorySaver().")
        config: Any = {"configurable": {"thread_id": self.id}}
        if not (head := self._head()):
            return types.StateSnapshot({}, (), config, None, None, None, (), ())
        state = self._state_at(head)
        interrupts = interrupts_of(state.interrupts)
        due = ("tools",) if state.calls else ("model",) if state.answer is None else ()
        tasks = tuple(types.PregelTask(head.id, name, (), interrupts=interrupts) for name in due)
        time = datetime.fromtimestamp(head.time, UTC).isoformat()
        metadata: Any = {"branch": Branch(self.repo, self._name)}
        values = self._values(state, head)
        return types.StateSnapshot(values, due, config, metadata, time, None, tasks, interrupts)

    def structured(self, answer: str | None) -> dict[str, Any]:
        """What an answer adds to the state, if the agent has a `response_format`."""
        if answer is None or self.agent.arguments["response_format"] in (str, None):
            return {}
        return {"structured_response": definition_of(self.agent).read_output(answer)}

    def _head(self) -> Commit | None:
        core = core_of(self.repo)
        return core.head(self._name) if core.exists(self._name) else None

    def _state_at(self, head: Commit) -> State:
        return Folds(self.repo, definition_of(self.agent).reducers).state_at(head)

    def _values(self, state: State, head: Commit) -> dict[str, Any]:
        return values_of(state, self.messages.at(head)) | self.structured(state.answer)

    def _decision(self, resume: Any) -> Command | None:
        """LangGraph also takes the decisions under the id of their interrupt."""
        if resume is None:
            return None
        if not self._is_kept:
            raise UsageError("To resume, the agent needs a checkpointer=, such as InMemorySaver().")
        if isinstance(resume, Mapping) and len(resume) == 1:
            (inner,) = resume.values()
            if isinstance(inner, Mapping) and "decisions" in inner:
                resume = inner
        return Command(resume)

    def _new(self, given: list[their.BaseMessage]) -> list[their.BaseMessage]:
        """A program may send the whole conversation again. The ids tell where its news begins."""
        head = any(each.id for each in given) and self._head()
        known = {each.id: each for each in self.messages.at(head)} if head else {}
        start = 0
        for number, message in enumerate(given, 1):
            if old := known.get(message.id):
                if (old.type, old.text) != (message.type, message.text):
                    replacement = "Its id names a step: revert or fork the branch to before that."
                    raise UsageError(refusal("changing or removing a message", replacement))
                start = number
        return given[start:]


def check_options(options: Mapping[str, object]) -> None:
    """Refuse what LangGraph's calls take besides. Every step is durable, whatever is asked."""
    for name, value in options.items():
        if name != "durability" and name not in CALL_OPTIONS:
            raise UsageError(f'{name}= does not go with an input of the form {{"messages": ...}}.')
        if value and name in CALL_OPTIONS and (name, value) != ("stream_mode", "values"):
            raise UsageError(refusal(f"{name} here", CALL_OPTIONS[name]))


def _repo_of(checkpointer: object) -> Repo:
    if isinstance(checkpointer, Repo):
        return checkpointer
    if not checkpointer:
        return Repo(Core.in_memory())
    known = _in_memory.get(checkpointer)
    return known or _in_memory.setdefault(checkpointer, Repo(Core.in_memory()))


def _branch_name(thread_id: str) -> str:
    """An id that is no valid name gets a digest, so that it shares its branch with no other."""
    if BRANCH_NAME.fullmatch(thread_id):
        return thread_id
    digest = sha256(thread_id.encode(errors="surrogatepass")).hexdigest()[:32]
    readable = re.sub(r"\W", "_", thread_id[:60])
    return f"{readable}_{digest}"


def _as_schema(context: Any, schema: Any) -> Any:
    is_made = isinstance(schema, type) and (is_dataclass(schema) or issubclass(schema, BaseModel))
    return schema(**context) if is_made and isinstance(context, dict) else context
