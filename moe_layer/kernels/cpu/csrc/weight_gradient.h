// out[e] = left[rows of e]^T x right[rows of e]: the product whose summed axis is the rows.
#pragma once

#include "blocking.h"

namespace moe {
namespace {

// One thread's share. A task is a range of one expert's output rows: those columns of `left` are
// transposed once, then swept over every block of `right`.
template <class Product>
class OuterProductWorker {
 public:
  OuterProductWorker(const OuterProduct* terms, Index num_terms, bool accumulate)
      : terms_(terms), num_terms_(num_terms), store_{{}, accumulate} {}

  void multiply(Index expert, const Matrix& out, Index first_row, Index outputs) {
    store_.out.matrix = out;
    collect_rows(expert, first_row);
    const Index depth = pairs_.size(), steps = divide_up(depth, Product::kPerWord);
    if (depth == 0) {
      if (!store_.accumulate) std::memset(out.at(first_row), 0, outputs * out.row_bytes);
      return;
    }

    const Index stride = padded_stride(steps);
    const Word* left = transpose_left(outputs, steps, stride);
    const auto row_at = [=](Index row) { return FloatRow{left + (row - first_row) * stride}; };
    for (Block block = block_at(0, 0, steps); block.width;) {
      Word* words = panels_.reserve(block.width * block.steps);
      const Matrix& right = terms_->right.matrix;
      const Index skip = block.column * right.item_bytes;
      pack_down_rows<Product>(
          right.dtype, [&](Index k) { return pairs_[k].right + skip; }, depth, store_.count(block),
          block, words);

      const Index done = block.first_step + block.steps;
      const Block next = done < steps ? block_at(block.column, done, steps)
                                      : block_at(block.column + block.width, 0, steps);
      const Index last = smaller(depth, (next.first_step + next.steps) * Product::kPerWord);
      for (Index k = next.first_step * Product::kPerWord; next.width && k < last; ++k)
        sweeper_.upcoming.add(pairs_[k].right + next.column * right.item_bytes,
                              next.width * right.item_bytes);
      sweeper_.sweep(row_at, first_row, first_row + outputs, block, {words, nullptr}, steps,
                     store_);
      block = next;
    }
  }

 private:
  struct RowPair {
    char *left, *right;
  };

  Block block_at(Index column, Index first_step, Index steps) const {
    const Index width = round_up(store_.out.matrix.columns, kPanelWidth) - column;
    return from_step<Product>({0, column, smaller(width, kMaxBlockWidth)}, first_step, steps);
  }

  void collect_rows(Index expert, Index first_output) {
    pairs_.clear();
    for (const OuterProduct* term = terms_; term < terms_ + num_terms_; ++term)
      for (Index row = term->groups.offsets[expert]; row < term->groups.offsets[expert + 1]; ++row)
        pairs_.push_back({term->left.at(row, first_output), term->right.at(row)});
  }

  // Returns [outputs, stride] words.
  const Word* transpose_left(Index outputs, Index steps, Index stride) {
    const Matrix& left = terms_->left.matrix;
    const Index width = round_up(outputs, kPanelWidth), depth = pairs_.size();
    Word* transposed = left_.reserve(width * stride);
    Word* staged = staged_.reserve(width * kLanes);  // squares of kLanes steps by kLanes outputs
    const auto row_at = [&](Index k) { return pairs_[k].left; };
    for (Index first = 0; first < steps; first += kLanes) {
      if (first + kLanes > steps) std::memset(staged, 0, width * kLanes * sizeof(Word));
      for (Index i = 0; i < smaller(kLanes, steps - first); ++i)
        step_rows<Product>(left.dtype, row_at, first + i, depth)
            .each_vector(outputs, width, [=](Index panel_column, Index lane, Words v) {
              write(staged + (panel_column + lane + i) * kLanes, v);
            });
      const Index next = (first + kLanes) * Product::kPerWord;
      const Index last = smaller(depth, next + kLanes * Product::kPerWord);
      for (Index output = 0; output < outputs; output += kLanes) {
        if (const Index skip = output * left.item_bytes; skip % 64 == 0)
          for (Index k = next; k < last; ++k) __builtin_prefetch(row_at(k) + skip, 0, 2);
        Words v[kLanes];
        MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
          v[i] = read<Words>(staged + (output + i) * kLanes);
        }
        transpose(v);
        MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
          write(transposed + (output + i) * stride + first, v[i]);
        }
      }
    }
    return transposed;
  }

  const OuterProduct* terms_;
  const Index num_terms_;
  StoreRows store_;
  std::vector<RowPair> pairs_;
  Buffer<Word> left_, staged_, panels_;
  Sweeper<Product> sweeper_;
};

template <class Product>
void sum_outer_products(const OuterProduct* terms, Index num_terms, const Matrix* out,
                        bool accumulate, int threads) {
  constexpr Index kMaxOutputsPerTask = 512;
  const Index experts = terms->groups.experts, outputs = terms->left.matrix.columns;
  const Index wanted = threads == 1 ? outputs : divide_up(experts * outputs, 4 * threads);
  const Index per_task = smaller(round_up(wanted, kBand), kMaxOutputsPerTask);
  const Index parts = divide_up(outputs, per_task);
  share(experts * parts, threads, [&](Tasks& tasks) {
    OuterProductWorker<Product> worker(terms, num_terms, accumulate);
    for (Index task; tasks.claim(task);) {
      const Index expert = task / parts, first = task % parts * per_task;
      worker.multiply(expert, out[expert], first, smaller(per_task, outputs - first));
    }
  });
}

void weight_gradient(const OuterProduct* terms, Index num_terms, const Matrix* out, bool accumulate,
                     int threads) {
  if (terms->left.matrix.dtype == Dtype::bf16 && terms->right.matrix.dtype == Dtype::bf16)
    return sum_outer_products<Bf16Product>(terms, num_terms, out, accumulate, threads);
  sum_outer_products<Fp32Product>(terms, num_terms, out, accumulate, threads);
}

}  // namespace
}  // namespace moe
