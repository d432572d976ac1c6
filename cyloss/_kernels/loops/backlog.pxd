# Copies a tile's finished result to the output a little at a time, bypassing the cache.
#
# Non-temporal stores wait on memory, so a tile's result is not written out at once. It stays in a
# buffer, and the part still to be copied is the backlog. The loops that compute the next tile
# copy a few vectors in each iteration, so that the stores and the arithmetic overlap.
from cyloss._kernels.vector cimport (
    LANES, NONTEMPORAL_PAYS, copy_nontemporal, copy_vector_nontemporal, items_to_boundary, real,
)


ctypedef struct Backlog:
    const real* source
    real* target  # aligned to a vector
    Py_ssize_t count  # reals left to copy


cdef inline void send_vectors(Backlog* backlog, int vectors) noexcept nogil:
    """Copies that many vectors of the backlog, or nothing if fewer are left."""
    cdef int i
    if NONTEMPORAL_PAYS and backlog.count >= vectors * LANES:
        for i in range(vectors):
            copy_vector_nontemporal(backlog.target + i * LANES, backlog.source + i * LANES)
        backlog.source += vectors * LANES
        backlog.target += vectors * LANES
        backlog.count -= vectors * LANES


cdef inline void flush_backlog(Backlog* backlog) noexcept nogil:
    if backlog.count:
        copy_nontemporal(backlog.target, backlog.source, backlog.count)
    backlog.count = 0


cdef inline void start_backlog(
    Backlog* backlog, real* target, const real* source, Py_ssize_t count
) noexcept nogil:
    """Flushes the backlog, and starts a new one. `source` must not change until the next flush."""
    cdef Py_ssize_t head = min(items_to_boundary(target), count)
    flush_backlog(backlog)
    copy_nontemporal(target, source, head)
    backlog[0] = Backlog(source + head, target + head, count - head)
