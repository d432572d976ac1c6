"""The vector primitives, compiled on their own for each width, against long double arithmetic."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.optional import IS_CI

from cyloss import _cpu

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
AVX2 = "cc -mavx2 -mfma -mf16c"
AVX512 = AVX2 + " -mavx512f -mavx512dq -mavx512bw -mavx512vl"
# Name: vector bytes, compiler, emulator, and the instruction set that it needs.
TARGETS = {
    "baseline": (16, "cc", [], "baseline"),
    "avx2": (32, AVX2, [], "avx2"),
    "avx512": (64, AVX512, [], "avx512"),
    "64-bytes-portable": (64, "cc -Wno-psabi", [], "baseline"),
    "aarch64": (16, "aarch64-linux-gnu-gcc -static", ["qemu-aarch64"], "baseline"),
}
RUNNABLE = [name for name, target in TARGETS.items() if target[3] in _cpu._instruction_sets()]
POINTS = 1 << 16


class Probe:
    def __init__(self, command, dtype, lanes, target):
        self.has_fma, self.undoes_rounding = target.startswith(("avx", "aarch")), target == "avx512"
        self.command, self.dtype, self.lanes = command, np.dtype(dtype), lanes
        self.limits = np.finfo(dtype)

    def __call__(self, name, x, *arguments):
        padded = np.resize(np.asarray(x, self.dtype), -(-len(x) // 256) * 256)
        command = [*self.command, name, *map(repr, arguments)]
        done = subprocess.run(command, input=padded.tobytes(), stdout=subprocess.PIPE, check=True)
        return np.frombuffer(done.stdout, self.dtype)[: len(x)]

    def sweep(self, low, high):
        """Points spread evenly over the values of a range, and over its bit patterns."""
        random = np.random.default_rng(0)
        patterns = random.integers(256, size=4 * POINTS * self.dtype.itemsize, dtype=np.uint8)
        with np.errstate(invalid="ignore"):
            x = np.concatenate([patterns.view(self.dtype), random.uniform(low, high, POINTS)])
            x = np.append(x, [low, high]).astype(self.dtype)
            return x[(low <= x) & (x <= high)]

    def worst_ulp(self, got, exact):
        normal = abs(exact) >= self.limits.tiny
        assert np.all(abs(got[~normal]) <= 2 * self.limits.tiny)
        ulp = np.ldexp(np.longdouble(self.limits.eps), np.frexp(exact[normal])[1] - 1)
        return np.max(abs(got[normal] - exact[normal]) / ulp)


@pytest.fixture(
    scope="module",
    params=[(name, dtype) for name in RUNNABLE for dtype in ("float32", "float64")],
    ids="-".join,
)
def probe(request, tmp_path_factory):
    name, dtype = request.param
    vector_bytes, compiler, emulator, _ = TARGETS[name]
    if emulator and not IS_CI and not shutil.which(compiler.split()[0]):
        pytest.skip(f"needs {compiler.split()[0]} and {emulator[0]}")
    real_bytes, program = np.dtype(dtype).itemsize, tmp_path_factory.mktemp("probe") / "probe"
    subprocess.run(
        [
            *compiler.split(), "-O2", "-ffp-contract=off", "-Wall", "-Werror",
            f"-DCYLOSS_VECTOR_BYTES={vector_bytes}", f"-DCYLOSS_REAL_BYTES={real_bytes}",
            f"-I{HERE.parents[1]}/cyloss/_kernels", HERE / "vector_probe.c",
            "-o", program,
        ],
        check=True,
    )  # fmt: skip
    return Probe([*emulator, program], dtype, vector_bytes // real_bytes, name)


@pytest.mark.parametrize(
    "name, exact, interval, bound",
    [
        ("exp_nonpositive", np.exp, lambda limits: (np.log(limits.tiny) - 30, 1), 3),
        ("exp_nonpositive", np.exp, lambda limits: (-1, 0), 3),
        ("exp_any", np.exp, lambda limits: (np.log(limits.tiny), 1), 3),
        ("exp_any", np.exp, lambda limits: (1, np.log(limits.max) - 1e-3), 7),
        ("log_nonnegative", np.log, lambda limits: (limits.tiny * limits.eps, 2), 3),
        ("log_nonnegative", np.log, lambda limits: (2, limits.max / 8), 3),
        ("log_probability", np.log, lambda limits: (limits.tiny * limits.eps, 2), 3),
        ("likelihood_of_0", lambda p: np.log1p(-p), lambda limits: (0, 1 - limits.epsneg), 3),
        ("likelihood_of_1", np.log, lambda limits: (limits.tiny * limits.eps, 1), 3),
        ("log_one_plus", np.log1p, lambda limits: (limits.eps - 1, 2), 3),
        ("log_one_plus", np.log1p, lambda limits: (2, limits.max / 8), 3),
        ("log1p_unit", np.log1p, lambda limits: (0, 1), 3),
        ("log_over_one", np.log1p, lambda limits: (-0.99, 0), 3),
        ("log_over_half", lambda x: np.log1p(2 * x), lambda limits: (0, 0.2), 3),
    ],
)
def test_error_in_ulp(probe, name, exact, interval, bound):
    x = probe.sweep(*map(float, interval(probe.limits)))
    assert probe.worst_ulp(probe(name, x), exact(x.astype(np.longdouble))) <= bound


@pytest.mark.parametrize("top", [0.3, -7.7, 15.9, 61.3, -175.1, 177.7, 1419.3, 3e4, -1e9])
def test_exp_below_a_top(probe, top):
    top = float(np.float32(top))
    x = np.append(probe.sweep(top - 87, top), top).astype(probe.dtype)
    got, z = probe("exp_below", x, top), x.astype(np.longdouble) - top
    rounding = 0 if probe.undoes_rounding else 64  # of the difference, up to 87
    assert got[-1] == 1
    assert probe.worst_ulp(got, np.exp(z)) <= 7 + rounding
    np.testing.assert_array_equal(probe("exp_below", [-np.inf, -3e38, np.nan], top), [0, 0, np.nan])


def test_the_cap_is_computed_in_double(probe):
    x = probe.sweep(-2000, 100)
    wide = x.astype(np.longdouble) / 50
    gap, slope = 25 * (np.tanh(np.longdouble(2)) - np.tanh(wide)), np.cosh(wide) ** -2
    np.testing.assert_allclose(probe("cap_gap", x, 50, 100), gap, probe.limits.eps, 2e-14)
    np.testing.assert_allclose(probe("cap_slope", x, 50), slope, max(probe.limits.eps, 3e-14))


def test_expm1_error_in_ulp(probe):
    x = probe.sweep(-40, 0)
    error = probe.worst_ulp(probe("expm1_nonpositive", x), np.expm1(x.astype(np.longdouble)))
    assert error <= (3 if probe.dtype == np.float64 else 10)


@pytest.mark.parametrize("rate", [-0.37, -2.885])
def test_exp2_error_in_ulp(probe, rate):
    x, high = probe.sweep(0, (probe.limits.minexp - 1) / rate), float(np.float32(rate))
    got = probe("exp2_of_product", x, high, rate - high)
    if probe.dtype == np.float64:  # where the exact product has more digits than a long double
        got, x = got[x < 50], x[x < 50]
    exact = np.exp2(x.astype(np.longdouble) * rate)
    rounding = 0 if probe.has_fma else abs(rate * x).max() * np.log(2)
    assert probe.worst_ulp(got, exact) <= 4 + rounding


@pytest.mark.parametrize("power", [0.01, 0.5, 1.3, 4.9, 50.1])
def test_power_error_in_ulp(probe, power):
    x, high = probe.sweep(float(probe.limits.tiny), 1), float(np.float16(power))
    got = probe("power_unit", x, high, power - high)
    assert probe.worst_ulp(got, x.astype(np.longdouble) ** power) <= 4 + 2 * power


@pytest.mark.parametrize(
    "name, x, expected",
    [
        ("exp_nonpositive", [0, -0.0, -1e30, -np.inf, np.nan], [1, 1, 0, 0, np.nan]),
        ("exp_any", [0, -np.inf, 1e3, 1e30, np.inf, np.nan], [1, 0, *[np.inf] * 3, np.nan]),
        ("log_nonnegative", [1, 0, np.nan], [0, -np.inf, np.nan]),
        ("log_probability", [1, 0, -0.0, np.nan], [0, -np.inf, -np.inf, np.nan]),
        ("likelihood_of_0", [0, -0.0, 1, np.nan], [0, 0, -np.inf, np.nan]),
        ("likelihood_of_1", [0, -0.0, 1, np.nan], [-np.inf, -np.inf, 0, np.nan]),
        ("log_one_plus", [0, -1, np.nan], [0, -np.inf, np.nan]),
        ("log1p_unit", [0, np.nan], [0, np.nan]),
    ],
)
def test_exact_values(probe, name, x, expected):
    np.testing.assert_array_equal(probe(name, x), expected)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_16_bit_rounding(probe, name):
    dtype = np.float16 if name == "float16" else pytest.importorskip("ml_dtypes").bfloat16
    with np.errstate(all="ignore"):
        every = np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32)
        ties = np.append(every[:-1] / 2 + every[1:] / 2, np.float32([65520, 3.4e38]))
        x = np.concatenate([every, ties, *(np.nextafter(ties, ties * k) for k in (0, 2))])
        np.testing.assert_array_equal(probe(name, x), x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(
    "name, fold", [("max_of_lanes", np.max), ("sum_of_lanes", np.sum), ("wide_sum", np.sum)]
)
def test_folding_lanes(probe, name, fold):
    x = np.random.default_rng(0).integers(-1000, 1000, (256, probe.lanes))
    np.testing.assert_array_equal(probe(name, x.ravel())[:: probe.lanes], fold(x, axis=1))


@pytest.mark.parametrize("name", ["rows_to_vectors", "vectors_to_rows"])
def test_transposing(probe, name):
    x = np.arange(256).reshape(-1, probe.lanes, probe.lanes)
    np.testing.assert_array_equal(probe(name, x.ravel()), x.transpose(0, 2, 1).ravel())


def test_transposing_rows_narrower_than_16_bytes(probe):
    for width in range(1, 16 // probe.dtype.itemsize):
        rows = np.arange(probe.lanes * width).reshape(-1, width)
        flat, columns = rows.ravel(), rows.T.ravel()
        np.testing.assert_array_equal(probe("short_rows_to_vectors", flat, width), columns)
        np.testing.assert_array_equal(probe("vectors_to_short_rows", columns, width), flat)
