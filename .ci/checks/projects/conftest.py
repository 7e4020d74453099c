"""An author with an empty checkout and an empty home, whose agents must stay in the sandbox."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from pathlib import Path

import pytest

from .author import Author

LANDLOCK_CREATE_RULESET, ASK_FOR_VERSION = 444, 1


@pytest.fixture
def author(tmp_path: Path) -> Iterator[Author]:
    author = Author(tmp_path)
    yield author
    if ctypes.CDLL(None).syscall(LANDLOCK_CREATE_RULESET, None, 0, ASK_FOR_VERSION) < 2:
        pytest.skip("This kernel has no Landlock, so that was tried with no sandbox.")
    assert not (author.home / "stray").exists(), "An agent ran outside the sandbox."
