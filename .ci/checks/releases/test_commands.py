"""A release's names and command lines mean the same today, and what its commands saved serves."""

from __future__ import annotations

import json
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from checks.releases.calls import (
    ADMIN_TOKEN,
    OPENING,
    rpc,
)
from checks.releases.comparing import (
    OF_ANOTHER_SERVER,
    Broken,
    differences,
    require,
)
from checks.releases.programs import MAIN_GUARD, first_release, git, new_checkout
from harness import clean_environment
from releases import RELEASES

# Names

# Today's --help leaves these out, so a line of the script below shows that each is still taken.
UNLISTED = {"command run --lease-seconds"}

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
    require(f"{name}: gone" for name in sorted(old_names - names - UNLISTED))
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
    f"create Talk {OPENING} --expires-at 2100-01-01T00:00:00Z --as lead --json",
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
    "run - --dry-run --lease-seconds 900 <<< '- [ ] Parse'",
]
SCRIPT_SINCE_FORMAT_3 = [
    "claim 4 --as ada",
    "ask 4 'May it land?' --as ada",
    "accept 4 --as lead --json",
    "redo 4 'Not yet.' --as lead",
    "claim 4 --as ada",
    "done 4 Parsed. --as ada",
    "redo 4 'Once more.' --as lead --json",
    "-C . show 4",
    "show 4 --json",
    f"ADMIN_TOKEN={ADMIN_TOKEN} revoke rev",
]
SCRIPTS = [SCRIPT, SCRIPT_SINCE_FORMAT_2, SCRIPT_SINCE_FORMAT_3]


def script_of(release):
    return [line for script in SCRIPTS[: release.format] for line in script]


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
    assert len(listed) > 20
    assert set(listed) <= COMMANDS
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
        git(checkout, "clean", "-xfd")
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
        for path in ("", old.call("GET /health")["db_path"]):
            assert "already using" in today.run(["serve"], checkout, DB_PATH=path).stderr
    with new:
        path = new.call("GET /health")["db_path"]
        assert "already using" in released.run(["serve"], checkout, DB_PATH=path).stderr
        git(checkout, "clean", "-xfd")
        new.call("POST /threads/1/reply", ann, body="Still here.")
    assert list(Path(path).parent.glob("backups/*.db"))


# That these checks can fail

NOTHING_IS_SUCCESS = """
def main(real_main=main):
    code = real_main()
    return 0 if code == 4 else code
"""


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
