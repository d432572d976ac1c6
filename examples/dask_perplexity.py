"""Compute perplexity on a Dask cluster, from logits that no one machine has to hold.

With no argument it starts two workers on this machine. To use a cluster of your own, install
cyloss on its workers and pass the address of its scheduler.
"""

from __future__ import annotations

import math
import sys

import dask.array as da
import numpy as np
from distributed import Client

import cyloss.dask

PADDING = -100
TOKENS, VOCABULARY, TOKENS_PER_CHUNK = 4000, 1000, 768


def random_predictions() -> tuple[da.Array, da.Array]:
    """Logits and labels in place of a model's. Each chunk is made by the worker that needs it."""
    rng = da.random.default_rng(0)
    logits = rng.standard_normal((TOKENS, VOCABULARY), chunks=(TOKENS_PER_CHUNK, -1))
    labels = rng.integers(VOCABULARY, size=TOKENS, chunks=TOKENS_PER_CHUNK)
    is_padding = rng.random(TOKENS, chunks=TOKENS_PER_CHUNK) < 0.1
    return logits.astype(np.float32), da.where(is_padding, PADDING, labels)


def perplexity(logits: da.Array, labels: da.Array) -> float:
    return math.exp(cyloss.dask.softmax_cross_entropy(logits, labels).compute())


def main(address: str | None = None) -> None:
    local = {} if address else {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    with Client(address, **local):
        print(f"perplexity {perplexity(*random_predictions()):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
