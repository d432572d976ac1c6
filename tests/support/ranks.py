"""Runs a test on each rank of a device mesh, in four processes that gloo connects."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait
from typing import NamedTuple

import pytest

MESHES = {"2": [0, 1], "3": [0, 1, 2], "2x2": [[0, 1], [2, 3]]}
WORLD_SIZE = 4
SECONDS_FOR_A_TEST, SECONDS_AFTER_A_FAILURE = 300, 2


def _serve(rank, store, pipe, prepare):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    prepare()  # before anything loads a GPU's driver
    import torch
    from torch.distributed.device_mesh import DeviceMesh

    import cyloss

    torch.set_num_threads(1)
    cyloss.set_num_threads(1)
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=WORLD_SIZE)
    meshes = {name: DeviceMesh("cpu", ranks) for name, ranks in MESHES.items()}
    warnings.filterwarnings("error", module="cyloss")
    for module, name, arguments in iter(pipe.recv, None):
        mesh = meshes[arguments.pop("mesh")]
        try:
            if mesh.get_coordinate() is not None:
                getattr(importlib.import_module(module), name).__wrapped__(mesh=mesh, **arguments)
            pipe.send("")
        except BaseException:
            pipe.send(f"on rank {rank}:\n{traceback.format_exc()}")


class Ranks(contextlib.ExitStack):
    """The processes. They start with the first test, and again after one that left any waiting."""

    def __init__(self, prepare=tuple):
        super().__init__()
        self.prepare, self.pipes = prepare, []

    def _start(self):
        context = multiprocessing.get_context("spawn")
        store = f"file://{self.enter_context(tempfile.TemporaryDirectory())}/store"
        self.callback(self.pipes.clear)
        for rank in range(WORLD_SIZE):
            ours, theirs = context.Pipe()
            arguments = rank, store, theirs, self.prepare
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            self.callback(process.join)
            self.callback(process.kill)
            self.pipes.append(ours)

    def run(self, test, arguments):
        if not self.pipes:
            self._start()
        for pipe in self.pipes:
            pipe.send((test.__module__, test.__name__, arguments))
        busy, errors = set(self.pipes), ""
        while busy:
            ready = wait(busy, SECONDS_AFTER_A_FAILURE if errors else SECONDS_FOR_A_TEST)
            if not ready:
                self.close()
                pytest.fail(errors or "a rank was left waiting", pytrace=False)
            errors += "".join(pipe.recv() for pipe in ready)
            busy -= set(ready)
        if errors:
            pytest.fail(errors, pytrace=False)


class Mesh(NamedTuple):
    """What the fixture `mesh` gives a test. On the ranks, a `DeviceMesh` takes its place."""

    ranks: Ranks
    name: str


def on_each_rank(test):
    """Makes a test run on the ranks of its `mesh`. Its other arguments must be picklable."""

    @functools.wraps(test)
    def run(*, mesh, **arguments):
        mesh.ranks.run(test, {**arguments, "mesh": mesh.name})

    return run


def on_meshes(*names):
    return pytest.mark.parametrize("mesh", names, indirect=True)
