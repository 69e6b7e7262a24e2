// The block Hadamard transform along a row, and the absolute maximum ("peak") of its result.
#pragma once

#include "convert.h"
#include "prefetch.h"

namespace moe {
namespace {

// Magnitudes are compared as integers, which ranks NaN above infinity instead of dropping it.
MOE_INLINE Ints peak_of(Ints a, Ints b) { return a > b ? a : b; }
MOE_INLINE Ints magnitude(Floats values) { return (Ints)values & 0x7fffffff; }

// max(|a|, |b|), which is NaN if both are. An instruction set may have a faster overload.
template <class = void>
MOE_INLINE Floats larger_magnitude(Floats a, Floats b) {
  return (Floats)peak_of(magnitude(a), magnitude(b));
}

// The value of largest magnitude, up to its sign, among kCount vectors that were rotated together,
// and so are either all finite or none.
template <int kCount>
MOE_INLINE Floats largest(const Floats* v) {
  if constexpr (kCount == 1) {
    return *v;
  } else {
    return larger_magnitude(largest<kCount / 2>(v), largest<kCount / 2>(v + kCount / 2));
  }
}

// Each column's sign and normalisation, applied before the transform. Null factors mean no
// rotation.
struct Rotation {
  const float* factors;
  float gain;
#if MOE_MULTIPLIES_BF16
  // With these, dot_bf16 gives a whole block's first stage: pair i's sum at 2 i, and its difference
  // after that. A row's are in the order of hadamard_of_32s.
  alignas(64) Word first_stage[kRotationBlock], first_stage_of_row[kRotationBlock];
#endif

  Rotation(const float* factors, [[maybe_unused]] Index depth)
      : factors(factors), gain(factors ? kRotationGain : 1) {
#if MOE_MULTIPLIES_BF16
    for (Word i = 0; factors && depth >= kRotationBlock && i < kRotationBlock; ++i)
      first_stage_of_row[first_stage_place(i)] = first_stage[i] =
          read<Word>(factors + (i & ~1)) >> 16 | (read<Word>(factors + (i | 1)) ^ i << 31);
#endif
  }
};

// A stage at a time for all kCount vectors: one vector's stages in a row would wait for each other.
template <int kCount, int kDistance = 1>
MOE_INLINE void hadamard_within_vectors(Floats* v) {
  if constexpr (kDistance < kLanes) {
    Floats signs;
    MOE_UNROLL for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane & kDistance ? -1 : 1;
    MOE_UNROLL for (int i = 0; i < kCount; ++i) {
      v[i] = in_order(multiply_add(v[i], signs, swap_lanes<kDistance>(v[i])));
    }
    hadamard_within_vectors<kCount, 2 * kDistance>(v);
  }
}

// The butterflies between whole vectors. Stages whose distance is a bit of kBeside subtract by FMA,
// to spread the work over more ports.
template <int kVectors, int kDistance = 1, int kBeside = 0>
MOE_INLINE void hadamard_across_vectors(Floats (&v)[kVectors]) {
  if constexpr (kDistance < kVectors) {
    MOE_UNROLL for (int i = 0; i < kVectors; ++i) {
      if (i & kDistance) continue;
      const Floats a = v[i], b = v[i + kDistance];
      v[i] = a + b;
      v[i + kDistance] = kBeside & kDistance ? subtract_beside(a, b) : a - b;
    }
    hadamard_across_vectors<kVectors, 2 * kDistance, kBeside>(v);
  }
}

// Blocks of fewer values than a vector, as one zero-padded vector.
Floats hadamard_short_blocks(Floats v, int count) {
  int first = 0;
  for (int size = kLanes / 2; size; size /= 2) {
    if (!(count & size)) continue;
    for (int distance = 1; distance < size; distance *= 2)
      for (int i = 0; i < size; ++i) {
        if (i & distance) continue;
        const float a = v[first + i], b = v[first + i + distance];
        v[first + i] = a + b;
        v[first + i + distance] = a - b;
      }
    first += size;
  }
  return v;
}

// Returns the block's peak magnitude.
template <int kVectors>
MOE_INLINE Ints store_block(const Floats (&v)[kVectors], float* out) {
  MOE_UNROLL for (int i = 0; i < kVectors; ++i) store(out + i * kLanes, v[i]);
  return magnitude(largest<kVectors>(v));
}

// Transforms fetch(at), ... in blocks of kSize, then of each smaller power of two that remains.
// Returns the running peak magnitude.
template <int kSize = kRotationBlock, class Fetch>
MOE_INLINE Ints hadamard(Fetch fetch, Index at, Index count, float* out, Ints peak) {
  if constexpr (kSize < kLanes) {
    if (at == count) return peak;
    const Floats v = hadamard_short_blocks(fetch(at, count - at), count - at);
    store(out + at, v);
    return peak_of(peak, magnitude(v));
  } else {
    constexpr int kVectors = kSize / kLanes, kTogether = smaller(kVectors, 8);
    for (; at + kSize <= count; at += kSize) {
      Floats v[kVectors];
      MOE_UNROLL for (int first = 0; first < kVectors; first += kTogether) {
        MOE_UNROLL for (int i = first; i < first + kTogether; ++i) {
          v[i] = in_order(fetch(at + i * kLanes, kLanes));
        }
        hadamard_within_vectors<kTogether>(v + first);
      }
      hadamard_across_vectors(v);
      peak = peak_of(peak, store_block(v, out + at));
    }
    return hadamard<kSize / 2>(fetch, at, count, out, peak);
  }
}

// Rows mostly follow each other in memory, so this also prefetches what lies beyond the row.
template <class T>
MOE_INLINE Ints rotate(const T* from, Index count, const Rotation& rotation, float* out) {
  constexpr Index kAhead = 6144;
  Ints peak{};
  Index at = 0;
  for (; at + kRotationBlock <= count; at += kRotationBlock) {
    prefetch_stream<kAhead>(from + at, kRotationBlock * sizeof(T));
#if MOE_MULTIPLIES_BF16
    if constexpr (std::is_same_v<T, Bf16>) {
      Floats v[kRotationBlock / kLanes];
      hadamard_of_32s(from + at, rotation.first_stage_of_row, v);
      hadamard_across_vectors<kRotationBlock / kLanes, 32 / kLanes, 0b110>(v);
      peak = peak_of(peak, store_block(v, out + at));
      continue;
    }
#endif
    const auto fetch =
        [from = from + at, factors = rotation.factors](Index i, Index n)
            __attribute__((always_inline)) { return load(from + i, n) * load(factors + i, n); };
    peak = hadamard(fetch, 0, kRotationBlock, out + at, peak);
  }
  const auto fetch =
      [=, factors = rotation.factors](Index i, Index n)
          __attribute__((always_inline)) { return load(from + i, n) * load(factors + i, n); };
  return at == count ? peak : hadamard<kRotationBlock / 2>(fetch, at, count, out, peak);
}

}  // namespace
}  // namespace moe
