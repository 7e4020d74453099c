"""Reading a night's work: diffs, the way through the landed tasks, and each task's whole story."""

from __future__ import annotations

import pytest
from playwright.sync_api import expect

from .browsing import (
    MARKUP,
    PHONE,
    button,
    column,
    copied,
    fact,
    holds,
    lane,
    link,
    overflow,
    serious_findings,
    shell,
    visit,
)
from .stage import commit_of, diff_of, listed, set_run

PLAN, TASK = "/#/?plan=TASKS.md", "/#/threads/1"
FIRST, SECOND = commit_of(1), commit_of(2)
EDIT = "@@ -9,3 +9,3 @@ def total():\n before\n-limit = 10\n+limit = 20\n after\n"


def post_step(stage, kind, outcome, **fields):
    stage.act("ann", "/threads/1/steps", kind=kind, outcome=outcome, **fields)


def land(stage, commit, files, old_tests=(), more_files=0):
    change = {"files": listed(files), "old_tests": old_tests}
    post_step(stage, "build", "done", note=f"What {commit[:4]} does.", dollars=1, **change)
    post_step(stage, "land", "landed", note=commit, **change)
    stage.act("ann", "/threads/1/diffs", commit=commit, files=files, more_files=more_files)
    stage.act("ann", "/threads/1/done", commit=commit, managed=True)


def take_again(stage):
    stage.act("lead", "/threads/1/update", priority=0)
    assert stage.act("ann", "/next", managed=True)["thread"]["id"] == 1


def file(page, path):
    return page.locator(".file").filter(has=page.locator(".path", has_text=path))


def lines(scope):
    """Each line of a diff, as its old number, new number, sign and text."""
    cells = "line => [...line.children].map(cell => cell.textContent)"
    return scope.locator(".hunks > :not(.aside)").evaluate_all(f"all => all.map({cells})")


# Diffs


def test_a_diff_is_folded_by_file_with_tests_first_and_odd_files_named(page, worked):
    files = [
        diff_of("total.py", EDIT),
        diff_of("logo.png", binary=True, status="added"),
        diff_of("sums.py", was="maths.py", status="renamed"),
        diff_of("gone.py", "@@ -1 +0,0 @@\n-x\n\\ No newline at end of file\n", status="deleted"),
        diff_of("tests/test_new.py", "@@ -0,0 +1 @@\n+y\n", status="added"),
        diff_of("tests/test_old.py", EDIT),
    ]
    land(worked, FIRST, files, old_tests=["tests/test_old.py"])
    visit(page, worked, TASK)
    holds(page.locator(".change"), f"Commit {FIRST[:10]}", f"What {FIRST[:4]} does.")
    expect(page.locator(".file")).to_have_text(
        [
            "tests/test_old.py old test +1 −1",
            "tests/test_new.py test new +1 −0",
            "total.py +1 −1",
            "logo.png new binary",
            "maths.py → sums.py renamed",
            "gone.py deleted +0 −1",
        ]
    )
    file(page, "total.py").locator("summary").press("Enter")
    assert lines(page) == [
        ["9", "9", " ", "before"],
        ["10", "", "−", "limit = 10"],
        ["", "10", "+", "limit = 20"],
        ["11", "11", " ", "after"],
    ]
    expect(page.locator("del mark, ins mark")).to_have_text(["10", "20"])
    page.keyboard.press("u")
    expect(page.locator(".hunks")).to_have_count(4)
    holds(file(page, "gone.py"), "No newline at end of file")
    assert serious_findings(page) == []
    button(page, "Fold all").click()
    expect(page.locator(".hunks")).to_have_count(0)


