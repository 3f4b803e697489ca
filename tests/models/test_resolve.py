import json
from types import SimpleNamespace

import pytest

from forkback.errors import UsageError
from forkback.models import ModelError, ProviderModel
from forkback.models.endpoint import ALIASES, find_endpoint
from forkback.models.resolve import resolve_model
from forkback.testing import ScriptedModel
from tests.models.talk import ask, user

TURNS = [{"tool_calls": [{"name": "add", "args": {"n": 1}}, {"name": "ls"}]}, {"text": "Voilà"}]


@pytest.mark.parametrize(
    ("variable", "provider"),
    [
        ("ANTHROPIC_API_KEY", "anthropic"),
        ("OPENAI_API_KEY", "openai"),
        ("GEMINI_API_KEY", "google"),
    ],
)
def test_with_no_name_the_keys_choose(monkeypatch, variable, provider):
    monkeypatch.setenv("GOOGLE_API_KEY", " ")
    monkeypatch.setenv(variable, "key\r\n")
    model = resolve_model(None)
    assert model.name.startswith(f"{provider}:")
    assert model.context_window
    assert resolve_model(model.name).name == model.name
    assert resolve_model(model) is model


def test_a_missing_or_mangled_key_is_named(monkeypatch):
    with pytest.raises(ModelError, match="Set ANTHROPIC_API_KEY, OPENAI_API_KEY or"):
        resolve_model(None)
    with pytest.raises(ModelError, match=r"needs a key\. Set GOOGLE_API_KEY"):
        resolve_model("google:gemini-3.8-flash")
    monkeypatch.setenv("OPENAI_API_KEY", "“secret”")
    with pytest.raises(ModelError, match=r"^OPENAI_API_KEY holds a character that no key has"):
        resolve_model("openai:gpt-4.1")


@pytest.mark.parametrize(
    "spec",
    [
        "",
        "gpt-4.1",
        "acme:large",
        "anthropic:",
        object(),
        ScriptedModel,
        SimpleNamespace(respond=print),
    ],
)
def test_a_bad_name_is_refused(spec):
    with pytest.raises(UsageError, match="anthropic"):
        resolve_model(spec)


@pytest.mark.parametrize(
    "option", [{"timeout": None}, {"timeout": 0}, {"max_retries": -1}, {"context_window": "32k"}]
)
def test_a_bad_setting_is_refused(option):
    with pytest.raises(UsageError, match=next(iter(option))):
        ProviderModel("ollama:qwen3", **option)


@pytest.mark.parametrize("url", ["localhost:8080", "http://", "http://host:port"])
def test_a_bad_address_is_refused(monkeypatch, url):
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    with pytest.raises(UsageError, match="Check OPENAI_BASE_URL"):
        resolve_model("openai-chat:mine")


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://localhost:11434/v1"),
        ("box", "http://box:11434/v1"),
        ("box:99", "http://box:99/v1"),
        ("https://box/", "https://box/v1"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert find_endpoint("ollama:qwen3", None, None).url == url


@pytest.mark.parametrize(("alias", "provider"), ALIASES.items())
def test_the_prefixes_of_deep_agents_name_the_same_providers(server, alias, provider):
    if provider == "mistral":  # Its SDK is not installed, which the error says.
        with pytest.raises(ModelError, match=r"pydantic-ai-slim\[mistral\]"):
            find_endpoint(f"{alias}:m", None, "key")
    else:
        assert find_endpoint(f"{alias}:m:1", None, "key").name == f"{provider}:m:1"


def test_a_script_plays_the_turn_that_the_branch_has_reached():
    model, heard = ScriptedModel(TURNS), []
    assert ask(model, turn=1, on_text=heard.append).text == "Voilà"
    assert heard == ["Voilà"]
    calls = ask(model, turn=0).tool_calls
    assert [(call.name, call.args) for call in calls] == [("add", {"n": 1}), ("ls", {})]
    assert calls[0].id != calls[1].id
    assert ask(ScriptedModel(TURNS), turn=0).tool_calls == calls
    with pytest.raises(ModelError, match="no turn 3"):
        ask(model, turn=2)


def test_a_script_may_be_a_function_of_the_messages():
    model = ScriptedModel(lambda messages: {"text": messages[-1].text.upper()})
    assert ask(model, user("hi")).text == "HI"


@pytest.mark.parametrize("turn", ["hi", {"txt": "hi"}, {"tool_calls": [{"args": {}}]}])
def test_a_malformed_turn_is_named(turn):
    with pytest.raises(UsageError, match="Turn 2 of the script"):
        ScriptedModel([{}, turn])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_script_file_loads_again_by_name_from_elsewhere(tmp_path, monkeypatch, encoding):
    (tmp_path / "s.json").write_text(json.dumps(TURNS, ensure_ascii=False), encoding)
    monkeypatch.chdir(tmp_path)
    name = resolve_model("script:s.json").name
    monkeypatch.chdir("/")
    assert ask(resolve_model(name), turn=1).text == "Voilà"


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Cannot read"), ("[{", "not valid JSON.*line 1"), ("{}", "s.json: A script is a list")],
)
def test_a_bad_script_file_is_explained(tmp_path, content, message):
    if content:
        (tmp_path / "s.json").write_text(content)
    with pytest.raises(UsageError, match=message):
        resolve_model(f"script:{tmp_path}/s.json")
