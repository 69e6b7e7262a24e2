// What the bindings hand to the kernels. Every shape and index here has been checked.
//
// The work is a grouped GEMM: C[rows, outputs] = A[rows, depth] x W[outputs, depth]^T, with one W
// for each expert. In BLAS terms rows are M, outputs (or columns) are N, and depth is K. The
// micro-kernel (tile.h) broadcasts words of A against W, which is packed like this:
//
//             one expert's columns, kPanelWidth to a panel (here 16, as with AVX2)
//           <--------------------------- band: 64 columns -------------------------->
//           <---- if gated: 32 gate columns ----><------ their 32 up columns ------->
//                 panel 0           panel 1           panel 2           panel 3
//           +-----------------+-----------------+-----------------+-----------------+--
//   step 0  | c0  c1 ...  c15 | c16   ...   c31 | c32   ...   c47 | c48   ...   c63 | next
//   step 1  | c0  c1 ...  c15 |                 |                 |                 | band
//    ...    |                 |                 |                 |                 |
//           +-----------------+-----------------+-----------------+-----------------+--
//
//   Each entry is a word. In int8, that of column c at step s is W[c, 4s], ..., W[c, 4s + 3], each
//   plus the zero point kPanelByteOffset. Memory runs along a step, then down the panel's steps,
//   then on to the next panel: [expert][panel][step][column]. Each column has one fp32 scale.
//   Columns are padded to whole bands, and the depth to whole words.
//
// The layout's words:
//   word    32 bits along the depth: one fp32, two bf16 or four int8 values
//   step    one word of depth
//   turn    one iteration of the micro-kernel's loop: one step, or up to four on some instruction
//   sets panel   kPanelWidth columns (NR) by all steps of a block: the micro-kernel's packed
//   operand tile    the accumulators in registers: kTileRows rows (MR) by one panel band    kBand
//   columns. It keeps gate columns beside their up columns, for the epilogue unit    a column of
//   the activation's output: a gate and up pair, if it is gated block   the columns and steps of
//   one expert (NC by KC) that are packed into L2 together sweep   all of an expert's rows times
//   one block: the macro-kernel run     packed columns that are consecutive rows of the unpacked W
//   strip   a range of columns that one thread, or one pass, takes at a time
//   chunk   four cache lines: the unit of software prefetch
#pragma once

#include <cstdint>

namespace moe {

using Index = std::int64_t;
// The unit that every micro-kernel multiplies: one fp32, two bf16 or four int8 values.
using Word = std::uint32_t;

// Weight rows are packed in bands of this many. A gated band is half gate rows, half up rows.
constexpr Index kBand = 64;

constexpr int kRotationBlock = 128;
// sqrt(kRotationBlock). A whole block's Hadamard factors are +-1 / kRotationBlock, which is too
// small by this much to be orthonormal, so the int8 scales are multiplied by it.
constexpr float kRotationGain = 11.313708498984761f;
// In int8 wgrad, at most this many rows (its K) share one scale per column.
constexpr Index kRowsPerScale = 1024;

enum class Dtype { f32, bf16, f16, i8 };

// A view of a row-major matrix, whose rows lie `row_bytes` apart.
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

// A gathered or scattered matrix. Row r of the rows sorted by expert is row index[r] of `matrix`,
// or row r without an index.
struct Indexed {
  Matrix matrix;
  const Index* index = nullptr;

  Index source(Index row) const { return index ? index[row] : row; }
  char* at(Index row, Index column = 0) const { return matrix.at(source(row), column); }
};

// A GEMM's outputs, padded to whole bands.
constexpr Index banded_columns(Index outputs, bool gated) {
  const Index parts = gated ? 2 : 1, per_band = kBand / parts;
  return (outputs / parts + per_band - 1) / per_band * kBand;
}

// Each expert's [rows, depth] weights in int8, packed as pictured above. A row becomes a column.
struct Packed {
  Word* words = nullptr;    // [experts, columns() / panel width, steps(), panel width]
  float* scales = nullptr;  // [experts, columns()]
  Index rows = 0, depth = 0;
  bool gated = false;
  const float* rotation = nullptr;  // along the depth

  Index columns() const { return banded_columns(rows, gated); }
  Index steps() const { return (depth + 3) / 4; }
};

// A GEMM's W: one [outputs, depth] matrix per expert, from `matrices` or else from `packed`. With
// neither, the caller has done the GEMM: `product` is its result, and only the epilogue runs.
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

// One term of wgrad: dW[e] += left[rows of e]^T x right[rows of e].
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
  // For benchmarks: multiplies in registers or in L1, and returns the number of operations.
  double (*multiply_at_peak)(Dtype dtype, bool in_tiles);
};

// Calls body(context) on `threads` threads of the OpenMP pool; rethrows the first exception.
void run_on_threads(int threads, void (*body)(void*), void* context);

}  // namespace moe
