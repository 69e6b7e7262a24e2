// Checks every kernel of every instruction set that this CPU runs, against scalar loops or against
// `portable`. It needs no Python, so that an emulator can run it.
//
// usage: check_kernels [SET...]   where the sets, if given, are just those that must be detected
//        check_kernels --time     times one int8 product on each set instead
#include <chrono>
#include <cstdio>
#include <string>

#include "arrays.h"
#include "instruction_sets.h"

#ifdef MOE_X86
extern const moe::Kernels avx_vnni_as_evex;
#endif

namespace moe {
namespace {

static_assert(sizeof(Kernels) == 2 * sizeof(Index) + 12 * sizeof(void (*)()),
              "Check the new kernel here, then count it.");

constexpr int kThreads = 2;
constexpr Dtype kFloating[] = {Dtype::f32, Dtype::bf16, Dtype::f16};
constexpr Dtype kAllDtypes[] = {Dtype::i8, Dtype::f32, Dtype::bf16, Dtype::f16};
constexpr float kExact = 0, kFloat32Rounding = 1e-5f, kBf16Rounding = 1e-2f;

using Arrays = std::vector<Array>;

std::string text(const char* words) { return words; }
std::string text(Index number) { return std::to_string(number); }
std::string text(Dtype dtype) {
  const char* names[] = {"f32", "bf16", "f16", "i8"};
  return names[int(dtype)];
}

template <class... Parts>
std::string label(Parts... parts) {
  return ((" " + text(parts)) + ...);
}

// The routes of experts that have these numbers of rows, to random tokens.
struct Routes {
  static constexpr Index kTokens = 15;

  explicit Routes(std::initializer_list<Index> sizes) : experts(sizes.size()) {
    for (Index size : sizes) {
      for (Index i = 0, first = below(kTokens); i < size; ++i) {
        tokens.push_back((first + i) % kTokens);
        probs.push_back(any_float());
        owners.push_back(offsets.size() - 1);
      }
      offsets.push_back(rows += size);
    }
  }
  Groups groups() const { return {offsets.data(), experts}; }

  Index experts, rows = 0;
  std::vector<Index> offsets{0}, tokens, owners;
  std::vector<float> probs;
};

// Every height of a tile, both where weights are streamed and after a whole tile.
Routes every_tail() { return Routes{1, 2, 3, 0, 4, 5, 6, 7, 8, 9, 10, 11, 12}; }

Array any_rotation(Index depth) {
  float factors[kRotationBlock];
  for (float& factor : factors) factor = (below(2) ? 1.0f : -1.0f) / kRotationBlock;
  return Array::of(Dtype::f32, 1, depth,
                   [&](Index, Index i) { return factors[i % kRotationBlock]; });
}

enum class Storage { plain, transposed, packed };

std::string text(Storage storage) {
  const char* names[] = {"plain", "transposed", "packed"};
  return names[int(storage)];
}

// [experts * outputs, depth] values as one instruction set's Weights.
class StoredWeights {
 public:
  StoredWeights(const Kernels& kernels, const Array& values, Index experts, Storage storage,
                bool gated = false, const float* rotation = nullptr)
      : values_(storage == Storage::transposed ? transposed(values, experts) : values),
        matrices_(values_.split(experts)) {
    view.matrices = matrices_.data();
    view.experts = experts;
    view.outputs = values.rows / experts;
    view.depth = values.columns;
    view.transposed = storage == Storage::transposed;
    view.gated = gated;
    view.rotation = rotation;
    if (storage != Storage::packed) return;
    Packed packed{nullptr, nullptr, view.outputs, view.depth, gated, rotation};
    words_.resize(experts * packed.columns() * packed.steps());
    scales_.resize(experts * packed.columns());
    packed.words = words_.data();
    packed.scales = scales_.data();
    kernels.pack(view, packed, kThreads);
    view.packed = packed;
    view.matrices = nullptr;
  }

  Weights view;

