"""The thread count changes no bit, and Python threads can call at once."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from isolation import run_function, run_script
from outcomes import (
    BEST,
    checksum,
    checksums,
    fused_methods,
    parts,
    threaded_calls,
    threads,
    weighted,
    with_each_array,
    written_to_out,
)
from support.catalog import VARIANT, VARIANTS, WITH_OUT, WITH_TARGETS, each_variant
from support.checks import assert_between, expected
from support.layouts import c_order, fortran, sliced
from support.optional import linux_only

import cyloss

SMALL_STACK = max(
    52 << 10 if sys.version_info >= (3, 14) else 32 << 10,  # the least that Python allows
    os.sysconf("SC_THREAD_STACK_MIN") if os.name == "posix" else 0,
)
PYTHON_THREADS = 8
# With more threads, these share each row's chunks, or get smaller tiles, or stop keeping them.
STRATEGIES = {
    "narrow rows": ((23_001, 5), -1, np.float32, c_order),
    "images": ((3, 21, 1901), 1, np.float64, c_order),
    "few huge rows": ((2, 140_001), -1, np.float32, c_order),
    "few huge float64 rows with gaps": ((2, 131_075), -1, np.float64, sliced),
    "fortran with many classes": ((70, 2100), -1, np.float32, fortran),
    "16-bit wide rows": ((1, 140_001), -1, np.float16, c_order),
}
# A thread needs 16,384 elements, and 64 threads get less workspace each than 7 do.
STRATEGIES_OF_64 = {
    "one huge row": ((1, 1_100_001), -1, np.float32, c_order),
    "fortran with many classes": ((1100, 1000), -1, np.float32, fortran),
    "16-bit wide rows": ((17, 65_001), -1, np.float16, c_order),
}


def assert_same_bits_with(counts, call):
    with threads(1):
        alone = checksums(call)
    for count in counts:
        with threads(count):
            assert checksums(call) == alone, f"{count} threads"


def call_of(variant, shape, axis, dtype, layout):
    call = weighted(variant, shape, dtype, axis)
    return with_each_array(call, lambda array: layout(array) if array.shape == shape else array)


@each_variant(VARIANTS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_same_bits_at_any_count_and_from_run_to_run(cpu, variant, strategy):
    assert_same_bits_with([2, 3, 7, 7], call_of(variant, *STRATEGIES[strategy]))


@each_variant(VARIANTS)
@pytest.mark.parametrize("strategy", STRATEGIES_OF_64)
def test_the_same_bits_on_64_threads(variant, strategy):
    assert_same_bits_with([64], call_of(variant, *STRATEGIES_OF_64[strategy]))


def checksums_of_threaded_calls():
    return [checksums(call) for call in threaded_calls()]


def test_the_same_bits_in_another_process():
    elsewhere = run_function(checksums_of_threaded_calls, OMP_NUM_THREADS="3")
    assert elsewhere == checksums_of_threaded_calls()


def is_seen_half_done(call, method, like):
    """Whether this thread gets to run after another's call wrote its first result, not its last."""
    outs = tuple(np.full_like(part, np.nan) for part in parts(like))
    call = call.but(out=outs if isinstance(like, tuple) else outs[0])
    worker = threading.Thread(target=call.run, args=(BEST, method))
    worker.start()
    while np.isnan(outs[0].flat[0]) and worker.is_alive():
        getattr(os, "sched_yield", lambda: time.sleep(0))()
    is_half_done = not np.isnan(outs[0].flat[0]) and np.isnan(outs[0].flat[-1])
    worker.join()
    return is_half_done


@each_variant(list({variant.name: variant for variant in WITH_OUT}.values()))
def test_kernels_release_the_gil(variant):
    call = variant.make((10_000, 100))
    method = fused_methods(call)[-1]
    like = written_to_out(call.run(BEST, method), method)
    with threads(1):
        assert any(is_seen_half_done(call, method, like) for _ in range(2000))


def outcome(call):
    try:
        return checksums(call)
    except ValueError as error:
        return str(error)


