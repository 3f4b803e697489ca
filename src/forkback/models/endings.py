"""Why a reply ended. Each provider has its own words, and the libraries know only some of them."""

from typing import Literal

from forkback.models.protocol import ContextOverflowError, ModelError
from forkback.models.refusals import one_line

Ending = Literal["whole", "cut short", "window full", "refused", "broken"]

_REASONS: dict[Ending, tuple[str, ...]] = {
    "cut short": ("length", "max_tokens", "max_output_tokens"),
    "window full": ("model_context_window_exceeded", "model_length"),
    "refused": (
        *("refusal", "content_filter", "content_filtered", "guardrail_intervened", "sensitive"),
        *("safety", "recitation", "blocklist", "prohibited_content", "spii"),
    ),
    "broken": (
        *("error", "abort", "network_error", "insufficient_system_resource", "other", "language"),
        *("malformed_function_call", "malformed_tool_use", "malformed_model_output"),
        *("malformed_response", "unexpected_tool_call", "too_many_tool_calls"),
        "missing_thought_signature",
    ),
}
_PROMISE_A_CALL = ("tool_call", "tool_calls", "tool_use")


def ending_of(*reasons: object, has_calls: bool = True) -> Ending:
    """The first reason that is known decides."""
    for reason in reasons:
        if not has_calls and str(reason).lower() in _PROMISE_A_CALL:
            return "broken"
        for ending, known in _REASONS.items():
            if str(reason).lower() in known:
                return ending
    return "whole"


def fault_of(ending: Ending, model: str, reason: object) -> ModelError | None:
    """The error for a reply that must not be acted on."""
    match ending:
        case "refused":
            return ModelError(
                f"{model} refused to answer ({one_line(str(reason or 'no reason given'))}). Reword "
                "the request, go back to an earlier step, or use another model."
            )
        case "window full":
            return ContextOverflowError(
                f"The window of {model} filled up during its answer. Shorten the conversation, or "
                "use a larger model."
            )
        case "broken":
            return ModelError(f"{model} ended with {reason}. Try again, or use another model.")
    return None
