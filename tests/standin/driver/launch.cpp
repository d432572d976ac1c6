// Refuses the launches that a GPU would, and turns a kernel's fault into its context's error.
#include <cstring>
#include <list>

#include "contexts.h"
#include "devices.h"
#include "memory.h"
#include "modules.h"
#include "scheduler.h"
#include "streams.h"

static int round_up(int value, int step) { return (value + step - 1) / step * step; }

static CUresult check_limits(const Launch &launch) {
    const auto &[function, grid, block, dynamic_shared_bytes, parameters, contested] = launch;
    long long threads = 1ll * block.x * block.y * block.z;
    REQUIRE(grid.x && grid.y && grid.z);
    REQUIRE(grid.x <= INT32_MAX && grid.y <= UINT16_MAX && grid.z <= UINT16_MAX);
    REQUIRE(threads && threads <= function->max_threads && block.z <= 64);
    REQUIRE(dynamic_shared_bytes <= unsigned(function->max_dynamic_shared_bytes));
    REQUIRE(parameters.size() == size_t(function->parameter_bytes));
    int registers = round_up(threads, WARP_SIZE) * round_up(function->registers, 8);
    return registers <= REGISTERS_PER_BLOCK ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
}

static void run(const Launch &launch) {
    const CUmod_st &module = *launch.function->module;
    if (module.context->fault) return;
    std::optional<Fault> fault = run_grid(launch);
    if (!fault) return;
    std::string description = fault->what + (" in " + launch.function->name);
    description += ", block " + std::to_string(fault->block);
    description += ", thread " + std::to_string(fault->thread);
    if (fault->instruction) description += module.source_lines(fault->instruction);
    poison(module.context, fault->code, description);
}

// A launch that nothing has waited for yet.
struct Pending {
    Launch launch;
    CUstream stream;
    std::set<uintptr_t> allocations = {};  // that its parameters point into
};

static auto &pending = *new std::list<Pending>;

static void find_contested(Pending &newest) {
    const std::vector<char> &parameters = newest.launch.parameters;
    for (size_t at = 0; at + sizeof(uintptr_t) <= parameters.size(); at += sizeof(uintptr_t)) {
        uintptr_t word;
        memcpy(&word, &parameters[at], sizeof word);
        if (const Allocation *allocation = find_allocation(word, 1))
            newest.allocations.insert(allocation->range.start);
    }
    for (Pending &other : pending)
        for (uintptr_t start : newest.allocations)
            if (other.stream != newest.stream && other.allocations.contains(start))
                other.launch.contested.insert(start), newest.launch.contested.insert(start);
}

static CUresult submit(const Launch &launch, CUstream stream) {
    TRY(enqueue(stream, [] {}));  // The default stream first waits for those that block it.
    auto own = pending.insert(pending.end(), Pending{launch, stream});
    find_contested(*own);
    // As on a GPU, a fault shows in a later call.
    return enqueue(stream, [own] { run(own->launch), pending.erase(own); });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z,
                        unsigned dynamic_shared_bytes, CUstream stream, void **, void **extra) {
    ENTER_CONTEXT();
    const CUmod_st &module = *function->module;
    if (module.context != current_context() ||
        module.context_generation != module.context->generation)
        return CUDA_ERROR_INVALID_HANDLE;
    // PyCUDA passes the parameters as one buffer.
    REQUIRE(extra && extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER &&
            extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE);
    auto buffer = static_cast<const char *>(extra[1]);
    Launch launch{function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z},
                  dynamic_shared_bytes, {buffer, buffer + *static_cast<size_t *>(extra[3])}};
    TRY(check_limits(launch));
    if (capture(stream, [launch](CUstream replaying) { return submit(launch, replaying); }))
        return CUDA_SUCCESS;
    return submit(launch, stream);
}

// PyCUDA calls this before a launch, and then passes the shape again.
CUresult cuFuncSetBlockShape(CUfunction, int, int, int) { return driver_status(); }
