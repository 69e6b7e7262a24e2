// The int8 recipe: rotate a row, scale it to +-127, round. Every operation and its order match
// the reference back end, so both produce the same bits.
#pragma once

#include "rotation.h"

namespace moe {
namespace {

constexpr std::int32_t kInfinityBits = 0x7f800000;
constexpr Index kBytesPerVector = 4 * kLanes;

// Writes the row, rotated if there is a rotation and zero-padded to kBytesPerVector values.
// Returns its scale, which is NaN if any value is not finite.
float rotate_row(const Matrix& matrix, Index row, const Rotation& rotation, float* out) {
  const Index count = matrix.columns;
  const Ints peaks =
      typed(matrix.dtype, matrix.at(row), [&](auto* from) __attribute__((always_inline)) {
        if (rotation.factors) return rotate(from, count, rotation, out);
        Ints peak{};
        for (Index at = 0; at < count; at += kLanes) {
          const Floats v = load(from + at, count - at);
          store(out + at, v);
          peak = peak_of(peak, magnitude(v));
        }
        return peak;
      });
  for (Index at = round_up(count, kLanes); at % kBytesPerVector; at += kLanes)
    store(out + at, Floats{});
  const std::int32_t peak = reduce(peaks, [](Ints a, Ints b) { return peak_of(a, b); });
  if (peak >= kInfinityBits) return NAN;
  const float scale = read<float>(&peak) * (1.0f / 127);
  return (scale < FLT_MIN ? FLT_MIN : scale) * rotation.gain;
}

MOE_INLINE float round_up_to_bf16(float scale) {
  const Word bits = (read<Word>(&scale) + 0xffff) & 0xffff0000;
  return read<float>(&bits);
}

// Rounds rotate_row's output to `count` bytes, each XORed with `flip`.
MOE_INLINE void round_row(const float* values, Index count, float scale, const Rotation& rotation,
                          Word flip, void* out) {
  if (scale != scale) return void(std::memset(out, flip & 255, count));
  const float inverse = 1 / scale * rotation.gain;
  const auto bytes_at = [=](Index at) __attribute__((always_inline)) {
    Floats v[4];
    MOE_UNROLL for (int i = 0; i < 4; ++i) v[i] = load(values + at + i * kLanes) * inverse;
    return round_to_bytes(v) ^ flip;
  };
  Index at = 0;
  for (; at + kBytesPerVector <= count; at += kBytesPerVector)
    write(static_cast<char*>(out) + at, bytes_at(at));
  if (at == count) return;
  const Words last = bytes_at(at);
  std::memcpy(static_cast<char*>(out) + at, &last, count - at);
}

// Quantises rows one after another. A row is rounded one iteration after it is rotated, which hides
// the latency of its scale.
class RowQuantizer {
 public:
  RowQuantizer(const Rotation& rotation, bool bf16_scales)
      : rotation_(rotation), bf16_scales_(bf16_scales) {}

  // Rows [first, last) of x become the first rows of `out`, which may be wider by some padding.
  void quantize(const Matrix& x, Index first, Index last, Word flip, const Matrix& out) {
    const Index padded = round_up(x.columns, kBytesPerVector), count = last - first;
    float* const rotated = rotated_.reserve(2 * padded);
    for (Index i = 0; i <= count; ++i) {
      if (i < count) {
        const float scale = rotate_row(x, first + i, rotation_, rotated + i % 2 * padded);
        out.scales[i] = bf16_scales_ ? round_up_to_bf16(scale) : scale;
      }
      if (i > 0)
        round_row(rotated + (i - 1) % 2 * padded, out.columns, out.scales[i - 1], rotation_, flip,
                  out.at(i - 1));
    }
  }

 private:
  const Rotation& rotation_;
  const bool bf16_scales_;
  Buffer<float> rotated_;
};

// The rows of x become those of `out` from `first_out` on.
void quantize_rows(const Matrix& x, const float* factors, bool bf16_scales, const Matrix& out,
                   Index first_out, int threads) {
  const Rotation rotation(factors, x.columns);
  share(divide_up(x.rows, kRowsPerTask), threads, [&](Tasks& tasks) {
    RowQuantizer quantizer(rotation, bf16_scales);
    for (Index task; tasks.claim(task);) {
      const Index first = task * kRowsPerTask;
      Matrix part = out;
      part.data = out.at(first_out + first);
      part.scales += first_out + first;
      quantizer.quantize(x, first, smaller(x.rows, first + kRowsPerTask), 0, part);
    }
  });
}

void quantize(const Matrix& x, const float* rotation, bool bf16_scales, const Matrix& out,
              int threads) {
  quantize_rows(x, rotation, bf16_scales, out, 0, threads);
}

// Dequantises `count` bytes and undoes their rotation. Both `from` and `rotation` must start at the
// first column of a Hadamard block.
void dequantize_row(const void* from, Index count, float scale, const float* rotation,
                    float* __restrict out) {
  const auto* bytes = static_cast<const std::int8_t*>(from);
  for (Index i = 0; i < count; ++i) out[i] = bytes[i] * (rotation ? 1 : scale);
  if (!rotation) return;
  hadamard([=](Index at, Index n) { return load(out + at, n); }, 0, count, out, Ints{});
  for (Index i = 0; i < count; ++i) out[i] = out[i] * (rotation[i] * kRotationGain) * scale;
}

void dequantize(const Matrix& x, const float* rotation, const Matrix& out, int threads) {
  share_rows(x.rows, threads, [&](Index first, Index last) {
    Buffer<float> values(round_up(x.columns, kLanes));
    for (Index row = first; row < last; ++row) {
      dequantize_row(x.at(row), x.columns, x.scales[row], rotation, values.data());
      store_rows(out, row, 0, x.columns, {values.data()});
    }
  });
}

}  // namespace
}  // namespace moe
