// Executes a kernel's instructions. Each warp runs as far ahead of the others as its barriers
// allow.
//
// The lanes of a warp that are at the same instruction run together. After a branch has parted
// them, those at the earliest instruction go first, so that they catch up with the rest.
#include "scheduler.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <cstring>
#include <utility>

#include "checker.h"
#include "handover.h"
#include "modules.h"

bool run_backwards;

namespace {

// Where the kernel is, for the report of a fault.
const Instruction *running_instruction;
int running_thread;

alignas(16) char shared_memory[SHARED_SPACE_BYTES];

template <class Visit> void each_lane(LaneSet lanes, Visit visit) {
    while (lanes) {
        const int lane = run_backwards ? 31 - std::countl_zero(lanes) : std::countr_zero(lanes);
        lanes &= ~(1u << lane);
        visit(lane);
    }
}

template <class Test> LaneSet lanes_where(Test test) {
    LaneSet lanes = 0;
    for (int lane = 0; lane < WARP_SIZE; lane++) lanes |= LaneSet(test(lane)) << lane;
    return lanes;
}

// An asynchronous copy, which is as late as it may be: it happens when its thread waits for it.
struct PendingCopy {
    int lane;
    uint32_t target;
    const void *source;
    int bytes;
};

class Warp {
  public:
    Warp(const Launch &launch, int first_thread, Register *registers)
        : launch(launch),
          code(launch.function->kernel.code.data()),
          first_thread(first_thread),
          registers(registers) {
        for (const Constant &constant : launch.function->kernel.constants)
            set(constant.in_register, constant.bits);
        set(BLOCK_SIZE, launch.threads), set(GRID_SIZE, launch.blocks);
        for (int lane = 0; lane < WARP_SIZE; lane++)
            registers[THREAD_INDEX].lanes[lane] = first_thread + lane;
    }

    void start_block(unsigned block) {
        set(BLOCK_INDEX, block);
        alive =
            lanes_where([&](int lane) { return unsigned(first_thread + lane) < launch.threads; });
        std::ranges::fill(position, 0);
        copies.clear();
    }

    // Runs until every lane has ended or waits at the barrier, and records the waiting lanes there.
    void run(const Instruction *&barrier, bool &vote) {
        LaneSet stalled = 0;  // at a shuffle, with nothing changed since they last tried it
        for (LaneSet ready = alive; ready; ready = alive & ~at_barrier) {
            if (ready == stalled) fail_at(ready, "a shuffle waits for a missing lane");
            const int start = earliest(ready & ~stalled);
            const LaneSet group =
                ready & lanes_where([&](int lane) { return position[lane] == start; });
            const bool has_moved = run_group(group, start, earliest(ready & ~stalled & ~group));
            stalled = has_moved ? 0 : stalled | group;
        }
        each_lane(at_barrier, [&](int lane) {
            const Instruction *own = code + position[lane];
            if (barrier && barrier != own)
                fail_at(1u << lane, "threads wait at different barriers");
            barrier = own;
            vote |=
                own->action == Action::barrier_or && registers[own->operands[1]].lanes[lane] & 1;
        });
    }

    void pass_barrier(const Instruction &barrier, bool vote) {
        each_lane(std::exchange(at_barrier, 0), [&](int lane) {
            if (barrier.action == Action::barrier_or)
                registers[barrier.operands[0]].lanes[lane] = vote;
            position[lane]++;
        });
    }

  private:
    const Launch &launch;
    const Instruction *code;
    int first_thread;
    Register *registers;
    int position[WARP_SIZE];  // of each lane's next instruction
    LaneSet alive = 0, at_barrier = 0;
    std::vector<PendingCopy> copies;

    void set(int index, uint64_t bits) { std::ranges::fill(registers[index].lanes, bits); }

    void move(LaneSet lanes, int to) {
        for (int lane = 0; lane < WARP_SIZE; lane++)
            position[lane] = lanes >> lane & 1 ? to : position[lane];
    }

    int earliest(LaneSet lanes) const {
        int first = INT_MAX;
        for (int lane = 0; lane < WARP_SIZE; lane++)
            first = std::min(first, lanes >> lane & 1 ? position[lane] : INT_MAX);
        return first;
    }

