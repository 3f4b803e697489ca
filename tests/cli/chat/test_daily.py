"""A first day in a project that is set up for Claude Code. Only the model is scripted."""

import json
import re
from urllib.request import ProxyHandler, build_opener

from tests.models.fake_provider import MODELS, FakeProvider, Reply
from tests.models.talk import picture
from tests.support.agents import use
from tests.support.servers import when_listening
from tests.support.waiting import wait_until

SET_UP = {
    "CLAUDE.md": "Use tabs.",
    "src/CLAUDE.md": "Stay pure.",
    ".claude/settings.json": '{"hooks": {"Stop": []}}',
    ".claude/commands/git/note.md": "---\nmodel: haiku\n---\nNote $0 !`ls src/*.py` @README.md",
    ".claude/commands/plan.md": "My own planning",
    ".claude/skills/tidy/SKILL.md": "---\ndescription: Tidies up\n---\nSweep $ARGUMENTS.",
}


def run(command):
    return Reply(calls=[("execute", json.dumps({"command": command}))])


def get(address):
    with build_opener(ProxyHandler({})).open(address, timeout=30) as reply:
        return reply.read().decode()


def test_commands_files_context_a_plan_and_a_clear(terminal, workspace, repo):
    for name, text in SET_UP.items():
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text(text)
    (workspace / "a b.png").write_bytes(picture().data)
    with FakeProvider() as server:

        def sent():
            return json.dumps(server.requests[-1])

        terminal.start("-m", MODELS["anthropic"], env=server.environment())
        terminal.see("The hooks in .claude/settings.json are not used")
        look = Reply(calls=[("read_file", '{"file_path": "a b.png"}')])
        server.replies += [Reply("Noted."), look, Reply("Swept.")]
        terminal.send("/git:note this", "Noted.")
        assert "Note this src/app.py" in sent() and "Says hello" in sent()
        assert r"\n\n/git:note this" in sent()
        terminal.send('/tidy @src/app.py, @"a b.png" @no.txt', "Swept.", "@no.txt was not attached")
        assert all(each in sent() for each in ("Sweep @src", "def greet", "image/png", "Stay pure"))
        assert "(an image or a document)" in terminal.text
        terminal.send("/context", "added when the agent came", "/custom:plan", "Sizes are")
        assert re.search(r"not used\n.*settings.json +hooks\n.*note.md +model", terminal.text)

        server.replies += [run("echo probe$((1 + 1)) | tee tried"), Reply("THE PLAN")]
        terminal.send("/plan a change", "Only the plan was kept")
        assert [each.name for each in repo.branches()] == ["main"] and not repo.diff("main").paths
        live = r"printf '\033[35mlive%s\033[0m\n' 1; echo kept > kept; sleep 1000"
        server.replies += [run(live)]
        terminal.send("/continue", "live1")
        assert "THE PLAN" in sent() and "probe" not in sent()
        wait_until(lambda: re.search(rb"35mlive1", terminal.raw))
        terminal.press("Escape")
        terminal.see("Interrupted.")
        assert re.search(r"○ execute printf.*\s+live1\s+Interrupted", terminal.text)

        terminal.send("/clear", "is cleared")
        terminal.send("Again", "\nok")
        terminal.see_idle_chat()
        assert "THE PLAN" not in sent() and "Use tabs" in sent()
        assert repo.diff("main").paths == ("kept",)
        terminal.press("Escape", "Escape")
        terminal.see("Rewind to which step?")
        terminal.type("execute printf")
        terminal.see("+kept")
        terminal.send("", "Reverted main")
        terminal.send("More", "\nok")
        assert "THE PLAN" in sent()
        terminal.send("!echo .env > .gitignore; touch .env", "+.env")
        terminal.send("!rm .env", "Removed .env, which no diff shows.")


def test_three_attempts_run_side_by_side_and_one_is_kept(terminal, script, workspace, repo):
    serve = f"python3 -m http.server 8000 >/dev/null 2>&1 & {when_listening(8000)}"
    vary = "cat /proc/sys/kernel/random/uuid > index.html"
    terminal.start("-m", script(use("execute", command=f"{vary}; {serve}"), {"text": "My way."}))
    terminal.see("nothing to apply")
    terminal.send("/try 99 ways", "N is from 2 to 8")
    terminal.send("/try 3 --check 'curl -f localhost:8000' Make a page", "Keep which attempt?")
    assert re.search(r"(check passed\W+){3}", terminal.text)
    address, names = re.search(r"(http://\S+)#compare=(\S+)", terminal.text).groups()
    assert "<html" in get(address)
    assert b"33mBackground processes were restored" not in terminal.raw  # It is no warning.
    assert {each.branch for each in repo.ps() if each.state == "running"} == {*names.split(",")}
    pages = []
    for name in names.split(","):
        with repo.branch(name).forward(8000) as port:
            pages.append(get(f"http://localhost:{port}"))
    assert len(set(pages)) == 3

    terminal.send("2", "Kept attempt 2", "1 file not applied", "Port 8000 of main is at")
    assert get(re.search(r"main is at (\S+)", terminal.text)[1]) == pages[1]
    assert {each.branch for each in repo.ps() if each.state == "running"} == {"main"}
    terminal.send("/ps", "http.server 8000", "Port 8000 of main")
    terminal.send("/forward x", "is not a port")
    terminal.send("/forward 0:8000", "Port 8000 of main")
    assert get(re.findall(r"main is at (\S+)", terminal.text)[-1]) == pages[1]
    terminal.send("/undo", "Undid revert", "nothing to apply")
    assert not (workspace / "index.html").exists()


def test_attempts_take_turns_where_branches_share_ports(terminal, script, port):
    serve = f"python3 -m http.server -b 127.0.0.1 {port} >/dev/null 2>&1 & {when_listening(port)}"
    model = script(use("execute", command=serve), {"text": "Serving."})
    terminal.start("-m", model, env={"FORKBACK_DRIVER": "portable"}).see("nothing to apply")
    terminal.send(f'/try 2 --check "{when_listening(port)}" Serve', "Keep which attempt?")
    assert re.search(r"(check passed\W+){2}", terminal.text)
    terminal.send("1", "Kept attempt 1", f"is at http://localhost:{port}")


def test_an_attempt_that_was_applied_elsewhere_is_the_one_to_keep(terminal, script, repo):
    vary = use("execute", command="cat /proc/sys/kernel/random/uuid > README.md")
    terminal.start("-m", script(vary, {"text": "My way."})).see("nothing to apply")
    terminal.send("/try 2 Vary it", "Keep which attempt?")
    [second] = [each.name for each in repo.branches() if each.name.endswith("/2")]
    repo.apply(second)
    terminal.press("Escape")
    terminal.see(f"/rewind {second} would keep the one that you")
    terminal.send(f"/rewind {second}", "Reverted main")
    terminal.send("!echo more >> README.md", "+more")
    terminal.send("/apply", "Applied main: 1 file")
