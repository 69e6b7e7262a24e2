// Packing a GEMM's weights: a block of columns as panels of [steps, kPanelWidth] words (see api.h).
// Weights are converted, or rotated and quantised, on the way in, and discarded after use.
#pragma once

#include "columns.h"

namespace moe {
namespace {

// A cache block: a range of output columns of one expert, in whole panels from the start of a band,
// and a range of its steps.
struct Block {
  Index expert, column, width;
  Index first_step = 0, steps = 0;
};

struct Panels {
  const Word* words;
  const float* scales;  // per column, for int8
};

// Turns kLanes rows of words into the lanes of `steps` vectors of a panel.
void transpose_into_panel(const Word* rows, Index stride, Index steps, Word* panel) {
  for (Index step = 0; step < steps; step += kLanes, panel += kLanes * kPanelWidth) {
    Words v[kLanes];
    MOE_UNROLL for (int i = 0; i < kLanes; ++i) v[i] = read<Words>(rows + i * stride + step);
    transpose(v);
    MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (step + i < steps) write(panel + i * kPanelWidth, v[i]);
    }
  }
}

// The one or two rows that make up a step, where the depth runs down a matrix's rows, as it does in
// dgrad and wgrad.
template <class Product>
struct StepRows {
  Dtype dtype;
  char* rows[Product::kPerWord];  // the second is null beyond an odd depth

  template <class T>
  MOE_INLINE Words words(const T* first, Index at, Index count) const {
    const Floats low = load(first + at, count);
    if constexpr (Product::kPerWord == 1) {
      return (Words)low;
    } else {
#if MOE_MULTIPLIES_BF16
      if constexpr (std::is_same_v<T, Bf16>)
        if (rows[1] && count >= kLanes)
          return load_pairs(first + at, reinterpret_cast<T*>(rows[1]) + at);
#endif
      const Floats high = rows[1] ? load(reinterpret_cast<T*>(rows[1]) + at, count) : Floats{};
      if constexpr (std::is_same_v<T, Bf16>) return (Words)low >> 16 | (Words)high;
      return round_to_bf16(low) >> 16 | (round_to_bf16(high) & 0xffff0000);
    }
  }

  // Calls put(panel's first column, column within the panel, words) for `width` columns, of which
  // the first `count` exist.
  template <class Put>
  MOE_INLINE void each_vector(Index count, Index width, Put put) const {
    typed(dtype, rows[0], [&](auto* first) __attribute__((always_inline)) {
      Index at = 0;
      for (; at + kPanelWidth <= count; at += kPanelWidth) {
        MOE_UNROLL for (Index i = 0; i < kPanelWidth; i += kLanes) {
          put(at, i, words(first, at + i, kLanes));
        }
      }
      for (; at < width; at += kPanelWidth)
        for (Index i = 0; i < kPanelWidth; i += kLanes)
          put(at, i, at + i < count ? words(first, at + i, count - at - i) : Words{});
    });
  }
};

// row_at(k) points at the block's first column in row k of `depth`.
template <class Product, class RowAt>
MOE_INLINE StepRows<Product> step_rows(Dtype dtype, RowAt row_at, Index step, Index depth) {
  StepRows<Product> result{dtype, {}};
  for (Index i = 0, k = step * Product::kPerWord; i < Product::kPerWord && k + i < depth; ++i)
    result.rows[i] = row_at(k + i);
  return result;
}

// Packs a block of a floating [depth, columns] matrix, of whose columns `count` exist.
template <class Product, class RowAt>
void pack_down_rows(Dtype dtype, RowAt row_at, Index depth, Index count, const Block& block,
                    Word* panels) {
  const Index steps = block.steps;
  for (Index step = 0; step < steps; ++step) {
    Word* to = panels + step * kPanelWidth;
    step_rows<Product>(dtype, row_at, block.first_step + step, depth)
        .each_vector(count, block.width, [=](Index panel_column, Index i, Words v) {
          write(to + panel_column * steps + i, v);
        });
  }
}

// Outputs [first, first + count) of one unpacked weight matrix.
struct Run {
  Matrix matrix;
  Index first, count;
};

// Maps up to `most` packed columns, from `column` on, to the weights' outputs. If gated, they must
// lie within half a band.
Run run_at(const Weights& weights, Index expert, Index column, Index most) {
  const Index width = weights.outputs >> weights.gated;
  const Index unit = weights.gated ? column / kBand * kHalfBand + column % kHalfBand : column;
  const Index count = larger(0, smaller(most, width - unit));
  if (!weights.gated || !(column & kHalfBand)) return {weights.matrices[expert], unit, count};
  if (weights.up_matrices) return {weights.up_matrices[expert], unit, count};
  return {weights.matrices[expert], width + unit, count};
}

// Gives one thread a block's panels: those of a stored pack, or else packed on the fly.
template <class Product>
class WeightPanels {
 public:
  explicit WeightPanels(const Weights& weights)
      : weights_(weights),
        rotation_(weights.rotation, weights.depth),
        row_quantizer_(rotation_, true) {}