 private:
  static Array transposed(const Array& values, Index experts) {
    const Index outputs = values.rows / experts, depth = values.columns;
    return Array::of(values.dtype, experts * depth, outputs, [&](Index row, Index output) {
      return values.get(row / depth * outputs + output, row % depth);
    });
  }

  Array values_;
  std::vector<Matrix> matrices_;
  std::vector<Word> words_;
  std::vector<float> scales_;
};

class Check {
 public:
  explicit Check(const InstructionSet& set) : name_(set.name), kernels_(*set.kernels) {}

  bool passes() {
    random_bits.seed();
    widening();
    narrowing();
    quantization();
    sum_rows();
    int8_products();
    float_products();
    products_in_16_bits();
    products_with_unpacked_weights();
    gate_up();
    down_backward();
    gating_backward();
    weight_gradient();
    int8_weight_gradient();
    rotated_int8_weight_gradient();
    multiply_at_peak();
    std::printf("%s: %d of %d comparisons failed\n", name_.c_str(), failures_, comparisons_);
    return failures_ == 0;
  }

 private:
  // The tolerance is relative to the row's largest finite value. Scales must be equal.
  void expect(const std::string& what, const Array& got, const Array& wanted, float tolerance) {
    ++comparisons_;
    const auto differ = [&](Index row, Index column, float a, float b, float allowed) {
      if (a == b || (a != a && b != b) || std::fabs(a - b) <= allowed) return false;
      if (++failures_ <= 10)
        std::printf("%s:%s: [%d, %d] is %.9g, not %.9g\n", name_.c_str(), what.c_str(), int(row),
                    int(column), a, b);
      return true;
    };
    for (Index row = 0; row < wanted.rows; ++row) {
      float peak = 0;
      for (Index i = 0; tolerance && i < wanted.columns; ++i)
        if (const float size = std::fabs(wanted.get(row, i)); std::isfinite(size))
          peak = std::max(peak, size);
      for (Index i = 0; i < wanted.columns; ++i)
        if (differ(row, i, got.get(row, i), wanted.get(row, i), tolerance * peak)) return;
      if (wanted.dtype == Dtype::i8 && differ(row, -1, got.scales[row], wanted.scales[row], 0))
        return;
    }
  }

  // compute(kernels) returns Arrays. `portable` itself still runs, which shows that this CPU can.
  template <class Compute>
  void expect_as_portable(const std::string& what, std::vector<float> tolerances, Compute compute) {
    const Arrays got = compute(kernels_);
    if (&kernels_ == &portable) return;
    const Arrays wanted = compute(portable);
    for (Index i = 0; i < Index(wanted.size()); ++i)
      expect(what + label("result", i), got[i], wanted[i], tolerances.at(i));
  }

  void widening() {
    for (Dtype dtype : {Dtype::bf16, Dtype::f16}) {
      Array all(dtype, 1, 1 << 16), sums(Dtype::f32, 1, all.columns);
      for (Index bits = 0; bits < all.columns; ++bits) all.set_bits(0, bits, bits);
      const Index slot = 0;
      kernels_.sum_rows(all.matrix(), &slot, nullptr, 1, sums.matrix(), kThreads);
      expect(label("widening", dtype), sums, all, kExact);
    }
  }

  // Ties and their neighbours, at every exponent but that of subnormals, which avx512_bf16 flushes.
  void narrowing() {
    std::vector<float> values{
        0, INFINITY, NAN, from_bits(0x7fffffff), 65519, 65520, from_bits(0x7f7fffff)};
    for (Word exponent = 1; exponent < 255; ++exponent)
      for (Word tie : {0x1000, 0x3000, 0x8000, 0x18000, 0x400000})
        for (Word fraction : {tie - 1, tie, tie + 1})
          values.push_back(from_bits(exponent << 23 | fraction));
    Array signs =
        Array::of(Dtype::i8, values.size(), 51, [](Index, Index) { return below(2) * 2 - 1; });
    signs.scales = values;
    for (Dtype dtype : kFloating)
      expect_as_portable(label("narrowing", dtype), {kExact}, [&](const Kernels& kernels) {
        Array out(dtype, signs.rows, signs.columns);
        kernels.dequantize(signs.matrix(), nullptr, out.matrix(), kThreads);
        return Arrays{out};
      });
  }

