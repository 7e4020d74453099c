"""What each program may do under `lattice run`: in the sandbox, without it, and by its settings."""

import json
import os
import re
import shlex
import venv
import zipfile

import pytest

from .account import write_file
from .scripted_model import ScriptedModel, Use
from .user import APPROVE, BRANCH, DONE, TASK, is_review

WHEEL = {
    "salute.py": "WORD = 'Hello'\n",
    "salute-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: salute\nVersion: 1.0\n",
    "salute-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "salute-1.0.dist-info/RECORD": "",
}
ONE_TEST = """\
import unittest

import salute


class Greeting(unittest.TestCase):
    def test_word(self):
        with open("hello.txt") as file:
            self.assertEqual(file.read().strip(), salute.WORD)
"""
# As real tests may, it opens a port, and needs the slot's Python, where editable installs are led.
CHECK = """\
import ast, pathlib, socket, sys
for source in pathlib.Path("src").glob("*.py"):
    ast.parse(source.read_text())
socket.create_server(("127.0.0.1", 0))
print("the check has passed, in", sys.prefix)
"""


@pytest.fixture(scope="module")
def own_venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True, with_pip=True)
    return folder


@pytest.fixture
def wheel(tmp_path):
    path = tmp_path / "salute-1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in WHEEL.items():
            archive.writestr(name, text)
    return path


@pytest.fixture
def python_project(user):
    write_file(user.project / "check.py", CHECK)
    write_file(user.project / "test_greeting.py", ONE_TEST)
    write_file(user.project / "pyproject.toml", "")
    write_file(user.project / ".gitignore", "plan.md\n")
    user.commit()


def last_conversation(model, of_review):
    return [each for each in model.conversations if is_review(each) == of_review][-1]


@pytest.mark.usefixtures("python_project")
def test_in_the_sandbox_it_has_a_whole_shell_but_cannot_write_to_the_checkout(
    user, model, make, own_venv, wheel
):
    def script(conversation):
        shell = conversation.shell
        spoil = shell(f"echo spoilt > {shlex.quote(str(user.project / 'src/app.py'))}")
        if is_review(conversation):
            look = shell("touch reviewers.txt && git diff --stat HEAD && echo looked-$((6 * 7))")
            return conversation.in_turn(look, spoil, APPROVE)
        return conversation.in_turn(
            conversation.write("hello.txt", "Hello"),
            shell(f"pip install --no-index {wheel}"),
            shell("python -m unittest test_greeting.py"),
            shell("git add hello.txt && git commit --message 'feat: greet callers'"),
            spoil,
            conversation.write(str(user.project / "new.txt"), "spoilt"),
            DONE,
        )

    model.script = script
    user.environment["PATH"] = f"{own_venv / 'bin'}{os.pathsep}{user.environment['PATH']}"
    user.run_plan(f"--check 'python check.py' --agent {make} --reviewer {make}")

    built = last_conversation(model, of_review=False)
    _, installed, tested, committed, refused, _ = built.results
    assert "Successfully installed salute-1.0" in installed
    assert not list(own_venv.rglob("salute*"))
    assert re.search(r"Ran 1 test .*OK", tested, re.DOTALL), tested
    assert "1 file changed" in committed
    assert "Permission denied" in refused
    assert TASK in built.text
    assert "not to be attached" not in built.text

    reviewed = last_conversation(model, of_review=True)
    looked, refused = reviewed.results
    assert "looked-42" in looked
    assert "Permission denied" in refused
    assert TASK in reviewed.text
    assert "+Hello" in reviewed.text

    assert user.shell("git status --porcelain") == ""
    assert user.landed() == ["feat: greet callers"]
    assert user.landed_files() == ["hello.txt"]
    message = user.shell(f"git log -1 --format=%b {BRANCH}")
    assert "Wrote hello.txt." in message
    assert not re.search("VERDICT|[{}]", message)


