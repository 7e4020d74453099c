"""What a release's `run` left behind: today's finishes it, and builds nothing twice."""

from __future__ import annotations

import json
import shlex
import signal

import pytest

from checks.releases.programs import git, new_checkout
from harness import eventually
from releases import RELEASES


def releases_with(has_it):
    chosen = [release for release in RELEASES if has_it(release.format)]
    return pytest.mark.parametrize("release", chosen, indirect=True, ids=lambda each: each.commit)


with_a_run = releases_with(lambda format: format >= 2)
with_worktrees = releases_with(lambda format: format == 2)
with_slots = releases_with(lambda format: format >= 3)


@pytest.fixture
def checkout(tmp_path):
    checkout = new_checkout(tmp_path / "checkout")
    git(checkout, "config", "user.name", "Pat")
    git(checkout, "config", "user.email", "pat@example.invalid")
    return checkout


@pytest.fixture
def marks(tmp_path):
    """A temporary folder, in which scripts leave word for each other and for the test."""
    (tmp_path / "marks").mkdir()
    return tmp_path / "marks"


@pytest.fixture
def script(marks):
    def script(name, text):
        """The words that run this script, whose $1 is the folder of marks."""
        (marks / name).write_text(text)
        return ["sh", str(marks / name), str(marks)]

    return script


@pytest.fixture
def typed(checkout):
    def typed(program, *words, code=0):
        ran = program.run(words, checkout)
        assert ran.returncode == code, ran.stdout + ran.stderr
        return ran.stdout

    return typed


def commit_plan(checkout, plan):
    (checkout / "TASKS.md").write_text(plan)
    git(checkout, "add", ".")
    git(checkout, "commit", "-qm", "Start")


def landed_lines(checkout, path):
    return git(checkout, "show", f"lattice/tasks:{path}").split()


def landed_subjects(checkout):
    return git(checkout, "log", "--format=%s", "HEAD..lattice/tasks").splitlines()


def sorted_lines(path):
    return sorted(path.read_text().splitlines())


def assert_tidy(checkout):
    assert len(git(checkout, "worktree", "list").splitlines()) == 1
    assert not list(checkout.glob(".lattice/worktrees/*"))
    assert not list(checkout.parent.glob("home/**/slots/*"))
    assert git(checkout, "for-each-ref", "refs/lattice") == ""
    assert git(checkout, "status", "--porcelain") == ""


# A run of format 2, which gave each task a git worktree

PLAN = """\
- [ ] Landed
- [ ] Asked
- [ ] Handed on
- [ ] Killed
- [ ] Not begun
  after: Killed
"""
# While $1/stall exists, these leave the plan half done.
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


@with_worktrees
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["killed", "interrupted"])
def test_a_half_done_run_is_finished(released, today, checkout, typed, marks, script, stop):
    commit_plan(checkout, PLAN)
    (marks / "stall").touch()
    words = ["run", "TASKS.md", "--check", "test ! -s src/a.py"]
    words += ["--reviewer", shlex.join(script("reviewer", REVIEWER))]
    words += ["--", *script("builder", BUILDER)]

    def is_half_done():
        if not all((marks / mark).exists() for mark in ("building", "reviewing")):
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
    (marks / "stall").unlink()
    (marks / "runs").unlink()

    typed(today, "reply", "2", "Spaces, please.")
    assert "5 of 5 done" in typed(today, *words)
    subjects = sorted(landed_subjects(checkout))
    assert subjects == ["Asked", "Handed on", "Killed", "Landed", "Not begun"]
    git(checkout, "merge-base", "--is-ancestor", landed, "lattice/tasks")
    work = [landed_lines(checkout, f"task-{number}") for number in range(1, 6)]
    both = ["begun", "finished"]
    assert work == [["begun"], both, ["begun"], both, ["finished"]]
    assert sorted_lines(marks / "runs") == ["build 2", "build 4", "build 5"]
    assert "Spaces, please." in (marks / "briefing-2").read_text()
    assert_tidy(checkout)

    tip = git(checkout, "rev-parse", "lattice/tasks")
    git(checkout, "clean", "-xfd")
    assert "Spaces, please." in typed(today, "get", "2")
    typed(today, "run")
    assert git(checkout, "rev-parse", "lattice/tasks") == tip


