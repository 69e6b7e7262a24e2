// Choosing experts and sorting routes, for which torch's general sorts are several times slower.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "api.h"

namespace moe {

// ids [rows, k]: those of each row's highest scores, best first. A tie goes to the lower id, and
// NaN counts as infinity.
inline void top_k(const Matrix& scores, Index k, Index* ids) {
  std::vector<float> best(k);
  for (Index row = 0; row < scores.rows; ++row, ids += k) {
    const float* const values = reinterpret_cast<const float*>(scores.at(row));
    for (Index id = 0; id < scores.columns; ++id) {
      if (id >= k && values[id] <= best[k - 1]) continue;
      const float score = std::isnan(values[id]) ? INFINITY : values[id];
      if (id >= k && score == best[k - 1]) continue;
      Index place = std::min(id, k - 1);
      for (; place > 0 && best[place - 1] < score; --place) {
        best[place] = best[place - 1];
        ids[place] = ids[place - 1];
      }
      best[place] = score;
      ids[place] = id;
    }
  }
}

// Lists the slots whose id is in [0, experts), by expert and then by slot. `offsets` gets where
// each expert's begin in `order`, and where the last one's end.
inline void sort_routes(const Index* ids, Index slots, Index experts, Index* order,
                        Index* offsets) {
  const auto is_used = [=](Index slot) { return 0 <= ids[slot] && ids[slot] < experts; };
  std::fill_n(offsets, experts + 1, 0);
  for (Index slot = 0; slot < slots; ++slot)
    if (is_used(slot)) ++offsets[ids[slot] + 1];
  for (Index expert = 0; expert < experts; ++expert) offsets[expert + 1] += offsets[expert];
  std::vector<Index> next(offsets, offsets + experts);
  for (Index slot = 0; slot < slots; ++slot)
    if (is_used(slot)) order[next[ids[slot]]++] = slot;
}

}  // namespace moe
