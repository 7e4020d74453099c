#!/usr/bin/env python3
"""Copy admin.html into lattice.py, which serves the console from its own copy."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def embedded(source: str, page: str) -> str:
    """The text of lattice.py with `page` as its console."""
    if '"""' in page:
        raise ValueError('admin.html must not contain """, which would end the Python string')
    before, after = re.split(r'(?s)(?<=\nCONSOLE = r""").*?(?=""")', source, maxsplit=1)
    return before + page + after


if __name__ == "__main__":
    program = ROOT / "lattice.py"
    page = (ROOT / "admin.html").read_text("utf-8")
    program.write_text(embedded(program.read_text("utf-8"), page), "utf-8")
