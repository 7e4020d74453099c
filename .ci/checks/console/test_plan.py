"""The console during a run: a plan's progress, its timeline, and its questions."""

from __future__ import annotations

import pytest
from playwright.sync_api import expect

from .browsing import (
    ADMIN_TOKEN,
    LOCKED,
    NO_SERVER,
    PHONE,
    bars,
    button,
    column,
    copied,
    fact,
    holds,
    lane,
    link,
    overflow,
    park,
    serious_findings,
    shell,
    titles,
    visit,
)
from .stage import BILLING, CREW, QUESTION, Task, long_plan, play_run

PLAN = "/#/?plan=TASKS.md"


def widths(locator):
    return locator.evaluate_all("all => all.map(it => it.getBoundingClientRect().width)")


def test_a_plan_is_picked_on_the_board_and_shows_its_progress(page, billing):
    visit(page, billing)
    page.get_by_label("Plan").select_option("TASKS.md")
    expect(page.locator("h1")).to_have_text("TASKS.md")
    progress = page.get_by_role("region", name="Progress", exact=True)
    holds(progress, "8 of 13 done", "2 in progress", "1 asking", "2 blocked", "Started 58m ago")
    holds(
        progress, f"${billing.call('GET /board?plan=TASKS.md')['cost']['dollars']:.2f}, 1.1M tokens"
    )
    link(progress, "2 blocked").click()
    expect(titles(page)).to_have_count(2)
    expect(page.get_by_label("Plan")).to_have_value("TASKS.md")
    page.locator("#views a").first.click()
    expect(page.locator("h1")).to_have_text("TASKS.md")
    page.goto(f"{billing.url}/#/?plan=other.md")
    holds(page.locator("main"), "This plan has no tasks yet.")


def test_the_timeline_splits_each_task_and_says_what_it_waited_for(page, billing):
    ids = billing.ids
    visit(page, billing, PLAN)
    expect(page.locator("li.lane .name")).to_have_text([task.title for task in BILLING])
    assert bars(lane(page, "yearly plans")) == [
        f"Waited for #{ids['schema']} · 10m",
        "Waited for paths that were held · 11m",
        "claude: built · 9m",
        "codex: approved · 2m",
        "Landed · 1m",
    ]
    assert bars(lane(page, "Prorate"))[-1].startswith("Waited for a person to answer")
    signatures = lane(page, "webhook signatures")
    drawn = widths(signatures.locator(".building, .review, .line"))
    assert [round(width / drawn[0] * 9) for width in drawn] == [9, 2, 2, 5, 2, 1]
    expect(signatures.locator(".failed")).to_have_attribute("title", "Check failed · 2m")
    holds(signatures, "2 rounds", "+217 −22", "$1.26")
    holds(lane(page, "PDF").locator(".activity"), "pdf.py")

    upgrade = lane(page, "upgrade themselves")
    holds(upgrade.locator(".bar"), f"after #{ids['prorate']}")
    upgrade.get_by_role("button").press("Enter")
    holds(upgrade.locator(".story"), f"Waited for #{ids['prorate']} · 58m so far")
    link(page, "Under way 3").click()
    expect(page.locator("li.lane")).to_have_count(3)
    link(page, "Changed old tests 1").click()
    expect(page.locator(".name")).to_have_text(["Keep amounts as integer cents"])


def test_a_night_of_waiting_does_not_squeeze_the_work(page, start):
    stage = start(empty=True)
    tasks = [
        Task("a", "Quick", "5 built, 0.5 approved, 0.5 landed"),
        Task("b", "Asks", "4 asked", ["a"]),
    ]
    play_run(stage, "TASKS.md", tasks, 600)
    visit(page, stage, PLAN)
    holds(page.locator(".axis"), "9h idle")
    track, built = widths(lane(page, "Quick").locator(".track, .building"))
    assert built / track == pytest.approx(0.4, abs=0.01)


