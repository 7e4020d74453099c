"""Lattice against real outside tools: MCP's, OpenAPI's, Claude Code's plugin commands, git and pip.

The Python tools are in the running interpreter, and the npm ones under $LATTICE_TOOLS/node.
Hooks get events shaped as documented, and workers a script; agents/ has the real agents.
"""

from __future__ import annotations

import asyncio
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import hypothesis
import mcp
import openapi_spec_validator
import pytest
import requests
import schemathesis
from mcp.client.streamable_http import streamable_http_client
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from harness import PROGRAM, ROOT, Lattice, clean_environment, eventually, request, scratch_account

ADMIN_TOKEN, JOIN_TOKEN = "admin-token-for-these-checks", "join-token-for-these-checks"
HANDSHAKE, STATELESS = "2025-11-25", "2026-07-28"
GIT_SETTINGS = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{who}_NAME": "checks" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "checks@example.invalid" for who in ("AUTHOR", "COMMITTER")},
}


def run(*command, cwd, code=0, stdin="", **variables):
    """Run a program that must exit with `code`, and return all that it printed."""
    done = subprocess.run(
        command,
        cwd=cwd,
        env=clean_environment(**GIT_SETTINGS, **variables),
        input=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=180,
    )
    assert done.returncode == code, done.stdout
    return done.stdout


def commit_all(folder):
    for step in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        run("git", *step, cwd=folder)
    return folder


@pytest.fixture
def server(tmp_path):
    with Lattice(tmp_path / "server", ADMIN_TOKEN=ADMIN_TOKEN) as lattice:
        yield lattice


@pytest.fixture
def project(tmp_path):
    """A user's repository."""
    (tmp_path / "project/src").mkdir(parents=True)
    for name in ("src/app.py", "notes.txt"):
        (tmp_path / "project" / name).write_text(f"# {name}\n")
    return commit_all(tmp_path / "project")


@pytest.fixture
def source(tmp_path):
    """A copy of this repository's files, at a path that needs quoting."""
    folder = tmp_path / "lattice source"
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.fixture
def npm_programs():
    assert os.environ.get("LATTICE_TOOLS"), "set LATTICE_TOOLS; .ci/run shows what goes there"
    return Path(os.environ["LATTICE_TOOLS"], "node/node_modules/.bin").resolve()


# ==================================================================================================
# MCP
# ==================================================================================================


