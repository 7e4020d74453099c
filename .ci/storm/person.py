"""The storm's repositories, and the person who works in one and commits to the branch."""

from __future__ import annotations

import os
import subprocess
import threading
from enum import Enum
from pathlib import Path

from checks.storm_stories import CHECK, Task, plan_text
from harness import clean_environment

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


class Place(Enum):
    """Where the branch is."""

    REMOTE = "two clones, a remote and a server"
    CHECKED_OUT = "one repository, with the branch checked out"
    ASIDE = "one repository"


class Person:
    """Has uncommitted work of every kind, and remembers how the checkout should look."""

    def __init__(self, folder: Path, place: Place, plan: dict[str, Task]) -> None:
        self.folder, self.place = folder, place
        self.checkout = folder / "first"
        self.clones = [self.checkout]
        self.origin = self.checkout  # the repository whose branch counts
        self.branch = "main" if place is Place.CHECKED_OUT else "lattice/tasks"
        self.ref = f"refs/heads/{self.branch}"
        self.commits: list[str] = []
        self.busy = threading.RLock()
        (folder / "gitconfig").write_text(SETTINGS)
        self.environment = {
            **{k: v for k, v in clean_environment().items() if not k.startswith("GIT_")},
            "GIT_CONFIG_GLOBAL": str(folder / "gitconfig"),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CEILING_DIRECTORIES": str(folder),
            "GIT_OPTIONAL_LOCKS": "0",
        }
        self._start_project(plan)
        self.first_commit = self.git(self.checkout, "rev-parse", "HEAD")
        if place is Place.REMOTE:
            self.origin = folder / "remote.git"
            self.git(folder, "clone", "--bare", "first", "remote.git")
            self.git(self.checkout, "remote", "add", "origin", str(self.origin))
            self.git(folder, "clone", "remote.git", "second")
            self.clones.append(folder / "second")
        self._leave_work_about(plan)
        self.expected = self.look()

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

    def _start_project(self, plan: dict[str, Task]) -> None:
        self._write("TASKS.md", plan_text(plan))
        self._write("check.sh", CHECK)
        self._write(".gitignore", "*.cache\n")
        for path in ("tasks/0", "dirty", "staged", "stashed"):
            self._write(path, "first\n")
        for task in plan.values():
            self._write(task.shared, "first\n")
            if task.edits:
                self._write(f"private/{task.number}/.gitignore", "settings\n")
                self._write(f"private/{task.number}/notes", "first\n")
        # To run a filter, as for Git LFS, git first flushes its output, though nobody may be there.
        filtered = [task for task in plan.values() if task.story_name == "killed in the move"]
        self._write(".gitattributes", "".join(f"{t.own_file} filter=copy\n" for t in filtered))
        self.git(self.checkout, "init")
        self.git(self.checkout, "add", ".")
        self.git(self.checkout, "commit", "-m", "Begin")

    def _leave_work_about(self, plan: dict[str, Task]) -> None:
        self.git(self.checkout, "worktree", "add", "-b", "other", str(self.folder / "other"))
        self._write("stashed", "the person's\n")
        self.git(self.checkout, "stash")
        self._write("staged", "the person's\n")
        self.git(self.checkout, "add", "staged")
        in_the_way = [path for task in plan.values() for path, text in task.edits.items() if text]
        for path in ("dirty", "untracked", "ignored.cache", *in_the_way):
            self._write(path, "the person's\n")

    def look(self) -> dict[str, str]:
        """All that Lattice must leave alone."""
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
        return seen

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

    def commit(self, path: str, line: str) -> None:
        """Add a line to a file on the branch."""
        with self.busy:
            if self.place is Place.CHECKED_OUT:
                with open(self.checkout / path, "a") as file:
                    file.write(f"{line}\n")
                self.git(self.checkout, "add", path)
                self.git(self.checkout, "commit", "-m", line, "--", path)
                self.commits.append(self.git(self.checkout, "rev-parse", "HEAD"))
            else:
                while not self._commit_without_a_checkout(path, line):
                    pass

    def _commit_without_a_checkout(self, path: str, line: str) -> bool:
        """False if the branch moved meanwhile."""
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
