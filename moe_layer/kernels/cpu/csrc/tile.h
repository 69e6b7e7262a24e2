// The GEMM micro-kernel. For every dtype, words of a few rows of A are broadcast against a packed
// panel, which holds kPanelWidth output columns in its lanes, one word of each per step. api.h has
// a picture of the panels, and defines these words.
#pragma once

#include "chains.h"
#include "convert.h"
#include "prefetch.h"

namespace moe {
namespace {

// A word that was split to keep dot_int8 from saturating, or a chain from overflowing: the part
// still to be added, and where in a panel its step begins.
struct Remainder {
  Word offset, bytes;
};

struct FloatRow {
  const Word* words;
};

// A quantised row of A, as Operand prepares it.
struct Int8Row {
  const Word* words;
  const Remainder *remainders, *remainders_end;
  // Zero-point compensation, with which the accumulators start: -kPanelByteOffset times the sum of
  // the row's bytes. Chains carry their own compensation, so the second leaves out their bytes.
  Word start, start_if_chained;
  float scale;
};

// The traits of a GEMM in each dtype: its rows, its accumulators and its multiply-add.
struct Fp32Product {
  using Value = float;
  using Row = FloatRow;
  using Sums = Floats;
  static constexpr Dtype kDtype = Dtype::f32;
  static constexpr int kPerWord = 1, kTileRows = kFloatTileRows;
  static MOE_INLINE Sums dot(Sums sums, Words columns, Words row) {
    return multiply_add((Floats)columns, (Floats)row, sums);
  }
};

#if MOE_MULTIPLIES_BF16
struct Bf16Product {
  using Value = Bf16;
  using Row = FloatRow;
  using Sums = Floats;
  static constexpr Dtype kDtype = Dtype::bf16;
  static constexpr int kPerWord = 2, kTileRows = kFloatTileRows;
  static MOE_INLINE Sums dot(Sums sums, Words columns, Words row) {
    return dot_bf16(sums, columns, row);
  }
};
#else
using Bf16Product = Fp32Product;
#endif

struct Int8Product {
  using Row = Int8Row;
  using Sums = Words;
  static constexpr int kPerWord = 4, kTileRows = kInt8TileRows;
  static MOE_INLINE Sums dot(Sums sums, Words columns, Words row) {
    return dot_int8(sums, columns, row);
  }
};

template <class Product>
constexpr bool kIsInt8 = std::is_same_v<Product, Int8Product>;

// How a tile's accumulators are stored. "Past cache" is a non-temporal store.
enum class Sink { f32, added_to_f32, bf16, f32_past_cache, bf16_past_cache };

// The arguments of one call of the micro-kernel, beside its rows.
struct Tile {
  const Word* panel;           // [steps, kPanelWidth]
  const float* column_scales;  // int8 only
  Index first_step, steps;     // int8 takes all steps at once; floats resume from `partial`
  const float* partial;        // has `stride` between its rows
  Index stride;
  char* const* out;  // the rows, to be written from `column` on
  Index column;
  Sink sink;
  bool chained = false;  // see chains.h
};

// Selects the int8 turn of chains.h.
struct InChains {};

// A turn of the multiply loop is one step, a pair of steps, or those of a chain.
template <class Product>
constexpr Index kStepsPerTurn =
    kIsInt8<Product> ? larger(kChainSteps, 1 + MOE_MULTIPLIES_INT8_MATRICES) : 1;
// In a row, a chain's words are followed by their zero-point compensation.
template <class Product>
constexpr Index kWordsPerTurn =
    kStepsPerTurn<Product> + (kIsInt8<Product> && MOE_CHAINS_INT8_STEPS);

template <class Product, int kRows>
MOE_INLINE void take_turn(Product, typename Product::Sums (&sums)[kRows][kTileVectors],
                          const Word* panel, const Word* (&words)[kRows], Index at) {
  Words columns[kTileVectors];
  MOE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
    columns[v] = read<Words>(panel + v * kLanes);
  }
  MOE_UNROLL for (int r = 0; r < kRows; ++r) {
    const Words row = Words{} + read<Word>(words[r] + at);
    MOE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      sums[r][v] = Product::dot(sums[r][v], columns[v], row);
    }
  }
}