@asynccontextmanager
async def mcp_client(server, mode, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http:
        transport = streamable_http_client(f"{server.url}/mcp", http_client=http)
        async with mcp.Client(transport, mode=mode) as client:
            assert client.protocol_version == {"legacy": HANDSHAKE, "auto": STATELESS}[mode]
            yield client


def tools_of(client, **identity):
    async def use(tool, refused=False, **arguments):
        result = await client.call_tool(tool, {**identity, **arguments})
        (block,) = result.content
        assert result.is_error == refused, block.text
        assert result.structured_content is None  # Claude Code would show it in place of the text.
        return block.text

    return use


async def do_a_whole_task(lead, builder):
    result = 'Wrote `export()`: "naïve", 日本語\n\tand $HOME.'
    waiting = asyncio.create_task(builder("next", wait=50))
    await lead("create", title="Export", body="As a file.", wants_role="builder", paths=["src"])
    assert "thread 1 [held by builder" in await waiting
    assert "builder" in await lead("reserve", paths=["src/app.py"], refused=True)
    assert "invalid wait" in await builder("inbox", wait="soon", refused=True)

    await builder("reply", thread_id=1, body="@lead Which format?")
    assert "Which format?" in await lead("inbox", wait=50)
    await lead("reply", thread_id=1, body="CSV, please.")
    answer = await builder("inbox", wait=50)
    assert "CSV, please." in answer
    cursor = int(re.search(r"ack.through (\d+)", answer)[1])
    assert await builder("inbox", ack_through=cursor) == "no messages"

    await builder("unclaim", thread_id=1, body=result, wants_role="reviewer")
    assert result in await lead("next", wait=50)
    await lead("done", thread_id=1, body="Approved.")
    assert "thread 1 [done (lead)" in await builder("get", thread_id=1)
    assert "none will come" in await builder("next")


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_mcp_sdk_does_a_whole_task(server, mode):
    async def scenario():
        async with mcp_client(server, mode) as client:
            tools = (await client.list_tools()).tools
            assert {"register", "next", "ask", "done"} <= {tool.name for tool in tools}
            lead, builder = tools_of(client, name="lead"), tools_of(client, name="builder")
            await lead("register", role="reviewer")
            await builder("register", role="builder")
            await do_a_whole_task(lead, builder)

    asyncio.run(scenario())


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_mcp_sdk_does_a_whole_task_in_locked_mode(tmp_path, mode):
    async def scenario(server):
        def connect(name, role):
            return mcp_client(server, mode, server.register(name, role))

        async with connect("lead", "reviewer") as lead, connect("builder", "builder") as builder:
            await do_a_whole_task(tools_of(lead), tools_of(builder))
            assert "unknown agent" in await tools_of(builder)("me", name="lead", refused=True)

    async def connect_without_a_token(server):
        async with mcp_client(server, mode):
            pass

    with Lattice(tmp_path, ADMIN_TOKEN=ADMIN_TOKEN, LATTICE_JOIN_TOKEN=JOIN_TOKEN) as server:
        with pytest.RaisesGroup(mcp.MCPError, flatten_subgroups=True, allow_unwrapped=True):
            asyncio.run(connect_without_a_token(server))
        asyncio.run(scenario(server))


def test_tools_keep_to_their_budget(server):
    """An agent pays for the list in every conversation."""
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    _, listing = request(server.url, "POST", "/mcp", message)
    assert len(json.loads(listing)["result"]["tools"]) <= 16
    assert len(listing) <= 9500


# The other scenarios need prompts, resources, or tools with the suite's own names.
@pytest.mark.parametrize(
    ("version", "scenario"),
    [
        (HANDSHAKE, "server-initialize"),
        (HANDSHAKE, "ping"),
        (HANDSHAKE, "tools-list"),
        (HANDSHAKE, "dns-rebinding-protection"),
        (STATELESS, "server-stateless"),
        (STATELESS, "tools-list"),
        (STATELESS, "dns-rebinding-protection"),
        (STATELESS, "http-header-validation"),
        (STATELESS, "server-sse-multiple-streams"),
    ],
)
def test_mcp_conformance(server, npm_programs, tmp_path, version, scenario):
    output = run(
        *(npm_programs / "node", npm_programs / "conformance", "server"),
        *("--url", f"{server.url}/mcp", "--scenario", scenario, "--spec-version", version),
        *("--expected-failures", ROOT / ".ci/checks/conformance-expected.yml"),
        cwd=tmp_path,
    )
    assert re.search(r"Passed: [1-9]", output), output


# ==================================================================================================
# OpenAPI
# ==================================================================================================


def served_description():
    with tempfile.TemporaryDirectory() as folder, Lattice(Path(folder)) as server:
        return server.call("GET /openapi.json")


def closed(node):
    """A copy in which no object may have a field that its schema leaves out."""
    if isinstance(node, list):
        return [*map(closed, node)]
    if not isinstance(node, dict):
        return node
    node = {key: part if key == "requestBody" else closed(part) for key, part in node.items()}
    return {"additionalProperties": False, **node} if node.get("type") == "object" else node


DESCRIPTION = served_description()  # at import, because each of its operations becomes a test
STREAMS = ["/events", "/notifications/stream"]  # They never end.
API = schemathesis.openapi.from_dict(closed(DESCRIPTION)).exclude(path=STREAMS)
API.config.seed = 1
CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]


def test_openapi_description_is_valid():
    openapi_spec_validator.validate(DESCRIPTION, cls=openapi_spec_validator.OpenAPIV31SpecValidator)


TASKS = [
    {"key": "asking", "title": "Choose a format", "paths": ["formats"]},
    {"key": "parked", "title": "Export"},
    {"key": "blocked", "title": "Document it", "after": ["asking", "parked"]},
]


