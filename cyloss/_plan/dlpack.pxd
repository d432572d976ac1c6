# Declares what view.pyx reads of a DLPack capsule. The names and numbers are those of dlpack.h.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint64_t


ctypedef struct DLTensor:
    char* data
    int32_t device_type, device_id, ndim
    uint8_t dtype_code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # in elements; NULL for C order
    uint64_t byte_offset

cpdef enum:
    CPU_DEVICE = 1
    CUDA_DEVICE = 2
    PINNED_DEVICE = 3
    BFLOAT = 4
    READ_ONLY = 1


cpdef array_of_capsule(capsule)
