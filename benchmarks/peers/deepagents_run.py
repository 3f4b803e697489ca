"""One run of deepagents with its SQLite checkpointer. The twin of programs/forkback_run.py."""

import sqlite3

from deepagents import create_deep_agent
from deepagents.backends import LocalShellBackend
from langchain.agents.middleware import TodoListMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.sqlite import SqliteSaver

from benchmarks.programs.agent_task import PROMPT, Task

task = Task.from_arguments()


class InstantModel(BaseChatModel):
    turn: int = 0

    @property
    def _llm_type(self) -> str:
        return "instant"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *_, **__) -> ChatResult:
        call = {"name": "add_one", "args": {"number": self.turn}, "id": f"call_{self.turn}"}
        reply = AIMessage("", tool_calls=[call]) if self.turn < task.steps else AIMessage("done")
        self.turn += 1
        return ChatResult(generations=[ChatGeneration(message=reply)])


def model() -> BaseChatModel:
    if not task.url:
        return InstantModel()
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="instant", base_url=task.url, api_key="unused")


# Todos and a shell would slow its steps, so it has them only when prompts are compared.
extras = {"middleware": [TodoListMiddleware()], "backend": LocalShellBackend(task.workspace)}
connection = sqlite3.connect(task.store / "checkpoints.sqlite", check_same_thread=False)
agent = create_deep_agent(
    model(),
    tools=task.tools(),
    checkpointer=SqliteSaver(connection),
    **({} if task.steps else extras),
)
with task.timed():
    state = agent.invoke({"messages": [("user", PROMPT)]}, {"configurable": {"thread_id": "1"}})
connection.close()
task.report(state["messages"][-1].content)
