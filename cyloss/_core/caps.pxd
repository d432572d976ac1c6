# Derives the constants with which both devices apply a small soft cap in float32. Each device's
# formulas/small_caps file explains the method.
from libc.math cimport M_LOG2E
from libc.string cimport memset


cdef enum:
    CAP_TERMS = 8

# A member that ends in `_low` holds the digits that were rounded off the member before it.
ctypedef struct Cap:
    float edge  # where the two formulas meet; 0 if there is no cap, or if it needs double
    float rate
    float[CAP_TERMS] series  # the first term holds what was rounded off `rate`
    float bound, bound_low, inverse_square_bound, decay, decay_low


cdef inline void set_cap(Cap* cap, double softcap, double temperature) noexcept nogil:
    """Fills `cap`. Only a small cap suits float32, since the error grows with the cap."""
    cdef double reach = softcap * temperature  # the cap, in the units of the logits as given
    memset(cap, 0, sizeof(Cap))
    # The limits on `reach` keep the series' terms among float32's normal numbers.
    if not (1 <= softcap <= 64 and 1 / 256.0 <= reach <= 128):
        return
    # A minimax fit, lowest power first: tanh(u) = u + u^3 P(u^2) within 5e-9, up to the edge.
    cdef double[CAP_TERMS - 1] fit = [
        -0.33333196902, 0.13330754876, -0.05378821865, 0.02123557217, -0.00759095792,
        0.00205107871, -0.00028889655,
    ]
    cdef double rate = M_LOG2E / temperature, bound = M_LOG2E * softcap
    cdef double decay = -2 * M_LOG2E / reach, factor = rate
    cdef int i
    # From here on, the outer formula's exponential is below 1/8, which halves its rounding error.
    cap.edge = 1.0625 * reach
    cap.rate, cap.bound, cap.decay = rate, bound, decay
    cap.series[0], cap.bound_low = rate - cap.rate, bound - cap.bound
    cap.decay_low, cap.inverse_square_bound = decay - cap.decay, 1 / (bound * bound)
    for i in range(1, CAP_TERMS):
        factor /= reach * reach
        cap.series[i] = factor * fit[i - 1]