def test_a_timeline_of_200_tasks_is_readable_on_a_phone_and_in_the_dark(page, start):
    stage = start(empty=True)
    play_run(stage, "TASKS.md", long_plan(200), 75)
    visit(page, stage, PLAN)
    lanes = page.locator(".tasks > li")
    expect(lanes).to_have_count(200)
    expect(page.locator(".crew .who")).to_have_text(sorted(CREW))
    for size in ({"width": 1280, "height": 720}, PHONE):
        page.set_viewport_size(size)
        lanes.nth(150).scroll_into_view_if_needed()
        expect(page.locator(".axis")).to_be_in_viewport(ratio=1)
        assert overflow(page) == 0
        assert min(widths(page.locator(".name, li .track"))) > 150
        ticks = page.locator(".axis .tick:visible, .axis .now")
        boxes = [tick.bounding_box() for tick in ticks.all()]
        assert len(boxes) >= 2
        assert all(a["x"] + a["width"] < b["x"] for a, b in zip(boxes, boxes[1:]))
    (whole,) = widths(lane(page, "#50").locator(".building"))
    page.get_by_role("link", name="Last hour").click()
    expect(lanes.first).not_to_contain_text("part 1")
    (zoomed,) = widths(lane(page, "#50").locator(".building"))
    assert zoomed / whole == pytest.approx(75 / 60, abs=0.03)
    page.get_by_role("link", name="Had trouble").click()
    expect(lanes.locator(".id")).to_have_text(["#8", "#20", "#32", "#44", "#56", "#68"])
    assert overflow(page) == 0
    assert serious_findings(page) == []


def test_a_plan_and_a_question_are_accessible_and_fit_a_phone(page, billing):
    visit(page, billing, PLAN)
    lane(page, "Prorate").get_by_role("button").click()
    assert serious_findings(page) == []
    holds(column(page, "Blocked").locator(".why a").first, str(billing.ids["prorate"]))
    page.set_viewport_size(PHONE)
    assert overflow(page) == 0
    page.goto(f"{billing.url}/#/threads/{billing.ids['prorate']}")
    holds(page.locator(".callout"), QUESTION.replace("`", ""), "reply 8")
    page.locator(".round summary").click()
    assert (overflow(page), serious_findings(page)) == (0, [])


def test_a_thread_shows_its_change_cost_agents_and_rounds(page, billing):
    landed = billing.call(f"GET /threads/{billing.ids['hooks']}/context")["thread"]
    visit(page, billing, f"/#/threads/{landed['id']}")
    expect(fact(page, "Landed as")).to_have_text(landed["commit"][:10])
    expect(fact(page, "Built by")).to_have_text("claude")
    expect(fact(page, "Reviewed by")).to_have_text("codex")
    expect(fact(page, "Cost")).to_have_text("$1.26, 162K tokens")
    expect(page.locator(".file")).to_have_text(
        ["tests/test_hooks.py test +148 −4", "billing/hooks.py +69 −18"]
    )
    expect(page.locator(".round summary")).to_have_text(
        [
            "Round 1 Check failed The check failed: pytest -q exited with 1.",
            f"Round 2 Landed {landed['commit'][:10]}",
        ]
    )
    expect(page.locator(".round pre")).to_be_hidden()
    page.get_by_text("Round 1").click()
    expect(page.locator(".round pre")).to_be_visible()
    holds(page.locator(".round li").first, "Built", "claude", "9m", "$0.63, 81K tokens")
    holds(page.locator(".round li").last, "Landed", "2 files +217 −22")
    expect(button(page, "Reopen #3")).to_have_count(0)  # Redo is offered, which says what is wrong.
    assert serious_findings(page) == []
    page.goto(f"{billing.url}/#/threads/{billing.ids['money']}")
    holds(page.locator(".files li").first, "tests/test_money.py", "old test")
    link(page.locator("aside"), "TASKS.md").click()
    expect(page.locator("h1")).to_have_text("TASKS.md")


