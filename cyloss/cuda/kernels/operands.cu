// The strided copy kernel. It makes inputs dense and converts their dtype, and moves results into
// outputs that the other kernels cannot write directly.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common.cuh"

template <class T> INLINE T as(const unsigned char *item) {
    return *reinterpret_cast<const T *>(item);
}

INLINE index_t integer_value(const unsigned char *item, int dtype) {
    switch (dtype) {
    case BOOL: return *item != 0;
    case INT8: return as<signed char>(item);
    case INT16: return as<short>(item);
    case INT32: return as<int>(item);
    case UINT8: return *item;
    case UINT16: return as<unsigned short>(item);
    case UINT32: return as<unsigned>(item);
    default: return as<index_t>(item);
    }
}

INLINE double number_value(const unsigned char *item, int dtype) {
    switch (dtype) {
    case FLOAT16: return float(as<__half>(item));
    case BFLOAT16: return float(as<__nv_bfloat16>(item));
    case FLOAT32: return as<float>(item);
    case FLOAT64: return as<double>(item);
    case UINT64: return double(as<unsigned long long>(item));
    default: return double(integer_value(item, dtype));
    }
}

template <class T> INLINE void put(unsigned char *item, T v) { *reinterpret_cast<T *>(item) = v; }

INLINE void copy_item(const Copy &c, const unsigned char *source, unsigned char *target) {
    if (c.conversion == AS_IT_IS) {
        if (c.itemsize == 1) *target = *source;
        if (c.itemsize == 2) put(target, as<short>(source));
        if (c.itemsize == 4) put(target, as<int>(source));
        if (c.itemsize == 8) put(target, as<index_t>(source));
    } else if (c.conversion == TO_LABEL && c.dtype >= BOOL) {
        put(target, integer_value(source, c.dtype));
    } else if (c.conversion == TO_LABEL) {
        const double v = number_value(source, c.dtype);
        put(target, -0x1p63 <= v && v < 0x1p63 && v == floor(v) ? index_t(v) : c.not_a_label);
    } else {
        const double v = number_value(source, c.dtype);
        real rounded = real(v);
        if (c.conversion != TO_ANY_NUMBER && v < 0 && rounded == 0) rounded = -REAL_MIN;
        if (c.conversion == TO_UNIT_INTERVAL && v > 1 && rounded == 1) rounded = 1 + 0x1p-23f;
        put(target, rounded);
    }
}

KERNEL copy(const Copy c) {
    if (has_failed(c.skip_if_failed)) return;
    for (index_t position = first_position(); position < c.count; position += position_step()) {
        index_t remaining = position, source = 0, target = 0;
        for (int axis = 0; axis < c.ndim; axis++) {
            const index_t at = axis + 1 < c.ndim ? remaining % c.lengths[axis] : remaining;
            source += at * c.source_strides[axis];
            target += at * c.target_strides[axis];
            if (axis + 1 < c.ndim) remaining /= c.lengths[axis];
        }
        copy_item(c, c.source + source, c.target + target);
    }
}
