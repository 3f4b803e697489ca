"""Codex."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec.structs import replace

from forkback.trace.wrapped import Called
from forkback.wrap.adapters.arguments import has_option, operands, options, parse, words_of
from forkback.wrap.adapters.protocol import (
    Adapter,
    Base,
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

# `PostToolUse` does not come for a call that fails or leaves its command running. By the next
# `PreToolUse`, the transcript has that call's result.
_HOOKS = ("SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop")
_HOOK_TIMEOUT = 600
_SWITCHES = (
    *("--oss", "--search", "--json", "--yolo", "--full-auto", "--approve-for-me", "--trust"),
    *("--dangerously-bypass-approvals-and-sandbox", "--dangerously-bypass-hook-trust", "--all"),
    *("--skip-git-repo-check", "--ephemeral", "--ignore-user-config", "--ignore-rules", "--last"),
    *("--no-alt-screen", "--no-daemon", "--strict-config", "--worktree", "--cloud"),
)
_CONFIG = ("-c", "--config")
_SUBCOMMANDS = (
    *("resume", "fork", "review", "login", "logout", "mcp", "mcp-server", "app-server", "plugin"),
    *("completion", "sandbox", "debug", "apply", "cloud", "features", "doctor", "update", "help"),
)
_URL_VARIABLES = ("OPENAI_BASE_URL", "CODEX_OSS_BASE_URL", "CODEX_REFRESH_TOKEN_URL_OVERRIDE")
_FAILURE = re.compile(
    r"[\w ]*\b(failed|rejected|aborted|unsupported)\b"
    r"|(Chunk ID.*\n)?(Wall time.*\n)?(Process exited with code|Exit code:) -?[1-9]"
)
"""How the result of a failed call begins. No field of its line tells."""
_UUID_LENGTH = 36


class Codex(Adapter):
    name = "codex"
    package = "@openai/codex"
    transcripts = ".codex/sessions/*/*/*/rollout-*.jsonl"
    private = (
        *("sessions", "archived_sessions", "shell_snapshots", "log", "tmp", ".tmp", "sqlite"),
        *("thread-writer-locks", "app-server-control", "app-server-daemon", ".system"),
        *("history.jsonl", "session_index.jsonl"),
    )

    def read_setup(self, arguments: Sequence[str], directory: str) -> None:
        parsed = parse(arguments, _SWITCHES)
        self._overrides = words_of(each for each in parsed if each.option in _CONFIG)
        rest = [each for each in parsed if each.option not in _CONFIG]
        self.is_headless = operands(rest)[:1] in (["exec"], ["e"])
        split = [each.option for each in rest].index("") + 1 if self.is_headless else 0
        self._head, self._tail = words_of(rest[:split]), rest[split:]
        self.picks_conversation = next(iter(operands(self._tail)), "") in _SUBCOMMANDS

        self._own = own = folder_named_by("CODEX_HOME", "~/.codex")
        self.folders = {".codex": own, ".codex/skills": own / "skills"}
        self.settings = {".codex/config.toml": own / "config.toml"}
        self.logins = {f".codex/{name}": own / name for name in ("auth.json", ".credentials.json")}
        texts = [*map(read_text, own.glob("*config.toml")), *self._overrides]
        text = re.sub(r"(?m)^\s*#.*", "", "\n".join(texts))
        self.named_keys = re.findall(r"""(?:env_key|token_env_var)\s*=\s*["']?(\w+)""", text)
        lists = re.findall(r"(?:env_vars|env_http_headers)\s*=\s*[\[{]([^\]}]*)", text)
        named = [*self.named_keys, *re.findall(r"\w+", " ".join(lists))]
        self.variables = variables_like(r"(OPENAI|CODEX)_\w+", named)
        urls = re.findall(r"""base_url\s*=\s*["']?([^"'\s,}]+)""", text)
        urls += (os.environ.get(name, "") for name in _URL_VARIABLES)
        urls += (f"https://{host}" for host in ("api.openai.com", "auth.openai.com", "chatgpt.com"))
        if has_option(parsed, ["--oss"]):
            urls += ("http://localhost:11434", "http://localhost:1234")
        self.addresses = addresses_of(urls)

    def headless_arguments(self) -> list[str]:
        return [*self._overrides, *(self._head or ["exec"]), *words_of(self._tail)]

    def start(self, places: Places, saved: Saved | None, *, again: bool) -> Start:
        # A subcommand's `-c` would replace those before it, so all go at the front.
        settings = [*_hook_settings(shlex.join(["/bin/sh", places.ask]))]
        settings += (f'shell_environment_policy.set.{name}=""' for name in places.withheld)
        settings.append("features.daemon_auto_start=false")  # It would outlive the agent's job.
        arguments = [word for each in settings for word in ("-c", each)]
        arguments += [*self._overrides, *self._head]
        if saved:
            arguments += options(self._tail, ("--last", "--all"))
            arguments += ["resume", _thread_of(saved.path)]
            arguments += ["-"] * self.is_headless if again else operands(self._tail)
        elif again and not self.picks_conversation:
            arguments += options(self._tail)
        else:
            arguments += words_of(self._tail)
        return Start(arguments, {"CODEX_HOME": f"{places.home}/.codex"}, {})

    def read_entry(self, line: Json) -> Entry:
        item = line["payload"]
        turn, kind = item.get("turn_id", ""), item.get("type", "")
        if line["type"] != "response_item":
            shown = item.get("item", {})  # The interface draws its history from these.
            if shown.get("type") in ("AgentMessage", "Reasoning"):
                return Entry("model", turn)
            if shown.get("type") in ("CommandExecution", "FileChange", "McpToolCall"):
                return Entry("other", turn, shown["id"], is_error=shown["status"] != "completed")
            return Entry("other", turn)
        if kind.endswith("_output"):
            text = text_of(item.get("output", ""))
            failed = bool(_FAILURE.match(text))
            return Entry("result", turn, item["call_id"], text=text, is_error=failed)
        if "call_id" in item:
            return Entry("call", turn, item["call_id"], item.get("name", kind), _arguments(item))
        if item.get("role") in ("user", "developer"):
            return Entry("prompt", turn)
        return Entry("model", turn)

    def lines_for(self, call: Called, earlier: list[Json], *, has_call: bool) -> list[Json]:
        items = [line["payload"] for line in earlier if line.get("type") == "response_item"]
        made = {"type": "function_call", "call_id": call.call_id, "name": call.name}
        made["arguments"] = json.dumps(call.args)
        kind = next(each for each in (*items, made) if each.get("call_id") == call.call_id)["type"]
        result = {"type": f"{kind}_output", "call_id": call.call_id, "output": call.result}
        now = datetime.now(UTC).isoformat()
        return [
            {"timestamp": now, "type": "response_item", "payload": item}
            for item in (made, result)[has_call:]
        ]

    def amended(self, call: Called, begun: Mapping[str, Entry]) -> Called:
        """A hook gives no exit status, and gives a patch from the shell an id of its own."""
        if call.name == "apply_patch" and call.call_id not in begun:
            patch = str(call.args.get("command")).strip()
            shells = (key for key in begun if patch in str((begun[key].args or {}).get("cmd")))
            call = replace(call, call_id=next(shells, call.call_id))
        return replace(call, is_error=begun.get(call.call_id, Entry()).is_error)

    def base_of(self, line: Json) -> Base | None:
        """When the user goes back with Esc, Codex begins a new file that has only what follows."""
        base = line["payload"]["history_base"]
        return Base(f"{base['thread_id']}.jsonl", int(base["end_byte_offset"]))

    def mended(self, lines: list[Json]) -> list[Json]:
        """The lines may come from several files, and are made one, under the last one's header."""
        if headers := [line for line in lines if line.get("payload", {}).get("history_base")]:
            own = {
                key: each for key, each in headers[-1]["payload"].items() if key != "history_base"
            }
            lines = [lines[0] | {"payload": own}, *(n for n in lines[1:] if n not in headers)]
        if not (lines and "ordinal" in lines[0]):
            return lines
        return [line | {"ordinal": n} for n, line in enumerate(lines, lines[0]["ordinal"])]

    def own_transcripts(self) -> dict[str, Path]:
        found = latest(self._own.glob("sessions/*/*/*/rollout-*.jsonl"), operands(self._tail))
        return {f".codex/{path.relative_to(self._own)}": path for path in found}

    def moved_setting(self, text: str, home: str) -> str:
        """The user's trust in a hook is kept under the path of its file."""
        for own in {self._own, self._own.resolve()}:
            for name in ("hooks.json", "config.toml"):
                text = text.replace(f"{own}/{name}:", f"{home}/.codex/{name}:")
        return text


def _thread_of(path: str) -> str:
    """A thread's later files have an id of their own, after an underscore."""
    return PurePosixPath(path).stem.partition("_")[0][-_UUID_LENGTH:]


def _hook_settings(command: str) -> Iterator[str]:
    """Codex runs a hook only if its hash is trusted. This trusts Forkback's, and no other."""
    handler = {"async": False, "command": command, "timeout": _HOOK_TIMEOUT, "type": "command"}
    table = ",".join(f"{key}={_compact(value)}" for key, value in handler.items())
    trusted = []
    for event in _HOOKS:
        yield f"hooks.{event}=[{{hooks=[{{{table}}}]}}]"
        label = re.sub(r"\B([A-Z])", r"_\1", event).lower()
        digest = sha256(_compact({"event_name": label, "hooks": [handler]}).encode()).hexdigest()
        key = f"/<session-flags>/config.toml:{label}:0:0"
        trusted.append(f'"{key}"={{trusted_hash="sha256:{digest}"}}')
    yield f"hooks.state={{{','.join(trusted)}}}"


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _arguments(call: Json) -> Json:
    given: Any = call.get("arguments", call.get("input", ""))
    with suppress(ValueError, TypeError):
        return dict(json.loads(given))
    return {"input": given}
