"""Time value and gradient on the GPU, in GB/s, beside a device-to-device copy and PyTorch."""

from __future__ import annotations

import argparse
import importlib
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import cyloss
from benchmarks import machine, report
from benchmarks.cuda import targets
from benchmarks.cuda.cases import CASES
from benchmarks.cuda.targets import ALLOCATING, COMPILED, COPY, CYLOSS, EAGER

OUTPUT = Path(__file__).parents[2] / "build" / "bench" / "cuda.md"
OUTPUT_LAYER = "output layer"  # the name of a second table, which needs PyTorch
INPUT_BYTES, TOY_INPUT_BYTES = 2**30, 2**11
TURN_SECONDS, TOY_TURN_SECONDS = 0.1, 0.0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", default=[""], metavar="TEXT", help="those whose name holds a TEXT")
    add("--toy", action="store_true", help="tiny inputs, to test the benchmark itself")
    add("--output", type=Path, default=OUTPUT, help="default: build/bench/cuda.md")
    add(
        "--minutes",
        type=float,
        default=6,
        help="after which torch.compile, the slow part, is left out (default: %(default)s)",
    )
    arguments = parser.parse_args()
    arguments.has_layer = any(text in OUTPUT_LAYER for text in arguments.cases)
    arguments.cases = [case for case in CASES if any(text in case.name for text in arguments.cases)]
    if not (arguments.cases or arguments.has_layer):
        names = [*(case.name for case in CASES), OUTPUT_LAYER]
        parser.error("the cases are:\n" + "\n".join(names))
    return arguments


def torch_version() -> str | None:
    """None without a PyTorch that can use the GPU."""
    if find_spec("torch") is None:
        return None
    torch = importlib.import_module("torch")
    return str(torch.__version__) if torch.cuda.is_available() else None


def main() -> None:
    arguments = parse_arguments()
    deadline = time.monotonic() + 60 * arguments.minutes
    if not cyloss.cuda.is_available():
        sys.exit(f"This benchmark needs a GPU. {machine.cyloss_configuration()}")
    # The primary context is the one that PyTorch uses.
    device = importlib.import_module("pycuda.autoprimaryctx").device
    from benchmarks.cuda.measure import measure

    version = torch_version()
    peers = [EAGER, COMPILED] if version else []
    columns = [CYLOSS, ALLOCATING, COPY, *peers]
    input_bytes = TOY_INPUT_BYTES if arguments.toy else INPUT_BYTES
    seconds = TOY_TURN_SECONDS if arguments.toy else TURN_SECONDS
    lines, disagreements = [], []
    for number, case in enumerate(arguments.cases, 1):
        if time.monotonic() > deadline and COMPILED in peers:
            peers.remove(COMPILED)
        sized = case.at_toy_size() if arguments.toy else case
        measurement = measure(sized, input_bytes, peers, seconds)
        disagreements += measurement.disagreements
        rates = measurement.gigabytes_per_second
        missed = targets.missed(sized, rates, device.max_shared_memory_per_block_optin)
        cells = [f"{rates[name]:.0f}" if name in rates else "not timed" for name in columns]
        share = f"{rates[CYLOSS] / rates[COPY]:.0%}"
        lines.append([case.name, *cells, share, f"**{'; '.join(missed)}**" if missed else ""])
        # A run that is cut short still leaves its figures.
        figures = ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items())
        print(f"[{number}/{len(arguments.cases)}] {case.name}: {figures} GB/s", file=sys.stderr)

    text = (
        f"{report.table(['case', *columns, 'of copy', 'missed target'], lines)}\n\n"
        f"Rates are in GB/s, counting each input and the gradient once, for a prediction of "
        f"{input_bytes:,} bytes. {sum(bool(line[-1]) for line in lines)} of {len(lines)} cases "
        f"miss a target; the targets are set for an H100.\n\n"
        f"- GPU: {device.name()}\n"
        f"- Build: {machine.cyloss_configuration()}\n"
        f"- PyTorch: {version or 'left out, as there is none with CUDA'}\n"
    )
    print(text)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(text)
    if version and arguments.has_layer:
        from benchmarks.cuda import output_layer

        table = report.table(output_layer.COLUMNS, [*output_layer.lines(arguments.toy, seconds)])
        table += "\n\nTimes are in ms, forward and backward. MB is the peak beyond the inputs.\n"
        print(table)
        arguments.output.write_text(f"{text}\n{table}")
    if disagreements:
        sys.exit("\n".join(disagreements))


if __name__ == "__main__":
    main()
