"""All that decides how a request is changed so that its provider takes it."""

from forkback.models.ceilings import Ceiling
from forkback.models.endpoint import RESPONSES_API, Endpoint
from forkback.trace.events import Record

ADJACENT_TURNS = "adjacent turns"
"""Stands among what is left out once a server has asked for roles that alternate."""
_FLAG_ERRORS = ("anthropic", "bedrock", "google", "langchain")
_BEDROCKS_CEILING = Ceiling(5, images=False)


class Repairs(Record, frozen=True):
    """It is stored with each model turn, so a new field needs a default that changes nothing."""

    model: str
    provider_tools: str = ""
    limits_keys: bool = False
    """Whether the names of a tool's arguments must be plain."""
    alternates: bool = False
    """Whether the user and the model must take turns."""
    text_results: bool = False
    """Whether a tool's result can hold nothing but text."""
    flags_errors: bool = False
    """Whether a result has a field to say that it is an error."""
    left_out: frozenset[str] = frozenset()
    """The digests of what the server has refused."""
    ceilings: tuple[Ceiling, ...] = ()
    takes_hyphens: bool = True
    """Whether the name of a tool may have one."""
    takes_webp: bool = True
    takes_recursion: bool = True
    """Whether a tool's schema may hold itself. For most, pydantic-ai inlines references."""


def repairs_for(
    endpoint: Endpoint, provider_tools: str, left_out: frozenset[str], ceilings: tuple[Ceiling, ...]
) -> Repairs:
    provider = endpoint.provider.removeprefix("gateway/")
    flags_errors = provider.startswith(_FLAG_ERRORS) and provider != "bedrock-mantle"
    # Many chat templates insist on turns that alternate, and a server does not say so ahead.
    alternates = endpoint.has_open_weights or ADJACENT_TURNS in left_out
    takes_files = flags_errors or provider in RESPONSES_API
    if provider == "langchain":  # It does not tell which wire format it speaks.
        takes_files = endpoint.is_claude
    return Repairs(
        endpoint.name,
        provider_tools,
        limits_keys=endpoint.is_claude,
        alternates=alternates,
        text_results=alternates or not takes_files,
        flags_errors=flags_errors,
        left_out=left_out,
        ceilings=(_BEDROCKS_CEILING, *ceilings) if provider == "bedrock" else ceilings,
        takes_hyphens="cohere" not in endpoint.name,
        takes_webp=not endpoint.has_open_weights,  # Neither llama.cpp nor xAI reads it.
        takes_recursion=not (endpoint.has_open_weights or "gemini" in endpoint.model),
    )
