"""Awkward shapes, layouts, dtypes, options and values, each beside a clean neighbour."""

from __future__ import annotations

from benchmarks.case import Case
from benchmarks.contenders import CYLOSS, NEIGHBOUR
from benchmarks.suite import Row, Suite, Timings, best_peer, figure, milliseconds, ratio

WIDE = Case("softmax CE", "softmax_cross_entropy", (16384, 1000))
WITH_OUT = Case("softmax CE with out", "softmax_cross_entropy", WIDE.shape, out_order="C")
NARROW = Case("narrow softmax CE", "softmax_cross_entropy", (2**20, 10))
SOFT = Case("soft-label CE", "softmax_cross_entropy", (16384, 1000), "soft")
BINARY = Case("BCE logits", "binary_cross_entropy_with_logits", (16384, 1000), "binary")
FOCAL = Case("focal", "sigmoid_focal_loss", (16384, 1000), "binary")

# Powers of two and their successors sit on both sides of the vector widths.
CLASS_COUNTS = 2, 3, 5, 8, 10, 17, 31, 32, 33, 65, 100, 257, 10**4, 10**5, 10**6

OVER_NEIGHBOUR = 3
OWN_LIMITS = {
    "softmax CE, 3 classes": 2.5,
    "softmax CE, 10 classes": 2,
    "softmax CE, 31 classes": 1.8,
    "softmax CE, 33 classes": 1.8,
    "softmax CE, NCHW": 1.8,
    "softmax CE, Fortran order": 2,
    "softmax CE, Fortran out": 4,
    "softmax CE, softcap": 2.5,
    "softmax CE with out, fresh result": 1.15,
    "softmax CE, temperature": 1.4,
    "focal, gamma 1.5": 2,
}
GROWTH = 10
LINEAR_GROWTH = 1.5


def grown(case: Case) -> Case:
    samples, classes = case.shape
    return case.variant(f"{GROWTH}x the rows", shape=(GROWTH * samples, classes), with_peers=False)


GROWN = [grown(case) for case in (WIDE, NARROW, BINARY, FOCAL)]
CASES = [
    WIDE,
    *(WIDE.variant(f"{n} classes", shape=(WIDE.size // n, n)) for n in CLASS_COUNTS),
    WIDE.variant("one huge row", shape=(1, WIDE.size)),
    WIDE.variant("Fortran order", layout="Fortran"),
    WIDE.variant("Fortran out", out_order="F", with_peers=False),
    WIDE.variant("NCHW", shape=(12, 21, 256, 256), options={"axis": 1}),
    WIDE.variant("softcap", options={"softcap": 30.0}),
    WIDE.variant("temperature", options={"temperature": 0.7}),
    WIDE.variant("[:, :-1]", layout="sliced"),
    WIDE.variant("[:, :-1] of 3-D", shape=(128, 128, 1000), layout="sliced", options={"axis": -1}),
    WIDE.variant("float16", dtype="float16"),
    WIDE.variant("class_weight", weights=("class_weight",)),
    WIDE.variant("sample_weight", weights=("sample_weight",)),
    WIDE.variant("smoothing", options={"label_smoothing": 0.1}),
    WIDE.variant("confident", logits="confident"),
    WIDE.variant("half-masked", logits="half-masked"),
    WITH_OUT,
    WITH_OUT.variant("fresh result", out_order=None, with_peers=False),
    NARROW,
    NARROW.variant("Fortran order", layout="Fortran"),
    NARROW.variant("[:, :-1]", layout="sliced"),
    NARROW.variant("float16", dtype="float16"),
    NARROW.variant("uint8 labels", target_dtype="uint8"),
    NARROW.variant("class_weight", weights=("class_weight",)),
    NARROW.variant("smoothing", options={"label_smoothing": 0.1}),
    NARROW.variant("confident", logits="confident"),
    SOFT,
    SOFT.variant("10 classes", shape=(SOFT.size // 10, 10)),
    BINARY,
    BINARY.variant("Fortran order", layout="Fortran"),
    BINARY.variant("[:, :-1]", layout="sliced"),
    BINARY.variant("float16", dtype="float16"),
    BINARY.variant("uint8 targets", target_dtype="uint8"),
    BINARY.variant("bool targets", target_dtype="bool"),
    BINARY.variant("weight", weights=("weight",)),
    BINARY.variant("pos_weight", weights=("pos_weight",)),
    BINARY.variant("confident", logits="confident"),
    FOCAL,
    FOCAL.variant("gamma 1.5", options={"gamma": 1.5}),
    FOCAL.variant("confident", logits="confident"),
    *GROWN,
]
PEERS = [NEIGHBOUR, "torch", "torch.compile", "jax"]


def row(case: Case, timings: Timings) -> Row:
    seconds = timings[case.name]
    per_element = seconds[CYLOSS] / case.size
    cells = {CYLOSS: milliseconds(seconds[CYLOSS]), "ns/element": figure(1e9 * per_element)}
    missed = []

    if neighbour := case.neighbour:
        clean = seconds.get(NEIGHBOUR, timings[neighbour.name][CYLOSS])
        over_neighbour = per_element / (clean / neighbour.size)
        cells["over neighbour"] = ratio(over_neighbour)
        allowed = LINEAR_GROWTH if case in GROWN else OWN_LIMITS.get(case.name, OVER_NEIGHBOUR)
        if over_neighbour > allowed:
            missed.append(f"within {allowed}x neighbour")
    if peer := best_peer(seconds):
        cells["best peer"] = f"{milliseconds(seconds[peer])} {peer}"
        cells["speed-up"] = ratio(seconds[peer] / seconds[CYLOSS])
        if seconds[peer] < seconds[CYLOSS]:
            missed.append("ahead of peers")
    return Row(cells, missed)


COLUMNS = [CYLOSS, "ns/element", "over neighbour", "best peer", "speed-up"]
SUITE = Suite(CASES, CYLOSS, PEERS, COLUMNS, row)
