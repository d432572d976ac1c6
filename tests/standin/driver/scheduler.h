// Runs a grid: one block at a time, each of its threads a fiber.
#pragma once

#include <vector_types.h>

#include <optional>
#include <set>
#include <vector>

#include "api.h"
#include "range.h"

constexpr int WARP_SIZE = 32;
constexpr int MAX_THREADS = 1024;

struct Launch {
    CUfunction function;
    uint3 grid, block;
    unsigned dynamic_shared_bytes;
    std::vector<char> parameters;
    // Where the allocations begin that a launch on another stream may use at the same time.
    std::set<uintptr_t> contested = {};
};

struct Fault {
    CUresult code;
    const char *what;
    void *instruction;
    unsigned block;
    int thread;
};

extern bool run_backwards;  // The order of blocks, warps and lanes, which no result may depend on.
extern int running_thread;
extern Range thread_stacks;

std::optional<Fault> run_grid(const Launch &launch);

// Abandons the grid, from inside one of its threads.
[[noreturn]] void raise_fault(CUresult code, const char *what, void *instruction = nullptr);
