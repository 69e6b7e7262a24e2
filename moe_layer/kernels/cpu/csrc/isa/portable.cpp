// Any CPU: four lanes in the compiler's generic vectors. Each function states the contract that
// its namesake in every other instruction set keeps.
#define MOE_LANES 4
// Whether there are dot_bf16, load_pairs and hadamard_of_32s, as in avx512.h.
#define MOE_MULTIPLIES_BF16 0
// Whether there are the functions for chains.h, as in avx2.h.
#define MOE_CHAINS_INT8_STEPS 0
// Whether there are multiply_int8_matrices and matrices_to_rows, as in neon_i8mm.cpp.
#define MOE_MULTIPLIES_INT8_MATRICES 0
#include "../base.h"

namespace moe {
namespace {

// A tile's accumulators: rows by vectors. They must all fit in registers.
constexpr int kTileVectors = 2, kFloatTileRows = 4, kInt8TileRows = 3;
// Whether dot_int8 is exact only while |a + b| <= 128 for two neighbouring signed bytes a and b.
constexpr bool kInt8Saturates = false;
// The zero point, added to each byte of a panel: 128 if dot_int8 takes those as unsigned, and 0 if
// as signed.
constexpr Word kPanelByteOffset = 128;

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

// sums + the dot product of a panel's four bytes and a row's four signed ones, wrapping. Unless
// kPanelByteOffset is 128, `signed_bytes` must be the same in every lane.
MOE_INLINE Words dot_int8(Words sums, Words unsigned_bytes, Words signed_bytes) {
  typedef std::uint16_t Unsigned __attribute__((vector_size(16)));
  typedef std::int16_t Signed __attribute__((vector_size(16)));
  const Unsigned u = (Unsigned)unsigned_bytes, s = (Unsigned)signed_bytes;
  const Words even = (Words)((Signed)(u & 255) * ((Signed)(s << 8) >> 8));
  const Words odd = (Words)((Signed)(u >> 8) * ((Signed)s >> 8));
  const Ints high = ((Ints)even >> 16) + ((Ints)odd >> 16);
  return sums + (Words)(high + ((Ints)(even << 16) >> 16) + ((Ints)(odd << 16) >> 16));
}

MOE_INLINE Words widen(const void* from) {
  const auto* halves = static_cast<const std::uint16_t*>(from);
  return Words{halves[0], halves[1], halves[2], halves[3]};
}

MOE_INLINE void narrow(void* to, Words values) {
  for (int lane = 0; lane < kLanes; ++lane) static_cast<std::uint16_t*>(to)[lane] = values[lane];
}

MOE_INLINE Floats load(const Bf16* from) { return (Floats)(widen(from) << 16); }
MOE_INLINE void store(Bf16* to, Floats values) { narrow(to, round_to_bf16(values) >> 16); }

MOE_INLINE Floats load(const F16* from) {
  const Words half = widen(from), magnitude = (half & 0x7fff) << 13;
  const Words finite = (Words)((Floats)magnitude * 0x1p112f);
  return (Floats)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | half >> 15 << 31);
}

MOE_INLINE void store(F16* to, Floats values) {
  const Words sign = (Words)values >> 31 << 15, bits = (Words)values & 0x7fffffff;
  const Words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words subnormal = (Words)((Floats)bits + 0.5f) - 0x3f000000;
  const Words special = (Words)(bits > 0x7f800000) & 0x200;
  narrow(to, sign | (bits >= 143u << 23  ? special | 0x7c00
                     : bits < 113u << 23 ? subnormal
                                         : normal));
}

// Rounds four vectors of values within +-127, ties to even, to consecutive signed bytes.
MOE_INLINE Words round_to_bytes(const Floats (&values)[4]) {
  std::uint8_t bytes[4 * kLanes];
  for (int i = 0; i < 4; ++i) {
    const Words rounded = (Words)(values[i] + 0x1.8p23f);
    for (int lane = 0; lane < kLanes; ++lane) bytes[i * kLanes + lane] = rounded[lane];
  }
  return read<Words>(bytes);
}

// Lane i of the result is lane i ^ kDistance.
template <int kDistance>
MOE_INLINE Floats swap_lanes(Floats v) {
  return Floats{v[kDistance], v[1 ^ kDistance], v[2 ^ kDistance], v[3 ^ kDistance]};
}

// Bit i is set if lane i of a comparison's result is true.
MOE_INLINE unsigned lane_mask(Ints truth) {
  return (truth[0] & 1) | (truth[1] & 2) | (truth[2] & 4) | (truth[3] & 8);
}

MOE_INLINE void transpose(Words (&v)[kLanes]) {
  const Words a = v[0], b = v[1], c = v[2], d = v[3];
  for (int i = 0; i < kLanes; ++i) v[i] = Words{a[i], b[i], c[i], d[i]};
}

}  // namespace
}  // namespace moe

#include "../kernels.h"

const moe::Kernels moe::portable = moe::kKernels;
