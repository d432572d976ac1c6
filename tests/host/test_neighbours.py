"""cyloss beside other native libraries, and the state of the process that it leaves alone."""

import ctypes
import importlib.util
import re

import numpy as np
import pytest
from isolation import run_function, run_script
from neighbour import build_neighbour
from outcomes import BEST, checksums, threaded_calls, threads
from support.catalog import VARIANT

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

# Each runs on OpenMP threads, and returns the loss and gradient for the same logits and labels.
NEIGHBOURS = {
    "torch": """
def theirs():
    logits = torch.tensor(x, requires_grad=True)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
    loss.backward()
    return loss.item(), logits.grad.numpy()
""",
    "sklearn._loss": """
def theirs():
    loss = sklearn._loss.HalfMultinomialLoss(n_classes=50)
    values, gradient = loss.loss_gradient(labels * 1.0, x, n_threads=2)
    return values.mean(), gradient / len(x)
""",
}
TAKE_TURNS = """
import {first}, {second}
import numpy as np
x, labels = np.random.default_rng(0).normal(size=(4000, 50)), np.arange(4000) % 50
{theirs}
errors = []
for _ in range(3):
    pairs = zip(cyloss.softmax_cross_entropy.value_and_grad(x, labels), theirs())
    errors += [float(np.max(abs(ours / other - 1))) for ours, other in pairs]
print((cyloss.get_num_threads(), errors))
"""


@pytest.mark.parametrize("name", [pytest.param("torch", marks=needs_torch), "sklearn._loss"])
@pytest.mark.parametrize("cyloss_first", [True, False])
@pytest.mark.slow
def test_either_import_order(name, cyloss_first):
    first, second = ("cyloss", name) if cyloss_first else (name, "cyloss")
    script = TAKE_TURNS.format(first=first, second=second, theirs=NEIGHBOURS[name])
    count, errors = run_script(script, OMP_NUM_THREADS="2")
    assert count == 2
    assert all(error < 1e-12 for error in errors)


def test_importing_changes_no_mode_variable_or_signal_and_loads_only_numpy(tmp_path):
    script = f"""
        import ctypes, os, signal, sys, numpy as np
        def state():
            libc = ctypes.CDLL(None)
            entries = ctypes.POINTER(ctypes.c_char_p).in_dll(libc, "environ")
            variables = []
            while entries[len(variables)]:
                variables.append(entries[len(variables)])
            signals = [line for line in open("/proc/self/status") if line[:6] == "SigBlk"]
            handlers = [signal.getsignal(number) for number in range(1, 32)]
            return repr((variables, os.environ, signals, handlers, np.geterr()))
        neighbour = ctypes.CDLL({build_neighbour(tmp_path)!r})
        before, modules = (neighbour.mode_of(0), state()), set(sys.modules)
        import cyloss
        for name in cyloss._cpu._instruction_sets():
            cyloss._cpu._use_instruction_set(name)
        files = [getattr(sys.modules[name], "__file__", "") for name in set(sys.modules) - modules]
        foreign = [
            file for file in files
            if "-packages/" in str(file) and not {{"cyloss", "numpy"}} & set(file.split("/"))
        ]
        print((before, (neighbour.mode_of(0), state()), foreign))
    """
    before, after, foreign = run_script(script)
    assert before == after
    assert foreign == []


def modes_and_bits(library):
    """In the default mode, and then with other rounding and subnormals read as zero."""
    neighbour, seen = ctypes.CDLL(library), []
    subnormal = VARIANT["bce"].make((700, 100), log_floor=None)
    subnormal = subnormal.but(prediction=subnormal.prediction * np.float32(1e-39))
    calls = [*threaded_calls(), subnormal, VARIANT["sce"].make((1, 40))]
    calls.append(VARIANT["sce"].make((700, 100), np.float16, grad_output=np.float32(0.1)))
    calls.append(VARIANT["sce"].make((700, 100), np.float64, normalizer=3, grad_output=0.1))
    bad = calls[0].but(target=calls[0].target - 7)
    for _ in range(2):
        before = [neighbour.mode_of(thread) for thread in (0, 1)]
        with threads(2):
            bits = [checksums(call) for call in calls]
            with pytest.raises(ValueError, match="targets"):
                bad.run(BEST)
        seen.append((before, [neighbour.mode_of(thread) for thread in (0, 1)], bits))
        neighbour.set_odd_modes()
    return seen


def test_calls_neither_change_nor_obey_any_threads_floating_point_mode(tmp_path):
    (default, after_default, bits), (odd, after_odd, odd_bits) = run_function(
        modes_and_bits, build_neighbour(tmp_path)
    )
    assert len({*default, *odd}) == 3
    assert (after_default, after_odd) == (default, odd)
    assert odd_bits == bits


SHOW_SPIN_COUNT = """
import os, sys, tempfile
with tempfile.TemporaryFile("w+") as report:
    os.dup2(report.fileno(), 2)  # where the runtime lists its settings as it loads
    {before}
    import cyloss
    report.seek(0)
    print((report.read(), os.environ.get("GOMP_SPINCOUNT")))
"""


@pytest.mark.parametrize(
    ("before", "variables", "spins"),
    [
        ("pass", {}, 2000),
        ("pass", {"GOMP_SPINCOUNT": "123"}, 123),
        ("pass", {"OMP_WAIT_POLICY": "passive"}, 0),
        ("import ctypes; ctypes.CDLL('libgomp.so.1')", {}, 300_000),  # GNU's default
    ],
)
def test_the_short_spin_count_is_only_a_default(before, variables, spins):
    script = SHOW_SPIN_COUNT.format(before=before)
    report, left_behind = run_script(script, OMP_DISPLAY_ENV="verbose", **variables)
    assert re.search(r"GOMP_SPINCOUNT = '(\d+)'", report)[1] == str(spins)
    assert left_behind == variables.get("GOMP_SPINCOUNT")


SPIN_COUNT_OF_PYTORCH = """
import ctypes, os, re, tempfile
with tempfile.TemporaryFile("w+") as report:
    os.dup2(report.fileno(), 2)  # where each copy of the runtime lists its settings as it loads
    import {imports}
    report.seek(0)
    spins = re.findall(r"GOMP_SPINCOUNT = '(\\d+)'", report.read())
torch.set_num_threads(5)
own = ctypes.CDLL(os.path.join(torch.__path__[0], "lib/libgomp.so.1"), os.RTLD_NOLOAD)
print((own.omp_get_max_threads(), spins))
"""


@needs_torch
@pytest.mark.parametrize(
    ("imports", "spins"),
    [
        ("torch, cyloss.torch", ["300000"]),
        ("cyloss.torch, torch", ["300000"]),
        ("cyloss, cyloss.torch, torch", ["2000", "300000"]),
    ],
)
@pytest.mark.slow
def test_pytorch_runs_on_its_own_runtime_with_its_own_spin_count(imports, spins):
    script = SPIN_COUNT_OF_PYTORCH.format(imports=imports)
    assert run_script(script, OMP_DISPLAY_ENV="verbose") == (5, spins)
