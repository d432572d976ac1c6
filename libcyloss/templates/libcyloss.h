/* libcyloss @VERSION@: classification losses and their gradients, for C and C++.
 *
 * There is no set-up call, and any thread may call any function. Each function exists for float
 * (_f32) and double (_f64), and returns a CYLOSS_STATUS. Arrays are contiguous, in C order. NULL
 * options mean the defaults, and a NULL output is skipped. cyloss's docs/c-api.md has the details.
 */
#ifndef LIBCYLOSS_H
#define LIBCYLOSS_H

#ifdef CYLOSS_H
#error "include either libcyloss.h or cyloss.h in a source file, not both"
#endif

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

@TYPES@

/* Both return static strings. */
const char *cyloss_version(void);
const char *cyloss_status_message(int status);

/* Does what cyloss_default_options does, for languages that cannot call an inline function. `size`
 * is the size of the caller's struct, and no byte beyond that is written. */
void cyloss_init_options(cyloss_options *options, size_t size);

@PROTOTYPES@

#ifdef __cplusplus
}
#endif

#endif