def test_a_diff_full_of_html_is_text_and_hides_no_character(page, worked):
    html = [MARKUP, "</div></script><script>alert(1)</script>", "<style>*{display:none}</style>"]
    added = "".join(f"+{line}\n" for line in [*html, "W" * 2000, "if admin \u202e{ \x1b[8m", "a\r"])
    hostile = diff_of(f"p{MARKUP}", f"@@ -0,0 +1,6 @@ h{MARKUP}\n{added}", was=f"w{MARKUP}")
    land(worked, FIRST, [hostile, diff_of("dos.bat", "@@ -1 +1 @@\n-a\r\n+b\r\n")])
    visit(page, worked, f"{TASK}?files=open")
    holds(page.locator(".change"), f"w{MARKUP} → p{MARKUP}", f"h{MARKUP}")
    assert page.locator("ins").all_text_contents()[:3] == html
    expect(page.locator("main :is(img, u, script, style)")).to_have_count(0)
    expect(page.locator(".invisible")).to_have_text(["U+202E", "U+001B", "U+000D"])
    assert overflow(page) == 0
    page.set_viewport_size(PHONE)
    assert overflow(page) == 0
    assert serious_findings(page) == []


def test_a_diff_of_5000_lines_is_fetched_and_drawn_once_and_keeps_its_place(page, urls, worked):
    added = "".join(f"+line {n} of a long file\n" for n in range(1, 5001))
    land(worked, FIRST, [diff_of("long.txt", f"@@ -0,0 +1,5000 @@\n{added}")])
    page.set_viewport_size(PHONE)
    visit(page, worked, TASK)
    page.locator(".file summary").click()
    expect(page.locator("ins")).to_have_count(5000)
    reading = page.locator(".hunks > :nth-child(4001)")
    expect(reading).to_have_text("4000+line 4000 of a long file")
    reading.evaluate("line => { line.scrollIntoView({block: 'center'}); window.read = line; }")
    y = pytest.approx(reading.bounding_box()["y"], abs=1.5)
    expect(page.locator(".file summary")).to_be_in_viewport()

    worked.act("lead", "/threads/1/reply", body="Read this too.")
    holds(page.locator(".remark"), "Read this too.")
    assert reading.bounding_box()["y"] == y
    assert page.evaluate("read.isConnected")
    assert len([url for url in urls if url.endswith("/diffs")]) == 1
    page.reload()
    assert reading.bounding_box()["y"] == y
    assert overflow(page) == 0


def test_what_was_cut_is_said_with_the_command_for_the_rest(page, worked):
    land(worked, FIRST, [diff_of("big.json", EDIT, cut=1200)], more_files=3)
    visit(page, worked, TASK)
    holds(page.locator(".change > .note"), "3 more files are left out", "show 1")
    holds(page.locator(".file summary"), "cut")
    page.locator(".file summary").click()
    holds(page.locator(".file .note"), "1,200 lines are left out", "show 1")


def test_kept_work_is_shown_while_accept_would_land_it(page, worked):
    def keep_and_ask(files):
        post_step(worked, "build", "ask", note="Like this?", files=listed(files))
        worked.act("ann", "/threads/1/diffs", files=files)
        worked.act("ann", "/threads/1/ask", body="Like this?", managed=True)

    keep_and_ask([diff_of("total.py", EDIT)])
    visit(page, worked, f"{TASK}?files=open")
    holds(page.locator(".change"), "Kept work", "accept would land this", "limit = 20")
    worked.act("lead", "/threads/1/reply", body="No, 30.")
    holds(page.locator(".change"), "Work so far", "total.py")
    expect(page.locator(".hunks")).to_have_count(0)
    take_again(worked)
    keep_and_ask([diff_of("total.py", EDIT.replace("20", "30"))])
    holds(page.locator(".change"), "Kept work", "limit = 30")


def test_a_commit_with_no_diff_still_lists_its_files(page, worked):
    post_step(worked, "land", "landed", note=FIRST, files=listed([diff_of("total.py", EDIT)]))
    worked.act("ann", "/threads/1/done", commit=FIRST, managed=True)
    visit(page, worked, TASK)
    expect(page.locator(".file")).to_have_text(["total.py +1 −1"])
    expect(button(page, "Unfold all")).to_have_count(0)


# The plan's page