class Team:
    """A server with work in every state, and an agent on whose behalf generated cases are sent."""

    def __init__(self, server, session):
        self.server, self.session, self.statuses = server, session, Counter()
        self.agent = server.call("POST /register", name="builder", role="builder")
        self.lead = server.register("lead", role="lead")
        for role in ("builder", "lead"):
            server.call("POST /roles", self.lead, role=role)
        self.finished = self.post(wants_role="builder")["thread_id"]
        server.call(f"POST /threads/{self.finished}/close", self.lead)
        cancelled = self.post(wants_role="builder")["thread_id"]
        self.post(wants_role="any", blocked_by=[cancelled])
        server.call(f"POST /threads/{cancelled}/close", self.lead, cancel=True)
        self.post(ttl_seconds=3600)
        self.post(wants_role="builder", blocked_by=[self.finished])
        server.call("POST /reserve", self.lead, paths=["docs"])
        self.post_stalled_plan()
        self.take_new_work()

    def post_stalled_plan(self):
        call, token = self.server.call, self.agent["token"]
        threads = call("POST /plans", self.lead, plan="TASKS.md", tasks=TASKS)["threads"]
        for key in ("asking", "parked"):
            call(f"POST /threads/{threads[key]}/claim", token)
        call(f"POST /threads/{threads['asking']}/ask", token, body="CSV?")
        call(f"POST /threads/{threads['parked']}/unclaim", token, body="Red.", park=True)
        self.parked = threads["parked"]

    def post(self, **fields):
        return self.server.call("POST /threads", self.lead, title="Export", body="CSV", **fields)

    def take_new_work(self):
        path = f"src/{self.statuses[200]}"
        self.work = self.post(
            wants_role="builder", blocked_by=[self.finished], paths=[path], to=["builder"]
        )
        self.server.call(f"POST /threads/{self.work['thread_id']}/claim", self.agent["token"])

    def give_real_data(self, case):
        """Point a case at things that exist, as a random id or role is only ever refused."""
        real = {**self.work, "link_thread_id": self.finished, "blocked_by": [self.finished]}
        real.update(agent_id=self.agent["id"], to=["lead"], q="csv", plan="TASKS.md", tasks=TASKS)
        special = {
            "/threads/{thread_id}/accept": {"thread_id": self.parked},
            "/threads/{thread_id}/redo": {"thread_id": self.finished},
            "/admin/revoke": {"agent": "lead"},
        }
        real.update(special.get(case.path, {}))
        if case.path == "/ignore-notif":
            for item in self.server.call("POST /inbox", self.agent["token"])["items"]:
                real.update(notif_id=item["notif_id"])
        if case.path != "/roles":
            real.update(role="builder", wants_role="builder")
        if case.path != "/register":
            real.update(name="builder", id=self.agent["id"], secret=self.agent["secret"])
        for place in ("path_parameters", "query", "body"):
            if isinstance(fields := getattr(case, place), dict):
                setattr(case, place, {name: real.get(name, fields[name]) for name in fields})
        if isinstance(case.body, dict) and case.path == "/register":
            case.body["role"] = "builder"
        if isinstance(case.body, dict) and case.path == "/mcp":
            case.body.update(jsonrpc="2.0", id=1, method="tools/list")

    def send(self, case):
        for fields in (case.query, case.body):
            if isinstance(fields, dict) and "wait" in fields:
                fields["wait"] = 0
        token = ADMIN_TOKEN if case.path.startswith("/admin/") else self.agent["token"]
        headers = {"Authorization": f"Bearer {token}"}
        response = case.call(self.server.url, self.session, headers, timeout=60)
        case.validate_response(response, checks=CHECKS)
        self.statuses[response.status_code] += 1
        if response.status_code == 200 and case.path == "/agents/rotate-secret":
            self.agent.update(response.json())
        if response.status_code == 200 and re.search(
            "/(done|ask|unclaim|close|update)$", case.path
        ):
            self.server.call("POST /release", self.agent["token"])
            self.take_new_work()


@pytest.fixture
def team(server):
    with requests.Session() as session:
        session.trust_env = False
        yield (team := Team(server, session))
    assert team.statuses[200], f"no success was checked against its schema: {team.statuses}"


@API.parametrize()
@hypothesis.settings(
    max_examples=20,
    derandomize=True,
    deadline=None,
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],  # Shrinking needs a pure test.
    suppress_health_check=list(hypothesis.HealthCheck),
)
def test_replies_keep_to_the_description(team, case):
    team.send(case)
    team.give_real_data(case)
    team.send(case)


# ==================================================================================================
# The Claude Code plugin
# ==================================================================================================

