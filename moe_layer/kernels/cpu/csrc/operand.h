// The broadcast side of a product: a matrix as rows of whole words.
#pragma once

#include "quantize.h"
#include "tile.h"

namespace moe {
namespace {

// An odd number of cache lines, so that neighbouring rows fall into different cache sets.
constexpr Index padded_stride(Index words) { return (divide_up(words, 16) | 1) * 16; }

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

template <class Product>
class Operand {
 public:
  Operand(const Matrix& matrix, int threads) {
    if (matrix.dtype == Product::kDtype && matrix.columns % Product::kPerWord == 0 &&
        (reinterpret_cast<std::uintptr_t>(matrix.data) | matrix.row_bytes) % sizeof(Word) == 0) {
      words_ = reinterpret_cast<const Word*>(matrix.data);
      stride_ = matrix.row_bytes / sizeof(Word);
      return;
    }
    stride_ = padded_stride(divide_up(matrix.columns, Product::kPerWord));
    words_ = copy_.reserve(matrix.rows * stride_);
    share_rows(matrix.rows, threads, [&](Index first, Index last) {
      for (Index row = first; row < last; ++row)
        encode_row<Product>(matrix, row, 0, matrix.columns, copy_.data() + row * stride_);
    });
  }

  FloatRow row(Index index) const { return {words_ + index * stride_}; }

 private:
  Buffer<Word> copy_;
  const Word* words_;
  Index stride_;
};

// Without VNNI, the fastest int8 instruction adds two products of an unsigned and a signed byte in
// 16 bits, and saturates. It cannot while the two signed bytes sum to at most 128 in size. So the
// few words that break this (3% of a rotated row) are halved, and the rest is added afterwards.
template <>
class Operand<Int8Product> {
 public:
  Operand(const Matrix& matrix, int threads)
      : stride_(padded_stride(divide_up(matrix.columns, 4))),
        words_(matrix.rows * stride_),
        rows_(matrix.rows),
        remainders_(divide_up(matrix.rows, kRowsPerTask)) {
    share_rows(matrix.rows, threads, [&](Index first, Index last) {
      std::vector<Remainder>& remainders = remainders_[first / kRowsPerTask];
      Index ends[kRowsPerTask + 1] = {};
      for (Index row = first; row < last; ++row) {
        prepare(matrix, row, remainders);
        ends[row - first + 1] = remainders.size();
      }
      for (Index row = first; row < last; ++row) {
        rows_.data()[row].remainders = remainders.data() + ends[row - first];
        rows_.data()[row].remainders_end = remainders.data() + ends[row - first + 1];
      }
    });
  }

  const Int8Row& row(Index index) const { return rows_.data()[index]; }

 private:
  void prepare(const Matrix& matrix, Index row, std::vector<Remainder>& remainders) {
    Word* words = words_.data() + row * stride_;
    const Index padded = round_up(matrix.columns, kBytesPerVector);
    std::memcpy(words, matrix.at(row), matrix.columns);
    std::memset(reinterpret_cast<char*>(words) + matrix.columns, 0, padded - matrix.columns);
    Ints total{};
    for (Index step = 0; step < padded / 4; step += kLanes) {
      const Words v = read<Words>(words + step);
      const Ints low = ((Ints)(v << 24) >> 24) + ((Ints)(v << 16) >> 24);
      const Ints high = ((Ints)(v << 8) >> 24) + ((Ints)v >> 24);
      total += low + high;
      if constexpr (kInt8Saturates) {
        unsigned unsafe = lane_mask(((Words)(low + 128) > 256) | ((Words)(high + 128) > 256));
        for (; unsafe; unsafe &= unsafe - 1) {
          const Word at = step + __builtin_ctz(unsafe);
          remainders.push_back({at, take_half(words[at])});
        }
      }
    }
    rows_.data()[row] = {words, nullptr, nullptr, Word(sum_lanes(total)) * -128u,
                         matrix.scales[row]};
  }

  static Word take_half(Word& word) {
    std::int8_t kept[4], taken[4];
    write(kept, word);
    for (int i = 0; i < 4; ++i) kept[i] -= taken[i] = kept[i] / 2;
    word = read<Word>(kept);
    return read<Word>(taken);
  }

  const Index stride_;
  Buffer<Word> words_;
  Buffer<Int8Row> rows_;
  std::vector<std::vector<Remainder>> remainders_;
};

}  // namespace
}  // namespace moe
