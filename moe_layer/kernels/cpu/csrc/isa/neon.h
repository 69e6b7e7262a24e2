// 64-bit Arm with the dot product extension. portable.cpp gives each function's contract.
#pragma once
#define MOE_LANES 4
#define MOE_MULTIPLIES_BF16 0
#define MOE_CHAINS_INT8_STEPS 0
#include <arm_neon.h>

#include "../base.h"

namespace moe {
namespace {

constexpr int kTileVectors = 4, kFloatTileRows = 6, kInt8TileRows = 6;
constexpr bool kInt8Saturates = false;
constexpr Word kPanelByteOffset = 0;

// GCC does not see that a broadcast word, taken as floats, can be a multiplication by one lane.
MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  const Words bits = (Words)b;
  const bool broadcast = (bits[0] == bits[1]) & (bits[0] == bits[2]) & (bits[0] == bits[3]);
  if (__builtin_constant_p(broadcast) && broadcast) {
    asm("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(c) : "w"(a), "w"(bits[0]));
    return c;
  }
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

// A row's word is the same in every lane. Naming one lane lets a plain load fetch it, where a
// broadcast would take a vector unit from the products.
MOE_INLINE Words dot_int8(Words sums, Words columns, Words row) {
  asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(columns), "w"(row[0]));
  return sums;
}

MOE_INLINE Floats load(const Bf16* from) { return (Floats)vshll_n_u16(read<uint16x4_t>(from), 16); }

MOE_INLINE void store(Bf16* to, Floats values) {
  write(to, vshrn_n_u32((uint32x4_t)round_to_bf16(values), 16));
}

MOE_INLINE void store_two(Bf16* to, Floats a, Floats b) {
  write(to, vuzp2q_u16((uint16x8_t)round_to_bf16(a), (uint16x8_t)round_to_bf16(b)));
}

MOE_INLINE Floats load(const F16* from) { return (Floats)vcvt_f32_f16(read<float16x4_t>(from)); }
MOE_INLINE void store(F16* to, Floats values) { write(to, vcvt_f16_f32((float32x4_t)values)); }

MOE_INLINE Words round_to_bytes(const Floats (&v)[4]) {
  const auto rounded = [&](int i) { return (int16x8_t)vcvtnq_s32_f32((float32x4_t)v[i]); };
  return (Words)vuzp1q_s8((int8x16_t)vuzp1q_s16(rounded(0), rounded(1)),
                          (int8x16_t)vuzp1q_s16(rounded(2), rounded(3)));
}

template <int kDistance>
MOE_INLINE Floats swap_lanes(Floats v) {
  if constexpr (kDistance == 1) return (Floats)vrev64q_f32((float32x4_t)v);
  return (Floats)vextq_f32((float32x4_t)v, (float32x4_t)v, 2);
}

MOE_INLINE unsigned lane_mask(Ints truth) {
  return vaddvq_s32((int32x4_t)(truth & Ints{1, 2, 4, 8}));
}

// a0 b0 a1 b1, and a2 b2 a3 b3.
MOE_INLINE Words zip_low(Words a, Words b) {
  return (Words)vzip1q_u32((uint32x4_t)a, (uint32x4_t)b);
}
MOE_INLINE Words zip_high(Words a, Words b) {
  return (Words)vzip2q_u32((uint32x4_t)a, (uint32x4_t)b);
}

MOE_INLINE void transpose(Words (&v)[kLanes]) {
  const Words a = zip_low(v[0], v[2]), b = zip_low(v[1], v[3]);
  const Words c = zip_high(v[0], v[2]), d = zip_high(v[1], v[3]);
  v[0] = zip_low(a, b);
  v[1] = zip_high(a, b);
  v[2] = zip_low(c, d);
  v[3] = zip_high(c, d);
}

}  // namespace
}  // namespace moe
