// Runs a kernel's grid, one block at a time.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "api.h"
#include "kernel.h"

constexpr int MAX_THREADS = 1024;

struct Launch {
    CUfunction function;
    unsigned blocks, threads;
    unsigned dynamic_shared_bytes;
    std::vector<char> parameters;
    // Where the allocations begin that a launch on another stream may use at the same time.
    std::set<uintptr_t> contested = {};
};

// Thrown to abandon a grid. `run_grid` adds where that happened.
struct Fault {
    CUresult code;
    const char *what;
    unsigned block = 0;
    int thread = 0;
    const Instruction *instruction = nullptr;
};

extern bool run_backwards;  // The order of blocks, warps and lanes, which no result may depend on.

std::optional<Fault> run_grid(const Launch &launch);
