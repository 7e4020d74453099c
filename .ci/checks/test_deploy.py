"""The shipped deployment files, run with the real programs on loopback.

    python -m pytest .ci/checks/test_deploy.py

Needs Linux, opentelemetry-proto, and on PATH: caddy, litestream, docker-compose, systemd-analyze,
curl, setpriv and unshare. No container engine is used: what the image and the Compose services
would run is read from their files, and run on plain folders.
"""

from __future__ import annotations

import http.client
import json
import os
import queue
import re
import shlex
import shutil
import signal
import socket
import sqlite3
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from harness import PROGRAM, ROOT, Lattice, eventually, free_port, request

DEPLOY = ROOT / ".deploy"
IS_ROOT = os.geteuid() == 0
LOCKED = {"ADMIN_TOKEN": "the-admin-token", "LATTICE_JOIN_TOKEN": "the-join-token"}


def tool(name):
    return shutil.which(name) or pytest.fail(f"{name} is not on PATH")


def bare_environment(**settings):
    """No proxy, cloud credential or Compose setting of this machine reaches a program."""
    return {"PATH": os.environ["PATH"], **settings}


def run(*command, code=0, cwd=None, **settings):
    """Run a command, which must exit with `code` unless that is None."""
    environment = bare_environment(**settings)
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=60
    )
    assert code in (None, result.returncode), result.stdout + result.stderr
    return result


