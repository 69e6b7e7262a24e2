// NEON with int8 matrix products: Cortex-A710, Neoverse V1 and N2, Apple M2 and later.
#define MOE_MULTIPLIES_INT8_MATRICES 1
#include "neon.h"

namespace moe {
namespace {

// Adds two steps' products, from `panel` and from words[r] + at, to a tile's sums.
//
// smmla multiplies two steps of two rows by two steps of two columns. So for an even r, sums[r][v]
// holds columns 0 and 1 of rows r and r + 1, and sums[r + 1][v] holds their columns 2 and 3. A last
// row without a partner takes dot products, which cost the same, and keeps its own sums.
// The assembly is volatile, or else Clang loads all columns first and spills sums to hold them.
template <int kRows>
MOE_INLINE void multiply_int8_matrices(Words (&sums)[kRows][kTileVectors], const Word* panel,
                                       const Word* (&words)[kRows], Index at) {
  [[maybe_unused]] const auto last = read<uint32x2_t>(words[kRows - 1] + at);
  uint32x4_t pairs[divide_up(kRows, 2)];
  MOE_UNROLL for (int r = 0; r + 1 < kRows; r += 2) {
    pairs[r / 2] =
        vcombine_u32(read<uint32x2_t>(words[r] + at), read<uint32x2_t>(words[r + 1] + at));
  }
  MOE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
    const Words first = read<Words>(panel + v * kLanes);
    const Words second = read<Words>(panel + (kTileVectors + v) * kLanes);
    if constexpr (kRows % 2) {
      asm volatile("sdot %0.4s, %1.16b, %3.4b[0]\n\tsdot %0.4s, %2.16b, %3.4b[1]"
                   : "+&w"(sums[kRows - 1][v])
                   : "w"(first), "w"(second), "w"(last));
    }
    const Words columns[2] = {zip_low(first, second), zip_high(first, second)};
    MOE_UNROLL for (int r = 0; r < kRows / 2 * 2; ++r) {
      asm volatile("smmla %0.4s, %1.16b, %2.16b"
                   : "+w"(sums[r][v])
                   : "w"(pairs[r / 2]), "w"(columns[r % 2]));
    }
  }
}

// Gives each row its own sums, after the last multiply_int8_matrices.
template <int kRows>
MOE_INLINE void matrices_to_rows(Words (&sums)[kRows][kTileVectors]) {
  MOE_UNROLL for (int r = 0; r + 1 < kRows; r += 2) {
    MOE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const uint64x2_t left = (uint64x2_t)sums[r][v], right = (uint64x2_t)sums[r + 1][v];
      sums[r][v] = (Words)vzip1q_u64(left, right);
      sums[r + 1][v] = (Words)vzip2q_u64(left, right);
    }
  }
}

}  // namespace
}  // namespace moe

#include "../kernels.h"

const moe::Kernels moe::neon_i8mm = moe::kKernels;
