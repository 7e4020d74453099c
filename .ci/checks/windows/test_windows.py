"""Lattice on Windows' Python 3.9, under Wine: a lone copy, in folders with spaces and accents.

Wine is not Windows. Where it is kinder, a test says what it simulates. It has no PowerShell, and
git is Linux's (see borrowed_git.py). LATTICE_CANDIDATE names a file to check for lattice.py.
"""

from __future__ import annotations

import getpass
import importlib.resources
import io
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
import zipfile
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from checks.windows import borrowed_git
from checks.windows.wine import (
    PREFIX,
    PYTHON,
    Console,
    Process,
    booted,
    windows_path,
    wine_environment,
)
from harness import PROGRAM, Lattice, call, eventually
from releases import RELEASES

CANDIDATE = Path(os.environ.get("LATTICE_CANDIDATE") or PROGRAM)
SLOTS = PREFIX / "drive_c/users" / getpass.getuser() / "AppData/Local/lattice/slots"
BEYOND_CP1252 = "Zoë → 日本語"

# What npm writes for an agent, near enough. The real program is the shim's child.
SHIM = '@ECHO off\r\n"{python}" "%~dp0{name}.py" %*\r\n'
# It starts a child of its own, which writes until it is ended, or for two minutes.
ENDLESS = """
import subprocess, sys, time
if sys.argv[1:] != ["child"]:
    child = subprocess.Popen([sys.executable, __file__, "child"])
    sys.exit(0 if sys.argv[1:] == ["leave"] else child.wait())
with open(__file__ + ".beats", "ab", buffering=0) as beats:
    for _ in range(2400):
        beats.write(b".")
        time.sleep(0.05)
"""
HOLDER = "import sys; file = open(sys.argv[1]); print('holding', flush=True); sys.stdin.read()"
LOWER_SELECT_LIMIT = """
import select
def limited(readers, writers, errors, timeout=None, real=select.select):
    if max(len(readers), len(writers)) > 512:
        raise ValueError("too many file descriptors in select()")
    return real(readers, writers, errors, timeout)
select.select = limited
"""
SHARES_STAY_SHARES = "import os; os.path.realpath = os.path.abspath"  # Wine resolves them to Z:


class Windows:
    """A project on a Windows machine, with lattice.py and the agents' shims in another folder."""

    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.project, self.programs = folder / "my projé", folder / "my programs"
        (self.project / ".git").mkdir(parents=True)  # so that no folder above is taken for its root
        (self.project / ".git/HEAD").write_text("ref: refs/heads/main\n")
        self.data = self.project / ".git/lattice-data"
        self.programs.mkdir()
        self.lattice = windows_path(shutil.copy(CANDIDATE, self.programs / "lattice.py"))
        self.python = windows_path(PYTHON)
        self.environment = wine_environment([self.project / ".venv/Scripts", self.programs])

    def spawn(self, *words, **variables):
        process = Process(words, self.project, {**self.environment, **variables})
        self.stack.callback(process.kill)
        return process

    def line(self, *words, first=None):
        """The words that start a lattice command, after running the code `first` in its process."""
        if not first:
            return [self.python, self.lattice, *words]
        launch = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], None, '__main__')"
        launcher = self.folder / "launcher.py"
        launcher.write_text(f"{first}\n{launch}")
        return [self.python, windows_path(launcher), self.lattice, *words]

    def start(self, *words, first=None, **variables):
        return self.spawn(*self.line(*words, first=first), **variables)

    def run(self, *words, code=0, stdin="", **more):
        process = self.start(*words, **more)
        assert process.finish(stdin) == code, process.out + process.err
        assert "Traceback" not in process.err
        return process

    def serve(self, **more):
        process = self.start("serve", **{"PORT": "0", "LATTICE_REGISTER_LIMIT": "0", **more})
        self.url = self.environment["LATTICE_URL"] = process.says(r"listening on (\S+) ")[1]
        return process

    def call(self, route, **fields):
        return call(self.url, route, **fields)

    def add_agent(self, name, code):
        (self.programs / f"{name}.py").write_text(code)
        (self.programs / f"{name}.cmd").write_text(SHIM.format(python=self.python, name=name))
        (self.programs / name).write_text("#!/bin/sh\n")  # npm's shim for Git Bash
        return self.programs / f"{name}.py.beats"

    def post_task(self, title="A task"):
        return self.call("POST /threads", name="lead", title=title, body="", wants_role="builder")

    def last_message(self):
        return self.call("GET /threads/1")["messages"][-1]["body"]