PLUGIN_ID = "lattice@lattice"
PLUGIN = json.loads((ROOT / ".claude-plugin/plugin.json").read_bytes())
SKILL = (ROOT / ".claude-plugin/skills/lattice/SKILL.md").read_text("utf-8")
EVENTS = ["SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop"]


def test_plugin_validates_and_installs(source, npm_programs, tmp_path):
    (home := tmp_path / "home").mkdir()

    def plugin(*arguments):
        """Run a plugin command with no network, no login and nothing inherited."""
        unshare = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
        bare = ["env", "-i", f"HOME={home}", f"PATH={npm_programs}:{os.defpath}"]
        return run(*unshare, *bare, npm_programs / "claude", "plugin", *arguments, cwd=home)

    plugin("validate", "--strict", source)
    # A skill that is not found is no error, so look for its name.
    report = plugin("validate", "--strict", source / ".claude-plugin/plugin.json")
    assert "lattice:lattice" in report
    plugin("marketplace", "add", source)
    plugin("install", PLUGIN_ID)
    installed = {entry["id"]: entry for entry in json.loads(plugin("list", "--json"))}[PLUGIN_ID]
    assert installed["enabled"] and not installed.get("errors")
    program = Path(installed["installPath"], "lattice.py")
    version = run(sys.executable, program, "--version", cwd=home)
    assert version == f"lattice {installed['version']}\n"


def fire(source, project, kind, tool="Edit", path="src/app.py", code=0, **variables):
    """Run the hook that plugin.json declares for an event, and return what it printed."""
    ((hook,),) = [
        group["hooks"]
        for group in PLUGIN["hooks"][kind]
        if re.fullmatch(group.get("matcher", ".*"), tool)
    ]
    path_field = "notebook_path" if tool == "NotebookEdit" else "file_path"
    use = {"tool_name": tool, "tool_input": {path_field: str(project / path)}, "tool_use_id": "t1"}
    event = {
        "session_id": "session-1",
        "transcript_path": str(project.parent / "transcript.jsonl"),
        "cwd": str(project),
        "permission_mode": "default",
        "hook_event_name": kind,
        **{
            "SessionStart": {"source": "startup"},
            "UserPromptSubmit": {"prompt": "Carry on."},
            "PreToolUse": use,
            "PostToolUse": {**use, "tool_response": {"success": True}},
            "Stop": {"stop_hook_active": False, "last_assistant_message": "Finished."},
        }[kind],
    }
    arguments = [part.replace("${CLAUDE_PLUGIN_ROOT}", str(source)) for part in hook["args"]]
    variables.update(CLAUDE_PLUGIN_ROOT=str(source), CLAUDE_PROJECT_DIR=str(project))
    variables.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX="")
    stdin = json.dumps(event)
    return run(hook["command"], *arguments, cwd=project, code=code, stdin=stdin, **variables)


def test_hooks_answer_their_events(server, source, project, tmp_path):
    (project / "lattice.py").write_text("raise SystemExit(2)  # the user's own module\n")
    settings = {"LATTICE_URL": server.url, "CLAUDE_ENV_FILE": str(tmp_path / "exports")}

    def answer(kind, **event):
        # On a busy machine a hook may run out of time, and then it rightly says nothing.
        printed = eventually(lambda: fire(source, project, kind, **event, **settings))
        output = json.loads(printed)["hookSpecificOutput"]
        assert output["hookEventName"] == kind
        return output

    greeting = answer("SessionStart")["additionalContext"]
    name = run("sh", "-c", '. ./exports; printf %s "$LATTICE_AGENT"', cwd=tmp_path)
    assert [agent["name"] for agent in server.call("GET /agents")["agents"]] == [name]
    assert name in greeting and str(source / "lattice.py") in greeting
    assert list(source.glob("__pycache__/lattice.*.pyc")), "each tool call would compile it again"

    lead = server.register("lead")
    for kind in ("UserPromptSubmit", "PostToolUse"):
        assert fire(source, project, kind, **settings) == ""
        server.call("POST /threads", lead, title="News", body=f"Before {kind}", to=[name])
        assert f"Before {kind}" in answer(kind, tool="Read")["additionalContext"]

    server.call("POST /reserve", lead, paths=["src"])
    assert fire(source, project, "PreToolUse", path="notes.txt", **settings) == ""
    for tool in ("Edit", "MultiEdit", "Write", "NotebookEdit"):
        denial = answer("PreToolUse", tool=tool)
        assert denial["permissionDecision"] == "deny"
        assert "reserved by lead" in denial["permissionDecisionReason"]
    assert not re.search(PLUGIN["hooks"]["PreToolUse"][0]["matcher"], "Read")

    server.call("POST /threads/1/claim", name=name)
    assert "thread 1" in answer("Stop")["additionalContext"]


