"""The console's views: what they show, how things are found, and that text stays text."""

from __future__ import annotations

import re
import shutil
import sqlite3
from contextlib import closing
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from harness import ROOT

from .browsing import (
    MARKUP,
    NOT_FOUND,
    PHONE,
    button,
    column,
    confirm,
    holds,
    link,
    overflow,
    park,
    row,
    serious_findings,
    shell,
    thread,
    titles,
    visit,
)


def test_the_page_can_be_embedded():
    text = (ROOT / "admin.html").read_text("utf-8")
    assert re.findall(r"<(?:style|script)[^>]*>", text) == ["<style>", "<script>"]
    assert [line for line in text.splitlines() if len(line) > 100 or line.endswith("\\")] == []


# The board


def test_the_board_shows_work_by_state(page, busy):
    visit(page, busy)
    expect(titles(column(page, "Blocked"))).to_have_text(
        ["Refund the double charges", "Charge VAT for EU customers", "Export invoices as CSV"]
    )
    expect(titles(column(page, "Ready")).first).to_have_text("Rate-limit the coupon endpoint")
    card = column(page, "In progress").locator("li", has_text="yearly plans")
    holds(card, f"#{busy.ids['picker']}", "P2", "frontend", "ken", "held 19m", "lease 11m")
    holds(column(page, "Finished").locator("li").first, "sandbox", "Cancelled", "27m ago")
    expect(column(page, "Finished").locator("li:visible")).to_have_count(6)
    column(page, "Finished").get_by_text("24 more").click()
    expect(column(page, "Finished").locator("li:visible")).to_have_count(30)


def as_shown(stage, why):
    """A `why`, with commands that start the program as it was started here."""
    return why.replace("`lattice ", stage.call("GET /board")["program"] + " ").replace("`", "")


def test_the_board_says_what_needs_attention_and_why(page, busy):
    visit(page, busy)
    entries = page.locator(".attention li")
    expect(entries).to_have_text(
        [
            re.compile("Silent holder.*yearly plans"),
            re.compile("Failed blocker.*VAT"),
            re.compile("Parked.*flaky checkout"),
            re.compile("No agent.*proration"),
        ]
    )
    whys = [as_shown(busy, entry["why"]) for entry in busy.call("GET /board")["attention"]]
    expect(entries.locator("p")).to_have_text(whys)
    expect(page).to_have_title("(4) Board · Lattice")


def test_every_card_and_thread_that_is_not_moving_says_why(page, stage):
    stage.post("bob", "Same paths", "builder", paths=["src/pager/page.py"])
    stage.post("bob", "Nobody has this role", "designer")
    park(stage, stage.post("bob", "Parked", "builder"))
    stage.post("bob", "Behind the parked one", "builder", blocked_by=[4])
    stage.post("bob", "Further behind", "builder", blocked_by=[5])
    whys = {n: as_shown(stage, thread(stage, n)["why"]) for n in range(2, 7)}
    visit(page, stage)
    for n, why in whys.items():
        entry = "parked-4" if n == 4 else f"card-{n}"
        expect(page.locator(f"[data-key={entry}] .why")).to_have_text(why)
    for n, why in whys.items():
        page.goto(f"{stage.url}/#/threads/{n}")
        expect(page.locator(".callout")).to_have_text(why)


def test_a_card_names_its_unfinished_blockers_and_no_others(page, stage):
    blockers = [stage.post("bob", f"Step {n}", "builder") for n in range(24)]
    stage.post("bob", "The last step", "builder", blocked_by=blockers)
    for done in blockers[:4]:
        stage.act("bob", f"/threads/{done}/close")
    visit(page, stage)
    card = column(page, "Blocked").locator(".card")
    card.locator("summary").click()
    expect(card.locator("details a").last).to_be_visible()
    expect(card.locator(".blockers a")).to_have_text([f"#{n}" for n in blockers[4:]])
    card.locator(".why a").first.click()
    expect(page.locator("h1")).to_have_text("Step 4")


