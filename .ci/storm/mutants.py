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
    "slots-keep-ignored-files": Mutant(
        old='"-ffdxq"',
        new='"-ffdq"',
        scene=Scene(["lost dependency"]),
        complaint="fails the check",
    ),
    "trailers-are-not-read": Mutant(
        old="found[words[1]] = commit",
        new="pass",
        scene=Scene(["killed after the move"]),
        complaint="landed 2 times",
    ),
    "slots-are-not-rescued": Mutant(
        old="if note := load_json(self.note):",
        new="if note := None:",
        scene=Scene(["builder killed"]),
        complaint="lost its work",
    ),
    "ignored-files-are-overwritten": Mutant(
        old='"--no-overwrite-ignore"',
        new='"--overwrite-ignore"',
        scene=Scene(["ignored file"], Place.CHECKED_OUT),
        complaint="the person's checkout changed",
    ),
    "old-tests-are-not-run": Mutant(
        old='is_test and change.status != "A"',
        new="False",
        scene=Scene(["weakened test"]),
        complaint="landed without approval",
    ),
    "the-base-is-not-followed": Mutant(
        old="why = self._merge(base, tip)",
        new="pass",
        scene=Scene(["base clashes"]),
        complaint="the merge of the branch into its base fails the check",
    ),
    "a-squash-goes-unseen": Mutant(
        old="if repository.has_work(base, fork, commit):",
        new="if False:",
        scene=Scene(["removed after the squash"], next_week=["calm"]),
        complaint="has come back",
    ),
}
