// Software prefetch into L2, issued a little at a time from inside the multiply loop. In a burst
// it would stall on the fill buffers, as the loads that it is meant to hide do.
#pragma once

#include <algorithm>

#include "base.h"

namespace moe {
namespace {

// The unit of prefetch: four consecutive cache lines.
struct Chunk {
  static constexpr Index kBytes = 256;
  std::uintptr_t address;

  MOE_INLINE void prefetch() const {
    MOE_UNROLL for (Index line = 0; line < kBytes; line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + line), 0, 2);
    }
  }
};

// A queue of chunks to prefetch. It is refilled every few microseconds, so add() checks its
// capacity once for many ranges.
class Chunks {
 public:
  // `ranges` of `bytes` each, which begin `stride` bytes apart.
  MOE_INLINE void add(const void* start, Index bytes, Index ranges = 1, Index stride = 0) {
    if (stride == bytes) bytes *= std::exchange(ranges, 1);
    Chunk* to = extend(ranges * divide_up(bytes, Chunk::kBytes));
    for (auto first = reinterpret_cast<std::uintptr_t>(start); ranges--; first += stride)
      for (Index at = 0; at < bytes; at += Chunk::kBytes) *to++ = {first + at};
  }
  MOE_INLINE void add(const Matrix& matrix, Index row, Index rows, Index column, Index columns) {
    add(matrix.at(row, column), columns * matrix.item_bytes, rows, matrix.row_bytes);
  }
  // Moves up to `count` from the front of another queue.
  void take(Chunks& from, Index count) {
    count = smaller(count, from.size());
    std::copy_n(from.begin(), count, extend(count));
    from.first_ += count;
  }
  MOE_INLINE void prefetch_next() {
    if (first_ < last_) room_[first_++].prefetch();
  }
  void clear() { first_ = last_ = 0; }
  Index size() const { return last_ - first_; }
  const Chunk* begin() const { return room_.data() + first_; }
  const Chunk* end() const { return room_.data() + last_; }

 private:
  MOE_INLINE Chunk* extend(Index count) {
    if (last_ + count > Index(room_.size())) room_.resize(2 * (last_ + count));
    return room_.data() + std::exchange(last_, last_ + count);
  }

  std::vector<Chunk> room_;
  Index first_ = 0, last_ = 0;
};

// Prefetch pacing: issues a queue's chunks at an even rate, as other work advances.
class Trickle {
 public:
  Trickle() = default;
  // Spreads the fraction `share` of the queue over `units` units of work.
  Trickle(Chunks& chunks, float share, Index units)
      : chunks_(&chunks), rate_(share * chunks.size() * kOne / units) {}

  MOE_INLINE void advance(Index units) {
    for (owed_ += units * rate_; owed_ >= kOne; owed_ -= kOne) chunks_->prefetch_next();
  }

 private:
  static constexpr Index kOne = 1 << 16;
  Chunks* chunks_ = nullptr;
  Index rate_ = 0, owed_ = 0;
};

// For memory that is read straight through: prefetches `bytes` at kDistance beyond `at`.
template <Index kDistance = 1280>
MOE_INLINE void prefetch_stream(const void* at, Index bytes) {
  const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(at) + kDistance;
  MOE_UNROLL for (Index line = 0; line < bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
  }
}

// The micro-kernel's prefetches: it issues one chunk every `interval` turns of its loop.
struct Prefetches {
  const Chunk *next, *end;
  Index interval;
};

}  // namespace
}  // namespace moe
