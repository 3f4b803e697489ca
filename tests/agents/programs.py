"""How to set up each real agent with made-up keys, and how its model calls its tools."""

import json
import os
import re
import sys
from pathlib import Path
from typing import ClassVar

from tests.agents.model import Call
from tests.support.programs import needs

KEY = "sk-ant-made-up-0123456789abcdefghijklmnopqrstuvwxyz"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


class Claude:
    name, headless, ready = "claude", ("claude", "-p"), "Claude Code v"
    without_hooks = ("--settings", '{"disableAllHooks": true}')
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

    def log_in(self, home, tokens):
        """Use a subscription whose token has expired, in place of a key. Return its file."""
        login = {"accessToken": tokens.access, "refreshToken": tokens.refresh, "expiresAt": 1}
        login["scopes"] = ["user:inference", "user:profile"]
        write(path := home / ".claude/.credentials.json", {"claudeAiOauth": login})
        return path

    def ask_first(self, home, workspace):
        """Return a command with which it asks before `rm`, and the words of its question."""
        write(home / ".claude/settings.json", {"permissions": {"disableAutoMode": "disable"}})
        return ["claude"], "Do you want to proceed?"

    def shell(self, line):
        return Call("Bash", {"command": line})

    def serve(self, line):
        return Call("Bash", {"command": line, "run_in_background": True})

    def create(self, path, text):
        return Call("Write", {"file_path": str(path), "content": text})


class Codex:
    name, headless, ready = "codex", ("codex", "exec"), "scripted"
    without_hooks = ("--disable", "hooks")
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

    def log_in(self, home, tokens):
        config = home / ".codex/config.toml"
        settings = config.read_text().replace('model_provider = "test"', "")
        write(config, settings.replace("apps =", "enable_request_compression = false, apps ="))
        login = {"access_token": tokens.access, "refresh_token": tokens.refresh}
        login |= {"id_token": tokens.access, "account_id": "made-up"}
        path = home / ".codex/auth.json"
        write(path, {"tokens": login, "last_refresh": "2020-01-01T00:00:00Z"})
        return path

    def ask_first(self, home, workspace):
        write(home / ".codex/rules/own.rules", 'prefix_rule(pattern=["rm"], decision="prompt")')
        return ["codex", "-a", "on-request"], "Would you like to run"

    def shell(self, line):
        return Call("exec_command", {"cmd": line})

    def serve(self, line):
        return Call("exec_command", {"cmd": line, "yield_time_ms": 3000})

    def create(self, path, text):
        patch = f"*** Begin Patch\n*** Add File: {path}\n+{text}\n*** End Patch"
        return self.shell(f"apply_patch <<'END'\n{patch}\nEND")


class Opencode:
    name, headless, ready = "opencode", ("opencode", "run"), "ctrl+p"
    without_hooks = ("--pure",)
    variables: ClassVar = {
        f"OPENCODE_DISABLE_{what}": "1" for what in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD")
    }

    def set_up(self, home, workspace, url):
        provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}}
        config = {"model": "test/m", "provider": {"test": provider | {"models": {"m": {}}}}}
        write(home / ".config/opencode/opencode.json", config)
        write(home / ".local/share/opencode/auth.json", {"test": {"type": "api", "key": KEY}})
        return {}

    def log_in(self, home, tokens):
        write(home / ".config/opencode/opencode.json", {"model": "openai/gpt-5.5"})
        login = {"type": "oauth", "access": tokens.access, "refresh": tokens.refresh, "expires": 1}
        write(path := home / ".local/share/opencode/auth.json", {"openai": login})
        return path

    def ask_first(self, home, workspace):
        write(workspace / "opencode.json", {"permission": {"bash": "ask"}})
        return ["opencode"], "Permission required"

    def shell(self, line):
        return Call("bash", {"command": line, "description": "A command"})

    def serve(self, line):
        port = re.findall(r"\d+", line)[-1]
        wait = f"until curl -so /dev/null localhost:{port}; do sleep .2; done"
        return self.shell(f"{line} >/dev/null 2>&1 & {wait}")

    def create(self, path, text):
        return Call("write", {"filePath": str(path), "content": text})


AGENTS = {each.name: each for each in (Claude(), Codex(), Opencode())}


def environment(agent, home, workspace, url):
    """Set an agent up in a new home. Its variables have none of the caller's but Forkback's."""
    own = {name: os.environ[name] for name in os.environ if name.startswith("FORKBACK_")}
    path = f"{needs('agents')}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    usual = {"PATH": path, "HOME": str(home), "SHELL": "/bin/bash", "TERM": "xterm-256color"}
    return own | usual | agent.variables | agent.set_up(home, workspace, url)
