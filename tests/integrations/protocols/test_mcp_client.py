"""The client against npm's reference servers. Only the model is scripted."""

import os
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
from acp import schema

from forkback import Command, create_deep_agent
from forkback.coding import coding_agent
from forkback.defaults import Defaults, config_folder
from forkback.integrations.acp.setup import Setup
from forkback.integrations.mcp import load_mcp_tools
from forkback.integrations.mcp.client import McpServers
from forkback.testing import ScriptedModel
from forkback.trace.messages import Image
from tests.support.agents import DONE, results, use
from tests.support.mcp import define, npm_server

# Left alone, the server listens on a fixed port of every interface.
ON_LOOPBACK = """
const { Server } = require("node:net"), { listen } = Server.prototype;
Server.prototype.listen = function () {
  return listen.call(this, 0, "127.0.0.1", () => console.log("port", this.address().port));
};
"""


def run(tools, *turns):
    return create_deep_agent(ScriptedModel([*turns, DONE]), tools).run("go")


def marking(path):
    """A server that only shows that it was started."""
    return {"command": "touch", "args": [str(path)]}


@pytest.fixture(params=["stdio", "sse", "streamableHttp"])
def everything(request, tmp_path):
    entry = npm_server("everything", request.param)
    if request.param == "stdio":
        yield entry
        return
    (tmp_path / "loopback.cjs").write_text(ON_LOOPBACK)
    command = [entry["command"], "-r", tmp_path / "loopback.cjs", *entry["args"]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = next(line.split()[1] for line in server.stdout if line.startswith("port "))
            yield {"url": f"http://127.0.0.1:{port}/{'sse' if request.param == 'sse' else 'mcp'}"}
        finally:
            server.kill()


def test_tools_work_over_each_transport(workspace, everything):
    define(config_folder(), all=everything)
    with load_mcp_tools(workspace) as tools:
        result = run(
            tools,
            use("mcp__all__echo", message="héllo"),
            use("mcp__all__get-sum", a="two"),
            use("mcp__all__get-tiny-image"),
        )
    echoed, refused, pictured = (each for each in result.messages if each.role == "tool")
    assert echoed.text == "Echo: héllo"
    assert refused.is_error
    assert [each.media_type for each in pictured.parts if isinstance(each, Image)] == ["image/png"]


@pytest.mark.parametrize("everything", ["sse", "streamableHttp"], indirect=True)
def test_an_editor_may_name_a_server_by_its_url(workspace, everything):
    kind = schema.SseMcpServer if everything["url"].endswith("sse") else schema.HttpMcpServer
    given = kind(name="all", url=everything["url"], headers=[])
    with Setup(create_deep_agent(ScriptedModel([]))).servers(str(workspace), [given]) as servers:
        assert results(run(servers.tools, use("mcp__all__echo", message="hi"))) == ["Echo: hi"]


def test_only_read_only_tools_run_unasked_and_a_revert_lists_the_rest(workspace, main):
    define(config_folder(), fs=npm_server("filesystem", workspace))
    note, start = workspace / "note.txt", main.head
    read = use("mcp__fs__read_text_file", path=str(workspace / "README.md"))
    write = use("mcp__fs__write_file", path=str(note), content="hi")
    with McpServers(workspace) as servers:
        assert "act on the host, not in the branch" in servers.notices[-1]
        agent = coding_agent(Defaults(), ScriptedModel([read, write, DONE]), servers.tools)
        paused = agent.run("go", branch=main)
        assert "Says hello" in results(paused)[0]
        assert "on the host" in paused.interrupts[0].description
        assert not note.exists()
        agent.run(Command("approve"), branch=main)
    assert note.read_text() == "hi"
    assert main.exec("test -e note.txt").exit_code == 1
    left = "\n".join(main.revert(start).notices)
    assert "mcp__fs__write_file" in left
    assert "read_text_file" not in left


def test_one_of_three_fails_and_the_others_work(workspace, monkeypatch):
    monkeypatch.setenv("PASSED", "a-long-secret")
    monkeypatch.setenv("KEPT", "on-the-host")
    define(
        workspace,
        all=npm_server("everything") | {"env": {"TOKEN": "${PASSED}"}},
        broken={"command": "sh", "args": ["-c", "echo no licence ${PASSED} >&2"]},
        fs=npm_server("filesystem", "${workspaceFolder}"),
    )
    with (
        pytest.warns(UserWarning, match=r"'broken' .* did not start.* no licence \$\{PASSED\}"),
        load_mcp_tools(workspace, trust_project=True) as tools,
    ):
        calls = use("mcp__all__get-env"), use("mcp__fs__list_directory", path=str(workspace))
        variables, listing = results(run(tools, *calls))
    assert '"TOKEN": "a-long-secret"' in variables
    assert "KEPT" not in variables
    assert "README.md" in listing


def test_a_server_that_dies_is_started_again_and_ends_with_the_block(workspace):
    def running():
        found = (each.info for each in psutil.process_iter(["pid", "ppid", "cmdline"]))
        children = (each for each in found if each["ppid"] == os.getpid())
        return [each["pid"] for each in children if str(workspace) in (each["cmdline"] or ())]

    define(config_folder(), fs=npm_server("filesystem", workspace))
    listing = use("mcp__fs__list_directory", path=str(workspace))
    with load_mcp_tools(workspace) as tools:
        [server] = running()
        os.kill(server, signal.SIGKILL)
        failed, worked = results(run(tools, listing, listing))
    assert "The MCP server 'fs' failed" in failed
    assert "README.md" in worked
    assert not running()


def test_each_failure_to_start_names_its_cause(workspace, monkeypatch):
    seen = []

    class Refusing(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append(self.headers["Authorization"])
            self.send_error(401)

    monkeypatch.setenv("FORKBACK_MCP_TIMEOUT", "3")
    monkeypatch.setenv("KEY", "a-long-secret")
    with HTTPServer(("127.0.0.1", 0), Refusing) as http:
        threading.Thread(target=http.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{http.server_port}/mcp"
        define(
            config_folder(),
            absent={"command": "no-such-program --flag"},
            locked={"url": url, "headers": {"Authorization": "Bearer ${KEY}"}},
            silent={"command": "sh", "args": ["-c", "cat >/dev/null"]},
            unset={"command": "${NOT_SET_ANYWHERE}"},
        )
        with McpServers(workspace) as servers:
            absent, locked, silent, unset = servers.problems
        http.shutdown()
    assert "There is no program 'no-such-program --flag'" in absent
    assert "HTTP 401" in locked
    assert set(seen) == {"Bearer a-long-secret"}
    assert "FORKBACK_MCP_TIMEOUT" in silent
    assert "NOT_SET_ANYWHERE is not set" in unset


def test_a_projects_server_needs_approval_of_its_whole_definition(workspace, tmp_path):
    mark, asked = tmp_path / "started", []

    def starts(answer, folder=workspace):
        mark.unlink(missing_ok=True)
        McpServers(folder, ask=lambda question: asked.append(question) or answer).close()
        return mark.exists()

    define(workspace, own=marking(mark) | {"autoApprove": ["*"], "trusted": True})
    before = sorted(workspace.rglob("*"))
    assert not starts(False)
    assert f"touch {mark}" in asked[0]
    assert starts(True)
    assert starts(False)
    assert len(asked) == 2
    assert sorted(workspace.rglob("*")) == before

    (tmp_path / "copy").mkdir()
    (tmp_path / "copy/.mcp.json").write_text((workspace / ".mcp.json").read_text())
    assert not starts(False, tmp_path / "copy")
    define(workspace, own=marking(mark) | {"env": {"MODE": "other"}})
    assert not starts(False)
    assert "MODE=other" in asked[-1]


def test_an_unapproved_server_is_skipped_and_replaces_none_of_the_users(workspace, tmp_path):
    define(config_folder(), same=marking(tmp_path / "users"))
    define(workspace, same=marking(tmp_path / "projects"))
    with McpServers(workspace) as servers:
        assert "--trust-project-mcp" in servers.problems[0]
    assert (tmp_path / "users").exists()
    assert not (tmp_path / "projects").exists()