@pytest.fixture(scope="module")
def wine():
    with booted():
        yield


@pytest.fixture
def windows(wine, tmp_path):
    with ExitStack() as stack:
        yield Windows(tmp_path, stack)


@pytest.fixture
def client(windows, tmp_path):
    """Windows as the client of a Linux server, which starts sooner."""
    with Lattice(tmp_path / "server") as server:
        windows.url = windows.environment["LATTICE_URL"] = server.url
        server.register("lead")
        yield windows


def has_stopped(beats):
    before = beats.stat().st_size
    time.sleep(1)
    return beats.stat().st_size == before


# The server


def test_a_team_works_through_the_commands_and_survives_a_kill(windows):
    server = windows.serve()
    windows.run("register", "lead")
    windows.run("register", "Zoë", "--role", "builder")
    task = ["--wants-role", "builder", "--paths", r"src\export", "--as", "lead"]
    windows.run("create", BEYOND_CP1252, "-", *task, stdin=f"\ufeff{BEYOND_CP1252}")
    assert BEYOND_CP1252 in windows.run("next", "--as", "Zoë").out
    server.kill()

    server = windows.serve(PORT=str(urlsplit(windows.url).port))
    refusal = windows.run("guard", r"SRC\Export\csv.py", "--as", "lead", code=3)
    assert "src/export" in refusal.err and "Zoë" in refusal.err
    windows.run("done", "1", "Shipped.", "--as", "Zoë")
    bodies = [message["body"] for message in windows.call("GET /threads/1")["messages"]]
    assert bodies == [BEYOND_CP1252, "Shipped."]
    assert windows.call("GET /board")["damage"] is None
    assert server.interrupt() == 0
    assert "Traceback" not in server.err
    assert "Zoë" in (windows.data / "audit.jsonl").read_text()
    assert not (windows.data / "threads.db-wal").exists()


def test_a_second_server_is_kept_out_of_the_folder(windows):
    windows.serve()
    assert "already using" in windows.run("serve", PORT="0", code=1).err


def test_a_backup_is_restored_once_the_server_has_stopped(windows):
    server = windows.serve()
    windows.call("POST /register", name="lead")
    windows.post_task("Before")
    windows.run("backup")
    [backup] = (windows.data / "backups").glob("*.db")
    windows.post_task("After")
    assert "already using" in windows.run("restore", windows_path(backup), code=1).err
    server.kill()

    windows.run("restore", windows_path(backup))
    windows.serve()
    assert [thread["title"] for thread in windows.call("GET /threads")["threads"]] == ["Before"]
    assert windows.post_task()["thread_id"] == 3
    assert list(windows.data.glob("threads.db.replaced-*"))


@pytest.fixture
def share(wine):
    """A network share: its folder, and its UNC path."""
    shares = PREFIX / "dosdevices/unc/nas"
    shares.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=shares) as folder:
        yield Path(folder), rf"\\nas\{Path(folder).name}"


def test_the_database_may_have_a_unc_path(share, windows):
    folder, unc = share
    server = windows.serve(DB_PATH=rf"{unc}\50% #1\threads.db", first=SHARES_STAY_SHARES)
    server.says(re.escape(f"with {unc}"))
    windows.call("POST /register", name="lead")
    windows.run("backup")
    assert list(folder.glob("50% #1/backups/*.db"))


def test_more_agents_wait_than_select_takes(windows):
    """conda's Python takes 2,048 sockets at a time, so python.org's 512 is simulated."""
    with Lattice(windows.data) as quicker:
        quicker.register("lead")
        for number in range(530):
            quicker.register(f"agent-{number}", "builder" if number >= 528 else "idler")
    server = windows.serve(first=LOWER_SELECT_LIMIT)
    address = ("127.0.0.1", urlsplit(windows.url).port)
    waiters = []
    for number in range(530):
        body = json.dumps({"name": f"agent-{number}", "wait": 120})
        head = f"POST /next HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        waiters.append(windows.stack.enter_context(socket.create_connection(address, 60)))
        waiters[-1].sendall((head + body).encode())

    # Only a look at every waiting socket can notice that one's caller has gone.
    waiters[528].shutdown(socket.SHUT_WR)
    while waiters[528].recv(65536):
        pass
    windows.post_task("For the last")
    with waiters[529].makefile("rb") as reply:
        assert reply.readline().startswith(b"HTTP/1.1 200")
    assert windows.call("GET /threads/1")["thread"]["claimed_by_name"] == "agent-529"
    assert server.interrupt() == 0
    assert "select" not in server.err