    [[noreturn]] void fail_at(LaneSet lanes, const char *what) {
        const int lane = std::countr_zero(lanes);
        running_instruction = code + position[lane], running_thread = first_thread + lane;
        throw Fault{CUDA_ERROR_LAUNCH_FAILED, what};
    }

    LaneSet guarded(const Instruction &instruction) const {
        if (instruction.guard < 0) return ~0u;
        const uint64_t *predicates = registers[instruction.guard].lanes;
        const LaneSet holds = lanes_where([&](int lane) { return predicates[lane] & 1; });
        return instruction.is_guard_negated ? ~holds : holds;
    }

    // Runs lanes that are all at `start`, until they part, wait, end, or reach other lanes at
    // `limit`. Returns false if they could not run even one instruction.
    bool run_group(LaneSet group, int start, int limit) {
        int at = start;
        for (bool has_moved = false; at < limit; has_moved = true) {
            const Instruction &instruction = *(running_instruction = code + at);
            const LaneSet active = group & guarded(instruction);
            at++;
            if (!active) continue;
            switch (instruction.action) {
                case Action::compute:
                    instruction.arithmetic(registers, instruction.operands, active);
                    break;
                case Action::load:
                case Action::store: access(instruction, active); break;
                case Action::copy_async: start_copies(instruction, active); break;
                case Action::wait_for_copies: finish_copies(active); break;
                case Action::increment: increment(instruction, active); break;
                case Action::fence:
                    each_lane(active, [&](int lane) { handover::note_fence(first_thread + lane); });
                    break;
                case Action::shuffle_xor:
                    if (shuffle(instruction, active)) break;
                    return move(group, at - 1), has_moved;
                case Action::branch:
                    if (active != group)
                        return move(group, at), move(active, instruction.target), true;
                    at = instruction.target;
                    break;
                case Action::barrier:
                case Action::barrier_or:
                    at_barrier |= active;
                    return move(group, at), move(active, at - 1), true;
                case Action::exit: return alive &= ~group, true;
            }
        }
        return move(group, at), true;
    }

    // Checks an access by one lane, and returns the host's address for it.
    char *locate(Space space, uint64_t address, int bytes, Use use, int lane) {
        running_thread = first_thread + lane;
        if (address % bytes) throw Fault{CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned access"};
        if (space == Space::global)
            return check_global(address, bytes, use), reinterpret_cast<char *>(address);
        if (space == Space::shared)
            return check_shared(uint32_t(address), bytes, use, running_thread),
                   shared_memory + uint32_t(address);
        if (use == Use::write || address >= launch.parameters.size() ||
            address + bytes > launch.parameters.size())
            throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, "access outside the parameters"};
        return const_cast<char *>(launch.parameters.data()) + address;
    }

    void access(const Instruction &instruction, LaneSet active) {
        const Use use = instruction.action == Action::load ? Use::read : Use::write;
        const int bytes = instruction.item_bytes, spare_bits = 64 - 8 * bytes;
        each_lane(active, [&](int lane) {
            const uint64_t address =
                registers[instruction.operands[0]].lanes[lane] + instruction.offset;
            char *memory = locate(instruction.space, address, instruction.items * bytes, use, lane);
            if (instruction.space == Space::global)
                handover::check({address, size_t(instruction.items * bytes)}, use, running_thread);
            for (int item = 0; item < instruction.items; item++, memory += bytes) {
                uint64_t &value = registers[instruction.operands[1 + item]].lanes[lane];
                if (use == Use::write) {
                    copy_item(memory, &value, bytes);
                    continue;
                }
                value = 0, copy_item(&value, memory, bytes);
                if (instruction.is_signed) value = int64_t(value << spare_bits) >> spare_bits;
            }
        });
    }

    // Blocks run one at a time, so any update is atomic.
    void increment(const Instruction &instruction, LaneSet active) {
        each_lane(active, [&](int lane) {
            const uint64_t address =
                registers[instruction.operands[1]].lanes[lane] + instruction.offset;
            auto &count =
                *reinterpret_cast<uint32_t *>(locate(Space::global, address, 4, Use::write, lane));
            const uint32_t limit = registers[instruction.operands[2]].lanes[lane];
            if (count > limit) throw Fault{CUDA_ERROR_LAUNCH_FAILED, "a counter was not cleared"};
            registers[instruction.operands[0]].lanes[lane] = count;
            count = count == limit ? 0 : count + 1;
            handover::note_atomic(running_thread);
        });
    }

