"""What messages of the largest size cost to search and to read: at one size and ten times that.

The text is not ASCII, so a search must fold it. Every message holds the first nine words of the
query, and only the oldest holds the tenth, so both searches read everything and must find that one.
Meanwhile another agent calls /board and /next every 20 ms. If a body is folded once, ten words cost
about what one does.

A thread of 200 such messages is read page by page, and must give exactly what was posted. Meanwhile
slow readers take a page's first bytes, and then stall. Memory is the server's peak.
"""

from __future__ import annotations

import time
from contextlib import ExitStack, closing
from statistics import median
from typing import Any, NamedTuple
from urllib.parse import quote

from benchmarks.tools import Client, Run, cpu_of, expect, heading, peak_mb, release_row, row
from harness import Lattice

MESSAGES_A_MB = 8
SENTENCE = "Der Prüfer läßt „später“ kein überzähliges Komma mehr durch. "
FILLER = SENTENCE * (131_000 // len(SENTENCE.encode()))
ONE_WORD = "GET /search?q=needle"
TEN_WORDS = "GET /search?q=" + quote("der prüfer läßt später kein zählig komma mehr durch needle")


def fill(server: Lattice, count: int) -> None:
    """Make thread 1, of this many messages."""
    with closing(Client.register(server.url, "author")) as author:
        author.call("POST /threads", title="Logs", body=body_of(0))
        for n in range(1, count):
            author.call("POST /threads/1/reply", body=body_of(n))


def body_of(n: int) -> str:
    return f"{FILLER}{n or 'needle'}"


def expect_the_oldest(reply: Any) -> None:
    found = [hit["message_id"] for hit in reply["results"]]
    expect(found == [1], f"the search found the messages {found}")


class Waits(NamedTuple):
    during: list[float]
    alone: list[float]


def waits_beside_searches(server: Lattice) -> Waits:
    other = Client.register(server.url, "other")

    def board_and_next() -> float:
        time.sleep(0.02)
        return other.time("GET /board") + other.time("POST /next")

    alone = [board_and_next() for _ in range(10)]
    searchers = [Client(server.url), Client(server.url)]
    for searcher in searchers:
        searcher.send(TEN_WORDS)
    during = [board_and_next()]
    while not all(searcher.has_news() for searcher in searchers):
        during.append(board_and_next())
    for searcher in searchers:
        expect_the_oldest(searcher.receive())
    return Waits(during, alone)


def search_cpu(server: Lattice, route: str) -> float:
    reply, ms = cpu_of(server, Client(server.url), route)
    expect_the_oldest(reply)
    return ms


def searches(run: Run, megabytes: int, with_release: bool) -> None:
    heading(f"Two ten-word searches over {megabytes} MB, ms", "measured", "reference")
    with run.server() as server:
        fill(server, megabytes * MESSAGES_A_MB)
        during, alone = waits_beside_searches(server)
        row("/board and /next meanwhile, against alone: median", median(during), median(alone))
        row("  the slowest", max(during), target="< 100")
        ten, one = search_cpu(server, TEN_WORDS), search_cpu(server, ONE_WORD)
        row("CPU for one search, against one of one word", ten, one, "<= 1.5")
    if with_release:
        with run.server(released=True) as server:
            fill(server, megabytes * MESSAGES_A_MB)
            release_row(max(waits_beside_searches(server).during), ", the slowest /board and /next")


def read_beside(server: Lattice, count: int, slow_readers: int) -> None:
    """Read the whole thread while others stall on its first page."""
    page, read = f"GET /threads/1?limit={count}", list[Any]()
    with ExitStack() as stalling:
        readers = [stalling.enter_context(closing(Client(server.url))) for _ in range(slow_readers)]
        for reader in readers:
            reader.send(page)
        for reader in readers:
            expect(reader.read().startswith(b"HTTP/1.1 200"), "a slow reader was refused")
        client, has_more = Client(server.url), True
        while has_more:
            reply = client.call(f"{page}&after={read[-1]['id'] if read else 0}")
            read += reply["messages"]
            has_more = reply["has_more"]
    bodies = [message["body"] for message in read]
    expect(bodies == [body_of(n) for n in range(count)], "the thread is not what was posted")


def pages(run: Run) -> None:
    count, crowds = (40, [2]) if run.quick else (200, [0, 20])
    heading(f"A thread of {count} full-size messages")
    with run.server() as server:
        fill(server, count)
        for crowd in crowds:
            read_beside(server, count, crowd)
            row(f"peak memory with {crowd} slow readers, MB", peak_mb(server), target="< 200")


def bodies(run: Run) -> None:
    """searches and pages of the largest messages"""
    for megabytes in [2] if run.quick else [64, 640]:
        searches(run, megabytes, with_release=megabytes == 64)
    pages(run)
