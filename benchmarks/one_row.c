/* Calls the C-level API for one row at a time, on one thread, as a consumer's own loop would. */
#ifdef LIBCYLOSS
#include <libcyloss.h>
int bind_cyloss(void) { return 0; }
#else
#include <cyloss.h>
int bind_cyloss(void) { return cyloss_import(); }
#endif
#include <stddef.h>

/* Returns the sum of the rows' losses, or NaN if a call fails. */
#define DEFINE_EACH_ROW(real, suffix)                                                           \
    double each_row##suffix(const real *logits, const int64_t *labels, ptrdiff_t rows,          \
                            ptrdiff_t classes, real *grad) {                                    \
        cyloss_options options = cyloss_default_options();                                      \
        double loss, total = 0;                                                                 \
        options.threads = 1;                                                                    \
        for (ptrdiff_t row = 0; row < rows; row++, logits += classes, grad += classes) {        \
            if (cyloss_softmax_cross_entropy##suffix(logits, &labels[row], NULL, 1, classes, 1, \
                                                     &options, &loss, NULL, grad, NULL))        \
                return NAN;                                                                     \
            total += loss;                                                                      \
        }                                                                                       \
        return total;                                                                           \
    }

DEFINE_EACH_ROW(float, _f32)
DEFINE_EACH_ROW(double, _f64)
