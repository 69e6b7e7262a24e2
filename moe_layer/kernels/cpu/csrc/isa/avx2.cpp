// AVX2 with FMA and F16C. portable.cpp gives each function's contract.
#define MOE_LANES 8
#define MOE_MULTIPLIES_BF16 0
#define MOE_PAIRS_INT8_STEPS 1
#include <immintrin.h>

#include "../base.h"

namespace moe {
namespace {

constexpr int kTileVectors = 2, kFloatTileRows = 6, kInt8TileRows = 3;
constexpr bool kInt8Saturates = true;

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// Assembly, because compilers otherwise hoist the products and spill accumulators to hold them.
MOE_INLINE Words dot_int8(Words sums, Words unsigned_bytes, Words signed_bytes) {
  Words pairs;
  asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
      : "+x"(sums), "=&x"(pairs)
      : "x"(unsigned_bytes), "x"(signed_bytes), "x"(_mm256_set1_epi16(1)));
  return sums;
}

MOE_INLINE Words broadcast(const Word* word) {
  Words words;
  asm volatile("vbroadcastss %1, %0" : "=x"(words) : "m"(*word));
  return words;
}

// Adds two products of bytes to each 16-bit half of `halves`, which may wrap around.
MOE_INLINE Words dot_halves(Words halves, Words unsigned_bytes, Words signed_bytes) {
  Words sums;
  asm volatile("vpmaddubsw %3, %2, %0\n\tvpaddw %1, %0, %0"
               : "=&x"(sums)
               : "x"(halves), "x"(unsigned_bytes), "x"(signed_bytes));
  return sums;
}

// Adds each word's two signed halves to its sum.
MOE_INLINE Words add_halves(Words sums, Words halves) {
  const Words ones = Words{} + 0x10001;
  asm volatile("vpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "+x"(halves) : "x"(ones));
  return sums;
}

MOE_INLINE Floats load(const Bf16* from) {
  return (Floats)((Words)_mm256_cvtepu16_epi32(read<__m128i>(from)) << 16);
}

MOE_INLINE void store(Bf16* to, Floats values) {
  const __m256i halves = (__m256i)(round_to_bf16(values) >> 16);
  write(to, _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

MOE_INLINE Floats load(const F16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }

MOE_INLINE void store(F16* to, Floats values) {
  write(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

MOE_INLINE Words round_to_bytes(const Floats (&v)[4]) {
  const __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(v[0]), _mm256_cvtps_epi32(v[1]));
  const __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(v[2]), _mm256_cvtps_epi32(v[3]));
  return (Words)_mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high),
                                            _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

template <int kDistance>
MOE_INLINE Floats swap_lanes(Floats v) {
  if constexpr (kDistance == 4) return _mm256_permute2f128_ps(v, v, 1);
  return (Floats)_mm256_shuffle_epi32((__m256i)v, kDistance == 1 ? 0xb1 : 0x4e);
}

MOE_INLINE unsigned lane_mask(Ints truth) { return _mm256_movemask_ps((__m256)truth); }

MOE_INLINE void transpose(Words (&v)[kLanes]) {
  __m256i pairs[8], quads[8];
  MOE_UNROLL for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_epi32((__m256i)v[i], (__m256i)v[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_epi32((__m256i)v[i], (__m256i)v[i + 1]);
  }
  MOE_UNROLL for (int i = 0; i < 8; i += 2) {
    const int from = i / 4 * 4 + i / 2 % 2;
    quads[i] = _mm256_unpacklo_epi64(pairs[from], pairs[from + 2]);
    quads[i + 1] = _mm256_unpackhi_epi64(pairs[from], pairs[from + 2]);
  }
  MOE_UNROLL for (int i = 0; i < 4; ++i) {
    v[i] = (Words)_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x20);
    v[i + 4] = (Words)_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x31);
  }
}

}  // namespace
}  // namespace moe

#include "../kernels.h"

const moe::Kernels moe::avx2 = moe::kKernels;
