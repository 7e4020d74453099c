"""A stand-in for a coding agent. It is no model: it knows this example's four tasks by heart.

Like a real agent, it reads its briefing on stdin, edits files and gives a verdict. So that there
is something to watch, its first slug fails the check, and its first initials fail the review.
"""

import re
import sys
import time
from pathlib import Path

ANSWERS = {  # for each module: its function's parameter, an example, and the code of each try
    "count": ("text", 'count("to be or not")\n    4', ["len(text.split())"]),
    "slug": (
        "title",
        "slug('Hello World')\n    'hello-world'",
        ['"-".join(title.split())', '"-".join(title.lower().split())'],
    ),
    "initials": (
        "name",
        "initials('Night Owl')\n    'NO'",
        [
            '"".join(word[0] for word in name.split(" "))',
            '"".join(word[0] for word in name.split())',
        ],
    ),
    "minutes": ("text", 'minutes("word " * 400)\n    2.0', ["count(text) / 200"]),
}


def build(name: str, briefing: str) -> str:
    parameter, example, tries = ANSWERS[name]
    module = Path(f"{name}.py")
    was_sent_back = "exited with 1" in briefing or "asks for rework" in briefing
    is_mended = module.exists() and tries[-1] in module.read_text()
    imports = "from count import count\n\n\n" if name == "minutes" else ""
    code = tries[-1] if was_sent_back or is_mended else tries[0]
    docstring = f'"""\n    >>> {example}\n    """'
    source = f"{imports}def {name}({parameter}):\n    {docstring}\n    return {code}\n"
    module.write_text(source)

    # Every task adds a line to this file, so they conflict. Keeping both sides resolves that.
    menu = re.sub(r"(?m)^(<{7}|={7}|>{7}).*\n", "", Path("MENU.md").read_text())
    line = f"- `{name}({parameter})`\n"
    Path("MENU.md").write_text(menu if line in menu else menu + line)
    return f"Added {name}(), with an example.\nVERDICT: done"


def review(name: str) -> str:
    if 'split(" ")' in Path(f"{name}.py").read_text():
        return "Two spaces in a row would crash this: use split().\nVERDICT: rework"
    return "It does what the task asks.\nVERDICT: approve"


briefing = sys.stdin.read()
name = re.findall(r"Add `(\w+)\(", briefing)[0]
time.sleep(1)  # as if it were thinking
print(review(name) if "review" in sys.argv else build(name, briefing))
