"""The console of a real `lattice run`, from its first question to after its exit."""

from __future__ import annotations

import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import eventually

from .browsing import environment_at, shell
from .stage import Stage, scratch_program

AGENT = """
briefing=$(cat)
case $briefing in
  *"In French, for \\$5."*) echo Bonjour > greeting ;;
  *"Greet the user"*) printf 'In which language?\\nVERDICT: ask\\n' ;;
  *) echo 1.0 > version ;;
esac
"""


@pytest.fixture
def run(tmp_path):
    """A run that lands one task, and waits for an answer about another. It has printed `link`."""
    project, output = tmp_path / "a project", tmp_path / "output"
    project.mkdir()
    (project / "TASKS.md").write_text("- [ ] Greet the user\n- [ ] Add a version\n")
    git = "git -c user.name=Checks -c user.email=checks@example.invalid"
    shell(f"cd 'a project'; git init -q; git add TASKS.md; {git} commit -qm Start", tmp_path)
    program = Path(scratch_program().name, "lattice.py")
    flags = ["--wait", "--check", "true", "--reviewer", "echo VERDICT: approve"]
    with open(output, "wb") as out:
        run = subprocess.Popen(
            [sys.executable, program, "run", "TASKS.md", *flags, "--", "sh", "-c", AGENT],
            cwd=project,
            env=environment_at(tmp_path),
            stdout=out,
            stderr=out,
        )
    try:
        printed = eventually(
            lambda: re.search(r"(http://\S+token=(\S+))\s", output.read_text()), 120
        )
        run.link, run.token = printed.groups()
        yield run
    finally:
        run.terminate()
        run.wait()
        print(output.read_text())  # shown if the test fails


def test_a_hidden_tab_ends_on_the_final_state_of_a_run_and_stays_usable(firefox, run, tmp_path):
    tab = firefox.open_tab(run.link)
    firefox.wait_for(".attention", "In which language?")
    firefox.wait_for(".progress", "1 of 2 done")
    answer = firefox.evaluate("$('.command code').textContent")
    firefox.open_tab("about:blank")
    firefox.go_to_tab(tab, shows_it=False)
    eventually(lambda: firefox.evaluate("document.hidden"))

    shell(answer.replace("YOUR ANSWER", "In French, for $5."), tmp_path)  # outside the project
    assert run.wait(120) == 0
    firefox.wait_for("#link", "Ended")
    firefox.wait_for(".progress", "2 of 2 done")
    assert firefox.evaluate("[document.hidden, document.title]") == [True, "TASKS.md · Lattice"]

    firefox.go_to_tab(tab, shows_it=True)
    firefox.click("[data-key=task-1] .name")
    firefox.wait_for(".transcript", "In French, for $5.")
    firefox.wait_for(".files", "greeting+1 −0")
    firefox.wait_for(".round:first-child summary", "Round 1 Asked In which language?")
    firefox.wait_for(".round:last-child summary", "Round 2 Landed")
    firefox.wait_for("#trouble", "when the server stopped")
    landed = firefox.evaluate("$('dd[data-key=\"Landed as\"] code').title")
    shell(f"test $(git -C 'a project' rev-parse lattice/tasks) = {landed}", tmp_path)
    show = firefox.evaluate("$('[data-key=command-show] code').textContent")
    shell(f"{show} > shown; grep +Bonjour shown", tmp_path)
    firefox.click("#views a")
    firefox.wait_for(".progress", "2 of 2 done")
    logs = [file.read_text() for file in (tmp_path / "a project").rglob("*.log")]
    assert logs and run.token not in firefox.evaluate("location.href") + "".join(logs)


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
