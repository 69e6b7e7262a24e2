// Scratch memory, work sharing and vector types, for an instruction set of MOE_LANES lanes.
//
// All kernel code is compiled once per instruction set. It lives in an unnamed namespace, so the
// linker can never hand one set's copy of a function to another.
#pragma once

#include <atomic>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <new>
#include <type_traits>
#include <utility>
#include <vector>

#include "api.h"

#define MOE_INLINE inline __attribute__((always_inline))
#define MOE_NOINLINE __attribute__((noinline))
#define MOE_UNROLL _Pragma("GCC unroll 32")

namespace moe {
namespace {

constexpr int kLanes = MOE_LANES;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::int16_t Halves __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t UnsignedHalves __attribute__((vector_size(4 * kLanes)));
typedef Word Words __attribute__((vector_size(4 * kLanes)));

struct Bf16 {
  std::uint16_t bits;
};
struct F16 {
  std::uint16_t bits;
};

constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
constexpr Index larger(Index a, Index b) { return a < b ? b : a; }
constexpr Index divide_up(Index n, Index step) { return (n + step - 1) / step; }
constexpr Index round_up(Index n, Index step) { return divide_up(n, step) * step; }
// An odd number of cache lines, so that neighbouring rows fall into different cache sets.
constexpr Index padded_stride(Index words) { return (divide_up(words, 16) | 1) * 16; }

template <class To>
MOE_INLINE To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class From>
MOE_INLINE void write(void* to, From value) {
  std::memcpy(to, &value, sizeof value);
}

// A non-temporal store: writes a whole, aligned cache line without reading it first. Only AVX-512
// has vectors that wide.
constexpr bool kWritesPastCache = kLanes == 16;
MOE_INLINE void write_past_cache(void* to, Words line) {
#ifdef __AVX512F__
  asm volatile("vmovntdq %1, %0" : "=m"(*static_cast<Words*>(to)) : "v"(line));
#else
  write(to, line);
#endif
}

// The fence that makes non-temporal stores visible to other threads.
MOE_INLINE void finish_writes_past_cache() {
#ifdef __AVX512F__
  asm volatile("sfence" ::: "memory");
#endif
}

MOE_INLINE Floats splat(float value) { return value - Floats{}; }

// A scheduling barrier: the compiler computes the values that pass through it in source order.
MOE_INLINE Floats in_order(Floats value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#endif
  return value;
}

// a - b as an FMA, which on x86 can issue on other ports than the adds around it.
MOE_INLINE Floats subtract_beside(Floats a, Floats b) {
#ifdef __FMA__
  asm("vfnmadd231ps %2, %1, %0" : "+v"(a) : "v"(b), "v"(splat(1)));
  return a;
#else
  return a - b;
#endif
}

// The high half of each word is the nearest bf16, ties to even. NaN stays NaN.
MOE_INLINE Words round_to_bf16(Floats values) {
  const Words bits = (Words)values;
  return values == values ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
}

// Uninitialised memory on a cache-line boundary.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Index count) { reserve(count); }
  Buffer(const Buffer&) = delete;
  ~Buffer() { release(); }

  // Growing discards the contents.
  T* reserve(Index count) {
    if (count > capacity_) {
      release();
      data_ = static_cast<T*>(::operator new(count * sizeof(T), kAlignment));
      capacity_ = count;
    }
    return data_;
  }
  T* data() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  void release() {
    ::operator delete(data_, kAlignment);
    data_ = nullptr;
    capacity_ = -1;
  }
  T* data_ = nullptr;
  Index capacity_ = -1;
};

// Hands out the numbers below `count`, each once.
class Tasks {
 public:
  explicit Tasks(Index count) : count_(count) {}
  bool claim(Index& task) {
    task = next_.fetch_add(1, std::memory_order_relaxed);
    return task < count_;
  }

 private:
  const Index count_;
  std::atomic<Index> next_{0};
};

// Runs worker(tasks) on every thread; each claims tasks until none is left.
template <class Worker>
void share(Index count, int threads, Worker worker) {
  if (count == 0) return;
  Tasks tasks(count);
  auto body = [&] { worker(tasks); };
  // A smaller team would make the OpenMP runtime shut threads down and start them again.
  run_on_threads(
      count == 1 ? 1 : threads, [](void* context) { (*static_cast<decltype(body)*>(context))(); },
      &body);
}

// Each thread makes a worker, and calls its run(task, the task that it will take next).
template <class Task, class MakeWorker>
void share_looking_ahead(const std::vector<Task>& list, int threads, MakeWorker make_worker) {
  // Claiming one task ahead allows its prefetch, but would starve other threads near the end.
  const Index count = list.size(), last_with_next = count - (threads == 1 ? 1 : 2 * threads);
  share(count, threads, [&](Tasks& tasks) {
    auto worker = make_worker();
    Index task, next = 0;
    for (bool more = tasks.claim(task); more; task = next) {
      const bool looks_ahead = task < last_with_next;
      if (looks_ahead) more = tasks.claim(next);
      worker.run(list[task], looks_ahead && more ? &list[next] : nullptr);
      if (!looks_ahead) more = tasks.claim(next);
    }
    finish_writes_past_cache();
  });
}

constexpr Index kRowsPerTask = 32;

// Calls work(first, last) on consecutive ranges of kRowsPerTask rows.
template <class Work>
void share_rows(Index rows, int threads, Work work) {
  share(divide_up(rows, kRowsPerTask), threads, [&](Tasks& tasks) {
    for (Index task; tasks.claim(task);)
      work(task * kRowsPerTask, smaller(rows, (task + 1) * kRowsPerTask));
  });
}

}  // namespace
}  // namespace moe
