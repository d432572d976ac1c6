"""What `make dist` makes. Its wheel is built from its sdist, which shows that one to be whole."""

import tarfile
import zipfile

from support.contents import assert_installed_whole
from support.environments import EACH_OPERATION, source_files

TOP_FILES = {"CHANGELOG.md", "LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"}
METADATA = ("PKG-INFO", "setup.cfg", "cyloss.egg-info/")


def test_the_sdist_holds_the_source_and_nothing_generated(dist):
    (sdist,) = dist.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = [member.name.split("/", 1)[1] for member in archive if member.isfile()]
    source = {name for name in source_files() if name.startswith(("cyloss/", "docs/", "examples/"))}
    assert {name for name in names if not name.startswith(METADATA)} == source | TOP_FILES


def test_the_wheel_holds_the_package_and_its_openmp_runtime(wheel):
    name, version, _, _, platform = wheel.stem.split("-")
    assert platform.startswith("manylinux")
    with zipfile.ZipFile(wheel) as archive:
        folders = {member.split("/")[0] for member in archive.namelist()}
        metadata = archive.read(f"{name}-{version}.dist-info/METADATA").decode().splitlines()
    assert folders == {"cyloss", "cyloss.libs", f"cyloss-{version}.dist-info"}
    required = [line for line in metadata if line.startswith("Requires-") and "extra" not in line]
    assert required == ["Requires-Python: >=3.9", "Requires-Dist: numpy>=1.19"]


def test_the_wheel_holds_the_licence_of_that_runtime(wheel):
    with zipfile.ZipFile(wheel) as archive:
        licences = b"".join(archive.read(name) for name in archive.namelist() if "/LICENSE" in name)
    for title in (
        b"Apache License",
        b"GCC RUNTIME LIBRARY EXCEPTION",
        b"GNU GENERAL PUBLIC LICENSE",
    ):
        assert title in licences


def test_the_repaired_wheel_runs(installed):
    assert_installed_whole(installed)
    installed.run_tests(EACH_OPERATION, "tests/api/test_configuration.py")
    libraries = installed.printed_by("import cyloss; print(open('/proc/self/maps').read())")
    assert "cyloss.libs/libgomp" in libraries
