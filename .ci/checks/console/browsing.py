"""What the console's checks do in a page, and look for. axe-core is under $LATTICE_TOOLS/node."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal

from playwright.sync_api import Browser, Locator, Page, Playwright, expect

from harness import clean_environment

from .stage import Stage

ADMIN_TOKEN, JOIN_TOKEN = "admin-token-for-these-checks", "join-token-for-these-checks"
LOCKED = {"ADMIN_TOKEN": ADMIN_TOKEN, "LATTICE_JOIN_TOKEN": JOIN_TOKEN}
MARKUP = "<img src=x onerror=alert(1)><u>\"'&amp;"
PHONE = {"width": 390, "height": 800}
REFUSED, NOT_FOUND, CHANGED = "status of 401", "status of 404", "status of 409"
NO_SERVER = "net::ERR_"


def launch(playwright: Playwright) -> Browser:
    chromium = shutil.which("chromium")
    if not chromium:
        raise RuntimeError("install Debian's chromium")
    # Grey edges on letters make for smaller pictures than coloured ones do.
    return playwright.chromium.launch(executable_path=chromium, args=["--disable-lcd-text"])


def visit(page: Page, stage: Stage, path: str = "/") -> None:
    page.goto(stage.url + path)
    expect(page.locator("#link")).to_have_text("Connected")


def column(page: Page, title: str) -> Locator:
    return page.get_by_role("region", name=title)


def link(scope: Page | Locator, name: str) -> Locator:
    return scope.get_by_role("link", name=name, exact=True)


def button(scope: Page | Locator, name: str) -> Locator:
    return scope.get_by_role("button", name=name, exact=True)


def row(page: Page, text: str) -> Locator:
    return page.locator("tbody tr").filter(has_text=text)


def lane(page: Page, words: str) -> Locator:
    """A task's row in the timeline."""
    return page.locator(".tasks > li").filter(has=page.locator(".row", has_text=words))


def bars(scope: Locator) -> Any:
    return scope.locator(".bar").evaluate_all("all => all.map(bar => bar.title)")


def fact(page: Page, name: str) -> Locator:
    return page.locator(f"dd[data-key='{name}']")


def titles(scope: Page | Locator) -> Locator:
    return scope.locator("a.title")


def holds(locator: Locator, *texts: str) -> None:
    for text in texts:
        expect(locator).to_contain_text(text)


def confirm(page: Page, name: str) -> None:
    button(page.locator("main"), name).click()
    page.locator("dialog .primary").click()


def thread(stage: Stage, thread_id: int = 1) -> Any:
    return stage.call(f"GET /threads/{thread_id}", stage.tokens["bob"])["thread"]


def enter_token(page: Page, token: str) -> None:
    page.get_by_label("Admin token").fill(token)
    page.keyboard.press("Enter")


def freeze_timers(page: Page) -> None:
    """From here on, the page's timers run only by `page.clock.run_for`."""
    page.clock.install(time=0)
    page.clock.pause_at(3600)


def overflow(page: Page) -> Any:
    return page.evaluate("document.documentElement.scrollWidth - innerWidth")


def serious_findings(page: Page) -> list[Any]:
    """What axe-core finds in the page as it is, in both themes."""
    assert os.environ.get("LATTICE_TOOLS"), "set LATTICE_TOOLS; .ci/run shows what goes there"
    if not page.evaluate("'axe' in window"):
        axe = Path(os.environ["LATTICE_TOOLS"], "node/node_modules/axe-core/axe.min.js")
        page.evaluate(axe.read_text("utf-8") + ";0")
    found = []
    themes: dict[Literal["light", "dark"], object] = {
        "light": {},
        "dark": {"runOnly": ["color-contrast"]},
    }
    for theme, options in themes.items():
        page.emulate_media(color_scheme=theme)
        found += page.evaluate(
            """async options => (await axe.run({...options, resultTypes: ["violations"]}))
                .violations.filter(v => ["serious", "critical"].includes(v.impact))
                .map(v => [v.id, v.nodes[0].html, v.nodes[0].failureSummary])""",
            options,
        )
    return found


def park(stage: Stage, thread_id: int) -> None:
    stage.act("ann", f"/threads/{thread_id}/claim")
    stage.act("ann", f"/threads/{thread_id}/unclaim", park=True, body="It fails every time.")


def focus_is_in_view(page: Page) -> None:
    expect(page.locator("main :focus")).to_be_in_viewport()


def copied(page: Page, name: str, words: str = "") -> str:
    """Type a command's words if it takes any, press Copy, and return what is on the clipboard."""
    if words:
        page.locator(f"[data-draft='{name}']").fill(words)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator("#toast").evaluate("toast => toast.replaceChildren()")
    button(page, f"Copy {name}").first.click()
    holds(page.locator("#toast"), "Copied")
    return str(page.evaluate("navigator.clipboard.readText()"))


def environment_at(home: Path) -> dict[str, str]:
    path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    folders = {"HOME": home, "XDG_CACHE_HOME": home / ".cache", "XDG_STATE_HOME": home / ".state"}
    return clean_environment(PATH=path, **{name: str(folder) for name, folder in folders.items()})


def shell(commands: str, folder: Path) -> None:
    """Run commands as a person would paste them, where nothing is called `lattice`."""
    environment = environment_at(folder)
    subprocess.run(["sh", "-ec", commands], cwd=folder, env=environment, check=True, timeout=60)
