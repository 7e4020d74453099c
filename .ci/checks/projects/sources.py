"""Published source code, fetched by each registry's own client and unpacked as a checkout."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

APT_SOURCES = Path("/etc/apt/sources.list.d/debian.sources")


def from_pypi(name: str, version: str, checkout: Path) -> None:
    download = [sys.executable, "-m", "pip", "--quiet", "download", "--no-deps"]
    with TemporaryDirectory() as folder:
        run(folder, *download, "--no-binary", name, f"{name}=={version}")
        unpack(Path(folder, f"{name}-{version}.tar.gz"), checkout)


def from_npm(name: str, version: str, checkout: Path) -> None:
    with TemporaryDirectory() as folder:
        run(folder, "npm", "pack", "--silent", f"{name}@{version}")
        unpack(Path(folder, f"{name}-{version}.tgz"), checkout)


def from_debian(name: str, version: str, checkout: Path) -> None:
    """The upstream archive of a source package. The machine's own lists are left as they are."""
    with TemporaryDirectory() as folder:
        apt = own_apt(Path(folder), "deb-src")
        run(folder, *apt, "source", "--download-only", name)
        (archive,) = Path(folder).glob(f"{name}_{version}.orig.tar.*z")
        unpack(archive, checkout)


def crate_from_debian(name: str, version: str, checkout: Path) -> None:
    """Debian ships each crate as source, in an ordinary package."""
    with TemporaryDirectory() as folder:
        apt = own_apt(Path(folder), "deb")
        run(folder, *apt, "download", f"librust-{name}-dev")
        (package,) = Path(folder).glob("*.deb")
        run(folder, "dpkg", "--extract", package, ".")
        run(folder, "cp", "-R", f"usr/share/cargo/registry/{name}-{version}/.", checkout)


def own_apt(folder: Path, kind: str) -> list[str]:
    """An apt-get whose lists, of this kind and from the machine's mirror, are kept in `folder`."""
    (folder / "lists/partial").mkdir(parents=True)
    sources = APT_SOURCES.read_text().replace("Types: deb\n", f"Types: {kind}\n")
    (folder / "debian.sources").write_text(sources)
    apt = ["apt-get", "-qq", "-o", f"Dir::Etc::SourceParts={folder}"]
    apt += ["-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
    run(folder, *apt, "update")
    return apt


def unpack(archive: Path, checkout: Path) -> None:
    run(checkout, "tar", "--extract", "--no-same-owner", "--strip-components=1", "--file", archive)


def run(folder: str | Path, *command: str | Path) -> None:
    subprocess.run(command, cwd=folder, check=True, timeout=600)
