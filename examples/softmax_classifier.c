/* Trains a softmax classifier with libcyloss, by gradient descent.
 *
 * The input is the numbers of rows, features and classes, and then each row's label and features.
 *
 *     make install-lib PREFIX=$HOME/.local
 *     export PKG_CONFIG_PATH=$HOME/.local/lib/pkgconfig
 *     cc examples/softmax_classifier.c -o classifier $(pkg-config --cflags --libs cyloss) \
 *         -Wl,-rpath,$HOME/.local/lib
 *     echo "4 2 2   0 1 0   0 2 0   1 0 1   1 0 3" | ./classifier
 */
#include <libcyloss.h>
#include <stdio.h>
#include <stdlib.h>

enum { STEPS = 100 };
static const double LEARNING_RATE = 0.5, LABEL_SMOOTHING = 0.05;

typedef struct {
    ptrdiff_t rows, features, classes;
    double *x; /* rows by features; the last feature is 1, for the bias */
    int64_t *labels;
} Data;

static void fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(EXIT_FAILURE);
}

static void *zeros(ptrdiff_t rows, ptrdiff_t columns, size_t item) {
    void *memory = calloc((size_t)(rows * columns), item);
    if (!memory) fail("out of memory");
    return memory;
}

static Data read_data(void) {
    int rows, features, classes, label;
    int numbers = scanf("%d %d %d", &rows, &features, &classes);
    if (numbers != 3 || rows < 1 || features < 1 || classes < 1)
        fail("expected the numbers of rows, features and classes");
    Data data = {rows, (ptrdiff_t)features + 1, classes, NULL, zeros(rows, 1, sizeof(int64_t))};
    data.x = zeros(rows, data.features, sizeof(double));
    for (ptrdiff_t row = 0; row < rows; row++) {
        double *x = data.x + row * data.features;
        if (scanf("%d", &label) != 1) fail("expected a label");
        for (int f = 0; f < features; f++)
            if (scanf("%lf", &x[f]) != 1) fail("expected a feature");
        data.labels[row] = label;
        x[features] = 1;
    }
    return data;
}

static void predict(const Data *data, const double *weights, double *logits) {
    for (ptrdiff_t row = 0; row < data->rows; row++)
        for (ptrdiff_t c = 0; c < data->classes; c++) {
            double sum = 0;
            for (ptrdiff_t f = 0; f < data->features; f++)
                sum += data->x[row * data->features + f] * weights[c * data->features + f];
            logits[row * data->classes + c] = sum;
        }
}

static void descend(const Data *data, const double *grad, double *weights) {
    for (ptrdiff_t row = 0; row < data->rows; row++)
        for (ptrdiff_t c = 0; c < data->classes; c++)
            for (ptrdiff_t f = 0; f < data->features; f++)
                weights[c * data->features + f] -= LEARNING_RATE * grad[row * data->classes + c] *
                                                   data->x[row * data->features + f];
}

static void check(int status, ptrdiff_t bad_row) {
    if (status == CYLOSS_STATUS_BAD_LABEL) fprintf(stderr, "row %td: ", bad_row);
    if (status != CYLOSS_STATUS_OK) fail(cyloss_status_message(status));
}

int main(void) {
    Data data = read_data();
    double *weights = zeros(data.classes, data.features, sizeof(double));
    double *logits = zeros(data.rows, data.classes, sizeof(double));
    int64_t *ranks = zeros(data.rows, 1, sizeof(int64_t));
    cyloss_options options = cyloss_default_options();
    ptrdiff_t bad_row, right = 0;
    double loss;
    int status;

    options.label_smoothing = LABEL_SMOOTHING;
    for (int step = 0; step < STEPS; step++) {
        predict(&data, weights, logits);
        /* The gradient replaces the logits. */
        status = cyloss_softmax_cross_entropy_f64(
            logits, data.labels, NULL, data.rows, data.classes, 1, &options, &loss, NULL, logits,
            &bad_row);
        check(status, bad_row);
        descend(&data, logits, weights);
    }

    predict(&data, weights, logits);
    status = cyloss_label_scores_f64(logits, data.labels, data.rows, data.classes, 1, NULL, NULL,
                                     NULL, ranks, &bad_row);
    check(status, bad_row);
    for (ptrdiff_t row = 0; row < data.rows; row++) right += ranks[row] == 0;
    printf("loss %.12f, accuracy %.4f\n", loss, (double)right / (double)data.rows);

    free(ranks), free(logits), free(weights), free(data.labels), free(data.x);
    return EXIT_SUCCESS;
}
