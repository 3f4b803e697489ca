"""How absolute, normalised paths relate to one another. Nothing here touches the filesystem."""

from collections.abc import Iterator


def within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def ancestors(path: str) -> Iterator[str]:
    """The directories above a path, the nearest first."""
    while path != "/":
        yield (path := path.rpartition("/")[0] or "/")
