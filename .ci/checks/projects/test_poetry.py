"""Poetry: a package from PyPI. Left to itself, Poetry keeps a venv for each path for ever."""

import re

import pytest

from .author import PYTHON, in_order, writes
from .sources import from_pypi

INSTALL, TEST = "poetry install", "poetry run pytest -q"
HOST = {
    "pastel/host.py": "import idna\n\n\ndef host(name):\n    return idna.decode(name)\n",
    "tests/test_host.py": """from pastel.host import host


def test():
    assert host("xn--caf-dma") == "caf\\xe9"
""",
}


@pytest.fixture
def maintainer(author):
    """The package's author, who has brought its Python and its tools up to date."""
    from_pypi("pastel", "0.2.1", author.checkout)
    settings = (author.checkout / "pyproject.toml").read_text()
    settings = settings.replace("~2.7 || ^3.4", "^3.10")
    settings = re.sub(r"(?s)pytest = .*?\n\n", 'pytest = "9.2.0"\n\n', settings)
    author.write({"pyproject.toml": settings, ".gitignore": "__pycache__/\n"})
    author.types("rm setup.py PKG-INFO")  # These belong to the archive, and not to the project.
    author.environment["POETRY_VIRTUALENVS_PATH"] = str(author.folder / "environments")
    author.types(INSTALL)
    return author


def test_a_dependency_that_only_a_fresh_clone_lacks_keeps_its_task_from_landing(maintainer):
    # The dropped package is still in any venv that had it, and in the author's own Python.
    maintainer.types(f"{PYTHON} -c 'import idna'")
    tasks = {
        "Show a host's name": f"poetry add idna==3.10 >&2\n{writes(HOST)}",
        "Drop a dependency": "poetry remove --lock idna >&2",
    }
    maintainer.plans(tasks, in_order(tasks))
    maintainer.empties_home()
    before = maintainer.checksum(maintainer.folder / "environments")

    run = f'lattice run TASKS.md --setup "{INSTALL}" --check "{TEST}" --agent claude --rounds 1'
    maintainer.types(run, code=6)
    assert maintainer.landed() == ["Show a host's name"]
    assert "No module named 'idna'" in maintainer.types("lattice show 2")
    assert maintainer.checksum(maintainer.folder / "environments") == before
    maintainer.types(TEST)
    maintainer.has_a_green_branch(f"{INSTALL}; {TEST}")
