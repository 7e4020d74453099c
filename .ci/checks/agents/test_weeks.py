"""Three weeks of a real project whose team merges by pull request, from what its author types.

The project is toolz, from PyPI; .ci/run fetches it beforehand, as there is no network here. Claude
Code and `gh` are the real programs. The model is scripted, and the forge is a bare repository with
as much of GitHub's API as it takes to open a pull request.
"""

import json
import os
import re
import shlex
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from .account import write_file
from .scripted_model import Say
from .user import finish

CHECK = "python -m pytest -q toolz"
GOAL = "Add helpers that give the middle item, the penultimate one and the duplicates of a list"
PRD = {
    "project": "toolz",
    "userStories": [
        {"id": "US-001", "title": "The middle item of a list", "passes": True},
        {"id": "US-002", "title": "Both ends of a list", "passes": False},
        {"id": "US-003", "title": "A list without its ends", "passes": False},
    ],
}
# For each function that a task adds: what it returns for `items`, and so for [1, 2, 2, 3, 4].
FUNCTIONS = {
    "middle": ("items[len(items) // 2]", 2),
    "penultimate": ("items[-2]", 3),
    "duplicates": ("{item for item in items if items.count(item) > 1}", {2}),
    "rotated": ("items[1:] + items[:1]", [2, 2, 3, 4, 1]),
    "ends": ("items[0], items[-1]", (1, 4)),
    "inner": ("items[1:-1]", [2, 2, 3]),
}

# ==================================================================================================
# The model
# ==================================================================================================


def files_of(name):
    return [f"toolz/{name}.py", f"toolz/tests/test_{name}.py"]


def task_for(name):
    return f"- [ ] Add {name}\n  paths: {', '.join(files_of(name))}\n  Write `{name}(items)`.\n"


def plan_for(heading, *names):
    tasks = "".join(map(task_for, names))
    return f"---\ncheck: {CHECK}\n---\n# {heading}\n\nEach helper has its own module.\n\n{tasks}"


def writing(path, text):
    return f"printf %s {shlex.quote(text)} > {path}"


def draft(conversation):
    """Read the source and try the check, and then write the plan for what was read."""
    if not conversation.results:
        return conversation.shell(f"cat .lattice-source/* && {CHECK}")
    if GOAL in conversation.results[0]:
        plan = plan_for("Pick items", "middle", "penultimate", "duplicates") + "  Closes #7\n"
    elif "US-003" in conversation.results[0]:
        plan = plan_for("The ends of a list", "ends", "inner")
    else:
        return Say(f"What is this?\n{conversation.results[0]}\n\nVERDICT: ask")
    done = Say("Each helper is a task.\n\nVERDICT: done")
    return conversation.in_turn(None, conversation.shell(writing("TASKS.md", plan)), done)


def build(conversation, name):
    (module, test), (expression, expected) = files_of(name), FUNCTIONS[name]
    assertion = f"assert {name}([1, 2, 2, 3, 4]) == {expected}"
    commands = [
        writing(module, f"def {name}(items):\n    return {expression}\n"),
        writing(test, f"from toolz.{name} import {name}\n\n\ndef test():\n    {assertion}\n"),
    ]
    done = Say(f"Added `{name}`, as @octocat wished.\n\nVERDICT: done")
    return conversation.in_turn(conversation.shell(" && ".join(commands)), done)


def function_asked_for(conversation):
    found = re.search(r"Write `(\w+)\(items\)`", conversation.text)
    return found and found[1]


def script(conversation):
    if "You are writing a plan" in conversation.text:
        return draft(conversation)
    if name := function_asked_for(conversation):
        return build(conversation, name)
    return Say("All that the source asks for is there.\n\nVERDICT: unchanged")


def built(model):
    """The function of each run that a builder began, in alphabetical order."""
    firsts = [conversation for conversation in model.conversations if not conversation.results]
    return sorted(filter(None, map(function_asked_for, firsts)))


# ==================================================================================================
# The forge
# ==================================================================================================


