// Streams that are as late as CUDA allows, so that a missing wait reads stale data.
#include "streams.h"

#include <chrono>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "contexts.h"

using Clock = std::chrono::steady_clock;

struct CUgraph_st {
    std::vector<std::function<CUresult(CUstream)>> nodes;
    bool is_spoilt = false;
};

struct CUstream_st {
    CUcontext context;
    bool blocks_default_stream;
    std::vector<std::function<void()>> pending;
    CUgraph graph = nullptr;  // that it is capturing

    void finish() {
        for (auto &work : pending) work();
        pending.clear();
    }
};

struct CUevent_st {
    CUstream stream = nullptr;
    std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();
};

static auto &streams = *new std::set<CUstream>;

static thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static bool is_default(CUstream stream) {
    return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

CUresult enqueue(CUstream stream, std::function<void()> work) {
    if (is_default(stream)) {
        for (CUstream other : streams)
            if (other->context == current_context() && other->blocks_default_stream) {
                TRY(capture_status(other));
                other->finish();
            }
        work();
    } else if (streams.contains(stream)) {
        TRY(capture_status(stream));  // A graph here holds only launches.
        stream->pending.push_back(std::move(work));
    } else {
        return CUDA_ERROR_INVALID_HANDLE;
    }
    return CUDA_SUCCESS;
}

void finish_streams_of(CUcontext context) {
    for (CUstream stream : streams)
        if (stream->context == context) stream->finish();
}

CUresult cuCtxSynchronize() {
    ENTER_CONTEXT();
    for (CUstream stream : streams) TRY(capture_status(stream));
    counts.waits++;
    finish_streams_of(current_context());
    return context_status();
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER_CONTEXT();
    *stream = new CUstream_st{current_context(), !(flags & CU_STREAM_NON_BLOCKING), {}};
    streams.insert(*stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    ENTER_DRIVER();
    if (!streams.erase(stream)) return CUDA_ERROR_INVALID_HANDLE;
    stream->finish();
    delete stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER_DRIVER();
    TRY(capture_status());
    TRY(capture_status(stream));
    counts.waits++;
    if (is_default(stream)) {
        TRY(context_status());
        return enqueue(stream, [] {});
    }
    if (!streams.contains(stream)) return CUDA_ERROR_INVALID_HANDLE;
    stream->finish();
    return stream->context->fault;
}

static CUresult reach(CUevent event) {
    if (streams.contains(event->stream)) event->stream->finish();
    return context_status();
}

CUresult cuStreamWaitEvent(CUstream, CUevent event, unsigned) {
    ENTER_CONTEXT();
    return reach(event);
}

CUresult cuEventCreate(CUevent *event, unsigned) {
    ENTER_CONTEXT();
    *event = new CUevent_st;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER_CONTEXT();
    event->stream = stream;
    return enqueue(stream, [time = event->time] { *time = Clock::now(); });
}

CUresult cuEventSynchronize(CUevent event) {
    ENTER_CONTEXT();
    TRY(capture_status());
    counts.waits++;
    return reach(event);
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    ENTER_CONTEXT();
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return CUDA_SUCCESS;
}

bool capture(CUstream stream, std::function<CUresult(CUstream)> submit) {
    if (!streams.contains(stream) || !stream->graph) return false;
    stream->graph->nodes.push_back(std::move(submit));
    return true;
}

CUresult capture_status(CUstream stream) {
    if (!streams.contains(stream) || !stream->graph) return CUDA_SUCCESS;
    stream->graph->is_spoilt = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult capture_status() {
    if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
        for (CUstream stream : streams) TRY(capture_status(stream));
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    std::swap(*mode, capture_mode);
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status_of_stream) {
    ENTER_CONTEXT();
    if (!is_default(stream) && !streams.contains(stream)) return CUDA_ERROR_INVALID_HANDLE;
    *status_of_stream = CUstreamCaptureStatus(!is_default(stream) && stream->graph);
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    ENTER_CONTEXT();
    stream->graph = new CUgraph_st;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    ENTER_CONTEXT();
    *graph = std::exchange(stream->graph, nullptr);
    return (*graph)->is_spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *runnable, CUgraph graph, unsigned long long) {
    *runnable = reinterpret_cast<CUgraphExec>(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec runnable, CUstream stream) {
    ENTER_CONTEXT();
    for (auto &submit : reinterpret_cast<CUgraph>(runnable)->nodes) TRY(submit(stream));
    return CUDA_SUCCESS;
}
