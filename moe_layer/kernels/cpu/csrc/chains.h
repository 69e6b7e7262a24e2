// Chains: the int8 products of several steps, added in 16 bits and widened to 32 only once. Without
// VNNI that saves a sixth of the micro-kernel's arithmetic.
//
// Each half of a word gathers two products per step. Their sum cannot exceed the product of the two
// operands' L2 norms (Cauchy-Schwarz), so it is exact while both norms are bounded. Rows are made
// to keep their bound, by splitting a few words (operand.h). Weights are only checked: a panel that
// breaks its bound is multiplied step by step, with the same result.
#pragma once

#include <functional>

#include "base.h"

namespace moe {
namespace {

constexpr Index kPanelWidth = kTileVectors * kLanes;
constexpr Index kChainSteps = MOE_CHAINS_INT8_STEPS ? 4 : 1;

#if MOE_CHAINS_INT8_STEPS
// With fewer rows than this, checking a panel takes longer than chains save.
constexpr Index kMinChainedRows = 16;
// Shorter rows fill more of a byte's range, so that too many of their words would be split.
constexpr Index kMinChainedSteps = 128;
// Squared norms. Most panels of rotated weights keep the first.
constexpr std::uint16_t kWeightsBound = 222 * 222,
                        kRowsBound = INT16_MAX * INT16_MAX / kWeightsBound;

// Whether `rows` rows are multiplied by this panel in chains.
bool takes_chains(const Word* panel, Index steps, Index rows) {
  if (rows < kMinChainedRows || steps < kMinChainedSteps) return false;
  UnsignedHalves most{};
  for (; steps >= kChainSteps; steps -= kChainSteps, panel += kChainSteps * kPanelWidth)
    for (Index lane = 0; lane < kPanelWidth; lane += kLanes) {
      UnsignedHalves norms{};
      MOE_UNROLL for (Index step = 0; step < kChainSteps; ++step) {
        const Words bytes = read<Words>(panel + step * kPanelWidth + lane);
        norms = add_saturating(norms, sum_squares(bytes ^ kPanelByteOffset * 0x01010101));
      }
      most = most > norms ? most : norms;
    }
  return !lane_mask((Ints)(most > kWeightsBound) != 0);
}

// In a vector of a row's words, folds each half with the others of its chain.
template <class Fold>
MOE_INLINE UnsignedHalves over_chain(UnsignedHalves v, Fold fold) {
  v = fold(v, (UnsignedHalves)swap_lanes<1>((Floats)v));
  return fold(v, (UnsignedHalves)swap_lanes<2>((Floats)v));
}

// In a vector of a row of `steps` words: true in the largest half of each chain that is too large.
MOE_INLINE Halves breaks_chain(Words row, Index steps) {
  if (steps < kMinChainedSteps) return Halves{};
  const UnsignedHalves squares = sum_squares(row);
  const UnsignedHalves most = over_chain(squares, [](auto a, auto b) { return a > b ? a : b; });
  return (over_chain(squares, add_saturating) > kRowsBound) & (squares == most);
}

// Writes a vector of a row's words as the micro-kernel reads them: each chain's are followed by its
// zero-point compensation, in two halves. `sums` holds the sum of each half's two bytes.
MOE_INLINE Word* lay_out(Words row, Halves sums, Word* out) {
  constexpr std::uint16_t kFactor = -kPanelByteOffset & 0xffff;
  const Words starts = (Words)(over_chain((UnsignedHalves)sums, std::plus()) * kFactor);
  MOE_UNROLL for (int lane = 0; lane < kLanes; lane += kChainSteps, out += kChainSteps + 1) {
    std::memcpy(out, reinterpret_cast<const Word*>(&row) + lane, kChainSteps * sizeof(Word));
    out[kChainSteps] = starts[lane];
  }
  return out;
}
#else
constexpr bool takes_chains(const Word*, Index, Index) { return false; }
MOE_INLINE Halves breaks_chain(Words, Index) { return Halves{}; }
MOE_INLINE Word* lay_out(Words row, Halves, Word* out) {
  write(out, row);
  return out + kLanes;
}
#endif

}  // namespace
}  // namespace moe