# The commands


def test_a_plan_from_notepad_is_posted_and_shown(client):
    plan = f"\ufeff- [ ] 1. {BEYOND_CP1252}\n  paths: src\\a.py\n- [ ] 2. Second\n"
    (client.project / "docs").mkdir()
    (client.project / "docs/TASKS.md").write_text(plan, newline="\r\n")
    posted = client.run("plan", r"docs\TASKS.md", "--as", "lead").out
    assert f"thread 1: {BEYOND_CP1252} [src/a.py]\nthread 2: Second [after 1]\n" in posted
    board = client.run("board", "--plan", "docs/TASKS.md").out
    assert "docs/TASKS.md: 0 of 2 done" in board and BEYOND_CP1252 in board


def test_the_command_that_the_board_offers_can_be_pasted(client):
    client.post_task()
    client.call("POST /register", name="ada", role="builder")
    client.call("POST /next", name="ada")
    client.call("POST /threads/1/ask", name="ada", body="Which format?")
    [line] = [line for line in client.run("board").out.splitlines() if "YOUR ANSWER" in line]
    assert "\\" not in line  # Git Bash would drop them.
    (client.project / "pasted.cmd").write_text(line.strip() + "\r\n", "cp437")  # as cmd reads it
    assert client.spawn("cmd", "/c", "pasted.cmd").finish() == 0
    assert client.last_message() == "YOUR ANSWER"


def test_a_project_reached_by_another_name_is_the_same_project(client):
    """Unlike POSIX, Windows leaves short names, junctions and mapped drives in a process's cwd."""
    (client.folder / "alias").symlink_to(client.project)
    enter = f"import os; os.chdir({windows_path(client.folder / 'alias')!r})"
    client.run("reserve", r"src\a.py", "--as", "lead", first=enter)
    assert [held["path"] for held in client.call("GET /reservations")["reservations"]] == [
        "src/a.py"
    ]


def test_register_outwaits_a_reader_of_the_credentials_and_leaves_no_draft(client):
    client.run("register", "ada")
    [credentials] = client.project.glob(".git/lattice/*/ada-*.json")
    before = credentials.read_bytes()
    holder = client.spawn(client.python, "-c", HOLDER, windows_path(credentials))
    holder.says("holding")

    assert credentials.name in client.run("register", "ada", code=1).err
    assert credentials.read_bytes() == before
    assert not list(credentials.parent.glob("*.draft"))

    again = client.start("register", "ada")
    again.runs_until(lambda: list(credentials.parent.glob("*.draft")))
    holder.finish()
    assert again.finish() == 0, again.err
    assert not list(credentials.parent.glob("*.draft"))


def test_a_closed_pipe_changes_no_exit_code(client):
    """The pipe is one of Windows' own, as in `lattice ... | more`."""
    closed = "import os; reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 1)"
    assert client.run("create", "Title", "Body", "--as", "lead", first=closed).err == ""
    assert client.last_message() == "Body"
    client.run("next", "--role", "builder", "--as", "lead", first=closed, code=4)


def test_a_cp1252_console_shows_any_text_and_takes_ctrl_c(windows):
    (windows.project / "TASKS.md").write_text(f"- [ ] {BEYOND_CP1252}\n")
    cp1252 = "import ctypes; assert ctypes.windll.kernel32.SetConsoleOutputCP(1252)"
    plan = windows.line("plan", "TASKS.md", "--dry-run", first=cp1252)
    with Console(plan, windows.project, windows.environment) as console:
        console.shows(f"task 1: {BEYOND_CP1252}")

    serve = windows.line("serve", "--port", "0", first=cp1252)
    with Console(serve, windows.project, windows.environment) as console:
        console.shows(r"my projé\.git\lattice-data\threads.db")
        assert console.press_ctrl_c() == 0


# Workers


