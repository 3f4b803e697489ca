"""A run in Harbor's Agent Trajectory Interchange Format."""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from forkback import Commit, Repo
from forkback.agent.exchanges import Reader
from forkback.agent.state import State
from forkback.meta.recording import (
    commits,
    spent_on,
    subagent_commits,
    subagents_named,
    with_states,
)
from forkback.meta.training import as_chat, token_fields
from forkback.trace import conversation as said
from forkback.trace.messages import (
    AssistantMessage,
    Attachment,
    Image,
    Message,
    Text,
    ToolMessage,
    Usage,
    UserMessage,
)
from forkback.trace.wrapped import Called, Prompted, Replied, Wrapped

Json = dict[str, Any]
SaveImage = Callable[[Image], str | None]
"""Gives the path by which the document can name it, if it has one."""
_COMPACTION = {"type": "compaction", "boundary": "replace"}


def trajectory(repo: Repo, head: Commit, save_image: SaveImage) -> Json:
    return _Trajectory(repo, save_image).of(commits(repo, head))


class _Trajectory:
    def __init__(self, repo: Repo, save_image: SaveImage) -> None:
        self._repo = repo
        self._save_image = save_image
        self._steps: list[Json] = []
        self._system = ""
        self._reader = Reader()
        self._results: list[Json] = []
        """The tool results of the latest model turn."""
        self._delegated: dict[str, str] = {}
        self._subagents: dict[str, Json] = {}

    def of(self, line: list[Commit]) -> Json:
        for state, commit in with_states(line):
            self._read(state, commit)
        first, totals = line[0].event, _metrics(spent_on(self._repo, line).usage)
        wrapped = (each.event.agent for each in line if isinstance(each.event, Wrapped))
        name = first.name if isinstance(first, said.SubagentStarted) else next(wrapped, "forkback")
        model = state.configured and state.configured.model
        document = {
            "schema_version": "ATIF-v1.7",
            "session_id": line[-1].id,
            "trajectory_id": line[-1].id,
            "agent": _present(name=name, version=version("forkback"), model_name=model),
            "steps": self._steps,
            "final_metrics": {f"total_{key}": value for key, value in totals.items()}
            | {"total_steps": len(self._steps)},
        }
        return document | _present(subagent_trajectories=list(self._subagents.values()) or None)

    def _read(self, state: State, commit: Commit) -> None:
        if state.system != self._system:
            self._system = state.system
            self._add(commit, "system", state.system)["extra"] = {"type": "system_prompt"}
        self._delegated |= subagents_named(commit)
        match event := commit.event:
            case said.UserSaid():
                self._add(commit, "user", self._content(event.message))["extra"]["by"] = event.by
            case said.ModelSaid():
                self._add_turn(state, commit, event)
            case said.ToolOutcome() if event.message.call_id in state.calls:
                self._results.append(self._result(commit, event.message))
            case Prompted():
                self._add(commit, "user", event.text)
            case Called() | Replied():
                self._add_wrapped(commit, event)
            case said.Compacted():
                # In ATIF, the model's context from here on is this observation and the later steps.
                step = self._add(commit, "system", event.summary())
                step["extra"]["context_management"] = _COMPACTION
                step["observation"] = {"results": [*map(self._kept, event.messages)]}
                self._system = ""
            case _ if event.is_step and not isinstance(event, said.SubagentActed):
                step = self._add(commit, "system", event.summary())
                if details := event.details():
                    step["observation"] = {"results": [{"content": details}]}
        for text in event.notes if isinstance(event, said.StateChange) else ():
            self._add(commit, "system", text)

    def _add_wrapped(self, commit: Commit, event: Called | Replied) -> None:
        """A wrapped agent's hooks tell neither of its model nor of its usage."""
        reply, *results = event.messages()
        assert isinstance(reply, AssistantMessage)
        turn = self._turn(reply)
        acts: Json = {key: turn[key] for key in ("tool_calls", "observation") if key in turn}
        self._add(commit, "agent", reply.text).update(acts)
        self._results += (
            self._result(commit, each) for each in results if isinstance(each, ToolMessage)
        )

    def _add(self, commit: Commit, source: str, message: str | list[Json]) -> Json:
        step = {
            "step_id": len(self._steps) + 1,
            "timestamp": datetime.fromtimestamp(commit.time, UTC).isoformat(),
            "source": source,
            "message": message,
            "extra": {"commit": commit.id, "type": commit.type},
        }
        self._steps.append(step)
        return step

    def _add_turn(self, state: State, commit: Commit, event: said.ModelSaid) -> None:
        step = self._add(commit, "agent", event.message.text)
        step |= self._turn(event.message)
        if not (exchange := self._reader.exchange(state, event)):
            del step["metrics"], step["model_name"]
            step["llm_call_count"] = 0
            return
        step |= _present(reasoning_content=exchange.answer.reasoning or None)
        step["metrics"] |= _present(**token_fields(exchange.tokens))
        if exchange.answer.truncated:
            step["extra"]["truncated"] = True
        if exchange.is_altered:  # The earlier steps are then not what the model was sent.
            step["extra"]["exchange"] = as_chat(exchange)

    def _turn(self, reply: AssistantMessage) -> Json:
        self._results, self._delegated = [], {}
        calls = [
            {"tool_call_id": call.id, "function_name": call.name, "arguments": call.args}
            | ({"arguments": {}, "extra": {"raw": call.args}} if isinstance(call.args, str) else {})
            for call in reply.tool_calls
        ]
        turn = {"model_name": reply.model, "metrics": _metrics(reply.usage), "llm_call_count": 1}
        acts = {"tool_calls": calls, "observation": {"results": self._results}}
        return turn | (acts if calls else {})

    def _result(self, commit: Commit, message: ToolMessage) -> Json:
        result: Json = {
            "source_call_id": message.call_id,
            "content": self._content(message),
            "extra": {"commit": commit.id, "is_error": message.is_error},
        }
        branch = self._delegated.get(message.call_id)
        if branch and (work := subagent_commits(self._repo, branch)):
            self._subagents[work[-1].id] = _Trajectory(self._repo, self._save_image).of(work)
            result["subagent_trajectory_ref"] = [{"trajectory_id": work[-1].id}]
        return result

    def _kept(self, message: Message) -> Json:
        if isinstance(message, AssistantMessage):
            calls = (
                f"{c.name} {json.dumps(c.args, ensure_ascii=False)}" for c in message.tool_calls
            )
            content: object = "\n".join(filter(None, [message.text, *calls]))
        else:
            content = self._content(message)
        return {"content": content, "extra": {"role": message.role}}

    def _content(self, message: UserMessage | ToolMessage) -> str | list[Json]:
        if all(isinstance(part, Text) for part in message.parts):
            return message.text
        return [*map(self._part, message.parts)]

    def _part(self, part: Text | Attachment) -> Json:
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        if isinstance(part, Image) and (path := self._save_image(part)):
            return {"type": "image", "source": {"media_type": part.media_type, "path": path}}
        kind = "An image" if isinstance(part, Image) else "A document"
        return {"type": "text", "text": f"[{kind} of type {part.media_type} was left out.]"}


def _metrics(usage: Usage) -> Json:
    return _present(
        prompt_tokens=usage.input_tokens,
        completion_tokens=usage.output_tokens,
        cached_tokens=usage.cached_tokens,
        cost_usd=usage.cost,
    )


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
