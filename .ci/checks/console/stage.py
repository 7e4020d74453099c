"""Servers with the current admin.html and a clock that stands still, and work to play on them."""

from __future__ import annotations

import functools
import heapq
import itertools
import py_compile
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from embed import embedded
from harness import PROGRAM, ROOT, Lattice

# Runs the lattice.py on PYTHONPATH, on a clock that shows the working folder's file `time`.
LAUNCHER = """
import pathlib, sys, lattice
seconds = lambda clock: int(pathlib.Path("time").read_text())
lattice.Clock.steady = seconds
lattice.Clock.now = lambda clock: seconds(clock) * 1000
sys.exit(lattice.main([]))
"""

TEAM = {
    "lead": ("planner", "Splitting the billing milestone"),
    "ada": ("backend", "Running the migration against a copy"),
    "linus": ("backend", "Reproducing the double charge"),
    "grace": ("frontend", "Wiring the table to the new endpoint"),
    "ken": ("frontend", None),
    "rex": ("reviewer", "Reading the webhook diff"),
    "margaret": ("qa", "Waiting for work"),
    "scribe": ("docs", None),
}
CHORES = ("Add tests for", "Tidy errors in", "Speed up", "Add metrics to", "Fix types in")
PARTS = ("the invoice list", "tax rounding", "the plan picker", "refunds", "usage reports")
PARTS_TOO = ("coupon checks", "receipt emails", "the seat counter", "trial expiry", "dunning")
FINDING = """Reproduced. Two deliveries of one event both pass the `seen()` check before either \
commits, so each makes a charge.

```python
def handle(event):
    if seen(event.id):      # both workers get False here
        return
    charge(event.invoice)
    mark_seen(event.id)
```

I'll insert the event id first, under a unique index, and charge only if that insert wins."""


@functools.cache
def scratch_program() -> tempfile.TemporaryDirectory[str]:
    """A folder with a copy of lattice.py that has the current admin.html."""
    folder = tempfile.TemporaryDirectory()
    source = embedded(PROGRAM.read_text("utf-8"), (ROOT / "admin.html").read_text("utf-8"))
    program = Path(folder.name, "lattice.py")
    program.write_text(source, "utf-8")
    py_compile.compile(str(program), doraise=True)  # once, and not at each server's start
    return folder


class Stage(Lattice):
    """A server that has the current admin.html, and a clock that moves only when it is set."""

    def __init__(self, folder: Path, **settings: str) -> None:
        command = (sys.executable, "-c", LAUNCHER)
        super().__init__(folder, command, PYTHONPATH=scratch_program().name, **settings)
        self.tokens: dict[str, str] = {}
        self.ids: dict[str, int] = {}  # of threads, by nickname
        self.began = time.time()
        folder.mkdir(parents=True, exist_ok=True)
        self.set_clock(0)

    def __enter__(self) -> Stage:
        self.start()
        return self

    def set_clock(self, minutes_from_start: float) -> None:
        (self.folder / "time.new").write_text(str(int(self.began) + int(minutes_from_start * 60)))
        (self.folder / "time.new").replace(self.folder / "time")

    def join(self, name: str, role: str | None = None) -> None:
        self.tokens[name] = self.register(name, role)

    def act(self, name: str, path: str, /, **fields: object) -> Any:
        return self.call(f"POST {path}", self.tokens[name], **fields)

    def post(self, name: str, title: str, role: str | None = None, /, **fields: object) -> int:
        fields = {"title": title, "body": "", "wants_role": role, **fields}
        return int(self.act(name, "/threads", **fields)["thread_id"])


# ---- A team that posts its work by hand ----------------------------------------------------------


def play_history(stage: Stage) -> None:
    """Most of a day of finished work."""
    dice = random.Random(4)
    titles = [" ".join(words) for words in itertools.product(CHORES, PARTS + PARTS_TOO)]
    dice.shuffle(titles)
    steps = []
    for title in titles:
        posted = dice.triangular(-1380, -150, -200)
        name = dice.choice(["ada", "linus", "grace", "ken", "margaret"])
        steps += [(posted, title, name), (posted + dice.uniform(10, 50), title, name)]
    threads: dict[str, int] = {}
    for minute, title, name in sorted(steps):
        stage.set_clock(minute)
        if title not in threads:
            threads[title] = stage.post("lead", title, TEAM[name][0])
            stage.act(name, f"/threads/{threads[title]}/claim")
        else:
            stage.act(name, f"/threads/{threads[title]}/done", body="Merged; the suite is green.")
    stage.act("lead", "/inbox", ack_through=10**6)