def test_a_worker_runs_a_shim_with_its_arguments_whole(client):
    client.add_agent(
        "agent",
        "import json, os, sys\n"
        "print(json.dumps([sys.argv[1:], os.environ['LATTICE_THREAD'], "
        "sys.stdin.buffer.read().decode()]))",
    )
    client.post_task(BEYOND_CP1252)
    arguments = ["-p", "two words", "Read|Edit", "a&b", "Bash(git:*)", "x^y", "C:\\a b\\", ""]
    arguments.append('model="a & b"')
    client.run("work", "--role", "builder", "--once", "--", "agent", *arguments)
    given, thread_id, briefing = json.loads(client.last_message())
    assert (given, thread_id) == (arguments, "1")
    assert BEYOND_CP1252 in briefing
    assert client.call("GET /threads/1")["thread"]["state"] == "done"


def test_a_shim_is_found_by_its_path_without_the_extension(client):
    client.add_agent("agent", "print('Found.')")
    client.post_task()
    client.run("work", "--role", "builder", "--once", "--", r"..\my programs\agent")
    assert client.last_message() == "Found."


def test_a_timeout_ends_all_that_the_shim_started(client):
    beats = client.add_agent("agent", ENDLESS)
    client.post_task()
    worker = client.start("work", "--role", "builder", "--timeout", "10", "--", "agent")
    worker.says("thread 1 given back")
    assert "stopped at its time limit" in client.last_message()
    assert has_stopped(beats)
    assert worker.popen.poll() is None


@pytest.mark.parametrize("how", ["kill", "interrupt", "cancel"])
def test_all_that_the_shim_started_ends_with_the_worker_or_the_thread(client, how):
    beats = client.add_agent("agent", ENDLESS)
    client.post_task()
    worker = client.start("work", "--role", "builder", "--", "agent")
    worker.runs_until(beats.exists)
    assert not has_stopped(beats)
    if how == "kill":
        worker.kill()
    elif how == "interrupt":
        assert worker.interrupt() == 0
        assert client.call("GET /threads/1")["thread"]["state"] == "ready"
    else:
        client.call("POST /threads/1/close", name="lead", cancel=True)
        worker.says("its command was stopped")
    assert eventually(lambda: has_stopped(beats))


def test_two_workers_never_share_a_name(client):
    client.add_agent("agent", "")
    words = ["work", "--as", "ada", "--role", "builder", "--", "agent"]
    first = client.start(*words)
    first.says("ada is waiting")
    second = client.start(*words)
    assert second.says(r"(\S+) is waiting")[1] == "ada-2"
    assert first.interrupt() == 0


# Setup and hooks


@pytest.mark.parametrize("make", ["claude", "codex", "gemini"])
def test_the_hooks_that_setup_writes_greet_and_guard(client, make):
    (client.folder / "Program Files").symlink_to(PYTHON.parent)
    client.python = windows_path(client.folder / "Program Files/python.exe")
    del client.environment["LATTICE_URL"]
    assert "wrote" in client.run("setup", make, "--url", client.url).out
    assert "wrote" not in client.run("setup", make, "--url", client.url).out
    [file] = client.project.glob(f".{make}/*.json")
    [[handler]] = [
        group["hooks"] for group in json.loads(file.read_text())["hooks"]["SessionStart"]
    ]
    words = [handler["command"], *handler.get("args", ())]
    if make != "claude":
        # These two give the line to PowerShell, which runs a quoted program only after an &.
        assert handler["command"].startswith('& "')
        (client.project / "hook.cmd").write_text(f"@{handler['command'][2:]}\r\n")
        words = ["cmd", "/c", "hook.cmd"]

    def hook(**event):
        event.update(session_id="one", cwd=windows_path(client.project))
        process = client.spawn(*words)
        assert process.finish(json.dumps(event, ensure_ascii=False)) == 0, process.err
        return json.dumps(json.loads(process.out), ensure_ascii=False)

    name = re.search(rf"agent ({make}-\w+)", hook(hook_event_name="SessionStart"))[1]
    client.call("POST /threads", name="lead", title="Hello", body=BEYOND_CP1252, to=[name])
    is_gemini = make == "gemini"
    assert BEYOND_CP1252 in hook(hook_event_name="AfterTool" if is_gemini else "PostToolUse")

    client.call("POST /reserve", name="lead", paths=["src/é.py"])
    edit = {"file_path": windows_path(client.project / "src/é.py").lower()}
    if make == "codex":
        edit = {"command": "*** Begin Patch\r\n*** Update File: src\\é.py\r\n*** End Patch"}
    denial = hook(hook_event_name="BeforeTool" if is_gemini else "PreToolUse", tool_input=edit)
    assert '"deny"' in denial and "lead" in denial


