"""`linear_label_scores` in a policy gradient, forward and backward, beside the unfused layer."""

from __future__ import annotations

from benchmarks.cuda.table import CYLOSS, EAGER, Table, quotient
from benchmarks.cuda.tables.output_layer import LEGEND, PEAKS, UNFUSED, cases_of, trial

TABLE = Table(
    cases_of("linear_label_scores"),
    [[CYLOSS, UNFUSED, EAGER], [*PEAKS]],
    trial,
    {"over unfused": quotient(CYLOSS, UNFUSED)},
    LEGEND,
)