class GitHubsApi(BaseHTTPRequestHandler):
    """Answers the GraphQL of `gh pr create`, which reaches it as its proxy."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        opened = self.server.pull_requests
        if "createPullRequest" in request["query"]:
            opened.append(request["variables"]["input"])
            url = f"http://github.localhost/team/toolz/pull/{len(opened)}"
            data = {"createPullRequest": {"pullRequest": {"id": "pull", "url": url}}}
        elif "pullRequests" in request["query"]:
            data = {"repository": {"pullRequests": {"nodes": []}}}
        else:
            names = {"id": "repository", "name": "toolz", "owner": {"login": "team"}}
            data = {"repository": {**names, "defaultBranchRef": {"name": "main"}}}
        body = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format, *args):
        pass


class Team:
    """An author's checkout, a reviewer's clone, and the forge between them."""

    def __init__(self, user, folder, api):
        self.user, self.pull_requests = user, api.pull_requests
        self.folder, user.project = folder, folder / "toolz"
        tools = Path(os.environ["LATTICE_TOOLS"])
        python = Path(sys.executable).parent
        user.environment.update(
            PATH=f"{python}:{user.environment['PATH']}",
            PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",  # Ours would take seconds of each check.
            GH_CONFIG_DIR=str(folder / "gh"),
            GH_HOST="github.localhost",  # the one host to which it speaks plain HTTP
            GH_REPO="team/toolz",
            GH_TOKEN="made-up",
            GH_TELEMETRY="false",
        )
        real_gh = shlex.quote(str(tools / "programs/bin/gh"))
        self.functions = f"""
            lattice() {{ {user.lattice} "$@"; }}
            gh() {{ HTTP_PROXY=http://127.0.0.1:{api.server_port} {real_gh} "$@"; }}
        """
        write_file(user.project / ".gitignore", "__pycache__/\n")
        archive = shlex.quote(str(tools / "sources/toolz-1.0.0.tar.gz"))
        self.types(f"tar --extract --no-same-owner --strip-components=1 --file {archive}")
        self.types("git init -q -b main && git add . && git commit -qm Start")
        self.types("git clone -q --bare . ../forge.git && git clone -q ../forge.git ../reviewer")
        self.types("git remote add origin ../forge.git && git push -q -u origin main")

    def types(self, command, code=0):
        """What a command line prints in the author's checkout."""
        shell = ["bash", "-e", "-o", "pipefail", "-c", self.functions + command]
        with self.user.start(shlex.join(shell)) as process:
            said = finish(process, code)
        print(f"$ {command}\n{said}")
        return said

    def follows(self, said, words):
        """Type the command that comes after these words, just as it is printed."""
        found = re.search(rf"{re.escape(words)}: (?:`([^`]*)`|(.*))", said)
        assert found, said
        return self.types(found[1] or found[2])

    def opens_the_pull_request(self, said):
        count = len(self.pull_requests)
        assert f"/pull/{count + 1}" in self.follows(said, "To open a pull request")
        return self.pull_requests[count]

    def commits_in(self, pull):
        commits = f"{pull['baseRefName']}..{pull['headRefName']}"
        return sorted(self.types(f"git -C ../forge.git log --format=%s {commits}").splitlines())

    def reviewer_pushes(self, pull, edit):
        branch = pull["headRefName"]
        self.types(f"""cd ../reviewer; git fetch -q; git checkout -qB {branch} origin/{branch}
            {edit}; git commit -qam Review; git push -q""")

    def reviewer_squashes(self, pull):
        """As a forge's button does it: under the request's own title, and the branch then goes."""
        branch, title = pull["headRefName"], shlex.quote(pull["title"])
        self.types(f"""cd ../reviewer; git fetch -q; git checkout -qB main origin/main
            git merge -q --squash origin/{branch}; git commit -qm {title}
            git push -q origin main :{branch}""")


@pytest.fixture
def team(user, model, tmp_path):
    model.script = script
    with HTTPServer(("127.0.0.1", 0), GitHubsApi) as api:
        api.pull_requests = []
        threading.Thread(target=api.serve_forever, daemon=True).start()
        yield Team(user, tmp_path, api)
        api.shutdown()


# ==================================================================================================
# The weeks
# ==================================================================================================


def a_goal_is_drafted_and_the_review_changes_it(team):
    said = team.types(f"lattice draft {shlex.quote(GOAL)}")
    said = team.follows(said, "Read TASKS.md, and then")
    assert "4 of 4 done" in said
    pull = team.opens_the_pull_request(said)
    assert pull["title"] == "Pick items"
    assert pull["headRefName"] == "lattice/pick-items"
    assert "passed cold" in pull["body"]
    assert "\nCloses #7" in pull["body"]
    assert "@octocat" not in pull["body"]
    assert team.commits_in(pull) == ["Add duplicates", "Add middle", "Add penultimate"]

    team.reviewer_pushes(pull, "echo '# Of two, the later.' >> toolz/middle.py")
    team.reviewer_pushes(pull, f"git rm -q {shlex.join(files_of('penultimate'))}")
    team.reviewer_squashes(pull)


def the_same_plan_gains_a_task(team):
    team.types("git pull -q")
    team.types(f"printf %s {shlex.quote(task_for('rotated'))} >> TASKS.md")
    said = team.types("lattice run", code=1)
    assert '"Add penultimate"' in said
    pull = team.opens_the_pull_request(team.follows(said, "To drop them"))
    assert team.commits_in(pull) == ["Add rotated"]
    assert "Closes #7" not in pull["body"]
    team.reviewer_squashes(pull)


def the_next_plan_comes_from_another_tool(team):
    team.types("git pull -q")
    write_file(team.user.project / "prd.json", json.dumps(PRD, indent=2))
    said = team.types("lattice run prd.json", code=2)
    said = team.follows(said, "To have an agent make a plan of it")
    pull = team.opens_the_pull_request(team.follows(said, ".md, and then"))
    assert pull["headRefName"] == "lattice/the-ends-of-a-list"
    assert team.commits_in(pull) == ["Add ends", "Add inner"]
    team.reviewer_squashes(pull)


def test_three_weeks_end_in_a_green_main_with_nothing_built_twice_or_come_back(team, model):
    a_goal_is_drafted_and_the_review_changes_it(team)
    the_same_plan_gains_a_task(team)
    the_next_plan_comes_from_another_tool(team)

    team.types("git clone -q ../forge.git ../fresh")
    team.types(f"cd ../fresh; {CHECK}")
    kept = [path for name in FUNCTIONS if name != "penultimate" for path in files_of(name)]
    assert team.types("git -C ../fresh diff --name-only main~3 main").split() == sorted(kept)
    assert "Of two, the later." in (team.folder / "fresh/toolz/middle.py").read_text()
    assert built(model) == sorted(FUNCTIONS)
