// The lane side of a product: a block of columns as panels of [steps, kPanelWidth] words.
// Weights are converted, or rotated and quantised, on the way in, and discarded after use.
#pragma once

#include "operand.h"

namespace moe {
namespace {

// A range of output columns of one expert, in whole bands, and a range of its steps.
struct Block {
  Index expert, column, width;
  Index first_step = 0, steps = 0;
};

struct Panels {
  const Word* words;
  const float* scales;  // per column, for int8
};

// Where the vector that starts at `column` lies in the first step.
MOE_INLINE Index panel_offset(Index column, Index steps) {
  return column / kPanelWidth * kPanelWidth * steps + column % kPanelWidth;
}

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

// The rows that make up one step of a matrix whose summed axis runs down its rows.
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
      const Floats high = rows[1] ? load(reinterpret_cast<T*>(rows[1]) + at, count) : Floats{};
      if constexpr (std::is_same_v<T, Bf16>) return (Words)low >> 16 | (Words)high;
      return round_to_bf16(low) >> 16 | (round_to_bf16(high) & 0xffff0000);
    }
  }

  // Calls put(column, words) for `width` columns, of which the first `count` exist.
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

// One thread's source of weight panels.
template <class Product>
class WeightPanels {
 public:
  explicit WeightPanels(const Weights& weights) : weights_(weights) {}

  // Valid until the next call.
  Panels fetch(const Block& block) {
    if (weights_.packed) return {packed_words(block), packed_scales(block)};
    Word* words = words_.reserve(block.width * block.steps);
    float* scales = scales_.reserve(block.width);
    pack(block, words, scales);
    return {words, scales};
  }

  void store_packed(const Block& block) { pack(block, packed_words(block), packed_scales(block)); }

  // The memory that fetch(block) reads.
  void list(const Block& block, Chunks& chunks) const {
    if (weights_.packed)
      return chunks.add(packed_words(block), block.width * block.steps * sizeof(Word));
    const Index first = block.first_step * Product::kPerWord, count = values_in(block);
    const Matrix& matrix = weights_.matrices[block.expert];
    if (weights_.transposed) {
      for (Index k = first; k < first + count; ++k)
        chunks.add(matrix, k, block.column, block.width);
      return;
    }
    for (Index column = block.column; column < block.column + block.width; ++column)
      if (const Index row = row_of(column); row >= 0) chunks.add(matrix, row, first, count);
  }

 private:
  static constexpr Word kUnsignedZero = 0x80808080;

  Index packed_column(const Block& block) const {
    return block.expert * weights_.columns() + block.column;
  }
  Word* packed_words(const Block& block) const {
    return weights_.packed + packed_column(block) * block.steps;
  }
  float* packed_scales(const Block& block) const {
    return weights_.packed_scales + packed_column(block);
  }

  Index values_in(const Block& block) const {
    return smaller(block.steps * Product::kPerWord,
                   weights_.depth - block.first_step * Product::kPerWord);
  }

  // The row behind a column, or -1 for padding.
  Index row_of(Index column) const {
    if (!weights_.gated) return column < weights_.outputs ? column : -1;
    constexpr Index kHalf = kBand / 2;
    const Index width = weights_.outputs / 2, unit = column / kBand * kHalf + column % kHalf;
    return unit < width ? unit + (column & kHalf ? width : 0) : -1;
  }

  void pack(const Block& block, Word* words, float* scales) {
    if constexpr (!kIsInt8<Product>) {
      if (weights_.transposed) {
        const Matrix matrix = weights_.matrices[block.expert];
        const Index column = block.column;
        const auto row_at = [=](Index k) { return matrix.at(k, column); };
        const Index count = smaller(block.width, weights_.outputs - column);
        return pack_down_rows<Product>(matrix.dtype, row_at, weights_.depth, count, block, words);
      }
    }
    const Index stride = padded_stride(block.steps);
    Word* rows = rows_.reserve(kLanes * stride);
    for (Index column = 0; column < block.width; column += kLanes) {
      encode_rows(block, block.column + column, rows, stride, scales + column);
      transpose_into_panel(rows, stride, block.steps, words + panel_offset(column, block.steps));
    }
  }

  // Writes the words of the kLanes rows behind the columns from `column` on.
  void encode_rows(const Block& block, Index column, Word* rows, Index stride, float* scales) {
    const Matrix& matrix = weights_.matrices[block.expert];
    const Index first = row_of(column);
    Index count = kLanes;
    for (; count && row_of(column + count - 1) < 0; --count) {
      std::memset(rows + (count - 1) * stride, 0, stride * sizeof(Word));
      scales[count - 1] = 0;
    }
    if constexpr (kIsInt8<Product>) {
      // A row is rounded one turn after it is rotated, which hides the latency of its scale.
      const Index padded = round_up(weights_.depth, kBytesPerVector);
      float* rotated = rotated_.reserve(2 * padded);
      for (Index i = 0; i <= count; ++i) {
        if (i < count)
          scales[i] = round_up_to_bf16(
              rotate_row(matrix, first + i, weights_.rotation, rotated + i % 2 * padded));
        if (i > 0)
          round_row(rotated + (i - 1) % 2 * padded, weights_.depth, scales[i - 1], kUnsignedZero,
                    rows + (i - 1) * stride);
      }
    } else {
      for (Index i = 0; i < count; ++i)
        encode_row<Product>(matrix, first + i, block.first_step * Product::kPerWord,
                            values_in(block), rows + i * stride);
    }
  }

  const Weights& weights_;
  Buffer<Word> words_, rows_;
  Buffer<float> scales_, rotated_;
};

void pack(const Weights& weights, int threads) {
  const Index bands = weights.columns() / kBand, steps = divide_up(weights.depth, 4);
  share(weights.experts * bands, threads, [&](Tasks& tasks) {
    WeightPanels<Int8Product> panels(weights);
    for (Index task; tasks.claim(task);)
      panels.store_packed({task / bands, task % bands * kBand, kBand, 0, steps});
  });
}

}  // namespace
}  // namespace moe
