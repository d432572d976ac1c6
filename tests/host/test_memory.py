"""What a call takes beyond its results, by the kernel's count, and what a refusal does."""

import itertools
import resource
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from isolation import run_function, status_bytes
from outcomes import BEST, checksum, fused_methods, parts, threads
from pages import sink, untouched
from support.catalog import VARIANT, VARIANTS, bfloat16, without

from cyloss._host import large_results

pytestmark = pytest.mark.slow
LIMIT = 16_000_000
# Freed blocks go back to the system, so that no call can hide in what an earlier one left.
NO_REUSE = {"MALLOC_MMAP_THRESHOLD_": "32768", "MALLOC_TRIM_THRESHOLD_": "32768"}
# The benchmark's cases: variant, shape, class axis.
BENCHMARK = [
    ("sce", (16384, 1000), 1),
    ("sce", (512, 50257), 1),
    ("sce", (2**20, 10), 1),
    ("sce", (8, 21, 256, 256), 1),
    ("sce_dense", (16384, 1000), 1),
    ("ce_dense", (16384, 1000), 1),
    ("log_softmax", (16384, 1000), 1),
    ("bce", (2**24,), 0),
    ("bcel", (2**24,), 0),
    ("focal", (2**24,), 0),
    ("focal_labels", (200_000, 80), 1),
]


def with_gaps(shape, dtype):
    return untouched((*shape[:-1], shape[-1] + 1), dtype)[..., :-1]


def backwards(shape, dtype):
    return untouched(shape, dtype)[::-1]


def in_fortran_order(shape, dtype):
    return untouched(shape[::-1], dtype).T


def byte_swapped(shape, dtype):
    return untouched(shape, np.dtype(dtype).newbyteorder())


# Layout, the prediction's dtype, a dense target's dtype.
FORMS = [
    (untouched, np.float32, np.float32),
    (with_gaps, np.float16, np.bool_),
    (in_fortran_order, np.float64, np.float32),
    (backwards, bfloat16 or np.float16, np.float16),
]


def zeros_call(id, shape, axis, layout, dtype, dense_dtype):
    """Reading zero pages adds nothing to the resident size, but copying them does."""
    variant = VARIANT[id]
    axis = len(shape) - 1 if variant.is_elementwise else axis
    call = variant.make([1 if i != axis else length for i, length in enumerate(shape)], axis=axis)
    call = call.but(prediction=layout(shape, dtype))
    if variant.has_labels:
        return call.but(target=untouched(without(shape, axis), np.int32))
    return call.but(target=variant.target and layout(shape, dense_dtype))


def bytes_beyond_results(call, method):
    large_results.free_kept_blocks()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    result = call.run(BEST, method)
    new = [part for part in parts(result) if part is not call.options.get("out")]
    return status_bytes("VmHWM") - before - sum(np.asarray(part).nbytes for part in new)


def measure(cases, thread_count, into_sinks=False):
    taken = []
    with threads(thread_count):
        for case in cases:
            call = zeros_call(*case)
            methods = fused_methods(call)
            if into_sinks:
                call = call.but(out=sink(call.prediction.shape, call.prediction.dtype))
                methods = methods[-1:]
            taken.append(max(bytes_beyond_results(call, each) for each in methods))
    return taken


def assert_within_the_limit(cases, thread_count=2, into_sinks=False):
    taken = run_function(measure, cases, thread_count, into_sinks, **NO_REUSE)
    print(f"at most {max(taken) / 1e6:.1f} MB beyond the results")
    assert [(case, size) for case, size in zip(cases, taken) if size > LIMIT] == []


def in_turn(forms, cases):
    return [(*case, *form) for case, form in zip(cases, itertools.cycle(forms))]


def test_the_benchmarks_sizes():
    assert_within_the_limit(in_turn([FORMS[1], FORMS[0]], BENCHMARK))


def test_ten_times_the_benchmarks_sizes():
    cases = [(id, (10 * shape[0], *shape[1:]), axis) for id, shape, axis in BENCHMARK]
    assert_within_the_limit(in_turn(FORMS[:2], cases), into_sinks=True)


def test_every_variant():
    """At a size where two bytes for each element would pass the limit."""
    cases = [(variant.id, (8400, 1000), 1) for variant in VARIANTS]
    assert_within_the_limit(in_turn(FORMS, cases))


