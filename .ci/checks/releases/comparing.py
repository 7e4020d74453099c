"""How today's answer may differ from a release's.

Fields and events may be added, and text for people and models may be reworded. All else that may
differ is in CORRECTIONS.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from checks.releases.calls import (
    OPENING,
    OUTPUT_MARK,
    Json,
)

GONE = object()  # today's value of a field that is no longer there


class Correction(NamedTuple):
    place: str  # a pattern for the route and the path to the field
    allows: Callable[[Any, Any], bool]  # given the release's value and today's
    reason: str


def same_causes(released: list[Json], today: list[Json]) -> bool:
    fields = {entry["reason"]: set(entry) for entry in today}
    return all(set(entry) <= fields.get(entry["reason"], set()) for entry in released)


def same_but_for_work_set_aside(released: Json, today: Json) -> bool:
    cards = [c for c in released["threads"] if not (c.get("parked") or c.get("state") == "asking")]
    loose = OF_ANOTHER_SERVER | OF_THE_SAME_DATA
    by_id = {card["id"]: card for card in today["threads"]}
    kept = [by_id.get(card["id"]) for card in cards]
    is_same = not list(differences("GET /board body.cards", cards, kept, loose))
    return is_same and len(today["threads"]) <= today["count"] <= released["count"]


def same_but_for_output_set_apart(released: Json, today: Json) -> bool:
    joined = {**today, "note": f"{today['note']}{OUTPUT_MARK}{today.get('output')}"}
    return not list(differences("step", released, joined, OF_THE_SAME_DATA))


def same_but_for_ties(released: list[Json], today: list[Json]) -> bool:
    def paths(reservations: list[Json]) -> list[str]:
        return [each["path"].lower() for each in reservations]

    def untied(reservations: list[Json]) -> list[Json]:
        return sorted(reservations, key=lambda each: (each["path"], each["thread_id"] or 0))

    if not isinstance(today, list) or paths(released) != paths(today):
        return False
    return not list(differences("ties", untied(released), untied(today), OF_THE_SAME_DATA))


def same_but_for_tied_paths(released: Json, today: Json) -> bool:
    old, new = released["paths"], today["paths"]
    if old == new or sorted(old) != sorted(new) or str(old).lower() != str(new).lower():
        return False
    untied = {**today, "paths": old, "revision": released["revision"]}  # a digest of the rest
    return not list(differences("ties", released, untied, OF_ANOTHER_SERVER | OF_THE_SAME_DATA))


CORRECTIONS = [
    Correction(
        r".* body\.reservations",
        same_but_for_ties,
        "An agent's two reservations of one path, with a thread and without, are in no set order.",
    ),
    Correction(
        r"GET /team body\.agents\.\d+",
        same_but_for_tied_paths,
        "Nor are its two spellings of that path.",
    ),
    Correction(
        r"GET /threads/\S+/steps body\.steps\.\d+",
        same_but_for_output_set_apart,
        "A program's output, which was the end of a step's note, has a field of its own.",
    ),
    Correction(
        r"GET /board body\.(ready|blocked)",
        same_but_for_work_set_aside,
        "Parked and asking work needs a person, and is in neither column.",
    ),
    Correction(
        r"GET /(board|timeline|threads/\S+/context) body\..*\.stuck",
        lambda released, today: today is True,
        "A task behind one that nobody can take is stuck too.",
    ),
    Correction(
        r".* body\..*\.why",
        lambda released, today: released.startswith("No live agent has the role"),
        "An agent that last asked /next for a role counts as having it.",
    ),
    Correction(
        r"GET /board body\.stalled",
        lambda released, today: type(today) is int and today <= released,
        "So the work for that role is not stalled.",
    ),
    Correction(
        r"GET /board body\.progress",
        lambda released, today: {**today, "cancelled": 0} == {**released, "cancelled": 0},
        "A task that has left the plan is not counted.",
    ),
    Correction(
        r"GET /board body\.attention",
        same_causes,
        "What needs a person is listed once for each cause, and there are more causes.",
    ),
    Correction(
        r"GET /board body\.attention_count",
        lambda released, today: today > 0 or released == 0,
        "It counts those causes.",
    ),
    Correction(
        r"GET /board body\.(finished\.count|chart\.finished)",
        lambda released, today: 0 <= today <= released,
        "Reopened work no longer counts as finished.",
    ),
    Correction(
        r".* body\.blockers\.\d+\.result",
        lambda released, today: today is None and released.startswith(OPENING),
        "A blocker's instructions are not its result.",
    ),
    Correction(
        r"after reopening, GET /threads body\.threads\.\d+\.message_count",
        lambda released, today: today >= released,
        "The admin's reopen posts a notice.",
    ),
]

# Fields that are compared by type: always, and unless both servers read them from one database.
FLEETING = {"now", "last_seen", "lease_expires_at", "uptime_seconds", "at", "db_path", "version"}
FLEETING |= {"ms", "last_backup_at", "started_at"}
WORDING = {"hint", "page", "guide", "instructions", "message", "text", "why", "program"}
STORED_TIMES = {"created_at", "claimed_at", "closed_at", "last_activity", "expires_at"}
STORED_TIMES |= {"since", "until"}
OF_ANOTHER_SERVER = FLEETING | WORDING | STORED_TIMES | {"server_id", "stamp"}
OF_THE_SAME_DATA = FLEETING | WORDING | {"presence"}


class Broken(AssertionError):
    """A promise is not kept."""


def require(differences: Iterable[str], context: str = "") -> None:
    differences = list(differences)
    if differences:
        raise Broken("\n".join([*differences[:10], context]))


def differences(place: str, released: Any, today: Any, by_type: set[str]) -> Iterator[str]:
    """How `today` fails to give all that `released` gave."""
    if released == today and json.dumps(released) == json.dumps(today):  # In Python, 1 == True.
        return
    for correction in CORRECTIONS:
        if re.fullmatch(correction.place, place) and correction.allows(released, today):
            return
    name = re.split("[ .]", place)[-1]
    if today is GONE:
        yield f"{place} is gone; it was {released!r:.300}"
    elif type(released) is not type(today):
        yield f"{place} was {released!r:.300} and is {today!r:.300}"
    elif name in by_type:
        return
    elif isinstance(released, dict):
        for key, value in released.items():
            inner = f"{place}{key}" if place.endswith(" ") else f"{place}.{key}"
            yield from differences(inner, value, today.get(key, GONE), by_type)
    elif isinstance(released, list) and len(released) == len(today):
        for at, value in enumerate(released):
            yield from differences(f"{place}.{at}", value, today[at], by_type)
    else:
        yield f"{place} was {released!r:.300} and is {today!r:.300}"
