// Contexts, and the errors that they report.
#include "contexts.h"

#include <map>
#include <utility>

#include "devices.h"
#include "memory.h"

static CUctx_st primary_contexts[DEVICE_COUNT] = {{0}, {1}};
static CUcontext destroyed_context;
static auto &fault_descriptions = *new std::map<CUresult, std::string>;

// Plain data, because PyCUDA calls in from its own thread-exit destructors.
constexpr int MAX_DEPTH = 64;
static thread_local CUcontext stack[MAX_DEPTH];
static thread_local int depth;

CUcontext current_context() { return depth ? stack[depth - 1] : nullptr; }

CUresult context_status() {
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    return current_context()->references ? current_context()->fault
                                         : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

void poison(CUcontext context, CUresult fault, std::string description) {
    context->fault = fault;
    fault_descriptions[fault] = std::move(description);
}

void forget_faults() {
    for (CUctx_st &context : primary_contexts) context.fault = CUDA_SUCCESS;
}

static CUresult push(CUcontext context) {
    REQUIRE(context && depth < MAX_DEPTH);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

static CUresult release(CUcontext context) {
    if (!context->references) return CUDA_ERROR_INVALID_CONTEXT;
    if (--context->references == 0) {
        free_allocations_of(context);
        context->fault = CUDA_SUCCESS;
        context->generation++;
        if (context != &primary_contexts[context->device]) destroyed_context = context;
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER_DRIVER();
    *context = &primary_contexts[device];
    (*context)->references++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ENTER_DRIVER();
    return release(&primary_contexts[device]);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    ENTER_DRIVER();
    *flags = 0;
    *active = primary_contexts[device].references > 0;
    return CUDA_SUCCESS;
}

#if CUDA_VERSION >= 13000
CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *, unsigned, CUdevice device) {
#else
CUresult cuCtxCreate(CUcontext *context, unsigned, CUdevice device) {
#endif
    ENTER_DRIVER();
    *context = destroyed_context ? std::exchange(destroyed_context, nullptr) : new CUctx_st;
    (*context)->device = device;
    (*context)->references = 1;
    return push(*context);
}

CUresult cuCtxAttach(CUcontext *context, unsigned) {
    ENTER_CONTEXT();
    *context = current_context();
    (*context)->references++;
    return CUDA_SUCCESS;
}

CUresult cuCtxDetach(CUcontext context) {
    ENTER_DRIVER();
    if (context != current_context()) return CUDA_ERROR_INVALID_CONTEXT;
    TRY(release(context));
    if (!context->references) depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    TRY(driver_status());
    counts.context_pushes++;
    return push(context);
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    TRY(driver_status());
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    if (context) *context = current_context();
    depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    TRY(driver_status());
    if (depth) depth--;
    return context ? push(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = current_context();
    return driver_status();
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
    REQUIRE(context);
    *id = reinterpret_cast<uintptr_t>(context) << 16 | context->generation;
    return driver_status();
}

CUresult cuCtxGetDevice(CUdevice *device) {
    TRY(driver_status());
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    *device = current_context()->device;
    return CUDA_SUCCESS;
}

static const char *describe(CUresult error) {
    switch (error) {
        case CUDA_SUCCESS: return "no error";
        case CUDA_ERROR_INVALID_VALUE: return "invalid argument";
        case CUDA_ERROR_OUT_OF_MEMORY: return "out of memory";
        case CUDA_ERROR_NOT_INITIALIZED: return "initialization error";
        case CUDA_ERROR_NO_DEVICE: return "no CUDA-capable device is detected";
        case CUDA_ERROR_INVALID_DEVICE: return "invalid device ordinal";
        case CUDA_ERROR_INVALID_IMAGE: return "device kernel image is invalid";
        case CUDA_ERROR_NO_BINARY_FOR_GPU: return "the kernel image is for another architecture";
        case CUDA_ERROR_INVALID_CONTEXT: return "invalid device context";
        case CUDA_ERROR_CONTEXT_IS_DESTROYED: return "context is destroyed";
        case CUDA_ERROR_INVALID_HANDLE: return "invalid resource handle";
        case CUDA_ERROR_NOT_FOUND: return "named symbol not found";
        case CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES: return "too many resources requested for launch";
        default: return "not supported by the stand-in driver";
    }
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    auto fault = fault_descriptions.find(error);
    *text = fault == fault_descriptions.end() ? describe(error) : fault->second.c_str();
    return CUDA_SUCCESS;
}
