"""The Lattice processes of one storm: started, killed, started again, and counted at the end."""

from __future__ import annotations

import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from storm import stand_in

# As when it is installed, Python then compiles lattice.py only once.
LAUNCHER = "import sys, lattice; sys.exit(lattice.main())"


class Life:
    """One start of `lattice run`, `work` or `console`."""

    def __init__(self, words: Sequence[str], process: subprocess.Popen[bytes], log: Path) -> None:
        self.words, self.process, self.log = words, process, log
        self.verb, self.was_killed, self.was_interrupted = words[0], False, False
        self.may_exit_with: set[int] = set()  # because of what the storm has done to it

    def output(self) -> str:
        return self.log.read_text()

    def has_started(self) -> bool:
        return ("Console: " if self.verb == "run" else "is waiting for work") in self.output()

    def kill(self) -> bool:
        """Send it SIGKILL. False if it had ended already."""
        if self.was_killed or self.process.poll() is not None:
            return False
        self.was_killed = True
        self.process.kill()
        self.process.wait()
        return True

    def interrupt(self) -> bool:
        """Press Ctrl-C. False if it had ended, or was ending, already."""
        if self.was_killed or self.was_interrupted or self.process.poll() is not None:
            return False
        self.was_interrupted = True
        self.may_exit_with |= {130} if self.verb == "run" else {0, 130}
        self.process.send_signal(signal.SIGINT)
        return True

    def was_ended(self) -> bool:
        """Whether it has ended by the storm's doing."""
        return self.was_killed or self.process.poll() in self.may_exit_with

    def ending(self) -> str:
        last_words = self.output()[-600:]
        return f"`{self.verb}` exited with {self.process.returncode}, in {self.log}: {last_words}"


class Processes:
    """Starts Lattice. Its children inherit STORM, by which they find the storm and are found."""

    def __init__(self, folder: Path, source: str, environment: dict[str, str]) -> None:
        (folder / "lattice.py").write_text(source)
        (folder / "launcher.py").write_text(LAUNCHER)
        self.folder, self.command = folder, (sys.executable, str(folder / "launcher.py"))
        self.lives: dict[str, Life] = {}
        self._numbers = itertools.count(1)
        for name in ("bin", "logs", "tmp", "sprung"):
            (folder / name).mkdir()
        (folder / "bin/git").write_text(stand_in.SHIM)
        (folder / "bin/git").chmod(0o755)
        self.environment = {**environment, "TMPDIR": str(folder / "tmp")}

    def start(self, clone: Path, words: Sequence[str]) -> Life:
        name = f"{next(self._numbers)}-{words[0]}"
        log = self.folder / "logs" / name
        environment = {
            **self.environment,
            "PATH": f"{self.folder / 'bin'}:{self.environment['PATH']}",
            "STORM": str(self.folder),
            "STORM_CLONE": str(clone),
            "STORM_LIFE": name,
            "STORM_GIT": str(shutil.which("git")),
            "STORM_PYTHON": sys.executable,
            "STORM_STAND_IN": stand_in.__file__,
        }
        with open(log, "wb") as file:
            process = subprocess.Popen(
                [*self.command, *words],
                cwd=clone,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.lives[name] = Life(words, process, log)
        return self.lives[name]

    def type(self, clone: Path, *words: str) -> str | None:
        """Run a command of the person's, and return what it prints. None if it failed."""
        command = [*self.command, *words]
        ran = subprocess.run(
            command, cwd=clone, env=self.environment, capture_output=True, text=True
        )
        with open(self.folder / "logs" / "person", "a") as log:
            log.write(f"$ {' '.join(words)}\n{ran.stdout}{ran.stderr}")
        return None if ran.returncode else ran.stdout

    def remaining(self, seconds: float) -> dict[int, str]:
        """List the processes that are still there after this long, and where they run."""
        deadline, mark = time.monotonic() + seconds, f"\0STORM={self.folder}\0".encode()
        while True:
            found = {}
            for path in Path("/proc").glob("[0-9]*"):
                with suppress(OSError):
                    if mark in b"\0" + (path / "environ").read_bytes():
                        words = (path / "cmdline").read_text().replace("\0", " ")
                        found[int(path.name)] = f"{words}in {os.readlink(path / 'cwd')}"
            if not found or time.monotonic() >= deadline:
                return found
            time.sleep(0.1)

    def kill_all(self) -> None:
        for life in self.lives.values():
            life.kill()
        while remaining := self.remaining(0):
            for pid in remaining:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
