"""The providers, and where each finds its key and its address."""

import os
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlsplit

from forkback.errors import UsageError
from forkback.models.protocol import ModelError


class Provider(NamedTuple):
    key_variables: tuple[str, ...]
    url_variable: str
    default_model: str | None = None


PROVIDERS = {
    "anthropic": Provider(("ANTHROPIC_API_KEY",), "ANTHROPIC_BASE_URL", "claude-sonnet-5-5"),
    "openai": Provider(("OPENAI_API_KEY",), "OPENAI_BASE_URL", "gpt-6.2-sol"),
    "openai-chat": Provider(("OPENAI_API_KEY",), "OPENAI_BASE_URL"),
    "google": Provider(
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"), "GOOGLE_GEMINI_BASE_URL", "gemini-3.8-flash"
    ),
    "ollama": Provider(("OLLAMA_API_KEY",), "OLLAMA_BASE_URL"),
}


@dataclass(frozen=True, slots=True)
class Endpoint:
    provider: str
    model: str
    url: str | None
    """None for the provider's own service."""
    key: str = field(repr=False)
    key_source: str
    """What the user has to change if the key is wrong."""

    @property
    def name(self) -> str:
        return f"{self.provider}:{self.model}"

    def __str__(self) -> str:
        """The server, without any password or query in its address."""
        return urlsplit(self.url).netloc.rpartition("@")[2] if self.url else self.provider


def keyed_models() -> list[str]:
    """The default model of each provider whose key is set."""
    return [
        f"{name}:{provider.default_model}"
        for name, provider in PROVIDERS.items()
        if provider.default_model and any(map(_variable, provider.key_variables))
    ]


def default_model() -> str:
    if models := keyed_models():
        return models[0]
    raise ModelError(
        "No model was named and no key is set. Set ANTHROPIC_API_KEY, OPENAI_API_KEY or "
        "GOOGLE_API_KEY, or name a local model, such as ollama:qwen3."
    )


def find_endpoint(spec: str, url: str | None, key: str | None) -> Endpoint:
    """Complete `provider:model` from the environment."""
    name, _, model = spec.partition(":")
    if name not in PROVIDERS or not model:
        raise UsageError(
            f"{spec!r} names no model. Write provider:model, with one of {', '.join(PROVIDERS)}. "
            "For another server, set OPENAI_BASE_URL and write openai-chat:MODEL."
        )
    provider = PROVIDERS[name]
    url = url or _variable(provider.url_variable) or (_ollama_url() if name == "ollama" else None)
    if url and not is_web_address(url):
        raise UsageError(
            f"The address for {name} must look like http://localhost:8080/v1. "
            f"Check {provider.url_variable}."
        )
    source = "api_key"
    if key is None:
        source = next(filter(_variable, provider.key_variables), provider.key_variables[0])
        key = _variable(source)
    if not key and not url:
        raise ModelError(f"{spec} needs a key. Set {source}.")
    if not (key.isascii() and key.isprintable()):
        raise ModelError(f"{source} holds a character that no key has. Copy the key again.")
    return Endpoint(name, model, url, key, source)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _ollama_url() -> str:
    """Ollama's own variable may leave out the scheme and the port."""
    host = _variable("OLLAMA_HOST").rstrip("/") or "localhost"
    if "://" not in host:
        host = f"http://{host}" if host.rpartition(":")[2].isdigit() else f"http://{host}:11434"
    return f"{host}/v1"


def usual_models(*current: str | None) -> list[str]:
    """What to offer as a choice: those given, then that of each provider whose key is set."""
    return list(dict.fromkeys([*filter(None, current), *keyed_models()]))
