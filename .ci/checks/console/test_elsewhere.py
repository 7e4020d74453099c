"""The console's main flows behind Caddy with HTTPS, and in Debian's Firefox."""

from __future__ import annotations

from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from ..test_deploy import Site
from .browsing import ADMIN_TOKEN, LOCKED, NO_SERVER, REFUSED, button, confirm, holds, link
from .firefox import ENTER, ESCAPE
from .stage import BILLING, Stage, play_run

# Behind Caddy


def test_a_run_is_followed_and_acted_on_behind_caddy_with_https(page, allowed, start):
    stage = start(empty=True, TRUST_PROXY="1", **LOCKED)
    allowed += [REFUSED, NO_SERVER, "status of 502"]
    ids = play_run(stage, "TASKS.md", BILLING, 58)
    with ExitStack() as stack:
        site = Site(stage, stack)
        page.goto(f"https://127.0.0.1:{site.port}/#/?plan=TASKS.md&token={ADMIN_TOKEN}")
        expect(page.locator("#link")).to_have_text("Connected")
        expect(page).to_have_title("(1 question) TASKS.md · Lattice")
        holds(page.locator(".typed"), f"--url https://127.0.0.1:{site.port} reply 8")
        stage.act("lead", f"/threads/{ids['prorate']}/reply", body="Credit it.")
        expect(page).to_have_title("TASKS.md · Lattice")

        link(page.locator(".timeline"), "Render invoices as PDF").click()
        confirm(page, f"Release claim #{ids['pdf']}")
        holds(page.locator("li.notice"), "Released")
        stage.kill()
        expect(page.locator("#link")).to_have_text("Out of date")
        stage.start()
        stage.act("lead", f"/threads/{ids['pdf']}/reply", body="After the restart.")
        holds(page.locator(".transcript"), "After the restart.")
        expect(page.locator("#link")).to_have_text("Connected")
        button(page, "Forget token").click()
        expect(page.locator("h1")).to_have_text("This server is locked")
        assert ADMIN_TOKEN not in site.log.read_text() + stage.log_path.read_text()


# In Firefox


def test_firefox_shows_a_run_from_a_signed_link_and_acts_on_it(firefox, tmp_path):
    with Stage(tmp_path, **LOCKED) as stage:
        ids = play_run(stage, "TASKS.md", BILLING, 58)
        firefox.command("Navigate", url=f"{stage.url}/#/?plan=TASKS.md&token={ADMIN_TOKEN}")
        firefox.wait_for("#link", "Connected")
        assert firefox.evaluate("[document.title, location.hash]") == [
            "(1 question) TASKS.md · Lattice",
            "#/?plan=TASKS.md",
        ]
        lane = f"[data-key=task-{ids['schema']}]"
        track = firefox.measure(f"{lane} .track", "width")
        assert firefox.measure(f"{lane} .building", "width") == pytest.approx(track * 7 / 58, abs=1)
        firefox.type(".typed input", "Credit it.")
        firefox.click(".typed button")
        firefox.wait_for("#toast", "Copied")
        stage.act("lead", f"/threads/{ids['prorate']}/reply", body="Credit it.")
        firefox.wait_for(".attention", "Nothing needs attention")

        firefox.type("h1", "n")
        firefox.wait_for(".tour", "1 of 8 landed")
        firefox.type("h1", "u")
        firefox.wait_for(".hunks ins", "new()")
        firefox.command("Back")

        firefox.click(f"[data-key=task-{ids['pdf']}] a")
        firefox.click("[aria-label^='Release claim']")
        stage.act("lead", f"/threads/{ids['pdf']}/close", cancel=True)
        firefox.click("dialog .primary")
        firefox.wait_for("dialog [role=alert]", "nothing was done")
        firefox.click("dialog button")
        firefox.click("[aria-label^='Reopen']")
        firefox.click("dialog .primary")
        firefox.wait_for(".transcript", "Reopened")

        firefox.click("#views [href='#/threads']")
        firefox.type("[name=q]", f"csv export{ENTER}")
        firefox.wait_for("tbody tr:only-child", "Export invoices as CSV")
        firefox.type("[name=q]", ESCAPE)
        firefox.wait_for("tbody tr:nth-child(13)")

        firefox.click("#forget")
        firefox.type("#unlock input", f"wrong{ENTER}")
        firefox.wait_for("#unlock [role=alert]", "did not accept")
        firefox.type("#unlock input", f"{ADMIN_TOKEN}{ENTER}")
        firefox.wait_for("h1", "Threads")


def test_firefox_keeps_a_message_in_view_through_replies_back_a_reload_and_an_outage(
    firefox, tmp_path
):
    with Stage(tmp_path) as stage:
        stage.join("ann")
        stage.post("ann", "A long talk")

        def reply(times):
            for _ in range(times):
                newest = stage.act("ann", "/threads/1/reply", body="Go on.")["message_id"]
            return f"[data-key=message-{newest}]"

        read = reply(21)
        reply(49)
        firefox.command("Navigate", url=f"{stage.url}/#/threads/1")
        firefox.wait_for(read)
        firefox.evaluate(f"$('{read}').scrollIntoView()")
        y = pytest.approx(firefox.measure(read, "top"), abs=1.5)
        firefox.wait_for(reply(8))
        assert firefox.measure(read, "top") == y
        firefox.click("#views [href='#/agents']")
        firefox.wait_for("h1", "Agents")
        reply(8)
        firefox.command("Back")
        assert firefox.measure(read, "top") == y
        firefox.command("Refresh")
        assert firefox.measure(read, "top") == y
        stage.kill()
        firefox.wait_for("#link", "Out of date")
        assert firefox.measure(read, "top") == y
        stage.start()
        firefox.wait_for(reply(1))
        firefox.wait_for("#link", "Connected")
        assert firefox.measure(read, "top") == y


def test_hidden_tabs_leave_connections_for_the_one_in_front(firefox, tmp_path):
    with Stage(tmp_path) as stage:
        stage.join("ann")
        stage.post("ann", "A talk")
        tabs = []
        for _ in range(7):  # A browser allows six connections to one server.
            tabs.append(firefox.open_tab(f"{stage.url}/#/threads/1"))
            firefox.wait_for("#link", "Connected")
        stage.act("ann", "/threads/1/reply", body="While hidden.")
        firefox.wait_for(".transcript", "While hidden.")
        firefox.go_to_tab(tabs[3], shows_it=True)
        firefox.wait_for(".transcript", "While hidden.")