def test_nothing_that_needs_a_person_falls_off_the_board(page, stage):
    for n in range(35):
        park(stage, stage.post("bob", f"Parked {n}", "builder"))
    stage.act("ann", "/threads/1/ask", body="Which pager?")
    visit(page, stage)
    holds(page.locator(".attention li").first, "Which pager?")
    page.get_by_text("27 more: 27 parked").click()
    expect(page.locator(".attention li:visible")).to_have_count(36)
    expect(column(page, "Ready").locator("header")).to_have_text("Ready0All")


def test_a_long_column_leads_to_the_list(page, stage):
    for n in range(36):
        stage.post("bob", f"Ready {n}", "builder")
    park(stage, stage.post("bob", "Parked", "builder"))
    visit(page, stage)
    column(page, "Ready").get_by_text("6 more in the list").click()
    expect(page.locator("tbody tr")).to_have_count(36)


def test_work_behind_a_task_that_nobody_can_take_is_stuck(page, stage):
    unwanted = stage.post("bob", "Draw it", "designer")
    stage.post("bob", "Behind the drawing", "builder", blocked_by=[unwanted])
    stage.post("bob", "Behind the pager", "builder", blocked_by=[1])
    visit(page, stage)
    expect(titles(page.locator(".card", has_text=re.compile("Stuck")))).to_have_text(
        ["Behind the drawing"]
    )


def test_damage_to_the_store_is_an_alarm(page, allowed, stage):
    allowed.append("status of 503")
    visit(page, stage)
    stage.db_path.unlink()  # No event tells of this.
    expect(page.locator("#link")).to_have_text("Damaged")
    holds(page.locator("#trouble"), "The store is damaged.", "lattice restore", "backup")
    expect(page).to_have_title(re.compile(r"^\(Damaged\)"))
    assert serious_findings(page) == []


def test_a_ruined_page_of_the_database_is_damage_too(page, allowed, stage):
    allowed += ["status of 503", "status of 500"]
    stage.stop()
    with closing(sqlite3.connect(stage.db_path)) as db:
        ((size,),) = db.execute("PRAGMA page_size")
        ((root,),) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'subscriptions'")
    stage.start()
    with open(stage.db_path, "r+b") as file:
        file.seek((root - 1) * size)
        file.write(bytes(size))
    page.goto(f"{stage.url}/#/threads/1")
    expect(page.locator("#link")).to_have_text("Damaged")


def test_the_chart_follows_its_period(page, busy):
    visit(page, busy)
    holds(page.locator("figcaption"), "64 posted", "51 finished")
    link(page, "1h").click()
    holds(page.locator("figcaption"), "10 posted", "1 finished")
    heights = page.locator("rect.posted").evaluate_all("all => all.map(r => r.getBBox().height)")
    assert [round(height * 7 / 100) for height in heights if height] == [7, 3]


def test_a_failed_backup_needs_attention_until_one_is_made(page, stage):
    folder = stage.folder / "backups"
    shutil.rmtree(folder, ignore_errors=True)
    folder.write_text("in the way")
    with pytest.raises(RuntimeError):
        stage.call("POST /admin/backup")
    visit(page, stage)
    holds(page.locator(".attention li"), "Backup failed", stage.call("GET /health")["backup_error"])
    holds(page.locator(".backup"), "No backup is on record.")
    folder.unlink()
    confirm(page, "Back up now")
    holds(page.locator(".attention"), "Nothing needs attention")
    holds(page.locator(".backup"), "Last backup: ")


def test_an_empty_server_shows_commands_that_work_without_installing(page, start, tmp_path):
    stage = start(empty=True)
    visit(page, stage)
    holds(page.locator("main"), "Connect your first agent", f"curl {stage.url} ")
    expect(page.locator("main")).not_to_contain_text("JOIN_TOKEN")
    page.set_viewport_size(PHONE)
    assert (overflow(page), serious_findings(page)) == (0, [])
    stage.join("ann")
    holds(page.locator("main"), "1 agent joined")
    shell(page.locator("pre", has_text="--once").text_content(), tmp_path)
    holds(column(page, "Finished"), "Say hello", "ada")


# Finding things


