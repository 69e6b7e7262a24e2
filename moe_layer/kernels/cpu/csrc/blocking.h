// The cache-blocking loops of the grouped GEMM, for every dtype and instruction set. api.h defines
// block, sweep, step and the other words of the layout.
//
// A block of weights is packed into L2 and swept by all of its expert's rows, while the next block
// is prefetched. Each sum is made by one thread, in step order, so no result depends on the number
// of threads or on the block sizes.
#pragma once

#include "direct.h"
#include "sweep.h"

namespace moe {
namespace {

constexpr Index kMaxBlockWidth = 256;
constexpr Index kFloatBlockSteps = 256;
// The widest vectors come with the largest caches.
constexpr Index kFloatBlockWidth = kLanes < 16 ? 128 : kMaxBlockWidth;
constexpr Index kInt8BlockBytes = 128 << 10;
constexpr Index kPanelBytesInL2 = 256 << 10;
constexpr Index kMaxRowsAtOnce = larger(kMaxStreamedRows, larger(kFloatTileRows, kInt8TileRows));
// With fewer rows than this, a block's GEMM is too short to hide the prefetch of the next block.
constexpr Index kRowsThatHideArrival = 32;
constexpr Index kMinDirectDepth = 256;

// The block with its range of steps from `first_step` on. Floating GEMMs are blocked along the
// depth. Int8 ones are not, since quantising a weight row needs the whole row for its scale.
template <class Product>
Block from_step(Block block, Index first_step, Index total_steps) {
  block.first_step = first_step;
  block.steps = total_steps - first_step;
  if (!kIsInt8<Product>) block.steps = smaller(block.steps, kFloatBlockSteps);
  return block;
}

// The grouped GEMM: each expert's rows times its weights, transposed. Finished sums go to an
// epilogue, as sweep.h describes.
template <class Product>
class GroupedProduct {
 public:
  GroupedProduct(const Indexed& rows, const Weights& weights, const Groups& groups, int threads,
                 bool fixed_order)
      : operand_(rows, groups.rows(), threads),
        weights_(weights),
        groups_(groups),
        threads_(threads),
        steps_(divide_up(weights.depth, Product::kPerWord)),
        streams_(kIsInt8<Product>
                     ? weights.packed.words && !weights.transposed
                     : !fixed_order && !weights.transposed && weights.depth >= kMinDirectDepth) {}

  // Runs experts [first_expert, last_expert). Threads take blocks as they come free.
  template <class Epilogue>
  void run(Index first_expert, Index last_expert, const Epilogue& epilogue) const {
    const Index columns = weights_.columns();
    Index busy = 0;
    for (Index expert = first_expert; expert < last_expert; ++expert)
      busy += groups_.size(expert) > 0;
    const Index width = block_width(threads_ == 1 ? columns : busy * columns / (4 * threads_));
    const std::vector<Block> blocks = cut(first_expert, last_expert, 0, columns, width);
    share_looking_ahead(blocks, threads_, [&] { return Worker<Epilogue>(*this, epilogue); });
  }

  // A thread owns a strip of columns and meets the experts in order, so the epilogue may add
  // several experts' rows into one.
  template <class Epilogue>
  void run_in_expert_order(const Epilogue& epilogue) const {
    const Index bands = weights_.columns() / kBand, strips = smaller(bands, threads_);
    share(strips, threads_, [&](Tasks& tasks) {
      Worker<Epilogue> worker(*this, epilogue);
      for (Index strip; tasks.claim(strip);) {
        const Index first = bands * strip / strips * kBand;
        const Index last = bands * (strip + 1) / strips * kBand;
        const std::vector<Block> blocks =
            cut(0, groups_.experts, first, last, block_width(last - first));
        for (const Block& block : blocks)
          worker.run(block, &block == &blocks.back() ? nullptr : &block + 1);
      }
    });
  }

 private:
  // One thread's state: it packs a block, and sweeps the expert's rows over it.
  template <class Epilogue>
  class Worker {
   public:
    Worker(const GroupedProduct& product, const Epilogue& epilogue)
        : product_(product), epilogue_(epilogue), panels_(product.weights_) {}

    void run(const Block& whole, const Block* next) {
      const GroupedProduct& p = product_;
      const auto row_at = [&](Index row) { return p.operand_.row(row); };
      const Index* offsets = p.groups_.offsets + whole.expert;
      if (p.streams_ && offsets[1] - offsets[0] <= kMaxStreamedRows)
        return stream(row_at, offsets[0], offsets[1] - offsets[0], whole);
      const Index rows = offsets[1] - offsets[0];
      const bool cached = std::exchange(expert_, whole.expert) == whole.expert &&
                          rows * p.steps_ * Index(sizeof(Word)) <= kPanelBytesInL2;
      // The rotation prefetches the weight rows that it reads next. For 16-bit weights or few rows
      // that is enough, and cheaper than queueing the next block.
      if (const Weights& w = p.weights_;
          kIsInt8<Product> && w.matrices && !w.transposed && w.rotation &&
          (w.matrices->item_bytes == 2 || rows < kRowsThatHideArrival))
        next = nullptr;
      for (Index step = 0; step < p.steps_;) {
        const Block block = from_step<Product>(whole, step, p.steps_);
        step += block.steps;
        if (step < p.steps_) {
          panels_.list(from_step<Product>(whole, step, p.steps_), sweeper_.upcoming);
        } else if (next) {
          panels_.list(from_step<Product>(*next, 0, p.steps_), sweeper_.upcoming);
        }
        const Panels panels =
            panels_.fetch(block, sweeper_.upcoming,
                          1 - smaller(rows, kRowsThatHideArrival) / float(kRowsThatHideArrival));
        sweeper_.sweep(row_at, offsets[0], offsets[1], block, panels, p.steps_, epilogue_, cached);
      }
    }

