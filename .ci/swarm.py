#!/usr/bin/env python3
"""Twenty workers drain 500 tasks while they and the server are killed at random.

Tasks have blockers and overlapping paths, and each is built, then reviewed, and perhaps sent back.
Workers are processes that follow the guide over HTTP, with short leases. They retry under
idempotency keys, sometimes repeat a request that was answered, and sometimes oversleep their lease.
A killed worker comes back under its name, to resume, or under a new one, so that its lease lapses.
A few tasks are poisoned, and get declined until they are parked. The lead reopens those only once a
worker has quit, so that workers must judge from `open` and `stuck` whether more can come.

Nothing is taken on the server's word. A trigger added to its database records every change to a
task in commit order, and that history is replayed against the plan. Each worker keeps a journal of
what it was told, which must agree with the history. The clock in both is the count of messages, so
no check depends on timing. The seed fixes the plan and the order of kills, but not the races.
"""

from __future__ import annotations

import argparse
import http.client
import itertools
import json
import multiprocessing
import os
import random
import shutil
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from harness import PROGRAM, Lattice, request

Json = dict[str, Any]

TASKS = 500
ROLES = ["builder"] * 13 + ["reviewer"] * 7
LEASE_SECONDS = 2
KILLING_SECONDS, LIMIT_SECONDS = 45, 300
FIXED = 0  # the priority at which the lead reopens a task, and which cures it of poison

RECORDER = """
    CREATE TABLE history (clock, task, holder, role, attempts, parked, resolution);
    CREATE TRIGGER recorder AFTER UPDATE ON threads
    WHEN (new.claimed_by, new.claimed_at, new.wants_role, new.parked, new.resolution)
        IS NOT (old.claimed_by, old.claimed_at, old.wants_role, old.parked, old.resolution)
    BEGIN
        INSERT INTO history VALUES (
            (SELECT max(id) FROM messages), new.id,
            iif(new.claimed_at AND new.resolution IS NULL, new.claimed_by_name, NULL),
            new.wants_role, new.attempts, new.parked, new.resolution);
    END
"""


class Task(NamedTuple):
    body: str
    priority: int
    blocked_by: list[int]
    paths: list[str]


class Change(NamedTuple):
    """A task's state after a change, made when `clock` was the newest message's id."""

    clock: int
    task: int
    holder: str | None = None
    role: str = "builder"
    attempts: int = 0
    parked: bool = False
    resolution: str | None = None


def make_plan(rng: random.Random) -> dict[int, Task]:
    """Tasks by the id that each will get. Blockers come before what they block."""

    def path() -> str:
        folder = f"src/part{rng.randrange(15)}"  # part1 is a prefix of part10, but no parent
        return folder if rng.random() < 0.1 else f"{folder}/file{rng.randrange(6)}.py"

    poisoned = rng.sample(range(1, TASKS + 1), 5)
    return {
        n: Task(
            "poisoned" if n in poisoned else "sound",
            rng.randint(1, 4),
            rng.sample(range(1, n), min(n - 1, rng.choice((0, 1, 1, 2)))),
            [path() for _ in range(rng.choice((0, 1, 1, 2)))],
        )
        for n in range(1, TASKS + 1)
    }


# The run


