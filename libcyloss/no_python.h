/* The part of library.pyx that Cython cannot express. */

#ifdef _WIN32
#include <windows.h>
#endif

void cyloss_start(void);

/* The loader runs this before any thread can make a call. */
__attribute__((constructor)) static void start_on_loading(void) {
#ifdef _WIN32 /* keep the DLL loaded, as build.py's `-z nodelete` does elsewhere */
    HMODULE pinned;
    GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS,
                       (const char *)cyloss_start, &pinned);
#endif
    cyloss_start();
}

/* Around a `prange`, Cython releases the GIL if the thread holds it. There is none to hold here. */
#define PyGILState_Check() 0
#undef _PyThreadState_UncheckedGet
#define _PyThreadState_UncheckedGet() NULL
#define PyThreadState_Swap(state) NULL
#define PyEval_SaveThread() NULL
#define PyEval_RestoreThread(state) ((void)(state))

/* Other processors have only the baseline kernels. */
#ifndef __x86_64__
#define cyloss_kernels_avx2_f32 cyloss_kernels_baseline_f32
#define cyloss_kernels_avx2_f64 cyloss_kernels_baseline_f64
#define cyloss_kernels_avx512_f32 cyloss_kernels_baseline_f32
#define cyloss_kernels_avx512_f64 cyloss_kernels_baseline_f64
#endif
