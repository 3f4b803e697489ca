"""Files in the form that Deep Agents gives them in its state and in a store."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

from forkback.errors import UsageError


def create_file_data(content: str, *, encoding: str = "utf-8") -> dict[str, Any]:
    """One value for the `files` of an input. `encoding` may also be "base64"."""
    return {"content": content, "encoding": encoding}


def file_data_to_string(file_data: Mapping[str, Any]) -> str:
    """The text of one of the `files` of a result."""
    content = file_data["content"]
    return (
        "\n".join(content) if isinstance(content, list) else content
    )  # Older versions kept lines.


def to_file_data(data: bytes) -> dict[str, Any]:
    try:
        return create_file_data(data.decode())
    except UnicodeDecodeError:
        return create_file_data(b64encode(data).decode(), encoding="base64")


def from_file_data(path: str, file: Any) -> bytes:
    if isinstance(file, bytes):
        return file
    file = create_file_data(file) if isinstance(file, str) else file
    try:
        text = file_data_to_string(file)
        return (
            b64decode(text) if file.get("encoding") == "base64" else text.encode(errors="replace")
        )
    except (AttributeError, LookupError, TypeError, ValueError):
        raise UsageError(
            f'The file {path!r} must be a text or {{"content": text}}, not {file!r:.80}.'
        ) from None
