"""Turning what the user typed into a model."""

from collections.abc import Sequence

from forkback.errors import UsageError
from forkback.models.endpoint import default_model
from forkback.models.protocol import Model
from forkback.models.provider import ProviderModel
from forkback.models.scripted import load_script

_MEMBERS = ("name", "context_window", "respond")


def resolve_model(spec: str | Model | None) -> Model:
    """Take `provider:model`, `script:FILE.json`, a model, or None to choose by the keys set."""
    if spec is None:
        spec = default_model()
    if isinstance(spec, str):
        provider, _, file = spec.partition(":")
        return load_script(file) if provider == "script" else ProviderModel(spec)
    # The class is checked first, as reading a provider's `context_window` takes seconds.
    if isinstance(spec, type) or not all(
        hasattr(type(spec), name) or hasattr(spec, name) for name in _MEMBERS
    ):
        raise UsageError(
            f"{type(spec).__name__} is not a Forkback model. Name one as a string, such as "
            f"'anthropic:claude-sonnet-5-5', or pass an instance that has {', '.join(_MEMBERS)}."
        )
    return spec


def with_provider_tools(model: Model, tools: Sequence[object]) -> Model:
    if not tools:
        return model
    if not hasattr(model, "with_provider_tools"):
        raise UsageError(
            f"{tools[0]!r:.80} is not a tool that {model.name} can run. Pass a Python function, "
            "or name the model as provider:model."
        )
    equipped: Model = model.with_provider_tools(*tools)
    return equipped