def test_conflicts_outages_and_silent_reviews_are_called_what_they_are(page, start):
    stage = start(empty=True)
    tasks = [
        Task("a", "Hot", "2 built, 1 approved, 1 conflicted, " * 2 + "30 built"),
        Task("b", "Limited", "0.1 limited, " * 9 + "30 built"),
        Task("c", "Unjudged", "2 built, 1 silent, 30 approved"),
    ]
    ids = play_run(stage, "TASKS.md", tasks, 10)
    visit(page, stage, PLAN)
    assert bars(lane(page, "Hot")).count("Conflict · 1m") == 2
    waited, held = bars(lane(page, "Limited"))
    assert waited.startswith("Waited for an agent that was available") and "Held by" in held
    assert bars(lane(page, "Unjudged"))[1] == "codex: no verdict · 1m"
    page.goto(f"{stage.url}/#/threads/{ids['c']}")
    holds(page.locator(".round summary"), "No verdict")
    expect(fact(page, "Reviewed by")).to_have_count(0)
    page.goto(f"{stage.url}/#/threads/{ids['b']}")
    expect(page.locator(".round summary")).to_have_text(
        ["Round 1 Agent unavailable You have hit your usage limit."]
    )
    expect(fact(page, "Built by")).to_have_count(0)


def post_step(stage, kind, outcome, **fields):
    stage.act("ann", "/threads/1/steps", kind=kind, outcome=outcome, **fields)


def test_a_resting_agent_is_shown_until_it_is_back(page, worked):
    post_step(worked, "build", "unavailable", agent="claude", ms=900)
    for minute in (1, 2):  # The worker takes the task only to find that its agent still rests.
        worked.act("ann", "/threads/1/unclaim", wants_role="builder", managed=True)
        worked.set_clock(minute)
        assert worked.act("ann", "/next", managed=True)["thread"]["id"] == 1
    worked.act("ann", "/threads/1/unclaim", wants_role="builder", managed=True)
    visit(page, worked, PLAN)
    assert bars(lane(page, "One")) == ["Waited for an agent that was available · 2m"]
    until = worked.call("GET /board")["now"] + 3_600_000
    worked.act("ann", "/rests", agent="claude", why="You hit your usage limit.", until=until)
    holds(page.locator(".attention"), "Resting", "claude rests until", "your usage limit")
    expect(page.locator("main")).not_to_contain_text("Nothing needs attention")
    worked.act("ann", "/rests", agent="claude")
    holds(page.locator(".attention"), "Nothing needs attention")


def test_a_task_shows_its_place_in_line_and_stops_growing_when_its_run_is_killed(page, worked):
    visit(page, worked, PLAN)
    for minute in (0.4, 0.8, 1):
        worked.set_clock(minute)
        worked.act("ann", "/threads/1/renew", activity="in line, 2 ahead")
    post_step(worked, "build", "done", agent="claude", ms=60_000)
    holds(lane(page, "One"), "in line, 2 ahead", "claude")
    holds(page.locator(".progress"), "1 in progress")
    worked.set_clock(5)
    page.reload()
    holds(page.locator(".progress"), "1 held but silent")
    expect(page.locator(".progress")).not_to_contain_text("in progress")
    expect(page.locator(".activity")).to_have_count(0)
    assert bars(lane(page, "One")) == [
        "claude: built · 1m",
        "In line, or being checked · 0s",
        "No word from ann · 4m",
    ]


