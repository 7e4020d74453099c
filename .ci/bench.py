#!/usr/bin/env python3
"""Measure Lattice, and print each figure beside its target. Needs Linux, and for some parts wrk.

Machines differ and are noisy, so each time is set against a reference measured in alternation
with it, and targets are on that ratio. Each part starts its own servers on loopback, with default
settings, and with its data and the home in temporary folders; TMPDIR picks the disk. A missed
target is marked, but only a wrong answer fails the run. Each file in benchmarks/ states its method.
"""

from __future__ import annotations

import argparse
import ipaddress
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.bodies import bodies
from benchmarks.cost import cost
from benchmarks.hook import hook
from benchmarks.idle import idle
from benchmarks.paths import paths
from benchmarks.plans import plans
from benchmarks.runs import growth, large, runs, waiting
from benchmarks.sandbox import sandbox
from benchmarks.scale import scale
from benchmarks.soak import soak
from benchmarks.speed import memory, speed
from benchmarks.tools import Run, WrongAnswer
from harness import scratch_account

OF_THE_SERVER = (speed, memory, cost, hook, scale, idle, plans, paths, bodies, soak)
OF_A_RUN = (sandbox, runs, large, growth, waiting)
PARTS = {part.__name__: part for part in (*OF_THE_SERVER, *OF_A_RUN)}


def loopback_url(text: str) -> str:
    with suppress(ValueError):
        url = urlsplit(text)
        address = ipaddress.ip_address(
            "127.0.0.1" if url.hostname == "localhost" else url.hostname or ""
        )
        if url.scheme == "http" and address.is_loopback:
            host = f"[{address}]" if address.version == 6 else address
            return f"http://{host}:{url.port or 80}"
    raise argparse.ArgumentTypeError("must be http:// on loopback, such as http://127.0.0.1:3000")


def measure(name: str, options: argparse.Namespace) -> None:
    print(f"== {name}: {PARTS[name].__doc__}", flush=True)
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="lattice-bench-") as folder:
        try:
            PARTS[name](Run(Path(folder), options.quick, options.url, options.minutes))
        except WrongAnswer as error:
            sys.exit(f"{name} failed: {error}")
    print(f"({name} took {time.monotonic() - began:.0f} s)\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all but soak")
    add("--quick", action="store_true", help="small and short: it only proves that the parts work")
    add("--url", type=loopback_url, help="run `speed` on this server, which it fills with messages")
    add("--minutes", type=float, default=10, help="how long `soak` lasts; 10 by default")
    options = parser.parse_args()
    parts = options.parts or (["speed"] if options.url else [p for p in PARTS if p != "soak"])
    if not set(parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if options.url and parts != ["speed"]:
        parser.error("--url is for `speed` alone")
    with tempfile.TemporaryDirectory(prefix="lattice-bench-") as account:
        os.environ.update(scratch_account(Path(account)))
        for name in parts:
            measure(name, options)


if __name__ == "__main__":
    main()
