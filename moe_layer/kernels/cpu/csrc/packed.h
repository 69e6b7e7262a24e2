// Reading weights that were packed in int8 for several calls.
#pragma once

#include "operand.h"

namespace moe {
namespace {

// The zero point in each byte of a word. XOR with this turns four signed bytes into a panel's, and
// back.
constexpr Word kPanelZero = kPanelByteOffset * 0x01010101;
constexpr Index kHalfBand = kBand / 2;

// The offset, in words, of `column`'s first step in a block of panels.
MOE_INLINE Index panel_offset(Index column, Index steps) {
  return column / kPanelWidth * kPanelWidth * steps + column % kPanelWidth;
}

// Turns a vector of a panel's columns into kLanes rows of words, each XORed with `flip`.
void transpose_out_of_panel(const Word* panel, Index steps, Word flip, Word* rows, Index stride) {
  for (Index step = 0; step < steps; step += kLanes) {
    Words v[kLanes];
    MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
      v[i] = read<Words>(panel + smaller(step + i, steps - 1) * kPanelWidth) ^ flip;
    }
    transpose(v);
    MOE_UNROLL for (int i = 0; i < kLanes; ++i) write(rows + i * stride + step, v[i]);
  }
}

// A range of values from each row of one expert's packed matrix, as floats again. This is how dgrad
// reads weights whose float copies are gone.
class UnpackedRows {
 public:
  // Rotation joins the values of a block, so the range is widened to whole blocks.
  UnpackedRows(const Weights& weights, Index expert, Index first, Index count)
      : packed_(weights.packed),
        first_column_(expert * packed_.columns()),
        skipped_(first % kRotationBlock),
        first_(first - skipped_),
        count_(smaller(packed_.depth, round_up(first + count, kRotationBlock)) - first_),
        steps_(divide_up(count_, 4)),
        rotation_(packed_.rotation ? packed_.rotation + first_ : nullptr) {}

  // A row in fp32, valid until the next call but one. kLanes rows are transposed together, so ask
  // for neighbours in turn.
  char* at(Index row) {
    const Index column = column_of(row), lane = column % kLanes;
    const Index stride = round_up(steps_, kLanes), padded = round_up(count_, kLanes);
    Word* const rows = rows_.reserve(kLanes * stride);
    if (column - lane != transposed_)
      transpose_out_of_panel(words_at(transposed_ = column - lane), steps_, kPanelZero, rows,
                             stride);
    float* const values = values_.reserve(2 * padded) + row % 2 * padded;
    dequantize_row(rows + lane * stride, count_, packed_.scales[column], rotation_, values);
    return reinterpret_cast<char*>(values + skipped_);
  }

  // Queues the panels of rows [first, last), for prefetch.
  void list(Index first, Index last, Chunks& chunks) const {
    for (Index row = first, listed = -1; row < last; row += kLanes)
      if (const Index panel = column_of(row) / kPanelWidth; std::exchange(listed, panel) != panel)
        chunks.add(words_at(panel * kPanelWidth), steps_ * kPanelWidth * sizeof(Word));
  }

 private:
  Index column_of(Index row) const {
    if (!packed_.gated) return first_column_ + row;
    const Index width = packed_.rows / 2, is_up = row >= width, unit = row - is_up * width;
    return first_column_ + unit / kHalfBand * kBand + is_up * kHalfBand + unit % kHalfBand;
  }

  const Word* words_at(Index column) const {
    return packed_.words + panel_offset(column, packed_.steps()) + first_ / 4 * kPanelWidth;
  }

  const Packed& packed_;
  const Index first_column_, skipped_, first_, count_, steps_;
  const float* const rotation_;
  Index transposed_ = -1;  // the first of the columns that `rows_` holds
  Buffer<Word> rows_;
  Buffer<float> values_;
};

}  // namespace
}  // namespace moe
