"""What a release's `run` left behind: today's finishes it, and builds nothing twice."""

from __future__ import annotations

import json
import shlex
import signal

import pytest

from checks.releases.programs import git, new_checkout
from harness import eventually
from releases import RELEASES

pytestmark = pytest.mark.parametrize(
    "release",
    [each for each in RELEASES if each.format >= 2],
    indirect=True,
    ids=lambda release: release.commit,
)

PLAN = """\
- [ ] Landed
- [ ] Asked
- [ ] Handed on
- [ ] Killed
- [ ] Not begun
  after: Killed
"""
# Each notes its runs in the folder $1. While $1/stall exists, they leave the plan half done.
BUILDER = """
cat > "$1/briefing-$LATTICE_THREAD"
echo "build $LATTICE_THREAD" >> "$1/runs"
if [ -e "$1/stall" ]; then
  echo begun >> "task-$LATTICE_THREAD"
  [ "$LATTICE_THREAD" = 2 ] && echo "Tabs or spaces?" && echo "VERDICT: ask" && exit
  [ "$LATTICE_THREAD" = 4 ] && touch "$1/building" && exec sleep 120
else
  echo finished >> "task-$LATTICE_THREAD"
fi
echo Built.
"""
REVIEWER = """
cat > /dev/null
[ -e "$1/stall" ] && [ "$LATTICE_THREAD" = 3 ] && touch "$1/reviewing" && exec sleep 120
echo "VERDICT: approve"
"""


# Until $1/answered exists, task 2 meets task 1 in a conflict and asks, and task 3 is red.
CLASHING_BUILDER = """
cat > /dev/null
if [ -e "$1/answered" ]; then
  sed -i '/^[<=>]\\{7\\}/d' shared
  rm -f red
elif grep -qs '<<<<<<<' shared; then
  echo "Keep both?" && echo "VERDICT: ask"
elif [ "$LATTICE_THREAD" = 3 ]; then
  echo tried | tee -a red >> tries
else
  touch "$1/began-$LATTICE_THREAD"
  until [ -e "$1/began-2" ]; do sleep 0.1; done
  until [ "$LATTICE_THREAD" = 1 ] || git cat-file -e lattice/tasks:shared; do sleep 0.1; done
  echo "$LATTICE_THREAD" > shared
fi
"""


@pytest.fixture
def checkout(tmp_path):
    checkout = new_checkout(tmp_path / "checkout")
    git(checkout, "config", "user.name", "Pat")
    git(checkout, "config", "user.email", "pat@example.invalid")
    return checkout


def commit_plan(checkout, plan):
    (checkout / "TASKS.md").write_text(plan)
    git(checkout, "add", ".")
    git(checkout, "commit", "-qm", "Start")


@pytest.fixture
def typed(checkout):
    def typed(program, *words, code=0):
        ran = program.run(words, checkout)
        assert ran.returncode == code, ran.stdout + ran.stderr
        return ran.stdout

    return typed


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["killed", "interrupted"])
def test_a_half_done_run_is_finished(released, today, checkout, typed, tmp_path, stop):
    commit_plan(checkout, PLAN)
    for name, script in (("builder", BUILDER), ("reviewer", REVIEWER), ("stall", "")):
        (tmp_path / name).write_text(script)
    reviewer = shlex.join(["sh", str(tmp_path / "reviewer"), str(tmp_path)])
    words = ["run", "TASKS.md", "--check", "test -e TASKS.md", "--reviewer", reviewer, "--"]
    words += ["sh", str(tmp_path / "builder"), str(tmp_path)]

    def is_half_done():
        if not all((tmp_path / mark).exists() for mark in ("building", "reviewing")):
            return False
        threads = json.loads(typed(released, "list", "--status", "all", "--json"))["threads"]
        return [t["state"] for t in threads[::-1]] == ["done", "asking", "held", "held", "blocked"]

    with released.start(words, checkout) as run:
        try:
            eventually(is_half_done, 180)
            assert "Tabs or spaces?" in typed(today, "get", "2")  # which must leave it undisturbed
        finally:
            run.send_signal(stop)
    landed = git(checkout, "rev-parse", "lattice/tasks").strip()
    assert git(checkout, "for-each-ref", "refs/lattice")
    assert stop == signal.SIGINT or list(checkout.glob(".lattice/worktrees/*/task-4"))
    (tmp_path / "stall").unlink(), (tmp_path / "runs").unlink()

    typed(today, "reply", "2", "Spaces, please.")
    assert "5 of 5 done" in typed(today, *words)
    subjects = git(checkout, "log", "--format=%s", "lattice/tasks").splitlines()
    assert sorted(subjects) == ["Asked", "Handed on", "Killed", "Landed", "Not begun", "Start"]
    git(checkout, "merge-base", "--is-ancestor", landed, "lattice/tasks")
    work = [git(checkout, "show", f"lattice/tasks:task-{n}").split() for n in range(1, 6)]
    both = ["begun", "finished"]
    assert work == [["begun"], both, ["begun"], both, ["finished"]]
    assert sorted((tmp_path / "runs").read_text().splitlines()) == ["build 2", "build 4", "build 5"]
    assert "Spaces, please." in (tmp_path / "briefing-2").read_text()
    assert len(git(checkout, "worktree", "list").splitlines()) == 1
    assert not list(checkout.glob(".lattice/worktrees/*"))
    assert "refs/lattice/" not in git(checkout, "for-each-ref", "--format=%(refname)")
    assert git(checkout, "status", "--porcelain") == ""

    tip = git(checkout, "rev-parse", "lattice/tasks")
    git(checkout, "clean", "-xfd")
    assert "Spaces, please." in typed(today, "get", "2")
    typed(today, "run")
    assert git(checkout, "rev-parse", "lattice/tasks") == tip


def test_a_conflict_and_a_parked_task_go_on_from_their_work(
    released, today, checkout, typed, tmp_path
):
    commit_plan(checkout, "- [ ] First\n- [ ] Second\n- [ ] Red\n")
    (tmp_path / "builder").write_text(CLASHING_BUILDER)
    words = [
        "run",
        "TASKS.md",
        "--check",
        "test ! -e red",
        "--",
        "sh",
        str(tmp_path / "builder"),
        str(tmp_path),
    ]
    assert "Keep both?" in typed(released, *words, code=6)

    (tmp_path / "answered").touch()
    typed(today, "reply", "2", "Yes.")
    assert "3 of 3 done" in typed(today, *words)
    assert git(checkout, "show", "lattice/tasks:shared").split() == ["1", "2"]
    assert git(checkout, "show", "lattice/tasks:tries").split() == ["tried"] * 3


def test_landed_work_stays_done_after_a_squash_and_can_be_sent_back(
    released, today, checkout, typed
):
    commit_plan(checkout, "- [ ] Kept\n- [ ] Sent back\n")
    words = ["run", "TASKS.md", "--", "sh", "-c", "echo built >> task-$LATTICE_THREAD"]
    typed(released, *words)
    git(checkout, "merge", "--squash", "lattice/tasks")
    git(checkout, "commit", "-qm", "Squash")
    git(checkout, "branch", "-D", "lattice/tasks")

    assert "+built" in typed(today, "show", "2")
    typed(today, "redo", "2", "Once more.")
    assert "2 of 2 done" in typed(today, *words)
    assert git(checkout, "log", "--format=%s", "HEAD..lattice/tasks") == "Sent back\n"
    assert git(checkout, "show", "lattice/tasks:task-2").split() == ["built"] * 2
