"""What a storm left behind, judged from a fresh clone and from what the scripted agents saw."""

from __future__ import annotations

import subprocess
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from storm.cues import SECRET, read
from storm.person import Person
from storm.scenes import Judge
from storm.stories import Task, title_in

Json = dict[str, Any]


class Commit(NamedTuple):
    id: str
    parents: list[str]
    subject: str
    body: str

    @property
    def title(self) -> str:
        return title_in(self.subject)


def differences(expected: dict[str, str], seen: dict[str, str]) -> Iterator[str]:
    for name in sorted({*expected, *seen}):
        if expected.get(name) != seen.get(name):
            yield f"{name} was {expected.get(name)!r}, and is {seen.get(name)!r}"


class Audit:
    """Takes nothing on Lattice's word. Each check yields its violations."""

    def __init__(
        self, get: Callable[[str], Json], person: Person, plan: dict[str, Task], judge: Judge
    ) -> None:
        self.person, self.plan, self.judge = person, plan, judge
        self.threads: list[Json] = get("/timeline?plan=TASKS.md")["tasks"]
        for thread in self.threads:
            thread["steps"] = get(f"/threads/{thread['id']}/steps")["steps"]
            messages = get(f"/threads/{thread['id']}")["messages"]
            thread["said"] = "\n".join(message["body"] for message in messages)
        self.fresh = person.folder / "fresh"
        origin = str(person.origin)
        person.git(person.folder, "clone", "--no-local", "--branch", person.branch, origin, "fresh")
        self.git("fetch", origin, "refs/pull/*:refs/pull/*", person.ref)
        # After a squash the branch starts afresh, so its history is in several parts.
        parts = map(self.history, [*person.squashed, person.branch])
        self.commits = list({commit.id: commit for part in parts for commit in part}.values())
        titles = {commit.title for commit in self.commits}
        self.landed = [task for task in plan.values() if task.title in titles]

    def history(self, tip: str) -> Iterator[Commit]:
        form, since = "--format=%H%n%P%n%s%n%b", f"{self.person.first_commit}..{tip}"
        for entry in self.git("log", "-z", "--first-parent", "--reverse", form, since).split("\0"):
            if entry:
                commit, parents, subject, body = entry.split("\n", 3)
                yield Commit(commit, parents.split(), subject, body)

    def git(self, *words: str) -> str:
        return self.person.git(self.fresh, *words)

    def is_green(self) -> bool:
        """Whether the setup and the check pass on the clone's commit, with no other file there."""
        self.git("clean", "-ffdx")
        command, environment = ["sh", "-c", "sh setup.sh && sh check.sh"], self.person.environment
        ran = subprocess.run(command, cwd=self.fresh, env=environment, capture_output=True)
        return ran.returncode == 0

    def check_tasks(self) -> Iterator[str]:
        titles = [thread["title"] for thread in self.threads if not thread.get("merges")]
        if sorted(titles) != sorted(self.plan):
            yield f"{len(self.plan)} tasks have {len(titles)} threads"
        for thread in self.threads:
            if task := self.plan.get(thread["title"]):
                yield from self._check_ending(task, thread)
                yield from self._check_story(task)
            elif not thread["resolution"]:
                yield f"{thread['title']} is {thread['state']}: {thread.get('why')}"

    def _check_ending(self, task: Task, thread: Json) -> Iterator[str]:
        state = thread["state"]
        commits = [commit.id for commit in self.commits if commit.title == task.title]
        most = 2 if task.was_redone else 1
        if state != task.story.ends:
            yield f"{task} is {state}, not {task.story.ends}: {thread.get('why')}"
        if state not in ("done", "cancelled") and not thread.get("why"):
            yield f"{task} is {state}, and does not say why"
        if len(commits) > most:
            yield f"{task} landed {len(commits)} times"
        elif state == "done" and task.story_name != "unchanged":
            if len(commits) < most:
                yield f"{task} is done, but is not on the branch"
            elif not self._is_or_was_carried_as(thread.get("commit"), commits[-1]):
                yield f"{task} landed as {commits[-1]}, but names {thread.get('commit')}"
        elif commits and not task.story_name.startswith("late cancel"):
            yield f"{task} is on the branch, but should not be"
        elif commits and commits[0][:10] not in thread["said"]:
            yield f"{task} landed as it was cancelled, and does not say so"

    def _is_or_was_carried_as(self, named: str | None, commit: str) -> bool:
        def message(of: str) -> str:
            return self.person.git(self.person.origin, "log", "-1", "--format=%B", of)

        if named and named != commit and self.person.squashed:
            return message(named) == message(commit)
        return named == commit

    def _check_story(self, task: Task) -> Iterator[str]:
        if task.was_told and not task.has_heard:
            yield f"{task} went on without hearing the person's message"
        if task.story_name == "follower" and task.builds != 1:
            yield f"{task} was built {task.builds} times, through no fault of its own"
        for moment in ("build", "review", "check", "move"):
            for cue in task.cues_left(moment):
                yield f"{task} never came to its cue {cue!r}"

    def check_commits(self) -> Iterator[str]:
        person = self.person
        for lost in set(person.commits) - {commit.id for commit in self.commits}:
            yield f"the person's commit {lost} was lost"
        landed: set[str] = set()
        for commit in self.commits:
            name = f"{commit.subject}, {commit.id},"
            self.git("checkout", "--force", "--detach", commit.id)
            if not self.is_green():
                yield f"{name} fails the check"
            if task := self.plan.get(commit.title):
                yield from self._check_landing(task, commit, is_first=task.title not in landed)
                for number in task.after:
                    blocker = self.plan[f"Job {number}"]
                    if blocker.title not in landed and blocker.story_name != "unchanged":
                        yield f"{task} landed before its blocker {blocker}"
                landed.add(task.title)
            elif len(commit.parents) > 1:
                if not set(commit.parents[1:]) <= set(person.base_commits):
                    yield f"{name} merges something other than the base"
            elif commit.id not in person.commits + person.base_commits:
                yield f"{name} is neither a task's commit nor the person's"

    def _check_landing(self, task: Task, commit: Commit, is_first: bool) -> Iterator[str]:
        if len(commit.parents) != 1:
            yield f"{task} landed as a merge"
        changed = set(self.git("diff", "--name-only", commit.parents[0], commit.id).splitlines())
        if changed != ({task.own_file, task.shared, *task.edits} if is_first else {task.own_file}):
            yield f"{task} landed the wrong files: {sorted(changed)}"
        own = read(self.fresh / task.own_file)
        if not own.startswith("whole"):
            yield f"{task} landed half done"
        old_tests = [path for path in changed if path.startswith("tests/") or path == "check.sh"]
        must_be_seen = self.judge is Judge.REVIEWER or old_tests or task.story.answer == "accept"
        if must_be_seen and own not in task.approved and not task.story_name.endswith("red work"):
            yield f"{task} landed without approval"
        for path in old_tests:
            if path not in commit.body:
                yield f"{task} changed {path}, and its commit does not say so"
        before = self.git("show", f"{commit.parents[0]}:{task.shared}").splitlines()
        after = read(self.fresh / task.shared).splitlines()
        if "=======" in after:
            yield f"{task} landed with the markers of a conflict"
        elif is_first and sorted(after) != sorted([*before, task.title]):
            yield f"{task} did more to {task.shared} than add its line"

    def check_tip(self) -> Iterator[str]:
        """Whatever has landed since, the tip must still have each task's work, and the person's."""
        person = self.person
        self.git("checkout", "--force", "--detach", person.branch)
        for task in self.landed:
            own = read(self.fresh / task.own_file)
            has_own_file = own.startswith("whole") or task.own_file in person.removed
            has_edits = all(read(self.fresh / p) == (text or "") for p, text in task.edits.items())
            has_line = task.title in read(self.fresh / task.shared).splitlines()
            if not (has_own_file and has_edits and has_line):
                yield f"the work of {task} has gone from the tip"
        for path, line in person.lines + [(task.shared, task.title) for task in self.landed]:
            if (count := read(self.fresh / path).splitlines().count(line)) != 1:
                yield f"on the tip, {path} has the line {line!r} {count} times"

    def check_merge(self) -> Iterator[str]:
        """Merge the branch into its base. That must be green, and bring nothing back."""
        person = self.person
        self.git("fetch", str(person.checkout), "main")
        self.git("checkout", "--force", "--detach", "FETCH_HEAD")
        try:
            self.git("merge", "--no-edit", person.branch)
        except RuntimeError:
            yield "the branch does not merge into its base"
            return
        if not self.is_green():
            yield "the merge of the branch into its base fails the check"
        if self.git("diff", "--name-only", "HEAD", person.branch):
            yield "the merge of the branch into its base gives a tree that was never checked"
        for path in person.removed:
            if (self.fresh / path).exists():
                yield f"{path} has come back, though the person removed it after the squash"

    def check_persons_files(self) -> Iterator[str]:
        person = self.person
        for difference in differences(person.expected, person.look()):
            yield f"the person's checkout changed: {difference}"
        for difference in differences(person.expected_at_home, person.look_at_home()):
            yield f"the person's home changed: {difference}"

    def check_leftovers(self) -> Iterator[str]:
        """Only unfinished tasks may keep their work. A stamp's second part is its thread's id."""
        person = self.person
        unfinished = {str(thread["id"]) for thread in self.threads if not thread["resolution"]}
        for folder in {*person.clones, person.origin}:
            refs = person.git(folder, "for-each-ref", "--format=%(refname)", "refs/lattice")
            for ref in refs.splitlines():
                stamp = ref.removeprefix("refs/lattice/")
                if stamp.partition("-")[2].partition("-")[0] not in unfinished:
                    yield f"a ref is left in {folder.name}: {ref}"
        for path in person.slots.glob("*/*"):
            yield f"a slot is left: {path}"
        for clone in person.clones:
            for path in clone.glob(".git/**/*.lock"):
                if "lattice" not in path.relative_to(clone / ".git").parts[:1]:
                    yield f"a lock of git's is left: {path}"
        if [path.name for path in person.checkout.glob(".git/worktrees/*")] != ["other"]:
            yield "the person's worktrees have changed"
        if person.origin != person.checkout:
            secret = person.git(person.origin, "hash-object", "--stdin", stdin=SECRET)
            if "missing" not in person.git(
                person.origin, "cat-file", "--batch-check", stdin=secret
            ):
                yield "an agent's secret has reached the remote"

    def violations(self) -> list[str]:
        return [
            *self.check_tasks(),
            *self.check_commits(),
            *self.check_tip(),
            *self.check_merge(),
            *self.check_persons_files(),
            *self.check_leftovers(),
        ]

    def counts(self) -> Counter[str]:
        counts = Counter(f"tasks: {thread['state']}" for thread in self.threads)
        counts["commits: on the branch, checked again"] = len(self.commits)
        counts["commits: merges"] = sum(len(commit.parents) > 1 for commit in self.commits)
        counts["commits: the person's"] = len(self.person.commits + self.person.base_commits)
        for thread in self.threads:
            counts.update(f"steps: {step['kind']} {step['outcome']}" for step in thread["steps"])
        return counts
