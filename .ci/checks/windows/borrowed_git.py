"""Lend Linux's git to a Python under Wine, where there is no Git for Windows.

`lending()` serves git on loopback. Under Wine, `borrow(port)` sends a process's calls of git there.
So it tries Lattice's Windows code, but not Windows' git.
"""

from __future__ import annotations

import json
import os
import socket
import socketserver
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# No settings of this machine's, and the line ends that Git for Windows gives by default.
ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_COUNT": "1",
    "GIT_CONFIG_KEY_0": "core.autocrlf",
    "GIT_CONFIG_VALUE_0": "true",
}
BYTES = "latin-1"  # carries any bytes through JSON
real_popen = subprocess.Popen


def linux_path(word: str) -> str:
    """Translate a word that is a path on one of Wine's drives. Z is the whole file system."""
    from checks.windows.wine import PREFIX  # which a Python under Wine can't import

    drives = {"Z:": "", "C:": str(PREFIX / "drive_c")}
    return drives[word[:2]] + word[2:].replace("\\", "/") if word[:2] in drives else word


class Lender(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        words, cwd, variables, stdin = json.loads(self.rfile.readline())
        ran = subprocess.run(
            ["git", *map(linux_path, words)],
            cwd=linux_path(cwd),
            env={**ENVIRONMENT, **{name: linux_path(value) for name, value in variables.items()}},
            input=stdin.encode(BYTES),
            capture_output=True,
        )
        reply = [ran.returncode, ran.stdout.decode(BYTES), ran.stderr.decode(BYTES)]
        self.wfile.write(json.dumps(reply).encode())


@contextmanager
def lending() -> Iterator[int]:
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Lender) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


class BorrowedGit:
    """As much of Popen as Lattice uses for git."""

    port = 0

    def __init__(self, words: list[str], how: dict[str, Any]) -> None:
        variables = {name: value for name, value in how["env"].items() if name.startswith("GIT_")}
        self.call = [words[1:], os.fspath(how["cwd"]), variables]

    def communicate(self, stdin: bytes) -> tuple[bytes, bytes]:
        with socket.create_connection(("127.0.0.1", self.port)) as lender:
            lender.sendall(json.dumps([*self.call, stdin.decode(BYTES)]).encode() + b"\n")
            with lender.makefile("rb") as reply:
                self.returncode, out, err = json.load(reply)
        return out.encode(BYTES), err.encode(BYTES)


def popen(words: Any, **how: Any) -> Any:
    return BorrowedGit(words, how) if words[0] == "git" else real_popen(words, **how)


def borrow(port: int) -> None:
    BorrowedGit.port = port
    vars(subprocess)["Popen"] = popen
