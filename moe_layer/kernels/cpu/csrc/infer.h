// Packed experts' whole forward pass in one call. For a few tokens, sorting and calling the kernels
// from Python would take longer than the kernels do.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "routing.h"

namespace moe {

struct Routing {
  const Index* expert_ids;  // [tokens, top_k], each -1 or an expert
  Matrix probs;             // [tokens, top_k], in fp32 or bf16

  float prob(Index token, Index k) const {
    Word bits = 0;
    std::memcpy(&bits, probs.at(token, k), probs.item_bytes);
    if (probs.dtype == Dtype::bf16) bits <<= 16;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }
};

class Int8Buffer {
 public:
  Int8Buffer(Index rows, Index columns)
      : values_(rows * columns), scales_(rows), columns_(columns) {}
  Matrix matrix() {
    return {values_.data(), Dtype::i8,     Index(scales_.size()), columns_, 1,
            columns_,       scales_.data()};
  }

 private:
  std::vector<char> values_;
  std::vector<float> scales_;
  Index columns_;
};

// Sets the contiguous fp32 `sums`, to the same bits as the separate kernels would.
inline void infer(const Kernels& kernels, const Matrix& x, const Routing& routing,
                  const Weights& gate_up, const Weights& down, const Activation& activation,
                  const Matrix& sums, int threads) {
  const Index top_k = routing.probs.columns, slots = x.rows * top_k;
  std::vector<Index> offsets(gate_up.experts + 1), tokens(slots);
  sort_routes(routing.expert_ids, slots, gate_up.experts, tokens.data(), offsets.data());
  const Groups groups{offsets.data(), gate_up.experts};
  std::vector<float> probs(groups.rows());
  for (Index row = 0; row < groups.rows(); ++row) {
    const Index slot = std::exchange(tokens[row], tokens[row] / top_k);
    probs[row] = routing.prob(slot / top_k, slot % top_k);
  }

  Int8Buffer rows(x.rows, x.columns), hidden(groups.rows(), down.depth);
  std::fill_n(sums.data, sums.rows * sums.row_bytes, 0);
  kernels.quantize(x, gate_up.rotation, false, rows.matrix(), threads);
  kernels.gate_up({rows.matrix(), tokens.data()}, gate_up, nullptr, nullptr, groups, probs.data(),
                  activation, down.rotation, hidden.matrix(), nullptr, threads);
  kernels.matmul_sum(hidden.matrix(), down, groups, {sums, tokens.data()}, threads);
}

}  // namespace moe
