"""Fills a table in a process of its own.

A compiler cannot be interrupted safely, and a faulty kernel spoils its whole context. Ending a
process costs only the cells that it has not sent yet.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import NamedTuple

from benchmarks.cuda.table import NOT_TIMED, Rig, Section

TURN_SECONDS, TOY_TURN_SECONDS = 0.05, 0.0


class Job(NamedTuple):
    module: str
    """The one that holds the `TABLE`."""
    texts: Sequence[str]
    """A case is timed if its name holds one of these."""
    is_toy: bool
    torch_device: str | None


def run(job: Job, seconds: float) -> Section:
    """Return as much of the table as is done within `seconds`."""
    deadline = time.monotonic() + seconds
    spawn = multiprocessing.get_context("spawn")
    receiver, sender = spawn.Pipe(duplex=False)
    process = spawn.Process(target=_work, args=(job, sender))
    process.start()
    assert process.pid
    sender.close()
    section = Section(f"The table was {NOT_TIMED}.\n")
    try:
        while receiver.poll(max(0, deadline - time.monotonic())):
            if (newer := receiver.recv()) is None:
                return section
            section = newer
        return section._replace(text=f"{section.text}\nIts {seconds:.0f} seconds ran out.\n")
    except (EOFError, OSError):  # between two messages, or within one
        return section._replace(faults=[*section.faults, "its process ended early"])
    finally:
        process.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def _work(job: Job, sender: Connection) -> None:
    """Send the table each time it grows, and then None."""
    os.setsid()  # so that the compilers that this process starts can be ended with it
    import_module("pycuda.autoprimaryctx")  # the context that PyTorch uses too
    from benchmarks.cuda.measure import fill
    from benchmarks.cuda.stopwatch import Stopwatch

    table = import_module(job.module).TABLE
    cases = [
        case.at_toy_size() if job.is_toy else case
        for case in table.cases
        if any(text in case.name for text in job.texts)
    ]
    rig = Rig(Stopwatch(TOY_TURN_SECONDS if job.is_toy else TURN_SECONDS), job.torch_device)
    for section in fill(table._replace(cases=cases), rig):
        sender.send(section)
    sender.send(None)
