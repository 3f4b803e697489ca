"""Finding the keys, the region and the address of an S3 store, as Amazon's own tools do."""

import os
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from forkback.errors import UsageError

_CREDENTIALS = (
    *("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_METADATA_ENDPOINT"),
    *("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
    "AWS_SKIP_SIGNATURE",
)
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_REGIONS = ("AWS_REGION", "AWS_DEFAULT_REGION")
_KEYS_LAST = timedelta(minutes=10)
"""botocore renews temporary keys at least this long before they expire."""


def store_options(url: str) -> dict[str, Any]:
    """What obstore's `S3Store` needs beside the variables that it reads by itself."""
    options: dict[str, Any] = {}
    if not _variable(*_CREDENTIALS):
        options = _from_profile(url)
    elif _variable("AWS_PROFILE"):
        with suppress(UsageError):  # The variables are enough, and the profile may be a stale one.
            options = _from_profile(url)
    if endpoint := _variable(*_ENDPOINTS):
        options["endpoint"] = endpoint
    return options


def _from_profile(url: str) -> dict[str, Any]:
    """obstore does not read `~/.aws`. botocore does, with its roles, programs and sign-ons."""
    remedy = f"Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, to reach {url}."
    try:
        from botocore.configprovider import ConfiguredEndpointProvider
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.session import Session
    except ImportError:
        raise UsageError(f"{remedy} A profile needs: pip install 'forkback[s3]'") from None

    def keys() -> dict[str, Any]:
        frozen = credentials.get_frozen_credentials()
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.now(UTC) + _KEYS_LAST,
        }

    try:
        session = Session()
        # Off Amazon's cloud, the search for an instance's role would only wait for its timeout.
        session.get_component("credential_provider").remove("iam-role")
        if not (credentials := session.get_credentials()):
            raise UsageError(remedy)
        keys()  # A sign-on that has expired shows here, in botocore's own words.
        profile = session.get_scoped_config()
        options = {
            "credential_provider": None if _variable("AWS_SKIP_SIGNATURE") else keys,
            "region": _variable(*_REGIONS) or profile.get("region"),
            "endpoint": ConfiguredEndpointProvider(session.full_config, profile, "s3").provide(),
        }
    except (BotoCoreError, ClientError, OSError, ValueError) as error:
        raise UsageError(f"Cannot use your AWS profile: {error}\n{remedy}") from None
    return {name: value for name, value in options.items() if value}


def _variable(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")
