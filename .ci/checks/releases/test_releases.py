"""The two promises, proved against each release: its callers go on working, and its data opens.

    python -m pytest .ci/checks/releases

Each release's lattice.py comes from git history. What it answers is recorded, and today's file must
answer the same, as far as that release's user docs showed it: routes, fields, errors, flags,
variables and exit codes. Fields and events may be added, and text for people and models may be
reworded; all else that may differ is in CORRECTIONS.
LATTICE_CANDIDATE names a file to check in place of lattice.py.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest

from checks.releases.calls import (
    ADMIN_TOKEN,
    OPENING,
    Call,
    Recorder,
    bearer,
    connect,
    next_event,
    rpc,
    send,
)
from harness import PROGRAM, Lattice, clean_environment, eventually
from releases import RELEASES

SEED = 1
TODAY = Path(os.environ.get("LATTICE_CANDIDATE") or PROGRAM).resolve()

# What may differ

GONE = object()  # today's value of a field that is no longer there


class Correction(NamedTuple):
    place: str  # a pattern for the route and the path to the field
    allows: Callable[[object, object], bool]  # given the release's value and today's
    reason: str


def same_causes(released, today):
    fields = {entry["reason"]: set(entry) for entry in today}
    return all(set(entry) <= fields.get(entry["reason"], set()) for entry in released)


def same_but_for_work_set_aside(released, today):
    cards = [c for c in released["threads"] if not (c.get("parked") or c.get("state") == "asking")]
    loose = OF_ANOTHER_SERVER | OF_THE_SAME_DATA
    by_id = {card["id"]: card for card in today["threads"]}
    kept = [by_id.get(card["id"]) for card in cards]
    is_same = not list(differences("GET /board body.cards", cards, kept, loose))
    return is_same and len(today["threads"]) <= today["count"] <= released["count"]


CORRECTIONS = [
    Correction(
        r"GET /board body\.(ready|blocked)",
        same_but_for_work_set_aside,
        "Parked and asking work needs a person, and is in neither column.",
    ),
    Correction(
        r"GET /(board|timeline|threads/\S+/context) body\..*\.stuck",
        lambda released, today: today is True,
        "A task behind one that nobody can take is stuck too.",
    ),
    Correction(
        r".* body\..*\.why",
        lambda released, today: released.startswith("No live agent has the role"),
        "An agent that last asked /next for a role counts as having it.",
    ),
    Correction(
        r"GET /board body\.stalled",
        lambda released, today: type(today) is int and today <= released,
        "So the work for that role is not stalled.",
    ),
    Correction(
        r"GET /board body\.progress",
        lambda released, today: {**today, "cancelled": 0} == {**released, "cancelled": 0},
        "A task that has left the plan is not counted.",
    ),
    Correction(
        r"GET /board body\.attention",
        same_causes,
        "What needs a person is listed once for each cause, and there are more causes.",
    ),
    Correction(
        r"GET /board body\.attention_count",
        lambda released, today: today > 0 or released == 0,
        "It counts those causes.",
    ),
    Correction(
        r"GET /board body\.(finished\.count|chart\.finished)",
        lambda released, today: 0 <= today <= released,
        "Reopened work no longer counts as finished.",
    ),
    Correction(
        r".* body\.blockers\.\d+\.result",
        lambda released, today: today is None and released.startswith(OPENING),
        "A blocker's instructions are not its result.",
    ),
    Correction(
        r"after reopening, GET /threads body\.threads\.\d+\.message_count",
        lambda released, today: today >= released,
        "The admin's reopen posts a notice.",
    ),
]

# Fields that are compared by type: always, and unless both servers read them from one database.
FLEETING = {"now", "last_seen", "lease_expires_at", "uptime_seconds", "at", "db_path", "version"}
FLEETING |= {"ms", "last_backup_at"}
WORDING = {"hint", "page", "guide", "instructions", "message", "text", "why", "program"}
STORED_TIMES = {"created_at", "claimed_at", "closed_at", "last_activity", "expires_at"}
STORED_TIMES |= {"since", "until"}
OF_ANOTHER_SERVER = FLEETING | WORDING | STORED_TIMES | {"server_id", "stamp"}
OF_THE_SAME_DATA = FLEETING | WORDING | {"presence"}


class Broken(AssertionError):
    """A promise is not kept."""


def require(differences, context=""):
    differences = list(differences)
    if differences:
        raise Broken("\n".join([*differences[:10], context]))


def differences(place, released, today, by_type):
    """How `today` fails to give all that `released` gave."""
    if released == today and json.dumps(released) == json.dumps(today):  # In Python, 1 == True.
        return
    for correction in CORRECTIONS:
        if re.fullmatch(correction.place, place) and correction.allows(released, today):
            return
    name = re.split("[ .]", place)[-1]
    if today is GONE:
        yield f"{place} is gone; it was {released!r:.300}"
    elif type(released) is not type(today):
        yield f"{place} was {released!r:.300} and is {today!r:.300}"
    elif name in by_type:
        return
    elif isinstance(released, dict):
        for key, value in released.items():
            inner = f"{place}{key}" if place.endswith(" ") else f"{place}.{key}"
            yield from differences(inner, value, today.get(key, GONE), by_type)
    elif isinstance(released, list) and len(released) == len(today):
        for at, value in enumerate(released):
            yield from differences(f"{place}.{at}", value, today[at], by_type)
    else:
        yield f"{place} was {released!r:.300} and is {today!r:.300}"


def steadied(reply):
    """A copy without what depends on the minute, and with only the fixed part of a tool's error."""
    reply = json.loads(json.dumps(reply))
    body = reply.get("body")
    if not isinstance(body, dict):
        return reply
    if "chart" in body:
        steps = body["chart"]
        body["chart"] = {name: sum(step[name] for step in steps) for name in steps[0]}
        body["chart"]["steps"] = len(steps)
    if body.get("result", {}).get("isError"):
        body["result"]["error"] = body["result"].pop("content")[0]["text"].partition(":")[0]
    return reply


