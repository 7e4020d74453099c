"""Windows programs under Wine, as .ci/install-wine leaves it."""

from __future__ import annotations

import os
import pty
import re
import signal
import subprocess
import termios
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from harness import T, eventually

TOOLS = Path(os.environ.get("LATTICE_TOOLS", Path.home() / ".cache/lattice/tools"))
PREFIX, PYTHON = TOOLS / "windows/prefix", TOOLS / "windows/python/python.exe"


def windows_path(path: Path | str) -> str:
    """Wine shows the whole file system as drive Z."""
    return "Z:" + str(path).replace("/", "\\")


def wine_environment(programs: Sequence[Path] = ()) -> dict[str, str]:
    folders = [*programs, PYTHON.parent, PYTHON.parent / "Library/bin"]
    return {
        "PATH": "/usr/bin:/bin",
        "LANG": "C.UTF-8",
        "WINEPREFIX": str(PREFIX),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",
        "WINEPATH": ";".join(map(windows_path, folders)),
    }


@contextmanager
def booted() -> Iterator[None]:
    """Wine boots for its first program, whose output its services keep open, and ends with its
    last. So one idle program spans all the others."""
    if not PYTHON.exists():
        raise RuntimeError("run .ci/install-wine first")
    with subprocess.Popen(
        ["wine", "cmd"],
        env=wine_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as idle:
        assert idle.stdout
        idle.stdout.readline()
        yield


class Process:
    """A Windows program, whose output is gathered as it comes. Wine needs pipes for that."""

    def __init__(self, words: Sequence[str], cwd: Path, environment: Mapping[str, str]) -> None:
        self.popen = subprocess.Popen(
            ["wine", *words],
            cwd=cwd,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._out, self._err = bytearray(), bytearray()
        self._readers = [
            threading.Thread(target=self._gather, args=pair, daemon=True)
            for pair in ((self.popen.stdout, self._out), (self.popen.stderr, self._err))
        ]
        for reader in self._readers:
            reader.start()

    @staticmethod
    def _gather(pipe: IO[bytes], kept: bytearray) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), 65536):
                kept += data

    @property
    def out(self) -> str:
        return self._out.decode(errors="replace").replace("\r\n", "\n")

    @property
    def err(self) -> str:
        return self._err.decode(errors="replace").replace("\r\n", "\n")

    def runs_until(self, probe: Callable[[], T | None]) -> T:
        """Wait until `probe` gives something true, which must be before this program ends."""

        def found() -> T | None:
            has_ended = not any(reader.is_alive() for reader in self._readers)
            result = probe()
            if has_ended and not result:
                raise RuntimeError(f"it ended too soon:\n{self.out}{self.err}")
            return result

        return eventually(found, 180)

    def says(self, pattern: str) -> re.Match[str]:
        """Wait until it has written this, on either stream."""
        return self.runs_until(lambda: re.search(pattern, self.out + self.err))

    def finish(self, stdin: str = "") -> int:
        assert self.popen.stdin
        if not self.popen.stdin.closed:
            with self.popen.stdin as pipe:
                pipe.write(stdin.encode())
        code = self.popen.wait(180)
        for reader in self._readers:
            reader.join(5)
        return code

    def interrupt(self) -> int:
        """Wine turns SIGINT into Ctrl-C."""
        self.popen.send_signal(signal.SIGINT)
        return self.finish()

    def kill(self) -> None:
        """As Task Manager does: this process alone, with no warning."""
        self.popen.kill()
        self.finish()


class Console:
    """A Windows program in a console, which Wine draws on a terminal."""

    def __init__(self, words: Sequence[str], cwd: Path, environment: Mapping[str, str]) -> None:
        self._screen, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (40, 250))
        self._popen = subprocess.Popen(
            ["setsid", "--ctty", "wine", *words],
            cwd=cwd,
            env=environment,
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
        )
        os.close(terminal)
        os.set_blocking(self._screen, False)
        self._drawn = b""

    def __enter__(self) -> Console:
        return self

    def __exit__(self, *exception: object) -> None:
        self._popen.kill()
        self._popen.wait()
        os.close(self._screen)

    def shows(self, text: str) -> None:
        """Wait for this text. Spaces are not compared, as some are drawn by moving the cursor."""

        def is_shown() -> bool:
            with suppress(OSError):
                self._drawn += os.read(self._screen, 65536)
            shown = re.sub(r"\x1b\[[\d;?]*[A-Za-z]|\s", "", self._drawn.decode(errors="replace"))
            return text.replace(" ", "") in shown

        try:
            eventually(is_shown, 120)
        except TimeoutError:
            raise AssertionError(f"it shows only: {self._drawn.decode()!r}") from None

    def press_ctrl_c(self) -> int:
        os.write(self._screen, b"\x03")
        return self._popen.wait(60)
