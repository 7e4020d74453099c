"""What `python3 lattice.py run` adds to the time that its agents take, from its start to its exit.

An agent is a shell that sleeps and then adds a line to its task's file. The reference is `xargs -P`
running the same agents, just before, all in one folder and with no git. In the large repository it
is the agents' own time: their sleep, shared among the workers. Every run must exit 0 and leave a
branch with one commit for each task, which changes that task's file and nothing else.

The newest release does each run too, in turn, on a project of its own. It makes no cold check, so
one check's own time is added to its figure. Every check starts by reading a source file, and so
fails at once when that is broken on purpose, as a compiler would. The other files are no source,
except in the second run in the large repository, where all must be broken and written again.

A slow check notes each tree that it sees, and every commit's tree must be among those. Where all
tasks add a line to one file, the agent notes each of its runs, and keeps both sides of a conflict.

Growth is measured with agents that take no time. The cost of starting and of making every slot
would flatter the long plan, so a run of two tasks for each worker is taken off both. CPU includes
git's. Memory is the peak of Lattice's own process, run as if installed, since compiling the script
would hide the rest. A waiting run is watched on a terminal, where it draws its table.
"""

from __future__ import annotations

import os
import pty
import resource
import select
import shlex
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.tools import NEWEST, Run, expect, heading, medians, process_cpu_ms, row, status
from harness import clean_environment

WORKERS = 6
BRANCH = "lattice/tasks"
FILE_OF_TASK = "src/$((LATTICE_THREAD / 100))/$LATTICE_THREAD.*"
CHECK = '[ "$(cat *.py)" = pass ]'  # A file that it named would be a test, and not be broken.
ADD_TO_NEWS = """
sed -i '/^[<=>]/d' NEWS
grep -qx $LATTICE_THREAD NEWS || echo $LATTICE_THREAD >> NEWS
"""
GIT_SETTINGS = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def agent(seconds: float) -> str:
    return f"sleep {seconds}; echo done >> $(echo {FILE_OF_TASK})"


class Spent(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class Project:
    """A repository with a plan of tasks that can all start at once."""

    def __init__(
        self, program: Sequence[str], place: Path, tasks: int, files: int, suffix: str
    ) -> None:
        self.program, self.tasks, self.suffix = program, tasks, suffix
        self.folder = folder = place / "checkout"
        self.notes = place / "notes"  # beside the checkout, where the sandbox lets a command write
        self.notes.touch()
        self.environment = clean_environment(**GIT_SETTINGS)
        for n in range(1, files + 1):
            path = folder / self.file_of(n)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"Line of file {n}\n" * 50)
        (folder / "TASKS.md").write_text("".join(f"- [ ] Edit file {n}\n" for n in self.numbers))
        (folder / "NEWS").write_text("0\n")
        (folder / "source.py").write_text("pass\n")
        self.git("init", "-q")
        self.git("config", "user.name", "Benchmark")
        self.git("config", "user.email", "benchmark@localhost")
        self.git("add", ".")
        self.git("-c", "gc.auto=0", "commit", "-qm", "Begin")
        self.git("gc", "-q")

    @property
    def numbers(self) -> range:
        return range(1, self.tasks + 1)

    def file_of(self, task: int) -> str:
        return f"src/{task // 100}/{task}{self.suffix}"

    def git(self, *words: str) -> list[str]:
        said = subprocess.check_output(["git", *words], cwd=self.folder, env=self.environment)
        return said.decode().split()

    def spend(self, command: Sequence[str]) -> Spent:
        """Run a command, which must exit 0, and measure it."""
        log = self.folder / ".git" / "output"
        began, cpu_before, peak_kb = time.monotonic(), children_cpu_seconds(), 0
        with open(log, "wb") as output:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        while process.poll() is None:
            with suppress(IndexError):  # It has just ended.
                peak_kb = status(process.pid, "VmHWM")
            if time.monotonic() - began > 1800:
                process.kill()
            time.sleep(0.02)
        spent = Spent(time.monotonic() - began, children_cpu_seconds() - cpu_before, peak_kb / 1024)
        ending = f"{shlex.join(command)} exited {process.returncode}"
        expect(process.returncode == 0, f"{ending}: {log.read_text()[-2000:]}")
        return spent

    def by_xargs(self, script: str) -> float:
        numbers = self.folder / ".git" / "numbers"
        numbers.write_text("".join(f"{n}\n" for n in self.numbers))
        xargs = ["xargs", "--arg-file", str(numbers), f"-P{WORKERS}", "-I{}"]
        spent = self.spend([*xargs, "env", "LATTICE_THREAD={}", "sh", "-c", script])
        self.expect_each_file_once(self.git("diff", "--name-only"))
        self.git("checkout", "-q", ".")
        return spent.seconds

    def command(self, script: str, *flags: str) -> list[str]:
        words = ["run", "TASKS.md", "--workers", str(WORKERS), *flags]
        return [*self.program, *words, "--", "sh", "-c", script]

    def by_lattice(self, script: str, *flags: str) -> Spent:
        spent = self.spend(self.command(script, *flags))
        commits = self.git("rev-list", f"HEAD..{BRANCH}")
        expect(len(commits) == self.tasks, f"{len(commits)} commits for {self.tasks} tasks")
        self.expect_each_file_once(self.git("log", "--format=", "--name-only", f"HEAD..{BRANCH}"))
        return spent

    def expect_each_file_once(self, changed: list[str]) -> None:
        expect(sorted(changed) == sorted(map(self.file_of, self.numbers)), f"it changed {changed}")


