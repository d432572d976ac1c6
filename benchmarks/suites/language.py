"""The calls for language models, on GPT-2's vocabulary."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.case import Case
from benchmarks.contenders import CYLOSS
from benchmarks.suite import Row, Suite, Timings, best_peer, figure, milliseconds, ratio

LOGITS, WIDTH = (512, 50257), 768
PEERS = ["torch.compile", "jax", "unfused"]

SPEED_UP = 2
SCORES_OVER_VALUE = 2
OVER_UNFUSED, FROZEN_OVER_UNFUSED = 1.1, 0.7
SCRATCH_MB = 100


def _cases_of(dtype: str) -> Iterator[Case]:
    for beta, temperature in [(0, 1), (0, 2), (0.5, 1), (0.5, 2), (1, 1), (1, 2)]:
        name = f"distillation, beta {beta}, temperature {temperature}, {dtype}"
        options = {"beta": beta, "temperature": temperature}
        yield Case(name, "distillation_loss", LOGITS, "teacher", dtype, options=options)
    yield Case(f"entropy, {dtype}", "softmax_entropy", LOGITS, "absent", dtype)
    value = Case(
        f"softmax CE's value, {dtype}",
        "softmax_cross_entropy",
        LOGITS,
        dtype=dtype,
        value_only=True,
        with_peers=False,
    )
    yield value
    yield replace(value, name=f"label_scores, {dtype}", loss="label_scores", neighbour=value)


def _linear_cases(rows: int) -> Iterator[Case]:
    whole = Case(f"linear CE, {rows} rows", "linear_cross_entropy", (rows, LOGITS[1]), width=WIDTH)
    yield whole
    yield replace(whole, name=f"{whole.name}, wrt hidden", options={"wrt": ("hidden",)})


CASES = [*_cases_of("float32"), *_cases_of("bfloat16"), *_linear_cases(512), *_linear_cases(2048)]


def row(case: Case, timings: Timings) -> Row:
    seconds = timings[case.name]
    cells = {contender: milliseconds(time) for contender, time in seconds.items()}
    missed = []
    if case.neighbour or "unfused" in seconds:
        if case.neighbour:
            other, limit = timings[case.neighbour.name][CYLOSS], float(SCORES_OVER_VALUE)
        else:
            other, limit = seconds["unfused"], FROZEN_OVER_UNFUSED if case.options else OVER_UNFUSED
        cells["time over the other's"] = ratio(seconds[CYLOSS] / other)
        missed += [f"within {limit:g}x"] * (seconds[CYLOSS] > limit * other)
    elif peer := best_peer(seconds):
        cells["speed-up"] = ratio(seconds[peer] / seconds[CYLOSS])
        missed += [f"{SPEED_UP}x the best peer"] * (seconds[peer] < SPEED_UP * seconds[CYLOSS])
    return Row(cells, missed)


def memory_row(case: Case, scratch_bytes: int) -> Row:
    missed = [f"under {SCRATCH_MB} MB"] * (scratch_bytes >= SCRATCH_MB * 1e6)
    return Row({"scratch MB": figure(scratch_bytes / 1e6)}, missed)


COLUMNS = [CYLOSS, *PEERS, "speed-up", "time over the other's", "scratch MB"]
SUITE = Suite(CASES, CYLOSS, PEERS, COLUMNS, row, memory_row)
