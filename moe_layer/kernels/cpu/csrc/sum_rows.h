// Combine: sums[t] += probs[t, k] * rows[slots[t, k]], in k order, skipping slots of -1.
#pragma once

#include "convert.h"

namespace moe {
namespace {

void sum_rows(const Matrix& rows, const Index* slots, const float* probs, Index top_k,
              const Matrix& sums, int threads) {
  const Index width = rows.columns;
  share_rows(sums.rows, threads, [&](Index first, Index last) {
    for (Index route = first * top_k; route < last * top_k; ++route) {
      if (slots[route] < 0) continue;
      float* to = reinterpret_cast<float*>(sums.at(route / top_k));
      const float prob = probs ? probs[route] : 1;
      typed(rows.dtype, rows.at(slots[route]), [=](auto* from) {
        for (Index i = 0; i < width; i += kLanes)
          store(to + i, load(to + i, width - i) + load(from + i, width - i) * prob, width - i);
      });
    }
  });
}

}  // namespace
}  // namespace moe
