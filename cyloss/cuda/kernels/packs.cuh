// Loads and stores of packs. A pack is 16 bytes of the prediction's dtype, and moves in one access
// if it is aligned.
#pragma once
#include "common.cuh"

constexpr int PACK = 16 / sizeof(Stored);  // items in a pack

#if CYLOSS_DTYPE < 2
using Word = unsigned;  // two items, so that they share a register
#else
using Word = Stored;
#endif

constexpr int WORDS = 16 / sizeof(Word);

struct alignas(16) Pack {
    Word words[WORDS];
};

template <class To, class From> INLINE To same_bits(const From &from) {
    To to;
    memcpy(static_cast<void *>(&to), &from, sizeof to);
    return to;
}

#if CYLOSS_DTYPE == 0
using Pair = __half2;
INLINE real low_of(Word word) { return __low2float(same_bits<Pair>(word)); }
INLINE real high_of(Word word) { return __high2float(same_bits<Pair>(word)); }
INLINE Word word_of(const real *v) { return same_bits<Word>(__floats2half2_rn(v[0], v[1])); }
#elif CYLOSS_DTYPE == 1
using Pair = __nv_bfloat162;
INLINE real low_of(Word word) { return __uint_as_float(word << 16); }
INLINE real high_of(Word word) { return __uint_as_float(word & 0xffff0000); }
INLINE Word word_of(const real *v) { return same_bits<Word>(__floats2bfloat162_rn(v[0], v[1])); }
#endif

#if CYLOSS_DTYPE < 2
INLINE real item_in(const Pack &pack, int i) {
    return i % 2 ? high_of(pack.words[i / 2]) : low_of(pack.words[i / 2]);
}

INLINE Word load_word(const Stored *items) {
    const unsigned short *halves = reinterpret_cast<const unsigned short *>(items);
    return halves[0] | Word(halves[1]) << 16;
}

INLINE void store_word(Stored *items, Word word) {
    unsigned short *halves = reinterpret_cast<unsigned short *>(items);
    halves[0] = word, halves[1] = word >> 16;
}
#else
INLINE real item_in(const Pack &pack, int i) { return pack.words[i]; }
INLINE Word word_of(const real *v) { return v[0]; }
INLINE Word load_word(const Stored *items) { return items[0]; }
INLINE void store_word(Stored *items, Word word) { items[0] = word; }
#endif

// The largest item, ignoring NaN.
INLINE real largest_in(const Pack &pack) {
#if CYLOSS_DTYPE < 2 && __CUDA_ARCH__ >= 800  // older GPUs cannot compare pairs
    Pair top = same_bits<Pair>(pack.words[0]);
#pragma unroll
    for (int i = 1; i < WORDS; i++) top = __hmax2(top, same_bits<Pair>(pack.words[i]));
    return fmax(low_of(same_bits<Word>(top)), high_of(same_bits<Word>(top)));
#else
    real top = item_in(pack, 0);
#pragma unroll
    for (int i = 1; i < PACK; i++) top = fmax(top, item_in(pack, i));
    return top;
#endif
}

INLINE bool is_within(const Pack &pack, real limit) {
    bool within = true;
#pragma unroll
    for (int i = 0; i < PACK; i++) within &= fabs(item_in(pack, i)) < limit;
    return within;
}

INLINE bool is_aligned(const void *address, int bytes = 16) {
    return reinterpret_cast<size_t>(address) % bytes == 0;
}

INLINE Pack load_pack(const Stored *items, bool aligned) {
    if (aligned) return *reinterpret_cast<const Pack *>(items);
    Pack pack;
#pragma unroll
    for (int i = 0; i < WORDS; i++) pack.words[i] = load_word(items + i * (PACK / WORDS));
    return pack;
}

INLINE void store_pack(Stored *items, bool aligned, const real (&v)[PACK]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < WORDS; i++) pack.words[i] = word_of(v + i * (PACK / WORDS));
    if (aligned) {
        *reinterpret_cast<Pack *>(items) = pack;
    } else {
#pragma unroll
        for (int i = 0; i < WORDS; i++) store_word(items + i * (PACK / WORDS), pack.words[i]);
    }
}

// Loads PACK items of a dtype other than the prediction's.
template <class T> INLINE void load_others(const T *items, real (&v)[PACK]) {
    struct alignas(sizeof(T) * PACK < 16 ? sizeof(T) * PACK : 16) Others {
        T items[PACK];
    };
    if (is_aligned(items, alignof(Others))) {
        const Others others = *reinterpret_cast<const Others *>(items);
#pragma unroll
        for (int i = 0; i < PACK; i++) v[i] = others.items[i];
    } else {
#pragma unroll
        for (int i = 0; i < PACK; i++) v[i] = items[i];
    }
}

// Loads a pack as reals. Pass `aligned` if the address is known to be, to skip the check.
INLINE void load_stored(const Stored *items, bool aligned, real (&v)[PACK]) {
    const Pack pack = load_pack(items, aligned || is_aligned(items));
#pragma unroll
    for (int i = 0; i < PACK; i++) v[i] = item_in(pack, i);
}

INLINE void load_numbers(const Operand &operand, index_t item, real (&v)[PACK],
                         bool aligned = false) {
    if (operand.dtype == CYLOSS_DTYPE) {
        load_stored(reinterpret_cast<const Stored *>(operand.data) + item, aligned, v);
    } else if (sizeof(Stored) == 2 && operand.dtype == REAL_DTYPE) {
        load_others(reinterpret_cast<const real *>(operand.data) + item, v);
    } else {
        load_others(operand.data + item, v);
#pragma unroll
        for (int i = 0; i < PACK; i++) v[i] = operand.dtype == BOOL ? v[i] != 0 : v[i];
    }
}
