"""The console of a real `lattice run`: while it works, after its exit, and after it is killed."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect

from harness import eventually

from .browsing import (
    NO_SERVER,
    bars,
    column,
    environment_at,
    fact,
    holds,
    lane,
    link,
    row,
    shell,
)
from .stage import scratch_program

LINK = re.compile(r"(http://\S+token=(\S+))\s")
GREETER = """
case $LATTICE_THREAD:$(cat) in
  1:*"In French, for \\$5."*) echo Bonjour > greeting ;;
  1:*) printf 'In which language?\\nVERDICT: ask\\n' ;;
  *) echo 1.0 > version ;;
esac
"""
PLAN = "- [ ] Hooks\n- [ ] Cents\n- [ ] Index\n- [ ] Mail\n  after: Hooks, Cents, Index\n"
# Its agents know the tasks by number, and leave marks in ~/marks.
BUILDER = """
first() { mkdir ~/marks/built-$LATTICE_THREAD 2>/dev/null; }
case $LATTICE_THREAD in
  1) if first; then touch broken; else rm broken; fi; seq 3 > hooks ;;
  2) rm floats; touch cents; echo 'test -f cents' > tests/test_money.sh ;;
  3) printf 'It is there already.\\nVERDICT: unchanged\\n'; exit ;;
  4) echo "Claude AI usage limit reached|$(($(date +%s) + 3600))"; exit 1 ;;
esac
echo '{"type": "result", "subtype": "success", "result": "VERDICT: done", "total_cost_usd": 0.25}'
"""
REVIEWER = """
if [ $LATTICE_THREAD = 2 ] && mkdir ~/marks/reviewed; then echo Hm.; else echo VERDICT: approve; fi
"""
CHECK = """
if [ -f broken ]; then
  printf '\\033[31mFAILED\\033[0m test_replay\\n#1 in main\\n'
  seq -f 'coverage of module %g' 2000; exit 1
