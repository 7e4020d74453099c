"""The console stays live, says when it is not, and is sparing with requests."""

from __future__ import annotations

import signal
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from harness import PROGRAM, clean_environment, eventually

from .browsing import (
    NO_SERVER,
    NOT_FOUND,
    column,
    confirm,
    freeze_timers,
    holds,
    link,
    titles,
    visit,
)


def restore(stage, backup):
    command = [sys.executable, PROGRAM, "restore", backup]
    subprocess.run(command, cwd=stage.folder, env=clean_environment(**stage.settings), check=True)


def test_a_restart_is_shown_and_caught_up_with(page, allowed, stage):
    allowed.append(NO_SERVER)
    visit(page, stage)
    stage.kill()
    holds(page.locator("header#top"), "Out of date", "can’t be reached", "What you see is from")
    expect(page).to_have_title("(Out of date) Board · Lattice")
    expect(titles(column(page, "In progress"))).to_have_text(["Fix the pager"])
    port, stage.settings["PORT"] = stage.settings["PORT"], "0"
    stage.start()  # On another port, so that the page can get no event for this.
    stage.post("bob", "Posted meanwhile", "builder")
    stage.stop()
    stage.settings["PORT"] = port
    stage.start()
    expect(titles(column(page, "Ready"))).to_have_text(["Posted meanwhile"])
    expect(page.locator("#link")).to_have_text("Connected")
    expect(page.locator("#trouble")).to_be_hidden()
    stage.post("bob", "Posted after", "builder")
    expect(titles(column(page, "Ready"))).to_have_count(2)


def test_what_was_seen_can_be_read_while_the_server_is_away(page, allowed, stage):
    allowed.append(NO_SERVER)
    tasks = [{"key": title, "title": title} for title in ("Seen", "Unseen")]
    stage.act("bob", "/plans", plan="p", tasks=tasks)
    visit(page, stage, "/#/threads/2")
    link(page.locator("aside"), "p").click()
    holds(page.locator(".progress"), "Started just now")
    stage.kill()
    expect(page.locator(".progress")).not_to_contain_text("just now")
    for title, heading in (("Seen", "Seen"), ("Unseen", "Not loaded")):
        link(page.locator(".timeline"), title).click()
        expect(page.locator("h1")).to_have_text(heading)
        expect(page.locator("#link")).to_have_text("Out of date")
        link(page, "Board").click()
        holds(page.locator(".progress"), "0 of 2 done")


def test_replies_are_announced_and_those_that_a_restore_undid_go(page, allowed, stage):
    allowed.append(NO_SERVER)
    stage.act("ann", "/threads/1/reply", body="Kept.")
    backup = stage.call("POST /admin/backup")["path"]
    visit(page, stage, "/#/threads/1")
    expect(page.locator("#toast")).to_be_empty()
    stage.act("bob", "/threads/1/reply", body="Undone.")
    holds(page.get_by_role("status").last, "New reply from bob.")
    stage.stop()
    restore(stage, backup)
    stage.set_clock(1)
    stage.start()
    stage.act("ann", "/threads/1/reply", body="In its place.")
    expect(page.locator(".transcript .prose")).to_have_text(["Kept.", "In its place."])


def test_replies_that_came_while_another_thread_was_read_are_announced_after_back(page, stage):
    stage.post("bob", "Another")
    stage.act("ann", "/threads/1/reply", body="See #2.")
    visit(page, stage, "/#/threads/1")
    link(page, "#2").click()
    expect(page.locator("h1")).to_have_text("Another")
    stage.act("bob", "/threads/1/reply", body="Meanwhile.")
    page.go_back()
    holds(page.locator("#toast"), "New reply from bob.")
    stage.act("ann", "/threads/1/reply", body="Afterwards.")
    holds(page.locator("#toast"), "New reply from ann.")


def test_a_thread_that_a_restore_undid_goes_at_once(page, allowed, stage):
    allowed += [NO_SERVER, NOT_FOUND]
    backup = stage.call("POST /admin/backup")["path"]
    freeze_timers(page)
    visit(page, stage, f"/#/threads/{stage.post('bob', 'Undone')}")
    expect(page.locator("h1")).to_have_text("Undone")
    stage.stop()
    eventually(lambda: page.clock.run_for(500) or page.title().startswith("(Out of date)"))
    restore(stage, backup)
    stage.start()
    page.evaluate("refresh()")  # The first that the server answers, and no timer brings another.
    expect(page.locator("h1")).to_have_text("No such thread")


