// What the bindings hand to the kernels. Every shape and index here has been checked.
#pragma once

#include <cstdint>

namespace moe {

using Index = std::int64_t;
// The unit that every micro-kernel multiplies: one fp32, two bf16 or four int8 values.
using Word = std::uint32_t;

// Weight rows are packed in bands of this many. A gated band is half gate rows, half up rows.
constexpr Index kBand = 64;

constexpr int kRotationBlock = 128;
// Makes up for the rotation's factors. Every whole block has the same ones, +-1 / kRotationBlock.
constexpr float kRotationGain = 11.313708498984761f;
// At most this many rows of an int8 weight gradient share their scales.
constexpr Index kRowsPerScale = 1024;

enum class Dtype { f32, bf16, f16, i8 };

struct Matrix {
  char* data = nullptr;
  Dtype dtype = Dtype::f32;
  Index rows = 0, columns = 0;
  Index item_bytes = 0, row_bytes = 0;
  float* scales = nullptr;  // one per row, for int8

  char* at(Index row, Index column = 0) const {
    return data + row * row_bytes + column * item_bytes;
  }
};

// Expert e owns the sorted rows [offsets[e], offsets[e + 1]).
struct Groups {
  const Index* offsets = nullptr;
  Index experts = 0;

  Index size(Index expert) const { return offsets[expert + 1] - offsets[expert]; }
  Index rows() const { return offsets[experts]; }
};

// A matrix seen in sorted order: sorted row r is row index[r], or row r without an index.
struct Indexed {
  Matrix matrix;
  const Index* index = nullptr;

  Index source(Index row) const { return index ? index[row] : row; }
  char* at(Index row, Index column = 0) const { return matrix.at(source(row), column); }
};

// The outputs of a product as the kernels count them: in whole bands.
constexpr Index banded_columns(Index outputs, bool gated) {
  const Index parts = gated ? 2 : 1, per_band = kBand / parts;
  return (outputs / parts + per_band - 1) / per_band * kBand;
}

// [rows, depth] matrices in int8, as the panels of their product.
struct Packed {
  Word* words = nullptr;    // [experts, columns() / panel width, steps(), panel width]
  float* scales = nullptr;  // [experts, columns()]
  Index rows = 0, depth = 0;
  bool gated = false;
  const float* rotation = nullptr;  // along the depth

  Index columns() const { return banded_columns(rows, gated); }
  Index steps() const { return (depth + 3) / 4; }
};

// One [outputs, depth] matrix per expert, from `matrices` or else from `packed`. With neither,
// `product` holds the sorted rows' sums.
struct Weights {
  const Matrix* matrices = nullptr;
  const Matrix* up_matrices = nullptr;  // if given, `matrices` hold only the gate rows
  Packed packed;
  Matrix product;
  Index experts = 0, outputs = 0, depth = 0;
  bool transposed = false;  // stored as [depth, outputs]
  bool gated = false;
  const float* rotation = nullptr;  // along the depth, for int8

  Index columns() const { return banded_columns(outputs, gated); }
};

enum class Function { silu, gelu, quick_gelu, tanh_gelu, relu, relu2 };

struct Activation {
  Function function;
  bool gated;
  float clamp;   // infinity for none
  float offset;  // added to `up`, after the clamp
};

struct OuterProduct {
  Indexed left, right;
  Groups groups;
};

// The kernels of one instruction set. The Python protocol of the same names gives their meaning.
struct Kernels {
  bool multiplies_bf16;
  Index panel_width;
  void (*quantize)(const Matrix& x, const float* rotation, bool bf16_scales, const Matrix& out,
                   int threads);
  void (*dequantize)(const Matrix& x, const float* rotation, const Matrix& out, int threads);
  void (*sum_rows)(const Matrix& rows, const Index* slots, const float* probs, Index top_k,
                   const Matrix& sums, int threads);
  void (*pack)(const Weights& weights, const Packed& out, int threads);
  void (*matmul)(const Indexed& rows, const Weights& weights, const Groups& groups,
                 const Matrix& out, int threads);
  void (*matmul_sum)(const Matrix& rows, const Weights& weights, const Groups& groups,
                     const Indexed& sums, int threads);
  void (*gate_up)(const Indexed& x, const Weights& weights, const Matrix* bias, const Matrix* term,
                  const Groups& groups, const float* probs, const Activation& activation,
                  const float* hidden_rotation, const Matrix& hidden, const Matrix* z, int threads);
  void (*down_backward)(const Indexed& dy, const Weights& weights, const Matrix* term,
                        const Groups& groups, const float* probs, const Activation& activation,
                        const Matrix& z, const Matrix& dz, const Matrix& hidden, float* dprobs,
                        int threads);
  void (*gating_backward)(const Matrix& gate, const Matrix& up, const Matrix& gradient,
                          const Activation& activation, const Matrix& dgate, const Matrix& dup,
                          int threads);
  void (*weight_gradient)(const OuterProduct* terms, Index num_terms, const Matrix* out,
                          bool accumulate, int threads);
  // `signs` are those of a whole block's rotation, if there is one.
  void (*int8_weight_gradient)(const OuterProduct* terms, Index num_terms, const float* signs,
                               const Matrix* out, bool accumulate, int threads);
  // Multiplies in one dtype with no memory to wait for, and returns the number of operations.
  double (*multiply_at_peak)(Dtype dtype, bool in_tiles);
};

// Calls body(context) on `threads` threads of the OpenMP pool; rethrows the first exception.
void run_on_threads(int threads, void (*body)(void*), void* context);

}  // namespace moe
