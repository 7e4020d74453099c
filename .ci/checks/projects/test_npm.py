"""npm: a package from its registry, and a workspace, whose packages are links to each other."""

import json
import shlex

from .author import suggested, writes
from .sources import from_npm

WORKSPACE = {
    ".gitignore": "node_modules/\n",
    "package.json": json.dumps(
        {"private": True, "workspaces": ["packages/*"], "scripts": {"test": "node --test"}}
    ),
    "packages/waits/package.json": json.dumps(
        {"name": "@shop/waits", "version": "1.0.0", "dependencies": {"ms": "2.1.3"}}
    ),
    "packages/waits/index.js": """const ms = require("ms");
exports.total = (...waits) => waits.reduce((sum, wait) => sum + ms(wait), 0);
""",
    "packages/app/package.json": json.dumps(
        {"name": "@shop/app", "version": "1.0.0", "dependencies": {"@shop/waits": "1.0.0"}}
    ),
    "packages/app/total.test.js": """const { total } = require("@shop/waits");
require("node:assert").equal(total("1s", "1m"), 61000);
""",
}


def test_an_npm_workspace(author):
    author.write(WORKSPACE)
    author.types("npm install; npm test")
    uses_semver = 'require("node:assert").ok(require("semver").gt("1.10.0", "1.9.0"));'
    author.plans(
        {
            "Compare versions": "npm install --workspace packages/app semver@7.7.2 >&2\n"
            f"echo '{uses_semver}' > packages/app/versions.test.js",
            "Drop a dependency": "npm uninstall --workspace packages/waits ms >&2",
            "Tidy the sum": "echo ')' >> packages/waits/index.js",
            "Write a README": "npm test >&2; echo '# Shop' > README.md",
        }
    )
    run = 'lattice run TASKS.md --check "npm test" --agent claude --rounds 1'
    said = author.types(run, code=1)
    setup = suggested(said, "--setup")
    assert "Cannot find module" in said
    assert shlex.split(setup) == ["--setup", "npm ci"]
    author.types(f"{run} {setup}", code=6)
    assert sorted(author.landed()) == ["Compare versions", "Write a README"]
    assert not (author.checkout / "node_modules/semver").exists()
    author.has_a_green_branch("npm ci; npm test")


def test_a_package_reaches_a_green_branch_from_an_empty_home(author):
    from_npm("pump", "3.0.3", author.checkout)
    author.write({".gitignore": "node_modules/\n"})
    author.types("npm install --package-lock-only")
    later = """var pump = require('./')
module.exports = (wait, ...streams) => setTimeout(pump, require('ms')(wait), ...streams)
"""
    author.plans(
        {
            "Pump after a wait": f"""{writes({"later.js": later})}
                npm install ms@2.1.3 >&2
                node later.js"""
        }
    )
    author.empties_home()

    author.types('lattice run TASKS.md --setup "npm ci" --check "npm test" --agent claude')
    assert author.landed() == ["Pump after a wait"]
    author.has_a_green_branch("npm ci; npm test; node later.js")
