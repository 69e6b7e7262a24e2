// AVX-512, with the extensions that MOE_VNNI and MOE_MULTIPLIES_BF16 turn on. portable.cpp gives
// each function's contract.
#pragma once
#define MOE_LANES 16
#define MOE_CHAINS_INT8_STEPS 0
#define MOE_MULTIPLIES_INT8_MATRICES 0
#include <immintrin.h>

#include "../base.h"

namespace moe {
namespace {

constexpr int kTileVectors = 4, kFloatTileRows = 6, kInt8TileRows = 6;
constexpr bool kInt8Saturates = !MOE_VNNI;
constexpr Word kPanelByteOffset = 128;

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// The dot products are assembly, because with intrinsics compilers copy and spill accumulators.
MOE_INLINE Words vpdpbusd(Words sums, Words a, Words b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

MOE_INLINE Floats vdpbf16ps(Floats sums, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

MOE_INLINE __m256i vcvtneps2bf16(Floats values) {
  __m256i rounded;
  asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(values));
  return rounded;
}

MOE_INLINE Words dot_int8(Words sums, Words unsigned_bytes, Words signed_bytes) {
  if constexpr (MOE_VNNI) return vpdpbusd(sums, unsigned_bytes, signed_bytes);
  Words pairs;
  asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
      : "+v"(sums), "=&v"(pairs)
      : "v"(unsigned_bytes), "v"(signed_bytes), "v"(_mm512_set1_epi16(1)));
  return sums;
}

// sums + the dot product of the two bf16 values in each word.
MOE_INLINE Floats dot_bf16(Floats sums, Words a, Words b) { return vdpbf16ps(sums, a, b); }

MOE_INLINE Floats load(const Bf16* from) {
  return (Floats)((Words)_mm512_cvtepu16_epi32(read<__m256i>(from)) << 16);
}

MOE_INLINE void store(Bf16* to, Floats values) {
  if constexpr (MOE_MULTIPLIES_BF16) return write(to, vcvtneps2bf16(values));
  write(to, _mm512_cvtepi32_epi16((__m512i)(round_to_bf16(values) >> 16)));
}

MOE_INLINE void store_two(Bf16* to, Floats first, Floats second) {
  Words both;
  if constexpr (MOE_MULTIPLIES_BF16) {
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  } else {
    Halves odd;
    for (int i = 0; i < 2 * kLanes; ++i) odd[i] = 2 * i + 1;
    both = (Words)_mm512_permutex2var_epi16((__m512i)round_to_bf16(first), (__m512i)odd,
                                            (__m512i)round_to_bf16(second));
  }
  write(to, both);
}

MOE_INLINE Floats load(const F16* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }

MOE_INLINE void store(F16* to, Floats values) {
  write(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

MOE_INLINE Words round_to_bytes(const Floats (&v)[4]) {
  const __m512i low = _mm512_packs_epi32(_mm512_cvtps_epi32(v[0]), _mm512_cvtps_epi32(v[1]));
  const __m512i high = _mm512_packs_epi32(_mm512_cvtps_epi32(v[2]), _mm512_cvtps_epi32(v[3]));
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  return (Words)_mm512_permutexvar_epi32(order, _mm512_packs_epi16(low, high));
}

MOE_INLINE Words round_to_words(const Floats (&v)[4]) {
  const __m512i low = _mm512_packs_epi32(_mm512_cvtps_epi32(v[0]), _mm512_cvtps_epi32(v[1]));
  const __m512i high = _mm512_packs_epi32(_mm512_cvtps_epi32(v[2]), _mm512_cvtps_epi32(v[3]));
  const __m512i order = _mm512_set4_epi32(0x0f0b0703, 0x0e0a0602, 0x0d090501, 0x0c080400);
  return (Words)_mm512_shuffle_epi8(_mm512_packs_epi16(low, high), order);
}

MOE_INLINE Floats larger_magnitude(Floats a, Floats b) { return _mm512_range_ps(a, b, 0b1011); }

// For dot_bf16: word i is first[i] and second[i].
MOE_INLINE Words load_pairs(const Bf16* first, const Bf16* second) {
  Halves order;
  for (int i = 0; i < 2 * kLanes; ++i) order[i] = i / 2 + i % 2 * 2 * kLanes;
  return (Words)_mm512_permutex2var_epi16(_mm512_castsi256_si512(read<__m256i>(first)),
                                          (__m512i)order,
                                          _mm512_castsi256_si512(read<__m256i>(second)));
}

template <int kDistance>
MOE_INLINE Floats swap_lanes(Floats v) {
  if constexpr (kDistance >= 4) return _mm512_shuffle_f32x4(v, v, kDistance == 4 ? 0xb1 : 0x4e);
  return _mm512_permute_ps(v, kDistance == 1 ? 0xb1 : 0x4e);
}

// The Hadamard transform of each 32 values, for which shuffles are the bottleneck. The loads
// duplicate pairs, and dot_bf16 makes their sums and differences. Each later stage trades a bit of
// the lane for that of the vector, and the last trade restores the values' order.
template <int kCount>
MOE_INLINE void hadamard_of_32s(const Bf16* from, const Word* first_stage, Floats (&v)[kCount]) {
  MOE_UNROLL for (int i = 0; i < kCount; i += 2) {
    Words even, odd;
    const auto& pairs = *reinterpret_cast<const char (*)[sizeof(Words)]>(from + i * kLanes);
    asm("vmovsldup %2, %0\n\tvmovshdup %2, %1" : "=v"(even), "=v"(odd) : "m"(pairs));
    v[i] = in_order(dot_bf16(Floats{}, even, read<Words>(first_stage + i * kLanes)));
    v[i + 1] = in_order(dot_bf16(Floats{}, odd, read<Words>(first_stage + (i + 1) * kLanes)));
  }
  MOE_UNROLL for (int stage = 0; stage < 4; ++stage) {
    MOE_UNROLL for (int i = 0; i < kCount; i += 2) {
      Floats a = v[i], b = v[i + 1];
      if (stage == 1) {
        a = _mm512_shuffle_ps(v[i], v[i + 1], 0x44);
        b = _mm512_shuffle_ps(v[i], v[i + 1], 0xee);
      } else if (stage > 1) {
        a = _mm512_shuffle_f32x4(v[i], v[i + 1], 0x88);
        b = _mm512_shuffle_f32x4(v[i], v[i + 1], 0xdd);
      }
      v[i] = in_order(a + b);
      v[i + 1] = in_order(stage % 2 ? a - b : subtract_beside(a, b));
    }
  }
}

// Where the factor of value `i` lies in hadamard_of_32s' `first_stage`.
constexpr int first_stage_place(int i) { return (i & ~30) | (i & 2) << 3 | (i & 28) >> 1; }

MOE_INLINE unsigned lane_mask(Ints truth) { return _mm512_movepi32_mask((__m512i)truth); }

MOE_INLINE void transpose(Words (&v)[kLanes]) {
  __m512i a[16], b[16];
  MOE_UNROLL for (int i = 0; i < 16; i += 2) {
    a[i] = _mm512_unpacklo_epi32((__m512i)v[i], (__m512i)v[i + 1]);
    a[i + 1] = _mm512_unpackhi_epi32((__m512i)v[i], (__m512i)v[i + 1]);
  }
  MOE_UNROLL for (int i = 0; i < 16; i += 2) {
    const int from = i / 4 * 4 + i / 2 % 2;
    b[i] = _mm512_unpacklo_epi64(a[from], a[from + 2]);
    b[i + 1] = _mm512_unpackhi_epi64(a[from], a[from + 2]);
  }
  MOE_UNROLL for (int i = 0; i < 8; ++i) {
    const int at = i / 4 * 8 + i % 4;
    a[at] = _mm512_shuffle_i32x4(b[at], b[at + 4], 0x88);
    a[at + 4] = _mm512_shuffle_i32x4(b[at], b[at + 4], 0xdd);
  }
  MOE_UNROLL for (int i = 0; i < 8; ++i) {
    v[i] = (Words)_mm512_shuffle_i32x4(a[i], a[i + 8], 0x88);
    v[i + 8] = (Words)_mm512_shuffle_i32x4(a[i], a[i + 8], 0xdd);
  }
}

}  // namespace
}  // namespace moe

#include "../kernels.h"
