"""A release's recorded calls get the same answers today, and its database and backup open whole."""

from __future__ import annotations

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest

from checks.releases.calls import (
    FAR_FUTURE,
    OPENING,
    OUTPUT_MARK,
    Call,
    Recorder,
    bearer,
    connect,
    next_event,
    rpc,
    send,
)
from checks.releases.comparing import (
    OF_ANOTHER_SERVER,
    OF_THE_SAME_DATA,
    Broken,
    differences,
    require,
)
from checks.releases.programs import MAIN_GUARD, first_release
from harness import eventually

SEED = 1
FAILURE = f"The check failed.{OUTPUT_MARK}1 failed, 2 passed"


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


def work_as_a_run(team):
    """Use what came with format 3: steps, rests, a merge, new text, `redo` and `accept`."""
    thread = "POST /threads/{thread_id}"
    tasks = [
        {"key": key, "title": key, "body": OPENING, "wants_role": "runner", "context": [0]}
        for key in ("sent back", "accepted", "parked", "waiting", "reworded", "dropped")
    ]
    plan = {"plan": "r", "contexts": ["Shared."], "managed": True}
    team.call("lead", "POST /roles", role="runner")
    team.register("ray", "runner")
    ids = team.call("lead", "POST /plans", tasks=tasks, **plan)["threads"]
    team.threads += ids.values()

    def take():
        return team.call("ray", "POST /next", plan="r", managed=True, holding=[])["thread"]["id"]

    def call(verb, thread_id, **fields):
        team.call("ray", f"{thread}/{verb}", thread_id=thread_id, **fields)

    def build_and_fail(thread_id):
        files = [{"path": "a.py", "added": 2, "removed": 1}]
        facts = {"agent": "claude", "ms": 5, "tokens": 100, "dollars": 0.25, "files": files}
        call("renew", thread_id, activity="Edit a.py")
        call("steps", thread_id, kind="build", outcome="done", note="Built.", **facts)
        call("steps", thread_id, kind="check", outcome="failed", note=FAILURE)
        call("reply", thread_id, body=FAILURE, failed=True)

    for verb, fields in [
        ("done", {"commit": "d" * 40}),
        ("ask", {"body": f"May this change old tests? {FAILURE}"}),
        ("unclaim", {"body": FAILURE, "park": True, "failed": True}),
        ("unclaim", {"wait_for": ["handed on"], "decline": False}),
    ]:
        thread_id = take()
        build_and_fail(thread_id)
        if verb == "done":
            landing = {"note": fields["commit"], "old_tests": ["test_a.py"]}
            call("steps", thread_id, kind="land", outcome="landed", **landing)
        call(verb, thread_id, managed=True, **fields)
    read_the_run(team)

    tasks[4]["body"] = f"{OPENING} do it otherwise."
    team.call("lead", "POST /plans", tasks=tasks[:-1], **plan)
    merge = {"title": "Merge", "body": OPENING, "wants_role": "runner", "merges": "e" * 40}
    team.threads.append(team.call("lead", "POST /threads", plan="r", **merge)["thread_id"])
    team.call("lead", f"{thread}/redo", thread_id=ids["sent back"], body="Once more.")
    team.call("lead", f"{thread}/accept", thread_id=ids["accepted"])
    rest = {"agent": "claude", "plan": "r"}
    team.call("ray", "POST /rests", why="A usage limit.", until=FAR_FUTURE, **rest)
    read_the_run(team)
    team.call("ray", "POST /rests", **rest)  # A rest is not stored, so none may be left.
    team.register("rogue", "runner")
    team.admin("POST /admin/revoke", agent="rogue")
    del team.agents["rogue"]


def read_the_run(team):
    timeline = team.call(None, "GET /timeline", plan="r", spans=False)
    team.call(None, "GET /board", plan="r")
    for task in timeline["tasks"]:
        team.call(None, "GET /threads/{thread_id}/steps", thread_id=task["id"])


def take_up_the_run(team):
    """Only a managed claim is told that a task was sent back, accepted, or is a merge."""
    for _ in range(4):
        team.call("ray", "POST /next", plan="r", managed=True, another=True)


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
        if release.format >= 3:
            work_as_a_run(team)
        team.admin("POST /admin/backup")
        calls, events = team.take(), events_until_revocation(stream)
        shutil.copytree(server.folder, folder / "data")
        agents = json.loads(json.dumps(team.agents))
        team.read_everything()
        if release.format >= 2:
            read_the_plan(team)
        if release.format >= 3:
            read_the_run(team)
        readings = team.take()
        team.rely_on_memory()
        if release.format >= 3:
            take_up_the_run(team)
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
    assert len(recording.calls) > 2000
    assert len(refusals) > 40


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
        eventually(lambda: server.call("GET /board")["last_backup_at"])  # made as it starts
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


# That these checks can fail

LOSE_ROWS = """
import os, sqlite3
with sqlite3.connect(os.environ["DB_PATH"]) as damaged:
    damaged.execute("DELETE FROM {}")
damaged.close()
"""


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
