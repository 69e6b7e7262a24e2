// The two products that have the activation, or its gradient, in their epilogue.
#pragma once

#include "activation.h"
#include "blocking.h"

namespace moe {
namespace {

// Sums are z. Adds the bias and the term, keeps z if asked, and writes prob * activation(z).
struct Activate {
  const Activation& activation;
  const Matrix *bias, *term, *z;
  const float* probs;
  const Matrix& hidden;
  Index first_row;  // the sorted row that is row 0 of `hidden`

  Index parts() const { return activation.gated ? 2 : 1; }

  void list(const Block& block, Index row, Chunks& chunks) const {
    const Index unit = block.column >> activation.gated;
    for (const Matrix* matrix : {term, z})
      for (Index part = 0; matrix && part < parts(); ++part)
        chunks.add(*matrix, row, part * hidden.columns + unit, block.width >> activation.gated);
  }

  void operator()(const Block& block, Index row, float* sums) const {
    const Index per_band = kBand >> activation.gated, width = hidden.columns;
    Index unit = block.column >> activation.gated;
    for (float* band = sums; band < sums + block.width; band += kBand, unit += per_band) {
      const Index count = smaller(per_band, width - unit);
      for (Index part = 0; part < parts(); ++part) {
        float* values = band + part * per_band;
        if (bias) add_from_row(*bias, block.expert, part * width + unit, count, values);
        if (term) add_from_row(*term, row, part * width + unit, count, values);
        if (z) store_row(*z, row, part * width + unit, count, values);
      }
      const float* up = band + kBand - per_band;
      for (Index i = 0; i < count; i += kLanes)
        store(band + i, activate(activation, load(band + i), load(up + i)).value * probs[row]);
      store_row(hidden, row - first_row, unit, count, band);
    }
  }
};

void gate_up(const Indexed& x, const Weights& weights, const Matrix* bias, const Matrix* term,
             const Groups& groups, const float* probs, const Activation& activation,
             const float* hidden_rotation, const Matrix& hidden, const Matrix* z, int threads) {
  with_product(x, weights, groups, threads, [&](const auto& product) {
    if (hidden.dtype != Dtype::i8)
      return product.run(0, groups.experts, Activate{activation, bias, term, z, probs, hidden, 0});

    // A row can be quantised only once it is whole. Experts go in rounds that stay in cache.
    constexpr Index kRoundBytesPerThread = 512 << 10;
    const Index stride = padded_stride(hidden.columns), row_bytes = stride * sizeof(float);
    const Index round_rows = kRoundBytesPerThread * threads / row_bytes;
    Buffer<float> buffer;
    for (Index first = 0, last; first < groups.experts; first = last) {
      const Index first_row = groups.offsets[first];
      last = first + 1;
      while (last < groups.experts && groups.offsets[last + 1] - first_row <= round_rows) ++last;
      const Index rows = groups.offsets[last] - first_row;
      char* data = reinterpret_cast<char*>(buffer.reserve(larger(rows, round_rows) * stride));
      const Matrix floats{data, Dtype::f32, rows, hidden.columns, sizeof(float), row_bytes};
      product.run(first, last, Activate{activation, bias, term, z, probs, floats, first_row});
      share_rows(rows, threads, [&](Index from, Index to) {
        quantize_rows(floats, from, to, hidden_rotation, hidden, first_row);
      });
    }
  });
}

// Sums are dy * down. Adds the term, rebuilds the activation from z, and writes dz, prob *
// activation, and each band's share of the prob's gradient.
struct ActivateBackward {
  const Activation& activation;
  const Matrix* term;
  const Matrix &z, &dz, &hidden;
  const float* probs;
  float* band_dprobs;  // [rows, bands]
  Index bands;

  void list(const Block& block, Index row, Chunks& chunks) const {
    for (Index column = block.column; column < z.columns; column += hidden.columns) {
      const Index count = smaller(block.width, hidden.columns - block.column);
      chunks.add(z, row, column, count);
      chunks.add(dz, row, column, count);
    }
    chunks.add(hidden, row, block.column, block.width);
    if (term) chunks.add(*term, row, block.column, block.width);
  }

  void operator()(const Block& block, Index row, float* sums) const {
    const Index width = hidden.columns, count = smaller(block.width, width - block.column);
    const float prob = probs[row];
    alignas(64) float gate[kMaxBlockWidth], up[kMaxBlockWidth];
    if (term) add_from_row(*term, row, block.column, count, sums);
    load_row(z, row, block.column, count, gate);
    if (activation.gated) load_row(z, row, width + block.column, count, up);
    for (Index band = 0; band < count; band += kBand) {
      Floats dprob{};
      for (Index i = band; i < smaller(count, band + kBand); i += kLanes) {
        // Lanes past the width may hold NaN, from an infinite dy times padding.
        const Floats incoming = load(sums + i, count - i), weighted = incoming * prob;
        const Activated a =
            activate(activation, load(gate + i), activation.gated ? load(up + i) : Floats{});
        dprob = multiply_add(incoming, a.value, dprob);
        store(gate + i, weighted * a.by_gate);
        store(up + i, weighted * a.by_up);
        store(sums + i, a.value * prob);
      }
      band_dprobs[row * bands + (block.column + band) / kBand] = sum_lanes(dprob);
    }
    store_row(dz, row, block.column, count, gate);
    if (activation.gated) store_row(dz, row, width + block.column, count, up);
    store_row(hidden, row, block.column, count, sums);
  }
};

void down_backward(const Indexed& dy, const Weights& weights, const Matrix* term,
                   const Groups& groups, const float* probs, const Activation& activation,
                   const Matrix& z, const Matrix& dz, const Matrix& hidden, float* dprobs,
                   int threads) {
  const Index bands = weights.columns() / kBand;
  Buffer<float> band_dprobs(groups.rows() * bands);
  with_product(dy, weights, groups, threads, [&](const auto& product) {
    product.run(
        0, groups.experts,
        ActivateBackward{activation, term, z, dz, hidden, probs, band_dprobs.data(), bands});
  });
  for (Index row = 0; row < groups.rows(); ++row) {
    dprobs[row] = 0;
    for (Index band = 0; band < bands; ++band)
      dprobs[row] += band_dprobs.data()[row * bands + band];
  }
}

// The gated activation's gradient alone, for a dense layer.
void gating_backward(const Matrix& gate, const Matrix& up, const Matrix& gradient,
                     const Activation& activation, const Matrix& dgate, const Matrix& dup,
                     int threads) {
  share_rows(gate.rows, threads, [&](Index first, Index last) {
    typed(gate.dtype, gate.data, [&](auto* type) {
      for (Index row = first; row < last; ++row) {
        const auto of = [=](const Matrix& m) {
          return reinterpret_cast<decltype(type)>(m.at(row));
        };
        const auto g = of(gate), u = of(up), d = of(gradient), dg = of(dgate), du = of(dup);
        for (Index i = 0, left = gate.columns; left > 0; i += kLanes, left -= kLanes) {
          const Activated a = activate(activation, load(g + i, left), load(u + i, left));
          const Floats incoming = load(d + i, left);
          store(dg + i, incoming * a.by_gate, left);
          store(du + i, incoming * a.by_up, left);
        }
      }
    });
  });
}

}  // namespace
}  // namespace moe
