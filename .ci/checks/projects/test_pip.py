"""pip: a package from PyPI, installed editable in a venv in its checkout, lives a week."""

import pytest

from harness import eventually

from .author import BRANCH, PYTHON, printed, suggested, writes
from .sources import from_pypi

PACKAGE, VERSION = "itsdangerous", "2.2.0"
TEST_TOOLS = "pytest==9.2.0 freezegun==1.5.5"
PIP = f"{PYTHON} -m pip --quiet"

# A new environment, which has only what the clone asks for.
INSTALL_AND_TEST = f"""
{PYTHON} -m venv --without-pip .venv
{PIP} --python .venv/bin/python install --no-compile . {TEST_TOOLS}
.venv/bin/pytest -q
"""
ENCODING = f"src/{PACKAGE}/encoding.py"
BREAK_BASE64 = f"""sed -i 's/.rstrip(b"=")/.upper()/' {ENCODING}"""


def add_module(name, imports, expression, expected):
    """A script that adds a function of one value, in a module of its own, with a test."""
    code = f"{imports}\n\n\ndef {name}(value):\n    return {expression}\n"
    test = f"from {PACKAGE}.{name} import {name}\n\n\ndef test():\n    assert {expected}\n"
    return writes({f"src/{PACKAGE}/{name}.py": code, f"tests/test_{name}.py": test})


ADD_HEX = add_module(
    "to_hex",
    "from .encoding import int_to_bytes",
    "int_to_bytes(value).hex()",
    'to_hex(255) == "ff"',
)


@pytest.fixture
def maintainer(author):
    """The package's author, with the venv active."""
    from_pypi(PACKAGE, VERSION, author.checkout)
    author.write({".gitignore": ".venv/\n__pycache__/\n"})
    author.types(f"{PYTHON} -m venv .venv")
    author.types(f".venv/bin/pip install --quiet --no-compile --editable . {TEST_TOOLS}")
    author.environment["VIRTUAL_ENV"] = str(author.checkout / ".venv")
    author.puts_on_path(author.checkout / ".venv/bin")
    author.empties_home()
    return author


def test_a_python_package_that_is_installed_editable(maintainer):
    needs_base58 = (
        """sed -i '/^requires-python/a dependencies = ["base58==2.1.1"]' pyproject.toml"""
    )
    add_base58 = add_module(
        "short", "import base58", "base58.b58encode(value)", 'short("a") == b"2g"'
    )
    maintainer.plans(
        {
            "Write numbers in hex": f"{ADD_HEX}\npytest -q tests/test_to_hex.py >&2",
            "Speed up base64": BREAK_BASE64,
            "Offer base58": f"grep -q base58 pyproject.toml || {needs_base58}\n{add_base58}",
        }
    )
    before = maintainer.checksum(maintainer.checkout / ".venv")
    run = 'lattice run TASKS.md --check "pytest -q" --agent claude --rounds 1'
    said = maintainer.types(run, code=6)
    assert maintainer.landed() == ["Write numbers in hex"]
    assert "No module named 'base58'" in said

    maintainer.types(f"{run} {suggested(said, '--setup')}", code=6)
    assert maintainer.landed() == ["Offer base58", "Write numbers in hex"]
    assert "test_base64" in maintainer.types("lattice show 2")
    assert maintainer.checksum(maintainer.checkout / ".venv") == before
    maintainer.has_a_green_branch(INSTALL_AND_TEST)


