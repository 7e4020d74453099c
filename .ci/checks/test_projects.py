"""Real projects, taken to a branch that is green in a fresh clone, by what their authors type.

One is a package from PyPI, installed editable in a venv in its checkout. The other is an npm
workspace. The agent is a script that answers as Claude Code does; nothing else is staged.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager

import pytest

from harness import PROGRAM, clean_environment, eventually

BRANCH = "lattice/tasks"
PACKAGE, VERSION = "itsdangerous", "2.2.0"
TEST_TOOLS = "pytest==9.2.0 freezegun==1.5.5"
PIP = f"{shlex.quote(sys.executable)} -m pip --quiet"

# It runs the script for the title that its briefing names first, with that briefing in $BRIEFING.
AGENT = """
import json, os, pathlib, subprocess, sys

briefing, notes = sys.stdin.read(), pathlib.Path(os.environ["NOTES"])
scripts = json.loads((notes / "scripts.json").read_text())
if "acceptEdits" in sys.argv:
    title = min((title for title in scripts if title in briefing), key=briefing.index)
    with open(notes / "built", "a") as built:
        print(title, file=built)
    script = scripts[title] + "\\necho VERDICT: done"
else:
    script = scripts["REVIEW"]
environment = {**os.environ, "BRIEFING": briefing}
text = subprocess.check_output(["sh", "-ec", script], env=environment, text=True)
usage = {"input_tokens": 900, "output_tokens": 100}
result = {"type": "result", "subtype": "success", "is_error": False, "session_id": "s"}
print(json.dumps({**result, "result": text, "usage": usage, "total_cost_usd": 0.25}))
"""


class Author:
    """A person at a shell in their checkout, with `lattice` and a scripted `claude` at hand."""

    def __init__(self, folder):
        self.checkout, self.notes, programs = folder / "project", folder / "notes", folder / "bin"
        self.notes.mkdir(), programs.mkdir()
        (programs / "lattice").symlink_to(PROGRAM)
        (programs / "claude").write_text(f"#!{sys.executable} -I\n{AGENT}")
        (programs / "claude").chmod(0o755)
        (folder / "gitconfig").write_text("[user]\nname = Pat\nemail = pat@localhost\n")
        self.environment = clean_environment(
            PATH=os.pathsep.join([str(programs), os.environ["PATH"]]),
            NOTES=str(self.notes),
            XDG_CACHE_HOME=str(folder / "cache"),
            GIT_CONFIG_GLOBAL=str(folder / "gitconfig"),
            npm_config_cache=str(folder / "npm"),
        )

    @contextmanager
    def typing(self, command, folder=None):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        shell = ["bash", "-ec", command]
        place = {"cwd": folder or self.checkout, "env": self.environment}
        with subprocess.Popen(shell, stderr=subprocess.STDOUT, **pipes, **place) as process:
            try:
                yield process
            finally:
                process.terminate()

    def types(self, command, folder=None, code=0):
        with self.typing(command, folder) as process:
            said = process.communicate(timeout=600)[0]
        print(f"$ {command}\n{said}")
        assert process.returncode == code, said
        return said

    def write(self, files):
        for name, text in files.items():
            (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
            (self.checkout / name).write_text(text)

    def plans(self, scripts, text=None, **unplanned):
        """Commit a plan, and tell the agent what to do for each title."""
        (self.notes / "scripts.json").write_text(json.dumps({**scripts, **unplanned}))
        self.write({"TASKS.md": text or "".join(f"- [ ] {title}\n" for title in scripts)})
        self.types("git add -A; git commit -qm Plan")

    def landed(self):
        return self.types(f"git log --first-parent --format=%s main..{BRANCH}").splitlines()

    def built(self):
        return (self.notes / "built").read_text().splitlines()

    def passes_in_a_fresh_clone(self, commit, command):
        clone = self.notes / "fresh"
        self.types(f"git clone -q --no-checkout . {clone}")
        self.types(f"git checkout -q {self.types(f'git rev-parse {commit}')}{command}", clone)
        shutil.rmtree(clone)

    def has_a_green_branch(self, command):
        for commit in self.types(f"git rev-list --first-parent main..{BRANCH}").split():
            self.passes_in_a_fresh_clone(commit, command)
        assert self.types("git status --porcelain") == ""


def printed(said, start):
    """The first command of this kind that a person is told to type."""
    found = re.search(rf"`({start}[^`]*)`|({start}.*)", said)
    assert found, said
    return found[1] or found[2]


# ==================================================================================================
# A Python package
# ==================================================================================================

# A new environment, which has only what the clone asks for.
INSTALL_AND_TEST = f"""
{shlex.quote(sys.executable)} -m venv --without-pip .venv
{PIP} --python .venv/bin/python install --no-compile . {TEST_TOOLS}
.venv/bin/pytest -q
"""
ENCODING = f"src/{PACKAGE}/encoding.py"
BREAK_BASE64 = f"""sed -i 's/.rstrip(b"=")/.upper()/' {ENCODING}"""


def add_module(name, imports, expression, expected):
    """A script that adds a function of one value, in a module of its own, with a test."""
    code = f"{imports}\n\n\ndef {name}(value):\n    return {expression}\n"
    test = f"from {PACKAGE}.{name} import {name}\n\n\ndef test():\n    assert {expected}\n"
    files = {f"src/{PACKAGE}/{name}.py": code, f"tests/test_{name}.py": test}
    return "\n".join(f"printf %s {shlex.quote(text)} > {path}" for path, text in files.items())


ADD_HEX = add_module(
    "to_hex",
    "from .encoding import int_to_bytes",
    "int_to_bytes(value).hex()",
    'to_hex(255) == "ff"',
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    download = f"{PIP} download --no-deps --no-binary {PACKAGE} {PACKAGE}=={VERSION}"
    subprocess.run(download, shell=True, cwd=folder, check=True)
    with tarfile.open(folder / f"{PACKAGE}-{VERSION}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder / f"{PACKAGE}-{VERSION}"


@pytest.fixture
def maintainer(source, tmp_path):
    """The package's author, with the venv active."""
    author = Author(tmp_path)
    shutil.copytree(source, author.checkout)
    author.write({".gitignore": ".venv/\n__pycache__/\n"})
    author.types(f"git init -qb main; {shlex.quote(sys.executable)} -m venv .venv")
    author.types(f".venv/bin/pip install --quiet --no-compile --editable . {TEST_TOOLS}")
    venv = author.checkout / ".venv"
    author.environment["VIRTUAL_ENV"] = str(venv)
    author.environment["PATH"] = os.pathsep.join([str(venv / "bin"), author.environment["PATH"]])
    return author


