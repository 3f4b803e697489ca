"""Run AI agents so that any step can be forked, reverted or replayed."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from forkback.agent.agent import Agent as Agent
    from forkback.agent.agent import Result as Result
    from forkback.agent.decisions import Command as Command
    from forkback.agent.middleware import Middleware as Middleware
    from forkback.agent.middleware import wrap_model_call as wrap_model_call
    from forkback.agent.middleware import wrap_tool_call as wrap_tool_call
    from forkback.agent.run import get_stream_writer as get_stream_writer
    from forkback.agent.runtime import Runtime as Runtime
    from forkback.agent.runtime import ToolRuntime as ToolRuntime
    from forkback.agent.tools import tool as tool
    from forkback.backends.composite import CompositeBackend as CompositeBackend
    from forkback.backends.filesystem import FilesystemBackend as FilesystemBackend
    from forkback.backends.local_shell import LocalShellBackend as LocalShellBackend
    from forkback.backends.shared import SharedBackend as SharedBackend
    from forkback.backends.state import StateBackend as StateBackend
    from forkback.backends.store import StoreBackend as StoreBackend
    from forkback.errors import ConflictError as ConflictError
    from forkback.errors import ForkbackError as ForkbackError
    from forkback.harness import SubAgent as SubAgent
    from forkback.harness import create_deep_agent as create_deep_agent
    from forkback.integrations.acp import AgentServerACP as AgentServerACP
    from forkback.meta.delegation import AsyncSubAgent as AsyncSubAgent
    from forkback.middleware.context import ContextLimits as ContextLimits
    from forkback.repo.repo import Branch as Branch
    from forkback.repo.repo import Repo as Repo
    from forkback.trace.commit import Commit as Commit
    from forkback.trace.permissions import Permissions as Permissions

# Loaded on first use, so that `forkback exec` does not pay for the agent's imports.
_HOMES = {
    "Agent": "agent.agent",
    "AgentServerACP": "integrations.acp",
    "AsyncSubAgent": "meta.delegation",
    "Branch": "repo.repo",
    "Command": "agent.decisions",
    "Commit": "trace.commit",
    "CompositeBackend": "backends.composite",
    "ConflictError": "errors",
    "ContextLimits": "middleware.context",
    "FilesystemBackend": "backends.filesystem",
    "ForkbackError": "errors",
    "LocalShellBackend": "backends.local_shell",
    "Middleware": "agent.middleware",
    "Permissions": "trace.permissions",
    "Repo": "repo.repo",
    "Result": "agent.agent",
    "Runtime": "agent.runtime",
    "SharedBackend": "backends.shared",
    "StateBackend": "backends.state",
    "StoreBackend": "backends.store",
    "SubAgent": "harness",
    "ToolRuntime": "agent.runtime",
    "create_deep_agent": "harness",
    "get_stream_writer": "agent.run",
    "tool": "agent.tools",
    "wrap_model_call": "agent.middleware",
    "wrap_tool_call": "agent.middleware",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'forkback' has no attribute {name!r}")
    return getattr(import_module(f"forkback.{_HOMES[name]}"), name)
