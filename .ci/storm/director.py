"""Runs one storm: keeps Lattice running, plays each task's cues, and answers as the person."""

from __future__ import annotations

import glob
import http.client
import itertools
import json
import random
import re
import shlex
import signal
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from harness import Lattice, call, eventually
from storm import agent
from storm.audit import Audit
from storm.cues import NEED_A_CONFLICT, orders_for, read
from storm.person import Person
from storm.processes import Life, Processes
from storm.scenes import Judge, Place, Scene
from storm.stories import HEADS_OF_A_LINE, MERGES, TESTS, Task, title_in

Json = dict[str, Any]

LEASE_SECONDS = 5
HANG_SECONDS = 5  # the time limit of a command, in a plan where one hangs
PATIENCE_SECONDS = 120  # for any one step forward
GRACE_SECONDS = 30  # for the commands of the last workers to end
MESSAGE = "Mind the gap."
AGENT = [sys.executable, "-IS", agent.__file__]
CONSOLE_LINK = re.compile(r"(http\S+)/#/\?plan=[^&\s]+(?:&token=(\S+))?")  # URL/#/?plan=P&token=T
# The new commit, in `update-ref REF NEW OLD`, `push NEW:REF` or `lattice-ff REF OLD NEW`
NEW_COMMIT = re.compile(r" (?:lattice-ff \S+ \S+ )?([0-9a-f]{40})\b")


class Stopped(Exception):
    """The storm can't go on."""


def get(life: Life, path: str) -> Json:
    """Read from the server whose console this process has linked to."""
    link = CONSOLE_LINK.search(life.output())
    if not link:
        raise ConnectionError("it has printed no link")
    return dict(call(link[1], f"GET {path}", unquote(link[2] or "")))