    // This is memcpy, with sizes that the compiler can see.
    static void copy_item(void *target, const void *source, int bytes) {
        if (bytes == 8)
            memcpy(target, source, 8);
        else if (bytes == 4)
            memcpy(target, source, 4);
        else if (bytes == 2)
            memcpy(target, source, 2);
        else
            memcpy(target, source, 1);
    }

    // Until a copy has been waited for, its target holds NaN.
    void start_copies(const Instruction &instruction, LaneSet active) {
        const int bytes = instruction.item_bytes;
        each_lane(active, [&](int lane) {
            const uint32_t target =
                registers[instruction.operands[0]].lanes[lane] + instruction.offset;
            const uint64_t source =
                registers[instruction.operands[1]].lanes[lane] + instruction.source_offset;
            copies.push_back(
                {lane, target, locate(Space::global, source, bytes, Use::read, lane), bytes});
            memset(locate(Space::shared, target, bytes, Use::write, lane), 0xff, bytes);
        });
    }

    void finish_copies(LaneSet active) {
        std::erase_if(copies, [&](const PendingCopy &copy) {
            if (!(active >> copy.lane & 1)) return false;
            memcpy(locate(Space::shared, copy.target, copy.bytes, Use::write, copy.lane),
                   copy.source, copy.bytes);
            return true;
        });
    }

    // Exchanges values between lanes. Returns false if a living member has not arrived yet.
    bool shuffle(const Instruction &instruction, LaneSet active) {
        const uint64_t *distances = registers[instruction.operands[2]].lanes;
        const uint64_t *members = registers[instruction.operands[3]].lanes;
        if (active & lanes_where([&](int lane) { return (members[lane] & alive & ~active) != 0; }))
            return false;
        const Register sent = registers[instruction.operands[1]];
        each_lane(active, [&](int lane) {
            running_thread = first_thread + lane;
            if (!(members[lane] >> lane & 1))
                throw Fault{CUDA_ERROR_LAUNCH_FAILED,
                            "a lane is missing from its own shuffle mask"};
            const int source = (lane ^ distances[lane]) % WARP_SIZE;
            // What an absent lane sends is undefined. All ones is NaN in every format.
            const bool is_present = (members[lane] & active) >> source & 1;
            registers[instruction.operands[0]].lanes[lane] =
                is_present ? sent.lanes[source] : ~0ull;
        });
        return true;
    }
};

void run_block(std::vector<Warp> &warps, unsigned block) {
    for (Warp &warp : warps) warp.start_block(block);
    note_new_block(), handover::note_new_block();
    while (true) {
        const Instruction *barrier = nullptr;
        bool vote = false;
        note_barrier(), handover::note_barrier();
        for (size_t i = 0; i < warps.size(); i++)
            warps[run_backwards ? warps.size() - 1 - i : i].run(barrier, vote);
        if (!barrier) return;
        for (Warp &warp : warps) warp.pass_barrier(*barrier, vote);
    }
}

}  // namespace

std::optional<Fault> run_grid(const Launch &launch) {
    static std::vector<Register> registers;
    const size_t per_warp = launch.function->kernel.registers;
    registers.resize(std::max(registers.size(), (launch.threads / WARP_SIZE + 1) * per_warp));
    std::vector<Warp> warps;
    for (unsigned first = 0; first < launch.threads; first += WARP_SIZE)
        warps.emplace_back(launch, first, &registers[warps.size() * per_warp]);
    note_launch(launch), handover::note_launch();
    for (unsigned i = 0; i < launch.blocks; i++) {
        const unsigned block = run_backwards ? launch.blocks - 1 - i : i;
        try {
            run_block(warps, block);
        } catch (const Fault &fault) {
            return Fault{fault.code, fault.what, block, running_thread, running_instruction};
        }
    }
    return {};
}
