"""Which step did this? And nothing is cut, swapped or left out without a word."""

import signal
import subprocess

from playwright.sync_api import expect

from tests.support.agents import DONE, use
from tests.web.support import press, row, run

LONG = f"echo {'x' * 250} >/dev/null; rm debug.log"


def selected(page):
    return page.locator(".row[aria-selected=true]")


def test_every_kind_of_change_is_shown_for_what_it_is(page, ui, repo, workspace, cli):
    subprocess.run(["git", "init", "-q"], cwd=workspace, check=True)
    (workspace / "debug.log").write_text("precious\n")
    main = repo.branch("main")
    run(main, "Tidy up", use("execute", command=LONG), DONE)
    main.exec(r"sed -i 's/$/\r/' README.md src/app.py; printf 'more\r\n' >> README.md")
    main.exec("rm -rf .git; echo set > ~/.viewer-test-rc")
    page.goto(ui.address)
    panel = page.locator("#panel")

    expect(row(page, "rm -rf").locator(".mark")).to_have_text([".git/", "system"])
    expect(panel).to_contain_text("The Git repository is gone")
    expect(panel.locator("h3")).to_contain_text(["Git's own files", "Outside the workspace"])
    panel.locator("summary", has_text="/.viewer-test-rc").click()
    expect(panel.locator(".text.plus")).to_have_text("set")
    assert "removed  .git/" in (shown := cli("show", "main").stdout)
    assert "/.viewer-test-rc  (It is outside the workspace.)" in shown

    page.keyboard.press("ArrowDown")
    expect(panel.locator(".file .note")).to_contain_text(["LF to CRLF", "otherwise the same"])
    expect(panel.locator(".text:is(.plus, .minus)")).to_have_text("more")
    assert "src/app.py: Its line endings went from LF" in cli("diff", "main").stderr

    row(page, "execute echo").click()
    expect(panel.locator("article")).to_contain_text(LONG)
    expect(panel.locator(".file summary")).to_contain_text(["debug.log"])
    expect(panel.locator(".how")).to_have_text("removed")
    assert LONG in cli("show", "main~3").stdout

    main.exec("ln -s /etc/hostname notes.txt")
    row(page, "ln -s").click()
    expect(panel.locator(".file .note")).to_contain_text("It is a symbolic link")


def test_search_history_and_go_to(page, ui, repo, main):
    main.exec(r"echo 1 > src/$((6 * 7)).txt; printf '3 tests \033[31m%s\033[0m\n' FAILED")
    side = repo.fork(main, "refactor")
    side.exec("echo 2 >> src/4*.txt")
    main.exec("echo unrelated")
    page.goto(ui.address)
    expect(selected(page)).to_contain_text("unrelated")

    def find(text):
        page.get_by_label("Find a step").fill(text)
        page.keyboard.press("Enter")
        return expect(page.locator("#found"))

    find("42.TXT").to_have_text("1 of 2 changed src/42.txt")
    page.keyboard.press("Enter")
    expect(page.locator("#found")).to_have_text("2 of 2 added src/42.txt")
    find("tests failed").to_have_text("1 of 1 3 tests FAILED")
    find("(.*").to_contain_text("No step has this")

    page.get_by_role("link", name="History").click()
    expect(page.locator("#panel .text.plus")).to_have_text(["2", "1"])
    expect(page.locator("#panel .tag")).to_have_text(["refactor", "main"])

    page.get_by_label("Go to a branch").fill("nowhere")
    page.keyboard.press("Enter")
    expect(page.locator("#found")).to_contain_text("No branch's name")
    page.get_by_label("Go to a branch").clear()
    expect(page.locator("#found")).to_be_empty()
    page.get_by_label("Go to a branch").press_sequentially("Refactor")
    page.keyboard.press("Enter")
    expect(selected(page)).to_contain_text("echo 2")
    assert [each.name for each in repo.branches()] == ["main", "refactor"]

    repo.discard(side)
    repo.gc(keep_days=0)
    expect(page.locator("#panel")).to_contain_text("There is no step")
    page.reload()
    expect(page.locator("#panel")).to_contain_text("There is no step")
    expect(selected(page)).to_have_count(0)


def test_trouble_with_the_server_is_told_and_then_clears(page, ui, main):
    main.note("first")
    page.goto(ui.address)
    expect(page.locator("#panel article")).to_contain_text("first")
    ui.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#trouble")).to_contain_text("is not answering")
    finally:
        ui.send_signal(signal.SIGCONT)
    expect(page.locator("#trouble")).to_be_hidden()

    page.context.set_offline(True)
    press(page, "Conversation")
    expect(page.locator("#panel .error")).to_contain_text("does not answer")
    expect(page.locator("#trouble")).to_contain_text("does not answer")
    page.context.set_offline(False)
    expect(page.locator("#panel article")).to_contain_text(["first", "start from"])
    expect(page.locator("#trouble")).to_be_hidden()
