// A kernel as the stand-in runs it: PTX that has been decoded into a list of instructions.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

constexpr int WARP_SIZE = 32;
// Static shared arrays lie below this address, and dynamic shared memory from it on.
constexpr int DYNAMIC_SHARED_START = 64 << 10;

using LaneSet = uint32_t;  // a bit for each lane of a warp

// One register of every lane of a warp. A narrower value lies in the low bits.
struct alignas(64) Register {
    uint64_t lanes[WARP_SIZE];
};

// The first registers of every kernel. Constants are registers too, which nothing writes.
enum SpecialRegister { THREAD_INDEX, BLOCK_INDEX, BLOCK_SIZE, GRID_SIZE, SPECIAL_REGISTERS };

// Computes register `operands[0]` from the following ones, in the active lanes.
using Arithmetic = void (*)(Register *registers, const int *operands, LaneSet active);

// What an instruction does, and the registers that are its operands.
enum class Action {
    compute,          // the result, then the inputs
    load,             // the address, then a result for each item
    store,            // the address, then a value for each item
    copy_async,       // the address in shared memory, and that in global memory
    wait_for_copies,  // none
    shuffle_xor,      // the result, the value, the lanes' distance, and the mask of members
    barrier,          // none
    barrier_or,       // the result, and the vote
    increment,        // the result, the address, and the value after which it wraps to 0
    fence,            // none
    branch,           // none
    exit,             // none
};

enum class Space { global, shared, parameter };

struct Instruction {
    Action action;
    int operands[5] = {};
    Arithmetic arithmetic = nullptr;
    int guard = -1;  // the register of the predicate, if there is one
    bool is_guard_negated = false;
    int target = 0;  // of a branch
    // For an access to memory.
    Space space = Space::global;
    int items = 1, item_bytes = 0;
    bool is_signed = false;
    int64_t offset = 0, source_offset = 0;
    // Where it was in the CUDA source.
    int file = 0, line = 0;
};

struct Constant {
    int in_register;
    uint64_t bits;
};

struct Kernel {
    std::vector<Instruction> code;
    std::vector<Constant> constants;
    int registers = SPECIAL_REGISTERS;
    int parameter_bytes = 0, max_threads = 1024, static_shared_bytes = 0;
    std::string unknown;  // the first statement that could not be decoded, if any
};

// Decodes the kernel `name` of a module's PTX. Returns false if the module lacks it.
bool decode_kernel(std::string_view ptx, const std::string &name, Kernel &kernel);

// The name of the source file that has this number in a module's PTX.
std::string source_file(std::string_view ptx, int number);

// The function for an opcode that only computes, such as "fma.rn.f32", or null if it is unknown.
Arithmetic find_arithmetic(const std::string &opcode);