def test_the_keyboard_leads_through_the_tasks_in_the_order_in_which_they_landed(page, billing):
    order = ["schema", "money", "plans", "hooks", "yearly", "invoice", "retry", "csv"]
    visit(page, billing, PLAN)
    expect(link(page, "Read the 8 tasks that landed")).to_be_visible()
    for place, key in enumerate(order, 1):
        page.keyboard.press("n")
        holds(page.locator(".tour").first, f"{place} of 8 landed")
        holds(page.locator(".files"), f"billing/{key}.py")
        if place == 1:
            page.keyboard.press("u")
        expect(page.locator(".hunks")).to_have_count(2)
    page.keyboard.press("p")
    holds(page.locator(".tour").first, "7 of 8 landed")
    page.get_by_label("What is wrong").press_sequentially("unpin")
    holds(page.locator(".command", has_text="redo"), "unpin")
    holds(page.locator(".tour").first, "7 of 8 landed")
    link(page, "Next").last.click()
    link(page, "Back to the plan").last.click()
    expect(page.locator("h1")).to_have_text("TASKS.md")


def test_the_plan_shows_its_branch_its_cold_check_and_how_to_merge_it(page, worked):
    visit(page, worked, PLAN)
    branch = page.get_by_role("region", name="Branch")
    expect(branch).to_have_count(0)
    set_run(worked)
    holds(branch, "lattice/tasks", commit_of(0)[:10], "Not checked cold")
    set_run(worked, cold="failed", stopped="ended")
    holds(branch, "Failed cold", "not ready to merge")
    push = "git push origin 'a`b' && gh pr create --body-file <(lattice report) " + "W" * 90
    set_run(worked, cold="passed", commands=["git merge lattice/tasks", push], stopped="ended")
    holds(branch, "Passed cold")
    assert copied(page, "command 1") == "git merge lattice/tasks"
    assert copied(page, "command 2") == push
    page.set_viewport_size(PHONE)
    assert overflow(page) == 0


def test_a_run_that_stopped_at_its_budget_says_so(page, worked):
    worked.act("ann", "/threads/1/unclaim", wants_role="builder", managed=True)
    worked.act("ann", "/agents/status", status="stopped")
    set_run(worked, stopped="budget")
    visit(page, worked, PLAN)
    holds(page.locator(".progress"), "2 stopped by the budget")
    expect(page.locator(".attention li > .tag")).to_have_text(["Budget spent"])
    expect(page.locator("main")).not_to_contain_text("No live agent")


def test_the_plans_cost_includes_tasks_that_were_reworded_or_removed(page, worked):
    land(worked, FIRST, [diff_of("total.py", EDIT)])
    worked.act("ann", "/next", managed=True)
    worked.act("ann", "/threads/2/steps", kind="build", outcome="failed", dollars=2)
    worked.act("ann", "/threads/2/unclaim", wants_role="builder", managed=True)
    reworded = {"key": "Uno", "title": "Uno", "wants_role": "builder"}
    worked.act("lead", "/plans", plan="TASKS.md", tasks=[reworded], managed=True)
    visit(page, worked, PLAN)
    holds(page.locator(".progress"), "$3.00")


def test_a_runs_own_tasks_are_not_said_to_have_left_the_plan(page, worked):
    for kind, value in (("merges", FIRST), ("carries", SECOND), ("mends", "cold")):
        worked.post("lead", kind, "builder", plan="TASKS.md", **{kind: value})
    visit(page, worked, PLAN)
    expect(page.locator(".tasks .tag")).to_have_text(["merge", "carried over", "mends the check"])


def test_a_task_behind_paths_that_a_stuck_task_holds_is_stuck(page, stage):
    stage.act("ann", "/threads/1/unclaim", wants_role="designer", keep_paths=True)
    stage.post("bob", "Same paths", "builder", paths=["src/pager/page.py"])
    visit(page, stage)
    holds(column(page, "Ready").locator(".card", has_text="Same paths"), "Stuck")


# A task's story


@pytest.fixture
def redone(worked):
    """The first task has landed with a change to an old test, and has been sent back."""
    land(worked, FIRST, [diff_of("tests/test_old.py", EDIT)], old_tests=["tests/test_old.py"])
    worked.set_clock(0.1)
    worked.act("lead", "/threads/1/redo", body="It is **too slow**.")
    worked.set_clock(0.2)
    return worked


