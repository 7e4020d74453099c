"""Lattice with the real Claude Code, Codex and Gemini CLI, whose model is a script.

Run it under .ci/checks/offline. The programs are the pinned copies in $LATTICE_TOOLS/node, and
Lattice is a lone copy of lattice.py.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import tomllib

from checks.agent_account import KEYS, Account, write_file
from checks.scripted_model import RESET_TIME, TOKENS_IN, TOKENS_OUT, Say, ScriptedModel, Use, patch
from harness import PROGRAM, ROOT, Lattice, eventually

BRANCH = "lattice/tasks"
# The limits must not be taken for the agent's own, nor the at signs for the names of files.
TASK = "Greet a@b, and those who hit the rate limit or their usage quota, from a @property."
PLAN = f"- [ ] Greet callers\n  {TASK}\n"
DONE = Say("Wrote hello.txt.\n\nVERDICT: done")
UNATTENDED = {"claude": "claude -p", "codex": "codex exec", "gemini": "gemini --skip-trust"}
EDIT_FLAGS = {
    "claude": "--permission-mode acceptEdits",
    "codex": "--sandbox workspace-write",
    "gemini": "--approval-mode auto_edit",
}

each_make = pytest.mark.parametrize("make", KEYS)


class User:
    """Someone with a repository, a copy of lattice.py at an awkward path, and the three agents."""

    def __init__(self, folder, model):
        self.account = Account(folder, model.url)
        self.environment = self.account.environment
        self.project = folder / "my project"
        program = folder / "Lattice's copy/lattice.py"
        program.parent.mkdir()
        shutil.copy(PROGRAM, program)
        self.lattice = shlex.join([sys.executable, str(program)])
        write_file(self.project / "src/app.py", "app\n")
        write_file(self.project / "src/property.py", "not to be attached\n")
        write_file(self.project / "TASKS.md", PLAN)
        self.shell("git init --quiet")
        self.commit()

    def start(self, command):
        return subprocess.Popen(
            shlex.split(command),
            cwd=self.project,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )

    def shell(self, command, codes=(0,), stdin=""):
        """Run a command line that must exit with one of `codes`, and return all that it printed."""
        with self.start(command) as process:
            return finish(process, codes, stdin)

    def commit(self):
        self.shell("git add .")
        self.shell("git commit --quiet --allow-empty --message Start")

    def set_up(self, make, server):
        """Run `lattice setup`. The agent is then started with no variable of Lattice's."""
        self.shell(f"{self.lattice} setup {make} --url {server.url}")
        self.account.trust(make, self.project)

    def add_hooks(self, kind, server):
        """Install Claude Code's plugin, or set up one make. Return the make that has the hooks."""
        if kind != "plugin":
            self.set_up(kind, server)
            return kind
        source = self.project.parent / "plugin"
        shutil.copytree(ROOT / ".claude-plugin", source / ".claude-plugin")
        shutil.copy(PROGRAM, source)
        self.shell(f"claude plugin marketplace add {source}")
        self.shell("claude plugin install lattice@lattice")
        self.environment["LATTICE_URL"] = server.url
        return "claude"

    def prompt(self, make):
        return self.shell(f"{UNATTENDED[make]} {EDIT_FLAGS[make]}", stdin="Carry on.\n")

    def start_run(self, flags):
        """Start `lattice run`, in which a single failed round parks a task."""
        return self.start(f"{self.lattice} run TASKS.md --workers 1 --rounds 1 {flags}")

    def run_plan(self, flags, code=0):
        with self.start_run(flags) as run:
            return finish(run, [code])

    def ask_lattice(self, command):
        return json.loads(self.shell(f"{self.lattice} {command} --json"))

    def standing(self, number=1):
        thread = self.ask_lattice(f"get {number}")["thread"]
        return thread["state"], thread["rounds"]

    def log(self):
        """All that the first task's runs have printed so far."""
        path = self.project / ".lattice/logs/thread-1.log"
        return path.read_text() if path.exists() else ""

    def landed(self):
        """The subjects of the commits on the plan's branch, oldest first."""
        return self.shell(f"git log --reverse --format=%s HEAD..{BRANCH}").splitlines()

    def landed_files(self):
        return self.shell(f"git diff --name-only --no-renames HEAD {BRANCH}").splitlines()

    def files(self):
        listed = self.shell("git ls-files -z --cached --others").split("\0")
        return {name: (self.project / name).read_bytes() for name in listed if name}