# A run of format 3, whose slots were in the cache folder, killed with work in every phase

PHASED_PLAN = """\
- [ ] Landed
- [ ] Asked
- [ ] Killed
- [ ] Red
- [ ] Conflicted
- [ ] Built
- [ ] Handed on
- [ ] Approved
- [ ] Reworded
  Use the first wording.
  after: Killed
"""
# While $1/stall exists, these bring each task as far as its title says, and wait there. The first
# lands only once the fifth has begun and the eighth is in review, so that the fifth conflicts and
# the eighth needs another check.
WAITS = """
marks=$1
await() { until [ -e "$marks/$1" ]; do sleep 0.1; done; }
stall() { touch "$marks/stalled-$1"; exec sleep 300; }
"""
PHASED_BUILDER = """
task=$LATTICE_THREAD
cat > "$1/briefing-$task"
echo "build $task" >> "$1/runs"
if [ ! -e "$1/stall" ]; then
  echo finished >> "task-$task"
  [ "$task" = 4 ] && rm red
  [ "$task" = 5 ] && sed -i '/^[<=>]\\{7\\}/d' shared
  echo "Finished $task."
  exit
fi
[ -e "task-$task" ] && echo again >> "task-$task" && stall "$task"
echo begun > "task-$task"
case $task in
  1) await began-5; await reviewing-8; echo first > shared ;;
  2) printf 'Tabs or spaces?\\nVERDICT: ask\\n'; exit ;;
  3) echo edited >> src/a.py; rm src/old.py; stall 3 ;;
  4) touch red ;;
  5) touch "$1/began-5"; await landed; echo fifth > shared ;;
esac
echo "Built $task."
"""
PHASED_REVIEWER = """
cat > /dev/null
echo "review $LATTICE_THREAD" >> "$1/reviews"
[ -e "$1/stall" ] && case $LATTICE_THREAD in
  7) stall 7 ;;
  8) touch "$1/reviewing-8"; await landed ;;
esac
echo "VERDICT: approve"
"""
PHASED_CHECK = """
grep -q purpose src/*.py && exit 1
[ -e red ] && printf 'found a red file\\n\\nin one test\\nof one\\nso\\n1 failed\\n' && exit 1
if [ -e "$1/stall" ]; then
  [ -e task-6 ] && stall 6
  [ -e task-8 ] && [ -e "$1/landed" ] && stall 8
fi
exit 0
"""


def kept_phases(checkout):
    kept = git(checkout, "for-each-ref", "--format=%(contents:body)", "refs/lattice")
    return {json.loads(line)["phase"] for line in kept.splitlines() if line}


@pytest.fixture
def half_done(released, checkout, typed, marks, script):
    (checkout / "src/old.py").touch()
    commit_plan(checkout, PHASED_PLAN)
    (marks / "stall").touch()
    words = ["run", "TASKS.md", "--workers", "6", "--parallel-checks", "3"]
    words += ["--check", shlex.join(script("check", WAITS + PHASED_CHECK))]
    words += ["--reviewer", shlex.join(script("reviewer", WAITS + PHASED_REVIEWER))]
    words += ["--", *script("builder", WAITS + PHASED_BUILDER)]

    def state_of(task):
        return json.loads(typed(released, "get", task, "--json"))["thread"]["state"]

    with released.start(words, checkout) as run:
        try:
            eventually((marks / "reviewing-8").exists, 180)
            eventually(lambda: state_of("1") == "done", 180)
            (marks / "landed").touch()
            eventually(lambda: len(list(marks.glob("stalled-*"))) == 6, 180)
            eventually(lambda: state_of("2") == "asking", 180)
            (checkout / "TASKS.md").write_text(PHASED_PLAN.replace("first", "second"))
            typed(released, "plan", "TASKS.md", "--role", "builder")
        finally:
            run.kill()
    git(checkout, "commit", "-qam", "Reword a task")
    assert list(checkout.parent.glob("home/.cache/lattice/slots/*/*/task-3"))
    phases = {"started", "conflicted", "built", "handed on", "approved", "returned"}
    assert kept_phases(checkout) == phases
    for name in ("stall", "runs", "reviews"):
        (marks / name).unlink()


