/* Applies one vector primitive to the reals on standard input: vector_probe NAME [HIGH LOW] */
#include <stdio.h>
#include <stdlib.h>

#include "vector_cap.h"
#include "vector_convert.h"
#include "vector_math.h"

#define BLOCK (LANES * LANES)
#define IS(candidate) (strcmp(name, #candidate) == 0)

static vec apply(const char *name, vec x, real high, real low) {
    uint16_t rounded[LANES];
    wide_sum sum;
    vec other;
    if (IS(exp_nonpositive)) return exp_nonpositive(x);
    if (IS(expm1_nonpositive)) return expm1_nonpositive(x);
    if (IS(exp_below)) return exp_below(x, splat(high), &other);
    if (IS(cap_gap)) return half_gap_under_cap(x, splat(low), high, 2 / (double)high, &other);
    if (IS(cap_slope)) return half_gap_under_cap(x, x, high, 2 / (double)high, &other), other;
    if (IS(exp_any)) return exp_any(x);
    if (IS(log_nonnegative)) return log_nonnegative(x);
    if (IS(log_probability)) return log_probability(x);
    if (IS(likelihood_of_0)) return log_likelihood(x, splat(0));
    if (IS(likelihood_of_1)) return log_likelihood(x, splat(1));
    if (IS(log_one_plus)) return log_one_plus(x);
    if (IS(log1p_unit)) return log1p_unit(x);
    if (IS(log_over_one)) return log_over(splat(1) + x, splat(1), x);
    if (IS(log_over_half)) return log_over(splat(1), splat(0.5), x);
    if (IS(exp2_of_product)) return exp2_of_product(x, splat(high), splat(low));
    if (IS(power_unit)) return power_unit(x, splat(high), splat(low));
    if (IS(float16)) return store_float16(rounded, x), load_float16(rounded);
    if (IS(bfloat16)) return store_bfloat16(rounded, x), load_bfloat16(rounded);
    if (IS(max_of_lanes)) return splat(max_of_lanes(x));
    if (IS(sum_of_lanes)) return splat(sum_of_lanes(x));
    if (IS(wide_sum)) return wide_clear(&sum), wide_add(&sum, x), splat((real)wide_total(&sum));
    exit(2);
}

int main(int count, char **arguments) {
    const char *name = arguments[1];
    real high = count > 2 ? atof(arguments[2]) : 0, low = count > 3 ? atof(arguments[3]) : 0;
    real in[BLOCK], out[BLOCK] = {0};
    int width = (unsigned)high % PIECE_LANES;
    while (fread(in, sizeof in, 1, stdin) == 1) {
        for (int i = 0; i < LANES; i++) {
            if (IS(short_rows_to_vectors))
                short_rows_to_vectors(out, LANES, in, width);
            else if (IS(vectors_to_short_rows))
                vectors_to_short_rows(in, LANES, out, width);
            else if (!IS(rows_to_vectors) && !IS(vectors_to_rows))
                store(out + i * LANES, apply(name, load(in + i * LANES), high, low));
            else if (i % PIECE_LANES == 0 && IS(rows_to_vectors))
                rows_to_vectors(out + i * LANES, LANES, in + i, LANES);
            else if (i % PIECE_LANES == 0)
                vectors_to_rows(in + i * LANES, LANES, out + i, LANES);
        }
        fwrite(out, sizeof out, 1, stdout);
    }
    return 0;
}
