"""What reserved paths cost when they are contended or many: at one size and ten times that.

Contention: agents wait in /next while tasks are let go all at once. Each task lists a file of its
own, and on one server `package.json` too. Whoever gets a task finishes it and waits again, until
all are done or 30 s have passed (the release gets 3). No task may be given out twice, nor two with
the shared file at once.

Taken paths: /next must pass ready tasks whose paths another agent holds, by one folder or file by
file. It alternates with /next on a server that has none of those; figures are medians of 100,
and of 10 for the release. It looks at each task that it passes, so there is no target.

Many paths: server CPU for a call with 1,000 paths, the most that one may have; medians of five.
"""

from __future__ import annotations

import resource
import selectors
import time
from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks.tools import Client, Run, cpu_ms, cpu_of, expect, heading, medians, release_row, row
from harness import Lattice, eventually

NEXT = "POST /next?wait=300"


def post_task(lead: Client, **fields: object) -> int:
    reply = lead.call("POST /threads", title="A task", body="", wants_role="builder", **fields)
    return int(reply["thread_id"])


class Drained(NamedTuple):
    cpu_per_task: float
    slowest_write: float


def drain(server: Lattice, waiters: int, tasks: int, shared: list[str], seconds: float) -> Drained:
    lead = Client.register(server.url, "lead")
    gate = lead.call("POST /threads", title="The gate", body="")["thread_id"]
    left = {post_task(lead, paths=[f"src/{n}.py", *shared], blocked_by=gate) for n in range(tasks)}
    tokens = [server.register(f"agent-{n}", "builder") for n in range(waiters)]
    with selectors.DefaultSelector() as waiting:
        for token in tokens:
            waiter = Client(server.url, token)
            waiter.send(NEXT)
            waiting.register(waiter.socket, selectors.EVENT_READ, waiter)
        eventually(lambda: is_at_rest(server))
        before, end, writes = cpu_ms(server), time.monotonic() + seconds, []
        lead.call(f"POST /threads/{gate}/close")
        while left and time.monotonic() < end:
            woken = waiting.select(60)
            expect(woken, f"nobody was woken for the last {len(left)} tasks")
            expect(len(woken) == 1 or not shared, f"{len(woken)} agents hold one path")
            for key, _ in woken:
                thread_id = key.data.receive()["thread"]["id"]
                expect(thread_id in left, f"thread {thread_id} was given out twice")
                left.remove(thread_id)
                writes.append(key.data.time(f"POST /threads/{thread_id}/done"))
                key.data.send(NEXT)
        spent = cpu_ms(server) - before
        for key in waiting.get_map().values():
            key.data.close()
    return Drained(spent / len(writes), max(writes))


def is_at_rest(server: Lattice) -> bool:
    before = cpu_ms(server)
    time.sleep(0.05)
    return cpu_ms(server) - before < 5


def contention(run: Run, waiters: int, tasks: int, with_release: bool) -> None:
    with run.server() as server:
        apart = drain(server, waiters, tasks, [], 30)
    with run.server() as server:
        shared = drain(server, waiters, tasks, ["package.json"], 30)
    label = f"{waiters:,} waiters and {tasks:,} tasks, CPU a task"
    row(label, shared.cpu_per_task, apart.cpu_per_task, "<= 3")
    if with_release:
        with run.server(released=True) as server:
            release_row(drain(server, waiters, tasks, ["package.json"], 3).cpu_per_task)
    row("  the slowest write", shared.slowest_write, apart.slowest_write)


class Queue:
    """A server on which `taken` tasks that can't start come before one that can."""

    def __init__(self, server: Lattice, taken: int, by_folder: bool) -> None:
        lead = Client.register(server.url, "lead")
        files = [f"src/{n}.py" for n in range(taken)]
        reserve_all(lead, ["src"] if by_folder else files)
        for file in files:
            post_task(lead, paths=file, priority=1)
        self.free = post_task(lead, paths="README.md")
        self.url, self.token = server.url, server.register("worker", "builder")

    def connect(self) -> None:
        self.worker = Client(self.url, self.token)

    def take(self) -> float:
        thread, ms = self.worker.call("POST /next")["thread"], self.worker.ms
        expect(thread and thread["id"] == self.free, f"/next gave {thread}")
        self.worker.call(f"POST /threads/{self.free}/unclaim", decline=False)
        return ms


def reserve_all(agent: Client, paths: list[str]) -> None:
    for start in range(0, len(paths), 1000):
        agent.call("POST /reserve", paths=paths[start : start + 1000])


def taken_paths(run: Run, taken: int, by_folder: bool, with_release: bool) -> None:
    rounds = 5 if run.quick else 100
    with run.server() as crowded, run.server() as calm:
        behind, usual = Queue(crowded, taken, by_folder), Queue(calm, 0, by_folder)
        behind.connect()
        usual.connect()
        ms, usual_ms = medians(rounds, behind.take, usual.take)
    row(f"{taken:,} tasks, {'one folder' if by_folder else 'a file each'}", ms, usual_ms)
    if with_release:
        with run.server(released=True) as server:
            behind = Queue(server, taken, by_folder)
            behind.connect()
            release_row(medians(10, behind.take)[0])


class Turn(NamedTuple):
    reserve: float
    release: float


def reserve_and_release(run: Run, held: list[str], paths: list[str], released: bool) -> Turn:
    """The CPU that it takes to reserve `paths`, and to release them, while holding `held`."""
    with run.server(released) as server:
        agent = Client.register(server.url, "agent")
        reserve_all(agent, held)
        reserving, releasing = [], []
        for _ in range(1 if run.quick or released else 5):
            reserving.append(cpu_of(server, agent, "POST /reserve", paths=paths)[1])
            reply, ms = cpu_of(server, agent, "POST /release", paths=paths)
            expect(reply["released"] == len(paths), f"{reply['released']} paths were released")
            releasing.append(ms)
        expect(agent.call("POST /release")["released"] == len(held), "the rest were not kept")
    return Turn(median(reserving), median(releasing))


def many_paths(run: Run, count: int, holding: int, with_release: bool) -> None:
    held = [f"src/{n}.py" for n in range(holding)]
    measure = partial(reserve_and_release, run, held, [f"lib/{n}.py" for n in range(count)])
    turn = measure(released=False)
    row(f"while holding {holding:,}", turn.release, turn.reserve, "<= 1")
    if with_release:
        release_row(measure(released=True).release)


def paths(run: Run) -> None:
    """paths that are contended or many"""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, hard), hard))
    sizes = [10] if run.quick else [100, 1000]
    heading("Tasks that all list package.json, ms", "with it", "without")
    for size in sizes:
        contention(run, size, size * 5, with_release=size == 100)
    heading("POST /next behind work whose paths are taken, ms", "behind", "usual")
    for size in sizes:
        taken_paths(run, size, by_folder=True, with_release=size == 100)
        taken_paths(run, size, by_folder=False, with_release=size == 100)
    count = 10 if run.quick else 1000
    heading(f"Releasing {count:,} paths, ms of CPU", "release", "reserve")
    for size in sizes:
        many_paths(run, count, size * 100, with_release=size == 100)
