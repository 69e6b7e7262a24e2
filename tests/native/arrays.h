// Matrices that own their memory, read and written in plain scalar code.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "api.h"

namespace moe {

inline float from_bits(Word bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

class Array {
 public:
  Array(Dtype dtype, Index rows, Index columns)
      : dtype(dtype),
        rows(rows),
        columns(columns),
        scales(dtype == Dtype::i8 ? rows : 0),
        item_bytes_(dtype == Dtype::f32  ? 4
                    : dtype == Dtype::i8 ? 1
                                         : 2),
        bytes_(rows * columns * item_bytes_) {}

  Dtype dtype;
  Index rows, columns;
  std::vector<float> scales;

  Matrix matrix() {
    return {bytes_.data(),
            dtype,
            rows,
            columns,
            item_bytes_,
            columns * item_bytes_,
            scales.empty() ? nullptr : scales.data()};
  }
  float* floats() { return reinterpret_cast<float*>(bytes_.data()); }

  // The rows as `count` matrices of equal height.
  std::vector<Matrix> split(Index count) {
    std::vector<Matrix> parts(count, matrix());
    for (Index i = 0; i < count; ++i) {
      parts[i].rows = rows / count;
      parts[i].data = matrix().at(i * parts[i].rows);
    }
    return parts;
  }

  // An int8 value comes without its scale.
  float get(Index row, Index column) const {
    Word bits = 0;
    std::memcpy(&bits, &bytes_[offset(row, column)], item_bytes_);
    if (dtype == Dtype::i8) return std::int8_t(bits);
    if (dtype != Dtype::f16) return from_bits(dtype == Dtype::bf16 ? bits << 16 : bits);
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                       : exponent == 0 ? std::ldexp(fraction, -24)
                                       : std::ldexp(1024 + fraction, exponent - 25);
    return bits >> 15 ? -size : size;
  }

  void set_bits(Index row, Index column, Word bits) {
    std::memcpy(&bytes_[offset(row, column)], &bits, item_bytes_);
  }

  // Truncates. Float16 is clamped to its normal range, unless it is zero or not finite.
  void set(Index row, Index column, float value) {
    Word bits;
    std::memcpy(&bits, &value, sizeof bits);
    if (dtype == Dtype::i8) bits = int(value);
    if (dtype == Dtype::bf16) bits >>= 16;
    if (dtype == Dtype::f16) {
      const int exponent = std::clamp(int(bits >> 23 & 255) - 112, 1, 30);
      bits = bits >> 31 << 15 | (bits >> 13 & 1023) |
             (value == 0             ? 0
              : std::isfinite(value) ? exponent
                                     : 31)
                 << 10;
    }
    set_bits(row, column, bits);
  }

  template <class ValueAt>
  static Array of(Dtype dtype, Index rows, Index columns, ValueAt value_at) {
    Array array(dtype, rows, columns);
    for (Index row = 0; row < rows; ++row)
      for (Index column = 0; column < columns; ++column)
        array.set(row, column, value_at(row, column));
    return array;
  }

 private:
  Index offset(Index row, Index column) const { return (row * columns + column) * item_bytes_; }

  Index item_bytes_;
  std::vector<char> bytes_;
};

inline std::mt19937 random_bits;

inline Index below(Index limit) { return random_bits() % limit; }
inline float any_float() { return std::int32_t(random_bits()) * 0x1p-31f; }

inline Array any_floats(Dtype dtype, Index rows, Index columns) {
  return Array::of(dtype, rows, columns, [](Index, Index) { return any_float(); });
}

// Every dtype holds these exactly, and float32 holds sums of up to 1000 of their products.
inline Array short_floats(Dtype dtype, Index rows, Index columns) {
  return Array::of(dtype, rows, columns, [](Index, Index) { return (below(255) - 127) / 128.0f; });
}

// Rows take turns: all 127, all -127, either at random, and twice anything between.
inline Array extreme_bytes(Dtype dtype, Index rows, Index columns) {
  Array array = Array::of(dtype, rows, columns, [](Index row, Index) {
    const Index kinds[] = {127, -127, below(2) * 254 - 127, below(255) - 127, below(255) - 127};
    return kinds[row % 5];
  });
  for (float& scale : array.scales) scale = (1.5f + any_float()) / 256;
  return array;
}

}  // namespace moe
