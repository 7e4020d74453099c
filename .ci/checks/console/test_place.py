"""The console keeps the reader's place: what is in view, the focus, and open folds."""

from __future__ import annotations

import pytest
from playwright.sync_api import expect

from .browsing import (
    ADMIN_TOKEN,
    NO_SERVER,
    PHONE,
    REFUSED,
    button,
    column,
    confirm,
    focus_is_in_view,
    holds,
    link,
    row,
    titles,
    visit,
)


@pytest.fixture
def long_thread(stage):
    """Thread 2, which has a description and 300 replies that each link to thread 1."""
    stage.post("bob", "A long talk", "builder", body="What this task is about.")
    reply(stage, range(1, 301))
    return stage


def reply(stage, numbers):
    for n in numbers:
        stage.act("ann", "/threads/2/reply", body=f"step {n}, as in #1" + "\nmore" * (n % 4))


def step(page, n):
    return page.locator(".message", has_text=f"step {n},")


def scroll_to(locator):
    """Bring something to the middle of the window. Returns how far down it then is."""
    locator.evaluate("node => node.scrollIntoView({block: 'center'})")
    return locator.bounding_box()["y"]


def is_at(locator, y):
    expect(locator).to_be_in_viewport()
    assert locator.bounding_box()["y"] == pytest.approx(y, abs=1.5)


def test_a_message_stays_in_view_through_replies_back_a_reload_and_an_outage(
    page, allowed, long_thread
):
    stage = long_thread
    allowed.append(NO_SERVER)
    visit(page, stage, "/#/threads/2")
    oldest = step(page, 251)
    y = scroll_to(oldest)
    reply(stage, range(301, 309))
    expect(step(page, 308)).to_be_attached()
    is_at(oldest, y)

    link(oldest, "#1").click()
    expect(page.locator("h1")).to_have_text("Fix the pager")
    reply(stage, range(309, 317))
    page.go_back()
    is_at(oldest, y)
    expect(link(oldest, "#1")).to_be_focused()

    button(page, "Show earlier messages").click()
    early = step(page, 170)
    y = scroll_to(early)
    page.reload()
    is_at(early, y)

    stage.kill()
    expect(page.locator("#trouble")).to_be_visible()
    is_at(early, y)
    page.evaluate("location.hash = '#/agents'")
    expect(page.locator("h1")).to_have_text("Not loaded")
    page.go_back()
    stage.start()
    reply(stage, [317])
    expect(step(page, 317)).to_be_attached()
    expect(page.locator("#trouble")).to_be_hidden()
    is_at(early, y)


def test_a_long_thread_starts_with_its_details_and_description(page, long_thread):
    page.set_viewport_size(PHONE)
    visit(page, long_thread, "/#/threads/2")
    expect(page.locator("aside")).to_be_in_viewport(ratio=1)
    expect(page.get_by_text("What this task is about.")).to_be_in_viewport()
    for first in (251, 151, 51):
        y = scroll_to(step(page, first))
        button(page, "Show earlier messages").press("Enter")
        expect(step(page, first - 1)).to_be_in_viewport()
        is_at(step(page, first), y)
        focus_is_in_view(page)
    expect(page.locator(".message")).to_have_count(301)
    expect(button(page, "Show earlier messages")).to_have_count(0)
    button(page, "↓ Latest").click()
    expect(step(page, 300)).to_be_in_viewport()
    button(page, "↑ Top").click()
    expect(page.locator("h1")).to_be_in_viewport()


def test_search_leads_to_a_message_deep_in_a_long_thread(page, long_thread):
    long_thread.act("ann", "/threads/2/reply", body="a needle(*) here")
    reply(long_thread, range(301, 721))
    visit(page, long_thread, "/#/threads?in=messages")
    page.get_by_role("searchbox").fill("NEEDLE(*")
    page.keyboard.press("Enter")
    expect(page.locator("mark")).to_have_text("needle(*")
    titles(page).click()
    holds(page.locator(".target"), "a needle(*) here")
    expect(page.locator(".target")).to_be_in_viewport()
    button(page, "Show later messages").click()
    expect(step(page, 501)).to_be_in_viewport()
    button(page, "↓ Latest").click()
    expect(step(page, 720)).to_be_in_viewport()
    expect(button(page, "Show later messages")).to_have_count(0)


def test_folds_stay_open_through_back_and_a_reload(page, busy):
    visit(page, busy)
    column(page, "Finished").get_by_text("24 more").click()
    card = column(page, "Finished").locator(".card").nth(20)
    y = scroll_to(card)
    titles(card).click()
    expect(page.locator("aside")).to_be_visible()
    page.go_back()
    is_at(card, y)
    page.reload()
    is_at(card, y)


