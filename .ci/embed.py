#!/usr/bin/env python3
"""Copy admin.html into lattice.py, which serves the console from its own copy."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    page = (ROOT / "admin.html").read_text(encoding="utf-8")
    if '"""' in page:
        sys.exit('admin.html must not contain """, which would end the Python string')
    program = ROOT / "lattice.py"
    source, count = re.subn(
        r'(?s)(?<=\nCONSOLE = r""").*?(?=""")', lambda _: page, program.read_text(encoding="utf-8")
    )
    if count != 1:
        sys.exit("lattice.py must define CONSOLE once")
    program.write_text(source, encoding="utf-8")


if __name__ == "__main__":
    main()
