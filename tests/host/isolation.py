"""Fresh interpreters, for what depends on a whole process or could hang or end it."""

import ast
import os
import pickle
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import cyloss

HERE = Path(__file__).parent
IMPORT_PATH = [Path(cyloss.__file__).parents[1], HERE.parent, HERE]
HANG_SECONDS = 120
CALL_PICKLED = """
import pickle, sys
function, arguments = pickle.load(sys.stdin.buffer)
print(repr(function(*arguments)))
"""


def run_script(script, stdin=b"", **variables):
    """Return the literal that it prints. It has to end cleanly, with no word on stderr."""
    inherited = {name: text for name, text in os.environ.items() if "OMP_" not in name}
    process = subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=IMPORT_PATH[0],
        env={**inherited, "PYTHONPATH": os.pathsep.join(map(str, IMPORT_PATH)), **variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        output, errors = process.communicate(stdin, timeout=HANG_SECONDS)
    finally:
        process.kill()
        if os.name == "posix":
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # a child that hangs would outlive it
    assert (process.returncode, errors) == (0, b""), f"{process.returncode}: {errors.decode()}"
    return ast.literal_eval(output.decode())


def run_function(function, *arguments, **variables):
    """Return what a module's function returns, which has to be a literal."""
    return run_script(CALL_PICKLED, pickle.dumps((function, arguments)), **variables)


def status_bytes(field):
    """One of the kernel's figures for this process, such as VmRSS."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))
