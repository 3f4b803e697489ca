"""Asking a server how large a context it gives a model, which is often less than the model's."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import httpx2

from forkback.models._connection import tls_context
from forkback.models.endpoint import Endpoint
from forkback.models.protocol import ModelRequest
from forkback.trace.messages import Text, ToolCall

_PATIENCE = 5
_OLLAMAS_DEFAULT = 4096
_CHARS_PER_TOKEN = 4


class Window(NamedTuple):
    tokens: int | None = None
    is_ollama: bool = False
    """Ollama drops the start of a request that is too large, and does not say so."""
    is_settled: bool = True
    """False if the server was down, so that it is worth asking again."""

    @property
    def remedy(self) -> str:
        if self.is_ollama:
            return "Start Ollama with a larger one, as in: OLLAMA_CONTEXT_LENGTH=64000 ollama serve"
        return "Start the server with a larger one."

    def would_truncate(self, request: ModelRequest) -> bool:
        if not (self.is_ollama and self.tokens):
            return False
        size = len(request.system) + len(str(request.tools))
        for part in (part for message in request.messages for part in message.parts):
            size += len(part.text) if isinstance(part, Text) else 0
            size += len(str(part.args)) if isinstance(part, ToolCall) else 0
        return size // _CHARS_PER_TOKEN > self.tokens


def ask_server(endpoint: Endpoint, load_timeout: float) -> Window:
    """This blocks. A server that is down, or that does not say, gives a window with no size."""
    if not (endpoint.url and (endpoint.has_open_weights or endpoint.provider == "ollama")):
        return Window()
    root = endpoint.url.rstrip("/").removesuffix("/v1")
    headers = {"authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
    try:
        with httpx2.Client(
            base_url=root, headers=headers, timeout=_PATIENCE, verify=tls_context()
        ) as http:
            return _ask(http, endpoint.model, load_timeout)
    except httpx2.TransportError as error:
        return Window(is_settled=not isinstance(error, httpx2.ConnectError))


def _ask(http: httpx2.Client, model: str, load_timeout: float) -> Window:
    if tokens := _number(lambda: _ollama(http, model, load_timeout)):
        return Window(tokens, is_ollama=True)
    return Window(
        _number(lambda: _llama_cpp(http, model))
        or _number(lambda: _listed(http, "/v1/models", model, "max_model_len"))
        or _number(lambda: _listed(http, "/api/v0/models", model, "loaded_context_length"))
    )


def _number(read: Callable[[], Any]) -> int | None:
    """A server of another kind answers with an error, or with something of another shape."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        return max(int(read()), 0) or None
    return None


def _ollama(http: httpx2.Client, model: str, load_timeout: float) -> Any:
    """The window is settled when the model is loaded, which a request with no prompt does."""
    http.get("/api/ps").json()["models"]  # Nothing is posted to a server of another kind.
    http.post("/api/generate", json={"model": model}, timeout=load_timeout)
    names = (model.lower(), f"{model.lower()}:latest")
    for loaded in http.get("/api/ps").json()["models"]:
        if loaded["name"].lower() in names:
            return loaded.get("context_length", _OLLAMAS_DEFAULT)
    return None


def _llama_cpp(http: httpx2.Client, model: str) -> Any:
    properties = http.get("/props", params={"model": model}).json()
    return properties["default_generation_settings"]["n_ctx"]


def _listed(http: httpx2.Client, path: str, model: str, field: str) -> Any:
    """vLLM, SGLang and LM Studio give the window in their lists of models."""
    return {each["id"]: each for each in http.get(path).json()["data"]}[model][field]