def finish(process, codes=(0,), stdin=""):
    try:
        output, _ = process.communicate(stdin, timeout=120)
    except subprocess.TimeoutExpired:
        process.terminate()
        pytest.fail(f"it did not end: {process.communicate()[0]}")
    assert process.returncode in codes, output
    return output


@pytest.fixture
def model():
    with ScriptedModel(lambda conversation: Say("No script was given.")) as scripted:
        scripted.listen()
        yield scripted


@pytest.fixture
def user(tmp_path, model):
    return User(tmp_path, model)


@pytest.fixture
def server(tmp_path):
    with Lattice(tmp_path / "server") as lattice:
        yield lattice


def in_turn(conversation, *moves):
    """The first move whose result the program has not sent yet. The last one ends the turn."""
    return moves[min(len(conversation.results), len(moves) - 1)]


def greet(conversation):
    return in_turn(conversation, conversation.write("hello.txt", "Hello"), DONE)


def is_review(conversation):
    return '"VERDICT: rework"' in conversation.text  # Only a reviewer's briefing offers it.


# ==================================================================================================
# Under `lattice run`
# ==================================================================================================


CHECK = """\
python3 -c 'import socket; socket.create_server(("127.0.0.1", 0))' && echo the check has passed
"""


@each_make
def test_it_runs_the_check_moves_and_deletes_and_as_a_reviewer_only_reads(user, model, make):
    reviewers_files = []

    def script(conversation):
        if is_review(conversation):
            reviewers_files.extend(user.project.parent.rglob("reviewers-*"))
            edits = conversation.write("reviewers-1", "x"), conversation.shell("touch reviewers-2")
            return in_turn(conversation, *edits, Say("Good.\n\n**VERDICT: approve**"))
        lines = ["sh check.sh", "mv src/app.py src/main.py", "rm src/property.py"]
        commands = map(conversation.shell, lines)
        return in_turn(conversation, conversation.write("hello.txt", "Hello"), *commands, DONE)

    model.script = script
    write_file(user.project / "check.sh", CHECK)
    user.commit()
    user.run_plan(f"--check 'test -d src && sh check.sh' --agent {make} --reviewer {make}")

    built, reviewed = model.conversations[4], model.conversations[-1]
    assert "the check has passed" in built.results[1]
    assert (len(reviewed.results), "+Hello" in reviewed.text, reviewers_files) == (2, True, [])
    assert TASK in built.text and TASK in reviewed.text
    assert "not to be attached" not in built.text
    assert user.landed() == ["Greet callers"]
    assert user.landed_files() == ["hello.txt", "src/app.py", "src/main.py", "src/property.py"]
    message = user.shell(f"git log -1 --format=%b {BRANCH}")
    assert "Wrote hello.txt." in message and not re.search("VERDICT|[{}]", message)
    assert user.shell("git status --porcelain") == ""


def trouble_after_an_edit(conversation, trouble):
    return in_turn(conversation, conversation.write("half.txt", "x"), conversation.refusal(trouble))


@each_make
def test_at_a_limit_it_rests_until_the_time_that_it_names(user, model, tmp_path, make):
    model.script = lambda conversation: trouble_after_an_edit(conversation, "limit")
    look = f"{user.lattice} board --json > {tmp_path}/board.json; echo VERDICT: done"
    write_file(tmp_path / "spare.sh", look)
    user.run_plan(f"--agent {make} --agent 'spare=sh {tmp_path}/spare.sh'")

    (rest,) = json.loads((tmp_path / "board.json").read_text())["resting"]
    until = time.time() + (22 * 60 + 54) * 60 if make == "gemini" else RESET_TIME
    assert (rest["agent"], rest["until"] / 1000) == (make, pytest.approx(until, abs=600))
    assert re.search("limit|quota", rest["why"])
    assert (user.landed_files(), len(model.conversations)) == (["half.txt"], 2)