@pytest.mark.parametrize("thread_count", [64, 256, 1024])
def test_the_largest_workspaces_on_many_threads(thread_count):
    shapes = [(1, 2**24), (600, 30_000), (17_000, 1000)]
    cases = [("sce_dense_smooth", shape, 1, *form) for shape in shapes for form in FORMS[1:3]]
    assert_within_the_limit([*cases, ("focal", (2**24,), 0, *FORMS[1])], thread_count)


def bytes_for_interleaved_outs():
    a, call = np.ones((400, 32_000), np.float32), VARIANT["softmax"].make((1, 2))
    pairs = [(a[:, :16000], a[:, 16000:]), (a[::2], a[1::2]), (a[:, ::2], a[:, 1::2])]
    return [bytes_beyond_results(call.but(prediction=x, out=out), "__call__") for x, out in pairs]


def test_an_out_between_the_predictions_elements_needs_no_temporary():
    assert max(run_function(bytes_for_interleaved_outs, **NO_REUSE)) < LIMIT


def test_the_measure_sees_a_copy():
    case = ("bcel", (2**23,), 0, byte_swapped, np.float32, np.bool_)
    assert run_function(measure, [case], 2, **NO_REUSE)[0] == pytest.approx(2**25, rel=0.1)


@contextmanager
def capped(kind, field, room):
    """Limits one of the process's figures to what it is now, and `room` bytes more."""
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (status_bytes(field) + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def score_a_memory_map(path):
    """A file that is mapped for reading does not count as data, but a copy of it does."""
    x = np.load(path, mmap_mode="r")
    call = VARIANT["sce"].make((1, x.shape[1])).but(prediction=x, target=np.zeros(len(x), int))
    with threads(1), capped(resource.RLIMIT_DATA, "VmData", LIMIT):
        with pytest.raises(MemoryError):
            np.array(x)
        return call.run(BEST)


def test_a_read_only_memory_map_is_scored_without_a_copy(tmp_path):
    path, shape = tmp_path / "logits.npy", (16384, 1000)
    np.lib.format.open_memmap(path, "w+", np.float32, shape)[-1, 1] = 16384  # a sparse file
    exact = (16383 * np.log(1000) + 16384) / 16384
    assert run_function(score_a_memory_map, path) == pytest.approx(exact, rel=1e-6)


def outcomes_under_caps(case, thread_count, rooms):
    """For each cap, and then for none: the call's checksums, or the MemoryError's message."""
    call, outcomes = zeros_call(*case), []
    if case[0] == "sce_dense":
        call = call.but(out=np.empty_like(call.prediction))  # leaves only the workspace to allocate
    with threads(thread_count):
        for room in [*rooms, 2**40]:
            try:
                with capped(resource.RLIMIT_AS, "VmSize", room):
                    result = call.run(BEST, "value_and_grad")
                outcomes.append(checksum(result))
            except MemoryError as error:
                outcomes.append(f"MemoryError: {error}")
            result = None
    return outcomes


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (("bcel", (2**21,), 0, untouched, np.float32, np.bool_), "Unable to allocate"),
        (("bcel", (2**21,), 0, byte_swapped, np.float32, np.bool_), "Unable to allocate"),
        (("sce_dense", (40, 50_000), 1, untouched, np.float16, np.bool_), "workspace"),
    ],
    ids=["result", "copy", "workspace"],
)
def test_a_failed_allocation_is_a_memory_error_and_the_next_call_works(case, message):
    refusal, bits = run_function(outcomes_under_caps, case, 7, [1 << 20], **NO_REUSE)
    assert refusal.startswith("MemoryError")
    assert message in refusal
    assert bits == checksum(zeros_call(*case).run(BEST, "value_and_grad"))


def test_a_cap_that_leaves_no_room_for_thread_stacks_means_fewer_threads():
    case = ("sce_dense", (2000, 1000), 1, untouched, np.float32, np.float32)
    rooms = [megabytes << 20 for megabytes in (2, 6, 12, 20, 40, 100)]
    outcomes = run_function(outcomes_under_caps, case, 32, rooms, **NO_REUSE)
    assert outcomes == [checksum(zeros_call(*case).run(BEST, "value_and_grad"))] * (len(rooms) + 1)
