"""Files that live in the trace."""

from forkback.backends.flat import FlatFiles
from forkback.backends.protocol import Files, Scope


class StateBackend:
    """Keeps files with the conversation, so they fork and revert with it and touch no disk."""

    def bind(self, scope: Scope) -> Files:
        return _StateFiles(scope)


class _StateFiles(FlatFiles):
    def __init__(self, scope: Scope) -> None:
        self._before = scope.files
        self._changes = scope.changes

    def get(self, path: str) -> bytes | None:
        return self._changes.get(path, self._before.get(path))

    def put(self, path: str, data: bytes | None) -> None:
        self._changes[path] = data

    def sizes(self, prefix: str) -> dict[str, int]:
        return {
            path: len(data)
            for path, data in {**self._before, **self._changes}.items()
            if data is not None and path.startswith(prefix)
        }