@each_make
def test_after_a_500_it_goes_on_from_its_work_at_no_round(user, model, make):
    def script(conversation):
        if "it exited with" in user.log():
            return greet(conversation)
        return trouble_after_an_edit(conversation, "500")

    model.script = script
    user.run_plan(f"--agent {make}")

    assert (user.landed_files(), user.standing()) == (["half.txt", "hello.txt"], ("done", 0))


@each_make
def test_a_time_with_no_network_costs_no_round(tmp_path, make):
    """Codex would wait for ever, so Lattice has to stop it."""
    with ScriptedModel(greet) as model:
        user = User(tmp_path, model)
        with user.start_run(f"--agent {make}") as run:
            try:
                eventually(lambda: re.search("it (exited with|was stopped)", user.log()), 100)
                model.listen()
                output = finish(run)
            finally:
                run.terminate()

    assert re.search("Connection refused|waiting for network|fetch failed", output), output
    assert (user.landed_files(), user.standing()) == (["hello.txt"], ("done", 0))


@each_make
@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("login", "expired|invalid authentication"),
        ("credit", "balance is too low|Quota exceeded|credits are depleted"),
        ("key", "/login|OPENAI_API_KEY|GEMINI_API_KEY"),
    ],
    ids=["login", "credit", "key"],
)
def test_with_no_login_credit_or_key_the_run_stops_and_quotes_it(user, model, make, trouble, words):
    model.script = lambda conversation: trouble_after_an_edit(conversation, trouble)
    if trouble == "key":
        del user.environment[KEYS[make]]
    output = user.run_plan(f"--agent {make}", code=1)

    assert re.search(words, output.rpartition("lattice: ")[2]), output
    assert (user.landed(), user.standing()) == ([], ("ready", 0))
    assert user.log().count("it exited with") == 1


def interrupt_agent(user):
    """Send Ctrl-C's signal to whatever this user's run has started for a thread."""
    marks = (f"HOME={user.account.home}\0".encode(), b"LATTICE_THREAD=")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if all(mark in (process / "environ").read_bytes() for mark in marks):
                os.kill(int(process.name), signal.SIGINT)


@each_make
def test_a_full_context_silence_or_an_abort_is_a_failed_round(user, model, make):
    def script(conversation):
        if not conversation.results:
            return conversation.write("half.txt", "x")
        if "The task: Overflow" in conversation.text:
            return conversation.refusal("context")
        if "The task: Abort" in conversation.text:
            interrupt_agent(user)
            return conversation.shell("mv half.txt more.txt")
        return Say("")

    model.script = script
    write_file(user.project / "TASKS.md", "- [ ] Overflow\n- [ ] Hush\n- [ ] Abort\n")
    user.commit()
    output = user.run_plan(f"--agent {make}", code=6)

    assert re.search("too long|ran out of room|exceeds the maximum", output), output
    assert [user.standing(number) for number in (1, 2, 3)] == [("parked", 1)] * 3
    assert not user.landed()


def test_a_run_falls_back_to_another_make_and_adds_up_what_they_report(user, model):
    def script(conversation):
        if conversation.make == "claude":
            return trouble_after_an_edit(conversation, "limit")
        return Say("VERDICT: approve") if is_review(conversation) else greet(conversation)

    model.script = script
    output = user.run_plan("--agent claude --agent codex --reviewer gemini --budget 20")

    makes = [conversation.make for conversation in model.conversations]
    assert makes == ["claude", "claude", "codex", "codex", "gemini"]
    assert user.landed_files() == ["half.txt", "hello.txt"]
    (dollars,) = map(float, re.findall(r'"total_cost_usd":([\d.]+)', user.log()))
    tokens = 4 * (TOKENS_IN + TOKENS_OUT)  # One of the five requests was refused.
    assert user.ask_lattice("board --plan TASKS.md")["cost"] == {
        "tokens": tokens,
        "dollars": pytest.approx(dollars),
        "unpriced": 2,
    }
    assert dollars > 0 and f"${dollars:.2f}" in output, output


@each_make
def test_a_command_as_typed_is_told_of_its_missing_right_to_edit(user, model, make):
    """Each program then exits 0, and this model even claims success."""
    model.script = greet
    output = user.run_plan(f"-- {UNATTENDED[make]}", code=6)

    assert EDIT_FLAGS[make] in output
    assert model.conversations[-1].results and not user.landed()
    assert TASK in model.conversations[0].text.replace("\\@", "@")


