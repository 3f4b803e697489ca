"""Making pydantic-ai's model for an endpoint. Only that provider's SDK is imported."""

import inspect
from collections.abc import Callable
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

import httpx2
import pydantic_ai
from pydantic_ai.models import Model, infer_model
from pydantic_ai.providers import Provider, infer_provider_class

from forkback.models.endpoint import Endpoint, Options

pydantic_ai.BANNER_ENABLED = False  # The banner would start a version check over the network.

_OWN_TRANSPORT = ("bedrock", "cohere", "groq", "huggingface", "xai")
"""The providers whose SDKs cannot use Forkback's HTTP client."""
_SIGNS_IN = ("bedrock", "bedrock-mantle", "google-cloud")
"""The providers that use their cloud's credentials if they are given no key."""
_ADDRESS_ARGUMENTS = ("base_url", "azure_endpoint", "api_base")


def build_model(options: Options, http: httpx2.AsyncClient) -> Model:
    endpoint = options.endpoint
    if endpoint.provider == "anthropic-vertex" or endpoint.key_source == "ANTHROPIC_AUTH_TOKEN":
        provider = _anthropic_with_token(endpoint, http)
        return infer_model(f"anthropic:{endpoint.model}", lambda _: provider)
    provider = _provider(options, http)
    if endpoint.provider.removeprefix("gateway/") == "bedrock":
        # boto3 would repeat each of Forkback's own attempts, and the library has no setting for it.
        provider.client.meta.events.unregister(
            "needs-retry.bedrock-runtime", unique_id="retry-config-bedrock-runtime"
        )
    try:
        return infer_model(endpoint.name, lambda _: provider)
    except ImportError as error:
        if "`openai`" not in str(error):
            raise
        # The library would say that the package is missing.
        raise ImportError(
            f"the openai package, at {version('openai')}, is too old for it. Run `pip install -U "
            "openai`, even if pip warns that another package, such as verifiers, wants the old one"
        ) from None


def _provider(options: Options, http: httpx2.AsyncClient) -> Provider[Any]:
    endpoint = options.endpoint
    name, key = endpoint.provider, endpoint.key or None
    if name.startswith("gateway/"):
        from pydantic_ai.providers.gateway import gateway_provider

        upstream = name.removeprefix("gateway/")
        shared = None if upstream in _OWN_TRANSPORT else http
        through: Callable[..., Provider[Any]] = gateway_provider
        return through(upstream, api_key=key, base_url=endpoint.url, http_client=shared)
    make: Callable[..., Provider[Any]] = infer_provider_class(name)
    if name == "openai-chatgpt":  # The library takes only a whole sign-in, or a client of the SDK.
        from openai import AsyncOpenAI

        client = AsyncOpenAI(api_key=endpoint.key, base_url=endpoint.url, http_client=http)
        return make(openai_client=client)
    taken = inspect.signature(make).parameters
    # A server of the user's own may need no key, but the SDKs insist on one.
    if not key and endpoint.url and name not in _SIGNS_IN:
        key = "none"
    arguments = {
        next((each for each in _ADDRESS_ARGUMENTS if each in taken), ""): endpoint.url,
        "api_host": urlsplit(endpoint.url or "").netloc,  # xAI speaks gRPC, which has no paths.
        "token" if "token" in taken else "api_key": key,
        "http_client": None if name in _OWN_TRANSPORT else http,
        "aws_read_timeout": options.timeout,
        # This part of Google's SDK would repeat each of Forkback's own attempts.
        "retry_options": {"attempts": 1} if name == "google-interactions" else None,
    }
    return make(**{each: value for each, value in arguments.items() if value and each in taken})


def _anthropic_with_token(endpoint: Endpoint, http: httpx2.AsyncClient) -> Provider[Any]:
    """The library's provider takes only an API key, or else a client of the SDK."""
    from anthropic import AsyncAnthropic, AsyncAnthropicVertex
    from pydantic_ai.providers.anthropic import AnthropicProvider

    if endpoint.provider == "anthropic":
        client = AsyncAnthropic(auth_token=endpoint.key, base_url=endpoint.url, http_client=http)
        return AnthropicProvider(anthropic_client=client)
    token = endpoint.key or None
    vertex = AsyncAnthropicVertex(access_token=token, base_url=endpoint.url, http_client=http)
    return AnthropicProvider(anthropic_client=vertex)
