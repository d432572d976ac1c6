// Multiplies a finished gradient by a factor and rounds it, in one pass. Unlike a plain product, a
// factor of 0 gives 0 even beside NaN.
#include "packs.cuh"

KERNEL scale(const Scaling s) {
    const real factor = real(*s.factor);
    if (factor == 1 && s.source.data == s.target) return;
    Stored *target = reinterpret_cast<Stored *>(s.target);
    const index_t packs = s.count / PACK;
    for (index_t pack = first_position(); pack < packs; pack += position_step()) {
        real v[PACK];
        load_numbers(s.source, pack * PACK, v);
#pragma unroll
        for (int i = 0; i < PACK; i++) v[i] = term(factor, v[i]);
        store_pack(target + pack * PACK, is_aligned(target), v);
    }
    const index_t item = packs * PACK + first_position();  // the tail
    if (item < s.count) target[item] = term(factor, number_at(s.source.data, s.source.dtype, item));
}
