"""Files in a LangGraph store, in the form in which Deep Agents keeps them there."""

from datetime import UTC, datetime
from itertools import count
from typing import Any

from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore

from forkback.backends.flat import FlatFiles
from forkback.backends.protocol import Files, Scope, User
from forkback.backends.store import namespace_for
from forkback.langchain.files import from_file_data, to_file_data

_PAGE = 100


class GraphStoreBackend:
    """What a `StoreBackend` becomes when its store is LangGraph's."""

    def __init__(self, store: BaseStore, namespace: Any) -> None:
        self._store = store
        self._namespace = namespace

    def bind(self, scope: Scope) -> Files:
        names = namespace_for(self._namespace, Runtime(context=scope.context, store=self._store))
        if isinstance(scope.context, User):
            names = [scope.context.user_id, *names]
        return _StoreFiles(self._store, tuple(names), scope)


class _StoreFiles(FlatFiles):
    def __init__(self, store: BaseStore, namespace: tuple[str, ...], scope: Scope) -> None:
        self._store = store
        self._namespace = namespace
        self._scope = scope

    def get(self, path: str) -> bytes | None:
        item = self._store.get(self._namespace, path)
        return from_file_data(path, item.value) if item else None

    def put(self, path: str, data: bytes | None) -> None:
        # An undo must run in any process, and only this one has the store object.
        self._scope.effect = "irreversible"
        if data is None:
            self._store.delete(self._namespace, path)
            return
        old, now = self._store.get(self._namespace, path), datetime.now(UTC).isoformat()
        times = {"created_at": old.value.get("created_at", now) if old else now, "modified_at": now}
        self._store.put(self._namespace, path, to_file_data(data) | times)

    def sizes(self, prefix: str) -> dict[str, int]:
        sizes = {}
        for offset in count(step=_PAGE):
            page = self._store.search(self._namespace, limit=_PAGE, offset=offset)
            for item in page:  # A search also finds the namespaces below this one.
                is_file = item.namespace == self._namespace and "content" in item.value
                if is_file and item.key.startswith(prefix):
                    sizes[item.key] = len(from_file_data(item.key, item.value))
            if len(page) < _PAGE:
                break
        return sizes
