"""Counts the lines of code in lattice.py, and fails above the ceiling.

Comments, docstrings, blank lines and the embedded console are free, so explaining costs nothing.
Give a file's path to count another, such as a release's.
"""

from __future__ import annotations

import ast
import io
import sys
import tokenize
from pathlib import Path

CEILING = 14_300
LAYOUT = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT)


def is_free(node: ast.stmt) -> bool:
    """Whether a statement is a docstring, or the console."""
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0]) == "CONSOLE"
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def lines_of_code(source: str) -> set[int]:
    """The numbers of the lines that count."""
    code: set[int] = set()
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type not in LAYOUT:
            code.update(range(token.start[0], token.end[0] + 1))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.stmt) and is_free(node):
            code.difference_update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return code & {number for number, line in enumerate(source.split("\n"), 1) if line.strip()}


def main() -> int:
    path = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent / "lattice.py"
    count = len(lines_of_code(path.read_text("utf-8")))
    print(f"{path.name} has {count:,} lines of code; the ceiling is {CEILING:,}")
    return 1 if count > CEILING else 0


if __name__ == "__main__":
    sys.exit(main())
