// Refuses the launches that a GPU would, and turns a kernel's fault into its context's error.
#include <cstring>
#include <list>

#include "contexts.h"
#include "devices.h"
#include "memory.h"
#include "modules.h"
#include "scheduler.h"
#include "streams.h"

static CUresult check_limits(const Launch &launch) {
    const CUfunc_st &function = *launch.function;
    REQUIRE(launch.blocks && launch.blocks <= INT32_MAX);
    REQUIRE(launch.threads && launch.threads <= unsigned(function.kernel.max_threads));
    REQUIRE(launch.dynamic_shared_bytes <= unsigned(function.max_dynamic_shared_bytes));
    REQUIRE(launch.parameters.size() == size_t(function.kernel.parameter_bytes));
    return CUDA_SUCCESS;
}

static void run(const Launch &launch) {
    const auto &[module, name, kernel, _] = *launch.function;
    if (module->context->fault) return;
    if (!kernel.unknown.empty())
        return poison(module->context, CUDA_ERROR_ILLEGAL_INSTRUCTION,
                      "unknown PTX in " + name + ": " + kernel.unknown);
    std::optional<Fault> fault = run_grid(launch);
    if (!fault) return;
    std::string description = fault->what + (" in " + name);
    description += ", block " + std::to_string(fault->block);
    description += ", thread " + std::to_string(fault->thread);
    description += " at " + source_file(module->ptx, fault->instruction->file);
    description += ":" + std::to_string(fault->instruction->line);
    poison(module->context, fault->code, description);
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
    // PyCUDA and cyloss pass the parameters as one buffer.
    REQUIRE(extra && extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER &&
            extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE);
    auto buffer = static_cast<const char *>(extra[1]);
    if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1) return CUDA_ERROR_NOT_SUPPORTED;
    Launch launch{function, grid_x, block_x, dynamic_shared_bytes,
                  {buffer, buffer + *static_cast<size_t *>(extra[3])}};
    TRY(check_limits(launch));
    counts.launches++;
    if (capture(stream, [launch](CUstream replaying) { return submit(launch, replaying); }))
        return CUDA_SUCCESS;
    return submit(launch, stream);
}

// PyCUDA calls this before a launch, and then passes the shape again.
CUresult cuFuncSetBlockShape(CUfunction, int, int, int) { return driver_status(); }
