// Wgrad is out[e] = left[rows of e]^T x right[rows of e], so its depth is the expert's rows. This
// file finds those rows and divides the work among threads, for both floats and int8.
#pragma once

#include "blocking.h"

namespace moe {
namespace {

// Rows of one expert's gradient, from `first_output` on. `store`'s matrix is a view of just those.
struct GradientTask {
  Index expert, first_output;
  StoreRows store;
  Index depth;  // the expert's rows

  // For an expert without rows: zeroes its gradient, or leaves it untouched when accumulating.
  void leave_idle() const {
    const Matrix& out = store.out.matrix;
    if (!store.accumulate) std::memset(out.data, 0, out.rows * out.row_bytes);
  }
};

// Pointers to one expert's rows of both operands, concatenated over all terms.
class ExpertRows {
 public:
  ExpertRows(const OuterProduct* terms, Index num_terms) : terms_(terms), num_terms_(num_terms) {}

  void collect(Index expert) {
    left_.clear();
    right_.clear();
    each_row(expert, [&](char* left, char* right) {
      left_.push_back(left);
      right_.push_back(right);
    });
  }

  Index depth() const { return left_.size(); }
  // Rows [first, first + count), from `column` on.
  RowList left(Index first, Index count, Index column) const {
    const Matrix& like = terms_->left.matrix;
    return {left_.data() + first, count, like.dtype, column * like.item_bytes};
  }
  RowList right(Index first, Index count, Index column) const {
    const Matrix& like = terms_->right.matrix;
    return {right_.data() + first, count, like.dtype, column * like.item_bytes};
  }

  // Queues what a task reads of its first `most` rows, for prefetch.
  void list(const GradientTask& task, Index most, Chunks& chunks) const {
    const Matrix &left = terms_->left.matrix, &right = terms_->right.matrix;
    each_row(task.expert, [&](char* left_row, char* right_row) {
      if (most-- <= 0) return;
      chunks.add(left_row + task.first_output * left.item_bytes,
                 task.store.out.matrix.rows * left.item_bytes);
      chunks.add(right_row, right.columns * right.item_bytes);
    });
  }

 private:
  template <class Use>
  void each_row(Index expert, Use use) const {
    for (const OuterProduct* term = terms_; term < terms_ + num_terms_; ++term)
      for (Index row = term->groups.offsets[expert]; row < term->groups.offsets[expert + 1]; ++row)
        use(term->left.at(row), term->right.at(row));
  }

  const OuterProduct* const terms_;
  const Index num_terms_;
  std::vector<char*> left_, right_;
};

// Cuts each expert into tasks of at most most_outputs(depth) rows, and of a small part of a
// thread's work, for the workers that make_worker() gives.
template <class MostOutputs, class MakeWorker>
void share_gradients(const OuterProduct* terms, Index num_terms, const Matrix* out, bool accumulate,
                     int threads, MostOutputs most_outputs, MakeWorker make_worker) {
  // A result too large for the caches gets non-temporal stores, which do not read it first.
  constexpr Index kCachedBytes = 16 << 20;
  const Index experts = terms->groups.experts, outputs = out->rows;
  const bool bypasses_cache = experts * outputs * out->row_bytes > kCachedBytes;
  std::vector<Index> depths(experts, 1);
  Index all_depths = experts;
  for (const OuterProduct* term = terms; term < terms + num_terms; ++term) {
    for (Index expert = 0; expert < experts; ++expert) depths[expert] += term->groups.size(expert);
    all_depths += term->groups.rows();
  }

  std::vector<GradientTask> tasks;
  for (Index expert = 0; expert < experts; ++expert) {
    const Index for_threads =
        threads == 1 ? 1 : divide_up(4 * threads * depths[expert], all_depths);
    const Index parts = larger(for_threads, divide_up(outputs, most_outputs(depths[expert])));
    const Index height = round_up(divide_up(outputs, parts), kPanelWidth);
    for (Index first = 0; first < outputs; first += height) {
      Matrix part = out[expert];
      part.data = part.at(first);
      part.rows = smaller(height, outputs - first);
      tasks.push_back({expert, first, {{part}, accumulate, bypasses_cache}, depths[expert] - 1});
    }
  }
  share_looking_ahead(tasks, threads, make_worker);
}

}  // namespace
}  // namespace moe
