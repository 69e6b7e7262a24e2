// Turns arrays into the kernels' views, checking every dtype, stride and index on the way.
#pragma once

#include <nanobind/ndarray.h>

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "api.h"

namespace moe {

namespace nb = nanobind;
using Array = nb::ndarray<nb::device::cpu>;
using Optional = std::optional<Array>;
using RowsArgument = std::tuple<Array, Optional>;  // values, and scales if they are int8

inline void require(bool holds, const char* name, const char* expectation) {
  if (!holds) throw std::invalid_argument(std::string(name) + " must " + expectation);
}

inline Dtype dtype_of(const Array& array, const char* name) {
  const nb::dlpack::dtype dtype = array.dtype();
  const auto code = static_cast<nb::dlpack::dtype_code>(dtype.code);
  if (dtype == nb::dtype<float>()) return Dtype::f32;
  if (dtype == nb::dtype<std::int8_t>()) return Dtype::i8;
  if (dtype.bits == 16 && code == nb::dlpack::dtype_code::Bfloat) return Dtype::bf16;
  require(dtype.bits == 16 && code == nb::dlpack::dtype_code::Float, name,
          "be float32, bfloat16, float16 or int8");
  return Dtype::f16;
}

inline bool is_contiguous(const Array& array) {
  Index expected = 1;
  for (size_t axis = array.ndim(); array.size() && axis--; expected *= array.shape(axis))
    if (array.shape(axis) > 1 && array.stride(axis) != expected) return false;
  return true;
}

template <class T>
T* elements(const Array& array, Index count, const char* name) {
  require(array.dtype() == nb::dtype<T>(), name, "have the kernel's dtype");
  require(Index(array.size()) == count && is_contiguous(array), name,
          "be contiguous, with one element for each that it describes");
  return static_cast<T*>(array.data());
}

template <class T>
T* elements(const Optional& array, Index count, const char* name) {
  return array ? elements<T>(*array, count, name) : nullptr;
}

inline const Index* indices(const Array& array, Index count, Index lowest, Index limit,
                            const char* name) {
  const Index* values = elements<Index>(array, count, name);
  for (Index i = 0; i < count; ++i)
    require(lowest <= values[i] && values[i] < limit, name, "point at rows that exist");
  return values;
}

inline Matrix rows_of(const RowsArgument& argument, const char* name) {
  const auto& [array, scales] = argument;
  require(array.ndim() == 2 && array.shape(1) > 0, name, "be a matrix with at least one column");
  const Index rows = array.shape(0), columns = array.shape(1), item = array.itemsize();
  const Index stride = rows > 1 ? array.stride(0) : columns;
  require((!rows || columns == 1 || array.stride(1) == 1) && stride >= columns, name,
          "have contiguous rows that do not overlap");
  const Dtype dtype = dtype_of(array, name);
  require((dtype == Dtype::i8) == scales.has_value(), name, "have scales just when it is int8");
  return {static_cast<char*>(array.data()),   dtype, rows, columns, item, stride * item,
          elements<float>(scales, rows, name)};
}

inline Matrix floats_of(const Array& array, const char* name) {
  return rows_of({array, std::nullopt}, name);
}

inline Matrix shaped(const Matrix& matrix, Index rows, Index columns, const char* name) {
  require(matrix.rows == rows && matrix.columns == columns, name, "match the other shapes");
  return matrix;
}

inline Groups groups_of(const Array& offsets) {
  const Index experts = Index(offsets.size()) - 1;
  const Groups groups{elements<Index>(offsets, experts + 1, "offsets"), experts};
  require(experts > 0 && groups.offsets[0] == 0, "offsets", "start at 0 and cover an expert");
  for (Index expert = 0; expert < experts; ++expert)
    require(groups.offsets[expert] <= groups.offsets[expert + 1], "offsets", "never fall");
  return groups;
}

inline Indexed indexed(const Matrix& matrix, const Optional& index, const Groups& groups,
                       const char* name) {
  if (index) return {matrix, indices(*index, groups.rows(), 0, matrix.rows, name)};
  require(matrix.rows == groups.rows(), name, "have as many rows as the groups");
  return {matrix};
}

// One matrix for each expert, from contiguous arrays of one [rows, columns] or of several.
inline std::vector<Matrix> matrices_of(const std::vector<Array>& arrays, const char* name) {
  std::vector<Matrix> matrices;
  require(!arrays.empty(), name, "cover an expert");
  for (const Array& array : arrays) {
    const size_t axes = array.ndim();
    require((axes == 2 || axes == 3) && array.size() > 0 && is_contiguous(array), name,
            "be contiguous, with two or three axes, none empty");
    const Dtype dtype = dtype_of(array, name);
    require(dtype != Dtype::i8, name, "be floating");
    const Index rows = array.shape(axes - 2), columns = array.shape(axes - 1);
    const Index item = array.itemsize();
    for (Index first = 0; first < Index(array.size()); first += rows * columns)
      matrices.push_back({static_cast<char*>(array.data()) + first * item, dtype, rows, columns,
                          item, columns * item});
    require(
        dtype == matrices[0].dtype && rows == matrices[0].rows && columns == matrices[0].columns,
        name, "have one shape and dtype for all experts");
  }
  return matrices;
}

// The storage of [rows, depth] matrices in int8, laid out for panels of any one width.
inline Packed packed_of(const Array& words, const Array& scales, Index rows, Index depth,
                        bool gated) {
  require(rows > 0 && depth > 0 && !(gated && rows % 2) && words.ndim() == 4, "packed weights",
          "have rows, a depth and four axes of words");
  Packed packed{nullptr, nullptr, rows, depth, gated};
  const Index columns = words.shape(0) * packed.columns();
  packed.words = reinterpret_cast<Word*>(
      elements<std::int32_t>(words, columns * packed.steps(), "packed words"));
  packed.scales = elements<float>(scales, columns, "packed scales");
  return packed;
}

// A GEMM's weights, with the arrays that keep their memory alive. They are floating matrices, an
// int8 pack, or the result of a GEMM that the caller has done.
class WeightsArgument {
 public:
  Weights view;

