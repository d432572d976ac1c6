/* A CUDA driver whose calls do nothing, so that only the host's own work takes time. These are the
 * functions whose answers matter. host_time.py adds the others, which all report success. */
#include <string.h>

static __thread size_t contexts[16];
static __thread int depth;
static size_t next_address = 1 << 20;
long launches;

int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGetName(char *name) { return strcpy(name, "a driver that does nothing"), 0; }
int cuDeviceTotalMem_v2(size_t *bytes) { return *bytes = (size_t)80 << 30, 0; }

/* An H100's multiprocessors and shared memory, and a plausible answer for the rest. */
int cuDeviceGetAttribute(int *value, int attribute) {
    return *value = attribute == 16 ? 132 : attribute == 97 ? 232448 : 32, 0;
}

int cuDeviceComputeCapability(int *major, int *minor) { return *major = 9, *minor = 0; }
int cuDevicePrimaryCtxRetain(size_t *context) { return *context = 1, 0; }
int cuCtxPushCurrent_v2(size_t context) { return contexts[++depth] = context, 0; }
int cuCtxPopCurrent_v2(size_t *context) { return *context = contexts[depth--], 0; }
int cuCtxGetCurrent(size_t *context) { return *context = contexts[depth], 0; }
int cuCtxGetDevice(int *device) { return *device = 0, depth ? 0 : 201; }
int cuModuleGetFunction(size_t *function) { return *function = 1, 0; }
int cuStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cuLaunchKernel(void) { return launches++, 0; }

int cuMemAlloc_v2(size_t *address, size_t bytes) {
    return *address = next_address, next_address += (bytes + 511) / 512 * 512, 0;
}

/* Attribute 1 is the pointer's context, and 9 its device. */
int cuPointerGetAttribute(void *answer, int attribute) {
    if (attribute == 1) *(size_t *)answer = 1;
    if (attribute == 9) *(int *)answer = 0;
    return 0;
}
