"""Builds the kernels with AVX-512's 64-byte vectors out of AVX2 instructions.

That lets `pytest --wide` test that width on a processor without AVX-512.
"""

from setuptools import Distribution

from setup import AVX2, kernel_variants

if __name__ == "__main__":
    variants = kernel_variants({"wide": (64, [*AVX2, "-Wno-psabi"])})
    for variant in variants:  # forced inlining takes several times as long to compile
        variant.extra_compile_args += ["-O1", "-Dalways_inline=unused"]
    options = {"build_ext": {"build_lib": "build/wide", "parallel": 2}}
    Distribution({"ext_modules": variants, "options": options}).run_command("build_ext")
