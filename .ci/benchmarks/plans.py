"""What large plans and their dependencies cost, in server CPU.

A plan of 1,000 tasks, the most that one may have, is posted as a chain and as 20 phases of 50, in
which each task waits for the whole phase before. It is posted again, which must change nothing.
Then its first task is cancelled, and it is looked at as the console does. Figures are medians of
five new servers. The reference for looking is the same plan before the cancellation.

Last, one thread is cancelled above 300 tasks that 300 others all wait for, and above ten times as
many edges. All of them must then be stuck, and none once it is reopened.
"""

from __future__ import annotations

from statistics import median
from typing import Any, NamedTuple

from benchmarks.tools import Client, Run, cpu_of, expect, heading, release_row, row

TEXT = "Make the parser reject a trailing comma, and add a test for it. " * 4


def in_phases(count: int, width: int) -> list[dict[str, Any]]:
    tasks = []
    for n in range(count):
        phase_start = n - n % width
        phase_before = range(max(phase_start - width, 0), phase_start)
        tasks.append(
            {
                "key": f"T{n}",
                "title": f"Fix module {n}",
                "body": TEXT,
                "wants_role": "builder",
                "paths": [f"src/{n}.py"],
                "after": [f"T{earlier}" for earlier in phase_before],
            }
        )
    return tasks


class Costs(NamedTuple):
    post: float
    post_again: float
    board: float
    timeline: float
    cancel: float
    stuck_board: float
    stuck_timeline: float


def life_of_a_plan(run: Run, count: int, width: int) -> Costs:
    tasks = in_phases(count, width)
    with run.server() as server:
        lead = Client.register(server.url, "lead", "builder")

        def post(created: int) -> float:
            reply, ms = cpu_of(server, lead, "POST /plans", plan="big", tasks=tasks)
            counts = (reply["created"], reply["changed"], reply["cancelled"])
            expect(counts == (created, 0, 0), f"posting created, changed and cancelled {counts}")
            return ms

        def board(ready: int, stalled: int) -> float:
            reply, ms = cpu_of(server, lead, "GET /board?plan=big")
            found = (reply["ready"]["count"], reply["blocked"]["count"], reply["stalled"])
            expect(found == (ready, count - width, stalled), f"ready, blocked, stalled: {found}")
            return ms

        def timeline(last_why: str) -> float:
            reply, ms = cpu_of(server, lead, "GET /timeline?plan=big")
            expect(len(reply["tasks"]) == count, "the timeline lacks tasks")
            expect(last_why in reply["tasks"][-1]["why"], f"the last task is {reply['tasks'][-1]}")
            return ms

        return Costs(
            post=post(created=count),
            post_again=post(created=0),
            board=board(ready=width, stalled=0),
            timeline=timeline("will be ready"),
            cancel=cpu_of(server, lead, "POST /threads/1/close", cancel=True)[1],
            stuck_board=board(ready=width - 1, stalled=count - width),
            stuck_timeline=timeline("is stuck because"),
        )


def cancel_above(run: Run, width: int, released: bool = False) -> float:
    """Microseconds for each edge, to cancel the one thread above two layers of this width."""
    with run.server(released) as server:
        lead = Client.register(server.url, "lead")

        def layer(size: int, blockers: list[int]) -> list[int]:
            task = {"title": "A task", "body": "", "wants_role": "builder", "blocked_by": blockers}
            return [lead.call("POST /threads", **task)["thread_id"] for _ in range(size)]

        (top,) = layer(1, [])
        layer(width, layer(width, [top]))
        _, ms = cpu_of(server, lead, f"POST /threads/{top}/close", cancel=True)
        expect(lead.call("POST /next")["stuck"] == 2 * width, "not all below it are stuck")
        if not released:
            lead.call(f"POST /threads/{top}/update", reopen=True)
            expect(lead.call("POST /next")["stuck"] == 0, "reopening left some stuck")
        return ms * 1000 / (width + width * width)


def plans(run: Run) -> None:
    """large plans and their dependencies"""
    count, rounds = (100, 1) if run.quick else (1000, 5)
    for shape, width in (("a chain", 1), ("20 phases", count // 20)):
        lives = [life_of_a_plan(run, count, width) for _ in range(rounds)]
        costs = Costs._make(map(median, zip(*lives)))
        heading(f"{count:,} tasks as {shape}, ms of CPU", "measured", "before")
        row("POST /plans", costs.post, target="< 1000")
        row("the same again", costs.post_again, target="< 1000")
        row("cancelling the first task", costs.cancel)
        row("GET /board, after that", costs.stuck_board, costs.board)
        row("GET /timeline, after that", costs.stuck_timeline, costs.timeline)

    width, wider = (15, 48) if run.quick else (300, 950)
    heading("Cancelling above two layers, µs of CPU an edge", "measured", "usual")
    usual = cancel_above(run, width)
    row(f"{width} tasks that {width} others all wait for", usual)
    release_row(cancel_above(run, width, released=True))
    row(f"{wider} and {wider}: ten times the edges", cancel_above(run, wider), usual, "<= 1.5")