def replay(server, exchanges, by_type, label=""):
    for number, (call, released) in enumerate(exchanges):
        loose = by_type
        if call.route == "POST /register" and '"secret"' not in call.body:
            loose = by_type | {"secret", "token"}
        if call.route == "POST /admin/backup":
            loose = by_type | {"path"}
        today = send(server.url, call)
        found = differences(f"{label}{call.route} ", steadied(released), steadied(today), loose)
        require(found, f"in call {number}: {call!r:.600}")


# The programs


class Program:
    """One lattice.py. It is run as a module, so that it is compiled only once."""

    def __init__(self, folder, source):
        self.folder, self.source = folder, source
        (folder / "lattice.py").write_text(source, encoding="utf-8")
        self.command = [sys.executable, "-S", "-m", "lattice"]

    def server(self, folder, **settings):
        settings.update(PYTHONPATH=str(self.folder), ADMIN_TOKEN=ADMIN_TOKEN)
        return Lattice(folder, self.command, **settings)

    def environment(self, cwd, **variables):
        environment = clean_environment(PYTHONPATH=str(self.folder), PORT="0")
        environment.update(dict.fromkeys(("TMPDIR", "HOME", "XDG_CACHE_HOME"), str(cwd.parent)))
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        return {**environment, "DB_PATH": str(cwd / "unused.db"), **variables}

    def run(self, arguments, cwd, stdin="", **variables):
        return subprocess.run(
            [*self.command, *arguments],
            cwd=cwd,
            env=self.environment(cwd, **variables),
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            timeout=120,
        )

    def start(self, arguments, cwd):
        return subprocess.Popen([*self.command, *arguments], cwd=cwd, env=self.environment(cwd))


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.commit)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def released(release, tmp_path_factory):
    return Program(tmp_path_factory.mktemp("released"), release.source())


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return Program(tmp_path_factory.mktemp("today"), TODAY.read_text(encoding="utf-8"))


# Calls and data


class Recording(NamedTuple):
    calls: list  # from an empty database up to the backup
    events: list  # what GET /events said meanwhile
    data: Path  # the data folder then, as `kill -9` would leave it
    readings: list  # all that can be read from it
    later_calls: list
    reopenings: list
    agents: dict


