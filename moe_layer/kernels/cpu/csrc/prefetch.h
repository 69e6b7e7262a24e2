// Software prefetch into L2, issued a little at a time from inside the multiply loop. In a burst
// it would stall on the fill buffers, as the loads that it is meant to hide do.
#pragma once

#include <algorithm>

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

// A list that is filled in every few microseconds, so it checks its room once for each range.
class Chunks {
 public:
  MOE_INLINE void add(const void* start, Index bytes) {
    Chunk* to = extend(divide_up(bytes, Chunk::kBytes));
    for (Index at = 0; at < bytes; at += Chunk::kBytes)
      *to++ = {reinterpret_cast<std::uintptr_t>(start) + at};
  }
  MOE_INLINE void add(const Matrix& matrix, Index row, Index column, Index count) {
    add(matrix.at(row, column), count * matrix.item_bytes);
  }
  void append(const Chunk* chunks, Index count) { std::copy_n(chunks, count, extend(count)); }
  void clear() { size_ = 0; }
  Index size() const { return size_; }
  const Chunk* data() const { return room_.data(); }

 private:
  MOE_INLINE Chunk* extend(Index count) {
    if (size_ + count > Index(room_.size())) room_.resize(2 * (size_ + count));
    return room_.data() + std::exchange(size_, size_ + count);
  }

  std::vector<Chunk> room_;
  Index size_ = 0;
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