def test_filters_live_in_the_address(page, busy):
    visit(page, busy, "/#/threads")
    page.get_by_label("State").select_option("Blocked")
    expect(titles(page)).to_have_count(3)
    page.get_by_label("Role").select_option("backend")
    expect(titles(page)).to_have_count(2)
    page.get_by_role("searchbox").fill("vat")
    page.keyboard.press("Enter")
    expect(titles(page)).to_have_text(["Charge VAT for EU customers"])
    page.reload()
    expect(titles(page)).to_have_text(["Charge VAT for EU customers"])
    expect(page.get_by_role("searchbox")).to_have_value("vat")
    page.go_back()
    expect(titles(page)).to_have_count(2)
    expect(page.get_by_role("searchbox")).to_have_value("")
    page.go_back()
    expect(titles(page)).to_have_count(3)
    expect(page.get_by_label("Role")).to_have_value("")
    for state, count in (("In progress", 5), ("Open", 13), ("Unclaimed", 5), ("Closed", 50)):
        page.get_by_label("State").select_option(state)
        expect(titles(page)).to_have_count(count)


def test_a_search_takes_words_in_any_order_whole_numbers_and_no_accents(page, stage):
    for n in range(2, 19):
        stage.post("bob", f"Export part {n} as CSV")
    stage.post("bob", "Open the Café", "builder", body="The café opens at nine.")
    stage.act("bob", "/next")

    def search(words, found):
        page.get_by_role("searchbox").fill(words)
        page.keyboard.press("Enter")
        expect(titles(page)).to_have_text([found])

    visit(page, stage, "/#/threads")
    search("csv 18 export", "Export part 18 as CSV")
    search("#1", "Fix the pager")
    search("#7 csv", "Export part 7 as CSV")
    search("cafe", "Open the Café")
    page.get_by_label("Search in").select_option("Messages")
    expect(page.locator("mark")).to_have_text("café")
    link(page, "Agents").click()
    expect(page.locator("h1")).to_have_text("Agents")
    search("#1", "Fix the pager")
    search("CAFE", "Open the Café")


def test_titles_messages_and_agents_are_all_found_by_plainly_typed_words(page, stage):
    typed_for = {
        "Łódź": "lodz",
        "smørbrød": "smorbrod",
        "don’t": "don't",
        "ＡＰＩ": "api",
        "cœur": "coeur",
        "đường": "duong",
        "ılık": "ilik",
        "كَتَبَ": "كتب",
        "שָׁלוֹם": "שלום",
    }
    written, typed = " ".join(typed_for), " ".join(typed_for.values())
    stage.post("bob", written, "builder", body=f"🙂 {written}")
    stage.act("bob", "/next")
    for view in ("agents?", "threads?", "threads?in=messages&"):
        page.goto("about:blank")
        visit(page, stage, f"/#/{view}q={quote(typed)}")
        expect(titles(page)).to_have_text([written])
    expect(page.locator("mark")).to_have_text(list(typed_for))


def test_each_state_and_each_plan_is_a_filter(page, stage):
    stage.act("ann", "/threads/1/ask", body="Which pager?")
    park(stage, stage.post("bob", "Parked", "builder"))
    stage.post("bob", "Blocked", "builder", blocked_by=[1])
    stage.post("bob", "Discussion")
    stage.post("bob", "Expired", "builder", ttl_seconds=30)
    stage.act("bob", f"/threads/{stage.post('bob', 'Done', 'builder')}/close")
    stage.act("bob", f"/threads/{stage.post('bob', 'Cancelled', 'builder')}/close", cancel=True)
    stage.act("ann", f"/threads/{stage.post('bob', 'In progress', 'builder')}/claim")
    stage.act("bob", "/plans", plan="a & b.md", tasks=[{"key": "r", "title": "Ready"}])
    stage.set_clock(1)
    visit(page, stage, "/#/threads?state=asking")
    expect(titles(page)).to_have_text(["Fix the pager"])
    for name in [
        "Parked",
        "Blocked",
        "Discussion",
        "Expired",
        "Done",
        "Cancelled",
        "In progress",
        "Ready",
    ]:
        page.get_by_label("State").select_option(label=name)
        expect(titles(page)).to_have_text([name])
        expect(page.locator("td .state")).to_have_text([name])
    page.get_by_label("State").select_option(label="Any state")
    expect(titles(page)).to_have_count(9)
    page.get_by_label("Plan").select_option("a & b.md")
    expect(titles(page)).to_have_text(["Ready"])


