"""Reading `.mcp.json` as people write it."""

import codecs

import pytest

from forkback.errors import UsageError
from forkback.integrations.mcp.config import Definition, find_servers
from tests.support.mcp import define

CLEAN = '{\n"mcpServers": {\n"café": {"command": "serve", "args": ["--port", "80", "a//b"]}\n}\n}\n'


def read(workspace, data):
    (workspace / ".mcp.json").write_bytes(data.encode() if isinstance(data, str) else data)
    return list(find_servers(str(workspace)))


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        "// mine\n" + CLEAN.replace("]}", '/* "x", */],},'),
        CLEAN.replace('"80"', "80"),
        CLEAN.replace("mcpServers", "servers"),
    ],
    ids=["clean", "bom", "crlf", "utf16", "utf16be", "ansi", "comments", "number", "vscode"],
)
def test_a_file_reads_the_same_however_it_was_saved(workspace, data):
    [server] = read(workspace, data)
    assert server.name == "café"
    assert server.definition == Definition(command="serve", args=("--port", "80", "a//b"))


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (CLEAN.replace('"serve",', '"serve"'), 3, "not valid JSON"),
        (CLEAN.replace('"serve",', '"serve"').replace("\n", "\r\n"), 3, "not valid JSON"),
        (CLEAN.replace('"command"', '"cmd"'), 3, 'needs a "command"'),
        (CLEAN.replace('"serve"', '["serve"]'), 3, "command"),
        (CLEAN.replace('"command"', '"type": "ws", "command"'), 3, "stdio, sse or http"),
        ('{\n"mcpServers": []}', 2, "Expected the form"),
        ('{"mcpServers": {\n"a": {}, "a": {}}}', 2, "twice"),
        ("[" * 100_000, 1, "Expected the form"),
    ],
    ids=["comma", "crlf", "missing", "list", "type", "shape", "twice", "deep"],
)
def test_a_malformed_file_gives_its_path_and_line(workspace, text, line, cause):
    [error] = read(workspace, text)
    assert str(error).startswith(f"{workspace}/.mcp.json, line {line}: ")
    assert cause in str(error)


def test_a_huge_file_is_refused(workspace):
    assert "at most 1 MB" in str(*read(workspace, " " * 2_000_000))


def test_variables_are_expanded_and_a_missing_one_is_named(workspace, monkeypatch):
    headers = {"Authorization": "Bearer ${KEY}"}
    define(workspace, api={"url": "${BASE:-http://127.0.0.1:1}/mcp", "headers": headers})
    [server] = find_servers(str(workspace))
    monkeypatch.delenv("BASE", raising=False)
    monkeypatch.delenv("KEY", raising=False)
    with pytest.raises(UsageError, match="KEY is not set"):
        server.resolved(str(workspace))
    monkeypatch.setenv("KEY", "a-long-secret")
    resolved = server.resolved(str(workspace))
    assert (resolved.type, resolved.url) == ("http", "http://127.0.0.1:1/mcp")
    assert resolved.headers == {"Authorization": "Bearer a-long-secret"}
    assert server.redacted("bad token a-long-secret") == "bad token ${KEY}"
