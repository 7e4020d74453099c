"""A scratch user account, in which Claude Code, Codex and Gemini CLI talk to a scripted model."""

from __future__ import annotations

import json
import os
import subprocess
from pathlib import Path

from .scripted_model import Json

KEYS = {"claude": "CLAUDE_CODE_OAUTH_TOKEN", "codex": "OPENAI_API_KEY", "gemini": "GEMINI_API_KEY"}

# Each program is told to try a request once, or it would go on for minutes.
CODEX_SETTINGS = """\
model_provider = "scripted"
analytics.enabled = false
features.plugins = false

[model_providers.scripted]
name = "scripted"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "OPENAI_API_KEY"
request_max_retries = 0
stream_max_retries = 0
"""

GEMINI_SETTINGS = {
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "model": {"name": "gemini-2.5-pro"},  # or it would first ask a model which model to use
    "general": {"maxAttempts": 1},
    "privacy": {"usageStatisticsEnabled": False},
}

GIT_SETTINGS = "[user]\nname = checks\nemail = checks@example.invalid\n"


def write_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


class Account:
    """A home folder, and the whole environment of whatever runs there. Its keys are made up."""

    def __init__(self, folder: Path, model_url: str) -> None:
        if not is_offline():
            raise RuntimeError("agent programs may run only under .ci/checks/agents/offline")
        self.home = folder / "home"
        self.slots = self.home / ".local/state/lattice/slots"
        self.programs = Path(os.environ["LATTICE_TOOLS"], "node/node_modules/.bin").resolve()
        for make in KEYS:
            if not (self.programs / make).exists():
                raise RuntimeError(f"{make} is not in {self.programs}; .ci/run installs it")
        write_file(self.home / ".gitconfig", GIT_SETTINGS)
        write_file(self.home / ".codex/config.toml", CODEX_SETTINGS.format(url=model_url))
        write_file(self.home / ".gemini/settings.json", json.dumps(GEMINI_SETTINGS))
        (folder / "tmp").mkdir()
        self.environment = {
            "HOME": str(self.home),
            "PATH": f"{self.programs}:{os.defpath}",
            "LANG": "C.UTF-8",
            "TMPDIR": str(folder / "tmp"),  # Codex won't keep its helpers under the temp folder.
            "ANTHROPIC_BASE_URL": model_url,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_MAX_RETRIES": "0",
            "GOOGLE_GEMINI_BASE_URL": model_url,
        }
        for key in KEYS.values():
            self.environment[key] = "made-up"

    def trust(self, make: str, project: Path) -> None:
        """Save what a person's "yes" to the program's own questions about a project would save."""
        if make == "gemini":
            folders = {str(project): "TRUST_FOLDER"}
            write_file(self.home / ".gemini/trustedFolders.json", json.dumps(folders))
        elif make == "codex":
            self.add_to_codex(f'[projects."{project}"]\ntrust_level = "trusted"')
            for hook in self.codex_hooks(project):
                table = f'[hooks.state."{hook["key"]}"]'
                self.add_to_codex(f'{table}\ntrusted_hash = "{hook["currentHash"]}"')

    def add_to_codex(self, table: str) -> None:
        with open(self.home / ".codex/config.toml", "a", encoding="utf-8") as settings:
            settings.write(f"\n{table}\n")

    def codex_hooks(self, project: Path) -> list[Json]:
        """The hooks that Codex finds in a project, as its `/hooks` screen lists them."""
        with subprocess.Popen(
            [self.programs / "codex", "app-server"],
            cwd=project,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as codex:
            ask(codex, "initialize", clientInfo={"name": "checks", "version": "1"})
            (listing,) = ask(codex, "hooks/list", cwds=[str(project)])["data"]
        return list(listing["hooks"])


def is_offline() -> bool:
    """Whether loopback is the only network interface that is up."""
    links = subprocess.check_output(["ip", "-json", "link", "show", "up"])
    return [link["ifname"] for link in json.loads(links) if link] == ["lo"]


def ask(codex: subprocess.Popen[str], method: str, **params: object) -> Json:
    assert codex.stdin and codex.stdout
    request = {"id": method, "method": method, "params": params}
    print(json.dumps(request), file=codex.stdin, flush=True)
    for line in codex.stdout:
        reply = json.loads(line)
        if reply.get("id") == method:
            return dict(reply["result"])
    raise RuntimeError(f"Codex did not answer {method}")