def test_plugin_does_nothing_without_a_url(source, project, tmp_path):
    assert [*PLUGIN["hooks"]] == EVENTS and "mcpServers" not in PLUGIN
    before = sorted(tmp_path.rglob("*"))
    for kind in EVENTS:
        assert fire(source, project, kind, CLAUDE_ENV_FILE=str(tmp_path / "exports")) == ""
    assert sorted(tmp_path.rglob("*")) == before


def test_hooks_do_not_block_when_the_program_is_missing(server, source, project):
    (source / "lattice.py").unlink()
    for kind in EVENTS:  # Exit 2, as from `python3 missing.py`, would block every prompt and edit.
        fire(source, project, kind, code=1, LATTICE_URL=server.url)


def session_events(server, project, make):
    """Events of one process that has several sessions, as the interactive programs do."""

    def send(kind, session, **fields):
        event = {"hook_event_name": kind, "session_id": session, "cwd": str(project), **fields}
        hook = [sys.executable, PROGRAM, "hook", "--url", server.url, "--make", make]
        return run(*hook, cwd=project, stdin=json.dumps(event))

    return send


def name_in(greeting):
    return re.search(r"Lattice agent ([\w-]+)", greeting)[1]


def test_two_codex_terminals_never_share_a_name(server, project):
    """One daemon runs the hooks of all Codex's terminals, and does not say which was cleared."""
    send = session_events(server, project, "codex")
    first = name_in(send("SessionStart", "first", source="startup"))
    assert name_in(send("SessionStart", "first, cleared", source="clear")) == first
    second = name_in(send("SessionStart", "second", source="startup"))
    assert second != first
    assert name_in(send("SessionStart", "either, cleared", source="clear")) not in (first, second)


def test_gemini_is_greeted_again_after_clear(server, project):
    """Gemini CLI drops what a hook says at that start, so it must come with the next prompt."""
    send = session_events(server, project, "gemini")
    name = name_in(send("SessionStart", "first", source="startup"))
    send("SessionStart", "cleared", source="clear")
    assert name in send("BeforeAgent", "cleared", prompt="Carry on.")


def test_skill_examples_work(server, project, tmp_path):
    assert len(SKILL.encode()) < 3500
    blocks = "".join(re.findall(r"```sh\n(.*?)```", SKILL, re.S))
    examples = re.split(r"(?m)^lattice ", blocks)
    assert examples.pop(0) == ""
    unused = set(examples)
    programs = {
        "lattice": f'exec {shlex.join([sys.executable, str(PROGRAM)])} "$@"',
        "claude": "echo built >> src/report.py; echo Built.; echo 'VERDICT: done'",
        "make": shlex.join([sys.executable, "-m", "ast", "src/app.py"]),
    }
    (tmp_path / "bin").mkdir()
    for name, script in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    settings = {**scratch_account(tmp_path), "LATTICE_URL": server.url}
    settings["PATH"] = f"{tmp_path}/bin:{settings['PATH']}"

    def do(agent, start, code=0, **values):
        (text,) = [text for text in examples if text.startswith(start)]
        unused.discard(text)
        filled = re.sub(r"\b[A-Z]+\d?\b", lambda word: str(values.get(word[0], word[0])), text)
        command = f"lattice {filled}"
        return run("sh", "-c", command, cwd=project, code=code, LATTICE_AGENT=agent, **settings)

    lead, _ = server.register("lead"), server.register("builder")
    do("lead", "create")
    assert "thread 1 [held by builder" in do("builder", "next")
    do("builder", "reserve")
    assert "reserved by builder" in do("lead", "reserve", code=3)

    do("builder", "reply", ID=1)
    server.call("POST /threads/1/reply", lead, body="Good.")
    answer = do("builder", "inbox --wait")
    assert "Good." in answer
    do("builder", "inbox --ack", code=4, CURSOR=re.search(r"--ack-through (\d+)", answer)[1])

    do("builder", "ask", ID=1)
    assert "Which format" in do("lead", "board")
    server.call("POST /threads/1/reply", lead, body="CSV, please.")
    assert "CSV, please." in do("builder", "next")

    do("builder", "create")
    server.call("POST /threads", lead, title="Part two", body="", wants_role="builder")
    do("builder", "update", ID=1, PART1=2, PART2=3)
    for part in (2, 3):
        assert f"thread {part} [held by builder" in do("builder", "next")
        do("builder", "done", ID=part)
    assert "how `make test` went" in do("builder", "next")  # The shell left the backticks alone.
    do("builder", "unclaim", ID=1)
    assert server.call("GET /threads/1")["thread"]["wants_role"] == "reviewer"
    server.call("POST /threads/1/close", lead)
    server.call("POST /release", name="builder")

    (project / "TASKS.md").write_text(re.search(r"```markdown\n(.*?)```", SKILL, re.S)[1])
    assert "1 can start at once" in do("lead", "plan TASKS.md --dry-run")
    do("lead", "plan TASKS.md\n")
    assert len(server.call("GET /threads?plan=TASKS.md")["threads"]) == 2
    do("lead", "run")
    landed = run("git", "log", "--format=%s", "HEAD..lattice/tasks", cwd=project)
    assert landed == "Export a report as CSV, with tests\nAdd the Report type\n"
    assert not unused


