"""A browser, and servers whose clocks stand still, so that ages read the same on any machine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import Browser, Page, expect, sync_playwright

from .browsing import launch
from .firefox import Firefox, launch_firefox
from .stage import BILLING, Stage, play_busy_team, play_run

expect.set_options(timeout=45_000)

# The page's short pauses are cut to a fifth. Its slow poll never comes, so that it can't stand in
# for an event that was missed. `freeze_timers` gives a test all the real ones.
HURRY = """const later = setTimeout, POLL = 15000;
window.setTimeout = (act, ms) => ms === POLL ? 0 : later(act, ms <= 2000 ? ms / 5 : ms);"""


@pytest.fixture(scope="package")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture(scope="package")
def running_firefox(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Firefox]:
    with launch_firefox(tmp_path_factory.mktemp("firefox")) as firefox:
        yield firefox


@pytest.fixture
def firefox(running_firefox: Firefox) -> Iterator[Firefox]:
    yield running_firefox
    running_firefox.close_other_tabs()


@pytest.fixture
def allowed() -> list[str]:
    """The failed requests that a test brings about. Any other error in the page fails it."""
    return []


@pytest.fixture
def page(browser: Browser, allowed: list[str]) -> Iterator[Page]:
    context = browser.new_context(viewport={"width": 1280, "height": 720}, ignore_https_errors=True)
    context.add_init_script(HURRY)
    page = context.new_page()
    errors: list[str] = []
    page.on("console", lambda line: errors.append(line.text) if line.type == "error" else None)
    page.on("pageerror", lambda error: errors.append(f"uncaught: {error}"))
    yield page
    context.close()
    assert [error for error in errors if not any(text in error for text in allowed)] == []


@pytest.fixture
def urls(page: Page) -> list[str]:
    """All that the page has asked for."""
    urls: list[str] = []
    page.on("request", lambda request: urls.append(request.url))
    return urls


@pytest.fixture(scope="session")
def busy(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Stage]:
    """A busy team, for the tests that only look."""
    with Stage(tmp_path_factory.mktemp("busy")) as stage:
        stage.ids = play_busy_team(stage)
        yield stage


@pytest.fixture(scope="session")
def billing(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Stage]:
    """A run that is 58 minutes into its plan, for the tests that only look."""
    with Stage(tmp_path_factory.mktemp("billing")) as stage:
        play_run(stage, "TASKS.md", BILLING, 58)
        yield stage


@pytest.fixture
def start(tmp_path: Path, page: Page) -> Iterator[Callable[..., Stage]]:
    """Starts a server where ann holds thread 1 and its path, and bob holds nothing."""
    with ExitStack() as stack:

        def start(empty: bool = False, **settings: str) -> Stage:
            stage = stack.enter_context(Stage(tmp_path / "server", **settings))
            if not empty:
                stage.join("ann", "builder")
                stage.join("bob", "builder")
                stage.post("bob", "Fix the pager", "builder", paths=["src/pager"])
                stage.act("ann", "/next")
            return stage

        yield start
        page.context.close()  # before its server goes


@pytest.fixture
def stage(start: Callable[..., Stage]) -> Stage:
    return start()


@pytest.fixture
def worked(start: Callable[..., Stage]) -> Stage:
    """A plan of two tasks. ann is a worker, and holds the first."""
    stage = start(empty=True)
    stage.join("lead")
    stage.join("ann", "builder")
    tasks = [{"key": title, "title": title, "wants_role": "builder"} for title in ("One", "Two")]
    stage.act("lead", "/plans", plan="TASKS.md", tasks=tasks, managed=True)
    stage.act("ann", "/next", managed=True, lease_seconds=600)
    return stage
