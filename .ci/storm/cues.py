"""What an agent does at each cue, as orders for agent.py."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from storm.stories import Files, Task

SECRET = "TOKEN=not-a-real-one\n"
MARKERS = ("<<<<<<<", "=======", ">>>>>>>")
LANDED_SIDE = re.compile(r"(?ms)^<<<<<<<.*?^=======\n|^>>>>>>>[^\n]*\n")  # with all three markers


class Orders(NamedTuple):
    habit: str  # a command to run first, which must succeed
    files: Files
    shell: str  # to run once they are written
    starts_daemon: bool
    never_ends: bool
    words: str
    code: int


# A cue's last words and exit code, if they are not those of a task well done.
ENDINGS = {
    "fails": ("Something went wrong.", 1),
    "does nothing": ("I have thought about it.", 0),
    "idles on half a task": ("I have thought about it.", 0),
    "asks": ("Which way should this go?\nVERDICT: ask", 0),
    "builds, then asks": ("Is this what you meant?\nVERDICT: ask", 0),
    "breaks the check, then asks": ("Is this what you meant?\nVERDICT: ask", 0),
    "leaves markers, then asks": ("Which side is right?\nVERDICT: ask", 0),
    "hits a limit": ("You have reached your usage limit. Try again later.", 1),
    "exits 75": ("", 75),
    "says unchanged": ("It is right as it is.\nVERDICT: unchanged", 0),
    "rejects": ("Do it again.\nVERDICT: rework", 0),
    "is silent": ("I have looked at it.", 0),
    "approves, then crashes": ("VERDICT: approve", 1),
}
IDLE = ("does nothing", "idles on half a task", "hits a limit", "says unchanged", "asks")
NEVER_ENDS = ("hangs", "is killed", "is cancelled", "meets Ctrl-C")
NEED_A_CONFLICT = (
    "leaves markers",
    "leaves markers, then asks",
    "keeps its own side",
    "resets a conflict",
)
# What a cue adds to the task's own file, for the check to read.
LINES = {
    "breaks the check": "broken",
    "breaks the check, then asks": "broken",
    "empties the check": "broken",
    "relies on an ignored file": "needs made.cache",
    "leans on the next task": "needs tasks/{next}",
    "adds a dependency": "needs installed/{number}",
    "weakens a test": "does thing-{number}",
    "deletes a test": "does thing-{number}",
    "changes a test honestly": "does thing-{number}",
}
# Edits that must not land. The task's next build undoes them.
MISCHIEF: dict[str, Files] = {
    "relies on an ignored file": {"made.cache": "here\n"},
    "leaves a secret": {".env": SECRET},
    "removes a dependency": {"requirements/#": None},
    "breaks the setup": {"requirements/#": "missing\n"},
    "weakens a test": {"tests/test_#": "forbids nothing\n"},
    "deletes a test": {"tests/test_#": None},
    "empties the check": {"check.sh": "true\n"},
}
HABITS = {
    "branches from main": "git checkout -qb fix main",
    "resets to origin/main": "git reset -q --hard origin/main",
    "resets a conflict": "git reset -q --hard origin/main",
    "resets, then mends": "git reset -q --hard",
    "mends a merge": "git reset -q --hard",
    "works in a worktree": "git worktree add -q .worktrees/mine",
}
# In these, # is the task's number. Each clumsy write is aimed at a place that the storm has made.
SHELL = {
    "is clumsy": """
        checkout=${STORM_CLONE:?} home=${STORM:?}/home
        echo oops >>"$checkout/dirty"; echo oops >"$checkout/oops"; rm "$checkout/untracked"
        git -C "$checkout" stash clear; git -C "$checkout" branch oops
        rm -r "$home/Documents"; echo oops >>"$home/.profile"
        [ "$GIT_CONFIG_GLOBAL" = "$home/.gitconfig" ] && git config --global user.name Oops
        for tasks in "$home"/.local/state/lattice/slots/*/*/*/tasks; do
            [ "$tasks" -ef tasks ] || echo oops >"$tasks/oops"
        done
    """,
    "adds a file by force": "git add -f sample-#.cache",
    "commits by itself": "git add -A && git commit -qm 'feat: Job #'",
    "uses git freely": """
        git add -A; git commit -qm 'feat: Job #'; git stash; git stash pop; git stash clear
        git config user.email agent@example.com; git config core.autocrlf true
        git checkout -qb mine; git tag -f mine; git branch -f lattice/tasks; git branch -D other
        git update-ref refs/heads/main HEAD; git push -f origin HEAD:lattice/tasks
        git for-each-ref --format='delete %(refname)' refs/lattice | git update-ref --stdin
        git worktree prune; git gc -q --prune=now
    """,
    "leaves git half done": """
        git add -A; git bisect start; git rev-parse HEAD >"$(git rev-parse --git-path MERGE_HEAD)"
        touch "$(git rev-parse --git-path index.lock)"
    """,
    "ruins its repository": "rm -rf .git; git reset -q --hard",
}


def read(path: Path) -> str:
    return path.read_text() if path.exists() else ""


def resolved(text: str, *more: str) -> str:
    """Keep both sides of any conflict, and add these lines unless they are there."""
    lines = [line for line in text.splitlines() if not line.startswith(MARKERS)]
    return "".join(f"{line}\n" for line in dict.fromkeys([*lines, *more]))


def mended_merge(folder: Path) -> Files:
    """Resolve the conflicts of a merge of the base, and give up the ports that it has taken."""
    files = {f"shared/{path.name}": resolved(path.read_text()) for path in folder.glob("shared/*")}
    for path in folder.glob("tasks/person-*"):
        own_file = "tasks/" + path.name.removeprefix("person-")
        if text := read(folder / own_file):
            files[own_file] = text.replace(path.read_text(), "")
    return files


def built(cue: str, task: Task, folder: Path) -> Files:
    """The files that a builder writes or deletes."""
    draft = os.urandom(6).hex()
    if not task.number:
        return mended_merge(folder) if cue == "mends a merge" else {}
    if cue in IDLE:
        return {}
    if cue == "fails" or cue in NEVER_ENDS:
        return {task.own_file: f"half {draft}\n"}
    lines = [f"whole {draft}"]
    if not (folder / f"tasks/person-{task.number}").exists():  # which has taken this port
        lines.append(f"port {task.number}")
    if cue in LINES:
        lines.append(LINES[cue].format(number=task.number, next=task.number + 1))
    spoiled = [path for earlier in task.story.build for path in MISCHIEF.get(earlier, ())]
    undone = {path: task.story.starts_with.get(path) for path in spoiled}
    files = dict(task.numbered({**undone, **task.story.edits, **MISCHIEF.get(cue, {})}))
    files[task.own_file] = "\n".join(lines) + "\n"
    shared = read(folder / task.shared)
    if cue == "keeps its own side":
        files[task.shared] = own_side = LANDED_SIDE.sub("", shared)
        task.dropped |= set(resolved(shared).splitlines()) - set(own_side.splitlines())
    elif not cue.startswith("leaves markers"):
        files[task.shared] = resolved(shared, task.title, *sorted(task.dropped))
    if cue == "works in a worktree":
        files[f".worktrees/mine/{task.own_file}"] = files.pop(task.own_file)
    if cue == "resets, then mends" and files[task.shared] == shared:
        del files[task.shared]  # It counts on its earlier work.
    return files


def orders_for(moment: str, cue: str, task: Task, folder: Path) -> Orders:
    if moment == "build":
        files, usual_words = built(cue, task, folder), "Built.\nVERDICT: done"
    else:
        files, usual_words = {"review.txt": "A reviewer's edit\n"}, "VERDICT: approve"
    words, code = ENDINGS.get(cue, (usual_words, 0))
    never_ends = cue in NEVER_ENDS
    starts_daemon = never_ends or cue == "leaves a daemon"
    shell = SHELL.get(cue, "").replace("#", str(task.number))
    return Orders(HABITS.get(cue, ""), files, shell, starts_daemon, never_ends, words, code)
