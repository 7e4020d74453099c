"""The storm's builder and reviewer. It asks the storm for its orders, acts, reports, and ends."""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
import time


def write(path: str, text: str | None) -> None:
    """Write or delete a file. No kill leaves it empty, which the storm would take for lost work."""
    if text is not None:
        draft = f"{os.environ['TMPDIR']}/draft"
        with open(draft, "w") as file:
            file.write(text)
        os.replace(draft, path)
    elif os.path.exists(path):
        os.unlink(path)


def start_daemon() -> None:
    """Start a child that leaves its parent's process group, and will not be asked to stop."""
    if os.fork() == 0:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.closerange(0, 1024)
        time.sleep(900)
        os._exit(0)


def main() -> None:
    briefing = sys.stdin.read()
    facts = {
        "life": os.environ["STORM_LIFE"],
        "moment": "review" if "VERDICT: approve" in briefing else "build",
        "thread": os.environ["LATTICE_THREAD"],
        "title": briefing.partition("# The task: ")[2].partition("\n")[0],
        "briefing": briefing,
        "folder": os.getcwd(),
    }
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["STORM"] + "/socket")
        storm = connection.makefile("rw")
        print(json.dumps(facts), file=storm, flush=True)
        orders = json.loads(storm.readline())
        if orders["habit"] and os.system(f"exec >&2\n{orders['habit']}"):
            sys.exit("A git command that works in any clone has failed.")
        for path, text in orders["files"].items():
            write(path, text)
        if orders["shell"]:
            os.system(f"exec >&2\n{orders['shell']}")
        if orders["starts_daemon"]:
            start_daemon()
        print("acted", file=storm, flush=True)
        storm.readline()
    if orders["never_ends"]:
        time.sleep(900)
    print(orders["words"])
    sys.exit(orders["code"])


if __name__ == "__main__":
    main()
