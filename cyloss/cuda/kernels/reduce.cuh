// Reductions across threads and blocks. They add in a fixed order, so results are reproducible.
// Every thread of the block must take part.
#pragma once
#include "common.cuh"

// The threads that reduce together: `size` members, `stride` apart. Both are powers of two.
struct Team {
    int size, stride;
};

struct Add {
    template <class T> INLINE T operator()(T a, T b) const { return a + b; }
};

struct Larger {
    INLINE real operator()(real a, real b) const { return fmax(a, b); }
};

constexpr int MAX_REDUCED = MAX_SUMS + 1;

INLINE void *reduction_scratch() {
    // Room for each thread's reals, or for each warp's doubles.
    __shared__ __align__(8) unsigned char scratch[MAX_REDUCED * THREADS * sizeof(real)];
    return scratch;
}

template <int N, class T, class Combine>
INLINE void reduce_lanes(int stride, int span, T *v, Combine combine) {
#pragma unroll 1
    for (int distance = stride; distance < span; distance *= 2)
#pragma unroll
        for (int i = 0; i < N; i++)
            v[i] = combine(v[i], __shfl_xor_sync(0xffffffffu, v[i], distance));
}

// Reduces each of N values across a team. Every member gets the same results.
template <int N, class T, class Combine> INLINE void reduce_each(Team team, T *v, Combine combine) {
    const int span = team.size * team.stride;
    if (team.size == 1) return;
    reduce_lanes<N>(team.stride, smaller(span, 32), v, combine);
    if (span <= 32) return;
    T *scratch = static_cast<T *>(reduction_scratch());
    if (team.stride == 1) {
        // The team is whole warps. Each lane fetches one warp's result, and shuffles join those.
        const int warps = span / 32, warp = threadIdx.x / 32;
        const int fetched = (warp & ~(warps - 1)) + (threadIdx.x & (warps - 1));
#pragma unroll
        for (int i = 0; i < N; i++)
            if (threadIdx.x % 32 == 0) scratch[warp * N + i] = v[i];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < N; i++) v[i] = scratch[fetched * N + i];
        __syncthreads();
        return reduce_lanes<N>(1, warps, v, combine);
    }
    // A strided team spans the block. Read one member from each warp that the team reaches into.
    const int step = team.stride > 32 ? team.stride : 32, first = threadIdx.x & (step - 1);
#pragma unroll
    for (int i = 0; i < N; i++) scratch[i * THREADS + threadIdx.x] = v[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; i++) v[i] = scratch[i * THREADS + first];
#pragma unroll 1
    for (int member = first + step; member < THREADS; member += step)
#pragma unroll
        for (int i = 0; i < N; i++) v[i] = combine(v[i], scratch[i * THREADS + member]);
    __syncthreads();
}

template <class T, class Combine> INLINE T reduce(Team team, T v, Combine combine) {
    reduce_each<1>(team, &v, combine);
    return v;
}

INLINE Team whole_block() { return Team{THREADS, 1}; }

INLINE Partial block_sum(double total, bool bad) {
    total = reduce(whole_block(), total, Add());
    return Partial{total, __syncthreads_or(bad) != 0, 0};
}

INLINE void store_outcome(const Problem &p, double loss, bool bad) {
    loss = bad ? NAN : loss;
    p.state->loss = loss, p.state->status = bad ? BAD_INPUT : DONE;
    if (!p.loss) return;
    if (p.loss_is_double)
        *static_cast<double *>(p.loss) = loss;
    else
        *static_cast<real *>(p.loss) = loss;
}

// Stores this block's partial sum, and returns whether all the other blocks have stored theirs.
INLINE bool is_last_to_store(const Problem &p, const Partial &own) {
    bool is_last = false;
    if (threadIdx.x == 0) {
        p.partials[blockIdx.x] = own;
        __threadfence();  // so that whoever sees the count sees the sum
        // The count wraps around to 0, which readies it for the call's next launch.
        is_last = atomicInc(&p.state->finished_blocks, gridDim.x - 1) == gridDim.x - 1;
        if (is_last) __threadfence();
    }
    return __syncthreads_or(is_last);
}

// Adds up the losses of the grid's threads, and divides by the divisor. Whichever block finishes
// last adds the blocks' sums, always in the same order.
INLINE void conclude(const Problem &p, double total, bool bad) {
    if (!p.partials || !is_last_to_store(p, block_sum(total, bad))) return;
    total = 0, bad = has_failed(p.state);
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < gridDim.x; i += THREADS)
        total += p.partials[i].total, bad |= p.partials[i].bad != 0;
    const Partial sum = block_sum(total, bad);
    const double divisor = p.state->scales.divisor;
    if (threadIdx.x == 0) store_outcome(p, divisor != 0 ? sum.total / divisor : 0, sum.bad);
}
