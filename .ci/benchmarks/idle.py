"""What 1,000 connected agents cost while they do nothing.

Two servers start under a soft limit of 1,024 open files, with the same agents registered. On the
crowded one they connect in equal shares: notification streams, /events streams, inbox waits and
work waits. The calm one has a single waiter of each kind. CPU share is taken over 30 s, which
includes a round of keepalives. Writes are replies sent back to back for a second, so that the mean
includes what the /events streams cost; the two servers alternate.

A waiter's time runs from when the write that it waits for is sent until it has its answer, and is
set against a plain reply on the same server. A task's CPU covers its being posted, taken and done.
In the end, every stream must be open and no other waiter may have been answered.
"""

from __future__ import annotations

import resource
import selectors
import sys
import time
from functools import partial

from benchmarks.tools import Client, Run, cpu_ms, expect, heading, medians, resident_mb, row
from harness import PROGRAM, Lattice

USUAL_LIMIT = ("sh", "-c", 'ulimit -Sn 1024 && exec "$0" "$1"', sys.executable, str(PROGRAM))
NEXT, INBOX = "POST /next?wait=300", "POST /inbox?wait=300"
NOTIFICATIONS, EVENTS = "GET /notifications/stream", "GET /events"
PAUSE = 0.02  # for a waiter to fall asleep again


class Crowd:
    """A server's agents, of whom `connected[route]` sit on each route."""

    def __init__(self, server: Lattice, agents: int, connected: dict[str, int]) -> None:
        self.server, self.lead = server, Client.register(server.url, "lead")
        self.talk = self.lead.call("POST /threads", title="Talk", body="")["thread_id"]
        tokens = iter([server.register(f"agent-{n}", "builder") for n in range(agents)])
        self.on = {
            route: [Client(server.url, next(tokens)) for _ in range(count)]
            for route, count in connected.items()
        }
        self.seekers = selectors.DefaultSelector()
        for route, clients in self.on.items():
            for client in clients:
                client.send(route)
                if route == NEXT:
                    self.seekers.register(client.socket, selectors.EVENT_READ, client)
                elif route != INBOX:
                    expect(client.read().startswith(b"HTTP/1.1 200"), f"{route} was refused")

    def drain(self) -> None:
        for stream in (*self.on[NOTIFICATIONS], *self.on[EVENTS]):
            while stream.has_news():
                stream.read()

    def write(self) -> float:
        return self.lead.time(f"POST /threads/{self.talk}/reply", body="Still here.")

    def mean_write(self, seconds: float) -> float:
        times, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            times.append(self.write())
        time.sleep(seconds)  # The streams catch up now, and not in the other server's turn.
        self.drain()
        return sum(times) / len(times)

    def lone_write(self) -> float:
        time.sleep(PAUSE)
        return self.write()

    def wake_inbox(self) -> float:
        waiter = self.on[INBOX][0]
        time.sleep(PAUSE)
        self.lead.send("POST /threads", title="A question", body="Are you there?", to="agent-0")
        page = waiter.receive()
        expect(len(page["items"]) == 1, f"the inbox gave {page}")
        self.lead.receive()
        waiter.send(INBOX, ack_through=page["cursor"])
        return (waiter.answered_at - self.lead.sent_at) * 1000

    def wake_next(self) -> float:
        time.sleep(PAUSE)
        self.lead.send("POST /threads", title="A task", body="Do it.", wants_role="builder")
        woken = self.seekers.select(60)
        expect(len(woken) == 1, f"one task answered {len(woken)} waiters")
        waiter: Client = woken[0][0].data
        thread = waiter.receive()["thread"]
        ms = (waiter.answered_at - self.lead.sent_at) * 1000
        expect(thread and thread["id"] == self.lead.receive()["thread_id"], f"/next gave {thread}")
        waiter.call(f"POST /threads/{thread['id']}/done")
        waiter.send(NEXT)
        return ms

    def cpu_per_task(self, tasks: int) -> float:
        before = cpu_ms(self.server)
        for _ in range(tasks):
            self.wake_next()
        return (cpu_ms(self.server) - before) / tasks

    def leave(self, *routes: str) -> None:
        self.drain()
        for route in routes:
            while self.on[route]:
                client = self.on[route].pop()
                expect(route not in (NEXT, INBOX) or not client.has_news(), f"{route} ended early")
                client.close()


def idle(run: Run) -> None:
    """agents that are connected and waiting"""
    agents, watch, rounds, burst, tasks = (100, 1, 1, 0.2, 5) if run.quick else (1000, 30, 5, 1, 40)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, hard), hard))
    with (
        Lattice(run.folder / "calm", USUAL_LIMIT) as twin,
        Lattice(run.folder / "crowded", USUAL_LIMIT) as server,
    ):
        calm = Crowd(twin, agents, {INBOX: 1, NEXT: 1, NOTIFICATIONS: 0, EVENTS: 0})
        crowd = Crowd(server, agents, dict.fromkeys(calm.on, agents // 4))

        def compare(label: str, probe: partial[float]) -> None:
            crowded, alone = medians(rounds, partial(probe, crowd), partial(probe, calm))
            row(label, crowded, alone)

        time.sleep(burst)
        before = cpu_ms(server)
        time.sleep(watch)
        heading(f"With {agents:,} agents connected")
        row("share of a core, %", (cpu_ms(server) - before) / watch / 10, target="< 3")
        row("resident memory, MB", resident_mb(server), target="< 120")

        heading("A waiter's answer, ms", "answer", "a write")
        write, inbox, work = medians(
            rounds * tasks, crowd.lone_write, crowd.wake_inbox, crowd.wake_next
        )
        row("POST /inbox", inbox, write, "<= 3")
        row("POST /next", work, write, "<= 3")

        heading("What others pay, ms", "crowded", "calm")
        compare("a write, mean", partial(Crowd.mean_write, seconds=burst))
        task = partial(Crowd.cpu_per_task, tasks=tasks)
        compare("server CPU for a task", task)
        memory = resident_mb(server)
        crowd.leave(EVENTS)
        time.sleep(2 * burst)
        compare("the same, once the /events streams have left", task)
        row("resident memory after the writes, MB", memory, target="< 120")
        crowd.leave(*crowd.on)
        calm.leave(*calm.on)
