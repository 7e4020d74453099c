"""The console's actions, which act only on what was seen, and its tokens."""

from __future__ import annotations

import signal

import pytest
from playwright.sync_api import expect

from .browsing import (
    ADMIN_TOKEN,
    CHANGED,
    JOIN_TOKEN,
    LOCKED,
    NO_SERVER,
    PHONE,
    REFUSED,
    button,
    column,
    confirm,
    enter_token,
    focus_is_in_view,
    freeze_timers,
    holds,
    link,
    overflow,
    park,
    row,
    serious_findings,
    thread,
    titles,
    visit,
)

# Actions


def test_release_and_close_a_thread_by_keyboard(page, stage):
    visit(page, stage)
    link(page, "Fix the pager").press("Enter")
    expect(page.locator("h1")).to_have_text("Fix the pager")
    expect(page.locator("h1")).to_be_focused()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    holds(page.get_by_role("dialog"), "Release claim #1?", "taken from ann")
    holds(page.get_by_role("dialog"), "If ann is still running, it will take the work again")
    page.keyboard.press("Enter")  # The safe answer has the focus.
    expect(button(page, "Release claim #1")).to_be_focused()
    assert thread(stage)["claimed_by_name"] == "ann"
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("dialog")).to_be_hidden()
    holds(page.locator("li.notice"), "The admin took this thread from ann.")
    assert thread(stage)["claimed_by"] is None
    button(page, "Close thread #1").press("Enter")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    holds(page.locator("main"), "Cancelled")
    expect(page.locator("main button")).to_have_text(["Reopen"])
    assert thread(stage)["resolution"] == "cancelled"


def test_parked_work_and_a_failed_blocker_are_reopened_from_the_board(page, stage):
    dropped = [stage.post("bob", title, "builder") for title in ("Dropped", "Dropped too")]
    stage.post("bob", "Waits", "builder", blocked_by=dropped)
    for blocker in dropped:
        stage.act("bob", f"/threads/{blocker}/close", cancel=True)
    for _ in range(3):
        stage.act("ann", "/threads/1/claim")
        stage.act("ann", "/threads/1/unclaim")
    visit(page, stage)
    for blocker in reversed(dropped):
        entry = page.locator(".attention li").filter(has=button(page, f"Reopen #{blocker}"))
        holds(entry.locator(".why"), f'"{thread(stage, blocker)["title"]}"')
        confirm(page, f"Reopen #{blocker}")
        expect(entry).to_have_count(0)
        assert thread(stage, blocker)["state"] == "ready"
    confirm(page, "Reopen #1")
    holds(page.locator(".attention"), "Nothing needs attention")
    expect(titles(column(page, "Ready"))).to_have_text(["Fix the pager", "Dropped", "Dropped too"])


def test_overdue_declined_and_stranded_work_each_offer_a_way_out(page, stage):
    stage.join("cy", "tester")
    stage.join("dead", "builder")
    stage.act("dead", "/reserve", paths=["docs"], lease_seconds=0)
    stage.post("bob", "Write the guide", "builder", paths=["docs/guide"])
    stage.post("bob", "Nobody wants this", "tester")
    stage.act("ann", "/threads/1/claim", lease_seconds=0)
    stage.set_clock(600)
    for name in ("ann", "bob"):
        stage.act(name, "/agents/status", status="Still here")
    stage.act("cy", "/next")
    stage.act("cy", "/threads/3/unclaim")
    visit(page, stage)
    reasons = page.locator(".attention li > .tag")
    expect(reasons).to_have_text(["Paths held", "Declined", "Overdue"])
    confirm(page, "Reopen #3")
    expect(reasons).to_have_text(["Paths held", "Overdue"])
    confirm(page, "Release claim #1")
    link(page, "Show agent").click()
    holds(page.locator("tr.target"), "dead")
    confirm(page, "Release dead")
    page.go_back()
    holds(page.locator(".attention"), "Nothing needs attention")


def refused(page, meanwhile, *words):
    """Change what the open dialog is about, and confirm: it must say what has changed."""
    meanwhile()
    page.locator("dialog .primary").click()
    holds(page.get_by_role("alert"), "nothing was done", *words)
    expect(page.locator("#toast")).to_be_empty()
    expect(page.locator("dialog button")).to_have_text(["Look again"])
    page.keyboard.press("Enter")
    focus_is_in_view(page)


