"""Runs one storm: keeps Lattice running, plays each task's cues, and answers as the person."""

from __future__ import annotations

import http.client
import itertools
import json
import re
import shlex
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from checks import storm_agent
from checks.storm_audit import Audit
from checks.storm_person import Person, Place
from checks.storm_processes import Life, Processes
from checks.storm_stories import Task
from harness import Lattice, call, eventually

Json = dict[str, Any]

LEASE_SECONDS = 5
HANG_SECONDS = 5  # the time limit of a command, in a plan where one hangs
PATIENCE_SECONDS = 180  # for any one step forward
GRACE_SECONDS = 10  # for the commands of the last workers to end
MESSAGE = "Mind the gap."
# Steps of git's at which to kill. `version` is the check's.
START_UP_TRAPS = ("remote", "worktree add", "read-tree", "version", "move", "for-each-ref")
SERVER_TRAP = "ls-remote"  # the step of start-up at which it is the server that is killed
WORK_TRAPS = ("version", "worktree add", "cherry-pick", "commit-tree", "write-tree", "clean")


class Stopped(Exception):
    """The storm can't go on."""


class Storm:
    def __init__(self, folder: Path, program: Path, place: Place, plan: dict[str, Task]) -> None:
        self.folder, self.place, self.plan = folder, place, plan
        self.person = Person(folder, place, plan)
        self.processes = Processes(folder, program, self.person.environment)
        self.server = Lattice(folder / "server", self.processes.command)
        self.workers: list[Life] = []  # in the second clone
        self.counts = Counter[str]()
        self.violations: list[str] = []
        self._work_traps = itertools.cycle(WORK_TRAPS)
        self._server_turn = threading.Lock()
        self._is_settled, self._is_over = threading.Event(), threading.Event()
        self._last_progress = time.monotonic()
        self._will_finish = all(t.story.ends in ("done", "cancelled") for t in plan.values())

    # From start to end

    def go(self, start_up_traps: Sequence[str] = ()) -> None:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self.folder / "socket"))
            listener.listen(64)
            self._in_background(self._listen, listener)
            if self.place is Place.REMOTE:
                self.server.start()
                self.processes.environment["LATTICE_URL"] = self.server.url
            try:
                self._keep_running(start_up_traps)
                self._wind_down()
            except (Stopped, TimeoutError) as reason:
                self.violations.append(str(reason))
            finally:
                self._is_over.set()
                self.processes.kill_all()
                listener.shutdown(socket.SHUT_RDWR)
                if self.place is Place.REMOTE:
                    with self._server_turn:
                        self.server.kill()
        if self.place is not Place.REMOTE:
            shutil.copytree(self.person.checkout / ".lattice/server", self.server.folder)
        self.server.settings["PORT"] = "0"
        with self.server:
            audit = Audit(self.server, self.person, self.plan)
        self.violations += audit.violations()
        self.counts.update(audit.counts())

    def _flags(self) -> list[str]:
        flags = ["--into", self.person.branch, "--check", "sh check.sh"]
        if self.place is Place.REMOTE:
            flags += ["--remote", "origin"]
        if self._is_over.is_set():  # Nobody would mend what a slow machine made of a short limit.
            return flags
        if any(task.story_name == "hang" for task in self.plan.values()):
            flags += ["--timeout", str(HANG_SECONDS)]
        if self._has_second_crew():
            flags += ["--lease-seconds", str(LEASE_SECONDS)]
        return flags

    def _has_second_crew(self) -> bool:
        return self.place is Place.REMOTE and len(self.plan) > 1

    def _start_run(self, *more: str) -> Life:
        agent = [sys.executable, "-IS", storm_agent.__file__]
        words = ["run", "TASKS.md", *self._flags(), "--workers", "2", *more]
        words += ["--reviewer", shlex.join([*agent, "review"]), "--", *agent, "build"]
        return self.processes.start(self.person.checkout, words)

    def _start_worker(self, seat: int) -> Life:
        """Every third comes under a new name, so that what a killed one held must lapse."""
        self.counts["workers started in the second clone"] += 1
        name = f"seat{seat}-{self.counts['workers started in the second clone'] // 3}"
        if seat % 2:
            role, moment = ["--role", "reviewer", "--rework", "builder"], "review"
        else:
            role, moment = ["--role", "builder", "--then", "reviewer"], "build"
        agent = [sys.executable, "-IS", storm_agent.__file__, moment]
        words = ["work", "--as", name, *role, *self._flags(), "--", *agent]
        return self.processes.start(self.person.clones[1], words)

    def _keep_running(self, start_up_traps: Sequence[str]) -> None:
        """Start again whatever is killed, until each task is where its story ends."""
        for step in start_up_traps:
            self._set_trap(step)
        self.run = self._start_run("--wait")
        self._in_background(self._attend)
        while not self._is_settled.wait(0.05):
            if self.run.was_killed:
                self.run = self._start_run("--wait")
            elif self.run.process.poll() == 0:
                return
            if not self.workers and self._has_second_crew() and self.run.has_started():
                self._set_trap("remote")  # for the first of them to start
                self.workers = [self._start_worker(seat) for seat in range(4)]
            for seat, worker in enumerate(self.workers):
                if worker.was_killed:
                    self.workers[seat] = self._start_worker(seat)
            for life in (self.run, *self.workers):
                if life.process.poll() and not life.was_killed:
                    raise Stopped(life.ending())
            if time.monotonic() - self._last_progress > PATIENCE_SECONDS:
                raise Stopped(f"no task came to its end for {PATIENCE_SECONDS} s")

    def _wind_down(self) -> None:
        """Ctrl-C, and then one more start in each clone, which is when Lattice tidies."""
        self._is_over.set()
        for life in (self.run, *self.workers):
            self._interrupt(life)
        self._expect_no_processes()
        last = self._start_run()
        eventually(lambda: last.process.poll() is not None, PATIENCE_SECONDS)
        if last.process.returncode != (0 if self._will_finish else 6):
            raise Stopped(last.ending())
        if self.workers:
            self._interrupt(self._start_worker(0))
        self._expect_no_processes()

    def _interrupt(self, life: Life) -> None:
        eventually(lambda: life.has_started() or life.process.poll() is not None, PATIENCE_SECONDS)
        life.process.send_signal(signal.SIGINT if life.verb == "run" else signal.SIGTERM)
        eventually(lambda: life.process.poll() is not None, PATIENCE_SECONDS)
        if life.process.returncode not in (0, 130) and not life.was_killed:
            raise Stopped(life.ending())

    def _expect_no_processes(self) -> None:
        if remaining := self.processes.remaining(GRACE_SECONDS):
            raise Stopped(f"a process is left: {remaining}")

    def _in_background(self, job: Callable[..., None], *arguments: object) -> None:
        def guarded() -> None:
            try:
                job(*arguments)
            except Exception:
                self.violations.append(f"the storm itself failed: {traceback.format_exc()}")
                self._is_settled.set()

        threading.Thread(target=guarded, daemon=True).start()

    # The person

    def _threads(self) -> list[Json]:
        """Read through the console's link. Nothing, while there is no server to answer."""
        link = re.search(r"Console: (\S+)/#/\?plan=[^&\s]+(?:&token=(\S+))?", self.run.output())
        if link:
            with suppress(OSError, http.client.HTTPException, RuntimeError):
                token = unquote(link[2] or "")
                return list(call(link[1], "GET /timeline?plan=TASKS.md", token)["tasks"])
        return []

    def _attend(self) -> None:
        """Answer questions and reopen parked tasks, but for those whose stories end so."""
        fewest = len(self.plan)
        while not self._is_over.wait(1 if len(self.plan) > 1 else 0.2):
            threads = self._threads()
            astray = [t for t in threads if t["state"] != self.plan[t["title"]].story.ends]
            if threads and len(astray) < fewest:
                fewest, self._last_progress = len(astray), time.monotonic()
            if threads and not astray and not self._will_finish:  # Else `run` ends by itself.
                return self._is_settled.set()
            for thread in astray:
                self._help(thread)

    def _help(self, thread: Json) -> None:
        if thread["state"] == "asking":
            self.person.move_aside(self.plan[thread["title"]])
            if not self.person.is_undisturbed():  # No answer would help, and the audit says why.
                self.violations.append(f"{thread['title']} asks, with the checkout disturbed")
                self._is_settled.set()
            elif self._type("reply", str(thread["id"]), "Go on."):
                self.counts["person: answers"] += 1
        elif thread["state"] == "parked" and self._type("update", str(thread["id"]), "--reopen"):
            self.counts["person: reopens"] += 1

    def _type(self, *words: str) -> bool:
        return self.processes.type(self.person.checkout, *words)

    # Cues

    def _listen(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                self._in_background(self._converse, listener.accept()[0])

    def _converse(self, connection: socket.socket) -> None:
        """The other side may be killed at any moment."""
        with suppress(ConnectionError), connection, connection.makefile("rw") as line:
            if not (opening := line.readline()):
                return
            facts = json.loads(opening)
            life = eventually(lambda: self.processes.lives.get(facts["life"]))
            if facts["moment"] == "git":
                self._direct_git(line, life, facts)
            else:
                self._direct_agent(line, life, facts)

    def _direct_agent(self, line: IO[str], life: Life, facts: Json) -> None:
        task, moment, folder = self.plan[facts["title"]], facts["moment"], Path(facts["folder"])
        with task.lock:
            own = storm_agent.read(str(folder / task.own_file))
            cue, is_next = self._choose_cue(task, facts, own)
            orders = {"number": task.number, "shared": task.shared, "edits": task.edits}
            print(json.dumps({"cue": cue, **orders}), file=line, flush=True)
            if not line.readline():
                return
            if is_next:
                task.played[moment] += 1
            if moment == "build" and MESSAGE in facts["briefing"]:
                task.has_heard = True
            if moment == "review" and cue in ("approves", "meets a clash"):
                task.approved.add(own)
            self.counts[f"{moment}: {cue}"] += 1
            self.play(cue, task, life, f"in a {moment}")

    def _choose_cue(self, task: Task, facts: Json, own: str) -> tuple[str, bool]:
        """And whether it is the story's next. If a kill undid what that needs, go back one."""
        cues = task.cues_left(facts["moment"])
        if not cues:
            return task.story.usual_build if facts["moment"] == "build" else "approves", False
        if cues[0] == "leaves markers":
            if "=======" not in storm_agent.read(f"{facts['folder']}/{task.shared}"):
                return "meets a conflict", False
        elif cues[0] == "idles on half a task":
            reason = facts["briefing"].partition("# Why you are being run")[2]
            if not own or "time limit" not in reason:
                return "hangs", False
        return cues[0], True

    def _direct_git(self, line: IO[str], life: Life, facts: Json) -> None:
        is_trapped = self._spring_trap(facts["step"])
        if is_trapped and facts["step"] == SERVER_TRAP:
            self._kill_server("at start-up")
        elif is_trapped:
            self._kill(life, f"at git's step `{facts['step']}`")
        task = self._task_landed_by(facts) if facts["step"] == "move" else None
        cue = ""
        if task:
            with task.lock:
                if cues := task.cues_left("move"):
                    cue = cues[0]
                    task.played["move"] += 1
                    self.counts[f"move: {cue}"] += 1
                    if not cue.endswith("after git ends"):
                        self.play(cue, task, life, "just before the move")
        if cue == "is killed before git starts":
            return
        # Git itself is not safe against a commit and a merge in one checkout at one moment.
        with self.person.busy if self.place is Place.CHECKED_OUT else nullcontext():
            print("go on", file=line, flush=True)
            code = line.readline().strip()
        if task and code != "0":
            self.counts["move: refused by git"] += 1
        if task and cue.endswith("after git ends"):
            if code == "0":
                self.play(cue, task, life, "just after the move")
            else:
                task.played["move"] -= 1
                self.counts[f"move: {cue}"] -= 1

    def _task_landed_by(self, facts: Json) -> Task | None:
        """The new commit is the first that is named, but for a lease's `REF:OLD`."""
        new = re.findall(r" ([0-9a-f]{40})\b", " ".join(facts["words"]))[0]
        subject = self.person.git(Path(facts["folder"]), "log", "-1", "--format=%s", new)
        return self.plan.get(subject)

    def play(self, cue: str, task: Task, life: Life, when: str) -> None:
        """What happens to an agent, or to git, while it waits."""
        thread = str(task.number)
        if cue.endswith("killed as git runs"):
            self._kill(life, when)
            if cue.startswith("is cancelled"):
                self._cancel(thread)
            time.sleep(2)  # so that the next worker starts before this git has ended
        elif cue.startswith("is killed"):
            self._kill(life, when)
        elif cue.startswith("loses the server"):
            self._kill_server(when)
        elif cue == "is frozen past its lease":
            life.process.send_signal(signal.SIGSTOP)
            time.sleep(LEASE_SECONDS + 2)
            life.process.send_signal(signal.SIGCONT)
        elif cue == "sets a trap":
            self._set_trap(next(self._work_traps))
        elif cue == "sets a trap for the tidying":
            self._set_trap("worktree remove")
        elif cue == "meets a conflict":
            self.person.commit(task.shared, f"The person's line {len(self.person.commits)}")
        elif cue == "meets a clash":  # It merges cleanly, and then the check fails.
            self.person.commit(f"tasks/person-{task.number}", f"port {task.number}")
        elif cue == "gets a message":
            eventually(lambda: self._type("reply", thread, MESSAGE), PATIENCE_SECONDS)
        elif cue == "is cancelled":
            self._cancel(thread)

    def _cancel(self, thread: str) -> None:
        eventually(lambda: self._type("close", thread, "--cancel"), PATIENCE_SECONDS)

    def _kill(self, life: Life, when: str) -> None:
        when = when if life.has_started() else "at start-up"
        if not self._is_over.is_set() and life.kill():
            self.counts[f"kills: `{life.verb}`, {when}"] += 1

    def _kill_server(self, when: str) -> None:
        self._server_turn.acquire()
        self.server.kill()
        self.counts[f"kills: the server, {when}"] += 1
        self._in_background(self._restart_server)

    def _restart_server(self) -> None:
        def has_started() -> bool:
            with suppress(RuntimeError):  # Some connection may have its port for a moment.
                self.server.start()
            return self.server.process.poll() is None

        try:
            eventually(has_started, PATIENCE_SECONDS)
        finally:
            self._server_turn.release()

    def _set_trap(self, step: str) -> None:
        (self.folder / "traps" / step).touch()

    def _spring_trap(self, step: str) -> bool:
        with suppress(FileNotFoundError):
            (self.folder / "traps" / step).unlink()
            return True
        return False
