"""The storm's repositories, and the person who works in one and commits to its branches."""

from __future__ import annotations

import os
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path

from harness import clean_environment, scratch_account
from storm.scenes import Place
from storm.stories import PROJECT, Task, plan_text

SETTINGS = """
[user]
name = Person
email = person@example.com
[init]
defaultBranch = main
[merge]
autoStash = true
[filter "copy"]
clean = cat
smudge = cat
"""
HOME_FILES = {".gitconfig": SETTINGS, ".profile": "umask 022\n", "Documents/diary": "Dear diary\n"}


class Person:
    """Has uncommitted work of every kind, and remembers how the checkout and home should look."""

    def __init__(self, folder: Path, place: Place, plan: Sequence[Task], first_week: int) -> None:
        self.folder, self.place = folder, place
        self.checkout, self.home = folder / "first", folder / "home"
        self.slots = self.home / ".local/state/lattice/slots"
        self.clones = [self.checkout]
        self.origin = self.checkout  # the repository whose branch counts
        self.branch = "main" if place is Place.CHECKED_OUT else "lattice/tasks"
        self.ref = f"refs/heads/{self.branch}"
        self.commits: list[str] = []  # on the branch
        self.base_commits: list[str] = []
        self.lines: list[tuple[str, str]] = []  # each file that they added a line to, and the line
        self.squashed: list[str] = []  # refs that keep the branch as it was then, as a forge's do
        self.removed: list[str] = []  # from the base, after a squash
        self.busy = threading.RLock()
        self.environment = {
            **{k: v for k, v in clean_environment().items() if not k.startswith("GIT_")},
            **scratch_account(folder),
            "GIT_CONFIG_GLOBAL": str(self.home / ".gitconfig"),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CEILING_DIRECTORIES": str(folder),
            "GIT_OPTIONAL_LOCKS": "0",
        }
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)
        for path, text in HOME_FILES.items():
            (self.home / path).parent.mkdir(exist_ok=True)
            (self.home / path).write_text(text)
        self._write("TASKS.md", plan_text(plan[:first_week]))
        self._start_project(plan)
        self.first_commit = self.git(self.checkout, "rev-parse", "HEAD")
        self.git(self.checkout, "update-ref", "refs/remotes/origin/main", "HEAD")
        if place is Place.REMOTE:
            self.origin = folder / "remote.git"
            self.git(folder, "clone", "--bare", "first", "remote.git")
            self.git(self.checkout, "remote", "add", "origin", str(self.origin))
            self.git(folder, "clone", "remote.git", "second")
            self.clones.append(folder / "second")
        self._leave_work_about(plan)
        self.expected = self.look()
        self.expected_at_home = self.look_at_home()

    def git(self, folder: Path, *words: str, stdin: str = "", **variables: str) -> str:
        environment = {**self.environment, **variables}
        ran = subprocess.run(
            ["git", *words],
            cwd=folder,
            env=environment,
            input=stdin,
            text=True,
            capture_output=True,
        )
        if ran.returncode:
            raise RuntimeError(f"git {' '.join(words)} failed in {folder}: {ran.stderr}")
        return ran.stdout.rstrip("\n")

    def _write(self, path: str, text: str) -> None:
        (self.checkout / path).parent.mkdir(parents=True, exist_ok=True)
        (self.checkout / path).write_text(text)

    def _start_project(self, plan: Sequence[Task]) -> None:
        for path, text in PROJECT.items():
            self._write(path, text)
        for path in ("dirty", "staged", "stashed"):
            self._write(path, "first\n")
        for task in plan:
            self._write(task.shared, "first\n")
            for path, old_text in task.numbered(task.story.starts_with).items():
                self._write(path, old_text or "")
        # To run a filter, as for Git LFS, git first flushes its output, though nobody may be there.
        filtered = [task for task in plan if task.story_name == "killed in the move"]
        self._write(".gitattributes", "".join(f"{t.own_file} filter=copy\n" for t in filtered))
        self.git(self.checkout, "init")
        self.git(self.checkout, "add", ".")
        self.git(self.checkout, "commit", "-m", "Begin")

    def _leave_work_about(self, plan: Sequence[Task]) -> None:
        self.git(self.checkout, "worktree", "add", "-b", "other", str(self.folder / "other"))
        self._write("stashed", "the person's\n")
        self.git(self.checkout, "stash")
        self._write("staged", "the person's\n")
        self.git(self.checkout, "add", "staged")
        edits = [path for task in plan for path, text in task.edits.items() if text]
        in_the_way = [path for path in edits if path.startswith("private/")]
        for path in ("dirty", "untracked", "ignored.cache", *in_the_way):
            self._write(path, "the person's\n")

    def look(self) -> dict[str, str]:
        """Describe all that Lattice must leave alone in the checkout."""
        seen = {
            "HEAD": self.git(self.checkout, "rev-parse", "--symbolic-full-name", "HEAD"),
            "the index": self.git(self.checkout, "diff", "--cached"),
            "the stash": self.git(self.checkout, "stash", "list", "--format=%H"),
            "the settings": (self.checkout / ".git/config").read_text(),
        }
        status = self.git(self.checkout, "status", "--porcelain", "--ignored", "-uall")
        for line in status.splitlines():
            path = self.checkout / line[3:]
            if not line.startswith("!! .lattice/"):
                seen[line[3:]] = f"{line[:2]} {path.read_text() if path.is_file() else 'gone'}"
        for line in self.git(self.checkout, "show-ref").splitlines():
            commit, ref = line.split()
            if ref != self.ref and not ref.startswith(("refs/lattice/", "refs/remotes/")):
                seen[ref] = commit
        for clone in self.clones[1:]:
            seen[f"the {clone.name} clone"] = self.git(clone, "status", "--porcelain")
        return seen

    def look_at_home(self) -> dict[str, str]:
        """The text of each file there, but for caches and Lattice's own."""
        others = (self.home / ".cache", self.slots.parent)
        return {
            str(path.relative_to(self.home)): path.read_text()
            for path in self.home.rglob("*")
            if path.is_file() and not any(map(path.is_relative_to, others))
        }

    def is_undisturbed(self) -> bool:
        with self.busy:
            return self.look() == self.expected

    def move_aside(self, task: Task) -> None:
        """Take out of a task's way those files that are still as the person left them."""
        with self.busy:
            seen = self.look()
            for path in task.edits:
                if path in self.expected and seen.get(path) == self.expected[path]:
                    (self.checkout / path).unlink()
                    if not self.expected.pop(path).startswith("!!"):
                        self.git(self.checkout, "restore", path)

    def switch(self) -> None:
        """Go to the branch or, from there, to a new one at its tip, where a landing would fit."""
        with self.busy:
            if self.expected["HEAD"] == self.ref:
                tip = self.git(self.checkout, "rev-parse", "HEAD")
                self.git(self.checkout, "switch", "--create", f"topic-{tip}")
                self.expected["HEAD"] = ref = f"refs/heads/topic-{tip}"
                self.expected[ref] = tip
            else:
                self.git(self.checkout, "switch", self.branch)
                self.expected["HEAD"] = self.ref

    def commit(self, path: str, line: str) -> None:
        """Add a line to a file on the branch."""
        with self.busy:
            self.lines.append((path, line))
            if self.place is Place.CHECKED_OUT:
                self.commits.append(self._commit_line(path, line))
            else:
                while not self._commit_without_a_checkout(path, line):
                    pass

    def commit_to_base(self, path: str, line: str) -> None:
        """Add a line to a file on main."""
        with self.busy:
            self.lines.append((path, line))
            self._note_base(self._commit_line(path, line))

    def squash(self) -> bool:
        """Squash-merge the branch into main. False if the branch lacks some of main's commits."""
        with self.busy:
            tip = self.git(self.checkout, "rev-parse", self.ref)
            if self.git(self.checkout, "rev-list", f"{tip}..main"):
                return False
            tree = f"{tip}^{{tree}}"
            commit = self.git(self.checkout, "commit-tree", "-p", "main", "-m", "Squash", tree)
            self.git(self.checkout, "merge", "--ff-only", "--no-autostash", commit)
            self._note_base(commit)
            ref = f"refs/pull/{len(self.squashed) + 1}/head"
            self.git(self.checkout, "update-ref", ref, tip)
            self.squashed.append(ref)
            self.expected[ref] = tip
            return True

    def plan_next_week(self, plan: Sequence[Task]) -> None:
        """On main, take out a task's work, and add tasks to the plan."""
        with self.busy:
            self.removed = [t.own_file for t in plan if t.story_name == "removed after the squash"]
            for path in self.removed:
                (self.checkout / path).unlink()
            self._write("TASKS.md", plan_text(plan))
            self.git(self.checkout, "commit", "-m", "Next week", "--", "TASKS.md", *self.removed)
            self._note_base(self.git(self.checkout, "rev-parse", "HEAD"))

    def _note_base(self, commit: str) -> None:
        self.base_commits.append(commit)
        self.expected["refs/heads/main"] = commit

    def _commit_line(self, path: str, line: str) -> str:
        with open(self.checkout / path, "a") as file:
            file.write(f"{line}\n")
        self.git(self.checkout, "add", path)
        self.git(self.checkout, "commit", "-m", line, "--", path)
        return self.git(self.checkout, "rev-parse", "HEAD")

    def _commit_without_a_checkout(self, path: str, line: str) -> bool:
        """Add a line to a file on the branch. False if the branch moved meanwhile."""
        origin, index = self.origin, os.fspath(self.folder / "index")
        tip = self.git(origin, "rev-parse", self.ref)
        text = f"{line}\n"
        if self.git(origin, "ls-tree", tip, path):
            text = self.git(origin, "show", f"{tip}:{path}") + "\n" + text
        blob = self.git(origin, "hash-object", "-w", "--stdin", stdin=text)
        self.git(origin, "read-tree", tip, GIT_INDEX_FILE=index)
        entry = f"100644,{blob},{path}"
        self.git(origin, "update-index", "--add", "--cacheinfo", entry, GIT_INDEX_FILE=index)
        tree = self.git(origin, "write-tree", GIT_INDEX_FILE=index)
        commit = self.git(origin, "commit-tree", "-p", tip, "-m", line, tree)
        try:
            self.git(origin, "update-ref", self.ref, commit, tip)
        except RuntimeError as error:
            if "cannot lock ref" not in str(error):
                raise
            return False
        self.commits.append(commit)
        return True