def test_after_a_redo_a_task_has_both_commits_and_still_warns_of_old_tests(page, redone):
    take_again(redone)
    land(redone, SECOND, [diff_of("total.py", EDIT)])
    visit(page, redone, PLAN)
    holds(lane(page, "One"), "old tests", "+2 −2")
    link(page.locator(".timeline"), "One").click()
    expect(page.locator(".change h2")).to_have_text([f"Commit {c[:10]}" for c in (FIRST, SECOND)])
    expect(page.locator(".file")).to_have_text(
        ["tests/test_old.py old test +1 −1", "total.py +1 −1"]
    )
    expect(fact(page, "Landed as").locator("code")).to_have_text([FIRST[:10], SECOND[:10]])
    holds(page.locator(".outcome > header"), "old tests", "2 files +2 −2")


def test_a_cancelled_redo_leaves_the_task_done(page, redone):
    visit(page, redone, TASK)
    button(page, "Close thread #1").click()
    holds(page.locator("dialog"), "will not be redone")
    page.locator("dialog .primary").click()
    expect(page.locator("h1 + .row > .tag").first).to_have_text("Done")
    expect(page.locator(".change h2")).to_have_text([f"Commit {FIRST[:10]}"])


def test_a_redo_an_answer_and_an_accept_are_told_among_the_rounds(page, redone):
    for tick, (verb, words) in enumerate([("reply", {"body": "A cache."}), ("accept", {})], 1):
        take_again(redone)
        post_step(redone, "build", "ask", note="How?", files=listed([diff_of("total.py", EDIT)]))
        redone.act("ann", "/threads/1/ask", body="How?", managed=True)
        redone.set_clock(tick)
        redone.act("lead", f"/threads/1/{verb}", **words)
        redone.set_clock(tick + 0.1)
    take_again(redone)
    post_step(redone, "land", "landed", note=SECOND)
    visit(page, redone, TASK)
    expect(page.locator(".rounds > li")).to_contain_text(
        [
            "Round 1 Landed",
            "lead Asked for a redo",
            "Round 2 Asked",
            "lead Answered",
            "Round 3 Asked",
            "lead Accepted it as it was",
            "Round 3, continued Landed",
        ]
    )
    expect(page.locator(".remark blockquote")).to_have_text(["It is too slow.", "A cache."])


def test_a_checks_output_is_plain_and_whole_and_opens_at_its_end(page, worked):
    output = "#1 0x5d in main\n\n```\n" + "coverage\n" * 200 + "https://example.com 1 failed"
    note = "It failed in #1.\n\nIts output:\nis not parted here."
    post_step(worked, "check", "failed", note=note, output=f"\x1b[1;31m{output}\x1b[0m")
    body = f"It failed.\n~~~~~~\n{output}\n~~~~~~"
    worked.act("ann", "/threads/1/reply", body=body, summary="It failed.")
    visit(page, worked, TASK)
    page.get_by_text("Round 1").click()
    assert page.locator(".round .prose").text_content() == note
    expect(page.locator(".round a")).to_have_count(0)
    for block in (page.locator(".round pre"), page.locator(".transcript pre")):
        assert block.text_content() == output
        frame, text = block.bounding_box(), block.locator("code").bounding_box()
        assert text["y"] < frame["y"]
        assert text["y"] + text["height"] <= frame["y"] + frame["height"]


# Commands to copy


def test_a_reply_cannot_be_copied_without_an_answer_and_takes_any_words(page, worked, tmp_path):
    worked.act("ann", "/threads/1/ask", body="Which?", managed=True)
    visit(page, worked, PLAN)
    page.evaluate("() => { navigator.clipboard.writeText = async () => window.wasCopied = true; }")
    button(page, "Copy reply 1").click()
    expect(page.get_by_label("Your answer")).to_be_focused()
    assert not page.evaluate("window.wasCopied")
    expect(page.locator("main")).not_to_contain_text("YOUR ANSWER")

    page.reload()
    answers = ["Don't refund it", 'It\'s "blue", $5 & `id`! \\', "--help"]
    commands = [copied(page, "reply 1", answer) for answer in answers]
    shell("\n".join(commands), tmp_path)
    assert [m["body"] for m in worked.call("GET /threads/1")["messages"][-3:]] == answers
