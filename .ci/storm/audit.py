"""What a storm left behind, judged from git and from what the scripted agents saw."""

from __future__ import annotations

import subprocess
from collections import Counter
from collections.abc import Iterator
from typing import Any

from checks.storm_person import Person
from checks.storm_stories import Task
from harness import Lattice

Json = dict[str, Any]

# What Lattice itself said had happened, by the words of its messages.
SAYINGS = {
    "handed on for review": "The work is in commit",
    "sent back for a conflict": "It conflicts with",
    "checks failed": "The check `",
    "runs timed out": "was stopped at its time limit",
    "markers refused": "left the markers",
    "idle runs refused": "changed nothing, and gave no verdict",
    "silent reviews refused": "The reviewer gave no verdict",
    "files in the way": "Your files are in the way",
    "leases lapsed": "was silent for",
    "landed as it was cancelled": "This landed on",
}


class Audit:
    """Each check yields its violations."""

    def __init__(self, server: Lattice, person: Person, plan: dict[str, Task]) -> None:
        self.person, self.plan = person, plan
        rows = server.call("GET /timeline?plan=TASKS.md")["tasks"]
        self.threads: dict[str, Json] = {row["title"]: row for row in rows}
        self.thread_count = len(rows)
        self.said = {row["title"]: self._messages(server, row["id"]) for row in rows}
        self.fresh = person.folder / "fresh"
        person.git(person.folder, "clone", "--branch", person.branch, str(person.origin), "fresh")
        log = person.git(
            self.fresh, "log", "--reverse", "--format=%H %s", f"{person.first_commit}..HEAD"
        )
        self.subjects = dict(line.split(" ", 1) for line in log.splitlines())  # by commit

    @staticmethod
    def _messages(server: Lattice, thread_id: int) -> list[str]:
        bodies, after = [], 0
        while page := server.call(f"GET /threads/{thread_id}?after={after}")["messages"]:
            bodies += [message["body"] for message in page]
            after = page[-1]["id"]
        return bodies

    def check_tasks(self) -> Iterator[str]:
        if self.thread_count != len(self.plan):
            yield f"{len(self.plan)} tasks have {self.thread_count} threads"
        for title, thread in self.threads.items():
            task, state = self.plan[title], thread["state"]
            name = f"{title} ({task.story_name})"
            commits = [commit for commit, subject in self.subjects.items() if subject == title]
            if state != task.story.ends:
                yield f"{name} is {state}, not {task.story.ends}: {thread.get('why')}"
            if state not in ("done", "cancelled") and not thread.get("why"):
                yield f"{name} is {state}, and does not say why"
            if len(commits) > 1:
                yield f"{name} landed {len(commits)} times"
            elif state == "done" and task.story_name != "unchanged":
                if not commits:
                    yield f"{name} is done, but is not on the branch"
                elif thread.get("commit") != commits[0]:
                    yield f"{name} landed as {commits[0]}, but names {thread.get('commit')}"
            elif commits and not task.story_name.startswith("late cancel"):
                yield f"{name} is on the branch, but should not be"
            elif commits and not any(commits[0] in body for body in self.said[title]):
                yield f"{name} landed as it was cancelled, and does not say so"
            if task.story_name == "message" and not task.has_heard:
                yield f"{name} went on without hearing the person's message"
            for moment in task.played:
                for cue in task.cues_left(moment):
                    yield f"{name} never came to its cue {cue!r}"

    def check_commits(self) -> Iterator[str]:
        person, parent = self.person, self.person.first_commit
        for commit in person.commits:
            if commit not in self.subjects:
                yield f"the person's commit {commit} was lost"
        for commit, subject in self.subjects.items():
            person.git(self.fresh, "checkout", "--force", "--detach", commit)
            person.git(self.fresh, "clean", "-fdx")
            if person.git(self.fresh, "rev-parse", f"{commit}^@") != parent:
                yield f"{subject}, {commit}, does not stand on the commit before it alone"
            if subject in self.plan:
                yield from self._check_landing(self.plan[subject], commit)
            elif commit not in person.commits:
                yield f"{subject}, {commit}, is neither a task's commit nor the person's"
            if subprocess.call(["sh", "check.sh"], cwd=self.fresh, env=person.environment):
                yield f"{subject}, {commit}, fails the check"
            parent = commit

    def _check_landing(self, task: Task, commit: str) -> Iterator[str]:
        name, git = f"{task.title} ({task.story_name})", self.person.git
        changed = set(git(self.fresh, "diff", "--name-only", f"{commit}^", commit).splitlines())
        if changed != {task.own_file, task.shared, *task.edits}:
            yield f"{name} landed the wrong files: {sorted(changed)}"
        own_file = self.fresh / task.own_file
        own = own_file.read_text() if own_file.exists() else ""
        if not own.startswith("whole"):
            yield f"{name} landed half done"
        if own not in task.approved:
            yield f"{name} landed without approval"
        before = git(self.fresh, "show", f"{commit}^:{task.shared}").splitlines()
        after = (self.fresh / task.shared).read_text().splitlines()
        if "=======" in after:
            yield f"{name} landed with the markers of a conflict"
        elif sorted(after) != sorted([*before, task.title]):
            yield f"{name} did more to {task.shared} than add its line"

    def check_checkout(self) -> Iterator[str]:
        expected, seen = self.person.expected, self.person.look()
        for name in sorted({*expected, *seen}):
            if expected.get(name) != seen.get(name):
                was, now = expected.get(name), seen.get(name)
                yield f"the person's checkout changed: {name} was {was!r}, and is {now!r}"

    def check_leftovers(self) -> Iterator[str]:
        """Unfinished tasks may keep their work. A stamp's second part is its thread's id."""
        person = self.person
        unfinished = {str(t["id"]) for t in self.threads.values() if not t["resolution"]}

        def is_needed(stamp: str) -> bool:
            return stamp.partition("-")[2].partition("-")[0] in unfinished

        for folder in {*person.clones, person.origin}:
            refs = person.git(folder, "for-each-ref", "--format=%(refname)", "refs/lattice")
            for ref in refs.splitlines():
                if not is_needed(ref.rpartition("/")[2]):
                    yield f"a ref is left in {folder.name}: {ref}"
        for clone in person.clones:
            for path in [*clone.glob(".lattice/worktrees/*"), *clone.glob(".git/worktrees/*")]:
                is_draft = path.suffix == ".draft" and path.is_file()  # of a record, cut by a kill
                if path.name != "other" and not is_draft and not is_needed(path.name):
                    yield f"a worktree is left: {path}"
            for path in clone.glob(".git/**/*.lock"):
                yield f"a lock of git's is left: {path}"
        if not (person.checkout / ".git/worktrees/other").exists():
            yield "the person's own worktree has gone"

    def violations(self) -> list[str]:
        checks = (self.check_tasks, self.check_commits, self.check_checkout, self.check_leftovers)
        return [violation for check in checks for violation in check()]

    def counts(self) -> Counter[str]:
        counts = Counter(f"tasks: {thread['state']}" for thread in self.threads.values())
        counts["commits: on the branch, checked again"] = len(self.subjects)
        counts["commits: the person's"] = len(self.person.commits)
        bodies = [body for said in self.said.values() for body in said]
        for name, words in SAYINGS.items():
            counts[f"threads say: {name}"] = sum(words in body for body in bodies)
        return counts
