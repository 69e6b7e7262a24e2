// Quantising each column of a matrix, for dgrad and wgrad, whose depth runs down the rows. A lane
// holds a column, so the Hadamard rotation needs no shuffle and the bytes come out as panels. Rows
// of bf16 can take the same way: two values share a word, which halves the cost of transposing
// them.
#pragma once

#include "packed.h"

namespace moe {
namespace {

// `depth` gathered rows, as pointers. Each is read from `skipped_bytes` on.
struct RowList {
  char* const* rows;
  Index depth;
  Dtype dtype;
  Index skipped_bytes;

  char* at(Index row) const { return rows[row] + skipped_bytes; }
};

// Rounds values within +-127, ties to even. Each word gets its lane's four signed bytes. An
// instruction set may have a faster overload.
template <class = void>
MOE_INLINE Words round_to_words(const Floats (&v)[4]) {
  // Adding kRounder leaves a value's byte, plus 128, at the foot of its bits.
  constexpr float kRounder = 0x1.8p23f + 128;
  Words word = Words{} - Word{0x4b400000} * 0x01010101;
  MOE_UNROLL for (int i = 0; i < 4; ++i) word += (Words)(v[i] + kRounder) << 8 * i;
  return word ^ 0x80808080;
}

// Rotates, scales and rounds columns, a strip at a time. It holds one thread's scratch.
class ColumnQuantizer {
 public:
  // `zero` is the zero point in each byte: kPanelZero, or 0 for signed bytes.
  ColumnQuantizer(bool bf16_scales, Word zero) : bf16_scales_(bf16_scales), zero_(zero) {}

  // Writes panels of `width` columns, of which the first `count` exist, and their scales. `trickle`
  // paces the prefetch of later work, and counts each quantised value as one unit.
  void quantize(RowList from, Index count, Index width, const Rotation& rotation, Word* panels,
                float* scales, Trickle trickle = {}) {
    trickle_ = trickle;
    const Index steps = divide_up(from.depth, 4), stride = 4 * steps + 1;
    const Index strip_bytes = kStrip * item_bytes_of(from.dtype);
    Floats* const rotated = rotated_.reserve(kVectors * stride);
    for (Index column = 0; column < width; column += kStrip, from.skipped_bytes += strip_bytes) {
      const RowList strip = column + kStrip <= count ? from : padded(from, count - column);
      Ints peaks[kVectors] = {};
      typed(strip.dtype, nullptr, [&](auto* type) {
        using T = std::remove_pointer_t<decltype(type)>;
        if (rotation.factors) return rotate<T>(strip, 0, rotation, rotated, stride, peaks);
        rotate<T, 1>(strip, 0, rotation, rotated, stride, peaks);
      });
      for (Index v = 0, at = column; v < kVectors && at < width; ++v, at += kLanes) {
        for (Index k = from.depth; k < 4 * steps; ++k) rotated[v * stride + k] = Floats{};
        const Floats scale = scales_of(peaks[v], rotation.gain);
        store(scales + at, scale);
        round(rotated + v * stride, steps, 1 / scale * rotation.gain,
              panels + panel_offset(at, steps));
      }
    }
  }

  // Whether quantize_rows takes these rows, and is faster than RowQuantizer. With wider vectors the
  // rotated rows outgrow L1.
  static bool suits_rows(const Matrix& from, const Rotation& rotation) {
    return kLanes == 8 && from.dtype == Dtype::bf16 && rotation.factors &&
           from.columns % kRotationBlock == 0;
  }

  // kLanes rows, from `first` on, become that many columns of a panel.
  void quantize_rows(const Matrix& from, Index first, const Rotation& rotation, Word* panel,
                     float* scales) {
    trickle_ = {};
    Floats* const rotated = rotated_.reserve(from.columns);
    Ints peak{};
    for (Index at = 0; at < from.columns; at += kRotationBlock) {
      near_stages_of_rows(from, first, at, rotation.factors, rotated + at);
      far_stages<2 * kLanes, kRotationBlock / (2 * kLanes)>(rotated + at, 1, 0, &peak);
    }
    const Floats scale = scales_of(peak, rotation.gain);
    store(scales, scale);
    round(rotated, from.columns / 4, 1 / scale * rotation.gain, panel);
  }

 private:
  // A strip of columns is as wide as a cache line of 16-bit values.
  static constexpr Index kStrip = 32, kVectors = kStrip / kLanes;

  // A copy of the strip's first `count` columns, with zeros after them.
  RowList padded(const RowList& from, Index count) {
    float* const values = padded_.reserve(from.depth * kStrip);
    char** const rows = padded_rows_.reserve(from.depth);
    std::memset(values, 0, from.depth * kStrip * sizeof(float));
    for (Index k = 0; k < from.depth; ++k) {
      rows[k] = reinterpret_cast<char*>(values + k * kStrip);
      if (count > 0) load_rows({from.at(k), from.dtype}, 0, 0, count, {values + k * kStrip});
    }
    return {rows, from.depth, Dtype::f32, 0};
  }

  // The Hadamard butterflies among kRows neighbouring rows, which fit in registers. With kInBf16,
  // `factors` are those of the first stage.
  template <class T, int kRows, bool kInBf16>
  static MOE_NOINLINE void near_stages(char* const* rows, Index skipped_bytes, const void* factors,
                                       Floats* out, Index stride) {
    for (Index lane = 0; lane < kStrip; lane += kLanes, out += stride) {
      const auto at = [=](int i) {
        return reinterpret_cast<const T*>(rows[i] + skipped_bytes) + lane;
      };
      Floats v[kRows];
      MOE_UNROLL for (int i = 0; i < kRows; ++i) {
        if constexpr (kInBf16) {
#if MOE_MULTIPLIES_BF16
          v[i] = dot_bf16(Floats{}, load_pairs(at(i & ~1), at(i | 1)),
                          Words{} + static_cast<const Word*>(factors)[i]);
#endif
        } else {
          v[i] = kRows > 1 || factors ? load(at(i)) * static_cast<const float*>(factors)[i]
                                      : load(at(i));
        }
      }
      hadamard_across_vectors<kRows, 1 + kInBf16, 0b0100>(v);
      MOE_UNROLL for (int i = 0; i < kRows; ++i) out[i] = v[i];
    }
  }

