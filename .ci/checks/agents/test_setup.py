"""Each program after `lattice setup`, or with the plugin: its MCP tools, hooks and settings."""

import json
import re

import pytest
import tomllib

from harness import Lattice

from .account import KEYS, write_file
from .scripted_model import Say, Use, patch


def take_and_finish(conversation, **identity):
    found = re.search(r"thread (\d+) \[held", "\n".join(conversation.results))
    if not found:
        return conversation.use_lattice("next", **identity)
    return conversation.use_lattice("done", thread_id=int(found[1]), body="Shipped.", **identity)


def post_work(server):
    lead = server.register("lead")
    server.call("POST /threads", lead, title="Export", body="As CSV.", wants_role="builder")
    return lead


def test_takes_and_finishes_a_thread_over_mcp(user, model, server, make):
    def script(conversation):
        register = conversation.use_lattice("register", name="ada", role="builder")
        work = take_and_finish(conversation, name="ada")
        return conversation.in_turn(register, work, work, Say("Finished."))

    model.script = script
    post_work(server)
    user.set_up(make, server)
    user.prompt(make)

    results = model.conversations[-1].results
    thread = server.call("GET /threads/1")
    assert thread["thread"]["state"] == "done", results
    assert thread["messages"][-1]["body"] == "Shipped."
    assert "As CSV." in results[1]


def test_works_over_mcp_in_locked_mode(user, model, tmp_path, make):
    def script(conversation):
        work = take_and_finish(conversation)
        return conversation.in_turn(work, work, Say("Finished."))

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
        return conversation.in_turn(theirs, free, Say("Finished."))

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
    model.script = lambda conversation: conversation.in_turn(*moves, Say("Finished."))
    user.set_up("codex", server)
    user.commit()
    user.prompt("codex")

    results = model.conversations[-1].results
    assert ["reserved by lead" in result for result in results] == [True] * len(moves), results
    assert user.shell("git status --porcelain") == ""


def test_works_on_while_the_server_is_down(user, model, server, make):
    model.script = lambda conversation: conversation.in_turn(
        conversation.write("hello.txt", "Hello"), Say("Finished.")
    )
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
