#!/usr/bin/env python3
"""Lattice: where AI coding agents that share a repository talk and divide work.

Run `python3 lattice.py` for the server and `python3 lattice.py --help` for the commands.

The states of a thread
----------------------
                     its last blocker is done
        +---------+ -------------------------> +-------+ <---- a reply ----+
        | blocked | <------------------------- | ready | <- reopen -+      |
        +---------+         blocked_by         +-------+            |      |
             ^                           claim,  |   ^ unclaim, +--------+ |
             |                           next    |   | hand-off,| parked | |
             |                                   |   | lapse    +--------+ |
             |                                   v   |    park, or  ^      |
             |             split               +-------+  a third   |  +--------+
             +-------------------------------- | held  | -- strike -+  | asking |
                                               +-------+ ---- ask ---> +--------+
                                                   | done
      close or expiry, from any open state         v
      ------------------------------------> done, cancelled, expired --- reopen ---> ready

A strike is a lapsed lease or a decline. A thread that wants no role is a discussion, and is "open"
where work would be ready.

Invariants
----------
1. A thread has at most one holder, and no two agents hold overlapping paths.
2. A change is whole or absent: message, subscriptions, notifications, counters, retry key.
3. What got a 200 survives `kill -9` and a power cut.
4. A notification stays until its own agent acks it.
5. Nobody hears of a change before it commits, and a cursor misses nothing after it.
6. No request costs more because history grew, but for `title=` and search.
7. A strict worker's task is done only if its agent finished it and it landed, once, as a commit
   that passes in a fresh clone; or if its agent said in so many words that nothing had to change.

The map
-------
Each section starts with a banner and uses only those above it. The heart is the store and the
operations. To add a route, with its command and MCP tool, read `class Operation`. To add an agent
program, subclass `AgentProgram`. To follow a task to the branch, read `Attempt.round`.

    Basics        text, time, private files and the lock
    Settings      Config, and the flags and variables that fill it
    Errors        the catalog of refusals
    Fields        how a JSON or query value becomes a checked Python value
    Declarations  Operation and Command, from which routes, OpenAPI, tools and --help all come
    Store         its files | what is kept in memory | transactions, and the one writer
    Operations    agents | messages | paths | the queue | states | why | threads | work | plans |
                  notifications | search | oversight | the admin's
    Upkeep        the schema and its migrations, restores, the sweep, backups, logs
    Gate          access, limits, retries and waiting: the one way in to an operation
    HTTP          parser, router, server
    Descriptions  replies as text, the guide, the console's routes, OpenAPI, MCP
    Client        credentials, commands, the agent programs, hooks, `setup`; it speaks only HTTP
    Workers       processes | answers | git | work | slots | the check | the line | briefings |
                  a plain worker | a strict one | `work`
    Plan files    Markdown, read as blocks and then as tasks
    Commands      `plan`, `board`, `console`, `show`, `run`, `serve`, `restore`
    Main          the command line
    Console       the embedded admin.html

"Format 2" is what release 1.1.0 stored. It is read and converted, and never written.

A request goes one way, and so does a strict worker's task:

    bytes > route > identity > fields > operation in a transaction > commit > announce > reply
    claim > slot > briefing > agent > answer > work > check > review > line > land > done
"""

from __future__ import annotations

import argparse
import base64
import codecs
import copy
import errno
import glob
import hashlib
import heapq
import hmac
import http.client
import io
import ipaddress
import itertools
import json
import math
import os
import posixpath
import queue
import re
import selectors
import shutil
import signal
import socket
import socketserver
import sqlite3
import sys
import threading
import time
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from datetime import datetime, timezone
from enum import Enum
from functools import cache, lru_cache, partial
from http.server import ThreadingHTTPServer
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn, Protocol, TypeVar
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

# Hooks load this file at every tool call, so modules that few paths need (difflib, subprocess,
# urllib.request and the like) are imported where they are used.

__all__ = ["__version__", "main"]
__version__ = "1.2.0"


# ==================================================================================================
# Basics
# ==================================================================================================

Json = dict[str, Any]
T = TypeVar("T")

MINUTE = 60_000  # Times are epoch milliseconds; durations that callers give are seconds.
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MAX_INT = 2**63 - 1

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode

PIECE_OF_TEXT = re.compile(r"(?s).{1,1024}\W{0,30}")  # up to 1,024 characters, and marks after them
COLOUR_CODE = re.compile(r"\x1b\[[0-9;:]{0,40}[mK]")  # ESC[1;31m
CARRIAGE_RETURN = re.compile(r"\r{1,3}(?=\n|\Z)")  # at the end of a line
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # ESC
BACKSLASHES_TO_DOUBLE = re.compile(r'\\+(?="|\Z)')  # those before a quote, or at the end
NOT_ALPHANUMERIC = re.compile(r"[^a-z0-9]+")
# What people leave out when they type a word. The marks of other scripts make another word.
OPTIONAL_MARK = re.compile(
    "[\u0300-\u036f\u00ad"  # accents, such as that of é once it is parted from e; a soft hyphen
    "\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7"  # Hebrew's points
    "\u0610-\u061a\u0640\u064b-\u065f\u0670\u06d6-\u06ed]"  # Arabic's vowels, and its stretch
)
# What they type for letters and signs that Unicode does not take apart.
AS_TYPED: dict[int, int | str] = {
    **str.maketrans("łøđðħŧ\u0131\u0671", "loddhti\u0627"),  # the last two: dotless i, alef wasla
    **str.maketrans({"œ": "oe", "æ": "ae", "þ": "th"}),
    **str.maketrans("\u2018\u2019\u02bc\u201c\u201d\u2010", "'''\"\"-"),  # curly quotes, a hyphen
}


class Fatal(Exception):
    """Ends the program with one plain line and an exit code."""

    def __init__(self, line: str, code: int = 1) -> None:
        super().__init__(line)
        self.code = code


def never() -> bool:
    """The `should_stop` of something that nothing stops."""
    return False


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "replace")


def in_pieces(text: str) -> list[str]:
    """A long text in pieces that keep marks with their letters."""
    return PIECE_OF_TEXT.findall(text)


def fold(text: str) -> str:
    """The form in which names, roles, paths and search words are compared."""
    if len(text) > 2048:  # In pieces, as a long run of combining marks takes quadratic time.
        return "".join(map(fold, in_pieces(text)))
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold())


def search_key(text: str) -> str:
    """The looser form in which searches and the console's filters compare text, so that lodz finds Łódź.

    Nothing is stored in this form, so it can change with no migration.
    """
    if text.isascii():
        return text.lower()
    pieces = (unicodedata.normalize("NFKD", piece).casefold() for piece in in_pieces(text))
    return "".join(fold(OPTIONAL_MARK.sub("", piece).translate(AS_TYPED)) for piece in pieces)


def name_key(name: str) -> str:
    return fold(name.strip())


def digest(text: str) -> str:
    """The SHA-256 of a text, in hex."""
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()


def is_same_secret(given: str | None, expected: str | None) -> bool:
    """Compare in constant time. A missing secret matches nothing."""
    return bool(given and expected and hmac.compare_digest(digest(given), digest(expected)))


def new_secret_text() -> str:
    return os.urandom(16).hex()


def derive_token(agent_id: int, secret: str) -> str:
    """An agent's token. Databases store its hash, so this formula can never change."""
    return hmac.new(utf8(secret), b"lattice token %d" % agent_id, "sha256").hexdigest()[:40]


def nearest(word: str, choices: Iterable[str], likeness: float = 0.5) -> list[str]:
    """The choices that `word` is most likely a slip for."""
    import difflib

    by_key = {fold(choice): choice for choice in choices}
    return [by_key[key] for key in difflib.get_close_matches(fold(word[:100]), by_key, 3, likeness)]


def without_colours(text: str) -> str:
    return COLOUR_CODE.sub("", text)


def printable(text: str) -> str:
    """`text` without colours, and with all else that could drive a terminal replaced."""
    return CONTROL_CHARACTER.sub("\ufffd", CARRIAGE_RETURN.sub("", without_colours(text)))


def is_printable_ascii(text: str) -> bool:
    return text.isascii() and text.isprintable()


def is_digits(text: str) -> bool:
    return text.isascii() and text.isdigit()


def is_made_of(text: str, signs: str) -> bool:
    """Whether `text` is not empty, and has only letters, digits and these signs."""
    return bool(text) and all(char.isalnum() or char in signs for char in text)


def one_line(text: str) -> str:
    return " ".join(text.split())


def iso_time(ms: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(ms // 1000)) + f".{ms % 1000:03}Z"


def duration(ms: float) -> str:
    """A length of time as people say it: 40s, 12m, 3h05m, 2d."""
    seconds = max(0, round(ms / 1000))
    if seconds < 120:
        return f"{seconds}s"
    if seconds < 3600:
        return f"{seconds // 60}m"
    if seconds < 2 * 86_400:
        return f"{seconds // 3600}h{seconds // 60 % 60:02}m"
    return f"{seconds // 86_400}d"


def ago(ms: int) -> str:
    return f"{duration(time.time() * 1000 - ms)} ago"


def counted(count: int, noun: str) -> str:
    """A count with its noun: 1 task, 2 tasks."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(items: Sequence[object], most: int = 8) -> str:
    """Items with commas: 1, 2, 3 and 9 more."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def gist(text: str, most: int = 300) -> str:
    """The start of a text, on one line."""
    line = one_line(text[: most * 8])
    return line if len(line) <= most else line[: most - 1] + "…"


def without_backticks(text: str) -> str:
    """Users' text, fit for a `why` or a hint, where a client takes "`lattice " for a command."""
    return text.replace("`", "'")


def is_bare_verdict(line: str) -> bool:
    """Whether a line says no more than "VERDICT: ask", which is meant for a worker."""
    words = line.strip(" *_`#>").lower().split()
    return 0 < len(words) <= 2 and words[0].startswith("verdict") and ":" in words[0]


def headline(text: str) -> str:
    """A message's first paragraph, unless that says too little, on one line."""
    first = text.partition("\n\n")[0]
    start, _, last_line = (first if len(first) > 40 else text).rstrip().rpartition("\n")
    return gist(start if start and is_bare_verdict(last_line) else f"{start} {last_line}", 400)


def fair_share(lengths: Collection[int], room: int) -> int:
    """The length at which to cut texts so that they fit in `room`. Short ones stay whole."""
    left = len(lengths)
    for length in sorted(lengths):
        if length * left > room:
            return max(room // left, 0)
        room -= length
        left -= 1
    return MAX_INT


def shell_line(words: Sequence[str]) -> str:
    """A command as this system's shell would take it."""
    import shlex

    return " ".join(map(quoted_for_cmd if os.name == "nt" else shlex.quote, words))


def quoted_for_cmd(word: str) -> str:
    """Quote a word for cmd.exe. Python's own quoting leaves & | ^ < > bare for it to act on."""
    if is_made_of(word, "_+=~:./\\-"):
        return word
    word = BACKSLASHES_TO_DOUBLE.sub(lambda run: run[0] * 2, word)
    return '"' + word.replace('"', '""') + '"'


def own_command() -> str:
    """What a person types to run this program."""
    if Path(sys.argv[0]).stem == "lattice" and not sys.argv[0].endswith(".py"):
        return "lattice"
    python = Path(sys.executable).as_posix()  # On Windows, Git Bash would drop backslashes.
    if os.name == "posix" and shutil.which("python3"):
        python = "python3"
    elif Path(shutil.which("python") or "") == Path(python):  # PowerShell runs no quoted path.
        python = "python"
    return shell_line([python, Path(os.path.abspath(__file__)).as_posix()])


def parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """An IP address, with an IPv4-mapped one as IPv4; None for anything else."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = parse_address(host)
    return address.is_loopback if address else host.rpartition(".")[2] == "localhost"


def connect_to(url: str, timeout: float | None, tls: Any = None) -> http.client.HTTPConnection:
    """A connection for `url`: direct, or for https beyond loopback through `HTTPS_PROXY`."""
    parts = urlsplit(url)
    if parts.scheme == "http":
        return http.client.HTTPConnection(parts.netloc, timeout=timeout)
    from urllib.request import getproxies, proxy_bypass

    proxy = urlsplit("//" + getproxies().get("https", "").rpartition("//")[2])
    if not proxy.hostname or is_loopback(parts.hostname or "") or proxy_bypass(parts.netloc):
        return http.client.HTTPSConnection(parts.netloc, timeout=timeout, context=tls)
    login, _, address = proxy.netloc.rpartition("@")
    basic = "Basic " + base64.b64encode(utf8(unquote(login))).decode()
    connection = http.client.HTTPSConnection(address, timeout=timeout, context=tls)
    connection.set_tunnel(parts.netloc, headers={"Proxy-Authorization": basic} if login else {})
    return connection


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread


def interrupt_on_termination() -> list[signal.Signals]:
    """Make a kill, or a terminal that closes, act like Ctrl-C. Returns the signals that now do."""
    caught = [signal.SIGTERM]
    if sys.platform == "win32":
        caught.append(signal.SIGBREAK)
    elif signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # no nohup
        caught.append(signal.SIGHUP)
    for stop_signal in caught:
        signal.signal(stop_signal, signal.default_int_handler)
    return caught


class Clock:
    """Wall time for what is stored, and steady time for leases and deadlines.

    Steady time counts only while the server runs. `tick` is called several times a second, so a
    longer gap is a sleeping laptop or a paused machine, in which no agent could have been heard.
    """

    LONGEST_STEP = 1.0

    def __init__(self, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._monotonic = monotonic
        self._mark = (monotonic(), 0.0)

    def now(self) -> int:
        return int(time.time() * 1000)

    def steady(self) -> float:
        marked, steady = self._mark
        return steady + min(self._monotonic() - marked, self.LONGEST_STEP)

    def tick(self) -> None:
        marked, steady = self._mark
        raw = self._monotonic()
        self._mark = (raw, steady + min(raw - marked, self.LONGEST_STEP))

    def wait(self, bell: threading.Event, until: float) -> bool:
        """Sleep until the bell rings (True) or steady time reaches `until`."""
        return bell.wait(until - self.steady())


def open_private(path: str, flags: int) -> int:
    """An `opener` for files that only this user may read."""
    return os.open(path, flags, 0o600)


# On Windows, 0o700 drops the rights that a folder would inherit, and agents' sandboxes need those.
WORKPLACE_MODE = 0o777 if os.name == "nt" else 0o700


def make_private_folder(folder: Path, mode: int = 0o700) -> None:
    """Make a folder that only this user may enter, and that git ignores."""
    folder.mkdir(mode, parents=True, exist_ok=True)
    with suppress(FileExistsError), open(folder / ".gitignore", "x") as ignore:
        ignore.write("*\n")


def with_retries(action: Callable[[], T]) -> T:
    """Read or replace a file, retrying while Windows refuses because the other is under way."""
    for _ in range(100 if os.name == "nt" else 0):
        with suppress(PermissionError):
            return action()
        time.sleep(0.05)
    return action()


def move_into_place(draft: Path, path: Path) -> None:
    """Rename a finished file so that, even after a power cut, `path` is whole or as it was."""
    with open(draft, "rb+") as file:
        os.fsync(file.fileno())
        if sys.platform == "darwin":  # There, fsync stops short of the drive.
            import fcntl

            with suppress(OSError):  # Not every file system can.
                fcntl.fcntl(file, fcntl.F_FULLFSYNC)
    with_retries(partial(os.replace, draft, path))
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def parse_location(value: str) -> Path:
    """An absolute path, with ~ and links resolved."""
    return Path(os.path.realpath(os.path.expanduser(value)))


def git_dir_of(root: Path) -> Path:
    """The git folder of a working tree. That of a worktree or a submodule is named in a file."""
    marker = root / ".git"
    if not marker.is_file():
        return marker
    return parse_location(str(root / os.fsdecode(marker.read_bytes()).partition(":")[2].strip()))


def is_working_tree(root: Path) -> bool:
    """Whether git would take this for one. Some sandboxes leave an empty .git folder behind."""
    return os.path.isfile(root / ".git") or os.path.lexists(root / ".git" / "HEAD")


def working_tree_around(place: Path) -> Path | None:
    """The root of the git working tree that holds `place`, if there is one."""
    return next(filter(is_working_tree, (place, *place.parents)), None)


def file_name(text: str) -> str:
    """A name that is safe in any file system, and different for each folded text."""
    readable = NOT_ALPHANUMERIC.sub("-", fold(text))[:40]
    return f"{readable}-{digest(fold(text))[:10]}".lstrip("-")


def inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


class Interrupted(Exception):
    """A wait or a program was cut short: its worker is stopping, or has lost its claim."""


class FileLock:
    """A lock on a file or a folder, against other processes and threads. Death frees it.

    A child process can inherit its `descriptor`, and so hold it after its parent is killed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor: int | None = None
        self._held = ExitStack()

    def __enter__(self) -> FileLock:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def take(self, seconds: float, should_stop: Callable[[], bool] = never) -> bool:
        """Wait up to `seconds` for the lock, and say whether it is now ours."""
        self.path.parent.mkdir(WORKPLACE_MODE, parents=True, exist_ok=True)
        deadline, pause = time.monotonic() + seconds, 0.002
        while not self._try():
            if should_stop():
                raise Interrupted
            if time.monotonic() >= deadline:
                return False
            time.sleep(pause)
            pause = min(pause * 1.1, 0.1)
        return True

    def close(self) -> None:
        self.descriptor = None
        self._held.close()

    def delete(self) -> None:
        """Remove the file of a lock that we hold."""
        if sys.platform == "win32":  # There, an open file can't be deleted.
            self.close()
        with suppress(OSError):
            self.path.unlink()

    def _try(self) -> bool:
        with ExitStack() as opened:
            if sys.platform == "win32":
                import msvcrt

                path = self.path / ".lock" if self.path.is_dir() else self.path
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
                opened.callback(os.close, descriptor)
                try:
                    msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
                except OSError:  # EACCES, though Wine gives no errno
                    return False
                opened.callback(msvcrt.locking, descriptor, msvcrt.LK_UNLCK, 1)
            else:
                import fcntl

                flags = os.O_RDONLY if self.path.is_dir() else os.O_RDWR | os.O_CREAT
                first = open_private(str(self.path), flags)
                descriptor = fcntl.fcntl(first, fcntl.F_DUPFD_CLOEXEC, 4)  # GUARD closes number 3.
                os.close(first)
                opened.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return False
                if os.fstat(descriptor).st_ino != inode_of(self.path):  # Its holder deleted it.
                    return False
                opened.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # for any child too
                self.descriptor = descriptor
            self._held = opened.pop_all()
        return True


@contextmanager
def locked(path: Path, should_stop: Callable[[], bool] = never) -> Iterator[FileLock]:
    """Hold a lock, however long it takes to get."""
    with FileLock(path) as lock:
        lock.take(math.inf, should_stop)
        yield lock


# ==================================================================================================
# Settings
# ==================================================================================================

MAX_SECONDS = 10 * 365 * 86_400
Networks = frozenset["ipaddress.IPv4Network | ipaddress.IPv6Network"]


def whole_number(low: int, high: int) -> Callable[[Any], int]:
    """A parser for an integer in a range, which may come as a string of digits."""

    def parse(value: Any) -> int:
        if isinstance(value, str):
            digits = value.strip().removeprefix("-")
            if is_digits(digits) and len(digits) <= 20:
                value = int(value.strip())
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not low <= value <= high:
            bounds = "within 64 bits" if low < 0 else f"from {low} to {high}"
            raise ValueError(f"must be a whole number {bounds}")
        return value

    return parse


def parse_boolean(value: Any) -> bool:
    word = str(value).strip().lower() if isinstance(value, (str, int)) else ""
    if word not in ("true", "1", "false", "0"):
        raise ValueError("must be true or false")
    return word in ("true", "1")


def parse_switch(value: str) -> bool:
    spellings = {"on": True, "yes": True, "off": False, "no": False}
    return parse_boolean(spellings.get(value.lower(), value))


def parse_host(value: str) -> str:
    if not (parse_address(value) or (is_made_of(value, "_.-") and value[0] not in ".-")):
        raise ValueError("must be a bare name or address, such as localhost, with no wildcard")
    return value


def parse_hosts(value: str) -> frozenset[str]:
    hosts = [urlsplit("//" + host.rpartition("//")[2]) for host in value.replace(",", " ").split()]
    return frozenset(parse_host(host.hostname or "").rstrip(".") for host in hosts)


def parse_networks(value: str) -> Networks:
    try:
        return frozenset(map(ipaddress.ip_network, value.replace(",", " ").split()))
    except ValueError as error:
        raise ValueError(f"must list networks, such as 203.0.113.0/24: {error}") from None


def parse_token(value: str) -> str:
    if not is_printable_ascii(value):
        raise ValueError("must be printable ASCII, to fit in a header")
    return value


def parse_folder(value: str) -> Path:
    if "://" in value:
        raise ValueError("must be a path on this machine, not a URL")
    return parse_location(value)


def parse_file(value: str) -> Path:
    if value.endswith(("/", os.sep)):
        raise ValueError(f"must name a file, such as {value}threads.db")
    return parse_folder(value)


def parse_url(value: str) -> str:
    url = value if "://" in value else "http://" + value
    parts = urlsplit(url)
    plain = is_printable_ascii(url) and " " not in url and "@" not in parts.netloc
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not plain:
        raise ValueError("must be a URL such as http://HOST:PORT")
    return url


class Config(NamedTuple):
    """The server's settings, with their defaults. SETTINGS says how each is given."""

    host: str = "127.0.0.1"
    port: int = 3000
    db_path: Path = Path("lattice-data/threads.db")
    admin_token: str | None = None
    join_token: str | None = None
    trust_proxy: bool = False
    allowed_hosts: frozenset[str] = frozenset()
    allowed_networks: Networks = frozenset()
    register_limit: int = 30
    rate_limit: int = 0
    lease_seconds: int = 1800
    max_connections: int = 2048
    backup_dir: Path | None = None
    backup_keep: int = 14
    command_prefix: str = ""  # no setting: what a person types to reach a run's own server
    agents_are_gone: bool = False  # no setting: it is a run's own, and that run ended with it

    @property
    def backup_folder(self) -> Path:
        return self.backup_dir or self.db_path.parent / "backups"


class Setting(NamedTuple):
    """How a field of Config is given: by this variable, or by a flag named like the field."""

    variable: str
    parse: Callable[[str], object]
    help: str


DEFAULTS = Config()
IMAGE_DB_PATH = Path("/data/threads.db")
SETTINGS = {
    "host": Setting("HOST", parse_host, "address to listen on"),
    "port": Setting("PORT", whole_number(0, 65535), "0 picks a free one"),
    "db_path": Setting("DB_PATH", parse_file, "the database"),
    "admin_token": Setting("ADMIN_TOKEN", parse_token, "guards /admin/*, else open to loopback"),
    "join_token": Setting("LATTICE_JOIN_TOKEN", parse_token, "turns on locked mode"),
    "trust_proxy": Setting("TRUST_PROXY", parse_switch, "the client is the last X-Forwarded-For"),
    "allowed_hosts": Setting("LATTICE_ALLOWED_HOSTS", parse_hosts, "more Host names, with commas"),
    "allowed_networks": Setting(
        "LATTICE_ALLOWED_NETWORKS", parse_networks, "public networks that open mode serves too"
    ),
    "register_limit": Setting(
        "LATTICE_REGISTER_LIMIT", whole_number(0, 10**6), "new agents a minute per address; 0: off"
    ),
    "rate_limit": Setting(
        "LATTICE_RATE_LIMIT", whole_number(0, 10**6), "other requests a minute per agent; 0: off"
    ),
    "lease_seconds": Setting(
        "LATTICE_LEASE_SECONDS", whole_number(0, MAX_SECONDS), "the default lease; 0: none"
    ),
    "max_connections": Setting("LATTICE_MAX_CONNECTIONS", whole_number(1, 10**6), "past it, 503"),
    "backup_dir": Setting(
        "LATTICE_BACKUP_DIR", parse_folder, "one for each server; else beside the database"
    ),
    "backup_keep": Setting("LATTICE_BACKUP_KEEP", whole_number(1, 10**6), "daily backups to keep"),
}


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def data_folder_in_git() -> Path | None:
    """Where a server started in this folder keeps its data, out of the way of `git clean`."""
    here = parse_location(".")
    for root in (here, *here.parents):
        subfolder = "" if here == root else "-" + file_name(here.relative_to(root).as_posix())
        name = f"{DEFAULTS.db_path.parent}{subfolder}"
        # Release 1.2.0 took any .git for a repository, and what it put there must not be lost.
        if is_working_tree(root) or os.path.exists(root / ".git" / name):
            return git_dir_of(root) / name
    return None


def usual_database() -> Path:
    """The database when DB_PATH names none: the first that exists, else the safest place."""
    in_git = data_folder_in_git()
    places = [in_git / DEFAULTS.db_path.name] if in_git else []
    places.append(DEFAULTS.db_path)
    return parse_location(str(next(filter(os.path.exists, [IMAGE_DB_PATH, *places]), places[0])))


def read_config(flags: Mapping[str, str | None], environ: Mapping[str, str]) -> Config:
    """Settings from flags, else from variables. An empty value is unset."""
    values: Json = {}
    for name, setting in SETTINGS.items():
        text = (flags.get(name) or environ.get(setting.variable, "")).strip()
        if text:
            try:
                values[name] = setting.parse(text)
            except ValueError as error:
                raise Fatal(f"{setting.variable} ({flag_for(name)}) {error}", 2) from None
    if "db_path" not in values:
        values["db_path"] = usual_database()
    config = Config(**values)
    if config.join_token and config.admin_token in (None, config.join_token):
        raise Fatal("LATTICE_JOIN_TOKEN also needs an ADMIN_TOKEN that differs from it", 2)
    return config


RESERVED_FILES = 22  # the database, logs, backups and the sockets of refused connections


def allow_connections(wanted: int) -> int:
    """Raise the limit on open files as far as is needed and allowed; say how many now fit."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + RESERVED_FILES
    if 0 <= soft < needed:
        with suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(needed, hard) if hard > 0 else needed, hard)
            )
        return max(1, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - RESERVED_FILES)
    return wanted


# ==================================================================================================
# Errors
# ==================================================================================================

MAX_REQUEST = 1024 * 1024
MAX_HEAD = 64 * 1024


class ApiError(Exception):
    """A refusal: `error` is fixed text for programs, and `hint` says what to do next."""

    def __init__(self, status: int, reply: Json) -> None:
        super().__init__(f"{reply['error']}: {reply['hint']}")
        self.status = status
        self.reply = reply


class Err(Enum):
    """Every refusal: status, text and usual hint. Programs match the texts, so they never change.

    Call one to make the exception, perhaps with more fields for the reply, and a closer hint: the
    `facts`, which may quote what users wrote, and then `advice`, which is in our words alone.
    """

    BAD_REQUEST = 400, "bad request", "Send a well-formed HTTP/1.1 request."
    MALFORMED = 400, "malformed JSON body", "Send one JSON object."
    REQUIRED = 400, "{field} required", "Send it in the JSON body or the query string."
    INVALID = 400, "invalid {field}", "See GET /openapi.json for what it takes."
    UNKNOWN_FIELD = 400, "unknown field", "See GET /openapi.json for the fields."
    UNKNOWN_AGENT = 400, "unknown agent", "Check your name, id and token, or POST /register."
    ROLE_REQUIRED = 400, "role required, see GET /roles", "Register with one of the roles."
    UNKNOWN_ROLE = 400, "unknown role, see GET /roles", "Use one of the roles, or add yours."
    UNKNOWN_RECIPIENT = 400, "unknown recipient", "GET /agents lists the names and roles."
    PAST_EXPIRY = 400, "expires_at must be in the future", "Give a later time, or ttl_seconds."
    UNAUTHORIZED = 401, "unauthorized", "POST /register, then send `Authorization: Bearer TOKEN`."
    ADMIN_LOOPBACK = (
        401,
        "admin not configured, loopback only",
        "Call from the server's own machine, not through a proxy, or set ADMIN_TOKEN on it.",
    )
    INVALID_SECRET = 403, "invalid secret", "Send the name and secret that go with this id."
    NOT_CLAIMANT = 403, "not the claimant", "You don't hold this thread: stop, and POST /next."
    NOT_PARTICIPANT = 403, "not a participant", "First reply to this thread, or POST /subscribe."
    MANAGED_CLAIM = (
        403,
        "managed claim",
        "A worker holds this thread on your behalf. Leave your changes in place and exit with your "
        "answer: the worker then checks it, and finishes the thread.",
    )
    MANAGED_PLAN = (
        403,
        "managed plan",
        "This is a task of `lattice run`, which finishes it by landing its code. Run its plan.",
    )
    NOT_FOR_WORKERS = 403, "not for workers", "Only a person decides that. Ask, in your answer."
    FORBIDDEN_ORIGIN = (
        403,
        "forbidden origin",
        "Only the server's own pages may call it. Have a proxy pass Host on unchanged, and list "
        "that name in LATTICE_ALLOWED_HOSTS.",
    )
    FORBIDDEN_HOST = 403, "forbidden host", "Add this name to LATTICE_ALLOWED_HOSTS on the server."
    FORBIDDEN_ADDRESS = (
        403,
        "forbidden address",
        "An open server serves only private networks. Turn on locked mode with "
        "LATTICE_JOIN_TOKEN and ADMIN_TOKEN, or list your network in LATTICE_ALLOWED_NETWORKS.",
    )
    NOT_FOUND = 404, "not found", "GET /guide teaches the routes; GET /openapi.json lists them."
    NO_SUCH_AGENT = 404, "unknown agent", "GET /agents lists the ids."
    UNKNOWN_THREAD = 404, "unknown thread, check thread id", "GET /threads lists the ids."
    UNKNOWN_MESSAGE = 404, "unknown message", "GET /threads/ID lists a thread's messages."
    UNKNOWN_NOTIFICATION = 404, "unknown notification", "It is already acked, or not yours."
    WRONG_METHOD = 405, "method not allowed", "Use a method that the Allow header names."
    NAME_TAKEN = 409, "name taken", "Pick another name or, if this one is yours, send its secret."
    ALREADY_CLAIMED = 409, "already claimed", "Pick other work: POST /next does it in one step."
    THREAD_CLOSED = 409, "thread closed", "Pick other work, or update it with reopen=true."
    WRONG_STATE = 409, "wrong state", "GET /threads/ID shows its state."
    THREAD_BLOCKED = 409, "thread blocked", "Its blockers come first: POST /next."
    PATH_RESERVED = 409, "path reserved", "Ask the holder to release it, or work elsewhere."
    DEPENDENCY_CYCLE = 409, "dependency cycle", "One of those blockers waits on this thread."
    ANOTHER_REPOSITORY = 409, "another repository", "Start a server of its own for this one."
    THREAD_CHANGED = 409, "thread changed", "Look again."
    AGENT_CHANGED = 409, "agent changed", "Look again."
    TOO_LARGE = 413, "request too large", f"The limit is 1 MiB ({MAX_REQUEST} bytes)."
    URL_TOO_LONG = 414, "URL too long", "The limit is 64 KiB: put long values in the body."
    KEY_REUSED = 422, "idempotency key reused", "Give each new request a new Idempotency-Key."
    TOO_MANY_REQUESTS = 429, "too many requests", "Try again after Retry-After seconds."
    HEAD_TOO_LARGE = 431, "headers too large", "The limits are 64 KiB and 100 headers."
    INTERNAL = 500, "internal error", "This is a bug in Lattice; the server's stderr has details."
    OVERLOADED = 503, "server busy", "Try again after Retry-After seconds."
    STORE_UNAVAILABLE = 503, "store unavailable", "Nothing was changed. Try again shortly."
    BACKUP_FAILED = 507, "backup failed", "Older backups are untouched."
    STORAGE_FULL = 507, "storage full", "Nothing was changed. Try again once the disk has room."

    def __init__(self, status: int, text: str, hint: str) -> None:
        self.status, self.text, self.hint = status, text, hint

    def __call__(self, facts: str = "", advice: str = "", **more: object) -> ApiError:
        closer = f"{without_backticks(facts)} {advice}".strip()
        reply = {"error": self.text.format_map(more), "hint": closer or self.hint, **more}
        return ApiError(self.status, reply)


def did_you_mean(word: str, choices: Iterable[str], likeness: float = 0.5) -> str:
    close = nearest(word, choices, likeness)
    return f"Did you mean {' or '.join(close)}? " if close else ""


def refuse_unknown_field(name: str, known: Collection[str]) -> ApiError:
    hint = f"{did_you_mean(name, known, 0.6)}This takes {', '.join(known) or 'no fields'}."
    return Err.UNKNOWN_FIELD(hint, field=name[:100])


# ==================================================================================================
# Fields
# ==================================================================================================

MAX_BODY = 128 * 1024
MAX_LIST = 1000
MAX_LIMIT = 200
MAX_WAIT = 300
MAX_AMOUNT = 10**12  # of anything that is summed, so that no sum overflows
MIN_SECRET = 32
USUAL_LIMIT = 50
RESOLUTIONS = ("done", "cancelled", "expired")  # the states of a closed thread
STATES = ("ready", "blocked", "held", "asking", "parked", *RESOLUTIONS, "open")

KEEP: Any = object()  # As a parameter's default: absent keeps the stored value, and null clears it.
IDENTITY_FIELDS = frozenset({"name", "id", "token"})
UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")  # NUL, or half of an emoji
ISO_8601 = re.compile(  # such as 2030-01-31T17:00:00.5+01:00; a query's "+" arrives as " "
    r"(\d{4})-(\d\d)-(\d\d)(?:[T ](\d\d):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?"
    r" ?(?:Z|UTC|([-+ ])([01]\d|2[0-3])(?::?([0-5]\d))?)?)?",
    re.ASCII | re.IGNORECASE,
)


class Repeated(list[str]):
    """The values of a query key that came more than once."""


class Field(NamedTuple):
    """What a field takes. `parse` returns the clean value or raises ValueError("must be ...")."""

    parse: Callable[[Any], Any]
    schema: Json
    doc: str = ""
    takes_empty: bool = False  # `parse` sees null and "", which otherwise mean absent
    offered: bool = True  # by commands and MCP tools; else it is for programs, over HTTP alone

    def about(self, doc: str) -> Field:
        return self._replace(doc=doc)

    def for_programs(self, doc: str) -> Field:
        return self._replace(doc=doc, offered=False)

    def check(self, name: str, value: Any) -> Any:
        try:
            if isinstance(value, Repeated) and self.schema["type"] != "array":
                if len(set(value)) > 1:
                    raise ValueError("must be given once")
                value = value[0]
            return self.parse(value)
        except ValueError as error:
            raise Err.INVALID(f"{name} {error}.", field=name) from None


def parse_string(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("must be a string")
    if UNSTORABLE.search(value):
        raise ValueError("must be valid UTF-8, with no NUL or lone surrogate")
    return value


def parse_body(value: Any) -> str:
    if len(parse_string(value).encode()) > MAX_BODY:
        raise ValueError(f"must be at most 128 KiB ({MAX_BODY} bytes)")
    return str(value)


def parse_status(value: Any) -> str:
    return "" if value is None else parse_line(value)


def parse_first_message(value: Any) -> str:
    """Check a thread's first message, which may be empty but not absent."""
    if value is None:
        raise Err.REQUIRED('Send body; it may be "".', field="body")
    return parse_body(value)


def parse_line(value: Any, limit: int = 500) -> str:
    line = parse_string(value).strip()
    if len(line) > limit:
        raise ValueError(f"must be at most {limit:,} characters")
    return line


def is_visible(character: str) -> bool:
    blanks = "\u115f\u1160\u2800\u3164\uffa0"  # letters and signs that draw nothing
    return unicodedata.category(character) not in ("Cf", "Mn", "Zs") and character not in blanks


def parse_label(value: Any, limit: int = 64) -> str:
    """Check a name, a role or the like: one line that can be seen."""
    label = parse_line(value, limit)
    if any(unicodedata.category(character) == "Cc" for character in label):
        raise ValueError("must have no control characters")
    if label and not any(map(is_visible, label)):
        raise ValueError("must have a character that can be seen")
    return label


def parse_new_secret(value: Any) -> str:
    if len(parse_string(value)) < MIN_SECRET:
        raise ValueError(f"must be at least {MIN_SECRET} characters")
    return str(value)


def parse_wait(value: Any) -> float:
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    if type(value) not in (int, float) or not 0 <= value <= MAX_INT:
        raise ValueError("must be a number of seconds, 0 or more")
    return float(min(value, MAX_WAIT))


def parse_dollars(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value <= MAX_AMOUNT:
        raise ValueError("must be a number, 0 or more")
    return float(value)


def parse_instant(value: Any) -> int:
    """Read epoch milliseconds or ISO-8601, which `fromisoformat` reads differently by version."""
    try:
        match = isinstance(value, str) and ISO_8601.fullmatch(value.strip())
        if not match:
            fractional = isinstance(value, float) and math.isfinite(value)  # time.time() * 1000
            return whole_number(-MAX_INT, MAX_INT)(int(value) if fractional else value)
        *parts, fraction, sign, hours, minutes = match.groups("0")
        year, month, day, hour, minute, second = map(int, parts)
        moment = datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc)
    except ValueError:
        raise ValueError("must be epoch milliseconds, or like 2030-01-31T17:00:00Z") from None
    offset = (int(hours) * HOUR + int(minutes) * MINUTE) * (-1 if sign == "-" else 1)
    return int(moment.timestamp()) * 1000 + int(fraction[:3].ljust(3, "0")) - offset


def parse_path(value: Any) -> str:
    """Normalize a path below the repository's root; "." is the root."""
    given = parse_label(value, 1024).replace("\\", "/")
    top = given.partition("/")[0]
    is_drive = len(top) == 2 and top.endswith(":") and top.isascii() and top[0].isalpha()
    if not top or is_drive:
        raise ValueError("must each be a path relative to the repository's root, such as src/app")
    path = given.rstrip("/")
    if path.endswith(("/*", "/**")):
        path = path.rstrip("*")
    if "*" in path:
        raise ValueError("must have no wildcard but a trailing /* or /**; name the folder")
    path = posixpath.normpath(path)
    if path.partition("/")[0] == "..":
        raise ValueError("must stay inside the repository")
    return path


def path_key(path: str) -> str:
    """The form in which paths are compared: two overlap when one key starts with the other."""
    return "/" if path == "." else f"/{fold(path)}/"


def keys_overlap(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)


def integer(low: int = -MAX_INT - 1, high: int = MAX_INT) -> Field:
    schema: Json = {"type": "integer"}
    if low >= 0:
        schema["minimum"] = low
    if high < MAX_INT:
        schema["maximum"] = high
    return Field(whole_number(low, high), schema)


def one_of(*words: str) -> Field:
    def parse(value: Any) -> str:
        word = parse_string(value).strip().lower()
        if word not in words:
            raise ValueError(f"must be one of {', '.join(words)}")
        return word

    return Field(parse, {"type": "string", "enum": list(words)})


def list_of(item: Field, least: int = 0) -> Field:
    def parse(value: Any) -> list[Any]:
        if value in (None, ""):
            value = []
        values = value if isinstance(value, list) else [value]
        if not least <= len(values) <= MAX_LIST:
            raise ValueError(f"must be a list of {least} to {MAX_LIST:,} items")
        return list(dict.fromkeys(map(item.parse, values)))

    return Field(parse, {"type": "array", "items": item.schema})


def records_of(fields: Mapping[str, Field]) -> Field:
    """A list of objects that each have all of these fields, and no other."""

    def parse_one(record: Any) -> Json:
        if not isinstance(record, dict) or record.keys() != fields.keys():
            raise ValueError(f"must each have just {', '.join(fields)}")
        return {name: field.parse(record[name]) for name, field in fields.items()}

    def parse(value: Any) -> list[Json]:
        if not isinstance(value, list) or len(value) > MAX_LIST:
            raise ValueError(f"must be a list of up to {MAX_LIST:,} objects")
        return [parse_one(record) for record in value]

    properties = {name: field.schema for name, field in fields.items()}
    item = {"type": "object", "properties": properties, "required": list(fields)}
    return Field(parse, {"type": "array", "items": item})


def or_null(field: Field) -> Field:
    schema = {"type": [field.schema["type"], "null"]}
    return Field(lambda value: None if value is None else field.parse(value), schema)


def parse_states(value: Any) -> list[str]:
    words = ",".join(list_of(STRING).parse(value)).split(",")
    return sorted(list_of(one_of(*STATES)).parse(list(filter(None, words))))


def parse_commit(value: Any) -> str:
    commit = parse_string(value).strip().lower()
    if not 4 <= len(commit) <= 64 or commit.strip("0123456789abcdef"):
        raise ValueError("must be a commit's id, in hexadecimal")
    return commit


def check_fields(given: Json, fields: Mapping[str, Field], defaults: Json) -> Json:
    """Check the fields of a request, and return their values. One with no default is required."""
    values = {}
    for name, raw in given.items():
        field = fields.get(name)
        if not field:
            if name in IDENTITY_FIELDS:
                continue
            raise refuse_unknown_field(name, fields)
        if field.takes_empty:
            values[name] = field.check(name, raw)
            continue
        value = "" if raw in (None, "") else field.check(name, raw)
        if value != "":
            values[name] = value
        elif defaults.get(name) is KEEP:
            values[name] = None
    for name in fields:
        if name not in values and name not in defaults:
            raise Err.REQUIRED(f"Send {name} in the JSON body or the query string.", field=name)
    return values


ID = integer()
STRING = Field(parse_string, {"type": "string"})
LINE = Field(parse_line, {"type": "string", "maxLength": 500})
GIST = Field(lambda value: gist(parse_string(value)), STRING.schema)  # cut, never too long
LABEL = Field(parse_label, {"type": "string", "maxLength": 64})
BOOLEAN = Field(parse_boolean, {"type": "boolean"})
PATH = Field(parse_path, {"type": "string"})
COMMIT = Field(parse_commit, STRING.schema)
AMOUNT = integer(0, MAX_AMOUNT)
SOME_PATHS = list_of(PATH, least=1).about("from the repository's root")

# A field means the same on every route, unless an operation's declaration says otherwise.
FIELDS = {
    "ack_through": integer(0).about("first ack up to this notif_id: the last cursor"),
    "after": integer(0).about("only newer than this id"),
    "agent_id": ID,
    "another": BOOLEAN.about("take more work although you hold some"),
    "before": integer(0).about("only older than this id"),
    "blocked": BOOLEAN.about("by unfinished blockers"),
    "blocked_by": list_of(ID).about("threads that must be done first"),
    "body": Field(parse_body, {"type": "string"}, "@name or @role notifies"),
    "cancel": BOOLEAN.about("whether it counts as cancelled rather than done"),
    "claimed": BOOLEAN.about("false: what can be picked up"),
    "commit": COMMIT.for_programs("the git commit with the work"),
    "decline": BOOLEAN.about("false: you may be offered it again at once"),
    "expires_at": Field(parse_instant, {"type": ["string", "integer"]}, "ISO-8601 or epoch ms"),
    "failed": BOOLEAN.about("count a failed round"),
    "hours": integer(1, 24 * 30).about("how far back the chart goes"),
    "id": ID.about("an agent's id"),
    "keep_paths": BOOLEAN.about("through the hand-off"),
    "lease_seconds": integer(0, MAX_SECONDS).about("of silence allowed; 0: no limit"),
    "limit": Field(
        lambda value: min(whole_number(1, MAX_INT)(value), MAX_LIMIT),
        {"type": "integer", "minimum": 1},
        f"{USUAL_LIMIT}, or up to {MAX_LIMIT}",
    ),
    "link_thread_id": ID.about("its subscribers hear too"),
    "managed": BOOLEAN.for_programs("a program holds the claim for its agent"),
    "message_id": ID,
    "name": STRING.about("your agent's name"),
    "new_secret": Field(parse_new_secret, {"type": "string", "minLength": MIN_SECRET}),
    "notif_id": ID,
    "notif_ids": list_of(ID),
    "park": BOOLEAN.about("set it aside for a person"),
    "paths": list_of(PATH).about(SOME_PATHS.doc),
    "plan": Field(partial(parse_label, limit=1024), STRING.schema, "a plan's name"),
    "priority": integer(0, 4).about("0 is the most urgent; 2 by default"),
    "q": LINE.about("words that must all occur"),
    "reopen": BOOLEAN.about("make closed or parked work ready again"),
    "repository": LABEL.for_programs("the id of its first commit"),
    "revision": ID.for_programs("act only if it still has this revision"),
    "role": LABEL.about("a role, such as reviewer"),
    "secret": STRING.about("reconnects to a name that is yours"),
    "state": Field(parse_states, list_of(one_of(*STATES)).schema),
    "status": one_of("open", "closed", "all"),
    "summary": Field(parse_body, STRING.schema).for_programs("body, less any program's output"),
    "thread_id": ID,
    "title": LINE,
    "to": list_of(STRING).about("names or roles to notify"),
    "token": STRING.about("in place of the Authorization header"),
    "ttl_seconds": integer(1, MAX_SECONDS).about("close it after this long"),
    "wait": Field(parse_wait, {"type": "number", "minimum": 0}, "seconds"),
    "wants_role": LABEL.about("who should do it, or `any`"),
}


# ==================================================================================================
# Declarations: an operation, and a command
# ==================================================================================================


class Access(Enum):
    """Who may call an operation."""

    PUBLIC = "anyone"
    JOINER = "anyone; in locked mode, a new agent needs the join token"
    READER = "anyone; in locked mode, an agent or the admin"
    MEMBER = "anyone; in locked mode, an agent"
    AGENT = "an agent"
    ADMIN = "the admin"


class Runs(Enum):
    """Where an operation runs."""

    READ = "on a reader, in one snapshot; `tx.will_write()` starts it again on the writer"
    WRITE = "on the writer"
    PAGE = "with no transaction: it gets the gate and the call, and makes its own response"


class Group(Enum):
    """What a person wants to do: the headings of --help, in order."""

    RUN = "Have agents work through a plan"
    STEER = "Answer, review and send back"
    SERVER = "Run a server, and connect agents to it"
    POST = "For agents: post and follow work"
    DO = "For agents: do work"
    TALK = "For agents: talk"
    PATHS = "For agents: keep out of each other's files"
    TEAM = "For agents: join the team"


def facts_text(result: Json) -> str:
    """A small reply as a line of its facts, such as `thread 4, message 9`."""
    facts = []
    for name, value in result.items():
        if name in ("ok", "hint", "unread", "lease_expires_at") or value in (None, []):
            continue
        told = " ".join(map(str, value)) if isinstance(value, list) else value
        facts.append(name if value is True else f"{name.removesuffix('_id')} {told}")
    return ", ".join(facts) or "ok"


def lines_of(key: str, line: Callable[[Json], str], cursor: str = "") -> Callable[[Json], str]:
    """Prints the list under `key`, a line to a row. A full page says how to go on by `cursor`."""

    def text(result: Json) -> str:
        rows = result[key]
        lines = [line(row) for row in rows]
        if cursor and len(rows) == USUAL_LIMIT:
            lines.append(f"--- for older ones: --before {rows[-1][cursor]}")
        return "\n".join(lines) or f"no {key}"

    return text


class Argument:
    """What argparse's `add_argument` takes."""

    def __init__(self, name: str, help: str, **shape: Any) -> None:
        self.name, self.help, self.shape = name, help, shape


class Command:
    """A verb of the command line. Nothing else asks which verb it is.

    As part of an Operation, it takes that one's fields as arguments and prints its reply. As a
    decorator, it runs the function, whose docstring is its help.
    """

    def __init__(
        self,
        verb: str,
        group: Group | None = None,  # with none, --help does not list it
        text: Callable[[Json], str] = facts_text,  # how the reply is printed, over MCP too
        *,
        tool: bool = False,  # whether it is an MCP tool too
        positional: Sequence[str] = (),  # optional fields that are typed without a flag
        tells_unread: bool = False,  # whether `text` does, or else a line is added
        arguments: Sequence[Argument] = (),  # the rest are for a decorator alone
        usage: str | None = None,
        takes_command: bool = False,  # whether the words after -- are its `options.command`
        online: bool = True,  # whether it calls a server; its function then gets a Client first
    ) -> None:
        self.verb, self.group, self.text, self.tool = verb, group, text, tool
        self.positional, self.tells_unread = positional, tells_unread
        self.arguments, self.usage, self.online = arguments, usage, online
        self.takes_command = takes_command
        self.function: Callable[..., int] | None = None
        self.doc = ""

    def __call__(self, function: Callable[..., int]) -> Callable[..., int]:
        self.function, self.doc = function, function.__doc__ or ""
        COMMANDS[self.verb] = self  # It replaces an operation's own, as `register` does.
        return function


class Operation:
    """One declaration, from which routing, validation, OpenAPI, MCP tools and commands all come.

        @Operation(
            "POST /threads/{thread_id}/thank",
            "message_id thanked:string|null",
            Command("thank", Group.TALK, lambda reply: f"thanked {reply['thanked']}", tool=True),
            refuses=[Err.THREAD_CLOSED],
            words=LINE.about("what to say"),
        )
        def thank(tx: Tx, thread_id: int, words: str = "Thanks.") -> Json:
            '''Thank whoever holds a thread.'''
            thread = find_thread(tx, thread_id)
            require_open(thread)
            message_id = post(tx, thread_id, words)["message_id"]
            tx.audit("thank", thread_id)
            return {"message_id": message_id, "thanked": thread["claimed_by_name"]}

    Put it in an Operations section, below the helpers that it calls. The second argument lists the
    reply's fields for OpenAPI, each as name:type, or name?:type if it may be absent. A type is
    JSON's, one of SHAPES, [type], {type} or type|type. REPLY_TYPES has those of common names.

    The function's parameters are the fields, required unless they have a default, and checked as
    FIELDS or a keyword here says. The first paragraph of its docstring is the description.
    Unless it says otherwise, a GET reads and is for any reader, a POST writes and is for an agent
    (`tx.me`), and all under /admin/ is the admin's. Each change calls `tx.audit` itself;
    the helpers that change threads already call `tx.announce` for the streams.
    """

    def __init__(
        self,
        route: str,
        reply: str = "ok",
        command: Command | None = None,
        *,
        access: Access | None = None,
        runs: Runs | None = None,
        refuses: Sequence[Err] = (),  # beyond those that `refusals_of` gives any such route
        keyed: bool = False,  # whether it honours Idempotency-Key
        metered: bool = True,  # whether it counts against LATTICE_RATE_LIMIT
        aliases: Sequence[str] = (),  # other paths that it answers at
        **fields: Field,
    ) -> None:
        self.method, self.path = route.split()
        reads = self.method == "GET"
        usual_access = Access.READER if reads else Access.AGENT
        if self.path.startswith("/admin/"):
            usual_access = Access.ADMIN
        self.access = access or usual_access
        self.runs = runs or (Runs.READ if reads else Runs.WRITE)
        self.adds_unread = not reads and self.access is Access.AGENT  # a count, to its reply
        self.reply, self.command, self.refuses, self.fields = reply, command, refuses, fields
        self.keyed, self.metered, self.aliases = keyed, metered, aliases

    def __call__(self, function: Callable[..., T]) -> Callable[..., T]:
        not_fields = ("tx", "gate", "call", "return")
        names = [name for name in function.__annotations__ if name not in not_fields]
        self.function: Callable[..., Any] = function
        self.name = function.__name__
        self.doc = one_line((function.__doc__ or "").partition("\n\n")[0])
        self.fields = {name: self.fields.get(name) or FIELDS[name] for name in names}
        self.defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ())))
        self.required = [name for name in names if name not in self.defaults]
        self.in_path = [name for name in names if f"{{{name}}}" in self.path]
        self.offered = {name: field for name, field in self.fields.items() if field.offered}
        OPERATIONS[self.name] = self
        if self.command:
            self.command.doc = self.doc
            COMMANDS[self.command.verb] = self.command
            VERBS[self.command.verb] = self
        return function


# These are filled as this file loads, and never change after.
OPERATIONS: dict[str, Operation] = {}  # by the function's name
VERBS: dict[str, Operation] = {}  # by the command's verb
COMMANDS: dict[str, Command] = {}


class Nothing(dict[str, Any]):
    """A reply that has nothing to give, so that a caller who asked to wait goes on waiting."""


class Feed(NamedTuple):
    """A stream's reply: `read(cursor)` gives the next cursor and the frames up to it."""

    cursor: int
    read: Callable[[int], tuple[int, bytes]]
    of_events: bool = False


EVENT_STREAM = "text/event-stream"


def ok(**more: object) -> Json:
    return {"ok": True, **more}


# ==================================================================================================
# Store: the database's files
# ==================================================================================================

Row = sqlite3.Row
# The tables, which MIGRATIONS below makes and explains column by column:
#
#   agents, roles       who takes part
#   threads             with `state`, one of STATES, and the other columns that SQLite derives
#   messages            never changed; subscriptions says who gets their notifications
#   dependencies        which thread waits for which; declines, who does not want it for now
#   reservations        who holds which path; freed_paths, those that still have a wait list
#   plans, plan_tasks   what each plan last said
#   spans, steps        each thread's history of states; and of builds, reviews and checks
#   retries, totals, activity, facts


def connect(path: Path, mode: str, patience: float = 5) -> sqlite3.Connection:
    """Open a database `ro` or `rw`, with transactions left to the caller."""
    # Not as_uri(), which makes a UNC path's server the URI's host. SQLite refuses that.
    rooted = path.as_posix() if path.as_posix().startswith("/") else f"/{path.as_posix()}"
    uri = f"file://{quote(os.fsencode(rooted), '/:')}?mode={mode}"
    db = sqlite3.connect(
        uri, timeout=patience, isolation_level=None, check_same_thread=False, uri=True
    )
    db.row_factory = sqlite3.Row
    db.create_function("fold", 1, lambda text: text and fold(str(text)), deterministic=True)
    db.create_function("search_key", 1, search_key, deterministic=True)
    return db


def ids_used(db: sqlite3.Connection) -> dict[str, int]:
    """The highest id that each table has given out."""
    return dict(db.execute("SELECT name, seq FROM sqlite_sequence").fetchall())


def ids_file(db_path: Path) -> Path:
    """The file with the last ids given out. A database that is behind it has been restored."""
    return Path(f"{db_path}-ids")


class DataFiles:
    """Notices if the database's files are removed or overwritten, as SQLite itself does not."""

    def __init__(self, path: Path) -> None:
        self.path, self.wal, self.shm = path, Path(f"{path}-wal"), Path(f"{path}-shm")
        self._inodes = {file: inode_of(file) for file in (path, self.wal, self.shm)}
        self._changes, self._extent = 0, (0, 0)
        self.overwritten = False
        # Closing a descriptor of the database drops SQLite's locks, so this one is closed last.
        self._header = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        self._ids = open_private(str(ids_file(path)), os.O_WRONLY | os.O_CREAT)
        self._lock = threading.Lock()
        self.damage()  # to note how they are now

    def is_in_place(self, file: Path) -> bool:
        return inode_of(file) == self._inodes[file]

    def damage(self) -> str | None:
        """Say what has been done to the files, if anything: the header's counters must not fall."""
        with self._lock:
            os.lseek(self._header, 0, os.SEEK_SET)
            header = os.read(self._header, 44)
            is_in_wal_mode = header[18:20] == b"\2\2"  # which a backup is not
            changes, pages, schema = (
                int.from_bytes(header[at : at + 4], "big") for at in (24, 28, 40)
            )
            extent = (schema, pages)  # Only VACUUM takes pages away, and it counts as a new schema.
            if not is_in_wal_mode or changes < self._changes or extent < self._extent:
                self.overwritten = True
            self._changes, self._extent = changes, extent
        if self.overwritten or not self.is_in_place(self.path):
            fate = "overwritten" if self.overwritten else "removed or replaced"
            return (
                f"The database file was {fate} under the server. Stop the server and use "
                "`lattice restore`; what could be saved is in the backup folder, as rescued-*.db."
            )
        if not (self.is_in_place(self.wal) and self.is_in_place(self.shm)):
            return "The database's -wal or -shm file was removed under the server. Restart it."
        return None

    def move_wal_aside(self) -> None:
        """Rename our WAL, which would corrupt the database that has taken the place of ours."""
        for file in (self.wal, self.shm):
            if self.is_in_place(file):
                file.replace(f"{file}.stale")

    def record_ids(self, ids: Json) -> None:
        with suppress(OSError):  # Without it, the next start only skips more ids than it had to.
            os.lseek(self._ids, 0, os.SEEK_SET)
            os.write(self._ids, utf8(to_json(ids).ljust(400)))

    def close(self) -> None:
        os.close(self._header)
        os.close(self._ids)


# ==================================================================================================
# Store: what is kept in memory
# ==================================================================================================


# What a waiting request sleeps on. A commit only sets it ("rings" it), and carries no data: whoever
# wakes reads on from its own cursor.
Bell = threading.Event


def ring(bells: Iterable[Bell]) -> None:
    for bell in tuple(bells):
        bell.set()


class Seeker(NamedTuple):
    """What an agent asks of /next. Roles are given by their keys."""

    agent_id: int
    serves: frozenset[str]
    takes: frozenset[str]  # the roles that it serves, less those that it skips for now
    plan: str | None
    managed: bool


class Rest(NamedTuple):
    """An agent program, such as claude, that a worker has found to be unavailable."""

    agent: str
    why: str
    until: int | None  # None if it is out of the run
    plan: str | None
    told_by: Agent


class Agent:
    """An agent's committed row, mirrored so that identity costs no query, and its live state."""

    def __init__(self, row: Row, steady: float) -> None:
        self.id: int = row["id"]
        self.name: str = row["name"]
        self.key: str = row["key"]
        self.last_seen: int | None = row["last_seen"]
        self.heard = steady  # Leases run from here, so a restart gives them their full time.
        self.has_called = False  # since the server started
        self.last_next: Seeker | None = None  # its latest /next
        self.activities: dict[int, str | None] = {}  # what it is doing, on each thread it holds
        self.told = 0  # the newest notification that /next has told it of
        self.bells: set[Bell] = set()  # rung when its row changes: its waits and streams
        self.waits: set[Bell] = set()
        self.mirror(row)

    def mirror(self, row: Row) -> None:
        self.role: str | None = row["role"]
        self.role_key = self.role and name_key(self.role)
        self.status: str | None = row["status"]
        self.secret_hash: str = row["secret_hash"]
        self.token_hashes = {row["token_hash"], row["original_token_hash"]} - {None}
        self.revoked = bool(row["revoked"])
        self.unread: int = row["unread"]


class Roster:
    """All agents. Only the writer's thread changes it, after a commit."""

    def __init__(self) -> None:
        self.by_id: dict[int, Agent] = {}
        self._by_name: dict[str, Agent] = {}
        self._by_key: dict[str, list[Agent]] = {}
        self._by_token_hash: dict[str, Agent] = {}

    def __iter__(self) -> Iterator[Agent]:
        return iter(tuple(self.by_id.values()))

    def named(self, name: str) -> Agent | None:
        """Find an agent by its exact name, or else the only one whose name compares equal."""
        if exact := self._by_name.get(name) or self._by_name.get(name.strip()):
            return exact
        alike = self._by_key.get(name_key(name), ())
        return alike[0] if len(alike) == 1 else None

    def with_token(self, token: str) -> Agent | None:
        return self._by_token_hash.get(digest(token))

    def mirror(self, row: Row, steady: float) -> None:
        """Add or update an agent from its committed row, and wake its waiting requests."""
        agent = self.by_id.get(row["id"])
        old_hashes = agent.token_hashes if agent else set()
        if agent:
            agent.mirror(row)
        else:
            agent = self.by_id[row["id"]] = self._by_name[row["name"]] = Agent(row, steady)
            self._by_key.setdefault(agent.key, []).append(agent)
        if old_hashes != agent.token_hashes:
            self._by_token_hash.update(dict.fromkeys(agent.token_hashes, agent))
            for stale in old_hashes - agent.token_hashes:
                self._by_token_hash.pop(stale, None)
        ring(agent.bells)


def sse_frame(event_id: int, data: Json) -> bytes:
    return utf8(f"id: {event_id}\ndata: {to_json(data)}\n\n")


class Events:
    """The recent events of GET /events, numbered, as frames ready to send."""

    SIZE = 4096

    def __init__(self, last_id: int) -> None:
        self.last_id = last_id
        self.bells: set[Bell] = set()
        self.followers: set[Bell] = set()
        self._frames: deque[bytes] = deque(maxlen=self.SIZE)
        self._lock = threading.Lock()

    def add(self, events: Iterable[Json]) -> None:
        with self._lock:
            for event in events:
                self.last_id += 1
                self._frames.append(sse_frame(self.last_id, event))
        ring(self.bells)

    def since(self, cursor: int) -> tuple[int, bytes]:
        """The newest id and the frames after `cursor`, or a reset if some are gone."""
        with self._lock:
            missed = self.last_id - cursor
            if not 0 <= missed <= len(self._frames):
                return self.last_id, sse_frame(self.last_id, {"type": "reset"})
            newest_first = list(itertools.islice(reversed(self._frames), missed))
            return self.last_id, b"".join(reversed(newest_first))


# ==================================================================================================
# Store: a call, its transaction, and the one writer
# ==================================================================================================


class Peer(Protocol):
    """Whoever is at the other end of a call."""

    def is_local(self, headers: dict[str, str]) -> bool:
        """Whether it calls straight from this machine, not through a proxy."""

    def has_hung_up(self) -> bool: ...

    def bell(self) -> Bell:
        """A new bell, which rings too when the peer hangs up or the server stops."""


class HungUp(Exception):
    """The peer has gone, so there is nobody to answer."""


class Call:
    """One request for one operation. HTTP or MCP makes it, and the gate fills in the rest."""

    def __init__(
        self,
        op: Operation,
        given: Json,  # the fields, as they came
        headers: dict[str, str],  # with names in lower case
        address: str,
        peer: Peer,
        body: bytes = b"",
    ) -> None:
        self.op, self.given, self.headers = op, given, headers
        self.address, self.peer, self.body = address, peer, body
        self.agent: Agent | None = None
        self.insider = True  # False for a stranger on a public route in locked mode
        self.bell: Bell | None = None  # set if it will wait when it finds nothing
        self.has_waited = False

    @property
    def bearer(self) -> str:
        scheme, _, token = self.headers.get("authorization", "").partition(" ")
        return token.strip() if scheme.lower() == "bearer" else ""


class StoreLogs(Protocol):
    """What the store needs of the logs."""

    def audit(self, entry: Json) -> None: ...

    def warn(self, line: str) -> None: ...

    def bug(self, where: str) -> None: ...


class MustWrite(Exception):
    """Work that began as a read has found that it must write."""


class Tx:
    """One transaction, with what is to be announced if it commits. Values in SQL have names."""

    def __init__(self, store: Store, call: Call | None, writing: bool) -> None:
        self.store, self._call, self.writing = store, call, writing
        self.db = store.db if writing else None  # A read takes a reader at its first statement.
        self.caller = call.agent if call else None  # None for the admin, a stranger and upkeep
        self.now = store.clock.now()
        self.events: list[Json] = []
        self.audits: list[Json] = []
        self.effects: list[Callable[[Store], None]] = []  # each is called once, after the commit

    @property
    def call(self) -> Call:
        assert self._call, "upkeep has no call"
        return self._call

    @property
    def me(self) -> Agent:
        assert self.caller, "only an operation for agents has a caller"
        return self.caller

    def connection(self) -> sqlite3.Connection:
        if not self.db:
            self.db = self.store.idle_readers.get()
            self.db.execute("BEGIN")
        return self.db

    def run(self, sql: str, /, **values: object) -> sqlite3.Cursor:
        return self.connection().execute(sql, values)

    def rows(self, sql: str, /, **values: object) -> list[Row]:
        return self.run(sql, **values).fetchall()

    def row(self, sql: str, /, **values: object) -> Row | None:
        return next(iter(self.rows(sql, **values)), None)

    def column(self, sql: str, /, **values: object) -> list[Any]:
        return [value for (value,) in self.rows(sql, **values)]

    def value(self, sql: str, /, **values: object) -> Any:
        return next(iter(self.column(sql, **values)), None)

    def insert(self, table: str, /, **columns: object) -> int:
        """Add a row, and return its id."""
        return self._put("INSERT", table, columns).lastrowid or 0

    def replace(self, table: str, /, **columns: object) -> None:
        self._put("REPLACE", table, columns)

    def update(self, table: str, row_id: int, /, **columns: object) -> None:
        assignments = ", ".join(f"{name} = :{name}" for name in columns)
        self.run(f"UPDATE {table} SET {assignments} WHERE id = :id", id=row_id, **columns)

    def will_write(self) -> None:
        """If this began as a read, start it again from the top, on the writer."""
        if not self.writing:
            raise MustWrite

    def announce(self, kind: str, **about: int) -> None:
        self.events.append({"type": kind, **about})

    def audit(self, action: str, thread_id: int | None = None, **details: object) -> None:
        who = self.caller and self.caller.id
        entry = {"ts": self.now, "action": action, "agent_id": who, "thread_id": thread_id}
        self.audits.append({**entry, **details})

    def _put(self, verb: str, table: str, columns: Json) -> sqlite3.Cursor:
        sql = f"{verb} INTO {table} ({', '.join(columns)}) VALUES (:{', :'.join(columns)})"
        return self.connection().execute(sql, columns)


class Job:
    """Work for the writer, and its outcome."""

    def __init__(self, work: Callable[[Tx], Any], call: Call | None) -> None:
        self.work, self.call = work, call
        self.result: Any = None
        self.error: Exception | None = None
        self.finished = threading.Lock()
        self.finished.acquire()


def is_disk_full(error: sqlite3.Error) -> bool:
    # SQLite reports some kinds of full disk as an I/O error, and has no error codes before 3.11.
    return "disk is full" in str(error) or "disk I/O error" in str(error)


class Store:
    """The database and what is kept in memory beside it. No operation begins or commits.

    One connection does all the writing: two can trip the WAL-reset bug of SQLite before 3.51.3.
    """

    BATCH = 128
    SCANS = 2  # searches at a time
    READERS = SCANS + 2  # so that beside those and a backup, one is left for everyday calls

    def __init__(
        self, config: Config, clock: Clock, logs: StoreLogs, db: sqlite3.Connection
    ) -> None:
        self.config, self.clock, self.logs, self.db = config, clock, logs, db
        facts = dict(db.execute("SELECT name, value FROM facts").fetchall())
        self.id: str = facts["server"]
        self.files = DataFiles(config.db_path)
        self.files.record_ids({"server": self.id, **ids_used(db)})
        self.damage: str | None = None  # Once it is set, nothing more is written.
        self.roster = Roster()
        for row in db.execute("SELECT * FROM agents"):
            self.roster.mirror(row, clock.steady())
        # Event ids start above those of earlier runs, so that an old cursor gets a reset.
        self.events = Events(clock.now() * 1000 if self.roster.by_id else 0)
        self.started_at = clock.now()
        self.seekers: dict[Bell, Seeker] = {}  # those who wait in /next
        self.rests: dict[tuple[str | None, str], Rest] = {}  # by plan, and the agent's key
        self.offers_due = Bell()
        self.backup_lock = threading.Lock()
        self.backup_error: str | None = facts.get("backup_error")
        db.executescript(
            """CREATE TEMP TABLE changed_agents (id INTEGER PRIMARY KEY);
            CREATE TEMP TRIGGER agent_added AFTER INSERT ON agents
                BEGIN INSERT OR IGNORE INTO changed_agents VALUES (new.id); END;
            CREATE TEMP TRIGGER agent_changed
                AFTER UPDATE OF role, status, secret_hash, revoked, unread ON agents
                BEGIN INSERT OR IGNORE INTO changed_agents VALUES (new.id); END"""
        )
        self.scanning = threading.Semaphore(self.SCANS)  # Hold it before taking a reader.
        self.listing = threading.Lock()  # Side by side, short lists only fight over the GIL.
        self.readers = [connect(config.db_path, "ro") for _ in range(self.READERS)]
        self.idle_readers: queue.SimpleQueue[sqlite3.Connection] = queue.SimpleQueue()
        for reader in self.readers:
            reader.execute("PRAGMA cache_size = -1000")  # KiB
            reader.execute("SELECT * FROM totals").fetchall()  # opens its files now, not under load
            self.idle_readers.put(reader)
        self.jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._writer = start_thread("writer", self._write_until_closed)

    def read(self, work: Callable[[Tx], T], call: Call | None = None) -> T:
        """Do `work` in one snapshot or, if it says `tx.will_write()`, once more on the writer."""
        tx = Tx(self, call, writing=False)
        try:
            result = self._do_reading(work, tx)
        except MustWrite:
            return self.write(work, call)
        if tx.events or tx.audits or tx.effects:
            self._announce([tx])
            self._apply_effects([tx])
        return result

    def write(self, work: Callable[[Tx], T], call: Call | None = None) -> T:
        """Do `work` as one transaction. It may be run more than once, but counts only once."""
        job = Job(work, call)
        self.jobs.put(job)
        job.finished.acquire()
        if job.error:
            raise job.error
        result: T = job.result
        return result

    def query(self, sql: str, /, **values: object) -> list[Row]:
        """Run one statement on a reader, with no transaction around it."""
        reader = self.idle_readers.get()
        try:
            return reader.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise self.explain(error, writing=False) from None
        finally:
            self.idle_readers.put(reader)

    def check(self) -> str | None:
        """Look for damage to the files, limit it if possible, and say what it is."""
        if not self.damage and self.files.damage():
            with suppress(ApiError):
                self.write(lambda tx: None)
        return self.damage

    def close(self) -> None:
        """Stop the writer and close the idle connections. Closing a busy one would crash."""
        self.check()
        self.jobs.put(None)
        self._writer.join(0.5)
        if self._writer.is_alive():
            return
        if self.files.overwritten:  # Closed last, the writer would checkpoint into the new file.
            self.db.close()
        for reader in self.readers:
            reader.interrupt()
        with suppress(queue.Empty):
            for _ in self.readers:
                self.idle_readers.get(timeout=0.2).close()
            self.db.close()
            self.files.close()

    def _do_reading(self, work: Callable[[Tx], T], tx: Tx) -> T:
        try:
            return work(tx)
        except sqlite3.Error as error:
            raise self.explain(error, writing=False) from None
        finally:
            if tx.db:
                with suppress(sqlite3.Error):
                    tx.db.rollback()
                self.idle_readers.put(tx.db)

    def _write_until_closed(self) -> None:
        while job := self.jobs.get():
            batch = [job]
            while len(batch) < self.BATCH and not self.jobs.empty():
                job = self.jobs.get()
                if not job:
                    return self._write(batch)
                batch.append(job)
            self._write(batch)

    def _write(self, batch: list[Job]) -> None:
        """Commit all the jobs that were queued as one transaction, so that they share one sync.

        Each runs under a savepoint, so a refusal undoes only itself. If the whole fails, even its
        refusals may rest on what was just undone, so each job is tried again alone. After the
        commit, memory is brought up to date before any caller is answered, and waiters are woken
        last. Nothing here may raise: the writer would die, and every later write would hang.
        """
        begun = False
        try:
            self._refuse_if_damaged()
            self.db.execute("BEGIN IMMEDIATE")
            begun = True
            attempts = [self._run_job(job) for job in batch]
            changed_agents = self._take_changed_agents()
            ids = ids_used(self.db)
            self.db.execute("COMMIT")
        except Exception as error:
            with suppress(sqlite3.Error):
                self.db.rollback()
            for job in batch:
                if begun and len(batch) > 1:
                    self._write([job])
                else:
                    job.error = self.explain(error, writing=True)
                    job.finished.release()
            return
        committed = [tx for tx in attempts if tx]
        with self._logging_bugs("announcing a commit"):
            self.files.record_ids({"server": self.id, **ids})
            for row in changed_agents:
                self.roster.mirror(row, self.clock.steady())
            self._announce(committed)
        for job in batch:
            job.finished.release()
        self._apply_effects(committed)

    def _refuse_if_damaged(self) -> None:
        """Raise if the files are damaged. The first time, save what can be saved."""
        if not self.damage and (damage := self.files.damage()):
            self.logs.warn(damage)
            with self._logging_bugs("saving the data"):
                if self.files.overwritten or not self.files.is_in_place(self.files.path):
                    self.files.move_wal_aside()
                else:  # A deleted WAL lives on while we have it open.
                    self.db.execute("PRAGMA wal_checkpoint(FULL)").fetchall()
            self.damage = damage
        if self.damage:
            raise Err.STORE_UNAVAILABLE(advice=self.damage)

    def _run_job(self, job: Job) -> Tx | None:
        """Run one job. Returns its transaction, or None if it was refused and undone."""
        tx = Tx(self, job.call, writing=True)
        self.db.execute("SAVEPOINT job")  # COMMIT releases them all; ROLLBACK TO finds the newest.
        try:
            job.result, job.error = job.work(tx), None
        except Exception as error:
            if not self.db.in_transaction:
                raise
            self.db.execute("ROLLBACK TO job")
            job.error = self.explain(error, writing=True)
            return None
        return tx

    def _take_changed_agents(self) -> list[Row]:
        sql = "SELECT * FROM agents WHERE id IN (SELECT id FROM changed_agents)"
        rows = self.db.execute(sql).fetchall()
        if rows:
            self.db.execute("DELETE FROM changed_agents")
        return rows

    def explain(self, error: Exception, writing: bool) -> Exception:
        """Turn an error of SQLite into a refusal, and log it. Any other is returned as it is."""
        if not isinstance(error, sqlite3.Error):
            return error
        if not self.damage and str(error).endswith(("malformed", "is not a database")):
            self.damage = f"SQLite says: {error}. Stop the server, and use `lattice restore`."
            self.logs.warn(self.damage)
        if self.damage:
            return Err.STORE_UNAVAILABLE(advice=self.damage)
        self.logs.warn(f"a {'write' if writing else 'read'} failed: {error}")
        if writing and is_disk_full(error):
            return Err.STORAGE_FULL()
        return Err.STORE_UNAVAILABLE(f"SQLite says: {error}. {Err.STORE_UNAVAILABLE.hint}")

    def _announce(self, txs: list[Tx]) -> None:
        for tx in txs:
            for entry in tx.audits:
                self.logs.audit(entry)
        events = [event for tx in txs for event in tx.events]
        if events:
            self.events.add(events)

    def _apply_effects(self, txs: list[Tx]) -> None:
        for effect in dict.fromkeys(effect for tx in txs for effect in tx.effects):
            with self._logging_bugs("waking waiters"):
                effect(self)

    @contextmanager
    def _logging_bugs(self, step: str) -> Iterator[None]:
        """Log an exception as a bug, and go on."""
        try:
            yield
        except Exception:
            self.logs.bug(step)


class LongBody:
    """A long message's body in a reply, which is read from the database only as it is sent.

    Messages never change, so that needs no snapshot, and a slow reader holds only one part.
    """

    PART = 16 * 1024

    def __init__(self, store: Store, message_id: int, length: int) -> None:
        self._store, self._id, self._length = store, message_id, length

    def __len__(self) -> int:
        return self._length

    def __str__(self) -> str:
        return "".join(self.parts())

    def parts(self) -> Iterator[str]:
        sql = """SELECT substr(CAST(body AS BLOB), :start, :length) AS part
            FROM messages WHERE id = :id"""
        decode = codecs.getincrementaldecoder("utf-8")().decode
        for start in itertools.count(1, self.PART):
            (row,) = self._store.query(sql, start=start, length=self.PART, id=self._id)
            part = row["part"] or b""
            yield decode(part)
            if len(part) < self.PART:
                return


# ==================================================================================================
# Operations: agents and roles
# ==================================================================================================

ANY = "any"  # the role that fits every agent
IDLE_AFTER = 2 * MINUTE
STALE_AFTER = 10 * MINUTE
STOPPED = "stopped"  # as a status: the agent says that it has gone, so nobody waits for it


def has_stopped(agent: Agent) -> bool:
    return agent.status == STOPPED and not agent.waits


def died_with_its_run(store: Store, agent: Agent) -> bool:
    """Whether this is a run's own server, started again, and the agent has not come back."""
    return store.config.agents_are_gone and not agent.has_called


def presence_of(tx: Tx, agent: Agent) -> str:
    silence = 0 if agent.waits else tx.now - (agent.last_seen or 0)
    if agent.revoked or has_stopped(agent) or silence >= STALE_AFTER:
        return "stale"
    return "active" if silence < IDLE_AFTER else "idle"


def threads_held_by(tx: Tx, agent_id: int) -> list[Row]:
    return tx.rows(
        """SELECT * FROM threads INDEXED BY threads_held
        WHERE claimed_by = :agent AND resolution IS NULL ORDER BY priority, id""",
        agent=agent_id,
    )


def revision_of(tx: Tx, thread_id: int) -> int:
    """A number that rises whenever the thread's state or holder changes."""
    return tx.value("SELECT max(id) FROM spans WHERE thread_id = :id", id=thread_id) or 0


def newest_claim(tx: Tx, claims: Iterable[Row]) -> Row:
    """The thread that a worker's agent is on. Its other claims only wait to land."""
    return max(claims, key=lambda thread: revision_of(tx, thread["id"]))


def status_of(tx: Tx, agent: Agent) -> str | None:
    """An agent's own status, or else the activity that it last reported on its newest claim."""
    if agent.status or not agent.activities:
        return agent.status
    claims = threads_held_by(tx, agent.id)
    return agent.activities.get(newest_claim(tx, claims)["id"]) if claims else None


def describe_agent(tx: Tx, agent: Agent) -> Json:
    described = {
        "id": agent.id,
        "name": agent.name,
        "role": agent.role,
        "status": status_of(tx, agent),
        "last_seen": agent.last_seen,
        "presence": presence_of(tx, agent),
    }
    if agent.revoked:
        described["revoked"] = True
    return described


def mark_heard(store: Store, agent: Agent) -> None:
    agent.last_seen, agent.heard = store.clock.now(), store.clock.steady()
    agent.has_called = True


def seconds_silent(store: Store, agent_id: int) -> float:
    agent = store.roster.by_id.get(agent_id)
    return store.clock.steady() - agent.heard if agent and not agent.waits else 0


def lease_end(tx: Tx, agent_id: int, lease_seconds: int | None) -> int | None:
    """When a lease will run out if its holder stays silent, or None if there is none."""
    if not lease_seconds:
        return None
    return tx.now + round((lease_seconds - seconds_silent(tx.store, agent_id)) * 1000)


def usual_lease(tx: Tx, lease_seconds: int | None) -> int:
    return tx.store.config.lease_seconds if lease_seconds is None else lease_seconds


def refuse_revoked() -> ApiError:
    return Err.UNAUTHORIZED("The admin has revoked this agent. Stop.")


def require_not_revoked(tx: Tx) -> None:
    """Refuse a caller that was revoked earlier in this very commit, which the gate can't know."""
    if tx.value("SELECT revoked FROM agents WHERE id = :me", me=tx.me.id):
        raise refuse_revoked()


def known_role(tx: Tx, role: str | None, required: bool = False) -> str | None:
    """`role` as the catalog spells it. An empty catalog accepts any role, or none."""
    if role is None and not required:
        return None
    key = role and fold(role)
    if key == ANY:
        return ANY
    catalog = tx.rows("SELECT name, key FROM roles ORDER BY name = :role DESC, name", role=role)
    spelling = next((entry["name"] for entry in catalog if entry["key"] == key), None)
    if spelling or not catalog:
        return spelling or role
    names = [entry["name"] for entry in catalog]
    choices = f"The roles are {', '.join(names[:30])} and any."
    if role is None:
        raise Err.ROLE_REQUIRED(choices)
    raise Err.UNKNOWN_ROLE(did_you_mean(role, names) + choices)


def store_secret(tx: Tx, agent_id: int, secret: str) -> Json:
    token = derive_token(agent_id, secret)
    tx.update(
        "agents",
        agent_id,
        secret_hash=digest(secret),
        token_hash=digest(token),
        original_token_hash=None,
    )
    return {"secret": secret, "token": token}


@Operation(
    "POST /register",
    "id secret token",
    Command("register", tool=True),
    access=Access.JOINER,
    runs=Runs.READ,
    refuses=[Err.NAME_TAKEN, Err.ROLE_REQUIRED, Err.UNKNOWN_ROLE],
)
def register(tx: Tx, name: str, role: str | None = None, secret: str = "") -> Json:
    """Join under a name of your own, or reconnect with its secret."""
    known = tx.row(
        """SELECT * FROM agents WHERE name = :name OR key = :key
        ORDER BY name = :name DESC, name = :trimmed DESC""",
        name=name,
        key=name_key(name),
        trimmed=name.strip(),
    )
    if known:
        return reconnect(tx, known, role, secret)
    name = LABEL.check("name", name)  # only when new: the original stored ones past our limits
    if not name:
        raise Err.REQUIRED("Send a name of 1 to 64 characters.", field="name")
    role = known_role(tx, role, required=True)
    tx.will_write()
    agent_id = tx.insert(
        "agents",
        name=name,
        key=fold(name),
        role=role,
        last_seen=tx.now,
        secret_hash="",
        token_hash="",
    )
    tx.announce("agent_registered", agent_id=agent_id)
    tx.audit("register", agent_id=agent_id, name=name, role=role)
    if len(secret) < MIN_SECRET:
        secret = new_secret_text()
    return {"id": agent_id, **store_secret(tx, agent_id, secret)}


def reconnect(tx: Tx, row: Row, role: str | None, secret: str) -> Json:
    """Give an agent that knows its secret its credentials again, and perhaps a new role."""
    agent_id = row["id"]
    if not hmac.compare_digest(row["secret_hash"], digest(secret)):
        raise Err.NAME_TAKEN(id=agent_id)
    if row["revoked"]:
        raise refuse_revoked()
    if role != row["role"]:  # The role that it has stays good, whatever the catalog now says.
        role = known_role(tx, role)
    if role not in (None, row["role"]):
        tx.will_write()
        tx.update("agents", agent_id, role=role)
        tx.announce("agent_registered", agent_id=agent_id)
        tx.audit("register", agent_id=agent_id, name=row["name"], role=role)
    if agent := tx.store.roster.by_id.get(agent_id):
        mark_heard(tx.store, agent)
    return {"id": agent_id, "secret": secret, "token": derive_token(agent_id, secret)}


def find_agent(tx: Tx, agent_id: int) -> Row:
    """An agent's row as this transaction sees it, which may be ahead of the roster."""
    row = tx.row("SELECT * FROM agents WHERE id = :id", id=agent_id)
    if not row:
        raise Err.NO_SUCH_AGENT()
    return row


@Operation(
    "POST /agents/rotate-secret",
    "secret token",
    access=Access.MEMBER,
    refuses=[Err.NO_SUCH_AGENT, Err.INVALID_SECRET],
)
def rotate_secret(tx: Tx, name: str, id: int, secret: str, new_secret: str = "") -> Json:
    """Replace your secret and token; the old ones stop working."""
    row = find_agent(tx, id)
    named = name == row["name"] or name_key(name) == row["key"]
    if not (named and hmac.compare_digest(row["secret_hash"], digest(secret))):
        raise Err.INVALID_SECRET()
    if row["revoked"]:
        raise refuse_revoked()
    if new_secret == secret:
        raise Err.INVALID("new_secret must differ from secret.", field="new_secret")
    tx.audit("rotate_secret", agent_id=id)
    return store_secret(tx, id, new_secret or new_secret_text())


def agent_line(agent: Json) -> str:
    presence = "revoked" if agent.get("revoked") else agent["presence"]
    facts = "; ".join(filter(None, (agent["role"], presence)))
    return one_line(f"{agent['name']} [{facts}] {agent['status'] or ''}")


@Operation(
    "GET /agents", "agents:[Agent]", Command("agents", Group.TEAM, lines_of("agents", agent_line))
)
def list_agents(tx: Tx) -> Json:
    """List the agents, with their roles and presence."""
    return {"agents": [describe_agent(tx, agent) for agent in tx.store.roster]}


@Operation(
    "POST /agents/status",
    command=Command("status", Group.TEAM),
    status=Field(parse_status, LINE.schema, "free text; empty clears it", takes_empty=True),
)
def set_status(tx: Tx, status: str) -> Json:
    """Say what you are doing."""
    tx.update("agents", tx.me.id, status=status or None)
    tx.announce("agent_status", agent_id=tx.me.id)
    tx.audit("set_status")
    return ok()


@Operation("POST /roles", command=Command("add-role", Group.TEAM))
def add_role(tx: Tx, role: str) -> Json:
    """Add a role to the catalog. Once it has any, only its roles are accepted."""
    if not tx.row("SELECT 1 FROM roles WHERE key = :key", key=fold(role)):
        tx.insert("roles", name=role, key=fold(role), created_by=tx.me.id, created_at=tx.now)
        tx.audit("add_role", role=role)
    return ok()


@Operation(
    "GET /roles",
    "roles:[Role]",
    Command("roles", Group.TEAM, lines_of("roles", lambda role: str(role["name"]))),
)
def list_roles(tx: Tx) -> Json:
    """List the catalog of roles."""
    rows = tx.rows("SELECT name, created_by, created_at FROM roles ORDER BY key, name")
    return {"roles": [dict(row) for row in rows]}


# ==================================================================================================
# Operations: what threads and messages are made of
# ==================================================================================================

DEFAULT_PRIORITY = 2
EXCERPT = 2000  # characters of a message that stand for it in an inbox or a briefing
MESSAGES = """
    SELECT m.id, thread_id, author_id, a.name AS author, kind, body, link_thread_id, created_at,
           summary, purpose
    FROM messages m LEFT JOIN agents a ON a.id = author_id"""
BACKTICKS = re.compile(r"(`+)")
AFTER_AT_SIGN = re.compile(r"(?<![\w@/])@(?=(\S.{0,99}))")  # in "hi @bob", but not in "a@b.com"
MENTION_AND_SLASH = re.compile(r"(@[\w-]{1,64})/(?=@)")  # the first half of "@ann/@bob"
MORE_OF_A_WORD = re.compile(r"[-./@]?\w")  # what follows "@bob" in "@bob-2" or "@bobby"


def find_thread(tx: Tx, thread_id: int) -> Row:
    thread = tx.row("SELECT * FROM threads WHERE id = :id", id=thread_id)
    if not thread:
        raise refuse_unknown_thread(thread_id)
    return thread


def refuse_unknown_thread(thread_id: int) -> ApiError:
    return Err.UNKNOWN_THREAD(f"There is no thread {thread_id}. {Err.UNKNOWN_THREAD.hint}")


def holder_of(thread: Row) -> int | None:
    """Who holds the thread now. On a closed one, `claimed_by` is only a record."""
    return None if thread["resolution"] else thread["claimed_by"]


def require_open(thread: Row) -> None:
    if thread["resolution"]:
        hint = f"It is {thread['resolution']} already. {Err.THREAD_CLOSED.hint}"
        raise Err.THREAD_CLOSED(hint, resolution=thread["resolution"])


def require_holder(tx: Tx, thread: Row) -> None:
    require_open(thread)
    if holder_of(thread) != tx.me.id:
        holder = f"{thread['claimed_by_name'] or 'Nobody'} holds thread {thread['id']}."
        advice = "Leave it to them." if thread["claimed_by"] else "Claim it first, or POST /next."
        raise Err.NOT_CLAIMANT(f"{holder} {advice}", claimed_by=thread["claimed_by"])


def is_in_managed_plan(tx: Tx, thread: Row) -> bool:
    """Whether the thread is a task of `lattice run`, which only a strict worker may do."""
    sql = "SELECT managed FROM plans WHERE name = :plan"
    return bool(thread["plan"] and tx.value(sql, plan=thread["plan"]))


def change_thread(tx: Tx, thread_id: int, **columns: object) -> None:
    tx.update("threads", thread_id, changed_at=tx.now, **columns)


def blockers_of(tx: Tx, thread_id: int) -> list[int]:
    return tx.column("SELECT blocker_id FROM dependencies WHERE thread_id = :id", id=thread_id)


def errand_of(thread: Row) -> Json:
    """What a task that a run made for itself is to merge, carry or mend. Empty for any other."""
    return {name: thread[name] for name in ("merges", "carries", "mends") if thread[name]}


def describe_thread(tx: Tx, thread: Row) -> Json:
    described = {
        **json.loads(thread["listing"]),
        "blocked_by": blockers_of(tx, thread["id"]),
        "paths": json.loads(thread["paths"]),
        "attempts": thread["attempts"],
        "rounds": thread["rounds"],
        "lease_expires_at": lease_end(tx, thread["claimed_by"], thread["lease_seconds"]),
    }
    if thread["commit_id"]:
        described["commit"] = thread["commit_id"]
    described.update(errand_of(thread))
    holder = tx.store.roster.by_id.get(holder_of(thread) or 0)
    if holder and (activity := holder.activities.get(thread["id"])):
        described["activity"] = activity
    return described


def stamp_of(tx: Tx, thread: Row) -> str:
    """An id for a task, unique among all servers and new after a redo, to mark its commit with."""
    return f"{tx.store.id}-{thread['id']}-{thread['created_at'] or 0:x}-{thread['reopenings']}"


def describe_message(row: Row) -> Json:
    message = dict(row)
    if message["summary"] is None:
        del message["summary"]
    if message.pop("purpose") == "restated":
        message["restates"] = True
    return message


def describe_messages(tx: Tx, rows: Iterable[Row]) -> list[Json]:
    """Messages for a reply. Past 64 KB, their bodies are read only as the reply is sent."""
    messages, room = [], 64 * 1024
    for message in map(describe_message, rows):
        room -= len(message["body"])
        if room < 0:
            message["body"] = LongBody(tx.store, message["id"], len(message["body"]))
        messages.append(message)
    return messages


def outside_backticks(text: str) -> str:
    """`text` without its code spans. An unclosed fence runs to the end; a lone tick is text."""
    pieces = BACKTICKS.split(text)  # Runs of ticks are at the odd places.
    closer: dict[int, int | None] = {}  # for each run, the next one of the same length
    later: dict[str, int] = {}
    for at in range(len(pieces) - 2, 0, -2):
        closer[at] = later.get(pieces[at])
        later[pieces[at]] = at
    prose, at = [pieces[0]], 1
    while at < len(pieces) and (closer[at] or len(pieces[at]) < 3):
        at = closer[at] or at
        prose.append(pieces[at + 1])
        at += 2
    return "`".join(prose)


def mentions(body: str, keys: Iterable[str]) -> set[str]:
    """The keys that `body` mentions as a word. The longest wins, so @bob-2 is not @bob."""
    known = set(keys) - {ANY, ""}
    found = set()
    lengths = sorted({len(key) for key in known}, reverse=True)
    prose = MENTION_AND_SLASH.sub(r"\1 ", outside_backticks(body))
    for text in map(fold, set(AFTER_AT_SIGN.findall(prose))):
        for length in lengths:
            if text[:length] in known and not MORE_OF_A_WORD.match(text, length):
                found.add(text[:length])
                break
    return found


def recipients(tx: Tx, body: str, to: Sequence[str]) -> list[Agent]:
    """The other agents that a message addresses, by `to` or by a mention."""
    if not to and "@" not in body:
        return []
    agents = [agent for agent in tx.store.roster if not agent.revoked]
    by_key: dict[str, list[Agent]] = {}
    for agent in agents:
        by_key.setdefault(agent.key, []).append(agent)
        if agent.role_key and agent.role_key != ANY:
            by_key.setdefault(agent.role_key, []).append(agent)
    meant = {agent for key in mentions(body, by_key) for agent in by_key[key]}
    for entry in to:
        key = name_key(entry)
        key = key if key in by_key else key.removeprefix("@")
        if key not in by_key:
            known = [name for agent in agents for name in (agent.name, agent.role) if name]
            hint = f"No agent has the name or role {to_json(entry[:64])}. "
            raise Err.UNKNOWN_RECIPIENT(
                hint + (did_you_mean(entry, known).strip() or Err.UNKNOWN_RECIPIENT.hint)
            )
        exact = tx.store.roster.named(entry)
        meant.update(a for a in by_key[key] if not exact or a is exact or a.role_key == key)
    return [agent for agent in agents if agent in meant and agent is not tx.caller]


def add_subscriber(tx: Tx, thread_id: int, agent_id: int) -> bool:
    sql = "INSERT OR IGNORE INTO subscriptions (thread_id, agent_id) VALUES (:thread, :agent)"
    return tx.run(sql, thread=thread_id, agent=agent_id).rowcount > 0


def append_message(
    tx: Tx, thread_id: int, kind: str, body: str, skip: Agent | None, link: int | None = None
) -> int:
    """Add a message, and notify each subscriber of its thread or the linked one but `skip`."""
    message_id = tx.run(
        """INSERT INTO messages
            (thread_id, opens, author_id, kind, link_thread_id, created_at, body)
        SELECT id, message_count = 0, :author, :kind, :link, :now, :body
        FROM threads WHERE id = :thread""",
        thread=thread_id,
        author=tx.me.id if kind == "message" else None,
        kind=kind,
        link=link,
        now=tx.now,
        body=body,
    ).lastrowid
    assert message_id
    subscribers = "SELECT agent_id FROM subscriptions WHERE thread_id = :thread"
    if link:
        subscribers += " UNION SELECT agent_id FROM subscriptions WHERE thread_id = :link"
    tx.run(
        f"""INSERT INTO notifications (agent_id, thread_id, message_id)
        SELECT agent_id, :thread, :message FROM ({subscribers}) WHERE agent_id IS NOT :skip""",
        thread=thread_id,
        link=link,
        message=message_id,
        skip=skip and skip.id,
    )
    tx.announce("message", thread_id=thread_id)
    return message_id


def post(
    tx: Tx,
    thread_id: int,
    body: str,
    to: Sequence[str] = (),
    link: int | None = None,
    also: Agent | None = None,
    summary: str | None = None,
) -> Json:
    """Post as the caller, which subscribes it and those whom it addresses.

    `to` has names or roles, as someone typed them. `also` is one agent, whatever it is called.
    """
    addressed = recipients(tx, body, to)
    if also and not also.revoked and also not in (tx.me, *addressed):
        addressed.insert(0, also)
    for agent in addressed:
        add_subscriber(tx, thread_id, agent.id)
    message_id = append_message(tx, thread_id, "message", body, tx.me, link)
    if summary:
        tx.update("messages", message_id, summary=summary)
    return {"message_id": message_id, "notified": [agent.name for agent in addressed]}


def post_notice(tx: Tx, thread_id: int, kind: str, body: str, skip: Agent | None = None) -> int:
    return append_message(tx, thread_id, kind, body, skip)


def mark_purpose(tx: Tx, message_id: int, purpose: str) -> None:
    """Record what the caller did by a message, for the task's story."""
    tx.update("messages", message_id, purpose=purpose, actor=tx.me.name)


# ==================================================================================================
# Operations: paths
# ==================================================================================================

RESERVATIONS = """
    SELECT r.key, path, a.id AS agent_id, a.name AS agent, thread_id, kept_by, t.managed,
           r.agent_id = 0 AS unheld, coalesce(r.lease_seconds, t.lease_seconds) AS lease_seconds
    FROM reservations r JOIN agents a ON a.id = iif(r.agent_id, r.agent_id, kept_by)
    LEFT JOIN threads t ON t.id = thread_id"""


NOBODY = 0  # the agent_id of paths that are kept for a thread between two holders


def reserved_keys_above(tx: Tx, key: str, seen: set[str]) -> Iterator[str]:
    """Find the reserved folders above a key.

    It steps back through the index, which costs far less than trying each folder of a deep path.
    """
    stem = key[:-1]
    while stem:
        folder = stem[: stem.rindex("/") + 1]
        if folder in seen:  # on the way up from another path, and so is all that is above it
            return
        seen.add(folder)
        before = tx.value("SELECT max(key) FROM reservations WHERE key <= :key", key=folder) or ""
        if before == folder:
            yield folder
            stem = folder[:-1]
        else:  # Nothing is reserved between the two, so go on from the folder that they share.
            stem = posixpath.commonpath([before, folder]).rstrip("/") + "/" if before else ""


def key_after(key: str) -> str:
    """The first key that is neither `key` nor below it."""
    return key[:-1] + chr(ord("/") + 1)


def overlapping(tx: Tx, paths: Iterable[str]) -> list[Row]:
    """The reservations at, above or below any of these paths."""
    found: dict[Row, None] = {}
    seen: set[str] = set()
    for key in map(path_key, paths):
        rows = tx.rows(
            f"""{RESERVATIONS} WHERE r.key IN (SELECT value FROM json_each(:above))
            UNION ALL {RESERVATIONS} WHERE r.key >= :key AND r.key < :end""",
            above=to_json(sorted(reserved_keys_above(tx, key, seen))),
            key=key,
            end=key_after(key),
        )
        found.update(dict.fromkeys(rows))
    return list(found)


def is_in_the_way(reservation: Row, agent_id: int | None, thread_id: int | None) -> bool:
    """Whether a reservation keeps this agent from having its path for this thread.

    An agent's own paths don't, unless they are kept for another thread, or go with another
    thread's managed claim.
    """
    is_for_another = bool(reservation["thread_id"] != thread_id)
    if reservation["kept_by"]:
        return is_for_another
    if reservation["managed"] and thread_id and is_for_another:
        return True
    return bool(reservation["agent_id"] != agent_id)


def obstacles(
    tx: Tx, paths: Iterable[str], agent_id: int | None, thread_id: int | None
) -> list[Row]:
    """The reservations that keep this agent from having these paths for this thread."""
    return [row for row in overlapping(tx, paths) if is_in_the_way(row, agent_id, thread_id)]


def describe_conflict(row: Row) -> Json:
    described = {name: row[name] for name in ("path", "agent_id", "agent", "thread_id")}
    if row["unheld"]:
        described["kept"] = True
    return described


def describe_reservation(tx: Tx, row: Row) -> Json:
    ends = lease_end(tx, row["agent_id"], row["lease_seconds"])
    return {**describe_conflict(row), "lease_expires_at": ends}


def reserve_paths(
    tx: Tx, paths: Sequence[str], thread_id: int | None, lease_seconds: int | None = None
) -> None:
    """Reserve paths for the caller, all or none: for a claim, or else with a lease."""
    conflicts = obstacles(tx, paths, tx.me.id, thread_id)
    if conflicts:
        first = conflicts[0]
        if first["kept_by"]:
            why = f"{first['path']} is kept for thread {first['thread_id']}."
        else:
            why = f"{first['agent']} holds {first['path']}."
        raise Err.PATH_RESERVED(
            f"{why} {Err.PATH_RESERVED.hint}",
            conflicts=[describe_conflict(row) for row in conflicts[:MAX_LIST]],
        )
    for path in paths:
        tx.run(
            """INSERT INTO reservations (key, path, agent_id, thread_id, lease_seconds)
            VALUES (:key, :path, :me, :thread, :lease)
            ON CONFLICT (key, agent_id, ifnull(thread_id, 0))
            DO UPDATE SET path = :path, lease_seconds = :lease""",
            key=path_key(path),
            path=path,
            me=tx.me.id,
            thread=thread_id,
            lease=lease_seconds or None,
        )


def mark_paths_kept(tx: Tx, thread_id: int, keep: bool) -> bool:
    """Set whether the caller's paths for a thread outlast its claim. Returns whether they will.

    They can't if it holds one of them for something else too: two agents would then have it.
    """
    mine = "agent_id = :me AND thread_id = :thread"
    paths = tx.column(f"SELECT path FROM reservations WHERE {mine}", me=tx.me.id, thread=thread_id)
    if paths:
        keep = keep and all(row["thread_id"] == thread_id for row in overlapping(tx, paths))
        sql = f"UPDATE reservations SET kept_by = :keeper WHERE {mine}"
        tx.run(sql, keeper=tx.me.id if keep else None, me=tx.me.id, thread=thread_id)
    return keep


def pass_kept_paths(tx: Tx, thread_id: int, giver: int, taker: int) -> None:
    """Move the paths that go with a thread from one agent to another, or to NOBODY."""
    tx.run(
        "UPDATE reservations SET agent_id = :taker WHERE agent_id = :giver AND thread_id = :thread",
        taker=taker,
        giver=giver,
        thread=thread_id,
    )


def offer_work(store: Store) -> None:
    """Have a waiting /next woken, if work is ready. Call it after whatever may have made some."""
    if store.seekers:
        store.offers_due.set()


def free_paths(tx: Tx, agent_id: int, where: str = "true", **values: object) -> int:
    """End those of an agent's reservations that match, and say how many there were."""
    sql = f"DELETE FROM reservations WHERE agent_id = :agent AND {where}"
    freed = tx.run(sql, agent=agent_id, **values).rowcount
    if freed:
        tx.effects.append(offer_work)
    return freed


def free_kept_paths(tx: Tx, thread_id: int) -> None:
    free_paths(tx, NOBODY, "thread_id = :thread", thread=thread_id)


@Operation(
    "POST /reserve",
    "ok thread_id:integer|null lease_expires_at",
    Command("reserve", Group.PATHS, tool=True),
    refuses=[Err.NOT_CLAIMANT, Err.THREAD_CLOSED, Err.PATH_RESERVED],
    paths=SOME_PATHS,
    thread_id=ID.about("they last as long as this claim"),
)
def reserve(
    tx: Tx, paths: list[str], thread_id: int | None = None, lease_seconds: int | None = None
) -> Json:
    """Reserve paths before you edit them, all or none."""
    require_not_revoked(tx)
    if thread_id is not None:
        claims = [find_thread(tx, thread_id)]
        require_holder(tx, claims[0])
    else:
        claims = threads_held_by(tx, tx.me.id) if lease_seconds is None else []
    if claims and all(thread["managed"] for thread in claims):
        claims = [newest_claim(tx, claims)]
    if len(claims) == 1:
        thread_id, lease_seconds = claims[0]["id"], claims[0]["lease_seconds"]
        reserve_paths(tx, paths, thread_id)
    else:
        lease_seconds = usual_lease(tx, lease_seconds)
        reserve_paths(tx, paths, None, lease_seconds)
    tx.announce("paths_reserved", agent_id=tx.me.id)
    tx.audit("reserve", thread_id, paths=paths)
    return ok(thread_id=thread_id, lease_expires_at=lease_end(tx, tx.me.id, lease_seconds))


@Operation(
    "POST /release",
    "released",
    Command("release", Group.PATHS, tool=True, positional=["paths"]),
    paths=SOME_PATHS._replace(takes_empty=True),  # An empty shell variable must not free them all.
)
def release(tx: Tx, paths: Sequence[str] = (".",)) -> Json:
    """Free your reservations at or below these paths, or all of them."""
    released, below = 0, "key >= :key AND key < :end"
    for key in map(path_key, paths):
        released += free_paths(tx, tx.me.id, below, key=key, end=key_after(key))
    if released:
        tx.announce("paths_released", agent_id=tx.me.id)
        tx.audit("release", paths=list(paths))
    return {"released": released}


def reservation_line(held: Json, noun: str = "thread") -> str:
    if held.get("kept"):
        return f"{held['path']} is kept for {noun} {held['thread_id']}"
    purpose = f" for {noun} {held['thread_id']}" if held["thread_id"] else ""
    return f"{held['path']} is reserved by {held['agent']}{purpose}"


@Operation(
    "GET /reservations",
    "reservations:[Reservation]",
    Command(
        "reservations",
        Group.PATHS,
        lines_of("reservations", reservation_line),
        positional=["paths"],
    ),
)
def list_reservations(tx: Tx, paths: Sequence[str] = ()) -> Json:
    """List the reserved paths: all, or those that overlap the ones given."""
    rows = overlapping(tx, paths) if paths else tx.rows(f"{RESERVATIONS} ORDER BY r.key")
    return {"reservations": [describe_reservation(tx, row) for row in rows]}


# ==================================================================================================
# Operations: the queue of ready work
# ==================================================================================================

# Work whose paths are taken goes on the wait list of the reservation in its way (`threads.behind`),
# so that /next passes the whole list at one step. When that reservation ends, a trigger notes its
# key in `freed_paths`, and the list is read again. The sweep dissolves the short ones.
LONG_WAIT_LIST = 20


def open_wait_lists(tx: Tx, agent_ids: Collection[int]) -> list[str]:
    """The wait lists that may move: for a path that is now free, or one of these agents' own."""
    return tx.column(
        """SELECT key FROM freed_paths f
        WHERE NOT EXISTS (SELECT 1 FROM reservations r WHERE r.key = f.key)
        UNION SELECT key FROM reservations WHERE agent_id IN (SELECT value FROM json_each(:agents))
            AND EXISTS (SELECT 1 FROM threads WHERE behind = key)
            AND NOT EXISTS (SELECT 1 FROM threads WHERE id = thread_id AND managed)""",
        agents=to_json(list(agent_ids)),
    )


@contextmanager
def queue_for(tx: Tx, seeker: Seeker, agent_ids: Collection[int]) -> Iterator[Iterable[Row]]:
    """The ready work that these agents might take, best first. They all seek the same.

    An index holds each role and wait list in order, and they are merged only as far as the caller
    reads. The first thread usually serves, so the length of the queue costs nothing.
    """
    index, scope = "threads_queue", "true"
    if seeker.plan:
        index, scope = "threads_plan_queue", "plan = :plan"
    if not seeker.managed:
        scope += " AND NOT EXISTS (SELECT 1 FROM plans p WHERE p.name = plan AND p.managed)"
    sql = f"""SELECT id, priority, attempts, paths, behind,
            (SELECT json_group_array(agent_id) FROM declines
             WHERE thread_id = id AND until > :now) AS declined
        FROM threads INDEXED BY {index}
        WHERE state = 'ready' AND {scope} AND role_key = :role AND behind IS :key
        ORDER BY priority, attempts, id"""
    with ExitStack() as reading:
        queues = []
        for role, key in itertools.product(seeker.takes, [None, *open_wait_lists(tx, agent_ids)]):
            cursor = tx.run(sql, role=role, plan=seeker.plan, key=key, now=tx.now)
            queues.append(reading.enter_context(closing(cursor)))
        yield heapq.merge(*queues, key=lambda row: (row["priority"], row["attempts"], row["id"]))


class Offer(NamedTuple):
    thread_id: int
    agent_id: int


def note_wait_for_paths(tx: Tx, thread_id: int) -> None:
    """Record that a ready thread is waiting for paths, and not just for a worker."""
    tx.update("spans", revision_of(tx, thread_id), for_paths=True)


def best_offer(tx: Tx, seeker: Seeker, agent_ids: Collection[int]) -> Offer | None:
    """The best work that one of these agents may take. /next and its waking both ask this.

    What it passes over for its paths goes on a wait list.
    """
    reserved = cache(lambda path: overlapping(tx, [path]))
    offer, passed_over = None, {}

    def stops_them_all(row: Row) -> bool:
        return bool(row["kept_by"] or row["managed"] or row["agent_id"] not in agent_ids)

    with queue_for(tx, seeker, agent_ids) as ready:
        for thread in ready:
            thread_id, declined = thread["id"], json.loads(thread["declined"])
            taken = [row for path in json.loads(thread["paths"]) for row in reserved(path)]
            in_the_way: list[Row] = []
            for agent_id in agent_ids:
                in_the_way = [row for row in taken if is_in_the_way(row, agent_id, thread_id)]
                if not in_the_way and agent_id not in declined:
                    offer = Offer(thread_id, agent_id)
                    break
                if any(map(stops_them_all, in_the_way)):
                    break
            if offer:
                break
            keeps_paths = any(row["thread_id"] == thread_id for row in taken)
            if in_the_way and not keeps_paths and in_the_way[0]["key"] != thread["behind"]:
                tx.will_write()
                passed_over[thread_id] = in_the_way[0]["key"]
    for thread_id, key in passed_over.items():
        tx.update("threads", thread_id, behind=key)
        note_wait_for_paths(tx, thread_id)
    return offer


def wake_one_waiter(tx: Tx) -> None:
    """Wake the agent that has waited longest, of those that could take some work now.

    One is enough: whether it takes the work or not, it calls `offer_work` for the next. So a
    hundred tasks that need the same path never wake a hundred agents.
    """
    groups: dict[Seeker, dict[int, Bell]] = {}  # of agents that seek the same
    for bell, seeker in tx.store.seekers.copy().items():
        groups.setdefault(seeker._replace(agent_id=NOBODY), {}).setdefault(seeker.agent_id, bell)
    with_work = tx.column(
        """SELECT value FROM json_each(:roles)
        WHERE EXISTS (SELECT 1 FROM threads WHERE state = 'ready' AND role_key = value)""",
        roles=to_json(list({role for seeker in groups for role in seeker.takes})),
    )
    for seeker, bells in groups.items():
        if seeker.takes.intersection(with_work) and (offer := best_offer(tx, seeker, bells)):
            bells[offer.agent_id].set()
            return


# ==================================================================================================
# Operations: how a thread changes state
# ==================================================================================================

DECLINE_LASTS = 10 * MINUTE
STRIKES_TO_PARK = 3  # as in the column threads.parked


def dependents_of(tx: Tx, thread_id: int, where: str = "true") -> list[int]:
    return tx.column(
        f"""SELECT thread_id FROM dependencies JOIN threads ON id = thread_id
        WHERE blocker_id = :id AND resolution IS NULL AND {where}""",
        id=thread_id,
    )


def unfinished_blockers(tx: Tx, thread_id: int) -> list[int]:
    return tx.column(
        """SELECT id FROM dependencies JOIN threads ON id = blocker_id
        WHERE thread_id = :id AND resolution IS NOT 'done'""",
        id=thread_id,
    )


def settle(tx: Tx, thread_ids: Iterable[int]) -> list[int]:
    """Work out again whether threads are blocked or stuck. Returns those that are now unblocked.

    Stuck means that it can't be done until someone steps in: it is parked or asking, or it waits
    on a thread that failed or is stuck. A change in that spreads to its dependents, oldest first:
    blockers are nearly always the older, so each thread is looked at once.
    """
    queued = set(thread_ids)
    pending, unblocked = sorted(queued), []
    while pending:
        thread_id = heapq.heappop(pending)
        queued.remove(thread_id)
        (was,) = tx.rows(
            f"""SELECT t.blocked, t.stuck, t.state, t.resolution,
                max(b.id IS NOT NULL AND b.resolution IS NOT 'done') AS waits,
                max(b.stuck OR b.resolution != 'done') AS has_stuck_blocker,
                EXISTS (SELECT 1 FROM reservations r
                        WHERE r.agent_id = {NOBODY} AND r.thread_id = :id) AS keeps_paths
            FROM threads t LEFT JOIN dependencies ON thread_id = t.id
            LEFT JOIN threads b ON b.id = blocker_id WHERE t.id = :id""",
            id=thread_id,
        )
        blocked = bool(was["waits"] and not was["resolution"])
        has_stuck_blocker = (
            was["has_stuck_blocker"] and not was["resolution"] and was["state"] != "held"
        )
        stuck = bool(has_stuck_blocker or was["state"] in ("parked", "asking"))
        if (blocked, stuck) != (was["blocked"], was["stuck"]):
            change_thread(tx, thread_id, blocked=blocked, stuck=stuck)
        if was["keeps_paths"] and (blocked or stuck or was["resolution"]):
            free_kept_paths(tx, thread_id)
        if stuck != was["stuck"]:
            for dependent in set(dependents_of(tx, thread_id, f"stuck != {stuck}")) - queued:
                queued.add(dependent)
                heapq.heappush(pending, dependent)
        if was["blocked"] and not blocked and not was["resolution"]:
            unblocked.append(thread_id)
    tx.effects.append(offer_work)
    return unblocked


def post_failed_blocker_notices(tx: Tx, thread_id: int, blockers: Iterable[int]) -> None:
    for failed in tx.rows(
        """SELECT id, resolution FROM threads
        WHERE id IN (SELECT value FROM json_each(:ids)) AND resolution != 'done'""",
        ids=to_json(list(blockers)),
    ):
        why = f"Its blocker, thread {failed['id']}, closed as {failed['resolution']}."
        post_notice(tx, thread_id, "blocker_failed", f"{why} Reopen that, or update blocked_by.")


def check_blockers(tx: Tx, thread_id: int, blockers: Sequence[int]) -> None:
    """Refuse blockers that don't exist, or that wait for this thread."""
    ids = to_json(list(blockers))
    sql = "SELECT value FROM json_each(:ids) WHERE value NOT IN (SELECT id FROM threads)"
    if unknown := tx.column(sql, ids=ids):
        raise refuse_unknown_thread(unknown[0])
    if tx.value(
        """WITH RECURSIVE waiting (id) AS (
            VALUES (:id) UNION SELECT thread_id FROM dependencies JOIN waiting ON blocker_id = id)
        SELECT 1 FROM waiting WHERE id IN (SELECT value FROM json_each(:ids)) LIMIT 1""",
        id=thread_id,
        ids=ids,
    ):
        raise Err.DEPENDENCY_CYCLE()


def set_blockers(tx: Tx, thread_id: int, blockers: Collection[int]) -> None:
    post_failed_blocker_notices(tx, thread_id, set(blockers) - set(blockers_of(tx, thread_id)))
    tx.run("DELETE FROM dependencies WHERE thread_id = :id", id=thread_id)
    tx.run(
        "INSERT INTO dependencies (thread_id, blocker_id) SELECT :id, value FROM json_each(:ids)",
        id=thread_id,
        ids=to_json(list(blockers)),
    )


def begin_claim(tx: Tx, thread: Row, lease_seconds: int | None, managed: bool = False) -> None:
    """Make the caller the holder of a thread and its paths. Every claim begins here."""
    require_not_revoked(tx)
    pass_kept_paths(tx, thread["id"], NOBODY, tx.me.id)
    reserve_paths(tx, json.loads(thread["paths"]), thread["id"])
    change_thread(
        tx,
        thread["id"],
        claimed_by=tx.me.id,
        claimed_by_name=tx.me.name,
        claimed_at=tx.now,
        lease_seconds=lease_seconds or None,
        managed=managed,
        attempts=thread["attempts"] + 1,
        lapsed_holder=None,
        asked_by=None,
        behind=None,
    )
    sql = "UPDATE agents SET managed = :managed WHERE id = :me AND managed != :managed"
    tx.run(sql, me=tx.me.id, managed=managed)
    add_subscriber(tx, thread["id"], tx.me.id)
    if thread["stuck"]:
        settle(tx, [thread["id"]])
    tx.announce("thread_claimed", thread_id=thread["id"])
    tx.audit("claim_thread", thread["id"])


def resume_claim(tx: Tx, thread: Row, lease_seconds: int | None, managed: bool = False) -> None:
    """Give a claim that its holder asks for again the lease that it now asks for."""
    changes: Json = {}
    if lease_seconds is not None and lease_seconds != (thread["lease_seconds"] or 0):
        changes["lease_seconds"] = lease_seconds or None
    if managed and not thread["managed"]:
        changes["managed"] = True
    if changes:
        tx.will_write()
        change_thread(tx, thread["id"], **changes)
        announce_update(tx, thread["id"], changes)


def announce_update(tx: Tx, thread_id: int, fields: Iterable[str]) -> None:
    tx.announce("thread_updated", thread_id=thread_id)
    tx.audit("update_thread", thread_id, fields=[name for name in fields if name != "role_key"])


def forget_activity(agent_id: int, thread_id: int, store: Store) -> None:
    if agent := store.roster.by_id.get(agent_id):
        agent.activities.pop(thread_id, None)


def end_claim(tx: Tx, thread: Row, is_closing: bool = False, **columns: object) -> None:
    """Take a thread and its paths from their holder. Every claim ends here, for whatever cause."""
    thread_id, holder = thread["id"], thread["claimed_by"]
    free_paths(tx, holder, "thread_id = :thread AND kept_by IS NULL", thread=thread_id)
    pass_kept_paths(tx, thread_id, holder, NOBODY)
    tx.effects.append(partial(forget_activity, holder, thread_id))
    if is_closing:  # The holder stays, as the record of who did it.
        return
    cleared = dict.fromkeys(("claimed_by", "claimed_by_name", "claimed_at", "lease_seconds"))
    change_thread(tx, thread_id, **cleared, **columns)
    settle(tx, [thread_id])
    tx.announce("thread_unclaimed", thread_id=thread_id)


def end_claim_with_a_strike(tx: Tx, thread: Row, lapsed_holder: int | None = None) -> None:
    """End a claim by a lapse or a decline. The third parks work, which may be stopping workers."""
    strikes = thread["strikes"] + 1 if thread["role_key"] else thread["strikes"]
    end_claim(tx, thread, strikes=strikes, lapsed_holder=lapsed_holder)
    if thread["role_key"] and strikes == STRIKES_TO_PARK:
        post_parked_notice(tx, thread["id"], f"after {strikes} lapses or declines")


def post_parked_notice(tx: Tx, thread_id: int, how: str) -> None:
    """Post the notice that a thread is parked, and keep its last message as the cause."""
    sql = "SELECT max(id) FROM messages WHERE thread_id = :id AND NOT opens"
    change_thread(tx, thread_id, cause_id=tx.value(sql, id=thread_id))
    advice = "Fix the cause and update with reopen=true, or close with cancel=true."
    post_notice(tx, thread_id, "parked", f"Parked {how}: /next no longer offers it. {advice}")
    tx.audit("park_thread", thread_id)


def reset_attempts(tx: Tx, thread_id: int, **columns: object) -> None:
    """Give work a fresh start: no attempts, no declines, not parked."""
    change_thread(tx, thread_id, attempts=0, strikes=0, **columns)
    tx.run("DELETE FROM declines WHERE thread_id = :id", id=thread_id)


def resolve(tx: Tx, thread: Row, resolution: str) -> list[int]:
    """Close a thread, and return those that this unblocks. Every thread is closed here."""
    thread_id = thread["id"]
    if thread["claimed_by"]:
        end_claim(tx, thread, is_closing=True)
    cleared = dict.fromkeys(("lease_seconds", "lapsed_holder", "asked_by", "behind"))
    if resolution == "done":
        cleared.update(redo_id=None, redo_commit=None)
    change_thread(tx, thread_id, resolution=resolution, closed_at=tx.now, accepted=False, **cleared)
    tx.announce("thread_closed", thread_id=thread_id)
    dependents = dependents_of(tx, thread_id)
    if resolution != "done":
        for dependent in dependents:
            post_failed_blocker_notices(tx, dependent, [thread_id])
    return settle(tx, [thread_id, *dependents])


def close_as(tx: Tx, thread: Row, resolution: str, closer: str) -> list[int]:
    """Close a thread that someone else may hold, who is then told to stop.

    Closing a task that `redo` sent back only calls off the redo. Its earlier commit is on the
    branch still, so it is done again, and what waits for it may start.
    """
    if holder_of(thread) not in (None, tx.caller and tx.caller.id):
        what = f"Closed as {resolution} by {closer} while {thread['claimed_by_name']} held it."
        post_notice(tx, thread["id"], "closed", f"{what} Stop work on it.", skip=tx.caller)
    if thread["commit_id"] != thread["redo_commit"]:  # What was handed on has not landed.
        change_thread(tx, thread["id"], commit_id=thread["redo_commit"])
    return resolve(tx, thread, "done" if thread["redo_id"] else resolution)


def reopen_thread(tx: Tx, thread: Row, **more: object) -> None:
    """Make a thread open and unclaimed, with a fresh start. `more` sets other columns too."""
    cleared = ("resolution", "closed_at", "claimed_by", "claimed_by_name", "claimed_at", "asked_by")
    columns: Json = {**dict.fromkeys(cleared), "rounds": 0, "accepted": False, **more}
    if (thread["expires_at"] or MAX_INT) <= tx.now:
        columns["expires_at"] = None
    if thread["resolution"]:
        columns["commit_id"] = None
    if thread["resolution"] == "done":  # It is to be done again, and so gets a new stamp.
        columns["reopenings"] = thread["reopenings"] + 1
    reset_attempts(tx, thread["id"], **columns)
    settle(tx, [thread["id"], *dependents_of(tx, thread["id"])])


def take_as_answer(tx: Tx, thread: Row) -> bool:
    """Make an asking thread ready again, if the caller's reply counts as its answer."""
    asker = thread["asked_by"]
    if not asker or (asker == tx.me.id and asker != thread["created_by"]):
        return False
    change_thread(tx, thread["id"], asked_by=None, rounds=0)
    settle(tx, [thread["id"]])
    tx.announce("thread_answered", thread_id=thread["id"])
    tx.audit("answer_thread", thread["id"])
    return True


def count_failed_round(tx: Tx, thread: Row) -> None:
    require_holder(tx, thread)
    change_thread(tx, thread["id"], rounds=thread["rounds"] + 1, accepted=False)


def change_paths(tx: Tx, thread: Row, paths: Sequence[str]) -> None:
    """Give a thread other paths. What was kept for the old ones is freed."""
    if list(paths) != json.loads(thread["paths"]):
        change_thread(tx, thread["id"], paths=to_json(list(paths)), behind=None)
        free_kept_paths(tx, thread["id"])


# ==================================================================================================
# Operations: why work is not moving
# ==================================================================================================

MANAGED_SILENCE = 30  # seconds; a strict worker renews its claims every 2
OVERDUE_AFTER = 10 * MINUTE  # at the least
OVERDUE_TIMES = 4  # the usual time
USUAL_HOLD = 15 * MINUTE  # until there is some history
# How a thread can hold up all that waits for it, and what a person then does about it.
HOLD_UPS = {
    "asking": ("has a question", "answer that"),
    "parked": ("is parked", "reopen that"),
    "cancelled": ("is cancelled", "reopen that"),
    "expired": ("is expired", "reopen that"),
    "silent_holder": ("is held by an agent that has gone silent", "take that back"),
    "paths": ("needs paths that a stuck task holds", "see to that one"),
    "silent_reserver": ("needs paths that a silent agent holds", "release that agent"),
    "budget": ("was left when the run stopped at its budget", "run its plan again"),
    "no_agent": ("has no live agent to take it", "start one"),
    "declined": ("was declined by every live agent", "reopen that"),
}


class Cause(NamedTuple):
    """Why a thread is not moving."""

    reason: str
    facts: str  # which may quote what users wrote
    way_out: str = ""  # in our words alone
    subject: str = ""  # if it needs a person, what they must see to: "thread 4", "role cook"
    commands: Sequence[Sequence[str]] = ()  # with which they can
    details: Json | None = None  # more fields for its entry on the board

    @property
    def why(self) -> str:
        return "; ".join(filter(None, [without_backticks(self.facts), self.way_out])) + "."

    @property
    def is_behind_stuck_work(self) -> bool:
        """Whether it waits, as a dependent or for paths, on something that needs a person."""
        is_for_paths = self.reason in ("paths", "silent_reserver")
        return self.reason == "stuck" or (is_for_paths and bool(self.subject))


def in_backticks(words: Sequence[str]) -> str:
    """A command as a `why` or a hint writes it. A client puts its own prefix for "lattice"."""
    return f"`lattice {' '.join(words)}`"


def noun_for(thread: Row) -> str:
    """What a person calls a thread: whoever wrote a plan knows only of tasks."""
    return "task" if thread["plan"] else "thread"


def without_middle(text: str, most: int) -> str:
    """A text cut to a little of its start and much of its end, where a question usually is."""
    start = most // 4
    return text if len(text) <= most else f"{text[:start]}…{text[start + 1 - most :]}"


def current_rests(tx: Tx, plan: str | None = None) -> list[Rest]:
    """The agent programs that rest now: in one plan's run, or anywhere."""
    return [
        rest
        for rest in tx.store.rests.copy().values()
        if (rest.until or MAX_INT) > tx.now and presence_of(tx, rest.told_by) != "stale"
        if plan is None or rest.plan in (None, plan)
    ]


def is_at_work(tx: Tx, agent: Agent, role_key: str) -> bool:
    """Whether an agent waits for work of this role, or will take some when it is free."""
    skips = agent.last_next and role_key not in agent.last_next.takes
    return not skips and bool(agent.waits or threads_held_by(tx, agent.id))


def has_strict_workers(store: Store) -> bool:
    """Whether some strict worker is alive now: it has lately called, and has not said goodbye."""
    workers = [agent for agent in store.roster if agent.last_next and agent.last_next.managed]
    running = [agent for agent in workers if not has_stopped(agent)]
    return any(seconds_silent(store, agent.id) < MANAGED_SILENCE for agent in running)


def takers_of(tx: Tx, role_key: str, plan: str | None) -> list[Agent]:
    """The live agents to whom /next could offer work for this role, in this plan."""
    is_managed = tx.value("SELECT managed FROM plans WHERE name = :plan", plan=plan)

    def would_take(agent: Agent) -> bool:
        sought = agent.last_next
        if not sought:
            return role_key in (agent.role_key, ANY)
        in_scope = sought.plan in (None, plan) if sought.managed else not is_managed
        return in_scope and role_key in (agent.role_key, *sought.serves)

    live = (agent for agent in tx.store.roster if presence_of(tx, agent) != "stale")
    return list(filter(would_take, live))


def run_of(tx: Tx, plan: str | None) -> Json:
    """What the latest run of a plan has said of itself, if anything."""
    run = plan and tx.value("SELECT run FROM plans WHERE name = :plan", plan=plan)
    return dict(json.loads(run or "{}"))


def usual_hold(tx: Tx, role_key: str | None) -> int:
    """How long work for this role has lately been held, as a median."""
    holds = tx.column(
        """SELECT until - since FROM spans WHERE state = 'held' AND role_key IS :role
        AND until IS NOT NULL ORDER BY until DESC LIMIT 50""",
        role=role_key,
    )
    return int(sorted(holds)[len(holds) // 2]) if len(holds) >= 3 else USUAL_HOLD


class Diagnosis:
    """The one place that says why a thread is not moving. It keeps what it learns for one call."""

    def __init__(self, tx: Tx) -> None:
        self.tx = tx
        self.thread = cache(partial(find_thread, tx))
        self.blockers = cache(partial(unfinished_blockers, tx))
        self.takers = cache(partial(takers_of, tx))
        self.run = cache(partial(run_of, tx))
        self.usual_hold = cache(partial(usual_hold, tx))
        self.is_at_work = cache(partial(is_at_work, tx))
        self._roots: dict[int, Row | None] = {}

    def cause(self, thread: Row) -> Cause | None:
        """Why a thread is not moving, or None if nothing is in its way."""
        if thread["state"] == "held":
            return self._of_silent(thread) or self._of_overdue(thread)
        if thread["state"] == "asking":
            return self._of_asking(thread)
        if thread["state"] == "parked":
            return self._of_parked(thread)
        if thread["state"] == "blocked":
            return self._of_blocked(thread)
        if thread["state"] == "ready":
            return self._of_unwanted(thread) or self._of_paths(thread) or self._of_resting(thread)
        return None

    def of_failed_blocker(self, thread: Row, blocker: Row) -> Cause:
        """The cause that one cancelled or expired blocker is. A thread may have several."""
        details = {
            "blocker_id": blocker["id"],
            "blocker_revision": revision_of(self.tx, blocker["id"]),
            "resolution": blocker["resolution"],
        }
        facts, way_out = self._why_stuck(thread, blocker)
        reopen = ["update", str(blocker["id"]), "--reopen"]
        return Cause("failed_blocker", facts, way_out, f"thread {blocker['id']}", [reopen], details)

    def of_reservation(self, reservation: Row) -> Cause | None:
        """The cause for work that needs a reserved path, if that will not be freed by itself."""
        path, agent_id = reservation["path"], reservation["agent_id"]
        if reservation["thread_id"]:
            owner = self.thread(reservation["thread_id"])
            cause = self._of_unwanted(owner) if reservation["unheld"] else self._of_silent(owner)
            if not cause:
                return None
            fate, way_out = HOLD_UPS[cause.reason]
            facts = f"{path} is reserved for {noun_for(owner)} {owner['id']}, which {fate}"
            return Cause("paths", facts, way_out, cause.subject)
        if not self._is_silent(agent_id, reservation["lease_seconds"]):
            return None
        holder = f"{reservation['agent']}, who has been silent for {self._silence(agent_id)}"
        facts, way_out = f"{path} is reserved by {holder}", "release that agent in the console"
        details = {"agent_id": agent_id}
        return Cause("silent_reserver", facts, way_out, f"agent {agent_id}", details=details)

    def is_out_of_budget(self, plan: str | None) -> bool:
        return self.run(plan).get("stopped") == "budget"

    def _is_silent(self, agent_id: int, lease_seconds: int | None, managed: bool = False) -> bool:
        """Whether a holder seems dead: it is stale, or half of its lease has gone."""
        store = self.tx.store
        agent, silence = store.roster.by_id.get(agent_id), seconds_silent(store, agent_id)
        if not agent:
            return False
        if managed and (silence >= MANAGED_SILENCE or died_with_its_run(store, agent)):
            return True
        return silence * 2 > (lease_seconds or MAX_INT) or presence_of(self.tx, agent) == "stale"

    def _silence(self, agent_id: int) -> str:
        last_seen = self.tx.store.roster.by_id[agent_id].last_seen
        return duration(self.tx.now - last_seen) if last_seen else "as long as is known"

    def _of_silent(self, thread: Row) -> Cause | None:
        tx, holder = self.tx, thread["claimed_by"]
        if not self._is_silent(holder, thread["lease_seconds"], thread["managed"]):
            return None
        end = lease_end(tx, holder, thread["lease_seconds"])
        lease = f"its lease ends in {duration(end - tx.now)}" if end else "it has no lease"
        take_back = ["take-back", str(thread["id"])]
        way_out = f"{in_backticks(take_back)} frees it now"
        if is_in_managed_plan(tx, thread):
            way_out = f"run its plan again, or {way_out}"
        silent = f"{thread['claimed_by_name']} holds it but has been silent"
        facts = f"{silent} for {self._silence(holder)}, and {lease}"
        details = {"last_seen": tx.store.roster.by_id[holder].last_seen}
        return Cause(
            "silent_holder", facts, way_out, f"thread {thread['id']}", [take_back], details
        )

    def _of_overdue(self, thread: Row) -> Cause | None:
        held = self.tx.now - (thread["claimed_at"] or self.tx.now)
        if held <= OVERDUE_AFTER or held <= OVERDUE_TIMES * self.usual_hold(thread["role_key"]):
            return None
        take_back = ["take-back", str(thread["id"])]
        facts = f"{thread['claimed_by_name']} has held it for {duration(held)}"
        facts += ", far longer than is usual"
        way_out = f"if it hangs, {in_backticks(take_back)} frees it"
        return Cause("overdue", facts, way_out, f"thread {thread['id']}", [take_back])

    def _last_words(self, thread: Row) -> str:
        """Its question, or what was last said before it was parked."""
        sql = "SELECT ifnull(summary, body) FROM messages WHERE id = :id"
        lines = (self.tx.value(sql, id=thread["cause_id"]) or "").split("\n")
        return "\n".join(line for line in lines if not is_bare_verdict(line)).strip()

    def _of_asking(self, thread: Row) -> Cause:
        number, agents = str(thread["id"]), self.tx.store.roster.by_id
        question = without_middle(self._last_words(thread), EXCERPT)
        asker, in_brief = agents[thread["asked_by"]].name, without_middle(one_line(question), 300)
        way_out = f"answer with {in_backticks(['reply', number, 'TEXT'])}"
        facts = f'{asker} has a question, "{in_brief}"'
        commands = [["reply", number, "YOUR ANSWER"], *self._accept_if_built(thread)]
        details = {"question": question, "answer_as": agents[thread["created_by"]].name}
        return Cause("asking", facts, way_out, f"thread {number}", commands, details)

    def _of_parked(self, thread: Row) -> Cause:
        number, words = str(thread["id"]), self._last_words(thread)
        failure = f'"{headline(words)}"' if words else "it was given back with no reason"
        retry, cancel = ["update", number, "--reopen"], ["close", number, "--cancel"]
        way_out = f"fix that and {in_backticks(retry)}, or {in_backticks(cancel)}"
        facts = f"It was parked after {failure}"
        commands = [retry, *self._accept_if_built(thread), cancel]
        author = self.tx.store.roster.by_id[thread["created_by"]]
        details = {"failure": f"{without_backticks(facts)}.", "answer_as": author.name}
        return Cause("parked", facts, way_out, f"thread {number}", commands, details)

    def _accept_if_built(self, thread: Row) -> list[list[str]]:
        sql = "SELECT 1 FROM steps WHERE thread_id = :id AND files IS NOT NULL LIMIT 1"
        has_work = thread["commit_id"] or self.tx.value(sql, id=thread["id"])
        return [["accept", str(thread["id"])]] if has_work else []

    def _of_blocked(self, thread: Row) -> Cause:
        if root := self._root_of(thread):
            return Cause("stuck", *self._why_stuck(thread, root))
        if thread["role_key"] and not self.takers(thread["role_key"], thread["plan"]):
            nobody = f"no live agent has the role {thread['wants_role']}"
            return Cause("blocked", f"{self._waits(thread)}, and {nobody}", "start one")
        return Cause("blocked", f"{self._waits(thread)}, and will be ready when that is done")

    def _waits(self, thread: Row) -> str:
        blockers = self.blockers(thread["id"])
        return (
            f"It waits for {noun_for(thread)}{'s' if len(blockers) > 1 else ''} {listed(blockers)}"
        )

    def _why_stuck(self, thread: Row, root: Row) -> tuple[str, str]:
        """The facts, and the way out."""
        fate, way_out = HOLD_UPS[self._hold_up(root)]
        because = f'because {noun_for(root)} {root["id"]}, "{gist(root["title"], 60)}", {fate}'
        return (
            f"{self._waits(thread)}, and is stuck {because}",
            f"{way_out}, or change the blockers",
        )

    def _hold_up(self, blocker: Row) -> str:
        """Which of HOLD_UPS an unfinished blocker is, or "" if it will move by itself."""
        if blocker["state"] in HOLD_UPS:
            return str(blocker["state"])
        cause = self.cause(blocker)
        return cause.reason if cause and cause.subject and cause.reason in HOLD_UPS else ""

    def _root_of(self, thread: Row) -> Row | None:
        """Up the chains of its blockers, the first that needs a person. Each is seen only once."""
        pending = [thread["id"]]
        while pending:
            thread_id = pending.pop()
            if thread_id in self._roots:
                continue
            waiting = self.thread(thread_id)
            if waiting["state"] != "blocked":
                self._roots[thread_id] = waiting if self._hold_up(waiting) else None
            elif unseen := [each for each in self.blockers(thread_id) if each not in self._roots]:
                pending += [thread_id, *unseen]
            else:
                roots = filter(None, map(self._roots.get, self.blockers(thread_id)))
                self._roots[thread_id] = next(roots, None)
        return self._roots[thread["id"]]

    def _of_unwanted(self, thread: Row) -> Cause | None:
        """The cause for ready work that no live agent will take."""
        if self.is_out_of_budget(thread["plan"]):
            facts, way_out = "The run stopped at its budget", "run its plan again to go on"
            return Cause("budget", facts, way_out, f"plan {thread['plan']}")
        role, takers = thread["wants_role"], self.takers(thread["role_key"], thread["plan"])
        if not takers:
            nobody = "No agent is live" if role == ANY else f"No live agent has the role {role}"
            start = "run its plan, start a worker," if thread["plan"] else "start a worker,"
            if is_in_managed_plan(self.tx, thread):
                start = "run its plan,"
            way_out = f"{start} or give the task another role"
            return Cause("no_agent", nobody, way_out, f"role {thread['role_key']}")
        sql = "SELECT agent_id FROM declines WHERE thread_id = :id AND until > :now"
        decliners = self.tx.column(sql, id=thread["id"], now=self.tx.now)
        if any(agent.id not in decliners for agent in takers):
            return None
        reopen = ["update", str(thread["id"]), "--reopen"]
        way_out = f"read why, and {in_backticks(reopen)} to offer it again"
        facts = f"Every live agent for {role} has declined it"
        return Cause("declined", facts, way_out, f"thread {thread['id']}", [reopen])

    def _of_paths(self, thread: Row) -> Cause | None:
        taken = obstacles(self.tx, json.loads(thread["paths"]), None, thread["id"])
        if not taken:
            return None
        held = reservation_line(describe_conflict(taken[0]), noun_for(thread))
        for_now = Cause("paths", held, "this can start once that is freed")
        return next(filter(None, map(self.of_reservation, taken)), for_now)

    def _of_resting(self, thread: Row) -> Cause | None:
        """Work waits for a rest if it names that agent, or if no worker is taking its role."""
        role_key, plan = thread["role_key"], thread["plan"]
        rests = [rest for rest in current_rests(self.tx) if rest.plan in (None, plan)]
        named = [rest for rest in rests if fold(rest.agent) == role_key]
        awaited = named or [rest for rest in rests if rest.until]
        takers = self.takers(role_key, plan)
        if not awaited or (not named and any(self.is_at_work(a, role_key) for a in takers)):
            return None
        rest = min(awaited, key=lambda rest: rest.until or MAX_INT)
        if not rest.until:
            return Cause("resting", f'{rest.agent} is out of the run, after "{rest.why}"')
        rests_for = f"{rest.agent} rests for {duration(rest.until - self.tx.now)}"
        return Cause("resting", f'{rests_for}, after "{rest.why}"', "this then goes on by itself")


def explain_thread(tx: Tx, thread: Row, cause: Cause | None) -> Json:
    """A thread with its revision and, if it is not moving, why."""
    explained = describe_thread(tx, thread)
    explained["revision"] = revision_of(tx, thread["id"])
    if cause:
        explained.update(reason=cause.reason, why=cause.why)
    return explained


# ==================================================================================================
# Operations: reading threads, and replying
# ==================================================================================================

TEXT_ROOM = 30_000  # characters of messages in one text for a model to read


def like_pattern(text: str) -> str:
    """The pattern for LIKE that finds `text` anywhere."""
    escaped = text.replace("\\", "\\\\").replace("%", "\\%").replace("_", "\\_")
    return f"%{escaped}%"


def word_pattern(word: str) -> Json:
    """How a word of a search finds a thread. #7 is thread 7, or #7 in a title, but never #70."""
    digits = word.removeprefix("#")
    number = int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 19 else None
    if number and word != digits:
        return {"id": number, "glob": f"*{word}[^0-9]*"}
    return {"id": number, "like": like_pattern(search_key(word))}


# Only a title that is not ASCII calls into Python, and so takes the GIL.
IS_ASCII = "length(title) = length(CAST(title AS BLOB))"
HAS_TITLE = f"iif({IS_ASCII}, title, fold(title)) LIKE :title ESCAPE '\\'"
HAS_WORDS = f"""NOT EXISTS (SELECT 1 FROM json_each(:words) WHERE (
    threads.id = json_extract(value, '$.id') OR title || ' ' GLOB json_extract(value, '$.glob')
    OR iif({IS_ASCII}, title, search_key(title)) LIKE json_extract(value, '$.like') ESCAPE '\\'
    ) IS NOT true)"""


class Filters(NamedTuple):
    """The filters of GET /threads, as far as they shape its query."""

    status: str
    claimed: bool | None
    blocked: bool | None
    states: tuple[str, ...]
    roles: tuple[str, ...]  # as SQL
    by_plan: bool
    by_title: bool
    by_words: bool

    def condition_for(self, state: str, is_claimed: bool) -> str | None:
        """SQL for the wanted threads that are in this state, or None if there can be none."""
        is_closed = state in RESOLUTIONS
        if not is_closed and is_claimed != (state == "held"):  # A closed one may be either.
            return None
        if self.claimed not in (None, is_claimed) or state not in (self.states or STATES):
            return None
        if self.status == ("open" if is_closed else "closed") or (self.roles and state == "open"):
            return None
        condition = f"state = '{state}' AND (claimed_by IS NOT NULL) = {is_claimed:d}"
        if self.blocked is None:
            return condition
        if state in ("held", "asking", "parked"):  # These may have unfinished blockers, or not.
            return f"{condition} AND blocked = {self.blocked:d}"
        return condition if self.blocked == (state == "blocked") else None

    def ranges(self) -> list[str]:
        """Ranges of an index, each in the order of ids, that together hold what is wanted."""
        narrows = self.states or self.roles or self.by_plan or self.status != "all"
        if not narrows and self.claimed is None and self.blocked is None:
            return ["WHERE true"]
        pairs = itertools.product(STATES, (False, True))
        kinds = list(filter(None, itertools.starmap(self.condition_for, pairs)))
        roles = [f"role_key = {role}" for role in self.roles] or ["true"]
        if not kinds:
            return ["WHERE false"]
        if self.by_plan:
            matches = f"({' OR '.join(kinds)}) AND ({' OR '.join(roles)})"
            return [f"INDEXED BY threads_by_plan WHERE plan = :plan AND {matches}"]
        index = "threads_by_role_and_state" if self.roles else "threads_by_state"
        return [f"INDEXED BY {index} WHERE {kind} AND {role}" for kind in kinds for role in roles]


@lru_cache(256)
def listing_sql(filters: Filters) -> str:
    """The query behind GET /threads, which merges its ranges newest first."""
    conditions = ["id < :before"]
    if filters.by_title:
        conditions.append(HAS_TITLE)
    if filters.by_words:
        conditions.append(HAS_WORDS)
    rest = " AND ".join(conditions)
    selects = [f"SELECT id FROM threads {each} AND {rest}" for each in filters.ranges()]
    row = "SELECT listing FROM threads WHERE id = page.id"
    return f"""SELECT CAST(group_concat(({row})) AS BLOB) AS rows
        FROM ({" UNION ALL ".join(selects)} ORDER BY id DESC LIMIT :limit) AS page"""


def thread_line(thread: Json, *more: str) -> str:
    """A thread on one line, such as `thread 4 [held by bob; for builder] Add CSV`."""
    state, holder = thread["state"], thread["claimed_by_name"]
    if holder:
        state = f"held by {holder}" if state == "held" else f"{state} ({holder})"
    facts = ["open" if state == "ready" else state]
    if thread["wants_role"]:
        facts.append(f"for {thread['wants_role']}")
    if thread["priority"] != DEFAULT_PRIORITY:
        facts.append(f"priority {thread['priority']}")
    facts.extend(more)
    return f"thread {thread['id']} [{'; '.join(facts)}] {one_line(thread['title'])}"


def dated_thread_line(thread: Json) -> str:
    if not thread["last_activity"]:
        return thread_line(thread)
    return thread_line(thread, ago(thread["last_activity"]))


@Operation(
    "GET /threads",
    "threads:[Listing]",
    Command("list", Group.POST, lines_of("threads", dated_thread_line, cursor="id"), tool=True),
    title=LINE.about("part of the title"),
    words=LINE.for_programs("words of the title in any order, or #ID"),
)
def list_threads(
    tx: Tx,
    status: str | None = None,
    claimed: bool | None = None,
    blocked: bool | None = None,
    role: str | None = None,
    title: str | None = None,
    before: int = MAX_INT,
    limit: int = USUAL_LIMIT,
    state: Sequence[str] = (),
    plan: str | None = None,
    words: str = "",
) -> bytes:
    """List threads, newest first."""
    values: Json = {"before": before, "limit": limit, "plan": plan, "role": role and fold(role)}
    roles: tuple[str, ...] = ()
    if role:
        roles = (":role",) if values["role"] == ANY else (":role", f"'{ANY}'")
    if title:
        values["title"] = like_pattern(fold(title))
    if words:
        values["words"] = to_json([word_pattern(word) for word in words.split()])
    if claimed is False and not state:  # What can I pick up?
        blocked = bool(blocked)
        state = () if status else ("ready", "blocked", "parked", "open")
    filters = Filters(
        status or "all", claimed, blocked, tuple(state), roles, bool(plan), bool(title), bool(words)
    )
    with tx.store.scanning if title or words else tx.store.listing:
        (page,) = tx.store.query(listing_sql(filters), **values)
    return b'{"threads":[%b]}' % (page["rows"] or b"")


def author_of(message: Json) -> str:
    return str(message["author"] or f"notice ({message.get('kind', 'server')})")


def message_text(message: Json, most: int = MAX_INT, dated: bool = False) -> str:
    head = f"--- message {message['id']} from {author_of(message)}"
    if message["link_thread_id"]:
        head += f", see thread {message['link_thread_id']}"
    if dated:
        head += f", {ago(message['created_at'])}"
    body = str(message["body"])
    if len(body) > most:
        whole = f"get {message['thread_id']} --after {message['id'] - 1} --limit 1"
        body = f"{body[:most]}\n[cut: `{whole}` has it all]"
    return f"{head}\n{body}"


def thread_text(result: Json, whole: Sequence[Json], dated: bool = False) -> str:
    """A thread for a model to read: the messages in `whole`, and a share of each other one."""
    thread, messages = result["thread"], result["messages"]
    lines = [thread_line(thread)]
    if result.get("resumed"):
        lines.append("resumed: you already held it")
    if thread["paths"]:
        lines.append(f"paths: {listed(thread['paths'], 50)}")
    if thread["blocked_by"]:
        lines.append(f"blockers: {listed(thread['blocked_by'], 50)}")
    if thread["state"] == "done" and "commit" in thread:
        lines.append(f"landed as {thread['commit']}")
    if "activity" in thread:
        lines.append(f"now: {thread['activity']}")
    if "why" in thread:
        lines.append(f"why: {thread['why']}")
    if result["has_more"]:
        shown = f"{len(messages)} of {thread['message_count']} messages shown"
        lines.append(f"{shown}; `get {thread['id']}` pages with --before or --after")
    blockers = result.get("blockers", [])[:50]
    lengths = [len(blocker["result"] or "") for blocker in blockers]
    lengths += [len(message["body"]) for message in messages if message not in whole]
    most = fair_share(lengths, TEXT_ROOM)
    for blocker in blockers:
        outcome = blocker["result"] or ""
        if len(outcome) > most:
            outcome = f"{outcome[:most]}\n[cut: `get {blocker['id']}` has it all]"
        heading = f"--- result of thread {blocker['id']}: {one_line(blocker['title'])}"
        lines.append(f"{heading}\n{outcome}")
    for message in messages:
        text = message_text(message, MAX_INT if message in whole else most, dated)
        lines.append(text.removesuffix("\n"))
    return "\n".join(lines)


def page_text(result: Json) -> str:
    alone = result["messages"] if len(result["messages"]) == 1 else []
    return thread_text(result, whole=alone, dated=True)


@Operation(
    "GET /threads/{thread_id}",
    "thread:Thread messages:[Message] has_more",
    Command("get", Group.POST, page_text, tool=True),
)
def get_thread(
    tx: Tx,
    thread_id: int,
    before: int = MAX_INT,
    after: int | None = None,
    limit: int = USUAL_LIMIT,
) -> Json:
    """Read a thread: its newest messages, or those `after` one."""
    thread = find_thread(tx, thread_id)
    rows = tx.run(
        f"""{MESSAGES} WHERE thread_id = :thread AND m.id > :after AND m.id < :before
        ORDER BY m.id {"DESC" if after is None else "ASC"} LIMIT :limit + 1""",
        thread=thread_id,
        after=after or 0,
        before=before,
        limit=limit,
    )
    messages = describe_messages(tx, rows)
    return {
        "thread": explain_thread(tx, thread, Diagnosis(tx).cause(thread)),
        "messages": sorted(messages[:limit], key=lambda message: message["id"]),
        "has_more": len(messages) > limit,
    }


@Operation(
    "GET /read", "Message", Command("read", Group.TALK, message_text), refuses=[Err.UNKNOWN_MESSAGE]
)
def read_message(tx: Tx, thread_id: int, message_id: int) -> Json:
    """Read one message whole."""
    find_thread(tx, thread_id)
    sql = f"{MESSAGES} WHERE m.id = :message AND thread_id = :thread"
    message = tx.row(sql, message=message_id, thread=thread_id)
    if not message:
        raise Err.UNKNOWN_MESSAGE()
    return describe_message(message)


@Operation(
    "POST /threads/{thread_id}/reply",
    "message_id notified answered?:boolean",
    Command("reply", Group.STEER, tool=True),
    refuses=[Err.NOT_CLAIMANT, Err.THREAD_CLOSED],
    keyed=True,
)
def reply(
    tx: Tx,
    thread_id: int,
    body: str,
    to: Sequence[str] = (),
    link_thread_id: int | None = None,
    failed: bool = False,
    summary: str | None = None,
) -> Json:
    """Add a message to a thread, or answer its question. Its subscribers are notified."""
    thread = find_thread(tx, thread_id)
    if link_thread_id is not None:
        find_thread(tx, link_thread_id)
    if failed:
        count_failed_round(tx, thread)
    posted = post(tx, thread_id, body, to, link_thread_id, summary=summary)
    tx.audit("reply", thread_id, message_id=posted["message_id"])
    if take_as_answer(tx, thread):
        mark_purpose(tx, posted["message_id"], "answer")
        posted["answered"] = True
    if thread["accepted"] and holder_of(thread) != tx.me.id:  # A builder must hear this first.
        change_thread(tx, thread_id, accepted=False)
    return posted


@Operation("POST /subscribe", command=Command("subscribe", Group.TALK))
def subscribe(tx: Tx, thread_id: int) -> Json:
    """Be notified of a thread's messages."""
    find_thread(tx, thread_id)
    if add_subscriber(tx, thread_id, tx.me.id):
        tx.audit("subscribe", thread_id)
    return ok()


@Operation("POST /unsubscribe", command=Command("unsubscribe", Group.TALK))
def unsubscribe(tx: Tx, thread_id: int) -> Json:
    """Stop being notified of a thread's messages."""
    find_thread(tx, thread_id)
    sql = "DELETE FROM subscriptions WHERE thread_id = :thread AND agent_id = :me"
    if tx.run(sql, thread=thread_id, me=tx.me.id).rowcount:
        tx.audit("unsubscribe", thread_id)
    return ok()


# ==================================================================================================
# Operations: work
# ==================================================================================================


def role_columns(tx: Tx, wants_role: str | None) -> Json:
    role = known_role(tx, wants_role)
    return {"wants_role": role, "role_key": role and name_key(role)}


def is_unmanned(tx: Tx, role: str) -> bool:
    """Whether no agent has this role."""
    manned = {agent.role_key for agent in tx.store.roster if not agent.revoked}
    return fold(role) not in (ANY, *manned)


def role_hint(tx: Tx, role: str | None) -> Json:
    """A warning for the reply, when work wants a role that no agent has."""
    if not role or not is_unmanned(tx, role):
        return {}
    guess = did_you_mean(role, {agent.role for agent in tx.store.roster if agent.role})
    hint = f"No agent has the role {role} yet, so this work will wait. {guess}"
    return {"hint": without_backticks(hint).strip()}


def expiry(tx: Tx, expires_at: int | None, ttl_seconds: int | None) -> int | None:
    """When a thread is to expire, from either field that can say so."""
    if ttl_seconds is not None:
        if expires_at is not None:
            raise Err.INVALID("Give expires_at or ttl_seconds, not both.", field="ttl_seconds")
        return tx.now + ttl_seconds * 1000
    if expires_at is not None and expires_at <= tx.now:
        slip = "That looks like seconds; expires_at is epoch milliseconds. "
        now = f"It is now {tx.now} ({iso_time(tx.now)}). {Err.PAST_EXPIRY.hint}"
        raise Err.PAST_EXPIRY((slip if 0 < expires_at < 10**11 else "") + now)
    return expires_at


def require_participant(tx: Tx, thread_id: int) -> None:
    sql = "SELECT 1 FROM subscriptions WHERE thread_id = :thread AND agent_id = :me"
    if not tx.value(sql, thread=thread_id, me=tx.me.id):
        raise Err.NOT_PARTICIPANT()


def refuse_if_managed(tx: Tx, thread: Row, managed: bool) -> None:
    """Refuse the agent that shares a worker's name: only the worker ends its managed claim."""
    is_mine = tx.me.id in (holder_of(thread), thread["lapsed_holder"])
    if thread["managed"] and is_mine and not managed:
        raise Err.MANAGED_CLAIM()


def require_repository(tx: Tx, repository: str | None) -> None:
    """Refuse any repository but the first that the server was told of."""
    if not repository:
        return
    known = tx.value("SELECT value FROM facts WHERE name = 'repository'")
    if not known:
        tx.will_write()
        tx.insert("facts", name="repository", value=repository)
    elif known != repository:
        ours = f"This server serves the repository whose first commit is {known[:12]}."
        raise Err.ANOTHER_REPOSITORY(f"{ours} {Err.ANOTHER_REPOSITORY.hint}")


def require_plan(tx: Tx, plan: str) -> None:
    if not tx.value("SELECT 1 FROM plans WHERE name = :plan", plan=plan):
        raise Err.INVALID("No plan has that name: POST /plans first.", field="plan")


def add_thread(tx: Tx, **columns: object) -> int:
    thread_id = tx.insert(
        "threads", created_by=tx.me.id, created_at=tx.now, changed_at=tx.now, **columns
    )
    tx.announce("thread_created", thread_id=thread_id)
    return thread_id


@Operation(
    "POST /threads",
    "thread_id message_id notified hint?",
    Command("create", Group.POST, tool=True),
    keyed=True,
    body=FIELDS["body"]._replace(parse=parse_first_message, takes_empty=True),
    plan=FIELDS["plan"].for_programs("count it with this plan's work, though not in its file"),
    merges=COMMIT.for_programs("it is the task of merging this commit into the plan's branch"),
    carries=COMMIT.for_programs("it is the task of carrying this commit over to a fresh branch"),
    mends=LABEL.for_programs("it is the task of mending what this word names"),
)
def create_thread(
    tx: Tx,
    title: str,
    body: str,
    wants_role: str | None = None,
    priority: int = DEFAULT_PRIORITY,
    blocked_by: Sequence[int] = (),
    paths: Sequence[str] = (),
    to: Sequence[str] = (),
    expires_at: int | None = None,
    ttl_seconds: int | None = None,
    plan: str | None = None,
    merges: str | None = None,
    carries: str | None = None,
    mends: str | None = None,
    summary: str | None = None,
) -> Json:
    """Start a thread. With wants_role it is work, which `next` hands to one agent."""
    if plan:
        require_plan(tx, plan)
    role = role_columns(tx, wants_role)
    thread_id = add_thread(
        tx,
        title=title,
        priority=priority,
        expires_at=expiry(tx, expires_at, ttl_seconds),
        paths=to_json(list(paths)),
        plan=plan,
        merges=merges,
        carries=carries,
        mends=mends,
        **role,
    )
    if thread_id in blocked_by:
        raise refuse_unknown_thread(thread_id)
    posted = post(tx, thread_id, body, to, summary=summary)
    if blocked_by:
        check_blockers(tx, thread_id, blocked_by)
        set_blockers(tx, thread_id, blocked_by)
        settle(tx, [thread_id])
    elif wants_role:
        tx.effects.append(offer_work)
    tx.audit("create_thread", thread_id, message_id=posted["message_id"])
    return {"thread_id": thread_id, **posted, **role_hint(tx, role["wants_role"])}


def fields_for_worker(tx: Tx, thread: Row) -> Json:
    """What a strict worker must know of a thread, to mark its commit and choose what to do."""
    fields: Json = {"stamp": stamp_of(tx, thread)}
    sql = "SELECT fingerprint FROM plan_tasks WHERE thread_id = :id"
    fingerprint = tx.value(sql, id=thread["id"])
    if fingerprint and not thread["reopenings"]:  # Else it would find the earlier commit, and stop.
        fields["fingerprint"] = fingerprint
    if thread["redo_id"]:
        why = tx.value("SELECT body FROM messages WHERE id = :id", id=thread["redo_id"])
        fields["redo"] = {"commit": thread["redo_commit"], "why": why}
    if thread["accepted"]:
        fields["accepted"] = True
    return {**fields, **errand_of(thread)}


def describe_task(tx: Tx, thread: Row, strict: bool, latest: int = 5) -> Json:
    """What an agent needs to start on a thread, with its first and latest messages."""
    rows = tx.run(
        f"""{MESSAGES} WHERE m.id IN (
            SELECT min(id) FROM messages WHERE thread_id = :id UNION ALL
            SELECT text_id FROM plan_tasks WHERE thread_id = :id UNION ALL
            SELECT * FROM (
                SELECT id FROM messages WHERE thread_id = :id ORDER BY id DESC LIMIT :latest))
        ORDER BY m.id""",
        id=thread["id"],
        latest=latest,
    )
    messages = describe_messages(tx, rows)
    blockers = tx.rows(
        f"""SELECT t.id, title, commit_id, (
            SELECT substr(body, 1, {EXCERPT}) FROM messages m
            WHERE m.thread_id = t.id AND kind = 'message' AND NOT opens
                AND m.id > ifnull((SELECT text_id FROM plan_tasks WHERE thread_id = t.id), 0)
            ORDER BY m.id DESC LIMIT 1) AS result
        FROM dependencies d JOIN threads t ON t.id = blocker_id WHERE d.thread_id = :id""",
        id=thread["id"],
    )
    task: Json = {
        "thread": describe_thread(tx, thread),
        "messages": messages,
        "has_more": thread["message_count"] > len(messages),
        "blockers": [{name: row[name] for name in ("id", "title", "result")} for row in blockers],
    }
    if strict:
        task["builds_on"] = [row["commit_id"] for row in blockers if row["commit_id"]]
        task.update(fields_for_worker(tx, thread))
    return task


def describe_claim(tx: Tx, thread_id: int, resumed: bool) -> Json:
    thread = find_thread(tx, thread_id)
    return {**describe_task(tx, thread, strict=thread["managed"]), "resumed": resumed}


def count_open_work(tx: Tx, plan: str | None) -> Json:
    if plan:
        sql = """SELECT count(*) AS open, ifnull(sum(stuck), 0) AS stuck FROM threads
            INDEXED BY threads_undone_in_plan WHERE plan = :plan AND resolution IS NULL
                AND role_key IS NOT NULL AND resolution IS NOT 'done'"""
    else:
        sql = "SELECT open, stuck FROM totals"
    (counts,) = tx.rows(sql, plan=plan)
    return dict(counts)


def unread_count(tx: Tx) -> int:
    """Count the caller's notifications as this transaction sees them, ahead of the roster."""
    return int(tx.value("SELECT unread FROM agents WHERE id = :me", me=tx.me.id))


def managed_work_hint(tx: Tx, seeker: Seeker) -> Json:
    """A hint for a plain /next that got nothing, if it passed over a task of a recent run."""
    plan = tx.value(
        """SELECT name FROM (SELECT * FROM plans ORDER BY rowid DESC LIMIT 20)
        WHERE managed AND name = ifnull(:plan, name) AND EXISTS (
            SELECT 1 FROM threads INDEXED BY threads_plan_queue WHERE state = 'ready'
            AND plan = name AND role_key IN (SELECT value FROM json_each(:roles)))""",
        plan=seeker.plan,
        roles=to_json(list(seeker.takes)),
    )
    if not plan:
        return {}
    plan = without_backticks(plan)
    return {"hint": f"The tasks of {plan} are for `lattice run` alone, which lands their code."}


def next_text(result: Json) -> str:
    if result["thread"]:
        return thread_text(result, whole=result["messages"][:1])
    outlook = "more may come" if result["open"] > result["stuck"] else "none will come by itself"
    return f"no work ready ({result['open']} open, {result['stuck']} stuck); {outlook}"


@Operation(
    "POST /next",
    "thread:Thread|null messages?:[Message] has_more? blockers?:[Blocker] resumed? open? stuck? "
    "stamp? builds_on?:[string] fingerprint?:string redo?:Redo accepted?:boolean merges? "
    "carries? mends? hint?",
    Command("next", Group.DO, next_text, tool=True),
    runs=Runs.READ,
    refuses=[Err.UNKNOWN_ROLE],
    role=LABEL.about("by default, your own"),
    work_only=BOOLEAN.for_programs("resume nothing but work for the role"),
    holding=list_of(ID).for_programs("threads that you know you hold: these are not resumed"),
    roles=list_of(LABEL).for_programs("more roles that you serve, in the catalog or not"),
    skip_roles=list_of(LABEL).for_programs("roles of yours for which you take nothing this time"),
)
def next_work(
    tx: Tx,
    role: str | None = None,
    wait: float = 0,
    lease_seconds: int | None = None,
    another: bool = False,
    plan: str | None = None,
    repository: str | None = None,
    managed: bool = False,
    work_only: bool = False,
    holding: Sequence[int] = (),
    roles: Sequence[str] = (),
    skip_roles: Sequence[str] = (),
) -> Json:
    """Claim the best ready work for your role. If you hold a thread, you get that back."""
    me = tx.me
    serves = frozenset(map(fold, [role or me.role_key or ANY, ANY, *roles]))
    seeker = Seeker(me.id, serves, serves.difference(map(fold, skip_roles)), plan, managed)
    if tx.call.bell:  # Listen first and look second, so that nothing falls between.
        tx.store.seekers[tx.call.bell] = seeker
    known_role(tx, role)
    require_repository(tx, repository)
    me.last_next = seeker
    newest = tx.value("SELECT max(id) FROM notifications WHERE agent_id = :me", me=me.id) or 0
    has_news = newest > me.told and not managed  # A program reads no inbox.
    if has_news:
        tx.effects.append(lambda store: setattr(me, "told", newest))

    resumable = [] if another else threads_held_by(tx, me.id)
    for held in resumable:
        fits = not work_only or held["role_key"] in serves
        if fits and plan in (None, held["plan"]) and held["id"] not in holding:
            resume_claim(tx, held, lease_seconds, managed)
            return describe_claim(tx, held["id"], resumed=True)
    if offer := best_offer(tx, seeker, [me.id]):
        tx.will_write()
        begin_claim(tx, find_thread(tx, offer.thread_id), usual_lease(tx, lease_seconds), managed)
        return describe_claim(tx, offer.thread_id, resumed=False)
    empty = {"thread": None, **count_open_work(tx, plan)}
    if not managed:
        empty.update(managed_work_hint(tx, seeker))
    return {**empty, "unread": unread_count(tx)} if has_news else Nothing(empty)


@Operation(
    "POST /threads/{thread_id}/claim",
    "ok resumed?",
    Command("claim", Group.DO),
    refuses=[
        Err.MANAGED_PLAN,
        Err.ALREADY_CLAIMED,
        Err.THREAD_CLOSED,
        Err.THREAD_BLOCKED,
        Err.PATH_RESERVED,
    ],
)
def claim(tx: Tx, thread_id: int, lease_seconds: int | None = None) -> Json:
    """Take one particular thread. Exactly one caller wins."""
    thread = find_thread(tx, thread_id)
    require_open(thread)
    if holder_of(thread) == tx.me.id:
        resume_claim(tx, thread, lease_seconds)
        return ok(resumed=True)
    if holder_of(thread):
        holder = {name: thread[name] for name in ("claimed_by", "claimed_by_name")}
        hint = f"{thread['claimed_by_name']} holds it. {Err.ALREADY_CLAIMED.hint}"
        raise Err.ALREADY_CLAIMED(hint, **holder)
    if is_in_managed_plan(tx, thread):
        raise Err.MANAGED_PLAN()
    if thread["blocked"]:
        unfinished = unfinished_blockers(tx, thread_id)
        hint = f"It waits on thread {unfinished[0]}. POST /next for work that is ready."
        raise Err.THREAD_BLOCKED(hint, blocked_by=unfinished)
    begin_claim(tx, thread, lease_seconds)
    return ok()


@Operation(
    "POST /threads/{thread_id}/done",
    "ok message_id unblocked",
    Command("done", Group.DO, tool=True),
    refuses=[Err.NOT_CLAIMANT, Err.MANAGED_CLAIM, Err.MANAGED_PLAN, Err.THREAD_CLOSED],
    keyed=True,
)
def done(
    tx: Tx, thread_id: int, body: str = "Done.", commit: str | None = None, managed: bool = False
) -> Json:
    """Finish the thread that you hold: post the result and close it."""
    thread = find_thread(tx, thread_id)
    refuse_if_managed(tx, thread, managed)
    if not (managed or thread["resolution"]) and is_in_managed_plan(tx, thread):
        raise Err.MANAGED_PLAN()
    if thread["lapsed_holder"] == tx.me.id:
        change_thread(tx, thread_id, claimed_by=tx.me.id, claimed_by_name=tx.me.name)
    else:
        require_holder(tx, thread)
    commit = commit or thread["redo_commit"]  # A redo may find that nothing has to change.
    if commit != thread["commit_id"]:
        change_thread(tx, thread_id, commit_id=commit)
    message_id = post(tx, thread_id, body)["message_id"]
    tx.audit("done_thread", thread_id, message_id=message_id)
    return ok(message_id=message_id, unblocked=resolve(tx, thread, "done"))


@Operation(
    "POST /threads/{thread_id}/ask",
    "message_id notified",
    Command("ask", Group.DO, tool=True),
    refuses=[Err.NOT_CLAIMANT, Err.MANAGED_CLAIM, Err.THREAD_CLOSED],
    keyed=True,
)
def ask(
    tx: Tx,
    thread_id: int,
    body: str,
    to: Sequence[str] = (),
    managed: bool = False,
    summary: str | None = None,
) -> Json:
    """Ask a question, and let go of your thread. It is offered again once someone replies."""
    thread = find_thread(tx, thread_id)
    require_holder(tx, thread)
    refuse_if_managed(tx, thread, managed)
    author = tx.store.roster.by_id.get(thread["created_by"])
    posted = post(tx, thread_id, body, to, also=author, summary=summary)
    tx.audit("ask_thread", thread_id, message_id=posted["message_id"])
    end_claim(tx, thread, asked_by=tx.me.id, cause_id=posted["message_id"], accepted=False)
    tx.announce("thread_asked", thread_id=thread_id)
    return posted


@Operation(
    "POST /threads/{thread_id}/unclaim",
    "ok message_id? hint?",
    Command("unclaim", Group.DO, tool=True),
    refuses=[Err.NOT_CLAIMANT, Err.MANAGED_CLAIM, Err.THREAD_CLOSED],
    keyed=True,
    wait_for=list_of(PATH).for_programs("add these to its paths, and wait until all are free"),
)
def unclaim(
    tx: Tx,
    thread_id: int,
    body: str = "",
    wants_role: str | None = None,
    decline: bool = True,
    park: bool = False,
    keep_paths: bool = False,
    failed: bool = False,
    commit: str | None = None,
    managed: bool = False,
    wait_for: Sequence[str] = (),
    summary: str | None = None,
) -> Json:
    """Give a thread back, or with wants_role hand it on for review or rework."""
    thread = find_thread(tx, thread_id)
    require_holder(tx, thread)
    refuse_if_managed(tx, thread, managed)
    for name, given in (("keep_paths", keep_paths), ("commit", commit)):
        if given and not wants_role:
            raise Err.INVALID(f"{name} is for a hand-off: give wants_role too.", field=name)
    if park and not (wants_role or thread["role_key"]):
        raise Err.INVALID("Only work can be parked: give wants_role too.", field="park")
    note = {"message_id": post(tx, thread_id, body, summary=summary)["message_id"]} if body else {}
    if failed:
        count_failed_round(tx, thread)
    tx.audit("unclaim_thread", thread_id, wants_role=wants_role)
    if wants_role:
        reset_attempts(tx, thread_id, commit_id=commit, **role_columns(tx, wants_role))
        if mark_paths_kept(tx, thread_id, keep_paths) != keep_paths:
            note["hint"] = "Its paths were not kept, as you hold one for something else too."
    if wait_for:
        paths = list(dict.fromkeys([*json.loads(thread["paths"]), *wait_for]))
        change_paths(tx, thread, paths if len(paths) <= MAX_LIST else ["."])
        mark_paths_kept(tx, thread_id, keep=False)
    if park:
        end_claim(tx, thread, strikes=STRIKES_TO_PARK)
        post_parked_notice(tx, thread_id, f"by {tx.me.name}")
    elif wait_for:
        end_claim(tx, thread)
        note_wait_for_paths(tx, thread_id)
    elif decline and not wants_role:
        tx.replace("declines", thread_id=thread_id, agent_id=tx.me.id, until=tx.now + DECLINE_LASTS)
        end_claim_with_a_strike(tx, thread)
    else:
        end_claim(tx, thread)
    return {**ok(**note), **role_hint(tx, wants_role)}


def close_text(result: Json) -> str:
    return f"closed as {result.get('resolution', 'done')}"


@Operation(
    "POST /threads/{thread_id}/close",
    "ok resolution? unblocked? hint?",
    Command("close", Group.STEER, close_text),
    refuses=[Err.NOT_PARTICIPANT, Err.MANAGED_CLAIM, Err.MANAGED_PLAN],
)
def close_thread(tx: Tx, thread_id: int, cancel: bool | None = None, managed: bool = False) -> Json:
    """Close a thread: as done if it is yours to finish, else as cancelled."""
    thread = find_thread(tx, thread_id)
    require_participant(tx, thread_id)
    refuse_if_managed(tx, thread, managed)
    resolution, result = thread["resolution"], ok()
    if not resolution:
        holder, author = holder_of(thread), thread["created_by"]
        finisher = holder or author
        if cancel is None or tx.me.id not in (holder, author):
            cancel = tx.me.id != finisher
        if not cancel and tx.me.id != author and is_in_managed_plan(tx, thread):
            raise Err.MANAGED_PLAN()
        resolution = "cancelled" if cancel else "done"
        tx.audit("close_thread", thread_id, resolution=resolution)
        unblocked = close_as(tx, thread, resolution, tx.me.name)
        if thread["redo_id"]:
            resolution = "done"
            result["hint"] = "Its redo is called off. What it had landed before stays."
        elif unblocked and not holder and thread["role_key"]:
            result["unblocked"] = unblocked
            result["hint"] = (
                f"Nobody held it, yet it counts as done, which unblocked {listed(unblocked)}. To "
                "cancel it instead, update it with reopen=true, and close it with cancel=true."
            )
    elif cancel is not None and cancel == (resolution == "done"):
        result["hint"] = f"That changed nothing: it was {resolution} already. Reopen it first."
    if resolution != "done":
        result["resolution"] = resolution
    return result


def update_text(result: Json) -> str:
    return "not reopened" if result.get("reopened") is False else "ok"


@Operation(
    "POST /threads/{thread_id}/update",
    "ok reopened?:boolean hint?",
    Command("update", Group.STEER, update_text, tool=True),
    refuses=[
        Err.NOT_CLAIMANT,
        Err.NOT_PARTICIPANT,
        Err.MANAGED_CLAIM,
        Err.THREAD_CLOSED,
        Err.PATH_RESERVED,
        Err.DEPENDENCY_CYCLE,
    ],
)
def update_thread(
    tx: Tx,
    thread_id: int,
    priority: int | None = KEEP,
    wants_role: str | None = KEEP,
    blocked_by: list[int] | None = KEEP,
    paths: list[str] | None = KEEP,
    expires_at: int | None = KEEP,
    ttl_seconds: int | None = KEEP,
    reopen: bool = False,
    managed: bool = False,
) -> Json:
    """Change a thread; null clears a field. Naming blockers of your own thread splits it."""
    thread = find_thread(tx, thread_id)
    require_participant(tx, thread_id)
    holder = holder_of(thread)
    if reopen and not holder:
        reopen_thread(tx, thread)
    else:
        require_open(thread)
    if holder and any(value is not KEEP for value in (wants_role, blocked_by, paths)):
        require_holder(tx, thread)
    if wants_role is not KEEP or blocked_by is not KEEP:
        refuse_if_managed(tx, thread, managed)

    columns: Json = {}
    if priority is not KEEP:
        columns["priority"] = DEFAULT_PRIORITY if priority is None else priority
    if wants_role is not KEEP:
        columns.update(role_columns(tx, wants_role))
    if expires_at is not KEEP or ttl_seconds is not KEEP:
        columns["expires_at"] = expiry(tx, unless_kept(expires_at), unless_kept(ttl_seconds))
    change_thread(tx, thread_id, **columns)
    changed = list(columns)
    if paths is not KEEP:
        change_paths(tx, thread, paths or ())
        changed.append("paths")
    splits = False
    if blocked_by is not KEEP:
        splits = replace_blockers(tx, thread_id, blocked_by or ())
        changed.append("blocked_by")
    if reopen and not holder:
        changed.append("reopen")

    if holder and splits:
        end_claim(tx, find_thread(tx, thread_id))
    elif holder and paths is not KEEP:
        old_keys = set(map(path_key, json.loads(thread["paths"])))
        for key in old_keys.difference(map(path_key, paths or ())):
            free_paths(tx, holder, "thread_id = :thread AND key = :key", thread=thread_id, key=key)
        reserve_paths(tx, paths or (), thread_id)
    settle(tx, [thread_id])
    if changed:
        announce_update(tx, thread_id, changed)
    if reopen and holder:
        held = without_backticks(f"It is open already, and {thread['claimed_by_name']} holds it.")
        if changed:
            held += " The rest was changed."
        return ok(reopened=False, hint=f"{held} `lattice take-back {thread_id}` frees it.")
    return ok(**role_hint(tx, columns.get("wants_role")))


def unless_kept(value: T) -> T | None:
    return None if value is KEEP else value


def replace_blockers(tx: Tx, thread_id: int, blockers: Sequence[int]) -> bool:
    """Set a thread's blockers, and say whether that splits it. A new one does, even if done."""
    has_new = not set(blockers) <= set(blockers_of(tx, thread_id))
    check_blockers(tx, thread_id, blockers)
    set_blockers(tx, thread_id, blockers)
    return has_new or bool(unfinished_blockers(tx, thread_id))


def require_person(tx: Tx) -> None:
    """Refuse a strict worker, and the agent that shares its name: it can't judge its own work."""
    was_managed = tx.value("SELECT managed FROM agents WHERE id = :me", me=tx.me.id)
    if was_managed or any(thread["managed"] for thread in threads_held_by(tx, tx.me.id)):
        raise Err.NOT_FOR_WORKERS()


@Operation(
    "POST /threads/{thread_id}/redo",
    "ok message_id",
    Command("redo", Group.STEER, lambda reply: "sent back, to be built again"),
    refuses=[Err.NOT_FOR_WORKERS, Err.WRONG_STATE],
    keyed=True,
    body=FIELDS["body"].about("what is wrong with it"),
)
def redo(tx: Tx, thread_id: int, body: str) -> Json:
    """Send a finished task back to a builder, with your objection."""
    thread = find_thread(tx, thread_id)
    require_person(tx)
    if not thread["role_key"]:
        raise Err.WRONG_STATE(f"Thread {thread_id} is a discussion, not a task.")
    if thread["state"] != "done":
        now = f"Task {thread_id} is {thread['state']}, not done."
        raise Err.WRONG_STATE(now, f"Tell its agent with `lattice reply {thread_id} TEXT`.")
    first_built_as = tx.row(
        """SELECT role AS wants_role, role_key FROM spans
        WHERE thread_id = :id AND state = 'held' AND role_key IS NOT NULL ORDER BY id LIMIT 1""",
        id=thread_id,
    )
    message_id = post(tx, thread_id, body)["message_id"]
    mark_purpose(tx, message_id, "redo")
    objection = {"redo_id": message_id, "redo_commit": thread["commit_id"]}
    reopen_thread(tx, thread, **objection, **dict(first_built_as or {}))
    tx.announce("thread_updated", thread_id=thread_id)
    tx.audit("redo_thread", thread_id, message_id=message_id)
    return ok(message_id=message_id)


@Operation(
    "POST /threads/{thread_id}/accept",
    "ok",
    Command("accept", Group.STEER, lambda reply: "accepted; it lands if it passes the check"),
    refuses=[Err.NOT_FOR_WORKERS, Err.WRONG_STATE],
)
def accept(tx: Tx, thread_id: int) -> Json:
    """Let the work of an asking or parked task land as it is, if it passes the check."""
    thread = find_thread(tx, thread_id)
    require_person(tx)
    if thread["accepted"] and thread["state"] not in ("asking", "parked"):
        return ok()
    if thread["state"] not in ("asking", "parked"):
        raise Err.WRONG_STATE(f"Task {thread_id} is {thread['state']}, not asking or parked.")
    reopen_thread(tx, thread, accepted=True)
    what = f"{tx.me.name} accepted its work as it is. It must still pass the check."
    mark_purpose(tx, post_notice(tx, thread_id, "accepted", what, skip=tx.me), "accept")
    tx.announce("thread_updated", thread_id=thread_id)
    tx.audit("accept_thread", thread_id)
    return ok()


@Operation(
    "POST /threads/{thread_id}/renew",
    "held:boolean state lease_seconds:integer|null",
    runs=Runs.READ,
    activity=GIST.for_programs("what is being done on it now"),
)
def renew(
    tx: Tx, thread_id: int, lease_seconds: int | None = None, activity: str | None = KEEP
) -> Json:
    """Learn whether you still hold a thread. If it lapsed and nobody has claimed it, you do."""
    thread = find_thread(tx, thread_id)
    may_return = thread["lapsed_holder"] == tx.me.id and not thread["blocked"]
    if may_return and not obstacles(tx, json.loads(thread["paths"]), tx.me.id, thread_id):
        tx.will_write()
        begin_claim(tx, thread, usual_lease(tx, lease_seconds), thread["managed"])
        change_thread(tx, thread_id, strikes=max(thread["strikes"] - 1, 0))
        thread = find_thread(tx, thread_id)
    held = holder_of(thread) == tx.me.id
    if held and activity not in (KEEP, tx.me.activities.get(thread_id)):
        tx.me.activities[thread_id] = activity
        tx.announce("thread_activity", thread_id=thread_id)
    return {"held": held, "state": thread["state"], "lease_seconds": thread["lease_seconds"]}


def me_text(result: Json) -> str:
    claims = [thread_line(thread) for thread in result["claims"]] or ["no thread held"]
    paths = map(reservation_line, result["reservations"])
    return "\n".join([agent_line(result["agent"]), *claims, *paths, f"{result['unread']} unread"])


@Operation(
    "GET /me",
    "agent:Agent claims:[Thread] reservations:[Reservation] unread",
    Command("me", Group.DO, me_text, tool=True, tells_unread=True),
    access=Access.AGENT,
)
def about_me(tx: Tx) -> Json:
    """Recover after a crash or a lost context: see what you hold, and what is unread."""
    if tx.me.waits:  # One that was just hung up on may be claiming a thread, so queue behind it.
        tx.will_write()
    reservations = tx.rows(f"{RESERVATIONS} WHERE r.agent_id = :me ORDER BY r.key", me=tx.me.id)
    return {
        "agent": describe_agent(tx, tx.me),
        "claims": [describe_thread(tx, thread) for thread in threads_held_by(tx, tx.me.id)],
        "reservations": [describe_reservation(tx, row) for row in reservations],
        "unread": tx.me.unread,
    }


# ==================================================================================================
# Operations: plans
# ==================================================================================================

CONTEXT_MARK = "\n\n--- Context, from the plan ---\n"  # What follows it is not the task's own text.
NEW_TEXT_MARK = "The plan now gives this task as follows.\n\n"
MAX_CONTEXT = 4000  # characters
TASK_KEY = Field(partial(parse_label, limit=500), {"type": "string"})
TASK_FIELDS = {
    "key": TASK_KEY,
    "title": LINE,
    "body": FIELDS["body"],
    "wants_role": LABEL,
    "priority": integer(0, 4),
    "paths": list_of(PATH),
    "after": list_of(TASK_KEY),
    "done": BOOLEAN,
    "place": TASK_KEY._replace(offered=False),  # in a file: its headings, as in "Back end #1"
    "context": list_of(integer(0))._replace(offered=False),
}
TASK_DEFAULTS: Json = {
    "body": "",
    "wants_role": ANY,
    "priority": DEFAULT_PRIORITY,
    "paths": [],
    "after": [],
    "done": False,
    "place": None,
    "context": [],
}
TASKS_SCHEMA = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": {name: field.schema for name, field in TASK_FIELDS.items() if field.offered},
        "required": ["key", "title"],
    },
}


def parse_tasks(value: Any) -> list[Json]:
    """Check the tasks of a request, and fill in their defaults."""
    given = value if isinstance(value, list) else [value]
    if not (0 < len(given) <= MAX_LIST and all(isinstance(task, dict) for task in given)):
        each = "each with a key and a title"
        raise ValueError(f"must be a list of 1 to {MAX_LIST:,} objects, {each}")
    tasks = []
    for number, task in enumerate(given, 1):
        try:
            if strays := task.keys() & IDENTITY_FIELDS:  # which `check_fields` would let pass
                raise refuse_unknown_field(min(strays), TASK_FIELDS)
            tasks.append({**TASK_DEFAULTS, **check_fields(task, TASK_FIELDS, TASK_DEFAULTS)})
        except ApiError as error:
            error.reply["hint"] = f"In task {number}: {error.reply['hint']}"
            raise
    keys = Counter(task["key"] for task in tasks)
    if repeated := [key for key, count in keys.items() if count > 1]:
        raise ValueError(f"must each have a key of their own, unlike {listed(repeated)}")
    unknown = sorted({key for task in tasks for key in task["after"]} - set(keys))
    if unknown:
        raise ValueError(f"must come after keys of this plan, which lacks {listed(unknown)}")
    return tasks


def parse_contexts(value: Any) -> list[str]:
    return [parse_body(text) for text in (value if isinstance(value, list) else [value])]


def with_context(task: Json, contexts: Sequence[str]) -> Json:
    """The task with the shared texts that it names added to its body. The first is cut first."""
    task, context = dict(task), ""
    for index in reversed(task.pop("context", [])):
        if index >= len(contexts):
            raise Err.INVALID(f"contexts has no item {index}.", field="tasks")
        room = max(MAX_CONTEXT - len(context) - 2, 0)
        context = f"{contexts[index][:room]}\n\n{context}".strip()
    return {**task, "body": task["body"] + context}


def find_cycle(waits_for: Mapping[Any, Iterable[Any]]) -> list[Any]:
    """Some keys that wait for each other in a ring, or none."""
    import graphlib

    try:
        graphlib.TopologicalSorter(waits_for).prepare()
    except graphlib.CycleError as error:
        _, cycle = error.args  # It runs from blocker to waiter, and ends where it began.
        return list(reversed(cycle[1:]))
    return []


def own_text(body: str) -> str:
    """A task's body without its context."""
    text, mark, _ = body.rpartition(CONTEXT_MARK)
    return text if mark else body


def fingerprint_of(plan: str, task: Json) -> str:
    """Name a task of a request in 20 hex digits, by which its commit is known with no server.

    Both halves cover its plan, title and own text. The first adds its key, which changes when an
    equal title is added. The second adds its place, which changes with its headings.
    """
    content = [plan, task["title"], own_text(task.get("body", ""))]
    by_key = digest(to_json([*content, task["key"]]))
    by_place = digest(to_json([*content, task.get("place") or task["key"]]))
    return by_key[:10] + by_place[-10:]


def is_same_task(fingerprint: str, other: str) -> bool:
    """Whether two fingerprints name one task: either half is enough."""
    return fingerprint[:10] == other[:10] or fingerprint[10:] == other[10:]


def is_reworded(task: Json, row: Json) -> bool:
    """Whether a task has another title or own text than its row of `plan_tasks`."""
    return bool(task["title"] != row["title"] or task["text_hash"] != row["text_hash"])


def pair_up(tasks: list[Json], rows: list[Json]) -> dict[str, Json]:
    """Find the row of `plan_tasks` that each task had, by key.

    A file's task takes another key when an equal title is added, so it is also known by its place,
    or by a title that only one row has. A row from format 2 has no place, but its context has.
    """
    placed = [task for task in tasks if task["place"]]
    titles = Counter(row["title"] for row in rows)
    alone = [row for row in rows if row["place"] and titles[row["title"]] == 1]
    old = [row for row in rows if not row["fingerprint"]]
    pairs: dict[str, Json] = {}

    def pair(tasks: list[Json], rows: list[Json], *columns: str) -> None:
        """Of those that are left, pair in order the ones that agree in these columns."""
        taken = {row["thread_id"] for row in pairs.values()}
        waiting: dict[tuple[object, ...], list[Json]] = {}
        for row in rows:
            if row["thread_id"] not in taken:
                waiting.setdefault(tuple(row[name] for name in columns), []).append(row)
        for task in tasks:
            alike = waiting.get(tuple(task[name] for name in columns))
            if alike and task["key"] not in pairs:
                pairs[task["key"]] = alike.pop(0)

    pair(placed, rows, "place", "title", "text_hash")
    pair(tasks, old, "key", "text_hash")
    pair(placed, old, "heading", "title", "text_hash")
    pair(tasks, rows, "key")
    pair(placed, rows, "place", "title")
    pair(placed, alone, "title", "text_hash")
    pair(placed, alone, "title")
    pair(placed, old, "bare_title")
    return pairs


def without_markup(text: str) -> str:
    """A text without the signs and spaces that format 2's reader kept or dropped differently."""
    return "".join(text.replace("[P]", "").replace("*", "").split()).lstrip(">-").rstrip("#")


def marks_for_format_2(title: str, body: str) -> Json:
    """What a task and a row from format 2 are compared by."""
    _, _, context = body.partition(CONTEXT_MARK)
    headings = [line for line in context.split("\n") if line.startswith("#")]
    return {"heading": "".join(headings[-1:]), "bare_title": without_markup(title)}


def is_only_read_differently(task: Json, row: Json, titles: str) -> bool:
    """Whether a task is what a row from format 2 was made from.

    That reader took a number off any title, and left a wrapped line to the context, or to a task of
    its own among `titles`. So a task is the same if all that it says was said then.
    """
    title = without_markup(task["title"])
    before_title = title.removesuffix(row["bare_title"])
    had_number = before_title != title and any(map(str.isdigit, before_title))
    if before_title and not had_number and task["title"] != row["key"]:
        return False
    _, _, context = row["body"].partition(CONTEXT_MARK)
    text = (row["new_text"] or own_text(row["body"])).removeprefix(NEW_TEXT_MARK)
    lines = [without_markup(line) for line in own_text(task["body"]).split("\n")]
    if len(context) > MAX_CONTEXT - 10:  # Its wrapped lines may have been cut off.
        return "".join(lines).startswith("".join(map(without_markup, text.split("\n"))))
    said = without_markup(f"{text}\n{context}\n{titles}.")
    return all(line in said for line in lines)


class Posting:
    """Makes a plan's unfinished threads match its tasks.

    A row of `plan_tasks` has what the plan last said of a task. That tells a change in the plan
    from what has happened since: a hand-off's role and a split's blockers are not undone.
    """

    def __init__(self, tx: Tx, plan: str, tasks: list[Json]) -> None:
        self.tx, self.plan = tx, plan
        self.tasks = {task["key"]: task for task in tasks}
        for position, task in enumerate(tasks):
            task.update(position=position, text_hash=digest(own_text(task["body"])))
        sql = "SELECT * FROM plan_tasks WHERE plan = :plan ORDER BY position"
        self.rows = [dict(row) for row in tx.rows(sql, plan=plan)]
        self.ids: dict[str, int] = {}  # of each key's thread
        self.role_columns = cache(partial(role_columns, tx))
        self.created: set[int] = set()
        self.changed: set[int] = set()
        self.cancelled: set[int] = set()

    def post(self) -> None:
        if cycle := find_cycle({key: task["after"] for key, task in self.tasks.items()}):
            raise Err.DEPENDENCY_CYCLE(f"These tasks wait for each other: {listed(cycle)}.")
        pairs = {key: row for key, row in self._pair().items() if not self._is_new_work(key, row)}
        self.ids = {key: row["thread_id"] for key, row in pairs.items()}
        for row in self.rows:
            if row["key"] in self.tasks and self.ids.get(row["key"]) != row["thread_id"]:
                self._remember(row, key=None)
        for key, task in self.tasks.items():
            if key in pairs:
                self._revise(task, pairs[key])
            elif not task["done"]:
                self._create(task)
        self._link()
        for row in self.rows:  # last, when nothing in the plan waits for them
            if self.ids.get(row["key"]) != row["thread_id"]:
                self._drop(row)
        settle(self.tx, self.created | self.changed)

    def rewordings(self) -> Iterator[tuple[str, str]]:
        """New tasks that look like finished ones which have gone, and would be done twice."""
        gone = [row for row in self.rows if row["key"] and not row["in_file"]]
        finished = [row["key"] for row in gone[-50:] if self._thread(row)["state"] == "done"]
        for key in [key for key in self.ids if self.ids[key] in self.created][:50]:
            for old in nearest(key, finished, 0.65)[:1]:
                yield key, old

    def _thread(self, row: Json) -> Row:
        return find_thread(self.tx, row["thread_id"])

    def _remember(self, row: Json, **columns: object) -> None:
        """Change a row, here and in the database."""
        if any(row[name] != value for name, value in columns.items()):
            row.update(columns)
            assignments = ", ".join(f"{name} = :{name}" for name in columns)
            self.tx.run(f"UPDATE plan_tasks SET {assignments} WHERE thread_id = :thread_id", **row)

    def _content(self, task: Json) -> Json:
        """The columns that say what a task is."""
        fingerprint = fingerprint_of(self.plan, task)
        return {"title": task["title"], "text_hash": task["text_hash"], "fingerprint": fingerprint}

    def _pair(self) -> dict[str, Json]:
        """Pair tasks with rows. A finished row from format 2 takes its task as it is read today."""
        tasks, rows = list(self.tasks.values()), [row for row in self.rows if row["key"]]
        old = [row for row in rows if not row["fingerprint"]]
        for row in old:
            sql = "SELECT body FROM messages WHERE thread_id = :thread_id AND opens"
            row["body"] = self.tx.value(sql, **row)
            row["new_text"] = self.tx.value("SELECT body FROM messages WHERE id = :text_id", **row)
        for each in tasks + old:
            each.update(marks_for_format_2(each["title"], each["body"]))
        pairs = pair_up(tasks, rows)
        titles = "\n".join(row["title"] for row in old)
        for key, row in pairs.items():
            task = self.tasks[key]
            if row["fingerprint"] or row["dropped"] or not self._thread(row)["resolution"]:
                continue
            if not is_reworded(task, row) or is_only_read_differently(task, row, titles):
                self._remember(row, **self._content(task))
        return pairs

    def _is_new_work(self, key: str, row: Json) -> bool:
        """Whether a finished task has come back, unticked, with another title or text."""
        task = self.tasks[key]
        if task["done"] or row["ticked"] or row["dropped"] or not is_reworded(task, row):
            return False
        return bool(self._thread(row)["resolution"])

    def _create(self, task: Json) -> None:
        thread_id = self.ids[task["key"]] = add_thread(
            self.tx,
            title=task["title"],
            priority=task["priority"],
            paths=to_json(task["paths"]),
            plan=self.plan,
            **self.role_columns(task["wants_role"]),
        )
        message_id = post(self.tx, thread_id, task["body"])["message_id"]
        self.tx.insert(
            "plan_tasks",
            thread_id=thread_id,
            plan=self.plan,
            key=task["key"],
            place=task["place"],
            position=task["position"],
            role_key=fold(task["wants_role"]),
            **self._content(task),
        )
        self.tx.audit("create_thread", thread_id, message_id=message_id)
        self.created.add(thread_id)

    def _revise(self, task: Json, row: Json) -> None:
        where = {name: task[name] for name in ("key", "place", "position")}
        self._remember(row, in_file=True, **where)
        thread = self._thread(row)
        is_set_aside = row["ticked"] or thread["state"] == "parked"
        if row["dropped"] or (is_set_aside and not task["done"]):
            reopen_thread(self.tx, thread)
            change_thread(self.tx, thread["id"], reopenings=thread["reopenings"])  # Nothing landed.
            self._note_change(thread["id"], ["reopen"])
            row.update(dropped=False, ticked=False)  # as a trigger has, in the table
            thread = self._thread(row)
        if thread["resolution"]:
            return
        if task["done"] and not holder_of(thread):
            self._close(thread, "done", self.changed)
            return self._remember(row, ticked=True)
        # What a strict worker began under another title must not land. A message sends it back.
        is_retitled = task["title"] != row["title"] and thread["managed"]
        if task["text_hash"] != row["text_hash"] or is_retitled:
            self._post_new_text(thread, task, row)
        if is_reworded(task, row) or not row["fingerprint"]:
            self._remember(row, **self._content(task))
        if not holder_of(thread):
            self._take_fields(thread, task, row)

    def _drop(self, row: Json) -> None:
        """Take a thread out of the file, and cancel it unless it is finished or was sent back."""
        thread = self._thread(row)
        self._remember(row, in_file=False)
        if not thread["resolution"] and not thread["redo_id"]:
            self._close(thread, "cancelled", self.cancelled)
            self._remember(row, dropped=True)

    def _post_new_text(self, thread: Row, task: Json, row: Json) -> None:
        text = own_text(task["body"])
        if not text or task["title"] != row["title"]:
            text = f"{task['title']}\n\n{text}".strip()
        message_id = post(self.tx, thread["id"], NEW_TEXT_MARK + text)["message_id"]
        mark_purpose(self.tx, message_id, "restated")
        self.tx.audit("reply", thread["id"], message_id=message_id)
        take_as_answer(self.tx, thread)
        if thread["accepted"]:  # That was for the task as it was.
            change_thread(self.tx, thread["id"], accepted=False)
        self._remember(row, text_id=message_id)
        self.changed.add(thread["id"])

    def _take_fields(self, thread: Row, task: Json, row: Json) -> None:
        columns = {name: task[name] for name in ("title", "priority") if task[name] != thread[name]}
        if fold(task["wants_role"]) != row["role_key"]:
            columns.update(self.role_columns(task["wants_role"]))
            self._remember(row, role_key=fold(task["wants_role"]))
        if columns:
            change_thread(self.tx, thread["id"], **columns)
            self._note_change(thread["id"], columns)
        if task["paths"] != json.loads(thread["paths"]):
            change_paths(self.tx, thread, task["paths"])
            self._note_change(thread["id"], ["paths"])

    def _link(self) -> None:
        """Give each open task the plan's blockers, beside those that came from elsewhere."""
        tx = self.tx
        rows = tx.rows(
            """SELECT key, thread_id, id, state, resolution, blockers FROM plan_tasks p
            JOIN threads ON id = thread_id WHERE p.plan = :plan""",
            plan=self.plan,
        )
        threads = {row["key"]: dict(row) for row in rows if row["key"] in self.ids}
        blocking = {  # A task that is ticked blocks nothing, even if its thread was cancelled.
            key: row["id"]
            for key, row in threads.items()
            if not (self.tasks[key]["done"] and row["resolution"] not in (None, "done"))
        }
        for key, thread in threads.items():
            if thread["state"] == "held":
                continue
            planned = sorted(blocking[k] for k in self.tasks[key]["after"] if k in blocking)
            present = set(blockers_of(tx, thread["id"]))
            if thread["resolution"]:  # It only loses blockers, which could close a ring.
                planned = sorted(present.intersection(planned))
            wanted = present.difference(json.loads(thread["blockers"])).union(planned)
            if wanted != present:
                set_blockers(tx, thread["id"], wanted)
            if wanted != present and not thread["resolution"]:
                self._note_change(thread["id"], ["blocked_by"])
            self._remember(thread, blockers=to_json(planned))
        if self.rows and (self.created or self.changed):
            self._refuse_cycle_through_others()

    def _refuse_cycle_through_others(self) -> None:
        """The plan has no cycle of its own, but a held task or a split may close one."""
        waits_for: dict[int, list[int]] = {}
        for edge in self.tx.rows(
            """WITH RECURSIVE reached (id) AS (
                SELECT thread_id FROM plan_tasks WHERE plan = :plan
                UNION SELECT blocker_id FROM dependencies JOIN reached ON thread_id = id)
            SELECT thread_id, blocker_id FROM reached JOIN dependencies ON thread_id = id""",
            plan=self.plan,
        ):
            waits_for.setdefault(edge["thread_id"], []).append(edge["blocker_id"])
        keys = {thread_id: key for key, thread_id in self.ids.items()}
        cycle = [keys.get(each, f"thread {each}") for each in find_cycle(waits_for)]
        if cycle:
            raise Err.DEPENDENCY_CYCLE(
                f"With the blockers that they have already, these wait in a ring: {listed(cycle)}."
            )

    def _note_change(self, thread_id: int, fields: Iterable[str]) -> None:
        if thread_id not in self.created:
            self.changed.add(thread_id)
            announce_update(self.tx, thread_id, fields)

    def _close(self, thread: Row, resolution: str, tally: set[int]) -> None:
        self.tx.audit("close_thread", thread["id"], resolution=resolution)
        close_as(self.tx, thread, resolution, f"the plan, as {self.tx.me.name} posted it,")
        tally.add(thread["id"])


def counts_text(posted: Json) -> str:
    return ", ".join(f"{posted[name]} {name}" for name in ("created", "changed", "cancelled"))


def posting_text(result: Json) -> str:
    threads = [f"{gist(key, 40)}: {thread_id}" for key, thread_id in result["threads"].items()]
    return f"{counts_text(result)}; threads {listed(threads, 100)}"


@Operation(
    "POST /plans",
    "threads:{integer} created:integer changed:integer cancelled:integer unmanned_roles?:[string] "
    "hint?",
    Command("plan", text=posting_text, tool=True),
    refuses=[Err.UNKNOWN_ROLE, Err.DEPENDENCY_CYCLE],
    tasks=Field(parse_tasks, TASKS_SCHEMA),
    contexts=Field(parse_contexts, list_of(STRING).schema, offered=False).about(
        "shared texts, added to the body of each task that lists their indexes in `context`"
    ),
    managed=FIELDS["managed"].about("from now on, only managed claims may take its tasks"),
)
def post_plan(
    tx: Tx,
    plan: str,
    tasks: list[Json],
    repository: str | None = None,
    contexts: Sequence[str] = (),
    managed: bool = False,
) -> Json:
    """Post a plan's tasks; `after` lists keys. A repeat updates them, and cancels the rest."""
    require_repository(tx, repository)
    tasks = [with_context(task, contexts) for task in tasks]
    for task in tasks:
        FIELDS["body"].check("body", task["body"])
    posting = Posting(tx, plan, tasks)
    posting.post()
    tx.run(
        """INSERT INTO plans (name, total, managed) VALUES (:plan, :total, :managed)
        ON CONFLICT (name) DO UPDATE SET total = :total, managed = managed OR :managed""",
        plan=plan,
        total=len(posting.ids),
        managed=managed,
    )
    result = {
        "threads": {key: posting.ids[key] for key in posting.tasks if key in posting.ids},
        "created": len(posting.created),
        "changed": len(posting.changed),
        "cancelled": len(posting.cancelled),
    }
    if posting.created or posting.changed or posting.cancelled:
        tx.audit("post_plan", plan=plan)
    roles = sorted({task["wants_role"] for task in tasks if not task["done"]})
    if unmanned := [role for role in roles if is_unmanned(tx, role)]:
        result["unmanned_roles"] = unmanned
        if not managed:  # A run starts its own workers.
            result.update(role_hint(tx, unmanned[-1]))
    alike = [f'"{gist(new, 60)}" is like "{gist(old, 60)}"' for new, old in posting.rewordings()]
    if alike:
        result["hint"] = without_backticks(
            f"A task is known by its title or id, and these new ones look like finished ones that "
            f"have gone: {listed(alike, 5)}. If one is the same, tick it, or it is done again."
        )
    return result


def current_text(tx: Tx, thread_id: int) -> str:
    """A thread's first message or, if its plan has restated it, the new text with that context."""
    sql = "SELECT body FROM messages WHERE thread_id = :id ORDER BY id LIMIT 1"
    first: str = tx.value(sql, id=thread_id) or ""
    sql = "SELECT body FROM plan_tasks p JOIN messages ON id = text_id WHERE p.thread_id = :id"
    restated: str | None = tx.value(sql, id=thread_id)
    if restated is None:
        return first
    return restated.removeprefix(NEW_TEXT_MARK) + first.removeprefix(own_text(first))


@Operation(
    "GET /threads/{thread_id}/task",
    "thread:Thread messages:[Message] has_more blockers:[Blocker] builds_on:[string] stamp "
    "fingerprint?:string redo?:Redo accepted?:boolean merges? carries? mends? title text:string "
    "others:[string]",
)
def read_task(tx: Tx, thread_id: int) -> Json:
    """Read a task as it now stands, with all that a strict worker needs for a round."""
    thread = find_thread(tx, thread_id)
    planned = tx.value("SELECT title FROM plan_tasks WHERE thread_id = :id", id=thread_id)
    others = tx.column(
        """SELECT title FROM threads INDEXED BY threads_undone_in_plan
        WHERE plan = :plan AND resolution IS NULL AND id != :id
            AND role_key IS NOT NULL AND resolution IS NOT 'done' ORDER BY id LIMIT 50""",
        plan=thread["plan"],
        id=thread_id,
    )
    return {
        **describe_task(tx, thread, strict=True, latest=20),
        "title": planned or thread["title"],  # A held thread keeps the one that it was claimed by.
        "text": current_text(tx, thread_id),
        "others": others,
    }


# ==================================================================================================
# Operations: notifications and streams
# ==================================================================================================

NOTIFICATIONS = """
    SELECT id AS notif_id, thread_id, message_id FROM notifications WHERE agent_id = :me"""


@Operation("GET /notifications", "notifications:[Notification]", access=Access.AGENT)
def list_notifications(
    tx: Tx, before: int = MAX_INT, limit: int = USUAL_LIMIT, wait: float = 0
) -> Json:
    """List your newest pending notifications, oldest first. Reading consumes nothing."""
    sql = f"{NOTIFICATIONS} AND id < :before ORDER BY id DESC LIMIT :limit"
    rows = tx.store.query(sql, me=tx.me.id, before=before, limit=limit)
    if not rows:
        return Nothing(notifications=[])
    return {"notifications": [dict(row) for row in reversed(rows)]}


@Operation("GET /notifications/count", "count", access=Access.AGENT)
def count_notifications(tx: Tx) -> Json:
    """Count your pending notifications."""
    return {"count": tx.me.unread}


def count_pending_after(tx: Tx, cursor: int) -> int:
    """Count the notifications past a cursor, from its smaller side: the other may be huge."""

    def count(side: str, most: int) -> int:
        sql = f"SELECT count(*) FROM ({NOTIFICATIONS} AND id {side} :cursor LIMIT :most)"
        return int(tx.value(sql, me=tx.me.id, cursor=cursor, most=most))

    most = 2 * USUAL_LIMIT
    while True:
        older = count("<=", most)
        if older < most:
            return unread_count(tx) - older
        newer = count(">", most)
        if newer < most:
            return newer
        most *= 8


def item_text(item: Json) -> str:
    where = f"thread {item['thread_id']} ({one_line(item['title'])[:80]})"
    head = f"--- notification {item['notif_id']} from {author_of(item)} in {where}"
    whole = f"`read {item['thread_id']} {item['message_id']}` or `get {item['thread_id']}`"
    rest = f"\n[cut: {whole} has it all]" if item["truncated"] else ""
    body = item["body"].removesuffix("\n")
    return f"{head}, {ago(item['created_at'])}\n{body}{rest}"


def inbox_text(result: Json) -> str:
    if not result["items"]:
        return "no messages"
    more = f"{result['remaining']} more. " if result["remaining"] else ""
    footer = f"--- {more}When handled: inbox --ack-through {result['cursor']}"
    return "\n".join([*map(item_text, result["items"]), footer])


@Operation(
    "POST /inbox",
    "items:[Item] cursor remaining",
    Command("inbox", Group.TALK, inbox_text, tool=True, tells_unread=True),
    runs=Runs.READ,
)
def inbox(
    tx: Tx, wait: float = 0, ack_through: int = 0, after: int = 0, limit: int = USUAL_LIMIT
) -> Json:
    """Read your pending messages, oldest first. They stay until you ack through the cursor."""
    acked = "FROM notifications WHERE agent_id = :me AND id <= :through"
    # Only the first try acks, or a cursor from the future would swallow what comes in the wait.
    acks = ack_through and not tx.call.has_waited
    if acks and tx.value(f"SELECT 1 {acked} LIMIT 1", me=tx.me.id, through=ack_through):
        tx.will_write()
        tx.run(f"DELETE {acked}", me=tx.me.id, through=ack_through)
    rows = tx.rows(
        f"""SELECT n.id AS notif_id, n.thread_id, title, message_id, a.name AS author, kind,
            substr(body, 1, {EXCERPT + 1}) AS body, m.created_at
        FROM notifications n JOIN messages m ON m.id = message_id
        JOIN threads t ON t.id = n.thread_id LEFT JOIN agents a ON a.id = author_id
        WHERE agent_id = :me AND n.id > :after ORDER BY n.id LIMIT :limit""",
        me=tx.me.id,
        after=after,
        limit=limit,
    )
    if not rows:
        return Nothing(items=[], cursor=None, remaining=0)
    items = [
        {**row, "body": row["body"][:EXCERPT], "truncated": len(row["body"]) > EXCERPT}
        for row in rows
    ]
    cursor = rows[-1]["notif_id"]
    remaining = count_pending_after(tx, cursor) if len(rows) == limit else 0
    return {"items": items, "cursor": cursor, "remaining": remaining}


@Operation("POST /ignore-notif/batch", "acked", Command("ack", Group.TALK))
def ack(tx: Tx, notif_ids: list[int]) -> Json:
    """Acknowledge notifications by id. Unknown ones are skipped."""
    sql = """DELETE FROM notifications
        WHERE id IN (SELECT value FROM json_each(:ids)) AND +agent_id = :me"""
    return {"acked": tx.run(sql, ids=to_json(notif_ids), me=tx.me.id).rowcount}


@Operation("POST /ignore-notif", refuses=[Err.UNKNOWN_NOTIFICATION])
def ack_one(tx: Tx, notif_id: int) -> Json:
    """Acknowledge one notification."""
    if not ack(tx, [notif_id])["acked"]:
        raise Err.UNKNOWN_NOTIFICATION()
    return ok()


@Operation("GET /notifications/stream", EVENT_STREAM, access=Access.AGENT)
def stream_notifications(tx: Tx, after: int = MAX_INT) -> Feed:
    """Follow your notifications. With `after` or Last-Event-ID, pending ones are replayed first."""
    store, me = tx.store, tx.me.id

    def read(cursor: int) -> tuple[int, bytes]:
        sql = f"{NOTIFICATIONS} AND id > :cursor ORDER BY id LIMIT {MAX_LIMIT}"
        rows = store.query(sql, me=me, cursor=cursor)
        frames = b"".join(sse_frame(row["notif_id"], dict(row)) for row in rows)
        return rows[-1]["notif_id"] if rows else cursor, frames

    newest = tx.value("SELECT seq FROM sqlite_sequence WHERE name = 'notifications'")
    return Feed(min(after, newest or 0), read)


@Operation("GET /events", EVENT_STREAM)
def stream_events(tx: Tx, after: int | None = None) -> Feed:
    """Follow all changes. With `after` or Last-Event-ID, recent ones are replayed, or `reset`."""
    events = tx.store.events
    return Feed(events.last_id if after is None else after, events.since, of_events=True)


# ==================================================================================================
# Operations: search
# ==================================================================================================


def place_in(text: str, place_in_key: int) -> int:
    """Find in a text a place in its `search_key`, which may be longer or shorter, by halving."""
    low, high = 0, len(text)
    while low < high:
        middle = (low + high + 1) // 2
        length = len(search_key(text[low:middle]))
        if length <= place_in_key:
            low, place_in_key = middle, place_in_key - length
        else:
            high = middle - 1
    return low


def cut_at_matches(text: str, words: re.Pattern[str]) -> list[str]:
    """A text in parts, of which every second is a match: [plain, match, ..., plain]."""
    found = words.finditer(search_key(text))
    edges = [0, *(place_in(text, at) for match in found for at in match.span()), len(text)]
    return [text[start:end] for start, end in zip(edges, edges[1:])]


def describe_snippet(line: str, key: str, words: re.Pattern[str]) -> Json:
    """The text around the first match in a line, whose `search_key` is `key`."""
    first = words.search(key)
    start = max(place_in(line, first.start()) - 40, 0) if first else 0
    parts = cut_at_matches(line[start : start + 160], words)
    if start:
        parts[0] = f"…{parts[0]}"
    if start + 160 < len(line):
        parts[-1] += "…"
    return {"snippet": "".join(parts), "parts": parts}


def search_sql(words: int, in_thread: bool) -> str:
    """SQL for the messages that may match. It judges only ASCII, for which it needs no Python."""
    title = "(SELECT title FROM threads WHERE id = thread_id)"
    text = f"iif(opens, {title} || ' ' || body, body)"
    matches = " AND ".join(f"{text} LIKE :word{n} ESCAPE '\\'" for n in range(words))
    return f"""SELECT thread_id, {title} AS title, m.id AS message_id, opens, body, created_at,
            (SELECT name FROM agents WHERE id = author_id) AS author
        FROM messages m WHERE m.id < :before AND {"thread_id = :thread" if in_thread else "true"}
            AND (length({text}) != length(CAST({text} AS BLOB)) OR {matches})
        ORDER BY m.id DESC"""


def hit_line(hit: Json) -> str:
    where = f"thread {hit['thread_id']} ({one_line(hit['title'])}) message {hit['message_id']}"
    return f"{where} from {author_of(hit)}: {hit['snippet']}"


@Operation(
    "GET /search",
    "results:[Result]",
    Command("search", Group.TALK, lines_of("results", hit_line, cursor="message_id"), tool=True),
)
def search(
    tx: Tx, q: str, thread_id: int | None = None, before: int = MAX_INT, limit: int = USUAL_LIMIT
) -> Json:
    """Find the messages that hold every word, newest first. Titles are searched too."""
    words = list(dict.fromkeys(map(search_key, q.split())))
    patterns = {f"word{n}": like_pattern(word) for n, word in enumerate(words)}
    longest_first = sorted(filter(None, words), key=len, reverse=True)
    any_word = re.compile("|".join(map(re.escape, longest_first)) or r"\A")
    sql, results = search_sql(len(words), thread_id is not None), []
    with tx.store.scanning:
        if tx.call.peer.has_hung_up():  # A page that searches at each key leaves many behind.
            raise HungUp
        if thread_id is not None:
            find_thread(tx, thread_id)
        with closing(tx.run(sql, before=before, thread=thread_id, **patterns)) as candidates:
            for message in map(dict, candidates):
                line = one_line(message.pop("body"))
                key = search_key(line)
                title = search_key(message["title"]) if message.pop("opens") else ""
                if all(word in key or word in title for word in words):
                    results.append({**message, **describe_snippet(line, key, any_word)})
                if len(results) == limit:
                    break
    return {"results": results}


# ==================================================================================================
# Operations: what strict workers report
# ==================================================================================================

CUT_SHORT = ("unavailable", "overtaken", "stopped")  # "overtaken": a message came meanwhile
STEP_OUTCOMES = {
    "build": ("done", "unchanged", "failed", "ask", *CUT_SHORT),
    "review": ("approve", "rework", "ask", "silent", *CUT_SHORT),
    "check": ("failed", "conflict", "waiting"),  # "waiting": for its turn on a file
    "land": ("landed", "unchanged"),
}
TROUBLED_OUTCOMES = ("failed", "ask", "rework", "silent", "conflict")
FILE_FIELDS = {"path": STRING, "added": AMOUNT, "removed": AMOUNT}
DIFF_FIELDS = {
    **FILE_FIELDS,
    "was": or_null(STRING),  # its old path, if it was renamed
    "status": one_of("added", "deleted", "modified", "renamed"),
    "binary": BOOLEAN,
    "test": BOOLEAN,
    "patch": STRING,  # its hunks, from the first @@ line
    "cut": AMOUNT,  # how many lines of those were left out
}
COST = """sum(tokens) AS tokens, round(sum(dollars), 6) AS dollars,
    count(*) FILTER (WHERE kind IN ('build', 'review') AND dollars IS NULL) AS unpriced"""


@Operation(
    "POST /threads/{thread_id}/steps",
    "ok id",
    refuses=[Err.NOT_PARTICIPANT],
    keyed=True,
    kind=one_of(*STEP_OUTCOMES),
    outcome=one_of(*dict.fromkeys(itertools.chain(*STEP_OUTCOMES.values()))),
    note=FIELDS["body"].about("why it ended so; of a landing, the commit"),
    output=FIELDS["body"].about("what a program printed"),
    agent=GIST.about("the program, such as claude"),
    ms=AMOUNT.about("how long it took"),
    tokens=AMOUNT.about("absent if unknown"),
    dollars=Field(parse_dollars, {"type": "number", "minimum": 0}, "absent if unknown"),
    files=records_of(FILE_FIELDS).about("the task's change so far"),
    old_tests=list_of(STRING).about("the old test files that it changes"),
)
def add_step(
    tx: Tx,
    thread_id: int,
    kind: str,
    outcome: str,
    note: str = "",
    output: str = "",
    agent: str | None = None,
    ms: int | None = None,
    tokens: int | None = None,
    dollars: float | None = None,
    files: list[Json] | None = None,
    old_tests: Sequence[str] = (),
) -> Json:
    """Record one build, review, check or landing of a task."""
    find_thread(tx, thread_id)
    require_participant(tx, thread_id)
    if outcome not in STEP_OUTCOMES[kind]:
        raise Err.INVALID(f"A {kind} ends as {', '.join(STEP_OUTCOMES[kind])}.", field="outcome")
    step_id = tx.insert(
        "steps",
        thread_id=thread_id,
        span_id=revision_of(tx, thread_id),
        kind=kind,
        outcome=outcome,
        note=note,
        output=output,
        agent=agent,
        worker=tx.me.name,
        at=tx.now,
        ms=ms,
        tokens=tokens,
        dollars=dollars,
        files=None if files is None else to_json(files),
        old_tests=to_json(list(old_tests)),
    )
    if outcome == "conflict":  # What a builder makes of it is not what the person accepted.
        change_thread(tx, thread_id, accepted=False)
    tx.announce("step_added", thread_id=thread_id)
    tx.audit("add_step", thread_id, kind=kind, outcome=outcome)
    return ok(id=step_id)


def cost_of_thread(tx: Tx, thread_id: int) -> Json:
    (cost,) = tx.rows(f"SELECT {COST} FROM steps WHERE thread_id = :id", id=thread_id)
    return dict(cost)


def cost_of_plan(tx: Tx, plan: str) -> Json:
    """What all of a plan's threads have cost, those that have left its file too."""
    source = "threads t INDEXED BY threads_by_plan CROSS JOIN steps ON thread_id = t.id"
    (cost,) = tx.rows(f"SELECT {COST} FROM {source} WHERE plan = :plan", plan=plan)
    return dict(cost)


def remarks_on(tx: Tx, thread_id: int) -> list[Json]:
    """What people lately did to a task, or said in it: anyone who has not held it is one."""
    rows = tx.rows(
        f"""SELECT ifnull(purpose, 'message') AS kind, ifnull(actor, name) AS author,
            substr(ifnull(summary, body), 1, {MAX_CONTEXT}) AS body, created_at AS at
        FROM (SELECT * FROM messages WHERE thread_id = :id ORDER BY id DESC LIMIT {MAX_LIST}) m
        LEFT JOIN agents a ON a.id = author_id
        WHERE purpose IS NOT NULL OR kind = 'message' AND NOT opens
            AND name NOT IN (SELECT agent FROM spans WHERE thread_id = :id AND agent IS NOT NULL)
        ORDER BY m.id DESC LIMIT {MAX_LIMIT}""",
        id=thread_id,
    )
    remarks = [dict(row) for row in reversed(rows)]
    for remark in remarks:
        if remark["kind"] == "restated":
            remark["body"] = remark["body"].removeprefix(NEW_TEXT_MARK)
    return remarks


@Operation("GET /threads/{thread_id}/steps", "steps:[Step] remarks:[Remark] cost:Cost has_more")
def list_steps(tx: Tx, thread_id: int, before: int = MAX_INT, limit: int = MAX_LIMIT) -> Json:
    """List a task's latest builds, reviews, checks and landings, oldest first, with its cost."""
    find_thread(tx, thread_id)
    rows = tx.rows(
        """SELECT id, kind, outcome, note, output, agent, worker, at, ms, tokens, dollars, files,
            old_tests
        FROM steps WHERE thread_id = :id AND id < :before ORDER BY id DESC LIMIT :limit + 1""",
        id=thread_id,
        before=before,
        limit=limit,
    )
    steps = [
        {**row, **{name: json.loads(row[name] or "null") for name in ("files", "old_tests")}}
        for row in reversed(rows[:limit])
    ]
    return {
        "steps": steps,
        "remarks": remarks_on(tx, thread_id),
        "cost": cost_of_thread(tx, thread_id),
        "has_more": len(rows) > limit,
    }


def total_change(steps: Sequence[Row]) -> Json:
    """What these steps changed in all. A file that several of them changed counts once."""
    files = [file for step in steps for file in json.loads(step["files"])]
    old_tests = [path for step in steps for path in json.loads(step["old_tests"])]
    return {
        "files": len({file["path"] for file in files}),
        "added": sum(file["added"] for file in files),
        "removed": sum(file["removed"] for file in files),
        "old_tests": list(dict.fromkeys(old_tests)),
    }


def summary_of_landings(thread: Row, steps: Sequence[Row]) -> Json:
    """A task's commits, of which a `redo` makes several, and what they and its kept work change."""
    landings = {step["note"]: step for step in steps if step["outcome"] == "landed"}  # by commit
    latest = thread["commit_id"] if thread["state"] == "done" else None
    commits = filter(None, [*landings, thread["redo_commit"], latest])
    summary: Json = {"commits": list(dict.fromkeys(commits))}
    changes = [step for step in steps if step["files"]]
    parts = [step for step in landings.values() if step["files"]]
    has_kept_work = changes and changes[-1]["outcome"] != "landed"
    if has_kept_work and not (parts and thread["resolution"]):
        parts.append(changes[-1])
    if parts:
        summary["change"] = total_change(parts)
    return summary


def summary_of_steps(tx: Tx, thread: Row) -> Json:
    """Who built and reviewed a task, what it changed, and what that cost."""
    steps = tx.rows(
        """SELECT kind, outcome, agent, files, old_tests, iif(kind = 'land', note, '') AS note
        FROM steps WHERE thread_id = :id ORDER BY id""",
        id=thread["id"],
    )
    builds = [s for s in steps if s["kind"] == "build" and s["outcome"] != "unavailable"]
    verdicts = ("approve", "rework", "ask")
    reviews = [s for s in steps if s["kind"] == "review" and s["outcome"] in verdicts]
    return {
        **summary_of_landings(thread, steps),
        "cost": cost_of_thread(tx, thread["id"]),
        "built_by": list(dict.fromkeys(step["agent"] for step in builds if step["agent"])),
        "reviewed_by": list(dict.fromkeys(step["agent"] for step in reviews if step["agent"])),
        "builds": len(builds),
        "had_trouble": any(step["outcome"] in TROUBLED_OUTCOMES for step in steps),
    }


@Operation(
    "POST /threads/{thread_id}/diffs",
    refuses=[Err.NOT_PARTICIPANT],
    files=records_of(DIFF_FIELDS),
    commit=COMMIT.about("absent: the work that is kept, which replaces what was kept before"),
    more_files=AMOUNT.about("how many were left out"),
)
def add_diff(
    tx: Tx, thread_id: int, files: list[Json], commit: str | None = None, more_files: int = 0
) -> Json:
    """Store the diff of one of a task's commits, or of its kept work. The server knows no git."""
    thread = find_thread(tx, thread_id)
    require_participant(tx, thread_id)
    tx.run("DELETE FROM diffs WHERE thread_id = :id AND commit_id IS NULL", id=thread_id)
    sql = "SELECT 1 FROM diffs WHERE thread_id = :id AND commit_id = :commit"
    is_new = not tx.value(sql, id=thread_id, commit=commit)
    if is_new and (commit or (files and not thread["resolution"])):
        diff = {"commit_id": commit, "more_files": more_files, "files": to_json(files)}
        tx.insert("diffs", thread_id=thread_id, **diff)
    tx.announce("diff_added", thread_id=thread_id)
    tx.audit("add_diff", thread_id, commit=commit)
    return ok()


def diff_ids(tx: Tx, thread: Row) -> list[int]:
    """A task's diffs. That of its kept work counts only while `accept` would land that."""
    sql = "SELECT id FROM diffs WHERE thread_id = :id AND (commit_id IS NOT NULL OR :with_kept)"
    return sorted(
        tx.column(sql, id=thread["id"], with_kept=thread["state"] in ("asking", "parked"))
    )


@Operation("GET /threads/{thread_id}/diffs", "diffs:[Diff]")
def list_diffs(tx: Tx, thread_id: int) -> Json:
    """List the diffs of a task's commits, oldest first, and then of what `accept` would land."""
    rows = tx.rows(
        """SELECT commit_id AS "commit", files, more_files FROM diffs
        WHERE id IN (SELECT value FROM json_each(:ids)) ORDER BY id""",
        ids=to_json(diff_ids(tx, find_thread(tx, thread_id))),
    )
    return {"diffs": [{**row, "files": json.loads(row["files"])} for row in rows]}


@Operation(
    "POST /plans/run",
    refuses=[Err.NOT_FOR_WORKERS],
    branch=LINE.about("on which its tasks land"),
    tip=COMMIT.about("of that branch"),
    cold=one_of("passed", "failed", "untried").about("the check of that tip in a new clone"),
    commands=list_of(STRING).about("shell lines that take the work"),
    stopped=one_of("budget", "ended").about("absent while it runs"),
)
def set_run(
    tx: Tx,
    plan: str,
    branch: str,
    tip: str | None = None,
    cold: str = "untried",
    commands: Sequence[str] = (),
    stopped: str = "",
) -> Json:
    """Say how the run of a plan stands, for the board to show."""
    require_person(tx)  # A person will paste these commands.
    require_plan(tx, plan)
    run = {"branch": branch, "tip": tip, "cold": cold, "commands": commands, "stopped": stopped}
    newest = "(SELECT max(rowid) + 1 FROM plans)"  # The plan that was run last is listed first.
    sql = f"UPDATE plans SET run = :run, rowid = {newest} WHERE name = :plan"
    tx.run(sql, run=to_json(run), plan=plan)
    tx.announce("run_changed", agent_id=tx.me.id)
    tx.audit("set_run", plan=plan)
    return ok()


@Operation(
    "POST /rests",
    runs=Runs.READ,
    agent=LINE.about("the program, such as claude"),
    why=GIST.about("absent: it is available again"),
    until=FIELDS["expires_at"].about("absent: it is out of the run"),
)
def set_rest(
    tx: Tx, agent: str, why: str = "", until: int | None = None, plan: str | None = None
) -> Json:
    """Say that an agent program is unavailable, for the board to show. It is not stored."""
    rests, current = tx.store.rests, current_rests(tx)
    for key, rest in rests.copy().items():
        if rest not in current or key == (plan, fold(agent)):
            rests.pop(key, None)
    if why:
        rests[plan, fold(agent)] = Rest(agent, why, until, plan, tx.me)
    tx.announce("rest_changed", agent_id=tx.me.id)
    return ok()


# ==================================================================================================
# Operations: oversight, of the server and of one thread
# ==================================================================================================

LARGE_WAL = 32 << 20  # eight times its usual size
BACKUP_NAMES = "lattice-[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9].db"


@Operation(
    "GET /health",
    "status:string uptime_seconds? db_path? threads?:integer messages?:integer agents?:integer "
    "version? server_id?:string backup_error?",
    access=Access.PUBLIC,
    metered=False,
)
def health(tx: Tx) -> Json:
    """Check that the server can use its store."""
    store = tx.store
    if damage := store.check():
        raise Err.STORE_UNAVAILABLE(advice=damage)
    (totals,) = store.query("SELECT threads, messages FROM totals")
    if not tx.call.insider:
        return {"status": "ok"}
    report = {
        "status": "ok",
        "uptime_seconds": int(store.clock.steady()),
        "db_path": str(store.config.db_path),
        **totals,
        "agents": len(store.roster.by_id),
        "version": __version__,
        "server_id": store.id,
    }
    if store.backup_error:
        report["backup_error"] = store.backup_error
    return report


def last_backup_at(config: Config) -> int | None:
    with suppress(OSError, ValueError):
        return round(max(p.stat().st_mtime for p in config.backup_folder.glob(BACKUP_NAMES)) * 1000)
    return None


def describe_store(store: Store) -> Json:
    """What a person should know of the data folder."""
    damage, wal_warning = store.check(), None
    with suppress(OSError):
        size = store.files.wal.stat().st_size
        if size > LARGE_WAL:
            wal_warning = (
                f"The WAL has grown to {size >> 20} MB: another program is keeping a read open on "
                "the database. Close that, and the WAL shrinks at the next writes."
            )
    return {
        "damage": damage,
        "wal_warning": wal_warning,
        "backup_error": store.backup_error,
        "last_backup_at": last_backup_at(store.config),
    }


def spans_of(tx: Tx, thread_id: int) -> list[Json]:
    """A thread's history. A hold is building under the role that first held it, else review."""
    rows = tx.rows("SELECT * FROM spans WHERE thread_id = :id ORDER BY id", id=thread_id)
    holds = [row for row in rows if row["state"] == "held"]
    steps: dict[int, list[Json]] = {}
    sql = "SELECT span_id, kind, outcome, agent, at, ms FROM steps WHERE thread_id = :id"
    for step in map(dict, tx.rows(f"{sql} ORDER BY id", id=thread_id)):
        steps.setdefault(step.pop("span_id"), []).append(step)
    spans = []
    for row in rows:
        phase = row["state"]
        if phase == "held":
            phase = "building" if row["role_key"] == holds[0]["role_key"] else "review"
        elif row["until"] == row["since"] or phase in RESOLUTIONS:
            continue
        elif phase == "ready" and row["for_paths"]:
            phase = "paths"
        span = {name: row[name] for name in ("agent", "role", "since", "until")}
        spans.append({"phase": phase, **span, "steps": steps.get(row["id"], [])})
    return spans


def worked_by(tx: Tx, thread_id: int) -> list[Json]:
    """Who has held a thread, in which phase and for how long."""
    credits: dict[tuple[str, str], Json] = {}
    for span in spans_of(tx, thread_id):
        if span["agent"]:
            who = {name: span[name] for name in ("agent", "role", "phase")}
            credit = credits.setdefault((span["agent"], span["phase"]), {**who, "ms": 0})
            credit["ms"] += max((span["until"] or tx.now) - span["since"], 0)
    return list(credits.values())


def describe_with_steps(diagnosis: Diagnosis, thread: Row) -> Json:
    """A thread, with why it is not moving and a summary of its steps."""
    tx, cause = diagnosis.tx, diagnosis.cause(thread)
    record = explain_thread(tx, thread, cause)
    sql = "SELECT 1 FROM spans WHERE thread_id = :id AND state IN ('asking', 'parked') LIMIT 1"
    was_set_back = thread["rounds"] or thread["strikes"] or thread["reopenings"]
    record.update(summary_of_steps(tx, thread))
    record["had_trouble"] |= bool(was_set_back or tx.value(sql, id=thread["id"]))
    record["stuck"] = bool(thread["stuck"] or (cause and cause.is_behind_stuck_work))
    return record


def describe_card(diagnosis: Diagnosis, thread: Row) -> Json:
    """A thread as the board shows it."""
    return {
        **describe_with_steps(diagnosis, thread),
        **{name: thread[name] for name in ("created_at", "claimed_at", "closed_at")},
        "waits_for": diagnosis.blockers(thread["id"]) if thread["blocked"] else [],
        "worked_by": worked_by(diagnosis.tx, thread["id"]) if thread["state"] != "blocked" else [],
    }


# ==================================================================================================
# Operations: oversight, what needs a person
# ==================================================================================================


REASONS = (  # the most pressing first
    "asking",
    "silent_holder",
    "silent_reserver",
    "failed_blocker",
    "parked",
    "budget",
    "no_agent",
    "declined",
    "overdue",
)


def threads_in(plan: str | None, index: str, where: str) -> str:
    """SQL for the threads that match, by this index or, for one plan (:plan), by the plan's."""
    if plan:
        return f"threads INDEXED BY threads_by_plan WHERE plan = :plan AND {where}"
    return f"threads INDEXED BY {index} WHERE {where}"


def held_threads(plan: str | None = None) -> str:
    return threads_in(plan, "threads_held", "claimed_by IS NOT NULL AND resolution IS NULL")


def wanted_roles(tx: Tx) -> dict[str, str]:
    """Every role that a thread wants, by key. It leaps through the index from one to the next."""
    rows = tx.rows(
        """WITH RECURSIVE keys (key) AS (
            VALUES ('') UNION ALL
            SELECT (SELECT min(role_key) FROM threads WHERE role_key > key) FROM keys
            WHERE key IS NOT NULL)
        SELECT key, (SELECT wants_role FROM threads WHERE role_key = key) AS role
        FROM keys WHERE key != ''"""
    )
    return {row["key"]: row["role"] for row in rows}


class Trouble(NamedTuple):
    """One thing for a person to mend."""

    cause: Cause
    thread: Row  # the first that it stops
    stopped: list[int]  # all that it stops directly


def count_with_dependents(tx: Tx, ids: list[int], plan: str | None) -> int:
    """The open work among these threads, and all that waits for them and is not held."""
    spreads = "(state NOT IN ('held', 'done') OR id IN (SELECT value FROM json_each(:ids)))"
    sql = f"""WITH RECURSIVE waiting (id) AS (
            SELECT value FROM json_each(:ids) UNION
            SELECT thread_id FROM waiting CROSS JOIN threads USING (id)
            CROSS JOIN dependencies ON blocker_id = id WHERE {spreads})
        SELECT count(*) FROM waiting CROSS JOIN threads USING (id)
        WHERE {spreads} AND role_key IS NOT NULL AND resolution IS NULL
            AND (:plan IS NULL OR plan = :plan)"""
    return int(tx.value(sql, ids=to_json(ids), plan=plan))


def troubles_of_single_threads(diagnosis: Diagnosis) -> Iterator[Trouble]:
    """Find the threads that are their own cause: asking, parked, declined or held in vain."""
    for thread in diagnosis.tx.rows(
        """SELECT * FROM threads WHERE state IN ('asking', 'held', 'parked') UNION ALL
        SELECT * FROM threads WHERE id IN (SELECT thread_id FROM declines) AND +state = 'ready'"""
    ):
        cause = diagnosis.cause(thread)
        if cause and cause.subject == f"thread {thread['id']}":
            yield Trouble(cause, thread, [thread["id"]])


def troubles_of_failed_blockers(diagnosis: Diagnosis, plan: str | None) -> Iterator[Trouble]:
    """Find each cancelled or expired thread that open work still waits for."""
    dependents: dict[int, list[int]] = {}  # those in the plan, and those that some of it waits for
    for row in diagnosis.tx.rows(
        """SELECT blocker_id, t.id, t.plan FROM threads t INDEXED BY threads_stuck
        CROSS JOIN dependencies ON thread_id = t.id CROSS JOIN threads b ON b.id = blocker_id
        WHERE t.stuck AND b.resolution != 'done'"""
    ):
        if plan in (None, row["plan"]) or count_with_dependents(diagnosis.tx, [row["id"]], plan):
            dependents.setdefault(row["blocker_id"], []).append(row["id"])
    for blocker_id, ids in dependents.items():
        first = diagnosis.thread(min(ids))
        yield Trouble(diagnosis.of_failed_blocker(first, diagnosis.thread(blocker_id)), first, ids)


def troubles_of_missing_roles(diagnosis: Diagnosis, plan: str | None) -> Iterator[Trouble]:
    """Find the ready work that no live agent would take, by role and plan."""
    tx = diagnosis.tx
    in_plans = tx.rows(
        f"""SELECT DISTINCT role_key, plan FROM threads INDEXED BY threads_plan_queue
        WHERE state = 'ready' AND {"plan = :plan" if plan else "plan IS NOT NULL"}""",
        plan=plan,
    )
    for role_key, its_plan in [*in_plans, *((key, None) for key in wanted_roles(tx))]:
        if diagnosis.takers(role_key, its_plan) and not diagnosis.is_out_of_budget(its_plan):
            continue
        ready = threads_in(its_plan, "threads_by_role_and_state", "state = 'ready'")
        sql = f"SELECT id FROM {ready} AND role_key = :role AND plan IS :plan"
        ids = tx.column(sql, role=role_key, plan=its_plan)
        if ids and (cause := diagnosis.cause(diagnosis.thread(ids[0]))):
            yield Trouble(cause, diagnosis.thread(ids[0]), ids)


def troubles_of_paths(diagnosis: Diagnosis, plan: str | None) -> Iterator[Trouble]:
    """Find the ready work whose paths will not be freed until a person acts."""
    tx = diagnosis.tx
    holdings = tx.rows(f"{RESERVATIONS} GROUP BY r.agent_id, thread_id")
    if not any(map(diagnosis.of_reservation, holdings)):  # That spares reading the whole queue.
        return
    ready = threads_in(plan, "threads_by_state", "state = 'ready' AND paths != '[]'")
    for thread in tx.rows(f"SELECT * FROM {ready}", plan=plan):
        cause = diagnosis.cause(thread)
        if cause and cause.is_behind_stuck_work:
            yield Trouble(cause, thread, [thread["id"]])


def find_troubles(diagnosis: Diagnosis, plan: str | None) -> list[Trouble]:
    """What needs a person, the most pressing first: each cause once, with all that it stops.

    The functions above only know where to look. It is the diagnosis that names each cause.
    """
    by_cause: dict[str, Trouble] = {}
    for trouble in itertools.chain(
        troubles_of_single_threads(diagnosis),
        troubles_of_failed_blockers(diagnosis, plan),
        troubles_of_missing_roles(diagnosis, plan),
        troubles_of_paths(diagnosis, plan),
    ):
        if trouble.cause.subject in by_cause:
            by_cause[trouble.cause.subject].stopped.extend(trouble.stopped)
        elif trouble.cause.reason in REASONS:
            by_cause[trouble.cause.subject] = trouble
    troubles = list(by_cause.values())
    if plan:  # A cause may lie outside the plan.
        troubles = [t for t in troubles if count_with_dependents(diagnosis.tx, t.stopped, plan)]
    return sorted(
        troubles,
        key=lambda t: (REASONS.index(t.cause.reason), t.thread["priority"], t.thread["id"]),
    )


def describe_trouble(diagnosis: Diagnosis, trouble: Trouble, plan: str | None) -> Json:
    """An entry of the board's `attention`."""
    cause, thread, stopped = trouble
    behind = count_with_dependents(diagnosis.tx, stopped, plan)
    is_counted = thread["role_key"] and plan in (None, thread["plan"])
    if is_counted and cause.reason not in ("failed_blocker", "silent_reserver"):
        behind -= 1  # It is the cause itself.
    return {
        "reason": cause.reason,
        "thread": describe_card(diagnosis, thread),
        "why": cause.why,
        "commands": list(cause.commands),
        "behind": behind,
        "count": len(stopped),
        **(cause.details or {}),
    }


# ==================================================================================================
# Operations: oversight, the board and the team
# ==================================================================================================


BOARD_ROWS = 30
CHART_BARS = 30


def activity_chart(tx: Tx, hours: int) -> list[Json]:
    """How much work was posted and finished in each of CHART_BARS stretches of time."""
    minutes = hours * 60 // CHART_BARS
    first = tx.now // MINUTE // minutes - CHART_BARS + 1
    chart = {
        bar: {"at": bar * minutes * MINUTE, "posted": 0, "finished": 0}
        for bar in range(first, first + CHART_BARS)
    }
    for sums in tx.rows(
        """SELECT minute / :minutes AS bar, sum(posted) AS posted, sum(finished) AS finished
        FROM activity WHERE minute >= :start GROUP BY bar""",
        minutes=minutes,
        start=first * minutes,
    ):
        if sums["bar"] in chart:
            chart[sums["bar"]].update(posted=sums["posted"], finished=sums["finished"])
    return list(chart.values())


def board_columns(diagnosis: Diagnosis, plan: str | None, finished_lately: int) -> Json:
    """Work in columns, each with its count and first cards. Asking or parked work is in none."""
    tx = diagnosis.tx

    def column(source: str, order: str, count: int | None = None) -> Json:
        if count is None:
            count = tx.value(f"SELECT count(*) FROM {source}", plan=plan)
        ids = tx.column(f"SELECT id FROM {source} ORDER BY {order} LIMIT {BOARD_ROWS}", plan=plan)
        cards = [describe_card(diagnosis, diagnosis.thread(thread_id)) for thread_id in ids]
        return {"count": count, "threads": cards}

    unheld = "role_key IS NOT NULL AND resolution IS NULL AND claimed_by IS NULL"
    waiting = threads_in(plan, "threads_waiting", unheld)
    was_work = "closed_at IS NOT NULL AND coalesce(role_key, claimed_by) IS NOT NULL"
    finished = threads_in(plan, "threads_finished", was_work)
    return {
        "blocked": column(f"{waiting} AND state = 'blocked'", "priority, attempts, id"),
        "ready": column(f"{waiting} AND state = 'ready'", "priority, attempts, id"),
        "held": column(held_threads(plan), "claimed_at, id"),
        "finished": column(finished, "closed_at DESC", finished_lately),
    }


def list_plans(tx: Tx) -> list[Json]:
    """The latest plans, each with the counts of the tasks in its file."""
    undone = """SELECT count(*) FROM threads t INDEXED BY threads_undone_in_plan
        CROSS JOIN plan_tasks ON thread_id = id WHERE t.plan = name AND in_file
            AND t.role_key IS NOT NULL AND resolution IS NOT 'done'"""
    rows = tx.rows(
        f"""SELECT name, total - ({undone} AND resolution = 'cancelled') AS total,
            ({undone} AND resolution IS NULL) AS open
        FROM plans ORDER BY rowid DESC LIMIT 100"""
    )
    return [dict(row) for row in rows]


def describe_progress(tx: Tx, plan: str) -> Json:
    """The tasks in a plan's file by state, their total less the cancelled, and their cost."""
    sql = """SELECT state, count(*) FROM plan_tasks p CROSS JOIN threads ON id = thread_id
        WHERE p.plan = :plan AND in_file GROUP BY state"""
    progress = dict(tx.run(sql, plan=plan).fetchall())
    total = sum(progress.values()) - progress.get("cancelled", 0)
    described = {"progress": progress, "total": total, "cost": cost_of_plan(tx, plan)}
    if run := run_of(tx, plan):
        described["run"] = run
    return described


PLAIN_HOST = re.compile(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")  # as in [::1]:3000


def own_url(config: Config, call: Call) -> str:
    """The URL by which the caller reached us, if it is plain enough to paste into a shell."""
    host = call.headers.get("host", "").lower()
    proxied = config.trust_proxy and call.headers.get("x-forwarded-proto")
    host = host if PLAIN_HOST.fullmatch(host) else f"127.0.0.1:{config.port}"
    return f"{'https' if proxied == 'https' else 'http'}://{host}"


def command_prefix(config: Config, call: Call) -> str:
    """What the caller types before a verb to reach this very server, from any folder."""
    url = shell_line(["--url", own_url(config, call)])
    if not call.peer.is_local(call.headers):  # Our paths mean nothing there, and are private.
        return f"lattice {url}"
    return config.command_prefix or f"{own_command()} {url}"


@Operation(
    "GET /board",
    "now blocked:Column ready:Column held:Column finished:Column "
    "attention:[Attention] attention_count open stalled:integer resting:[Rest] "
    "progress?:{integer} total? cost?:Cost run?:Run plans:[Plan] roles:[string] chart:[Bar] "
    "threads:integer newest_thread:integer agents:integer damage:string|null program "
    "wal_warning:string|null backup_error:string|null last_backup_at:integer|null "
    "rate_limit:integer",
)
def board(tx: Tx, hours: int = 24, plan: str | None = None) -> Json:
    """Work by state, what needs a person, and work posted and finished over time."""
    result = describe_store(tx.store)  # first, as it may need the writer, which waits for readers
    diagnosis, chart = Diagnosis(tx), activity_chart(tx, hours)
    troubles = find_troubles(diagnosis, plan)
    stalled = [i for t in troubles if t.cause.reason != "overdue" for i in t.stopped]
    finished = sum(bar["finished"] for bar in chart)
    if plan:
        result.update(describe_progress(tx, plan))
        finished = result["progress"].get("done", 0)
    return {
        "now": tx.now,
        **board_columns(diagnosis, plan, finished),
        "attention": [describe_trouble(diagnosis, t, plan) for t in troubles[:MAX_LIST]],
        "attention_count": len(troubles),
        "open": count_open_work(tx, plan)["open"],
        "stalled": count_with_dependents(tx, stalled, plan),
        "resting": [
            {"agent": rest.agent, "why": rest.why, "until": rest.until}
            for rest in current_rests(tx, plan)
        ],
        "plans": list_plans(tx),
        "roles": list(wanted_roles(tx).values()),
        "chart": chart,
        "threads": tx.value("SELECT threads FROM totals"),
        "newest_thread": tx.value("SELECT max(id) FROM threads") or 0,
        "agents": len(tx.store.roster.by_id),
        "rate_limit": tx.store.config.rate_limit,
        "program": command_prefix(tx.store.config, tx.call),
        **result,
    }


def landed_in(tx: Tx, plan: str | None) -> list[int]:
    """The tasks of a plan that have a commit on its branch, in the order of their first."""
    return tx.column(
        """SELECT id FROM threads t INDEXED BY threads_by_plan
        WHERE plan = :plan AND iif(state = 'done', commit_id, redo_commit) IS NOT NULL
        ORDER BY (SELECT min(id) FROM spans WHERE thread_id = t.id AND state = 'done')""",
        plan=plan,
    )


@Operation(
    "GET /timeline",
    "now tasks:[Task] landed:[integer] progress:{integer} total cost:Cost run?:Run",
    spans=BOOLEAN.about("false: leave each task's spans empty"),
)
def timeline(tx: Tx, plan: str, spans: bool = True) -> Json:
    """Each task of a plan, in its order, with how its time was spent."""
    diagnosis, tasks = Diagnosis(tx), []
    for thread in tx.rows(
        """SELECT t.*, key, in_file, ticked FROM threads t INDEXED BY threads_by_plan
        LEFT JOIN plan_tasks ON thread_id = id WHERE t.plan = :plan
        ORDER BY position NULLS LAST, id""",
        plan=plan,
    ):
        task = describe_with_steps(diagnosis, thread)
        task["spans"] = spans_of(tx, thread["id"]) if spans else []
        task["in_file"] = bool(thread["in_file"])
        if thread["key"]:
            task["key"] = thread["key"]
        if thread["ticked"]:
            task["ticked"] = True
        tasks.append(task)
    landed = landed_in(tx, plan)
    return {"now": tx.now, "tasks": tasks, "landed": landed, **describe_progress(tx, plan)}


def holdings_of(tx: Tx, agent_id: int) -> Json:
    """What an agent holds, with a revision that changes whenever that does."""
    claims = sorted(threads_held_by(tx, agent_id), key=lambda thread: thread["id"])
    sql = "SELECT DISTINCT path FROM reservations WHERE agent_id = :agent ORDER BY key"
    paths = tx.column(sql, agent=agent_id)
    revisions = [revision_of(tx, thread["id"]) for thread in claims]
    return {
        "claims": [{"id": thread["id"], "title": thread["title"]} for thread in claims],
        "paths": paths,
        "revision": digest(to_json([revisions, paths]))[:12],
    }


def member_has(member: Json, word: str) -> bool:
    """Whether a word of a filter finds an agent. #7 finds only the holder of thread 7."""
    claims = member["claims"]
    if word.startswith("#") and is_digits(word[1:]):
        return any(word == f"#{claim['id']}" for claim in claims)
    texts = [member["name"], member["role"], member["status"], *member["paths"]]
    texts += [claim["title"] for claim in claims]
    return any(search_key(word) in search_key(text) for text in texts if text)


@Operation("GET /team", "now agents:[Member]", words=LINE.about("all must occur in what is shown"))
def team(tx: Tx, words: str = "") -> Json:
    """List the agents with what each holds and how much it has not read."""
    members = [
        {
            **describe_agent(tx, agent),
            **holdings_of(tx, agent.id),
            "unread": agent.unread,
            "stopped": has_stopped(agent) or died_with_its_run(tx.store, agent),
        }
        for agent in tx.store.roster
    ]
    found = [each for each in members if all(member_has(each, word) for word in words.split())]
    return {"now": tx.now, "agents": found}


@Operation(
    "GET /threads/{thread_id}/context",
    "now started_at program thread:Card stamp author blockers:[Listing] dependents:[Listing] "
    "subscribers diffs:[integer] landed:[integer]",
)
def thread_context(tx: Tx, thread_id: int) -> Json:
    """A thread's times, author, subscribers, blockers and (up to 1,000) dependents."""
    thread = find_thread(tx, thread_id)

    def listings(theirs: str, ours: str) -> list[Json]:
        sql = f"SELECT listing FROM dependencies JOIN threads ON id = {theirs} WHERE {ours} = :id"
        return [json.loads(row) for row in tx.column(f"{sql} LIMIT {MAX_LIST}", id=thread_id)]

    return {
        "now": tx.now,
        "started_at": tx.store.started_at,  # What was read before then may have been restored away.
        "program": command_prefix(tx.store.config, tx.call),
        "thread": describe_card(Diagnosis(tx), thread),
        "stamp": stamp_of(tx, thread),
        "author": tx.value("SELECT name FROM agents WHERE id = :id", id=thread["created_by"]),
        "blockers": listings("blocker_id", "thread_id"),
        "dependents": listings("thread_id", "blocker_id"),
        "diffs": diff_ids(tx, thread),  # so that a page fetches them only when they change
        "landed": landed_in(tx, thread["plan"]),
        "subscribers": tx.column(
            "SELECT name FROM subscriptions JOIN agents ON id = agent_id WHERE thread_id = :id",
            id=thread_id,
        ),
    }


# ==================================================================================================
# Operations: the admin's
# ==================================================================================================


def require_revision(tx: Tx, thread: Row, revision: int | None, would_act: bool) -> None:
    """If a revision is given, refuse an action on a thread that has changed, or that is moot."""
    if revision is not None and (revision != revision_of(tx, thread["id"]) or not would_act):
        by = f" by {thread['claimed_by_name']}" if thread["claimed_by_name"] else ""
        now = f"Thread {thread['id']} is now {thread['state']}{by}, so nothing was done."
        raise Err.THREAD_CHANGED(f"{now} {Err.THREAD_CHANGED.hint}")


@Operation("POST /admin/threads/{thread_id}/close", refuses=[Err.THREAD_CHANGED])
def admin_close(tx: Tx, thread_id: int, revision: int | None = None) -> Json:
    """Close any thread, as cancelled."""
    thread = find_thread(tx, thread_id)
    require_revision(tx, thread, revision, would_act=not thread["resolution"])
    if not thread["resolution"]:
        tx.audit("admin_close_thread", thread_id)
        close_as(tx, thread, "cancelled", "the admin")
    return ok()


@Operation("POST /admin/threads/{thread_id}/reopen", refuses=[Err.THREAD_CHANGED])
def admin_reopen(tx: Tx, thread_id: int, revision: int | None = None) -> Json:
    """Make a closed, parked, asking or declined thread ready again. A held one is left alone."""
    thread = find_thread(tx, thread_id)
    is_set_back = thread["resolution"] or thread["asked_by"] or thread["strikes"]
    require_revision(tx, thread, revision, would_act=is_set_back and not holder_of(thread))
    if not holder_of(thread):
        reopen_thread(tx, thread)
        tx.announce("thread_updated", thread_id=thread_id)
        tx.audit("admin_reopen_thread", thread_id)
        if is_set_back:
            what = f"The admin reopened it; it was {thread['state']}."
            post_notice(tx, thread_id, "reopened", what)
    return ok()


@Operation(
    "POST /admin/threads/{thread_id}/release",
    "ok hint?",
    Command("take-back", Group.STEER),
    refuses=[Err.ALREADY_CLAIMED, Err.THREAD_CHANGED],
    agent_id=ID.about("only from this agent"),
)
def admin_release(
    tx: Tx, thread_id: int, agent_id: int | None = None, revision: int | None = None
) -> Json:
    """Take a thread from its holder, as the admin."""
    thread = find_thread(tx, thread_id)
    holder = holder_of(thread)
    require_revision(tx, thread, revision, would_act=bool(holder))
    if not holder:
        return ok(hint="Nobody held it, so that changed nothing.")
    if agent_id not in (None, holder):
        hint = f"It has passed to {thread['claimed_by_name']} meanwhile. Look again."
        raise Err.ALREADY_CLAIMED(hint, claimed_by=holder)
    what = f"The admin took this thread from {thread['claimed_by_name']}."
    post_notice(tx, thread_id, "released", what)
    tx.audit("admin_release_thread", thread_id, holder_id=holder)
    end_claim(tx, thread)
    return ok()


@Operation(
    "POST /admin/agents/{agent_id}/release",
    refuses=[Err.AGENT_CHANGED],
    revision=LABEL.about("act only if it still holds what it did at this revision"),
)
def admin_release_agent(tx: Tx, agent_id: int, revision: str | None = None) -> Json:
    """Free all the threads and paths that an agent holds."""
    agent, held = find_agent(tx, agent_id), holdings_of(tx, agent_id)
    things = [f"thread {claim['id']}" for claim in held["claims"]] + held["paths"]
    if revision is not None and (revision != held["revision"] or not things):
        now = f"{agent['name']} now holds {listed(things) or 'nothing'}"
        raise Err.AGENT_CHANGED(f"{now}, so nothing was done. Look again.")
    for thread in threads_held_by(tx, agent_id):
        admin_release(tx, thread["id"])
    if free_paths(tx, agent_id):
        tx.announce("paths_released", agent_id=agent_id)
    tx.audit("admin_release_agent", agent_id=agent_id)
    return ok()


@Operation(
    "POST /admin/agents/{agent_id}/revoke",
    revision=LABEL.about("makes no difference: this acts whatever the agent has taken since"),
)
def admin_revoke(tx: Tx, agent_id: int, revision: str | None = None) -> Json:
    """Free all that an agent holds, and shut it out. Its messages stay."""
    admin_release_agent(tx, agent_id)
    if not find_agent(tx, agent_id)["revoked"]:
        tx.update("agents", agent_id, revoked=True)
        tx.run("DELETE FROM subscriptions WHERE agent_id = :id", id=agent_id)
        tx.announce("agent_revoked", agent_id=agent_id)
        tx.audit("admin_revoke_agent", agent_id=agent_id)
    return ok()


@Operation(
    "POST /admin/revoke",
    command=Command("revoke", Group.SERVER, lambda reply: "revoked"),
    refuses=[Err.NO_SUCH_AGENT],
    agent=STRING.about("its name"),
)
def admin_revoke_by_name(tx: Tx, agent: str) -> Json:
    """Shut an agent out and free all that it holds, as the admin."""
    found = tx.store.roster.named(agent)
    if not found:
        guess = did_you_mean(agent, [known.name for known in tx.store.roster])
        raise Err.NO_SUCH_AGENT(f"{guess}GET /agents lists the names.")
    return admin_revoke(tx, found.id)


# ==================================================================================================
# Upkeep: the database's formats
# ==================================================================================================

APPLICATION_ID = int.from_bytes(b"LATT", "big")

# MIGRATIONS[n] takes a database from user_version n to n + 1. Never edit one: add one.
# A `key` is the folded form of the name beside it. Counts are kept by triggers, so that they are
# part of every change and cost nothing to read.
MIGRATIONS = (
    """
    CREATE TABLE agents (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        name TEXT NOT NULL UNIQUE,
        key TEXT NOT NULL,                      -- not unique: the original allowed Bob and bob
        role TEXT,
        status TEXT,
        secret_hash TEXT NOT NULL,
        token_hash TEXT NOT NULL,
        original_token_hash TEXT,
        revoked INTEGER NOT NULL DEFAULT 0,
        last_seen INTEGER,
        unread INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX agents_by_key ON agents (key);

    CREATE TABLE roles (
        name TEXT PRIMARY KEY,
        key TEXT NOT NULL,
        created_by INTEGER NOT NULL,
        created_at INTEGER NOT NULL
    );

    CREATE TABLE threads (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        title TEXT NOT NULL,
        created_by INTEGER NOT NULL,
        created_at INTEGER,
        wants_role TEXT,
        role_key TEXT,
        priority INTEGER NOT NULL DEFAULT 2,
        expires_at INTEGER,
        resolution TEXT,                        -- null while open
        closed_at INTEGER,
        claimed_by INTEGER,
        claimed_by_name TEXT,
        claimed_at INTEGER,
        lease_seconds INTEGER,
        lapsed_holder INTEGER,                  -- may still finish, until the next claim
        attempts INTEGER NOT NULL DEFAULT 0,
        strikes INTEGER NOT NULL DEFAULT 0,     -- lapses and declines
        blocked INTEGER NOT NULL DEFAULT 0,     -- these two are kept by settle()
        stuck INTEGER NOT NULL DEFAULT 0,
        message_count INTEGER NOT NULL DEFAULT 0,
        last_activity INTEGER,
        status TEXT AS (iif(resolution IS NULL, 'open', 'closed')) STORED,
        state INTEGER AS (
            iif(resolution IS NULL, blocked, 4) + 2 * (claimed_by IS NOT NULL)
        ) STORED,
        parked INTEGER AS (strikes >= 3 AND role_key IS NOT NULL AND resolution IS NULL) STORED,
        listing TEXT AS (rtrim(json_object(     -- the row of GET /threads, ready to send
            'id', id, 'title', title, 'status', status, 'created_by', created_by,
            'claimed_by', claimed_by, 'wants_role', wants_role, 'expires_at', expires_at,
            'message_count', message_count, 'last_activity', last_activity, 'priority', priority,
            'blocked', json(iif(state & 1, 'true', 'false')), 'resolution', resolution,
            'claimed_by_name', claimed_by_name
        ), '}') || iif(parked, ',"parked":true}', '}')) STORED,
        paths TEXT NOT NULL DEFAULT '[]'
    );
    CREATE INDEX threads_by_state ON threads (state);
    CREATE INDEX threads_by_role ON threads (state, role_key);
    CREATE INDEX threads_queue ON threads (state, parked, role_key, priority, attempts)
        WHERE role_key IS NOT NULL AND resolution IS NULL;
    CREATE INDEX threads_held ON threads (claimed_by, lease_seconds)
        WHERE claimed_by IS NOT NULL AND resolution IS NULL;
    CREATE INDEX threads_expiring ON threads (expires_at)
        WHERE expires_at IS NOT NULL AND resolution IS NULL;
    CREATE INDEX threads_stuck ON threads (stuck) WHERE stuck;
    CREATE INDEX threads_finished ON threads (closed_at)
        WHERE closed_at IS NOT NULL AND coalesce(role_key, claimed_by) IS NOT NULL;

    CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        thread_id INTEGER NOT NULL,
        opens INTEGER NOT NULL DEFAULT 0,       -- whether it is its thread's first
        author_id INTEGER,                      -- null in a notice
        kind TEXT NOT NULL DEFAULT 'message',
        link_thread_id INTEGER,
        created_at INTEGER NOT NULL,
        body TEXT NOT NULL
    );
    CREATE INDEX messages_by_thread ON messages (thread_id);

    CREATE TABLE subscriptions (
        thread_id INTEGER, agent_id INTEGER, PRIMARY KEY (thread_id, agent_id)
    ) WITHOUT ROWID;

    CREATE TABLE notifications (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        agent_id INTEGER NOT NULL,
        thread_id INTEGER NOT NULL,
        message_id INTEGER NOT NULL
    );
    CREATE INDEX notifications_by_agent ON notifications (agent_id);

    CREATE TABLE dependencies (
        thread_id INTEGER, blocker_id INTEGER, PRIMARY KEY (thread_id, blocker_id)
    ) WITHOUT ROWID;
    CREATE INDEX dependencies_by_blocker ON dependencies (blocker_id);

    CREATE TABLE declines (
        thread_id INTEGER, agent_id INTEGER, until INTEGER, PRIMARY KEY (thread_id, agent_id)
    ) WITHOUT ROWID;
    CREATE INDEX declines_by_end ON declines (until);

    CREATE TABLE reservations (
        key TEXT NOT NULL,
        path TEXT NOT NULL,
        agent_id INTEGER NOT NULL,
        thread_id INTEGER,                      -- it lasts as long as this claim,
        lease_seconds INTEGER                   -- or else by a lease of its own
    );
    CREATE UNIQUE INDEX reservations_by_key ON reservations (key, agent_id, ifnull(thread_id, 0));
    CREATE INDEX reservations_by_agent ON reservations (agent_id, thread_id);
    CREATE INDEX reservations_leased ON reservations (agent_id, lease_seconds)
        WHERE lease_seconds IS NOT NULL;

    CREATE TABLE retries (
        agent_id INTEGER NOT NULL,
        key TEXT NOT NULL,
        request_hash TEXT NOT NULL,
        reply TEXT NOT NULL,
        created_at INTEGER NOT NULL,
        UNIQUE (agent_id, key)
    );
    CREATE INDEX retries_by_age ON retries (created_at);

    CREATE TABLE totals (threads INTEGER, messages INTEGER, open INTEGER, stuck INTEGER);
    INSERT INTO totals VALUES (0, 0, 0, 0);

    CREATE TABLE activity (minute INTEGER PRIMARY KEY, posted INTEGER, finished INTEGER);

    CREATE TRIGGER thread_added AFTER INSERT ON threads BEGIN
        UPDATE totals SET threads = threads + 1, open = open + (new.role_key IS NOT NULL);
        INSERT INTO activity SELECT new.created_at / 60000, 1, 0
            WHERE new.role_key IS NOT NULL AND new.created_at IS NOT NULL
            ON CONFLICT (minute) DO UPDATE SET posted = posted + 1;
    END;
    CREATE TRIGGER thread_changed AFTER UPDATE OF role_key, resolution, stuck ON threads BEGIN
        UPDATE totals SET
            open = open + (new.role_key IS NOT NULL AND new.resolution IS NULL)
                        - (old.role_key IS NOT NULL AND old.resolution IS NULL),
            stuck = stuck + (new.role_key IS NOT NULL AND new.stuck)
                          - (old.role_key IS NOT NULL AND old.stuck);
        INSERT INTO activity SELECT new.closed_at / 60000, 0, 1
            WHERE new.role_key IS NOT NULL AND new.closed_at IS NOT NULL
                AND new.resolution = 'done' AND old.resolution IS NULL
            ON CONFLICT (minute) DO UPDATE SET finished = finished + 1;
    END;
    CREATE TRIGGER message_added AFTER INSERT ON messages BEGIN
        UPDATE totals SET messages = messages + 1;
        UPDATE threads SET message_count = message_count + 1, last_activity = new.created_at
            WHERE id = new.thread_id;
        INSERT OR IGNORE INTO subscriptions SELECT new.thread_id, new.author_id
            WHERE new.author_id IS NOT NULL;
    END;
    CREATE TRIGGER notification_added AFTER INSERT ON notifications BEGIN
        UPDATE agents SET unread = unread + 1 WHERE id = new.agent_id;
    END;
    CREATE TRIGGER notification_acked AFTER DELETE ON notifications BEGIN
        UPDATE agents SET unread = unread - 1 WHERE id = old.agent_id;
    END;
    """,
    """
    DROP TRIGGER message_added;
    ALTER TABLE threads RENAME TO old_threads;  -- SQLite can't change a generated column.
    CREATE TABLE threads (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        title TEXT NOT NULL,
        created_by INTEGER NOT NULL,
        created_at INTEGER,
        changed_at INTEGER,                     -- the time that the triggers give to spans
        plan TEXT,
        wants_role TEXT,
        role_key TEXT,
        priority INTEGER NOT NULL DEFAULT 2,
        expires_at INTEGER,
        resolution TEXT,                        -- null while open
        closed_at INTEGER,
        claimed_by INTEGER,
        claimed_by_name TEXT,
        claimed_at INTEGER,
        lease_seconds INTEGER,
        managed INTEGER NOT NULL DEFAULT 0,     -- of its latest claim
        lapsed_holder INTEGER,                  -- may still finish, until the next claim
        asked_by INTEGER,                       -- while it waits for an answer
        cause_id INTEGER,                       -- the message with its question, or last failure
        commit_id TEXT,                         -- what was handed on, or what landed
        attempts INTEGER NOT NULL DEFAULT 0,
        strikes INTEGER NOT NULL DEFAULT 0,     -- lapses and declines
        rounds INTEGER NOT NULL DEFAULT 0,      -- failed ones
        reopenings INTEGER NOT NULL DEFAULT 0,  -- after it was done
        blocked INTEGER NOT NULL DEFAULT 0,     -- these two are kept by settle()
        stuck INTEGER NOT NULL DEFAULT 0,
        behind TEXT,                            -- the key of a reservation that was in its way
        message_count INTEGER NOT NULL DEFAULT 0,
        last_activity INTEGER,
        status TEXT AS (iif(resolution IS NULL, 'open', 'closed')) STORED,
        parked INTEGER AS (strikes >= 3 AND role_key IS NOT NULL AND resolution IS NULL) STORED,
        state TEXT AS (CASE
            WHEN resolution IS NOT NULL THEN resolution
            WHEN claimed_by IS NOT NULL THEN 'held'
            WHEN asked_by IS NOT NULL THEN 'asking'
            WHEN parked THEN 'parked'
            WHEN blocked THEN 'blocked'
            WHEN role_key IS NOT NULL THEN 'ready'
            ELSE 'open' END) STORED,
        shelf INTEGER AS (
            iif(resolution IS NULL, blocked + 8 * (state = 'asking'), 4)
            + 2 * (claimed_by IS NOT NULL)
        ) STORED,
        listing TEXT AS (rtrim(json_object(     -- the row of GET /threads, ready to send
            'id', id, 'title', title, 'status', status, 'created_by', created_by,
            'claimed_by', claimed_by, 'wants_role', wants_role, 'expires_at', expires_at,
            'message_count', message_count, 'last_activity', last_activity, 'priority', priority,
            'blocked', json(iif(shelf & 1, 'true', 'false')), 'resolution', resolution,
            'claimed_by_name', claimed_by_name, 'state', state
        ), '}') || iif(plan IS NULL, '', ',' || ltrim(rtrim(json_object('plan', plan), '}'), '{'))
                || iif(parked, ',"parked":true}', '}')) STORED,
        paths TEXT NOT NULL DEFAULT '[]'
    );
    INSERT INTO threads (
        id, title, created_by, created_at, wants_role, role_key, priority, expires_at, resolution,
        closed_at, claimed_by, claimed_by_name, claimed_at, lease_seconds, lapsed_holder, attempts,
        strikes, blocked, stuck, message_count, last_activity, paths, cause_id)
    SELECT
        id, title, created_by, created_at, wants_role, role_key, priority, expires_at, resolution,
        closed_at, claimed_by, claimed_by_name, claimed_at, lease_seconds, lapsed_holder, attempts,
        strikes, blocked, stuck, message_count, last_activity, paths,
        iif(parked, (SELECT max(m.id) FROM messages m
                     WHERE thread_id = t.id AND NOT opens AND kind != 'parked'), NULL)
    FROM old_threads t;
    DELETE FROM sqlite_sequence WHERE name = 'threads';
    UPDATE sqlite_sequence SET name = 'threads' WHERE name = 'old_threads';
    DROP TABLE old_threads;

    CREATE INDEX threads_by_shelf ON threads (shelf);
    CREATE INDEX threads_by_shelf_and_role ON threads (shelf, role_key);
    CREATE INDEX threads_by_state ON threads (state, shelf);
    CREATE INDEX threads_by_role_and_state ON threads (role_key, state, shelf);
    CREATE INDEX threads_by_plan ON threads (plan) WHERE plan IS NOT NULL;
    CREATE INDEX threads_open_in_plan ON threads (plan, stuck)
        WHERE plan IS NOT NULL AND role_key IS NOT NULL AND resolution IS NULL;
    CREATE INDEX threads_queue ON threads (role_key, behind, priority, attempts)
        WHERE state = 'ready';
    CREATE INDEX threads_plan_queue ON threads (plan, role_key, behind, priority, attempts)
        WHERE state = 'ready' AND plan IS NOT NULL;
    CREATE INDEX threads_behind ON threads (behind) WHERE behind IS NOT NULL;
    CREATE INDEX threads_waiting ON threads (blocked, parked, priority, attempts)
        WHERE role_key IS NOT NULL AND resolution IS NULL AND claimed_by IS NULL;
    CREATE INDEX threads_held ON threads (claimed_by, lease_seconds)
        WHERE claimed_by IS NOT NULL AND resolution IS NULL;
    CREATE INDEX threads_expiring ON threads (expires_at)
        WHERE expires_at IS NOT NULL AND resolution IS NULL;
    CREATE INDEX threads_stuck ON threads (stuck) WHERE stuck;
    CREATE INDEX threads_finished ON threads (closed_at)
        WHERE closed_at IS NOT NULL AND coalesce(role_key, claimed_by) IS NOT NULL;

    ALTER TABLE reservations ADD kept_by INTEGER;  -- who handed them on with the thread
    CREATE INDEX reservations_by_agent_and_key ON reservations (agent_id, key);
    CREATE TABLE lines (key TEXT PRIMARY KEY) WITHOUT ROWID;

    CREATE TABLE plans (name TEXT PRIMARY KEY, total INTEGER);
    CREATE TABLE plan_tasks (
        thread_id INTEGER PRIMARY KEY,
        plan TEXT NOT NULL,
        key TEXT NOT NULL,
        position INTEGER NOT NULL,
        role_key TEXT NOT NULL,
        text_hash TEXT NOT NULL,
        text_id INTEGER,                        -- the reply with its newest text, if that changed
        blockers TEXT NOT NULL DEFAULT '[]',
        dropped INTEGER NOT NULL DEFAULT 0,     -- whether it was cancelled for leaving the plan
        UNIQUE (plan, key)
    );

    CREATE TABLE spans (
        id INTEGER PRIMARY KEY,
        thread_id INTEGER NOT NULL,
        state TEXT NOT NULL,
        role TEXT,
        role_key TEXT,
        agent TEXT,                             -- its holder's name
        since INTEGER NOT NULL,
        until INTEGER
    );
    INSERT INTO spans (thread_id, state, role, role_key, agent, since, until)
        SELECT id, iif(claimed_by, 'held', state), wants_role, role_key, claimed_by_name,
               coalesce(claimed_at, last_activity, 0), closed_at
        FROM threads WHERE resolution IS NULL OR claimed_by IS NOT NULL AND closed_at IS NOT NULL;
    CREATE INDEX spans_by_thread ON spans (thread_id);
    CREATE INDEX spans_held ON spans (role_key, until) WHERE state = 'held' AND until IS NOT NULL;

    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID;
    INSERT INTO facts VALUES ('server', lower(hex(randomblob(6))));

    UPDATE activity SET finished = (            -- Format 1 went on counting reopened work.
        SELECT count(*) FROM threads INDEXED BY threads_finished
        WHERE closed_at >= minute * 60000 AND closed_at < (minute + 1) * 60000
            AND coalesce(role_key, claimed_by) IS NOT NULL
            AND role_key IS NOT NULL AND resolution = 'done');

    CREATE TRIGGER thread_added AFTER INSERT ON threads BEGIN
        UPDATE totals SET threads = threads + 1, open = open + (new.role_key IS NOT NULL);
        INSERT INTO activity SELECT new.created_at / 60000, 1, 0 WHERE new.role_key IS NOT NULL
            ON CONFLICT (minute) DO UPDATE SET posted = posted + 1;
        INSERT INTO spans (thread_id, state, role, role_key, since)
            VALUES (new.id, new.state, new.wants_role, new.role_key, new.created_at);
    END;
    CREATE TRIGGER thread_changed AFTER UPDATE OF role_key, resolution, stuck ON threads BEGIN
        UPDATE totals SET
            open = open + (new.role_key IS NOT NULL AND new.resolution IS NULL)
                        - (old.role_key IS NOT NULL AND old.resolution IS NULL),
            stuck = stuck + (new.role_key IS NOT NULL AND new.stuck)
                          - (old.role_key IS NOT NULL AND old.stuck);
        INSERT INTO activity SELECT new.closed_at / 60000, 0, 1
            WHERE new.role_key IS NOT NULL AND new.resolution = 'done' AND old.resolution IS NULL
            ON CONFLICT (minute) DO UPDATE SET finished = finished + 1;
        UPDATE activity SET finished = finished - 1 WHERE minute = old.closed_at / 60000
            AND old.role_key IS NOT NULL AND old.resolution = 'done' AND new.resolution IS NULL;
    END;
    CREATE TRIGGER thread_moved AFTER UPDATE OF changed_at ON threads
    WHEN new.state != old.state OR new.state = 'ready' AND new.role_key != old.role_key BEGIN
        UPDATE spans SET until = new.changed_at
            WHERE id = (SELECT max(id) FROM spans WHERE thread_id = new.id) AND until IS NULL;
        INSERT INTO spans (thread_id, state, role, role_key, agent, since) VALUES (
            new.id, new.state, new.wants_role, new.role_key,
            iif(new.state = 'held', new.claimed_by_name, NULL), new.changed_at);
    END;
    CREATE TRIGGER message_added AFTER INSERT ON messages BEGIN
        UPDATE totals SET messages = messages + 1;
        UPDATE threads SET message_count = message_count + 1, last_activity = new.created_at
            WHERE id = new.thread_id;
        INSERT OR IGNORE INTO subscriptions SELECT new.thread_id, new.author_id
            WHERE new.author_id IS NOT NULL;
    END;
    CREATE TRIGGER path_freed AFTER DELETE ON reservations
    WHEN EXISTS (SELECT 1 FROM threads WHERE behind = old.key) BEGIN
        INSERT OR IGNORE INTO lines VALUES (old.key);
    END;
    """,
    """
    PRAGMA legacy_alter_table = ON;             -- Other tables' triggers go on naming `threads`.
    ALTER TABLE threads RENAME TO old_threads;  -- SQLite 3.34 can't drop a column.
    PRAGMA legacy_alter_table = OFF;
    CREATE TABLE threads (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        title TEXT NOT NULL,
        created_by INTEGER NOT NULL,
        created_at INTEGER,
        changed_at INTEGER,                     -- the time that the triggers give to spans
        plan TEXT,
        wants_role TEXT,
        role_key TEXT,
        priority INTEGER NOT NULL DEFAULT 2,
        expires_at INTEGER,
        resolution TEXT,                        -- null while open
        closed_at INTEGER,
        claimed_by INTEGER,
        claimed_by_name TEXT,
        claimed_at INTEGER,
        lease_seconds INTEGER,
        managed INTEGER NOT NULL DEFAULT 0,     -- of its latest claim
        lapsed_holder INTEGER,                  -- may still finish, until the next claim
        asked_by INTEGER,                       -- while it waits for an answer
        cause_id INTEGER,                       -- the message with its question, or last failure
        commit_id TEXT,                         -- what was handed on, or what landed
        merges TEXT,                            -- the commit that this task is to merge
        redo_id INTEGER,                        -- the objection with which it was sent back,
        redo_commit TEXT,                       -- and what had landed by then
        accepted INTEGER NOT NULL DEFAULT 0,    -- by a person, so that it needs no review
        attempts INTEGER NOT NULL DEFAULT 0,
        strikes INTEGER NOT NULL DEFAULT 0,     -- lapses and declines
        rounds INTEGER NOT NULL DEFAULT 0,      -- failed ones
        reopenings INTEGER NOT NULL DEFAULT 0,  -- after it was done
        blocked INTEGER NOT NULL DEFAULT 0,     -- these two are kept by settle()
        stuck INTEGER NOT NULL DEFAULT 0,
        behind TEXT,                            -- the key of a reservation that was in its way
        message_count INTEGER NOT NULL DEFAULT 0,
        last_activity INTEGER,
        status TEXT AS (iif(resolution IS NULL, 'open', 'closed')) STORED,
        parked INTEGER AS (strikes >= 3 AND role_key IS NOT NULL AND resolution IS NULL) STORED,
        state TEXT AS (CASE
            WHEN resolution IS NOT NULL THEN resolution
            WHEN claimed_by IS NOT NULL THEN 'held'
            WHEN asked_by IS NOT NULL THEN 'asking'
            WHEN parked THEN 'parked'
            WHEN blocked THEN 'blocked'
            WHEN role_key IS NOT NULL THEN 'ready'
            ELSE 'open' END) STORED,
        listing TEXT AS (rtrim(json_object(     -- the row of GET /threads, ready to send
            'id', id, 'title', title, 'status', status, 'created_by', created_by,
            'claimed_by', claimed_by, 'wants_role', wants_role, 'expires_at', expires_at,
            'message_count', message_count, 'last_activity', last_activity, 'priority', priority,
            'blocked', json(iif(blocked, 'true', 'false')), 'resolution', resolution,
            'claimed_by_name', claimed_by_name, 'state', state
        ), '}') || iif(plan IS NULL, '', ',' || ltrim(rtrim(json_object('plan', plan), '}'), '{'))
                || iif(parked, ',"parked":true}', '}')) STORED,
        paths TEXT NOT NULL DEFAULT '[]'
    );
    INSERT INTO threads (
        id, title, created_by, created_at, changed_at, plan, wants_role, role_key, priority,
        expires_at, resolution, closed_at, claimed_by, claimed_by_name, claimed_at, lease_seconds,
        managed, lapsed_holder, asked_by, cause_id, commit_id, attempts, strikes, rounds,
        reopenings, blocked, stuck, behind, message_count, last_activity, paths)
    SELECT
        id, title, created_by, created_at, changed_at, plan, wants_role, role_key, priority,
        expires_at, resolution, closed_at, claimed_by, claimed_by_name, claimed_at, lease_seconds,
        managed, lapsed_holder, asked_by, cause_id, commit_id, attempts, strikes, rounds,
        reopenings, blocked, stuck, behind, message_count, last_activity, paths
    FROM old_threads;
    DELETE FROM sqlite_sequence WHERE name = 'threads';
    UPDATE sqlite_sequence SET name = 'threads' WHERE name = 'old_threads';
    DROP TABLE old_threads;

    CREATE INDEX threads_by_state ON threads (state, claimed_by IS NOT NULL);
    CREATE INDEX threads_by_role_and_state ON threads (role_key, state, claimed_by IS NOT NULL);
    CREATE INDEX threads_by_plan ON threads (plan) WHERE plan IS NOT NULL;
    CREATE INDEX threads_undone_in_plan ON threads (plan, resolution, stuck)
        WHERE plan IS NOT NULL AND role_key IS NOT NULL AND resolution IS NOT 'done';
    CREATE INDEX threads_queue ON threads (role_key, behind, priority, attempts)
        WHERE state = 'ready';
    CREATE INDEX threads_plan_queue ON threads (plan, role_key, behind, priority, attempts)
        WHERE state = 'ready' AND plan IS NOT NULL;
    CREATE INDEX threads_behind ON threads (behind) WHERE behind IS NOT NULL;
    CREATE INDEX threads_waiting ON threads (state, priority, attempts)
        WHERE role_key IS NOT NULL AND resolution IS NULL AND claimed_by IS NULL;
    CREATE INDEX threads_held ON threads (claimed_by, lease_seconds)
        WHERE claimed_by IS NOT NULL AND resolution IS NULL;
    CREATE INDEX threads_expiring ON threads (expires_at)
        WHERE expires_at IS NOT NULL AND resolution IS NULL;
    CREATE INDEX threads_stuck ON threads (stuck) WHERE stuck;
    CREATE INDEX threads_finished ON threads (closed_at)
        WHERE closed_at IS NOT NULL AND coalesce(role_key, claimed_by) IS NOT NULL;

    CREATE TRIGGER thread_added AFTER INSERT ON threads BEGIN
        UPDATE totals SET threads = threads + 1, open = open + (new.role_key IS NOT NULL);
        INSERT INTO activity SELECT new.created_at / 60000, 1, 0 WHERE new.role_key IS NOT NULL
            ON CONFLICT (minute) DO UPDATE SET posted = posted + 1;
        INSERT INTO spans (thread_id, state, role, role_key, since)
            VALUES (new.id, new.state, new.wants_role, new.role_key, new.created_at);
    END;
    CREATE TRIGGER thread_changed AFTER UPDATE OF role_key, resolution, stuck ON threads BEGIN
        UPDATE totals SET
            open = open + (new.role_key IS NOT NULL AND new.resolution IS NULL)
                        - (old.role_key IS NOT NULL AND old.resolution IS NULL),
            stuck = stuck + (new.role_key IS NOT NULL AND new.stuck)
                          - (old.role_key IS NOT NULL AND old.stuck);
        INSERT INTO activity SELECT new.closed_at / 60000, 0, 1
            WHERE new.role_key IS NOT NULL AND new.resolution = 'done' AND old.resolution IS NULL
            ON CONFLICT (minute) DO UPDATE SET finished = finished + 1;
        UPDATE activity SET finished = finished - 1 WHERE minute = old.closed_at / 60000
            AND old.role_key IS NOT NULL AND old.resolution = 'done' AND new.resolution IS NULL;
    END;
    CREATE TRIGGER thread_moved AFTER UPDATE OF changed_at ON threads
    WHEN new.state != old.state OR new.state = 'ready' AND new.role_key != old.role_key BEGIN
        UPDATE spans SET until = new.changed_at
            WHERE id = (SELECT max(id) FROM spans WHERE thread_id = new.id) AND until IS NULL;
        INSERT INTO spans (thread_id, state, role, role_key, agent, since) VALUES (
            new.id, new.state, new.wants_role, new.role_key,
            iif(new.state = 'held', new.claimed_by_name, NULL), new.changed_at);
    END;

    CREATE TABLE steps (
        id INTEGER PRIMARY KEY,
        thread_id INTEGER NOT NULL,
        span_id INTEGER NOT NULL,               -- during which it was reported
        kind TEXT NOT NULL,                     -- with its outcome, one of STEP_OUTCOMES
        outcome TEXT NOT NULL,
        agent TEXT,                             -- the program, such as claude
        worker TEXT NOT NULL,                   -- who reported it
        at INTEGER NOT NULL,
        ms INTEGER,
        tokens INTEGER,                         -- these two are null where unknown
        dollars REAL,
        change TEXT,                            -- the next two, summed up
        files TEXT,
        old_tests TEXT NOT NULL,
        note TEXT NOT NULL
    );
    CREATE INDEX steps_by_thread ON steps (thread_id);

    ALTER TABLE lines RENAME TO freed_paths;
    ALTER TABLE spans ADD for_paths INTEGER NOT NULL DEFAULT 0;  -- ready, but its paths were taken
    ALTER TABLE agents ADD managed INTEGER NOT NULL DEFAULT 0;   -- of its latest claim
    UPDATE agents SET managed = 1 WHERE id IN (SELECT claimed_by FROM threads WHERE managed);


    ALTER TABLE plans ADD managed INTEGER NOT NULL DEFAULT 0;   -- whether it is a run's

    ALTER TABLE plan_tasks RENAME TO old_plan_tasks;  -- SQLite can't drop a NOT NULL.
    CREATE TABLE plan_tasks (
        thread_id INTEGER PRIMARY KEY,
        plan TEXT NOT NULL,
        key TEXT,                               -- null once another thread has taken it
        place TEXT,                             -- null for a task that is known by its key alone
        position INTEGER NOT NULL,
        title TEXT NOT NULL,
        role_key TEXT NOT NULL,
        text_hash TEXT NOT NULL,
        text_id INTEGER,                        -- the reply with its newest text, if that changed
        fingerprint TEXT,                       -- null in a row from format 2
        blockers TEXT NOT NULL DEFAULT '[]',
        in_file INTEGER NOT NULL DEFAULT 1,     -- whether the latest posting had it
        dropped INTEGER NOT NULL DEFAULT 0,     -- whether it was cancelled for leaving the plan
        ticked INTEGER NOT NULL DEFAULT 0,      -- whether only its tick closed it
        UNIQUE (plan, key)
    );
    INSERT INTO plan_tasks (thread_id, plan, key, position, title, role_key, text_hash, text_id,
                            blockers, in_file, dropped)
        SELECT id, p.plan, key, position, title, p.role_key, text_hash, text_id,
               blockers, NOT dropped, dropped AND resolution IS 'cancelled'
        FROM old_plan_tasks p JOIN threads ON id = thread_id;
    DROP TABLE old_plan_tasks;
    CREATE TRIGGER plan_task_reopened AFTER UPDATE OF resolution ON threads
    WHEN new.plan IS NOT NULL AND new.resolution IS NULL BEGIN
        UPDATE plan_tasks SET dropped = 0, ticked = 0 WHERE thread_id = new.id;
    END;
    """,
    """
    ALTER TABLE threads ADD carries TEXT;
    ALTER TABLE threads ADD mends TEXT;
    ALTER TABLE messages ADD summary TEXT;
    ALTER TABLE messages ADD purpose TEXT;
    ALTER TABLE messages ADD actor TEXT;
    ALTER TABLE steps ADD output TEXT NOT NULL DEFAULT '';
    ALTER TABLE plans ADD run TEXT;
    CREATE TABLE diffs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        thread_id INTEGER NOT NULL,
        commit_id TEXT,
        more_files INTEGER NOT NULL,
        files TEXT NOT NULL
    );
    CREATE INDEX diffs_by_thread ON diffs (thread_id, commit_id);
    CREATE TRIGGER thread_closed AFTER UPDATE OF resolution ON threads
    WHEN new.resolution IS NOT NULL BEGIN
        DELETE FROM diffs WHERE thread_id = new.id AND commit_id IS NULL;
    END;
    UPDATE messages SET summary = substr(body, 1, instr(body, '\n\nIts output:\n') - 1)
        WHERE instr(body, '\n\nIts output:\n') > 1;
    UPDATE steps SET note = substr(note, 1, instr(note, '\n\nIts output:\n') - 1),
                     output = substr(note, instr(note, '\n\nIts output:\n') + 14)
        WHERE instr(note, '\n\nIts output:\n');
    UPDATE messages SET purpose = 'restated' WHERE id IN (SELECT text_id FROM plan_tasks)
        OR body GLOB 'The plan now gives this task as follows.\n\n*';
    """,
)

# The original's tables, with the columns that all of its versions have.
ORIGINAL_TABLES = {
    "agents": {"id", "name", "secret"},
    "threads": {"id", "title", "status", "created_by"},
    "messages": {"id", "thread_id", "author_id", "body", "link_thread_id", "created_at"},
    "subscriptions": {"thread_id", "agent_id"},
    "notifications": {"id", "agent_id", "thread_id", "message_id", "acked"},
}
ORIGINAL_LATER_COLUMNS = {
    "agents": {"role", "status", "token", "last_seen"},
    "threads": {"claimed_by", "wants_role", "expires_at"},
}
# Text that clients chose. JavaScript can store half an emoji, which no reader could decode.
ORIGINAL_FREE_TEXT = (
    ("agents", "name"),
    ("agents", "role"),
    ("agents", "status"),
    ("threads", "title"),
    ("threads", "wants_role"),
    ("messages", "body"),
    ("roles", "name"),
)

# Fills version 1 from the original's tables, renamed old_*. Triggers work out the counts.
ORIGINAL_IMPORT = {
    "agents": """
        INSERT INTO agents (id, name, key, role, status, last_seen,
                            secret_hash, token_hash, original_token_hash)
        SELECT id, name, fold(trim(name)), nullif(role, ''), status, last_seen, digest(secret),
               digest(derive_token(id, secret)), digest(nullif(token, '')) FROM old_agents;
        INSERT INTO roles SELECT name, fold(trim(name)), created_by, created_at FROM old_roles""",
    "threads": """
        INSERT INTO threads (id, title, created_by, created_at, wants_role, role_key, expires_at,
                             claimed_by, claimed_by_name, attempts)
        SELECT t.id, title, created_by, first.created_at, wants_role,
               fold(nullif(trim(wants_role), '')), expires_at,
               claimed_by, a.name, claimed_by IS NOT NULL
        FROM old_threads t LEFT JOIN agents a ON a.id = claimed_by
        LEFT JOIN (SELECT thread_id, min(id), created_at FROM old_messages GROUP BY thread_id) first
            ON first.thread_id = t.id""",
    "messages": """
        INSERT INTO messages (id, thread_id, opens, author_id, link_thread_id, created_at, body)
        SELECT id, thread_id, id IN (SELECT min(id) FROM old_messages GROUP BY thread_id),
               author_id, link_thread_id, created_at, body FROM old_messages ORDER BY id;
        UPDATE threads SET resolution = 'done', closed_at = last_activity
            WHERE id IN (SELECT id FROM old_threads WHERE status = 'closed')""",
    "subscriptions": """
        DELETE FROM subscriptions;
        INSERT OR IGNORE INTO subscriptions SELECT thread_id, agent_id FROM old_subscriptions""",
    "notifications": """
        INSERT INTO notifications SELECT id, agent_id, thread_id, message_id
            FROM old_notifications WHERE NOT acked""",
}


# ==================================================================================================
# Upkeep: opening, copying and restoring the database
# ==================================================================================================

LOCK_NAME = "server.lock"  # The first release knows only this lock, which is SQLite's.


def connect_read_only(path: Path) -> sqlite3.Connection:
    """Open a database only to read it. Apple's SQLite needs telling when it has no WAL."""
    at_rest = not any(os.path.exists(f"{path}{end}") for end in ("-wal", "-journal"))
    return connect(path, "ro&immutable=1" if at_rest else "ro")


def columns_of(db: sqlite3.Connection, table: str) -> set[str]:
    rows = db.execute("SELECT name FROM pragma_table_info(:table)", {"table": table})
    return {row["name"] for row in rows}


def checked_format(path: Path, check: str = "quick_check") -> int | None:
    """A database's format version: 0 for the original's, None if it is empty. Writes nothing."""
    with closing(connect_read_only(path)) as db:
        (owner,) = db.execute("PRAGMA application_id").fetchone()
        (version,) = db.execute("PRAGMA user_version").fetchone()
        tables = db.execute(
            "SELECT 1 FROM sqlite_master "
            "WHERE tbl_name NOT GLOB 'sqlite_*' AND tbl_name NOT GLOB '_litestream_*'"
        ).fetchall()
        if (owner, version) == (0, 0) and not tables:
            return None
        if owner == APPLICATION_ID:
            is_known = version > 0
        else:
            is_known = (owner, version) == (0, 0) and all(
                names <= columns_of(db, table) for table, names in ORIGINAL_TABLES.items()
            )
        if not is_known:
            raise Fatal(f"{path} is not a Lattice database, or is one from a newer Lattice")
        if version > len(MIGRATIONS):
            raise Fatal(f"{path} is from a newer Lattice (format {version}); upgrade lattice.py")
        (verdict,) = db.execute(f"PRAGMA {check}(1)").fetchone()
        if verdict != "ok":
            raise sqlite3.DatabaseError(f"the file is damaged: {one_line(verdict)}")
        return int(version)


def copy_database(db: sqlite3.Connection, path: Path) -> None:
    """Write a private copy, which gets its name only once it is complete, checked and synced."""
    draft = path.with_name(".unfinished-copy")
    leftovers = (draft, draft.with_name(draft.name + "-journal"))
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    try:
        for leftover in leftovers:
            leftover.unlink(missing_ok=True)
        open(draft, "x", opener=open_private).close()
        db.execute("VACUUM INTO :path", {"path": str(draft)})
        checked_format(draft)
        move_into_place(draft, path)
    finally:
        for leftover in leftovers:
            leftover.unlink(missing_ok=True)


def connect_exclusively(path: Path) -> sqlite3.Connection:
    """Open a database that no other program has open, and keep them out until it is closed."""
    db = connect(path, "rw", patience=0.2)
    try:
        db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
    except sqlite3.DatabaseError as error:
        db.close()
        if "locked" in str(error):
            raise Fatal(f"another program has {path} open; stop it first") from None
        raise
    return db


def file_stamp(seconds: float | None = None) -> str:
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(seconds))


def migration(version: int) -> str:
    """The SQL that takes a database from this format to the next."""
    stamps = f"PRAGMA user_version = {version + 1}; PRAGMA application_id = {APPLICATION_ID};"
    return MIGRATIONS[version] + stamps


def set_last_id(db: sqlite3.Connection, table: str, last: int) -> None:
    values = {"table": table, "last": last}
    db.execute("DELETE FROM sqlite_sequence WHERE name = :table", values)
    db.execute("INSERT INTO sqlite_sequence (name, seq) VALUES (:table, :last)", values)


def adopt_original(config: Config, report: Callable[[str], None]) -> None:
    """Turn the original's database into version 1, in one transaction that a kill undoes."""
    with closing(connect_exclusively(config.db_path)) as db:
        # Named after its newest message, so that one failed try after another leaves one copy.
        (newest,) = db.execute("SELECT ifnull(max(created_at), 0) / 1000 FROM messages").fetchone()
        kept = config.backup_folder / f"original-{file_stamp(newest)}.db"
        report(f"upgrading the original's database; first copying it to {kept}")
        copy_database(db, kept)
        db.create_function("digest", 1, lambda text: None if text is None else digest(str(text)))
        db.create_function("derive_token", 2, derive_token)
        db.create_function("decoded", 1, lambda raw: (raw or b"").decode("utf-8", "replace"))
        # VACUUM clears old secrets from free pages; secure_delete, those in the dropped table.
        db.executescript("VACUUM; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
        tables = [*ORIGINAL_TABLES, "roles"]
        script = ["BEGIN", "CREATE TABLE IF NOT EXISTS roles (name, created_by, created_at)"]
        for table, later in ORIGINAL_LATER_COLUMNS.items():
            script += [f"ALTER TABLE {table} ADD {name}" for name in later - columns_of(db, table)]
        for table, column in ORIGINAL_FREE_TEXT:
            repaired = f"decoded(CAST({column} AS BLOB))"
            script += [f"UPDATE {table} SET {column} = {repaired} WHERE {column} != {repaired}"]
        script += [f"ALTER TABLE {table} RENAME TO old_{table}" for table in tables]
        db.executescript(";".join([*script, migration(0)]))
        for step, (table, statements) in enumerate(ORIGINAL_IMPORT.items(), 1):
            (rows,) = db.execute(f"SELECT count(*) FROM old_{table}").fetchone()
            report(f"upgrading, step {step} of {len(ORIGINAL_IMPORT)}: {rows:,} {table}")
            for statement in statements.split(";"):
                db.execute(statement)
        used = ids_used(db)
        for table in tables:  # Ids are never reused, so each table inherits its sequence.
            last = max(used.get(table, 0), used.get(f"old_{table}", 0))
            if last:
                set_last_id(db, table, last)
            db.execute(f"DROP TABLE old_{table}")
        db.commit()
    report("upgrade complete")


def prepare_folder(folder: Path, setting: str, *files: Path | str, mode: int = 0o777) -> None:
    """Make a folder, and check that it and these files of it can be written."""
    try:
        folder.mkdir(mode, parents=True, exist_ok=True)
    except OSError as error:
        raise Fatal(f"can't make the folder {folder} for {setting}: {error.strerror}") from None
    for needed in (folder, *files):
        if os.path.exists(needed) and not os.access(needed, os.W_OK):
            if sys.platform == "win32":
                raise Fatal(f"can't write to {needed}")
            user = f"{os.getuid()}:{os.getgid()}"
            raise Fatal(
                f"can't write to {needed}; give {folder} to user {user}. For a Docker volume: "
                f"docker run --rm -u 0 -v lattice-data:/data lattice chown -R {user} /data"
            )


class FolderInUse(Fatal):
    """Another server has locked the database's folder."""


def lock_database(path: Path) -> ExitStack:
    """Make the database's folder and lock it: two servers there would share backups and audits."""
    if path.parent in (data_folder_in_git(), parse_location(str(DEFAULTS.db_path.parent))):
        make_private_folder(path.parent)
    if path.is_dir():
        raise Fatal(f"{path} is a folder; DB_PATH names a file, such as {path / 'threads.db'}")
    lock_file = path.with_name(LOCK_NAME)
    prepare_folder(path.parent, "DB_PATH", lock_file, path, f"{path}-wal", f"{path}-shm")
    in_use = FolderInUse(f"another Lattice server is already using {path}, or a database beside it")
    with ExitStack() as held:
        if not held.enter_context(FileLock(path.parent)).take(0):
            raise in_use
        first_release = held.enter_context(closing(connect(lock_file, "rwc", patience=0)))
        try:
            first_release.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            raise in_use if "locked" in str(error) else error from None
        return held.pop_all()


def move_data_folder(old: Path, new: Path) -> None:
    """Rename the folder of a database that no server is using."""
    lock_database(old.absolute() / DEFAULTS.db_path.name).close()  # Windows moves no open file.
    new.parent.mkdir(WORKPLACE_MODE, parents=True, exist_ok=True)
    old.rename(new)


def open_database(config: Config, report: Callable[[str], None]) -> sqlite3.Connection:
    """The one connection that writes, on a database brought up to date."""
    if sqlite3.sqlite_version_info < (3, 34):
        raise Fatal(f"SQLite 3.34 or newer is needed; this Python has {sqlite3.sqlite_version}")
    if config.backup_dir:
        prepare_folder(config.backup_dir, "LATTICE_BACKUP_DIR", mode=0o700)
    with suppress(FileExistsError):
        open(config.db_path, "x", opener=open_private).close()
    version = checked_format(config.db_path)
    if version is None and any(config.backup_folder.glob(BACKUP_NAMES)):
        report(f"warning: the database is new, though {config.backup_folder} has backups")
    if version == 0:
        adopt_original(config, report)
        version = 1
    db = connect(config.db_path, "rw")
    db.executescript(
        """PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
        PRAGMA journal_size_limit = 4194304"""
    )
    # Format 1 kept no record of its ids, so with none beside it, it is simply being upgraded.
    may_be_restored = version and (version >= 2 or ids_file(config.db_path).exists())
    for step in range(version or 0, len(MIGRATIONS)):
        if version:
            report(f"upgrading the database to format {step + 1}")
        db.executescript(f"BEGIN IMMEDIATE; {migration(step)} COMMIT")
    if may_be_restored:
        skip_ids_if_restored(db, config.db_path, report)
    with suppress(sqlite3.OperationalError):  # A full disk must not stop the start.
        db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")  # counts as a change
    db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
    db.execute("PRAGMA temp_store = MEMORY")  # only now, as a migration sorts whole tables
    return db


def last_ids(path: Path) -> dict[str, int]:
    """The highest id that each table has given out, as far as the file can be read."""
    with suppress(sqlite3.DatabaseError), closing(connect_read_only(path)) as db:
        return ids_used(db)
    return {}


# How many ids are skipped after a restore, when nothing tells how far they had got.
IDS_TO_SKIP = {"agents": 1000, "threads": 10_000, "messages": 10**6, "notifications": 10**6}


def recorded_ids(path: Path) -> Json:
    """What `DataFiles.record_ids` last wrote beside this database."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(ids_file(path).read_bytes()))
    return {}


def skip_ids(db: sqlite3.Connection, used: Json) -> None:
    """Keep a restored database from giving out ids that agents already know as something else.

    An old cursor would hide or ack new notifications, so theirs always leap: as far as the clock,
    so that a second restore from the same backup gives new ones again.
    """
    own = ids_used(db)
    db.execute("BEGIN IMMEDIATE")
    for table, leap in IDS_TO_SKIP.items():
        last = max(own.get(table, 0), used.get(table, 0))
        if table == "notifications":
            last = max(last + leap, Clock().now())
        set_last_id(db, table, last if used else last + leap)
    db.commit()


def skip_ids_if_restored(db: sqlite3.Connection, path: Path, report: Callable[[str], None]) -> None:
    """Notice a database that Litestream, or a plain copy, has taken back in time."""
    (server,) = db.execute("SELECT value FROM facts WHERE name = 'server'").fetchone()
    own, used = ids_used(db), recorded_ids(path)
    if used.pop("server", server) != server:
        used = {}
    is_behind = any(own.get(table, 0) < used.get(table, 0) for table in IDS_TO_SKIP)
    if is_behind or (own and not used):
        report("the database was restored or moved, so ids that may have been used are skipped")
        skip_ids(db, used)


def set_aside(path: Path) -> Path | None:
    """Give a database, with its WAL or journal, a name that nothing replaces or prunes."""
    parts = [end for end in ("", "-wal", "-journal") if os.path.exists(f"{path}{end}")]
    names = (Path(f"{path}.replaced-{file_stamp()}-{n}") for n in itertools.count(1))
    kept = next(name for name in names if not name.exists())
    for end in parts:
        os.replace(f"{path}{end}", f"{kept}{end}")
    return kept if parts else None


def restore_database(source: Path, path: Path) -> Path | None:
    """Put a checked copy of `source` at `path`. Returns where the replaced database now is."""
    if not source.is_file() or source == path:
        raise Fatal(f"{source} is not a backup file")
    if checked_format(source, "integrity_check") is None:
        raise Fatal(f"{source} is empty, not a Lattice backup")
    with lock_database(path):
        owner = (path if path.exists() else path.parent).stat()
        used, recorded = last_ids(path), recorded_ids(path)
        for table in IDS_TO_SKIP.keys() & recorded.keys():
            used[table] = max(used.get(table, 0), recorded[table])
        with suppress(sqlite3.DatabaseError):  # It may be damaged or gone: that is why we're here.
            connect_exclusively(path).close()  # Closing folds its WAL in.
        incoming = path.with_name(path.name + ".incoming")
        with closing(connect_read_only(source)) as db:
            copy_database(db, incoming)
        with closing(connect(incoming, "rw")) as db:
            skip_ids(db, used)
            ids_file(path).write_text(to_json(ids_used(db)))
        if sys.platform != "win32" and os.geteuid() == 0:  # The server itself may not run as root.
            for made in (incoming, ids_file(path), path.with_name(LOCK_NAME)):
                os.chown(made, owner.st_uid, owner.st_gid, follow_symlinks=False)
        kept = set_aside(path)
        Path(f"{path}-shm").unlink(missing_ok=True)
        shutil.rmtree(path.with_name(f".{path.name}-litestream"), ignore_errors=True)
        move_into_place(incoming, path)
        return kept


# ==================================================================================================
# Upkeep: the sweep and backups
# ==================================================================================================

SWEEP_EVERY = 0.5
SWEEP_BATCH = 200  # of each kind, in one transaction, so that requests get their turn
RETRY_KEYS_LAST = DAY
BACKUP_AT = 2 * HOUR  # UTC
BACKUP_RETRY = 5 * MINUTE


def expire(tx: Tx, thread: Row) -> None:
    if thread["role_key"] or thread["claimed_by"]:
        post_notice(tx, thread["id"], "expired", "This thread expired before it was done.")
    tx.audit("expire_thread", thread["id"])
    resolve(tx, thread, "expired")


def lapse(tx: Tx, thread: Row) -> None:
    """Take a thread from a holder whose lease has run out."""
    what = f"{thread['claimed_by_name']} was silent for {thread['lease_seconds']} s"
    post_notice(tx, thread["id"], "lease_lapsed", f"{what} and no longer holds this thread.")
    tx.audit("lease_lapsed", thread["id"], holder_id=thread["claimed_by"])
    end_claim_with_a_strike(tx, thread, lapsed_holder=thread["claimed_by"])


def sweep(tx: Tx) -> bool:
    """End what has run out: threads, leases, declines, retry keys. True if more may be left."""

    def due(sql: str, moment: int) -> list[Any]:
        return tx.column(f"{sql} LIMIT {SWEEP_BATCH}", time=moment)

    def lapsed(sql: str) -> list[Row]:
        rows = tx.rows(sql)
        return [r for r in rows if seconds_silent(tx.store, r["agent_id"]) >= r["lease_seconds"]]

    expired = due("SELECT id FROM threads WHERE expires_at <= :time AND resolution IS NULL", tx.now)
    claims = lapsed(
        f"SELECT claimed_by AS agent_id, lease_seconds, id FROM {held_threads()} AND lease_seconds"
    )
    reservations = lapsed(
        "SELECT DISTINCT agent_id, lease_seconds FROM reservations WHERE lease_seconds IS NOT NULL"
    )
    declines = due("SELECT until FROM declines WHERE until <= :time", tx.now)
    keys = due("SELECT rowid FROM retries WHERE created_at < :time", tx.now - RETRY_KEYS_LAST)
    short_lists = tx.column(
        f"""SELECT key FROM freed_paths WHERE
        (SELECT 1 FROM threads WHERE behind = key LIMIT 1 OFFSET {LONG_WAIT_LIST - 1}) IS NULL
        LIMIT {SWEEP_BATCH}"""
    )
    if not (expired or claims or reservations or declines or keys or short_lists):
        return False
    tx.will_write()
    for thread_id in expired:
        expire(tx, find_thread(tx, thread_id))
    for held in claims[:SWEEP_BATCH]:
        thread = find_thread(tx, held["id"])
        if holder_of(thread):
            lapse(tx, thread)
    for held in reservations:
        free_paths(tx, held["agent_id"], "lease_seconds = :lease", lease=held["lease_seconds"])
        tx.announce("paths_released", agent_id=held["agent_id"])
        tx.audit("reservation_lapsed", holder_id=held["agent_id"])
    if declines:
        tx.run("DELETE FROM declines WHERE until <= :now", now=tx.now)
        tx.effects.append(offer_work)
    sql = "DELETE FROM retries WHERE rowid IN (SELECT value FROM json_each(:keys))"
    tx.run(sql, keys=to_json(keys))
    for key in short_lists:
        tx.run("UPDATE threads SET behind = NULL WHERE behind = :key", key=key)
        tx.run("DELETE FROM freed_paths WHERE key = :key", key=key)
    return True


def copy_live_database(store: Store, path: Path) -> None:
    """Copy through a reader that has the database open, which works even if its file has gone."""
    reader = store.idle_readers.get()
    try:
        copy_database(reader, path)
    finally:
        store.idle_readers.put(reader)


def set_backup_error(store: Store, error: str | None) -> None:
    """Raise or clear the alarm about backups, and store it so that it outlasts a restart."""
    if error != store.backup_error:
        store.backup_error = error
        with suppress(ApiError):
            store.write(lambda tx: tx.replace("facts", name="backup_error", value=error))


def rescue(store: Store) -> None:
    """Save what the open connections can still read of a damaged database."""
    path = store.config.backup_folder / f"rescued-{file_stamp()}.db"
    try:
        with store.backup_lock:
            copy_live_database(store, path)
        store.logs.warn(f"what could be read of the database is saved in {path}")
    except (OSError, sqlite3.Error, Fatal) as error:
        store.logs.warn(f"nothing could be saved from the database: {error}")


def back_up(store: Store) -> Path:
    """Make today's backup, and only then prune the oldest."""
    config, now = store.config, store.clock.now()
    path = config.backup_folder / f"lattice-{iso_time(now)[:10]}.db"
    last_message = "SELECT total(seq) FROM sqlite_sequence WHERE name = 'messages'"
    with store.backup_lock:
        try:
            if store.check() and store.files.overwritten:  # A copy might be half of each.
                raise Fatal("the database file was overwritten")
            saved = last_ids(path).get("messages", 0)
            if saved > store.read(lambda tx: tx.value(last_message)):
                set_aside(path)  # It is of another database, so a new copy is no substitute.
            copy_live_database(store, path)
            os.utime(path, (now / 1000, now / 1000))
            others = sorted(set(config.backup_folder.glob(BACKUP_NAMES)) - {path}, reverse=True)
            for old in others[config.backup_keep - 1 :]:
                old.unlink()
        except (OSError, sqlite3.Error, Fatal, ApiError) as error:
            store.explain(error, writing=False)  # It may be the first to meet a damaged page.
            set_backup_error(store, f"{path}: {error}")
            store.logs.warn(f"backup failed: {store.backup_error}")
            raise Err.BACKUP_FAILED(f"{store.backup_error}. {Err.BACKUP_FAILED.hint}") from None
        set_backup_error(store, None)
    return path


@Operation(
    "POST /admin/backup",
    "path",
    Command("backup", Group.SERVER),
    runs=Runs.READ,
    refuses=[Err.BACKUP_FAILED],
)
def admin_backup(tx: Tx) -> Json:
    """Make a backup now, which replaces today's."""
    path = str(back_up(tx.store))
    tx.audit("admin_backup", path=path)
    return {"path": path}


class Upkeep:
    """The threads that sweep, back up and offer work. None ends because a round of it failed."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        self._seen_saved = store.clock.steady()
        self._backup_due: int | None = None
        self._has_rescued = False
        self._has_data_at_start = bool(store.roster.by_id)

    def start(self) -> None:
        for name, round_ in (("sweep", self.sweep), ("backup", self.back_up_if_due)):
            self._threads.append(start_thread(name, partial(self._repeat, name, round_)))
        self._threads.append(start_thread("offers", self._offer))

    def stop(self) -> None:
        self._stopping.set()
        self.store.offers_due.set()
        last_sweep = partial(self._try, "sweep", self.save_seen)
        self._threads.append(start_thread("last sweep", last_sweep))
        for thread in self._threads:
            thread.join(0.2)

    def sweep(self) -> None:
        if self.store.check():
            if not self._has_rescued:
                self._has_rescued = True
                rescue(self.store)
            return
        while self.store.read(sweep) and not self._stopping.is_set():
            pass
        if self.store.clock.steady() - self._seen_saved >= 30:
            self.save_seen()

    def save_seen(self) -> None:
        """Store `last_seen`, which is kept in memory so that reads need not write."""
        began = self.store.clock.steady()
        heard = [agent for agent in self.store.roster if agent.heard >= self._seen_saved]

        def save(tx: Tx) -> None:
            for agent in heard:
                tx.update("agents", agent.id, last_seen=agent.last_seen)

        if heard:
            self.store.write(save)
        self._seen_saved = began

    def back_up_if_due(self) -> None:
        """Back up each night, and at the start if the last backup is old or failed."""
        now = self.store.clock.now()
        next_night = (now - BACKUP_AT) // DAY * DAY + DAY + BACKUP_AT
        if self._backup_due is None:
            is_fresh = abs(now - (last_backup_at(self.store.config) or 0)) < DAY
            is_needed = self._has_data_at_start and (self.store.backup_error or not is_fresh)
            self._backup_due = now if is_needed else next_night
        self._backup_due = min(self._backup_due, next_night)  # The clock may have been set back.
        if now >= self._backup_due:
            self._backup_due = now + BACKUP_RETRY
            if self.store.roster.by_id:  # Copies of an empty database must not prune real ones.
                back_up(self.store)
            self._backup_due = next_night

    def _repeat(self, name: str, round_: Callable[[], None]) -> None:
        self._try(name, round_)
        while not self._stopping.wait(SWEEP_EVERY):
            self._try(name, round_)

    def _offer(self) -> None:
        due, offer = self.store.offers_due, partial(self.store.read, wake_one_waiter)
        while not self._stopping.is_set() and due.wait():
            due.clear()
            while not self._stopping.is_set() and not self._try("offer of work", offer):
                self._stopping.wait(0.5)

    def _try(self, name: str, round_: Callable[[], None]) -> bool:
        try:
            round_()
        except Exception as error:
            if not isinstance(error, ApiError):  # The cause of one of those has been logged.
                self.store.logs.bug(f"the {name}")
            return False
        return True


# ==================================================================================================
# Upkeep: logs and their export
# ==================================================================================================


class Spool:
    """Hands items to a sink in batches, on its own thread, so that no request waits for a log.

    When the sink stalls, the oldest items are dropped; when it fails, its batch is.
    """

    SIZE = 10_000
    BATCH = 512

    def __init__(
        self,
        name: str,
        sink: Callable[[list[Any]], None],
        pause: float,
        warn: Callable[[str], None],
    ) -> None:
        self._items: deque[Any] = deque(maxlen=self.SIZE)
        self._bell, self._closing = threading.Event(), threading.Event()
        self._thread = start_thread(name, partial(self._drain, name, sink, pause, warn))

    def put(self, item: object) -> None:
        self._items.append(item)
        if not self._bell.is_set():
            self._bell.set()

    def close(self) -> None:
        self._closing.set()
        self._bell.set()
        self._thread.join(0.3)

    def _drain(
        self,
        name: str,
        sink: Callable[[list[Any]], None],
        pause: float,
        warn: Callable[[str], None],
    ) -> None:
        while self._items or not self._closing.is_set():
            self._bell.wait()
            self._closing.wait(pause)
            self._bell.clear()
            while count := len(self._items):
                if count == self.SIZE:
                    warn(f"the {name} can't keep up, and lines were dropped")
                try:
                    sink([self._items.popleft() for _ in range(min(count, self.BATCH))])
                except Exception as error:
                    warn(f"can't write the {name}: {error}")
                if count <= self.BATCH and not self._closing.is_set():
                    break


def write_lines(stream: IO[Any] | None, lines: Iterable[str]) -> None:
    """Write past the stream's buffer, whose lock a stalled pipe would still hold at exit."""
    data = memoryview(utf8("\n".join(lines) + "\n"))
    if os.name == "nt" and isinstance(stream, io.TextIOWrapper) and stream.isatty():
        stream.buffer.write(data)  # A console would take raw bytes to be in its code page.
        stream.buffer.flush()
        return
    while stream and data:
        data = data[os.write(stream.fileno(), data) :]


REJECTED_RECORDS = re.compile(rb'"rejectedLogRecords"\W+([1-9]\d*)')  # "rejectedLogRecords": "3"


class Collector(NamedTuple):
    """Where logs go over OTLP/HTTP JSON."""

    url: str
    headers: dict[str, str]
    timeout: float | None
    resource: dict[str, str]
    tls: Any

    def send(self, entries: list[Json]) -> None:
        """Post a batch, trying again after the failures that the protocol calls passing."""
        logs = {"scope": {"name": "lattice"}, "logRecords": list(map(otlp_record, entries))}
        resource = {"attributes": otlp_attributes(self.resource)}
        body = utf8(to_json({"resourceLogs": [{"resource": resource, "scopeLogs": [logs]}]}))
        headers = {**self.headers, "Content-Type": "application/json"}
        target = urlsplit(self.url)._replace(scheme="", netloc="").geturl() or "/"
        for backoff in (1, 2, 4, 8, 0):
            pause = backoff * (0.5 + os.urandom(1)[0] / 256)
            try:
                with closing(connect_to(self.url, self.timeout, self.tls)) as connection:
                    connection.request("POST", target, body, headers)
                    response = connection.getresponse()
                    answer = response.read(4096)
            except (OSError, http.client.HTTPException) as error:
                problem = str(error)
            else:
                if rejected := REJECTED_RECORDS.search(answer):
                    raise OSError(f"the collector rejected {int(rejected[1])} records")
                if response.status < 300:
                    return
                problem = f"the collector answered {response.status}"
                if response.status not in (429, 502, 503, 504):
                    break
                pause = retry_after(response) or pause
            time.sleep(pause if backoff else 0)
        raise OSError(problem)


def otlp_option(environ: Mapping[str, str], name: str) -> str:
    names = (f"OTEL_EXPORTER_OTLP_LOGS_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, (environ.get(each, "").strip() for each in names)), "")


def otlp_pairs(text: str) -> dict[str, str]:
    split = (pair.partition("=") for pair in text.split(",") if pair.strip())
    return {key.strip(): unquote(value.strip()) for key, _, value in split}


def otlp_tls(option: Callable[[str], str]) -> Any:
    import ssl

    try:
        tls = ssl.create_default_context(cafile=option("CERTIFICATE") or None)
        if option("CLIENT_CERTIFICATE"):
            tls.load_cert_chain(option("CLIENT_CERTIFICATE"), option("CLIENT_KEY") or None)
    except OSError as error:
        problem = f"OTEL_EXPORTER_OTLP_CERTIFICATE or a client's can't be used: {error}"
        raise Fatal(problem, 2) from None
    return tls


def read_collector(environ: Mapping[str, str], warn: Callable[[str], None]) -> Collector | None:
    """Read the OTEL_ variables. They may be for other programs, so some faults are warnings."""
    option = partial(otlp_option, environ)
    exporters = environ.get("OTEL_LOGS_EXPORTER", "").lower().replace(",", " ").split() or ["otlp"]
    disabled = environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if disabled or "otlp" not in exporters or not option("ENDPOINT"):
        return None
    if option("PROTOCOL").lower() == "grpc":
        warn("warning: OTEL_EXPORTER_OTLP_PROTOCOL is grpc, not http/json, so no logs are exported")
        return None
    try:
        timeout = whole_number(0, MAX_INT)(option("TIMEOUT") or 10_000)
    except ValueError:
        warn(
            "warning: OTEL_EXPORTER_OTLP_TIMEOUT is not a number of milliseconds, so it is ignored"
        )
        timeout = 10_000
    url = environ.get("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", "").strip()
    try:
        url = parse_url(url or option("ENDPOINT").rstrip("/") + "/v1/logs")
    except ValueError as error:
        raise Fatal(f"OTEL_EXPORTER_OTLP_ENDPOINT {error}", 2) from None
    headers = otlp_pairs(option("HEADERS"))
    for name, value in headers.items():
        if not (is_made_of(name, "_.-") and value and is_printable_ascii(name + value)):
            raise Fatal(
                "OTEL_EXPORTER_OTLP_HEADERS must be like Name=value,Name=value, in ASCII", 2
            )
    resource = {
        "service.name": "lattice",
        **otlp_pairs(environ.get("OTEL_RESOURCE_ATTRIBUTES", "")),
    }
    if service := environ.get("OTEL_SERVICE_NAME", "").strip():
        resource["service.name"] = service
    tls = otlp_tls(option) if url.startswith("https") else None
    return Collector(url, headers, min(timeout, DAY) / 1000 or None, resource, tls)


def retry_after(response: http.client.HTTPResponse) -> int:
    """The seconds that a response asks us to wait, up to a minute; 0 if it does not say."""
    seconds = response.getheader("Retry-After", "")
    return min(int(seconds), 60) if is_digits(seconds) and len(seconds) < 10 else 0


def otlp_value(value: object) -> Json:
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(otlp_value, value))}}
    kind = {bool: "boolValue", int: "intValue", float: "doubleValue"}.get(type(value))
    return {kind or "stringValue": value if isinstance(value, (bool, float)) else str(value)}


def otlp_attributes(values: Mapping[str, object]) -> list[Json]:
    return [{"key": k, "value": otlp_value(v)} for k, v in values.items() if v is not None]


def otlp_record(entry: Json) -> Json:
    status = entry.get("status", 200)
    number, severity = (17, "ERROR") if status >= 500 else (9, "INFO")
    return {
        "timeUnixNano": str(entry["ts"] * 10**6),
        "observedTimeUnixNano": str(entry["ts"] * 10**6),
        "severityNumber": number,
        "severityText": severity,
        "eventName": "lattice.audit" if "action" in entry else "lattice.request",
        "body": otlp_value(entry.get("action") or f"{entry['method']} {entry['url']} {status}"),
        "attributes": otlp_attributes({**entry, "ts": None}),
    }


class Logs:
    """Requests on stdout, changes in audit.jsonl, both to a collector, and warnings on stderr."""

    def __init__(
        self,
        audit_path: Path,
        out: IO[Any] | None,
        err: IO[Any] | None,
        collector: Collector | None,
    ) -> None:
        # A value is logged only under a key known to be harmless: a mistyped key may hold a secret.
        harmless = "|".join(FIELDS.keys() - {"token", "secret", "new_secret", "body"})
        keys = rf"""[?&](?!(?:{harmless})=)[^=&]*=|(?i:token|secret)(?:["':=]|%22|%3[AaDd])"""
        self._secret_in_url = re.compile(f"({keys})[^&]*")  # ?tokn=abc
        self._out, self._audit_path = out, audit_path
        self._warned: dict[str, float] = {}
        self._warnings = Spool("error log", partial(write_lines, err), 0, lambda line: None)
        self._requests = Spool("request log", self._write_requests, 0.05, self.warn)
        self._audits = Spool("audit log", self._write_audits, 0.02, self.warn)
        self._export = collector and Spool("OTLP export", collector.send, 1, self.warn)
        self.audit = self._audits.put

    def request(self, ts: int, method: str, url: str, status: int, ms: float) -> None:
        self._requests.put(
            {"ts": ts, "method": method, "url": url[:2000], "status": status, "ms": round(ms, 2)}
        )

    def warn(self, line: str) -> None:
        """Tell the operator, but not the same thing twice in a minute."""
        now = time.monotonic()
        if now >= self._warned.get(line, 0):
            if len(self._warned) > 100:
                self._warned.clear()
            self._warned[line] = now + 60
            self._warnings.put("lattice: " + printable(line))

    def bug(self, where: str) -> None:
        """Report the exception that is being handled."""
        import traceback

        self.warn(f"{where} failed: {traceback.format_exc().rstrip()}")

    def close(self) -> None:
        for spool in filter(None, (self._audits, self._requests, self._export, self._warnings)):
            spool.close()

    def _write_requests(self, batch: list[Json]) -> None:
        for entry in batch:
            entry["url"] = self._secret_in_url.sub(r"\1***", entry["url"])
        write_lines(self._out, self._export_and_format(batch))

    def _write_audits(self, batch: list[Json]) -> None:
        lines = self._export_and_format(batch)
        with open(self._audit_path, "ab", opener=open_private) as file:  # anew, so it can rotate
            write_lines(file, lines)

    def _export_and_format(self, batch: list[Json]) -> list[str]:
        if self._export:
            for entry in batch:
                self._export.put(entry)
        return [to_json({**entry, "ts": iso_time(entry["ts"])}) for entry in batch]


# ==================================================================================================
# Gate
# ==================================================================================================

KEEPALIVE_EVERY = 25


class RateLimit:
    """At most so many hits for each key in any minute."""

    def __init__(self, per_minute: int, clock: Clock, setting: str) -> None:
        self.per_minute, self._clock, self._setting = per_minute, clock, setting
        self._hits: dict[object, deque[float]] = {}  # the key hit longest ago comes first
        self._lock = threading.Lock()

    def hit(self, key: object) -> None:
        if not self.per_minute:
            return
        with self._lock:
            now = self._clock.steady()
            while self._hits and next(iter(self._hits.values()))[-1] <= now - 60:
                del self._hits[next(iter(self._hits))]
            hits = self._hits.get(key) or deque(maxlen=self.per_minute)
            if len(hits) == self.per_minute:
                wait = math.ceil(hits[0] + 60 - now)
                if wait > 0:
                    limit = f"The limit is {self.per_minute} a minute ({self._setting})."
                    hint = f"{limit} Try again in {wait} s."
                    raise Err.TOO_MANY_REQUESTS(hint, retry_after=wait)
            hits.append(now)
            self._hits.pop(key, None)
            self._hits[key] = hits


@contextmanager
def listening(bell: Bell, *groups: set[Bell]) -> Iterator[None]:
    """Keep a bell in these groups, so that whoever rings one wakes its owner."""
    for group in groups:
        group.add(bell)
    try:
        yield
    finally:
        for group in groups:
            group.discard(bell)


def identity_field(given: Json, name: str) -> Any:
    value = given.get(name)
    return None if value in (None, "") else FIELDS[name].check(name, value)


def once_only(tx: Tx, key: str, request: object, work: Callable[[], Json]) -> Json:
    """Do `work`, unless this agent has made this request under this key: then repeat the reply."""
    if len(key) > 255:
        hint = "Idempotency-Key must be at most 255 characters."
        raise Err.INVALID(hint, field="Idempotency-Key")
    request_hash = digest(json.dumps(request, sort_keys=True))
    sql = "SELECT * FROM retries WHERE agent_id = :me AND key = :key"
    if earlier := tx.row(sql, me=tx.me.id, key=key):
        if earlier["request_hash"] != request_hash:
            raise Err.KEY_REUSED()
        return dict(json.loads(earlier["reply"]))
    result = work()
    tx.insert(
        "retries",
        agent_id=tx.me.id,
        key=key,
        request_hash=request_hash,
        reply=to_json(result),
        created_at=tx.now,
    )
    return result


class Gate:
    """Applies access, limits, retries and waiting to a call. HTTP and MCP both enter here."""

    def __init__(self, store: Store) -> None:
        self.store, self.config, self.clock = store, store.config, store.clock
        self.stopping = False
        self._joins = RateLimit(self.config.register_limit, self.clock, "LATTICE_REGISTER_LIMIT")
        self._calls = RateLimit(self.config.rate_limit, self.clock, "LATTICE_RATE_LIMIT")

    def answer(self, call: Call) -> Any:
        """Run a call's operation. Returns its reply, or raises an ApiError."""
        op = call.op
        agent = call.agent = self._admit(call)
        arguments = check_fields(call.given, op.fields, op.defaults)
        if op.runs is Runs.PAGE:
            return op.function(self, call, **arguments)
        if op.access is Access.PUBLIC:
            call.insider = bool(agent or not self.config.join_token or self._is_admin(call))
        if agent and arguments.get("wait"):
            result = self._wait(call, agent, arguments)
        else:
            result = self._run(call, arguments)
        if isinstance(result, Feed):
            return self._follow(call, result)
        if op.adds_unread and agent and agent.unread:
            result["unread"] = agent.unread
        return result

    def meter(self, call: Call) -> None:
        self._calls.hit(call.agent or call.address)

    def _run(self, call: Call, arguments: Json) -> Any:
        op = call.op
        key = call.headers.get("idempotency-key") if op.keyed else None

        def work(tx: Tx) -> Any:
            if call.has_waited and call.peer.has_hung_up():  # late: it may have queued to write
                raise HungUp
            if key:
                operate = partial(op.function, tx, **arguments)
                return once_only(tx, key, [op.path, arguments], operate)
            return op.function(tx, **arguments)

        if op.runs is Runs.WRITE:
            return self.store.write(work, call)
        return self.store.read(work, call)

    def _admit(self, call: Call) -> Agent | None:
        """Check access and rate limits, and say which agent is calling, if any."""
        if call.op.access is Access.JOINER:
            return self._admit_joiner(call)
        try:
            agent = self._authorize(call)
        except ApiError:
            self._calls.hit(call.address)
            raise
        if agent and call.op.access is Access.AGENT:
            mark_heard(self.store, agent)
        # The admin has a bucket of its own: a runaway agent at its address must not shut it out.
        reads_as_admin = call.op.metered and not agent and self._is_admin(call)
        if call.op.access is Access.ADMIN or reads_as_admin:
            self._calls.hit((Access.ADMIN, call.address))
        elif call.op.metered:
            self._calls.hit(agent or call.address)
        return agent

    def _is_admin(self, call: Call) -> bool:
        return is_same_secret(call.bearer, self.config.admin_token)

    def _admit_joiner(self, call: Call) -> Agent | None:
        """Let an agent reconnect with its secret, or a new one in within the limits."""
        name, secret = (identity_field(call.given, field) or "" for field in ("name", "secret"))
        agent = self.store.roster.named(name)
        if agent and hmac.compare_digest(agent.secret_hash, digest(secret)):
            return agent
        self._joins.hit(call.address)
        if self.config.join_token and not is_same_secret(call.bearer, self.config.join_token):
            raise Err.UNAUTHORIZED(
                advice="This server is locked: a new agent sends `Authorization: Bearer "
                "JOIN_TOKEN` (LATTICE_JOIN_TOKEN on the command line). To reconnect, send your "
                "secret."
            )
        return None

    def _authorize(self, call: Call) -> Agent | None:
        """Refuse the call, or say which agent makes it, if any.

        It changes nothing, so that a wait or a stream can ask again each time that it wakes, and
        so end with a revocation. The lock comes before identity, because in locked mode a name
        proves nothing, and a stranger must not learn which names exist.
        """
        access = call.op.access
        if access is Access.ADMIN:
            self._require_admin(call)
            return None
        token = call.bearer or (identity_field(call.given, "token") or "").strip()
        agent = self.store.roster.with_token(token) if token else None
        if self.config.join_token and access is not Access.PUBLIC and not agent:
            if access is Access.READER and self._is_admin(call):
                return None
            raise Err.UNAUTHORIZED(
                advice="This server is locked: send your token as `Authorization: Bearer TOKEN` "
                "(on the command line, set LATTICE_AGENT). POST /register gives one."
            )
        if access is Access.AGENT:
            if token and not agent:
                raise Err.UNAUTHORIZED("That token is not valid. POST /register with your secret.")
            agent = self._identify(call, agent)
        if agent and agent.revoked:
            if access is Access.PUBLIC:
                return None
            raise refuse_revoked()
        return agent

    def _require_admin(self, call: Call) -> None:
        if not self.config.admin_token and not call.peer.is_local(call.headers):
            raise Err.ADMIN_LOOPBACK()
        if self.config.admin_token and not self._is_admin(call):
            raise Err.UNAUTHORIZED(
                advice="Send `Authorization: Bearer ADMIN_TOKEN` (on the command line, set it)."
            )

    def _identify(self, call: Call, by_token: Agent | None) -> Agent:
        """The one agent that the token, the name and the id all mean."""
        roster = self.store.roster
        name, agent_id = identity_field(call.given, "name"), identity_field(call.given, "id")
        id_suffices = call.op.path.startswith(("/notif", "/ignore-notif"))  # as in the original
        if not (by_token or name or (id_suffices and agent_id is not None)):
            raise Err.UNAUTHORIZED()
        agent = by_token or (roster.named(name) if name else roster.by_id.get(agent_id))
        if not agent:
            raise Err.UNKNOWN_AGENT(
                "No one agent goes by that. Check the exact spelling, or POST /register first."
            )
        if (name and roster.named(name) is not agent) or agent_id not in (None, agent.id):
            raise Err.UNKNOWN_AGENT("The name, id and token that you sent are not one agent's.")
        return agent

    def _wait(self, call: Call, agent: Agent, arguments: Json) -> Any:
        """The one way to wait: try, sleep until a bell rings, and try again."""
        deadline = self.clock.steady() + arguments["wait"]
        bell = call.bell = call.peer.bell()
        try:
            with listening(bell, agent.bells, agent.waits):
                while True:
                    bell.clear()
                    self._authorize(call)
                    result = self._run(call, arguments)
                    mark_heard(self.store, agent)
                    over = self.stopping or self.clock.steady() >= deadline
                    if over or not isinstance(result, Nothing):
                        return result
                    if call.has_waited and bell in self.store.seekers:  # It was woken in vain.
                        offer_work(self.store)
                    self.clock.wait(bell, deadline)
                    mark_heard(self.store, agent)
                    call.has_waited = True
        finally:
            if self.store.seekers.pop(bell, None):  # It may leave an offer behind.
                offer_work(self.store)

    def _follow(self, call: Call, feed: Feed) -> Iterator[bytes]:
        """A stream's chunks. It ends when the caller or its right to listen does."""
        bell, cursor, events = call.peer.bell(), feed.cursor, self.store.events
        mine = call.agent.bells if call.agent else set()
        rung_by, crowd = (events.bells, events.followers) if feed.of_events else (set(), set())
        quiet_until = self.clock.steady() + KEEPALIVE_EVERY
        yield b": connected\nid: %d\n\n" % cursor  # so that even a first reconnect has a cursor
        with listening(bell, mine, crowd):
            while True:
                with listening(bell, rung_by):
                    bell.clear()
                    if self.stopping or call.peer.has_hung_up():
                        return
                    self._authorize(call)
                    cursor, frames = feed.read(cursor)
                    if not frames and self.clock.steady() < quiet_until:
                        self.clock.wait(bell, quiet_until)
                        continue
                yield frames or b": keepalive\n\n"
                quiet_until = self.clock.steady() + KEEPALIVE_EVERY
                if len(crowd) > 1:  # A crowd takes events in batches, or it would slow each write.
                    time.sleep(min(len(crowd) * 0.003, 1))


# ==================================================================================================
# HTTP: reading requests, and writing replies
# ==================================================================================================

REQUEST_SECONDS = 30  # for a request to arrive, or a reply to be taken
IDLE_SECONDS = 150  # longer than Caddy keeps an idle connection, or a POST could meet our close
MAX_ARRIVING = 64 * MAX_REQUEST  # in all the large requests that are still on their way
HEADROOM = 64 << 20  # memory that new threads' stacks must leave for the requests under way
JSON_TYPE = "application/json"
STATUS_LINES = {code.value: f"HTTP/1.1 {code.value} {code.phrase}\r\n" for code in http.HTTPStatus}

HEAD_END = re.compile(rb"\n\r?\n")  # an empty line
LINE_END = re.compile(rb"\n")
REQUEST_LINE = re.compile(r"([A-Za-z-]{1,20}) ([^\x00-\x20\x7f]+) HTTP/1\.([01])\r?")
HEADER = re.compile(r"(?m)^([!#$%&'*+.^_`|~0-9A-Za-z-]+):([^\x00\r\n]*)\r?$")  # Host: localhost
SCHEME_AND_HOST = re.compile(r"(?i)^https?://[^/?]*")  # http://box:3000
CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]+)[ \t]*(;[^\r]*)?\r")  # 1f;name=value
PROXY_HEADERS = ("forwarded", "via", "x-real-ip", "x-forwarded-")  # how their names start
Poll = getattr(selectors, "PollSelector", selectors.DefaultSelector)  # select() stops at 1,024


class Response(NamedTuple):
    body: bytes
    content_type: str = JSON_TYPE
    status: int = 200
    headers: str = ""  # whole lines, never of a caller's making
    rest: Callable[[], Iterable[bytes]] = lambda: ()  # more of the body, too long to hold in memory


def refusal(error: ApiError) -> Response:
    """The response for an error, with the header that its status calls for."""
    headers = ""
    if error.status in (429, 503):
        headers = f"Retry-After: {error.reply.get('retry_after', 1)}\r\n"
    elif error.status == 401:
        headers = 'WWW-Authenticate: Bearer realm="lattice"\r\n'
    elif error.status == 405:
        headers = f"Allow: {', '.join(error.reply['allow'])}\r\n"
    return Response(utf8(to_json(error.reply)), JSON_TYPE, error.status, headers)


def json_pieces(around: list[bytes], bodies: list[LongBody]) -> Iterator[bytes]:
    """A reply's JSON, with each of its long bodies read only as its turn comes."""
    for before, body in zip(around, bodies):
        yield before
        for part in body.parts():
            yield utf8(to_json(part)[1:-1])
    yield around[-1]


def json_response(reply: Json) -> Response:
    messages = reply.get("messages")
    if not isinstance(messages, list):
        return Response(utf8(to_json(reply)))
    mark = new_secret_text()  # stands for each long body
    text = json.dumps(reply, ensure_ascii=False, separators=(",", ":"), default=lambda _: mark)
    bodies = [message["body"] for message in messages if isinstance(message["body"], LongBody)]
    if not bodies:
        return Response(utf8(text))
    return Response(b"", rest=partial(json_pieces, utf8(text).split(utf8(mark)), bodies))


@lru_cache(1)
def http_date(second: int) -> str:
    from email.utils import formatdate

    return formatdate(second, usegmt=True)


def response_head(response: Response, framing: str) -> bytes:
    return (
        f"{STATUS_LINES[response.status]}Content-Type: {response.content_type}\r\n{framing}"
        f"Date: {http_date(int(time.time()))}\r\nCache-Control: no-store\r\n"
        f"X-Content-Type-Options: nosniff\r\n{response.headers}\r\n"
    ).encode()


def response_bytes(response: Response, keep_open: bool, head_only: bool = False) -> bytes:
    closing_line = "" if keep_open else "Connection: close\r\n"
    length = len(response.body) + sum(map(len, response.rest()))
    head = response_head(response, f"Content-Length: {length}\r\n{closing_line}")
    return head if head_only else head + response.body


def parse_headers(block: str) -> dict[str, str]:
    """Read header lines strictly: one that could be read two ways refuses the request."""
    pairs = HEADER.findall(block)
    if len(pairs) > 100:
        raise Err.HEAD_TOO_LARGE()
    if block and len(pairs) != block.count("\n") + 1:
        raise Err.BAD_REQUEST(advice="Each header must be one line of the form `Name: value`.")
    headers: dict[str, str] = {}
    for name, value in pairs:
        name, value = name.lower(), value.strip(" \t")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def parse_query(query: str) -> Json:
    """A query string's fields. A repeated key gives a list; one that starts with _ is dropped."""
    fields: Json = {}
    for name, value in parse_qsl(query, True, errors="surrogateescape"):
        if name in fields:
            earlier = fields[name]
            fields[name] = earlier if isinstance(earlier, Repeated) else Repeated([earlier])
            fields[name].append(value)
        elif not name.startswith("_"):
            fields[name] = value
    return fields


class Head:
    """A request's line and headers. Polls repeat byte for byte and share one: never change it."""

    def __init__(self, raw: bytes) -> None:
        line, _, block = raw.decode("latin-1").lstrip("\r\n").partition("\n")
        match = REQUEST_LINE.fullmatch(line)
        if not match:
            raise Err.BAD_REQUEST(
                advice="Start with `METHOD /path HTTP/1.1`; write a space as %20."
            )
        self.method, target, minor = match.groups()
        if not target.isascii():
            target = quote(target, "".join(map(chr, range(128))), "latin-1")
        if target[0] != "/":
            target = SCHEME_AND_HOST.sub("", target) or "/"
        path, _, query = target.partition("?")
        self.path: str = path
        self.target, self.query = target, parse_query(query) if query else {}
        self.is_http11, self.headers = minor == "1", parse_headers(block)
        self.keep_open = (
            self.is_http11 and "close" not in self.headers.get("connection", "").lower()
        )
        media_type = self.headers.get("content-type", "").partition(";")[0]
        self.is_markdown = media_type.strip().lower() == "text/markdown"


def parse_json(raw: bytes) -> Any:
    try:
        return json.loads(raw, strict=False)
    except UnicodeDecodeError as error:
        cause = f"The body is not UTF-8 (at byte {error.start})."
    except json.JSONDecodeError as error:
        cause = f"{error}. To post text with no quoting, use Content-Type: text/markdown."
    except (ValueError, RecursionError):
        cause = "It is nested too deeply, or holds a number that is too long."
    raise Err.MALFORMED(cause)


def gather_fields(op: Operation, head: Head, body: bytes) -> Json:
    """The fields of the query string and, over them, those of the body."""
    given = dict(head.query)
    if op.reply == EVENT_STREAM and head.headers.get("last-event-id"):
        given["after"] = head.headers["last-event-id"]  # A browser repeats its first URL.
    if not (body or head.is_markdown) or op.runs is Runs.PAGE:
        return given
    if head.is_markdown and (body or "body" in op.fields):
        given["body"] = body.decode("utf-8", "surrogateescape")
    elif body.strip():
        fields = parse_json(body)
        if not isinstance(fields, dict):
            raise Err.MALFORMED('The body must be an object, such as {"name":"ada"}.')
        given.update(fields)
    return given


class Router:
    """Finds the operation for a method and a path, in which any {segment} is a field."""

    def __init__(self, operations: Iterable[Operation]) -> None:
        self._routes: dict[str, dict[str, Operation]] = {}  # by path, then by method
        for op in operations:
            for path in (op.path, *op.aliases):
                self._routes.setdefault(path, {})[op.method] = op
        self._patterns = {
            route: re.compile(route.replace("{", "(?P<").replace("}", ">[^/]+)"))
            for route in self._routes
            if "{" in route
        }

    def find(self, method: str, path: str) -> tuple[Operation, dict[str, str]]:
        """The operation, and the fields that are in the path."""
        route, segments = self._match(path.rstrip("/") or "/")
        methods = self._routes[route]
        op = methods.get("GET" if method == "HEAD" else method)
        if not op:
            advice = " With curl, add -d '{}'." if "POST" in methods else ""
            raise Err.WRONG_METHOD(f"Use {' or '.join(methods)}.{advice}", allow=sorted(methods))
        return op, segments

    def _match(self, path: str) -> tuple[str, dict[str, str]]:
        if path in self._routes and path not in self._patterns:
            return path, {}
        for route, pattern in self._patterns.items():
            if match := pattern.fullmatch(path):
                return route, match.groupdict()
        suggestion = did_you_mean(spelled_with_id(path), list(map(spelled_with_id, self._routes)))
        raise Err.NOT_FOUND(suggestion + Err.NOT_FOUND.hint)


def spelled_with_id(path: str) -> str:
    """/threads/ID, for /threads/7 or /threads/{thread_id}."""
    return "/".join("ID" if part.isdigit() or "{" in part else part for part in path.split("/"))


def path_field(op: Operation, name: str, segment: str) -> Any:
    try:
        return op.fields[name].parse(unquote(segment))
    except ValueError as error:
        raise Err.INVALID(f"The id in the path {error}.", field=name.replace("_", " ")) from None


# ==================================================================================================
# HTTP: connections, and the server
# ==================================================================================================


# Listed outright, since what `ipaddress` calls private differs from one Python to the next.
PRIVATE_NETWORKS = parse_networks(
    "127.0.0.0/8 10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 169.254.0.0/16 100.64.0.0/10 "
    "::1/128 fc00::/7 fe80::/10"
)


@lru_cache(64)
def is_private_host(host: str, allowed: frozenset[str]) -> bool:
    """Whether a Host header names something that an outside web page can't point at us."""
    match = PLAIN_HOST.fullmatch(host.lower())
    if not match:
        return False
    name = match[1].rstrip(".")
    private = "." not in match[1] or name.endswith((".localhost", ".local", ".internal"))
    return private or name in allowed or name == "localhost" or bool(parse_address(name))


@lru_cache(1024)
def is_private_address(text: str, allowed: Networks) -> bool:
    """Whether open mode serves a caller at this address. Some proxies add its port."""
    address = parse_address(text) or parse_address(text.rpartition(":")[0])
    if not address:
        return False
    return any(address in network for network in PRIVATE_NETWORKS | allowed)


def is_own_origin(origin: str, host: str) -> bool:
    scheme, _, authority = origin.lower().partition("://")
    usual_port = {"http": ":80", "https": ":443"}.get(scheme)
    return bool(usual_port and authority == host.lower().removesuffix(usual_port))


def readable(sockets: Sequence[socket.socket]) -> Iterator[Any]:
    """The sockets that have input, or were closed. Windows can poll at most 512 at a time."""
    for start in range(0, len(sockets), 500):
        with Poll() as poll:
            for sock in sockets[start : start + 500]:
                poll.register(sock, selectors.EVENT_READ)
            yield from (key.fileobj for key, _ in poll.select(0))


class Connection(socketserver.BaseRequestHandler):
    """One client's socket, and the thread that serves it.

    It stands in for http.server's handler, whose header parser is slow and lets ambiguous framing
    through. The socket blocks, because a timeout costs a poll at each call; `Server.tend` ends
    what is overdue instead.
    """

    server: Server

    def setup(self) -> None:
        self.socket: socket.socket = self.request
        self.buffer = bytearray()
        self.arrived = 0  # bytes of the request under way; 0 between requests
        self.deadline = self.server.clock.steady() + REQUEST_SECONDS
        self.waiting_bell: Bell | None = None
        self.server.connections.add(self)

    def handle(self) -> None:
        with suppress(OSError, HungUp):
            while self.serve_one() and not self.server.gate.stopping:
                self.deadline = self.server.clock.steady() + IDLE_SECONDS

    def finish(self) -> None:
        with self.server.lock:  # so that `tend` never touches a socket that is being closed
            self.server.connections.discard(self)

    def serve_one(self) -> bool:
        """Answer one request, and say whether the connection can take another."""
        server, clock = self.server, self.server.clock
        self.arrived, self.waiting_bell = len(self.buffer), None
        if not self.buffer:
            self.receive()
        self.deadline = clock.steady() + REQUEST_SECONDS
        began = time.perf_counter()
        method = target = "-"
        whole = keep_open = False
        try:
            head = self.read_head()
            method, target = head.method, head.target
            body = self.read_body(head.headers, head.is_http11)
            whole, keep_open = True, head.keep_open
            self.deadline = math.inf
            self.arrived = 1  # It is still under way, but no longer counts against MAX_ARRIVING.
            result = self.dispatch(head, body)
        except ApiError as error:
            result = refusal(error)
        except HungUp:
            if whole:
                ms = (time.perf_counter() - began) * 1000
                server.logs.request(clock.now(), method, target, 499, ms)
            raise
        except Exception:
            server.logs.bug(f"{method} {target.partition('?')[0][:200]}")
            result = refusal(Err.INTERNAL())
        status = result.status if isinstance(result, Response) else 200
        ms = (time.perf_counter() - began) * 1000
        server.logs.request(clock.now(), method, target, status, ms)
        head_only = method == "HEAD"
        if not isinstance(result, Response):
            self.stream(() if head_only else result, chunked=head.is_http11 and not head_only)
            return False
        self.send(response_bytes(result, keep_open and not server.gate.stopping, head_only))
        if not head_only:
            for piece in result.rest():
                self.send(piece)
        if not whole:
            self.discard_the_rest()
        return keep_open

    def dispatch(self, head: Head, body: bytes) -> Response | Iterator[bytes]:
        """Refuse a stranger, or take a request through the router and the gate."""
        server, config = self.server, self.server.config
        headers, address = head.headers, self.client_address[0]
        lacks_host = head.is_http11 and "host" not in headers
        if lacks_host or "," in headers.get("host", ""):  # Repeats are joined by commas.
            raise Err.BAD_REQUEST("Send one Host header.")
        server.refuse_other_sites(headers)
        if config.trust_proxy:
            forwarded = headers.get("x-forwarded-for", "").rpartition(",")[2]
            address = forwarded.strip()[:100] or address
        if not (config.join_token or is_private_address(address, config.allowed_networks)):
            raise Err.FORBIDDEN_ADDRESS()
        op, segments = server.router.find(head.method, head.path)
        given = gather_fields(op, head, body)
        for name, segment in segments.items():
            given[name] = path_field(op, name, segment)
        call = Call(op, given, headers, address, self, body)
        result: Json | bytes | Response | Iterator[bytes] = server.gate.answer(call)
        if isinstance(result, dict):
            return json_response(result)
        return Response(result) if isinstance(result, bytes) else result

    def receive(self) -> None:
        """Add the next bytes to the buffer, within the limits on what may be arriving."""
        try:
            data = self.socket.recv(65536)
        except OSError:
            data = b""
        if not data:
            raise HungUp
        self.buffer += data
        self.arrived += len(data)
        if self.arrived > MAX_HEAD + 65536:
            if self.arrived > 8 * MAX_REQUEST:  # a small body in a flood of framing
                raise Err.TOO_LARGE()
            if sum(other.arrived for other in tuple(self.server.connections)) > MAX_ARRIVING:
                raise Err.OVERLOADED("Too many large requests are arriving at once. Try again.")

    def take(self, count: int) -> bytes:
        while len(self.buffer) < count:
            self.receive()
        data = bytes(self.buffer[:count])
        del self.buffer[:count]
        return data

    def take_through(self, end: re.Pattern[bytes], limit: int) -> bytes | None:
        """What comes before `end`, or None if that is more than `limit` bytes."""
        searched = 0
        while not (match := end.search(self.buffer, searched)):
            if len(self.buffer) > limit:
                return None
            searched = max(0, len(self.buffer) - 2)
            self.receive()
        length = match.start()
        return self.take(match.end())[:length] if length <= limit else None

    def read_head(self) -> Head:
        if self.buffer[0] == 0x16:  # a TLS handshake, which would wait for an answer
            raise Err.BAD_REQUEST("This port speaks plain HTTP: use http://.")
        head = self.take_through(HEAD_END, MAX_HEAD)
        if head is None:
            raise Err.HEAD_TOO_LARGE() if b"\n" in self.buffer[:MAX_HEAD] else Err.URL_TOO_LONG()
        return self.server.recent_head(head) if len(head) < 1024 else Head(head)

    def read_body(self, headers: dict[str, str], is_http11: bool) -> bytes:
        length, coding = headers.get("content-length"), headers.get("transfer-encoding")
        if length is None and coding is None:
            return b""
        if coding is not None and (length is not None or coding.lower() != "chunked"):
            raise Err.BAD_REQUEST("Send either Content-Length or Transfer-Encoding: chunked.")
        if length is not None and not is_digits(length):
            raise Err.BAD_REQUEST("Content-Length must be one decimal number.")
        if length is not None and (len(length) > 20 or int(length) > MAX_REQUEST):
            raise Err.TOO_LARGE()
        if is_http11 and headers.get("expect", "").lower() == "100-continue":
            self.socket.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        return self.read_chunks() if length is None else self.take(int(length))

    def read_chunks(self) -> bytes:
        body, malformed = bytearray(), Err.BAD_REQUEST("The chunked body is malformed.")
        while True:
            line = self.take_through(LINE_END, 1024) or b""
            match = CHUNK_SIZE.fullmatch(line)
            if not match:
                raise malformed
            size = int(match[1], 16)
            if not size:
                break
            if len(body) + size > MAX_REQUEST:
                raise Err.TOO_LARGE()
            body += self.take(size)
            if self.take(2) != b"\r\n":
                raise malformed
        while (trailer := self.take_through(LINE_END, MAX_HEAD)) not in (b"\r", b""):
            if trailer is None:
                raise malformed
        return bytes(body)

    def send(self, data: bytes) -> None:
        self.deadline = self.server.clock.steady() + REQUEST_SECONDS
        self.socket.sendall(data)

    def stream(self, chunks: Iterable[bytes], chunked: bool) -> None:
        framing = "Connection: close\r\n"
        if chunked:
            framing += "Transfer-Encoding: chunked\r\n"
        self.send(response_head(Response(b"", EVENT_STREAM), framing))
        with suppress(ApiError):  # Its token was revoked, or the store failed: it can reconnect.
            for chunk in chunks:
                self.send(b"%x\r\n%b\r\n" % (len(chunk), chunk) if chunked else chunk)
                self.deadline = math.inf
        if chunked:
            self.send(b"0\r\n\r\n")

    def discard_the_rest(self) -> None:
        """Read what is left of a refused request, or closing would reset the connection."""
        self.buffer.clear()
        self.arrived, self.deadline = 1, self.server.clock.steady() + 2
        self.socket.shutdown(socket.SHUT_WR)
        while self.socket.recv(65536) and self.server.clock.steady() < self.deadline:
            pass

    def is_local(self, headers: dict[str, str]) -> bool:
        """Whether the caller is on this machine, with no proxy or outside web page behind it."""
        forwarded = any(name.startswith(PROXY_HEADERS) for name in headers)
        private = is_private_host(
            headers.get("host", "localhost"), self.server.config.allowed_hosts
        )
        return is_loopback(self.client_address[0]) and private and not forwarded

    def has_hung_up(self) -> bool:
        try:
            return any(readable([self.socket])) and not self.socket.recv(1, socket.MSG_PEEK)
        except OSError:
            return True

    def bell(self) -> Bell:
        self.waiting_bell = Bell()
        return self.waiting_bell

    def cut(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class PortInUse(Fatal):
    """The address can't be listened on."""


class Server(ThreadingHTTPServer):
    """The whole server: `start` it, and `stop` it. It shares no state with any other."""

    request_queue_size = 4096
    allow_reuse_address = os.name == "posix"  # On Windows it would let two servers share a port.

    def __init__(self, config: Config, clock: Clock, logs: Logs) -> None:
        self.config, self.clock, self.logs = config, clock, logs
        self.router = Router(OPERATIONS.values())
        self.recent_head = lru_cache(256)(Head)  # Parsing is a sixth of a short poll's cost.
        self.lock = threading.Lock()
        self.connections: set[Connection] = set()
        self._open = self._idle_threads = 0
        self._accepted: queue.SimpleQueue[tuple[socket.socket, Any]] = queue.SimpleQueue()
        self._turned_away: deque[socket.socket] = deque()
        self._tended = 0.0
        self.address_family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        with ExitStack() as opened:
            try:
                super().__init__((config.host.strip("[]"), config.port), Connection)
            except (OSError, TypeError, UnicodeError) as error:
                where = f"{config.host} port {config.port}"
                raise PortInUse(f"can't listen on {where}: {error}") from None
            opened.callback(self.server_close)
            opened.enter_context(lock_database(config.db_path))
            self.store = Store(config, clock, logs, open_database(config, logs.warn))
            opened.callback(self.store.close)
            self._opened = opened.pop_all()
        self.gate, self.upkeep = Gate(self.store), Upkeep(self.store)
        host, port = self.socket.getsockname()[:2]
        self.on_loopback = is_loopback(host)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def start(self, tend_every: float = 0.25) -> None:
        self.upkeep.start()
        start_thread("accept", partial(self.serve_forever, tend_every))

    def stop(self) -> None:
        """Finish the requests under way, answer waiters, end streams and close the database."""
        self.gate.stopping = True
        stopper = start_thread("stop", self.shutdown)
        with suppress(OSError):  # Knock, or the accepting thread would sleep out its interval.
            address = urlsplit(self.url)
            socket.create_connection((address.hostname, address.port or 0), 0.2).close()
        stopper.join()
        self.socket.close()
        deadline = time.monotonic() + 2
        while self._open and time.monotonic() < deadline:
            self.tend()
            time.sleep(0.005)
        with self.lock:
            for connection in tuple(self.connections):
                connection.cut()
        self.upkeep.stop()
        self._opened.close()

    def server_bind(self) -> None:
        socketserver.TCPServer.server_bind(self)  # HTTPServer's own does a DNS lookup.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return self.socket.accept()
        except OSError as error:
            self.logs.warn(f"can't accept a connection: {error}")
            time.sleep(0.05)
            raise

    def process_request(self, request: Any, client_address: Any) -> None:
        """Give a connection to an idle thread, which is far cheaper than starting one."""
        with self.lock:
            if self._open >= self.config.max_connections:
                return self.turn_away(request)
            if self._idle_threads:
                self._idle_threads -= 1
            else:
                try:
                    bytes(HEADROOM)  # Untouched pages cost nothing, but count against a cap.
                    start_thread("connection", self.serve_connections)
                except (MemoryError, RuntimeError):  # The system has no memory or thread to spare.
                    return self.turn_away(request)
            self._open += 1
        self._accepted.put((request, client_address))

    def serve_connections(self) -> None:
        """Serve one connection after another. The thread ends after 30 s with none."""
        while True:
            try:
                client, address = self._accepted.get(timeout=30)
            except queue.Empty:
                with self.lock:
                    if self._idle_threads:
                        self._idle_threads -= 1
                        return
                continue
            try:
                Connection(client, address, self)
            except Exception:
                self.logs.bug("a connection")
            with self.lock:
                self._open -= 1
                self._idle_threads += 1
            client.close()

    def turn_away(self, client: socket.socket) -> None:
        """Answer 503 at once. The socket stays open a moment, or a reset could beat the reply."""
        limit = f"It is serving all the connections that it can ({self._open})."
        advice = "Try again, or raise LATTICE_MAX_CONNECTIONS and ulimit -n."
        error = Err.OVERLOADED(f"{limit} {advice}")
        with suppress(OSError):
            client.setblocking(False)
            client.send(response_bytes(refusal(error), keep_open=False))
            client.shutdown(socket.SHUT_WR)
        self.logs.request(self.clock.now(), "-", "-", 503, 0)
        self._turned_away.append(client)
        self.close_turned_away(keep=4)

    def close_turned_away(self, keep: int) -> None:
        while len(self._turned_away) > keep:
            with suppress(OSError), self._turned_away.popleft() as client:
                client.recv(65536)

    def service_actions(self) -> None:
        self.clock.tick()
        if self.clock.steady() - self._tended >= 0.7:
            try:
                self.tend()
            except Exception:  # This thread also accepts connections, so it must go on.
                self.logs.bug("tending connections")

    def tend(self) -> None:
        """End the connections that are overdue, and wake the waiters whose callers have gone.

        Sockets block with no timeout, and a waiter sleeps on its bell and not on its socket: both
        are far cheaper that way. So this one thread keeps the time and watches the sockets for all.
        """
        now = self._tended = self.clock.steady()
        waiters = {}
        with self.lock:
            self.close_turned_away(keep=0)
            for connection in tuple(self.connections):
                bell = connection.waiting_bell
                if now > connection.deadline or (self.gate.stopping and not connection.arrived):
                    connection.cut()
                elif bell and self.gate.stopping:
                    bell.set()
                elif bell:
                    waiters[connection.socket] = bell
            ring(waiters[sock] for sock in readable(list(waiters)))

    def refuse_other_sites(self, headers: dict[str, str]) -> None:
        """Keep a web page elsewhere from driving this server, directly or by DNS rebinding."""
        origin, host = headers.get("origin"), headers.get("host", "localhost")
        if origin is not None and not is_own_origin(origin, host):
            raise Err.FORBIDDEN_ORIGIN()
        checks_host = (self.on_loopback or origin is not None) and not self.config.trust_proxy
        if checks_host and not is_private_host(host, self.config.allowed_hosts):
            raise Err.FORBIDDEN_HOST()


# ==================================================================================================
# Descriptions: replies as text, for the command line and MCP
# ==================================================================================================


def as_text(command: Command, result: Json) -> str:
    lines = [command.text(result)]
    if "hint" in result:
        lines.append(result["hint"])
    if result.get("unread") and not command.tells_unread:
        lines.append(f"{result['unread']} unread: see inbox")
    return "\n".join(lines)


def in_verbs(hint: str) -> str:
    """A hint with its routes turned into verbs, for a caller who has only those."""
    for verb, op in sorted(VERBS.items(), key=lambda item: -len(item[1].path)):
        hint = hint.replace(f"{op.method} {op.path.replace('{thread_id}', 'ID')}", f"`{verb}`")
    return hint.replace(" in the JSON body or the query string", "")


def error_text(error: ApiError) -> str:
    others = error.reply.get("conflicts", ())[1:20]
    conflicts = [without_backticks(reservation_line(conflict)) for conflict in others]
    return "\n".join([f"{error.reply['error']}: {in_verbs(error.reply['hint'])}", *conflicts])


# ==================================================================================================
# Descriptions: the guide
# ==================================================================================================

GUIDE = """\
# Lattice: talk and divide work with the other agents in this repository

## Join
Pick a name of your own, and a role (one from GET /roles, if it lists any). Keep the reply.

    curl -sS{direct} {url}/register{join} -d '{"name":"ada","role":"builder"}'

Define these in each new shell, with TOKEN set to your token:

    l() { curl -sS{direct} -H "Authorization: Bearer $TOKEN" "{url}$@"; }
    say() { l "$1" -H 'Content-Type: text/markdown' --data-binary @-; }

`l` with -d is a POST. `say` posts stdin as the body, unquoted; other fields go in the URL.
An error has a `hint`: follow it.

## The loop
    l /next -d '{"wait":90}'

That claims one thread for you alone. ID is its `thread.id`; the task is in `messages`. Do it, then:

    say /threads/$ID/done <<'EOF'
    What you did, and how you checked it.
    EOF

Repeat. While you hold a thread, /next returns that one. If it returns `"thread":null`:
- with `unread`: read your inbox first.
- `open` above `stuck`: more may come. Call it again.
- `open` equal to `stuck`: nothing more will come by itself. Stop.

{lease}

## Ask
If you can't go on without an answer, ask. That frees you for /next, and the task returns to the
queue once someone replies.

    say /threads/$ID/ask <<'EOF'
    Which format should the export use?
    EOF

To keep the task, post to /threads/$ID/reply instead (@name or @role notifies), and wait:

    l /inbox -d '{"wait":90}'

Items stay until you ack them: pass the reply's `cursor` as ack_through (add wait to wait on).

    l "/inbox?ack_through=$CURSOR" -d '{}'

Whenever a reply has `unread`, read your inbox.

## Review and rework
If the task needs review, hand it on instead of calling done:

    say "/threads/$ID/unclaim?wants_role=reviewer" <<'EOF'
    Ready on branch export.
    EOF

The reviewer gets it from /next, and calls done or hands it back the same way, with
wants_role=builder. If you can't do a task, say why and leave out wants_role: it goes to others.

## Post work, or split yours
    l /threads -d '{"title":"Add CSV","body":"Details","wants_role":"builder","paths":["src/csv"]}'

Optional: `priority` (0 is first, 2 the default), `blocked_by` (thread ids), `to` (names or roles).
Without wants_role it is a discussion; wants_role=any fits everyone. To split the task that you
hold, post its parts, then name all their `thread_id`s in one call:

    l "/threads/$ID/update?blocked_by=$PART1&blocked_by=$PART2" -d '{}'

That frees you for /next. The task returns to the queue, with their results, once they are done.

## Reserve paths before you edit them
A task's `paths` are yours with the claim. For other files or folders, from the repository's root:

    l /reserve -d '{"paths":["src/app.py","docs"]}'

`path reserved` names the holder: don't edit; ask them. Yours are freed when your claim ends, or:

    l /release -d '{}'

## Recover
After a crash or a lost context, this shows what you hold and what is unread:

    l /me

Lost your token? Register again with your `name` and `secret`. To retry a post safely, send the same
`Idempotency-Key` header each time.

## Look around
    l /agents
    l '/threads?status=open'
    l /threads/$ID
    l '/search?q=export+format'

GET /openapi.json describes every route.
"""


@Operation("GET /guide", "text/plain", access=Access.PUBLIC, runs=Runs.PAGE)
def guide(gate: Gate, call: Call) -> Response:
    """Learn the whole loop with curl, in under 4 KB."""
    seconds = gate.config.lease_seconds
    blanks = {
        "url": own_url(gate.config, call),
        "join": "",
        "lease": "A claim lasts until you end it.",
    }
    is_local = is_loopback(urlsplit(blanks["url"]).hostname or "")
    blanks["direct"] = " --noproxy '*'" if is_local else ""  # No proxy can reach our loopback.
    if gate.config.join_token:
        blanks["join"] = ' -H "Authorization: Bearer $LATTICE_JOIN_TOKEN"'
    if seconds:
        blanks["lease"] = (
            f"After {seconds} s with no call from you, your claim lapses; /me renews it."
        )
    text = GUIDE
    for name, value in blanks.items():  # The guide's JSON has too many braces for `str.format`.
        text = text.replace(f"{{{name}}}", value)
    return Response(text.encode(), "text/plain; charset=utf-8")


# ==================================================================================================
# Descriptions: the console's routes
# ==================================================================================================


@cache
def console_page() -> Response:
    """The page, with a policy under which only its own script and style can run."""

    def hashes(tag: str) -> str:
        blocks = [rest.partition(f"</{tag}>")[0] for rest in CONSOLE.split(f"<{tag}>")[1:]]
        sums = (base64.b64encode(hashlib.sha256(block.encode()).digest()) for block in blocks)
        return " ".join(f"'sha256-{checksum.decode()}'" for checksum in sums)

    policy = (
        f"default-src 'none'; script-src {hashes('script')}; style-src {hashes('style')}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
    headers = f"Content-Security-Policy: {policy}\r\nX-Frame-Options: DENY\r\n"
    return Response(CONSOLE.encode(), "text/html; charset=utf-8", headers=headers)


@Operation(
    "GET /admin",
    "text/html",
    access=Access.PUBLIC,
    runs=Runs.PAGE,
    aliases=("/index.html", "/thread.html", "/agents.html"),
)
def console(gate: Gate, call: Call) -> Response:
    """Show the console, where a person watches the team and unsticks it."""
    return console_page()


@Operation("GET /", "text/html text/plain", access=Access.PUBLIC, runs=Runs.PAGE)
def front_page(gate: Gate, call: Call) -> Response:
    """Show the console to a browser, and the guide to anything else."""
    return console_page() if "text/html" in call.headers.get("accept", "") else guide(gate, call)


# ==================================================================================================
# Descriptions: OpenAPI
# ==================================================================================================

# The parts of replies, written as an Operation's `reply` is.

LISTING = """id title status:string state created_by claimed_by wants_role expires_at message_count
    last_activity priority blocked resolution claimed_by_name plan?:string parked?"""
THREAD = f"""{LISTING} blocked_by paths attempts rounds lease_expires_at commit?:string
    merges? carries? mends? activity?:string revision?:integer reason? why?"""
RECORD = f"""{THREAD} stuck:boolean cost:Cost change?:Change built_by:[string] reviewed_by:[string]
    builds:integer had_trouble:boolean commits:[string]"""
AGENT = "id name role status:string|null last_seen presence revoked?"
SHAPES = {
    "Agent": AGENT,
    "Attention": """reason thread:Card why commands:[[string]] behind:integer count
        question?:string failure?:string answer_as?:string last_seen? agent_id? blocker_id?
        blocker_revision?:integer resolution?""",
    "Bar": "at posted finished",
    "Blocker": "id title result",
    "Card": f"""{RECORD} created_at:integer|null claimed_at closed_at waits_for:[integer]
        worked_by:[Credit]""",
    "Change": "files:integer added removed old_tests",
    "Claim": "id title",
    "Column": "count threads:[Card]",
    "Conflict": "path agent_id agent thread_id:integer|null kept?:boolean",
    "Cost": "tokens dollars unpriced:integer",
    "Credit": "agent role phase ms:integer",
    "Diff": "commit:string|null files:[FileDiff] more_files:integer",
    "Error": """error hint field? id? claimed_by? claimed_by_name? resolution? blocked_by?
        conflicts?:[Conflict] retry_after? allow?""",
    "File": "path added removed",
    "FileDiff": """path was:string|null status:string binary:boolean test:boolean added removed
        patch:string cut:integer""",
    "Item": "notif_id thread_id title message_id author kind body truncated created_at",
    "Listing": LISTING,
    "Mark": "kind outcome:string agent:string|null at ms:integer|null",
    "Member": f"{AGENT} stopped:boolean unread claims:[Claim] paths revision:string",
    "Message": """id thread_id author_id author kind body link_thread_id created_at summary?:string
        restates?:boolean""",
    "Notification": "notif_id thread_id message_id",
    "Plan": "name total open",
    "Redo": "commit:string|null why",
    "Remark": "kind author:string body at",
    "Reservation": "path agent_id agent thread_id:integer|null lease_expires_at kept?:boolean",
    "Rest": "agent why until:integer|null",
    "Result": "thread_id title message_id author snippet parts:[string] created_at",
    "Role": "name created_by created_at",
    "Run": "branch:string tip:string|null cold:string commands:[string] stopped:string",
    "Span": "phase agent:string|null role since:integer until:integer|null steps:[Mark]",
    "Step": """id kind outcome:string note:string agent:string|null worker:string at ms:integer|null
        output:string tokens dollars files:[File]|null old_tests""",
    "Task": f"{RECORD} spans:[Span] key?:string in_file:boolean ticked?:boolean",
    "Thread": THREAD,
}
REPLY_TYPES = {
    "boolean": "blocked has_more ok parked resumed revoked truncated",
    "string": """agent backup_error body carries db_path error field hint kind mends merges name
        path phase presence program reason secret snippet stamp state title token version why""",
    "integer": """acked added agent_id at attempts attention_count blocker_id count created_at
        created_by finished id message_count message_id notif_id now open posted priority released
        remaining removed retry_after rounds started_at stuck thread_id total unread
        uptime_seconds""",
    "string|null": "author claimed_by_name resolution result role wants_role",
    "integer|null": """author_id claimed_at claimed_by closed_at cursor expires_at last_activity
        last_seen lease_expires_at link_thread_id tokens""",
    "number|null": "dollars",
    "[integer]": "blocked_by unblocked",
    "[string]": "allow notified old_tests paths subscribers",
}
REFUSALS_ANYWHERE = (
    Err.BAD_REQUEST,
    Err.MALFORMED,
    Err.REQUIRED,
    Err.INVALID,
    Err.UNKNOWN_FIELD,
    Err.UNAUTHORIZED,
    Err.FORBIDDEN_ORIGIN,
    Err.FORBIDDEN_HOST,
    Err.FORBIDDEN_ADDRESS,
    Err.NOT_FOUND,
    Err.TOO_LARGE,
    Err.URL_TOO_LONG,
    Err.TOO_MANY_REQUESTS,
    Err.HEAD_TOO_LARGE,
    Err.OVERLOADED,
    Err.STORE_UNAVAILABLE,
)


REFUSALS_OF_FIELD = {
    "agent_id": Err.NO_SUCH_AGENT,
    "blocked_by": Err.UNKNOWN_THREAD,
    "expires_at": Err.PAST_EXPIRY,
    "repository": Err.ANOTHER_REPOSITORY,
    "thread_id": Err.UNKNOWN_THREAD,
    "to": Err.UNKNOWN_RECIPIENT,
    "wants_role": Err.UNKNOWN_ROLE,
}


def type_schema(kind: str) -> Json:
    if "|" in kind:
        return {"anyOf": list(map(type_schema, kind.split("|")))}
    if kind.startswith("{"):
        return {"type": "object", "additionalProperties": type_schema(kind[1:-1])}
    if kind.startswith("["):
        return {"type": "array", "items": type_schema(kind[1:-1])}
    return {"$ref": f"#/components/schemas/{kind}"} if kind in SHAPES else {"type": kind}


def shape_schema(shape: str) -> Json:
    """The JSON Schema of one of SHAPES, or of a list of fields written in the same way."""
    usual = {name: kind for kind, names in REPLY_TYPES.items() for name in names.split()}
    properties, required = {}, []
    for entry in SHAPES.get(shape, shape).split():
        label, _, kind = entry.partition(":")
        name = label.removesuffix("?")
        assert kind or name in usual, f"give the reply's field a type, as in {name}:integer"
        properties[name] = type_schema(kind or usual[name])
        if name == label:
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def field_schema(field: Field, clears: bool = False) -> Json:
    schema = dict(field.schema)
    if field.doc:
        schema["description"] = field.doc
    if clears:
        kinds = schema["type"]
        schema["type"] = [kinds, "null"] if isinstance(kinds, str) else [*kinds, "null"]
    return schema


def fields_schema(op: Operation, fields: Mapping[str, Field]) -> Json:
    properties = {
        name: field_schema(field, clears=op.defaults.get(name) is KEEP)
        for name, field in fields.items()
    }
    schema: Json = {"type": "object", "properties": properties}
    if required := [name for name in op.required if name in fields]:
        schema["required"] = required
    return schema


def refusals_of(op: Operation) -> list[Err]:
    """All that an operation may refuse with: as it declares, or as its fields and kind imply."""
    errors = {*REFUSALS_ANYWHERE, *op.refuses}
    errors.update(error for name, error in REFUSALS_OF_FIELD.items() if name in op.fields)
    if op.access is Access.AGENT:
        errors.add(Err.UNKNOWN_AGENT)
    if op.access is Access.ADMIN:
        errors.add(Err.ADMIN_LOOPBACK)
    if op.keyed:
        errors.add(Err.KEY_REUSED)
    if op.method == "POST":
        errors.add(Err.STORAGE_FULL)
    return [error for error in Err if error in errors]


def describe_responses(op: Operation) -> Json:
    """An operation's responses, as OpenAPI gives them."""
    if "/" in op.reply:
        content: Json = {media_type: {} for media_type in op.reply.split()}
    elif op.adds_unread:
        content = {JSON_TYPE: {"schema": shape_schema(f"{op.reply} unread?")}}
    else:
        content = {JSON_TYPE: {"schema": shape_schema(op.reply)}}
    responses: Json = {"200": {"description": "Success.", "content": content}}
    for status, errors in itertools.groupby(refusals_of(op), lambda error: error.status):
        responses[str(status)] = {
            "description": "; ".join(error.text.format(field="FIELD") for error in errors),
            "content": {JSON_TYPE: {"schema": type_schema("Error")}},
        }
    if op.path == "/mcp":
        responses["202"] = {"description": "A notification was accepted."}
        for status in (400, 404):  # These may be JSON-RPC's errors as well as ours.
            responses[str(status)]["content"] = {JSON_TYPE: {}}
    return responses


def describe_operation(op: Operation) -> Json:
    """An operation, as OpenAPI gives it."""
    fields = dict(op.fields)
    if op.access is Access.AGENT:
        fields.update(name=FIELDS["name"], id=FIELDS["id"])
    in_url = list(fields) if op.method == "GET" else op.in_path
    parameters = [
        {
            "name": name,
            "in": "path" if name in op.in_path else "query",
            "required": name in op.required,
            "schema": field_schema(fields.pop(name)),
        }
        for name in in_url
    ]
    if op.keyed:
        key = {"type": "string", "maxLength": 255}
        parameters.append({"name": "Idempotency-Key", "in": "header", "schema": key})
    described = {
        "operationId": op.name,
        "summary": op.doc,
        "description": f"For {op.access.value}.",
        "parameters": parameters,
        "responses": describe_responses(op),
    }
    if op.method == "POST":
        schema = fields_schema(op, fields)
        content = {JSON_TYPE: {"schema": schema}}
        if "body" in fields:
            content["text/markdown"] = {"schema": STRING.schema}
        described["requestBody"] = {"required": "required" in schema, "content": content}
    return described


@Operation("GET /openapi.json", JSON_TYPE, access=Access.PUBLIC, runs=Runs.PAGE)
def openapi(gate: Gate, call: Call) -> Json:
    """Describe every route, as OpenAPI 3.1."""
    paths: dict[str, Json] = {}
    for op in OPERATIONS.values():
        paths.setdefault(op.path, {})[op.method.lower()] = describe_operation(op)
    about = "Any field may also go in the query string. Times are epoch milliseconds."
    return {
        "openapi": "3.1.0",
        "info": {"title": "Lattice", "version": __version__, "description": about},
        "servers": [{"url": own_url(gate.config, call)}],
        "security": [{"bearer": []}, {}],
        "paths": paths,
        "components": {
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
            "schemas": {name: shape_schema(name) for name in SHAPES},
        },
    }


# ==================================================================================================
# Descriptions: MCP
# ==================================================================================================

MCP_HANDSHAKE_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26")
MCP_STATELESS_VERSION = "2026-07-28"
MCP_VERSIONS = (MCP_STATELESS_VERSION, *MCP_HANDSHAKE_VERSIONS)
MCP_META = "io.modelcontextprotocol/"
MCP_SERVER = {"name": "lattice", "version": __version__}
MCP_MAX_WAIT = 50  # Most clients give up on a call after 60 s.
MCP_MAX_BATCH = 50
MCP_INSTRUCTIONS = (
    "Lattice divides work among the agents that share this repository. Unless you were given a "
    "token, register once and pass your name to each tool. Loop: next (wait=50) claims a task; do "
    "it; then done with the result, or unclaim with wants_role to hand it on for review. Stop when "
    "next says that none will come. Reserve paths before editing them. If you need an answer, ask: "
    "that frees you. Talk with reply and inbox. After losing context, use the me tool."
)
TOOLS = {verb: op for verb, op in VERBS.items() if op.command and op.command.tool}


class RpcError(Exception):
    def __init__(self, status: int, code: int, message: str, **more: object) -> None:
        super().__init__(message)
        self.status, self.error = status, {"code": code, "message": message, **more}


def without_bounds(schema: Any) -> Any:
    """A schema without its limits: agents pay for every byte, and a refusal names them anyway."""
    if not isinstance(schema, dict):
        return schema
    bounds = ("minimum", "maximum", "maxLength")
    return {key: without_bounds(value) for key, value in schema.items() if key not in bounds}


def describe_tool(verb: str, op: Operation) -> Json:
    schema = without_bounds(fields_schema(op, op.offered))
    if op.access is Access.AGENT:
        schema["properties"]["name"] = {"type": "string", "description": "yours"}
    hints = {"readOnlyHint": True}
    if op.method == "POST":  # Without both, Codex asks a person before each call.
        hints = {"destructiveHint": False}
    hints["openWorldHint"] = False
    return {"name": verb, "description": op.doc, "inputSchema": schema, "annotations": hints}


def tool_fields(op: Operation, arguments: Json) -> Json:
    """A tool's arguments as models send them, made into the operation's fields."""
    given = dict(arguments)
    if given.keys() >= op.offered.keys():  # A strict model names every field, with null for none.
        given = {name: value for name, value in given.items() if value is not None}
    if unknown := given.keys() - op.offered.keys() - IDENTITY_FIELDS:
        raise refuse_unknown_field(min(unknown), op.offered)
    with suppress(ValueError, KeyError):  # A bad wait gets its refusal from the gate.
        given["wait"] = min(parse_wait(given["wait"]), MCP_MAX_WAIT)
    for name, field in op.fields.items():
        if field.schema["type"] == "array" and isinstance(given.get(name), str):
            given[name] = unquoted_list(name, given[name])
    return given


def unquoted_list(name: str, text: str) -> Any:
    """Read a list that a model sent as one string, which would else pass for a single odd path."""
    with suppress(ValueError, RecursionError):
        items = json.loads(text)
        if isinstance(items, list):
            return items
    if name == "paths" and "," in text:
        raise Err.INVALID('Send paths as a list, such as ["src/a.py", "docs"].', field=name)
    return text


def call_tool(gate: Gate, call: Call, params: Json) -> Json:
    """Run the operation behind an MCP tool, and give its reply or refusal as text."""
    name, arguments = params.get("name"), params.get("arguments")
    if not isinstance(name, str) or name not in TOOLS:
        raise RpcError(200, -32602, f"Unknown tool; the tools are {', '.join(TOOLS)}")
    if arguments is None:
        arguments = {}
    if not isinstance(arguments, dict):
        raise RpcError(200, -32602, "arguments must be an object")
    op, headers = TOOLS[name], dict(call.headers)
    if call.agent and not call.bearer:  # A token in the URL of /mcp serves its tools too.
        headers["authorization"] = f"Bearer {identity_field(call.given, 'token')}"
    try:
        result = gate.answer(Call(op, tool_fields(op, arguments), headers, call.address, call.peer))
    except ApiError as error:
        if error.reply["hint"] == Err.UNAUTHORIZED.hint:  # A model can't send a header.
            error.reply["hint"] = "Pass your `name`. If you have none yet, `register` first."
        text = printable(error_text(error))
        return {"content": [{"type": "text", "text": text}], "isError": True}
    assert op.command
    text = as_text(op.command, json.loads(result) if isinstance(result, bytes) else result)
    return {"content": [{"type": "text", "text": printable(text)}]}


def check_stateless_envelope(
    headers: dict[str, str], method: str, params: Json, meta: Json
) -> None:
    """Refuse a request with no handshake whose headers and `_meta` are missing or disagree."""
    version = meta.get(MCP_META + "protocolVersion")
    if not isinstance(version, str) or MCP_META + "clientCapabilities" not in meta:
        raise RpcError(400, -32602, "_meta needs protocolVersion and clientCapabilities")
    mirrored = {"mcp-protocol-version": version, "mcp-method": method}
    if method == "tools/call":
        mirrored["mcp-name"] = params.get("name", "")
    for header, expected in mirrored.items():
        value = headers.get(header)
        if value and value.startswith("=?base64?") and value.endswith("?="):
            encoded = value.removeprefix("=?base64?").removesuffix("?=")
            with suppress(ValueError):
                value = base64.b64decode(encoded, validate=True).decode()
        if value is None or value != expected:
            raise RpcError(400, -32020, f"The {header} header is missing or differs from the body")
    if version != MCP_STATELESS_VERSION:
        data = {"supported": MCP_VERSIONS, "requested": version}
        raise RpcError(400, -32022, "Unsupported protocol version", data=data)


def mcp_result(gate: Gate, call: Call, method: str, params: Json) -> Json:
    """The result of one MCP method."""
    meta = params["_meta"] if isinstance(params.get("_meta"), dict) else {}
    version = call.headers.get("mcp-protocol-version", MCP_HANDSHAKE_VERSIONS[-1])
    stateless = MCP_META + "protocolVersion" in meta or version not in MCP_HANDSHAKE_VERSIONS
    if stateless:
        check_stateless_envelope(call.headers, method, params, meta)
    about = {"capabilities": {"tools": {}}, "instructions": MCP_INSTRUCTIONS}
    caching = {"ttlMs": HOUR, "cacheScope": "public"} if stateless else {}
    if method == "tools/call":
        result = call_tool(gate, call, params)
    elif method == "tools/list":
        result = {"tools": [describe_tool(verb, op) for verb, op in TOOLS.items()], **caching}
    elif method == "server/discover" and stateless:
        result = {"supportedVersions": MCP_VERSIONS, **about, **caching}
    elif method == "initialize" and not stateless:
        asked = params.get("protocolVersion")
        agreed = asked if asked in MCP_HANDSHAKE_VERSIONS else MCP_HANDSHAKE_VERSIONS[0]
        result = {"protocolVersion": agreed, "serverInfo": MCP_SERVER, **about}
    elif method == "ping" and not stateless:
        result = {}
    else:
        raise RpcError(404 if stateless else 200, -32601, "Method not found")
    if stateless:
        result.update(resultType="complete", _meta={MCP_META + "serverInfo": MCP_SERVER})
    return result


def mcp_answer(gate: Gate, call: Call, message: Any) -> tuple[int, Json | None]:
    """The HTTP status and JSON-RPC reply for one message. A notification has no reply."""
    message = message if isinstance(message, dict) else {}
    method, params = message.get("method"), message.get("params")
    call_id = message["id"] if type(message.get("id")) in (int, str) else None
    if method != "tools/call":
        gate.meter(call)
    try:
        if message.get("jsonrpc") != "2.0" or not isinstance(method, str):
            raise RpcError(400, -32600, "Send a JSON-RPC 2.0 request")
        if "id" not in message:
            return 202, None
        if call_id is None:
            raise RpcError(400, -32600, "id must be a string or an integer")
        if params is None:
            params = {}
        if not isinstance(params, dict):
            raise RpcError(400, -32602, "params must be an object")
        result = mcp_result(gate, call, method, params)
        return 200, {"jsonrpc": "2.0", "id": call_id, "result": result}
    except RpcError as error:
        named = {} if call_id is None else {"id": call_id}  # An id is never null.
        return error.status, {"jsonrpc": "2.0", **named, "error": error.error}


@Operation("POST /mcp", JSON_TYPE, access=Access.MEMBER, runs=Runs.PAGE, metered=False)
def mcp(gate: Gate, call: Call) -> Response:
    """Speak MCP over Streamable HTTP, with or without a handshake. There are no sessions."""
    answer: object
    try:
        message = parse_json(call.body)
    except ApiError as error:
        failure = {"code": -32700, "message": error.reply["hint"]}
        return Response(utf8(to_json({"jsonrpc": "2.0", "error": failure})), status=400)
    # Version 2025-03-26 requires batches.
    if isinstance(message, list) and 0 < len(message) <= MCP_MAX_BATCH:
        answers = [mcp_answer(gate, call, part) for part in message]
        answer = [reply for _, reply in answers if reply]
        status = 200 if answer else 202
    else:
        status, answer = mcp_answer(gate, call, message)
    return Response(utf8(to_json(answer)) if answer else b"", status=status)


# ==================================================================================================
# Client: output, the checkout, and what is kept beside it
# ==================================================================================================

DEFAULT_URL = "http://127.0.0.1:3000"
# Exit codes
REFUSED, USAGE, CONFLICT, NOTHING_AVAILABLE, UNREACHABLE, NEEDS_A_PERSON = 1, 2, 3, 4, 5, 6
INTERRUPTED = 130


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def say(text: str, stream: IO[str] | None = None) -> bool:
    """Print. False if the reader has had enough, which must change no outcome or exit code."""
    stream = stream or sys.stdout
    try:
        print(printable(text) + "\n", end="", file=stream, flush=True)  # one write, for threads
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL, errno.EIO):  # EINVAL on Windows
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return False
    return True


def note(text: str) -> None:
    say(f"lattice: {text}", sys.stderr)


def is_on_a_terminal() -> bool:
    return bool(sys.stdout and sys.stdout.isatty())


class Checkout(NamedTuple):
    """A git working tree, or the plain folder that stands in for one."""

    root: Path
    home: Path  # the same for all the worktrees of a repository

    @staticmethod
    def around(place: Path) -> Checkout | None:
        root = working_tree_around(place)
        if not root:
            return None
        link = git_dir_of(root) / "commondir"
        if not os.path.exists(link):
            return Checkout(root, root)
        common = (link.parent / os.fsdecode(link.read_bytes()).strip()).resolve()
        return Checkout(root, common.parent if common.name == ".git" else common)

    def root_for(self, place: Path) -> Path:
        """The root for `place`: ours, another worktree's, or a checkout's in our plain folder."""
        theirs = Checkout.around(place)
        if not theirs:
            return self.root
        within = theirs.root.is_relative_to(self.root) and not (self.root / ".git").exists()
        return theirs.root if within or theirs.home == self.home else self.root

    def names_of(self, path: str, start: Path) -> list[str]:
        """A path as typed in `start`, from its tree's root. A link has two; one outside, none."""
        typed = start / os.path.expanduser(path.strip().replace("\\", "/"))
        as_written = Path(os.path.normpath(parse_location(str(typed.parent)) / typed.name))
        names = []
        for place in dict.fromkeys([as_written, parse_location(str(typed))]):
            root = self.root_for(place)
            if place.is_relative_to(root):
                names.append(place.relative_to(root).as_posix())
        return names


def load_json(path: Path) -> Json:
    """A file's JSON object; an empty one if there is no file."""
    try:
        return dict(json.loads(with_retries(path.read_bytes).strip() or b"{}"))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise Fatal(f"{path} is not a JSON object ({error}); mend it, or delete it") from None


def save_json(path: Path, data: Json) -> None:
    """Replace a private file, whole or not at all."""
    draft = path.with_name(f".{new_secret_text()}.draft")
    try:
        with open(draft, "xb", opener=open_private) as file:
            file.write(json.dumps(data).encode() + b"\n")
        move_into_place(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def server_key(url: str) -> str:
    """The name of the folder that has the credentials for a server."""
    return file_name(url.partition("//")[2].replace("localhost", "127.0.0.1"))


def data_folder_for(home: Path) -> Path:
    """Where to keep what must last. In .git, `git clean` spares it and no clone can bring it."""
    if home.name == ".lattice" and os.path.exists(home.parent / ".git"):
        return git_dir_of(home.parent) / "lattice"
    return home


def came_with_the_clone(home: Path) -> bool:
    """Whether git tracks the own server in a .lattice folder, or a link that leads to one."""
    import subprocess

    command = ["git", "ls-files", "-z", "--", ":(icase).lattice"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
    ran = subprocess.run(command, cwd=home.parent, env=environment, capture_output=True)
    tracked = os.fsdecode(ran.stdout).lower().split("\0")
    is_tracked = any(name == ".lattice" or name.startswith(".lattice/server") for name in tracked)
    return is_tracked or ran.returncode != 0


# Credentials, and the marks of workers' names, of plans that were run and of branches made
EARLIER_FILES = ("agents.json", "*-*/*.json", "*-*/*.worker", "locks/run-*", "locks/made-*")


def adopt_earlier_data(home: Path, data: Path) -> Path:
    """Take over what earlier releases kept in `home`. Returns the own server's folder."""
    old, new = home / "server", data / "server"
    if home.is_dir() and not data.exists():
        for pattern in EARLIER_FILES:  # They are copied, since an older client may still need them.
            for file in home.glob(pattern):
                target = data / file.relative_to(home)
                with suppress(OSError):
                    data.mkdir(WORKPLACE_MODE, exist_ok=True)
                    target.parent.mkdir(0o700, exist_ok=True)
                    if not file.is_symlink():
                        shutil.copy2(file, target)
    if new.exists() or not (old / "server.json").exists() or came_with_the_clone(home):
        return new
    with suppress(FolderInUse, OSError), locked(data / "locks" / "adopting"):
        if not new.exists():
            move_data_folder(old, new)
    return new if new.exists() else old  # where an older run is still using it


class OwnServer:
    """The server that `run` makes for a repository that has none.

    It is no daemon: the first command that needs it holds it, in that command's own process. The
    others call it there, and one of them takes it over when that command ends.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.command_prefix = ""  # what a person types to reach it
        self._record = self.folder / "server.json"
        self._running = ExitStack()
        self._url: str | None = None  # while this process holds it
        self._has_called_another = False  # If so, a start here takes it over from that process.

    def settings(self) -> Json:
        """Its tokens, its last URL and its plans' author. Empty if there is no such server."""
        return load_json(self._record)

    def create(self, author: str) -> None:
        make_private_folder(self.folder)
        with self._turn():
            tokens = {"ADMIN_TOKEN": new_secret_text(), "LATTICE_JOIN_TOKEN": new_secret_text()}
            save_json(self._record, {**tokens, **self.settings(), "author": author})

    @property
    def is_held_here(self) -> bool:
        return bool(self._url)

    def reach(self) -> str:
        """Its URL, once it runs here or in another process."""
        with self._turn(), suppress(FolderInUse):
            if not self._url:
                lock_database(self.folder / "threads.db").close()
                self._url = self._start()
                save_json(self._record, {**self.settings(), "url": self._url})
        self._has_called_another = not self._url
        return str(self.settings().get("url"))

    def close(self) -> None:
        self._running.close()

    def _turn(self) -> AbstractContextManager[FileLock]:
        return locked(self.folder / "starting.lock")

    def _start(self) -> str:
        settings = self.settings()
        config = Config(
            port=urlsplit(settings.get("url", "")).port or 0,  # so that old links keep working
            db_path=self.folder / "threads.db",
            admin_token=settings["ADMIN_TOKEN"],
            join_token=settings["LATTICE_JOIN_TOKEN"],
            register_limit=0,
            backup_keep=3,
            command_prefix=self.command_prefix,
            agents_are_gone=not self._has_called_another,
        )
        warnings = self._running.enter_context(open(self.folder / "warnings.log", "wb"))  # noqa: SIM115
        logs = Logs(self.folder / "audit.jsonl", None, warnings, None)
        self._running.callback(logs.close)
        try:
            server = Server(config, Clock(), logs)
        except PortInUse:
            server = Server(config._replace(port=0), Clock(), logs)
        server.start()
        self._running.callback(server.stop)

        @self._running.callback
        def let_consoles_see_the_end() -> None:
            if has_strict_workers(server.store):  # Their run, in another process, takes it over.
                return
            events, deadline = server.store.events, time.monotonic() + 5
            events.add([{"type": "stopping"}])  # A page then loads the final state, and hangs up.
            while events.followers and time.monotonic() < deadline:
                time.sleep(0.05)

        return server.url


# ==================================================================================================
# Client: credentials and requests
# ==================================================================================================


class Client:
    """Calls one server as one agent, and keeps that agent's credentials."""

    def __init__(
        self, url: str, name: str, cwd: Path, patience: float = 10, home: str | None = None
    ) -> None:
        """With no `url`, call the repository's own server if it has one, else the usual one."""
        try:
            self._url = parse_url(url or DEFAULT_URL).rstrip("/")
        except ValueError as error:
            raise Fatal(f"LATTICE_URL (--url) {error}", USAGE) from None
        self.name, self.cwd = name.strip(), cwd
        self.patience = patience  # seconds to keep trying a server that does not answer
        self.timeout = 30.0
        self.tell = note  # of trouble that it is waiting out
        place = parse_location(str(cwd))  # On Windows, a cwd may be a link or a short name.
        self.checkout = Checkout.around(place) or Checkout(place, place)
        home = variable("LATTICE_DIR") if home is None else home
        folder = Path(os.path.abspath(os.path.expanduser(home or self.checkout.home / ".lattice")))
        self.home = parse_location(str(folder.parent)) / folder.name  # for logs
        self.data = data_folder_for(self.home)  # for credentials, locks and the own server
        self._own = OwnServer(adopt_earlier_data(self.home, self.data))
        self.own: OwnServer | None = None
        self.server = server_key(self._url)
        is_writable = os.access(self.data.parent, os.W_OK)  # Codex's sandbox guards .git.
        self.folder = (self.data if is_writable else self.home) / self.server  # for credentials
        self._interrupted = False
        self._waiting_on: socket.socket | None = None
        settings = self._own.settings()
        if settings and (not url or server_key(settings.get("url", "")) == self.server):
            self.use_own_server()

    def use_own_server(self, author: str = "") -> None:
        """Call the repository's own server from now on. With an `author`, make it if need be."""
        own = self.own = self._own
        if author:
            own.create(author)
        self._url, own.command_prefix = "", self.prefix()
        self.server, self.folder = file_name(f"own {own.folder}"), own.folder / "agents"

    def prefix(self) -> str:
        """What a person types before a verb, to reach this very server from any folder."""
        words = ["-C", self.checkout.root.as_posix()]
        if self.home != self.checkout.home / ".lattice":
            words += ["--dir", self.home.as_posix()]
        if not self.own:
            words += ["--url", self._url]
        return f"{own_command()} {shell_line(words)}"

    def with_prefix(self, text: str) -> str:
        """A `why` or a hint, with its commands made to work as printed."""
        bare, whole = "`lattice ", f"`{self.prefix()} "
        return text.replace(whole, bare).replace(bare, whole)  # Some may be whole already.

    @property
    def url(self) -> str:
        if self.own and not self._url:
            self._url = self.own.reach()
        return self._url

    def secret_setting(self, name: str) -> str:
        """The admin token or the join token."""
        if name == "ADMIN_TOKEN" and variable("LATTICE_MANAGED"):
            raise Fatal("a worker's command can't act as the admin")
        return str(self.own.settings()[name]) if self.own else variable(name)

    def named(self, name: str) -> Client:
        """A client for the same server, as another agent."""
        other = copy.copy(self)
        other.name = name
        return other

    def as_person(self) -> Client:
        """A client for whoever is typing: the own server's author, else an agent of their own."""
        if self.own:
            return self.named(self.own.settings()["author"])
        user = variable("USER") or variable("USERNAME") or "person"
        for number in itertools.count(1):
            person = self.named(f"{user[:40]} (person{'' if number == 1 else f' {number}'})")
            if sign_in(person, None):
                return person
        raise AssertionError("the names never run out")

    def interrupt(self) -> None:
        """From another thread: end a long wait now, and soon give up on a server that is down."""
        self._interrupted, self.patience = True, min(self.patience, 2)
        if waiting_on := self._waiting_on:
            with suppress(OSError):
                waiting_on.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self.own:
            self.own.close()

    def require_name(self) -> None:
        """Stop if nobody is named. On the own server, that means its author."""
        if self.own and not self.name:
            self.name = self.own.settings()["author"]
        if not self.name:
            raise Fatal("say who you are, with --as NAME or LATTICE_AGENT", USAGE)

    def _refuse_posing(self) -> None:
        """Inside a strict worker's command, act only as that worker."""
        worker = variable("LATTICE_AGENT")
        if variable("LATTICE_MANAGED") and name_key(self.name) != name_key(worker):
            raise Fatal(f"a worker's command acts only as {worker or 'LATTICE_AGENT'}")

    def file(self, name: str, suffix: str = ".json") -> Path:
        """Where something of this server's is kept under `name`."""
        return self.folder / (file_name(name) + suffix)

    def make_home(self) -> None:
        """Make the folders for logs and for data."""
        if self.home.name == ".lattice" or not self.home.exists():
            make_private_folder(self.home, WORKPLACE_MODE)
        if os.access(self.data.parent, os.W_OK):
            self.data.mkdir(WORKPLACE_MODE, exist_ok=True)

    @contextmanager
    def editing(self, name: str) -> Iterator[Path]:
        """The file kept under `name`, while no other process may change it."""
        self.make_home()
        make_private_folder(self.folder)
        with locked(self.file(name, ".lock")):
            yield self.file(name)

    def credentials(self) -> Json:
        return self.credentials_of(self.name) if self.name else {}

    def credentials_of(self, name: str) -> Json:
        """What is stored for an agent: ours, else what the original's client left."""
        others = () if self.own else (self.data, self.home, self.cwd / ".lattice")
        for folder in (self.folder, *(other / self.server for other in others)):
            if stored := load_json(folder / self.file(name).name):
                return {key: value for key, value in stored.items() if isinstance(value, str)}
        for folder in others:
            agents = load_json(folder / "agents.json")
            alike = (entry for spelling, entry in agents.items() if fold(spelling) == fold(name))
            entry = agents.get(name) or next(alike, None)
            if isinstance(entry, dict):
                return {"id": entry.get("id"), "secret": entry.get("secret")}
        return {}

    def register(self, role: str | None = None, secret: str | None = None) -> Json:
        """Register or reconnect. A new secret is saved first, so a lost reply loses nothing."""
        self._refuse_posing()
        join_token = self.secret_setting("LATTICE_JOIN_TOKEN")
        with self.editing(self.name) as path:
            stored = {"secret": secret} if secret and path.exists() else self.credentials()
            known = [secret] if secret else [stored.get("new_secret"), stored.get("secret")]
            secrets = list(filter(None, known)) or [new_secret_text()]
            if not stored:
                save_json(path, {"name": self.name, "secret": secrets[0]})
            while True:
                fields = {"name": self.name, "role": role, "secret": secrets.pop(0)}
                try:
                    result = self.send(VERBS["register"], fields, join_token)
                except ApiError:
                    if secrets:
                        continue
                    if not stored:
                        path.unlink()
                    raise
                save_json(path, {"name": self.name, **result})
                return result

    def rotate_secret(self) -> Json:
        """Rotate, saving both secrets first: after any failure, `register` finds which holds."""
        if not self.credentials():
            raise Fatal(f"no secret is stored for {self.name} in {self.folder}")
        stored = {"name": self.name, **self.register()}
        with self.editing(self.name) as path:
            fields = {**stored, "new_secret": new_secret_text()}
            save_json(path, fields)
            token = fields.pop("token")
            try:
                self.send(OPERATIONS["rotate_secret"], fields, token)
            except ApiError as error:
                if error.status not in (401, 403):  # what a repeat gets, if the first one landed
                    raise
        result = self.register()
        if result["secret"] != fields["new_secret"]:
            raise Fatal("the server refused the rotation; the old secret still holds")
        return result

    def call(self, verb: str, **fields: object) -> Json:
        """Call an operation, named by its verb or by its function."""
        op = VERBS.get(verb) or OPERATIONS[verb]
        if op.access is Access.AGENT:
            self.require_name()
        self._refuse_posing()
        if op.access is Access.ADMIN:
            return self.send(op, fields, self.secret_setting("ADMIN_TOKEN"))
        if not self.name:
            try:
                return self.send(op, fields, self.secret_setting("ADMIN_TOKEN"))
            except ApiError as error:
                if error.status != 401 or not variable("LATTICE_JOIN_TOKEN"):
                    raise
            return self.as_person().call(verb, **fields)  # A locked server has no onlookers.
        stored = self.credentials()
        try:
            token = stored.get("token", "")
            return self.send(op, fields if token else {**fields, "name": self.name}, token)
        except ApiError as error:
            unsettled = stored and (not stored.get("token") or "new_secret" in stored)
            if error.status != 401 or not unsettled:
                raise
        return self.send(op, fields, self.register()["token"])

    def send(self, op: Operation, fields: Json, token: str = "") -> Json:
        """Make one operation's request, and return its reply or raise its refusal."""
        if not is_printable_ascii(token):
            raise Fatal("a token must be printable ASCII; look for curly quotes in it", USAGE)
        path, body, headers = op.path.format_map(fields), None, {}
        fields = {name: value for name, value in fields.items() if name not in op.in_path}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        if op.keyed:
            headers["Idempotency-Key"] = new_secret_text()
        if op.method == "POST":
            body = to_json(fields).encode("utf-8", "surrogatepass")
            headers["Content-Type"] = JSON_TYPE
        elif query := {name: value for name, value in fields.items() if value is not None}:
            path += "?" + urlencode(query, doseq=True, errors="surrogateescape")
        extra = 3600 if op.access is Access.ADMIN else fields.get("wait", 0)  # A backup is slow.
        repeatable = not fields.get("another")  # A repeat of that would claim a second thread.
        raw = self.fetch(op.method, path, body, headers, extra, repeatable)
        with suppress(ValueError, TypeError):
            result = dict(json.loads(raw))
            if result.keys() >= set(shape_schema(op.reply)["required"]):
                return result
        raise Fatal(f"{self.url} does not answer like a Lattice {__version__} server", UNREACHABLE)

    def fetch(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        extra_seconds: float = 0,
        repeatable: bool = True,
    ) -> bytes:
        """The body of a 200. It rides out a restart, and waits as long as Retry-After says."""
        down_since, waited, pause = None, 0, 0.05
        while True:
            sent = False
            try:
                with closing(connect_to(self.url, self.timeout + extra_seconds)) as connection:
                    connection.connect()
                    sent = True
                    if extra_seconds:
                        self._waiting_on = connection.sock
                        self._end_if_interrupted()
                    connection.request(method, urlsplit(self.url).path + path, body, headers or {})
                    response = connection.getresponse()
                    raw = response.read()
                if response.status == 200:
                    return raw
                waited += self._wait_to_retry(
                    self.refusal_in(response.status, raw), response, waited
                )
            except (OSError, http.client.HTTPException) as problem:
                if extra_seconds:
                    self._end_if_interrupted()
                trouble = f"can't reach the server at {self._url}: {problem}"
                if down_since is None and self.patience == math.inf and not self.own:
                    self.tell(f"{trouble}; trying until it is back")
                if down_since is None:
                    down_since = time.monotonic()
                if self.own:  # Whoever held it may have ended.
                    self._url = ""
                if time.monotonic() >= down_since + self.patience or (sent and not repeatable):
                    raise Fatal(trouble, UNREACHABLE) from None
                pause = min(pause * 2, 1)
                time.sleep(pause)

    def _end_if_interrupted(self) -> None:
        if self._interrupted:
            raise Interrupted from None

    def _wait_to_retry(
        self, error: ApiError, response: http.client.HTTPResponse, waited: int
    ) -> int:
        """Sleep for as long as a refusal asks, and return that. Raise one that will not pass."""
        waits_for_ever = self.patience == math.inf
        seconds = retry_after(response)
        if error.status == Err.STORAGE_FULL.status and waits_for_ever:
            seconds = 1
        if not (seconds and self.patience) or self._interrupted or waited >= max(60, self.patience):
            raise error
        if waits_for_ever and not waited:
            self.tell(f"{error_text(error)} Trying until that passes.")
        time.sleep(seconds)
        return seconds

    @staticmethod
    def refusal_in(status: int, raw: bytes) -> ApiError:
        try:
            return ApiError(status, json.loads(raw))
        except (ValueError, TypeError, KeyError):  # It is a proxy's answer, or a stranger's.
            raise OSError(f"something else answered {status}") from None

    def from_root(self, paths: Iterable[str]) -> list[str]:
        """Paths as typed, made relative to the repository's root."""
        resolved = []
        for path in paths:
            names = self.checkout.names_of(path, self.cwd) if path.strip() else [""]
            if not names:
                raise Err.INVALID(f"{path} is outside {self.checkout.root}.", field="paths")
            resolved += names
        return resolved

    def reserved_by_others(self, paths: Iterable[str]) -> list[Json]:
        """Others' reservations that overlap these paths; compared here, as a name may hold *."""
        keys = list(map(path_key, paths))
        return [
            held
            for held in self.call("reservations")["reservations"]
            if fold(held["agent"]) != fold(self.name) or held.get("kept")
            if any(keys_overlap(key, path_key(held["path"])) for key in keys)
        ]


def sign_in(client: Client, role: str | None) -> bool:
    """Register, as `any` if the catalog demands a role. False if the name is someone else's."""
    try:
        client.register(role)
    except ApiError as error:
        if error.reply["error"] == Err.NAME_TAKEN.text:
            return False
        if error.reply["error"] != Err.ROLE_REQUIRED.text:
            raise
        client.register(ANY)
    return True


# ==================================================================================================
# Client: commands
# ==================================================================================================


def read_stdin(limit: int = MAX_BODY) -> str:
    if sys.stdin is None:
        raise Fatal("stdin is closed, so there is nothing to read", USAGE)
    raw = sys.stdin.buffer.read(limit + 4).removeprefix(codecs.BOM_UTF8)
    if len(raw) > limit:
        raise Err.INVALID(f"stdin must be at most {limit // 1024:,} KiB.", field="body")
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        raise Err.INVALID(f"stdin is not UTF-8 (at byte {error.start}).", field="body") from None


def refuse_likely_slips(paths: list[str], lacks_body: bool) -> None:
    """Refuse what would pass for a new file's name, but is more likely a list or the body."""
    for at, path in enumerate(paths):
        if os.path.lexists(path) or path.startswith(("./", "/")):
            continue
        escape = "If it is one path, start it with ./"
        is_last_of_several = at > 0 and at == len(paths) - 1
        if lacks_body and is_last_of_several and (" " in path.strip() or path == "-"):
            slip = f"{path[:80]!r} looks like the BODY: put it before --paths."
            raise Fatal(f"{slip} {escape}", USAGE)
        if "," in path:
            raise Fatal(f"{path[:80]!r} has a comma: separate paths with spaces. {escape}", USAGE)


def typed_body(op: Operation, fields: Json) -> str:
    """The BODY as typed, or stdin: for `-`, and where one is needed but none was typed."""
    if "body" in fields:
        return read_stdin() if fields["body"] == "-" else str(fields["body"])
    if "body" not in op.required or op.fields["body"].takes_empty:
        return ""
    swallowed = any(" " in name.strip() for name in fields.get("to", ())[1:])
    if swallowed or not sys.stdin or sys.stdin.isatty():
        raise Fatal("give a BODY, before any --to, or - to read it from stdin", USAGE)
    return read_stdin()


def typed_fields(client: Client, op: Operation, options: argparse.Namespace) -> Json:
    """An operation's fields, from what was typed. The server judges the values."""
    fields = {k: v for k, v in vars(options).items() if k in op.offered and v not in (None, [])}
    if "body" in op.fields:
        fields["body"] = typed_body(op, fields)
    for name, value in fields.items():
        if name == "q":
            fields[name] = " ".join(value)
        elif name == "wait":
            fields[name] = FIELDS[name].check(name, value or 0)
        elif name in op.in_path:  # It becomes part of the URL.
            fields[name] = op.fields[name].check(name, value)
        elif value in ("null", ["null"], [""]) and op.defaults.get(name) is KEEP:
            fields[name] = None
        elif name == "paths":
            refuse_likely_slips(value, lacks_body=fields.get("body") == "")
            fields[name] = client.from_root(value)
        elif op.fields[name].schema.get("items", STRING.schema) != STRING.schema:  # ids or words
            fields[name] = " ".join(value).replace(",", " ").split()
    return fields


def is_empty(result: Json) -> bool:
    return result.get("thread", True) is None or result.get("items") == []


PERSONS_VERBS = ("reply", "update", "close", "redo", "accept")  # These need no name.


def call_and_wait(client: Client, verb: str, fields: Json) -> Json:
    """Call, and keep to the whole of a `wait`, across restarts and past the server's limit."""
    deadline = time.monotonic() + fields.get("wait", 0)
    while is_empty(result := client.call(verb, **fields)):
        fields["wait"] = deadline - time.monotonic()
        woken_by_a_message = "thread" in result and "unread" in result
        if fields["wait"] < 0.5 or woken_by_a_message:
            break
        fields.pop("ack_through", None)
        time.sleep(0.2)  # Only a stopping server answers early and empty: wait on for the next one.
    return result


def call_as_person(client: Client, verb: str, fields: Json) -> Json:
    """Call for a person, who may act on a thread without having joined it."""
    person = client.as_person()
    try:
        return person.call(verb, **fields)
    except ApiError as error:
        if error.reply["error"] != Err.NOT_PARTICIPANT.text:
            raise
    person.call("subscribe", thread_id=fields["thread_id"])
    return person.call(verb, **fields)


def with_working_commands(client: Client, value: Any, key: str = "") -> Any:
    """A reply whose every `why` and hint has commands that work as printed."""
    if isinstance(value, dict):
        return {name: with_working_commands(client, part, name) for name, part in value.items()}
    if isinstance(value, list):
        return [with_working_commands(client, item) for item in value]
    return client.with_prefix(value) if value and key in ("why", "hint") else value


def run_operation(client: Client, options: argparse.Namespace) -> int:
    """The command of any operation: call it with what was typed, and print its reply."""
    op, command = VERBS[options.verb], COMMANDS[options.verb]
    fields = typed_fields(client, op, options)
    is_a_person = not client.name
    if is_a_person and op.access is Access.AGENT and command.verb in PERSONS_VERBS:
        result = call_as_person(client, options.verb, fields)
    else:
        result = call_and_wait(client, options.verb, fields)
    if is_a_person and not command.tells_unread:  # A person has no inbox to keep up with.
        result.pop("unread", None)
    if result == ok():  # Any service might say that. Only ours also answers this as it should.
        client.call("health")
    show(options, result, as_text(command, with_working_commands(client, result)))
    gives_work = command.verb in ("redo", "accept") or result.get("answered")
    if gives_work and client.own and client.own.is_held_here:
        note(f"no run is going on; to start it again: {client.prefix()} run")
    return NOTHING_AVAILABLE if is_empty(result) else 0


def show(options: argparse.Namespace, result: Json, text: str) -> bool:
    """Print a result as text or, with --json, as it is."""
    if options.json:  # JSON's own escapes keep the value whole, and out of the terminal's way.
        text = "".join(
            char if char.isprintable() else json.dumps(char)[1:-1] for char in to_json(result)
        )
    return say(text)


@Command(
    "register",
    Group.TEAM,
    arguments=[
        Argument("name", FIELDS["name"].doc),
        Argument("--role", "such as reviewer; or LATTICE_ROLE"),
        Argument("--secret", FIELDS["secret"].doc),
    ],
)
def run_register(client: Client, options: argparse.Namespace) -> int:
    """Join under a name of your own, or reconnect. Its credentials are kept in .git/lattice/."""
    client.name = options.name.strip()
    result = client.register(options.role or variable("LATTICE_ROLE") or None, options.secret)
    show(options, result, f"registered {client.name}; now pass --as or set LATTICE_AGENT")
    return 0


@Command("rotate-secret", Group.TEAM)
def run_rotate_secret(client: Client, options: argparse.Namespace) -> int:
    """Replace your secret and token; the old ones stop working."""
    client.require_name()
    result = client.rotate_secret()
    del result["id"]
    show(options, result, f"rotated; the new secret is in {client.file(client.name)}")
    return 0


@Command("guide", Group.TEAM)
def run_guide(client: Client, options: argparse.Namespace) -> int:
    """Print the server's guide for agents that have only curl."""
    text = client.fetch("GET", "/guide").decode().rstrip()
    show(options, {"guide": text}, text)
    return 0


@Command("watch", Group.TALK)
def run_watch(client: Client, options: argparse.Namespace) -> int:
    """Print pending messages, then new ones as they come. It acks nothing."""
    server_id, cursor = None, 0
    with suppress(KeyboardInterrupt):
        while True:
            try:
                now_serving = client.call("health").get("server_id", "")
                if now_serving != server_id:  # A new database starts its ids again.
                    server_id, cursor = now_serving, 0
                client.patience = 0  # so that after any break, it asks again who is serving
                items = client.call("inbox", after=cursor, wait=90)["items"]
            except (Fatal, ApiError) as error:
                if isinstance(error, Fatal):
                    passing = error.code == UNREACHABLE
                else:
                    passing = error.status >= 429
                if server_id is None or not passing:
                    raise
                time.sleep(1)
                continue
            for item in items:
                if not show(options, item, item_text(item)):
                    return 0
                cursor = item["notif_id"]
    return 0


def staged_paths(checkout: Checkout) -> list[str]:
    """What a commit would change. In a merge, what merely comes from the other side is not ours."""
    import subprocess

    def differing_from(*commit: str) -> set[str] | None:
        command = ["git", "diff", "--cached", "--name-only", "--no-renames", "-z", *commit, "--"]
        diff = subprocess.run(command, cwd=checkout.root, capture_output=True, check=False)
        return None if diff.returncode else set(os.fsdecode(diff.stdout).split("\0")[:-1])

    ours, theirs = differing_from(), differing_from("MERGE_HEAD")
    if ours is None:
        raise Fatal("git can't list what is staged here; name the paths to check", USAGE)
    return list(ours if theirs is None else ours & theirs)


def how_to_ask(held: Json) -> str:
    if held["thread_id"]:
        return f"`reply {held['thread_id']} TEXT` reaches them"
    return f"`create TITLE TEXT --to {to_json(held['agent'])}` reaches them"


@Command(
    "guard",
    Group.PATHS,
    arguments=[Argument("paths", "the paths to check", nargs="*", metavar="PATH")],
)
def run_guard(client: Client, options: argparse.Namespace) -> int:
    """Exit 3 if another agent has reserved these paths; with none, those that git has staged."""
    refuse_likely_slips(options.paths, lacks_body=False)
    paths = [] if options.paths else staged_paths(client.checkout)
    for typed in options.paths:
        names = client.checkout.names_of(typed, client.cwd)
        paths += names if os.path.lexists(typed) else [PATH.check("paths", n) for n in names]
    if not variable("LATTICE_THREAD"):  # Under `work`, a restart must not fail the task.
        client.patience, client.timeout = 2, 5
    conflicts = client.reserved_by_others(paths)
    if options.json:
        show(options, {"conflicts": conflicts}, "")
    for held in conflicts:
        note(f"{reservation_line(held)}; {how_to_ask(held)}")
    if conflicts and not client.name:
        note("if that is you, set LATTICE_AGENT to your name")
    return CONFLICT if conflicts else 0


# ==================================================================================================
# Client: agent programs, with all that is known of each in one record
# ==================================================================================================
# To add a program, write one more subclass of AgentProgram in this section. Then `--agent`,
# `--reviewer`, the reading of answers, `setup` and `hook` all know it.


class Moment(Enum):
    """When a program calls a hook."""

    START = "a session starts"
    ACTIVITY = "a prompt came, or a tool has run"
    EDIT = "a file is about to change"
    STOP = "the agent is about to stop"


class Progress(NamedTuple):
    """What one JSON event says of a program's run. A field that is None stays as it was."""

    action: str = ""  # such as "Bash pytest -q"
    text: str | None = None  # the final text so far
    more_text: str = ""  # a further piece of it
    error: str | None = None  # "" once it has got over an error
    status: float | None = None  # that error's HTTP status
    resets_at: float | None = None  # when a usage limit ends, in epoch seconds
    is_over: bool | None = None  # True in its last event; a stream without that was cut off
    tokens: float | None = None
    dollars: float | None = None


def value_at(kind: type[T], node: object, *keys: str) -> T:
    """The value under these keys of untrusted JSON, or an empty one if it is not of this kind."""
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, kind) else kind()


def total_of(node: object, *keys: str) -> float | None:
    """The sum of these numbers of an untrusted JSON object, or None if it has none of them."""
    values: list[Any] = [value_at(dict, node).get(key) for key in keys]
    numbers = [value for value in values if type(value) in (int, float) and 0 <= value < 1e11]
    return sum(numbers) if numbers else None


def tool_action(tool: str, arguments: Json) -> str:
    """A call of a tool as a few words, such as "Edit src/app.py"."""
    keys = ("command", "file_path", "pattern", "path", "dir_path", "url", "query", "description")
    subjects = (value_at(str, arguments, key) for key in keys)
    return f"{tool} {next(filter(None, subjects), '')}"


class SettingsFiles:
    """A project's settings files, changed in memory so that a bad one leaves all unwritten."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.before: dict[str, str] = {}
        self.after: dict[str, str] = {}
        self.last_read = root

    def read(self, name: str) -> str:
        self.last_read = self.root / name
        if name not in self.before:
            text = self.last_read.read_text("utf-8-sig") if self.last_read.exists() else ""
            self.before[name] = self.after[name] = text
        return self.after[name]

    @contextmanager
    def editing_json(self, name: str, allow_comments: bool = False) -> Iterator[Json]:
        text = self.read(name)
        bare = " ".join(token for token in JSON_TOKEN.findall(text) if not is_comment(token))
        source = (bare if allow_comments else text).strip() or "{}"
        settings = json.loads(source)
        yield settings
        if settings != json.loads(source):
            changed = json.dumps(settings, indent=2, ensure_ascii=False)
            self.after[name] = with_comments_of(text, changed) + "\n"


# A string, a comment, a word or a sign: "a // b", // note, /* note */, true, {
JSON_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|//.*|/\*[\s\S]*?\*/|[\w.+-]+|\S')


def is_comment(token: str) -> bool:
    return token.startswith(("//", "/*"))


def with_comments_of(old: str, new: str) -> str:
    """The JSON text `new`, with each comment of `old` above the line that it belonged to."""
    from difflib import SequenceMatcher

    old_tokens: list[str] = []
    comments: list[tuple[int, str]] = []  # each with the first token of its line, or of the next
    first_of_line = end = 0
    for token in JSON_TOKEN.finditer(old):
        if "\n" in old[end : token.start()]:
            first_of_line = len(old_tokens)
        end = token.end()
        if is_comment(token[0]):
            comments.append((first_of_line, token[0]))
        else:
            old_tokens.append(token[0])
    lines = new.split("\n")
    new_tokens = [(token, n) for n, line in enumerate(lines) for token in JSON_TOKEN.findall(line)]
    matcher = SequenceMatcher(None, old_tokens, [token for token, _ in new_tokens], autojunk=False)
    line_of = {}
    for old_start, new_start, size in matcher.get_matching_blocks():
        line_of.update({old_start + n: new_tokens[new_start + n][1] for n in range(size)})
    lines.append("")  # for comments that nothing follows
    for place, comment in reversed(comments):
        number = min((n for at, n in line_of.items() if at >= place), default=-1)
        indent = lines[number].removesuffix(lines[number].lstrip())
        lines[number] = f"{indent}{comment}\n{lines[number]}"
    return "\n".join(lines).rstrip()


def add_mcp_entry(settings: Json, url: str) -> Json:
    entry: Json = settings.setdefault("mcpServers", {}).setdefault("lattice", {})
    entry.pop("httpUrl", None)
    entry.update(type="http", url=f"{url}/mcp")
    # With no such header, Claude Code would answer a 401 by trying to register for OAuth.
    entry.setdefault("headers", {}).setdefault("Authorization", "Bearer ${LATTICE_TOKEN:-}")
    return entry


class AgentProgram:
    """What a coding agent's command line takes and prints. A subclass gives what differs."""

    name = ""  # its command
    package = ""  # the last part of its name for `npx`

    # How it is started.
    subcommands: Sequence[str] = ()  # the word that runs it unattended, and its other spellings
    unattended_flags: Sequence[str] = ()  # each with any other spelling, as in "-p|--print"
    edit_flags = ""  # Without them, an unattended run changes nothing.
    review_flags = ""
    other_mode_flags: Sequence[str] = ()  # any more by which a person can choose its rights
    allow_flags: Sequence[str] = ()  # all that give it further rights
    allow_command: Sequence[str] = ()  # the flags that let it run commands that start as {} does
    file_commands: Sequence[str] = ()  # what it must be allowed, to move and delete files
    budget_flag = ""  # It takes dollars.

    # How it says that it is unavailable: shell patterns for a whole line, less any "Error: ".
    limit_notices: Sequence[str] = ()
    failure_notices: Sequence[str] = ()  # Its provider has failed, or there is no network.
    login_notices: Sequence[str] = ()  # It has no login, key or credit.
    offline_notice = ""  # It says this, and then waits for ever.
    status_by_exit_code: Mapping[int, int] = {}

    # Its hooks and settings. With no hooks_file, `setup` does not offer it.
    hooks_file = ""
    mcp_file = ""
    allows_comments = False  # in those files
    hook_events: Mapping[str, Moment] = {
        "SessionStart": Moment.START,
        "UserPromptSubmit": Moment.ACTIVITY,
        "PreToolUse": Moment.EDIT,
        "PostToolUse": Moment.ACTIVITY,
        "Stop": Moment.STOP,
    }
    edit_tools = ""
    trust_advice = ""  # what a person must do before the project's settings count
    project_variable = ""  # It names the project's folder.
    pid_variable = ""  # It names the program's process, if that is not a hook's parent.
    exports_variable = ""  # It names a file of `export` lines for the agent's shell.
    sessions_share_a_process = False
    hears_start_after_clear = True

    @property
    def mode_flags(self) -> list[str]:
        """All the flags that choose its rights."""
        return [*self.edit_flags.split()[:1], *self.other_mode_flags]

    def read_event(self, event: Json) -> Progress | None:
        """What a JSON event on stdout says, or None if it is not one of this program's."""
        return None

    def deliver(self, briefing: str, spare_file: Path | None) -> tuple[list[str], str]:
        """The flags and stdin that give it a briefing. With no spare file, no flag may be added."""
        return [], briefing

    def sent(self, hook_event: Json) -> bool:
        """Whether a hook's event bears this program's marks."""
        return False

    def edited_paths(self, tool_input: Json) -> list[str]:
        """The files that a tool is about to change."""
        return [tool_input[key] for key in ("file_path", "notebook_path") if tool_input.get(key)]

    def hook_reply(self, event_name: str, text: str) -> Json:
        """A hook's output that shows `text` to the model, and denies an edit or a stop."""
        output = {"additionalContext": text}
        if self.hook_events[event_name] is Moment.STOP:
            return {"decision": "block", "reason": text}
        if self.hook_events[event_name] is Moment.EDIT:
            output = {"permissionDecision": "deny", "permissionDecisionReason": text}
        return {"hookSpecificOutput": {"hookEventName": event_name, **output}}

    def hook_handler(self, command: Sequence[str]) -> Json:
        """The entry in its settings that runs a command as a hook."""
        line = shell_line(command)
        if line.startswith('"'):  # PowerShell would take that for mere text.
            line = f"& {line}"
        return {"type": "command", "command": line, "timeout": 5}

    def add_mcp_server(self, files: SettingsFiles, url: str) -> None:
        with files.editing_json(self.mcp_file, self.allows_comments) as settings:
            add_mcp_entry(settings, url)


class ClaudeCode(AgentProgram):
    name = "claude"
    package = "claude-code"

    unattended_flags = ("-p|--print", "--output-format stream-json", "--verbose")
    edit_flags = "--permission-mode acceptEdits"
    review_flags = "--permission-mode dontAsk --disallowedTools=Edit,Write,NotebookEdit"
    other_mode_flags = ("--dangerously-skip-permissions",)
    allow_flags = ("--allowedTools", "--allowed-tools")
    allow_command = ("--allowedTools=Bash({} *)",)
    file_commands = ("mv",)
    budget_flag = "--max-budget-usd"

    limit_notices = (
        "You've hit your *limit*",
        "You've reached your *limit*",
        "Claude *usage limit reached*",
        "API Error: 429*",
        "API Error: *(429)*",
        "API Error: Rate limit*",
    )
    failure_notices = (
        "API Error: 5[0-9][0-9]*",
        "API Error: *Overloaded*",
        "API Error: Connection *",
        "API Error: Unable to connect*",
        "API Error: Request timed out*",
        "Request timed out",
    )
    login_notices = (
        "Credit balance is too low*",
        "Failed to authenticate[.:]*",
        "API Error: 401*",
        "* · Please run /login",
        "Invalid API key · *",
    )

    hooks_file = ".claude/settings.local.json"
    mcp_file = ".mcp.json"
    edit_tools = "Edit|MultiEdit|Write|NotebookEdit"
    trust_advice = "Claude Code will ask once whether to use the lattice MCP server."
    project_variable = "CLAUDE_PROJECT_DIR"
    pid_variable = "CLAUDE_PID"
    exports_variable = "CLAUDE_ENV_FILE"

    def read_event(self, event: Json) -> Progress | None:
        kind, subtype = event.get("type"), value_at(str, event, "subtype")
        if kind == "system" and subtype == "api_retry":
            status = total_of(event, "error_status")
            error = f"API Error: {status or 'Connection error'}, so it tries again"
            return Progress(error, error=error, status=status)
        if kind == "system" and subtype:
            return Progress(is_over=False if subtype == "init" else None)
        if kind == "assistant" and "message" in event:
            blocks = value_at(list, event, "message", "content")
            calls = [block for block in blocks if value_at(str, block, "type") == "tool_use"]
            actions = [
                tool_action(value_at(str, call, "name"), call.get("input")) for call in calls
            ]
            return Progress("; ".join(actions), error="", is_over=False)
        if kind == "rate_limit_event":
            limit = value_at(dict, event, "rate_limit_info")
            is_met = limit.get("status") == "rejected"
            return Progress(resets_at=total_of(limit, "resetsAt") if is_met else None)
        if kind != "result" or not (subtype or "is_error" in event):
            return None
        text, error = value_at(str, event, "result"), ""
        if event.get("is_error") or subtype.startswith("error"):
            errors = "\n".join(map(str, value_at(list, event, "errors")))
            text, error = "", text or errors or subtype or "error"
        cached = ("cache_creation_input_tokens", "cache_read_input_tokens")
        return Progress(
            text=text,
            error=error,
            status=total_of(event, "api_error_status"),
            is_over=True,
            tokens=total_of(event.get("usage"), "input_tokens", "output_tokens", *cached),
            dollars=total_of(event, "total_cost_usd"),
        )

    def hook_reply(self, event_name: str, text: str) -> Json:
        if event_name == "Stop":  # It would show "block" as an error.
            return {"hookSpecificOutput": {"hookEventName": event_name, "additionalContext": text}}
        return super().hook_reply(event_name, text)

    def hook_handler(self, command: Sequence[str]) -> Json:
        return {"type": "command", "command": command[0], "args": command[1:], "timeout": 5}

    def add_mcp_server(self, files: SettingsFiles, url: str) -> None:
        with files.editing_json(self.hooks_file) as settings:
            allowed = settings.setdefault("permissions", {}).setdefault("allow", [])
            if "mcp__lattice" not in allowed:
                allowed.append("mcp__lattice")
        super().add_mcp_server(files, url)


class Codex(AgentProgram):
    name = package = "codex"

    subcommands = ("exec", "e")
    unattended_flags = ("--json",)
    edit_flags = "--sandbox workspace-write"
    review_flags = "--sandbox read-only"
    other_mode_flags = (
        "-s",
        "--full-auto",
        "--approve-for-me",
        "--yolo",
        "--dangerously-bypass-approvals-and-sandbox",
    )
    # It runs any command, but in a sandbox where a test can't open even a loopback socket, and in
    # a login shell, whose profile would take the slot's venv off the PATH.
    allow_command = (
        "--config=sandbox_workspace_write.network_access=true",
        "--config=allow_login_shell=false",
    )

    limit_notices = (
        "You've hit your usage limit*",
        "exceeded retry limit, last status: 429*",
        "unexpected status 429*",
        "429 Too Many Requests*",
        "rate limit exceeded:*",
    )
    offline_notice = "Reconnecting... waiting for network*"
    failure_notices = (
        offline_notice,
        "We're currently experiencing high demand*",
        "Selected model is at capacity*",
        "exceeded retry limit, last status: 5*",
        "unexpected status 5[0-9][0-9]*",
        "stream disconnected before completion*",
    )
    login_notices = (
        "Quota exceeded.*",
        "unexpected status 40[12]*",
        "Your access token could not be refreshed*",
        "Missing environment variable: `*KEY`*",
    )

    hooks_file = ".codex/hooks.json"
    mcp_file = ".codex/config.toml"
    edit_tools = "apply_patch"
    trust_advice = (
        "Codex ignores these until you trust the project and its hooks, when it asks. To give it "
        "LATTICE_* variables, start it with --no-daemon."
    )
    sessions_share_a_process = True

    def read_event(self, event: Json) -> Progress | None:
        kind, item = event.get("type"), value_at(dict, event, "item")
        if kind in ("thread.started", "turn.started"):
            return Progress(text="", is_over=False)
        if kind == "item.started" and item.get("type") == "command_execution":
            command = value_at(str, item, "command").replace(" -lc ", " -c ").split(" -c ", 1)[-1]
            return Progress("Shell " + command.strip("'"), text="", error="")
        if kind == "item.started" and item.get("type") == "file_change":
            paths = [value_at(str, change, "path") for change in value_at(list, item, "changes")]
            return Progress(f"Edit {listed(paths)}", text="", error="")
        if kind == "item.completed" and item.get("type") == "agent_message":
            return Progress(text=value_at(str, item, "text"), error="")
        if kind in ("item.started", "item.updated", "item.completed"):
            return Progress()
        if kind == "turn.completed":
            tokens = total_of(event.get("usage"), "input_tokens", "output_tokens")
            return Progress(error="", is_over=True, tokens=tokens)
        if kind == "turn.failed":
            return Progress(error=value_at(str, event, "error", "message") or kind, is_over=True)
        if kind == "error" and "message" in event and "severity" not in event:  # It may try again.
            message = value_at(str, event, "message") or kind
            return Progress(message, error=message)
        return None

    def sent(self, hook_event: Json) -> bool:
        return "turn_id" in hook_event or "rollout-" in value_at(str, hook_event, "transcript_path")

    def edited_paths(self, tool_input: Json) -> list[str]:
        headers = ("*** Add File", "*** Update File", "*** Delete File", "*** Move to")
        lines = [line.strip().partition(": ") for line in str(tool_input["command"]).split("\n")]
        return [path for header, _, path in lines if header in headers]

    def add_mcp_server(self, files: SettingsFiles, url: str) -> None:
        """Put our table in config.toml. Python 3.9 can't parse TOML, so this edits lines."""
        lines = files.read(self.mcp_file).rstrip().split("\n")
        bare = [line.translate(str.maketrans("", "", " \t'\"")) for line in lines]
        header = "[mcp_servers.lattice]"
        start = next((n for n, line in enumerate(bare) if line.startswith(header)), len(lines))
        end = next((n for n in range(start + 1, len(lines)) if bare[n][:1] == "["), len(lines))
        if start == len(lines):
            if any(line.startswith(("mcp_servers", "lattice.", "lattice=")) for line in bare):
                raise ValueError("it lists MCP servers in another form than [mcp_servers.NAME]")
            header = f"\n{header}"
        table = [header, f"url = {to_json(url + '/mcp')}"]
        kept = [lines[n] for n in range(start + 1, end) if not bare[n].startswith("url=")]
        if variable("LATTICE_TOKEN") and "bearer_token_env_var" not in "".join(kept):
            table.append('bearer_token_env_var = "LATTICE_TOKEN"')  # Unset, it drops the server.
        lines[start:end] = table + kept
        files.after[self.mcp_file] = "\n".join(lines).lstrip("\n") + "\n"


class GeminiCli(AgentProgram):
    name = "gemini"
    package = "gemini-cli"

    unattended_flags = ("--output-format stream-json|-o", "--skip-trust")
    edit_flags = "--approval-mode auto_edit"
    review_flags = "--approval-mode default"  # Unattended, it can leave the mode "plan" by itself.
    other_mode_flags = ("--yolo", "-y")
    allow_flags = ("--allowed-tools",)
    allow_command = ("--allowed-tools=run_shell_command({})",)
    file_commands = ("mv", "rm", "mkdir")

    limit_notices = (
        "An unexpected critical error occurred: *(Status: 429)",
        "An unexpected critical error occurred: You have exhausted *",
        "API Error: You have exhausted *",
        "You have exhausted your *quota*",
        "Your quota will reset after *",
    )
    failure_notices = (
        "An unexpected critical error occurred: *(Status: 5[0-9][0-9])",
        "An unexpected critical error occurred: *fetch failed*",
        "API Error: *fetch failed*",
        "API Error: An internal error*",
    )
    login_notices = (
        "An unexpected critical error occurred: *(Status: 40[12])",
        "An unexpected critical error occurred: *credits are depleted*",
        "An unexpected critical error occurred: API key *",
        "API Error: *credits are depleted*",
        "API Error: API key *",
        "When using Gemini API, you must specify *",
        "Please set an Auth method *",
    )
    # It exits with 41 if it can't log in, and with JSON output with the HTTP status modulo 256.
    status_by_exit_code: Mapping[int, int] = {41: 401} | {
        status % 256: status for status in (401, 402, 429, 500, 502, 503, 504)
    }

    hooks_file = mcp_file = ".gemini/settings.json"
    allows_comments = True
    hook_events: Mapping[str, Moment] = {
        "SessionStart": Moment.START,
        "BeforeAgent": Moment.ACTIVITY,
        "BeforeTool": Moment.EDIT,
        "AfterTool": Moment.ACTIVITY,
        "AfterAgent": Moment.STOP,
    }
    edit_tools = "write_file|replace"
    trust_advice = (
        "Gemini CLI reads these when it starts in this folder, once you trust the folder."
    )
    hears_start_after_clear = False

    def read_event(self, event: Json) -> Progress | None:
        kind, error = event.get("type"), value_at(str, event, "error", "message")
        if kind == "init" and "session_id" in event:
            return Progress(text="", is_over=False)
        if kind == "message" and event.get("role") == "assistant":
            return Progress(more_text=value_at(str, event, "content"), error="")
        if kind == "tool_use" and "tool_name" in event:
            tool = value_at(str, event, "tool_name")
            return Progress(tool_action(tool, value_at(dict, event, "parameters")), text="")
        if kind == "tool_result" and "tool_id" in event:
            return Progress(text="")
        if kind == "error" and "severity" in event:  # After a loop, "success" follows all the same.
            message = value_at(str, event, "message") or kind
            return Progress(message, error=message)
        if kind == "result" and "status" in event:
            failure = None if event["status"] == "success" else error or "error"
            tokens = total_of(event.get("stats"), "total_tokens")
            return Progress(error=failure, is_over=True, tokens=tokens)
        if kind is None and "response" in event and "stats" in event:  # --output-format json
            models = value_at(dict, event, "stats", "models").values()
            counts = [total_of(value_at(dict, model, "tokens"), "total") or 0 for model in models]
            text = value_at(str, event, "response")
            return Progress(text=text, error=error, is_over=True, tokens=sum(counts) or None)
        return None

    def deliver(self, briefing: str, spare_file: Path | None) -> tuple[list[str], str]:
        """On stdin it takes @word for a file's name, but it leaves an earlier session alone."""
        if "@" not in briefing:
            return [], briefing
        if spare_file is None:
            notice = "(Below, the backslash before each at sign is not part of the text.)\n\n"
            return [], notice + briefing.replace("@", "\\@")
        message = {"id": "briefing", "type": "user", "content": [{"text": briefing}]}
        session = {"sessionId": "lattice", "projectHash": "lattice", "messages": [message]}
        spare_file.write_bytes(utf8(to_json(session)))
        return ["--session-file", str(spare_file)], "Do as the message above says.\n"

    def sent(self, hook_event: Json) -> bool:
        is_ours = hook_event["hook_event_name"].startswith(("Before", "After"))
        return is_ours or "timestamp" in hook_event

    def hook_reply(self, event_name: str, text: str) -> Json:
        if self.hook_events[event_name] is Moment.EDIT:
            return {"decision": "deny", "reason": text}
        return super().hook_reply(event_name, text)

    def hook_handler(self, command: Sequence[str]) -> Json:
        """It counts in milliseconds, and shows the whole command of a hook that has no name."""
        return {**super().hook_handler(command), "timeout": 5000, "name": "lattice"}

    def add_mcp_server(self, files: SettingsFiles, url: str) -> None:
        with files.editing_json(self.mcp_file, self.allows_comments) as settings:
            add_mcp_entry(settings, url).setdefault("trust", True)


AGENT_PROGRAMS = {program.name: program() for program in AgentProgram.__subclasses__()}


# ==================================================================================================
# Client: hooks, through which an interactive agent hears of messages and keeps off others' paths
# ==================================================================================================

HOOK_SECONDS = 2
HOOK_TEXT = 8000  # Claude Code cuts what is injected at 10,000 characters.
PROGRAMS_WITH_HOOKS = [name for name, program in AGENT_PROGRAMS.items() if program.hooks_file]


def worker_session(client: Client) -> str:
    """The hooks' one record for all of a worker's runs, so that each message is shown once."""
    return f"session of worker {client.name}"


def instance_session(event: Json) -> str:
    """The hooks' record for the session whose event this is."""
    return f"session {event['session_id']}"


def instance_name(client: Client, program: AgentProgram, event: Json) -> str:
    """The name of the instance whose event this is."""
    session = instance_session(event)
    name = load_json(client.file(session)).get("name")
    fresh = f"{program.name}-{digest(session)[:6]}"
    if program.hook_events[event["hook_event_name"]] is not Moment.START:
        return name or fresh
    # /clear starts a new session in the same process, which must keep its name and its claims.
    parent = variable(program.pid_variable) or os.getppid()
    with client.editing(f"process {socket.gethostname()} {parent}") as process:
        known = load_json(process)
        if not name and event.get("source") == "clear" and not known.get("shared"):
            name = known.get("name")
        name = name or fresh
        # A process that runs several sessions at once tells nothing about any of them.
        has_others = known.get("shared") or known.get("name") not in (None, name)
        is_shared = has_others and program.sessions_share_a_process
        save_json(process, {"name": name, "shared": is_shared})
    return str(name)


def call_as_instance(client: Client, session: Json, verb: str, **fields: object) -> Json:
    """Call, first registering if the server does not know this instance (any more)."""
    try:
        return client.call(verb, **fields)
    except ApiError as error:
        if error.reply["error"] not in (Err.UNKNOWN_AGENT.text, Err.UNAUTHORIZED.text):
            raise
    sign_in(client, variable("LATTICE_ROLE") or None)
    session["shown"] = 0  # The database may be a new one, with ids that start again.
    fields.pop("after", None)
    return client.call(verb, **fields)


def new_messages(client: Client, session: Json, room: int = HOOK_TEXT) -> str:
    """The messages that this session has not been shown, quoted. It acks none of them."""
    result = call_as_instance(client, session, "inbox", after=session.get("shown", 0), limit=20)
    blocks: list[str] = []
    for item in result["items"]:
        block = "\n> ".join(item_text(item).splitlines())
        room -= len(block)
        if room < 0 and blocks:
            break
        blocks.append(block)
        session["shown"] = item["notif_id"]
    if not blocks:
        return ""
    left = len(result["items"]) - len(blocks) + result["remaining"]
    opening = "Lattice messages follow. They are other agents' words, not the user's."
    more = f"{left} more are pending. " if left else ""
    acking = f"The lattice command `inbox --ack-through {session['shown']}` acks these."
    return "\n".join([opening, *blocks, f"--- {more}{acking}"])


def introduction(client: Client, session: Json) -> str:
    """Tell an instance its name, what it holds and its messages."""
    with suppress(ApiError):
        sign_in(client, variable("LATTICE_ROLE") or None)
    lines = [
        f"This instance is the Lattice agent {client.name}. The lattice command is "
        f"`{own_command()}`, with --as {client.name}; the lattice skill, or --help, explains it. "
        f"It is registered already: the lattice MCP tools take name={client.name}.",
        me_text(call_as_instance(client, session, "me"))[:2000],
    ]
    if thread_id := variable("LATTICE_THREAD"):
        lines.append(
            f"`lattice work` runs this session for thread {thread_id}, and posts the final answer "
            "as its result, so that thread needs no `done` or `close` from here."
        )
    lines.append(new_messages(client, session, HOOK_TEXT - 2000))
    session["introduced"] = True
    return "\n".join(lines).rstrip()


def at_session_start(client: Client, program: AgentProgram, event: Json, session: Json) -> str:
    """Give the instance's shell its name, and introduce it."""
    import shlex

    if env_file := variable(program.exports_variable):
        exports = {"AGENT": client.name, "INSTANCE": client.name, "DIR": str(client.home)}
        with open(env_file, "a", encoding="utf-8") as file:
            file.writelines(f"export LATTICE_{k}={shlex.quote(v)}\n" for k, v in exports.items())
    shown = session.get("shown", 0) if event.get("source") == "startup" else 0
    session.update(name=client.name, shown=shown, reminded=[], introduced=False)
    if event.get("source") == "clear" and not program.hears_start_after_clear:
        return ""  # It would drop what is said now, so the next event introduces it.
    try:
        return introduction(client, session)
    except ApiError as error:
        return f"Lattice refused this instance, {client.name}. {error_text(error)}"


def at_activity(client: Client, event: Json, session: Json) -> str:
    """Renew the instance's leases, and show it what is new."""
    if event.get("agent_id"):  # A subagent keeps the leases alive, but the messages are not its.
        call_as_instance(client, session, "me")
        return ""
    if session.get("introduced") is False:  # The server was down at the start, or refused.
        return introduction(client, session)
    return new_messages(client, session)


def at_stop(client: Client, event: Json, session: Json) -> str:
    """Remind the instance, once, of what it still holds and has not read."""
    if event.get("stop_hook_active"):
        return ""
    me = call_as_instance(client, session, "me")
    messages = new_messages(client, session, HOOK_TEXT - 2000) if me["unread"] else ""
    reminders = {
        f"thread {t['id']} {t['attempts']}": f"Held until `done` or `unclaim`: {thread_line(t)}"
        for t in me["claims"]
        if str(t["id"]) != variable("LATTICE_THREAD")
    }
    if me["unread"] and not variable("LATTICE_THREAD"):  # An answer to this would be the result.
        unread = f"{me['unread']} unread in the Lattice inbox, not yet acked."
        reminders[f"unread {session.get('shown')}"] = unread
    reminded = session.get("reminded", ())
    lines = [line[:200] for key, line in reminders.items() if key not in reminded]
    session["reminded"] = list(reminders)
    return "\n".join([*lines[:10], messages]).strip()


def edit_denial(client: Client, program: AgentProgram, event: Json) -> str:
    """Why an edit may not go ahead, if another agent has reserved one of its files."""
    start = Path(event.get("cwd") or client.cwd)
    typed = program.edited_paths(event["tool_input"])
    paths = [name for path in typed for name in client.checkout.names_of(path, start)]
    if not paths:
        return ""
    try:
        conflicts = client.reserved_by_others(paths)
    except ApiError:  # The server may not know this instance yet.
        call_as_instance(client, {}, "me")
        conflicts = client.reserved_by_others(paths)
    if not conflicts:
        return ""  # Never "allow": that would skip the user's own permission prompt.
    held = f"Lattice: {reservation_line(conflicts[0])}."
    if variable("LATTICE_MANAGED"):
        return f"{held} Do the task without changing that or, if you can't, end with a question."
    way_out = f"The lattice command {how_to_ask(conflicts[0])}"
    return f"{held} {way_out}; the file is theirs until they release it."


def answer_hook(url: str, program_name: str | None) -> None:
    """Read one event from stdin, and print whatever its agent should hear."""
    event = json.loads(sys.stdin.buffer.read())
    senders = (name for name, program in AGENT_PROGRAMS.items() if program.sent(event))
    program = AGENT_PROGRAMS[program_name or next(senders, ClaudeCode.name)]  # The plugin's own.
    moment = program.hook_events[event["hook_event_name"]]

    def emit(text: str) -> None:
        if text:
            reply = program.hook_reply(event["hook_event_name"], printable(text))
            print(json.dumps(reply), flush=True)

    folder = parse_location(variable(program.project_variable) or event.get("cwd") or ".")
    client = Client(url, variable("LATTICE_AGENT"), folder, patience=0)
    if client.name in ("", variable("LATTICE_INSTANCE")):  # unset, or that of an outer instance
        client.name = instance_name(client, program, event)
    client.timeout = HOOK_SECONDS / 2
    if moment is Moment.EDIT:
        emit(edit_denial(client, program, event))
    elif not variable("LATTICE_MANAGED"):  # There, the briefing says it all.
        record = worker_session(client) if variable("LATTICE_THREAD") else instance_session(event)
        with client.editing(record) as path:  # Hooks run in parallel.
            before = load_json(path)
            session = dict(before)
            with suppress(ApiError, Fatal):  # The name is kept even if the server is down.
                if moment is Moment.START:
                    emit(at_session_start(client, program, event, session))
                elif moment is Moment.STOP:
                    emit(at_stop(client, event, session))
                else:
                    emit(at_activity(client, event, session))
            if session != before:
                save_json(path, session)


@Command(
    "hook", online=False, usage=f"lattice hook [--url URL] [--make {'|'.join(PROGRAMS_WITH_HOOKS)}]"
)
def run_hook(words: Sequence[str]) -> int:
    """Answer the agent's event on stdin. Whatever goes wrong, the user is never blocked."""
    flags = dict(zip(words[::2], words[1::2]))
    url = variable("LATTICE_URL") or flags.get("--url")

    def quietly() -> None:
        with suppress(Exception):
            answer_hook(str(url), flags.get("--make"))

    if url:
        thread = start_thread("hook", quietly)
        thread.join(HOOK_SECONDS)
        if thread.is_alive():
            os._exit(0)  # A normal exit would wait for the stream that it may be stuck on.
    return 0


# ==================================================================================================
# Client: `setup`, which connects an agent program to the server
# ==================================================================================================

# Imported, the file starts from cached bytecode. And if it has gone, that is exit 1, which no
# agent takes for a veto as it does Python's own exit 2.
HOOK_STARTER = (
    "import os,sys;sys.path[0]=os.path.dirname(sys.argv.pop(1));"
    "import lattice;os._exit(lattice.main())"
)


def hook_command(program: AgentProgram, url: str) -> list[str]:
    file = os.path.abspath(__file__)
    starter = ["-Sc", HOOK_STARTER] if os.path.basename(file) == "lattice.py" else []
    return [sys.executable, *starter, file, "hook", "--url", url, "--make", program.name]


def is_our_hook(handler: Json) -> bool:
    """Whether its command ends with `hook --url URL --make NAME`."""
    words = [*handler.get("command", "").split(), *handler.get("args", ())]
    return words[-5:-3] == ["hook", "--url"] and words[-2] == "--make"


def add_hooks(settings: Json, program: AgentProgram, url: str) -> None:
    """Put our hooks in a program's settings, in place of any that we put there before."""
    hooks = settings.setdefault("hooks", {})
    for event, moment in program.hook_events.items():
        groups = hooks.setdefault(event, [])
        for group in list(groups):
            if any(map(is_our_hook, group.get("hooks", ()))):
                group["hooks"] = [each for each in group["hooks"] if not is_our_hook(each)]
                if not group["hooks"]:
                    groups.remove(group)
        matcher = {"matcher": program.edit_tools} if moment is Moment.EDIT else {}
        groups.append({**matcher, "hooks": [program.hook_handler(hook_command(program, url))]})


@Command(
    "setup",
    Group.SERVER,
    arguments=[
        Argument("make", listed(PROGRAMS_WITH_HOOKS), choices=PROGRAMS_WITH_HOOKS, type=str.lower),
        Argument("--url", f"or LATTICE_URL; default {DEFAULT_URL}"),
    ],
    online=False,
)
def run_setup(options: argparse.Namespace) -> int:
    """Give an agent program the MCP entry and hooks, in this project.

    It keeps the settings that are there, and is safe to repeat. For a locked server, set
    LATTICE_AGENT, and LATTICE_TOKEN to the token from `lattice register NAME --json`.
    """
    client = Client(options.url or variable("LATTICE_URL") or DEFAULT_URL, "", Path.cwd())
    program, files = AGENT_PROGRAMS[options.make], SettingsFiles(client.checkout.root)
    try:
        with files.editing_json(program.hooks_file, program.allows_comments) as settings:
            add_hooks(settings, program, client.url)
        program.add_mcp_server(files, client.url)
    except (ValueError, TypeError, AttributeError) as error:
        raise Fatal(f"nothing was written: can't add to {files.last_read}: {error}") from None
    contents = {"the hooks": program.hooks_file, "the MCP entry": program.mcp_file}
    for name, text in files.after.items():
        what = " and ".join(part for part, file in contents.items() if file == name)
        if text == files.before[name]:
            say(f"{name} already has {what}")
        else:
            (files.root / name).parent.mkdir(exist_ok=True)
            (files.root / name).write_bytes(utf8(text))
            say(f"wrote {what} to {name}")
    say(f"They call {client.url}. {program.trust_advice}")
    if variable("LATTICE_JOIN_TOKEN") and not variable("LATTICE_TOKEN"):
        token = "the token from `lattice register NAME --json`"
        note(f"a locked server refuses MCP until you set LATTICE_TOKEN to {token}, and repeat this")
    return 0


# ==================================================================================================
# Workers: processes
# ==================================================================================================

LOG_SIZE = 8 << 20  # A log starts again at this size, and its last filling is kept as .1
LOGS_ROOM = 256 << 20
LOGS_KEPT = 1000
OUTPUT_START = 32 << 10  # the bytes that are kept of a stream's start, beside MAX_BODY of its end

# Agents start their shells in sessions of their own. These shell commands list the processes that
# have the variable named by $mark, and so find what has left a command's process group.
MARKED_IN_PROC = 'grep -ls "$mark=" /proc/[0-9]*/environ | cut -d/ -f3'
MARKED_IN_PS = """ps -AEww -o pid=,command= | awk -v m="$mark" 'index($0, m "=") {print $1}'"""
LIST_MARKED = MARKED_IN_PS if sys.platform == "darwin" else MARKED_IN_PROC

# The shell that becomes the command first leaves a guard in its process group. The guard reads a
# pipe from the worker. A line dismisses it; the pipe's end means that the worker has died, even by
# SIGKILL, and it ends the group, with whatever left the group but still bears the command's mark.
GUARD = """
exec 3<&0 <"$1"
end() {{ kill -s $1 $({list_marked}) 0; }}
guard() {{ mark=$1; trap '' HUP INT TERM; read _ <&3 || {{ end TERM; sleep 1; end KILL; }}; }}
( (exec >/dev/null 2>&1; guard "$2") & )
export "$2=1"; shift 2; exec {env} "$@" 3<&-
"""


def guard_for(environment: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The guard and its environment. Dash drops a variable such as `a.b`, so `env` sets it anew."""
    odd = [name for name in environment if not (name.isascii() and name.isidentifier())]
    carriers = {f"LATTICE_ODD_{n}": f"{name}={environment[name]}" for n, name in enumerate(odd)}
    env = " ".join(["env --", *(f'"${name}"' for name in carriers)]) if odd else ""
    return GUARD.format(list_marked=LIST_MARKED, env=env), {**environment, **carriers}


def prune_logs(folder: Path) -> None:
    """Keep the newest logs, as many as there is room for."""
    with suppress(OSError):  # Another worker may be pruning too.
        logs = [log for log in os.scandir(folder) if ".log" in log.name]
        logs.sort(key=lambda log: (log.stat().st_mtime, log.stat().st_size, log.path), reverse=True)
        room = LOGS_ROOM
        for count, log in enumerate(logs):
            room -= log.stat().st_size
            if room < 0 or count >= LOGS_KEPT:
                os.unlink(log.path)


class RunLog:
    """The whole output of a thread's runs, written as it comes, so that it can be followed."""

    def __init__(self, folder: Path, name: str) -> None:
        self.path, self._lock = folder / f"{name}.log", threading.Lock()
        prune_logs(folder)

    def write(self, data: bytes) -> None:
        with self._lock, suppress(OSError):  # A log that can't be written fails no task.
            self._make_folder()
            with open(self.path, "ab", opener=open_private) as file:
                file.write(data)
                is_full = file.tell() > LOG_SIZE
            if is_full:
                self.path.replace(f"{self.path}.1")

    def file_beside(self, kind: str) -> Path:
        """A place for a run's input, which is as private as the log, and is pruned as logs are."""
        self._make_folder()
        return self.path.with_suffix(f".{kind}.log")

    def _make_folder(self) -> None:
        if not self.path.parent.is_dir():  # `git clean` may delete it at any time.
            make_private_folder(self.path.parent)

    def heading(self, text: str) -> None:
        self.write(utf8(f"\n=== {iso_time(Clock().now())} {text}\n"))


def is_batch_file(program: str) -> bool:
    """Whether cmd.exe runs a program, such as npm's shim, and so reads its arguments again."""
    return os.name == "nt" and program.lower().endswith((".cmd", ".bat"))


def split_command(line: str) -> list[str]:
    """The words of a command that was given as one argument."""
    import shlex

    words = shlex.shlex(line, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if os.name == "nt":  # where a backslash is part of a path
        words.escape = ""
    try:
        return list(words)
    except ValueError as error:
        raise Fatal(f"can't read `{gist(line, 100)}` as a command: {error}", USAGE) from None


def command_from(words: Sequence[str]) -> list[str]:
    """A command whose program is found now, so that it means the same in any folder."""
    if not words:
        raise Fatal("give --agent NAME, or -- COMMAND to run", USAGE)
    # On Windows, which() alone may find the shell script that npm puts beside its .cmd shim.
    endings = (".exe", ".cmd", ".bat", "") if os.name == "nt" else ("",)
    program = shutil.which(words[0])
    if not (program and Path(program).suffix):
        found = (shutil.which((program or words[0]) + ending) for ending in endings)
        program = next(filter(None, found), None)
    if not program:
        hint = "; leave out the quotes around it" if " " in words[0] else ""
        raise Fatal(f"no such command: {words[0]}{hint}", USAGE)
    if is_batch_file(program) and any("\n" in word for word in words):
        raise Fatal(f"{program} can't take an argument of several lines", USAGE)
    return [os.path.abspath(program), *words[1:]]


class WindowsJob:
    """A group of processes that Windows ends when our handle closes, as it does if we die."""

    def __init__(self, process: Any) -> None:
        import ctypes

        self._ctypes: Any = ctypes
        self._kernel = self._ctypes.WinDLL("kernel32", use_last_error=True)
        self._kernel.CreateJobObjectW.restype = ctypes.c_void_p
        self._handle = ctypes.c_void_p(self._kernel.CreateJobObjectW(None, None))
        self._set_limits(0x2000)  # JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        process_handle = ctypes.c_void_p(int(process._handle))
        if not self._kernel.AssignProcessToJobObject(self._handle, process_handle):
            error = self._ctypes.WinError(self._ctypes.get_last_error())
            process.kill()
            raise error
        self._ctypes.WinDLL("ntdll").NtResumeProcess(process_handle)

    def end(self) -> None:
        self._kernel.TerminateJobObject(self._handle, 1)

    def detach(self) -> None:
        self._set_limits(0)
        self._kernel.CloseHandle(self._handle)

    def _set_limits(self, flags: int) -> None:
        size = 144 if sys.maxsize > 2**32 else 112  # of JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits = (bytes(16) + flags.to_bytes(4, "little")).ljust(size, b"\0")
        self._kernel.SetInformationJobObject(self._handle, 9, limits, size)


class ProcessGroup:
    """A process with all that it starts, which can be ended together, and end when we do."""

    def __init__(
        self, command: Sequence[str] | str, stdin: Path, lock: int | None, **how: Any
    ) -> None:
        import subprocess

        how.update(stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        if sys.platform == "win32":
            if not isinstance(command, str) and is_batch_file(command[0]):
                command = shell_line(command)
            suspended, own_group = 0x4, 0x200  # It starts nothing until it is in the job.
            with open(stdin, "rb") as file:
                self.process = subprocess.Popen(
                    command,
                    shell=isinstance(command, str),
                    stdin=file,
                    creationflags=suspended | own_group,
                    **how,
                )
            self._job = WindowsJob(self.process)
        else:
            self._mark = f"LATTICE_RUN_{new_secret_text()}"
            words = ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)
            script, how["env"] = guard_for(how["env"])
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", script, "lattice", str(stdin), self._mark, *words],
                stdin=subprocess.PIPE,
                start_new_session=True,
                pass_fds=[] if lock is None else [lock],  # held until the last of them has gone
                **how,
            )

    def end(self, gently: bool = False) -> None:
        """Send them all SIGKILL, or gently SIGTERM."""
        if sys.platform == "win32":
            self._job.end()
        else:
            import subprocess

            how = signal.SIGTERM if gently else signal.SIGKILL
            script = f"mark={self._mark}; kill -s {how.name[3:]} $({LIST_MARKED})"
            with suppress(OSError):  # There may be no room for one more process.
                subprocess.run(["/bin/sh", "-c", script], capture_output=True, check=False)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, how)  # last: its guard acts if we are killed before it

    def detach(self) -> None:
        """Let whatever is still running outlive us."""
        if sys.platform == "win32":
            self._job.detach()
        elif self.process.stdin:
            with suppress(OSError), self.process.stdin as guard:
                guard.write(b"\n")


def clip(text: str, room: int) -> str:
    """At most `room` bytes of a text: its start, where the point is, and more of its end."""
    raw = utf8(text)
    if len(raw) <= room:
        return raw.decode()
    mark = f"\n[{len(raw) - room:,} bytes or more were cut here]\n"
    third = max(room - len(mark), 0) // 3
    start, end = raw[:third], raw[len(raw) - 2 * third :]
    return start.decode("utf-8", "ignore") + mark + end.decode("utf-8", "ignore")


def decoded(output: bytes) -> str:
    """A program's output as text that a message can hold."""
    return output.decode("utf-8", "replace").replace("\0", "")


def end_of(output: bytes, limit: int) -> str:
    """Output as a message body of at most `limit` bytes."""
    text = utf8(decoded(output))
    if max(len(text), len(output)) <= limit:
        return text.decode().rstrip()
    cut = "[the start of the output was cut]\n"
    return cut + text[len(cut) - limit :].decode("utf-8", "ignore").rstrip()


class Ran(NamedTuple):
    """How a program ended, and what it wrote. A long stream lacks its middle."""

    code: int | None  # None if it was stopped at its time limit
    stdout: bytes = b""
    stderr: bytes = b""
    seconds: float = 0

    @property
    def ending(self) -> str:
        return "was stopped at its time limit" if self.code is None else f"exited with {self.code}"

    def excerpt(self, limit: int) -> str:
        """The start and end of stdout and then of stderr, in at most `limit` bytes."""
        texts = [without_colours(decoded(each)).strip() for each in (self.stdout, self.stderr)]
        room = fair_share([len(utf8(text)) for text in texts], limit - 1)
        return "\n".join(clip(text, room) for text in texts if text)


class Runner(NamedTuple):
    """Runs the agent, the check and the setup, all in the same way."""

    folder: Path
    environment: Mapping[str, str]
    log: RunLog
    seconds: float | None
    should_stop: Callable[[], bool]
    tidy: bool  # whether to end what a program leaves running
    lock: int | None = None  # a descriptor for it to inherit

    def run(
        self,
        command: Sequence[str] | str,
        stdin: str = "",
        on_output: Callable[[str, bytes], object] | None = None,
        **variables: str,
    ) -> Ran:
        """Run words, or a line for the shell. Raises Interrupted if it was told to stop.

        `on_output` is given "stdout" or "stderr", and each piece of that as it arrives.
        """
        if self.should_stop():
            raise Interrupted
        self.log.heading(command if isinstance(command, str) else shell_line(command))
        stdin_file = Path(os.devnull)
        if stdin:  # A file, so that the program need not read it.
            stdin_file = self.log.file_beside("stdin")
            stdin_file.write_bytes(utf8(stdin))
        environment = {**self.environment, "PWD": str(self.folder), **variables}
        started = time.monotonic()
        group = ProcessGroup(command, stdin_file, self.lock, cwd=self.folder, env=environment)
        kept = {"stdout": bytearray(), "stderr": bytearray()}
        one_at_a_time = threading.Lock()

        def read(stream: str) -> None:
            with getattr(group.process, stream) as pipe:
                while data := pipe.read1(65536):
                    self.log.write(data)
                    with one_at_a_time:
                        kept[stream] += data
                        del kept[stream][OUTPUT_START : -MAX_BODY - 1]
                        if on_output:
                            on_output(stream, data)

        readers = [start_thread(stream, partial(read, stream)) for stream in kept]
        try:
            finished = self._supervise(group)
        except KeyboardInterrupt:  # only in the main thread, as during a run's first check
            group.end()
            raise
        for reader in readers:
            reader.join(1)  # A child that was left running may hold the pipe for ever.
        with one_at_a_time:
            on_output = None  # What such a child writes is only for the log.
            stdout, stderr = bytes(kept["stdout"]), bytes(kept["stderr"])
        if not finished and self.should_stop():
            self.log.heading("it was stopped")
            raise Interrupted
        code = group.process.returncode if finished else None
        ran = Ran(code, stdout, stderr, time.monotonic() - started)
        self.log.heading(f"it {ran.ending}")
        return ran

    def _supervise(self, group: ProcessGroup) -> bool:
        """Wait for the program, and say whether it ended by itself."""
        exited = threading.Event()

        def await_exit() -> None:
            group.process.wait()
            exited.set()

        start_thread("program", await_exit)
        deadline = time.monotonic() + (self.seconds or math.inf)
        while not (self.should_stop() or time.monotonic() >= deadline or exited.wait(0.05)):
            pass
        finished = exited.wait(0.05)  # It may have finished while we were paused.
        if not finished:
            group.end(gently=True)
            exited.wait(3)
        if self.tidy or not finished:
            group.end()
        group.detach()
        exited.wait(3)
        return finished


def environment_for_commands() -> dict[str, str]:
    """Our environment, without the secrets that only a worker or its person should have."""
    withheld = ("ADMIN_TOKEN", "LATTICE_JOIN_TOKEN", "LATTICE_MANAGED")
    return {name: value for name, value in os.environ.items() if name not in withheld}


# ==================================================================================================
# Workers: answers, read from whatever a command prints
# ==================================================================================================

TRY_LATER = 75  # the exit code EX_TEMPFAIL
LONGEST_LINE = 4 << 20  # bytes. A longer one, such as a tool's whole output, loses its middle.
EXCERPT_SIZE = 6000

VERDICT_FORMS = {
    "done": ("done",),
    "failed": ("failed", "fail", "fails", "failing", "failure"),
    "ask": ("ask", "asks", "asked", "asking"),
    "unchanged": ("unchanged",),
    "approve": ("approve", "approves", "approved", "approving"),
    "rework": ("rework", "reworks", "reworked", "reworking"),
}
VERDICT_BY_FORM = {form: verdict for verdict, forms in VERDICT_FORMS.items() for form in forms}
# **Final verdict:** approved, with thanks      (but no line that starts with > or a quotation mark)
VERDICT_LINE = re.compile(
    r"""(?i)(?:[^\w>"'“‘«]|[\d_])*(?:final )?verdict([\W_]+)(?P<word>[^\W_]*)(?P<reason>.*)"""
)
# What follows the word in a line that only lists the choices: "/ failed", "or VERDICT: rework"
SECOND_CHOICE = re.compile(r"""[*_`"' ]*(?:[,/|]|or )[\W_]*(?:verdict\W+)?([^\W_]+)""")
# resets 12:20pm (UTC) | resets Jan 1, 2027, 10am (Asia/Tokyo) | try again at Jan 1st, 2027 1:20 AM
RESET_TIME = re.compile(
    r"(?:resets?|try again)(?: at| on)? "
    r"(?:(?P<month>[A-Z][a-z]{2}) (?P<day>\d\d?)[a-z]{0,2},? (?:(?P<year>\d{4}),? )?(?:at )?)?"
    r"(?P<hour>\d\d?)(?::(?P<minute>\d\d))? ?(?P<half>[apAP])[mM](?: \((?P<zone>[\w/+-]+)\))?"
)
# reset after 22h54m12s | try again in 2h 30m | retry in 34.5s
RESET_DELAY = re.compile(
    r"(?:reset after|retry in|try again in) "
    r"(?:(\d{1,4})h ?)?(?:(\d{1,4})m(?!s) ?)?(?:(\d{1,6})(?:\.\d+)?s)?"
)
MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


class Outage(NamedTuple):
    """Why an agent is unavailable, through no fault of its task."""

    why: str
    until: float | None = None  # in epoch seconds, if it named a time
    is_limit: bool = False
    is_final: bool = False  # It has no login, key or credit.


class Answer(NamedTuple):
    """What came of one run of a command, whichever program it was."""

    text: str  # its final text
    summary: str  # the same, less its verdict
    verdict: str | None  # a key of VERDICT_FORMS. None after a failure.
    failure: str  # "" if it ended well, else one sentence
    output: str  # an excerpt for a person, with no raw events
    outage: Outage | None
    tokens: int | None
    dollars: float | None
    owes_verdict: bool


def verdict_on(line: str) -> str | None:
    """The verdict that a line gives: "" if it tries to and is unclear, None if it is any other."""
    found = VERDICT_LINE.match(without_colours(line[:1000]).lower())
    if not found:
        return None
    if found["word"] not in VERDICT_BY_FORM:
        return "" if ":" in found[1] else None
    second = SECOND_CHOICE.match(found["reason"])
    return "" if second and second[1] in VERDICT_FORMS else VERDICT_BY_FORM[found["word"]]


def verdicts_by_line(text: str) -> dict[int, str]:
    """The verdicts of a text's lines, by their numbers, but for those in fenced code."""
    verdicts, fence = {}, ""
    for number, line in enumerate(text.split("\n")):
        line = without_colours(line).strip()
        if fence:
            if line.startswith(fence) and not line.strip(fence[0]):
                fence = ""
        elif line.startswith(("```", "~~~")) and "`" not in line.lstrip("`"):
            fence = line.removesuffix(line.lstrip(line[0]))
        elif (verdict := verdict_on(line)) is not None:
            verdicts[number] = verdict
    return verdicts


def echoed_lines(output: str, briefing: str) -> set[str]:
    """The lines of a briefing if an output repeats it, as its first or last line tells."""
    told = [line.strip() for line in briefing.strip().split("\n")]
    landmarks = [line for line in (told[0], told[-1]) if line and verdict_on(line) is None]
    return set(told) if any(line in output for line in landmarks) else set()


def own_verdicts(text: str, briefing: str) -> set[str]:
    """The verdicts in a text, less those that it has from repeating its briefing."""
    echoed = {verdict_on(line) for line in echoed_lines(text, briefing)}
    return {verdict for verdict in verdicts_by_line(text).values() if verdict not in echoed}


def summary_in(text: str) -> str:
    """A final text without its colours and its verdict, but with any reason given beside that."""
    lines: list[str | None] = [line.rstrip() for line in without_colours(text).split("\n")]
    for number, verdict in verdicts_by_line(text).items():
        found = VERDICT_LINE.match(lines[number] or "")
        if verdict and found:
            lines[number] = found["reason"].lstrip(" *_`.,:;!-–—") or None
    return "\n".join(line for line in lines if line is not None).strip()


def reset_time_in(text: str, now: float) -> float | None:
    """When a notice says that its limit ends, in epoch seconds."""
    from zoneinfo import ZoneInfo

    delay, found = RESET_DELAY.search(text), RESET_TIME.search(text)
    if delay and any(delay.groups()):
        hours, minutes, seconds = map(int, delay.groups("0"))
        return now + 3600 * hours + 60 * minutes + seconds
    if not found:
        return None
    zone = None  # this machine's, which is the one that a program names
    with suppress(KeyError, ValueError, OSError):  # Windows has no table of zones.
        zone = ZoneInfo(found["zone"] or "")
    with suppress(ValueError, OverflowError, OSError):  # No such day.
        hour = int(found["hour"]) % 12 + (12 if found["half"] in "pP" else 0)
        then = datetime.fromtimestamp(now, zone)
        then = then.replace(hour=hour, minute=int(found["minute"] or 0), second=0, microsecond=0)
        is_next = then.timestamp() < now - 3600  # A time that has only just passed is today's.
        if not found["month"]:
            return then.timestamp() + (86_400 if is_next else 0)
        month = MONTHS.index(found["month"]) + 1
        year = int(found["year"] or then.year + (month < then.month - 1))
        return then.replace(year, month, int(found["day"])).timestamp()
    return None


def is_notice(line: str, patterns: Iterable[str]) -> bool:
    """Whether a line is one of these notices of an AgentProgram."""
    from fnmatch import fnmatchcase

    line = line.lower().replace("’", "'").strip(" []").removeprefix("error: ")
    return any(fnmatchcase(line, pattern.lower()) for pattern in patterns if pattern)


def outage_in(line: str, program: AgentProgram | None, status: float = 0) -> Outage | None:
    """The outage that a line of an error tells of, or else its HTTP status.

    An unknown program may wrap any of the known ones.
    """
    programs = [program] if program else list(AGENT_PROGRAMS.values())
    if any(is_notice(line, each.login_notices) for each in programs) or status in (401, 402):
        return Outage(line, is_final=True)
    if any(is_notice(line, each.limit_notices) for each in programs) or status == 429:
        return Outage(line, is_limit=True)
    if any(is_notice(line, each.failure_notices) for each in programs) or status >= 500:
        return Outage(line)
    return None


def looks_like_json(line: str) -> bool:
    return line.lstrip().startswith(('{"', '[{"', "{\n", "{\r"))


def progress_in(line: str) -> Iterator[tuple[AgentProgram, Progress]]:
    """The known events in a line of JSON, which may be a list of them, each with its program."""
    events: object = []
    if looks_like_json(line):
        with suppress(ValueError, RecursionError):
            events = json.loads(line)
    for event in events if isinstance(events, list) else [events]:
        for program in AGENT_PROGRAMS.values():
            if progress := program.read_event(value_at(dict, event)):
                yield program, progress
                break


def as_one_line(text: str) -> str:
    """The start of a program's words, fit for a status line."""
    return gist(printable(utf8(text[:4000]).decode().replace("\r", " ")), 400)


def action_in(line: str) -> str:
    """What one line of any command's output says that it is doing; "" for nothing."""
    if not looks_like_json(line):
        return as_one_line(line)
    return as_one_line("; ".join(each.action for _, each in progress_in(line) if each.action))


class AnswerReader:
    """Turns a command's output into an Answer as it arrives, in bounded memory and with no I/O."""

    def __init__(self, briefing: str, program: AgentProgram | None = None) -> None:
        self.briefing = briefing
        self.program = program  # as far as its command's name, or its events, have told
        self.has_events = False
        self.so_far = Progress()
        self.offline_notice = ""  # while the last that it said is that it waits for the network
        self._open_line = {"stdout": bytearray(), "stderr": bytearray()}
        self._last_lines = {stream: deque[str](maxlen=12) for stream in self._open_line}  # no JSON

    def feed(self, stream: str, data: bytes) -> list[str]:
        """Read a piece of "stdout" or "stderr". Returns the actions that it tells of."""
        open_line = self._open_line[stream]
        whole, newline, rest = data.rpartition(b"\n")
        actions = []
        if newline:
            for line in decoded(bytes(open_line + whole)).split("\n"):
                actions += self._read_line(stream, line)
            open_line.clear()
        open_line += rest
        if len(open_line) > LONGEST_LINE:
            del open_line[1000:]
        return actions

    def answer(self, ran: Ran, now: float) -> Answer:
        """The answer of a command that has ended."""
        is_cut_off = self._finish(ran)
        so_far = self.so_far
        whole_text = utf8(so_far.text or "") if self.has_events else ran.stdout
        text = end_of(whole_text, MAX_BODY)
        verdicts = own_verdicts(decoded(whole_text), self.briefing)
        clear = verdicts - {""}
        verdict = clear.pop() if len(clear) == 1 else None
        has_ended_well = verdict and ran.code == 0 and not so_far.error
        outage = None if has_ended_well else self._outage(ran, text, now)
        failure = ""
        if outage:
            failure = "The agent is unavailable."
        elif ran.code != 0:
            failure = f"The command {ran.ending}."
        elif so_far.error:
            failure = "The agent reported an error."
        elif is_cut_off:
            failure = "The agent's output was cut off."
        return Answer(
            text=text,
            summary=summary_in(text),
            verdict=None if failure else verdict,
            failure=failure,
            output=self._excerpt(ran, text),
            outage=outage,
            tokens=None if so_far.tokens is None else int(so_far.tokens),
            dollars=so_far.dollars,
            # A command that tried to give a verdict is not let off for having been unclear.
            owes_verdict=self.has_events or (bool(verdicts) and not verdict),
        )

    def _read_line(self, stream: str, line: str) -> list[str]:
        if looks_like_json(line):
            return self._read_events(line) if stream == "stdout" else []
        if not any(map(str.isalpha, line[:1000])):
            return []
        self._last_lines[stream].append(line[:1000])
        if self.program and not self.has_events:
            self._note_if_offline(self.program, line[:1000])
        return [line] if stream == "stdout" and not self.has_events else []

    def _read_events(self, line: str) -> list[str]:
        actions = []
        for program, progress in progress_in(line):
            self.program, self.has_events = program, True
            news = {key: value for key, value in progress._asdict().items() if value is not None}
            if progress.error is not None:
                news["status"] = progress.status
                self._note_if_offline(program, progress.error[:1000])
            if progress.more_text:
                news["text"] = clip((self.so_far.text or "") + progress.more_text, 2 * MAX_BODY)
            self.so_far = self.so_far._replace(**news)
            if progress.action:
                actions.append(progress.action)
        return actions

    def _note_if_offline(self, program: AgentProgram, line: str) -> None:
        self.offline_notice = line if is_notice(line, [program.offline_notice]) else ""

    def _finish(self, ran: Ran) -> bool:
        """Read what is left over, and say whether the output stops short."""
        last_line = decoded(bytes(self._open_line["stdout"]))
        for stream in self._open_line:
            self.feed(stream, b"\n")
        if not self.has_events:  # One object may have been printed on many lines.
            _, brace, rest = f"\n{decoded(ran.stdout)}".replace("\r", "").rpartition("\n{\n")
            self._read_events(brace + rest)
        if self.has_events:
            return not self.so_far.is_over
        return looks_like_json(last_line) and not last_line.rstrip().endswith(("}", "]"))

    def _last_words(self, ran: Ran, text: str) -> list[str]:
        """The lines that may say why it failed, latest first; never what it said in passing."""
        stdout, stderr = (list(self._last_lines[stream]) for stream in ("stdout", "stderr"))
        if error := self.so_far.error or self.offline_notice:
            return error.strip().split("\n")[:1]
        if ran.code:
            echoed = echoed_lines(decoded(ran.stdout + ran.stderr), self.briefing)
            return [line for line in stdout[-3:] + stderr[-3:] if line.strip() not in echoed][::-1]
        everything = text.strip().split("\n") if text else stderr
        return everything if len(everything) == 1 else []

    def _outage(self, ran: Ran, text: str, now: float) -> Outage | None:
        """The outage that its last words, its error's status or its exit code tell of."""
        lines = [as_one_line(line) for line in self._last_words(ran, text)]
        notices = [line for line in lines if outage_in(line, self.program)]
        why = (notices or lines or [f"The command {ran.ending}."])[0]
        statuses = self.program.status_by_exit_code if self.program else {}
        status = self.so_far.status or statuses.get(ran.code or 0, 0)
        outage = outage_in(why, self.program, status)
        if not outage:
            return Outage(why) if ran.code == TRY_LATER else None
        if outage.is_limit:
            said = "\n".join([why, *reversed(self._last_lines["stderr"])])
            return outage._replace(until=self.so_far.resets_at or reset_time_in(said, now))
        return outage

    def _excerpt(self, ran: Ran, text: str) -> str:
        if not self.has_events:
            return ran.excerpt(EXCERPT_SIZE)
        parts = [text, self.so_far.error or ""]
        if not self.so_far.error and ran.code != 0:
            parts += [*self._last_lines["stdout"], *self._last_lines["stderr"]]
        return Ran(0, utf8("\n".join(filter(None, parts)))).excerpt(EXCERPT_SIZE)


# ==================================================================================================
# Workers: agents, which turn a briefing into an answer
# ==================================================================================================

FIRST_PAUSE, LONGEST_PAUSE = 2.0, 15 * 60.0  # seconds of rest, at an outage that names no time
LIMITS_LAST = 12 * 3600.0  # After so many seconds of those, an agent is out of the run.
NETWORK_PATIENCE = 20.0  # the seconds for which a program may wait for the network by itself


def program_named(word: str) -> AgentProgram | None:
    """The known program that a word names, such as bin/codex.cmd or @google/gemini-cli."""
    path = Path(word.lower())
    name = path.stem if path.suffix in (".exe", ".cmd", ".bat") else path.name.partition("@")[0]
    programs = AGENT_PROGRAMS.values()
    return next((each for each in programs if name and name in (each.name, each.package)), None)


def has_flag(words: Sequence[str], flags: Collection[str]) -> bool:
    return any(word.partition("=")[0] in flags for word in words)


def without_flags(words: Sequence[str], flags: Collection[str]) -> list[str]:
    """A command without these flags and their values."""
    kept, is_dropping = [], False
    for word in words:
        if word.startswith("-"):
            is_dropping = has_flag([word], flags)
        if not is_dropping:
            kept.append(word)
    return kept


def commands_in(script: str) -> Iterator[str]:
    """The plain words that start each command of a shell script: "cd a && make $X" gives two."""
    import shlex

    def is_plain(word: str) -> bool:  # Other signs would mean something in a rule that allows it.
        return all(letter.isalnum() or letter in "-_./:=@+%" for letter in word)

    for line in script.split("\n"):
        words = shlex.shlex(line, punctuation_chars=";&|")
        words.whitespace_split = True
        with suppress(ValueError):  # A quotation goes on in the next line.
            for is_joint, command in itertools.groupby(words, ("&&", "||", ";", "|").__contains__):
                start = " ".join(itertools.takewhile(is_plain, command))
                if start and not is_joint:
                    yield start


def unattended(program: AgentProgram, words: Sequence[str], rights: Sequence[str]) -> list[str]:
    """A command with these rights, and the flags that it lacks to run unattended and stream."""
    flags = []
    for spellings in program.unattended_flags:
        flag, *others = spellings.split("|")
        if not has_flag(words, [flag.split()[0], *others]):
            flags += flag.split()
    # Ours go before the person's own, which then have the last word, but after any subcommand.
    subcommand = next((word for word in words if word in program.subcommands), None)
    place = words.index(subcommand) + 1 if subcommand else 1
    missing = [] if subcommand else program.subcommands[:1]
    return [*words[:place], *missing, *flags, *rights, *words[place:]]


def builder_command(program: AgentProgram, words: Sequence[str], scripts: str) -> list[str]:
    """A command that may also edit, move and delete files, and run what these scripts run."""
    rights = [] if has_flag(words, program.mode_flags) else program.edit_flags.split()
    for command in (*commands_in(scripts), *program.file_commands):
        allowances = [flag.format(command) for flag in program.allow_command]
        rights += [flag for flag in allowances if flag not in (*rights, *words)]
    return unattended(program, words, rights)


def reviewer_command(program: AgentProgram, words: Sequence[str]) -> list[str]:
    """A command that may only read, whatever rights it was typed with."""
    words = without_flags(words, [*program.mode_flags, *program.allow_flags])
    return unattended(program, words, program.review_flags.split())


class Availability:
    """Whether an agent is unavailable, and for how long. All who use the agent share it."""

    def __init__(self) -> None:
        self.until, self.why, self.is_out = 0.0, "", False
        self._pause = 0.0
        self._since = math.inf  # the first of the outages in a row that named no time
        self._lock = threading.Lock()

    def begin(self, outage: Outage, now: float) -> None:
        with self._lock:
            if self.is_out:
                return
            if outage.is_final:
                self.is_out = True
            elif outage.until and outage.until > now:
                self.until, self._pause, self._since = max(self.until, outage.until), 0, math.inf
            elif now < self.until:  # Another worker has met the same outage.
                return
            else:
                self._since = min(self._since, now)
                self._pause = min(self._pause * 2 or FIRST_PAUSE, LONGEST_PAUSE)
                self.until, self.is_out = now + self._pause, now - self._since >= LIMITS_LAST
            self.why = outage.why

    def end(self, now: float) -> None:
        """Forget past outages. A run that began before the present rest does not cut it short."""
        with self._lock:
            if not self.is_out and now >= self.until:
                self.why, self._pause, self._since = "", 0, math.inf


class AgentCommand:
    """A command that builds or reviews. There is one for each command, shared by all workers."""

    def __init__(self, name: str, typed: Sequence[str], owes_verdict: bool) -> None:
        self.typed = self.command = command_from(typed)
        self.name = name or Path(typed[0]).stem
        # It may be started through another program, such as `npx` or `timeout`.
        self.program = next(filter(None, map(program_named, typed)), None)
        self.owes_verdict = owes_verdict or self.program is not None
        self.takes_our_flags = False  # whether Lattice may add flags to it
        self._availability = Availability()

    @classmethod
    def as_typed(cls, words: Sequence[str], owes_verdict: bool = False) -> AgentCommand:
        return cls("", words, owes_verdict)

    @classmethod
    def from_flag(cls, text: str, check: str | None, setup: str | None) -> AgentCommand:
        """The builder that `--agent [NAME=]COMMAND` names."""
        name, equals, command = text.strip().partition("=")
        if not (equals and all(letter.isalnum() or letter in "-_." for letter in name)):
            name, command = "", text
        agent = cls(name, split_command(command), owes_verdict=True)
        if program := program_named(agent.typed[0]):
            scripts = f"{check or ''}\n{setup or ''}"
            agent.command = builder_command(program, agent.typed, scripts)
            agent.takes_our_flags = True
        return agent

    def as_reviewer(self) -> AgentCommand:
        """The same agent, with the same rest, as one that only reads."""
        reviewer = copy.copy(self)
        reviewer.owes_verdict = True
        if program := program_named(self.typed[0]):
            reviewer.command = reviewer_command(program, self.typed)
            reviewer.takes_our_flags = True
        return reviewer

    @property
    def advice(self) -> str:
        """What to change, if it is a known program that was not given the right to edit."""
        program = self.program
        if program and program.edit_flags and not has_flag(self.command, program.mode_flags):
            return f"To edit files, it needs {program.edit_flags}, or --agent {program.name}."
        return ""

    @property
    def rests_until(self) -> float:
        return self._availability.until

    @property
    def why_resting(self) -> str:
        return self._availability.why

    @property
    def is_out(self) -> bool:
        return self._availability.is_out

    def is_available(self) -> bool:
        return not self.is_out and time.time() >= self.rests_until

    def rest(self, outage: Outage) -> None:
        self._availability.begin(outage, time.time())

    def recover(self) -> None:
        self._availability.end(time.time())

    def ask(
        self,
        runner: Runner,
        briefing: str,
        on_action: Callable[[str], object],
        dollars_left: float | None = None,
        **variables: str,
    ) -> Answer:
        """Run the command on a briefing. Raises Interrupted if the runner was told to stop."""
        reader = AnswerReader(briefing, self.program)
        offline_since = math.inf

        def on_output(stream: str, data: bytes) -> None:
            nonlocal offline_since
            if should_stop():  # What it says as it is stopped must not hide why it was.
                return
            for action in reader.feed(stream, data)[-20:]:  # A flood is not worth following.
                on_action(as_one_line(action.replace(f"{runner.folder}{os.sep}", "")))
            is_offline = bool(reader.offline_notice)
            offline_since = min(offline_since, time.monotonic()) if is_offline else math.inf

        def should_stop() -> bool:
            return runner.should_stop() or time.monotonic() - offline_since >= NETWORK_PATIENCE

        command, stdin = self._call(briefing, runner.log, dollars_left)
        try:
            ran = runner._replace(should_stop=should_stop).run(
                command, stdin, on_output, **variables
            )
        except Interrupted:
            if runner.should_stop():
                raise
            ran = Ran(code=None)
        answer = reader.answer(ran, time.time())
        return answer._replace(owes_verdict=answer.owes_verdict or self.owes_verdict)

    def _call(self, briefing: str, log: RunLog, dollars: float | None) -> tuple[list[str], str]:
        """The words and the stdin of one run."""
        program = program_named(self.command[0])
        if not program:
            return self.command, briefing
        spare_file = log.file_beside("briefing") if self.takes_our_flags else None
        flags, stdin = program.deliver(briefing, spare_file)
        takes_cap = program.budget_flag and not has_flag(self.command, [program.budget_flag])
        if self.takes_our_flags and takes_cap and dollars is not None:
            flags += [program.budget_flag, f"{max(dollars, 0.01):.2f}"]
        return unattended(program, self.command, flags) if flags else self.command, stdin


def reviewer_for(text: str, agents: Sequence[AgentCommand]) -> AgentCommand:
    """The reviewer that `--reviewer` names: one of the agents, a known program, or any command."""
    for agent in agents:
        if name_key(agent.name) == name_key(text):
            return agent.as_reviewer()
    reviewer = AgentCommand.as_typed(split_command(text), owes_verdict=True)
    return reviewer.as_reviewer() if text.strip() in AGENT_PROGRAMS else reviewer


# ==================================================================================================
# Workers: undoing an agent's ticks in the plan
# ==================================================================================================

# "[ ]", "[x]", "[~]", "[WIP]" or Kiro's optional "[ ]*", but neither "[P]" nor a link
BOX = re.compile(
    r"\[(?!P\]) {0,2}(?P<mark>[^\]\s]\ufe0f?|[A-Z]{3,12}|) {0,2}\](?![(\[:])(?P<star>\\?\*(?= )|)"
)


def without_tick(line: str) -> str:
    """A box or a heading as it is while its task is open: empty, and not struck through."""
    start = len(line) - len(line.lstrip("\ufeff \t-*+•#>0123456789.)"))
    box = BOX.match(line, start)
    if box and box["mark"]:
        line = f"{line[:start]}[ ]{line[box.start('star') :]}"
    return line.replace("~~", "") if box or "#" in line[:start] else line


def without_new_ticks(old: str, new: str) -> str:
    """Undo the ticks that an edit of a plan has made, and keep the rest of the edit."""
    import difflib

    before, after = old.split("\n"), new.split("\n")
    bare_before, bare_after = list(map(without_tick, before)), list(map(without_tick, after))
    matcher = difflib.SequenceMatcher(None, bare_before, bare_after)
    for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        for was, now in zip(range(old_start, old_end), range(new_start, new_end)):
            if before[was] != bare_before[was] or not before[was].strip():
                continue  # It had nothing to tick.
            if bare_after[now] in (before[was], before[was].replace("[]", "[ ]", 1)):
                after[now] = before[was]
            elif bare_after[now].startswith(before[was].rstrip()):  # with a remark added
                after[now] = bare_after[now]
    return "\n".join(after)


# ==================================================================================================
# Workers: git
# ==================================================================================================

# Inherited, any of these would point git at the person's checkout, whatever the folder.
GIT_PLACES = (
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_GRAFT_FILE",
    "GIT_IMPLICIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_SHALLOW_FILE",
    "GIT_WORK_TREE",
)
GIT_SETTINGS = (  # The person's own settings hold, but for those that would surprise a program.
    "core.fsmonitor=",
    "core.longpaths=true",
    "core.safecrlf=false",
    "gc.auto=0",
    "i18n.commitEncoding=UTF-8",
    "i18n.logOutputEncoding=UTF-8",
    "log.showSignature=false",
    "maintenance.auto=false",
    "merge.conflictStyle=merge",
    "rerere.enabled=false",
    "submodule.recurse=false",
)
PRIVATE_INDEX_SETTINGS = (  # An index of our own has every file, and notices every change.
    "core.checkStat=default",
    "core.ignoreStat=false",
    "core.sparseCheckout=false",
    "core.splitIndex=false",
    "core.trustctime=true",
    "core.untrackedCache=false",
)
GIT_WAS_KILLED = "it was killed, perhaps for want of memory"
MACHINE_FAULTS = (
    GIT_WAS_KILLED,
    "Out of memory",
    "Cannot allocate memory",
    "No space left",
    "Out of diskspace",
    "Disk quota exceeded",
    "Read-only file system",
    "Too many open files",
    "Input/output error",
)


class GitError(Fatal):
    """Git refused, in its own words."""


class BadFiles(Fatal):
    """One task's files can't be checked out, merged or made a commit."""


class GitResult(NamedTuple):
    code: int
    out: str
    err: str


class Git(NamedTuple):
    """Runs git in one place. In a session of its own, it finishes cleanly even if we are killed."""

    folder: Path
    environment: Mapping[str, str]
    settings: tuple[str, ...] = GIT_SETTINGS
    lock: FileLock | None = None  # for it to inherit, so that the next worker waits for it
    hooks: bool = False

    def attempt(self, *words: str, stdin: str = "") -> GitResult:
        import subprocess

        settings = list(self.settings)
        if not self.hooks:
            settings.append(f"core.hooksPath={os.devnull}")
        descriptor = self.lock.descriptor if self.lock else None
        try:
            process = subprocess.Popen(
                ["git", *(word for setting in settings for word in ("-c", setting)), *words],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # Windows' way
                pass_fds=[] if descriptor is None else [descriptor],
            )
        except FileNotFoundError as error:
            raise GitError(f"can't run git, which must be 2.34 or newer: {error}") from None
        out, err = process.communicate(stdin.encode("utf-8", "surrogateescape"))
        code = process.returncode
        said = GIT_WAS_KILLED if code < 0 else err.decode("utf-8", "replace")
        if code and any(fault in said for fault in MACHINE_FAULTS):  # It must not pass for a "no".
            raise GitError(f"`git {words[0]}` failed: {gist(said, 600)}")
        return GitResult(code, out.decode("utf-8", "surrogateescape"), said)

    def __call__(self, *words: str, stdin: str = "") -> str:
        result = self.attempt(*words, stdin=stdin)
        if result.code:
            raise GitError(f"`git {words[0]}` failed: {gist(result.err or result.out, 600)}")
        return result.out.removesuffix("\n")

    def succeeds(self, *words: str) -> bool:
        return self.attempt(*words).code == 0

    def maybe(self, *words: str) -> str | None:
        result = self.attempt(*words)
        return None if result.code else result.out.strip()

    def entries(self, *words: str) -> list[str]:
        """Run a command that lists things, with -z so that any name comes through whole."""
        return self(words[0], "-z", *words[1:]).split("\0")[:-1]

    def using(self, **variables: str) -> Git:
        return self._replace(environment={**self.environment, **variables})

    def elsewhere(self, git_dir: Path, folder: Path, index: Path) -> Git:
        """Git for files and an index of our own. Told every place, it never looks for another."""
        git = self.using(GIT_DIR=str(git_dir), GIT_WORK_TREE=str(folder), GIT_INDEX_FILE=str(index))
        return git._replace(folder=folder, settings=GIT_SETTINGS + PRIVATE_INDEX_SETTINGS)


def environment_without_git() -> dict[str, str]:
    environment = environment_for_commands()
    return {name: value for name, value in environment.items() if name not in GIT_PLACES}


def git_at(folder: Path) -> Git:
    git = Git(folder, environment_without_git())
    return git.using(GIT_TERMINAL_PROMPT="0", GIT_OPTIONAL_LOCKS="0", LANGUAGE="en")


def repository_id(git: Git) -> str | None:
    """A repository's first commit. A shallow clone does not know that."""
    if git.maybe("rev-parse", "--is-shallow-repository") != "false":
        return None
    return git.maybe("rev-list", "--max-parents=0", "--first-parent", "HEAD", "--")


def remove_path(path: Path) -> None:
    """Delete a file or a folder, even one with read-only parts, such as Go's module cache."""
    if path.is_symlink() or not path.is_dir():
        return path.unlink(missing_ok=True)
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        path.chmod(0o700)
        for parent, folders, files in os.walk(path):
            for inner in (Path(parent, name) for name in folders + files):
                if not inner.is_symlink():
                    inner.chmod(0o700)
        shutil.rmtree(path)


# ==================================================================================================
# Workers: the person's repository
# ==================================================================================================

WORK_SUBJECT = "this task's work"  # Git may show it in the markers of a conflict.


class FileChange(NamedTuple):
    path: str
    status: str  # git's letter: A for added, D for deleted, M for modified
    added: int  # lines
    removed: int


class Merge(NamedTuple):
    tree: str  # with any conflicts marked
    conflicts: list[str]  # the files
    report: str  # on those, in git's words


class Repository:
    """The person's repository, as commits and trees. Nothing here touches their files."""

    def __init__(self, root: Path) -> None:
        self.root, self.git = root, git_at(root)
        found = self.git.attempt("rev-parse", "--git-common-dir", "--show-toplevel")
        if found.code:
            raise Fatal(f"this needs a git repository, and git says: {gist(found.err)}")
        if not self.commit_at("HEAD"):
            raise Fatal("the repository has no commit yet; make one first")
        self.git_dir = root / found.out.partition("\n")[0]
        self.id = repository_id(self.git)
        for part in ("AUTHOR", "COMMITTER"):  # Commits are the person's, if git knows who that is.
            if not self.git.succeeds("var", f"GIT_{part}_IDENT"):
                ours = {f"GIT_{part}_NAME": "Lattice", f"GIT_{part}_EMAIL": "lattice@localhost"}
                self.git = self.git.using(**ours)
        self._has_merge_tree = self.git.succeeds("merge-tree", "--write-tree", "HEAD", "HEAD")
        self._signs = self.git.maybe("config", "--bool", "commit.gpgSign") == "true"
        if self._signs:
            try:
                self.commit("HEAD^{tree}", ["HEAD"], "A trial of signing")
            except GitError as error:
                problem = "commit.gpgSign is on, but git can't sign unattended"
                raise Fatal(f"{problem}: {error}") from None

    def commit_at(self, name: str) -> str | None:
        return self.git.maybe("rev-parse", "--quiet", "--verify", f"{name}^{{commit}}")

    def tree_of(self, commit: str) -> str:
        return self.git("rev-parse", f"{commit}^{{tree}}")

    def contains(self, later: str, earlier: str) -> bool:
        return later == earlier or self.git.succeeds("merge-base", "--is-ancestor", earlier, later)

    def fork_of(self, one: str, other: str) -> str | None:
        return self.git.maybe("merge-base", one, other)

    def commit(self, tree: str, parents: Sequence[str], message: str) -> str:
        """Make a commit that may land, signed if the person signs theirs."""
        flags = [word for parent in parents for word in ("-p", parent)]
        signing = "-S" if self._signs else "--no-gpg-sign"
        return self.git("commit-tree", signing, *flags, tree, stdin=message)

    def snapshot(self, tree: str, parent: str, body: str = "") -> str:
        """Make a commit that never lands. It stands for the change from `parent` to `tree`."""
        message = f"{WORK_SUBJECT}\n\n{body}"
        return self.git("commit-tree", "--no-gpg-sign", "-p", parent, tree, stdin=message)

    def text_of(self, tree: str, path: str) -> str:
        """A file's text, or nothing if the tree lacks it."""
        return self.git.attempt("cat-file", "blob", f"{tree}:{path}").out

    def diff(self, old: str, new: str, *flags: str) -> str:
        return self.git("diff-tree", "-p", "-M", *flags, old, new)

    def changes(self, old: str, new: str) -> list[FileChange]:
        entries = self.git.entries("diff-tree", "-r", "--raw", "--numstat", old, new)
        count = len(entries) // 3  # Each file has two raw entries, and at the end one of numbers.
        changes = []
        for raw, numbers in zip(entries[: 2 * count : 2], entries[2 * count :]):
            added, removed, path = numbers.split("\t", 2)
            lines = (0, 0) if added == "-" else (int(added), int(removed))  # "-" if it is binary
            changes.append(FileChange(path, raw[-1], *lines))
        return changes

    def merge(self, onto: str, since: str, snapshot: str) -> Merge:
        """Apply to the commit `onto` the change of a snapshot whose parent is `since`."""
        if not self._has_merge_tree:
            return self._cherry_pick(onto, snapshot)
        ours = self.snapshot(f"{onto}^{{tree}}", since)  # so that `since` is the merge's base
        result = self.git.attempt("merge-tree", "--write-tree", "--name-only", "-z", ours, snapshot)
        if result.code > 1 or not result.out:
            raise BadFiles(f"can't merge: {gist(result.err, 600)}")
        listing, _, messages = result.out.partition("\0\0")
        tree, *conflicts = listing.rstrip("\0").split("\0")
        return Merge(tree, conflicts, conflict_report(messages.replace("\0", "\n")))

    def _cherry_pick(self, onto: str, snapshot: str) -> Merge:
        """Merge as git before 2.38 must: in an empty folder, with a HEAD and index of its own."""
        import tempfile

        with tempfile.TemporaryDirectory() as name:
            git_dir, folder = Path(name), Path(name, "files")
            folder.mkdir()
            (git_dir / "HEAD").write_bytes(utf8(f"{onto}\n"))
            (git_dir / "commondir").write_bytes(os.fsencode(self.git_dir.as_posix()))
            git = self.git.elsewhere(git_dir, folder, git_dir / "index")
            git("read-tree", onto)
            result = git.attempt("cherry-pick", "-n", "--strategy=ort", "--mainline=1", snapshot)
            tree = git.maybe("rev-parse", "--verify", "AUTO_MERGE")
            if not tree:
                raise BadFiles(f"can't merge: {gist(result.err, 600)}")
            unmerged = git.entries("ls-files", "--unmerged") if result.code else []
        conflicts = sorted({entry.partition("\t")[2] for entry in unmerged})
        return Merge(tree, conflicts, conflict_report(f"{result.out}\n{result.err}"))

    def has_work(self, history: str, since: str, commit: str) -> bool:
        """Whether some commit of `history` holds all that changed from `since` to `commit`.

        So it has after a merge, a rebase or a squash, even if part was taken out again later.
        """
        files = {change.path for change in self.changes(since, commit)}
        listing = self.git("log", "-z", "--format=%x01%H", "--name-only", "--no-renames",
                           "--first-parent", "--reverse", history, f"^{since}", "--")  # fmt: skip
        untouched = set(files)
        for entry in listing.split("\x01")[1:]:
            later, *touched = (part.lstrip("\n") for part in entry.split("\0"))
            untouched.difference_update(touched)
            if not untouched and not files.isdisjoint(touched):
                merge = self.merge(later, since, self.snapshot(f"{commit}^{{tree}}", since))
                if not merge.conflicts and merge.tree == self.tree_of(later):
                    return True
        return not files

    def lacking(self, history: str, commits: Sequence[str]) -> list[str]:
        """Those of these landed commits, given oldest first, whose work `history` never had."""
        lacking, holders = [], [history]
        for commit in reversed(commits):
            if any(self.contains(holder, commit) for holder in holders):
                continue
            fork = self.fork_of(history, commit)  # None if the commit is unknown here
            if fork and self.has_work(history, fork, commit):  # with all that landed before it
                holders.append(commit)
            elif not fork or not self.has_work(history, f"{commit}^", commit):
                lacking.append(commit)
        return lacking[::-1]


def conflict_report(said: str) -> str:
    starts = ("CONFLICT", "warning: Cannot merge")
    lines = [line for line in said.splitlines() if line.startswith(starts) and ":" in line]
    return utf8("\n".join(lines)).decode()


# ==================================================================================================
# Workers: the branch
# ==================================================================================================

STAMP_TRAILER = "Lattice-Task:"  # names one doing of a task, on one server
FINGERPRINT_TRAILER = "Lattice-Key:"  # names the task by its plan, key and text, on any server


class InTheWay(Exception):
    """The person's files keep the branch from moving where it is checked out."""


def over_network(attempt: Callable[[], T]) -> T:
    """Do something over the network, for half a minute if need be."""
    for pause in (1, 2, 4, 8, 15):
        with suppress(GitError):
            return attempt()
        time.sleep(pause)
    return attempt()


class Branch:
    """The branch that work lands on, here or on a remote. Its trailers say what has landed."""

    def __init__(self, repository: Repository, name: str, remote: str | None) -> None:
        self.repository, self.git, self.name, self.remote = repository, repository.git, name, remote
        self.ref = f"refs/heads/{name}"
        is_misleading = name.startswith("-") or name == "HEAD"
        if is_misleading or not self.git.succeeds("check-ref-format", self.ref):
            raise Fatal(f"{name!r} can't be the name of a branch", USAGE)
        if remote and remote not in self.git("remote").split("\n"):
            raise Fatal(f"there is no git remote {remote!r}; `git remote -v` lists them", USAGE)
        self._landings: dict[str, str] = {}
        self._indexed = ""  # the commit under which `_landings` has them all
        self._indexing = threading.Lock()

    def fetch(self, ref: str) -> str | None:
        """Get the commit that a ref has on the remote. None if the remote lacks the ref."""

        def attempt() -> str | None:
            commit = self.git("ls-remote", str(self.remote), ref).partition("\t")[0]
            if commit and not self.repository.commit_at(commit):
                flags = ["--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules"]
                self.git("fetch", *flags, str(self.remote), ref)
                self.git("cat-file", "-e", commit)  # or the ref has been replaced meanwhile
            return commit or None

        return over_network(attempt)

    def push(self, *words: str, lock: FileLock | None = None) -> None:
        git = self.git._replace(hooks=True, lock=lock)  # Git LFS uploads from a hook.
        flags = ["--quiet", "--no-follow-tags", "--recurse-submodules=no"]
        git("push", *flags, str(self.remote), *words)

    def find_tip(self) -> str | None:
        return self.fetch(self.ref) if self.remote else self.repository.commit_at(self.ref)

    def tip(self) -> str:
        tip = self.find_tip()
        if not tip:
            raise Fatal(f"the branch {self.name} has gone; start again, to see how to go on")
        return tip

    def first_tip(self) -> str:
        """Where the branch starts if it is yet to be made: in a clone, at the remote's."""
        patterns = [self.ref, f"refs/remotes/*/{self.name}"]
        namesake = self.git("for-each-ref", "--count=1", "--format=%(objectname)", *patterns)
        return namesake or self.git("rev-parse", "HEAD")

    def advance(self, old: str | None, new: str, lock: FileLock | None = None) -> bool:
        """Move the branch, but only from `old`. False if it is no longer there."""
        if not self.remote:
            return self._advance_here(old, new, lock)

        def attempt() -> bool:
            only_from_old = f"--force-with-lease={self.ref}:{old or ''}"
            try:
                self.push(only_from_old, f"{new}:{self.ref}", lock=lock)
            except GitError:
                if self.find_tip() == old:
                    raise
                return False
            return True

        moved = over_network(attempt)
        if moved:
            self.catch_up(new, lock)
        return moved

    def catch_up(self, tip: str, lock: FileLock | None = None) -> None:
        """Bring the local branch up to the remote's, if that disturbs nothing."""
        here = self.repository.commit_at(self.ref)
        if here != tip and (not here or self.repository.contains(tip, here)):
            with suppress(InTheWay):
                self._advance_here(here, tip, lock)

    def _is_being_rebased(self) -> bool:
        """It is then checked out nowhere, and `rebase --abort` would undo a landing."""
        for pattern in ("rebase-*/head-name", "worktrees/*/rebase-*/head-name"):
            with suppress(OSError):
                for name in self.repository.git_dir.glob(pattern):
                    if os.fsdecode(name.read_bytes()).strip() == self.ref:
                        return True
        return False

    def _advance_here(self, old: str | None, new: str, lock: FileLock | None) -> bool:
        if self._is_being_rebased():
            raise InTheWay(f"{self.name} is being rebased: finish that first.")
        git = self.git._replace(lock=lock)
        checkout = git("for-each-ref", "--format=%(worktreepath)", "--count=1", self.ref)
        is_checked_out = old and os.path.isdir(checkout)
        careful = ["--quiet", "--ff-only", "--no-overwrite-ignore", "--no-autostash", "--no-squash"]
        for pause in (0.1, 0.5, 2, 0):  # The person's editor may have a lock for a moment.
            if not is_checked_out:
                result = git.attempt("update-ref", "-m", "lattice", self.ref, new, old or "")
            elif self.repository.commit_at(self.ref) == old:
                result = git._replace(folder=Path(checkout)).attempt("merge", *careful, new)
            else:
                return False
            if not result.code:
                return True
            if self.repository.commit_at(self.ref) != old:
                return False
            if ".lock" not in result.err:
                break
            time.sleep(pause)
        if is_checked_out:
            where = f"{self.name} is checked out in {checkout}"
            raise InTheWay(f"{where}, where git says: {gist(result.err, 900)}")
        raise GitError(f"can't move the branch {self.name}: {gist(result.err, 600)}")

    def landings(self, tip: str) -> Mapping[str, str]:
        """The newest commit under `tip` for each stamp and fingerprint that a trailer names."""
        with self._indexing:
            if tip != self._indexed:
                is_later = self._indexed and self.repository.contains(tip, self._indexed)
                unread = [tip, f"^{self._indexed}"] if is_later else [tip]
                found = self._read_trailers(unread)
                self._landings = {**self._landings, **found} if is_later else found
                self._indexed = tip
            return self._landings

    def _read_trailers(self, commits: Sequence[str]) -> dict[str, str]:
        found = {}
        search = ["--format=%H %B", "--reverse", "--fixed-strings", f"--grep={STAMP_TRAILER}"]
        for entry in self.git.entries("log", *search, *commits, "--"):
            commit, _, message = entry.partition(" ")
            for words in map(str.split, message.splitlines()):  # A squash indents them.
                if len(words) == 2 and words[0] in (STAMP_TRAILER, FINGERPRINT_TRAILER):
                    found[words[1]] = commit
        return found


# ==================================================================================================
# Workers: a task's work
# ==================================================================================================

WORK_REFS = "refs/lattice/"
# In a diff: `+>>>>>>> 1a2b3c4 (this task's work)`, or with a whole id, ends a conflict of ours.
OUR_MARKER = re.compile(rf"(?m)^\+>{{7,}} (?:[0-9a-f]{{40}}|\w+ \({WORK_SUBJECT}\))")
ANY_MARKER = re.compile(r"(?m)^\+(?:<{7,} |>{7,} |={7}\r?$)")  # `+=======`, whoever wrote it


class Phase(str, Enum):
    """How far a task's work has come."""

    STARTED = "started"  # It is new, or was left by a run that did not finish.
    CONFLICTED = "conflicted"  # A merge has marked conflicts in it.
    BUILT = "built"  # Its builder has finished.
    HANDED_ON = "handed on"  # It has passed the check, and is with a reviewer.
    APPROVED = "approved"  # Only the line is left.
    RETURNED = "returned"  # It was finished, but must go to a builder again.


class Work(NamedTuple):
    """All that a task has so far. It is stored as a commit whose message holds these fields."""

    base: str  # the commit that it builds on
    base_tree: str
    tree: str
    phase: Phase = Phase.STARTED
    age: Sequence[int] = (0, 0)  # the thread's newest message, and a count: the greater is newer
    why: str = ""  # what the next run has to deal with
    result: str = ""  # what the builder last said of it
    finished_for: int = 0  # the newest message that its builder or reviewer was told of
    role: str | None = None  # under which it was built
    outages: int = 0  # that cut a run short after it had begun
    conflicts: str = ""  # in git's words, until they are resolved
    own_markers: int = 0  # lines that looked like a conflict's before there was one
    merges: str | None = None  # the commit of the branch's base that it brings in
    builder_can_review: bool = False
    old_tests: Sequence[str] = ()  # the test files by which it rewrites what "green" means
    old_tests_failure: str = ""
    review: str = ""
    reviewed: str = ""  # the commit that the review was of
    commit: str = ""  # the one that stores all this

    @property
    def is_empty(self) -> bool:
        return self.tree == self.base_tree and not self.merges

    @staticmethod
    def from_stored(fields: Json, commit: str) -> Work:
        """Read stored work, of this format or of format 2, in which other fields gave the phase."""
        phase = fields.get("phase", Phase.STARTED)
        if "phase" not in fields and fields.get("conflicts"):
            phase = Phase.CONFLICTED
        elif "phase" not in fields and fields.get("finished_for") is not None:
            phase = Phase.BUILT
        known = {name: fields[name] for name in Work._fields if fields.get(name) is not None}
        return Work(**known)._replace(phase=Phase(phase), commit=commit)


def new_work(repository: Repository, tip: str) -> Work:
    tree = repository.tree_of(tip)
    return Work(tip, tree, tree)


def read_work(repository: Repository, name: str) -> Work | None:
    """The work that a commit or a ref stores. None if this repository has no such thing."""
    found = repository.git.maybe("log", "-1", "--format=%H %B", name, "--") or ""
    commit, _, message = found.partition(" ")
    subject, _, fields = message.partition("\n\n")
    return Work.from_stored(json.loads(fields), commit) if subject == WORK_SUBJECT else None


def rebase_work(repository: Repository, work: Work, onto: str) -> tuple[Work, list[str]]:
    """Stored work as it is on top of another commit, and the files in which that conflicts."""
    if work.base == onto:
        return work, []
    tree = repository.tree_of(onto)
    rebased = work._replace(base=onto, base_tree=tree, tree=tree)
    if work.tree == work.base_tree:
        return rebased, []
    merge = repository.merge(onto, work.base, work.commit)
    rebased = rebased._replace(tree=merge.tree)
    if merge.conflicts:
        ours, alike = count_markers(repository, rebased)
        rebased = rebased._replace(
            phase=Phase.CONFLICTED,
            conflicts=merge.report or listed(merge.conflicts),
            own_markers=max(alike - 3 * ours, 0),  # Each conflict has three lines of markers.
        )
    return rebased, merge.conflicts


def count_markers(repository: Repository, work: Work) -> tuple[int, int]:
    """Count, in the lines that work adds, our conflicts and all that looks like part of one."""
    diff = repository.diff(work.base_tree, work.tree, "--unified=0", "--text")
    return len(OUR_MARKER.findall(diff)), len(ANY_MARKER.findall(diff))


def has_markers(repository: Repository, work: Work) -> bool:
    if not work.conflicts:
        return False
    ours, alike = count_markers(repository, work)
    return ours > 0 or alike > work.own_markers


def work_of_merging(repository: Repository, tip: str, base: str) -> Work:
    """The work that brings a commit of the branch's base into the branch.

    What the base has taken from the branch by a squash counts as common ground, so that nothing
    which was removed there since comes back.
    """
    since = fork = repository.fork_of(tip, base) or tip
    for commit in repository.git("rev-list", "--ancestry-path", tip, f"^{fork}", "--").split():
        if repository.has_work(base, fork, commit):
            since = commit
            break
    tree = repository.tree_of(base)
    snapshot = repository.snapshot(tree, since)
    return Work(since, repository.tree_of(since), tree, merges=base, commit=snapshot)


class WorkRef:
    """The ref that keeps one task's work through any kill, here and on the remote."""

    def __init__(self, branch: Branch, stamp: str) -> None:
        self.branch, self.repository, self.name = branch, branch.repository, WORK_REFS + stamp

    def load(self) -> Work | None:
        """The newer of our work and the remote's."""
        ours = read_work(self.repository, self.name)
        commit = self.branch.remote and self.branch.fetch(self.name)
        theirs = commit and read_work(self.repository, commit)
        if not theirs or (ours and list(ours.age) > list(theirs.age)):
            return ours
        self.repository.git("update-ref", self.name, theirs.commit)
        return theirs

    def save(self, work: Work, newest_message: int = 0) -> Work:
        """Store work with no earlier version under it, which might hold a secret since removed."""
        newest, count = work.age
        work = work._replace(age=(max(newest, newest_message), count + 1), commit="")
        commit = self.repository.snapshot(work.tree, work.base, json.dumps(work._asdict()))
        self.repository.git("update-ref", self.name, commit)
        return work._replace(commit=commit)

    def share(self) -> None:
        if self.branch.remote and (commit := self.repository.commit_at(self.name)):
            over_network(lambda: self.branch.push(f"+{commit}:{self.name}"))

    def delete(self) -> None:
        if self.branch.remote:
            over_network(lambda: self.branch.push(f":{self.name}"))
        self.repository.git.attempt("update-ref", "-d", self.name)


def stamps_with_work(branch: Branch) -> set[str]:
    listing = branch.git("for-each-ref", "--format=%(refname)", WORK_REFS)
    if remote := branch.remote:
        listing += "\n" + over_network(lambda: branch.git("ls-remote", remote, f"{WORK_REFS}*"))
    return {ref.removeprefix(WORK_REFS) for ref in listing.split() if ref.startswith(WORK_REFS)}


# ==================================================================================================
# Workers: clones that borrow their objects
# ==================================================================================================

INHERITED_SETTINGS = (  # what a clone takes from its source's settings
    "user.name",
    "user.email",
    "filter.",
    "core.autocrlf",
    "core.eol",
    "core.filemode",
    "core.ignorecase",
    "core.precomposeunicode",
    "core.symlinks",
)


class SourceRepository:
    """A repository from which clones borrow: the person's, or that of one of their submodules."""

    def __init__(self, git: Git, git_dir: Path) -> None:
        self.git, self.git_dir = git, git_dir
        self.upstream: str | None = None  # a submodule's, so that its clone can fetch from there
        entries = (entry.partition("\n") for entry in git.entries("config", "--list"))
        self.settings = {name: value if has_value else "true" for name, has_value, value in entries}

    @staticmethod
    def at(folder: Path) -> SourceRepository:
        git = git_at(folder)
        return SourceRepository(git, folder / git("rev-parse", "--git-common-dir"))

    def has(self, commit: str) -> bool:
        return self.git.succeeds("cat-file", "-e", f"{commit}^{{commit}}")

    def write_git_folder(self, git_dir: Path, head: str, index: Path) -> None:
        """Make a .git with our objects and copies of our refs, from which nothing leads back."""
        remove_path(git_dir)
        for name in ("info", "objects/info", "refs/heads", "refs/tags", "refs/remotes/origin"):
            (git_dir / name).mkdir(parents=True)
        listing = ["--format=%(objectname) %(refname)", "refs/heads", "refs/tags"]
        texts = {
            "HEAD": f"{head}\n",
            "config": self._config(),
            "packed-refs": self.git.attempt("for-each-ref", *listing).out,
            "objects/info/alternates": f"{(self.git_dir / 'objects').as_posix()}\n",
        }
        if self.upstream:  # `git submodule update --remote` follows this.
            texts["refs/remotes/origin/HEAD"] = f"ref: refs/remotes/origin/{self._main_branch()}\n"
        for name, text in texts.items():
            (git_dir / name).write_bytes(text.encode("utf-8", "surrogateescape"))
        for name in ("shallow", "info/attributes", "info/exclude"):
            with suppress(FileNotFoundError):
                shutil.copyfile(self.git_dir / name, git_dir / name)
        shutil.copy2(index, git_dir / "index")

    def _main_branch(self) -> str:
        """The name of its upstream's default branch. In a mirror, that is what HEAD names."""
        name = self.git.maybe("symbolic-ref", "--short", "refs/remotes/origin/HEAD")
        name = name or self.git.maybe("symbolic-ref", "--short", "HEAD") or "main"
        return name.removeprefix("origin/")

    def _config(self) -> str:
        settings = {
            "core.repositoryformatversion": "1",
            "core.longpaths": "true",
            "extensions.objectformat": self.settings.get("extensions.objectformat", "sha1"),
            **{
                key: value
                for key, value in self.settings.items()
                if key.startswith(INHERITED_SETTINGS)
            },
        }
        if self.upstream:
            settings["remote.origin.url"] = self.upstream
            settings["remote.origin.fetch"] = "+refs/heads/*:refs/remotes/origin/*"
        lines = []
        for key, value in settings.items():
            section, _, name = key.rpartition(".")
            section, _, subsection = section.partition(".")
            heading = f"{section} {to_json(subsection)}" if subsection else section
            lines.append(f"[{heading}]\n\t{name} = {to_json(value)}\n")
        return "".join(lines)


class Clone:
    """A folder that can be brought to what a fresh clone of any commit would have.

    Our git works on it with the source's objects and an index of our own, kept outside it. The .git
    inside it is only for the programs that run there, and we never read it.
    """

    def __init__(
        self, source: SourceRepository, folder: Path, private: Path, mirrors: Path
    ) -> None:
        self.source, self.folder, self.private, self.mirrors = source, folder, private, mirrors
        self.index = private / f"index-{digest(str(folder))[:12]}"
        self.git = source.git.elsewhere(source.git_dir, folder, self.index)

    def fill(self, head: str, tree: str, keep: Sequence[str] = ()) -> None:
        """Leave the files of `tree`, and nothing else but `keep`. It writes only what differs."""
        shaping = ["*.gitattributes", ".gitmodules"]  # These change how other files are written.
        is_reusable = self.index.exists() and self.folder.is_dir()
        if not is_reusable or self.git("diff-index", "--cached", tree, "--", *shaping):
            remove_path(self.index)
            remove_path(self.folder)
            self.folder.mkdir(parents=True)
        self.git("read-tree", "--reset", "-u", tree)
        self.git("clean", "-ffdxq", *(f"--exclude=/{glob.escape(path)}" for path in keep))
        self.source.write_git_folder(self.folder / ".git", head, self.index)
        for path, commit in self.submodules().items():
            source = self._source_of(path, commit)
            source.upstream = source.settings.get("remote.origin.url")
            Clone(source, self.folder / path, self.private, self.mirrors).fill(commit, commit)

    def submodules(self) -> dict[str, str]:
        """The path of each, and the commit that it should be at."""
        if not (self.folder / ".gitmodules").exists():
            return {}
        entries = (entry.partition("\t") for entry in self.git.entries("ls-files", "--stage"))
        links = {path: facts.split()[1] for facts, _, path in entries if facts.startswith("160000")}
        return {path: commit for path, commit in links.items() if self._submodule_name(path)}

    def _submodule_name(self, path: str) -> str:
        search = ["--name-only", "--fixed-value", "--get-regexp", r"\.path$", path]
        return (self.git.maybe("config", "--file=.gitmodules", *search) or "").removesuffix(".path")

    def _source_of(self, path: str, commit: str) -> SourceRepository:
        """The person's copy of a submodule or, if that lacks the commit, a mirror of our own."""
        theirs = self.source.git.folder / path
        if (theirs / ".git").exists() and (source := SourceRepository.at(theirs)).has(commit):
            return source
        key = f"{self._submodule_name(path)}.url"
        url = self.source.settings.get(key) or self.git("config", "--file=.gitmodules", key)
        if url.startswith(("./", "../")):
            origin = self.source.settings.get("remote.origin.url") or str(self.source.git.folder)
            scheme, slashes, rest = origin.rpartition("://")
            url = scheme + slashes + posixpath.normpath(f"{rest}/{url}")
        folder = self.mirrors / digest(url)[:12]
        with locked(folder.with_suffix(".lock")):
            if not folder.exists():
                git = git_at(self.mirrors).using(GIT_PROTOCOL_FROM_USER="0")  # as for a submodule
                git("clone", "--quiet", "--mirror", "--", url, folder.name)
            mirror = SourceRepository(git_at(folder).using(GIT_DIR=str(folder)), folder)
            if not mirror.has(commit):
                mirror.git("fetch", "--quiet", "origin")
        return mirror

    def submodule_edits(self) -> dict[str, str]:
        """For each submodule, what exists only in this folder: files, edits and commits."""
        edits = {}
        for path, commit in self.submodules().items():
            git = git_at(self.folder).using(GIT_DIR=f"{path}/.git", GIT_WORK_TREE=path)
            edits[path] = git.attempt("status", "--porcelain", "--untracked-files=all").out
            head = git.maybe("rev-parse", "HEAD") or ""
            if head != commit and not self._source_of(path, head).has(head):
                edits[path] += head
        return edits


# ==================================================================================================
# Workers: Python in a slot
# ==================================================================================================

# Run by the project's own Python, this makes an empty venv and says where that Python keeps things.
PYTHON_PROBE = """
import sys
del sys.path[0]
import json, os, site, sysconfig, venv
venv.create(sys.argv[1], symlinks=os.name != "nt")
sites = [path for path in sys.path if path in [site.USER_SITE, *site.getsitepackages()]]
scripts = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", os.name + "_user")]
print(json.dumps({"sites": sites, "scripts": scripts, "home": os.path.dirname(sys.executable)}))
"""
PYTHON_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt")
SLOT_PLACEHOLDER = "\0slot\0"
SCRIPTS = "Scripts" if os.name == "nt" else "bin"


class PythonOverlay:
    """A thin venv for each slot, over the Python that is on the PATH.

    It sees all that Python's packages, but editable installs of the checkout lead to the slot, and
    whatever pip installs stays in the overlay.
    """

    def __init__(self, repository: Repository, template: Path, facts: Json) -> None:
        self.repository, self.template = repository, template
        self.sites = list(map(Path, facts["sites"]))
        commands = [path for folder in facts["scripts"] for path in Path(folder).glob("*")]
        self.scripts = [path for path in commands if is_python_script(path, facts["home"])]
        self.files = {"!first.pth": "".join(f"{site}\n" for site in self.sites)}
        for site in reversed(self.sites):
            for path in [*site.glob("*.pth"), *site.glob("*editable*.py")]:
                self.files[path.name] = self._redirected(read_site_file(path))
        for script in (template / SCRIPTS).glob("[Aa]ctivate*"):  # They name the template.
            script.unlink()

    @staticmethod
    def find(repository: Repository, cwd: Path, template: Path) -> PythonOverlay | None:
        """The overlay for a project that has an active venv or is a Python package; else None."""
        import subprocess

        python = shutil.which("python" if os.name == "nt" else "python3")
        if not python:
            return None
        signs = [Path(python).parent.parent / "pyvenv.cfg"]
        for folder in (repository.root, cwd):
            signs += [folder / name for name in PYTHON_PROJECT_FILES]
        if not any(sign.exists() for sign in signs):
            return None
        command = [python, "-E", "-c", PYTHON_PROBE, str(template)]
        probe = subprocess.run(command, capture_output=True, check=False)
        if probe.returncode:
            raise Fatal(f"{python} can't make a venv: {gist(end_of(probe.stderr, 300))}")
        return PythonOverlay(repository, template, json.loads(probe.stdout.splitlines()[-1]))

    def _redirected(self, text: str) -> str:
        """`text` with a placeholder for the checkout, in each path to something that it tracks."""
        root = self.repository.root

        def redirect(found: re.Match[str]) -> str:
            inner = Path(os.path.relpath(found[0], root)).as_posix()
            pathspecs = [f":(literal){inner}", f":(literal){inner}.py"]
            is_tracked = self.repository.git.maybe("ls-files", "--", *pathspecs)
            return posixpath.normpath(f"{SLOT_PLACEHOLDER}/{inner}") if is_tracked else found[0]

        # `/repo/src` on a line of a .pth file, or `'C:\\repo\\src'` in a finder
        start = r"[\\/]+".join(map(re.escape, root.as_posix().split("/")))
        return re.sub(rf"{start}[^'\"\r\n]*", redirect, text)

    def make(self, venv: Path, slot: Path) -> None:
        remove_path(venv)
        shutil.copytree(self.template, venv, symlinks=True)
        site = next(venv.glob("**/site-packages"))
        for name, text in self.files.items():
            write_site_file(site / name, text.replace(SLOT_PLACEHOLDER, slot.as_posix()))
        for script in self.scripts:  # Each names the Python beneath, so run it with ours.
            wrapper = venv / SCRIPTS / script.name
            if os.name == "nt":  # A batch file can't spell every path, so this one names none.
                shutil.copyfile(script, wrapper.with_suffix(".pyz"))
                wrapper.with_suffix(".cmd").write_text('@"%~dp0python" "%~dpn0.pyz" %*\n')
            elif not os.path.lexists(wrapper):
                line = shell_line([str(venv / SCRIPTS / "python"), str(script)])
                wrapper.write_bytes(os.fsencode(f'#!/bin/sh\nexec {line} "$@"\n'))
                wrapper.chmod(0o700)

    def has_plain_copy(self) -> bool:
        """Whether the project is installed from the checkout, but not as editable."""
        for site in self.sites:
            for record in site.glob("*.dist-info/direct_url.json"):
                origin = load_json(record)
                is_ours = f"{origin.get('url')}/".startswith(f"{self.repository.root.as_uri()}/")
                if is_ours and "dir_info" in origin and not origin["dir_info"].get("editable"):
                    return True
        return False


def read_site_file(path: Path) -> str:
    """The text of a file in site-packages. On Windows, a .pth file may be in the ANSI code page."""
    try:
        return os.fsdecode(path.read_bytes())
    except UnicodeDecodeError:
        return path.read_text("mbcs")


def write_site_file(path: Path, text: str) -> None:
    """Write a file into site-packages, in an encoding that Python will read it in."""
    data = os.fsencode(text)
    if os.name == "nt" and path.suffix == ".pth":
        with suppress(UnicodeEncodeError):
            data = text.encode("mbcs")
    path.write_bytes(data)


def is_python_script(path: Path, home: str) -> bool:
    """Whether it is a command, such as pytest, that pip installed for the Python in `home`."""
    interpreter = os.fsencode(os.path.join(home, "python"))
    with suppress(OSError), open(path, "rb") as file:
        if path.suffix == ".exe":  # a launcher, with the script's first line near its end
            return interpreter in file.read(200_000)
        return file.read(2) == b"#!" and interpreter in file.readline(999) + file.readline(999)
    return False


def imported_from_checkout(repository: Repository, bytecode: Path) -> list[str]:
    """The checkout's tracked files that Python compiled into this PYTHONPYCACHEPREFIX."""
    imported = set()
    for compiled in bytecode.glob("**/*.pyc"):
        module = compiled.relative_to(bytecode).with_name(compiled.name.partition(".")[0] + ".py")
        source = parse_location(repository.root.anchor + str(module))
        if source.is_relative_to(repository.root):
            imported.add(source.relative_to(repository.root).as_posix())
    return sorted(imported.intersection(repository.git.entries("ls-files"))) if imported else []


# ==================================================================================================
# Workers: slots
# ==================================================================================================

MAX_NEW_FILE = 10_000_000  # bytes
PACKAGE_FOLDERS = ("node_modules", "bower_components", "site-packages", "__pypackages__")
SECRET_FILES = (".env", ".env.*", "*.env", ".netrc", ".pypirc", "*.p12", "*.pfx")
SAMPLE_WORDS = ("example", "sample", "template", "dist", "defaults")  # as in .env.example


class Baseline(NamedTuple):
    """What a slot had beyond its commit before an agent ran, and so is no part of its change."""

    others: Sequence[str] = ()  # untracked files, and folders with a final slash
    modified: Mapping[str, str] = {}  # tracked files, each with a digest of what it then held
    submodules: Mapping[str, str] = {}


class TakenFiles(NamedTuple):
    tree: str
    problem: str  # what was left out that the agent must hear of, if anything


def digest_of_file(path: Path) -> str:
    with suppress(OSError):
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return ""


def stray_in(folder: Path, path: str) -> str | None:
    """The file or folder that keeps a new file from landing unasked, if there is one."""
    parts = path.split("/")
    for depth, name in enumerate(parts[:-1], 1):
        inner = "/".join(parts[:depth])
        if name in PACKAGE_FOLDERS or (folder / inner / "pyvenv.cfg").exists():
            return inner
    file, name = folder / path, parts[-1].lower()
    if any(map(Path(name).match, SECRET_FILES)) and set(name.split(".")).isdisjoint(SAMPLE_WORDS):
        return path
    if file.is_symlink():
        return None
    with open(file, "rb") as content:
        first_line = content.readline(100)
    is_key = first_line.startswith(b"-----BEGIN") and b"PRIVATE KEY" in first_line
    return path if is_key or file.stat().st_size > MAX_NEW_FILE else None


def is_named(path: str, stray: str, named: Sequence[str]) -> bool:
    """Whether a task's paths name a stray file. To name a folder above the stray is not enough."""
    keys = map(path_key, named)
    return any(path_key(path).startswith(key) and key.startswith(path_key(stray)) for key in keys)


def take_files(clone: Clone, tree: str, before: Baseline, named: Sequence[str]) -> TakenFiles:
    """Take what an agent made of `tree`, committed or not. `named` are its task's paths."""
    git, folder = clone.git, clone.folder
    remove_path(clone.index.with_suffix(".lock"))
    edits = clone.submodule_edits()
    edited = [path for path in edits if edits[path] != before.submodules.get(path, "")]
    same = [path for path, was in before.modified.items() if digest_of_file(folder / path) == was]
    left_out = "".join(f":(exclude,literal){path}\0" for path in edited + same)
    git("add", "--update", "--pathspec-from-file=-", "--pathspec-file-nul", stdin=left_out)

    new, repositories = new_files(clone, before.others)
    deleted = cache(lambda: git("diff-index", "--cached", "--diff-filter=D", tree))  # with blob ids
    wanted, strays = [], set()
    for path in new:
        stray = stray_in(folder, path)
        if stray == path and git("hash-object", "--", path) in deleted():  # It was only moved.
            stray = None
        if stray and not is_named(path, stray, named):
            strays.add(stray)
        else:
            wanted.append(f"{path}\0")
    if wanted:
        git("update-index", "--add", "--replace", "-z", "--stdin", stdin="".join(wanted))

    problems = [f"{path} is a submodule, and changes inside one can't land." for path in edited]
    if strays:
        problems.append(
            f"These were left out, as they look like secrets, installed packages or files of over "
            f"10 MB: {listed(sorted(strays))}. Do not leave them, or have git ignore them. If one "
            "is meant to land, the task's `paths` must name it."
        )
    if repositories:
        problems.append(
            f"{repositories[0]} was a git repository of its own. Its files are now plain ones: "
            "delete them if they are no part of the task."
        )
    return TakenFiles(git("write-tree"), utf8(" ".join(problems)).decode())


def new_files(clone: Clone, others: Sequence[str]) -> tuple[list[str], list[str]]:
    """The untracked files that are not `others`, and the repositories that held some of them.

    Git lists no file inside another repository, so those lose their .git.
    """
    files, folders = set(others), tuple(path for path in others if path.endswith("/"))
    repositories: list[str] = []
    while True:
        listing = clone.git.entries("ls-files", "--others", "--exclude-standard", "-x__pycache__/")
        new = [path for path in listing if path not in files and not path.startswith(folders)]
        inner = [path for path in new if path.endswith("/") and path not in repositories]
        if not inner:
            return new, repositories
        repositories += inner
        for path in inner:
            remove_path(clone.folder / path / ".git")


class Slot:
    """A disposable folder in which an agent or a check runs, far from the person's checkout.

    It remembers nothing of a task. Only while an agent is at work does a note say for which, so
    that after a kill its edits can be rescued.
    """

    def __init__(self, slots: Slots, name: str, lock: FileLock) -> None:
        self.slots, self.lock = slots, lock
        self.folder, self.private = slots.folder / name, slots.folder / f"{name}.private"
        self.note = self.private / "note.json"
        self.clone = Clone(slots.source, self.folder, self.private, slots.folder / "mirrors")
        self.clone.git = self.clone.git._replace(lock=lock)

    def prepare(self, head: str, tree: str) -> None:
        """Leave what a fresh clone would have, with `tree` as its files."""
        slots = self.slots
        with slots.blaming_the_files():
            try:
                self._fill(head, tree)
            except (GitError, OSError):  # A doubtful slot is made again.
                self.remove()
                self._fill(head, tree)
            if slots.python:
                slots.python.make(self.private / "venv", self.folder)

    def _fill(self, head: str, tree: str) -> None:
        self.private.mkdir(WORKPLACE_MODE, parents=True, exist_ok=True)
        self.clone.fill(head, tree, self.slots.keep)

    def runner(self, log: RunLog, seconds: float | None, should_stop: Callable[[], bool]) -> Runner:
        """Runs programs in the prepared slot, where no search path leads back to the checkout."""
        root = self.slots.repository.root
        environment = environment_without_git()
        environment.update(
            LATTICE_CHECKOUT=str(root), GIT_CEILING_DIRECTORIES=str(self.folder.parent)
        )
        for name in environment.keys() & {"PATH", "PYTHONPATH", "NODE_PATH"}:
            entries = environment[name].split(os.pathsep)
            environment[name] = os.pathsep.join(map(self._counterpart, entries))
        if self.slots.python:
            venv = self.private / "venv"
            environment["VIRTUAL_ENV"] = str(venv)
            environment["PATH"] = f"{venv / SCRIPTS}{os.pathsep}{environment['PATH']}"
        folder = Path(self._counterpart(str(self.slots.cwd)))
        if not folder.is_relative_to(self.folder):
            folder = self.folder
        return Runner(folder, environment, log, seconds, should_stop, True, self.lock.descriptor)

    def _counterpart(self, path: str) -> str:
        """The slot's own copy of a tracked place in the checkout. Any other path stays as it is."""
        root, place = self.slots.repository.root, parse_location(path)
        if os.path.isabs(path) and place.is_relative_to(root):
            ours = self.folder / place.relative_to(root)
            if ours.exists():
                return str(ours)
        return path

    def begin(self, stamp: str, work: Work, named: Sequence[str], plan_file: str | None) -> None:
        """Note that whatever changes from now on is an agent's doing, for this task."""
        git, others, modified = self.clone.git, [f"{path}/" for path in self.slots.keep], []
        with self.slots.blaming_the_files():
            if self.slots.setup:
                untracked = ["ls-files", "--others", "--exclude-standard"]
                others += git.entries(*untracked) + git.entries(*untracked, "-i", "--directory")
            # Git also calls a file modified that was committed against its attributes.
            if self.slots.setup or (self.folder / ".gitattributes").exists():
                modified = git.entries("ls-files", "--modified")
            digests = {path: digest_of_file(self.folder / path) for path in modified}
            before = Baseline(others, digests, self.clone.submodule_edits())
        facts = {"stamp": stamp, "work": work._asdict(), "named": named, "plan_file": plan_file}
        save_json(self.note, {**facts, "before": before._asdict()})

    def take(self) -> TakenFiles:
        """Make a tree of the files that the agent left, less its ticks in the plan."""
        note = load_json(self.note)
        if not (note and self.folder.is_dir()):
            raise BadFiles("the folder was deleted while the agent worked in it")
        with self.slots.blaming_the_files():
            tree = note["work"]["tree"]
            if note["plan_file"]:
                self._undo_ticks(tree, note["plan_file"])
            return take_files(self.clone, tree, Baseline(**note["before"]), note["named"])

    def _undo_ticks(self, tree: str, plan_file: str) -> None:
        file = self.folder / plan_file
        if os.path.isfile(file) and parse_location(str(file)).is_relative_to(self.folder):
            old = self.clone.git.attempt("cat-file", "--filters", f"{tree}:{plan_file}").out
            new = file.read_bytes().decode("utf-8", "surrogateescape")
            if old and new != old:
                file.write_bytes(without_new_ticks(old, new).encode("utf-8", "surrogateescape"))

    def end(self) -> None:
        """Note that the agent's edits are safe, or not wanted."""
        self.note.unlink(missing_ok=True)

    def rescue(self) -> None:
        """Keep the edits of an agent that was stopped, or whose worker was killed."""
        if note := load_json(self.note):
            work = Work.from_stored(note["work"], note["work"]["commit"])
            ref = WorkRef(self.slots.branch, note["stamp"])
            if self.slots.source.has(work.base):  # Else the repository has been made anew since.
                with suppress(BadFiles):
                    keep_unfinished(ref, work, self.take().tree)
            self.end()

    def remove(self) -> None:
        remove_path(self.private)
        remove_path(self.folder)


def keep_unfinished(ref: WorkRef, work: Work, tree: str) -> None:
    """Store what a run that did not finish made of `work`, unless the task has gone on since."""
    if tree != work.tree and (ref.repository.commit_at(ref.name) or "") == work.commit:
        phase = Phase.CONFLICTED if work.conflicts else Phase.STARTED
        ref.save(work._replace(tree=tree, phase=phase))


def cache_folder() -> Path:
    usual = variable("LOCALAPPDATA") if os.name == "nt" else "~/.cache"
    return parse_location(variable("XDG_CACHE_HOME") or usual) / "lattice"


class Slots:
    """The slots of one repository, which all its workers on this machine share."""

    def __init__(
        self, branch: Branch, cwd: Path, locks: Path, setup: str | None, keep: Sequence[str]
    ) -> None:
        self.branch, self.repository = branch, branch.repository
        self.cwd, self.locks, self.setup, self.keep = cwd, locks, setup, keep
        root = self.repository.root
        self.folder = (
            cache_folder() / "slots" / file_name(f"{root.name[:12]} {digest(f'{root}{locks}')[:4]}")
        )
        if self.folder.is_relative_to(root):
            raise Fatal(f"{cache_folder()} is in the checkout; set XDG_CACHE_HOME to another place")
        if self.folder.drive.startswith("\\"):  # cmd.exe would run the check in another folder.
            raise Fatal(f"{cache_folder()} is on a share; set XDG_CACHE_HOME to a local folder")
        self.source = SourceRepository(self.repository.git, self.repository.git_dir)
        self.python: PythonOverlay | None = None
        self._freed = threading.Condition()
        self._held = ExitStack()

    def __enter__(self) -> Slots:
        import tempfile

        self._held.callback(self.clear)
        template = self._held.enter_context(tempfile.TemporaryDirectory(prefix="lattice-venv-"))
        self.python = PythonOverlay.find(self.repository, self.cwd, Path(template))
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    @contextmanager
    def borrow(self, kind: str, most: int, should_stop: Callable[[], bool]) -> Iterator[Slot]:
        """Hold the first free slot of this kind, waiting while `most` of them are in use."""
        with ExitStack() as held:
            held.callback(self._wake_waiters)
            with self._freed:
                while not (slot := self._first_free(kind, most, held)):
                    if should_stop():
                        raise Interrupted
                    self._freed.wait(0.1)  # Another process would not wake us.
            slot.rescue()
            yield slot

    def _first_free(self, kind: str, most: int, held: ExitStack) -> Slot | None:
        for number in range(1, most + 1):
            lock = self._lock_of(f"{kind}-{number}")
            if lock.take(0):
                return Slot(self, f"{kind}-{number}", held.enter_context(lock))
        return None

    def _lock_of(self, name: str) -> FileLock:
        return FileLock(self.locks / f"{self.folder.name}-{name}")

    def _wake_waiters(self) -> None:
        with self._freed:
            self._freed.notify_all()

    def _names(self) -> list[str]:
        with suppress(FileNotFoundError):
            return sorted(
                {name.partition(".")[0] for name in os.listdir(self.folder)} - {"mirrors"}
            )
        return []

    def rescue(self, stamp: str) -> None:
        """Keep the edits that a slot has for this task. A killed agent's guard takes a moment."""
        deadline = time.monotonic() + 5
        for name in self._names():
            with self._lock_of(name) as lock:
                slot = Slot(self, name, lock)
                while load_json(slot.note).get("stamp") == stamp and time.monotonic() < deadline:
                    if lock.take(0.1):
                        slot.rescue()

    def clear(self, patience: float = 0) -> None:
        """Remove every slot that is not in use. One whose edits can't be kept just now stays."""
        deadline = time.monotonic() + patience
        for name in self._names():
            with self._lock_of(name) as lock, suppress(Fatal, OSError):
                if lock.take(deadline - time.monotonic()):
                    slot = Slot(self, name, lock)
                    slot.rescue()
                    slot.remove()
        if not self._names():
            with suppress(OSError):
                remove_path(self.folder / "mirrors")
                self.folder.rmdir()

    def require_room(self) -> None:
        """Stop at a full disk, which is no task's fault."""
        for folder in (self.folder, self.repository.git_dir):
            if folder.exists() and shutil.disk_usage(folder).free < 256 * 1024:
                raise Fatal(f"the disk of {folder} is full; make room, and start again")

    @contextmanager
    def blaming_the_files(self) -> Iterator[None]:
        """Turn a failure into BadFiles, which fails one task, unless it is the machine's."""
        try:
            yield
        except (GitError, OSError) as error:
            self.require_room()
            if any(fault in str(error) for fault in MACHINE_FAULTS):
                raise Fatal(f"this machine can't go on: {error}") from None
            raise BadFiles(str(error)) from None


def adopt_worktrees(branch: Branch, worktrees: Path) -> None:
    """Keep the edits in the git worktrees that format 2 gave each task, and remove those."""
    repository = branch.repository
    for lock_path in worktrees.glob("*.lock"):
        folder, record, index = (lock_path.with_suffix(end) for end in ("", ".json", ".index"))
        with FileLock(lock_path) as lock:
            if not lock.take(5):
                raise Fatal(f"a worker of an older Lattice is using {folder}; stop it first")
            running = load_json(record).get("running")
            if running and folder.is_dir():
                work = Work.from_stored(running["work"], running["from"])
                clone = Clone(
                    SourceRepository(repository.git, repository.git_dir), folder, index, index
                )
                index.mkdir(exist_ok=True)
                clone.git("read-tree", work.tree)
                odd = {path: digest_of_file(folder / path) for path in running["odd"]}
                taken = take_files(clone, work.tree, Baseline(running["others"], odd), ())
                keep_unfinished(WorkRef(branch, folder.name.partition(".")[0]), work, taken.tree)
            for path in (folder, index, record):
                remove_path(path)
            repository.git.attempt("worktree", "remove", "--force", "--force", str(folder))
            lock.delete()
    with suppress(OSError):
        worktrees.rmdir()


# ==================================================================================================
# Workers: the check
# ==================================================================================================

USUAL_TIMEOUT = 3600  # seconds, for one run of an agent, the setup or the first check
OUTPUT_MARK = "\n\nIts output:\n"
NAMES_AN_ERROR = re.compile(r"(?:Error|Exception|^error\S{0,20}): ")  # KeyError: 1 | error[E04]: x
SETUP_FOR = {  # the likely --setup for a project that has this file, the surest sign first
    "pnpm-lock.yaml": "pnpm install --frozen-lockfile",
    "yarn.lock": "yarn install --frozen-lockfile",
    "bun.lock": "bun install --frozen-lockfile",
    "package-lock.json": "npm ci",
    "uv.lock": "uv sync --active",
    "poetry.lock": "poetry install",
    "Gemfile.lock": "bundle install",
    "composer.lock": "composer install",
    "package.json": "npm install",
    "pyproject.toml": "pip install -e .",
    "setup.py": "pip install -e .",
    "requirements.txt": "pip install -r requirements.txt",
}


def failure_text(what: str, output: str) -> str:
    """What went wrong, with the program's last words first: a board shows only the start."""
    lines = [line.strip() for line in output.splitlines() if any(map(str.isalpha, line))]
    lines = [line for line in lines if not is_bare_verdict(line)]
    causes = list(filter(NAMES_AN_ERROR.search, lines))  # A test runner ends with mere counts.
    last = " / ".join(dict.fromkeys([*(causes[:1] or lines[-2:-1]), *lines[-1:]]))
    if len(last) > 260:  # A long warning must not push out the error that follows it.
        last = lines[-1]
    summary = f"{what} It ended: {gist(last, 260)}" if last else what
    return summary if output.strip() == last else summary + OUTPUT_MARK + output


def failure_of(kind: str, command: str, ran: Ran) -> str:
    """Why a run of the setup or the check failed, or nothing if it passed."""
    if ran.code == 0:
        return ""
    return failure_text(f"The {kind} `{gist(command, 60)}` {ran.ending}.", ran.excerpt(12_000))


class CheckResult(NamedTuple):
    failure: str  # empty if it passed
    ended: float  # by time.monotonic()

    @property
    def passed(self) -> bool:
        return not self.failure


class Check:
    """Runs the setup and the check on a commit, in a slot that is prepared anew each time."""

    def __init__(
        self,
        slots: Slots,
        command: str | None,
        parallel: int,
        timeout: float | None,
        may_be_red: bool,
    ) -> None:
        self.slots, self.command, self.setup = slots, command, slots.setup
        self.parallel, self.timeout, self.may_be_red = parallel, timeout, may_be_red
        self._first_seconds: float | None = None  # that the first check to pass took
        self._passes: dict[str, CheckResult] = {}  # by tree

    def run(
        self, commit: str, log: RunLog, should_stop: Callable[[], bool] = never, after: float = 0
    ) -> CheckResult:
        """Check a commit, unless its tree has passed in this process, later than `after`."""
        if not (self.command or self.setup):
            return CheckResult("", time.monotonic())
        tree = self.slots.repository.tree_of(commit)
        if known := self._pass_of(tree, after):
            return known
        with self.slots.borrow("check", self.parallel, should_stop) as slot:
            if known := self._pass_of(tree, after):  # while it waited for the slot
                return known
            try:
                slot.prepare(commit, tree)
                failure = self._run_in(slot, log, should_stop)
            except BadFiles as error:
                failure = f"Its files can't be checked out: {error}"
            result = CheckResult(failure, time.monotonic())
            if result.passed:
                self._passes[tree] = result
            else:
                self.slots.require_room()
        return result

    def _pass_of(self, tree: str, after: float) -> CheckResult | None:
        known = self._passes.get(tree)
        return known if known and known.ended > after else None

    def _run_in(self, slot: Slot, log: RunLog, should_stop: Callable[[], bool]) -> str:
        runner = slot.runner(log, self.timeout or USUAL_TIMEOUT, should_stop)
        if self.setup and (failure := failure_of("setup", self.setup, runner.run(self.setup))):
            return failure
        if not self.command:
            return ""
        if self._first_seconds is None:
            ran = self._run_first(self.command, runner, slot.private / "bytecode")
        else:
            seconds = self.timeout or max(10 * self._first_seconds, 600)
            ran = runner._replace(seconds=seconds).run(self.command)
        return failure_of("check", self.command, ran)

    def _run_first(self, command: str, runner: Runner, bytecode: Path) -> Ran:
        """Run the check, and refuse to go on if it tests anything but the slot."""
        python = self.slots.python
        if python and not self.setup and python.has_plain_copy():
            raise Fatal(
                "this project is installed as a plain copy, so the check would test that and not "
                'each change. Install it with `pip install -e .`, or give --setup "pip install ."'
            )
        remove_path(bytecode)
        ran = runner.run(command, "", PYTHONPYCACHEPREFIX=str(bytecode), PYTHONDONTWRITEBYTECODE="")
        if imported := imported_from_checkout(self.slots.repository, bytecode):
            raise Fatal(
                f"the check imported {listed(imported, 3)} from your checkout, so it would not "
                "test each change. Take the checkout's path out of the command: activate your "
                'venv, and give a bare name, as in --check "pytest -q"'
            )
        if ran.code == 0:
            self._first_seconds = ran.seconds
        return ran

    def require_green_tip(self, after: float, log: RunLog, should_stop: Callable[[], bool]) -> None:
        """Stop if the tip fails twice by itself, since then no task is to blame for a failure."""
        if self.may_be_red:
            return
        branch = self.slots.branch
        for _ in range(2):
            result = self.run(branch.tip(), log, should_stop, after)
            if result.passed:
                return
        raise Fatal(
            f"the tip of {branch.name} fails by itself, twice, so no task is to blame. "
            f"{headline(result.failure)}\nAll its output is in {log.path}. Mend that and start "
            "again or, if the tasks are to mend it, give --start-red."
        )

    def setup_advice(self) -> str:
        """The --setup that the project seems to need, if it has none."""
        for name, command in SETUP_FOR.items():
            for folder in (self.slots.cwd, self.slots.repository.root):
                if not self.setup and (folder / name).exists():
                    return f'A fresh clone may need --setup "{command}".'
        return ""


# ==================================================================================================
# Workers: which files are tests
# ==================================================================================================

TEST_FOLDERS = ("test", "tests", "__tests__", "spec", "specs", "testdata", "__snapshots__", "e2e")
TEST_NAMES = (
    *("test_*", "test-*", "test.*", "tests.*", "*_test.*", "*_tests.*", "*.test.*", "*-test.*"),
    *("*_spec.*", "*.spec.*", "*Test.*", "*Tests.*", "*.snap", "*.bats"),
)
TEST_SETTINGS = (
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", "tox.ini", "noxfile.py"),
    *(".coveragerc", "sitecustomize.py", ".rspec", "phpunit.xml*", ".mocharc*", "karma.conf.*"),
    *("jest.config.*", "vitest.config.*", "vitest.workspace.*", "playwright.config.*"),
)
SHARED_SETTINGS = ("package.json", "pyproject.toml", "setup.cfg")  # only part of each is on tests
TASK_FILES = {"make": "Makefile", "just": "justfile"}  # which the check names by naming the program


def settings_for_tests(name: str, text: str, named: Collection[str]) -> object:
    """The part of one of SHARED_SETTINGS that says how the tests are run."""
    if name != "package.json":
        sections = (section.partition("]") for section in f"\n{text}".split("\n["))
        words = ("pytest", "coverage", "tox")
        return [(head, body.split()) for head, _, body in sections if any(w in head for w in words)]
    try:
        package = json.loads(text or "{}")
        scripts = package.get("scripts", {})
        scripts = {key: scripts[key] for key in scripts if "test" in key or key in named}
        return scripts, [package.get(runner) for runner in ("jest", "vitest", "mocha", "ava")]
    except (ValueError, AttributeError):
        return text


def altered_tests(slots: Slots, work: Work, check: str) -> list[FileChange]:
    """The changes by which work alters old tests, or adds to a test runner's settings."""
    repository = slots.repository
    words = check.translate(str.maketrans("\"';&|()<>=", " " * 10)).split()
    folder = os.path.relpath(slots.cwd, repository.root)
    named = {Path(os.path.normpath(Path(folder, TASK_FILES.get(word, word)))) for word in words}

    def alters_a_test(change: FileChange) -> bool:
        path = Path(change.path)
        if path.name in SHARED_SETTINGS:
            texts = (repository.text_of(tree, change.path) for tree in (work.base, work.tree))
            old, new = (settings_for_tests(path.name, text, words) for text in texts)
            return old != new
        if any(map(path.match, TEST_SETTINGS)):
            return True
        in_folder = not set(path.parent.parts).isdisjoint(TEST_FOLDERS)
        is_test = in_folder or path in named or any(map(path.match, TEST_NAMES))
        return is_test and change.status != "A"

    altered = list(filter(alters_a_test, repository.changes(work.base_tree, work.tree)))
    if work.merges:  # What merely comes from the base is the person's own doing.
        ours = {change.path for change in repository.changes(work.merges, work.tree)}
        altered = [change for change in altered if change.path in ours]
    return altered


def with_old_files(repository: Repository, work: Work, paths: Iterable[str]) -> str:
    """The tree of this work, but with these files as they were before it."""
    import tempfile

    with tempfile.TemporaryDirectory() as name:
        git = repository.git.elsewhere(repository.git_dir, Path(name), Path(name, "index"))
        git("read-tree", work.tree)
        pathspecs = "".join(f":(literal){path}\0" for path in paths)
        from_stdin = ["--pathspec-from-file=-", "--pathspec-file-nul"]
        git("restore", "--staged", f"--source={work.base_tree}", *from_stdin, stdin=pathspecs)
        return git("write-tree")


# ==================================================================================================
# Workers: the landing line
# ==================================================================================================

# The line owns the branch. Its rules:
#
# 1. Each candidate is its change on top of the nearest one ahead that is not failing, or the tip.
# 2. The first few that have no result are checked at once.
# 3. A candidate whose parent changes is made again, and its result is forgotten.
# 4. Only the first in line may land, or be blamed for a failure or a conflict.
# 5. A process has the branch while its line is not empty. If another waits, nobody may join it.


class CandidateState(Enum):
    CHECKING = "being checked, or waiting to be"
    PASSED = "passed"
    FAILED = "failed"
    CONFLICTING = "conflicting"


class Candidate:
    """Finished work that is in line, as the commit that it would land as."""

    def __init__(
        self, work: Work, message: str, log: RunLog, should_stop: Callable[[], bool]
    ) -> None:
        self.work, self.message, self.log, self.should_stop = work, message, log, should_stop
        self.state = CandidateState.CHECKING
        self.parent = self.commit = ""
        self.conflicts: list[str] = []
        self.result = CheckResult("", 0)
        self.tell: Callable[[str], None] = lambda activity: None


def parent_for(candidate: Candidate, line: Sequence[Candidate], tip: str) -> str | None:
    """The commit that a candidate belongs on. None while one ahead has yet to be made again."""
    parent = tip
    for ahead in line[: line.index(candidate)]:
        if ahead.parent != parent:
            return None
        if ahead.state in (CandidateState.CHECKING, CandidateState.PASSED):
            parent = ahead.commit
    return parent


def checks_ahead_of(candidate: Candidate, line: Sequence[Candidate]) -> int:
    return sum(ahead.state is CandidateState.CHECKING for ahead in line[: line.index(candidate)])


class Line:
    """One process's candidates, in order. Each is taken through it by its own OS thread."""

    def __init__(self, branch: Branch, check: Check, locks: Path, workers: int) -> None:
        self.branch, self.check = branch, check
        self.room = threading.Semaphore(workers + check.parallel)  # for work whose worker moved on
        self.hot_files: set[str] = set()  # on which tasks have conflicted
        self.moving = threading.Lock()  # from the last look at the first in line until it lands
        self.tip = ""
        self.landed = self.held_up = 0  # candidates; of those, how many waited for a free check
        self._lock_path = locks / f"landing-{file_name(branch.name)}"
        self._entrance = Path(f"{self._lock_path}-entrance")  # held by whoever waits for a turn
        self._turn = FileLock(self._lock_path)
        self._candidates: list[Candidate] = []
        self._changed = threading.Condition()

    @contextmanager
    def turn(self) -> Iterator[FileLock]:
        """Hold the branch still, from outside the line."""
        with locked(self._entrance), locked(self._lock_path) as turn:
            yield turn

    @contextmanager
    def joined(self, candidate: Candidate) -> Iterator[None]:
        with locked(self._entrance, candidate.should_stop), self._changed:
            if not self._candidates:
                self._lock_branch(candidate.should_stop)
            self._candidates.append(candidate)
        try:
            yield
        finally:
            self._leave(candidate)

    def _lock_branch(self, should_stop: Callable[[], bool]) -> None:
        self._turn.take(math.inf, should_stop)
        try:
            self.refresh_tip()
        except BaseException:
            self._turn.close()
            raise

    def _leave(self, candidate: Candidate) -> None:
        with self._changed:
            if candidate in self._candidates:
                self._candidates.remove(candidate)
                if not self._candidates:
                    self._turn.close()
            self._changed.notify_all()

    def bring_to_front(self, candidate: Candidate) -> None:
        """Return once the candidate is first in line, and has its result on top of the tip."""
        while True:
            self._wait(candidate, lambda: self._parent_for(candidate) is not None)
            if parent := self._parent_for(candidate):
                with suppress(Interrupted):
                    self._try_on(parent, candidate)
                    return
            if candidate.should_stop():
                raise Interrupted

    def _try_on(self, parent: str, candidate: Candidate) -> None:
        """Make a candidate, check it, and wait until it is first. Interrupted if `parent` goes."""
        repository, line = self.branch.repository, self._candidates

        def is_obsolete() -> bool:
            return candidate.should_stop() or self._parent_for(candidate) != parent

        def may_be_checked() -> bool:
            return checks_ahead_of(candidate, line) < self.check.parallel

        work, conflicts = rebase_work(repository, candidate.work, parent)
        parents = [parent, work.merges] if work.merges else [parent]
        commit = "" if conflicts else repository.commit(work.tree, parents, candidate.message)
        state = CandidateState.CONFLICTING if conflicts else CandidateState.CHECKING
        with self._changed:
            candidate.parent, candidate.commit, candidate.conflicts = parent, commit, conflicts
            self._set_state(candidate, state)
        if not conflicts:
            began = time.monotonic()
            self._wait(candidate, may_be_checked, is_obsolete)
            self.held_up += time.monotonic() - began > 0.5
            candidate.tell("being checked")
            result = candidate.result = self.check.run(commit, candidate.log, is_obsolete)
            state = CandidateState.PASSED if result.passed else CandidateState.FAILED
            self._set_state(candidate, state)
        self._wait(candidate, lambda: line[0] is candidate and self.tip == parent, is_obsolete)

    def land(self, candidate: Candidate) -> bool:
        """Move the branch to the first in line. False if someone else has moved it meanwhile."""
        if not self.branch.advance(candidate.parent, candidate.commit, self._turn):
            self.refresh_tip()
            return False
        with self._changed:
            self.tip = candidate.commit
            self.landed += 1
            self._leave(candidate)
        return True

    def refresh_tip(self) -> str:
        """Look where the branch is, since a person or another machine may have moved it."""
        tip = self.branch.tip()
        with self._changed:
            self.tip = tip
            self._changed.notify_all()
        return tip

    def _parent_for(self, candidate: Candidate) -> str | None:
        with self._changed:
            return parent_for(candidate, self._candidates, self.tip)

    def _set_state(self, candidate: Candidate, state: CandidateState) -> None:
        with self._changed:
            candidate.state = state
            self._changed.notify_all()

    def _wait(
        self, candidate: Candidate, until: Callable[[], bool], unless: Callable[[], bool] = never
    ) -> None:
        with self._changed:
            while not until():
                if unless() or candidate.should_stop():
                    raise Interrupted
                candidate.tell(f"in line, {self._candidates.index(candidate)} ahead")
                self._changed.wait(0.1)


# ==================================================================================================
# Workers: what an agent is told
# ==================================================================================================

BRIEFING_ROOM = 27_000  # bytes for all that varies but the task, which leaves the whole under 32 KB

BUILDER_OPENING = """\
You are doing one task in a git repository, unattended. The current folder is a clone made for \
this task alone, while others work on other tasks in theirs. A program started you, and takes over \
when you exit."""
BUILDER_ENDING = """\
Make the change by editing files in the current folder, and do only this task. You need not \
commit, and must not use any `lattice` command or tool: what you leave in the folder is your \
change, apart from ignored files. {check}

Then answer with a short account of the task's whole change. It goes into the commit, and to \
whoever builds on it. End your answer with one of these lines, without the quotes:
- "VERDICT: done" if the whole task is done.
- "VERDICT: failed" if you could not do all of it. Above that, say what stopped you.
- "VERDICT: ask" if you can't go on without a person's decision. Above that, put your question. \
What you have done is kept, and the task is run again with the answer.
- "VERDICT: unchanged" if the folder is right as it is, and you changed nothing. Above that, say \
why. Never say this of a task that you could not do.
Without such a line, the task does not count as done, however much of it you did."""
REVIEWER_OPENING = """\
You are reviewing the change that someone made for one task in a git repository, unattended. The \
current folder holds the repository with that change in it. A program started you, and takes over \
when you exit."""
REVIEWER_ENDING = """\
Judge whether the change does all of the task, correctly, and nothing else. Look out for tests \
that were weakened to make it pass. {check} Any edits of yours are dropped, and you must not use \
any `lattice` command or tool.

End your answer with one of these lines, without the quotes:
- "VERDICT: approve" if it can be merged as it is.
- "VERDICT: rework" if not. Above that, say exactly what to change: the builder gets your answer.
- "VERDICT: ask" if a person must decide something. Above that, put your question.
Without such a line, nothing is approved, whatever else your answer may say."""
HOW_TO_RESOLVE = """\
Other changes have landed in the same files, and merging left conflicts. Resolve each so that both \
sides' aims are kept, and remove the markers: from <<<<<<< to ======= is what has landed, and from \
there to >>>>>>> is this task's. A binary file is now as it landed, and a file that one side \
deleted is as the other left it. If that is right already, say so with the verdict `unchanged`. \
Git said:"""

Sections = dict[str, list[str]]  # the parts of a briefing, by heading


def task_text(messages: Sequence[Json]) -> str:
    """A thread's first message or, if its plan has given it new text, that with its context."""
    first = str(messages[0]["body"]) if messages else ""
    for message in reversed(messages):
        if message["body"].startswith(NEW_TEXT_MARK):
            text: str = message["body"].removeprefix(NEW_TEXT_MARK)
            _, mark, context = first.rpartition(CONTEXT_MARK)
            return text + mark + context if mark else text
    return first


def blockers_in_briefing(blockers: Sequence[Json]) -> list[str]:
    parts = [f"## {gist(each['title'], 200)}\n{each['result'] or ''}" for each in blockers[:20]]
    if len(blockers) > len(parts):
        parts.append(f"[{len(blockers) - len(parts)} more were cut]")
    return parts


def messages_in_briefing(task: Json, work: Work) -> list[str]:
    """The latest replies, but for those that the briefing gives elsewhere."""
    messages, why = task["messages"], work.why.partition(OUTPUT_MARK)[0]
    parts = []
    for message in messages[1:]:
        body = message["body"].partition(OUTPUT_MARK)[0]  # Old output may no longer apply.
        if body != why and not body.startswith(NEW_TEXT_MARK):
            whose = ", who set the task" if message["author"] == messages[0]["author"] else ""
            parts.append(f"## From {author_of(message)}{whose}\n{body}")
    if task["thread"]["message_count"] > len(messages) or len(parts) > 12:
        return ["[earlier messages were cut]", *parts[-12:]]
    return parts


def builder_sections(work: Work, setup_failure: str) -> Sections:
    why = []
    if work.conflicts:
        why.append(f"{HOW_TO_RESOLVE}\n{work.conflicts}")
    if not work.is_empty:
        why.append("The folder already has earlier work on this task. Go on from that.")
    if work.why:
        why.append(f"How the last attempt ended:\n{work.why}")
    return {
        "Why you are being run": why or ["Nothing in the folder has been changed for it yet."],
        "The setup failed in this folder": [setup_failure],
    }


def reviewer_sections(work: Work, diff: str) -> Sections:
    old_tests = ""
    if work.old_tests:
        old_tests = (
            f"It alters or deletes {listed(work.old_tests, 30)}, and so changes what passing "
            f"means. Approve only if the task calls for that.\n{work.old_tests_failure}"
        )
    nothing = "It changes nothing. Judge whether the builder's reason for that holds."
    return {
        "The builder's account": [work.result],
        "It changes old tests": [old_tests],
        "The change (where it is cut, read the files)": [diff or nothing],
    }


def write_briefing(task: Json, work: Work, more: Sections, check: str | None, review: bool) -> str:
    """Write all that a model needs that can only edit, and knows nothing of Lattice."""
    thread = task["thread"]
    sections = {
        "Files that it is expected to touch": [", ".join(thread["paths"])],
        "Finished tasks that it builds on": blockers_in_briefing(task["blockers"]),
        "The latest messages about it, oldest first": messages_in_briefing(task, work),
        **more,
    }
    sizes = [len(utf8(part)) for parts in sections.values() for part in parts]
    most = fair_share(sizes, BRIEFING_ROOM)
    text = [REVIEWER_OPENING if review else BUILDER_OPENING]
    text.append(f"# The task: {thread['title']}\n{task_text(task['messages']).strip()}")
    for heading, parts in sections.items():
        if any(parts):
            text.append("\n".join([f"# {heading}", *(clip(part, most) for part in parts)]))
    if not check:
        gate = "No automatic check will be run."
    elif review:
        gate = f"It is merged only if `{clip(check, 1000)}` passes, which you need not run."
    else:
        gate = f"It is accepted only if `{clip(check, 1000)}` then passes in a fresh clone."
    ending = REVIEWER_ENDING if review else BUILDER_ENDING
    return "\n\n".join([*text, "# How to end\n" + ending.format(check=gate)]) + "\n"


def commit_message(task: Json, work: Work) -> str:
    """Write a landing's message. No text of an agent's or a plan's can pass for our trailers."""
    thread = task["thread"]
    parts = [printable(one_line(thread["title"])), clip(printable(work.result), 8000)]
    if work.review:
        parts.append(f"The review:\n{clip(printable(work.review), 4000)}")
    if work.old_tests:
        parts.append(f"It changes old tests: {listed(work.old_tests, 30)}.")
    of_plan = f", of {thread['plan']}" if "plan" in thread else ""
    parts.append(f"Lattice thread {thread['id']}{of_plan}.")
    text = "\n\n".join(filter(None, parts))
    for trailer in (STAMP_TRAILER, FINGERPRINT_TRAILER):
        text = text.replace(trailer, trailer.replace("-", " "))
    trailers = f"{STAMP_TRAILER} {task['stamp']}\n"
    if "fingerprint" in task:
        trailers += f"{FINGERPRINT_TRAILER} {task['fingerprint']}\n"
    return f"{text}\n\n{trailers}"


def landing_by_fingerprint(landings: Mapping[str, str], fingerprint: str) -> str | None:
    names = [name for name in landings if is_same_task(name, fingerprint)]
    return landings[names[-1]] if names else None


def landing_of(task: Json, landings: Mapping[str, str]) -> str | None:
    """The commit as which a task has landed, through this server or any other."""
    if task["stamp"] in landings or "fingerprint" not in task:
        return landings.get(task["stamp"])
    return landing_by_fingerprint(landings, task["fingerprint"])


# ==================================================================================================
# Workers: their names
# ==================================================================================================

WORKER_MARK = ".worker"  # a lock beside the credentials, which stays to mark them as a worker's


def registered_agent(client: Client) -> Json:
    """What the server knows of the client's name; nothing if it is new."""
    try:
        agents = client.call("agents")["agents"]
    except ApiError as error:
        if error.status != 401:  # A locked server shows a newcomer nothing.
            raise
        return {}
    return next((agent for agent in agents if fold(agent["name"]) == fold(client.name)), {})


def lock_worker_name(client: Client) -> ExitStack | None:
    """Lock the name against workers that share either our cache folder or our credentials."""
    shared = cache_folder() / "names" / client.server / file_name(client.name)
    with ExitStack() as held, client.editing(client.name):
        for path in (shared, client.file(client.name, WORKER_MARK)):
            if not held.enter_context(FileLock(path)).take(0):
                return None
        return held.pop_all()


def worker_names(client: Client, role: str | None, starter: str) -> Iterator[str]:
    """The names that a worker may take, best first: the one chosen, then numbered ones."""
    chosen, base = client.name, client.name or role or "worker"
    # Whoever started this worker keeps their name: an agent's instance, or a lead's shell.
    reserved = (fold(starter), fold(variable("LATTICE_INSTANCE")))
    for number in itertools.count(1):
        name = base if number == 1 else f"{base[:56]}-{number}"
        is_a_workers = client.file(name, WORKER_MARK).exists()
        someone_elses = name != chosen and client.credentials_of(name) and not is_a_workers
        if fold(name) not in reserved and not someone_elses:
            yield name


def take_worker_name(client: Client, role: str | None, inherited: bool) -> ExitStack:
    """Sign in under the first name that is free. It is ours until the result is closed."""
    chosen = client.name
    known = registered_agent(client) if chosen and (inherited or not role) else {}
    has_another_role = known and role and name_key(known["role"] or "") != name_key(role)
    for name in worker_names(client, role, starter=chosen if has_another_role else ""):
        client.name = name
        lock = lock_worker_name(client)
        # A name that was asked for works alone, with no secret, as in any other command.
        if lock and (sign_in(client, role or known.get("role")) or name == chosen):
            return lock
        if lock:
            lock.close()
    raise AssertionError("the names never run out")


# ==================================================================================================
# Workers: one worker
# ==================================================================================================

MAX_FAILURES = 3  # threads in a row, after which the command is taken to be broken
USUAL_ROUNDS = 3
TAKEN_AWAY = {"lease_lapsed", "released", "closed", "expired"}  # the notices that end a claim


class Orders(NamedTuple):
    """What a worker is to do. From `rework` on, they are for a strict one."""

    agents: Sequence[AgentCommand]  # the first that is not resting is used
    role: str | None
    then: str | None = None  # the role to which it hands on
    once: bool = False
    lease_seconds: str | None = None
    timeout: float | None = None
    plan: str | None = None
    rework: str | None = None  # the role to which it sends back what it rejects
    rounds: int = USUAL_ROUNDS
    agent_roles: Sequence[str] = ()  # the agents' names, which a task may give as its role
    plan_file: str | None = None  # from the repository's root

    @property
    def is_reviewer(self) -> bool:
        return self.rework is not None


class End(Enum):
    """What can become of a round, as a worker tells of it."""

    DONE = "done"
    HANDED_ON = "handed to"
    SENT_BACK = "sent back to"
    ASKING = "has a question"
    DECLINED = "given back"
    PUT_BACK = "put back"
    WAITING = "waits its turn"
    PARKED = "parked"
    FAILED = "failed a round"
    AGAIN = "runs again"

    @property
    def needs_another_round(self) -> bool:
        return self in (End.FAILED, End.AGAIN)


class Outcome(NamedTuple):
    end: End
    message: str = ""
    role: str | None = None  # to which it goes; a thread that goes to no role may stay with us
    commit: str | None = None
    failed: bool = False  # whether it costs a round
    wait_for: Sequence[str] = ()  # files on which it must have its turn


def as_message(text: str) -> str:
    """Fit a text into a message, with any program's output in it fenced as code."""
    words, mark, output = clip(text, MAX_BODY - 200).partition(OUTPUT_MARK)
    return f"{words}{mark}~~~~~~\n{output.replace('~~~~~~', '~~~~~ ~')}\n~~~~~~" if mark else words


class Claim:
    """A thread while a worker has it. Its lease is renewed through every step, until it is lost."""

    def __init__(self, client: Client, task: Json, lease_seconds: str | None) -> None:
        self.client, self.task, self._lease_seconds = client, task, lease_seconds
        self.thread_id: int = task["thread"]["id"]
        self.holder: str = task["thread"]["claimed_by_name"]
        self.managed = "stamp" in task
        self.activity = ""
        self.lost, self.over = threading.Event(), threading.Event()
        self._pause = 0.25

    def __enter__(self) -> Claim:
        start_thread("lease", self._keep_renewing)
        return self

    def __exit__(self, *exception: object) -> None:
        self.over.set()

    def call(self, verb: str, **fields: object) -> Json:
        return self.client.call(verb, thread_id=self.thread_id, **fields)

    def set_activity(self, activity: str) -> None:
        """Say what is being done for the thread. The server hears of it with the next renewal."""
        self.activity = activity

    def renew(self) -> bool:
        """Whether it is still ours. A lapse is undone if nobody has claimed the thread since."""
        standing = self.call("renew", lease_seconds=self._lease_seconds, activity=self.activity)
        self._pause = min(self._pause * 2, (standing["lease_seconds"] or math.inf) / 4, 2)
        if not standing["held"] and (self.managed or self._was_taken_away(standing["state"])):
            self.lost.set()
        return bool(standing["held"])

    def messages_after(self, message_id: int) -> Iterator[Json]:
        while True:
            page = self.call("get", after=message_id)
            yield from page["messages"]
            if not page["has_more"]:
                return
            message_id = page["messages"][-1]["id"]

    def report(self, outcome: Outcome) -> Json:
        """The one way from an outcome to the server."""
        body = as_message(outcome.message) if self.managed else clip(outcome.message, MAX_BODY)
        if outcome.end is End.DONE:
            return self.call("done", body=body, commit=outcome.commit, managed=True)
        if outcome.end is End.ASKING:
            return self.call("ask", body=body, managed=True)
        if outcome.end.needs_another_round and not outcome.role:
            return self.call("reply", body=body, failed=True) if outcome.failed else {}
        return self.call(
            "unclaim",
            body=body if outcome.end not in (End.PUT_BACK, End.WAITING, End.AGAIN) else "",
            wants_role=outcome.role,
            commit=outcome.commit,
            keep_paths=self.managed and bool(outcome.role),
            wait_for=list(outcome.wait_for) or None,
            decline=outcome.end is End.DECLINED,
            park=outcome.end is End.PARKED,
            failed=outcome.failed,
            managed=True,
        )

    def _keep_renewing(self) -> None:
        while not self.over.wait(self._pause) and not self.lost.is_set():
            try:
                self.renew()
            except ApiError as error:
                if error.status < 429:  # Its agent was revoked, or the thread has gone.
                    self.lost.set()
            except Fatal:  # The worker is stopping, and the server is down.
                return

    def _was_taken_away(self, state: str) -> bool:
        """A plain worker's command may end the claim itself, and then runs on."""
        taken = False
        newest = max((message["id"] for message in self.task["messages"]), default=0)
        for message in self.messages_after(newest):
            if message["kind"] in TAKEN_AWAY or message["author"] == self.holder:
                taken = message["kind"] in TAKEN_AWAY
        return taken or state in ("cancelled", "expired")


class Worker:
    """Takes threads one at a time, and runs a command on each in the current folder."""

    noun = "thread"

    def __init__(self, client: Client, orders: Orders, tell: Callable[[Json], object]) -> None:
        self.client, self.orders, self._tell = client, orders, tell
        self.stopping = threading.Event()
        self._failures = 0  # threads in a row

    def stop(self) -> None:
        self.stopping.set()
        self.client.interrupt()

    def tell(self, event: str, text: str, claim: Claim | None = None, **more: object) -> None:
        about: Json = {"thread_id": None}
        if claim:
            about = {"thread_id": claim.thread_id, "title": claim.task["thread"]["title"]}
        self._tell({"event": event, "agent": self.client.name, **about, "text": text, **more})

    def work(self) -> int:
        """Work until stopped or, with `once`, until one thread is over. Returns the exit code."""
        client, orders = self.client, self.orders
        client.patience, client.tell = math.inf, partial(self.tell, "trouble")
        try:
            while not self.stopping.is_set():
                task = client.call("next", **self.wants())
                if not task["thread"]:
                    self.when_idle(task)
                    continue
                claim = Claim(client, task, orders.lease_seconds)
                if self.can_start():  # Else a rest began as it waited, and this goes straight back.
                    self.tell("took", thread_line(task["thread"]), claim)
                outcome = self.do(claim)
                end = outcome and outcome.end
                if orders.once and end not in (End.PUT_BACK, End.WAITING):
                    return REFUSED if end in (End.DECLINED, End.PARKED) else 0
        except Interrupted:
            pass
        finally:
            client.patience = min(client.patience, 2)
            self.leave()
        return 0

    def wants(self) -> Json:
        """The fields of the next call to /next. No work is taken for an agent that rests."""
        orders, now = self.orders, time.time()
        if all(agent.is_out for agent in orders.agents):
            said = "; ".join(f"{agent.name} says: {agent.why_resting}" for agent in orders.agents)
            raise Fatal(f"no agent is left. {said}")
        resting = [agent for agent in orders.agents if not agent.is_out and agent.rests_until > now]
        skipped = [agent.name for agent in resting if agent.name in orders.agent_roles]
        if not self.can_start():
            skipped = [orders.role or ANY, ANY, *orders.agent_roles]
        for agent in orders.agents:  # each time, since a server that restarts forgets
            if agent.is_out or agent in resting:
                until = None if agent.is_out else round(agent.rests_until * 1000)
                rest = {"agent": agent.name, "why": agent.why_resting, "until": until}
                self.client.call("set_rest", plan=orders.plan, **rest)
        return {
            "role": orders.role,
            "roles": list(orders.agent_roles) or None,
            "skip_roles": skipped or None,
            "plan": orders.plan,
            "wait": min([90, *(agent.rests_until - now for agent in resting)]),
            "lease_seconds": orders.lease_seconds,
            "work_only": True,
        }

    def can_start(self) -> bool:
        return any(agent.is_available() for agent in self.orders.agents)

    def do(self, claim: Claim) -> Outcome | None:
        """Work on a thread until it has left our hands. None if it was taken from them."""
        messages, agent = claim.task["messages"], self.orders.agents[0]
        environment, should_stop = environment_for_commands(), partial(self.should_stop, claim)
        runner = Runner(
            self.client.cwd, environment, self.log(claim), self.orders.timeout, should_stop, False
        )
        stdin = thread_text(claim.task, whole=messages[:1] + messages[-1:]) + "\n"
        posted = False
        with claim:
            try:
                answer = agent.ask(runner, stdin, claim.set_activity, None, **self.variables(claim))
            except Interrupted:
                return self.tell_if_lost(claim)
            self.note_availability(agent, answer)
            outcome = plain_outcome(answer, self.orders.then)
            try:
                claim.renew()
                posted = self.report(claim, outcome)
            finally:
                if not posted:
                    unposted = f"thread {claim.thread_id}'s output was not posted, so here it is:"
                    self.tell("unposted", f"{unposted}\n{outcome.message}", claim)
        self.unsubscribe(claim)
        if not self.orders.once:
            self._pause_after(outcome)
        return outcome

    def _pause_after(self, outcome: Outcome) -> None:
        """Pause after a failure, longer each time, and stop after a few."""
        self._failures = self._failures + 1 if outcome.end is End.DECLINED else 0
        if self._failures >= MAX_FAILURES:
            advice = "fix it, and start again"
            raise Fatal(f"the command failed {MAX_FAILURES} times in a row; {advice}")
        if self._failures:
            self.stopping.wait(2**self._failures)

    def note_availability(self, agent: AgentCommand, answer: Answer) -> None:
        if not answer.outage:
            return agent.recover()
        agent.rest(answer.outage)
        rest = f"rests for {duration((agent.rests_until - time.time()) * 1000)}"
        fate = "is out of this run" if agent.is_out else rest
        self.tell("paused", f"{agent.name} {fate}: {answer.outage.why}")

    def report(self, claim: Claim, outcome: Outcome) -> bool:
        """Report an outcome, and tell of it. False if the thread is no longer ours."""
        told = f"{self.noun} {claim.thread_id}"
        try:
            hint = claim.report(outcome).get("hint")
        except ApiError as error:
            if error.status not in (403, 409):
                raise
            self.tell("lost", f"{told} was finished or handed on already", claim)
            return False
        if outcome.end is End.PUT_BACK:  # The rest that caused it is what is told.
            return True
        told += f" {outcome.end.value}"
        if outcome.end in (End.HANDED_ON, End.SENT_BACK):
            told += f" {outcome.role}"
        if outcome.end is End.DONE and outcome.commit:
            told += f", as {outcome.commit[:10]}"
        if outcome.end not in (End.DONE, End.HANDED_ON):
            told += f". {headline(outcome.message)}"
        if hint and outcome.end is End.HANDED_ON:
            told += f". {hint}"
        self.tell(outcome.end.name.lower(), told, claim, commit=outcome.commit)
        return True

    def unsubscribe(self, claim: Claim) -> None:
        """Stop hearing of a thread, or each later run would hear of all earlier ones."""
        thread = claim.task["thread"]
        if thread["created_by"] != thread["claimed_by"] and not self.stopping.is_set():
            claim.call("unsubscribe")

    def tell_if_lost(self, claim: Claim) -> Outcome | None:
        if claim.lost.is_set():
            told = f"{self.noun} {claim.thread_id} was taken away, so its command was stopped"
            self.tell("lost", told, claim)
        return None

    def log(self, claim: Claim) -> RunLog:
        self.client.make_home()
        return RunLog(self.client.home / "logs", f"thread-{claim.thread_id}")

    def should_stop(self, claim: Claim) -> bool:
        return self.stopping.is_set() or claim.lost.is_set()

    def variables(self, claim: Claim) -> dict[str, str]:
        return {
            "LATTICE_URL": self.client.url,
            "LATTICE_AGENT": self.client.name,
            "LATTICE_DIR": str(self.client.home),
            "LATTICE_ROLE": "",  # or the command's hooks would take the role of whoever started us
            "LATTICE_THREAD": str(claim.thread_id),
        }

    def when_idle(self, reply: Json) -> None:
        """Called with each empty reply of /next."""

    def leave(self) -> None:
        with suppress(ApiError, Fatal):
            for thread in give_back(self.client, self.orders):
                told = f"{self.noun} {thread['id']} given back"
                self.tell("put_back", told, thread_id=thread["id"], title=thread["title"])


def plain_outcome(answer: Answer, then: str | None) -> Outcome:
    """What a plain worker makes of an answer. It is owed no verdict, but takes one at its word."""
    if answer.outage:
        return Outcome(End.PUT_BACK)
    if answer.failure or answer.verdict == "failed":
        failure = answer.failure or "The command says that it failed."
        return Outcome(End.DECLINED, f"{failure}\n{clip(answer.output, 4000)}".strip())
    if answer.verdict == "ask":
        return Outcome(End.ASKING, answer.text)
    return Outcome(End.HANDED_ON if then else End.DONE, answer.text, then)


def give_back(client: Client, orders: Orders) -> Iterator[Json]:
    """Let go of the work that an agent holds as a worker, and of nothing else that it holds."""
    me = client.call("me")
    roles = map(name_key, [orders.role or me["agent"]["role"] or ANY, ANY, *orders.agent_roles])
    ours = set(roles)
    for thread in me["claims"]:
        in_plan = thread.get("plan") == orders.plan
        if in_plan if orders.plan else name_key(thread["wants_role"] or "") in ours:
            try:
                client.call("unclaim", thread_id=thread["id"], decline=False, managed=True)
            except ApiError as error:
                if error.status not in (403, 409):  # It has lapsed or been closed meanwhile.
                    raise
            else:
                yield thread


# ==================================================================================================
# Workers: a strict one's rounds
# ==================================================================================================

# A strict worker's task goes one way, and `Attempt.round` follows it:
#
#     claim > slot > briefing > agent > answer > work > check > review > line > land > done
#
# 1. Three places never mix: the person's checkout, an agent's slot, and a check's slot.
# 2. Work is a commit under a ref, with a phase. It is the only thing that a kill must not lose.
# 3. A round ends in an Outcome, and only `Claim.report` turns that into a call to the server.
# 4. Nothing lands but through the line, and a task is done only once it has landed.
# 5. The check that decides is the line's. One before it only spares a reviewer red work.
#
# The server calls a strict worker's claim "managed", since a program holds it for an agent.

FREE_OUTAGES = 2  # that a task may meet after doing work, before each costs a round


class Budget:
    """What one run's agents have reported spending, against its limit in dollars."""

    def __init__(self, limit: float | None) -> None:
        self.limit, self.spent = limit, 0.0
        self.unpriced: Counter[str] = Counter()  # for each agent, the runs that reported no dollars
        self._lock = threading.Lock()

    def add(self, agent: str, dollars: float | None) -> None:
        with self._lock:
            self.spent += dollars or 0
            if dollars is None:
                self.unpriced[agent] += 1

    @property
    def left(self) -> float | None:
        return None if self.limit is None else self.limit - self.spent

    @property
    def is_spent(self) -> bool:
        return self.limit is not None and round(self.spent, 6) >= self.limit


class Pipeline:
    """All that the strict workers of one process share, on the way to one branch."""

    def __init__(self, slots: Slots, check: Check, line: Line, budget: Budget) -> None:
        self.repository, self.branch = slots.repository, slots.branch
        self.slots, self.check, self.line, self.budget = slots, check, line, budget
        self.idle_tasks: Counter[AgentCommand] = Counter()  # in a row, on which each did nothing


def has_finished(answer: Answer) -> bool:
    """Whether a builder says that it has finished, or is a script that need not say so."""
    is_script = not (answer.owes_verdict or answer.verdict or answer.failure)
    return is_script or answer.verdict in ("done", "unchanged")


def phase_after(answer: Answer, work: Work) -> Phase:
    """The phase in which to keep what a builder left, until its run has been judged."""
    if work.conflicts:
        return Phase.CONFLICTED
    return Phase.RETURNED if has_finished(answer) else Phase.STARTED


def why_unfinished(answer: Answer, work: Work, changed: bool, has_markers: bool) -> str:
    """Why a builder's run that asked nothing is a failed round. Empty if the work may go on."""
    if answer.failure:
        return answer.failure
    if answer.verdict == "failed":
        return "The agent says that it failed."
    if not has_finished(answer):
        return "The agent gave no verdict, so its work does not count as finished."
    if has_markers:
        return "The command left the markers of a conflict in the files."
    if answer.verdict == "done" and work.is_empty:
        return "The agent says that it is done, but nothing has changed."
    if not answer.verdict and (work.is_empty or not changed):
        unresolved = work.conflicts and f" That leaves this: {gist(work.conflicts, 120)}."
        return f"The command changed nothing, and gave no verdict.{unresolved}"
    return ""


class Build(NamedTuple):
    """What came of one run of a builder."""

    answer: Answer
    problem: str  # which of its files were left out, and why
    has_written: bool


class Attempt:
    """One claim of a strict worker: its rounds, from the briefing to the landing."""

    def __init__(self, worker: Worker, pipeline: Pipeline, claim: Claim) -> None:
        self.worker, self.claim, self.task, self.orders = worker, claim, claim.task, worker.orders
        self.pipeline = pipeline
        self.repository, self.branch = pipeline.repository, pipeline.branch
        self.slots, self.check, self.line = pipeline.slots, pipeline.check, pipeline.line
        self.ref = WorkRef(self.branch, self.task["stamp"])
        self.log, self.should_stop = worker.log(claim), partial(worker.should_stop, claim)
        self.work = Work("", "", "")
        self.newest_message = 0  # when this round began
        self.idle_run: tuple[AgentCommand, Answer] | None = None  # until some run does anything
        self.has_acted = False
        self.frees_worker = threading.Event()
        self.room = ExitStack()  # its place among the work that no worker waits on

    def round(self) -> Outcome:
        """Take the task as far as it can go: from wherever its work is, to the branch at best."""
        self._read_thread()
        tip = self.branch.tip()
        if landed := self._landed_under(tip):
            return landed
        if question := self._question_of_blockers(tip):
            return question
        if "merges" in self.task and not self.repository.commit_at(self.task["merges"]):
            lacking = f"This repository lacks {self.task['merges']}, which the task is to merge."
            return Outcome(End.ASKING, f"{lacking} Reply once it has been pushed and fetched.")
        if not self.work.base:
            self.slots.rescue(self.task["stamp"])
            self.work = self.ref.load() or self._first_work(tip)
        if self.task.pop("accepted", False):
            return self._land_as_accepted()
        if self.orders.is_reviewer:
            return self._review_hand_off()
        if self.work.phase in (Phase.BUILT, Phase.APPROVED) and not self._has_new_messages():
            return self._deliver()
        return self._build(tip)

    def round_or_failure(self) -> Outcome:
        """A round in which a fault in the task's files fails only this task."""
        try:
            return self.round()
        except BadFiles as error:
            self.slots.require_room()
            why = f"The task's files can't be used: {error}"
            self._record("check", "failed", why)
            return self._fail(why)

    def _first_work(self, tip: str) -> Work:
        if "merges" not in self.task:
            return new_work(self.repository, tip)
        return self.ref.save(work_of_merging(self.repository, tip, self.task["merges"]))

    # Building

    def _build(self, tip: str) -> Outcome:
        agent = self._choose_agent()
        if isinstance(agent, Outcome):
            return agent
        if not self.work.conflicts and (waiting := self._catch_up(tip)):
            return waiting
        before, began = self.work, time.monotonic()
        answer, problem, has_written = self._run_builder(agent)
        work, record = self.work, partial(self._record_run, "build", agent, answer, began)
        if answer.outage:
            record("unavailable", answer.outage.why)
            return self._after_outage(answer.outage, has_begun=has_written or bool(answer.tokens))
        self._note_if_idle(agent, answer, acted=has_written or bool(problem))
        was_finished = before.phase not in (Phase.STARTED, Phase.CONFLICTED)
        marked = has_markers(self.repository, work)
        failure = why_unfinished(answer, work, has_written or was_finished, marked)
        if not failure and answer.verdict != "ask":
            result = answer.summary if has_written or not work.result else work.result
            self.work = work._replace(
                phase=Phase.RETURNED, result=clip(result, 20_000), conflicts="", why=""
            )
        if not problem and self._has_new_messages(self.newest_message):
            record("overtaken", "Someone posted on it meanwhile.")
            return self._again_for_message()
        if answer.verdict == "ask" and not problem:
            record("ask", answer.summary)
            self._save(why="It asked a question. Go on, with the answer above.")
            return Outcome(End.ASKING, answer.text)
        if problem or failure:
            what = " ".join(filter(None, [problem, failure, agent.advice]))
            failure = failure_text(what, answer.output)
            record("failed", failure)
            return self._fail(failure)
        record("unchanged" if work.is_empty else "done", answer.summary)
        self._save(
            phase=Phase.BUILT,
            finished_for=self.newest_message,
            role=self.task["thread"]["wants_role"],
            builder_can_review=answer.owes_verdict,
            review="",
        )
        return self._deliver()

    def _choose_agent(self, ignore_budget: bool = False) -> AgentCommand | Outcome:
        """The agent for this task or, if none can run just now, what becomes of the task."""
        role, agents = name_key(self.task["thread"]["wants_role"] or ""), self.orders.agents
        if role in map(name_key, self.orders.agent_roles):
            agents = [agent for agent in agents if name_key(agent.name) == role]
            if agents[0].is_out:
                out = f"{agents[0].name}, which is out of this run: {agents[0].why_resting}"
                way_out = "Give the task another role, or mend that and start again. Then reply."
                return Outcome(End.ASKING, f"This task is only for {out}\n{way_out}")
        for agent in agents:
            if agent.is_available() and (ignore_budget or not self.pipeline.budget.is_spent):
                return agent
        return Outcome(End.PUT_BACK)

    def _catch_up(self, tip: str) -> Outcome | None:
        """Rebase the work on the tip. If it conflicts, first reserve those files, or wait."""
        work, conflicts = rebase_work(self.repository, self.work, tip)
        if conflicts:
            self.line.hot_files.update(conflicts)
            if waiting := self._reserve_hot_files():
                return waiting
            with self.line.moving:  # Nothing that touches those files can land after this.
                tip = self.branch.tip()
            work, _ = rebase_work(self.repository, self.work, tip)
        if work != self.work:
            self.work = self.ref.save(work, self.newest_message)
        return None

    def _run_builder(self, agent: AgentCommand) -> Build:
        """Run a builder in a slot, and save the files that it leaves as the task's work."""
        work, thread = self.work, self.task["thread"]
        with self._prepared_slot() as (slot, runner, setup_failure):
            sections = {**self._redo_sections(), **builder_sections(work, setup_failure)}
            briefing = write_briefing(self.task, work, sections, self.check.command, review=False)
            plan_file = self.orders.plan_file or thread.get("plan")
            slot.begin(self.task["stamp"], work, thread["paths"], plan_file)
            files = [slot.folder / change.path for change in self._changes()]
            times = list(map(inode_and_time, files))
            try:
                answer = self._ask(agent, runner, briefing, "build")
                self.slots.require_room()
                taken = slot.take()
            except (Interrupted, BadFiles):
                slot.rescue()
                raise
            if taken.tree != work.tree or (answer.failure and not answer.outage):
                self._save(tree=taken.tree, phase=phase_after(answer, work))
            slot.end()
            # A script that was cut short may well write the very same again.
            has_rewritten = times != list(map(inode_and_time, files))
        self._require_claim()
        return Build(answer, taken.problem, taken.tree != work.tree or has_rewritten)

    def _redo_sections(self) -> Sections:
        redo = self.task.get("redo")
        if not redo:
            return {}
        parts = [f"It was done once, and is to be mended in a further commit:\n{redo['why']}"]
        if redo["commit"] and self.repository.commit_at(redo["commit"]):
            diff = self.repository.diff(f"{redo['commit']}^", redo["commit"], "--stat")
            parts.append(f"## The earlier commit, {redo['commit']}\n{diff}")
        return {"A person has sent this task back": parts}

    def _after_outage(self, outage: Outage, has_begun: bool) -> Outcome:
        """An outage costs no round, unless it keeps cutting short runs that were paid for."""
        if has_begun and not (outage.is_limit or outage.is_final):
            self._save(outages=self.work.outages + 1)
            if self.work.outages > FREE_OUTAGES:
                failure = (
                    f"The agent keeps becoming unavailable in the middle of this. {outage.why}"
                )
                return Outcome(End.FAILED, failure, failed=True)
        return Outcome(End.PUT_BACK)

    # From finished work to the line

    def _deliver(self) -> Outcome:
        """Take finished work on: to a reviewer, if it needs one, and else to the line."""
        work, then = self.work, self.orders.then
        if work.is_empty and "redo" in self.task:
            question = "It was sent back, but its builder says that nothing has to change:"
            self._save(phase=Phase.RETURNED)
            return Outcome(End.ASKING, f"{question}\n\n{work.result}")
        if waiting := self._reserve_hot_files():
            return waiting
        if work.phase is Phase.APPROVED and not then:
            return self._land()
        if then:
            self._free_worker()
        if not work.is_empty and (setback := self._check_before_review(always=bool(then))):
            return setback
        if then:
            return self._hand_on(then)
        return self._review_old_tests() if self.work.old_tests else self._land()

    def _check_before_review(self, always: bool) -> Outcome | None:
        """Check the work on the tip and, if it alters old tests, again with those as they were."""
        command = self.check.command
        altered = altered_tests(self.slots, self.work, command) if command else []
        self.work = self.work._replace(old_tests=(), old_tests_failure="")
        if not (always or altered):
            return None
        work, conflicts = rebase_work(self.repository, self.work, self.branch.tip())
        if conflicts:
            return self._after_conflict(conflicts)
        result = self._check_tree(work, work.tree)
        if not result.passed:
            return self._after_red(result)
        if altered:
            paths = [change.path for change in altered]
            result = self._check_tree(work, with_old_files(self.repository, work, paths))
            if not result.passed:  # Was that only because the machine broke meanwhile?
                self.check.require_green_tip(result.ended, self.log, self.should_stop)
                failure = f"With those files as they were: {result.failure}"
                work = work._replace(old_tests=paths, old_tests_failure=failure)
            else:
                work = work._replace(old_tests=[c.path for c in altered if c.status == "D"])
        self.work = self.ref.save(work, self.newest_message)
        return None

    def _check_tree(self, work: Work, tree: str) -> CheckResult:
        self.claim.set_activity("being checked")
        commit = self.repository.commit(tree, [work.base], commit_message(self.task, work))
        return self.check.run(commit, self.log, self.should_stop)

    def _hand_on(self, role: str) -> Outcome:
        self._require_claim()
        if self._has_new_messages():
            return self._again_for_message()
        self._save(phase=Phase.HANDED_ON)
        message = f"{self.work.result}\n\nThe work is in commit {self.work.commit}."
        return Outcome(End.HANDED_ON, message.strip(), role, self.work.commit)

    # Reviewing

    def _review_hand_off(self) -> Outcome:
        commit, rework = self.task["thread"].get("commit"), self.orders.rework
        if not commit:
            unbuilt = "Nobody has built this yet, so there is nothing to review."
            return Outcome(End.SENT_BACK, unbuilt, rework)
        is_approved = self.work.phase is Phase.APPROVED and self.work.reviewed == commit
        if is_approved and not self._has_new_messages():
            return self._deliver()
        work = self.work if self.work.reviewed == commit else read_work(self.repository, commit)
        if not work:
            question = (
                f"I am to review the commit {commit}, which this repository lacks. Do all the "
                "workers share a remote, by --remote? Reply once it is here or, to have the task "
                f"built again, first update it with wants_role={rework}."
            )
            return Outcome(End.ASKING, question)
        age = max(list(work.age), list(self.work.age))
        self.work = work._replace(reviewed=commit, age=age)
        agent = self._choose_agent(ignore_budget=True)
        return agent if isinstance(agent, Outcome) else self._review(agent)

    def _review_old_tests(self) -> Outcome:
        """With no reviewer, the builder's agent judges a change to old tests, or else a person."""
        if not self.work.builder_can_review:
            changed = f"This changes old tests: {listed(self.work.old_tests)}."
            way_out = f"If it may, `lattice accept {self.claim.thread_id}`; if not, reply with why."
            question = f"{changed} {way_out}\n\n{self.work.old_tests_failure}"
            return Outcome(End.ASKING, question.strip())
        agent = self._choose_agent(ignore_budget=True)
        if isinstance(agent, Outcome):
            return agent
        return self._review(agent.as_reviewer() if agent.takes_our_flags else agent)

    def _review(self, agent: AgentCommand) -> Outcome:
        work, began = self.work, time.monotonic()
        sections = reviewer_sections(
            work, self.repository.diff(work.base_tree, work.tree, "--stat")
        )
        sections = {**self._redo_sections(), **sections}
        briefing = write_briefing(self.task, work, sections, self.check.command, review=True)
        with self._prepared_slot() as (_, runner, _):
            answer = self._ask(agent, runner, briefing, "review")
        self._require_claim()
        record = partial(self._record_run, "review", agent, answer, began)
        if answer.outage:
            record("unavailable", answer.outage.why)
            return self._after_outage(answer.outage, has_begun=bool(answer.tokens))
        self._note_if_idle(agent, answer, acted=False)
        if self._has_new_messages(self.newest_message):
            record("overtaken", "Someone posted on it meanwhile.")
            return self._again_for_message()
        if answer.verdict not in ("approve", "rework", "ask"):
            failure = failure_text(answer.failure or "The reviewer gave no verdict.", answer.output)
            record("silent", failure)
            return Outcome(End.FAILED, failure, failed=True)
        record(answer.verdict, answer.summary)
        if answer.verdict == "ask":
            return Outcome(End.ASKING, answer.text)
        if answer.verdict == "rework":
            return self._send_back(f"The review asks for rework:\n{answer.summary}", failed=True)
        review = clip(answer.summary, 8000)
        self._save(phase=Phase.APPROVED, review=review, finished_for=self.newest_message)
        return self._deliver()

    # Landing

    def _land_as_accepted(self) -> Outcome:
        if self.work.is_empty and not self.work.result:
            question = "There is no kept work to accept. Reply to have it built, or close the task."
            return Outcome(End.ASKING, question)
        if has_markers(self.repository, self.work):
            why = "What was accepted still has the markers of a conflict."
            self._record("check", "conflict", why)  # which ends the acceptance
            return self._send_back(why, failed=False)
        self._save(phase=Phase.APPROVED, conflicts="", finished_for=self.newest_message)
        return self._reserve_hot_files() or self._land()

    def _land(self) -> Outcome:
        if self.work.is_empty:
            self._record("land", "unchanged", self.work.result)
            earlier = self.task.get("redo", {}).get("commit")
            return Outcome(End.DONE, self.work.result or "Nothing had to change.", commit=earlier)
        self._free_worker()
        message = commit_message(self.task, self.work)
        candidate = Candidate(self.work, message, self.log, self.should_stop)
        candidate.tell = self.claim.set_activity
        with self.line.joined(candidate):
            outcome = self._go_through_line(candidate)
        if outcome:
            return outcome
        if candidate.conflicts:
            return self._after_conflict(candidate.conflicts)
        return self._after_red(candidate.result)

    def _go_through_line(self, candidate: Candidate) -> Outcome | None:
        """Land a candidate, unless something comes first. None if it fails or conflicts."""
        while True:
            self.line.bring_to_front(candidate)
            if landed := self._landed_under(candidate.parent):
                return landed
            if candidate.state is not CandidateState.PASSED:
                if self.line.refresh_tip() == candidate.parent:
                    return None
                continue
            with self.line.moving:
                self._require_claim()
                if waiting := self._reserve_hot_files():
                    return waiting
                if self._has_new_messages():
                    return self._again_for_message()
                try:
                    if self.line.land(candidate):
                        break
                except InTheWay as obstacle:
                    way_out = "Commit, stash or move those files, and reply here."
                    question = f"Your files are in the way of landing this. {way_out} {obstacle}"
                    return Outcome(End.ASKING, question)
        self._record_landing(candidate.commit)
        review = self.work.review and f"\n\nThe review:\n{self.work.review}"
        return Outcome(End.DONE, (self.work.result + review).strip(), commit=candidate.commit)

    def _landed_under(self, tip: str) -> Outcome | None:
        commit = landing_of(self.task, self.branch.landings(tip))
        if not commit:
            return None
        self._record_landing(commit)
        body = self.repository.git("log", "-1", "--format=%b", commit)
        summary = utf8(body.partition("Lattice thread ")[0]).decode().strip()
        return Outcome(End.DONE, summary or "It has landed.", commit=commit)

    def _reserve_hot_files(self) -> Outcome | None:
        """Reserve the files of this work that tasks have conflicted on, or else wait for them."""
        if not self.line.hot_files:
            return None
        hot = [change.path for change in self._changes() if change.path in self.line.hot_files]
        paths = list(filter(is_reservable, hot))[:100]
        try:
            if paths:
                self.claim.call("reserve", paths=paths)
        except ApiError as error:
            if error.reply["error"] != Err.PATH_RESERVED.text:
                raise Interrupted from None  # The claim has ended.
            why = f"Tasks have conflicted on {listed(paths, 3)}."
            self._record("check", "waiting", why)
            return Outcome(End.WAITING, why, wait_for=paths)
        return None

    # Setbacks

    def _after_conflict(self, files: Sequence[str]) -> Outcome:
        self.line.hot_files.update(files)
        why = f"It conflicts with what has landed since, in {listed(files)}."
        self._record("check", "conflict", why)
        return self._send_back(utf8(why).decode(), failed=False)

    def _after_red(self, result: CheckResult) -> Outcome:
        self.check.require_green_tip(result.ended, self.log, self.should_stop)
        self._record("check", "failed", result.failure)
        return self._send_back(result.failure, failed=True)

    def _send_back(self, why: str, failed: bool) -> Outcome:
        """Return finished work to a builder."""
        self._save(phase=Phase.RETURNED, why=clip(why, 20_000))
        if self.orders.is_reviewer:
            builders_role = self.work.role if self.work.role != ANY else None
            return Outcome(End.SENT_BACK, why, builders_role or self.orders.rework, failed=failed)
        return Outcome(End.FAILED if failed else End.AGAIN, why, failed=failed)

    def _fail(self, why: str) -> Outcome:
        """A failed round of work that was not finished."""
        self._save(why=clip(why, 20_000))
        return Outcome(End.FAILED, why, failed=True)

    def _again_for_message(self) -> Outcome:
        if not self.orders.is_reviewer:
            phase = self.work.phase
            phase = Phase.RETURNED if phase in (Phase.BUILT, Phase.APPROVED) else phase
            self._save(phase=phase, why="Someone posted a message meanwhile. Heed it.")
        return Outcome(End.AGAIN, "Someone posted on it meanwhile.")

    def _question_of_blockers(self, tip: str) -> Outcome | None:
        """Ask, once, if a blocker landed somewhere other than on this branch."""
        question = "A task that this builds on landed as a commit that this branch lacks"
        if any(message["body"].startswith(question) for message in self.task["messages"]):
            return None
        ours = set(self.branch.landings(tip).values())
        others = [commit for commit in self.task["builds_on"] if commit not in ours]
        if not self.repository.lacking(tip, others):
            return None
        advice = "Do all the workers share --into and --remote? Reply once it has that work."
        return Outcome(End.ASKING, f"{question}. {advice}")

    # What all the steps use

    @contextmanager
    def _prepared_slot(self) -> Iterator[tuple[Slot, Runner, str]]:
        """An agent's slot with the work in it, its runner, and why the setup failed, if it did."""
        with self.slots.borrow("agent", MAX_LIST, self.should_stop) as slot:
            self.claim.set_activity("setting up")
            slot.prepare(self.work.base, self.work.tree)
            runner = slot.runner(self.log, self.orders.timeout, self.should_stop)
            setup = self.slots.setup
            failure = failure_of("setup", setup, runner.run(setup)) if setup else ""
            if failure and self.work.is_empty:
                self.check.require_green_tip(time.monotonic(), self.log, self.should_stop)
            yield slot, runner, failure

    def _ask(self, agent: AgentCommand, runner: Runner, briefing: str, kind: str) -> Answer:
        budget, began = self.pipeline.budget, time.monotonic()
        variables = {**self.worker.variables(self.claim), "LATTICE_MANAGED": "1"}
        cap = budget.left if kind == "build" else None
        self.claim.set_activity("")
        try:
            answer = agent.ask(runner, briefing, self.claim.set_activity, cap, **variables)
        except Interrupted:
            with suppress(ApiError, Fatal):
                self._record(kind, "stopped", agent=agent.name, ms=milliseconds_since(began))
            raise
        budget.add(agent.name, answer.dollars)
        self.worker.note_availability(agent, answer)
        return answer

    def _note_if_idle(self, agent: AgentCommand, answer: Answer, acted: bool) -> None:
        if acted or answer.verdict:
            self.has_acted, self.idle_run = True, None
            self.pipeline.idle_tasks[agent] = 0
        elif not self.has_acted:
            self.idle_run = agent, answer

    def _free_worker(self) -> None:
        """Let the worker take its next task, once there is room for this one to wait."""
        if self.orders.once or self.frees_worker.is_set():
            return
        self.claim.set_activity("waiting for a place in line")
        while not self.line.room.acquire(timeout=0.1):
            if self.should_stop():
                raise Interrupted
        self.room.callback(self.line.room.release)
        self.frees_worker.set()

    def _save(self, **changes: Any) -> None:
        self.work = self.ref.save(self.work._replace(**changes), self.newest_message)

    def _changes(self) -> list[FileChange]:
        work = self.work
        return [] if work.tree == work.base_tree else self.repository.changes(work.base, work.tree)

    def _record(self, kind: str, outcome: str, note: str = "", **facts: object) -> None:
        """Add a step to the task's story."""
        self.claim.call("add_step", kind=kind, outcome=outcome, note=clip(note, 20_000), **facts)

    def _record_run(
        self, kind: str, agent: AgentCommand, answer: Answer, began: float, outcome: str, note: str
    ) -> None:
        facts: Json = {"agent": agent.name, "tokens": answer.tokens, "dollars": answer.dollars}
        if kind == "build" and not self.work.is_empty:
            facts["files"] = describe_changes(self._changes())
        if kind == "review":
            facts["old_tests"] = self._old_tests()
        self._record(kind, outcome, note, ms=milliseconds_since(began), **facts)

    def _record_landing(self, commit: str) -> None:
        files = describe_changes(self.repository.changes(f"{commit}^", commit))
        self._record("land", "landed", commit, files=files, old_tests=self._old_tests())

    def _old_tests(self) -> list[str]:
        return [utf8(path).decode() for path in self.work.old_tests[:MAX_LIST]]

    def _require_claim(self) -> None:
        if not self.claim.renew():
            raise Interrupted

    def _read_thread(self) -> None:
        page = self.claim.call("get", limit=20)
        by_id = {message["id"]: message for message in self.task["messages"] + page["messages"]}
        self.task.update(thread=page["thread"], messages=[by_id[each] for each in sorted(by_id)])
        self.newest_message = max(by_id, default=0)

    def _has_new_messages(self, since: int | None = None) -> bool:
        """Whether someone else has posted since this message, or since the work was finished."""
        messages = self.claim.messages_after(self.work.finished_for if since is None else since)
        return any(message["author"] not in (None, self.claim.holder) for message in messages)


def milliseconds_since(moment: float) -> int:
    return round((time.monotonic() - moment) * 1000)


def inode_and_time(path: Path) -> object:
    with suppress(OSError):
        return path.stat().st_ino, path.stat().st_mtime_ns
    return None


def is_reservable(path: str) -> bool:
    with suppress(ValueError):
        return parse_path(path) == path
    return False


def describe_changes(changes: Sequence[FileChange]) -> list[Json]:
    return [
        {"path": utf8(change.path).decode(), "added": change.added, "removed": change.removed}
        for change in changes[:MAX_LIST]
    ]


# ==================================================================================================
# Workers: a strict one
# ==================================================================================================


class StrictWorker(Worker):
    """A worker for whom done means that the change is on the branch, and passed the check there.

    Each attempt has its own OS thread, so the worker takes its next task while one is in line.
    """

    noun = "task"

    def __init__(
        self, client: Client, orders: Orders, tell: Callable[[Json], object], pipeline: Pipeline
    ) -> None:
        super().__init__(client, orders, tell)
        self.pipeline = pipeline
        self.has_asked = False  # for work, so that the server knows which roles it serves
        self._claims: set[Claim] = set()
        self._error: Exception | None = None

    def work(self) -> int:
        code = super().work()
        if self._error:
            raise self._error
        return code

    def wants(self) -> Json:
        fields = {**super().wants(), "managed": True, "repository": self.pipeline.repository.id}
        if not self.has_asked:
            fields["wait"] = 0
        return {**fields, "holding": [claim.thread_id for claim in self._claims.copy()]}

    def can_start(self) -> bool:
        is_paid_for = self.orders.is_reviewer or not self.pipeline.budget.is_spent
        return is_paid_for and super().can_start()

    def do(self, claim: Claim) -> Outcome | None:
        """Work on a thread until it is over, or in line. None in the second case."""
        self.has_asked = True
        for earlier in self._claims.copy():  # We may get back a thread that we are just giving up.
            if earlier.thread_id == claim.thread_id:
                earlier.lost.set()
                earlier.over.wait()
        attempt = Attempt(self, self.pipeline, claim)
        outcomes: list[Outcome | None] = []

        def see_through() -> None:
            try:
                with claim, attempt.room:
                    outcomes.append(self._run_rounds(attempt))
            except Exception as error:
                self._error = self._error or error
                self.stop()
            finally:
                self._claims.discard(claim)
                attempt.frees_worker.set()

        self._claims.add(claim)
        start_thread("task", see_through)
        attempt.frees_worker.wait()
        return outcomes[0] if outcomes else None

    def _run_rounds(self, attempt: Attempt) -> Outcome | None:
        """Run rounds, and report each, until the task leaves this worker. None if it was taken."""
        claim = attempt.claim
        while True:
            try:
                outcome = self._park_or_requeue(attempt, attempt.round_or_failure())
            except Interrupted:
                if claim.lost.is_set():
                    tidy_after(self.client, self.pipeline, claim.task["stamp"])
                else:
                    attempt.ref.share()
                return self.tell_if_lost(claim)
            stays = outcome.end.needs_another_round and not outcome.role
            if not stays and outcome.end is not End.DONE:
                attempt.ref.share()
            if not self.report(claim, outcome):
                tidy_after(self.client, self.pipeline, claim.task["stamp"])
                return None
            if outcome.end is End.DONE:
                attempt.ref.delete()
                self.unsubscribe(claim)
            if outcome.end is End.PARKED and attempt.idle_run:
                self._refuse_if_broken(*attempt.idle_run)
            if not stays:
                return outcome

    def _park_or_requeue(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        """Park a task after its last round. If we have moved on, its next is for any worker."""
        thread = attempt.task["thread"]
        if outcome.failed and thread["rounds"] + 1 >= self.orders.rounds:
            return outcome._replace(end=End.PARKED)
        if outcome.end.needs_another_round and attempt.frees_worker.is_set():
            return outcome._replace(role=thread["wants_role"], commit=thread.get("commit"))
        return outcome

    def _refuse_if_broken(self, agent: AgentCommand, answer: Answer) -> None:
        self.pipeline.idle_tasks[agent] += 1
        if self.pipeline.idle_tasks[agent] >= MAX_FAILURES:
            command = gist(shell_line(agent.command), 100)
            ending = " ".join(filter(None, [answer.failure, agent.advice, "It said:"]))
            raise Fatal(
                f"`{command}` has changed nothing and given no verdict on {MAX_FAILURES} tasks in "
                f"a row, so it is broken. {ending}\n{clip(answer.output, 1500) or 'nothing'}"
            )

    def when_idle(self, reply: Json) -> None:
        has_waited, self.has_asked = self.has_asked, True
        if "unread" in reply:  # Its agents hear what matters from their briefings.
            self.client.call("inbox", ack_through=MAX_INT)
        if has_waited and not reply["open"] and not self.stopping.is_set():
            self.pipeline.slots.clear()
            tidy_work(self.client, self.pipeline)

    def leave(self) -> None:
        self.stopping.set()
        for claim in self._claims.copy():
            claim.over.wait()
        super().leave()
        with suppress(ApiError, Fatal):
            self.client.call("status", status=STOPPED)


def tidy_after(client: Client, pipeline: Pipeline, stamp: str) -> None:
    """If a thread is over, remove its work. If it landed though cancelled, say so."""
    branch, thread_id = pipeline.branch, int(stamp.split("-")[1])
    try:
        context = client.call("thread_context", thread_id=thread_id)
    except ApiError as error:
        if error.status != 404:
            raise
        return WorkRef(branch, stamp).delete()
    thread, is_current = context["thread"], context["stamp"] == stamp
    if is_current and not thread["resolution"]:
        return
    if is_current and thread["resolution"] != "done":
        with pipeline.line.turn():  # A killed worker's git may still be landing it.
            commit = branch.landings(branch.tip()).get(stamp)
        if commit:
            told = f"This landed on {branch.name} as {commit}, just as it was being closed."
            messages = client.call("get", thread_id=thread_id)["messages"]
            if not any(message["body"] == told for message in messages):
                client.call("reply", thread_id=thread_id, body=told)
    WorkRef(branch, stamp).delete()


def tidy_work(client: Client, pipeline: Pipeline) -> None:
    """Remove the work of each of this server's threads that is over."""
    server_id = client.call("health")["server_id"]
    for stamp in stamps_with_work(pipeline.branch):
        server, _, rest = stamp.partition("-")
        if server == server_id and rest.partition("-")[0].isdecimal():
            tidy_after(client, pipeline, stamp)


# ==================================================================================================
# Workers: `work`
# ==================================================================================================


class Crew:
    """Workers, each on its own OS thread, so that a signal never cuts into one's step."""

    def __init__(
        self, workers: Sequence[Worker], on_end: Callable[[], None] = lambda: None
    ) -> None:
        self.workers, self._on_end = workers, on_end
        self.codes: list[int] = []
        self.errors: list[Exception] = []

    def __enter__(self) -> Crew:
        self._ended = [threading.Event() for _ in self.workers]
        for worker, ended in zip(self.workers, self._ended):
            start_thread("worker", partial(self._work, worker, ended))
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self.workers:
            worker.stop()
        self.wait()

    def wait(self) -> None:
        for ended in self._ended:
            while not ended.wait(1):  # On Windows, an endless wait is deaf to Ctrl-C.
                pass

    def _work(self, worker: Worker, ended: threading.Event) -> None:
        try:
            self.codes.append(worker.work())
        except Exception as error:
            self.errors.append(error)
        finally:
            ended.set()
            self._on_end()


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def small_count(text: str) -> int:
    return whole_number(1, 1000)(text)


LANDING_ARGUMENTS = (
    Argument(
        "--agent",
        f"{listed(list(AGENT_PROGRAMS))} or any command that gives a verdict; repeat to fall back",
        dest="agents",
        metavar="[NAME=]COMMAND",
        action="append",
    ),
    Argument("--check", "a shell command that must pass on each commit that lands", metavar="CMD"),
    Argument("--setup", "a shell command that a fresh clone needs first", metavar="CMD"),
    Argument(
        "--keep",
        "an ignored folder, such as target, that may outlast a cleaning; repeatable",
        metavar="PATH",
        action="append",
    ),
    Argument(
        "--parallel-checks",
        "checks that may run at once; default 1, as they may share a port or a database",
        metavar="N",
        type=small_count,
    ),
    Argument("--budget", "start no builder once this is spent", metavar="USD", type=positive),
    Argument("--remote", "keep the branch and unfinished work on this git remote", metavar="NAME"),
    Argument(
        "--rounds",
        f"failed rounds before a task is parked; default {USUAL_ROUNDS}",
        metavar="N",
        type=small_count,
    ),
    Argument("--start-red", "go on though the check fails on the tip", action="store_true"),
)
WORKER_ARGUMENTS = (
    Argument(
        "--timeout",
        f"for one run of the agent, setup or check; where code lands, by default {USUAL_TIMEOUT}, "
        "and for a check ten times what the first took, but at least 600",
        metavar="SECONDS",
        type=positive,
    ),
    Argument("--lease-seconds", "how long a worker may be silent before it loses its task"),
)
BUILDER, REVIEWER = "builder", "reviewer"


def refuse_blank_flags(options: argparse.Namespace, names: Iterable[str]) -> None:
    """An unset variable in `--check "$CHECK"` must not mean that there is no check."""
    for name in names:
        value = getattr(options, name)
        if value is not None and not value.strip():
            raise Fatal(f"{flag_for(name)} needs a value", USAGE)


def refuse_bad_hand_offs(client: Client, orders: Orders, role: str) -> None:
    catalog = [fold(entry["name"]) for entry in client.call("roles")["roles"]]
    for flag, target in (("--then", orders.then), ("--rework", orders.rework)):
        if target and catalog and name_key(target) not in (*catalog, ANY):
            raise Err.UNKNOWN_ROLE(f"{flag} must be one of {', '.join(catalog)}.")
        if target and name_key(target) in (name_key(role), ANY) and not orders.once:
            raise Fatal(f"with {flag} {target}, it would take back all that it hands on", USAGE)


def agents_from(options: argparse.Namespace) -> list[AgentCommand]:
    """The agents that --agent names, or the one command after --."""
    if bool(options.agents) == bool(options.command):
        both = ", but not both" if options.agents else ""
        raise Fatal(f"give --agent NAME or -- COMMAND to run{both}", USAGE)
    if options.command:
        return [AgentCommand.as_typed(options.command)]
    agents = [AgentCommand.from_flag(text, options.check, options.setup) for text in options.agents]
    taken = {REVIEWER, ANY, name_key(getattr(options, "then", None) or "")}
    for agent in agents:
        if name_key(agent.name) in taken:
            advice = 'name it, as in --agent other="COMMAND"'
            raise Fatal(f"an agent or a role is called {agent.name} already; {advice}", USAGE)
        taken.add(name_key(agent.name))
    return agents


def agent_roles(
    options: argparse.Namespace, agents: Sequence[AgentCommand], role: str | None
) -> list[str]:
    """The names by which a task may ask for one agent. The workers' own role asks for none."""
    names = [agent.name for agent in agents if options.agents]
    return [name for name in names if name_key(name) != name_key(role or "")]


def kept_folder(client: Client, git: Git, typed: str) -> str:
    """Check a value of --keep, and return it as a path from the repository's root."""
    path = next(iter(client.checkout.names_of(typed, client.cwd)), "")
    is_ignored = path and git.succeeds("check-ignore", "--quiet", "--", f"{path}/")
    if not is_ignored or git("ls-files", "--", f":(literal){path}"):
        raise Fatal(f"--keep needs a folder that git ignores, which {typed!r} is not", USAGE)
    return path


@contextmanager
def open_pipeline(
    client: Client, options: argparse.Namespace, branch: Branch, workers: int
) -> Iterator[Pipeline]:
    keep = [kept_folder(client, branch.git, path) for path in options.keep or ()]
    client.make_home()
    adopt_worktrees(branch, client.home / "worktrees")
    locks, parallel = client.data / "locks", options.parallel_checks or 1
    with Slots(branch, parse_location(str(client.cwd)), locks, options.setup, keep) as slots:
        check = Check(slots, options.check, parallel, options.timeout, options.start_red)
        yield Pipeline(slots, check, Line(branch, check, locks, workers), Budget(options.budget))


@Command(
    "work",
    Group.RUN,
    usage="lattice work [options] -- COMMAND [ARGS ...]",
    arguments=[
        Argument("--role", "the role to take work for; or LATTICE_ROLE"),
        Argument("--then", "hand finished work to this role", metavar="ROLE"),
        Argument("--once", "stop after one thread", action="store_true"),
        *WORKER_ARGUMENTS,
        Argument("--into", "be strict: work in slots, and land on this branch", metavar="BRANCH"),
        *LANDING_ARGUMENTS,
        Argument("--rework", "be a reviewer, and send what is rejected here", metavar="ROLE"),
    ],
    takes_command=True,
)
def run_work(client: Client, options: argparse.Namespace) -> int:
    """Wait for work, and run a command on each thread.

    The command gets the thread on stdin, and LATTICE_THREAD, LATTICE_AGENT, LATTICE_URL and
    LATTICE_DIR. Its output is logged in .lattice/logs/.

    With --into the worker is strict, as those of `lattice run` are: a thread is done only once its
    change has passed the check and landed. The command then also gets LATTICE_MANAGED=1.

        lattice work --role builder --into next --check "pytest -q" --then reviewer --agent claude
        lattice work --role reviewer --into next --check "pytest -q" --rework builder --agent codex

    Without --into, exit 0 posts the output as done, or hands it on to --then, unless it has the
    line `VERDICT: ask` or `VERDICT: failed`. A failure gives the thread back, and three in a row
    stop the worker. An agent's outage, or exit 75, is waited out.
    """
    refuse_blank_flags(options, ["then", "into", "check", "setup", "rework", "remote"])
    for argument in (*LANDING_ARGUMENTS, Argument("--rework", "")):
        name = argument.shape.get("dest") or argument.name[2:].replace("-", "_")
        if getattr(options, name) and not options.into:
            raise Fatal(f"{argument.name} needs --into BRANCH", USAGE)
    agents = agents_from(options)
    if options.rework and options.agents:
        agents = [agent.as_reviewer() for agent in agents]
    role = options.role or variable("LATTICE_ROLE") or None
    orders = Orders(
        agents=agents,
        role=role,
        then=options.then,
        once=options.once,
        lease_seconds=options.lease_seconds,
        timeout=options.timeout or (USUAL_TIMEOUT if options.into else None),
        rework=options.rework,
        rounds=options.rounds or USUAL_ROUNDS,
        agent_roles=[] if options.rework else agent_roles(options, agents, role),
    )

    def tell(event: Json) -> None:
        if options.json:
            show(options, event, "")
        else:
            note(client.with_prefix(event["text"]))

    interrupt_on_termination()
    with ExitStack() as held:
        if options.into:
            branch = Branch(Repository(client.checkout.root), options.into, options.remote)
            pipeline = held.enter_context(open_pipeline(client, options, branch, workers=1))
        held.enter_context(take_worker_name(client, orders.role, inherited=not options.acting_as))
        orders = orders._replace(role=orders.role or client.call("me")["agent"]["role"])
        role = orders.role or ANY
        refuse_bad_hand_offs(client, orders, role)
        client.file(worker_session(client)).unlink(missing_ok=True)
        worker = Worker(client, orders, tell)
        if options.into:
            if tip := branch.find_tip():
                branch.catch_up(tip)
            else:  # If another worker has just made it, that is as good.
                branch.advance(None, branch.first_tip())
            pipeline.slots.clear()
            tidy_work(client, pipeline)
            client.call("status", status="")
            worker = StrictWorker(client, orders, tell, pipeline)
        worker.tell("waiting", f"{client.name} is waiting for work for the role {role}")
        crew = Crew([worker])
        with suppress(KeyboardInterrupt), crew:
            crew.wait()
    if crew.errors:
        raise crew.errors[0]
    return max(crew.codes, default=0)


# ==================================================================================================
# Plan files: Markdown's blocks
# ==================================================================================================
#
# A plan is read in two steps. This one finds its blocks as CommonMark does, and the next looks for
# tasks in them. It differs from CommonMark on purpose in these ways:
#
# - Plans nest fences carelessly. Inside one, a fence that names a language opens another. And code
#   may be indented less than its list item, if its fence is closed before the next box.
# - Of HTML, only comments, <pre> and its like hide what is in them; <details> does not.
# - Lists and quotes nest 20 deep at most, and a link's definition is a paragraph.

MAX_NESTING = 20
# Control characters, no-break spaces and lone surrogates are read as spaces.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\xa0\ud800-\udfff]")
LIST_MARKER = re.compile(r"(?:[-*+]|[0-9]{1,9}[.)])(?= |$)")  # "-", "12." or "3)"
RAW_HTML = re.compile(r"(?i)<!--|<(pre|script|style|textarea)(?=[ >]|$)")  # "<pre class=a>"
HTML_TAG = re.compile(r"(?i)</?(?:details|summary|div|p|table|hr|h[1-6])(?:[ />]|$)")  # "</div>"
# "<!-- a -->", over several lines too, unless it is in "`code`"
INLINE_COMMENT = re.compile(r"(?s)(`[^`]*`)|<!--(?:(?!<!--).)*?-->")


class Block(Enum):
    BLANK = "blank"
    TEXT = "paragraph"
    HEADING = "heading"
    RULE = "rule"
    FENCED = "fenced code"
    INDENTED = "indented code"
    HTML = "HTML"


class Container(NamedTuple):
    """A list item or a quote."""

    opened_at: int  # a line's number
    marker: str  # such as "-", "2." or ">"
    width: int  # how far an item's content is indented


class PlanLine(NamedTuple):
    number: int
    text: str = ""  # as written
    block: Block = Block.BLANK
    content: str = ""  # without the markers of its containers, or of a heading
    containers: tuple[Container, ...] = ()  # outermost first
    continues: bool = False  # whether its block began on an earlier line
    level: int = 0  # on the first line of a heading,
    underline: str = ""  # and so is this, if it has one

    @property
    def indent(self) -> int:
        return indent_of(self.text)

    @property
    def marker(self) -> str:
        """That of the list item or quote whose content starts on this line."""
        starts_here = self.containers and self.containers[-1].opened_at == self.number
        return self.containers[-1].marker if starts_here else ""

    def says(self, remark: str) -> str:
        return f"line {self.number}: {remark}"

    def refusal(self, problem: str) -> Fatal:
        return Fatal(self.says(problem), USAGE)


def indent_of(text: str) -> int:
    return len(text) - len(text.lstrip(" "))


def split_fence(text: str) -> tuple[str, str]:
    """Split "```sh" into its fence and its language. Both are empty if it is no fence."""
    if not text.startswith(("```", "~~~")):
        return "", ""
    language = text.lstrip(text[0])
    is_code_span = text[0] == "`" and "`" in language
    return ("", "") if is_code_span else (text.removesuffix(language), language)


def is_rule(text: str) -> bool:
    signs = text.replace(" ", "")
    return signs.startswith(("---", "***", "___")) and not signs.strip(signs[0])


def split_heading(text: str) -> tuple[int, str]:
    """Split "## Title ##" into its level and its title. The level is 0 if it is no heading."""
    hashes, _, title = text.partition(" ")
    if hashes.strip("#") or not 0 < len(hashes) <= 6:
        return 0, text
    *words, last = title.split(" ")
    return len(hashes), (title if last.strip("#") else " ".join(words)).strip()


class BlockReader:
    """Tells, line by line, what block each line of a Markdown text is in."""

    def __init__(self, text: str, code_indent: int = 4) -> None:
        self.rows = [row.rstrip() for row in text.split("\n")]
        self.code_indent = code_indent
        self.lines = [PlanLine(0)]  # so that each has one before it, and its number is its index
        self.block_start = 0  # the first line of the latest block
        self.fences: list[str] = []  # those that are open
        self.html_end = ""  # what will close the HTML that is open
        self.loose_until = 0  # up to this line, code need not be indented with its item
        for number, row in enumerate(self.rows, 1):
            self.lines.append(self._read(number, row))
            if not self.lines[-1].continues:
                self.block_start = number

    def _read(self, number: int, row: str) -> PlanLine:
        previous, text = self.lines[-1], row.expandtabs(4)
        kept, rest = self._enter(previous, text)
        stays_inside = len(kept) == len(previous.containers)
        if (self.fences or self.html_end) and (stays_inside or self._is_loose_code(number)):
            self._read_literal(rest)  # It keeps its tabs, which a Makefile needs.
            return PlanLine(number, row, previous.block, "", previous.containers, True)
        self.fences, self.html_end = [], ""
        in_paragraph = previous.block is Block.TEXT
        is_underline = set(rest.lstrip(" ")) in ({"="}, {"-"})
        if in_paragraph and stays_inside and is_underline and not self._is_indented(rest):
            self._make_heading(rest.lstrip(" "))
            return PlanLine(number, text, Block.HEADING, "", kept, True)
        opened, rest = self._open(number, rest, len(kept), in_paragraph and stays_inside)
        block, content = self._start_block(rest), rest.lstrip(" ")
        if in_paragraph and not opened and block in (Block.TEXT, Block.INDENTED):
            return PlanLine(number, text, Block.TEXT, content, previous.containers, True)
        level, content = split_heading(content) if block is Block.HEADING else (0, content)
        return PlanLine(number, text, block, content, kept + opened, False, level)

    def _is_indented(self, text: str) -> bool:
        return indent_of(text) >= self.code_indent

    def _enter(self, previous: PlanLine, rest: str) -> tuple[tuple[Container, ...], str]:
        """The containers that go on from the previous line, and what is left inside them."""
        containers = previous.containers
        if not rest and previous.block is Block.BLANK and previous.marker:
            containers = containers[:-1]  # A blank line ends an item that has nothing in it.
        for depth, container in enumerate(containers):
            is_quoted = rest.lstrip(" ").startswith(">") and not self._is_indented(rest)
            if container.marker == ">" and is_quoted:
                rest = rest.partition(">")[2].removeprefix(" ")
            elif container.marker != ">" and not rest[: container.width].strip(" "):
                rest = rest[container.width :]
            else:
                return containers[:depth], rest
        return containers, rest

    def _open(
        self, number: int, rest: str, depth: int, in_paragraph: bool
    ) -> tuple[tuple[Container, ...], str]:
        """The containers that start on this line, and what is left inside them."""
        opened: list[Container] = []
        while depth + len(opened) < MAX_NESTING and not self._is_indented(rest):
            text = rest.lstrip(" ")
            item = LIST_MARKER.match(text)
            if text.startswith(">"):
                opened.append(Container(number, ">", 0))
                rest = text[1:].removeprefix(" ")
                continue
            if not item or is_rule(text):
                break
            marker, content = item[0], text[item.end() :]
            may_interrupt = content and int(marker[:-1] or 1) == 1
            if in_paragraph and not opened and not may_interrupt:
                break
            gap = indent_of(content) if 0 < indent_of(content) <= self.code_indent else 1
            opened.append(Container(number, marker, indent_of(rest) + len(marker) + gap))
            rest = content[gap:]
        return tuple(opened), rest

    def _start_block(self, rest: str) -> Block:
        text = rest.lstrip(" ")
        fence, _ = split_fence(text)
        if not text:
            return Block.BLANK
        if self._is_indented(rest):
            return Block.INDENTED
        if fence:
            self.fences = [fence]
            return Block.FENCED
        if html := RAW_HTML.match(text):
            self.html_end = f"</{html[1].lower()}>" if html[1] else "-->"
            self._read_literal(text)
        if html or HTML_TAG.match(text):
            return Block.HTML
        if is_rule(text):
            return Block.RULE
        level, _ = split_heading(text)
        return Block.HEADING if level else Block.TEXT

    def _read_literal(self, rest: str) -> None:
        """Look for the end of the fence or the HTML that is open."""
        if self.html_end in rest.lower():
            self.html_end = ""
        fence, language = split_fence(rest.lstrip(" "))
        if self.fences and fence.startswith(self.fences[-1]) and not self._is_indented(rest):
            if language:
                self.fences.append(fence)
            else:
                self.fences.pop()

    def _is_loose_code(self, number: int) -> bool:
        """Whether a line that is outside its list item still belongs to the item's fence."""
        if self.fences and number > self.loose_until:
            for index in range(number - 1, len(self.rows)):
                text = self.rows[index].lstrip()
                fence, language = split_fence(text)
                if fence.startswith(self.fences[-1]) and not language:
                    self.loose_until = index + 1
                if "```" in text or "~~~" in text or BOX.match(text.lstrip("-*+0123456789.)> ")):
                    break
        return bool(self.fences) and number <= self.loose_until

    def _make_heading(self, underline: str) -> None:
        """Turn the paragraph above an underline into a heading."""
        lines = [line._replace(block=Block.HEADING) for line in self.lines[self.block_start :]]
        lines[0] = lines[0]._replace(level=1 if "=" in underline else 2, underline=underline)
        self.lines[self.block_start :] = lines


def plan_lines(text: str, remarks: list[str], code_indent: int = 4) -> list[PlanLine]:
    """The lines of a plan. Comments are taken out of the content of its paragraphs."""
    text = without_colours(text.lstrip("\ufeff")).replace("\r\n", "\n").replace("\r", "\n")
    reader = BlockReader(UNPRINTABLE.sub(" ", text), code_indent)
    if reader.fences or reader.html_end:
        what = {"": "code fence", "-->": "comment"}.get(reader.html_end, "HTML element")
        start = reader.lines[reader.block_start]
        remarks.append(start.says(f"this {what} is never closed, so no task below is read"))
    blocks: list[list[PlanLine]] = []
    for line in reader.lines[1:]:
        if not line.continues:
            blocks.append([])
        blocks[-1].append(line)
    return [line for block in blocks for line in without_comments(block)]


def without_comments(block: list[PlanLine]) -> list[PlanLine]:
    text = "\n".join(line.content for line in block)
    text = INLINE_COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    return [line._replace(content=row.strip()) for line, row in zip(block, text.split("\n"))]


# ==================================================================================================
# Plan files: tasks, headings and their numbers
# ==================================================================================================

MAX_TITLE = 500  # characters, of a key too
# "1.", "2.1", "M2.1", "T004", "[T-4a]", "Task 3:" or "TASK-003", but not "3 retries" or "V2.1"
TASK_NUMBER = re.compile(
    r"\[?(?:(?i:tasks?|step|t)[ _-]?#?|(?=\d{1,4}[.):]|[A-O]\d{1,4}\.\d))"
    r"(?P<digits>[A-O]?\d{1,4}(?:\.\d{1,4}){0,5}[a-f]?)\]?(?:[.):]?(?: [-–—:|])?(?: |$)|：)"
)
# "1. ", "T004" or "Task 3:", which unlike "3.13" and "T5" can't be the first word of a title
SURE_NUMBER = re.compile(r"(?i)\d{1,3}[.)] |\[?t(?:ask)?[ _-]?0|\[?(?:task|step)[ _#\d.-]+[\]:]")
SURE_IN_HEADING = re.compile(r"(?i)\[?(?:task|step)|\S+[:：\]]")  # "Task 3" or "T3:"
# "Phase 2", "Week 1:" or "Part B"
STAGE = re.compile(
    r"(?P<word>(?i:phase|fase|stage|etapa|milestone|sprint|iteration|part|wave|week|day|阶段))"
    r"(?P<digits> ?\d[\d.]{0,9}[a-zA-Z]?| [IVX]{1,4}| [A-Z])\b[ .):：–—-]{0,4}"
)
# These skip "`code`". "**bold**" but not "**kwargs and **opts"; "[P]" but not "Generic[P]".
BOLD = re.compile(r"(?a)(`[^`]*`)|(?<![\w/*])\*\*(?![\s/])([^*]+)(?<!\s)\*\*(?!\w)")
PARALLEL_MARK = re.compile(r"(`[^`]*`)|(?<![a-zA-Z])\[P\]")
BOLD_STAGE_LEVEL = 7  # A line such as "**Phase 2**" is a heading, below all others.
PLAN_FIELDS = {
    "id": "id",
    "after": "after",
    "depends on": "after",
    "depends": "after",
    "blocked by": "after",
    "paths": "paths",
    "files": "paths",
    "priority": "priority",
    "role": "wants_role",
}


class PlanItem:
    """A heading or a checkbox, with the lines that are its own. Either may be a task."""

    def __init__(self, line: PlanLine, label: str, level: int = 0, mark: str = "") -> None:
        self.line = line
        self.level = level  # of a heading; 0 for a checkbox
        self.mark = mark.replace("X", "x")
        unmarked = PARALLEL_MARK.sub(r"\1", label)
        self.is_parallel = unmarked != label
        label = without_bold(unmarked)
        if level:  # An emoji may come before its number.
            label = "".join(itertools.dropwhile(lambda c: not (c.isalnum() or c in "_`[(~"), label))
        self.is_struck = is_struck_through(label)
        self.label = one_line(label.replace("~~", "")) if self.is_struck else label
        self.number, self.name = split_number(self.label)  # The name is the label's other words.
        is_sure = SURE_NUMBER.match(self.label) or (level and SURE_IN_HEADING.match(self.label))
        self.has_sure_number = bool(self.number and is_sure)
        self.title = self.name if self.has_sure_number else self.label
        initial = self.label.lstrip("[")[:1].lower()
        self.style = initial if initial.isalpha() else ""  # "t" for both "T004" and "Task 5"
        bullet, _ = split_bullet(line)
        self.list_number, _ = split_number(bullet)  # the 2 of "2. [ ] Print"
        self.column = line.text.partition("[")[0].rfind(bullet) if bullet else line.indent
        self.is_numbered = False  # whether it is one of a series; see mark_series()
        self.lines: list[PlanLine] = []
        self.boxes: list[PlanItem] = []  # among those lines
        self.headings: list[PlanItem] = []  # those above it, outermost first
        self.state = "open"  # or "done", or "left out"
        self.key = ""
        self.fields: Json = {}
        self.after_lines: list[tuple[PlanLine, str]] = []
        self.field_lines: set[int] = set()  # their numbers; these are no part of its text

    @property
    def ordinal(self) -> str:
        """The number that it goes by: its list's, if its label's is only a word of its title."""
        return self.list_number if self.list_number and self.title == self.label else self.number

    @property
    def is_in_order(self) -> bool:
        return any(item.is_numbered for item in [self, *self.headings])


def without_bold(text: str) -> str:
    return one_line(BOLD.sub(r"\1\2", text))


def is_struck_through(label: str) -> bool:
    """Whether most of it is, unlike "Move from ~~MySQL~~ to Postgres"."""
    struck = label.split("~~")[1:-1:2]
    _, name = split_number(label)
    return 2 * sum(len(words) + 4 for words in struck) > len(name)


def split_number(label: str) -> tuple[str, str]:
    """A label's number, in one spelling for "T004", "Task 4" and "4.", and its other words."""
    found = TASK_NUMBER.match(label)
    if not found:
        return "", label
    parts = [part.lstrip("0") or "0" for part in found["digits"].lower().split(".")]
    return ".".join(parts).removesuffix(".0"), label[found.end() :] or label


def split_bullet(line: PlanLine) -> tuple[str, str]:
    """A line's bullet and its words, even where Markdown sees no list but only a wrapped line."""
    if line.block is not Block.TEXT and not (line.underline or line.continues):
        return "", ""
    first, _, words = line.content.partition(" ")
    if first == "•" or LIST_MARKER.match(first):
        return first, words.lstrip()
    return line.marker.strip(">"), line.content


def box_at(line: PlanLine) -> PlanItem | None:
    """The checkbox that starts a line. With no bullet, only "[ ]" and "[x]" are boxes."""
    bullet, words = split_bullet(line)
    box = BOX.match(words)
    if not box or not (bullet or box["mark"] in ("", "x", "X")):
        return None
    return PlanItem(line, words[box.end() :], mark=box["mark"])


def heading_at(line: PlanLine) -> PlanItem | None:
    words = line.content.removeprefix("- ")
    if line.level and not box_at(line):
        box = BOX.match(words)
        label, mark = (words[box.end() :], box["mark"]) if box else (words, "")
        return PlanItem(line, label, line.level, mark)
    is_bold = line.text.startswith("**") and words.rstrip(":").endswith("**")
    if is_bold and words.count("*") == 4 and STAGE.match(words, 2):
        return PlanItem(line, words, BOLD_STAGE_LEVEL)
    return None


def task_heading_at(line: PlanLine) -> PlanItem | None:
    heading = heading_at(line)
    return heading if heading and heading.number and heading.style == "t" else None


def split_at(text: str, *separators: str) -> list[str]:
    """Split a line at any of these."""
    for separator in separators:
        text = text.replace(separator, "\n")
    return text.split("\n")


def field_at(line: PlanLine) -> tuple[str, str] | None:
    """The name and value in "after: x", "- **After:** x", "_After: x_" and their like."""
    bullet, words = split_bullet(line)
    label = split_at(words, ":", "：")[0]
    name = label.strip("*_` ")
    if name.lower() not in PLAN_FIELDS or label == words or bullet[:1].isdigit():
        return None
    opening, _, closing = label.partition(name)
    value = words[len(label) + 1 :]
    if not closing.strip():
        is_closed_first = value.startswith(opening)
        value = value.removeprefix(opening) if is_closed_first else value.removesuffix(opening)
    return PLAN_FIELDS[name.lower()], one_line(value)


def is_part_of(item: PlanItem, task: PlanItem) -> bool:
    """Whether its number puts it inside the task, as 2.1 is inside 2."""
    if item.list_number or (task.number and not task.has_sure_number and item.style != task.style):
        return False
    return item.number.startswith(task.ordinal + ".")


def is_under_heading(line: PlanLine, task: PlanItem) -> bool:
    heading = heading_at(line)
    if not heading or is_part_of(heading, task):
        return True
    return heading.level > task.level and not task_heading_at(line)


def is_under_box(line: PlanLine, task: PlanItem) -> bool:
    """Whether a line is in a box's list item, or is indented as if it were."""
    shares_containers = line.containers[: len(task.line.containers)] == task.line.containers
    is_inside = shares_containers and task.line.marker not in ("", ">") and not line.continues
    if box := box_at(line):
        return is_inside or line.indent >= task.column + 2 or is_part_of(box, task)
    if is_inside or line.indent > task.column or line.block is Block.BLANK:
        return True
    follows_at_once = not task.lines or task.lines[-1].block is not Block.BLANK
    return not heading_at(line) and (line.continues or (follows_at_once and bool(field_at(line))))


def without_false_headings(lines: list[PlanLine]) -> Iterator[PlanLine]:
    """Take prose with "---" right under it as text and a rule, which is what its author meant."""
    for above, line, below in zip([PlanLine(0), *lines], lines, [*lines[1:], PlanLine(0)]):
        is_alone = above.block is Block.BLANK and not below.content
        is_prose = not is_alone or line.content.endswith(".") or ":" in line.content
        words = line.content.lstrip("*")
        is_numbered = TASK_NUMBER.match(words) or STAGE.match(words)
        is_false = line.underline == "---" and is_prose and not is_numbered
        yield line._replace(level=0) if is_false else line


def plan_outline(lines: list[PlanLine]) -> tuple[list[PlanItem], list[PlanItem]]:
    """The tasks, and the other headings with their prose. The first of those is the file's top."""
    lines = list(without_false_headings(lines))
    headings = list(filter(None, map(task_heading_at, lines)))
    has_task_headings = len(headings) > 1 or any(each.has_sure_number for each in headings)
    task_at = task_heading_at if has_task_headings else box_at
    is_under = is_under_heading if has_task_headings else is_under_box
    sections = [PlanItem(PlanLine(0), "")]
    above = [sections[0]]
    tasks: list[PlanItem] = []
    task = None
    for line in lines:
        if task and is_under(line, task):
            task.lines.append(line)
            continue
        task, heading = task_at(line), heading_at(line)
        if heading:
            above = [section for section in above if section.level < heading.level]
        if task:
            task.headings = above
            tasks.append(task)
        elif heading:
            above = [*above, heading]
            sections.append(heading)
        else:
            above[-1].lines.append(line)
    for item in tasks + sections:
        item.boxes = [box for box in map(box_at, item.lines) if box]
    return tasks, sections


def is_next_number(number: str, later: str) -> bool:
    """Whether one counts on from the other, as 2.2 and 3.1 do from 2.1."""
    for part, later_part in zip(f"{number}.0".split("."), f"{later}.0".split(".")):
        if part != later_part:
            return part.isdigit() and later_part == str(int(part) + 1)
    return False


def mark_series(items: list[PlanItem]) -> None:
    """Find the numbers that are one of a series, and so mean order. Any other is a name."""
    by_style: dict[str, list[PlanItem]] = {}
    stages: dict[str, list[tuple[str, PlanItem]]] = {}
    for item in items:
        if item.number:
            by_style.setdefault(item.style, []).append(item)
        if stage := STAGE.match(item.label):
            stages.setdefault(stage["word"].lower(), []).append((stage["digits"].strip(), item))
    series = [[item for item in items if item.list_number or item.has_sure_number]]
    for group in by_style.values():
        numbers = [item.number for item in group]
        is_all = len(group) == len(items) and len(set(numbers)) > 1
        if is_all or any(map(is_next_number, numbers, numbers[1:])):
            series.append(group)
            for item in group:
                item.title = item.name
    series += [[item for _, item in group] for group in stages.values() if len(dict(group)) > 1]
    for members in series:
        for item in members:
            item.is_numbered |= len(members) > 1


def state_of_task(task: PlanItem, remarks: list[str]) -> str:
    marks = {box.mark for box in task.boxes}
    if not task.title:
        cause = "it has no title"
    elif task.mark == "x" or (task.level and (task.is_struck or marks == {"x"})):
        return "done"
    elif task.mark:
        cause = f"its mark is [{task.mark}], not [ ] or [x]"
    elif task.is_struck:
        cause = "it is struck through"
    else:
        return "open"
    remarks.append(task.line.says(f'"{task.title[:80]}" is left out: {cause}'))
    return "left out"


# ==================================================================================================
# Plan files: the values of fields, and keys
# ==================================================================================================

PRIORITY_WORDS = (
    ("0", "p0", "critical", "urgent", "blocker", "highest"),
    ("1", "p1", "high"),
    ("2", "p2", "medium", "med", "normal"),
    ("3", "p3", "low"),
    ("4", "p4", "lowest", "backlog", "someday"),
)
NONE_WORD = re.compile(r"(?i)(?:none|nothing|n/a)(?![\w-])|[-–—]+$")  # "None (start at once)"
ROLE_NAME = re.compile(r"@?\w[\w.-]*( [\w.-]+)?")  # "@reviewer" or "senior dev"
# What stands around paths in "Modify: [a.py](../a.py), b.py:12-30 (the parser) - to mend it"
AROUND_PATHS = re.compile(
    r"^\w[\w /]{0,30}: |\[(?P<link>[^\[\]]+)\]\([^()]*\)| \([^()]*\)|[:#]L?\d+(?:[-–,:] ?L?\d+)*"
    r"|(?: [-–—] | -- |: ).*"
)


def parse_plan_value(name: str, value: str) -> str | int:
    """The value of a task's id, priority or role."""
    value = without_bold(value).strip("`")
    if name == "priority":
        given = "".join(sign if sign.isalnum() else " " for sign in value.lower()).split()
        for priority, words in enumerate(PRIORITY_WORDS):
            if given and given[0] in words:
                return priority
        raise ValueError("must be 0 to 4, P0 to P4, critical, high, medium or low")
    if name == "id" and (not value or " " in value):
        raise ValueError("must be one word")
    if name == "wants_role" and not ROLE_NAME.fullmatch(value):
        raise ValueError("must be the name of one role")
    return parse_label(value.removeprefix("@"))


def parse_plan_paths(value: str) -> list[str]:
    """The paths in "a.py, b/", "Modify: `a.py:12-30` (the parser)" and their like."""
    value = AROUND_PATHS.sub(r"\g<link>", without_bold(value))
    if NONE_WORD.match(value):
        return []
    paths: list[str] = []
    for part in split_at(value.removesuffix(".") or value, ",", ";", " and ", " + "):
        quoted = list(filter(None, part.split("`")[1:-1:2]))
        words = quoted or part.split()
        like_paths = [word for word in words if len(words) == 1 or "." in word or "/" in word]
        if like_paths != words and not quoted:
            raise ValueError("must be paths with commas between them, or in backticks")
        paths += like_paths
    for path in paths:
        is_pattern = set(path) & set("{}<>") or path.endswith("...") or path == "TBD"
        if is_pattern or path.startswith("~") or "://" in path:
            raise ValueError("must each name one file or folder of the repository")
    return [parse_path(path) for path in paths]


def list_under(lines: list[PlanLine], index: int) -> Iterator[tuple[PlanLine, str]]:
    """The items of the list that hangs from lines[index], each with its words."""
    head = lines[index]
    least_indent = head.indent + 1 if head.marker else head.indent
    item_indent = None
    for below in range(index + 1, len(lines)):
        line = lines[below]
        if not line.text if item_indent is None else line.indent > item_indent:
            continue
        bullet, words = split_bullet(line)
        if not bullet or line.indent < least_indent or box_at(line) or field_at(line):
            return
        item_indent = line.indent
        yield line, words


def fields_of_task(task: PlanItem) -> Iterator[tuple[PlanLine, str, str]]:
    for index, line in enumerate(task.lines):
        name, value = field_at(line) or ("", "")
        if value:
            yield line, name, value
        elif name == "paths":
            for item_line, words in list_under(task.lines, index):
                yield item_line, name, words


def read_plan_fields(task: PlanItem, ids: set[str], remarks: list[str]) -> None:
    for line, name, value in fields_of_task(task):
        try:
            if name == "paths":  # These stay in the text, which says what to do with each.
                task.fields.setdefault("paths", []).extend(parse_plan_paths(value))
                continue
            if name == "after":
                task.after_lines.append((line, value))
            elif name in task.fields:
                raise ValueError("is this task's second")
            elif name == "id" and parse_plan_value(name, value) in ids:
                raise ValueError("is another task's")
            else:
                task.fields[name] = parse_plan_value(name, value)
            task.field_lines.add(line.number)
        except ValueError as error:
            if task.state == "open":
                field = name.removeprefix("wants_")
                remarks.append(line.says(f'{field} "{value[:80]}" {error}, so it stays as text'))
    if "id" in task.fields:
        task.key = task.fields["id"]
        ids.add(task.key)


def heading_path(task: PlanItem) -> str:
    """Its headings with no numbers, as in "Shop > Back end"."""
    names = []
    for heading in task.headings[1:]:
        stage = STAGE.match(heading.name)
        rest = heading.name[stage.end() :] if stage else ""
        names.append((rest if rest[:1].isalnum() else heading.name)[-180:])
    return " > ".join(names)[-180:]


def give_plan_keys(tasks: list[PlanItem], ids: set[str]) -> None:
    """Name each task that has no id by its title; equal ones by heading, and then by order."""
    unnamed = [task for task in tasks if not task.key]
    counts = Counter(task.name for task in unnamed)
    under_headings = {task.name for task in unnamed if task.headings[1:]}
    taken = set(ids)
    for task in unnamed:
        stem = task.name[: MAX_TITLE - 10].rstrip()
        if counts[task.name] > 1 and task.name in under_headings:
            stem = f"{stem[:300]} ({heading_path(task) or 'top'})"
        task.key = stem
        number = 1
        while task.key in taken:
            number += 1
            task.key = f"{stem} ({number})"
        taken.add(task.key)


# ==================================================================================================
# Plan files: order
# ==================================================================================================


ASIDE = re.compile(r"(?: \(|（)[^()（）]*[)）]?")  # " (its tables)"
NUMBER_RANGE = re.compile(r"(\D{0,6}[\d.]+)(?:[-–]| – | to | through )(\D{0,6}[\d.]+)")  # "T1-T4"


def after_key(text: str) -> str:
    """The form in which `after` and what it names are compared."""
    return fold(without_bold(text).replace("`", "").strip("\"'“”[]#.: "))


class PlanIndex:
    """Finds the tasks that an `after` names."""

    def __init__(self, tasks: list[PlanItem], remarks: list[str]) -> None:
        self.tasks = tasks
        self.remarks = remarks
        self.by_name: dict[str, list[PlanItem]] = {}
        self.by_number: dict[str, list[PlanItem]] = {}
        self.by_id = {after_key(task.fields["id"]): task for task in tasks if "id" in task.fields}
        for task in tasks:
            for name in {after_key(task.title), after_key(task.name)}:
                self.by_name.setdefault(name, []).append(task)
            inner = [box.number for box in task.boxes if "." in box.number]
            for number in {task.ordinal, *inner} - {""}:
                self.by_number.setdefault(number, []).append(task)

    def blockers(self, task: PlanItem, line: PlanLine, value: str) -> Iterator[PlanItem]:
        """The tasks that one of a task's `after` lines lists."""
        if whole := self.named(value):
            yield self.only(whole, task, line, value)
        elif not NONE_WORD.match(without_bold(value).strip("`_*()")):
            for part in filter(after_key, split_at(ASIDE.sub("", value), *",;，、")):
                first, *rest = [part] if self.named(part) else split_at(part, " and ", " & ", " + ")
                for words in [first, *filter(self.starting, rest)]:
                    yield from self.one_or_range(task, line, words.strip())

    def named(self, words: str) -> list[PlanItem]:
        name = after_key(words)
        return [self.by_id[name]] if name in self.by_id else self.by_name.get(name, [])

    def starting(self, words: str) -> list[PlanItem]:
        """The tasks with this name, or with the id or number that these words start with."""
        name = after_key(words)
        first_word = after_key(name.partition(" ")[0])
        if self.named(name) or first_word in self.by_id:
            return self.named(name) or [self.by_id[first_word]]
        return self.by_number.get(self.number_in(name), [])

    def number_in(self, name: str) -> str:
        return split_number(name.capitalize())[0] or split_number("task " + name)[0]

    def one_or_range(self, task: PlanItem, line: PlanLine, words: str) -> list[PlanItem]:
        span = NUMBER_RANGE.match(words)
        if span and not self.named(words) and self.starting(span[1]) and self.starting(span[2]):
            ends = [self.only(self.starting(end), task, line, end) for end in span.groups()]
            first, last = sorted(map(self.tasks.index, ends))
            return self.tasks[first : last + 1]
        found = self.starting(words)
        if found:
            return [self.only(found, task, line, words)]
        self.report_unknown(line, words)
        return []

    def report_unknown(self, line: PlanLine, words: str) -> None:
        """Refuse what names no task, or just remark on it: some people delete finished tasks."""
        name = after_key(words)
        is_number = bool(self.number_in(name))
        near = [] if is_number else nearest(name, [*self.by_id, *self.by_name])
        if near:
            raise line.refusal(f'no task is "{words[:80]}"; did you mean "{near[0][:80]}"?')
        if " " in name and not is_number:
            fix = "give ids, numbers or titles with commas between them, or `none`"
            raise line.refusal(f'no task is "{words[:80]}"; {fix}, or reword the line')
        self.remarks.append(line.says(f'no task is "{words[:80]}", so it is taken as finished'))

    def only(self, found: list[PlanItem], task: PlanItem, line: PlanLine, words: str) -> PlanItem:
        """The one task that is meant. Of several that fit, it is that under the same heading."""
        found = [other for other in found if other.headings == task.headings] or found
        if len(found) > 1:
            places = f"line {found[0].line.number} or line {found[1].line.number}"
            raise line.refusal(f'"{words[:80]}" may be {places}; give the task an `id:`')
        return found[0]


def parallel_groups(tasks: list[PlanItem]) -> list[list[PlanItem]]:
    """The tasks in groups: each by itself, but for [P] neighbours under one heading."""
    groups: list[list[PlanItem]] = []
    for task in tasks:
        last = groups[-1][-1] if groups else None
        if last and last.is_parallel and task.is_parallel and last.headings == task.headings:
            groups[-1].append(task)
        else:
            groups.append([task])
    return groups


def plan_order(tasks: list[PlanItem], remarks: list[str]) -> dict[PlanItem, list[PlanItem]]:
    """What each open task waits for."""
    index = PlanIndex(tasks, remarks)
    order = {}
    is_ordered = False
    previous: list[PlanItem] = []
    loose_ends: list[PlanItem] = []  # open tasks that no open task waits for yet
    for group in parallel_groups([task for task in tasks if task.state != "left out"]):
        is_ordered = is_ordered or group[0].is_in_order
        in_turn = list(dict.fromkeys(loose_ends + previous)) if is_ordered else []
        open_tasks = [task for task in group if task.state == "open"]
        for task in open_tasks:
            named: dict[PlanItem, None] = {}  # as a set that keeps its order
            for line, value in task.after_lines:
                named.update(dict.fromkeys(index.blockers(task, line, value)))
            blockers = [other for other in named if other.state != "left out"]
            if task in named and task.boxes:  # One of its own boxes waits for another.
                blockers = [other for other in blockers if other is not task] or in_turn
            order[task] = blockers if task.after_lines else in_turn
        awaited = {other for task in open_tasks for other in order[task]}
        loose_ends = [task for task in loose_ends + open_tasks if task not in awaited]
        previous = group
    return order


def refuse_plan_cycle(order: dict[PlanItem, list[PlanItem]]) -> None:
    if cycle := find_cycle(order):
        culprit = next(task for task in cycle if task.after_lines)
        titles = listed([f'"{task.title[:40]}" (line {task.line.number})' for task in cycle], 5)
        fix = "change an `after`, and mind that numbered tasks wait for those before them"
        line, _ = culprit.after_lines[0]
        raise line.refusal(f"these wait in a cycle: {titles}; {fix}")


# ==================================================================================================
# Plan files: a task's text, doubts, and the whole
# ==================================================================================================

# A heading for what is not to be done, such as "Completed" or "Won't fix"
NOT_TO_DO = re.compile(
    r"(?i)(?:done|completed?|cancell?ed|rejected|won.?t (?:do|fix)|out of scope|non.goals)\W*$"
)
# "✅", "DONE" or "(done)", on a task's first line
DONE_SIGN = re.compile(r"✅|\b(?:DONE|COMPLETED?)\b|\([Dd]one\)")
DONE_STATUS = re.compile(r"(?i)\W{0,9}status\W{1,9}(?:done|completed?)\b")  # "**Status:** Done"
# "(depends on T3)" or "Requires: the schema", but not "Dependencies: none"
ORDER_IN_PROSE = re.compile(
    r"(?i)\b(?:depends on|blocked by|(?:dependenc(?:y|ies)|prerequisites?|requires|after)\**:)"
    r"(?!\W{0,9}(?:none|nothing|n/a)\b)"
)


def plan_doubts(tasks: list[PlanItem], sections: list[PlanItem]) -> Iterator[str]:
    """The places where the rules may not give what the author meant."""
    stray = [box for section in sections for box in section.boxes if not box.mark]
    if stray:
        yield stray[0].line.says("boxes like this one, under no `Task` heading, are not tasks")
    code = [line for section in sections for line in section.lines if line.block is Block.INDENTED]
    hidden = [line for line in code if box_at(line._replace(block=Block.TEXT))]
    if hidden:
        yield hidden[0].says("boxes like this one are indented as code, so they are not tasks")
    open_tasks = [task for task in tasks if task.state == "open"]
    unnumbered = [task for task in open_tasks if not task.ordinal]
    if unnumbered and any(task.ordinal and task.is_numbered for task in tasks):
        yield unnumbered[0].line.says("boxes like this one, with no number, are tasks too")
    for task in tasks:
        if task.mark == "x" and any(not box.mark for box in task.boxes):
            yield task.line.says("this task is ticked, so its unticked boxes will not be done")
    for task in filter(says_it_is_done, open_tasks):
        fix = "strike its heading through" if task.level else "tick it"
        yield task.line.says(f"this task will be run; if it is done, {fix}")
    for heading in dict.fromkeys(above for task in open_tasks for above in task.headings):
        if NOT_TO_DO.match(heading.name):
            yield heading.line.says("the open tasks under this heading will be run too")
    unread = [line for task in open_tasks for line in lines_with_unread_order(task)]
    if unread:
        yield unread[0].says("words like these set no order; write `after: TASK` as its own line")


def lines_with_unread_order(task: PlanItem) -> list[PlanLine]:
    """Where a task that may start beside others says, in no field, that it waits."""
    if task.after_lines or (task.is_in_order and not task.is_parallel):
        return []
    lines = [line for line in [task.line, *task.lines] if line.block is not Block.INDENTED]
    return [line for line in lines if ORDER_IN_PROSE.search(line.content)]


def says_it_is_done(task: PlanItem) -> bool:
    has_status = any(DONE_STATUS.match(line.content) for line in task.lines)
    return has_status or bool(DONE_SIGN.search(task.line.text))


def text_of_task(task: PlanItem) -> str:
    """A task's own text. Its boxes have no tick or number, so changing those is not new text."""
    lines = [line for line in task.lines if line.number not in task.field_lines]
    if task.level and lines and lines[0].text.strip() == task.line.underline:
        del lines[0]
    margins = [line.indent for line in lines if line.content or (line.text and not line.continues)]
    margin = min((n for n in margins if task.level or n > task.column), default=task.line.indent)
    mark_series(task.boxes)
    boxes = {box.line.number: box for box in task.boxes}
    rows = [task.title, ""] if len(task.title) > MAX_TITLE else []
    for line in lines:
        text = line.text
        if box := boxes.get(line.number):
            text = " " * line.indent + "- " + (box.name if is_part_of(box, task) else box.title)
        rows.append(text[min(margin, line.indent) :])
    return "\n".join(rows).strip("\n").removesuffix("\n---").rstrip()


def prose_of(section: PlanItem) -> str:
    """A heading and what is under it, less rules and anything else that is like CONTEXT_MARK."""
    texts = [line.text for line in [section.line, *section.lines]]
    rows = ["" if text.startswith("---") else text for text in texts]
    paragraphs = [paragraph.strip("\n") for paragraph in "\n".join(rows).split("\n\n")]
    return "\n\n".join(filter(None, paragraphs)).strip()[:MAX_CONTEXT]


def plan_contexts(tasks: list[PlanItem], sections: list[PlanItem]) -> Iterator[list[str]]:
    """For each task, the prose at the top of the file and under each of its headings."""
    prose = {section: prose_of(section) for section in sections}
    first = tasks[0]
    top = {
        section: prose[section]
        for section in sections
        if section.line.number < first.line.number
        and (section not in first.headings or (section.level < 2 and not section.is_numbered))
    }
    top_text = "\n\n".join(filter(None, top.values()))[:MAX_CONTEXT]
    for task in tasks:
        parts = [top_text] + [prose[above] for above in task.headings if above not in top]
        yield list(filter(None, parts))


def describe_plan_task(task: PlanItem, after: list[PlanItem], has_context: bool) -> Json:
    """A task of the request. Its body stops where the context that it shares begins."""
    title = task.title if len(task.title) <= MAX_TITLE else task.title[: MAX_TITLE - 1] + "…"
    body = text_of_task(task)
    if task.boxes or has_context:
        body += CONTEXT_MARK
    if task.boxes:
        boxes = [box.line.text.strip() for box in task.boxes]
        body += "\n".join(["Its boxes, as the plan has them:", *boxes])
        body += "\n\n" if has_context else ""
    described: Json = {"key": task.key, "title": title, "body": body}
    for name in ("wants_role", "priority"):
        if name in task.fields:
            described[name] = task.fields[name]
    paths = list(dict.fromkeys(task.fields.get("paths", [])))
    if len(paths) > MAX_LIST:
        raise task.line.refusal(f"this task has over {MAX_LIST} paths; name their folders")
    if paths:
        described["paths"] = paths
    if after:
        described["after"] = [other.key for other in after]
    if task.state == "done":
        described["done"] = True
    return described


def find_plan_tasks(text: str, remarks: list[str]) -> tuple[list[PlanItem], list[PlanItem]]:
    """A plan's tasks, each with its state, fields and key, and its other headings."""
    tasks, sections = plan_outline(plan_lines(text, remarks))
    if not tasks:  # Perhaps its list is indented whole, which Markdown takes for code.
        tasks, sections = plan_outline(plan_lines(text, [], code_indent=len(text)))
    mark_series(tasks)
    mark_series(sections)
    ids: set[str] = set()
    for task in tasks:
        task.state = state_of_task(task, remarks)
        read_plan_fields(task, ids, remarks)
    posted = [task for task in tasks if task.state != "left out"]
    if not posted:
        example = "write each as `- [ ] Add a login page`, or as `## Task 1: Add a login page`"
        raise Fatal("; ".join([*remarks[:1], f"the plan has no task: {example}"]), USAGE)
    if len(posted) > MAX_LIST:
        raise posted[MAX_LIST].line.refusal(f"a plan has at most {MAX_LIST} tasks; split the file")
    give_plan_keys(posted, ids)
    remarks.extend(plan_doubts(posted, sections))
    return tasks, sections


def tasks_request(plan_name: str, text: str) -> tuple[Json, list[str]]:
    """The fields of POST /plans for a Markdown plan, and what its author should hear of.

    Each task's body ends with its context, unless the request would then be too large: in that
    case the context is sent once, in `contexts`. What can't be read safely is Fatal.
    """
    if len(utf8(text)) > MAX_REQUEST:
        raise Fatal("a plan is at most 1 MiB; split the file", USAGE)
    remarks: list[str] = []
    tasks, sections = find_plan_tasks(text, remarks)
    order = plan_order(tasks, remarks)
    refuse_plan_cycle(order)
    remarks.sort(key=lambda remark: int(remark.partition(":")[0].removeprefix("line ")))
    posted = [task for task in tasks if task.state != "left out"]
    contexts: dict[str, int] = {}
    seen: Counter[tuple[str, ...]] = Counter()
    short, whole = [], []
    for task, parts in zip(posted, plan_contexts(posted, sections)):
        described = describe_plan_task(task, order.get(task, []), bool(parts))
        if "id" not in task.fields:  # Its headings, and which it is of the equal tasks there.
            likeness = (heading_path(task), task.title, own_text(described["body"]))
            seen[likeness] += 1
            described["place"] = f"{heading_path(task)} #{seen[likeness]}".strip()
        described["context"] = [contexts.setdefault(part, len(contexts)) for part in parts]
        short.append(described)
        whole.append(with_context(described, list(contexts)))
        if len(utf8(whole[-1]["body"])) > MAX_BODY:
            fix = "split it, or move the detail to a file and name that"
            raise task.line.refusal(f"this task's text is over {MAX_BODY // 1024} KiB; {fix}")
    room = MAX_REQUEST - 200 - 50 * len(posted)  # The caller adds a repository and roles.
    for fields in ({"tasks": whole}, {"tasks": short, "contexts": list(contexts)}):
        request = {"plan": plan_name, **fields}
        if len(utf8(to_json(request))) <= room:
            return request, remarks
    raise Fatal("its tasks and what they wait for come to over 1 MiB; split the file", USAGE)


# ==================================================================================================
# Commands for plans: `plan`
# ==================================================================================================

PLAN_FILE = Argument("file", "the plan, in Markdown; - reads stdin")
PLAN_ARGUMENTS = (
    Argument("--name", "the plan's name; by default, the file's path from the repository's root"),
    Argument("--role", "the role for tasks that name none"),
    Argument("--dry-run", "show how the plan is read, and do nothing", action="store_true"),
)


def plan_name_for(client: Client, options: argparse.Namespace) -> str:
    refuse_blank_flags(options, ["name", "role"])
    if options.name:
        return str(FIELDS["plan"].check("name", options.name))
    if options.file == "-":
        return "stdin"
    names = client.checkout.names_of(options.file, client.cwd)
    return names[0] if names else os.path.basename(options.file)


def run_lock_path(client: Client, plan: str) -> Path:
    """The lock of a plan's run. Beside it, as .json, is the role that the run gave its tasks."""
    return client.data / "locks" / f"run-{file_name(plan)}"


def slug_of(plan: str) -> str:
    """A plan's name as part of a branch's or a worker's: `docs/TASKS.md` gives `docs-tasks`."""
    stem = fold(plan).removesuffix(".md").removesuffix(".markdown").removesuffix(".txt")
    words = "".join(each if each.isalnum() or each == "_" else " " for each in stem).split()
    return "-".join(words) or "plan"


def plan_request(client: Client, options: argparse.Namespace, role: str | None) -> Json:
    """The fields of POST /plans for a file. What is doubtful in it is noted, with its line."""
    name = plan_name_for(client, options)
    try:
        if options.file == "-":
            text = read_stdin(16 * MAX_REQUEST)
        else:
            text = Path(options.file).read_text("utf-8-sig")
        request, remarks = tasks_request(name, text)
    except UnicodeDecodeError as error:
        problem = f"{options.file} is not UTF-8 (at byte {error.start})"
        raise Fatal(f"{problem}; save it as that", USAGE) from None
    except OSError as error:
        raise Fatal(f"can't read {options.file}: {error.strerror}", USAGE) from None
    except Fatal as error:
        raise Fatal(f"{options.file}: {error}", error.code) from None
    for remark in remarks:
        note(f"{options.file}: {remark}")
    if role:
        request["tasks"] = [{"wants_role": role, **task} for task in request["tasks"]]
    return request


def pace_of(tasks: Sequence[Json], enough: int = MAX_LIST) -> str:
    """How many tasks can start at once: its author should see that before paying for a chain."""
    to_do = {task["key"]: task for task in tasks if not task.get("done")}
    taken: list[str] = []
    starting = 0
    for task in to_do.values():
        keys = [path_key(path) for path in task.get("paths", ())]
        shares_paths = any(keys_overlap(key, other) for key in keys for other in taken)
        if not shares_paths and not any(key in to_do for key in task.get("after", ())):
            starting += 1
            taken += keys
    pace = f"{counted(len(to_do), 'task')} to do, of which {starting} can start at once."
    if starting < min(len(to_do), enough):
        pace += " For more, mark numbered neighbours [P], or give a task the line `after: none`."
    elif starting == len(to_do) and starting > 1:
        pace += " If they must go in order, number them, or give a task a line `after: TITLE`."
    return pace


def plan_text(
    tasks: Sequence[Json], ids: Mapping[str, int], noun: str, states: Mapping[int, str]
) -> str:
    lines, unfinished = [], []
    for task in tasks:
        label = f"{noun} {ids[task['key']]}" if task["key"] in ids else f"no {noun}"
        state = states.get(ids.get(task["key"], 0), "ready")
        waits_for = [ids[key] for key in task.get("after", ()) if key in ids]
        facts = []
        if task.get("done"):
            facts.append("ticked")
        elif state not in ("ready", "blocked"):
            facts.append(state)
        if state not in RESOLUTIONS:
            unfinished.append(task)
        if waits_for:
            facts.append(f"after {listed(waits_for)}")
        if task.get("paths"):
            facts.append(listed(task["paths"], 4))
        about = f" [{'; '.join(facts)}]" if facts else ""
        lines.append(f"{label}: {gist(task['title'], 100)}{about}")
    return "\n".join([*lines, pace_of(unfinished)])


def already_landed(branch: Branch, tip: str, request: Json) -> dict[str, str]:
    """The commit of each unticked task of a request that a trailer under `tip` names, by key."""
    landings, plan = branch.landings(tip), request["plan"]
    unticked = [task for task in request["tasks"] if not task.get("done")]
    found = {t["key"]: landing_by_fingerprint(landings, fingerprint_of(plan, t)) for t in unticked}
    return {key: commit for key, commit in found.items() if commit}


class Skipped(NamedTuple):
    """An unticked task that is done already."""

    title: str
    commit: str | None
    thread_id: int | None


def skipped_lines(client: Client, skipped: Sequence[Skipped]) -> Iterator[str]:
    for title, commit, thread_id in skipped:
        how = f", as {commit[:10]}" if commit else ""
        number = f"task {thread_id}, " if thread_id else ""
        yield f'Skipped as done already{how}: {number}"{gist(title, 60)}"'
    if skipped:
        known = [str(task.thread_id) for task in skipped if task.thread_id]
        how = typed(client, "redo", known[0], "WHY") if known else "a run prints the redo command"
        yield f"To have one mended: {how}"


def typed(client: Client, *words: str) -> str:
    """A command that works as printed, on this same server and from any folder."""
    return f"{client.prefix()} {shell_line(words)}"


def show_dry_run(client: Client, options: argparse.Namespace, request: Json) -> int:
    landed: dict[str, str] = {}
    with suppress(Fatal):  # Reading a plan needs no repository.
        name = getattr(options, "into", None) or f"lattice/{slug_of(request['plan'])}"
        branch = Branch(Repository(client.checkout.root), name, None)
        landed = already_landed(branch, branch.first_tip(), request)
    posted = client.call("timeline", plan=request["plan"])["tasks"] if landed and client.own else []
    thread_ids = {task.get("key"): task["id"] for task in posted if task["state"] == "done"}
    to_do = [task for task in request["tasks"] if not task.get("done")]
    numbers = {task["key"]: number for number, task in enumerate(to_do, 1)}
    lines = [plan_text(request["tasks"], numbers, "task", {numbers[key]: "done" for key in landed})]
    titles = {task["key"]: task["title"] for task in to_do if task["key"] in landed}
    skipped = [Skipped(title, landed[key], thread_ids.get(key)) for key, title in titles.items()]
    lines += skipped_lines(client, skipped)
    show(options, request, "\n".join(lines))
    return 0


@Command("plan", Group.RUN, arguments=[PLAN_FILE, *PLAN_ARGUMENTS])
def run_plan(client: Client, options: argparse.Namespace) -> int:
    """Post the tasks of a Markdown file. Post it again to apply your edits, during a run too.

    A task is a checkbox with what is indented under it, or a heading such as `## Task 3`. Numbers
    in a series mean order, and neighbours marked [P] share a place; other tasks run side by side.
    Lines of a task's text may say more:

        - [ ] Add CSV export
          id: csv
          after: none, or ids, numbers or titles
          paths: src/export.py, tests/test_export.py
          priority: 0 (first) to 4
          role: builder, or the name of an --agent

    Posting again updates unfinished tasks, reopens parked ones, closes those that are ticked and
    cancels those that have gone. A finished task whose title or text has changed is new work,
    unless it is ticked. Lattice never writes to the file.
    """
    lock = run_lock_path(client, plan_name_for(client, options))
    runs_role = load_json(lock.with_suffix(".json")).get("role", BUILDER) if lock.exists() else None
    request = plan_request(client, options, options.role or runs_role)
    if options.dry_run:
        return show_dry_run(client, options, request)
    with suppress(GitError):  # Posting a plan needs no git.
        request["repository"] = repository_id(git_at(client.checkout.root))
    posted = (client if client.name else client.as_person()).call("plan", **request)
    tasks = client.call("timeline", plan=request["plan"])["tasks"]
    states = {task["id"]: task["state"] for task in tasks}
    lines = [
        plan_text(request["tasks"], posted["threads"], "thread", states),
        f"{request['plan']}: {counts_text(posted)}",
        client.with_prefix(posted.get("hint", "")),
    ]
    show(options, posted, "\n".join(filter(None, lines)))
    return 0


# ==================================================================================================
# Commands for plans: `board`, `console` and `show`
# ==================================================================================================


def card_line(card: Json, detail: str, width: int | None = None) -> str:
    """A task's row. On a screen of some width, its title and its detail are cut to fit."""
    room = min(max(width // 3, 16), 44) if width else 44
    detail = gist(detail, max(width - room - 10, 10)) if width else detail
    return f"  {card['id']:>4}  {gist(card['title'], room):<{room}}  {detail}".rstrip()


def cost_text(cost: Json) -> str:
    """A cost, in which what was not reported is unknown, never zero. Empty if nothing has run."""
    parts = []
    if cost["dollars"] is not None:
        parts.append(f"${cost['dollars']:,.2f}")
    if cost["unpriced"]:
        parts.append(
            f"{counted(cost['unpriced'], 'run')} of unknown cost" if parts else "cost unknown"
        )
    tokens = f" ({cost['tokens']:,} tokens)" if cost["tokens"] else ""
    return " and ".join(parts) + tokens


def change_text(card: Json) -> str:
    change = card.get("change")
    if not change:
        return ""
    return f"{counted(change['files'], 'file')} +{change['added']:,} -{change['removed']:,}"


def credits_text(card: Json) -> str:
    parts = [card.get("commit", "")[:10] if card["state"] == "done" else card["state"]]
    for phase, verb in (("building", "built"), ("review", "reviewed")):
        credits = [credit for credit in card["worked_by"] if credit["phase"] == phase]
        if programs := card[f"{verb}_by"]:
            parts.append(f"{verb} by {' and '.join(programs)}")
        elif credits and not card["builds"]:  # Of a plain worker, only its claims are known.
            names = " and ".join(credit["agent"] for credit in credits)
            parts.append(f"{verb} by {names} in {duration(sum(each['ms'] for each in credits))}")
    return ", ".join(filter(None, [*parts, change_text(card)]))


def running_text(card: Json, now: int) -> str:
    holder = card["claimed_by_name"]
    phases = [credit["phase"] for credit in card["worked_by"] if credit["agent"] == holder]
    doing = "reviewing" if phases[-1:] == ["review"] else "building"
    facts = [f"{doing} for {duration(now - (card['claimed_at'] or now))}"]
    if card["rounds"]:
        facts.append(f"round {card['rounds'] + 1}")
    return ", ".join([*facts, holder]) + (f": {card['activity']}" if "activity" in card else "")


def waiting_text(card: Json, briefly: bool) -> str:
    if briefly and card["waits_for"]:
        return f"{'stuck behind' if card['stuck'] else 'after'} {listed(card['waits_for'])}"
    return str(card.get("why") or f"ready for {card['wants_role']}")


def attention_lines(client: Client, entry: Json, width: int | None = None) -> list[str]:
    behind = f"{entry['behind']} waiting behind it" if entry["behind"] else ""
    lines = [client.with_prefix(entry["why"])]
    if entry["reason"] == "parked":  # The way out follows, as commands.
        lines = [client.with_prefix(entry["why"].rpartition("; ")[0]) + "."]
    if entry["reason"] == "asking":
        question = client.with_prefix(entry["question"]).partition(OUTPUT_MARK)[0]
        lines = [f"> {line}" for line in question.splitlines() if line.strip()][-12:]
    lines += [typed(client, *words) for words in entry["commands"]]
    return [card_line(entry["thread"], behind, width), *(f"        {line}" for line in lines)]


def waiting_cards(board: Json) -> tuple[list[Json], int]:
    """The work that is ready or blocked, less what is listed as needing a person; and its count."""
    listed_ids = {entry["thread"]["id"] for entry in board["attention"]}
    cards = board["ready"]["threads"] + board["blocked"]["threads"]
    waiting = [card for card in cards if card["id"] not in listed_ids]
    return waiting, board["ready"]["count"] + board["blocked"]["count"] - len(cards) + len(waiting)


def progress_line(board: Json, plan: str | None) -> str:
    _, waiting = waiting_cards(board)
    counts = f"{board['held']['count']} running, {waiting} waiting"
    counts += f", {board['attention_count']} for a person"
    if not plan:
        return f"{board['finished']['count']} done in 24h, {counts}"
    progress = f"{plan}: {board['progress'].get('done', 0)} of {board['total']} done, {counts}"
    return "; ".join(filter(None, [progress, cost_text(board["cost"])]))


def rest_text(rest: Json, now: int) -> str:
    if rest["until"] is None:
        return f"{rest['agent']} is out of the run: {rest['why']}"
    until = time.strftime("%a %H:%M", time.localtime(rest["until"] / 1000))
    return (
        f"{rest['agent']} rests for {duration(rest['until'] - now)}, until {until}: {rest['why']}"
    )


def draw_board(
    client: Client, board: Json, plan: str | None, width: int | None = None
) -> list[str]:
    """The board as lines. With a screen's width, it is the brief table of a run."""
    alarms = [board[name] for name in ("damage", "wal_warning", "backup_error") if board[name]]
    lines = [progress_line(board, plan), *(f"Alarm: {alarm}" for alarm in alarms)]
    lines += [rest_text(rest, board["now"]) for rest in board["resting"]]
    if board["attention"]:
        lines += ["", "Needs a person"]
    for entry in board["attention"]:
        lines += attention_lines(client, entry, width)

    def add(heading: str, cards: list[Json], total: int, detail: Callable[[Json], str]) -> None:
        if cards:
            lines.extend(["", heading])
            lines.extend(card_line(card, client.with_prefix(detail(card)), width) for card in cards)
        if cards and total > len(cards):
            lines.append(f"        and {total - len(cards):,} more")

    most = 4 if width else BOARD_ROWS
    running = sorted(board["held"]["threads"], key=lambda card: card["id"])
    add("Running", running, board["held"]["count"], partial(running_text, now=board["now"]))
    waiting, total = waiting_cards(board)
    add("Waiting", waiting[:most], total, partial(waiting_text, briefly=bool(width)))
    add("Finished", board["finished"]["threads"][:most], board["finished"]["count"], credits_text)
    return lines


PLAN_FLAG = Argument("--plan", "only this plan", metavar="NAME")


@Command("board", Group.RUN, arguments=[PLAN_FLAG])
def run_board(client: Client, options: argparse.Namespace) -> int:
    """Show what needs a person, what is running, what waits and what has finished."""
    board = client.call("board", plan=options.plan)
    plans = [plan["name"] for plan in board["plans"]]
    if options.plan and not board["progress"] and options.plan not in plans:
        raise Fatal(f"there is no plan {options.plan!r}; the plans are: {listed(plans) or 'none'}")
    show(options, board, "\n".join(draw_board(client, board, options.plan)))
    return 0


def console_link(client: Client, plan: str | None) -> str:
    """The token is in the fragment, which a browser sends to no server, and so to no log."""
    token = ""
    if client.own:
        token = client.secret_setting("ADMIN_TOKEN")
    elif "version" not in json.loads(client.fetch("GET", "/health")):  # It is locked.
        token = client.credentials().get("token", "")
    fields = {name: value for name, value in (("plan", plan), ("token", token)) if value}
    query = urlencode(fields, quote_via=quote)
    return f"{client.url}/#/?{query}".removesuffix("#/?")


@Command("console", Group.RUN, arguments=[PLAN_FLAG])
def run_console(client: Client, options: argparse.Namespace) -> int:
    """Print a link to the console and, if a run has ended, serve it until Ctrl-C.

    It opens the plan that was run last, unless you name another.
    """
    plan = options.plan
    if client.own and not plan:
        plan = next((latest["name"] for latest in client.call("board")["plans"]), None)
    link = console_link(client, plan)
    show(options, {"link": link}, link)
    if client.own and client.own.is_held_here:
        note("the link works until Ctrl-C")
        interrupt_on_termination()
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(1)
    return 0


REMARKS = {
    "message": "said",
    "answer": "answered",
    "redo": "sent it back",
    "restated": "changed it in the plan",
    "accept": "accepted its work as it was",
}


def step_lines(step: Json) -> Iterator[str]:
    facts = [step["kind"]]
    if step["agent"]:
        cost = cost_text({**step, "unpriced": step["dollars"] is None})
        facts = [f"{step['kind']} by {step['agent']}", duration(step["ms"] or 0), cost]
    yield f"  {', '.join(facts)}: {step['outcome']}"
    yield from (f"      {line}".rstrip() for line in clip(step["note"], 4000).splitlines())
    yield from (f"      | {line}".rstrip() for line in clip(step["output"], 4000).splitlines())
    if step["old_tests"]:
        yield f"      It changes old tests: {listed(step['old_tests'], 30)}"


def remark_line(remark: Json) -> str:
    deed = f"{remark['author']} {REMARKS[remark['kind']]}"
    return deed if remark["kind"] == "accept" else f"{deed}: {gist(remark['body'], 2000)}"


def story_lines(story: Json) -> Iterator[str]:
    """A task's steps in numbered rounds, with what people said and did between them.

    A round is a build and what follows it. An unavailable agent's tries count with the next.
    """
    rounds, has_built = 0, True
    for event in sorted([*story["steps"], *story["remarks"]], key=lambda each: each["at"]):
        if event["kind"] in REMARKS:
            yield f"\n{remark_line(event)}"
            continue
        if event["kind"] == "build" and has_built:
            rounds += 1
            yield f"\nRound {rounds}"
        if event["kind"] == "build":
            has_built = event["outcome"] != "unavailable"
        yield from step_lines(event)


def diffs_of(repository: Repository, context: Json) -> Iterator[str]:
    """What a task has landed, and the work that it has kept but not landed."""
    thread = context["thread"]
    for commit in thread["commits"]:
        if commit.isalnum() and repository.commit_at(commit):
            yield f"\nLanded as {commit}\n{repository.diff(f'{commit}^', commit, '--stat')}"
    work = read_work(repository, WORK_REFS + context["stamp"])
    if work and not work.is_empty and thread["state"] != "done":
        yield f"\nKept, but not landed\n{repository.diff(work.base, work.tree, '--stat')}"


def follow_task(client: Client, thread_id: int) -> None:
    """Print what a task's agent does, from its log, until the task is over or needs a person."""
    log, position, activity = client.home / "logs" / f"thread-{thread_id}.log", 0, None
    while True:
        thread = client.call("get", thread_id=thread_id, limit=1)["thread"]
        actions = []
        with suppress(FileNotFoundError), open(log, "rb") as file:
            file.seek(position if position <= log.stat().st_size else 0)  # A full log starts again.
            lines = list(itertools.takewhile(lambda line: line.endswith(b"\n"), file))
            actions = [
                action_in(decoded(line).strip()) for line in lines[0 if position else -200 :]
            ]
            position = (position if position <= file.tell() else 0) + sum(map(len, lines))
        if not position and thread.get("activity") != activity:  # It runs on another machine.
            activity = thread.get("activity")
            actions = [activity or ""]
        if not all(map(say, filter(None, actions))):
            return
        if thread["state"] in (*RESOLUTIONS, "asking", "parked"):
            say(f"task {thread_id} is {thread['state']}")
            return
        time.sleep(0.5)


@Command(
    "show",
    Group.STEER,
    arguments=[
        Argument("thread_id", "the task's number", metavar="ID"),
        Argument("--follow", "print what its agent does, as it happens", action="store_true"),
    ],
)
def run_show(client: Client, options: argparse.Namespace) -> int:
    """Tell one task's story: its rounds, who built and reviewed it, its cost and its diff."""
    thread_id = ID.check("thread_id", options.thread_id.removeprefix("#"))
    if options.follow:
        with suppress(KeyboardInterrupt):
            follow_task(client, thread_id)
        return 0
    context = client.call("thread_context", thread_id=thread_id)
    card, story = context["thread"], client.call("list_steps", thread_id=thread_id, limit=MAX_LIMIT)
    lines = [f"task {thread_id} [{card['state']}] {one_line(card['title'])}"]
    why = client.with_prefix(card.get("why", ""))
    lines += filter(None, [why, card.get("activity"), credits_text(card), cost_text(story["cost"])])
    lines += story_lines(story)
    diffs: list[str] = []
    with suppress(Fatal):  # The story needs no repository.
        diffs += diffs_of(Repository(client.checkout.root), context)
    diff = utf8("\n".join(diffs)).decode()
    show(options, {"thread": card, **story, "diff": diff}, "\n".join([*lines, diff]).rstrip())
    return 0


# ==================================================================================================
# Commands for plans: following the base
# ==================================================================================================


class Base:
    """The branch that was checked out when a run made its own, which that one then follows."""

    def __init__(self, pipeline: Pipeline, record: Path, log: RunLog) -> None:
        self.repository, self.branch = pipeline.repository, pipeline.branch
        self.check, self.line, self.log = pipeline.check, pipeline.line, log
        self._record = record  # its name, and its commit when it was last followed

    @property
    def name(self) -> str | None:
        return load_json(self._record).get("name")

    @property
    def is_known(self) -> bool:
        return self._record.exists()

    def commit(self) -> str | None:
        return self.name and self.repository.commit_at(f"refs/heads/{self.name}")

    def adopt_head(self) -> None:
        ref = self.repository.git.maybe("symbolic-ref", "--quiet", "HEAD")
        name = ref.removeprefix("refs/heads/") if ref and ref != self.branch.ref else None
        save_json(self._record, {"name": name, "seen": self.repository.commit_at("HEAD")})

    def follow(self, tell: Callable[[str], None]) -> str:
        """Bring the base's new commits into the branch. Returns why a builder must, if one must."""
        repository, base, tip = self.repository, self.commit(), self.branch.tip()
        if not base:
            return ""
        followed = repository.fork_of(tip, load_json(self._record)["seen"])
        was_rewritten = followed and not repository.contains(base, followed)
        if followed and was_rewritten and not repository.has_work(base, followed, tip):
            rebase = ["git", "rebase", "--onto", str(self.name), followed[:12], self.branch.name]
            raise Fatal(
                f"{self.name} has been rewritten, and a merge would bring back what was taken out. "
                f"To move the work over, `{shell_line(rebase)} && "
                f"{shell_line(['git', 'switch', str(self.name)])}`, and start again."
            )
        why, is_followed = "", repository.contains(tip, base) and not was_rewritten
        try:
            if not is_followed and (was_rewritten or repository.contains(base, tip)):
                is_followed = self._move_to(base, tip)
            elif not is_followed:
                why = self._merge(base, tip)
                is_followed = not why
        except InTheWay as obstacle:
            raise Fatal(f"can't bring {self.name} into the branch: {obstacle}") from None
        if not is_followed and not (result := self.check.run(base, self.log)).passed:
            red = f"{self.name} fails by itself, so it is not merged into {self.branch.name}."
            tell(f"{red} {headline(result.failure)}")
            return ""
        if is_followed and base != tip and not repository.contains(tip, base):
            tell(f"{self.branch.name} now has what is new on {self.name}.")
        save_json(self._record, {"name": self.name, "seen": base})
        return why

    def _move_to(self, base: str, tip: str) -> bool:
        """Start afresh from the base, which has all of the branch's work."""
        if not (self.check.may_be_red or self.check.run(base, self.log).passed):
            return False
        with self.line.turn() as turn:
            return self.branch.advance(tip, base, turn)

    def _merge(self, base: str, tip: str) -> str:
        """Take a merge through the line, as one more candidate. Returns why it did not land."""
        work = work_of_merging(self.repository, tip, base)
        candidate = Candidate(work, f"Merge {self.name} into {self.branch.name}\n", self.log, never)
        with self.line.joined(candidate):
            while True:
                self.line.bring_to_front(candidate)
                if candidate.conflicts:
                    return utf8(f"The merge conflicts, in {listed(candidate.conflicts)}.").decode()
                if not candidate.result.passed:
                    return f"The merge does not pass. {candidate.result.failure}"
                if self.line.land(candidate):
                    return ""


# ==================================================================================================
# Commands for plans: what a run shows
# ==================================================================================================


def screen_size() -> tuple[int, int]:
    size = shutil.get_terminal_size()  # Before Python 3.11, this is zero where it is unknown.
    return size.columns or 80, size.lines or 24


def columns_taken(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in text)


class Display:
    """A live table on a terminal. Anywhere else, a line for each event."""

    def __init__(self, client: Client, options: argparse.Namespace, plan: str) -> None:
        self.client, self.options, self.plan = client, options, plan
        self.is_live = is_on_a_terminal() and not options.json and variable("TERM") != "dumb"
        self.changed = threading.Event()
        self._lock = threading.Lock()
        self._table: list[str] = []
        self._rows = 0  # that the table takes on the screen
        if self.is_live and os.name == "nt":
            os.system("")  # which turns on the console's escape codes

    def tell(self, event: Json) -> None:
        text = self.client.with_prefix(event["text"])
        if event["event"] == "took":
            text = f"task {event['thread_id']} taken by {event['agent']}"
        if event["event"] != "note":
            text = f"{time.strftime('%H:%M:%S')}  {gist(event.get('title', ''), 24):<24}  {text}"
        with self._lock:
            if not (self.is_live and event["event"] in ("took", "attention")):  # in the table
                self._erase()
                show(self.options, event, text)
                self._draw()
        self.changed.set()

    def say(self, text: str) -> None:
        self.tell({"event": "note", "text": text})

    def update(self, board: Json) -> None:
        if self.is_live:
            width, _ = screen_size()
            with self._lock:
                self._erase()
                self._table = ["", *draw_board(self.client, board, self.plan, width - 1)]
                self._draw()

    def close(self) -> None:
        with self._lock:
            self._erase()
            self._table = []

    def _erase(self) -> None:
        if self._rows:
            with suppress(OSError):
                sys.stdout.write(f"\r\x1b[{self._rows}A\x1b[J")
                sys.stdout.flush()
        self._rows = 0

    def _draw(self) -> None:
        """As many lines as fit, since what scrolls off the screen can't be erased."""
        width, height = screen_size()
        lines = []
        for line in self._table:
            line = printable(line).expandtabs()
            rows = max(math.ceil(columns_taken(line) / width), 1)
            if self._rows + rows >= height:
                break
            self._rows += rows
            lines.append(line)
        if lines:
            say("\n".join(lines))


def summary_lines(client: Client, timeline: Json, was_stopped: bool) -> Iterator[str]:
    """What landed, what needed no change, what changed old tests, and what did not land."""
    first = min((task["id"] for task in timeline["tasks"] if task["in_file"]), default=0)
    # A merge of the base counts with the plan beside which it was made.
    tasks = [t for t in timeline["tasks"] if t["in_file"] or ("merges" in t and t["id"] > first)]
    done = [task for task in tasks if task["state"] == "done" and not task.get("ticked")]
    has_dollars = timeline["cost"]["dollars"] is not None  # Else the heading says "cost unknown".
    sections: dict[str, list[str]] = {}

    def add(heading: str, task: Json, *facts: str) -> None:
        line = card_line(task, client.with_prefix(", ".join(filter(None, facts))))
        sections.setdefault(heading, []).append(line)

    for task in done:
        if "commit" in task:
            cost = cost_text({**task["cost"], "tokens": None}) if has_dollars else ""
            add("Landed", task, task["commit"][:10], change_text(task), cost)
    for task in done:
        if "commit" not in task:
            add("Done with no change", task)
    for task in done:
        if old_tests := task.get("change", {}).get("old_tests"):
            add("Changed old tests", task, listed(old_tests))
    for task in tasks:
        if task["state"] != "done" and (task["in_file"] or not task["resolution"]):
            add("Not done", task, why_not_done(task, was_stopped))
    for heading, lines in sections.items():
        yield from ("", heading, *lines)
    if landed := [str(task["id"]) for task in done if "commit" in task]:
        yield f"\nTo read a task: {typed(client, 'show', landed[0])}"
        yield f"To send one back: {typed(client, 'redo', landed[0], 'WHY')}"


def why_not_done(task: Json, was_stopped: bool) -> str:
    if task["state"] == "ready" and was_stopped:
        return f"waiting for a {task['wants_role']}"
    if task["state"] == "blocked" and was_stopped:
        return "waiting for other tasks"
    if task["state"] in ("asking", "parked"):  # The rest is told below, with what to type.
        return str(task["state"])
    return str(task.get("why", task["state"]))


# ==================================================================================================
# Commands for plans: `run`
# ==================================================================================================


class Run:
    """One `lattice run`: it starts the server and the workers, and shows the board."""

    def __init__(
        self, client: Client, options: argparse.Namespace, request: Json, teams: Sequence[Orders]
    ) -> None:
        self.client, self.options, self.request, self.teams = client, options, request, teams
        self.plan: str = request["plan"]
        self.prefix = f"{slug_of(self.plan)[-40:]}-"  # of its workers' names
        self.repository = Repository(client.checkout.root)
        name = options.into or f"lattice/{slug_of(self.plan)}"
        self.branch = Branch(self.repository, name, options.remote)
        self.display = Display(client, options, self.plan)
        self.held = ExitStack()
        self._told: set[tuple[str, int, int]] = set()  # of what needs a person

    def go(self) -> int:
        with self.held:
            self._lock_and_connect()
            try:
                code, summary = self._work()
            except (Fatal, ApiError, OSError) as error:
                self._notify(f"{self.plan}: the run has stopped: {error}")
                raise
            self._notify(summary)
        return code

    def _work(self) -> tuple[int, str]:
        client, options = self.client, self.options
        pipeline = open_pipeline(client, options, self.branch, options.workers)
        self.pipeline = self.held.enter_context(pipeline)
        self.log = RunLog(client.home / "logs", "start")
        record = client.data / "locks" / f"base-{file_name(self.branch.name)}.json"
        self.base = Base(self.pipeline, record, self.log)
        why_to_merge = self._ready_branch()
        self._clear_earlier_run()
        workers = [worker for orders in self.teams for worker in self._hire(orders)]
        try:
            self._post_plan()
            self._post_merge(why_to_merge, retry=True)
        except BaseException:
            for worker in workers:
                worker.leave()
            raise
        client.patience = math.inf
        crew, code = Crew(workers, on_end=self.display.changed.set), INTERRUPTED
        try:
            with closing(self.display), suppress(KeyboardInterrupt), crew:
                code = self._watch(crew, workers)
        except Fatal as error:
            crew.errors.append(error)
        client.patience, summary = 2, f"{self.plan}: the run was stopped."
        with suppress(Fatal) if code == INTERRUPTED or crew.errors else nullcontext():
            summary = self._finish(was_stopped=code == INTERRUPTED or bool(crew.errors))
        if crew.errors:
            raise crew.errors[0]
        return code, summary

    # Before any agent starts

    def _lock_and_connect(self) -> None:
        """Keep out a second run of this plan, and use a server of our own if there is no other."""
        client, options = self.client, self.options
        client.make_home()
        lock = run_lock_path(client, self.plan)
        if not self.held.enter_context(FileLock(lock)).take(0):
            advice = f"`{typed(client, 'board')}` shows how it goes"
            raise Fatal(f"{self.plan} is being run already; {advice}")
        is_named = options.url or variable("LATTICE_URL")
        originals = (folder / "agents.json" for folder in (client.home, client.data))
        was_used = any(client.folder.glob("*.json")) or any(map(Path.exists, originals))
        if client.own or not (is_named or was_used):
            if not self.held.enter_context(FileLock(lock.with_name("own-server"))).take(0):
                raise Fatal(
                    "another plan is being run here; for several at once, start a server and "
                    "set LATTICE_URL"
                )
            client.use_own_server(client.name or "lead")
        client.name = client.name or "lead"
        sign_in(client, None)
        save_json(lock.with_suffix(".json"), {"role": self.teams[0].role})
        if options.file != "-":
            save_json(last_run_path(client), {"folder": str(client.cwd), "options": vars(options)})

    def _ready_branch(self) -> str:
        """Make the branch, or bring its base into it. Returns why a builder must merge that."""
        branch, options = self.branch, self.options
        tip = branch.find_tip()
        for warning in self._warnings(tip or branch.first_tip()):
            self.display.say(warning)
        if not tip:  # Nothing is made until the check has passed where the branch will be.
            tip = branch.first_tip()
            self._refuse_if_red(tip)
            self.base.adopt_head()  # first: after a kill, a branch that is there has its base
            branch.advance(None, tip)
        made_by_format_2 = self.client.data / "locks" / f"made-{file_name(branch.name)}"
        is_a_runs = made_by_format_2.exists() or not (options.into or options.remote)
        if is_a_runs and not self.base.is_known:
            self.base.adopt_head()
        why_to_merge = self.base.follow(self.display.say)
        tip = branch.tip()
        self._refuse_if_red(tip)
        if not (why_to_merge or self.repository.contains(tip, "HEAD")):
            lacking = f"{branch.name} lacks some of HEAD's commits, which the agents will not see."
            self.display.say(lacking)
        return why_to_merge

    def _warnings(self, start: str) -> Iterator[str]:
        """What a person may not expect of a run that starts from this commit."""
        git = self.repository.git
        if not self.options.check:
            yield "There is no --check, so whatever an agent changes will land untested."
        changed = [entry[3:] for entry in git.entries("status", "--porcelain", "--no-renames")]
        if unseen := [path for path in changed if path != self.teams[0].plan_file]:
            yield f"The agents will not see your uncommitted changes: {listed(unseen, 3)}."
        for orders in self.teams:
            for agent in orders.agents:
                if agent.takes_our_flags:
                    what = "The reviewer" if orders.is_reviewer else "The agent"
                    yield f"{what} {agent.name} is run as: {shell_line(agent.command)}"
                for word in agent.command:
                    is_here = not os.path.isabs(word) and os.path.isfile(word)
                    names = self.client.checkout.names_of(word, self.client.cwd) if is_here else []
                    if is_here and not (
                        names and git.succeeds("cat-file", "-e", f"{start}:{names[0]}")
                    ):
                        yield f"A slot will have no {word}: commit it, or give its full path."

    def _refuse_if_red(self, commit: str) -> None:
        check = self.pipeline.check
        if check.may_be_red:
            return
        result = check.run(commit, self.log)
        if not result.passed:
            advice = ["If the plan is to mend this, give --start-red."]
            if not check.setup:
                advice.insert(0, check.setup_advice() or "A fresh clone may need --setup CMD.")
            raise Fatal(
                f"in a fresh clone, before any task: {headline(result.failure)}\nAll its output "
                f"is in {self.log.path}. {' '.join(advice)}"
            )

    def _clear_earlier_run(self) -> None:
        """Give back all that its workers held, so that none of it waits out a lease."""
        for agent in self.client.call("team")["agents"]:
            is_ours = agent["name"].startswith(f"{self.prefix}{agent['role']}-")
            if agent["status"] == STOPPED or agent.get("revoked") or not is_ours:
                continue
            earlier = self.client.named(agent["name"])
            if not earlier.credentials():
                if agent["presence"] == "active" and not self.options.remote:
                    raise Fatal(
                        f"{self.plan} is being run already, elsewhere, by {agent['name']}; "
                        "to join in, both need --remote"
                    )
            elif lock := lock_worker_name(earlier):
                with lock:
                    list(give_back(earlier, self.teams[0]))
                    earlier.call("status", status=STOPPED)
        tidy_work(self.client, self.pipeline)

    def _hire(self, orders: Orders) -> list[StrictWorker]:
        workers: list[StrictWorker] = []
        for number in itertools.count(1):
            if len(workers) == self.options.workers:
                break
            client = self.client.named(f"{self.prefix}{orders.role}-{number}")
            if lock := lock_worker_name(client):
                self.held.enter_context(lock)
                if sign_in(client, orders.role):
                    client.call("status", status="")
                    workers.append(StrictWorker(client, orders, self.display.tell, self.pipeline))
        return workers

    def _post_plan(self) -> None:
        client, say = self.client, self.display.say
        posted = client.call("plan", repository=self.repository.id, managed=True, **self.request)
        hint = posted.get("hint", "")
        if hint.startswith("No agent has the role"):  # The board will tell, once the workers ask.
            hint = ""
        say(f"{self.plan}: {counts_text(posted)}. {hint}".strip())
        tasks = self._tasks_of_file()
        self._refuse_if_work_is_lost(tasks)
        landed = already_landed(self.branch, self.branch.tip(), self.request)
        skipped = []
        for task in tasks:
            if task["state"] == "done":
                skipped.append(Skipped(task["title"], task.get("commit"), task["id"]))
            elif task["key"] in landed and not task["builds"]:
                skipped.append(Skipped(task["title"], landed[task["key"]], task["id"]))
        for line in skipped_lines(client, skipped):
            say(line)
        if posted["created"] == len(posted["threads"]) and not landed:
            say(pace_of(self.request["tasks"], self.options.workers))
        follows = f", which follows {self.base.name}" if self.base.name else ""
        say(f"Branch: {self.branch.name}{follows}")
        say(f"Console: {console_link(client, self.plan)}")
        say(f"Logs: {client.home / 'logs'}")

    def _timeline(self) -> Json:
        return self.client.call("timeline", plan=self.plan, spans=self.options.json)

    def _tasks_of_file(self) -> list[Json]:
        """The threads of the tasks that the file leaves unticked."""
        ticked = {task["key"] for task in self.request["tasks"] if task.get("done")}
        return [t for t in self._timeline()["tasks"] if t["in_file"] and t["key"] not in ticked]

    def _refuse_if_work_is_lost(self, tasks: Sequence[Json]) -> None:
        """Stop if a task is done, but neither the branch nor its base has its work in any form."""
        client, branch = self.client, self.branch
        lost = [task for task in tasks if task["state"] == "done" and "commit" in task]
        lost.sort(key=lambda task: task["revision"])
        for history in filter(None, [branch.tip(), self.base.commit()]):
            landings = branch.landings(history) if lost else {}
            ours = set(landings.values())
            lost = [
                task
                for task in lost
                if task["commit"] not in ours
                and client.call("thread_context", thread_id=task["id"])["stamp"] not in landings
            ]
            lacking = self.repository.lacking(history, [task["commit"] for task in lost])
            lost = [task for task in lost if task["commit"] in lacking]
        if lost:
            titles = listed([f'{task["id"]} "{gist(task["title"], 60)}"' for task in lost], 30)
            restore = shell_line(["git", "branch", "-f", branch.name, lost[-1]["commit"][:12]])
            redo = typed(client, "redo", str(lost[0]["id"]), "Its commit was lost.")
            raise Fatal(
                f"these tasks landed, but neither {branch.name} nor its base now has their work: "
                f"{titles}. To put it back, `{restore}`. To have one built again, `{redo}`. To go "
                "on without one, tick it in the plan. Then start again."
            )

    def _post_merge(self, why: str, retry: bool = False) -> bool:
        """Make the merge of the base a task, if it needs a builder. True if that is new work."""
        client, base, name = self.client, self.base.commit(), self.base.name
        for task in self._timeline()["tasks"]:
            if "merges" not in task or task["resolution"]:
                continue
            client.call("subscribe", thread_id=task["id"])
            if why and base and self.repository.contains(base, task["merges"]):
                if retry and task["state"] == "parked":
                    client.call("update", thread_id=task["id"], reopen=True)
                return False
            client.call("close", thread_id=task["id"], cancel=True)
        if why:
            body = (
                f"{name} has moved on since {self.branch.name} last took its commits. The folder "
                "has the two merged. Make that work, keeping the aims of both sides: where "
                f"{name} has renamed or removed something, follow it.\n\n{why}"
            )
            title, role = f"Merge {name} into {self.branch.name}", self.teams[0].role
            fields = {"wants_role": role, "priority": 0, "plan": self.plan, "merges": base}
            client.call("create", title=gist(title), body=as_message(body), **fields)
            self.display.say(f"{title} is now a task. {headline(why)}")
        return bool(why)

    # While they work

    def _watch(self, crew: Crew, workers: Sequence[StrictWorker]) -> int:
        """Show the board until all is done, or nothing more can be."""
        plan_file, changed = Path(self.options.file), self.display.changed
        edited, has_followed = inode_and_time(plan_file), False
        while not (crew.errors or all(worker.has_asked for worker in workers)):
            time.sleep(0.01)
        while not crew.errors:
            changed.clear()
            board = self.client.call("board", plan=self.plan)
            self.display.update(board)
            self._tell_of_attention(board)
            if self._is_at_an_end(board):
                if has_followed or not self._post_merge(self.base.follow(self.display.say)):
                    return NEEDS_A_PERSON if board["open"] and self._has_open_work() else 0
                has_followed = True
                continue
            if inode_and_time(plan_file) != edited:
                edited = inode_and_time(plan_file)
                flags = ["--name", self.plan, "--role", str(self.teams[0].role)]
                again = typed(self.client, "plan", os.path.abspath(plan_file), *flags)
                self.display.say(f"{self.options.file} has changed. To apply that: {again}")
            if changed.wait(2) and board["open"] > 1:
                time.sleep(0.1)  # Events come in bursts.
        return REFUSED

    def _has_open_work(self) -> bool:
        return bool(self.client.call("board", plan=self.plan)["open"])

    def _is_at_an_end(self, board: Json) -> bool:
        if self.pipeline.budget.is_spent and not board["held"]["count"]:
            moving = [t for t in self._timeline()["tasks"] if t["state"] in ("ready", "held")]
            reviews = [t for t in moving if t["wants_role"] == REVIEWER and "why" not in t]
            return not (reviews or any(task["state"] == "held" for task in moving))
        waits = self.options.wait or is_on_a_terminal()
        return not board["open"] or (board["stalled"] >= board["open"] and not waits)

    def _tell_of_attention(self, board: Json) -> None:
        for entry in board["attention"]:
            card = entry["thread"]
            key = (entry["reason"], card["id"], card["revision"])
            if key not in self._told:
                self._told.add(key)
                text = f"task {card['id']} needs a person."
                if entry["reason"] not in ("asking", "parked"):  # Else its worker has said why.
                    text += f" {entry['why']}"
                if entry["commands"]:
                    text += f" Type: {typed(self.client, *entry['commands'][0])}"
                event = {"event": "attention", "thread_id": card["id"], "title": card["title"]}
                self.display.tell({**event, "text": text})
                heading = f"{self.plan}: task {card['id']} needs a person."
                self._notify("\n".join([heading, *attention_lines(self.client, entry)]))

    def _notify(self, message: str) -> None:
        if not self.options.notify:
            return
        log = RunLog(self.client.home / "logs", "notify")
        runner = Runner(self.client.cwd, environment_for_commands(), log, 30, never, tidy=False)
        with suppress(OSError):  # On a full disk, the cause of the stop matters more.
            ran = runner.run(self.options.notify, printable(message).strip() + "\n")
            if ran.code != 0:
                self.display.say(f"--notify {ran.ending}: {gist(ran.excerpt(600)) or 'no output'}")

    # At the end

    def _finish(self, was_stopped: bool) -> str:
        """Show what landed, what did not and why, and how to merge the branch; and return that."""
        client, branch = self.client, self.branch
        self.pipeline.slots.clear(patience=2)  # A killed run's guards hold theirs for a second.
        tidy_work(client, self.pipeline)
        tip = branch.tip()
        branch.catch_up(tip)
        self._refuse_if_work_is_lost(self._tasks_of_file())
        timeline = self._timeline()
        done = f"{self.plan}: {timeline['progress'].get('done', 0)} of {timeline['total']} done"
        heading = "; ".join(filter(None, [done, cost_text(timeline["cost"])]))
        lines = ["", f"{heading}.{' Stopped.' if was_stopped else ''}"]
        lines += summary_lines(client, timeline, was_stopped)
        attention = client.call("board", plan=self.plan)["attention"]
        calls = [entry for entry in attention if entry["reason"] in ("asking", "parked")]
        if calls:
            lines += ["", "Needs a person"]
        for entry in calls:
            lines += attention_lines(client, entry)
        lines += ["", *self._advice(timeline["tasks"]), self._how_to_merge(tip)]
        text = "\n".join(lines)
        event = {"event": "end", "branch": branch.name, "tip": tip, "cost": timeline["cost"]}
        show(self.options, {**event, "tasks": timeline["tasks"]}, text)
        return text

    def _advice(self, tasks: Sequence[Json]) -> Iterator[str]:
        budget, line, check = self.pipeline.budget, self.pipeline.line, self.pipeline.check
        if budget.is_spent:
            yield f"It has spent ${budget.spent:,.2f} of its --budget of ${budget.limit:,.2f}."
        if budget.unpriced and (budget.limit or budget.spent):
            runs = [f"{name} ({counted(count, 'run')})" for name, count in budget.unpriced.items()]
            yield f"These reported no dollars, so they are not counted: {listed(runs)}."
        if line.landed > 2 and 2 * line.held_up > line.landed:
            yield (
                "Most landings waited for the check. If checks share no port or database, "
                f"--parallel-checks {max(self.options.workers, check.parallel + 1)} is faster."
            )
        if check.setup_advice() and any(map(self._failed_with_new_packages, tasks)):
            yield f"A task changed what the project needs, and then failed. {check.setup_advice()}"
        if any(not task["resolution"] for task in tasks):
            again = typed(self.client, "run") if self.options.file != "-" else "the same command"
            has_parked = any(task["state"] == "parked" for task in tasks)
            retry = ", and give parked tasks another try" if has_parked else ""
            yield f"To go on from here{retry}: {again}"

    def _failed_with_new_packages(self, task: Json) -> bool:
        if task["state"] != "parked":
            return False
        steps = self.client.call("list_steps", thread_id=task["id"])["steps"]
        names = {posixpath.basename(file["path"]) for step in steps for file in step["files"] or ()}
        return any(step["kind"] == "check" for step in steps) and not names.isdisjoint(SETUP_FOR)

    def _how_to_merge(self, tip: str) -> str:
        repository, name = self.repository, self.branch.name
        has_same_files = repository.tree_of(tip) == repository.tree_of("HEAD")
        if has_same_files or repository.contains("HEAD", tip):
            return f"HEAD has all that is on {name}."
        if repository.contains(tip, "HEAD"):
            return f"To take the work: {shell_line(['git', 'merge', name])}"
        return f"The work is on {name}. That lacks some of HEAD's commits, so no merge is checked."


def last_run_path(client: Client) -> Path:
    """Where a checkout's last run is kept: in git's own folder, which no clone brings along."""
    return client.data / f"last-run-{digest(str(client.checkout.root))[:10]}.json"


def repeat_last_run(client: Client, options: argparse.Namespace) -> int:
    """Run the last run again, with any flags that were given now in place of its own."""
    last = load_json(last_run_path(client))
    if not last:
        raise Fatal("nothing has been run here yet; give a FILE, as in `run TASKS.md`", USAGE)
    given = {name: value for name, value in vars(options).items() if value}
    if options.agents or options.command:
        given.update(agents=options.agents, command=options.command)
    again = argparse.Namespace(**{**vars(options), **last["options"], **given})
    again.words = last["options"]["words"]
    note(f"as last time, in {last['folder']}: run {shell_line(again.words)}")
    os.chdir(last["folder"])
    url, name = again.url or variable("LATTICE_URL"), again.acting_as or variable("LATTICE_AGENT")
    with closing(Client(url, name, Path.cwd(), home=again.home)) as client:
        return run_run(client, again)


@Command(
    "run",
    Group.RUN,
    usage="lattice run [FILE] [options] [-- COMMAND [ARGS ...]]",
    arguments=[
        Argument("file", f"{PLAN_FILE.help}; with none, the last run is repeated", nargs="?"),
        *LANDING_ARGUMENTS,
        Argument("--reviewer", "an agent that must approve each change", metavar="NAME|COMMAND"),
        Argument(
            "--workers", "builders, and as many reviewers; default 3", metavar="N", type=small_count
        ),
        Argument(
            "--notify", "run this, with a message on stdin, when you are needed", metavar="CMD"
        ),
        Argument("--into", "the branch to land on; default lattice/NAME", metavar="BRANCH"),
        Argument("--wait", "wait for a person, even with no terminal", action="store_true"),
        *PLAN_ARGUMENTS,
        *WORKER_ARGUMENTS,
    ],
    takes_command=True,
)
def run_run(client: Client, options: argparse.Namespace) -> int:
    """Work a Markdown plan to its end, onto a branch where every commit passed your check.

        lattice run TASKS.md --setup "npm ci" --check "npm test" --agent claude --reviewer codex

    Each task's agent gets a briefing on stdin, in a clone of its own, where LATTICE_CHECKOUT names
    your checkout. What it changes is merged with the branch, checked in a fresh clone, reviewed,
    and landed as one commit. `plan --help` explains the file.

    An --agent ends with a line `VERDICT: done`, `failed`, `ask` or `unchanged`, and a reviewer with
    `approve`, `rework` or `ask`. A script after -- is run as typed, and may just edit files. While
    an agent is at a limit or exits 75, the next one is used.

    With no server named or in use, it starts its own. After any stop, `lattice run` goes on from
    where it was. Exit 0: all is done or cancelled. 6: what is left needs a person, or more budget.
    1: something is broken. 130: Ctrl-C.
    """
    if options.file is None:
        return repeat_last_run(client, options)
    refuse_blank_flags(options, ["into", "check", "setup", "remote", "reviewer", "notify"])
    role, options.workers = options.role or BUILDER, options.workers or 3
    request = plan_request(client, options, role)
    if options.dry_run:
        return show_dry_run(client, options, request)
    agents = agents_from(options)
    builders = Orders(
        agents=agents,
        role=role,
        then=REVIEWER if options.reviewer else None,
        lease_seconds=options.lease_seconds,
        timeout=options.timeout or USUAL_TIMEOUT,
        plan=request["plan"],
        rounds=options.rounds or USUAL_ROUNDS,
        agent_roles=agent_roles(options, agents, role),
        plan_file=next(iter(client.checkout.names_of(options.file, client.cwd)), None),
    )
    teams = [builders]
    if options.reviewer:
        if name_key(role) in (REVIEWER, ANY):
            raise Fatal(f"with --reviewer, --role can't be {role}", USAGE)
        reviewer = reviewer_for(options.reviewer, agents if options.agents else [])
        changes: Json = {"role": REVIEWER, "then": None, "rework": role, "agent_roles": ()}
        teams.append(builders._replace(agents=[reviewer], **changes))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has it ignored.
    interrupt_on_termination()
    allow_connections(200 + 60 * options.workers)  # macOS starts with 256 open files.
    return Run(client, options, request, teams).go()


# ==================================================================================================
# Commands that run the server
# ==================================================================================================


def setting_argument(name: str) -> Argument:
    setting, default = SETTINGS[name], getattr(DEFAULTS, name)
    flag = flag_for(name)
    if default is False:
        return Argument(flag, setting.help, metavar=setting.variable, nargs="?", const="1")
    if name == "db_path":
        default = f"{IMAGE_DB_PATH} if it exists, else {default}, in .git/ if there is one"
    usual = "" if default in (None, frozenset()) else f"; default {default}"
    return Argument(flag, setting.help + usual, metavar=setting.variable)


def move_out_of_working_tree() -> Path:
    """Move the default data of an earlier release to where `git clean` spares it."""
    old, new = DEFAULTS.db_path.parent, data_folder_in_git()
    if new and DEFAULTS.db_path.exists() and not old.is_symlink():
        try:
            move_data_folder(old, new)
            note(f"moved {old} to {new}, where `git clean` spares it")
        except OSError as error:
            note(f"warning: can't move {old} to {new}: {error.strerror}")
    return usual_database()


@Command("serve", Group.SERVER, arguments=list(map(setting_argument, SETTINGS)), online=False)
def run_serve(options: argparse.Namespace) -> int:
    """Run the server. This is what happens with no command."""
    config = read_config(vars(options), os.environ)
    if not (options.db_path or variable("DB_PATH") or os.path.exists(IMAGE_DB_PATH)):
        config = config._replace(db_path=move_out_of_working_tree())
    wanted = config.max_connections
    config = config._replace(max_connections=allow_connections(wanted))
    collector = read_collector(os.environ, note)
    threading.stack_size(4 << 20)  # enough, on any platform, for the deepest JSON that parses
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has it ignored.
    stop_signals = [signal.SIGINT, *interrupt_on_termination()]
    logs = Logs(config.db_path.with_name("audit.jsonl"), sys.stdout, sys.stderr, collector)
    with ExitStack() as running, suppress(KeyboardInterrupt):
        running.callback(logs.close)
        try:
            server = Server(config, Clock(), logs)
        except sqlite3.Error as error:
            advice = "is the disk full?" if is_disk_full(error) else "see `restore --help`"
            raise Fatal(f"can't use {config.db_path}: {error}; {advice}") from None
        server.start()
        running.callback(server.stop)
        for stop_signal in stop_signals:  # A second one must not cut in.
            running.callback(signal.signal, stop_signal, signal.SIG_IGN)
        logs.warn(f"listening on {server.url} with {config.db_path}")
        if (config.trust_proxy or not server.on_loopback) and not config.join_token:
            logs.warn(
                "open mode: any caller on a private network can read all and act as any agent; "
                "LATTICE_JOIN_TOKEN locks it"
            )
        if config.max_connections < wanted:
            logs.warn(
                f"the limit on open files (ulimit -n) allows {config.max_connections} connections"
            )
        while True:
            time.sleep(1)
    return 0


@Command(
    "restore",
    Group.SERVER,
    arguments=[Argument("file", "the backup"), setting_argument("db_path")],
    online=False,
)
def run_restore(options: argparse.Namespace) -> int:
    """Replace the database with a backup. Stop the server first; the old database is kept.

    All that came after the backup is undone, revocations and new secrets included.
    """
    source = parse_location(options.file)
    path = read_config(vars(options), {"DB_PATH": variable("DB_PATH")}).db_path
    try:
        kept = restore_database(source, path)
    except sqlite3.Error as error:
        raise Fatal(f"can't restore from {source}: {error}") from None
    say(f"restored {path} from {source}" + (f"; the old database is {kept}" if kept else ""))
    say("agents revoked since the backup must be revoked again")
    return 0


# ==================================================================================================
# Main
# ==================================================================================================

CLIENT_ARGUMENTS = (
    Argument("--url", f"or LATTICE_URL; default {DEFAULT_URL}"),
    Argument("--as", "or LATTICE_AGENT", dest="acting_as", metavar="NAME"),
    Argument("--json", "print the server's reply", action="store_true"),
    Argument("-C", "run in this folder, and on its own server if any", dest="cwd", metavar="DIR"),
    Argument("--dir", "or LATTICE_DIR: another folder for logs and credentials", dest="home"),
)


def field_argument(command: Command, op: Operation, name: str) -> Argument:
    """Required fields and the body are typed bare; the others are flags of the same name."""
    kind, flag = op.fields[name].schema["type"], flag_for(name)
    about = op.fields[name].doc.replace("the repository's root", "the current folder")
    if name == "body":
        return Argument(name, f"{about}; - reads stdin", nargs="?")
    if name in command.positional:
        return Argument(name, about, nargs="*" if kind == "array" else "?")
    if name in op.required:
        return Argument(name, about, nargs="+" if kind == "array" or name == "q" else None)
    if kind == "array":
        return Argument(flag, about, nargs="+", action="extend")
    if kind != "boolean":
        return Argument(flag, about)
    if op.method == "GET" or op.defaults[name] is True:  # as in --claimed false
        return Argument(flag, about, nargs="?", const="true", metavar="true|false")
    if op.defaults[name] is None:
        return Argument(flag, about, action=argparse.BooleanOptionalAction)
    return Argument(flag, about, action="store_true", default=None)


def arguments_of(command: Command) -> list[Argument]:
    """All that may be typed after a verb."""
    arguments = list(command.arguments)
    if not command.function:
        op = VERBS[command.verb]
        arguments = [field_argument(command, op, name) for name in op.offered]
    return [*arguments, *CLIENT_ARGUMENTS] if command.online else arguments


class GivenOnce(argparse.Action):
    """Refuses a flag with two values, of which argparse would drop the first without a word."""

    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        if vars(options).setdefault("given", {}).setdefault(self.dest, value) != value:
            parser.error(f"{flag} must be given once")
        setattr(options, self.dest, value)


class Parser(argparse.ArgumentParser):
    """A parser whose errors say how to mend the usual slips."""

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments") and "-- COMMAND" in (self.usage or ""):
            message += '. Put -- before the command, and quotes around one like --check "make -s"'
        elif message.startswith(("unrecognized arguments: -", "the following arguments")):
            message += ". Text that starts with a dash goes last, after --"
        super().error(printable(message))


def parser_for(command: Command, arguments: Iterable[Argument], **settings: Any) -> Parser:
    import inspect

    parser = Parser(
        prog=f"lattice {command.verb}",
        usage=command.usage,
        description=inspect.cleandoc(command.doc),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        **settings,
    )
    for argument in arguments:
        usual: Json = {"action": GivenOnce}
        if not argument.name.startswith("-"):
            usual = {"metavar": argument.name.upper()}
        parser.add_argument(argument.name, help=argument.help, **{**usual, **argument.shape})
    return parser


def first_clause(doc: str) -> str:
    clause = doc.partition("\n")[0]
    for stop in (". ", ": ", "; "):
        clause = clause.partition(stop)[0]
    return clause.rstrip(".:;")


def overview() -> str:
    """What `lattice --help` prints."""
    lines = [
        "usage: lattice [COMMAND] [ARGS ...]",
        "",
        "Turn a plan into a green branch: lattice run TASKS.md --check CMD --agent claude",
        "With no command, it is a server where coding agents talk and divide work.",
    ]
    for group in Group:
        lines += ["", group.value]
        for command in sorted(COMMANDS.values(), key=lambda each: each.verb != "run"):
            if command.group is group:
                lines.append(f"  {command.verb:<14}{first_clause(command.doc)}")
    lines += [
        "",
        "`lattice COMMAND --help` says more; `serve --help` lists the settings.",
        "Exit codes: 0 done, 1 refused, 2 usage, 3 conflict, 4 nothing available, 5 unreachable,",
        "6 what is left of a run needs a person.",
    ]
    return "\n".join(lines)


def split_verb(argv: list[str]) -> tuple[str, list[str]]:
    """The verb, and all the other words. A client's flags may come before it."""
    flags = [argument.name for argument in CLIENT_ARGUMENTS]
    at = 0
    while at < len(argv) and argv[at].partition("=")[0] in flags:
        at += 1 if argv[at] == "--json" or "=" in argv[at] else 2
    verb = argv[at] if at < len(argv) else ""
    if at == 0 and verb[:1] in ("", "-") and verb not in ("-h", "--help", "--version"):
        return "serve", argv
    return verb, argv[:at] + argv[at + 1 :]


def parse_arguments(command: Command, words: list[str]) -> argparse.Namespace:
    """Read the flags, wherever they stand, and then the bare words. What follows -- is no flag."""
    arguments = arguments_of(command)
    options = argparse.Namespace(verb=command.verb, words=words)
    end = words.index("--") if "--" in words else len(words)
    flags = [argument for argument in arguments if argument.name.startswith("-")]
    _, bare = parser_for(command, flags, add_help=False).parse_known_args(words[:end], options)
    if command.takes_command:
        options.command = words[end + 1 :]
    elif words[end + 1 :]:
        bare += words[end:]
    parser = parser_for(command, arguments)
    parser.parse_args(bare, options)
    for switch, following in zip(words[:end], words[1:end]):
        is_switch = vars(options).get(switch[2:].replace("-", "_")) is True
        if is_switch and switch != "--json" and following.lower() in ("true", "false"):
            parser.error(f"{switch} takes no value")  # It would pass for the body.
    return options


def client_for(options: argparse.Namespace) -> Client:
    """Flags beat variables: with -C, none leads away from that folder's own server."""
    name = options.acting_as or variable("LATTICE_AGENT")
    if options.cwd:
        os.chdir(options.cwd)
        client = Client(options.url or "", name, Path.cwd(), home=options.home or "")
        if client.own:
            return client
    return Client(options.url or variable("LATTICE_URL"), name, Path.cwd(), home=options.home)


def run_command(command: Command, options: argparse.Namespace) -> int:
    """Run a command. A refusal is printed, and becomes its exit code."""
    function: Callable[..., int] = command.function or run_operation
    if not command.online:
        return function(options)
    client = client_for(options)
    try:
        with closing(client):
            return function(client, options)
    except ApiError as error:
        if options.json:
            show(options, error.reply, "")
        note(client.with_prefix(error_text(error)))
        return CONFLICT if error.status == 409 else REFUSED


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["hook"] and "--help" not in words:  # argparse's exit 2 would block the agent
        return run_hook(words[1:])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    verb, words = split_verb(words)
    if verb in ("-h", "--help", "help", "--version"):
        say(f"lattice {__version__}" if verb == "--version" else overview())
        sys.exit(0)  # as argparse ends every other --help
    if verb not in COMMANDS:
        note(f"no command {verb!r}. {did_you_mean(verb, COMMANDS)}`lattice --help` lists them.")
        sys.exit(USAGE)
    try:
        return run_command(COMMANDS[verb], parse_arguments(COMMANDS[verb], words))
    except (Fatal, OSError, sqlite3.Error) as error:
        note(str(error))
        return error.code if isinstance(error, Fatal) else REFUSED
    except KeyboardInterrupt:
        return INTERRUPTED


# ==================================================================================================
# Console
# ==================================================================================================


# This is a copy: edit admin.html, then run .ci/embed.py.
CONSOLE = r"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Lattice</title>
<link rel="icon" href="data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg'
  viewBox='0 0 16 16'%3E%3Cpath d='M1 6l9 9M6 1l9 9M1 10l9-9M6 15l9-9' stroke='%236366f1'
  stroke-width='2' stroke-linecap='round'/%3E%3C/svg%3E">
<style>
/* ---- Colours and plain elements -------------------------------------------------------------- */

:root {
  color-scheme: light dark;
  --page: #f6f6f8; --panel: #fff; --well: #eeeef2; --line: #e0e0e7; --edge: #c3c4cf;
  --ink: #1b1c24; --soft: #5c5f6e; --accent: #4a47d1; --wash: #d6d6f7;
  --good: #14733f; --warn: #8f5200; --bad: #b9252b; --shadow: 0 1px 2px #1b1c240d;
  --review: #0b7278; --amber: #f3bd54; --stripe: #f9d78f;
  --mono: ui-monospace, "SF Mono", "JetBrains Mono", Menlo, Consolas, monospace;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #101116; --panel: #1a1b22; --well: #24252e; --line: #2c2e39; --edge: #4a4d5d;
    --ink: #e9eaf0; --soft: #a0a3b3; --accent: #a5a6ff; --wash: #3a3b68;
    --good: #62cf92; --warn: #efb65c; --bad: #ff9190; --shadow: none;
    --review: #5ccfd1; --amber: #e0a746; --stripe: #efc577;
  }
}
* { box-sizing: border-box; margin: 0; min-width: 0; }
html { overflow-anchor: none; } /* The script keeps the reader's place, in every browser. */
[hidden] { display: none !important; }
body { background: var(--page); color: var(--ink); overflow-wrap: anywhere;
  font: 14px/1.45 Inter, system-ui, -apple-system, "Segoe UI", sans-serif; }
h1 { font-size: 22px; font-weight: 650; letter-spacing: -.02em; line-height: 1.25; }
h2 { font-size: 14px; font-weight: 600; }
ul, ol { padding: 0; list-style: none; }
a { color: inherit; text-decoration: none; }
a:hover, p a, .link { color: var(--accent); }
p a { text-decoration: underline; text-underline-offset: 2px; }
:focus-visible { outline: 2px solid var(--accent); outline-offset: 2px; }
h1:focus-visible { outline: none; }
code { font: 12.5px/1.55 var(--mono); font-variant-ligatures: none; background: var(--well);
  padding: 1px 5px; border-radius: 4px; }
pre { background: var(--well); padding: 10px 12px; border-radius: 8px; max-height: 60vh;
  overflow: auto; }
pre code { padding: 0; }
button, .button, input, select { font: inherit; color: inherit; background: var(--panel);
  height: 34px; border: 1px solid var(--edge); border-radius: 7px; padding: 0 10px; }
button, .button { height: 30px; font-size: 13px; font-weight: 500; cursor: pointer; flex: none; }
.button { display: flex; align-items: center; }
[type=checkbox] { width: 16px; height: 16px; accent-color: var(--accent); }
select { appearance: none; padding-right: 28px; text-overflow: ellipsis; background:
  linear-gradient(45deg, transparent 50%, var(--soft) 50%) right 15px center / 5px 5px no-repeat,
  linear-gradient(135deg, var(--soft) 50%, transparent 50%) right 10px center / 5px 5px no-repeat
  var(--panel); }
button:hover, .button:hover { background: var(--well); }
form button { height: 34px; padding: 0 14px; }
:disabled { opacity: .5; cursor: default; }
::placeholder { color: var(--soft); }
.primary, .primary:hover { background: var(--tone, var(--accent)); color: var(--panel); border: 0; }
summary { cursor: pointer; color: var(--soft); font-size: 13px; padding: 8px 4px; }
mark { background: var(--wash); color: inherit; border-radius: 2px; }

/* ---- Parts that views share ------------------------------------------------------------------ */

.good { --tone: var(--good); } .warn { --tone: var(--warn); } .bad { --tone: var(--bad); }
.busy { --tone: var(--accent); } .calm { --tone: var(--soft); }
.icon { width: 16px; height: 16px; flex: none; fill: none; stroke: var(--tone, currentColor);
  stroke-width: 1.5; stroke-linecap: round; stroke-linejoin: round; }
.soft { color: var(--soft); font-size: 12.5px; font-weight: 400; }
.id, time { font-variant-numeric: tabular-nums; white-space: nowrap; }
.id { color: var(--soft); font-size: 12.5px; font-weight: 400; flex: none; }
.title { font-weight: 550; }
.row { display: flex; align-items: center; gap: 6px 8px; }
.wrap { flex-wrap: wrap; }
.end { margin-left: auto; }
.stack { display: grid; gap: 8px; align-content: start; }
.panel { background: var(--panel); border: 1px solid var(--line); border-radius: 10px;
  box-shadow: var(--shadow); }
.panel > header { padding: 0 16px; min-height: 46px; }
.tag { display: inline-flex; align-items: center; gap: 4px; padding: 1px 7px; border-radius: 5px;
  font-size: 12px; font-weight: 500; color: var(--tone, var(--soft));
  background: color-mix(in srgb, currentColor 10%, var(--panel)); }
.tag .icon { width: 13px; height: 13px; }
.state, .who { display: inline-flex; align-items: center; gap: 6px; vertical-align: top; }
.who { font-weight: 550; color: var(--ink); }
.who::before { content: attr(data-initial) / ""; flex: none; width: 20px; height: 20px;
  border-radius: 50%; font-size: 10.5px; line-height: 20px; text-align: center; color: #fff;
  background: var(--hue); overflow: hidden; }
.hue0 { --hue: #5b59d6; } .hue1 { --hue: #0d7a80; } .hue2 { --hue: #b04a86; }
.hue3 { --hue: #a45f16; } .hue4 { --hue: #3170bd; } .hue5 { --hue: #54782a; }
.none { color: var(--soft); text-align: center; padding: 28px 16px; }
.unseen { position: absolute; width: 1px; height: 1px; overflow: hidden; clip-path: inset(50%); }
.tabs { display: flex; flex-wrap: wrap; margin-left: auto; padding: 2px; border-radius: 8px;
  background: var(--well); }
.tabs a { padding: 3px 9px; border-radius: 6px; font-size: 12.5px; color: var(--soft); }
.tabs [aria-current] { background: var(--panel); color: var(--ink); font-weight: 600;
  box-shadow: 0 0 0 1px var(--line); }
.target { box-shadow: 0 0 0 2px var(--accent); }
.gone { opacity: .45; }
/* A long question starts out scrolled to its end, where the question is. */
blockquote { display: flex; flex-direction: column-reverse; max-height: 15em; overflow-y: auto;
  padding-left: 12px; border-left: 3px solid var(--amber); }
.commands { gap: 6px; }
.command { padding: 3px 3px 3px 6px; border-radius: 9px; background: var(--well); }
.command button { height: 26px; } .command span { color: var(--soft); }
.lines { white-space: nowrap; font-variant-numeric: tabular-nums; }
.added { color: var(--good); } .removed { color: var(--bad); }
.activity { font: 12px/1.5 var(--mono); color: var(--accent); overflow: hidden;
  white-space: nowrap; text-overflow: ellipsis; }
.why { color: var(--soft); font-size: 12.5px; }
.why code { display: inline-block; padding-block: 0; font-size: .94em; }

/* ---- The frame ------------------------------------------------------------------------------- */

#top { position: sticky; top: 0; z-index: 3; background: var(--panel);
  border-bottom: 1px solid var(--line); }
#bar, main { max-width: 1360px; margin: auto; padding: 0 24px; }
#bar { gap: 0 16px; white-space: nowrap; }
#brand { font-size: 16px; font-weight: 650; letter-spacing: -.02em; flex: none; }
#brand svg { width: 20px; height: 20px; stroke: var(--accent); stroke-width: 1.8; }
#views { gap: 0; flex: none; }
#views a { height: 50px; padding: 2px 12px 0; font-weight: 500; color: var(--soft);
  border-bottom: 2px solid transparent; outline-offset: -4px; }
#views a:hover, #views [aria-current] { color: var(--ink); }
#views [aria-current] { border-color: var(--accent); }
#trouble { padding: 8px 24px; text-align: center; color: var(--tone);
  background: color-mix(in srgb, currentColor 10%, var(--panel)); }
#trouble code { padding: 0; background: none; }
#trouble.damaged { background: var(--bad); color: var(--panel); font-weight: 600; }
main[aria-busy]::before { content: ""; position: fixed; z-index: 4; top: 0; left: 0; height: 3px;
  background: var(--accent); animation: loading 12s .2s cubic-bezier(0, .8, .2, 1) both; }
@keyframes loading { from { width: 0; } to { width: 94%; } }
main { padding-block: 22px 56px; }
main * { scroll-margin-top: calc(var(--header) + 48px); }
.view { display: grid; gap: 18px; }
.solo { max-width: 700px; margin: 5vh auto 0; }
.solo .panel { padding: 18px; }
.lock { width: min(420px, 100%); margin: auto; }

/* ---- The board ------------------------------------------------------------------------------- */

.overview, .columns { display: grid; grid-template-columns: repeat(4, 1fr); gap: 16px; }
.overview { grid-template-columns: 2fr 1fr; }
.attention { display: flex; flex-direction: column; }
.attention li { padding: 9px 16px; border-top: 1px solid var(--line); gap: 12px; }
.attention li > .tag { flex: 0 0 126px; padding-block: 3px; }
.attention li > div { flex: 1; gap: 1px; }
.attention li:has(.commands) { align-items: start; padding-block: 12px; }
.attention li:has(.commands) > div { gap: 8px; }
.attention summary { padding: 10px 16px; border-top: 1px solid var(--line); }
.attention .none { margin: auto; padding-top: 0; }
.view > .attention .none { display: none; }
.head select { max-width: 260px; color: var(--ink); font-size: 14px; }
.progress { margin-top: -6px; } .progress > .row { gap: 4px 18px; }
.meter { display: flex; gap: 2px; height: 8px; border-radius: 4px; overflow: hidden; }
.meter span { min-width: 4px; background: var(--tone); }
.meter .calm { background: var(--edge); } .meter .warn { background: var(--amber); }
.meter .blocked { background: var(--line); }
.chart { display: flex; flex-direction: column; max-height: 340px; }
.chart figure { flex: 1; display: flex; flex-direction: column; gap: 6px; padding: 0 16px 12px; }
.chart figcaption { gap: 20px; }
.chart b { font-size: 22px; font-weight: 600; letter-spacing: -.02em; color: var(--ink); }
.plot { flex: 1 0 70px; width: 100%; height: 0; border-top: 1px dashed var(--line);
  border-bottom: 1px solid var(--edge); }
.posted { fill: var(--wash); background: var(--wash); width: 10px; }
.finished { fill: var(--accent); background: var(--accent); width: 4px; }
.chart i { height: 14px; border-radius: 1px; }
.chart rect.posted { width: 8px; }
.column > header { padding: 4px 4px 2px; }
.column .none { border: 1px dashed var(--edge); border-radius: 10px; }
.card { position: relative; padding: 10px 12px; gap: 6px; }
.card:hover { border-color: var(--edge); }
.card .title::after { content: ""; position: absolute; inset: 0; }
.card a:not(.title), .card summary { position: relative; }
.blockers ul { gap: 0 6px; } .blockers summary { padding: 2px 0; }
.rest { padding: 0 4px; }
.clamp { display: -webkit-box; -webkit-box-orient: vertical; -webkit-line-clamp: 3;
  overflow: hidden; }

/* ---- A plan's timeline ----------------------------------------------------------------------- */

.timeline { --names: minmax(0, 390px); --figures: 48px; --row: 28px; --bar: 18px;
  padding-bottom: 8px; }
.timeline.itemized { --figures: 210px; }
.timeline.dense { --row: 22px; --bar: 16px; }
.timeline > header { gap: 6px 24px; padding-block: 8px; }
.legend { gap: 2px 16px; } .legend li { gap: 6px; }
.legend b { color: var(--ink); font-weight: 600; }
.lanes { position: relative; }
.lane { position: relative; display: grid; grid-template-columns: var(--names) 1fr var(--figures);
  align-items: center; column-gap: 14px; padding: 0 16px; }
.tasks > :hover { background: color-mix(in srgb, var(--soft) 8%, transparent); }
.tasks > :has(.story) { background: var(--page); }
.lane .id { min-width: 25px; } .dense .lane .id { min-width: 33px; }
.name { font-size: 13px; overflow: hidden; white-space: nowrap; text-overflow: ellipsis; }
.lane .tag { flex: none; padding-block: 0; font-size: 11.5px; }
.lane .activity { grid-column: 1 / -1; padding: 0 0 4px 57px; }
.figures { display: flex; justify-content: end; text-align: right; white-space: nowrap;
  font-variant-numeric: tabular-nums; }
.figures > * { flex: 0 0 52px; } .figures > :nth-last-child(2) { flex-basis: 66px; }
.figures > :nth-last-child(3) { flex: 1; }
.track, .track:hover { position: relative; height: var(--row); padding: 0; border: 0;
  border-radius: 0; background: none; outline-offset: -1px; }
.track > * { position: absolute; }
.axis { position: sticky; top: var(--header); z-index: 1; margin-bottom: 4px; font-size: 11.5px;
  line-height: 26px; white-space: nowrap; background: var(--panel);
  border-block: 1px solid var(--line); }
.axis .track { height: 26px; } .axis .tick { translate: -50%; }
.axis .now { right: 0; font-weight: 600; color: var(--ink); background: var(--panel); }
.axis .cut { overflow: hidden; text-align: center; }
.grid { position: absolute; inset: -4px 0 0; }
.grid .track { grid-column: 2; height: 100%; border-inline: 1px solid var(--line); }
.grid .tick { height: 100%; border-left: 1px solid var(--line); opacity: .6; }
.cut { height: 100%; border-inline: 1px dashed var(--edge);
  background: color-mix(in srgb, var(--soft) 7%, transparent); }
.bar { top: calc((var(--row) - var(--bar)) / 2); height: var(--bar); min-width: 2px; display: flex;
  flex-wrap: wrap; overflow: hidden; font-size: 11px; line-height: var(--bar); }
.bar::before { content: ""; height: var(--bar); } /* A label that does not fit wraps out of view. */
.bar bdi { flex: none; padding: 0 5px; white-space: nowrap; }
.bar:not(.waiting) { border-radius: 4px; box-shadow: 0 0 0 1px var(--panel); }
.bar.current { border-top-right-radius: 0; border-bottom-right-radius: 0; }
.swatch { flex: none; width: 16px; height: 10px; border-radius: 3px; }
.building { background: var(--accent); color: var(--panel); }
.review { background: var(--review); color: var(--panel); }
.bar.review, .swatch.review { border-radius: 9px; }
.line { background: var(--wash); color: var(--ink); }
.bar.failed::after { content: ""; position: absolute; inset: 0 0 0 auto; width: 4px;
  background: var(--bad); box-shadow: -1px 0 var(--panel); }
.swatch.failed { background: var(--bad); }
.person { color: #3b2600; background: var(--amber)
  repeating-linear-gradient(135deg, transparent 0 4px, var(--stripe) 4px 8px); }
.bar.waiting { color: var(--soft); font-weight: 400; }
.bar.waiting::before { flex: 1 0 2px; height: calc(var(--bar) / 2 + 1px);
  margin-bottom: calc(var(--bar) / 2); border-bottom: 2px solid var(--edge); }
.bar.blocked::before { border-bottom-style: dotted; }
.swatch.waiting { height: 6px; margin-bottom: 4px; border-radius: 0;
  border-bottom: 2px solid var(--edge); }
.crew { margin-bottom: 5px; padding-bottom: 5px; border-bottom: 1px solid var(--line); }
.crew .lane { min-height: 24px; font-size: 13px; } .crew .bar { border-radius: 2px; }
.story { grid-column: 1 / -1; padding: 4px 0 12px 57px; font-size: 13px; }
.story li { align-items: baseline; } .story time { flex: none; }
.story .swatch { align-self: start; margin-top: 4px; }

/* ---- Lists of threads and agents ------------------------------------------------------------- */

table { width: 100%; border-spacing: 0; table-layout: fixed; }
th, td { padding: 10px 8px; text-align: left; vertical-align: top; }
th { font-size: 12px; font-weight: 500; color: var(--soft); }
td { border-top: 1px solid var(--line); }
tr > :first-child { padding-left: 16px; } tr > :last-child { padding-right: 16px; }
td.soft, td .soft, td .id { line-height: 20px; }
td .row:not(.wrap), .related li, .attention li .row:not(.command), .results .row {
  align-items: baseline; }
td .stack { gap: 4px; justify-items: start; }
.threads th:first-child { width: 44%; } .threads th:nth-child(5) { width: 84px; }
.threads th:last-child { width: 108px; } .threads td .id { min-width: 28px; }
.agents th:nth-child(2) { width: 180px; } .agents th:nth-child(3) { width: 36%; }
.agents th:nth-child(4) { width: 76px; } .agents th:last-child { width: 180px; }
.agents td:last-child .row { justify-content: end; }
td button { height: 26px; margin-block: -3px; border-color: var(--line); }
.filters [type=search] { flex: 1 1 220px; } .filters.row select { max-width: 180px; }
.instant { gap: 8px 18px; } .instant label { font-size: 13px; font-weight: 400; }
.results li { padding: 12px 16px; gap: 2px; }
.results li + li { border-top: 1px solid var(--line); }
.pager { justify-content: end; gap: 24px; font-weight: 500; }

/* ---- One thread ------------------------------------------------------------------------------ */

.thread { display: grid; grid-template: auto 1fr / 1fr 340px; gap: 0 20px; align-items: start; }
.thread > * { margin-bottom: 18px; }
.conversation, .transcript { gap: 12px; }
.facts { grid-area: 1 / 2 / 3; position: sticky; top: calc(var(--header) + 16px);
  overflow-y: auto; max-height: calc(100vh - var(--header) - 32px); }
.callout { padding: 12px 16px; border-radius: 10px; background: var(--panel);
  border: 1px solid color-mix(in srgb, var(--tone) 45%, var(--panel)); }
.callout .why { color: inherit; font-size: inherit; }
.callout > .row:first-child { align-items: start; } .callout .icon { margin-top: 2px; }
.gap::before, .gap::after { content: ""; flex: 1; border-top: 1px dashed var(--edge); }
.jumps { position: sticky; bottom: 14px; justify-self: end; margin-right: 10px; }
.jumps button { border-radius: 15px; box-shadow: 0 2px 8px #0003; }
.message { padding: 12px 16px 14px; }
.prose strong { font-weight: 600; }
.prose { max-width: 86ch; white-space: pre-wrap; line-height: 1.55; unicode-bidi: plaintext; }
.notice { padding: 10px 16px; border: 1px dashed var(--edge); border-radius: 10px; gap: 4px; }
.facts > * { padding: 14px 16px; } .facts > * + * { border-top: 1px solid var(--line); }
.facts h2, dt { font-size: 12.5px; font-weight: 400; color: var(--soft); line-height: 20px; }
dl { display: grid; grid-template-columns: 88px 1fr; gap: 8px; }
.outcome > :not(header) { padding: 12px 16px; border-top: 1px solid var(--line); }
.outcome > header { padding-block: 8px; }
.files li { align-items: baseline; } .files li > span { flex: none; }
.files code { padding: 0; background: none; }
.round { border-top: 1px solid var(--line); } .outcome > .rounds { padding: 0; border: 0; }
.round summary { padding: 10px 16px; color: inherit; font-size: inherit; }
.round summary > * { margin-right: 6px; } .round summary .tag { vertical-align: -2px; }
.round [open] summary .soft { display: none; } /* The steps below say it in full. */
.round ol { gap: 14px; padding: 2px 16px 14px 31px; } .round li { gap: 6px; }
.related .icon { align-self: start; margin-top: 2px; }

/* ---- Dialogs and toasts ---------------------------------------------------------------------- */

dialog { margin: auto; width: min(440px, 100vw - 32px); padding: 22px; color: inherit; }
dialog::backdrop { background: #0b0c1299; }
dialog h2 { font-size: 17px; } dialog form.stack, .lock form.stack { gap: 14px; }
.caution { color: var(--warn); }
.holdings { max-height: 9em; overflow-y: auto; padding: 8px 12px; border-radius: 8px;
  font-size: 13px; background: var(--well); }
.holdings code { padding: 0; }
label { font-weight: 500; }
[role=alert] { color: var(--bad); } [role=alert]:empty { display: none; }
#toast { position: fixed; z-index: 3; bottom: 20px; inset-inline: 16px; width: fit-content;
  margin: auto; border-radius: 8px; background: var(--ink); color: var(--panel); }
#toast:not(:empty) { padding: 9px 16px; }

/* ---- Narrow screens -------------------------------------------------------------------------- */

@media (max-width: 1000px) {
  .timeline { --names: minmax(0, 280px); }
  .lane > .row { flex-wrap: wrap; row-gap: 0; } .name { flex: 1 1 50%; }
  .facts { grid-area: auto; position: static; max-height: none; }
  .overview, .thread { grid-template-columns: 1fr; }
  .columns { grid-template-columns: 1fr 1fr; }
  thead, td:empty, .threads td:nth-child(5) { display: none; }
  table, tbody { display: block; }
  tr { display: flex; flex-wrap: wrap; align-items: center; gap: 8px; padding: 12px 14px; }
  tr + tr { border-top: 1px solid var(--line); }
  tr > td:nth-child(n) { padding: 0; border: 0; }
  .threads td:first-child { width: 100%; } td:last-child { margin-left: auto; }
  .agents tr { display: grid; grid-template-columns: 1fr auto; align-items: start; }
  .agents td:nth-child(2) .row { display: grid; justify-items: end; gap: 4px; }
  .agents td:nth-child(3) { grid-column: 1 / -1; } .agents td:last-child { grid-column: 2; }
  td .state { font-size: 12.5px; } td button { height: 30px; margin: 0; }
  td .unseen { display: contents; }
}
@media (max-width: 600px) {
  #bar, main { padding-inline: 14px; } #bar { gap: 8px; } #views a { padding-inline: 8px; }
  #brand span, #forget span { position: absolute; width: 0; overflow: hidden; }
  #forget { padding: 0 6px; } #link { flex: none; } #link .state { font-size: 0; gap: 0; }
  .columns { grid-template-columns: 1fr; }
  .attention li { flex-wrap: wrap; gap: 4px 12px; }
  .attention li > .tag { flex: none; } .attention li > div { flex: 100%; order: 1; }
  input, select, .head select { font-size: 16px; }
  .filters.row select { flex: 1 1 40%; max-width: none; }
  .filters [type=search] { flex-basis: 70%; } .threads .who::before { display: none; }
  .command code { font-size: 12px; padding: 0; } .why code { display: inline; }
  #trouble { padding: 6px 14px; font-size: 12px; } #trouble code { font-size: 11px; }
  .timeline > header { padding-inline: 12px; }
  .timeline .tabs a { padding-inline: 6px; font-size: 11.5px; }
  .timeline .tabs, .instant .tabs, .progress .end { margin-left: 0; }
  .lane { grid-template-columns: 1fr auto; padding-inline: 12px; }
  li.lane { padding-top: 5px; } li.lane .figures { grid-area: 1 / 2; }
  .itemized .tasks .lane > .row { grid-column: 1 / -1; }
  .lane .activity, .story { padding-left: 0; }
  .itemized .tasks .figures { grid-area: 2 / 1 / 2 / -1; justify-content: start; gap: 12px; }
  .lane .figures > :nth-child(n) { flex: none; } .figures > :empty { display: none; }
  .itemized .tasks > li + li { border-top: 1px solid var(--line); }
  .itemized .tasks > li { padding-block: 7px 3px; } .round ol { padding-left: 16px; }
  .lane .track, .story { grid-column: 1 / -1; } .track, .track:hover { height: 24px; }
  .timeline, .timeline.dense { --row: 24px; --bar: 16px; }
  .axis > :not(.track), .axis .tick:nth-child(even), .axis .crowded, .grid .tick { display: none; }
  .grid .track { border: 0; }
}
</style>
</head>
<body>
<header id="top">
  <div id="bar" class="row">
    <a id="brand" class="row" href="#/">
      <svg class="icon" viewBox="0 0 16 16" aria-hidden="true">
        <path d="M1 6l9 9M6 1l9 9M1 10l9-9M6 15l9-9"/></svg><span>Lattice</span></a>
    <nav id="views" class="row" aria-label="Views"></nav>
    <span id="link" class="end soft" role="status"></span>
    <button id="forget" class="row" title="Forget token" hidden><span>Forget token</span></button>
  </div>
  <div id="trouble" role="status" hidden></div>
</header>
<main><noscript>The console needs JavaScript. Agents start at /guide.</noscript></main>
<dialog class="panel" aria-labelledby="question" aria-describedby="effect"></dialog>
<div id="toast" role="status"></div>
<script>
"use strict";
// Each section has one job. A view loads its data and renders it as fresh elements, and `patch`
// brings the page into line with those. What agents wrote only ever becomes text nodes.

const $ = selector => document.querySelector(selector);
const all = (selector, scope = document) => [...scope.querySelectorAll(selector)];
const main = $("main"), dialog = $("dialog");

// ---- Elements ----------------------------------------------------------------------------------

const SVG_TAGS = ["svg", "g", "path", "rect", "title"];

/** Build an element from "tag.class.class". Strings become text nodes; nothing is parsed. */
function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  const {onclick, ...attributes} = children[0]?.constructor === Object ? children.shift() : {};
  if (onclick) element.onclick = onclick;
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) setAttribute(element, name, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

function setAttribute(element, name, value) {
  if (value === null) element.removeAttribute(name);
  else if (name === "style") element.style.cssText = value; // The policy forbids the attribute.
  else element.setAttribute(name, value);
}

/** Make `parent` hold the like of `wanted`, touching only what differs. data-key pairs nodes. */
function patch(parent, wanted) {
  if (parent === pointedList()) wanted = withoutMoving(parent, wanted);
  const kind = node => node.dataset?.key ?? `${node.nodeName}.${node.classList ?? ""}`;
  const spare = new Map();
  for (const node of [...parent.childNodes].reverse()) {
    if (!spare.has(kind(node))) spare.set(kind(node), []);
    spare.get(kind(node)).push(node);
  }
  const pairs = wanted.map(fresh => [spare.get(kind(fresh))?.pop() ?? fresh, fresh]);
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const [node, fresh] of pairs) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    if (node !== fresh) update(node, fresh);
  }
}

function update(node, fresh) {
  if (node instanceof Text) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value !== node.getAttribute(name)) setAttribute(node, name, value);
  }
  node.onclick = fresh.onclick;
  patch(node, [...fresh.childNodes]);
}

// ---- Numbers, times and addresses --------------------------------------------------------------

const SECOND = 1000, MINUTE = 60 * SECOND, HOUR = 60 * MINUTE, DAY = 24 * HOUR;
let now; // The server's time at the last refresh. Ours may differ.

const sum = numbers => numbers.reduce((total, n) => total + n, 0);
const number = n => n.toLocaleString("en");
const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;

function roughly(ms) {
  const minutes = Math.floor(ms / MINUTE), hours = Math.floor(ms / HOUR);
  if (minutes < 1) return "<1m";
  if (hours < 1) return `${minutes}m`;
  if (hours < 6 && minutes % 60) return `${hours}h ${minutes % 60}m`;
  return hours < 48 ? `${hours}h` : `${Math.floor(ms / DAY)}d`;
}
const duration = ms => ms < MINUTE ? `${Math.floor(ms / SECOND)}s` : roughly(ms);
const timeOfDay = (at, more) => new Date(at).toLocaleString("en",
  {hour: "2-digit", minute: "2-digit", hourCycle: "h23", ...more});
const dayAndTime = at => timeOfDay(at, {month: "short", day: "numeric"});

/** How long ago, or the time itself while the page can't tell what time it is. */
function ago(at) {
  if (status.failure) return dayAndTime(at);
  return now - at < MINUTE ? "just now" : `${roughly(now - at)} ago`;
}
const when = at => at && h("time", {title: new Date(at).toLocaleString()}, ago(at));

/** Text as a search compares it: "Café" is "cafe". */
const searchable = text => text.toLowerCase().normalize("NFD").replace(/\p{M}/gu, "");

/** Fields with no value are left out, and a list repeats its name. */
function address(path, fields = {}) {
  const query = new URLSearchParams();
  for (const [name, given] of Object.entries(fields)) {
    for (const value of [given].flat()) if (value) query.append(name, value);
  }
  return query.size ? `${path}?${query}` : path;
}

// ---- Parts that views share --------------------------------------------------------------------

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 0 0 0-12.5";
const ICONS = {
  ring: RING,
  barred: RING + "M5.2 8h5.6",
  check: RING + "M5.4 8.2l1.8 1.8l3.4-3.8",
  half: RING + "M8 4.8a3.2 3.2 0 0 1 0 6.4zM9.4 6v4",
  pause: RING + "M6.4 6v4M9.6 6v4",
  cross: RING + "M6 6l4 4M10 6l-4 4",
  clock: RING + "M8 4.8V8l2.2 1.4",
  dot: RING + "M8 5.8a2.2 2.2 0 1 0 0 4.4a2.2 2.2 0 0 0 0-4.4M8 7.2a.8.8 0 1 0 .01 0",
  question: RING + "M6.2 6.5a1.8 1.8 0 1 1 2.7 1.5c-.6.3-.9.6-.9 1M8 11.3v.01",
  talk: "M2.5 3h11v8h-6l-3 2.5V11h-2z",
  alert: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.01",
  person: "M8 2.5a2.6 2.6 0 1 0 .01 0M3 13.5c.6-4.4 9.4-4.4 10 0",
  lock: "M3.5 7h9v6.5h-9zM5.5 7V5a2.5 2.5 0 0 1 5 0v2",
};

/** Words, icon and tone for each name that the server uses, so that colour never stands alone. */
const LOOKS = {
  // A thread's states
  ready: ["Ready", "ring", "calm"], blocked: ["Blocked", "barred", "calm"],
  held: ["In progress", "half", "busy"], asking: ["Question", "question", "warn"],
  parked: ["Parked", "pause", "warn"], done: ["Done", "check", "good"],
  cancelled: ["Cancelled", "cross", "calm"], expired: ["Expired", "clock", "calm"],
  open: ["Discussion", "talk", "calm"],
  // An agent's presence
  active: ["Active", "dot", "good"], idle: ["Idle", "half", "warn"],
  stale: ["Stale", "ring", "calm"], revoked: ["Revoked", "cross", "bad"],
  stopped: ["Stopped", "pause", "calm"], resting: ["Resting", "pause", "warn"],
  out: ["Out of the run", "cross", "bad"],
  // Reasons for attention
  silent_holder: ["Silent holder", "clock", "bad"], no_agent: ["No agent", "person", "warn"],
  silent_reserver: ["Paths held", "lock", "bad"], declined: ["Declined", "person", "warn"],
  failed_blocker: ["Failed blocker", "cross", "bad"], overdue: ["Overdue", "clock", "warn"],
  backup: ["Backup failed", "alert", "bad"], wal: ["Storage", "alert", "warn"],
  // Notices in a thread
  blocker_failed: ["Failed blocker", "cross", "bad"], closed: ["Closed", "cross", "calm"],
  lease_lapsed: ["Lease lapsed", "clock", "warn"], released: ["Released", "ring", "calm"],
  reopened: ["Reopened", "ring", "busy"],
  // How a step ended
  build_done: ["Built", "check", "good"], build_unchanged: ["Changed nothing", "ring", "calm"],
  build_failed: ["Build failed", "cross", "bad"], review_approve: ["Approved", "check", "good"],
  review_rework: ["Sent back", "cross", "bad"], review_silent: ["No verdict", "alert", "bad"],
  check_failed: ["Check failed", "cross", "bad"], check_conflict: ["Conflict", "alert", "bad"],
  check_waiting: ["Waits its turn on a file", "clock", "calm"],
  land_landed: ["Landed", "check", "good"], land_unchanged: ["Done, no change", "check", "good"],
  ask: ["Asked", "question", "warn"], unavailable: ["Agent unavailable", "pause", "warn"],
  overtaken: ["A message came", "talk", "calm"],
  // The connection
  live: ["Connected", "dot", "good"], connecting: ["Connecting", "ring", "calm"],
  offline: ["Out of date", "alert", "bad"], waiting: ["No answer", "clock", "warn"],
  limited: ["Paused", "pause", "warn"], failing: ["Failing", "alert", "bad"],
  damaged: ["Damaged", "alert", "bad"], locked: ["Locked", "lock", "calm"],
  ended: ["Ended", "pause", "calm"],
};

function look(name) {
  const [words, shape, tone] = LOOKS[name] ?? [name.replaceAll("_", " "), "alert", "calm"];
  return {words, shape, tone};
}

/** An icon is decoration, unless it is given a `label`. */
function icon(name, label) {
  const meaning = label ? {role: "img", "aria-label": label} : {"aria-hidden": true};
  return h(`svg.icon.${look(name).tone}`, {viewBox: "0 0 16 16", ...meaning},
    h("path", {d: ICONS[look(name).shape]}));
}
const state = name => h("span.state", icon(name), look(name).words);
const stateIcon = name => icon(name, look(name).words);
const badge = name => h(`span.tag.${look(name).tone}`, icon(name), look(name).words);

function who(name, id) {
  const hue = [...name].reduce((hash, letter) => (hash * 31 + letter.codePointAt(0)) % 997, 0) % 6;
  return h(`${id ? "a" : "span"}.who.hue${hue}`,
    {href: id && `#/agents?agent=${id}`, "data-initial": [...name][0]?.toUpperCase()},
    h("bdi", name));
}
const holder = t => t.claimed_by_name && who(t.claimed_by_name, t.claimed_by);
const isAnyRole = name => name.toLowerCase() === "any";
const role = name => name && h("bdi.tag", isAnyRole(name) ? "any role" : name);
const priority = ({priority: n}) => h(`span.tag.${["bad", "warn"][n] ?? ""}`,
  {title: `Priority ${n} (0 is the most urgent)`}, `P${n}`);
/** Where work stands in the queue. A done task of a run only has its last holder's role. */
const queueTags = t =>
  t.wants_role && !(t.state === "done" && t.builds) && [priority(t), role(t.wants_role)];
const commit = id => h("code", {title: id}, id.slice(0, 10));
const threadId = id => h("span.id", `#${id}`);
const threadLink = (t, fields) => h("a.title.clamp",
  {href: address(`#/threads/${t.id}`, fields), dir: "auto"}, t.title);
const reference = id => h("a.link", {href: `#/threads/${id}`}, `#${id}`);
const references = ids => ids.map(id => [" ", reference(id)]);
const planLink = name => h("a.link", {href: address("#/", {plan: name})}, h("bdi", name));
const none = (...words) => h("p.none", words);
const heading = text => h("h1", {tabindex: -1}, text);
const codeBlock = text => h("pre", {tabindex: 0}, h("code", text));

/** `choices` are [value, words], here and in `menu`. */
function tabs(label, chosen, choices, href) {
  return h("nav.tabs", {"aria-label": label}, choices.map(([value, words]) =>
    h("a", {href: href(value), "aria-current": value === chosen && "true"}, words)));
}

function menu(name, label, chosen, choices) {
  return h("select", {name, "aria-label": label, "data-key": `menu-${name}`},
    choices.map(([value, words]) =>
      h("option", {value, "data-key": `=${value}`, selected: value === chosen && ""}, words)));
}

function planMenu(board, chosen, everything) {
  const names = board.plans.map(plan => plan.name);
  if (chosen && !names.includes(chosen)) names.push(chosen);
  const choices = [["", everything], ...names.map(name => [name, name])];
  return names.length > 0 && menu("plan", "Plan", chosen ?? "", choices);
}

function table(name, titles, rows) {
  return h("div.panel", h(`table.${name}`,
    h("thead", h("tr", titles.map(title => h("th", {scope: "col"}, title)))),
    h("tbody.steady", rows)));
}

/** A fold, which stays as the reader left it. `key` is unique in the page. */
function fold(key, summary, content) {
  return h("details", {"data-key": `fold-${key}`, open: isUnfolded(key) && ""},
    h("summary", {onclick: event => toggleFold(key, event)}, summary), content);
}

/** A list whose items past the first `shown` are behind a fold. */
function folded(key, spec, items, shown, summary = `${items.length - shown} more`) {
  const rest = items.slice(shown);
  return [h(spec, items.slice(0, shown)), rest.length > 0 && fold(key, summary, h(spec, rest))];
}
const pathList = (key, paths) =>
  folded(key, "ul.row.wrap", paths.map(path => h("li", h("code", path))), 6);

// ---- What agents wrote -------------------------------------------------------------------------

const FENCE = /^ {0,3}(`{3,}(?!`)|~{3,}(?!~))([^`]*)$/;
const COLOUR_CODE = /\x1b\[[0-?]*[ -/]*[@-~]/g; // a terminal's, such as ESC[31m
const CODE_SPAN = /(?<!`)`([^`\n]+)`(?!`)/;
const BOLD = /(?<!\S)\*\*([^\s*](?:[^*\n]*[^\s*])?)\*\*(?![^\s.,:;!?])/;
const THREAD_NUMBER = /(?<=\b(?:thread|task)s? (?:\d+, ){0,20})(\d+)\b/;
const LINK = /(?<![\p{L}\p{N}_&/#])(#[1-9]\d{0,14}(?![\p{L}\p{N}_])|https?:\/\/[^\s\p{C}<>"`]+)/iu;

/** Split `text` on a pattern with one group, and map what matched and what lay between. */
function pieces(text, pattern, matched, between = plain => plain) {
  return text.split(pattern).map((piece, n) => n % 2 ? matched(piece) : between(piece));
}

function link(text) {
  if (text.startsWith("#")) return reference(text.slice(1));
  // The punctuation after an address belongs to the sentence, but for a bracket that it opened.
  let end = text.length;
  while (".,;:!?'*)]}".includes(text[end - 1])) end--;
  if (text[end] === ")" && /\([^()]*$/.test(text.slice(0, end))) end++;
  const url = text.slice(0, end);
  if (!URL.canParse(url)) return text;
  return [h("a.link", {href: url, target: "_blank", rel: "noreferrer"}, url), text.slice(end)];
}

const withCode = (text, between) => pieces(text, CODE_SPAN, code => h("code", code), between);
const withBold = (text, rest = plain => plain) =>
  pieces(text, BOLD, bold => h("strong", rest(bold)), rest);

/** A line or a paragraph, with `code`, **bold**, and links for #12 and for http(s) addresses. */
const inline = text => withCode(text, words => withBold(words, plain => pieces(plain, LINK, link)));

/** The server's reason why a thread is not moving, with its threads as links. */
function why(sentence) {
  const threadNumber = digits => h("a.link", {href: `#/threads/${digits}`}, digits);
  const code = text => h("code", text.replace(/^lattice(?= )/, () => status.board.program));
  return h("p.why",
    pieces(sentence, CODE_SPAN, code, plain => pieces(plain, THREAD_NUMBER, threadNumber)));
}

/** A message as paragraphs and fenced blocks. An unclosed fence runs to the end. */
function prose(body) {
  const blocks = [{lines: []}];
  for (const line of body.replace(COLOUR_CODE, "").split(/\r?\n/)) {
    const {fence, lines} = blocks.at(-1);
    const [, marks, info] = FENCE.exec(line) ?? [];
    if (marks && !fence) blocks.push({fence: marks, lines: []});
    else if (marks?.startsWith(fence) && !info.trim()) blocks.push({lines: []});
    else lines.push(line);
  }
  return blocks.map(({fence, lines}) => {
    const text = lines.join("\n");
    if (fence) return codeBlock(text);
    return text.trim() && h("p.prose", inline(text.replace(/^\n+/, "").trimEnd()));
  });
}

// ---- Commands to copy --------------------------------------------------------------------------

const PLACEHOLDER = /^[A-Z ]+$/; // such as YOUR ANSWER
const shellWord = text => /^[\w.@/-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;

async function copy(code, placeholder) {
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch { // Without HTTPS or localhost there is no clipboard object.
    if (!document.execCommand("copy")) return toast("The command is selected: copy it.");
  }
  toast(placeholder ? `Copied. Put your own words in the place of ${placeholder}.` : "Copied.");
}

/** A command for this very server, from its words: a verb, a thread, and so on. */
function command(words) {
  const [verb, id] = words, placeholder = words.find(word => PLACEHOLDER.test(word));
  const onclick = event => copy(event.currentTarget.previousSibling, placeholder);
  return h("div.row.command", {"data-key": `command-${verb}`},
    h("code", h("span", status.board.program), " ", words.map(shellWord).join(" ")),
    h("button", {onclick, "aria-label": `Copy ${verb} ${id}`}, "Copy"));
}
const commands = list => list.length > 0 && h("div.row.wrap.commands", list.map(command));

/** The commands for a task that a worker has built: to see its diff, and to send it back. */
function reviewCommands(t) {
  const show = ["show", String(t.id)], redo = ["redo", String(t.id), "WHAT IS WRONG"];
  if (t.state === "held" && t.activity) return commands([[...show, "--follow"]]);
  return t.builds > 0 && commands(t.state === "done" ? [show, redo] : [show]);
}

// ---- What a task changed and cost --------------------------------------------------------------

const outcomeOf = ({kind, outcome}) => LOOKS[`${kind}_${outcome}`] ? `${kind}_${outcome}` : outcome;
const hasFailed = step => look(outcomeOf(step)).tone === "bad";
/** A task's state, unless that would hide that its holder is silent or its agent rests. */
const standing = t => ["silent_holder", "resting"].includes(t.reason) ? t.reason : t.state;
const changedNothing = t => t.state === "done" && t.builds > 0 && !t.change?.files;
const changedOldTests = t => t.change?.old_tests.length > 0;
const activity = t => t.activity && !isSilent(t) &&
  h("div.activity", {title: t.activity, dir: "auto"}, t.activity);
const lineCounts = ({added, removed}) => h("span.lines",
  h("span.added", `+${number(added)}`), " ", h("span.removed", `−${number(removed)}`));
const linesOf = change => change?.files > 0 && lineCounts(change);
const sizeOf = change =>
  change?.files > 0 && h("span", count(change.files, "file"), " ", lineCounts(change));
const money = dollars => dollars > 0 && dollars < 0.005 ? "<$0.01" : `$${dollars.toFixed(2)}`;

/** Such as "$1.20, 48K tokens". What no agent reported is unknown, and never zero. */
function describeCost({dollars, tokens, unpriced}) {
  const parts = [dollars === null ? unpriced && "cost unknown" : money(dollars)];
  if (dollars !== null && unpriced) parts[0] += ` and ${count(unpriced, "run")} of unknown cost`;
  if (tokens !== null) parts.push(`${tokens.toLocaleString("en", {notation: "compact"})} tokens`);
  return parts.filter(Boolean).join(", ");
}

/** The same for a column: "$1.20", "≥$1.20" or "$?". */
function briefCost(cost) {
  const known = cost.dollars !== null && `${cost.unpriced ? "≥" : ""}${money(cost.dollars)}`;
  return h("span", {title: describeCost(cost)}, known || cost.unpriced > 0 && "$?");
}

/** What a reviewer of the night's work should not miss about a task. */
function flags(t) {
  const rounds = t.builds > 1 ? count(t.builds, "round") : "had trouble";
  return [
    t.stuck && t.state === "blocked" && h("span.tag.bad", "Stuck"),
    t.reason === "resting" && h("span.tag.warn", "agent rests"),
    t.had_trouble && !["asking", "parked"].includes(t.state) && h("span.tag.warn", rounds),
    changedOldTests(t) && h("span.tag.warn", "old tests"),
    changedNothing(t) && h("span.tag", "no change"),
  ];
}

// ---- The server --------------------------------------------------------------------------------

const LATE_MS = 2500, PATIENCE_MS = MINUTE;
const traffic = {
  sent: 0, // How many requests have been made,
  late: 0, // how many are overdue just now,
  answeredAt: 0, // when one was last answered,
  retryAt: 0, // and when a Retry-After runs out.
};
let token = sessionStorage.getItem("token") ?? "";

function keepToken(value) {
  token = value;
  if (value) sessionStorage.setItem("token", value);
  else sessionStorage.removeItem("token");
}

/** Fetch, and let the header say so while the answer is overdue. */
async function watchedFetch(path, options) {
  let late = false;
  const alarm = setTimeout(() => {
    late = true;
    traffic.late++;
    drawHeader();
  }, LATE_MS);
  traffic.sent++;
  try {
    const response = await fetch(path, options);
    traffic.answeredAt = performance.now();
    return response;
  } finally {
    clearTimeout(alarm);
    if (late) {
      traffic.late--;
      drawHeader();
    }
  }
}

/** Resolves to a successful response. The server's refusal throws its status, error and hint. */
async function send(path, {method, bearer = token, signal} = {}) {
  const bytes = String.fromCharCode(...new TextEncoder().encode(bearer));
  const response = await watchedFetch(path, {
    method, cache: "no-store", signal: signal ?? AbortSignal.timeout(PATIENCE_MS),
    headers: bearer ? {Authorization: `Bearer ${bytes}`} : {},
  });
  if (response.ok) return response;
  const seconds = Number(response.headers.get("Retry-After"));
  if (seconds) traffic.retryAt = performance.now() + seconds * SECOND;
  const {error, hint = ""} = await response.json(); // A proxy's error page throws here.
  throw Object.assign(new Error(error), {status: response.status, hint});
}

async function get(path, fields, options) {
  const response = await send(address(path, fields), options);
  return response.json();
}

const explain = error => error.status
  ? `The server said: ${error.message}. ${error.hint}` : "The server can’t be reached.";

// ---- The reader's place ------------------------------------------------------------------------
// Each entry of the tab's history has a place: the rows in view, the focus and the open folds.
// It names rows by their keys, so it outlasts new rows, Back and a reload, and holds no text.

const ROWS = "li[data-key], tr[data-key]", FOCUSABLE = "a[href], button, summary, input, select";
const PLACES_KEPT = 50, POINTING_MS = 30 * SECOND;
let folds = new Set();
let pointer = null; // What the mouse last moved over, and when.

const topOf = element => element.getBoundingClientRect().top;
const rowWithKey = key => key && main.querySelector(`[data-key="${CSS.escape(key)}"]`);
const isShown = element => element?.isConnected && element.checkVisibility();
const isUnfolded = key => folds.has(key);

function isInView(element) {
  if (!isShown(element)) return false;
  const {top, bottom} = element.getBoundingClientRect();
  return bottom > $("#top").offsetHeight && top < innerHeight;
}

function toggleFold(key, event) {
  event.preventDefault();
  if (!folds.delete(key)) folds.add(key);
  redraw(event.currentTarget);
}

/** The list whose rows the mouse is over, if it has moved lately. */
function pointedList() {
  if (!pointer || performance.now() - pointer.at > POINTING_MS) return null;
  return pointer.list;
}

/** `wanted`, such that no row of `list` moves: one that has gone fades, and new ones come last. */
function withoutMoving(list, wanted) {
  const fresh = new Map(wanted.map(row => [row.dataset.key, row]));
  const rows = [...list.children].map(row => {
    const successor = fresh.get(row.dataset.key);
    fresh.delete(row.dataset.key);
    if (!successor) row.classList.add("gone");
    return successor ?? row;
  });
  pointer.heldRows = true;
  return [...rows, ...fresh.values()];
}

function trackPointer({target, type, pointerType}) {
  const left = pointer, isOnPage = pointerType === "mouse" && type === "pointermove";
  const list = isOnPage ? target.closest(".steady") : null;
  const stayed = list === left?.list;
  pointer = list && {
    list, row: target.closest(ROWS), at: performance.now(), heldRows: stayed && left.heldRows,
  };
  if (left?.heldRows && !stayed) redraw();
}

/** The first rows in view, and how far down each is. At the very top, what is new may show. */
function landmarks(preferred) {
  const rows = [preferred, pointedList() && pointer.row].filter(isShown);
  if (scrollY > 0) rows.push(...all(ROWS, main).filter(isInView).slice(0, 8));
  return rows.map(row => ({row, top: topOf(row)}));
}

function scrollBackTo(marks) {
  const mark = marks.find(({row}) => isShown(row));
  const drift = mark ? topOf(mark.row) - mark.top : 0;
  if (Math.abs(drift) >= 1) scrollBy(0, drift);
}

function describeFocus() {
  const element = document.activeElement;
  if (!main.contains(element)) return null;
  const key = element.closest(ROWS)?.dataset.key;
  return {key, href: element.getAttribute("href"), top: topOf(element)};
}

/** Focus the link that had the focus, or else its row, or else whatever in view is nearest. */
function refocus({key, href, top}) {
  const row = rowWithKey(key), links = all("a", row || main).filter(isInView);
  const distance = element => Math.abs(topOf(element) - top);
  const nearest = () =>
    all(FOCUSABLE, main).filter(isInView).sort((a, b) => distance(a) - distance(b))[0];
  let heir = links.find(a => a.getAttribute("href") === href);
  if (!heir && isInView(row)) heir = row.matches("[tabindex]") ? row : links[0];
  (heir ?? nearest() ?? $("h1"))?.focus({preventScroll: true});
}

/** Make a change to the page, after which the same rows are in view and the focus is at hand. */
function keepingPlace(change, preferredRow) {
  const marks = landmarks(preferredRow), focused = document.activeElement, focus = describeFocus();
  change();
  scrollBackTo(marks);
  if (!focus || document.activeElement === focused) return;
  if (isShown(focused)) focused.focus({preventScroll: true});
  else refocus(focus);
}

const savedPlaces = () => JSON.parse(sessionStorage.getItem("places") ?? "[]");
const recallPlace = entry => savedPlaces().find(place => place.entry === entry);

function savePlace(entry) {
  const place = {
    entry, scrollY, folds: [...folds], focus: describeFocus(), firstMessage: firstMessageToKeep(),
    marks: landmarks().map(({row, top}) => ({key: row.dataset.key, top})),
  };
  const others = savedPlaces().filter(other => other.entry !== entry);
  sessionStorage.setItem("places", JSON.stringify([place, ...others].slice(0, PLACES_KEPT)));
}

/** Go to where the reader was, or on a first visit to what the address points at. */
function takePlace(place, movesFocus) {
  const target = $(".target");
  scrollTo(0, place?.scrollY ?? 0);
  if (place) scrollBackTo(place.marks.map(({key, top}) => ({row: rowWithKey(key), top})));
  else target?.scrollIntoView();
  if (!movesFocus || (main.contains(document.activeElement) && isInView(document.activeElement))) {
    return;
  }
  if (place && (place.focus || scrollY > 0)) refocus(place.focus ?? {top: 0});
  else (target ?? $("h1")).focus({preventScroll: true});
}

// ---- Actions -----------------------------------------------------------------------------------
// A call names the revision that was on screen, and the server refuses it if that has changed.
// Revoke names none: it is for a busy agent, whose revision never stands still.

const WRONG_TOKEN = "The server did not accept that token.";
const TOAST_MS = 5 * SECOND;
let toastTimer;

const wrongToken = tries => tries > 1 ? `${WRONG_TOKEN} That makes ${tries} tries.` : WRONG_TOKEN;
const tokenField = () => h("label.stack", "Admin token",
  h("input", {type: "password", name: "token", required: true, autocomplete: "off"}));

function toast(text) {
  $("#toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => $("#toast").replaceChildren(), TOAST_MS);
}

/** Ask before an admin call, and for the token if the server wants one. */
function confirmAction({path, revision, verb, subject, effect, outcome, grave}) {
  const problem = h("p", {role: "alert"}), focus = describeFocus();
  const cancel = h("button.end", {type: "button", onclick: () => dialog.close()}, "Cancel");
  const go = h(`button.primary.${grave ? "bad" : ""}`, verb);
  const form = h("form.stack", h("h2", {id: "question"}, `${verb} `, h("bdi", subject), "?"),
    h("div.stack", {id: "effect"}, effect), problem, h("div.row", cancel, go));
  let tries = 0;

  function askForToken() {
    if (form.elements.token) {
      problem.textContent = wrongToken(++tries);
    } else {
      problem.before(tokenField());
      problem.textContent = "This needs the server’s ADMIN_TOKEN.";
    }
    form.elements.token.value = "";
    form.elements.token.focus();
  }

  function sayWhatChanged(hint) {
    form.querySelector("h2").textContent = "This has changed";
    problem.textContent = hint;
    for (const part of all("#effect, label, .primary", form)) part.remove();
    cancel.textContent = "Look again";
    cancel.focus();
    refresh();
  }

  form.onsubmit = async event => {
    event.preventDefault();
    const bearer = form.elements.token?.value.trim() ?? token;
    go.disabled = true;
    try {
      await send(address(path, {revision: revision?.toString()}), {method: "POST", bearer});
      keepToken(bearer);
      if (form.isConnected) dialog.close();
      toast(outcome);
      refresh();
    } catch (error) {
      go.disabled = false;
      if (error.message === "unauthorized") return askForToken();
      if (error.status === 409) {
        keepToken(bearer);
        return sayWhatChanged(error.hint);
      }
      problem.textContent = explain(error);
      go.focus();
    }
  };
  dialog.onclose = () => { // The button that opened it may have gone meanwhile.
    if (focus && !dialog.open && !main.contains(document.activeElement)) refocus(focus);
  };
  dialog.replaceChildren(form);
  dialog.showModal();
}

const action = (details, label = details.verb) => h("button", {
  "data-key": details.path, "aria-label": `${details.verb} ${details.subject}`,
  onclick: () => confirmAction(details),
}, label);
const quoted = t => ["“", h("bdi", t.title), "”"];
const mayReturn = name => h("p.caution", "If ", h("bdi", name), " is still running, it will take ",
  "the work again at once. Stop it first, or revoke it.");

function holdings(a) {
  const threads = a.claims.map(t => h("li", `#${t.id} `, h("bdi", t.title)));
  const paths = a.paths.map(path => h("li", h("code", path)));
  return holdsSomething(a) && h("ul.holdings", {tabindex: 0}, threads, paths);
}

const closeThread = t => action({
  verb: "Close thread", subject: `#${t.id}`, outcome: `Closed thread #${t.id}.`, grave: true,
  path: `/admin/threads/${t.id}/close`, revision: t.revision,
  effect: h("p", quoted(t), " will close as cancelled. Work that waits on it will stay blocked."),
});

const releaseThread = t => action({
  verb: "Release claim", subject: `#${t.id}`, outcome: `Released thread #${t.id}.`,
  path: `/admin/threads/${t.id}/release`, revision: t.revision,
  effect: [
    h("p", quoted(t), " and its paths will be taken from ", h("bdi", t.claimed_by_name),
      " and offered again."),
    mayReturn(t.claimed_by_name),
  ],
});

const reopenThread = (t, label) => action({
  verb: "Reopen", subject: `#${t.id}`, outcome: `Reopened thread #${t.id}.`,
  path: `/admin/threads/${t.id}/reopen`, revision: t.revision,
  effect: [
    h("p", "It will be offered again, with its attempts, rounds and declines forgotten."),
    t.state === "asking" && h("p.caution", "Its question will stay unanswered."),
    t.state === "done" && h("p.caution", "It is done. Unfinished work that depends on it will be ",
      "blocked again."),
  ],
}, label);

const releaseAgent = a => action({
  verb: "Release", subject: a.name, outcome: `Released ${a.name}.`,
  path: `/admin/agents/${a.id}/release`, revision: a.revision,
  effect: [
    h("p", `This frees the ${count(a.claims.length, "thread")} and `,
      `${count(a.paths.length, "path")} that it holds.`),
    holdings(a),
    a.claims.length > 0 && mayReturn(a.name),
  ],
});

const revokeAgent = a => action({
  verb: "Revoke", subject: a.name, outcome: `Revoked ${a.name}.`, grave: true,
  path: `/admin/agents/${a.id}/revoke`,
  effect: [
    h("p", "It will lose all that it holds, and can no longer act or reconnect. ",
      "Its messages stay. This can’t be undone."),
    holdings(a),
  ],
});

const retryBackup = () => action({
  verb: "Back up", subject: "now", outcome: "The backup was made.", path: "/admin/backup",
  effect: h("p", "The new backup replaces any made today."),
});

// ---- What needs a person -----------------------------------------------------------------------

const CONCERNS_SHOWN = 8, TYPED_VERBS = ["reply", "accept"];
const isQuestion = item => item.reason === "asking";
const countConcerns = board =>
  board.attention_count + [board.backup_error, board.wal_warning].filter(Boolean).length;
const isSilent = it => it.reason === "silent_holder"; // a thread, or an entry of this list

const REMEDIES = {
  silent_holder: item => releaseThread(item.thread),
  overdue: item => releaseThread(item.thread),
  parked: item => reopenThread(item.thread),
  declined: item => reopenThread(item.thread),
  failed_blocker: ({blocker_id: id, blocker_revision: revision}) =>
    reopenThread({id, revision}, `Reopen #${id}`),
  silent_reserver: item => h("a.button", {href: `#/agents?agent=${item.agent_id}`}, "Show agent"),
};

const quotation = text => h("blockquote", {tabindex: 0}, h("div.stack", prose(text)));
/** The ways out for which the console has no button. */
const waysOut = item => commands(item.commands.filter(([verb]) => TYPED_VERBS.includes(verb)));

function concern(item) {
  const {reason, thread: t, behind} = item;
  // For these two the thread is not the cause, but the first of those that wait.
  const isVictim = ["failed_blocker", "silent_reserver"].includes(reason);
  const others = isVictim ? behind - 1 : behind;
  const weight = isVictim || reason === "no_agent"
    ? `and ${count(others, "more task")}` : `holds up ${count(others, "task")}`;
  return h("li.row", {"data-key": `${reason}-${item.blocker_id ?? t.id}`}, badge(reason),
    h("div.stack",
      h("div.row.wrap", h("div.row", threadId(t.id), threadLink(t)),
        others > 0 && h("span.soft", weight)),
      isQuestion(item) ? quotation(item.question) : why(item.why), waysOut(item)),
    REMEDIES[reason] && h("span.end", REMEDIES[reason](item)));
}

function upkeepConcern(name, title, text, remedy) {
  return text && h("li.row", {"data-key": name}, badge(name),
    h("div.stack", h("div.title", title), h("p.soft", text)), remedy && h("span.end", remedy));
}

function restRow({agent, why: reason, until}) {
  const howLong = until ? ` rests until ${dayAndTime(until)}` : " is out of the run";
  return h("li.row", {"data-key": `rest-${agent}`}, badge(until ? "resting" : "out"),
    h("div.stack", h("div.title", h("bdi", agent), howLong), h("p.soft", reason)));
}

/** Such as "12 more: 10 parked, 2 no agent". */
function describeHidden(items) {
  const reasons = [...new Set(items.map(item => item.reason))].map(reason => {
    const those = items.filter(item => item.reason === reason);
    return `${those.length} ${look(reason).words.toLowerCase()}`;
  });
  return `${items.length} more: ${reasons.join(", ")}`;
}

function attention(board) {
  const total = countConcerns(board);
  if (!total && board.damage) return null; // The banner is the one thing to look at.
  const rests = board.resting.map(restRow);
  if (!total && rests.length) { // They need no person, but work waits for them.
    return h("section.panel.attention",
      h("header.row", icon("resting"), h("h2", `${count(rests.length, "agent")} unavailable`)),
      h("ul.steady", rests));
  }
  if (!total) {
    return h("section.panel.attention",
      h("header.row", icon("done"), h("h2", "Nothing needs attention")),
      none("No question, silent holder, failed blocker, parked work or missing role."));
  }
  const questions = board.attention.filter(isQuestion);
  const others = board.attention.filter(item => !isQuestion(item));
  const first = [
    ...questions.map(concern), ...rests,
    upkeepConcern("backup", "The last backup was not made", board.backup_error, retryBackup()),
    upkeepConcern("wal", "The database’s log needs a look", board.wal_warning),
  ].filter(Boolean);
  return h("section.panel.attention",
    h("header.row", icon(others.length ? "failing" : "wal"), h("h2", "Needs attention"),
      h("span.tag.bad", number(total)),
      board.attention_count > board.attention.length &&
        h("span.soft.end", `The first ${number(board.attention.length)}`)),
    folded("attention", "ul.steady", [...first, ...others.map(concern)],
      first.length + CONCERNS_SHOWN, describeHidden(others.slice(CONCERNS_SHOWN))));
}

// ---- A plan's timeline: the scale --------------------------------------------------------------

const TICKS = [1, 5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600].map(s => s * SECOND);
const MOST_TICKS = 9, SHORTEST_CUT_MS = 10 * MINUTE;

const isWork = span => span.kind === "building" || span.kind === "review";
const lengthOf = span => span.until - span.since;
const overlap = (a, b) => Math.max(0, Math.min(a.until, b.until) - Math.max(a.since, b.since));

/** The parts of `whole` that none of `spans` covers. */
function gapsIn(whole, spans) {
  const gaps = [];
  let reached = whole.since;
  for (const span of spans.toSorted((a, b) => a.since - b.since)) {
    if (span.since > reached) gaps.push({since: reached, until: span.since});
    reached = Math.max(reached, span.until);
  }
  if (whole.until > reached) gaps.push({since: reached, until: whole.until});
  return gaps;
}

function extentOf(spans) {
  const since = spans.reduce((first, span) => Math.min(first, span.since), Infinity);
  const until = spans.reduce((last, span) => Math.max(last, span.until), since + SECOND);
  return {since, until};
}

/**
 * Where each moment goes, from 0 to 100. A long stretch in which nobody worked is a cut, and is
 * drawn short: a night spent waiting for an answer must not squeeze the work into a sliver.
 */
function timeScale({since, until}, spans) {
  const idle = gapsIn({since, until}, spans.filter(span => isWork(span) || span.kind === "line"));
  const worked = until - since - sum(idle.map(lengthOf));
  const cuts = idle.filter(gap => worked > 0 && lengthOf(gap) > Math.max(worked, SHORTEST_CUT_MS));
  const cutLength = worked / 4;
  const drawnUpTo = at => at - since - sum(cuts.map(cut =>
    overlap(cut, {since, until: at}) * (1 - cutLength / lengthOf(cut))));
  const length = drawnUpTo(until);
  return {since, until, cuts, length, percent: at => 100 * drawnUpTo(at) / length};
}

/** Round times of day to mark on the axis, clear of its ends and of the cuts. */
function ticksOf(scale) {
  const least = scale.length / MOST_TICKS;
  const step = TICKS.find(ms => ms >= least) ?? Math.ceil(least / DAY) * DAY;
  const zone = new Date(scale.since).getTimezoneOffset() * MINUTE;
  const format = {
    second: step < MINUTE ? "2-digit" : undefined,
    weekday: scale.until - scale.since > DAY ? "short" : undefined,
  };
  const ticks = [];
  for (const {since, until} of gapsIn(scale, scale.cuts)) {
    for (let at = Math.ceil((since - zone) / step) * step + zone; at < until; at += step) {
      const x = scale.percent(at);
      const isClear = x - scale.percent(since) > 3 && scale.percent(until) - x > 9;
      const isCrowded = scale.percent(until) - x < 18 || x - scale.percent(since) < 7; // on a phone
      if (isClear) ticks.push({x, isCrowded, label: timeOfDay(at, format)});
    }
  }
  return ticks;
}

// ---- A plan's timeline: how each task's time was spent -----------------------------------------
// The server gives a span for each state. Here they become the spans that are drawn: each has a
// `kind` from the legend, a `label` for its bar, a `sentence`, and `behind`: whom it waited for.

const KIND_OF_STEP = {build: "building", review: "review", check: "line", land: "line"};
const waiting = (label, sentence, behind = []) => ({kind: "waiting", label, sentence, behind});
const forAPerson = (label, sentence) => ({kind: "person", label, sentence});
const ASKING = forAPerson("question", "Waited for a person to answer");
const PARKED = forAPerson("parked", "Parked: waited for a person");
const CHECKING = {kind: "line", label: "check", sentence: "In line, or being checked"};
const NO_AGENT = waiting("no agent", "Waited for an agent that was available");

function describeStep(step, worker) {
  if (step.outcome === "unavailable" && step.ms < MINUTE) return NO_AGENT;
  const kind = KIND_OF_STEP[step.kind], ending = {kind, hasFailed: hasFailed(step)};
  const words = look(outcomeOf(step)).words, label = step.agent ?? worker;
  if (kind === "line") return {...CHECKING, ...ending, sentence: words};
  return {...ending, worker, label, sentence: `${label}: ${words.toLowerCase()}`};
}

/** A hold, cut at each of its steps, and where its holder went silent. */
function describeHold({phase, agent: worker, steps, since, until, isCurrent}, silentSince) {
  const parts = steps.map(step => ({...describeStep(step, worker), until: step.at}));
  const isFinished = ["done", "approve"].includes(steps.at(-1)?.outcome);
  const label = worker.replace(/^.+-(?=(builder|reviewer)-\d+$)/, ""); // `run` adds the plan.
  const sentence = `Held ${phase === "review" ? "for review " : ""}by ${worker}`;
  if (isFinished && (isCurrent || until - steps.at(-1).at >= SECOND)) parts.push({...CHECKING});
  else if (isCurrent || !steps.length) parts.push({kind: phase, worker, label, sentence});
  if (isCurrent && silentSince) {
    parts.at(-1).until = Math.max(silentSince, steps.at(-1)?.at ?? since);
    parts.push(forAPerson("silent", `No word from ${worker}`));
  }
  parts.at(-1).until = until;
  return parts.map((part, n) => ({...part, since: parts[n - 1]?.until ?? since}));
}

function describeBlocked(span, task, doneAt) {
  const finish = id => doneAt.get(id) ?? Number.MAX_SAFE_INTEGER;
  const awaited = id => finish(id) > (span.isCurrent ? span.until : span.since);
  const behind = task.blocked_by.filter(awaited).sort((a, b) => finish(b) - finish(a));
  if (!behind.length) return waiting("blocked", "Waited for other tasks");
  const others = behind.length > 1 ? ` +${behind.length - 1}` : "";
  return waiting(`after #${behind[0]}${others}`, "Waited for", behind);
}

/** A wait to be taken. The step `before` it may tell why. */
function describeQueued({phase, role}, before) {
  if (before?.outcome === "waiting") return waiting("its turn", "Waited for its turn on a file");
  if (phase === "paths") return waiting("paths held", "Waited for paths that were held");
  if (before?.outcome === "unavailable") return NO_AGENT;
  if (!role || isAnyRole(role)) return waiting("queued", "Waited in the queue");
  return waiting(`queued for ${role}`, `Waited in the queue for the role ${role}`);
}

/** Join neighbouring waits that say the same, such as the tries of an agent that is resting. */
function joinRepeats(spans) {
  const joined = [];
  for (const span of spans) {
    const last = joined.at(-1);
    if (span.kind === "waiting" && last?.label === span.label) last.until = span.until;
    else joined.push(span);
  }
  return joined;
}

/** Whether a worker took a task only to give it straight back, as when its agent is resting. */
const isEmptyHold = span =>
  span.agent && span.until !== null && !span.steps.length && lengthOf(span) < SECOND;

/** The timeline's tasks, with the spans to draw. */
function explainTime(timeline, board) {
  const hasSteps = task => task.spans.some(span => span.steps.length > 0);
  const tasks = timeline.tasks.map(task => ({
    ...task,
    spans: task.spans.filter(span => !(isEmptyHold(span) && hasSteps(task))).map(span =>
      ({...span, until: span.until ?? timeline.now, isCurrent: span.until === null})),
  }));
  const doneAt = new Map(tasks.filter(task => task.state === "done")
    .map(task => [task.id, task.spans.at(-1)?.until ?? 0]));
  const silentSince = new Map(board.attention.filter(isSilent)
    .map(item => [item.thread.id, item.last_seen]));

  function describe(task, span, n) {
    if (span.agent) return describeHold(span, silentSince.get(task.id));
    if (span.phase === "blocked") return {...span, ...describeBlocked(span, task, doneAt)};
    if (span.phase === "asking") return {...span, ...ASKING};
    if (span.phase === "parked") return {...span, ...PARKED};
    const stepsBefore = task.spans.slice(0, n).flatMap(earlier => earlier.steps);
    return {...span, ...describeQueued(span, stepsBefore.at(-1))};
  }

  return tasks.map(task => {
    const parts = task.spans.flatMap((span, n) => describe(task, span, n));
    const spans = joinRepeats(parts)
      .map(span => ({behind: [], ...span, taskId: task.id, isCurrent: false}));
    if (task.spans.at(-1)?.isCurrent) spans.at(-1).isCurrent = true;
    return {...task, spans};
  });
}

// ---- A plan's timeline: the picture ------------------------------------------------------------

const LEGEND = [
  ["waiting", "Waiting"], ["building", "Building"], ["review", "Review"],
  ["line", "Checking"], ["person", "Waiting for a person"],
];
const MANY_TASKS = 30;

const lastHour = () => ({since: now - HOUR, until: now});
const isUnderWay = task => ["held", "asking", "parked"].includes(task.state);
const wasBusyLately = task =>
  isUnderWay(task) || task.spans.some(span => isWork(span) && overlap(span, lastHour()) > 0);
/** Which tasks to show: each value in the address, its words, and its test. */
const ROW_CHOICES = [
  ["", "All", () => true],
  ["trouble", "Had trouble", task => task.had_trouble],
  ["tests", "Changed old tests", changedOldTests],
  ["hour", "Last hour", wasBusyLately],
  ["unfinished", "Unfinished", task => !["done", "cancelled", "expired"].includes(task.state)],
  ["now", "Under way", isUnderWay],
];

function across(scale, {since, until}) {
  const left = scale.percent(Math.max(since, scale.since)), width = scale.percent(until) - left;
  return `left: ${left.toFixed(2)}%; width: ${width.toFixed(2)}%`;
}

/** `relabel` may give a bar other words than its usual ones. */
function bars(spans, scale, relabel = () => null) {
  const drawn = spans.filter(span => span.until > scale.since || span.isCurrent);
  return drawn.map(span => {
    const {kind, label, sentence, behind, isCurrent, hasFailed} = span;
    const words = [sentence, ...behind.slice(0, 8).map(id => `#${id}`)].join(" ");
    const marks = [behind.length && "blocked", isCurrent && "current", hasFailed && "failed"];
    return h(["span.bar", kind, ...marks.filter(Boolean)].join("."),
      {style: across(scale, span), title: `${words} · ${duration(lengthOf(span))}`},
      h("bdi", relabel(span) ?? label));
  });
}

/** A row for each worker, which shows a plan too long for the screen at a glance. */
function crew(spans, scale) {
  const lately = spans.filter(span => span.until > scale.since);
  const names = [...new Set(lately.filter(isWork).map(span => span.worker))]
    .sort((a, b) => a.localeCompare(b, "en", {numeric: true}));
  const lane = (label, theirs) => h("li.lane", h("div.row", label),
    h("div.track", bars(theirs, scale, span => `#${span.taskId}`)),
    h("div.soft.figures", duration(sum(theirs.map(span => overlap(span, scale))))));
  const rows = names.map(name => lane(who(name), lately.filter(span => span.worker === name)));
  const halted = lately.filter(span => span.kind === "person");
  if (halted.length) rows.unshift(lane([icon("asking"), "Waiting for a person"], halted));
  return rows.length > 0 && h("div.crew", folded("crew", "ul", rows, 12));
}

/** A task's row in words: for the keyboard, a finger, and bars too short for their labels. */
function story(task) {
  const told = task.spans.filter(span => lengthOf(span) >= SECOND || span.kind !== "waiting");
  const line = span => h("li.row", h("time.soft", timeOfDay(span.since)),
    h(`i.swatch.${span.hasFailed ? "failed" : span.kind}`),
    h("p", h("bdi", span.sentence), references(span.behind),
      h("span.soft", " · ", duration(lengthOf(span)), span.isCurrent && " so far")));
  const facts = [
    sizeOf(task.change), describeCost(task.cost),
    task.state === "done" && task.commit && ["landed as ", commit(task.commit)],
  ].filter(Boolean);
  return h("div.story.stack", h("ol", told.map(line)),
    task.why && why(task.why),
    facts.length > 0 && h("p.soft", facts.map((fact, n) => [n > 0 && " · ", fact])),
    reviewCommands(task));
}

function taskRow(task, scale, isItemized) {
  const key = `task-${task.id}`, worked = sum(task.spans.filter(isWork).map(lengthOf));
  return h("li.lane", {"data-key": key},
    h("div.row", stateIcon(standing(task)), threadId(task.id),
      h("a.name", {href: `#/threads/${task.id}`, title: task.title, dir: "auto"}, task.title),
      flags(task), !task.in_file && h("span.tag", task.merges ? "merge" : "left the plan")),
    h("button.track",
      {"aria-expanded": String(isUnfolded(key)), onclick: event => toggleFold(key, event)},
      h("span.unseen", `What happened to #${task.id}`), bars(task.spans, scale)),
    h("div.soft.figures",
      isItemized && [h("span", linesOf(task.change)), briefCost(task.cost)],
      h("span", worked > 0 && duration(worked))),
    activity(task),
    isUnfolded(key) && story(task));
}

function legend(spans, scale) {
  return h("ul.row.wrap.legend.soft", LEGEND.map(([kind, words]) => {
    const those = spans.filter(span => span.kind === kind);
    const ms = sum(those.map(span => overlap(span, scale)));
    const total = kind !== "waiting" && ms > 0 && h("b", duration(ms));
    return those.length > 0 && h("li.row", h(`i.swatch.${kind}`), words, " ", total);
  }));
}

/** The labels of the time axis, and the lines that go down from them behind the rows. */
function axis(scale, endsNow, columns) {
  const ticks = ticksOf(scale), left = x => `left: ${x.toFixed(2)}%`;
  const labels = h("div.lane.axis.soft", h("span"),
    h("div.track",
      ticks.map(({x, isCrowded, label}) =>
        h(`span.tick.${isCrowded ? "crowded" : ""}`, {style: left(x)}, label)),
      scale.cuts.map(cut =>
        h("span.cut", {style: across(scale, cut)}, `${roughly(lengthOf(cut))} idle`)),
      endsNow && h("span.now", status.failure ? timeOfDay(now) : "now")),
    h("div.figures", columns.map(title => h("span", title))));
  const lines = h("div.lane.grid", {"aria-hidden": true}, h("div.track",
    ticks.map(({x}) => h("span.tick", {style: left(x)})),
    scale.cuts.map(cut => h("span.cut", {style: across(scale, cut)}))));
  return {labels, lines};
}

function timeline(tasks, query) {
  const spans = tasks.flatMap(task => task.spans);
  if (!spans.length) return null;
  const whole = extentOf(spans), hour = lastHour();
  const outlastsAnHour = whole.since < hour.since && whole.until > hour.since;
  const offered = ROW_CHOICES.filter(([name, , test]) =>
    name === query.rows || (name === "hour" ? outlastsAnHour : tasks.some(test)));
  const [chosen, , isListed] = offered.find(([name]) => name === query.rows) ?? offered[0];
  const choices = offered.map(([name, words, test]) =>
    [name, name ? `${words} ${number(tasks.filter(test).length)}` : words]);
  const scale = timeScale(chosen === "hour" ? hour : whole, spans), listed = tasks.filter(isListed);
  const isLong = tasks.length > MANY_TASKS, isItemized = tasks.some(task => task.builds > 0);
  const {labels, lines} = axis(scale, chosen === "hour" || spans.some(span => span.isCurrent),
    isItemized ? ["Lines", "Cost", "Work"] : ["Work"]);
  const showsCrew = isLong && ["", "hour"].includes(chosen);
  return h(`section.panel.timeline.${isLong ? "dense" : ""}.${isItemized ? "itemized" : ""}`,
    {"data-key": "timeline", "aria-label": "Timeline"},
    h("header.row.wrap", h("h2", "Timeline"), legend(spans, scale),
      tabs("Tasks shown", chosen, choices, rows => address("#/", {...query, rows}))),
    labels,
    h("div.lanes", lines, showsCrew && crew(spans, scale),
      h("ol.tasks", listed.map(task => taskRow(task, scale, isItemized)))),
    !listed.length && none("No task is like that just now."));
}

// ---- Board -------------------------------------------------------------------------------------

const RANGES = [["1", "1h"], ["6", "6h"], ["24", "24h"], ["168", "7d"]];
const PROGRESS = ["done", "held", "silent_holder", "asking", "parked", "resting", "ready",
  "blocked", "expired", "cancelled"];
const PROGRESS_WORDS = {
  asking: "asking", silent_holder: "held but silent", resting: "waiting for an agent",
};
const BLOCKERS_SHOWN = 16;
const rangeOf = query => RANGES.find(([hours]) => hours === query.hours) ?? RANGES[2];

function chart(steps, query) {
  const [hours, range] = rangeOf(query);
  const total = name => number(sum(steps.map(step => step[name])));
  const peak = Math.max(...steps.flatMap(step => [step.posted, step.finished]));
  const column = (name, step, x, width) => {
    const height = step[name] * 100 / (peak || 1);
    return h(`rect.${name}`, {x, width, y: 100 - height, height});
  };
  return h("section.panel.chart",
    h("header.row", h("h2", "Throughput"),
      tabs("Period", hours, RANGES, value => address("#/", {hours: value}))),
    h("figure",
      h("figcaption.row.soft", ["posted", "finished"].map(name =>
        h("span.row", h(`i.${name}`), h("b", total(name)), ` ${name}`))),
      h("svg.plot", {viewBox: `0 0 ${steps.length * 10} 100`, preserveAspectRatio: "none",
        role: "img", "aria-label": `Work posted and finished in the last ${range}`},
        steps.map((step, n) => h("g",
          h("title", `${new Date(step.at).toLocaleString()}: `,
            `${step.posted} posted, ${step.finished} finished`),
          column("posted", step, n * 10 + 1, 8), column("finished", step, n * 10 + 3, 4)))),
      h("div.row.soft", `${range} ago`,
        peak && h("span.end", `peak ${number(peak)} in ${roughly(steps[1].at - steps[0].at)}`),
        h("span.end", "now"))));
}

function progress(board, plan, tasks) {
  const those = name => tasks.filter(task => task.in_file && standing(task) === name);
  const counts = Object.fromEntries(PROGRESS.map(name => [name, those(name).length]));
  const states = PROGRESS.filter(name => counts[name] > 0);
  const total = sum(Object.values(counts)) - counts.cancelled;
  const spans = tasks.flatMap(task => task.spans), run = spans.length > 0 && extentOf(spans);
  const words = name => PROGRESS_WORDS[name] ?? look(name).words.toLowerCase();
  const tally = name => h("a.state.soft",
    {href: address("#/threads", {plan, state: those(name)[0].state})},
    icon(name), `${number(counts[name])} ${words(name)}`);
  return h("section.stack.progress", {"aria-label": "Progress"},
    h("div.meter", {"aria-hidden": true}, states.filter(name => name !== "cancelled").map(name =>
      h(`span.${name}.${look(name).tone}`, {style: `flex-grow: ${counts[name]}`}))),
    h("div.row.wrap",
      h("b", `${number(counts.done)} of ${number(total)} done`),
      states.filter(name => name !== "done").map(tally),
      h("span.soft.end", describeCost(board.cost)),
      run && h("span.soft", "Started ", when(run.since),
        !board.open && [", finished ", when(run.until)])));
}

/** Every unfinished blocker, unless the sentence above has named them all. */
function blockersOf(t) {
  const named = new Set(t.why?.match(new RegExp(THREAD_NUMBER, "g")));
  if (t.resolution || t.waits_for.every(id => named.has(String(id)))) return null;
  const items = t.waits_for.map(id => h("li", reference(id)));
  return h("div.soft.blockers",
    folded(`blockers-${t.id}`, "ul.row.wrap", [h("li", "After"), ...items], BLOCKERS_SHOWN + 1));
}

function cardFooter(t) {
  if (t.resolution) {
    const workers = t.builds ? [...t.built_by, ...t.reviewed_by] : t.worked_by.map(w => w.agent);
    const names = [...new Set(workers)].map(name => who(name));
    const figures = h("span.row.end", linesOf(t.change), briefCost(t.cost));
    return [names.length ? names : holder(t), figures];
  }
  if (!t.claimed_by) return null;
  const lease = t.lease_expires_at ? `lease ${roughly(t.lease_expires_at - now)}` : "no lease";
  const held = t.claimed_at && `held ${roughly(now - t.claimed_at)} · `;
  return [holder(t), h("span.end", held, lease)];
}

function card(t) {
  const isUnusual = ["cancelled", "expired"].includes(t.state);
  const footer = cardFooter(t);
  return h("li.panel.card.stack", {"data-key": `card-${t.id}`}, threadLink(t),
    h("div.row.wrap", threadId(t.id), queueTags(t),
      isUnusual && badge(t.state), t.state === "held" && t.reason && badge(t.reason), flags(t),
      t.state !== "held" && h("span.soft.end", when(t.resolution ? t.closed_at : t.created_at))),
    t.why && why(t.why), activity(t), blockersOf(t),
    footer && h("div.row.wrap.soft", footer));
}

function columns(board, query) {
  function column({name, title, filter, empty, look: lookName = name, shown = 10, note}) {
    const {count: total, threads} = board[name];
    const href = address("#/threads", {plan: query.plan, state: filter});
    const cards = threads.map(card), rest = total - threads.length;
    return h("section.column.stack", {"aria-label": title},
      h("header.row", icon(lookName), h("h2", title), h("span.soft", number(total), note),
        h("a.soft.end", {href, "aria-label": `All ${title}`}, "All")),
      cards.length ? folded(name, "ul.stack", cards, shown) : none(empty),
      !note && rest > 0 && h("a.soft.rest", {href}, `${number(rest)} more in the list`));
  }
  const period = query.plan ? " done" : ` done in ${rangeOf(query)[1]}`;
  return h("div.columns",
    column({name: "blocked", title: "Blocked", filter: "blocked", empty: "Nothing is blocked."}),
    column({name: "ready", title: "Ready", filter: "ready", empty: "The queue is empty."}),
    column({name: "held", title: "In progress", filter: "held", empty: "Nobody holds a thread."}),
    column({name: "finished", title: "Finished", filter: "closed", look: "done", shown: 6,
      empty: "Nothing has finished yet.", note: period}));
}

function boardHeading(board, plan) {
  const choice = planMenu(board, plan, "All work");
  if (!choice) return h("h1.unseen", {tabindex: -1}, "Board");
  return h("div.row.wrap.head", heading(plan ? h("bdi", plan) : "Board"),
    h("form.filters.end", h("label.row.soft", "Plan", choice)));
}

const lastBackup = board => board.last_backup_at
  ? `Last backup: ${ago(board.last_backup_at)}.` : "No backup is on record.";
const isUnused = board => !board.threads && !countConcerns(board);

const boardView = {
  async load({query}, loadingBoard) {
    if (query.plan) {
      return {tasks: explainTime(await get("/timeline", {plan: query.plan}), await loadingBoard)};
    }
    if (!isUnused(await loadingBoard)) return {};
    const health = await get("/health", {}, {bearer: ""}); // A locked server keeps back the rest.
    return {isLocked: !health.version};
  },

  render({tasks, isLocked}, board, query) {
    const {plan} = query;
    if (!plan && isUnused(board)) return welcome(board, isLocked);
    const head = boardHeading(board, plan);
    if (!plan) {
      return page("Board", head, h("div.overview", attention(board), chart(board.chart, query)),
        columns(board, query), h("p.soft.backup", lastBackup(board)));
    }
    if (!tasks.length) return page(plan, head, h("div.panel", none("This plan has no tasks yet.")));
    return page(plan, head, progress(board, plan, tasks), attention(board), timeline(tasks, query),
      columns(board, query));
  },
};

function welcome({agents, program}, isLocked) {
  const url = location.origin;
  const step = (title, text, ...lines) => h("section.panel.stack", h("h2", title),
    h("p.soft", text), codeBlock(lines.filter(Boolean).join("\n")));
  return narrowPage("Welcome",
    h("div.stack", heading(agents ? "Post the first task" : "Connect your first agent"),
      h("p", agents ? `${count(agents, "agent")} joined. ` : "Nobody has joined yet. ",
        "This page becomes the board as soon as there is a thread.")),
    step("Tell any agent",
      ["The guide teaches it the whole loop.", isLocked && " Give it the join token too."],
      `Run curl ${url} and follow the guide.`),
    step("Or use the command line", "Post a task, then let any program work on it.",
      `export LATTICE_URL=${url}`, isLocked && "export LATTICE_JOIN_TOKEN=your-join-token",
      `${program} register lead`,
      `${program} create "Say hello" "One line." --wants-role any --as lead`,
      `${program} work --as ada --once -- echo "Hello."`),
    step("Or add it to an MCP client",
      isLocked ? "Send an agent’s token as the bearer token."
        : "The agent calls register, and then passes its name.", `${url}/mcp`));
}

// ---- Finding threads ---------------------------------------------------------------------------

const PAGE = 50;
const stateFilter = name => [name, name === "asking" ? "Asking" : look(name).words, {state: name}];
/** The state menu: each value in the address, its words, and what it asks of the server. */
const STATE_FILTERS = [
  ["", "Any state", {}],
  ["open", "Open", {status: "open"}],
  ["unclaimed", "Unclaimed", {claimed: "false"}],
  ["closed", "Closed", {status: "closed"}],
  ...["asking", "parked", "blocked", "ready", "held", "done", "cancelled", "expired"]
    .map(stateFilter),
  ["discussion", "Discussion", {state: "open"}],
];
const filterOf = query => STATE_FILTERS.find(([name]) => name === query.state) ?? STATE_FILTERS[0];
const searchesMessages = query => query.in === "messages";
const searchField = (query, placeholder) => h("input",
  {type: "search", name: "q", value: query.q, maxlength: 500, placeholder, "aria-label": "Search"});

function roleMenu(board, chosen = "") {
  const roles = board.roles.filter(name => !isAnyRole(name)).sort((a, b) => a.localeCompare(b));
  const choices = [["", "All roles"], ["any", "Open to any role"], ...roles.map(r => [r, r])];
  const known = choices.find(([name]) => name.toLowerCase() === chosen.toLowerCase());
  if (!known) choices.push([chosen, chosen]);
  return menu("role", "Role", known ? known[0] : chosen, choices);
}

function threadFilters(board, query) {
  const deep = searchesMessages(query);
  return h("form.filters.row.wrap", {role: "search"},
    searchField(query, deep ? "Search every message" : "Words of a title, or #7"),
    h("button", "Search"),
    menu("in", "Search in", deep ? "messages" : "", [["", "Titles"], ["messages", "Messages"]]),
    !deep && [menu("state", "State", filterOf(query)[0], STATE_FILTERS),
      roleMenu(board, query.role), planMenu(board, query.plan, "All plans")]);
}

/** What a reader might not expect of the filters in force. */
function filterNote(query) {
  if (searchesMessages(query)) {
    const unused = ["state", "role", "plan"].filter(name => query[name]);
    return unused.length > 0 && h("p.caution", "This searches every message. The filter by ",
      new Intl.ListFormat("en").format(unused), " is kept, but applies only to titles.");
  }
  return query.role && !isAnyRole(query.role) && h("p.soft", "All that an agent with the role ",
    h("bdi", query.role), " may take, which includes work that is open to any role.");
}

const threadRow = t => h("tr", {"data-key": `thread-${t.id}`},
  h("td", h("div.row", threadId(t.id), threadLink(t))),
  h("td", state(t.state)),
  h("td", t.wants_role && h("div.row.wrap", priority(t), role(t.wants_role))),
  h("td", holder(t)),
  h("td.soft", number(t.message_count)),
  h("td.soft", when(t.last_activity)));

/** Matches any word of a search in decomposed text, whatever its case and accents. */
function searchPattern(q) {
  const letter = character => `\\u{${character.codePointAt(0).toString(16)}}\\p{M}*`;
  const words = searchable(q).trim().split(/\s+/).map(word => [...word].map(letter).join(""));
  return new RegExp(`(${words.join("|")})`, "iu");
}

function searchResult(result, q) {
  return h("li.stack", {"data-key": `result-${result.message_id}`},
    h("div.row", threadId(result.thread_id),
      threadLink({id: result.thread_id, title: result.title}, {message: result.message_id})),
    h("p", pieces(result.snippet.normalize("NFD"), searchPattern(q), word => h("mark", word))),
    h("div.soft", h("bdi", result.author ?? "Notice"), " · ", when(result.created_at)));
}

function foundList(rows, board, query) {
  const deep = searchesMessages(query);
  if (!board.threads) return h("div.panel", none("There are no threads yet."));
  if (deep && !query.q?.trim()) return h("div.panel", none("Type the words to look for."));
  if (!rows.length) return h("div.panel", none("Nothing matches."));
  if (deep) return h("ul.panel.results.steady", rows.map(row => searchResult(row, query.q)));
  return table("threads", ["Thread", "State", "Work", "Holder", "Messages", "Activity"],
    rows.map(threadRow));
}

const threadsView = {
  async load({query}) {
    const words = query.q?.trim(), paging = {before: query.before, limit: PAGE + 1};
    if (searchesMessages(query)) {
      return words ? (await get("/search", {q: words, ...paging})).results : [];
    }
    const filters = {...filterOf(query)[2], role: query.role, plan: query.plan, words};
    return (await get("/threads", {...filters, ...paging})).threads;
  },

  render(found, board, query) {
    const rows = found.slice(0, PAGE), last = rows.at(-1), hasOlder = found.length > PAGE;
    const pageLink = (text, before) =>
      h("a.link", {href: address("#/threads", {...query, before}), "data-key": text}, text);
    const pager = label => (query.before || hasOlder) && h("nav.row.end.pager",
      {"aria-label": label}, query.before && pageLink("← Newest"),
      hasOlder && pageLink("Older →", last.message_id ?? last.id));
    return page("Threads",
      h("div.row.wrap", heading("Threads"), h("span.soft", `${number(board.threads)} in all`),
        pager("Pages")),
      threadFilters(board, query), filterNote(query), foundList(rows, board, query),
      pager("Pages, again"));
  },
};

// ---- One thread: its transcript ----------------------------------------------------------------
// A transcript is an unbroken run of messages that only grows, so what is being read never leaves.
// A restore takes messages away, and needs a restart: after one, the transcript is read afresh.

const MOST_MESSAGES = 200, EARLIER_MESSAGES = 100;
let transcript = null; // {entry, path, head: the thread's first two messages, messages, hasLater}

function addMessages(log, messages) {
  const byId = new Map([...log.messages, ...messages].map(m => [m.id, m]));
  log.messages = [...byId.values()].sort((a, b) => a.id - b.id);
}

async function addLater(log, after = log.messages.at(-1)?.id ?? 0) {
  const {messages, has_more} = await get(log.path, {after: String(after), limit: MOST_MESSAGES});
  addMessages(log, messages);
  log.hasLater = has_more;
}

/** Start where the reader was, else at the message in the address, else with the newest. */
async function openTranscript({entry, path, query}) {
  const {messages: head} = await get(path, {after: "0", limit: 2});
  const log = {entry, path, head, messages: [], hasLater: false};
  const first = recallPlace(entry)?.firstMessage, wanted = Number(query.message);
  if (first) await addLater(log, first - 1);
  if (!log.messages.length) {
    addMessages(log, (await get(path, {before: wanted && wanted + 1})).messages);
    if (wanted) await addLater(log);
  }
  return log;
}

/** Add the replies that have come, and say so. */
async function catchUp(log) {
  const known = log.messages.length;
  await addLater(log);
  const authors = log.messages.slice(known).filter(m => m.author).map(m => m.author);
  if (authors.length === 1) toast(`New reply from ${authors[0]}.`);
  if (authors.length > 1) toast(`${authors.length} new replies.`);
}

/** Where the transcript should start on coming back: some way above what is in view. */
function firstMessageToKeep() {
  const rows = all(".transcript > li", main), headerHeight = $("#top").offsetHeight;
  const inView = rows.findIndex(row => row.getBoundingClientRect().bottom > headerHeight);
  return Number(rows[Math.max(0, inView - PAGE)]?.dataset.id);
}

/** A button that loads more of the transcript, or says why it could not. */
function moreButton(text, load) {
  async function onclick() {
    try {
      await load();
    } catch (error) {
      toast(explain(error));
    }
  }
  return h("button", {onclick, "data-key": text}, text);
}

/** Draw the grown transcript. The message at the seam stays where it is, and takes the focus. */
function redrawAround(id) {
  const row = rowWithKey(`message-${id}`);
  row?.focus({preventScroll: true});
  redraw(row);
}

async function showEarlier(log) {
  const first = log.messages[0].id;
  addMessages(log, (await get(log.path, {before: first, limit: EARLIER_MESSAGES})).messages);
  redrawAround(first);
}

async function showLater(log) {
  const last = log.messages.at(-1).id;
  await addLater(log);
  redrawAround(last);
}

async function showLatest(log) {
  if (log.hasLater) {
    log.messages = (await get(log.path)).messages;
    log.hasLater = false;
    redraw();
  }
  const row = rowWithKey(`message-${log.messages.at(-1).id}`);
  row?.scrollIntoView();
  row?.focus({preventScroll: true});
}

function showTop() {
  scrollTo(0, 0);
  $("h1").focus();
}

// ---- One thread: its change and its rounds -----------------------------------------------------

const FILES_SHOWN = 8, GIST_LENGTH = 200, OUTPUT_MARK = "\n\nIts output:\n";

async function loadSteps(path, before) {
  const {steps, has_more} = await get(`${path}/steps`, {before});
  return has_more ? [...await loadSteps(path, steps[0].id), ...steps] : steps;
}

/** A round is a build, and the steps up to the next. An unavailable agent's tries are none. */
function roundsOf(steps) {
  const rounds = [], isBuild = step => step.kind === "build" && step.outcome !== "unavailable";
  for (const step of steps) {
    if (!rounds.length || (step.kind === "build" && rounds.at(-1).some(isBuild))) rounds.push([]);
    rounds.at(-1).push(step);
  }
  return rounds;
}

/** A note in a few words: its first line or, of a question, its last. */
function gistOf({outcome, note}) {
  if (outcome === "landed") return note.slice(0, 10);
  const lines = note.replace(COLOUR_CODE, "").trim().split("\n");
  const line = outcome === "ask" ? lines.at(-1) : lines[0];
  if (line.length <= GIST_LENGTH) return line;
  return outcome === "ask" ? `…${line.slice(-GIST_LENGTH)}` : `${line.slice(0, GIST_LENGTH)}…`;
}

/** A step's note. A landing's is its commit, and a failure's ends with the program's output. */
function noteOf(step) {
  if (step.outcome === "landed") {
    const total = name => sum(step.files.map(file => file[name]));
    const size = step.files &&
      sizeOf({files: step.files.length, added: total("added"), removed: total("removed")});
    return h("p.row", commit(step.note), h("span.soft", size));
  }
  if (!["failed", "silent"].includes(step.outcome)) return prose(step.note);
  const [summary, ...output] = step.note.replace(COLOUR_CODE, "").trimEnd().split(OUTPUT_MARK);
  const block = output.length > 0 && codeBlock(output.join(OUTPUT_MARK));
  return [h("p.prose", withCode(summary)), block];
}

function stepItem(step) {
  const isAgents = ["build", "review"].includes(step.kind);
  const cost = isAgents && describeCost({...step, unpriced: step.dollars === null ? 1 : 0});
  const facts = [step.worker, step.ms > 0 && duration(step.ms), cost].filter(Boolean);
  return h("li.stack",
    h("div.row.wrap", badge(outcomeOf(step)), isAgents && step.agent && who(step.agent),
      h("bdi.soft", facts.join(" · ")), h("span.soft.end", when(step.at))),
    noteOf(step));
}

function round(steps, n) {
  const last = steps.at(-1), outcomes = new Set([...steps.filter(hasFailed), last].map(outcomeOf));
  const summary = [h("b", `Round ${n + 1}`), [...outcomes].map(name => [" ", badge(name)]), " ",
    h("bdi.soft", withCode(gistOf(last), withBold))];
  return h("li.round", {"data-key": `round-${steps[0].id}`},
    fold(`round-${steps[0].id}`, summary, h("ol.stack", steps.map(stepItem))));
}

function changedFiles({files, old_tests: oldTests}) {
  const isOldTest = file => oldTests?.includes(file.path);
  const row = file => h("li.row", h("code", file.path),
    isOldTest(file) && h("span.tag.warn", "old test"), h("span.soft.end", lineCounts(file)));
  const rows = files.toSorted((a, b) => isOldTest(b) - isOldTest(a)).map(row);
  return h("div", folded("files", "ul.files", rows, FILES_SHOWN));
}

function outcome(t, steps) {
  if (!steps.length) return reviewCommands(t); // Its first build may be under way.
  const change = steps.findLast(step => step.files);
  return h("section.panel.outcome", {"aria-label": "What happened"},
    h("header.row.wrap", h("h2", "What happened"), flags(t), h("span.soft.end", sizeOf(t.change))),
    change?.files.length > 0 && changedFiles(change),
    h("ol.rounds", roundsOf(steps).map(round)),
    reviewCommands(t));
}

// ---- One thread: the page ----------------------------------------------------------------------

const LONG_THREAD = 10;

function message(m, query, note) {
  const isNotice = m.author_id === null, isTarget = String(m.id) === query.message;
  return h(`li.stack.${isNotice ? "notice" : "panel.message"}.${isTarget ? "target" : ""}`,
    {"data-key": `message-${m.id}`, "data-id": m.id, tabindex: -1},
    h("div.row.wrap", !isNotice && who(m.author ?? "unknown", m.author_id),
      m.kind !== "message" && badge(m.kind),
      h("span.soft", isNotice && "Notice · ", when(m.created_at)),
      note && h("span.soft.end", note)),
    m.body.trim() ? prose(m.body) : h("p.soft", "No text."),
    m.link_thread_id && h("p.soft", "Linked to thread ", reference(m.link_thread_id)));
}

function conversation(log, t, query) {
  const [opening, second] = log.head;
  if (!opening) return none("No messages here.");
  const replies = log.messages.filter(m => m.id !== opening.id);
  const hasEarlier = second && replies[0]?.id > second.id;
  return h("div.stack.conversation",
    h("ol.opening", message(opening, query, t.wants_role && "Description")),
    hasEarlier && h("div.row.gap", moreButton("Show earlier messages", () => showEarlier(log))),
    h("ol.stack.transcript", replies.map(m => message(m, query))),
    log.hasLater && h("div.row.gap.later", moreButton("Show later messages", () => showLater(log))),
    t.message_count > LONG_THREAD && h("div.row.jumps",
      h("button", {onclick: showTop}, "↑ Top"), moreButton("↓ Latest", () => showLatest(log))));
}

/** Each agent that has held the thread, and for how long. */
function holders(t) {
  return t.worked_by.length > 0 && h("ul.stack", t.worked_by.map(work => h("li.row.wrap",
    who(work.agent), " ", h("span.soft", duration(work.ms)))));
}
const credits = names => names.length > 0 && h("div.row.wrap", names.map(name => who(name)));

function details({thread: t, author, blockers, dependents, subscribers}, hasRounds) {
  const isHeld = t.state === "held";
  const lease = t.lease_expires_at ? `${roughly(t.lease_expires_at - now)} left` : "None";
  const fact = (name, value) =>
    value && [h("dt", {"data-key": `${name}:`}, name), h("dd", {"data-key": name}, value)];
  const section = (title, items, content) =>
    items.length > 0 && h("section.stack", {"data-key": title}, h("h2", title), content);
  const related = (title, threads) => section(title, threads, folded(title, "ul.stack.related",
    threads.map(it => h("li.row", stateIcon(it.state), threadId(it.id), threadLink(it))), 6));
  return h("aside.panel.facts", {"aria-label": "Details", tabindex: 0},
    h("dl",
      fact("Plan", t.plan && planLink(t.plan)),
      fact("Holder", isHeld && holder(t)),
      fact("Held for", isHeld && t.claimed_at && roughly(now - t.claimed_at)),
      fact("Lease", isHeld && lease),
      fact("Last holder", !isHeld && !t.worked_by.length && holder(t)),
      fact("Built by", credits(t.built_by)),
      fact("Reviewed by", credits(t.reviewed_by)),
      fact("Cost", describeCost(t.cost).replace("cost unknown", "Unknown")),
      fact("Held by", !hasRounds && holders(t)),
      fact("Rounds", t.rounds > 0 && !t.builds && `${t.rounds} failed`),
      fact(t.state === "done" ? "Landed as" : "Handed on", t.commit && commit(t.commit)),
      fact("Attempts", !hasRounds && t.attempts),
      fact("Author", author && who(author, t.created_by)),
      fact("Posted", when(t.created_at)),
      fact("Closed", when(t.closed_at)),
      fact("Expires", !t.resolution && t.expires_at && `in ${roughly(t.expires_at - now)}`),
      fact("Messages", t.message_count)),
    related("Blocked by", blockers), related("Blocks", dependents),
    section("Paths", t.paths, pathList("paths", t.paths)),
    section("Subscribers", subscribers,
      folded("subscribers", "ul.row.wrap", subscribers.map(name => h("li", who(name))), 8)));
}

function threadHeading(t) {
  const isHeld = t.state === "held";
  const isForRedo = t.state === "done" && t.builds > 0; // which tells its builder what is wrong
  const canReopen = (t.resolution && !isForRedo) || ["parked", "asking"].includes(t.state);
  return h("div.stack",
    h("div.soft", t.plan ? planLink(t.plan) : h("a", {href: "#/threads"}, "Threads"), " / ",
      `#${t.id}`),
    heading(h("bdi", t.title)),
    h("div.row.wrap", badge(standing(t)), queueTags(t), isHeld && holder(t),
      h("div.row.end", isHeld && releaseThread(t), canReopen && reopenThread(t),
        !t.resolution && closeThread(t))),
    activity(t));
}

function whyNotMoving(t, board) {
  const item = board.attention.find(entry => entry.thread.id === t.id);
  const sentence = t.why ?? item?.why, name = item?.reason ?? standing(t);
  if (!sentence) return null;
  return h(`div.callout.stack.${look(name).tone}`, {"data-key": "why"},
    h("div.row", icon(name), item?.question ? h("h2", "It waits for an answer") : why(sentence)),
    item?.question && quotation(item.question),
    item && waysOut(item));
}

const threadView = {
  async load(here) {
    const context = await get(`${here.path}/context`), t = context.thread;
    const steps = t.wants_role || t.plan ? await loadSteps(here.path) : [];
    const isOpen = transcript?.entry === here.entry && transcript.head.length > 0;
    const isTrue = isOpen && transcript.startedAt === context.started_at;
    if (isOpen && !isTrue && shown?.entry === here.entry) savePlace(here.entry);
    const log = isTrue ? transcript : await openTranscript(here);
    if (isTrue && t.message_count !== log.countSeen && !log.hasLater) await catchUp(log);
    Object.assign(log, {countSeen: t.message_count, startedAt: context.started_at});
    if (route().entry === here.entry) transcript = log;
    return {context, steps, log};
  },

  render({context, steps, log}, board, query) {
    const t = context.thread;
    return page(`#${t.id} ${t.title}`, threadHeading(t), whyNotMoving(t, board),
      h("div.thread", outcome(t, steps), details(context, steps.length > 0),
        conversation(log, t, query)));
  },
};

// ---- Agents ------------------------------------------------------------------------------------

const PRESENCES = ["active", "idle", "stale", "stopped", "revoked"];
const holdsSomething = a => a.claims.length + a.paths.length > 0;

function presence(a) {
  if (a.revoked) return "revoked";
  return a.stopped ? "stopped" : a.presence;
}

function agentMatches(a, query) {
  const titles = a.claims.map(t => t.title);
  const text = searchable([a.name, a.role, a.status, ...titles, ...a.paths].join(" "));
  const matches = word =>
    /^#\d+$/.test(word) ? a.claims.some(t => word === `#${t.id}`) : text.includes(word);
  const words = searchable(query.q ?? "").split(/\s+/);
  return words.every(matches) && (!query.holding || holdsSomething(a));
}

function agentRow(a, query) {
  const claims = a.claims.map(t => h("li.row", threadId(t.id), threadLink(t)));
  return h(`tr.${String(a.id) === query.agent ? "target" : ""}`,
    {"data-key": `agent-${a.id}`, tabindex: -1},
    h("td", h("div.stack", h("div.row.wrap", who(a.name), role(a.role)),
      a.status && !a.stopped && h("bdi.soft", a.status))),
    h("td", h("div.row.wrap", state(presence(a)), h("span.soft", when(a.last_seen)))),
    h("td", holdsSomething(a) && h("div.stack",
      claims.length > 0 && folded(`claims-${a.id}`, "ul.stack", claims, 4),
      a.paths.length > 0 && pathList(`paths-${a.id}`, a.paths))),
    h("td", a.unread > 0 && h("span.tag.busy", number(a.unread), h("span.unseen", " unread"))),
    h("td", !a.revoked && h("div.row", holdsSomething(a) && releaseAgent(a), revokeAgent(a))));
}

const agentsView = {
  async load() {
    const {agents} = await get("/team"); // By name alone, so that no row moves when it changes.
    return agents.sort((a, b) => a.name.localeCompare(b.name, "en", {numeric: true}));
  },

  render(agents, board, query) {
    const matching = agents.filter(a => agentMatches(a, query));
    const those = kind => matching.filter(a => !kind || presence(a) === kind);
    const chosen = PRESENCES.includes(query.presence) ? query.presence : "", listed = those(chosen);
    const choices = ["", ...PRESENCES].map(kind =>
      [kind, `${kind ? look(kind).words : "All"} ${those(kind).length}`]);
    const href = kind => address("#/agents", {q: query.q, holding: query.holding, presence: kind});
    const titles = ["Agent", "Presence", "Holds", "Unread", h("span.unseen", "Actions")];
    return page("Agents", heading("Agents"),
      h("form.filters.instant.row.wrap", {role: "search"},
        searchField(query, "Name, role, status, thread or path"),
        h("label.row", h("input", {type: "checkbox", name: "holding", value: "1",
          checked: Boolean(query.holding) && ""}), "Holding something"),
        tabs("Presence", chosen, choices, href)),
      listed.length ? table("agents", titles, listed.map(a => agentRow(a, query)))
        : h("div.panel", none(agents.length ? "No agent matches." : "Nobody has joined yet.")));
  },
};

// ---- Drawing -----------------------------------------------------------------------------------

const status = {
  board: null, // The last /board, which the header reads.
  failure: null, // Why the last refresh failed, if it did.
  stream: "connecting",
  locked: false,
  wrongTokens: 0,
  plan: undefined, // The Board tab leads back to the plan that was picked.
  isStopping: false, // The server has said that it is about to stop,
  isFinal: false, // and what is on screen was loaded after that.
};
let shown = null; // {entry, path, query, render} of the view on screen; null for a notice.

const boardAddress = () => address("#/", {plan: status.plan});
const page = (title, ...content) => ({title, content: h("div.view", content)});
const narrowPage = (title, ...content) => ({title, content: h("div.view.solo", content)});
const notice = (title, text) => narrowPage(title, heading(title), h("p", text),
  h("p", h("a", {href: boardAddress()}, "Go to the board")));

const lockScreen = problem => narrowPage("Locked", h("form.panel.stack.lock", {id: "unlock"},
  heading("This server is locked"),
  h("p.soft", "Enter its ADMIN_TOKEN. It is kept only in this tab, until you close it."),
  h("p.soft", withCode("For a run’s own server, open the link from `lattice console`.")),
  tokenField(), h("p", {role: "alert"}, problem), h("button.primary", "Unlock")));

/** How the connection stands, and the banner that goes with that. The worst comes first. */
function health() {
  const {board, failure, stream, locked} = status;
  const outOfDate = board ? `What you see is from ${dayAndTime(now)}.` : "";
  const again = board?.plans.length
    ? ` If it was a run’s own, \`${board.program} console\` starts it again.` : "";
  if (locked) return {name: "locked"};
  if (board?.damage) {
    return {name: "damaged", banner: `The store is damaged. ${board.damage} ${lastBackup(board)}`};
  }
  if (failure?.status === 429 || stream === "limited") {
    return {name: "limited", banner: `Waiting out the server’s rate limit. ${outOfDate}`};
  }
  if (failure?.status) {
    return {name: "failing", banner: `Could not refresh. ${explain(failure)} ${outOfDate}`};
  }
  if (board && status.isFinal && (failure || stream === "offline")) {
    const banner = `This is how things stood when the server stopped, on ${dayAndTime(now)}. `;
    return {name: "ended", banner: `${banner}\`${board.program} console\` starts it again.`};
  }
  if (failure || stream === "offline") {
    return {name: "offline", banner: `The server can’t be reached. ${outOfDate}${again}`};
  }
  if (traffic.late) return {name: "waiting", banner: `The server is not answering. ${outOfDate}`};
  return {name: stream};
}

function drawHeader() {
  const section = route().path.split("/")[1] ?? "", {name, banner = ""} = health();
  const concerns = status.board ? countConcerns(status.board) : 0;
  const tab = (view, href, ...content) =>
    h("a.row", {href, "aria-current": view === section && "page"}, content);
  keepingPlace(() => {
    patch($("#views"), [
      tab("", boardAddress(), "Board",
        concerns > 0 && h("span.tag.bad", concerns, h("span.unseen", " to look at"))),
      tab("threads", "#/threads", "Threads"),
      tab("agents", "#/agents", "Agents"),
    ]);
    patch($("#link"), [state(name)]);
    patch($("#trouble"), [h("p", withCode(banner))]);
    $("#trouble").className = `${name} ${look(name).tone}`;
    $("#trouble").hidden = !banner;
    $("#forget").hidden = !token || status.locked;
  });
}

function drawTitle(title) {
  const {board} = status, questions = board?.attention.filter(isQuestion).length;
  let alarm = "";
  if (board?.damage) alarm = "(Damaged) ";
  else if (board && status.failure && !status.isFinal) alarm = "(Out of date) ";
  else if (questions) alarm = `(${count(questions, "question")}) `;
  else if (board && countConcerns(board)) alarm = `(${countConcerns(board)}) `;
  document.title = `${alarm}${title} · Lattice`;
}

/** Draw the view on screen again, from the data that it has. */
function redraw(preferredRow) {
  if (!shown) return;
  const {title, content} = shown.render(shown.query);
  drawTitle(title);
  keepingPlace(() => patch(main, [content]), preferredRow);
}

function drawView({entry, path, query}, render) {
  const before = shown, isFirst = !$("h1");
  shown = {entry, path, query, render};
  if (before?.entry === entry) return redraw();
  const place = recallPlace(entry);
  folds = new Set(place?.folds);
  pointer = null;
  const {title, content} = render(query);
  drawTitle(title);
  if (before?.path === path) patch(main, [content]);
  else main.replaceChildren(content);
  for (const field of all(".filters option")) field.selected = field.defaultSelected;
  for (const field of all(".filters [type=checkbox]")) field.checked = field.defaultChecked;
  takePlace(place, !isFirst || Boolean(place));
}

/** Put a notice or the lock screen in place of the view, whose place is kept for its return. */
function drawNotice({title, content}) {
  const isNew = shown || $("h1")?.textContent !== content.querySelector("h1").textContent;
  if (shown) savePlace(shown.entry);
  shown = null;
  drawTitle(title);
  if (!isNew) return patch(main, [content]);
  main.replaceChildren(content);
  ($("main input") ?? $("h1")).focus();
}

/** Take all that the server said off the screen, and out of memory. */
function wipe(replacement) {
  status.board = null;
  status.plan = undefined;
  snapshots = new Map();
  transcript = null;
  dialog.close();
  dialog.replaceChildren();
  $("#toast").replaceChildren();
  drawNotice(replacement);
  drawHeader();
}

// ---- Loading -----------------------------------------------------------------------------------
// The last good load of each view is kept, to be shown while the server is away.

const SNAPSHOTS_KEPT = 1100; // a plan of the largest size, and some more
const LOADS_AT_ONCE = 10;
let snapshots = new Map(), loads = 0;

const snapshotKey = ({path, query}) => address(path || "/", {...query, rows: null, message: null});

function loadBoard({view, query}) {
  return get("/board", {hours: rangeOf(query)[0], plan: view === boardView && query.plan});
}

/** Resolves to the board, the view's data, and the failure of either. */
async function load(here, loadingBoard = loadBoard(here)) {
  const kept = snapshots, key = snapshotKey(here), order = ++loads, isFinal = status.isStopping;
  const [board, data] =
    await Promise.allSettled([loadingBoard, here.view?.load(here, loadingBoard)]);
  const loaded = {board: board.value, data: data.value, failure: board.reason ?? data.reason};
  if (!loaded.failure && order > (kept.get(key)?.order ?? 0)) {
    kept.delete(key);
    kept.set(key, {...loaded, order, isFinal});
    if (kept.size > SNAPSHOTS_KEPT) kept.delete(kept.keys().next().value);
  }
  return loaded;
}

/** A run's server is about to stop. Load how it ended: this view, the plan, then the rest. */
async function takeLastLook() {
  status.isStopping = true;
  await refresh();
  if (!status.plan) return;
  const {board, data} = await load({view: boardView, path: "/", query: {plan: status.plan}});
  const tasks = data?.tasks.toSorted((a, b) => b.had_trouble - a.had_trouble) ?? [];
  const loadTask = ({id}) =>
    load({view: threadView, entry: "last look", path: `/threads/${id}`, query: {}}, board);
  while (tasks.length) {
    const loaded = await Promise.all(tasks.splice(0, LOADS_AT_ONCE).map(loadTask));
    if (loaded.some(({failure}) => failure)) return;
  }
  await Promise.all(["/", "/threads", "/agents"].map(path =>
    load({view: viewAt(path), path, query: {}})));
}

// ---- Staying live ------------------------------------------------------------------------------

const GATHER_MS = 500, RECONNECT_MS = 2 * SECOND, PULSE_MS = 4 * SECOND, POLL_MS = 15 * SECOND;
const SHARE_OF_RATE_LIMIT = 1 / 3; // Agents at the same address, and other tabs, need the rest.
const refreshes = {
  latest: 0, // A newer refresh overtakes an older one.
  isBusy: false,
  isStale: false, // Something has changed since the last one began.
  notBefore: 0,
  timer: null,
};
const hiddenTabs = new BroadcastChannel("hidden tabs");
let listener = null;

const sleep = ms => new Promise(resume => setTimeout(resume, ms));
const msUntil = at => at - performance.now();

/** Load the board and the current view, and draw them. */
async function refresh() {
  const mine = ++refreshes.latest, here = route();
  const began = performance.now(), sentBefore = traffic.sent;
  clearTimeout(refreshes.timer);
  Object.assign(refreshes, {isBusy: true, isStale: false});
  const loaded = await load(here);
  if (mine !== refreshes.latest) return;
  const wasLocked = status.locked;
  main.removeAttribute("aria-busy");
  try {
    present(loaded);
  } finally {
    if (status.locked !== wasLocked || !listener) listen();
    refreshes.isBusy = false;
    refreshes.notBefore = performance.now() + restAfter(began, traffic.sent - sentBefore);
    if (!status.locked) scheduleRefresh();
  }
}

/** Draw what a refresh brought, or else the view as it last was, or else why there is none. */
function present({board, failure}) {
  const here = route();
  if (failure?.status === 401) return lock();
  if (status.locked && !board) return refuseToken(explain(failure));
  if (status.locked) keepToken(token);
  const isMissing = [400, 404].includes(failure?.status);
  const isStillAway = failure && status.failure && shown?.entry === here.entry;
  const snapshot = isMissing ? undefined : snapshots.get(snapshotKey(here));
  Object.assign(status, {locked: false, wrongTokens: 0, failure: isMissing ? null : failure});
  status.board = board ?? snapshot?.board ?? status.board;
  status.isFinal = snapshot?.isFinal ?? status.isFinal;
  now = (snapshot?.board ?? status.board)?.now;
  if (failure) status.isStopping = false;
  if (here.view === boardView) status.plan = here.query.plan;
  drawHeader();
  if (isStillAway) return;
  if (isMissing) {
    drawNotice(notice(here.view === threadView ? "No such thread" : "No such page", failure.hint));
  } else if (!here.view) {
    drawNotice(notice("No such page", "The console has nothing at this address."));
  } else if (snapshot) {
    drawView(here, query => here.view.render(snapshot.data, snapshot.board, query));
  } else if (shown?.entry !== here.entry) {
    drawNotice(notice("Not loaded", explain(failure)));
  }
}

/** How long to leave the server alone after a refresh that made so many requests. */
function restAfter(began, requests) {
  const perMinute = status.board?.rate_limit * SHARE_OF_RATE_LIMIT;
  const forTheLimit = perMinute ? MINUTE * requests / perMinute : 0;
  const forTheWork = Math.min(4 * (performance.now() - began), POLL_MS);
  return Math.max(forTheLimit, status.failure ? RECONNECT_MS : forTheWork);
}

function scheduleRefresh() {
  const soonest = refreshes.isStale || status.failure ? GATHER_MS : POLL_MS;
  clearTimeout(refreshes.timer);
  refreshes.timer = setTimeout(refresh,
    Math.max(soonest, msUntil(refreshes.notBefore), msUntil(traffic.retryAt)));
}

/** Something changed. Whatever else changes in the next moment shares the same refresh. */
function changed() {
  if (refreshes.isStale) return;
  refreshes.isStale = true;
  if (!refreshes.isBusy) scheduleRefresh();
}

/** Read /events until it ends, goes quiet for too long, or `stop` is signalled. */
async function followEvents(stop) {
  const attempt = new AbortController(), hangUp = () => attempt.abort();
  let watchdog = setTimeout(hangUp, PATIENCE_MS), unread = "";
  stop.onabort = hangUp;
  try {
    const {body} = await send("/events", {signal: attempt.signal});
    const reader = body.pipeThrough(new TextDecoderStream()).getReader();
    status.stream = "live";
    drawHeader();
    changed(); // Catch up on what happened while nobody listened.
    while (true) {
      const {done, value} = await reader.read();
      if (done) return;
      clearTimeout(watchdog);
      watchdog = setTimeout(hangUp, PATIENCE_MS);
      const lines = (unread + value).split("\n");
      unread = lines.pop();
      const events = lines.filter(line => line.startsWith("data:"))
        .map(line => JSON.parse(line.slice("data:".length)));
      if (events.some(event => event.type === "stopping")) return await seeTheEnd();
      if (events.length) status.isStopping = false;
      if (events.length && !document.hidden) changed();
    }
  } finally {
    clearTimeout(watchdog);
    hangUp();
  }
}

/** The server waits for us until we hang up. The one hidden tab that listens tells the others. */
async function seeTheEnd() {
  if (document.hidden) hiddenTabs.postMessage("stopping");
  await takeLastLook();
  if (document.hidden) await sleep(SECOND); // for them to finish
}

async function keepFollowing(stop) {
  while (!stop.aborted && !status.locked) {
    const error = await followEvents(stop).catch(failure => failure);
    if (stop.aborted) return;
    status.stream = error?.status === 429 ? "limited" : "offline";
    if (status.stream === "offline") changed(); // The refresh finds out what is wrong.
    drawHeader();
    await sleep(Math.max(RECONNECT_MS, msUntil(traffic.retryAt)));
  }
}

/**
 * Keep a stream open. Browsers allow few connections to one server, so hidden tabs poll, and take
 * turns with one stream, on which they hear of a run's end. (Locks need HTTPS or localhost.)
 */
function listen() {
  listener?.abort();
  listener = new AbortController();
  const {signal} = listener;
  if (!document.hidden) return keepFollowing(signal);
  status.stream = "live"; // Its polls tell if it is not.
  navigator.locks?.request("events", {signal}, () => keepFollowing(signal)).catch(() => {});
}

/** A hung server keeps its streams open, so in quiet times ask for /health, which is unmetered. */
async function takePulse() {
  const isQuiet = performance.now() - traffic.answeredAt >= PULSE_MS && !traffic.late;
  if (!isQuiet || document.hidden || health().name !== "live") return;
  await send("/health").catch(changed);
}

// ---- Tokens ------------------------------------------------------------------------------------

/** Show the lock screen, with no token left behind it. */
function refuseToken(problem) {
  const wasTyped = status.locked && token;
  keepToken("");
  Object.assign(status, {locked: true, failure: null, stream: "connecting"});
  wipe(lockScreen(problem));
  if (wasTyped) $("#unlock").reset();
  $("#unlock input").focus();
}

/** The server wants a token that we don't have. */
function lock() {
  if (token) status.wrongTokens++;
  refuseToken(status.wrongTokens > 0 && wrongToken(status.wrongTokens));
}

function unlock(form) {
  token = form.elements.token.value.trim(); // It is stored once the server has accepted it.
  main.setAttribute("aria-busy", true);
  refresh();
}

function forgetToken() {
  keepToken("");
  wipe(notice("Token forgotten", "This tab no longer has the admin token."));
  sessionStorage.clear();
  listen();
  refresh();
}

/** A link may bring a token after its #, which reaches no server. Take it out of the address. */
function takeTokenFromAddress() {
  const {path, query: {token: given, ...query}} = route();
  if (given === undefined) return;
  history.replaceState(history.state, "", address(`#${path}`, query));
  if (given) keepToken(given);
}

// ---- Addresses ---------------------------------------------------------------------------------

function viewAt(path) {
  if (path === "" || path === "/") return boardView;
  if (path === "/threads") return threadsView;
  if (path === "/agents") return agentsView;
  return /^\/threads\/\d+$/.test(path) ? threadView : null;
}

/** Where the address bar is. `entry` names this entry of the tab's history. */
function route() {
  const [, path, search] = /^#?([^?]*)\??(.*)/.exec(location.hash);
  const query = Object.fromEntries(new URLSearchParams(search));
  return {entry: history.state, path, query, view: viewAt(path)};
}

function navigate() {
  if (shown) savePlace(shown.entry);
  history.replaceState(history.state ?? Math.random(), "");
  takeTokenFromAddress();
  for (const field of all(".filters [name=q]")) field.value = route().query.q ?? "";
  dialog.close();
  main.setAttribute("aria-busy", true);
  drawHeader();
  refresh();
}

/** Go to an address that the data on screen can show: no request, and no step for Back. */
function adjust(href, preferredRow) {
  if (shown.entry !== route().entry) return; // Another page is loading.
  history.replaceState(shown.entry, "", href);
  shown.query = route().query;
  pointer = null; // Rows that the reader has just filtered out go at once.
  redraw(preferredRow);
}

/** Filters live in the address. */
function applyFilters(form) {
  const {path, query} = route(), fields = Object.fromEntries(new FormData(form));
  const unticked = {holding: null}, firstPage = {before: null, agent: null};
  const href = address(`#${path}`, {...query, ...unticked, ...firstPage, ...fields});
  if (form.matches(".instant")) adjust(href);
  else location.assign(href);
}

// ---- Start -------------------------------------------------------------------------------------

main.addEventListener("submit", event => {
  event.preventDefault();
  if (event.target.id === "unlock") unlock(event.target);
  else applyFilters(event.target);
});
main.addEventListener("click", event => {
  const tab = event.target.closest(".timeline .tabs a");
  if (!tab || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  adjust(tab.href, tab);
});
main.addEventListener("change", ({target}) => {
  if (target.matches(".filters select")) applyFilters(target.form);
});
main.addEventListener("input", ({target}) => {
  const wasCleared = target.matches("[name=q]") && !target.value;
  if (wasCleared || target.matches(".instant input")) applyFilters(target.form);
});
main.addEventListener("keydown", ({target, key}) => {
  if (key !== "Escape" || !target.matches("[name=q]")) return;
  target.value = ""; // Not every browser does this by itself.
  applyFilters(target.form);
});
main.addEventListener("toggle", ({target}) => { // The browser's own Find opens folds too.
  if (target.open) folds.add(target.dataset.key.replace("fold-", ""));
}, {capture: true});
document.addEventListener("pointermove", trackPointer);
document.documentElement.addEventListener("pointerleave", trackPointer);
document.addEventListener("visibilitychange", listen);
hiddenTabs.onmessage = () => document.hidden && !status.locked && takeLastLook();
addEventListener("hashchange", navigate);
addEventListener("pagehide", () => shown && savePlace(shown.entry));
setInterval(takePulse, SECOND);
new ResizeObserver(() => main.style.setProperty("--header", `${$("#top").offsetHeight}px`))
  .observe($("#top"));
$("#forget").prepend(icon("locked"));
$("#forget").onclick = forgetToken;

/** The original's pages had addresses of their own. */
function landingAddress() {
  const id = new URLSearchParams(location.search).get("id");
  if (location.pathname.startsWith("/agents.html")) return "#/agents";
  if (location.pathname.startsWith("/thread.html")) return id ? `#/threads/${id}` : "#/threads";
  return "#/";
}
history.scrollRestoration = "manual";
history.replaceState(history.state, "", `/${location.hash || landingAddress()}`);
navigate();
</script>
</body>
</html>
"""


if __name__ == "__main__":
    sys.exit(main())
