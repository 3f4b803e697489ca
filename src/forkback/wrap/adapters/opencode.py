"""opencode. It keeps conversations in a database, so a plugin writes the transcript."""

import json
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from forkback.trace.wrapped import Called
from forkback.wrap.adapters.arguments import operands, options, parse, words_of
from forkback.wrap.adapters.protocol import (
    Adapter,
    Entry,
    Json,
    Places,
    Saved,
    Start,
    addresses_of,
    folder_named_by,
    read_text,
    variables_like,
)

_FOLDERS = {
    "XDG_CONFIG_HOME": "~/.config",
    "XDG_DATA_HOME": "~/.local/share",
    "XDG_STATE_HOME": "~/.local/state",
}
_SWITCHES = (
    *("-c", "--continue", "--fork", "--share", "--thinking", "--print-logs", "--pure", "--mdns"),
    *("--auto", "--dangerously-skip-permissions"),
)
_RESUMING = ("-c", "--continue", "-s", "--session", "--fork")
_SUBCOMMANDS = (
    *("acp", "agent", "attach", "auth", "completion", "db", "debug", "export", "github", "import"),
    *("mcp", "models", "plugin", "pr", "providers", "serve", "session", "stats", "upgrade", "web"),
)
_VARIABLES = (
    r"OPENCODE_\w+|(ANTHROPIC|OPENAI|GEMINI|GOOGLE|GOOGLE_GENERATIVE_AI|OPENROUTER|GROQ|XAI|MISTRAL"
    r"|DEEPSEEK|TOGETHER|CEREBRAS|FIREWORKS|MOONSHOT)_(API_KEY|BASE_URL)"
)
_PROVIDERS = (
    *("opencode.ai", "api.anthropic.com", "api.openai.com", "auth.openai.com", "chatgpt.com"),
    *("generativelanguage.googleapis.com", "openrouter.ai", "api.githubcopilot.com", "api.x.ai"),
    *("api.groq.com", "api.mistral.ai", "api.deepseek.com", "api.together.xyz", "api.cerebras.ai"),
    *("api.fireworks.ai", "api.moonshot.ai", "auth.x.ai", "models.dev"),
)