  // With `ups`, `values` are only the gate rows.
  WeightsArgument(const std::vector<Array>& values, const std::vector<Array>& ups, bool transposed,
                  bool gated, const Optional& rotation)
      : arrays_(values), rotations_{rotation} {
    arrays_.insert(arrays_.end(), ups.begin(), ups.end());
    matrices_ = std::make_shared<std::vector<Matrix>>(matrices_of(arrays_, "weights"));
    view.matrices = matrices_->data();
    view.experts = matrices_->size();
    view.outputs = transposed ? view.matrices->columns : view.matrices->rows;
    view.depth = transposed ? view.matrices->rows : view.matrices->columns;
    if (!ups.empty()) {
      require(gated && view.experts % 2 == 0, "up weights", "match the gate's");
      view.experts /= 2;
      view.outputs *= 2;
      view.up_matrices = view.matrices + view.experts;
    }
    view.transposed = transposed;
    view.gated = gated;
    view.rotation = elements<float>(rotation, view.depth, "rotation");
    require(!gated || view.outputs % 2 == 0, "gated weights", "be gate rows, then as many up rows");
  }

  WeightsArgument(const Array& words, const Array& scales, Index rows, Index depth, bool transposed,
                  bool gated, const Optional& row_rotation, const Optional& rotation)
      : arrays_{words, scales}, rotations_{row_rotation, rotation} {
    view.packed = packed_of(words, scales, rows, depth, gated);
    view.experts = words.shape(0);
    view.outputs = transposed ? depth : rows;
    view.depth = transposed ? rows : depth;
    view.transposed = transposed;
    view.gated = gated && !transposed;
    view.packed.rotation = elements<float>(row_rotation, depth, "rotation");
    view.rotation = elements<float>(rotation, view.depth, "rotation");
  }

  WeightsArgument(const Array& product, Index experts, Index depth, bool gated) : arrays_{product} {
    view.product = floats_of(product, "product");
    view.experts = experts;
    view.outputs = view.product.columns;
    view.depth = depth;
    view.gated = gated;
    require(!gated || view.outputs % 2 == 0, "a gated product", "have an even width");
  }

  // The view, once it has been checked against the GEMM's other operands.
  const Weights& against(const Kernels& kernels, const Matrix& rows, const Groups& groups,
                         bool gated) const {
    require(view.experts == groups.experts && view.depth == rows.columns && view.gated == gated,
            "weights", "match the rows, the groups and the activation");
    if (!view.matrices && !view.packed.words)
      require(groups.offsets && view.product.rows == groups.rows(), "product",
              "have the groups' rows");
    if (view.packed.words) {
      require(Index(arrays_[0].shape(3)) == kernels.panel_width, "packed weights",
              "have this instruction set's panels");
      require(view.transposed || rows.dtype == Dtype::i8, "packed weights",
              "be transposed for floating rows");
    }
    return view;
  }

 private:
  std::vector<Array> arrays_;
  std::shared_ptr<const std::vector<Matrix>> matrices_;
  std::vector<Optional> rotations_;
};

}  // namespace moe