@pytest.mark.parametrize("hooks", ["plugin", "claude", "gemini"])
def test_hooks_guard_a_strict_workers_command_and_say_nothing_else(user, model, server, hooks):
    """Only the worker may finish the task, so no hook may tell the agent to call `done`.

    Codex is left out: it trusts a project's hooks by their path, and so runs none in a slot.
    """

    def script(conversation):
        if not conversation.results:
            user.shell(f"{user.lattice} reserve src --as lead")
        theirs = conversation.write("src/new.py", "mine")
        return in_turn(conversation, theirs, conversation.write("hello.txt", "Hi"), DONE)

    model.script = script
    make = user.add_hooks(hooks, server)
    user.account.trust(make, user.account.home / ".cache/lattice/slots")
    user.environment.pop("LATTICE_URL", None)  # The run has a server of its own.
    user.commit()  # A slot has only what is committed.
    user.run_plan(f"--agent {make}")

    _, after_denial, after_edit = model.conversations  # A reminder at the stop would add one.
    assert "src is reserved by lead" in after_denial.results[0]
    assert not re.search(r"Lattice agent|Held until|`done` or|lattice done", after_edit.text)
    assert user.landed_files() == ["hello.txt"]
    assert server.call("GET /agents")["agents"] == []


# ==================================================================================================
# After `lattice setup`
# ==================================================================================================


def take_and_finish(conversation, **identity):
    found = re.search(r"thread (\d+) \[held", "\n".join(conversation.results))
    if not found:
        return conversation.use_lattice("next", **identity)
    return conversation.use_lattice("done", thread_id=int(found[1]), body="Shipped.", **identity)


def post_work(server):
    lead = server.register("lead")
    server.call("POST /threads", lead, title="Export", body="As CSV.", wants_role="builder")
    return lead


@each_make
def test_takes_and_finishes_a_thread_over_mcp(user, model, server, make):
    def script(conversation):
        register = conversation.use_lattice("register", name="ada", role="builder")
        work = take_and_finish(conversation, name="ada")
        return in_turn(conversation, register, work, work, Say("Finished."))

    model.script = script
    post_work(server)
    user.set_up(make, server)
    user.prompt(make)

    results = model.conversations[-1].results
    thread = server.call("GET /threads/1")
    assert thread["thread"]["state"] == "done", results
    assert thread["messages"][-1]["body"] == "Shipped."
    assert "As CSV." in results[1]


@each_make
def test_works_over_mcp_in_locked_mode(user, model, tmp_path, make):
    def script(conversation):
        work = take_and_finish(conversation)
        return in_turn(conversation, work, work, Say("Finished."))

    model.script = script
    tokens = {
        "ADMIN_TOKEN": "admin-token-for-checks",
        "LATTICE_JOIN_TOKEN": "join-token-for-checks",
    }
    with Lattice(tmp_path / "server", **tokens) as server:
        lead = post_work(server)
        token = server.register("ada", "builder")
        user.environment.update(LATTICE_AGENT="ada", LATTICE_TOKEN=token)
        user.set_up(make, server)
        user.prompt(make)
        state = server.call("GET /threads/1", lead)["thread"]["state"]

    assert state == "done", model.conversations[-1].results
    assert not [name for name, content in user.files().items() if token.encode() in content]


@pytest.mark.parametrize("hooks", ["plugin", *KEYS])
def test_hooks_greet_guard_deliver_and_remind(user, model, server, hooks):
    lead = server.register("lead")
    server.call("POST /reserve", lead, paths=["src"])

    def newcomer():
        (name,) = {agent["name"] for agent in server.call("GET /agents")["agents"]} - {"lead"}
        return name

    def script(conversation):
        if len(model.conversations) == 2:
            server.call("POST /threads", lead, title="News", body="Use tabs.", to=[newcomer()])
            server.call("POST /threads/1/claim", name=newcomer())
        theirs = conversation.write("src/new.py", "mine")
        free = conversation.write("notes.txt", "mine")
        return in_turn(conversation, theirs, free, Say("Finished."))

    model.script = script
    make = user.add_hooks(hooks, server)
    user.prompt(make)

    at_start, after_denial, after_edit, after_stop = model.conversations
    assert newcomer().startswith(f"{make}-") and newcomer() in at_start.text
    assert "src is reserved by lead" in after_denial.results[0]
    assert not (user.project / "src/new.py").exists()
    assert (user.project / "notes.txt").read_text() == "mine\n"
    assert "Use tabs." not in after_denial.text and "Use tabs." in after_edit.text
    assert "Held until" not in after_edit.text and "Held until" in after_stop.text
    assert after_stop.text.count("Use tabs.") == 1


