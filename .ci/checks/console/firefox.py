"""Debian's Firefox, in which a tab can be really hidden: Playwright's tabs never are.

Playwright drives only its own build of Firefox, so this speaks Marionette, which Firefox has built
in: JSON over a loopback socket, each message after its length and a colon.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from harness import eventually

ENTER, ESCAPE = "\ue007", "\ue00c"
PREFERENCES = {
    "marionette.port": 0,  # It picks one, and writes it to a file in the profile.
    "network.dns.disabled": True,  # With no proxy either, it can call nobody but our server.
    "network.proxy.type": 0,
    "fission.autostart": False,
}


class Firefox:
    def __init__(self, connection: socket.socket) -> None:
        self.stream, self.sent = connection.makefile("rwb"), 0
        self.receive()  # its greeting
        self.command("NewSession")
        self.command("SetWindowRect", width=1280, height=800)

    def receive(self) -> Any:
        length = b""
        while not length.endswith(b":"):
            length += self.stream.read(1) or pytest.fail("Firefox hung up")
        return json.loads(self.stream.read(int(length[:-1])))

    def command(self, name: str, /, **parameters: object) -> Any:
        self.sent += 1
        message = json.dumps([0, self.sent, f"WebDriver:{name}", parameters]).encode()
        self.stream.write(b"%d:%b" % (len(message), message))
        self.stream.flush()
        _, _, error, result = self.receive()
        assert not error, error
        return result.get("value", result) if isinstance(result, dict) else result

    def evaluate(self, expression: str) -> Any:
        script = f"const $ = selector => document.querySelector(selector); return {expression}"
        return self.command("ExecuteScript", script=script, args=[])

    def wait_for(self, selector: str, text: str = "") -> Any:
        """The element's id, once it is there and has this text."""
        found = f"$({json.dumps(selector)})"
        eventually(lambda: self.evaluate(f"{found}?.textContent.includes({json.dumps(text)})"), 60)
        (element,) = self.evaluate(found).values()
        return element

    def click(self, selector: str) -> None:
        self.command("ElementClick", id=self.wait_for(selector))

    def type(self, selector: str, text: str) -> None:
        self.command("ElementSendKeys", id=self.wait_for(selector), text=text)

    def open_tab(self, url: str) -> str:
        """Open a tab in front of the others, and go to it. Returns its handle."""
        handle = str(self.command("NewWindow", type="tab")["handle"])
        self.go_to_tab(handle, shows_it=True)
        self.command("Navigate", url=url)
        return handle

    def go_to_tab(self, handle: str, shows_it: bool) -> None:
        self.command("SwitchToWindow", handle=handle, focus=shows_it)

    def close_other_tabs(self) -> None:
        blank = self.open_tab("about:blank")
        for handle in set(self.command("GetWindowHandles")) - {blank}:
            self.go_to_tab(handle, shows_it=False)
            self.command("CloseWindow")
        self.go_to_tab(blank, shows_it=True)

    def measure(self, selector: str, what: str) -> Any:
        self.wait_for(selector)
        return self.evaluate(f"$({json.dumps(selector)}).getBoundingClientRect().{what}")


@contextmanager
def launch_firefox(profile: Path) -> Iterator[Firefox]:
    lines = [f'user_pref("{name}", {json.dumps(value)});\n' for name, value in PREFERENCES.items()]
    (profile / "user.js").write_text("".join(lines))
    process = subprocess.Popen(
        ["firefox-esr", "--headless", "--marionette", "--no-remote", "--profile", profile],
        env={"PATH": os.environ["PATH"], "HOME": str(profile)},
    )

    port_file = profile / "MarionetteActivePort"
    try:
        port = eventually(lambda: port_file.exists() and port_file.read_text(), 120)
        with socket.create_connection(("127.0.0.1", int(port)), 120) as connection:
            yield Firefox(connection)
    finally:
        process.terminate()
        process.wait()
