// Wgrad, the weight gradient, in floating point.
#pragma once

#include "gradient_tasks.h"

namespace moe {
namespace {

// One thread's wgrad worker. A task is a range of one expert's output rows: those columns of `left`
// are transposed once, then swept over every block of `right`.
template <class Product>
class OuterProductWorker {
 public:
  OuterProductWorker(const OuterProduct* terms, Index num_terms) : rows_(terms, num_terms) {}

  void run(const GradientTask& task, const GradientTask* next_task) {
    const StoreRows& store = task.store;
    rows_.collect(task.expert);
    const Index depth = rows_.depth(), steps = divide_up(depth, Product::kPerWord);
    if (depth == 0) return task.leave_idle();

    const Index outputs = store.out.matrix.rows, stride = padded_stride(steps);
    const Word* left = transpose_left(rows_.left(0, depth, task.first_output), outputs, stride);
    const Index all = round_up(store.out.matrix.columns, kPanelWidth);
    const Index block_bytes = smaller(steps, kFloatBlockSteps) * sizeof(Word);
    const Index most = kPanelBytesInL2 / block_bytes / kBand * kBand;
    const auto block_at = [=](Index column, Index first_step) {
      return from_step<Product>({0, column, smaller(all - column, most)}, first_step, steps);
    };
    for (Block block = block_at(0, 0); block.width;) {
      Word* words = panels_.reserve(block.width * block.steps);
      const RowList right = rows_.right(0, depth, block.column);
      pack_down_rows<Product>(
          right.dtype, [&](Index k) { return right.at(k); }, depth, store.count(block), block,
          words);

      const Index done = block.first_step + block.steps;
      const Block next =
          done < steps ? block_at(block.column, done) : block_at(block.column + block.width, 0);
      if (next.width) {
        const RowList ahead = rows_.right(0, depth, next.column);
        const Index last = smaller(depth, (next.first_step + next.steps) * Product::kPerWord);
        for (Index k = next.first_step * Product::kPerWord; k < last; ++k)
          sweeper_.upcoming.add(ahead.at(k), next.width * item_bytes_of(ahead.dtype));
      } else if (next_task) {
        rows_.list(*next_task, kFloatBlockSteps * Product::kPerWord, sweeper_.upcoming);
      }
      sweeper_.sweep([=](Index row) { return FloatRow{left + row * stride}; }, 0, outputs, block,
                     {words, nullptr}, steps, store, true);
      block = next;
    }
  }

 private:
  // Returns left^T as the GEMM's A operand: [outputs, stride] words.
  const Word* transpose_left(const RowList& left, Index outputs, Index stride) {
    const Index width = round_up(outputs, kPanelWidth), depth = left.depth;
    const Index steps = divide_up(depth, Product::kPerWord);
    Word* transposed = left_.reserve(width * stride);
    Word* staged = staged_.reserve(width * kLanes);  // squares of kLanes steps by kLanes outputs
    const auto row_at = [&](Index k) { return left.at(k); };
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
        if (const Index skip = output * item_bytes_of(left.dtype); skip % 64 == 0)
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

  ExpertRows rows_;
  Buffer<Word> left_, staged_, panels_;
  Sweeper<Product> sweeper_;
};

// The tallest task whose transposed `left` stays in L2.
template <class Product>
Index most_float_outputs(Product, Index depth) {
  return larger(512, kPanelBytesInL2 / sizeof(Word) / divide_up(depth, Product::kPerWord));
}

// Calls use(product) with the floating product that the terms' dtypes select.
template <class Use>
void with_float_product(const OuterProduct* terms, Use use) {
  if (terms->left.matrix.dtype == Dtype::bf16 && terms->right.matrix.dtype == Dtype::bf16)
    return use(Bf16Product{});
  use(Fp32Product{});
}

void weight_gradient(const OuterProduct* terms, Index num_terms, const Matrix* out, bool accumulate,
                     int threads) {
  with_float_product(terms, [&](auto product) {
    share_gradients(
        terms, num_terms, out, accumulate, threads,
        [=](Index depth) { return most_float_outputs(product, depth); },
        [=] { return OuterProductWorker<decltype(product)>(terms, num_terms); });
  });
}

}  // namespace
}  // namespace moe