  Panels stored(const Block& block) const {
    const Index column = block.expert * weights_.columns() + block.column;
    return {weights_.packed.words + column * block.steps, weights_.packed.scales + column};
  }

  // The block's panels, valid until the next call. If the block is quantised down its columns,
  // which gives the hardware prefetcher no stream to follow, `share` of `upcoming` is prefetched
  // meanwhile.
  Panels fetch(const Block& block, Chunks& upcoming, float share) {
    if (is_stored()) return stored(block);
    Word* words = words_.reserve(block.width * block.steps);
    float* scales = scales_.reserve(block.width);
    pack(block, words, scales, {upcoming, share, block.width * block.steps * Product::kPerWord});
    return {words, scales};
  }

  // Queues the memory that fetch(block) reads, for prefetch.
  void list(const Block& block, Chunks& chunks) const {
    const Index first = block.first_step * Product::kPerWord, count = values_in(block);
    if (weights_.packed.words) {
      if (!is_stored()) return unpacked(block).list(first, first + count, chunks);
      return chunks.add(stored(block).words, block.width * block.steps * sizeof(Word));
    }
    const Index most = weights_.gated ? kHalfBand : block.width;
    for (Index column = block.column; column < block.column + block.width; column += most) {
      const Run run = run_at(weights_, block.expert, column, most);
      if (weights_.transposed) {
        chunks.add(run.matrix, first, count, run.first, run.count);
      } else {
        chunks.add(run.matrix, run.first, run.count, first, count);
      }
    }
  }

  void pack(const Block& block, Word* words, float* scales, Trickle trickle = {}) {
    if (weights_.transposed && !weights_.gated) {
      if constexpr (kIsInt8<Product>) {
        return quantize_transposed(block, words, scales, trickle);
      } else {
        return pack_transposed(block, words);
      }
    }
    const Index stride = padded_stride(block.steps);
    Word* rows = rows_.reserve(kLanes * stride);
    for (Index half = 0; half < block.width; half += kHalfBand) {
      Run run = run_at(weights_, block.expert, block.column + half, kHalfBand);
      Index first_value = block.first_step * Product::kPerWord;
      if (weights_.transposed) run = upright(run, std::exchange(first_value, 0), values_in(block));
      for (Index at = 0; at < smaller(kHalfBand, block.width - half); at += kLanes) {
        const Run some{run.matrix, run.first + at, larger(0, smaller(kLanes, run.count - at))};
        Word* const panel = words + panel_offset(half + at, block.steps);
        if (kIsInt8<Product> && some.count == kLanes &&
            columns_.suits_rows(run.matrix, rotation_)) {
          columns_.quantize_rows(run.matrix, some.first, rotation_, panel, scales + half + at);
        } else {
          encode_rows(some, first_value, values_in(block), rows, stride, scales + half + at);
          transpose_into_panel(rows, stride, block.steps, panel);
        }
      }
    }
  }

 private:
  bool is_stored() const { return weights_.packed.words && !weights_.transposed; }

  UnpackedRows unpacked(const Block& block) const {
    return {weights_, block.expert, block.column, block.width};
  }

  Index values_in(const Block& block) const {
    return smaller(block.steps * Product::kPerWord,
                   weights_.depth - block.first_step * Product::kPerWord);
  }

  void pack_transposed(const Block& block, Word* words) {
    const Index column = block.column, count = smaller(block.width, weights_.outputs - column);
    if (weights_.packed.words) {
      UnpackedRows rows = unpacked(block);
      const auto row_at = [&](Index k) { return rows.at(k); };
      return pack_down_rows<Product>(Dtype::f32, row_at, weights_.depth, count, block, words);
    }
    const Matrix matrix = weights_.matrices[block.expert];
    const auto row_at = [=](Index k) { return matrix.at(k, column); };
    pack_down_rows<Product>(matrix.dtype, row_at, weights_.depth, count, block, words);
  }