  static Array quantized(const Kernels& kernels, Array& x, const float* rotation) {
    Array out(Dtype::i8, x.rows, x.columns);
    kernels.quantize(x.matrix(), rotation, false, out.matrix(), kThreads);
    return out;
  }

  void quantization() {
    for (Dtype dtype : kFloating)
      for (Index depth : {1, 3, 16, 70, 128, 383}) {
        Array x = any_floats(dtype, 37, depth), rotation = any_rotation(depth);
        x.set(0, depth - 1, NAN);
        x.set(1, depth / 2, INFINITY);
        x.set(2, 0, -INFINITY);
        for (Index i = 0; i < depth; ++i) {
          x.set(3, i, 0);
          x.set(4, i, i ? below(253) - 126.5f : 127);  // ties
        }
        for (const float* signs : {static_cast<float*>(nullptr), rotation.floats()})
          expect_as_portable(
              label("quantize and dequantize", dtype, depth, signs ? "rotated" : "plain"),
              {kExact, kExact}, [&](const Kernels& kernels) {
                Array bytes = quantized(kernels, x, signs), back(dtype, x.rows, depth);
                kernels.dequantize(bytes.matrix(), signs, back.matrix(), kThreads);
                return Arrays{bytes, back};
              });
      }
  }

  void sum_rows() {
    constexpr Index kTokens = 40, kTopK = 3, kRows = 9, kWidth = 37;
    for (Dtype dtype : kFloating) {
      Array rows = any_floats(dtype, kRows, kWidth), probs = any_floats(Dtype::f32, kTokens, kTopK);
      Array sums = any_floats(Dtype::f32, kTokens, kWidth);
      std::vector<Index> slots(kTokens * kTopK);
      for (Index& slot : slots) slot = below(kRows + 1) - 1;
      const Array wanted = Array::of(Dtype::f32, kTokens, kWidth, [&](Index token, Index i) {
        float sum = sums.get(token, i);
        for (Index k = 0; k < kTopK; ++k)
          if (const Index slot = slots[token * kTopK + k]; slot >= 0)
            sum += rows.get(slot, i) * probs.get(token, k);
        return sum;
      });
      kernels_.sum_rows(rows.matrix(), slots.data(), probs.floats(), kTopK, sums.matrix(),
                        kThreads);
      expect(label("sum_rows", dtype), sums, wanted, kExact);
    }
  }

  // Checks matmul and matmul_sum, given each product of a token and a row of the weights.
  template <class Product>
  void expect_products(const std::string& what, const Routes& routes, Array& x,
                       const Array& weights, std::initializer_list<Storage> storages,
                       Product product) {
    const Index outputs = weights.rows / routes.experts;
    const Array wanted = Array::of(Dtype::f32, routes.rows, outputs, [&](Index row, Index output) {
      return product(routes.tokens[row], routes.owners[row] * outputs + output);
    });
    Array sorted = Array::of(x.dtype, routes.rows, x.columns,
                             [&](Index row, Index i) { return x.get(routes.tokens[row], i); });
    Array wanted_sums(Dtype::f32, x.rows, outputs);
    for (Index row = 0; row < routes.rows; ++row) {
      const Index token = routes.tokens[row];
      if (x.dtype == Dtype::i8) sorted.scales[row] = x.scales[token];
      for (Index i = 0; i < outputs; ++i)
        wanted_sums.set(token, i, wanted_sums.get(token, i) + wanted.get(row, i));
    }
    for (Storage storage : storages) {
      const StoredWeights stored(kernels_, weights, routes.experts, storage);
      Array out(Dtype::f32, routes.rows, outputs), sums(Dtype::f32, x.rows, outputs);
      kernels_.matmul({x.matrix(), routes.tokens.data()}, stored.view, routes.groups(),
                      out.matrix(), kThreads);
      kernels_.matmul_sum(sorted.matrix(), stored.view, routes.groups(),
                          {sums.matrix(), routes.tokens.data()}, kThreads);
      expect(label("matmul") + what + label(storage), out, wanted, kExact);
      expect(label("matmul_sum") + what + label(storage), sums, wanted_sums, kExact);
    }
  }

