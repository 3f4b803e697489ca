"""Claude Code."""

import json
import os
import re
import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from uuid import uuid4

from forkback.errors import UsageError
from forkback.trace.wrapped import Called
from forkback.wrap.adapters.arguments import has_option, operands, options, parse, words_of
from forkback.wrap.adapters.protocol import (
    Adapter,
    Entry,
    Json,
    Places,
    Saved,
    Start,
    addresses_of,
    folder_named_by,
    latest,
    read_text,
    text_of,
    variables_like,
)
from forkback.wrap.hooks import read_object

_HOOKS = ("SessionStart", "UserPromptSubmit", "PostToolUse", "PostToolUseFailure", "Stop")
_SWITCHES = (
    *("-p", "--print", "-c", "--continue", "--fork-session", "--verbose", "--bare", "--ide"),
    *("--dangerously-skip-permissions", "--allow-dangerously-skip-permissions", "--chrome"),
    *("--no-chrome", "--strict-mcp-config", "--include-partial-messages", "--include-hook-events"),
    *("--no-session-persistence", "--disable-slash-commands", "--replay-user-messages"),
)
_VARIADIC = (
    *("--allowedTools", "--allowed-tools", "--disallowedTools", "--disallowed-tools", "--tools"),
    *("--add-dir", "--mcp-config", "--betas", "--file"),
)
_RESUMING = ("-c", "--continue", "-r", "--resume", "--session-id", "--fork-session", "--from-pr")
_SUBCOMMANDS = ("agents", "auth", "doctor", "install", "mcp", "plugin", "setup-token", "update")
_VARIABLES = (
    r"(ANTHROPIC|CLAUDE|DISABLE|ENABLE|MCP|OTEL|VERTEX_REGION)_\w+|MAX_\w+_TOKENS|CLOUD_ML_REGION"
    r"|BASH_\w+_(MS|LENGTH)|API_TIMEOUT_MS|IS_SANDBOX|USE_BUILTIN_RIPGREP"
)