def work(url: str, name: str, role: str, journal: Path, seed: int, deadline: float) -> None:
    """A worker's life, which ends when /next says that nothing more will come."""
    rng, identity = random.Random(seed), dict[str, str]()

    def note(kind: str, **facts: object) -> None:
        with open(journal, "a") as file:
            file.write(json.dumps({"kind": kind, "name": name, **facts}) + "\n")

    def ask(route: str, key: str = "", /, **fields: object) -> Json:
        method, path = route.split()
        headers = {**identity, "Idempotency-Key": key} if key else identity
        while time.monotonic() < deadline:
            with suppress(OSError, http.client.HTTPException):
                status, raw = request(url, method, path, fields, headers)
                if status == 200 or (key and status in (403, 409)):  # It has lost the claim.
                    return dict(json.loads(raw))
                sys.exit(f"{name}: {route} answered {status}: {raw.decode()}")
            time.sleep(0.1)
        sys.exit(f"{name}: out of time")

    def finish(thread: Json, poisoned: bool) -> None:
        if poisoned and thread["priority"] != FIXED:
            outcome, verb, fields = "declined", "unclaim", {}
        elif role == "builder":
            outcome, verb, fields = "built", "unclaim", {"wants_role": "reviewer"}
        elif rng.random() < 0.1:
            outcome, verb, fields = "rejected", "unclaim", {"wants_role": "builder"}
        else:
            outcome, verb, fields = "approved", "done", {}
        route, body = f"POST /threads/{thread['id']}/{verb}", f"{outcome} {os.urandom(8).hex()}"
        for _ in range(2 if rng.random() < 0.1 else 1):
            note(
                "answer",
                body=body,
                message_id=ask(route, body, body=body, **fields).get("message_id"),
            )

    token = ask("POST /register", name=name, role=role, secret=name.ljust(32, "."))["token"]
    identity["Authorization"] = f"Bearer {token}"
    while True:
        since = ask("GET /health")["messages"]
        given = ask("POST /next", wait=1, lease_seconds=LEASE_SECONDS)
        if thread := given["thread"]:
            note("claim", task=thread["id"], attempts=thread["attempts"], resumed=given["resumed"])
            time.sleep(LEASE_SECONDS * 1.5 if rng.random() < 0.02 else rng.uniform(0, 0.4))
            finish(thread, given["messages"][0]["body"] == "poisoned")
        elif given["open"] == given["stuck"]:
            return note("quit", since=since, until=ask("GET /health")["messages"])


class Swarm:
    """Posts the plan, keeps the workers' places filled, kills, and plays the lead."""

    def __init__(self, server: Lattice, rng: random.Random) -> None:
        self.server, self.rng, self.began = server, rng, time.monotonic()
        self.lead = server.register("lead")
        self.names = [f"{role}-{place}" for place, role in enumerate(ROLES)]
        self.workers: dict[int, BaseProcess] = {}
        self.counts = Counter[str]()

    def post(self, plan: dict[int, Task]) -> None:
        for n, task in plan.items():
            fields = {"title": f"Task {n}", "wants_role": "builder", **task._asdict()}
            self.server.call("POST /threads", self.lead, **fields)
        self.server.stop()
        with closing(sqlite3.connect(self.server.db_path)) as db:
            db.executescript(RECORDER)
        self.server.start()

    def hire(self, place: int) -> None:
        self.counts["workers started"] += 1
        life = self.counts["workers started"]
        who = (self.server.url, self.names[place], ROLES[place])
        journal, deadline = self.server.folder / f"{life}.journal", self.began + LIMIT_SECONDS
        self.workers[place] = multiprocessing.get_context("fork").Process(
            target=work, args=(*who, journal, life, deadline), daemon=True
        )
        self.workers[place].start()

    def kill_something(self) -> None:
        if self.rng.random() < 0.12:
            self.counts["server kills"] += 1
            self.server.kill()
            return self.server.start()
        place, renamed = self.rng.randrange(len(ROLES)), self.rng.random() < 0.5
        if worker := self.workers.pop(place, None):
            self.counts["worker kills"] += 1
            worker.kill()
            worker.join()
            if renamed:
                self.names[place] = f"{ROLES[place]}-{place}-{self.counts['worker kills']}"
            self.hire(place)

    def reopen_parked(self) -> None:
        call, cursor = self.server.call, None
        while (page := call("POST /inbox", self.lead, ack_through=cursor, limit=200))["items"]:
            cursor = page["cursor"]
            for task in {item["thread_id"] for item in page["items"] if item["kind"] == "parked"}:
                if call(f"GET /threads/{task}")["thread"].get("parked"):
                    self.counts["tasks reopened"] += 1
                    call(f"POST /threads/{task}/update", self.lead, reopen=True, priority=FIXED)

    def drain(self) -> Iterator[str]:
        """Run until every worker has quit with no task open. Yields what went wrong."""
        try:
            while (elapsed := time.monotonic() - self.began) < LIMIT_SECONDS:
                for place, worker in [*self.workers.items()]:
                    if worker.exitcode is not None and self.workers.pop(place).exitcode:
                        yield f"{self.names[place]} failed with exit code {worker.exitcode}"
                        return
                vacant = [place for place in range(len(ROLES)) if place not in self.workers]
                if vacant and self.server.call("GET /threads?status=open")["threads"]:
                    self.reopen_parked()
                    for place in vacant:
                        self.hire(place)
                if not self.workers:
                    return
                time.sleep(0.35)
                if elapsed < KILLING_SECONDS:
                    self.kill_something()
            yield f"the tasks were not drained in {LIMIT_SECONDS} s"
        finally:
            for worker in self.workers.values():
                worker.kill()
                worker.join()