fi
sh tests/test_money.sh
"""
RECORD_THE_HEADER = """() => {
    const link = document.querySelector("#link");
    window.said = [];
    new MutationObserver(() => said.push(link.textContent))
        .observe(link, {subtree: true, childList: true, characterData: true});
}"""


@pytest.fixture
def lattice(tmp_path):
    """Starts a command in a new repository of these files. The process has printed its `link`."""
    project = tmp_path / "a project"

    def start(*words, files=None):
        if files:
            for name, text in files.items():
                (project / name).parent.mkdir(parents=True, exist_ok=True)
                (project / name).write_text(text)
            git = "git -c user.name=Checks -c user.email=checks@example.invalid"
            shell(f"cd 'a project'; git init -q; git add .; {git} commit -qm Start", tmp_path)
        command = [sys.executable, Path(scratch_program().name, "lattice.py"), *words]
        output = tmp_path / f"{words[0]}.out"
        with open(output, "wb") as out:
            process = subprocess.Popen(
                command, cwd=project, env=environment_at(tmp_path), stdout=out, stderr=out
            )
        stack.callback(lambda: print(output.read_text()))  # shown if the test fails
        stack.callback(process.wait)
        stack.callback(process.terminate)
        eventually(lambda: LINK.search(output.read_text()) or process.poll() is not None, 120)
        process.link, process.token = LINK.search(output.read_text()).groups()
        return process

    with ExitStack() as stack:
        yield start


def test_a_hidden_tab_ends_on_the_final_state_of_a_run_and_stays_usable(firefox, lattice, tmp_path):
    plan = {"TASKS.md": "- [ ] Greet the user\n- [ ] Add a version\n"}
    flags = ["--wait", "--check", "true", "--reviewer", "echo VERDICT: approve"]
    run = lattice("run", "TASKS.md", *flags, "--", "sh", "-c", GREETER, files=plan)
    tab = firefox.open_tab(run.link)
    firefox.wait_for(".attention", "In which language?")
    firefox.wait_for(".progress", "1 of 2 done")
    firefox.type(".typed input", "In French, for $5.")
    answer = firefox.evaluate("$('.typed code').textContent")
    firefox.open_tab("about:blank")
    firefox.go_to_tab(tab, shows_it=False)
    eventually(lambda: firefox.evaluate("document.hidden"))

    shell(answer, tmp_path)  # outside the project
    assert run.wait(120) == 0
    firefox.wait_for("#link", "Ended")
    firefox.wait_for(".progress", "2 of 2 done")
    assert firefox.evaluate("[document.hidden, document.title]") == [True, "TASKS.md · Lattice"]

    firefox.go_to_tab(tab, shows_it=True)
    firefox.click("[data-key=task-1] .name")
    firefox.wait_for(".transcript", "In French, for $5.")
    firefox.wait_for(".remark", "In French, for $5.")
    firefox.click(".file summary")
    firefox.wait_for(".hunks ins", "Bonjour")
    firefox.wait_for(".round:first-child summary", "Round 1 Asked In which language?")
    firefox.wait_for(".round:last-child summary", "Round 2 Landed")
    firefox.wait_for("#trouble", "when the server stopped")
    landed = firefox.evaluate("$('dd[data-key=\"Landed as\"] code').title")
    shell(f"test $(git -C 'a project' rev-parse lattice/tasks) = {landed}", tmp_path)
    show = firefox.evaluate("$('[data-key^=command-show] code').textContent")
    shell(f"{show} > shown; grep +Bonjour shown", tmp_path)
    firefox.click("#views a")
    firefox.wait_for(".branch", landed[:10])
    merge = firefox.evaluate("$('.branch .command code').textContent")
    shell(f"cd 'a project'; {merge}; grep Bonjour greeting", tmp_path)
    logs = [file.read_text() for file in (tmp_path / "a project").rglob("*.log")]
    assert logs and run.token not in firefox.evaluate("location.href") + "".join(logs)


def test_a_troubled_run_is_told_as_it_was_and_ends_with_the_terminals_counts(
    page, allowed, lattice, tmp_path
):
    allowed.append(NO_SERVER)
    files = {
        "TASKS.md": PLAN,
        "floats": "",
        "tests/test_money.sh": "test -f floats\n",
        "check.sh": CHECK,
        "builder.sh": BUILDER,
        "reviewer.sh": REVIEWER,
    }
    agents = ["--agent", "ada=sh builder.sh", "--reviewer", "sh reviewer.sh"]
    (tmp_path / "marks").mkdir()
    flags = ["--check", "sh check.sh", "--writable", tmp_path / "marks"]
    run = lattice("run", "TASKS.md", *flags, *agents, files=files)
    page.goto(run.link)
    expect(page.locator(".attention")).to_contain_text("ada rests until", timeout=180_000)
    holds(page.locator(".progress"), "3 of 4 done", "1 waiting for an agent", "$0.75")
    holds(lane(page, "Mail"), "agent rests")
    holds(lane(page, "Hooks"), "2 rounds", "+3 −0", "$0.50")
    holds(lane(page, "Cents"), "old tests")
    assert any(bar.startswith("sh: no verdict") for bar in bars(lane(page, "Cents")))
    holds(lane(page, "Index"), "no change")
    link(page, "Had trouble 2").click()
    expect(page.locator(".name")).to_have_text(["Hooks", "Cents"])

    link(page.locator(".timeline"), "Hooks").click()
    expect(fact(page, "Built by")).to_have_text("ada")
    page.get_by_text("Round 1").click()
    for output in (page.locator(".round pre"), page.locator(".transcript pre")):
        text = output.text_content()
        assert text.startswith("FAILED test_replay\n#1 in main\n") and text.endswith("module 2000")
        assert output.bounding_box()["height"] < page.viewport_size["height"]

    run.terminate()
    expect(page.locator("#link")).to_have_text("Ended")
    page.goto(run.link.partition("#")[0] + "#/threads/2?files=open")  # It was never opened before.
    holds(page.locator(".file").first, "tests/test_money.sh old test")
    expect(page.locator(".file").first.locator("del, ins")).to_have_text(
        ["test -f floats", "test -f cents"]
    )
    link(page, "Agents").click()
    holds(row(page, "tasks-builder-1"), "Stopped")
    page.locator("#views a").first.click()
    holds(page.locator(".progress"), "3 of 4 done")
    assert "3 of 4 done; $0.75" in (tmp_path / "run.out").read_text()


def test_a_killed_run_is_out_of_date_and_then_has_nothing_in_progress(page, allowed, lattice):
    allowed.append(NO_SERVER)
    call = {"type": "tool_use", "name": "Edit", "input": {"file_path": "slow.py"}}
    event = json.dumps({"type": "assistant", "message": {"content": [call]}})
    agent = ["sh", "-c", f"echo '{event}'; sleep 600"]
    run = lattice("run", "TASKS.md", "--", *agent, files={"TASKS.md": "- [ ] Slow\n"})
    page.goto(run.link)
    holds(lane(page, "Slow").locator(".activity"), "Edit slow.py")
    run.kill()
    holds(page.locator("header#top"), "Out of date", "console starts it again")
    assert "plan=TASKS.md" in lattice("console").link
    expect(page.locator("#link")).to_have_text("Connected")
    holds(page.locator(".progress"), "1 held but silent")
    holds(column(page, "In progress"), "Silent holder")
    expect(page.locator(".activity")).to_have_count(0)
    link(page, "Agents").click()
    holds(row(page, "Slow"), "Stopped")


def test_a_run_goes_on_when_the_console_whose_server_it_uses_is_stopped(page, allowed, lattice):
    allowed.append(NO_SERVER)
    words = ["run", "TASKS.md", "--", "sh", "-c", "sleep 600"]
    first = lattice(*words, files={"TASKS.md": "- [ ] Slow\n"})
    first.terminate()
    first.wait()
    console = lattice("console")
    run = lattice(*words)
    page.goto(run.link)
    holds(page.locator(".progress"), "1 in progress")
    page.evaluate(RECORD_THE_HEADER)
    console.terminate()
    console.wait()
    eventually(lambda: "Out of date" in page.evaluate("said.join()"))
    expect(page.locator("#link")).to_have_text("Connected")
    holds(page.locator(".progress"), "1 in progress")
    assert "Ended" not in page.evaluate("said")
    assert run.poll() is None
