// Device memory, which is host memory whose bounds and owner are known.
#include "memory.h"

#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "contexts.h"
#include "devices.h"
#include "streams.h"

constexpr size_t ALIGNMENT = 256;
constexpr size_t GAP_BYTES = 4096;  // So that an overrun does not land in the next allocation.

// Never destroyed: Python may free device memory while the process exits.
static auto &allocations = *new std::map<uintptr_t, Allocation>;

static void *host_pointer(CUdeviceptr address) { return reinterpret_cast<void *>(address); }

const Allocation *find_allocation(uintptr_t address, size_t bytes) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    const Allocation &allocation = std::prev(after)->second;
    return allocation.range.holds(address, bytes) ? &allocation : nullptr;
}

static void release(const Allocation &allocation) {
    devices[allocation.context->device].used_bytes -= allocation.range.size;
    free(host_pointer(allocation.range.start));
}

void free_allocations_of(CUcontext context) {
    std::erase_if(allocations, [&](const auto &entry) {
        if (entry.second.context == context) release(entry.second);
        return entry.second.context == context;
    });
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    ENTER_CONTEXT();
    TRY(capture_status());
    REQUIRE(bytes);
    counts.allocations++;
    Device &device = devices[current_context()->device];
    void *memory;
    if (bytes > device.usable_bytes - device.used_bytes ||
        posix_memalign(&memory, ALIGNMENT, bytes + GAP_BYTES))
        return CUDA_ERROR_OUT_OF_MEMORY;
    memset(memory, 0xff, bytes);  // NaN in every format, which shows up what is never written.
    *address = reinterpret_cast<CUdeviceptr>(memory);
    allocations[*address] = {{*address, bytes}, current_context()};
    device.used_bytes += bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    ENTER_DRIVER();
    TRY(capture_status());
    auto entry = allocations.find(address);
    REQUIRE(entry != allocations.end());
    counts.frees++;
    finish_streams_of(entry->second.context);
    release(entry->second);
    allocations.erase(entry);
    return CUDA_SUCCESS;
}

// Lets host memory pass for the current context's, or stops that if `bytes` is 0.
EXPORT void standin_adopt(uintptr_t address, size_t bytes) {
    std::lock_guard lock(driver_mutex);
    allocations.erase(address);
    if (bytes) allocations[address] = {{address, bytes}, current_context()};
}

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    ENTER_CONTEXT();
    const Device &device = devices[current_context()->device];
    *free_bytes = device.usable_bytes - device.used_bytes;
    *total_bytes = device.memory_bytes;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER_DRIVER();
    counts.pointer_queries++;
    const Allocation *allocation = find_allocation(address, 1);
    REQUIRE(allocation);
    if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT)
        *static_cast<CUcontext *>(value) = allocation->context;
    else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *static_cast<int *>(value) = allocation->context->device;
    else
        return CUDA_ERROR_NOT_SUPPORTED;
    return CUDA_SUCCESS;
}

static bool on_device(CUdeviceptr address, size_t bytes) {
    return !bytes || find_allocation(address, bytes);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    ENTER_CONTEXT();
    REQUIRE(on_device(to, bytes));
    auto first = static_cast<const char *>(from);
    return enqueue(stream, [=, staged = std::vector<char>(first, first + bytes)] {
        memcpy(host_pointer(to), staged.data(), bytes);
    });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    ENTER_CONTEXT();
    REQUIRE(on_device(to, bytes) && on_device(from, bytes));
    return enqueue(stream, [=] { memmove(host_pointer(to), host_pointer(from), bytes); });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
    ENTER_CONTEXT();
    REQUIRE(on_device(to, bytes));
    TRY(capture_status());
    counts.copies_to_device++;
    return enqueue(nullptr, [=] { memcpy(host_pointer(to), from, bytes); });
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
    ENTER_CONTEXT();
    REQUIRE(on_device(from, bytes));
    TRY(capture_status());
    counts.copies_to_host++;
    return enqueue(nullptr, [=] { memcpy(to, host_pointer(from), bytes); });
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
    return cuMemcpyDtoDAsync(to, from, bytes, nullptr);
}

template <class Word>
static CUresult fill(CUdeviceptr to, Word value, size_t count) {
    ENTER_CONTEXT();
    REQUIRE(on_device(to, count * sizeof value) && to % sizeof value == 0);
    return enqueue(nullptr, [=] { std::fill_n(reinterpret_cast<Word *>(to), count, value); });
}

CUresult cuMemsetD8(CUdeviceptr to, uint8_t value, size_t count) { return fill(to, value, count); }
CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t count) {
    return fill(to, value, count);
}
