"""Signing in to the official SDK's authorization server. A script stands in for the browser."""

import socket
import webbrowser

import httpx2
import pytest
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthClientInformationFull

from forkback import create_deep_agent
from forkback.defaults import config_folder
from forkback.integrations.mcp.client import McpServers
from forkback.store.location import forkback_home
from forkback.testing import ScriptedModel
from tests.integrations.protocols.hosting import Issuer, hosted
from tests.support.agents import DONE, results, use
from tests.support.mcp import define

pytest.importorskip("mcp.client.oauth")


@pytest.fixture
def issuer(monkeypatch):
    def browse(url):
        httpx2.get(url, follow_redirects=True, trust_env=False)

    monkeypatch.setattr(webbrowser, "open", browse)
    return Issuer()


def locked(issuer, kind="mcp", *, registers=True):
    def make_app(origin):
        auth = AuthSettings(
            issuer_url=origin,
            resource_server_url=f"{origin}/{kind}",
            required_scopes=["notes"],
            validate_token_resource=False,
            client_registration_options=ClientRegistrationOptions(
                enabled=registers, default_scopes=["notes"]
            ),
        )
        server = MCPServer("s", auth_server_provider=issuer, auth=auth)
        server.add_tool(lambda: "A secret note.", "note")
        return server.sse_app() if kind == "sse" else server.streamable_http_app()

    return hosted(make_app)


def note(servers):
    model = ScriptedModel([use("mcp__s__note"), DONE])
    return results(create_deep_agent(model, servers.tools).run("go"))[0]


@pytest.mark.parametrize("kind", ["mcp", "sse"])
def test_one_sign_in_lasts_through_restarts_and_expiry(workspace, main, issuer, kind):
    with locked(issuer, kind) as origin:
        define(config_folder(), s={"url": f"{origin}/{kind}"})
        with McpServers(workspace) as unattended:
            assert "needs you to sign in. Start `forkback` in a terminal" in unattended.problems[0]
        with McpServers(workspace, ask=lambda question: "sign in" in question) as servers:
            assert note(servers) == "A secret note."
            issuer.access.clear()
            assert note(servers) == "A secret note."
        issuer.access.clear()
        with McpServers(workspace) as unattended:
            assert note(unattended) == "A secret note."
            issuer.access.clear()
            issuer.refresh.clear()
            assert "needs you to sign in" in note(unattended)
    assert issuer.sign_ins == 1
    tokens = f"{forkback_home()}/stores/mcp-tokens/oauth.sqlite3"
    with open(tokens, "rb"):
        assert main.exec(f"cat {tokens}").exit_code == 1


def test_a_server_with_no_oauth_works_as_before(workspace, monkeypatch):
    server, logins = MCPServer("s"), set()
    server.add_tool(lambda: "A secret note.", "note")
    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        logins.add(dict(scope.get("headers", ())).get(b"authorization"))
        await inner(scope, receive, send)

    monkeypatch.setenv("FORKBACK_HOME", str(workspace / "README.md/unwritable"))
    with hosted(lambda _: app) as origin:
        for url in (origin, origin.replace("//", "//me:pw@")):
            define(config_folder(), s={"url": f"{url}/mcp"})
            with McpServers(workspace) as servers:
                assert note(servers) == "A secret note."
    assert logins == {None, b"Basic bWU6cHc="}


def test_a_refusal_leaves_the_server_out(workspace, issuer):
    issuer.denies = True
    with locked(issuer) as origin:
        define(config_folder(), s={"url": f"{origin}/mcp"})
        with McpServers(workspace, ask=lambda _: True) as servers:
            assert "Signing in failed" in servers.problems[0]
            assert "access_denied" in servers.problems[0]


def test_an_application_that_the_user_registered(workspace, issuer, monkeypatch):
    def started(**oauth):
        define(config_folder(), s={"url": f"{origin}/mcp", "oauth": oauth})
        return McpServers(workspace, ask=lambda _: True)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("APP_SECRET", "a-long-secret")
    issuer.clients["app"] = OAuthClientInformationFull(
        client_id="app",
        client_secret="a-long-secret",
        token_endpoint_auth_method="client_secret_post",
        redirect_uris=[f"http://localhost:{port}/callback"],
        scope="notes",
    )
    app = {"clientId": "app", "clientSecret": "${APP_SECRET}", "callbackPort": port}
    with locked(issuer, registers=False) as origin:
        with started() as servers:
            assert f"Register an application with {origin}" in servers.problems[0]
        with started(**app) as servers:
            assert 'needs an "issuer"' in servers.problems[0]
        with started(**app, issuer=origin, scopes=["notes"]) as servers:
            assert note(servers) == "A secret note.", servers.problems
    public = {"client_secret": None, "token_endpoint_auth_method": "none"}
    issuer.clients["app"] = issuer.clients["app"].model_copy(update=public)
    with (
        locked(issuer, registers=False) as origin,
        started(clientId="app", callbackPort=port) as servers,
    ):
        assert note(servers) == "A secret note.", servers.problems
