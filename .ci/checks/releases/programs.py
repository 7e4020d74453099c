"""A lattice.py, of a release or of today, and a checkout to run it in."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import pytest

from checks.releases.calls import (
    ADMIN_TOKEN,
)
from harness import Lattice
from releases import RELEASES

# That the checks can fail is shown by mutants. One release is enough for that.
first_release = pytest.mark.parametrize("release", RELEASES[:1], indirect=True, ids=["first"])
MAIN_GUARD = '\nif __name__ == "__main__":'
# All that a command finds on its PATH, so that it can't find an agent program of this machine's.
TOOLS = ("cat", "echo", "git", "grep", "rm", "sed", "sh", "sleep", "tee", "touch")


class Program:
    """One lattice.py. It is run as a module, so that it is compiled only once."""

    def __init__(self, folder: Path, source: str) -> None:
        self.folder, self.source = folder, source
        (folder / "lattice.py").write_text(source, encoding="utf-8")
        self.command = [sys.executable, "-S", "-m", "lattice"]
        (folder / "bin").mkdir()
        for tool in TOOLS:
            (folder / "bin" / tool).symlink_to(shutil.which(tool) or tool)

    def server(self, folder: Path, **settings: str) -> Lattice:
        settings.update(PYTHONPATH=str(self.folder), ADMIN_TOKEN=ADMIN_TOKEN)
        return Lattice(folder, self.command, **settings)

    def environment(self, cwd: Path, **variables: str) -> dict[str, str]:
        home = cwd.parent / "home"
        home.mkdir(exist_ok=True)
        return {
            "HOME": str(home),
            "TMPDIR": str(cwd.parent),
            "PATH": str(self.folder / "bin"),
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(self.folder),
            "PORT": "0",
            "DB_PATH": str(cwd / "unused.db"),
            **variables,
        }

    def run(
        self, arguments: Sequence[str], cwd: Path, stdin: str = "", **variables: str
    ) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*self.command, *arguments],
            cwd=cwd,
            env=self.environment(cwd, **variables),
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            timeout=120,
        )

    def start(self, arguments: Sequence[str], cwd: Path) -> subprocess.Popen[bytes]:
        return subprocess.Popen([*self.command, *arguments], cwd=cwd, env=self.environment(cwd))


def git(folder: Path, *words: str) -> str:
    return subprocess.check_output(["git", *words], cwd=folder, encoding="utf-8")


def new_checkout(folder: Path) -> Path:
    """A repository with src/a.py staged."""
    (folder / "src").mkdir(parents=True)
    (folder / "src/a.py").touch()
    git(folder, "init", "--quiet")
    git(folder, "add", "src")
    return folder
