"""Attempts on many machines. Temporal queues, watches and retries them; a remote holds the work."""

from importlib.util import find_spec

from forkback.errors import UsageError

if find_spec("temporalio") is None:
    raise UsageError("Temporal needs an extra: pip install 'forkback[temporal]'")

from forkback.integrations.temporal.executor import TemporalExecutor

__all__ = ["TemporalExecutor"]