  void int8_products() {
    const Routes routes = every_tail();
    for (Index depth : {1, 4, 7, 9, 16, 61, 132, 1203}) {
      const Index outputs = depth < 200 ? 71 : 19;
      Array x = extreme_bytes(Dtype::i8, Routes::kTokens, depth);
      x.scales[3] = NAN;
      // With 127 in it, a row has the scale 1 and is its own quantisation.
      Array weights = extreme_bytes(Dtype::f32, routes.experts * outputs, depth);
      for (Index row = 0; row < weights.rows; ++row)
        if (row % 5 > 2) weights.set(row, below(depth), 127);
      const Index infinite_row = outputs + 2;
      weights.set(infinite_row, depth / 2, INFINITY);
      expect_products(label(Dtype::i8, depth), routes, x, weights,
                      {Storage::plain, Storage::transposed, Storage::packed},
                      [&](Index token, Index row) {
                        if (row == infinite_row) return NAN;
                        std::int32_t sum = 0;
                        for (Index i = 0; i < depth; ++i)
                          sum += int(x.get(token, i)) * int(weights.get(row, i));
                        return sum * x.scales[token];
                      });
    }
  }

  void float_products() {
    const Routes routes = every_tail();
    for (Dtype dtype : kFloating)
      for (Index depth : {1, 19, 531}) {
        const Index outputs = depth < 200 ? 71 : 19;
        Array x = short_floats(dtype, Routes::kTokens, depth);
        x.set(1, 0, NAN);
        x.set(2, depth - 1, INFINITY);
        const Array weights = short_floats(dtype, routes.experts * outputs, depth);
        expect_products(label(dtype, depth), routes, x, weights,
                        {Storage::plain, Storage::transposed}, [&](Index token, Index row) {
                          float sum = 0;
                          for (Index i = 0; i < depth; ++i)
                            sum += x.get(token, i) * weights.get(row, i);
                          return sum;
                        });
      }
  }

  // Tiles round and store whole blocks themselves, and leave a partial one to the epilogue.
  void products_in_16_bits() {
    constexpr Index kDepth = 20;
    const Routes routes = every_tail();
    for (Dtype dtype : {Dtype::i8, Dtype::bf16})
      for (Index outputs : {64, 71}) {
        Array x = (dtype == Dtype::i8 ? extreme_bytes : short_floats)(dtype, routes.rows, kDepth);
        const Array weights = short_floats(Dtype::bf16, routes.experts * outputs, kDepth);
        expect_as_portable(
            label("matmul to 16 bits", dtype, outputs), {kExact, kExact},
            [&](const Kernels& kernels) {
              const StoredWeights stored(kernels, weights, routes.experts, Storage::plain);
              Arrays results{{Dtype::bf16, routes.rows, outputs},
                             {Dtype::f16, routes.rows, outputs}};
              for (Array& out : results)
                kernels.matmul({x.matrix()}, stored.view, routes.groups(), out.matrix(), kThreads);
              return results;
            });
      }
  }

  // Backward reads a pack transposed, when the floating weights are gone.
  void products_with_unpacked_weights() {
    constexpr Index kOutputs = 70, kDepth = 149;
    const Routes routes{7, 0, 2};
    const Array weights = any_floats(Dtype::f32, routes.experts * kOutputs, kDepth);
    Array rotation = any_rotation(kDepth), dy_rotation = any_rotation(kOutputs);
    for (Dtype dtype : {Dtype::i8, Dtype::f32})
      for (bool gated : {false, true}) {
        const bool int8 = dtype == Dtype::i8;
        Array dy = (int8 ? extreme_bytes : any_floats)(dtype, routes.rows, kOutputs);
        expect_as_portable(
            label("matmul with a transposed pack", dtype, gated ? "gated" : "ungated"),
            {int8 ? kExact : kFloat32Rounding}, [&](const Kernels& kernels) {
              StoredWeights stored(kernels, weights, routes.experts, Storage::packed, gated,
                                   rotation.floats());
              std::swap(stored.view.outputs, stored.view.depth);
              stored.view.transposed = true;
              stored.view.gated = false;
              stored.view.rotation = dy_rotation.floats();
              Array dx(Dtype::f32, routes.rows, kDepth);
              kernels.matmul({dy.matrix()}, stored.view, routes.groups(), dx.matrix(), kThreads);
              return Arrays{dx};
            });
      }
  }

