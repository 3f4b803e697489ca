"""The coding agent on the files that people keep for Claude Code. Only the model is scripted."""

import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from itertools import pairwise

import pytest

from forkback import Permissions
from forkback.coding import coding_agent
from forkback.defaults import Defaults
from tests.support.agents import DONE, Recording, call, results, turn, use
from tests.support.servers import when_listening

REVIEWER = """---
name: reviewer
description: Use it when: code has changed
tools: Read, Grep
model: sonnet
---
You review code.
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def site(tmp_path):
    """The address of a server on the host's loopback."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield f"http://localhost:{server.server_port}"
        server.shutdown()


def put(root, files, encoding="utf-8", newline="\n"):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding, newline=newline)


def run(branch, *turns, prompt="Go"):
    model = Recording(*turns, DONE)
    return coding_agent(Defaults(), model).run(prompt, branch=branch), model.requests


def seen(request):
    return "\n".join([request.system, *(message.text for message in request.messages)])


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
@pytest.mark.filterwarnings("error")
def test_files_load_in_order_with_their_imports(home, repo, workspace, encoding, newline):
    put(home, {".claude/CLAUDE.md": "W1 @mine.md", ".claude/mine.md": "W2"}, encoding, newline)
    project = {
        ".claude/rules/deep/all.md": "---\ndescription: NO\n---\nW3",
        "CLAUDE.md": "W4 See @docs/a.md, and ask @ann.\n\n<!--\nNO @no.md\n-->\n`@no.md`\n"
        "```\n@no.md\n<!-- kept -->\n```\nmail@no.md",
        "docs/a.md": "W5 (@__b__.md#part) @../CLAUDE.md",
        "docs/__b__.md": r"W6 @c\ d.md",
        "docs/c d.md": "W7",
        "no.md": "NO",
        "CLAUDE.local.md": "W8",
        ".gitignore": "CLAUDE.local.md",
    }
    put(workspace, project, encoding, newline)
    system = run(repo.branch())[1][0].system
    places = [system.index(f"\nW{number}") for number in range(1, 9)]
    assert places == sorted(places) and system.count("W4") == 1
    assert "NO" not in system and "<!-- kept -->" in system


def test_imports_end_after_four_hops(home, repo, workspace):
    put(workspace, {"CLAUDE.md": "@1.md"} | {f"{n}.md": f"HOP{n} @{n + 1}.md" for n in range(1, 7)})
    with pytest.warns(UserWarning, match="@5.md in .*4 deep"):
        system = run(repo.branch())[1][0].system
    assert "HOP4" in system and "HOP5" not in system


def test_nothing_that_the_sandbox_hides_is_imported(
    home, repo, workspace, forkback_home, monkeypatch
):
    monkeypatch.setenv("MY_API_KEY", "SECRET")
    config = forkback_home / "config/forkback"
    put(home, {".ssh/id": "SECRET", ".claude/.credentials.json": "SECRET", "shared.md": "SHARED"})
    put(config, {"AGENTS.md": "MINE", "mcp.json": "SECRET"})
    imports = f"@~/.ssh/id @~/.claude/.credentials.json @.env @link.md @{config}/skills/../mcp.json"
    put(workspace, {"CLAUDE.md": f"{imports} @/proc/self/environ @~/shared.md", ".env": "SECRET"})
    (workspace / "link.md").symlink_to(home / ".ssh/id")
    (workspace / "AGENTS.md").symlink_to(home / ".ssh/id")
    with pytest.warns(UserWarning) as warned:
        _, requests = run(repo.branch(permissions=Permissions(hidden=[".env"])))
    assert "SHARED" in seen(requests[0]) and "SECRET" not in seen(requests[0])
    assert any("@~/.ssh/id in" in str(each.message) for each in warned)


@pytest.mark.parametrize("name", ["config.toml", "AGENTS.md"])
def test_having_a_config_folder_gives_no_advice_to_show_it(home, cli, monkeypatch, name):
    monkeypatch.delenv("XDG_CONFIG_HOME")
    put(home, {f".config/forkback/{name}": "", "turns.json": '[{"text": "Hello."}]'})
    done = cli("run", "-m", f"script:{home}/turns.json", "Go")
    assert done.stdout == "Hello.\n" and "hidden" not in done.stderr


