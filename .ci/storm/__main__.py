#!/usr/bin/env python3
"""Plans are run to a green branch while agents misbehave and Lattice is killed at the worst times.

The large storm has 200 tasks that share files, and 8 builders and reviewers over two clones, with
one remote and one server. The small one has `run` alone, with its own server and the branch checked
out. Then each safeguard in turn is taken out of a copy of lattice.py, and a storm of one task must
make the right complaint.

Every task has a story (storm_stories.py). Scripted agents (storm_agent.py) and a stand-in for git
(storm_git.py) report to the director (storm_director.py) and wait, so a kill comes exactly where it
is aimed, and no result depends on timing. A person (storm_person.py) answers, commits to the branch
and has uncommitted work. The audit (storm_audit.py) then takes nothing on Lattice's word. The seed
fixes the plan and its stories, but not the races. It needs Linux, to find processes.
"""

from __future__ import annotations

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from checks.storm_director import SERVER_TRAP, START_UP_TRAPS, Storm
from checks.storm_mutants import MUTANTS, Mutant
from checks.storm_person import Place
from checks.storm_stories import NEEDS_A_SERVER, STORIES, make_plan
from harness import PROGRAM

PARTS = ("large", "small", "mutants")
TASKS = 200
# Every cue must be played, but one kill can spoil another's effect. So these counts, which show the
# effects, are demanded only of the large storm, where each story is told several times.
EFFECTS = (
    "`run`, at start-up",
    "`work`, at start-up",
    "the server, at start-up",
    "the server, in a build",
    "the server, just before the move",
    "the server, just after the move",
    "`, in a build",
    "`, in a review",
    "`, just before the move",
    "`, just after the move",
    "refused by git",
    "sent back for a conflict",
    "checks failed",
    "runs timed out",
    "markers refused",
    "idle runs refused",
    "silent reviews refused",
    "leases lapsed",
)


def make_storm(source: str, place: Place, stories: Sequence[str], seed: int) -> Storm:
    folder = Path(tempfile.mkdtemp(prefix="lattice-storm-")).resolve()
    (folder / "lattice.py").write_text(source)
    return Storm(folder, folder / "lattice.py", place, make_plan(random.Random(seed), stories))


def weather(
    source: str, place: Place, stories: Sequence[str], seed: int, must_see: Sequence[str]
) -> bool:
    """Run a storm, and print what happened in it. True if Lattice came through."""
    began, storm = time.monotonic(), make_storm(source, place, stories, seed)
    storm.go([*START_UP_TRAPS, SERVER_TRAP])
    for ending in must_see:
        if not any(count and name.endswith(ending) for name, count in storm.counts.items()):
            storm.violations.append(f"the storm was too mild: it had no {ending!r}")
    print(f"\n{len(stories)} tasks in {place.value}: seed {seed}, {time.monotonic() - began:.0f} s")
    for name, count in [*sorted(storm.counts.items()), ("violations", len(storm.violations))]:
        print(f"{name:<52}{count:>6}", flush=True)
    if storm.violations:
        print(*storm.violations[:20], f"the repositories and logs are in {storm.folder}", sep="\n")
        return False
    shutil.rmtree(storm.folder)
    return True


def is_caught(source: str, mutant: Mutant) -> bool:
    try:
        storm = make_storm(mutant.applied_to(source), mutant.place, [mutant.story], seed=1)
    except ValueError as error:
        print(f"NOT APPLIED without {mutant.without}: {error}", flush=True)
        return False
    storm.go()
    if not any(mutant.complaint in violation for violation in storm.violations):
        print(f"MISSED without {mutant.without}: {storm.violations}, in {storm.folder}", flush=True)
        return False
    print(f"caught without {mutant.without}: {mutant.complaint}", flush=True)
    shutil.rmtree(storm.folder)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--program", type=Path, default=PROGRAM, help="another copy of lattice.py")
    parser.add_argument("--only", choices=PARTS, action="append", help="run just this part")
    options = parser.parse_args()
    source, parts, results = options.program.read_text(), options.only or PARTS, []
    if "large" in parts:
        stories = list(STORIES) * 4
        stories += ["calm"] * (TASKS - len(stories))
        results.append(weather(source, Place.REMOTE, stories, options.seed, EFFECTS))
    if "small" in parts:
        stories = [name for name in STORIES if name not in NEEDS_A_SERVER]
        results.append(weather(source, Place.CHECKED_OUT, stories, options.seed, ()))
    if "mutants" in parts:
        print(f"\n{len(MUTANTS)} safeguards, each taken out in turn", flush=True)
        with ThreadPoolExecutor(3) as pool:
            results += pool.map(partial(is_caught, source), MUTANTS)
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
