"""Whatever the real agents carry in their prompts, calls and results stays text."""

import pytest

from tests.agents.programs import write
from tests.agents.user import assert_extends, steps

pytestmark = pytest.mark.timeout(300)

QUOTED = r"""it's "$(touch ran)" `touch ran` %s \u0000 [bold]é😀"""
ESCAPES = "\x1b]2;retitled\x07\x1b[2J\x1e\x1f"
AWKWARD = f"{QUOTED} {ESCAPES}"


def test_awkward_text_is_recorded_shown_and_resumed(agent, model, terminal, cli, workspace):
    write(workspace / "awkward", f"{AWKWARD} \0 last-word")
    long = f"{AWKWARD} {'long ' * 100_000}"
    model.script(
        agent.shell(r"cat awkward; printf '\377'"),
        agent.create("copy", AWKWARD),
        agent.create("long", long),
        agent.shell("seq 1000000"),
        f"Reply {AWKWARD}",
    )
    cli("wrap", "--", *agent.headless, f"Prompt\n{AWKWARD}", timeout=120)
    _, prompt, printed, copied, written, counted, reply = steps(cli)
    assert f"Reply {AWKWARD}" == reply["event"]["text"]
    assert ESCAPES in prompt["event"]["text"] and "$(touch ran)" in prompt["event"]["text"]
    assert QUOTED in printed["event"]["result"] and "last-word" in printed["event"]["result"]
    assert any(AWKWARD in str(value) for value in copied["event"]["args"].values())
    assert any(long.strip() in str(value) for value in written["event"]["args"].values())
    assert "\n1000\n" in counted["event"]["result"] or "\n999999\n" in counted["event"]["result"]
    cli("exec", "--", "test", "!", "-e", "ran")

    for command in (["log"], *(["show", step["id"]] for step in (prompt, printed, copied, reply))):
        shown = cli(*command).stdout
        assert "$(touch ran)" in shown and not set("\0\x07\x1b") & set(shown)

    terminal.start("rewind").see("Rewind to just after which step?")
    for step in (reply, written, copied, prompt, printed):
        terminal.press("C-u")
        terminal.type(name := step["id"][:10])
        terminal.see(f"stay. {name}", f"> {name}", rf"{QUOTED[-15:]} \x1b]2;retitled\x07")
    assert b"\x1b]2;" not in terminal.raw
    terminal.press("Enter")
    terminal.see("Reverted main", "exit status 0")

    model.script("Resumed")
    cli("wrap", "--", *agent.headless, "Go on", timeout=120)
    assert_extends(model.requests[-1], model.requests[1])