#if MOE_CHAINS_INT8_STEPS
template <int kRows>
MOE_INLINE void take_turn(Int8Product, Words (&sums)[kRows][kTileVectors], const Word* panel,
                          const Word* (&words)[kRows], Index at) {
  MOE_UNROLL for (Index step = 0; step < kChainSteps; ++step) {
    // Naming the product selects the turn of one step.
    take_turn<Int8Product>(Int8Product{}, sums, panel + step * kPanelWidth, words, at + step);
  }
}

template <int kRows>
MOE_INLINE void take_turn(InChains, Words (&sums)[kRows][kTileVectors], const Word* panel,
                          const Word* (&words)[kRows], Index at) {
  Words chains[kRows][kTileVectors];
  MOE_UNROLL for (Index step = 0; step < kChainSteps; ++step, panel += kPanelWidth) {
    const Words left = read<Words>(panel), right = read<Words>(panel + kLanes);
    MOE_UNROLL for (int r = 0; r < kRows; ++r) {
      if (step == 0) chains[r][0] = chains[r][1] = Words{} + words[r][at + kChainSteps];
      extend_chains(chains[r], left, right, words[r][at + step]);
    }
  }
  MOE_UNROLL for (int r = 0; r < kRows; ++r) {
    MOE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      sums[r][v] = end_chain(sums[r][v], chains[r][v]);
    }
  }
}
#elif MOE_MULTIPLIES_INT8_MATRICES
// The sums are in the instruction's own order until matrices_to_rows. All start as zero.
static_assert(kPanelByteOffset == 0);
template <int kRows>
MOE_INLINE void take_turn(Int8Product, Words (&sums)[kRows][kTileVectors], const Word* panel,
                          const Word* (&words)[kRows], Index at) {
  multiply_int8_matrices(sums, panel, words, at);
}
#endif

template <Sink kSink>
MOE_INLINE void put_row(const Floats (&v)[kTileVectors], char* row, Index column) {
  if constexpr (kSink == Sink::bf16 || kSink == Sink::bf16_past_cache) {
    Bf16* const to = reinterpret_cast<Bf16*>(row) + column;
    MOE_UNROLL for (int i = 0; i < kTileVectors; i += 2) {
      Bf16 line[2 * kLanes];
      store_two(kSink == Sink::bf16 ? to + i * kLanes : line, v[i], v[i + 1]);
      if (kSink != Sink::bf16) write_past_cache(to + i * kLanes, read<Words>(line));
    }
  } else {
    float* to = reinterpret_cast<float*>(row) + column;
    MOE_UNROLL for (int i = 0; i < kTileVectors; ++i, to += kLanes) {
      if (kSink == Sink::f32_past_cache) {
        write_past_cache(to, (Words)v[i]);
      } else {
        store(to, kSink == Sink::f32 ? v[i] : load(to) + v[i]);
      }
    }
  }
}

// Stores the accumulators. Int8 sums are dequantised first, by their row's and column's scales.
template <class Product, Sink kSink, int kRows>
MOE_INLINE void put_tile(const typename Product::Sums (&sums)[kRows][kTileVectors],
                         const typename Product::Row* rows, const Tile& tile) {
  Floats column_scales[kTileVectors];
  MOE_UNROLL for (int v = 0; kIsInt8<Product> && v < kTileVectors; ++v) {
    column_scales[v] = load(tile.column_scales + v * kLanes);
  }
  char* const* const out = tile.out;
  const Index column = tile.column;
  MOE_UNROLL for (int r = 0; r < kRows; ++r) {
    Floats results[kTileVectors];
    MOE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      results[v] = (Floats)sums[r][v];
      if constexpr (kIsInt8<Product>)
        results[v] = __builtin_convertvector((Ints)in_order(results[v]), Floats) * rows[r].scale *
                     column_scales[v];
    }
    put_row<kSink>(results, out[r], column);
  }
}

