#include "handover.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace handover {
namespace {

uint64_t barriers;  // passed so far

// Who did something in the running block, and when.
struct Step {
    int thread;
    uint64_t barriers_before = barriers;

    bool precedes(int other) const { return other == thread || barriers_before < barriers; }
};

enum Stage { WRITTEN, FENCED, PUBLISHED };

struct Write {
    Range bytes;
    Step last_step;
    Stage stage = WRITTEN;
};

std::vector<Write> writes;
size_t own_writes;     // where those of the running block begin
size_t sorted_writes;  // so many are in order of address
std::optional<Step> atomic, fence_after_atomic;  // of the running block

void advance(Stage from, Stage to, int thread) {
    for (Write &write : std::ranges::subrange(writes.begin() + own_writes, writes.end()))
        if (write.stage == from && write.last_step.precedes(thread))
            write.stage = to, write.last_step = {thread};
}

void check_read(Range bytes, int thread) {
    constexpr size_t WIDEST_WRITE = 16;
    const auto start_of = [](const Write &write) { return write.bytes.start; };
    const auto others = std::ranges::subrange(writes.begin(), writes.begin() + own_writes);
    if (std::exchange(sorted_writes, own_writes) != own_writes)
        std::ranges::sort(others, {}, start_of);
    auto write = std::ranges::upper_bound(others, bytes.start - WIDEST_WRITE, {}, start_of);
    for (; write != others.end() && write->bytes.start < bytes.start + bytes.size; write++) {
        if (write->bytes.start + write->bytes.size <= bytes.start) continue;
        if (write->stage != PUBLISHED)
            throw Fault{CUDA_ERROR_LAUNCH_FAILED, "no fence between a write and its atomic"};
        if (!fence_after_atomic || !fence_after_atomic->precedes(thread))
            throw Fault{CUDA_ERROR_LAUNCH_FAILED, "no fence between an atomic and a read"};
    }
}

}  // namespace

void note_launch() { writes.clear(), sorted_writes = 0; }
void note_new_block() { own_writes = writes.size(), atomic = fence_after_atomic = {}; }
void note_barrier() { barriers++; }

void note_fence(int thread) {
    advance(WRITTEN, FENCED, thread);
    if (atomic && atomic->precedes(thread)) fence_after_atomic = Step{thread};
}

void note_atomic(int thread) {
    advance(FENCED, PUBLISHED, thread);
    atomic = Step{thread};
}

void check(Range bytes, Use use, int thread) {
    if (use == Use::write)
        writes.push_back({bytes, {thread}});
    else if (atomic)
        check_read(bytes, thread);
}

}  // namespace handover
