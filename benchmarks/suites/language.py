"""The calls for language models, on GPT-2's vocabulary."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.case import Case
from benchmarks.contenders import CYLOSS, NEIGHBOUR
from benchmarks.suite import Row, Suite, Timings, best_peer, milliseconds, ratio

LOGITS = 512, 50257
PEERS = ["torch.compile", "jax", NEIGHBOUR]

SPEED_UP = 2
SCORES_OVER_VALUE, SCORES_OVER_GRADIENT = 2.0, 1.3


def _cases_of(dtype: str) -> Iterator[Case]:
    for beta, temperature in [(0, 1), (0, 2), (0.5, 1), (0.5, 2), (1, 1), (1, 2)]:
        name = f"distillation, beta {beta}, temperature {temperature}, {dtype}"
        options = {"beta": beta, "temperature": temperature}
        yield Case(name, "distillation_loss", LOGITS, "teacher", dtype, options=options)
    yield Case(f"entropy, {dtype}", "softmax_entropy", LOGITS, "absent", dtype)
    for name, value_only in ("label_scores", True), ("label_scores.grad", False):
        loss = Case("", "softmax_cross_entropy", LOGITS, dtype=dtype, value_only=value_only)
        yield replace(
            loss, name=f"{name}, {dtype}", loss="label_scores", neighbour=loss, with_peers=False
        )


CASES = [*_cases_of("float32"), *_cases_of("bfloat16")]


def row(case: Case, timings: Timings) -> Row:
    seconds = timings[case.name]
    cells = {contender: milliseconds(time) for contender, time in seconds.items()}
    missed = []
    if case.neighbour and NEIGHBOUR in seconds:
        limit = SCORES_OVER_VALUE if case.value_only else SCORES_OVER_GRADIENT
        cells["over cross entropy"] = ratio(seconds[CYLOSS] / seconds[NEIGHBOUR])
        missed += [f"within {limit:g}x"] * (seconds[CYLOSS] > limit * seconds[NEIGHBOUR])
    elif peer := best_peer(seconds):
        cells["speed-up"] = ratio(seconds[peer] / seconds[CYLOSS])
        missed += [f"{SPEED_UP}x the best peer"] * (seconds[peer] < SPEED_UP * seconds[CYLOSS])
    return Row(cells, missed)


SUITE = Suite(CASES, CYLOSS, PEERS, [CYLOSS, *PEERS, "speed-up", "over cross entropy"], row)
