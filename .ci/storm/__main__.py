"""Plans are run to a green branch while agents misbehave and Lattice is killed at the worst times.

    cd .ci && python -m storm [SCENE or MUTANT ...]

Each scene (scenes.py) is one plan, and each of its tasks has a story (stories.py). Scripted agents
(agent.py, cues.py) and a stand-in for git (stand_in.py) report to the director (director.py) and
wait, so a kill comes exactly where it is aimed, and no result depends on timing. A person
(person.py) answers, commits, squashes, switches branches and has files to lose. The audit
(audit.py) then judges from a fresh clone. Last, each safeguard in mutants.py is taken out of a copy
of lattice.py, and a small storm must make the right complaints.

The seed fixes the plans, but not the races. To hunt for faults between the stories' aims, add
--hail, which no seed repeats. It needs Linux, to find processes, and Landlock for the sandbox.
"""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import PROGRAM
from storm.director import Storm
from storm.mutants import MUTANTS
from storm.scenes import SCENES, Scene

AT_ONCE = 4  # storms, which spend much of their time waiting


def played(source: str, scene: Scene, seed: int) -> Storm:
    storm = Storm(Path(tempfile.mkdtemp(prefix="lattice-storm-")).resolve(), source, scene, seed)
    storm.go()
    return storm


def comes_through(source: str, name: str, seed: int, hail: int) -> bool:
    """Play a scene, and print what happened in it. True if there was no violation."""
    began, scene = time.monotonic(), SCENES[name]._replace(hail=hail)
    storm = played(source, scene, seed)
    for start in scene.must_see:
        if not any(count and what.startswith(start) for what, count in storm.counts.items()):
            storm.violations.append(f"the storm was too mild: it had no {start!r}")
    took = f"seed {seed}, {time.monotonic() - began:.0f} s"
    lines = ["", f"{name}: {len(storm.plan)} tasks in {scene.place.value}; {took}"]
    for what, count in [*sorted(storm.counts.items()), ("violations", len(storm.violations))]:
        lines.append(f"{what:<52}{count:>6}")
    if storm.violations:
        lines += [*storm.violations[:20], f"the repositories and logs are in {storm.folder}"]
    else:
        shutil.rmtree(storm.folder)
    print("\n".join(lines), end="\n\n", flush=True)
    return not storm.violations


def is_caught(source: str, name: str) -> bool:
    """Play a mutant's scene. True if the audit made the right complaints."""
    mutant = MUTANTS[name]
    if (count := source.count(mutant.old)) != 1:
        print(f"NOT APPLIED {name}: {mutant.old!r} is in the source {count} times", flush=True)
        return False
    storm = played(source.replace(mutant.old, mutant.new), mutant.scene, seed=1)
    if not all(complaint in "\n".join(storm.violations) for complaint in mutant.complaints):
        print(f"MISSED {name}: {storm.violations}, in {storm.folder}", flush=True)
        return False
    print(f"caught {name}: {'; '.join(mutant.complaints)}", flush=True)
    shutil.rmtree(storm.folder)
    return True


def main() -> None:
    everything = [*SCENES, *MUTANTS]
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(everything)}")
    parser.add_argument("--seed", type=int, default=1)
    hail = "one in N of git's steps also meets a kill, Ctrl-C or a failure; 200 is heavy"
    parser.add_argument("--hail", type=int, default=0, metavar="N", help=hail)
    parser.add_argument("--program", type=Path, default=PROGRAM, help="another copy of lattice.py")
    options = parser.parse_args()
    if unknown := set(options.names) - set(everything):
        parser.error(f"there is no scene or mutant {', '.join(unknown)}")
    source = options.program.read_text()

    def passes(name: str) -> bool:
        if name in MUTANTS:
            return is_caught(source, name)
        return comes_through(source, name, options.seed, options.hail)

    with ThreadPoolExecutor(AT_ONCE) as pool:
        results = list(pool.map(passes, options.names or everything))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
