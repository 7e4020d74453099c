"""The storm's plan: tasks that share files, each with a story of what goes wrong with it."""

from __future__ import annotations

import random
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# The project's check. It leaves a file behind, and it calls git so that a kill can be aimed at it.
CHECK = """
git version >check.out
awk '/^broken/ { exit 1 }
     /^port/ && seen[$0]++ { exit 1 }
     /^needs/ && (getline line <$2) < 0 { exit 1 }' tasks/*
"""


class Story(NamedTuple):
    """Cues, played in order: one at each run of the builder or reviewer, or move of the branch.

    storm_agent.py and storm_git.py act on them, and then Storm.play does.
    """

    build: Sequence[str] = ()
    review: Sequence[str] = ()
    move: Sequence[str] = ()
    usual_build: str = "builds"  # once the cues have run out
    ends: str = "done"


STORIES = {
    "calm": Story(),
    # Builders
    "failure": Story(build=["fails"]),
    "three failures": Story(build=["fails", "fails", "fails"]),
    "hang": Story(build=["hangs", "idles on half a task"]),
    "idle": Story(build=["does nothing"]),
    "red": Story(build=["breaks the check"]),
    "ignored need": Story(build=["relies on an ignored file"]),
    "markers": Story(build=["meets a conflict", "leaves markers"]),
    "question": Story(build=["asks"]),
    "limit": Story(build=["hits a limit"], review=["exits 75"]),
    "own commit": Story(build=["commits by itself"]),
    "ruin": Story(build=["ruins its worktree"]),
    "daemon": Story(build=["leaves a daemon"]),
    "unchanged": Story(usual_build="says unchanged"),
    "hopeless": Story(usual_build="breaks the check", ends="parked"),
    "unanswered": Story(usual_build="asks", ends="asking"),
    "stranded": Story(ends="blocked"),
    # Reviewers
    "rework": Story(review=["rejects"]),
    "silence": Story(review=["is silent", "approves, then crashes"]),
    "doubt": Story(review=["asks"]),
    # The person
    "message": Story(build=["gets a message"]),
    "clash in review": Story(review=["meets a clash"]),
    "clash at the move": Story(move=["meets a clash"]),
    "ignored file": Story(),
    "dirty file": Story(),
    "cancel": Story(build=["is cancelled"], ends="cancelled"),
    "late cancel": Story(move=["is cancelled"], ends="cancelled"),
    "late cancel, killed": Story(move=["is cancelled, and killed as git runs"], ends="cancelled"),
    # Kills
    "builder killed": Story(build=["is killed"]),
    "reviewer killed": Story(review=["is killed"]),
    "killed in git": Story(build=["sets a trap"]),
    "killed before the move": Story(move=["is killed before git starts"]),
    "killed in the move": Story(move=["is killed as git runs"]),
    "killed after the move": Story(move=["is killed after git ends"]),
    "killed tidying": Story(move=["sets a trap for the tidying"]),
    "frozen": Story(move=["is frozen past its lease"]),
    "server killed": Story(build=["loses the server"]),
    "server killed before the move": Story(move=["loses the server"]),
    "server killed after the move": Story(move=["loses the server after git ends"]),
}
NEEDS_A_SERVER = [name for name in STORIES if name.startswith(("frozen", "server killed"))]


@dataclass
class Task:
    """What a task is to do, and what the storm has seen of it."""

    number: int
    story_name: str
    shared: str  # the file to which it adds a line
    declares_paths: bool
    after: list[int]
    played: dict[str, int] = field(default_factory=lambda: {"build": 0, "review": 0, "move": 0})
    approved: set[str] = field(default_factory=set)  # what its own file held at each approval
    has_heard: bool = False  # whether a builder's briefing had the person's message
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def story(self) -> Story:
        return STORIES[self.story_name]

    @property
    def title(self) -> str:
        return f"Job {self.number}"

    @property
    def own_file(self) -> str:
        return f"tasks/{self.number}"

    @property
    def edits(self) -> dict[str, str | None]:
        """Further files to write or delete, where the person has something uncommitted."""
        folder = f"private/{self.number}"
        if self.story_name == "ignored file":
            return {f"{folder}/settings": "the task's\n", f"{folder}/.gitignore": None}
        if self.story_name == "dirty file":
            return {f"{folder}/notes": "the task's\n"}
        return {}

    def cues_left(self, moment: str) -> Sequence[str]:
        cues: Sequence[str] = getattr(self.story, moment)
        return cues[self.played[moment] :]


def make_plan(rng: random.Random, story_names: Sequence[str]) -> dict[str, Task]:
    """Tasks by title. Only a stranded one waits for a task that will never be done."""
    names = list(story_names)
    rng.shuffle(names)
    names.sort(key=lambda name: name == "stranded")
    tasks: list[Task] = []
    for number, name in enumerate(names, 1):
        if name == "stranded":
            after = [rng.choice([t.number for t in tasks if t.story.ends != "done"])]
        else:
            sound = [task.number for task in tasks if task.story.ends == "done"]
            after = rng.sample(sound, min(len(sound), rng.choice((0, 0, 1, 2))))
        shared = f"shared/{rng.randrange(len(names) // 5 + 1)}"
        tasks.append(Task(number, name, shared, rng.random() < 0.5, after))
    return {task.title: task for task in tasks}


def plan_text(plan: dict[str, Task]) -> str:
    lines = []
    for task in plan.values():
        lines += [f"- [ ] {task.title}", f"  id: job{task.number}"]
        if task.after:
            lines.append("  after: " + ", ".join(f"job{number}" for number in task.after))
        if task.declares_paths:
            lines.append(f"  paths: {task.shared}")
    return "\n".join(lines) + "\n"
