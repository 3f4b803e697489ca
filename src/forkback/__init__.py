"""Run AI agents so that any step can be forked, reverted or replayed."""

import os
import sys

if sys.platform == "win32":
    _USE_WSL = "Forkback needs Linux or macOS. On Windows, run `wsl --install` and use it in WSL 2."
    # The command's user gets the one line, and a program gets an error that it can catch.
    _is_command = os.path.basename(sys.argv[0]).startswith("forkback")
    raise SystemExit(_USE_WSL) if _is_command else ImportError(_USE_WSL)


def __getattr__(name: str) -> object:
    """The public names are listed in `__init__.pyi`."""
    from forkback.exports import load

    try:
        return load(__name__, name)
    except AttributeError:
        from forkback.langchain.unsupported import IMPORTS, refusal

        if name in IMPORTS:  # `from forkback import` would hide the text of an AttributeError.
            raise ImportError(refusal(name, IMPORTS[name])) from None
        raise
