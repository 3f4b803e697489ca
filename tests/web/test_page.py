"""The viewer in headless Chromium, over real sandboxes. Only the model is scripted."""

import base64
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from shlex import quote

from playwright.sync_api import expect

from forkback.repo.repo import core_of, writer_of
from forkback.trace.conversation import UserSaid
from forkback.trace.events import Noted
from forkback.trace.messages import Image, Text, UserMessage
from tests.support.agents import use
from tests.support.waiting import unique_sleep
from tests.web.support import press, record, row, run

MARKUP = "<img src=x onerror=document.title=1><b>bold"
PIXEL = base64.b64decode("R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw==")


def test_the_graph_follows_the_store_live(page, ui, repo):
    page.goto(ui.address)
    expect(page.locator("#panel")).to_contain_text("There are no steps yet")

    main = repo.branch("main")
    main.exec("echo one")
    expect(row(page, "echo one").locator(".tag")).to_have_text("main")
    side = repo.fork("main", "side")
    side.exec("echo two > two")
    main.exec("echo three")
    repo.merge(side, main)
    summaries = [
        "merge side",
        "$ echo three",
        "$ echo two > two",
        "$ echo one",
        re.compile("start"),
    ]
    expect(page.locator(".summary")).to_have_text(summaries)
    lanes = page.locator("circle").evaluate_all("dots => dots.map(dot => dot.cx.baseVal.value)")
    assert [lane == lanes[0] for lane in lanes] == [True, True, False, True, True]
    expect(page.locator("#graph path")).to_have_count(5)

    main.revert("main~2")
    expect(page.locator(".row.behind .summary")).to_have_text(summaries[:2])
    row(page, "echo one").click()
    repo.gc(keep_days=0)
    expect(page.locator(".summary")).to_have_text(summaries[2:])
    press(page, "Revert…")
    expect(page.locator("#revert option", has_text="side")).to_contain_text("leaves 1 step behind")

    ui.terminate()
    expect(page.locator("#trouble")).to_contain_text("Is `forkback ui` still running?")


def test_a_step_shows_its_messages_diff_processes_and_cost(page, ui, main):
    main.exec(f"{(sleep := unique_sleep())} &")
    edit = use("edit_file", file_path="src/app.py", old_string="Hello", new_string="Howdy")
    run(main, "Be friendlier", edit, {"text": "It says howdy now."})
    page.goto(ui.address)
    panel = page.locator("#panel")

    expect(panel.locator("article")).to_contain_text("It says howdy now.")
    this_step, so_far = ["$0.0125", "2,000", "1,500 75%", "50"], ["$0.0250", "4,000", "3,000 75%"]
    expect(panel.locator(".usage td")).to_have_text(["", *this_step, *so_far, "100"])
    expect(panel.locator(".processes")).to_have_text(sleep)

    page.keyboard.press("ArrowDown")
    expect(panel.locator(".file summary code")).to_have_text("src/app.py")
    expect(panel.locator(".text.minus")).to_contain_text("Hello")
    expect(panel.locator(".text.plus")).to_contain_text("Howdy")

    page.reload()
    press(page, "Conversation")
    said = ["edit_file src/app.py", "calls edit_file", "user: Be friendlier", sleep, "start from"]
    expect(panel.locator("article")).to_contain_text(said)


def test_two_branches_compare_side_by_side(page, ui, repo, main):
    other = repo.fork("main", "other")
    main.exec("sed -i s/hello/left/ README.md")
    other.exec("sed -i s/hello/right/ README.md")
    page.goto(ui.address)
    press(page, "Compare branches")

    expect(page.locator(".side .steps")).to_contain_text(["s/hello/left/", "s/hello/right/"])
    left, right = page.locator(".text.minus"), page.locator(".text.plus")
    expect(left).to_have_text("Says left.")
    expect(right).to_have_text("Says right.")
    assert left.bounding_box()["y"] == right.bounding_box()["y"]
    assert left.bounding_box()["x"] < right.bounding_box()["x"]

    other.exec("seq 200 > numbers")
    expect(page.locator(".text.plus")).to_have_count(201)
    page.locator("#panel").evaluate("panel => panel.scrollTop = 1000")
    other.exec("echo 201 >> numbers")
    expect(page.locator(".text.plus")).to_have_count(202)
    assert page.locator("#panel").evaluate("panel => panel.scrollTop") == 1000

    page.get_by_label("Branch 1").select_option("other")
    expect(page.locator("#panel")).to_contain_text("No changed files")


