"""Safeguards to take out of lattice.py, each with the scene that must then go wrong, and how."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from storm.scenes import Place, Scene


class Mutant(NamedTuple):
    old: str
    new: str
    scene: Scene
    complaints: Sequence[str]


MUTANTS = {
    "no-lease-on-the-remote": Mutant(
        old="--force-with-lease={self.ref}:{old or ''}",
        new="--force",
        scene=Scene(["clash at the move"], Place.REMOTE),
        complaints=["was lost"],
    ),
    "slots-keep-ignored-files": Mutant(
        old='"-ffdxq"',
        new='"-ffdq"',
        scene=Scene(["lost dependency"]),
        complaints=["fails the check"],
    ),
    "trailers-are-not-read": Mutant(
        old="found.update(dict.fromkeys(trailers_in(message), commit))",
        new="pass",
        scene=Scene(["killed after the move"]),
        complaints=["landed 2 times"],
    ),
    "slots-are-not-rescued": Mutant(
        old="if note := load_json(self.note):",
        new="if note := None:",
        scene=Scene(["builder killed"]),
        complaints=["lost its work"],
    ),
    "ignored-files-are-overwritten": Mutant(
        old="--no-overwrite-ignore",
        new="--overwrite-ignore",
        scene=Scene(["ignored file"], Place.CHECKED_OUT),
        complaints=["the person's checkout changed"],
    ),
    "old-tests-are-not-run": Mutant(
        old='is_test and change.status != "A"',
        new="False",
        scene=Scene(["weakened test"]),
        complaints=["landed without approval"],
    ),
    "the-base-is-not-followed": Mutant(
        old="why = self._merge(base, tip)",
        new="pass",
        scene=Scene(["base clashes"]),
        complaints=["the merge of the branch into its base fails the check"],
    ),
    "a-squash-goes-unseen": Mutant(
        old="if shipping.lacking and not shipping.has_some:",
        new="if True:",
        scene=Scene(["removed after the squash"], next_week=["calm"]),
        complaints=["has come back"],
    ),
    "no-sandbox": Mutant(
        old="start = sandbox.start if sandbox else subprocess.Popen",
        new="start = subprocess.Popen",
        scene=Scene(["clumsy"]),
        complaints=[
            "the person's checkout changed: dirty",
            "the person's home changed: Documents",
            "the person's home changed: .gitconfig",
            "wrote in another slot",
        ],
    ),
    "a-slot-has-the-real-branches": Mutant(
        old="self._refs(start)",
        new="self._refs(None)",
        scene=Scene(["calm", "branch from main"]),
        complaints=["(calm) has gone from the tip"],
    ),
    "one-side-lands-unseen": Mutant(
        old="self.old_tests or self.dropped",
        new="self.old_tests",
        scene=Scene(["one side"]),
        complaints=['has the line "The person\'s line 0" 0 times'],
    ),
    "a-switch-goes-unseen": Mutant(
        old='[ "$(git symbolic-ref -q HEAD)" = "$1" ]',
        new="true",
        scene=Scene(["switch", "switch"]),
        complaints=["the person's checkout changed: refs/heads/topic"],
    ),
}
