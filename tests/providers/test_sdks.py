"""Each provider that pydantic-ai has, through its real SDK, against a server on the loopback."""

import inspect
import json
import re
import subprocess
from dataclasses import replace
from typing import get_args

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from pydantic_ai.providers import gateway, infer_provider_class

from forkback import create_deep_agent
from forkback.errors import UsageError
from forkback.models import ModelError, ProviderModel
from forkback.models._connection import tls_context
from forkback.trace.messages import Text, UserMessage
from tests.models.fake_provider import ALL_MODELS, Failure, Reply
from tests.models.streams import INPUT_TOKENS
from tests.models.talk import ADD, PDF, ask, picture, results, user
from tests.models.test_any_conversation import AWKWARD_HISTORY, AWKWARD_TOOLS
from tests.providers.fake_xai import fake_xai

# The library has no list of its providers, but one function has a case for each.
CASES = re.findall(r"^ +case (.+):$", inspect.getsource(infer_provider_class), re.MULTILINE)
NAMES = re.findall("'(.+?)'", " ".join(CASES))
ROUTES = [
    f"gateway/{name}" for kind in get_args(gateway.UpstreamProvider) for name in get_args(kind)
]
NO_CHAT = [
    *("elevenlabs", "github", "sentence-transformers", "system-one", "typesafe", "voyageai"),
    *("cloudflare-decisions", "google-decisions", "openai-decisions", "openrouter-decisions"),
]
OWN_SDKS = ["cohere", "google-interactions", "groq", "huggingface", "mistral", "snowflake", "xai"]
INSIST_ON_TLS = ["bedrock", "gateway/bedrock", "gateway/converse", "openai-codex"]
MODELS = {
    "bedrock-mantle": "openai.gpt-oss-120b",
    "cloudflare": "@cf/meta/llama-4-scout-17b-16e-instruct",
    "cohere": "command-a-03-2025",
    "google-interactions": "gemini-3.8-flash",
    "mistral": "mistral-large-latest",
    "snowflake": "claude-sonnet-4-6",
    "xai": "grok-4",
}
KEYS = {
    "cloudflare": "CLOUDFLARE_API_TOKEN",
    "cohere": "CO_API_KEY",
    "huggingface": "HF_TOKEN",
    "snowflake": "SNOWFLAKE_TOKEN",
    "xai": "XAI_API_KEY",
}


@pytest.fixture
def tls(server, tmp_path, monkeypatch):
    file = tmp_path / "server.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
    subprocess.run([*command, "-keyout", file, "-out", file], check=True, capture_output=True)
    server.use_tls(file)
    monkeypatch.setenv("SSL_CERT_FILE", str(file))
    monkeypatch.setenv("AWS_CA_BUNDLE", str(file))
    tls_context.cache_clear()
    yield
    tls_context.cache_clear()


@pytest.fixture
def address(provider, server, tmp_path, monkeypatch, request):
    if provider in INSIST_ON_TLS:
        request.getfixturevalue("tls")
    tokens = {"access_token": "my-key", "refresh_token": "made-up", "account_id": "made-up"}
    (tmp_path / "auth.json").write_text(json.dumps({"tokens": tokens}))
    monkeypatch.setenv("CODEX_HOME", str(tmp_path))
    if provider == "xai":
        with fake_xai(server) as url:
            yield url
    else:
        yield f"{server.url}/v1"


@pytest.fixture
def model(provider, address):
    name = f"{provider}:{MODELS.get(provider, 'maker/mine')}"
    return ProviderModel(name, base_url=address, api_key="my-key")


def test_the_librarys_providers_are_found():
    assert {*OWN_SDKS, *NO_CHAT, "anthropic", "zai"} <= set(NAMES) and "gateway/openai" in ROUTES


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("provider", [name for name in NAMES + ROUTES if name not in NO_CHAT])
def test_every_provider_calls_tools(server, model):
    server.replies = [Reply(calls=[("add", '{"n": 1}')])]
    answer = ask(model)
    assert (answer.tool_calls[0].args, answer.usage.input_tokens) == ({"n": 1}, INPUT_TOKENS)
    assert ask(model, user("Hi"), answer, *results(answer), user("And?")).text == "ok"
    assert "my-key" in json.dumps(server.headers[1])


@pytest.mark.parametrize("provider", NO_CHAT)
def test_a_provider_of_other_kinds_of_model_says_so(provider):
    with pytest.raises(UsageError, match=f"{provider} has no chat models"):
        ProviderModel(f"{provider}:mine")


