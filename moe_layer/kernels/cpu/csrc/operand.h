// A GEMM's A operand, whose words the micro-kernel broadcasts: a matrix as rows of whole words.
#pragma once

#include "quantize.h"
#include "tile.h"

namespace moe {
namespace {

// Converts `count` values of a row to the product's type, zero-padded to whole vectors of words.
template <class Product>
void encode_row(const Matrix& matrix, Index row, Index column, Index count, Word* words) {
  auto* to = reinterpret_cast<typename Product::Value*>(words);
  typed(matrix.dtype, matrix.at(row, column), [=](auto* from) {
    Index at = 0;
    for (; at < count; at += kLanes) store(to + at, load(from + at, count - at));
    for (; at % (Product::kPerWord * kLanes); at += kLanes) store(to + at, Floats{});
  });
}

// The rows that an operand prepares, for `sorted_rows` rows that are gathered from a matrix. If the
// matrix has no more rows than that, each is prepared once for all the experts that read it.
// Otherwise only the gathered rows are, so that a call on a few rows never walks all the tokens.
struct RowSelection {
  Indexed from;  // prepared row i is from.source(i)
  Index count;
  const Index* lookup = nullptr;  // sorted row r is prepared row lookup[r], or r if this is null

  static RowSelection of(const Indexed& rows, Index sorted_rows) {
    if (sorted_rows < rows.matrix.rows) return {rows, sorted_rows};
    return {{rows.matrix}, rows.matrix.rows, rows.index};
  }
};

// Floating rows are read in place if they have the product's type, and else converted once.
template <class Product>
class Operand {
 public:
  Operand(const Indexed& rows, Index sorted_rows, int threads) : lookup_(rows.index) {
    const Matrix& matrix = rows.matrix;
    if (matrix.dtype == Product::kDtype && matrix.columns % Product::kPerWord == 0 &&
        (reinterpret_cast<std::uintptr_t>(matrix.data) | matrix.row_bytes) % sizeof(Word) == 0) {
      words_ = reinterpret_cast<const Word*>(matrix.data);
      stride_ = matrix.row_bytes / sizeof(Word);
      return;
    }
    stride_ = padded_stride(divide_up(matrix.columns, Product::kPerWord));
    const RowSelection selection = RowSelection::of(rows, sorted_rows);
    lookup_ = selection.lookup;
    words_ = copy_.reserve(selection.count * stride_);
    share_rows(selection.count, threads, [&](Index first, Index last) {
      for (Index row = first; row < last; ++row)
        encode_row<Product>(matrix, selection.from.source(row), 0, matrix.columns,
                            copy_.data() + row * stride_);
    });
  }

  FloatRow row(Index sorted) const {
    return {words_ + (lookup_ ? lookup_[sorted] : sorted) * stride_};
  }

 private:
  const Index* lookup_;
  Buffer<Word> copy_;
  const Word* words_;
  Index stride_;
};

// Int8 rows, each with its zero-point compensation.
//
// Without VNNI, the fastest int8 instruction (vpmaddubsw) adds two products of an unsigned and a
// signed byte in 16 bits, and saturates. It cannot while the absolute value of the two signed
// bytes' sum is at most 128. A pair of steps adds four products of weights within +-127, which fit
// while the four bytes' absolute values sum to at most 258. The few words that break either rule
// (about 5% of a rotated row) are halved, and the other half is added afterwards, as a Remainder.
template <>
class Operand<Int8Product> {
 public:
  Operand() = default;
  Operand(const Indexed& rows, Index sorted_rows, int threads) {
    assign(rows, sorted_rows, threads);
  }

  void assign(const Indexed& rows, Index sorted_rows, int threads) {
    const Matrix& matrix = rows.matrix;
    const RowSelection selection = RowSelection::of(rows, sorted_rows);
    lookup_ = selection.lookup;
    steps_ = divide_up(matrix.columns, 4);
    rows_.reserve(selection.count);
    const auto places = reinterpret_cast<std::uintptr_t>(matrix.data) | matrix.row_bytes;
    if (!kInt8Saturates && (places | matrix.columns) % sizeof(Word) == 0)
      return share_rows(selection.count, threads, [&](Index first, Index last) {
        for (Index row = first; row < last; ++row)
          rows_.data()[row] = read_in_place(matrix, selection.from.source(row));
      });

    stride_ = padded_stride(round_up(steps_, kLanes) / kStepsPerTurn<Int8Product> *
                            kWordsPerTurn<Int8Product>);
    words_.reserve(selection.count * stride_);
    remainders_.resize(divide_up(selection.count, kRowsPerTask));
    share_rows(selection.count, threads, [&](Index first, Index last) {
      std::vector<Remainder>& remainders = remainders_[first / kRowsPerTask];
      remainders.clear();
      Buffer<Word> scratch(kSteps == 1 ? 0 : stride_);
      Index ends[kRowsPerTask + 1] = {};
      for (Index row = first; row < last; ++row) {
        rows_.data()[row] = prepare(matrix, selection.from.source(row),
                                    words_.data() + row * stride_, scratch.data(), remainders);
        ends[row - first + 1] = remainders.size();
      }
      for (Index row = first; row < last; ++row) {
        rows_.data()[row].remainders = remainders.data() + ends[row - first];
        rows_.data()[row].remainders_end = remainders.data() + ends[row - first + 1];
      }
    });
  }

