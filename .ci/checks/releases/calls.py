"""A seeded stream of calls, recorded with one server's replies so that another can be sent it.

Each call is chosen from the replies so far, so that most succeed. Agents bring their own secrets,
and nothing in a reply depends on how fast the calls are made.
"""

from __future__ import annotations

import http.client
import json
import random
import time
from contextlib import closing
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

Json = dict[str, Any]

ADMIN_TOKEN = "the-admin-token"
OPENING = "Please"  # starts the first message of each thread, and no other
OUTPUT_MARK = "\n\nIts output:\n"  # after which the workers of format 3 quoted a program
FAR_FUTURE = 4_102_444_800_000
TEAM = {
    "lead": None,
    "ada": "builder",
    "Bo": "Builder",
    "cy": "builder",
    "Zoë": "reviewer",
    "eve": "reviewer",
}
ROLES = ["builder", "builder", "BUILDER", "reviewer", "reviewer", "any", "designer"]
PATHS = ["src", "src/app.py", "SRC\\App.py", "src/csv/", "docs/a.md", "docs/é.md", "./x", "y/z"]
WORDS = ["export", "CSV", "parser", "naïve", "100%", "a_b", '"q"', "日本語", "🙂", "$(x)", "<b>"]
MENTIONS = ["@ada", "@reviewer", "@nobody", "`@cy`", "@bo,", "\nand"]
ODD_VALUES: list[object] = [None, "", -1, 2.5, True, "x", "7", [], [[]], {"a": 1}, "a\x00", 2**70]
TOOLS = {
    "POST /register": "register",
    "GET /threads": "list",
    "GET /threads/{thread_id}": "get",
    "POST /threads": "create",
    "POST /threads/{thread_id}/reply": "reply",
    "POST /threads/{thread_id}/done": "done",
    "POST /threads/{thread_id}/unclaim": "unclaim",
    "POST /threads/{thread_id}/update": "update",
    "POST /reserve": "reserve",
    "POST /release": "release",
    "POST /next": "next",
    "GET /me": "me",
    "POST /inbox": "inbox",
    "GET /search": "search",
}


class Call(NamedTuple):
    route: str  # as OpenAPI names it, or "TOOL name"
    method: str
    path: str
    headers: dict[str, str]
    body: str | None = None


class Exchange(NamedTuple):
    call: Call
    reply: Json


def connect(url: str) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(urlsplit(url).netloc, timeout=20)


def next_event(stream: http.client.HTTPResponse) -> Json:
    for line in stream:
        if line.startswith(b"data: "):
            return dict(json.loads(line.removeprefix(b"data: ")))
    raise EOFError("the stream ended")


def send(url: str, call: Call) -> Json:
    """The reply's status, chief headers and body. Of a stream, the body is its first event."""
    with closing(connect(url)) as connection:
        connection.request(call.method, call.path, call.body and call.body.encode(), call.headers)
        response = connection.getresponse()
        media_type = response.getheader("Content-Type", "").partition(";")[0]
        reply: Json = {"status": response.status, "type": media_type}
        if "Allow" in response.headers:
            reply["allow"] = response.headers["Allow"]
        if media_type == "text/event-stream":
            reply["body"] = next_event(response)
        elif media_type == "application/json":
            reply["body"] = json.loads(response.read() or "null")
        else:
            reply["page"] = response.read().decode()
    if call.method == "POST":
        time.sleep(0.001)  # The board sorts by time, so no two changes may share a millisecond.
    return reply


def http_call(route: str, headers: dict[str, str], fields: Json) -> Call:
    method, template = route.split()
    path = template.format_map(fields)
    rest = {name: value for name, value in fields.items() if f"{{{name}}}" not in template}
    if method == "POST":
        return Call(route, method, path, headers, json.dumps(rest))
    if rest:
        path += "?" + urlencode(rest, doseq=True)
    return Call(route, method, path, headers)


def bearer(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}


