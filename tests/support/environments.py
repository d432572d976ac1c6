"""Copies of the source, and virtual environments that cannot see the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TEST_TOOLS = ["hypothesis", "ml_dtypes", "pytest"]
# Every operation, dtype and reduction, on each instruction set.
EACH_OPERATION = "tests/api/test_values.py::test_each_reduction"
BASELINE_ONLY = {"CYLOSS_INSTRUCTION_SETS": "baseline"}
# For a build that tests the code around the kernels, and not their optimisation.
HASTY = "-O1 -Dalways_inline=unused"
HASTIEST = "-O0 -Dalways_inline=unused"
SHOW_THREADS = "import cyloss; cyloss.set_num_threads(2); cyloss.show_config()"


def run(*command, cwd, **variables):
    """Return what a command printed. It has to succeed."""
    inherited = {name: text for name, text in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command,
        cwd=cwd,
        env={**inherited, **{name: str(item) for name, item in variables.items()}},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-8000:]}"
    return done.stdout


def script(path, *lines):
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]))
    path.chmod(0o755)
    return path


def from_conda_forge(prefix, package):
    create = ["micromamba", "create", "--yes", "--quiet", "--channel=conda-forge"]
    run(*create, f"--prefix={prefix}", package, cwd=prefix.parent)
    return prefix


def source_files():
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return {name for name in listed.splitlines() if (ROOT / name).is_file()}


def copy_files(names, folder):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


class Installation:
    """A Python, run from a copy of everything but the package's source."""

    def __init__(self, folder, python):
        rest = [name for name in source_files() if not name.startswith("cyloss/")]
        self.folder, self.python = copy_files(rest, folder / "work"), python

    def run(self, *command, **variables):
        path = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"
        return run(*command, cwd=self.folder, PATH=path, **variables)

    def printed_by(self, code, **variables):
        return self.run(self.python, "-c", code, **variables).strip()

    def run_tests(self, *arguments, **variables):
        """In one process, since another installation is being tested beside this one."""
        printed = self.run(self.python, "-m", "pytest", "-q", *arguments, **variables)
        print(printed.splitlines()[-1])


class Environment(Installation):
    """A new virtual environment."""

    def __init__(self, folder, interpreter=sys.executable):
        self.prefix = folder / "venv"
        super().__init__(folder, self.prefix / "bin/python")
        run(interpreter, "-m", "venv", self.prefix, cwd=folder)

    def install(self, *arguments, **variables):
        return self.run(
            self.python, "-m", "pip", "install", "--no-compile", *arguments, **variables
        )

    @property
    def package(self):
        return Path(self.printed_by("import cyloss; print(cyloss.__path__[0])"))
