"""Every module compiles for old, current and new GPUs."""

from pathlib import Path

import pytest
from standin import toolkit

from cyloss.cuda import _compiler
from cyloss.cuda._arguments import Dtype

pytestmark = pytest.mark.slow
DTYPES = [Dtype.FLOAT16, Dtype.BFLOAT16, Dtype.FLOAT32, Dtype.FLOAT64]
SOURCES = sorted(_compiler.SOURCES.rglob("*.cu"))
each_source = pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.name)


def compiled(sources, dtype, architecture, *flags):
    text = "".join(map(Path.read_text, sources))
    options = [*_compiler.options_for(text, dtype), f"-I{_compiler.SOURCES}", *flags]
    report = toolkit.compile_report(text, options, architecture)
    assert report.spilled_bytes
    return report


@each_source
@each_dtype
def test_no_warning(source, dtype):
    assert compiled([source], dtype, "sm_90").warnings == ""


@each_dtype
@pytest.mark.parametrize("architecture", ["sm_75", "sm_120"])
def test_no_warning_for_other_gpus(dtype, architecture):
    """All at once, since the headers take most of a small file's time, and unoptimised."""
    assert compiled(SOURCES, dtype, architecture, toolkit.UNOPTIMISED).warnings == ""


@each_source
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=lambda dtype: dtype.name)
def test_no_register_is_spilled_on_an_h100(source, dtype):
    spilled_bytes = compiled([source], dtype, "sm_90").spilled_bytes
    assert {name: count for name, count in spilled_bytes.items() if count} == {}


def test_a_warning_and_a_spill_would_show():
    source = """
        extern "C" __global__ void crowded(float *data) {
            int unused;
            float held[64];
        #pragma unroll
            for (int i = 0; i < 64; i++) held[i] = data[i * blockDim.x];
            __syncthreads();
        #pragma unroll
            for (int i = 0; i < 64; i++) data[i] = held[i];
        }
    """
    report = toolkit.compile_report(source, ["--maxrregcount=32"], "sm_90")
    assert "unused" in report.warnings
    assert report.spilled_bytes["crowded"] > 0
