"""The README's commands, typed into a shell as they stand, in a fresh copy of the project.

Here `claude` is the example's stand-in; agents/ runs the real programs.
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
BLOCKS = re.findall(r"(?s)```sh\n(.*?)```", README)
SPANS = re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", README))
STARTS = ("lattice run", "program=", "python3 lattice.py", "L=", "lattice register")
STAND_IN = """#!/bin/sh
case "$*" in *acceptEdits*) exec python3 stand_in.py ;; *) exec python3 stand_in.py review ;; esac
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
    (folder / ".venv/bin/claude").write_text(STAND_IN)
    (folder / ".venv/bin/claude").chmod(0o755)
    return folder


@pytest.fixture
def shell(project, tmp_path):
    def shell(script, folder, **variables):
        path = f"{project}/.venv/bin:{Path(sys.executable).parent}:/usr/bin:/bin"
        nothing_of_the_machine = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "no_proxy": "*"}
        environment = clean_environment(PATH=path, **nothing_of_the_machine, **variables)
        ran = subprocess.run(
            ["bash", "-euc", script],
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    return shell


def test_no_block_is_left_out():
    assert [block(start) for start in STARTS] == BLOCKS


def test_the_files_that_it_points_to_exist():
    links = re.findall(r"\]\((?!https:)([^)#]+)", README)
    paths = [span for span in SPANS if span.startswith(".ci/")]
    assert links and paths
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


def test_a_week_with_a_plan(project, shell, tmp_path):
    def types(command):
        assert command in SPANS
        return shell(command.replace(" ID", " 1"), folder)

    folder = shutil.copytree(project / ".example", tmp_path / "own")
    (folder / "check.py").unlink()
    (folder / "pytest.ini").write_text(
        "[pytest]\naddopts = --doctest-modules --ignore stand_in.py\n"
    )
    (folder / "test_menu.py").write_text("def test(): assert 'Wordkit' in open('MENU.md').read()\n")
    (tmp_path / ".gitconfig").write_text("[user]\nname = Pat\nemail = pat@localhost\n")
    shell("git init -q; git add .; git commit -qm Start", folder)

    assert "4 of 4 done" in shell(block("lattice run"), folder)
    assert "+def count(text):" in types("lattice show ID")
    assert "4 done" in types("lattice board")
    assert "0 created, 0 changed" in types("lattice plan TASKS.md")
    types("git merge lattice/tasks")
    assert "6 passed" in shell("pytest -q", folder)
    assert "HEAD has all that is on lattice/tasks" in types("lattice run")
    types('lattice redo ID "WHY"')
    assert "task 1 [ready]" in types("lattice show ID")


def test_the_walk_through_with_curl(shell, tmp_path):
    with Lattice(tmp_path / "server") as server:
        said = shell(block("L=").replace("http://127.0.0.1:3000", server.url), tmp_path)
        assert '"error"' not in said and '"body":"Shipped."' in said
        assert server.call("GET /threads/1")["thread"]["state"] == "done"


def test_the_walk_through_with_commands(shell, tmp_path):
    with Lattice(tmp_path / "server") as server:
        assert "Built it." in shell(block("lattice register"), tmp_path, LATTICE_URL=server.url)
    entry = json.loads((tmp_path / ".mcp.json").read_text())["mcpServers"]["lattice"]
    assert entry["url"] == f"{server.url}/mcp"
