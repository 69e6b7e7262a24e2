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
  // Without branches on the scores, since those could not be predicted.
  const Index count = scores.columns;
  std::vector<float> keys(count), floors(k);
  std::vector<Index> kept(count), best(k + 1);
  for (Index row = 0; row < scores.rows; ++row, ids += k) {
    const float* const values = reinterpret_cast<const float*>(scores.at(row));
    for (Index id = 0; id < count; ++id) keys[id] = values[id] < INFINITY ? values[id] : INFINITY;

    // The best of k separate sets all reach `floor`, so nothing below it is among the top k.
    std::copy_n(keys.begin(), k, floors.begin());
    for (Index first = k; first + k <= count; first += k)
      for (Index i = 0; i < k; ++i) floors[i] = std::max(floors[i], keys[first + i]);
    const float floor = *std::min_element(floors.begin(), floors.end());
    Index size = 0, ties = 0;
    for (Index id = 0; id < count; ++id) {
      const float key = keys[size] = keys[id];
      kept[size] = id;
      ties += key == floor;
      size += (key > floor) | ((key == floor) & (ties <= k));
    }

    for (Index i = 0; i < size; ++i) {
      int ahead = 0;
      for (int j = 0; j < int(size); ++j)
        ahead += (keys[j] > keys[i]) | ((keys[j] == keys[i]) & (j < int(i)));
      best[std::min<Index>(ahead, k)] = kept[i];
    }
    std::copy_n(best.begin(), k, ids);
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
