// The int8 recipe: rotate a row, scale it to +-127, round. Every operation and its order match
// the reference back end, so both produce the same bits.
#pragma once

#include "convert.h"

namespace moe {
namespace {

constexpr std::int32_t kInfinityBits = 0x7f800000;
constexpr Index kBytesPerVector = 4 * kLanes;

// Magnitudes are compared as integers, which ranks NaN above infinity instead of dropping it.
MOE_INLINE Ints peak_of(Ints a, Ints b) { return a > b ? a : b; }
MOE_INLINE Ints magnitude(Floats values) { return (Ints)values & 0x7fffffff; }

template <int kCount>
MOE_INLINE Ints largest(const Floats* v) {
  if constexpr (kCount == 1) {
    return magnitude(*v);
  } else {
    return peak_of(largest<kCount / 2>(v), largest<kCount / 2>(v + kCount / 2));
  }
}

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

template <int kVectors, int kDistance = 1>
MOE_INLINE void hadamard_across_vectors(Floats (&v)[kVectors]) {
  if constexpr (kDistance < kVectors) {
    MOE_UNROLL for (int i = 0; i < kVectors; ++i) {
      if (i & kDistance) continue;
      const Floats a = v[i], b = v[i + kDistance];
      v[i] = a + b;
      v[i + kDistance] = a - b;
    }
    hadamard_across_vectors<kVectors, 2 * kDistance>(v);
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
      MOE_UNROLL for (int i = 0; i < kVectors; ++i) {
        store(out + at + i * kLanes, v[i]);
        peak = peak_of(peak, magnitude(v[i]));
      }
    }
    return hadamard<kSize / 2>(fetch, at, count, out, peak);
  }
}

// Writes the row, rotated if there is a rotation and zero-padded to kBytesPerVector values.
// Returns its scale, which is NaN if any value is not finite.
float rotate_row(const Matrix& matrix, Index row, const float* rotation, float* out) {
  const Index count = matrix.columns;
  const Ints peaks = typed(matrix.dtype, matrix.at(row), [=](auto* from) {
    Ints peak{};
    if (rotation) {
      const auto fetch = [=](Index at, Index n) __attribute__((always_inline)) {
        return load(from + at, n) * load(rotation + at, n);
      };
      return hadamard(fetch, 0, count, out, peak);
    }
    for (Index at = 0; at < count; at += kLanes) {
      const Floats v = load(from + at, count - at);
      store(out + at, v);
      peak = peak_of(peak, magnitude(v));
    }
    return peak;
  });
  for (Index at = round_up(count, kLanes); at % kBytesPerVector; at += kLanes)
    store(out + at, Floats{});
  const std::int32_t peak = reduce(peaks, peak_of);
  if (peak >= kInfinityBits) return NAN;
  const float scale = read<float>(&peak) * (1.0f / 127);
  return scale < FLT_MIN ? FLT_MIN : scale;
}

MOE_INLINE float round_up_to_bf16(float scale) {
  const Word bits = (read<Word>(&scale) + 0xffff) & 0xffff0000;
  return read<float>(&bits);
}

// Rounds rotate_row's output to whole vectors of bytes, each XORed with `flip`.
MOE_INLINE void round_row(const float* values, Index count, float scale, Word flip, Word* out) {
  const float inverse = 1 / scale;
  for (Index at = 0; at < count; at += kBytesPerVector) {
    Floats v[4];
    MOE_UNROLL for (int i = 0; i < 4; ++i) v[i] = load(values + at + i * kLanes) * inverse;
    write(out + at / 4, (scale == scale ? round_to_bytes(v) : Words{}) ^ flip);
  }
}

// Quantises rows [first, last) of x into the rows of `out` that lie `shift` further on.
void quantize_rows(const Matrix& x, Index first, Index last, const float* rotation,
                   const Matrix& out, Index shift) {
  const Index padded = round_up(x.columns, kBytesPerVector);
  Buffer<float> rotated(padded);
  Buffer<Word> bytes(padded / 4);
  for (Index row = first; row < last; ++row) {
    const float scale = out.scales[row + shift] = rotate_row(x, row, rotation, rotated.data());
    round_row(rotated.data(), x.columns, scale, 0, bytes.data());
    std::memcpy(out.at(row + shift), bytes.data(), x.columns);
  }
}

void quantize(const Matrix& x, const float* rotation, const Matrix& out, int threads) {
  share_rows(x.rows, threads,
             [&](Index first, Index last) { quantize_rows(x, first, last, rotation, out, 0); });
}

// Bytes times their scale, rotated back. They start at a block's first column, as `rotation` does.
void dequantize_row(const void* from, Index count, float scale, const float* rotation,
                    float* __restrict out) {
  const auto* bytes = static_cast<const std::int8_t*>(from);
  for (Index i = 0; i < count; ++i) out[i] = bytes[i] * scale;
  if (!rotation) return;
  hadamard([=](Index at, Index n) { return load(out + at, n); }, 0, count, out, Ints{});
  for (Index i = 0; i < count; ++i) out[i] *= rotation[i];
}

void dequantize(const Matrix& x, const float* rotation, const Matrix& out, int threads) {
  share_rows(x.rows, threads, [&](Index first, Index last) {
    Buffer<float> values(round_up(x.columns, kLanes));
    for (Index row = first; row < last; ++row) {
      dequantize_row(x.at(row), x.columns, x.scales[row], rotation, values.data());
      store_row(out, row, 0, x.columns, values.data());
    }
  });
}

}  // namespace
}  // namespace moe
