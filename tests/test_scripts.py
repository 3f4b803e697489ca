"""The scripts that fetch the tests' programs, against a package archive of the test's own."""

import os
import shutil
import subprocess
from hashlib import sha256
from pathlib import Path

import pytest

UNPACK = Path(__file__).parents[1] / "scripts/unpack-debs"


def publish(archive, name, more=""):
    """Build a package that holds one file, and return its entry for the archive's index."""
    control = f"Package: {name}\nVersion: 1\nArchitecture: all\nDescription: A test\n{more}"
    (archive / name / "DEBIAN").mkdir(parents=True, mode=0o755)
    (archive / name / "DEBIAN/control").write_text(control)
    (archive / name / f"{name}.dat").touch()
    subprocess.run(["dpkg-deb", "-b", archive / name], check=True, capture_output=True)
    built = (archive / f"{name}.deb").read_bytes()
    facts = f"Filename: {name}.deb\nSize: {len(built)}\nSHA256: {sha256(built).hexdigest()}"
    return f"{control}{facts}\n\n"


@pytest.mark.skipif(not shutil.which("apt-get"), reason="it needs apt")
def test_a_dependency_is_unpacked_though_the_machine_has_it(tmp_path):
    """Chromium looks for its ICU data beside itself. Every machine with apt has `dpkg`."""
    archive = tmp_path / "archive"
    index = publish(archive, "browser", "Depends: dpkg\n") + publish(archive, "dpkg")
    (archive / "Packages").write_text(index)
    (tmp_path / "sources.list").write_text(f"deb [trusted=yes] copy:{archive} ./\n")
    (tmp_path / "apt.conf").write_text(f'Dir::Etc "{tmp_path}";\n')
    variables = os.environ | {"APT_CONFIG": str(tmp_path / "apt.conf")}
    subprocess.run([UNPACK, tmp_path / "out", "browser"], env=variables, check=True)
    assert sorted(os.listdir(tmp_path / "out")) == ["browser.dat", "dpkg.dat"]