def test_a_python_package_that_is_installed_editable(maintainer):
    needs_base58 = (
        """sed -i '/^requires-python/a dependencies = ["base58==2.1.1"]' pyproject.toml"""
    )
    add_base58 = add_module(
        "short", "import base58", "base58.b58encode(value)", 'short("a") == b"2g"'
    )
    maintainer.plans(
        {
            "Write numbers in hex": f"{ADD_HEX}\npytest -q tests/test_to_hex.py >&2",
            "Speed up base64": BREAK_BASE64,
            "Offer base58": f"grep -q base58 pyproject.toml || {needs_base58}\n{add_base58}",
        }
    )
    environment = "find .venv -type f ! -name '*.pyc' -exec cksum {} + | sort | cksum"
    before = maintainer.types(environment)
    run = 'lattice run TASKS.md --check "pytest -q" --agent claude --rounds 1'
    said = maintainer.types(run, code=6)
    assert maintainer.landed() == ["Write numbers in hex"] and "No module named 'base58'" in said

    maintainer.types(f"{run} {suggested_setup(said)}", code=6)
    assert maintainer.landed() == ["Offer base58", "Write numbers in hex"]
    assert "test_base64" in maintainer.types("lattice show 2")
    assert maintainer.types(environment) == before
    maintainer.has_a_green_branch(INSTALL_AND_TEST)


def suggested_setup(said):
    found = re.search(r"""--setup ("[^"]+"|'.+?'(?=[\s`.,;]|$))""", said)
    assert found, said
    return found[0]


