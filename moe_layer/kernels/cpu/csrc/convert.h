// Moving rows between the caller's dtypes and fp32.
#pragma once

#include "base.h"

namespace moe {
namespace {

MOE_INLINE Floats load(const float* from) { return read<Floats>(from); }
MOE_INLINE void store(float* to, Floats values) { write(to, values); }

// Reads at most `count` values; the other lanes are zero.
template <class T>
MOE_INLINE Floats load(const T* from, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
MOE_INLINE void store(T* to, Floats values, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, values);
  T padded[kLanes];
  store(padded, values);
  std::memcpy(to, padded, count * sizeof(T));
}

// An instruction set may have a faster overload.
template <class T>
MOE_INLINE void store_two(T* to, Floats first, Floats second) {
  store(to, first);
  store(to + kLanes, second);
}

constexpr Index item_bytes_of(Dtype floating) { return floating == Dtype::f32 ? 4 : 2; }

// An fp32 matrix in a buffer.
Matrix float_matrix(Buffer<float>& buffer, Index rows, Index columns) {
  const Index stride = padded_stride(columns);
  char* const data = reinterpret_cast<char*>(buffer.reserve(rows * stride));
  return {data, Dtype::f32, rows, columns, sizeof(float), stride * Index(sizeof(float))};
}

// Calls use(pointer) with the pointer cast to a floating dtype.
template <class Use>
MOE_INLINE auto typed(Dtype dtype, char* pointer, Use use) {
  if (dtype == Dtype::bf16) return use(reinterpret_cast<Bf16*>(pointer));
  if (dtype == Dtype::f16) return use(reinterpret_cast<F16*>(pointer));
  return use(reinterpret_cast<float*>(pointer));
}

// Rows of fp32 scratch, with room for whole vectors.
struct Scratch {
  float* values;
  Index rows = 1, stride = 0;

  float* at(Index row) const { return values + row * stride; }
  Scratch from(Index column) const { return {values + column, rows, stride}; }
};

// Calls use(pointer into the matrix, pointer into the scratch) for the scratch's rows.
template <class Use>
MOE_INLINE void each_row(const Matrix& matrix, Index row, Index column, Scratch scratch, Use use) {
  const Index row_bytes = matrix.row_bytes;
  typed(matrix.dtype, matrix.at(row, column), [=](auto* first) __attribute__((always_inline)) {
    for (Index r = 0; r < scratch.rows; ++r)
      use(reinterpret_cast<decltype(first)>(reinterpret_cast<char*>(first) + r * row_bytes),
          scratch.at(r));
  });
}

// Converts `count` columns of the matrix into the scratch, zero-padded to whole vectors.
void load_rows(const Matrix& matrix, Index row, Index column, Index count, Scratch scratch) {
  each_row(matrix, row, column, scratch, [=](auto* from, float* to) {
    for (Index i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i));
  });
}

void add_from_rows(const Matrix& matrix, Index row, Index column, Index count, Scratch scratch) {
  each_row(matrix, row, column, scratch, [=](auto* from, float* to) {
    for (Index i = 0; i < count; i += kLanes)
      store(to + i, load(to + i) + load(from + i, count - i));
  });
}

void store_rows(const Matrix& matrix, Index row, Index column, Index count, Scratch scratch) {
  each_row(matrix, row, column, scratch, [=](auto* to, const float* from) {
    Index i = 0;
    for (; i + 2 * kLanes <= count; i += 2 * kLanes)
      store_two(to + i, load(from + i), load(from + i + kLanes));
    for (; i < count; i += kLanes) store(to + i, load(from + i), count - i);
  });
}

void add_to_rows(const Matrix& matrix, Index row, Index column, Index count, Scratch scratch) {
  each_row(matrix, row, column, scratch, [=](auto* to, const float* from) {
    for (Index i = 0; i < count; i += kLanes)
      store(to + i, load(to + i, count - i) + load(from + i), count - i);
  });
}

// Folds the lanes into one value, in a fixed order.
template <int kDistance = kLanes / 2, class Vector, class Fold>
MOE_INLINE auto reduce(Vector v, Fold fold) {
  v = fold(v, (Vector)swap_lanes<kDistance>((Floats)v));
  if constexpr (kDistance == 1) {
    return +v[0];
  } else {
    return reduce<kDistance / 2>(v, fold);
  }
}

template <class Vector>
MOE_INLINE auto sum_lanes(Vector v) {
  return reduce(v, [](Vector a, Vector b) { return a + b; });
}

}  // namespace
}  // namespace moe
