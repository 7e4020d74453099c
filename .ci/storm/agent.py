"""The storm's builder and reviewer. It asks the storm for its cue, acts, reports, and ends."""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
import time

# A cue's last words and exit code, if they are not those of a task well done.
ENDINGS = {
    "fails": ("Something went wrong.", 1),
    "asks": ("Which way should this go?\nVERDICT: ask", 0),
    "hits a limit": ("You have reached your usage limit. Try again later.", 1),
    "exits 75": ("", 75),
    "says unchanged": ("It is right as it is.\nVERDICT: unchanged", 0),
    "rejects": ("Do it again.\nVERDICT: rework", 0),
    "is silent": ("I have looked at it.", 0),
    "approves, then crashes": ("VERDICT: approve", 1),
}
IDLE = ("does nothing", "idles on half a task", "hits a limit", "says unchanged", "asks")
NEVER_ENDS = ("hangs", "is killed", "is cancelled")


def read(path: str) -> str:
    if not os.path.exists(path):
        return ""
    with open(path) as file:
        return file.read()


def write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def start_daemon() -> None:
    """A child that leaves its parent's process group, and will not be asked to stop."""
    if os.fork() == 0:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.closerange(0, 1024)
        time.sleep(900)
        os._exit(0)


def add_line(path: str, line: str) -> None:
    """Add a line, keeping both sides of any conflict."""
    lines = [each for each in read(path).splitlines() if not each.startswith(("<", "=", ">"))]
    write(path, "".join(f"{each}\n" for each in dict.fromkeys([*lines, line])))


def build(cue: str, number: int, shared: str, edits: dict[str, str | None]) -> None:
    own_file, draft = f"tasks/{number}", os.urandom(6).hex()
    if cue in IDLE:
        return
    if cue == "fails" or cue in NEVER_ENDS:
        return write(own_file, f"half {draft}\n")
    lines = [f"whole {draft}"]
    if not os.path.exists(f"tasks/person-{number}"):  # which has taken this port
        lines.append(f"port {number}")
    if cue == "breaks the check":
        lines.append("broken")
    if cue == "relies on an ignored file":
        write("made.cache", "here\n")
        lines.append("needs made.cache")
    write(own_file, "\n".join(lines) + "\n")
    if cue != "leaves markers":
        add_line(shared, f"Job {number}")
    for path, text in edits.items():
        if text:
            write(path, text)
        elif os.path.exists(path):
            os.unlink(path)
    if cue == "commits by itself":
        os.system("git add . && git commit -qm 'My own commit'")
    if cue == "ruins its worktree":
        os.system("rm .git; git reset -q --hard")


def main() -> None:
    moment, briefing = sys.argv[1], sys.stdin.read()
    title = briefing.partition("# The task: ")[2].partition("\n")[0]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["STORM"] + "/socket")
        storm = connection.makefile("rw")
        facts = {"moment": moment, "title": title, "briefing": briefing, "folder": os.getcwd()}
        print(json.dumps({"life": os.environ["STORM_LIFE"], **facts}), file=storm, flush=True)
        orders = json.loads(storm.readline())
        cue = orders["cue"]
        if moment == "build":
            build(cue, orders["number"], orders["shared"], orders["edits"])
        else:
            write("review.txt", "A reviewer's edits must not land.\n")
        if cue in NEVER_ENDS or cue == "leaves a daemon":
            start_daemon()
        print("acted", file=storm, flush=True)
        storm.readline()
    if cue in NEVER_ENDS:
        time.sleep(900)
    words, code = ENDINGS.get(cue, ("Done." if moment == "build" else "VERDICT: approve", 0))
    print(words)
    sys.exit(code)


if __name__ == "__main__":
    main()