def rpc(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


class Recorder:
    """Plays a team against the server at `url`."""

    def __init__(self, url: str, seed: int) -> None:
        self.url = url
        self.random = random.Random(seed)
        self.agents: dict[str, Json] = {}  # by name: id, secret and token
        self.threads: list[int] = []
        self.keyed: list[Call] = []
        self.lapsed = self.declined = 0  # threads that get_stuck leaves so
        self._exchanges: list[Exchange] = []

    def take(self) -> list[Exchange]:
        """What has been recorded since the last time."""
        taken, self._exchanges = self._exchanges, []
        return taken

    def record(self, call: Call) -> Any:
        reply = send(self.url, call)
        self._exchanges.append(Exchange(call, reply))
        return reply.get("body")

    def call(self, name: str | None, route: str, /, **fields: object) -> Any:
        headers = bearer(self.agents[name]["token"]) if name else {}
        return self.record(http_call(route, headers, fields))

    def admin(self, route: str, /, **fields: object) -> Any:
        return self.record(http_call(route, bearer(ADMIN_TOKEN), fields))

    def register(self, name: str, role: str | None) -> None:
        secret = f"{self.random.getrandbits(160):040x}"
        reply = self.call(None, "POST /register", name=name, role=role, secret=secret)
        self.agents[name] = dict(reply)

    # The random part

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def some(self, **fields: object) -> Json:
        return {name: value for name, value in fields.items() if self.chance(0.3)}

    def few(self, choices: list[Any]) -> list[Any]:
        return self.random.sample(choices, min(len(choices), self.random.randint(1, 2)))

    def text(self) -> str:
        return " ".join(self.random.choices(WORDS + MENTIONS, k=4)).strip()

    def thread(self) -> int:
        if not self.threads or self.chance(0.03):
            return 99_999
        return self.random.choice(self.threads[-15:] if self.chance(0.7) else self.threads)

    def vary(self, name: str, route: str, /, **fields: object) -> Any:
        """Make a call in one of the ways that it can be made, now and then with a mistake."""
        if self.chance(0.05):
            spoilable = [field for field in fields if f"{{{field}}}" not in route]
            fields[self.random.choice([*spoilable, "no_such"])] = self.random.choice(ODD_VALUES)
        headers = bearer("wrong" if self.chance(0.01) else self.agents[name]["token"])
        if self.chance(0.2) and route != "POST /register":
            headers = {}
            fields["name"] = name.upper()
        if route in TOOLS and self.chance(0.2):
            message = rpc("tools/call", {"name": TOOLS[route], "arguments": fields})
            self.record(Call(f"TOOL {TOOLS[route]}", "POST", "/mcp", headers, json.dumps(message)))
            return {}
        call = http_call(route, headers, fields)
        if "body" in fields and self.chance(0.2):
            headers["Idempotency-Key"] = f"key-{self.random.getrandbits(64)}"
            self.keyed.append(call)
        return self.record(call)

    def create(self, name: str) -> None:
        fields = self.some(
            priority=self.random.randint(0, 4),
            blocked_by=[self.thread(), self.thread()],
            paths=self.few(PATHS),
            to=self.few(["lead", "reviewer", "@cy", "ada", "Bo", "reveiwer"]),
        )
        if self.chance(0.8):
            fields["wants_role"] = self.random.choice(ROLES)
        if self.chance(0.3):
            fields.update(self.some(expires_at=FAR_FUTURE, ttl_seconds=86_400))
        title, body = " ".join(self.few(WORDS)), f"{OPENING} {' '.join(self.few(WORDS))} @eve"
        self.vary(name, "POST /threads", title=title, body=body, **fields)
        newest = self.call(None, "GET /threads", limit=1)["threads"]
        self.threads += [row["id"] for row in newest if row["id"] not in self.threads]

    def talk(self, name: str) -> None:
        thread_id = self.thread()
        fields = self.some(to=self.few([*TEAM]), link_thread_id=self.thread())
        body = "long " * 500 if self.chance(0.02) else self.text()
        self.vary(name, "POST /threads/{thread_id}/reply", thread_id=thread_id, body=body, **fields)
        route = self.random.choice(["POST /subscribe", "POST /unsubscribe"])
        self.vary(name, route, thread_id=self.thread())

    def work(self, name: str) -> None:
        fields = self.some(lease_seconds=self.random.choice([0, 3600]))
        if self.chance(0.3):
            self.vary(name, "POST /threads/{thread_id}/claim", thread_id=self.thread(), **fields)
        else:
            fields.update(self.some(role=self.random.choice(ROLES), another=self.chance(0.5)))
            self.vary(name, "POST /next", **fields)
        claims = self.call(name, "GET /me")["claims"]
        thread_id = claims[0]["id"] if claims and self.chance(0.9) else self.thread()
        step = self.random.choice(["done", "done", "unclaim", "unclaim", "change", "keep"])
        if step == "change":
            self.change(name, thread_id)
        elif step != "keep":
            fields = self.some(body=self.text())
            if step == "unclaim":
                fields.update(self.some(wants_role=self.random.choice(ROLES), decline=False))
            self.vary(name, "POST /threads/{thread_id}/" + step, thread_id=thread_id, **fields)

    def change(self, name: str, thread_id: int) -> None:
        if self.chance(0.3):
            fields = self.some(cancel=self.chance(0.5))
            self.vary(name, "POST /threads/{thread_id}/close", thread_id=thread_id, **fields)
            return
        fields = self.some(
            priority=self.random.choice([None, 0, 1, 4]),
            wants_role=self.random.choice([None, *ROLES]),
            blocked_by=self.random.choice([None, [self.thread()], [self.thread(), thread_id]]),
            paths=self.random.choice([None, self.few(PATHS)]),
            reopen=True,
        )
        if self.chance(0.2):
            fields.update(self.some(expires_at="2100-01-01T00:00:00Z", ttl_seconds=86_400))
        self.vary(name, "POST /threads/{thread_id}/update", thread_id=thread_id, **fields)

    def edit(self, name: str) -> None:
        thread_id = self.thread()
        if self.chance(0.7):
            self.vary(name, "POST /subscribe", thread_id=thread_id)
        self.change(name, thread_id)

    def reserve(self, name: str) -> None:
        fields = self.some(thread_id=self.thread(), lease_seconds=self.random.choice([0, 3600]))
        self.vary(name, "POST /reserve", paths=self.few([*PATHS, "../out"]), **fields)
        self.vary(name, "GET /reservations", **self.some(paths=self.few(PATHS)))
        self.vary(self.random.choice([*TEAM]), "POST /release", **self.some(paths=self.few(PATHS)))

    def read_mail(self, name: str) -> None:
        self.vary(name, "GET /notifications/count")
        page = self.vary(name, "GET /notifications", **self.some(limit=5, before=500, wait=0))
        ids = self.few([entry["notif_id"] for entry in page.get("notifications", [])] or [1])
        self.vary(name, "POST /ignore-notif", notif_id=ids[0])
        self.vary(name, "POST /ignore-notif/batch", notif_ids=ids)
        self.vary(name, "POST /inbox", **self.some(ack_through=ids[0], after=ids[-1], limit=3))

    def look(self, name: str) -> None:
        filters = self.some(
            status=self.random.choice(["open", "closed", "all"]),
            claimed=self.chance(0.5),
            blocked=self.chance(0.5),
            role=self.random.choice(ROLES),
            title=self.random.choice(WORDS).upper(),
            before=self.thread(),
            limit=self.random.choice([1, 7, 999]),
        )
        self.vary(name, "GET /threads", **filters)
        thread_id, message_id = self.thread(), self.random.randint(1, 4 * len(self.threads) + 1)
        paging = self.some(before=message_id, after=message_id // 2, limit=2)
        page = self.vary(name, "GET /threads/{thread_id}", thread_id=thread_id, **paging)
        if page.get("messages") and self.chance(0.8):
            message_id = page["messages"][-1]["id"]
        self.vary(name, "GET /read", thread_id=thread_id, message_id=message_id)
        self.vary(name, "GET /threads/{thread_id}/context", thread_id=self.thread())
        filters = self.some(thread_id=thread_id, before=message_id, limit=4)
        self.vary(name, "GET /search", q=" ".join(self.few(WORDS)), **filters)

    def oversee(self, name: str) -> None:
        self.vary(name, "GET /board", **self.some(hours=48))
        for route in ("GET /team", "GET /agents", "GET /me", "GET /health"):
            self.vary(name, route)
        agent_id = self.agents[name]["id"]
        self.admin("POST /admin/threads/{thread_id}/close", thread_id=self.thread())
        for claim in self.call(None, "GET /threads", claimed=True, status="open")["threads"][:1]:
            holder = self.some(agent_id=self.random.choice([claim["claimed_by"], 1]))
            self.admin("POST /admin/threads/{thread_id}/release", thread_id=claim["id"], **holder)
        if self.chance(0.5):
            self.admin("POST /admin/agents/{agent_id}/release", agent_id=agent_id)

    def identify(self, name: str) -> None:
        agent = self.agents[name]
        self.vary(name, "POST /agents/status", status=self.random.choice(["", *WORDS]))
        secret = agent["secret"] if self.chance(0.7) else "wrong"
        self.call(None, "POST /register", name=name, secret=secret, role=TEAM[name])
        fields = {"name": name, "id": agent["id"], "secret": secret}
        fields["new_secret"] = f"{self.random.getrandbits(160):040x}"
        rotated = self.call(name, "POST /agents/rotate-secret", **fields)
        if "token" in rotated:
            agent.update(rotated)

    def retry(self, name: str) -> None:
        for call in self.few(self.keyed):
            self.record(call)
            self.record(call._replace(body=json.dumps({"name": name, "body": "Another."})))

    def play(self, turns: int) -> None:
        weights = {
            self.work: 30,
            self.create: 18,
            self.talk: 10,
            self.edit: 10,
            self.look: 10,
            self.reserve: 6,
            self.read_mail: 6,
            self.oversee: 3,
            self.identify: 2,
            self.retry: 2,
        }
        for turn in self.random.choices([*weights], [*weights.values()], k=turns):
            turn(self.random.choice([*TEAM]))

    # What chance would not reach

    def join(self) -> None:
        for name, role in TEAM.items():
            self.register(name, role)
        self.call(None, "POST /register", name="brings no secret")
        message = rpc("tools/call", {"name": "register", "arguments": {"name": "model"}})
        self.record(Call("TOOL register", "POST", "/mcp", {}, json.dumps(message)))

    def adopt_catalog(self) -> None:
        for role in ("builder", "Reviewer", "designer", "tester", "BUILDER"):
            self.call("lead", "POST /roles", role=role)
        self.call(None, "GET /roles")
        self.call(None, "POST /register", name="late")
        self.call(None, "POST /register", name="late", role="biulder")

    def speak_protocols(self) -> None:
        for path in ("/", "/guide", "/admin", "/index.html", "/thread.html", "/agents.html"):
            self.call(None, f"GET {path}")
        self.record(Call("GET /", "GET", "/", {"Accept": "text/html"}))
        self.call(None, "GET /events", after=0)
        self.call("eve", "GET /notifications/stream", after=0)
        self.call(None, "GET /notifications/count", id=self.agents["eve"]["id"])
        self.call(None, "GET /me", token=self.agents["eve"]["token"])
        for version in ("2025-11-25", "2025-06-18", "2025-03-26"):
            self.call(None, "POST /mcp", **rpc("initialize", {"protocolVersion": version}))
        for method in ("ping", "no/such", "tools/call"):
            self.call(None, "POST /mcp", **rpc(method, {}))
        self.call(None, "POST /mcp", jsonrpc="2.0", method="notifications/initialized")
        self.record(Call("POST /mcp", "POST", "/mcp", {}, json.dumps([rpc("ping", {})])))
        meta = {
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {},
        }
        headers = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "server/discover"}
        self.record(http_call("POST /mcp", headers, rpc("server/discover", {"_meta": meta})))
        markdown = {"Content-Type": "text/markdown"}
        path = "/threads/1/reply?name=ada&to=cy&to=eve"
        self.record(Call("POST /threads/{thread_id}/reply", "POST", path, markdown, "# Hi\n`é`\n"))

    def be_refused(self) -> None:
        self.call(None, "GET /no/such")
        self.call(None, "GET /next")
        self.call(None, "GET /me")
        self.call(None, "GET /me", name="stranger")
        self.call("ada", "POST /admin/backup")
        self.call("ada", "POST /threads", title="Late", body=OPENING, expires_at=1)
        self.call("ada", "POST /threads", title="Long", body="x" * 140_000)
        self.admin("POST /admin/agents/{agent_id}/revoke", agent_id=99_999)
        self.record(Call("POST /next", "POST", "/next", {}, "{"))
        self.record(Call("GET /agents", "GET", "/agents", {"Origin": "http://example.com"}))
        self.record(Call("GET /agents", "GET", "/agents", {"Host": "example.com"}))

    def get_stuck(self) -> None:
        """Leave work that is parked, declined, lapsed or expired, or whose holder was revoked."""

        def task(author: str, **fields: object) -> int:
            fields.update(title="Test it", body=OPENING, wants_role="tester")
            self.threads.append(self.call(author, "POST /threads", **fields)["thread_id"])
            return self.threads[-1]

        for name in ("tess", "tom", "tim"):
            self.register(name, "tester")
        thread_id = task("lead")
        for name in ("tess", "tom", "tim"):
            self.call(name, "POST /threads/{thread_id}/claim", thread_id=thread_id)
            self.call(name, "POST /threads/{thread_id}/unclaim", thread_id=thread_id)
        self.declined = task("lead", priority=0)
        for name in ("tess", "tom"):
            self.call(name, "POST /threads/{thread_id}/claim", thread_id=self.declined)
            self.call(name, "POST /threads/{thread_id}/unclaim", thread_id=self.declined)
        self.call("tim", "POST /threads/{thread_id}/claim", thread_id=task("lead", paths=["t"]))
        self.admin("POST /admin/agents/{agent_id}/revoke", agent_id=self.agents["tim"]["id"])
        self.call("tim", "GET /me")
        del self.agents["tim"]

        self.register("waits for a lapse", "tester")
        self.lapsed = task("waits for a lapse")
        self.call("tom", "POST /threads/{thread_id}/claim", thread_id=self.lapsed, lease_seconds=1)
        self.call("waits for a lapse", "POST /inbox", wait=15)
        self.register("waits for an expiry", "tester")
        task("waits for an expiry", ttl_seconds=1)
        self.call("waits for an expiry", "POST /inbox", wait=15)

    def read_everything(self) -> None:
        for route in ("GET /agents", "GET /roles", "GET /reservations", "GET /team", "GET /board"):
            self.call(None, route)
        self.call(None, "GET /health")
        for word in WORDS:
            self.call(None, "GET /search", q=word, limit=200)
        for role in ROLES:
            self.call(None, "GET /threads", role=role, claimed=False, limit=200)
        for thread_id in self.threads:
            self.call(None, "GET /threads/{thread_id}", thread_id=thread_id, limit=200)
            self.call(None, "GET /threads/{thread_id}/context", thread_id=thread_id)
        for name, agent in self.agents.items():
            self.call(None, "POST /register", name=name, secret=agent["secret"])
            self.call(name, "GET /me")
            cursor = 0
            while cursor is not None:
                cursor = self.call(name, "POST /inbox", after=cursor, limit=200)["cursor"]

    def rely_on_memory(self) -> None:
        """Use what is stored but can't be read: retry keys, a lapse, declines and their count."""
        for call in self.keyed:
            self.record(call)
        self.call("tom", "POST /threads/{thread_id}/done", thread_id=self.lapsed)
        self.call("tess", "POST /next")
        for step in ("POST /threads/{thread_id}/claim", "POST /threads/{thread_id}/unclaim"):
            self.call("waits for a lapse", step, thread_id=self.declined)
        self.call(None, "GET /threads/{thread_id}", thread_id=self.declined)

    def reopen_as_admin(self) -> None:
        """This posts a notice that the first release did not, so ids differ from here on."""
        for thread_id in (*self.threads[-20:], 99_999):
            self.admin("POST /admin/threads/{thread_id}/reopen", thread_id=thread_id)
        self.call(None, "GET /threads", status="open", limit=30)
