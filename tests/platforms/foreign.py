"""Pythons of other platforms, each behind a script that starts its emulator."""

import shutil
import sys

from support.checks import expected_of_pickled
from support.environments import Installation, run, script
from support.lent_reference import lending

HOST_PIP = [sys.executable, "-m", "pip", "install", "--no-compile"]


def install_wheels(site, version, platforms, *requirements):
    tags = [f"--python-version={version}", *(f"--platform={name}" for name in platforms)]
    run(*HOST_PIP, f"--target={site}", "--only-binary=:all:", *tags, *requirements, cwd=site)


def unpack_debian(folder, architecture, packages):
    """Those packages and all that they need. The machine's own apt and dpkg stay untouched."""
    for name in ("lists/partial", "archives/partial"):
        (folder / name).mkdir(parents=True)
    (folder / "status").touch()
    settings = {
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "Dir::Cache": folder,
        "Dir::State::Lists": folder / "lists",
        "Dir::State::status": folder / "status",
        "Debug::NoLocking": 1,
    }
    apt = ["apt-get", "-qq", *(f"--option={name}={item}" for name, item in settings.items())]
    run(*apt, "update", cwd=folder)
    run(*apt, "install", "--download-only", "--no-install-recommends", *packages, cwd=folder)
    for package in folder.glob("archives/*.deb"):
        run("dpkg-deb", "--extract", package, "root", cwd=folder)
    root = folder / "root"
    for loader in root.glob("lib64/ld*"):  # an absolute link, which would lead out of the root
        target = loader.readlink()
        loader.unlink()
        loader.symlink_to(root / target.relative_to("/"))
    for library in root.glob("usr/lib/*-gnu/[bl]*/lib*.so.3"):  # as installing BLAS would
        (library.parents[1] / library.name).symlink_to(library)
    return root


def run_with_our_reference(python, *arguments, **variables):
    with lending(expected_of_pickled) as lent:
        python.run_tests(*arguments, **lent, **variables)


class Emulated(Installation):
    """Debian's Python for another processor, under qemu-user."""

    def __init__(self, folder, architecture, emulator, packages=()):
        packages = ["libpython3-dev", "python3-minimal", "libgomp1", "libstdc++6", *packages]
        self.root = unpack_debian(folder / "debian", architecture, packages)
        interpreter = (self.root / "usr/bin/python3").resolve()
        self.version = interpreter.name.removeprefix("python")
        self.site = self.root / "usr/lib/python3/dist-packages"
        self.site.mkdir(parents=True, exist_ok=True)
        # The script is its sys.executable, so that the tests can start it again.
        start = f'exec {emulator} -L {self.root} -0 "$0" {interpreter} "$@"'
        super().__init__(folder, script(interpreter.with_name("python"), start))

    def cross_compile(self, source, compiler, flags=""):
        headers = (
            f"-I{self.root}/usr/include/python{self.version} -idirafter {self.root}/usr/include"
        )
        strict = "-Werror=implicit-function-declaration"
        run(
            *HOST_PIP, f"--target={self.site}", "--no-deps", "--no-build-isolation", source,
            cwd=source,
            CC=script(source / "cross-cc", f'exec {compiler} {headers} "$@" {strict} {flags}'),
            LDSHARED=f"{compiler} -shared",
            SETUPTOOLS_EXT_SUFFIX=".so",
        )  # fmt: skip


class UnderWine(Installation):
    """A copy of a Python for Windows, in a Wine prefix of its own."""

    def __init__(self, folder, original):
        home = shutil.copytree(original, folder / "python")
        self.site, self.prefix = home / "Lib/site-packages", folder / "wine"
        start = f'WINEPREFIX={self.prefix} WINEDEBUG=-all exec wine {home}/python.exe "$@"'
        super().__init__(folder, script(folder / "python.sh", start))
        self.prefix.mkdir()
        # Otherwise Wine's services would start with each command, and keep its output open.
        boot = "exec >/dev/null 2>&1; wineserver --persistent && wineboot --init"
        self.run("sh", "-c", boot, WINEPREFIX=self.prefix)

    def close(self):
        self.run("wineserver", "--kill", WINEPREFIX=self.prefix)