   private:
    // See direct.h.
    template <class RowAt>
    void stream(RowAt row_at, Index first, Index count, Block block) {
      float* const sums = streamed_.reserve(count * block.width);
      typename Product::Row rows[kMaxStreamedRows] = {};
      for (Index r = 0; r < count; ++r) rows[r] = row_at(first + r);
      if constexpr (kIsInt8<Product>) {
        block.steps = product_.steps_;
        multiply_stored(rows, count, panels_.stored(block), block.width, block.steps, sums);
      } else {
        multiply_directly<Product>(rows, count, product_.weights_, block, sums);
      }
      epilogue_(block, first, {sums, count, block.width});
    }

    const GroupedProduct& product_;
    const Epilogue& epilogue_;
    Index expert_ = -1;  // of the last block
    Buffer<float> streamed_;
    WeightPanels<Product> panels_;
    Sweeper<Product> sweeper_;
  };

  Index block_width(Index wanted) const {
    const Index fits = kIsInt8<Product> ? kInt8BlockBytes / weights_.depth : kFloatBlockWidth;
    return larger(kBand, smaller(smaller(wanted, fits), kMaxBlockWidth) / kBand * kBand);
  }

  std::vector<Block> cut(Index first_expert, Index last_expert, Index first_column,
                         Index last_column, Index width) const {
    // Only a gated band must be whole. A router or an adapter may be far narrower than one.
    const Index end = weights_.gated
                          ? last_column
                          : smaller(last_column, round_up(weights_.outputs, kPanelWidth));
    std::vector<Block> blocks;
    for (Index expert = first_expert; expert < last_expert; ++expert)
      for (Index column = first_column; groups_.size(expert) && column < last_column;
           column += width)
        blocks.push_back({expert, column, smaller(width, end - column)});
    return blocks;
  }

  const Operand<Product> operand_;
  const Weights& weights_;
  const Groups& groups_;
  const int threads_;
  const Index steps_;
  const bool streams_;
};

// Stands in for GroupedProduct when the caller has done the GEMM, as on AMX: runs only the
// epilogue, on `weights.product`.
struct FinishedProduct {
  const Weights& weights;
  const Groups& groups;
  int threads;

  template <class Epilogue>
  void run(Index first_expert, Index last_expert, const Epilogue& epilogue) const {
    const Index first_row = groups.offsets[first_expert], columns = weights.columns();
    const Index per_band = kBand >> weights.gated, width = weights.outputs >> weights.gated;
    share_rows(groups.offsets[last_expert] - first_row, threads, [&](Index from, Index to) {
      Buffer<float> sums(kMaxRowsAtOnce * columns);
      Index expert = first_expert;
      for (Index row = first_row + from, rows; row < first_row + to; row += rows) {
        while (row >= groups.offsets[expert + 1]) ++expert;
        rows = smaller(kMaxRowsAtOnce, smaller(first_row + to, groups.offsets[expert + 1]) - row);
        const Scratch scratch{sums.data(), rows, columns};
        for (Index column = 0; column < columns; column += per_band) {
          const Index unit = column / kBand * per_band, part = column % kBand / per_band;
          load_rows(weights.product, row, part * width + unit, smaller(per_band, width - unit),
                    scratch.from(column));
        }
        epilogue({expert, 0, columns}, row, scratch);
      }
    });
  }

  template <class Epilogue>
  void run_in_expert_order(const Epilogue& epilogue) const {
    FinishedProduct{weights, groups, 1}.run(0, groups.experts, epilogue);
  }
};

// Calls use(product) with the grouped GEMM that the rows' dtype selects. With `fixed_order`, a
// floating row's sums do not depend on how many rows its expert has.
template <class Use>
void with_product(const Indexed& rows, const Weights& weights, const Groups& groups, int threads,
                  Use use, bool fixed_order = false) {
  if (!weights.matrices && !weights.packed.words)
    return use(FinishedProduct{weights, groups, threads});
  if (rows.matrix.dtype == Dtype::i8)
    return use(GroupedProduct<Int8Product>(rows, weights, groups, threads, fixed_order));
  if (rows.matrix.dtype == Dtype::bf16)
    return use(GroupedProduct<Bf16Product>(rows, weights, groups, threads, fixed_order));
  use(GroupedProduct<Fp32Product>(rows, weights, groups, threads, fixed_order));
}

void matmul(const Indexed& rows, const Weights& weights, const Groups& groups, const Matrix& out,
            int threads) {
  // Any single group is summed in a fixed order, which Python's `has_fixed_order` promises. A
  // router relies on it: a token must choose the same experts in any batch.
  const bool fixed_order = groups.experts == 1;
  with_product(
      rows, weights, groups, threads,
      [&](const auto& product) { product.run(0, groups.experts, StoreRows{{out}, false}); },
      fixed_order);
}

void matmul_sum(const Matrix& rows, const Weights& weights, const Groups& groups,
                const Indexed& sums, int threads) {
  with_product({rows}, weights, groups, threads,
               [&](const auto& product) { product.run_in_expert_order(StoreRows{sums, true}); });
}

}  // namespace
}  // namespace moe
