// The two GEMMs with a fused activation: gate_up in forward, and the down projection's dgrad.
#pragma once

#include "activation.h"
#include "blocking.h"

namespace moe {
namespace {

// The epilogue of gate_up. Adds the bias and the adapter's `term` to the sums, which gives the
// pre-activation z. Saves z if asked, and writes prob * activation(z).
struct Activate {
  const Activation& activation;
  const Matrix *bias, *term, *z;
  const float* probs;
  const Matrix& hidden;
  Index first_row;  // the sorted row that is row 0 of `hidden`

  Index parts() const { return activation.gated ? 2 : 1; }

  void list(const Block& block, Index row, Index rows, Chunks& chunks) const {
    const Index unit = block.column >> activation.gated, units = block.width >> activation.gated;
    for (Index part = 0; part < parts(); ++part) {
      if (term) chunks.add(*term, row, rows, part * hidden.columns + unit, units);
      if (z) chunks.add(*z, row, rows, part * hidden.columns + unit, units);
    }
    chunks.add(hidden, row - first_row, rows, unit, units);
  }

  void operator()(const Block& block, Index row, Scratch sums) const {
    const Index per_band = kBand >> activation.gated, width = hidden.columns;
    Index unit = block.column >> activation.gated;
    for (Index column = 0; column < block.width; column += kBand, unit += per_band) {
      const Index count = smaller(per_band, width - unit);
      const Scratch band = sums.from(column);
      for (Index part = 0; part < parts(); ++part) {
        const Scratch values = band.from(part * per_band);
        for (Index r = 0; bias && r < sums.rows; ++r)
          add_from_rows(*bias, block.expert, part * width + unit, count, {values.at(r)});
        if (term) add_from_rows(*term, row, part * width + unit, count, values);
        if (z) store_rows(*z, row, part * width + unit, count, values);
      }
      with_activation(
          activation, [=, probs = probs + row](auto activate) __attribute__((always_inline)) {
            for (Index r = 0; r < band.rows; ++r) {
              float *const gate = band.at(r), *const up = gate + kBand - per_band;
              for (Index i = 0; i < count; i += kLanes)
                store(gate + i, activate(load(gate + i), load(up + i)).value * probs[r]);
            }
          });
      store_rows(hidden, row - first_row, unit, count, band);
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
    const Index round_rows = kRoundBytesPerThread * threads / (hidden.columns * sizeof(float));
    Buffer<float> buffer;
    for (Index first = 0, last; first < groups.experts; first = last) {
      const Index first_row = groups.offsets[first];
      last = first + 1;
      while (last < groups.experts && groups.offsets[last + 1] - first_row <= round_rows) ++last;
      const Matrix floats = float_matrix(buffer, groups.offsets[last] - first_row, hidden.columns);
      product.run(first, last, Activate{activation, bias, term, z, probs, floats, first_row});
      quantize_rows(floats, hidden_rotation, false, hidden, first_row, threads);
    }
  });
}

// The epilogue of the down projection's dgrad, dy x W. Adds the adapter's `term`, recomputes the
// activation from z, and writes dz, prob * activation, and each band's part of the prob's gradient.
struct ActivateBackward {
  const Activation& activation;
  const Matrix* term;
  const Matrix &z, &dz, &hidden;
  const float* probs;
  float* band_dprobs;  // [rows, bands]
  Index bands;

  void list(const Block& block, Index row, Index rows, Chunks& chunks) const {
    for (Index column = block.column; column < z.columns; column += hidden.columns) {
      const Index count = smaller(block.width, hidden.columns - block.column);
      chunks.add(z, row, rows, column, count);
      chunks.add(dz, row, rows, column, count);
    }
    chunks.add(hidden, row, rows, block.column, block.width);
    if (term) chunks.add(*term, row, rows, block.column, block.width);
  }

  void operator()(const Block& block, Index row, Scratch all_sums) const {
    const Index width = hidden.columns, end = smaller(block.column + block.width, width);
    alignas(64) float room[2][kMaxRowsAtOnce * kBand];
    const Scratch gates{room[0], all_sums.rows, kBand},
        ups{room[activation.gated], all_sums.rows, kBand};
    for (Index column = block.column; column < end; column += kBand) {
      const Index count = smaller(kBand, end - column);
      const Scratch sums = all_sums.from(column - block.column);
      if (term) add_from_rows(*term, row, column, count, sums);
      load_rows(z, row, column, count, gates);
      if (activation.gated) load_rows(z, row, width + column, count, ups);
      with_activation(activation, [&](auto activate) __attribute__((always_inline)) {
        for (Index r = 0; r < sums.rows; ++r) {
          float *const gate = gates.at(r), *const up = ups.at(r), *const sum = sums.at(r);
          const float prob = probs[row + r];
          Floats dprob{};
          for (Index i = 0; i < count; i += kLanes) {
            // Lanes past the width may hold NaN, from an infinite dy times padding.
            const Floats incoming = load(sum + i, count - i), weighted = incoming * prob;
            const Activated a = activate(load(gate + i), load(up + i));
            dprob = multiply_add(incoming, a.value, dprob);
            store(up + i, weighted * a.by_up);
            store(gate + i, weighted * a.by_gate);
            store(sum + i, a.value * prob);
          }
          band_dprobs[(row + r) * bands + column / kBand] = sum_lanes(dprob);
        }
      });
      store_rows(dz, row, column, count, gates);
      if (activation.gated) store_rows(dz, row, width + column, count, ups);
      store_rows(hidden, row, column, count, sums);
    }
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
