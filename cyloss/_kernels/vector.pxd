# Declares the SIMD primitives of the vector*.h headers to Cython, and adds a few helpers.
#
# A `real` is the working precision, and a `vec` holds LANES of them. Cython takes a `vec` for a
# float and a `mask` for an int, while the C compiler sees vector types. So `a * b + c` is vector
# code, but a constant needs `splat` and a branch needs `choose`.
from libc.stdint cimport uint16_t


cdef extern from "vector.h" nogil:
    ctypedef float real
    ctypedef float vec
    ctypedef int mask
    ctypedef struct wide_sum:
        pass

    enum:
        LANES
        IN_FLIGHT
        BATCH
        PAGE_REALS
        PIECE_LANES
    const real REAL_MAX
    const real REAL_MIN
    const bint HAS_FMA

    void assume(bint fact)
    void prefetch(const void* address)
    vec splat(real x)
    vec load(const real* source)
    void store(real* target, vec v)

    vec lane_numbers()
    mask no_lanes()
    mask last_lanes(Py_ssize_t count)
    mask less(vec a, vec b)
    mask at_most(vec a, vec b)
    mask equal(vec a, vec b)
    mask equal_or_nan(vec a, vec b)
    mask above_or_nan(vec a, vec b)
    mask nonzero(vec a)
    bint any_lane(mask m)
    vec only(mask where, vec v)
    vec unless(mask where, vec v)
    vec choose(mask where, vec yes, vec no)
    vec choose_by_sign(vec of, vec negative, vec positive)
    vec only_if_negative(vec of, vec v)
    vec nan_if(mask where, vec v)

    vec maximum(vec bound, vec v)
    vec minimum(vec bound, vec v)
    vec magnitude(vec v)
    vec minus_magnitude(vec v)
    vec times_sign_of(vec v, vec of)
    vec negated_if(vec flag, vec v)
    vec mul_add(vec a, vec b, vec c)

    real first_lane(vec v)
    real sum_of_lanes(vec v)
    real sum_in_order(vec v)
    real max_of_lanes(vec v)
    void wide_clear(wide_sum* total)
    void wide_add(wide_sum* total, vec v)
    double wide_total(const wide_sum* total)


cdef extern from "vector_math.h" nogil:
    const real FLUSH_EDGE
    vec exp_nonpositive(vec x)
    vec exp_subnormal(vec x)
    vec exp_below(vec x, vec top, vec* z)
    vec exp2_of_product(vec x, vec high, vec low)
    vec lifted_exp2_of_product(vec x, vec high, vec low, int lift)
    vec exp2_of_sum(vec exact, vec rest)
    vec expm1_nonpositive(vec x)
    vec exp_any(vec x)
    vec log_nonnegative(vec x)
    vec log_probability(vec x)
    vec log_likelihood(vec p, vec outcome)
    vec log_one_plus(vec x)
    vec log_over(vec sum, vec base, vec excess)
    vec log1p_unit(vec x)
    vec power_unit(vec x, vec high, vec low)


cdef extern from "vector_cap.h" nogil:
    vec half_gap_under_cap(vec x, vec top, double cap, double rate, vec* slope)


cdef extern from "vector_convert.h" nogil:
    const bint NONTEMPORAL_PAYS
    vec load_float16(const uint16_t* source)
    vec load_bfloat16(const uint16_t* source)
    void store_float16(uint16_t* target, vec v)
    void store_bfloat16(uint16_t* target, vec v)
    vec load_last(const real* source, Py_ssize_t count)
    void store_last(real* target, Py_ssize_t count, vec v)
    void copy_vector_nontemporal(real* target, const real* source)
    void copy_nontemporal(real* target, const real* source, Py_ssize_t count)
    void nontemporal_fence()
    void rows_to_vectors(real* vectors, Py_ssize_t step, const real* rows, Py_ssize_t pitch)
    void vectors_to_rows(const real* vectors, Py_ssize_t step, real* rows, Py_ssize_t pitch)
    void short_rows_to_vectors(real* vectors, Py_ssize_t step, const real* rows, int width)
    void vectors_to_short_rows(const real* vectors, Py_ssize_t step, real* rows, int width)


cdef enum:
    CACHE_LINE = 64
    SIDE_BY_SIDE = 2  # vectors of samples handled at once; their sums and tops fit in registers


cdef inline vec term(vec coefficient, vec v) noexcept nogil:
    """Returns coefficient * v, but 0 for a zero coefficient even if v is infinite or NaN."""
    return only(nonzero(coefficient), coefficient * v)


cdef inline mask outside(vec v, real lowest, real highest) noexcept nogil:
    """Marks the lanes that are outside [lowest, highest] or NaN."""
    return less(v, splat(lowest)) | above_or_nan(v, splat(highest))


cdef inline Py_ssize_t divide_up(Py_ssize_t count, Py_ssize_t step) noexcept nogil:
    return (count + step - 1) // step


cdef inline Py_ssize_t round_up(Py_ssize_t count, Py_ssize_t step) noexcept nogil:
    return divide_up(count, step) * step


cdef inline Py_ssize_t items_to_boundary(const real* address) noexcept nogil:
    """Returns how many reals lie before the next address that is aligned to a vector."""
    return -<size_t>address % sizeof(vec) // sizeof(real)


cdef inline void prefetch_bytes(const char* first, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t line
    for line in range(divide_up(count, CACHE_LINE)):
        prefetch(first + line * CACHE_LINE)


cdef inline void prefetch_batch(const char* batch) noexcept nogil:
    prefetch_bytes(batch, BATCH * sizeof(real))
