"""The releases, oldest first. Adding a line puts one under checks/releases."""

from __future__ import annotations

import subprocess
from typing import NamedTuple

from harness import ROOT


class Release(NamedTuple):
    commit: str
    format: int  # its database's user_version

    def source(self, path: str = "lattice.py") -> str:
        """One of its files. This needs the history, which a shallow clone lacks."""
        command = ["git", "show", f"{self.commit}:{path}"]
        return subprocess.check_output(command, cwd=ROOT, encoding="utf-8")


RELEASES = [
    Release("f3bc3aa", format=1),
    Release("77fac42", format=2),
    Release("f65e18a", format=3),
]
