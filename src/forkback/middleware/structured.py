"""`response_format`: the run ends with an answer that fits a type."""

import json
from typing import Any, Generic, TypeVar

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from forkback.agent.middleware import Middleware
from forkback.agent.runtime import Runtime, ToolRuntime
from forkback.agent.tools import Tool, ToolError, json_schema, list_faults
from forkback.errors import UsageError
from forkback.models.protocol import ModelError, ToolSchema
from forkback.trace.messages import AssistantMessage

Output = TypeVar("Output")
_TOOL = "final_answer"
_REMINDERS = 3
_GUIDANCE = f"When the work is done, give your answer by calling {_TOOL}."


class StructuredAnswer(Middleware, Generic[Output]):
    def __init__(self, shape: type[Output]) -> None:
        try:
            if isinstance(shape, dict | str):
                raise TypeError
            self._adapter = TypeAdapter(shape)
            schema = json_schema(self._adapter)
        except (PydanticUserError, TypeError):
            raise UsageError(
                f"response_format={shape!r:.80} is not a type that pydantic can validate. Use a "
                "BaseModel, a dataclass, or a type such as list[str]."
            ) from None
        self._boxed = schema.get("type") != "object"  # A tool's arguments are always an object.
        if self._boxed:
            shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            schema = {
                "type": "object",
                "properties": {"value": schema},
                "required": ["value"],
                **shared,
            }
        described = ToolSchema(_TOOL, "Give your final answer, which ends the run.", schema)
        self.tools = (
            Tool(self._answer, described, self._parse, "reversible", runtime_parameter="runtime"),
        )

    def output(self, answer: str) -> Output:
        """The model's answers were checked on arrival, so only middleware's can fail here."""
        try:
            return self._read(answer)
        except ValidationError as error:
            raise UsageError(
                f"runtime.finish() was given {answer!r:.80}, but it takes JSON that fits "
                f"response_format. {list_faults(error)}"
            ) from None

    def _read(self, answer: str) -> Output:
        """The typed form of an answer. It may be fenced as a block of code."""
        return self._adapter.validate_json(answer.strip().strip("`").removeprefix("json"))

    async def prompt(self, runtime: Runtime[Any]) -> str:
        return _GUIDANCE

    async def after_model(self, runtime: Runtime[Any]) -> None:
        """A plain reply will do if it is the right JSON. Otherwise ask again."""
        answer = runtime.run.state.answer
        if answer is None:
            return
        try:
            self._read(answer)
        except ValidationError as error:
            latest = runtime.messages[-2 * _REMINDERS :]
            told = (each.text for each in latest if not isinstance(each, AssistantMessage))
            if sum(_GUIDANCE in text for text in told) >= _REMINDERS:
                raise ModelError(
                    f"After {_REMINDERS} reminders the model's answer still does not fit "
                    f"response_format: {list_faults(error)} Continue the branch with a new prompt."
                ) from None
            runtime.tell(_GUIDANCE)

    before_agent = after_model  # A fork or a crash may have skipped the check of a reply.

    def _parse(self, args: dict[str, Any]) -> dict[str, Any]:
        answer = json.dumps(args.get("value") if self._boxed else args, ensure_ascii=False)
        try:
            self._read(answer)
        except ValidationError as error:
            raise ToolError(f"Invalid answer. {list_faults(error)}") from None
        return {"answer": answer}

    async def _answer(self, answer: str, runtime: ToolRuntime[Any]) -> str:
        runtime.finish(answer)
        return "The answer is accepted."
