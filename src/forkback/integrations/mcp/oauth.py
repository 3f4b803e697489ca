"""Signing in to a server with OAuth. The SDK does the work, and keeps the tokens fresh."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

import httpx2

from forkback.errors import UsageError
from forkback.integrations.mcp.config import Definition
from forkback.store.location import forkback_home
from forkback.threads import in_thread

if TYPE_CHECKING:
    from mcp.client.oauth import AuthorizationRequiredError, OAuthStore, ServerSettings, UserAuth

# Other packages pin releases of the SDK from before this module, and all else works with those.
IS_SUPPORTED = find_spec("mcp.client.oauth") is not None


async def auth_for(to: Definition) -> httpx2.Auth | None:
    """What adds the user's stored token to requests. It never asks them anything."""
    if to.type == "stdio" or not IS_SUPPORTED:
        return None
    if "authorization" in map(str.lower, to.headers) or httpx2.URL(to.url).userinfo:
        return None
    from mcp.client.oauth import RegisteredClient, ServerSettings

    given, client = to.oauth, None
    if client_id := given.get("clientId"):
        issuer, secret = given.get("issuer"), given.get("clientSecret")
        if secret and not issuer:  # Or the server could have the secret sent wherever it likes.
            raise UsageError('Its "clientSecret" needs an "issuer": the URL of who gave it out.')
        if not issuer:
            found = await (await _auth(to.url, ServerSettings())).discover()
            issuer = found.authorization_server.issuer
        client = RegisteredClient(issuer=issuer, client_id=client_id, client_secret=secret)
    port = given.get("callbackPort")
    settings = ServerSettings(
        client=client,
        scopes=given.get("scopes", "").split() or None,
        redirect_uri=f"http://localhost:{port}/callback" if port else None,
        allow_fixed_redirect_uri=bool(port),
    )
    return await _auth(to.url, settings)


async def _auth(url: str, settings: "ServerSettings") -> "UserAuth":
    from mcp.client.oauth import OAuthApp

    app = OAuthApp("Forkback", store=await in_thread(_store), server_settings={url: settings})
    return app.auth(url, user_id="local")


def _store() -> "OAuthStore":
    from mcp.client.oauth import FileOAuthStore, InMemoryOAuthStore

    try:
        for folder in (forkback_home(), _folder()):
            os.makedirs(folder, 0o700, exist_ok=True)
    except OSError:  # A server that needs no sign-in must work where nothing can be written.
        return InMemoryOAuthStore()
    return FileOAuthStore(_folder(), encryption_key=None)


def _folder() -> str:
    """The tokens lie among the stores, which no sandbox can read."""
    return f"{forkback_home()}/stores/mcp-tokens"


def as_demand(error: BaseException) -> "AuthorizationRequiredError | None":
    """The error, if it says that the user must sign in."""
    if not IS_SUPPORTED:
        return None
    from mcp.client.oauth import AuthorizationRequiredError

    return error if isinstance(error, AuthorizationRequiredError) else None


def remedy(demand: "AuthorizationRequiredError") -> str:
    if demand.challenge and demand.challenge.insufficient_scope:
        return (
            f'It needs the scopes {" ".join(demand.challenge.scopes)!r}. Add them to "scopes" '
            f'under "oauth" in its entry, delete {_folder()}, and sign in again.'
        )
    return (
        "HTTP 401: It needs you to sign in. Start `forkback` in a terminal, which offers to. "
        'If the server takes a key instead, put that in its "headers".'
    )


async def sign_in(demand: "AuthorizationRequiredError") -> None:
    """Print the address of the sign-in page, open it in a browser, and wait for the user."""
    from mcp.client.oauth import PreRegistrationRequiredError, authorize_in_browser

    assert demand.auth
    try:
        await authorize_in_browser(demand.auth, demand.challenge)
    except PreRegistrationRequiredError as error:
        raise UsageError(
            f"Register an application with {error.issuer}, and give its "
            '"clientId" and "callbackPort" under "oauth" in the server\'s entry.'
        ) from None