  const Int8Row& row(Index sorted) const {
    return rows_.data()[lookup_ ? lookup_[sorted] : sorted];
  }

 private:
  static constexpr Index kSteps = MOE_PAIRS_INT8_STEPS ? 2 : 1;  // that are added in 16 bits

  static MOE_INLINE Halves low_bytes(Words v) { return (Halves)(v << 8) >> 8; }
  static MOE_INLINE Halves high_bytes(Words v) { return (Halves)v >> 8; }
  static MOE_INLINE Halves size_of(Halves h) { return h < 0 ? -h : h; }
  static MOE_INLINE Halves over_pair(Halves h) { return h + (Halves)swap_lanes<1>((Floats)h); }
  static MOE_INLINE Ints widened(Halves h) {
    return ((Ints)((Words)h << 16) >> 16) + ((Ints)h >> 16);
  }

  // Where nothing can saturate, a row needs no copy: only its sum, for the compensation.
  Int8Row read_in_place(const Matrix& matrix, Index row) const {
    const Word* const words = reinterpret_cast<const Word*>(matrix.at(row));
    // Any row but the last has more memory after it, which is faster to mask than to leave unread.
    const bool has_room = (matrix.rows - 1 - row) * matrix.row_bytes >= Index(sizeof(Words));
    Ints lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    Words total{};
    for (Index step = 0; kPanelByteOffset && step < steps_; step += kLanes) {
      const Index left = steps_ - step;
      prefetch_stream(words + step, sizeof(Words));
      const Words v =
          (Words)load(reinterpret_cast<const float*>(words) + step, has_room ? kLanes : left);
      total = dot_int8(total, (Words)(lanes < int(left)) & 0x01010101, v);
    }
    return {words, nullptr, nullptr, sum_lanes(total) * -kPanelByteOffset, matrix.scales[row]};
  }

  // Copies a row to `out`, zero-padded, and splits the words that could saturate.
  Int8Row prepare(const Matrix& matrix, Index row, Word* out, Word* scratch,
                  std::vector<Remainder>& remainders) const {
    Word* const words = kSteps == 1 ? out : scratch;
    const Index padded = round_up(steps_, kLanes);
    write(words + padded - kLanes, Words{});
    std::memcpy(words, matrix.at(row), matrix.columns);
    Ints total{};
    for (Index step = 0; step < padded; step += kLanes) {
      const Words v = read<Words>(words + step);
      total += widened(low_bytes(v) + high_bytes(v));
      for (unsigned unsafe = unsafe_lanes(v); unsafe; unsafe &= unsafe - 1) {
        const Word at = step + __builtin_ctz(unsafe);
        remainders.push_back({at, take_half(words[at])});
      }
    }
    if constexpr (kSteps == 2) {
      if (const Word last = steps_ - 1; steps_ % 2)
        remainders.push_back({last, std::exchange(words[last], 0)});
      total -= lay_out_pairs(words, padded, out);
    }
    return {out, nullptr, nullptr, Word(sum_lanes(total)) * -kPanelByteOffset, matrix.scales[row]};
  }

  static MOE_INLINE unsigned unsafe_lanes(Words v) {
    if constexpr (!kInt8Saturates) return 0;
    Halves unsafe = size_of(low_bytes(v) + high_bytes(v)) > 128;
    if constexpr (kSteps == 2) {
      const Halves sizes = size_of(low_bytes(v)) + size_of(high_bytes(v));
      unsafe |= (over_pair(sizes) > 258) & (sizes > 129);
    }
    return lane_mask((Ints)unsafe != 0);
  }

  // Writes each two words and their compensation, for dot_int8_pair. Returns the sum of the bytes,
  // spread over the lanes.
  static Ints lay_out_pairs(const Word* words, Index count, Word* out) {
    Ints total{};
    for (Index step = 0; step < count; step += kLanes) {
      const Words v = read<Words>(words + step);
      const Halves sums = low_bytes(v) + high_bytes(v);
      total += widened(sums);
      // Only the low nine bits of a half matter, and the mask keeps them from spilling over.
      const Words starts = (Words)(-over_pair(sums) & 511) << 7;
      MOE_UNROLL for (int lane = 0; lane < kLanes; lane += 2, out += 3) {
        std::memcpy(out, words + step + lane, 2 * sizeof(Word));
        out[2] = starts[lane];
      }
    }
    return total;
  }

  static Word take_half(Word& word) {
    std::int8_t kept[4], taken[4];
    write(kept, word);
    for (int i = 0; i < 4; ++i) kept[i] -= taken[i] = kept[i] / 2;
    word = read<Word>(kept);
    return read<Word>(taken);
  }

  const Index* lookup_ = nullptr;
  Index steps_ = 0, stride_ = 0;
  Buffer<Word> words_;
  Buffer<Int8Row> rows_;
  std::vector<std::vector<Remainder>> remainders_;
};

}  // namespace
}  // namespace moe
