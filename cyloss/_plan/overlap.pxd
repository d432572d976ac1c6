# Finds out whether views share memory.
from cpython.module cimport PyImport_ImportModule
from libc.stdlib cimport llabs

from cyloss._plan.view cimport View


cdef enum:
    OVERLAP_WORK = 10000  # `max_work` for np.may_share_memory; it takes under a millisecond


cdef inline object numpy():
    return PyImport_ImportModule("numpy")  # a .pxd has no imports of its own


cdef inline char* bound(View view, bint upper) noexcept:
    """Returns the view's lowest address or, if `upper`, the address just past its last byte."""
    cdef char* address = view.data + (view.itemsize if upper else 0)
    cdef int axis
    for axis in range(view.ndim):
        if (view.steps[axis] > 0) == upper:
            address += (view.lengths[axis] - 1) * view.steps[axis]
    return address


cdef inline object footprint(View view):
    """Returns a NumPy array at the view's addresses, for overlap tests. It must never be read."""
    from types import SimpleNamespace
    axes = [axis for axis in range(view.ndim) if view.lengths[axis] > 1]
    return numpy().asarray(SimpleNamespace(__array_interface__={
        "version": 3, "typestr": f"|V{view.itemsize}", "data": (view.address, True),
        "shape": tuple([view.lengths[axis] for axis in axes]),
        "strides": tuple([view.steps[axis] for axis in axes]),
    }))


cdef inline bint is_nested(View view) noexcept:
    """Whether each axis steps over all those with smaller strides, as in a slice or transpose."""
    cdef Py_ssize_t extent
    cdef int axis, other
    for axis in range(view.ndim):
        extent = view.itemsize
        for other in range(view.ndim):
            if other != axis and llabs(view.steps[other]) <= llabs(view.steps[axis]):
                extent += (view.lengths[other] - 1) * llabs(view.steps[other])
        if view.lengths[axis] > 1 and llabs(view.steps[axis]) < extent:
            return False
    return True


cdef inline bint overlaps_itself(View view) except -1:
    if view.size() == 0 or is_nested(view):
        return False
    # If two elements overlap, so do two of which one has index 0 on the first axis they differ in.
    array = footprint(view)
    while array.ndim:
        if numpy().shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


cdef inline bint overlaps(View view, View other) except -1:
    """Whether two views share memory. Strides too tangled to decide quickly count as yes."""
    return (
        other is not None and view.on_device == other.on_device
        and view.size() != 0 and other.size() != 0
        and bound(view, False) < bound(other, True) and bound(other, False) < bound(view, True)
        and numpy().may_share_memory(footprint(view), footprint(other), <int>OVERLAP_WORK)
    )


cdef inline bint coincide(View view, View other) noexcept:
    cdef int axis
    if view.data != other.data or view.code != other.code or view.ndim != other.ndim:
        return False
    for axis in range(view.ndim):
        if view.lengths[axis] != other.lengths[axis] or view.steps[axis] != other.steps[axis]:
            return False
    return True


cdef inline bint share_memory(View a, View b) except -1:
    """Whether two views share memory. Unlike `overlaps` it is exact, however long that takes."""
    return overlaps(a, b) and numpy().shares_memory(footprint(a), footprint(b))
