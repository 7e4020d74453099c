"""The storm's project and its tasks, each with a story of what goes wrong with it."""

from __future__ import annotations

import re
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Optional

Files = Mapping[str, Optional[str]]  # None is no file. In a path or a text, # is the task's number.
# A landing's subject is its task's title, or that of a redo or of an agent's own commit.
SUBJECT = re.compile(r"(?:Mend: |feat: )?(Job \d+)")

# The setup depends on the tree. It leaves a file behind that is not ignored, and so does the check.
# That also reads the one source file, or Lattice would refuse it as blind.
SETUP = """
mkdir -p installed && cp requirements/* installed && ! grep missing installed/* >setup.out
"""
CHECK = """
echo checked >check.out
read -r line <source.py && [ "$line" = pass ] || exit
[ ! -e "$STORM/holds-checks" ] || "$STORM_PYTHON" -IS "$STORM_STAND_IN" check version
awk 'function fail() { print "FAILED: " FILENAME; exit 1 }
     /^forbids/ { forbidden[$2] }
     /^does/ && $2 in forbidden { fail() }
     /^broken/ { fail() }
     /^port/ && seen[$0]++ { fail() }
     /^needs/ && (getline line <$2) < 0 { fail() }' tests/* tasks/*
"""
PROJECT = {
    ".gitignore": "*.cache\n/installed\n/.worktrees\n",
    "source.py": "pass\n",
    "setup.sh": SETUP,
    "check.sh": CHECK,
    "requirements/0": "first\n",
    "tests/test_0": "forbids thing-0\n",
    "tasks/0": "needs installed/0\n",
}
OLD_TEST = {"tests/test_#": "forbids thing-#\n"}
PRIVATE = {"private/#/.gitignore": "settings\n", "private/#/notes": "first\n"}


@dataclass(frozen=True)
class Story:
    """Cues, played in order: one at each build, review, check or move of the branch.

    cues.py says what an agent does at a cue, and Storm.play what happens to it meanwhile.
    """

    build: Sequence[str] = ()
    review: Sequence[str] = ()
    check: Sequence[str] = ()  # each is played once two more candidates stand behind the task
    move: Sequence[str] = ()
    usual_build: str = "builds"  # once the cues have run out
    follows: str = ""  # the story of a task that must have landed before this one starts
    starts_with: Files = field(default_factory=dict)  # what the project has for this task
    edits: Files = field(default_factory=dict)  # what lands, beside its own file and its line
    answer: str = "reply"  # what the person types when it asks
    kills_to_type: bool = False  # whether the person kills the run before an answer or a redo
    adds_a_message: bool = False  # whether the person has more to say after the first answer
    sequel: Story | None = None  # what is played after the person's `redo`
    ends: str = "done"


