"""The heap and the stack that a call uses."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pins
import pytest

import cyloss

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def footprints(tmp_path_factory):
    library = tmp_path_factory.mktemp("footprint") / "footprint.so"
    # Unoptimised, because it reads stack that it never initialised.
    command = ["cc", "-O0", "-shared", "-fPIC", HERE / "footprint.c", "-o", library]
    subprocess.run(command, check=True)
    path = os.pathsep.join([str(HERE.parent), str(Path(cyloss.__file__).parents[1])])
    environment = {**os.environ, "LD_PRELOAD": str(library), "PYTHONPATH": path}
    printed = subprocess.check_output([sys.executable, HERE / "footprints.py"], env=environment)
    return json.loads(printed)


def test_one_thread_uses_only_the_stack_and_more_can_run_out_of_memory(footprints):
    """One test, so that parallel workers do not each take the measurements."""
    assert footprints["strdup"]["allocations"] == 1

    calls = footprints["one thread"]
    assert {call["status"] for call in calls.values()} == {pins.CONSTANTS["STATUS_OK"]}
    assert [name for name, call in calls.items() if call["allocations"]] == []
    assert 16 << 10 < max(call["stack"] for call in calls.values()) < 72 << 10

    assert footprints["refused"]["status"] == pins.CONSTANTS["STATUS_NO_MEMORY"]
    assert footprints["after the refusal"]["status"] == pins.CONSTANTS["STATUS_OK"]
