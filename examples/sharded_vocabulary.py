"""Train an output layer whose vocabulary is sharded, so that no process holds all of its weights.

Run it with `torchrun --standalone --nproc-per-node=2 -m examples.sharded_vocabulary`.
"""

from __future__ import annotations

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import cyloss.torch

TOKENS, WIDTH, VOCABULARY = 256, 64, 5001
STEPS, LEARNING_RATE = 20, 5.0


def head_and_batch() -> tuple[torch.nn.Linear, torch.Tensor, torch.Tensor]:
    """The same on every process, as tensor parallelism needs."""
    torch.manual_seed(0)
    head = torch.nn.Linear(WIDTH, VOCABULARY)
    return head, torch.randn(TOKENS, WIDTH), torch.randint(VOCABULARY, (TOKENS,))


def main() -> None:
    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    head, hidden, labels = head_and_batch()
    parallelize_module(head, mesh, ColwiseParallel())
    replicated = DTensor.from_local(hidden, mesh)
    optimizer = torch.optim.SGD(head.parameters(), LEARNING_RATE)
    for _ in range(STEPS):
        loss = cyloss.torch.linear_cross_entropy(replicated, head.weight, labels, bias=head.bias)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if mesh.get_rank() == 0:
        print(f"loss after {STEPS} steps: {loss.item():.5f}")
    torch.distributed.barrier()  # or gloo's threads may still hold tensors when Python exits
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
