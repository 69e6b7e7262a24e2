// The macro-kernel: an expert's rows times one packed block of weights, a tile at a time.
#pragma once

#include <optional>

#include "panels.h"

namespace moe {
namespace {

constexpr Index kRowsOfSumsInL2 = 512;

// An epilogue consumes finished sums, while they are in L1:
//   operator()(block, first_row, Scratch)   may overwrite the few rows' sums
//   list(block, first_row, rows, Chunks&)   queues the memory that it will touch, for prefetch

// The epilogue that writes sums to a matrix, or adds them to it.
struct StoreRows {
  Indexed out;
  bool accumulate;
  bool bypasses_cache = false;

  Index count(const Block& block) const {
    return smaller(block.width, out.matrix.columns - block.column);
  }
  // The store by which the micro-kernel can do this work straight from its registers, if any.
  std::optional<Sink> sink(const Block& block) const {
    const Matrix& matrix = out.matrix;
    const bool is_f32 = matrix.dtype == Dtype::f32;
    if (count(block) < block.width || (!is_f32 && (accumulate || matrix.dtype == Dtype::f16)))
      return {};
    if (accumulate) return Sink::added_to_f32;
    const auto places = reinterpret_cast<std::uintptr_t>(matrix.data) | matrix.row_bytes;
    if (kWritesPastCache && bypasses_cache && places % 64 == 0)
      return is_f32 ? Sink::f32_past_cache : Sink::bf16_past_cache;
    return is_f32 ? Sink::f32 : Sink::bf16;
  }
  void list(const Block& block, Index first_row, Index rows, Chunks& chunks) const {
    for (Index row = first_row; row < first_row + rows; ++row)
      chunks.add(out.matrix, out.source(row), 1, block.column, count(block));
  }
  void operator()(const Block& block, Index first_row, Scratch sums) const {
    for (Index r = 0; r < sums.rows; ++r)
      (accumulate ? add_to_rows : store_rows)(out.matrix, out.source(first_row + r), block.column,
                                              count(block), {sums.at(r)});
  }
};

// Runs the macro-kernel, and holds one thread's partial sums and prefetch queues.
template <class Product>
class Sweeper {
 public:
  Chunks upcoming;  // prefetched, evenly, during the next sweep

  // Multiplies rows [first, last) by a block. The sweep that reaches `total_steps` calls the
  // epilogue; earlier ones leave partial sums here. Rows that are not `cached` are prefetched.
  template <class RowAt, class Epilogue>
  void sweep(RowAt row_at, Index first, Index last, const Block& block, const Panels& panels,
             Index total_steps, const Epilogue& epilogue, bool cached) {
    constexpr Index kRows = Product::kTileRows;
    const bool finishes = block.first_step + block.steps == total_steps;
    const bool at_once = block.steps == total_steps;
    float* const sums = sums_.reserve((at_once ? kRows : last - first) * block.width);
    const Index share = divide_up(upcoming.size(), divide_up(last - first, kRows));
    const Index turns = block.steps / kStepsPerTurn<Product>;
    constexpr bool kStores = std::is_same_v<Epilogue, StoreRows>;
    std::optional<Sink> sink;
    if constexpr (kStores) sink = finishes ? epilogue.sink(block) : sink;
    const bool lists = finishes && sink != Sink::f32_past_cache && sink != Sink::bf16_past_cache;
    bool* const chained = chained_.reserve(block.width / kPanelWidth);
    for (Index column = 0; column < block.width; column += kPanelWidth)
      chained[column / kPanelWidth] =
          kIsInt8<Product> &&
          takes_chains(panels.words + column * block.steps, block.steps, last - first);

    for (Index row = first; row < last; row += kRows) {
      const Index count = smaller(kRows, last - row);
      typename Product::Row rows[kRows];
      for (Index r = 0; r < count; ++r) rows[r] = row_at(row + r);

      chunks_.clear();
      const Index after_next = smaller(last, row + 2 * kRows);
      if (const Index listed = row == first ? row : row + kRows; lists && listed < after_next)
        epilogue.list(block, listed, after_next - listed, chunks_);
      for (Index next = row + kRows; !cached && next < after_next; ++next)
        chunks_.add(row_at(next).words + block.first_step,
                    turns * kWordsPerTurn<Product> * sizeof(Word));
      if (!at_once && last - first > kRowsOfSumsInL2 && row + kRows < last)
        chunks_.add(sums + (row + kRows - first) * block.width,
                    kRows * block.width * sizeof(float));
      chunks_.take(upcoming, share);
      const Index all_turns = turns * (block.width / kPanelWidth);
      Prefetches prefetches{chunks_.begin(), chunks_.end(),
                            larger(1, all_turns / larger(1, chunks_.size()))};

      float* const out = at_once ? sums : sums + (row - first) * block.width;
      char* out_rows[kRows];
      for (Index r = 0; r < count; ++r) {
        out_rows[r] = reinterpret_cast<char*>(out + r * block.width);
        if constexpr (kStores)
          out_rows[r] = sink ? epilogue.out.at(row + r, block.column) : out_rows[r];
      }
      for (Index column = 0; column < block.width; column += kPanelWidth) {
        const Tile tile{panels.words + column * block.steps,
                        kIsInt8<Product> ? panels.scales + column : nullptr,
                        block.first_step,
                        block.steps,
                        out + column,
                        block.width,
                        out_rows,
                        column,
                        sink.value_or(Sink::f32),
                        chained[column / kPanelWidth]};
        multiply_rows<Product>(rows, count, tile, prefetches);
      }
      if (finishes && !sink) epilogue(block, row, {out, count, block.width});
    }
    upcoming.clear();
  }

 private:
  Chunks chunks_;
  Buffer<float> sums_;
  Buffer<bool> chained_;  // for each panel
};

}  // namespace
}  // namespace moe