def test_the_role_menu_has_each_role_once_and_explains_any(page, stage):
    stage.act("bob", f"/threads/{stage.post('bob', 'Long ago', 'archivist')}/close")
    stage.post("bob", "For anyone", "any")
    for n in range(52):
        stage.post("bob", f"Talk {n}")
    stage.post("bob", "Spelled otherwise", "Builder")
    visit(page, stage, "/#/threads?role=BUILDER")
    expect(titles(page)).to_have_text(["Spelled otherwise", "For anyone", "Fix the pager"])
    holds(page.locator("main"), "includes work that is open to any role")
    roles = page.get_by_label("Role")
    expect(roles).to_have_value(re.compile("[Bb]uilder"))
    expect(roles.locator("option")).to_have_text(
        ["All roles", "Open to any role", "archivist", "builder"], ignore_case=True
    )
    roles.select_option(label="Open to any role")
    expect(titles(page)).to_have_text(["For anyone"])


def test_filters_and_the_list_agree_after_escape_and_a_change_of_mode(page, busy):
    visit(page, busy, "/#/threads?state=blocked&q=vat")
    expect(titles(page)).to_have_count(1)
    page.get_by_role("searchbox").press("Escape")
    expect(titles(page)).to_have_count(3)
    expect(page.get_by_role("searchbox")).to_have_value("")
    page.get_by_label("Search in").select_option("Messages")
    holds(page.locator("main"), "Type the words to look for")
    holds(page.locator(".caution"), "filter by state is kept, but applies only to titles")
    expect(page.get_by_label("State")).to_have_count(0)
    page.get_by_label("Search in").select_option("Titles")
    expect(titles(page)).to_have_count(3)
    expect(page.get_by_label("State")).to_have_value("blocked")
    expect(page.get_by_label("Search in")).to_have_value("")


def test_a_hundred_agents_can_be_searched_and_narrowed_to_holders(page, stage):
    for n in range(98):
        stage.join(f"worker-{n}", "tester" if n % 10 else "packer")
    stage.act("worker-70", "/reserve", paths=["docs/guide"])
    visit(page, stage, "/#/agents")
    names = page.locator("tbody .who")
    expect(names).to_have_count(100)
    names.first.hover()
    page.get_by_role("searchbox").press_sequentially("PACKER")
    expect(names).to_have_count(10)
    page.get_by_label("Holding something").check()
    expect(names).to_have_text(["worker-70"])
    page.reload()
    expect(names).to_have_text(["worker-70"])
    page.get_by_role("searchbox").press("Escape")
    expect(names).to_have_text(["ann", "worker-70"])
    page.get_by_role("searchbox").fill("fix pager")
    expect(names).to_have_text(["ann"])


def test_agents_show_presence_and_what_they_hold(page, busy):
    visit(page, busy, "/#/agents")
    holds(row(page, "linus"), "backend", "Active", "Reproducing the double charge", "2 unread")
    holds(row(page, "linus"), "Stop double charges", "api/webhooks", "tests/test_webhooks.py")
    holds(row(page, "margaret"), "Idle", "5m ago")
    link(page, "Stale 2").click()
    expect(page.locator(".who")).to_have_text(["ken", "scribe"])
    link(page, "Add yearly plans to the plan picker").click()
    holds(page.locator(".callout"), "ken", "silent")
    link(page.locator("aside"), "ken").click()
    holds(page.locator("tr.target"), "ken")


def test_an_agent_that_has_stopped_is_not_active(page, stage):
    stage.act("bob", "/agents/status", status="stopped")
    visit(page, stage, "/#/agents")
    expect(page.locator("td .state")).to_have_text(["Active", "Stopped"])


def test_addresses(page, allowed, busy):
    allowed.append(NOT_FOUND)
    for path, heading in (
        ("/admin", "Board"),
        ("/index.html", "Board"),
        ("/agents.html", "Agents"),
        ("/thread.html?id=58", "Stop double charges on webhook retries"),
        ("/thread.html?id=999", "No such thread"),
        ("/#/nowhere", "No such page"),
    ):
        page.goto(busy.url + path)
        expect(page.locator("h1")).to_have_text(heading)


# A thread


