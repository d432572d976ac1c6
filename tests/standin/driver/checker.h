// Checks each load and store of a kernel, and throws a Fault. The scheduler reports what orders
// them.
#pragma once

#include "range.h"
#include "scheduler.h"

// Room for the static shared arrays, and for the most dynamic shared memory that any GPU has.
constexpr int SHARED_SPACE_BYTES = DYNAMIC_SHARED_START + (256 << 10);

enum class Use { read, write };

extern Range watched;  // the memory whose reads are counted

void note_launch(const Launch &launch);
void note_new_block();
void note_barrier();

void check_global(uintptr_t address, size_t bytes, Use use);
void check_shared(uint32_t address, size_t bytes, Use use, int thread);
