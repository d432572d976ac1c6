// Finds accesses outside any allocation, and races on shared memory.
#include "checker.h"

#include <array>

#include "memory.h"
#include "modules.h"

namespace {

// The clock never runs back, so old records lapse and nothing has to be cleared.
uint64_t now, block_start, last_barrier;

struct Access {
    uint64_t time : 48, thread : 16;

    bool operator==(const Access &) const = default;
    bool races_with(int other) const { return time >= last_barrier && int(thread) != other; }
};

// Of one byte of shared memory.
struct History {
    Access write, first_read, other_read;

    bool operator==(const History &) const = default;
};

CUcontext launch_context;
const std::set<uintptr_t> *contested;
Range static_shared, dynamic_shared;
History histories[SHARED_SPACE_BYTES];
std::array<Range, 4> recent_allocations;
unsigned oldest_allocation;

History after_access(History history, Use use, int thread) {
    const Access current{now, uint64_t(thread)};
    const bool was_read =
        history.first_read.races_with(thread) || history.other_read.races_with(thread);
    if (history.write.races_with(thread) || (use == Use::write && was_read))
        throw Fault{CUDA_ERROR_LAUNCH_FAILED, "race on shared memory"};
    if (use == Use::write)
        history.write = current;
    else if (history.write.time < block_start)
        throw Fault{CUDA_ERROR_LAUNCH_FAILED, "read of unwritten shared memory"};
    else if (history.first_read.time < last_barrier)
        history.first_read = current;
    else if (history.first_read.races_with(thread))
        history.other_read = current;
    return history;
}

}  // namespace

void check_shared(uint32_t address, size_t bytes, Use use, int thread) {
    if (!static_shared.holds(address, bytes) && !dynamic_shared.holds(address, bytes))
        throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, address < DYNAMIC_SHARED_START
                                                    ? "overrun of static shared memory"
                                                    : "overrun of dynamic shared memory"};
    History *byte = &histories[address], *end = byte + bytes;
    while (byte < end) {
        // Neighbouring bytes mostly have one history, and so one verdict.
        const History before = *byte, after = after_access(before, use, thread);
        do *byte++ = after;
        while (byte < end && *byte == before);
    }
}

Range watched;

void check_global(uintptr_t address, size_t bytes, Use use) {
    if (use == Use::read && watched.holds(address, bytes)) counts.bytes_read += bytes;
    for (const Range &allocation : recent_allocations)
        if (allocation.holds(address, bytes)) return;
    const Allocation *allocation = find_allocation(address, bytes);
    if (!allocation)
        throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS,
                    use == Use::read ? "out-of-bounds read" : "out-of-bounds write"};
    if (allocation->context != launch_context)
        throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, "memory of another context or device"};
    if (!contested->contains(allocation->range.start))
        recent_allocations[oldest_allocation++ % recent_allocations.size()] = allocation->range;
    else if (use == Use::write)
        throw Fault{CUDA_ERROR_LAUNCH_FAILED, "race with another stream"};
}

void note_launch(const Launch &launch) {
    launch_context = launch.function->module->context;
    contested = &launch.contested;
    static_shared = {0, size_t(launch.function->kernel.static_shared_bytes)};
    dynamic_shared = {DYNAMIC_SHARED_START, launch.dynamic_shared_bytes};
    recent_allocations = {};
}

void note_new_block() { block_start = ++now; }
void note_barrier() { last_barrier = ++now; }