def test_a_hung_server_is_not_live_and_a_page_that_is_loading_shows_it(page, stage):
    freeze_timers(page)
    visit(page, stage)
    with page.expect_response("**/board*"):  # the refresh on connecting
        page.clock.run_for(500)
    stage.process.send_signal(signal.SIGSTOP)
    try:
        page.clock.run_for(8000)
        holds(page.locator("header#top"), "No answer", "not answering")
        link(page, "Agents").click()
        expect(page.locator("main")).to_have_attribute("aria-busy", "true")
        bar = "parseFloat(getComputedStyle(document.querySelector('main'), '::before').width)"
        eventually(lambda: page.evaluate(bar) > 0)
    finally:
        stage.process.send_signal(signal.SIGCONT)
    expect(page.locator("h1")).to_have_text("Agents")
    expect(page.locator("#link")).to_have_text("Connected")
    expect(page.locator("main")).not_to_have_attribute("aria-busy", "true")


def metered_requests(page, urls):
    page.evaluate("fetch('/health')")  # Any request made before this one has been seen by now.
    return len([url for url in urls if urlsplit(url).path != "/health"])


@pytest.mark.parametrize("path", ["?plan=p", "threads/1"])
def test_a_busy_minute_takes_under_half_of_a_rate_limit_of_60(page, urls, start, path):
    stage = start(LATTICE_RATE_LIMIT="60")
    stage.act("bob", "/plans", plan="p", tasks=[{"key": "a", "title": "A task"}])
    freeze_timers(page)
    visit(page, stage, f"/#/{path}")
    before = metered_requests(page, urls)
    for n in range(40):
        stage.act("ann", "/threads/1/reply", body=f"step {n}")
        page.wait_for_timeout(20)  # for the event to arrive
        page.clock.run_for(1500)
    assert 6 <= metered_requests(page, urls) - before <= 25


def test_retry_after_is_honoured(page, urls, allowed, start):
    stage = start(LATTICE_RATE_LIMIT="60")
    allowed.append("status of 429")
    freeze_timers(page)
    visit(page, stage)
    with pytest.raises(RuntimeError, match="429"):
        for _ in range(60):
            stage.call("GET /agents")  # someone else at the same address
    page.clock.run_for(7000)
    holds(page.locator("header#top"), "Paused", "rate limit")
    before = metered_requests(page, urls)
    stage.post("bob", "Posted meanwhile", "builder")
    page.clock.run_for(52_000)
    assert metered_requests(page, urls) == before
    stage.set_clock(1.1)
    page.clock.run_for(9000)
    expect(titles(column(page, "Ready"))).to_have_text(["Posted meanwhile"])
    page.clock.run_for(2000)  # A server whose clock stands still sent no keepalive: reconnect.
    expect(page.locator("#link")).to_have_text("Connected")


def test_no_view_makes_a_request_per_row_or_to_another_site(page, urls, busy):
    freeze_timers(page)
    visit(page, busy)
    for path, heading in (("threads", "Threads"), ("agents", "Agents"), ("threads/58", "Stop")):
        page.goto(f"{busy.url}/#/{path}")
        holds(page.locator("h1"), heading)
    assert sorted(url.removeprefix(busy.url).partition("?")[0] for url in urls) == sorted(
        ["/", "/events", "/threads", "/team", "/threads/58/context", "/threads/58/steps"]
        + ["/threads/58"] * 2
        + ["/board"] * 4
    )


def test_a_burst_of_events_is_one_refresh(page, urls, stage):
    page.add_init_script(
        """window.heard = "";
        const read = ReadableStreamDefaultReader.prototype.read;
        ReadableStreamDefaultReader.prototype.read = async function () {
            const chunk = await read.call(this);
            heard += chunk.value;
            return chunk;
        };"""
    )
    freeze_timers(page)
    visit(page, stage)
    for n in range(1, 21):
        stage.post("bob", f"Task {n}", "builder")
        eventually(lambda n=n: page.evaluate("heard").count("thread_created") == n)
        page.clock.run_for(20)
        if n % 10 == 0:
            page.clock.run_for(300)
            expect(titles(column(page, "Ready"))).to_have_count(n)
    page.clock.run_for(5000)
    page.evaluate("fetch('/health')")  # Any request made before this one has been seen by now.
    assert [urlsplit(url).path for url in urls].count("/board") == 3


def test_silence_is_noticed_without_an_event(page, stage):
    freeze_timers(page)
    visit(page, stage)
    for minutes, ms in ((12, 1000), (13, 15_000)):  # the refresh on connecting, then a slow one
        stage.set_clock(minutes)
        page.clock.run_for(ms)
        holds(page.locator(".attention"), f"silent for {minutes}")
    confirm(page, "Release claim #1")
    expect(titles(column(page, "Ready"))).to_have_text(["Fix the pager"])