class Opencode(Adapter):
    name = "opencode"
    package = "opencode-ai"
    transcripts = "transcripts/*.jsonl"
    private = ("log", "snapshot", "storage", "tool-output", "repos", "locks")

    def read_setup(self, arguments: Sequence[str], directory: str) -> None:
        self._arguments = parse(arguments, _SWITCHES)
        subcommand = next(iter(operands(self._arguments)), "")
        self.is_headless = subcommand == "run"
        self.picks_conversation = subcommand in _SUBCOMMANDS
        own = {name: folder_named_by(name, usual) / "opencode" for name, usual in _FOLDERS.items()}
        self._config = own["XDG_CONFIG_HOME"]
        self.folders = {f"{name}/opencode": path for name, path in own.items()}
        self.folders["XDG_CONFIG_HOME/opencode/plugins"] = self._config / "plugins"
        self.settings = {"XDG_STATE_HOME/opencode/model.json": own["XDG_STATE_HOME"] / "model.json"}
        self.logins = {
            f"XDG_DATA_HOME/opencode/{name}": own["XDG_DATA_HOME"] / name
            for name in ("auth.json", "mcp-auth.json")
        }

        above = (Path(directory), *Path(directory).parents)
        places = [self._config, *above, *(folder / ".opencode" for folder in above)]
        files = [place / f"opencode.{suffix}" for place in places for suffix in ("json", "jsonc")]
        files += (self._config / "config.json", Path(os.environ.get("OPENCODE_CONFIG", "")))
        text = "\n".join([*map(read_text, files), os.environ.get("OPENCODE_CONFIG_CONTENT", "")])
        self.variables = variables_like(_VARIABLES, re.findall(r"\{env:(\w+)\}", text))
        self.named_keys = re.findall(r'"apiKey"\s*:\s*"\{env:(\w+)\}', text)
        text = re.sub(r"\{env:(\w+)\}", lambda found: os.environ.get(found[1], ""), text)
        urls = re.findall(r'"(?:baseURL|api)"\s*:\s*"([^"]+)"', text)
        urls += (value for name, value in self.variables.items() if name.endswith("_BASE_URL"))
        self.addresses = [*(f"{host}:443" for host in _PROVIDERS), *addresses_of(urls)]

    def headless_arguments(self) -> list[str]:
        return ["run"] * (not self.is_headless) + words_of(self._arguments)

    def start(self, places: Places, saved: Saved | None, *, again: bool) -> Start:
        for_commands = dict.fromkeys(places.withheld, "")
        for_commands |= {name: str(folder_named_by(name, _FOLDERS[name])) for name in _FOLDERS}
        given = {"home": places.home, "ask": places.ask, "variables": for_commands}
        source = Path(__file__).with_suffix(".js").read_text()
        files = {"plugins/forkback.js": f"const FORKBACK = {json.dumps(given)};\n{source}"}
        if not (self._config / "node_modules").exists():
            # With any plugin, opencode would wait to install a package that this one does not use.
            locked = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
            files |= {"node_modules/.keep": "", "package-lock.json": json.dumps(locked)}
        files = {f"XDG_CONFIG_HOME/opencode/{name}": text for name, text in files.items()}
        variables = {name: f"{places.home}/{name}" for name in _FOLDERS}
        variables["OPENCODE_DB"] = f"{places.home}/opencode.db"

        dropped = ("--prompt", *_RESUMING) if again else _RESUMING * bool(saved)
        arguments = words_of(each for each in self._arguments if each.option not in dropped)
        if again and self.is_headless:
            arguments = ["run", *options(self._arguments, dropped)]
        if not saved:
            return Start(arguments, variables, files)
        session = _session([*map(json.loads, saved.lines)])
        files["session.json"] = json.dumps(session)
        resumed = [f"--session={session['info']['id']}"]
        arguments = [*arguments[: self.is_headless], *resumed, *arguments[self.is_headless :]]
        return Start(arguments, variables, files, ["import", f"{places.home}/session.json"])

    def read_entry(self, line: Json) -> Entry:
        if message := line.get("message"):
            if message["role"] == "assistant":
                return Entry("model", message["parentID"])
            # A prompt is written again whenever its summary changes, even in a later turn.
            return Entry() if "summary" in message else Entry("prompt", message["id"])
        if "removed" in line or line.get("session", {}).get("revert"):
            return Entry("cut")
        part = line["part"]
        if part["type"] != "tool":
            return Entry()
        state = part["state"]
        text, failed = state.get("output") or state.get("error", ""), state["status"] == "error"
        return Entry("result", "", part["callID"], part["tool"], state["input"], text, failed)

    def lines_for(self, call: Called, earlier: list[Json], *, has_call: bool) -> list[Json]:
        message = _session(earlier)["messages"][-1]
        latest, now = max(part["id"] for part in message["parts"]), int(time.time() * 1000)
        state = {"status": "completed", "input": call.args, "output": call.result, "title": ""}
        part = {
            "id": f"{latest}0",  # Parts are in the order of their ids.
            "sessionID": message["info"]["sessionID"],
            "messageID": message["info"]["id"],
            "state": state | {"metadata": {}, "time": {"start": now, "end": now}},
        }
        return [{"part": part | {"type": "tool", "tool": call.name, "callID": call.call_id}}]


def _session(lines: list[Json]) -> Json:
    """The document that `opencode import` takes. Each line is a newer state of one thing."""
    newest: dict[str, Json] = {"session": {}, "message": {}, "part": {}}
    removed = {line.get("removed") for line in lines}
    for line in lines:
        for kind in newest.keys() & line.keys():
            if line[kind]["id"] not in removed:
                newest[kind][line[kind]["id"]] = line[kind]
    messages: Json = {key: {"info": info, "parts": []} for key, info in newest["message"].items()}
    for part in newest["part"].values():
        if part["messageID"] in messages:
            messages[part["messageID"]]["parts"].append(part)
    for info in newest["message"].values():
        if info["role"] == "assistant":  # Without these it would show as being at work.
            info.setdefault("finish", "tool-calls")
            info["time"].setdefault("completed", info["time"]["created"])
    (session,) = newest["session"].values()
    return {"info": session, "messages": [each for each in messages.values() if each["parts"]]}
