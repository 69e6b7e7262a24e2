// Software prefetch into L2, issued a little at a time from inside the multiply loop. In a burst
// it would stall on the fill buffers, as the loads that it is meant to hide do.
#pragma once

#include "base.h"

namespace moe {
namespace {

// Four consecutive cache lines.
struct Chunk {
  static constexpr Index kBytes = 256;
  std::uintptr_t address;

  MOE_INLINE void prefetch() const {
    MOE_UNROLL for (Index line = 0; line < kBytes; line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + line), 0, 2);
    }
  }
};

struct Chunks : std::vector<Chunk> {
  MOE_INLINE void add(const void* start, Index bytes) {
    for (Index at = 0; at < bytes; at += Chunk::kBytes)
      push_back({reinterpret_cast<std::uintptr_t>(start) + at});
  }
  MOE_INLINE void add(const Matrix& matrix, Index row, Index column, Index count) {
    add(matrix.at(row, column), count * matrix.item_bytes);
  }
};

// For memory that is read straight through: asks for the `bytes` that lie a little beyond `at`.
MOE_INLINE void prefetch_stream(const void* at, Index bytes) {
  constexpr Index kDistance = 1280;
  const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(at) + kDistance;
  MOE_UNROLL for (Index line = 0; line < bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
  }
}

// What tiles work through: one chunk every `interval` turns.
struct Prefetches {
  const Chunk *next, *end;
  Index interval;
};

}  // namespace
}  // namespace moe
