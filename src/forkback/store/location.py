"""Where Forkback keeps its data."""

import os


def forkback_home() -> str:
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return os.path.realpath(
        os.path.expanduser(os.environ.get("FORKBACK_HOME") or f"{data}/forkback")
    )


def database_path(store: str) -> str:
    return f"{store}/store.sqlite"


def store_path(workspace: str) -> str:
    """Where the store of a workspace is, or would be."""
    from hashlib import sha256  # It is slow to load, and a standby's caller needs only the home.

    name = "".join(
        char for char in os.path.basename(workspace) if char.isascii() and char.isalnum()
    )
    return f"{forkback_home()}/stores/{name[:24]}-{sha256(os.fsencode(workspace)).hexdigest()[:16]}"
