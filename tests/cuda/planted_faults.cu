// Each kernel is right for one value of its last argument, and has a classic fault for another.
#include <cuda_pipeline.h>
extern __shared__ __align__(16) unsigned char dynamic_shared[];

extern "C" __global__ void fill(float *data, int count) {
    if (threadIdx.x < count) data[threadIdx.x] = 1;
}

extern "C" __global__ void read_neighbour(float *data, int offset) {
    if (threadIdx.x == 0) data[0] = data[offset];
}

extern "C" __global__ void add_vector(float *data, int offset) {
    if (threadIdx.x > 0) return;
    float4 vector = *reinterpret_cast<float4 *>(data + offset);
    data[0] = vector.x + vector.w;
}

extern "C" __global__ void reverse(float *data, int with_barrier) {
    __shared__ float staged[64];
    staged[threadIdx.x] = 0;
    __syncthreads();
    staged[threadIdx.x] = data[threadIdx.x];
    if (with_barrier) __syncthreads();
    data[threadIdx.x] = staged[63 - threadIdx.x];
}

extern "C" __global__ void reuse_shared(float *data, int with_barrier) {
    __shared__ float staged;
    if (threadIdx.x == 63) staged = data[63];
    __syncthreads();
    data[threadIdx.x] = staged;
    if (with_barrier) __syncthreads();
    if (threadIdx.x == 63) staged = 0;
}

extern "C" __global__ void stage(float *data, int offset) {
    float *staged = reinterpret_cast<float *>(dynamic_shared);
    staged[threadIdx.x + offset] = data[threadIdx.x];
    __syncthreads();
    data[threadIdx.x] = staged[63 - threadIdx.x];
}

extern "C" __global__ void read_stage(float *data, int writers) {
    float *staged = reinterpret_cast<float *>(dynamic_shared);
    if (threadIdx.x < writers) staged[threadIdx.x] = 1;
    __syncthreads();
    data[threadIdx.x] = staged[threadIdx.x];
}

extern "C" __global__ void sum_warps(float *data, int lanes) {
    float sum = data[threadIdx.x];
    if (threadIdx.x % 32 < lanes)
        for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    __syncthreads();
    data[threadIdx.x] = sum;
}

extern "C" __global__ void vote(float *data, int voters) {
    if (threadIdx.x < voters)
        data[threadIdx.x] = __syncthreads_or(threadIdx.x == 40);
    else
        __syncthreads();
}

extern "C" __global__ void load_in_ptx(float *data, int offset) {
    float value;
    asm volatile("ld.global.f32 %0, [%1];" : "=f"(value) : "l"(data + offset));
    if (threadIdx.x == 0) data[0] = value;
}

extern "C" __global__ void copy_async(float *data, int waits) {
    __shared__ __align__(16) float staged[64];
    const int first = 4 * threadIdx.x;
    if (first < 64) __pipeline_memcpy_async(staged + first, data + first, 16);
    __pipeline_commit();
    if (waits) __pipeline_wait_prior(0);
    __syncthreads();
    data[threadIdx.x] = staged[63 - threadIdx.x];
    __pipeline_wait_prior(0);
}

// The last of two blocks adds what both wrote. `data[63]` counts them. Each bit of `faults` leaves
// out one step.
extern "C" __global__ void hand_over(float *data, int faults) {
    __shared__ bool is_last;
    if (threadIdx.x == 1) data[1 + blockIdx.x] = 2 + blockIdx.x;
    if (!(faults & 1)) __syncthreads();
    if (threadIdx.x == 0) {
        if (!(faults & 2)) __threadfence();
        is_last = atomicInc(reinterpret_cast<unsigned *>(data + 63), 1) == 1;
        if (!(faults & 4)) __threadfence();
    }
    __syncthreads();
    if (is_last && threadIdx.x == 40) data[0] = data[1] + data[2];
}

// The rest show how the stand-in itself behaves.

extern "C" __global__ void use_unknown_instruction(float *data, int is_reached) {
    if (is_reached) asm volatile("sin.approx.f32 %0, %0;" : "+f"(data[0]));
}

extern "C" __global__ void approximate(float *data, int which) {
    float &x = data[threadIdx.x];
    if (which == 0) asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    if (which == 1) asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    if (which == 2) asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
}

extern "C" __global__ void square_less_one(float *data, int rounds_product) {
    float &x = data[threadIdx.x];
    if (rounds_product)
        asm("{ .reg .f32 square; mul.rn.f32 square, %0, %0; sub.f32 %0, square, 0f3f800000; }" : "+f"(x));
    else
        asm("{ .reg .f32 square; mul.f32 square, %0, %0; sub.f32 %0, square, 0f3f800000; }" : "+f"(x));
}

extern "C" __global__ void last_writer(float *data, int) { data[0] = threadIdx.x; }