def test_counts_are_of_the_file_and_what_was_not_reported_is_unknown(page, worked):
    post_step(worked, "build", "unchanged", agent="script")
    post_step(worked, "land", "unchanged", files=[])
    worked.act("ann", "/threads/1/done", managed=True)
    task = {"key": "One", "title": "One", "wants_role": "builder"}
    worked.act("lead", "/plans", plan="TASKS.md", tasks=[task])
    visit(page, worked, PLAN)
    holds(page.locator(".progress"), "1 of 1 done", "cost unknown")
    holds(lane(page, "One"), "no change", "?")
    holds(lane(page, "Two"), "left the plan")
    expect(page.locator("main")).not_to_contain_text("$0")
    post_step(worked, "review", "approve", agent="claude", dollars=0.5)
    holds(page.locator(".progress"), "$0.50 and 1 run of unknown cost")
    holds(lane(page, "One"), "≥$0.50")


def test_a_long_question_shows_its_end(page, worked):
    question = "Some background.\n" * 900 + "So, `which one`?"
    worked.act("ann", "/threads/1/ask", body=question, managed=True)
    visit(page, worked, PLAN)
    expect(page.locator("blockquote code")).to_be_in_viewport()


def test_the_copied_commands_accept_and_redo(page, worked, tmp_path):
    post_step(worked, "build", "done", files=[{"path": "a", "added": 1, "removed": 0}])
    worked.act("ann", "/threads/1/unclaim", park=True, body="Rejected.", managed=True)
    visit(page, worked, PLAN)
    shell(copied(page, "accept 1"), tmp_path)
    holds(column(page, "Ready"), "One")
    assert worked.act("ann", "/next", managed=True)["accepted"]
    worked.act("ann", "/threads/1/done", managed=True)
    lane(page, "One").get_by_role("button").first.click()
    shell(copied(page, "redo 1", "Too slow."), tmp_path)
    assert worked.act("ann", "/next", managed=True)["redo"]["why"] == "Too slow."


def test_questions_come_first_and_the_copied_command_answers_one(page, stage, tmp_path):
    author = "since revoked"
    stage.join(author)
    park(stage, 1)
    for title in ("First", "Second"):
        asking = stage.post(author, title, "builder")
        stage.act("ann", f"/threads/{asking}/claim")
        stage.act("ann", f"/threads/{asking}/ask", body=f"{title} question?")
    stage.call(f"POST /admin/agents/{stage.call('GET /threads/2')['thread']['created_by']}/revoke")
    visit(page, stage)
    expect(page).to_have_title("(2 questions) Board · Lattice")
    expect(page.locator(".attention li > .tag")).to_have_text(["Question", "Question", "Parked"])
    command = copied(page, "reply 2", 'The "blue" one, for $500.')
    shell(command, tmp_path)
    expect(page).to_have_title("(1 question) Board · Lattice")
    answer = stage.call("GET /threads/2")["messages"][-1]
    assert answer["body"] == 'The "blue" one, for $500.' and answer["author"] != author
    page.evaluate("delete Navigator.prototype.clipboard")  # as on plain HTTP to another machine
    page.evaluate("addEventListener('copy', () => window.copied = String(getSelection()))")
    page.get_by_label("Your answer, for reply 3").fill('The "blue" one, for $500.')
    page.keyboard.press("Enter")
    assert page.evaluate("copied") == command.replace("reply 2", "reply 3")


def test_a_link_with_a_token_signs_in_and_leaves_no_trace_of_it(page, allowed, start):
    stage = start(**LOCKED)
    allowed.append(NO_SERVER)
    stage.act("bob", "/plans", plan="docs/a plan.md", tasks=[{"key": "a", "title": "Private"}])
    signed = f"/#/?plan=docs%2Fa%20plan.md&token={ADMIN_TOKEN}"
    for _ in ("in a new tab", "pasted into a tab that is open"):
        visit(page, stage, signed)
        expect(page.locator("li.lane .name")).to_have_text("Private")
        assert "token" not in page.url
    page.reload()
    expect(page.locator("h1")).to_have_text("docs/a plan.md")
    page.go_back()
    assert "token" not in page.url
    stage.stop()
    assert "/timeline" in stage.log_path.read_text()
    assert ADMIN_TOKEN not in stage.log_path.read_text()
