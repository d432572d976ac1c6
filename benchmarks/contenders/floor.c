/* The memory traffic of a loss without its arithmetic. Sizes count 32-bit words. */

#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512F__)
#define BYTES 64
#define STREAM(to, v) _mm512_stream_si512((__m512i *)(to), (__m512i)(v))
#elif defined(__AVX__)
#define BYTES 32
#define STREAM(to, v) _mm256_stream_si256((__m256i *)(to), (__m256i)(v))
#elif defined(__SSE2__)
#define BYTES 16
#define STREAM(to, v) _mm_stream_si128((__m128i *)(to), (__m128i)(v))
#else
#define BYTES 16
#define STREAM(to, v) (*(to) = (v))
#endif
#ifdef __SSE2__
#include <immintrin.h>
#endif

typedef uint32_t words __attribute__((vector_size(BYTES), aligned(4)));
#define WORDS (BYTES / 4)

/* Either `dense` has the prediction's size, or `labels` are read. The loose ends are left out.
 * Returns the labels' checksum, so that the compiler cannot drop their reads. */
uint32_t pass(const uint32_t *prediction, const uint32_t *dense, uint32_t *out, ptrdiff_t size,
              const uint32_t *labels, ptrdiff_t labels_size, int bypasses_caches)
{
    ptrdiff_t first = -(size_t)out % BYTES / 4;
    uint32_t checksum = 0;
#pragma omp parallel
    {
#pragma omp for simd schedule(static) reduction(^ : checksum) nowait
        for (ptrdiff_t i = 0; i < labels_size; i++)
            checksum ^= labels[i];
#pragma omp for schedule(static) nowait
        for (ptrdiff_t i = first; i <= size - WORDS; i += WORDS) {
            words v = ~*(const words *)(prediction + i);
            if (dense) v ^= *(const words *)(dense + i);
            if (bypasses_caches)
                STREAM((words *)(out + i), v);
            else
                *(words *)(out + i) = v;
        }
    }
    return checksum;
}