def test_late_files_are_appended_once_as_the_agent_comes_to_them(home, repo, workspace):
    put(
        workspace,
        {
            "api/CLAUDE.md": "API @style.md",
            "api/style.md": "STYLE",
            "api/v1/AGENTS.md": "V1",
            "api/v1/a.py": "",
            "web/AGENTS.md": "WEB",
            "web/a.tsx": "",
            "cli/CLAUDE.md": "CLI",
            "node_modules/x/AGENTS.md": "THEIRS",
            ".claude/rules/ts.md": "---\npaths:\n  - **/*.{ts,tsx}\n---\nTYPES",
            ".claude/rules/py.md": "---\npaths: lib/*.{c,h}, api/**/*.py\n---\nSNAKES",
            ".claude/rules/md.md": '---\npaths: ["*.py"]\n---\nTOP',
        },
    )
    read = call("read_file", file_path="api/v1/a.py")
    _, requests = run(
        repo.branch(),
        turn(read, read, call("ls", path="node_modules/x")),
        turn(read, call("execute", command="cd web && ls")),
        use("write_file", file_path=f"{workspace}/web/b.ts", content=""),
        prompt="Look at @cli/main.py",
    )
    words = ["CLI", "API", "STYLE", "V1", "SNAKES", "WEB", "TYPES", "THEIRS", "TOP"]
    known = [[word for word in words if f">\n{word}" in seen(each)] for each in requests]
    assert known == [words[:1], words[:5], words[:6], words[:7]]
    assert seen(requests[-1]).count("STYLE") == 1
    for before, after in pairwise(requests):
        assert seen(after).startswith(seen(before))


def test_a_subagents_file_gives_it_a_prompt_and_only_its_tools(home, repo, workspace):
    put(home, {".claude/agents/reviewer.md": REVIEWER.replace("You review", "NO")})
    put(workspace, {".claude/agents/team/r.md": REVIEWER, ".claude/agents/README.md": "Ours"})
    put(workspace, {".claude/agents/bad.md": "---\nname: a b\n---\n", "CLAUDE.md": "TABS"})
    with pytest.warns(UserWarning, match=r"bad\.md was skipped"):
        _, requests = run(repo.branch(), use("task", description="See", subagent_type="reviewer"))
    assert "- reviewer: Use it when: code has changed" in requests[0].system
    assert requests[1].system.startswith("You review code.") and "TABS" in requests[1].system
    assert {tool.name for tool in requests[1].tools} == {"read_file", "ls", "grep"}


def test_a_skill_for_the_user_alone_is_not_offered_to_the_model(home, repo, workspace):
    skill = "---\ndescription: SHIP\ndisable-model-invocation: Yes\n---\nPush."
    put(workspace, {".claude/skills/ship/SKILL.md": skill})
    assert "SHIP" not in run(repo.branch())[1][0].system


def test_a_page_is_fetched_inside_the_branch_and_under_its_policy(home, repo, workspace, site):
    page = "<meta charset=latin-1><script>NO</script><h1>Café</h1><a href=/b>a_b</a>"
    put(workspace, {"docs/index.html": page}, "latin-1")
    (workspace / "data.bin").write_bytes(bytes(range(256)) * 4)
    branch = repo.branch(permissions=Permissions(network=[]))
    branch.exec(f"python3 -m http.server 8123 >/dev/null 2>&1 & {when_listening(8123)}")
    paths = ["docs", "none", "data.bin", "';touch owned;'"]
    urls = [*(f"http://localhost:8123/{path}" for path in paths), "file:///etc/hosts", site]
    result, _ = run(branch, turn(*(call("fetch_page", url=url) for url in urls)))
    found, missing, binary, _, local, hosts = results(result)
    assert found == "[200 http://localhost:8123/docs/]\n# Café\n\n[a_b](/b)"
    assert "[404" in missing and "not text" in binary and "must begin" in local
    assert "could not be fetched" in hosts and not repo.diff(branch).paths


def test_a_fetch_from_an_allowed_host_is_recorded(home, repo, site):
    host = site.removeprefix("http://")
    branch = repo.branch(permissions=Permissions(network=[host]))
    result, _ = run(branch, use("fetch_page", url=site))
    assert "Directory listing" in results(result)[0]
    assert branch.log()[1].event.connections