def test_buttons_fork_revert_and_undo(page, ui, repo, main):
    main.exec("echo kept > file")
    good = main.head
    main.exec("rm file")
    bad = main.head
    page.goto(ui.address)
    row(page, "echo kept").click()

    press(page, "Fork…")
    page.get_by_label("Name").fill("main")
    press(page, "Fork")
    expect(page.locator("#fork .error")).to_contain_text("already exists")
    page.get_by_label("Name").fill("retry")
    press(page, "Fork")
    expect(row(page, "echo kept").locator(".tag")).to_have_text("retry")
    assert repo.branch("retry").exec("cat file").output == "kept\n"

    press(page, "Revert…")
    with writer_of(main):
        press(page, "Revert")
        expect(page.locator("#revert .error")).to_contain_text("already has a writer")
    press(page, "Revert")
    expect(page.locator("#reports")).to_contain_text("leaving 1 step behind")
    assert main.head == good

    press(page, "Undo", within="#reports")
    expect(row(page, "rm file").locator(".tag")).to_have_text("main")
    assert main.head == bad
    press(page, "Redo")
    expect(row(page, "echo kept").locator(".tag")).to_have_text("main")


def test_trace_text_stays_text(page, ui, repo, main):
    repo.fork("main", "other")
    pictures = (Image("image/gif", PIXEL), Image("image/svg+xml", b"<svg onload='alert(1)'/>"))
    record(main, UserSaid(message=UserMessage((Text(MARKUP), *pictures))))
    markup = quote(MARKUP)
    main.exec(f"echo {markup} | tee {markup}; printf 'a\\033[2J'; sh -c 'sleep 600; :' {markup} &")
    page.goto(ui.address)

    for place in (".summary", "article pre", ".file summary", ".text.plus", ".processes"):
        expect(page.locator(place).filter(has_text=MARKUP).first).to_be_visible()
    expect(page.locator("article pre")).to_contain_text("a\\u001b[2J")
    expect(page.locator("main :is(img, b)")).to_have_count(0)

    press(page, "Conversation")
    expect(page.locator("article.asked")).to_contain_text(MARKUP)
    expect(page.locator("main :is(img, b)")).to_have_count(0)
    press(page, "Step")
    press(page, "Compare branches")
    expect(page.locator(".text.minus")).to_have_text(MARKUP)
    expect(page.locator("main :is(img, b)")).to_have_count(0)

    page.keyboard.press("Escape")
    row(page, "user:").click()
    expect(page.locator("main img")).to_have_js_property("naturalWidth", 1)
    expect(page.locator("#panel")).to_contain_text("image/svg+xml is not shown")
    assert page.title() == "project · Forkback"


def test_odd_and_huge_files_are_told_in_brief(page, ui, main):
    main.exec(
        r"printf '\0\1' > a-binary; seq 300000 > b-huge; seq 2500 > c-long; : > d-empty; "
        r"printf 'caf\351\n' > $(printf 'e-caf\351'); chmod +x README.md; echo > debug.log; "
        "mkdir many; cd many; seq 400 | xargs touch"
    )
    page.goto(ui.address)
    notes = ["to -rwx", "binary", "too large", "cut short", "empty", "106 more", "leaves these out"]
    expect(page.locator("#panel section .note")).to_contain_text(notes)
    expect(page.locator(".file", has_text="e-caf\\xe9").locator(".text.plus")).to_have_text(
        "caf\\xe9"
    )

    main.exec("ln -sf elsewhere README.md")
    row(page, "ln -sf").click()
    expect(page.locator(".text.minus")).to_have_text(["# Greeter", "", "Says hello."])
    expect(page.locator(".text.plus")).to_have_text(["elsewhere"])


def test_another_site_cannot_act_even_with_the_token(page, ui, repo, main, tmp_path):
    site = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    )
    threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
    with site:
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        site.shutdown()
    fork = ui.address.replace("/?", "/api/fork?step=main&name=theirs&")
    page.set_content(f"<form method=post action='{fork}'><button>Go</button></form>")
    press(page, "Go")
    expect(page.locator("body")).to_contain_text("answers only to its own page")
    assert [each.name for each in repo.branches()] == ["main"]


def test_ten_thousand_steps_are_drawn_and_read_a_few_at_a_time(page, ui, repo, main):
    with core_of(repo).store.database.transaction():
        step = main.head
        for number in range(10_000):
            step = record(main, Noted(by="test", text=f"number {number}."), step)
    page.goto(ui.address)
    expect(page.locator("#status")).to_have_text("10,001 steps · 1 branch")

    page.keyboard.press("End")
    expect(row(page, "start from")).to_be_in_viewport()
    page.get_by_label("Find a step").fill("number 5000.")
    page.keyboard.press("Enter")
    expect(page.locator("#panel article")).to_contain_text("number 5000.")
    assert page.locator("#graph *").count() < 300

    place = row(page, "number 5000.").bounding_box()
    with page.expect_response(lambda answer: "/graph" in answer.url and answer.json()) as update:
        main.note("one more")
    assert [each["summary"] for each in update.value.json()["steps"]] == ["user: one more"]
    expect(page.locator("#status")).to_contain_text("10,002 steps")
    assert row(page, "number 5000.").bounding_box() == place
