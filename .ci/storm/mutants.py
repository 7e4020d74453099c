"""Safeguards to take out of lattice.py, each with the scene that must then go wrong, and how."""

from __future__ import annotations

from typing import NamedTuple

from storm.scenes import Place, Scene


class Mutant(NamedTuple):
    old: str
    new: str
    scene: Scene
    complaint: str


MUTANTS = {
    "no-lease-on-the-remote": Mutant(
        old="--force-with-lease={self.ref}:{old or ''}",
        new="--force",
        scene=Scene(["clash at the move"], Place.REMOTE),
        complaint="was lost",
    ),
}
