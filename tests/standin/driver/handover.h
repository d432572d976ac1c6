// Checks how blocks hand values in global memory to one another, and throws a Fault.
//
// A write reaches another block only through four steps, in this order: a fence and an atomic in
// the writer's block, then an atomic and a fence in the reader's. Within a block, each step must be
// taken by the thread that took the one before, or else come after a barrier.
#pragma once

#include "checker.h"
#include "range.h"

namespace handover {

void note_launch();
void note_new_block();
void note_barrier();
void note_fence(int thread);
void note_atomic(int thread);

// Only the reads of a block that has run an atomic are checked.
void check(Range bytes, Use use, int thread);

}  // namespace handover