@contextmanager
def running(*command, log, **settings):
    with open(log, "ab") as out:
        process = subprocess.Popen(
            command, env=bare_environment(**settings), stdout=out, stderr=out
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(log.read_text()[-3000:])  # shown if the test fails


@contextmanager
def mock_server(answer):
    """An HTTP server that gives `answer(request, body)` as its status. Yields its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status = answer(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            with suppress(OSError):
                self.send_response(status)
                self.send_header("Content-Length", "0")
                self.end_headers()

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def create(server, token, title, body="", **fields):
    return server.call("POST /threads", token, title=title, body=body, **fields)["thread_id"]


def titles(server, token=None):
    return [thread["title"] for thread in server.call("GET /threads", token)["threads"]]


# ==================================================================================================
# Caddy
# ==================================================================================================

NAME = "lattice.test"  # public in the server's eyes, and never looked up
TEST_OPTIONS = """
    admin off
    local_certs
    skip_install_trust
    auto_https disable_redirects
    default_bind 127.0.0.1
    servers {
        protocols h1 h2
        MORE
    }
"""


class Site:
    """The shipped Caddyfile in front of `server`, with certificates from a throwaway authority."""

    def __init__(self, server, stack, options=""):
        self.server, self.port, folder = server, free_port(), server.folder / "caddy"
        self.url, self.log = f"https://{NAME}:{self.port}", folder / "log"
        self.authority = folder / "caddy/pki/authorities/local/root.crt"
        head, opening, rest = (ROOT / "Caddyfile").read_text().partition("\n{\n")
        assert opening, "the test options need a global block to go in"
        folder.mkdir()
        (folder / "Caddyfile").write_text(
            head + opening + TEST_OPTIONS.replace("MORE", options) + rest
        )
        caddy = running(
            *(tool("caddy"), "run", "--config", folder / "Caddyfile"),
            log=self.log,
            DOMAIN=f"{NAME}:{self.port} 127.0.0.1:{self.port}",
            LATTICE_UPSTREAM=server.url.removeprefix("http://"),
            **dict.fromkeys(("HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME"), str(folder)),
        )
        self.process = stack.enter_context(caddy)
        eventually(self.is_up)

    def is_up(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(OSError):
            self.connect(name="127.0.0.1").close()
            return self.request("GET /health")[0] == 200

    def connect(self, source="127.0.0.1", name=NAME, preamble=b""):
        context = ssl.create_default_context(cafile=self.authority)
        plain = socket.create_connection(("127.0.0.1", self.port), 60, (source, 0))
        plain.sendall(preamble)
        connection = http.client.HTTPConnection(name, self.port)
        connection.auto_open = False
        connection.sock = context.wrap_socket(plain, server_hostname=name)
        return connection

    @contextmanager
    def open(self, route, headers=(), source="127.0.0.1", **fields):
        with closing(self.connect(source)) as connection:
            body = json.dumps(fields) if fields else None
            connection.request(*route.split(), body, dict(headers))
            with connection.getresponse() as response:
                yield response

    def request(self, *arguments, **fields):
        with self.open(*arguments, **fields) as response:
            return response.status, response.read().decode()


@pytest.fixture
def serve(tmp_path):
    """Starts a server with the given settings, behind Caddy."""
    with ExitStack() as stack:

        def start(options="", **settings):
            server = Lattice(tmp_path, **{"TRUST_PROXY": "1", **settings})
            return Site(stack.enter_context(server), stack, options)

        yield start


def next_event(stream):
    line = next(line for line in stream if line.startswith(b"data:"))
    return json.loads(line.removeprefix(b"data:"))


def test_the_caddyfile_is_formatted():
    run(tool("caddy"), "fmt", ROOT / "Caddyfile")  # or Caddy warns at every start


def test_caddy_drops_idle_connections_before_the_server_does():
    adapted = run(tool("caddy"), "adapt", "--config", ROOT / "Caddyfile", DOMAIN=NAME).stdout
    caddy_seconds = int(re.search(r'"idle_timeout":(\d+)', adapted)[1]) / 1e9
    assert caddy_seconds < int(re.search(r"\nIDLE_SECONDS = (\d+)", PROGRAM.read_text())[1])


def test_streams_deliver_at_once_and_do_not_keep_caddy_from_stopping(serve):
    site = serve()
    ann, bob = site.server.register("ann"), site.server.register("bob")
    gzip = {"Accept-Encoding": "gzip"}
    with ExitStack() as stack:
        began = time.monotonic()
        paths = ("GET /events", "GET /notifications/stream")
        streams = [stack.enter_context(site.open(path, bearer(bob) | gzip)) for path in paths]
        assert [stream.readline() for stream in streams] == [b": connected\n"] * 2
        thread = create(site.server, ann, "hello", to=["bob"])
        assert [next_event(stream)["thread_id"] for stream in streams] == [thread] * 2
        assert time.monotonic() - began < 10  # long before a keepalive could push it out
        site.process.terminate()
        site.process.wait(10)  # when Docker would kill it


def test_a_long_wait_and_a_quiet_stream_pass_through(serve):
    site, seconds = serve(), 31  # past the server's limit for a request, and a stream's keepalive
    ann = site.server.register("ann")
    with site.open("GET /events") as stream:
        began = time.monotonic()
        status, text = site.request("POST /inbox", bearer(ann), wait=seconds)
        assert (status, json.loads(text)["items"]) == (200, [])
        assert time.monotonic() - began >= seconds
        assert b": keepalive\n" in stream
        thread = create(site.server, ann, "still there")
        assert next_event(stream)["thread_id"] == thread


@pytest.mark.parametrize("protocol", ["--http1.1", "--http2"])
def test_a_waiter_gets_work_unless_it_has_hung_up(serve, tmp_path, protocol):
    site = serve()
    server, lead = site.server, site.server.register("lead")

    @contextmanager
    def waiting(name):
        server.register(name)
        before = server.call("GET /agents")
        with running(
            *(tool("curl"), "-qsS", protocol, "--cacert", site.authority),
            *("-d", json.dumps({"name": name, "wait": 120}), f"https://127.0.0.1:{site.port}/next"),
            log=tmp_path / name,
        ) as curl:
            eventually(lambda: server.call("GET /agents") != before)  # its last_seen has moved
            yield curl

    with waiting("gone") as curl:
        curl.kill()
    eventually(lambda: '"url":"/next","status":499' in server.log_path.read_text())
    with waiting("patient") as curl:
        create(server, lead, "work", wants_role="any")
        assert curl.wait(30) == 0
    assert json.loads((tmp_path / "patient").read_text())["thread"]["claimed_by_name"] == "patient"


def test_the_clients_address_is_its_own_whatever_it_claims(serve):
    site = serve(LATTICE_REGISTER_LIMIT="1")
    claim = dict.fromkeys(("X-Forwarded-For", "X-Real-IP"), "127.0.0.3")
    assert site.request("POST /register", claim, "127.0.0.2", name="a")[0] == 200
    assert site.request("POST /register", {}, "127.0.0.2", name="b")[0] == 429
    assert site.request("POST /register", claim, "127.0.0.2", name="b")[0] == 429
    assert site.request("POST /register", {}, "127.0.0.3", name="b")[0] == 200


# With this, a connection on loopback can tell Caddy that it comes from any address.
PROXY_PROTOCOL = """listener_wrappers {
    proxy_protocol {
        allow 127.0.0.1/32
    }
    tls
}"""


def test_an_open_server_behind_caddy_serves_no_public_address(serve):
    site = serve(PROXY_PROTOCOL, LATTICE_ALLOWED_NETWORKS="198.51.100.0/24")

    def status_from(address):
        family, target = ("TCP6", "::1") if ":" in address else ("TCP4", "127.0.0.1")
        preamble = f"PROXY {family} {address} {target} 5000 443\r\n".encode()
        with closing(site.connect(preamble=preamble)) as connection:
            connection.request("GET", "/threads", headers={"X-Forwarded-For": "10.0.0.1"})
            return connection.getresponse().status

    served, refused = ["10.1.2.3", "fd12::1", "198.51.100.7"], ["203.0.113.9", "2001:db8::1"]
    assert [status_from(address) for address in served + refused] == [200] * 3 + [403] * 2


@pytest.mark.parametrize("trust_proxy", ["0", "1"])
def test_the_proxy_is_not_a_local_admin(serve, trust_proxy):
    site = serve(TRUST_PROXY=trust_proxy, LATTICE_ALLOWED_HOSTS=NAME)
    unforwarded = {"Connection": "X-Forwarded-For, X-Forwarded-Host, X-Forwarded-Proto, Via"}
    for headers in ({}, {"X-Forwarded-For": "127.0.0.1"}, unforwarded):
        status, text = site.request("POST /admin/backup", headers)
        assert (status, json.loads(text)["error"]) == (401, "admin not configured, loopback only")
    assert site.server.call("POST /admin/backup")["path"]


def test_the_server_knows_its_https_address(serve):
    site = serve()
    guide = site.request("GET /guide")[1]
    assert site.url in guide
    assert "http://" not in guide
    assert site.request("POST /register", {"Origin": site.url}, name="ann")[0] == 200
    for origin in ("https://elsewhere.test", f"https://{NAME}", "null"):
        assert site.request("POST /register", {"Origin": origin}, name="bob")[0] == 403


def test_the_composed_settings_give_locked_mode_over_https(serve, tmp_path):
    settings = compose(**LOCKED)["services"]["lattice"]["environment"]
    site = serve(**{name: value for name, value in settings.items() if value})
    assert site.request("GET /threads")[0] == 401
    assert site.request("POST /register", name="ann")[0] == 401
    assert site.request("POST /admin/backup", bearer(LOCKED["LATTICE_JOIN_TOKEN"]))[0] == 401
    assert site.request("POST /admin/backup", bearer(LOCKED["ADMIN_TOKEN"]))[0] == 200
    for arguments in (["register", "ann"], ["--as", "ann", "agents"]):
        client = run(
            *(sys.executable, PROGRAM, *arguments),
            cwd=tmp_path,
            HOME=str(tmp_path),
            LATTICE_URL=f"https://127.0.0.1:{site.port}",
            LATTICE_JOIN_TOKEN=LOCKED["LATTICE_JOIN_TOKEN"],
            SSL_CERT_FILE=str(site.authority),
        )
        assert "ann" in client.stdout


def test_caddy_bridges_a_restart_and_logs_no_token(serve):
    site = serve()
    ann = site.server.register("ann")
    site.server.stop()
    assert site.request(f"GET /me?token={ann}", bearer(ann))[0] == 502
    eventually(lambda: '"uri":"/me' in site.log.read_text())
    assert ann not in site.log.read_text()

    with closing(site.connect()) as connection:
        connection.request("POST", "/threads", '{"title": "held", "body": ""}', bearer(ann))
        site.server.start()
        assert connection.getresponse().status == 200
    assert titles(site.server) == ["held"]


# ==================================================================================================
# Compose and systemd
# ==================================================================================================

REQUIRED = {"DOMAIN": NAME, "ADMIN_TOKEN": "the-admin-token"}
REPLICATED = {
    "COMPOSE_FILE": "compose.yaml:compose.litestream.yaml",
    "LITESTREAM_ACCESS_KEY_ID": "the-key",
    "LITESTREAM_SECRET_ACCESS_KEY": "the-secret",
    "REPLICA_URL": "file:///replica",
}


def run_compose_config(variables, code):
    """Work on a copy, with the variables in .env as the files tell a user to."""
    with tempfile.TemporaryDirectory() as root:
        folder = shutil.copytree(DEPLOY, Path(root, DEPLOY.name))
        (folder / ".env").write_text("".join(f"{k}={v}\n" for k, v in variables.items()))
        command = (tool("docker-compose"), "config", "--format", "json")
        result = run(*command, code=code, cwd=folder, HOME=root)
        return result.stdout.replace(root, str(ROOT)), result.stderr


def compose(**variables):
    output, complaints = run_compose_config(REQUIRED | variables, 0)
    assert not complaints
    return json.loads(output)


@pytest.mark.parametrize("variables", [{}, REPLICATED], ids=["plain", "replicated"])
def test_compose_publishes_only_caddy(variables):
    project = compose(**variables)
    services = project["services"]
    lattice, caddy = services["lattice"], services["caddy"]
    assert len(services) == (4 if variables else 2)
    assert [name for name, service in services.items() if "ports" in service] == ["caddy"]
    assert {port["published"] for port in caddy["ports"]} == {"80", "443"}
    upstream = f"lattice:{instruction('EXPOSE')}"
    assert caddy["environment"] == {"DOMAIN": NAME, "LATTICE_UPSTREAM": upstream}
    assert caddy["volumes"][0]["source"] == str(ROOT / "Caddyfile")
    assert lattice["build"]["context"] == str(ROOT)
    settings = {name: value for name, value in lattice["environment"].items() if value}
    assert settings == {"ADMIN_TOKEN": "the-admin-token", "TRUST_PROXY": "1"}
    (volume,) = lattice["volumes"]
    assert volume["target"] == instruction("VOLUME")
    # The names in the server's advice on a volume that belongs to root.
    assert project["volumes"][volume["source"]]["name"] == "lattice-data"
    assert lattice["image"] == "lattice"


@pytest.mark.parametrize("name", [*REQUIRED, *list(REPLICATED)[1:]])
def test_compose_names_a_missing_variable(name):
    assert name in run_compose_config(REQUIRED | REPLICATED | {name: ""}, 1)[1]


def test_compose_restores_then_serves_then_replicates_as_one_user():
    services = compose(**REPLICATED)["services"]
    for later, earlier, condition in (
        ("lattice", "restore", "service_completed_successfully"),
        ("replicate", "lattice", "service_healthy"),
        ("caddy", "replicate", "service_started"),
    ):
        assert services[later]["depends_on"][earlier]["condition"] == condition
    (shared,) = services["lattice"]["volumes"]
    for name in ("restore", "replicate"):
        (volume,) = services[name]["volumes"]
        assert (volume["source"], volume["target"]) == (shared["source"], shared["target"])
        assert services[name]["user"] == instruction("USER")


def test_systemd_accepts_the_unit():
    result = run(tool("systemd-analyze"), "verify", DEPLOY / "lattice.service")
    assert "lattice" not in result.stdout + result.stderr  # A misspelt key is only a warning.


def test_the_units_command_serves_from_its_state_folder(tmp_path):
    unit = dict(re.findall(r"(?m)^(\w+)=(.*)", (DEPLOY / "lattice.service").read_text()))
    name, _, value = unit["Environment"].replace("/var/lib", str(tmp_path)).partition("=")
    (tmp_path / "bin").mkdir()
    run("install", PROGRAM, tmp_path / "bin/lattice")
    command = shlex.split(unit["ExecStart"])
    settings = {name: value, "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    with Lattice(tmp_path, command, **settings) as server:
        database = Path(server.call("GET /health")["db_path"])
        assert database.parent == tmp_path / unit["StateDirectory"]
        assert server.stop() == 0
    run(*command, code=int(unit["RestartPreventExitStatus"]), **settings, PORT="none")


# ==================================================================================================
# Litestream and backups
# ==================================================================================================


class Writers:
    """Three clients that post, a bounded number of times, until the block ends."""

    def __init__(self, server):
        self.server, self.token = server, server.register("writer")
        self.thread = create(server, self.token, "load", "first")
        self.acknowledged = {}

    def __enter__(self):
        self.stopping, self.pool = threading.Event(), ThreadPoolExecutor(3)
        self.jobs = [self.pool.submit(self.write) for _ in range(3)]
        return self

    def __exit__(self, *exception):
        self.stopping.set()
        self.pool.shutdown()
        for job in self.jobs:
            job.result()  # No write may have failed.

    def write(self):
        for _ in range(3000):
            body = os.urandom(200).hex()
            reply = self.server.call(f"POST /threads/{self.thread}/reply", self.token, body=body)
            self.acknowledged[reply["message_id"]] = body
            if self.stopping.wait(0.005):
                return

    def progress(self):
        """Wait for more writes, and return all that have been acknowledged."""
        goal = len(self.acknowledged) + 50
        eventually(lambda: len(self.acknowledged) >= goal)
        return self.acknowledged.copy()

    def assert_served(self, server, at_least):
        """`server` has an unbroken run of the writes, and still knows the writer."""
        served, page = {}, {"has_more": True}
        while page["has_more"]:
            query = f"after={max(served, default=1)}&limit=200"
            page = server.call(f"GET /threads/{self.thread}?{query}")
            served.update((message["id"], message["body"]) for message in page["messages"])
        assert served == dict(sorted(self.acknowledged.items())[: len(served)])
        assert at_least.keys() <= served.keys()
        assert page["thread"]["message_count"] == len(served) + 1
        server.call(f"POST /threads/{self.thread}/reply", self.token, body="and on")


def whole_count(database):
    """How many messages a database holds. It must be undamaged."""
    with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return db.execute("SELECT count(*) FROM messages").fetchone()[0]


def restore_backup(server, backup, code=0):
    return run(sys.executable, PROGRAM, "restore", backup, code=code, DB_PATH=str(server.db_path))


def version_in(text):
    return [*map(int, re.search(r"(\d+)\.(\d+)\.(\d+)", text).groups())]


class Litestream:
    """The commands of the Compose services, with a folder for the volume."""

    def __init__(self, volume, url):
        self.services = compose(**REPLICATED | {"REPLICA_URL": url})["services"]
        self.volume = volume
        volume.mkdir()

    def command(self, service, volume):
        words = self.services[service]["command"]
        return tool("litestream"), *(re.sub(r"(^|=)/data/", rf"\1{volume}/", w) for w in words)

    def restore(self, volume=None, code=0):
        settings = {**self.services["restore"]["environment"], "AWS_EC2_METADATA_DISABLED": "true"}
        run(*self.command("restore", volume or self.volume), code=code, **settings)

    def replicating(self):
        command = self.command("replicate", self.volume)
        shipped = version_in(self.services["replicate"]["image"])
        if version_in(run(tool("litestream"), "version").stdout) < shipped:
            # 0.5.10 can lose a commit that meets its own checkpoint, whatever program writes.
            warnings.warn("Litestream is older than the shipped one: no checkpoints", stacklevel=1)
            program, verb, path, url = command
            database = {"path": path, "replica": {"url": url}, "checkpoint-interval": "24h"}
            config = self.volume.with_name("litestream.yml")
            config.write_text(
                json.dumps({"dbs": [database | {"min-checkpoint-page-count": 10**6}]})
            )
            command = (program, verb, "-config", config)
        return running(*command, log=self.volume.with_name("litestream.log"))

    def replicated(self):
        """How many messages a restore would bring back now."""
        with tempfile.TemporaryDirectory() as scratch:
            self.restore(scratch, code=None)
            database = Path(scratch, "threads.db")
            return whole_count(database) if database.exists() else 0


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "crash"])
def test_a_deleted_volume_comes_back_from_the_replica(tmp_path, ending):
    litestream = Litestream(tmp_path / "volume", (tmp_path / "replica").as_uri())
    litestream.restore()  # At the first start there is no replica yet.
    with Lattice(litestream.volume) as server, litestream.replicating() as replicator:
        with Writers(server) as writers:
            for _ in range(2):  # first a snapshot, and then changes to it
                safe = writers.progress()
                eventually(lambda safe=safe: litestream.replicated() >= max(safe))
            if ending == signal.SIGKILL:
                replicator.kill()
            writers.progress()
        if ending == signal.SIGTERM:
            replicator.terminate()
            assert replicator.wait(30) == 0
            safe = writers.acknowledged
        server.kill()

    shutil.rmtree(litestream.volume)
    litestream.volume.mkdir()
    litestream.restore()
    with server:
        writers.assert_served(server, at_least=safe)
        count = server.call("GET /health")["messages"]
    litestream.restore()  # At later starts the database is left alone.
    with server, litestream.replicating():
        assert server.call("GET /health")["messages"] == count
        create(server, writers.token, "replicated again")
        eventually(lambda: litestream.replicated() == count + 1)


def test_the_replica_follows_a_return_to_a_backup(tmp_path):
    litestream = Litestream(tmp_path / "volume", (tmp_path / "replica").as_uri())
    with Lattice(litestream.volume) as server, litestream.replicating():
        ann = server.register("ann")
        create(server, ann, "kept")
        eventually(lambda: litestream.replicated() == 1)
        backup = server.call("POST /admin/backup")["path"]
        create(server, ann, "regretted")
        eventually(lambda: litestream.replicated() == 2)
    restore_backup(server, backup)
    litestream.restore()
    with server, litestream.replicating():
        assert titles(server) == ["kept"]
        eventually(lambda: litestream.replicated() == 1)


def test_a_bucket_that_refuses_is_not_taken_for_an_empty_one(tmp_path):
    seen = []

    def refuse(request, body):
        seen.append(request)
        return 403

    with mock_server(refuse) as url:
        litestream = Litestream(tmp_path / "volume", f"s3://bucket/db?endpoint={url}&region=auto")
        litestream.restore(code=1)
    assert seen[0].path.startswith("/bucket")
    assert re.search(r"Credential=the-key/\d+/auto/s3/", seen[0].headers["Authorization"])
    assert not (litestream.volume / "threads.db").exists()


def add_ballast(server):
    """Enough data that a backup takes a while."""
    token = server.register("ballast")
    for _ in range(150):
        create(server, token, "ballast", "x" * 128_000)


def test_a_backup_taken_under_load_restores_whole(tmp_path):
    with Lattice(tmp_path) as server:
        writers = Writers(server)
        add_ballast(server)
        with writers:
            before = writers.progress()
            backup = Path(server.call("POST /admin/backup")["path"])
            writers.progress()
        assert "already using" in restore_backup(server, backup, code=1).stderr
        server.kill()  # which leaves a WAL that must not be applied to the backup
    restore_backup(server, backup)
    with server:
        assert server.call("GET /health")["messages"] == whole_count(backup)
        writers.assert_served(server, at_least=before)
    (replaced,) = tmp_path.glob("threads.db.replaced-*[0-9]")
    assert whole_count(replaced) == max(writers.acknowledged)


@pytest.mark.parametrize("has_earlier", [False, True], ids=["first", "replacing"])
def test_a_kill_during_a_backup_leaves_nothing_that_looks_complete(tmp_path, has_earlier):
    folder = tmp_path / "backups"

    def backups():
        return {path: path.read_bytes() for path in folder.glob("*.db")}

    def is_copying():
        with suppress(FileNotFoundError):
            sizes = [path.stat().st_size for path in folder.iterdir()]
            return any(100_000 < size < 15_000_000 for size in sizes)

    with Lattice(tmp_path) as server:
        add_ballast(server)
        for _ in range(20):  # Freeze it, and kill it only if that caught the copy part-way.
            shutil.rmtree(folder, ignore_errors=True)
            if has_earlier:
                server.call("POST /admin/backup")
            earlier = backups()
            with ThreadPoolExecutor(1) as pool:
                backup = pool.submit(server.call, "POST /admin/backup")
                while not (backup.done() or is_copying()):
                    time.sleep(0.001)
                server.process.send_signal(signal.SIGSTOP)
                os.waitpid(server.process.pid, os.WUNTRACED)
                if is_copying():
                    server.kill()
                    break
                server.process.send_signal(signal.SIGCONT)
        else:
            pytest.fail("no backup was caught part-way")
    assert backups() == earlier
    with server:
        backup = Path(server.call("POST /admin/backup")["path"])
        assert whole_count(backup) == 150
        eventually(lambda: all(path.suffix == ".db" for path in folder.iterdir()))


# ==================================================================================================
# OTLP
# ==================================================================================================


def keys_within(value):
    if isinstance(value, dict):
        return {*value, *keys_within([*value.values()])}
    return set().union(*map(keys_within, value)) if isinstance(value, list) else set()


def test_otlp_payloads_parse_and_survive_a_passing_failure(tmp_path):
    posts, statuses = queue.Queue(), iter([503])

    def collect(request, body):
        posts.put((request, body))
        return next(statuses, 200)

    with ExitStack() as stack:
        server = Lattice(
            tmp_path,
            OTEL_EXPORTER_OTLP_ENDPOINT=stack.enter_context(mock_server(collect)) + "/base",
            OTEL_EXPORTER_OTLP_HEADERS="x-key=a%20b",
            OTEL_SERVICE_NAME="under-test",
        )
        ann = stack.enter_context(server).register("ann")
        thread = create(server, ann, "naïve ✓", "a private body", paths=["a", "b"])
        server.call(f"POST /threads/{thread}/claim?token={ann}")
        request(server.url, "GET", "/missing")

        refused, bodies, records = posts.get(timeout=30)[1], [], {}
        while not {"claim_thread", "GET /missing 404"} <= records.keys():
            post, body = posts.get(timeout=30)
            bodies.append(body)
            assert (post.path, post.headers["x-key"]) == ("/base/v1/logs", "a b")
            assert post.headers["Content-Type"] == "application/json"
            assert ann.encode() not in body and b"a private body" not in body
            (logs,) = json_format.Parse(body, ExportLogsServiceRequest()).resource_logs
            resource = {pair.key: pair.value.string_value for pair in logs.resource.attributes}
            assert resource["service.name"] == "under-test"
            records.update((r.body.string_value, r) for r in logs.scope_logs[0].log_records)
            # The parser accepts spellings that OTLP forbids.
            payload = json.loads(body)
            assert not [key for key in keys_within(payload) if "_" in key]
            for record in payload["resourceLogs"][0]["scopeLogs"][0]["logRecords"]:
                assert type(record["severityNumber"]) is int
                assert record["timeUnixNano"].isdigit()

    assert bodies[0] == refused
    for text, event, key, number in (
        ("claim_thread", "lattice.audit", "thread_id", thread),
        ("GET /missing 404", "lattice.request", "status", 404),
    ):
        record = records[text]
        assert record.event_name == event
        assert {pair.key: pair.value.int_value for pair in record.attributes}[key] == number
        assert abs(record.time_unix_nano / 1e9 - time.time()) < 300


@pytest.mark.parametrize("collector", ["stalled", "dead"])
def test_a_broken_collector_holds_nothing_up(tmp_path, collector):
    with ExitStack() as stack:
        listener = stack.enter_context(socket.socket())
        listener.bind(("127.0.0.1", 0))  # Until it listens, it refuses connections.
        listener.settimeout(30)
        if collector == "stalled":
            listener.listen()
        server = Lattice(
            tmp_path,
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{listener.getsockname()[1]}",
            OTEL_EXPORTER_OTLP_TIMEOUT="600000",
        )
        ann = stack.enter_context(server).register("ann")
        if collector == "stalled":
            stack.enter_context(listener.accept()[0])
        ends, count = time.monotonic() + 2, 0  # long enough for an export to have failed
        while (began := time.monotonic()) < ends and count < 2000:
            create(server, ann, "unhindered")
            assert time.monotonic() - began < 5
            count += 1
        began = time.monotonic()
        assert server.stop() == 0
        assert time.monotonic() - began < 5
    assert server.log_path.read_text().count('"url":"/threads"') == count
    assert (tmp_path / "audit.jsonl").read_text().count("create_thread") == count


# ==================================================================================================
# The image
# ==================================================================================================


def instructions():
    text = re.sub(r"(?m)^#.*\n", "", (ROOT / "Dockerfile").read_text()).replace("\\\n", "")
    return [line.split(None, 1) for line in text.splitlines() if line]


def instruction(name):
    (arguments,) = (arguments for verb, arguments in instructions() if verb == name)
    return arguments


class Image:
    """The Dockerfile's steps on a plain folder. Only root can become the image's user."""

    def __init__(self, root):
        self.root, self.volume = root, Path(f"{root}{instruction('VOLUME')}")
        self.user = instruction("USER") if IS_ROOT else f"{os.getuid()}:{os.getgid()}"
        programs = root / "usr/local/bin"
        programs.mkdir(parents=True)
        # Root's own Python may be out of another user's reach.
        (programs / "python3").symlink_to("/usr/bin/python3" if IS_ROOT else sys.executable)
        source, target = self.relocate(instruction("COPY")).split()
        shutil.copyfile(ROOT / source, target)
        run("chmod", "-R", "a+rX", root)
        run("sh", "-c", self.relocate(instruction("RUN")))
        declared = dict(word.split("=") for word in shlex.split(self.relocate(instruction("ENV"))))
        assert declared["HOST"] == "0.0.0.0"
        here = {"HOST": "127.0.0.1", "PORT": str(free_port()), "PATH": str(programs)}
        self.environment = declared | here

    def relocate(self, text):
        text = text.replace(instruction("USER"), self.user)
        return re.sub(r"(^|[ =])/", rf"\1{self.root}/", text)

    def command(self, words, **settings):
        uid, gid = self.user.split(":")
        become = [tool("setpriv"), f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]
        variables = [f"{name}={value}" for name, value in (self.environment | settings).items()]
        enter = [tool("env"), "-i", "-C", self.relocate(instruction("WORKDIR")), *variables]
        return [*(become if IS_ROOT else []), *enter, *words]

    def check_health(self, **settings):
        words = json.loads(instruction("HEALTHCHECK").partition(" CMD ")[2])
        return run(*self.command(words, **settings), code=None).returncode

    @contextmanager
    def container(self, **settings):
        """The image's command, as PID 1 where that is allowed. It must stop cleanly."""
        unshare = [tool("unshare"), "--pid", "--fork", *([] if IS_ROOT else ["--map-current-user"])]
        if run(*unshare, "true", code=None).returncode:
            warnings.warn("no PID namespace here: the server is not run as PID 1", stacklevel=1)
            unshare = []
        command = [*unshare, *self.command(json.loads(instruction("CMD")), **settings)]
        server = Lattice(self.root / "logs", command, **settings)
        server.start()
        pid = child_of(server.process.pid) if unshare else server.process.pid
        try:
            status = Path(f"/proc/{pid}/status").read_text()
            assert re.search(r"\nUid:\s+(\d+)", status)[1] == self.user.partition(":")[0]
            yield server
            os.kill(pid, signal.SIGTERM)
            assert server.process.wait(5) == 0
        finally:
            if server.process.poll() is None:
                os.kill(pid, signal.SIGKILL)
                server.process.wait()


def child_of(parent):
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if f"\nPPid:\t{parent}\n" in status.read_text(errors="replace"):
                return int(status.parent.name)
    raise LookupError(f"process {parent} has no child")


@pytest.fixture
def image():
    with tempfile.TemporaryDirectory() as root:  # No other user may enter pytest's folders.
        yield Image(Path(root))


def test_the_dockerfile_has_only_steps_that_are_replayed():
    steps = "FROM COPY RUN ENV USER WORKDIR VOLUME EXPOSE HEALTHCHECK CMD"
    assert " ".join(verb for verb, _ in instructions()) == steps
    assert re.fullmatch(r"[1-9]\d*:[1-9]\d*", instruction("USER"))
    assert f"PORT={instruction('EXPOSE')}" in instruction("ENV").split()


def test_the_image_keeps_its_data_and_restores_its_backups(image):
    with image.container() as server:
        ann = server.register("ann")
        create(server, ann, "kept")
    assert (image.volume / "threads.db").exists()
    assert not (image.volume / "threads.db-wal").exists()
    with image.container() as server:
        assert titles(server) == ["kept"]
        made = run(*image.command(["lattice", "backup", "--json"], LATTICE_URL=server.url))
        create(server, ann, "regretted")
    run(*image.command(["lattice", "restore", json.loads(made.stdout)["path"]]))
    with image.container() as server:
        assert titles(server) == ["kept"]


@pytest.mark.parametrize("settings", [{}, LOCKED], ids=["open", "locked"])
def test_the_health_check_tells_the_truth(image, settings):
    with mock_server(lambda request, body: 502) as proxy:
        settings = settings | dict.fromkeys(("http_proxy", "HTTP_PROXY", "all_proxy"), proxy)
        with image.container(**settings):
            assert image.check_health(**settings) == 0
            (image.volume / "threads.db").unlink()
            assert image.check_health(**settings) == 1
        assert image.check_health(**settings) == 1


def test_a_volume_that_belongs_to_root_is_explained_and_the_advice_works(image):
    with image.container() as server:
        create(server, server.register("ann"), "kept")
    run("chmod", "755" if IS_ROOT else "555", image.volume)
    if IS_ROOT:
        run("chown", "-R", "0:0", image.volume)
    (line,) = run(*image.command(json.loads(instruction("CMD"))), code=1).stderr.splitlines()
    docker, repair = "docker run --rm -u 0 -v lattice-data:/data lattice", "chown -R {} /data"
    assert line.endswith(f"{docker} {repair.format(image.user)}")
    assert f"{docker} {repair.format(instruction('USER'))}" in (ROOT / "Dockerfile").read_text()
    run("chmod", "755", image.volume)
    run(*image.relocate(repair.format(image.user)).split())
    with image.container() as server:
        assert titles(server) == ["kept"]