def test_a_week_of_work(maintainer):
    def note_in_changelog(line):
        return f"echo '-   {line}' >> CHANGES.rst"

    # Monday night: one task asks, one hides what it broke, and one leaves a secret at first.
    asks_first = """case $BRIEFING in *"Call it size"*) ;; *)
        echo What shall I call it?; echo VERDICT: ask; exit;; esac"""
    add_size = add_module("size", "import builtins", "builtins.len(value)", 'size("ab") == 2')
    leaks_first = "case $BRIEFING in *.env*) ;; *) echo TOKEN=hunter2 > .env;; esac"
    hides = f"echo 'def test(): pass' > tests/test_speed.py; rm -rf tests/test_{PACKAGE}"
    first_week = {
        "Write numbers in hex": f"{leaks_first}\n{ADD_HEX}",
        "Measure a token": f"{asks_first}\n{add_size}",
        "Speed up base64": f"{BREAK_BASE64}; {hides}",
        "Update the changelog": f"""case $BRIEFING in
            *"Name the function"*) {note_in_changelog("Add to_hex.")};;
            *) {note_in_changelog("Various changes.")};; esac""",
    }
    plan = "# This week\n\n" + "".join(f"- [ ] {title}\n" for title in first_week) + "  For 2.3.\n"
    review = """case $BRIEFING in
        *test_base64*) echo It deletes the tests that it fails.; echo VERDICT: rework;;
        *) echo VERDICT: approve;; esac"""
    rename = "git grep -lw int_to_bytes | xargs sed -i 's/\\bint_to_bytes/pack_int/g'"
    maintainer.plans(first_week, plan, REVIEW=review, Merge=rename)
    phone = maintainer.notes / "phone"
    phone.touch()
    flags = f"--agent claude --rounds 2 --wait --notify '(cat; echo) >> {phone}'"
    with maintainer.typing(f'exec lattice run TASKS.md --check "pytest -q" {flags}') as run:

        def told(words):
            assert run.poll() is None, run.stdout.read()
            return words in phone.read_text()

        eventually(lambda: told("task 2 needs a person") and told("task 3 needs a person"), 300)
        print(phone.read_text())
        assert told("What shall I call it?") and told("It deletes the tests")
        maintainer.types(f"{rename}; git commit -qam 'Rename a function'")
        assert "-def test_base64" in maintainer.types("lattice show 3")
        maintainer.types("lattice close 3 --cancel")
        answer = printed(phone.read_text(), "lattice [^`\n]*reply 2")
        maintainer.types(answer.replace("YOUR ANSWER", "Call it size."), maintainer.notes)
        said = run.communicate(timeout=300)[0]
    print(said)
    assert (run.returncode, "3 of 3 done" in said, "$" in said) == (0, True, True), said
    assert "3 of 3 done" in phone.read_text() and maintainer.built().count("Merge") == 1
    assert "hunter2" not in maintainer.types(f"git log --patch main..{BRANCH}")

    # Tuesday: review, drop the bad task from the plan, send one back, and squash-merge.
    assert "+-   Various changes." in maintainer.types("lattice show 4")
    maintainer.types("sed -i '/Speed up base64/d' TASKS.md; git commit -qam 'Drop a task'")
    maintainer.types("lattice redo 4 'Name the function.'")
    assert "3 of 3 done" in maintainer.types("lattice run")
    maintainer.types(f"git merge --squash {BRANCH}; git commit -qm 'The week'; pytest -q")
    assert "Add to_hex." in (maintainer.checkout / "CHANGES.rst").read_text()

    # Wednesday: take out part of that, and tidy the checkout.
    maintainer.types(
        f"git rm -q src/{PACKAGE}/size.py tests/test_size.py; git commit -qm 'No size'"
    )
    maintainer.types("git clean -xfd --exclude .venv")

    # Next Monday: a new plan, in which one title comes again.
    add_bits = add_module("bits", "import builtins", "builtins.bin(value)", 'bits(2) == "0b10"')
    second_week = {"Write bits": add_bits, "Update the changelog": note_in_changelog("Add bits.")}
    maintainer.plans(second_week, "- [ ] Write bits\n- [ ] Update the changelog\n  For 2.4.\n")
    built = len(maintainer.built())
    said = maintainer.types("lattice run")
    assert "2 of 2 done" in said and sorted(maintainer.built()[built:]) == sorted(second_week)
    assert "Merge main" not in said and "Write numbers in hex" not in said  # last week's
    maintainer.types(printed(said, "git merge"))
    changelog = (maintainer.checkout / "CHANGES.rst").read_text()
    assert changelog.endswith("-   Various changes.\n-   Add to_hex.\n-   Add bits.\n")
    assert "size" not in maintainer.types("git ls-files")
    maintainer.passes_in_a_fresh_clone("main", INSTALL_AND_TEST)


# ==================================================================================================
# An npm workspace
# ==================================================================================================

WORKSPACE = {
    ".gitignore": "node_modules/\n",
    "package.json": json.dumps(
        {"private": True, "workspaces": ["packages/*"], "scripts": {"test": "node --test"}}
    ),
    "packages/waits/package.json": json.dumps(
        {"name": "@shop/waits", "version": "1.0.0", "dependencies": {"ms": "2.1.3"}}
    ),
    "packages/waits/index.js": """const ms = require("ms");
exports.total = (...waits) => waits.reduce((sum, wait) => sum + ms(wait), 0);
""",
    "packages/app/package.json": json.dumps(
        {"name": "@shop/app", "version": "1.0.0", "dependencies": {"@shop/waits": "1.0.0"}}
    ),
    "packages/app/total.test.js": """const { total } = require("@shop/waits");
require("node:assert").equal(total("1s", "1m"), 61000);
""",
}


def test_an_npm_workspace(tmp_path):
    author = Author(tmp_path)
    author.write(WORKSPACE)
    author.types("git init -qb main; npm install; npm test")
    uses_semver = 'require("node:assert").ok(require("semver").gt("1.10.0", "1.9.0"));'
    author.plans(
        {
            "Compare versions": "npm install --workspace packages/app semver@7.7.2 >&2\n"
            f"echo '{uses_semver}' > packages/app/versions.test.js",
            "Drop a dependency": "npm uninstall --workspace packages/waits ms >&2",
            "Tidy the sum": "echo ')' >> packages/waits/index.js",
            "Write a README": "npm test >&2; echo '# Shop' > README.md",
        }
    )
    run = 'lattice run TASKS.md --check "npm test" --agent claude --rounds 1'
    said = author.types(run, code=1)
    setup = suggested_setup(said)
    assert "Cannot find module" in said and shlex.split(setup) == ["--setup", "npm ci"]
    author.types(f"{run} {setup}", code=6)
    assert sorted(author.landed()) == ["Compare versions", "Write a README"]
    assert not (author.checkout / "node_modules/semver").exists()
    author.has_a_green_branch("npm ci; npm test")