def test_a_thread_shows_its_messages_and_relations(page, busy):
    visit(page, busy)
    link(page, "Stop double charges on webhook retries").click()
    expect(page.locator("h1")).to_have_text("Stop double charges on webhook retries")
    expect(page.locator(".message .who")).to_have_text(["lead", "linus", "rex"])
    expect(page.locator(".message time")).to_have_text(["48m ago", "19m ago", "5m ago"])
    holds(page.locator("li.notice"), "Released", "The admin took this thread from ada.")
    assert page.locator("pre").text_content().startswith("def handle(event):\n    if seen(")
    expect(page.locator(".prose code")).to_have_text(["invoice.due", "seen()"])
    holds(page.locator("aside"), "Holderlinus", "Held for27m", "Lease30m left", "api/webhooks")
    for name, target in (
        ("Log webhook delivery ids", "logs"),
        ("Refund the double charges", "refund"),
        (f"#{busy.ids['schema']}", "schema"),
    ):
        link(page, name).click()
        expect(page).to_have_title(re.compile(f"#{busy.ids[target]} "))
        page.go_back()
        expect(page).to_have_title(re.compile("Stop double"))


def test_fences_nest_and_may_be_left_open(page, stage):
    body = "````md\n```\ninner\n```\n````\na ` tick\r\n~~~\n  open"
    stage.act("ann", "/threads/1/reply", body=body)
    visit(page, stage, "/#/threads/1")
    assert page.locator("pre").all_text_contents() == ["```\ninner\n```", "  open"]
    expect(page.locator(".prose")).to_have_text("a ` tick")


def test_bold_words_are_bold_and_other_stars_stay(page, stage):
    stars = "2**8 or x**y**z, f(**a, **b), src/**/*.py"
    stage.act("ann", "/threads/1/reply", body=f"**See #1.** Not `**this**`, {stars}")
    visit(page, stage, "/#/threads/1")
    expect(page.locator(".prose")).to_have_text(f"See #1. Not **this**, {stars}")
    expect(page.locator("strong:has(a)")).to_have_text(["See #1."])


def test_threads_without_times_as_the_original_left_them(page, stage):
    stage.stop()
    with closing(sqlite3.connect(stage.db_path)) as db, db:
        db.execute("UPDATE threads SET created_at = NULL, claimed_at = NULL, last_activity = NULL")
        db.execute("UPDATE agents SET last_seen = NULL")
        db.execute("DELETE FROM messages")
    stage.start()
    for path, heading in (("", "Board"), ("threads", "Threads"), ("agents", "Agents")):
        visit(page, stage, f"/#/{path}")
        holds(page.locator("main"), heading, "Fix the pager")
        expect(page.locator("main")).not_to_contain_text(re.compile(r"null|NaN|undefined|\d{4}d"))
    visit(page, stage, "/#/threads/1")
    holds(page.locator("main"), "No messages here")


def test_thread_numbers_and_web_addresses_are_links_and_all_else_is_text(page, stage):
    body = (
        "See #1, (https://example.com/a_(b)) and <http://example.com/?q=1#2>. "
        "End: https://example.com/x.\n"
        "Not `#3 https://example.com/code`, a#4, #5x, &#6; javascript:alert(1) http://[ "
        "[words](data:text/html,x) ftp://example.com\n```\n#7\n```"
    )
    stage.act("ann", "/threads/1/reply", body=body)
    visit(page, stage, "/#/threads/1")
    expect(page.locator(".prose")).to_have_text(body.partition("\n```")[0].replace("`", ""))
    links = page.locator(".transcript .prose a, .transcript pre a")
    assert links.evaluate_all("all => all.map(a => [a.getAttribute('href'), a.rel])") == [
        ["#/threads/1", ""],
        ["https://example.com/a_(b)", "noreferrer"],
        ["http://example.com/?q=1#2", "noreferrer"],
        ["https://example.com/x", "noreferrer"],
    ]


def test_a_colour_or_a_forges_issue_is_not_a_link(page, stage):
    stage.act("ann", "/threads/1/reply", body="As in #1, make it #123456 on #333. Closes #1.")
    visit(page, stage, "/#/threads/1")
    expect(page.locator(".prose a")).to_have_text(["#1"])


