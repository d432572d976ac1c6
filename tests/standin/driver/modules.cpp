// Loads modules. The stand-in's nvcc.py writes PTX in place of a cubin.
#include "modules.h"

#include "contexts.h"
#include "devices.h"
#include "streams.h"

CUresult cuModuleLoadData(CUmodule *loaded, const void *image) {
    ENTER_CONTEXT();
    TRY(capture_status());
    const std::string_view ptx = static_cast<const char *>(image);
    if (ptx.find("\n.target sm_") == ptx.npos) return CUDA_ERROR_INVALID_IMAGE;
    // Like the cubin that it stands for, a module runs on one architecture only.
    const Device &device = devices[current_context()->device];
    const std::string target = std::to_string(10 * device.major + device.minor);
    if (ptx.find("\n.target sm_" + target + "\n") == ptx.npos) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    *loaded = new CUmod_st{current_context(), current_context()->generation, std::string(ptx)};
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadDataEx(CUmodule *loaded, const void *image, unsigned option_count,
                            CUjit_option *options, void **values) {
    for (unsigned index = 0; index < option_count; index++)
        if (options[index] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
            options[index] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            values[index] = nullptr;  // The logs are empty.
    return cuModuleLoadData(loaded, image);
}

// The module stays, for launches that still wait in a stream.
CUresult cuModuleUnload(CUmodule) { return driver_status(); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    ENTER_CONTEXT();
    if (!module->functions.contains(name)) {
        CUfunc_st found{module, name};
        if (!decode_kernel(module->ptx, name, found.kernel)) return CUDA_ERROR_NOT_FOUND;
        found.max_dynamic_shared_bytes = DEFAULT_SHARED_BYTES - found.kernel.static_shared_bytes;
        module->functions[name] = std::move(found);
    }
    *function = &module->functions[name];
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    ENTER_CONTEXT();
    switch (attribute) {
        case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = function->kernel.max_threads; break;
        case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
            *value = function->kernel.static_shared_bytes;
            break;
        default: return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    ENTER_CONTEXT();
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return CUDA_SUCCESS;
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    const Device &device = devices[function->module->context->device];
    const int total = value + function->kernel.static_shared_bytes;
    REQUIRE(0 <= value && total <= device.shared_bytes_per_block);
    function->max_dynamic_shared_bytes = value;
    return CUDA_SUCCESS;
}
