"""Servers on the official Python SDK, served on the loopback from a thread."""

import json
import secrets
import socket
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from mcp.server.auth import provider
from mcp.shared.auth import OAuthToken

from forkback.defaults import config_folder
from tests.support.mcp import define
from tests.support.programs import needs


@contextmanager
def hosted(make_app):
    """`make_app` gets the origin that it will be served at, which this also yields."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = uvicorn.Config(make_app(origin), log_config=None, timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield origin
        finally:
            server.should_exit = True
            thread.join()


class Issuer:
    """The records of the SDK's own authorization server. Its user agrees unless `denies`."""

    def __init__(self):
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}
        self.sign_ins, self.denies = 0, False

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        back, code = str(params.redirect_uri), secrets.token_hex()
        if self.denies:
            return provider.construct_redirect_uri(back, error="access_denied", state=params.state)
        self.sign_ins += 1
        given = params.model_dump() | {"scopes": params.scopes or []}
        self.codes[code] = provider.AuthorizationCode(
            code=code, client_id=client.client_id, expires_at=time.time() + 600, **given
        )
        return provider.construct_redirect_uri(back, code=code, state=params.state)

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.pop(authorization_code, None)

    async def load_refresh_token(self, client, refresh_token):
        return self.refresh.pop(refresh_token, None)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def exchange_authorization_code(self, client, authorization_code):
        return await self.exchange_refresh_token(client, None, authorization_code.scopes)

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        access, refresh = secrets.token_hex(), secrets.token_hex()
        grant = {"client_id": client.client_id, "scopes": scopes}
        self.access[access] = provider.AccessToken(token=access, **grant)
        self.refresh[refresh] = provider.RefreshToken(token=refresh, **grant)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)


def listed(name, **more):
    return {"name": name, "inputSchema": {"type": "object"}, **more}


def define_changing(*tools):
    """Define the server `s`, which starts with these tools and offers whichever it is told to."""
    args = [str(Path(__file__).with_name("changing.mjs")), needs("protocols"), json.dumps(tools)]
    return define(config_folder(), s={"command": needs("node"), "args": args})