class Storm:
    def __init__(self, folder: Path, source: str, scene: Scene, seed: int) -> None:
        self.folder, self.scene, self.place = folder, scene, scene.place
        self.all_weeks = scene.plan(random.Random(seed))
        first_week = self.all_weeks[: len(self.all_weeks) - len(scene.next_week)]
        self.plan = {task.title: task for task in first_week}
        self.merges = Task(0, "a merge of the base", MERGES)
        self.person = Person(folder, self.place, self.all_weeks, len(self.plan))
        self.processes = Processes(folder, source, self.person.environment)
        self.processes.environment["STORM_HAIL"] = str(scene.hail)
        self.server = Lattice(folder / "server", self.processes.command)
        self.workers: list[Life] = []  # in the second clone
        self.counts = Counter[str]()
        self.violations: list[str] = []
        self._server_turn, self._trap_turn = threading.Lock(), threading.Lock()
        self._is_over = threading.Event()
        self._traps_left = 0.0
        self._blows = itertools.cycle(["is killed", "meets Ctrl-C", "is out of memory"])
        self._lines: list[set[int]] = []  # for each check so far, the tasks that had yet to land
        self._run_may_be_behind = False  # whether it may have ended before it saw a redo
        self._most_settled, self._last_progress = 0, time.monotonic()
        self._will_finish = all(t.story.ends in ("done", "cancelled") for t in self.all_weeks)

    # From start to end

    def go(self) -> None:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self.folder / "socket"))
            listener.listen(64)
            self._in_background(self._listen, listener)
            if self.place is Place.REMOTE:
                self.server.start()
                self.processes.environment["LATTICE_URL"] = self.server.url
            try:
                try:
                    self._keep_running()
                    self._wind_down()
                except (Stopped, TimeoutError) as reason:
                    self.violations.append(str(reason))
                self._is_over.set()
                self.processes.kill_all()
                self._audit()
            finally:
                self._is_over.set()
                self.processes.kill_all()
                listener.shutdown(socket.SHUT_RDWR)
                if self.place is Place.REMOTE:
                    with self._server_turn:
                        self.server.kill()

    def _audit(self) -> None:
        with self._server_turn:
            console = self.processes.start(self.person.checkout, ["console", "--plan", "TASKS.md"])
            eventually(lambda: CONSOLE_LINK.search(console.output()), PATIENCE_SECONDS)
            audit = Audit(partial(get, console), self.person, self.plan, self.scene.judge)
        self.violations += audit.violations()
        for life in self.processes.lives.values():
            if "Traceback" in life.output():
                self.violations.append(f"there is a traceback in {life.log}")
        self.counts.update(audit.counts())

    def _has_story(self, *names: str) -> bool:
        return any(name in names for name in self.scene.story_names)

    def _has_second_crew(self) -> bool:
        return self.place is Place.REMOTE and len(self.plan) > 1

    def _flags(self) -> list[str]:
        flags = ["--setup", "sh setup.sh", "--check", "sh check.sh", "--parallel-checks", "3"]
        if self.place is Place.REMOTE:
            flags += ["--remote", "origin"]
        if self._is_over.is_set():  # Nobody would mend what a slow machine made of a short limit.
            return flags
        if self._has_story("hang"):
            flags += ["--timeout", str(HANG_SECONDS)]
        if self._has_second_crew():
            flags += ["--lease-seconds", str(LEASE_SECONDS)]
        return flags

    def _start_run(self, *more: str) -> Life:
        self._run_may_be_behind = False
        workers = min(len(self.plan), 2 if self.scene.judge is Judge.REVIEWER else 3)
        words = ["run", "TASKS.md", *self._flags(), "--workers", str(workers), *more]
        if self.place is Place.CHECKED_OUT:
            words += ["--into", self.person.branch]
        if self.scene.judge is Judge.REVIEWER:
            words += ["--reviewer", shlex.join(AGENT)]
        if self.scene.judge is Judge.BUILDER:
            words += ["--agent", f"scripted={shlex.join(AGENT)}"]
        else:
            words += ["--", *AGENT]
        return self.processes.start(self.person.checkout, words)

    def _start_worker(self, seat: int) -> Life:
        """Start a worker. Every third has a new name, so that what a killed one held must lapse."""
        self.counts["workers started in the second clone"] += 1
        name = f"seat{seat}-{self.counts['workers started in the second clone'] // 3}"
        if seat % 2:
            role = ["--role", "reviewer", "--rework", "builder"]
        else:
            role = ["--role", "builder", "--then", "reviewer"]
        words = ["work", "--as", name, *role, "--into", self.person.branch, *self._flags()]
        return self.processes.start(self.person.clones[1], [*words, "--", *AGENT])

    def _keep_running(self) -> None:
        """Start again whatever is killed, until each task is where its story ends."""
        if self._has_story(*HEADS_OF_A_LINE):
            (self.folder / "holds-checks").touch()
        if self._has_story("every step"):
            self._set_all_traps()
        self.run = self._start_run("--wait")
        while not self._is_over.wait(0.05):
            if self.run.was_ended():
                self.run = self._start_run("--wait")
            elif self._asks_what_to_carry():
                self.counts["person: --carry"] += 1
                self.run = self._start_run("--wait", "--carry", "all")
            elif self.run.process.poll() == 0:
                if not self._act_between_runs():
                    return
                self.run = self._start_run("--wait")
            if not self.workers and self._has_second_crew() and self.run.has_started():
                self.workers = [self._start_worker(seat) for seat in range(4)]
            for seat, worker in enumerate(self.workers):
                if worker.was_ended():
                    self.workers[seat] = self._start_worker(seat)
            for life in (self.run, *self.workers):
                if life.process.poll() and not (life.was_ended() or self._asks_what_to_carry()):
                    raise Stopped(life.ending())
            if self._attend() and not self._will_finish:  # Else `run` ends by itself.
                return
            if time.monotonic() - self._last_progress > PATIENCE_SECONDS:
                raise Stopped(f"no task came to its end for {PATIENCE_SECONDS} s")

    def _asks_what_to_carry(self) -> bool:
        """Whether the run has stopped as it should when more has landed since a squash."""
        may_ask = self.counts["person: squash during a run"] and "--carry" not in self.run.words
        return bool(may_ask and self.run.process.poll() and "--carry all" in self.run.output())

    def _wind_down(self) -> None:
        """Press Ctrl-C, and then start once more in each clone, which is when Lattice tidies."""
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
        if not life.was_interrupted:
            life.process.send_signal(signal.SIGINT if life.verb == "run" else signal.SIGTERM)
        eventually(lambda: life.process.poll() is not None, PATIENCE_SECONDS)
        if life.process.returncode not in (0, 130) and not life.was_ended():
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
                self._is_over.set()

        threading.Thread(target=guarded, daemon=True).start()

    # The person

    def _attend(self) -> bool:
        """Help each task towards the end of its story. True once all are there."""
        try:
            threads = get(self.run, "/timeline?plan=TASKS.md")["tasks"]
        except (OSError, http.client.HTTPException, RuntimeError):  # There is no server just now.
            return False
        settled = 0
        for thread in threads:
            task = self.plan.get(thread["title"], self.merges)
            if thread["state"] == "done" and task.story.sequel:
                self._redo(task)
            elif thread["state"] == task.story.ends or (
                task is self.merges and thread["resolution"]
            ):
                settled += 1
            elif thread["state"] == "asking":
                self._answer(task, str(thread["id"]))
            elif thread["state"] == "parked":
                self._type("update", str(thread["id"]), "--reopen")
        if settled > self._most_settled:
            self._most_settled, self._last_progress = settled, time.monotonic()
        time.sleep(len(threads) / 200)
        return settled == len(threads) >= len(self.plan)

    def _act_between_runs(self) -> bool:
        """Redo tasks, or go on to next week. False if there is nothing more to run."""
        for task in self.plan.values():
            if task.story.sequel:
                self._redo(task)
        if self._run_may_be_behind:
            return True
        if len(self.plan) == len(self.all_weeks):
            return False
        if not self.person.squash():
            raise Stopped("the run ended with a branch that lacks some of its base's commits")
        self.counts["person: squash"] += 1
        self.person.plan_next_week(self.all_weeks)
        self.plan = {task.title: task for task in self.all_weeks}
        return True

    def _answer(self, task: Task, thread: str) -> None:
        self.person.move_aside(task)
        if not self.person.is_undisturbed():  # No answer would help, and the audit says why.
            raise Stopped(f"{task} asks, with the checkout disturbed")
        if task.story.kills_to_type:
            self._kill(self.run, "for the person to type")
        if task.story.answer == "accept":
            task.approved |= task.drafts
            self._type("accept", thread)
        else:
            self._type("reply", thread, "Go on.")
        if task.story.adds_a_message and not task.was_told:
            self._tell(task)

    def _redo(self, task: Task) -> None:
        if task.story.kills_to_type:
            self._kill(self.run, "for the person to type")
        with task.lock:
            assert task.story.sequel
            task.story, task.played = task.story.sequel, Counter()
            task.was_told = task.was_redone = self._run_may_be_behind = True

        def is_sent_back() -> bool:  # A kill may cut off the reply to a redo that has taken effect.
            seen = self.processes.type(self.person.checkout, "get", task.thread)
            return seen is not None and (
                MESSAGE in seen or self._type("redo", task.thread, MESSAGE)
            )

        eventually(is_sent_back, PATIENCE_SECONDS)

    def _type(self, *words: str) -> bool:
        succeeded = self.processes.type(self.person.checkout, *words) is not None
        self.counts[f"person: {words[0]}"] += succeeded
        return succeeded

    # Agents, checks and git, as they report

    def _listen(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                self._in_background(self._converse, listener.accept()[0])

    def _converse(self, connection: socket.socket) -> None:
        """Direct one program, which may be killed at any moment, and its folder deleted."""
        with suppress(ConnectionError), connection, connection.makefile("rw") as line:
            if not (opening := line.readline()):
                return
            facts = json.loads(opening)
            life = eventually(lambda: self.processes.lives.get(facts["life"]))
            if facts["moment"] != "git":
                with suppress(FileNotFoundError):
                    self._direct_agent(line, life, facts)
            elif facts["step"] == "check":
                self._direct_check(line, life, Path(facts["folder"]))
            else:
                self._direct_git(line, life, facts)

    def _direct_agent(self, line: IO[str], life: Life, facts: Json) -> None:
        task = self.plan.get(facts["title"], self.merges)
        moment, folder = facts["moment"], Path(facts["folder"])
        with task.lock:
            task.thread, own = facts["thread"], read(folder / task.own_file)
            cue, is_next = self._choose_cue(task, facts, own)
            orders = orders_for(moment, cue, task, folder)
            print(json.dumps(orders._asdict()), file=line, flush=True)
            if not line.readline():
                return
            task.played[moment] += is_next
            if moment == "build":
                self._note_build(task, facts, own, orders.files.get(task.own_file))
            elif cue in ("approves", "meets a clash"):
                task.approved.add(own)
            self.counts[f"{moment}: {cue}"] += 1
            self.play(cue, task, life, f"in a {moment}")

    def _note_build(self, task: Task, facts: Json, found: str, left: str | None) -> None:
        """Note what a builder found in the task's own file, and what it left there."""
        task.builds += 1
        task.has_heard |= MESSAGE in facts["briefing"]
        # What a killed worker had stays in its clone, where those of the other can't see it.
        if task.drafts and not found and not self._has_second_crew():
            self.violations.append(f"{task} lost its work")
        if left:
            task.drafts.add(left)

    def _choose_cue(self, task: Task, facts: Json, own: str) -> tuple[str, bool]:
        """Return a cue, and whether it is the story's next. If a kill undid its cause, go back."""
        moment, briefing = facts["moment"], facts["briefing"]
        if moment == "review" and task.story_name in TESTS and ("does" in own or "broken" in own):
            if f"FAILED: {task.own_file}\n" not in briefing:
                return "approves, unwarned", False
            return "approves" if task.story_name == "honest test" else "rejects", False
        shared = read(Path(facts["folder"], task.shared or "none")).splitlines()
        if moment == "review" and not task.dropped.issubset(shared):
            is_warned = "drops one side of a conflict" in briefing
            return "rejects" if is_warned else "approves, unwarned", False
        cues = task.cues_left(moment)
        if not cues or (task is self.merges and self._is_over.is_set()):
            return task.story.usual_build if moment == "build" else "approves", False
        if cues[0] in NEED_A_CONFLICT and "=======" not in shared:
            return "meets a conflict", False
        if cues[0] == "idles on half a task" and not (own and "time limit" in briefing):
            return "hangs", False
        return cues[0], True

    def _direct_check(self, line: IO[str], life: Life, folder: Path) -> None:
        """Hold the check of a line's head until two more candidates are being checked behind it."""
        tip = self.person.git(
            self.person.origin, "for-each-ref", "--format=%(tree)", self.person.ref
        )
        landed = self.person.git(self.person.origin, "ls-tree", "-r", "--name-only", tip or "main")
        waiting = [
            task
            for task in self.plan.values()
            if (folder / task.own_file).exists() and task.own_file not in landed.split()
        ]
        self._lines.append({task.number for task in waiting})
        if len(waiting) == 1 and (cues := waiting[0].cues_left("check")):
            [head] = waiting
            head.played["check"] += 1
            full_line = {head.number, head.number + 1, head.number + 2}
            eventually(lambda: full_line in self._lines, PATIENCE_SECONDS)
            self.counts[f"check: {cues[0]}"] += 1
            self.play(cues[0], head, life, "in a full line")
        print("go on", file=line, flush=True)
        line.readline()

    def _direct_git(self, line: IO[str], life: Life, facts: Json) -> None:
        if facts["step"] == "hail":
            print(self._hail(life), file=line, flush=True)
            line.readline()
            return
        self._spring_trap(facts["step"], life)
        task = self._task_landed_by(facts) if facts["step"] == "move" else None
        cue = ""
        if task:
            with task.lock:
                if cues := task.cues_left("move"):
                    cue = cues[0]
                    task.played["move"] += 1
                    if not cue.endswith("after git ends"):
                        self.counts[f"move: {cue}"] += 1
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
                self.counts[f"move: {cue}"] += 1
                self.play(cue.removesuffix(" after git ends"), task, life, "just after the move")
            else:
                task.played["move"] -= 1

    def _task_landed_by(self, facts: Json) -> Task | None:
        new = NEW_COMMIT.findall(" ".join(facts["words"]))[0]
        said = self.person.git(Path(facts["folder"]), "log", "-1", "--format=%P%n%s", new)
        parents, _, subject = said.partition("\n")
        return self.merges if " " in parents else self.plan.get(title_in(subject))

    # What happens to them

    def play(self, cue: str, task: Task, life: Life, when: str) -> None:
        """Do what a cue calls for, while the agent, the check or git waits."""
        person = self.person
        if cue.endswith("killed as git runs"):
            self._kill(life, when)
            if cue.startswith("is cancelled"):
                self._cancel(task)
            time.sleep(2)  # so that the next worker starts before this git has ended
        elif cue.startswith("is killed"):
            self._kill(life, when)
        elif cue == "meets Ctrl-C":
            self.counts[f"Ctrl-C: `{life.verb}`, {when}"] += life.interrupt()
        elif cue == "loses the server":
            self._kill_server(when)
        elif cue == "is frozen past its lease":
            life.process.send_signal(signal.SIGSTOP)
            time.sleep(LEASE_SECONDS + 2)
            life.process.send_signal(signal.SIGCONT)
        elif cue == "sets a trap":
            self._set_trap()
        elif cue == "sets all traps":
            self._set_all_traps()
        elif cue == "waits for the line":
            head = task.number - (task.number - 1) % 3
            eventually(lambda: {head} in self._lines, PATIENCE_SECONDS)
        elif cue == "meets a conflict":
            person.commit(task.shared, f"The person's line {len(person.commits)}")
        elif cue == "meets a clash":  # It merges cleanly, and then the check fails.
            person.commit(f"tasks/person-{task.number}", f"port {task.number}")
        elif cue == "sees the base move":
            person.commit_to_base("news", f"News of {task.title}")
        elif cue == "sees the base conflict":
            person.commit_to_base(task.shared, f"The base's line for {task.title}")
        elif cue == "sees the base clash":
            person.commit_to_base(f"tasks/person-{task.number}", f"port {task.number}")
        elif cue == "sees a squash":
            self.counts["person: squash during a run"] += person.squash()
        elif cue == "sees a switch":
            if not person.is_undisturbed():
                self.violations.append(f"the person's checkout changed, before {task} landed")
            person.switch()
        elif cue == "is clumsy":
            for path in glob.glob(f"{person.slots}/*/*/*/tasks/oops"):
                self.violations.append(f"{task} wrote in another slot: {path}")
        elif cue == "gets a message":
            self._tell(task)
        elif cue == "is cancelled":
            self._cancel(task)

    def _tell(self, task: Task) -> None:
        task.was_told = True
        eventually(lambda: self._type("reply", task.thread, MESSAGE), PATIENCE_SECONDS)

    def _cancel(self, task: Task) -> None:
        eventually(lambda: self._type("close", task.thread, "--cancel"), PATIENCE_SECONDS)

    def _kill(self, life: Life, when: str) -> bool:
        is_killed = not self._is_over.is_set() and life.kill()
        if is_killed:
            self.counts[f"kills: `{life.verb}`, {when}"] += 1
        return is_killed

    def _hail(self, life: Life) -> str:
        """Kill it, press Ctrl-C or have its git fail, in turn. Returns what git is to do."""
        if not self._is_over.is_set():
            blow = next(self._blows)
            if blow == "is out of memory":
                life.may_exit_with.add(1)
                self.counts["git: out of memory"] += 1
                return "fail"
            self.play(blow, self.merges, life, "in hail")
        return "go on"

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

    def _set_trap(self) -> None:
        """Kill whoever next takes a step of git's at which nobody has been killed yet."""
        with self._trap_turn:
            self._traps_left += 1
            (self.folder / "trap").touch()

    def _set_all_traps(self) -> None:
        """From now on, kill once at every kind of step."""
        self._traps_left = float("inf")
        for path in self.folder.glob("sprung/*"):
            path.unlink()
        self._set_trap()

    def _spring_trap(self, step: str, life: Life) -> None:
        with self._trap_turn:
            sprung = self.folder / "sprung" / step
            if self._traps_left and not sprung.exists() and self._kill(life, "at a step of git's"):
                sprung.touch()
                self._traps_left -= 1
                self._last_progress = time.monotonic()
                if not self._traps_left:
                    (self.folder / "trap").unlink()