# ==================================================================================================
# git and pip
# ==================================================================================================


@pytest.mark.parametrize(
    "change",
    [
        "echo more >> src/app.py && git add src && git commit -m Edit",
        "echo more >> src/app.py && git commit -a -m 'Edit, staged by the commit itself'",
        "cd src && echo new > né.py && git add né.py && git commit -m 'Add from a subfolder'",
        "git rm src/app.py && git commit -m Delete",
        "git mv src/app.py app.py && git commit -m 'Rename out'",
        "git mv notes.txt src && git commit -m 'Rename in'",
        "git worktree add ../tree && cd ../tree && git mv src lib && git commit -m 'In a worktree'",
    ],
    ids=["edit", "commit-all", "subfolder", "delete", "rename-out", "rename-in", "worktree"],
)
def test_guard_stops_a_commit_of_all_but_the_holder(server, project, change):
    hook = project / ".git/hooks/pre-commit"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, str(PROGRAM), 'guard'])}\n")
    hook.chmod(0o755)
    server.call("POST /reserve", server.register("holder"), paths=["src"])
    server.register("other")

    def shell(agent, script, code=0):
        settings = {"LATTICE_URL": server.url, "LATTICE_AGENT": agent}
        return run("sh", "-c", script, cwd=project, code=code, **settings)

    def commits():
        return int(run("git", "rev-list", "--all", "--count", cwd=project))

    shell("other", "echo free > free.txt && git add free.txt && git commit -m 'Not reserved'")
    assert "src is reserved by holder" in shell("other", change, code=1)
    assert commits() == 2
    again = [step for step in change.split(" && ") if step.startswith(("cd ", "git commit"))]
    shell("holder", " && ".join(again))
    assert commits() == 3


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_command_serves(source, tmp_path, origin):
    pip, venv = (sys.executable, "-m", "pip"), tmp_path / "venv"
    if origin == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source, cwd=tmp_path)
        (package,) = tmp_path.glob("lattice-*-py3-none-any.whl")
    else:
        package = f"git+{commit_all(source).as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    run(*pip, "--python", venv / "bin/python", "install", package, cwd=tmp_path)
    shutil.rmtree(source)
    assert len([*venv.glob("lib/*/site-packages/*.dist-info")]) == 1, "it needs nothing else"

    command = str(venv / "bin/lattice")
    with Lattice(tmp_path / "server", [command]) as server:
        run(command, "register", "builder", "--url", server.url, cwd=tmp_path)
        assert server.call("GET /health")["agents"] == 1
        status, console = request(server.url, "GET", "/", headers={"Accept": "text/html"})
        assert status == 200 and console.lower().startswith(b"<!doctype html>")
