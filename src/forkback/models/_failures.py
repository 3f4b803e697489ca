"""What to do about a failed request: wait and try again, or tell the user what to change."""

import random
from typing import Any

from pydantic_ai import exceptions as library

from forkback.models.endpoint import Endpoint
from forkback.models.protocol import ContextOverflowError, ModelError
from forkback.models.refusals import Refusal, one_line, tells_of_overflow

FIRST_DELAY = 1.0
_LONGEST_DELAY = 120
_RETRIES_WITH_NO_ANSWER = 2
"""A server that is down or silent seldom recovers in seconds, and the user is waiting."""

_GOOGLES_SIGN_IN = (
    "Check GOOGLE_APPLICATION_CREDENTIALS, or sign in with: gcloud auth application-default login"
)
_REFUSALS = (library.ModelRequestRejectedError, library.ModelServerError, library.UserError)
_PASSING = (
    library.ModelRateLimitError,
    library.ModelUnavailableError,
    library.ModelServerError,
    library.ModelEmptyResponseError,
)


class MalformedAnswerError(Exception):
    """The server gave up on an answer, as when it could not parse the model's tool call."""


_NO_ANSWER = (library.ModelConnectionError, library.UnexpectedModelBehavior, MalformedAnswerError)


def retry_delay(error: Exception, retries: int) -> float | None:
    """Seconds to wait after this many retries, or None if another would not help."""
    if _overflowed(error) or isinstance(error, library.ModelQuotaExceededError):
        return None
    if isinstance(error, _NO_ANSWER):
        if retries >= _RETRIES_WITH_NO_ANSWER:
            return None
    elif not isinstance(error, _PASSING):
        return None
    asked: float | None = getattr(error, "retry_after", None)
    if asked is not None:
        return asked if asked <= _LONGEST_DELAY else None
    return min(FIRST_DELAY * 2.0**retries, _LONGEST_DELAY) * random.uniform(0.75, 1.25)


def refusal(error: Exception, endpoint: Endpoint) -> Refusal | None:
    """What the server or the library found wrong with a request, if that is why it failed.

    llama.cpp reports what it cannot take as a server error, and a gateway nests the provider's
    words in its own, so this is the whole body.
    """
    is_overflow = _overflowed(error)
    # For a PDF, the library's Hugging Face model raises a bare RuntimeError.
    is_refusal = isinstance(error, _REFUSALS) or str(error).startswith("Unsupported binary content")
    if not (is_overflow or is_refusal) or _is_about_the_key(error):
        return None
    in_short = cause(error, endpoint)
    return Refusal(f"{getattr(error, 'body', None) or error}\n{in_short}", in_short, is_overflow)


def cause(error: Exception, endpoint: Endpoint) -> str:
    """The failure in one short line, with no key in it."""
    status = f"HTTP {error.status_code}: " if isinstance(error, library.ModelHTTPError) else ""
    said = _server_said(error) or str(error) or type(error).__name__
    if _is_googles_sign_in(error) and error.args:
        said = str(error.args[0])
    if len(endpoint.key) > 4:
        said = said.replace(endpoint.key, "[key]")
    return status + one_line(said)


def explain(error: Exception, endpoint: Endpoint) -> ModelError:
    name = endpoint.name
    if _is_about_the_key(error):  # Its text is left out, since servers quote part of the key.
        problem = "refused the key" if endpoint.key else "needs a key"
        return ModelError(
            f"{name}: {endpoint} {problem}. Set {endpoint.key_source} to a valid one."
        )
    failed = f"{name} failed ({cause(error, endpoint)})."
    if _overflowed(error):
        return ContextOverflowError(f"{failed} Shorten the conversation, or use a larger model.")
    return ModelError(f"{failed} {_remedy(error, endpoint)}")


def _remedy(error: Exception, endpoint: Endpoint) -> str:
    address = endpoint.url_source
    match error:
        case _ if _is_googles_sign_in(error):
            return _GOOGLES_SIGN_IN
        case library.ModelQuotaExceededError():
            return "Check the account's credit and spending limits."
        case library.ModelAPIError(retry_after=seconds) if seconds:
            return f"Try again in {seconds:.0f} s."
        case library.ModelNotFoundError() | library.ModelHTTPError(status_code=404):
            if endpoint.provider == "ollama":
                return f"Get the model with: ollama pull {endpoint.model}"
            if endpoint.provider == "google-cloud" and endpoint.url:
                return f"Check the model's name, GOOGLE_CLOUD_PROJECT and {address}."
            if endpoint.provider == "openai" and endpoint.url:
                return f"If {endpoint} has no Responses API, use openai-chat:{endpoint.model}."
            return "Check the model's name" + (f", and {address}." if endpoint.url else ".")
        case library.ModelConnectionError():
            if endpoint.url:
                return f"Check that the server at {endpoint} is running, or set {address}."
            return "Check the network, then try again."
        case MalformedAnswerError():
            return "Try again, or use another model."
        case _ if isinstance(error, _PASSING):
            return "Try again later."
        case library.ModelRequestRejectedError() | library.UserError():
            return "Change the request or the model's settings, or use another model."
    return f"Check that {endpoint} serves this model and speaks the API of {endpoint.provider}."


def _is_googles_sign_in(error: Exception) -> bool:
    """The error is known by its module, so that other providers are spared importing that."""
    return type(error).__module__ == "google.auth.exceptions"


def _is_about_the_key(error: Exception) -> bool:
    """A 403 does not count, as the server knows the key and says what that may not do."""
    status = getattr(error, "status_code", None)
    return status == 401 or (isinstance(error, library.ModelAuthenticationError) and status != 403)


def _overflowed(error: Exception) -> bool:
    said = _server_said(error)
    if isinstance(error, library.ModelRateLimitError):  # gRPC has one code for both.
        return "message larger than max" in said
    return (
        isinstance(error, library.ModelContextWindowExceededError)
        or getattr(error, "status_code", None) == 413
        or tells_of_overflow(said)
    )


def _server_said(error: Exception) -> str:
    body = getattr(error, "body", None)
    while isinstance(body, dict) and (inner := _inner(body)):
        body = inner
    return str(body or "")


def _inner(body: dict[str, Any]) -> object:
    """OpenRouter quotes its provider under `metadata`, and Bedrock's keys have capitals."""
    if isinstance(metadata := body.get("metadata"), dict) and metadata.get("raw"):
        return metadata["raw"]
    return next(filter(None, map(body.get, ("message", "error", "Message", "Error"))), None)
