"""A person at a shell in their checkout, with `lattice` and a scripted `claude` at hand."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from harness import PROGRAM, clean_environment

BRANCH = "lattice/tasks"
PYTHON = shlex.quote(sys.executable)
AGENT_PROGRAMS = ("claude", "codex", "gemini")
LEADS_OUT_OF_HOME = re.compile(r"XDG_.*|CARGO_.*|POETRY_.*|UV_(CACHE|PROJECT)_.*|VIRTUAL_ENV")


class Author:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checkout = folder / "project"
        self.home = folder / "home"
        self.notes = folder / "notes"
        programs = folder / "bin"
        for made in (self.checkout, self.home, self.notes, programs):
            made.mkdir()

        (programs / "lattice").symlink_to(PROGRAM)
        agent = Path(__file__).with_name("agent.py").read_text()
        (programs / "claude").write_text(f"#!{sys.executable} -I\n{agent}")
        (programs / "claude").chmod(0o755)
        (folder / "gitconfig").write_text("[user]\nname = Pat\nemail = pat@localhost\n")

        inherited = clean_environment().items()
        self.environment = {
            **{name: value for name, value in inherited if not LEADS_OUT_OF_HOME.fullmatch(name)},
            **registry_settings(),
            "PATH": os.pathsep.join([str(programs), *folders_with_no_agent()]),
            "HOME": str(self.home),
            "NOTES": str(self.notes),
            "GIT_CONFIG_GLOBAL": str(folder / "gitconfig"),
        }

    @contextmanager
    def typing(self, command: str, folder: Path | None = None) -> Iterator[subprocess.Popen[str]]:
        with subprocess.Popen(
            ["bash", "-ec", command],
            cwd=folder or self.checkout,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.terminate()

    def types(self, command: str, folder: Path | None = None, code: int = 0) -> str:
        with self.typing(command, folder) as process:
            said = process.communicate(timeout=900)[0]
        print(f"$ {command}\n{said}")
        assert process.returncode == code, said
        return said

    def write(self, files: Mapping[str, str]) -> None:
        for name, text in files.items():
            (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
            (self.checkout / name).write_text(text)

    def puts_on_path(self, folder: Path) -> None:
        """Next after the scripted `claude`, which nothing may hide."""
        programs, rest = self.environment["PATH"].split(os.pathsep, 1)
        self.environment["PATH"] = os.pathsep.join([programs, str(folder), rest])

    def empties_home(self) -> None:
        """Forget every cache and store, so that a run must make its own from nothing."""
        shutil.rmtree(self.home)
        self.home.mkdir()

    def scripts(self, scripts: Mapping[str, str]) -> None:
        """Tell the agent what to do for each title."""
        (self.notes / "scripts.json").write_text(json.dumps(scripts))

    def plans(self, scripts: Mapping[str, str], text: str = "", **unplanned: str) -> None:
        """Commit a plan of these titles, and all else that is in the checkout."""
        self.scripts({**scripts, **unplanned})
        self.write({"TASKS.md": text or "".join(f"- [ ] {title}\n" for title in scripts)})
        self.types("git init -qb main; git add -A; git commit -qm Plan")

    def landed(self) -> list[str]:
        return self.types(f"git log --first-parent --format=%s main..{BRANCH}").splitlines()

    def built(self) -> list[str]:
        return (self.notes / "built").read_text().splitlines()

    def checksum(self, folder: Path) -> str:
        return self.types("find . -type f ! -name '*.pyc' -exec cksum {} + | sort | cksum", folder)

    def types_in_a_fresh_clone(self, commit: str, command: str, code: int = 0) -> str:
        commit = self.types(f"git rev-parse {commit}").strip()
        clone = self.folder / f"clone-{commit}"
        self.types(f"git clone -q --no-checkout . {clone}")
        self.types(f"git checkout -q {commit}", clone)
        said = self.types(command, clone, code)
        shutil.rmtree(clone)
        return said

    def has_a_green_branch(self, command: str) -> None:
        commits = self.types(f"git rev-list --first-parent main..{BRANCH}").split()
        assert commits
        for commit in commits:
            self.types_in_a_fresh_clone(commit, command)
        assert self.types("git status --porcelain") == ""


def folders_with_no_agent() -> list[str]:
    """The machine's PATH, less any folder with a real agent program, which has someone's login."""
    return [
        folder
        for folder in os.get_exec_path()
        if not any(Path(folder, name).exists() for name in AGENT_PROGRAMS)
    ]


@cache
def registry_settings() -> dict[str, str]:
    """The registries that the real home's settings name, as variables for a home with none."""
    questions = {
        "npm_config_registry": "npm config get registry",
        "PIP_INDEX_URL": f"{PYTHON} -m pip config get global.index-url",
    }
    answers = {name: subprocess.getstatusoutput(asked) for name, asked in questions.items()}
    return {name: answer for name, (code, answer) in answers.items() if code == 0}


def writes(files: Mapping[str, str]) -> str:
    """A script that writes these files."""
    return "\n".join(f"printf %s {shlex.quote(text)} > {path}" for path, text in files.items())


def in_order(scripts: Mapping[str, str]) -> str:
    """The text of a plan whose tasks each wait for the one before."""
    return "".join(f"- [ ] {number}. {title}\n" for number, title in enumerate(scripts, 1))


def printed(said: str, start: str) -> str:
    """The first command of this kind that a person is told to type."""
    found = re.search(rf"`({start}[^`]*)`|({start}.*)", said)
    assert found, said
    return found[1] or found[2]


def suggested(said: str, flag: str) -> str:
    """The flag, with its value, as a hint gives it."""
    found = re.search(rf"""{flag} ("[^"]+"|'.+?'(?=[\s`.,;]|$))""", said)
    assert found, said
    return found[0]