def work_on_a_plan(team):
    """Use what came with format 2: a plan, a question, kept paths, failed rounds and parking."""
    thread = "POST /threads/{thread_id}"
    tasks = [
        {"key": key, "title": key, "body": OPENING, "wants_role": "planned", "paths": [key]}
        for key in ("landed", "asked", "handed on", "parked", "held", "waiting", "dropped")
    ]
    tasks[5]["after"] = ["asked"]
    team.call("lead", "POST /roles", role="planned")
    team.register("pat", "planned")
    ids = team.call("lead", "POST /plans", plan="p", tasks=tasks, repository="a" * 40)["threads"]
    team.threads += ids.values()
    message = rpc("tools/call", {"name": "plan", "arguments": {"plan": "p", "tasks": tasks[:-1]}})
    use_tool(team, "lead", message)
    for verb, fields in [
        ("done", {"commit": "b" * 40}),
        ("ask", {"body": "Which way?"}),
        ("unclaim", {"wants_role": "reviewer", "keep_paths": True, "commit": "c" * 40}),
        ("unclaim", {"body": "It fails.", "park": True, "failed": True}),
    ]:
        thread_id = team.call("pat", "POST /next", plan="p", managed=True)["thread"]["id"]
        team.call("pat", f"{thread}/{verb}", thread_id=thread_id, managed=True, **fields)
    team.call("pat", "POST /next", plan="p")
    team.call("pat", f"{thread}/renew", thread_id=ids["held"])
    question = {"thread_id": ids["held"], "body": "And this?"}
    use_tool(team, "pat", rpc("tools/call", {"name": "ask", "arguments": question}))
    team.call("lead", f"{thread}/reply", thread_id=ids["held"], body="That way.")
    team.call(None, "GET /threads", plan="p", state=["asking", "parked"])
    read_the_plan(team)


def use_tool(team, name, message):
    route, token = f"TOOL {message['params']['name']}", team.agents[name]["token"]
    team.record(Call(route, "POST", "/mcp", bearer(token), json.dumps(message)))


def read_the_plan(team):
    team.call(None, "GET /timeline", plan="p")
    team.call(None, "GET /board", plan="p")


def events_until_revocation(stream):
    events = [next_event(stream)]
    while events[-1]["type"] != "agent_revoked":
        events.append(next_event(stream))
    return events