def test_threads_are_paged_and_back_returns_to_the_same_place(page, busy):
    visit(page, busy, "/#/threads")
    expect(titles(page)).to_have_count(50)
    holds(row(page, "flaky checkout"), "Parked", "P3", "qa")
    holds(row(page, "Stop double"), "In progress", "linus", "5m ago")
    holds(row(page, "integers in cents"), "Discussion")
    link(page, "Older →").last.scroll_into_view_if_needed()
    place = page.evaluate("scrollY")
    link(page, "Older →").last.click()
    expect(page.locator("td .id")).to_have_text([f"#{n}" for n in range(15, 0, -1)])
    expect(link(page, "Older →")).to_have_count(0)
    assert page.evaluate("scrollY") == 0
    focus_is_in_view(page)
    page.go_back()
    expect(titles(page)).to_have_count(50)
    assert page.evaluate("scrollY") == place > 0


def test_paging_by_keyboard_takes_one_press_a_page(page, stage):
    for n in range(160):
        stage.post("bob", f"Talk {n}")
    visit(page, stage, "/#/threads")
    link(page, "Older →").last.press("Enter")
    expect(titles(page).first).to_have_text("Talk 109")
    focus_is_in_view(page)
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(titles(page).first).to_have_text("Talk 59")
    page.keyboard.press("Enter")
    expect(titles(page).first).to_have_text("Talk 9")
    focus_is_in_view(page)


def test_after_release_and_revoke_the_row_and_the_focus_stay_where_they_were(page, stage):
    for n in range(60):
        stage.join(f"worker-{n}")
        stage.act(f"worker-{n}", "/reserve", paths=[f"part-{n}"])
    visit(page, stage, "/#/agents")
    worker = row(page, "worker-30")
    y = scroll_to(worker)
    for name in ("Release worker-30", "Revoke worker-30"):
        button(page, name).press("Enter")
        page.locator("dialog .primary").press("Enter")
        expect(button(page, name)).to_have_count(0)
        expect(worker).to_be_focused()
        is_at(worker, y)
    page.get_by_label("Holding something").check()
    scroll_to(row(page, "worker-40"))
    button(page, "Release worker-40").press("Enter")
    page.locator("dialog .primary").press("Enter")
    expect(row(page, "worker-40")).to_have_count(0)
    focus_is_in_view(page)


def test_rows_do_not_move_under_the_pointer(page, stage):
    stage.post("bob", "Soon closed")
    visit(page, stage, "/#/threads?state=open")
    pointed = row(page, "Fix the pager")
    pointed.hover()
    y = pointed.bounding_box()["y"]
    stage.act("bob", "/threads/2/close")
    stage.post("bob", "New")
    stage.post("bob", "Newer")
    expect(titles(page)).to_have_text(["Soon closed", "Fix the pager", "Newer", "New"])
    is_at(pointed, y)
    page.locator("h1").hover()
    expect(titles(page)).to_have_text(["Newer", "New", "Fix the pager"])


def test_a_refresh_keeps_typed_text_focus_selection_and_scroll(page, stage):
    for n in range(40):
        stage.post("bob", f"Task {n}.")
    visit(page, stage, "/#/threads")
    page.get_by_role("searchbox").press_sequentially("half a wor")
    stage.post("bob", "While typing")
    expect(titles(page).first).to_have_text("While typing")
    page.keyboard.type("d")
    expect(page.get_by_role("searchbox")).to_have_value("half a word")

    watched = link(page, "Task 10.")
    watched.focus()
    watched.evaluate("node => getSelection().selectAllChildren(node)")
    before = watched.bounding_box()["y"]
    assert page.evaluate("scrollY") > 0
    stage.post("bob", "While reading")
    expect(titles(page).first).to_have_text("While reading")
    expect(watched).to_be_focused()
    assert page.evaluate("String(getSelection())") == "Task 10."
    assert watched.bounding_box()["y"] == pytest.approx(before, abs=1)


def test_focus_follows_a_card_to_its_new_column(page, stage):
    visit(page, stage)
    link(page, "Fix the pager").focus()
    stage.act("ann", "/threads/1/done")
    expect(titles(column(page, "Finished"))).to_be_focused()


def test_a_refresh_leaves_a_dialog_and_a_disclosure_open(page, allowed, start):
    stage = start(ADMIN_TOKEN=ADMIN_TOKEN)
    allowed.append(REFUSED)
    stage.act("ann", "/reserve", paths=list("abcdefgh"))
    visit(page, stage, "/#/agents")
    page.get_by_text("3 more").click()
    confirm(page, "Revoke bob")
    page.get_by_label("Admin token").fill(ADMIN_TOKEN[:5])
    stage.join("abe")
    expect(page.locator("tbody tr")).to_have_count(3)
    expect(page.get_by_text("src/pager")).to_be_visible()
    page.keyboard.type(ADMIN_TOKEN[5:] + "\n")
    holds(row(page, "bob"), "Revoked")
