"""The README's commands, typed into a shell as they stand, in a fresh copy of the project.

So are the server's, from .deploy/README.md. Here `claude` is the example's stand-in; agents/
runs the real programs.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, Lattice, clean_environment

README = (ROOT / "README.md").read_text("utf-8")
SERVER_README = (ROOT / ".deploy/README.md").read_text("utf-8")
BLOCKS = re.findall(r"(?s)```sh\n(.*?)```", README + SERVER_README)
SPANS = re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", README))
STARTS = ("lattice draft", "program=", "python3 lattice.py", "L=", "lattice register")

# It drafts the example's plan, whatever the goal, and finds nothing to do in the last task.
STAND_IN = """#!/bin/sh
briefing=$(cat)
case $briefing in
  "You are writing a plan"*)
    printf -- '---\\ncheck: python3 check.py\\n---\\n' | cat - {example}/TASKS.md > TASKS.md
    echo 'VERDICT: done' ;;
  *'Add `'*) printf %s "$briefing" | python3 stand_in.py ;;
  *) echo 'Nothing is missing.'; echo 'VERDICT: unchanged' ;;
esac
"""


def block(start):
    (found,) = [text for text in BLOCKS if text.startswith(start)]
    return found


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of the project, installed as the README says, with `claude` beside `lattice`."""
    folder = tmp_path_factory.mktemp("readme") / "lattice"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".git", ".*_cache", ".lattice"))
    subprocess.run([sys.executable, "-m", "venv", folder / ".venv"], check=True)
    assert "`pip install .`" in README
    subprocess.run([folder / ".venv/bin/pip", "install", "--quiet", "."], cwd=folder, check=True)
    (folder / ".venv/bin/claude").write_text(STAND_IN.format(example=folder / ".example"))
    (folder / ".venv/bin/claude").chmod(0o755)
    return folder


@pytest.fixture
def shell(project, tmp_path):
    own_folders = {}
    for name in ("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_STATE_HOME"):
        own_folders[name] = str(tmp_path / name)
        (tmp_path / name).mkdir()

    def shell(script, folder, **variables):
        path = f"{project}/.venv/bin:{Path(sys.executable).parent}:/usr/bin:/bin"
        environment = clean_environment(PATH=path, no_proxy="*", **own_folders, **variables)
        ran = subprocess.run(
            ["bash", "-euc", script],
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    return shell


def test_no_block_is_left_out():
    assert [block(start) for start in STARTS] == BLOCKS


def test_the_files_that_it_points_to_exist():
    links = re.findall(r"\]\((?!https:)([^)#]+)", README)
    paths = [span for span in SPANS if span.startswith(".ci/")]
    assert links
    assert paths
    assert [path for path in links + paths if not (ROOT / path).exists()] == []


def test_the_program_alone_serves(project, tmp_path):
    serve = shlex.split(block("python3 lattice.py"), comments=True)
    shutil.copy(project / "lattice.py", tmp_path)
    with Lattice(tmp_path, serve, DB_PATH="") as server:
        assert server.call("GET /health")["db_path"] == str(tmp_path / "lattice-data/threads.db")


def test_a_newcomer_watches_a_whole_run(project, shell):
    said = shell(block("program="), project)
    for sight in ("The check `python3 check.py` exited with 1", "asks for rework", "conflict"):
        assert sight in said
    assert "4 of 4 done" in said
    assert len(re.findall(r"(?m)^[0-9a-f]{7,} ", said)) == 5  # the log: a start, and four tasks


def test_run_takes_every_flag_of_the_table(project, shell):
    rows = re.findall(r"(?m)^\| `(--.*?)` \|", README)
    assert len(rows) > 5
    for flags in rows:
        said = shell(f"lattice run .example/TASKS.md --dry-run {flags}", project)
        assert "3 can start at once" in said


def test_a_week(project, shell, tmp_path):
    def types(command, *more):
        assert command in SPANS
        return shell(shlex.join([*shlex.split(command.replace(" ID", " 1")), *more]), folder)

    folder = shutil.copytree(project / ".example", tmp_path / "own")
    (folder / "TASKS.md").unlink()
    (tmp_path / "HOME/.gitconfig").write_text("[user]\nname = Pat\nemail = pat@localhost\n")
    shell("git init -q; git add .; git commit -qm Start", folder)

    assert "5 of 5 done" in shell(block("lattice draft"), folder)
    assert "+def count(text):" in types("lattice show ID")
    assert "Count the words of a text" in types("lattice report")
    assert "5 of 5 done" in types("lattice run")
    shell("git merge lattice/wordkit", folder)
    assert shell("python3 check.py; python3 -c 'import minutes'", folder) == "0 examples failed\n"

    types('lattice redo ID "WHY"')
    assert "task 1 [ready]" in types("lattice show ID")

    types("lattice draft --replace", "Offer more")
    assert "name: wordkit-2" in (folder / "TASKS.md").read_text()


def test_the_help_that_it_points_to_shows_how_to_write_a_plan(shell, tmp_path):
    assert "lattice plan --help" in SPANS
    assert "- [ ]" in shell("lattice plan --help", tmp_path)


def test_the_walk_through_with_curl(shell, tmp_path):
    with Lattice(tmp_path / "server") as server:
        said = shell(block("L=").replace("http://127.0.0.1:3000", server.url), tmp_path)
        assert '"error"' not in said
        assert '"body":"Shipped."' in said
        assert server.call("GET /threads/1")["thread"]["state"] == "done"


def test_the_walk_through_with_commands(shell, tmp_path):
    with Lattice(tmp_path / "server") as server:
        assert "Built it." in shell(block("lattice register"), tmp_path, LATTICE_URL=server.url)
    entry = json.loads((tmp_path / ".mcp.json").read_text())["mcpServers"]["lattice"]
    assert entry["url"] == f"{server.url}/mcp"
