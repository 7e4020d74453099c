"""CMake: a library from Debian's sources, whose build folder is kept from check to check."""

from .author import BRANCH, in_order, printed
from .sources import from_debian

CHECK = "cmake -B build && cmake --build build && ctest --test-dir build --no-tests=error"
GENERATE_HEADER = """
echo '#define RELEASE "@tinyxml2_VERSION@"' > cmake/release.h.in
echo 'configure_file(cmake/release.h.in release.h)' >> CMakeLists.txt
echo 'target_include_directories(tinyxml2 PRIVATE ${CMAKE_BINARY_DIR})' >> CMakeLists.txt
echo '#include "release.h"' >> tinyxml2.cpp
"""
DROP_TEMPLATE = "rm cmake/release.h.in; sed -i /release.h.in/d CMakeLists.txt"
MEND = "Make the check pass in a fresh clone"  # the task that a run adds


def test_no_run_succeeds_while_only_a_kept_build_makes_the_tip_pass(author):
    from_debian("tinyxml2", "9.0.0+dfsg", author.checkout)
    author.types("echo build/ >> .gitignore; git init -qb main; git add --force .")
    tasks = {"Generate a header": GENERATE_HEADER, "Drop a template": DROP_TEMPLATE}
    author.plans(
        tasks, in_order(tasks), **{MEND: "echo I see no fault.; echo VERDICT: failed; exit"}
    )

    run = f'lattice run TASKS.md --check "{CHECK}" --keep build --agent claude --rounds 1'
    said = author.types(run, code=6)
    assert author.landed() == ["Drop a template", "Generate a header"]
    assert "release.h: No such file" in author.types_in_a_fresh_clone(BRANCH, CHECK, code=2)
    assert "git merge" not in said
    assert "git merge" not in author.types("lattice run", code=6)

    author.scripts({MEND: "sed -i /release.h/d tinyxml2.cpp"})
    said = author.types("lattice run")
    author.types(printed(said, "git merge"))
    author.types_in_a_fresh_clone("main", CHECK)
