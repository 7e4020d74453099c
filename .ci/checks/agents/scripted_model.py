"""A stand-in for the model behind Claude Code, Codex and Gemini CLI, which follows a script.

A script is a function from the conversation so far to the model's next move. This file speaks the
three makers' streaming protocols, so that one script can drive any of the programs.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Union

Json = dict[str, Any]
TOKENS_IN, TOKENS_OUT = 20_000, 100  # what every reply says that it used: some cents' worth
RESET_TIME = 4_102_444_800  # 2100-01-01T00:00Z, when every usage limit ends
PATIENCE = {"yield_time_ms": 30_000}  # or Codex would leave a slow command to run on unseen


@dataclass
class Say:
    """End the turn with this text."""

    text: str


@dataclass
class Use:
    """Call one of the program's tools."""

    tool: str
    arguments: Json | str


@dataclass
class Refuse:
    """Answer with an HTTP error."""

    status: int
    body: Json
    headers: dict[str, str] = field(default_factory=dict)


Move = Union[Say, Use, Refuse]


def strings_in(node: object) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict):
        yield from strings_in(list(node.values()))
    elif isinstance(node, list):
        for part in node:
            yield from strings_in(part)


def text_of(node: object) -> str:
    return "\n".join(strings_in(node))


def patch(changes: str) -> str:
    return f"*** Begin Patch\n{changes}\n*** End Patch\n"


class Conversation:
    """One request to the model. A subclass knows one maker's protocol and one program's tools."""

    make: str
    history_field: str

    def __init__(self, request: Json) -> None:
        self.request = request
        self.history: list[Json] = request[self.history_field]
        self.text = text_of(self.history)
        self.results = [text_of(result) for result in self.tool_results()]
        self.call_id = f"call_{len(self.results)}"

    def in_turn(self, *moves: Move) -> Move:
        """The first move whose result the program has not sent yet. The last one ends the turn."""
        return moves[min(len(self.results), len(moves) - 1)]

    def tool_results(self) -> Iterator[object]:
        raise NotImplementedError

    def events(self, move: Say | Use) -> list[Json]:
        raise NotImplementedError

    def write(self, path: str, line: str) -> Use:
        """Make a new file of one line, with the program's own editing tool."""
        raise NotImplementedError

    def use_lattice(self, tool: str, **arguments: object) -> Use:
        """Call a tool of the MCP server that is named lattice."""
        raise NotImplementedError

    def shell(self, command: str) -> Use:
        """Run a command line, with the program's own tool for that."""
        raise NotImplementedError

    def refusal(self, trouble: str) -> Refuse:
        """What this maker's API says at a "limit", "500", "login", "credit" or "context"."""
        raise NotImplementedError


class Claude(Conversation):
    make = "claude"
    history_field = "messages"

    def tool_results(self) -> Iterator[object]:
        for message in self.history:
            for block in message["content"]:
                if isinstance(block, dict) and block["type"] == "tool_result":
                    yield block.get("content")

    def events(self, move: Say | Use) -> list[Json]:
        block: Json
        if isinstance(move, Say):
            block = {"type": "text", "text": ""}
            delta = {"type": "text_delta", "text": move.text}
            reason = "end_turn"
        else:
            block = {"type": "tool_use", "id": self.call_id, "name": move.tool, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(move.arguments)}
            reason = "tool_use"
        usage = {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT}
        message = {
            "id": f"msg_{len(self.history)}",
            "type": "message",
            "role": "assistant",
            "model": self.request["model"],
            "content": [],
            "usage": usage,
        }
        return [
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
            {"type": "message_stop"},
        ]

    def write(self, path: str, line: str) -> Use:
        return Use("Write", {"file_path": path, "content": f"{line}\n"})

    def use_lattice(self, tool: str, **arguments: object) -> Use:
        return Use(f"mcp__lattice__{tool}", arguments)

    def shell(self, command: str) -> Use:
        return Use("Bash", {"command": command})

    def refusal(self, trouble: str) -> Refuse:
        status, kind, message = {
            "limit": (429, "rate_limit_error", "This request would exceed your rate limit."),
            "500": (500, "api_error", "Internal server error"),
            "login": (401, "authentication_error", "OAuth token has expired."),
            "credit": (400, "invalid_request_error", "Your credit balance is too low."),
            "context": (400, "invalid_request_error", "prompt is too long: 300000 > 200000"),
        }[trouble]
        weekly_limit = {
            "anthropic-ratelimit-unified-status": "rejected",
            "anthropic-ratelimit-unified-representative-claim": "seven_day",
            "anthropic-ratelimit-unified-reset": str(RESET_TIME),
        }
        body = {"type": "error", "error": {"type": kind, "message": message}}
        return Refuse(status, body, weekly_limit if trouble == "limit" else {})


