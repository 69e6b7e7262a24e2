// An instruction set's peak multiply-add rate, for the benchmarks.
#pragma once

#include "tile.h"

namespace moe {
namespace {

constexpr Index kPeakSteps = 1 << 18;

// The bare instruction on registers.
template <class Product>
double multiply_registers() {
  constexpr int kSums = kFloatTileRows * kTileVectors;
  typename Product::Sums sums[kSums] = {};
  for (Index step = 0; step < kPeakSteps; ++step) {
    const Words operand = (Words)in_order(splat(1));
    MOE_UNROLL for (auto& each : sums) {
      each = (typename Product::Sums)in_order((Floats)Product::dot(each, operand, operand));
    }
  }
  return 2.0 * kPeakSteps * kSums * kLanes * Product::kPerWord;
}

// The micro-kernel on operands in L1. It is the faster where it shares instructions between steps.
template <class Product>
double multiply_tiles() {
  constexpr Index kSteps = (16 << 10) / sizeof(Word) / kPanelWidth, kRows = Product::kTileRows;
  alignas(64) Word panel[kSteps * kPanelWidth] = {};
  alignas(64) float scales[kPanelWidth] = {}, sums[kPanelWidth];
  typename Product::Row rows[kRows] = {};
  char* out[kRows];
  for (Index r = 0; r < kRows; ++r) {
    rows[r].words = panel + r * kLanes;
    out[r] = reinterpret_cast<char*>(sums);
  }
  Prefetches none{};
  const Tile tile{panel, scales, 0, kSteps, nullptr, 0, out, 0, Sink::f32, true};
  for (Index step = 0; step < kPeakSteps; step += kSteps)
    multiply_rows<Product>(rows, kRows, tile, none);
  return 2.0 * kPeakSteps * kRows * kPanelWidth * Product::kPerWord;
}

double multiply_at_peak(Dtype dtype, bool in_tiles) {
  const auto run = [=](auto product) {
    return in_tiles ? multiply_tiles<decltype(product)>() : multiply_registers<decltype(product)>();
  };
  if (dtype == Dtype::i8) return run(Int8Product{});
  return dtype == Dtype::bf16 ? run(Bf16Product{}) : run(Fp32Product{});
}

}  // namespace
}  // namespace moe
