"""Print the time or the peak memory of a Hugging Face model's training step, stock and fused.

A step is a forward and a backward pass on random tokens. The peak is that of the process's resident
size beyond the model, in MB, and includes the gradients. This needs Linux and transformers.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import cyloss.torch
from benchmarks.output_memory import peak_bytes, return_freed_memory


def seconds_of_step(model: Any, tokens: torch.Tensor) -> float:
    start = time.perf_counter()
    model(tokens, labels=tokens).loss.backward()
    model.zero_grad()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.causal_lm", description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2")
    add("--batches", type=int, nargs="+", default=[1, 4, 16], help="sequences in a batch")
    add("--length", type=int, default=256, help="tokens in a sequence")
    add("--rounds", type=int, default=5)
    add("--memory", action="store_true", help="measure the peak memory instead of the time")
    given = parser.parse_args()
    if given.memory:
        return_freed_memory()
    stock = AutoModelForCausalLM.from_pretrained(given.model).train()
    models = stock, cyloss.torch.fuse_causal_lm_loss(copy.deepcopy(stock))
    for sequences in given.batches:
        tokens = torch.randint(stock.config.vocab_size, (sequences, given.length))
        steps = [partial(seconds_of_step, model, tokens) for model in models]
        if given.memory:
            figures = [f"{peak_bytes(step) / 1e6:.0f} MB" for step in steps]
        else:
            _, *rounds = ([step() for step in steps] for _ in range(1 + given.rounds))
            figures = [f"{statistics.median(times):.2f} s" for times in zip(*rounds)]
        print(f"{tokens.numel()} tokens: stock {figures[0]}, fused {figures[1]}")


if __name__ == "__main__":
    main()
