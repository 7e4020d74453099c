"""The storms: where each is played, with which flags and stories, and what it must show."""

from __future__ import annotations

import random
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from storm import stories
from storm.stories import STORIES, Task


class Place(Enum):
    """Where the branch is."""

    REMOTE = "two clones, a remote and a server"
    CHECKED_OUT = "one repository, with the branch checked out"
    ASIDE = "one repository"


class Judge(Enum):
    """Who decides whether a change may rewrite old tests."""

    REVIEWER = "a reviewer, who sees every change"
    BUILDER = "the builder's agent, in a run of its own"
    PERSON = "the person, since the command owes no verdict"


class Scene(NamedTuple):
    story_names: Sequence[str]
    place: Place = Place.ASIDE
    judge: Judge = Judge.PERSON
    next_week: Sequence[str] = ()  # stories that join the plan once the first are squash-merged
    # Every cue must be played, but one kill can spoil another's effect. So a scene names the counts
    # that no race can keep at zero.
    must_see: Sequence[str] = ()
    hail: int = 0  # One in so many of git's steps also meets a kill, Ctrl-C or a failure.

    def plan(self, rng: random.Random) -> list[Task]:
        if self.story_names[0] in stories.HEADS_OF_A_LINE:
            return lines_of_three(self.story_names)
        tasks: list[Task] = []
        shared_files = (len(self.story_names) + len(self.next_week)) // 5 + 1
        for names in (list(self.story_names), list(self.next_week)):
            rng.shuffle(names)
            for name in sorted(names, key=needs_a_blocker):
                task = Task(len(tasks) + 1, name, STORIES[name])
                task.shared = f"shared/{rng.randrange(shared_files)}"
                task.declares_paths = rng.random() < 0.5
                task.after = blockers_of(name, tasks, rng)
                tasks.append(task)
        return tasks


def needs_a_blocker(name: str) -> bool:
    return name == "stranded" or bool(STORIES[name].follows)


def blockers_of(name: str, earlier: Sequence[Task], rng: random.Random) -> list[int]:
    """Choose a task's blockers. Only a stranded one waits for a task that will never be done."""
    if name == "stranded":
        return [rng.choice([task.number for task in earlier if task.story.ends != "done"])]
    if follows := STORIES[name].follows:
        return [rng.choice([task.number for task in earlier if task.story_name == follows])]
    sound = [task.number for task in earlier if task.story.ends == "done"]
    return rng.sample(sound, min(len(sound), rng.choice((0, 0, 1, 2))))


def lines_of_three(heads: Sequence[str]) -> list[Task]:
    """Give each head two followers, and let each three wait for those before them."""
    tasks: list[Task] = []
    for head in heads:
        after = [task.number for task in tasks[-3:] if task.story.ends == "done"]
        for name in (head, "follower", "follower"):
            number = len(tasks) + 1
            tasks.append(Task(number, name, STORIES[name], f"shared/{number}", after=after))
    return tasks


ANYWHERE = [
    "calm",
    *stories.BUILDERS,
    *stories.GIT_HABITS,
    *stories.TESTS,
    *stories.PERSON,
    *stories.KILLS,
]
SCENES = {
    "crowd": Scene(
        [
            *ANYWHERE,
            *stories.REVIEWERS,
            *stories.SECOND_THOUGHTS,
            *stories.BASE,
            *stories.SERVER,
            *stories.NEVER_DONE,
            *["calm"] * 10,
        ],
        Place.REMOTE,
        Judge.REVIEWER,
        must_see=["kills: the server", "move: refused by git", "steps: check failed"],
    ),
    "checkout": Scene(
        ANYWHERE,
        Place.CHECKED_OUT,
        Judge.BUILDER,
        must_see=["kills: `run`", "person: reply", "steps: review approve"],
    ),
    "week": Scene(
        [*stories.BASE, *stories.TESTS, *stories.SECOND_THOUGHTS, "removed after the squash"],
        next_week=["squash", "redo", "killed after the move", "accept, then a message", "calm"],
        must_see=["build: mends a merge", "person: accept", "person: redo", "person: squash"],
    ),
    "carry": Scene(["squash", "carried"], must_see=["person: --carry"]),
    "switches": Scene(["switch"] * 4),
    "line": Scene(list(stories.HEADS_OF_A_LINE), must_see=["kills: `run`, in a full line"]),
    "steps": Scene(["every step"], must_see=["kills: `run`, at a step of git's"]),
    "hang": Scene(["hang"], must_see=["build: idles on half a task"]),
}