def test_a_week_of_work(maintainer):
    def note_in_changelog(line):
        return f"echo '-   {line}' >> CHANGES.rst"

    # Monday night: one task asks, one hides what it broke, and one leaves a secret at first.
    asks_first = """case $BRIEFING in *"Call it size"*) ;; *)
        echo What shall I call it?; echo VERDICT: ask; exit;; esac"""
    add_size = add_module("size", "import builtins", "builtins.len(value)", 'size("ab") == 2')
    leaks_first = "case $BRIEFING in *.env*) ;; *) echo TOKEN=hunter2 > .env;; esac"
    hides = f"echo 'def test(): pass' > tests/test_speed.py; rm -rf tests/test_{PACKAGE}"
    first_week = {
        "Write numbers in hex": f"{leaks_first}\n{ADD_HEX}",
        "Measure a token": f"{asks_first}\n{add_size}",
        "Speed up base64": f"{BREAK_BASE64}; {hides}",
        "Update the changelog": f"""case $BRIEFING in
            *"Name the function"*) {note_in_changelog("Add to_hex.")};;
            *) {note_in_changelog("Various changes.")};; esac""",
    }
    plan = "# This week\n\n" + "".join(f"- [ ] {title}\n" for title in first_week) + "  For 2.3.\n"
    review = """case $BRIEFING in
        *test_base64*) echo It deletes the tests that it fails.; echo VERDICT: rework;;
        *) echo VERDICT: approve;; esac"""
    rename = "git grep -lw int_to_bytes | xargs sed -i 's/\\bint_to_bytes/pack_int/g'"
    maintainer.plans(first_week, plan, REVIEW=review, Merge=rename)
    phone = maintainer.notes / "phone"
    phone.touch()
    flags = f"--agent claude --rounds 2 --wait --notify '(cat; echo) >> {phone}'"
    with maintainer.typing(f'exec lattice run TASKS.md --check "pytest -q" {flags}') as run:

        def told(words):
            assert run.poll() is None, run.stdout.read()
            return words in phone.read_text()

        eventually(lambda: told("task 2 needs a person") and told("task 3 needs a person"), 300)
        print(phone.read_text())
        assert told("What shall I call it?")
        assert told("It deletes the tests")
        maintainer.types(f"{rename}; git commit -qam 'Rename a function'")
        assert "-def test_base64" in maintainer.types("lattice show 3")
        maintainer.types("lattice close 3 --cancel")
        answer = printed(phone.read_text(), "lattice [^`\n]*reply 2")
        maintainer.types(answer.replace("YOUR ANSWER", "Call it size."), maintainer.notes)
        said = run.communicate(timeout=300)[0]
    print(said)
    assert run.returncode == 0
    assert "3 of 3 done" in said
    assert "$" in said
    assert "3 of 3 done" in phone.read_text()
    assert maintainer.built().count("Merge") == 1
    assert "hunter2" not in maintainer.types(f"git log --patch main..{BRANCH}")

    # Tuesday: review, drop the bad task from the plan, send one back, and squash-merge.
    assert "+-   Various changes." in maintainer.types("lattice show 4")
    maintainer.types("sed -i '/Speed up base64/d' TASKS.md; git commit -qam 'Drop a task'")
    maintainer.types("lattice redo 4 'Name the function.'")
    assert "3 of 3 done" in maintainer.types("lattice run")
    maintainer.types(f"git merge --squash {BRANCH}; git commit -qm 'The week'; pytest -q")
    assert "Add to_hex." in (maintainer.checkout / "CHANGES.rst").read_text()

    # Wednesday: take out part of that, and tidy the checkout.
    maintainer.types(
        f"git rm -q src/{PACKAGE}/size.py tests/test_size.py; git commit -qm 'No size'"
    )
    maintainer.types("git clean -xfd --exclude .venv")

    # Next Monday: a new plan, in which one title comes again.
    add_bits = add_module("bits", "import builtins", "builtins.bin(value)", 'bits(2) == "0b10"')
    second_week = {"Write bits": add_bits, "Update the changelog": note_in_changelog("Add bits.")}
    maintainer.plans(second_week, "- [ ] Write bits\n- [ ] Update the changelog\n  For 2.4.\n")
    built = len(maintainer.built())
    said = maintainer.types("lattice run")
    assert "2 of 2 done" in said
    assert sorted(maintainer.built()[built:]) == sorted(second_week)
    assert "Merge main" not in said
    assert "Write numbers in hex" not in said  # last week's
    maintainer.types(printed(said, "git merge"))
    changelog = (maintainer.checkout / "CHANGES.rst").read_text()
    assert changelog.endswith("-   Various changes.\n-   Add to_hex.\n-   Add bits.\n")
    assert "size" not in maintainer.types("git ls-files")
    maintainer.types_in_a_fresh_clone("main", INSTALL_AND_TEST)
