// What every entry point shares.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <mutex>

#define EXPORT extern "C" __attribute__((visibility("default")))

extern std::mutex driver_mutex;

// How often some things have been done. Those in the first line hold the host up.
struct Counts {
    long waits, copies_to_host, copies_to_device, allocations, frees;
    long launches, pointer_queries, context_pushes;
    long bytes_read;  // by kernels, from the memory that is watched
};
extern Counts counts;

CUresult driver_status();   // Initialised, and not in a forked child.
CUresult context_status();  // Also: a context is current, and has had no fault.

#define TRY(call) \
    if (CUresult status = (call)) return status

#define REQUIRE(condition) \
    if (!(condition)) return CUDA_ERROR_INVALID_VALUE

#define ENTER_DRIVER()    \
    TRY(driver_status()); \
    std::lock_guard lock(driver_mutex)

#define ENTER_CONTEXT() \
    ENTER_DRIVER();     \
    TRY(context_status())
