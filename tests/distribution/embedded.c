/* Embeds Python, then prints the smoothed cross entropy of a row of logits, and its gradient.
 *
 *     cc embedded.c -o embedded -I"$(python3 -c 'import cyloss; print(cyloss.get_include())')" \
 *         $(python3-config --includes --ldflags --embed)
 *     ./embedded 0 2.0 0.5 -1.0
 */
#include <cyloss.h>
#include <stdio.h>
#include <stdlib.h>

static int print_loss(int64_t label, double *logits, int classes) {
    cyloss_options options = cyloss_default_options();
    double loss, *grad = logits; /* in place */
    int status;

    options.label_smoothing = 0.1;
    status = cyloss_softmax_cross_entropy_f64(
        logits, &label, NULL, 1, classes, 1, &options, &loss, NULL, grad, NULL);
    if (status != CYLOSS_STATUS_OK) {
        fprintf(stderr, "%s\n", cyloss_status_message(status));
        return EXIT_FAILURE;
    }
    printf("%.17g\n", loss);
    for (int i = 0; i < classes; i++) printf("%.17g\n", grad[i]);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s LABEL LOGIT...\n", argv[0]);
        return EXIT_FAILURE;
    }
    int classes = argc - 2, result;
    double logits[classes];
    for (int i = 0; i < classes; i++) logits[i] = atof(argv[i + 2]);

    Py_Initialize();
    if (cyloss_import() < 0) {
        PyErr_Print();
        return EXIT_FAILURE;
    }
    Py_BEGIN_ALLOW_THREADS
    result = print_loss(atoll(argv[1]), logits, classes);
    Py_END_ALLOW_THREADS
    Py_Finalize();
    return result;
}
