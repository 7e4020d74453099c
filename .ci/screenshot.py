#!/usr/bin/env python3
"""Play an hour of a run on a scratch server, and photograph its console for the README.

With a folder as its argument, it photographs every view there instead, in both themes, at desktop
and phone widths. It needs Playwright, and Debian's chromium and fonts-inter.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Browser, Page, sync_playwright

from checks.console.browsing import launch
from checks.console.stage import BILLING, Stage, long_plan, play_busy_team, play_run
from harness import ROOT


def open_tab(browser: Browser, url: str, width: int) -> Page:
    page = browser.new_page(viewport={"width": width, "height": 860})
    # As seen through a proxy, commands start with `lattice` and not with the scratch copy's path.
    page.set_extra_http_headers({"X-Forwarded-For": "127.0.0.1"})
    page.goto(url)
    page.get_by_text("Connected", exact=True).wait_for()
    return page


def photograph_for_readme(browser: Browser, scratch: Path) -> None:
    with Stage(scratch) as stage:
        play_run(stage, "TASKS.md", BILLING, 58)
        page = open_tab(browser, f"{stage.url}/#/?plan=TASKS.md", 1280)
        height = page.evaluate("document.querySelector('.columns').offsetTop")
        page.set_viewport_size({"width": 1280, "height": height})
        page.screenshot(path=ROOT / ".ci/console.png")


def photograph_every_view(browser: Browser, scratch: Path, folder: Path) -> None:
    with (
        Stage(scratch / "team") as team,
        Stage(scratch / "run") as run,
        Stage(scratch / "long") as long,
    ):
        charge = play_busy_team(team)["charge"]
        ids = play_run(run, "TASKS.md", BILLING, 58)
        play_run(long, "TASKS.md", long_plan(200), 150)
        views = {
            "board": f"{team.url}/#/",
            "threads": f"{team.url}/#/threads",
            "search": f"{team.url}/#/threads?q=charge&in=messages",
            "thread": f"{team.url}/#/threads/{charge}",
            "agents": f"{team.url}/#/agents",
            "plan": f"{run.url}/#/?plan=TASKS.md",
            "question": f"{run.url}/#/threads/{ids['prorate']}",
            "landed": f"{run.url}/#/threads/{ids['hooks']}",
            "diff": f"{run.url}/#/threads/{ids['money']}?files=open",
            "long-plan": f"{long.url}/#/?plan=TASKS.md",
            "troubles": f"{long.url}/#/?plan=TASKS.md&rows=trouble",
        }
        for name, url in views.items():
            for size, width in (("desktop", 1360), ("phone", 390)):
                page = open_tab(browser, url, width)
                page.screenshot(path=folder / f"{name}-{size}-light.png", full_page=True)
                page.emulate_media(color_scheme="dark")
                page.screenshot(path=folder / f"{name}-{size}-dark.png", full_page=True)
                page.close()


def main(folder: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = launch(playwright)
        if folder:
            photograph_every_view(browser, Path(scratch), folder)
        else:
            photograph_for_readme(browser, Path(scratch))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
