# Implements the C-level API. Each exported function only calls `call`. The file of those
# functions includes this one, since libcyloss can import no module.
from cyloss._core.operations cimport Operation
from cyloss._core.problem cimport BAD_INPUT, DONE, NO_MEMORY, Dtype, Resources, Status
from cyloss._cpu cimport (
    STATUS_BAD_CLASS_WEIGHT, STATUS_BAD_LABEL, STATUS_BAD_OPTION, STATUS_BAD_PREDICTION,
    STATUS_BAD_SIZE, STATUS_BAD_TARGET, STATUS_BAD_WEIGHT, STATUS_NO_MEMORY, STATUS_NOT_IMPORTED,
    STATUS_NULL_ARGUMENT, STATUS_OK, STATUS_OVERLAP, Options,
)
from cyloss._host.from_pointers cimport Call, Pointers, read_call, report_fault

include "cyloss/_host/dispatch.pxi"
include "cyloss/_host/threads.pxi"

cdef enum:
    STACK_WORKSPACE = 48 << 10  # bytes; enough that a C call on one thread never allocates

cdef int start_status  # every call returns this if libcyloss could not set itself up


cdef inline int call(
    Operation operation, Dtype dtype, const Options* options, Pointers pointers
) noexcept nogil:
    """Checks and runs a call of any exported function, and returns its status."""
    cdef char[STACK_WORKSPACE] workspace
    cdef Resources resources = Resources(1, spread, &workspace[0], STACK_WORKSPACE)
    cdef Status status
    cdef double loss
    cdef Call checked
    cdef int refusal = read_call(&checked, operation, dtype, options, &pointers) or start_status
    if refusal != STATUS_OK:
        return refusal
    choose_threads(&resources, checked.elements, checked.threads)
    status = run(&checked.problem, &resources, &loss)
    if status == BAD_INPUT:
        return report_fault(&checked.problem, pointers.bad_index)
    if status != DONE:
        return STATUS_NO_MEMORY if status == NO_MEMORY else STATUS_BAD_OPTION
    if pointers.loss != NULL:
        pointers.loss[0] = loss
    return STATUS_OK


cdef const char* status_message(int status) noexcept nogil:
    if status == STATUS_OK:
        return "success"
    if status == STATUS_NULL_ARGUMENT:
        return "an input is NULL, or labels and targets were both given"
    if status == STATUS_BAD_SIZE:
        return "a size is negative, or the sizes' product is too large"
    if status == STATUS_BAD_OPTION:
        return (
            "the option at byte offset bad_index is out of range or not for this function; "
            "if that is -1, an output does not suit the reduction, or CYLOSS_SIMD is unknown"
        )
    if status == STATUS_OVERLAP:
        return "an output overlaps another array, other than by being the prediction"
    if status == STATUS_NO_MEMORY:
        return "the workspace could not be allocated"
    if status == STATUS_BAD_PREDICTION:
        return "a probability is outside [0, 1]"
    if status == STATUS_BAD_TARGET:
        return "a target is negative, not finite, or above 1 in an elementwise loss"
    if status == STATUS_BAD_LABEL:
        return "a label names no class"
    if status == STATUS_BAD_WEIGHT:
        return "a weight or sample_weight is negative or not finite"
    if status == STATUS_BAD_CLASS_WEIGHT:
        return "a class_weight or pos_weight is negative or not finite"
    if status == STATUS_NOT_IMPORTED:
        return "cyloss_import() has not been called in this source file"
    return "unknown status"
