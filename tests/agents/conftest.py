"""The real Claude Code, Codex and opencode, with made-up keys and a scripted model."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import ClassVar

import pytest

from tests.agents.model import Call, Model
from tests.support.programs import needs
from tests.support.terminal import Terminal

KEY = "sk-ant-made-up-0123456789abcdefghijklmnopqrstuvwxyz"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


class Claude:
    name, headless, ready = "claude", ("claude", "-p"), "Claude Code v"
    variables: ClassVar = {
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
    }

    def set_up(self, home, workspace, url):
        state = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [KEY[-20:]]},
            "projects": {str(workspace): {"hasTrustDialogAccepted": True}},
        }
        write(home / ".claude.json", state)
        permissions = {"allow": ["Bash", "Write"], "disableAutoMode": "disable"}
        write(home / ".claude/settings.json", {"permissions": permissions})
        return {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY}

    def shell(self, line):
        return Call("Bash", {"command": line})

    def serve(self, line):
        return Call("Bash", {"command": line, "run_in_background": True})

    def create(self, path, text):
        return Call("Write", {"file_path": str(path), "content": text})


class Codex:
    name, headless, ready = "codex", ("codex", "exec"), "scripted"
    variables: ClassVar = {}

    def set_up(self, home, workspace, url):
        config = f"""
            model = "scripted"
            model_provider = "test"
            sandbox_mode = "danger-full-access"
            check_for_update_on_startup = false
            analytics.enabled = false
            features = {{ plugins = false, apps = false }}
            [model_providers.test]
            name = "test"
            base_url = "{url}/v1"
            wire_api = "responses"
            env_key = "GATEWAY_LOGIN"
            [projects."{workspace}"]
            trust_level = "trusted"
        """
        write(home / ".codex/config.toml", config)
        return {"GATEWAY_LOGIN": KEY}

    def shell(self, line):
        return Call("exec_command", {"cmd": line})

    def serve(self, line):
        return Call("exec_command", {"cmd": line, "yield_time_ms": 3000})

    def create(self, path, text):
        patch = f"*** Begin Patch\n*** Add File: {path}\n+{text}\n*** End Patch"
        return self.shell(f"apply_patch <<'END'\n{patch}\nEND")


class Opencode:
    name, headless, ready = "opencode", ("opencode", "run"), "ctrl+p"
    variables: ClassVar = {
        f"OPENCODE_DISABLE_{what}": "1"
        for what in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    }

    def set_up(self, home, workspace, url):
        provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}}
        config = {"model": "test/m", "provider": {"test": provider | {"models": {"m": {}}}}}
        write(home / ".config/opencode/opencode.json", config)
        write(home / ".local/share/opencode/auth.json", {"test": {"type": "api", "key": KEY}})
        return {}

    def shell(self, line):
        return Call("bash", {"command": line, "description": "A command"})

    def serve(self, line):
        return self.shell(
            f"{line} >/dev/null 2>&1 & until curl -s localhost:8123; do sleep .2; done"
        )

    def create(self, path, text):
        return Call("write", {"filePath": str(path), "content": text})


AGENTS = {each.name: each for each in (Claude(), Codex(), Opencode())}


@pytest.fixture
def model():
    with Model() as server:
        yield server
        server.shutdown()


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture(params=AGENTS)
def agent(request, model, home, workspace, monkeypatch):
    """One agent, set up in a new home, with none of the variables of whoever runs the tests."""
    if [name for _, name in socket.if_nameindex()] != ["lo"] or os.geteuid() == 0:
        pytest.skip("real agents run only offline, as a plain user: use `make test-agents`")
    chosen = AGENTS[request.param]
    path = f"{needs('agents')}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    for name in [name for name in os.environ if not name.startswith(("FORKBACK_", "PYTEST_"))]:
        monkeypatch.delenv(name)
    variables = {"PATH": path, "HOME": str(home), "SHELL": "/bin/bash", "TERM": "xterm-256color"}
    variables |= chosen.variables | chosen.set_up(home, workspace, model.url)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    write(workspace / "docs/guide.md", "The only copy.\n")
    subprocess.run(["git", "init", "-q", workspace], check=True)
    return chosen


@pytest.fixture
def terminal(workspace, agent):
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        made = Terminal(folder, workspace, patience=90)
        yield made
        print(made.text)
        made.tmux("kill-server")