template <class Product, bool kChained, int kRows>
MOE_INLINE void start_sums(typename Product::Sums (&sums)[kRows][kTileVectors],
                           const typename Product::Row* rows, const Tile& tile) {
  MOE_UNROLL for (int r = 0; r < kRows; ++r) {
    MOE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      if constexpr (kIsInt8<Product>) {
        sums[r][v] = Words{} + (kChained ? rows[r].start_if_chained : rows[r].start);
      } else {
        sums[r][v] = tile.first_step ? load(tile.partial + r * tile.stride + v * kLanes) : Floats{};
      }
    }
  }
}

// Adds what the whole turns of an int8 tile have left out.
template <int kRows>
MOE_INLINE void finish_sums(Words (&sums)[kRows][kTileVectors], const Int8Row* rows,
                            [[maybe_unused]] const Word* (&words)[kRows], const Tile& tile) {
#if MOE_MULTIPLIES_INT8_MATRICES
  matrices_to_rows(sums);
  // Naming the product selects the turn of one step.
  if (const Index last = tile.steps - 1; tile.steps % 2)
    take_turn<Int8Product>(Int8Product{}, sums, tile.panel + last * kPanelWidth, words, last);
#endif
  MOE_UNROLL for (int r = 0; kInt8Saturates && r < kRows; ++r) {
    for (const Remainder* rest = rows[r].remainders; rest != rows[r].remainders_end; ++rest) {
      MOE_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Words columns = read<Words>(tile.panel + rest->offset + v * kLanes);
        sums[r][v] = dot_int8(sums[r][v], columns, Words{} + rest->bytes);
      }
    }
  }
}

// kRows rows times one panel in the cache, with `prefetches` issued along the way.
template <class Product, int kRows, bool kChained>
MOE_NOINLINE void multiply_tile(const typename Product::Row* rows, const Tile& tile,
                                Prefetches& prefetches) {
  typename Product::Sums sums[kRows][kTileVectors];
  start_sums<Product, kChained>(sums, rows, tile);
  const Word* words[kRows];
  MOE_UNROLL for (int r = 0; r < kRows; ++r) words[r] = rows[r].words + tile.first_step;

  const Word* panel = tile.panel;
  const Chunk* chunk = prefetches.next;
  const Index end = tile.steps / kStepsPerTurn<Product> * kWordsPerTurn<Product>;
  for (Index at = 0; at < end;) {
    Index pause = end;
    if (chunk != prefetches.end) {
      chunk++->prefetch();
      pause = smaller(pause, at + prefetches.interval * kWordsPerTurn<Product>);
    }
    do {
      take_turn(std::conditional_t<kChained, InChains, Product>{}, sums, panel, words, at);
      panel += kStepsPerTurn<Product> * kPanelWidth;
    } while ((at += kWordsPerTurn<Product>) < pause);
  }
  prefetches.next = chunk;
  if constexpr (kIsInt8<Product>) finish_sums(sums, rows, words, tile);

  if (tile.sink == Sink::f32) return put_tile<Product, Sink::f32>(sums, rows, tile);
  if (tile.sink == Sink::added_to_f32)
    return put_tile<Product, Sink::added_to_f32>(sums, rows, tile);
  if (!kWritesPastCache || tile.sink == Sink::bf16)
    return put_tile<Product, Sink::bf16>(sums, rows, tile);
  if (tile.sink == Sink::f32_past_cache)
    return put_tile<Product, Sink::f32_past_cache>(sums, rows, tile);
  put_tile<Product, Sink::bf16_past_cache>(sums, rows, tile);
}

// Calls the micro-kernel that was compiled for `count` rows.
template <class Product, int kRows = Product::kTileRows>
MOE_INLINE void multiply_rows(const typename Product::Row* rows, Index count, const Tile& tile,
                              Prefetches& prefetches) {
  constexpr bool kMayChain = MOE_CHAINS_INT8_STEPS && kIsInt8<Product>;
  if (count == kRows && kMayChain && tile.chained)
    return multiply_tile<Product, kRows, kMayChain>(rows, tile, prefetches);
  if (count == kRows) return multiply_tile<Product, kRows, false>(rows, tile, prefetches);
  if constexpr (kRows > 1) multiply_rows<Product, kRows - 1>(rows, count, tile, prefetches);
}

}  // namespace
}  // namespace moe