@pytest.fixture(scope="module")
def recording(release, released, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    with released.server(folder / "live") as server, closing(connect(server.url)) as listener:
        listener.request("GET", "/events")
        stream = listener.getresponse()
        team = Recorder(server.url, SEED)
        team.join()
        team.play(500)
        team.adopt_catalog()
        team.speak_protocols()
        team.be_refused()
        team.play(300)
        team.get_stuck()
        if release.format >= 2:
            work_on_a_plan(team)
        team.admin("POST /admin/backup")
        calls, events = team.take(), events_until_revocation(stream)
        shutil.copytree(server.folder, folder / "data")
        agents = json.loads(json.dumps(team.agents))
        team.read_everything()
        if release.format >= 2:
            read_the_plan(team)
        readings = team.take()
        team.rely_on_memory()
        team.play(150)
        later_calls = team.take()
        team.reopen_as_admin()
        return Recording(calls, events, folder / "data", readings, later_calls, team.take(), agents)


def check_calls(program, recording, folder):
    with program.server(folder) as server, closing(connect(server.url)) as listener:
        listener.request("GET", "/events")
        stream = listener.getresponse()
        replay(server, recording.calls, OF_ANOTHER_SERVER)
        events = iter(events_until_revocation(stream))
        for event in recording.events:
            if not any(event.items() <= found.items() for found in events):
                raise Broken(f"GET /events lacks {event}")
        replay(server, recording.readings, OF_ANOTHER_SERVER)


def check_database(program, recording, folder):
    shutil.copytree(recording.data, folder / "data")
    with program.server(folder / "data") as server:
        replay(server, recording.readings, OF_THE_SAME_DATA)
    with server:  # Whatever the first start did to the data, the second must find it whole.
        replay(server, recording.later_calls, OF_ANOTHER_SERVER | OF_THE_SAME_DATA)
        replay(server, recording.reopenings, OF_ANOTHER_SERVER, "after reopening, ")


def test_the_stream_reaches_every_route_and_tool_of_the_release(released, recording, tmp_path):
    with released.server(tmp_path) as server:
        paths = server.call("GET /openapi.json")["paths"]
        tools = server.call("POST /mcp", **rpc("tools/list", {}))["result"]["tools"]
    offered = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    offered.update(f"TOOL {tool['name']}" for tool in tools)
    succeeded, refusals = {"GET /openapi.json"}, set()
    for call, reply in recording.calls + recording.reopenings:
        if reply["status"] != 200:
            refusals.add(json.dumps(reply["body"] and reply["body"]["error"]))
        elif '"isError": true' not in json.dumps(reply):
            succeeded.add(call.route)
    assert offered - succeeded == set()
    assert len(recording.calls) > 2000 and len(refusals) > 40


def test_todays_server_gives_all_that_the_release_gave(today, recording, tmp_path):
    check_calls(today, recording, tmp_path)


def test_the_database_opens_whole_and_work_goes_on(release, today, recording, tmp_path):
    check_database(today, recording, tmp_path)
    (backup,) = recording.data.glob("backups/*.db")
    with closing(sqlite3.connect(f"{backup.as_uri()}?immutable=1", uri=True)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (release.format,)


def test_the_backup_is_restored_whole_and_work_goes_on(today, recording, tmp_path):
    (backup,) = recording.data.glob("backups/*.db")
    server = today.server(tmp_path / "data")
    restore = today.run(["restore", str(backup), "--db-path", str(server.db_path)], tmp_path)
    assert restore.returncode == 0, restore.stderr
    with server:
        replay(server, recording.readings, OF_THE_SAME_DATA)
        # Ids leap after a restore, so the recorded calls can't follow.
        lead, tess = (recording.agents[name]["token"] for name in ("lead", "tess"))
        unread = server.call("GET /me", lead)["unread"]
        task = {"title": "After", "body": "Go on.", "wants_role": "after"}
        server.call("POST /roles", lead, role="after")
        thread_id = server.call("POST /threads", lead, **task)["thread_id"]
        server.call(f"POST /threads/{thread_id}/claim", tess)
        server.call(f"POST /threads/{thread_id}/done", tess, body="Went on.")
        assert server.call(f"GET /threads/{thread_id}")["thread"]["resolution"] == "done"
        assert server.call("GET /me", lead)["unread"] == unread + 1


# Names

PRINT_HELP = """
import contextlib, io, json, sys
import lattice

helps = {}
for command in sys.argv[1:]:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        lattice.main([command, "--help"])
    helps[command] = text.getvalue()
print(json.dumps(helps))
"""


def fields_in(schema, document):
    """The dotted path of each property in a JSON Schema."""
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for inner in schema.get("anyOf", []):
        yield from fields_in(inner, document)
    if "items" in schema:
        yield from fields_in(schema["items"], document)
    for name, inner in schema.get("properties", {}).items():
        yield name
        yield from (f"{name}.{field}" for field in fields_in(inner, document))


def names_offered(program, folder, docs):
    """What callers may name, by its `docs`, --help and schemas, and what they must send."""
    with program.server(folder) as server:
        document = server.call("GET /openapi.json")
        tools = server.call("POST /mcp", **rpc("tools/list", {}))["result"]["tools"]
    names, inputs = set(), {}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            schema = {"properties": {}, "required": [], **body.get("schema", {})}
            for parameter in operation.get("parameters", []):
                schema["properties"][parameter["name"]] = parameter["schema"]
                if parameter.get("required"):
                    schema["required"].append(parameter["name"])
            inputs[route] = schema
            names.add(f"{route} is called {operation['operationId']}")
            reply = operation["responses"]["200"]["content"].get("application/json", {})
            fields = fields_in(reply.get("schema", {}), document)
            names.update(f"{route} gives {field}" for field in fields)
    inputs.update({f"tool {tool['name']}": tool["inputSchema"] for tool in tools})
    for taker, schema in inputs.items():
        names.add(taker)
        names.update(f"{taker} takes {field}" for field in fields_in(schema, document))

    printed = subprocess.check_output(
        [sys.executable, "-c", PRINT_HELP, *COMMANDS],
        cwd=program.folder,
        env=clean_environment(),
    )
    helps = json.loads(printed)
    for command, text in helps.items():
        if text:
            names.add(f"command {command}")
        usage = re.findall(r"(?m)^  (?:-h, )?(--[a-z-]+)", text)
        names.update(f"command {command} {flag}" for flag in usage)
    variables = re.findall(r"\bLATTICE_[A-Z_]+", docs + " ".join(helps.values()))
    names.update(f"variable {name}" for name in variables)
    return names, {taker: set(schema.get("required", [])) for taker, schema in inputs.items()}


def check_names(program, released_names, folder):
    names, required = names_offered(program, folder, docs=program.source)
    old_names, old_required = released_names
    require(f"{name}: gone" for name in sorted(old_names - names))
    for taker, fields in old_required.items():
        require(f"{taker} now requires {field}" for field in required[taker] - fields)


@pytest.fixture(scope="module")
def released_names(release, released, tmp_path_factory):
    return names_offered(released, tmp_path_factory.mktemp("names"), release.source("README.md"))


def test_every_released_name_is_still_there(today, released_names, tmp_path):
    check_names(today, released_names, tmp_path)


# The command line


def hook(name, **more):
    event = json.dumps({"session_id": "s", "hook_event_name": name, **more})
    return f"LATTICE_ROLE=builder hook <<< {shlex.quote(event)}"


# Each line is [VARIABLE=value ...] ARGUMENTS [<<< STDIN], run in a checkout with src/a.py staged.
SCRIPT = [
    "register lead --json",
    "LATTICE_ROLE=builder register ada",
    "register rev --role reviewer --secret 0123456789abcdef0123456789abcdef --json",
    "LATTICE_DIR=elsewhere register ada",
    "next --as ada --wait 0.1",
    f"create Parser '{OPENING} parse' --wants-role builder --paths src --priority 1 --as lead",
    "LATTICE_AGENT=lead create Docs - --wants-role builder --blocked-by 1 --to rev"
    f" --ttl-seconds 9000 --json <<< '{OPENING} write é'",
    f"--as lead --json create Talk {OPENING} --expires-at 2100-01-01T00:00:00Z",
    "claim 2 --as ada",
    "next --as ada --role builder --lease-seconds 900 --another --json",
    "claim 1 --as rev --lease-seconds 0 --json",
    "done 1 --as rev",
    "guard --as rev --json",
    "guard src/b.py --as ada",
    hook("SessionStart", source="startup"),
    hook("PreToolUse", tool_name="Edit", tool_input={"file_path": "src/a.py"}),
    hook("PreToolUse", tool_name="Edit", tool_input={"file_path": "free.py"}),
    "reply 3 '@builder $(hello)' --link-thread-id 1 --to rev --as lead",
    hook("PostToolUse"),
    hook("Stop"),
    "hook <<< nonsense",
    "reserve docs lib/x.py --thread-id 1 --as ada",
    "reserve docs/a.md --lease-seconds 900 --as rev --json",
    "reservations docs",
    "release docs --as ada",
    "status 'Parsing now' --as ada",
    "me --as ada",
    "inbox --as ada --limit 5 --after 0",
    "ack 1 2 --as rev --json",
    "inbox --as ada --ack-through 1000 --wait 0",
    "unclaim 1 Ready --wants-role reviewer --as ada",
    "work --once --role reviewer --then builder --lease-seconds 900 -- grep -c Ready",
    "work --once --as ada -- sh -c 'echo $LATTICE_AGENT did $LATTICE_THREAD'",
    "work --once --as ada -- sh -c 'echo oops; exit 7'",
    "get 1 --json",
    "get 2 --limit 1 --before 1000 --after 0",
    "claim 2 --as rev",
    "unclaim 2 --decline false --as rev",
    "claim 2 --as rev --json",
    "done 2 - --as rev --json <<< Written.",
    "update 2 --reopen --priority 0 --wants-role any --blocked-by null --paths docs --as lead",
    "unsubscribe 3 --as rev",
    "close 3 --as rev",
    "subscribe 3 --as rev",
    "close --cancel 3 --as lead",
    "list --status all --json",
    "list --claimed false --blocked false --role builder --title docs --before 9 --limit 3",
    "read 1 1",
    "search parse --thread-id 1 --before 1000 --limit 2",
    "add-role builder --as lead",
    "roles",
    "rotate-secret --as ada",
    "agents --url {url}",
    "guide --json",
    "backup",
    f"ADMIN_TOKEN={ADMIN_TOKEN} backup --json",
    "get 99",
    "get x",
    "me",
    "watch",
    "list --no-such",
    "no-such",
    "work -- no-such-program",
    "restore no-such.db",
    "PORT=x serve",
    "HOST='a b' serve",
    "TRUST_PROXY=maybe serve",
    "LATTICE_JOIN_TOKEN=alone serve",
    "LATTICE_REGISTER_LIMIT=x serve",
    "LATTICE_RATE_LIMIT=x serve",
    "LATTICE_LEASE_SECONDS=x serve",
    "LATTICE_MAX_CONNECTIONS=0 serve",
    "LATTICE_BACKUP_KEEP=0 serve",
    "--backup-keep 0",
    "guard --url {dead_url}",
]
SCRIPT_SINCE_FORMAT_2 = [
    "plan - --dry-run --json <<< '- [ ] Parse'",
    "plan - --name p --role builder --as lead --json <<< '- [ ] Parse'",
    "next --plan p --another --as ada --role builder --json",
    "reply 4 Red --failed --as ada",
    "ask 4 'Which way?' --to rev --as ada --json",
    "list --state asking parked --plan p --json",
    "reply 4 'This way.' --as lead",
    "claim 4 --as ada",
    "unclaim 4 --wants-role any --keep-paths --failed Again --as ada",
    "claim 4 --as rev",
    f"ADMIN_TOKEN={ADMIN_TOKEN} take-back 4",
    "claim 4 --as rev",
    "unclaim 4 --park 'It hangs.' --as rev",
    "get 4 --json",
    "update 4 --reopen --as lead",
    "board --plan p",
    "console --plan p",
    "setup claude",
    "run - --dry-run <<< '- [ ] Parse'",
]


def script_of(release):
    return SCRIPT + SCRIPT_SINCE_FORMAT_2 if release.format >= 2 else SCRIPT


class Step(NamedTuple):
    variables: dict
    arguments: list
    stdin: str

    @staticmethod
    def parse(line):
        command, _, stdin = line.partition(" <<< ")
        words, variables = shlex.split(command), {}
        while "=" in words[0]:
            name, value = words.pop(0).split("=")
            variables[name] = value
        return Step(variables, words, "".join(shlex.split(stdin)))


VERBS = [Step.parse(line).arguments[0] for line in script_of(RELEASES[-1])]
COMMANDS = {verb for verb in VERBS if verb[0] != "-" and verb != "no-such"}


def new_checkout(folder):
    (folder / "src").mkdir(parents=True)
    (folder / "src/a.py").touch()
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    subprocess.run(["git", "add", "src"], cwd=folder, check=True)
    return folder


def outcomes(script, client, program, folder):
    """Run the script with one program's commands and another's server."""
    checkout = new_checkout(folder / "checkout")
    with program.server(folder / "data") as server, socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        urls = {
            "{url}": server.url,
            "{dead_url}": f"http://127.0.0.1:{unanswered.getsockname()[1]}",
        }
        for line in script:
            variables, arguments, stdin = Step.parse(line)
            arguments = [urls.get(word, word) for word in arguments]
            ran = client.run(arguments, checkout, stdin, LATTICE_URL=server.url, **variables)
            printed = ran.stdout.replace(str(client.folder), "")
            outcome = {"exit_code": ran.returncode}
            if printed.startswith("{"):
                outcome["body"] = json.loads(printed)
                for_model = outcome["body"].get("hookSpecificOutput", {})
                for name in {"additionalContext", "permissionDecisionReason"} & set(for_model):
                    for_model[name] = {"text": for_model[name]}
            elif arguments[0] == "hook":
                outcome["silence"] = printed
            else:
                outcome["text"] = printed
            yield line, outcome, ran.stderr


@pytest.fixture(scope="module")
def released_outcomes(release, released, tmp_path_factory):
    found = outcomes(script_of(release), released, released, tmp_path_factory.mktemp("script"))
    return [outcome for _, outcome, _ in found]


@pytest.fixture(scope="module")
def todays_outcomes(today, tmp_path_factory):
    """Each release's script is the start of the newest one's, so one run serves for all."""
    return list(outcomes(script_of(RELEASES[-1]), today, today, tmp_path_factory.mktemp("script")))


def check_commands(found, released_outcomes):
    for expected, (line, outcome, stderr) in zip(released_outcomes, found):
        by_type = OF_ANOTHER_SERVER
        if "register lead" in line or "backup" in line:
            by_type = by_type | {"secret", "token", "path"}
        require(differences(f"`{line}` ", expected, outcome, by_type), stderr)


def test_the_script_has_every_command_and_exit_code(released, released_outcomes, tmp_path):
    listed = re.findall(r"(?m)^ {2,4}([a-z][a-z-]+) ", released.run(["--help"], tmp_path).stdout)
    assert len(listed) > 20 and set(listed) <= COMMANDS
    assert {outcome["exit_code"] for outcome in released_outcomes} == {0, 1, 2, 3, 4, 5}
    assert "deny" in json.dumps(released_outcomes)


def test_released_commands_drive_todays_server(
    release, released, today, released_outcomes, tmp_path
):
    check_commands(list(outcomes(script_of(release), released, today, tmp_path)), released_outcomes)


def test_todays_commands_read_the_same_flags_and_exit_alike(todays_outcomes, released_outcomes):
    check_commands(todays_outcomes, released_outcomes)


def check_credentials(program, released, folder):
    """On a locked server, where a name alone is nothing."""
    checkout = new_checkout(folder / "checkout")

    def run(client, line):
        variables, arguments, stdin = Step.parse(line)
        ran = client.run(arguments, checkout, stdin, LATTICE_URL=server.url, **variables)
        if ran.returncode:
            raise Broken(f"`{line}` failed: {ran.stderr}")
        return ran.stdout

    with released.server(folder / "data", LATTICE_JOIN_TOKEN="join") as server:
        run(released, "LATTICE_JOIN_TOKEN=join register Zoë")
        run(released, "LATTICE_JOIN_TOKEN=join " + hook("SessionStart", source="startup"))
        run(released, "create Seen @builder --as Zoë")
        assert "Seen" in run(released, hook("PostToolUse"))
        run(released, "create Task Do --wants-role w --as Zoë")
        run(released, "LATTICE_JOIN_TOKEN=join work --once --role w --then x -- echo Did")
    settings = {"LATTICE_JOIN_TOKEN": "join", "PORT": server.settings["PORT"]}
    with program.server(folder / "data", **settings):
        run(program, "create Fresh @builder --wants-role w --as Zoë")
        shown = run(program, hook("PostToolUse"))
        assert "Fresh" in shown and "Seen" not in shown
        run(program, "work --once --role w -- echo Did")
        run(released, "agents --as Zoë")
        subprocess.run(["git", "clean", "-xfdq"], cwd=checkout, check=True)
        run(program, "rotate-secret --as Zoë")
        assert len(json.loads(run(program, "agents --json --as Zoë"))["agents"]) == 3


def test_saved_credentials_and_hook_sessions_still_serve(released, today, tmp_path):
    check_credentials(today, released, tmp_path)


# The default data folder


def test_default_data_is_shared_with_no_old_server_and_then_outlasts_git_clean(
    released, today, tmp_path
):
    checkout = new_checkout(tmp_path / "checkout")
    old, new = (program.server(checkout, DB_PATH="") for program in (released, today))
    with old:
        ann = old.register("ann")
        old.call("POST /threads", ann, title="Kept", body="")
        old.call("POST /admin/backup", ADMIN_TOKEN)
        for path in ("", "lattice-data/threads.db"):
            assert "already using" in today.run(["serve"], checkout, DB_PATH=path).stderr
    with new:
        path = new.call("GET /health")["db_path"]
        assert "already using" in released.run(["serve"], checkout, DB_PATH=path).stderr
        git(checkout, "clean", "-xfd")
        new.call("POST /threads/1/reply", ann, body="Still here.")
    assert list(Path(path).parent.glob("backups/*.db"))


# A run that a release left half done

PLAN = """\
- [ ] Landed
- [ ] Asked
- [ ] Handed on
- [ ] Killed
- [ ] Not begun
  after: Killed
"""
# Each notes its runs in the folder $1. While $1/stall exists, they leave the plan half done.
BUILDER = """
cat > "$1/briefing-$LATTICE_THREAD"
echo "build $LATTICE_THREAD" >> "$1/runs"
if [ -e "$1/stall" ]; then
  echo begun >> "task-$LATTICE_THREAD"
  [ "$LATTICE_THREAD" = 2 ] && echo "Tabs or spaces?" && echo "VERDICT: ask" && exit
  [ "$LATTICE_THREAD" = 4 ] && touch "$1/building" && exec sleep 120
else
  echo finished >> "task-$LATTICE_THREAD"
fi
echo Built.
"""
REVIEWER = """
cat > /dev/null
[ -e "$1/stall" ] && [ "$LATTICE_THREAD" = 3 ] && touch "$1/reviewing" && exec sleep 120
echo "VERDICT: approve"
"""


def git(folder, *words):
    return subprocess.check_output(["git", *words], cwd=folder, encoding="utf-8")


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["killed", "interrupted"])
def test_a_half_done_run_is_finished(release, released, today, tmp_path, stop):
    if release.format < 2:
        pytest.skip("it had no `run`")
    checkout = new_checkout(tmp_path / "checkout")
    (checkout / "TASKS.md").write_text(PLAN)
    git(checkout, "config", "user.name", "Pat"), git(checkout, "config", "user.email", "p@x.test")
    git(checkout, "add", "."), git(checkout, "commit", "-qm", "Start")
    for name, script in (("builder", BUILDER), ("reviewer", REVIEWER), ("stall", "")):
        (tmp_path / name).write_text(script)
    reviewer = shlex.join(["sh", str(tmp_path / "reviewer"), str(tmp_path)])
    words = ["run", "TASKS.md", "--check", "test -e TASKS.md", "--reviewer", reviewer, "--"]
    words += ["sh", str(tmp_path / "builder"), str(tmp_path)]

    def typed(program, *words):
        ran = program.run(words, checkout)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    def is_half_done():
        if not all((tmp_path / mark).exists() for mark in ("building", "reviewing")):
            return False
        threads = json.loads(typed(released, "list", "--status", "all", "--json"))["threads"]
        return [t["state"] for t in threads[::-1]] == ["done", "asking", "held", "held", "blocked"]

    with released.start(words, checkout) as run:
        try:
            eventually(is_half_done, 60)
            assert "Tabs or spaces?" in typed(today, "get", "2")  # which must leave it undisturbed
        finally:
            run.send_signal(stop)
    landed = git(checkout, "rev-parse", "lattice/tasks").strip()
    assert git(checkout, "for-each-ref", "refs/lattice")
    assert stop == signal.SIGINT or list(checkout.glob(".lattice/worktrees/*/task-4"))
    (tmp_path / "stall").unlink(), (tmp_path / "runs").unlink()

    typed(today, "reply", "2", "Spaces, please.")
    assert "5 of 5 done" in typed(today, *words)
    subjects = git(checkout, "log", "--format=%s", "lattice/tasks").splitlines()
    assert sorted(subjects) == ["Asked", "Handed on", "Killed", "Landed", "Not begun", "Start"]
    git(checkout, "merge-base", "--is-ancestor", landed, "lattice/tasks")
    work = [git(checkout, "show", f"lattice/tasks:task-{n}").split() for n in range(1, 6)]
    both = ["begun", "finished"]
    assert work == [["begun"], both, ["begun"], both, ["finished"]]
    assert sorted((tmp_path / "runs").read_text().splitlines()) == ["build 2", "build 4", "build 5"]
    assert "Spaces, please." in (tmp_path / "briefing-2").read_text()
    assert len(git(checkout, "worktree", "list").splitlines()) == 1
    assert not list(checkout.glob(".lattice/worktrees/*"))
    assert "refs/lattice/" not in git(checkout, "for-each-ref", "--format=%(refname)")
    assert git(checkout, "status", "--porcelain") == ""

    tip = git(checkout, "rev-parse", "lattice/tasks")
    git(checkout, "clean", "-xfd")
    assert "Spaces, please." in typed(today, "get", "2")
    typed(today, "run")
    assert git(checkout, "rev-parse", "lattice/tasks") == tip


# That these checks can fail. One release is enough for that.

first_release = pytest.mark.parametrize("release", RELEASES[:1], indirect=True, ids=["first"])
MAIN_GUARD = '\nif __name__ == "__main__":'
LOSE_ROWS = """
import os, sqlite3
with sqlite3.connect(os.environ["DB_PATH"]) as damaged:
    damaged.execute("DELETE FROM {}")
damaged.close()
"""
NOTHING_IS_SUCCESS = """
def main(real_main=main):
    code = real_main()
    return 0 if code == 4 else code
"""


@pytest.fixture
def mutant(today, tmp_path_factory):
    def make(old, new):
        assert old in today.source, "this mutation no longer applies"
        return Program(tmp_path_factory.mktemp("mutant"), today.source.replace(old, new))

    return make


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("has_more", "has_others", "has_more is gone"),
        ('"not the claimant"', '"not the holder"', "was 'not the claimant'"),
        ('"Done."', '"Finished."', "Done"),
    ],
)
@first_release
def test_a_changed_reply_is_noticed(mutant, recording, tmp_path, old, new, complaint):
    with pytest.raises(Broken, match=complaint):
        check_calls(mutant(old, new), recording, tmp_path)


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        ("subscriptions WHERE thread_id = 7", "body.subscribers was"),
        ("declines", "POST /next body.thread"),
        ("retries", "Idempotency-Key"),
    ],
)
@first_release
def test_rows_lost_in_an_upgrade_are_noticed(mutant, recording, tmp_path, rows, complaint):
    with pytest.raises(Broken, match=complaint):
        check_database(mutant(MAIN_GUARD, LOSE_ROWS.format(rows) + MAIN_GUARD), recording, tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("--once", "--single", "command work --once: gone"),
        ("/ignore-notif/batch", "/acks", "POST /ignore-notif/batch: gone"),
        ("LATTICE_BACKUP_DIR", "LATTICE_BACKUPS", "variable LATTICE_BACKUP_DIR: gone"),
    ],
)
@first_release
def test_a_changed_name_is_noticed(mutant, released_names, tmp_path, old, new, complaint):
    with pytest.raises(Broken, match=complaint):
        check_names(mutant(old, new), released_names, tmp_path)


@first_release
def test_a_changed_exit_code_is_noticed(mutant, today, released_outcomes, tmp_path):
    client = mutant(MAIN_GUARD, NOTHING_IS_SUCCESS + MAIN_GUARD)
    found = list(outcomes(SCRIPT[:5], client, today, tmp_path))
    with pytest.raises(Broken, match="exit_code was 4 and is 0"):
        check_commands(found, released_outcomes)


@first_release
def test_credentials_looked_for_elsewhere_are_noticed(mutant, released, tmp_path):
    with pytest.raises(Broken, match="unauthorized"):
        check_credentials(mutant('".lattice"', '".trellis"'), released, tmp_path)