@pytest.mark.parametrize("provider", KEYS)
def test_the_command_finds_a_providers_key_and_address(provider, address, server, cli):
    server.replies = [Reply(calls=[("read_file", '{"file_path": "README.md"}')]), Reply("Seen.")]
    name = f"{provider}:{MODELS.get(provider, 'maker/mine')}"
    assert KEYS[provider] in cli("run", "-m", name, "Look", status=1).stderr
    variables = {KEYS[provider]: "my-key", f"{provider.upper()}_BASE_URL": address}
    assert cli("run", "-m", name, "Look", env=variables).stdout == "Seen.\n"
    assert "Says hello." in json.dumps(server.requests[1])
    assert "my-key" in json.dumps(server.headers[1])


@pytest.mark.parametrize("provider", OWN_SDKS)
class TestEachOtherSdk:
    def test_it_takes_any_conversation_and_any_tools(self, server, model):
        assert ask(model, *AWKWARD_HISTORY, tools=AWKWARD_TOOLS).text == "ok"
        words = ("I speak first", "In between", "First", "Second", "Orphan", "Three")
        assert all(word in json.dumps(server.requests[-1]) for word in words)

    def test_a_tool_with_a_hyphen_is_called_by_its_own_name(self, server, model):
        tools = [replace(ADD, name=name) for name in ("find-page", "find_page")]
        ask(model, tools=tools)
        shown = re.findall(r'"name": "(find.*?)"', json.dumps(server.requests[0]))
        server.replies = [Reply(calls=[(name, "{}") for name in shown])]
        answer = ask(model, tools=tools)
        assert [call.name for call in answer.tool_calls] == ["find-page", "find_page"]
        assert ask(model, user("Hi"), answer, *results(answer), tools=tools).text == "ok"

    @pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF"])
    def test_an_image_is_sent_or_named(self, provider, server, model, kind):
        answer = ask(model, UserMessage((Text("Look"), picture(kind=kind))))
        is_sent = "image/" in json.dumps(server.requests[-1])
        assert is_sent == (not answer.notices) == (provider != "cohere")

    def test_a_pdf_costs_only_itself(self, provider, server, model):
        assert ask(model, UserMessage((Text("Look"), picture(), PDF))).text == "ok"
        assert ("image/png" in json.dumps(server.requests[-1])) == (provider != "cohere")

    def test_a_reply_that_is_cut_is_not_the_answer(self, server, model):
        server.replies = [Reply("Lost", cut="cleanly"), Reply("Be", stop="length"), Reply("gin")]
        assert create_deep_agent(model).run("Go").output == "Begin"

    def test_a_rate_limit_is_tried_again_only_by_forkback(self, server, model):
        server.answer = lambda body: Failure(429)
        with pytest.raises(ModelError, match="Try again"):
            ask(model)
        assert len(server.requests) == 6

    def test_a_wrong_key_is_named(self, server, model):
        server.replies = [Failure(401)]
        with pytest.raises(ModelError, match="refused the key"):
            ask(model)


@pytest.mark.parametrize("provider", ["xai"])
def test_tools_past_the_limit_cost_only_themselves(server, model):
    answer = ask(model, tools=[replace(ADD, name=f"add{n}") for n in range(202)])
    assert answer.text == "ok" and "the tools add200, add201," in answer.notices[0]
    assert len(server.take_refusals()) == 1


@pytest.fixture
def service_account(server, tmp_path, monkeypatch):
    """Google's default credentials, as a made-up account that signs in at the tests' server."""
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "type": "service_account",
        "project_id": "project",
        "client_email": "made-up@example.invalid",
        "private_key": key.decode(),
        "token_uri": f"{server.url}/token",
    }
    (file := tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "project")
    monkeypatch.delenv("GOOGLE_API_KEY")
    return file


@pytest.mark.parametrize("wire", ["vertex", "claude on vertex"])
def test_vertex_signs_in_with_googles_default_credentials(server, service_account, wire):
    model = ProviderModel(ALL_MODELS[wire])
    with pytest.raises(ModelError, match="gcloud auth application-default login"):
        ask(model)
    server.pages["/token"] = {"access_token": "signed-in", "expires_in": 3600}
    assert ask(model).text == "ok"
    assert server.headers[0]["authorization"] == "Bearer signed-in"
    assert "/projects/project/" in server.paths[0]


@pytest.mark.parametrize("wire", ["vertex", "claude on vertex"])
def test_damaged_default_credentials_are_named(service_account, wire):
    service_account.write_text("{")
    with pytest.raises(ModelError, match=r"account\.json.*gcloud auth application-default login"):
        ask(ProviderModel(ALL_MODELS[wire]))
