"""Print the time and peak memory of cross entropy on a sharded vocabulary, beside `loss_parallel`.

A step is a forward and a backward pass, and each rank has one thread. Memory is one rank's, beyond
its logits. Run it with `torchrun --standalone --nproc-per-node=2 -m benchmarks.sharded`.
"""

from __future__ import annotations

import statistics
import time
from functools import partial
from typing import Callable

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

import cyloss.torch
from benchmarks.output_memory import peak_bytes, return_freed_memory
from cyloss._host import large_results

SHAPE, ROUNDS = (512, 50257), 15


def _ours(logits: Tensor, labels: Tensor) -> None:
    torch.autograd.grad(cyloss.torch.softmax_cross_entropy(logits, labels), logits)


def _pytorchs(logits: Tensor, labels: Tensor) -> None:
    with loss_parallel():
        torch.autograd.grad(torch.nn.functional.cross_entropy(logits, labels), logits)


def _seconds(step: Callable[[], None]) -> float:
    torch.distributed.barrier()
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def _from_cold(step: Callable[[], None]) -> None:
    """Runs a step, and frees the results that cyloss keeps, so that the next peak counts them."""
    step()
    large_results.free_kept_blocks()


def main() -> None:
    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    torch.manual_seed(0)
    whole, labels = 3 * torch.randn(SHAPE), torch.randint(SHAPE[1], SHAPE[:1])
    steps = {}
    for dtype in torch.float32, torch.bfloat16:
        logits = distribute_tensor(whole.to(dtype), mesh, [Shard(1)]).requires_grad_()
        steps[dtype, "cyloss"] = partial(_ours, logits, labels)
        steps[dtype, "loss_parallel"] = partial(_pytorchs, logits, labels)
    rounds = [[_seconds(step) for step in steps.values()] for _ in range(ROUNDS)]
    return_freed_memory()
    for ((dtype, name), step), times in zip(steps.items(), zip(*rounds)):
        peak = peak_bytes(partial(_from_cold, step))
        if mesh.get_rank() == 0:
            print(f"{dtype} {name}: {1e3 * statistics.median(times):.1f} ms, {peak / 1e6:.0f} MB")
    torch.distributed.barrier()  # or gloo's threads may still hold tensors when Python exits
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