def play_busy_team(stage: Stage) -> dict[str, int]:
    """A team at work, with one of each kind of trouble. Returns the threads by nickname."""
    stage.set_clock(-1420)
    for name, (role, _) in TEAM.items():
        stage.join(name, role)
    play_history(stage)
    ids: dict[str, int] = {}

    def post(nickname: str, title: str, role: str | None, /, **fields: object) -> None:
        ids[nickname] = stage.post("lead", title, role, **fields)

    def act(name: str, verb: str, nickname: str, /, **fields: object) -> None:
        stage.act(name, f"/threads/{ids[nickname]}/{verb}", **fields)

    stage.set_clock(-98)
    post("talk", "Should amounts be integers in cents everywhere?", None, body="I lean to yes.")
    post("logs", "Log webhook delivery ids", "backend")
    post("sandbox", "Set up the tax provider's sandbox", "backend", priority=3)
    post("flaky", "Fix the flaky checkout test", "qa", priority=3)
    post("schema", "Move invoices to the new schema", "backend", priority=1, paths=["db/invoices"])
    stage.set_clock(-48)
    post("picker", "Add yearly plans to the plan picker", "frontend", paths=["web/plans"])
    post("table", "Show usage by seat in the billing table", "frontend", paths=["web/billing"])
    post(
        "charge",
        "Stop double charges on webhook retries",
        "backend",
        body="Three customers were charged twice last night. Each had a retried `invoice.due` "
        "webhook. Make the handler safe to repeat, and add a test that fails without the fix.",
        priority=0,
        paths=["api/webhooks", "tests/test_webhooks.py"],
        blocked_by=[ids["logs"]],
    )
    post("refund", "Refund the double charges", "backend", priority=1, blocked_by=[ids["charge"]])
    post("vat", "Charge VAT for EU customers", "backend", blocked_by=[ids["sandbox"]])
    post("csv", "Export invoices as CSV", "frontend", blocked_by=[ids["schema"], ids["table"]])
    post("guide", "Document the proration rules", "docs")
    act("linus", "claim", "logs")
    act("ada", "claim", "schema", lease_seconds=3600)
    stage.set_clock(-36)
    act("linus", "done", "logs", body="Every delivery now logs its id and attempt.")
    act("ada", "claim", "charge")
    act("ada", "reply", "talk", body="Yes. Floats already cost us a cent in tax rounding.")
    for name in ("margaret", "ada", "linus"):
        act(name, "claim", "flaky")
        act(name, "unclaim", "flaky", body="It passes 200 times in a row for me.")
    stage.set_clock(-27)
    stage.call(f"POST /admin/threads/{ids['charge']}/release", stage.settings.get("ADMIN_TOKEN"))
    act("linus", "claim", "charge", lease_seconds=1800)
    act("lead", "close", "sandbox", cancel=True)
    stage.set_clock(-19)
    act("ken", "claim", "picker", lease_seconds=1800)
    act("linus", "reply", "charge", body=FINDING)
    stage.set_clock(-12)
    act("grace", "claim", "table", lease_seconds=1800)
    post("review", "Review the retry queue change", "reviewer", priority=1)
    post("cards", "Warn before a saved card expires", "frontend")
    post("limits", "Rate-limit the coupon endpoint", "backend", priority=1)
    stage.set_clock(-5)
    act("rex", "claim", "review", lease_seconds=1800)
    advice = "@linus that index is in the new schema already, so rebase rather than add another."
    act("rex", "reply", "charge", body=advice, link_thread_id=ids["schema"])
    stage.act("margaret", "/agents/status", status=TEAM["margaret"][1])
    stage.set_clock(0)
    for name in ("lead", "ada", "linus", "grace", "rex"):
        stage.act(name, "/agents/status", status=TEAM[name][1])
    return ids


# ---- A run of a plan -----------------------------------------------------------------------------


class Task(NamedTuple):
    """A task, and its `steps`: the minutes that each takes, and its name in STEPS."""

    key: str
    title: str
    steps: str
    after: Sequence[str] = ()
    paths: Sequence[str] = ()


