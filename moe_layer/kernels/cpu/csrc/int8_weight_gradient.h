// Wgrad, the weight gradient, in int8. In both operands, each column of an expert's rows is rotated
// and quantised.
#pragma once

#include "weight_gradient.h"

namespace moe {
namespace {

// One thread's wgrad worker. A task is a range of one expert's output rows.
class Int8OuterProductWorker {
 public:
  // `signs` are those of a whole block's rotation, if there is one.
  Int8OuterProductWorker(const OuterProduct* terms, Index num_terms, const float* signs)
      : rows_(terms, num_terms), signs_(signs) {}

  void run(const GradientTask& task, const GradientTask* next) {
    const Matrix& out = task.store.out.matrix;
    rows_.collect(task.expert);
    if (next) rows_.list(*next, kRowsPerScale, next_operands_);
    if (rows_.depth() == 0) {
      task.leave_idle();
    } else if (rows_.depth() <= kRowsPerScale) {
      multiply_segment(0, task.first_output, task.store);
    } else {
      // Each segment has scales of its own. Their sums meet in fp32, and are rounded once.
      Matrix sums = float_matrix(sums_, out.rows, out.columns);
      for (Index first = 0; first < rows_.depth(); first += kRowsPerScale)
        multiply_segment(first, task.first_output, {{sums}, first > 0});
      task.store({0, 0, out.columns}, 0,
                 {reinterpret_cast<float*>(sums.data), out.rows, sums.row_bytes / 4});
    }
    next_operands_.clear();
  }

 private:
  void multiply_segment(Index first, Index first_output, const StoreRows& store) {
    const Index depth = smaller(kRowsPerScale, rows_.depth() - first), steps = divide_up(depth, 4);
    const Index outputs = store.out.matrix.rows, columns = store.out.matrix.columns;
    const Rotation rotation(factors_of(depth), depth);
    left_.assign({quantized_left(rows_.left(first, depth, first_output), outputs, rotation)},
                 outputs, 1);

    const Index all = round_up(columns, kPanelWidth);
    const Index most = larger(kBand, kPanelBytesInL2 / (4 * steps) / kBand * kBand);
    for (Index column = 0; column < all; column += most) {
      const Block block{0, column, smaller(most, all - column), 0, steps};
      const Panels panels{panels_.reserve(block.width * steps), scales_.reserve(block.width)};
      right_quantizer_.quantize(rows_.right(first, depth, column), store.count(block), block.width,
                                rotation, panels_.data(), scales_.data());
      if (column + most >= all && first + depth == rows_.depth())
        std::swap(sweeper_.upcoming, next_operands_);
      sweeper_.sweep([&](Index row) { return left_.row(row); }, 0, outputs, block, panels, steps,
                     store, true);
    }
  }

  // Returns left^T in int8, as the GEMM's A operand: [outputs, depth].
  Matrix quantized_left(RowList from, Index outputs, const Rotation& rotation) {
    const Index steps = divide_up(from.depth, 4), stride = padded_stride(steps);
    const Index padded = round_up(outputs, kPanelWidth);
    Word* const words = left_words_.reserve(padded * stride);
    float* const scales = left_scales_.reserve(padded);
    Word* const panel = panels_.reserve(kPanelWidth * steps);
    for (Index output = 0; output < outputs; output += kPanelWidth) {
      left_quantizer_.quantize(from, outputs - output, kPanelWidth, rotation, panel,
                               scales + output);
      for (Index lane = 0; lane < kPanelWidth; lane += kLanes)
        transpose_out_of_panel(panel + lane, steps, 0, words + (output + lane) * stride, stride);
      from.skipped_bytes += kPanelWidth * item_bytes_of(from.dtype);
    }
    return {reinterpret_cast<char*>(words), Dtype::i8, outputs, 4 * steps, 1, 4 * stride, scales};
  }

  // The rotation's factors for `depth` rows, as Python's rotation_factors gives them.
  const float* factors_of(Index depth) {
    if (!signs_) return nullptr;
    float* const factors = factors_.reserve(depth);
    for (Index at = 0, size = kRotationBlock; size; size /= 2)
      for (const float norm = 1 / std::sqrt(double(kRotationBlock * size)); at + size <= depth;)
        for (const Index end = at + size; at < end; ++at)
          factors[at] = std::copysign(norm, signs_[at % kRotationBlock]);
    return factors;
  }

  ExpertRows rows_;
  const float* const signs_;
  ColumnQuantizer left_quantizer_{false, 0}, right_quantizer_{false, kPanelZero};
  Operand<Int8Product> left_;
  Buffer<Word> left_words_, panels_;
  Buffer<float> left_scales_, scales_, factors_, sums_;
  Chunks next_operands_;
  Sweeper<Int8Product> sweeper_;
};

// Whether an expert with `rows` rows gets its `gradient` in int8. Quantising, and scaling the sums,
// must be paid for by enough rows, and by more if each left column meets few right ones. Small
// gradients take little time either way, and stay as on the other back ends. The rule is the same
// on every instruction set, so that results do not depend on the machine's speed.
bool takes_int8(Index rows, const Matrix& gradient) {
  return gradient.rows * gradient.columns < 1 << 16 || rows >= 32 + 8192 / gradient.columns;
}

// Gives each task to the worker that takes_int8 chooses.
template <class Product>
struct MixedOuterProductWorker {
  const Matrix& gradient;
  Int8OuterProductWorker int8;
  OuterProductWorker<Product> floats;

  void run(const GradientTask& task, const GradientTask* next) {
    takes_int8(task.depth, gradient) ? int8.run(task, next) : floats.run(task, next);
  }
};

void int8_weight_gradient(const OuterProduct* terms, Index num_terms, const float* signs,
                          const Matrix* out, bool accumulate, int threads) {
  // Every task quantises `right` anew, so tasks are as tall as the cache allows.
  const auto most_outputs = [=](Index depth) {
    if (!takes_int8(depth, *out)) return most_float_outputs(Fp32Product{}, depth);
    return kPanelBytesInL2 / smaller(depth, kRowsPerScale) * 2;
  };
  with_float_product(terms, [&](auto product) {
    share_gradients(terms, num_terms, out, accumulate, threads, most_outputs, [=] {
      return MixedOuterProductWorker<decltype(product)>{
          *out, {terms, num_terms, signs}, {terms, num_terms}};
    });
  });
}

}  // namespace
}  // namespace moe
