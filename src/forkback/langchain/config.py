"""LangChain's config, through which its tools, models and `get_config` learn about a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.runnables.config import RunnableConfig, ensure_config, var_child_runnable_config
from langgraph.runtime import Runtime

from forkback.agent.run import get_stream_writer

BLOCKING = "__forkback_blocking"
"""Whether the program called `invoke` or `stream`, as opposed to their async forms."""
_RUNTIME = "__pregel_runtime"
"""Where LangGraph's `get_runtime`, `get_store` and `get_stream_writer` look."""


def with_runtime(given: RunnableConfig | None, context: Any, store: Any) -> RunnableConfig:
    """The config, on top of that of any call which is under way."""
    config = ensure_config(given)
    runtime = Runtime(context=context, store=store, stream_writer=_write)
    config["configurable"] = {**config["configurable"], _RUNTIME: runtime}
    return config


@contextmanager
def in_force(config: RunnableConfig) -> Iterator[None]:
    token = var_child_runnable_config.set(config)
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


def _write(data: Any) -> None:
    get_stream_writer()(data)
