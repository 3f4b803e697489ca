"""What a user does with an agent, and what its requests must look like."""

import json
import subprocess
import time

import pytest

from tests.support.waiting import wait_until

SERVER = "sh -c 'echo $$ > pid; exec python3 -m http.server {}'"
DELETION = "rm -r docs; echo wiped-out"
_MARK, _LAST_MARK = "§", "¶"


def only(*names):
    return pytest.mark.parametrize("agent", names, indirect=True)


def steps(cli, branch="main"):
    return json.loads(cli("log", branch, "--json").stdout)[::-1]


def blocks(request):
    """A request's messages in pieces, without the marks that move with the prompt cache."""
    found = []
    for message in request.messages:
        content = message.get("content")
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        rest = {key: value for key, value in message.items() if key != "content"}
        for block in content or [{}]:
            found.append(rest | {key: block[key] for key in block if key != "cache_control"})
    return found


def assert_extends(later, earlier):
    for new, old in zip(blocks(later), blocks(earlier), strict=False):
        assert new == old, (new, old)
    assert len(blocks(later)) > len(blocks(earlier))


def say(terminal, prompt):
    """An interface drops keys as it starts, and a slow one shows them late.

    So only a mark is typed again until it shows, and the prompt is typed once.
    """

    def shows_mark_after(key):
        terminal.press(key)
        time.sleep(0.2)
        return _MARK in terminal.text

    wait_until(lambda: shows_mark_after(_MARK), 90)
    terminal.type(_LAST_MARK)
    terminal.see(_LAST_MARK)
    shown = terminal.text.count(prompt)
    wait_until(lambda: not shows_mark_after("C-u"), 90)
    terminal.type(prompt)
    terminal.see(prompt, times=shown + 1)
    time.sleep(0.5)  # An Enter that comes too soon is taken as pasted.
    terminal.press("Enter")


def turn(terminal, model, prompt, *calls):
    """Give a prompt, and return the request that holds the results of its calls."""
    model.script(*calls, reply := f"Reply-{len(model.requests)}-given")
    say(terminal, prompt)
    terminal.see(reply)
    return model.requests[-1]


def run(*command, cwd):
    subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, check=True, timeout=120)