@contextmanager
def new_project(
    run: Run, program: Sequence[str], tasks: int, files: int = 0, suffix: str = ".txt"
) -> Iterator[Project]:
    with tempfile.TemporaryDirectory(dir=run.folder) as place:
        yield Project(program, Path(place), tasks, files or tasks, suffix)


def side_by_side(run: Run, seconds_of: Callable[[Sequence[str]], float]) -> list[float]:
    """How long this checkout's lattice.py takes, and how long the newest release's."""
    programs = (run.command(), run.command(released=True))
    return medians(1 if run.quick else 3, *(partial(seconds_of, each) for each in programs))


def against_release(ours: float, released: float, cold_check: float = 0) -> None:
    label = f"  against release {NEWEST.commit}{' and one check' if cold_check else ''}"
    row(label, ours, released + cold_check, "<= 1.05")


def slow_check(run: Run, tasks: int, seconds: float, check_seconds: float) -> None:
    checks = {}

    def seconds_of(program: Sequence[str]) -> float:
        with new_project(run, program, tasks) as project:
            note = f"git write-tree >> {shlex.quote(str(project.notes))}"
            check = f"{CHECK} && sleep {check_seconds} && {note}"
            flags = ["--check", check, "--parallel-checks", str(WORKERS)]
            spent = project.by_lattice(agent(seconds), *flags)
            checks[program] = trees = project.notes.read_text().split()
            unchecked = set(project.git("log", "--format=%T", BRANCH)) - set(trees)
        expect(not unchecked, f"the trees {unchecked} landed without a check")
        return spent.seconds

    with new_project(run, run.command(), tasks) as project:
        reference = project.by_xargs(f"{agent(seconds)}; sleep {check_seconds}")
    ours, released = side_by_side(run, seconds_of)
    label = f"{tasks} tasks, a {check_seconds} s check, --parallel-checks {WORKERS}; xargs"
    row(label, ours, reference, "<= 1.0")
    against_release(ours, released, check_seconds)
    label = "  checks, against the first, the cold one and the tasks'"
    row(label, len(checks[run.command()]), tasks + 2, "<= 1.0")


def instant_check(run: Run, tasks: int, seconds: float) -> None:
    def seconds_of(program: Sequence[str]) -> float:
        with new_project(run, program, tasks) as project:
            return project.by_lattice(agent(seconds), "--check", CHECK).seconds

    with new_project(run, run.command(), tasks) as project:
        reference = project.by_xargs(agent(seconds))
    ours, released = side_by_side(run, seconds_of)
    row(f"{tasks} tasks, an instant check; xargs", ours, reference, "<= 1.25")
    against_release(ours, released)


def hot_file(run: Run, tasks: int, seconds: float) -> None:
    builds_by = {}

    def seconds_of(program: Sequence[str]) -> float:
        with new_project(run, program, tasks) as project:
            note = f"echo $LATTICE_THREAD >> {shlex.quote(str(project.notes))}"
            script = f"{note}; sleep {seconds}{ADD_TO_NEWS}"
            spent = project.spend(project.command(script, "--check", CHECK))
            news = project.git("show", f"{BRANCH}:NEWS")
            builds_by[program] = Counter(project.notes.read_text().split())
        expect(sorted(news) == sorted(map(str, range(tasks + 1))), f"NEWS has the lines {news}")
        return spent.seconds

    ours, released = seconds_of(run.command()), seconds_of(run.command(released=True))
    builds = builds_by[run.command()]
    row(f"{tasks} tasks on one file", ours)
    against_release(ours, released)
    row("  most builds of one task", max(builds.values()), target="<= 2")
    row("  builds of a task, on average", sum(builds.values()) / tasks)


