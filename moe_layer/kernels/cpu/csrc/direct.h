// The GEMV paths, for an expert whose few rows are bound by memory bandwidth. Weights are read
// once, where they lie: stored packs, or floats, since packing those would take longer than reading
// them. For floats the lanes run along the depth, so sums are made in another order than the
// micro-kernel's.
#pragma once

#include "panels.h"

namespace moe {
namespace {

constexpr int kMaxStreamedRows = 6;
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

// kRows rows times a panel of each of kTiles tiles, straight from memory.
template <int kRows, int kTiles>
MOE_NOINLINE void stream_tiles(const Int8Row* rows, const Tile* tiles) {
  constexpr Index kTurn = kStepsPerTurn<Int8Product> * kPanelWidth;
  Words sums[kTiles][kRows][kTileVectors];
  const Word *words[kRows], *panels[kTiles];
  MOE_UNROLL for (int r = 0; r < kRows; ++r) words[r] = rows[r].words;
  MOE_UNROLL for (int t = 0; t < kTiles; ++t) {
    start_sums<Int8Product, false>(sums[t], rows, tiles[t]);
    panels[t] = tiles[t].panel;
  }
  const Index end = tiles->steps / kStepsPerTurn<Int8Product> * kWordsPerTurn<Int8Product>;
  for (Index at = 0; at < end; at += kWordsPerTurn<Int8Product>) {
    MOE_UNROLL for (int t = 0; t < kTiles; ++t) {
      prefetch_stream(panels[t], kTurn * sizeof(Word));
      take_turn(Int8Product{}, sums[t], panels[t], words, at);
      panels[t] += kTurn;
    }
  }
  MOE_UNROLL for (int t = 0; t < kTiles; ++t) {
    finish_sums(sums[t], rows, words, tiles[t]);
    put_tile<Int8Product, Sink::f32>(sums[t], rows, tiles[t]);
  }
}

// Fills sums [count, width] from a block of a stored pack. A core reads two streams a quarter
// faster than one, so where the registers allow, both halves of the block advance together.
template <int kRows = kMaxStreamedRows>
void multiply_stored(const Int8Row* rows, Index count, const Panels& panels, Index width,
                     Index steps, float* sums) {
  if constexpr (kRows > 1)
    if (count < kRows) return multiply_stored<kRows - 1>(rows, count, panels, width, steps, sums);
  char* out[kRows];
  for (Index r = 0; r < kRows; ++r) out[r] = reinterpret_cast<char*>(sums + r * width);
  const auto tile_at = [&](Index column) -> Tile {
    return {panels.words + column * steps,
            panels.scales + column,
            0,
            steps,
            nullptr,
            0,
            out,
            column,
            Sink::f32};
  };
  constexpr int kTiles = 2 * kRows <= kMaxStreamedRows ? 2 : 1;
  const Index half = kTiles == 2 ? width / (2 * kPanelWidth) * kPanelWidth : 0;
  for (Index column = 0; column < half; column += kPanelWidth) {
    const Tile tiles[] = {tile_at(column), tile_at(half + column)};
    stream_tiles<kRows, kTiles>(rows, tiles);
  }
  for (Index column = 2 * half; column < width; column += kPanelWidth) {
    const Tile tile = tile_at(column);
    stream_tiles<kRows, 1>(rows, &tile);
  }
}

}  // namespace
}  // namespace moe