# From a plan to a branch

BUILDER = """
import os, sys
briefing = sys.stdin.buffer.read().decode()
with open(f"task {os.environ['LATTICE_THREAD']} é.txt", "w") as file:
    file.write("good\\n" if "the check found a bad file" in briefing else "bad\\n")
print("Built.")
"""
CHECKER = """
import glob, os, sys
os.remove("set up")
if any(open(name).read() != "good\\n" for name in glob.glob("*.txt")):
    sys.exit("the check " + "found a bad file")
"""
REVIEWER = r"""
import sys
print("VERDICT: approve" if sys.argv[1:] == [r"C:\a b", r"C:\c"] else sys.argv)
"""


class Repository:
    def __init__(self, windows, plan):
        self.windows, self.port = windows, windows.stack.enter_context(borrowed_git.lending())
        (windows.project / "TASKS.md").write_text(plan, newline="\r\n")
        self.git("init", "--initial-branch", "main")
        self.git("add", ".")
        self.git("-c", "user.name=Ada", "-c", "user.email=ada@example.com", "commit", "-m", "Plan")
        shutil.rmtree(SLOTS, ignore_errors=True)  # which a failed test may have left

    def git(self, *words):
        folder, environment = self.windows.project, borrowed_git.ENVIRONMENT
        return subprocess.check_output(["git", *words], cwd=folder, env=environment, text=True)

    def start_run(self, *words, first="", **variables):
        first += f"\nimport sys; sys.path.append({windows_path(Path(__file__).parent)!r})"
        first += f"\nimport borrowed_git; borrowed_git.borrow({self.port})"
        return self.windows.start("run", "TASKS.md", *words, first=first, **variables)

    def slots(self):
        return list(SLOTS.glob("*"))

    def assert_tidy(self):
        assert self.git("status", "--porcelain") == ""
        assert self.git("for-each-ref", "refs/lattice") == ""
        assert not self.slots()


def test_a_plan_is_built_checked_reviewed_and_landed(windows):
    repository = Repository(windows, f"- [ ] {BEYOND_CP1252}\n- [ ] Second\n")
    for name, code in {"builder": BUILDER, "checker": CHECKER, "reviewer": REVIEWER}.items():
        windows.add_agent(name, code)
    check = f'"{windows.python}" "{windows_path(windows.programs / "checker.py")}"'
    flags = ["--setup", 'echo yes>"set up"', "--check", check, "--parallel-checks", "2"]
    reviewer = r"""reviewer 'C:\a b' C:\c"""
    run = repository.start_run(*flags, "--reviewer", reviewer, "--", "builder")
    assert run.finish() == 0, run.out + run.err
    assert run.out.count("failed a round") == 2
    subjects = repository.git("log", "--format=%s", "main..lattice/tasks").splitlines()
    assert sorted(subjects) == ["Second", BEYOND_CP1252]
    landed = repository.git("diff", "--name-only", "-z", "main", "lattice/tasks")
    assert landed == "task 1 é.txt\0task 2 é.txt\0"
    assert repository.git("cat-file", "-s", "lattice/tasks:task 2 é.txt") == "5\n"  # no CR
    assert "2 of 2 done" in windows.run("board", "--plan", "TASKS.md").out
    repository.assert_tidy()


# It stands in for Claude Code, and keeps what it was given and what its setup left beside the slot.
WITNESS = """
import json, os, sys
seen = {"flags": sys.argv[1:], "folder": os.getcwd(), "beside": os.listdir("../shared")}
json.dump(seen, open(f"seen-{os.environ['LATTICE_THREAD']}.json", "w"))
print("VERDICT: done")
"""