  static std::vector<Activation> activations() {
    return {{Function::silu, true, INFINITY, 0},   {Function::gelu, false, INFINITY, 0},
            {Function::quick_gelu, true, 1.5f, 1}, {Function::tanh_gelu, true, INFINITY, 0},
            {Function::relu, true, INFINITY, 0},   {Function::relu2, false, INFINITY, 0}};
  }

  // Only these take no multiply_add, which `portable` rounds twice.
  static bool is_exact(const Activation& activation) {
    return activation.function == Function::relu || activation.function == Function::relu2;
  }

  void gate_up() {
    constexpr Index kWidth = 45, kDepth = 139;
    const Routes routes{1, 0, 5, 14};
    Array rotation = any_rotation(kDepth), hidden_rotation = any_rotation(kWidth);
    for (const Activation& activation : activations())
      for (Dtype dtype : kAllDtypes) {
        const bool int8 = dtype == Dtype::i8;
        const Index outputs = kWidth << activation.gated;
        Array x = (int8 ? extreme_bytes : short_floats)(dtype, Routes::kTokens, kDepth);
        const Array weights =
            short_floats(int8 ? Dtype::bf16 : dtype, routes.experts * outputs, kDepth);
        Array bias = any_floats(weights.dtype, routes.experts, outputs),
              term = any_floats(weights.dtype, routes.rows, outputs);
        term.set(2, 0, NAN);
        const Dtype hidden_dtype = is_exact(activation) ? dtype : Dtype::f32;
        for (Storage storage : {Storage::plain, Storage::transposed, Storage::packed}) {
          if (storage == Storage::packed && !int8) continue;
          expect_as_portable(
              label("gate_up", dtype, storage, "function", Index(activation.function)),
              {kExact, is_exact(activation) ? kExact : kFloat32Rounding},
              [&](const Kernels& kernels) {
                const StoredWeights stored(kernels, weights, routes.experts, storage,
                                           activation.gated, int8 ? rotation.floats() : nullptr);
                Array z(Dtype::f32, routes.rows, outputs),
                    hidden(hidden_dtype, routes.rows, kWidth);
                const Matrix biases = bias.matrix(), terms = term.matrix(), kept = z.matrix();
                kernels.gate_up({x.matrix(), routes.tokens.data()}, stored.view, &biases, &terms,
                                routes.groups(), routes.probs.data(), activation,
                                hidden_rotation.floats(), hidden.matrix(), &kept, kThreads);
                return Arrays{z, hidden};
              });
        }
      }
  }

