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

@PROTOTYPES@

#ifdef __cplusplus
}
#endif

#endif