QUESTION = (
    "Should a downgrade in mid-month be refunded, or credited to the next invoice? "
    "`docs/pricing.md` says credited, but the old code refunds."
)
FAILED_CHECK = "The check failed: `pytest -q` exited with 1."
CHECKS_OUTPUT = """tests/test_hooks.py:41: in test_replay
    assert verify(old_event) is False
E   AssertionError: a signature from an hour ago was accepted
FAILED tests/test_hooks.py::test_replay
1 failed, 212 passed in 48.02s"""
MONEY = """@@ -1,9 +1,11 @@
-from math import fsum
+from decimal import ROUND_HALF_EVEN, Decimal
\x20
\x20
-def total(amounts: list[float]) -> float:
-    return fsum(amounts)
+def total(amounts: list[int]) -> int:
+    return sum(amounts)
\x20
\x20
-def with_tax(amount: float, rate: float) -> float:
-    return round(amount * (1 + rate), 2)
+def with_tax(cents: int, rate: Decimal) -> int:
+    # Half to even, so that a month of invoices gains nothing from rounding.
+    taxed = cents * (1 + rate)
+    return int(taxed.quantize(Decimal(1), ROUND_HALF_EVEN))
"""
MONEY_TEST = """@@ -12,3 +12,3 @@ def test_total():
 def test_tax_is_rounded():
     rate = RATES["de"]
-    assert with_tax(19.99, rate) == 23.79
+    assert with_tax(1999, rate) == 2379
"""
# Each step's kind, outcome and note, and who gets the task next: nobody else, if that is None.
STEPS = {
    "built": ("build", "done", "Written, with tests. The suite passes here.", "reviewer"),
    "asked": ("build", "ask", QUESTION, "person"),
    "limited": ("build", "unavailable", "You have hit your usage limit.", "builder"),
    "approved": ("review", "approve", "It does what the task asks.", None),
    "rejected": ("review", "rework", "The new code has no test for an empty list.", "builder"),
    "silent": ("review", "silent", "The reviewer gave no verdict.", "reviewer"),
    "broke": ("check", "failed", FAILED_CHECK, "builder"),
    "conflicted": ("check", "conflict", "It conflicts in billing/__init__.py.", "builder"),
    "landed": ("land", "landed", "", "branch"),
}
LANDS = "2 approved, 1 landed"
BILLING = (
    Task("schema", "Add the subscriptions table", f"7 built, {LANDS}"),
    Task("money", "Keep amounts as integer cents", f"10 built, {LANDS}"),
    Task("hooks", "Verify webhook signatures", f"9 built, 2 approved, 2 broke, 5 built, {LANDS}"),
    Task("plans", "Load plans from the price list", f"8 built, {LANDS}", ["schema"], ["plans"]),
    Task("invoice", "Generate monthly invoices", f"17 built, {LANDS}", ["schema", "money"]),
    Task("yearly", "Add yearly plans", f"9 built, {LANDS}", ["schema"], ["plans/yearly.py"]),
    Task("retry", "Retry failed payments", f"13 built, {LANDS}", ["hooks"]),
    Task("prorate", "Prorate plan changes", "7 asked", ["plans"]),
    Task("pdf", "Render invoices as PDF", "10 built, 3 rejected, 30 built", ["invoice"]),
    Task("csv", "Export invoices as CSV", f"8 built, {LANDS}", ["invoice"]),
    Task("dunning", "Email customers whose card fails", "30 built", ["retry"]),
    Task("upgrade", "Let customers upgrade themselves", "9 built", ["prorate", "yearly"]),
    Task("docs", "Document the billing API", "9 built", ["upgrade", "pdf", "csv"]),
)
CREW = {"builder-1": "builder", "builder-2": "builder", "builder-3": "builder"}
CREW.update({"reviewer-1": "reviewer", "reviewer-2": "reviewer"})
ACTIVITIES = ("Edit billing/{}.py", "Bash pytest -q tests/test_{}.py")


def long_plan(size: int) -> list[Task]:
    """Phases of ten tasks, each of which waits for the phase before it. A few have trouble."""
    dice, tasks = random.Random(2), []
    for n in range(size):
        phase = n // 10
        after = [f"t{before}" for before in range(phase * 10 - 10, phase * 10) if before >= 0]
        title = f"{dice.choice(CHORES)} {dice.choice(PARTS + PARTS_TOO)}, part {phase + 1}"
        steps = f"{dice.uniform(1, 4)} built, {dice.uniform(0.2, 0.7)} approved, 0.2 landed"
        if n % 12 == 7:
            steps = f"1 built, 0.3 rejected, {steps}"
        tasks.append(Task(f"t{n}", title, steps, after))
    return tasks


def commit_of(seed: int) -> str:
    return f"{random.Random(seed).getrandbits(160):040x}"


def diff_of(path: str, patch: str = "", **fields: object) -> dict[str, object]:
    """One file of a diff, as a worker sends it."""
    signs = [line[:1] for line in patch.splitlines()]
    counts = {"added": signs.count("+"), "removed": signs.count("-")}
    usual = {"was": None, "status": "modified", "binary": False, "cut": 0}
    is_test = path.startswith("tests/")
    return {"path": path, "patch": patch, "test": is_test, **counts, **usual, **fields}


