"""Run AI agents so that any step can be forked, reverted or replayed."""


def __getattr__(name: str) -> object:
    """The public names are listed in `__init__.pyi`."""
    from forkback.exports import load

    return load(__name__, name)
