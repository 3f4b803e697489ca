"""Agents over agents: what cheap forks make possible.

They act on branches and agents through public names alone, as a user's own could. Two need
more: `delegation` hands an async subagent's branch to an executor, and `ports` asks the driver.
"""


def __getattr__(name: str) -> object:
    """The public names are listed in `__init__.pyi`."""
    from forkback.exports import load

    return load(__name__, name)