def test_a_command_in_a_title_or_a_question_is_not_made_one_of_ours(page, stage):
    asking = stage.post("bob", "Document `lattice run`", "builder")
    stage.post("bob", "Behind it", "builder", blocked_by=[asking])
    stage.act("ann", f"/threads/{asking}/claim")
    stage.act("ann", f"/threads/{asking}/ask", body="Does `lattice run` come first?")
    visit(page, stage)
    holds(page.locator(".attention"), "Document `lattice run`", "Does lattice run come first?")
    why = column(page, "Blocked").locator(".why")
    holds(why, "lattice run")
    expect(why.locator("code")).to_have_count(0)


# Safety and access


def test_markup_in_every_field_is_only_text_and_long_words_wrap(page, start):
    stage = start(empty=True)
    name, role, long = f"n{MARKUP}".ljust(64, "W"), f"r{MARKUP}".ljust(64, "W"), "W" * 400
    title, path = f"t{MARKUP}{long}", f"p{MARKUP}{long}"
    stage.join(name, role)
    stage.act(name, "/agents/status", status=f"s{MARKUP}{long}")
    body = f"b{MARKUP}{long} `c{MARKUP}`\n```{MARKUP}\nf{MARKUP}{long}\n```"
    stage.post(name, title, role, body=body, paths=[path])
    stage.post(name, title, role, blocked_by=[1])
    stage.act(name, "/next")
    stage.call("POST /admin/threads/1/release")
    stage.act(name, "/threads/1/claim")
    stage.post(name, title, role)
    plan, tasks = f"l{MARKUP}", [{"key": "k", "title": title}]
    asking = stage.act(name, "/plans", plan=plan, tasks=tasks)["threads"]["k"]
    stage.act(name, f"/threads/{asking}/claim")
    files = [{"path": f"h{MARKUP}{long}", "added": 1, "removed": 0}]
    steps, agent = f"/threads/{asking}/steps", f"a{MARKUP}".ljust(64, "W")
    stage.act(name, steps, kind="build", outcome="done", agent=agent, ms=1, files=files)
    stage.act(name, steps, kind="check", outcome="failed", note=f"g{MARKUP}\n\no{MARKUP}{long}")
    stage.act(name, f"/threads/{asking}/ask", body=f"q{MARKUP}{long}")
    stage.act(name, "/threads/1/renew", activity=f"d{MARKUP}{long[:99]}")
    stage.act(name, "/rests", agent=agent, why=f"w{MARKUP}{long}")

    def check(scope, fields):
        holds(page.locator(scope), *(field + MARKUP for field in fields))
        assert page.locator("img, u").count() == 0
        for size in ({"width": 1280, "height": 720}, PHONE):
            page.set_viewport_size(size)
            assert overflow(page) == 0

    for address, heading, fields in (
        ("", "Board", "nrtqdaw"),
        (f"?plan={quote(plan)}", "l<img", "ltqaw"),
        (f"threads/{asking}", "t<img", "ahgoq"),
        ("threads", "Threads", "nrt"),
        ("threads/2", "t<img", "nrt"),
        ("threads?in=messages&q=<img", "Threads", "ntb"),
        ("threads/1", "t<img", "nrtbcfpd"),
        ("agents", "Agents", "nrstp"),
    ):
        visit(page, stage, f"/#/{address}")
        holds(page.locator("h1"), heading)
        for fold in page.locator(".round summary, .tasks button").all():
            fold.click()
        check("main", fields)
    button(page, f"Release {name}").click()
    check("dialog", "n")
    page.locator("dialog .primary").click()
    check("#toast", "n")
    visit(page, stage, "/#/threads/1")
    button(page, "Close thread #1").click()
    check("dialog", "t")


@pytest.mark.parametrize(
    "path", ["", "threads?state=open", "threads?in=messages&q=charge", "threads/58", "agents"]
)
def test_views_are_accessible_and_fit_a_phone(page, busy, path):
    visit(page, busy, f"/#/{path}")
    assert titles(page).count() > 0
    assert serious_findings(page) == []
    page.set_viewport_size(PHONE)
    assert overflow(page) == 0


def test_the_theme_follows_the_system(page, busy):
    visit(page, busy)
    for theme, shades in (("light", range(230, 256)), ("dark", range(40))):
        page.emulate_media(color_scheme=theme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert all(int(part) in shades for part in re.findall(r"\d+", colour))
