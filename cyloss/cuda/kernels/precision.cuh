// The number types of a module, which is compiled for one prediction dtype, CYLOSS_DTYPE (a `Dtype`
// code). `Stored` is that dtype, and `real` is the working precision in which formulas compute.
#pragma once

#if CYLOSS_DTYPE == 0
#include <cuda_fp16.h>
using Stored = __half;
#elif CYLOSS_DTYPE == 1
#include <cuda_bf16.h>
using Stored = __nv_bfloat16;
#elif CYLOSS_DTYPE == 2
using Stored = float;
#else
using Stored = double;
#endif

#if CYLOSS_DTYPE == 3
using real = double;
#define REAL_DTYPE FLOAT64
#define REAL_MAX 1.7976931348623157e308
#define REAL_MIN 2.2250738585072014e-308
#else
using real = float;
#define REAL_DTYPE FLOAT32
#define REAL_MAX 3.402823466e38f
#define REAL_MIN 1.175494351e-38f
#endif

using index_t = long long;
