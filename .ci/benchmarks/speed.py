"""Requests a second under wrk, as a share of what a server that does nothing manages.

wrk holds 32 connections from one thread. Each workload alternates with the two replies of
baseline.py, over the same kind of connection; figures are medians of five 3 s rounds. Lattice
logs to a file and syncs every commit. A reply that is not 2xx, a socket error, or a write that was
answered but notified nobody fails the run. Only routes that the original Lattice has are used, so
`--url` can measure that too.

The newest release takes its turn in the same rounds, with the same data. Both servers are run as
scripts, since compiling the file can be part of their memory: Python keeps a script's syntax tree.
`memory` measures that alone, after one round of each workload, and beside an installed Lattice.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.tools import NEWEST, Run, expect, heading, medians, release_row, resident_mb, row
from harness import Lattice, request

BASELINE = (sys.executable, str(Path(__file__).resolve().with_name("baseline.py")))
JSON = {"Content-Type": "application/json"}
CLOSE = ("-H", "Connection: close")
TEXT = "The parser now rejects a trailing comma, and its tests pass. Please have another look."


def call(url: str, route: str, /, **fields: object) -> Any:
    method, path = route.split()
    status, raw = request(url, method, path, fields or None, JSON)
    expect(status == 200, f"{route} answered {status}: {raw.decode()}")
    return json.loads(raw)


def populate(url: str, role: str) -> tuple[list[dict[str, Any]], int]:
    """Five agents, 60 tasks for `role`, and a thread that all five follow."""
    catalog = call(url, "GET /roles")["roles"]
    own = {"role": catalog[0]["name"] if catalog else role}
    agents = [
        {"name": name, "id": call(url, "POST /register", name=name, **own)["id"]}
        for name in (f"{role}-{n}" for n in range(5))
    ]
    if catalog:
        call(url, "POST /roles", **agents[0], role=role)
    for n in range(60):
        call(url, "POST /threads", **agents[0], title=f"Fix module {n}", body=TEXT, wants_role=role)
    thread_id = call(url, "POST /threads", **agents[0], title="Talk", body=TEXT)["thread_id"]
    for agent in agents[1:]:
        call(url, "POST /subscribe", **agent, thread_id=thread_id)
    return agents, thread_id


class Load:
    """One workload for wrk. Calling it runs a round, and gives the requests a second."""

    def __init__(self, seconds: int, url: str, *options: str) -> None:
        self.command = ["wrk", "-t1", "-c32", f"-d{seconds}s", "--timeout", "30s", *options, url]
        self.answered = 0

    def __call__(self) -> float:
        report = subprocess.run(self.command, stdout=subprocess.PIPE, text=True, check=True).stdout
        expect(not re.search("Non-2xx|Socket errors", report), report)
        self.answered += int(re.findall(r"(\d+) requests in", report)[0])
        return float(re.findall(r"Requests/sec:\s+(\S+)", report)[0])


class Workloads(NamedTuple):
    """The four workloads on one server, and the path that counts its reader's notifications."""

    url: str
    count_path: str
    poll: Load
    poll_anew: Load
    listing: Load
    reply: Load

    @staticmethod
    def prepare(url: str, seconds: int, script: Path) -> Workloads:
        role = f"bench-{os.urandom(3).hex()}"
        (author, reader, *_), thread_id = populate(url, role)
        count_path = f"/notifications/count?id={reader['id']}"
        listing = f"/threads?role={role}&claimed=false"
        expect(len(call(url, f"GET {listing}")["threads"]) == 50, "the list is not 50 rows")
        script.write_text(
            f"wrk.method, wrk.body = 'POST', [[{json.dumps({**author, 'body': TEXT})}]]"
        )
        post = ("-s", str(script), "-H", "Content-Type: application/json")
        return Workloads(
            url,
            count_path,
            poll=Load(seconds, url + count_path),
            poll_anew=Load(seconds, url + count_path, *CLOSE),
            listing=Load(seconds, url + listing),
            reply=Load(seconds, f"{url}/threads/{thread_id}/reply", *post),
        )

    def expect_notifications(self) -> None:
        replies, notified = self.reply.answered, call(self.url, f"GET {self.count_path}")["count"]
        expect(0 < replies <= notified, f"{replies} replies, {notified} notified")


def memory(run: Run) -> None:
    """the server's resident memory"""

    def after_a_round(name: str, command: Sequence[str]) -> float:
        folder = run.folder / name
        with Lattice(folder, command) as server:
            workloads = Workloads.prepare(server.url, 1 if run.quick else 3, folder / "reply.lua")
            loads = (workloads.reply, workloads.poll, workloads.poll_anew, workloads.listing)
            for load in loads[: 1 if run.quick else None]:
                load()
            workloads.expect_notifications()
            return resident_mb(server)

    require_wrk()
    heading("After a round of each workload, MB")
    row("as a script", after_a_round("script", run.command()), target="< 45")
    release_row(after_a_round("release", run.command(released=True)))
    row("installed, and so run from bytecode", after_a_round("installed", run.installed()))


def require_wrk() -> None:
    if not shutil.which("wrk"):
        sys.exit("this part needs wrk: apt-get install wrk")


def speed(run: Run) -> None:
    """throughput with 32 connections"""
    require_wrk()
    rounds, seconds = (1, 1) if run.quick else (5, 3)
    with ExitStack() as running:
        baseline = running.enter_context(Lattice(run.folder / "baseline", BASELINE))
        release = Lattice(run.folder / "release", run.command(released=True))
        running.enter_context(release)
        ours = Lattice(run.folder / "lattice")
        url = run.url or running.enter_context(ours).url
        today = Workloads.prepare(url, seconds, run.folder / "reply.lua")
        then = Workloads.prepare(release.url, seconds, run.folder / "released-reply.lua")

        def compare(label: str, load: Load, released: Load, target: float, *options: str) -> None:
            usual = Load(seconds, baseline.url + today.count_path, *options)
            canned = Load(seconds, baseline.url + "/canned", *options)
            before, rate, usual_rate, canned_rate = medians(rounds, released, load, usual, canned)
            row(label, rate, usual_rate, f">= {target}")
            row("  against the baseline's canned reply", rate, canned_rate)
            row(f"  against release {NEWEST.commit}", rate, before, ">= 0.9")

        heading("Requests a second", "measured", "baseline")
        compare("GET /notifications/count, keep-alive", today.poll, then.poll, 1.1)
        compare(
            "the same, a new connection each time", today.poll_anew, then.poll_anew, 2.0, *CLOSE
        )
        compare("GET /threads?role=R&claimed=false, 50 rows", today.listing, then.listing, 0.7)
        compare("reply with 4 other subscribers, synced to disk", today.reply, then.reply, 0.4)
        today.expect_notifications()
        then.expect_notifications()
        if not run.url:
            row("resident memory afterwards, MB", resident_mb(ours), target="< 45")
            release_row(resident_mb(release))