  void down_backward() {
    constexpr Index kWidth = 77, kDepth = 43;
    const Routes routes{1, 0, 5, 14};
    for (const Activation& activation : activations())
      for (Dtype dy_dtype : kAllDtypes) {
        const bool int8 = dy_dtype == Dtype::i8;
        const Dtype dtype = int8 ? Dtype::bf16 : dy_dtype;
        Array dy = (int8 ? extreme_bytes : short_floats)(dy_dtype, Routes::kTokens, kDepth);
        Array rotation = any_rotation(kDepth);
        const Array weights = short_floats(dtype, routes.experts * kWidth, kDepth);
        Array z = any_floats(dtype, routes.rows, kWidth << activation.gated),
              term = any_floats(dtype, routes.rows, kWidth);
        expect_as_portable(
            label("down_backward", dy_dtype, "function", Index(activation.function)),
            {kFloat32Rounding, kFloat32Rounding, kFloat32Rounding}, [&](const Kernels& kernels) {
              const StoredWeights stored(kernels, weights, routes.experts, Storage::transposed,
                                         false, int8 ? rotation.floats() : nullptr);
              Array dz(Dtype::f32, z.rows, z.columns), hidden(Dtype::f32, z.rows, kWidth),
                  dprobs(Dtype::f32, 1, z.rows);
              const Matrix terms = term.matrix();
              kernels.down_backward({dy.matrix(), routes.tokens.data()}, stored.view, &terms,
                                    routes.groups(), routes.probs.data(), activation, z.matrix(),
                                    dz.matrix(), hidden.matrix(), dprobs.floats(), kThreads);
              return Arrays{dz, hidden, dprobs};
            });
      }
  }

  void gating_backward() {
    constexpr Index kRows = 35, kWidth = 45;
    for (const Activation& activation : activations())
      for (Dtype dtype : kFloating) {
        Array gate = any_floats(dtype, kRows, kWidth), up = any_floats(dtype, kRows, kWidth),
              gradient = any_floats(dtype, kRows, kWidth);
        gate.set(0, 0, NAN);
        gate.set(1, 1, -100);
        up.set(2, 2, INFINITY);
        const float tolerance = dtype == Dtype::f32 ? kFloat32Rounding : kBf16Rounding;
        expect_as_portable(label("gating_backward", dtype, "function", Index(activation.function)),
                           {tolerance, tolerance}, [&](const Kernels& kernels) {
                             Array dgate(dtype, kRows, kWidth), dup = dgate;
                             kernels.gating_backward(gate.matrix(), up.matrix(), gradient.matrix(),
                                                     activation, dgate.matrix(), dup.matrix(),
                                                     kThreads);
                             return Arrays{dgate, dup};
                           });
      }
  }

  // Each expert's left^T x right, added to `start` if there is one.
  static Array outer_products(const Routes& routes, const Array& left, const Array& right,
                              const Index* right_index, const Array* start) {
    return Array::of(
        Dtype::f32, routes.experts * left.columns, right.columns, [&](Index row, Index i) {
          const Index expert = row / left.columns;
          float sum = 0;
          for (Index r = routes.offsets[expert]; r < routes.offsets[expert + 1]; ++r)
            sum += left.get(r, row % left.columns) * right.get(right_index ? right_index[r] : r, i);
          return start ? start->get(row, i) + sum : sum;
        });
  }

  void weight_gradient() {
    constexpr Index kOutputs = 23, kDepth = 71;
    const Routes routes{1, 0, 6, 267};
    for (Dtype dtype : kFloating)
      for (bool accumulate : {false, true}) {
        Array left = short_floats(dtype, routes.rows, kOutputs),
              right = short_floats(dtype, Routes::kTokens, kDepth);
        Array out = short_floats(Dtype::f32, routes.experts * kOutputs, kDepth);
        const Array wanted =
            outer_products(routes, left, right, routes.tokens.data(), accumulate ? &out : nullptr);
        const OuterProduct term{
            {left.matrix()}, {right.matrix(), routes.tokens.data()}, routes.groups()};
        kernels_.weight_gradient(&term, 1, out.split(routes.experts).data(), accumulate, kThreads);
        expect(label("weight_gradient", dtype, accumulate ? "added" : "set"), out, wanted, kExact);
      }
  }

