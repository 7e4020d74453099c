"""A scripted model, someone whose agents talk to it, and a server."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import pytest

from harness import Lattice

from .account import KEYS
from .scripted_model import Say, ScriptedModel
from .user import User


@pytest.fixture(params=KEYS)
def make(request: pytest.FixtureRequest) -> str:
    """Each program's name in turn."""
    return str(request.param)


@pytest.fixture
def model() -> Iterator[ScriptedModel]:
    with ScriptedModel(lambda conversation: Say("No script was given.")) as scripted:
        scripted.listen()
        yield scripted


@pytest.fixture
def user(tmp_path: Path, model: ScriptedModel) -> User:
    return User(tmp_path, model.url)


@pytest.fixture
def server(tmp_path: Path) -> Iterator[Lattice]:
    with Lattice(tmp_path / "server") as lattice:
        yield lattice