  void quantize_transposed(const Block& block, Word* words, float* scales, Trickle trickle) {
    const Index count = smaller(block.width, weights_.outputs - block.column),
                depth = weights_.depth;
    Matrix matrix;
    if (weights_.packed.words) {
      UnpackedRows unpacked_rows = unpacked(block);
      matrix = float_matrix(upright_, depth, count);
      for (Index k = 0; k < depth; ++k)
        std::memcpy(matrix.at(k), unpacked_rows.at(k), count * sizeof(float));
    } else {
      matrix = weights_.matrices[block.expert];
      matrix.data = matrix.at(0, block.column);
    }
    char** const rows = row_list_.reserve(depth);
    for (Index k = 0; k < depth; ++k) rows[k] = matrix.at(k);
    columns_.quantize({rows, depth, matrix.dtype, 0}, count, block.width, rotation_, words, scales,
                      trickle);
  }

  // Copies `count` values from `first` on, of a transposed matrix's outputs, into rows.
  Run upright(const Run& run, Index first, Index count) {
    const Index stride = padded_stride(count);
    float* const rows = upright_.reserve(kHalfBand * stride);
    for (Index k = 0; k < count; k += kLanes)
      for (Index at = 0; at < run.count; at += kLanes) {
        Words v[kLanes];
        MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
          char* const from = run.matrix.at(first + smaller(k + i, count - 1), run.first + at);
          v[i] = (Words)typed(run.matrix.dtype, from,
                              [&](auto* p) { return load(p, run.count - at); });
        }
        transpose(v);
        MOE_UNROLL for (int i = 0; i < kLanes; ++i) write(rows + (at + i) * stride + k, v[i]);
      }
    constexpr Index kItem = sizeof(float);
    return {{reinterpret_cast<char*>(rows), Dtype::f32, run.count, count, kItem, stride * kItem},
            0,
            run.count};
  }

  // Writes kLanes rows of words: the run's, then padding. Int8 takes whole rows.
  void encode_rows(const Run& run, Index first_value, Index values, Word* rows, Index stride,
                   float* scales) {
    for (Index i = run.count; i < kLanes; ++i) {
      std::memset(rows + i * stride, 0, stride * sizeof(Word));
      scales[i] = 0;
    }
    if constexpr (kIsInt8<Product>) {
      const Matrix out{reinterpret_cast<char*>(rows),
                       Dtype::i8,
                       kLanes,
                       round_up(values, kBytesPerVector),
                       1,
                       4 * stride,
                       scales};
      row_quantizer_.quantize(run.matrix, run.first, run.first + run.count, kPanelZero, out);
    } else {
      for (Index i = 0; i < run.count; ++i)
        encode_row<Product>(run.matrix, run.first + i, first_value, values, rows + i * stride);
    }
  }

  const Weights& weights_;
  const Rotation rotation_;
  Buffer<Word> words_, rows_;
  Buffer<float> scales_, upright_;
  RowQuantizer row_quantizer_;
  Buffer<char*> row_list_;
  ColumnQuantizer columns_{true, kPanelZero};
};

// One thread's worker for pack(), which quantises weights ahead of time, for several GEMMs.
class Packer {
 public:
  Packer(const Weights& weights, const Packed& out)
      : weights_(weights), out_(out), panels_(weights) {}

  void run(const Block& block, const Block* next) {
    const Index column = block.expert * out_.columns() + block.column;
    upcoming_.clear();
    if (next && weights_.transposed) panels_.list(*next, upcoming_);
    panels_.pack(block, out_.words + column * block.steps, out_.scales + column,
                 {upcoming_, 1, block.width * block.steps * 4});
  }

 private:
  const Weights& weights_;
  const Packed& out_;
  WeightPanels<Int8Product> panels_;
  Chunks upcoming_;
};

void pack(const Weights& weights, const Packed& out, int threads) {
  constexpr Index kWidth = 2 * kBand;
  std::vector<Block> blocks;
  for (Index expert = 0; expert < weights.experts; ++expert)
    for (Index column = 0; column < out.columns(); column += kWidth)
      blocks.push_back({expert, column, smaller(kWidth, out.columns() - column), 0, out.steps()});
  share_looking_ahead(blocks, threads, [&] { return Packer(weights, out); });
}

}  // namespace
}  // namespace moe
