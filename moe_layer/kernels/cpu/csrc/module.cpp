// The Python bindings: check arguments, release the GIL, call.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <vector>

#include "arguments.h"
#include "infer.h"
#include "instruction_sets.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace moe {
namespace {

using Released = nb::gil_scoped_release;
using Term = std::tuple<Array, Optional, Array, Optional, Array>;

// For large results. Fresh memory is several times as fast to write in huge pages, and a pack is a
// tenth faster to read.
void prefer_huge_pages([[maybe_unused]] const Array& array) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kPage = 2 << 20;
  const auto start = reinterpret_cast<std::uintptr_t>(array.data());
  const std::uintptr_t first = (start + kPage - 1) / kPage * kPage;
  const std::uintptr_t last = (start + array.nbytes()) / kPage * kPage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

void quantize(const InstructionSet& set, const Array& x, const Optional& rotation, bool bf16_scales,
              const RowsArgument& out, int threads) {
  const Matrix from = floats_of(x, "x"),
               to = shaped(rows_of(out, "out"), from.rows, from.columns, "out");
  require(to.dtype == Dtype::i8, "out", "be int8");
  const float* factors = elements<float>(rotation, from.columns, "rotation");
  Released released;
  prefer_huge_pages(std::get<0>(out));
  set.kernels->quantize(from, factors, bf16_scales, to, threads);
}

void dequantize(const InstructionSet& set, const RowsArgument& x, const Optional& rotation,
                const Array& out, int threads) {
  const Matrix from = rows_of(x, "x"),
               to = shaped(floats_of(out, "out"), from.rows, from.columns, "out");
  require(from.dtype == Dtype::i8, "x", "be int8");
  const float* factors = elements<float>(rotation, from.columns, "rotation");
  Released released;
  set.kernels->dequantize(from, factors, to, threads);
}

void sum_rows(const InstructionSet& set, const Array& rows, const Array& slots,
              const Optional& probs, const Array& sums, int threads) {
  const Matrix from = floats_of(rows, "rows");
  require(slots.ndim() == 2, "slots", "be a matrix");
  const Matrix to = shaped(floats_of(sums, "sums"), slots.shape(0), from.columns, "sums");
  require(to.dtype == Dtype::f32, "sums", "be float32");
  const Index* sources = indices(slots, slots.size(), -1, from.rows, "slots");
  const float* weights = elements<float>(probs, slots.size(), "probs");
  Released released;
  set.kernels->sum_rows(from, sources, weights, slots.shape(1), to, threads);
}

void pack(const InstructionSet& set, const WeightsArgument& weights, const Array& words,
          const Array& scales, int threads) {
  const Weights& from = weights.view;
  const Packed out = packed_of(words, scales, from.outputs, from.depth, from.gated);
  require(from.matrices && Index(words.shape(0)) == from.experts, "weights",
          "be floating, with storage for each expert");
  Released released;
  prefer_huge_pages(words);
  set.kernels->pack(from, out, threads);
}

void matmul(const InstructionSet& set, const RowsArgument& rows, const Optional& gather,
            const WeightsArgument& weights, const Array& offsets, const Array& out, int threads) {
  const Groups groups = groups_of(offsets);
  const Indexed left = indexed(rows_of(rows, "rows"), gather, groups, "rows");
  const Weights& right = weights.against(*set.kernels, left.matrix, groups, false);
  const Matrix result = shaped(floats_of(out, "out"), groups.rows(), right.outputs, "out");
  Released released;
  set.kernels->matmul(left, right, groups, result, threads);
}

void matmul_sum(const InstructionSet& set, const RowsArgument& rows, const WeightsArgument& weights,
                const Array& offsets, const Array& tokens, const Array& sums, int threads) {
  const Groups groups = groups_of(offsets);
  const Matrix left = indexed(rows_of(rows, "rows"), std::nullopt, groups, "rows").matrix;
  const Weights& right = weights.against(*set.kernels, left, groups, false);
  const Indexed result = indexed(floats_of(sums, "sums"), tokens, groups, "tokens");
  shaped(result.matrix, result.matrix.rows, right.outputs, "sums");
  Released released;
  set.kernels->matmul_sum(left, right, groups, result, threads);
}

void gate_up(const InstructionSet& set, const RowsArgument& x, const Array& tokens,
             const WeightsArgument& weights, const Optional& bias, const Optional& term,
             const Array& offsets, const Array& probs, const Activation& activation,
             const Optional& hidden_rotation, const RowsArgument& hidden, const Optional& z,
             int threads) {
  const Groups groups = groups_of(offsets);
  const Indexed left = indexed(rows_of(x, "x"), tokens, groups, "tokens");
  const Weights& right = weights.against(*set.kernels, left.matrix, groups, activation.gated);
  const Index rows = groups.rows(), width = right.outputs >> activation.gated;
  const Matrix result = shaped(rows_of(hidden, "hidden"), rows, width, "hidden");
  Matrix biases, terms, kept;
  if (term) terms = shaped(floats_of(*term, "term"), rows, right.outputs, "term");
  if (bias) biases = shaped(floats_of(*bias, "bias"), groups.experts, right.outputs, "bias");
  if (z) kept = shaped(floats_of(*z, "z"), rows, right.outputs, "z");
  const float* row_probs = elements<float>(probs, rows, "probs");
  const float* signs = elements<float>(hidden_rotation, width, "rotation");
  Released released;
  if (z) prefer_huge_pages(*z);
  set.kernels->gate_up(left, right, bias ? &biases : nullptr, term ? &terms : nullptr, groups,
                       row_probs, activation, signs, result, z ? &kept : nullptr, threads);
}

void infer_packed(const InstructionSet& set, const Array& x, const Array& expert_ids,
                  const Array& probs, const WeightsArgument& gate_up, const WeightsArgument& down,
                  const Activation& activation, const Array& sums, int threads) {
  const Matrix rows = floats_of(x, "x"), weights = floats_of(probs, "probs");
  require(expert_ids.ndim() == 2 && weights.dtype != Dtype::f16, "the routing",
          "be two matrices, in int64 and in float32 or bfloat16");
  shaped(shaped(weights, expert_ids.shape(0), expert_ids.shape(1), "probs"), rows.rows,
         weights.columns, "probs");
  const Groups all{nullptr, gate_up.view.experts};
  const Routing routing{indices(expert_ids, expert_ids.size(), -1, all.experts, "expert_ids"),
                        weights};
  const Weights& first =
      gate_up.against(*set.kernels, {nullptr, Dtype::i8, 0, rows.columns}, all, activation.gated);
  const Weights& second = down.against(
      *set.kernels, {nullptr, Dtype::i8, 0, first.outputs >> activation.gated}, all, false);
  elements<float>(sums, rows.rows * second.outputs, "sums");
  const Matrix result = shaped(floats_of(sums, "sums"), rows.rows, second.outputs, "sums");
  Released released;
  infer(*set.kernels, rows, routing, first, second, activation, result, threads);
}

void down_backward(const InstructionSet& set, const RowsArgument& dy, const Array& tokens,
                   const WeightsArgument& weights, const Optional& term, const Array& offsets,
                   const Array& probs, const Activation& activation, const Array& z,
                   const Array& dz, const Array& hidden, const Array& dprobs, int threads) {
  const Groups groups = groups_of(offsets);
  const Indexed left = indexed(rows_of(dy, "dy"), tokens, groups, "tokens");
  const Weights& right = weights.against(*set.kernels, left.matrix, groups, false);
  const Index rows = groups.rows(), z_width = right.outputs << activation.gated;
  const Matrix kept = shaped(floats_of(z, "z"), rows, z_width, "z");
  const Matrix gradient = shaped(floats_of(dz, "dz"), rows, z_width, "dz");
  const Matrix rebuilt = shaped(floats_of(hidden, "hidden"), rows, right.outputs, "hidden");
  const float* row_probs = elements<float>(probs, rows, "probs");
  Matrix terms;
  if (term) terms = shaped(floats_of(*term, "term"), rows, right.outputs, "term");
  float* row_dprobs = elements<float>(dprobs, rows, "dprobs");
  Released released;
  set.kernels->down_backward(left, right, term ? &terms : nullptr, groups, row_probs, activation,
                             kept, gradient, rebuilt, row_dprobs, threads);
}

void gating_backward(const InstructionSet& set, const Array& gate, const Array& up,
                     const Array& gradient, const Activation& activation, const Array& dgate,
                     const Array& dup, int threads) {
  const Matrix first = floats_of(gate, "gate");
  const auto alike = [&](const Array& array) {
    const Matrix matrix = shaped(floats_of(array, "each"), first.rows, first.columns, "each");
    require(matrix.dtype == first.dtype, "each", "have the gate's dtype");
    return matrix;
  };
  const Matrix others[] = {alike(up), alike(gradient), alike(dgate), alike(dup)};
  Released released;
  set.kernels->gating_backward(first, others[0], others[1], activation, others[2], others[3],
                               threads);
}

std::vector<OuterProduct> products_of(const std::vector<Term>& terms,
                                      const std::vector<Matrix>& results) {
  require(!terms.empty(), "terms", "not be empty");
  std::vector<OuterProduct> products;
  for (const auto& [left, left_gather, right, right_gather, offsets] : terms) {
    const Groups groups = groups_of(offsets);
    const OuterProduct product{indexed(floats_of(left, "left"), left_gather, groups, "left"),
                               indexed(floats_of(right, "right"), right_gather, groups, "right"),
                               groups};
    products.push_back(product);
    require(groups.experts == Index(results.size()) &&
                product.left.matrix.columns == results[0].rows &&
                product.right.matrix.columns == results[0].columns,
            "out", "be [experts, left's width, right's width]");
    require(product.left.matrix.dtype == products[0].left.matrix.dtype &&
                product.right.matrix.dtype == products[0].right.matrix.dtype,
            "terms", "agree in their dtypes");
  }
  return products;
}

void int8_weight_gradient(const InstructionSet& set, const std::vector<Term>& terms,
                          const Optional& signs, const std::vector<Array>& out, bool accumulate,
                          int threads) {
  const std::vector<Matrix> results = matrices_of(out, "out");
  const std::vector<OuterProduct> products = products_of(terms, results);
  const float* block_signs = elements<float>(signs, kRotationBlock, "signs");
  Released released;
  if (!accumulate) std::for_each(out.begin(), out.end(), prefer_huge_pages);
  set.kernels->int8_weight_gradient(products.data(), products.size(), block_signs, results.data(),
                                    accumulate, threads);
}

void weight_gradient(const InstructionSet& set, const std::vector<Term>& terms,
                     const std::vector<Array>& out, bool accumulate, int threads) {
  const std::vector<Matrix> results = matrices_of(out, "out");
  const std::vector<OuterProduct> products = products_of(terms, results);
  Released released;
  if (!accumulate) std::for_each(out.begin(), out.end(), prefer_huge_pages);
  set.kernels->weight_gradient(products.data(), products.size(), results.data(), accumulate,
                               threads);
}

void choose_top_k(const Array& scores, const Array& ids) {
  const Matrix from = floats_of(scores, "scores");
  require(from.dtype == Dtype::f32, "scores", "be float32");
  require(ids.ndim() == 2 && 0 < ids.shape(1) && Index(ids.shape(1)) <= from.columns, "ids",
          "be a matrix no wider than the scores");
  Index* const to = elements<Index>(ids, from.rows * ids.shape(1), "ids");
  Released released;
  top_k(from, ids.shape(1), to);
}

void choose_experts(const InstructionSet& set, const Array& x, const Array& weight,
                    const Array& logits, const Array& ids, const Array& load, int threads) {
  const Matrix rows = floats_of(x, "x"), router = floats_of(weight, "weight");
  shaped(router, router.rows, rows.columns, "weight");
  const Matrix scores = shaped(floats_of(logits, "logits"), rows.rows, router.rows, "logits");
  Index* const counts = elements<Index>(load, router.rows + 1, "load");
  const Index offsets[] = {0, rows.rows};
  Weights weights;
  weights.matrices = &router;
  weights.experts = 1;
  weights.outputs = router.rows;
  weights.depth = router.columns;
  {
    Released released;
    set.kernels->matmul({rows}, weights, {offsets, 1}, scores, threads);
  }
  choose_top_k(logits, ids);
  const auto* const chosen = static_cast<const Index*>(ids.data());
  std::for_each_n(chosen, ids.size(), [=](Index expert) { ++counts[expert]; });
}

// Returns the number of routes.
Index sort_ids(const Array& ids, const Array& order, const Array& offsets) {
  const Index slots = ids.size(), experts = Index(offsets.size()) - 1;
  require(experts > 0, "offsets", "cover an expert");
  Index* const starts = elements<Index>(offsets, experts + 1, "offsets");
  sort_routes(elements<Index>(ids, slots, "ids"), slots, experts,
              elements<Index>(order, slots, "order"), starts);
  return starts[experts];
}

}  // namespace
}  // namespace moe