def test_work_that_was_finished_behind_the_dialog_is_not_reopened(page, allowed, stage):
    allowed.append(CHANGED)
    stage.post("bob", "Waits", "builder", blocked_by=[1])
    park(stage, 1)
    visit(page, stage)
    button(page, "Reopen #1").click()

    def finish():
        stage.act("bob", "/threads/1/claim")
        stage.act("bob", "/threads/1/done")
        expect(titles(column(page, "Finished"))).to_have_count(1)

    refused(page, finish, "done")
    assert [thread(stage, n)["state"] for n in (1, 2)] == ["done", "ready"]


def test_close_and_release_do_not_report_success_when_the_thread_has_changed(page, allowed, stage):
    allowed.append(CHANGED)
    visit(page, stage, "/#/threads/1")

    def change_hands():
        stage.act("ann", "/threads/1/unclaim")
        stage.act("bob", "/next")

    button(page, "Release claim #1").click()
    refused(page, change_hands, "bob")
    assert thread(stage)["claimed_by_name"] == "bob"
    holds(page.locator("dd[data-key=Holder]"), "bob")
    button(page, "Close thread #1").click()
    refused(page, lambda: stage.act("bob", "/threads/1/done"), "done")
    assert thread(stage)["state"] == "done"


def test_release_frees_no_more_than_its_dialog_said(page, allowed, stage):
    allowed.append(CHANGED)
    stage.post("bob", "Taken meanwhile", "builder")
    visit(page, stage, "/#/agents")
    button(page, "Release ann").click()
    holds(page.locator("dialog"), "1 thread and 1 path", "Fix the pager", "src/pager")
    holds(page.locator("dialog"), "If ann is still running")
    refused(page, lambda: stage.act("ann", "/threads/2/claim"), "ann")
    assert [thread(stage, n)["state"] for n in (1, 2)] == ["held", "held"]


def test_a_reopen_leaves_a_trace_in_the_thread(page, stage):
    stage.act("ann", "/threads/1/done")
    visit(page, stage, "/#/threads/1")
    button(page, "Reopen #1").click()
    holds(page.locator("dialog"), "It is done.", "blocked again")
    page.locator("dialog .primary").click()
    holds(page.locator("li.notice"), "Reopened", "admin")


def test_an_agent_is_released_and_a_busy_one_is_revoked(page, stage):
    stage.act("bob", "/reserve", paths=["docs"])
    visit(page, stage, "/#/agents")
    confirm(page, "Release bob")
    expect(row(page, "bob")).not_to_contain_text("docs")
    holds(page.locator("#toast"), "Released bob.")
    assert [r["agent"] for r in stage.call("GET /reservations")["reservations"]] == ["ann"]
    button(page, "Revoke ann").click()
    stage.act("ann", "/threads/1/done")
    stage.act("ann", f"/threads/{stage.post('bob', 'Taken meanwhile', 'builder')}/claim")
    page.locator("dialog .primary").click()
    holds(row(page, "ann"), "Revoked")
    expect(row(page, "ann").get_by_role("button")).to_have_count(0)
    with pytest.raises(RuntimeError, match="revoked"):
        stage.act("ann", "/next")


def test_an_action_that_fails_says_why(page, allowed, stage):
    allowed.append(REFUSED)
    visit(page, stage, "/#/threads/1")
    page.set_extra_http_headers({"X-Forwarded-For": "192.0.2.1"})
    confirm(page, "Close thread #1")
    holds(page.get_by_role("alert"), "loopback only", "set ADMIN_TOKEN")
    expect(page.get_by_label("Admin token")).to_have_count(0)


# Tokens


def test_an_action_asks_for_the_admin_token_once(page, urls, allowed, start):
    stage = start(ADMIN_TOKEN=ADMIN_TOKEN)
    allowed.append(REFUSED)
    visit(page, stage, "/#/threads/1")
    confirm(page, "Release claim #1")
    enter_token(page, "wrong ✓")
    holds(page.get_by_role("alert"), "did not accept")
    enter_token(page, "wrong again")
    holds(page.get_by_role("alert"), "2 tries")
    assert thread(stage)["claimed_by_name"] == "ann"
    assert serious_findings(page) == []
    enter_token(page, ADMIN_TOKEN)
    expect(page.locator("dialog")).to_be_hidden()
    holds(page.locator("li.notice"), "Released")
    page.reload()
    confirm(page, "Close thread #1")
    holds(page.locator("main"), "Cancelled")
    assert not any(ADMIN_TOKEN in url for url in [*urls, page.url])
    assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]
    button(page, "Forget token").click()
    assert page.evaluate("sessionStorage.length") == 0


