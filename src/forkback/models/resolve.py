"""From what the user typed to a model."""

from forkback.errors import UsageError
from forkback.models.protocol import Model
from forkback.models.scripted import load_script


def resolve_model(spec: str | Model | None) -> Model:
    """Take `provider:model`, `script:FILE.json`, a model, or None to choose by the keys set."""
    if spec is None:
        raise UsageError("No model was named and no key is set. Set ANTHROPIC_API_KEY.")
    if not isinstance(spec, str):
        return spec
    provider, _, model = spec.partition(":")
    if provider == "script":
        return load_script(model)
    raise UsageError(f"Unknown provider {provider!r}.")
