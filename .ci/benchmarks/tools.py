"""What the parts of the benchmark share: a thin client, timing, process figures and tables.

Times are taken at the client, from before the request is sent until its last byte is back. The
client is a bare socket and parses afterwards, because its own cost would pull every ratio to 1.
"""

from __future__ import annotations

import json
import os
import py_compile
import re
import select
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from harness import PROGRAM, Lattice
from releases import RELEASES

NEWEST = RELEASES[-1]


class Run(NamedTuple):
    """What a part is given: an empty folder, and the command line's options."""

    folder: Path
    quick: bool
    url: str | None
    minutes: float

    def command(self, released: bool = False) -> tuple[str, str]:
        """What starts this checkout's lattice.py, or the newest release's."""
        if not released:
            return sys.executable, str(PROGRAM)
        program = self.folder / "released.py"
        program.write_text(NEWEST.source(), encoding="utf-8")
        return sys.executable, str(program)

    def installed(self, released: bool = False) -> tuple[str, str]:
        """The same, but from bytecode, as when it is installed."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        shutil.copy(self.command(released)[-1], folder / "lattice.py")
        py_compile.compile(str(folder / "lattice.py"), doraise=True)
        (folder / "launcher.py").write_text("import sys, lattice; sys.exit(lattice.main())")
        return sys.executable, str(folder / "launcher.py")

    @contextmanager
    def server(self, released: bool = False) -> Iterator[Lattice]:
        """A new and empty server. It is killed, as it may be busy, and its data is removed."""
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            server = Lattice(Path(folder), self.command(released))
            server.start()
            try:
                yield server
            finally:
                server.kill()


class WrongAnswer(Exception):
    """The server did not do what was being timed, so the figures mean nothing."""


def expect(truth: object, otherwise: str) -> None:
    if not truth:
        raise WrongAnswer(otherwise)


class Client:
    """One kept-alive connection, as one agent. Sending and receiving are apart, for waits."""

    def __init__(self, url: str, token: str = "") -> None:
        address = urlsplit(url)
        self.socket = socket.create_connection((address.hostname, address.port or 80), 330)
        self.url, self.host, self.token = url, address.netloc, token
        self.calls = self.body_bytes = 0

    @staticmethod
    def register(url: str, name: str, role: str | None = None) -> Client:
        client = Client(url)
        client.token = client.call("POST /register", name=name, role=role)["token"]
        return client

    def send(self, route: str, key: str = "", /, **fields: object) -> None:
        body = json.dumps(fields) if fields else ""
        head = f"{route} HTTP/1.1\r\nHost: {self.host}\r\nContent-Length: {len(body)}\r\n"
        head += f"Authorization: Bearer {self.token}\r\n" if self.token else ""
        head += f"Idempotency-Key: {key}\r\n" if key else ""
        self.route, self.sent_at = route, time.perf_counter()
        self.socket.sendall(f"{head}\r\n{body}".encode())

    def read(self) -> bytes:
        data = self.socket.recv(1 << 16)
        expect(data, f"the server hung up on {self.route}")
        return data

    def receive(self) -> Any:
        data = self.read()
        while b"\r\n\r\n" not in data:
            data += self.read()
        head, _, body = bytearray(data).partition(b"\r\n\r\n")
        length = int(re.findall(rb"Content-Length: (\d+)", head)[0])
        while len(body) < length:
            body += self.read()
        self.answered_at = time.perf_counter()
        self.calls, self.body_bytes = self.calls + 1, self.body_bytes + length
        if not head.startswith(b"HTTP/1.1 200"):
            raise WrongAnswer(f"{self.route} answered {body.decode()}")
        return json.loads(body)

    def call(self, route: str, key: str = "", /, **fields: object) -> Any:
        self.send(route, key, **fields)
        return self.receive()

    def time(self, route: str, /, **fields: object) -> float:
        self.call(route, **fields)
        return self.ms

    @property
    def ms(self) -> float:
        """How long the last call took."""
        return (self.answered_at - self.sent_at) * 1000

    def has_news(self) -> bool:
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(0))

    def close(self) -> None:
        self.socket.close()


def medians(rounds: int, *probes: Callable[[], float]) -> list[float]:
    """Each probe's median. They take turns, there and back, so that noise falls on all alike."""
    samples: list[list[float]] = [[] for _ in probes]
    turns = [*zip(probes, samples)]
    for _ in range(rounds):
        for probe, taken in turns:
            taken.append(probe())
        turns.reverse()
    return [*map(median, samples)]


def status(pid: int, field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def resident_mb(server: Lattice) -> float:
    return status(server.process.pid, "VmRSS") / 1024


def peak_mb(server: Lattice) -> float:
    return status(server.process.pid, "VmHWM") / 1024


def descriptors(server: Lattice) -> int:
    return len(os.listdir(f"/proc/{server.process.pid}/fd"))


def process_cpu_ms(pid: int) -> float:
    """A process's CPU time, from the clock of clock_getcpuclockid(3): /proc counts in 10 ms."""
    return time.clock_gettime(~pid << 3 | 2) * 1000


def cpu_ms(server: Lattice) -> float:
    return process_cpu_ms(server.process.pid)


def cpu_of(server: Lattice, client: Client, route: str, /, **fields: object) -> tuple[Any, float]:
    """A call's reply, and the milliseconds of CPU that the server spent meanwhile."""
    before = cpu_ms(server)
    reply = client.call(route, **fields)
    return reply, cpu_ms(server) - before


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.2f}"


def line(label: str, *cells: str) -> None:
    print(f"{label:<58}" + "".join(f"{cell:>11}" for cell in cells).rstrip(), flush=True)


def heading(title: str, measured: str = "measured", reference: str = "") -> None:
    print()
    line(title, measured, reference, "ratio" if reference else "", "target")


def row(label: str, value: float, reference: float | None = None, target: str = "") -> None:
    """Print a figure. A target such as "<= 1.5" is on the ratio, where there is a reference."""
    judged = value / reference if reference else value
    cells = (number(reference), f"{judged:.2f}") if reference else ("", "")
    met = True
    if target:
        relation, bound = target.split()
        met = ("<" if judged < float(bound) else ">" if judged > float(bound) else "=") in relation
    line(label, number(value), *cells, target, "" if met else "MISSED")


def release_row(value: float, label: str = "") -> None:
    row(f"  release {NEWEST.commit}{label}", value)
