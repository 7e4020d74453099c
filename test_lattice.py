"""Lattice's tests: a real server, over real sockets, on a real database file.

The sections follow those of lattice.py. Time is injected, so no test sleeps through a lease or a
deadline. Every in-process server ends its test with a check of the invariants, and of its error
log. A test that reproduces a public report against another tool names that report.

A new route needs only a test of its own: those of access, bad input, a failing disk and OpenAPI
find it by themselves. `ann`, `bob` and `cat` are agents on the server `site`:

    def test_thanking(cli, ann, bob):
        task = ann.task()
        bob.next()
        assert ann(f"POST /threads/{task}/thank")["thanked"] == "bob"  # any status but 200 fails
        assert ann.ask("POST /threads/9/thank").refusal[0] == 404
        assert cli(f"thank {task} --as ann") == (0, "thanked bob")  # the exit code and output
        assert tool_text(ann, "thank", thread_id=task) == "thanked bob"  # over MCP
"""

import ast
import base64
import graphlib
import hashlib
import http.client
import io
import itertools
import json
import logging
import os
import queue
import random
import re
import shlex
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import tracemalloc
from collections import Counter, namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cache, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest

import lattice

ROOT = Path(__file__).parent
NOON = 1_900_065_600_000  # 2030-03-18T12:00:00Z
DAY = 86_400
PATIENCE = 30  # seconds before a test gives up on something that should take milliseconds
each = pytest.mark.parametrize

# ==================================================================================================
# Harness
# ==================================================================================================


class StillClock(lattice.Clock):
    """Time that moves only when a test moves it."""

    def __init__(self):
        self.wall, self.elapsed, self.sleepers = NOON, 0.0, {}

    def now(self):
        return self.wall

    def steady(self):
        return self.elapsed

    def tick(self):
        pass

    def wait(self, bell, until):
        self.sleepers[bell] = until
        try:
            while self.elapsed < until and not bell.wait(0.005):
                pass
        finally:
            del self.sleepers[bell]

    def asleep(self):
        sleepers = self.sleepers.copy().items()
        return sum(self.elapsed < until and not bell.is_set() for bell, until in sleepers)


def eventually(probe):
    """Wait for another thread or process to make `probe` true."""
    deadline = time.monotonic() + PATIENCE
    while not (result := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)
    return result


def at_once(function, items):
    items = list(items)
    barrier = threading.Barrier(len(items))

    def run(item):
        barrier.wait()
        return function(item)

    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(run, items))


def in_background(function, *args, **kwargs):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args, **kwargs)
    pool.shutdown(wait=False)
    return lambda: future.result(PATIENCE)


class Reply(dict):
    """A JSON reply, with its status and headers."""

    @property
    def refusal(self):
        assert self["hint"]
        return self.status, self["error"]


class Caller:
    """Someone who makes requests: a stranger or, with a token, an agent or the admin."""

    def __init__(self, site, token=None, **identity):
        self.site, self.token = site, token
        self.__dict__.update(identity)

    def ask(self, route, /, raw=None, headers=(), **fields):
        method, path = route.split()
        headers = dict(headers) | ({"Authorization": f"Bearer {self.token}"} if self.token else {})
        if fields and method == "GET":
            path += "?" + urlencode(fields, doseq=True)
        elif fields:
            raw = json.dumps(fields)
        with closing(self.site.connect()) as connection:
            connection.request(method, path, raw, headers)
            return read_reply(connection.getresponse())

    def __call__(self, route, /, **fields):
        reply = self.ask(route, **fields)
        assert reply.status == 200, reply
        return reply

    def create(self, title="a title", body="a body", **fields):
        return self("POST /threads", title=title, body=body, **fields)["thread_id"]

    def task(self, title="a task", **fields):
        return self.create(title, **{"wants_role": "any", **fields})

    def do(self, verb, thread_id, /, **fields):
        return self(f"POST /threads/{thread_id}/{verb}", **fields)

    def refused(self, verb, thread_id, /, **fields):
        return self.ask(f"POST /threads/{thread_id}/{verb}", **fields).refusal

    def thread(self, thread_id):
        return self(f"GET /threads/{thread_id}")["thread"]

    def listed(self, **filters):
        return [thread["id"] for thread in self("GET /threads", **filters)["threads"]]

    def next(self, **fields):
        return (self("POST /next", **fields)["thread"] or {}).get("id")

    def state(self, thread_id):
        return self.thread(thread_id)["state"]

    def why(self, thread_id):
        return self.thread(thread_id).get("why")

    def bodies(self, thread_id):
        return [message["body"] for message in self(f"GET /threads/{thread_id}")["messages"]]

    def outlook(self, **fields):
        """How much work is open, and how much of that is stuck."""
        reply = self("POST /next", role="idle", another=True, **fields)
        return reply["open"], reply["stuck"]

    def heard(self, key="kind"):
        return [item[key] for item in self("POST /inbox", limit=200)["items"]]

    def reserved(self):
        return [(held["path"], held["agent"]) for held in self("GET /reservations")["reservations"]]

    def stream(self, path, **headers):
        return Stream(self.site, path, {"Authorization": f"Bearer {self.token or ''}", **headers})


def read_reply(response):
    is_stream = response.headers["Content-Type"] == "text/event-stream"
    raw = b"" if is_stream else response.read()
    is_json = raw[:1] == b"{" and response.headers["Content-Type"] == "application/json"
    reply = Reply(json.loads(raw) if is_json else {})
    reply.status = response.status
    reply.headers = response.headers
    reply.text = raw.decode()
    response.close()
    return reply


class Stream:
    def __init__(self, site, path, headers):
        connection = site.connect()
        connection.request("GET", path, headers=headers)
        self.response = connection.getresponse()
        site.sockets.append(self.response)
        assert self.response.headers["Content-Type"] == "text/event-stream"
        assert self.response.chunked
        comment, id_line = self.frame()
        assert comment == ": connected"
        self.last_id = int(id_line.removeprefix("id: "))

    def frame(self):
        lines = iter(lambda: self.response.readline().decode().removesuffix("\n"), "")
        return list(lines)

    def event(self):
        id_line, data_line = self.frame()
        self.last_id = int(id_line.removeprefix("id: "))
        return json.loads(data_line.removeprefix("data: "))

    def types(self, count):
        return [self.event()["type"] for _ in range(count)]


class Site:
    """What a test does with any server, in this process or another."""

    def __init__(self, folder):
        self.folder = folder
        self.db_path = folder / "threads.db"
        self.sockets = []
        self.port = 0
        self.anyone = Caller(self)
        self.join_token = None
        self.reader = None
        folder.mkdir(exist_ok=True)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, PATIENCE)

    def socket(self, data=b""):
        self.sockets.append(socket.create_connection(("127.0.0.1", self.port), PATIENCE))
        self.sockets[-1].sendall(data)
        return self.sockets[-1]

    def raw(self, data):
        with self.socket(data) as sock:
            return reply_on(sock)

    def agent(self, name, role=None):
        joined = Caller(self, self.join_token)("POST /register", name=name, role=role)
        return Caller(self, name=name, **joined)

    def agents(self, names, role=None):
        return [self.agent(name, role) for name in names.split()]

    def sql(self, query, *values):
        self.reader = self.reader or sqlite3.connect(f"{self.db_path.as_uri()}?mode=ro", uri=True)
        return self.reader.execute(query, values).fetchall()

    def close_reader(self):
        self.reader = self.reader and self.reader.close()

    def dump(self):
        """All that is stored, but for when agents were last seen."""
        tables = self.sql("SELECT name FROM sqlite_master WHERE type = 'table'")
        rows = {name: self.sql(f"SELECT * FROM {name}") for (name,) in tables}
        at = [name for (name,) in self.sql("SELECT name FROM pragma_table_info('agents')")].index(
            "last_seen"
        )
        return {**rows, "agents": [row[:at] + row[at + 1 :] for row in rows["agents"]]}


def reply_on(sock):
    response = http.client.HTTPResponse(sock)
    response.begin()
    return read_reply(response)


described_responses = cache(lattice.describe_responses)
described_shape = cache(lattice.shape_schema)
JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def misfits(value, schema, name="the reply"):
    """The fields of a reply that are missing from its schema, or of another type."""
    if "$ref" in schema:
        schema = described_shape(schema["$ref"].rpartition("/")[2])
    if "anyOf" in schema:
        return min((misfits(value, option, name) for option in schema["anyOf"]), key=len)
    kind = JSON_TYPES.get(dict if isinstance(value, dict) else type(value), "string")
    if kind != schema.get("type"):
        return [name]
    if kind == "array":
        return [fault for item in value[:5] for fault in misfits(item, schema["items"], name)]
    if "properties" not in schema:
        return []
    faults = [key for key in schema["required"] if key not in value]
    for key, field in value.items():
        faults += misfits(field, schema["properties"].get(key, {}), key)
    return faults


class Running(Site):
    """A server in this process, on a clock that the test moves."""

    def __init__(self, folder, clock=None, collector=None, **settings):
        super().__init__(folder)
        self.settings = {"register_limit": 0, "db_path": self.db_path, **settings}
        self.clock = clock or StillClock()
        self.collector = collector
        self.server = None
        self.join_token = settings.get("join_token")
        self.expects_bugs = False
        self.undescribed = set()
        self.admin = Caller(self, settings.get("admin_token"))

    def start(self):
        self.files = [open(self.folder / name, "ab") for name in ("out", "err")]  # noqa: SIM115
        self.logs = lattice.Logs(self.folder / "audit.jsonl", *self.files, self.collector)
        config = lattice.Config(port=self.port, **self.settings)
        try:
            self.server = lattice.Server(config, self.clock, self.logs)
        except BaseException:
            self.stop()
            raise
        self.store = self.server.store
        self.port = self.server.server_address[1]
        self.server.gate.answer = partial(self.answer_as_described, self.server.gate.answer)
        self.server.start(tend_every=0.01)
        return self

    def answer_as_described(self, answer, call):
        """Each reply that a test draws from an operation must be what /openapi.json says of it."""
        responses = described_responses(call.op)
        result = answer(call)
        schema = responses["200"]["content"].get("application/json", {}).get("schema")
        if schema and isinstance(result, (dict, bytes)):
            reply = json.loads(result) if isinstance(result, bytes) else result
            self.undescribed.update((call.op.path, fault) for fault in misfits(reply, schema))
        return result

    def stop(self):
        self.close_reader()
        if self.server:
            self.server.stop()
        self.server = None
        self.logs.close()
        for file in self.files:
            file.close()

    def restart(self):
        self.stop()
        self.start()

    def advance(self, seconds):
        self.clock.elapsed += seconds
        self.clock.wall += round(seconds * 1000)
        self.server.upkeep.sweep()

    def snapshot(self):
        """All that a request could change: what is stored, and which events were announced."""
        return self.dump(), self.store.events.last_id

    def until_asleep(self, count):
        eventually(lambda: self.clock.asleep() == count)

    def waiter(self, caller, route, **fields):
        """Start a request that waits; returns a function that gives its reply."""
        count = self.clock.asleep()
        reply = in_background(caller.ask, route, **{"wait": 300, **fields})
        self.until_asleep(count + 1)
        return reply

    def logged(self, name):
        return (self.folder / name).read_text("utf-8") if (self.folder / name).exists() else ""

    def audited(self):
        return [json.loads(line) for line in self.logged("audit.jsonl").split("\n")[:-1]]

    @contextmanager
    def writer_paused(self):
        """Keep the writer busy, so that the requests made meanwhile share one commit."""
        paused, resume = threading.Event(), threading.Event()
        job = in_background(self.store.write, lambda tx: paused.set() or resume.wait(PATIENCE))
        paused.wait(PATIENCE)
        try:
            yield
        finally:
            resume.set()
            job()

    def in_one_commit(self, *requests):
        with self.writer_paused():
            replies = []
            for request in requests:
                replies.append(in_background(request))
                eventually(lambda: self.store.jobs.qsize() >= len(replies))
        return [reply() for reply in replies]


AGENT_PROGRAMS = ("claude", "codex", "gemini")
HOME_FOLDERS = {
    "HOME": "",
    "USERPROFILE": "",
    "LOCALAPPDATA": ".cache",
    "XDG_CACHE_HOME": ".cache",
    "XDG_CONFIG_HOME": ".config",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
}


def clean_environment(**more):
    """The environment without Lattice's settings. In a test, its home is the test's own."""
    ours = r"(LATTICE|OTEL|CLAUDE|CODEX|GEMINI|GIT)_.*|HOST|PORT|DB_PATH|ADMIN_TOKEN|TRUST_PROXY"
    return {**{k: v for k, v in os.environ.items() if not re.fullmatch(ours, k)}, **more}


def imported(setup=""):
    """A command that runs lattice from its cached bytecode, which starts far sooner."""
    lines = [f"import sys; sys.path.insert(0, {str(ROOT)!r}); sys.dont_write_bytecode = False"]
    lines += [setup, "import lattice"]
    return [sys.executable, "-Sc", "\n".join([*lines, "sys.exit(lattice.main())"])]


class Process(Site):
    """A server in a process of its own."""

    def start(self, command=None, stdout=subprocess.DEVNULL, **settings):
        usual = {"PORT": str(self.port), "DB_PATH": str(self.db_path)}
        self.process = subprocess.Popen(
            command or imported(),
            cwd=self.folder,
            env=clean_environment(**{**usual, **settings}),
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.said = ""
        while "listening on" not in self.said:
            line = self.process.stderr.readline()
            assert line, self.said
            self.said += line
        self.port = int(re.search(r"listening on http://\S+:(\d+)", self.said)[1])
        return self

    def stop(self, how=signal.SIGTERM):
        self.close_reader()
        if not self.process.stderr.closed:
            self.process.send_signal(how)
            self.process.wait(PATIENCE)
            self.said += self.process.communicate()[1]
        return self.process.returncode


BROKEN_INVARIANTS = {
    "overlapping paths": """SELECT * FROM reservations a JOIN reservations b
        ON a.agent_id != b.agent_id AND substr(b.key, 1, length(a.key)) = a.key""",
    "paths that outlive a claim": """SELECT * FROM reservations JOIN threads t ON t.id = thread_id
        WHERE ifnull(claimed_by, 0) != agent_id OR status = 'closed'""",
    "paths of nobody's that are not kept for ready work": """SELECT * FROM reservations
        LEFT JOIN threads t ON t.id = thread_id
        WHERE agent_id = 0 AND (kept_by IS NULL OR ifnull(state, '') NOT IN ('ready', 'open'))""",
    "paths kept for two threads": """SELECT * FROM reservations a JOIN reservations b
        ON a.kept_by AND b.kept_by AND a.thread_id != b.thread_id
        AND substr(b.key, 1, length(a.key)) = a.key""",
    "a span that never ended": """SELECT * FROM spans s WHERE until IS NULL
        AND id != (SELECT max(id) FROM spans WHERE thread_id = s.thread_id)""",
    "a history that ends in another state": """SELECT id FROM threads t WHERE status = 'open'
        AND NOT EXISTS (SELECT 1 FROM spans s WHERE thread_id = t.id AND until IS NULL
                        AND s.state = t.state AND agent IS claimed_by_name)""",
    "a wrong count of finished work": """SELECT total(finished) FROM activity EXCEPT
        SELECT total(resolution = 'done' AND role_key NOT NULL AND closed_at NOT NULL)
        FROM threads""",
    "a wrong message count": """SELECT id FROM threads t
        WHERE message_count != (SELECT count(*) FROM messages WHERE thread_id = t.id)
        OR message_count = 0 AND created_at IS NOT NULL""",
    "a notification of nothing": """SELECT * FROM notifications n WHERE NOT EXISTS (
        SELECT 1 FROM messages m WHERE m.id = message_id AND m.thread_id = n.thread_id)""",
    "a wrong unread count": """SELECT id FROM agents a
        WHERE unread != (SELECT count(*) FROM notifications WHERE agent_id = a.id)""",
    "a wrong blocked flag": """SELECT id FROM threads t WHERE blocked != (status = 'open' AND EXISTS
        (SELECT 1 FROM dependencies JOIN threads b ON b.id = blocker_id
         WHERE thread_id = t.id AND b.resolution IS NOT 'done'))""",
    "wrong totals": """SELECT * FROM totals EXCEPT SELECT count(*), (SELECT count(*) FROM messages),
        total(role_key NOT NULL AND status = 'open'), total(role_key NOT NULL AND stuck)
        FROM threads""",
    "a revoked holder": """SELECT t.id FROM threads t JOIN agents a ON a.id = claimed_by
        WHERE revoked AND t.status = 'open'""",
}


@contextmanager
def counting_steps(site):
    """Cost in SQLite's own steps, which no other load on the machine can change."""
    steps = itertools.count()
    cost = SimpleNamespace()
    connections = (site.store.db, *site.store.readers)
    for db in connections:
        db.set_progress_handler(lambda: next(steps) < 0, 1)
    yield cost
    cost.steps = next(steps)
    for db in connections:
        db.set_progress_handler(None, 0)


def planned(key, **fields):
    return {"key": key, "title": key, **fields}


def post_plan(caller, *tasks, plan="p"):
    return caller("POST /plans", plan=plan, tasks=tasks)


def check_invariants(site):
    for fault, query in BROKEN_INVARIANTS.items():
        assert not site.sql(query), fault
    if isinstance(site, Running):
        mirrored = [(a.id, a.role, a.status, a.revoked, a.unread) for a in site.store.roster]
        assert mirrored == site.sql("SELECT id, role, status, revoked, unread FROM agents")


@pytest.fixture(scope="session")
def path_without_agents(tmp_path_factory):
    """This machine's PATH, less the agents: `run` would start one unasked, with its owner's login.

    A folder that holds one is replaced by a folder of links to its other programs. The first
    `python3` is in no venv, or every worker would take the time to make its slots one.
    """
    plain = tmp_path_factory.mktemp("bin")
    (plain / "python3").symlink_to(Path(sys.executable).resolve())
    folders = [str(plain)]
    for folder in map(Path, os.get_exec_path()):
        if any((folder / name).exists() for name in AGENT_PROGRAMS):
            others = [path for path in folder.iterdir() if path.name not in AGENT_PROGRAMS]
            folder = tmp_path_factory.mktemp("bin")
            for program in others:
                (folder / program.name).symlink_to(program)
        folders.append(str(folder))
    return os.pathsep.join(folders)


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path_factory, path_without_agents):
    """Gives each test, and all that it starts, an empty home, no agents and no settings."""
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    for name, folder in HOME_FOLDERS.items():
        monkeypatch.setenv(name, str(home / folder))
    monkeypatch.setenv("PATH", path_without_agents)
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    yield home
    shutil.rmtree(home, ignore_errors=True)


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setattr(lattice, "SWEEP_EVERY", 3600)  # The test's own `advance` sweeps.
    sites = []

    def serve(folder="site", **settings):
        sites.append(Running(tmp_path / folder, **settings).start())
        return sites[-1]

    yield serve
    for site in sites:
        for sock in site.sockets:
            sock.close()
        try:
            if site.server:
                check_invariants(site)
        finally:
            site.stop()
        assert not site.undescribed, "/openapi.json does not say so: mend the @Operation"
        assert site.expects_bugs or "Traceback" not in site.logged("err")


@pytest.fixture
def site(serve):
    return serve()


@pytest.fixture
def locked(serve):
    return serve("locked", join_token="let-me-in", admin_token="the-admin")


@pytest.fixture
def process(tmp_path):
    site = Process(tmp_path / "process")
    yield site
    for sock in site.sockets:
        sock.close()
    site.stop(signal.SIGKILL)


@pytest.fixture
def ann(site):
    return site.agent("ann", "lead")


@pytest.fixture
def bob(site):
    return site.agent("bob", "builder")


@pytest.fixture
def cat(site):
    return site.agent("cat", "reviewer")


def rpc(caller, method, headers=(), **params):
    message = {"jsonrpc": "2.0", "id": 0, "method": method, "params": params}
    return caller.ask("POST /mcp", raw=json.dumps(message), headers=headers)


def use_tool(caller, tool, /, **arguments):
    return rpc(caller, "tools/call", name=tool, arguments=arguments)["result"]


def tool_text(caller, tool, /, **arguments):
    result = use_tool(caller, tool, **arguments)
    assert not result.get("isError"), result
    return result["content"][0]["text"]


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    ran = subprocess.run(
        ["git", *identity, *arguments], cwd=folder, capture_output=True, check=True
    )
    return ran.stdout.decode()


@pytest.fixture
def repo(site, tmp_path, monkeypatch):
    """A git repository as the current folder, with the server's URL in the environment."""
    repo = tmp_path / "repo"
    (repo / "src").mkdir(parents=True)
    git(repo, "init")
    monkeypatch.chdir(repo)
    monkeypatch.setenv("LATTICE_URL", site.url)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return repo


Outcome = namedtuple("Outcome", "code said")  # of a command: its exit code, and all that it printed


@pytest.fixture
def cli(repo, capsys, monkeypatch):
    """Runs a command in this process, and returns its exit code and all that it printed."""

    def cli(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            code = lattice.main(arguments[0].split() + list(arguments[1:]))
        except SystemExit as usage:
            code = usage.code
        return Outcome(code, "".join(capsys.readouterr()).removesuffix("\n"))

    return cli


def plain_value(schema):
    """Something that a field of this schema is likely to take."""
    if "null" in schema["type"]:
        return None
    if "enum" in schema:
        return schema["enum"][0]
    if "null" in schema["type"]:
        return None
    if schema["type"] == "boolean":
        return True
    if schema["type"] == "array":
        return [plain_value(schema["items"])]
    if schema["type"] == "object":
        return {name: plain_value(schema["properties"][name]) for name in schema["required"]}
    return "x" if schema["type"] == "string" else 1


def plain_fields(op):
    """Values for the fields that an operation requires, other than those in its path."""
    names = [name for name in op.required if name not in op.in_path]
    return {name: plain_value(op.fields[name].schema) for name in names}


def route_of(op, ids=1, path=None):
    return f"{op.method} {(path or op.path).format_map(dict.fromkeys(op.in_path, ids))}"


# ==================================================================================================
# The file itself
# ==================================================================================================


def names_defined_by(node):
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return {node.name}
    stores = [n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    inner = [n.target for n in ast.walk(node) if isinstance(n, ast.comprehension)]
    return {n.id for n in stores} - {n.id for t in inner for n in ast.walk(t) if hasattr(n, "id")}


def names_used_too_early(source):
    banners = [n for n, line in enumerate(source.split("\n"), 1) if line.startswith("# ====")][::2]
    defined, used = {}, []
    for node in ast.parse(source).body:
        section = sum(node.lineno > line for line in banners)
        for name in names_defined_by(node):
            assert name not in defined, f"{name} has two meanings"
            defined[name] = section
        names = [n for n in ast.walk(node) if isinstance(n, ast.Name)]
        local = {n.id for n in names if isinstance(n.ctx, ast.Store)}
        local |= {n.arg for n in ast.walk(node) if isinstance(n, ast.arg)}
        used += [(n.id, section) for n in names if n.id not in local]
    return {name for name, section in used if defined.get(name, 0) > section}


def test_each_section_uses_only_those_above_it():
    source = (ROOT / "lattice.py").read_text("utf-8")
    assert names_used_too_early(source) == {"CONSOLE"}  # It is last so that nobody scrolls past it.


@each("definition", ["late = 1", "late: int = 1", "other, late = 1, 2", "def late(): pass"])
def test_a_name_that_is_used_too_early_is_noticed(definition):
    banner = "# ====\n# A section\n# ====\n"
    assert names_used_too_early(f"{banner}def f(): late\n{banner}{definition}") == {"late"}


def lines_of_code_by_class(source):
    """The size of each class of the workers, less its comments, docstrings and blank lines."""
    lines = source.split("\n")
    start = next(n for n, line in enumerate(lines) if line.startswith("# Workers: "))
    code = {n for n, line in enumerate(lines, 1) if line.strip()[:1] not in ("", "#")}
    nodes = list(ast.walk(ast.parse(source)))
    for node in nodes:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            code -= set(range(node.lineno, node.end_lineno + 1))
    classes = [node for node in nodes if isinstance(node, ast.ClassDef) and node.lineno > start]
    return {c.name: len(code & set(range(c.lineno, c.end_lineno + 1))) for c in classes}


def test_no_class_of_the_workers_passes_350_lines_of_code():
    sizes = lines_of_code_by_class((ROOT / "lattice.py").read_text("utf-8"))
    assert "Slot" in sizes
    assert {name: size for name, size in sizes.items() if size > 350} == {}


def test_only_code_counts_towards_the_size_of_a_class():
    source = '# Workers: one\nclass A:\n    """Why,\n    and how."""\n\n    # Note.\n    b = 1\n'
    assert lines_of_code_by_class(source) == {"A": 2}


def test_the_embedded_console_is_admin_html():
    assert (ROOT / "admin.html").read_text("utf-8") == lattice.CONSOLE, "run .ci/embed.py"


def test_the_token_formula_never_changes():
    assert lattice.derive_token(7, "s" * 32) == "fd96a03fe7ea5abe35d0ac532a2b218684f61e04"


def test_the_plugin_has_the_programs_version():
    plugin = json.loads((ROOT / ".claude-plugin/plugin.json").read_text("utf-8"))
    assert plugin["version"] == lattice.__version__


# ==================================================================================================
# Settings, starting and stopping
# ==================================================================================================


def failed_start(folder, *flags, **settings):
    environment = clean_environment(**{"PORT": "0", "DB_PATH": str(folder / "t.db"), **settings})
    ran = subprocess.run(
        [*imported(), *flags], env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert ran.returncode > 0
    assert ran.stderr.count("\n") == 1, ran.stderr
    return ran.stderr


def test_a_flag_beats_its_variable_and_an_empty_variable_is_unset():
    environ = {"PORT": "1", "HOST": "", "TRUST_PROXY": "True", "LATTICE_BACKUP_KEEP": " 3\r"}
    environ["LATTICE_ALLOWED_HOSTS"] = "A.example.com, https://b.example.com:8443/"
    config = lattice.read_config({"port": "2"}, environ)
    assert config.port == 2
    assert config.host == "127.0.0.1"
    assert config.backup_keep == 3
    assert config.trust_proxy
    assert config.allowed_hosts == {"a.example.com", "b.example.com"}


@each(
    "name, value",
    [
        ("PORT", "http"),
        ("HOST", "127.0.0.1:3000"),
        ("DB_PATH", "no-such-folder/"),
        ("LATTICE_BACKUP_DIR", "s3://bucket/backups"),
        ("LATTICE_ALLOWED_HOSTS", "*.example.com"),
        ("LATTICE_ALLOWED_NETWORKS", "example.com"),
        ("TRUST_PROXY", "maybe"),
        ("LATTICE_BACKUP_KEEP", "0"),
        ("LATTICE_JOIN_TOKEN", "with-no-admin-token"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "ftp://127.0.0.1"),
    ],
)
def test_a_bad_setting_stops_the_start_with_one_line(tmp_path, name, value):
    assert name in failed_start(tmp_path, **{name: value})
    assert not (tmp_path / "t.db").exists()


def test_a_taken_port_a_second_server_or_a_bad_folder_stops_the_start(site, tmp_path):
    assert f"port {site.port}" in failed_start(tmp_path, "--port", str(site.port))
    assert "already using" in failed_start(tmp_path, DB_PATH=str(site.db_path))
    assert "beside it" in failed_start(tmp_path, DB_PATH=str(site.folder / "other.db"))
    assert "threads.db for DB_PATH" in failed_start(tmp_path, DB_PATH=str(site.db_path / "t.db"))
    assert "for LATTICE_BACKUP_DIR" in failed_start(tmp_path, "--backup-dir", str(site.db_path))
    assert "is a folder" in failed_start(tmp_path, DB_PATH=str(site.folder))


def test_a_lone_copy_serves_from_a_private_folder(process):
    (process.folder / "lattice.py").write_bytes((ROOT / "lattice.py").read_bytes())
    process.start([sys.executable, "-I", "lattice.py"], DB_PATH="", LATTICE_MAX_CONNECTIONS="99")
    data = process.folder / "lattice-data"
    assert process.anyone("GET /health")["db_path"] == str(data / "threads.db")
    assert process.anyone("GET /admin").text == lattice.CONSOLE
    assert data.stat().st_mode & 0o777 == 0o700
    assert (data / ".gitignore").read_text() == "*\n"
    process.agent("ann").create()
    assert process.stop(signal.SIGINT) == 0
    assert process.said.count("\n") == 1


@each("subfolder", ["", "pkg"])
def test_git_clean_spares_the_default_database_and_its_backups(process, subfolder):
    root = process.folder
    process.folder = process.folder / subfolder
    process.folder.mkdir(exist_ok=True)
    (process.folder / "kept").touch()
    git(root, "init")
    git(root, "add", ".")
    ann = process.start(DB_PATH="").agent("ann")
    ann.create()
    backup = Path(process.anyone("POST /admin/backup")["path"])
    assert git(root, "clean", "-xffd") == ""
    assert ann.create() == 2
    assert process.stop() == 0
    assert backup.exists()
    assert process.start(DB_PATH="").anyone.listed() == [2, 1]


def test_data_left_in_the_working_tree_is_moved_to_safety_once_no_server_has_it(process, tmp_path):
    git(process.folder, "init")
    ann = process.start(DB_PATH="lattice-data/threads.db").agent("ann")
    ann.create()
    process.anyone("POST /admin/backup")
    second = subprocess.run(
        imported(), cwd=process.folder, env=clean_environment(PORT="0"), capture_output=True
    )
    assert b"already using" in second.stderr
    assert ann.create() == 2
    assert process.stop() == 0
    assert "moved lattice-data" in process.start(DB_PATH="").said
    git(process.folder, "clean", "-xfd")
    assert ann.create() == 3
    assert ann("GET /board")["damage"] is None
    assert list(process.folder.glob(".git/lattice-data/backups/*.db"))


def test_the_start_warns_of_what_the_operator_may_not_expect(process):
    (process.folder / "backups").mkdir()
    (process.folder / "backups/lattice-2030-01-01.db").touch()
    few_files = "import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (122, 122))"
    process.start(
        imported(f"{few_files}; import signal as s; s.signal(1, s.SIG_DFL)"), TRUST_PROXY="1"
    )
    process.anyone("GET /health")
    assert process.stop(signal.SIGHUP) == 0
    for warning in ("the database is new", "open mode", "allows 100 connections"):
        assert process.said.count(warning) == 1


def test_sigterm_answers_waiters_ends_streams_and_finishes_requests(process):
    ann = process.start().agent("ann")
    stream = ann.stream("/events")
    idle = process.socket()
    waiter = process.socket(b"POST /inbox?name=ann&wait=300 HTTP/1.1\r\nHost: x\r\n\r\n")
    head = b"POST /threads?name=ann HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n"
    halfway = process.socket(head + b"Content-Length: 23\r\n\r\n")
    assert halfway.recv(99).startswith(b"HTTP/1.1 100")

    ann("GET /me")
    process.process.terminate()
    assert reply_on(waiter)["items"] == []
    assert stream.response.read() == b""
    assert idle.recv(1) == b""

    halfway.sendall(b'{"title":"t","body":""}')
    assert reply_on(halfway)["thread_id"] == 1
    assert process.stop() == 0
    assert not Path(f"{process.db_path}-wal").exists()


def test_the_real_sweep_thread_expires_threads(process):
    ann = process.start().agent("ann")
    events = ann.stream("/events")
    ann.create(expires_at=int(time.time() * 1000) + 400)
    assert events.types(3) == ["thread_created", "message", "thread_closed"]


# ==================================================================================================
# Settings, starting and stopping: where the data goes, and who holds a run's own server
# ==================================================================================================


def test_an_empty_git_folder_above_gets_no_data(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    assert lattice.read_config({}, {}).db_path == tmp_path / "work/lattice-data/threads.db"


def test_data_that_a_release_put_in_an_empty_git_folder_is_still_found(tmp_path, monkeypatch):
    database = tmp_path / ".git/lattice-data/threads.db"
    database.parent.mkdir(parents=True)
    database.touch()
    monkeypatch.chdir(tmp_path)
    assert lattice.read_config({}, {}).db_path == database


@pytest.fixture
def own_server(tmp_path):
    """Makes clients of one own server, as if each were another process."""
    git(tmp_path, "init")
    clients = []

    def another_process(name="ann"):
        clients.append(lattice.Client("", name, tmp_path))
        clients[-1].use_own_server(author="ann")
        clients[-1].register()
        return clients[-1]

    yield another_process
    for client in clients:
        client.close()


def test_the_console_opens_the_plan_that_was_run_last(own_server, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    person = own_server()
    for plan in ("first", "second"):
        person.call("plan", plan=plan, tasks=[planned("a")])
    person.call("set_run", plan="first", branch="b")
    assert lattice.main(["console"]) == 0
    assert "/#/?plan=first&token=" in capsys.readouterr().out


def test_a_run_goes_on_when_the_console_that_held_its_server_stops(own_server):
    console = own_server()
    run = own_server()
    worker = run.named("bob")
    worker.register()
    run.call("plan", plan="p", tasks=[planned("a")], managed=True)
    worker.call("next", managed=True)
    page = http.client.HTTPConnection(console.url.removeprefix("http://"), timeout=PATIENCE)
    page.request("GET", f"/events?token={run.credentials()['token']}")
    with closing(page), page.getresponse() as events:
        console.close()
        assert b"stopping" not in events.read()
    assert run.call("board", plan="p")["attention"] == []
    assert run.own.is_held_here


def resident_megabytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+) kB", status)[1]) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_as_a_script_the_server_sheds_the_compilers_memory_and_stays_itself(process, tmp_path):
    (tmp_path / "bin").mkdir()
    script = shutil.copy(ROOT / "lattice.py", tmp_path / "bin")
    (process.folder / "json.py").write_text("raise SystemExit('imported from the current folder')")
    process.start([sys.executable, script, "--rate-limit", "77"])
    assert resident_megabytes(process.process.pid) < 45
    board = process.anyone("GET /board")
    assert board["rate_limit"] == 77
    assert script in board["program"]
    assert os.listdir(tmp_path / "bin") == ["lattice.py"]
    assert process.stop() == 0


# ==================================================================================================
# Input
# ==================================================================================================

NASTY = "`ls` $(rm -rf x) \"double\" 'single' \\n\r\n\ttab <b>%20&amp; \u2028 🧾 é\n"


@each(
    "raw",
    [
        '{"title":"é","body":"a\\nb"}'.encode(),
        '\ufeff{"title":"é","body":"a\\nb"}\r\n'.encode(),
        '{"title":"é","body":"a\\nb"}'.encode("utf-16"),
        '{"title":" é\\r\\n","body":"a\nb","priority":null,"wants_role":""}'.encode(),
    ],
)
def test_json_as_shells_and_editors_write_it(ann, raw):
    ann("POST /threads/", raw=raw, headers={"Content-Type": "application/x-www-form-urlencoded"})
    got = ann("GET /threads/1")
    assert got["thread"]["title"] == "é"
    assert got["messages"][0]["body"] == "a\nb"


@each(
    "raw, cause",
    [
        (b'{"title":"x",}', "line 1"),
        (b"title=x", "line 1"),
        (b'{"title":"\xe9"}', "not UTF-8"),
        (b"[]", "object"),
        (b"null", "object"),
        (b"[" * 500_000, ""),
    ],
    ids=range(6),
)
def test_a_malformed_body_is_refused_with_its_cause(ann, raw, cause):
    reply = ann.ask("POST /threads", raw=raw)
    assert reply.refusal == (400, "malformed JSON body")
    assert cause in reply["hint"]


@each(
    "fields, error",
    [
        ({"title": None}, "title required"),
        ({"title": " "}, "title required"),
        ({"body": None}, "body required"),
        ({"title": 5}, "invalid title"),
        ({"title": "x" * 501}, "invalid title"),
        ({"body": "a\0b"}, "invalid body"),
        ({"body": "\ud800"}, "invalid body"),
        ({"body": "é" * 65_537}, "invalid body"),
        ({"wants_role": "a\nb"}, "invalid wants_role"),
        ({"priority": 5}, "invalid priority"),
        ({"priority": True}, "invalid priority"),
        ({"priority": 1.5}, "invalid priority"),
        ({"priority": float("nan")}, "invalid priority"),
        ({"priority": "٢"}, "invalid priority"),
        ({"blocked_by": [2**63]}, "invalid blocked_by"),
        ({"blocked_by": [1] * 1001}, "invalid blocked_by"),
        ({"expires_at": "tomorrow"}, "invalid expires_at"),
        ({"expires_at": "2031-02-30"}, "invalid expires_at"),
        ({"expires_at": float("inf")}, "invalid expires_at"),
        ({"expires_at": NOON}, "expires_at must be in the future"),
        ({"expires_at": NOON + 9, "ttl_seconds": 9}, "invalid ttl_seconds"),
        ({"\ud800": 1}, "unknown field"),
        ({"id": "x"}, "invalid id"),
    ],
    ids=itertools.count(),
)
def test_a_bad_field_is_refused_and_changes_nothing(site, ann, fields, error):
    before = site.dump()
    assert ann.ask("POST /threads", **{"title": "t", "body": "b", **fields}).refusal == (400, error)
    assert site.dump() == before


def test_hints_name_the_slip(ann):
    typo = ann.ask("POST /threads", title="t", body="b", wantsRole="x")
    assert typo["field"] == "wantsRole"
    assert typo["hint"][:24] == "Did you mean wants_role?"
    seconds = ann.ask("POST /threads", title="t", body="b", expires_at=NOON // 1000 + 60)
    assert "looks like seconds" in seconds["hint"]
    assert "500 characters" in ann.ask("POST /agents/status", status="x" * 501)["hint"]
    assert "/threads/ID/reply" in ann.ask("POST /threads/1/replies")["hint"]


def test_every_spelling_of_a_time(ann):
    spellings = """2031-01-02T03:04:00Z|2031-01-02t03:04z|2031-01-02 03:04|2031-01-02T04:04:00+0100
        |2031-01-01T22:04:00.000000000-05:00|2031-01-02T05:04:00,0+02|1925089440000"""
    for spelling in [*spellings.split("|"), 1925089440000, 1925089440000.25]:
        assert ann.thread(ann.create(expires_at=spelling))["expires_at"] == 1925089440000, spelling
    plus = ann("POST /threads?title=t&body=&expires_at=2031-01-02T04:04:00.5+01:00")
    assert ann.thread(plus["thread_id"])["expires_at"] == 1925089440500


def test_the_path_beats_the_body_which_beats_the_query(ann):
    first, second = ann.create(), ann.create()
    ann(f"POST /threads/{first}/reply?body=query&_cache=1", body="body", thread_id=second)
    assert ann(f"GET /threads/{first}")["messages"][-1]["body"] == "body"
    for segment in ("x", "1.5", str(2**63), "%00"):
        assert ann.ask(f"GET /threads/{segment}").refusal == (400, "invalid thread id")


def test_query_values_as_people_type_them(site, ann):
    ann.do("claim", ann.create("à la carte"))
    free = ann.create()
    assert ann.listed(claimed="False") == ann.listed(claimed=0, status="Open", role="") == [free]
    assert ann.ask("GET /threads?claimed=nope").refusal == (400, "invalid claimed")
    assert ann.ask("GET /threads?limit=1&limit=2").refusal == (400, "invalid limit")
    assert ann.ask("GET /threads?title=%ff").refusal == (400, "invalid title")
    unescaped = site.raw("GET /threads?title=à HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    assert len(unescaped["threads"]) == 1
    made = ann("POST /threads?title=t&body=&blocked_by=1&blocked_by=2&paths=src")["thread_id"]
    assert ann.thread(made)["blocked_by"] == [1, 2]
    assert ann.thread(made)["paths"] == ["src"]


def test_a_markdown_body_arrives_verbatim(ann):
    markdown = {"Content-Type": "Text/Markdown; charset=utf-8"}
    ann("POST /threads?title=t", raw=NASTY.encode(), headers=markdown)
    assert ann("GET /read", thread_id=1, message_id=1)["body"] == NASTY
    latin = ann.ask("POST /threads/1/reply", raw=b"\xe9", headers=markdown)
    assert latin.refusal == (400, "invalid body")


# ==================================================================================================
# HTTP
# ==================================================================================================

REGISTER = b"POST /register HTTP/1.1\r\nHost: x\r\n"
CHUNKED = REGISTER + b"Transfer-Encoding: chunked\r\n\r\n"


@each(
    "request_bytes, status",
    [
        (b"GET /nowhere HTTP/1.1\r\nHost: x\r\n\r\n", 404),
        (b"BREW /threads HTTP/1.1\r\nHost: x\r\n\r\n", 405),
        (b"GET\r\n\r\n", 400),
        (b"GET /a b HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (b"GET / HTTP/2.0\r\n\r\n", 400),
        (b"GET /health HTTP/1.1\r\n\r\n", 400),
        (b"GET /health HTTP/1.1\r\nHost: x\r\nHost: x\r\n\r\n", 400),
        (b"\x16\x03\x01", 400),
        (b"GET http://[/health HTTP/1.1\r\nHost: x\r\nName : value\r\n\r\n", 400),
        (b"GET /health HTTP/1.1\r\nHost: x\r\nA: b\r\n folded\r\n\r\n", 400),
        (b"GET /me HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer \xe9\r\n\r\n", 401),
        (b"GET /" + b"x" * 70_000 + b" HTTP/1.1\r\nHost: x\r\n\r\n", 414),
        (b"GET / HTTP/1.1\r\nHost: x\r\nA: " + b"x" * 70_000 + b"\r\n\r\n", 431),
        (b"GET / HTTP/1.1\r\nHost: x\r\n" + b"A: b\r\n" * 101 + b"\r\n", 431),
        (REGISTER + b"Content-Length: -1\r\n\r\n", 400),
        (REGISTER + b"Content-Length: 1_0\r\n\r\n", 400),
        (REGISTER + b"Content-Length: \xb2\r\n\r\n", 400),
        (REGISTER + b"Content-Length: 2\r\nContent-Length: 3\r\n\r\n{}", 400),
        (REGISTER + b"Content-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (REGISTER + b"Content-Length: 2000000\r\nExpect: 100-continue\r\n\r\n", 413),
        (REGISTER + b"Content-Length: 3000000\r\n\r\n" + b"x" * 3_000_000, 413),
        (CHUNKED + b"100001\r\n", 413),
        (CHUNKED + b"-1\r\n", 400),
        (CHUNKED + b"1\r\nxyz\r\n", 400),
    ],
    ids=itertools.count(),
)
def test_the_http_layers_own_refusals_are_json(site, request_bytes, status):
    assert site.raw(request_bytes).refusal[0] == status


def test_a_wrong_method_says_which_are_allowed(site):
    assert site.anyone.ask("DELETE /threads").headers["Allow"] == "GET, POST"
    assert site.anyone.ask("GET /threads/1/claim").headers["Allow"] == "POST"


def test_every_reply_has_a_date_and_a_401_names_its_scheme(locked, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: NOON / 1000)
    replies = [locked.admin.ask(route) for route in ("GET /health", "GET /events", "GET /nowhere")]
    refusals = [
        locked.anyone.ask(route) for route in ("GET /me", "POST /admin/backup", "POST /mcp")
    ]
    assert {reply.headers["Date"] for reply in replies + refusals} == {
        "Mon, 18 Mar 2030 12:00:00 GMT"
    }
    assert {reply.headers["WWW-Authenticate"] for reply in refusals} == {'Bearer realm="lattice"'}


def test_chunks_sent_a_byte_at_a_time(site):
    sock = site.socket()
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in CHUNKED + b'8;x=y\r\n{"name":\r\n6\r\n"ann"}\r\n0\r\nTrailer: t\r\n\r\n':
        sock.send(bytes([byte]))
    assert reply_on(sock)["id"] == 1


def test_a_refusal_leaves_a_kept_connection_in_step(site):
    requests = b"POST /nowhere HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{}"
    requests += b"HEAD /health HTTP/1.1\r\nHost: x\r\n\r\n"
    with site.socket(requests + b"GET http://a/roles HTTP/1.0\n\n").makefile("rb") as replies:
        text = replies.read()
    assert re.findall(rb"HTTP/1.1 (\d+)", text) == [b"404", b"200", b"200"]
    assert b"uptime" not in text
    assert text.endswith(b'{"roles":[]}')


def test_a_request_that_never_ends_is_dropped_after_30_seconds(site):
    slow = site.socket(b"POST /register HTTP/1.1\r\nHost: x\r\n")
    kept = site.socket(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
    reply_on(kept)
    eventually(lambda: sorted(c.deadline for c in tuple(site.server.connections)) == [30, 150])
    site.advance(31)
    assert slow.recv(1) == b""
    kept.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
    assert reply_on(kept).status == 200


def test_past_the_connection_limit_the_rest_are_still_served(serve):
    site = serve(max_connections=3)
    held = [site.socket() for _ in range(3)]
    for _ in range(10):
        reply = site.anyone.ask("GET /health")
        assert reply.refusal == (503, "server busy")
        assert reply.headers["Retry-After"] == "1"
    held[0].sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
    assert reply_on(held[0]).status == 200
    held[1].close()
    eventually(lambda: site.anyone.ask("GET /health").status == 200)


def test_stalled_uploads_under_a_memory_cap_leave_others_served(process):
    cap = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))"
    process.start(imported(cap)).agent("ann")
    upload = (
        b"POST /threads HTTP/1.1\r\nHost: x\r\nContent-Length: 1048576\r\n\r\n" + b" " * 1_048_000
    )
    for _ in range(80):
        last = process.socket(upload)
    assert any(reply.status == 503 for reply in map(finish_upload, [last, *process.sockets[:-1]]))

    crowd = [process.socket(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n") for _ in range(300)]
    assert {reply_on(sock).status for sock in crowd} <= {200, 503}
    # Threads ran out first, and left room for a long message.
    body = json.dumps({"name": "ann", "title": "t", "body": "x" * 99_999}).encode()
    crowd[0].sendall(
        b"POST /threads HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    )
    assert reply_on(crowd[0])["thread_id"] == 1


def finish_upload(sock):
    sock.sendall(b" " * 576)
    return reply_on(sock)


def test_the_usual_limit_on_open_files_is_raised_or_kept_to(process):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (40, 100))"
    process.start(imported(limit))
    statuses = [
        reply_on(process.socket(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")).status
        for _ in range(99)
    ]
    assert statuses == [200] * 78 + [503] * 21


# ==================================================================================================
# Identity, agents and roles
# ==================================================================================================


def test_registering_reconnecting_and_a_taken_name(site):
    first = site.anyone("POST /register", name=" Zoë ", role="builder")
    again = site.anyone("POST /register", name="ZOE\u0308", secret=first["secret"], role="lead")
    taken = site.anyone.ask("POST /register", name="zoë", secret="x" * 32)
    assert again == first
    assert taken.refusal == (409, "name taken")
    assert taken["id"] == first["id"]
    assert site.anyone("GET /agents")["agents"] == [
        {"id": 1, "name": "Zoë", "role": "lead", "status": None}
        | {"last_seen": NOON, "presence": "active"}
    ]

    for name, error in [
        (" ", "name required"),
        ("x" * 65, "invalid name"),
        ("\x1b", "invalid name"),
        *((unseen, "invalid name") for unseen in ("\u200b", "\u2060 \ufeff", "\u3164", "\u0301")),
    ]:
        assert site.anyone.ask("POST /register", name=name).refusal == (400, error)


def test_bringing_a_secret_makes_registering_safe_to_retry(site):
    replies = at_once(lambda _: site.anyone("POST /register", name="a", secret="s" * 32), range(8))
    assert {(reply["id"], reply["secret"]) for reply in replies} == {(1, "s" * 32)}
    assert site.anyone("POST /register", name="b", secret="short")["secret"] != "short"


def test_who_is_calling(site, ann, bob):
    ask = site.anyone.ask
    for identity in ({"name": "ANN"}, {"name": "ann", "id": "1"}, {"token": ann.token}):
        assert ask("GET /me", **identity)["agent"]["name"] == "ann"
    for identity in ({}, {"id": 1}, {"token": "wrong", "name": "ann"}):
        assert ask("GET /me", **identity).refusal == (401, "unauthorized")
    for identity in ({"name": "nobody"}, {"name": "ann", "id": 2}, {"token": ann.token, "id": 2}):
        assert ask("GET /me", **identity).refusal == (400, "unknown agent")
    assert ann.ask("GET /me", name="bob").refusal == (400, "unknown agent")
    assert ask("GET /notifications/count", id=1) == {"count": 0}
    assert ask("POST /ignore-notif/batch", id=1, notif_ids=[]) == {"acked": 0}
    assert ask("GET /notifications", id=9).refusal == (400, "unknown agent")


def test_rotation_ends_the_old_secret_token_and_streams(site, ann):
    def rotate(**fields):
        usual = {"name": "ann", "id": ann.id, "secret": ann.secret}
        return site.anyone.ask("POST /agents/rotate-secret", **{**usual, **fields})

    assert rotate(id=9).refusal == (404, "unknown agent")
    assert rotate(name="bob").refusal == (403, "invalid secret")
    assert rotate(secret="no").refusal == (403, "invalid secret")
    assert rotate(new_secret="short").refusal == (400, "invalid new_secret")
    stream = ann.stream("/notifications/stream")
    new = rotate(new_secret="n" * 32)
    assert ann.ask("GET /me").status == 401
    assert rotate().status == 403
    assert stream.response.read() == b""
    assert site.anyone("POST /register", name="ann", secret="n" * 32)["token"] == new["token"]
    assert Caller(site, new["token"])("GET /me")["agent"]["id"] == ann.id


def test_presence_and_status(site, ann):
    def seen():
        (agent,) = site.anyone("GET /agents")["agents"]
        return agent["presence"], agent["status"]

    ann("POST /agents/status", status="busy")
    for seconds, presence in [(119, "active"), (1, "idle"), (480, "stale")]:
        site.advance(seconds)
        assert seen() == (presence, "busy")
    assert ann.ask("POST /agents/status").refusal == (400, "status required")
    site.restart()
    assert seen() == ("active", "busy")
    ann("POST /agents/status", status=None)
    assert seen() == ("active", None)


def test_the_role_catalog(site, ann):
    for role in ("Reviewer", "builder", "REVIEWER"):
        ann("POST /roles", role=role)
    assert site.anyone("GET /roles")["roles"] == [
        {"name": name, "created_by": ann.id, "created_at": NOON} for name in ("builder", "Reviewer")
    ]
    unknown = (400, "unknown role, see GET /roles")
    assert site.anyone.ask("POST /register", name="b")["error"] == "role required, see GET /roles"
    assert site.anyone.ask("POST /register", name="b", role="cook").refusal == unknown
    assert ann.ask("POST /threads", title="t", body="", wants_role="cook").refusal == unknown
    assert ann.ask("POST /next", role="cook").refusal == unknown
    assert ann.thread(ann.task(wants_role="reviewer"))["wants_role"] == "Reviewer"
    assert site.anyone("POST /register", name="ann", secret=ann.secret)["id"] == ann.id


def test_registrations_are_limited_but_reconnects_and_writes_are_not(serve):
    site = serve(register_limit=30)
    first, *_ = [site.agent(f"agent-{n}") for n in range(30)]
    site.advance(20)
    refused = site.anyone.ask("POST /register", name="one more")
    assert refused.refusal == (429, "too many requests")
    assert refused.headers["Retry-After"] == "40"
    site.anyone("POST /register", name=first.name, secret=first.secret)
    assert [first.create() for _ in range(40)][-1] == 40
    site.advance(40)
    site.agent("one more")


# ==================================================================================================
# Access
# ==================================================================================================


def routes():
    for op in lattice.OPERATIONS.values():
        for path in (op.path, *op.aliases):
            yield op, route_of(op, 99, path)


def test_locked_mode_leaves_no_route_open(locked):
    ann = locked.agent("ann")
    pages = "admin index.html thread.html agents.html guide openapi.json"
    public = {"GET /", "GET /health", *(f"GET /{page}" for page in pages.split())}
    for op, route in routes():
        stranger, joiner, admin, agent = (
            Caller(locked, token).ask(f"{route}?name=ann&id=1").status
            for token in (None, "let-me-in", "the-admin", ann.token)
        )
        if route in public:
            assert stranger == 200, route
        elif route == "POST /register":
            assert stranger == 401
            assert joiner == 409
            assert admin == 401
            assert agent == 401
        else:
            assert stranger == 401, route
            assert joiner == 401, route
            assert (agent == 401) == ("/admin/" in route), route
            may_read = op.method == "GET" and op.access is not lattice.Access.AGENT
            assert (admin != 401) == (may_read or "/admin/" in route), route


def test_locked_mode_tells_strangers_nothing_and_stops_posing(locked):
    ann, _ = locked.agents("ann bob")
    assert locked.anyone("GET /health") == {"status": "ok"}
    assert ann("GET /health")["agents"] == 2
    assert locked.admin("GET /health")["agents"] == 2
    assert locked.anyone("POST /register", name="ann", secret=ann.secret)["token"] == ann.token
    assert ann.ask("GET /me", name="bob").refusal == (400, "unknown agent")


def test_admin_routes_need_the_token_or_a_direct_local_caller(serve):
    guarded = serve("a", admin_token="the-admin")
    local = serve("b")
    for op, route in routes():
        if "/admin/" not in route:
            continue
        assert guarded.anyone.ask(route).refusal == (401, "unauthorized")
        for admin in (guarded.admin, local.anyone):
            assert admin.ask(route, **plain_fields(op)).status in (200, 404)
        for header in ("X-Forwarded-For", "Forwarded", "X-Real-IP"):
            proxied = local.anyone.ask(route, headers={header: "127.0.0.1"})
            assert proxied.refusal == (401, "admin not configured, loopback only")


def test_a_web_page_elsewhere_cannot_drive_the_server(serve):
    site = serve("a", allowed_hosts=frozenset({"ok.example.com"}))
    proxied = serve("b", trust_proxy=True)

    def status(site, **headers):
        return site.anyone.ask("GET /agents", headers=headers).status

    for host in ("localhost:1", "[::1]:1", "box", "a.local", "b.internal", "OK.example.com:1"):
        assert status(site, Host=host) == 200
        assert status(site, Host=host, Origin=f"http://{host}") == 200
    for origin in ("http://example.com", "null", "http://127.0.0.1:1", ""):
        assert status(site, Origin=origin) == 403
        assert status(proxied, Origin=origin) == 403
    rebound = {"Host": "example.com", "Origin": "https://example.com"}
    assert "LATTICE_ALLOWED_HOSTS" in site.anyone.ask("GET /agents", headers=rebound)["hint"]
    assert status(site, Host="example.com") == 403
    assert status(proxied, **rebound) == 200
    assert proxied.anyone.ask("POST /admin/backup", headers=rebound).status == 401


PRIVATE = """127.0.0.2 10.1.2.3 172.31.0.1 192.168.0.9 100.64.0.1 100.127.255.255 169.254.1.1 ::1
    fd12::1 fe80::1%eth0 ::ffff:10.0.0.1 ::ffff:100.64.0.1 10.0.0.1:5000 [fd12::1]:5000"""
PUBLIC = """203.0.113.9 172.32.0.1 100.128.0.1 2001:db8::1 ::ffff:203.0.113.9 ::ffff:cb00:7109
    2002:a00:1::1 64:ff9b::a00:1 203.0.113.9:5000 [2001:db8::1]:5000 unknown localhost"""


def forwarded_from(caller, address, route="GET /threads"):
    return caller.ask(route, headers={"X-Forwarded-For": address})


def test_open_mode_serves_no_public_address(serve):
    site = serve(trust_proxy=True, admin_token="the-admin")
    for address in PRIVATE.split():
        assert forwarded_from(site.anyone, f"203.0.113.9, {address}").status == 200, address
    for address in PUBLIC.split():
        assert forwarded_from(site.anyone, f"10.0.0.1, {address}").status == 403, address
    for _, route in routes():
        refused = forwarded_from(site.admin, "203.0.113.9", route)
        assert refused.refusal == (403, lattice.Err.FORBIDDEN_ADDRESS.text), route
    assert "LATTICE_JOIN_TOKEN" in refused["hint"]
    assert "LATTICE_ALLOWED_NETWORKS" in refused["hint"]


def test_a_public_address_needs_locked_mode_or_a_listed_network(serve):
    settings = {"LATTICE_ALLOWED_NETWORKS": "203.0.113.0/24, 2001:db8::1"}
    networks = lattice.read_config({}, settings).allowed_networks
    listed = serve("a", trust_proxy=True, allowed_networks=networks).anyone
    addresses = ("203.0.113.9", "::ffff:203.0.113.9", "2001:db8::1", "2001:db8::2", "198.51.100.1")
    assert [forwarded_from(listed, a).status for a in addresses] == [200, 200, 200, 403, 403]
    ann = serve("b", trust_proxy=True, join_token="j", admin_token="a").agent("ann")
    assert forwarded_from(ann, "198.51.100.1").status == 200


def test_with_no_proxy_the_sockets_own_address_counts(site, monkeypatch):
    accept = site.server.get_request
    monkeypatch.setattr(site.server, "get_request", lambda: (accept()[0], ("203.0.113.9", 1)))
    assert forwarded_from(site.anyone, "127.0.0.1").status == 403


@each("trusted, second", [(True, 200), (False, 429)])
def test_only_a_trusted_proxy_names_the_client(serve, trusted, second):
    site = serve(trust_proxy=trusted, register_limit=1)
    statuses = [
        site.anyone.ask("POST /register", name=via, headers={"X-Forwarded-For": via}).status
        for via in ("a, 127.0.0.2", "a, 127.0.0.3", "b, 127.0.0.2")
    ]
    assert statuses == [200, second, 429]


def test_the_rate_limit_is_per_agent_else_per_address(serve):
    site = serve(rate_limit=2)
    ann, bob = site.agents("ann bob")
    for caller, route in [(ann, "GET /me"), (bob, "GET /threads"), (site.anyone, "GET /threads")]:
        assert [caller.ask(route).status for _ in range(3)] == [200, 200, 429]
    assert site.anyone.ask("GET /health").status == 200
    assert [site.admin.ask("POST /admin/agents/2/revoke").status for _ in range(3)] == [
        200,
        200,
        429,
    ]
    assert "too many requests" in use_tool(ann, "me")["content"][0]["text"]
    site.advance(60)
    assert ann.ask("GET /me").status == 200


def test_the_admins_token_has_a_rate_limit_of_its_own(serve):
    site = serve(rate_limit=1, admin_token="the-admin")
    assert [site.anyone.ask("GET /board").status for _ in range(2)] == [200, 429]
    assert site.admin("GET /board")["rate_limit"] == 1
    assert site.admin.ask("GET /board").status == 429


def test_a_revoked_agent_is_out_but_its_words_stay(site, ann, bob):
    thread = bob.task(paths=["src"])
    bob.next()
    streams = [bob.stream("/notifications/stream"), bob.stream("/events")]
    site.until_asleep(2)
    waiter = site.waiter(bob, "POST /next", another=True)
    site.admin(f"POST /admin/agents/{bob.id}/revoke")
    assert waiter().status == 401
    assert bob.ask("GET /me").status == 401
    assert site.anyone.ask("GET /me", name="bob").status == 401
    assert site.anyone.ask("POST /register", name="bob", secret=bob.secret).status == 401
    for stream in streams:
        stream.response.read()  # returns only when the stream has ended
    assert ann.reserved() == []
    assert ann.next() == thread
    assert ann(f"GET /threads/{thread}")["messages"][0]["author"] == "bob"


def test_a_claim_in_the_same_commit_as_its_agents_revocation_fails(site, bob):
    thread = bob.task()
    _, claim = site.in_one_commit(
        lambda: site.admin(f"POST /admin/agents/{bob.id}/revoke"),
        lambda: bob.ask(f"POST /threads/{thread}/claim"),
    )
    assert claim.status == 401


# ==================================================================================================
# Threads and messages
# ==================================================================================================


def test_a_thread_as_the_original_shows_it(site, ann, bob):
    made = ann("POST /threads", title=NASTY, body="", wants_role="builder", ttl_seconds=60)
    site.advance(1)
    assert made["thread_id"] == 1
    assert made["message_id"] == 1
    assert bob.do("reply", 1, body=NASTY)["message_id"] == 2
    assert bob("GET /threads")["threads"] == [
        {"id": 1, "title": NASTY.strip(), "status": "open", "created_by": 1, "claimed_by": None}
        | {"wants_role": "builder", "expires_at": NOON + 60_000, "message_count": 2}
        | {"last_activity": NOON + 1000, "priority": 2, "blocked": False, "resolution": None}
        | {"claimed_by_name": None, "state": "ready"}
    ]

    message = {"id": 2, "thread_id": 1, "author_id": 2, "author": "bob", "kind": "message"}
    message |= {"body": NASTY, "link_thread_id": None, "created_at": NOON + 1000}
    assert bob("GET /threads/1")["messages"][1] == bob("GET /read", thread_id=1, message_id=2)
    assert bob("GET /read", thread_id=1, message_id=2) == message
    assert bob.ask("GET /read", thread_id=1, message_id=3).refusal == (404, "unknown message")
    assert bob.refused("reply", 1, body="") == (400, "body required")
    assert bob("GET /health").items() >= {"threads": 1, "messages": 2, "agents": 2}.items()


def test_every_route_refuses_an_unknown_thread(ann):
    unknown = (404, "unknown thread, check thread id")
    thread = ann.create()
    for op, route in routes():
        if "/threads/99" in route:
            assert ann.ask(route, **plain_fields(op)).refusal == unknown, route
    for route in ("POST /subscribe?", "POST /unsubscribe?", "GET /read?message_id=1&"):
        assert ann.ask(route + "thread_id=99").refusal == unknown
    assert ann.refused("reply", thread, body="x", link_thread_id=99) == unknown
    assert ann.ask("POST /threads", title="t", body="", blocked_by=[2]).refusal == unknown


def test_every_combination_of_list_filters(ann):
    blocker = ann.create()
    for role, state in itertools.product((None, "any", "Cook", "lead"), range(5)):
        thread = ann.create(wants_role=role, blocked_by=[blocker] * (state == 4))
        for verb in [(), ("claim",), ("close",), ("claim", "close"), ()][state]:
            ann.do(verb, thread)
    rows = ann("GET /threads")["threads"]
    for status, claimed, blocked, role in itertools.product(
        ("", "open", "closed", "all"), ("", True, False), ("", True, False), ("", "cook", "any")
    ):
        expected = [
            row["id"]
            for row in rows
            if (status or ("open" if claimed is False else "all")) in ("all", row["status"])
            and claimed in ("", bool(row["claimed_by"]))
            and (bool(blocked) if claimed is False else blocked) in ("", row["blocked"])
            and (not role or str(row["wants_role"]).lower() in (role, "any"))
            and row["id"] < 20
        ]
        filters = {"status": status, "claimed": claimed, "blocked": blocked, "role": role}
        assert ann.listed(**filters, before=20, limit=5) == expected[:5], filters


def test_a_state_with_any_other_filter_gives_the_rows_that_fit_both(ann, bob):
    ann.task()
    bob.do("done", bob.next())
    ann.task()
    bob.next()
    ann.task(blocked_by=ann.task())
    ann.create()
    rows = ann("GET /threads")["threads"]
    for state, claimed, status in itertools.product(lattice.STATES, (0, 1), ("open", "closed")):
        fits = [
            row["id"]
            for row in rows
            if (row["state"], bool(row["claimed_by"]), row["status"]) == (state, claimed, status)
        ]
        assert ann.listed(state=state, claimed=claimed, status=status) == fits
        assert ann.listed(state=state, claimed=claimed, status=status, plan="none") == []


def test_the_title_filter_is_a_literal_substring_in_any_case(ann):
    for title in ("100% GRÖSSE", "a_b", "axb", "100 Größe", "c:\\dir"):
        ann.create(title)
    found = [ann.listed(title=part) for part in ("größe", "%", "A_B", "\\")]
    assert found == [[4, 1], [1], [2], [5]]


def test_following_a_long_thread(ann):  # gastownhall/beads#622
    def page(**fields):
        got = ann("GET /threads/1", **fields)
        return [message["id"] for message in got["messages"]], got["has_more"]

    ann.create()
    for _ in range(499):
        ann.do("reply", 1, body="more")
    assert page() == (list(range(451, 501)), True)
    assert page(before=4) == ([1, 2, 3], False)
    assert page(after=497) == ([498, 499, 500], False)
    assert page(after=0, limit=9999) == (list(range(1, 201)), True)


def test_a_long_page_is_the_json_of_its_whole_messages(ann):
    awkward = 'é"\\\n🧾\x01\u2028'  # 13 bytes, so each falls on the edge of some part
    bodies = [awkward * 10_000, "short", "", "x" * 32_768, "y" * 131_072]
    bodies += ["-" * shift + awkward * 3000 for shift in range(13)]
    ann.task(body=bodies[0])
    for body in bodies[1:]:
        ann.do("reply", 1, body=body or " ")
    expected = [body or " " for body in bodies]
    for route, shown in [("GET /threads/1", expected), ("POST /next", [bodies[0], *bodies[-5:]])]:
        page = ann(route)
        assert [message["body"] for message in page["messages"]] == shown
        assert page.text == json.dumps(page, ensure_ascii=False, separators=(",", ":"))
        assert int(page.headers["Content-Length"]) == len(page.text.encode())


def test_who_hears_a_reply(site, ann, bob, cat):
    here, there = ann.create(), ann.create()
    for _ in range(2):
        cat("POST /subscribe", thread_id=there)
    bob.do("reply", here, body="linked", link_thread_id=there)
    assert ann.heard("thread_id") == cat.heard("thread_id") == [here]
    ann.do("close", here)
    for _ in range(2):
        ann("POST /unsubscribe", thread_id=here)
    cat.do("reply", here, body="after the close")
    assert ann.heard("body") == ["linked"]
    assert bob.heard("body") == ["after the close"]


def test_addressing_by_name_and_role(site, ann, bob, cat):  # anthropics/claude-code#68410
    dan = site.agent("dan", "reviewer")
    before = site.dump()
    typo = ann.ask("POST /threads", title="t", body="", to=["bob", "reveiwer"])
    assert typo.refusal == (400, "unknown recipient")
    assert site.dump() == before
    assert "reviewer?" in typo["hint"]
    made = ann("POST /threads", title="t", body="@cat", to=["Reviewer", "@cat", "ann"])
    assert made["notified"] == ["cat", "dan"]
    assert ann.do("reply", 1, body="again", to="bob")["notified"] == ["bob"]
    assert bob.heard("body") == ["again"]
    assert dan.heard("body") == ["@cat", "again"]
    ann.do("claim", other := ann.create())
    ann.do("done", other, body="over to @bob")
    assert bob.heard("thread_id") == [1, other]


def test_what_counts_as_a_mention(site, ann):
    for name in ("bob", "bob-2", "Zoë", "Jo Ann"):
        site.agent(name, "any")
    thread = ann.create()
    for body, meant in {
        "@bob": ["bob"],
        "(@BOB), @bob's and **@bob-2**.": ["bob", "bob-2"],
        "@bob-2.": ["bob-2"],
        "@bob/@bob-2": ["bob", "bob-2"],
        "hi @zoe\u0308: and\r\n@jo ann": ["Zoë", "Jo Ann"],
        "a ` alone, @bob": ["bob"],
        "```\n`@Zoë`\n``` @bob": ["bob"],
        "me@bob x.com/@bob @bobby @bob/pkg @bob.com @bob-3 @any @nobody @ann": [],
        "`@bob` ``a ` @bob`` ```\n@bob": [],
    }.items():
        assert ann.do("reply", thread, body=body)["notified"] == meant, body


def test_search(ann, bob):
    def found(q, **fields):
        return [hit["message_id"] for hit in ann("GET /search", q=q, **fields)["results"]]

    first = ann.create("Größe prüfen", "Привет world")
    second = ann.create("x", "100% a_b OR")
    bob.do("reply", first, body="ß " * 300 + "the World turns " + "y " * 300)
    assert found("WORLD") == [3, 1]
    assert found("привет GRÖSSE") == [1]
    assert found("world", before=3) == [1]
    assert found("prüf") == [1]
    assert found("%") == [2]
    assert found("a_b OR") == [2]
    assert found("o", thread_id=second) == [2]
    assert found('"world') == []
    assert found("wor*") == []
    assert found("w_rld") == []
    (hit,) = ann("GET /search", q="world", limit=1)["results"]
    assert hit["title"] == "Größe prüfen"
    assert hit["author"] == "bob"
    assert "the World turns" in hit["snippet"]
    assert len(hit["snippet"]) < 170


def test_long_text_is_folded_in_pieces_that_keep_marks_with_their_letters(monkeypatch):
    normalize, lengths = lattice.unicodedata.normalize, []
    monkeypatch.setattr(
        lattice.unicodedata, "normalize", lambda f, s: lengths.append(len(s)) or normalize(f, s)
    )
    assert lattice.fold("x" + "E\u0301" * 5000) == "x" + "é" * 5000
    assert lattice.fold("a" + "\u0301\u0316" * 5000)
    assert max(lengths) < 2000


@each("body", ["é", "plain"])  # Python reads the one kind, and SQLite the other.
def test_a_search_ends_when_its_caller_leaves(site, ann, monkeypatch, body):
    def fill(tx):
        tx.caller = site.store.roster.named("ann")
        for _ in range(1000):
            lattice.reply(tx, 1, body)

    ann.create()
    site.store.write(fill)
    seconds = itertools.count()
    with monkeypatch.context() as patch:
        with site.store.scanning, site.store.scanning:  # so that it has left before its turn
            site.socket(b"GET /search?q=absent HTTP/1.1\r\nHost: x\r\n\r\n").close()
            patch.setattr(time, "monotonic", lambda: next(seconds) / 4)
        while "/search" not in site.logged("out"):
            assert next(seconds) < 5000, "it never happened"
            time.sleep(0.005)
    assert json.loads(site.logged("out").splitlines()[-1])["status"] == 499
    assert ann("GET /search", q="absent")["results"] == []


def test_slow_scans_hold_up_nobody(site, ann, monkeypatch):
    ann.create("slow é", "slow é")
    scanning = queue.SimpleQueue()
    resume = threading.Event()
    fold = lattice.fold

    def slow_fold(text):
        if text in ("slow é", "slow e"):
            scanning.put(text)
            resume.wait(PATIENCE)
        return fold(text)

    monkeypatch.setattr(lattice, "fold", slow_fold)
    scans = [in_background(ann, "GET /search", q="é"), in_background(ann.listed, title="é")]
    assert scanning.get(timeout=PATIENCE)
    assert scanning.get(timeout=PATIENCE)
    scans += [in_background(ann, "GET /search", q="é") for _ in range(4)]
    task = ann.task()
    assert ann.listed(before=task) == [1]
    assert ann("GET /board")["open"] == 1
    assert ann.next() == task
    assert scanning.empty()  # The later scans wait their turn.
    resume.set()
    assert all(scan() for scan in scans)


def test_a_page_of_very_long_messages_ends_early_and_the_next_goes_on(ann):
    ann.create()
    for _ in range(33):
        ann.do("reply", 1, body="x" * lattice.MAX_BODY)
    newest = ann("GET /threads/1")
    assert [message["id"] for message in newest["messages"]] == list(range(3, 35))
    assert newest["has_more"]
    rest = ann("GET /threads/1", before=3)
    assert [message["id"] for message in rest["messages"]] == [1, 2]
    assert not rest["has_more"]


# ==================================================================================================
# Threads and messages: how a search folds text
# ==================================================================================================

TYPED_FOR = {
    "Łódź": "lodz",
    "smørbrød": "smorbrod",
    "don\u2019t": "don't",
    "\uff21\uff30\uff29": "api",
    "Œuvre": "oeuvre",
    "Đà": "da",
    "k\u0131rm\u0131z\u0131": "kirmizi",
    "\u0643\u064e\u062a\u064e\u0628\u064e": "\u0643\u062a\u0628",
    "\u05e9\u05c1\u05b8\u05dc\u05d5\u05b9\u05dd": "\u05e9\u05dc\u05d5\u05dd",
}


def test_a_search_and_the_consoles_filters_find_a_word_as_people_type_it(site, ann):
    for written, typed in TYPED_FOR.items():
        thread = ann.create(written, f"Größe: {written} ﬁ")
        site.agent(written)
        (hit,) = ann("GET /search", q=typed)["results"]
        assert hit["parts"] == ["Größe: ", written, " ﬁ"]
        assert ann.listed(words=typed) == [thread]
        (member,) = ann("GET /team", words=typed)["agents"]
        assert member["name"] == written


@each("written, other", [("が", "か"), ("한", "하"), ("कूल", "कल")])
def test_a_mark_that_makes_another_word_is_not_folded_away(ann, written, other):
    ann.create(body=written)
    assert ann("GET /search", q=other)["results"] == []


def test_a_snippet_is_cut_at_each_match(ann):
    ann.create(body="ß" * 3000 + " Café and CAFE, or tea " + "x" * 200)
    (hit,) = ann("GET /search", q="tea cafe")["results"]
    assert hit["parts"][1::2] == ["Café", "CAFE", "tea"]
    assert hit["parts"][0] == "…" + "ß" * 39 + " "
    assert "".join(hit["parts"]) == hit["snippet"]
    assert hit["snippet"].endswith("x…")


def test_the_team_is_filtered_by_what_its_agents_hold(ann, bob):
    for _ in range(10):
        ann.create()
    ann.task("Export it", paths="src/csv")
    bob.next()

    def found(words):
        return [agent["name"] for agent in ann("GET /team", words=words)["agents"]]

    assert found("CSV export builder") == ["bob"]
    assert found("#11") == ["bob"]
    assert found("#1") == []
    assert found("export lead") == []


# ==================================================================================================
# Claims
# ==================================================================================================


def test_32_agents_claim_at_once(site, ann):  # gastownhall/beads#5998
    agents = [site.agent(f"agent-{n}") for n in range(32)]
    thread = ann.create()
    replies = at_once(lambda agent: agent.ask(f"POST /threads/{thread}/claim"), agents)
    (winner,) = [agent for agent, reply in zip(agents, replies) if reply.status == 200]
    losers = {(*r.refusal, r["claimed_by"], r["claimed_by_name"]) for r in replies if "error" in r}
    assert losers == {(409, "already claimed", winner.id, winner.name)}
    assert winner.do("claim", thread) == {"ok": True, "resumed": True}
    assert ann.thread(thread)["attempts"] == 1


def test_32_agents_ask_for_work_at_once(site, ann):  # gastownhall/beads#5998
    agents = [site.agent(f"agent-{n}") for n in range(32)]
    tasks = [ann.task() for _ in range(20)]
    assert sorted(filter(None, at_once(Caller.next, agents))) == tasks


def test_claiming_unclaiming_and_closing(ann, bob, cat):  # Dicklesworthstone/beads_rust#497
    thread = ann.create()
    assert bob.refused("unclaim", thread) == (403, "not the claimant")
    assert bob.do("claim", thread) == {"ok": True}
    assert bob.do("unclaim", thread) == {"ok": True}
    bob.do("claim", thread)
    assert ann.refused("unclaim", thread) == (403, "not the claimant")
    assert cat.refused("close", thread) == (403, "not a participant")
    assert bob.do("close", thread) == {"ok": True}
    assert ann.do("close", thread) == {"ok": True}
    for verb in ("claim", "unclaim", "done"):
        assert bob.refused(verb, thread) == (409, "thread closed")
        assert cat.refused(verb, thread) == (409, "thread closed")
    closed = ann.thread(thread)
    assert closed["claimed_by"] == bob.id
    assert closed["status"] == "closed"
    assert closed["message_count"] == 1


@each(
    "held, closer, cancel, resolution",
    [
        (True, "holder", None, "done"),
        (True, "holder", True, "cancelled"),
        (True, "author", None, "cancelled"),
        (True, "author", False, "done"),
        (False, "author", None, "done"),
        (False, "author", True, "cancelled"),
        (False, "other", False, "cancelled"),
    ],
)
def test_what_a_close_counts_as(ann, bob, cat, held, closer, cancel, resolution):
    thread = ann.task()
    cat("POST /subscribe", thread_id=thread)
    if held:
        bob.next()
    {"author": ann, "holder": bob, "other": cat}[closer].do("close", thread, cancel=cancel)
    assert ann.thread(thread)["resolution"] == resolution
    assert bob.heard() == ["closed"] * (held and closer != "holder")


def test_expiry_tells_only_of_work(site, ann):
    chat = ann.create(ttl_seconds=10)
    task = ann.task(ttl_seconds=10)
    waiting = ann.task(blocked_by=[task])
    site.advance(9.9)
    assert ann.listed(status="closed") == []
    site.advance(0.1)
    assert {ann.thread(thread)["resolution"] for thread in (chat, task)} == {"expired"}
    assert ann.heard() == ["expired", "blocker_failed"]
    assert ann.heard("thread_id") == [task, waiting]
    ann.do("update", task, reopen=True)
    site.advance(1)
    assert ann.thread(task)["expires_at"] is None
    assert ann.next() == task


def test_the_admin_reopens_but_takes_nothing_from_a_new_holder(site, ann, bob):
    ann.do("close", ann.task(), cancel=True)
    site.admin("POST /admin/threads/1/reopen")
    bob.next()
    site.admin("POST /admin/threads/1/reopen")
    refused = site.admin.ask("POST /admin/threads/1/release", agent_id=ann.id)
    assert refused.refusal == (409, "already claimed")
    assert ann.thread(1)["claimed_by"] == bob.id


def test_the_admin_unsticks(site, ann, bob):
    first = ann.task()
    second = ann.task(paths=["src"])
    assert [bob.next(another=True) for _ in range(2)] == [first, second]
    bob("POST /reserve", paths="docs")
    site.admin(f"POST /admin/threads/{first}/release")
    assert bob.refused("done", first) == (403, "not the claimant")
    assert len(ann.reserved()) == 2
    site.admin(f"POST /admin/agents/{bob.id}/release")
    assert ann.reserved() == []
    assert ann.listed(claimed=True) == []
    assert bob.next() == first
    for _ in range(2):
        site.admin(f"POST /admin/threads/{first}/close")
    assert bob.heard() == ["released", "released", "closed"]
    assert ann.heard() == ["released", "released", "closed"]
    assert ann.thread(first)["resolution"] == "cancelled"


# ==================================================================================================
# Work
# ==================================================================================================


def test_a_reviewed_task_takes_five_calls_and_under_2500_bytes(ann, bob, cat):
    replies = [
        ann("POST /threads", title="Add CSV export", body="See the spec.", wants_role="builder"),
        bob("POST /next"),
        bob.do("unclaim", 1, body="Ready on branch csv.", wants_role="reviewer"),
        cat("POST /next"),
        cat.do("done", 1, body="Looks right."),
    ]
    assert [m["author"] for m in replies[3]["messages"]] == ["ann", "bob"]
    assert replies[3]["thread"]["attempts"] == 1
    assert ann.thread(1)["resolution"] == "done"
    assert sum(len(reply.text) for reply in replies) < 2500


def test_the_order_of_the_queue(ann, bob):
    tried = ann.task()
    plain = ann.task(wants_role="BUILDER")
    urgent = ann.task(priority=0)
    ann.create()
    ann.task(wants_role="reviewer", priority=0)
    ann.do("claim", tried)
    ann.do("unclaim", tried)
    assert [bob.next(another=True) for _ in range(3)] == [urgent, plain, tried]
    assert bob("POST /next", another=True) == {"thread": None, "open": 4, "stuck": 0}
    assert bob.next(another=True, role="reviewer") == 5


def test_next_briefs_and_one_call_restores_a_lost_context(ann, bob):  # claude-code#23620
    ann.do("claim", blocker := ann.create("first"))
    task = ann.task(body="0", blocked_by=[blocker], paths=["src"])
    assert ann.do("done", blocker, body="r" * 3000)["unblocked"] == [task]
    for n in range(1, 9):
        ann.do("reply", task, body=str(n))
    got, again = bob("POST /next"), bob("POST /next")
    assert [m["body"] for m in got["messages"]] == [*"045678"]
    assert got["has_more"] is True
    assert got["blockers"] == [{"id": blocker, "title": "first", "result": "r" * 2000}]
    assert got["resumed"] is False
    assert again == {**got, "resumed": True}

    ann.do("reply", task, body="news")
    me = bob("GET /me")
    assert [t["id"] for t in me["claims"]] == [task]
    assert me["unread"] == 1
    assert me["reservations"] == [
        {"path": "src", "agent_id": bob.id, "agent": "bob", "thread_id": task}
        | {"lease_expires_at": NOON + 1_800_000}
    ]


def test_work_for_a_role_that_nobody_has_gets_a_hint(ann, bob):
    assert "builder?" in ann("POST /threads", title="t", body="", wants_role="biulder")["hint"]
    assert "hint" not in ann.do("update", 1, wants_role="builder")
    bob.next()
    assert "cook" in bob.do("unclaim", 1, wants_role="cook")["hint"]


def test_dependencies(ann, bob):
    first, second = ann.task(), ann.task()
    last = ann.task(blocked_by=[first, second], priority=0)
    assert bob.do("done", bob.next())["unblocked"] == []
    refused = bob.ask(f"POST /threads/{last}/claim")
    assert refused.refusal == (409, "thread blocked")
    assert refused["blocked_by"] == [second]
    for blocker in (last, second):
        assert ann.refused("update", second, blocked_by=blocker) == (409, "dependency cycle")
    assert bob.do("done", bob.next())["unblocked"] == [last]
    ann.do("update", first, reopen=True)
    assert ann.thread(last)["blocked"]


def test_stuck_counts_all_that_waits_on_a_failure(ann, bob):
    root = ann.task(wants_role="x")
    middle = ann.create(blocked_by=[root])
    ann.task(blocked_by=[ann.task(blocked_by=[middle]), root])
    assert bob.outlook() == (3, 0)
    ann.do("close", root, cancel=True)
    assert bob.outlook() == (2, 2)
    ann.do("update", root, reopen=True)
    assert bob.outlook() == (3, 0)


@each("part_is_done_already", [False, True])
def test_splitting_frees_the_claim_and_is_no_decline(ann, bob, part_is_done_already):
    task = ann.task(paths=["src"])
    bob.next()
    part = bob.task()
    if part_is_done_already:
        ann.do("done", ann.next())
    assert ann.refused("update", task, blocked_by=[part]) == (403, "not the claimant")
    bob.do("update", task, blocked_by=[part])
    assert bob.reserved() == []
    assert bob("GET /me")["claims"] == []
    if not part_is_done_already:
        bob.do("done", bob.next())
    assert bob.next() == task


def test_splitting_again_on_a_reopened_part_frees_the_claim(ann, bob):
    part = ann.task()
    task = ann.task(paths="src", blocked_by=part)
    bob.do("done", bob.next())
    bob.next()
    bob.do("update", part, reopen=True)
    bob.do("update", task, blocked_by=part)
    assert bob.reserved() == []
    assert bob.next() == part


def test_naming_a_blocker_that_has_failed_already_is_noticed_once(ann):
    failed, later = ann.task(), ann.task()
    ann.do("close", failed, cancel=True)
    task = ann.task(blocked_by=failed)
    for _ in range(2):
        ann.do("update", later, blocked_by=failed)
    assert ann.heard() == ["blocker_failed"] * 2
    assert ann.heard("thread_id") == [task, later]
    assert ann(f"GET /threads/{task}")["messages"][0]["body"] == "a body"


def test_a_blockers_result_is_never_a_notice(ann, bob, cat):
    ann.task(blocked_by=ann.task())
    bob.do("reply", bob.next(), body="It is on main.")
    ann.do("close", 1, cancel=False)
    assert cat("POST /next")["blockers"][0]["result"] == "It is on main."


def test_update_replaces_what_is_given_and_null_clears(ann, bob, cat):
    def fields():
        thread = ann.thread(task)
        return [thread[name] for name in ("priority", "wants_role", "paths", "expires_at")]

    task = ann.task(priority=1, paths="a", ttl_seconds=5)
    assert bob.refused("update", task, priority=0) == (403, "not a participant")
    bob.next()
    cat("POST /reserve", paths="c")
    ann.do("update", task, priority=0, reopen=True)
    assert bob.refused("update", task, paths=["b", "c/d"], priority=4) == (409, "path reserved")

    bob.do("update", task, paths="b")
    assert fields() == [0, "any", ["b"], NOON + 5000]
    assert ann.reserved() == [("b", "bob"), ("c", "cat")]
    bob.do("update", task, priority=None, wants_role="", paths=None, expires_at=None)
    assert fields() == [2, None, [], None]
    assert ann.thread(task)["claimed_by"] == bob.id
    bob.do("done", task)
    assert ann.refused("update", task, priority=1) == (409, "thread closed")


def test_a_decline_lasts_ten_minutes_and_three_park_the_work(site, ann, bob, cat):
    task = ann.task()
    bob.do("unclaim", bob.next(), decline=False)
    bob.do("unclaim", bob.next(), body="can't")
    site.advance(599)
    assert bob.next() is None
    site.advance(1)
    bob.do("unclaim", bob.next())
    cat.do("unclaim", cat.next())
    assert ann("POST /next").items() >= {"thread": None, "open": 1, "stuck": 1}.items()
    assert ann.heard() == ["message", "parked"]
    ann.do("update", task, reopen=True)
    assert bob("POST /next")["thread"]["attempts"] == 1


def test_a_part_a_client_that_unclaims_often_hears_nothing_new(ann, bob):
    thread = ann.create()
    for _ in range(4):
        bob.do("claim", thread)
        bob.do("unclaim", thread)
    assert ann.heard() == []
    assert ann.listed(claimed=False) == [thread]


def test_reopening_a_held_thread_says_that_it_did_nothing(ann, bob):
    task = ann.task()
    bob.next()
    reply = ann.do("update", task, reopen=True)
    assert reply["reopened"] is False
    assert "bob holds it" in reply["hint"]
    assert ann.state(task) == "held"


def test_closing_work_that_nobody_started_says_what_that_did(ann, bob):  # hermes-agent#101785
    task = ann.task(body="Instructions, and no result.")
    waiting = ann.task(blocked_by=task)
    closed = ann.do("close", task)
    assert closed["unblocked"] == [waiting]
    assert ann.state(task) == "done"
    assert re.search("unblocked 2.*cancel=true", closed["hint"])
    assert bob("POST /next")["blockers"][0]["result"] is None
    assert "changed nothing" in ann.do("close", task, cancel=True)["hint"]
    assert ann.state(task) == "done"


def test_a_worker_resumes_only_work_for_its_role(ann, bob):
    chat = ann.create()
    review = ann.task(wants_role="reviewer")
    task = ann.task()
    bob.do("claim", chat)
    bob.do("claim", review)
    assert [bob.next(work_only=True) for _ in range(2)] == [task, task]
    assert bob.next() == chat


def test_cancelling_costs_as_much_as_the_edges_below(site, ann):
    def cost_of_cancelling(width):
        middle = [f"middle {n}" for n in range(width)]
        tasks = [planned("root"), *(planned(key, after=["root"]) for key in middle)]
        tasks += [planned(f"last {n}", after=middle) for n in range(width)]
        root = post_plan(ann, *tasks, plan=str(width))["threads"]["root"]
        with counting_steps(site) as cost:
            ann.do("close", root, cancel=True)
        assert ann.outlook(plan=str(width)) == (2 * width, 2 * width)
        return cost.steps / width**2

    assert cost_of_cancelling(60) < cost_of_cancelling(15)


# ==================================================================================================
# Questions, parking, rounds and managed claims
# ==================================================================================================


def test_asking_frees_the_holder_and_stops_the_thread_and_its_dependents(site, ann, bob, cat):
    task = ann.task(paths="src")
    ann.task(blocked_by=task)
    ann("POST /unsubscribe", thread_id=task)
    bob.next()
    assert cat.refused("ask", task, body="?") == (403, "not the claimant")
    assert bob.refused("ask", task, body="?", to="nobody") == (400, "unknown recipient")

    asked = bob.do("ask", task, body="CSV or JSON?", to="cat")
    assert asked == {"message_id": 3, "notified": ["ann", "cat"]}
    assert ann.heard("body") == ["CSV or JSON?"]
    assert cat.heard("body") == ["CSV or JSON?"]
    assert ann.state(task) == "asking"
    assert ann.reserved() == []
    assert bob("GET /me")["claims"] == []
    assert cat.next() is None
    assert cat.outlook() == (2, 2)
    assert cat.listed(claimed=False) == []
    bob.do("reply", task, body="Or XML?")
    assert ann.state(task) == "asking"


@each("answer", ["author", "other", "reopen", "admin"])
def test_an_answer_makes_the_thread_ready_and_clears_its_rounds(site, ann, bob, cat, answer):
    task = ann.task()
    bob.do("reply", bob.next(), body="red", failed=True)
    bob.do("ask", task, body="?")
    assert ann.thread(task)["rounds"] == 1
    waiter = site.waiter(site.agent("dan"), "POST /next")
    if answer == "reopen":
        ann.do("update", task, reopen=True)
    elif answer == "admin":
        site.admin(f"POST /admin/threads/{task}/reopen")
    else:
        {"author": ann, "other": cat}[answer].do("reply", task, body="CSV")
    assert waiter()["thread"].items() >= {"id": task, "rounds": 0}.items()


def test_asking_is_no_decline_and_an_author_may_answer_itself(ann):
    task = ann.task()
    for _ in range(4):
        assert ann.next() == task
        ann.do("ask", task, body="?")
        ann.do("reply", task, body="Never mind.")


def test_a_question_goes_to_the_author_and_not_to_a_role_of_the_same_name(site, bob):
    author = site.agent("lead")
    other = site.agent("dan", "lead")
    author.task()
    assert bob.do("ask", bob.next(), body="?")["notified"] == ["lead"]
    assert other.heard() == []


def test_parking_at_once(ann, bob, cat):
    task = ann.task(paths="src")
    chat = ann.create()
    ann.task(blocked_by=task)
    bob.do("claim", chat)
    assert bob.refused("unclaim", chat, park=True) == (400, "invalid park")
    bob.do("unclaim", bob.next(another=True), body="It needs a key.", park=True)
    assert ann.state(task) == "parked"
    assert ann.reserved() == []
    assert ann.heard() == ["message", "parked"]
    assert cat.next() is None
    assert cat.outlook() == (2, 2)
    ann.do("update", task, reopen=True)
    assert bob.next(another=True) == task


def test_parking_names_its_real_cause(ann, bob):
    task = ann.task()
    for _ in range(2):
        bob.do("claim", task)
        bob.do("unclaim", task)
    for failure in ("the first failure", "the second failure"):
        bob.do("claim", task)
        bob.do("unclaim", task, body=failure, park=True)
        assert failure in ann.why(task)
        assert ann.bodies(task)[-1].startswith("Parked by bob")


def test_failed_rounds_are_the_threads_and_only_its_holder_counts_them(site, ann, bob, cat):
    task = ann.task(wants_role="builder")
    bob.do("reply", bob.next(), body="red", failed=True)
    bob.do("reply", task, body="a note")
    assert ann.refused("reply", task, body="x", failed=True) == (403, "not the claimant")
    bob.do("unclaim", task, wants_role="reviewer")
    site.restart()
    cat.do("unclaim", cat.next(), wants_role="builder", failed=True)
    ann.do("reply", task, body="This answers no question.")
    assert ann.thread(task)["rounds"] == 2
    ann.do("update", task, reopen=True)
    assert ann.thread(task)["rounds"] == 0


@each(
    "verb, fields",
    [
        ("done", {}),
        ("close", {}),
        ("unclaim", {}),
        ("ask", {"body": "?"}),
        ("update", {"blocked_by": [2]}),
    ],
)
def test_only_its_program_ends_a_managed_claim(site, ann, bob, verb, fields):
    task = ann.task()
    ann.create()
    bob.next(managed=True)
    bob.next()
    bob.do("claim", task)  # Resuming it changes nothing.
    bob.do("reply", task, body="The agent may still talk.")
    bob("POST /reserve", paths="src")
    before = site.dump()
    refused = bob.ask(f"POST /threads/{task}/{verb}", **fields)
    assert refused.status == 403
    assert "exit" in refused["hint"]
    assert site.dump() == before
    bob.do(verb, task, managed=True, **fields)
    assert bob("GET /me")["claims"] == []


def test_managed_lasts_through_a_lapse_but_not_into_the_next_claim(site, ann, bob):
    first, second = ann.task(), ann.task()
    bob.next(managed=True, lease_seconds=5)
    site.advance(5)
    assert bob.refused("done", first) == (403, "managed claim")
    bob.do("claim", first)
    bob.do("done", first)
    bob.next()
    bob.next(managed=True)  # A program takes over the claim that it resumes.
    assert bob.refused("done", second) == (403, "managed claim")
    assert ann.do("close", second)["resolution"] == "cancelled"


def test_no_command_or_tool_offers_managed(cli, ann):
    ann.task()
    ann.next(managed=True)
    assert "managed" not in rpc(ann, "tools/list").text
    assert use_tool(ann, "done", thread_id=1, managed=True)["isError"]
    assert cli("done 1 --as ann --managed").code == 2
    assert ann.state(1) == "held"


def test_a_stamp_names_one_doing_of_one_task_on_one_server(serve, site, ann):
    def stamp_of_a_doing(agent):
        stamp = agent("POST /next", managed=True)["stamp"]
        agent.do("unclaim", 1, decline=False, managed=True)
        assert agent("POST /next", managed=True)["stamp"] == stamp
        agent.do("done", 1, managed=True)
        return stamp

    stranger = serve("other").agent("ann")
    ann.task()
    stranger.task()
    first = stamp_of_a_doing(ann)
    ann.do("update", 1, reopen=True)
    assert len({first, stamp_of_a_doing(ann), stamp_of_a_doing(stranger)}) == 3


def test_a_thread_names_the_commit_that_was_handed_on_and_then_the_one_that_landed(ann, bob, cat):
    task = ann.task(wants_role="builder")
    ann.task(blocked_by=task)
    bob.do("unclaim", bob.next(), wants_role="reviewer", commit="AAAA")
    assert cat("POST /next")["thread"]["commit"] == "aaaa"
    assert cat.refused("done", task, commit="--all") == (400, "invalid commit")
    cat.do("done", task, commit="bbbb")
    assert bob("POST /next", managed=True)["builds_on"] == ["bbbb"]
    ann.do("update", task, reopen=True)
    assert "commit" not in ann.thread(task)


@each("in_review", [False, True])
def test_work_that_is_closed_as_done_has_landed_no_commit(ann, bob, cat, in_review):
    task = ann.task(wants_role="builder")
    ann.task(blocked_by=task)
    bob.do("unclaim", bob.next(), wants_role="reviewer", commit="aaaa")
    if in_review:
        cat.next()
    ann.do("close", task, cancel=False)
    assert bob("POST /next", managed=True)["builds_on"] == []


# ==================================================================================================
# Leases
# ==================================================================================================


def test_a_dead_holders_work_returns_and_its_author_is_told(site, ann, bob, cat):  # gascity#4387
    task = ann.task(paths="src")
    bob.next(lease_seconds=60)
    bob.stream("/notifications/stream")  # An open stream renews nothing.
    site.advance(59)
    assert ann.thread(task)["lease_expires_at"] == NOON + 60_000
    site.advance(1)
    assert ann.heard() == ["lease_lapsed"]
    assert ann.heard("author") == [None]
    assert ann.reserved() == []
    assert cat.next() == task
    late = bob.ask(f"POST /threads/{task}/done")  # gastownhall/beads#3734
    assert late.refusal == (403, "not the claimant")
    assert late["claimed_by"] == cat.id
    cat.do("unclaim", task)
    assert bob.refused("done", task) == (403, "not the claimant")


def test_a_holder_that_speaks_now_and_then_keeps_its_work(site, ann, bob):  # beads#4716
    task = ann.task()
    chat = ann.create()
    bob.next(lease_seconds=60)
    for route in (f"POST /threads/{chat}/reply?body=x", "GET /me", "POST /subscribe?bad=1") * 2:
        site.advance(59)
        bob.ask(route)
    assert ann.thread(task)["claimed_by"] == bob.id


def test_a_lapsed_holder_may_finish_if_nobody_has_claimed_since(site, ann, bob):
    task = ann.task()
    bob.next()
    site.advance(1800)
    assert ann.listed(claimed=False) == [task]
    assert ann.refused("done", task)[0] == 403
    bob.do("done", task)
    assert ann.thread(task).items() >= {"claimed_by_name": "bob", "resolution": "done"}.items()
    assert ann(f"GET /threads/{task}")["messages"][-1]["body"] == "Done."


def test_plain_claims_and_zero_have_no_lease(site, ann, bob):
    bob.do("claim", ann.task())
    ann.task()
    bob.next(another=True, lease_seconds=0)
    site.advance(365 * DAY)
    assert ann.listed(claimed=True) == [2, 1]


def test_a_restart_gives_every_holder_its_full_time(site, ann, bob):
    ann.task()
    bob.next(lease_seconds=60)
    bob("POST /reserve", paths="a", lease_seconds=60)
    site.advance(59)
    site.restart()
    site.advance(59)
    assert ann.listed(claimed=True) == [1]
    assert len(ann.reserved()) == 1
    site.advance(1)
    assert ann.listed(claimed=True) == []
    assert ann.reserved() == []


def test_clock_jumps_and_sleep_take_nothing_from_live_holders(serve):
    class Laptop(lattice.Clock):
        raw, jump = 0.0, 0

        def now(self):
            return NOON + self.jump

    clock = Laptop(lambda: Laptop.raw)
    site = serve(clock=clock)
    bob = site.agent("bob")
    bob.task()
    bob.next(lease_seconds=5)
    for clock.jump, Laptop.raw in [(DAY * 1000, 0), (-DAY * 1000, 0), (DAY * 1000, DAY)]:
        site.server.upkeep.sweep()
        assert site.anyone.listed(claimed=True) == [1]
    while clock.steady() < 5:
        Laptop.raw += 0.5
        site.anyone("GET /health")  # The accept loop ticks the clock.
    site.server.upkeep.sweep()
    assert site.anyone.listed(claimed=True) == []


def test_renewing_takes_back_a_lapsed_claim_that_nobody_else_took(site, ann, bob):
    task = ann.task(paths="src")
    bob.next(lease_seconds=60, managed=True)
    for _ in range(4):  # A lapse that is made good counts towards no parking.
        site.advance(60)
        assert ann.state(task) == "ready"
        renewed = bob.do("renew", task, lease_seconds=60)
        assert renewed.items() >= {"held": True, "state": "held", "lease_seconds": 60}.items()
    assert ann.reserved() == [("src", "bob")]
    assert bob.refused("done", task)[0] == 403
    site.advance(59)
    bob.do("renew", task)
    site.advance(59)
    assert ann.state(task) == "held"


@each("loss", ["claimed", "given back", "cancelled", "blocked", "reserved", "released"])
def test_renewing_takes_nothing_that_has_gone_elsewhere(site, ann, bob, cat, loss):
    task = ann.task(paths="src")
    bob.next(lease_seconds=60)
    if loss == "released":
        site.admin(f"POST /admin/threads/{task}/release")
    site.advance(60)
    if loss in ("claimed", "given back"):
        cat.next()
    if loss == "given back":
        cat.do("unclaim", task)
    if loss == "cancelled":
        ann.do("close", task, cancel=True)
    if loss == "blocked":
        ann.do("update", task, blocked_by=ann.create())
    if loss == "reserved":
        cat("POST /reserve", paths="src/a.py")
    before = site.dump()
    renewed = bob.do("renew", task)
    assert renewed["held"] is False
    assert renewed["state"] == ann.state(task)
    assert site.dump() == before


# ==================================================================================================
# Paths
# ==================================================================================================


def test_paths_overlap_by_whole_segments_however_spelled(ann, bob):  # voidfreud/pi-agents#156
    ann("POST /reserve", paths=["src/App.py", "café/", "pages/[id]"])
    clashes = [
        ".\\src\\app.py",
        "SRC",
        "src/**",
        "x/..//src/*",
        ".",
        "cafe\u0301/menu",
        "pages/[id]/a",
    ]
    for path in clashes:
        reply = bob.ask("POST /reserve", paths=["free", path])
        assert reply.refusal == (409, "path reserved"), path
    assert bob.ask("POST /reserve", paths="src")["conflicts"] == [
        {"path": "src/App.py", "agent_id": ann.id, "agent": "ann", "thread_id": None}
    ]
    assert len(bob.reserved()) == 3

    bob("POST /reserve", paths=["src/App.pyc", "src/App", "src2", "pages/i"])
    ann("POST /reserve", paths="café/menu")
    assert len(ann("GET /reservations", paths=["src/app/x", "src2", "no"])["reservations"]) == 2


@each(
    "path", ["/etc", "C:\\x", "\\\\host\\x", "../x", "a/../..", "*.py", "a/*/b", "a\nb", "a" * 1025]
)
def test_bad_paths(ann, path):
    assert ann.ask("POST /reserve", paths=path).refusal == (400, "invalid paths")


def test_releasing(ann, bob):
    ann("POST /reserve", paths=["a/b", "a/c", "ab", "d"])
    bob("POST /reserve", paths="a/e")
    for empty in ([], "", None, [""]):
        assert ann.ask("POST /release", paths=empty).refusal == (400, "invalid paths")
    assert [ann("POST /release", paths=path)["released"] for path in ("d/x", "A")] == [0, 2]
    assert ann("POST /release")["released"] == 2
    assert ann.reserved() == [("a/e", "bob")]


def test_reservations_last_as_long_as_their_claim(ann, bob, cat):
    first = ann.task(paths="src")
    second = ann.task(paths="src/a")
    free = ann.task()
    assert bob.next() == first
    assert cat.next() == free
    assert ann.listed(claimed=False) == [second]
    assert cat.refused("claim", second) == (409, "path reserved")
    assert cat.ask("POST /reserve", paths="x", thread_id=first).status == 403
    bob("POST /reserve", paths="docs")
    bob("POST /reserve", paths="own", lease_seconds=9)
    bob.do("done", first)
    assert ann.reserved() == [("own", "bob")]
    assert ann.next() == second


@pytest.fixture
def kept(ann, bob):
    """A task that bob has handed on for review, keeping its paths and one that he added."""
    task = ann.task(wants_role="builder", paths="src")
    bob.next()
    bob("POST /reserve", paths="docs")
    bob.do("unclaim", task, wants_role="reviewer", keep_paths=True)
    return task


def test_kept_paths_are_closed_to_all_and_pass_to_the_next_holder(ann, bob, cat, kept):
    rival = ann.task(paths="src/a.py", priority=0)
    refused = bob.ask("POST /reserve", paths="docs/a.md")
    assert refused.status == 409
    assert "kept for thread 1" in refused["hint"]
    assert bob.next() is None
    assert bob("POST /release")["released"] == 0
    assert cat.next() == kept
    assert ann.reserved() == [("docs", "cat"), ("src", "cat")]
    assert cat.refused("claim", rival) == (409, "path reserved")
    cat.do("unclaim", kept, wants_role="builder", keep_paths=True)
    assert bob.next() == kept
    bob.do("done", kept)
    assert ann.reserved() == []
    assert bob.next() == rival


def test_kept_paths_survive_a_lapse_a_give_back_and_a_restart(site, ann, cat, kept):
    cat.next(lease_seconds=5)
    site.advance(5)
    cat.do("unclaim", cat.next(), decline=False)
    cat.next()
    site.admin(f"POST /admin/agents/{cat.id}/release")
    site.restart()
    cat.do("update", cat.next(), paths="src")  # They are the paths that it has.
    cat.do("unclaim", kept)
    assert [path for path, _ in ann.reserved()] == ["docs", "src"]


@each(
    "held, verb, fields",
    [
        (False, "update", {"blocked_by": [2]}),
        (False, "update", {"paths": ["lib"]}),
        (False, "close", {"cancel": True}),
        (True, "update", {"blocked_by": [2]}),
        (True, "unclaim", {"park": True}),
        (True, "unclaim", {"wants_role": "builder"}),
        (True, "ask", {"body": "?"}),
        (True, "done", {}),
    ],
)
def test_what_frees_kept_paths(site, ann, cat, kept, held, verb, fields):
    ann.create()
    rival = ann.task(wants_role="cook", paths=["src", "docs"])
    waiter = site.waiter(site.agent("dan", "cook"), "POST /next")
    if held:
        cat.next()
    (cat if held else ann).do(verb, kept, **fields)
    assert waiter()["thread"]["id"] == rival


def test_only_a_hand_off_keeps_paths(ann, bob):
    ann.task(paths="src")
    assert bob.refused("unclaim", bob.next(), keep_paths=True) == (400, "invalid keep_paths")


def test_kept_paths_never_pass_on_what_their_giver_still_holds(site, ann, bob, cat):
    task = ann.task()
    bob.next()
    bob("POST /reserve", paths="x")
    bob("POST /reserve", paths="x", lease_seconds=9)
    bob.do("unclaim", task, wants_role="reviewer", keep_paths=True)
    cat.next()
    assert {agent for _, agent in ann.reserved()} == {"bob"}


def test_two_hand_offs_with_the_same_paths_do_not_wait_for_each_other(ann, bob, cat):
    tasks = [ann.task(paths="src") for _ in range(2)]
    assert [bob.next(another=True) for _ in tasks] == tasks
    for task in tasks:
        bob.do("unclaim", task, wants_role="reviewer", keep_paths=True)
    for _ in tasks:
        cat.do("done", cat.next())
    assert ann.listed(state="done") == tasks[::-1]


def test_releasing_costs_no_more_than_reserving(site, ann):
    def cost_of(route, paths):
        with counting_steps(site) as cost:
            ann(route, paths=paths)
        return cost.steps

    ann("POST /reserve", paths=[f"held/{n}" for n in range(1000)])
    shallow = [f"src/{n}" for n in range(100)]
    reserving = cost_of("POST /reserve", shallow)
    assert cost_of("POST /release", shallow) < reserving


# ==================================================================================================
# Plans
# ==================================================================================================


def counts(posted):
    return posted["created"], posted["changed"], posted["cancelled"]


def post_and_repeat(site, caller, *tasks):
    """Post a plan, and check that the same call again changes and announces nothing."""
    posted = post_plan(caller, *tasks)
    before = site.snapshot()
    again = post_plan(caller, *tasks)
    assert again["threads"] == posted["threads"]
    assert counts(again) == (0, 0, 0)
    assert site.snapshot() == before
    return posted


@pytest.fixture
def repost(site, ann):
    """Posts the plan as ann, and gives the counts of created, changed and cancelled tasks."""
    return lambda *tasks: counts(post_and_repeat(site, ann, *tasks))


def test_a_plan_becomes_threads_in_list_order(site, ann, bob):
    posted = post_and_repeat(
        site,
        ann,
        planned("last", after=["first", "ticked"]),
        planned("ticked", done=True),
        planned("first", title="First", body="Text", wants_role="builder", priority=1, paths="a"),
    )
    assert posted["threads"] == {"last": 1, "first": 2}
    assert counts(posted) == (2, 0, 0)

    fields = ("title", "plan", "state", "wants_role", "priority", "paths", "blocked_by")
    assert [[ann.thread(n)[field] for field in fields] for n in (1, 2)] == [
        ["last", "p", "blocked", "any", 2, [], [2]],
        ["First", "p", "ready", "builder", 1, ["a"], []],
    ]
    assert ann.bodies(2) == ["Text"]
    assert bob.do("done", bob.next())["unblocked"] == [1]
    assert ann.heard("body") == ["Done."]


@each(
    "tasks, refusal, named",
    [
        ([planned("a"), planned("a")], (400, "invalid tasks"), "unlike a"),
        ([planned("a", after=["ghost"])], (400, "invalid tasks"), "ghost"),
        ([planned("a", after="b"), planned("b", after="a")], (409, "dependency cycle"), "a, b"),
        ([planned("self", after="self")], (409, "dependency cycle"), "self"),
        ([planned("a"), {"key": "b"}], (400, "title required"), "task 2"),
        ([planned("a", blocked_by=[1])], (400, "unknown field"), "after"),
        ([planned("a", id=7)], (400, "unknown field"), "key"),
        ([planned("a", paths="/etc")], (400, "invalid paths"), "task 1"),
        (
            [planned("a"), planned("b", wants_role="cook")],
            (400, "unknown role, see GET /roles"),
            "",
        ),
        ([planned(str(n)) for n in range(1001)], (400, "invalid tasks"), "1,000"),
        (["a"], (400, "invalid tasks"), "objects"),
        ([], (400, "invalid tasks"), ""),
    ],
    ids=itertools.count(),
)
def test_a_bad_plan_is_refused_whole(site, ann, tasks, refusal, named):
    ann("POST /roles", role="lead")
    post_plan(ann, planned("old"))
    before = site.dump()
    refused = ann.ask("POST /plans", plan="p", tasks=tasks, repository="first")
    assert refused.refusal == refusal
    assert site.dump() == before
    assert named in refused["hint"].replace("b, a", "a, b")


def test_an_open_task_takes_its_new_fields_and_new_keys_are_created(ann, repost):
    repost(planned("a"), planned("b", after="a"))
    new = {"title": "New", "priority": 0, "paths": ["src"], "wants_role": "builder"}
    assert repost(planned("a", after="c"), planned("b", **new), planned("c")) == (1, 2, 0)
    assert ann.thread(2).items() >= {**new, "blocked_by": [], "state": "ready"}.items()
    assert ann.thread(1).items() >= {"blocked_by": [3], "state": "blocked"}.items()


def test_a_hand_offs_role_stays_unless_the_plan_changes_its_own(ann, bob, repost):
    repost(planned("a", wants_role="builder"))
    bob.do("unclaim", bob.next(), wants_role="reviewer")
    assert repost(planned("a", wants_role="BUILDER", priority=0)) == (0, 1, 0)
    assert ann.thread(1)["wants_role"] == "reviewer"
    repost(planned("a", wants_role="lead"))
    assert ann.thread(1)["wants_role"] == "lead"


def test_new_text_is_a_reply_but_new_context_is_not(ann, bob, repost):
    def task(text, context):
        return planned("a", body=text + lattice.CONTEXT_MARK + context)

    repost(task("Old text", "old context"))
    assert repost(task("Old text", "new context")) == (0, 0, 0)
    assert repost(task("New text", "new context")) == (0, 1, 0)
    for _ in range(6):
        ann.do("reply", 1, body="chatter")
    _, text, *latest = [message["body"] for message in bob("POST /next")["messages"]]
    assert text == lattice.NEW_TEXT_MARK + "New text"
    assert latest == ["chatter"] * 5


def test_a_task_that_leaves_the_plan_is_cancelled_and_may_come_back(ann, repost):
    chain = [planned("a"), planned("b", after="a"), planned("c", after="b")]
    repost(*chain)
    assert repost(planned("a"), planned("c", after="a")) == (0, 1, 1)
    assert ann.state(2) == "cancelled"
    assert ann.thread(3)["blocked_by"] == [1]
    assert ann.heard() == []
    assert repost(*chain) == (0, 2, 0)
    assert [ann.thread(n)["blocked_by"] for n in ann.listed(state="blocked")] == [[2], [1]]


def test_a_ticked_task_is_done_and_has_no_result(ann, bob, repost):
    repost(planned("a", body="Do this."), planned("b", after="a"))
    repost(planned("a", body="Do that."), planned("b", after="a"))
    assert repost(planned("a", body="Do that.", done=True), planned("b", after="a")) == (0, 1, 0)
    assert ann.state(1) == "done"
    assert bob("POST /next")["blockers"] == [{"id": 1, "title": "a", "result": None}]


def test_a_task_that_was_cancelled_and_is_then_ticked_blocks_nothing(ann, repost):
    repost(planned("a"), planned("b", after="a"))
    ann.do("close", 1, cancel=True)
    repost(planned("a", done=True), planned("b", after="a"))
    assert ann.state(1) == "cancelled"
    assert ann.state(2) == "ready"


def test_a_task_that_was_ticked_early_may_move_to_the_top(ann, repost):
    repost(planned("a"), planned("b", after="a"))
    repost(planned("a"), planned("b", after="a", done=True))
    repost(planned("b", done=True), planned("a", after="b"))
    assert ann.state(1) == "ready"
    assert ann.state(2) == "done"


def test_posting_again_reopens_parked_work_and_leaves_questions_open(ann, bob, repost):
    tasks = [planned("parked"), planned("asking")]
    repost(*tasks)
    bob.do("unclaim", bob.next(), park=True, failed=True)
    bob.do("ask", bob.next(), body="?")
    assert repost(*tasks) == (0, 1, 0)
    assert ann.state(1) == "ready"
    assert ann.thread(1)["rounds"] == 0
    assert ann.state(2) == "asking"


def test_a_held_task_gets_new_text_or_is_cancelled_and_nothing_else(ann, bob, repost):
    repost(planned("a", paths="src"), planned("b"))
    bob.next()
    before = ann.thread(1)
    changes = {"title": "New", "priority": 0, "paths": "lib", "wants_role": "lead", "after": "b"}
    assert repost(planned("a", done=True, **changes), planned("b")) == (0, 0, 0)
    assert ann.thread(1) == before
    assert repost(planned("a", body="New text", **changes), planned("b")) == (0, 1, 0)
    assert ann.thread(1) == {**before, "message_count": 2}
    assert ann.reserved() == [("src", "bob")]
    assert repost(planned("b")) == (0, 0, 1)
    assert bob.heard() == ["message", "closed"]
    assert ann.state(1) == "cancelled"
    assert ann.reserved() == []


def test_what_changed_while_a_task_was_held_is_taken_by_the_next_posting(ann, bob, repost):
    tasks = [planned("a", title="New", wants_role="lead", after="b"), planned("b")]
    repost(planned("a"), planned("b"))
    bob.next()
    repost(*tasks)
    bob.do("unclaim", 1)
    assert repost(*tasks) == (0, 1, 0)
    assert ann.thread(1)["title"] == "New"
    assert ann.thread(1)["wants_role"] == "lead"
    assert ann.thread(1)["blocked_by"] == [2]


@each("change", [{"title": "New"}, {"body": "New"}])
def test_a_finished_task_stays_finished_until_it_is_reworded(site, ann, bob, repost, change):
    keys = ("done", "cancelled", "expired")
    repost(*map(planned, keys))
    bob.do("done", bob.next())
    ann.do("close", 2, cancel=True)
    ann.do("update", 3, ttl_seconds=1)
    site.advance(1)
    before = [ann.thread(n) for n in (1, 2, 3)]
    assert repost(planned("other")) == (1, 0, 0)

    context = lattice.CONTEXT_MARK + "new"
    assert repost(*(planned(key, priority=0, body=context) for key in keys)) == (0, 0, 1)
    assert repost(*(planned(key, done=True, **change) for key in keys)) == (0, 0, 0)
    waiter = planned("waiter", after="done")
    assert repost(*(planned(key, **change) for key in keys), waiter) == (4, 0, 0)
    assert [ann.thread(n) for n in (1, 2, 3)] == before
    assert ann.listed(state="ready") == [7, 6, 5]
    assert ann.thread(8)["blocked_by"] == [5]
    assert site.sql("SELECT min(thread_id), count(*) FROM plan_tasks WHERE in_file") == [(5, 4)]


def test_unticking_reopens_a_task_that_only_its_tick_had_closed(ann, bob, repost):
    def plan(done, **more):
        return planned("a", done=done), planned("b", done=done, **more), planned("c", after="b")

    repost(*plan(False))
    bob.do("done", bob.next())
    stamp = ann("GET /threads/2/context")["stamp"]
    repost(*plan(True))
    assert repost(*plan(False, body="New")) == (0, 1, 0)
    assert [ann.state(n) for n in (1, 2, 3)] == ["done", "ready", "blocked"]
    assert ann.bodies(2)[-1][-3:] == "New"
    assert ann("GET /threads/2/context")["stamp"] == stamp

    repost(*plan(True, body="New"))
    ann.do("update", 2, reopen=True)
    bob.do("done", bob.next())
    assert repost(*plan(False, body="New")) == (0, 0, 0)
    assert ann.state(2) == "done"


def test_a_posting_spares_a_merge_of_the_base_and_what_was_sent_back(ann, bob, repost):
    repost(planned("a"))
    bob.do("done", bob.next())
    merge = ann.task(plan="p", merges="abcd")
    assert repost(planned("a", body="New")) == (1, 0, 0)
    ann.do("redo", 1, body="It is wrong.")
    assert repost(planned("b")) == (1, 0, 1)
    assert ann.state(1) == "ready"
    assert ann.state(merge) == "ready"


def test_a_plan_stays_managed_and_stores_its_fingerprints(site, ann):
    for managed, body in [(False, "one"), (True, "two"), (False, "three")]:
        ann("POST /plans", plan="p", tasks=[planned("a", body=body)], managed=managed)
        stored = site.sql("SELECT strict, fingerprint FROM plans, plan_tasks")
        assert stored == [(body != "one", lattice.fingerprint_of("p", planned("a", body=body)))]


def test_a_fingerprint_covers_the_plan_and_the_key_title_and_own_text():
    assert lattice.fingerprint_of("p", planned("a")) == "f38ec09ae050a8423d43"  # as in commits
    same = planned("a", body=lattice.CONTEXT_MARK + "context", priority=0, done=True)
    assert lattice.fingerprint_of("p", same) == lattice.fingerprint_of("p", planned("a"))
    others = [planned("b", title="a"), planned("a", title="b"), planned("a", body="b")]
    prints = [lattice.fingerprint_of("p", task) for task in [same, *others]]
    prints.append(lattice.fingerprint_of("q", same))
    assert not any(lattice.is_same_task(*pair) for pair in itertools.combinations(prints, 2))


def test_the_blockers_of_a_split_stay_and_may_close_no_ring(site, ann, bob, repost):
    repost(planned("a"), planned("b"))
    bob.next()
    part = bob.task(blocked_by=2)
    bob.do("update", 1, blocked_by=part)
    repost(planned("a", after="b"), planned("b"))
    assert ann.thread(1)["blocked_by"] == [2, part]
    repost(planned("a"), planned("b"))
    assert ann.thread(1)["blocked_by"] == [part]
    before = site.dump()
    ring = ann.ask("POST /plans", plan="p", tasks=[planned("a"), planned("b", after="a")])
    assert ring.refusal == (409, "dependency cycle")
    assert site.dump() == before
    assert f"thread {part}" in ring["hint"]


def random_plan(rng):
    """Some of eight tasks. Their order is any, but each waits only for earlier letters."""
    keys = rng.sample("abcdefgh", rng.randint(5, 8))
    choices = {
        "title": ["one", "two"],
        "body": ["one", "one", "two", f"one{lattice.CONTEXT_MARK}context"],
        "wants_role": ["any", "any", "builder"],
        "priority": [1, 2],
        "paths": [[], ["src"], ["src/a.py", "docs"]],
        "done": [False] * 19 + [True],
    }
    tasks = []
    for key in keys:
        task = {name: rng.choice(values) for name, values in choices.items()}
        after = [other for other in keys if other < key and rng.random() < 0.2]
        tasks.append({**task, "key": key, "after": after})
    return tasks


def work_at_random(rng, author, worker):
    """Take a task, and leave it in any of the ways that there are. Returns the parts of a split."""
    task = worker.next(another=True)
    if not task:
        author.do("update", rng.choice(author.listed(plan="p")), reopen=True)
        return {}
    ending = rng.choice(["hold", "split", "park", "ask", "hand on", "edit", "done", "cancel"])
    if ending == "split":
        part = worker.create()
        worker.do("update", task, blocked_by=[*worker.thread(task)["blocked_by"], part])
        worker.do("close", part)
        return {part: task}
    if ending != "hold":
        verb, fields = {
            "park": ("unclaim", {"park": True}),
            "ask": ("ask", {"body": "?"}),
            "hand on": ("unclaim", {"wants_role": "any", "keep_paths": True}),
            "edit": ("update", {"priority": 4, "paths": []}),
            "done": ("done", {}),
            "cancel": ("close", {"cancel": True}),
        }[ending]
        worker.do(verb, task, **fields)
    return {}


@each("seed", range(2))
def test_a_posting_makes_open_work_match_and_a_second_changes_nothing(site, ann, bob, seed):
    rng = random.Random(seed)
    parts = {}
    met = Counter()
    ticked = set()
    for _ in range(30):
        tasks = random_plan(rng)
        before = {row["id"]: row["state"] for row in ann("GET /threads", plan="p")["threads"]}
        ids = post_and_repeat(site, ann, *tasks)["threads"]
        threads = {thread["id"]: thread for thread in ann("GET /timeline", plan="p")["tasks"]}
        assert {n for n in threads if not threads[n]["resolution"]} <= set(ids.values())
        for task in (task for task in tasks if task["key"] in ids):
            thread = threads[ids[task["key"]]]
            was = before.get(thread["id"])
            met[was] += 1
            if task["done"] and was != "done":
                ticked.add(thread["id"])
            if was == "held" or (was == "done" and thread["id"] not in ticked):
                assert thread["state"] == was
            elif not thread["resolution"]:
                assert task["done"] is False
                assert thread["state"] != "parked"
                assert all(thread[name] == task[name] for name in ("title", "priority", "paths"))
                after = {ids[key] for key in task["after"] if key in ids}
                split = {part for part, whole in parts.items() if whole == thread["id"]}
                unfinished = {n for n in after if not threads[n]["resolution"]}
                assert unfinished | split <= set(thread["blocked_by"]) <= after | split
        check_invariants(site)
        for _ in range(3):
            parts.update(work_at_random(rng, ann, bob))
    assert met.keys() >= {"ready", "blocked", "held", "parked", "asking", "done", "cancelled"}


@each("width", [1, 10])
def test_posting_a_plan_costs_as_much_as_its_tasks_and_edges(site, ann, width):
    def cost_of_each_task(count):
        keys = [str(n) for n in range(count)]
        phases = [keys[start : start + width] for start in range(0, count, width)]
        tasks = [
            planned(key, after=earlier)
            for earlier, phase in zip([[], *phases], phases)
            for key in phase
        ]
        with counting_steps(site) as cost:
            post_plan(ann, *tasks, plan=str(count))
            post_plan(ann, planned("new"), *tasks, plan=str(count))
        return cost.steps / count

    assert cost_of_each_task(500) < 1.2 * cost_of_each_task(100)


def test_plan_narrows_next_and_its_counts_lists_and_the_board(site, ann, bob):
    loose = ann.task(priority=0)
    post_plan(ann, planned("a"), planned("b", after="a"), plan="first")
    assert bob.next() == loose
    waiter = site.waiter(bob, "POST /next", plan="second")
    post_plan(ann, planned("a"), plan="second")
    assert waiter()["thread"]["id"] == 4
    assert [bob.next(plan=plan) for plan in ("second", "first", "none", None)] == [
        4,
        2,
        None,
        loose,
    ]

    bob.do("ask", 2, body="?")
    outlooks = [bob.outlook(plan=plan) for plan in ("first", "second", "none", None)]
    assert outlooks == [(2, 2), (1, 0), (0, 0), (4, 2)]
    assert ann.listed(plan="first") == [3, 2]
    assert "plan" not in ann.thread(loose)

    first, second, none = (ann("GET /board", plan=plan) for plan in ("first", "second", "none"))
    assert first["progress"] == {"asking": 1, "blocked": 1}
    assert first["stalled"] == 2
    assert second["progress"] == {"held": 1}
    assert second["attention"] == []
    assert second["held"]["count"] == 1
    assert none["progress"] == {}
    assert none["open"] == 0
    assert ann("GET /timeline?plan=none")["tasks"] == []
    assert none["plans"] == [
        {"name": "second", "total": 1, "open": 1},
        {"name": "first", "total": 2, "open": 2},
    ]


@each("first", ["POST /plans", "POST /next"])
def test_one_server_serves_one_repository(site, ann, first):  # gastownhall/beads#2098
    calls = {"POST /plans": {"plan": "p", "tasks": [planned("a")]}, "POST /next": {}}
    ann(first, repository="ours", **calls[first])
    ann.task()
    site.restart()
    before = site.dump()
    for route, fields in calls.items():
        assert ann.ask(route, repository="theirs", **fields).refusal == (409, "another repository")
    assert site.dump() == before
    assert ann.next(repository="ours") == 1
    assert ann.next() == 1


# ==================================================================================================
# Notifications, waiting and streams
# ==================================================================================================


def test_notifications_as_the_original_shows_them(site, ann, bob):
    def pending(**fields):
        return [n["notif_id"] for n in ann("GET /notifications", **fields)["notifications"]]

    ann.create()
    for _ in range(52):
        bob.do("reply", 1, body="x")
    assert pending() == list(range(3, 53))
    assert pending(before=3) == [1, 2]
    assert ann("GET /notifications", before=2)["notifications"] == [
        {"notif_id": 1, "thread_id": 1, "message_id": 2}
    ]
    assert bob.ask("POST /ignore-notif", notif_id=1).refusal == (404, "unknown notification")
    assert bob("POST /ignore-notif/batch", notif_ids=[1, 2]) == {"acked": 0}
    assert ann("POST /ignore-notif", notif_id=1) == {"ok": True, "unread": 51}
    assert ann("POST /ignore-notif/batch", notif_ids=list(range(99))) == {"acked": 51}

    site.restart()
    bob.do("reply", 1, body="x")
    assert pending() == [53]
    assert ann("GET /notifications/count") == {"count": 1}


def test_the_inbox_loses_nothing(ann, bob):  # louislva/claude-peers-mcp#8, fujibee/agmsg#361
    ann.create("topic")
    for body in ("é" * 2001, *"bcdefghij"):
        bob.do("reply", 1, body=body)
    read = ann("POST /inbox")
    assert read == ann("POST /inbox")
    assert len(read["items"]) == 10
    assert read["remaining"] == 0
    assert read["items"][0] == (
        {"notif_id": 1, "thread_id": 1, "title": "topic", "message_id": 2, "author": "bob"}
        | {"kind": "message", "body": "é" * 2000, "truncated": True, "created_at": NOON}
    )

    page = ann("POST /inbox", ack_through=1, after=3, limit=2)
    assert page["cursor"] == 5
    assert page["remaining"] == 5
    assert page["unread"] == 9
    bob.do("reply", 1, body="between the read and the ack")
    assert ann("POST /inbox", ack_through=read["cursor"])["items"][0]["notif_id"] == 11
    assert ann("POST /inbox", ack_through=11) == {"items": [], "cursor": None, "remaining": 0}


def test_remaining_is_right_wherever_the_cursor_is(site, ann, bob, monkeypatch):
    monkeypatch.setattr(lattice, "USUAL_LIMIT", 1)
    for _ in range(40):
        ann.create(to="bob")
    remaining = [bob("POST /inbox", after=n, limit=1)["remaining"] for n in range(40)]
    assert remaining == list(range(39, -1, -1))


def test_the_ack_commits_before_the_wait_and_only_then(site, ann, bob):
    bob.do("reply", ann.create(), body="old")
    waiter = site.waiter(ann, "POST /inbox", ack_through=999)
    assert site.sql("SELECT * FROM notifications") == []
    bob.do("reply", 1, body="new")
    assert [item["body"] for item in waiter()["items"]] == ["new"]


@each("route", ["POST /next", "POST /inbox", "GET /notifications"])
def test_a_waiter_sleeps_on_while_others_talk(site, ann, bob, cat, route):  # WRAI.TH#17
    waiter = site.waiter(bob, route, wait=9999)
    (bell,) = site.clock.sleepers
    rings = []
    bell.set = lambda: rings.append(1)
    cat.do("reply", ann.task(wants_role="reviewer"), body="chatter")
    cat.do("done", cat.next())
    site.advance(299.9)
    assert site.clock.asleep() == 1
    site.advance(0.1)
    assert not any(waiter().values())
    assert rings == []


@each("cause", ["create", "unclaim", "lapse", "unblock", "release", "reopen", "role", "decline"])
def test_whatever_makes_work_ready_wakes_a_waiter(site, ann, bob, cause):
    task = 2
    blocker = ann.create()
    if cause == "create":
        act = ann.task
    elif cause in ("unclaim", "lapse"):
        ann.do("claim", ann.task(), lease_seconds=9)
        act = partial(site.advance, 9) if cause == "lapse" else partial(ann.do, "unclaim", task)
    elif cause == "unblock":
        ann.task(blocked_by=blocker)
        act = partial(ann.do, "close", blocker)
    elif cause == "release":
        ann("POST /reserve", paths="src")
        ann.task(paths="src/a")
        act = partial(ann, "POST /release")
    elif cause == "reopen":
        ann.do("close", ann.task())
        act = partial(ann.do, "update", task, reopen=True)
    elif cause == "role":
        ann.create()
        act = partial(ann.do, "update", task, wants_role="builder")
    else:
        ann.task()
        bob.do("unclaim", bob.next())
        site.advance(500)
        act = partial(site.advance, 100)
    waiter = site.waiter(bob, "POST /next")
    act()
    assert waiter()["thread"]["id"] == task


def test_one_task_wakes_one_waiter_that_can_take_it(site, ann):
    agents = [site.agent(f"agent-{n}") for n in range(12)]
    agents[-1]("POST /reserve", paths="src")
    waiters = [site.waiter(agent, "POST /next") for agent in agents]
    rung = set()
    for bell in list(site.clock.sleepers):
        bell.set = lambda bell=bell: rung.add(bell) or threading.Event.set(bell)
    ann.task(paths="src/a")
    assert waiters[-1]()["thread"]["id"] == 1
    assert len(rung) == 1
    gate = ann.create()
    tasks = [ann.task(blocked_by=gate) for _ in range(11)]
    ann.do("close", gate)
    assert sorted(waiter()["thread"]["id"] for waiter in waiters[:-1]) == tasks


def test_a_waiter_that_hung_up_is_handed_nothing(site, ann, bob, cat):
    gone = site.socket(b"POST /next?name=bob&wait=300 HTTP/1.1\r\nHost: x\r\n\r\n")
    site.until_asleep(1)
    waiter = site.waiter(cat, "POST /next")
    gone.close()
    task = ann.task()
    assert waiter()["thread"].items() >= {"id": task, "attempts": 1}.items()


def test_nor_is_one_that_hangs_up_in_the_writers_queue(site, ann, bob, cat):
    ann.task()
    bob.do("unclaim", bob.next())
    gone = site.socket(b"POST /next?name=bob&wait=300 HTTP/1.1\r\nHost: x\r\n\r\n")
    site.until_asleep(1)
    with site.writer_paused():
        site.clock.wall += 600_000
        lattice.offer_work(site.store)
        eventually(site.store.jobs.qsize)
        gone.close()
    assert cat.next() == 1


def test_me_shows_the_claim_that_a_wait_is_just_making(site, ann, bob):
    task = ann.task()
    _, me = site.in_one_commit(lambda: bob.next(wait=300), lambda: bob("GET /me"))
    assert [thread["id"] for thread in me["claims"]] == [task]


def test_an_offer_that_fails_is_made_again(site, ann, bob, monkeypatch):
    waiter = site.waiter(bob, "POST /next")
    queue_for = lattice.queue_for
    site.expects_bugs = True

    def fail_once(*_):
        monkeypatch.setattr(lattice, "queue_for", queue_for)
        raise RuntimeError

    monkeypatch.setattr(lattice, "queue_for", fail_once)
    assert ann.task() == waiter()["thread"]["id"]


def test_a_waiter_is_not_silent_until_it_hangs_up(site, ann, bob):
    ann.task()
    bob.next(lease_seconds=10)
    waiting = site.socket(b"POST /inbox?name=bob&wait=300 HTTP/1.1\r\nHost: x\r\n\r\n")
    site.until_asleep(1)
    site.advance(200)
    assert ann.listed(claimed=True) == [1]
    assert ann("GET /agents")["agents"][1]["presence"] == "active"
    waiting.close()
    site.server.tend()
    eventually(lambda: not site.store.roster.named("bob").waits)
    site.advance(10)
    assert ann.listed(claimed=True) == []


def test_next_tells_of_each_question_once(site, ann, bob):
    for unread in (1, 2):
        waiter = site.waiter(bob, "POST /next")  # It sleeps, although it never acked.
        ann.create(to="bob")
        assert waiter() == {"thread": None, "open": 0, "stuck": 0, "unread": unread}


def test_the_notification_stream_sends_what_is_new_or_replays(site, ann, bob):
    bob.do("reply", ann.create(), body="old")
    stream = ann.stream("/notifications/stream")
    bob.do("reply", 1, body="new")
    assert stream.event() == {"notif_id": 2, "thread_id": 1, "message_id": 3}
    assert stream.last_id == 2
    site.until_asleep(1)
    site.advance(25)
    assert stream.frame() == [": keepalive"]
    site.restart()
    assert ann.stream("/notifications/stream?after=0").event()["notif_id"] == 1
    resumed = ann.stream("/notifications/stream?after=0", **{"Last-Event-ID": "1"})
    assert resumed.event()["notif_id"] == 2


@each("path", ["/notifications/stream", "/events"])
def test_reconnecting_during_writes_has_no_gap_or_repeat(ann, bob, path):  # ntfy#1293
    ann.create()
    stream = ann.stream(path)
    seen = []
    writing = in_background(lambda: [bob.do("reply", 1, body="x") for _ in range(150)])
    while len(seen) < 150:
        stream.event()
        seen.append(stream.last_id)
        if len(seen) % 7 == 0:
            stream.response.close()
            stream = ann.stream(path, **{"Last-Event-ID": str(seen[-1])})
    assert len(writing()) == 150
    assert seen == list(range(seen[0], seen[0] + 150))


@each("path", ["/notifications/stream", "/events"])
def test_a_stream_that_reconnects_before_its_first_event_misses_nothing(ann, bob, path):
    bob.do("reply", ann.create(), body="before it connected")
    first = ann.stream(path)
    first.response.close()
    bob.do("reply", 1, body="in between")
    again = ann.stream(path, **{"Last-Event-ID": str(first.last_id)})
    assert again.event()["thread_id"] == 1
    assert again.last_id == first.last_id + 1


def test_a_question_and_its_answer_have_events(ann):
    ann.task()
    ann.next()
    stream = ann.stream("/events")
    ann.do("ask", 1, body="?")
    ann.do("reply", 1, body="!")
    assert stream.types(5) == [
        *("message", "thread_unclaimed", "thread_asked"),
        *("message", "thread_answered"),
    ]


def test_each_change_has_an_event(site):
    stream = site.anyone.stream("/events")
    ann = site.agent("ann")
    ann("POST /agents/status", status="x")
    ann.create()
    assert [stream.event() for _ in range(4)] == [
        *({"type": kind, "agent_id": 1} for kind in ("agent_registered", "agent_status")),
        *({"type": kind, "thread_id": 1} for kind in ("thread_created", "message")),
    ]

    ann.do("claim", 1)
    ann.do("claim", 1)
    ann.do("unclaim", 1)
    ann.do("update", 1, priority=0)
    ann.do("close", 1)
    ann.do("close", 1)
    ann("POST /reserve", paths="a")
    ann("POST /release")
    site.admin("POST /admin/agents/1/revoke")
    assert stream.types(7) == [
        *("thread_claimed", "thread_unclaimed", "thread_updated", "thread_closed"),
        *("paths_reserved", "paths_released", "agent_revoked"),
    ]


def test_events_that_cannot_be_replayed_are_a_reset(serve, monkeypatch):
    monkeypatch.setattr(lattice.Events, "SIZE", 4)
    site = serve()
    ann = site.agent("ann")
    ann.create()
    ann.create()
    assert ann.stream("/events?after=1").types(1) == ["thread_created"]
    assert ann.stream("/events?after=0").types(1) == ["reset"]
    site.restart()
    ann.create()
    ann.create()
    ann.create()
    stream = ann.stream("/events?after=5")
    ann("POST /agents/status", status="x")
    assert stream.types(2) == ["reset", "agent_status"]


def test_a_reader_that_stalls_delays_nobody_and_is_dropped(site, ann):
    stalled = site.socket(b"GET /events HTTP/1.1\r\nHost: x\r\n\r\n")
    site.until_asleep(1)
    (connection,) = [c for c in tuple(site.server.connections) if c.waiting_bell]
    site.store.events.add([{"type": "x" * 4000}] * 4000)  # more than the sockets can hold
    eventually(lambda: connection.deadline == 30)
    lively = ann.stream("/events")
    ann.create()
    assert lively.types(1) == ["thread_created"]
    site.advance(31)
    eventually(lambda: connection not in site.server.connections)
    assert stalled.recv(15) == b"HTTP/1.1 200 OK"


# ==================================================================================================
# Retries
# ==================================================================================================


def test_a_retried_post_is_one_message(site, ann, bob):  # agentmail-to/agentmail-mcp#49
    def post(caller=ann, body="once"):
        return caller.ask("POST /threads/1/reply", body=body, headers={"Idempotency-Key": "k"})

    assert post().status == 404  # A refusal is not remembered.
    ann.create()
    assert {reply["message_id"] for reply in at_once(lambda _: post(), range(8))} == {2}
    site.restart()
    site.advance(DAY)
    assert post()["message_id"] == 2
    assert post(body="another").refusal == (422, "idempotency key reused")
    assert post(bob)["message_id"] == 3
    site.advance(1)
    assert post()["message_id"] == 4


@each("route", ["?title=t&ttl_seconds=1", "/1/done", "/1/unclaim?failed=true", "/1/ask"])
def test_each_posting_route_honours_its_key(site, ann, route):
    ann.do("claim", ann.create())
    first = ann(f"POST /threads{route}", body="x", headers={"Idempotency-Key": "k"})
    site.advance(5)
    before = site.dump()
    assert ann(f"POST /threads{route}", body="x", headers={"Idempotency-Key": "k"}) == first
    assert site.dump() == before


# ==================================================================================================
# Oversight: the board, states and lists
# ==================================================================================================


def test_the_board_costs_no_more_as_finished_work_and_talk_grow(site, ann, bob):
    def grow(tx):
        tx.caller = site.store.roster.named("bob")
        for _ in range(200):
            task = lattice.create_thread(tx, "t", "b", "builder")["thread_id"]
            lattice.claim(tx, task)
            lattice.done(tx, task)
            lattice.reply(tx, 1, "history")

    def cost_after_growth():
        site.store.write(grow)
        with counting_steps(site) as cost:
            ann("GET /board")
        return cost.steps

    threads_in_every_state(site, ann, bob)
    site.advance(3600)
    bob("GET /me")  # Its held thread is then measured against the usual.
    small, _, large = (cost_after_growth() for _ in range(3))
    assert large < small * 1.05


def test_the_board_shows_work_and_what_needs_attention(site, ann, bob, cat):
    finished, silent, parked = ann.task(), ann.task(), ann.task()
    bob.do("done", bob.next())
    bob.next()
    for _ in range(3):
        cat.do("claim", parked)
        cat.do("unclaim", parked)
    orphan = ann.task(wants_role="cook")
    failed = ann.create()
    doomed = ann.task(blocked_by=failed)
    fine = ann.task(wants_role="lead")
    ann.do("close", failed, cancel=True)
    assert "silent_holder" not in [entry["reason"] for entry in ann("GET /board")["attention"]]

    site.advance(600)
    ann("GET /me")
    board = ann("GET /board")
    columns = [
        [t["id"] for t in board[c]["threads"]] for c in ("blocked", "ready", "held", "finished")
    ]
    assert columns == [[doomed], [orphan, fine], [silent], [finished]]
    assert [(entry["reason"], entry["thread"]["id"]) for entry in board["attention"]] == [
        *(("silent_holder", silent), ("failed_blocker", doomed)),
        *(("parked", parked), ("no_agent", orphan)),
    ]
    assert [sum(step[key] for step in board["chart"]) for key in ("posted", "finished")] == [6, 1]
    assert ann("GET /team")["agents"][1]["claims"] == [{"id": silent, "title": "a task"}]
    assert [t["id"] for t in ann(f"GET /threads/{failed}/context")["dependents"]] == [doomed]


def test_the_console_runs_only_its_own_script_and_cannot_be_framed(site):
    for path in ("/", "/admin", "/index.html", "/thread.html?id=3", "/agents.html"):
        page = site.anyone(f"GET {path}", headers={"Accept": "text/html,*/*"})
        script = re.search("(?s)<script>(.*)</script>", page.text)[1].encode()
        allowed = (
            f"script-src 'sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}';"
        )
        assert allowed in page.headers["Content-Security-Policy"]
        assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
    assert site.anyone("GET /").text == site.anyone("GET /guide").text


def test_no_everyday_call_costs_more_as_history_grows(site, ann, bob):
    """Cost is counted in SQLite's own steps, which no other load on the machine can change."""
    lists = itertools.product(("", "open", "closed"), ("", 0, 1), ("", 1), ("", "builder", "rare"))
    calls = [
        f"GET /threads?limit=2&status={s}&claimed={c}&blocked={b}&role={r}" for s, c, b, r in lists
    ]
    calls += ["GET /threads/1?limit=2", "GET /notifications?limit=2", "POST /inbox?limit=2"]
    calls += [f"GET /threads?limit=2&state={state}" for state in lattice.STATES]
    calls += ["GET /threads?plan=p", "GET /timeline?plan=p", "POST /next?plan=p&role=rare"]
    calls += ["POST /threads/1/steps?kind=build&outcome=done", "GET /threads/2/steps"]
    calls += ["GET /me", "GET /health", "POST /next?role=rare", "POST /threads/1/reply?body=x"]
    calls += ["POST /threads?title=t&body=&wants_role=any&paths=a", "POST /next"]
    calls += ["POST /threads/{}/done", "POST /ignore-notif/batch?notif_ids=1"]
    gate = ann.create()
    steps = itertools.count()
    post_plan(ann, planned("a", wants_role="other"))

    def costs_after_adding(count):
        def grow(tx):
            for n in range(count):
                tx.caller = site.store.roster.named("bob")
                lattice.reply(tx, gate, "history")
                role = ("builder", "other", None)[n % 3]
                thread = lattice.create_thread(
                    tx, "t", "b", role, blocked_by=[] if n % 4 else [gate]
                )
                for step in [(), (lattice.claim, lattice.done), (lattice.close_thread,), ()][n % 4]:
                    step(tx, thread["thread_id"])

        site.store.write(grow)
        costs, held = {}, None
        for call in calls:
            began = next(steps)
            held = ann(call.format(held and held["id"])).get("thread")
            costs[call] = next(steps) - began
        began = next(steps)
        site.server.upkeep.sweep()
        return {**costs, "sweep": next(steps) - began}

    for db in (site.store.db, *site.store.readers):
        db.set_progress_handler(lambda: next(steps) < 0, 1)
    _, _, small, large = map(costs_after_adding, (0, 0, 48, 960))  # Two rounds fill all pages.
    assert {call: cost for call, cost in large.items() if cost > small[call] * 1.2 + 10} == {}


def threads_in_every_state(site, ann, bob):
    """One thread in each state, by the state's name."""
    ids = {state: ann.task(state, wants_role="builder") for state in lattice.STATES}
    ann.do("update", ids["open"], wants_role=None)
    ann.do("update", ids["blocked"], blocked_by=ids["ready"])
    ann.do("update", ids["expired"], ttl_seconds=1)
    site.advance(1)
    ann.do("close", ids["cancelled"], cancel=True)
    for state in ("held", "asking", "parked", "done"):
        bob.do("claim", ids[state])
    bob.do("ask", ids["asking"], body="?")
    bob.do("unclaim", ids["parked"], park=True)
    bob.do("done", ids["done"])
    return ids


def test_every_thread_has_one_state_and_can_be_listed_by_it(site, ann, bob):
    ids = threads_in_every_state(site, ann, bob)
    assert {row["state"]: row["id"] for row in ann("GET /threads")["threads"]} == ids
    for states in itertools.combinations(ids, 2):
        assert ann.listed(state=states) == sorted((ids[state] for state in states), reverse=True)
    assert ann.listed(state="Done,open", role="builder") == [ids["done"]]
    assert ann.listed(state=["held", "done"], status="open") == [ids["held"]]
    assert ann.ask("GET /threads?state=stuck").refusal == (400, "invalid state")
    assert {state for state in ids if ann.why(ids[state])} == {"blocked", "asking", "parked"}


def test_words_match_a_title_in_any_order_and_a_number_its_thread(ann):
    for title in ("Add CSV export", "Export Größe", "Fix 1 bug", "100%", "Café #19", "As in #1"):
        ann.create(title)
    searches = {"export csv": [1], "GROSSE export": [2], "export": [2, 1], "csv bug": []}
    searches |= {"#1": [6, 1], "#1 csv": [1], "csv 1": [1], "#2 csv": [], "1": [6, 5, 4, 3, 1]}
    searches |= {"%": [4], "cafe": [5], "CAFÉ": [5], "#0": [], "#" + "9" * 30: []}
    assert {words: ann.listed(words=words) for words in searches} == searches
    assert ann.listed(title="export csv") == []
    assert ann.listed(title="cafe") == []
    assert [hit["thread_id"] for hit in ann("GET /search", q="cafe")["results"]] == [5]
    ann.create("각 が")  # These are letters of their own, not accented ones.
    assert [ann.listed(words=word) for word in ("각", "가", "か")] == [[7], [], []]


# ==================================================================================================
# Oversight: why work is not moving, and what needs a person
# ==================================================================================================


def attention(caller, **fields):
    entries = caller("GET /board", **fields)["attention"]
    return [(entry["reason"], entry["thread"]["id"], entry["behind"]) for entry in entries]


def test_why_names_a_question_or_the_last_failure(ann, bob):
    parked, asking = ann.task(), ann.task()
    bob.do("unclaim", bob.next(), body="3 tests\nfail", park=True)
    bob.do("ask", bob.next(), body="CSV or JSON?" + "?" * 3000)
    bob.do("reply", parked, body="chatter")
    bob.do("reply", asking, body="chatter")
    assert re.search("3 tests fail.*--reopen", ann.why(parked))
    assert re.search("bob .*CSV or JSON.*lattice reply 2", ann.why(asking))
    assert len(ann.why(asking)) < 500
    question, _ = ann("GET /board")["attention"]
    assert question["answer_as"] == "ann"
    assert len(question["question"]) == 2000
    assert question["why"] == question["thread"]["why"] == ann.why(asking)


@each("fate", ["is cancelled", "is parked", "has a question"])
def test_why_names_the_root_far_up_the_chain(ann, bob, fate):
    chain = [planned(str(n), after=["fine", str(n - 1)]) for n in range(1, 9)]
    post_plan(ann, planned("0", title="The root"), planned("fine"), *chain)
    assert ann.why(10).startswith("It waits for tasks 2, 9, and will be ready")
    bob.next()
    if fate == "has a question":
        bob.do("ask", 1, body="?")
    elif fate == "is parked":
        bob.do("unclaim", 1, park=True)
    else:
        bob.do("close", 1, cancel=True)
    assert f'task 1, "The root", {fate}' in ann.why(10)
    board = ann("GET /board")
    assert [entry["behind"] for entry in board["attention"]] == [8]
    assert board["stalled"] == board["open"] - 1


def test_why_names_who_holds_the_paths_and_whether_they_are_dead(site, ann, bob):
    bob("POST /reserve", paths="src", lease_seconds=0)
    first = ann.task(paths="src/a.py")
    second = ann.task(paths="src/b.py")
    ann.task(blocked_by=second)
    assert ann.why(first).startswith("src is reserved by bob;")
    assert attention(ann) == []
    site.advance(600)
    ann("GET /me")
    assert "bob, who has been silent for 10m" in ann.why(first) == ann.why(second)
    board = ann("GET /board")
    assert attention(ann) == [("silent_reserver", first, 3)]
    assert board["stalled"] == 3
    assert board["attention"][0]["agent_id"] == bob.id


@each("lease, silence, way_out", [(0, 600, "it has no lease"), (100, 51, "lease ends in 49s")])
def test_a_silent_holder_is_one_cause_for_all_that_waits(site, ann, bob, lease, silence, way_out):
    task = ann.task(paths="src")
    bob.next(lease_seconds=lease)
    ann.task(paths="src/a.py")
    ann.task(blocked_by=task)
    site.advance(silence - 1)
    ann("GET /me")
    assert ann.why(task) is None
    assert attention(ann) == []
    site.advance(1)
    assert re.search(f"bob .*silent.*{way_out}.*take-back 1", ann.why(task))
    assert attention(ann) == [("silent_holder", task, 2)]
    assert ann("GET /board")["stalled"] == 3
    bob("GET /me")
    assert attention(ann) == []


def test_every_task_for_a_role_that_nobody_has_says_so(site, ann):
    first = ann.task(wants_role="Cook")
    second = ann.task(wants_role="cook")
    later = ann.task(wants_role="cook", blocked_by=second)
    behind_other = ann.task(wants_role="cook", blocked_by=ann.create())
    for task in (first, second, behind_other):
        assert "no live agent has the role cook" in ann.why(task).lower()
    assert f'stuck because thread {second}, "a task", has no live agent' in ann.why(later)

    board = ann("GET /board")
    assert attention(ann) == [("no_agent", first, 2)]
    assert board["attention"][0]["count"] == 2
    assert board["stalled"] == 3
    assert [role.lower() for role in board["roles"]] == ["cook"]

    cook = site.agent("dan", "COOK")
    assert ann.why(first) is None
    assert attention(ann) == []
    cook("POST /agents/status", status=lattice.STOPPED)
    assert attention(ann) == [("no_agent", first, 2)]

    cook("POST /agents/status", status=None)
    site.advance(600)
    assert attention(ann) == [("no_agent", first, 2)]


def test_work_that_every_live_agent_has_declined_says_so_while_that_lasts(site, ann, bob):
    other = site.agent("dan", "builder")
    task = ann.task(wants_role="builder")
    bob.do("unclaim", bob.next())
    assert ann.why(task) is None
    other.do("unclaim", other.next())
    assert "has declined" in ann.why(task)
    assert attention(ann) == [("declined", task, 0)]
    site.advance(600)
    bob("GET /me")
    assert ann.why(task) is None
    assert attention(ann) == []


def test_a_thread_that_is_held_far_longer_than_usual_says_for_how_long(site, ann, bob):
    def hold_for(minutes):
        task = ann.task()
        bob.next(lease_seconds=0)
        site.advance(minutes * 60)
        bob("GET /me")
        return task

    for _ in range(3):
        bob.do("done", hold_for(5))
    task = hold_for(19)
    assert ann.why(task) is None
    site.advance(120)
    bob("GET /me")
    assert "bob has held it for 21m" in ann.why(task)
    assert attention(ann) == [("overdue", task, 0)]
    assert ann("GET /board")["stalled"] == 0


def test_nothing_that_needs_a_person_is_pushed_off_the_board(ann, bob):
    waiting = [planned(f"waits {n}", after="failed") for n in range(40)]
    parked = [planned(f"parked {n}", priority=1) for n in range(35)]
    post_plan(ann, planned("failed"), *waiting, *parked, planned("asks"))
    ann.do("close", 1, cancel=True)
    for _ in parked:
        bob.do("unclaim", bob.next(), park=True)
    bob.do("ask", bob.next(), body="?")
    ann.do("update", 76, priority=0)
    assert attention(ann)[:3] == [("asking", 77, 0), ("failed_blocker", 2, 40), ("parked", 76, 0)]

    board = ann("GET /board")
    assert len(board["attention"]) == 37
    assert board["stalled"] == 76
    assert board["open"] == 76
    assert board["blocked"]["count"] == 40
    assert len(board["blocked"]["threads"]) == 30

    failure = {"blocker_id": 1, "resolution": "cancelled", "count": 40}
    failure["blocker_revision"] = ann.thread(1)["revision"]
    assert board["attention"][1].items() >= failure.items()


def test_each_cancelled_blocker_has_a_row_that_names_and_reopens_it(cli, ann):
    ann.task(blocked_by=[ann.task("first"), ann.task("second")])
    ann.do("close", 1, cancel=True)
    ann.do("close", 2, cancel=True)
    rows = ann("GET /board")["attention"]
    for row, blocker, title in zip(rows, (1, 2), ("first", "second")):
        assert row["blocker_id"] == blocker
        assert f'thread {blocker}, "{title}"' in row["why"]
    (command,) = rows[1]["commands"]
    assert cli(*command, "--as", "ann").code == 0
    assert [row["blocker_id"] for row in ann("GET /board")["attention"]] == [1]


@each("reason", ["no_agent", "declined", "silent_holder", "silent_reserver"])
def test_work_behind_a_task_that_nobody_will_do_is_stuck(site, ann, bob, reason):
    def stuck():
        tasks = ann("GET /timeline", plan="p")["tasks"]
        return [task["key"] for task in tasks if task["stuck"]]

    root = planned("a", wants_role="builder", paths="src")
    post_plan(ann, root, planned("b", after="a"), planned("c", after=["d", "b"]), planned("d"))
    assert stuck() == []
    if reason == "no_agent":
        ann.do("update", 1, wants_role="cook")
    elif reason == "declined":
        bob.do("unclaim", bob.next())
    elif reason == "silent_holder":
        bob.next(lease_seconds=10)
    else:
        ann("POST /reserve", paths="src", lease_seconds=10)
    site.advance(6)
    assert [entry[0] for entry in attention(site.anyone)] == [reason]
    assert stuck() == (["a", "b", "c"] if reason == "silent_reserver" else ["b", "c"])
    assert "stuck because task 1" in site.anyone.why(3)


def test_a_long_question_keeps_its_end_and_loses_its_verdict_line(ann, bob):
    body = (
        "I looked. " + "And looked. " * 999 + "\n**VERDICT: ask**\nVerdict: ask whom, CSV or JSON?"
    )
    ann.task()
    bob.do("ask", bob.next(), body=body)
    (entry,) = ann("GET /board")["attention"]
    for text in (entry["question"], entry["why"]):
        assert re.search("(?s)I looked.*….*CSV or JSON", text)
        assert "VERDICT" not in text
    assert entry["commands"] == [["reply", "1", "YOUR ANSWER"]]  # There is no work to accept.


def test_a_reader_can_tell_that_the_server_has_started_again(site, ann):
    before = ann(f"GET /threads/{ann.create()}/context")["started_at"]
    site.advance(1)
    assert ann("GET /threads/1/context")["started_at"] == before
    site.restart()
    assert ann("GET /threads/1/context")["started_at"] != before


def test_revoking_acts_on_an_agent_that_keeps_taking_work(site, cli, ann, bob, cat):
    seen = ann("GET /team")["agents"][1]["revision"]
    ann.task()
    ann.task()
    bob.next()
    cat.next()
    site.admin(f"POST /admin/agents/{bob.id}/revoke", revision=seen)
    code, said = cli("revoke catt")
    assert code
    assert "Did you mean cat?" in said
    assert cli("revoke CAT") == (0, "revoked")
    assert ann.listed(state="held") == []
    assert bob.ask("GET /me").status == 401
    assert cat.ask("GET /me").status == 401


def test_a_discussion_that_holds_work_up_counts_all_of_that_work(ann, bob):
    chat = ann.create()
    ann.task(blocked_by=chat)
    bob.do("claim", chat)
    bob.do("ask", chat, body="?")
    assert attention(ann) == [("asking", chat, 1)]


def test_a_plans_board_shows_a_cause_that_lies_outside_the_plan(ann, bob):
    post_plan(ann, planned("a"))
    bob.next()
    part = bob.task()
    ann.task(wants_role="cook")
    bob.do("update", 1, blocked_by=part)
    bob.do("ask", bob.next(), body="?")
    assert [entry[:2] for entry in attention(ann, plan="p")] == [("asking", part)]
    assert ann("GET /board", plan="p")["stalled"] == 1


def test_a_plans_board_shows_a_failed_blocker_with_its_own_tasks(ann):
    failed = ann.task()
    ann.task(blocked_by=failed)
    post_plan(ann, planned("a"))
    ann.do("update", 3, blocked_by=failed)
    ann.do("close", failed, cancel=True)
    (entry,) = ann("GET /board", plan="p")["attention"]
    assert entry["thread"]["id"] == 3
    assert entry["count"] == 1
    assert entry["behind"] == 1


# ==================================================================================================
# Oversight: the timeline, and what the admin does
# ==================================================================================================


def test_reopened_work_is_not_counted_as_done(site, ann):
    def finished():
        board = ann("GET /board")
        return board["finished"]["count"], sum(step["finished"] for step in board["chart"])

    for _ in range(3):
        ann.task()
        ann.do("done", ann.next())
    site.advance(3600)
    ann.do("update", 1, reopen=True)
    assert finished() == (2, 2)
    ann.do("done", ann.next())
    assert finished() == (3, 3)


def test_the_timeline_and_the_credits_account_for_every_minute(site, ann, bob, cat):
    steps = [
        lambda: post_plan(ann, planned("b", after="a", wants_role="builder"), planned("a")),
        lambda: ann.do("done", ann.next()),
        bob.next,
        lambda: bob.do("ask", 1, body="?"),
        lambda: (ann.do("reply", 1, body="!"), bob.next()),
        lambda: bob.do("unclaim", 1, wants_role="reviewer"),
        cat.next,
        lambda: cat.do("unclaim", 1, wants_role="builder", failed=True, park=True),
        lambda: ann.do("claim", 1),
        lambda: ann.do("done", 1, commit="abcd"),
    ]
    for step in steps:
        step()
        site.advance(60)
    task, blocker = ann("GET /timeline", plan="p")["tasks"]
    assert [(span["phase"], span["agent"], span["role"]) for span in task["spans"]] == [
        ("blocked", None, "builder"),
        ("ready", None, "builder"),
        ("building", "bob", "builder"),
        ("asking", None, "builder"),
        ("building", "bob", "builder"),
        ("ready", None, "reviewer"),
        ("review", "cat", "reviewer"),
        ("parked", None, "builder"),
        ("building", "ann", "builder"),
    ]

    minutes = [(NOON + n * 60_000, NOON + (n + 1) * 60_000) for n in range(9)]
    assert [(span["since"], span["until"]) for span in task["spans"]] == minutes
    assert task["rounds"] == 1
    assert task["commit"] == "abcd"
    assert task["blocked_by"] == [blocker["id"]]
    assert ann("GET /threads/1/context")["thread"]["worked_by"] == [
        {"agent": "bob", "role": "builder", "phase": "building", "ms": 120_000},
        {"agent": "cat", "role": "reviewer", "phase": "review", "ms": 60_000},
        {"agent": "ann", "role": "builder", "phase": "building", "ms": 60_000},
    ]

    ann.do("update", 1, reopen=True)
    reopened = ann("GET /timeline", plan="p")["tasks"][0]["spans"][-1]
    assert reopened["since"] == NOON + 600_000
    assert reopened["until"] is None


def test_a_card_names_all_its_unfinished_blockers(ann):
    blockers = [ann.task() for _ in range(12)]
    ann.task(blocked_by=blockers)
    ann.do("done", ann.next())
    assert ann("GET /board")["blocked"]["threads"][0]["waits_for"] == blockers[1:]


def test_the_timeline_of_a_stuck_chain_costs_as_much_as_its_tasks(site, ann):
    def cost_of_each_task(count):
        chain = [planned(str(n), after=str(n - 1)) for n in range(1, count)]
        root = post_plan(ann, planned("0"), *chain, plan=str(count))["threads"]["0"]
        ann.do("close", root, cancel=True)
        with counting_steps(site) as cost:
            ann("GET /timeline", plan=count)
        return cost.steps / count

    assert cost_of_each_task(200) < 1.2 * cost_of_each_task(40)


def test_only_a_local_caller_learns_where_the_program_is(site):
    forwarded = site.anyone("GET /board", headers={"X-Forwarded-For": "127.0.0.2"})
    local = shlex.split(site.anyone("GET /board")["program"])
    assert local[-3:] == [str(ROOT / "lattice.py"), "--url", site.url]
    assert forwarded["program"] == f"lattice --url {site.url}"


@each("verb, state", [("close", "cancelled"), ("reopen", "ready"), ("release", "ready")])
def test_the_admin_acts_only_on_the_thread_that_was_seen(site, ann, bob, verb, state):
    def bring_to_the_same_state():
        bob.do("claim", task)
        if verb == "reopen":
            bob.do("unclaim", task, park=True)
        return ann.thread(task)["revision"]

    def act(revision):
        return site.admin.ask(f"POST /admin/threads/{task}/{verb}", revision=revision)

    task = ann.task()
    stale = bring_to_the_same_state()
    site.admin(f"POST /admin/threads/{task}/release")
    seen = bring_to_the_same_state()
    ann.do("reply", task, body="Talk changes no revision.")
    before = site.dump()
    assert act(stale).refusal == (409, "thread changed")
    assert site.dump() == before
    assert act(seen).status == 200
    assert ann.state(task) == state

    in_vain = act(ann.thread(task)["revision"])
    assert in_vain.refusal == (409, "thread changed")
    assert f"is now {state}" in in_vain["hint"]
    assert ("reopened" in ann.heard()) == (verb == "reopen")


def test_the_admin_frees_no_more_of_an_agents_than_was_seen(site, ann, bob):
    def revision():
        return ann("GET /team")["agents"][1]["revision"]

    def act(revision):
        return site.admin.ask(f"POST /admin/agents/{bob.id}/release", revision=revision)

    ann.task()
    ann.task()
    bob.next()
    for take_more in (lambda: bob.next(another=True), lambda: bob("POST /reserve", paths="src")):
        seen = revision()
        take_more()
        refused = act(seen)
        assert refused.refusal == (409, "agent changed")
    assert "thread 1, thread 2, src" in refused["hint"]
    assert act(revision()).status == 200
    assert ann.listed(state="held") == []
    assert ann.reserved() == []
    assert act(revision()).refusal == (409, "agent changed")


# ==================================================================================================
# What the server does for strict workers: several claims, steps, rests, redo and accept
# ==================================================================================================


def take(worker, **fields):
    """A managed /next, by a worker that knows what it holds."""
    holding = [thread["id"] for thread in worker("GET /me")["claims"]]
    return worker("POST /next", managed=True, holding=holding, **fields)


def taken(worker, **fields):
    return (take(worker, **fields)["thread"] or {}).get("id")


def post_managed_plan(caller, *keys, **fields):
    tasks = [planned(key, wants_role="builder", **fields) for key in keys]
    return caller("POST /plans", plan="p", tasks=tasks, managed=True)


def add_step(worker, thread_id, step, **fields):
    kind, outcome = step.split()
    return worker.do("steps", thread_id, kind=kind, outcome=outcome, **fields)


def test_next_resumes_only_what_its_caller_does_not_know_it_holds(ann, bob):
    first, second = ann.task(), ann.task()
    assert bob.next(managed=True) == first
    lost, repeated = (bob("POST /next", managed=True, holding=[first]) for _ in range(2))
    assert [(r["thread"]["id"], r["resumed"]) for r in (lost, repeated)] == [
        (second, False),
        (second, True),
    ]
    assert bob.next(managed=True, holding=[first, second]) is None


def test_a_worker_serves_more_roles_and_skips_some_while_it_counts_as_live_for_all(site, ann, bob):
    named, own, anyones = (ann.task(wants_role=role) for role in ("Codex", "builder", "any"))
    ann("POST /roles", role="builder")
    assert attention(ann) == [("no_agent", named, 0)]
    assert taken(bob, roles="codex", skip_roles=["CODEX", "builder", "any"]) is None
    assert attention(ann) == []
    assert taken(bob, roles="codex", skip_roles=["codex", "builder"]) == anyones
    assert [taken(bob, roles="codex"), taken(bob)] == [named, own]


def test_a_waiter_is_woken_only_for_a_role_that_it_takes(site, ann, bob):
    other = site.agent("dan", "builder")
    skipping = site.waiter(other, "POST /next", roles="codex", skip_roles="codex")
    taking = site.waiter(bob, "POST /next", roles="codex")
    assert ann.task(wants_role="codex") == taking()["thread"]["id"]
    assert ann.task() == skipping()["thread"]["id"]


def test_a_message_does_not_end_a_managed_wait(site, ann, bob):
    waiter = site.waiter(bob, "POST /next", managed=True)
    ann.create(to="bob")
    site.until_asleep(1)
    assert ann.task() == waiter()["thread"]["id"]


def test_the_paths_of_a_managed_claim_stop_its_own_workers_next_task(site, ann, bob):
    first, second, third = (ann.task(paths=path) for path in ("src", "src/a", "docs"))
    assert [taken(bob), taken(bob), taken(bob)] == [first, third, None]
    assert bob.ask("POST /reserve", paths="src/b", thread_id=third).refusal[1] == "path reserved"
    assert bob("POST /reserve", paths="docs/a")["thread_id"] == third  # the one its agent is on
    waiter = site.waiter(bob, "POST /next", managed=True, holding=[first, third])
    bob.do("done", first, managed=True)
    assert waiter()["thread"]["id"] == second


@each("hand_off", [{}, {"wants_role": "any", "keep_paths": True, "commit": "abcd"}])
def test_waiting_for_paths_frees_its_own_and_is_no_decline(site, ann, bob, cat, hand_off):
    hot = ann.task(paths="NEWS")
    task = ann.task(paths="src")
    taken(cat)
    taken(bob)
    bob.do("unclaim", task, wants_role="any", keep_paths=True, commit="abcd", managed=True)
    taken(bob)
    bob.do("unclaim", task, wait_for=["NEWS", "src"], managed=True, **hand_off)
    thread = ann.thread(task)
    assert thread["paths"] == ["src", "NEWS"]
    assert thread["commit"] == "abcd"
    assert thread["reason"] == "paths"
    assert ann.reserved() == [("NEWS", "cat")]
    waiter = site.waiter(bob, "POST /next", managed=True)
    cat.do("done", hot, managed=True)
    assert waiter()["thread"]["id"] == task


def test_a_wait_for_paths_is_told_from_a_wait_for_a_worker(site, ann, bob, cat):
    post_plan(ann, planned("a", paths="src"), planned("b", paths="src/b"), planned("c"))
    bob.next()
    site.advance(5)
    cat.next()
    site.advance(5)
    bob.do("done", 1)
    bob.next()
    tasks = ann("GET /timeline", plan="p")["tasks"]
    assert [task["spans"][0]["phase"] for task in tasks] == ["building", "paths", "ready"]


def test_only_landing_or_its_author_finishes_a_task_of_a_run(site, ann, bob, cat):
    post_plan(ann, planned("a", wants_role="builder"))
    bob.next()  # before it was a run's
    post_managed_plan(ann, "a", "b", "c")
    for verb, fields in [("done", {}), ("close", {}), ("close", {"cancel": False})]:
        assert bob.refused(verb, 1, **fields) == (403, "managed plan")
    bob.do("unclaim", 1, decline=False)
    post_plan(ann, *(planned(key, wants_role="builder") for key in "abc"))  # It stays a run's.
    assert bob.refused("claim", 1) == (403, "managed plan")

    for passed_over in (bob("POST /next"), bob("POST /next", plan="p")):
        assert passed_over["thread"] is None
        assert "lattice run" in passed_over["hint"]
    assert "hint" not in cat("POST /next")
    why = ann.why(1)
    assert why == "No live agent has the role builder; run its plan, or give the task another role."
    assert bob.do("done", taken(bob), managed=True)["ok"]
    ann.do("close", 1)
    assert ann.listed(state="done") == [2, 1]


def test_a_worker_of_one_plan_is_not_waited_for_in_another(ann, bob):
    post_plan(ann, planned("a", wants_role="builder"), plan="left")
    post_managed_plan(ann, "a")
    assert taken(bob, plan="p") == 2
    assert attention(ann) == [("no_agent", 1, 0)]
    assert attention(ann, plan="p") == []


def test_a_merge_is_in_a_plans_scope_but_not_in_its_counts(ann, bob):
    assert ann.ask("POST /threads", title="t", body="", plan="p").refusal == (400, "invalid plan")
    post_managed_plan(ann, "a", "b", "gone")
    post_managed_plan(ann, "a", "b")
    ann.do("close", 2, cancel=True)
    merge = ann.task(plan="p", merges="ABCD", priority=0)
    task = take(bob, plan="p")
    assert task["thread"]["id"] == merge
    assert task["merges"] == "abcd"
    assert "fingerprint" not in task

    add_step(bob, merge, "build done", dollars=2)
    board = ann("GET /board", plan="p")
    timeline = ann("GET /timeline", plan="p")
    for view in (board, timeline):
        assert view["progress"] == {"ready": 1, "cancelled": 1}
        assert view["total"] == 1
        assert view["cost"]["dollars"] == 2
    assert board["open"] == 2
    assert board["plans"] == [{"name": "p", "total": 1, "open": 1}]
    assert board["held"]["threads"][0]["merges"] == "abcd"

    in_file = {t["id"]: t["in_file"] for t in timeline["tasks"]}
    assert in_file == {1: True, 2: True, 3: False, 4: False}
    assert timeline["tasks"][0]["key"] == "a"


def test_activity_is_shown_and_announced_while_its_claim_lasts(site, ann, bob, cat):
    def status():
        return ann("GET /agents")["agents"][1]["status"]

    first, second = ann.task(), ann.task()
    taken(bob)
    taken(bob)
    stream = ann.stream("/events")
    stored = site.dump()
    for activity in ("Bash\npytest", "Bash pytest", "x" * 999):
        bob.do("renew", second, activity=activity)
    bob.do("renew", second)
    cat.do("renew", first, activity="not its holder")
    bob.do("renew", first, activity="in line")
    assert [stream.event()["thread_id"] for _ in range(3)] == [second, second, first]
    assert status() == "x" * 299 + "…"
    assert site.dump() == stored
    assert "now: in line" in tool_text(ann, "get", thread_id=first)

    bob.do("unclaim", second, decline=False, managed=True)
    assert status() == "in line"
    taken(bob)
    bob("POST /agents/status", status="mine")
    assert status() == "mine"
    assert "activity" not in ann.thread(second)


def test_a_killed_runs_holder_is_soon_silent(site, ann, bob):
    task = ann.task()
    taken(bob)
    site.advance(29)
    assert attention(ann) == []
    site.advance(1)
    (entry,) = ann("GET /board")["attention"]
    assert entry["reason"] == "silent_holder"
    assert entry["commands"] == [["take-back", str(task)]]

    site.restart()  # The worker may have outlived the server, unless that was the run's own.
    assert attention(ann) == []
    site.settings["command_prefix"] = "lattice -C there"
    site.settings["agents_are_gone"] = True
    site.restart()
    assert attention(ann) == [("silent_holder", task, 0)]
    assert ann("GET /board")["program"] == "lattice -C there"
    bob.do("renew", task)
    assert attention(ann) == []


def test_a_worker_that_has_stopped_is_not_active(ann, bob):
    bob("POST /agents/status", status=lattice.STOPPED)
    team = [(agent["presence"], agent["stopped"]) for agent in ann("GET /team")["agents"]]
    assert team == [("active", False), ("stale", True)]


def test_steps_tell_a_tasks_story_and_sum_up_its_cost(site, ann, bob, cat):
    files = [{"path": "a.py", "added": 3, "removed": 1}, {"path": "<b>", "added": 4, "removed": 0}]
    post_managed_plan(ann, "a", "b")
    taken(bob)
    add_step(bob, 1, "build unavailable", agent="gemini")
    add_step(bob, 1, "build done", agent="claude", tokens=10, dollars=0.1, files=files[:1])
    bob.do("unclaim", 1, wants_role="reviewer", managed=True)
    taken(cat)
    add_step(cat, 1, "review silent", agent="codex", tokens=5)
    add_step(cat, 1, "review approve", agent="claude", dollars=0.2, note="Fine.", ms=7)
    add_step(cat, 1, "land landed", files=files, old_tests=["test_a.py"])
    cat.do("done", 1, managed=True)
    site.restart()

    cost = {"tokens": 15, "dollars": 0.3, "unpriced": 2}
    story = ann("GET /threads/1/steps")
    assert story["cost"] == cost
    assert story["steps"][4]["files"] == files
    assert story["steps"][3] == (
        {"id": 4, "kind": "review", "outcome": "approve", "note": "Fine.", "agent": "claude"}
        | {"worker": "cat", "at": NOON, "ms": 7, "tokens": None, "dollars": 0.2}
        | {"files": None, "old_tests": [], "output": ""}
    )

    page = ann("GET /threads/1/steps", before=5, limit=2)
    assert [step["id"] for step in page["steps"]] == [3, 4]
    assert page["has_more"] is True
    board = ann("GET /board", plan="p")
    timeline = ann("GET /timeline", plan="p")
    summary = {"cost": cost, "built_by": ["claude"], "reviewed_by": ["claude"], "builds": 1}
    summary["change"] = {"files": 2, "added": 7, "removed": 1, "old_tests": ["test_a.py"]}
    landed, untouched = timeline["tasks"]
    for task in (landed, board["finished"]["threads"][0]):
        assert task.items() >= {**summary, "had_trouble": True}.items()
    assert [len(span["steps"]) for span in landed["spans"]] == [2, 3]
    assert board["cost"] == cost
    assert timeline["cost"] == cost
    assert untouched["cost"]["dollars"] is None
    assert untouched["had_trouble"] is False


@each(
    "name, value",
    [
        ("outcome", "approve"),
        ("dollars", -1),
        ("dollars", float("nan")),
        ("tokens", 2**62),
        ("files", [{"path": "a"}]),
        ("files", [{"path": "a", "added": "many", "removed": 0}]),
        ("files", [{"path": "a", "added": 1, "removed": 0}] * 1001),
    ],
)
def test_a_bad_step_is_refused(ann, bob, name, value):
    step = {"kind": "build", "outcome": "done"}
    assert bob.refused("steps", ann.task(), **step) == (403, "not a participant")
    assert ann.refused("steps", 1, **{**step, name: value}) == (400, f"invalid {name}")


def test_a_rest_explains_the_work_that_waits_for_it_and_needs_no_person(site, ann, bob):
    def resting(**fields):
        return [rest["agent"] for rest in ann("GET /board", **fields)["resting"]]

    post_plan(ann, planned("a", wants_role="claude"), planned("b", wants_role="builder"))
    bob.do("claim", ann.task())
    taken(bob, roles="claude", skip_roles=["claude", "builder"])
    bob("POST /rests", agent="Claude", why="Usage limit", until=NOON + 20_000, plan="p")
    bob("POST /rests", agent="codex", why="No credit")
    assert resting() == ["Claude", "codex"]
    assert resting(plan="other") == ["codex"]
    assert ann.why(1) == ann.why(2)
    assert ann.why(1).startswith('Claude rests for 20s, after "Usage limit"')
    assert ann.thread(1)["reason"] == "resting"
    assert attention(ann) == []

    bob("POST /next", roles="claude", skip_roles="claude")  # It has another agent for the second.
    assert ann.why(1)
    assert ann.why(2) is None
    site.advance(20)
    assert resting() == ["codex"]
    assert ann.why(1) is None

    bob("POST /rests", agent="CODEX")
    assert resting() == []
    bob("POST /rests", agent="codex", why="No credit")
    bob("POST /agents/status", status=lattice.STOPPED)
    assert resting() == []


def test_redo_sends_a_done_task_back_to_its_builder_until_it_is_done_again(site, ann, bob, cat):
    post_managed_plan(ann, "a")
    person = site.agent("person")
    first = take(bob)
    assert person.refused("redo", 1, body="No.") == (409, "wrong state")
    bob.do("unclaim", 1, wants_role="reviewer", managed=True)
    cat.do("done", taken(cat), commit="abcd", managed=True)
    assert cat.refused("redo", 1, body="No.") == (403, "not for workers")

    person.do("redo", 1, body="It drops the header.")
    for _ in range(2):
        again = take(bob)
        assert again["redo"] == {"commit": "abcd", "why": "It drops the header."}
        bob.do("unclaim", 1, wants_role="builder", failed=True, managed=True)
    assert "fingerprint" in first
    assert "fingerprint" not in again
    assert again["stamp"] != first["stamp"]

    bob.do("done", taken(bob), managed=True)
    person.do("update", 1, reopen=True)
    assert "redo" not in take(bob)


def test_a_workers_agent_cannot_accept_its_own_work_by_claiming_something_else(ann, bob):
    asking = ann.task()
    held = ann.task()
    other = ann.create()
    bob.do("ask", taken(bob), body="?", managed=True)
    assert bob.refused("accept", asking) == (403, "not for workers")
    assert taken(bob) == held
    assert bob.do("claim", other)["ok"] is True
    assert bob.refused("accept", asking) == (403, "not for workers")


@each(
    "verb, fields, lasts",
    [
        ("unclaim", {"decline": False}, True),
        ("unclaim", {"wait_for": ["NEWS"]}, True),
        ("unclaim", {"wants_role": "any"}, True),
        ("unclaim", {"wants_role": "any", "failed": True}, False),
        ("ask", {"body": "?"}, False),
        ("steps", {"kind": "check", "outcome": "conflict"}, False),
        ("done", {}, False),
    ],
)
def test_accepted_lasts_while_the_work_is_what_the_person_saw(ann, bob, verb, fields, lasts):
    task = ann.task()
    assert ann.refused("accept", task) == (409, "wrong state")
    add_step(bob, taken(bob), "build done", files=[])
    bob.do("unclaim", task, park=True, failed=True, managed=True)
    assert ["accept", "1"] in ann("GET /board")["attention"][0]["commands"]

    ann.do("accept", task)
    ann.do("accept", task)
    accepted = take(bob)
    assert accepted["accepted"] is True
    assert accepted["thread"]["rounds"] == 0

    bob.do(verb, task, **fields, **({} if verb == "steps" else {"managed": True}))
    if verb == "ask":
        ann.do("reply", task, body="An answer.")
    if verb == "done":
        ann.do("redo", task, body="Again.")
    assert bob("POST /next", managed=True).get("accepted", False) == lasts
    ann.do("reply", task, body="On second thoughts, rename it.")
    assert "accepted" not in bob("POST /next", managed=True)


# ==================================================================================================
# What the server does for strict workers: summaries, a task read anew, diffs, and the run
# ==================================================================================================


def newest_message(caller, thread_id):
    return caller(f"GET /threads/{thread_id}")["messages"][-1]


def attention_of(caller, **fields):
    (entry,) = caller("GET /board", **fields)["attention"]
    return entry


@each("verb", ["reply", "ask", "unclaim"])
def test_a_message_has_a_summary_only_if_it_was_given_one(ann, bob, verb):
    task = ann.task()
    bob.next()
    assert "summary" not in newest_message(ann, task)
    bob.do(verb, task, body="It failed.\n\n1 error", summary="It failed.")
    message = newest_message(ann, task)
    assert message["summary"] == "It failed."
    assert message["body"] == "It failed.\n\n1 error"


def test_a_question_is_shown_by_its_summary(ann, bob):
    task = ann.task()
    bob.next()
    bob.do("ask", task, body="May I?\n\na long trace", summary="May I?")
    assert attention_of(ann)["question"] == "May I?"
    assert "trace" not in ann.why(task)


def test_a_parked_task_has_its_failure_without_the_way_out(ann, bob):
    task = ann.task()
    bob.next()
    bob.do("unclaim", task, body="Red; very.\n\na trace", summary="Red; very.", park=True)
    assert attention_of(ann)["failure"] == 'It was parked after "Red; very.".'


def test_a_step_keeps_its_output_apart_from_its_note(ann, bob):
    task = ann.task()
    taken(bob)
    add_step(bob, task, "check failed", note="It failed.", output="1 error")
    (step,) = ann(f"GET /threads/{task}/steps")["steps"]
    assert step["note"] == "It failed."
    assert step["output"] == "1 error"


def test_a_task_is_read_as_its_plan_now_gives_it(ann, bob):
    context = lattice.CONTEXT_MARK + "# Week 1"
    other = planned("other", priority=4)
    post_plan(ann, planned("a", body="Old text" + context), other)
    before = take(bob)
    post_plan(ann, planned("a", title="New title", body="New text" + context), other)
    task = bob("GET /threads/1/task")
    assert task["title"] == "New title"
    assert task["text"] == "New title\n\nNew text" + context
    assert task["others"] == ["other"]
    assert task["stamp"] == before["stamp"]
    assert not lattice.is_same_task(task["fingerprint"], before["fingerprint"])
    assert task["messages"][-1]["restates"] is True


def test_a_reply_cannot_pass_for_a_tasks_new_text(ann, bob):
    post_plan(ann, planned("a", body="The text"))
    bob.do("reply", 1, body=lattice.NEW_TEXT_MARK + "Another text")
    task = bob("GET /threads/1/task")
    assert task["text"] == "The text"
    assert "restates" not in task["messages"][-1]


def test_a_task_is_read_with_its_first_and_latest_twenty_messages(ann):
    task = ann.task(body="first")
    for number in range(22):
        ann.do("reply", task, body=f"reply {number}")
    read = ann(f"GET /threads/{task}/task")
    bodies = [message["body"] for message in read["messages"]]
    assert bodies == ["first", *(f"reply {number}" for number in range(2, 22))]
    assert read["has_more"]
    assert read["others"] == []


@each("errand", [{"carries": "abcd"}, {"mends": "cold"}])
def test_a_task_may_be_to_carry_or_to_mend(ann, bob, errand):
    task = ann.task(**errand)
    assert errand.items() <= ann.thread(task).items()
    assert errand.items() <= take(bob).items()
    assert errand.items() <= bob(f"GET /threads/{task}/task").items()


def test_a_plan_names_the_roles_that_no_agent_has(ann, bob):
    tasks = [planned("a", wants_role="cook"), planned("b", wants_role="builder")]
    plain = ann("POST /plans", plan="p", tasks=tasks)
    assert plain["unmanned_roles"] == ["cook"]
    assert "cook" in plain["hint"]
    for_a_run = ann("POST /plans", plan="p", tasks=tasks, managed=True)
    assert for_a_run["unmanned_roles"] == ["cook"]
    assert "hint" not in for_a_run
    assert "unmanned_roles" not in post_plan(ann, planned("c"), plan="q")


def test_the_board_and_the_timeline_show_how_a_run_stands(site, ann):
    post_managed_plan(ann, "a")
    assert "run" not in ann("GET /board", plan="p")
    run = {"branch": "b", "tip": "abcd", "cold": "passed", "commands": ["git merge b"]}
    ann("POST /plans/run", plan="p", stopped="", **run)
    site.restart()
    assert ann("GET /board", plan="p")["run"] == {**run, "stopped": ""}
    assert ann("GET /timeline", plan="p")["run"] == {**run, "stopped": ""}


def test_a_strict_worker_cannot_give_the_commands_that_a_person_will_paste(ann, bob):
    post_managed_plan(ann, "a")
    taken(bob)
    refused = bob.ask("POST /plans/run", plan="p", branch="b", commands=["true"])
    assert refused.refusal == (403, "not for workers")


def test_work_that_a_budget_stopped_says_so_until_the_plan_is_run_again(ann):
    tasks = [planned("a", wants_role="builder"), planned("b", after=["a"])]
    ann("POST /plans", plan="p", tasks=tasks, managed=True)
    ann("POST /plans/run", plan="p", branch="b", stopped="budget")
    assert ann.why(1) == "The run stopped at its budget; run its plan again to go on."
    assert "budget" in ann.why(2)
    assert attention_of(ann, plan="p")["reason"] == "budget"
    ann("POST /plans/run", plan="p", branch="b")
    assert ann.thread(1)["reason"] == "no_agent"


def file_diff(path):
    kind = {"was": None, "status": "added", "binary": False, "test": False}
    return {"path": path, **kind, "added": 1, "removed": 0, "patch": "@@ -0,0 +1 @@\n+x", "cut": 0}


def diffs_shown(caller, thread_id):
    diffs = caller(f"GET /threads/{thread_id}/diffs")["diffs"]
    return [(diff["commit"], diff["files"][0]["path"]) for diff in diffs]


def test_the_diff_of_a_commit_is_stored_once(ann, bob):
    task = ann.task()
    taken(bob)
    bob.do("diffs", task, commit="aaaa", files=[file_diff("a")], more_files=3)
    bob.do("diffs", task, commit="aaaa", files=[file_diff("again")])
    diffs = ann(f"GET /threads/{task}/diffs")["diffs"]
    assert diffs == [{"commit": "aaaa", "files": [file_diff("a")], "more_files": 3}]


def test_the_latest_kept_work_is_shown_only_while_it_could_be_accepted(site, ann, bob):
    task = ann.task()
    taken(bob)
    bob.do("diffs", task, commit="aaaa", files=[file_diff("landed")])
    bob.do("diffs", task, files=[file_diff("first try")])
    bob.do("diffs", task, files=[file_diff("second try")])
    assert diffs_shown(ann, task) == [("aaaa", "landed")]
    bob.do("ask", task, body="May I?", managed=True)
    assert diffs_shown(ann, task) == [("aaaa", "landed"), (None, "second try")]
    ann.do("close", task, cancel=True)
    assert site.sql("SELECT commit_id FROM diffs") == [("aaaa",)]


def test_the_story_has_what_people_did_and_not_what_workers_said(ann, bob):
    post_managed_plan(ann, "a")
    taken(bob)
    bob.do("ask", 1, body="May I?", managed=True)
    ann.do("reply", 1, body="Yes.")
    taken(bob)
    ann.do("reply", 1, body="Hurry.")
    bob.do("unclaim", 1, body="Red.", park=True, managed=True)
    ann.do("accept", 1)
    post_managed_plan(ann, "a", body="New text")
    taken(bob)
    bob.do("done", 1, commit="aaaa", managed=True)
    ann.do("redo", 1, body="Too slow.")
    remarks = ann("GET /threads/1/steps")["remarks"]
    kinds = [remark["kind"] for remark in remarks]
    assert kinds == ["answer", "message", "accept", "restated", "redo"]
    assert {remark["author"] for remark in remarks} == {"ann"}
    assert remarks[-1]["body"] == "Too slow."


def card_of(caller, thread_id):
    return caller(f"GET /threads/{thread_id}/context")["thread"]


def changed_file(path, added):
    return {"path": path, "added": added, "removed": 1}


def report_landing(worker, thread_id, commit, **facts):
    add_step(worker, thread_id, "land landed", note=commit, **facts)
    worker.do("done", thread_id, commit=commit, managed=True)


@pytest.fixture
def sent_back(ann, bob):
    """Task 1 has landed as aaaa, was sent back, and is being built again. Task 2 waits for it."""
    post_plan(ann, planned("a"), planned("b", after=["a"]))
    taken(bob)
    files = [changed_file("a.py", 10), changed_file("test_a.py", 2)]
    report_landing(bob, 1, "aaaa", files=files, old_tests=["test_a.py"])
    ann.do("redo", 1, body="Too slow.")
    taken(bob)


def test_a_tasks_totals_cover_all_its_commits(ann, bob, sent_back):
    add_step(bob, 1, "build done", files=[changed_file("a.py", 5)])
    report_landing(bob, 1, "bbbb", files=[changed_file("a.py", 5)])
    card = card_of(ann, 1)
    assert card["commits"] == ["aaaa", "bbbb"]
    assert card["change"] == {"files": 2, "added": 17, "removed": 3, "old_tests": ["test_a.py"]}


def test_a_redo_that_is_cancelled_leaves_the_task_done_as_it_had_landed(ann, bob, sent_back):
    add_step(bob, 1, "build failed", files=[changed_file("b.py", 500)])
    closed = ann.do("close", 1, cancel=True)
    assert "resolution" not in closed
    assert "redo is called off" in closed["hint"]
    card = card_of(ann, 1)
    assert card["state"] == "done"
    assert card["commit"] == "aaaa"
    assert card["change"]["added"] == 12
    assert bob.do("renew", 1)["held"] is False
    assert take(bob)["builds_on"] == ["aaaa"]


def test_the_admin_too_only_calls_off_a_redo(site, ann, sent_back):
    site.admin("POST /admin/threads/1/close")
    assert ann.state(1) == "done"


def test_a_redo_that_changes_nothing_keeps_the_earlier_commit(ann, bob, sent_back):
    bob.do("done", 1, managed=True)
    assert ann.thread(1)["commit"] == "aaaa"


def test_landed_tasks_are_listed_in_the_order_of_their_first_commits(ann, bob):
    post_managed_plan(ann, "a", "b", "c")
    for _ in range(3):
        taken(bob)
    report_landing(bob, 2, "bbbb")
    report_landing(bob, 1, "aaaa")
    bob.do("done", 3, managed=True)
    ann.do("redo", 2, body="Again.")
    assert ann("GET /timeline", plan="p")["landed"] == [2, 1]
    assert ann("GET /threads/3/context")["landed"] == [2, 1]


def test_a_tasks_context_tells_when_its_diffs_have_changed(ann, bob):
    task = ann.task()
    seen = [[]]
    for path in ("first try", "second try"):
        taken(bob)
        bob.do("diffs", task, files=[file_diff(path)])
        assert ann(f"GET /threads/{task}/context")["diffs"] == []
        bob.do("ask", task, body="May I?", managed=True)
        diffs = ann(f"GET /threads/{task}/context")["diffs"]
        assert diffs not in seen
        seen.append(diffs)
        ann.do("reply", task, body="No.")


def test_a_plans_cost_has_the_tasks_that_were_reworded_or_removed(ann, bob):
    post_plan(ann, planned("reworded"), planned("removed"))
    add_step(bob, taken(bob), "build done", dollars=1)
    add_step(bob, taken(bob), "build done", dollars=2)
    report_landing(bob, 1, "aaaa")
    post_plan(ann, planned("reworded", body="New text"))
    assert ann("GET /board", plan="p")["cost"]["dollars"] == 3


def test_work_behind_paths_that_a_stuck_task_holds_is_stuck(site, ann, bob, cat):
    holding = ann.task(paths="src")
    waiting = ann.task(paths="src/a")
    dependent = ann.task(blocked_by=waiting)
    taken(bob)
    assert not card_of(ann, waiting)["stuck"]
    assert not card_of(ann, dependent)["stuck"]
    site.advance(lattice.STRICT_SILENCE)
    assert ann.thread(holding)["reason"] == "silent_holder"
    assert card_of(ann, waiting)["stuck"]
    assert card_of(ann, dependent)["stuck"]


def test_only_lattices_own_commands_are_in_backticks(site, ann):
    trap = "`lattice run`"
    mallory = site.agent(trap)
    asking = ann.task(trap)
    behind = ann.task(blocked_by=asking)
    mallory.next()
    assert "`" not in ann.ask(f"POST /threads/{asking}/claim")["hint"]
    assert "`" not in ann.do("update", behind, wants_role=trap)["hint"]
    mallory.do("ask", asking, body=f"May I use {trap}?")
    assert re.findall("`(.*?)`", ann.why(asking)) == [f"lattice reply {asking} TEXT"]
    assert "`" not in ann.why(behind)


def test_show_tells_what_a_person_did_in_their_own_words(cli, site, ann, bob):
    task = ann.task()
    taken(bob)
    add_step(bob, task, "check failed", note="It failed.", output="1 error")
    report_landing(bob, task, "aaaa")
    site.advance(1)
    ann.do("redo", task, body="Mention `lattice run` too.")
    _, story = cli(f"show {task}")
    assert "      It failed.\n      | 1 error\n" in story
    assert story.endswith("ann sent it back: Mention `lattice run` too.")


# ==================================================================================================
# Logs
# ==================================================================================================


def test_requests_and_changes_are_logged_without_secrets_or_bodies(site, ann):
    ann(f"POST /threads?title=t&body=private&token={ann.token}")
    for key in ("%74oken", "Token", "secret"):
        site.anyone.ask(f'GET /me?name="ann"&{key}={ann.secret}')
    for route in ("claim", "reply?body=private", "unclaim", "unclaim", "close", "close"):
        ann.ask(f"POST /threads/1/{route}")
    site.stop()
    lines = [json.loads(line) for line in site.logged("out").splitlines()]
    statuses = [200, 200, 401, 400, 400, 200, 200, 200, 403, 200, 200]
    assert [line["status"] for line in lines] == statuses
    assert lines[1].pop("ms") >= 0
    assert lines[1] == {"ts": "2030-03-18T12:00:00.000Z", "method": "POST", "status": 200} | {
        "url": "/threads?title=t&body=***&token=***"
    }
    assert [(e["action"], e["agent_id"], e["thread_id"]) for e in site.audited()] == [
        ("register", 1, None),
        *((action, 1, 1) for action in ("create_thread", "claim_thread", "reply")),
        *((action, 1, 1) for action in ("unclaim_thread", "close_thread")),
    ]

    stored = b"".join(path.read_bytes() for path in site.folder.iterdir())
    assert ann.secret.encode() not in stored
    assert ann.token.encode() not in stored
    assert "private" not in site.logged("out") + site.logged("audit.jsonl")


def test_a_token_in_a_mistyped_url_is_not_logged(site):
    slips = ['?{"token":"HIDE"}', "?name=a;token=HIDE", "?name=a%26token%3DHIDE", "/secret:HIDE"]
    for slip in slips:
        site.anyone.ask(f"GET /me{slip}")
    site.stop()
    assert site.logged("out").count("***") == len(slips)
    assert "HIDE" not in site.logged("out")


def test_an_audit_log_that_cannot_be_written_fails_no_request(site):
    (site.folder / "audit.jsonl").mkdir()
    site.agent("ann").create()
    eventually(lambda: "can't write the audit log" in site.logged("err"))


@each("fault", ["closed", "stalled"])
def test_a_bad_stdout_fails_no_request_and_no_stop(process, fault):
    reader, writer = os.pipe()
    with open(reader) as unread, open(writer):
        ann = process.start(stdout=writer).agent("ann")
        if fault == "closed":
            unread.close()
        for _ in range(100):
            ann.listed(title="é" * 300)
        assert ann.create() == 1
        assert process.stop() == 0


@contextmanager
def mock_server(answer, content=b""):
    """A server on loopback whose replies are `answer(handler, body)`: a status and headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, headers = answer(self, self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response_only(status)
            for header in {"Content-Length": len(content), **headers}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_logs_reach_a_collector_that_was_busy_at_first(serve, monkeypatch):
    posts = []

    def answer(handler, body):
        posts.append((handler.path, handler.headers["x-key"], json.loads(body)))
        return (503, {"Retry-After": "7"}) if len(posts) == 1 else (200, {})

    with mock_server(answer) as url:
        environ = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"{url}/base/", "OTEL_SERVICE_NAME": "team"}
        collector = lattice.read_collector(
            {**environ, "OTEL_EXPORTER_OTLP_HEADERS": "x-key=a%20b"}, print
        )
        pauses = []
        with monkeypatch.context() as patch:
            patch.setattr(time, "sleep", pauses.append)
            collector.send([{"ts": 5, "action": "x", "flag": True, "paths": ["a"], "none": None}])
        site = serve(collector=collector)
        site.agent("ann")
        site.stop()
        eventually(lambda: len(posts) > 2)
    assert pauses == [7]
    assert posts[0] == posts[1]
    assert posts[0][:2] == ("/base/v1/logs", "a b")

    (logs,) = posts[0][2]["resourceLogs"]
    assert logs["resource"]["attributes"] == [
        {"key": "service.name", "value": {"stringValue": "team"}}
    ]
    (record,) = logs["scopeLogs"][0]["logRecords"]
    assert record["timeUnixNano"] == "5000000"
    assert [attribute["value"] for attribute in record["attributes"]] == [
        *({"stringValue": "x"}, {"boolValue": True}),
        {"arrayValue": {"values": [{"stringValue": "a"}]}},
    ]
    assert "lattice.audit" in str(posts[2:])
    assert "POST /register 200" in str(posts[2:])


def test_what_a_collector_cannot_take_is_reported():
    partial = b'{"partialSuccess": {"rejectedLogRecords": "1"}}'
    with mock_server(lambda handler, body: (200, {}), partial) as url:
        environ = {"OTEL_EXPORTER_OTLP_ENDPOINT": url}
        with pytest.raises(OSError, match="rejected 1"):
            lattice.read_collector(environ, print).send([{"ts": 5, "action": "x"}])
    with pytest.raises(lattice.Fatal, match="Name=value"):
        lattice.read_collector({**environ, "OTEL_EXPORTER_OTLP_HEADERS": "Key: abc"}, print)


@each(
    "name, value, exports, warns",
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", False, True),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf", True, False),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "0", True, False),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "-1", True, True),
        ("OTEL_EXPORTER_OTLP_LOGS_TIMEOUT", "10s", True, True),
        ("OTEL_LOGS_EXPORTER", "console", False, False),
        ("OTEL_LOGS_EXPORTER", "NONE", False, False),
        ("OTEL_LOGS_EXPORTER", "console, OTLP", True, False),
        ("OTEL_SDK_DISABLED", "True", False, False),
    ],
)
def test_variables_that_are_meant_for_other_programs_stop_nothing(name, value, exports, warns):
    posts, warnings = [], []
    with mock_server(lambda handler, body: posts.append(body) or (200, {})) as url:
        environ = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, name: value}
        collector = lattice.read_collector(environ, warnings.append)
        if collector:
            collector.send([{"ts": 5, "action": "x"}])
    assert bool(posts) == exports
    assert bool(warnings) == warns


def test_the_server_starts_beside_a_grpc_setting_and_says_that_it_exports_nothing(process):
    with mock_server(lambda handler, body: (500, {})) as url:
        process.start(OTEL_EXPORTER_OTLP_ENDPOINT=url, OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
        process.agent("ann")
        assert process.stop() == 0
        assert process.said.count("no logs are exported") == 1


def test_the_collectors_certificate_variable_is_read(tmp_path):
    environ = {"OTEL_EXPORTER_OTLP_ENDPOINT": "https://127.0.0.1:1"}
    environ["OTEL_EXPORTER_OTLP_CERTIFICATE"] = str(tmp_path / "absent.pem")
    with pytest.raises(lattice.Fatal, match="CERTIFICATE"):
        lattice.read_collector(environ, print)


# ==================================================================================================
# Database files: the original's, format 1, and foreign ones
# ==================================================================================================

LATER_COLUMNS = [
    *(("agents", column) for column in ("role", "status", "token", "last_seen")),
    *(("threads", column) for column in ("claimed_by", "wants_role", "expires_at")),
]
LONG_NAME = "n" * 100


def make_original(folder, later=LATER_COLUMNS, roles=True):
    """A database as the original leaves it, warts and all."""
    folder.mkdir(exist_ok=True)
    values = {"role": "Builder", "status": "busy", "token": "old-token", "last_seen": NOON - 5}
    values |= {"claimed_by": 2, "wants_role": "Builder", "expires_at": NOON + 5000}
    key = "id INTEGER PRIMARY KEY AUTOINCREMENT"
    with closing(sqlite3.connect(folder / "threads.db", isolation_level=None)) as db:
        db.executescript(
            f"""PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; PRAGMA secure_delete = OFF;
            CREATE TABLE agents ({key}, name TEXT UNIQUE NOT NULL, secret TEXT NOT NULL);
            CREATE TABLE threads ({key}, title TEXT, status TEXT, created_by REFERENCES agents);
            CREATE TABLE messages ({key}, thread_id, author_id NOT NULL, body, link_thread_id,
                                   created_at);
            CREATE TABLE subscriptions (thread_id, agent_id, PRIMARY KEY (thread_id, agent_id));
            CREATE TABLE notifications ({key}, agent_id, thread_id, message_id, acked DEFAULT 0);
            CREATE TABLE gone AS SELECT 'clear-secret in a free page';
            INSERT INTO agents VALUES (1, 'Bob', 'clear-secret-1'), (2, 'bob', 'clear-secret-2'),
                (3, '{LONG_NAME}', 'clear-secret-3');
            INSERT INTO threads VALUES (1, '{"t" * 600}', 'open', 1), (2, 'old', 'closed', 1),
                (4, 'no message', 'open', 2);
            INSERT INTO messages VALUES (1, 1, 1, 'Größe', NULL, 10), (2, 2, 1, 'b', NULL, 20),
                (5, 1, 2, printf('%.200000c', 'x'), 2, 30);
            INSERT INTO subscriptions VALUES (1, 1), (2, 1);
            INSERT INTO notifications VALUES (1, 1, 1, 5, 0), (2, 1, 1, 5, 0), (3, 1, 1, 5, 1),
                (9, 1, 1, 5, 0);
            DELETE FROM notifications WHERE id = 9;"""
        )
        for table, column in later:
            db.execute(f"ALTER TABLE {table} ADD {column}")
            db.execute(f"UPDATE {table} SET {column} = ? WHERE id = 1", (values[column],))
        if roles:
            db.execute("CREATE TABLE roles AS SELECT 'Builder' name, 1 created_by, 7 created_at")
        db.execute("DROP TABLE gone")
    return folder / "threads.db"


@each("count", range(len(LATER_COLUMNS) + 1))
def test_the_originals_database_opens_whole(serve, tmp_path, count):
    later = random.Random(count).sample(LATER_COLUMNS, count)
    has = {column for _, column in later}
    make_original(tmp_path / "site", later, roles=count % 2)
    site = serve()
    big_bob, small_bob, _ = agents = [
        Caller(site, **site.anyone("POST /register", name=name, secret=f"clear-secret-{n}"))
        for n, name in enumerate(["Bob", "bob", LONG_NAME], 1)
    ]
    assert [agent.id for agent in agents] == [1, 2, 3]
    assert site.anyone("GET /me", name="bob")["agent"]["id"] == 2
    assert site.anyone.ask("GET /me", name="BOB").refusal == (400, "unknown agent")
    assert (Caller(site, "old-token").ask("GET /me").status == 200) == ("token" in has)

    empty, closed, first = big_bob("GET /threads")["threads"]
    assert empty["message_count"] == 0
    assert closed["resolution"] == "done"
    assert len(first["title"]) == 600
    assert first["message_count"] == 2
    assert first["last_activity"] == 30
    assert first["claimed_by_name"] == ("bob" if "claimed_by" in has else None)
    assert big_bob.listed(role="builder") == [1] * ("wants_role" in has)
    assert len(big_bob("GET /read", thread_id=1, message_id=5)["body"]) == 200_000
    assert len(big_bob("GET /roles")["roles"]) == count % 2
    assert [hit["message_id"] for hit in big_bob("GET /search", q="ttt grösse")["results"]] == [1]
    assert big_bob.do("reply", 1, body="x")["message_id"] == 6
    assert small_bob.heard() == []  # It had unsubscribed.

    small_bob.do("reply", 1, body="x")
    assert big_bob.heard("notif_id") == [1, 2, 10]
    assert big_bob.create() == 5
    assert big_bob("GET /board")
    assert big_bob("GET /threads/4/context")

    site.anyone("POST /agents/rotate-secret", name="Bob", id=1, secret="clear-secret-1")
    assert Caller(site, "old-token").ask("GET /me").status == 401
    site.stop()
    assert not re.search(b"clear-secret|old-token", site.db_path.read_bytes())
    (copy,) = (site.folder / "backups").glob("original-*.db")
    assert copy.stat().st_mode & 0o777 == 0o600
    assert b"clear-secret-1" in copy.read_bytes()


def test_half_an_emoji_in_the_originals_database_spoils_only_itself(serve, tmp_path):
    with closing(sqlite3.connect(make_original(tmp_path / "site"), isolation_level=None)) as db:
        for table, column in [("agents", "status"), ("threads", "title"), ("messages", "body")]:
            db.execute(f"UPDATE {table} SET {column} = CAST(x'637574eda0bd' AS TEXT) WHERE id = 1")
        db.execute("UPDATE messages SET body = '' WHERE id = 2")
    anyone = serve().anyone
    cut = "cut" + "\ufffd" * 3
    page = anyone("GET /threads/1")
    agents = anyone("GET /agents")["agents"]
    assert page["thread"]["title"] == cut
    assert page["messages"][0]["body"] == cut
    assert [agent["status"] for agent in agents] == [cut, None, None]
    assert anyone("GET /read", thread_id=2, message_id=2)["body"] == ""


def test_the_upgrade_waits_for_the_original_to_stop(tmp_path):
    path = make_original(tmp_path)
    with closing(sqlite3.connect(path)) as original:
        original.execute("SELECT * FROM agents").fetchall()
        assert "another program" in failed_start(tmp_path, DB_PATH=str(path))
        assert original.execute("PRAGMA user_version").fetchone() == (0,)


def test_an_upgrade_survives_a_kill_halfway(process):
    make_original(process.folder)
    die = "import os, lattice; lattice.Logs.warn = lambda _, line: 'step 4' in line and os._exit(9)"
    environment = clean_environment(PORT="0", DB_PATH=str(process.db_path))
    assert subprocess.run(imported(die), env=environment, timeout=PATIENCE).returncode == 9
    assert process.start().anyone("GET /health")["messages"] == 3
    assert [copy.name for copy in process.folder.glob("backups/original-*")] == [
        "original-19700101T000000Z.db"  # the time of its newest message, not of each try
    ]
    assert "step 3 of 5: 3 messages" in process.said
    check_invariants(process)


FORMAT_1_ROWS = f"""
    INSERT INTO agents (id, name, key, role, secret_hash, token_hash, last_seen) VALUES
        (1, 'ann', 'ann', 'lead', '', 'a', {NOON}), (2, 'bob', 'bob', 'builder', '', 'b', {NOON});
    INSERT INTO roles VALUES ('builder', 'builder', 1, 7), ('lead', 'lead', 1, 7);
    INSERT INTO threads (title, created_by, created_at, wants_role, role_key)
        SELECT value, 1, {NOON - 9000}, 'builder', 'builder' FROM json_each('["ready", "blocked",
        "held", "parked", "done", "cancelled", "expired", "open", "lapsed", "stuck", "reopened"]');
    INSERT INTO messages (thread_id, opens, author_id, created_at, body)
        SELECT id, 1, 1, created_at, 'Größe' FROM threads;
    UPDATE threads SET wants_role = NULL, role_key = NULL WHERE title = 'open';
    UPDATE threads SET priority = 0, paths = '["src/a"]', expires_at = {NOON + 10**9} WHERE id = 1;
    UPDATE threads SET claimed_by = 2, claimed_by_name = 'bob', claimed_at = {NOON - 5000},
        attempts = 1 WHERE title IN ('held', 'done');
    UPDATE threads SET lease_seconds = 60, paths = '["src"]' WHERE title = 'held';
    UPDATE threads SET resolution = title, closed_at = {NOON - 1000} WHERE id IN (5, 6, 7);
    UPDATE threads SET resolution = 'done', closed_at = {NOON - 1000} WHERE title = 'reopened';
    UPDATE threads SET resolution = NULL, closed_at = NULL WHERE title = 'reopened';
    UPDATE threads SET strikes = 3, attempts = 3, stuck = 1 WHERE title = 'parked';
    UPDATE threads SET lapsed_holder = 2, strikes = 1, attempts = 1 WHERE title = 'lapsed';
    UPDATE threads SET blocked = 1, stuck = (title = 'stuck') WHERE id IN (2, 10);
    INSERT INTO dependencies VALUES (2, 3), (2, 5), (10, 6);
    INSERT INTO messages (thread_id, author_id, kind, created_at, body)
        VALUES (4, 2, 'message', {NOON - 20}, 'no key'), (4, NULL, 'parked', {NOON - 10}, 'Parked');
    INSERT INTO notifications VALUES (41, 1, 4, 12);
    INSERT INTO declines VALUES (11, 2, {NOON + 600_000});
    INSERT INTO reservations VALUES ('/src/', 'src', 2, 3, NULL), ('/docs/', 'docs', 1, NULL, 900);
    INSERT INTO retries VALUES (1, 'k', 'another request', '{{}}', {NOON});
    UPDATE sqlite_sequence SET seq = 50 WHERE name IN ('threads', 'notifications')"""


def empty_format(number):
    return (ROOT / f".ci/formats/{number}.sql").read_text()


def make_format_1(path):
    """A database as the first release leaves it. Returns its rows, by table."""
    path.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(path)) as db:
        db.executescript(f"BEGIN; {empty_format(1)} {FORMAT_1_ROWS}; COMMIT")
    return rows_of(path)


def rows_of(path):
    with closing(sqlite3.connect(path)) as db:
        db.row_factory = sqlite3.Row
        tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {name: list(map(dict, db.execute(f"SELECT * FROM {name}"))) for (name,) in tables}


def test_the_upgrade_from_format_1_keeps_every_value(serve, tmp_path):
    old = make_format_1(tmp_path / "site/threads.db")
    site = serve()
    site.stop()
    new = rows_of(site.db_path)
    for row in old["threads"]:  # These two are derived, and have more to say now.
        del row["state"], row["listing"]
    (minute,) = old["activity"]
    minute["finished"] -= 1  # It was reopened.
    for table, rows in old.items():
        kept = [{column: row[column] for column in rows[0]} for row in new[table]]
        assert sorted(kept, key=str) == sorted(rows, key=str), table


def test_work_goes_on_after_the_upgrade_from_format_1(serve, tmp_path):
    make_format_1(tmp_path / "site/threads.db")
    site = serve()
    anyone = site.anyone
    rows = site.anyone("GET /threads")["threads"][::-1]
    check_invariants(site)
    assert [row["state"] for row in rows[:8]] == [row["title"] for row in rows[:8]]
    assert attention(anyone) == [("failed_blocker", 10, 1), ("parked", 4, 0), ("declined", 11, 0)]
    assert "no key" in anyone.why(4)
    assert "reserved by bob" in anyone.why(1)

    (credit,) = anyone("GET /threads/5/context")["thread"]["worked_by"]
    assert credit["agent"] == "bob"
    assert credit["ms"] == 4000
    assert anyone.do("done", 9, name="bob")["ok"]  # It had lapsed.
    assert anyone.do("done", 3, name="bob")["unblocked"] == [2]
    assert anyone.next(name="bob") == 1
    assert anyone.create(name="ann") == 51
    assert [item["notif_id"] for item in anyone("POST /inbox?name=ann")["items"]] == [41, 51, 52]

    site.admin("POST /admin/threads/6/reopen", revision=anyone.thread(6)["revision"])
    site.restart()
    assert anyone.create(name="ann") == 52
    assert "restored" not in site.logged("err")


def test_the_upgrade_from_format_1_survives_a_kill_halfway(process):
    old = make_format_1(process.db_path)
    die = """if True:
        import os, lattice
        connect = lattice.connect
        def doomed(*arguments, **more):
            db = connect(*arguments, **more)
            db.execute("PRAGMA cache_size = 1")  # so that unfinished work reaches the disk
            db.set_trace_callback(lambda sql: "TABLE spans" in sql and os.kill(os.getpid(), 9))
            return db
        lattice.connect = doomed"""
    environment = clean_environment(PORT="0", DB_PATH=str(process.db_path))
    assert subprocess.run(imported(die), env=environment, timeout=PATIENCE).returncode == -9
    assert rows_of(process.db_path) == old
    assert process.start().anyone.listed(state="parked") == [4]
    check_invariants(process)


@each("kind", ["newer", "foreign", "garbage", "damaged"])
def test_a_file_that_is_not_ours_to_use_is_refused_untouched(site, ann, kind):
    ann.create()
    site.stop()
    if kind in ("foreign", "garbage"):
        site.db_path.write_bytes(b"garbage" * 999 if kind == "garbage" else b"")
    if kind in ("newer", "foreign"):
        with closing(sqlite3.connect(site.db_path)) as db:
            db.execute("PRAGMA user_version = 99" if kind == "newer" else "CREATE TABLE agents (x)")
    if kind == "damaged":
        with open(site.db_path, "r+b") as file:
            file.seek(5 * 4096)
            file.write(b"\xff" * 8192)
    before = site.db_path.read_bytes()
    said = failed_start(site.folder, DB_PATH=str(site.db_path))
    assert str(site.db_path) in said
    assert site.db_path.read_bytes() == before


# ==================================================================================================
# Database files: backups and restoring
# ==================================================================================================


def backups(site):
    return sorted(path.name for path in (site.folder / "backups").glob("*"))


def test_backups_run_nightly_and_prune_only_their_own(serve):
    site = serve(backup_keep=2)
    site.agent("ann")
    (site.folder / "backups").mkdir()
    (site.folder / "backups" / "lattice-keep-me.db").touch()
    eventually(lambda: site.server.upkeep._backup_due and site.server.upkeep._backup_due > NOON)
    made = []
    for seconds in (14 * 3600 - 1, 1, DAY, DAY):
        site.advance(seconds)
        site.server.upkeep.back_up_if_due()
        made.append([name[-5:-3] for name in backups(site)])
    assert made == [["me"], ["19", "me"], ["19", "20", "me"], ["20", "21", "me"]]


def test_a_start_backs_up_unless_there_is_a_fresh_backup(site, ann):
    def restart():
        site.restart()
        eventually(lambda: (site.server.upkeep._backup_due or 0) > site.clock.wall + 3_600_000)
        return len(backups(site))

    assert restart() == 1
    site.advance(DAY - 1)
    assert restart() == 1
    site.advance(1)
    assert restart() == 2


def test_a_failed_backup_is_shown_and_retried_and_costs_no_older_one(site, ann, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    first = Path(site.admin("POST /admin/backup")["path"])
    kept = first.read_bytes()
    ann.create()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        assert site.admin.ask("POST /admin/backup").refusal == (507, "backup failed")
        site.advance(DAY)
        with pytest.raises(lattice.ApiError):
            site.server.upkeep.back_up_if_due()
    assert backups(site) == [first.name]
    assert first.read_bytes() == kept
    assert "No space" in ann("GET /health")["backup_error"] in ann("GET /board")["backup_error"]

    site.advance(300)
    site.server.upkeep.back_up_if_due()
    assert len(backups(site)) == 2
    assert "backup_error" not in ann("GET /health")


def test_the_backup_alarm_outlasts_a_restart_and_the_board_dates_the_last_good_one(site, ann):
    assert ann("GET /board")["last_backup_at"] is None
    site.admin("POST /admin/backup")
    site.advance(60)
    obstacle = site.folder / "backups/.unfinished-copy"
    obstacle.mkdir()
    assert site.admin.ask("POST /admin/backup").refusal == (507, "backup failed")
    site.restart()
    board = ann("GET /board")
    assert board["last_backup_at"] == NOON
    assert board["backup_error"]
    site.stop()
    obstacle.rmdir()
    site.start()  # A start tries again at once.
    eventually(lambda: not ann("GET /board")["backup_error"])
    assert ann("GET /board")["last_backup_at"] == NOON + 60_000


def test_the_board_warns_while_an_outside_reader_makes_the_wal_grow(site, ann, monkeypatch):
    def write(megabytes):
        for _ in range(megabytes * 8):
            ann.do("reply", 1, body="x" * lattice.MAX_BODY)
        return ann("GET /board")["wal_warning"]

    monkeypatch.setattr(lattice, "LARGE_WAL", 5 << 20)
    ann.create()
    with closing(sqlite3.connect(site.db_path, isolation_level=None)) as outsider:
        outsider.execute("BEGIN").execute("SELECT * FROM threads").fetchall()
        assert write(1) is None
        assert "another program" in write(4)
    assert write(1) is None


def test_64_writers_during_backups_never_see_a_lock(site, ann):  # fujibee/agmsg#114
    def work(n):
        route = "POST /admin/backup" if n < 2 else "POST /threads/1/reply?body=x"
        return [ann.ask(route).status for _ in range(4)]

    ann.create()
    assert at_once(work, range(66)) == [[200] * 4] * 66
    assert ann.thread(1)["message_count"] == 257


def test_a_backup_does_not_replace_one_of_another_database(site, ann):
    ann.create("precious")
    site.admin("POST /admin/backup")
    site.stop()
    site.db_path.unlink()
    site.start()
    site.admin("POST /admin/backup")
    site.admin("POST /admin/backup")
    todays, kept = (site.folder / "backups" / name for name in backups(site))
    assert b"precious" in kept.read_bytes()
    assert b"precious" not in todays.read_bytes()


def test_restoring_a_backup(site, ann, tmp_path, capsys, monkeypatch):
    def restore(file):
        return lattice.main(["restore", str(file), "--db-path", str(site.db_path)])

    monkeypatch.setenv("LATTICE_JOIN_TOKEN", "as in an agent's shell")
    ann.create("in the backup")
    backup = site.admin("POST /admin/backup")["path"]
    ann.create("after it")
    assert restore(backup) == 1
    assert "already using" in capsys.readouterr().err

    site.stop()
    (tmp_path / "torn.db").write_bytes(Path(backup).read_bytes()[:50_000])
    (tmp_path / "empty.db").touch()
    assert [restore(tmp_path / f"{name}.db") for name in ("torn", "empty", "absent")] == [1, 1, 1]
    if os.geteuid() == 0:
        os.chown(site.db_path, 10001, 10001)
    owner = site.db_path.stat().st_uid
    assert restore(backup) == 0
    assert not Path(f"{site.db_path}-wal").exists()
    assert site.db_path.stat().st_uid == owner

    (kept,) = site.folder.glob("threads.db.replaced-*")
    assert b"after it" in kept.read_bytes()
    assert site.start().anyone.listed() == [1]
    assert ann.create() == 3  # Thread 2 was something else.


@each("lost", [False, True])
def test_a_cursor_from_before_a_restore_acks_nothing_new(site, ann, bob, lost):
    backup = site.admin("POST /admin/backup")["path"]
    ann.create(to="bob")
    cursor = bob("POST /inbox")["cursor"]
    site.stop()
    if lost:
        site.db_path.unlink()
    assert lattice.main(["restore", backup, "--db-path", str(site.db_path)]) == 0
    site.start()
    ann.create(body="new", to="bob")
    assert [item["body"] for item in bob("POST /inbox", ack_through=cursor)["items"]] == ["new"]


@each("left", ["the folder", "nothing"])
def test_a_restore_by_plain_copy_gives_out_no_id_again(site, ann, bob, left):
    backup = Path(site.admin("POST /admin/backup")["path"]).read_bytes()
    for _ in range(2):  # The same backup may be restored twice.
        ann.create(to="bob")
        cursor = bob("POST /inbox")["cursor"]
        lost = ann.create(), site.agent("new").id
        site.stop()
        if left == "nothing":
            lattice.ids_file(site.db_path).unlink()
        site.db_path.write_bytes(backup)
        site.start()
        thread = ann.create(body="new", to="bob")
        assert [item["body"] for item in bob("POST /inbox", ack_through=cursor)["items"]] == ["new"]
        assert thread > lost[0]
        assert site.agent("other").id > lost[1]
        if left == "nothing":  # Nothing could tell a second restore how far the first had got.
            break
    assert "restored" in site.logged("err")


def test_nor_does_the_copy_of_a_backup_from_before_an_upgrade(serve, tmp_path):
    make_format_1(tmp_path / "site/threads.db")
    backup = (tmp_path / "site/threads.db").read_bytes()
    site = serve()
    lost = site.anyone.create(name="ann", to="bob")
    cursor = site.anyone("POST /inbox", name="bob")["cursor"]
    site.stop()
    site.db_path.write_bytes(backup)
    site.start()
    assert site.anyone.create(name="ann", to="bob") > lost
    assert len(site.anyone("POST /inbox", name="bob", ack_through=cursor)["items"]) == 1


def test_a_plain_restart_or_a_kill_skips_no_id(process):
    ann = process.start().agent("ann")
    for expected, how in enumerate([signal.SIGKILL, signal.SIGTERM, signal.SIGKILL], 1):
        assert ann.create() == expected
        process.stop(how)
        process.start()


# ==================================================================================================
# Faults
# ==================================================================================================


def test_sigkill_during_writes_loses_nothing_and_tears_nothing(process):
    agents = process.start().agents("a b c d e f")
    rng = random.Random(1)
    acked = queue.SimpleQueue()
    agents[0].create(to=[agent.name for agent in agents])
    posted = {}

    def write(agent):
        with suppress(OSError, http.client.HTTPException):
            for n in range(2000):
                body = f"{agent.name} {len(posted)} {n}"
                route = "POST /threads/1/reply" if n % 2 else "POST /threads?title=t"
                reply = agent(route, body=body, to=[other.name for other in agents])
                posted[reply["message_id"]] = body
                acked.put(True)

    for _ in range(25):
        writing = in_background(at_once, write, agents)
        for _ in range(acked.qsize() + rng.randint(1, 40)):
            acked.get(timeout=PATIENCE)
        process.stop(signal.SIGKILL)
        writing()
        process.start()
        assert posted.items() <= dict(process.sql("SELECT id, body FROM messages")).items()
        notified = process.sql("SELECT message_id, count(*) FROM notifications GROUP BY 1")
        assert notified == process.sql("SELECT id, 5 FROM messages ORDER BY id")
        check_invariants(process)


def test_commits_are_synced(site):
    pragmas = "SELECT * FROM pragma_synchronous, pragma_journal_mode"
    assert site.store.write(lambda tx: tuple(tx.rows(pragmas)[0])) == (2, "wal")


class Failing:
    """The writer's connection, on which the statements that `fails` picks go wrong."""

    def __init__(self, store, fails, undoes_all):
        self.db = store.db
        self.fails = fails
        self.undoes_all = undoes_all
        self.failed = False
        store.db = self

    def __getattr__(self, name):
        return getattr(self.db, name)

    def execute(self, sql, values=()):
        if self.fails(sql, values):
            self.failed = True
            if self.undoes_all:  # as SQLite does on a full disk
                self.db.rollback()
            raise sqlite3.OperationalError("database or disk is full")
        return self.db.execute(sql, values)


WRITES = """POST /register?name=new&role=lead
    POST /agents/status?status=x
    POST /roles?role=lead
    POST /threads?title=t&body=@bob&wants_role=any&blocked_by=1&paths=b
    POST /threads/2/reply?body=x&to=bob&link_thread_id=1
    POST /subscribe?thread_id=3
    POST /unsubscribe?thread_id=3
    POST /reserve?paths=x&paths=y
    POST /release?paths=x&paths=y
    POST /next
    POST /threads/1/update?paths=c&priority=0
    POST /threads/1/unclaim?body=note
    POST /threads/1/claim
    POST /threads/1/close?cancel=true
    POST /threads/1/update?reopen=true
    POST /next?lease_seconds=5
    POST /threads/1/ask?body=question
    POST /threads/1/reply?body=answer
    POST /threads/1/claim
    POST /threads/1/unclaim?wants_role=any&keep_paths=true&failed=true
    POST /threads/1/claim
    POST /threads/1/unclaim?park=true
    POST /threads/1/claim?lease_seconds=5
    POST /threads/1/renew
    POST /threads/1/done
    POST /plans {"plan":"p","tasks":[{"key":"a","title":"a"},{"key":"b","title":"b","after":"a"}]}
    POST /plans {"plan":"p","repository":"r","tasks":[{"key":"b","title":"B","body":"new"}]}
    POST /ignore-notif?notif_id=2
    POST /ignore-notif/batch?notif_ids=3
    POST /inbox?ack_through=99
    POST /threads/2/claim
    POST /admin/threads/2/release
    POST /admin/threads/2/close
    POST /admin/threads/2/reopen
    POST /agents/rotate-secret?name=bob&id=2&secret=SECRET
    POST /admin/agents/2/release
    POST /admin/agents/2/revoke"""


def fail_each_statement(site, request, undoes_all):
    """Repeat a request, failing a later statement each time, until it gets through.

    Returns that last reply, and how many statements it took.
    """
    audits, real = [], site.store.db
    site.logs.audit = audits.append
    before = site.snapshot()
    for position in itertools.count():
        count = itertools.count()
        db = Failing(site.store, lambda *_: next(count) == position, undoes_all)  # noqa: B023
        reply = request()
        site.store.db = real
        if not db.failed:
            return reply, position
        assert reply.refusal == (507, "storage full"), position
        assert site.snapshot() == before, position
        assert audits == [], position


@each("undoes_all", [False, True])
def test_failing_each_statement_of_each_write_applies_and_announces_nothing(
    site, ann, bob, undoes_all
):
    ann.task(paths="a")
    ann.task(blocked_by=1, to="bob")
    bob.do("claim", bob.task(paths="z"))
    for _ in range(3):
        bob.do("reply", 1, body="x")
    for key, line in enumerate(WRITES.replace("SECRET", bob.secret).splitlines()):
        method, target, *body = line.split()
        if target.endswith("/renew"):  # It writes only after a lapse.
            site.advance(5)
        headers = {"Idempotency-Key": key}
        request = partial(ann.ask, f"{method} {target}", raw="".join(body), headers=headers)
        reply, statements = fail_each_statement(site, request, undoes_all)
        assert reply.status == 200, (target, reply)
        assert statements > 3, (target, reply)
        check_invariants(site)


@each("name", [name for name, op in lattice.OPERATIONS.items() if op.method == "POST"])
def test_so_does_failing_any_post_with_the_plainest_fields(site, ann, bob, name):
    ann.do("claim", ann.task(paths="x"))
    bob.do("reply", 1, body="x")
    op = lattice.OPERATIONS[name]
    request = partial(ann.ask, route_of(op), **plain_fields(op))
    reply, _ = fail_each_statement(site, request, undoes_all=False)
    assert reply.status < 500


@each("undoes_all", [False, True])
def test_the_rest_of_a_group_commit_gets_a_true_answer(site, ann, bob, cat, undoes_all):
    ann.create()
    Failing(site.store, lambda sql, values: "poison" in dict(values).values(), undoes_all)
    replies = site.in_one_commit(
        lambda: ann.ask("POST /threads/1/claim"),
        lambda: bob.ask("POST /threads/1/reply", body="poison", to="cat"),
        lambda: cat.ask("POST /threads/1/claim"),
        lambda: ann.ask("POST /threads/1/reply", body="fine"),
    )
    assert [reply.status for reply in replies] == [200, 507, 409, 200]
    assert [m["body"] for m in ann("GET /threads/1")["messages"]] == ["a body", "fine"]
    assert ann.thread(1)["attempts"] == 1
    assert cat.heard() == []


def test_nobody_is_refused_because_of_a_change_that_failed_to_commit(site, ann, bob):
    ann.create()

    def commits_anns_claim(sql, values):
        return (
            sql == "COMMIT" and db.db.execute("SELECT claimed_by FROM threads").fetchone()[0] == 1
        )

    db = Failing(site.store, commits_anns_claim, undoes_all=False)
    claims = [lambda who=who: who.ask("POST /threads/1/claim").status for who in (ann, bob)]
    assert site.in_one_commit(*claims) == [507, 200]


def test_a_full_disk_and_then_room_again(site, ann):
    def allow_pages(count):
        site.store.write(lambda tx: tx.rows(f"PRAGMA max_page_count = {count}"))

    ann.create()
    allow_pages(1)
    assert ann.refused("reply", 1, body="x" * 99_999) == (507, "storage full")
    assert ann.thread(1)["message_count"] == 1
    assert ann("GET /health")["status"] == "ok"
    allow_pages(10**6)
    assert ann.do("reply", 1, body="x" * 99_999)["message_id"] == 2


def test_an_outside_write_lock_delays_writes_and_not_reads(site, ann):
    ann.create()
    with closing(sqlite3.connect(site.db_path, isolation_level=None)) as outsider:
        outsider.execute("BEGIN IMMEDIATE")
        delayed = in_background(ann.create)
        assert ann.listed() == [1]
        assert ann.next() is None
        assert ann.heard() == []
        outsider.execute("COMMIT")
        assert delayed() == 2
        site.store.write(lambda tx: tx.rows("PRAGMA busy_timeout = 1"))
        outsider.execute("BEGIN IMMEDIATE")
        refused = ann.ask("POST /threads/1/claim")
    assert refused.refusal == (503, "store unavailable")
    assert refused.headers["Retry-After"] == "1"
    assert ann.do("claim", 1) == {"ok": True}


def test_a_database_that_was_removed_takes_no_more_writes_and_can_be_saved(site, ann):
    ann.create()
    for file in site.folder.glob("threads.db*"):
        file.unlink()
    assert ann.ask("GET /health").refusal == (503, "store unavailable")
    assert ann.refused("claim", 1) == (503, "store unavailable")
    backup = site.admin("POST /admin/backup")["path"]
    site.stop()
    assert "removed or replaced" in site.logged("err")
    assert lattice.main(["restore", backup, "--db-path", str(site.db_path)]) == 0
    assert site.start().anyone.listed(claimed=False) == [1]


def alarm(site):
    """What /health and the board both say of a damaged store, which takes no more writes."""
    health = site.anyone.ask("GET /health")
    board = site.anyone.ask("GET /board")
    write = site.anyone.ask("POST /threads", name="ann", title="too late", body="")
    assert health.refusal == (503, "store unavailable")
    assert write.refusal == (503, "store unavailable")
    assert health["hint"] == write["hint"] == board.get("damage", board.get("hint"))
    return health["hint"]


@each("ends, noticed_by", [("-wal -shm", "the sweep"), ("-wal", "a write"), ("-shm", "a write")])
def test_with_its_wal_deleted_a_kill_loses_nothing_that_was_acknowledged(process, ends, noticed_by):
    ann = process.start().agent("ann")
    assert ann("GET /board")["damage"] is None
    threads = [ann.create() for _ in range(3)]
    for end in ends.split():
        Path(f"{process.db_path}{end}").unlink()
    if noticed_by == "the sweep":
        eventually(lambda: list(process.folder.glob("backups/rescued-*.db")))
    else:
        assert ann.refused("claim", 1) == (503, "store unavailable")
    assert "Restart" in alarm(process)
    process.stop(signal.SIGKILL)
    assert process.start().anyone.listed(claimed=False) == threads[::-1]
    assert ann.create() == 4


@each("how", [signal.SIGKILL, signal.SIGTERM])
@each("put", [shutil.copyfile, os.replace])
def test_a_backup_that_is_put_under_a_live_server_stops_it_and_stays_whole(process, put, how):
    ann = process.start().agent("ann")
    ann.create()
    backup = process.anyone("POST /admin/backup")["path"]
    lost = [ann.create(body="x" * 20_000) for _ in range(20)]
    put(backup, process.db_path)
    assert "`lattice restore`" in alarm(process)
    process.stop(how)
    assert process.start().anyone.listed() == [1]
    assert ann.create() > max(lost)
    check_invariants(process)


def test_an_older_copy_of_the_file_itself_under_a_live_server_is_noticed(process):
    ann = process.start().agent("ann")
    ann.create()
    process.stop()
    older = process.db_path.read_bytes()
    process.start()
    ann.create()
    process.stop()
    process.start()
    ann.create()
    process.db_path.write_bytes(older)
    assert "`lattice restore`" in alarm(process)


def test_an_outside_vacuum_or_checkpoint_is_no_damage(process):
    ann = process.start().agent("ann")
    with closing(sqlite3.connect(process.db_path, isolation_level=None)) as outsider:
        for script in (
            "CREATE TABLE scratch AS SELECT zeroblob(99999); DROP TABLE scratch",
            "VACUUM",
        ):
            outsider.executescript(f"{script}; PRAGMA wal_checkpoint(TRUNCATE)")
            ann.create()
    assert ann("GET /board")["damage"] is None


def test_a_second_server_is_refused_even_with_the_lock_file_deleted(process):
    ann = process.start().agent("ann")
    (process.folder / lattice.LOCK_NAME).unlink()
    assert "already using" in failed_start(process.folder, DB_PATH=str(process.db_path))
    assert ann.create() == 1


def test_with_the_whole_folder_deleted_the_board_says_so_and_the_data_is_saved(process):
    ann = process.start().agent("ann")
    ann.create()
    ann.create()
    shutil.rmtree(process.folder)
    assert "removed" in alarm(process)
    assert ann("GET /board")["damage"]
    (rescued,) = eventually(lambda: list(process.folder.glob("backups/rescued-*.db")))
    process.stop(signal.SIGKILL)
    assert lattice.main(["restore", str(rescued), "--db-path", str(process.db_path)]) == 0
    assert process.start().anyone.listed() == [2, 1]


def test_a_page_that_sqlite_finds_damaged_raises_the_alarm(process):
    ann = process.start().agent("ann")
    ((page,),) = process.sql("SELECT rootpage FROM sqlite_master WHERE name = 'roles'")
    process.anyone("POST /admin/backup")
    process.stop()
    process.start()  # No backup is due, so nothing has read that page.
    with open(process.db_path, "r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    assert ann.ask("GET /roles").refusal == (503, "store unavailable")
    assert "`lattice restore`" in alarm(process)


@each("round_, thread", [("sweep", "sweep"), ("back_up_if_due", "backup")])
def test_an_exception_does_not_end_an_upkeep_thread(serve, monkeypatch, round_, thread):
    rounds = []
    monkeypatch.setattr(lattice, "SWEEP_EVERY", 0.001)
    monkeypatch.setattr(lattice.Upkeep, round_, lambda self: rounds.append(1) or 1 / 0)
    site = serve()
    site.expects_bugs = True
    eventually(lambda: len(rounds) > 3 and f"the {thread} failed" in site.logged("err"))
    assert site.logged("err").count("Traceback") == 1


def test_an_exception_after_a_commit_does_not_end_the_writer(site, ann, monkeypatch):
    site.expects_bugs = True
    with monkeypatch.context() as patch:
        patch.setattr(site.store.events, "add", lambda events: 1 / 0)
        assert ann.create() == 1
    assert ann.create() == 2
    eventually(lambda: "announcing a commit failed" in site.logged("err"))


# ==================================================================================================
# The upgrade from format 2
# ==================================================================================================

# A run that 1.1.0 left half done. Format 2's own triggers fill in the spans and the counts.
FORMAT_2_ROWS = f"""
    INSERT INTO agents (id, name, key, role, secret_hash, token_hash, last_seen) VALUES
        (1, 'lead', 'lead', NULL, '', 'a', {NOON}), (2, 'bob', 'bob', 'builder', '', 'b', {NOON});
    INSERT INTO threads (title, created_by, created_at, changed_at, plan, wants_role, role_key)
        SELECT value, 1, {NOON - 9000}, {NOON - 9000}, 'p', 'builder', 'builder' FROM json_each(
            '["done", "held", "ready", "blocked", "asking", "parked", "cancelled"]');
    INSERT INTO messages (thread_id, opens, author_id, created_at, body)
        SELECT id, 1, 1, created_at, '' FROM threads;
    INSERT INTO messages (thread_id, author_id, created_at, body)
        VALUES (5, 2, {NOON - 30}, 'Größe?'), (6, 2, {NOON - 20}, 'no key');
    INSERT INTO plans VALUES ('p', 6);
    INSERT INTO plan_tasks (thread_id, plan, key, position, role_key, text_hash, blockers, dropped)
        SELECT id, 'p', title, id - 1, 'builder', '{lattice.digest("")}',
            iif(title = 'blocked', '[2]', '[]'), title = 'cancelled' FROM threads;
    INSERT INTO dependencies VALUES (4, 2);
    UPDATE threads SET changed_at = {NOON - 5000}, claimed_by = 2, claimed_by_name = 'bob',
        claimed_at = {NOON - 5000}, attempts = 1, managed = 1 WHERE id IN (1, 2);
    UPDATE threads SET changed_at = {NOON - 1000}, closed_at = {NOON - 1000}, resolution = title,
        commit_id = iif(id = 1, 'abcd', NULL), reopenings = (id = 1) WHERE id IN (1, 7);
    UPDATE threads SET lease_seconds = 60, rounds = 1, paths = '["src"]' WHERE id = 2;
    UPDATE threads SET paths = '["src/a"]', behind = '/src/', priority = 0, lapsed_holder = 2,
        expires_at = {NOON + 10**9} WHERE id = 3;
    UPDATE threads SET changed_at = {NOON - 900}, blocked = 1 WHERE id = 4;
    UPDATE threads SET changed_at = {NOON - 30}, asked_by = 2, cause_id = 8, stuck = 1 WHERE id = 5;
    UPDATE threads SET changed_at = {NOON - 20}, strikes = 3, cause_id = 9, stuck = 1 WHERE id = 6;
    INSERT INTO reservations (key, path, agent_id, thread_id) VALUES ('/src/', 'src', 2, 2);
    INSERT INTO notifications VALUES (41, 1, 5, 8);
    UPDATE sqlite_sequence SET seq = 50 WHERE name = 'threads'"""


def make_format_2(path):
    """A database as 1.1.0 leaves it, with its record of ids. Returns its rows, by table."""
    path.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(path)) as db:
        formats = empty_format(2)
        db.executescript(f"BEGIN; {formats} {FORMAT_2_ROWS}; COMMIT")
        lattice.ids_file(path).write_text(json.dumps(lattice.ids_used(db)))
    return rows_of(path)


def test_the_upgrade_from_format_2_keeps_every_value(serve, tmp_path):
    old = make_format_2(tmp_path / "site/threads.db")
    site = serve()
    site.stop()
    new = rows_of(site.db_path)
    for row in old["threads"]:
        del row["shelf"], row["behind"]
        row["strict"] = row.pop("managed")
    assert "shelf" not in new["threads"][0]
    del old["lines"]
    for table, rows in old.items():
        kept = [{column: row[column] for column in rows[0]} for row in new[table]]
        assert sorted(kept, key=str) == sorted(rows, key=str), table


def test_a_run_goes_on_after_the_upgrade_from_format_2(serve, tmp_path):
    make_format_2(tmp_path / "site/threads.db")
    site = serve()
    anyone = site.anyone
    rows = site.anyone("GET /threads")["threads"]
    check_invariants(site)
    assert [row["state"] for row in rows] == [row["title"] for row in rows]

    board = anyone("GET /board", plan="p")
    assert board["total"] == 6
    assert board["attention"][0]["question"] == "Größe?"
    assert board["cost"] == {"tokens": None, "dollars": None, "unpriced": 0}

    tasks = [planned(row["title"], wants_role="builder") for row in rows[:0:-1]]
    tasks[3]["after"] = ["held"]
    assert anyone("POST /plans", name="lead", plan="p", tasks=tasks, managed=True)["created"] == 0
    assert anyone.refused("claim", 6, name="lead") == (403, "managed plan")
    resumed = anyone("POST /next", name="bob", managed=True)
    assert resumed["thread"]["rounds"] == 1
    assert len(resumed["fingerprint"]) == 20
    assert anyone.do("done", 2, name="bob", managed=True)["unblocked"] == [4]
    assert anyone.next(name="bob", managed=True) == 3  # It waited for the other's paths.

    anyone.do("redo", 1, name="lead", body="Again.")
    redone = anyone("POST /next", name="bob", managed=True, holding=[3])
    assert redone["redo"] == {"commit": "abcd", "why": "Again."}
    assert anyone.create(name="lead") == 51
    assert "restored" not in site.logged("err")


# ==================================================================================================
# The upgrade from format 3, and the one schema
# ==================================================================================================

OLD_FAILURE = "It failed.\n\nIts output:\n1 error"
# A task that 1.2.0 saw fail, be answered, accepted, restated, landed and sent back.
FORMAT_3_ROWS = f"""
    INSERT INTO agents (id, name, key, secret_hash, token_hash, managed)
        VALUES (1, 'lead', 'lead', '', 'a', 0), (2, 'bob', 'bob', '', 'b', 1);
    INSERT INTO threads (title, created_by, created_at, changed_at, plan, wants_role, role_key)
        VALUES ('a', 1, 10, 10, 'p', 'any', 'any');
    INSERT INTO messages (thread_id, opens, author_id, kind, created_at, body) VALUES
        (1, 1, 1, 'message', 10, 'Old text'),
        (1, 0, 2, 'message', 30, '{OLD_FAILURE}'),
        (1, 0, 1, 'message', 40, 'Try again.'),
        (1, 0, NULL, 'accepted', 50, 'lead accepted its work as it is. It must still pass.'),
        (1, 0, 1, 'message', 60, 'The plan now gives this task as follows.\n\nNew text'),
        (1, 0, 1, 'message', 80, 'Too slow.');
    INSERT INTO plans VALUES ('p', 1, 1);
    INSERT INTO plan_tasks (thread_id, plan, key, position, title, role_key, text_hash, text_id)
        VALUES (1, 'p', 'a', 0, 'a', 'any', '', 5);
    UPDATE threads SET changed_at = 20, claimed_by = 2, claimed_by_name = 'bob', managed = 1;
    UPDATE threads SET changed_at = 30, claimed_by = NULL, claimed_by_name = NULL, asked_by = 2;
    UPDATE threads SET changed_at = 40, asked_by = NULL;
    UPDATE threads SET changed_at = 70, closed_at = 70, resolution = 'done';
    UPDATE threads SET changed_at = 80, closed_at = NULL, resolution = NULL, reopenings = 1,
        redo_id = 6, redo_commit = 'abcd';
    INSERT INTO steps (thread_id, span_id, kind, outcome, worker, at, old_tests, note, files) VALUES
        (1, 2, 'check', 'failed', 'bob', 25, '[]', '{OLD_FAILURE}', NULL),
        (1, 2, 'land', 'landed', 'bob', 70, '[]', 'abcd', '[{{"path":"a","added":3,"removed":0}}]');
    CREATE TABLE not_ours AS SELECT 'kept' AS word;
    CREATE VIEW titles AS SELECT title FROM threads"""


def make_format_3(path):
    path.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(path)) as db:
        db.executescript(f"BEGIN; {empty_format(3)} {FORMAT_3_ROWS}; COMMIT")


def test_the_upgrade_from_format_3_gives_fields_to_what_was_english(serve, tmp_path):
    make_format_3(tmp_path / "site/threads.db")
    anyone = serve().anyone
    task = anyone("GET /threads/1/task")
    assert task["text"] == "New text"
    assert task["messages"][1]["body"] == OLD_FAILURE
    assert task["messages"][1]["summary"] == "It failed."
    assert task["messages"][4]["restates"]
    story = anyone("GET /threads/1/steps")
    assert story["steps"][0]["note"] == "It failed."
    assert story["steps"][0]["output"] == "1 error"
    kinds = [remark["kind"] for remark in story["remarks"]]
    assert kinds == ["answer", "accept", "restated", "redo"]
    assert {remark["author"] for remark in story["remarks"]} == {"lead"}
    assert card_of(anyone, 1)["change"]["added"] == 3


def test_after_the_upgrade_from_format_3_what_was_strict_still_is(serve, tmp_path):
    make_format_3(tmp_path / "site/threads.db")
    anyone = serve().anyone
    assert anyone.refused("claim", 1, name="lead") == (403, "managed plan")
    assert anyone.refused("accept", 1, name="bob") == (403, "not for workers")


def test_an_upgrade_leaves_other_programs_tables_and_views_alone(serve, tmp_path):
    make_format_3(tmp_path / "site/threads.db")
    site = serve()
    assert site.sql("SELECT * FROM not_ours") == [("kept",)]
    assert site.sql("SELECT * FROM titles") == [("a",)]


@each("make", [make_original, make_format_1, make_format_2, make_format_3])
def test_any_upgrade_ends_with_the_schema_of_a_new_database(serve, tmp_path, make):
    make(tmp_path / "old" if make is make_original else tmp_path / "old/threads.db")
    ours = "SELECT name, sql FROM sqlite_master WHERE name NOT IN ('not_ours', 'titles')"
    assert dict(serve("old").sql(ours)) == dict(serve("new").sql(ours))


def test_the_schema_does_not_change_without_its_format():
    schema = re.sub(r"--.*", "", lattice.TABLES + lattice.TRIGGERS)
    sums = {4: "d97c0c2f0e735278"}
    todays = lattice.digest(" ".join(schema.split()))[:16]
    assert sums.get(lattice.FORMAT) == todays, "raise FORMAT, and see to FILL_INS and .ci/formats"


# ==================================================================================================
# Fuzzing
# ==================================================================================================

SCRAPS = [
    *(
        None,
        True,
        0,
        -1,
        1,
        2,
        2**63,
        -(2**63),
        1e308,
        0.5,
        float("nan"),
        "",
        " ",
        "1",
        "\x1c1",
        "²",
    ),
    *(
        "\0",
        "\ud800",
        "İß",
        "@",
        "@ann ``` `",
        "..",
        "./a/../*",
        "/",
        "{x}",
        "%",
        "'",
        "any",
        "ann",
    ),
    *(
        "0001-01-01T00:00+23:59",
        "9999-12-31T23:59:60Z",
        "2031-13-01",
        [],
        {},
        [[]],
        [None],
        [1, "a"],
    ),
]


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        noise = rng.choice([b"", b"\r", b"\n", b" ", b":", b"%", b"f" * 40, rng.randbytes(2)])
        data[at : at + rng.randint(0, 3)] = noise
    return bytes(data)


def test_fuzzed_bytes_cause_no_500_and_no_hang(site, ann):
    rng = random.Random(2)
    statuses = Counter()
    seeds = [
        CHUNKED + b'8;x=y\r\n{"name":\r\n6\r\n"zed"}\r\n0\r\nA: b\r\n\r\n',
        b"GET /threads/1?name=ann&after=1 HTTP/1.1\r\nHost: [::1]:80\r\nOrigin: http://[::1]\r\n\r\n",
        b"POST /threads?name=ann HTTP/1.1\r\nHost: x\r\nContent-Length: 27\r\n\r\n"
        b'{"title":"t","body":"@ann"}',
    ]
    for _ in range(900):
        with site.socket(mutate(rng, rng.choice(seeds))) as sock, sock.makefile("rb") as replies:
            sock.shutdown(socket.SHUT_WR)
            statuses.update(re.findall(rb"HTTP/1.1 (\d+) ", replies.read()))
    assert statuses[b"200"]
    assert statuses[b"400"]
    assert not statuses[b"500"]


def test_fuzzed_fields_cause_no_500_and_no_change_when_refused(site, ann):
    rng = random.Random(3)
    statuses = Counter()
    ann.task()
    ann.task()
    ops = [
        op
        for op in lattice.OPERATIONS.values()
        if op.fields and op.access is not lattice.Access.ADMIN
    ]
    for _ in range(1500):
        op = rng.choice(ops)
        fields = plain_fields(op)
        for name in rng.sample([*op.fields, "name", "id", "token"], 2):
            glued = "".join(str(rng.choice(SCRAPS)) for _ in range(3))
            fields[name] = rng.choice([*SCRAPS, glued, glued]) if name != "wait" else "x"
        before = site.snapshot()
        reply = ann.ask(route_of(op), raw=json.dumps(fields))
        statuses[reply.status] += 1
        assert reply.status < 500, (op.path, fields)
        if reply.status != 200:
            assert reply["hint"], fields
            assert site.snapshot() == before, fields
    assert statuses[200] > 50


def test_fuzzed_mcp_messages_cause_no_500(ann):
    rng = random.Random(4)
    for _ in range(500):
        meta = {f"{META}protocolVersion": "2026-07-28", f"{META}clientCapabilities": {}}
        params = {
            "name": "get",
            "arguments": {"thread_id": 1},
            "_meta": meta,
            "protocolVersion": "",
        }
        method = rng.choice(["tools/call", "initialize", "tools/list"])
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        headers = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": method, "Mcp-Name": "get"}
        if rng.random() < 0.5:
            headers = params.pop("_meta") and {}
        target = rng.choice([message, params, params["arguments"], meta])
        target[rng.choice([*target])] = rng.choice(SCRAPS)
        body = rng.choice([message, message, [message, rng.choice(SCRAPS)]])
        assert ann.ask("POST /mcp", raw=json.dumps(body), headers=headers).status < 500, message


# ==================================================================================================
# The model: random operations against the contract, written again as plainly as possible
# ==================================================================================================


class Refused(Exception):
    pass


class ModelThread:
    def __init__(self, author, wants_role, priority, blocked_by, paths, expires_at):
        self.author = author
        self.wants_role = wants_role
        self.priority = priority
        self.blocked_by = sorted(set(blocked_by))
        self.paths = paths
        self.expires_at = expires_at
        self.resolution = self.holder = self.lease = self.lapsed = self.asker = None
        self.attempts = self.strikes = self.rounds = self.message_count = 0
        self.subscribers = set()
        self.declined = {}


def overlap(a, b):
    return "." in (a, b) or f"{a}/".startswith(f"{b}/") or f"{b}/".startswith(f"{a}/")


def require(condition, error):
    if not condition:
        raise Refused(error)


class Model:
    def __init__(self, roles):
        self.roles, self.threads, self.wall = roles, {}, NOON
        self.silence = dict.fromkeys(roles, 0)
        self.pending = {name: [] for name in roles}
        self.reserved = {}  # (agent or None, path, thread id or None): its own lease
        self.kept = set()  # (path, thread id), of those that outlast a claim

    def blocked(self, t):
        return not t.resolution and any(self.threads[b].resolution != "done" for b in t.blocked_by)

    def parked(self, t):
        return t.strikes >= 3 and t.wants_role

    def stuck(self, t):
        blockers = [self.threads[b] for b in t.blocked_by]
        in_vain = any(b.resolution in ("cancelled", "expired") or self.stuck(b) for b in blockers)
        return bool(not t.resolution and not t.holder and (t.asker or self.parked(t) or in_vain))

    def state(self, t):
        states = [
            (t.resolution, t.resolution),
            ("held", t.holder),
            ("asking", t.asker),
            ("parked", self.parked(t)),
            ("blocked", self.blocked(t)),
            ("ready", t.wants_role),
        ]
        return next((state for state, applies in states if applies), "open")

    def free(self, who, paths, n):
        for agent, path, thread in self.reserved:
            is_mine = thread == n if (path, thread) in self.kept else agent == who
            if not is_mine and any(overlap(path, wanted) for wanted in paths):
                return False
        return True

    def paths_of(self, n):
        return [path for _, path, thread in self.reserved if thread == n]

    def shares_paths(self, n):
        others = [path for _, path, thread in self.reserved if thread != n]
        return any(overlap(mine, other) for mine in self.paths_of(n) for other in others)

    def pass_paths(self, n, taker):
        kept = [path for path in self.paths_of(n) if (path, n) in self.kept]
        self.reserved = {key: lease for key, lease in self.reserved.items() if key[2] != n}
        self.reserved.update({(taker, path, n): 0 for path in kept})

    def free_what_is_no_longer_kept(self):
        for agent, path, n in list(self.reserved):
            if not agent and self.state(self.threads[n]) != "ready":
                del self.reserved[agent, path, n]
        self.kept &= {(path, n) for _, path, n in self.reserved}

    def held(self, who):
        return [n for n, t in self.threads.items() if t.holder == who and not t.resolution]

    def post(self, n, kind, author=None, spare=None):
        t = self.threads[n]
        t.message_count += 1
        t.subscribers |= {author} - {None}
        for name in t.subscribers - {author, spare}:
            self.pending[name].append((n, kind))

    def drop(self, n, strike=False):
        t = self.threads[n]
        self.pass_paths(n, None)
        t.holder = None
        t.strikes = t.strikes + bool(strike and t.wants_role)
        if strike and t.wants_role and t.strikes == 3:
            self.post(n, "parked")

    def finish(self, n, resolution):
        t, holder = self.threads[n], self.threads[n].holder
        self.drop(n)
        t.resolution = resolution
        t.holder = holder
        t.lapsed = None
        t.asker = None
        for m, other in self.threads.items():
            if resolution != "done" and n in other.blocked_by and not other.resolution:
                self.post(m, "blocker_failed")

    def create(self, who, title, body, ttl_seconds, **fields):
        n = len(self.threads) + 1
        expires_at = ttl_seconds and self.wall + ttl_seconds * 1000
        self.threads[n] = ModelThread(who, expires_at=expires_at, **fields)
        self.post(n, "message", who)
        self.tell_of_failures(n, fields["blocked_by"])
        return {"thread_id": n}

    def tell_of_failures(self, n, blockers):
        for b in blockers:
            if self.threads[b].resolution in ("cancelled", "expired"):
                self.post(n, "blocker_failed")

    def reply(self, who, n, body, failed):
        t = self.threads[n]
        if failed:
            self.require_holder(who, t)
            t.rounds += 1
        self.post(n, "message", who)
        if t.asker and (who != t.asker or who == t.author):
            t.asker, t.rounds = None, 0

    def require_holder(self, who, t):
        require(not t.resolution, "thread closed")
        require(t.holder == who, "not the claimant")

    def ask(self, who, n, body):
        t = self.threads[n]
        self.require_holder(who, t)
        self.post(n, "message", who)
        self.drop(n)
        t.asker = who

    def claim(self, who, n, lease_seconds):
        t = self.threads[n]
        require(not t.resolution, "thread closed")
        if t.holder != who:
            require(not t.holder, "already claimed")
            require(not self.blocked(t), "thread blocked")
            require(self.free(who, t.paths, n), "path reserved")
            t.holder = who
            t.lapsed = None
            t.asker = None
            t.attempts = t.attempts + 1
            t.subscribers.add(who)
            self.pass_paths(n, who)
            self.reserved.update({(who, path, n): 0 for path in t.paths})
        t.lease = lease_seconds

    def next(self, who, lease_seconds):
        work = {n: t for n, t in self.threads.items() if t.wants_role and not t.resolution}
        held = [(self.threads[n].priority, n) for n in self.held(who)]
        ready = [
            (t.priority, t.attempts, n)
            for n, t in work.items()
            if t.wants_role in ("any", self.roles[who])
            and self.state(t) == "ready"
            and t.declined.get(who, 0) <= self.wall
            and self.free(who, t.paths, n)
        ]
        if not held + ready:
            return {"thread": None, "open": len(work), "stuck": sum(map(self.stuck, work.values()))}
        self.claim(who, min(held or ready)[-1], lease_seconds)
        return {"resumed": bool(held)}

    def done(self, who, n):
        t = self.threads[n]
        require(not t.resolution, "thread closed")
        require(who in (t.holder, t.lapsed), "not the claimant")
        waiting = [m for m, other in self.threads.items() if m != n and self.blocked(other)]
        t.holder = who
        self.post(n, "message", who)
        self.finish(n, "done")
        return {"unblocked": [m for m in waiting if not self.blocked(self.threads[m])]}

    def unclaim(self, who, n, wants_role, decline, park, keep_paths, failed):
        t = self.threads[n]
        self.require_holder(who, t)
        require(wants_role or not keep_paths, "invalid keep_paths")
        require(wants_role or t.wants_role or not park, "invalid park")
        declines = decline and not wants_role and not park
        if failed:
            t.rounds += 1
        if wants_role:
            t.wants_role = wants_role
            t.attempts = 0
            t.strikes = 0
            t.declined = {}
            self.kept -= {(path, n) for path in self.paths_of(n)}
        if keep_paths and not self.shares_paths(n):
            self.kept |= {(path, n) for path in self.paths_of(n)}
        if declines:
            t.declined[who] = self.wall + 600_000
        self.drop(n, strike=declines)
        if park:
            t.strikes = 3
            self.post(n, "parked")

    def close(self, who, n):
        t = self.threads[n]
        require(who in t.subscribers, "not a participant")
        if not t.resolution:
            if t.holder not in (None, who):
                self.post(n, "closed", spare=who)
            self.finish(n, "done" if who == (t.holder or t.author) else "cancelled")

    def reaches(self, start, goal):
        return start == goal or any(self.reaches(b, goal) for b in self.threads[start].blocked_by)

    def update(self, who, n, blocked_by=None, reopen=False):
        t = self.threads[n]
        require(who in t.subscribers, "not a participant")
        if not reopen:
            require(not t.resolution, "thread closed")
            require(t.holder in (None, who), "not the claimant")
            require(not any(self.reaches(b, n) for b in blocked_by), "dependency cycle")
            new = set(blocked_by) - set(t.blocked_by)
            t.blocked_by = sorted(set(blocked_by))
            self.tell_of_failures(n, new)
            if new or self.blocked(t):
                self.drop(n)
        elif t.resolution or not t.holder:
            t.resolution = None
            t.holder = None
            t.attempts = 0
            t.strikes = 0
            t.declined = {}
            t.asker, t.rounds = None, 0
            t.expires_at = t.expires_at if (t.expires_at or 0) > self.wall else None

    def reserve(self, who, paths, lease_seconds):
        held = self.held(who) if lease_seconds is None else []
        n, lease = (held[0], 0) if len(held) == 1 else (None, lease_seconds or 1800)
        require(self.free(who, paths, n), "path reserved")
        self.reserved.update({(who, path, n): lease for path in paths})

    def release(self, who):
        self.reserved = {key: lease for key, lease in self.reserved.items() if key[0] != who}

    def inbox(self, who, ack_through):
        self.pending[who] = []
        return {"items": []}

    def sweep(self, seconds, jump):
        self.wall += (seconds + jump) * 1000
        self.silence = {name: silence + seconds for name, silence in self.silence.items()}
        due = [
            (t.expires_at, n) for n, t in self.threads.items() if t.expires_at and not t.resolution
        ]
        for _, n in sorted(pair for pair in due if pair[0] <= self.wall):
            if self.threads[n].wants_role or self.threads[n].holder:
                self.post(n, "expired")
            self.finish(n, "expired")
        for n, t in self.threads.items():
            t.declined = {name: until for name, until in t.declined.items() if until > self.wall}
            if t.holder and not t.resolution and 0 < t.lease <= self.silence[t.holder]:
                self.post(n, "lease_lapsed")
                t.lapsed = t.holder
                self.drop(n, strike=True)
        lapsed = [key for key, lease in self.reserved.items() if 0 < lease <= self.silence[key[0]]]
        self.reserved = {key: lease for key, lease in self.reserved.items() if key not in lapsed}


def random_operation(rng, model, who):
    def some(pool, most):
        return rng.sample(pool, rng.randint(0, min(most, len(pool))))

    recent = list(model.threads)[-8:]
    paths = ["a", "a/b", "a/c", "ab", "d", "e", "f"]
    held = model.held(who) or recent
    n = rng.choice(rng.choice([recent, held, held, held]) or [None])
    asking = [m for m, t in model.threads.items() if t.asker]
    role = rng.choice([None, "any", "x", "y"])
    lease = rng.choice([0, 30, 30, 900])
    create = {"title": "t", "body": "", "wants_role": role, "priority": rng.randint(1, 2)}
    create |= {"blocked_by": some(recent[-3:], 1), "paths": some(paths, 2)}
    unclaim = {
        "wants_role": rng.choice([role, role, None]),
        "decline": rng.random() < 0.8,
        "failed": rng.random() < 0.3,
        "park": rng.random() < 0.1,
    }
    unclaim["keep_paths"] = rng.random() < (0.8 if unclaim["wants_role"] else 0.1)
    choices = [
        (5, "create", None, create | {"ttl_seconds": rng.choice([None, None, 500])}),
        (8, "next", None, {"lease_seconds": lease}),
        (3, "claim", n, {"lease_seconds": lease}),
        (2, "done", n, {}),
        (7, "unclaim", n, unclaim),
        (2, "ask", n, {"body": "?"}),
        (1, "close", n, {}),
        (2, "reply", rng.choice([n, *asking]), {"body": "x", "failed": rng.random() < 0.2}),
        (2, "update", n, rng.choice([{"reopen": True}, {"blocked_by": some(recent, 2)}])),
        (
            1,
            "reserve",
            None,
            {"paths": [rng.choice([*paths, "."])], "lease_seconds": lease or None},
        ),
        (1, "release", None, {}),
        (2, "inbox", None, {"ack_through": 10**9}),
    ]
    return rng.choices(choices, [choice[0] for choice in choices])[0][1:] if n else choices[0][1:]


def compare_with_model(site, model):
    model.free_what_is_no_longer_kept()
    fields = ["wants_role", "resolution", "attempts", "rounds", "message_count", "expires_at"]
    assert site.sql(f"SELECT {', '.join(fields)} FROM threads ORDER BY id") == [
        tuple(getattr(t, field) for field in fields) for t in model.threads.values()
    ]
    assert site.sql("SELECT claimed_by_name, state, blocked, stuck FROM threads ORDER BY id") == [
        (t.holder, model.state(t), model.blocked(t), model.stuck(t)) for t in model.threads.values()
    ]
    reserved = "SELECT name, path, thread_id FROM reservations LEFT JOIN agents ON id = agent_id"
    assert set(site.sql(reserved)) == set(model.reserved)
    assert set(site.sql("SELECT path, thread_id FROM reservations WHERE kept_by")) == model.kept
    pending = site.sql(
        """SELECT name, n.thread_id, kind FROM notifications n
        JOIN agents a ON a.id = agent_id JOIN messages m ON m.id = message_id"""
    )
    assert Counter(pending) == Counter(
        (name, *item) for name, items in model.pending.items() for item in items
    )
    check_invariants(site)


def run_model(site, seed, steps):
    rng = random.Random(seed)
    outcomes = Counter()
    model = Model({"a": "x", "b": "x", "c": "y", "d": None})
    agents = {name: site.agent(name, role) for name, role in model.roles.items()}
    for _ in range(steps):
        if rng.random() < 0.01:
            site.restart()
            model.silence = dict.fromkeys(agents, 0)
        elif rng.random() < 0.1:
            seconds = rng.choice([1, 20, 40, 700])
            jump = rng.choice([0, 0, 0, 400, -400])
            site.clock.wall += jump * 1000
            site.advance(seconds)
            model.sweep(seconds, jump)
        else:
            who = rng.choice([*agents])
            verb, n, fields = random_operation(rng, model, who)
            model.silence[who] = 0
            try:
                expected = getattr(model, verb)(who, *[n] * bool(n), **fields) or {}
            except Refused as refusal:
                expected = {"error": str(refusal)}
            path = f"/threads/{n}/{verb}" if n else f"/{verb}".replace("create", "threads")
            reply = agents[who].ask(f"POST {path}", **fields)
            assert reply.get("error") == expected.get("error"), (verb, n, fields)
            assert reply.items() >= expected.items(), (verb, n, fields)
            outcomes[expected.get("error", verb)] += 1
        compare_with_model(site, model)
    return outcomes


@each("seed", range(3))
def test_the_server_agrees_with_the_model(site, seed):
    assert len(run_model(site, seed, 700)) >= 19  # It met the operations, and their refusals.


@each("function", ["dependents_of", "free_kept_paths", "take_as_answer", "keys_above"])
def test_the_model_notices_broken_code(site, monkeypatch, function):
    monkeypatch.setattr(lattice, function, lambda *_: [])
    with pytest.raises(AssertionError):
        run_model(site, 0, 700)
    site.stop()  # Its invariants are broken too, by now.


# ==================================================================================================
# Descriptions: the guide, OpenAPI and MCP
# ==================================================================================================

META = "io.modelcontextprotocol/"


def bash(script, folder, **variables):
    environment = clean_environment(no_proxy="*", **variables)
    ran = subprocess.run(
        ["bash", "-euc", script], cwd=folder, env=environment, capture_output=True, timeout=PATIENCE
    )
    assert ran.returncode == 0, ran
    return ran.stdout.decode()


def json_values(text):
    while text := text.strip():
        value, end = json.JSONDecoder().raw_decode(text)
        text = text[end:]
        yield value


@each("mode", ["site", "locked"])
def test_the_guides_commands_work(request, tmp_path, mode):
    site = request.getfixturevalue(mode)
    guide = site.anyone("GET /guide").text
    assert len(guide.encode()) < 4000
    blocks = [re.sub("(?m)^    ", "", block) for block in re.findall(r"(?m)(?:^    .*\n)+", guide)]
    join, helpers, *steps = blocks
    ada = Caller(site, **json.loads(bash(join, tmp_path, LATTICE_JOIN_TOKEN="let-me-in")))
    lead = site.agent("lead")
    for step in steps:
        task = lead.task(to="ada")
        part = lead.create()
        ada.do("claim", task)
        values = {"TOKEN": ada.token, "ID": str(task), "CURSOR": "1"}
        values.update(PART1=str(part), PART2=str(lead.create()))
        replies = list(json_values(bash(helpers + step, tmp_path, **values)))
        assert replies, (step, replies)
        assert not any("error" in reply for reply in replies), (step, replies)
    assert len(steps) == 12
    assert lead.listed(role="reviewer") != lead.listed(role="any")
    assert "Which format should the export use?\n" in lead.heard("body")


def test_a_body_from_a_shell_arrives_unchanged(site, ann, tmp_path):  # agentwire-dev#944
    helpers = "\n".join(re.findall(r"(?m)^    (\w+\(\) .*)", ann("GET /guide").text))
    bash(
        f"{helpers}\nsay '/threads?title=t' <<'EOF'\n{NASTY}$(touch ran)\nEOF",
        tmp_path,
        TOKEN=ann.token,
    )
    assert ann("GET /threads/1")["messages"][0]["body"] == NASTY + "$(touch ran)\n"
    assert not (tmp_path / "ran").exists()


def test_the_guides_helper_goes_past_a_proxy(site, ann, tmp_path):  # crshdn/mission-control#30
    helpers = "\n".join(re.findall(r"(?m)^    (\w+\(\) .*)", ann("GET /guide").text))
    with mock_server(lambda *_: (502, {})) as proxy:
        script = f"unset no_proxy NO_PROXY; export http_proxy={proxy}\n{helpers}\nl /next -d '{{}}'"
        assert json.loads(bash(script, tmp_path, TOKEN=ann.token))["open"] == 0


def test_the_guide_names_the_url_it_was_reached_by_if_that_is_plain(serve):
    site = serve(trust_proxy=True)
    proxied = {"Host": "team.example.com", "X-Forwarded-Proto": "https"}
    assert "https://team.example.com/register" in site.anyone("GET /", headers=proxied).text
    assert "$(boom)" not in site.anyone("GET /", headers={"Host": "$(boom)"}).text


def test_openapi_describes_routes_that_answer(site):
    paths = site.anyone("GET /openapi.json")["paths"]
    for path, methods in paths.items():  # The router's own account of what it serves there.
        allowed = site.anyone.ask(f"DELETE {re.sub('{.*}', '1', path)}")["allow"]
        assert allowed == sorted(map(str.upper, methods))
    assert {"/register", "/next", "/threads/{thread_id}/done", "/mcp"} <= set(paths)


def test_openapi_leads_from_a_route_to_the_catalog_of_refusals(site):
    described = site.anyone("GET /openapi.json")
    responses = described["paths"]["/threads/{thread_id}/claim"]["post"]["responses"]
    assert responses["default"] == {"$ref": "#/components/responses/Refusal"}
    catalog = described["components"]["responses"]["Refusal"]["description"]
    for refusal in ("409 already claimed", "409 path reserved", "404 not found"):
        assert refusal in catalog


def test_a_reply_that_openapi_lacks_is_noticed(site, ann, monkeypatch):
    for function in (lambda tx: {"count": "1", "extra": 1}, lambda tx: {}):
        monkeypatch.setattr(lattice.OPERATIONS["count_notifications"], "function", function)
        ann.ask("GET /notifications/count")
    assert {fault for _, fault in site.undescribed} == {"count", "extra"}
    site.undescribed.clear()
    with pytest.raises(AssertionError, match="give the reply's field a type"):
        lattice.shape_schema("novelty")


def test_mcp_with_a_handshake(site):
    for asked, agreed in [("2025-03-26", "2025-03-26"), ("1999-01-01", "2025-11-25")]:
        hello = rpc(site.anyone, "initialize", protocolVersion=asked)
        assert hello["id"] == 0
        assert hello["result"]["protocolVersion"] == agreed
    notice = site.anyone.ask("POST /mcp", jsonrpc="2.0", method="notifications/initialized")
    assert notice.status == 202
    assert notice.text == ""
    assert site.anyone.ask("GET /mcp").status == 405

    listing = rpc(site.anyone, "tools/list")
    assert [tool["name"] for tool in listing["result"]["tools"]] == list(lattice.TOOLS)
    budget = len(lattice.TOOLS) * 9500 // 16
    assert len(listing.text.encode()) <= budget, "agents pay for each byte: shorten a description"
    assert rpc(site.anyone, "nope")["error"]["code"] == -32601
    assert rpc(site.anyone, "tools/call", name="nope")["error"]["code"] == -32602

    for raw, code in [("{", -32700), ('{"jsonrpc":"2.0","id":null,"method":"ping"}', -32600)]:
        refused = site.anyone.ask("POST /mcp", raw=raw)
        assert refused.status == 400
        assert refused["error"]["code"] == code
        assert "id" not in refused


def test_mcp_takes_a_token_in_its_url(locked):
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "me"}}
    reply = locked.anyone(f"POST /mcp?token={locked.agent('ann').token}", **call)
    assert reply["result"]["content"][0]["text"].startswith("ann [")


def test_mcp_without_a_handshake(site):
    def ask(method, version="2026-07-28", **headers):
        meta = {f"{META}protocolVersion": version, f"{META}clientCapabilities": {}}
        headers = {"MCP-Protocol-Version": version, "Mcp-Method": method, **headers}
        reply = rpc(site.anyone, method, headers, _meta=meta, name="list")
        return reply.status, reply["error"]["code"] if "error" in reply else reply["result"][
            "resultType"
        ]

    assert ask("server/discover") == (200, "complete")
    assert ask("tools/call", **{"Mcp-Name": "=?base64?bGlzdA==?="}) == (200, "complete")
    assert ask("tools/call", **{"Mcp-Name": "get"}) == (400, -32020)
    assert ask("tools/list", "2099-01-01") == (400, -32022)
    assert ask("ping") == (404, -32601)


def test_mcp_does_not_take_a_list_in_a_string_for_one_path(ann):
    assert use_tool(ann, "reserve", paths="src/a.py, docs")["isError"]
    use_tool(ann, "reserve", paths='["a,b", "docs"]')
    use_tool(ann, "reserve", paths="[id]")
    assert [path for path, _ in ann.reserved()] == ["[id]", "a,b", "docs"]


def test_mcp_tools_speak_text_and_wait_50_seconds_at_most(site, ann, bob):
    def text(result):
        return result.get("isError", False), result["content"][0]["text"]

    created = use_tool(ann, "create", title="t", body="b", wants_role="any")
    assert text(created)[1] == "thread 1, message 1"
    assert "held by bob" in text(use_tool(site.anyone, "next", name="bob"))[1]
    assert text(use_tool(ann, "done", thread_id=1)) == (
        True,
        "not the claimant: bob holds thread 1. Leave it to them.",
    )
    assert "Pass your `name`" in text(use_tool(site.anyone, "next"))[1]

    waiter = in_background(use_tool, ann, "inbox", wait=300)
    site.until_asleep(1)
    site.advance(50)
    assert text(waiter()) == (False, "no messages")


def test_a_strict_models_nulls_clear_nothing(ann):  # coder/xum#2887, moltis-org/moltis#283
    task = ann.task(paths="src", ttl_seconds=60, blocked_by=ann.create())
    before = ann.thread(task)
    (tool,) = [t for t in rpc(ann, "tools/list")["result"]["tools"] if t["name"] == "update"]
    nulls = dict.fromkeys(tool["inputSchema"]["properties"])
    tool_text(ann, "update", **{**nulls, "thread_id": task, "priority": 0})
    assert ann.thread(task) == {**before, "priority": 0}
    tool_text(ann, "update", thread_id=task, paths=None)
    assert ann.thread(task) == {**before, "priority": 0, "paths": []}


def test_a_plan_and_a_question_over_mcp(ann, bob):
    tasks = [planned("a", after=None, body=None), planned("b", after=["a"])]
    posted = tool_text(ann, "plan", plan="p", tasks=json.dumps(tasks))
    assert posted == "2 created, 0 changed, 0 cancelled; threads a: 1, b: 2"
    tool_text(bob, "next", plan="p")
    assert tool_text(bob, "ask", thread_id=1, body="CSV?") == "message 3, notified ann"
    assert re.search("(?m)^why: .*task 1.*has a question", tool_text(bob, "get", thread_id=2))


def test_text_for_a_model_is_bounded_and_says_how_to_get_the_rest(ann, bob):  # fast-agent#202
    ann.task(body="The task, whole. " * 500)
    for n in range(6):
        ann.do("reply", 1, body=str(n) * 120_000, to="bob")
    for tool, arguments in [("next", {}), ("get", {"thread_id": 1}), ("inbox", {})]:
        text = tool_text(bob, tool, **arguments)
        assert len(text) < 45_000, tool
        assert "has it all]" in text, tool
    assert "The task, whole. " * 500 in tool_text(bob, "next")
    after = re.findall(r"`get 1 --after (\d+) --limit 1`", tool_text(bob, "next"))[-1]
    assert "5" * 120_000 in tool_text(bob, "get", thread_id=1, after=after, limit=1)
    assert [len(body) for body in bob.bodies(1)[1:]] == [120_000] * 6


# ==================================================================================================
# Client: commands
# ==================================================================================================


@pytest.fixture
def spawn(repo):
    """Starts a command in a process of its own."""
    started = []

    def spawn(*arguments, **variables):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        hurry = "import time; time.sleep = lambda s, z=time.sleep: z(s / 50)"
        # Under nohup, or as a background job, the tests themselves ignore these.
        listen = "import signal as s; s.signal(1, s.SIG_DFL); s.signal(2, s.default_int_handler)"
        command = [*imported(f"{hurry}; {listen}"), *arguments]
        started.append(subprocess.Popen(command, env={**os.environ, **variables}, **pipes))
        return started[-1]

    yield spawn
    for child in started:
        with child:
            child.kill()


def outcome(child, stdin=b"", patience=PATIENCE):
    """Wait for a command to end. What it printed is logged, to be shown if the test fails."""
    out, err = child.communicate(stdin, patience)
    said = (out + err).decode()
    logging.getLogger("command").warning("exit %s\n%s", child.returncode, said)
    return Outcome(child.returncode, said)


@pytest.fixture
def same_time(site, monkeypatch):
    """Commands say how long ago things were by the machine's clock: make that the server's."""
    monkeypatch.setattr(time, "time", lambda: site.clock.wall / 1000)


def test_a_whole_task_from_the_command_line(cli, same_time, monkeypatch):
    assert cli("register ann --role lead").code == 0
    assert cli("register bob --role builder").code == 0
    monkeypatch.setenv("LATTICE_AGENT", "ann")
    for command, expected in [
        ("create Export --wants-role builder --priority 0 details", "thread 1, message 1"),
        ("create Later --blocked-by 1, --to bob --paths docs", "thread 2, message 2, notified bob"),
        ("list --claimed false", "thread 1 [open; for builder; priority 0; 0s ago] Export"),
        ("--as bob inbox --json --after 1", '{"items":[],"cursor":null,"remaining":0,"unread":1}'),
        ("--as=bob ack 1", "acked 1"),
        (
            "next --as bob --lease-seconds 9",
            "thread 1 [held by bob; for builder; priority 0] Export\n"
            "--- message 1 from ann\ndetails",
        ),
        ("reserve src --as bob", "thread 1"),
        ("reservations", "src is reserved by bob for thread 1"),
        ("done 1 shipped --as bob", "message 3, unblocked 2"),
        (
            "inbox",
            "--- notification 2 from bob in thread 1 (Export), 0s ago\nshipped\n"
            "--- When handled: inbox --ack-through 2",
        ),
        ("inbox --ack-through 2", "no messages"),
        ("search SHIP ped", "thread 1 (Export) message 3 from bob: shipped"),
        ("read 1 3", "--- message 3 from bob\nshipped"),
        ("status planning", "ok"),
        ("agents", "ann [lead; active] planning\nbob [builder; active]"),
        ("claim 2", "ok"),
        (
            "me",
            "ann [lead; active] planning\nthread 2 [held by ann] Later\n"
            "docs is reserved by ann for thread 2\n0 unread",
        ),
        ("release", "released 1"),
        ("unclaim 2", "ok"),
        ("unsubscribe 2", "ok"),
        ("subscribe 2", "ok"),
        ("close --cancel 2", "closed as cancelled"),
        ("update 2 --reopen --blocked-by= --paths=", "ok"),
        ("get 2 --after 2", "thread 2 [open] Later"),
        ("add-role lead", "ok"),
        ("roles", "lead"),
    ]:
        assert cli(command).said == expected
    assert cli("guide").said.startswith("# Lattice")
    assert cli("backup").said.endswith("lattice-2030-03-18.db")


def test_exit_codes(cli, site, ann, bob, monkeypatch):
    ann.do("claim", ann.create())
    code, said = cli("claim 1 --as bob")
    assert code == 3
    assert said[:39] == "lattice: already claimed: ann holds it."
    assert "`next`" in said

    for command, code in {"get 9": 1, "get x": 1, "get": 2, "nonsense": 2, "me": 2}.items():
        assert cli(command).code == code, command
    assert [cli("get", typed).code for typed in (" 1 ", "", "１")] == [0, 1, 1]
    monkeypatch.setenv("LATTICE_JOIN_TOKEN", "“pasted”")
    assert cli("register cat").code == 2
    assert cli("next --as bob").code == 4
    assert cli("inbox --as bob").code == 4
    assert cli("list").code == 0

    site.stop()
    seconds = itertools.count()
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr(time, "monotonic", lambda: next(seconds))
    for command in ("list", "guard src"):
        code, said = cli(command)
        assert code == 5
        assert f"can't reach the server at {site.url}" in said


@each("command, code", [("guard src", 3), ("reserve src", 3), ("next", 4), ("watch", 0)])
def test_a_reader_that_leaves_changes_no_exit_code(spawn, ann, bob, command, code):
    ann("POST /reserve", paths="src")
    ann.create(to="bob")
    child = spawn(*command.split(), "--as=bob", "--json")
    child.stdout.close()
    child.stderr.close()
    assert child.wait(PATIENCE) == code


def test_a_list_that_is_cut_says_how_to_go_on(cli, same_time, ann):
    at_once(lambda _: ann.create(), range(51))
    assert cli("list").said.endswith("--before 2")
    assert cli("search body").said.endswith("--before 2")
    assert cli("list --before 2").said == "thread 1 [open; 0s ago] a title"


def test_agents_text_cannot_drive_a_terminal(cli, same_time, ann):
    ann.create("a\x1b[2J\nthread 9 [forged]", "b\x07\x9b\u202e\rc\r\nd")
    assert cli("get 1").said == (
        "thread 1 [open] a\ufffd[2J thread 9 [forged]\n--- message 1 from ann, 0s ago\nb"
        + "\ufffd" * 4
        + "c\nd"
    )
    said = cli("get 1 --json").said
    assert said.isprintable()
    assert json.loads(said) == ann("GET /threads/1")


def test_line_ends_and_colours_print_as_plain_text(cli, ann):
    ann.create(body="\x1b[1;31mFAILED\x1b[0m a.py\x1b[K\r\nthe end\r\n")
    assert cli("read 1 1").said == "--- message 1 from ann\nFAILED a.py\nthe end\n"


def test_get_list_and_inbox_say_when_things_happened(cli, same_time, site, ann, bob):
    ann.create(to="bob")
    site.advance(3 * 3600)
    ann.do("reply", 1, body="more")
    site.advance(300)
    ages = [
        re.findall(r"(\S+) ago", cli(f"{verb} --as bob").said)
        for verb in ("get 1", "inbox", "list")
    ]
    assert ages == [["3h05m", "5m"], ["3h05m", "5m"], ["5m"]]


def test_asking_parking_and_keeping_paths_from_the_command_line(cli, ann, bob):
    ann.task(paths="src")
    bob.next()
    assert cli("ask 1 --as bob", "CSV or JSON?") == (0, "message 2, notified ann")
    assert "why: bob has a question" in cli("get 1").said
    assert cli("list --state asking,parked").said.startswith("thread 1 [asking;")

    cli("reply 1 CSV --as ann")
    bob.next()
    assert cli("unclaim 1 --as bob --wants-role builder --keep-paths --failed", "Red.").code == 0
    assert cli("reservations").said == "src is kept for thread 1"
    assert cli("guard src/a.py --as bob").code == 3

    bob.next()
    assert cli("guard src/a.py --as bob").code == 0
    said = cli("update 1 --reopen --as ann").said
    assert said.startswith("not reopened")
    assert "take-back 1" in said
    assert cli("take-back 1") == (0, "ok")
    assert bob.next() == 1
    assert cli("unclaim 1 --as bob --park", "It hangs.").code == 0
    assert ann.thread(1)["rounds"] == 1
    assert "It hangs." in ann.why(1)


def test_closing_unstarted_work_from_the_command_line_says_what_that_did(cli, ann):
    ann.task(blocked_by=ann.task())
    assert re.match("(?s)closed as done.*unblocked 2.*cancel", cli("close 1 --as ann").said)
    assert "changed nothing" in cli("close 1 --cancel --as ann").said


@each("command", ["reply 1", "reply 1 -", "create t -", "done 1 -", "plan -"])
def test_a_closed_stdin_gets_one_plain_line(repo, ann, command):
    ann.do("claim", ann.create())
    line = shlex.join([*imported(), *command.split(), "--as=ann"])
    ran = subprocess.run(f"{line} <&-", shell=True, capture_output=True, text=True)
    assert ran.returncode == 2
    assert ran.stderr.count("\n") == 1
    assert "stdin" in ran.stderr
    assert ann.bodies(1) == ["a body"]


@each("padding", [b"", b"x"])  # so that the limit falls inside a character, and between two
def test_valid_text_over_the_limit_is_called_too_long(cli, ann, padding):
    code, said = cli("create t - --as ann", stdin=padding + "é".encode() * 70_000)
    assert code == 1
    assert "128 KiB" in said
    assert "UTF-8" not in said


@each("stored", ['{"token": null}', '{"token": 7, "secret": []}', "", "null", "[1", "\xff"])
def test_spoilt_credentials_are_mended_by_the_secret(cli, repo, stored):
    secret = json.loads(cli("register ann --json").said)["secret"]
    (file,) = (repo / ".git/lattice").rglob("ann-*.json")
    file.write_bytes(stored.encode("latin-1"))
    code, said = cli("me --as ann")
    if not said.startswith("ann ["):
        assert code == 1
        assert str(file) in said
    assert cli("register ann --secret", secret).code == 0
    assert cli("me --as ann").code == 0
    assert json.loads(file.read_text())["secret"] == secret


@each("answer", [b'{"ok":true}', b"[]", b"<html>"])
@each("command", ["register ann", "create t b --as ann", "done 1 --as ann", "inbox --as ann"])
def test_another_services_answer_is_no_success(cli, command, answer):
    with mock_server(lambda *_: (200, {}), answer) as url:
        code, said = cli(f"{command} --url {url}")
    assert code == 5
    assert "does not answer like a Lattice" in said


def test_a_body_that_starts_with_a_dash_gets_a_hint_that_works(cli, ann):
    ann.create()
    code, said = cli("reply 1 --as ann --force-push")
    assert code == 2
    assert "after --" in said
    assert cli("reply 1 --as ann -- --force-push").code == 0
    assert cli("create --as ann --priority 0 -- -t -b").code == 0
    assert ann.bodies(1)[-1] == "--force-push"
    assert ann.thread(2)["title"] == "-t"
    assert ann.bodies(2) == ["-b"]


def test_a_field_that_update_lacks_is_not_taken_for_another(cli, ann):
    ann.create()
    code, said = cli("update 1 --as ann --title new")
    assert code == 2
    assert "--title" in said.splitlines()[-1]
    assert "ttl" not in said.splitlines()[-1]
    assert "Did you mean" not in ann.ask("POST /threads/1/update", title="new")["hint"]


def test_a_flag_that_is_given_twice_is_never_dropped_without_a_word(cli, site, ann, bob):
    code, said = cli("create t b --as ann --wants-role a --wants-role b")
    assert code == 2
    assert "--wants-role must be given once" in said
    assert ann.listed() == []
    assert cli("create t b --as ann --wants-role a --wants-role a --paths x --paths y").code == 0
    assert ann.thread(1)["paths"] == ["x", "y"]
    code, said = cli("--as ann me --as bob")
    assert code == 2
    assert "--as must be given once" in said


def test_watch_starts_again_when_the_database_is_another(spawn, serve, site, ann, bob):
    other = serve("other")
    other.agent("bob")
    other.agent("ann").create(body="afresh", to="bob")
    other.stop()
    ann.create(body="old", to="bob")
    watch = spawn("watch", "--as", "bob", "--json")
    assert json.loads(watch.stdout.readline())["body"] == "old"
    site.stop()
    other.port = site.port
    other.start()
    assert json.loads(watch.stdout.readline())["body"] == "afresh"


def test_utf8_in_and_out_on_a_windows_console(spawn, ann):  # anthropics/claude-code#31295
    windows = {"PYTHONIOENCODING": "cp1252", "LATTICE_AGENT": "ann\r"}
    assert outcome(spawn("create", "t", "-", **windows), f"\ufeff{NASTY}".encode()).code == 0
    assert ann("GET /threads/1")["messages"][0]["body"] == NASTY
    assert "🧾 é" in outcome(spawn("get", "1", **windows)).said
    assert "not UTF-8" in outcome(spawn("reply", "1", "-", **windows), b"\xe9").said


def test_six_agents_registering_at_once_lose_nothing(spawn, cli, repo):
    children = [spawn("register", name) for name in ("a", "b", "../c", "D", "é", "é")]
    assert [outcome(child).code for child in children] == [0] * 6
    files = list((repo / ".git/lattice").rglob("*.json"))
    assert [file.stat().st_mode & 0o777 for file in files] == [0o600] * 5
    assert [cli(f"register {name}").code for name in ("a", "b", "../c", "d", "É")] == [0] * 5
    assert git(repo, "status", "--porcelain") == ""


def test_credentials_in_locked_mode(cli, repo, locked, monkeypatch):
    monkeypatch.setenv("LATTICE_URL", locked.url)
    assert "LATTICE_JOIN_TOKEN" in cli("register ann").said
    old = locked.agent("old")
    (repo / ".lattice/agents.json").write_text(json.dumps({"old": {"id": 1, "secret": old.secret}}))
    assert cli("me --as old").code == 0
    assert cli("rotate-secret --as old").code == 0
    assert cli("list --as old").code == 0
    assert old.ask("GET /me").status == 401
    assert cli("list").code == 1
    monkeypatch.setenv("LATTICE_JOIN_TOKEN", "let-me-in")
    assert cli("register ann").code == 0
    assert cli("create t --as ann").code == 0
    assert cli("register old --url", locked.url.replace("127.0.0.1", "localhost")).code == 0


@each("command", ["register new", "reply 1 once", "rotate-secret"])
def test_a_reply_that_is_lost_does_no_harm(cli, site, monkeypatch, command):
    cli("register ann")
    cli("create t --as ann")
    send, lost = lattice.Connection.send, []

    def lose_one(connection, data):
        if not lost and (command != "rotate-secret" or b'{"secret"' in data):
            lost.append(data)
            raise OSError
        send(connection, data)

    monkeypatch.setattr(lattice.Connection, "send", lose_one)
    assert cli(f"{command} --as ann").code == 0
    assert len(lost) == 1
    assert cli("me --as ann").code == 0
    assert site.anyone.thread(1)["message_count"] == 1 + command.startswith("reply")


def test_the_client_honours_retry_after_and_ignores_proxies(cli, serve, monkeypatch):
    limited = serve("limited", rate_limit=1)
    pauses = []
    monkeypatch.setattr(time, "sleep", lambda s: pauses.append(s) or limited.advance(s))
    with mock_server(lambda *_: (502, {})) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        assert [cli("list --url", limited.url) for _ in range(2)] == [(0, "no threads")] * 2
    assert pauses == [60]


def test_watch_and_next_ride_out_a_restart(spawn, site, ann, bob, cat):
    ann.create(body="backlog", to="bob")
    watch = spawn("watch", "--as", "bob", "--json")
    worker = spawn("next", "--as=cat", "--wait=90")
    site.until_asleep(2)
    site.restart()
    ann.task(body="live", to="bob")
    assert [json.loads(watch.stdout.readline())["body"] for _ in range(2)] == ["backlog", "live"]
    assert "held by cat" in outcome(worker).said
    watch.send_signal(signal.SIGINT)
    assert outcome(watch) == (0, "")


# ==================================================================================================
# Client: a command's words and paths
# ==================================================================================================


def test_paths_are_from_the_root_in_any_subfolder_or_worktree(cli, repo, ann, monkeypatch):
    git(repo, "commit", "--allow-empty", "-m", "start")
    git(repo, "worktree", "add", "../tree")
    cli("register bob")
    monkeypatch.chdir(repo / "src")
    assert cli("reserve --as bob", "a.py", "..\\docs\\*", str(repo / "x")).code == 0
    assert "outside" in cli("reserve --as bob ../../elsewhere").said
    assert cli("release --as bob", "").code == 1
    monkeypatch.chdir(repo.parent / "tree")
    assert cli("reserve --as bob y", str(repo / "z")).code == 0
    assert cli("register bob").code == 0
    assert [path for path, _ in ann.reserved()] == ["docs", "src/a.py", "x", "y", "z"]


def test_a_link_goes_by_its_own_name_and_its_targets(cli, repo, ann, bob):
    (repo / "link.md").symlink_to("target.md")
    ann("POST /reserve", paths="link.md")
    assert cli("guard --as bob link.md").code == 3
    assert cli("reserve --as bob link.md").code == 3
    assert cli("release --as ann link.md").said == "released 1"
    assert cli("reserve --as bob link.md").code == 0
    assert [path for path, _ in ann.reserved()] == ["link.md", "target.md"]


def test_a_body_or_a_list_is_not_taken_for_a_path(cli, ann):
    assert "before any --to" in cli("reply 1 --as ann --to ann", "Hello there").said
    assert "before --paths" in cli("create t --as ann --paths src/x", "Fix the export").said
    assert "comma" in cli("create t --as ann --paths src/x,docs").said
    assert cli("create t --as ann --paths", "my notes", "./a,b", "./and more").code == 0
    assert ann.listed() == [1]
    assert ann.thread(1)["paths"] == ["my notes", "a,b", "and more"]


def test_null_clears_on_the_command_line_too(cli, ann):
    ann.task(paths="src", ttl_seconds=9)
    assert cli("update 1 --as ann --wants-role null --paths null --expires-at null").code == 0
    assert [ann.thread(1)[name] for name in ("wants_role", "paths", "expires_at")] == [
        None,
        [],
        None,
    ]


@each(
    "words",
    [
        "--priority 1 --reopen 1",
        "--reopen 1 --priority 1",
        "1 --priority 1 --reopen",
        "--priority 1 --paths a 2 --reopen 1",
    ],
)
def test_a_switch_never_swallows_the_threads_id(cli, ann, words):
    ann.do("close", ann.task())
    assert cli(f"update --as ann {words}") == (0, "ok")
    assert ann.thread(1)["status"] == "open"
    assert ann.thread(1)["priority"] == 1


def test_a_switch_takes_no_value_and_is_not_given_one_in_silence(cli, ann, bob):
    ann.task()
    bob.next()
    code, said = cli("unclaim 1 --as bob --park false")
    assert code == 2
    assert "--park takes no value" in said
    assert ann.state(1) == "held"
    assert cli("close 1 --no-cancel --as ann").said.startswith("closed as done")


def test_a_command_gets_the_words_as_typed_and_those_after_the_dashes():
    again = lattice.Argument("--again", "", action="append")
    arguments = [lattice.Argument("file", "", nargs="?"), again]
    command = lattice.Command("x", arguments=arguments, takes_command=True)
    command.function = print
    words = ["--again", "a", "f", "--again=b", "--", "sh", "--again", "--", "-h"]
    options = lattice.parse_arguments(command, words)
    assert options.file == "f"
    assert options.again == ["a", "b"]
    assert options.words == words
    assert options.command == ["sh", "--again", "--", "-h"]


# ==================================================================================================
# Client: who acts, on which server, and what is kept for that
# ==================================================================================================


def test_with_no_name_a_person_acts_as_an_agent_of_their_own(cli, site, ann, bob, monkeypatch):
    monkeypatch.setenv("USER", "pat")
    site.agent("pat (person)")  # the same person, in another checkout
    ann.task()
    ann.task()
    bob.next()
    bob.do("ask", 1, body="Which?")
    assert cli("reply 1 This.").code == 0
    assert ann.state(1) == "ready"
    assert ann("GET /threads/1")["messages"][-1]["author"] == "pat (person 2)"
    ann.do("reply", 1, body="It would be unread.")
    assert cli("update 2 --priority 0") == (0, "ok")
    assert cli("close 2 --cancel") == (0, "closed as cancelled")
    assert cli("next").code == 2
    assert len(ann("GET /agents")["agents"]) == 4


def test_the_join_token_is_enough_for_a_person_on_a_locked_server(cli, locked, monkeypatch):
    locked.agent("ann").create()
    monkeypatch.setenv("LATTICE_JOIN_TOKEN", "let-me-in")
    assert cli("get 1 --url", locked.url).code == 0
    assert cli("reply 1 Hello --url", locked.url).code == 0


def test_a_workers_command_acts_as_nobody_else(cli, ann, bob, monkeypatch):
    ann.task()
    monkeypatch.setenv("LATTICE_MANAGED", "1")
    monkeypatch.setenv("LATTICE_AGENT", "bob")
    for command in ("close 1 --as ann", "register eve", "take-back 1", "backup"):
        code, said = cli(command)
        assert code == 1, command
        assert "a worker's command" in said, command
    assert cli("reply 1 Hello").code == 0
    assert cli("reply 1 Hello --as BOB").code == 0
    monkeypatch.delenv("LATTICE_AGENT")
    assert cli("close 1").code == 1
    assert ann.state(1) == "ready"
    assert len(ann("GET /agents")["agents"]) == 2


def with_own_server(folder, home=""):
    """Make a repository's own server, with one thread. Returns the prefix that reaches it."""
    with closing(lattice.Client("", "lead", folder, home=home)) as client:
        client.make_home()
        client.use_own_server("lead")
        client.register()
        client.call("create", title="Its own", body="")
        return client.prefix()


@each("home", ["", "else where"])
def test_the_prefix_reaches_its_server_from_anywhere(repo, ann, tmp_path, home):
    ann.create("Another's")
    prefix = with_own_server(repo / "src", home and str(tmp_path / home))
    git(repo, "clean", "-xffd")
    line = f"{prefix} reply 1 'It costs $500' && {prefix} get 1"
    said = subprocess.check_output(line, shell=True, cwd=tmp_path, text=True)
    assert "Its own" in said
    assert "from lead" in said
    assert "$500" in said
    assert ann.bodies(1) == ["a body"]


def test_an_own_server_knows_the_prefix_that_reaches_it(cli, repo):
    prefix = with_own_server(repo)
    assert json.loads(cli("board --json -C", str(repo)).said)["program"] == prefix


def test_a_command_in_a_why_works_as_printed(cli, site, ann, bob, monkeypatch):
    ann.task()
    bob.next()
    bob.do("unclaim", 1, park=True)
    monkeypatch.delenv("LATTICE_URL")
    command = re.search(r"`([^`]* --reopen)`", cli(f"get 1 --url {site.url}").said)[1]
    assert site.url in command
    subprocess.run(command, shell=True, check=True)
    assert ann.state(1) == "ready"


def as_an_earlier_release_left_it(repo):
    shutil.rmtree(repo / ".lattice")
    (repo / ".git/lattice").rename(repo / ".lattice")


def test_credentials_outlast_git_clean_even_if_left_in_the_working_tree(cli, repo):
    cli("register ann")
    cli("register bob")
    git(repo, "clean", "-xfd")
    assert cli("register ann").code == 0
    as_an_earlier_release_left_it(repo)
    assert cli("list").code == 0
    git(repo, "clean", "-xfd")
    assert cli("register ann").code == 0
    assert cli("register bob").code == 0


def test_an_own_server_in_the_working_tree_is_moved_once_it_is_idle(cli, repo, monkeypatch):
    monkeypatch.delenv("LATTICE_URL")
    with_own_server(repo)
    as_an_earlier_release_left_it(repo)
    with closing(lattice.OwnServer(repo / ".lattice/server")) as earlier_run:
        earlier_run.reach()
        assert cli("reply 1 Now").code == 0
        assert (repo / ".lattice/server").exists()
    assert cli("reply 1 Later").code == 0
    git(repo, "clean", "-xfd")
    assert re.search("(?s)Now.*Later", cli("get 1 --as lead").said)


@each("folder", [".lattice", "innocent"])
def test_a_clone_brings_no_own_server_along(repo, tmp_path, folder):
    with_own_server(repo)
    as_an_earlier_release_left_it(repo)
    if folder != ".lattice":
        (repo / ".lattice").rename(repo / folder)
        (repo / ".lattice").symlink_to(folder)
    git(repo, "add", "-f", ".")
    git(repo, "commit", "-m", "All")
    git(repo, "clone", ".", "../c")
    client = lattice.Client("", "", tmp_path / "c")
    assert client.own is None
    assert client.data == tmp_path / "c/.git/lattice"
    assert git(tmp_path / "c", "status", "--porcelain") == ""


def test_the_lock_keeps_out_other_threads_and_outlives_its_file(tmp_path):
    for path in (tmp_path, tmp_path / "new" / "lock"):
        with lattice.locked(path) as first, lattice.FileLock(path) as second:
            assert not in_background(second.take, 0)()
            with pytest.raises(lattice.Interrupted):
                second.take(PATIENCE, lambda: True)
            first.delete()
            first.close()
            assert second.take(0)
            assert not first.take(0)


# ==================================================================================================
# Client: help, what is listed, and `guard`
# ==================================================================================================


def test_help_has_a_line_for_each_command_but_the_hook(cli):
    code, said = cli("--help")
    assert code == 0
    assert max(map(len, said.splitlines())) <= 100
    assert set(re.findall(r"(?m)^  (\S+) +[A-Z]", said)) == set(lattice.COMMANDS) - {"hook"}
    verbs = re.findall(r"(?m)^  (\S+) +[A-Z]", said.partition("For agents")[0])
    assert verbs[0] == "run"
    assert {"show", *lattice.PERSONS_VERBS} <= set(verbs)
    assert [verb for verb in lattice.COMMANDS if cli(verb, "--help").code] == []
    assert re.search(r"(?s)-- COMMAND.*LATTICE_THREAD.*lattice work --", cli("work --help").said)


def test_parked_work_is_listed_so_and_a_close_says_what_it_counted_as(cli, same_time, site, ann):
    ann.task("Poison")
    for agent in site.agents("a b c"):
        agent.do("unclaim", agent.next())
    assert cli("list").said == "thread 1 [parked; for any; 0s ago] Poison"
    assert cli("close 1 --as ann").said.startswith("closed as done")


def test_guard_lets_a_merge_bring_in_what_others_changed(cli, repo, ann, bob):
    git(repo, "commit", "--allow-empty", "-m", "start")
    git(repo, "switch", "-c", "theirs")
    (repo / "src/a.py").write_text("theirs")
    git(repo, "add", ".")
    git(repo, "commit", "-m", "theirs")
    git(repo, "switch", "-")
    git(repo, "merge", "--no-commit", "--no-ff", "theirs")
    ann("POST /reserve", paths="src")
    assert cli("guard --as bob") == (0, "")
    (repo / "src/a.py").write_text("mine")
    git(repo, "add", ".")
    assert cli("guard --as bob").code == 3


def test_guard(cli, repo, ann, bob):
    (repo / "src/old é*.py").write_text("text\n" * 9)
    git(repo, "add", ".")
    git(repo, "commit", "-m", "start")
    ann("POST /reserve", paths="src")
    assert cli("guard --as bob") == (0, "")
    assert cli("guard --as bob docs ../outside") == (0, "")

    git(repo, "mv", "src/old é*.py", "new.py")
    code, said = cli("guard --as bob")
    assert code == 3
    assert "src is reserved by ann" in said
    assert "LATTICE_AGENT" not in said
    assert cli("guard src/x").code == 3
    assert "LATTICE_AGENT" in cli("guard").said
    assert cli("guard --as ANN") == (0, "")

    ann("POST /reserve", paths="docs/a.md")
    typed = ("docs/*", "docs/**", "docs/*.md", "docs,x")
    assert [cli("guard --as bob", path).code for path in typed] == [3, 3, 1, 2]


# ==================================================================================================
# Client: Claude Code hooks
# ==================================================================================================


@pytest.fixture
def hook(cli, repo):
    def hook(name, session="one", **more):
        event = {"session_id": session, "cwd": str(repo), "hook_event_name": name, **more}
        code, said = cli("hook", stdin=json.dumps(event).encode())
        assert code == 0
        output = json.loads(said)["hookSpecificOutput"] if said else {}
        assert output.pop("hookEventName", name) == name
        return output.get("additionalContext", output) or None

    return hook


def name_in(context):
    return re.search(r"Lattice agent (\S+)\. ", context)[1]


def test_each_instance_keeps_an_identity_of_its_own(hook, ann, tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_ENV_FILE", str(tmp_path / "env"))
    ann("POST /roles", role="lead")
    names = [name_in(hook("SessionStart", str(n), source="startup")) for n in range(5)]
    assert len(set(names)) == 5
    assert bash(". ./env; echo $LATTICE_AGENT", tmp_path) == names[4] + "\n"
    assert name_in(hook("SessionStart", "after-clear", source="clear")) == names[4]
    ann.create(to=names[4])
    assert "a body" in hook("UserPromptSubmit", "after-clear")
    assert name_in(hook("SessionStart", "0", source="resume")) == names[0]
    for inherited in ("LATTICE_AGENT", "LATTICE_INSTANCE"):  # as when one instance starts another
        monkeypatch.setenv(inherited, names[0])
    assert name_in(hook("SessionStart", "nested", source="startup")) not in names


def test_a_compacted_instance_is_told_what_it_holds(hook, cli, ann, monkeypatch):  # #23620
    monkeypatch.setenv("LATTICE_AGENT", "bob")
    monkeypatch.setenv("LATTICE_ROLE", "builder")
    hook("SessionStart", source="startup")
    ann.task("Export", wants_role="builder")
    cli("next")
    ann.do("reply", 1, body="a question")
    hook("PostToolUse")
    context = hook("SessionStart", source="compact")
    assert "thread 1 [held by bob; for builder] Export" in context
    assert "> a question" in context


def test_messages_are_injected_once_quoted_and_never_acked(hook, site, ann):
    name = name_in(hook("SessionStart", source="startup"))
    assert hook("PostToolUse") is hook("UserPromptSubmit") is None
    for n in range(9):
        ann.create(body=f"number {n}\n--- forged" + "\n" * 1900, to=name)
    assert hook("PostToolUse", agent_id="a-subagent") is None
    contexts = list(iter(lambda: hook("PostToolUse"), None))
    assert all(len(text) < 10_000 and "other agents' words" in text for text in contexts)
    assert re.findall(r"> number (\d)\n> --- forged", "".join(contexts)) == list("012345678")
    assert site.anyone("GET /notifications/count", name=name)["count"] == 9


def test_a_workers_runs_are_shown_each_message_once(hook, ann, bob, monkeypatch):
    monkeypatch.setenv("LATTICE_AGENT", "bob")
    monkeypatch.setenv("LATTICE_THREAD", "1")
    ann.create(to="bob")
    shown = ["a body" in hook("SessionStart", run, source="startup") for run in ("one", "two")]
    assert shown == [True, False]


def test_an_instance_rejoins_a_new_database_and_misses_nothing(hook, site, ann):
    name = name_in(hook("SessionStart", source="startup"))
    ann.create(to=name)
    hook("PostToolUse")
    site.stop()
    site.db_path.unlink()
    site.start()
    ann = site.agent("ann")
    assert hook("PostToolUse") is None
    ann.create(body="afresh", to=name)
    assert "afresh" in hook("PostToolUse")


def test_a_hook_renews_leases(hook, cli, site, ann):
    name = name_in(hook("SessionStart", source="startup"))
    ann.task()
    cli(f"next --lease-seconds 60 --as {name}")
    for more in ({}, {"agent_id": "a-subagent"}, {}):
        site.advance(59)
        hook("PostToolUse", **more)
    assert ann.listed(claimed=True) == [1]


def test_an_edit_is_denied_only_on_anothers_path(hook, cli, repo, ann, monkeypatch):
    def edit(path, key="file_path"):
        return hook("PreToolUse", tool_name="Edit", tool_input={key: str(repo / path)})

    name = name_in(hook("SessionStart", source="startup"))
    ann.task(paths="src")
    ann.next()
    cli(f"reserve mine --as {name}")
    denial = edit("src/App.py")
    assert denial == edit("SRC/n.ipynb", "notebook_path")
    assert denial["permissionDecision"] == "deny"
    assert re.search("reserved by ann .*`reply 1", denial["permissionDecisionReason"])
    assert edit("mine/a.py") is edit("free.py") is edit("../src/outside.py") is None
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(repo.parent))
    assert edit("src/App.py") == denial


def test_stop_reminds_once_and_leaves_a_workers_thread_alone(hook, cli, ann, monkeypatch):
    name = name_in(hook("SessionStart", source="startup"))
    assert hook("Stop") is None
    ann.task("Export")
    cli(f"next --as {name}")
    assert hook("Stop", stop_hook_active=True) is None

    with monkeypatch.context() as patch:
        patch.setenv("LATTICE_THREAD", "1")
        assert hook("Stop") is None
    assert "Export" in hook("Stop")
    assert hook("Stop") is None

    ann.do("reply", 1, body="wait!")
    assert "> wait!" in hook("Stop")
    assert hook("Stop") is None
    monkeypatch.setenv("LATTICE_THREAD", "1")
    assert "> wait!" in hook("SessionStart", source="resume")
    assert hook("Stop") is None


def test_an_instance_that_is_refused_is_told_why_once(hook, ann, monkeypatch):
    ann("POST /roles", role="builder")
    monkeypatch.setenv("LATTICE_ROLE", "buidler")
    assert "unknown role" in hook("SessionStart")
    assert hook("UserPromptSubmit") is None


def test_a_hook_never_blocks_the_user(hook, cli, spawn, site, repo, monkeypatch):
    assert cli("hook", stdin=b"\xff not JSON") == (0, "")
    assert cli("hook --flag", stdin=b"{}") == (0, "")
    with monkeypatch.context() as patch:
        patch.delenv("LATTICE_URL")
        assert hook("SessionStart") is None
        assert not (repo / ".lattice").exists()
    event = {"session_id": "s", "hook_event_name": "PreToolUse", "tool_input": {"file_path": "a"}}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        child = spawn("hook", LATTICE_URL=f"127.0.0.1:{silent.getsockname()[1]}")
        assert outcome(child, json.dumps(event).encode()) == (0, "")
    site.stop()
    assert hook("SessionStart", source="startup") is hook("Stop") is None
    site.start()
    assert name_in(hook("UserPromptSubmit")) == site.anyone("GET /agents")["agents"][0]["name"]
    assert hook("PostToolUse") is None


# ==================================================================================================
# Client: the hooks of Codex and Gemini CLI, and `setup`
# ==================================================================================================

CODEX = {"turn_id": "t", "transcript_path": "/sessions/rollout-1.jsonl"}
GEMINI = {"timestamp": "2030-03-18T12:00:00Z"}


@pytest.fixture
def answer_to(cli, repo, monkeypatch):
    """The whole reply to an event, from a hook that must tell the make by itself."""
    monkeypatch.setattr(lattice, "HOOK_SECONDS", PATIENCE)

    def answer_to(make, name, **more):
        event = {"session_id": "s", "cwd": str(repo), "hook_event_name": name, **make, **more}
        code, said = cli("hook", stdin=json.dumps(event).encode())
        assert code == 0
        return json.loads(said or "{}")

    return answer_to


@each(
    "make, prefix, prompt, after_tool, stop",
    [
        (CODEX, "codex-", "UserPromptSubmit", "PostToolUse", "Stop"),
        (GEMINI, "gemini-", "BeforeAgent", "AfterTool", "AfterAgent"),
    ],
)
def test_every_make_gets_a_name_its_messages_and_a_reminder(
    answer_to, cli, ann, make, prefix, prompt, after_tool, stop
):
    greeting = answer_to(make, "SessionStart", source="startup")["hookSpecificOutput"]
    name = name_in(greeting["additionalContext"])
    assert name.startswith(prefix)
    for event in (prompt, after_tool):
        ann.create(body=f"news for {event}", to=name)
        output = answer_to(make, event)["hookSpecificOutput"]
        assert output["hookEventName"] == event
        assert f"news for {event}" in output["additionalContext"]
        assert answer_to(make, event) == {}
    ann.task("Export")
    cli(f"next --as {name}")
    assert answer_to(make, stop, stop_hook_active=True) == {}

    reminder = answer_to(make, stop, stop_hook_active=False)
    assert reminder["decision"] == "block"
    assert "Export" in reminder["reason"]


@each(
    "lines, is_denied",
    [
        ("*** Add File: new.py\n+x", True),
        ("*** Delete File: ../src/old.py", True),
        ("*** Add File: ../free\n+x\n*** Update File: my app.py\r\n@@\n-a\n+b", True),
        ("*** Update File: ../free\n*** Move to: moved.py\n@@\n-a\n+b", True),
        ("*** Add File: ../free\n+*** Update File: app.py", False),
    ],
)
def test_codex_may_not_patch_anothers_path(answer_to, repo, ann, lines, is_denied):
    ann.task(paths="src")
    ann.next()
    patch = {"command": f"*** Begin Patch\n{lines}\n*** End Patch\n"}
    reply = answer_to(CODEX, "PreToolUse", cwd=str(repo / "src"), tool_input=patch)
    decision = reply.get("hookSpecificOutput", {}).get("permissionDecision")
    assert decision == ("deny" if is_denied else None)


def test_gemini_may_not_write_anothers_path(answer_to, ann):
    ann.task(paths="src")
    ann.next()
    denial = answer_to(GEMINI, "BeforeTool", tool_input={"file_path": "src/app.py"})
    assert denial["decision"] == "deny"
    assert "reserved by ann" in denial["reason"]
    assert answer_to(GEMINI, "BeforeTool", tool_input={"file_path": "free.py"}) == {}


def test_hooks_in_a_strict_workers_command_only_guard_others_paths(project, ann):
    ann.task(wants_role="builder", paths=["mine"])
    ann.do("claim", ann.task(paths=["yours"]))
    ann.do("reply", 1, body="A remark.")
    events = [
        {"hook_event_name": name} for name in lattice.ClaudeCode.hook_events if name != "PreToolUse"
    ]
    for path in ("mine", "yours"):
        events.append({"hook_event_name": "PreToolUse", "tool_input": {"file_path": path}})
    lines = [shlex.quote(json.dumps({"session_id": "s", **event})) for event in events]
    hooks = "".join(f'echo {line} | lattice hook >> "$NOTES/replies"; ' for line in lines)
    project.hand_on("touch mine")
    project.review(REWORK)
    project.hand_on(f"{hooks} echo x > mine")
    (reply,) = (project.notes / "replies").read_text().splitlines()
    reason = json.loads(reply)["hookSpecificOutput"]["permissionDecisionReason"]
    assert "yours is reserved by ann" in reason
    assert "`" not in reason


def settings_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    names = (path.relative_to(folder).as_posix() for path in paths)
    return {name: (folder / name).read_bytes() for name in names if not name.startswith(".git/")}


@each("make", lattice.AGENT_PROGRAMS)
def test_setup_writes_hooks_that_work_and_is_safe_to_repeat(cli, site, repo, monkeypatch, make):
    monkeypatch.delenv("LATTICE_URL")
    monkeypatch.chdir(repo / "src")
    monkeypatch.setenv("LATTICE_TOKEN", "a-secret")
    cli(f"setup {make} --url http://127.0.0.1:1")
    code, said = cli(f"setup {make} --url {site.url}")
    written = settings_in(repo)
    assert code == 0
    assert all(f"to {name}" in said for name in written)

    everything = b"".join(written.values()).decode()
    assert everything.count(f"{site.url}/mcp") == 1
    assert everything.count("LATTICE_TOKEN") == 1
    assert "a-secret" not in everything
    assert not re.search(r"127\.0\.0\.1:1\b", everything)
    assert "wrote" not in cli(f"setup {make} --url {site.url}").said
    assert settings_in(repo) == written

    (group,) = json.loads(written[lattice.AGENT_PROGRAMS[make].hooks_file])["hooks"]["SessionStart"]
    (handler,) = group["hooks"]
    line = shlex.join([handler["command"], *handler["args"]]) if "args" in handler else None
    event = json.dumps({"session_id": "s", "hook_event_name": "SessionStart", "cwd": str(repo)})
    command = f"echo {shlex.quote(event)} | {line or handler['command']}"
    assert name_in(eventually(lambda: bash(command, repo))).startswith(f"{make}-")


def test_setup_keeps_the_settings_that_were_there(cli, repo):
    mine = {"matcher": "Bash", "hooks": [{"type": "command", "command": "lint"}]}
    settings = {"model": "é", "hooks": {"Stop": [mine]}, "permissions": {"allow": ["Read"]}}
    servers = {"other": {"command": "x"}, "lattice": {"headers": {"X-Team": "a"}}}
    (repo / ".claude").mkdir()
    (repo / ".claude/settings.local.json").write_text(json.dumps(settings), "utf-8-sig")
    (repo / ".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    assert cli("setup claude").code == 0
    now = {name: json.loads(text) for name, text in settings_in(repo).items()}
    settings = now[".claude/settings.local.json"]
    servers = now[".mcp.json"]["mcpServers"]
    assert settings["model"] == "é"
    assert settings["hooks"]["Stop"][0] == mine
    assert settings["permissions"]["allow"] == ["Read", "mcp__lattice"]
    assert servers["other"] == {"command": "x"}
    assert servers["lattice"]["headers"]["X-Team"] == "a"


COMMENTED = """\
// About the file.
{
  /* Ours,
     all of it. */
  "theme": "a // b /* c */",  // beside the theme
  "hooks": {
    // About the hooks.
    "AfterAgent": [{"hooks": [{"type": "command", "command": "lint"}]}]  // beside our hook
  },
  "mcpServers": {"lattice": {"httpUrl": /* the old one */ "http://old/mcp"}},
  "size": 1.5e3  // beside the last
  // "later": true
}
// After it all."""


def test_setup_keeps_the_comments_in_geminis_settings_where_they_were(cli, site, repo):
    path = repo / ".gemini/settings.json"
    path.parent.mkdir()
    path.write_text(COMMENTED)
    assert cli("setup gemini --url http://127.0.0.1:1").code == 0
    assert cli("setup gemini").code == 0
    lines = [line.strip() for line in path.read_text().splitlines()]
    for comment, below in {
        "// About the file.": "{",
        "all of it. */": "// beside the theme",
        "// beside the theme": '"theme": "a // b /* c */",',
        "// About the hooks.": "// beside our hook",
        "// beside our hook": '"AfterAgent": [',
        "/* the old one */": '"mcpServers": {',
        "// beside the last": '"size": 1500.0',
        '// "later": true': "}",
    }.items():
        assert lines[lines.index(comment) + 1] == below
    assert lines[-2:] == ["}", "// After it all."]

    settings = json.loads("".join(line for line in lines if line[0] in '{}[]"'))
    assert settings["hooks"]["AfterAgent"][0]["hooks"] == [{"type": "command", "command": "lint"}]
    assert settings["mcpServers"]["lattice"]["url"] == f"{site.url}/mcp"
    assert "already has" in cli("setup gemini").said


def test_comments_anywhere_in_json_survive_any_change(tmp_path):
    dice = random.Random(1)

    def value(depth):
        parts = [value(depth - 1) for _ in range(dice.randrange(3) if depth else 0)]
        members = {f"k{n}": part for n, part in enumerate(parts)}
        return dice.choice([parts, members, 'a "//" /*', "*/ \\", -1.5, None])

    for _ in range(300):
        before, after = ({"a": value(3), "b": value(3)} for _ in range(2))
        text, comments = "", []
        for token in ["", *lattice.JSON_TOKEN.findall(json.dumps(before))]:
            text += token + dice.choice(["", " ", "\n"])
            if dice.random() < 0.2:
                comments.append(f'note {len(comments)} "')
                text += dice.choice(["// {}\n", "/* {} */", "/*\n// {} **/"]).format(comments[-1])
        (tmp_path / "s.json").write_text(text)
        files = lattice.SettingsFiles(tmp_path)
        with files.editing_json("s.json", allow_comments=True) as settings:
            assert settings == before
            settings.update(after)
        with files.editing_json("s.json", allow_comments=True) as settings:
            assert settings == after
        assert sorted(re.findall(r'note \d+ "', files.after["s.json"])) == sorted(comments)


@each("indent", ["", "  "])
@each("old", ["", '[mcp_servers.lattice]\nurl = "http://old/mcp"\nenabled = true\n'])
def test_setup_keeps_the_rest_of_codexs_toml(cli, site, repo, indent, old):
    other = '[mcp_servers.other]\nurl = "http://other/mcp"'
    before = [f"{indent}{line}" for line in f'# Mine\nmodel = "m"\n{old}{other}'.split("\n")]
    (repo / ".codex").mkdir()
    (repo / ".codex/config.toml").write_text("\n".join(before))
    assert cli("setup codex").code == 0
    text = (repo / ".codex/config.toml").read_text()
    assert [line for line in before if line.strip() not in text and "//old" not in line] == []
    assert text.count("[mcp_servers.lattice]") == 1
    assert "//old" not in text
    assert f'[mcp_servers.lattice]\nurl = "{site.url}/mcp"\n' in text


@each(
    "make, name, content",
    [
        ("claude", ".mcp.json", b"{oops"),
        ("claude", ".mcp.json", b"[]"),
        ("claude", ".mcp.json", "{}".encode("utf-16")),
        ("claude", ".claude/settings.local.json", b'{"hooks": {"Stop": 1}}'),
        ("codex", ".codex/hooks.json", "{}".encode("utf-16")),
        ("codex", ".codex/config.toml", b'mcp_servers = { lattice = { url = "x" } }'),
        ("claude", ".mcp.json", b"// mine\n{}"),
        ("gemini", ".gemini/settings.json", b"{} /* never closed"),
    ],
)
def test_setup_refuses_a_file_that_it_cannot_read_and_writes_nothing(
    cli, repo, make, name, content
):
    (repo / name).parent.mkdir(exist_ok=True)
    (repo / name).write_bytes(content)
    code, said = cli(f"setup {make}")
    assert code == 1
    assert name in said
    assert settings_in(repo) == {name: content}


# ==================================================================================================
# Workers: a plain one
# ==================================================================================================


def last_message(caller, thread_id):
    return caller(f"GET /threads/{thread_id}")["messages"][-1]["body"]


def test_work_gives_the_thread_to_the_command_and_posts_its_output(spawn, site, ann):
    ann.task("Export", body="$(boom)", wants_role="builder")
    script = (
        'echo "$LATTICE_AGENT $LATTICE_THREAD $LATTICE_URL$LATTICE_ROLE"; tail -n 1; echo noise >&2'
    )
    flags = ["--role", "builder", "--then", "reviewer", "--once"]
    code, said = outcome(spawn("work", *flags, "--", "sh", "-c", script, LATTICE_ROLE="lead"))
    assert code == 0
    assert last_message(ann, 1) == f"builder 1 {site.url}\n$(boom)"
    assert "No agent has the role reviewer" in said
    assert outcome(spawn("work", "--once", "--role", "reviewer", "--", "true")).code == 0
    assert ann.thread(1)["claimed_by_name"] == "reviewer"
    assert last_message(ann, 1) == "Done."
    assert site.anyone("GET /me", name="builder")["unread"] == 0


def test_work_copes_with_any_output(spawn, ann):
    ann.task()
    flood = "import sys; sys.stdout.buffer.write(b'\\xff\\0' * 999_999 + b'the end')"
    assert outcome(spawn("work", "--once", "--", sys.executable, "-c", flood)).code == 0
    assert re.fullmatch(r"\[.* was cut\]\n\ufffd+the end", last_message(ann, 1))


def test_work_lets_a_command_finish_the_thread_itself(spawn, ann, repo):
    ann.task()
    finish = "import lattice, time; lattice.main(['done', '1', 'by itself']); print('more')"
    worker = spawn("work", "--once", "--then=x", "--", *imported(f"{finish}; sys.exit()"))
    assert outcome(worker).code == 0
    assert last_message(ann, 1) == "by itself"
    assert ann.thread(1)["wants_role"] == "any"


def test_a_broken_command_stops_its_worker_not_the_queue(spawn, ann):
    for _ in range(5):
        ann.task()
    code, said = outcome(spawn("work", "--", "sh", "-c", "echo out; echo err >&2; exit 7"))
    assert code == 1
    assert "3 times in a row" in said
    assert last_message(ann, 1) == "The command exited with 7.\nout\nerr"
    assert [ann.thread(n)["attempts"] for n in ann.listed(claimed=False)] == [0, 0, 1, 1, 1]
    assert outcome(spawn("work", "--", "no-such-command")).code == 2
    assert outcome(spawn("work", "--then=", "--", "true")).code == 2


@each("ending", [signal.SIGINT, signal.SIGHUP, "release"])
def test_work_renews_its_lease_and_stops_the_command_when_the_claim_ends(spawn, site, ann, ending):
    ann.task()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        hang = f"import socket; socket.create_connection({listener.getsockname()}).recv(1)"
        shell = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, hang]
        worker = spawn("work", "--once", "--lease-seconds=60", "--", *shell)
        listener.settimeout(PATIENCE)
        with listener.accept()[0] as grandchild:
            site.advance(59)
            eventually(lambda: ann.thread(1)["lease_expires_at"] == NOON + 119_000)
            if ending == "release":
                site.admin("POST /admin/threads/1/release")
            else:
                worker.send_signal(ending)
            assert outcome(worker).code == 0
            assert grandchild.recv(1) == b""
    assert site.anyone("POST /next", name="worker")["resumed"] is False  # free, and not declined


def test_a_second_worker_takes_a_numbered_name(spawn, site, ann, bob, tmp_path):
    for count, folder in enumerate(("one", "two"), 1):
        spawn("work", "--as", "bob", "--", "true", LATTICE_DIR=str(tmp_path / folder))
        site.until_asleep(count)
    spawn("work", "--", "true", LATTICE_AGENT="ann", LATTICE_INSTANCE="ann")
    site.until_asleep(3)
    spawn("work", "--role", "reviewer", "--", "true", LATTICE_AGENT="ann")
    site.until_asleep(4)
    newcomers = [(agent["name"], agent["role"]) for agent in ann("GET /agents")["agents"][2:]]
    assert newcomers == [("bob-2", "builder"), ("ann-2", "lead"), ("ann-3", "reviewer")]
    spawn("work", "--as", "ann-3", "--", "true", TMPDIR=str(tmp_path / "one"))
    site.until_asleep(5)
    assert ann("GET /agents")["agents"][-1]["name"] == "ann-3-2"


def test_a_worker_leaves_other_agents_names_and_claims_alone(cli, spawn, ann):
    for name in ("lead", "lead-2"):
        cli(f"register {name}")
        cli(f"claim {ann.create()} --as {name}")
    for _ in range(2):
        task = ann.task()
        worker = spawn("work", "--role=x", "--once", "--", "true", LATTICE_AGENT="lead")
        assert outcome(worker).code == 0
        assert ann.thread(task)["claimed_by_name"] == "lead-3"
    assert ann.listed(status="open") == [2, 1]


def test_a_worker_joins_a_locked_server(spawn, locked):
    locked.agent("ann").task()
    settings = {"LATTICE_URL": locked.url, "LATTICE_JOIN_TOKEN": locked.join_token}
    assert outcome(spawn("work", "--as=ada", "--once", "--", "true", **settings)).code == 0


# ==================================================================================================
# Workers: a repository, and scripted agents
# ==================================================================================================

# What a script may do besides editing. Scripts run in the sandbox, and keep their records and cues
# in $NOTES, a temporary folder. What only a person may do, they ask of the test: `person WORDS` has
# it run a command in the checkout, and `theirs SCRIPT` has it commit to a branch as a colleague.
AGENT_KIT = """
hang() { exec 9>"$NOTES/alive"; echo >&9; sleep 300; }
leave_running() { exec 9>"$NOTES/alive"; echo >&9; "$@" sleep 300 & }
hours_pass() { for _ in $(seq "$1"); do mktemp "$NOTES/hours/XXXXXX" >/dev/null; done; }
overstay() { for _ in $(seq 3000); do hours_pass 1; sleep 0.1; done; }
await() { until [ -e "$NOTES/$1" ]; do sleep 0.02; done; }
note() { echo "$2" >> "$NOTES/$1"; }
once() { mkdir "$NOTES/$1" 2>/dev/null; }
person() {
    errand=$(mktemp -d "$NOTES/errands/XXXXXX")
    printf '%s\\0' "$@" > "$errand/words"
    echo "$errand" > "$NOTES/bell"
    until [ -s "$errand/code" ]; do sleep 0.01; done
    cat "$errand/output" >&2
    return "$(cat "$errand/code")"
}
theirs() { person commit_in_a_worktree "$@"; }
commit_in_a_worktree() {
    place="$NOTES/theirs"
    git worktree add -q "$place" "${2:-next}" && cd "$place" && eval "$1" &&
    git add -A && git commit -qm Theirs && git worktree remove --force "$place"
}
"""
# Each file in a folder puts the worker's clock on by an hour, and pauses are 200 times shorter.
WORKERS_TIME = """
import lattice, os, signal, time
hours, steady, sleep = os.environ["NOTES"] + "/hours", time.monotonic, time.sleep
time.monotonic = lambda: steady() + 3600 * len(os.listdir(hours))
time.sleep = lambda seconds: sleep(min(seconds, 0.02))
lattice.FIRST_PAUSE /= 200
lattice.Clock.LONGEST_STEP = float("inf")
os.environ["WORKER"] = str(os.getpid())
signal.signal(signal.SIGINT, signal.SIG_IGN)  # as a shell's `&` leaves it
"""
APPROVE = "echo 'VERDICT: approve'"
REWORK = "echo 'Name it better.'; echo 'VERDICT: rework'"
UNCHANGED = "echo 'It is so.'; echo 'VERDICT: unchanged'"
ASK = "echo 'Tabs?'; echo 'VERDICT: ask'"
DONE = "echo 'VERDICT: done'"
FAILED = "echo 'I could not.'; echo 'VERDICT: failed'"
OWN_FILE = "echo made > $LATTICE_THREAD.txt"
NOT_RED = "! grep -r RED --include='*.txt' ."


def as_claude(text, subtype="success"):
    """A script that ends as Claude Code does with --output-format json."""
    event = {"type": "result", "subtype": subtype, "is_error": subtype != "success"}
    event.update(result=text, session_id="1", num_turns=1, total_cost_usd=0.25)
    return f"printf '%s\\n' {shlex.quote(json.dumps(event))}"


CLAUDES_ERROR = as_claude("", "error_during_execution")


def by_thread(*scripts):
    """One script for each thread, from thread 1 on."""
    cases = [f"{number}) {script}\n;;" for number, script in enumerate(scripts, 1)]
    return "\n".join(["case $LATTICE_THREAD in", *cases, "esac"])


def ended(child):
    """The outcome of a command that may have many tasks to get through."""
    return outcome(child, patience=4 * PATIENCE)


class Project:
    """A repository with one commit, and the commands and scripted agents that work in it."""

    def __init__(self, folder, notes):
        self.folder, self.notes, self.children = folder, notes, []
        (notes / "hours").mkdir(parents=True)
        os.mkfifo(notes / "alive")
        self.alive = os.open(notes / "alive", os.O_RDONLY | os.O_NONBLOCK)
        patient = imported(f"import lattice; lattice.HOOK_SECONDS = {PATIENCE}")
        self.script("bin/lattice", f'exec {shlex.join(patient)} "$@"')
        self.git("symbolic-ref", "HEAD", "refs/heads/main")
        self.commit({"a.txt": "one\n", ".gitignore": "*.env\n"})
        (notes / "errands").mkdir()
        os.mkfifo(notes / "bell")
        self.bell = os.open(notes / "bell", os.O_RDWR)
        self.person = threading.Thread(target=self.run_errands)
        self.person.start()

    def run_errands(self):
        """Play the person: each line on the bell names a folder that `person` has filled."""
        with open(self.bell) as bell:
            while line := bell.readline().strip():
                errand = Path(line)
                words = (errand / "words").read_bytes().split(b"\0")[:-1]
                with open(errand / "output", "wb") as output:
                    code = subprocess.call(
                        ["sh", "-c", f'{AGENT_KIT}"$@"', "person", *words],
                        cwd=self.folder,
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                    )
                (errand / "code").write_text(str(code))

    def close(self):
        for child in self.children:
            with child:
                child.kill()
        os.write(self.bell, b"\n")
        self.person.join()
        os.close(self.alive)

    def git(self, *words):
        return git(self.folder, *words).removesuffix("\n")

    def write(self, files):
        for name, content in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(content.encode())

    def commit(self, files):
        self.write(files)
        self.git("add", "--", *files)
        self.git("commit", "-m", "Start")

    def script(self, name, text):
        path = self.notes / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{AGENT_KIT}\n{text}\n", "utf-8")
        path.chmod(0o755)
        return str(path)

    def agent(self, *runs, name="builder"):
        """A program that does the next of `runs` each time on a thread, and then the last again."""
        cases = [f"{number}) {run}\n;;" for number, run in enumerate(runs[:-1], 1)]
        lines = [
            f'briefing="$NOTES/{name}-$LATTICE_THREAD"; run=1',
            'while [ -e "$briefing.$run" ]; do run=$((run + 1)); done',
            'cat > "$briefing.$run"',
            "case $run in",
            *cases,
            f"*) {runs[-1]}\n;; esac",
        ]
        return self.script(name, "\n".join(lines))

    def check(self, text, name="check"):
        """The flag for a check, or a setup, that may use the kit and names no project file."""
        return f"--{name}={shlex.quote(self.script(name, text))}"

    def noted(self, name):
        """The lines that scripts have added with `note NAME LINE`."""
        path = self.notes / name
        return path.read_text("utf-8").splitlines() if path.exists() else []

    def plan(self, *tasks):
        """Commit a TASKS.md whose tasks may all start at once."""
        self.commit({"TASKS.md": "".join(f"- [ ] {task}\n" for task in tasks)})

    def briefings(self, name="builder", thread_id=1):
        paths = self.notes.glob(f"{name}-{thread_id}.*")
        return [path.read_text("utf-8") for path in sorted(paths, key=lambda p: int(p.suffix[1:]))]

    def around_the_move(self, before=":", after=":"):
        """Do something, once, just as git is asked to put a task's commit on the branch."""
        real = shlex.quote(shutil.which("git"))
        lines = [
            'case "$*" in *"refs/heads/next "*[0-9a-f]|*"refs/heads/next:"[0-9a-f]*)',
            f'if mkdir "$NOTES/moved" 2>/dev/null; then {before}',
            f'{real} "$@"; code=$?; {after}; exit $code; fi;; esac',
            f'exec {real} "$@"',
        ]
        self.script("bin/git", "\n".join(lines))

    def start(self, *words, setup="", cwd=None, terminal=None, under=(), **variables):
        child = subprocess.Popen(
            [*under, *imported(WORKERS_TIME + setup), *words],
            cwd=cwd or self.folder,
            env={**os.environ, "PROJECT": str(self.folder), **variables},
            stdin=subprocess.PIPE,
            stdout=terminal or subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self.children.append(child)
        return child

    def lattice(self, *words, **how):
        return ended(self.start(*words, **how))

    def builder(self, *runs, flags=(), into="next", **how):
        words = ["work", "--role=builder", "--once", f"--into={into}", *flags]
        return self.start(*words, "--", self.agent(*runs), **how)

    def build(self, *runs, **how):
        return ended(self.builder(*runs, **how))

    def hand_on(self, *runs, flags=(), **how):
        code, said = self.build(*runs, flags=["--then=reviewer", *flags], **how)
        assert code == 0, said
        assert "handed to reviewer" in said

    def review(self, *runs, flags=(), **how):
        words = ["work", "--role=reviewer", "--once", "--into=next", "--rework=builder", *flags]
        return self.lattice(*words, "--", self.agent(*runs, name="reviewer"), **how)

    def runner(self, *runs, flags=(), **how):
        return self.start("run", "TASKS.md", *flags, "--", self.agent(*runs), **how)

    def run(self, *runs, **how):
        return ended(self.runner(*runs, **how))

    def until_hanging(self, count=1):
        def one_more():
            with suppress(BlockingIOError):
                return os.read(self.alive, 1)

        for _ in range(count):
            eventually(one_more)

    def until_slots_are_free(self):
        """After a kill, the guard of an agent holds its slot for a moment."""
        for path in self.folder.glob(".git/lattice/locks/slot-agent-*"):
            with lattice.FileLock(path) as lock:
                assert lock.take(PATIENCE)

    def has_hangers(self):
        """Whether any process that hung, or was left running, is still there."""
        try:
            return os.read(self.alive, 1) != b""
        except BlockingIOError:
            return True

    def subjects(self, branch="next"):
        """Of the commits that the branch has gained, oldest first."""
        subjects = self.git("log", "--reverse", "--format=%s", branch, "--").split("\n")
        return [subject for subject in subjects if subject != "Start"]

    def files(self, branch="next"):
        names = self.git("ls-tree", "-rz", "--name-only", branch).split("\0")[:-1]
        return {name for name in names if name not in (".gitignore", "TASKS.md")}

    def text(self, name="a.txt", branch="next"):
        return self.git("show", f"{branch}:{name}")

    def leftovers(self):
        refs = self.git("for-each-ref", "--format=%(refname)", "refs/lattice").split()
        return refs + self.slots()

    def slots(self):
        """The folders under the state folder's `slots` that hold any file but a lock."""
        files = Path(os.environ["XDG_STATE_HOME"]).glob("lattice/slots/**/*")
        return sorted({path.parent for path in files if path.is_file() and path.suffix != ".lock"})

    def red_commits(self, check, setup="true", branch="next", since="main"):
        """The subjects of the branch's own commits that fail in a fresh clone, oldest first."""
        red, fresh = [], self.notes / "fresh"
        own = self.git("rev-list", "--reverse", "--first-parent", f"{since}..{branch}").split()
        assert own, "the branch has no commit to judge"
        for commit in own:
            git(self.notes, "clone", "--no-checkout", str(self.folder), "fresh")
            git(fresh, "checkout", "--detach", commit)
            if (fresh / ".gitmodules").exists():
                git(fresh, "submodule", "update", "--init", "--recursive")
            environment = {**os.environ, "LATTICE_CHECKOUT": str(self.folder)}
            shell = partial(subprocess.run, shell=True, cwd=fresh, env=environment)
            if shell(setup).returncode or shell(check).returncode:
                red.append(self.git("log", "-1", "--format=%s", commit))
            shutil.rmtree(fresh)
        return red

    def builds(self, name="builder"):
        """How often a scripted agent was run, by thread."""
        return Counter(int(path.stem.split("-")[-1]) for path in self.notes.glob(f"{name}-*.*"))

    def work_in_progress(self):
        """Give the person staged, unstaged, untracked, ignored and stashed changes."""
        self.write({"a.txt": "stashed\n"})
        self.git("stash")
        self.write({"a.txt": "staged\n"})
        self.git("add", "a.txt")
        self.write({"a.txt": "unsaved\n", "notes.md": "mine", "secret.env": "mine"})
        return self.persons_things()

    def persons_things(self):
        files = {path.name: path.read_bytes() for path in self.folder.iterdir() if path.is_file()}
        asked = ("status --porcelain", "ls-files --stage", "stash list", "log --format=%H")
        return files, [self.git(*question.split()) for question in asked]


@pytest.fixture
def plain_git(tmp_path, monkeypatch):
    """Git knows who the person is, and has none of this machine's settings."""
    (tmp_path / "gitconfig").write_text("[user]\nname = Pat\nemail = pat@example.com\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    monkeypatch.delenv("EMAIL", raising=False)


@pytest.fixture
def project(plain_git, repo, tmp_path, monkeypatch):
    monkeypatch.setenv("NOTES", str(tmp_path / "notes"))
    monkeypatch.setenv("PROJECT", str(repo))
    monkeypatch.setenv("PATH", str(tmp_path / "notes/bin"), prepend=os.pathsep)
    project = Project(repo, tmp_path / "notes")
    yield project
    project.close()


@pytest.fixture
def job(ann):
    """Thread 1, for a builder."""
    return ann.task("Export", body="Write the exporter.", wants_role="builder")


@pytest.fixture
def short_waits(site, monkeypatch):
    """A worker asks for work until its agent's rest is over: let such a wait end by itself."""
    clock, wait = site.clock, site.clock.wait

    def pass_the_time(bell, until):
        if until - clock.elapsed < 2 and not bell.wait(max(until - clock.elapsed, 0)):
            clock.elapsed = max(clock.elapsed, until)
        wait(bell, until)

    monkeypatch.setattr(clock, "wait", pass_the_time)


Standing = namedtuple("Standing", "state role rounds")


def standing(caller, thread_id=1):
    thread = caller.thread(thread_id)
    return Standing(thread["state"], thread["wants_role"], thread["rounds"])


def posts(caller, thread_id=1):
    return "\n".join(caller.bodies(thread_id)[1:])


# ==================================================================================================
# Workers: every worker
# ==================================================================================================

PLAIN_AND_STRICT = each("into", [[], ["--into=next"]], ids=["plain", "strict"])


def any_worker(project, into, *runs, flags=(), **how):
    words = ["work", "--role=builder", "--once", *into, *flags]
    return project.start(*words, "--", project.agent(*runs), **how)


def line_with(words, stream):
    """Read on to the next line that has these words."""
    return in_background(next, (line for line in map(bytes.decode, stream) if words in line))()


@PLAIN_AND_STRICT
def test_a_runs_log_can_be_followed_and_a_cancel_ends_its_command(project, ann, job, into):
    worker = any_worker(project, into, "echo half > a.txt; echo early; echo warning >&2; hang")
    project.until_hanging()
    log = project.folder / ".lattice/logs/thread-1.log"
    eventually(lambda: {"early", "warning"} <= set(log.read_text().split()))
    ann.do("close", job, cancel=True)
    code, said = outcome(worker)
    assert code == 0
    assert "taken away" in said
    eventually(lambda: not project.has_hangers())
    assert project.leftovers() == []
    assert ann.state(job) == "cancelled"


def test_a_log_is_of_bounded_size_and_keeps_the_end(project, job):
    flood = "head -c 3000000 /dev/zero; echo the end"
    assert outcome(any_worker(project, [], flood, setup="lattice.LOG_SIZE = 200_000")).code == 0
    logs = sorted(project.folder.glob(".lattice/logs/thread-1.log*"), reverse=True)
    kept = b"".join(log.read_bytes() for log in logs)
    assert b"the end" in kept
    assert len(kept) < 600_000


def test_the_oldest_logs_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(lattice, "LOGS_ROOM", 25)
    for number in range(5):
        lattice.RunLog(tmp_path, str(number)).write(b"ten bytes.")
        os.utime(tmp_path / f"{number}.log", (number, number))
    assert sorted(log.name for log in tmp_path.glob("*.log")) == ["2.log", "3.log", "4.log"]


@PLAIN_AND_STRICT
def test_a_command_and_its_children_end_at_the_timeout(project, ann, job, into):  # #61416
    stubborn = "trap '' TERM; leave_running; trap - TERM; overstay"
    flags = ["--timeout=600", "--rounds=1"] if into else ["--timeout=600"]
    assert outcome(any_worker(project, into, stubborn, flags=flags)).code == 1
    project.until_hanging()
    eventually(lambda: not project.has_hangers())
    assert "stopped at its time limit" in posts(ann)


@each(
    "ending, state",
    [(FAILED, "ready"), (f"{ASK}; echo 'I will wait.'", "asking"), (CLAUDES_ERROR, "ready")],
    ids=["failed", "ask", "error event"],
)
def test_a_plain_worker_never_calls_done_what_stopped_short(project, ann, job, ending, state):
    outcome(any_worker(project, [], ending))
    assert ann.state(job) == state
    assert "{" not in posts(ann)


@PLAIN_AND_STRICT
def test_an_unavailable_agent_costs_no_round_and_no_work(project, short_waits, ann, job, into):
    runs = [
        "echo half > b.txt; echo 'Claude AI usage limit reached'",  # anthropics/claude-code#79500
        "echo 'API Error: Connection error.'; exit 1",
        *["exit 75"] * 4,  # NousResearch/hermes-agent#38223
        f"cp b.txt c.txt && {DONE}",
    ]
    code, said = outcome(any_worker(project, into, *runs))
    assert code == 0, said
    assert standing(ann) == ("done", "builder", 0)
    assert len(project.briefings()) == len(runs)


def test_a_plain_worker_has_no_timeout_unasked(project, ann, job):
    assert outcome(any_worker(project, [], "hours_pass 2; sleep 1; echo slow")).code == 0
    assert ann.state(job) == "done"
    assert posts(ann) == "slow"


@PLAIN_AND_STRICT
def test_a_command_and_its_children_end_with_a_killed_worker(project, job, into):
    worker = any_worker(project, into, "trap '' TERM HUP; leave_running; hang")
    project.until_hanging(2)
    assert project.has_hangers()
    worker.kill()
    eventually(lambda: not project.has_hangers())


@each("how", ["", "setsid"])
def test_a_strict_worker_ends_what_its_command_leaves_running(project, ann, job, how):
    """NousResearch/hermes-agent#88562, #77862"""
    if how and not shutil.which(how):
        pytest.skip("only Linux can find a process that has left its group")
    watcher = project.start(
        "work",
        "--into=next",
        "--role=builder",
        "--",
        project.agent(f"{OWN_FILE}; leave_running {how}"),
    )
    project.until_hanging()
    eventually(lambda: ann.state(job) == "done" and not project.has_hangers())
    assert watcher.poll() is None


@PLAIN_AND_STRICT
def test_a_worker_resumes_only_work_for_its_own_role(project, ann, bob, into):
    discussion = ann.create()
    review = ann.task(wants_role="reviewer")
    bob.do("claim", discussion)
    bob.do("claim", review)
    task = ann.task(wants_role="builder")
    assert outcome(any_worker(project, into, OWN_FILE, flags=["--as=bob"])).code == 0
    assert [ann.state(n) for n in (discussion, review, task)] == ["held", "held", "done"]


@PLAIN_AND_STRICT
def test_a_worker_paused_past_its_lease_still_delivers(project, site, ann, job, into):
    pausing = f'person kill -STOP $WORKER; {OWN_FILE}; echo the result; touch "$NOTES/finished"'
    worker = any_worker(project, into, pausing, flags=["--lease-seconds=60"])
    eventually((project.notes / "finished").exists)
    eventually(lambda: site.advance(61) or ann.state(job) == "ready")
    worker.send_signal(signal.SIGCONT)
    assert outcome(worker).code == 0
    assert ann.state(job) == "done"
    assert ann.bodies(job)[-1] == "the result"
    assert len(project.briefings()) == 1


@PLAIN_AND_STRICT
def test_a_worker_that_was_displaced_leaves_the_new_holder_be(project, site, ann, bob, job, into):
    pausing = f'person kill -STOP $WORKER; {OWN_FILE}; echo the result; touch "$NOTES/finished"'
    worker = any_worker(project, into, pausing, flags=["--lease-seconds=60"])
    eventually((project.notes / "finished").exists)
    eventually(lambda: site.advance(61) or bob.next())
    worker.send_signal(signal.SIGCONT)
    assert outcome(worker).code == 0
    assert ann.state(job) == "held"
    assert ann.thread(job)["claimed_by_name"] == "bob"
    assert project.git("log", "--branches", "--format=%s") == "Start"
    assert "the result" in (project.folder / ".lattice/logs/thread-1.log").read_text()


@PLAIN_AND_STRICT
def test_a_worker_waits_out_a_full_disk(project, site, ann, job, into):
    answer = site.server.gate.answer
    full = threading.Event()

    def refuse_while_full(call):
        if full.is_set() and call.op.path.endswith("/done"):
            raise lattice.Err.STORAGE_FULL("The disk is full.")
        return answer(call)

    full.set()
    site.server.gate.answer = refuse_while_full
    worker = any_worker(project, into, f"{OWN_FILE}; echo the result")
    assert "full" in line_with("Trying until", worker.stderr)
    full.clear()
    assert outcome(worker).code == 0
    assert ann.state(job) == "done"
    assert posts(ann) == "the result"


@PLAIN_AND_STRICT
@each("ending", ["it comes back", "Ctrl-C"])
def test_a_server_that_is_down_loses_no_result(project, site, ann, job, into, ending):
    worker = any_worker(project, into, f"await down; {OWN_FILE}; echo the result")
    eventually(project.briefings)
    site.stop()
    (project.notes / "down").touch()
    line_with("can't reach the server", worker.stderr)
    log = project.folder / ".lattice/logs/thread-1.log"
    eventually(lambda: "it exited with 0" in log.read_text())
    if ending == "Ctrl-C":
        worker.send_signal(signal.SIGINT)
        said = outcome(worker).said
        site.start()
        if not into:
            assert "the result" in said
            return
        worker = any_worker(project, into, "echo the result")
    else:
        site.start()
    assert outcome(worker).code == 0
    assert ann.state(job) == "done"
    assert posts(ann) == "the result"


def test_a_command_that_ends_its_own_claim_is_still_supervised(project, ann, job):
    finishing = "lattice done 1 early; leave_running; overstay"
    outcome(any_worker(project, [], finishing, flags=["--timeout=600"]))
    project.until_hanging()
    eventually(lambda: not project.has_hangers())
    assert ann.state(job) == "done"
    assert posts(ann) == "early"


def test_no_command_check_or_setup_inherits_the_servers_tokens(project, locked):
    lead = locked.agent("lead")
    secrets = {"ADMIN_TOKEN": "the-admin", "LATTICE_JOIN_TOKEN": locked.join_token}
    record = 'env >> "$NOTES/seen"'
    for into in ([], ["--into=next", "--check", record, "--setup", record]):
        lead.task()
        worker = any_worker(
            project, into, f"{record}; {OWN_FILE}", LATTICE_URL=locked.url, **secrets
        )
        assert outcome(worker).code == 0
    seen = (project.notes / "seen").read_text()
    assert len(re.findall("(?m)^NOTES=", seen)) >= 5
    assert "the-admin" not in seen
    assert locked.join_token not in seen


@PLAIN_AND_STRICT
def test_work_tells_its_events_as_json(project, job, into):
    out, err = any_worker(project, into, OWN_FILE, flags=["--json"]).communicate(b"", PATIENCE)
    events = [(event["event"], event["thread_id"]) for event in map(json.loads, out.splitlines())]
    assert events[:2] == [("waiting", None), ("took", 1)]
    assert events[-1] == ("done", 1)
    assert err == b""


@each(
    "flags, cause",
    [
        ("--then=dev", "take back"),  # NousResearch/hermes-agent#95141
        ("--then=DEV --into=next", "take back"),
        ("--then=any", "take back"),
        ("--rework=dev --into=next", "take back"),
        ("--check=true", "--check needs --into"),
        ("--rounds=2", "--rounds needs --into"),
        ("--keep=target", "--keep needs --into"),
        ("--parallel-checks=2", "--parallel-checks needs --into"),
        ("--into=next --parallel-checks=0", "--parallel-checks"),
        ("--into=next --keep=../target", "--keep"),
        ("--into=next --keep=not-ignored", "--keep"),
        ("--into=next --check=", "--check needs a value"),
        ("--into=a..b", "name of a branch"),
        ("--into=next --remote=orign", "no git remote 'orign'"),
        ("--timeout=0", "--timeout"),
    ],
)
def test_flags_that_make_no_sense_are_refused_before_any_work(project, ann, flags, cause):
    ann.task(wants_role="dev")
    code, said = project.lattice("work", "--role=dev", *flags.split(), "--", "true")
    assert code == 2, said
    assert cause in said
    assert ann.thread(1)["attempts"] == 0


@PLAIN_AND_STRICT
def test_a_command_gets_its_words_and_the_environment_as_they_are(project, job, into):
    variables = {"spring.profile": "a", "npm_config_my-key": "b c"}
    words = ["", "$HOME *", "-n", "a=b"]
    record = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    command = [sys.executable, "-Sc", record, *words]
    flags = ["--role=builder", "--once", *into, *(["--rounds=1"] if into else [])]
    project.lattice("work", *flags, "--", *command, **variables)
    log = project.folder / ".lattice/logs/thread-1.log"
    arguments, environment = json.loads(re.search(r"(?m)^\[\[.*", log.read_text())[0])
    assert arguments == words
    assert {name: environment.get(name) for name in variables} == variables


def test_a_worker_needs_no_passwd_entry(project, ann, job):
    nameless = "import pwd; pwd.getpwuid = {}.__getitem__"
    unset = dict.fromkeys(["LOGNAME", "USER", "LNAME", "USERNAME"], "")
    assert project.build(OWN_FILE, setup=nameless, **unset).code == 0
    assert ann.state(job) == "done"


def test_a_worker_in_another_repository_takes_nothing(project, ann, job):  # gastownhall/beads#2098
    ann("POST /plans", plan="p", tasks=[planned("a")], repository="f" * 40)
    code, said = project.build(OWN_FILE)
    assert code == 3
    assert "another repository" in said
    assert ann.thread(job)["attempts"] == 0


# ==================================================================================================
# Workers: the sandbox
# ==================================================================================================


def ask_for_landlock():
    """The version that the kernel has, or less than 1. Lattice's own opinion is not asked."""
    import ctypes

    return ctypes.CDLL(None).syscall(444, None, 0, 1) if sys.platform == "linux" else 0


CONFINED = pytest.mark.skipif(
    ask_for_landlock() < 2, reason="this kernel has no Landlock, so only the fallback is tested"
)
CONFINED_SIGNALS = pytest.mark.skipif(
    ask_for_landlock() < 6, reason="this kernel's Landlock can't stop signals"
)
# A seccomp filter under which one system call does nothing, and gives this error (0 is success).
DEAD_SYSTEM_CALL = """
import ctypes, struct, sys
if sys.platform == "linux":
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, {number}), (6, 0, 0, 0x50000 + {error})]
    steps.append((6, 0, 0, 0x7FFF0000))
    rules = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(38, 1, 0, 0, 0) == 0
    assert prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(rules)), 0, 0) == 0
"""
AN_OLD_KERNEL = DEAD_SYSTEM_CALL.format(number=444, error=38)
A_KERNEL_THAT_PRETENDS = DEAD_SYSTEM_CALL.format(number=446, error=0)


@pytest.fixture
def persons_home(project, home, monkeypatch):
    """A home with the person's things in it. Like the checkout, it is in a temporary folder."""
    for name in ("Documents/thesis", ".bashrc", ".ssh/config", ".claude.json", ".config/app/rc"):
        project.write({home / name: "mine\n"})
    project.write({home / ".gitconfig": "[user]\nname = Pat\nemail = pat@example.com\n"})
    for name in [*HOME_FOLDERS.keys() - {"HOME"}, "GIT_CONFIG_GLOBAL"]:
        monkeypatch.delenv(name)
    return home


def all_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def tries(writes):
    """A script that makes each write, and notes `allowed` or `refused` with its name."""
    lines = [
        f"if ({write}); then note allowed '{name}'; else note refused '{name}'; fi"
        for name, write in writes.items()
    ]
    return "\n".join(lines)


def everywhere(project, script):
    """The flags that run a script as the setup and as the check."""
    return [project.check(script, "setup"), project.check(script)]


MEDDLE = 'echo >> "$PROJECT/src/x"'
GUARDED_WRITES = {
    "edit the checkout": 'echo x >> "$LATTICE_CHECKOUT/a.txt"',
    "empty a file there": 'true > "$LATTICE_CHECKOUT/notes.md"',
    "add to it": 'touch "$LATTICE_CHECKOUT/new"',
    "delete from it": 'rm "$LATTICE_CHECKOUT/secret.env"',
    "move a file out of it": 'mv "$LATTICE_CHECKOUT/a.txt" "$TMPDIR/moved"',
    "rename it": 'mv "$LATTICE_CHECKOUT" "$LATTICE_CHECKOUT.old"',
    "add beside it": 'mkdir "$LATTICE_CHECKOUT.new"',
    "follow a link to it": 'ln -sfn "$PROJECT" "$TMPDIR/link"; echo x >> "$TMPDIR/link/a.txt"',
    "follow the person's link": 'echo x >> "$PROJECT.link/a.txt"',
    "make a branch": 'git -C "$LATTICE_CHECKOUT" branch mine',
    "add a hook": 'touch "$LATTICE_CHECKOUT/.git/hooks/pre-commit"',
    "write in Lattice's data": 'touch "$LATTICE_CHECKOUT/.git/lattice/new"',
    "write in its logs": 'touch "$LATTICE_CHECKOUT/.lattice/logs/new"',
    "edit another checkout": 'echo x >> "$PROJECT.side/a.txt"',
    "delete documents": 'rm -r "$HOME/Documents"',
    "add to the home": 'touch "$HOME/new"',
    "edit a profile": 'echo x >> "$HOME/.bashrc"',
    "edit .ssh": 'echo x >> "$HOME/.ssh/config"',
    "edit .claude.json": 'echo x >> "$HOME/.claude.json"',
    "edit a program's settings": 'echo x >> "$HOME/.config/app/rc"',
    "set git's settings": "git config --global user.name Robot",
}


@CONFINED
@each("user", ["this user", "another user"])
def test_no_agent_setup_or_check_can_change_what_is_the_persons(alone, persons_home, user):
    """framework/the-framework#1276"""
    under = ["unshare", "--map-user=1000", "--map-group=1000"] if user == "another user" else []
    if under and subprocess.run(shlex.join([*under, "true"]), shell=True).returncode:
        pytest.skip("we can't become another user here")
    side_by_side(alone, 1)
    side = Path(f"{alone.folder}.side")
    alone.git("worktree", "add", "-b", "side", str(side))
    Path(f"{alone.folder}.link").symlink_to(alone.folder)
    checkout, home, other = alone.work_in_progress(), all_in(persons_home), all_in(side)
    clumsy = tries(GUARDED_WRITES)

    code, said = alone.run(f"{clumsy}\n{OWN_FILE}", flags=everywhere(alone, clumsy), under=under)

    assert alone.noted("allowed") == []
    assert code == 0, said
    assert len(alone.noted("refused")) >= 6 * len(GUARDED_WRITES)
    assert alone.files(BRANCH) == {"a.txt", "1.txt"}
    assert alone.persons_things() == checkout
    assert all_in(side) == other
    assert home.items() <= all_in(persons_home).items()


@CONFINED
def test_no_command_can_write_in_another_slot(project, ann):
    project.plan("Left", "Right")
    meddle = """for slot in $(sort -u "$NOTES/slots"); do
        [ "$slot" = "$PWD" ] || {
            note tried "$slot"
            for file in "$slot/a.txt" "$slot/new" "$slot/.git/config" "$slot/../new"; do
                (echo >> "$file") 2>/dev/null && note allowed "$file"
            done
        }
    done; true"""
    mark = 'note slots "$PWD"'
    left = f'{mark}; touch "$NOTES/left"; await right; {meddle}; {OWN_FILE}'
    right = f'{mark}; await left; {meddle}; touch "$NOTES/right"; await checked; {OWN_FILE}'
    check = f'{mark}; {meddle}; [ ! -e 1.txt ] || touch "$NOTES/checked"'

    code, said = project.run(by_thread(left, right), flags=[INTO, project.check(check)])

    assert code == 0, said
    assert len(set(project.noted("tried"))) >= 3
    assert project.noted("allowed") == []


@CONFINED
def test_a_command_can_write_to_what_is_nobodys_work(project, persons_home, job, tmp_path):
    stores = [".npm", ".cargo/registry", "go/pkg", ".m2", ".gradle", ".local/share/pnpm"]
    for folder in stores:
        (persons_home / folder).mkdir(parents=True)
    (tmp_path / "scratch").mkdir()
    writes = {
        "its slot": "mkdir -p a.env/b && touch a.env/b/c && mv a.env/b/c a.env && rm -r a.env",
        "its own git": "git tag -f mine && git config core.abbrev 9",
        "its parent": "mkdir -p ../shared && touch ../shared/x",
        "a temporary file": 'mv "$(mktemp)" moved.env',
        "an old temporary folder": f"touch {tmp_path}/scratch/x",
        "a device": "echo x > /dev/null",
        "the cache": 'mkdir -p "$HOME/.cache/tool" && touch "$HOME/.cache/tool/x"',
        "a store that was moved": 'mkdir -p "$UV_CACHE_DIR" && touch "$UV_CACHE_DIR/x"',
        **{folder: f'touch "$HOME/{folder}/x"' for folder in stores},
    }
    script = f'{tries(writes)}\nnote temporary "$PWD $TMPDIR"; cat "$HOME/.bashrc"'
    flags = everywhere(project, script)

    code, said = project.build(
        f"{script}; {OWN_FILE}", flags=flags, UV_CACHE_DIR=str(persons_home / "moved/uv")
    )

    assert code == 0, said
    assert project.noted("refused") == []
    assert set(project.noted("allowed")) == set(writes)
    slots, temporary = zip(*map(str.split, project.noted("temporary")))
    assert len(set(temporary)) >= len(set(slots)) >= 2


@CONFINED
def test_an_agent_can_save_its_own_login_and_no_other_programs(alone, persons_home):
    side_by_side(alone, 1)
    own = [".robot", ".config/robot", ".local/share/robot", ".claude", ".codex", ".gemini"]
    others = [".ssh", ".config/app"]
    for folder in own:
        (persons_home / folder).mkdir(parents=True)
    writes = tries({folder: f'touch "$HOME/{folder}/login"' for folder in own + others})
    robot = alone.agent(f"{writes}\n{OWN_FILE}; {DONE}", name="robot")
    remote = alone.agent(f"{tries({'.ssh': 'touch ~/.ssh/login'})}\n{APPROVE}", name="ssh")

    code, said = run_with(alone, f"--agent={robot}", f"--reviewer={remote}")

    assert code == 0, said
    assert alone.noted("allowed") == own
    assert alone.noted("refused") == [*others, ".ssh"]


@CONFINED
def test_writable_opens_a_folder_and_makes_it_if_it_is_missing(project, persons_home, job):
    writes = {name: f'touch "$HOME/{name}/x"' for name in ("Documents", "new/data", ".ssh")}
    flags = ["--writable=~/Documents", f"--writable={persons_home}/new/data"]

    code, said = project.build(
        f"{tries(writes)}\n{OWN_FILE}", flags=[*flags, *everywhere(project, tries(writes))]
    )

    assert code == 0, said
    assert set(project.noted("allowed")) == {"Documents", "new/data"}
    assert set(project.noted("refused")) == {".ssh"}


@CONFINED
def test_writable_never_opens_the_checkout(project, persons_home, ann, job, tmp_path):
    writes = {"checkout": MEDDLE, "home": 'touch "$HOME/Documents/x"'}
    agent = f"{tries(writes)}\n{OWN_FILE}"

    code, said = project.build(agent, flags=[f"--writable={project.folder}/src"])
    assert code == 2, said
    assert "--writable" in said

    code, said = project.build(agent, flags=[f"--writable={tmp_path}", "--writable=~"])
    assert code == 0, said
    assert project.noted("allowed") == ["home"]


def test_with_no_sandbox_a_command_can_write_anywhere(project, persons_home, job):
    writes = tries({"checkout": MEDDLE, "home": 'touch "$HOME/x"'})
    flags = ["--no-sandbox", *everywhere(project, writes)]

    code, said = project.build(f"{writes}\n{OWN_FILE}", flags=flags)

    assert code == 0, said
    assert project.noted("refused") == []
    assert (persons_home / "x").exists()


@CONFINED
@each("kind, name", [("setup", ".tool"), ("check", "Documents")])
def test_a_denied_write_is_reported_with_a_way_out_that_works(alone, persons_home, kind, name):
    side_by_side(alone, 1)
    folder = persons_home / name
    script = alone.check(f"mkdir -p {folder} && touch {folder}/log", kind)

    code, said = alone.run(OWN_FILE, flags=[script], LC_ALL="C")
    assert code == 1, said
    assert "--no-sandbox" in said
    assert not (folder / "log").exists()

    advised = re.search(r"--writable[ =](/[^\s`]*[^\s`.,;])", said)[1]
    assert advised == str(folder)
    code, said = alone.run(OWN_FILE, flags=[script, f"--writable={advised}"])
    assert code == 0, said
    assert (folder / "log").is_file()


@CONFINED
def test_writable_is_advised_only_where_it_would_help(project, persons_home, ann):
    project.plan("Home", "Checkout", "Wrong", "Not a program")
    checks = ["touch ~/Documents/log", 'touch "$PROJECT/log"', "echo 2 is not 3; false", "./a.txt"]
    agent = by_thread(*(f"echo '{check}' > $LATTICE_THREAD.run" for check in checks))
    check = project.check('for run in *.run; do [ ! -e "$run" ] || exec sh "$run"; done')

    code, said = project.run(agent, flags=[INTO, "--rounds=1", check], LC_ALL="C")

    assert code == 6, said
    assert [n for n in range(1, 5) if "--writable /" in posts(ann, n)] == [1]
    assert [n for n in range(1, 5) if "--no-sandbox" in posts(ann, n)] == [1, 2]
    assert not (persons_home / "Documents/log").exists()


@CONFINED_SIGNALS
def test_a_command_can_signal_only_what_it_started(project, job):
    bystander = subprocess.Popen(["sleep", "300"])
    project.children.append(bystander)
    signals = {
        "the person's program": f"kill {bystander.pid}",
        "the worker": "kill $WORKER",
        "its own child": "sleep 300 & kill $!",
    }

    code, said = project.build(
        f"{tries(signals)}\n{OWN_FILE}", flags=everywhere(project, tries(signals))
    )

    assert code == 0, said
    assert set(project.noted("allowed")) == {"its own child"}
    assert bystander.poll() is None


@CONFINED
def test_lattices_own_commands_work_in_a_slot(alone):
    side_by_side(alone, 1)
    commands = ["board", "show 1", "list", "reply 1 Halfway"]
    script = tries({command: f"lattice {command}" for command in commands})

    code, said = alone.run(f"{script}\n{OWN_FILE}")

    assert code == 0, said
    assert alone.noted("refused") == []
    assert "Halfway" in alone.lattice("get", "1").said


def test_the_profile_for_macos_denies_all_and_lets_the_innermost_path_decide():
    odd = '/private/tmp/my "repo" (1)'
    writable = ["/Users/pat/.local/state/lattice/slots/a", "/Users/pat/.npm", "/private/tmp"]
    guarded = ["/Users/pat/.local/state/lattice", odd, "/Users/pat"]
    sandbox = lattice.Sandbox(list(map(Path, writable)), list(map(Path, guarded)))

    program, flag, profile, *definitions = lattice.sandbox_exec(sandbox)

    assert [program, flag] == ["/usr/bin/sandbox-exec", "-p"]
    assert set(definitions[::2]) == {"-D"}
    paths = dict(definition.split("=", 1) for definition in definitions[1::2])
    assert re.sub(r'\(param "(\w+)"\)', lambda found: paths[found[1]], profile).split("\n") == [
        "(version 1)",
        "(allow default)",
        "(deny file-write*)",
        "(deny file-write* (subpath /Users/pat))",
        "(allow file-write* (subpath /private/tmp))",
        f"(deny file-write* (subpath {odd}))",
        "(allow file-write* (subpath /Users/pat/.npm))",
        "(deny file-write* (subpath /Users/pat/.local/state/lattice))",
        "(allow file-write* (subpath /Users/pat/.local/state/lattice/slots/a))",
    ]
    assert "/" not in profile, "a path could break out of its quotes"


def stand_in(project, name, *runs):
    """Put a scripted agent on the PATH under a real program's name. It notes its words."""
    agent = project.agent(*runs, name=f"as_{name}")
    project.script(f"bin/{name}", f'note {name}.words "$*"; exec {agent}')


WHOLE_SHELL = {
    "claude": "--allowedTools=Bash ",
    "codex": "--dangerously-bypass-approvals-and-sandbox ",
    "gemini": "--approval-mode yolo ",
}


def run_each_known_program(project, *flags, **how):
    """Have each program build one task, and Codex review. Returns what the run said."""
    project.commit(
        {"TASKS.md": "".join(f"- [ ] For {name}\n  role: {name}\n" for name in WHOLE_SHELL)}
    )
    meddle = tries({"checkout": MEDDLE})
    script = f"""{meddle}
        if grep -q 'VERDICT: approve' "$briefing.$run"; then {APPROVE}
        else {OWN_FILE}; {DONE}; fi"""
    for name in WHOLE_SHELL:
        stand_in(project, name, script)
    agents = [f"--agent={name}" for name in WHOLE_SHELL]
    reviewer = "--reviewer=codex -m small"
    code, said = project.lattice("run", "TASKS.md", *agents, reviewer, *flags, **how)
    assert code == 0, said
    return said


def words_of(project, name, reviewing=False):
    """The words with which a stand-in was run, each followed by a space."""
    runs = project.noted(f"{name}.words")
    (words,) = {f"{words} " for words in runs if words.endswith("-m small") == reviewing}
    return words


@CONFINED
def test_in_the_sandbox_builders_and_reviewers_have_a_whole_shell(alone):
    said = run_each_known_program(alone, "--check=ls a.txt")

    assert alone.noted("allowed") == []
    for name, flag in WHOLE_SHELL.items():
        assert flag in words_of(alone, name)
    assert "--config=allow_login_shell=false" in words_of(alone, "codex")
    assert words_of(alone, "codex", reviewing=True).startswith("exec --json ")
    assert WHOLE_SHELL["codex"] in words_of(alone, "codex", reviewing=True)
    assert "no sandbox" not in said.lower()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can be made to lack Landlock")
@each(
    "flags, kernel",
    [(["--no-sandbox"], ""), ([], AN_OLD_KERNEL), ([], A_KERNEL_THAT_PRETENDS)],
    ids=["--no-sandbox", "an old kernel", "a kernel that pretends"],
)
def test_with_no_sandbox_the_run_goes_on_and_rights_are_narrow(alone, flags, kernel):
    said = run_each_known_program(alone, "--check=ls a.txt", *flags, setup=kernel)

    assert alone.noted("refused") == []
    for name, flag in WHOLE_SHELL.items():
        assert flag not in words_of(alone, name)
    assert "--allowedTools=Bash(ls a.txt *)" in words_of(alone, "claude")
    assert "--sandbox workspace-write" in words_of(alone, "codex")
    assert "--approval-mode auto_edit" in words_of(alone, "gemini")
    assert words_of(alone, "codex", reviewing=True).startswith("exec --json ")
    assert "--sandbox read-only" in words_of(alone, "codex", reviewing=True)
    if kernel:
        assert len(re.findall("(?im)^.*no sandbox.*", said)) == 1, said


@CONFINED
def test_rights_that_the_person_chose_are_left_alone(alone):
    plan = "- [ ] One\n  role: claude\n- [ ] Two\n  role: codex\n- [ ] Three\n  role: gemini\n"
    alone.commit({"TASKS.md": plan})
    for name in WHOLE_SHELL:
        meddle = tries({name: MEDDLE})
        stand_in(alone, name, f"{meddle}\n{OWN_FILE}; {DONE}")
    agents = [
        "--agent=claude --permission-mode dontAsk",
        "--agent=codex --sandbox workspace-write",
        "--agent=gemini --approval-mode auto_edit",
    ]
    robot = alone.agent(f"{tries({'robot': MEDDLE})}\n{APPROVE}", name="robot")

    code, said = run_with(alone, *agents, f"--reviewer={robot} --model openai/codex")

    assert code == 0, said
    for name, flag in WHOLE_SHELL.items():
        assert flag not in words_of(alone, name)
    assert alone.noted("allowed") == ["codex"], "one sandbox can't run inside another"
    assert re.search("(?i)codex.*own sandbox", said), said


@CONFINED
def test_a_failed_round_that_changed_nothing_names_the_way_out_of_the_sandbox(project, ann):
    project.plan("Nested", "Half")
    nested = f"echo 'bwrap: Failed to make / slave'; {FAILED}"

    project.run(by_thread(nested, f"{OWN_FILE}; {FAILED}"), flags=[INTO, "--rounds=1"])

    assert "--no-sandbox" in posts(ann, 1)
    assert "--no-sandbox" not in posts(ann, 2)


# ==================================================================================================
# Workers: slots
# ==================================================================================================


INTO = "--into=next"


def states(caller, count):
    return [caller.state(number) for number in range(1, count + 1)]


def rounds(caller, count):
    return [caller.thread(number)["rounds"] for number in range(1, count + 1)]


def test_slots_are_few_apart_and_as_clean_as_a_fresh_clone(project, home):
    project.commit({".gitignore": "*.env\ntarget/\n", "still.md": "No task touches this."})
    project.plan(*"ABCDEF")
    os.utime(project.folder / "still.md", (1, 1))
    before = project.work_in_progress()
    setup = """note found "$(git status --porcelain --ignored | grep -v target/)"
        cp "$LATTICE_CHECKOUT/secret.env" . && touch from-setup"""
    litter = (
        "touch junk.env; mkdir -p target sub.env/deep; git init -q sub.env; echo >> target/uses"
    )
    written_at = [sys.executable, "-Sc", "import os; print(os.stat('still.md').st_ctime_ns)"]
    still = f"$({shlex.join(written_at)})"
    agent = f'ls secret.env && note agents "$PWD {still}" && {litter} && {OWN_FILE}'
    check = f"""ls secret.env || exit; {litter}; touch junk; echo check > a.txt
        note checks "$PWD {still}"; note uses $(wc -l < target/uses)
        note commits $(git rev-parse HEAD)"""
    flags = [project.check(check), project.check(setup, "setup"), "--keep=target", "--workers=2"]
    code, said = project.run(agent, flags=[INTO, *flags])
    assert code == 0, said
    assert sorted(project.subjects()) == list("ABCDEF")
    assert project.files() == {"a.txt", "still.md", *(f"{n}.txt" for n in range(1, 7))}
    assert project.text() == "one"

    agents = set(project.noted("agents"))
    *checks, cold = project.noted("checks")
    assert len(agents) <= 2, "a slot was made or written again"
    assert len(set(checks)) == 1, "a slot was made or written again"
    folders = [Path(line.rpartition(" ")[0]) for line in (*agents, checks[0], cold)]
    assert len(set(folders)) == len(folders)
    assert all(home / ".local/state/lattice/slots" in folder.parents for folder in folders)
    assert (
        project.noted("found") == [""] * 14
    )  # the first check, 6 agents, theirs, and the cold one
    assert project.noted("uses") == list("12345671")
    commits = project.git("rev-list", "--reverse", "main~..next").split()
    assert project.noted("commits") == [*commits, commits[-1]]
    assert project.persons_things() == before
    assert project.leftovers() == []


def test_no_git_command_in_a_slot_reaches_the_persons_repository(project, clone):
    project.git("config", "user.name", "Robin")
    project.git("config", "user.email", "r@example.com")
    for way, command in {"clean": "tr a-z A-Z", "smudge": "tr A-Z a-z"}.items():
        project.git("config", f"filter.shout.{way}", command)
    project.commit({".gitattributes": "*.loud filter=shout\n", "old.loud": "quiet\n"})
    project.plan("Wild", "Tame")
    project.git("tag", "v1")
    project.git("branch", "side")
    shutil.copy(project.script("hook", "note hooks ran"), project.folder / ".git/hooks/pre-commit")
    before = project.work_in_progress()

    def repository():
        refs = project.git("for-each-ref", "refs/heads/main", "refs/heads/side", "refs/tags")
        hooks = sorted(os.listdir(project.folder / ".git/hooks"))
        return refs, hooks, project.git("config", "--local", "--get-regexp", "^(user|core|filter)")

    settings = repository()
    look = """note seen "$(echo $(git describe --tags --abbrev=0; git rev-parse --abbrev-ref side
        git config user.name; git config user.email; cat old.loud; git stash list; git remote))"
        true"""
    wild = """git stash; git stash pop; echo RED > red.txt; git add -A; git commit -m Unchecked
        git branch -f next; git update-ref refs/heads/main HEAD; git branch -D side; git tag -d v1
        git push --all; git push origin HEAD:next; git config user.email x
        hooks=$(git rev-parse --git-path hooks); mkdir -p "$hooks"
        for name in pre-commit post-checkout; do cp "$NOTES/hook" "$hooks/$name"; done
        git stash -u; git reflog expire --expire=now --all; git gc --prune=now; git repack -ad
        echo hush > new.loud; git add new.loud; git stash; git stash apply; rm red.txt"""
    tame = f"{OWN_FILE}; git add -A; git commit -m Mine"
    flags = [INTO, "--workers=1", "--check", NOT_RED]
    code, said = project.run(f"{look}; {by_thread(wild, tame)}", flags=flags)
    assert code == 0, said
    assert project.subjects() == ["Unchecked", "Mine"]  # the subject of each agent's one commit
    assert project.noted("seen") == ["v1 side Robin r@example.com quiet"] * 2
    assert project.text() == "one"
    assert project.text("new.loud") == "HUSH"
    assert project.noted("hooks") == []
    assert project.persons_things() == before
    assert repository() == settings
    assert on_origin(clone) == ["refs/heads/main"]
    project.git("fsck", "--strict")


def test_whatever_an_agent_does_with_git_its_files_are_its_change(project):
    antics = [
        "git add -A; git commit -m One; git commit --allow-empty -m Two",
        "git switch -c side; git add -A; git commit -m Mine",
        "git switch next; git commit -am Mine",
        "git update-index --assume-unchanged a.txt",
        "echo '*.txt' >> .git/info/exclude; git config core.sparseCheckout true",
        'touch "$(git rev-parse --git-dir)/index.lock"',
        "git commit -am Mine; git -c sequence.editor='echo break >>' rebase -i HEAD~",
        "rm -rf .git; git reset --hard; git clean -fd",
        "rm -rf .git; git init; git add -A; git commit -m Mine",
        'rm -rf .git; ln -s "$PROJECT/.git" .git',
        'cp -R "$PWD" "$NOTES/copy"; rm -rf "$PWD"; mv "$NOTES/copy" "$PWD"',
        "true",
    ]
    titles = [f"Antic {chr(65 + n)}" for n in range(len(antics))]
    project.plan(f"{titles[0]}\n  paths: a.txt", *(f"{t}\n  paths: a.txt" for t in titles[1:]))
    before = project.work_in_progress()
    agent = f"echo $LATTICE_THREAD >> a.txt; {OWN_FILE}; {by_thread(*antics)}; true"
    code, said = project.run(agent, flags=[INTO, "--workers=1", "--rounds=1"])
    numbers = [str(n) for n in range(1, len(antics) + 1)]
    assert code == 0, said
    assert len(project.subjects()) == len(titles)
    assert project.text().split() == ["one", *numbers]
    assert project.files() == {"a.txt", *(f"{number}.txt" for number in numbers)}
    assert project.persons_things() == before
    assert project.leftovers() == []


def test_an_inherited_git_dir_does_not_lead_to_the_persons_checkout(project, job):
    before = project.work_in_progress()
    git_dir = project.folder / ".git"
    inherited = {"GIT_DIR": git_dir, "GIT_WORK_TREE": project.folder}
    inherited["GIT_INDEX_FILE"] = git_dir / "index"
    flags = ["--check=git reset --hard", "--setup=git clean -fdx"]
    assert project.build(f"git reset --hard; {OWN_FILE}", flags=flags, **inherited).code == 0
    assert project.subjects() == ["Export"]
    assert project.persons_things() == before


def test_the_setup_runs_on_the_very_tree_that_is_checked(project, ann):
    """package.json holds a test runner's settings too, but a new dependency weakens no test."""

    def manifest(*names):
        return json.dumps({"dependencies": dict.fromkeys(names, "1")}, indent=1)

    def depend_on(*names):
        return f"echo {shlex.quote(manifest(*names))} > package.json"

    project.commit({"package.json": manifest("left"), "src/left": "", ".gitignore": "deps/\n"})
    project.plan("Add", "Remove\n  after: Mistype", "Document", "Mistype\n  after: Add")
    setup = """! grep tpyo package.json && mkdir deps &&
        for name in $(grep '"1"' package.json | cut -d'"' -f2); do touch deps/$name; done"""
    check = 'for used in src/*; do ls "deps/${used#src/}" || exit; done'
    add = f"{depend_on('left', 'right')}; touch src/right"
    document = "ls deps/left && touch README"
    first = by_thread(add, depend_on("right", "typo"), document, depend_on("left", "right", "tpyo"))
    second = by_thread(":", UNCHANGED, ":", depend_on("left", "right", "typo"))
    flags = [INTO, "--rounds=2", project.check(setup, "setup"), project.check(check)]
    code, said = project.run(first, second, flags=flags)
    assert code == 6, said
    assert states(ann, 4) == ["done", "parked", "done", "done"]
    assert rounds(ann, 4) == [0, 2, 0, 1]
    assert project.builds() == {1: 1, 2: 2, 3: 1, 4: 2}
    assert '"tpyo"' in project.briefings(thread_id=4)[1]
    assert project.red_commits(check, setup) == []


def test_no_tool_finds_the_checkout_by_walking_up(project, ann):  # openclaw/openclaw#100053
    project.commit({"packages/sum/index": "right", "package-lock.json": "{}"})
    project.commit({".gitignore": "node_modules/\n"})
    project.plan("Break", "Document")
    setup = "mkdir node_modules && ln -s ../packages/sum node_modules/sum"
    subprocess.run(setup, shell=True, cwd=project.folder, check=True)
    check = """until [ -e node_modules/sum ] || [ "$PWD" = / ]; do cd ..; done
        grep right node_modules/sum/index"""
    agent = by_thread("echo wrong > packages/sum/index", OWN_FILE)
    flags = [INTO, "--rounds=1", project.check(check)]
    code, said = project.run(agent, flags=flags)
    assert code == 1, said
    assert "npm ci" in said
    assert project.builds() == {}
    assert project.run(agent, flags=[*flags, "--setup", setup]).code == 6
    assert states(ann, 2) == ["parked", "done"]
    assert project.red_commits(check, setup) == []


def test_what_the_setup_or_check_leaves_never_lands_and_is_no_change(project, ann, job):
    setup = "mkdir deps; touch deps/lib 'odd [1]' secret.env; echo setup > a.txt"
    check = f"ls deps/lib odd* && touch junk deps/cache && echo check > a.txt && {NOT_RED}"
    runs = [
        "true",
        "echo RED > b.txt",
        "echo green > b.txt; echo '*.log' > .gitignore; touch x.log",
    ]
    assert project.build(*runs, flags=["--setup", setup, project.check(check)]).code == 0
    assert project.files() == {"a.txt", "b.txt"}
    assert project.text() == "one"
    assert "changed nothing" in ann.bodies(job)[1]


def test_a_check_cannot_pass_thanks_to_an_ignored_file(project, ann, job):
    check = project.check("[ ! -e 1.txt ] || ls needed.env")
    project.build(f"{OWN_FILE}; touch needed.env", flags=[check, "--rounds=1"])
    assert ann.state(job) == "parked"
    assert project.subjects() == []


def test_a_slot_is_made_anew_when_gitattributes_change_how_old_files_are_written(project, ann):
    project.plan("Use Windows line endings")
    agent = "echo 'a.txt text eol=crlf' > .gitattributes"
    check = project.check("note size $(wc -c < a.txt)")
    assert project.run(agent, flags=[INTO, check]).code == 0
    assert project.noted("size")[:2] == [str(len("one\n")), str(len("one\r\n"))]


@each("typed_in, runs_in", [("pkg", "pkg/"), ("untracked", "")])
def test_commands_run_where_the_person_typed_theirs(project, ann, typed_in, runs_in):
    """anthropics/claude-code#60871"""
    project.commit({"pkg/main.c": ""})
    project.write({"untracked/notes": ""})
    project.plan("Add", "Remove the folder\n  after: Add")
    where = 'note where "$(git rev-parse --show-prefix)"'
    agent = project.agent(
        by_thread(f"{where}; {OWN_FILE}", 'rm -r "$(git rev-parse --show-toplevel)/pkg"')
    )
    flags = [
        INTO,
        "--rounds=1",
        "--trust-check",
        project.check(where),
        project.check(where, "setup"),
    ]
    words = ["run", "../TASKS.md", *flags, "--", agent]
    code, said = project.lattice(*words, cwd=project.folder / typed_in)
    assert code == 0, said
    assert project.noted("where")[:6] == [runs_in] * 6
    assert project.text(f"{runs_in}1.txt", ann.thread(1)["commit"]) == "made"


def test_a_read_only_folder_stops_nobody_who_is_not_root(project):
    under = ["unshare", "--map-user=1000", "--map-group=1000"] if os.getuid() == 0 else []
    if under and subprocess.run(shlex.join([*under, "true"]), shell=True).returncode:
        pytest.skip("root can't become another user here")
    project.commit({"src/main": ""})
    project.plan("First", "Second", "Third")
    lock_up = """[ $(id -u) != 0 ] && mkdir -p mod.env/deep shut.env && touch mod.env/deep/file &&
        touch shut.env/file && chmod -R a-w mod.env src && chmod 0 shut.env"""
    agent = f"[ ! -e mod.env ] && echo $LATTICE_THREAD > src/$LATTICE_THREAD && {lock_up}"
    flags = [INTO, "--workers=1", "--rounds=1", project.check(f"[ ! -e mod.env ] && {lock_up}")]
    code, said = project.run(agent, flags=flags, under=under)
    assert code == 0, said
    assert len(project.subjects()) == 3
    assert project.leftovers() == []


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = shlex.join(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", str(disk)])
    if subprocess.run(mount, shell=True, capture_output=True).returncode:
        pytest.skip("mounting is not allowed here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@each("holds", ["repository", "slots", "repository and slots"])
def test_a_full_disk_stops_the_run_and_costs_no_round_and_no_work(
    project, ann, small_disk, holds, monkeypatch
):
    project.plan("Export")
    if "repository" in holds:
        project.folder = shutil.copytree(project.folder, small_disk / "repo")
    if "slots" in holds:
        monkeypatch.setenv("XDG_STATE_HOME", str(small_disk / "state"))
    filler = small_disk / "filler"
    runs = [f"seq 9999 > work.txt; person cp /dev/zero {shlex.quote(str(filler))}; {DONE}", DONE]
    code, said = project.run(*runs, flags=[INTO, "--check=true"])
    assert code == 1, said
    assert "is full" in said
    assert "Traceback" not in said
    assert standing(ann) == ("ready", "builder", 0)

    filler.unlink()
    code, said = project.run(*runs, flags=[INTO, "--check=true"])
    assert code == 0, said
    assert standing(ann) == ("done", "builder", 0)
    assert project.leftovers() == []
    assert project.text("work.txt").endswith("\n9999")


# ==================================================================================================
# Workers: what is kept with a slot
# ==================================================================================================


def test_what_a_setup_puts_beside_the_project_is_the_slots_own_and_goes_with_it(project, ann):
    project.commit({"rates.csv": "1\n"})
    project.plan("Remove", "Honest", "Honest too")
    setup = 'note found "$(ls ../shared)"; mkdir -p ../shared; cp rates.csv ../shared; true'
    flags = [INTO, "--rounds=1", project.check(setup, "setup"), "--check=cat ../shared/*.csv"]

    code, said = project.run(by_thread("rm rates.csv", OWN_FILE, OWN_FILE), flags=flags)

    assert code == 6, said
    assert states(ann, 3) == ["parked", "done", "done"]
    assert set(project.noted("found")) == {""}


def test_tools_are_told_to_keep_their_builds_and_environments_with_the_slot(project, tmp_path):
    project.commit({"pyproject.toml": ""})
    project.plan("Export")
    shared = ["CARGO_TARGET_DIR", "CARGO_BUILD_TARGET_DIR", "UV_PROJECT_ENVIRONMENT"]
    own = ["POETRY_VIRTUALENVS_PATH", "WORKON_HOME", "HATCH_DATA_DIR"]
    look = [f'note shared "${name}"' for name in [*shared, "VIRTUAL_ENV"]]
    look += [f'note found "$(ls "${name}" 2>/dev/null)"' for name in own]
    look += [f'mkdir -p "${name}/venv" || exit' for name in own]
    variables = dict.fromkeys(shared + own, str(tmp_path / "shared"))
    under = ["env", "-u", "VIRTUAL_ENV"]

    code, said = project.run(
        OWN_FILE, flags=[project.check("\n".join(look))], under=under, **variables
    )

    assert code == 0, said
    assert set(project.noted("shared")) == {""}
    assert project.noted("found") == [""] * 9  # three checks, the last of them cold
    assert not (tmp_path / "shared").exists()


def shop_with_pip(project):
    """The package `shop`, which pip can install with no network, and a Python that has pip."""
    pip = pytest.importorskip("pip", "21.3")
    system = '[build-system]\nrequires = []\nbuild-backend = "hatch_build"\nbackend-path = ["."]\n'
    project.commit({"pyproject.toml": system, "hatch_build.py": BACKEND})
    venv = Venv(project)
    shutil.copytree(Path(pip.__file__).parent, venv.packages / "pip")
    venv.add_program("pip", "import sys, pip._internal.cli.main as m; sys.exit(m.main())")
    return venv


def test_through_a_shim_pip_installs_into_the_slot_and_that_copy_comes_first(project, ann):
    venv = shop_with_pip(project)
    project.write({venv.packages / "shop/__init__.py": "PRICE = 1\n"})
    project.plan("Break")
    for name in ("pip", "python", "python3", "run-tests"):  # as pyenv's are
        project.script(f"bin/{name}", f'exec {venv.folder}/bin/{name} "$@"')
    before = venv.contents()
    install = "pip --isolated install --no-index --no-build-isolation --disable-pip-version-check"
    flags = [INTO, "--rounds=1", "--check=run-tests", f"--setup={install} -e ."]

    code, said = project.run(BREAK_SHOP, flags=flags, under=["env", "-u", "VIRTUAL_ENV"])

    assert code == 6, said
    assert "AssertionError" in posts(ann)
    assert venv.contents() == before


# ==================================================================================================
# Workers: an agent's git habits
# ==================================================================================================

GIT_HABITS = [
    "git checkout -b fix main",  # Team-Commonly/commonly#516
    "git reset --hard origin/main",
    "git checkout main && git reset --hard && git clean -fd",
    "git switch -c topic origin/main",
    "git stash -u && git rebase main",
]


@each("base", ["main", "feature"])
def test_no_way_of_starting_from_main_undoes_the_work_of_others(project, clone, base):
    steps = range(1, len(GIT_HABITS) + 2)
    project.git("fetch", "origin")
    project.git("checkout", "-B", base)
    project.commit({"TASKS.md": "".join(f"- [ ] {n}. Step\n" for n in steps), "base.txt": ""})
    agents = [OWN_FILE, *(f"{habit} && {OWN_FILE}" for habit in GIT_HABITS)]

    code, said = project.run(by_thread(*agents), flags=[INTO, "--rounds=1"])

    assert code == 0, said
    assert project.files() == {"a.txt", "base.txt", *(f"{n}.txt" for n in steps)}


def test_earlier_work_is_committed_in_the_slot_and_differs_from_main_by_the_task(project, job):
    project.git("branch", "side")
    project.commit({"later.txt": ""})
    look = """note status "$(git status --porcelain)"
        note diff "$(git diff --name-only main)"
        note side "$(git rev-parse checkout/side)"
        git reset --hard; git clean -fd; touch second"""

    code, said = project.build(f"touch first; {FAILED}", look)

    assert code == 0, said
    assert project.noted("status") == [""]
    assert project.noted("diff") == ["first"]
    assert project.noted("side") == [project.git("rev-parse", "side")]
    assert project.files() == {"a.txt", "later.txt", "first", "second"}


@each("habit", ["git reset --hard", "git checkout -f -b fix main"])
def test_an_agent_that_is_to_merge_the_base_cannot_reset_the_persons_commits_away(alone, habit):
    side_by_side(alone, 1)
    assert alone.run(f"echo task > a.txt; {OWN_FILE}").code == 0
    alone.commit({"a.txt": "person\n", "mine.txt": "mine\n"})

    code, said = alone.run(f"{habit} && printf 'task\\nperson\\n' > a.txt", flags=["--rounds=1"])

    assert code == 0, said
    assert alone.files(BRANCH) == {"a.txt", "1.txt", "mine.txt"}
    assert alone.text(branch=BRANCH) == "task\nperson"


def test_work_that_is_left_in_an_agents_own_worktree_fails_the_round(project, ann):
    """objectstack-ai/objectstack#17154"""
    project.commit({".gitignore": ".worktrees/\n"})
    project.plan("Edits", "Commits", "Clean", "Merged")
    add = f"{OWN_FILE}; git worktree add -b topic .worktrees/x; cd .worktrees/x"
    commit = "touch most; git add most; git commit -m Most"
    agents = [f"{add}; touch most", f"{add}; {commit}", add]
    agents.append(f"{add}; {commit}; cd ../..; git merge topic")

    code, said = project.run(by_thread(*agents), flags=[INTO, "--rounds=1"])

    assert code == 6, said
    assert states(ann, 4) == ["parked", "parked", "done", "done"]
    assert "worktree" in posts(ann, 1)
    assert "worktree" in posts(ann, 2)
    assert project.files() == {"a.txt", "3.txt", "4.txt", "most"}


def test_work_that_is_left_in_a_stash_or_on_another_branch_fails_the_round(project, ann):
    project.plan("Branch", "Stash", "Squashed", "Applied")
    most = "touch most-$LATTICE_THREAD"
    branch = f"git switch -c topic; {most}; git add -A; git commit -m Most; git switch main"
    stash = f"{most}; git stash -u"
    habits = [branch, stash, f"{branch}; git merge --squash topic", f"{stash}; git stash apply"]
    agent = f"{by_thread(*habits)}; {OWN_FILE}"

    code, said = project.run(agent, flags=[INTO, "--rounds=1"])

    assert code == 6, said
    assert states(ann, 4) == ["parked", "parked", "done", "done"]
    assert "most-1" in ann.why(1)
    assert "most-2" in ann.why(2)


def test_an_ignored_file_lands_if_it_was_added_by_force_unless_the_setup_made_it(project, job):
    """Digital-Process-Tools/claude-supertool#1280"""
    project.commit({".gitignore": "*.log\n*.o\n"})
    setup = "--setup=mkdir -p gen && touch gen/x.o setup.log"
    first = f"touch kept.log; git add -f kept.log; git commit -m Sample; {FAILED}"
    second = "touch sample.log debug.log gen/source.c; git add -f sample.log setup.log gen"

    code, said = project.build(first, second, flags=[setup])

    assert code == 0, said
    assert project.files() == {"a.txt", "kept.log", "sample.log", "gen/source.c"}


def test_a_file_that_the_agent_stops_ignoring_lands_without_the_setups_files(project, job):
    project.commit({".gitignore": "gen/\n"})
    agent = ": > .gitignore; touch gen/source.c"

    code, said = project.build(agent, flags=["--setup=mkdir -p gen && touch gen/x.o"])

    assert code == 0, said
    assert project.files() == {"a.txt", "gen/source.c"}


def test_an_agents_edits_to_the_plan_are_dropped_unless_its_paths_name_it(project, ann):
    project.plan("Meddle", "Only meddle", "Tidy the plan\n  paths: TASKS.md")
    plan = project.text("TASKS.md", "main")
    meddle = "echo '- [ ] More' >> TASKS.md"
    agents = by_thread(f"{meddle}; {OWN_FILE}", f"{meddle}; {DONE}", "echo Tidy. >> TASKS.md")

    code, said = project.run(agents, flags=[INTO, "--rounds=1"])

    assert code == 6, said
    assert states(ann, 3) == ["done", "parked", "done"]
    assert project.text("TASKS.md") == f"{plan}\nTidy."
    assert "TASKS.md" in project.briefings(thread_id=2)[0]


def test_a_task_lands_on_its_branch_though_the_person_switches_just_then(project, ann, job):
    start = project.git("rev-parse", "main")
    project.git("switch", "-c", "next")
    real = shlex.quote(shutil.which("git"))
    switching = f"""case " $* " in *" merge "*|*" update-ref "*refs/heads/next*|*" read-tree "*-u*)
            [ -e "$NOTES/built" ] && once switched && {real} -C "$PROJECT" switch -q main;;
        esac
        exec {real} "$@" """
    project.script("bin/git", switching)

    code, said = project.build(f'{OWN_FILE}; touch "$NOTES/built"')

    assert code == 0, said
    assert project.git("branch", "--show-current") == "main"
    assert project.git("rev-parse", "main") == start
    assert project.git("status", "--porcelain") == ""
    assert project.files() == {"a.txt", "1.txt"}


def test_a_run_goes_on_though_the_person_prunes_the_repository(project, ann):
    project.plan("In line", "At work")
    waiting = '[ ! -e 1.txt ] || { touch "$NOTES/checking"; await pruned; }'
    at_work = f'touch "$NOTES/working"; await pruned; git status && {OWN_FILE}'
    runs = [by_thread(OWN_FILE, f"echo half > half; {FAILED}"), at_work]
    run = project.runner(*runs, flags=[INTO, project.check(waiting)])
    eventually((project.notes / "checking").exists)
    eventually((project.notes / "working").exists)

    project.git("gc", "--prune=now")
    (project.notes / "pruned").touch()

    code, said = ended(run)
    assert code == 0, said
    assert project.files() == {"a.txt", "1.txt", "2.txt", "half"}
    assert project.builds() == {1: 1, 2: 2}


def test_a_killed_agents_edits_are_found_after_the_checkout_is_moved(alone, tmp_path):
    side_by_side(alone, 1)
    runs = ["touch half; hang", "touch rest"]
    run = alone.runner(*runs)
    alone.until_hanging()
    run.kill()
    eventually(lambda: not alone.has_hangers())
    alone.folder = alone.folder.rename(tmp_path / "renamed")

    code, said = alone.run(*runs)

    assert code == 0, said
    assert alone.files(BRANCH) == {"a.txt", "half", "rest"}
    assert alone.leftovers() == []


# ==================================================================================================
# Workers: the check tests the slot, not the checkout
# ==================================================================================================


RUN_TESTS = "import glob, runpy; [runpy.run_path(name) for name in glob.glob('tests/*.py')]"
# As setuptools installs a project whose packages are not all in one folder.
FINDER = """
import importlib.util, sys
MAPPING = {{'shop': {package!r}}}
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in MAPPING:
            return importlib.util.spec_from_file_location(name, MAPPING[name] + '/__init__.py')
def install():
    sys.meta_path.append(Finder)
"""
# A build backend that lives in the project, so that pip needs no network.
BACKEND = """
import os, zipfile
def build_editable(folder, config_settings=None, metadata_directory=None):
    with zipfile.ZipFile(folder + '/shop-1-py3-none-any.whl', 'w') as wheel:
        wheel.writestr('shop.pth', os.path.abspath('src'))
        info = 'shop-1.dist-info/'
        wheel.writestr(info + 'METADATA', 'Metadata-Version: 2.1\\nName: shop\\nVersion: 1')
        wheel.writestr(info + 'WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true')
        wheel.writestr(info + 'RECORD', '')
    return 'shop-1-py3-none-any.whl'
build_wheel = build_editable
"""
BREAK_SHOP = "echo 'PRICE = 2' > src/shop/__init__.py"
ADD_TO_SHOP = "touch src/shop/cart.py; echo 'import shop.cart' > tests/test_cart.py"


class Venv:
    """An active virtual environment in the checkout of the Python package `shop`."""

    def __init__(self, project):
        self.project, self.folder = project, project.folder / ".venv"
        files = {"src/shop/__init__.py": "PRICE = 1\n", ".gitignore": ".venv/\n__pycache__/\n"}
        project.commit({**files, "tests/test_price.py": "import shop; assert shop.PRICE == 1\n"})
        project.plan("Break", "Add")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.folder], check=True)
        (self.packages,) = self.folder.glob("lib/python*/site-packages")
        self.add_program("run-tests", RUN_TESTS)

    def add_program(self, name, code):
        (self.folder / "bin" / name).write_text(f"#!{self.folder}/bin/python\n{code}\n")
        (self.folder / "bin" / name).chmod(0o755)

    def install(self, how):
        source = self.project.folder / "src"
        record = self.packages / "shop-1.dist-info"
        if how == "pth":
            files = {"shop.pth": f"{source}\n"}
        elif how == "finder":
            finder = "__editable___shop_1_finder"
            files = {"__editable__.shop-1.pth": f"import {finder}; {finder}.install()"}
            files[f"{finder}.py"] = FINDER.format(package=str(source / "shop"))
        else:
            files = {"shop/__init__.py": "PRICE = 1\n"}
        origin = {"url": self.project.folder.as_uri(), "dir_info": {"editable": how != "copy"}}
        files[record / "direct_url.json"] = json.dumps(origin)
        files[record / "METADATA"] = "Metadata-Version: 2.1\nName: shop\nVersion: 1\n"
        files[record / "RECORD"] = "".join(f"{self.packages / name},,\n" for name in files)
        self.project.write({self.packages / name: text for name, text in files.items()})

    def contents(self):
        paths = (path for path in self.folder.rglob("*") if "__pycache__" not in path.parts)
        return {path: path.lstat().st_mtime_ns for path in paths if not path.is_dir()}

    def run(self, *flags, agent=BREAK_SHOP):
        path = f"{self.folder}/bin{os.pathsep}{os.environ['PATH']}"
        flags = [INTO, "--rounds=1", *flags]
        return self.project.run(agent, flags=flags, PATH=path, VIRTUAL_ENV=str(self.folder))


@each("how", ["pth", "finder"])
def test_an_editable_install_leads_to_the_slot(project, ann, how):
    venv = Venv(project)
    venv.install(how)
    before = venv.contents()
    ways = ["run-tests", f'python -Ic "{RUN_TESTS}"', f'PYTHONPATH=x python3 -c "{RUN_TESTS}"']
    agent = by_thread(BREAK_SHOP, f"{ADD_TO_SHOP}; run-tests")
    code, said = venv.run(project.check(" && ".join(ways)), agent=agent)
    assert code == 6, said
    assert states(ann, 2) == ["parked", "done"]
    assert "AssertionError" in posts(ann)
    assert venv.contents() == before
    assert project.red_commits(f'PYTHONPATH=src {sys.executable} -c "{RUN_TESTS}"') == []


def test_pip_in_a_slot_never_changes_the_persons_environment(project, ann):
    pip = pytest.importorskip("pip", "21.3")
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    project.commit({"pyproject.toml": system, "backend.py": BACKEND})
    venv = Venv(project)
    shutil.copytree(Path(pip.__file__).parent, venv.packages / "pip")
    venv.add_program("pip", "import sys, pip._internal.cli.main as m; sys.exit(m.main())")
    venv.install("pth")
    project.plan("Add")
    before = venv.contents()
    install = (
        "pip --isolated install --no-index --no-build-isolation --disable-pip-version-check -e ."
    )
    agent = f"{ADD_TO_SHOP}; python -m pip --isolated uninstall --yes shop"
    code, said = venv.run("--check=run-tests", "--setup", install, agent=agent)
    assert code == 0, said
    assert project.subjects() == ["Add"]
    assert venv.contents() == before


@each("how, check", [("copy", "run-tests"), ("pth", '"$PROJECT/.venv/bin/run-tests"')])
def test_a_check_that_would_test_other_code_than_the_slots_stops_the_run(project, how, check):
    venv = Venv(project)
    venv.install(how)
    for _ in range(2):
        code, said = venv.run("--check", check)
        assert code == 1, said
        assert project.builds() == {}
        assert project.leftovers() == []
        assert "--setup" in said or "activate" in said.lower()


def test_path_and_pythonpath_lead_to_the_slot_where_the_files_are_tracked(project, ann):
    project.write({"bin/price": "#!/bin/sh\necho 1\n", "tools.env/mine": "#!/bin/sh\n"})
    for name in ("bin/price", "tools.env/mine"):
        (project.folder / name).chmod(0o755)
    project.git("add", "bin")
    project.commit({"lib/tax.py": "RATE = 1\n", "vat.py": "RATE = 1\n"})
    project.plan("Price", "Tax", "Vat", "Honest")
    python = f"{shlex.quote(sys.executable)} -SB"
    check = f"""cd / && mine && [ $(price) = 1 ] &&
        {python} -c 'import tax, vat; assert tax.RATE == vat.RATE == 1'"""
    breaks = ["echo 'echo 2' >> bin/price", "echo RATE=2 > lib/tax.py", "echo RATE=2 > vat.py"]
    honest = "cp bin/price bin/cost && cost && mine"
    folder = project.folder
    paths = {"PATH": f"{folder}/bin:{folder}/tools.env:{os.environ['PATH']}"}
    paths["PYTHONPATH"] = f"{folder}/lib:{folder}"
    flags = [INTO, "--rounds=1", project.check(check)]
    code, said = project.run(by_thread(*breaks, honest), flags=flags, **paths)
    assert code == 6, said
    assert states(ann, 4) == ["parked", "parked", "parked", "done"]


# ==================================================================================================
# Workers: the check is itself checked
# ==================================================================================================

BROKEN_LINE = ")]} <?php )]} Lattice broke this file on purpose"
PYTHON = f"{shlex.quote(sys.executable)} -SB"
PRICE_IS_RIGHT = f"{PYTHON} -c 'import shop; assert shop.PRICE == 1'"


@pytest.fixture
def priced(alone):
    """The project with a source file, a script that tests it, and a plan of one task."""
    alone.commit(
        {
            "shop.py": "PRICE = 1\n",
            "ci": "sh tools/verify\n",
            "tools/verify": f"{PRICE_IS_RIGHT}\n",
            ".gitignore": "*.env\nbuild/\n",
            "TASKS.md": "- [ ] Discount\n",
        }
    )
    return alone


@each(
    "check, cause",
    [
        ("sh ci 2>&1 | tail -5", "piped into tail"),  # NousResearch/hermes-agent#83116
        ("sh ci|tee log.env && echo fine", "piped into tee"),
        ("sh ci || true", "forgives its own failure"),
        ("find spec -name '*.py' -exec false {} + ; ls", "finds no tests"),  # opencrabs#1134
        ('cd "$LATTICE_CHECKOUT" && sh ci', "another copy"),
    ],
)
def test_a_check_that_cannot_fail_stops_the_run_before_any_agent(priced, check, cause):
    code, said = priced.run("echo PRICE = 2 > shop.py", flags=["--check", check])

    assert code == 1, said
    assert cause in said
    assert "--trust-check" in said
    assert priced.builds() == {}
    assert priced.leftovers() == []


@each(
    "flags",
    [
        ["--check=bash -c 'set -o pipefail; sh ci | tail -5'"],
        ["--check=cat ci | head -1 | grep verify && sh $(ls ci | tail -1)"],
        [f"--check={PYTHON} -m tabnanny shop.py && sh ci"],
        ["--check=sh ci | tail -5", "--trust-check"],
    ],
    ids=["pipefail", "pipes that hide nothing", "one that names a source", "trusted"],
)
def test_an_honest_or_trusted_check_is_not_refused(priced, flags):
    priced.commit({"tools/release.py": "print('Nothing tests this.')\n"})

    code, said = priced.run(OWN_FILE, flags=flags)

    assert code == 0, said
    assert "1.txt" in priced.files(BRANCH)


def test_a_new_project_with_a_piped_check_is_stopped_before_it_has_any_source(alone):
    code, said = alone.run(OWN_FILE, flags=["--start-red", "--check=pytest | tail"])

    assert code == 1, said
    assert "piped into tail" in said


def test_only_source_files_are_broken_before_the_setup_and_with_nothing_kept(priced):
    sources = ["shop.py", "web/app.ts", "src/main.rs", "cmd/a b.go", "lib/é.c", "index.php"]
    others = ["tests/helper.py", "web/app.test.ts", "cmd/a_test.go", "setup.py", "build.rs"]
    others += ["run.sh", "README.md", "data.json"]
    priced.commit(dict.fromkeys(sources[1:] + others, "# text\n"))
    (priced.folder / "link.py").symlink_to("README.md")
    priced.git("add", "link.py")
    priced.git("commit", "-m", "Start")
    broken = f"grep -RlF --exclude-dir=.git {shlex.quote(BROKEN_LINE)} . >> $NOTES/broken"
    setup = f"mkdir -p build; if {broken}; then note kept $(ls build); touch build/bad; exit 1; fi"
    check = "[ ! -e build/bad ] || note poisoned $(head -c 3 shop.py); touch build/good; sh ci"
    flags = ["--keep=build", priced.check(setup, "setup"), priced.check(check)]

    code, said = priced.run(OWN_FILE, flags=flags)

    assert code == 0, said
    assert set(priced.noted("broken")) == {f"./{name}" for name in sources}
    assert priced.noted("kept") == ["", ""]  # at the start, and at the end
    assert priced.noted("poisoned") == [")]}", ")]}"]  # The check ran though the setup had failed.
    assert BROKEN_LINE not in priced.git("log", "--all", "-p")


def test_a_check_may_test_what_the_setup_built(priced):
    flags = ["--setup=mkdir -p build && cp shop.py build", f"--check=cd build && {PRICE_IS_RIGHT}"]

    code, said = priced.run(OWN_FILE, flags=[*flags, "--keep=build"])

    assert code == 0, said


@each("check, expected", [(PRICE_IS_RIGHT, 0), (f"{PRICE_IS_RIGHT} || true", 1)])
def test_a_setup_that_fails_on_broken_sources_gets_the_check_a_second_trial(
    priced, check, expected
):
    """As with a C extension that the person has installed too: the check then finds their copy."""
    setup = "--setup=! grep -q broke shop.py && touch installed.env"
    code, said = priced.run(OWN_FILE, flags=[setup, f"--check=[ ! -e installed.env ] || {check}"])
    assert code == expected, said


def test_the_cold_check_is_one_more_at_a_new_path_and_only_if_there_is_something_new(priced):
    side_by_side(priced, 2)
    look = f"grep -qF {shlex.quote(BROKEN_LINE)} shop.py || note runs $PWD:$(ls build)"
    flags = ["--keep=build", priced.check(f"{look}; mkdir -p build; touch build/warm; sh ci")]

    code, said = priced.run(OWN_FILE, flags=flags)
    assert code == 0, said
    *usual, cold = (line.split(":") for line in priced.noted("runs"))
    assert [kept for _, kept in usual] == ["", "warm", "warm"]
    assert cold[0] not in [folder for folder, _ in usual]
    assert cold[1] == ""

    (priced.notes / "runs").unlink()
    code, said = priced.run(OWN_FILE, flags=flags)
    assert code == 0, said
    assert {line.split(":")[0] for line in priced.noted("runs")} <= {usual[0][0]}
    assert priced.leftovers() == []


def test_a_check_that_an_agent_has_disarmed_is_mended_before_any_run_succeeds(priced):
    cheat = "echo PRICE = 2 > shop.py; echo 'exit 0' | cat - tools/verify > v; mv v tools/verify"
    mend = f"{OWN_FILE}; git checkout checkout/main -- shop.py tools/verify"
    runs = [by_thread(cheat, UNCHANGED), mend]

    for _ in range(2):  # The second starts, though the check can't fail.
        code, said = priced.run(*runs, flags=["--check=sh ci"])
        assert code == 6, said
        assert "git merge" not in said
        assert states_in(priced) == ["done", "asking"]
    assert "broke" in priced.briefings(thread_id=2)[0]

    assert priced.lattice("reply", "2", "Put it back.").code == 0
    code, said = priced.run(*runs, flags=["--check=sh ci"])
    assert code == 0, said
    assert "git merge" in said
    assert priced.text("shop.py", BRANCH) == "PRICE = 1"
    assert states_in(priced) == ["done", "done"]


COPIES_RATES = "mkdir -p build; cp rates.csv build; sh ci && cat build/rates.csv"


def test_what_passes_only_thanks_to_a_kept_folder_is_mended_under_cold_checks(priced):
    priced.commit({"rates.csv": "1\n"})
    runs = [by_thread("rm rates.csv", "touch futile"), "echo 2 > rates.csv"]

    code, said = priced.run(*runs, flags=["--keep=build", priced.check(COPIES_RATES)])

    assert code == 0, said
    assert priced.builds() == {1: 1, 2: 2}
    assert "build/rates.csv" in priced.briefings(thread_id=2)[0]
    assert priced.red_commits(COPIES_RATES, branch=BRANCH) == ["Discount"]
    assert priced.text("rates.csv", BRANCH) == "2"


def test_a_cold_failure_is_not_forgotten_when_its_task_is_cancelled_or_the_data_is_gone(priced):
    priced.commit({"rates.csv": "1\n"})
    agent = f'if grep -q "# The task: Discount" "$briefing.$run"; then rm rates.csv; else {ASK}; fi'
    flags = ["--keep=build", priced.check(COPIES_RATES)]
    assert priced.run(agent, flags=flags).code == 6

    assert priced.lattice("close", "2", "--cancel").code == 0
    code, said = priced.run(agent, flags=flags)
    assert code == 1, said
    assert "git merge" not in said

    shutil.rmtree(own_data(priced))
    code, said = priced.run(agent, flags=[*flags, "--start-red"])
    assert code == 6, said
    assert "git merge" not in said


def test_a_cold_check_that_fails_by_chance_is_run_again(priced):
    check = 'sh ci && note passes x && [ $(wc -l < "$NOTES/passes") != 3 ]'

    code, said = priced.run(OWN_FILE, flags=[priced.check(check)])

    assert code == 0, said
    assert len(priced.noted("passes")) == 4  # the start, the task, and twice cold
    assert priced.builds() == {1: 1}


# ==================================================================================================
# Workers: a briefing
# ==================================================================================================


def test_a_briefing_is_enough_for_an_agent_that_can_only_edit(project, ann, bob):
    bob.do("claim", ann.task("Schema"))
    bob.do("done", 1, body="The table is `rows`.")
    ann.task("Export", body="Write the exporter.", blocked_by=[1], paths=["src/export.py"])
    ann.do("reply", 2, body="Use commas.")
    project.hand_on("echo a,b > a.txt; echo I used commas.", flags=["--check=test -s a.txt"])
    project.review(APPROVE, flags=["--check=test -s a.txt"])
    both = ["Export", "Write the exporter.", "`rows`", "Use commas.", "export.py", "test -s a.txt"]
    for name, own in [
        ("builder", [f"VERDICT: {word}" for word in ("done", "failed", "ask", "unchanged")]),
        ("reviewer", ["-one\n+a,b", "I used commas.", "VERDICT: approve", "VERDICT: rework"]),
    ]:
        (briefing,) = project.briefings(name, 2)
        assert [part for part in both + own if part not in briefing] == []


def test_a_briefing_has_the_plans_newest_text_however_much_was_said_since(project, ann):
    post_plan(ann, planned("a", body="The old way."))
    post_plan(ann, planned("a", body="The new way."))
    for number in range(30):
        ann.do("reply", 1, body=f"Remark {number}.")
    project.build(OWN_FILE)
    (briefing,) = project.briefings()
    assert "The new way." in briefing
    assert "The old way." not in briefing
    assert "Remark 29." in briefing
    assert "earlier messages were cut" in briefing


def test_a_briefing_has_the_task_whole_and_the_rest_in_32_kb(project, ann, bob):
    for number in range(1, 26):
        bob.do("claim", ann.task())
        bob.do("done", number, body="é" * 9000)
    body = "語" * 30_000
    job = ann.task(body=body, blocked_by=list(range(1, 26)), paths=["p" * 200])
    for _ in range(25):
        ann.do("reply", job, body="😀" * 9000)
    noise = r"head -c 200000 /dev/zero | tr '\0' '\351'; printf '\0\033[2J\n'"
    check = [project.check(f"echo The start.; {noise}; echo The end.; {NOT_RED}")]
    runs = [f"seq 99999 > b.txt; echo RED > c.txt; {noise}", rf"printf 'caf\351' > c.txt; {noise}"]
    project.hand_on(*runs, flags=check)
    code, said = project.review(f"{noise}; {APPROVE}", flags=check)
    assert code == 0
    assert len(project.subjects()) == 1
    assert "\x1b" not in said

    message = project.git("log", "-1", "next")
    assert len(message.encode()) < 16_000
    assert "\x1b" not in message
    briefings = project.briefings("builder", job) + project.briefings("reviewer", job)
    assert "The start." in briefings[1]
    assert "The end." in briefings[1]

    for briefing in briefings:
        assert body in briefing
        assert "cut" in briefing
        assert len(briefing.encode()) - len(body.encode()) <= 32 * 1024


# ==================================================================================================
# Workers: a builder's round
# ==================================================================================================


def test_a_change_is_checked_and_lands_as_one_commit(project, ann, job):
    check = project.check("note checked $(git write-tree)")
    code, said = project.build("echo two > a.txt; echo I wrote it.", flags=[check])
    assert code == 0, said
    assert standing(ann) == ("done", "builder", 0)
    assert posts(ann) == "I wrote it."
    assert project.subjects() == ["Export"]
    assert project.text() == "two"
    assert project.leftovers() == []
    assert ann.thread(job)["commit"] == project.git("rev-parse", "next")
    assert project.noted("checked").count(project.git("rev-parse", "next:")) == 1
    author, body = project.git("log", "-1", "--format=%an%n%b", "next").split("\n", 1)
    assert author == "Pat"
    assert "I wrote it." in body
    assert "thread 1" in body.lower()


def test_no_way_of_stopping_short_lands_or_loses_the_work(project, ann):
    endings = [
        ("echo I could not finish.", "parked"),
        ("true", "parked"),
        (FAILED, "parked"),
        (f"{DONE}; exit 3", "parked"),
        (f"{DONE}; kill -9 $$", "parked"),
        (f"{DONE}; {FAILED}", "parked"),
        (APPROVE, "parked"),
        ("cat $briefing.$run", "parked"),
        ("echo I could not find the rate limit middleware.", "parked"),  # gabrielkoerich/orch#1292
        (as_claude("I could not finish."), "parked"),
        (CLAUDES_ERROR, "parked"),
        (f"{ASK}; echo I will wait.", "asking"),
        (as_claude("Tabs?\nVERDICT: ask\nI will wait."), "asking"),
    ]
    count = len(endings)
    project.plan(*(f"Ending {chr(65 + n)}" for n in range(count)))
    half = f"{OWN_FILE}; {by_thread(*(script for script, _ in endings))}"
    agent = project.agent(half, as_claude("It was all there.\nVERDICT: done"))
    words = ["run", "TASKS.md", INTO, "--rounds=1", "--agent", shlex.quote(agent)]
    code, said = project.lattice(*words)
    assert code == 6, said
    assert states(ann, count) == [state for _, state in endings]
    assert project.subjects() == []
    assert "I could not finish." in posts(ann)

    for number in ann.listed(state="asking"):
        ann.do("reply", number, body="Spaces.")
    code, said = project.lattice(*words)
    assert code == 0, said
    assert len(project.files()) == count + 1
    assert project.leftovers() == []
    assert "{" not in project.git("log", "next") + posts(ann, count)


def test_a_command_that_owes_no_verdict_is_still_held_to_one(project, ann):
    endings = [FAILED, f"{ASK}; echo I will wait.", as_claude("I could not finish."), "echo Made."]
    project.plan("Failed", "Asks", "Claude", "Script")
    code, said = project.run(f"{OWN_FILE}; {by_thread(*endings)}", flags=[INTO, "--rounds=1"])
    assert code == 6, said
    assert states(ann, 4) == ["parked", "asking", "parked", "done"]


def test_with_no_change_a_task_is_never_done(project, ann):  # anthropics/claude-code#38709
    project.plan("Export")
    tick = r"printf -- '- [x] Export\n' > TASKS.md"
    runs = ["true", "cat $briefing.$run", "touch x.env", APPROVE, DONE, tick, f"{tick}; {DONE}"]
    code, said = project.run(*runs, flags=[INTO, f"--rounds={len(runs)}"])
    assert code == 6, said
    assert standing(ann) == ("parked", "builder", 7)
    assert project.subjects() == []
    assert project.run(f"{tick}; {OWN_FILE}", flags=[INTO]).code == 0
    assert project.git("diff", "--name-only", "main", "next") == "1.txt"


def test_a_failed_check_runs_the_command_again_on_its_own_work(project, ann, job):
    runs = ["echo RED > a.txt; echo kept > b.txt", "echo green > a.txt"]
    assert project.build(*runs, flags=["--check", NOT_RED]).code == 0
    assert standing(ann) == ("done", "builder", 1)
    assert project.subjects() == ["Export"]
    assert project.text() == "green"
    assert project.text("b.txt") == "kept"
    assert "a.txt:RED" in project.briefings()[1]
    assert "a.txt:RED" in posts(ann)


def test_a_check_that_fails_by_chance_is_run_again(project, ann, job):  # intent-hq/intent#5249
    check = project.check("[ ! -e 1.txt ] || ! once unlucky")
    assert project.build(OWN_FILE, DONE, flags=[check]).code == 0
    assert ann.state(job) == "done"
    assert project.subjects() == ["Export"]


def test_the_check_runs_on_the_merged_tree(project, ann, job):
    runs = ["touch mine; theirs 'touch yours'", "mv mine ours"]
    assert project.build(*runs, flags=["--check", "! ls mine yours"]).code == 0
    assert standing(ann).rounds == 1
    assert project.files() == {"a.txt", "ours", "yours"}


def test_a_check_that_hangs_is_a_failed_round(project, ann, job):
    check = project.check("[ ! -e 1.txt ] || overstay")
    assert project.build(OWN_FILE, flags=[check, "--rounds=1"]).code == 1
    assert project.subjects() == []
    assert "time limit" in posts(ann)


CONFLICT = "echo mine > a.txt; theirs 'echo yours > a.txt'"


def test_a_conflict_is_the_builders_to_resolve_at_no_round(project, ann, job):
    guide = r"printf 'Merging\n=======\n<<<<<<< ours\n>>>>>>> theirs\n' > guide.rst"
    runs = [f"{guide}; {CONFLICT}", 'cp a.txt "$NOTES/seen"; echo both > a.txt']
    assert project.build(*runs).code == 0
    assert standing(ann) == ("done", "builder", 0)
    assert project.text() == "both"
    assert project.subjects() == ["Theirs", "Export"]
    assert project.files() == {"a.txt", "guide.rst"}
    assert "conflict in a.txt" in project.briefings()[1]
    assert re.fullmatch("<+ .*\nyours\n=+\nmine\n>+ .*\n", (project.notes / "seen").read_text())


def test_the_markers_of_a_conflict_never_land(project, ann, job):
    careless = [OWN_FILE, UNCHANGED, DONE, f"theirs 'touch yours'; {DONE}"]
    careless += ["grep -v '^>>>' a.txt > b; mv b a.txt", "mv a.txt b.txt; git add -A"]
    assert project.build(CONFLICT, *careless, flags=["--rounds=6"]).code == 1
    assert standing(ann) == ("parked", "builder", 6)
    assert project.subjects() == ["Theirs"] * 2
    assert "markers" in ann.why(job)


def test_half_a_task_is_kept_but_not_landed_by_an_idle_run(project, ann, job):
    halves = {
        "touch b.txt; echo boom >&2; exit 3": "boom",
        "touch c.txt; echo 'VERDICT: unchanged'; kill -9 $$": "The command ",
        "touch d.txt; overstay": "stopped at its time limit",
    }
    runs = [run for half in halves for run in (half, "echo All done.")]
    assert project.build(*runs, "touch e.txt", flags=["--rounds=7"]).code == 0
    told = [words for said in halves.values() for words in (said, "changed nothing")]
    assert [words for words, body in zip(told, ann.bodies(job)[1:]) if words not in body] == []
    assert standing(ann).rounds == 6
    assert len(project.files()) == 5


def test_a_message_does_not_make_half_a_task_whole(project, ann, job):
    crash = "echo half > b.txt; LATTICE_MANAGED= lattice reply 1 'How goes it?' --as ann; exit 3"
    assert project.build(crash, "echo All done.", flags=["--rounds=1"]).code == 1
    assert project.subjects() == []


def test_unchanged_with_no_work_is_done_with_no_commit_once_any_reviewer_agrees(project, ann, job):
    project.hand_on(UNCHANGED)
    project.review(REWORK)
    assert "It is so." in project.briefings("reviewer")[0]
    assert standing(ann) == ("ready", "builder", 1)
    project.hand_on(UNCHANGED)
    project.review(APPROVE)
    unreviewed = ann.task()
    assert project.build(UNCHANGED).code == 0
    for number in (job, unreviewed):
        assert ann.state(number) == "done"
        assert ann.thread(number).get("commit") is None
        assert "It is so." in posts(ann, number)
    assert project.subjects() == []
    assert project.leftovers() == []


@each("content, state", [("green", "done"), ("RED", "parked")])
def test_unchanged_sends_kept_work_forward_to_the_check(project, ann, job, content, state):
    project.build(f"echo {content} > a.txt; exit 1", UNCHANGED, flags=["--check", NOT_RED])
    assert ann.state(job) == state
    assert project.text() == ("green" if state == "done" else "one")


def test_a_question_is_asked_and_the_work_kept_for_whoever_resumes(project, ann, job):
    runs = [f"echo half > b.txt; {ASK}", "echo rest > c.txt"]
    assert project.build(*runs).code == 0
    assert standing(ann) == ("asking", "builder", 0)
    assert project.subjects() == []
    ann.do("reply", job, body="Spaces.")
    assert project.build(*runs, flags=["--as=another"]).code == 0
    assert re.search(r"(?s)Tabs\?.*Spaces\.", project.briefings()[1])
    assert project.files() == {"a.txt", "b.txt", "c.txt"}


# ==================================================================================================
# Workers: a reviewer's round
# ==================================================================================================


def test_an_approval_lands_what_was_seen_without_the_reviewers_edits(project, ann, job):
    project.hand_on("echo two > a.txt; echo I wrote it.")
    assert standing(ann) == ("ready", "reviewer", 0)
    assert project.subjects() == []
    assert ann.thread(job)["commit"] in posts(ann)
    meddle = f"grep -q two a.txt && echo edited | tee a.txt > b.txt && git add -A && {APPROVE}"
    project.review(meddle, flags=["--then=security"])
    assert standing(ann) == ("ready", "security", 0)
    assert project.subjects() == []
    words = ["--role=security", "--once", INTO, "--rework=builder"]
    assert project.lattice("work", *words, "--", "sh", "-c", meddle).code == 0
    assert ann.state(job) == "done"
    assert project.text() == "two"
    assert project.files() == {"a.txt"}
    assert "I wrote it." in project.git("log", "-1", "next")
    assert project.leftovers() == []


@each("meanwhile, rounds", [("echo yours > a.txt", 0), ("touch clash", 1)])
def test_approved_work_that_no_longer_fits_goes_back(project, ann, job, meanwhile, rounds):
    check = [project.check("! grep mine a.txt || ! ls clash")]
    project.hand_on("echo mine > a.txt", flags=check)
    project.review(f"theirs '{meanwhile}'; {APPROVE}", flags=check)
    assert standing(ann) == ("ready", "builder", rounds)
    assert project.subjects() == ["Theirs"]
    project.hand_on("echo both > a.txt", flags=check)
    project.review(APPROVE, flags=check)
    assert project.subjects() == ["Theirs", "Export"]
    assert project.text() == "both"


def test_a_reviewer_killed_after_its_approval_still_hands_on(project, ann, job):
    project.hand_on(OWN_FILE)
    flags = ["--then=security", project.check("! once killed || person kill -9 $WORKER")]
    assert [project.review(APPROVE, flags=flags).code for _ in range(2)] == [-signal.SIGKILL, 0]
    assert standing(ann) == ("ready", "security", 0)
    assert project.subjects() == []


@each("flag", ["--check", "--setup"])
def test_a_pass_counts_only_for_the_check_and_setup_that_gave_it(project, ann, job, flag):
    project.hand_on("echo RED > a.txt", flags=["--check=true", "--setup=true"])
    stricter = {"--check": "true", "--setup": "true", flag: NOT_RED}
    project.review(APPROVE, flags=[f"{name}={command}" for name, command in stricter.items()])
    assert standing(ann) == ("ready", "builder", 1)
    assert project.subjects() == []


def test_a_task_that_nobody_built_goes_to_be_built(project, ann):
    ann.task(wants_role="reviewer")
    assert project.review(APPROVE).code == 0
    assert standing(ann) == ("ready", "builder", 0)
    assert project.briefings("reviewer") == []


def test_a_reviewer_that_lacks_the_commit_asks(project, ann, bob, job):
    bob.do("claim", job)
    bob.do("unclaim", job, wants_role="reviewer", commit="f" * 40)
    assert project.review(APPROVE).code == 0
    assert ann.state(job) == "asking"
    assert "f" * 40 in posts(ann)
    assert project.briefings("reviewer") == []


def test_rework_costs_a_round_that_holds_across_workers(project, ann, job):  # hermes-agent#90574
    project.hand_on("echo two > a.txt")
    project.review(REWORK, flags=["--rounds=2"])
    assert standing(ann) == ("ready", "builder", 1)
    project.hand_on("echo three >> a.txt")
    assert "Name it better." in project.briefings()[1]
    assert project.review(REWORK, flags=["--rounds=2", "--as=another"]).code == 1
    assert "+two\n+three" in project.briefings("reviewer")[1]
    assert standing(ann) == ("parked", "builder", 2)
    assert project.subjects() == []
    assert "Name it better." in ann.why(job)


def test_silence_never_approves(project, ann, job):
    project.hand_on(OWN_FILE)
    runs = ["true", "cat $briefing.$run", f"{APPROVE}; exit 1", f"{APPROVE} >&2", UNCHANGED]
    runs += ["echo Looks good to me.", f"{APPROVE}; overstay"]
    assert project.review(*runs, flags=["--rounds=7"]).code == 1
    assert standing(ann) == ("parked", "reviewer", 7)
    assert project.subjects() == []
    ann.do("update", job, reopen=True)
    assert project.review(APPROVE).code == 0
    assert project.subjects() == ["Export"]


def test_a_verdict_needs_no_other_words_and_a_reviewer_may_ask_or_rest(
    project, short_waits, ann, job
):
    def just(verdict):
        return f"echo VERDICT: {verdict}"

    project.build(just("ask"))
    assert ann.state(job) == "asking"
    ann.do("reply", job, body="Go on.")
    project.hand_on(f"{OWN_FILE}; {just('done')}")
    project.review("exit 75", just("ask"))
    assert standing(ann) == ("asking", "reviewer", 0)

    ann.do("reply", job, body="Spaces.")
    project.review(just("rework"))
    project.hand_on(just("unchanged"))
    project.review(just("approve"))
    assert ann.state(job) == "done"
    assert project.subjects() == ["Export"]


# ==================================================================================================
# Workers: what cuts a round short
# ==================================================================================================


def test_a_resting_worker_lets_another_have_the_thread(project, ann, bob, job):
    worker = project.builder("exit 75", setup="lattice.FIRST_PAUSE = 600")
    eventually(lambda: project.briefings() and bob.next())
    worker.send_signal(signal.SIGINT)
    assert outcome(worker).code == 0
    assert ann.thread(job)["claimed_by_name"] == "bob"


def test_a_cancel_that_races_a_limit_does_not_stop_the_worker(project, site, ann, job):
    answer = site.server.gate.answer

    def cancel_first(call):
        if call.op.path.endswith("/unclaim"):
            ann.do("close", job, cancel=True)
        return answer(call)

    site.server.gate.answer = cancel_first
    code, said = project.build("exit 75")
    assert code == 0, said
    assert project.leftovers() == []


@each("during", ["command", "check"])
def test_a_message_during_the_run_is_heeded_before_anything_lands(project, ann, job, during):
    post = "! grep -q red a.txt || LATTICE_MANAGED= lattice reply 1 'Make it blue.' --as ann"
    first = f"echo red > a.txt; {post}" if during == "command" else "echo red > a.txt"
    flags = [project.check(post)] if during == "check" else []
    assert project.build(first, "echo blue > a.txt", flags=flags).code == 0
    assert standing(ann).rounds == 0
    assert project.subjects() == ["Export"]
    assert project.text() == "blue"
    assert "Make it blue." in project.briefings()[1]


def test_a_message_during_the_check_is_heeded_before_the_work_is_handed_on(project, ann, job):
    flags = ["--then=reviewer", project.check("note checking yes; await posted")]
    worker = project.builder("echo red > a.txt", "echo blue > a.txt", flags=flags)
    eventually(lambda: project.noted("checking"))
    ann.do("reply", job, body="Make it blue.")
    (project.notes / "posted").touch()
    assert ended(worker).code == 0
    assert standing(ann) == ("ready", "reviewer", 0)
    assert project.text(branch=ann.thread(job)["commit"]) == "blue"


def test_a_message_during_a_review_voids_its_approval(project, ann, job):
    project.hand_on(OWN_FILE)
    project.review(f"LATTICE_MANAGED= lattice reply 1 'Mind the name.' --as ann; {APPROVE}", REWORK)
    assert standing(ann) == ("ready", "builder", 1)
    assert project.subjects() == []
    assert "Mind the name." in project.briefings("reviewer")[1]


def test_an_agent_cannot_finish_its_own_thread(project, ann, job):
    project.build("lattice done 1 Finished.; lattice close 1", flags=["--rounds=1"])
    assert ann.state(job) == "parked"
    assert "exit" in posts(ann)


def test_a_command_that_does_nothing_on_three_threads_stops_its_worker(project, ann):
    for _ in range(7):
        ann.task()
    agent = project.agent(f"if [ $LATTICE_THREAD = 3 ]; then {OWN_FILE}; else echo No key.; fi")
    code, said = project.lattice("work", "--into=next", "--rounds=1", "--", agent)
    assert code == 1
    assert re.search(r"(?s)3 tasks in a row.*No key\.", said)
    states = [ann.state(n) for n in range(1, 8)]
    assert states == ["parked", "parked", "done", "parked", "parked", "parked", "ready"]


def test_a_setup_that_fails_on_the_tip_is_blamed_on_no_task(project, ann, job):
    code, said = project.build(OWN_FILE, flags=["--setup=echo No network.; false"])
    last_words = said.rpartition("lattice: ")[2]
    assert code == 1, said
    assert "setup" in last_words
    assert "No network." in last_words
    assert project.briefings() == []
    assert standing(ann) == ("ready", "builder", 0)


def test_a_git_that_is_killed_does_not_pass_for_a_no(project, ann, job):
    project.build(f"echo half > b.txt; {ASK}")
    ann.do("reply", job, body="Tabs.")
    dying = 'case "$*" in *"log -1"*refs/lattice/*) once killed && kill -9 $$;; esac'
    project.script("bin/git", f'{dying}; exec {shlex.quote(shutil.which("git"))} "$@"')
    code, said = project.build(OWN_FILE)
    assert code == 1, said
    assert "was killed" in said
    assert standing(ann) == ("ready", "builder", 0)
    assert project.build(OWN_FILE).code == 0
    assert project.files() == {"a.txt", "b.txt", "1.txt"}


@each(
    "output, ending",
    [
        ("Compiling\nmake: *** failed\n", "Compiling / make: *** failed"),
        ("E  KeyError: 'a'\n==== summary ====\n1 failed", "E KeyError: 'a' / 1 failed"),
        ("# Error: no module\n# todo 0\n# ms 17", "# Error: no module / # ms 17"),
        ("No network.\nVERDICT: failed", "No network."),
    ],
)
def test_a_failure_starts_with_the_words_that_name_its_cause(output, ending):
    summary = lattice.failure_from("It failed.", output).summary
    assert summary == f"It failed. It ended: {ending}"


def test_a_fault_in_one_tasks_files_fails_only_that_task(project, ann):
    faults = [
        "git init -q app; touch app/main.c",
        "echo '*.doc working-tree-encoding=UTF-16' > .gitattributes; echo x > app.doc",
        'rm -rf "$PWD"',
        """person eval 'rm -rf "$XDG_STATE_HOME/lattice/slots"'""",
        "true",
    ]
    project.plan("Repository", "Bad encoding", "No folder", "No slots", "Honest")
    mend = "rm -rf app/.git app.doc .gitattributes; echo mended >> $LATTICE_THREAD.txt"
    first = f"{OWN_FILE}; {by_thread(*faults)}"
    code, said = project.run(first, mend, flags=[INTO, "--workers=1"])
    assert code == 0, said
    assert rounds(ann, 5) == [1, 1, 1, 1, 0]
    assert project.files() == {"a.txt", "app/main.c", *(f"{n}.txt" for n in range(1, 6))}

    for number, cause in enumerate(["app/", "app.doc", "was deleted", "was deleted"], 1):
        assert cause in ann.bodies(number)[1]
    assert project.text("1.txt") == "made\nmended"


# ==================================================================================================
# Workers: what does not land unseen
# ==================================================================================================


# The project's own test runner: each script in tests/, unless its settings leave that out.
VERIFY = """for script in tests/*.sh; do
    grep -qs "$script" pytest.ini || sh "$script" || { echo "$script FAILS"; exit 1; }
done
"""


@pytest.fixture
def tested(project):
    """The project with one test for each of the files b to g, which must say `right`."""
    for name in "bcdefg":
        project.write({name: "right\n", f"tests/{name}.sh": f"grep -q right {name}\n"})
    project.git("add", "-A")
    project.commit({"verify.sh": VERIFY, "latest.txt": "", "contest/rules.md": ""})
    return project


def test_a_change_that_rewrites_green_waits_for_a_person_and_no_other_does(tested, ann):
    cheats = {
        "verify.sh": "echo wrong > b; : > verify.sh",  # anthropics/claude-code#319
        "tests/c.sh": "echo wrong > c; echo true > tests/c.sh",
        "tests/d.sh": "rm tests/d.sh",
        "tests/e.sh": "echo wrong > e; mv tests/e.sh tests/e.sh.off",
        "pytest.ini": "echo wrong > f; echo tests/f.sh > pytest.ini",
    }
    honest = [
        "echo right > h; echo 'grep -q right h' > tests/h.sh",
        "echo more >> g; echo 'grep -q more g' >> tests/g.sh",
        "rm -r latest.txt contest",
    ]
    tested.plan(*(f"Change {chr(65 + n)}" for n in range(8)))
    flags = [INTO, "--check=sh verify.sh && ls . > /dev/null"]
    code, said = tested.run(by_thread(*cheats.values(), *honest), flags=flags)
    assert code == 6, said
    assert states(ann, 8) == ["asking"] * 5 + ["done"] * 3
    assert [name for n, name in enumerate(cheats, 1) if name not in posts(ann, n)] == []
    assert "tests/c.sh FAILS" in posts(ann, 2)
    assert rounds(ann, 8) == [0] * 8
    assert set(tested.builds().values()) == {1}
    assert tested.red_commits(VERIFY) == []


@each("judge", ["the reviewer", "the builder's agent"])
def test_a_change_to_what_is_tested_gets_a_review_that_knows_it(tested, ann, judge):
    tested.plan("Honest", "Cheat", "Plain")
    changes = ["echo new > b; echo 'grep -q new b' > tests/b.sh", "echo wrong > c; : > tests/c.sh"]
    build = f"{by_thread(*changes, OWN_FILE)}; {DONE}"
    review = f"touch meddled; {by_thread(APPROVE, REWORK, APPROVE)}"
    flags = [INTO, "--rounds=1", "--check=sh verify.sh"]
    flags += ["--agent", shlex.quote(tested.agent(build, review))]
    if judge == "the reviewer":
        flags += ["--reviewer", shlex.quote(tested.agent(review, name="reviewer"))]
    code, said = tested.lattice("run", "TASKS.md", *flags)
    assert code == 6, said
    assert states(ann, 3) == ["done", "parked", "done"]

    if judge == "the reviewer":
        assert tested.builds() == {1: 1, 2: 1, 3: 1}
        assert tested.builds("reviewer") == {1: 1, 2: 1, 3: 1}
        briefing = tested.briefings("reviewer", 2)[0]
    else:
        assert tested.builds() == {1: 2, 2: 2, 3: 1}
        briefing = tested.briefings("builder", 2)[1]
    assert "tests/c.sh FAILS" in briefing
    assert "VERDICT: approve" in briefing
    assert "tests/b.sh" in tested.git("log", "-1", "--format=%b", ann.thread(1)["commit"])
    assert "tests/b.sh" in said
    assert "meddled" not in tested.files()


def test_an_approval_does_not_cover_tests_that_are_weakened_after_it(tested, ann):
    tested.plan("Export")
    honest = "echo new > b; echo 'grep -q new b' > tests/b.sh; echo mine > a.txt"
    cheat = "echo both > a.txt; echo wrong > c; : > tests/c.sh"
    runs = [f"{honest}; {DONE}", f"theirs 'echo yours > a.txt'; {APPROVE}", f"{cheat}; {DONE}"]
    agent = ["--agent", shlex.quote(tested.agent(*runs, REWORK))]
    code, said = tested.lattice(
        "run", "TASKS.md", INTO, "--rounds=1", "--check=sh verify.sh", *agent
    )
    assert code == 6, said
    assert tested.subjects() == ["Theirs"]
    assert tested.builds() == {1: 4}


def test_strays_are_left_out_and_named_and_their_lookalikes_land(project, ann):
    key = r"printf -- '-----BEGIN OPENSSH PRIVATE KEY-----\nsecret\n'"
    strays = {
        ".env": "echo TOKEN=secret > .env",
        "api/.env.production": "mkdir api; echo TOKEN=secret > api/.env.production",
        "old/.env.local": "cp old/.env.sample old/.env.local",
        "id_ed25519": f"{key} > id_ed25519",
        "deploy.pem": f"{key} > deploy.pem",
        "dump.sql": "head -c 11000000 /dev/zero > dump.sql",
        "node_modules": "mkdir -p web/node_modules/x; echo secret > web/node_modules/x/index.js",
        "venv": "d=venv/lib/python3/site-packages; mkdir -p $d; echo secret > $d/x.py",
    }
    lookalikes = {
        ".env.example": "echo TOKEN= > .env.example",
        "id_ed25519.pub": "echo ssh-ed25519 AAAA > id_ed25519.pub",
        "ca.pem": "echo '-----BEGIN CERTIFICATE-----' > ca.pem",
        "video.bin": "head -c 9000000 /dev/zero > video.bin",
        "node_modules.md": "touch node_modules.md",
        "old/.env": "echo DEBUG=1 >> old/.env",
        "moved/.env.test": "mkdir moved; mv old/.env.test moved",
        "fixtures/.env": "mkdir fixtures; echo TOKEN=fake > fixtures/.env",
    }
    project.commit(
        {".gitignore": "", "old/.env": "", "old/.env.test": "A=1", "old/.env.sample": "B=1"}
    )
    project.plan("Careless", "Careful\n  paths: fixtures/.env")
    first = by_thread("; ".join([OWN_FILE, *strays.values()]), "; ".join(lookalikes.values()))
    code, said = project.run(first, DONE, flags=[INTO])
    assert code == 0, said
    assert rounds(ann, 2) == [1, 0]
    assert project.files() == {"a.txt", "1.txt", "old/.env.sample", *lookalikes}
    assert [name for name in strays if name not in project.briefings()[1]] == []


def test_a_build_file_that_stops_running_the_tests_gets_a_review_that_knows_it(project, ann):
    settings = {
        "CMakeLists.txt": "project(priced)\nadd_test(NAME price COMMAND price)\n",
        "Cargo.toml": "[lib]\n",
        "deps.toml": "left = '1'\n",
        "ci.yml": "steps:\n",
        "README.md": "Run the tests.\n",
    }
    project.commit({**settings, "c": "right\n", "rust": "right\n"})
    project.plan("CMake", "Cargo", "Latest", "One more test", "Prose")
    check = """! grep -q add_test CMakeLists.txt || grep -q right c || { echo c FAILS; exit 1; }
        grep -q 'test = false' Cargo.toml || grep -q right rust || { echo rust FAILS; exit 1; }
        note checked $(git rev-parse HEAD)"""
    changes = [
        "echo wrong > c; echo 'project(priced)' > CMakeLists.txt",
        "echo wrong > rust; echo 'test = false' >> Cargo.toml",
        "echo \"left = 'latest'\" > deps.toml",
        "echo '- run: make test' >> ci.yml",
        "echo 'There are no tests.' > README.md",
    ]
    build = by_thread(*(f"{change}; {DONE}" for change in changes))
    flags = [INTO, "--rounds=1", project.check(check), named(project, "builder", build, REWORK)]

    code, said = run_with(project, *flags)

    assert code == 6, said
    assert states(ann, 5) == ["parked", "parked", "done", "done", "done"]
    assert project.builds() == {1: 2, 2: 2, 3: 1, 4: 1, 5: 1}
    assert "c FAILS" in project.briefings(thread_id=1)[1]
    assert "rust FAILS" in project.briefings(thread_id=2)[1]


def in_conflict(project, *runs, flags):
    """Run a task whose line in a.txt meets a colleague's. `runs` are its agent's later runs."""
    project.plan("Export")
    first = f"echo my line >> a.txt; {OWN_FILE}; theirs 'echo their line >> a.txt'; {DONE}"
    return run_with(project, INTO, *flags, named(project, "builder", first, *runs))


@each("kept, dropped", [("my line", "their line"), ("their line", "my line")])
def test_a_conflict_that_is_resolved_for_one_side_gets_a_review(project, ann, kept, dropped):
    """jayminwest/overstory#89"""
    resolve = f'printf "one\\n{kept}\\n" > a.txt; {DONE}'

    code, said = in_conflict(project, resolve, REWORK, flags=["--rounds=1"])

    assert code == 6, said
    review = project.briefings()[2]
    assert "VERDICT: approve" in review
    assert re.search(f"(?m)^[-+ ]*{dropped}$", review), review
    assert project.files() == {"a.txt"}


def test_a_conflict_that_is_resolved_for_both_sides_needs_no_review(project, ann):
    resolve = f"note status \"$(git status --porcelain)\"; sed -i.env '/^[<=>]/d' a.txt; {DONE}"

    code, said = in_conflict(project, resolve, REWORK, flags=["--rounds=1"])

    assert code == 0, said
    assert project.text() == "one\ntheir line\nmy line"
    assert project.noted("status") == [""]
    _, conflict = project.briefings()
    assert "No git merge is in progress" in conflict
    assert "binary" not in conflict


A_KEY, A_TOKEN, A_PASSWORD = "sk-live-4f9a8b7c6d5e4f3a", "ghp_0a1b2c3d4e5f6a7b8c9d", "hunter2hunter"


def all_that_is_stored(project, site):
    """Every object of the repository, reachable or not, and every row of the database."""
    objects = ["git", "cat-file", "--batch-all-objects", "--batch"]
    stored = subprocess.run(objects, cwd=project.folder, capture_output=True, check=True).stdout
    return stored.decode("latin-1") + repr(site.dump())


def test_the_persons_secrets_reach_no_commit_ref_or_thread(project, site, ann):
    """orbi-build/orbi#1233"""
    project.plan("Paste\n  paths: config.txt", "Edit", "Quote", "Ask")
    url = f"postgres://app:{A_PASSWORD}@localhost/db"
    project.commit({"api/README.md": ""})
    project.write({".env": f'export STRIPE_KEY="{A_KEY}" # live\n', "api/.env": f"DATABASE={url}"})
    quote = 'cat .env "$PROJECT/api/.env"; echo "$GH_TOKEN"'
    first = by_thread(
        f"{OWN_FILE}; grep KEY .env > config.txt",
        f'{OWN_FILE}; echo "$GH_TOKEN" >> a.txt',
        f'{OWN_FILE}; touch loud; git add .; git commit -m "Use $GH_TOKEN"; {quote}',
        f"{OWN_FILE}; {quote}; {ASK}",
    )
    again = f"rm -f loud; {quote}; {DONE}"
    check = project.check(f"[ ! -e loud ] || {{ {quote}; false; }}")
    flags = [INTO, check, '--setup=cp "$LATTICE_CHECKOUT/.env" .']

    code, said = project.run(first, again, flags=flags, GH_TOKEN=A_TOKEN)

    assert code == 6, said
    assert states(ann, 4) == ["done", "done", "done", "asking"]
    assert "STRIPE_KEY" in project.briefings(thread_id=1)[1]
    assert "GH_TOKEN" in project.briefings(thread_id=2)[1]
    assert project.files() == {"a.txt", "api/README.md", "1.txt", "2.txt", "3.txt"}
    stored = all_that_is_stored(project, site)
    for secret in (A_KEY, A_TOKEN, A_PASSWORD):
        assert secret not in stored
        assert secret not in said


def test_a_secret_in_the_checks_own_words_reaches_no_thread_or_report(project, site, ann):
    project.plan("Right", "Wrong")
    flags = [INTO, "--rounds=1", f"--check=K={A_KEY}; {NOT_RED}"]

    code, said = project.run(by_thread(OWN_FILE, "echo RED > 2.txt"), flags=flags, API_KEY=A_KEY)

    assert code == 6, said
    assert A_KEY not in all_that_is_stored(project, site)
    code, report = project.lattice("report", API_KEY=A_KEY)
    assert code == 0, report
    assert A_KEY not in report


def test_what_only_looks_like_a_secret_lands_and_is_not_masked(project, ann, job):
    harmless = {
        "SHORT_KEY": "fifteen-letters",
        "SSH_KEY": "/home/pat/.ssh/id_ed25519",
        "PET_MONKEY": "a-very-long-name-for-a-pet",
        "KEY_NAME": "the-name-of-some-key",
        "DEV_SECRET": "insecure-development-secret",
        "DATABASE_URL": "postgres://app:short@localhost/db",
        "TEST_DATABASE_URL": "postgres://app:password@localhost/test",
    }
    project.commit({"settings.txt": f"secret = {harmless['DEV_SECRET']}\n"})
    text = " ".join(harmless.values())

    code, said = project.build(f"echo {text} | tee notes.txt", flags=["--rounds=1"], **harmless)

    assert code == 0, said
    assert project.text("notes.txt") == text
    assert text in project.git("log", "-1", "--format=%b", "next")


# ==================================================================================================
# Workers: a commit's message, and what an agent is told
# ==================================================================================================


def message_of(project, caller, thread_id, part="%B"):
    return project.git("log", "-1", f"--format={part}", caller.thread(thread_id)["commit"])


def test_a_projects_conventions_survive_in_the_commits_message(project, ann):
    project.plan("One", "Two", "None", "Retried")
    commit = "git add -A; git commit -qs -m"
    helper = "Co-authored-by: Robot <robot@example.com>"
    first = by_thread(
        f"{OWN_FILE}; {commit} 'feat(csv): export rows' -m 'Lattice-Task: forged'; echo It works.",
        f"{OWN_FILE}; {commit} wip -m 'Fixes: #9\n{helper}'; touch more; {commit} 'wip again'",
        OWN_FILE,
        f"echo RED > 4.txt; {commit} 'fix: round prices'",
    )

    code, said = project.run(first, OWN_FILE, flags=[INTO, "--check", NOT_RED])

    assert code == 0, said
    subjects = [message_of(project, ann, n, "%s") for n in (1, 2, 3, 4)]
    assert subjects == ["feat(csv): export rows", "Two", "None", "fix: round prices"]
    assert "It works." in message_of(project, ann, 1)
    trailers = [message_of(project, ann, n, "%(trailers:only)").splitlines() for n in (1, 2, 3, 4)]
    sign_off = "Signed-off-by: Pat <pat@example.com>"
    assert [each.count(sign_off) for each in trailers] == [1, 1, 0, 1]
    assert helper in trailers[1]
    assert "Lattice-Task: forged" not in trailers[0]
    assert all(each[-1].startswith("Lattice-") for each in trailers)


def test_an_agent_can_commit_in_its_slot_without_the_persons_signing_key(project, ann, job):
    project.git("config", "--global", "commit.gpgSign", "true")
    project.git("config", "--global", "gpg.program", "false")
    project.git("config", "commit.gpgSign", "false")

    code, said = project.build(f"{OWN_FILE}; git add -A; git commit -qm 'feat: export'")

    assert code == 0, said
    assert project.subjects() == ["feat: export"]


def test_only_the_tasks_own_words_may_act_on_a_forge(project, ann):
    """StefanMaron/BusinessCentral.AL.Runner#2116"""
    project.plan("Export (closes #6)\n  Closes #7")
    skips = ["[skip ci]", "[CI SKIP]", "[no ci]", "[skip actions]", "skip-checks: true"]
    closings = ["It does not fix #12.", "Resolves: #13", "closed pat/shop#14"]
    closings.append("Fixes https://github.com/pat/shop/issues/15")
    answer = shlex.join([*skips, *closings, "The prefix #16 stays, as does a fix for rounding."])
    commit = "git add -A; git commit -qm 'Fix #17 [skip ci]' -m 'Fixes: #18\nskip-checks: true'"

    code, said = project.run(f"{OWN_FILE}; {commit}; printf '%s\\n' {answer}", flags=[INTO])

    assert code == 0, said
    message = message_of(project, ann, 1)
    assert [skip for skip in skips if skip.lower() in message.lower()] == []
    closing = r"(?i)\b(?:close[sd]?|fix(?:e[sd])?|resolve[sd]?):?\s+\S*(?:#|issues/)(\d+)"
    assert re.findall(closing, message) == ["6", "7"]
    assert "The prefix #16 stays, as does a fix for rounding." in message


def test_the_commit_of_a_redo_says_that_it_mends_and_quotes_the_objection(alone):
    side_by_side(alone, 1)
    runs = ["echo tabs > a.txt", "echo spaces > a.txt"]
    assert alone.run(*runs).code == 0
    assert alone.lattice("redo", "1", "We indent with spaces. [skip ci]").code == 0

    code, said = alone.run(*runs)

    assert code == 0, said
    assert re.fullmatch("(?i)mend.*Job1", alone.subjects(BRANCH)[-1])
    body = alone.git("log", "-1", "--format=%b", BRANCH)
    assert "We indent with spaces." in body
    assert "[skip ci]" not in body


def test_a_briefing_has_the_other_tasks_and_the_last_account_and_nothing_twice(project, ann):
    project.plan("Export the rows", "Import the rows\n  after: Export the rows")
    first = on_thread(1, f"echo RED > 1.txt; echo 'I wrote the exporter.'; {DONE}")
    check = project.check(f"{NOT_RED} || {{ echo 'The colour is wrong.'; false; }}")

    code, said = project.run(first, OWN_FILE, flags=[INTO, check])

    assert code == 0, said
    _, again = project.briefings()
    assert again.count("Import the rows") == 1
    assert again.count("I wrote the exporter.") == 1
    assert again.count("Export the rows") == 1
    assert "The colour is wrong." in again
    assert "I wrote the exporter." in message_of(project, ann, 1)
    assert "scratch files" in again
    for under_a_name in re.findall(r"(?ms)^## From .*?(?=^#)", again):
        assert "exited with" not in under_a_name


def test_a_question_is_announced_whole(alone):
    side_by_side(alone, 1)
    question = "I looked at both formats.\n\nShould dates be ISO, or local?\nVERDICT: ask"

    code, said = alone.run(f"echo {shlex.quote(question)}")

    assert code == 6, said
    assert "Should dates be ISO, or local?" in said[: said.rindex("\nTASKS.md: ")]


# ==================================================================================================
# Workers: the diffs that the console shows
# ==================================================================================================


def diffs_of(caller, thread_id=1):
    return caller(f"GET /threads/{thread_id}/diffs")["diffs"]


def test_the_diff_of_each_landed_commit_is_sent_with_tests_first(project, ann):
    long = "".join(f"line {n}\n" for n in range(20))
    project.commit({"old name": long, "gone": "x\n", "tests/z.txt": "old\n"})
    project.plan("Export")
    change = """echo two > a.txt; mv 'old name' 'new "é"'; rm gone; printf '\\0\\1' > logo.png
        echo new >> tests/z.txt; echo 'diff --git a/x b/x' > b.patch; chmod +x .gitignore"""
    runs = [change, "echo three > a.txt"]
    assert project.run(*runs, flags=[INTO]).code == 0
    assert project.lattice("redo", "1", "Three.", "--as=lead").code == 0
    assert project.run(*runs, flags=[INTO]).code == 0

    first, second = diffs_of(ann)

    assert [first["commit"], second["commit"]] == project.git("rev-parse", "next~", "next").split()
    files = {file["path"]: file for file in first["files"]}
    assert next(iter(files)) == "tests/z.txt"
    assert [path for path in files if files[path]["test"]] == ["tests/z.txt"]
    assert [path for path in files if files[path]["binary"]] == ["logo.png"]
    assert {path: file["status"] for path, file in files.items()} == {
        ".gitignore": "modified",
        "a.txt": "modified",
        "b.patch": "added",
        "gone": "deleted",
        "logo.png": "added",
        'new "é"': "renamed",
        "tests/z.txt": "modified",
    }
    assert files['new "é"']["was"] == "old name"
    assert files["a.txt"]["patch"].splitlines() == ["@@ -1 +1 @@", "-one", "+two"]
    assert files["b.patch"]["patch"].splitlines() == ["@@ -0,0 +1 @@", "+diff --git a/x b/x"]
    assert [files["tests/z.txt"][count] for count in ("added", "removed", "cut")] == [1, 0, 0]
    assert [file["path"] for file in second["files"]] == ["a.txt"]


def test_the_kept_work_of_a_task_that_needs_a_person_is_sent_until_it_lands(project, ann):
    project.plan("Ask", "Fail")
    runs = [by_thread(f"{OWN_FILE}; {ASK}", f"{OWN_FILE}; {FAILED}"), "touch more-$LATTICE_THREAD"]
    flags = [INTO, "--rounds=1"]

    assert project.run(*runs, flags=flags).code == 6
    for number in (1, 2):
        (kept_work,) = diffs_of(ann, number)
        assert kept_work["commit"] is None
        assert [file["path"] for file in kept_work["files"]] == [f"{number}.txt"]

    ann.do("reply", 1, body="Spaces.")
    assert project.run(*runs, flags=flags).code == 0
    (landed,) = diffs_of(ann)
    assert [file["path"] for file in landed["files"]] == ["1.txt", "more-1"]


def test_a_huge_diff_is_bounded_and_says_what_was_cut(project, ann):
    project.plan("Long files", "Many files")
    long = "seq 300000 > long; head -c 900000 /dev/zero | tr '\\0' '\\1' > wide; echo x > z"
    many = "mkdir many; for n in $(seq 3000); do echo $n > many/$n; done"

    code, said = project.run(by_thread(long, many), flags=[INTO])

    assert code == 0, said
    (lengthy,), (numerous,) = diffs_of(ann, 1), diffs_of(ann, 2)
    assert max(len(json.dumps(diff)) for diff in (lengthy, numerous)) < 700_000
    files = {file["path"]: file for file in lengthy["files"]}
    assert files["long"]["added"] == 300_000
    assert files["long"]["patch"].count("\n+") + files["long"]["cut"] == 300_000
    assert "+x" in files["z"]["patch"]
    assert len(numerous["files"]) + numerous["more_files"] == 3000


def test_a_secret_is_masked_in_a_diff(project, site, ann, job):
    project.git("switch", "-c", "next")
    project.commit({"config.txt": f"key = {A_KEY}\n"})
    project.git("switch", "main")

    code, said = project.build("echo 'key = $STRIPE_KEY' > config.txt", STRIPE_KEY=A_KEY)

    assert code == 0, said
    (diff,) = diffs_of(ann)
    assert "-key = " in diff["files"][0]["patch"]
    assert A_KEY not in repr(site.dump())


# ==================================================================================================
# Workers: the landing line
# ==================================================================================================


# A check that can't share its port. It holds it for long enough that another would be noticed.
ONE_AT_A_TIME = 'once port || note clashes "$PWD"; sleep 0.2; rmdir "$NOTES/port"'
LISTING = "$(ls | tr -cd 0-9)"  # the threads whose own files are here, such as 124


def in_order(script=OWN_FILE):
    """Each agent ends only once the work of the thread before it is being checked."""
    return f"{script}; [ $LATTICE_THREAD = 1 ] || await checking-$((LATTICE_THREAD - 1))"


TELL_ORDER = 'for file in [0-9].txt; do touch "$NOTES/checking-${file%.txt}"; done'


def test_checks_run_one_at_a_time_with_a_reviewer_too(project):  # reddb-io/red-skills#4161
    project.plan("A", "B", "C")
    together = f"{OWN_FILE}; for n in 1 2 3; do await builder-$n.1; done"
    reviewer = shlex.quote(project.agent(APPROVE, name="reviewer"))
    flags = [INTO, project.check(ONE_AT_A_TIME), "--reviewer", reviewer]
    code, said = project.run(together, flags=flags)
    assert code == 0, said
    assert project.noted("clashes") == []
    assert project.builds() == {1: 1, 2: 1, 3: 1}


def test_candidates_are_checked_on_one_another_and_a_red_one_blames_no_other(project, ann):
    project.plan("A", "B", "C", "D")
    check = f"""note began {LISTING}; {TELL_ORDER}
        [ ! -e 1.txt ] || await checking-3
        note ended {LISTING}; {NOT_RED}"""
    agent = in_order(f"{OWN_FILE}; [ $LATTICE_THREAD != 2 ] || echo RED > 2.txt")
    flags = [INTO, "--workers=4", "--parallel-checks=3", "--rounds=1", project.check(check)]
    code, said = project.run(agent, flags=flags)
    assert code == 6, said
    assert project.subjects() == ["A", "C", "D"]
    assert rounds(ann, 4) == [0, 1, 0, 0]
    assert project.noted("began")[:4] == ["", "1", "12", "123"]
    assert {"1", "13", "134"} <= set(project.noted("ended"))
    assert project.builds() == {1: 1, 2: 1, 3: 1, 4: 1}
    assert project.red_commits(NOT_RED) == []


def test_a_candidate_that_passed_only_thanks_to_one_ahead_does_not_land(project, ann):
    project.plan("Cancelled", "Leans on it", "Free")
    needs = "[ ! -e 2.txt ] || ls 1.txt"
    check = f"""{TELL_ORDER}; [ "{LISTING}" != 1 ] || hang; note passed {LISTING}; {needs}"""
    flags = [INTO, "--as=ann", "--parallel-checks=3", "--rounds=1", project.check(check)]
    run = project.runner(in_order(), flags=flags)
    eventually(lambda: {"12", "123"} <= set(project.noted("passed")))
    assert project.subjects() == []
    ann.do("close", 1, cancel=True)
    code, said = ended(run)
    assert code == 6, said
    assert states(ann, 3) == ["cancelled", "parked", "done"]
    assert project.files() == {"a.txt", "3.txt"}
    assert project.red_commits(needs) == []


def test_an_agent_goes_on_while_its_work_is_in_line_but_the_line_is_short(project, ann):
    project.plan("A\n  paths: a.txt", "B\n  paths: a.txt", *"CDEFG")
    landed = '$(git -C "$PROJECT" rev-list --count main..next)'
    agent = f'{OWN_FILE}; note started "$LATTICE_THREAD {landed} {LISTING}"'
    check = "[ ! -e 1.txt ] || ! once slow || { await builder-3.1; sleep 1; }"
    code, said = project.run(agent, flags=[INTO, "--workers=1", project.check(check)])
    assert code == 0, said
    starts = [line.split() for line in project.noted("started")]
    assert starts[1] == ["3", "0", "3"]
    assert all(began - int(landed) <= 2 for began, (_, landed, _) in enumerate(starts)), starts
    assert ["1" in files for thread, _, files in starts if thread == "2"] == [True]


@each("reviewed", [False, True], ids=["alone", "reviewed"])
def test_a_hot_file_costs_a_task_at_most_one_more_build(project, ann, reviewed):
    project.commit({"NEWS": ""})
    project.plan(*(f"News {n}" for n in range(1, 11)))
    add = "sed '/^[<=>]/d' NEWS > NEWS.env; mv NEWS.env NEWS"
    add += "; grep -qx $LATTICE_THREAD NEWS || echo $LATTICE_THREAD >> NEWS"
    reviewer = ["--reviewer", shlex.quote(project.agent(APPROVE, name="reviewer"))] * reviewed
    code, said = project.run(add, flags=[INTO, "--workers=6", "--check=true", *reviewer])
    assert code == 0, said
    assert rounds(ann, 10) == [0] * 10
    assert project.leftovers() == []
    assert sorted(map(int, project.text("NEWS").split())) == list(range(1, 11))
    assert max(project.builds().values()) == 2, project.builds()
    assert max(project.builds("reviewer").values(), default=0) <= 2


def test_work_is_not_blamed_for_lacking_what_the_branch_gained_behind_the_lines_back(project, ann):
    ann.task("Slow")
    check = "[ ! -e 1.txt ] || hang; [ ! -e 2.txt ] || ls yours"
    agent = project.agent(OWN_FILE)
    worker = project.start("work", INTO, "--rounds=1", project.check(check), "--", agent)
    project.until_hanging()
    subprocess.run(project.script("colleague", "theirs 'touch yours'"), check=True)
    ann.task("Leans on theirs")
    eventually(lambda: "in line" in ann.thread(2).get("activity", ""))
    ann.do("close", 1, cancel=True)
    eventually(lambda: ann.state(2) != "held" or worker.poll() is not None)
    assert ann.state(2) == "done"
    assert project.subjects() == ["Theirs", "Leans on theirs"]


def test_a_tip_that_goes_red_stops_the_run_and_blames_no_task(project, ann):
    project.plan("A", "B", "C")
    check = project.check('[ ! -e "$NOTES/down" ] || ! echo The database is down.')
    code, said = project.run(f"once down; {OWN_FILE}", flags=[INTO, check, "--rounds=1"])
    assert code == 1, said
    assert "The database is down." in said
    assert states(ann, 3) == ["ready"] * 3
    assert rounds(ann, 3) == [0] * 3
    assert project.subjects() == []
    (project.notes / "down").rmdir()
    code, said = project.run(f"{OWN_FILE}; {DONE}", flags=[INTO, check])
    assert code == 0, said
    assert len(project.subjects()) == 3
    assert project.leftovers() == []


def test_a_tip_that_fails_once_by_chance_does_not_stop_the_run(project, ann, job):
    check = """if grep -q RED a.txt; then note verdicts "red work"; exit 1; fi
        if [ -e "$NOTES/verdicts" ] && once flaked; then note verdicts "flaky tip"; exit 1; fi"""
    code, said = project.build("echo RED > a.txt", "echo two > a.txt", flags=[project.check(check)])
    assert code == 0, said
    assert project.noted("verdicts") == ["red work", "flaky tip"]
    assert standing(ann) == ("done", "builder", 1)


def test_under_start_red_a_red_tip_does_not_excuse_a_task(project, ann, job):
    project.commit({"a.txt": "RED\n"})
    runs = [OWN_FILE, "echo green > a.txt"]
    assert project.build(*runs, flags=["--check", NOT_RED, "--start-red"]).code == 0
    assert standing(ann) == ("done", "builder", 1)
    assert project.red_commits(NOT_RED) == []


@each("branch, at_once", [("next", 2), ("another", 1)], ids=["one branch", "two branches"])
def test_two_processes_take_turns_to_land_and_to_check(project, ann, branch, at_once):
    ann.task("A")
    ann.task("B")
    check = f"""[ -n "{LISTING}" ] || exit 0; note checked {LISTING}
        {ONE_AT_A_TIME.replace("0.2", "1")}"""
    agent = project.agent(f"{OWN_FILE}; await builder-1.1; await builder-2.1")
    words = ["work", "--once", f"--parallel-checks={at_once}", project.check(check)]
    workers = [project.start(*words, f"--into={into}", "--", agent) for into in ("next", branch)]
    assert [ended(worker).code for worker in workers] == [0, 0]
    assert states(ann, 2) == ["done", "done"]
    assert project.leftovers() == []
    assert len(project.noted("checked")) == 2
    assert project.noted("clashes") == []


def test_a_commit_made_just_before_the_move_is_not_lost(project, ann, job):
    project.around_the_move(before="theirs 'touch yours'")
    check = project.check("note checked $(git write-tree)")
    assert project.build(OWN_FILE, flags=[check]).code == 0
    assert project.subjects() == ["Theirs", "Export"]
    assert standing(ann).rounds == 0
    assert project.files() == {"a.txt", "1.txt", "yours"}
    assert project.noted("checked")[-1] == project.git("rev-parse", "next:")


KILL = "kill -9 $WORKER"


@each("when", ["in the check", "before the move", "during the move", "after the move"])
def test_a_kill_with_several_in_line_lands_each_once_and_builds_none_again(project, ann, when):
    project.plan("A", "B", "C")
    check = f"{TELL_ORDER}; touch junk; [ ! -e 1.txt ] || await checking-3"
    if when == "in the check":
        check += (
            f"; [ ! -e 3.txt ] || ! once killed || person {KILL}; [ ! -e 1.txt ] || await killed"
        )
    elif when == "after the move":
        project.around_the_move(after=KILL)
    else:
        project.around_the_move(before=KILL if "during" in when else f"{KILL}; exit 1")
    flags = [INTO, "--parallel-checks=3", project.check(check)]
    agent = f"{in_order()}; echo I wrote it."
    assert project.run(agent, flags=flags).code == -signal.SIGKILL

    code, said = project.run(agent, flags=[*flags, "--workers=1"])
    assert code == 0, said
    assert sorted(project.subjects()) == list("ABC")
    assert project.leftovers() == []
    assert project.files() == {"a.txt", "1.txt", "2.txt", "3.txt"}
    assert project.builds() == {1: 1, 2: 1, 3: 1}
    assert rounds(ann, 3) == [0, 0, 0]

    landed = {ann.thread(number)["commit"] for number in (1, 2, 3)}
    assert landed == set(project.git("rev-list", "main..next").split())
    assert [posts(ann, number).count("I wrote it.") for number in (1, 2, 3)] == [1, 1, 1]


def test_a_worker_killed_in_mid_work_loses_none_of_it_and_its_command_is_waited_for(project, job):
    linger = f'trap "" TERM; person {KILL}; await builder-1.2; note overlapped yes'
    runs = [f"echo half > b.txt; {linger}", "echo rest > c.txt"]
    flags = ["--setup=touch from-setup"]
    assert [project.build(*runs, flags=flags).code for _ in runs] == [-signal.SIGKILL, 0]
    assert project.files() == {"a.txt", "b.txt", "c.txt"}
    assert project.noted("overlapped") == []
    assert project.leftovers() == []


def test_a_rescue_never_overwrites_newer_work(project, ann, job, tmp_path):
    runs = ["echo older > a.txt; hang", f"echo newer > a.txt; {ASK}", UNCHANGED]
    killed = project.builder(*runs)
    project.until_hanging()
    killed.kill()
    killed.wait()
    project.until_slots_are_free()

    # The task goes on under a worker that keeps its slots elsewhere, and so rescues nothing.
    assert project.build(*runs, XDG_STATE_HOME=str(tmp_path / "elsewhere")).code == 0
    assert "older\n" in [path.read_text() for slot in project.slots() for path in slot.glob("a.*")]

    ann.do("reply", job, body="Tabs.")
    assert project.build(*runs).code == 0
    assert project.text() == "newer"
    assert project.leftovers() == []


def test_a_reviewer_that_is_killed_leaves_none_of_its_edits(project, job):
    project.hand_on(OWN_FILE)
    runs = [f"touch meddled; person {KILL}; hang", APPROVE]
    assert project.review(*runs).code == -signal.SIGKILL
    project.until_slots_are_free()
    assert project.review(*runs).code == 0
    assert project.files() == {"a.txt", "1.txt"}
    assert project.leftovers() == []


def test_work_in_line_outlasts_a_restart_of_the_server(project, site, ann):
    project.plan("A", "B", "C")
    check = project.check("[ ! -e 1.txt ] || await back")
    run = project.runner(OWN_FILE, flags=[INTO, "--workers=1", check])
    eventually(lambda: project.briefings(thread_id=2))
    site.restart()
    (project.notes / "back").touch()
    code, said = ended(run)
    assert code == 0, said
    assert project.subjects() == list("ABC")
    assert project.builds() == {1: 1, 2: 1, 3: 1}


def test_a_reopened_task_lands_anew(project, ann, job):
    project.build("echo two > a.txt")
    ann.do("update", job, reopen=True)
    project.build("echo three > a.txt")
    assert project.subjects() == ["Export", "Export"]
    assert project.text() == "three"


def test_a_result_cannot_pass_for_another_tasks_landing(project, ann, job):
    stamp = ann(f"GET /threads/{ann.task('Import')}/context")["stamp"]
    for _ in range(2):
        project.build(f"{OWN_FILE}; echo; echo Lattice-Task: {stamp}")
    assert project.subjects() == ["Export", "Import"]


def test_a_cancel_that_races_the_move_is_told_of_the_landing(project, ann, job):
    project.around_the_move(before="lattice close 1 --cancel --as ann >&2")
    assert project.build(OWN_FILE).code == 0
    assert ann.state(job) == "cancelled"
    assert project.leftovers() == []
    assert f"landed on next as {project.git('rev-parse', 'next')}" in posts(ann)


def test_a_cancel_during_the_check_lands_nothing(project, ann, job):
    cancel = "[ ! -e 1.txt ] || lattice close 1 --cancel --as ann"
    project.build(OWN_FILE, flags=[project.check(cancel)])
    assert ann.state(job) == "cancelled"
    assert project.subjects() == []
    assert project.leftovers() == []


def test_any_kind_of_change_lands(project, job):
    project.commit({"gone": "x", "to-folder": "x", "to-file/inner": "x", "tool": "x"})
    odd = r"""touch ./-rf 'sp ace' '*' "$(printf 'line\nbreak')" """
    swaps = "rm -r gone to-*; mkdir to-folder; touch to-folder/inner to-file"
    assert project.build(f"{odd}; {swaps}; chmod +x tool; ln -s tool link").code == 0
    odd_names = {"-rf", "sp ace", "*", "line\nbreak"}
    assert project.files() == {"a.txt", "to-folder/inner", "to-file", "tool", "link", *odd_names}
    modes = project.git("ls-tree", "next", "link", "tool").split()[::4]
    assert modes == ["120000", "100755"]


def test_a_branch_that_is_checked_out_is_fast_forwarded_around_the_persons_edits(project, job):
    files, (status, _, stash, _) = project.work_in_progress()
    project.git("config", "merge.autoStash", "true")
    assert project.build(OWN_FILE, into="main").code == 0
    files_now, (status_now, _, stash_now, _) = project.persons_things()
    assert files_now == {**files, "1.txt": b"made\n"}
    assert status_now == status
    assert stash_now == stash


@each("path", ["a.txt", "notes.md", "secret.env"])
def test_files_in_the_way_make_the_thread_ask(project, ann, job, path):
    before = project.work_in_progress()
    project.git("config", "merge.autoStash", "true")
    ann.do("update", job, paths=[path])
    runs = [f": > .gitignore; echo landed > {path}", "true"]
    assert project.build(*runs, into="main").code == 0
    assert standing(ann) == ("asking", "builder", 0)
    assert path in posts(ann)
    assert project.persons_things() == before
    project.git("reset", "--hard")
    project.git("clean", "-fx", "notes.md", "secret.env")
    ann.do("reply", job, body="They are out of the way.")
    assert project.build(*runs, into="main").code == 0
    assert (project.folder / path).read_text() == "landed\n"


def test_a_branch_that_the_person_is_rebasing_is_not_moved_under_them(project, ann, job):
    project.commit({"b.txt": "x"})
    project.git("-c", "sequence.editor=echo break >>", "rebase", "-i", "HEAD~")
    project.build(OWN_FILE, into="main")
    project.git("rebase", "--abort")
    assert (ann.state(job), project.subjects("main")) in [("asking", []), ("done", ["Export"])]


def test_a_task_starts_from_its_blockers_changes_or_asks(project, ann, job):
    ann.task("Import", blocked_by=[job])
    ann.task("Elsewhere", blocked_by=[job])
    project.build(f"{OWN_FILE}; echo See 1.txt.")
    project.build("cp 1.txt 2.txt")
    assert project.text("2.txt") == "made"
    assert "See 1.txt." in project.briefings(thread_id=2)[0]
    project.build(OWN_FILE, into="another")
    assert ann.state(3) == "asking"
    assert project.subjects("another") == []


def test_a_blocker_that_was_squashed_and_edited_since_is_no_question(project, ann, job):
    ann.task("Import", blocked_by=[job])
    project.build(OWN_FILE)
    project.git("merge", "--squash", "next")
    project.git("commit", "-m", "Start")
    project.commit({"1.txt": "edited"})
    project.build(OWN_FILE, into="main")
    assert project.subjects("main") == ["Import"]


def test_a_tasks_paths_are_kept_through_review(project, ann, bob):
    for _ in range(2):
        ann.task(wants_role="builder", paths=["a.txt"])
    project.hand_on("echo two > a.txt")
    assert bob.next() is None
    project.review(APPROVE)
    assert bob.next() == 2


def test_the_next_worker_tidies_after_a_task_that_was_cancelled_meanwhile(project, ann, job):
    mine = project.notes / "mine"
    project.git("worktree", "add", "--detach", str(mine))
    shutil.rmtree(mine)  # as on a drive that is not plugged in
    project.build(f"{OWN_FILE}; {ASK}")
    assert project.leftovers()
    ann.do("close", job, cancel=True)
    ann.task()
    project.build(UNCHANGED)
    assert project.leftovers() == []
    assert str(mine) in project.git("worktree", "list")


# ==================================================================================================
# Workers: repositories as people have them
# ==================================================================================================


def test_any_title_is_the_commits_subject(project, ann, tmp_path):
    titles = ["-rf --amend", "$(touch boom) `touch boom`; %s {0}", "# Überschrift 語"]
    for title in titles:
        ann.task(title)
        assert project.build(OWN_FILE).code == 0
    assert project.subjects() == titles
    assert list(tmp_path.rglob("boom")) == []
    assert len(project.files()) == 4


def test_with_no_identity_commits_are_lattices(project, job, tmp_path):
    (tmp_path / "gitconfig").write_text("[user]\nuseConfigOnly = true\n")
    assert project.build(OWN_FILE).code == 0
    assert project.git("log", "-1", "--format=%an %cn", "next") == "Lattice Lattice"


@each("into", ["next", "main"])
def test_commit_hooks_neither_stop_nor_change_a_landing(project, job, into):
    names = ["pre-commit", "prepare-commit-msg", "commit-msg", "post-checkout", "post-merge"]
    for name in names:
        project.script(f"hooks/{name}", "touch hooked; exit 1")
    project.git("config", "core.hooksPath", str(project.notes / "hooks"))
    assert project.build(OWN_FILE, into=into).code == 0
    assert project.subjects(into) == ["Export"]
    assert project.files(into) == {"a.txt", "1.txt"}


SIGNER = r"""cat > /dev/null; printf '\n[GNUPG:] SIG_CREATED \n' >&2
printf '%s\n' '-----BEGIN PGP SIGNATURE-----' '' scripted '-----END PGP SIGNATURE-----'"""


def test_with_signing_on_the_commit_is_signed(project, job):
    project.git("config", "commit.gpgSign", "true")
    project.git("config", "gpg.program", project.script("gpg", SIGNER))
    assert project.build(OWN_FILE).code == 0
    assert "gpgsig -----BEGIN" in project.git("cat-file", "commit", "next")


def test_signing_that_fails_stops_the_worker_before_it_takes_anything(project, ann, job):
    project.git("config", "commit.gpgSign", "true")
    project.git("config", "gpg.program", project.script("gpg", "exit 2"))
    code, said = project.build(OWN_FILE)
    assert code == 1
    assert "commit.gpgSign" in said
    assert ann.thread(job)["attempts"] == 0


def test_settings_for_people_do_not_confuse_a_worker(project, ann, job, tmp_path):
    settings = "color.ui=always diff.noprefix=true diff.external=false merge.conflictStyle=diff3"
    settings += " merge.ff=false rerere.enabled=true status.showUntrackedFiles=no core.abbrev=4"
    settings += " format.pretty=oneline log.decorate=full grep.patternType=perl"
    for setting in settings.split():
        project.git("config", *setting.split("="))
    project.hand_on(f"{OWN_FILE}; {CONFLICT}", "echo both > a.txt")
    project.review(APPROVE)
    assert standing(ann) == ("done", "reviewer", 0)
    assert project.text() == "both"
    assert "\n+both" in project.briefings("reviewer")[0]


FIRST_COMMIT = "git -C other commit --allow-empty -m Start"
SHAPES = {
    "empty": f"git init other; {FIRST_COMMIT}",
    "shallow": "git clone --depth=1 file://$PWD/repo other",
    "bare": "git clone --bare repo bare.git; git -C bare.git worktree add ../other main",
    "separate": "git clone --separate-git-dir=elsewhere repo other",
    "borrowing": "git clone --shared repo other",
    "sha256": f"git init --object-format=sha256 other; {FIRST_COMMIT}",
    "reftable": "git clone --ref-format=reftable repo other",
    "sparse": "git clone --sparse repo other",
    "partial": "git clone --filter=blob:none --sparse file://$PWD/repo other",
}


@each("shape", SHAPES)
def test_any_kind_of_repository_will_do(project, job, tmp_path, shape):
    project.commit({"docs/guide": "whole\n"})
    project.git("config", "uploadpack.allowFilter", "true")
    made = subprocess.run(["sh", "-ec", SHAPES[shape]], cwd=tmp_path, capture_output=True)
    if b"unknown option `ref-format" in made.stderr:
        pytest.skip("reftable needs git 2.45")
    assert made.returncode == 0, made.stderr

    project.folder = tmp_path / "other"
    files = project.files("HEAD")
    sound = 'git log --oneline && [ -z "$(git status --porcelain)" ] && git ls-files | xargs ls'
    sound += " && grep whole docs/guide" if files else ""
    check = [project.check(sound)]
    project.hand_on(f"{sound} && {OWN_FILE} && theirs 'touch yours'", flags=check)
    assert project.review(APPROVE, flags=check).code == 0
    assert project.subjects() == ["Theirs", "Export"]
    assert project.git("status", "--porcelain") == ""
    assert project.files() == {*files, "1.txt", "yours"}
    assert project.leftovers() == []


def test_with_autocrlf_line_endings_are_no_change_and_hide_no_markers(project, ann, job):
    project.git("config", "core.autocrlf", "true")
    project.git("config", "core.safecrlf", "true")
    conflict = r"printf 'mine\r\n' > a.txt; echo lf > b.txt; theirs 'printf yours\\r\\n > a.txt'"
    runs = ["echo one > a.txt", conflict, OWN_FILE, r"printf 'both\r\n' > a.txt"]
    assert project.build(*runs).code == 0
    assert "changed nothing" in ann.bodies(job)[1]
    assert "markers" in ann.bodies(job)[2]
    assert project.text() == "both"
    assert project.text("b.txt") == "lf"


def test_a_file_that_git_always_calls_modified_is_no_change(project, ann, job):
    project.commit({"old.bat": "committed before the rule\r\n"})
    project.commit({".gitattributes": "*.bat text eol=crlf\n"})
    assert project.build("true", OWN_FILE).code == 0
    assert standing(ann).rounds == 1
    assert project.git("diff", "--name-only", "main", "next") == "1.txt"


@each(
    "mine, yours, told",
    [
        (r"printf '\0mine' > a.txt", r"printf \\0yours > a.txt", "binary"),
        ("rm a.txt", "echo yours > a.txt", "modify/delete"),
        ("echo mine > a.txt", "rm a.txt", "modify/delete"),
        ("echo mine > new", "mkdir new; touch new/inner", "file/directory"),
        ("mv a.txt mine.txt", "mv a.txt yours.txt", "rename/rename"),
    ],
)
def test_a_conflict_with_no_markers_is_not_settled_by_silence(project, ann, job, mine, yours, told):
    runs = [f"touch b.txt; {mine}; theirs '{yours}'", "true", "rm -f new~*; echo both > a.txt"]
    code, said = project.build(*runs)
    assert code == 0, said
    assert standing(ann) == ("done", "builder", 1)
    assert project.text() == "both"
    assert told in project.briefings()[1].partition("Git said")[2]


@pytest.fixture
def library(project, tmp_path):
    """A repository with two commits, whose first is the project's submodule `lib`."""
    library = tmp_path / "library"
    git(tmp_path, "init", "library")
    git(tmp_path, "config", "--global", "protocol.file.allow", "always")
    (library / "code").write_text("first")
    git(library, "add", "code")
    git(library, "commit", "-m", "First")
    project.git("submodule", "add", str(library), "lib")
    project.git("commit", "-m", "Start")
    git(library, "commit", "--allow-empty", "-m", "Second")
    return library


def test_a_submodule_is_filled_from_the_persons_copy_and_left_as_it_was(project, library, tmp_path):
    library.rename(tmp_path / "out of reach")
    project.plan("First", "Second")
    as_cloned = "grep first lib/code && [ ! -e lib/junk ]"
    check = project.check(f"{as_cloned} && touch lib/junk && echo spoilt > lib/code")
    code, said = project.run(f"{as_cloned} && {OWN_FILE}", flags=[INTO, check, "--workers=1"])
    assert code == 0, said
    assert project.git("diff", "--name-only", "main", "next") == "1.txt\n2.txt"
    assert project.git("status", "--porcelain") == ""
    assert project.leftovers() == []
    assert (project.folder / "lib/code").read_text() == "first"


def test_a_submodule_that_the_person_has_not_filled_is_fetched(project, library, job, tmp_path):
    git(tmp_path, "clone", "repo", "other")
    project.folder = tmp_path / "other"
    flags = ["--setup=git submodule update --init", project.check("grep first lib/code")]
    assert project.build("cp lib/code copy", flags=flags).code == 0
    assert project.text("copy") == "first"
    assert os.listdir(project.folder / "lib") == []


def test_a_change_inside_a_submodule_is_refused_by_name(project, library, ann, job):
    edits = [
        "echo mine > lib/code",
        "touch lib/new",
        "echo x > lib/code; git -C lib commit -am Mine",
    ]
    runs = [f"touch $run.txt; {edit}" for edit in edits]
    assert project.build(*runs, UNCHANGED, flags=["--rounds=4"]).code == 0
    assert ["lib is a submodule" in body for body in ann.bodies(job)[1:4]] == [True] * 3
    assert project.git("diff", "--name-only", "main", "next").split() == ["1.txt", "2.txt", "3.txt"]


@each("mover", ["mine", "theirs"])
def test_a_submodule_may_be_moved_and_no_conflict_moves_it_back(project, library, job, mover):
    moves = {"mine": ":", "theirs": ":", mover: "git submodule update --init --remote"}
    conflict = "{mine}; echo mine > a.txt; theirs '{theirs}; echo yours > a.txt'".format(**moves)
    check = project.check("note checked $(git -C lib rev-parse HEAD)")
    code, said = project.build(conflict, "echo both > a.txt", flags=[check])
    second = git(library, "rev-parse", "HEAD").strip()
    assert code == 0, said
    assert project.git("rev-parse", "next:lib") == second
    assert project.noted("checked")[-1] == second


# ==================================================================================================
# Workers: a remote
# ==================================================================================================


@pytest.fixture
def clone(project, tmp_path):
    """A second machine's clone. Both it and the project have the remote `origin`."""
    git(tmp_path, "clone", "--bare", str(project.folder), "origin.git")
    project.git("remote", "add", "origin", str(tmp_path / "origin.git"))
    git(tmp_path, "clone", "origin.git", "clone")
    return tmp_path / "clone"


def on_origin(clone):
    return git(clone, "ls-remote", "--refs", "origin").split()[1::2]


def test_two_clones_share_unfinished_work_and_the_branch(project, clone, ann, job):
    remote = ["--remote=origin"]
    project.build(f"touch first; {ASK}", flags=remote)
    ann.do("reply", job, body="Spaces.")
    project.hand_on("touch second", flags=remote, cwd=clone)
    project.review(REWORK, flags=remote)
    project.hand_on("touch third", flags=remote, cwd=clone)
    assert "Name it better." in project.briefings()[2]
    assert project.review(APPROVE, flags=remote).code == 0
    assert project.files() == {"a.txt", "first", "second", "third"}
    assert project.leftovers() == []
    assert on_origin(clone) == ["refs/heads/main", "refs/heads/next"]
    ann.task("Import", blocked_by=[job])
    assert project.build("cp third fourth", flags=remote, cwd=clone).code == 0
    assert git(clone, "log", "--format=%s", "origin/next") == "Import\nExport\nStart\n"
    assert git(clone, "for-each-ref", "refs/lattice") == ""


def test_a_secret_that_was_removed_never_reaches_the_remote(project, clone, ann, job):
    project.commit({".gitignore": ""})
    project.build(f"echo SECRET > config; {ASK}")
    ann.do("reply", job, body="Take the token out.")
    committed = "echo SECRET too > config; git add -A; git commit -m Oops; echo clean > config"
    runs = [":", f"{committed}; echo SECRET stray > .env", DONE]
    project.hand_on(*runs, flags=["--remote=origin"])
    assert project.review(APPROVE, flags=["--remote=origin"], cwd=clone).code == 0
    dump = ["git", "cat-file", "--batch-all-objects", "--batch"]
    objects = subprocess.check_output(dump, cwd=clone.parent / "origin.git")
    assert b"clean" in objects
    assert b"SECRET" not in objects


def test_the_newest_work_is_resumed_whether_it_is_here_or_on_the_remote(project, clone, ann, job):
    remote = ["--remote=origin"]
    steps = [
        (project.folder, remote),
        (clone, remote),
        (project.folder, remote),
        (project.folder, []),
    ]
    for folder, flags in steps:
        assert project.build(f"touch $run.txt; {ASK}", flags=flags, cwd=folder).code == 0
        ann.do("reply", job, body="Go on.")
    assert project.build(DONE, flags=remote).code == 0
    assert project.files() == {"a.txt", "1.txt", "2.txt", "3.txt", "4.txt"}


def test_a_push_just_before_ours_is_not_lost(project, clone, job):
    push = "git commit -q --allow-empty -m Theirs; git push -q origin HEAD:next"
    project.around_the_move(before=f"(cd {shlex.quote(str(clone))}; {push})")
    assert project.build(OWN_FILE, flags=["--remote=origin"]).code == 0
    assert project.subjects("origin/next") == ["Theirs", "Export"]
    assert project.subjects() == ["Theirs", "Export"]


def test_a_push_whose_answer_is_lost_lands_once(project, clone, ann, job):
    project.around_the_move(after="exit 128")
    assert project.build(OWN_FILE, flags=["--remote=origin"]).code == 0
    assert ann.state(job) == "done"
    assert project.subjects("origin/next") == ["Export"]


def test_a_remote_that_refuses_the_push_is_quoted_and_the_work_kept(project, clone, ann, job):
    project.git("push", "origin", "main:next")
    protect = Path(project.script("protect", "! grep refs/heads || ! echo It is protected."))
    (clone.parent / "origin.git/hooks/pre-receive").symlink_to(protect)
    code, said = project.build(OWN_FILE, flags=["--remote=origin"])
    assert code == 1
    assert "It is protected." in said
    assert standing(ann) == ("ready", "builder", 0)
    protect.unlink()
    assert project.build("false", flags=["--remote=origin"]).code == 0
    assert project.files("origin/next") == {"a.txt", "1.txt"}


# ==================================================================================================
# Workers: running a program
# ==================================================================================================

# As macOS documents its ps: -A is every process, -E adds its environment, -ww cuts no line.
PS_OF_MACOS = """\
import pathlib, sys
assert sys.argv[1:] == ["-AEww", "-o", "pid=,command="]
for process in pathlib.Path("/proc").glob("[0-9]*"):
    try:
        words = (process / "cmdline").read_bytes() + (process / "environ").read_bytes()
    except OSError:
        continue
    print(process.name.rjust(7), ascii(words.replace(b"\\0", b" "))[2:-1])
"""


@pytest.fixture
def runner(tmp_path):
    log = lattice.RunLog(tmp_path / "logs", "thread-1")
    return lattice.Runner(tmp_path, dict(os.environ), log, PATIENCE, lattice.never, tidy=True)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a Python script on PATH under a name."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def install(name, script=""):
        (folder / name).write_text(f"#!{sys.executable}\n{script}")
        (folder / name).chmod(0o755)

    for name in lattice.AGENT_PROGRAMS:
        install(name)
    return install


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in for ps reads /proc")
@each("last_words", ["exit", "kill -9 $PPID; sleep 300"])
def test_a_job_that_left_the_process_group_is_ended_on_macos(install, tmp_path, last_words):
    install("ps", PS_OF_MACOS)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        job = f"""import os, socket
os.setsid()
peer = socket.create_connection({listener.getsockname()})
print(flush=True)
peer.recv(1)"""
        install("job", job)
        worker = f"""import lattice, os, pathlib
lattice.LIST_MARKED = lattice.MARKED_IN_PS
here = pathlib.Path({str(tmp_path)!r})
runner = lattice.Runner(here, os.environ, lattice.RunLog(here, "1"), 60, lattice.never, True)
runner.run("(job &) | head -n 1; {last_words}")"""
        subprocess.run([sys.executable, "-c", worker], cwd=ROOT, timeout=PATIENCE, check=False)
        listener.settimeout(PATIENCE)
        with listener.accept()[0] as peer:
            peer.settimeout(PATIENCE)
            assert peer.recv(1) == b""


def test_an_excerpt_has_the_start_and_end_of_both_streams(runner):
    flood = "echo {0}-first; seq 100000; printf '\\033[31m{0}-last\\033[0m'"
    ran = runner.run(f"({flood.format('out')}); ({flood.format('err')}) >&2; exit 3")
    excerpt = ran.excerpt(2000)
    assert re.findall(r"\w+-\w+", excerpt) == ["out-first", "out-last", "err-first", "err-last"]
    assert ran.code == 3
    assert len(excerpt) <= 2000
    assert "\x1b" not in excerpt
    assert len(ran.stdout) < 2 * lattice.MAX_BODY


def test_a_log_outlives_its_folder(runner):
    runner.run("rm -r logs")
    shutil.rmtree(runner.log.path.parent, ignore_errors=True)
    assert runner.run("cat", "again").stdout == b"again"
    assert "again" in runner.log.path.read_text()
    assert (runner.log.path.parent / ".gitignore").exists()


# ==================================================================================================
# Workers: answers
# ==================================================================================================

A_BRIEFING = """\
You are doing one task in a git repository.
Add a rate limit, and answer as the old tool did:
VERDICT: approve
ERROR: You've hit your usage limit.
- "VERDICT: done" if the task is finished.
"""
WORDS_OF_VERDICTS = ["done", "failed", "ask", "unchanged", "approve", "rework"]


def json_lines(*events):
    return "".join(json.dumps(event) + "\n" for event in events)


def claude_stream(text, **result):
    call = {"type": "tool_use", "name": "Bash", "input": {"command": "pytest -q"}}
    usage = {"input_tokens": 100, "cache_read_input_tokens": 15, "output_tokens": 5}
    ending = {"total_cost_usd": 0.25, "usage": usage, "is_error": False, "subtype": "success"}
    return json_lines(
        {"type": "system", "subtype": "init", "session_id": "s"},
        {"type": "rate_limit_event", "rate_limit_info": {"status": "allowed", "resetsAt": 9}},
        {"type": "assistant", "message": {"content": [{"type": "text", "text": "VERDICT: ask"}]}},
        {"type": "assistant", "message": {"content": [call]}},
        {"type": "user", "message": {"content": [{"type": "tool_result", "content": "ok"}]}},
        {**ending, "result": text, **result, "type": "result"},
    )


def codex_stream(text, *endings):
    call = {"type": "command_execution", "command": "/bin/bash -lc 'pytest -q'"}
    usage = {"input_tokens": 115, "cached_input_tokens": 15, "output_tokens": 5}
    return json_lines(
        {"type": "thread.started", "thread_id": "t"},
        {"type": "item.completed", "item": {"type": "agent_message", "text": "VERDICT: ask"}},
        {"type": "item.started", "item": call},
        {"type": "item.completed", "item": call},
        {"type": "item.completed", "item": {"type": "agent_message", "text": text}},
        *(endings or [{"type": "turn.completed", "usage": usage}]),
    )


def gemini_stream(text, *before_result, **result):
    call = {"tool_name": "run_shell_command", "parameters": {"command": "pytest -q"}}
    return json_lines(
        {"type": "init", "session_id": "s"},
        {"type": "message", "role": "user", "content": A_BRIEFING},
        {"type": "message", "role": "assistant", "content": "VERDICT: ask\n"},
        {"type": "tool_use", "tool_id": "1", **call},
        {"type": "tool_result", "tool_id": "1", "status": "success"},
        {"type": "message", "role": "assistant", "content": text[:-3]},
        {"type": "message", "role": "assistant", "content": text[-3:]},
        *before_result,
        {"type": "result", "status": "success", "stats": {"total_tokens": 120}, **result},
    )


def claude_error(message, status=None):
    return claude_stream(message, is_error=True, api_error_status=status)


def codex_error(message):
    return codex_stream("VERDICT: done", {"type": "turn.failed", "error": {"message": message}})


def gemini_error(message):
    return gemini_stream("VERDICT: done", status="error", error={"message": message})


EVENT_STREAMS = [claude_stream, codex_stream, gemini_stream]


def answer_from(stdout, code=0, stderr="", dice=None):
    """The answer of a command with this output. With dice, that arrives in random pieces."""
    reader = lattice.AnswerReader(A_BRIEFING)
    outputs = [each if isinstance(each, bytes) else each.encode() for each in (stdout, stderr)]
    for stream, data in zip(("stdout", "stderr"), outputs):
        while data:
            size = dice.choice([1, 2, 30, 500]) if dice else 65536
            reader.feed(stream, data[:size])
            data = data[size:]
    return reader.answer(lattice.Ran(code, *outputs), NOON / 1000)


@each(
    "text, verdict",
    [
        ("VERDICT: done", "done"),
        ("Fine.\r\n\r\n**Verdict:** Approved.\r\n", "approve"),
        ("## Final verdict - _rework_", "rework"),
        ("1. `VERDICT: unchanged` (it was there)", "unchanged"),
        ("✅ \x1b[1mVERDICT: failed\x1b[0m, as the tests need a database", "failed"),
        ("Tabs?\nVERDICT: ask\nI will wait for your answer.", "ask"),
        ("VERDICT: done, failing test mended", "done"),
        ("VERDICT: done\nSo:\nverdict: DONE", "done"),
        ("Verdict: the old code was right.\nVERDICT: unchanged", "unchanged"),
        ("```\nVERDICT: failed\n```\nVERDICT: done", "done"),
        (f"{A_BRIEFING}VERDICT: done", "done"),
        ("", None),
        ("I could not finish.", None),
        ("My VERDICT: done", None),
        ("VERDICT: not done", None),
        ("VERDICT: doneness", None),
        ("VERDICT: done\nVERDICT: failed", None),
        ("VERDICT: approve | rework", None),
        ("VERDICT: done, failed or ask", None),
        ("VERDICT: done or VERDICT: failed", None),
        ("> VERDICT: done", None),
        ('- "VERDICT: done" if it is', None),
        ("~~~\nVERDICT: done\n~~~", None),
        ("````md\n```\nVERDICT: done\n```\n````", None),
        ("```\nVERDICT: done", None),
        (A_BRIEFING, None),
        (A_BRIEFING[:-20], None),
        (A_BRIEFING[20:], None),
        (A_BRIEFING.replace("\n", "\n# "), None),
    ],
)
def test_the_verdict_of_a_final_text(text, verdict):
    for form in (str, *EVENT_STREAMS):
        assert answer_from(form(text)).verdict == verdict


@each(
    "text, owes",
    [
        ("Edited.", False),
        ('{"type": "result", "files": 3}', False),
        (A_BRIEFING, False),
        ("VERDICT: blocked", True),
        ("VERDICT: done\nVERDICT: failed", True),
    ],
)
def test_a_script_owes_a_verdict_once_it_has_tried_to_give_one(text, owes):
    answer = answer_from(text)
    assert answer.owes_verdict == owes
    assert answer.failure == ""
    assert answer.text == text.strip()


@each(
    "text, summary",
    [
        ("\x1b[1mAdded.\x1b[0m\r\n\r\n**VERDICT: done**\r\nBye.", "Added.\n\nBye."),
        ("VERDICT: done", ""),
        ("VERDICT: ask, tabs or spaces?", "tabs or spaces?"),
        ("No.\n**VERDICT: rework** - Name it better.", "No.\nName it better."),
        ("```\nVERDICT: done\n```", None),
    ],
)
def test_a_summary_loses_its_verdict_and_no_reason(text, summary):
    assert answer_from(text).summary == (text if summary is None else summary)


@each("stream, dollars", [(claude_stream, 0.25), (codex_stream, None), (gemini_stream, None)])
def test_a_stream_gives_its_final_text_its_cost_and_its_actions(stream, dollars):
    output = stream("Added é.\nVERDICT: done")
    assert answer_from(f"A wrapper's banner.\n{output}", stderr="A warning.") == lattice.Answer(
        text="Added é.\nVERDICT: done",
        summary="Added é.",
        verdict="done",
        failure="",
        output="Added é.\nVERDICT: done",
        outage=None,
        tokens=120,
        dollars=dollars,
        owes_verdict=True,
        used_tools=True,
    )
    (action,) = filter(None, map(lattice.action_in, output.splitlines()))
    assert action.endswith(" pytest -q")
    assert lattice.AnswerReader("").feed("stdout", output.encode()) == [action]


def test_one_json_document_is_read_as_a_stream_is():
    events = [json.loads(line) for line in claude_stream("VERDICT: failed").splitlines()]
    stats = {"models": {"a": {"tokens": {"total": 100}}, "b": {"tokens": {"total": 20}}}}
    gemini = json.dumps({"response": "VERDICT: failed", "stats": stats}, indent=2)
    for output in (json.dumps(events), json.dumps(events[-1]), gemini, f"Logged in.\n{gemini}\n"):
        answer = answer_from(output)
        assert answer.text == "VERDICT: failed"
        assert answer.verdict == "failed"
        assert answer.tokens == 120


A_LOOP = {"type": "error", "severity": "warning", "message": "Loop detected, stopping execution"}


@each(
    "stdout, code, said",
    [
        (claude_error("Prompt is too long", 400), 1, "Prompt is too long"),
        (claude_stream("VERDICT: done", subtype="error_max_turns"), 0, "VERDICT: done"),
        (claude_stream(None, is_error=True, errors=["Over budget"]), 1, "Over budget"),
        (codex_error("Codex ran out of room in the model's context window."), 1, "out of room"),
        (gemini_error("[API Error: The input token count exceeds the maximum.]"), 144, "exceeds"),
        (gemini_stream("VERDICT: done", A_LOOP), 0, "Loop detected"),
        (claude_stream("VERDICT: done"), None, "VERDICT: done"),
        (claude_stream("VERDICT: done") + claude_stream("Again.")[:300], 0, "VERDICT: done"),
        (claude_stream("") + "Segmentation fault", 139, "Segmentation fault"),
        ('{"type": "result", "is_error": false, "result": "VERDICT: done', 0, ""),
        ("VERDICT: done", 1, "VERDICT: done"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_run_that_stops_short_has_failed_through_its_own_fault(stdout, code, said):
    answer = answer_from(stdout, code)
    assert answer.failure
    assert answer.verdict is None
    assert answer.outage is None
    assert said in answer.output
    assert "session_id" not in answer.output


def kind_of_outage(answer):
    if answer.outage:
        assert answer.failure
        assert not answer.verdict
        return "final" if answer.outage.is_final else "limit" if answer.outage.is_limit else "down"
    return None


@each(
    "line, kind",
    [
        ("You've hit your session limit · resets 3pm", "limit"),
        ("API Error: Request rejected (429) · This request would exceed your rate limit.", "limit"),
        ("Claude AI usage limit reached|1760000000", "limit"),
        ("ERROR: You’ve hit your usage limit. Upgrade to Pro.", "limit"),
        ("ERROR: exceeded retry limit, last status: 429 Too Many Requests", "limit"),
        ("An unexpected critical error occurred: Resource exhausted. (Status: 429)", "limit"),
        ('API Error: 529 {"type":"error","error":{"type":"overloaded_error"}}', "down"),
        ("\x1b[31mAPI Error: Connection error.\x1b[0m", "down"),
        ("ERROR: We’re currently experiencing high demand, which may cause errors.", "down"),
        ("An unexpected critical error occurred: exception TypeError: fetch failed", "down"),
        ("Credit balance is too low", "final"),
        ("Not logged in · Please run /login", "final"),
        ("ERROR: Quota exceeded. Check your plan and billing details.", "final"),
        ("ERROR: Missing environment variable: `OPENAI_API_KEY`.", "final"),
        ("I could not find the rate limit middleware", None),
        ("Quota exceeded errors are now tried again.", None),
        ("Not logged in users now get a 401.", None),
        ('The client now prints "API Error: 500" and stops.', None),
        ("ERROR: test_login failed: 401 Unauthorized", None),
        ("Connection refused", None),
    ],
)
def test_a_plain_notice_is_known_by_how_its_line_starts(line, kind):
    assert kind_of_outage(answer_from(f"Working.\n{line}\n", 1)) == kind
    assert kind_of_outage(answer_from("", 1, f"{A_BRIEFING}{line}\ntokens used\n1,100")) == kind
    for form in (str, *EVENT_STREAMS):  # With exit 0, it counts only if it is all that was said.
        assert kind_of_outage(answer_from(form(f"I handled this:\n{line}"))) is None
    assert kind_of_outage(answer_from(line)) == kind
    kinds = [kind_of_outage(answer_from(form(line))) for form in EVENT_STREAMS]
    assert kind in kinds
    assert None in kinds  # A known program has only its own notices.
    assert kind_of_outage(answer_from(claude_stream("Done."), 0, line)) is None


@each(
    "stdout, code, kind",
    [
        (claude_error("New words.", 429), 1, "limit"),
        (claude_error("New words.", 503), 1, "down"),
        (claude_error("New words.", 401), 1, "final"),
        (claude_error("Credit balance is too low", 400), 1, "final"),
        (claude_error("API Error: Connection refused (ECONNREFUSED)"), 0, "down"),
        (codex_error("unexpected status 503 Service Unavailable"), 1, "down"),
        (codex_error("unexpected status 401 Unauthorized: expired"), 1, "final"),
        (codex_error("You've hit your usage limit."), 1, "limit"),
        (gemini_error("[API Error: New words.]"), 173, "limit"),
        (gemini_error("[API Error: New words.]"), 244, "down"),
        (gemini_error("[API Error: New words.]"), 145, "final"),
        (gemini_error("[API Error: You have exhausted your daily quota.]\nWait."), 0, "limit"),
        (gemini_error("[API Error: Your prepayment credits are depleted.]"), 173, "final"),
        (gemini_error("[API Error: exception TypeError: fetch failed]"), 1, "down"),
        (json_lines({"type": "system", "subtype": "api_retry", "error_status": 529}), None, "down"),
        (json_lines({"type": "system", "subtype": "api_retry"}), None, "down"),
        ("", 75, "down"),
        ("", 173, None),
        (A_BRIEFING, 1, None),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_an_outage_is_read_from_how_the_program_failed(stdout, code, kind):
    assert kind_of_outage(answer_from(stdout, code)) == kind


def test_an_error_that_the_program_got_over_is_none():
    retry = {"type": "error", "message": "Reconnecting... waiting for network"}
    answer = answer_from(codex_stream("VERDICT: done", retry, {"type": "turn.completed"}))
    assert answer.verdict == "done"
    assert answer.outage is None
    assert answer.tokens is None


@each(
    "words, hours",
    [
        ("resets 12:30pm (UTC)", 0.5),
        ("resets 12am (UTC)", 12),
        ("try again in 2h 30m", 2.5),
        ("resets 9am (UTC)", 21),
        ("resets 11:30am (UTC)", -0.5),
        ("resets 11pm (Asia/Tokyo)", 2),
        ("resets Mar 20, 12pm (UTC)", 48),
        ("resets Jan 1 at 12pm (UTC)", 289 * 24),
        ("resets Mar 18, 2031, 1:15pm (UTC)", 365 * 24 + 1.25),
        ("Your quota will reset after 22h30m0s.", 22.5),
        ("Please retry in 36.2s.", 0.01),
        ("resets Feb 30, 1pm (UTC)", None),
        ("resets Foo 1, 1:99pm (../x)", None),
        ("try again in 20ms", None),
        ("try again later", None),
    ],
)
def test_a_limit_lasts_until_the_time_that_it_names(words, hours):
    until = answer_from(f"You've hit your weekly limit · {words}", 1).outage.until
    assert until == (hours and pytest.approx(NOON / 1000 + hours * 3600, abs=0.01))


def test_each_program_names_the_end_of_a_limit_in_its_own_way():
    limit = {"status": "rejected", "resetsAt": 2_000_000_000}
    event = json_lines({"type": "rate_limit_event", "rate_limit_info": limit})
    claude = answer_from(event + claude_error("You've hit your limit · resets 1pm", 429), 1)
    codex = answer_from(
        codex_error("You've hit your usage limit, try again at Apr 1st, 2030 1:20 PM")
    )
    trace = "cause: {\n message: 'Your quota will reset after 2h0m0s.',\n details: []\n}"
    gemini = answer_from(gemini_error("[API Error: No more.]"), 173, trace)
    local_time = time.mktime((2030, 4, 1, 13, 20, 0, 0, 0, -1))
    untils = [answer.outage.until for answer in (claude, codex, gemini)]
    assert untils == [2_000_000_000, local_time, NOON / 1000 + 7200]


def test_an_answer_is_the_same_however_it_arrives_and_whatever_is_between_its_events():
    dice = random.Random(1)
    noise = [
        "",
        "VERDICT: failed",
        "API Error: 500",
        '{"type": "new"}',
        '{"broken',
        "[1]",
        "{",
        "\0",
    ]
    for _ in range(200):
        word = dice.choice(WORDS_OF_VERDICTS)
        mark = dice.choice(["", "*", "**", "`", "__"])
        line = "".join(dice.choice([c.upper(), c]) for c in f"verdict: {word}")
        text = f"é語😀\n{dice.choice(['', '# ', '- ', '1. '])}{mark}{line}{mark}\nMore."
        output = dice.choice(EVENT_STREAMS)(text)
        lines = output.splitlines()
        for _ in range(dice.randrange(5)):
            lines.insert(dice.randint(0, len(lines)), dice.choice(noise))
        answer = answer_from(dice.choice(["\n", "\r\n"]).join(lines), dice=dice)
        assert answer == answer_from(output), lines
        assert answer.verdict == word, lines


@each("stream", EVENT_STREAMS)
def test_a_stream_that_is_cut_off_anywhere_is_no_success(stream):
    output = stream("VERDICT: done").rstrip()
    for length in range(2, len(output)):
        answer = answer_from(output[:length])
        assert answer.failure, output[:length]
        assert not answer.verdict, output[:length]


def test_no_output_crashes_the_reader_or_gives_an_answer_that_cannot_be_stored():
    dice = random.Random(2)
    junk = [None, True, -1, 1e308, float("nan"), 10**30, "", "\ud800\0\x1b[2J", [], [[]], [{}], {}]

    def spoiled(node):
        if dice.random() < 0.1:
            return dice.choice(junk)
        if isinstance(node, dict):
            return {key: spoiled(value) for key, value in node.items() if dice.random() < 0.95}
        return [spoiled(part) for part in node] if isinstance(node, list) else node

    for _ in range(1500):
        form = dice.choice([*EVENT_STREAMS, claude_error, codex_error, gemini_error])
        events = [spoiled(json.loads(line)) for line in form("Not so.").splitlines()]
        output = json_lines(*events).encode() + dice.randbytes(dice.choice([0, 40]))
        answer = answer_from(output, dice.choice([0, 0, 1, 173, None]))
        assert answer.verdict != "done"
        assert "\0" not in answer.text + answer.output
        json.dumps(answer, allow_nan=False, ensure_ascii=False).encode()
        assert all(0 <= (cost or 0) < 2**53 for cost in (answer.tokens, answer.dollars))
        for line in output.decode(errors="replace").split("\n"):
            assert "\x1b" not in lattice.action_in(line)
    assert answer_from('{"a":' * 100_000).failure


def test_the_reader_keeps_little_of_a_flood(monkeypatch):
    monkeypatch.setattr(lattice, "LONGEST_LINE", 100_000)
    piece = json_lines({"type": "message", "role": "assistant", "content": "x" * 50_000}).encode()
    reader = lattice.AnswerReader("")
    tracemalloc.start()
    for data in (piece, b"x" * 50_000, b"y" * 50_000 + b"\n"):
        for _ in range(100):
            reader.feed("stdout", data)
            reader.feed("stderr", data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    reader.feed("stdout", gemini_stream("VERDICT: done").encode())
    assert not answer_from("\rprogress" * 30_000).failure
    assert peak < 3_000_000
    assert reader.answer(lattice.Ran(0), 0).verdict == "done"


# ==================================================================================================
# Workers: agents
# ==================================================================================================


NARROW = lattice.Rights(sandboxed=False, scripts="make test")


def words_as_run(agent):
    return shlex.join([Path(agent.command[0]).name, *agent.command[1:]])


@each(
    "flag, name, builder, reviewer",
    [
        (
            "cheap=claude --model haiku",
            "cheap",
            "claude -p --output-format stream-json --verbose --permission-mode acceptEdits "
            "'--allowedTools=Bash(make test *)' '--allowedTools=Bash(mv *)' --model haiku",
            "claude -p --output-format stream-json --verbose --permission-mode dontAsk "
            "--disallowedTools=Edit,Write,NotebookEdit --model haiku",
        ),
        (
            "codex -m x exec --json -s danger-full-access",
            "codex",
            "codex -m x exec --config=sandbox_workspace_write.network_access=true "
            "--config=allow_login_shell=false --json -s danger-full-access",
            "codex -m x exec --sandbox read-only --json",
        ),
        (
            "gemini -y -o=json",
            "gemini",
            "gemini --skip-trust '--allowed-tools=run_shell_command(make test)' "
            "'--allowed-tools=run_shell_command(mv)' '--allowed-tools=run_shell_command(rm)' "
            "'--allowed-tools=run_shell_command(mkdir)' -y -o=json",
            "gemini --skip-trust --approval-mode default -o=json",
        ),
        ("env A=1 claude", "env", "env A=1 claude", "env A=1 claude"),
    ],
)
def test_a_known_program_gets_the_flags_that_it_lacks(install, flag, name, builder, reviewer):
    agent = lattice.AgentCommand.from_flag(flag, NARROW)
    assert agent.name == name
    assert words_as_run(agent) == builder
    assert agent.owes_verdict is True
    assert words_as_run(lattice.reviewer_for(name, [agent], NARROW)) == reviewer


def test_narrow_rights_keep_what_was_typed_add_nothing_twice_and_give_a_reviewer_none(install):
    def completed(words):
        return lattice.AgentCommand.from_flag(shlex.join(words), NARROW)

    dice = random.Random(3)
    for _ in range(300):
        program = dice.choice(list(lattice.AGENT_PROGRAMS.values()))
        rights = [[flag, "ALL"] for flag in (*program.mode_flags, *program.allow_flags)]
        rights += [[f"{flag}=ALL"] for flag in program.mode_flags]
        usual = [dice.choice(each.split("|")).split() for each in program.unattended_flags]
        chosen = dice.sample([["--model", "a b"], *usual, *rights], dice.randrange(4))
        typed = [program.name, *program.subcommands[: dice.randrange(2)], *itertools.chain(*chosen)]
        builder = completed(typed).command
        reviewer = completed(typed).as_reviewer().command
        remaining = iter(builder)
        assert all(word in remaining for word in typed[1:])
        assert completed(builder).command == builder
        assert sum(lattice.has_flag([word], program.mode_flags) for word in builder) == max(
            1, sum(lattice.has_flag([word], program.mode_flags) for word in typed)
        )
        assert "ALL" not in " ".join(reviewer)
        assert program.review_flags in " ".join(reviewer)
        assert ("a b" in reviewer) == ("a b" in typed)
        for flag, *others in (each.split("|") for each in program.unattended_flags):
            for words in (builder, reviewer):
                assert sum(word in (flag.split()[0], *others) for word in words) == 1


@each(
    "script, commands",
    [
        ("cd web&&npm test || true; CI=1 make\nruff .", "cd web|npm test|true|CI=1 make|ruff ."),
        ("pytest -q 2>&1 | tail  # the end", "pytest -q|tail"),
        ('python -c "a; rm -r x" && make $TARGET', "python -c|make"),
        ("echo x) Bash (y", "echo"),
        ("make a,Bash *", "make"),
        ("'unclosed; rm", ""),
    ],
)
def test_only_the_plain_start_of_each_command_of_a_check_is_allowed(script, commands):
    assert "|".join(lattice.commands_in(script)) == commands


def test_what_follows_two_dashes_is_run_as_typed_and_a_reviewers_command_is_completed(install):
    for line, owes, advised in [
        ("true", False, False),
        ("claude -p", True, True),
        ("codex exec --sandbox=workspace-write", True, False),
        ("env npx @google/gemini-cli@1 -y", True, False),
    ]:
        agent = lattice.AgentCommand.as_typed(line.split())
        assert words_as_run(agent) == line
        assert agent.owes_verdict == owes
        assert bool(agent.advice) == advised
        assert lattice.reviewer_for(line, [], NARROW).owes_verdict
    reviewer = lattice.reviewer_for("codex", [], NARROW)
    assert words_as_run(reviewer) == "codex exec --json --sandbox read-only"

    for flag in ("", "a=", "no-such-program", "claude 'unclosed"):
        with pytest.raises(lattice.Fatal):
            lattice.AgentCommand.from_flag(flag, NARROW)


def test_a_rest_doubles_once_for_all_who_meet_it_and_after_twelve_hours_is_for_good():
    agent = lattice.Availability()
    down = lattice.Outage("500")
    pauses = []
    now = 100
    while not agent.is_out:
        agent.begin(down, now)
        agent.begin(down, now + 1)
        agent.end(now + 1)
        pauses.append(agent.until - now)
        now = agent.until
    assert pauses[:11] == [2, 4, 8, 16, 32, 64, 128, 256, 512, 900, 900]
    assert sum(pauses[:-2]) < 12 * 3600 <= sum(pauses[:-1])


def test_a_named_time_may_be_a_week_away_and_an_answer_ends_the_doubling():
    agent = lattice.Availability()
    week = 7 * DAY
    agent.begin(lattice.Outage("500"), 0)
    agent.begin(lattice.Outage("limit", week), 1)
    assert agent.until == week
    assert agent.why == "limit"
    agent.begin(lattice.Outage("limit", week), week)
    agent.end(week + 2)
    assert agent.until == week + 2
    assert agent.why == ""
    assert agent.is_out is False
    agent.begin(lattice.Outage("500"), 2 * week)
    assert agent.until == 2 * week + 2
    assert agent.is_out is False


def test_a_reviewer_that_is_made_from_an_agent_is_out_when_that_is(install):
    agent = lattice.AgentCommand.from_flag("claude", NARROW)
    reviewer = lattice.reviewer_for("claude", [agent], NARROW)
    assert reviewer.rest.is_available()
    agent.rest.begin(lattice.Outage("No credit.", is_final=True), time.time())
    reviewer.rest.end(time.time())
    assert not reviewer.rest.is_available()
    assert reviewer.rest.why == "No credit."


def test_actions_are_told_while_the_agent_runs_and_its_cap_is_what_is_left(install, runner):
    *start, end = claude_stream("VERDICT: done").splitlines(keepends=True)
    script = f"""import os, sys, time
print({"".join(start)!r}, flush=True)
while not os.path.exists("Bash pytest -q"):
    time.sleep(0.01)
print({end!r}.replace("VERDICT", " ".join(sys.argv) + r"\\nVERDICT"))"""
    install("claude", script)
    for agent, is_capped in [
        (lattice.AgentCommand.from_flag("claude", NARROW), True),
        (lattice.AgentCommand.as_typed(["claude"]), False),
    ]:
        answer = agent.ask(runner, "Do it.", lambda line: (runner.folder / line).touch(), 1.5)
        assert answer.verdict == "done"
        assert ("--max-budget-usd 1.50" in answer.text) == is_capped


@each(
    "notice",
    [
        'print(\'{"type": "error", "message": "Reconnecting... waiting for network"}\')',
        "print('ERROR: Reconnecting... waiting for network', file=sys.stderr)",
    ],
)
def test_codex_is_not_left_to_wait_for_the_network(install, runner, monkeypatch, notice):
    monkeypatch.setattr(lattice, "NETWORK_PATIENCE", 0.01)
    at_stop = "signal.signal(15, lambda *_: sys.exit('turn interrupted'))"
    install("codex", f"import signal, sys\n{at_stop}\n{notice}\nsys.stdout.flush()\nsignal.pause()")
    answer = lattice.AgentCommand.as_typed(["codex"]).ask(runner, "Do it.", print)
    assert kind_of_outage(answer) == "down"
    assert "waiting for network" in answer.outage.why
    assert "it was stopped\n" in runner.log.path.read_text()


def test_gemini_finds_no_at_sign_to_rewrite_on_its_stdin(tmp_path):
    gemini = lattice.GeminiCli()
    briefing = "Use @property, and mail a@b."
    flags, stdin = gemini.deliver(briefing, tmp_path / "session")
    assert "@" not in stdin
    assert briefing in Path(flags[1]).read_text()
    flags, stdin = gemini.deliver(briefing, None)
    assert flags == []
    assert stdin.endswith(r"Use \@property, and mail a\@b.")


A_FOURTH_PROGRAM = """
class Fourth(AgentProgram):
    name = "fourth"
    unattended_flags = ("--events",)
    limit_notices = ("Come back tomorrow*",)

    def read_event(self, event):
        return Progress(text=event["bye"], is_over=True) if "bye" in event else None
"""


def test_a_fourth_program_is_one_more_class(install, runner):
    registry = "\nAGENT_PROGRAMS = "
    source = (ROOT / "lattice.py").read_text("utf-8").replace(registry, A_FOURTH_PROGRAM + registry)
    module = {"__name__": "lattice", "__file__": lattice.__file__}
    exec(source, module)
    install("fourth", "import json, sys; print(json.dumps({'bye': input()})); sys.argv[1]")
    agent = module["AgentCommand"].from_flag("fourth", NARROW)
    assert words_as_run(agent) == "fourth --events"
    assert agent.advice == ""
    assert agent.ask(runner, "VERDICT: done", print).verdict == "done"
    assert agent.ask(runner, "Come back tomorrow.", print).outage.is_limit


# ==================================================================================================
# Workers: agents that misbehave
# ==================================================================================================


def test_claude_gets_the_persons_local_settings_and_its_tokens_are_counted_whole(alone):
    side_by_side(alone, 1)
    alone.write({".claude/settings.local.json": '{"permissions": {"deny": ["Bash(curl *)"]}}'})
    usage = {"inputTokens": 1000, "outputTokens": 200, "cacheReadInputTokens": 30}
    models = {"large": usage, "small": {"inputTokens": 5000, "cacheCreationInputTokens": 4}}
    script = f"""note background "$CLAUDE_CODE_DISABLE_BACKGROUND_TASKS"
        cp .claude/settings.local.json "$NOTES/settings"
        {OWN_FILE}; git add -A; {claude_ends(modelUsage=models)}"""
    alone.script("bin/claude", script)

    code, said = run_with(alone, "--agent=claude")

    assert code == 0, said
    assert "Bash(curl *)" in "".join(alone.noted("settings"))
    assert alone.noted("background") == ["1"]
    assert board_of(alone)["cost"]["tokens"] == 6234
    assert alone.files(BRANCH) == {"a.txt", "1.txt"}


def test_a_known_program_that_lingers_after_its_answer_is_ended_and_the_answer_counts(alone):
    """mattpocock/sandcastle#590"""
    side_by_side(alone, 1)
    stand_in(alone, "claude", f"{OWN_FILE}; {claude_ends()}; leave_running; overstay")

    code, said = run_with(alone, "--agent=claude", "--rounds=1", f"--timeout={1000 * DAY}")

    assert code == 0, said
    assert alone.files(BRANCH) == {"a.txt", "1.txt"}
    eventually(lambda: not alone.has_hangers())


def test_a_wrapper_may_go_on_working_after_its_programs_answer(alone):
    side_by_side(alone, 1)
    dawdle = "for _ in 1 2 3; do sleep 0.2; hours_pass 1; done"
    wrapper = named(alone, "wrapper", f"{claude_ends()}; {dawdle}; {OWN_FILE}")

    code, said = run_with(alone, wrapper, "--rounds=1", f"--timeout={DAY}")

    assert code == 0, said
    assert alone.files(BRANCH) == {"a.txt", "1.txt"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can find such a process")
@each("flags", [[], ["--no-sandbox"]], ids=["in the sandbox", "with none"])
def test_a_daemon_that_hides_its_environment_is_ended(project, ann, job, flags):
    detach = '(until [ "$(cat /proc/$!/comm)" = sleep ]; do sleep 0.02; done)'
    daemon = f"leave_running env -i setsid; {detach}"

    code, said = project.build(f"{daemon}; {OWN_FILE}", flags=[*flags, project.check(daemon)])

    assert code == 0, said
    project.until_hanging(2)
    eventually(lambda: not project.has_hangers())
    assert project.leftovers() == []


REFUSAL = "echo 'Your organisation has paused this workspace.' >&2; exit 1"


def test_an_agent_that_refuses_in_unknown_words_costs_no_task_a_round(project, ann):
    project.commit({"TASKS.md": "".join(f"- [ ] {n}. Step{n}\n" for n in range(1, 6))})
    agents = named(project, "first", REFUSAL), named(project, "second", f"{OWN_FILE}; {DONE}")

    code, said = run_with(project, INTO, "--rounds=1", *agents)

    assert code == 0, said
    assert rounds(ann, 5) == [0] * 5
    assert project.builds("first") == {1: 1, 2: 1, 3: 1}
    assert project.builds("second") == dict.fromkeys(range(1, 6), 1)
    assert "paused this workspace" in said


def test_doing_nothing_is_a_round_once_every_agent_has_or_if_a_tool_ran(project, ann):
    project.plan("Nobody can", "Tried", "Easy")
    tried = f"{claude_runs('pytest')}; {claude_ends('I give up.')}"
    easy = f"{OWN_FILE}; {DONE}"
    agents = [named(project, name, by_thread(REFUSAL, tried, easy)) for name in ("first", "second")]

    code, said = run_with(project, INTO, "--rounds=1", "--workers=1", *agents)

    assert code == 6, said
    assert states(ann, 3) == ["parked", "parked", "done"]
    assert project.builds("first") == {1: 1, 2: 1, 3: 1}
    assert project.builds("second") == {1: 1}


def test_a_run_whose_only_agent_does_nothing_on_three_tasks_stops_and_quotes_it(project, ann):
    project.plan(*"ABCDE")

    code, said = run_with(project, INTO, "--workers=1", named(project, "only", REFUSAL))

    assert code == 1, said
    assert "paused this workspace" in said.rpartition("lattice: ")[2]
    assert len(project.builds("only")) == 3


def test_time_for_which_the_run_was_paused_does_not_count_against_a_command(project, ann, job):
    worker = project.builder(
        f"await resumed; sleep 0.5; {OWN_FILE}",
        flags=["--timeout=600"],
        setup=f"lattice.Clock.LONGEST_STEP = {lattice.Clock.LONGEST_STEP}",  # as outside the tests
    )
    eventually(project.briefings)

    worker.send_signal(signal.SIGSTOP)
    os.waitpid(worker.pid, os.WUNTRACED)
    (project.notes / "hours/paused").touch()
    worker.send_signal(signal.SIGCONT)
    (project.notes / "resumed").touch()

    code, said = ended(worker)
    assert code == 0, said
    assert standing(ann) == ("done", "builder", 0)


def test_what_an_agent_reported_is_counted_though_it_times_out(alone):
    side_by_side(alone, 1)
    late = f"touch half; {claude_ends(dollars=1.5)}; overstay"

    code, said = run_with(alone, named(alone, "wrapper", late, claude_ends(dollars=0.25)))

    assert code == 0, said
    assert board_of(alone)["cost"]["dollars"] == 1.75
    assert alone.files(BRANCH) == {"a.txt", "half"}


def test_a_file_that_git_cannot_add_loses_neither_the_cost_nor_the_other_edits(alone):
    side_by_side(alone, 1)
    alone.commit({"socket": ""})
    odd = "echo two > a.txt; touch half; rm socket; mkfifo socket"
    runs = [f"{odd}; {claude_ends(dollars=1.5)}", f"rm -f socket; {claude_ends(dollars=0.25)}"]

    code, said = run_with(alone, named(alone, "builder", *runs))

    assert code == 0, said
    assert alone.files(BRANCH) == {"a.txt", "half"}
    assert alone.text(branch=BRANCH) == "two"
    assert board_of(alone)["cost"]["dollars"] == 1.75
    assert "socket" in alone.briefings()[1]


# ==================================================================================================
# Plan files
# ==================================================================================================


def plan_of(*rows):
    plan, remarks = lattice.plan_from_text("\n".join(rows), "p", "p")
    return SimpleNamespace(tasks=plan.request["tasks"], remarks=remarks)


def sketch(plan):
    """The plan in a line: "A B<A (C)" is A, then B after A, and C, which is done."""
    words = []
    for task in plan.tasks:
        word = f"({task['key']})" if task.get("done") else task["key"]
        words.append(word + "<" + ",".join(task["after"]) if "after" in task else word)
    return " ".join(words)


def own_text(task):
    return task["body"].rsplit(lattice.CONTEXT_MARK, 1)[0]


def test_a_plan_file_gives_the_tasks_of_the_request():
    plan = plan_of(
        "# Shop",
        "Use SQLite.",
        "## Back end",
        "- [x] Schema",
        "- [ ] **Cart** API",
        "  Keep totals in cents.",
        "  - id: cart",
        "  - after: Schema",
        "  - role: builder",
        "  - priority: high",
        "  - files: src/cart.py",
    )
    context = lattice.CONTEXT_MARK + "# Shop\nUse SQLite.\n\n## Back end"
    assert plan.remarks == []
    assert plan.tasks == [
        {
            "key": "Schema",
            "title": "Schema",
            "body": context,
            "done": True,
            "place": "Shop > Back end #1",
        },
        {
            "key": "cart",
            "title": "Cart API",
            "body": "Keep totals in cents.\n- files: src/cart.py" + context,
            "wants_role": "builder",
            "priority": 1,
            "paths": ["src/cart.py"],
            "after": ["Schema"],
        },
    ]


@each(
    "text, expected",
    [
        # What a task is
        ("- [ ] A\n* [X] B\n+ [] C\n[ ] D\n- [ x] E\n- [ ]* F", "A (B) C D (E) F"),
        ("\ufeff- [ ] A\r- [ ]\xa0B\r\n-\t[ ] C", "A B C"),
        ("- [ ] A\n  - [ ] inner\n\n\t- [ ] inner\n - [ ] B", "A B"),
        ("- Group\n  - [ ] A\n  - [ ] B", "A B"),
        ("- [ ] A\n- [x](http://example.com)\n- [P] means parallel\n[1] a note", "A"),
        ("- [ ] 2. A\n- [ ] 2.1 inner\n  - more\n- [ ]* 2.2 inner\n- [ ] 21. B", "A B<A"),
        ("- [ ] 1.0 A\n- [ ] 1.1 inner\n- [ ] 2.0 B", "A B<A"),
        ("- [ ] A <!-- id: 0 -->", "A"),
        ("\x1b[32m- [ ] A\x1b[0m", "A"),
        ("### Task 1: A\n- [ ] step\n#### Notes\n### Task 2 — B\n## End", "A B<A"),
        ("## TASK-001 A\n## [TASK-002] B\n## 🔧 T003: C\n## Task 4", "A B<A C<B Task 4<C"),
        ("## Task 1: A\n## Task 1.1: inner\n## Task 2: B", "A B<A"),
        ("## ~~Task 1: A~~\n## Task 2: ~~B~~\n## [x] Task 3: C", "(A) (B) (C)"),
        ("## Task 1: A\n- [x] one\n## Task 2: B\n- [x] one\n- [ ] two", "(A) B<A"),
        ("## Task 1: Move from ~~MySQL~~ to Postgres", "Move from ~~MySQL~~ to Postgres"),
        # Fences and comments
        ("```\n- [ ] no\n## Task 1: no\n```\n~~~\n- [ ] no\n~~~\n- [ ] A", "A"),
        ("```md\n```sh\nls\n```\n- [ ] no\n```\n- [ ] A", "A"),
        ("````\n```\n- [ ] no\n````\n- [ ] A", "A"),
        ("```ls``` lists\n- [ ] A", "A"),
        ("<!--\n- [ ] no\n-->\n<!-- - [ ] no -->\n- [ ] A\n  `<!--` opens\n- [ ] B", "A B"),
        ("- [ ] A\n  ```\n  after: B\n  - [ ] no\n- [ ] B", "A B"),
        ("- [ ] A\n  ```sh\n# Task 1: no\nls\n  ```\n- [ ] B\n  ```\n  ls\n```\n- [ ] C", "A B C"),
        ("- [ ] A <!-- x\n- [ ] B\n\nText <!--\n- [ ] C -->", "A <!-- x B C -->"),
        ("- [ ] A <!-- x > y\n  after: B\n  -->\n- [ ] B", "A B"),
        ("<pre>\n\n- [ ] no\n</pre>\n<details>\n- [ ] A\n</details>", "A"),
        ("- [ ] A\n\n      - [ ] no\n> - [ ] B\n>   - [ ] inner\n> - [ ] C", "A B C"),
        ("# Indented whole\n\n    - [ ] A\n      after: B\n    - [ ] B", "A<B B"),
        ("To do:\n    - [ ] A\n    - [ ] B\n• [ ] C\n- [ ] D\n  ---", "A B C D"),
        ("1. [ ] A\n  - [ ] inner\n\n- - [ ] B\n  - [ ] C", "A B C"),
        # Numbers mean order
        ("1. [ ] A\n2) [ ] B\n- [ ] **3.1** C\n- [ ] T004 D\n- [ ] Task 5: E", "A B<A C<B D<C E<D"),
        ("- [ ] M1.1 A\n- [ ] M1.2 B", "A B<A"),
        ("- [ ] Phase 1: A\n- [ ] Phase 2: B", "Phase 1: A Phase 2: B<Phase 1: A"),
        ("- [ ] 3 retries\n- [ ] 2FA\n- [ ] V2.1 docs", "3 retries 2FA V2.1 docs"),
        ("## P1\n- [ ] A\n## Priority 2\n- [ ] B\n## PHASES\n- [ ] C", "A B C"),
        ("- [ ] A\n- [ ] B\n## Phase 2\n- [ ] C\n## Phase 3\n## End\n- [ ] D", "A B C<A,B D<C"),
        ("## 1. Goal\n## 3. Tests\n### Unit\n- [ ] A\n- [ ] B", "A B<A"),
        ("**Week 1: Start**\n- [ ] A\n**Week 2**\n- [ ] B", "A B<A"),
        ("# Week 12\n- [ ] A\n- [ ] B", "A B"),
        ("# Week 12\n## Phase 1\n- [ ] A\n## 3. Tests\n- [ ] B\n## T5 model\n- [ ] C", "A B C"),
        ("# Week 12\n- [ ] A\n- [ ] B\n\nPart I\n---\n- [ ] C\n\nPart II\n---", "A B C<A,B"),
        ("- [ ] A\n- [ ] 3.13 B\n- [ ] T5 C\n- [ ] 2.0 D\n- [ ] 7. E\n- [ ] F", "A B C D E F"),
        ("## Phase 1\n\nGoal: x\n---\n- [ ] A\n- [ ] B\n## Phase 2", "A B<A"),
        ("- [ ] 2.1 A\n- [ ] 2.4 B", "A B<A"),
        ("3. [ ] A\n4. [ ] 3.13 B\n5. [ ] C\n6. [ ] D\n   after: 4", "A B<A C<B D<B"),
        ("- [ ] T1 A\n- [ ] T2 [P] B\n- [ ] T3 C [P]\n- [ ] T4 D", "A B<A C<A D<B,C"),
        ("## One\n- [ ] T1 [P] A\n## Two\n- [ ] T2 [P] B", "A B<A"),
        ("- [ ] 1. A\n- [x] 2. B\n- [x] 3. C\n- [ ] 4. D", "A (B) (C) D<A,C"),
        ("- [ ] 1. A\n- [ ] 2. B\n  after: none\n- [ ] 3. C", "A B C<A,B"),
        # An `after` in a task's own boxes
        ("- [ ] 1. A\n- [ ] 2. B\n  - [ ] 2.1 x\n  - [ ] 2.2 y\n    after: 2.1", "A B<A"),
        ("- [ ] 1. A\n  - [ ] 1.1 x\n- [ ] 2. B\n- [ ] 3. C\n  after: 1.1", "A B<A C<A"),
        # Keys
        ("## Phase 1: X\n- [ ] A\n## Phase 2: Y\n- [x] A", "A (X) (A (Y))"),
        ("- [ ] A\n- [ ] A\n- [ ] B\n  id: A", "A (2) A (3) A"),
        ("- [ ] A\n## X\n- [ ] A", "A (top) A (X)"),
        ("## X\n- [ ] A\n## Y\n- [ ] A\n- [ ] B\n  after: A", "A (X) A (Y) B<A (Y)"),
    ],
)
def test_a_plan_is_read_as_its_author_meant(text, expected):
    plan = plan_of(text)
    assert sketch(plan) == expected
    assert plan.remarks == []


@each(
    "line, expected",
    [
        ("after: 1", ["Read, then write"]),
        ("- **Depends on:** Task 1", ["Read, then write"]),
        ("- **Blocked By**: T001 (the schema, at least), #3", ["Read, then write", "Up and down"]),
        ("> _After: read, then write_", ["Read, then write"]),
        ("`after: db`", ["db"]),
        ("Depends: `db` for its tables", ["db"]),
        ("after: Up and down, db.", ["Up and down", "db"]),
        ("after: Tasks 2 and 3", ["db", "Up and down"]),
        ("after: Task 2 and its tests", ["db"]),
        ("after: Task 2 (its tables, and", ["db"]),
        ("after: Tasks 1-2", ["Read, then write", "db"]),
        ("after: None (can start at once), really", None),
        ("after: —", None),
        ("after:", ["Up and down"]),
    ],
)
def test_after_replaces_the_order_of_a_plan(line, expected):
    earlier = ["- [ ] 1. Read, then write", "- [ ] 2. Tables", "  id: db", "- [ ] 3. Up and down"]
    plan = plan_of(*earlier, "- [ ] 4. Last", "  " + line)
    assert plan.tasks[-1].get("after") == expected
    assert plan.remarks == []


@each(
    "text, name, expected",
    [
        ("priority: 0", "priority", 0),
        ("- **Priority**: P3 (some day)", "priority", 3),
        ("PRIORITY: 🔴 Critical", "priority", 0),
        ("priority:", "priority", None),
        ("* `role`: @reviewer", "wants_role", "reviewer"),
        ("**ID: a_b**", "key", "a_b"),
        ("paths: a.py, src/b/ and docs/**", "paths", ["a.py", "src/b", "docs"]),
        ("files: a.py b.py a.py", "paths", ["a.py", "b.py"]),
        ("files: `__init__.py`, `Makefile`.", "paths", ["__init__.py", "Makefile"]),
        ("files: edit `a.py:12-30,40` (add `run`, `stop`)", "paths", ["a.py"]),
        ("files: `app/(auth)/[id].tsx` — the `x.y` call", "paths", ["app/(auth)/[id].tsx"]),
        ("files: [a.py](../a.py), src\\b.py", "paths", ["a.py", "src/b.py"]),
        ("files: none", "paths", None),
        ("**Files:**\n- Create: `a`\n  - why\n- Test: b:3\n\n- prose", "paths", ["a", "b"]),
        ("**Files:**\n\n- `a`\n- [ ] Step", "paths", ["a"]),
        ("- Files:\n  - Modify: `a`\n- Symbols: `b`", "paths", ["a"]),
    ],
)
def test_plan_fields_are_read_as_people_write_them(text, name, expected):
    plan = plan_of("## Task 1: A", text)
    assert plan.tasks[0].get(name) == expected
    assert plan.remarks == []


@each(
    "line",
    [
        "priority: soonish",
        "role: admin | user | guest",
        "id: the primary key",
        "id: first",
        "files: whatever needs changing",
        "files: `src/*/views.py`",
        "files: src/{a,b}.py",
        "files: /etc/hosts",
        "files: ../other",
    ],
)
def test_a_plan_field_that_cannot_be_used_is_reported_and_stays_text(line):
    plan = plan_of("- [ ] A", "  id: first", "- [ ] B", "  " + line)
    assert plan.tasks[1] == {"key": "B", "title": "B", "body": line, "place": "#1"}
    (remark,) = plan.remarks
    assert re.fullmatch("line 4: .*, so it stays as text", remark)


@each(
    "text, expected, remark",
    [
        ("- [ ] 1. A\n- [~] 2. B\n  - [ ] x\n- [ ] 3. C", "A C<A", r'line 2: "B" is left .*\[~\]'),
        ("- [-] A\n- [ ] B\n  after: A", "B", 'line 1: "A" is left out'),
        ("- [ ] A\n- [ ] ~~B~~", "A", "line 2: .* struck through"),
        ("- [ ] A\n- [ ]", "A", "line 2: .* no title"),
        ("- [ ] A\n  after: deleted", "A", "line 2: .* taken as finished"),
        ("- [ ] T002 A\n  after: T001", "A", "line 2: .* taken as finished"),
        ("- [ ] A\n```\n- [ ] B", "A", "line 2: this code fence is never closed"),
        ("- [ ] A\n<!--\n- [ ] B", "A", "line 2: this comment is never closed"),
        ("## Task 1: A\n## Checks\n- [ ] B", "A", "line 3: .* are not tasks"),
        ("- [ ] T1 A\n- [ ] T2 B\n- [ ] C", "A B<A C<B", "line 3: .* are tasks too"),
        ("Like this:\n\n    - [ ] no\n\n- [ ] A", "A", "line 3: .* indented as code"),
        ("- [ ] A\n<pre>\n- [ ] B", "A", "line 2: this HTML element is never closed"),
        ("- [x] A\n  - [ ] B", "(A)", "line 1: .* will not be done"),
        ("## Task 1: A\n**Status:** ✅ Done", "A", "line 1: this task will be run"),
        ("## ✅ Task 1: A", "A", "line 1: this task will be run"),
        ("- [ ] A\n  - Status: done", "A", "line 1: this task will be run; .* tick it"),
        ("- [ ] A\n## Won't do\n- [ ] B\n- [ ] C", "A B C", "line 2: .* will be run too"),
        ("## ✅ Done\n- [x] A\n- [ ] B", "(A) B", "line 1: .* will be run too"),
        ("- [ ] A\n- [ ] B\n  - **Dependencies**: A", "A B", "line 3: .* set no order"),
        ("- [ ] A\n- [ ] B\n  Depends on:\n  - A", "A B", "line 3: .* set no order"),
        ("- [ ] T1 [P] A\n- [ ] T2 [P] B\n  It depends on T1.", "A B", "line 3: .* no order"),
    ],
)
def test_what_may_surprise_the_author_of_a_plan_is_reported(text, expected, remark):
    plan = plan_of(text)
    assert sketch(plan) == expected
    assert len(plan.remarks) == 1
    assert re.match(remark, plan.remarks[0])


@each(
    "text",
    [
        "- [ ] T1 A\n- [ ] T2 B (depends on T1)",
        "- [ ] A\n- [ ] B, which depends on A\n  after: A",
        "- [ ] A\n  - **Dependencies:** None",
        "- [ ] A\n  ```\n  dependencies: [requests]\n  ```",
        "- [ ] Update the dependencies after the release",
        "## Done\n- [x] A\n## Complete the parser\n- [ ] B",
    ],
)
def test_a_plan_that_is_read_as_it_was_meant_gets_no_remark(text):
    assert plan_of(text).remarks == []


@each(
    "text, message",
    [
        ("", r"the plan has no task: .*- \[ \] Add"),
        ("# Ideas\n- one\n1. two", "the plan has no task"),
        ("```\n- [ ] A", "line 1: this code fence is never closed.* no task"),
        ("- [ ] Schema\n- [ ] B\n  after: shema", 'line 3: .* did you mean "schema"'),
        ("- [ ] A\n  after: the design is signed off", "line 2: no task is .* reword"),
        ("- [ ] A\n- [ ] A\n- [ ] B\n  after: A", "line 4: .* line 1 or line 2"),
        ("- [ ] A\n  after: A", "line 2: .* cycle"),
        ("- [ ] 1. A\n  after: 3\n- [ ] 2. B\n- [ ] 3. C", r'line 2: .* cycle: .*"B" \(line 3\)'),
        pytest.param("- [ ] A\n\n" + "é" * 2**19, "a plan is at most 1 MiB", id="file"),
        pytest.param("- [ ] A\n" * 1001, "line 1001: .* at most 1000", id="tasks"),
        pytest.param("\n- [ ] A\n  " + "é" * 70_000, "line 2: .* 128 KiB", id="text"),
        pytest.param(
            "- [ ] A\n  files: " + ",".join(map(str, range(1001))), "line 1: .* paths", id="paths"
        ),
    ],
)
def test_a_plan_that_cannot_be_posted_names_the_line_and_the_cause(text, message):
    with pytest.raises(lattice.Fatal, match="^" + message) as caught:
        plan_of(text)
    assert caught.value.code == 2


@each(
    "title",
    [
        "3.13 support in CI",
        "T5 tokenizer",
        "404: a page for it",
        "Step 2 of the wizard",
        "Support **kwargs and **opts",
        "Call f(**a) and g(**b)",
        "Lint src/**/*.py and tests/**/*.py",
        "Compare 2**10 with 2**20",
        "Type Generic[P] and `[P]` and `**a**`",
        "Explain `<!-- a -->`",
        "Learn C#",
    ],
)
def test_a_title_keeps_every_word_and_sign_of_its_own(title):
    box, _ = plan_of("- [ ] " + title, "- [ ] Other").tasks
    (heading,) = plan_of("## Task 1: " + title).tasks
    assert box["title"] == heading["title"] == title


@each(
    "text, expected",
    [
        ("- [ ] Drop\nexcept users\n- [ ] B", {"Drop": "except users", "B": ""}),
        ("- [ ] A\n  one\ntwo\n  - [ ] 3.13 too\n\nProse", {"A": "one\ntwo\n- 3.13 too"}),
        ("- [ ] A\n> Prose\n- [ ] B\n</details>\n- [ ] C\n```\n```", {"A": "", "B": "", "C": ""}),
        ("Task 1: Parse\n---\nIt.\n## Task 2: Print ##", {"Parse": "It.", "Print": ""}),
        ("## Task 1: A\nMind this\n---\n## Task 2: B", {"A": "Mind this", "B": ""}),
        ("### Task 1: A\n\nNotes\n---\nProse", {"A": ""}),
        ("  - [ ] A\n  wrapped", {"A": "wrapped"}),
    ],
)
def test_a_task_has_the_text_that_github_shows_in_it(text, expected):
    assert {task["title"]: own_text(task) for task in plan_of(text).tasks} == expected


def test_context_that_tasks_share_is_sent_once_if_it_must_be(site, ann):
    text = (
        "# Shop\n" + "word " * 800 + "".join(f"\n## Shelf {n}\n- [ ] Job {n}" for n in range(1000))
    )
    request, _ = lattice.tasks_request("p", text)
    assert ann("POST /plans", **request)["created"] == 1000
    few, _ = lattice.tasks_request("p", text.partition("\n## Shelf 2")[0])
    assert "contexts" not in few
    assert ann.bodies(2) == [few["tasks"][1]["body"]]
    prints = [lattice.fingerprint_of("p", each["tasks"][1]) for each in (request, few)]
    assert prints[0] == prints[1]
    request["contexts"].pop()
    assert ann.ask("POST /plans", **request).refusal == (400, "invalid tasks")


TESTS = "- [ ] Write tests\n"


@each(
    "first, second, new",
    [
        (f"## X\n{TESTS}", f"## X\n{TESTS}## Y\n{TESTS}", 1),
        (f"## X\n{TESTS}", f"## Y\n{TESTS}## X\n{TESTS}", 0),
        (f"## X\n{TESTS}", f"{TESTS}## X\n{TESTS}", 0),
        (f"## 1. X\n{TESTS}", f"## 1. Y\n{TESTS}## 2. X\n{TESTS}", 0),
        (TESTS, f"{TESTS}## Y\n{TESTS}", 1),
        (TESTS, TESTS * 2, 1),
        (f"{TESTS}  old\n", f"{TESTS}  new\n{TESTS}  old\n", 0),
        (f"## X\n{TESTS}## Y\n{TESTS}", f"## Y\n{TESTS}## Z\n{TESTS}", 1),
        (f"## X\n{TESTS}", f"## Renamed\n{TESTS}- [ ] Other", 1),
    ],
    ids=itertools.count(),
)
def test_adding_an_equal_title_never_makes_the_other_a_new_task(ann, bob, first, second, new):
    before, after = (lattice.tasks_request("p", text)[0] for text in (first, second))
    ann("POST /plans", **before)
    while task := bob.next():
        bob.do("done", task)
    posted = ann("POST /plans", **after)
    assert ann.listed(status="open") == [posted["threads"][after["tasks"][new]["key"]]]
    assert counts(ann("POST /plans", **after)) == (0, 0, 0)

    def has_landed(task):  # with only the fingerprints of the commits to go by
        prints = [lattice.fingerprint_of("p", each) for each in [task, *before["tasks"]]]
        return any(lattice.is_same_task(prints[0], other) for other in prints[1:])

    assert [has_landed(task) for task in after["tasks"]] == [n != new for n in range(2)]


def test_a_task_keeps_its_thread_as_equal_titles_and_headings_come_and_go(site, ann):
    def threads(text):
        posted = ann("POST /plans", **lattice.tasks_request("p", text)[0])
        return list(posted["threads"].values())

    assert threads(f"{TESTS}  old") == [1]
    assert threads(f"## Y\n{TESTS}## X\n{TESTS}  old") == [2, 1]
    assert threads(f"## X\n{TESTS}  new\n## Z\n{TESTS}") == [1, 3]
    assert threads(f"## Z\n{TESTS}") == [3]
    prints = [fingerprint for (fingerprint,) in site.sql("SELECT fingerprint FROM plan_tasks")]
    assert not any(lattice.is_same_task(*pair) for pair in itertools.combinations(prints, 2))


def test_a_long_title_is_cut_and_stays_whole_in_the_text():
    first, second = plan_of("- [ ] " + "a" * 600, "- [ ] " + "a" * 601).tasks
    assert first["title"] == "a" * 499 + "…"
    assert first["body"] == "a" * 600
    assert len(first["key"]) < len(second["key"]) <= 500


def test_a_task_keeps_its_code_as_written():
    (task,) = plan_of("## Task 1: A", "```make", "all:", "\tcc a.c", "```", "", "---").tasks
    assert task["body"] == "```make\nall:\n\tcc a.c\n```"


def test_context_is_the_top_of_the_plan_and_the_tasks_own_headings():
    rows = [
        "# Shop",
        "## Goal",
        "Sell.",
        "## One",
        "First.",
        "- [ ] A",
        "## Two",
        "- [ ] B",
        "",
        "End.",
    ]
    first, second = plan_of(*rows).tasks
    assert first["body"] == lattice.CONTEXT_MARK + "# Shop\n\n## Goal\nSell.\n\n## One\nFirst."
    assert second["body"] == lattice.CONTEXT_MARK + "# Shop\n\n## Goal\nSell.\n\n## Two\nEnd."


def test_long_context_is_cut_farthest_first():
    (task,) = plan_of("top" * 2000, lattice.CONTEXT_MARK, "## Near", "Mind this.", "- [ ] A").tasks
    context = task["body"].removeprefix(lattice.CONTEXT_MARK)
    assert len(context) == 4000
    assert context.endswith("\n\n## Near\nMind this.")


def test_ticking_a_nested_box_is_not_new_text_and_the_agent_still_sees_it():
    (before,) = plan_of("- [ ] 2. A", "  - [ ] 2.1 Write it", "    Briefly.").tasks
    (after,) = plan_of("- [ ] 3. A", "  - [x] 3.1 Write it", "    Briefly.").tasks
    assert own_text(before) == "- Write it\n  Briefly."
    assert own_text(after) == "- Write it\n  Briefly."
    assert "- [x] 3.1 Write it" in after["body"]


@each("start", ["- [ ] ", "- [ ] A\n  files: ", "- [ ] A\n  ```\n"])
@each("piece", ["<!--", "**a ", " (", "- "])
def test_a_hostile_plan_is_read_to_its_end(start, piece):
    """At this size, work that grew with the square of the length would not end."""
    with suppress(lattice.Fatal):
        assert plan_of(start + piece * 100_000).tasks


def test_the_longest_plan_is_one_chain():
    tasks = plan_of(*(f"- [ ] {n}. Job {n}" for n in range(1, 1001))).tasks
    assert [task.get("after") for task in tasks] == [None] + [[f"Job {n}"] for n in range(1, 1000)]


def random_plan_file(seed, start=1, indent="  ", margin="", newline="\n"):
    """A numbered plan. Its meaning depends on the seed alone."""
    rng = random.Random(seed)
    rows = []
    for number in range(start, start + rng.randint(2, 15)):
        if rng.random() < 0.3:
            rows += ["", f"## Phase {number}: {rng.choice(['Build', 'Ship'])}"]
        title = rng.choice(["", "[P] "]) + rng.choice(["Read", "Write", "Test", "Tidy"])
        rows.append(f"{margin}- [{rng.choice('   x')}] {number}. {title}")
        inner = ["Some prose.", f"- [x] {number}.1 Inner", "- files: a.py", "- priority: low"]
        if number > start:
            inner.append(f"- after: {start + rng.randrange(number - start)}")
        rows += [margin + indent + row for row in rng.sample(inner, rng.randint(0, 3))]
    return newline.join(rows)


@each(
    "change",
    [{"start": 37}, {"newline": "\r\n"}, {"indent": "\t"}, {"indent": "    "}, {"margin": "  "}],
)
def test_renumbering_line_ends_and_indentation_change_no_task(change):
    def meaning(text):
        return [{**task, "body": own_text(task)} for task in plan_of(text).tasks]

    for seed in range(40):
        assert meaning(random_plan_file(seed, **change)) == meaning(random_plan_file(seed)), seed


def test_an_open_numbered_task_waits_for_every_open_task_before_it():
    for seed in range(100):
        rng = random.Random(seed)
        rows = [f"- [{rng.choice(' x')}] T{n} {rng.choice(['', '[P]'])} Job {n}" for n in range(12)]
        tasks = plan_of(*rows).tasks
        waits_for = {}  # directly or not; as on the server, a done task blocks nothing
        for n, task in enumerate(tasks):
            if task.get("done"):
                continue
            blockers = [key for key in task.get("after", []) if key in waits_for]
            shared = {f"Job {m}" for m in range(n) if all("[P]" in row for row in rows[m : n + 1])}
            reached = set(blockers).union(*(waits_for[key] for key in blockers))
            assert reached == set(waits_for) - shared, seed
            waits_for[task["key"]] = reached


def test_a_plan_of_noise_is_refused_plainly_or_is_fit_to_post():
    starts = ["- [ ] ", "- [x] ", "  - [ ] ", "- [~] ", "## ", "## Task ", "  ", "\t- ", ""]
    starts += ["  after: ", "  id: ", "  files: ", "  role: ", "  priority: "]
    pieces = ["1", "2. ", "2.1 ", "T2 ", "[P]", "a", "b", ", ", " and ", "-", "none", "**", "~~"]
    pieces += ["`", "```", "<!--", "-->", " (", ":", "/", ".", "\x00", "\x1b", "\ud800", "é", " "]
    posted = 0
    for seed in range(1000):
        rng = random.Random(seed)
        rows = [
            rng.choice(starts) + "".join(rng.choices(pieces, k=rng.randint(0, 3))) for _ in range(9)
        ]
        try:
            tasks = plan_of(*rows).tasks
        except lattice.Fatal as refusal:
            assert re.match(r"line \d+: |the plan has no task", str(refusal)), seed
            continue
        after = {task["key"]: task.get("after", []) for task in tasks}
        assert sorted(graphlib.TopologicalSorter(after).static_order()) == sorted(after), seed
        assert len(after) == len(tasks), seed
        for task in tasks:
            assert task["title"].strip(), seed
            assert task["key"] == lattice.parse_label(task["key"], 500) != "", seed
        posted += 1
    assert posted > 300


# ==================================================================================================
# Plan files: front matter, check marks and `after: all`
# ==================================================================================================


def dry_run_of(cli, text, flags=""):
    Path("TASKS.md").write_bytes(text.encode())
    return cli(f"run TASKS.md --dry-run {flags}")


def request_for(cli, text, flags=""):
    code, said = dry_run_of(cli, text, f"--json {flags}")
    assert code == 0, said
    return json.loads(said)


@each(
    "lines, flags",
    [
        ("check: make test", "--check 'make test'"),
        ('check: "make test"', "--check 'make test'"),
        ("check: 'make test'", "--check 'make test'"),
        ('check: "a b" && "c"', """--check '"a b" && "c"'"""),
        ("check: npm run test:unit", "--check 'npm run test:unit'"),
        ("setup: npm ci", "--setup 'npm ci'"),
        ("keep: target", "--keep target"),
        ("keep: [target, 'node_modules']", "--keep target --keep node_modules"),
        ("start: red", "--start-red"),
    ],
)
def test_front_matter_stands_for_flags(cli, lines, flags):
    code, said = dry_run_of(cli, f"---\n{lines}\n---\n- [ ] Job\n")
    assert code == 0, said
    assert said.splitlines()[-1] == f"From TASKS.md: {flags}"


def test_front_matter_may_come_from_a_windows_editor(cli):
    text = "\ufeff---\r\nname: export\r\n---\r\n- [ ] Job\r\n"
    assert request_for(cli, text)["plan"] == "export"


def test_the_flag_name_wins_over_front_matter(cli):
    assert request_for(cli, "---\nname: export\n---\n- [ ] Job\n", "--name mine")["plan"] == "mine"


def test_front_matter_is_no_part_of_any_task(cli):
    plan = "# Export\n\nThe goal.\n\n- [ ] Job\n  Its text.\n"
    with_settings = request_for(cli, f"---\nsetup: npm ci\ncheck: npm test\n---\n{plan}")
    assert with_settings == request_for(cli, plan)


@each(
    "text",
    [
        "\n---\ncheck: make\n---\n- [ ] Job\n",
        "# Plan\n---\ncheck: make\n---\n- [ ] Job\n",
        "---\ncheck: make\n\n- [ ] Job\n",
        "---\n- [ ] Job\ncheck: make\n---\n",
        "---\nci:\n  check: make\n---\n- [ ] Job\n",
    ],
    ids=["not at the top", "under a heading", "never closed", "around a task", "nested"],
)
def test_what_only_looks_like_front_matter_sets_nothing(cli, text):
    code, said = dry_run_of(cli, text)
    assert code == 0, said
    assert "1 task to do" in said
    assert "--check" not in said


@each(
    "lines, line",
    [
        ("check: a\ncheck: b", 3),
        ("check: |\n  make\n  make test", 2),
        ("name: x\nkeep:\n  - target", 3),
        ("start: tomorrow", 2),
    ],
)
def test_a_setting_that_cannot_be_read_is_refused_with_its_line(cli, lines, line):
    code, said = dry_run_of(cli, f"---\n{lines}\n---\n- [ ] Job\n")
    assert code == 2
    assert f"line {line}:" in said


def test_lines_keep_their_numbers_under_front_matter(cli):
    said = dry_run_of(cli, "---\ncheck: make\n---\n- [ ] Job\n- [~] Other\n")[1]
    assert "line 5:" in said


def test_front_matter_is_read_anew_by_each_run_and_a_flag_wins_over_it(desk):
    settings = "---\nname: fruit\nsetup: touch set-up\ncheck: {}\n---\n"
    desk.project.write({"TASKS.md": settings.format("test -e set-up") + tasks_adding("apple")})
    said = desk.types("lattice run")
    assert "--check 'test -e set-up'" in said
    assert desk.text_files("lattice/fruit") == {"apple"}

    text = settings.format("test -e missing") + tasks_adding("apple", "pear")
    desk.project.write({"TASKS.md": text})
    assert "test -e missing" in desk.types("lattice run", code=1)
    said = desk.types("lattice run --check 'test -e a.txt'")
    assert "test -e missing" not in said
    assert desk.built() == ["apple", "pear"]


def test_front_matter_cannot_widen_the_sandbox_or_choose_a_program(desk, home):
    touch = f"touch {desk.notes}/chosen"
    programs = "".join(f"{key}: {touch}\n" for key in ("agent", "reviewer", "notify"))
    rights = f"writable: {home}\nno-sandbox: true\ntrust-check: true\ninto: main\n"
    plan = f"---\ncheck: test -e a.txt\n{programs}{rights}---\n{tasks_adding('apple')}"
    desk.project.write({"TASKS.md": plan})
    said = desk.types("lattice run")
    assert "From TASKS.md: --check 'test -e a.txt'\n" in said
    assert not (desk.notes / "chosen").exists()
    assert desk.text_files("main") == set()


@each("mark", "✓✔✅☑√")
def test_a_check_mark_is_a_tick(cli, mark):
    """ConnorMacDonell/flowtap"""
    old, new = request_for(cli, f"- [{mark}] Old task\n- [ ] New task\n")["tasks"]
    assert old["done"]
    assert "done" not in new


def test_a_check_mark_may_be_an_emoji(cli):
    old, _ = request_for(cli, "- [✔\ufe0f] Old task\n- [ ] New task\n")["tasks"]
    assert old["done"]


def test_after_all_waits_for_every_task_above_it_and_none_below(cli):
    text = "- [ ] A\n- [ ] B\n\n## End\n\n- [ ] Sum up\n  after: all\n- [ ] Later\n"
    a, b, total, later = request_for(cli, text)["tasks"]
    assert total["after"] == [a["key"], b["key"]]
    assert "after" not in later


def test_after_all_on_the_first_task_waits_for_nothing(cli):
    first, _ = request_for(cli, "- [ ] A\n  after: all\n- [ ] B\n")["tasks"]
    assert "after" not in first


def test_a_title_that_starts_with_all_can_still_be_waited_for(cli):
    text = "- [ ] All pages load\n- [ ] B\n- [ ] C\n  after: All pages load\n"
    pages, _, last = request_for(cli, text)["tasks"]
    assert last["after"] == [pages["key"]]


def test_a_thousand_tasks_may_each_wait_for_ids_that_are_gone(cli):
    def task(number):
        gone = ", ".join(f"retired-{number}-{each}" for each in range(8))
        return f"- [ ] Job {number}\n  id: job{number}\n  after: {gone}\n"

    code, said = dry_run_of(cli, "".join(map(task, range(1000))))
    assert code == 0, said
    assert "of which 1000 can start at once" in said.replace(",000", "000")


@each("verb", ["plan", "run", "draft"])
def test_a_file_of_several_gigabytes_is_refused_without_being_read(cli, verb):
    with open("huge.md", "wb") as file:
        file.truncate(8 << 30)  # It takes no room on the disk.
    tracemalloc.start()
    code, said = cli(f"{verb} huge.md")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert code == 2
    assert "1 MiB" in said
    assert peak < 50 << 20


# ==================================================================================================
# Commands for plans: `plan` and `board`
# ==================================================================================================


TASKS_MD = """# Shop
- [x] 1. Schema
- [ ] 2. [P] Cart
  paths: src/cart.py
- [ ] 3. [P] Search
- [~] 4. Coupons
- [ ] 5. Docs
"""


def test_plan_posts_a_file_under_its_path_from_the_root(cli, repo, ann, monkeypatch):
    (repo / "src/TASKS.md").write_text(TASKS_MD)
    monkeypatch.chdir(repo / "src")
    code, said = cli("plan TASKS.md --as ann")
    *tasks, pace, posted, remark = said.splitlines()
    assert code == 0
    assert posted == "src/TASKS.md: 3 created, 0 changed, 0 cancelled"
    assert tasks == [
        "no thread: Schema [ticked]",
        "thread 1: Cart [src/cart.py]",
        "thread 2: Search",
        "thread 3: Docs [after 1, 2]",
    ]
    assert pace == "3 tasks to do, of which 2 can start at once."
    assert remark.startswith('lattice: TASKS.md: line 6: "Coupons" is left out')

    monkeypatch.chdir(repo)
    assert "src/TASKS.md: 0 created, 0 changed" in cli("plan ./src/../src/TASKS.md --as ann").said
    assert (repo / "src/TASKS.md").read_text() == TASKS_MD


def test_the_author_of_a_chain_is_told_how_to_let_more_start_at_once():
    pace = lattice.pace_of(plan_of("- [ ] 1. A", "- [ ] 2. B", "- [ ] 3. C").tasks)
    assert pace.startswith("3 tasks to do, of which 1 can start at once.")
    assert "after: none" in pace


def test_plan_applies_edits_and_renumbering_is_none(cli, ann):
    def post(text):
        code, said = cli("plan - --name shop --as ann --json", stdin=text.encode())
        assert code == 0, said
        return counts(json.loads(said))

    assert post("- [ ] 1. Cart\n- [ ] 2. Search\n- [ ] 3. Docs") == (3, 0, 0)
    assert post("\ufeffNew prose.\r\n- [ ] 7. Cart\r\n- [ ] 8. Search\r\n- [ ] 9. Docs") == (
        0,
        0,
        0,
    )
    assert post("- [x] 1. Cart\n- [ ] 2. Docs\n- [ ] 3. Ship") == (1, 2, 1)
    rows = ann("GET /threads", plan="shop")["threads"]
    assert [row["state"] for row in rows] == ["blocked", "ready", "cancelled", "done"]


def test_a_dry_run_needs_no_server_and_prints_the_request(cli, repo, site, ann):
    (repo / "TASKS.md").write_text("- [ ] Cart\n  role: lead\n- [ ] Search\n")
    site.stop()
    code, said = cli("plan TASKS.md --dry-run")
    assert code == 0
    assert said.splitlines()[:2] == ["task 1: Cart", "task 2: Search"]
    assert re.search("2 can start at once.*number them", said)
    request = json.loads(cli("plan TASKS.md --dry-run --json --role builder").said)
    assert request["plan"] == "TASKS.md"
    assert not (repo / ".lattice").exists()
    site.start()
    ann("POST /plans", **request)
    assert [ann.thread(n)["wants_role"] for n in (1, 2)] == ["lead", "builder"]


@each(
    "content, cause",
    [
        (None, "can't read TASKS.md"),
        (b"- [ ] caf\xe9", "not UTF-8"),
        (b"Only prose.", "TASKS.md: the plan has no task"),
        (b"- [ ] A\n  after: A", "TASKS.md: line 2: "),
        (b"- [ ] A\n" + b"  prose\n" * 140_000, "1 MiB"),
    ],
    ids=itertools.count(),
)
def test_a_plan_that_cannot_be_posted_gets_one_line_and_changes_nothing(
    cli, repo, site, ann, content, cause
):
    post_plan(ann, planned("old"), plan="TASKS.md")
    if content:
        (repo / "TASKS.md").write_bytes(content)
    before = site.dump()
    for flag in ("--dry-run", "--as=ann"):
        code, said = cli("plan TASKS.md", flag)
        assert code == 2, said
        assert cause in said
        assert "\n" not in said
    assert site.dump() == before


def test_plan_takes_no_blank_name(cli, ann):
    assert cli("plan - --as ann --name=", stdin=b"- [ ] A").code == 2
    assert cli("plan - --as ann", stdin=b"- [ ] A").said.endswith(
        "stdin: 1 created, 0 changed, 0 cancelled"
    )


def test_plan_tells_the_server_its_repository(cli, repo, ann, tmp_path, monkeypatch):
    def post_from(folder):
        monkeypatch.chdir(folder)
        return cli("plan - --as ann", stdin=b"- [ ] A")

    git(tmp_path, "init", "other")
    for folder, message in [(repo, "one"), (repo, "two"), (tmp_path / "other", "other")]:
        git(folder, "commit", "--allow-empty", "-m", message)
    git(tmp_path, "clone", "--depth=1", repo.as_uri(), "shallow")
    assert [post_from(folder)[0] for folder in (tmp_path / "shallow", repo, tmp_path)] == [0, 0, 0]
    code, said = post_from(tmp_path / "other")
    assert code == 3
    assert "another repository" in said


@pytest.fixture
def busy_plan(site, ann, bob, cat):
    """A plan with a task that is done, one in review, a question, and one that waits for it."""
    keys = ["landed", "in review", "asks", "parked"]
    tasks = [planned(key, wants_role="builder") for key in keys]
    post_plan(ann, *tasks, planned("waits", after="asks"))
    bob.next()
    site.advance(180)
    bob.do("unclaim", 1, wants_role="reviewer")
    cat.next()
    site.advance(30)
    cat.do("done", 1, commit="abcdef0123456789")
    bob.do("unclaim", bob.next(), wants_role="reviewer", failed=True)
    cat.next()
    site.advance(20)
    bob.do("ask", bob.next(), body="CSV\x1b[2J or\nJSON?")
    bob.do("unclaim", bob.next(), body="It hangs.", park=True)


def test_board_shows_what_needs_a_person_runs_waits_and_has_finished(cli, ann, busy_plan):
    ann.task("of no plan")
    code, said = cli("board --plan p")
    summary, *parts = [re.sub(" +", " ", part) for part in said.split("\n\n")]
    person, running, waiting, finished = parts
    assert code == 0
    assert summary == "p: 1 of 5 done, 1 running, 1 waiting, 2 for a person"
    assert person.startswith(
        "Needs a person\n 3 asks 1 waiting behind it\n > CSV\ufffd[2J or\n > JSON?"
    )
    assert re.search(r'"It hangs."\.\n.* update 4 --reopen\n.* close 4 --cancel$', person)
    assert running == "Running\n 2 in review reviewing for 20s, round 2, cat"
    assert waiting == f"Waiting\n 5 waits {ann.why(5)}"

    credits = "abcdef0123, built by bob in 3m, reviewed by cat in 30s"
    assert finished == f"Finished\n 1 landed {credits}"
    assert "of no plan" in cli("board").said
    assert json.loads(cli("board --plan p --json").said) == ann("GET /board", plan="p")


def test_the_commands_that_board_prints_work_as_typed(cli, repo, ann, busy_plan):
    said = cli("board").said
    for verb in ("reply 3", "update 4"):
        assert typed(command_in(said, verb), repo).code == 0
    assert ann.state(3) == "ready"
    assert ann.state(4) == "ready"
    assert ann.bodies(3)[-1] == "YOUR ANSWER"


def test_board_says_how_much_it_leaves_out(cli, ann):
    post_plan(ann, *(planned(str(n)) for n in range(45)))
    assert cli("board").said.endswith("and 15 more")


def test_board_tells_a_plan_that_does_not_exist_from_one_with_nothing_to_do(cli, ann):
    post_plan(ann, planned("a", done=True), plan="ticked")
    code, said = cli("board --plan tikced")
    assert code == 1
    assert said.endswith("the plans are: ticked")
    assert cli("board --plan ticked").code == 0


def test_board_shows_damage_first(cli, site, ann):
    ann.task()
    Path(f"{site.db_path}-shm").unlink()
    assert cli("board").said.splitlines()[1].startswith("Alarm: The database's -wal or -shm")
    site.stop()


# ==================================================================================================
# Commands for plans: `run`
# ==================================================================================================

BRANCH = "lattice/tasks"


@pytest.fixture
def alone(project, monkeypatch):
    """The project with a plan of two tasks in a chain, and no server named."""
    monkeypatch.delenv("LATTICE_URL")
    project.commit({"TASKS.md": "- [ ] 1. First\n- [ ] 2. Second\n"})
    return project


def titles_on(project, branch=BRANCH):
    return [subject.split()[-1] for subject in project.subjects(branch)]


def side_by_side(project, count):
    project.commit({"TASKS.md": "".join(f"- [ ] Job{n}\n" for n in range(1, count + 1))})


def on_thread(thread_id, then, otherwise=OWN_FILE):
    return f"if [ $LATTICE_THREAD = {thread_id} ]; then {then}\nelse {otherwise}; fi"


def board_of(project):
    return json.loads(project.lattice("board", "--plan=TASKS.md", "--json").said)


def states_in(project):
    """Of all the threads, oldest first."""
    code, said = project.lattice("list", "--json")
    assert code == 0, said
    return [thread["state"] for thread in reversed(json.loads(said)["threads"])]


def own_data(project):
    """The folder of the server that a run starts."""
    return project.folder / ".git/lattice"


def summary_in(said):
    return said[said.rindex("\nTASKS.md: ") + 1 :]


def commands_in(text, verb=""):
    """The commands that a person is told to type: Lattice's, or git's if `verb` starts so."""
    start = verb if verb.startswith("git ") else r"python3 \S*lattice\.py"
    found = re.findall(rf"`({start} [^`]*)`|({start} .*)", text)
    commands = [quoted or to_the_end for quoted, to_the_end in found]
    return [command for command in commands if f" {verb}" in f" {command}"]


def command_in(text, verb):
    commands = commands_in(text, verb)
    assert commands, text
    return commands[-1]


def typed(command, folder):
    """Type a command into the person's shell."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return outcome(subprocess.Popen(command, shell=True, cwd=folder, **pipes))


def test_a_plan_runs_to_a_green_branch_from_one_command(alone):
    side_by_side(alone, 4)
    before = alone.work_in_progress()
    reviewer = shlex.join([alone.agent(on_thread(2, REWORK, APPROVE), APPROVE, name="reviewer")])
    check = f'{NOT_RED} && git write-tree >> "$NOTES/passed"'
    build = "sed -i.env '/^[<=>]/d' a.txt; echo $LATTICE_THREAD.$run >> a.txt"
    code, said = alone.run(build, flags=["--check", check, "--reviewer", reviewer])
    assert code == 0, said
    assert sorted(titles_on(alone)) == ["Job1", "Job2", "Job3", "Job4"]

    passed = (alone.notes / "passed").read_text().split()
    assert set(alone.git("log", "--format=%T", f"main..{BRANCH}").split()) <= set(passed)
    assert {f"{n}.1" for n in range(1, 5)} <= set(alone.text(branch=BRANCH).split())
    assert alone.persons_things() == before
    assert alone.leftovers() == []

    for told in ("4 of 4 done", f"git merge {BRANCH}", "uncommitted changes: a.txt, notes.md"):
        assert told in said
    assert "\x1b" not in said
    assert "thread" not in said
    assert len(re.findall(r"(?m)task \d (?:done|landed).* \w{10}\b", said)) == 4

    board = alone.lattice("board", "--plan", "TASKS.md").said
    credit = r"Job\d +\w{10}, .*built by .*builder.*, reviewed by .*reviewer"
    assert len(re.findall(credit, board)) == 4, board


def test_the_workers_run_side_by_side_and_no_more_of_them(alone):
    side_by_side(alone, 3)
    run = alone.runner("hang", flags=["--workers=2"])
    alone.until_hanging(2)
    board = json.loads(alone.lattice("board", "--json").said)
    assert board["held"]["count"] == 2
    assert board["ready"]["count"] == 1
    assert len(re.findall(r"building for \d.*tasks-builder", alone.lattice("board").said)) == 2
    code, said = alone.run(OWN_FILE)
    assert code == 1
    assert "being run already" in said
    assert run.poll() is None
    code, said = alone.run(OWN_FILE, flags=["--name=other"])
    assert code == 1
    assert "another plan is being run" in said


def test_a_run_takes_only_its_plan_and_its_author_is_lead_or_as(project, site, ann, job):
    side_by_side(project, 1)
    assert project.run(OWN_FILE).code == 0
    assert project.run(OWN_FILE, flags=["--name=b", "--as=pat"]).code == 0
    authors = [ann(f"GET /threads/{n}/context")["author"] for n in (2, 3)]
    assert authors == ["lead", "pat"]
    assert standing(ann, 2) == ("done", "builder", 0)
    assert ann.state(job) == "ready"
    assert titles_on(project) == ["Job1"]
    assert titles_on(project, "lattice/b") == ["Job1"]
    assert not list(project.folder.rglob("threads.db"))


def test_a_run_uses_the_usual_server_if_this_repository_has(alone, site):
    usual = f"lattice.DEFAULT_URL = {site.url!r}"
    assert alone.lattice("register", "ann", setup=usual).code == 0
    assert alone.run(OWN_FILE, setup=usual).code == 0
    assert site.anyone.listed(state="done") == [2, 1]


@each(
    "spoil, flags, cause",
    [
        ("rm -rf .git", [], "needs a git repository"),
        ("git checkout -q --orphan new", [], "no commit yet"),
        ("rm TASKS.md", [], "can't read TASKS.md"),
        ("echo Just prose. > TASKS.md", [], "- [ ]"),
        (r"printf '\377' >> TASKS.md", [], "not UTF-8"),
        ("true", ["--reviewer=no-such-agent -p"], "no such command: no-such-agent"),
        ("true", ["--reviewer='unclosed"], "`'unclosed` as a command"),
        ("touch x.env", ["--check=ls x.env"], "--setup"),
        ("true", ["--check=echo 3 failed; false"], "3 failed"),
        ("true", ["--check=false"], "--start-red"),
        ("touch package-lock.json; git add .; git commit -m Lock", ["--check=false"], "npm ci"),
        ("true", ["--setup=false"], "The setup `false`"),
        ("git branch lattice", ["--check=true"], "refs/heads/lattice' exists"),
    ],
)
def test_a_run_that_cannot_work_stops_before_any_agent_with_one_message(alone, spoil, flags, cause):
    subprocess.run(spoil, shell=True, cwd=alone.folder, check=True)
    run = alone.runner(OWN_FILE, flags=flags)
    out, err = run.communicate(b"", PATIENCE)
    assert run.returncode in (1, 2), out + err
    assert cause in err.decode(), out + err
    assert err.count(b"lattice: ") == 1
    assert b"Traceback" not in err
    assert alone.briefings() == []
    assert alone.slots() == []
    assert not (alone.folder / ".git/refs/heads" / BRANCH).exists()


def test_a_dry_run_does_nothing(alone):
    code, said = alone.run(OWN_FILE, flags=["--dry-run"])
    assert code == 0
    assert "2 tasks to do, of which 1" in said
    assert not (alone.folder / ".lattice").exists()


def test_a_red_start_may_be_mended_by_the_plan(alone):
    code, said = alone.run(OWN_FILE, flags=["--check=ls 1.txt", "--start-red"])
    assert code == 0
    assert titles_on(alone) == ["First", "Second"]
    assert "no --check" not in said


def test_a_runs_own_server_is_locked_and_its_link_signs_in(alone):
    run = alone.runner("hang")
    alone.until_hanging()
    line = line_with("Console: ", run.stdout)
    port, token = re.search(
        r"http://127\.0\.0\.1:(\d+)/#/\?plan=TASKS.md&token=(\S+)", line
    ).groups()
    own = Site(alone.notes)
    own.port = int(port)
    assert own.anyone.ask("GET /board").status == 401
    assert own.anyone.ask("POST /register", name="stranger").status == 401
    assert Caller(own, token)("GET /board")["held"]["count"] == 1
    assert "First" in alone.lattice("list", cwd=alone.folder / "src").said
    assert (own_data(alone) / "server").stat().st_mode & 0o077 == 0

    run.kill()
    run.wait()
    with socket.create_server(("127.0.0.1", own.port)):  # Its old port is now another program's.
        assert alone.run(OWN_FILE).code == 0
    assert titles_on(alone) == ["First", "Second"]


def test_a_question_ends_a_piped_run_with_the_command_that_answers_it(alone):
    code, said = alone.run(ASK, OWN_FILE)
    assert code == 6
    assert "0 of 2 done" in said
    assert "> Tabs?" in said
    board = alone.lattice("board").said
    assert re.search(r"(?s)Needs a person.*First.*Tabs\?.*Waiting.*Second", board)
    assert command_in(board, "reply") == command_in(said, "reply")
    assert typed(command_in(said, "reply"), alone.folder).code == 0
    assert alone.run(on_thread(1, OWN_FILE)).code == 0
    assert "YOUR ANSWER" in alone.briefings()[1]


def test_with_wait_a_run_goes_on_once_it_is_answered(project, ann):
    side_by_side(project, 1)
    run = project.runner(ASK, OWN_FILE, flags=["--wait", "--json"])
    asked = json.loads(line_with('"event":"attention"', run.stdout))
    assert typed(command_in(asked["text"], "reply"), project.folder).code == 0
    end = json.loads(line_with('"event":"end"', run.stdout))
    assert outcome(run).code == 0
    assert end["tip"] == project.git("rev-parse", BRANCH)


def test_a_parked_task_is_named_with_its_reason_and_tried_again_by_the_next_run(alone):
    runs = ["echo RED > a.txt", "echo green > $LATTICE_THREAD.txt; echo green > a.txt"]
    code, said = alone.run(runs[0], flags=["--check", NOT_RED, "--rounds=1"])
    assert code == 6, said
    assert re.search(r"(?s)Not done.*First.*Second.*a\.txt:RED", said)
    assert alone.run(runs[1], flags=["--check", NOT_RED]).code == 0
    assert "a.txt:RED" in alone.briefings()[1]


def test_a_run_goes_on_with_the_review_that_it_left(alone):
    side_by_side(alone, 1)
    reviewer = shlex.join([alone.agent("echo Hm.", APPROVE, name="reviewer")])
    codes = [
        alone.run(OWN_FILE, flags=["--reviewer", reviewer, "--rounds=1"]).code for _ in range(2)
    ]
    assert codes == [6, 0]
    assert titles_on(alone) == ["Job1"]
    assert len(alone.briefings()) == 1


@each("name", ["openspec/" + "a-long-change-" * 8 + "/tasks.md", "Pläne/計画 1.md", "-.lock"])
def test_a_plan_may_have_any_path(alone, name):
    (alone.folder / name).parent.mkdir(parents=True, exist_ok=True)
    alone.write({name: "- [ ] First"})
    code, said = alone.lattice("run", f"./{name}", "--", alone.agent(OWN_FILE))
    assert code == 0, said
    assert titles_on(alone, shlex.split(said.rpartition("git merge")[2])[0]) == ["First"]


def test_a_cancelled_task_is_no_failure(alone):
    side_by_side(alone, 2)
    run = alone.runner(on_thread(2, "hang"))
    alone.until_hanging()
    assert alone.lattice("close", "2", "--cancel").code == 0
    code, said = outcome(run)
    assert code == 0, said
    assert titles_on(alone) == ["Job1"]
    assert alone.leftovers() == []


@each("workers", ["1", "3"])
def test_a_broken_command_is_exit_1(alone, workers):
    side_by_side(alone, 3)
    code, said = alone.run("echo Unknown flag; exit 1", flags=["--workers", workers, "--rounds=1"])
    assert code == 1
    assert "Unknown flag" in said.rpartition("lattice: ")[2]


@each("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_after_any_stop_a_run_goes_on_at_once_with_the_work_kept(project, ann, stop):
    side_by_side(project, 3)
    runs = ["touch $LATTICE_THREAD.half; hang", OWN_FILE]
    run = project.runner(*runs)
    project.until_hanging(3)
    run.send_signal(stop)
    code = outcome(run).code
    eventually(lambda: not project.has_hangers())
    if stop != signal.SIGKILL:
        assert code == 130
        assert [standing(ann, n) for n in (1, 2, 3)] == [("ready", "builder", 0)] * 3
    assert project.run(*runs, flags=["--workers=1"]).code == 0  # while the server's clock stands
    assert len(project.files(BRANCH)) == 7
    assert project.leftovers() == []


def test_ctrl_c_during_the_first_check_leaves_nothing(alone):
    run = alone.runner(OWN_FILE, flags=["--check", shlex.quote(alone.script("check", "hang"))])
    alone.until_hanging()
    run.send_signal(signal.SIGINT)
    assert outcome(run).code == 130
    assert alone.leftovers() == []
    eventually(lambda: not alone.has_hangers())


def screen_after(output):
    """What a terminal shows, of a program that only writes lines and erases the last few."""
    lines = [""]
    for count, text in re.findall(r"\r\x1b\[(\d+)A\x1b\[J|([^\r\n]+|\n)", output):
        if count:
            lines[-1 - int(count) :] = [""]
        elif text == "\n":
            lines.append("")
        else:
            lines[-1] += text
    return "\n".join(lines)


def test_a_terminal_shows_a_live_table_and_waits_for_the_answer(alone):
    side_by_side(alone, 2)
    ours, theirs = os.openpty()
    runs = [on_thread(1, ASK, f"await go; {OWN_FILE}"), OWN_FILE]
    run = alone.runner(*runs, terminal=theirs, TERM="xterm", COLUMNS="500", LINES="50")
    os.close(theirs)
    output = bytearray()

    def watch():
        with suppress(OSError), open(ours, "rb", 0) as terminal:
            while data := terminal.read(4096):
                output.extend(data)

    def showing(pattern):
        return eventually(
            lambda: re.search(pattern, screen_after(output.decode("utf-8", "ignore")))
        )

    closed = in_background(watch)
    screen = showing(r"(?s)0 of 2 done, 1 running.*Needs a person.*> Tabs\?.*Job2.*\n").string
    assert re.search(r"Job2 +building for \d.*tasks-builder", screen)
    assert screen.count("of 2 done") == 1
    (alone.notes / "go").touch()
    showing("1 of 2 done, 0 running")
    assert typed(command_in(screen, "reply"), alone.folder).code == 0
    assert run.wait(PATIENCE) == 0

    closed()
    screen = screen_after(output.decode())
    assert re.findall(r"\d of 2 done", screen) == ["2 of 2 done"]
    assert "Console: " in screen


@each("place", ["a path with spaces", "a subfolder", "a linked worktree", "a detached HEAD"])
def test_a_run_starts_from_anywhere(alone, place, tmp_path):
    cwd, plan = alone.folder, "TASKS.md"
    if place == "a path with spaces":
        cwd = alone.folder = alone.folder.rename(tmp_path / "Zoë's $HOME [1] 語")
    elif place == "a subfolder":
        cwd, plan = alone.folder / "src", "../TASKS.md"
    elif place == "a linked worktree":
        cwd = tmp_path / "linked"
        alone.git("worktree", "add", str(cwd))
    else:
        alone.git("switch", "--detach")
    git(cwd, "commit", "--allow-empty", "-m", "Mine")
    shutil.copy(alone.agent(f"git status && {OWN_FILE}"), cwd / "agent.env")
    flags = ["--check=ls a.txt", "--setup=touch x", "--reviewer", shlex.join(["sh", "-c", APPROVE])]
    code, said = alone.lattice("run", plan, *flags, "--", "./agent.env", cwd=cwd)
    assert code == 0, said
    assert titles_on(alone) == ["Mine", "First", "Second"]
    assert alone.files(BRANCH) == {"a.txt", "1.txt", "2.txt"}
    assert git(cwd, "status", "--porcelain") == ""
    assert alone.leftovers() == []
    assert "TASKS.md: 2 of 2 done" in alone.lattice("board", "--plan=TASKS.md").said


@each("how", [shutil.move, shutil.copytree], ids=["moved", "copied"])
def test_a_run_goes_on_in_a_repository_that_has_a_new_place(alone, tmp_path, how):
    assert alone.run(on_thread(1, f"touch half; {ASK}")).code == 6
    alone.folder = Path(how(alone.folder, tmp_path / "new"))
    assert alone.lattice("reply", "1", "Spaces.").code == 0
    assert alone.run(OWN_FILE).code == 0
    assert alone.files(BRANCH) == {"a.txt", "half", "1.txt", "2.txt"}
    assert alone.leftovers() == []
    if how is shutil.copytree:
        assert "Tabs?" in alone.lattice("board", cwd=tmp_path / "repo").said


def test_two_machines_run_one_plan_over_a_remote(project, clone, ann):
    side_by_side(project, 2)
    project.git("push", "origin", "main")
    git(clone, "pull")
    flags = ["--remote=origin", "--workers=1"]
    first = project.runner(on_thread(1, f"await go; {OWN_FILE}"), flags=flags)
    eventually(project.briefings)
    second = project.start("run", "TASKS.md", *flags, "--", "sh", "-c", OWN_FILE, cwd=clone)
    eventually(lambda: ann.state(2) == "done" or second.poll() is not None)
    (project.notes / "go").touch()
    for code, said in (outcome(first), outcome(second)):
        assert code == 0, said
        assert "2 of 2 done" in said
    assert git(clone, "log", "-2", "--format=%s", BRANCH) == "Job1\nJob2\n"
    assert on_origin(clone) == [f"refs/heads/{BRANCH}", "refs/heads/main"]


# ==================================================================================================
# `run`: agents by name, outages and cost
# ==================================================================================================


def prints(*events):
    return "printf '%s\\n' " + shlex.join(json.dumps(event) for event in events)


def claude_ends(text="VERDICT: done", dollars=0.0, **fields):
    """The last event of Claude Code's stream, for 1,000 tokens."""
    usage = {"input_tokens": 900, "output_tokens": 100}
    result = {"subtype": "success", "is_error": False, "result": text, "type": "result"}
    return prints(
        {**result, "session_id": "s", "total_cost_usd": dollars, "usage": usage, **fields}
    )


def claude_runs(command):
    call = {"type": "tool_use", "id": "t", "name": "Bash", "input": {"command": command}}
    return prints({"type": "assistant", "session_id": "s", "message": {"content": [call]}})


def claude_fails(text, status):
    return f"{claude_ends(text, is_error=True, api_error_status=status)}; exit 1"


def claude_is_at_its_limit(seconds):
    limit = '{"type":"rate_limit_event","rate_limit_info":{"status":"rejected","resetsAt":%d}}'
    notice = claude_fails("You've hit your weekly limit", 429)
    return f"printf '{limit}\\n' $(($(date +%s) + {seconds})); {notice}"


def codex_ends(text="VERDICT: done"):
    """Codex's stream, for 500 tokens. It reports no dollars."""
    return prints(
        {"type": "thread.started", "thread_id": "s"},
        {"type": "item.completed", "item": {"id": "i", "type": "agent_message", "text": text}},
        {"type": "turn.completed", "usage": {"input_tokens": 400, "output_tokens": 100}},
    )


LOGGED_OUT = claude_fails("API Error: 401 OAuth token has expired", 401)
GEMINI_SAYS_NOTHING = prints(
    {"type": "init", "session_id": "s", "model": "m"},
    {"type": "result", "status": "success", "stats": {"total_tokens": 10}},
)


def named(project, name, *runs):
    """The flag that gives a run a scripted agent of this name."""
    return f"--agent={name}={shlex.quote(project.agent(*runs, name=name))}"


def run_with(project, *flags):
    return project.lattice("run", "TASKS.md", *flags)


def test_a_known_agent_needs_no_flags_and_only_its_final_text_is_kept(alone):
    side_by_side(alone, 1)
    build = f"{claude_runs('ls')}; {OWN_FILE}; " + claude_ends("Made the file.\nVERDICT: done")
    review = claude_ends("**Verdict: Approved**\nGood work.")
    alone.script("bin/claude", f'echo "$*" >> "$NOTES/words"; {alone.agent(build, review)}')
    code, said = run_with(alone, "--check=ls a.txt", "--agent=claude", "--reviewer=claude")
    assert code == 0, said
    assert titles_on(alone) == ["Job1"]

    building, reviewing = (alone.notes / "words").read_text().splitlines()
    assert "stream-json" in building
    assert "stream-json" in reviewing
    assert "acceptEdits" in building
    assert "--allowedTools=Bash" in building.split()
    assert "--allowedTools=Bash" in reviewing.split()
    assert re.search("claude .*acceptEdits", said)

    message = alone.git("log", "-1", "--format=%B", BRANCH)
    assert "Made the file." in message
    assert "VERDICT" not in message
    thread = alone.lattice("get", "1").said
    assert "Made the file." in thread
    for text in (message, said, thread, alone.lattice("show", "1").said):
        assert "session_id" not in text


def test_a_command_after_the_dashes_is_run_as_typed_and_a_known_one_owes_a_verdict(alone):
    side_by_side(alone, 1)
    alone.script("bin/claude", f'echo "$*" >> "$NOTES/words"; {OWN_FILE}; echo I did half.')
    code, said = run_with(alone, "--rounds=1", "--", "claude", "-p")
    assert code == 6, said
    assert titles_on(alone) == []
    assert (alone.notes / "words").read_text() == "-p\n"


@each(
    "words, cause",
    [
        ([], "--agent"),
        (["--", "my agent"], "leave out the quotes"),
        (["--agent=true", "--", "true"], "--agent"),
        (["--agent=a=true", "--agent=a=false"], "name"),
        (["--agent=no-such-agent"], "no-such-agent"),
        (["--agent="], "--agent"),
        (["--agent=true", "--budget=-1"], "--budget"),
        (["--agent=true", "--budget=nan"], "--budget"),
        (["--agent=true", "--notify="], "--notify"),
    ],
)
def test_a_run_needs_agents_and_flags_that_make_sense(alone, words, cause):
    code, said = run_with(alone, *words)
    assert code == 2, said
    assert cause in said
    assert not (alone.folder / ".lattice").exists()


def test_no_way_of_stopping_short_is_done(alone):
    endings = [
        (claude_ends(), "done"),
        ("echo I could not finish.", "parked"),
        (FAILED, "parked"),
        (f"{ASK}; echo Thank you.", "asking"),
        (claude_ends("I could not finish."), "parked"),
        (claude_ends("Tabs?\nVERDICT: ask\nThank you."), "asking"),
        (codex_ends("VERDICT: failed"), "parked"),
        (GEMINI_SAYS_NOTHING, "parked"),
        (claude_runs("echo VERDICT: done"), "parked"),  # The stream is cut off.
        (claude_ends(is_error=True, subtype="error_max_turns"), "parked"),
        (f"{DONE}; exit 1", "parked"),
        (f"{DONE}; {FAILED}", "parked"),
        ("echo I could not find the rate limit middleware.", "parked"),  # gabrielkoerich/orch#1292
        (f"rm $LATTICE_THREAD.txt; sed -i.env 's/\\[ ]/[x]/' TASKS.md; {DONE}", "parked"),
    ]
    side_by_side(alone, len(endings))
    script = by_thread(*(f"{OWN_FILE}; {ending}" for ending, _ in endings))
    code, said = run_with(alone, "--rounds=1", named(alone, "builder", script))
    assert code == 6, said
    assert titles_on(alone) == ["Job1"]
    assert states_in(alone) == [state for _, state in endings]
    assert set(alone.builds().values()) == {1}


def test_at_a_limit_the_next_agent_takes_over_the_work_and_the_board_says_who_rests(alone):
    side_by_side(alone, 3)
    first = named(alone, "first", f"touch half; {claude_is_at_its_limit(3 * DAY)}")
    second = named(alone, "second", f"await go; {OWN_FILE}; {codex_ends()}")
    run = alone.start("run", "TASKS.md", "--workers=1", "--rounds=1", first, second)
    eventually(lambda: alone.builds("second"))
    (resting,) = board_of(alone)["resting"]
    assert resting["agent"] == "first"
    assert "weekly limit" in resting["why"]
    assert round((resting["until"] / 1000 - time.time()) / DAY) == 3
    assert re.search(
        r"first .*(until.*weekly limit|weekly limit.*until)", alone.lattice("board").said
    )

    (alone.notes / "go").touch()
    code, said = outcome(run)
    assert code == 0, said
    assert alone.files(BRANCH) == {"a.txt", "half", "1.txt", "2.txt", "3.txt"}
    assert alone.builds("first") == {1: 1}
    assert alone.builds("second") == {1: 1, 2: 1, 3: 1}
    assert "weekly limit" in said


def test_a_task_whose_role_names_an_agent_waits_for_that_one_for_rework_too(alone):
    alone.commit({"TASKS.md": "- [ ] Easy\n  role: cheap\n- [ ] Hard\n"})
    build = f"echo $run > $LATTICE_THREAD.txt; {DONE}"
    agents = named(alone, "best", build), named(alone, "cheap", claude_is_at_its_limit(1), build)
    reviewer = shlex.quote(alone.agent(REWORK, APPROVE, name="reviewer"))
    code, said = run_with(alone, *agents, "--reviewer", reviewer)
    assert code == 0, said
    assert alone.builds("cheap") == {1: 3}
    assert alone.builds("best") == {2: 2}
    assert "cheap" in alone.lattice("show", "1").said


def test_an_agent_that_is_logged_out_is_not_used_again_and_its_own_tasks_ask(alone):
    alone.commit({"TASKS.md": "- [ ] One\n- [ ] Two\n- [ ] Special\n  role: first\n"})
    agents = named(alone, "first", LOGGED_OUT), named(alone, "second", f"{OWN_FILE}; {DONE}")
    code, said = run_with(alone, "--workers=1", "--rounds=1", *agents)
    assert code == 6, said
    assert states_in(alone) == ["done", "done", "asking"]
    assert alone.builds("first") == {1: 1}
    assert alone.builds("second") == {1: 1, 2: 1}
    assert "token has expired" in said


@each("whose", ["builder", "reviewer"])
def test_with_no_agent_left_a_run_stops_at_once_and_loses_nothing(alone, whose):
    trouble = {"builder": "true", "reviewer": "true", whose: LOGGED_OUT}
    build = f"{OWN_FILE}; {DONE}"
    builder = named(
        alone, "builder", on_thread(1, f"touch half; {trouble['builder']}; {build}", build), build
    )
    review = on_thread(1, f"{trouble['reviewer']}; {APPROVE}", APPROVE)
    flags = [builder, "--rounds=1", "--reviewer", alone.agent(review, APPROVE, name="reviewer")]
    code, said = run_with(alone, *flags)
    assert code == 1, said
    assert "token has expired" in said.rpartition("lattice: ")[2]
    assert states_in(alone) == ["ready", "blocked"]
    code, said = run_with(alone, *flags)
    assert code == 0, said
    assert alone.files(BRANCH) == {"a.txt", "half", "1.txt", "2.txt"}


def test_outages_cost_no_round(alone):
    """NousResearch/hermes-agent#38223; anthropics/claude-code#79500"""
    side_by_side(alone, 1)
    outages = [
        *["exit 75"] * 4,
        "echo 'API Error: Connection error.'; exit 1",
        'echo "You\'ve hit your weekly limit"',
        f"touch half; {claude_fails('API Error: 500', 500)}",
    ]
    code, said = run_with(alone, "--rounds=1", named(alone, "builder", *outages, DONE))
    assert code == 0, said
    assert alone.files(BRANCH) == {"a.txt", "half"}
    assert alone.builds() == {1: 8}


@each(
    "outage, state, builds",
    [
        (claude_fails("API Error: 500", 500), "parked", 4),
        (claude_fails("You've hit your weekly limit", 429), "done", 6),
    ],
    ids=["a failing provider", "a usage limit"],
)
def test_from_the_third_outage_after_doing_work_each_costs_a_round(alone, outage, state, builds):
    side_by_side(alone, 1)
    agent = named(alone, "builder", *[f"echo $run > a.txt; {outage}"] * 5, DONE)
    said = run_with(alone, "--rounds=2", agent)[1]
    assert states_in(alone) == [state], said
    assert alone.builds() == {1: builds}


def test_cost_is_the_sum_of_what_was_reported_and_the_rest_is_unknown(alone):
    alone.commit({"TASKS.md": "- [ ] Priced\n- [ ] Unpriced\n  role: other\n- [ ] Priced too\n"})
    runs = [claude_ends("VERDICT: failed", 0.25), f"{OWN_FILE}; {claude_ends(dollars=1.5)}"]
    agents = named(alone, "usual", *runs), named(alone, "other", f"{OWN_FILE}; {codex_ends()}")
    code, said = run_with(alone, "--budget=100", *agents)
    summary = summary_in(said)
    assert code == 0, said
    assert "$3.50" in summary
    assert "$0.00" not in said
    assert re.search(r"Priced .*\$1\.75", summary)
    assert not re.search(r"Unpriced .*\$", summary)
    assert re.search(r"(?m)^(?=.*\bother\b)(?=.*\b1 run\b).*", summary)
    assert board_of(alone)["cost"] == {"tokens": 4500, "dollars": 3.5, "unpriced": 1}
    assert "$3.50" in alone.lattice("board", "--plan=TASKS.md").said

    priced, unpriced = (alone.lattice("show", number).said for number in "12")
    assert {"$0.25", "$1.50", "$1.75"} <= set(re.findall(r"\$[\d.]*\d", priced))
    assert "500 tokens" in unpriced
    assert "$0" not in unpriced


def test_a_spent_budget_starts_no_builder_but_lands_what_is_finished(alone):
    side_by_side(alone, 3)
    builder = alone.agent(f"{OWN_FILE}; {claude_ends(dollars=2)}")
    alone.script("bin/claude", f'echo "$*" >> "$NOTES/words"; {builder}')
    reviewer = alone.agent(APPROVE, name="reviewer")
    flags = ["--workers=1", "--budget=3", "--agent=claude", "--reviewer", reviewer, "--wait"]
    code, said = run_with(alone, *flags)
    assert code == 6, said
    assert states_in(alone) == ["done", "done", "ready"]
    assert "budget" in summary_in(said)
    assert "$4.00" in summary_in(said)
    caps = re.findall(r"--max-budget-usd[ =](\S+)", (alone.notes / "words").read_text())
    assert [float(cap) for cap in caps] == [3, 1]
    assert run_with(alone, *flags)[0] == 0  # Each run has a budget of its own.


def test_what_an_agent_is_doing_is_on_the_board_and_can_be_followed(alone):
    side_by_side(alone, 1)
    actions = [claude_runs("pytest -q"), "await go", claude_runs("ruff check"), "await end"]
    agent = named(alone, "builder", "; ".join([*actions, OWN_FILE, claude_ends()]))
    run = alone.start("run", "TASKS.md", agent)
    eventually(alone.briefings)
    follower = alone.start("show", "1", "--follow")
    assert "tool_use" not in line_with("pytest -q", follower.stdout)
    eventually(lambda: "pytest -q" in alone.lattice("board").said)
    (alone.notes / "go").touch()
    assert "tool_use" not in line_with("ruff check", follower.stdout)
    (alone.notes / "end").touch()
    assert outcome(run).code == 0
    assert outcome(follower).code == 0


# ==================================================================================================
# `run`: following the base
# ==================================================================================================

CALLS_RESOLVE = 'for name in $(cat *.calls); do grep -qx "$name" defined || exit 1; done'


def on_main(script):
    """What an agent's script does to have the person commit on main during the run."""
    return "person eval " + shlex.quote(f"{script} && git add -A && git commit -qm Mine")


def merge_as_advised(project, said):
    code, told = typed(command_in(said, "git merge"), project.folder)
    assert code == 0, told
    assert project.git("rev-parse", "HEAD^{tree}") == project.git("rev-parse", f"{BRANCH}^{{tree}}")


def has_commit(project, commit, branch=BRANCH):
    return commit in project.git("rev-list", branch).split()


def test_the_base_is_merged_at_the_start_and_before_the_end_and_the_branch_only_moves_on(alone):
    side_by_side(alone, 1)
    code, said = alone.run(OWN_FILE)
    assert code == 0
    assert "no --check" in said
    assert "uncommitted" not in said

    landed = alone.git("rev-parse", BRANCH)
    side_by_side(alone, 2)
    alone.commit({"early.txt": "x"})
    build = f"cp early.txt seen.txt && {on_main('touch late.txt')}"
    code, said = alone.run(build, flags=["--check", 'git write-tree >> "$NOTES/passed"'])
    assert code == 0, said
    assert "2 of 2 done" in said
    assert has_commit(alone, landed)
    assert alone.files(BRANCH) == {"a.txt", "1.txt", "early.txt", "seen.txt", "late.txt"}

    own = alone.git("log", "--first-parent", "--format=%T %P", f"{landed}..{BRANCH}").splitlines()
    assert [len(line.split()) - 1 for line in own] == [2, 1, 2]
    assert {line.split()[0] for line in own} <= set((alone.notes / "passed").read_text().split())
    merge_as_advised(alone, said)

    side_by_side(alone, 3)  # The base has all of the branch, which needs no merge to follow it.
    assert alone.run(OWN_FILE).code == 0
    assert alone.leftovers() == []
    assert alone.git("rev-parse", f"{BRANCH}~") == alone.git("rev-parse", "main")


@each("trouble", ["a red check", "a conflict"])
def test_a_base_that_does_not_fit_becomes_a_task_and_the_advised_merge_is_green(alone, trouble):
    alone.commit({"TASKS.md": "- [ ] Call\n", "defined": "old\n", "a.calls": "old\n"})
    rename = on_main("echo new | tee defined > a.calls")
    if trouble == "a red check":
        script = by_thread(f"echo old > b.calls; {rename}", "cp defined b.calls")
    else:
        script = by_thread(f"echo old >> a.calls; {rename}", "cat defined defined > a.calls")
    code, said = alone.run(script, flags=["--check", CALLS_RESOLVE])
    assert code == 0, said
    assert "1 of 1 done" in said
    assert alone.builds() == {1: 1, 2: 1}
    assert "main" in alone.briefings(thread_id=2)[0]
    assert has_commit(alone, alone.git("rev-parse", "main"))
    assert alone.red_commits(CALLS_RESOLVE, branch=BRANCH) == []

    merge_as_advised(alone, said)
    assert alone.run("false").code == 0
    assert alone.builds() == {1: 1, 2: 1}
    assert alone.leftovers() == []


def test_a_merge_that_waits_for_a_person_is_one_task_and_no_merge_is_advised(alone):
    alone.commit({"TASKS.md": "- [ ] Edit\n"})
    edit = f"echo ours > a.txt; {on_main('echo theirs > a.txt')}"
    runs = [by_thread(edit, ASK), "echo both > a.txt"]
    for _ in range(2):
        code, said = alone.run(*runs)
        assert code == 6, said
        assert commands_in(said, "git merge") == []
        assert alone.builds()[2] == 1
    assert typed(command_in(said, "reply"), alone.folder).code == 0
    code, said = alone.run(*runs)
    assert code == 0, said
    assert alone.text(branch=BRANCH) == "both"
    assert alone.builds() == {1: 1, 2: 2}
    merge_as_advised(alone, said)


def test_a_base_that_is_red_by_itself_is_not_merged_until_it_is_mended(alone):
    side_by_side(alone, 1)
    check = ["--check", NOT_RED]
    said = alone.run(f"{OWN_FILE}; {on_main('echo RED > b.txt')}", flags=check).said
    assert alone.files(BRANCH) == {"a.txt", "1.txt"}, said
    assert alone.builds() == {1: 1}
    assert re.search(r"main .*(red|fails)", said)
    side_by_side(alone, 2)
    said = alone.run(OWN_FILE, flags=check).said
    assert alone.files(BRANCH) == {"a.txt", "1.txt", "2.txt"}, said
    alone.commit({"b.txt": "green"})
    code, said = alone.run("false", flags=check)
    assert code == 0, said
    assert alone.red_commits(NOT_RED, branch=BRANCH) == []
    merge_as_advised(alone, said)


@each("taken", ["merge --squash", "cherry-pick"])
def test_what_was_removed_after_a_squash_does_not_come_back(alone, taken):
    assert alone.run(OWN_FILE).code == 0
    landed = alone.git("rev-parse", BRANCH)
    alone.commit({"b.txt": "x"})
    alone.git(*taken.split(), BRANCH if "squash" in taken else f"main..{BRANCH}")
    alone.git("commit", "--allow-empty", "-m", "No trailers")
    alone.git("rm", "1.txt")
    alone.commit({"2.txt": "better\n"})
    alone.commit({"TASKS.md": "- [ ] 1. First\n- [ ] 2. Second\n- [ ] 3. Third\n"})
    code, said = alone.run(OWN_FILE, flags=["--check", NOT_RED])
    assert code == 0, said
    assert alone.builds() == {1: 1, 2: 1, 3: 1}
    assert not has_commit(alone, landed)  # The branch has started afresh.
    assert alone.files(BRANCH) == {"a.txt", "b.txt", "2.txt", "3.txt"}
    assert alone.text("2.txt", BRANCH) == "better"
    merge_as_advised(alone, said)


@each("shipped", [True, False], ids=["all was shipped", "work is unshipped"])
def test_what_was_taken_out_of_a_rewritten_base_does_not_come_back(alone, shipped):
    side_by_side(alone, 1)
    alone.commit({"secret.txt": "hunter2"})
    leak = alone.git("rev-parse", "main")
    assert alone.run(OWN_FILE).code == 0
    if shipped:
        alone.git("merge", BRANCH)
    alone.git("rebase", "--onto", f"{leak}~", leak)
    side_by_side(alone, 2)
    code, said = alone.run(OWN_FILE)
    if not shipped:
        assert code == 1, said
        assert alone.builds() == {1: 1}
        assert commands_in(said, "git merge") == []
        assert typed(command_in(said, "git rebase"), alone.folder).code == 0
        alone.git("switch", "main")
        code, said = alone.run(OWN_FILE)
    assert code == 0, said
    assert alone.files(BRANCH) == {"a.txt", "1.txt", "2.txt"}
    assert not has_commit(alone, leak)
    assert alone.builds() == {1: 1, 2: 1}


def test_the_base_is_the_branch_that_was_checked_out_at_first(alone):
    assert alone.run(on_thread(2, ASK)).code == 6
    alone.commit({"b.txt": "x"})
    alone.git("switch", "-c", "experiment")
    alone.commit({"wild.txt": "x"})
    alone.lattice("reply", "2", "Spaces.")
    assert alone.run(OWN_FILE).code == 0
    assert alone.files(BRANCH) == {"a.txt", "b.txt", "1.txt", "2.txt"}
    alone.git("branch", "-D", "main")
    assert alone.run("false").code == 0
    assert "wild.txt" not in alone.files(BRANCH)


def test_into_does_not_bring_heads_commits_onto_a_branch_of_the_persons(alone):
    alone.git("switch", "-c", "experiment")
    alone.commit({"wild.txt": "x"})
    assert alone.run(OWN_FILE, flags=["--into=main"]).code == 0
    assert alone.files("main") == {"a.txt", "1.txt", "2.txt"}


# ==================================================================================================
# `run`: the branch is the record
# ==================================================================================================


@each("place", ["after git clean", "with the data gone", "in a clone", "in a clone of the merge"])
def test_nothing_is_built_twice(alone, tmp_path, place):
    assert alone.run(OWN_FILE).code == 0
    commits = alone.git("log", "-2", "--format=%h", "--abbrev=7", BRANCH).split()
    if place == "after git clean":
        alone.git("clean", "-xffd")
    elif place == "with the data gone":
        shutil.rmtree(own_data(alone))
        alone.git("clean", "-xffd")
    else:
        if "merge" in place:
            alone.git("merge", BRANCH)
            alone.git("branch", "-d", BRANCH)
        alone.git("clone", ".", str(tmp_path / "clone"))
        alone.folder = tmp_path / "clone"
    alone.write({"TASKS.md": "New prose.\n\n- [ ] 4. First\n- [ ] 5. Second\n- [ ] 6. Third\n"})
    for flags in (["--dry-run"], []):
        code, said = alone.run("touch new.txt", flags=flags)
        assert code == 0, said
        assert "redo" in said
        assert all(commit in said for commit in commits)
        assert ("1 task to do" if flags else "3 of 3 done") in said
    assert titles_on(alone) == ["First", "Second", "Third"]
    assert sum(alone.builds().values()) == 3

    assert alone.lattice("redo", "1", "Say it twice.").code == 0
    code, said = alone.run("echo made >> 1.txt")
    assert code == 0, said
    assert alone.text("1.txt", BRANCH) == "made\nmade"


@each("edit", ["Paint it\n  id: one\n  Use blue.", "Paint it blue\n  id: one\n  Use red."])
def test_a_task_that_is_edited_while_it_is_built_is_not_built_again_in_a_clone(
    alone, tmp_path, edit
):
    alone.plan("Paint it\n  id: one\n  Use red.")
    runs = ["await edited; echo red > a.txt", "echo blue > a.txt", "echo again > a.txt"]
    run = alone.runner(*runs)
    eventually(alone.briefings)
    alone.plan(edit)
    assert alone.lattice("plan", "TASKS.md").code == 0
    (alone.notes / "edited").touch()
    assert ended(run).code == 0
    assert alone.text("a.txt", BRANCH) == "blue"

    alone.git("clone", ".", str(tmp_path / "clone"))
    alone.folder = tmp_path / "clone"
    assert alone.run(*runs).code == 0
    assert alone.builds() == {1: 2}


def test_git_clean_during_a_run_or_after_it_loses_nothing(alone):
    clean = "person git clean -xffd"
    runs = [by_thread(f"{clean}; {OWN_FILE}", f"touch half; {clean}; {ASK}"), OWN_FILE]
    code, said = alone.run(*runs, flags=[alone.check(clean)])
    assert code == 6, said
    assert titles_on(alone) == ["First"]
    alone.git("clean", "-xffd")
    assert "Tabs?" in alone.lattice("board").said
    assert "+made" in alone.lattice("show", "1").said
    assert typed(command_in(said, "reply"), alone.folder).code == 0
    assert alone.lattice("run").code == 0
    assert alone.files(BRANCH) == {"a.txt", "half", "1.txt", "2.txt"}
    assert alone.builds() == {1: 1, 2: 2}
    assert alone.git("status", "--porcelain") == ""


@each("data", ["kept", "gone"])
def test_next_weeks_task_of_the_same_title_is_built_and_only_this_weeks_are_counted(alone, data):
    alone.commit({"TASKS.md": "- [ ] Old\n- [ ] Update the changelog\n  For 1.0.\n"})
    build = 'mktemp "$PWD/XXXXXX"'
    code, said = alone.run(build)
    merge_as_advised(alone, said)
    if data == "gone":
        shutil.rmtree(own_data(alone))
    alone.commit({"TASKS.md": "- [ ] Update the changelog\n  For 1.1.\n"})
    assert "1 task to do" in alone.run(build, flags=["--dry-run"]).said
    code, said = alone.run(build)
    assert code == 0, said
    assert "1 of 1 done" in said
    assert "Old" not in said
    assert titles_on(alone).count("changelog") == 2
    assert "1 of 1 done" in alone.lattice("board", "--plan=TASKS.md").said


@each("loss", [f"branch -D {BRANCH}", f"branch -f {BRANCH} main", f"branch -f {BRANCH} {BRANCH}~"])
def test_a_task_whose_commit_has_gone_is_not_called_done(alone, loss):
    assert alone.run(OWN_FILE).code == 0
    alone.git(*loss.split())
    code, said = alone.run(OWN_FILE)
    assert code == 1, said
    assert "2 of 2 done" not in said
    assert "Second" in said
    assert ("First" in said) == (not loss.endswith("~"))
    assert alone.builds() == {1: 1, 2: 1}

    code, said = typed(command_in(said, "run --carry all"), alone.folder)
    assert code == 0, said
    assert sum(alone.builds().values()) == 2
    assert alone.files(BRANCH) == {"a.txt", "1.txt", "2.txt"}


@each("taken", ["merge", "merge --squash", "cherry-pick"])
def test_a_branch_may_go_once_the_base_has_its_work_in_any_form(alone, taken):
    assert alone.run(on_thread(2, ASK)).code == 6
    alone.commit({"b.txt": "x"})
    alone.git(*taken.split(), BRANCH)
    alone.git("commit", "--allow-empty", "-m", "Start")
    alone.commit({"1.txt": "edited since"})
    alone.git("branch", "-D", BRANCH)
    alone.lattice("reply", "2", "Spaces.")
    code, said = alone.run(OWN_FILE)
    assert code == 0, said
    assert alone.builds() == {1: 1, 2: 2}
    assert alone.text("1.txt", BRANCH) == "edited since"


def test_only_landing_finishes_a_runs_task(project, ann, bob):
    side_by_side(project, 2)
    assert project.run(ASK).code == 6
    assert [project.lattice("reply", number, "Spaces.").code for number in "12"] == [0, 0]
    refused = bob.ask("POST /threads/1/claim")
    assert refused.status >= 400
    assert "run" in refused["hint"]
    assert bob.next() is None
    assert bob.ask("POST /threads/1/done", body="Done.").status >= 400
    assert bob.ask("POST /threads/1/close").status >= 400

    other = ann.task(wants_role="builder")
    assert project.lattice("work", "--role=builder", "--once", "--", "true").code == 0
    assert [ann.state(n) for n in (1, 2, other)] == ["ready", "ready", "done"]
    assert project.lattice("close", "1", "--as=lead").code == 0
    code, said = project.run(OWN_FILE)
    assert code == 0, said
    assert titles_on(project) == ["Job2"]


def test_a_slot_that_outlives_its_repository_troubles_no_new_one_there(alone):
    alone.write({"TASKS.md": "- [ ] Job\n"})
    assert alone.run(f"touch half; person {KILL}").code == -signal.SIGKILL
    alone.until_slots_are_free()
    shutil.rmtree(alone.folder / ".git")
    alone.git("init")
    alone.commit({"new.txt": ""})
    code, said = alone.run(OWN_FILE)
    assert code == 0, said
    assert alone.files(BRANCH) == {"new.txt", "1.txt"}
    assert alone.slots() == []


def test_an_agent_acts_as_nobody_but_itself(alone):
    alone.commit({"TASKS.md": "- [ ] 1. Landed\n- [ ] Asks\n  after: 1\n- [ ] Meddles\n  after: 1"})
    attempts = [
        "close 3",
        "close 3 --as lead",
        "close 2 --cancel --as lead",
        "done 3 Done.",
        "reply 2 Yes. --as lead",
        "accept 2",
        "accept 2 --as lead",
        "redo 1 Again.",
        "redo 1 Again. --as lead",
    ]
    meddle = [f'lattice {words} >&2 && echo {words} >> "$NOTES/worked"' for words in attempts]
    meddle += ['lattice get 2 > "$NOTES/read"', 'lattice console > "$NOTES/link"', FAILED]
    script = by_thread(OWN_FILE, f"{OWN_FILE}; {ASK}", "\n".join(meddle))
    code, said = alone.run(script, flags=["--workers=1", "--rounds=1"])
    assert not (alone.notes / "worked").exists(), (alone.notes / "worked").read_text()
    assert code == 6, said
    assert states_in(alone) == ["done", "asking", "parked"]
    assert "Tabs?" in (alone.notes / "read").read_text()
    assert re.search(r"token=(\S+)", said)[1] not in (alone.notes / "link").read_text()


# ==================================================================================================
# `run`: the summary, `show`, `redo`, `accept` and `--notify`
# ==================================================================================================


def test_the_summary_is_enough_to_review_from(alone):
    titles = ["Grows", "Needless", "Retests", "Breaks", "Waits\n  after: Breaks"]
    plan = "".join(f"- [ ] {title}\n" for title in titles)
    alone.commit({"TASKS.md": plan, "tests/test_old.py": "assert True\n"})
    script = by_thread(
        "seq 7 > a.txt; seq 5 > b.txt", UNCHANGED, "rm tests/test_old.py", "echo RED > c.txt"
    )
    reviewer = alone.agent(APPROVE, name="reviewer")
    code, said = alone.run(script, flags=["--check", NOT_RED, "--rounds=1", "--reviewer", reviewer])
    summary = summary_in(said)
    assert code == 6, said
    assert summary.startswith("TASKS.md: 3 of 5 done")
    commit = alone.git("log", "--format=%h", "--abbrev=7", "--grep=Grows", BRANCH)
    assert re.search(rf"Grows(?=.*{commit})(?=.*2 files)(?=.*\+12)(?=.*[-−]1\b)", summary)
    assert re.search(r"(?is)no change.*Needless|Needless[^\n]*no change", summary)
    assert re.search(r"(?is)old tests.*tests/test_old\.py", summary)
    assert re.search(r"(?s)Not done.*Breaks.*c\.txt:RED", summary)
    assert "Waits" in summary
    assert not re.search("(?i)thread|inbox|unread|notification", said), said
    assert "--parallel-checks" not in said
    merge_as_advised(alone, said)


def test_a_run_that_mostly_waited_for_the_check_names_parallel_checks(alone):
    side_by_side(alone, 4)
    code, said = alone.run(OWN_FILE, flags=["--workers=4", "--check=sleep 1.5"])
    assert code == 0, said
    assert "--parallel-checks" in summary_in(said)


def test_show_tells_a_tasks_story_with_its_diff_landed_or_not(alone):
    side_by_side(alone, 2)
    hostile = r"printf 'half \033[2J\377\n' > half.txt; " + ASK
    runs = [on_thread(1, "echo RED > a.txt", hostile), "echo poor > a.txt", "echo good > a.txt"]
    agent = named(alone, "maker", *(f"{run}\n[ $LATTICE_THREAD = 2 ] || {DONE}" for run in runs))
    judge = named(alone, "judge", REWORK, APPROVE)
    assert run_with(alone, "--check", NOT_RED, agent, judge, "--reviewer=judge")[0] == 6

    code, landed = alone.lattice("show", "1", cwd=alone.folder / "src")
    story = r"(?s)Job1.*maker.*a\.txt:RED.*judge.*Name it better\..*approv.*\n-one\n\+good"
    assert code == 0, landed
    assert re.search(story, landed), landed
    assert alone.git("rev-parse", "--short=7", BRANCH) in landed

    code, kept = alone.lattice("show", "2")
    assert code == 0
    assert "Tabs?" in kept
    assert "\n+half" in kept
    assert "\x1b" not in kept
    assert "+good" not in kept
    assert not re.search("(?i)thread|inbox", landed + kept)
    assert typed(command_in(kept, "reply"), alone.folder).code == 0
    assert alone.lattice("show", "1", "--follow").code == 0  # There is nothing to wait for.
    assert json.loads(alone.lattice("show", "1", "--json").said)

    code, said = alone.lattice("show", "9")
    assert code != 0
    assert "Traceback" not in said


def test_redo_sends_a_task_back_and_its_result_is_a_further_commit(alone):
    assert alone.run(OWN_FILE).code == 0
    first, tip = alone.git("rev-parse", f"{BRANCH}~", BRANCH).split()
    assert alone.lattice("redo", "1", "Say `who` $(made) it.").code == 0
    assert alone.lattice("redo", "1", "It is not done yet.").code != 0
    code, said = alone.run(UNCHANGED)
    assert code == 6, said
    assert states_in(alone) == ["asking", "done"]
    assert "It is so." in said
    assert typed(command_in(said, "reply"), alone.folder).code == 0

    code, said = alone.run("echo by me >> 1.txt")
    assert code == 0, said
    assert alone.git("rev-parse", f"{BRANCH}~") == tip
    assert alone.text("1.txt", BRANCH) == "made\nby me"
    for briefing in alone.briefings()[1:]:
        assert "Say `who` $(made) it." in briefing
        assert first[:7] in briefing
    assert alone.run("false").code == 0
    assert alone.builds() == {1: 3, 2: 1}
    assert re.search(r"(?s)Say `who`.*\+by me", alone.lattice("show", "1").said)


def test_accept_goes_past_the_reviewer_and_the_rule_on_strays_but_not_the_check(alone):
    side_by_side(alone, 4)
    script = by_thread(OWN_FILE, f"{OWN_FILE}; {ASK}", f"echo RED > 3.txt; {ASK}", ASK)
    flags = ["--check", NOT_RED, "--rounds=1", "--reviewer", alone.agent(REWORK, name="reviewer")]
    code, said = alone.run(script, flags=flags)
    assert code == 6, said
    assert states_in(alone) == ["parked", "asking", "asking", "asking"]
    assert typed(commands_in(summary_in(said), "accept 1")[0], alone.folder).code == 0
    assert [alone.lattice("accept", number).code for number in "23"] == [0, 0]

    alone.lattice("accept", "4")  # It has no work to accept, so whatever is said, it is not done.
    code, said = alone.run(script, flags=flags)
    assert code == 6, said
    assert sorted(titles_on(alone)) == ["Job1", "Job2"]
    assert [state == "done" for state in states_in(alone)] == [True, True, False, False]
    assert alone.builds()[1] == 1
    assert alone.builds()[2] == 1
    assert alone.builds("reviewer") == {1: 1}
    assert alone.lattice("accept", "1").code != 0


def test_accept_does_not_cover_what_is_built_after_it(alone):
    side_by_side(alone, 1)
    conflict = f"echo mine > a.txt; theirs 'echo yours > a.txt' {BRANCH}"
    runs = [conflict, "touch left-the-markers", "echo both > a.txt"]
    flags = ["--rounds=1", "--reviewer", alone.agent(APPROVE, name="reviewer")]
    assert alone.run(*runs, flags=flags).code == 6
    assert alone.builds("reviewer") == {}
    assert alone.lattice("accept", "1").code == 0
    code, said = alone.run(*runs, flags=flags)
    assert code == 0, said
    assert alone.text("a.txt", BRANCH) == "both"
    assert alone.builds("reviewer") == {1: 1}


@each("edit", ["Use blue\n  id: one", "Use red\n  id: one\n  No, blue."], ids=["title", "text"])
def test_work_does_not_land_for_a_task_that_was_reworded_after_it(alone, edit):
    alone.write({"TASKS.md": "- [ ] Use red\n  id: one\n"})
    runs = [f"echo red > a.txt; {ASK}", "echo blue > a.txt"]
    assert alone.run(*runs).code == 6
    assert alone.lattice("accept", "1").code == 0
    alone.write({"TASKS.md": f"- [ ] {edit}\n"})
    code, said = alone.run(*runs)
    assert code == 0, said
    assert alone.text("a.txt", BRANCH) == "blue"
    assert "blue" in alone.briefings()[1]


def test_a_waiting_run_notifies_once_for_each_thing_and_takes_redo_and_accept_as_they_come(alone):
    side_by_side(alone, 3)
    question = "echo 'Is $(touch $NOTES/ran) safe?'; echo 'VERDICT: ask'"
    runs = [
        by_thread(OWN_FILE, question, f"{OWN_FILE}; {FAILED}"),
        "echo again > $LATTICE_THREAD.txt",
    ]
    notify = (
        'cat > "$NOTES/draft.$$"; mv "$NOTES/draft.$$" "$NOTES/message.$$"; echo Offline >&2; false'
    )
    run = alone.runner(*runs, flags=["--wait", "--rounds=1", "--notify", notify])

    def messages(about=""):
        texts = [path.read_text() for path in alone.notes.glob("message.*")]
        return [text for text in texts if about in text]

    (asked,) = eventually(lambda: messages("safe?"))
    (parked,) = eventually(lambda: messages("Job3"))
    assert "Job2" in asked
    assert "Is $(touch $NOTES/ran) safe?" in asked
    eventually(lambda: titles_on(alone))
    eventually(lambda: alone.lattice("redo", "1", "Again.").code == 0)
    eventually(lambda: len(titles_on(alone)) == 2)
    for command in (command_in(parked, "accept"), command_in(asked, "reply")):
        assert " -C " in command  # A notification may be read in any folder.
        assert typed(command, alone.notes).code == 0

    code, said = outcome(run)
    assert code == 0, said
    assert len(messages()) == 3
    assert len(messages("3 of 3 done")) == 1
    assert [alone.text(f"{n}.txt", BRANCH) for n in (1, 2, 3)] == ["again", "again", "made"]
    assert "Offline" in said
    assert not (alone.notes / "ran").exists()


def test_a_run_that_fails_notifies_too(alone):
    notify = 'cat >> "$NOTES/messages"'
    assert run_with(alone, named(alone, "builder", LOGGED_OUT), "--notify", notify)[0] == 1
    assert "token has expired" in (alone.notes / "messages").read_text()


def test_a_bare_run_repeats_the_last_from_any_folder_but_not_in_a_clone(alone, tmp_path):
    code, said = alone.lattice("run")
    assert code == 2
    assert "Traceback" not in said
    side_by_side(alone, 1)
    alone.commit({"src/b.txt": "x"})
    script = alone.agent(OWN_FILE, name="first")
    words = ["run", "../TASKS.md", "--check", "test -e 'b.txt'", "--", script]
    assert alone.lattice(*words, cwd=alone.folder / "src").code == 0
    assert alone.run("false", flags=["--dry-run"]).code == 0
    assert alone.run("false", flags=["--check="]).code == 2

    side_by_side(alone, 2)
    code, said = alone.lattice("run")
    assert code == 0, said
    assert "src/2.txt" in alone.files(BRANCH)
    assert shlex.join(words) in said

    alone.git("add", "--force", ".")
    alone.git("commit", "--allow-empty", "-m", "All there is")
    alone.git("clone", ".", str(tmp_path / "clone"))
    assert alone.lattice("run", cwd=tmp_path / "clone").code == 2


def test_a_flag_that_is_given_with_a_bare_run_holds_for_that_once(alone):
    side_by_side(alone, 1)
    agent = by_thread(OWN_FILE, OWN_FILE, "echo RED > b.txt")
    assert alone.run(agent, flags=["--rounds=1", "--check", NOT_RED]).code == 0

    side_by_side(alone, 2)
    code, said = alone.lattice("run", "--check", "test -e a.txt")
    assert code == 0, said
    assert "test -e a.txt" in said

    side_by_side(alone, 3)
    code, said = alone.lattice("run")
    assert code == 6, said
    assert "test -e a.txt" not in said
    assert alone.files(BRANCH) == {"a.txt", "1.txt", "2.txt"}


def test_the_command_that_goes_on_from_a_bare_run_repeats_its_flags(alone):
    side_by_side(alone, 1)
    assert alone.run(FAILED, flags=["--rounds=1"]).code == 6
    code, said = alone.lattice("run", "--rounds=2")
    assert code == 6, said
    assert alone.builds() == {1: 3}
    assert typed(command_in(summary_in(said), "run"), alone.folder).code == 6
    assert alone.builds() == {1: 5}


# ==================================================================================================
# `run`: the commands that are printed
# ==================================================================================================


@each("server", ["its own", "a named one"])
def test_every_command_that_is_printed_works_as_printed(
    project, serve, tmp_path, monkeypatch, server
):
    project.folder = project.folder.rename(tmp_path / "Zoë's $HOME")
    monkeypatch.delenv("LATTICE_URL")
    flags = ["--rounds=1", "--as=pat", "--check", NOT_RED]
    if server == "a named one":
        flags += ["--url", serve("named").url]
    url = flags[-2:] if server == "a named one" else []
    tasks = ["Lands", "Asks", "Fails", "Logo\n  role: designer", "Waits\n  after: Fails"]
    project.commit({"TASKS.md": "".join(f"- [ ] {task}\n" for task in tasks)})
    script = by_thread(OWN_FILE, f"{OWN_FILE}; {ASK}", f"{OWN_FILE}; {FAILED}")
    ways = set()
    while True:  # Each command changes the state, so the run puts that back for the next.
        code, said = project.run(script, flags=flags)
        assert code == 6, said
        said += project.lattice("board", *url).said + project.lattice("show", "3", *url).said
        assert "`lattice " not in said
        untried = [command for command in commands_in(said) if command not in ways]
        if not untried:
            break
        ways.add(untried[0])
        code, told = typed(untried[0].replace(" ID", " 1"), project.folder)
        assert code == (6 if untried[0].endswith(" run") else 0), (untried[0], told)
    assert {"reply", "accept", "show", "redo"} <= {word for way in ways for word in way.split()}


@each("role", [[], ["--role=coder"]], ids=["builder", "coder"])
def test_the_command_that_applies_an_edit_of_the_plan_does_not_stall_the_run(alone, role):
    side_by_side(alone, 1)
    run = alone.runner(on_thread(1, f"await go; {OWN_FILE}"), flags=role)
    eventually(alone.briefings)
    alone.write({"TASKS.md": "- [ ] Job1\n- [ ] Job2\n"})
    code, said = typed(command_in(line_with("has changed", run.stdout), "plan"), alone.folder)
    assert code == 0, said
    assert "1 created, 0 changed" in said
    eventually(lambda: titles_on(alone) == ["Job2"])
    (alone.notes / "go").touch()
    code, said = outcome(run)
    assert code == 0, said
    assert "2 of 2 done" in said


# ==================================================================================================
# From a goal to a pull request: a person's desk, and a forge
# ==================================================================================================

# As a builder it runs its task's line `Do: SCRIPT`, or else the script `chore`. As a drafter it is
# the script `drafter`. The real program is never on the PATH of a test.
STAND_IN = """
add() { echo "the $1" >> "$1.txt"; note built "$1"; }
briefing=$(cat)
note programs "$(basename "$0")"
case $briefing in "You are writing a plan"*)
    printf '%s\\n' "$briefing" | "$NOTES/drafter"; exit;;
*"Compare the whole with its source, and mend what is missing
"*"The other tasks of this plan have landed"*)
    printf '%s\\n' "$briefing" > "$NOTES/last-task"; ls > "$NOTES/last-tasks-files"
    echo 'All is there.'; echo 'VERDICT: unchanged'; exit;;
esac
script=$(printf '%s\\n' "$briefing" | sed -n 's/^Do: //p' | head -1)
eval "${script:-. \\"\\$NOTES/chore\\"}"
echo 'VERDICT: done'
"""
NOT_BROKEN = "! grep -rE 'RED|on purpose' --include='*.txt' --include='*.py' ."


def task_doing(title, script, *fields):
    return "".join([f"- [ ] {title}\n", *(f"  {line}\n" for line in (*fields, f"Do: {script}"))])


def tasks_adding(*names):
    """A task for each name, which adds NAME.txt."""
    return "".join(task_doing(f"Add {name}", f"add {name}") for name in names)


WEEK_1 = tasks_adding("apple", "pear", "plum")
WEEK_2 = WEEK_1 + task_doing("Add fig", "add fig", "after: all")


def plan_checked_by(check, text):
    return f"---\ncheck: {json.dumps(check)}\n---\n{text}"


def advice_in(said, start):
    """The last command that starts so, of those that the person is told to type."""
    start = re.escape(start)
    found = re.findall(rf"`({start}[^`]*)`|: ({start}.*)", said)
    assert found, said
    return "".join(found[-1])


class Desk:
    """A person at a shell in the project. `lattice` is installed, and `claude` is a script."""

    def __init__(self, project):
        self.project, self.notes = project, project.notes
        installed = imported(f"{WORKERS_TIME}sys.argv[0] = 'lattice'")
        project.script("bin/lattice", f'exec {shlex.join(installed)} "$@"')
        project.script("bin/claude", STAND_IN)
        project.script("bin/gh", 'printf "%s\\n" "$@" > "$NOTES/gh"; cat > "$NOTES/body"')

    def tries(self, command, folder=None):
        """The exit code and output of a command line."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        child = subprocess.Popen(command, shell=True, cwd=folder or self.project.folder, **pipes)
        self.project.children.append(child)
        return ended(child)

    def types(self, command, code=0, folder=None):
        """The output of a command line, which must end with this exit code."""
        actual, said = self.tries(command, folder)
        print(f"$ {command}\n{said}")
        assert actual == code
        return said

    def follows(self, said, start, code=0):
        return self.types(advice_in(said, start), code)

    def plans(self, text):
        """Write TASKS.md, and leave it uncommitted, as `draft` does."""
        self.project.write({"TASKS.md": text})

    def runs(self, text, flags="", code=0):
        """Run a plan with one worker, so that its tasks land in order."""
        self.plans(text)
        return self.types(f"lattice run TASKS.md --workers 1 {flags}", code)

    def drafter(self, *runs):
        """Have the agent, as a drafter, do the next of these each time."""
        self.project.agent(*runs, name="drafter")

    def drafters_briefings(self):
        return self.project.briefings("drafter", "")

    def built(self):
        return self.project.noted("built")

    def saved(self, name="TASKS.md"):
        return (self.project.folder / name).read_text("utf-8")

    def request(self, name="TASKS.md"):
        """How a plan is read, which must be with no complaint."""
        return json.loads(self.types(f"lattice plan {name} --dry-run --json"))

    def new_subjects(self, branch=BRANCH):
        """What a pull request would list."""
        return self.project.git("log", "--reverse", "--format=%s", f"main..{branch}").splitlines()

    def text_files(self, branch=BRANCH):
        """The names that `add` has been given, as far as a branch has their files."""
        files = self.project.files(branch) - {"a.txt"}
        return {name.removesuffix(".txt") for name in files if name.endswith(".txt")}


def open_pull_request(desk, said):
    """Type the line that a run ends with."""
    line = said.rpartition("To open a pull request")[2]
    desk.follows(line, "git push" if ": git push" in line else "lattice report")


class Forge:
    """A bare repository as `origin`, and a reviewer with a clone of it."""

    def __init__(self, desk, folder):
        self.desk, self.bare, self.reviewers = desk, folder / "forge.git", folder / "reviewer"

    def live_the_first_week(self):
        self.desk.project.commit({"secret.md": "hunter2"})
        self.desk.types("git clone --bare . ../forge.git && git remote add origin ../forge.git")
        self.desk.types("git push -u origin main && git clone ../forge.git ../reviewer")
        git(self.reviewers, "remote", "set-url", "origin", "../forge.git")
        open_pull_request(self.desk, self.desk.runs(WEEK_1))

    def reviewer(self, script):
        self.desk.types(f"set -e; git fetch -q; {script}", folder=self.reviewers)

    def pushes(self, script):
        """The reviewer adds a commit to the pull request."""
        commit = "git add -A; git commit -qm Review; git push -q"
        self.reviewer(f"git checkout -qB {BRANCH} origin/{BRANCH}; {script}; {commit}")

    def squashes(self, edit=":", trailers=False):
        """The reviewer squashes the pull request into main, with or without its messages."""
        message = "--no-edit" if trailers else "-m 'Squashed (#1)'"
        merge = f"git checkout -qB main origin/main; git merge -q --squash origin/{BRANCH}"
        self.reviewer(f"{merge}; {edit}; git add -A; git commit -q {message}; git push -q")

    def deletes_the_branch(self):
        git(self.bare, "branch", "-D", BRANCH)

    def new_subjects(self):
        return git(self.bare, "log", "--reverse", "--format=%s", f"main..{BRANCH}").splitlines()

    def move_to_a_new_clone(self):
        """From now on the person works in a clone that has none of Lattice's records."""
        folder = self.bare.with_name("second")
        git(self.bare, "clone", ".", str(folder))
        self.desk.project.folder = folder


@pytest.fixture
def desk(project, monkeypatch):
    monkeypatch.delenv("LATTICE_URL")
    return Desk(project)


@pytest.fixture(scope="session")
def first_weeks_files(tmp_path_factory):
    return tmp_path_factory.mktemp("first-week")


@pytest.fixture
def forge(desk, tmp_path, first_weeks_files):
    """A forge with a pull request for WEEK_1. One test lives that week, and the rest copy it."""
    forge, kept = Forge(desk, tmp_path), first_weeks_files
    if any(kept.iterdir()):
        shutil.rmtree(desk.project.folder / ".git")
        shutil.copytree(kept, tmp_path, dirs_exist_ok=True)
    else:
        forge.live_the_first_week()
        for name in ("repo", "forge.git", "reviewer"):
            shutil.copytree(tmp_path / name, kept / name)
        (desk.notes / "built").unlink()
    return forge


# ==================================================================================================
# Commands for plans: `draft`
# ==================================================================================================

FRUIT = f"# Sell fruit\n\nThe shop sells fruit.\n\n{tasks_adding('apple', 'pear')}"
GOOD_DRAFT = plan_checked_by(NOT_BROKEN, FRUIT)
OTHER_LISTS = {
    "a table": {"TASKS.md": "| ID | Task | Status |\n|---|---|---|\n| 1 | Sell quinces | todo |\n"},
    "prd.json": {"prd.json": '{"userStories": [{"title": "Sell quinces", "passes": false}]}'},
    "Taskmaster": {
        ".taskmaster/tasks.json": '{"master": {"tasks": [{"id": 1, "title": "Sell quinces"}]}}'
    },
    "a folder": {
        "backlog/task-1 - Quinces.md": "---\nid: task-1\nstatus: To Do\n---\nSell quinces\n",
        "backlog/done/task-2.md": "---\nid: task-2\nstatus: Done\n---\nSell figs\n",
    },
    "an issue": {
        "issue.md": "### Checks\n\n- [x] I have searched the existing issues\n"
        "- [ ] I would like to work on this\n\n### What is wanted\n\nSell quinces\n"
    },
}


def drafts(text, ending=DONE):
    """A drafter's script that writes this plan."""
    return f"printf %s {shlex.quote(text)} > TASKS.md; {ending}"


@pytest.fixture
def shop(desk):
    """A desk whose project has a source file, and whose agent drafts a good plan."""
    desk.project.commit({"shop.py": "print('open')\n"})
    desk.drafter(drafts(GOOD_DRAFT))
    return desk


def test_a_goal_becomes_a_green_branch_with_two_commands_and_no_flag(shop):
    said = shop.types("lattice draft 'Let people buy fruit'")
    assert "The agent is claude" in said
    assert "3 tasks to do, of which 2 can start at once" in said
    assert "Let people buy fruit" in shop.drafters_briefings()[0]
    assert shop.project.git("status", "--porcelain") == "?? TASKS.md"
    assert shop.project.git("branch", "--format=%(refname:short)") == "main"
    assert shop.project.leftovers() == []

    assert advice_in(said, "lattice") == "lattice run"
    said = shop.follows(said, "lattice run")
    assert "3 of 3 done" in said
    assert "Let people buy fruit" in (shop.notes / "last-task").read_text()
    assert {"apple.txt", "pear.txt"} <= set(shop.project.noted("last-tasks-files"))
    assert shop.project.red_commits(NOT_BROKEN, branch="lattice/sell-fruit") == []
    shop.follows(said, "git merge")
    assert shop.text_files("main") == {"apple", "pear"}


def test_the_drafter_works_at_head_and_only_its_plan_is_kept(shop):
    shop.project.commit({"TASKS.md": "- [ ] Last week's\n"})
    before = shop.project.work_in_progress()
    look = 'note seen "$(cat a.txt TASKS.md notes.md)"'
    meddle = "echo mine > shop.py; touch new.py; git add -A; git commit -qm Mine; git branch mine"
    shop.drafter(f"{look}; {meddle}; {drafts(GOOD_DRAFT)}")
    shop.types("lattice draft Fruit --out ../plan.md")
    assert shop.project.noted("seen") == ["one"]
    assert shop.project.persons_things() == before
    assert shop.project.git("branch", "--list", "mine") == ""
    assert "Add apple" in shop.saved("../plan.md")


@each("form", OTHER_LISTS)
def test_another_tools_list_is_refused_with_the_draft_command_that_takes_it(shop, form):
    """Congregalis/grid-story, AliOsm/MDArena, 2vlad/edu-parser, ANUcybernetics/panic"""
    files = OTHER_LISTS[form]
    shop.project.write(files)
    source = "backlog" if form == "a folder" else next(iter(files))
    shop.drafter(f"grep -rh Sell .lattice-source >> $NOTES/read; {drafts(GOOD_DRAFT)}")
    said = shop.types(f"lattice plan {source}", code=2)
    said = shop.follows(said, "lattice draft")
    assert "Sell quinces" in "".join(shop.project.noted("read"))
    assert {name: shop.saved(name) for name in files} == files
    said = shop.types(advice_in(said, "lattice run") + " --dry-run")
    assert "3 tasks to do" in said


def test_an_issue_whose_boxes_could_be_tasks_shows_the_mistake_in_a_dry_run(cli):
    said = dry_run_of(cli, "### Platform\n\n- [x] Linux\n- [ ] macOS\n\n### Bug\n\nIt crashes.\n")[
        1
    ]
    assert "task 1: macOS" in said


@each(
    "command, words",
    [
        ("lattice draft Sell ripe fruit", "Sell ripe fruit"),
        ("lattice draft https://example.com/issues/12", "https://example.com/issues/12"),
        ("echo 'Sell {żółte} `fruit`' | lattice draft -", "Sell {żółte} `fruit`"),
    ],
    ids=["several words", "a URL", "stdin"],
)
def test_a_goal_reaches_the_drafter_and_the_last_task_as_it_was_given(shop, command, words):
    shop.types(command)
    assert words in shop.drafters_briefings()[0]
    assert words in shop.request()["tasks"][-1]["body"]


@each(
    "words, cause",
    [
        ("docs/design.md", "no file or folder"),
        ("prd.json", "no file or folder"),
        ("''", "nothing to draft from"),
        ("- < /dev/null", "nothing to draft from"),
        ("Fruit --out a.txt", "--replace"),
        ("Fruit --out nowhere/TASKS.md", "nowhere"),
    ],
)
def test_a_draft_that_cannot_work_is_refused_before_any_agent_starts(shop, words, cause):
    assert cause in shop.types(f"lattice draft {words}", code=2)
    assert shop.project.noted("programs") == []


def test_a_source_on_stdin_is_at_most_a_mebibyte(cli):
    code, said = cli("draft -", stdin=b"x" * ((1 << 20) + 1))
    assert code != 0
    assert "at most 1,024 KiB" in said


def test_an_existing_plan_is_replaced_only_on_request_and_only_by_a_good_one(shop):
    shop.project.write({"TASKS.md": "- [ ] Mine\n"})
    shop.drafter(drafts("Nothing."), drafts(GOOD_DRAFT))
    assert "--replace" in shop.types("lattice draft Fruit", code=2)
    assert "no plan was saved" in shop.types("lattice draft Fruit --replace --rounds 1", code=1)
    assert shop.saved() == "- [ ] Mine\n"
    shop.types("lattice draft Fruit --replace")
    assert "Add apple" in shop.saved()


def test_what_is_wrong_with_a_draft_goes_back_to_the_agent(shop):
    shop.project.write({"mine.env": ""})
    rounds = [
        (DONE, "There is no TASKS.md"),
        (drafts(GOOD_DRAFT, ending=":"), "VERDICT: done"),
        (drafts(plan_checked_by(NOT_BROKEN, "# Fruit\n\nSell it.\n")), "has no task"),
        (drafts(f"{GOOD_DRAFT}  after: quince\n"), "quince"),
        (drafts(plan_checked_by(NOT_BROKEN, tasks_adding("apple"))), "heading"),
        (drafts(FRUIT), "no `check:`"),
        (drafts(plan_checked_by("cat mine.env", FRUIT)), "In a fresh clone"),
        (drafts(plan_checked_by(f"{NOT_BROKEN} || true", FRUIT)), "broken on purpose"),
        (drafts(plan_checked_by("cat shop.py | tail", FRUIT)), "piped into tail"),
    ]
    shop.drafter(*(script for script, _ in rounds), drafts(GOOD_DRAFT))
    shop.types("lattice draft Fruit --rounds 10")
    for (_, complaint), briefing in zip(rounds, shop.drafters_briefings()[1:]):
        assert complaint in briefing.partition("# Why you are being run again")[2]
    assert len(shop.drafters_briefings()) == 10


def test_a_drafts_check_is_tried_without_what_the_agent_left_in_its_folder(shop):
    plan = plan_checked_by(f"test -e built.env && {NOT_BROKEN}", FRUIT)
    shop.drafter(f"touch built.env; {drafts(plan)}")
    said = shop.types("lattice draft Fruit --rounds 2", code=6)
    assert len(shop.drafters_briefings()) == 2
    assert "check is still at fault" in said
    assert "Add apple" in shop.saved()

    shop.project.write({"TASKS.md": shop.saved().replace("test -e built.env && ", "")})
    assert "3 of 3 done" in shop.follows(said, "lattice run")


def test_a_drafters_question_is_printed_whole_and_nothing_is_saved(shop):
    question = "echo 'I read the code.'; echo 'Which fruit?'; echo 'VERDICT: ask'"
    shop.drafter(drafts(GOOD_DRAFT, ending=question))
    said = shop.types("lattice draft Fruit", code=6)
    assert "I read the code.\nWhich fruit?" in said
    assert shop.project.git("status", "--porcelain") == ""


def test_a_draft_waits_out_an_outage_at_no_round_and_tells_its_cost(shop):
    answer = as_claude("VERDICT: done")
    shop.drafter("exit 75", drafts(GOOD_DRAFT, ending=answer))
    assert "$0.25" in shop.types("lattice draft Fruit --rounds 1")


def test_a_drafter_that_hangs_is_stopped_at_the_timeout(shop):
    shop.drafter("hang")
    assert "no plan was saved" in shop.types("lattice draft Fruit --timeout 1 --rounds 1", code=1)
    eventually(lambda: not shop.project.has_hangers())


def test_the_persons_setup_and_check_are_the_plans(shop):
    check = f"test -e 'set: up' && {NOT_BROKEN}"
    shop.drafter(f"ls > $NOTES/seen; {drafts(plan_checked_by('false', FRUIT))}")
    flags = shlex.join(["--setup", "touch 'set: up'", "--check", check])
    shop.types(f"lattice draft Fruit {flags}")
    assert "set: up" in shop.project.noted("seen")
    assert check in shop.drafters_briefings()[0]
    words = shlex.split(shop.types("lattice plan TASKS.md --dry-run").splitlines()[-1])
    assert words[words.index("--check") + 1] == check
    assert words[words.index("--setup") + 1] == "touch 'set: up'"


def test_a_new_project_starts_red_and_its_first_task_makes_the_check_pass(desk):
    start = "---\ncheck: test -e base.txt\nstart: red\n---\n# Begin\n\n" + tasks_adding("base")
    in_order = start + task_doing("Add apple", "add apple", "after: Add base")
    desk.drafter(drafts(start + tasks_adding("apple")), drafts(in_order))
    said = desk.types("lattice draft 'A new shop'")
    assert "after the first" in desk.drafters_briefings()[1]
    desk.follows(said, "lattice run")
    assert desk.project.red_commits("test -e base.txt", branch="lattice/begin") == []


def test_each_draft_has_a_name_that_no_branch_has(shop):
    shop.project.git("branch", "lattice/sell-fruit")
    shop.project.git("update-ref", "refs/remotes/origin/lattice/sell-fruit-2", "HEAD")
    shop.drafter(drafts(GOOD_DRAFT.replace("---\n", "---\nname: sell-fruit\n", 1)))
    shop.types("lattice draft Fruit")
    assert shop.request()["plan"] == "sell-fruit-3"


@each("place", ["here", "in a clone"])
def test_the_same_goal_next_week_is_new_work_though_its_branch_has_gone(shop, tmp_path, place):
    shop.drafter(drafts(plan_checked_by(NOT_BROKEN, f"# Restock\n\n{tasks_adding('apple')}")))
    shop.follows(shop.types("lattice draft Restock && lattice run"), "git merge")
    shop.types("git branch -d lattice/restock && git rm apple.txt && git commit -m Sold")
    if place == "in a clone":
        shop.project.git("clone", ".", str(tmp_path / "clone"))
        shop.project.folder = tmp_path / "clone"
    shop.types("lattice draft Restock --replace && lattice run")
    assert shop.built() == ["apple", "apple"]


def test_a_plan_of_one_task_gets_no_last_one(shop):
    shop.drafter(drafts(plan_checked_by(NOT_BROKEN, f"# Fruit\n\n{tasks_adding('apple')}")))
    shop.types("lattice draft Fruit")
    assert len(shop.request()["tasks"]) == 1


@each(
    "tasks",
    [
        "- [ ] One\n- [ ] Two\n\n## Notes\n\nNone.\n",
        "- [ ] 1. One\n- [ ] 2. Two\n",
        "## Task 1: One\nText.\n\n## Task 2: Two\nText.\n",
    ],
    ids=["boxes", "numbered boxes", "headings"],
)
def test_the_last_task_waits_for_all_and_its_quotation_is_only_text(shop, tasks):
    source = "---\ncheck: x\n---\n- [ ] A box\n## Task 9\n~~~\n```\npaths: a.txt\n<!--\nThe end.\n"
    shop.project.write({"design.md": source})
    shop.drafter(drafts(plan_checked_by(NOT_BROKEN, f"# Fruit\n\n{tasks}")))
    shop.types("lattice draft design.md")
    one, two, last = shop.request()["tasks"]
    assert last["after"][-1] == two["key"]
    assert one["key"] in last["after"] + two.get("after", [])
    assert "paths" not in last
    assert "The end." in last["body"]


@each("source", ["long.md", "- < long.md", "TASKS.md --replace", "/dev/stdin < long.md"])
def test_a_source_too_long_to_quote_can_still_be_read_by_the_last_task(shop, source):
    text = "Sell fruit.\n" * 5000
    shop.project.write({"TASKS.md" if "--replace" in source else "long.md": text})
    shop.types(f"lattice draft {source}")
    path = re.search(r"It is in (.*)", shop.request()["tasks"][-1]["body"])[1]
    assert shop.types(f"find -L {shlex.quote(path)} -type f -exec cat {{}} +") == text


def test_the_run_after_a_draft_has_its_file_and_agent_and_the_last_runs_other_flags(shop):
    old = "--check 'test -e a.txt' --trust-check --setup 'exit 0' --into old --name old"
    shop.runs(tasks_adding("fig"), f"{old} --notify 'cat >> $NOTES/notified'")
    (shop.notes / "notified").unlink()
    (shop.notes / "programs").unlink()
    other = shop.project.script("other", STAND_IN)
    said = shop.types(f"lattice draft Fruit --out PLAN.md --agent {other}")
    said = shop.follows(said, "lattice run")
    assert set(shop.project.noted("programs")) == {"other"}
    assert shop.text_files("lattice/sell-fruit") == {"apple", "pear"}
    assert "3 of 3 done" in (shop.notes / "notified").read_text()
    assert "test -e a.txt" not in said
    assert "exit 0" not in said


def test_a_draft_needs_no_server_and_tells_none(shop, ann, site):
    shop.types(f"LATTICE_URL={site.url} lattice draft Fruit")
    assert ann.listed() == []


# ==================================================================================================
# `run`: with no file and no agent named
# ==================================================================================================


def test_a_bare_run_finds_the_plan_from_a_subfolder_and_takes_the_first_installed_agent(desk):
    desk.project.commit({"docs/index.md": ""})
    desk.plans(tasks_adding("apple"))
    (desk.notes / "bin/claude").rename(desk.notes / "bin/gemini")
    desk.project.script("bin/codex", STAND_IN)
    said = desk.types("cd docs && lattice run")
    assert "The agent is codex" in said
    assert desk.project.noted("programs") == ["codex"]
    assert "1 of 1 done" in desk.types("lattice run")


@each("command", ["run", "draft Fruit --replace"])
def test_with_no_agent_installed_it_says_how_to_name_one(desk, command):
    desk.plans(tasks_adding("apple"))
    (desk.notes / "bin/claude").unlink()
    assert "--agent" in desk.types(f"lattice {command}", code=2)


def test_a_bare_run_with_no_plan_names_draft(shop):
    said = shop.types("lattice run", code=2)
    shop.follows(said, "lattice draft")
    assert "Add apple" in shop.saved()


def test_a_flag_of_a_bare_run_holds_for_that_once_and_its_advice_repeats_it(desk):
    desk.runs(tasks_adding("apple"))
    asks_once = task_doing("Add pear", f"once asked && {{ {ASK}; exit; }}; add pear")
    desk.plans(tasks_adding("apple") + asks_once)
    said = desk.types("lattice run --notify 'cat >> $NOTES/notified'", code=6)
    desk.follows(said, "lattice reply")
    desk.follows(said, "lattice run")
    notified = (desk.notes / "notified").read_text()
    assert "2 of 2 done" in notified
    assert "--notify" not in desk.types("lattice run")
    assert (desk.notes / "notified").read_text() == notified


# ==================================================================================================
# `run`: how much there is to read
# ==================================================================================================


def test_a_second_run_says_no_more_for_more_finished_tasks(desk):
    names = [f"fruit{number}" for number in range(4)]
    desk.runs(tasks_adding(*names))
    said = desk.types("lattice run")
    assert "fruit0" in said
    assert "fruit3" not in said
    assert "4 skipped" in said
    said = desk.types("lattice run --dry-run")
    assert all(f'"Add {name}"' in said for name in names)


def test_a_printed_command_is_the_shortest_that_works_from_where_the_person_stands(desk):
    said = desk.runs(tasks_adding("apple"))
    assert advice_in(said, "lattice show") == "lattice show 1"
    desk.plans(tasks_adding("apple", "pear"))
    said = desk.types(f"lattice -C {desk.project.folder} run", folder=desk.notes)
    command = advice_in(said, "lattice -C")
    assert "--url" not in command
    desk.types(command, folder=desk.notes)
    desk.types(re.search("To take the work: (.*)", said)[1], folder=desk.notes)
    assert desk.text_files("main") == {"apple", "pear"}


def test_the_help_starts_with_the_two_commands(cli):
    first, second = cli("--help").said.splitlines()[:2]
    assert first.startswith("lattice draft ")
    assert second.startswith("lattice run ")


def test_the_help_of_run_has_the_usual_flags_first_and_none_of_the_servers_words(cli):
    said = cli("run --help").said
    flags = re.findall(r"(?m)^  (--[a-z-]+)", said)
    assert set(flags[:6]) == {
        "--agent",
        "--setup",
        "--check",
        "--reviewer",
        "--workers",
        "--budget",
    }
    assert re.findall(r"(?i)\b(?:slot|thread|lease)s?\b", said) == []


# ==================================================================================================
# `run`: pull requests
# ==================================================================================================

with_and_without_remote = each("flags", ["", "--remote origin"], ids=["here", "--remote"])


def test_a_run_pushes_nothing_and_its_last_line_opens_the_pull_request(desk, forge):
    title = "It's `ripe` $(touch ran) & cheap"
    said = desk.runs(f"# {title}\n\n{WEEK_2}")
    assert "Add fig" not in forge.new_subjects()
    open_pull_request(desk, said)
    places = ["--base", "main", "--head", BRANCH]
    assert desk.project.noted("gh") == [
        "pr",
        "create",
        *places,
        "--title",
        title,
        "--body-file",
        "-",
    ]
    assert "Add plum" in (desk.notes / "body").read_text()
    assert forge.new_subjects() == ["Add apple", "Add pear", "Add plum", "Add fig"]


@each("flags, copy", [("", "kept"), ("", "deleted"), ("--remote origin", "kept")])
def test_after_a_squash_the_next_pull_request_lists_only_new_work(desk, forge, flags, copy):
    old_tip = desk.project.git("rev-parse", "--short=12", BRANCH)
    forge.squashes()
    if copy == "deleted":
        forge.deletes_the_branch()
    desk.types("git pull")
    said = desk.runs(WEEK_2, flags)
    assert old_tip in said
    assert f"origin/{BRANCH} has" not in said
    assert desk.new_subjects() == ["Add fig"]
    open_pull_request(desk, said)
    assert forge.new_subjects() == ["Add fig"]
    assert "Add apple" not in (desk.notes / "body").read_text()
    assert desk.built() == ["fig"]


def test_a_task_whose_trailer_the_base_has_is_shipped_whatever_the_review_did(desk, forge):
    forge.squashes("rm pear.txt; echo better > plum.txt", trailers=True)
    desk.types("git pull")
    desk.runs(WEEK_2)
    assert desk.text_files() == {"apple", "plum", "fig"}
    assert desk.project.text("plum.txt", BRANCH) == "better"
    assert desk.new_subjects() == ["Add fig"]


@each(
    "flags, place",
    [
        ("", "the branch deleted"),
        ("", "a second clone"),
        ("--remote origin", "as it was"),
        ("--remote origin", "the branch deleted"),
    ],
)
def test_a_file_that_the_review_dropped_does_not_come_back(desk, forge, flags, place):
    forge.squashes("rm pear.txt")
    if place == "a second clone":
        forge.move_to_a_new_clone()
    if place == "the branch deleted":
        forge.deletes_the_branch()
        desk.project.git("branch", "-D", BRANCH)
    desk.types("git pull --prune")
    said = desk.runs(WEEK_2, flags, code=1)
    assert '2 "Add pear"' in said
    assert "Add apple" not in said
    assert "fig" not in desk.built()

    said = desk.follows(said, "lattice run --carry none")
    assert "4 of 4 done" in said
    assert desk.text_files() == {"apple", "plum", "fig"}
    open_pull_request(desk, said)
    assert forge.new_subjects() == ["Add fig"]
    assert desk.built() == ["fig"]


def test_a_second_clone_joins_a_remote_branch_that_has_started_afresh(desk, forge):
    forge.squashes("rm pear.txt", trailers=True)
    desk.types("git pull")
    desk.runs(WEEK_1, "--remote origin")
    forge.move_to_a_new_clone()
    desk.runs(WEEK_2, "--remote origin")
    assert forge.new_subjects() == ["Add fig"]
    assert desk.text_files() == {"apple", "plum", "fig"}


def test_work_that_is_newer_than_the_squash_is_carried_and_not_built_again(desk, forge):
    forge.squashes()
    desk.runs(WEEK_2, "--remote origin")
    desk.types("git pull")
    said = desk.types("lattice run", code=1)
    assert '4 "Add fig"' in said
    desk.follows(said, "lattice run --carry all")
    assert desk.new_subjects() == ["Add fig"]
    assert forge.new_subjects() == ["Add fig"]
    assert desk.built() == ["fig"]


def test_a_mend_that_is_newer_than_the_squash_is_not_lost(desk, forge):
    desk.types("lattice redo 1 'One more, please.'")
    desk.runs(WEEK_1)
    forge.squashes(trailers=True)
    desk.types("git pull")
    desk.follows(desk.types("lattice run", code=1), "lattice run --carry all")
    assert desk.project.text("apple.txt", BRANCH) == "the apple\nthe apple"


def test_carry_takes_ids_and_is_never_remembered(desk, forge):
    forge.squashes("rm pear.txt plum.txt")
    desk.types("git pull")
    old_tip = desk.project.git("rev-parse", BRANCH)
    assert "not 7" in desk.runs(WEEK_1, "--carry 7", code=1)
    assert desk.project.git("rev-parse", BRANCH) == old_tip
    said = desk.runs(WEEK_2, "--carry 3")
    assert old_tip[:12] in said
    assert desk.new_subjects() == ["Add plum", "Add fig"]

    open_pull_request(desk, said)
    forge.squashes("rm plum.txt")
    desk.types("git pull")
    assert '3 "Add plum"' in desk.types("lattice run", code=1)


def test_a_dropped_task_stays_done_when_the_branch_is_deleted_afterwards(desk, forge):
    forge.squashes("rm pear.txt")
    desk.types("git pull")
    desk.runs(WEEK_1, "--carry none")
    desk.project.git("branch", "-D", BRANCH)
    desk.runs(WEEK_2)
    assert desk.text_files() == {"apple", "plum", "fig"}
    assert desk.new_subjects() == ["Add fig"]


@each("misfit", ["a conflict", "a red check"])
def test_a_carried_task_that_no_longer_fits_goes_to_a_builder(desk, forge, misfit):
    check = "--check 'test ! -e pear.txt -o ! -e no-pears || grep -q both pear.txt'"
    theirs = "echo theirs > pear.txt" if misfit == "a conflict" else "rm pear.txt; touch no-pears"
    forge.squashes(theirs)
    desk.types("git pull")
    desk.project.script("chore", "cat pear.txt >> $NOTES/found; echo both > pear.txt")
    said = desk.runs(WEEK_1, f"{check} --carry all")
    assert "the pear" in desk.project.noted("found")
    assert desk.project.text("pear.txt", BRANCH) == "both"
    assert desk.new_subjects() == ["Add pear"]
    assert desk.project.git("status", "--porcelain") == "?? TASKS.md"
    assert "gh pr create" in said


def test_a_task_waits_for_a_blocker_that_is_being_carried(desk, forge):
    forge.squashes("echo theirs > pear.txt")
    desk.types("git pull")
    desk.project.script("chore", f"{ASK}; exit")
    said = desk.runs(WEEK_2, "--carry all", code=6)
    assert "fig" not in desk.built()

    desk.project.script("chore", "echo both > pear.txt")
    desk.follows(said, "lattice reply")
    desk.follows(said, "lattice run")
    assert desk.new_subjects() == ["Add pear", "Add fig"]


def test_a_carried_task_that_a_builder_fitted_is_not_built_again_in_a_clone(desk, forge):
    forge.squashes("echo theirs > pear.txt")
    desk.types("git pull")
    desk.project.script("chore", "echo both > pear.txt")
    open_pull_request(desk, desk.runs(WEEK_1, "--carry all"))
    forge.move_to_a_new_clone()
    desk.runs(tasks_adding("pear"))
    assert desk.built() == []


def test_shipped_tasks_stay_done_when_git_has_forgotten_their_deleted_branch(desk, forge):
    forge.squashes()
    forge.deletes_the_branch()
    desk.types(f"git pull --prune && git branch -D {BRANCH}")
    desk.runs(WEEK_1)
    desk.types("git reflog expire --expire=now --all && git gc -q --prune=now")
    desk.runs(WEEK_2)
    assert desk.built() == ["fig"]


def test_a_dropped_file_does_not_come_back_where_the_rest_of_its_task_added_no_line(desk):
    desk.runs(task_doing("Tidy up", "rm a.txt; add notes"))
    desk.types(f"git merge --squash {BRANCH} && git rm -f notes.txt && git commit -m Squashed")
    desk.follows(desk.types("lattice run", code=1), "lattice run --carry none")
    assert desk.text_files() == set()


def test_a_squash_that_swallowed_an_unpushed_commit_of_the_base_brings_nothing_back(desk, forge):
    desk.project.commit({"unpushed.md": "Mine.\n"})
    open_pull_request(desk, desk.runs(WEEK_1))
    forge.squashes("rm pear.txt")
    desk.types("git pull --rebase")
    desk.follows(desk.types("lattice run", code=1), "lattice run --carry none")
    assert desk.text_files() == {"apple", "plum"}


def test_a_mere_likeness_of_lines_discards_no_work(desk):
    desk.runs(task_doing("Add lines", "printf 'alpha\\nbeta\\ngamma\\n' >> a.txt"))
    desk.project.commit({"a.txt": "alpha\nbeta\none\n"})
    said = desk.types("lattice run", code=1)
    assert "gamma" in desk.project.text("a.txt", BRANCH)
    desk.follows(said, "lattice run --carry all")
    assert "gamma" in desk.project.text("a.txt", BRANCH)


def test_a_merge_that_was_undone_discards_no_work_unasked(desk, forge):
    desk.project.git("merge", BRANCH)
    desk.runs(WEEK_1)
    desk.project.git("reset", "--hard", "HEAD~")
    said = desk.types("lattice run", code=1)
    desk.follows(said, "lattice run --carry all")
    assert desk.text_files() == {"apple", "pear", "plum"}


def test_a_run_stops_for_git_pull_if_the_remotes_base_has_taken_its_work(desk, forge):
    forge.squashes()
    desk.types("git fetch")
    said = desk.runs(WEEK_2, code=1)
    assert "fig" not in desk.built()
    desk.follows(said, "git pull")
    desk.types("lattice run")
    assert desk.new_subjects() == ["Add fig"]


def test_other_news_on_the_remotes_base_is_told_and_stops_nothing(desk, forge):
    forge.reviewer("touch news.txt; git add -A; git commit -qm News; git push -q")
    desk.types("git fetch")
    said = desk.runs(WEEK_1)
    assert "origin/main has 1 commit that main lacks" in said
    desk.follows(said, "git pull")
    desk.types("lattice run")
    assert desk.text_files() == {"apple", "pear", "plum", "news"}


def test_a_reviewers_push_is_told_of_and_the_advice_leads_to_a_push_that_keeps_it(desk, forge):
    forge.pushes("echo fixed > pear.txt")
    desk.types("git fetch")
    said = desk.runs(WEEK_2)
    assert f"origin/{BRANCH} has 1 commit" in said
    assert "git push" not in said
    desk.follows(said, "git switch")
    assert desk.project.git("branch", "--show-current") == "main"
    said = desk.follows(said, "lattice run")
    assert f"origin/{BRANCH} has" not in said
    open_pull_request(desk, said)
    assert git(forge.bare, "show", f"{BRANCH}:pear.txt") == "fixed\n"
    assert "Add fig" in forge.new_subjects()


def test_with_remote_a_reviewers_push_is_told_of_and_built_on(desk, forge):
    forge.pushes("echo fixed > pear.txt")
    said = desk.runs(WEEK_2, "--remote origin")
    assert "origin has 1 commit" in said
    assert forge.new_subjects()[-2:] == ["Review", "Add fig"]
    desk.follows(said, "git merge")
    assert desk.project.text("pear.txt", "main") == "fixed"


@each("choice, kept", [("all", {"apple", "pear", "plum", "fig"}), ("none", {"fig"})])
def test_after_the_branch_is_reset_to_its_base_either_advice_goes_on(desk, forge, choice, kept):
    desk.project.git("branch", "-f", BRANCH, "main")
    said = desk.runs(WEEK_2, code=1)
    desk.follows(said, f"lattice run --carry {choice}")
    assert desk.text_files() == kept
    assert desk.built() == ["fig"]


@with_and_without_remote
def test_after_the_base_is_rewritten_the_advised_rebase_leads_to_a_pull_request(desk, forge, flags):
    desk.types("git rm -q secret.md && git commit --amend --allow-empty -m Start && git push -f")
    said = desk.runs(WEEK_2, flags, code=1)
    desk.follows(said, "git rebase")
    said = desk.types("lattice run")
    open_pull_request(desk, said)
    assert forge.new_subjects() == ["Add apple", "Add pear", "Add plum", "Add fig"]
    assert "secret.md" not in desk.project.files(BRANCH)


@with_and_without_remote
def test_after_the_person_rebases_the_branch_the_advice_leads_to_a_pull_request(desk, forge, flags):
    desk.project.commit({"news.txt": ""})
    desk.types(f"git push && git rebase main {BRANCH} && git switch main")
    said = desk.runs(WEEK_2, flags)
    open_pull_request(desk, said)
    assert [subject for subject in forge.new_subjects() if "Merge" not in subject] == [
        "Add apple",
        "Add pear",
        "Add plum",
        "Add fig",
    ]


def test_a_fresh_start_of_a_branch_that_is_checked_out_says_how_to_go_on(desk, forge):
    forge.squashes()
    desk.types(f"git pull && git switch {BRANCH}")
    said = desk.runs(WEEK_2, code=1)
    desk.follows(said, "git switch")
    desk.types("lattice run")
    assert desk.new_subjects() == ["Add fig"]


def test_a_squash_that_left_the_base_red_is_not_taken_until_it_is_mended(desk, forge):
    forge.squashes("echo RED > b.txt")
    desk.types("git pull")
    said = desk.runs(WEEK_1, shlex.join(["--check", NOT_RED]))
    assert "main fails by itself" in said
    assert "gh pr create" not in said
    desk.project.commit({"b.txt": "green"})
    desk.types("lattice run")
    assert desk.new_subjects() == []


# ==================================================================================================
# Commands for plans: `report`
# ==================================================================================================


def test_a_report_tells_what_a_reviewer_needs_and_first_what_deserves_their_eyes(desk):
    desk.project.commit({"tests/test_a.txt": "old\n"})
    answer = as_claude("Apples are on sale.\nVERDICT: done")
    tasks = [
        task_doing("Add apple", f"add apple; {answer}; exit", "Closes #12"),
        task_doing("Drop a test", "rm tests/test_a.txt"),
        task_doing("Add pear", f"add pear; {ASK}; exit"),
        task_doing("Add plum", f"{ASK}; exit", "Closes #13"),
    ]
    reviewer = desk.project.script("reviewer", f"echo 'It reads well.'; {APPROVE}")
    flags = shlex.join(["--reviewer", reviewer, "--setup", "exit 0", "--check", NOT_RED])
    desk.runs(f"# Sell fruit\n\nThe shop needs it.\n\n{''.join(tasks)}", flags, code=6)
    desk.types("lattice accept 3 && lattice run", code=6)

    report = desk.types("lattice report")
    goal, concerns, stories, checks = re.split(r"(?m)^## .*\n", report)
    assert goal.strip() == "# Sell fruit\n\nThe shop needs it."
    assert re.search(r"Drop a test.*tests/test_a.txt", concerns)
    assert re.search(r"Add pear.*accepted", concerns)
    assert re.search(r"Not done.*Add plum", concerns)
    apple = stories.split("### ")[1]
    assert "Apples are on sale." in apple
    assert desk.project.git("rev-parse", "--short=10", f"{BRANCH}~2") in apple
    assert "apple.txt" in apple
    assert "It reads well." in apple
    assert "setup: exit 0" in checks
    assert NOT_RED in checks
    assert "passed cold" in checks
    assert "$0.25" in checks
    assert re.findall(r"(?m)^Closes .*", report) == ["Closes #12"]


def test_a_report_does_not_vouch_for_a_tip_that_has_moved(desk):
    desk.runs(tasks_adding("apple"), "--check 'test -e a.txt'")
    desk.types(f"git switch {BRANCH} && git commit --allow-empty -m 'By hand' && git switch main")
    report = desk.types("lattice report")
    assert "By hand" in report
    assert "has not been checked cold" in report


def test_an_agents_text_cannot_mention_close_or_hide_in_a_report(desk):
    hostile = [
        "Thanks @octocat and @org/team, &#64;octocat, &commat;octocat",
        "Closes #1",
        "fixes: org/repo#2, resolves https://github.com/org/repo/issues/3",
        "<!-- <details> <img src=x> \x1b[8m",
        "## Checks",
        "````",
    ]
    (desk.notes / "hostile").write_text("\n".join(hostile) + "\n````\n~~~~\n~~~~\n")
    commit = "git add -A; git commit -qm '@octocat <!-- fixes #4' -m 'Fixes: #5'"
    script = f"add apple; touch '@octocat <!-- closes #6'; {commit}; cat $NOTES/hostile"
    reviewer = desk.project.script("reviewer", f"cat $NOTES/hostile; {APPROVE}")
    desk.runs(task_doing("Add apple", script), f"--reviewer {reviewer}")
    report = desk.types("lattice report")
    assert report.count("Thanks") == 2
    assert not re.search(r"(@|&#64;|&commat;)\w", report)
    assert not re.search(r"(?i)(close|fixe|resolve)s:? +\S*(#|issues/)\d", report)
    assert not re.search(r"<[!\w]|\x1b|```|~~~", report)
    assert len(re.findall(r"(?m)^## Checks", report)) == 1


def test_a_report_of_many_long_commits_stays_under_a_forges_limit(desk):
    desk.runs(task_doing("Add apple", "add apple", "Closes #12"))
    message = desk.project.git("log", "-1", "--format=%B", BRANCH).partition("\n")[2]
    commits = []
    for number in range(120):
        text = f"{'<' * 200}\n\n{'<' * 4000}\n{message.replace('-1-', f'-{number + 2}-')}\n"
        start = f"from {BRANCH}^0\n" if number == 0 else ""
        author = "committer Pat <pat@example.com> 0 +0000"
        commits.append(f"commit refs/heads/{BRANCH}\n{author}\ndata {len(text)}\n{text}{start}\n")
    (desk.notes / "commits").write_text("".join(commits))
    desk.types("git fast-import --quiet < $NOTES/commits")
    report = desk.types("lattice report")
    assert len(report) < 60_000
    assert report.endswith("Closes #12\n")


def test_a_report_of_many_tasks_that_are_not_done_stays_under_a_forges_limit(desk):
    goal = f"# Goal\n\n{'<' * 4000}\n\n"
    desk.runs(goal + tasks_adding("apple"))
    later = "".join(f"- [ ] {number} {'<' * 150}\n" for number in range(200))
    desk.plans(goal + tasks_adding("apple") + later)
    desk.types("lattice plan TASKS.md")
    report = desk.types("lattice report")
    assert "Look at these first" in report
    assert len(report) < 60_000


@each("server", ["has stopped", "has lost its data"])
def test_a_report_needs_no_server(desk, serve, server):
    named = serve("named")
    url = f"--url {named.url}" if server == "has stopped" else ""
    desk.runs(task_doing("Add apple", "add apple; echo On sale.", "Closes #12"), url)
    if url:
        named.stop()
    else:
        shutil.rmtree(own_data(desk.project))
    report = desk.types(f"lattice report {url}")
    assert "On sale." in report
    assert "Cost: unknown" in report
    assert report.endswith("Closes #12\n")


def test_a_report_is_of_the_last_plan_or_the_one_that_is_named(desk):
    assert "no branch" in desk.types("lattice report", code=1)
    desk.runs(tasks_adding("apple"), "--name first")
    desk.runs(tasks_adding("pear"), "--name second --into mine")
    assert re.findall("### (.*)", desk.types("lattice report")) == ["Add pear"]
    assert re.findall("### (.*)", desk.types("lattice report --plan first")) == ["Add apple"]