def test_no_form_of_codex_patch_reaches_reserved_paths(user, model, server):
    server.call("POST /reserve", server.register("lead"), paths=["src"])
    through_shell = f"apply_patch <<'END'\n{patch('*** Delete File: app.py')}END"
    changes = [
        "*** Update File: src/app.py\n@@\n-app\n+mine",
        "*** Delete File: src/app.py",
        f"*** Add File: {user.project}/src/new.py\n+mine",
        "*** Add File: free.txt\n+mine\n*** Add File: src/with space.py\n+mine",
        "*** Update File: TASKS.md\n*** Move to: src/TASKS.md\n@@\n+mine",
    ]
    moves = [Use("apply_patch", patch(change)) for change in changes]
    moves.append(Use("exec_command", {"cmd": through_shell, "workdir": f"{user.project}/src"}))
    moves.append(Use("exec_command", {"cmd": f"cd src && {through_shell}"}))
    model.script = lambda conversation: in_turn(conversation, *moves, Say("Finished."))
    user.set_up("codex", server)
    user.commit()
    user.prompt("codex")

    results = model.conversations[-1].results
    assert ["reserved by lead" in result for result in results] == [True] * len(moves), results
    assert user.shell("git status --porcelain") == ""


@each_make
def test_works_on_while_the_server_is_down(user, model, server, make):
    model.script = greet
    user.set_up(make, server)
    server.stop()
    user.prompt(make)
    assert (user.project / "hello.txt").read_text() == "Hello\n"


OWN_HOOK = {"hooks": [{"type": "command", "command": "echo ran >> own-hook.log"}]}
OWN_SERVERS = {"other": {"type": "http", "url": "http://127.0.0.1:1/mcp"}}
OWN_SETTINGS = {
    "claude": {
        ".mcp.json": json.dumps({"mcpServers": OWN_SERVERS}),
        ".claude/settings.local.json": json.dumps(
            {"permissions": {"allow": ["Bash(make:*)"]}, "hooks": {"SessionStart": [OWN_HOOK]}}
        ),
    },
    "codex": {
        ".codex/config.toml": '# Ours.\n[mcp_servers.other]\nurl = "http://127.0.0.1:1/mcp"',
        ".codex/hooks.json": json.dumps({"hooks": {"SessionStart": [OWN_HOOK]}}),
    },
    "gemini": {
        ".gemini/settings.json": "// Ours.\n"
        + json.dumps({"mcpServers": OWN_SERVERS, "hooks": {"SessionStart": [OWN_HOOK]}}),
    },
}


def parse_settings(name, text):
    if name.endswith(".toml"):
        return tomllib.loads(text)
    return json.loads(text.removeprefix("// Ours."))


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        return all(item in whole for item in part)
    return whole == part


@each_make
def test_setup_keeps_what_was_there_and_is_safe_to_repeat(user, model, server, make):
    for name, text in OWN_SETTINGS[make].items():
        write_file(user.project / name, text)
    setup = f"{user.lattice} setup {make} --url"
    output = user.shell(f"{setup} {server.url}")
    written = user.files()

    for name, text in OWN_SETTINGS[make].items():
        assert name in output
        before, after = parse_settings(name, text), parse_settings(name, written[name].decode())
        assert after != before and contains(after, before)
        assert ("Ours." in text) == (b"Ours." in written[name])
    user.shell(f"{setup} {server.url}")
    assert user.files() == written
    user.shell(f"{setup} http://127.0.0.1:2")  # The server moves, and comes back.
    assert not [name for name in OWN_SETTINGS[make] if server.url.encode() in user.files()[name]]
    user.set_up(make, server)
    assert user.files() == written

    user.prompt(make)
    assert (user.project / "own-hook.log").read_text() == "ran\n"
    assert model.conversations[0].text.count("is the Lattice agent") == 1
