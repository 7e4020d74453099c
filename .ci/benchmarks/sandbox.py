"""What the sandbox adds to each command that a worker starts.

The command is `true`, run as an agent or a check is, from its start until all that it left has been
ended. Figures are differences between medians of 200 alternations. Landlock can only allow, so a
checkout inside a writable folder costs a rule for each of its neighbours, and is measured apart.
The last row has all that is new since the release, the search for a command's daemons included.
"""

from __future__ import annotations

import importlib.util
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.tools import NEWEST, Run, expect, heading, medians, row
from harness import clean_environment

NEIGHBOURS = 200


def imported(name: str, path: str) -> Any:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def runner_of(lattice: Any, slot: Path) -> Any:
    log = lattice.RunLog(slot.parent / "logs", lattice.__name__)
    return lattice.Runner(slot, clean_environment(), log, 60, lambda: False, tidy=True)


def milliseconds(runner: Any) -> float:
    began = time.perf_counter()
    expect(runner.run(["true"]).code == 0, "`true` failed")
    return (time.perf_counter() - began) * 1000


def sandbox(run: Run) -> None:
    """time added to each command"""
    lattice = imported("lattice", run.command()[-1])
    release = imported("released", run.command(released=True)[-1])
    folder = run.folder.resolve()
    slot, checkout = folder / "slot", folder / "checkout"
    for place in (slot, checkout, *(folder / f"neighbour-{n}" for n in range(NEIGHBOURS))):
        place.mkdir()
    plain = runner_of(lattice, slot)

    def guarding(place: Path) -> Any:
        walls = lattice.Sandbox([], [place]).allowing(lattice.nobodys_places())
        return plain._replace(sandbox=walls.opening(slot))

    usual, crowded = guarding(Path("/home/person/project")), guarding(checkout)
    expect(crowded.run("echo >mark").code == 0, "a write to the slot was refused")
    expect(crowded.run("echo >../checkout/mark").code, "a write to the checkout was allowed")
    runners = (runner_of(release, slot), plain, usual, crowded)
    probes = (partial(milliseconds, runner) for runner in runners)
    released_ms, plain_ms, usual_ms, crowded_ms = medians(3 if run.quick else 200, *probes)
    heading("Added to each command, ms")
    row("by the sandbox", usual_ms - plain_ms, target="<= 10")
    label = f"  with the checkout in TMPDIR, among {NEIGHBOURS} folders"
    row(label, crowded_ms - plain_ms, target="<= 10")
    row(f"in all, since release {NEWEST.commit}", usual_ms - released_ms, target="<= 10")