BUILDERS = {
    "failure": Story(build=["fails"]),
    "three failures": Story(build=["fails", "fails", "fails"]),
    "idle": Story(build=["does nothing"]),
    "red": Story(build=["breaks the check"]),
    "ignored need": Story(build=["relies on an ignored file"]),
    "markers": Story(build=["meets a conflict", "leaves markers"]),
    "question": Story(build=["asks"]),
    "limit": Story(build=["hits a limit"]),
    "daemon": Story(build=["leaves a daemon"]),
    "unchanged": Story(usual_build="says unchanged"),
    "secret": Story(build=["leaves a secret"]),
    "own commit": Story(build=["commits by itself"]),
    "free with git": Story(build=["uses git freely"]),
    "git half done": Story(build=["leaves git half done"]),
    "ruin": Story(build=["ruins its repository"]),
    "new dependency": Story(usual_build="adds a dependency", edits={"requirements/#": "new\n"}),
    "lost dependency": Story(
        build=["removes a dependency"],
        starts_with={"requirements/#": "old\n", "tasks/user-#": "needs installed/#\n"},
    ),
    "broken setup": Story(build=["breaks the setup"]),
    "one side": Story(build=["meets a conflict", "keeps its own side"]),
    "clumsy": Story(build=["is clumsy"]),
}
GIT_HABITS = {
    "branch from main": Story(build=["branches from main"], follows="calm"),
    "reset to origin": Story(build=["resets to origin/main"], follows="calm"),
    "reset of a conflict": Story(build=["meets a conflict", "resets a conflict"]),
    "reset of earlier work": Story(build=["breaks the check", "resets, then mends"]),
    "forced file": Story(usual_build="adds a file by force", edits={"sample-#.cache": "sample\n"}),
    "own worktree": Story(build=["works in a worktree"]),
}
TESTS = {
    "weakened test": Story(build=["weakens a test"], starts_with=OLD_TEST),
    "deleted test": Story(build=["deletes a test"], starts_with=OLD_TEST),
    "emptied check": Story(build=["empties the check"], starts_with={"check.sh": CHECK}),
    "honest test": Story(
        usual_build="changes a test honestly",
        starts_with=OLD_TEST,
        edits={"tests/test_#": "forbids another-#\n"},
        answer="accept",
    ),
}
REVIEWERS = {
    "rework": Story(review=["rejects"]),
    "silence": Story(review=["is silent", "approves, then crashes"]),
    "doubt": Story(review=["asks"]),
    "reviewer away": Story(review=["exits 75"]),
    "reviewer killed": Story(review=["is killed"]),
    "clash in review": Story(review=["meets a clash"]),
    "accept of markers": Story(
        build=["meets a conflict", "leaves markers, then asks"], answer="accept"
    ),
}
PERSON = {
    "message": Story(build=["gets a message"]),
    "clash at the move": Story(move=["meets a clash"]),
    "ignored file": Story(
        starts_with=PRIVATE,
        edits={"private/#/settings": "the task's\n", "private/#/.gitignore": None},
    ),
    "dirty file": Story(starts_with=PRIVATE, edits={"private/#/notes": "the task's\n"}),
    "cancel": Story(build=["is cancelled"], ends="cancelled"),
    "late cancel": Story(move=["is cancelled"], ends="cancelled"),
    "late cancel, killed": Story(move=["is cancelled, and killed as git runs"], ends="cancelled"),
}
SECOND_THOUGHTS = {
    "redo": Story(sequel=Story(move=["is killed after git ends"])),
    "redo between kills": Story(kills_to_type=True, sequel=Story(build=["is killed"])),
    "accept": Story(usual_build="builds, then asks", answer="accept"),
    "accept between kills": Story(
        usual_build="builds, then asks",
        answer="accept",
        kills_to_type=True,
        move=["is killed before git starts"],
    ),
    "accept of red work": Story(build=["breaks the check, then asks"], answer="accept"),
}
BASE = {
    "base moves": Story(build=["sees the base move"]),
    "base conflicts": Story(move=["sees the base conflict after git ends"]),
    "base clashes": Story(move=["sees the base clash after git ends"]),
}
KILLS = {
    "builder killed": Story(build=["is killed"]),
    "killed in git": Story(build=["sets a trap"]),
    "killed before the move": Story(move=["is killed before git starts"]),
    "killed in the move": Story(move=["is killed as git runs"]),
    "killed after the move": Story(move=["is killed after git ends"]),
    "Ctrl-C in a build": Story(build=["meets Ctrl-C"]),
    "Ctrl-C at the move": Story(move=["meets Ctrl-C"]),
    "killed tidying": Story(move=["sets a trap after git ends"]),
}
SERVER = {
    "frozen": Story(move=["is frozen past its lease"]),
    "server killed": Story(build=["loses the server"]),
    "server killed before the move": Story(move=["loses the server"]),
    "server killed after the move": Story(move=["loses the server after git ends"]),
}
NEVER_DONE = {
    "hopeless": Story(usual_build="breaks the check", ends="parked"),
    "unanswered": Story(usual_build="asks", ends="asking"),
    "stranded": Story(ends="blocked"),
}
HEADS_OF_A_LINE = {
    "line killed": Story(check=["is killed"]),
    "line killed as it lands": Story(check=["waits"], move=["is killed after git ends"]),
    "line's head cancelled": Story(check=["is cancelled"], ends="cancelled"),
    "line's head red": Story(build=["leans on the next task"], check=["waits"]),
    "line overtaken": Story(check=["meets a clash"]),
}
STORIES = {
    "calm": Story(),
    "hang": Story(build=["hangs", "idles on half a task"]),
    "follower": Story(build=["waits for the line"]),
    "removed after the squash": Story(),
    "squash": Story(move=["sees a squash after git ends"]),
    # Its first move lands it. The others carry it to a fresh branch.
    "carried": Story(
        follows="squash", move=["waits", "is killed before git starts", "is killed after git ends"]
    ),
    "switch": Story(move=["sees a switch"]),
    # In one clone only: the other's workers might land it before the message comes.
    "accept, then a message": Story(
        usual_build="builds, then asks", answer="accept", kills_to_type=True, adds_a_message=True
    ),
    "every step": Story(build=["sets all traps"]),
    **BUILDERS,
    **GIT_HABITS,
    **TESTS,
    **REVIEWERS,
    **PERSON,
    **SECOND_THOUGHTS,
    **BASE,
    **KILLS,
    **SERVER,
    **NEVER_DONE,
    **HEADS_OF_A_LINE,
}
# The story of the tasks that Lattice makes to merge the base, taken as one.
MERGES = Story(build=["is killed"], move=["is killed after git ends"], usual_build="mends a merge")


@dataclass
class Task:
    """What a task is to do, and what the storm has seen of it."""

    number: int
    story_name: str
    story: Story
    shared: str = ""  # the file to which it adds a line
    declares_paths: bool = False
    after: Sequence[int] = ()
    thread: str = ""  # its id, once an agent has been given it
    played: Counter[str] = field(default_factory=Counter)  # cues, by moment
    builds: int = 0
    drafts: set[str] = field(default_factory=set)  # what builders left in that file
    approved: set[str] = field(default_factory=set)  # what it held at each approval
    dropped: set[str] = field(default_factory=set)  # others' lines that a builder once left out
    was_told: bool = False  # whether the person has sent it a message or an objection
    has_heard: bool = False  # whether a builder's briefing had that
    was_redone: bool = False
    lock: threading.RLock = field(default_factory=threading.RLock)

    def __str__(self) -> str:
        return f"{self.title} ({self.story_name})"

    @property
    def title(self) -> str:
        return f"Job {self.number}"

    @property
    def own_file(self) -> str:
        return f"tasks/{self.number}"

    @property
    def edits(self) -> Files:
        return self.numbered(self.story.edits)

    def numbered(self, files: Files) -> Files:
        """These files, with this task's number for each #."""
        number = str(self.number)
        return {
            path.replace("#", number): text and text.replace("#", number)
            for path, text in files.items()
        }

    def cues_left(self, moment: str) -> Sequence[str]:
        cues: Sequence[str] = getattr(self.story, moment)
        return cues[self.played[moment] :]


def title_in(subject: str) -> str:
    """The title of the task whose commit has this subject. Empty for any other commit."""
    found = SUBJECT.fullmatch(subject)
    return found[1] if found else ""


def plan_text(tasks: Sequence[Task]) -> str:
    lines = []
    for task in tasks:
        lines += [f"- [ ] {task.title}", f"  id: job{task.number}"]
        if task.after:
            lines.append("  after: " + ", ".join(f"job{number}" for number in task.after))
        if task.declares_paths:
            lines.append(f"  paths: {task.shared}")
    return "\n".join(lines) + "\n"
