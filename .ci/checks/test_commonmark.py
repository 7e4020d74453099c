"""The plan reader, held against a CommonMark parser and against the reader of 1.1.0.

Its first step must find the blocks that markdown-it-py finds. ON_PURPOSE shows where a plan's
tasks are not the boxes on its page.
"""

import importlib.util
import random
import sys

import pytest
from markdown_it import MarkdownIt

from harness import PROGRAM, Lattice
from releases import Release

PARSER = MarkdownIt("commonmark")
BLOCKS = {
    "paragraph_open": "TEXT",
    "heading_open": "HEADING",
    "hr": "RULE",
    "fence": "FENCED",
    "code_block": "INDENTED",
    "html_block": "HTML",
}


def load(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


lattice = load("lattice_today", PROGRAM)

# Blocks


def their_blocks(text):
    """For each line: its block, its containers, whether the block began earlier, its heading."""
    found, containers = {}, []
    tokens = PARSER.parse(text)
    for token, following in zip(tokens, [*tokens[1:], None]):
        if token.type in ("list_item_open", "blockquote_open"):
            containers.append((token.map[0] + 1, token.info + token.markup))
        elif token.type in ("list_item_close", "blockquote_close"):
            containers.pop()
        elif token.type in BLOCKS:
            start, end = token.map
            for index in range(start, end):
                continues = index > start and token.type != "code_block"
                heading = None
                if token.type == "heading_open" and not continues:
                    heading = int(token.tag[1]), following.content.partition("\n")[0]
                found[index + 1] = (BLOCKS[token.type], list(containers), continues, heading)
    return without_blank_lines(found, text)


def our_blocks(text):
    found = {
        line.number: (
            line.block.name,
            [(container.opened_at, container.marker) for container in line.containers],
            line.continues,
            (line.level, line.content) if line.level else None,
        )
        for line in lattice.BlockReader(text).lines
        if line.block is not lattice.Block.BLANK
    }
    return without_blank_lines(found, text)


def without_blank_lines(found, text):
    rows = text.split("\n")
    return {number: block for number, block in found.items() if rows[number - 1].strip("> \t")}


MARGINS = ["", "", "", "", " ", "  ", "  ", "   ", "    ", "      ", "\t"]
MARKERS = ["- ", "- ", "* ", "+  ", "-\t", "-     ", "1. ", "2. ", "10) ", "> ", ">"]
LEAVES = [
    *["", "", "", "", "text", "text", "[ ] box", "[x] box", "-", "1.", "-text", "1.5 text"],
    *["# One", "## Two ##", "### C#", "#", "#text", "####### text", "===", "---", "--", "* * *"],
    *[
        "___",
        "<pre>",
        "a</pre>",
        "<PRE a>b</PRE>",
        "<!--",
        "-->",
        "<!-- a -->",
        "text <!--",
        "<b>a",
    ],
    *["```", "```", "````", "```sh", "``` a`b", "~~~", "~~~ `"],
]


def random_document(rng):
    rows = []
    for _ in range(rng.randint(2, 10)):
        markers = rng.choices(MARKERS, k=rng.choice([0, 0, 0, 1, 1, 2]))
        row = (rng.choice(MARGINS) + "".join(markers) + rng.choice(LEAVES)).rstrip()
        is_deep_quote = "    >" in row.expandtabs(4)  # The parser lets that go on; the spec not.
        rows.append(row.replace(">", "") if is_deep_quote else row)
    return "\n".join(rows)


def has_careless_fence(text):
    """Whether, as the parser sees it, a fence holds one with a language, or is cut off."""
    rows = text.split("\n")
    for token in PARSER.parse(text):
        if token.type == "fence":
            start, end = token.map
            is_closed = end - start - token.content.count("\n") == 2
            has_later_fence = any(row.strip().startswith(token.markup) for row in rows[end:])
            if "```sh" in token.content or "~~~ `" in token.content:
                return True
            if has_later_fence and not is_closed:
                return True
    return False


def has_code_in_paragraph(text):
    """Whether the parser lets indented code interrupt a paragraph, which the spec forbids."""
    tokens = PARSER.parse(text)
    ends = {token.map[1] for token in tokens if token.type == "paragraph_open"}
    return any(token.map[0] in ends for token in tokens if token.type == "code_block")


def test_blocks_are_found_as_commonmark_finds_them():
    met = set()
    for seed in range(3000):
        text = random_document(random.Random(seed)) + "\n"
        if not has_careless_fence(text) and not has_code_in_paragraph(text):
            expected = their_blocks(text)
            assert our_blocks(text) == expected, text
            met.update((block, len(containers)) for block, containers, *_ in expected.values())
    assert met >= {(block, depth) for block in BLOCKS.values() for depth in range(4)}


def boxes_on_the_page(text):
    """The outermost items that GitHub would show with a box."""
    tokens = PARSER.parse(text)
    items = [
        (item.level, words.content[4:].partition("\n")[0])
        for item, words in zip(tokens, tokens[2:])
        if item.type == "list_item_open" and words.content.startswith("[ ] ")
    ]
    return [title for level, title in items if level == 1]


ON_PURPOSE = {
    "a fence in a fence": ("```md\n```sh\n```\n- [ ] no\n```\n- [ ] A", ["no"], ["A"]),
    "code that is not indented": ("- [ ] A\n  ```\nls\n  ```\n- [ ] B", ["A"], ["A", "B"]),
    "a list that is indented whole": ("# Plan\n\n    - [ ] A\n    - [ ] B", [], ["A", "B"]),
    "a list right under a tag": ("<details>\n- [ ] A\n</details>", [], ["A"]),
    "boxes in no list": ("[ ] A\n• [ ] B", [], ["A", "B"]),
    "a box indented too little": ("1. [ ] A\n  - [ ] inner", ["A", "inner"], ["A"]),
    "a box with its task's number": ("- [ ] 2. A\n- [ ] 2.1 in", ["2. A", "2.1 in"], ["A"]),
}


@pytest.mark.parametrize("text, shown, read", ON_PURPOSE.values(), ids=ON_PURPOSE)
def test_some_plans_are_read_differently_on_purpose(text, shown, read):
    request, _ = lattice.tasks_request("p", text)
    assert (boxes_on_the_page(text), [task["title"] for task in request["tasks"]]) == (shown, read)


# Plans that 1.1.0 posted

TESTS = "- [ ] Write tests\n"
WRAPPED = "".join(f"- [ ] Job {n}\n{'with more words ' * 20}\n" for n in range(20))
READ_DIFFERENTLY = [
    "# Week 12\n- [ ] A\n- [ ] B",
    "- [ ] 3.13 support in CI\n- [ ] T5 tokenizer\n  id: t\n- [ ] A\n  - [ ] 2.0 notes",
    "- [ ] Support **kwargs and **opts\n  - [ ] and **a or **b\n- [ ] Type Generic[P]",
    "- [ ] Delete the old tables\nexcept users\n  and **roles**\n- [ ] B",
    "- [ ] A\nwrapped\n  - [ ] inner\n- [ ] B",
    "- [ ] A\n  See <!-- this\n- [ ] Hidden\n  -->\n- [ ] B",
    "## Task 1: Parse\nIt.\n\nTask 2: Hidden\n---\n## Task 3: Print ##",
    f"One\n===\n{TESTS}\nTwo\n===\n{TESTS}",
    f"## One ##\n{TESTS}## Two ##\n{TESTS}",
    f"{TESTS}## Two\n{TESTS}",
    WRAPPED,
]
EDITED = [  # the plan, its next version, and the keys of what is new work in that
    ("- [ ] Log\n  For 1.1", "- [ ] Log\n  For 1.2", ["Log"]),
    ("- [ ] Log", "- [ ] Log\nfor 1.2", ["Log"]),
    ("- [ ] Log\n  id: a", "- [ ] Change Log\n  id: a", ["a"]),
    ("- [ ] C++ port", "- [ ] C# port", ["C# port"]),
    (f"## X\n{TESTS}", f"## Y\n{TESTS}## X\n{TESTS}", ["Write tests (Y)"]),
    (f"{TESTS}  old", f"{TESTS}  new\n{TESTS}  old", ["Write tests"]),
]
CASES = [(text, text, ["Hidden"] if "Hidden" in text else []) for text in READ_DIFFERENTLY] + EDITED


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """Today's server, on the data of 1.1.0, which posted each plan twice and finished one copy."""
    folder = tmp_path_factory.mktemp("plans")
    program = folder / "released.py"
    program.write_text(Release("77fac42", format=2).source(), "utf-8")
    released, threads = load("lattice_released", program), {}
    with Lattice(folder, [sys.executable, str(program)], LATTICE_RATE_LIMIT="0") as server:
        token = server.register("ann")
        for number, (text, _, _) in enumerate(CASES):
            for plan in (f"open {number}", f"done {number}"):
                tasks = released.read_plan(text).tasks
                threads[plan] = server.call("POST /plans", token, plan=plan, tasks=tasks)["threads"]
            for thread_id in threads[plan].values():
                server.call(f"POST /threads/{thread_id}/close", token)
    with Lattice(folder, LATTICE_RATE_LIMIT="0") as server:

        def post(plan, text):
            """The keys that get a new thread, and the reply."""
            posted = server.call("POST /plans", token, **lattice.tasks_request(plan, text)[0])
            had = threads[plan].values()
            return [key for key, thread in posted["threads"].items() if thread not in had], posted

        yield post


@pytest.mark.parametrize("number", range(len(CASES)))
def test_a_finished_task_of_the_release_is_done_again_only_if_it_was_edited(upgraded, number):
    _, text, new_work = CASES[number]
    for _ in range(2):
        new, posted = upgraded(f"done {number}", text)
        assert (new, posted["changed"], posted["cancelled"]) == (new_work, 0, 0)


@pytest.mark.parametrize("number", range(len(READ_DIFFERENTLY)))
def test_an_open_task_of_the_release_keeps_its_thread(upgraded, number):
    text, _, new_work = CASES[number]
    new, posted = upgraded(f"open {number}", text)
    assert (new, posted["cancelled"]) == (new_work, text.count("inner"))
    assert upgraded(f"open {number}", text)[1]["changed"] == 0