def disagreements_between_python_threads(stack_bytes):
    """Threads share the inputs, good and bad, and each starts at another call."""
    calls = threaded_calls()
    for variant in VARIANTS:
        calls += [weighted(variant, (1, 300)), weighted(variant, (3, 5, 300), np.float16, 1)]
    for variant in WITH_TARGETS:
        good = variant.make((700, 100))
        calls.append(good.but(target=good.target - 7))
    calls.append(VARIANT["sce_dense"].make((1, 140_001), np.float64))
    alone = list(map(outcome, calls))
    assert sum(isinstance(each, str) for each in alone) == len(WITH_TARGETS)
    everyone = threading.Barrier(PYTHON_THREADS)

    def disagreements(start):
        everyone.wait()
        order = np.roll(range(len(calls)), 11 * start)
        return [calls[i].name for i in order if outcome(calls[i]) != alone[i]]

    threading.stack_size(stack_bytes)
    with threads(3), ThreadPoolExecutor(PYTHON_THREADS) as pool:
        return list(pool.map(disagreements, range(PYTHON_THREADS)))


@pytest.mark.parametrize("stack_bytes", [0, SMALL_STACK])
def test_eight_python_threads_get_what_one_gets(stack_bytes):
    found = run_function(disagreements_between_python_threads, stack_bytes)
    assert found == [[]] * PYTHON_THREADS


def logsumexp_on_a_small_stack(count):
    threading.stack_size(SMALL_STACK)
    with threads(count), ThreadPoolExecutor(1) as pool:
        result = pool.submit(cyloss.logsumexp, np.zeros((4200, 4096), np.float32)).result()
    return np.unique(result).tolist()


@pytest.mark.parametrize("count", [192, 1024])
def test_a_large_team_starts_from_a_small_stack(count):
    assert run_function(logsumexp_on_a_small_stack, count) == pytest.approx([np.log(4096)])


def threads_started_by_each_call(id, sizes):
    counts = [len(os.listdir("/proc/self/task"))]
    with threads(3):
        for rows in sizes:
            VARIANT[id].make((rows, 16)).run(BEST)
            counts.append(len(os.listdir("/proc/self/task")))
    return np.diff(counts).tolist()


@linux_only
@pytest.mark.parametrize("id", ["bcel", "sce", "log_softmax"])
def test_a_call_takes_a_thread_for_each_16384_elements(id):
    assert run_function(threads_started_by_each_call, id, [2047, 2048, 3071, 3072]) == [0, 1, 0, 1]


def test_eight_python_threads_get_the_reference_while_the_count_changes():
    calls = [VARIANT["sce"].make((700, 100), seed=seed) for seed in range(PYTHON_THREADS)]

    def results(index):
        for count in range(1, 9):
            with threads(count):
                yield calls[index].run(BEST, "value_and_grad")

    with ThreadPoolExecutor(PYTHON_THREADS) as pool:
        everything = list(pool.map(list, map(results, range(PYTHON_THREADS))))
    for call, (first, *others) in zip(calls, everything):
        for part, permitted in zip(first, expected(call)):
            assert_between(part, permitted, call.name)
        assert all(checksum(other) == checksum(first) for other in others)


def small_calls():
    """Nearly all of their time is in the planner. Some need a copy, and some fail."""
    calls = [weighted(variant, (3, 4), dtype) for variant in VARIANTS for dtype in ("f2", ">f4")]
    calls += [with_each_array(call, np.ndarray.tolist) for call in calls[::2]]
    goods = [variant.make((3, 4)) for variant in WITH_TARGETS]
    return calls + [good.but(target=good.target - 7) for good in goods]


def test_small_calls_at_once_share_their_arguments():
    """Without a GIL, they meet in the planner too."""
    calls, everyone = small_calls(), threading.Barrier(PYTHON_THREADS)

    def outcomes(_):
        everyone.wait()
        return [outcome(call) for call in calls * 20]

    with ThreadPoolExecutor(PYTHON_THREADS) as pool:
        together = list(pool.map(outcomes, range(PYTHON_THREADS)))
    assert together == [list(map(outcome, calls)) * 20] * PYTHON_THREADS


def test_the_interpreter_exits_while_daemon_threads_are_in_kernels():
    script = """
        import threading, numpy as np, cyloss
        x, started = np.zeros((1000, 1000)), threading.Barrier(3)
        def work():
            cyloss.softmax(x)
            started.wait()
            while True:
                cyloss.softmax(x)
        for _ in range(2):
            threading.Thread(target=work, daemon=True).start()
        started.wait()
        print(threading.active_count())
    """
    assert run_script(script, OMP_NUM_THREADS="2") == 3