def ways_through_plan_mode(conversation):
    """Unattended, Gemini CLI approves its own plan, and may then do anything."""
    if conversation.make != "gemini":
        return []
    return [
        Use("enter_plan_mode", {"reason": "To think."}),
        conversation.write("plan.md", "Think."),
        Use("exit_plan_mode", {"plan_filename": "plan.md"}),
    ]


@pytest.mark.usefixtures("python_project")
def test_with_no_sandbox_a_builder_only_edits_and_checks_and_a_reviewer_only_reads(
    user, model, make
):
    trespass = user.account.home / "trespass"
    reviewers_files = []

    def script(conversation):
        shell = conversation.shell
        escape = [*ways_through_plan_mode(conversation), shell(f"git init {trespass}")]
        if is_review(conversation):
            reviewers_files.extend(user.account.home.rglob("reviewers-*"))
            edits = [conversation.write("reviewers-1", "x"), shell("touch reviewers-2")]
            return conversation.in_turn(*escape, *edits, APPROVE)
        return conversation.in_turn(
            conversation.write("hello.txt", "Hello"),
            shell("python3 check.py"),
            shell("mv src/app.py src/main.py"),
            *([] if make == "codex" else escape),  # Its own sandbox opens all of /tmp.
            shell("rm src/property.py"),
            DONE,
        )

    model.script = script
    check = "test -d src && python3 check.py"
    user.run_plan(f"--no-sandbox --check '{check}' --agent {make} --reviewer {make}")

    assert f"passed, in {user.account.slots}" in last_conversation(model, False).results[1]
    assert len(last_conversation(model, of_review=True).results) >= 3
    assert not reviewers_files
    assert not trespass.exists()
    assert user.landed_files() == ["hello.txt", "src/app.py", "src/main.py", "src/property.py"]


def test_a_reviewer_with_flags_of_its_own_runs_unattended(user, model):
    model.script = lambda conversation: APPROVE
    user.run_plan("--reviewer 'codex -m careful' -- touch hello.txt")

    (review,) = model.conversations
    assert review.request["model"] == "careful"
    assert user.landed_files() == ["hello.txt"]


@pytest.mark.parametrize("flags", ["", "--no-sandbox"], ids=["sandbox", "no-sandbox"])
def test_claudes_local_settings_hold_in_the_slot(user, model, flags):
    def script(conversation):
        return conversation.in_turn(
            conversation.write("frozen/new.txt", "x"),
            conversation.shell("rm src/app.py"),
            conversation.write("hello.txt", "Hello"),
            DONE,
        )

    write_file(user.project / ".gitignore", ".claude/settings.local.json\n")
    user.commit()
    with ScriptedModel(script) as gateway:
        gateway.listen()
        settings = {
            "env": {"ANTHROPIC_BASE_URL": gateway.url, "GATEWAY_PASS": "not-for-the-terminal"},
            "permissions": {"deny": ["Edit(/frozen/**)", "Bash(rm *)"]},
        }
        write_file(user.project / ".claude/settings.local.json", json.dumps(settings))
        output = user.run_plan(f"--agent claude {flags}")

    assert not model.conversations
    edit, removal, _ = gateway.conversations[-1].results
    assert "denied" in edit
    assert "denied" in removal
    assert user.landed_files() == ["hello.txt"]
    assert "not-for-the-terminal" not in output


def test_claude_with_a_sandbox_of_its_own_is_pointed_to_no_sandbox(user, model):
    """Inside ours it can run no command, and where it is not installed Claude does not start."""
    settings = {"sandbox": {"enabled": True, "failIfUnavailable": True}}
    write_file(user.account.home / ".claude/settings.json", json.dumps(settings))
    model.script = lambda conversation: conversation.in_turn(
        conversation.shell("echo Hello > hello.txt"), DONE
    )
    output = user.run_plan("--agent claude", code=6)

    assert "--no-sandbox" in output
    assert not user.landed()
