"""Cargo: a crate with no dependencies, whose author has one target folder for all projects."""

import subprocess
from pathlib import Path

from .author import writes
from .sources import crate_from_debian

TEST = "cargo test --quiet --tests"
ADD_SAME = f"""
echo 'pub fn same(a: &str, b: &str) -> bool {{ levenshtein(a, b) == 0 }}' >> src/lib.rs
{writes({"tests/same.rs": '#[test] fn same() { assert!(strsim::same("a", "a")); }'})}
cargo test --quiet --test same >&2
"""


def test_nothing_red_lands_and_a_global_target_folder_is_left_alone(author):
    # The toolchain's own programs need no home, as rustup's stand-ins for them do.
    toolchain = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
    author.puts_on_path(Path(toolchain, "bin"))
    crate_from_debian("strsim", "0.10.0", author.checkout)
    target = author.folder / "target"
    author.environment["CARGO_TARGET_DIR"] = str(target)
    author.types(TEST)
    author.plans(
        {
            "Tell equal strings": ADD_SAME,
            "Speed up Hamming": "sed -i 's/{ count += 1 }/{ count = 1 }/' src/lib.rs",
        }
    )
    author.empties_home()
    before = author.checksum(target)

    author.types(f'lattice run TASKS.md --check "{TEST}" --agent claude --rounds 1', code=6)
    assert author.landed() == ["Tell equal strings"]
    assert "test result: FAILED" in author.types("lattice show 2")
    assert author.checksum(target) == before
    author.types(TEST)
    author.has_a_green_branch(f"unset CARGO_TARGET_DIR; {TEST}")
