"""What the checks and the benchmark share: a lattice.py process on loopback, and calls to it."""

from __future__ import annotations

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

T = TypeVar("T")
ROOT = Path(__file__).resolve().parent.parent
PROGRAM = ROOT / "lattice.py"
SETTINGS = re.compile(r"LATTICE_.*|OTEL_.*|CLAUDE_.*|HOST|PORT|DB_PATH|ADMIN_TOKEN|TRUST_PROXY")
AGENT_PROGRAMS = ("claude", "codex", "gemini")


def clean_environment(**more: str) -> dict[str, str]:
    """This process's environment, without any setting that could point Lattice elsewhere."""
    return {**{k: v for k, v in os.environ.items() if not SETTINGS.fullmatch(k)}, **more}


def scratch_account(folder: Path) -> dict[str, str]:
    """Make folder/home, and return the variables for a person who has only that, and no agent.

    `run` would start an agent unasked, with its owner's login. So a folder on PATH that holds one
    is replaced by a folder of links to its other programs.
    """
    home, path = folder / "home", []
    home.mkdir(exist_ok=True)
    for programs in map(Path, os.get_exec_path()):
        if any((programs / name).exists() for name in AGENT_PROGRAMS):
            others = [each for each in programs.iterdir() if each.name not in AGENT_PROGRAMS]
            programs = Path(tempfile.mkdtemp(prefix="programs-", dir=folder))
            for program in others:
                (programs / program.name).symlink_to(program)
        path.append(str(programs))
    return {
        "HOME": str(home),
        "XDG_CACHE_HOME": str(home / ".cache"),
        "XDG_CONFIG_HOME": str(home / ".config"),
        "XDG_DATA_HOME": str(home / ".local/share"),
        "XDG_STATE_HOME": str(home / ".local/state"),
        "PATH": os.pathsep.join(path),
    }


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def eventually(probe: Callable[[], T | None], seconds: float = 30) -> T:
    """Poll another process's doings until `probe` gives something true."""
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{probe} stayed false for {seconds} s")
        time.sleep(0.02)
    return result


def request(
    url: str, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
) -> tuple[int, bytes]:
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=330)) as connection:
        connection.request(method, path, None if body is None else json.dumps(body), headers or {})
        response = connection.getresponse()
        return response.status, response.read()


def call(url: str, route: str, token: str | None = None, /, **fields: object) -> Any:
    """Call a route such as "POST /threads", and return the reply, which must be a success."""
    method, path = route.split()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    status, raw = request(url, method, path, fields or None, headers)
    if status != 200:
        raise RuntimeError(f"{route} answered {status}: {raw.decode()}")
    return json.loads(raw)


class Lattice:
    """A server process with its data and logs in `folder`. A restart keeps its port."""

    def __init__(
        self, folder: Path, command: Sequence[str] = (sys.executable, str(PROGRAM)), **settings: str
    ) -> None:
        self.folder, self.command = folder, command
        self.db_path, self.log_path = folder / "threads.db", folder / "requests.log"
        self.settings = {"PORT": "0", "DB_PATH": str(self.db_path), **settings}
        self.settings.setdefault("LATTICE_REGISTER_LIMIT", "0")

    def __enter__(self) -> Lattice:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        stderr, environment = self.folder / "stderr.log", clean_environment(**self.settings)
        with open(self.log_path, "ab") as out, open(stderr, "wb") as err:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, env=environment, stdout=out, stderr=err
            )

        def announced() -> re.Match[str] | None:
            if self.process.poll() is not None:
                raise RuntimeError(f"the server did not start: {stderr.read_text()}")
            return re.search(r"listening on (http://\S+:(\d+)) ", stderr.read_text())

        self.url, self.settings["PORT"] = eventually(announced, 300).groups()

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(10)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def call(self, route: str, token: str | None = None, /, **fields: object) -> Any:
        return call(self.url, route, token, **fields)

    def register(self, name: str, role: str | None = None) -> str:
        """Add an agent, by the join token if the server has one, and return its token."""
        join_token = self.settings.get("LATTICE_JOIN_TOKEN")
        return str(self.call("POST /register", join_token, name=name, role=role)["token"])