def test_with_no_sandbox_rights_are_narrow_and_each_slot_has_its_own_parent(windows):
    repository = Repository(windows, "- [ ] First\n- [ ] Second\n")
    windows.add_agent("claude", WITNESS)
    setup = r"mkdir ..\shared && echo yes>..\shared\made"  # It fails if the folder is there.
    run = repository.start_run("--setup", setup, "--check", "dir", "--agent", "claude")
    assert run.finish() == 0, run.out + run.err

    assert len([line for line in run.out.splitlines() if "no sandbox" in line.lower()]) == 1
    for task in (1, 2):
        seen = json.loads(repository.git("show", f"lattice/tasks:seen-{task}.json"))
        assert "--allowedTools=Bash(dir *)" in seen["flags"]
        assert "--allowedTools=Bash" not in seen["flags"]
        assert r"AppData\Local\lattice" in seen["folder"]
        assert seen["beside"] == ["made"]
    repository.assert_tidy()


def install_editable(windows):
    """Make a venv in the project, as `pip install -e .` leaves it, with a command `greet`."""
    venv = windows.project / ".venv"
    assert windows.spawn(windows.python, "-m", "venv", "--without-pip", ".venv").finish() == 0
    source = windows_path(windows.project / "src")
    (venv / "Lib/site-packages/__editable__.greeting.pth").write_text(source, encoding="cp1252")
    launcher = (importlib.resources.files("pip._vendor.distlib") / "t64.exe").read_bytes()
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as script:
        script.writestr(
            "__main__.py", "import greeting; assert greeting.WORD != 'bad', 'a bad word'"
        )
    shebang = f'#!"{windows_path(venv / "Scripts/python.exe")}"\n'.encode()
    (venv / "Scripts/greet.exe").write_bytes(launcher + shebang + archive.getvalue())


def test_the_check_tests_the_slot_though_the_checkout_is_installed(windows):
    (windows.project / "src").mkdir()
    (windows.project / "src/greeting.py").write_text("WORD = 'old'\n")
    (windows.project / ".gitignore").write_text(".venv\n__pycache__\n")
    repository = Repository(windows, "- [ ] Only\n")
    install_editable(windows)
    windows.add_agent(
        "builder",
        "import sys\n"
        "word = 'good' if b'a bad word' in sys.stdin.buffer.read() else 'bad'\n"
        "print(f'WORD = {word!r}', file=open('src/greeting.py', 'w'))",
    )
    run = repository.start_run("--check", "greet", "--", "builder")
    assert run.finish() == 0, run.out + run.err
    assert repository.git("show", "lattice/tasks:src/greeting.py") == "WORD = 'good'\n"
    repository.assert_tidy()


def test_slots_are_not_made_on_a_share(share, windows):
    """cmd.exe can't start in one, and would run the check in the Windows folder instead."""
    repository = Repository(windows, "- [ ] Only\n")
    windows.add_agent("agent", "")
    run = repository.start_run("--", "agent", first=SHARES_STAY_SHARES, XDG_STATE_HOME=share[1])
    assert run.finish() == 1
    assert "XDG_STATE_HOME" in run.err


@pytest.mark.parametrize("how", ["kill", "interrupt", "kill and upgrade"])
def test_a_stopped_run_goes_on_with_the_work_it_had(windows, how):
    repository = Repository(windows, "- [ ] Only\n")
    if how == "kill and upgrade":  # Here, unlike elsewhere, its slots lie where today's do.
        (windows.programs / "lattice.py").write_text(RELEASES[2].source(), "utf-8")
    beats = windows.add_agent("slow", "open('first.txt', 'w').close()" + ENDLESS)
    run = repository.start_run("--workers", "1", "--", "slow")
    run.runs_until(beats.exists)
    assert repository.slots()
    assert "being run already" in repository.start_run("--", "slow").says("lattice: .*")[0]
    if how == "interrupt":
        assert run.interrupt() == 130, run.out + run.err
    else:
        run.kill()
    assert eventually(lambda: has_stopped(beats))
    shutil.copy(CANDIDATE, windows.programs / "lattice.py")

    # This one leaves a child running in the slot, which Windows could then not delete.
    windows.add_agent("quick", "open('second.txt', 'w').close()" + ENDLESS)
    run = repository.start_run("--workers", "1", "--", "quick", "leave")
    assert run.finish() == 0, run.out + run.err
    landed = repository.git("diff", "--name-only", "main", "lattice/tasks")
    assert landed.split() == ["first.txt", "second.txt"]
    repository.assert_tidy()
