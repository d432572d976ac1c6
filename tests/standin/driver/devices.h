#pragma once

#include "api.h"

constexpr int DEFAULT_SHARED_BYTES = 48 << 10;
constexpr int REGISTERS_PER_BLOCK = 64 << 10;

struct Device {
    const char *name;
    int major, minor;
    int multiprocessors;
    int threads_per_multiprocessor;
    int shared_bytes_per_multiprocessor;
    int shared_bytes_per_block;
    size_t memory_bytes;
    size_t used_bytes = 0;
    size_t usable_bytes = memory_bytes;  // less while a test plays a full device
};

constexpr int DEVICE_COUNT = 2;
extern Device devices[DEVICE_COUNT];
