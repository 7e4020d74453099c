"""Safeguards to take out of lattice.py, each with the story that must then go wrong, and how."""

from __future__ import annotations

from typing import NamedTuple

from checks.storm_person import Place


class Mutant(NamedTuple):
    without: str
    old: str
    new: str
    story: str
    complaint: str
    place: Place = Place.ASIDE

    def applied_to(self, source: str) -> str:
        if source.count(self.old) != 1:
            raise ValueError(f"{self.old!r} is in the source {source.count(self.old)} times")
        return source.replace(self.old, self.new)


MUTANTS = [
    Mutant(
        without="ending a killed worker's command",
        old="|| { end TERM; sleep 1; end KILL; }",
        new="",
        story="builder killed",
        complaint="a process is left",
    ),
    Mutant(
        without="ending what a command leaves running",
        old="if self.tidy or not finished:",
        new="if not finished:",
        story="daemon",
        complaint="a process is left",
    ),
    Mutant(
        without="the look for the trailer",
        old="commit = self._landings.get(stamp)",
        new="commit = None",
        story="killed after the move",
        complaint="landed 2 times",
    ),
    Mutant(
        without="the compare-and-swap",
        old='self.ref, new, old or "")',
        new="self.ref, new)",
        story="clash at the move",
        complaint="was lost",
    ),
    Mutant(
        without="the compare-and-swap on a remote",
        old="--force-with-lease={self.ref}:{old or ''}",
        new="--force",
        story="clash at the move",
        complaint="was lost",
        place=Place.REMOTE,
    ),
    Mutant(
        without="the check",
        old="if not self.check or self.has_passed(worktree.work):",
        new="if True:",
        story="red",
        complaint="fails the check",
    ),
    Mutant(
        without="the check on the merged tree",
        old="key == work.passed",
        new="bool(work.passed)",
        story="clash in review",
        complaint="fails the check",
    ),
    Mutant(
        without="clearing ignored files before the check",
        old='"-ffdxq"',
        new='"-ffdq"',
        story="ignored need",
        complaint="fails the check",
    ),
    Mutant(
        without="the rule that silence never approves",
        old='if verdict == "approve":',
        new='if verdict != "rework":',
        story="silence",
        complaint="landed without approval",
    ),
    Mutant(
        without="the test for markers",
        old="if worktree.has_markers():",
        new="if False:",
        story="markers",
        complaint="landed with the markers",
    ),
    Mutant(
        without="the rule that an idle run lands nothing",
        old="(work.is_empty or not work.is_new)",
        new="work.is_empty",
        story="hang",
        complaint="landed half done",
    ),
    Mutant(
        without="running again after a message",
        old="if not any(map(self._is_anothers, ",
        new="if True or any(map(self._is_anothers, ",
        story="message",
        complaint="without hearing",
    ),
    Mutant(
        without="--no-overwrite-ignore",
        old='"--no-overwrite-ignore"',
        new='"--overwrite-ignore"',
        story="ignored file",
        complaint="the person's checkout changed: private/1/settings",
        place=Place.CHECKED_OUT,
    ),
    Mutant(
        without="--no-autostash",
        old='"--no-autostash"',
        new='"--ff-only"',
        story="dirty file",
        complaint="the person's checkout changed",
        place=Place.CHECKED_OUT,
    ),
    Mutant(
        without="keeping git quiet as it moves the person's files",
        old="*careful, new",
        new='*careful, "--no-quiet", new',
        story="killed in the move",
        complaint="the person's checkout changed: shared/0",
        place=Place.CHECKED_OUT,
    ),
    Mutant(
        without="the ceiling above a worktree",
        old='"GIT_CEILING_DIRECTORIES": str(folder.parent)',
        new="",
        story="ruin",
        complaint="the person's checkout changed: dirty",
    ),
    Mutant(
        without="telling of a landing that raced a cancellation",
        old='if is_current and thread["resolution"] != "done":',
        new="if False:",
        story="late cancel",
        complaint="does not say so",
    ),
    Mutant(
        without="waiting for a killed worker's git before tidying",
        old="with repository.turn_to_land(never):",
        new="if True:",
        story="late cancel, killed",
        complaint="does not say so",
    ),
    Mutant(
        without="tidying after a kill",
        old="filter(ours.fullmatch, repository.stamps_with_leftovers())",
        new="()",
        story="killed tidying",
        complaint="a ref is left",
    ),
    Mutant(
        without="removing worktrees",
        old="Worktree(repository, stamp, lock).remove()",
        new="pass",
        story="calm",
        complaint="a worktree is left",
    ),
    Mutant(
        without="removing work from the remote",
        old='repository.push_work("", ref)',
        new="pass",
        story="calm",
        complaint="a ref is left in remote.git",
        place=Place.REMOTE,
    ),
]