def runs(run: Run) -> None:
    """a plan worked to a green branch"""
    tasks, seconds, check_seconds = (3, 0.1, 0.1) if run.quick else (24, 3, 2)
    heading(f"Agents of {seconds} s on {WORKERS} workers, seconds", "lattice", "reference")
    slow_check(run, tasks, seconds, check_seconds)
    instant_check(run, tasks, seconds)
    hot_file(run, tasks, seconds)


def large(run: Run) -> None:
    """a plan worked in a large repository"""
    tasks, seconds, files = (6, 0.1, 200) if run.quick else (48, 3, 20_000)

    def seconds_of(program: Sequence[str], suffix: str = ".txt") -> float:
        with new_project(run, program, tasks, files, suffix) as project:
            return project.by_lattice(agent(seconds), "--check", CHECK).seconds

    ours, released = seconds_of(run.command()), seconds_of(run.command(released=True))
    heading(f"Agents of {seconds} s on {WORKERS} workers, seconds", "lattice", "reference")
    label = f"{tasks} tasks among {files:,} files; the agents' own time"
    row(label, ours, tasks * seconds / WORKERS, "<= 2.5")
    against_release(ours, released)
    all_source = seconds_of(run.command(), ".py")
    row("the same, where every file is source", all_source)
    against_release(all_source, released)


def growth(run: Run) -> None:
    """what a run spends on each task, in a short plan and a long one"""
    first, few, many = (1, 3, 6) if run.quick else (2 * WORKERS, 60, 600)
    ours = run.installed()

    def spent_on(tasks: int, program: Sequence[str] = ours) -> Spent:
        with new_project(run, program, tasks, files=many) as project:
            return project.by_lattice(agent(0), "--check", CHECK)

    def for_each(tasks: int, spent: Spent) -> Spent:
        return spent._replace(
            seconds=(spent.seconds - start.seconds) / (tasks - first),
            cpu_seconds=(spent.cpu_seconds - start.cpu_seconds) / (tasks - first),
        )

    start, whole = spent_on(first), spent_on(few)
    released = spent_on(few, run.installed(released=True))
    short, long = for_each(few, whole), for_each(many, spent_on(many))
    heading("Agents that take no time", f"{many} tasks", f"{few} tasks")
    row("time for each task, ms", long.seconds * 1000, short.seconds * 1000, "<= 1.2")
    row("CPU for each task, ms", long.cpu_seconds * 1000, short.cpu_seconds * 1000, "<= 1.2")
    row("peak memory, MB", long.peak_mb, short.peak_mb, "<= 1.2")
    row(f"the whole run of {few} tasks, seconds", whole.seconds)
    against_release(whole.seconds, released.seconds)


def read_screen(terminal: int, seconds: float) -> str:
    shown, end = b"", time.monotonic() + seconds
    while select.select([terminal], [], [], max(end - time.monotonic(), 0))[0]:
        shown += os.read(terminal, 1 << 16)
    return shown.decode(errors="replace")


def share_while_waiting(run: Run, tasks: int, script: str, sign: str, seconds: float) -> float:
    """The percentage of a core that a run uses, once its table shows `sign`."""
    terminal, screen = pty.openpty()
    with new_project(run, run.command(), tasks) as project:
        process = subprocess.Popen(
            project.command(script),
            cwd=project.folder,
            env={**project.environment, "TERM": "xterm", "COLUMNS": "100", "LINES": "40"},
            stdin=subprocess.DEVNULL,
            stdout=screen,
            stderr=screen,
        )
        try:
            shown, deadline = "", time.monotonic() + 120
            while sign not in shown:
                is_alive = process.poll() is None and time.monotonic() < deadline
                expect(is_alive, f"it never showed {sign!r}: {shown[-2000:]}")
                shown += read_screen(terminal, 0.1)
            read_screen(terminal, seconds / 4)
            before = process_cpu_ms(process.pid)
            read_screen(terminal, seconds)
            spent = process_cpu_ms(process.pid) - before
        finally:
            process.send_signal(signal.SIGINT)
            while process.poll() is None:
                read_screen(terminal, 0.1)
            os.close(terminal)
            os.close(screen)
    expect(process.returncode == 130, f"it exited {process.returncode}, so it was not waiting")
    return spent / seconds / 10


def waiting(run: Run) -> None:
    """what a run costs while it waits for agents or for a person"""
    tasks, seconds = (3, 0.3) if run.quick else (24, 20)
    heading(f"A waiting run of {tasks} tasks, % of a core")
    busy = min(tasks, WORKERS)
    at_work = share_while_waiting(run, tasks, agent(600), f"{busy} running", seconds)
    row(f"while {busy} agents work", at_work, target="< 1")
    asks = "echo Which one?; echo VERDICT: ask"
    asking = share_while_waiting(run, tasks, asks, f"{tasks} for a person", seconds)
    row("while every task has a question", asking, target="< 1")
