#pragma once

#include <functional>

#include "api.h"

// Work on the default stream happens at once, and on any other only when something waits for it.
CUresult enqueue(CUstream stream, std::function<void()> work);
void finish_streams_of(CUcontext context);

// If the stream is capturing a graph, keeps `submit` for each replay's stream, and says so.
bool capture(CUstream stream, std::function<CUresult(CUstream)> submit);
// For a call that only a relaxed thread may make during a capture: one that allocates, frees, loads
// a module or waits. A refusal also spoils the capture.
CUresult capture_status();
// For a call that nobody may make on a stream that is capturing.
CUresult capture_status(CUstream stream);