def listed(files: Sequence[dict[str, object]]) -> list[dict[str, object]]:
    """A diff's files, as a step lists them."""
    return [{name: file[name] for name in ("path", "added", "removed")} for file in files]


def files_of(task: Task, thread: int) -> list[dict[str, object]]:
    """The files that a task changes. Only the one about money has real code in them."""
    if task.key == "money":
        return [diff_of("tests/test_money.py", MONEY_TEST), diff_of("billing/money.py", MONEY)]
    dice, files = random.Random(thread), []
    for path in (f"billing/{task.key}.py", f"tests/test_{task.key}.py"):
        added, removed = dice.randint(9, 160), dice.randint(0, 20)
        lines = "-old()\n" * removed + "+new()\n" * added
        files.append(diff_of(path, f"@@ -1,{removed} +1,{added} @@\n{lines}"))
    return files


def take_step(stage: Stage, worker: str, task: Task, name: str, minutes: float) -> bool:
    """Post a step as a worker does, and pass the task on. Returns whether the worker let go."""
    kind, outcome, note, goes_to = STEPS[name]
    thread = stage.ids[task.key]
    path, commit = f"/threads/{thread}", commit_of(thread)
    files = files_of(task, thread)
    step: dict[str, object] = {"kind": kind, "outcome": outcome, "note": note}
    if kind in ("build", "review"):
        step["agent"] = "claude" if kind == "build" else "codex"
        step.update(tokens=int(minutes * 9000), dollars=round(minutes * 0.07, 2))
    if name in ("built", "landed"):
        step["files"] = listed(files)
        step["old_tests"] = ["tests/test_money.py"] if task.key == "money" else []
    if name == "broke":
        step["output"] = CHECKS_OUTPUT
    if kind == "land":
        step["note"] = commit
        stage.act(worker, f"{path}/diffs", commit=commit, files=files)
    stage.act(worker, f"{path}/steps", ms=int(minutes * 60_000), **step)
    if goes_to == "person":
        stage.act(worker, f"{path}/ask", body=note)
    elif goes_to == "branch":
        stage.act(worker, f"{path}/done", body="Approved and landed.", commit=commit)
    elif goes_to:
        hand_off = {"wants_role": goes_to, "keep_paths": True, "commit": commit}
        failed = name in ("rejected", "silent", "broke")
        stage.act(worker, f"{path}/unclaim", body=note, failed=failed, **hand_off)
    return goes_to is not None


def set_run(stage: Stage, plan: str = "TASKS.md", **fields: object) -> None:
    """Say how the plan's branch stands, as `run` does."""
    usual = {"plan": plan, "branch": "lattice/tasks", "tip": commit_of(0)}
    stage.act("lead", "/plans/run", **usual, **fields)


def play_run(stage: Stage, plan: str, tasks: Sequence[Task], minutes: float) -> dict[str, int]:
    """A crew that has worked on a plan for so many minutes. Returns the threads by key."""
    stage.set_clock(-minutes)
    for name, role in {"lead": "planner", **CREW}.items():
        stage.join(name, role)
    posted = [
        {
            "key": t.key,
            "title": t.title,
            "wants_role": "builder",
            "after": t.after,
            "paths": t.paths,
        }
        for t in tasks
    ]
    stage.ids.update(stage.act("lead", "/plans", plan=plan, tasks=posted)["threads"])
    by_id = {stage.ids[task.key]: task for task in tasks}
    steps = {thread: task.steps.split(", ") for thread, task in by_id.items()}
    minute, idle = -minutes, list(CREW)
    running: list[tuple[float, str, int]] = []  # when a step ends, whose it is, and its thread

    def begin_step(worker: str, thread: int) -> None:
        heapq.heappush(running, (minute + float(steps[thread][0].split()[0]), worker, thread))

    while True:
        for worker in list(idle):
            if taken := stage.act(worker, "/next", plan=plan, lease_seconds=1800)["thread"]:
                begin_step(worker, taken["id"])
                idle.remove(worker)
        if not running or running[0][0] > 0:
            break
        minute, worker, thread = heapq.heappop(running)
        stage.set_clock(minute)
        length, name = steps[thread].pop(0).split()
        if take_step(stage, worker, by_id[thread], name, float(length)):
            idle.append(worker)
        else:
            begin_step(worker, thread)
    stage.set_clock(0)
    set_run(stage, plan)
    for worker in idle:
        stage.act(worker, "/agents/status", status="Waiting")
    for (_, worker, thread), activity in zip(sorted(running), itertools.cycle(ACTIVITIES)):
        stage.act(worker, f"/threads/{thread}/renew", activity=activity.format(by_id[thread].key))
    return stage.ids
