"""`make test-lib` installs the library, and names its prefix in the variable LIBCYLOSS."""

import os
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "c_api"))  # for its pins


@pytest.fixture(scope="session")
def prefix():
    return Path(os.environ["LIBCYLOSS"])
