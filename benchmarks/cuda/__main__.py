"""Time cyloss on the GPU beside its peers, within a time limit, and write the tables to a file."""

from __future__ import annotations

import argparse
import shlex
import sys
import time
from importlib import import_module
from pathlib import Path

import cyloss
from benchmarks import machine
from benchmarks.cuda import tables, worker
from benchmarks.cuda.tables import NEED_TORCH, SHARES

OUTPUT = Path(__file__).parents[2] / "build" / "bench" / "cuda.md"
SPARE_SECONDS = 10  # for Python to start, and for the processes to end


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda", description=__doc__)
    add = parser.add_argument
    add("--tables", nargs="+", choices=SHARES, default=[*SHARES], help="default: all")
    add("--cases", nargs="+", default=[""], metavar="TEXT", help="those whose name holds a TEXT")
    add("--toy", action="store_true", help="tiny inputs, to test the benchmark itself")
    add("--output", type=Path, default=OUTPUT, help="default: build/bench/cuda.md")
    add("--minutes", type=float, default=7, help="for the whole run (default: %(default)s)")
    return parser.parse_args()


def find_torch() -> tuple[str | None, str]:
    """Return PyTorch's device and version, or else None and the reason."""
    try:
        torch = import_module("torch")
        if torch.cuda.is_available():
            return "cuda", torch.__version__
        return None, f"left out, as {torch.__version__} cannot use the GPU"
    except Exception as error:
        return None, f"left out: {error!r}"


def main() -> None:
    arguments = parse_arguments()
    deadline = time.monotonic() + 60 * arguments.minutes - SPARE_SECONDS
    if not cyloss.cuda.is_available():
        sys.exit(f"This benchmark needs a GPU. {machine.cyloss_configuration()}")
    driver = import_module("pycuda.driver")
    driver.init()
    torch_device, torch_version = find_torch()
    head = (
        f"- Command: `{shlex.join(['python', '-m', 'benchmarks.cuda', *sys.argv[1:]])}`\n"
        f"- GPU: {driver.Device(0).name()}\n"
        f"- Build: {machine.cyloss_configuration()}\n"
        f"- PyTorch: {torch_version}\n"
    )
    print(head, flush=True)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(head)

    parts = {name: "" for name in arguments.tables if torch_device or name not in NEED_TORCH}
    # The largest shares go last, where they gain most from the time that the others leave.
    queue, faults = sorted(parts, key=SHARES.__getitem__), 0
    for index, name in enumerate(queue):
        start, share = time.monotonic(), SHARES[name] / sum(SHARES[each] for each in queue[index:])
        job = worker.Job(f"{tables.__name__}.{name}", arguments.cases, arguments.toy, torch_device)
        section = worker.run(job, share * max(0, deadline - start))
        faults += len(section.faults)
        listed = "".join(f"\n- **Fault:** {fault}" for fault in section.faults)
        parts[name] = f"## {name} ({time.monotonic() - start:.0f} s)\n\n{section.text}{listed}\n"
        print(parts[name], flush=True)
        arguments.output.write_text("\n".join([head, *parts.values()]))
    if faults:
        sys.exit(f"Faults: {faults}. See {arguments.output}.")


if __name__ == "__main__":
    main()
