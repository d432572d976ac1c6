# A tile's result on its way to memory, past the caches. The loop that adds up the next tile's
# terms sends it a little at a time, so that the stores and the arithmetic overlap.
from cyloss._kernels.vector cimport LANES, STREAMING_PAYS, real, stream_items, stream_vector, vec


ctypedef struct Backlog:
    const real* source
    real* target  # aligned to a vector
    Py_ssize_t count


cdef inline void send_vectors(Backlog* backlog, int vectors) noexcept nogil:
    cdef int i
    if STREAMING_PAYS and backlog.count >= vectors * LANES:
        for i in range(vectors):
            stream_vector(backlog.target + i * LANES, backlog.source + i * LANES)
        backlog.source += vectors * LANES
        backlog.target += vectors * LANES
        backlog.count -= vectors * LANES


cdef inline void send_rest(Backlog* backlog) noexcept nogil:
    if backlog.count:
        stream_items(backlog.target, backlog.source, backlog.count)
    backlog.count = 0


cdef inline void send_later(
    Backlog* backlog, real* target, const real* source, Py_ssize_t count
) noexcept nogil:
    """`source` must stay as it is until the next call, or `send_rest`."""
    cdef Py_ssize_t head = min(<Py_ssize_t>(-<size_t>target % sizeof(vec) // sizeof(real)), count)
    send_rest(backlog)
    stream_items(target, source, head)
    backlog[0] = Backlog(source + head, target + head, count - head)
