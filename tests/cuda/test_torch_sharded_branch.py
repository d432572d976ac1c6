"""The GPU branch of `cyloss.torch` on shards. Any wait for the GPU fails the test."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import standin
from support.catalog import VARIANT, each_variant
from support.ranks import Mesh, Ranks, on_each_rank, on_meshes

torch = pytest.importorskip("torch")
sharded = pytest.importorskip("support.sharded_calls")
pytestmark = pytest.mark.standin


@pytest.fixture(scope="module")
def ranks():
    with Ranks(prepare=standin.activate) as ranks:
        yield ranks


@pytest.fixture
def mesh(request, ranks):
    return Mesh(ranks, request.param)


@contextlib.contextmanager
def gpu_branch():
    """Outside the operators the shards are on the CPU, as the mesh is. Inside, they pose."""
    from support.torch_on_gpu import Posing, choosing_for_a_gpu

    from cyloss.torch._sharded import ShardedRule

    def posed(method):
        return lambda *arguments: Posing().run(method, *arguments)

    methods = {name: posed(getattr(ShardedRule, name)) for name in ("forward_and_keep", "backward")}
    with mock.patch.multiple(ShardedRule, **methods), choosing_for_a_gpu():
        yield


@each_variant([*sharded.IN_BLOCKS, *map(VARIANT.get, ["scores_grad", "bcel", "focal_labels"])])
@on_meshes("3", "2x2")
@on_each_rank
def test_shards_give_the_result_of_the_whole(mesh, variant):
    """Of 3 ranks, the last has no sample, and then no class."""
    with gpu_branch():
        for axes in sharded.cuts_of(mesh, 0, 1):
            sharded.check(mesh, variant.make((4, 4)), axes)
        sharded.check(mesh, variant.make((3, 300)), axes)


@pytest.mark.parametrize("id", sharded.LINEAR_CALLS)
@pytest.mark.parametrize("chunk_rows", [3, 100])
@on_meshes("3", "2x2")
@on_each_rank
def test_the_linear_functions(mesh, id, chunk_rows):
    fitting = mock.patch("cyloss.torch._chunk_sizes._rows_that_fit", lambda *_: chunk_rows)
    with gpu_branch(), fitting:
        for cuts in sharded.cuts_of(mesh, "rows", "classes"):
            wholes = sharded.output_layer(rows=4, dtype=torch.float32)
            sharded.check_layer(mesh, cuts, *sharded.LINEAR_CALLS[id], wholes)


@pytest.mark.parametrize("axis", [0, 1])
@on_meshes("3")
@on_each_rank
def test_a_bad_label_on_one_rank_makes_the_loss_nan_on_all(mesh, axis):
    each = VARIANT["sce"].make((6, 6)).but(target=np.array([0, 1, 2, 3, 4, 6]))
    run, _ = sharded.sharded_call(mesh, each, [axis])
    with gpu_branch():
        assert run().to_local().isnan()


@pytest.mark.parametrize(("axis", "sent"), [(0, [1, 1]), (1, [6 * 7])])
@on_meshes("3")
@on_each_rank
def test_the_ranks_send_a_divisor_and_a_loss_or_the_sums(mesh, axis, sent):
    run, _ = sharded.sharded_call(mesh, VARIANT["sce"].make((6, 300)), [axis])
    with gpu_branch():
        assert sharded.sent_by(lambda: run().backward()) == sent