  // A column that holds +-127 has the scale 1, so without a rotation the sums are plain integers.
  void int8_weight_gradient() {
    constexpr Index kDepth = 80;
    const Routes routes{1, 0, 4, 7, 9, 16, 133};
    const auto bytes = [&](Dtype dtype, Index columns) {
      const Array values = extreme_bytes(dtype, columns, routes.rows);
      return Array::of(dtype, routes.rows, columns, [&](Index row, Index column) {
        const float value = values.get(column, row);
        return row == routes.offsets[routes.owners[row]] ? std::copysign(127.0f, value) : value;
      });
    };
    for (Index outputs = 7; outputs <= 12; ++outputs) {
      const Dtype dtype = kFloating[outputs % 3];
      const bool accumulate = outputs % 2;
      Array left = bytes(dtype, outputs), right = bytes(dtype, kDepth);
      Array out = short_floats(Dtype::f32, routes.experts * outputs, kDepth);
      const Array wanted =
          outer_products(routes, left, right, nullptr, accumulate ? &out : nullptr);
      const OuterProduct term{{left.matrix()}, {right.matrix()}, routes.groups()};
      kernels_.int8_weight_gradient(&term, 1, nullptr, out.split(routes.experts).data(), accumulate,
                                    kThreads);
      expect(label("int8_weight_gradient", dtype, outputs), out, wanted, kExact);
    }
  }

  void rotated_int8_weight_gradient() {
    constexpr Index kOutputs = 23, kDepth = 71;
    const Routes routes{3, 0, 255, kRowsPerScale + 5};
    Array signs = any_rotation(kRotationBlock);
    for (Dtype dtype : kFloating) {
      Array left = any_floats(dtype, routes.rows, kOutputs),
            right = any_floats(dtype, Routes::kTokens, kDepth);
      left.set(1, 2, NAN);
      right.set(3, 4, INFINITY);
      const OuterProduct term{
          {left.matrix()}, {right.matrix(), routes.tokens.data()}, routes.groups()};
      expect_as_portable(
          label("rotated int8_weight_gradient", dtype), {kExact}, [&](const Kernels& kernels) {
            Array out(dtype, routes.experts * kOutputs, kDepth);
            kernels.int8_weight_gradient(&term, 1, signs.floats(), out.split(routes.experts).data(),
                                         false, kThreads);
            return Arrays{out};
          });
    }
  }

  // It has no result. This CPU must only be able to run it.
  void multiply_at_peak() {
    for (bool in_tiles : {false, true}) kernels_.multiply_at_peak(Dtype::i8, in_tiles);
  }

  const std::string name_;
  const Kernels& kernels_;
  int comparisons_ = 0, failures_ = 0;
};

// The best of several runs, on one thread, with packed weights.
void print_speed(const InstructionSet& set) {
  constexpr Index kRows = 384, kSide = 1024, kOffsets[] = {0, kRows};
  Array floats = any_floats(Dtype::f32, kRows, kSide), x(Dtype::i8, kRows, kSide),
        rotation = any_rotation(kSide);
  set.kernels->quantize(floats.matrix(), rotation.floats(), false, x.matrix(), 1);
  const StoredWeights weights(*set.kernels, any_floats(Dtype::f32, kSide, kSide), 1,
                              Storage::packed);
  std::chrono::duration<double> best(INFINITY);
  for (int run = 0; run < 50; ++run) {
    const auto start = std::chrono::steady_clock::now();
    set.kernels->matmul({x.matrix()}, weights.view, {kOffsets, 1}, floats.matrix(), 1);
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  std::printf("%s: %.0f GOP/s\n", set.name.c_str(), 2e-9 * kRows * kSide * kSide / best.count());
}

}  // namespace
}  // namespace moe

int main(int count, char** arguments) {
  std::vector<moe::InstructionSet> sets = moe::instruction_sets();
  std::string detected, expected;
  for (const moe::InstructionSet& set : sets) detected += " " + set.name;
  for (int i = 1; i < count; ++i) expected += std::string(" ") + arguments[i];
  const bool times = expected == " --time";
  if (count > 1 && !times && detected != expected) {
    std::printf("detected%s, but expected%s\n", detected.c_str(), expected.c_str());
    return 1;
  }
#ifdef MOE_X86
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vl"))
    sets.push_back({"avx_vnni_as_evex", &avx_vnni_as_evex});
#endif
  bool passed = true;
  for (const moe::InstructionSet& set : sets) {
    if (times) {
      moe::print_speed(set);
    } else {
      passed &= moe::Check(set).passes();
    }
  }
  return !passed;
}