class ClaudeCode(Adapter):
    name = "claude"
    package = "@anthropic-ai/claude-code"
    transcripts = ".claude/projects/*/*.jsonl"
    transcript_delay = 0.15
    private = (
        *("projects", "sessions", "session-env", "shell-snapshots", "file-history", "backups"),
        *("debug", "todos", "tasks", "plans", "paste-cache", "image-cache", "cache", "ide"),
        *("statsig", "telemetry", "rm-guard", "daemon", "jobs", "teams", "history.jsonl"),
    )

    def read_setup(self, arguments: Sequence[str], directory: str) -> None:
        self._arguments = parse(arguments, _SWITCHES, _VARIADIC)
        self._directory = directory
        self._own = own = folder_named_by("CLAUDE_CONFIG_DIR", "~/.claude")
        self._given = self._given_settings()
        project = f"projects/{_slug(directory)}"
        self.folders = {".claude": own, f".claude/{project}/memory": own / project / "memory"}
        self.settings = {
            ".claude/settings.json": own / "settings.json",
            ".claude/.claude.json": folder_named_by("CLAUDE_CONFIG_DIR", "~") / ".claude.json",
        }
        self.logins = {".claude/.credentials.json": own / ".credentials.json"}
        self.is_headless = has_option(self._arguments, ("-p", "--print"))
        self._is_chat = next(iter(operands(self._arguments)), "") not in _SUBCOMMANDS
        self.picks_conversation = has_option(self._arguments, _RESUMING) or not self._is_chat

        files = [own / "settings.json", *Path(directory, ".claude").glob("settings*.json")]
        texts = [*map(read_text, files), json.dumps(self._given), json.dumps(dict(os.environ))]
        stated = dict(re.findall(r'"([A-Z_]+)"\s*:\s*"?([^",}\s]+)', "\n".join(texts)))
        urls = re.findall(r'"ANTHROPIC_\w*BASE_URL"\s*:\s*"([^"]+)"', "\n".join(texts))
        self.addresses = ["api.anthropic.com:443", "platform.claude.com:443", *addresses_of(urls)]
        self.variables = variables_like(_VARIABLES)
        self.named_keys = [
            name for name in stated if re.fullmatch(r"ANTHROPIC_\w+(KEY|TOKEN)", name)
        ]
        if "CLAUDE_CODE_USE_BEDROCK" in stated:
            self.variables |= variables_like(r"AWS_\w+")
            region = stated.get("AWS_REGION", "us-east-1")
            self.addresses += addresses_of([f"https://bedrock-runtime.{region}.amazonaws.com"])
        if "CLAUDE_CODE_USE_VERTEX" in stated:
            self.variables |= variables_like(r"GOOGLE_\w+")
            prefix = f"{stated.get('CLOUD_ML_REGION', 'global')}-".removeprefix("global-")
            services = (f"{prefix}aiplatform", "oauth2")
            self.addresses += addresses_of(f"https://{name}.googleapis.com" for name in services)

    def headless_arguments(self) -> list[str]:
        return ["-p"] * (not self.is_headless) + words_of(self._arguments)

    def start(self, places: Places, saved: Saved | None, *, again: bool) -> Start:
        hooks = dict(self._given.get("hooks", {}))
        for event in _HOOKS:
            command = shlex.join(["exec", "/bin/sh", places.ask])
            if event == "SessionStart" and places.withheld:
                # Claude Code runs the lines of this file before each command.
                command = f'echo unset {" ".join(places.withheld)} >>"$CLAUDE_ENV_FILE"; {command}'
            ours = {"hooks": [{"type": "command", "command": command}]}
            hooks[event] = [*hooks.get(event, ()), ours]
        arguments = ["--settings", f"{places.home}/settings.json"] * self._is_chat
        if saved:
            arguments += ["--resume", PurePosixPath(saved.path).stem]
        if again:
            arguments += options(self._arguments, ("--settings", *_RESUMING * bool(saved)))
        else:
            arguments += words_of(each for each in self._arguments if each.option != "--settings")
        files = {"settings.json": json.dumps(self._given | {"hooks": hooks})}
        return Start(arguments, {"CLAUDE_CONFIG_DIR": f"{places.home}/.claude"}, files)

    def read_entry(self, line: Json) -> Entry:
        if line.get("subtype") == "compact_boundary":
            return Entry("cut")
        if line["type"] not in ("user", "assistant"):
            return Entry(call_id=line.get("toolUseId", ""))
        turn, content = line.get("promptId", ""), line["message"]["content"]
        for block in content if isinstance(content, list) else ():
            if block["type"] == "tool_use":
                return Entry("call", turn, block["id"], block["name"], block["input"])
            if block["type"] == "tool_result":
                text, failed = text_of(block.get("content", "")), bool(block.get("is_error"))
                return Entry("result", turn, block["tool_use_id"], text=text, is_error=failed)
        return Entry("prompt" if line["type"] == "user" else "model", turn)

    def lines_for(self, call: Called, earlier: list[Json], *, has_call: bool) -> list[Json]:
        last: Json = next((line for line in reversed(earlier) if "uuid" in line), {})
        shared = {key: last.get(key) for key in ("sessionId", "cwd", "version", "isSidechain")}
        shared["timestamp"] = datetime.now(UTC).isoformat()
        use = {"type": "tool_use", "id": call.call_id, "name": call.name, "input": call.args}
        result = {"type": "tool_result", "tool_use_id": call.call_id, "content": call.result}
        messages: list[Json] = [
            {"role": "assistant", "id": f"msg_{uuid4().hex}", "content": [use]},
            {"role": "user", "content": [result | {"is_error": call.is_error}]},
        ]
        # `mended` gives each line its parent.
        return [
            shared
            | {"parentUuid": "?", "uuid": str(uuid4()), "type": each["role"], "message": each}
            for each in messages[has_call:]
        ]

    def mended(self, lines: list[Json]) -> list[Json]:
        """Each message names its parent. What follows the last one may tell of the next prompt."""
        kept: list[Json] = []
        known, last, length = {None}, None, 0
        for line in lines:
            if "uuid" in line:
                is_orphan = line.get("parentUuid") not in known
                kept.append(line | {"parentUuid": last} if is_orphan else line)
                last, length = line["uuid"], len(kept)
                known.add(last)
            # It would resume at a `last-prompt`, even one that its own `/rewind` has left behind.
            elif line.get("leafUuid") in known and line.get("type") != "last-prompt":
                kept.append(line)
        return kept[:length]

    def path_for(self, path: str, directory: str) -> str:
        return f".claude/projects/{_slug(directory)[:200]}/{PurePosixPath(path).name}"

    def own_transcripts(self) -> dict[str, Path]:
        found = (self._own / "projects" / _slug(self._directory)).glob("*.jsonl")
        return {path.name: path for path in latest(found, words_of(self._arguments))}

    def moved_setting(self, text: str, home: str) -> str:
        """A rewind soon after its start would count as a failure of its full-screen interface."""
        state = read_object(text)
        return json.dumps(state) if state.pop("fullscreenBootPending", None) else text

    def _given_settings(self) -> Json:
        """Claude Code takes only one `--settings`, so the hooks are added to the user's."""
        given = [each.value for each in self._arguments if each.option == "--settings"]
        text = given[-1] if given else "{}"
        try:
            is_inline = text.lstrip().startswith("{")
            return dict(json.loads(text if is_inline else Path(self._directory, text).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(f"--settings takes a JSON object or its file: {error}.") from None


def _slug(directory: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "-", directory)