  // The same for one rotation block of kLanes rows, in groups of 2 kLanes values. Meanwhile the
  // next kLanes rows are prefetched.
  static MOE_NOINLINE void near_stages_of_rows(const Matrix& from, Index row, Index column,
                                               const float* factors, Floats* out) {
    const char* const first = from.at(row, column);
    const Index row_bytes = from.row_bytes;
    const Index ahead = kLanes * row_bytes + (kLanes - 1) * column * sizeof(Bf16);
    for (Index at = 0; at < kRotationBlock; at += 2 * kLanes) {
      Chunk{reinterpret_cast<std::uintptr_t>(first) + ahead + kLanes * at * sizeof(Bf16)}
          .prefetch();
      Words pairs[kLanes];
      MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
        pairs[i] = read<Words>(first + i * row_bytes + at * sizeof(Bf16));
      }
      transpose(pairs);
      // The factors are powers of two, so the first stage is exact as an FMA too.
      Floats v[2 * kLanes];
      MOE_UNROLL for (int i = 0; i < kLanes; ++i) {
        const Floats even = (Floats)(pairs[i] << 16), factor = splat(factors[at + 2 * i]);
        const Floats odd = (Floats)(pairs[i] & 0xffff0000) * factors[at + 2 * i + 1];
        v[2 * i] = multiply_add(even, factor, odd);
        v[2 * i + 1] = multiply_add(even, factor, -odd);
      }
      hadamard_across_vectors<2 * kLanes, 2>(v);
      MOE_UNROLL for (int i = 0; i < 2 * kLanes; ++i) out[at + i] = v[i];
    }
  }

  // The remaining butterflies, among kGroups groups of kRows rows, in place. Updates each column's
  // absolute maximum in `peaks`.
  template <int kRows, int kGroups>
  MOE_NOINLINE void far_stages(Floats* values, Index vectors, Index stride, Ints* peaks) {
    for (Index vector = 0; vector < vectors; ++vector, values += stride) {
      Ints peak = peaks[vector];
      for (int row = 0; row < kRows; ++row) {
        if (row % 4 == 0) trickle_.advance(kGroups * kLanes);
        Floats v[kGroups];
        MOE_UNROLL for (int i = 0; i < kGroups; ++i) v[i] = values[row + i * kRows];
        hadamard_across_vectors<kGroups, 1, 0b101>(v);
        MOE_UNROLL for (int i = 0; kGroups > 1 && i < kGroups; ++i) values[row + i * kRows] = v[i];
        peak = peak_of(peak, magnitude(largest<kGroups>(v)));
      }
      peaks[vector] = peak;
    }
  }

  // Rotates in blocks of kSize rows from `at` on, then of each smaller power of two that remains.
  template <class T, int kSize = kRotationBlock>
  void rotate(const RowList& from, Index at, const Rotation& rotation, Floats* out, Index stride,
              Ints* peaks) {
    constexpr int kRows = smaller(kSize, 16);
    constexpr bool kInBf16 =
        MOE_MULTIPLIES_BF16 && std::is_same_v<T, Bf16> && kSize == kRotationBlock;
    for (; at + kSize <= from.depth; at += kSize) {
      for (Index k = at; k < at + kSize; k += kRows) {
        const void* factors = rotation.factors ? rotation.factors + k : nullptr;
#if MOE_MULTIPLIES_BF16
        if (kInBf16) factors = rotation.first_stage + (k - at);
#endif
        trickle_.advance(kRows * kStrip / 2);
        near_stages<T, kRows, kInBf16>(from.rows + k, from.skipped_bytes, factors, out + k, stride);
      }
      far_stages<kRows, kSize / kRows>(out + at, kVectors, stride, peaks);
    }
    if constexpr (kSize > 1) rotate<T, kSize / 2>(from, at, rotation, out, stride, peaks);
  }

  Floats scales_of(Ints peaks, float gain) const {
    Floats scales = (Floats)peaks * (1.0f / 127);
    scales = (scales < FLT_MIN ? splat(FLT_MIN) : scales) * gain;
    if (bf16_scales_) scales = (Floats)(((Words)scales + 0xffff) & 0xffff0000);
    return peaks < kInfinityBits ? scales : splat(NAN);
  }

  MOE_NOINLINE void round(const Floats* values, Index steps, Floats inverses, Word* panel) {
    const Words finite = (Words)(inverses == inverses), zero = Words{} + zero_;
    for (Index step = 0; step < steps; ++step, values += 4) {
      if (step % 8 == 0) trickle_.advance(8 * kLanes);
      Floats v[4];
      MOE_UNROLL for (int i = 0; i < 4; ++i) v[i] = values[i] * inverses;
      write(panel + step * kPanelWidth, (round_to_words(v) & finite) ^ zero);
    }
  }

  const bool bf16_scales_;
  const Word zero_;
  // Half of the prefetches go beside near_stages, and a quarter each beside far_stages and round.
  Trickle trickle_;
  Buffer<Floats> rotated_;  // [kVectors, depth]
  Buffer<float> padded_;
  Buffer<char*> padded_rows_;
};

}  // namespace
}  // namespace moe
