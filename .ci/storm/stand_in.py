"""Stands in for git on Lattice's PATH, so that the storm can act just before or after a step."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys

# Only a move of the branch, or a step that may spring a trap, is worth starting Python for.
# A step is git's verb, with its first flag: `read-tree--reset`.
SHIM = """#!/bin/sh
[ "$LATTICE_MANAGED" ] && exec "$STORM_GIT" "$@"
step() {
  while [ "$1" = -c ]; do shift 2; done
  case "$*" in
    "lattice-ff "* | "push "*:refs/heads/* | "update-ref "*refs/heads/*) step=move ;;
    "$1 -"*) step=$1${2%%=*} ;;
    *) step=$1 ;;
  esac
}
step "$@"
[ "$step" != move ] && [ "$STORM_HAIL" -gt 0 ] && [ $(($$ % STORM_HAIL)) = 0 ] && step=hail
if [ "$step" = move ] || [ "$step" = hail ] ||
  { [ -e "$STORM/trap" ] && [ ! -e "$STORM/sprung/$step" ]; }; then
  exec "$STORM_PYTHON" -IS "$STORM_STAND_IN" "$step" "$@"
fi
exec "$STORM_GIT" "$@"
"""


def main() -> None:
    step, words = sys.argv[1], sys.argv[2:]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["STORM"] + "/socket")
        storm = connection.makefile("rw")
        facts = {"moment": "git", "step": step, "words": words, "folder": os.getcwd()}
        print(json.dumps({"life": os.environ["STORM_LIFE"], **facts}), file=storm, flush=True)
        orders = storm.readline()
        if not orders:  # The story is that git never started.
            sys.exit(1)
        if orders == "fail\n":
            print("fatal: mmap failed: Cannot allocate memory", file=sys.stderr)
            sys.exit(128)
        code = subprocess.call([os.environ["STORM_GIT"], *words], close_fds=False)
        print(code, file=storm, flush=True)
        storm.readline()
    sys.exit(code)


if __name__ == "__main__":
    main()
