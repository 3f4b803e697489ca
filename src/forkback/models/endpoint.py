"""The providers, and where each finds its key and its address."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from forkback.errors import UsageError
from forkback.models.protocol import ModelError


class Provider(NamedTuple):
    key_variables: tuple[str, ...]
    url_variable: str
    default_model: str | None = None
    needs_key: bool = True
    """False if it has another way to sign in, such as a cloud's own credentials."""


PROVIDERS = {
    "anthropic": Provider(
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), "ANTHROPIC_BASE_URL", "claude-sonnet-5-5"
    ),
    "openai": Provider(("OPENAI_API_KEY",), "OPENAI_BASE_URL", "gpt-6.2-sol"),
    "openai-chat": Provider(("OPENAI_API_KEY",), "OPENAI_BASE_URL"),
    "google": Provider(
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"), "GOOGLE_GEMINI_BASE_URL", "gemini-3.8-flash"
    ),
    "ollama": Provider(("OLLAMA_API_KEY",), "OLLAMA_BASE_URL"),
    "vllm": Provider(("VLLM_API_KEY",), "VLLM_BASE_URL", needs_key=False),
    "openrouter": Provider(("OPENROUTER_API_KEY",), "OPENROUTER_BASE_URL"),
    "azure": Provider(("AZURE_OPENAI_API_KEY",), "AZURE_OPENAI_ENDPOINT"),
    "azure-responses": Provider(("AZURE_OPENAI_API_KEY",), "AZURE_OPENAI_ENDPOINT"),
    "bedrock": Provider(
        ("AWS_BEARER_TOKEN_BEDROCK",), "AWS_ENDPOINT_URL_BEDROCK_RUNTIME", needs_key=False
    ),
    "google-cloud": Provider((), "GOOGLE_VERTEX_BASE_URL", needs_key=False),
    "anthropic-vertex": Provider((), "ANTHROPIC_VERTEX_BASE_URL", needs_key=False),
}
"""Any other provider is looked up in pydantic-ai, which takes a second to import."""

RESPONSES_API = ("openai", "azure-responses")

ALIASES = {
    "anthropic_bedrock": "bedrock",
    "azure_openai": "azure",
    "bedrock_converse": "bedrock",
    "bedrock_mantle_openai": "bedrock-mantle",
    "gateway/converse": "gateway/bedrock",
    "google_anthropic_vertex": "anthropic-vertex",
    "google_genai": "google",
    "google_vertexai": "google-cloud",
    "mistralai": "mistral",
    "openai-responses": "openai",
}
"""The names that programs written for Deep Agents or pydantic-ai use."""

_UNDECLARED_KEYS = {
    "cloudflare": "CLOUDFLARE_API_TOKEN",
    "openai-chatgpt": "OPENAI_CHATGPT_TOKEN",
    "snowflake": "SNOWFLAKE_TOKEN",
}
"""The providers whose classes in pydantic-ai do not say where their keys are."""
_NO_CHAT = ("elevenlabs", "github", "sentence-transformers", "system-one", "typesafe", "voyageai")
"""These serve speech, embeddings or decisions, except for GitHub Models, which has closed."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    provider: str
    model: str
    url: str | None
    """None for the provider's own service."""
    key: str = field(repr=False)
    key_source: str
    """What the user has to change if the key is wrong."""
    url_source: str
    """What the user has to change if the address is wrong."""

    @property
    def name(self) -> str:
        return f"{self.provider}:{self.model}"

    @property
    def is_claude(self) -> bool:
        return "claude" in self.model

    @property
    def has_open_weights(self) -> bool:
        """Whether anyone may be serving it, with a window and a chat template of their own."""
        return not re.search(r"claude|gemini|gpt-\d|(^|/)o\d", self.model)

    def __str__(self) -> str:
        """The server, without any password or query in its address."""
        return urlsplit(self.url).netloc.rpartition("@")[2] if self.url else self.provider


class Options(NamedTuple):
    """How a ProviderModel was told to call its model."""

    endpoint: Endpoint
    settings: dict[str, Any]
    timeout: float
    max_retries: int
    context_window: int | None
    provider_tools: tuple[Any, ...]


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
    name = ALIASES.get(name, name)
    provider = model and (PROVIDERS.get(name) or _library_provider(name))
    if not provider:
        raise UsageError(
            f"{spec!r} names no model. Write provider:model, with {', '.join(PROVIDERS)} or "
            "another provider of pydantic-ai. For any other server, set OPENAI_BASE_URL and "
            "write openai-chat:MODEL."
        )
    url_source = "base_url" if url else provider.url_variable
    url = url or _variable(provider.url_variable) or (_ollama_url() if name == "ollama" else None)
    if url and not is_web_address(url):
        raise UsageError(
            f"The address for {name} must look like http://localhost:8080/v1. Check {url_source}."
        )
    source = f"the credentials for {name}" if key is None else "api_key"
    if key is None and provider.key_variables:
        source = next(filter(_variable, provider.key_variables), provider.key_variables[0])
        key = _variable(source)
    key = key or ""
    if provider.needs_key and not key and not url:
        raise ModelError(f"{spec} needs a key. Set {source}.")
    if not (key.isascii() and key.isprintable()):
        raise ModelError(f"{source} holds a character that no key has. Copy the key again.")
    return Endpoint(name, model, url, key, source, url_source)


def _library_provider(name: str) -> Provider | None:
    if name in _NO_CHAT or name.endswith("-decisions"):
        raise UsageError(f"{name} has no chat models, so it cannot run an agent. Name another.")
    from pydantic_ai.providers import infer_provider_class

    try:
        variables = infer_provider_class(name).credential_env_vars
    except ImportError as error:
        raise ModelError(f"{name} needs another package. {error}") from None
    except (ValueError, RuntimeError):  # The gateway raises the library's own kind of error.
        return None
    if name.startswith("gateway/"):
        return Provider(("PYDANTIC_AI_GATEWAY_API_KEY",), "PYDANTIC_AI_GATEWAY_BASE_URL")
    if name in _UNDECLARED_KEYS:
        variables = (_UNDECLARED_KEYS[name],)
    url_variable = f"{name.upper().replace('-', '_')}_BASE_URL"
    return Provider(variables, url_variable, needs_key=bool(variables))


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
