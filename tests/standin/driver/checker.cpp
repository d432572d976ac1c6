// Under -fsanitize=thread, g++ calls __tsan_read4 and the like before each access. They are
// defined here, and the sanitizer's own library is never linked.
#include "checker.h"

#include <algorithm>
#include <array>

#include "hooks.h"
#include "memory.h"
#include "modules.h"

namespace {

enum class Use { read, write, atomic };

// The clock never runs back, so old records lapse and nothing has to be cleared.
uint64_t now, block_start, last_barrier, last_warp_sync[MAX_THREADS / WARP_SIZE];

struct Access {
    uint64_t time_and_thread;

    static Access current() { return {now * MAX_THREADS + running_thread}; }
    uint64_t time() const { return time_and_thread / MAX_THREADS; }
    int thread() const { return time_and_thread % MAX_THREADS; }
    bool operator==(const Access &) const = default;

    bool is_unordered() const {
        if (time() < last_barrier || thread() == running_thread) return false;
        bool same_warp = thread() / WARP_SIZE == running_thread / WARP_SIZE;
        return !same_warp || time() >= last_warp_sync[thread() / WARP_SIZE];
    }
};

// Of one byte of shared memory.
struct History {
    Access write, first_read, other_read;

    bool operator==(const History &) const = default;
};

CUcontext context;
const std::set<uintptr_t> *contested;
Range constants, shared, unrequested_shared;
std::vector<History> histories;
std::array<Range, 4> recent_allocations;
unsigned oldest_allocation;

History after_access(History history, Use use, void *instruction) {
    bool overwrites_a_read = use == Use::write && (history.first_read.is_unordered() ||
                                                   history.other_read.is_unordered());
    if (overwrites_a_read || history.write.is_unordered())
        raise_fault(CUDA_ERROR_LAUNCH_FAILED, "race on shared memory", instruction);
    if (use == Use::write)
        history.write = Access::current();
    else if (history.write.time() < block_start)
        raise_fault(CUDA_ERROR_LAUNCH_FAILED, "read of unwritten shared memory", instruction);
    else if (use == Use::read && history.first_read.time() < last_barrier)
        history.first_read = Access::current();
    else if (use == Use::read && history.first_read.thread() != running_thread)
        history.other_read = Access::current();
    return history;
}

void check_shared(uintptr_t address, size_t bytes, Use use, void *instruction) {
    if (unrequested_shared.holds(address + bytes - 1, 1))
        raise_fault(CUDA_ERROR_ILLEGAL_ADDRESS, "overrun of dynamic shared memory", instruction);
    History *byte = &histories[address - shared.start], *end = byte + bytes;
    while (byte < end) {
        // Neighbouring bytes mostly have one history, and so one verdict.
        History before = *byte, after = after_access(before, use, instruction);
        do *byte++ = after;
        while (byte < end && *byte == before);
    }
}

__attribute__((noinline)) void check_elsewhere(uintptr_t address, size_t bytes, Use use,
                                               void *instruction) {
    if (shared.holds(address, bytes)) return check_shared(address, bytes, use, instruction);
    if (constants.holds(address, bytes)) return;
    const Allocation *allocation = find_allocation(address, bytes);
    if (!allocation)
        raise_fault(CUDA_ERROR_ILLEGAL_ADDRESS,
                    use == Use::read ? "out-of-bounds read" : "out-of-bounds write", instruction);
    if (allocation->context != context)
        raise_fault(CUDA_ERROR_ILLEGAL_ADDRESS, "memory of another context or device", instruction);
    if (!contested->contains(allocation->range.start))
        recent_allocations[oldest_allocation++ % recent_allocations.size()] = allocation->range;
    else if (use != Use::read)
        raise_fault(CUDA_ERROR_LAUNCH_FAILED, "race with another stream", instruction);
}

inline void check(void *pointer, size_t bytes, size_t alignment, Use use, void *instruction) {
    auto address = reinterpret_cast<uintptr_t>(pointer);
    if (thread_stacks.holds(address, 1)) return;
    if (address % alignment)
        raise_fault(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned access", instruction);
    for (const Range &allocation : recent_allocations)
        if (allocation.holds(address, bytes)) return;
    check_elsewhere(address, bytes, use, instruction);
}

}  // namespace

void note_launch(const Launch &launch) {
    const CUmod_st &module = *launch.function->module;
    context = module.context;
    contested = &launch.contested;
    constants = module.constants;
    shared = module.shared_memory();
    Range dynamic = module.dynamic_shared_memory();
    unrequested_shared = {dynamic.start + launch.dynamic_shared_bytes,
                          dynamic.size - launch.dynamic_shared_bytes};
    histories.resize(std::max(histories.size(), shared.size));
    recent_allocations = {};
}

void note_new_block() { block_start = ++now; }
void note_barrier() { last_barrier = ++now; }

void note_warp_sync() { last_warp_sync[running_thread / WARP_SIZE] = ++now; }

#define CALLER __builtin_return_address(0)
#define DEFINE_HOOKS(N)                                                   \
    void __tsan_read##N(void *at) { check(at, N, N, Use::read, CALLER); } \
    void __tsan_write##N(void *at) { check(at, N, N, Use::write, CALLER); }

#pragma GCC visibility push(default)
extern "C" {

DEFINE_HOOKS(1)
DEFINE_HOOKS(2)
DEFINE_HOOKS(4)
DEFINE_HOOKS(8)
DEFINE_HOOKS(16)

void __tsan_read_range(void *at, size_t bytes) { check(at, bytes, 1, Use::read, CALLER); }
void __tsan_write_range(void *at, size_t bytes) { check(at, bytes, 1, Use::write, CALLER); }
void __tsan_init() {}
void standin_check_atomic(void *at, size_t bytes) { check(at, bytes, bytes, Use::atomic, CALLER); }
}
#pragma GCC visibility pop
