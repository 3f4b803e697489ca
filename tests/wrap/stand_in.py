"""A small program that uses hooks, a transcript and a login as Claude Code does.

Its prompt is a shell line for each tool call. It answers with all the results that it remembers.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

parser = argparse.ArgumentParser()
for option in ("--settings", "--resume"):
    parser.add_argument(option)
parser.add_argument("-p", action="store_true")
parser.add_argument("prompt", nargs="?")
given = parser.parse_args()

home = Path(os.environ["CLAUDE_CONFIG_DIR"])
slug = "".join(each if each.isalnum() else "-" for each in os.getcwd())
transcript = home / "projects" / slug / f"{given.resume or uuid4()}.jsonl"
transcript.parent.mkdir(parents=True, exist_ok=True)
lines = [*map(json.loads, transcript.read_text().splitlines())] if given.resume else []
hooks = (
    {} if "DISABLE_HOOKS" in os.environ else json.loads(Path(given.settings).read_text())["hooks"]
)
before_commands = home / "before-commands"
before_commands.touch()


def hook(event, **facts):
    payload = json.dumps({"hook_event_name": event, "transcript_path": str(transcript), **facts})
    for group in hooks.get(event, ()):
        subprocess.run(
            group["hooks"][0]["command"],
            shell=True,
            input=payload.encode(),
            env=os.environ | {"CLAUDE_ENV_FILE": str(before_commands)},
            start_new_session=True,
        )


def write(role, content, **facts):
    chain = {"uuid": str(uuid4()), "parentUuid": lines[-1]["uuid"] if lines else None}
    lines.append({"type": role, "message": {"content": content}, **chain, **facts})
    with transcript.open("a") as file:
        print(json.dumps(lines[-1]), file=file)


def call(command, turn):
    key, args = str(uuid4()), {"command": command}
    write("assistant", [{"type": "tool_use", "id": key, "name": "Bash", "input": args}])
    shell = ["bash", "-c", f". {before_commands}; {command.removesuffix(' # background')}"]
    if command.endswith(" # background"):
        subprocess.Popen(
            shell,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        args, output = args | {"run_in_background": True}, "started"
    else:
        done = subprocess.run(
            shell,
            stdout=subprocess.PIPE,
            stdin=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        output = done.stdout.strip()
    hook("PostToolUse", tool_name="Bash", tool_use_id=key, tool_input=args, tool_response=output)
    write("user", [{"type": "tool_result", "tool_use_id": key, "content": output}], promptId=turn)


def work(prompt):
    hook("UserPromptSubmit", prompt=prompt, prompt_id=(turn := str(uuid4())))
    write("user", prompt, promptId=turn)
    for command in prompt.split(" ;; ") if prompt != "Continue." else ():
        call(command, turn)
    blocks = [line["message"]["content"][0] for line in lines]
    results = [block["content"] for block in blocks if "tool_use_id" in block]
    print(reply := f"I remember [{' '.join(filter(None, results))}]", flush=True)
    hook("Stop", last_assistant_message=reply, prompt_id=turn)
    write("assistant", [{"type": "text", "text": reply}])


signal.signal(signal.SIGWINCH, lambda *_: print("Drawn again\nready> ", end="", flush=True))
hook("SessionStart")
if given.p:
    work(given.prompt or sys.stdin.read())
else:
    while (typed := input("ready> ")) != "quit":
        if typed == "/fullscreen":
            print("\033[?1049h\n\n")  # What follows lies below the top, which a notice covers.
        else:
            work(typed)