@with_slots
def test_work_in_every_phase_is_finished(half_done, today, checkout, typed, marks):
    landed = git(checkout, "rev-parse", "lattice/tasks").strip()
    assert "Tabs or spaces?" in typed(today, "board")
    typed(today, "reply", "2", "Spaces, please.")

    assert "9 of 9 done" in typed(today, "run")

    assert sorted_lines(marks / "runs") == [f"build {task}" for task in (2, 3, 4, 5, 9)]
    assert sorted_lines(marks / "reviews") == [f"review {task}" for task in (2, 3, 4, 5, 6, 7, 9)]
    git(checkout, "merge-base", "--is-ancestor", landed, "lattice/tasks")
    subjects = [subject for subject in landed_subjects(checkout) if not subject.startswith("Merge")]
    titles = [line[6:] for line in PHASED_PLAN.splitlines() if line.startswith("- [ ] ")]
    assert sorted(subjects) == sorted(titles)
    assert {task: landed_lines(checkout, f"task-{task}") for task in range(1, 10)} == {
        1: ["begun"],
        2: ["begun", "finished"],
        3: ["begun", "finished"],
        4: ["begun", "again", "finished"],
        5: ["begun", "again", "finished"],
        6: ["begun"],
        7: ["begun"],
        8: ["begun"],
        9: ["finished"],
    }
    assert landed_lines(checkout, "shared") == ["first", "fifth"]
    assert landed_lines(checkout, "src/a.py") == ["edited"]
    assert git(checkout, "ls-tree", "lattice/tasks", "src/old.py") == ""
    assert "Built 6." in git(checkout, "log", "lattice/tasks", "--", "task-6")
    assert_tidy(checkout)

    assert "Spaces, please." in (marks / "briefing-2").read_text()
    assert (marks / "briefing-4").read_text().count("found a red file") == 1
    assert (marks / "briefing-9").read_text().count("Use the second wording.") == 1
    assert "first wording" not in (marks / "briefing-9").read_text()
    assert "found a red file" in typed(today, "get", "4")

    clone = checkout.with_name("clone")
    git(checkout, "clone", "-q", ".", str(clone))
    again = today.run(["run", "TASKS.md", "--", "sh", "-c", "exit 1"], clone)
    assert "9 of 9 done" in again.stdout, again.stdout + again.stderr


# Any release's run

# Until $1/answered exists, task 2 meets task 1 in a conflict and asks, and task 3 is red.
CLASHING_BUILDER = """
cat > /dev/null
has_landed() { git --git-dir "$1/../checkout/.git" cat-file -e lattice/tasks:shared; }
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
  until [ "$LATTICE_THREAD" = 1 ] || has_landed "$1"; do sleep 0.1; done
  echo "$LATTICE_THREAD" > shared
fi
"""


@with_a_run
def test_a_conflict_and_a_parked_task_go_on_from_their_work(
    released, today, checkout, typed, marks, script
):
    commit_plan(checkout, "- [ ] First\n- [ ] Second\n- [ ] Red\n")
    words = ["run", "TASKS.md", "--check", "test ! -e red && test ! -s src/a.py"]
    words += ["--", *script("builder", CLASHING_BUILDER)]
    assert "Keep both?" in typed(released, *words, code=6)

    (marks / "answered").touch()
    typed(today, "reply", "2", "Yes.")
    assert "3 of 3 done" in typed(today, *words)
    assert landed_lines(checkout, "shared") == ["1", "2"]
    assert landed_lines(checkout, "tries") == ["tried"] * 3


@with_a_run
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
    (subject,) = landed_subjects(checkout)
    assert "Sent back" in subject
    assert landed_lines(checkout, "task-2") == ["built"] * 2
