// What tests can ask of this driver and of no real one.
#include <utility>

#include "checker.h"
#include "contexts.h"
#include "devices.h"
#include "scheduler.h"

// Returns the previous amount.
EXPORT size_t standin_set_free_memory(int device, size_t bytes) {
    std::lock_guard lock(driver_mutex);
    size_t used = devices[device].used_bytes;
    return std::exchange(devices[device].usable_bytes, used + bytes) - used;
}

EXPORT void standin_run_backwards(bool backwards) {
    std::lock_guard lock(driver_mutex);
    run_backwards = backwards;
}

EXPORT void standin_forget_faults() {
    std::lock_guard lock(driver_mutex);
    forget_faults();
}

EXPORT void standin_watch(uintptr_t address, size_t bytes) {
    std::lock_guard lock(driver_mutex);
    watched = Range{address, bytes};
}

Counts counts;

EXPORT void standin_get_counts(Counts *copy) {
    std::lock_guard lock(driver_mutex);
    *copy = counts;
}
