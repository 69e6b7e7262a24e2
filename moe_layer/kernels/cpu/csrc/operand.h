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

MOE_INLINE Ints lane_numbers() {
  Ints lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

// The remainders of several rows, one row's after another's.
class Remainders {
 public:
  // Moves the bytes `taken` out of a vector of a row's words, from `step` on. Returns what is left.
  MOE_INLINE Words take(Words words, Words taken, Index step) {
    typedef std::int8_t Bytes __attribute__((vector_size(sizeof(Words))));
    if (size_ + kLanes > Index(room_.size())) room_.resize(2 * (size_ + kLanes));
    Remainder* to = room_.data() + size_;
    const unsigned used = lane_mask(taken != 0);
    MOE_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      *to = {Word((step + lane) * kPanelWidth), taken[lane]};
      to += used >> lane & 1;
    }
    size_ = to - room_.data();
    return (Words)((Bytes)words - (Bytes)taken);
  }
  void clear() { size_ = 0; }
  Index size() const { return size_; }
  const Remainder* data() const { return room_.data(); }

 private:
  std::vector<Remainder> room_;
  Index size_ = 0;
};

// Int8 rows, each with its zero-point compensation.
//
// Without VNNI, the fastest int8 instruction (vpmaddubsw) adds two products of an unsigned and a
// signed byte in 16 bits, and saturates. It cannot while the absolute value of the two signed
// bytes' sum is at most 128. The few words that break this rule, or the bound of their chain (about
// 5% of a rotated row), are halved, and the other half is added afterwards, as a Remainder.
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
      Remainders& remainders = remainders_[first / kRowsPerTask];
      remainders.clear();
      Index ends[kRowsPerTask + 1] = {};
      for (Index row = first; row < last; ++row) {
        rows_.data()[row] =
            prepare(matrix, selection.from.source(row), words_.data() + row * stride_, remainders);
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
  static MOE_INLINE Words halved(Words v) { return (v >> 1 & 0x7f7f7f7f) | (v & 0x80808080); }
  static MOE_INLINE Halves sum_pairs(Words v) { return ((Halves)(v << 8) >> 8) + ((Halves)v >> 8); }
  static MOE_INLINE Halves size_of(Halves h) { return h < 0 ? -h : h; }
  static MOE_INLINE Ints widened(Halves h) {
    return ((Ints)((Words)h << 16) >> 16) + ((Ints)h >> 16);
  }

  // Where nothing can saturate, a row needs no copy: only its sum, for the compensation.
  Int8Row read_in_place(const Matrix& matrix, Index row) const {
    const Word* const words = reinterpret_cast<const Word*>(matrix.at(row));
    // Any row but the last has more memory after it, which is faster to mask than to leave unread.
    const bool has_room = (matrix.rows - 1 - row) * matrix.row_bytes >= Index(sizeof(Words));
    Words total{};
    for (Index step = 0; kPanelByteOffset && step < steps_; step += kLanes) {
      const Index left = steps_ - step;
      prefetch_stream(words + step, sizeof(Words));
      const Words v =
          (Words)load(reinterpret_cast<const float*>(words) + step, has_room ? kLanes : left);
      total = dot_int8(total, (Words)(lane_numbers() < int(left)) & 0x01010101, v);
    }
    return {words, nullptr, nullptr, sum_lanes(total) * -kPanelByteOffset, 0, matrix.scales[row]};
  }

  // Copies a row to `words`, zero-padded, and splits those that are too large.
  Int8Row prepare(const Matrix& matrix, Index row, Word* words, Remainders& remainders) const {
    const Index whole_turns = steps_ / kChainSteps * kChainSteps;
    Ints all{}, kept{};  // the sums of the bytes
    Word* out = words;
    for (Index step = 0; step < steps_; step += kLanes) {
      Words v = bytes_at(matrix, row, 4 * step);
      all += widened(sum_pairs(v));
      if constexpr (kInt8Saturates) {
        // The first round is unconditional, since that branch could not be predicted.
        Ints split = too_large(v);
        do {
          v = remainders.take(v, halved(v) & (Words)split, step);
        } while (lane_mask(split = too_large(v)));
      }
      if (whole_turns < steps_ && whole_turns < step + kLanes)
        v = remainders.take(v, v & (Words)(lane_numbers() >= int(whole_turns - step)), step);
      kept += widened(sum_pairs(v));
      out = lay_out(v, sum_pairs(v), out);
    }
    const auto start = [](Ints sums) { return Word(sum_lanes(sums)) * -kPanelByteOffset; };
    return {words, nullptr, nullptr, start(all), start(all - kept), matrix.scales[row]};
  }

  static MOE_INLINE Words bytes_at(const Matrix& matrix, Index row, Index column) {
    const Index left = matrix.columns - column;
    if (left >= Index(sizeof(Words))) return read<Words>(matrix.at(row, column));
    Words padded{};
    std::memcpy(&padded, matrix.at(row, column), left);
    return padded;
  }

  MOE_INLINE Ints too_large(Words v) const {
    return (Ints)((size_of(sum_pairs(v)) > 128) | breaks_chain(v, steps_)) != 0;
  }

  const Index* lookup_ = nullptr;
  Index steps_ = 0, stride_ = 0;
  Buffer<Word> words_;
  Buffer<Int8Row> rows_;
  std::vector<Remainders> remainders_;
};

}  // namespace
}  // namespace moe