NB_MODULE(_native, module) {
  using namespace moe;
  using namespace nb::literals;
  // Kernel tables are cached for the life of the process, which is no leak.
  nb::set_leak_warnings(false);

  nb::enum_<Function>(module, "Function")
      .value("silu", Function::silu)
      .value("gelu", Function::gelu)
      .value("quick_gelu", Function::quick_gelu)
      .value("tanh_gelu", Function::tanh_gelu)
      .value("relu", Function::relu)
      .value("relu2", Function::relu2);

  nb::class_<Activation>(module, "Activation").def(nb::init<Function, bool, float, float>());

  nb::class_<WeightsArgument>(module, "Weights")
      .def(nb::init<const Array&, Index, Index, bool>())
      .def(nb::init<const std::vector<Array>&, const std::vector<Array>&, bool, bool,
                    const Optional&>(),
           "values"_a, "ups"_a, "transposed"_a, "gated"_a, "rotation"_a.none())
      .def(nb::init<const Array&, const Array&, Index, Index, bool, bool, const Optional&,
                    const Optional&>(),
           "words"_a, "scales"_a, "rows"_a, "depth"_a, "transposed"_a, "gated"_a,
           "row_rotation"_a.none(), "rotation"_a.none());

  nb::class_<InstructionSet>(module, "InstructionSet")
      .def_ro("name", &InstructionSet::name)
      .def_prop_ro("multiplies_bf16",
                   [](const InstructionSet& self) { return self.kernels->multiplies_bf16; })
      .def_prop_ro("panel_width",
                   [](const InstructionSet& self) { return self.kernels->panel_width; })
      .def("quantize", quantize, "x"_a, "rotation"_a.none(), "bf16_scales"_a, "out"_a, "threads"_a)
      .def("dequantize", dequantize, "x"_a, "rotation"_a.none(), "out"_a, "threads"_a)
      .def("sum_rows", sum_rows, "rows"_a, "slots"_a, "probs"_a.none(), "sums"_a, "threads"_a)
      .def("pack", pack)
      .def("matmul", matmul, "rows"_a, "gather"_a.none(), "weights"_a, "offsets"_a, "out"_a,
           "threads"_a)
      .def("matmul_sum", matmul_sum)
      .def("gate_up", gate_up, "x"_a, "tokens"_a, "weights"_a, "bias"_a.none(), "term"_a.none(),
           "offsets"_a, "probs"_a, "activation"_a, "hidden_rotation"_a.none(), "hidden"_a,
           "z"_a.none(), "threads"_a)
      .def("down_backward", down_backward, "dy"_a, "tokens"_a, "weights"_a, "term"_a.none(),
           "offsets"_a, "probs"_a, "activation"_a, "z"_a, "dz"_a, "hidden"_a, "dprobs"_a,
           "threads"_a)
      .def("gating_backward", gating_backward)
      .def("choose_experts", choose_experts)
      .def("infer", infer_packed)
      .def("weight_gradient", weight_gradient)
      .def("int8_weight_gradient", int8_weight_gradient, "terms"_a, "signs"_a.none(), "out"_a,
           "accumulate"_a, "threads"_a)
      .def("multiply_at_peak", [](const InstructionSet& self, const Array& like, bool in_tiles) {
        return self.kernels->multiply_at_peak(dtype_of(like, "like"), in_tiles);
      });

  module.def("top_k", choose_top_k);
  module.def("sort_routes", sort_ids);
  module.def("banded_columns", banded_columns);
  module.attr("BAND") = kBand;
  module.def("instruction_sets", instruction_sets);
}
