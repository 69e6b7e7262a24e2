// AVX2 with FMA and F16C, and with vpdpbusd if MOE_VNNI is set, in the encoding that
// MOE_VNNI_ENCODING names. portable.cpp gives each function's contract.
#pragma once
#define MOE_LANES 8
#define MOE_MULTIPLIES_BF16 0
#define MOE_CHAINS_INT8_STEPS (!MOE_VNNI)
#define MOE_MULTIPLIES_INT8_MATRICES 0
#include <immintrin.h>

#include "../base.h"

namespace moe {
namespace {

constexpr int kTileVectors = 2, kFloatTileRows = 6, kInt8TileRows = MOE_VNNI ? 6 : 3;
constexpr bool kInt8Saturates = !MOE_VNNI;
constexpr Word kPanelByteOffset = 128;

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

#if MOE_VNNI
// Assembly, because with intrinsics compilers copy and spill accumulators.
MOE_INLINE Words dot_int8(Words sums, Words unsigned_bytes, Words signed_bytes) {
  asm("%{" MOE_VNNI_ENCODING "%} vpdpbusd %2, %1, %0"
      : "+x"(sums)
      : "x"(unsigned_bytes), "x"(signed_bytes));
  return sums;
}
#else
constexpr Words kOnes = Words{} + 0x10001;

// Assembly, because compilers otherwise hoist the products and spill accumulators to hold them.
MOE_INLINE Words dot_int8(Words sums, Words unsigned_bytes, Words signed_bytes) {
  Words pairs;
  asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
      : "+x"(sums), "=&x"(pairs)
      : "x"(unsigned_bytes), "x"(signed_bytes), "xm"(kOnes));
  return sums;
}

// One step of a row's chains: adds two vectors of columns times a word, in wrapping 16-bit halves.
MOE_INLINE void extend_chains(Words (&chains)[2], Words left, Words right, const Word& word) {
  Words a, b;
  asm("vbroadcastss %[word], %[b]\n\t"
      "vpmaddubsw %[b], %[left], %[a]\n\t"
      "vpmaddubsw %[b], %[right], %[b]\n\t"
      "vpaddw %[a], %[c0], %[c0]\n\t"
      "vpaddw %[b], %[c1], %[c1]"
      : [c0] "+x"(chains[0]), [c1] "+x"(chains[1]), [a] "=&x"(a), [b] "=&x"(b)
      : [left] "x"(left), [right] "x"(right), [word] "m"(word));
}

// sums + both signed halves of each word of `chain`. No register is left for the ones.
MOE_INLINE Words end_chain(Words sums, Words chain) {
  asm("vpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "+x"(chain) : "m"(kOnes));
  return sums;
}

// a * a + b * b for the two signed bytes of each half, or at least 32768 if either is -128.
MOE_INLINE UnsignedHalves sum_squares(Words bytes) {
  const __m256i sizes = _mm256_abs_epi8((__m256i)bytes);
  return (UnsignedHalves)_mm256_maddubs_epi16(sizes, sizes);
}

MOE_INLINE UnsignedHalves add_saturating(UnsignedHalves a, UnsignedHalves b) {
  return (UnsignedHalves)_mm256_adds_epu16((__m256i)a, (__m256i)b);
}
#endif

// A load that fills both halves costs no shuffle, so one is enough.
MOE_INLINE Floats load(const Bf16* from) {
  const Words high_halves = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(from)),
                                     (__m256i)high_halves);
}

MOE_INLINE void store(Bf16* to, Floats values) {
  const __m256i halves = (__m256i)(round_to_bf16(values) >> 16);
  write(to, _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

// Rounds sixteen values as 16-bit halves, in two thirds of the instructions.
MOE_INLINE void store_two(Bf16* to, Floats a, Floats b) {
  const __m256i split = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const __m256i first = _mm256_shuffle_epi8((__m256i)a, split);
  const __m256i second = _mm256_shuffle_epi8((__m256i)b, split);
  const Halves low = (Halves)_mm256_unpacklo_epi64(first, second);
  const Halves high = (Halves)_mm256_unpackhi_epi64(first, second);
  const Halves carry = (Halves)_mm256_avg_epu16((__m256i)low, (__m256i)((high & 1) | 0x7ffe)) >> 15;
  const Halves nan = (Halves)_mm256_packs_epi32((__m256i)(a != a), (__m256i)(b != b));
  write(to, _mm256_permute4x64_epi64((__m256i)((high - carry) | nan), 0xd8));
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

MOE_INLINE Words round_to_words(const Floats (&v)[4]) {
  const __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(v[0]), _mm256_cvtps_epi32(v[1]));
  const __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(v[2]), _mm256_cvtps_epi32(v[3]));
  const Words order = Words{0, 1, 2, 3, 0, 1, 2, 3} * 0x01010101 + 0x0c080400;
  return (Words)_mm256_shuffle_epi8(_mm256_packs_epi16(low, high), (__m256i)order);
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
