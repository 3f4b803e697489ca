"""Agents and checks that a user names as MODULE:NAME."""

import os
import sys
from importlib import import_module

from forkback.errors import ForkbackError, UsageError


def load_named(reference: object) -> object:
    """The module may also be given as the path of its file."""
    module, _, name = reference.partition(":") if isinstance(reference, str) else ("", "", "")
    if not (module and name):
        raise UsageError(f"Name it as MODULE:NAME, such as my_app:agent, not {reference!r:.80}.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # It goes last, so that a project's files shadow no library.
    try:
        return getattr(import_module(module.removesuffix(".py").replace("/", ".")), name)
    except ForkbackError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot load {reference}: {type(error).__name__}: {error}") from None