# The verdict


def overlap(ours: Task, theirs: Task) -> bool:
    pairs = itertools.product(ours.paths, theirs.paths)
    return any(f"{a}/".startswith(f"{b}/") or f"{b}/".startswith(f"{a}/") for a, b in pairs)


class Evidence:
    """What a run left behind. Each check yields its violations."""

    def __init__(self, server: Lattice, plan: dict[int, Task]) -> None:
        self.plan = plan
        with closing(sqlite3.connect(server.db_path)) as db:
            db.row_factory = sqlite3.Row
            self.history = [
                Change(*row) for row in db.execute("SELECT * FROM history ORDER BY rowid")
            ]
            sql = "SELECT m.*, name FROM messages m LEFT JOIN agents a ON a.id = author_id"
            self.messages = {row["id"]: dict(row) for row in db.execute(f"{sql} ORDER BY 1")}
        texts = (path.read_text() for path in server.folder.glob("*.journal"))
        self.journal = [json.loads(line) for text in texts for line in text.split("\n")[:-1]]

    def noted(self, kind: str) -> list[Json]:
        return [entry for entry in self.journal if entry["kind"] == kind]

    def replay(self) -> Iterator[tuple[Change, Change, dict[int, Change]]]:
        """Each change, with the task's state before it and all tasks' states after it."""
        states = {n: Change(0, n) for n in self.plan}
        for change in self.history:
            before, states[change.task] = states[change.task], change
            yield change, before, states

    def check_claims(self) -> Iterator[str]:
        last_holder = {}
        for now, before, states in self.replay():
            n, task = now.task, self.plan[now.task]
            if before.resolution:
                yield f"task {n} changed after it was finished"
            if now.holder and now.holder != before.holder:
                last_holder[n] = now.holder
                if before.holder:
                    yield f"{now.holder} got task {n} while {before.holder} held it"
                if not now.holder.startswith(now.role):
                    yield f"{now.holder} got task {n}, which wanted a {now.role}"
                for blocker in task.blocked_by:
                    if states[blocker].resolution != "done":
                        yield f"task {n} started before its blocker {blocker} was done"
                for other in states.values():
                    if other.holder not in (None, now.holder) and overlap(
                        task, self.plan[other.task]
                    ):
                        yield f"tasks {n} and {other.task} overlap, and were held at once"
            if now.resolution or now.role != before.role:
                author = self.messages[now.clock]["name"]
                if author != last_holder.get(n):
                    yield f"{author} moved task {n} on, but {last_holder.get(n)} claimed it last"

    def check_results(self) -> Iterator[str]:
        steps: dict[int, list[str]] = {n: [] for n in self.plan}
        for message in self.messages.values():
            if (step := message["body"].split()[0]) in ("built", "rejected", "approved"):
                steps[message["thread_id"]].append(step)
        done = {change.task for change in self.history if change.resolution == "done"}
        for n, taken in steps.items():
            reworks = ["built", "rejected"] * taken.count("rejected")
            if n not in done or taken != [*reworks, "built", "approved"]:
                yield f"task {n} was not built, reviewed and finished exactly once: {taken}"

    def check_journals(self) -> Iterator[str]:
        granted = Counter(
            (now.holder, now.task, now.attempts)
            for now, before, _ in self.replay()
            if now.holder != before.holder
        )
        for entry in self.noted("claim"):
            claim = (entry["name"], entry["task"], entry["attempts"])
            if claim not in granted or (not entry["resumed"] and not granted[claim]):
                yield f"{entry['name']} was given task {entry['task']}, but the database disagrees"
            elif not entry["resumed"]:
                granted[claim] -= 1
        stored = {message["body"]: message["id"] for message in self.messages.values()}
        for entry in self.noted("answer"):
            if (found := stored.get(entry["body"])) != entry["message_id"]:
                yield f"{entry['body']!r} is message {found}, not {entry['message_id']} as answered"

    def nothing_can_come(self, states: dict[int, Change]) -> bool:
        stuck: set[int] = set()
        for n, state in states.items():
            if not state.resolution:
                if state.holder or not (
                    state.parked or stuck.intersection(self.plan[n].blocked_by)
                ):
                    return False
                stuck.add(n)
        return True

    def check_quits(self) -> Iterator[str]:
        """Between a quitter's two readings of the clock lay a moment with nothing to come."""
        ends = [*(change.clock for change in self.history[1:]), sys.maxsize]
        lulls = [
            (now.clock, end)
            for (now, _, states), end in zip(self.replay(), ends)
            if self.nothing_can_come(states)
        ]
        for entry in self.noted("quit"):
            if not any(start <= entry["until"] and entry["since"] <= end for start, end in lulls):
                yield f"{entry['name']} quit at message {entry['until']}, with work still to come"

    def violations(self) -> list[str]:
        checks = (self.check_claims, self.check_results, self.check_journals, self.check_quits)
        return [violation for check in checks for violation in check()]

    def counts(self) -> dict[str, int]:
        messages, answers = self.messages.values(), self.noted("answer")
        return {
            "tasks done": sum(change.resolution == "done" for change in self.history),
            "sent back by review": sum(m["body"].startswith("rejected") for m in messages),
            "claims": sum(not entry["resumed"] for entry in self.noted("claim")),
            "claims resumed": sum(entry["resumed"] for entry in self.noted("claim")),
            "leases lapsed": sum(m["kind"] == "lease_lapsed" for m in messages),
            "late results refused": len({a["body"] for a in answers if not a["message_id"]}),
            "requests repeated": len(answers) - len({a["body"] for a in answers}),
            "tasks parked": sum(m["kind"] == "parked" for m in messages),
            "workers that quit": len(self.noted("quit")),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--program", type=Path, default=PROGRAM, help="another copy of lattice.py")
    options = parser.parse_args()
    rng, folder = random.Random(options.seed), Path(tempfile.mkdtemp(prefix="lattice-swarm-"))
    plan = make_plan(rng)
    with Lattice(folder, (sys.executable, str(options.program.resolve()))) as server:
        swarm = Swarm(server, rng)
        swarm.post(plan)
        violations = [*swarm.drain()]
    evidence = Evidence(server, plan)
    violations += evidence.violations()
    summary = {"seed": options.seed, "seconds": round(time.monotonic() - swarm.began)}
    for name, count in {**summary, **evidence.counts(), **swarm.counts}.items():
        print(f"{name:<22}{count:>6}")
    print(f"{'violations':<22}{len(violations):>6}", *violations[:20], sep="\n", flush=True)
    if violations:
        sys.exit(f"the database, logs and journals are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
