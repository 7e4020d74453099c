"""The programs that are compared."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import pytest

from checks.releases.programs import Program
from harness import PROGRAM
from releases import RELEASES, Release

TODAY = Path(os.environ.get("LATTICE_CANDIDATE") or PROGRAM).resolve()


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.commit)
def release(request: pytest.FixtureRequest) -> Release:
    return Release(*request.param)


@pytest.fixture(scope="module")
def released(release: Release, tmp_path_factory: pytest.TempPathFactory) -> Program:
    return Program(tmp_path_factory.mktemp("released"), release.source())


@pytest.fixture(scope="module")
def today(tmp_path_factory: pytest.TempPathFactory) -> Program:
    return Program(tmp_path_factory.mktemp("today"), TODAY.read_text(encoding="utf-8"))


@pytest.fixture
def mutant(
    today: Program, tmp_path_factory: pytest.TempPathFactory
) -> Callable[[str, str], Program]:
    def make(old: str, new: str) -> Program:
        assert old in today.source, "this mutation no longer applies"
        return Program(tmp_path_factory.mktemp("mutant"), today.source.replace(old, new))

    return make