def test_locked_mode(page, urls, allowed, start):
    stage = start(empty=True, **LOCKED)
    allowed.append(REFUSED)
    page.set_viewport_size(PHONE)
    page.goto(stage.url)
    expect(page.get_by_label("Admin token")).to_be_focused()
    enter_token(page, JOIN_TOKEN)
    holds(page.get_by_role("alert"), "did not accept")
    expect(page.get_by_label("Admin token")).to_have_value("")
    enter_token(page, "wrong again")
    holds(page.get_by_role("alert"), "2 tries")
    assert (overflow(page), serious_findings(page)) == (0, [])
    enter_token(page, ADMIN_TOKEN)
    holds(page.locator("main"), "export LATTICE_JOIN_TOKEN=")
    expect(page.locator("#link")).to_have_text("Connected")
    stage.join("bob")
    stage.post("bob", "A private task", "any")
    link(page, "A private task").click()
    confirm(page, "Close thread #1")
    holds(page.locator("main"), "Cancelled")
    assert overflow(page) == 0
    assert not any(ADMIN_TOKEN in url for url in urls)
    button(page, "Forget token").click()
    expect(page.locator("h1")).to_have_text("This server is locked")
    assert "private" not in page.title() + page.locator("main").inner_text()


def test_forget_token_clears_the_screen_while_the_server_is_unreachable(page, allowed, start):
    stage = start(**LOCKED)
    allowed += [REFUSED, NO_SERVER]
    visit(page, stage, f"/#/threads/1?token={ADMIN_TOKEN}")
    button(page, "Release claim #1").click()
    page.keyboard.press("Escape")
    stage.process.send_signal(signal.SIGSTOP)
    try:
        button(page, "Forget token").click()
        assert "pager" not in page.evaluate("document.documentElement.innerText + document.title")
        expect(page.locator("dialog")).to_be_empty()
    finally:
        stage.process.send_signal(signal.SIGCONT)
    expect(page.locator("h1")).to_have_text("This server is locked")
    stage.kill()
    enter_token(page, ADMIN_TOKEN)
    holds(page.get_by_role("alert"), "can’t be reached")
    assert ADMIN_TOKEN not in page.evaluate("JSON.stringify(sessionStorage)")
    stage.start()
    page.reload()
    expect(page.locator("h1")).to_have_text("This server is locked")


def test_the_lock_screen_closes_an_open_dialog(page, allowed, start):
    stage = start(**LOCKED)
    allowed += [REFUSED, NO_SERVER]
    visit(page, stage, f"/#/threads/1?token={ADMIN_TOKEN}")
    button(page, "Close thread #1").click()
    stage.stop()
    stage.settings["ADMIN_TOKEN"] = "another-admin-token"
    stage.start()
    expect(page.locator("h1")).to_have_text("This server is locked")
    expect(page.locator("dialog")).to_be_hidden()
    expect(page.get_by_label("Admin token")).to_be_focused()
    enter_token(page, "another-admin-token")
    expect(page.locator("h1")).to_have_text("Fix the pager")


def test_a_revoked_token_takes_all_that_it_showed_off_the_screen(page, allowed, start):
    stage = start(LATTICE_RATE_LIMIT="20", **LOCKED)  # So the page rests long between refreshes.
    allowed += [REFUSED, NO_SERVER]
    freeze_timers(page)
    visit(page, stage, f"/#/threads/1?token={stage.tokens['ann']}")
    expect(page.locator("h1")).to_have_text("Fix the pager")
    stage.call(f"POST /admin/agents/{thread(stage)['claimed_by']}/revoke", ADMIN_TOKEN)
    expect(page.locator("#link")).to_have_text("Out of date")
    page.clock.run_for(2000)
    holds(page.get_by_role("alert"), "no longer accepts")
    assert "pager" not in page.title() + page.locator("body").inner_text()


def test_a_new_tab_is_signed_in_by_the_others_and_forgets_with_them(page, allowed, start):
    stage = start(**LOCKED)
    allowed.append(REFUSED)
    visit(page, stage, f"/#/?token={ADMIN_TOKEN}")
    with page.context.expect_page() as opened:
        link(page, "Fix the pager").click(button="middle")
    tab = opened.value
    expect(tab.locator("h1")).to_have_text("Fix the pager")
    expect(tab.locator("#link")).to_have_text("Connected")
    assert tab.evaluate("localStorage.length") == 0
    button(tab, "Forget token").click()
    expect(page.locator("h1")).to_have_text("This server is locked")
    tab.reload()
    expect(tab.locator("h1")).to_have_text("This server is locked")
