// The floating GEMV path: a few rows times unpacked weights, since packing those would take longer
// than reading them. Here the lanes run along the depth, so sums are made in another order than the
// micro-kernel's.
#pragma once

#include "panels.h"

namespace moe {
namespace {

constexpr int kDirectOutputs = 4;
constexpr int kDirectRows = kLanes < 16 ? 2 : 4;

// out[r][o] = rows[r] . weights[o]
template <int kRows, class Value, class T>
MOE_NOINLINE void dot_rows(const FloatRow* rows, const T* const* weights, Index depth, float* out,
                           Index out_stride) {
  Floats sums[kRows][kDirectOutputs] = {};
  const auto add = [&](Index at, Index count) __attribute__((always_inline)) {
    Floats x[kRows];
    MOE_UNROLL for (int r = 0; r < kRows; ++r) {
      x[r] = load(reinterpret_cast<const Value*>(rows[r].words) + at, count);
    }
    MOE_UNROLL for (int o = 0; o < kDirectOutputs; ++o) {
      const Floats w = load(weights[o] + at, count);
      MOE_UNROLL for (int r = 0; r < kRows; ++r) sums[r][o] = multiply_add(w, x[r], sums[r][o]);
    }
  };
  constexpr Index kPerLine = larger(kLanes, 64 / sizeof(T));
  Index at = 0;
  for (; at + kPerLine <= depth; at += kPerLine) {
    // Prefetch the same place in the next kDirectOutputs weight rows.
    MOE_UNROLL for (int o = 0; o < kDirectOutputs; ++o) {
      const auto place = reinterpret_cast<std::uintptr_t>(weights[o] + at);
      __builtin_prefetch(reinterpret_cast<const void*>(place + kDirectOutputs * depth * sizeof(T)),
                         0, 2);
    }
    MOE_UNROLL for (Index i = 0; i < kPerLine; i += kLanes) add(at + i, kLanes);
  }
  for (; at < depth; at += kLanes) add(at, depth - at);
  MOE_UNROLL for (int r = 0; r < kRows; ++r) {
    MOE_UNROLL for (int o = 0; o < kDirectOutputs; ++o) {
      out[r * out_stride + o] = sum_lanes(sums[r][o]);
    }
  }
}

template <class Value, int kRows = kDirectRows, class T>
MOE_INLINE void dot_some_rows(const FloatRow* rows, Index count, const T* const* weights,
                              Index depth, float* out, Index out_stride) {
  if (count >= kRows) return dot_rows<kRows, Value>(rows, weights, depth, out, out_stride);
  if constexpr (kRows > 1)
    dot_some_rows<Value, kRows - 1>(rows, count, weights, depth, out, out_stride);
}

// Fills sums [count, block.width]. The weights must not be transposed.
template <class Product>
void multiply_directly(const FloatRow* rows, Index count, const Weights& weights,
                       const Block& block, float* sums) {
  std::memset(sums, 0, count * block.width * sizeof(float));
  for (Index half = 0; half < block.width; half += kHalfBand) {
    const Run run = run_at(weights, block.expert, block.column + half, kHalfBand);
    for (Index output = 0; output < run.count; output += kDirectOutputs)
      typed(run.matrix.dtype, run.matrix.data, [&](auto* type) {
        decltype(type) from[kDirectOutputs];
        for (Index o = 0; o < kDirectOutputs; ++o)
          from[o] = reinterpret_cast<decltype(type)>(
              run.matrix.at(run.first + smaller(output + o, run.count - 1)));
        for (Index r = 0; r < count; r += kDirectRows)
          dot_some_rows<typename Product::Value>(rows + r, count - r, from, weights.depth,
                                                 sums + r * block.width + half + output,
                                                 block.width);
      });
  }
}

}  // namespace
}  // namespace moe
