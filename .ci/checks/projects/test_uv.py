"""uv: a package from PyPI with its own lock file, whose author keeps its environment elsewhere."""

from .author import writes
from .sources import from_pypi

SYNC = "uv sync --locked --no-default-groups --group tests"
PYTEST = "uv run --no-sync pytest -q"
TEST = f"{PYTEST} -k 'not pager'"  # Those tests need `less`, and race with it.
WHERE_IS_CLICK = "uv run --no-sync python -c 'import click; print(click.__file__)'"
SHOUT = {
    "src/click/shout.py": "def shout(text):\n    return text.upper()\n",
    "tests/test_shout.py": """from click.shout import shout


def test():
    assert shout("a") == "A"
""",
}


def test_nothing_red_lands_and_an_environment_at_an_absolute_path_is_left_alone(author):
    from_pypi("click", "8.2.1", author.checkout)
    author.write({".gitignore": "__pycache__/\n"})
    environment = author.folder / "environment"
    author.environment["UV_PROJECT_ENVIRONMENT"] = str(environment)
    author.types(SYNC)
    author.plans(
        {
            "Offer to shout": f"{writes(SHOUT)}\n{PYTEST} tests/test_shout.py >&2",
            "Speed up echo": """sed -i 's/_ansi_re.sub("", value)/value/' src/click/_compat.py""",
        }
    )
    author.empties_home()
    before = author.checksum(environment)

    run = f'lattice run TASKS.md --setup "{SYNC}" --check "{TEST}" --agent claude --rounds 1'
    author.types(run, code=6)
    assert author.landed() == ["Offer to shout"]
    assert "FAILED tests/test_utils.py" in author.types("lattice show 2")
    assert author.checksum(environment) == before
    assert author.types(WHERE_IS_CLICK).startswith(str(author.checkout))
    author.has_a_green_branch(f"unset UV_PROJECT_ENVIRONMENT; {SYNC}; {TEST}")
