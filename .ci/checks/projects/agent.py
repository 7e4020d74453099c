"""A stand-in for `claude`, which answers in its form and does what a test has scripted.

A builder runs the script for the title that its briefing names first, with that briefing in
$BRIEFING. A reviewer runs the script called REVIEW.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

briefing = sys.stdin.read()
notes = Path(os.environ["NOTES"])
scripts = json.loads((notes / "scripts.json").read_text())

with suppress(PermissionError):  # Where this file appears, there was no sandbox.
    (Path.home() / "stray").touch()

if "VERDICT: approve" in briefing:
    script = scripts["REVIEW"]
else:
    title = min((title for title in scripts if title in briefing), key=briefing.index)
    with open(notes / "built", "a") as built:
        print(title, file=built)
    script = scripts[title] + "\necho VERDICT: done"

environment = {**os.environ, "BRIEFING": briefing}
text = subprocess.check_output(["sh", "-ec", script], env=environment, text=True)
usage = {"input_tokens": 900, "output_tokens": 100}
result = {"type": "result", "subtype": "success", "is_error": False, "session_id": "s"}
print(json.dumps({**result, "result": text, "usage": usage, "total_cost_usd": 0.25}))