class Codex(Conversation):
    """Codex's default model reaches every tool through JavaScript, which it gives to `exec`."""

    make = "codex"
    history_field = "input"

    def tool_results(self) -> Iterator[object]:
        for item in self.history:
            if item.get("type") == "custom_tool_call_output":
                yield item["output"]

    def events(self, move: Say | Use) -> list[Json]:
        item: Json
        if isinstance(move, Say):
            content = [{"type": "output_text", "text": move.text}]
            item = {"type": "message", "role": "assistant", "content": content}
        else:
            call = f"tools.{move.tool}({json.dumps(move.arguments)})"
            item = {
                "type": "custom_tool_call",
                "call_id": self.call_id,
                "name": "exec",
                "input": f"// @exec: {json.dumps(PATIENCE)}\ntext(await {call})",
            }
        usage = {
            "input_tokens": TOKENS_IN,
            "output_tokens": TOKENS_OUT,
            "total_tokens": TOKENS_IN + TOKENS_OUT,
        }
        response = {"id": f"resp_{len(self.history)}", "usage": usage}
        return [
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": response},
        ]

    def write(self, path: str, line: str) -> Use:
        return Use("apply_patch", patch(f"*** Add File: {path}\n+{line}"))

    def use_lattice(self, tool: str, **arguments: object) -> Use:
        return Use(f"mcp__lattice__{tool}", arguments)

    def shell(self, command: str) -> Use:
        return Use("exec_command", {"cmd": command, **PATIENCE})

    def refusal(self, trouble: str) -> Refuse:
        status, code, message = {
            "limit": (429, "usage_limit_reached", "The usage limit has been reached"),
            "500": (500, "server_error", "The server had an error."),
            "login": (401, "token_expired", "Provided authentication token is expired."),
            "credit": (429, "insufficient_quota", "You exceeded your current quota."),
            "context": (400, "context_length_exceeded", "Your input exceeds the context window."),
        }[trouble]
        error = {"type": code, "code": code, "message": message}
        return Refuse(status, {"error": {**error, "plan_type": "plus", "resets_at": RESET_TIME}})


class Gemini(Conversation):
    make = "gemini"
    history_field = "contents"

    def tool_results(self) -> Iterator[object]:
        for content in self.history:
            for part in content["parts"]:
                if "functionResponse" in part:
                    yield part["functionResponse"]["response"]

    def events(self, move: Say | Use) -> list[Json]:
        part: Json
        if isinstance(move, Say):
            part = {"text": move.text}
        else:
            part = {"functionCall": {"name": move.tool, "args": move.arguments}}
        candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
        usage = {
            "promptTokenCount": TOKENS_IN,
            "candidatesTokenCount": TOKENS_OUT,
            "totalTokenCount": TOKENS_IN + TOKENS_OUT,
        }
        return [{"candidates": [candidate], "usageMetadata": usage}]

    def write(self, path: str, line: str) -> Use:
        return Use("write_file", {"file_path": path, "content": f"{line}\n"})

    def use_lattice(self, tool: str, **arguments: object) -> Use:
        return Use(f"mcp_lattice_{tool}", arguments)

    def shell(self, command: str) -> Use:
        return Use("run_shell_command", {"command": command})

    def refusal(self, trouble: str) -> Refuse:
        code, status, message = {
            "limit": (429, "RESOURCE_EXHAUSTED", "Your quota will reset after 22h54m12s."),
            "500": (500, "INTERNAL", "An internal error has occurred."),
            "login": (401, "UNAUTHENTICATED", "Request had invalid authentication credentials."),
            "credit": (429, "RESOURCE_EXHAUSTED", "Your prepayment credits are depleted."),
            "context": (400, "INVALID_ARGUMENT", "The input token count exceeds the maximum."),
        }[trouble]
        daily_limit = {
            "@type": "type.googleapis.com/google.rpc.QuotaFailure",
            "violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}],
        }
        details = [daily_limit] if trouble == "limit" else []
        error = {"code": code, "status": status, "message": message, "details": details}
        return Refuse(code, {"error": error})


ENDPOINTS = {"/v1/messages": Claude, "/v1/responses": Codex, ":streamGenerateContent": Gemini}
Script = Callable[[Conversation], Move]


class Handler(BaseHTTPRequestHandler):
    server: ScriptedModel

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        path = self.path.partition("?")[0]
        for ending, protocol in ENDPOINTS.items():
            if path.endswith(ending):
                self.answer(protocol(json.loads(body)))
                return
        self.send_error(404)

    def answer(self, conversation: Conversation) -> None:
        self.server.conversations.append(conversation)
        move = self.server.script(conversation)
        if isinstance(move, Refuse):
            self.send(move.status, "application/json", json.dumps(move.body), **move.headers)
            return
        stream = ""
        for event in conversation.events(move):
            if "type" in event:
                stream += f"event: {event['type']}\n"
            stream += f"data: {json.dumps(event)}\n\n"
        self.send(200, "text/event-stream", stream)

    def send(self, status: int, content_type: str, text: str, **headers: str) -> None:
        body = text.encode()
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


class ScriptedModel(ThreadingHTTPServer):
    """Keeps every conversation that it is sent. Until `listen`, its loopback port refuses all."""

    def __init__(self, script: Script) -> None:
        super().__init__(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self.server_bind()
        self.script = script
        self.conversations: list[Conversation] = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._thread = threading.Thread(target=self.serve_forever, args=[0.02], daemon=True)

    def listen(self) -> None:
        self.server_activate()
        self._thread.start()

    def __exit__(self, *exception: object) -> None:
        if self._thread.is_alive():
            self.shutdown()
        self.server_close()
