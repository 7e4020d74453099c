"""Someone who types commands in a repository, with the three agent programs at hand."""

from __future__ import annotations

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from harness import PROGRAM, ROOT, Lattice

from .account import Account, write_file
from .scripted_model import Conversation, Move, Say

BRANCH = "lattice/tasks"
# The limits must not be taken for the agent's own, nor the at signs for the names of files.
TASK = "Greet a@b, and those who hit the rate limit or their usage quota, from a @property."
PLAN = f"- [ ] Greet callers\n  {TASK}\n"
UNATTENDED = {"claude": "claude -p", "codex": "codex exec", "gemini": "gemini --skip-trust"}
EDIT_FLAGS = {
    "claude": "--permission-mode acceptEdits",
    "codex": "--sandbox workspace-write",
    "gemini": "--approval-mode auto_edit",
}
DONE = Say("Wrote hello.txt.\n\nVERDICT: done")
APPROVE = Say("Good.\n\n**VERDICT: approve**")


def greet(conversation: Conversation) -> Move:
    return conversation.in_turn(conversation.write("hello.txt", "Hello"), DONE)


def is_review(conversation: Conversation) -> bool:
    return '"VERDICT: rework"' in conversation.text  # Only a reviewer's briefing offers it.


class User:
    """Someone with a repository, a copy of lattice.py at an awkward path, and the three agents."""

    def __init__(self, folder: Path, model_url: str) -> None:
        self.account = Account(folder, model_url)
        self.environment = self.account.environment
        self.project = folder / "my project"
        program = folder / "Lattice's copy/lattice.py"
        program.parent.mkdir()
        shutil.copy(PROGRAM, program)
        self.lattice = shlex.join([sys.executable, str(program)])
        write_file(self.project / "src/app.py", "app\n")
        write_file(self.project / "src/property.py", "# not to be attached\n")
        write_file(self.project / "TASKS.md", PLAN)
        self.shell("git init --quiet")
        self.commit()

    def start(self, command: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            shlex.split(command),
            cwd=self.project,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )

    def shell(self, command: str, stdin: str = "") -> str:
        """Run a command line that must succeed, and return all that it printed."""
        with self.start(command) as process:
            return finish(process, 0, stdin)

    def commit(self) -> None:
        self.shell("git add .")
        self.shell("git commit --quiet --allow-empty --message Start")

    def set_up(self, make: str, server: Lattice) -> None:
        """Run `lattice setup`. The agent is then started with no variable of Lattice's."""
        self.shell(f"{self.lattice} setup {make} --url {server.url}")
        self.account.trust(make, self.project)

    def add_hooks(self, kind: str, server: Lattice) -> str:
        """Install Claude Code's plugin, or set up one make. Return the make that has the hooks."""
        if kind != "plugin":
            self.set_up(kind, server)
            return kind
        source = self.project.parent / "plugin"
        shutil.copytree(ROOT / ".claude-plugin", source / ".claude-plugin")
        shutil.copy(PROGRAM, source)
        self.shell(f"claude plugin marketplace add {source}")
        self.shell("claude plugin install lattice@lattice")
        self.environment["LATTICE_URL"] = server.url
        return "claude"

    def prompt(self, make: str) -> str:
        return self.shell(f"{UNATTENDED[make]} {EDIT_FLAGS[make]}", stdin="Carry on.\n")

    def start_run(self, flags: str) -> subprocess.Popen[str]:
        """Start `lattice run`, in which a single failed round parks a task."""
        return self.start(f"{self.lattice} run TASKS.md --workers 1 --rounds 1 {flags}")

    def run_plan(self, flags: str, code: int = 0) -> str:
        with self.start_run(flags) as run:
            return finish(run, code)

    def ask_lattice(self, command: str) -> Any:
        return json.loads(self.shell(f"{self.lattice} {command} --json"))

    def standing(self, number: int = 1) -> tuple[str, int]:
        thread = self.ask_lattice(f"get {number}")["thread"]
        return thread["state"], thread["rounds"]

    def log(self) -> str:
        """All that the first task's runs have printed so far."""
        path = self.project / ".lattice/logs/thread-1.log"
        return path.read_text() if path.exists() else ""

    def landed(self) -> list[str]:
        """The subjects of the commits on the plan's branch, oldest first."""
        return self.shell(f"git log --reverse --format=%s HEAD..{BRANCH}").splitlines()

    def landed_files(self) -> list[str]:
        return self.shell(f"git diff --name-only --no-renames HEAD {BRANCH}").splitlines()

    def files(self) -> dict[str, bytes]:
        listed = self.shell("git ls-files -z --cached --others").split("\0")
        return {name: (self.project / name).read_bytes() for name in listed if name}


def finish(process: subprocess.Popen[str], code: int = 0, stdin: str = "") -> str:
    try:
        output, _ = process.communicate(stdin, timeout=300)
    except subprocess.TimeoutExpired:
        process.terminate()
        pytest.fail(f"it did not end: {process.communicate()[0]}")
    assert process.returncode == code, output
    return output
